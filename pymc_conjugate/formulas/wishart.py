"""Wishart priors on a precision matrix, and inverse-Wishart priors on a covariance.

Draws use the decomposition of Bartlett (1933), "On the theory of statistical regression".
"""

from dataclasses import dataclass
from typing import ClassVar, Self, cast

import numpy as np

from pymc_conjugate.arrays import (
    Array,
    ArrayOrFloat,
    Record,
    Shape,
    append_axes,
    get_namespace,
    get_shape,
)
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.marginal import Marginal, build_student_t
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import LOG_2PI, log_rising
from pymc_conjugate.formulas.statistics import Tally


@dataclass(frozen=True, eq=False)
class Wishart(Record):
    """For likelihoods ``exp(constant) * det(W) ** (first / 2) * exp(-tr(second @ W) / 2)``.

    It stores the inverse scale ``Psi``, whose update is additive.
    """

    nu: Array
    Psi: Array

    core: ClassVar[int] = 1

    @property
    def V(self) -> Array:
        return linalg.invert(self.Psi)

    @property
    def dimension(self) -> Array:
        return get_shape(self.Psi)[-1]

    @property
    def _bartlett_shapes(self) -> Array:
        """The Gamma shapes on the diagonal of Bartlett's factor."""
        return (
            append_axes(self.nu, 1) - get_namespace(self.dimension).arange(self.dimension)
        ) / 2.0

    def update(self, statistics: Tally) -> Self:
        return type(self)(self.nu + statistics.first, self.Psi + statistics.second)

    def log_marginal(self, statistics: Tally) -> Array:
        cholesky_factor = linalg.cholesky(self.Psi)
        scatter = cast(Array, statistics.second)
        relative = linalg.solve_lower(
            cholesky_factor, linalg.solve_lower(cholesky_factor, scatter).mT
        )
        n = statistics.first
        return (
            log_rising(self._bartlett_shapes, append_axes(n, 1) / 2.0).sum(axis=-1)
            - (self.nu + n) / 2.0 * linalg.log_det_identity_plus(relative)
            + n * (self.dimension * np.log(2.0) / 2.0 - linalg.log_det(cholesky_factor))
            + statistics.constant
        )

    def logp(self, value: Array) -> Array:
        xp, d = get_namespace(self, value), self.dimension
        cholesky_factor, prior_factor = (
            self._compute_precision_factor(value),
            linalg.cholesky(self.Psi),
        )
        log_normalizer = (
            self.nu * (linalg.log_det(prior_factor) - d * np.log(2.0) / 2.0)
            - xp.gammaln(self._bartlett_shapes).sum(axis=-1)
            - d * (d - 1) / 4.0 * np.log(np.pi)
        )
        trace = ((cholesky_factor @ prior_factor) ** 2).sum(axis=(-2, -1))
        log_det_term = (d + 1) * linalg.log_det(linalg.cholesky(value))
        return (
            log_normalizer + self.nu * linalg.log_det(cholesky_factor) - trace / 2.0 - log_det_term
        )

    def _draw_bartlett_factor(self, random: Random, size: Shape) -> Array:
        d = self.dimension
        strict_lower = random.normal((*size, d, d)) * get_namespace(d).tri(d, k=-1)
        squares = 2.0 * random.gamma(self._bartlett_shapes, (*size, d))
        return strict_lower + linalg.make_diagonal_matrix(squares**0.5)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        factor = linalg.solve_upper(
            linalg.cholesky(self.Psi).mT, self._draw_bartlett_factor(random, size)
        )
        return (linalg.compute_gram(factor.mT),)

    def marginals(self) -> tuple[Marginal]:
        V, nu = self.V, append_axes(self.nu, 2)
        sd = np.sqrt(nu * (V**2 + linalg.outer(linalg.diagonal(V))))
        parameters = {"a": nu / 2.0, "scale": _mask_off_diagonal(2.0 * V)}
        return (Marginal("gamma", parameters, (nu * V, sd)),)

    # The methods below treat the variable as the noise parameter of a Gaussian likelihood.

    @staticmethod
    def _compute_precision_factor(value: Array) -> Array:
        return linalg.compute_precision_factor(tau=value)

    @staticmethod
    def to_covariance(value: Array) -> Array:
        return linalg.invert(value)

    def compute_residual_statistics(self, n: ArrayOrFloat, scatter: Array) -> Tally:
        """Return the statistics of ``n`` Gaussian residual vectors with matrix ``scatter``."""
        return Tally(n, scatter, -n * self.dimension / 2.0 * LOG_2PI)

    def scale_noise(self, value: Array, standard_normal: Array) -> Array:
        """Transform standard normal vectors to the covariance that ``value`` implies."""
        return linalg.solve_upper(
            self._compute_precision_factor(value), standard_normal[..., None]
        )[..., 0]

    def residual_logp(self, value: Array, n: ArrayOrFloat, scatter: Array) -> Array:
        cholesky_factor = self._compute_precision_factor(value)
        trace = ((cholesky_factor @ scatter) * cholesky_factor).sum(axis=(-2, -1))
        return n * (linalg.log_det(cholesky_factor) - self.dimension / 2.0 * LOG_2PI) - trace / 2.0

    def build_student_t(self, loc: Array, factor: ArrayOrFloat) -> Marginal:
        """The marginal of ``loc`` plus a noise vector with covariance times ``factor``."""
        df = self.nu - self.dimension + 1.0
        scale = np.sqrt(append_axes(factor / df, 1) * linalg.diagonal(self.Psi))
        return build_student_t(
            append_axes(df, 1), loc, scale, lambda: append_axes(factor / df, 2) * self.Psi
        )


class InverseWishart(Wishart):
    """The inverse of a Wishart matrix, with the same hyperparameters and statistics."""

    @staticmethod
    def _compute_precision_factor(value: Array) -> Array:
        return linalg.compute_precision_factor(cov=value)

    @staticmethod
    def to_covariance(value: Array) -> Array:
        return value

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        factor = linalg.solve_lower(
            self._draw_bartlett_factor(random, size), linalg.cholesky(self.Psi).mT
        )
        return (linalg.compute_gram(factor),)

    def marginals(self) -> tuple[Marginal]:
        Psi, k = self.Psi, append_axes(self.nu - self.dimension, 2)
        on_diagonal = linalg.identity_like(Psi) == 1
        with np.errstate(all="ignore"):
            mean = np.where(k > 1, Psi / (k - 1), np.where(on_diagonal, np.inf, np.nan))
            numerator = (k + 1) * Psi**2 + (k - 1) * linalg.outer(linalg.diagonal(Psi))
            sd = np.where(k > 3, np.sqrt(numerator / (k * (k - 3))) / (k - 1), np.inf)
        parameters = {"a": (k + 1) / 2.0, "scale": _mask_off_diagonal(Psi / 2.0)}
        return (Marginal("invgamma", parameters, (mean, sd)),)


def _mask_off_diagonal(matrix: Array) -> Array:
    return np.where(linalg.identity_like(matrix) == 1, matrix, np.nan)
