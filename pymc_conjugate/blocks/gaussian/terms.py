"""One class per Gaussian distribution, which gives its whitened rows, log normaliser and rank."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self, override

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, ArrayOrFloat, append_axes
from pymc_conjugate.blocks.gaussian.bases import (
    Basis,
    CumulativeSum,
    build_cumulative_basis,
    build_difference_matrix,
    build_zero_sum_basis,
)
from pymc_conjugate.blocks.gaussian.sparse_precision import SparseFactor, find_sparse_factor
from pymc_conjugate.blocks.gaussian.whitening import (
    build_whitening_matrix,
    extract_diagonal_sigma,
    invert_triangular,
    strip_inverses,
)
from pymc_conjugate.dependence.affine import AffineMapBuilder, SparseAffineMap
from pymc_conjugate.dependence.indexed import IndexedExpression
from pymc_conjugate.dependence.weights import TermDensity, read_density
from pymc_conjugate.formulas import linalg
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import (
    PARTIALLY_OBSERVED_MVNORMAL,
    Family,
    get_family,
    get_missing_mask,
    get_partially_observed,
)
from pymc_conjugate.graph.model_graph import ModelGraph

type Parameters = Mapping[str, Variable]


class WhitenedRows(NamedTuple):
    """Standard normal residuals, and the normaliser of their density.

    Attributes
    ----------
    rows : SparseAffineMap
    rank : float
        The rank of the precision.
    diagonals : list of (IndexedExpression, float or array)
        The diagonal of each diagonal or triangular matrix that was applied to the rows, and the
        number of dimensions that it scales. Each adds that number times its mean logarithm to the
        log normaliser, as ``1 / sqrt(2 pi)`` does with ``rank``. An array gives the weight of
        each logarithm instead.
    """

    rows: SparseAffineMap
    rank: float
    diagonals: list[tuple[IndexedExpression, float | np.ndarray]]


@dataclass(frozen=True, eq=False)
class GaussianTerm:
    """The density of one Gaussian variable, latent or observed.

    By default ``value - mean``, divided by ``sigma`` and multiplied by ``whitening_matrices``, is
    standard normal. A prior with a sparse precision overrides `whiten`, and is registered with
    `register_term`.

    Attributes
    ----------
    whitening_matrices : tuple of (int, Variable)
        An axis, and the triangular matrix that whitens along it.
    log_jacobian : Variable or None
        The part of the log normaliser that `WhitenedRows` does not describe.
    joint : Variable or None
        If entries are missing, the distribution of ``value``, which joins them with the data.
    weighted : TermDensity or None
        If ``rv`` is a Potential, the Gaussian likelihood whose log density it weights.
    can_be_latent : bool
        Whether a free variable of this family is affine in Gaussian coordinates.
    is_flat : bool
        Whether the density is constant, so that the term has no rows.
    is_time_series : bool
        Whether neighbouring elements are strongly correlated under the prior.
    has_leave_one_out : bool
        Whether each observation has its own consecutive rows, and a normaliser that
        `compute_elementwise_log_jacobians` gives, as the leave-one-out formulas assume.
    column_covariance : (str, str) or None
        The parameter that a Wishart variable may enter, and the part of the covariance that it
        holds, as `trace_matrix_power` names it.
    """

    rv: Variable
    value: Variable
    mean: Variable | None = None
    sigma: Variable | None = None
    whitening_matrices: tuple[tuple[int, Variable], ...] = ()
    log_jacobian: Variable | None = None
    joint: Variable | None = None
    weighted: TermDensity | None = field(default=None, kw_only=True)

    family: ClassVar[str]
    can_be_latent: ClassVar[bool] = True
    is_flat: ClassVar[bool] = False
    is_time_series: ClassVar[bool] = False
    has_leave_one_out: ClassVar[bool] = False
    column_covariance: ClassVar[tuple[str, str] | None] = None

    @classmethod
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        """Build the term of ``rv`` from the parameters that `get_family` reads."""
        return cls(rv, rv, parameters.get("mu"), parameters.get("sigma"))

    @property
    def origin(self) -> Variable | None:
        """What coordinates are measured from. With the mean, a tiny variance causes no error."""
        return self.mean

    @property
    def support_ndim(self) -> int:
        """The number of axes of one observation."""
        if self.weighted:
            return self.weighted.distribution.owner.op.ndim_supp
        return (self.rv if self.joint is None else self.joint).owner.op.ndim_supp

    def get_shape(self, graph: ModelGraph) -> tuple[int, ...]:
        """Return the shape of the residual before whitening."""
        if self.weighted:
            return self.weighted.get_shape(graph)
        if self.joint is not None:
            return graph.get_shape(self.value)
        return np.broadcast_shapes(graph.get_shape(self.rv), graph.get_declared_shape(self.rv))

    def get_weights(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the weight of each element of a residual of this shape."""
        weights = self.weighted.weights if self.weighted else None
        return np.broadcast_to(
            1.0 if weights is None else append_axes(weights, self.support_ndim), shape
        )

    def with_weights(self, rv: Variable, density: TermDensity) -> Self:
        """Convert the term of ``density.distribution`` to that of the Potential ``rv``."""
        return replace(self, rv=rv, value=density.value, weighted=density)

    def get_rank(self, shape: tuple[int, ...]) -> float:
        """Return the rank of the precision of a residual of this shape."""
        return float(math.prod(shape))

    def get_missing_mask(self, graph: ModelGraph) -> np.ndarray:
        """Return which elements of ``value`` are imputed, in a shape that broadcasts against it."""
        return np.asarray(self.joint is not None and get_missing_mask(graph, self.rv))

    def build_basis(self, graph: ModelGraph, cumsum: CumulativeSum | None) -> Basis:
        """Return the basis of a latent variable, to which a mean may apply ``cumsum``."""
        if cumsum is None:
            return Basis(graph.get_size(self.rv))
        return build_cumulative_basis(graph.get_shape(self.rv), cumsum)

    def align_batch(self, x: Array, core_ndim: int) -> Array:
        """Align the batch axes of a parameter with those of the vectors that it whitens."""
        return x

    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        """Return the standard normal residuals, for ``deviation = value - origin``."""
        residual, diagonals = deviation, []
        if self.sigma is not None:
            diagonals.append(builder.indexer.index_reciprocal(self.sigma))
            residual = builder.multiply(residual, diagonals[-1])
        for axis, matrix in self.whitening_matrices:
            source, *arrays = builder.indexer(matrix)
            shape = builder.graph.get_shape(matrix)
            arrays = [self.align_batch(np.broadcast_to(x, shape), 2) for x in arrays]
            vectors = np.swapaxes(residual.rows, axis, -1)
            residual = builder.build_weighted_sum(
                residual, vectors[..., None, :], IndexedExpression(source, *arrays)
            )
            residual = residual.take(np.swapaxes(residual.rows, axis, -1))
            diagonal = (np.swapaxes(np.diagonal(x, axis1=-2, axis2=-1), axis, -1) for x in arrays)
            diagonals.append(IndexedExpression(source, *diagonal))
        if self.weighted:
            weights = self.get_weights(residual.shape)
            residual = builder.multiply(
                residual, IndexedExpression(None, np.array(0), weights**0.5)
            )
            return WhitenedRows(residual, weights.sum(), [(x, weights) for x in diagonals])
        rank = self.get_rank(residual.shape)
        return WhitenedRows(residual, rank, [(diagonal, rank) for diagonal in diagonals])

    def evaluate_sources(self, point: EvaluationContext) -> dict[Variable, Array]:
        """Return the sources of scalar factors that the term computes faster than their graphs."""
        return {}

    def compute_log_jacobian(self, point: EvaluationContext) -> ArrayOrFloat:
        """Return the part of the log normaliser that `WhitenedRows` does not describe."""
        return 0.0 if self.log_jacobian is None else point[self.log_jacobian]

    def compute_elementwise_log_jacobians(self, point: EvaluationContext) -> list[np.ndarray]:
        """Return the addends of each element's log Jacobian, from ``rv`` to whitened residual."""
        addends = [] if self.sigma is None else [-np.log(point[self.sigma])]
        for axis, matrix in self.whitening_matrices:
            addends.append(append_axes(np.log(linalg.diagonal(point[matrix])), -1 - axis))
        return addends


