"""The conjugate pair for sampling without replacement from a finite population."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_conjugate.arrays import Array, Shape, is_symbolic
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import COUNT, POSITIVE, require_condition
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.counts import build_beta_binomial
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.population import Population
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction, WeightedReduction
from pymc_conjugate.formulas.statistics import Removed
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter
from pymc_conjugate.pairs.state import PairState


def _draw_next_sample(
    member: Array, n: Array, successes: TensorVariable, failures: TensorVariable, rng: Any
) -> tuple[Array, ...]:
    """Draw ``n`` items from one member's population, and remove them from its counts."""
    rng, x = pt.random.hypergeometric(
        successes[member], failures[member], n, rng=rng, return_next_rng=True
    )
    return x, successes[member].inc(-x), failures[member].inc(x - n), rng


class BetaBinomialHyperGeometric(Pair):
    r"""``k ~ BetaBinomial(N, alpha, beta)`` and ``x ~ HyperGeometric(N, k, n)``.

    Data: ``update(x, n)``, for ``x`` successes among ``n`` items drawn. Sampling is without
    replacement: each further row, update or prediction samples the remaining items. Samples that
    are replaced between draws have no conjugate prior. ``weights`` must be integers, and
    ``discount`` 0 or 1. Drawing more than ``N`` items raises `ValueError`.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior successes and failures. With both at 1, every ``k`` is equally likely.
    N : array of shape (...)
        The number of items not yet drawn.
    found : array of shape (...)
        The successes drawn so far. ``k`` counts the entire population, so it includes them.

    Notes
    -----
    With :math:`y` for ``x``, :math:`M` for ``N`` and :math:`f` for ``found``:

    .. math::

        \alpha' &= \alpha + \sum_i y_i \\
        \beta' &= \beta + \sum_i (n_i - y_i) \\
        M' &= M - \sum_i n_i \\
        f' &= f + \sum_i y_i \\
        p(y) &= \frac{B(\alpha', \beta')}{B(\alpha, \beta)} \prod_i \binom{n_i}{y_i}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> post = pmc.BetaBinomialHyperGeometric(1, 1, N=100).update(3, n=10)
    >>> post, float(post.mean["k"])
    (BetaBinomialHyperGeometric(alpha=4, beta=8, N=90, found=3), 33.0)
    """

    alpha = Hyperparameter(POSITIVE, attribute="alpha")
    beta = Hyperparameter(POSITIVE, attribute="beta")
    N = Hyperparameter(COUNT, attribute="N")
    found = Hyperparameter(COUNT, attribute="found")
    _variables: ClassVar = {"k": ""}
    _data_arguments: ClassVar = {"x": Argument(COUNT), "n": Argument(COUNT)}
    _flat: ClassVar = {"alpha": 1, "beta": 1}

    def __init__(self, alpha: Any, beta: Any, N: Any, *, found: Any = 0) -> None:
        super().__init__(alpha=alpha, beta=beta, N=N, found=found)

    def _build_prior(self, alpha: Array, beta: Array, N: Array, found: Array) -> Population:
        return Population(alpha, beta, N, found)

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        return data | {"x": require_condition("x", data["x"], data["x"] <= data["n"], "at most n")}

    def _reduce_data(self, reduction: Reduction, x: Array, n: Array) -> Removed:
        weights = reduction.weights if isinstance(reduction, WeightedReduction) else 1
        if not is_symbolic(weights) and np.any(weights % 1):
            raise ValueError("weights must be integers for sampling without replacement")
        return Removed(*likelihoods.compute_binomial_statistics(x, n)).reduce(reduction)

    def _with_state(self, state: PairState) -> Self:
        posterior = super()._with_state(state)
        # The distribution is lazy. Evaluate it, so that an update with more than N items raises.
        _ = posterior._distribution
        return posterior

    def _draw_replicates(
        self, random: Random, size: Shape, batch_shape: Shape, known: Mapping[str, Array]
    ) -> Array:
        """Draw through the shared success probability, which avoids a sequential loop."""
        if not is_symbolic(size, known["n"], self._distribution):
            self._distribution.count_remaining(
                Reduction.from_broadcast(size, batch_shape).sum(known["n"])
            )
        return self._simulate_data(
            random, size, *self._distribution.success_probability.draw(random, batch_shape), **known
        )

    def _simulate_data(self, random: Random, size: Shape, p: Array, *, n: Array) -> Array:
        return random.binomial(n, p, size)

    def _simulate_members(
        self,
        random: Random,
        size: Shape,
        unknowns: Sequence[Array],
        index: Any,
        known: Mapping[str, Array],
    ) -> Array:
        """Build a scan that samples each member's ``N`` items sequentially, without replacement."""
        successes = unknowns[0] - self._distribution.found
        members = pt.arange(successes.size).reshape(successes.shape)[index]
        sequences = [
            random.to_integer(pt.broadcast_to(x, size)).ravel() for x in (members, known["n"])
        ]
        counts = [
            random.to_integer(x).ravel() for x in (successes, self._distribution.N - successes)
        ]
        draws, _, _, random.rng = pytensor.scan(
            _draw_next_sample, sequences, [None, *counts, random.rng], return_updates=False
        )
        return draws.reshape(size)

    def _build_predictive(self, n: Array) -> Marginal:
        self._distribution.count_remaining(n)
        return build_beta_binomial(self._distribution.success_probability, n)
