"""A latent Gaussian model as arrays. Batches of hyperparameter vectors have the batch axis first,
and all other arrays have it last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.blocks.gaussian.design import build_design
from pymc_conjugate.blocks.gaussian.terms import build_gaussian_term
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.latent.structure import LatentStructure
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.dependence.rowwise import RowProgram
from pymc_conjugate.errors import OUTSIDE_DOMAIN, DomainError, PrecisionError, UnsupportedGraphError
from pymc_conjugate.gaussian.rows import FeatureRows
from pymc_conjugate.gaussian.sparse import factorize_rows
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point, compute_total_log_density
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.reference import compute_reference_logp
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace

CHUNK_ELEMENTS = 1 << 15
"""Elementwise passes over the rows take this many elements at a time, to stay in cache."""
BATCH_ELEMENTS = 1 << 20
"""Where it is a choice, a batch has at most this many rows times points."""


class Hyperparameters(NamedTuple):
    """What the density needs from a batch of hyperparameter vectors.

    Attributes
    ----------
    logp : ndarray of shape (batch,)
        The other terms, the Gaussian terms' log normaliser, and ``log_jacobian``.
    scalar_factors, row_parameters : ndarray of shape (element, batch)
        The inputs of the features and of the row programs.
    """

    logp: np.ndarray
    log_jacobian: np.ndarray
    scalar_factors: np.ndarray
    row_parameters: np.ndarray


class LatentModel:
    """The density ``hyperparameters.logp - |gaussian_rows| ** 2 / 2 + sum(row densities)``.

    Attributes
    ----------
    space : UnconstrainedSpace
        The hyperparameters.
    size : int
        The number of Gaussian coordinates.
    gaussian_rows : list of csr_array
        The whitened residuals of each Gaussian term, over the features of ``predictor``.
    predictor : FeatureRows
        One row for each distinct row of the other likelihoods.
    counts : ndarray
        The number of observations that each row of ``predictor`` represents.
    """

    @guard_graph_construction()
    def __init__(self, structure: LatentStructure) -> None:
        self.structure, graph = structure, structure.graph
        indexer = ExpressionIndexer(graph)
        programs, self._sources = structure.trace_likelihoods(indexer)
        terms = [build_gaussian_term(graph, rv) for rv in structure.gaussian_terms]
        expressions = dict.fromkeys(predictor for predictor, _ in programs)
        self._design = design = build_design(indexer, terms, structure.latents, None, expressions)
        self.size = design.coordinate_count
        self.gaussian_rows = [design.attach_features(x).matrix for x in design.rows.values()]
        self._value_rows = {
            rv: design.attach_features(design.values[rv]).drop_unused_features()
            for rv in structure.latents
        }
        self._programs: list[RowProgram] = []
        matrices, counts = [], []
        for predictor, program in programs:
            rows = design.attach_features(design.values[predictor])
            unique_indices, row_counts = _find_distinct_rows(rows.matrix[program.elements], program)
            self._programs.append(program.take(unique_indices))
            matrices.append(rows.matrix[program.elements[unique_indices]])
            counts.append(row_counts)
        self.predictor: FeatureRows = rows._replace(matrix=scipy.sparse.vstack(matrices, "csr"))
        self.counts = np.concatenate(counts).astype(float)
        self.row_count = len(self.counts)
        if not np.isfinite(self.predictor.matrix.data).all():
            raise DomainError(OUTSIDE_DOMAIN)
        start = compute_initial_point(graph, structure.hyperparameters)
        self.space = UnconstrainedSpace(graph, structure.hyperparameters, start, for_proposals=True)

    @property
    def row_parameter_variables(self) -> frozenset[Variable]:
        """The hyperparameters that enter the row densities other than through the predictor."""
        return frozenset(self.structure.graph.get_parents(*self._sources))

    @property
    def has_row_parameters(self) -> bool:
        """Whether there are any `row_parameter_variables`."""
        return bool(self._sources)

    def evaluate_hyperparameters(self, vectors: np.ndarray) -> Hyperparameters:
        """Evaluate unconstrained ``vectors`` of shape (batch, dimension)."""
        point, log_jacobian = self.space.constrain(vectors)
        scalar_factors = np.asarray(self._design.evaluate_scalar_factors(point))
        logp = compute_total_log_density(point, self.structure.other_terms) + log_jacobian
        logp = logp + self._design.compute_log_normalizer(point, scalar_factors)
        parameters = [point[x].reshape(len(vectors), -1).T for x in self._sources]
        return Hyperparameters(
            logp,
            log_jacobian,
            np.broadcast_to(scalar_factors, (len(scalar_factors), len(vectors))),
            np.concatenate([np.zeros((0, len(vectors))), *parameters]),
        )

    def _iterate_densities(
        self, predictor: np.ndarray, parameters: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        start, batch_size = 0, max(predictor.shape[1], parameters.shape[1])
        for program in self._programs:
            for chunk in iterate_chunks(len(program.elements), CHUNK_ELEMENTS / batch_size):
                rows = slice(start + chunk.start, start + chunk.stop)
                logp = program.evaluate(predictor[rows], parameters, chunk)
                yield rows, np.broadcast_to(logp, (chunk.stop - chunk.start, batch_size))
            start += len(program.elements)

    def compute_row_densities(self, predictor: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return each distinct row's log density times its count, with shape (row, batch)."""
        result = np.empty((self.row_count, max(predictor.shape[1], parameters.shape[1])))
        for rows, logp in self._iterate_densities(predictor, parameters):
            np.multiply(logp, self.counts[rows, None], out=result[rows])
        result[result == np.inf] = np.nan  # Only rounding gives it, as in a truncated density.
        return result

    def overwrite_with_densities(self, predictor: np.ndarray, parameters: np.ndarray) -> None:
        """Replace ``predictor`` by the log density of one observation in each distinct row."""
        for rows, logp in self._iterate_densities(predictor, parameters):
            predictor[rows] = logp

    def compute_log_likelihood(self, predictor: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return the sum of `compute_row_densities` over the rows."""
        parts = self._iterate_densities(predictor, parameters)
        return sum((self.counts[rows] @ logp for rows, logp in parts), np.zeros(1))

    def compute_values(
        self, coordinates: np.ndarray, scalar_factors: np.ndarray
    ) -> dict[Variable, np.ndarray]:
        """Return the latent variables at ``coordinates``, with the batch axis first."""
        graph = self.structure.graph
        return {
            rv: rows.evaluate(coordinates, scalar_factors).T.reshape(-1, *graph.get_shape(rv))
            for rv, rows in self._value_rows.items()
        }

    def compute_predictor(self, point: EvaluationContext) -> np.ndarray:
        """Return the predictor, of shape (row, batch), at values of all free variables."""
        scalar_factors = np.asarray(self._design.evaluate_scalar_factors(point))
        return self.predictor.evaluate(self._design.compute_coordinates(point), scalar_factors)

    def draw_prior(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return hyperparameter vectors. A variable with no generator keeps its initial value."""
        space = self.space
        point = compute_initial_point(space.graph, space.variables)
        for rv in space.variables:
            try:
                point = point.with_values({rv: draw_forward(point, rv, rng, size)})
            except UnsupportedGraphError:
                continue
        vectors = np.broadcast_to(space.unconstrain(point), (size, space.dimension))
        return np.where(np.isfinite(vectors), vectors, space.start)

    def check_density(self, point: EvaluationContext, actual: np.ndarray) -> None:
        """Raise `PrecisionError` unless ``actual`` is PyMC's log density at ``point``."""
        structure = self.structure
        terms = *structure.other_terms, *structure.gaussian_terms, *structure.predictors
        for rewrite in False, True:
            expected, magnitude, cancellation = compute_reference_logp(
                structure.graph, terms, point.values, rewrite=rewrite
            )
            tolerance = 1e-6 + 1e-9 * magnitude + 1e-14 * cancellation
            if np.all((np.abs(actual - expected) <= tolerance) & np.isfinite(tolerance)):
                return
        raise PrecisionError("its log density in NumPy did not match PyMC's")


def _find_distinct_rows(matrix: csr_array, program: RowProgram) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the count of each row with its own predictor, data and parameters."""
    hashes = matrix @ np.random.default_rng(0).random(matrix.shape[1])
    unique_indices, codes = factorize_rows(hashes, *program.row_arrays)
    if len(unique_indices) == len(codes) or (matrix != matrix[unique_indices[codes]]).nnz:
        return np.arange(len(codes)), np.ones(len(codes))
    return unique_indices, np.bincount(codes)