def subtract_expression(
    builder: AffineMapBuilder, minuend: SparseAffineMap, expression: Variable
) -> SparseAffineMap:
    """Return ``minuend - expression``, with broadcasting."""
    shape, matrix = builder(expression)
    return builder.add(minuend, SparseAffineMap(shape, -matrix))


_TERM_TYPES: dict[str, type[GaussianTerm]] = {}


def register_term[T: type[GaussianTerm]](family: str) -> Callable[[T], T]:
    """Return a class decorator for the term of the family that `get_family` names ``family``."""

    def register(term_type: T) -> T:
        term_type.family = family
        _TERM_TYPES[family] = term_type
        return term_type

    return register


def is_gaussian(family: Family) -> bool:
    """Whether a distribution has a `GaussianTerm`."""
    return family.parameters is not None and family.name in _TERM_TYPES


def is_gaussian_prior(family: Family) -> bool:
    """Whether a free variable with this distribution can be part of a Gaussian block."""
    return is_gaussian(family) and _TERM_TYPES[family.name].can_be_latent


def build_gaussian_term(graph: ModelGraph, rv: Variable) -> GaussianTerm:
    """Return the term of a variable whose family `is_gaussian`."""
    if (density := read_density(graph, rv)).weights is not None:
        return build_gaussian_term(graph, density.distribution).with_weights(rv, density)
    name, parameters = get_family(graph, rv)
    if graph.is_free(rv) or not (parts := get_partially_observed(graph, rv)):
        return _TERM_TYPES[name].from_variable(graph, rv, parameters or {})
    joint, value = parts
    term = _TERM_TYPES[name].from_variable(graph, joint, parameters or {})
    return replace(term, rv=rv, value=value, joint=joint)


