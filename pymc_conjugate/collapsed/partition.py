"""Partition a model's free variables into conjugate blocks, barren ones and sampled ones."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.blocks.check import CHECK_POINT_COUNT, check_block
from pymc_conjugate.blocks.search import BlockSearch
from pymc_conjugate.errors import (
    ImproperError,
    InferenceError,
    NotConjugateError,
    UnsupportedGraphError,
)
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point
from pymc_conjugate.graph.families import get_family, is_support_preserved, require_supported_model
from pymc_conjugate.graph.forward import draw_forward, has_tested_generator
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace

_MAX_REASONS_SHOWN = 10


@dataclass(frozen=True, eq=False)
class ModelPartition:
    """What has a closed form in a model.

    Attributes
    ----------
    blocks : tuple of Block
        Each has been checked against PyMC's density.
    barren_variables : tuple
        Variables with no observed descendants (Shachter 1986), drawn last from their priors.
    reasons : dict
        For each other free variable, why it has to be sampled.
    """

    graph: ModelGraph
    blocks: tuple[Block, ...]
    barren_variables: tuple[Variable, ...]
    reasons: dict[Variable, str]

    @cached_property
    def collapsed(self) -> tuple[Variable, ...]:
        return self.graph.sort_topologically(
            [*self.barren_variables, *(rv for block in self.blocks for rv in block.variables)]
        )

    @cached_property
    def sampled(self) -> tuple[Variable, ...]:
        return self.graph.sort_topologically(set(self.graph.free) - set(self.collapsed))

    @cached_property
    def remaining_terms(self) -> tuple[Variable, ...]:
        """The terms that keep PyMC's density."""
        marginalized = {
            *self.barren_variables,
            *(term for block in self.blocks for term in block.terms),
        }
        return self.graph.sort_topologically(set(self.graph.terms) - marginalized)

    def precondition_at(self, point: EvaluationContext) -> ModelPartition:
        """An equivalent partition that is well conditioned at one ``point``."""
        return replace(
            self,
            blocks=tuple(
                block.precondition_at(point) if block.parents else block for block in self.blocks
            ),
        )

    def drop_blocks(self, blocks: Collection[Block], reason: str) -> ModelPartition:
        """Leave the variables of ``blocks`` to be sampled, for ``reason``."""
        remaining = tuple(block for block in self.blocks if block not in blocks)
        reasons = {rv: reason for block in blocks for rv in block.variables}
        return replace(self, blocks=remaining, reasons=self.reasons | reasons)


def make_not_conjugate_error(
    partition: ModelPartition, variables: Iterable[Variable], heading: str
) -> NotConjugateError:
    """An error that gives, below ``heading``, the reason why each of ``variables`` is sampled."""
    lines = [
        f"\n  `{rv.name}`: {partition.reasons[rv]}"
        for rv in partition.graph.sort_topologically(variables)
    ]
    if (omitted_count := len(lines) - _MAX_REASONS_SHOWN) > 0:
        lines[_MAX_REASONS_SHOWN:] = [f"\n  and {omitted_count} more; see explain"]
    return NotConjugateError(f"{heading}:{''.join(lines)}")


def require_exact(partition: ModelPartition) -> None:
    """Raise `NotConjugateError` if any variable has to be sampled."""
    if partition.sampled:
        heading = "the posterior has no closed form"
        raise make_not_conjugate_error(partition, partition.sampled, heading)


def partition_model(
    graph: ModelGraph,
    candidates: Iterable[Variable] | None = None,
    keep: Collection[Variable] = (),
    is_too_expensive: Callable[[Block], bool] = lambda block: False,
    *,
    merges_rows: bool = False,
) -> ModelPartition:
    """Marginalise as many of ``candidates`` as possible; the default is all free variables.

    Those in ``keep`` are never treated as barren. Blocks that satisfy ``is_too_expensive``
    are left out. ``merges_rows`` is that of `BlockSearch`.
    """
    try:
        return _search_partition(graph, candidates, keep, is_too_expensive, merges_rows)
    except UnsupportedGraphError as error:
        return make_unsupported_partition(graph, error)


