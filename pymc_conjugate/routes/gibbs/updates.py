"""The steps of a Gibbs sweep. Each takes the state of all chains and returns the next."""

from typing import Protocol

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, format_names
from pymc_conjugate.errors import PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.rounding import CUTOFF_AMPLIFICATION


class Update(Protocol):
    variables: tuple[Variable, ...]
    parents: frozenset[Variable]
    method: str
    cost: float

    def __call__(self, state: EvaluationContext, random: Random) -> EvaluationContext: ...


class BlockUpdate:
    """An exact draw from a block's full conditional."""

    def __init__(self, block: Block) -> None:
        self.block, self.variables, self.parents = block, block.variables, block.parents
        self.method, self.cost = block.method, block.cost

    def precondition(self, state: EvaluationContext) -> None:
        self.block = self.block.precondition_at(state.take(slice(0, 1)))

    def check_precision(self, state: EvaluationContext) -> None:
        if np.any(self.block.condition_on(state).error_amplification > CUTOFF_AMPLIFICATION):
            raise PrecisionError(
                f"rounding error makes the closed form of {format_names(self.variables)} "
                "inaccurate at scales that the posterior reaches"
            )

    def __call__(self, state: EvaluationContext, random: Random) -> EvaluationContext:
        return state.with_values(self.block.condition_on(state).draw(random, len(state)))