@register_term("Normal")
class NormalTerm(GaussianTerm):
    """Independent normal elements."""

    has_leave_one_out = True


@register_term("LogNormal")
class LogNormalTerm(GaussianTerm):
    """Observations whose logarithms are normal."""

    can_be_latent = False
    has_leave_one_out = True

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        term = cls(rv, pt.log(rv), parameters["mu"], parameters["sigma"])
        repeat_count = np.prod(term.get_shape(graph)) / max(graph.get_size(rv), 1)
        return replace(term, log_jacobian=-repeat_count * term.value.sum())

    @override
    def with_weights(self, rv: Variable, density: TermDensity) -> Self:
        value = pt.log(density.value.astype("float64"))
        log_jacobian = -(value * density.weights).sum()
        return replace(self, rv=rv, value=value, log_jacobian=log_jacobian, weighted=density)

    @override
    def compute_elementwise_log_jacobians(self, point: EvaluationContext) -> list[np.ndarray]:
        return [*super().compute_elementwise_log_jacobians(point), -point[self.value]]


@register_term("Flat")
class FlatTerm(GaussianTerm):
    """An improper uniform prior."""

    is_flat = True


@register_term("Imputed")
class ImputedTerm(FlatTerm):
    """The missing elements of vectors, whose density is part of the observed elements' term."""


