"""Test draws against the exact marginals and conditionals that follow from a model's graph."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import numpy as np
import scipy
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.blocks.labels import LabelBlock
from pymc_conjugate.blocks.normal_scores import WhitenedScores, convert_levels_to_scores
from pymc_conjugate.blocks.search import BlockSearch
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.exact import ExactPosterior
from pymc_conjugate.collapsed.partition import ModelPartition, verify_blocks
from pymc_conjugate.errors import InferenceError, UnsupportedModelError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.support import is_outside_support
from pymc_conjugate.rounding import MAX_AMPLIFICATION
from pymc_conjugate.validation.closed_form import check_marginals
from pymc_conjugate.validation.discrete import check_discrete_variables
from pymc_conjugate.validation.quadrature import MissedModeError, check_hyperparameters
from pymc_conjugate.validation.reference import ModelReference
from pymc_conjugate.validation.results import (
    CheckResults,
    LabelledValues,
    flatten_chains,
    label_elements,
)
from pymc_conjugate.validation.scores import (
    FROZEN_CHAIN,
    NOT_FINITE,
    OUTSIDE_SUPPORT,
    compute_rank_scores,
    has_frozen_chain,
    transpose_to_components,
)
from pymc_conjugate.validation.stein import check_stein_identities

_CHUNK_ELEMENTS = 1_000_000
# A variable with no observed descendants is ranked among draws from its prior.
_MAX_RANK_DRAWS, _MIN_RANK_DRAWS, _MAX_RANK_ELEMENTS = 255, 15, 20_000_000

type Draws = Mapping[str, xr.DataArray]


def select_with_dependencies(
    partition: ModelPartition, names: Collection[str]
) -> tuple[Variable, ...]:
    """Select the named variables and, transitively, the variables that they are conditioned on.

    A correct conditional implies a correct marginal only if those have a correct marginal too.
    """
    graph = partition.graph
    dependencies = {rv: graph.term_parents[rv] for rv in partition.barren_variables}
    for block in partition.blocks:
        if block.parents:
            dependencies |= dict.fromkeys(block.variables, block.parents.union(block.variables))
    selected: set[Variable] = set()
    pending = {rv for rv in graph.free if rv.name in names}
    while pending:
        selected |= pending
        pending = set().union(*(dependencies.get(rv, ()) for rv in pending)) - selected
    return graph.sort_topologically(selected)


def check_model(results: CheckResults, draws: Draws, reference: ModelReference) -> None:
    """Check the variables in ``draws``, which come from `select_with_dependencies`."""
    partition = reference.partition
    graph = partition.graph
    results.unchecked += [
        rv.name for rv in graph.free if rv.name not in draws and graph.get_size(rv)
    ]
    _check_exact_marginals(results, draws, partition)
    context = _build_valid_context(results, draws, partition)
    if context is None:
        results.unchecked.append("conditionals and the joint distribution: some draws are invalid")
        return

    sampled = [rv for rv in partition.sampled if rv.name in draws]
    if continuous := [rv for rv in sampled if "float" in rv.dtype]:
        _check_continuous_variables(results, draws, continuous, reference, context)
    if discrete := [rv for rv in sampled if rv not in continuous]:
        try:
            check_discrete_variables(results, partition, draws, context)
        except InferenceError as error:
            _add_unchecked_marginal(results, discrete, error.reason)
            for rv in discrete:
                with suppress(InferenceError):
                    terms = set(graph.children[rv]) - set(partition.barren_variables)
                    _check_labels(results, draws[rv.name], LabelBlock(graph, rv, terms), context)
    for block in partition.blocks:
        if names := [rv.name for rv in block.variables if rv.name in draws]:
            try:
                _check_block(results, draws, block, context)
            except InferenceError as error:
                prefix = "" if block.parents else "dependence within "
                results.unchecked.append(f"{prefix}{', '.join(names)}: {error.reason}")
    for rv in partition.barren_variables:
        if rv.name in draws:
            try:
                _check_barren_variable(results, draws[rv.name], rv, context)
            except InferenceError as error:
                results.unchecked.append(f"{rv.name} given the rest: {error.reason}")


def _check_continuous_variables(
    results: CheckResults,
    draws: Draws,
    variables: list[Variable],
    reference: ModelReference,
    context: EvaluationContext,
) -> None:
    """Check the sampled ``variables`` by quadrature if possible, or by the Stein identities."""
    names = [str(draws[rv.name].name) for rv in variables]
    try:
        quadrature = reference.get_quadrature(len(context), results.rng)
        check_hyperparameters(results, quadrature, draws, context)
        results.references |= dict.fromkeys(names, quadrature.method)
        return
    except InferenceError as error:
        reason, has_other_modes = error.reason, isinstance(error, MissedModeError)
    try:
        check_stein_identities(results, reference, draws, context)
    except InferenceError as error:
        reason += f"; the Stein identities do not apply, because {error.reason}"
    else:
        if not has_other_modes:
            results.references |= dict.fromkeys(names, "Stein identities")
            return
        reason += "; the Stein identities cannot check the weights of separated modes"
    _add_unchecked_marginal(results, variables, reason)


def _add_unchecked_marginal(results: CheckResults, variables: list[Variable], reason: str) -> None:
    results.unchecked.append(f"the marginal of {', '.join(rv.name for rv in variables)}: {reason}")


def _check_exact_marginals(results: CheckResults, draws: Draws, partition: ModelPartition) -> None:
    if not partition.sampled:
        exact = ExactPosterior(partition)
        check_marginals(
            results, draws, exact.marginals, lambda size: exact._draw_arrays(results.rng, size)
        )
        return
    for block in partition.blocks:
        if block.variables and not block.parents:
            conditional = block.condition_on(EvaluationContext(partition.graph, {}))
            marginals = {rv.name: x for rv, x in conditional.marginals().items()}
            check_marginals(
                results, draws, marginals, _make_named_sampler(conditional.draw, results.rng)
            )


def _make_named_sampler(
    draw: Callable[..., Mapping[Variable, np.ndarray]], rng: np.random.Generator
) -> Callable[[int], dict[str, np.ndarray]]:
    return lambda size: {rv.name: x for rv, x in draw(Random(rng), size).items()}


def _build_valid_context(
    results: CheckResults, draws: Draws, partition: ModelPartition
) -> EvaluationContext | None:
    """Put the draws, with chains flattened, in a context. Return None if any draw is invalid."""
    graph = partition.graph
    empty = {
        rv: np.empty((1, *graph.get_shape(rv)), rv.dtype)
        for rv in graph.free
        if not graph.get_size(rv)
    }
    context, is_valid = EvaluationContext(graph, empty), True
    outside_blocks = {*partition.sampled, *partition.barren_variables}
    for rv in graph.sort_topologically(rv for rv in graph.free if rv.name in draws):
        variable_draws, is_continuous = draws[rv.name], "float" in rv.dtype
        values, defect = flatten_chains(variable_draws), ""
        if not np.isfinite(values).all():
            defect = NOT_FINITE
        elif not is_continuous and np.any(values != values.round()):
            defect = OUTSIDE_SUPPORT
        elif is_valid:
            context.add(rv, values if is_continuous else values.astype(rv.dtype))
            needs_support_check = (
                rv in outside_blocks or get_family(graph, rv).name == "ZeroSumNormal"
            )
            defect = (
                OUTSIDE_SUPPORT if needs_support_check and is_outside_support(context, rv) else ""
            )
        is_valid = is_valid and not defect
        if defect and not (defect == NOT_FINITE and variable_draws.name in results.marginals):
            results.add_defect(str(variable_draws.name), defect)
        elif is_continuous and rv in partition.sampled and _is_frozen(variable_draws):
            results.add_defect(str(variable_draws.name), FROZEN_CHAIN)
    return context if is_valid else None


def _is_frozen(draws: xr.DataArray) -> bool:
    """Return whether every element is frozen in some chain. Single elements may be constants."""
    return any(
        has_frozen_chain(transpose_to_components(chain[None])).all() for chain in draws.values
    )


def _check_block(
    results: CheckResults, draws: Draws, block: Block, context: EvaluationContext
) -> None:
    graph = block.graph
    if not context.values.keys() >= set(block.variables):
        raise UnsupportedModelError("var_names omits some of the variables")
    context = EvaluationContext(
        graph, {rv: context[rv] for rv in (*block.parents, *block.variables)}
    )
    checked_variables = [rv for rv in block.variables if rv.name in draws]
    constant_conditional = (
        None if block.parents else block.condition_on(EvaluationContext(graph, {}))
    )
    names = [str(draws[rv.name].name) for rv in checked_variables]
    if (
        constant_conditional is not None
        and constant_conditional.has_independent_elements
        and results.marginals.keys() >= set(names)
    ):
        results.whitened_scores += [results.marginals[name] for name in names]
        return
    if block.parents:
        with suppress(InferenceError):
            block = block.precondition_at(context.take([len(context) // 2]))

    elements_per_draw = 4 * graph.get_size(*block.variables) + (
        block.cost / 8 if block.parents else 0
    )
    whitened: dict[Variable, WhitenedScores] = {}
    for rows in iterate_chunks(len(context), _CHUNK_ELEMENTS / elements_per_draw):
        batch = context.take(rows)
        with np.errstate(all="ignore"):
            conditional = constant_conditional or block.condition_on(batch)
            batch_scores = conditional.whiten(batch, results.rng)
            is_imprecise = np.broadcast_to(
                conditional.error_amplification > MAX_AMPLIFICATION, len(batch)
            )
        for rv in checked_variables:
            scores, is_free, outside = batch_scores[rv]
            if not rows.start:
                # The checks need the draw axis last in memory, so this layout saves a copy.
                empty = np.moveaxis(np.empty((*scores.shape[1:], len(context))), -1, 0)
                whitened[rv] = WhitenedScores(empty, is_free)
            scores[is_imprecise] = np.nan
            whitened[rv].scores[rows] = scores
            if np.any(outside):
                whitened[rv] = whitened[rv]._replace(outside=True)
    for rv in checked_variables:
        results.add_whitened(draws[rv.name], whitened[rv])


def _check_labels(
    results: CheckResults, draws: xr.DataArray, block: LabelBlock, context: EvaluationContext
) -> None:
    """Test a mixture's labels by the randomised probability integral transform."""
    if not context.values.keys() >= block.parents:
        raise UnsupportedModelError("var_names omits some of the variables")
    labels = context[block.variables[0]].reshape(len(context), -1)
    levels = np.empty(labels.shape)
    for rows in iterate_chunks(len(context), 15 * _CHUNK_ELEMENTS / block.cost):
        with np.errstate(all="ignore"):
            probabilities = scipy.special.softmax(
                block.condition_on(context.take(rows)).log_weights, axis=0
            )
        jittered_labels = labels[rows] + results.rng.random(labels[rows].shape)
        step_fractions = np.clip(
            jittered_labels - np.arange(block.category_count)[:, None, None], 0, 1
        )
        levels[rows] = (probabilities * step_fractions).sum(axis=0)
    _add_conditional_scores(results, draws, convert_levels_to_scores(np.nan_to_num(levels)))


