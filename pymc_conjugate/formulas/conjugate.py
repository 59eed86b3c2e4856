"""The interface of a conjugate prior."""

from typing import Any, Protocol

from pymc_conjugate.arrays import Array, Shape
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random


class ConjugateDistribution(Protocol):
    """A batch of distributions over one or two variables, closed under updating."""

    def update(self, statistics: Any) -> ConjugateDistribution:
        """Return the posterior given ``statistics``."""

    def log_marginal(self, statistics: Any) -> Array:
        """The log density of the data, with the variables integrated out."""

    def logp(self, *values: Any, **named: Any) -> Array:
        """The joint log density of the variables."""

    def draw(self, random: Random, size: Shape) -> tuple[Array, ...]:
        """A joint draw of the variables. ``size`` ends with the batch's shape."""

    def marginals(self) -> tuple[Marginal, ...]:
        """Return each variable's marginal. It needs NumPy hyperparameters."""
