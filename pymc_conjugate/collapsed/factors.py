"""The product of block marginals and ordinary terms, of which every collapsed density consists."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple, cast

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, get_namespace
from pymc_conjugate.blocks.base import Block, Conditional
from pymc_conjugate.collapsed.domains import build_domain_conditions
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_total_log_density


class CollapsedLogp(NamedTuple):
    """A log density with shape (batch,) or (1,), and the conditional of each block."""

    logp: np.ndarray
    conditionals: list[Conditional]

    @property
    def error_amplification(self) -> np.ndarray:
        """The largest error amplification among the blocks, with the shape of ``logp``."""
        with np.errstate(all="ignore"):
            amplifications = [x.error_amplification for x in self.conditionals]
        return reduce(np.maximum, amplifications, np.ones(self.logp.shape))


class CollapsedFactors:
    """``blocks`` with their variables marginalised, and ``terms`` with PyMC's densities."""

    def __init__(self, blocks: Iterable[Block], terms: Iterable[Variable] = ()) -> None:
        self.blocks, self.terms = tuple(blocks), tuple(terms)
        self.conditions = [x for block in self.blocks for x in build_domain_conditions(block)]

    def evaluate(
        self,
        point: EvaluationContext,
        offset: np.ndarray | float = 0.0,
        preconditioned: Iterable[Block] | None = None,
    ) -> CollapsedLogp:
        """Add the log of the factors at ``point`` to ``offset``.

        The result is -inf where a term is zero or a parameter is outside its domain, whatever the
        marginals are there. It can be NaN elsewhere, after overflow. A `SymbolicContext` gives a
        tensor, for factors without ``terms``. ``preconditioned`` replaces the blocks by
        equivalent ones from `Block.precondition_at`.
        """
        with np.errstate(all="ignore"):
            logp = offset + compute_total_log_density(point, self.terms)
            is_possible = logp != -np.inf
            blocks = self.blocks if preconditioned is None else preconditioned
            conditionals = [block.condition_on(point) for block in blocks]
            logp = sum((x.log_marginal for x in conditionals), logp)
            logp = self.restrict_to_domain(point, _mask_logp(logp, is_possible))
        return CollapsedLogp(cast(np.ndarray, logp), conditionals)

    def restrict_to_domain[A: Array](self, point: EvaluationContext, logp: A) -> A:
        """Set ``logp`` to -inf where a parameter of a block is outside its domain."""
        for condition in self.conditions:
            logp = _mask_logp(logp, point[condition])
        return logp


def _mask_logp[A: Array](logp: A, is_possible: Array) -> A:
    return get_namespace(logp, is_possible).where(is_possible, logp, -np.inf)