def _add_conditional_scores(results: CheckResults, draws: xr.DataArray, scores: np.ndarray) -> None:
    """Test scores that may depend on others, and are therefore excluded from the joint checks."""
    labels = [f"{label} | rest" for label in label_elements(draws).labels]
    results.add_scores(
        "conditional", LabelledValues(labels, transpose_to_components(scores.reshape(draws.shape)))
    )


def _check_barren_variable(
    results: CheckResults, draws: xr.DataArray, rv: Variable, context: EvaluationContext
) -> None:
    """Test a variable with no observed descendants against its prior, given its parents."""
    graph = context.graph
    with suppress(InferenceError):
        candidate_blocks = BlockSearch(graph, [rv], graph.children[rv]).blocks
        for block in verify_blocks(graph, candidate_blocks, results.rng)[0]:
            return _check_block(results, {rv.name: draws}, block, context)
    _check_ranks(results, draws, rv, context)


def _check_ranks(
    results: CheckResults, draws: xr.DataArray, rv: Variable, context: EvaluationContext
) -> None:
    """Rank each draw among draws from its prior, which needs no cdf."""
    values = context[rv]
    prior_draw_count = int(
        np.clip(_MAX_RANK_ELEMENTS // values.size, _MIN_RANK_DRAWS, _MAX_RANK_DRAWS)
    )
    parents = EvaluationContext(
        context.graph, {x: context[x] for x in context.graph.term_parents[rv]}
    )
    below, above = np.zeros((2, *values.shape), dtype=int)
    for _ in range(prior_draw_count):
        prior_draws = draw_forward(parents, rv, results.rng, len(values))
        below += prior_draws < values
        above += prior_draws <= values
    scores = compute_rank_scores(below, above, prior_draw_count, results.rng)
    if rv.owner.op.ndim_supp == 0:
        results.add_whitened(draws, WhitenedScores(scores))
        return
    _add_conditional_scores(results, draws, scores)
    results.references[str(draws.name)] = "exact conditional"
    results.unchecked.append(f"dependence within {draws.name}: its prior has no joint check")
