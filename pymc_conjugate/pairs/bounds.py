"""The conjugate pair for the upper bound of a uniform distribution."""

from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import NON_NEGATIVE, POSITIVE
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.pareto import Pareto
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import Largest
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter


class ParetoUniform(Pair):
    r"""``upper ~ Pareto(alpha, m)`` and ``y ~ Uniform(0, upper)``. Data: ``update(y)``.

    A value of any positive weight bounds ``upper`` from below. A bound cannot be discounted, so
    ``discount`` must be 0 or 1.

    Parameters
    ----------
    alpha, m : array of shape (...)
        The number of prior observations, and the largest of them.

    Notes
    -----
    .. math::

        \alpha' &= \alpha + N \\
        m' &= \max(m, \max_i y_i) \\
        p(y) &= \frac{\alpha \, m^\alpha}{\alpha' \, {m'}^{\alpha'}}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.ParetoUniform(2, 1).update([0.5, 3.0, 1.5])
    ParetoUniform(alpha=5, m=3)
    """

    alpha = Hyperparameter(POSITIVE, attribute="alpha")
    m = Hyperparameter(POSITIVE, attribute="m")
    _variables: ClassVar = {"upper": ""}
    _data_arguments: ClassVar = {"y": Argument(NON_NEGATIVE)}
    _flat: ClassVar = {"alpha": -1, "m": 0}
    _jeffreys: ClassVar = {"alpha": 0, "m": 0}
    _properness_requirement = "enough values, not all zero"

    def __init__(self, alpha: Any, m: Any) -> None:
        super().__init__(alpha=alpha, m=m)

    def _build_prior(self, alpha: Array, m: Array) -> Pareto:
        return Pareto(alpha, m)

    def _reduce_data(self, reduction: Reduction, y: Array) -> Largest:
        return likelihoods.compute_uniform_statistics(y).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, upper: Array) -> Array:
        return upper * random.uniform(size)

    def _build_predictive(self) -> Marginal:
        return self._distribution.predictive()
