"""Leave-one-out densities at parameter values that posterior draws do not reach.

Importance sampling only reweights the draws. If one observation rules out a discrete state or a
part of the support, no draw lies there and the weights look well behaved. So discrete states are
summed out where they are few enough, and otherwise the missed mass is probed for.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, PointwiseDensities, PointwiseFunction, format_names
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.enumeration import list_states
from pymc_conjugate.collapsed.factors import CollapsedFactors
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import CostLimitError, DomainError, InferenceError, PrecisionError
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import (
    compute_initial_point,
    get_log_density,
)
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.rounding import MAX_AMPLIFICATION

CHUNK_ELEMENTS = 500_000
# Limits on the estimated time, and its rate per element of an observed variable.
_MAX_SUM_NANOSECONDS, _MAX_PROBE_NANOSECONDS, _NANOSECONDS_PER_ELEMENT = 1e10, 1e9, 100.0
_MAX_DRAWS_PER_NEIGHBOUR, _SUPPORT_PROBE_COUNT = 16, 400
# Missed mass, relative to the mass that the draws cover, above which an estimate is unreliable.
_MAX_MISSED_MASS = 0.1
_MAX_VIOLATION_FRACTION = 0.02


def select_discrete(graph: ModelGraph, variables: Iterable[Variable]) -> tuple[Variable, ...]:
    return graph.sort_topologically(
        rv for rv in variables if "float" not in rv.dtype and graph.get_size(rv)
    )


def select_discrete_arrays(graph: ModelGraph, variables: Iterable[Variable]) -> list[Variable]:
    return [rv for rv in select_discrete(graph, variables) if graph.get_size(rv) > 1]


def sum_by_group(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return shape (batch, group). Without ``groups``, each observation is its own group."""
    rows = values.reshape(len(values), -1)
    if groups is None:
        return rows
    return np.asarray(Scatter(groups[None], groups.shape, int(groups.max()) + 1)(rows))


