"""Conditional autoregressions on a graph, with PyMC's densities.

Besag, J. (1974). Spatial interaction and the statistical analysis of lattice systems. Journal of
the Royal Statistical Society B 36(2).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self, override

import numpy as np
import pytensor.tensor as pt
import scipy
from numpy.polynomial import Chebyshev
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array, diags_array

from pymc_conjugate.arrays import ArrayOrFloat, get_namespace, is_symbolic
from pymc_conjugate.blocks.gaussian.bases import Basis, CumulativeSum, build_subtree_basis
from pymc_conjugate.blocks.gaussian.terms import (
    GaussianTerm,
    Parameters,
    WhitenedRows,
    register_term,
)
from pymc_conjugate.dependence.affine import AffineMapBuilder, SparseAffineMap
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.gaussian.banded import find_band
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import read_adjacency
from pymc_conjugate.graph.model_graph import ModelGraph

# Above this size, interpolation between banded factorisations replaces an eigendecomposition.
_MAX_EIGENVALUE_COUNT = 1_500
_INTERPOLATION_DEGREE = 18


def _read_weights(graph: ModelGraph, rv: Variable, matrix: Variable) -> csr_array:
    if graph.get_parents(matrix):
        raise ConjugacyError(f"the `W` of `{rv.name}` depends on unknowns")
    weights = read_adjacency(graph, matrix)
    if not np.all(weights.data >= 0) or abs(weights - weights.T).max() > 1e-14 * weights.max():
        raise ConjugacyError(f"the `W` of `{rv.name}` is not symmetric and nonnegative")
    return weights


def _combine_neighbours(weights: csr_array, value: SparseAffineMap, sign: int) -> SparseAffineMap:
    """Return one row per edge. Their Gram matrix is ``diag(weights.sum(0)) + sign * weights``."""
    edges = scipy.sparse.tril(weights, format="coo")
    scale = np.sqrt(edges.data / np.where(edges.row == edges.col, 2, 1))
    endpoints = value.rows[..., np.column_stack([edges.row, edges.col])]
    return value.sum_rows(endpoints, scale[:, None] * [1, sign])


def _stack_rows(builder: AffineMapBuilder, *maps: SparseAffineMap) -> SparseAffineMap:
    matrix = scipy.sparse.vstack([*map(builder.pad_columns, maps)], format="csr")
    return SparseAffineMap((matrix.shape[0],), matrix)


class _LogDeterminant:
    """``log det(I - alpha * weights)``, for a matrix with eigenvalues between -1 and 1.

    It is analytic in ``t = arctanh(alpha)`` within ``pi / 2`` of the real axis. On an interval of
    unit length, the error of Chebyshev interpolation therefore falls by a factor of 6.4 per degree
    (Trefethen 2013, Approximation Theory and Approximation Practice, theorem 8.2).
    """

    def __init__(self, weights: csr_array) -> None:
        self._band = find_band(weights)
        self._entries = weights[self._band.original_indices]
        self._interpolants: dict[float, Chebyshev] = {}

    def _factorize_at(self, t: np.ndarray) -> np.ndarray:
        identity = self._band.row == self._band.column
        factors = (self._band.factorize(identity - x * self._entries[None]) for x in np.tanh(t))
        return np.array([2 * np.log(x[..., 0]).sum() for x in factors])

    def __call__(self, alpha: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            t = np.arctanh(alpha, dtype=float)
        starts, result = np.floor(t), np.full(len(t), np.nan)
        for start in np.unique(starts[np.isfinite(t)]):
            if start not in self._interpolants:
                self._interpolants[start] = Chebyshev.interpolate(
                    self._factorize_at, _INTERPOLATION_DEGREE, [start, start + 1]
                )
            result[starts == start] = self._interpolants[start](t[starts == start])
        return result


@register_term("CAR")
@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalAutoregressiveTerm(GaussianTerm):
    """Vectors with precision ``tau * (D - alpha * W)``, where ``D`` holds the row sums of ``W``.

    As in PyMC, the normaliser omits ``log det(D / (2 pi)) / 2``, which the evidence adds.
    """

    weights: csr_array
    alpha: Variable
    tau: Variable

    has_leave_one_out = True

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        weights = _read_weights(graph, rv, parameters["W"])
        if not np.all(weights.sum(axis=0) > 0):
            raise ConjugacyError(f"a node of `{rv.name}` has no neighbour in `W`")
        alpha, tau = (parameters[name].astype("float64") for name in ("alpha", "tau"))
        return cls(rv, rv, parameters["mu"], weights=weights, alpha=alpha, tau=tau)

    @override
    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        # D - alpha W = (1 + alpha) / 2 (D - W) + (1 - alpha) / 2 (D + W), a sum of squares.
        parts = [
            builder.multiply(
                _combine_neighbours(self.weights, deviation, sign),
                builder.indexer(pt.sqrt((1 - sign * self.alpha) / 2)),
            )
            for sign in (-1, 1)
        ]
        scale = builder.indexer(pt.sqrt(self.tau))
        rows = _stack_rows(builder, *(builder.multiply(part, scale) for part in parts))
        rows = rows.take(np.concatenate(rows.rows.reshape(2, *parts[0].shape), axis=-1))
        return WhitenedRows(rows, 0.0, [(scale, math.prod(deviation.shape))])

    @override
    def compute_elementwise_log_jacobians(self, point: EvaluationContext) -> list[np.ndarray]:
        log_det = np.asarray(self.compute_log_jacobian(point))
        return [
            log_det / math.prod(self.get_shape(point.graph)),
            np.log(point[self.tau]) / 2,
            np.log(self.weights.sum(axis=0))[None] / 2,
        ]

    @cached_property
    def _normalized_weights(self) -> csr_array:
        scale = diags_array(self.weights.sum(axis=0) ** -0.5)
        return csr_array(scale @ self.weights @ scale)

    @cached_property
    def _eigenvalues(self) -> np.ndarray:
        return np.linalg.eigvalsh(self._normalized_weights.toarray()).clip(-1, 1)

    @cached_property
    def _log_determinant(self) -> _LogDeterminant:
        return _LogDeterminant(self._normalized_weights)

    @override
    def compute_log_jacobian(self, point: EvaluationContext) -> ArrayOrFloat:
        alpha, size = point[self.alpha].reshape((-1,)), self.weights.shape[0]
        xp = get_namespace(alpha)
        if size <= _MAX_EIGENVALUE_COUNT or is_symbolic(alpha):
            log_det = xp.log1p(-alpha[:, None] * self._eigenvalues).sum(axis=1)
        else:
            log_det = self._log_determinant(alpha)
        vector_count = math.prod(self.get_shape(point.graph)[:-1])
        return xp.where(abs(alpha) < 1, vector_count * log_det / 2, -np.inf)


@register_term("ICAR")
@dataclass(frozen=True, eq=False, kw_only=True)
class IntrinsicAutoregressiveTerm(GaussianTerm):
    """Normal differences between neighbours, and a normal sum with standard deviation ``sum_sd``.

    As in PyMC, only the sum has a normaliser, so there is no ``log(sigma)`` in the density.
    """

    weights: csr_array
    sum_sd: Variable

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        if rv.ndim != 1 or len(graph.get_shape(rv)) != 1:
            raise ConjugacyError(f"PyMC's density of `{rv.name}` is defined only for one vector")
        weights, sigma = _read_weights(graph, rv, parameters["W"]), parameters["sigma"]
        return cls(
            rv,
            rv,
            sigma=sigma,
            log_jacobian=pt.where(sigma > 0, np.float64(0), -np.inf),
            weights=weights,
            sum_sd=parameters["zero_sum_stdev"].astype("float64") * weights.shape[0],
        )

    @override
    def build_basis(self, graph: ModelGraph, cumsum: CumulativeSum | None) -> Basis:
        # With the elements as coordinates, the row of their sum would make the precision dense.
        return build_subtree_basis(self.weights)

    @override
    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        differences = super().whiten(builder, _combine_neighbours(self.weights, deviation, -1))
        scale = builder.indexer.index_reciprocal(self.sum_sd)
        total = builder.multiply(_sum_elements(builder, deviation), scale)
        return WhitenedRows(_stack_rows(builder, differences.rows, total), 1.0, [(scale, 1.0)])


def _sum_elements(builder: AffineMapBuilder, vector: SparseAffineMap) -> SparseAffineMap:
    """Return the sum as one row, without the coordinates whose coefficients cancel."""
    sums, magnitudes = vector.matrix.sum(axis=0), abs(vector.matrix).sum(axis=0)
    is_cancelled = builder.find_cancelled(np.arange(len(sums)), sums, magnitudes)
    return SparseAffineMap((1,), csr_array(np.where(is_cancelled, 0.0, sums)[None]))