@register_term("MvNormal")
@dataclass(frozen=True, eq=False)
class MvNormalTerm(GaussianTerm):
    """Multivariate normal vectors along the last axis. A sparse ``tau`` has a ``sparse_factor``."""

    sparse_factor: SparseFactor | None = None

    has_leave_one_out = True
    column_covariance: ClassVar[tuple[str, str] | None] = "cov", "whole"

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        mean, cov = parameters["mu"], parameters["cov"]
        if (sigma := extract_diagonal_sigma(graph, cov)) is not None:
            return cls(rv, rv, mean, sigma)
        matrix, power = strip_inverses(graph, cov)
        if power == -1 and (factor := find_sparse_factor(graph, matrix)):
            return cls(rv, rv, mean, factor.sigma, sparse_factor=factor)
        return cls(rv, rv, mean, whitening_matrices=((-1, build_whitening_matrix(graph, cov)),))

    @override
    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        residual, rank, diagonals = whitened = super().whiten(builder, deviation)
        if (factor := self.sparse_factor) is None:
            return whitened
        source, index, scale = factor.columns
        rows = residual.rows[..., factor.element_indices]
        diagonal = IndexedExpression(source, np.broadcast_to(index, scale.shape)[:, 0], scale[:, 0])
        residual = builder.build_weighted_sum(residual, rows, factor.columns)
        return WhitenedRows(residual, rank, [*diagonals, (diagonal, rank)])

    @override
    def evaluate_sources(self, point: EvaluationContext) -> dict[Variable, Array]:
        if (factor := self.sparse_factor) is None or factor.columns.source is None:
            return {}
        return {factor.columns.source: factor.evaluate(point)}

    @override
    def compute_elementwise_log_jacobians(self, point: EvaluationContext) -> list[np.ndarray]:
        addends = super().compute_elementwise_log_jacobians(point)
        if (factor := self.sparse_factor) is None:
            return addends
        source, _, scale = factor.columns
        columns = scale[None] if source is None else np.asarray(factor.evaluate(point))
        return [*addends, np.log(columns[..., 0])]


@register_term(PARTIALLY_OBSERVED_MVNORMAL)
class PartiallyObservedMvNormalTerm(MvNormalTerm):
    """Multivariate normal vectors, whose ``value`` joins the observed and the imputed elements."""

    can_be_latent = False
    column_covariance = None


@register_term("MatrixNormal")
class MatrixNormalTerm(GaussianTerm):
    """Matrices whose covariance is a Kronecker product."""

    has_leave_one_out = True
    column_covariance = "colchol", "L"

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        row, column = (invert_triangular(parameters[name]) for name in ("rowchol", "colchol"))
        return cls(rv, rv, parameters["mu"], whitening_matrices=((-2, row), (-1, column)))

    @override
    def align_batch(self, x: Array, core_ndim: int) -> Array:
        return x[..., None, *[slice(None)] * core_ndim]


@register_term("ZeroSumNormal")
class ZeroSumNormalTerm(GaussianTerm):
    """Normal elements, constrained to sum to zero along each axis of the support."""

    has_leave_one_out = True

    @override
    def get_rank(self, shape: tuple[int, ...]) -> float:
        batch_ndim = len(shape) - self.support_ndim
        return float(math.prod([*shape[:batch_ndim], *(n - 1 for n in shape[batch_ndim:])]))

    @override
    def build_basis(self, graph: ModelGraph, cumsum: CumulativeSum | None) -> Basis:
        return build_zero_sum_basis(graph.get_shape(self.rv), self.support_ndim)


@register_term("GaussianRandomWalk")
class RandomWalkTerm(GaussianTerm):
    """A random walk along the last axis. ``mean`` and ``sigma`` are those of its increments."""

    is_time_series = True
    has_leave_one_out = True

    @property
    @override
    def origin(self) -> None:
        return None

    @override
    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        shape, matrix = deviation
        increments = SparseAffineMap(shape, build_difference_matrix(shape, -1) @ matrix)
        assert self.mean is not None
        return super().whiten(builder, subtract_expression(builder, increments, self.mean))
