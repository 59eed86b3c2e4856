"""Sparse linear-Gaussian algebra on arrays. It imports no PyMC.

`rows.FeatureRows` holds standardised residuals that are affine in some coordinates.
`system.LinearSystem` precomputes their Gram matrices and a symbolic factorisation, and
`system.LinearSolution` gives the log marginal, its gradient, means, draws and solves at a batch of
points. `covariance.RowCovariances` gives leverages. docs/gaussian_solver.md derives the method.
"""
