"""Beta-binomial priors on the number of successes in a finite population."""

from dataclasses import dataclass

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, Record, Shape, get_namespace, is_symbolic
from pymc_conjugate.formulas import counts, likelihoods
from pymc_conjugate.formulas.beta import Beta
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.statistics import Tally


@dataclass(frozen=True, eq=False)
class Population(Record):
    """``found`` successes, and a beta-binomial number more among ``N`` items not yet drawn.

    The items are exchangeable, so a sample of them has the binomial's statistics and marginal.
    """

    alpha: Array
    beta: Array
    N: Array
    found: Array

    @property
    def success_probability(self) -> Beta:
        """The distribution of the probability that an item is a success."""
        return Beta(self.alpha, self.beta)

    def count_remaining(self, drawn: ArrayOrFloat) -> Array:
        """Return ``N - drawn``. If it is negative, raise, or give NaN for tensors."""
        remaining = self.N - drawn
        if is_symbolic(remaining):
            return get_namespace(remaining).where(remaining >= 0, remaining, np.nan)
        if np.any(remaining < 0):
            N, n = (
                np.broadcast_to(x, remaining.shape).flat[remaining.argmin()]
                for x in (self.N, drawn)
            )
            raise ValueError(
                f"the samples take {n:.15g} items in all, but N is {N:.15g}; none is put back"
            )
        return remaining

    def update(self, statistics: Tally) -> Population:
        remaining = self.count_remaining(statistics.first + statistics.second)
        probability = self.success_probability.update(statistics)
        return Population(
            probability.alpha, probability.beta, remaining, self.found + statistics.first
        )

    def log_marginal(self, statistics: Tally) -> Array:
        posterior = self.update(statistics)
        is_possible = posterior.N + posterior.found >= 0
        return get_namespace(posterior).where(
            is_possible, self.success_probability.log_marginal(statistics), np.nan
        )

    def logp(self, k: Array) -> Array:
        xp, additional = get_namespace(self, k), k - self.found
        is_possible = (
            (additional >= 0) & (additional <= self.N) & xp.equal(additional, xp.floor(additional))
        )
        statistics = likelihoods.compute_binomial_statistics(
            xp.where(is_possible, additional, 0.0), self.N
        )
        return xp.where(is_possible, self.success_probability.log_marginal(statistics), -np.inf)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        (p,) = self.success_probability.draw(random, size)
        return (random.to_integer(self.found) + random.binomial(self.N, p, size),)

    def marginals(self) -> tuple[Marginal]:
        return (counts.build_beta_binomial(self.success_probability, self.N).shift(self.found),)
