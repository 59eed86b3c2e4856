"""Normal priors on a mean, alone or scaled by unknown noise (PRML 2.140-2.162)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_conjugate.arrays import Array, Record, Shape, append_axes, get_namespace
from pymc_conjugate.formulas import marginal
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.formulas.statistics import Moments, Tally, VectorMoments


def _compute_posterior_mean(mu: Array, weight: Array, data: Moments) -> Array:
    """Return the weighted mean of prior and data, in a form that has no cancellation."""
    total = weight + data.n
    return (
        append_axes(weight / total, data.core) * mu
        + append_axes(data.n / total, data.core) * data.mean
    )


def _compute_posterior_scatter(mu: Array, weight: Array, data: Moments) -> Array:
    return data.scatter + data.compute_weighted_square(
        data.compute_mean_deviation(mu), data.n * (weight / (weight + data.n))
    )


@dataclass(frozen=True, eq=False)
class Normal(Record):
    """A mean with precision ``tau``, for data of known precision ``noise_tau``."""

    mu: Array
    tau: Array
    noise_tau: Array

    @property
    def sigma(self) -> Array:
        return self.tau**-0.5

    def update(self, data: Moments) -> Normal:
        mu = _compute_posterior_mean(self.mu, self.tau / self.noise_tau, data)
        return Normal(mu, self.tau + data.n * self.noise_tau, self.noise_tau)

    def log_marginal(self, data: Moments) -> Array:
        xp, weight = get_namespace(self, data), self.tau / self.noise_tau
        return 0.5 * (
            data.n * (xp.log(self.noise_tau) - LOG_2PI)
            - xp.log1p(data.n / weight)
            - self.noise_tau * _compute_posterior_scatter(self.mu, weight, data)
        )

    def logp(self, mu: Array) -> Array:
        return 0.5 * (get_namespace(self).log(self.tau) - LOG_2PI - self.tau * (mu - self.mu) ** 2)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (self.mu + self.sigma * random.normal(size),)

    def marginals(self) -> tuple[Marginal]:
        return (marginal.build_normal(self.mu, self.sigma),)

    def predictive(self) -> Marginal:
        return marginal.build_normal(self.mu, np.sqrt(1.0 / self.tau + 1.0 / self.noise_tau))


@dataclass(frozen=True, eq=False)
class ScaledNormal(Record):
    """A mean with ``kappa`` times the precision of the data, which is unknown too.

    ``noise`` is a Gamma or Wishart distribution, or the inverse of one. That gives the
    normal-gamma, the normal-Wishart and their inverse forms.
    """

    mu: Array
    kappa: Array
    noise: Any

    def _compute_residual_statistics(self, data: Moments) -> Tally:
        return self.noise.compute_residual_statistics(
            data.n, _compute_posterior_scatter(self.mu, self.kappa, data)
        )

    def update(self, data: Moments) -> ScaledNormal:
        mu = _compute_posterior_mean(self.mu, self.kappa, data)
        return ScaledNormal(
            mu, self.kappa + data.n, self.noise.update(self._compute_residual_statistics(data))
        )

    def log_marginal(self, data: Moments) -> Array:
        shrinkage = get_namespace(self.kappa, data.n).log1p(data.n / self.kappa)
        return (
            self.noise.log_marginal(self._compute_residual_statistics(data))
            - self.noise.dimension / 2 * shrinkage
        )

    def logp(self, mu: Array, noise: Array) -> Array:
        square = (VectorMoments if self.noise.core else Moments).compute_weighted_square(
            mu - self.mu, self.kappa
        )
        return (
            self.noise.logp(noise)
            + self.noise.residual_logp(noise, 1.0, square)
            + self.noise.dimension / 2 * get_namespace(self.kappa).log(self.kappa)
        )

    def draw(self, random: Random, size: Shape) -> tuple[Array, Array]:
        (noise,) = self.noise.draw(random, size)
        standard_normal = random.normal((*size, *[self.noise.dimension] * self.noise.core))
        deviation = (
            self.noise.scale_noise(noise, standard_normal)
            / append_axes(self.kappa, self.noise.core) ** 0.5
        )
        return self.mu + deviation, noise

    def marginals(self) -> tuple[Marginal, Marginal]:
        return self.noise.build_student_t(self.mu, 1.0 / self.kappa), *self.noise.marginals()

    def predictive(self) -> Marginal:
        return self.noise.build_student_t(self.mu, 1.0 + 1.0 / self.kappa)