class DiscreteNeighbourhood:
    """The factors of the collapsed density that involve the discrete parents of ``term``.

    ``pointwise`` gives the term's densities given ``parents``, with ``block`` integrated out.

    Attributes
    ----------
    discrete : tuple
        The discrete parents, and all discrete variables that share a factor with them.
    continuous : frozenset
        The other variables in those factors.
    """

    def __init__(
        self,
        partition: ModelPartition,
        term: Variable,
        block: Block | None,
        parents: frozenset[Variable],
        pointwise: PointwiseFunction,
    ) -> None:
        graph = self._graph = partition.graph
        self._pointwise = pointwise
        self.discrete: tuple[Variable, ...] = ()
        self._blocks: list[Block] = []
        self._terms: list[Variable] = []
        scopes = {
            x: graph.term_parents[x].union(filter(graph.is_free, [x]))
            for x in partition.remaining_terms
        }
        variables = parents
        while (discrete := select_discrete(graph, variables)) != self.discrete:
            self.discrete = discrete
            self._blocks = [x for x in partition.blocks if not x.parents.isdisjoint(discrete)]
            self._terms = [x for x, scope in scopes.items() if not scope.isdisjoint(discrete)]
            variables = variables.union(
                *(x.parents for x in self._blocks), *(scopes[x] for x in self._terms)
            )
        self.continuous = variables - set(self.discrete)
        self._is_uncollapsed = block is None and term in self._terms
        self._factors = CollapsedFactors(
            self._blocks, (x for x in self._terms if not (self._is_uncollapsed and x is term))
        )
        self._element_count = max(graph.get_size(term, *self._terms, *variables), 1)
        self._cost = _NANOSECONDS_PER_ELEMENT * self._element_count
        self._cost += 2 * sum(x.cost for x in self._blocks)

    def list_states(self, draw_count: int) -> EvaluationContext:
        """Return every discrete state, or raise if summing over them at each draw is too slow."""
        states = list_states(self._graph, self.discrete)
        if (cost := len(states) * draw_count * self._cost) > _MAX_SUM_NANOSECONDS:
            raise CostLimitError(
                f"summing over {format_names(self.discrete)} would take an estimated "
                f"{cost / 1e9:.0f} s, above the limit of {_MAX_SUM_NANOSECONDS / 1e9:.0f} s"
            )
        return states

    def sum_out(self, states: EvaluationContext, point: EvaluationContext) -> PointwiseDensities:
        """Return the densities given each value of the continuous variables in ``point``."""
        draw_count, totals = len(point), None
        chunk_size = CHUNK_ELEMENTS // (draw_count * self._element_count)
        for rows in iterate_chunks(len(states), chunk_size):
            chunk = states.take(rows)
            values = {rv: np.repeat(x, draw_count, axis=0) for rv, x in chunk.values.items()}
            indices = np.tile(np.arange(draw_count), len(chunk))
            if (logs := self._evaluate(point.take(indices).with_values(values))) is None:
                continue
            sums = [
                scipy.special.logsumexp(x.reshape(len(chunk), draw_count, -1), axis=0) for x in logs
            ]
            if totals is not None:
                sums = list(map(np.logaddexp, totals, sums, strict=True))
            totals = sums
        if totals is None:
            raise DomainError(f"every value of {format_names(self.discrete)} has zero density")
        joint, without, repeated = totals
        return PointwiseDensities(joint - without, repeated - joint)

    def _evaluate(
        self, point: EvaluationContext
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the log joint density of all data, less each observation, and with it twice.

        The shapes are (batch, 1), then (batch, observation). It is None if all are zero densities.
        """
        collapsed = self._factors.evaluate(point, np.zeros(len(point)))
        logp = collapsed.logp
        with np.errstate(all="ignore"):
            (possible,) = np.nonzero(logp > -np.inf)
            if not len(possible):
                return None
            if np.any((collapsed.error_amplification > MAX_AMPLIFICATION) & (logp > -np.inf)):
                raise PrecisionError(
                    f"the closed form fails at some values of {format_names(self.discrete)}"
                )
            left_out, fitted = self._pointwise(point.take(possible))
            joint = logp[possible, None]
            if self._is_uncollapsed:
                is_zero = ~(left_out > -np.inf)
                finite = np.where(is_zero, 0.0, left_out)
                total = joint + finite.sum(axis=1, keepdims=True)
                zero_count = is_zero.sum(axis=1, keepdims=True)
                without = np.where(zero_count > is_zero, -np.inf, total - finite)
                joint, fitted = np.where(zero_count > 0, -np.inf, total), finite
            else:
                without = joint - left_out

        def scatter_to_batch(values: np.ndarray) -> np.ndarray:
            batch = np.full((len(point), values.shape[1]), -np.inf)
            batch[possible] = values
            return batch

        return scatter_to_batch(joint), scatter_to_batch(without), scatter_to_batch(joint + fitted)

    def detect_missed_states(self, point: EvaluationContext, elpd: np.ndarray) -> np.ndarray:
        """For each observation, whether leaving it out moves mass to states that no draw has.

        One element is shifted by 1 to a value that it never takes in ``point``. The shift is a
        bijection, so the mean density ratio over the draws estimates the mass at that value.
        """
        graph, moves = self._graph, []
        for rv in self.discrete:
            for element, column in enumerate(point[rv].reshape(len(point), -1).T):
                for shift in (-1, 1):
                    (indices,) = np.nonzero(~np.isin(column + shift, column))
                    moves.append((rv, element, shift, indices))
        draw_limit = _MAX_PROBE_NANOSECONDS / (2 * self._cost * len(moves))
        draw_count = int(np.clip(draw_limit, 1, _MAX_DRAWS_PER_NEIGHBOUR))
        log_mass = np.full(len(elpd), -np.inf)
        for rv, element, shift, indices in moves:
            before = point.take(indices[:: -(-len(indices) // draw_count)])
            shifted = before[rv].copy()
            shifted.reshape(len(before), -1)[:, element] += shift
            after = before.with_values({rv: shifted})
            log_weight = np.log(len(indices) / len(point) / len(before))
            # A value outside the support may not be a valid index.
            (inside,) = np.nonzero(_is_in_support(after, rv))
            if not len(inside) or (logs := self._evaluate(after.take(inside))) is None:
                continue
            if (reference := self._evaluate(before.take(inside))) is None:
                names = format_names(graph.sort_topologically(point.values))
                raise DomainError(f"some draws of {names} have zero density")
            log_ratio = scipy.special.logsumexp(logs[1] - reference[0], axis=0)
            log_mass = np.logaddexp(log_mass, log_weight + log_ratio)
        return ~(log_mass + elpd < np.log(_MAX_MISSED_MASS))


def build_support_probes(point: EvaluationContext) -> EvaluationContext:
    """Return draws displaced by half the difference of two others; some cross nearby bounds."""
    first, second, third = np.random.default_rng(0).integers(
        len(point), size=(3, _SUPPORT_PROBE_COUNT)
    )
    values = {}
    for rv, x in point.values.items():
        step = (x[second] - x[third].astype(float)) / 2
        values[rv] = x[first] + (step if "float" in rv.dtype else np.round(step).astype(x.dtype))
    return EvaluationContext(point.graph, values)


def detect_binding_observations(
    probes: EvaluationContext,
    term: Variable,
    block: Block | None,
    groups: np.ndarray | None,
    *,
    is_exhaustive: bool = False,
) -> np.ndarray | bool:
    """For each observation, whether it alone rules out some ``probes``, as a sample maximum does.

    With ``groups``, the result is for each group of observations. With ``is_exhaustive``,
    ``probes`` are all the states, and a single one counts.
    """
    graph = probes.graph
    if block is not None and not block.has_fixed_support:
        return False
    variables = block.variables if block else ()
    start = compute_initial_point(graph, variables)
    is_inside = np.ones(len(probes), bool)
    for rv in probes.values:
        is_inside &= _is_in_support(probes, rv)
    (inside,), counts = np.nonzero(is_inside), np.zeros((), int)
    for rows in iterate_chunks(len(inside), CHUNK_ELEMENTS // graph.get_size(term)):
        chunk = probes.take(inside[rows])
        logp = chunk.with_values({rv: start[rv] for rv in variables}).evaluate_uncached(
            get_log_density(graph, term)
        )
        is_zero = sum_by_group((logp == -np.inf).astype(float), groups) > 0
        counts = counts + is_zero[is_zero.sum(axis=1) == 1].sum(axis=0)
    return counts > (0 if is_exhaustive else _MAX_VIOLATION_FRACTION * len(probes))


def _is_in_support(point: EvaluationContext, rv: Variable) -> np.ndarray:
    """Whether each value has prior density. Parents that ``point`` lacks take initial values."""
    graph = point.graph
    with suppress(InferenceError):
        start = compute_initial_point(graph, graph.term_parents[rv] - point.values.keys())
        logp = start.with_values(point.values).evaluate_uncached(get_log_density(graph, rv))
        return np.broadcast_to((logp > -np.inf).reshape(len(logp), -1).all(axis=1), len(point))
    return np.ones(len(point), bool)
