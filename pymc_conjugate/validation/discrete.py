"""Test discrete variables against probabilities from the enumeration of their joint states."""

from collections.abc import Mapping

import numpy as np
import scipy
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.normal_scores import WhitenedScores, convert_levels_to_scores
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.enumeration import enumerate_posterior, list_states
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import CostLimitError, PrecisionError, UnsupportedModelError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.rounding import MAX_AMPLIFICATION
from pymc_conjugate.validation.plots import DensityCurve
from pymc_conjugate.validation.results import (
    QUANTILE_LEVELS,
    CheckResults,
    LabelledValues,
    label_elements,
)
from pymc_conjugate.validation.scores import OUTSIDE_SUPPORT, Scores

_MAX_CONDITIONAL_NANOSECONDS, _CHUNK_POINTS = 1e10, 100_000


def check_discrete_variables(
    results: CheckResults,
    partition: ModelPartition,
    draws: Mapping[str, xr.DataArray],
    context: EvaluationContext,
) -> None:
    """Check the discrete sampled variables, or raise `InferenceError`.

    The blocks are marginalised. The probabilities are conditional on any other sampled variables.
    """
    variables = [rv for rv in partition.sampled if "float" not in rv.dtype]
    states = list_states(partition.graph, variables)
    omitted = [rv.name for rv in partition.sampled if rv not in context.values]
    is_marginal = len(variables) == len(partition.sampled)
    if is_marginal:
        logp = enumerate_posterior(partition).logp[None]
        for rv in variables:
            if omitted and rv.name in draws:
                jitter = results.rng.random((len(context), partition.graph.get_size(rv)))
                _check_marginal(results, draws[rv.name], states[rv], logp[0], jitter)
        if omitted:
            results.unchecked.append("dependence between discrete variables: var_names omits some")
            return
    elif omitted:
        raise UnsupportedModelError(f"var_names omits {', '.join(omitted)}")
    else:
        logp = _compute_conditional_logp(partition, states, context)

    table, values = (_stack_elements(x, variables) for x in (states, context))
    jitter = results.rng.random(values.shape)
    scores, is_impossible = _whiten_states(table, logp, values, jitter)
    offsets = np.cumsum([0, *(partition.graph.get_size(rv) for rv in variables)])
    for rv, start, end in zip(variables, offsets, offsets[1:], strict=False):
        if rv.name not in draws:
            continue
        if is_marginal:
            _check_marginal(results, draws[rv.name], states[rv], logp[0], jitter[:, start:end])
        if is_impossible:
            results.add_defect(str(draws[rv.name].name), OUTSIDE_SUPPORT)
        whitened = scores[:, start:end].reshape(context[rv].shape)
        results.add_whitened(draws[rv.name], WhitenedScores(whitened), "conditional enumeration")


def _stack_elements(context: EvaluationContext, variables: list[Variable]) -> np.ndarray:
    return np.hstack([context[rv].reshape(len(context), -1) for rv in variables]).astype(int)


def _compute_conditional_logp(
    partition: ModelPartition, states: EvaluationContext, context: EvaluationContext
) -> np.ndarray:
    """The unnormalised log probabilities, of shape (draw, state)."""
    density, state_count = CollapsedDensity(partition), len(states)
    if (cost := density.cost * state_count * len(context)) > _MAX_CONDITIONAL_NANOSECONDS:
        raise CostLimitError(
            f"enumerating {state_count:,} states at every draw would take about "
            f"{cost / 1e9:.0f} s, above the limit of {_MAX_CONDITIONAL_NANOSECONDS / 1e9:g} s"
        )
    logp = np.empty((len(context), state_count))
    for rows in iterate_chunks(len(context), _CHUNK_POINTS / state_count):
        draw_index, state_index = np.indices(logp[rows].shape).reshape(2, -1)
        values = {
            rv: states[rv][state_index] if rv in states.values else context[rv][rows][draw_index]
            for rv in partition.sampled
        }
        with np.errstate(all="ignore"):
            chunk, amplification = density.evaluate_states(EvaluationContext(states.graph, values))
        if np.any((amplification > MAX_AMPLIFICATION) & (chunk != -np.inf) | ~(chunk < np.inf)):
            raise PrecisionError("the collapsed density is inaccurate or not finite at some states")
        logp[rows] = chunk.reshape(-1, state_count)
    return logp


def _whiten_states(
    table: np.ndarray, logp: np.ndarray, values: np.ndarray, jitter: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Score each element given the earlier ones, and return whether a draw has probability zero.

    In ``table``, of shape (state, element), the last element varies fastest. The states that share
    the earlier elements are therefore consecutive. ``logp`` has one row, or one for each draw.
    """
    lengths = np.ptp(table, axis=0) + 1
    strides = len(table) // lengths.cumprod()
    offsets = values - table[0]
    index = (np.clip(offsets, 0, lengths - 1) @ strides)[:, None]
    row = np.arange(len(logp))[:, None]
    step_start, group_start = index - index % strides, index - index % (strides * lengths)
    with np.errstate(all="ignore"):
        cdf = np.pad(scipy.special.softmax(logp, axis=1).cumsum(axis=1), ((0, 0), (1, 0)))
        level = (1 - jitter) * cdf[row, step_start] + jitter * cdf[row, step_start + strides]
        low, high = cdf[row, group_start], cdf[row, group_start + strides * lengths]
        scores = convert_levels_to_scores(np.nan_to_num((level - low) / (high - low)))
    is_outside = np.any((offsets < 0) | (offsets >= lengths))
    return scores, bool(is_outside or np.any(logp[row, index] == -np.inf))


def _check_marginal(
    results: CheckResults,
    draws: xr.DataArray,
    states: np.ndarray,
    logp: np.ndarray,
    jitter: np.ndarray,
) -> None:
    """Test each element by the randomised probability integral transform."""
    components, probabilities = label_elements(draws), scipy.special.softmax(logp)
    scores, summaries, curves = np.empty(components.values.shape), [], []
    for element, column in enumerate(states.reshape(len(states), -1).T.astype(int)):
        pmf = np.bincount(column - column.min(), probabilities)
        support, cdf = column.min() + np.arange(len(pmf) + 1), np.append(0, pmf.cumsum())
        jittered = components.values[element] + jitter[:, element].reshape(draws.shape[:2])
        scores[element] = convert_levels_to_scores(np.interp(jittered, support, cdf))
        mean = pmf @ support[:-1]
        quantiles = support[np.searchsorted(cdf[1:], QUANTILE_LEVELS)]
        summaries.append([mean, np.sqrt(pmf @ (support[:-1] - mean) ** 2), *quantiles])
        curves.append(DensityCurve(support[:-1], pmf, "exact"))
    exact = list(np.transpose(summaries))
    results.add("marginal", components, Scores.from_values(scores), exact, curves.__getitem__)
    results.marginals[str(draws.name)] = LabelledValues(components.labels, scores)
    results.references[str(draws.name)] = "enumeration"
