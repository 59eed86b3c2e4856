"""Thresholds on error amplification: the factor by which cancellation magnifies rounding error.

A log density with amplification ``a`` has an absolute error of about ``1e-16 * a``.
"""

TARGET_AMPLIFICATION = 1e4
"""Preconditioning a Gaussian system stops here. The margin below `MAX_AMPLIFICATION` covers
hyperparameters far from those at which it was preconditioned."""

MAX_TRUNCATION_AMPLIFICATION = 1e5
"""A simultaneous diagonalisation is used only if the entries that it drops cause less error than
this. The error is estimated at one point and grows away from it."""

PRECONDITIONING_AMPLIFICATION = 1e6
"""Above this at a mode, the density is preconditioned again. Finite differences for the curvature
magnify the error of the log density by several more orders of magnitude."""

MAX_AMPLIFICATION = 1e10
"""The limit wherever the posterior has mass. The error of a log density is then about 1e-6."""

CUTOFF_AMPLIFICATION = 100 * MAX_AMPLIFICATION
"""The limit at any single point: a proposal beyond it is rejected, and a draw raises an error.
The margin above `MAX_AMPLIFICATION` keeps the tails of an accepted posterior inside it."""