def make_unsupported_partition(graph: ModelGraph, error: UnsupportedGraphError) -> ModelPartition:
    """A partition in which every variable is sampled, because of ``error``."""
    reason = f"the model's graph is not supported: {error.reason}"
    return ModelPartition(graph, (), (), dict.fromkeys(graph.free, reason))


@guard_graph_construction()
def _search_partition(
    graph: ModelGraph,
    candidates: Iterable[Variable] | None,
    keep: Collection[Variable],
    is_too_expensive: Callable[[Block], bool],
    merges_rows: bool,
) -> ModelPartition:
    active = set(graph.free if candidates is None else candidates)
    reasons = {
        rv: "it is not among the variables to integrate out"
        for rv in graph.free
        if rv not in active
    }
    rng = np.random.default_rng(0)
    require_supported_model(graph)
    barren = _find_barren_variables(graph, active - set(keep), rng)
    while True:
        search = BlockSearch(graph, active - set(barren), barren, merges_rows=merges_rows)
        wide = [block for block in search.blocks if is_too_expensive(block)]
        for block in wide:
            reasons |= dict.fromkeys(
                block.variables, "its precision matrix is too large to factor at every step"
            )
        blocks, failures = verify_blocks(
            graph, [block for block in search.blocks if block not in wide], rng
        )
        if not failures:
            break
        reasons |= failures
        active -= set(failures)
    blocks += verify_blocks(graph, list(search.find_reductions()), rng)[0]
    return ModelPartition(graph, tuple(blocks), barren, search.reasons | reasons)


def _find_barren_variables(
    graph: ModelGraph, candidates: set[Variable], rng: np.random.Generator
) -> tuple[Variable, ...]:
    barren = candidates & graph.empty_variables
    for rv in reversed(graph.sort_topologically(candidates - barren)):
        if barren.issuperset(graph.children[rv]) and is_support_preserved(graph, rv):
            if get_family(graph, rv).name in ("Flat", "HalfFlat"):
                raise ImproperError(
                    f"the posterior is improper: `{rv.name}` has a flat prior and no observed "
                    "descendants"
                )
            if not has_tested_generator(graph, rv):
                continue
            try:
                draw_forward(compute_initial_point(graph, graph.term_parents[rv]), rv, rng, 2)
                barren.add(rv)
            except UnsupportedGraphError:
                continue
    return graph.sort_topologically(barren)


def draw_jittered_points(
    graph: ModelGraph, variables: Iterable[Variable], rng: np.random.Generator, size: int
) -> EvaluationContext:
    """``size`` random points near PyMC's initial point."""
    if not (variables := graph.sort_topologically(variables)):
        return EvaluationContext(graph, {})
    start = compute_initial_point(graph, variables)
    continuous = [rv for rv in start.values if "float" in rv.dtype and rv in set(variables)]
    space = UnconstrainedSpace(graph, continuous, start)
    point, _ = space.constrain(space.start + rng.uniform(-0.5, 0.5, (size, space.dimension)), start)
    for rv in graph.sort_topologically(set(variables) - set(continuous)):
        try:
            point = point.with_values({rv: draw_forward(start, rv, rng, size)})
        except UnsupportedGraphError:
            continue
    return EvaluationContext(graph, {rv: point[rv] for rv in variables})


def verify_blocks(
    graph: ModelGraph, blocks: list[Block], rng: np.random.Generator
) -> tuple[list[Block], dict[Variable, str]]:
    """The blocks that pass `check_block`, and the reason for each variable of the others."""
    points = draw_jittered_points(
        graph, frozenset().union(*(block.parents for block in blocks)), rng, CHECK_POINT_COUNT
    )
    passed: list[Block] = []
    failures: dict[Variable, str] = {}
    for block in blocks:
        parent_points = EvaluationContext(graph, {rv: points[rv] for rv in block.parents})
        try:
            block = block.precondition_at(parent_points.take(slice(0, 1)))
            check_block(block, parent_points, rng)
            passed.append(block)
        except InferenceError as error:
            failures |= dict.fromkeys(block.variables, error.reason)
    return passed, failures
