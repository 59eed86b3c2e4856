"""Gamma priors on a rate or precision, and inverse-Gamma priors on a scale or variance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, Record, Shape, append_axes, get_namespace
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.marginal import Marginal, build_student_t
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import LOG_2PI, log_rising
from pymc_conjugate.formulas.statistics import Tally


@dataclass(frozen=True, eq=False)
class Gamma(Record):
    """For likelihoods ``exp(constant) * rate ** first * exp(-second * rate)``."""

    alpha: Array
    beta: Array

    core: ClassVar[int] = 0
    dimension: ClassVar[int] = 1

    def update(self, statistics: Tally) -> Self:
        return type(self)(self.alpha + statistics.first, self.beta + statistics.second)

    def log_marginal(self, statistics: Tally) -> Array:
        xp = get_namespace(self, statistics)
        return (
            log_rising(self.alpha, statistics.first)
            - self.alpha * xp.log1p(statistics.second / self.beta)
            - statistics.first * xp.log(self.beta + statistics.second)
            + statistics.constant
        )

    def logp(self, value: Array) -> Array:
        xp = get_namespace(self, value)
        scaled = self.beta * self.to_precision(value)
        return self.alpha * xp.log(scaled) - scaled - xp.gammaln(self.alpha) - xp.log(value)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (self.to_precision(random.gamma(self.alpha, size) / self.beta),)

    def marginals(self) -> tuple[Marginal]:
        return (Marginal("gamma", {"a": self.alpha, "scale": 1.0 / self.beta}),)

    @staticmethod
    def to_precision(value: Array) -> Array:
        """Convert a value of the variable to a rate or precision. It is its own inverse."""
        return value

    def compute_power_moment(self, power: ArrayOrFloat) -> Array:
        """The mean of a power of the precision; infinite where it diverges."""
        is_finite = self.alpha + power > 0
        power = np.where(is_finite, power, 0.0)
        ratio = np.sign(power) * log_rising(self.alpha + np.minimum(power, 0.0), np.abs(power))
        return np.where(is_finite, np.exp(ratio - power * np.log(self.beta)), np.inf)

    # The methods below treat the variable as the noise parameter of a Gaussian likelihood.

    def compute_residual_statistics(self, n: ArrayOrFloat, scatter: Array) -> Tally:
        """Return the statistics of ``n`` Gaussian residuals with sum of squares ``scatter``."""
        return likelihoods.compute_residual_statistics(n, scatter)

    def scale_noise(self, value: Array, standard_normal: Array) -> Array:
        """Scale standard normal draws to the variance that ``value`` implies."""
        return standard_normal * self.to_precision(value) ** -0.5

    def residual_logp(self, value: Array, n: ArrayOrFloat, scatter: Array) -> Array:
        tau = self.to_precision(value)
        return 0.5 * (n * (get_namespace(tau).log(tau) - LOG_2PI) - tau * scatter)

    def build_student_t(
        self, loc: Array, factor: ArrayOrFloat, matrix: Callable[[], Array] | None = None
    ) -> Marginal:
        """The marginal of ``loc`` plus noise whose variance is multiplied by ``factor``.

        With ``matrix``, the last axis is a vector, and that matrix has ``factor`` on its diagonal.
        """
        variance, df = self.beta / self.alpha, 2.0 * self.alpha
        if matrix is None:
            return build_student_t(df, loc, np.sqrt(variance * factor))
        scale = np.sqrt(append_axes(variance, 1) * factor)
        return build_student_t(
            append_axes(df, 1), loc, scale, lambda: append_axes(variance, 2) * matrix()
        )


class InverseGamma(Gamma):
    """The reciprocal of a Gamma variable, with the same hyperparameters and statistics."""

    @staticmethod
    def to_precision(value: Array) -> Array:
        return 1.0 / value

    def marginals(self) -> tuple[Marginal]:
        return (Marginal("invgamma", {"a": self.alpha, "scale": self.beta}),)
