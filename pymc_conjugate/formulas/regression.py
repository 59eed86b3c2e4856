"""Regression coefficients with unknown noise, for one output or several."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_conjugate.arrays import Array, Record, Shape, append_axes, get_shape, is_symbolic
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.linear import Gaussian, LeastSquaresSolution, solve_least_squares
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.statistics import Rows, Tally

_MAX_ROTATED_CONDITION = 1e3


@dataclass(frozen=True, eq=False)
class Regression(Record):
    """Coefficients whose precision is `precision` times that of the noise.

    With Gamma noise ``mu`` is a vector. With Wishart noise it has one column per output.
    ``is_isotropic`` means that `precision` is known to be a multiple of the identity.
    """

    mu: Array
    precision_factor: Array
    noise: Any
    is_isotropic: bool = False

    @property
    def precision(self) -> Array:
        return linalg.compute_gram(self.precision_factor)

    @property
    def unit_noise_gaussian(self) -> Gaussian:
        """One output's coefficients at unit noise."""
        return Gaussian(self._to_matrix(self.mu)[..., 0], self.precision_factor)

    def _to_matrix(self, coefficients: Array) -> Array:
        return coefficients if self.noise.core else coefficients[..., None]

    def _squeeze_scatter(self, matrix: Array) -> Array:
        return matrix if self.noise.core else matrix[..., 0, 0]

    def _fit(self, rows: Rows) -> tuple[LeastSquaresSolution, Tally]:
        solution = solve_least_squares(self._to_matrix(self.mu), self.precision_factor, rows)
        return solution, self.noise.compute_residual_statistics(
            rows.n, self._squeeze_scatter(solution.scatter)
        )

    def update(self, rows: Rows) -> Regression:
        solution, residuals = self._fit(rows)
        mu = solution.coefficients if self.noise.core else solution.coefficients[..., 0]
        return Regression(mu, solution.precision_factor, self.noise.update(residuals))

    def _diagonalize(self, rows: Rows) -> tuple[Regression, Rows]:
        """Rotate the coefficients of a symbolic isotropic prior to make a constant design diagonal.

        The log marginal is unchanged, and a tape evaluates it in time linear in the coefficients.
        """
        if not (self.is_isotropic and is_symbolic(self.precision_factor)) or is_symbolic(rows):
            return self, rows
        design = np.asarray(rows.design)
        if (
            design.ndim > 2
            or not design.size
            or design.shape[0] != design.shape[1] + rows.target.shape[-1]
        ):
            return self, rows
        left, singular_values, right = np.linalg.svd(design)
        # Unlike QR, the SVD loses digits if the columns have very different scales.
        if singular_values[0] > _MAX_ROTATED_CONDITION * singular_values[-1]:
            return self, rows
        mu = right @ self._to_matrix(self.mu)
        diagonal = np.eye(*design.shape) * singular_values
        return (
            replace(self, mu=mu if self.noise.core else mu[..., 0]),
            replace(rows, design=diagonal, target=left.T @ rows.target),
        )

    def log_marginal(self, rows: Rows) -> Array:
        prior, rows = self._diagonalize(rows)
        solution, residuals = prior._fit(rows)
        return self.noise.log_marginal(residuals) - self.noise.dimension * solution.log_shrinkage

    def logp(self, coefficients: Array, noise: Array) -> Array:
        scatter = self._squeeze_scatter(
            linalg.compute_gram(self.precision_factor @ self._to_matrix(coefficients - self.mu))
        )
        return (
            self.noise.logp(noise)
            + self.noise.residual_logp(noise, get_shape(self.precision_factor)[-1], scatter)
            + self.noise.dimension * linalg.log_det(self.precision_factor)
        )

    def draw(self, random: Random, size: Shape) -> tuple[Array, Array]:
        (noise,) = self.noise.draw(random, size)
        standard_normal = random.normal(
            (*size, get_shape(self.precision_factor)[-1], self.noise.dimension)
        )
        deviation = linalg.solve_upper(self.precision_factor, standard_normal)
        if self.noise.core:
            return self.mu + self.noise.scale_noise(noise[..., None, :, :], deviation), noise
        return self.mu + self.noise.scale_noise(append_axes(noise, 1), deviation[..., 0]), noise

    def marginals(self) -> tuple[Marginal, Marginal]:
        cov = self.unit_noise_gaussian.cov
        if self.noise.core:
            per_row = type(self.noise)(
                append_axes(self.noise.nu, 1), self.noise.Psi[..., None, :, :]
            )
            coefficients = per_row.build_student_t(self.mu, linalg.diagonal(cov))
        else:
            coefficients = self.noise.build_student_t(self.mu, linalg.diagonal(cov), lambda: cov)
        return coefficients, *self.noise.marginals()

    def predict_mean(self, coefficients: Array, X: Array) -> Array:
        """Each row's mean output."""
        outputs = (X[..., None, :] @ self._to_matrix(coefficients))[..., 0, :]
        return outputs if self.noise.core else outputs[..., 0]

    def predictive(self, X: Array) -> Marginal:
        loadings = self.unit_noise_gaussian.compute_loadings(X[..., None, :])[..., 0]
        loc, factor = self.predict_mean(self.mu, X), 1.0 + (loadings**2).sum(axis=-1)
        is_batched = (
            self.mu.ndim > 1 or self.precision_factor.ndim > 2 or any(map(np.ndim, self.noise))
        )
        if is_batched or X.ndim != 2:
            return self.noise.build_student_t(loc, factor)
        return self.noise.build_student_t(
            loc, factor, lambda: linalg.compute_gram(loadings.T) + np.eye(X.shape[0])
        )
