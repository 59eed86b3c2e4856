"""Average pointwise densities over posterior draws, by Pareto smoothed importance sampling.

See Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC", Statistics and Computing 27(5).
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import PointwiseFunction, format_names
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.draw_reader import read_point
from pymc_conjugate.comparison.loo_states import (
    CHUNK_ELEMENTS,
    select_discrete_arrays,
)
from pymc_conjugate.comparison.pareto_smoothing import smooth_densities
from pymc_conjugate.dependence.label_dependence import LabelDependence
from pymc_conjugate.errors import InferenceError, NotConjugateError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.support import is_outside_support
from pymc_conjugate.memory import require_memory
from pymc_conjugate.threads import map_in_threads

# The Pareto tail is fitted to a fifth of the draws, and needs at least five of them.
_MIN_DRAWS = 25


class Estimate(NamedTuple):
    """One value per observation. ``pareto_k`` is None where no draws were used."""

    elpd: np.ndarray
    fitted: np.ndarray
    pareto_k: np.ndarray | None
    draw_count: int = 0

    def flag(self, is_unreliable: np.ndarray | bool) -> Estimate:
        """Return a copy with an infinite Pareto k where ``is_unreliable`` is true."""
        if not np.any(is_unreliable):
            return self
        pareto_k = np.zeros_like(self.elpd) if self.pareto_k is None else self.pareto_k
        return self._replace(pareto_k=np.where(is_unreliable, np.inf, pareto_k))


class Draws(NamedTuple):
    """Draws with the chains concatenated, and the number of chains."""

    point: EvaluationContext
    chain_count: int


def read_draws(
    graph: ModelGraph, posterior: Mapping[Any, Any], variables: frozenset[Variable], term: Variable
) -> Draws:
    ordered = graph.sort_topologically(variables)
    if missing := [rv for rv in ordered if rv.name not in posterior]:
        raise ValueError(
            f"leave-one-out for `{term.name}` needs posterior draws of {format_names(missing)}, "
            "which idata does not have"
        )
    point, chain_count = read_point(graph, posterior, ordered)
    if ordered and len(point) < _MIN_DRAWS:
        raise ValueError(f"Pareto smoothing needs {_MIN_DRAWS} draws, but has {len(point)}")
    if invalid := [rv for rv in ordered if is_outside_support(point, rv)]:
        raise ValueError(f"some draws of `{invalid[0].name}` are outside its support")
    return Draws(point, chain_count)


def average_over_draws(pointwise: PointwiseFunction, draws: Draws, term: Variable) -> Estimate:
    """Average the fitted densities over ``draws``, and the left-out ones with PSIS weights."""
    point = draws.point
    size = len(point)
    for rows in iterate_chunks(size, CHUNK_ELEMENTS // point.graph.get_size(term, *point.values)):
        with np.errstate(all="ignore"):
            part = pointwise(point.take(rows))
        if not rows.start:
            row_count = part.left_out.shape[1]
            require_memory(f"{size:,} draws of {row_count:,} log densities", size, row_count)
            left_out = np.empty((row_count, size))
            fitted = np.full(len(left_out), -np.inf)
        count = rows.stop - rows.start
        left_out[:, rows] = part.left_out.T
        total = _compute_logsumexp(part.fitted) + np.log(count / len(part.fitted))
        fitted = np.logaddexp(fitted, total - np.log(size))
    if not np.isfinite(left_out).all():
        raise ValueError(
            f"some observation of `{term.name}` has no density at some draw; check that the data "
            "are possible and the draws are from this model"
        )
    if not point.values:
        return Estimate(left_out[:, 0], fitted, None)
    graph = point.graph
    for rv in select_discrete_arrays(graph, graph.term_parents[term] & set(point.values)):
        # An observation can determine its element, and then no weight reveals the missed mass.
        with suppress(InferenceError):
            LabelDependence(graph, rv).trace_term(term)
            raise NotConjugateError(
                f"each observation of `{term.name}` has its own element of `{rv.name}`, which "
                "cannot be summed out, so reweighted draws would overstate its density"
            )
    efficiency = _compute_relative_efficiency(point, draws.chain_count)
    chunks = iterate_chunks(len(left_out), CHUNK_ELEMENTS // size)
    parts = map_in_threads(lambda rows: smooth_densities(left_out[rows], efficiency), chunks)
    elpd, pareto_k = map(np.concatenate, zip(*parts, strict=True))
    return Estimate(elpd, fitted, pareto_k, size)


def _compute_relative_efficiency(point: EvaluationContext, chain_count: int) -> float:
    """Return the effective sample size per draw, averaged over elements as ``az.loo`` does."""
    from arviz_stats.base import array_stats

    flat = np.concatenate([x.reshape(len(x), -1).T for x in point.values.values()])
    sizes = array_stats.ess(flat.reshape(len(flat), chain_count, -1).astype(float), method="mean")
    return float(np.nan_to_num(sizes.mean() / len(point), nan=1.0))


def _compute_logsumexp(logs: np.ndarray) -> Any:
    """Reduce the first axis, in fewer passes than SciPy's `logsumexp`."""
    maximum = logs.max(axis=0)
    return maximum + np.log(np.exp(logs - maximum).sum(axis=0))
