"""Von Mises priors on a direction (PRML 2.3.8)."""

from dataclasses import dataclass

import numpy as np
import scipy

from pymc_conjugate.arrays import Array, ArrayOrFloat, Record, Shape, get_namespace
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import versine, wrap_angle
from pymc_conjugate.formulas.statistics import Resultant, Tally


@dataclass(frozen=True, eq=False)
class VonMises(Record):
    """For likelihoods ``exp(constant + first * (cos(direction - second) - 1))``."""

    mu: ArrayOrFloat
    kappa: ArrayOrFloat

    @property
    def _as_statistics(self) -> Resultant:
        """The prior as one observation, since the density is symmetric in angle and mean."""
        return likelihoods.compute_von_mises_statistics(self.mu, self.kappa)

    def update(self, statistics: Tally) -> VonMises:
        kappa, mu, _ = Resultant(self.kappa, self.mu) + statistics
        return VonMises(mu, kappa)

    def log_marginal(self, statistics: Tally) -> Array:
        kappa, mu, max_log_likelihood = self._as_statistics + statistics
        return max_log_likelihood - VonMises(mu, kappa)._as_statistics.constant

    def logp(self, angle: Array) -> Array:
        return self._as_statistics.constant - self.kappa * versine(angle - self.mu)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (random.von_mises(self.mu, self.kappa, size),)

    @property
    def positive_kappa(self) -> Array:
        """``kappa`` bounded away from 0, which ``pm.VonMises`` rejects."""
        return get_namespace(self.kappa).maximum(self.kappa, 1e-300)

    def marginals(self) -> tuple[Marginal]:
        centre = wrap_angle(self.mu)
        moments = centre, np.sqrt(_compute_circular_variance(self.kappa))
        return (Marginal("vonmises", {"kappa": self.kappa, "loc": centre}, moments),)

    def predictive(self, kappa: ArrayOrFloat) -> Marginal:
        """Return the marginal of a new angle with concentration ``kappa``."""
        centre = wrap_angle(self.mu)
        parameters = {"kappa": self.kappa, "noise_kappa": kappa, "loc": centre}
        moments = (
            centre,
            np.sqrt(_compute_circular_variance(self.kappa) + _compute_circular_variance(kappa)),
        )
        return Marginal("vonmises_sum", parameters, moments)


def _compute_circular_variance(kappa: ArrayOrFloat) -> Array:
    """The squared circular standard deviation: -2 log of the mean resultant length."""
    # Above kappa = 1e4 the Bessel ratio is too close to 1, and its series is exact to rounding.
    r = 1.0 / np.maximum(kappa, 1e4)
    series = np.log1p(-r * (1 / 2 + r * (1 / 8 + r * (1 / 8 + r * 25 / 128))))
    with np.errstate(divide="ignore"):
        direct = np.log(scipy.special.i1e(kappa) / scipy.special.i0e(kappa))
    return -2.0 * np.where(kappa > 1e4, series, direct)
