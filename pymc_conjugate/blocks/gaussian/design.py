"""Gaussian terms as the rows of one sparse system, whose residuals are standard normal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array, broadcast_to, get_namespace, get_shape
from pymc_conjugate.blocks.gaussian import lattices, series  # noqa: F401  They register terms.
from pymc_conjugate.blocks.gaussian.bases import Basis, find_cumulative_sums
from pymc_conjugate.blocks.gaussian.terms import GaussianTerm, WhitenedRows, subtract_expression
from pymc_conjugate.dependence.affine import AffineMapBuilder, SparseAffineMap
from pymc_conjugate.dependence.features import FeatureTable
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.gaussian.preconditioning import AffineTransform
from pymc_conjugate.gaussian.rows import FeatureRows
from pymc_conjugate.gaussian.sparse import build_csr
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph


class Preconditioner(NamedTuple):
    """A change of variables that avoids cancellation in the Gram matrix.

    ``transform`` maps the system's coordinates to those of the variables' bases. Hyperparameters
    in a mean are measured from their values in ``centre``.
    """

    transform: AffineTransform
    centre: EvaluationContext


@dataclass(frozen=True, eq=False)
class Design:
    """The log density ``log_normalizer - |rows @ features| ** 2 / 2``.

    Attributes
    ----------
    rows, values : dict
        For each term its whitened residuals, and for each latent variable its value.
    normalizer_exponents, normalizer_constant
        The log normaliser is ``normalizer_exponents @ log(scalar_factors) + normalizer_constant``,
        plus each term's ``log_jacobian``.
    """

    graph: ModelGraph
    terms: tuple[GaussianTerm, ...]
    bases: dict[Variable, Basis]
    preconditioner: Preconditioner | None
    features: FeatureTable
    rows: dict[Variable, SparseAffineMap]
    values: dict[Variable, SparseAffineMap]
    normalizer_exponents: np.ndarray
    normalizer_constant: float

    @property
    def coordinate_count(self) -> int:
        return sum(basis.size for basis in self.bases.values())

    def attach_features(self, affine_map: SparseAffineMap) -> FeatureRows:
        """Return one of ``rows`` or ``values`` together with the current table of features."""
        matrix, features = affine_map.matrix, self.features
        padded = build_csr(matrix.data, matrix.indices, matrix.indptr, len(features))
        return FeatureRows(padded, features.coordinate, features.scalar_factors)

    def evaluate_scalar_factors(self, point: EvaluationContext) -> Array:
        """Return shape (factor, batch). With the batch axis last, indexing copies whole rows."""
        parts: list[Array] = [np.ones((1, 1))]
        known = {k: x for term in self.terms for k, x in term.evaluate_sources(point).items()}
        for source in self.features.sources:
            value = known[source] if source in known else point[source]
            parts.append(value.reshape((get_shape(value)[0], self.graph.get_size(source))).T)
        batch_size = max(get_shape(part)[1] for part in parts)
        parts = [broadcast_to(part, (get_shape(part)[0], batch_size)) for part in parts]
        return get_namespace(*parts).concatenate(parts, axis=0)

    def compute_log_normalizer(self, point: EvaluationContext, scalar_factors: Array) -> Array:
        """Return the log density at zero residuals, for each point."""
        (used,) = np.nonzero(self.normalizer_exponents)
        total = self.normalizer_constant + np.zeros(1)
        if len(used):
            logs = get_namespace(scalar_factors).log(scalar_factors[used])
            total = total + (self.normalizer_exponents[used, None] * logs).sum(axis=0)
        jacobians = (term.compute_log_jacobian(point) for term in self.terms)
        return cast(Array, sum(jacobians, total))

    def compute_coordinates(self, point: EvaluationContext) -> np.ndarray:
        """Return the coordinates, (coordinate, batch), of the latent variables in ``point``."""
        parts = [np.zeros((0, len(point)))]
        for term in self.terms:
            if term.rv in self.bases:
                value = point[term.rv] - (0.0 if term.origin is None else point[term.origin])
                flat = np.broadcast_to(value.reshape(len(value), -1).T, (value[0].size, len(point)))
                parts.append(self.bases[term.rv].compute_coordinates(flat))
        coordinates = np.concatenate(parts)
        if self.preconditioner is None or not len(coordinates):
            return coordinates
        return self.preconditioner.transform.apply_inverse(coordinates)


def build_design(
    indexer: ExpressionIndexer,
    terms: Sequence[GaussianTerm],
    latents: Iterable[Variable],
    preconditioner: Preconditioner | None = None,
    expressions: Iterable[Variable] = (),
) -> Design:
    """Express ``terms`` as sparse rows over the coordinates of ``latents``.

    ``terms`` is in topological order, and includes the prior of each latent variable. Affine
    ``expressions`` are added to `Design.values`.
    """
    graph, latents = indexer.graph, set(latents)
    builder = AffineMapBuilder(graph, indexer, preconditioner.centre if preconditioner else None)
    cumsums = find_cumulative_sums(graph, [term.mean for term in terms if term.mean is not None])
    bases = {
        term.rv: term.build_basis(graph, cumsums.get(term.rv))
        for term in terms
        if term.rv in latents
    }
    coordinate_count = sum(basis.size for basis in bases.values())
    coordinates = _build_coordinate_rows(builder.features, coordinate_count, preconditioner)
    whitened, values, start = {}, {}, 0
    for term in terms:
        if basis := bases.get(term.rv):
            matrix = coordinates[start : start + basis.size]
            start += basis.size
            matrix = matrix if basis.matrix is None else basis.matrix @ matrix
            values[term.rv] = deviation = SparseAffineMap(graph.get_shape(term.rv), matrix)
            if term.origin is not None:
                values[term.rv] = builder.add(deviation, builder(term.origin))
            builder.define(term.rv, values[term.rv])
        else:
            deviation = builder(term.value).broadcast(term.get_shape(graph))
            if term.origin is not None:
                deviation = subtract_expression(builder, deviation, term.origin)
        if not term.is_flat:
            whitened[term.rv] = term.whiten(builder, deviation)
    values |= {x: builder(x).broadcast(graph.get_shape(x)) for x in expressions}
    exponents, constant = _sum_log_normalizers(builder.features, whitened.values())
    rows = {rv: x.rows for rv, x in whitened.items()}
    rows, values = (
        {rv: SparseAffineMap(x.shape, builder.pad_columns(x)) for rv, x in maps.items()}
        for maps in (rows, values)
    )
    features = builder.features
    return Design(
        graph, tuple(terms), bases, preconditioner, features, rows, values, exponents, constant
    )


def _build_coordinate_rows(
    features: FeatureTable, count: int, preconditioner: Preconditioner | None
) -> csr_array:
    """Add ``count`` coordinates to a new table, and return the bases' coordinates as rows."""
    first, width = features.add_coordinates(np.arange(count)), len(features)
    if preconditioner is None:
        return build_csr(np.ones(count), first + np.arange(count), np.arange(count + 1), width)
    shift, mixing = preconditioner.transform
    return scipy.sparse.hstack([csr_array(shift[:, None]), mixing], format="csr")


def _sum_log_normalizers(
    features: FeatureTable, terms: Iterable[WhitenedRows]
) -> tuple[np.ndarray, float]:
    """Return the exponent of each scalar factor in the normaliser, and its log constant."""
    exponents, constant = np.zeros(features.scalar_factor_count), 0.0
    for _, rank, diagonals in terms:
        constant -= rank * LOG_2PI / 2
        for (source, index, scale), count in diagonals:
            if not np.any(count):
                continue
            weights = None
            if isinstance(count, np.ndarray):
                index, scale, weights = (
                    x.ravel() for x in np.broadcast_arrays(index, scale, count)
                )
                count = weights.sum()
            with np.errstate(all="ignore"):
                constant += count * np.average(np.log(scale), weights=weights)
            if source is not None:
                factors = features.register_factors(source) + index.ravel()
                multiplier = count / index.size if weights is None else 1.0
                exponents += np.bincount(factors, weights, len(exponents)) * multiplier
    return exponents, constant
