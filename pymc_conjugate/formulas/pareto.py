"""Pareto priors on an upper bound."""

from dataclasses import dataclass

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, Record, Shape, get_namespace
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.statistics import Tally


@dataclass(frozen=True, eq=False)
class Pareto(Record):
    """For likelihoods ``exp(constant) * bound ** -first`` from ``bound = second`` upwards."""

    alpha: Array
    m: Array

    def update(self, statistics: Tally) -> Pareto:
        return Pareto(
            self.alpha + statistics.first,
            get_namespace(self, statistics).maximum(self.m, statistics.second),
        )

    def log_marginal(self, statistics: Tally) -> Array:
        xp, m = get_namespace(self, statistics), self.update(statistics).m
        return (
            statistics.constant
            - xp.log1p(statistics.first / self.alpha)
            - self.alpha * xp.log1p((m - self.m) / self.m)
            - statistics.first * xp.log(m)
        )

    def logp(self, bound: Array) -> Array:
        xp = get_namespace(self, bound)
        logp = xp.log(self.alpha / bound) - self.alpha * xp.log1p((bound - self.m) / self.m)
        return xp.where(bound >= self.m, logp, -np.inf)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (self.m * random.uniform(size) ** (-1.0 / self.alpha),)

    def _compute_moments(self) -> tuple[Array, Array]:
        with np.errstate(divide="ignore"):
            mean = self.m * self.alpha / np.maximum(self.alpha - 1.0, 0.0)
            return mean, mean / np.sqrt(self.alpha * np.maximum(self.alpha - 2.0, 0.0))

    def marginals(self) -> tuple[Marginal]:
        return (Marginal("pareto", {"b": self.alpha, "scale": self.m}, self._compute_moments()),)

    def predictive(self, factor: ArrayOrFloat = 1.0) -> Marginal:
        """A new value that is uniform from zero to ``factor`` times the bound."""
        mean, sd = self._compute_moments()
        moments = factor * mean / 2.0, factor * np.sqrt(sd**2 / 3.0 + mean**2 / 12.0)
        return Marginal("uniform_pareto", {"b": self.alpha, "scale": factor * self.m}, moments)
