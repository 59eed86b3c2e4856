"""Enumerate the joint states of a few discrete variables, with all others marginalised."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import (
    CostLimitError,
    DomainError,
    PrecisionError,
    UnsupportedModelError,
)
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.rounding import MAX_AMPLIFICATION

MAX_STATE_COUNT = 2**17
_MAX_ENUMERATION_NANOSECONDS = 5e9


class Enumeration(NamedTuple):
    """Every state, and its joint log density with the data."""

    states: EvaluationContext
    logp: np.ndarray

    def draw(self, rng: np.random.Generator, size: int) -> EvaluationContext:
        indices = rng.choice(len(self.logp), size, p=scipy.special.softmax(self.logp))
        return EvaluationContext(
            self.states.graph, {rv: x[indices] for rv, x in self.states.values.items()}
        )


def _get_support_bounds(graph: ModelGraph, rv: Variable) -> tuple[Any, Any]:
    """The minimum and maximum of each element."""
    name, parameters = get_family(graph, rv)
    if name == "Bernoulli" and parameters:
        return 0, 1
    if name == "Categorical" and parameters:
        return 0, graph.get_shape(parameters["p"])[-1] - 1
    if name == "Binomial" and parameters and not graph.get_parents(parameters["n"]):
        return 0, graph.evaluate_constant(parameters["n"])
    if name == "DiscreteUniform" and parameters and not graph.get_parents(*parameters.values()):
        return graph.evaluate_constant(parameters["lower"]), graph.evaluate_constant(
            parameters["upper"]
        )
    raise UnsupportedModelError(f"`{rv.name}` ({name}) has no finite set of values")


def list_states(graph: ModelGraph, variables: Sequence[Variable]) -> EvaluationContext:
    """Every joint value of ``variables``. Above `MAX_STATE_COUNT`, raise `CostLimitError`."""
    lower, upper = np.hstack(
        [
            [
                np.broadcast_to(x, graph.get_shape(rv)).ravel().astype(int)
                for x in _get_support_bounds(graph, rv)
            ]
            for rv in variables
        ]
    )
    lengths = np.maximum(upper - lower + 1, 0)
    if np.log2(np.maximum(lengths, 1.1)).sum() > math.log2(MAX_STATE_COUNT):
        raise CostLimitError(
            f"{format_names(variables)} can take more than {MAX_STATE_COUNT:,} values"
        )
    if not (state_count := int(lengths.prod())):
        raise DomainError(f"the support of {format_names(variables)} is empty")
    table = lower + np.arange(state_count)[:, None] // (state_count // lengths.cumprod()) % lengths
    columns = np.split(table, np.cumsum([graph.get_size(rv) for rv in variables])[:-1], axis=1)
    values = {
        rv: column.reshape(state_count, *graph.get_shape(rv)).astype(rv.dtype)
        for rv, column in zip(variables, columns, strict=True)
    }
    return EvaluationContext(graph, values)


def enumerate_posterior(partition: ModelPartition, progress: Progress = SILENT) -> Enumeration:
    """Evaluate every state of the sampled variables, or raise an `InferenceError`."""
    variables = partition.sampled
    states = list_states(partition.graph, variables)
    density, state_count = CollapsedDensity(partition, progress), len(states)
    if state_count * density.cost > _MAX_ENUMERATION_NANOSECONDS:
        raise CostLimitError(
            f"enumerating {state_count:,} states of {format_names(variables)} would take "
            f"about {state_count * density.cost / 1e9:.1f} s, above the limit of "
            f"{_MAX_ENUMERATION_NANOSECONDS / 1e9:g} s"
        )
    logp, amplification = density.evaluate_states(states)
    # No state may be dropped for rounding error, since any of them could hold the mass.
    if np.any((amplification > MAX_AMPLIFICATION) & (logp != -np.inf)) or not np.isfinite(
        logp.max()
    ):
        raise PrecisionError(
            f"the collapsed density is inaccurate or not finite at some values of "
            f"{format_names(variables)}"
        )
    return Enumeration(states, logp)
