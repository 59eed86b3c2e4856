"""Draw the marginalised and barren variables, given draws of the sampled ones."""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Conditional, Values, format_names
from pymc_conjugate.chunking import split_evenly
from pymc_conjugate.collapsed.domains import find_parameter_conditions
from pymc_conjugate.collapsed.joint_density import JointLogDensity
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import DomainError, InferenceError, NotConjugateError, PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.memory import allocate_draws
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.rounding import CUTOFF_AMPLIFICATION
from pymc_conjugate.threads import map_in_threads, spawn_generators

_NANOSECONDS_PER_VALUE, _NANOSECONDS_PER_ELEMENT = 32.0, 8.0
_CHUNK_ELEMENTS = 2_000_000
# Each variable has a fixed overhead per chunk, so a model with thousands gets larger chunks.
_ELEMENTS_PER_VARIABLE = 5_000
_FIRST_CHUNK_SIZE = 2


def select_output_variables(
    graph: ModelGraph, var_names: Collection[str] | None = None
) -> list[Variable]:
    """The variables of a posterior, in the order of ``pm.sample``."""
    variables = [*graph.free, *graph.model.deterministics]
    if var_names is None:
        return variables
    if unknown := set(var_names) - {x.name for x in variables}:
        raise ValueError(f"var_names has {sorted(unknown)}, which are not unobserved variables")
    return [x for x in variables if x.name in var_names]


def estimate_draw_cost(partition: ModelPartition) -> float:
    """The nanoseconds to condition the blocks on one draw, and to draw and store all variables."""
    graph = partition.graph
    block_cost = sum(block.cost for block in partition.blocks if block.variables and block.parents)
    return block_cost + _NANOSECONDS_PER_VALUE * graph.get_size(*graph.free)


def draw_conditionals(
    partition: ModelPartition,
    sampled: EvaluationContext,
    size: int,
    rng: np.random.Generator,
    outputs: list[Variable],
    progress: Progress = SILENT,
) -> dict[str, np.ndarray]:
    """``size`` draws of ``outputs`` by name, made in chunks to bound the memory."""
    draws = allocate_draws((1, size), {x: (partition.graph.get_shape(x), x.dtype) for x in outputs})
    for draw_count in _fill_draws(partition, sampled, (1, size), rng, draws):
        progress.show("Exact draws", draw_count, size)
    return {x.name: values[0] for x, values in draws.items()}


