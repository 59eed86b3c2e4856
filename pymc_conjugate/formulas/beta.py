"""Beta and Dirichlet priors on probabilities."""

from dataclasses import dataclass

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, Record, Shape, get_namespace, is_symbolic
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import log_rising, log_rising_ratio
from pymc_conjugate.formulas.statistics import Tally


@dataclass(frozen=True, eq=False)
class Beta(Record):
    """For likelihoods ``exp(constant) * p ** first * (1 - p) ** second``."""

    alpha: Array
    beta: Array

    def update(self, statistics: Tally) -> Beta:
        return Beta(self.alpha + statistics.first, self.beta + statistics.second)

    def log_marginal(self, statistics: Tally) -> Array:
        n = statistics.first + statistics.second
        total_term = log_rising(self.alpha + self.beta, n)
        logp = (
            log_rising(self.alpha, statistics.first)
            + log_rising(self.beta, statistics.second)
            - total_term
        )
        if (is_cancelled := _find_cancellation(logp, total_term, n)) is not None:
            a, b, k, complement = (
                np.broadcast_to(x, is_cancelled.shape)[is_cancelled]
                for x in (self.alpha, self.beta, statistics.first, statistics.second)
            )
            logp = np.array(logp)
            logp[is_cancelled] = log_rising_ratio(a, b, k) + log_rising_ratio(b, a + k, complement)
        return logp + statistics.constant

    def logp(self, p: Array) -> Array:
        xp = get_namespace(self, p)
        log_normalizer = log_rising(self.alpha, self.beta) - xp.gammaln(self.beta)
        return log_normalizer + xp.xlogy(self.alpha - 1.0, p) + xp.xlogy(self.beta - 1.0, 1.0 - p)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (random.beta(self.alpha, self.beta, size),)

    def marginals(self) -> tuple[Marginal]:
        total = self.alpha + self.beta
        mean = self.alpha / total
        sd = (mean * (self.beta / total) / (total + 1.0)) ** 0.5
        return (Marginal("beta", {"a": self.alpha, "b": self.beta}, (mean, sd)),)


@dataclass(frozen=True, eq=False)
class Dirichlet(Record):
    """For likelihoods ``exp(constant) * prod(p ** first)``. ``second`` is unused."""

    a: Array

    def update(self, statistics: Tally) -> Dirichlet:
        return Dirichlet(self.a + statistics.first)

    def log_marginal(self, statistics: Tally) -> Array:
        n = get_namespace(statistics.first).sum(statistics.first, axis=-1)
        total_term = log_rising(self.a.sum(axis=-1), n)
        logp = log_rising(self.a, statistics.first).sum(axis=-1) - total_term
        if (is_cancelled := _find_cancellation(logp, total_term, n)) is not None:
            a, counts = (x[is_cancelled] for x in np.broadcast_arrays(self.a, statistics.first))
            other_concentration = Dirichlet(
                a
            ).category_marginals().beta + _compute_exclusive_cumsum(counts)
            logp = np.array(logp)
            logp[is_cancelled] = log_rising_ratio(a, other_concentration, counts).sum(axis=-1)
        return logp + statistics.constant

    def logp(self, p: Array) -> Array:
        xp = get_namespace(self, p)
        terms = xp.xlogy(self.a - 1.0, p) - xp.gammaln(self.a)
        return terms.sum(axis=-1) + xp.gammaln(self.a.sum(axis=-1))

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (random.dirichlet(self.a, size),)

    def category_marginals(self) -> Beta:
        """Return the Beta marginal of each category's probability."""
        # Subtracting a dominant category from the total would lose the others to rounding.
        complement = (
            _compute_exclusive_cumsum(self.a)
            + _compute_exclusive_cumsum(self.a[..., ::-1])[..., ::-1]
        )
        return Beta(self.a, complement)

    def marginals(self) -> tuple[Marginal]:
        return self.category_marginals().marginals()


def _find_cancellation(logp: Array, total_term: Array, n: ArrayOrFloat) -> np.ndarray | None:
    """Return the mask of near-certain outcomes whose terms cancel, or None if it is empty.

    Tensors give None, because a sampler needs only absolute accuracy in a log density.
    """
    if is_symbolic(logp):
        return None
    # 20 is the magnitude of ``gammaln`` at the smallest shapes.
    is_cancelled = np.asarray(np.abs(logp) < 1e-6 * (np.abs(total_term) + 20.0))
    if not is_cancelled.any():
        return None
    is_cancelled &= n > 0
    return is_cancelled if is_cancelled.any() else None


def _compute_exclusive_cumsum(x: Array) -> Array:
    xp = get_namespace(x)
    return xp.concatenate([xp.zeros_like(x[..., :1]), x[..., :-1]], axis=-1).cumsum(axis=-1)
