"""Assign each sampled variable to an update of the Gibbs sweep."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, format_names
from pymc_conjugate.blocks.families.catalogue import read_prior
from pymc_conjugate.blocks.gaussian.block import GaussianBlock, SystemBlock
from pymc_conjugate.blocks.gaussian.row_gram import RowGramBlock
from pymc_conjugate.blocks.gaussian.terms import is_gaussian
from pymc_conjugate.blocks.joint_labels import build_label_block
from pymc_conjugate.blocks.normal_gamma_mixture import merge_precision
from pymc_conjugate.blocks.search import BlockSearch
from pymc_conjugate.collapsed.partition import verify_blocks
from pymc_conjugate.errors import ConjugacyError, CostLimitError, InferenceError
from pymc_conjugate.graph.families import get_family, require_supported_model
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.unconstrained import is_angle
from pymc_conjugate.routes import crossed_factors
from pymc_conjugate.routes.gibbs.collapsed_labels import build_collapsed_updates
from pymc_conjugate.routes.gibbs.collapsed_scales import CollapsedScaleUpdate
from pymc_conjugate.routes.gibbs.elementwise import ElementwiseUpdate
from pymc_conjugate.routes.gibbs.local_scales import LocalScaleSearch
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.updates import BlockUpdate, Update

MAX_METROPOLIS_DIMENSIONS = 12
"""The largest dimension of one Metropolis update."""
# Smaller regressions gain more from updating their local scales with the block integrated out.
_MIN_ROW_GRAM_SIZE = 100
# A draw at shape `a` underflows with probability exp(-700 * a).
_MIN_METROPOLIS_SHAPE = 0.5


def find_label_blocks(
    graph: ModelGraph, variables: Collection[Variable], barren_variables: Collection[Variable]
) -> tuple[list[Block], dict[Variable, str]]:
    """Return a verified block for each discrete variable, or the reason why it has none."""
    candidates: list[Block] = []
    reasons = {}
    for rv in graph.sort_topologically(rv for rv in variables if "float" not in rv.dtype):
        try:
            candidates.append(build_label_block(graph, rv, variables, barren_variables))
        except InferenceError as error:
            reasons[rv] = error.reason
    blocks, failures = verify_blocks(graph, candidates, np.random.default_rng(0))
    return blocks, reasons | failures


def find_conjugate_updates(
    graph: ModelGraph,
    variables: Collection[Variable],
    barren_variables: Collection[Variable] = (),
    crossed_variables: Collection[Variable] = (),
) -> tuple[list[BlockUpdate], dict[Variable, str]]:
    """Return exact updates for ``variables``, and a reason for each one that has none.

    The joint block of ``crossed_variables`` is known to be too large, so it is not built again.
    """
    try:
        require_supported_model(graph)
    except InferenceError as error:
        return [], dict.fromkeys(variables, error.reason)
    labels, reasons = find_label_blocks(graph, variables, barren_variables)
    updates, rng = [*map(BlockUpdate, labels)], np.random.default_rng(0)
    remaining = {rv for rv in variables if "float" in rv.dtype}
    while remaining:
        search = BlockSearch(graph, remaining.difference(crossed_variables), barren_variables)
        crossed_variables = ()
        candidates = [
            block for block in search.blocks if not crossed_factors.has_large_crossed_factors(block)
        ]
        unassigned = remaining - {rv for block in candidates for rv in block.variables}
        candidates = [merge_precision(block, unassigned, barren_variables) for block in candidates]
        candidates += _split_by_factor(
            graph,
            remaining - {rv for block in candidates for rv in block.variables},
            barren_variables,
        )
        blocks, failures = verify_blocks(graph, candidates, rng)
        updates += map(BlockUpdate, blocks)
        remaining -= {rv for block in candidates for rv in block.variables}
        reasons |= failures
        if not candidates:
            reasons |= {
                rv: search.reasons.get(rv, "its block is too large to factorise")
                for rv in remaining
            }
            break
    covered = {rv for update in updates for rv in update.variables}
    return updates, {rv: reason for rv, reason in reasons.items() if rv not in covered}


def _split_by_factor(
    graph: ModelGraph, variables: set[Variable], barren_variables: Collection[Variable]
) -> list[Block]:
    """Return one block for each large factor. Every block also includes all small factors.

    A factor's mean is strongly correlated with the intercept, so separate updates would mix slowly.
    For the same reason, a factor joins any block that it is nested in.
    """
    gaussian = graph.sort_topologically(
        rv for rv in variables if is_gaussian(get_family(graph, rv))
    )
    large_factors = sorted(
        (rv for rv in gaussian if graph.get_size(rv) > crossed_factors.MAX_SMALL_FACTOR_SIZE),
        key=lambda rv: -graph.get_size(rv),
    )
    small_factors = set(gaussian) - set(large_factors)
    blocks: list[Block] = []

    def find_joint_block(*factors: Variable) -> Block | None:
        candidates = BlockSearch(graph, small_factors | set(factors), barren_variables).blocks
        return next((block for block in candidates if set(factors) <= set(block.variables)), None)

    for index, factor in enumerate(large_factors if len(large_factors) > 1 else ()):
        if any(factor in block.variables for block in blocks) or not (
            block := find_joint_block(factor)
        ):
            continue
        factors = [factor]
        for other in large_factors[index + 1 :] if len(large_factors) > 2 else ():
            joint_block = find_joint_block(*factors, other)
            if (
                joint_block
                and not crossed_factors.has_large_crossed_factors(joint_block)
                and joint_block.cost < 3 * block.cost
            ):
                block, factors = joint_block, [*factors, other]
        blocks.append(block)
    return blocks


@dataclass(frozen=True, eq=False)
class Schedule:
    """The updates of one sweep, in order. ``graph`` may have labels that the model lacks.

    Chains cycle through ``initvals``, unless the caller passes initial values.
    """

    graph: ModelGraph
    variables: tuple[Variable, ...]
    updates: tuple[Update, ...]
    initvals: tuple[dict[str, Any], ...] = ()

    @property
    def blocks(self) -> list[BlockUpdate]:
        exact = (x.collapsed_update if isinstance(x, MetropolisUpdate) else x for x in self.updates)
        return [update for update in dict.fromkeys(exact) if isinstance(update, BlockUpdate)]

    @property
    def cost(self) -> float:
        """The estimated nanoseconds for one sweep of one chain."""
        return sum(update.cost for update in self.updates)

    @property
    def has_local_scales(self) -> bool:
        return any(isinstance(update, ElementwiseUpdate) for update in self.updates)

    @property
    def methods(self) -> dict[Variable, str]:
        updates = [*self.blocks, *reversed(self.updates)]
        return {rv: update.method for update in updates for rv in update.variables}


def make_schedule(
    graph: ModelGraph,
    variables: Collection[Variable],
    barren_variables: Collection[Variable],
    crossed_variables: Collection[Variable] = (),
) -> Schedule:
    """Build the sweep, or raise an `InferenceError` if a variable has no feasible update."""
    blocks, reasons = find_conjugate_updates(graph, variables, barren_variables, crossed_variables)
    collapsed_updates, failures = build_collapsed_updates(
        graph, variables, blocks, barren_variables
    )
    for rv in failures.keys() & reasons.keys():
        reasons[rv] += f"; and for one label at a time, {failures[rv]}"
    for collapsed in collapsed_updates:
        reasons.pop(collapsed.labels, None)
    if discrete := [rv for rv in reasons if "float" not in rv.dtype]:
        raise ConjugacyError(f"`{discrete[0].name}` has no Gibbs update: {reasons[discrete[0]]}")
    if not blocks:
        raise ConjugacyError("no variable has a conjugate full conditional")
    remaining = set(reasons)
    local_scales: set[Variable] = set()
    elementwise_updates: list[ElementwiseUpdate] = []
    try:
        assignments, unassigned = _group_variables(graph, blocks, remaining, set(variables))
    except CostLimitError:
        if any("float" not in rv.dtype for rv in variables):
            raise
        blocks = [_prefer_row_gram(update) for update in blocks]
        local_scales, elementwise_updates = _find_local_scales(
            graph, variables, remaining, blocks, barren_variables
        )
        assignments, unassigned = _group_variables(
            graph, blocks, remaining - local_scales, set(variables) - local_scales
        )
    collapsed_scales = [x for x in elementwise_updates if isinstance(x, CollapsedScaleUpdate)]
    updates: list[Update] = []
    for update, group in assignments.items():
        # These leave the block's values stale, and the block's own update does not read them.
        updates += [x for x in collapsed_scales if x.block_update is update]
        updates.append(
            MetropolisUpdate(graph, group, barren_variables, update) if group else update
        )
    conditional_scales = [x for x in elementwise_updates if x not in collapsed_scales]
    updates += [*collapsed_updates, *conditional_scales]
    # Given their coefficients, local scales mix more slowly than the global ones, and cost less.
    for update in (x for x in blocks if isinstance(x.block, RowGramBlock)):
        updates += [update, *(x for x in conditional_scales if x.variables[0] in local_scales)] * 2
    if unassigned:
        updates.append(MetropolisUpdate(graph, unassigned, barren_variables))
    return Schedule(graph, graph.sort_topologically(variables), tuple(updates))


def _prefer_row_gram(update: BlockUpdate) -> BlockUpdate:
    """Solve a large block through its rows' Gram matrix, if that is valid and cheaper."""
    block = update.block
    if isinstance(block, GaussianBlock) and block.dense_size >= _MIN_ROW_GRAM_SIZE:
        with suppress(InferenceError):
            if (candidate := RowGramBlock(block)).cost < block.cost:
                verified, _ = verify_blocks(block.graph, [candidate], np.random.default_rng(0))
                return BlockUpdate(verified[0]) if verified else update
    return update


