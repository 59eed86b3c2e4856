"""Choose what to integrate out, sum out and reweight for one observed variable."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, PointwiseDensities, PointwiseFunction, format_names
from pymc_conjugate.blocks.labels_loo import LabelledRows
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.comparison.loo_effects import LatentEffects, has_variable_weights
from pymc_conjugate.comparison.loo_groups import find_observed_entries, require_shared_parents
from pymc_conjugate.comparison.loo_psis import Estimate, average_over_draws, read_draws
from pymc_conjugate.comparison.loo_states import (
    DiscreteNeighbourhood,
    build_support_probes,
    detect_binding_observations,
    select_discrete,
    select_discrete_arrays,
    sum_by_group,
)
from pymc_conjugate.errors import (
    CostLimitError,
    InferenceError,
    NotConjugateError,
    UnsupportedModelError,
)
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family, get_partially_observed
from pymc_conjugate.graph.normalization import compute_omitted_vector_constant

_SPARSE_FAMILIES = frozenset({"AR", "CAR", "GaussianRandomWalk", "MvGaussianRandomWalk"})


def estimate_term(
    partition: ModelPartition,
    term: Variable,
    posterior: Mapping[Any, Any],
    groups: np.ndarray | None = None,
) -> Estimate:
    """``groups`` has each observation's group, if groups are to be left out."""
    graph = partition.graph
    block = next((b for b in partition.blocks if term in b.terms and b.variables), None)
    is_partial = bool(get_partially_observed(graph, term))
    if groups is None and not is_partial and (rows := _find_labelled_rows(partition, term)):
        if rows.parents:
            with suppress(InferenceError):
                return _sum_out_discrete(partition, term, block, None, None)
        return average_over_draws(
            rows.compute_densities, read_draws(graph, posterior, rows.parents, term), term
        )

    if block is not None:
        try:
            return _estimate_given_parents(partition, term, block, posterior, groups)
        except InferenceError as error:
            reason = f"{format_names(block.variables)} cannot be integrated out: {error.reason}"
            if is_partial or groups is not None:
                raise NotConjugateError(reason) from None
            if not all(rv.name in posterior for rv in graph.term_parents[term]):
                raise NotConjugateError(f"{reason}. Give draws of them in idata.") from None
            warnings.warn(f"{reason}. Their draws are used instead.", stacklevel=4)
            partition = partition.drop_blocks([block], error.reason)

    if is_partial:
        # Its density is that of whole vectors, and would count imputed entries as data.
        raise NotConjugateError(f"the missing entries of `{term.name}` cannot be integrated out")

    try:
        return _estimate_given_parents(partition, term, None, posterior, groups)
    except InferenceError as error:
        raise ValueError(f"`{term.name}` has no pointwise density: {error.reason}") from None


def _estimate_given_parents(
    partition: ModelPartition,
    term: Variable,
    block: Block | None,
    posterior: Mapping[Any, Any],
    groups: np.ndarray | None,
) -> Estimate:
    """Sum over the discrete parents if possible, and reweight draws of the other parents."""
    graph = partition.graph
    with suppress(InferenceError):
        return _sum_out_discrete(partition, term, block, posterior, groups)
    parents = block.parents if block else graph.term_parents[term]
    draws = read_draws(graph, posterior, parents, term)
    effects = None
    if groups is not None:
        effects = None if block else _find_effects(partition, term, posterior, groups)
        integrated = effects.integrated_variables if effects else frozenset()
        require_shared_parents(term, block, groups, draws.point, integrated)
    pointwise = _build_pointwise(term, block, groups, draws.point)
    estimate = average_over_draws(pointwise, draws, term)
    if not parents:
        return estimate
    if block is None and groups is None and has_variable_weights(estimate):
        effects = _find_effects(partition, term, posterior, None)
    if effects:
        estimate = effects.refine_estimate(estimate)
    if not get_partially_observed(graph, term):
        probes = build_support_probes(draws.point)
        estimate = estimate.flag(detect_binding_observations(probes, term, block, groups))
    if not select_discrete(graph, parents):
        return estimate
    try:
        factors = DiscreteNeighbourhood(partition, term, block, parents, pointwise)
        variables = factors.continuous.union(factors.discrete)
        point = read_draws(graph, posterior, variables, term).point
        return estimate.flag(factors.detect_missed_states(point, estimate.elpd))
    except InferenceError:
        return estimate.flag(True)


def _find_effects(
    partition: ModelPartition,
    term: Variable,
    posterior: Mapping[Any, Any],
    groups: np.ndarray | None,
) -> LatentEffects | None:
    with suppress(InferenceError):
        return LatentEffects(partition, term, posterior, groups)
    return None


def _sum_out_discrete(
    partition: ModelPartition,
    term: Variable,
    block: Block | None,
    posterior: Mapping[Any, Any] | None,
    groups: np.ndarray | None,
) -> Estimate:
    """Enumerate the discrete parents. Without ``posterior``, the result must be exact."""
    graph = partition.graph
    parents = block.parents if block else graph.term_parents[term]
    if not select_discrete(graph, parents):
        raise UnsupportedModelError(f"`{term.name}` has no discrete parents")
    pointwise = _build_pointwise(term, block, groups, EvaluationContext(graph, {}))
    factors = DiscreteNeighbourhood(partition, term, block, parents, pointwise)
    if posterior is None and factors.continuous:
        raise UnsupportedModelError(
            f"{format_names(graph.sort_topologically(factors.continuous))} cannot be enumerated"
        )
    draws = read_draws(graph, posterior or {}, factors.continuous, term)
    states = factors.list_states(len(draws.point))
    if groups is not None and factors.continuous:
        discrete = read_draws(graph, posterior or {}, frozenset(factors.discrete), term).point
        require_shared_parents(term, block, groups, draws.point.with_values(discrete.values))
    estimate = average_over_draws(partial(factors.sum_out, states), draws, term)
    if block is None and term in partition.remaining_terms:
        return estimate
    # A block has no leave-one-out formula at a state that the observation itself rules out.
    probes = states.with_values(draws.point.take([0]).values)
    return estimate.flag(
        detect_binding_observations(probes, term, block, groups, is_exhaustive=True)
    )


def _build_pointwise(
    term: Variable, block: Block | None, groups: np.ndarray | None, draws: EvaluationContext
) -> PointwiseFunction:
    """Return the densities of ``term`` given its parents, with any ``block`` integrated out."""
    if block is not None:
        if draws.values:
            with suppress(InferenceError):
                block = block.precondition_at(draws.take([len(draws) // 2]))
        if groups is not None:
            return block.build_leave_group_out(term, groups)
        if get_family(draws.graph, term).name in _SPARSE_FAMILIES:
            # As a group, a long vector is reduced to one row per unknown before any dense algebra.
            with suppress(CostLimitError):
                count = find_observed_entries(draws.graph, term)[1].sum()
                return block.build_leave_group_out(term, np.arange(count))
        return block.build_leave_one_out(term)

    def evaluate_density(point: EvaluationContext) -> PointwiseDensities:
        logp = point.evaluate_uncached(get_log_density(point.graph, term))
        logp = logp + compute_omitted_vector_constant(point.graph, term)
        return PointwiseDensities(*[sum_by_group(logp, groups)] * 2)

    return evaluate_density


def _find_labelled_rows(partition: ModelPartition, term: Variable) -> LabelledRows | None:
    graph = partition.graph
    for labels in select_discrete_arrays(graph, graph.term_parents[term]):
        with suppress(InferenceError):
            children = set(graph.children[labels]) - set(partition.barren_variables)
            return LabelledRows(graph, labels, children, term)
    return None