def draw_conditional_chains(
    partition: ModelPartition,
    sampled: EvaluationContext,
    rng: np.random.Generator,
    outputs: list[Variable],
    log_density: JointLogDensity,
    warmup_count: int,
    progress: Progress = SILENT,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Draws of ``outputs`` and the log density, with the (chain, draw) axes of ``log_density``.

    A ``KeyboardInterrupt`` truncates all chains to the completed draws, and propagates if there
    are none.
    """
    graph, (chain_count, requested_count) = partition.graph, log_density.values.shape
    shapes = {x: (chain_count, requested_count, *graph.get_shape(x)) for x in outputs}
    layouts = {x: (graph.get_shape(x), x.dtype) for x in outputs if x not in sampled.values}
    draws = allocate_draws((chain_count, requested_count), layouts)
    draw_count = 0
    try:
        shape = chain_count, requested_count
        chunks = _fill_draws(partition, sampled, shape, rng, draws, log_density, warmup_count)
        for draw_count in chunks:
            progress.show("Exact draws", draw_count, requested_count)
    except KeyboardInterrupt:
        if not draw_count:
            raise
    for x in shapes.keys() - draws.keys():
        draws[x] = sampled[x].astype(x.dtype, copy=False).reshape(shapes[x])
    arrays = {x.name: draws[x][:, :draw_count] for x in outputs}
    return arrays, log_density.values[:, :draw_count]


def _fill_draws(
    partition: ModelPartition,
    sampled: EvaluationContext,
    shape: tuple[int, int],
    rng: np.random.Generator,
    draws: Values,
    log_density: JointLogDensity | None = None,
    warmup_count: int = 0,
) -> Iterator[int]:
    """Fill (chain, draw, ...) arrays, all chains together, and yield the draws done per chain."""
    graph, (chain_count, draw_count) = partition.graph, shape
    fixed = {
        block: block.condition_on(sampled)
        for block in partition.blocks
        if block.variables and not block.parents
    }
    varying = [block for block in partition.blocks if block.variables and block.parents]
    conditions = {rv: find_parameter_conditions(graph, rv) for rv in partition.barren_variables}

    def fill_chunk(chunk: tuple[slice, np.random.Generator]) -> tuple[int, int]:
        """Return the end of the chunk, and the number of intermediate elements per draw."""
        rows, rng = chunk
        start, stop, random = rows.start, rows.stop, Random(rng)
        indices = draw_count * np.arange(chain_count)[:, None] + np.arange(start, stop)
        point, logp = sampled.take(indices.ravel()), np.zeros(indices.size)
        conditionals = fixed | {block: block.condition_on(point) for block in varying}
        # Early warm-up draws may lie at extreme scales, which is no reason to reject the run.
        for block in varying if start >= warmup_count else ():
            _check_precision(conditionals[block])
        for block, conditional in conditionals.items():
            if log_density:
                with np.errstate(all="ignore"):
                    values, term = log_density.draw_block(
                        block, conditional, point, random, indices.size
                    )
                    logp += term
            else:
                values = conditional.draw(random, indices.size)
            for rv, value in values.items():
                point.add(rv, value)
        for rv, rv_conditions in conditions.items():
            if not all(point[condition].all() for condition in rv_conditions):
                raise DomainError(f"`{rv.name}` cannot be drawn: a parameter is outside its domain")
            point.add(rv, draw_forward(point, rv, rng, indices.size))
        for x, array in draws.items():
            value = np.broadcast_to(point[x], (indices.size, *array.shape[2:]))
            array[:, start:stop] = value.reshape(*indices.shape, *array.shape[2:])
        if log_density:
            with np.errstate(all="ignore"):
                logp += log_density.evaluate_remainder(point)
                log_density.values[:, start:stop] += logp.reshape(indices.shape)
        return stop, point.elements_per_point

    cost = estimate_draw_cost(partition) + (log_density.cost if log_density else 0.0)
    elements_per_draw = cost / _NANOSECONDS_PER_ELEMENT
    max_elements = max(_CHUNK_ELEMENTS, _ELEMENTS_PER_VARIABLE * len(graph.free)) / chain_count
    first, generators = 0, spawn_generators(rng)
    if graph.model.deterministics and draw_count:
        # A Deterministic may pass through arrays far larger than itself, so measure them first.
        rows = slice(0, min(_FIRST_CHUNK_SIZE, warmup_count or draw_count))
        first, intermediate_count = fill_chunk((rows, next(generators)))
        elements_per_draw += intermediate_count
        yield first
    chunks = (
        slice(start + rows.start, start + rows.stop)
        for start, stop in pairwise([first, max(first, warmup_count), draw_count])
        for rows in split_evenly(stop - start, max_elements / elements_per_draw)
    )
    for stop, _ in map_in_threads(fill_chunk, zip(chunks, generators, strict=False)):
        yield stop


def require_drawable(
    partition: ModelPartition,
    draw: Callable[[np.random.Generator, int], EvaluationContext] | None = None,
) -> None:
    """Raise `NotConjugateError` if a barren variable's parameter domain truncates the posterior.

    ``draw`` gives posterior draws of the sampled variables, if there are any.
    """
    graph, rng = partition.graph, np.random.default_rng(0)
    parents = frozenset().union(*(graph.term_parents[rv] for rv in partition.barren_variables))
    if not parents:
        return
    size = int(np.clip(1e6 // graph.get_size(*graph.free), 2, 4000))
    try:
        draw_conditionals(
            partition, draw(rng, size) if draw else EvaluationContext(graph, {}), size, rng, []
        )
    except InferenceError as error:
        raise NotConjugateError(
            f"the posterior has no closed form: for some values of "
            f"{format_names(graph.sort_topologically(parents))}, {error.reason}"
        ) from None


def _check_precision(conditional: Conditional) -> None:
    if np.any(conditional.error_amplification > CUTOFF_AMPLIFICATION):
        raise PrecisionError("at some draws its precision matrix is singular to working precision")