def _group_variables(
    graph: ModelGraph, blocks: list[BlockUpdate], remaining: set[Variable], variables: set[Variable]
) -> tuple[dict[BlockUpdate, set[Variable]], set[Variable]]:
    """The Metropolis variables of each block, and those of none. Raises `CostLimitError`."""
    assignments = _assign_metropolis_variables(graph, blocks, remaining, variables)
    unassigned = remaining.difference(*assignments.values())
    for group in (*assignments.values(), unassigned):
        if graph.get_size(*group) > MAX_METROPOLIS_DIMENSIONS:
            names = format_names(graph.sort_topologically(group))
            raise CostLimitError(
                f"a Metropolis update of {names} would have {graph.get_size(*group):,} dimensions, "
                f"above the limit of {MAX_METROPOLIS_DIMENSIONS}"
            )
    return assignments, unassigned


def _find_local_scales(
    graph: ModelGraph,
    variables: Collection[Variable],
    candidates: set[Variable],
    blocks: list[BlockUpdate],
    barren_variables: Collection[Variable],
) -> tuple[set[Variable], list[ElementwiseUpdate]]:
    """The arrays among ``candidates`` that are updated elementwise, and the updates for them."""
    search, updates = LocalScaleSearch(graph, barren_variables), []
    scales = {
        rv
        for x in blocks
        if isinstance(x.block, SystemBlock | RowGramBlock)
        for rv in x.block.scale_parents
    }
    scales = scales.union(*(graph.term_parents[rv] for rv in scales))
    local_scales: set[Variable] = set()
    for rv in sorted(
        graph.sort_topologically(candidates & scales), key=lambda x: -graph.get_size(x)
    ):
        # Small variables mix better in one Metropolis update, with a block integrated out.
        is_needed = graph.get_size(*(candidates - local_scales)) > MAX_METROPOLIS_DIMENSIONS
        if is_needed and graph.get_size(rv) > 1:
            with suppress(InferenceError):
                updates.append(search.build_local_update(rv, blocks))
                local_scales.add(rv)
    for rv in graph.sort_topologically(x for x in variables if graph.get_size(x) == 1):
        updates += search.build_interweaving_updates(rv, local_scales)
    return local_scales, updates


