"""Update all conditionally independent elements of a variable at once, under any prior.

Each element moves on a lattice around its unconstrained value. The lattice has a random spacing,
and the current value has a uniformly random index in it, so any transition that is reversible with
respect to the densities at the lattice points preserves the conditional distribution (Tjelmeland
2004, "Using all Metropolis-Hastings proposals to estimate mean values").
"""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.dependence.elementwise import (
    NO_ELEMENT,
    AffineExpression,
    merge_indices,
    trace_elements,
)
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.errors import ConjugacyError, PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family, get_parameters
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph

_INITIAL_SPACING = 0.5
_NANOSECONDS_PER_POINT, _NANOSECONDS_PER_ROW = 40.0, 15.0


def _build_summation(index: np.ndarray, size: int) -> csr_array:
    """The matrix that sums rows by ``index``, and drops those with `NO_ELEMENT`."""
    (rows,) = np.nonzero(index.ravel() != NO_ELEMENT)
    return csr_array((np.ones(len(rows)), (index.ravel()[rows], rows)), shape=(size, index.size))


def flatten_batch(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast a batch of ``values`` to ``shape``, and return it with axes (batch, element)."""
    if values.shape[1:] != shape:
        values = np.broadcast_to(values, (len(values), *shape))
    return values.reshape(len(values), -1)


class _Factor:
    """A log density, summed over the rows that depend on each element.

    ``index`` has the shape of ``density``, and gives each row's element.
    """

    def __init__(self, density: Variable, index: np.ndarray, size: int) -> None:
        self._density, self._shape = density, index.shape
        is_identity = np.array_equal(index.ravel(), np.arange(size))
        self._summation = None if is_identity else _build_summation(index, size)

    def _sum_rows(self, values: np.ndarray) -> np.ndarray:
        return values if self._summation is None else (self._summation @ values.T).T

    def evaluate(self, state: EvaluationContext, lattice: EvaluationContext) -> np.ndarray:
        """Return axes (batch, element). The batch of ``lattice`` cycles through the chains."""
        return self._sum_rows(flatten_batch(lattice[self._density], self._shape))


class _NormalFactor(_Factor):
    """A Normal term in which only the scale changes, reduced to a sum of squares per scale."""

    def __init__(self, graph: ModelGraph, term: Variable, index: np.ndarray, size: int) -> None:
        mean, sigma = get_parameters(term)
        source, source_index, scale = ExpressionIndexer(graph)(sigma)
        assert source is not None
        source_index = np.where(index == NO_ELEMENT, NO_ELEMENT, source_index)
        element = np.full(graph.get_size(source), NO_ELEMENT)
        element[source_index[index != NO_ELEMENT]] = index[index != NO_ELEMENT]
        if np.any((element[source_index] != index) & (index != NO_ELEMENT)):
            raise ConjugacyError(f"rows of `{term.name}` with one scale use different elements")
        super().__init__(source, element.reshape(graph.get_shape(source)), size)
        self._residual, self._term_shape = (term - mean) / scale, index.shape
        self._by_scale = _build_summation(source_index, len(element))
        self._counts = self._by_scale.sum(axis=1)
        # A constant factor of the scale may be negative, but only together with its source.
        self._signs = np.sign(self._by_scale @ np.broadcast_to(scale, index.shape).ravel())

    def evaluate(self, state: EvaluationContext, lattice: EvaluationContext) -> np.ndarray:
        squares = (self._by_scale @ flatten_batch(state[self._residual] ** 2, self._term_shape).T).T
        sigma = self._signs * flatten_batch(lattice[self._density], self._shape)
        sigma = sigma.reshape(-1, len(state), sigma.shape[1])
        logp = -self._counts * np.log(sigma) - squares / (2 * sigma * sigma)
        return self._sum_rows(logp.reshape(-1, logp.shape[2]))


class _Transform(NamedTuple):
    """A variable's transform. ``backward`` and ``log_jacobian`` depend on ``unconstrained``."""

    forward: Variable
    unconstrained: Variable
    backward: Variable
    log_jacobian: Variable | None


def _build_transform(graph: ModelGraph, rv: Variable) -> _Transform:
    """Raises `ConjugacyError` if the transform of ``rv`` is not elementwise."""
    if (transform := graph.model.rvs_to_transforms.get(rv)) is None:
        return _Transform(rv, rv, rv, None)
    shape = graph.get_shape(rv)
    with guard_graph_construction():
        forward = transform.forward(rv, *rv.owner.inputs)
        unconstrained = forward.type.clone(shape=shape)()
        backward = transform.backward(unconstrained, *rv.owner.inputs)
        log_jacobian = transform.log_jac_det(unconstrained, *rv.owner.inputs)
    identity = np.arange(graph.get_size(rv)).reshape(shape)
    if log_jacobian.ndim != rv.ndim or not np.array_equal(
        trace_elements(graph, unconstrained, backward), identity
    ):
        raise ConjugacyError("its transform is not elementwise")
    return _Transform(forward, unconstrained, backward, log_jacobian)


class Companion(NamedTuple):
    """A variable whose unconstrained elements all move by ``ratio`` times the step of a scalar."""

    variable: Variable
    ratio: float


class ElementwiseUpdate:
    """Update every element of ``rv`` given the other variables.

    The constructor raises `ConjugacyError` unless it proves that the elements are conditionally
    independent.

    Parameters
    ----------
    terms : iterable of Variable
        Every term whose density changes.
    invariant : AffineExpression, optional
        An expression that is held fixed, by solving for its variable. This is the centred update
        of a non-centred model (Yu and Meng 2011, JCGS 20(3)).
    companion : Companion, optional
        Only for a scalar ``rv``. The joint step is a translation (Liu and Sabatti 2000,
        Biometrika 87(2)), so it has no Jacobian of its own.
    """

    lattice_size: ClassVar[int] = 4
    max_spacing: ClassVar[float] = 2.5
    target_weight: ClassVar[float] = 0.46
    """The mean probability of the current point, to which the spacing is adapted."""

    def __init__(
        self,
        graph: ModelGraph,
        rv: Variable,
        terms: Iterable[Variable],
        invariant: AffineExpression | None = None,
        companion: Companion | None = None,
    ) -> None:
        self.graph, self._rv, self.invariant = graph, rv, invariant
        self._size, self.terms = graph.get_size(rv), graph.sort_topologically(terms)
        terms = self.terms
        self._ratios = {rv: 1.0} | dict([companion] if companion else [])
        self._transforms = {x: _build_transform(graph, x) for x in self._ratios}
        self.variables: tuple[Variable, ...] = (rv,)
        changed = {*self._ratios, *([invariant.variable] if invariant else [])}
        self._factors = [
            _Factor(transform.log_jacobian, self._trace(x), self._size)
            for x, transform in self._transforms.items()
            if transform.log_jacobian is not None
        ]
        scope = {*filter(graph.is_free, terms)}.union(*(graph.term_parents[x] for x in terms))
        if invariant:
            self._invariant_index = self._trace_rows(
                invariant.variable, [invariant.offset, invariant.slope]
            )
            with guard_graph_construction():
                log_jacobian = -pt.log(pt.abs(invariant.slope))
            self._factors.append(_Factor(log_jacobian, self._invariant_index, self._size))
            scope |= graph.get_parents(invariant.expression)
        self._factors += [self._build_factor(term, changed) for term in terms]
        self.parents = frozenset(scope - changed)
        self.method = "elementwise Metropolis" if self._size > 1 else "Metropolis"
        if invariant:
            self.method += f", rescaling {format_names([invariant.variable])}"
        self.cost = _NANOSECONDS_PER_POINT * self.lattice_size * graph.get_size(*changed)
        self.cost += _NANOSECONDS_PER_ROW * graph.get_size(*terms)
        self._spacing, self._adaptation_rate = np.full(self._size, _INITIAL_SPACING), 0.0

    def _trace(self, expression: Variable) -> np.ndarray:
        if self._size == 1:
            return np.zeros(self.graph.get_shape(expression), int)
        return trace_elements(self.graph, self._rv, expression)

    def _trace_rows(self, term: Variable, expressions: Iterable[Variable]) -> np.ndarray:
        index = merge_indices(map(self._trace, expressions))
        return np.broadcast_to(index, self.graph.get_shape(term))

    def _build_factor(self, term: Variable, changed: set[Variable]) -> _Factor:
        graph = self.graph
        if get_family(graph, term).name != "Normal":
            density = get_log_density(graph, term)
            return _Factor(density, self._trace(density), self._size)
        mean, sigma = get_parameters(term)
        index = self._trace_rows(term, [term, mean, sigma])
        if self.invariant and term is self.invariant.variable:
            index = merge_indices([index, self._invariant_index])
        if changed.isdisjoint(graph.get_parents(term, mean)):
            return _NormalFactor(graph, term, index, self._size)
        return _Factor(get_log_density(graph, term), index, self._size)

    def set_warmup_progress(self, sweep: int, sweep_count: int) -> None:
        """Adapt the spacing at a rate that decreases to zero in the last sweep of warm-up."""
        if sweep == 0:
            self._spacing = np.full(self._size, _INITIAL_SPACING)
        self._adaptation_rate = (1 - (sweep + 1) / sweep_count) ** 2

    def _build_lattice(self, state: EvaluationContext, steps: np.ndarray) -> EvaluationContext:
        """Move ``state`` by ``steps``, which have axes (lattice point, chain, element)."""
        graph = self.graph

        def tile(values: np.ndarray) -> np.ndarray:
            is_shared = len(values) < len(state)
            return values if is_shared else np.concatenate([values] * len(steps))

        lattice = EvaluationContext(graph, {x: tile(state[x]) for x in self.parents})
        for rv in graph.sort_topologically(self._ratios):
            transform, shape = self._transforms[rv], graph.get_shape(rv)
            moved = flatten_batch(state[transform.forward], shape) + self._ratios[rv] * steps
            lattice.add(transform.unconstrained, moved.reshape(-1, *shape))
            if transform.unconstrained is not rv:
                lattice.add(rv, lattice[transform.backward])
        if self.invariant:
            variable, _, offset, slope = self.invariant
            shift = tile(state[offset]) - lattice[offset]
            lattice.add(variable, (tile(state[slope] * state[variable]) + shift) / lattice[slope])
        return lattice

    def _select_points(
        self,
        state: EvaluationContext,
        lattice: EvaluationContext,
        logp: np.ndarray,
        current: np.ndarray,
        uniform: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `select_antithetic`. The arrays end in the axes (chain, element)."""
        self._require_finite(logp)
        return select_antithetic(logp, current, uniform)

    def _require_finite(self, logp: np.ndarray) -> None:
        # PyMC's parameter checks fail for all elements at once, so a rejection would couple them.
        if not np.isfinite(logp).all():
            raise PrecisionError(
                f"the log density of `{self._rv.name}` is not finite at a proposed value"
            )

    def __call__(self, state: EvaluationContext, random: Random) -> EvaluationContext:
        graph, uniform = self.graph, random.rng.random((3, len(state), self._size))
        current = (self.lattice_size * uniform[0]).astype(int)
        offsets = np.arange(self.lattice_size)[:, None, None] - current
        steps = offsets * (self._spacing * (0.8 + 0.4 * uniform[1]))
        with np.errstate(all="ignore"):
            lattice = self._build_lattice(state, steps)
            logp = np.zeros(offsets.shape)
            for factor in self._factors:
                logp.reshape(-1, self._size)[:] += factor.evaluate(state, lattice)
            selected, weight = self._select_points(state, lattice, logp, current, uniform[2])
        if self._adaptation_rate:
            self._spacing *= np.exp(self._adaptation_rate * (self.target_weight - weight.mean(0)))
            self._spacing = np.minimum(self._spacing, self.max_spacing)
        selections = dict.fromkeys(self._ratios, selected)
        if self.invariant:
            # An element with `NO_ELEMENT` has the same value at every lattice point.
            selections[self.invariant.variable] = selected[:, self._invariant_index.ravel()]
        chains, values = np.arange(len(state))[:, None], {}
        for rv, index in selections.items():
            candidates = lattice[rv].reshape(self.lattice_size, len(state), -1)
            chosen = candidates[index, chains, np.arange(candidates.shape[2])]
            values[rv] = chosen.reshape(len(state), *graph.get_shape(rv))
        return state.with_values(values)


def select_antithetic(
    logp: np.ndarray, current: np.ndarray, uniform: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Select an index along axis 0, and return it with the probability of the current point.

    ``current`` is the index of the current point. Adding 1/2 to the cumulative probability, modulo
    1, is an involution, so the transition is reversible. It moves further than an independent draw.
    """
    weights = np.exp(logp - logp.max(axis=0))
    cumulative = weights.cumsum(axis=0)
    flat_index = current * current.size + np.arange(current.size).reshape(current.shape)
    total, weight = cumulative[-1], weights.take(flat_index)
    quantile = (cumulative.take(flat_index) - weight * uniform + total / 2) % total
    return (cumulative[:-1] <= quantile).sum(axis=0), weight / total
