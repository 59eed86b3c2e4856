"""The log density of the sampled variables, with the blocks marginalised, in NumPy."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors

from pymc_conjugate.chunking import iterate_chunks, split_evenly
from pymc_conjugate.collapsed.factors import CollapsedFactors
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import (
    compute_initial_point,
    compute_total_log_density,
    get_log_density,
)
from pymc_conjugate.graph.families import require_supported_model
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.reference import compute_reference_logp
from pymc_conjugate.graph.row_sum import RowSum, build_row_sum
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.memory import raise_mmap_threshold
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.rounding import CUTOFF_AMPLIFICATION
from pymc_conjugate.samplers.budget import WorkBudget
from pymc_conjugate.threads import map_in_threads

_CHUNK_NANOSECONDS, _MAX_CHUNK_SIZE = 1e7, 8192
_MAX_REFERENCE_POINTS = 16
_NANOSECONDS_PER_ELEMENT = 3.0
# The interpreter's overhead for each term in each batch, and for each coordinate of each point.
_TERM_NANOSECONDS, _COORDINATE_NANOSECONDS = 1e5, 100.0


class CollapsedDensity:
    """A `TargetDensity` of unconstrained vectors, including all normalising constants.

    Discrete variables are held at their starting values.
    """

    @guard_graph_construction()
    def __init__(self, partition: ModelPartition, progress: Progress = SILENT) -> None:
        self.partition, self.progress, graph = partition, progress, partition.graph
        require_supported_model(graph)
        self._require_no_loops()
        raise_mmap_threshold()
        start = compute_initial_point(graph, partition.sampled)
        self._discrete_values = EvaluationContext(
            graph, {x: start[x] for x in partition.sampled if "float" not in x.dtype}
        )
        continuous = set(partition.sampled) - set(self._discrete_values.values)
        self.space = UnconstrainedSpace(graph, continuous, start, for_proposals=True)
        point, _ = self.space.constrain(self.space.start[None], self._discrete_values)
        self._factors = CollapsedFactors(
            (block for block in partition.blocks if block.parents), partition.remaining_terms
        )
        constant_marginals = [
            block.condition_on(point).log_marginal
            for block in partition.blocks
            if not block.parents
        ]
        self._constant = np.asarray(sum(constant_marginals, np.zeros(1)))
        self._check_remaining_terms(point)
        self.interpreter_cost = self._estimate_cost(point)
        """The estimated nanoseconds per point, if every op is applied to every row."""
        self.cost = self.interpreter_cost
        """The estimated nanoseconds per point."""
        self.budget = WorkBudget()
        """Every evaluation spends its estimated time from this budget."""
        self._row_sums: list[RowSum] = []
        self._other_factors = self._factors
        if not self._discrete_values.values:
            self._reduce_rows(point)

    def _estimate_cost(self, point: EvaluationContext) -> float:
        """The nanoseconds per point of the blocks, and of the expressions cached in ``point``."""
        block_cost = sum(block.cost for block in self._factors.blocks)
        return _NANOSECONDS_PER_ELEMENT * point.elements_per_point + block_cost

    def _reduce_rows(self, start: EvaluationContext) -> None:
        """Use a `RowSum` for each large term, if it is cheaper and agrees with the interpreter."""
        row_sums: dict[Variable, RowSum] = {}
        for term in self._factors.terms:
            if row_sum := build_row_sum(get_log_density(start.graph, term), start):
                row_sums[term] = row_sum
        if not row_sums:
            return
        jitter = np.random.default_rng(0).uniform(-0.1, 0.1, (2, self.space.dimension))
        with np.errstate(all="ignore"):
            point, _ = self.space.constrain(self.space.start + jitter, self._discrete_values)
            other_terms = [term for term in self._factors.terms if term not in row_sums]
            compute_total_log_density(point, other_terms)
            actual = sum(row_sum.evaluate(point) for row_sum in row_sums.values())
            cost = self._estimate_cost(point) + sum(x.cost for x in row_sums.values())
            expected = compute_total_log_density(point, row_sums)
            is_equal = np.all(np.abs(actual - expected) < 1e-6 + 1e-10 * np.abs(expected))
        if is_equal and cost < self.cost:
            self.cost, self._row_sums = cost, list(row_sums.values())
            self._other_factors = CollapsedFactors(self._factors.blocks, other_terms)

    def _check_remaining_terms(self, point: EvaluationContext) -> None:
        """Raise `UnsupportedGraphError` unless PyTensor gives the same log density at ``point``."""
        graph, terms = self.partition.graph, self.partition.remaining_terms
        actual = compute_total_log_density(point, terms)
        for rewrite in False, True:
            logp, magnitude, cancellation = compute_reference_logp(
                graph, terms, point.values, rewrite=rewrite
            )
            tolerance = 1e-6 + 1e-9 * magnitude + 1e-14 * cancellation
            if not np.isfinite(logp[0]) or abs(actual - logp) <= tolerance:
                return
        raise UnsupportedGraphError("its log density in NumPy did not match PyMC's")

    def _require_no_loops(self) -> None:
        graph = self.partition.graph
        terms = [
            *self.partition.remaining_terms,
            *(x for block in self.partition.blocks for x in block.terms),
        ]
        roots = [
            get_log_density(graph, x) if x in self.partition.remaining_terms else x for x in terms
        ]
        for x in ancestors(roots):
            if (
                not graph.is_leaf(x)
                and nodes.inherits_from(nodes.get_core_op(x.owner), HasInnerGraph)
                and graph.resolve(x) is x
                and graph.get_parents(x)
            ):
                raise UnsupportedGraphError(f"{nodes.describe_op(x.owner)} is slow unless compiled")

    def precondition_at(self, vector: np.ndarray) -> None:
        """Replace ``partition`` by an equivalent one that is well conditioned at ``vector``."""
        self.partition = self.partition.precondition_at(
            self.space.constrain(vector[None], self._discrete_values)[0]
        )

    def __call__(
        self, vectors: np.ndarray, stage: str = "Pilot run", out: np.ndarray | None = None
    ) -> np.ndarray:
        """The log density: -inf where it is not finite or exceeds `CUTOFF_AMPLIFICATION`.

        ``out`` is filled chunk by chunk, so it keeps the partial result of an interrupted call.
        """
        logp = np.empty(len(vectors)) if out is None else out
        for rows, values, amplification in self._evaluate_chunks(vectors):
            logp[rows] = np.where(
                ~np.isfinite(values) | (amplification > CUTOFF_AMPLIFICATION), -np.inf, values
            )
            self.progress.show(stage, rows.stop, len(vectors))
        return logp

    def compute_error_amplification(self, vectors: np.ndarray) -> np.ndarray:
        """The error amplification, which is infinite where only PyMC's log density is finite."""
        logp, amplification = np.empty((2, len(vectors)))
        for rows, *values in self._evaluate_chunks(vectors):
            logp[rows], amplification[rows] = values
        if len(failed := np.flatnonzero(~np.isfinite(logp))[:_MAX_REFERENCE_POINTS]):
            amplification[failed[self._has_positive_density(vectors[failed])]] = np.inf
        return amplification

    def _has_positive_density(self, vectors: np.ndarray) -> np.ndarray:
        """Whether PyMC's density is positive, with the blocks' variables at starting values."""
        partition, graph = self.partition, self.partition.graph
        with np.errstate(all="ignore"):
            point, _ = self.space.expand_vectors(vectors, self._discrete_values)
            start = compute_initial_point(
                graph, [rv for block in partition.blocks for rv in block.variables]
            )
        reference = compute_reference_logp(
            graph,
            graph.sort_topologically(set(graph.terms) - set(partition.barren_variables)),
            start.values | point.values,
            rewrite=True,
            replacements=self.space.inverses,
        )
        return np.broadcast_to(np.isfinite(reference.logp), len(vectors))

    def _evaluate_chunks(
        self, vectors: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield each chunk's rows, log densities and error amplifications, in order.

        Only the calling thread spends from ``budget``, so that the total is reproducible.
        """
        chunks = split_evenly(len(vectors), _compute_chunk_size(self.cost))
        nanoseconds = len(vectors) * self.cost + _COORDINATE_NANOSECONDS * vectors.size
        self._spend_budget(nanoseconds, len(chunks))
        results = map_in_threads(self._evaluate, (vectors[rows] for rows in chunks))
        for rows, (logp, amplification) in zip(chunks, results, strict=True):
            pending = np.flatnonzero(np.isnan(logp)) if self._row_sums else np.zeros(0, int)
            for chunk in iterate_chunks(len(pending), _compute_chunk_size(self.interpreter_cost)):
                indices = pending[chunk]
                self._spend_budget(len(indices) * self.interpreter_cost)
                logp[indices], amplification[indices] = self._interpret(vectors[rows][indices])
            yield rows, logp, amplification

    def _evaluate(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `_interpret`, but NaN wherever a `RowSum` is invalid."""
        if not self._row_sums:
            return self._interpret(vectors)
        logp, amplification = np.full((2, len(vectors)), np.nan)
        # Near a bound, only the interpreter stabilises a term together with the transforms.
        is_interior = ~np.any(np.abs(vectors) > self.space.safe_limits, axis=1)
        if is_interior.any():
            logp[is_interior], amplification[is_interior] = self._sum_rows(vectors[is_interior])
        return logp, amplification

    def _sum_rows(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            point, log_jacobian = self.space.constrain(vectors, self._discrete_values)
            logp, amplification = self._evaluate_point(point, self._other_factors)
            total = sum(row_sum.evaluate(point) for row_sum in self._row_sums)
            logp = np.where(np.isfinite(total), logp + total, np.nan)
            return logp + log_jacobian, amplification

    def _interpret(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            point, log_jacobian = self.space.constrain(vectors, self._discrete_values)
            logp, amplification = self._evaluate_point(point, self._factors)
            return logp + log_jacobian, amplification * np.ones(len(vectors))

    def _spend_budget(self, nanoseconds: float, batch_count: int = 1) -> None:
        overhead = _TERM_NANOSECONDS * len(self.partition.graph.terms)
        self.budget.spend(nanoseconds + batch_count * overhead)

    def evaluate_states(self, states: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
        """The log density and error amplification, if all sampled variables are discrete."""
        logp, amplification = np.empty((2, len(states)))
        chunk_size = _compute_chunk_size(self.interpreter_cost)
        for rows in self.progress.track_chunks("Enumerating", len(states), chunk_size):
            logp[rows], amplification[rows] = self._evaluate_point(states.take(rows), self._factors)
        return logp, amplification

    def _evaluate_point(
        self, point: EvaluationContext, factors: CollapsedFactors
    ) -> tuple[np.ndarray, np.ndarray]:
        blocks = (block for block in self.partition.blocks if block.parents)
        result = factors.evaluate(point, self._constant, blocks)
        return result.logp, result.error_amplification

    def draw_prior(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Vectors from the prior; a variable that cannot be drawn keeps its starting value."""
        graph = self.partition.graph
        point = compute_initial_point(graph, self.partition.sampled)
        for rv in graph.sort_topologically(point.values):
            try:
                with np.errstate(all="ignore"):
                    point = point.with_values({rv: draw_forward(point, rv, rng, size)})
            except UnsupportedGraphError:
                continue
        vectors = np.broadcast_to(self.space.unconstrain(point), (size, self.space.dimension))
        return np.where(np.isfinite(vectors), vectors, self.space.start)


def _compute_chunk_size(nanoseconds_per_point: float) -> float:
    return min(_CHUNK_NANOSECONDS / nanoseconds_per_point, _MAX_CHUNK_SIZE)