def may_underflow(graph: ModelGraph, rv: Variable) -> bool:
    """Whether a Gamma, Beta or Dirichlet prior can round a draw to the edge of its support."""
    prior, parameters = read_prior(graph, rv), get_family(graph, rv).parameters or {}
    names = prior.family.shape_parameters if prior else ()
    shapes = [parameters[name] for name in names if name in parameters]
    if graph.get_parents(*shapes):
        return True
    return any(np.any(graph.evaluate_constant(x) < _MIN_METROPOLIS_SHAPE) for x in shapes)


def _assign_metropolis_variables(
    graph: ModelGraph, blocks: list[BlockUpdate], remaining: set[Variable], variables: set[Variable]
) -> dict[BlockUpdate, set[Variable]]:
    """For each block, the variables that Metropolis updates with that block integrated out."""
    small = {
        rv
        for rv in variables
        if "float" in rv.dtype and graph.get_size(rv) <= MAX_METROPOLIS_DIMENSIONS
    }
    # Metropolis does not support angles, so a conjugate angle keeps its exact update.
    small -= {rv for rv in small if is_angle(graph, rv) or get_family(graph, rv).name == "VonMises"}
    assignments: dict[BlockUpdate, set[Variable]] = {}
    for update in blocks:
        scales, is_labels = update.block.scale_parents, update.block.labels is not None
        required = set(scales & remaining)
        # Conjugate scales of many effects also mix far better with those integrated out.
        is_large = graph.get_size(*update.variables) > MAX_METROPOLIS_DIMENSIONS
        benefits = bool(required) if is_labels else is_large and update.block.has_external_scales
        optional = scales & small if benefits else frozenset()
        # An empty component is drawn from its prior, and Metropolis cannot start from zero.
        extended = required | {
            rv for rv in optional if not (is_labels and may_underflow(graph, rv))
        }
        assignments[update] = (
            extended if graph.get_size(*extended) <= MAX_METROPOLIS_DIMENSIONS else required
        )
        if is_labels and graph.get_size(*required) > MAX_METROPOLIS_DIMENSIONS:
            assignments[update] = set()
        elif is_labels:
            remaining = remaining - required
    _remove_repeated_scales(assignments)
    for rv in remaining.difference(*assignments.values()):
        for update in blocks:
            if rv in update.parents and update.block.labels is None:
                assignments[update].add(rv)
    return assignments


def _remove_repeated_scales(assignments: dict[BlockUpdate, set[Variable]]) -> None:
    """Keep the scale of a small factor in one of the crossed blocks that all include that factor.

    Given the effects of a factor that is nested in it, a small factor is nearly determined. The
    conditional distribution of its scale then varies between sweeps, and independent proposals for
    the whole group are rejected more often. The block of the nested factor has fewest couplings.
    """
    blocks = {x: x.block for x in assignments if isinstance(x.block, GaussianBlock)}
    for block in blocks.values():
        for rv in block.graph.sort_topologically(block.scale_parents):
            updates = [
                update
                for update, other in blocks.items()
                if rv in assignments[update] and set(block.variables) & set(other.variables)
            ]
            if len(updates) > 1:
                updates.sort(key=lambda x: (blocks[x].measure_coupling(rv), len(assignments[x])))
                for update in updates[1:]:
                    assignments[update] = assignments[update] - {rv}
