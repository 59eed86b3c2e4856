"""Time series that consist of Gaussian initial values and Gaussian innovations.

Their precision is banded: Rue, H. and Held, L. (2005). Gaussian Markov Random Fields, chapter 1.
"""

from dataclasses import dataclass
from typing import Self, override

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import pad_after_batch
from pymc_conjugate.blocks.gaussian.terms import (
    GaussianTerm,
    Parameters,
    WhitenedRows,
    build_gaussian_term,
    register_term,
    subtract_expression,
)
from pymc_conjugate.dependence.affine import AffineMapBuilder, SparseAffineMap
from pymc_conjugate.dependence.indexed import IndexedExpression
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_autoregression_parts, get_random_walk_parts
from pymc_conjugate.graph.model_graph import ModelGraph


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesTerm(GaussianTerm):
    """A series whose first ``order`` values follow ``initial``.

    The later values, less a linear function of their lags, follow ``innovations``. The parameters
    of both terms have time on the axis that `get_time_axis` returns.
    """

    initial: GaussianTerm
    innovations: GaussianTerm
    order: int

    is_time_series = True
    has_leave_one_out = True

    @property
    @override
    def origin(self) -> None:
        return None

    def get_time_axis(self, ndim: int) -> int:
        """Return the axis of time in the parameters of ``initial`` and ``innovations``."""
        raise NotImplementedError

    def subtract_lags(
        self, builder: AffineMapBuilder, series: SparseAffineMap, later: SparseAffineMap
    ) -> SparseAffineMap:
        """Return the innovations of the ``later`` values of ``series``."""
        raise NotImplementedError

    @override
    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        axis = self.get_time_axis(len(deviation.shape))
        series = deviation.take(np.moveaxis(deviation.rows, -self.support_ndim, axis))
        first, later = map(series.take, np.split(series.rows, [self.order], axis))
        head = _whiten_value(builder, self.initial, first)
        tail = _whiten_value(builder, self.innovations, self.subtract_lags(builder, series, later))
        matrix = scipy.sparse.vstack([builder.pad_columns(x.rows) for x in (head, tail)], "csr")
        indices = np.concatenate([head.rows.rows, tail.rows.rows + head.rows.rows.size], axis)
        stacked = SparseAffineMap((indices.size,), matrix)
        rows = stacked.take(np.moveaxis(indices, axis, -self.support_ndim))
        return WhitenedRows(rows, head.rank + tail.rank, head.diagonals + tail.diagonals)

    @override
    def compute_elementwise_log_jacobians(self, point: EvaluationContext) -> list[np.ndarray]:
        shape = self.get_shape(point.graph)
        axis, time_axis = 1 + self.get_time_axis(len(shape)), -self.support_ndim
        total = np.zeros((len(point), *shape))
        parts = np.split(np.moveaxis(total, time_axis, axis), [self.order], axis)
        for part, term in zip(parts, (self.initial, self.innovations), strict=True):
            for addend in term.compute_elementwise_log_jacobians(point):
                part += pad_after_batch(addend, len(shape))
        return [total]


def _whiten_value(
    builder: AffineMapBuilder, term: GaussianTerm, value: SparseAffineMap
) -> WhitenedRows:
    if term.origin is not None:
        value = subtract_expression(builder, value, term.origin)
    return term.whiten(builder, value)


@register_term("AR")
@dataclass(frozen=True, eq=False, kw_only=True)
class AutoregressiveTerm(SeriesTerm):
    """An autoregression along the last axis. ``rho`` is None if the mean includes the lags."""

    rho: Variable | None

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        initial, order = get_autoregression_parts(rv)
        return cls(
            rv,
            rv,
            parameters["mu"],
            initial=build_gaussian_term(graph, initial),
            innovations=GaussianTerm.from_variable(graph, rv, parameters),
            order=order,
            rho=parameters.get("rho"),
        )

    @override
    def get_time_axis(self, ndim: int) -> int:
        return ndim - 1

    @override
    def subtract_lags(
        self, builder: AffineMapBuilder, series: SparseAffineMap, later: SparseAffineMap
    ) -> SparseAffineMap:
        if self.rho is None:
            return later
        source, index, scale = builder.indexer(self.rho)
        shape = builder.graph.get_shape(self.rho)
        weights = (np.broadcast_to(x, shape)[..., None, :] for x in (index, -scale))
        lags = np.arange(self.order, series.shape[-1])[:, None] - np.arange(1, self.order + 1)
        coefficients = IndexedExpression(source, *weights)
        lagged = builder.build_weighted_sum(series, series.rows[..., lags], coefficients)
        return builder.add(later, lagged)


@register_term("MvGaussianRandomWalk")
class MultivariateWalkTerm(SeriesTerm):
    """A random walk of vectors, with time on the second last axis."""

    @classmethod
    @override
    def from_variable(cls, graph: ModelGraph, rv: Variable, parameters: Parameters) -> Self:
        initial, innovations = (build_gaussian_term(graph, x) for x in get_random_walk_parts(rv))
        return cls(rv, rv, parameters["mu"], initial=initial, innovations=innovations, order=1)

    @override
    def get_time_axis(self, ndim: int) -> int:
        return 0

    @override
    def subtract_lags(
        self, builder: AffineMapBuilder, series: SparseAffineMap, later: SparseAffineMap
    ) -> SparseAffineMap:
        shape, matrix = series.take(series.rows[:-1])
        return builder.add(later, SparseAffineMap(shape, -matrix))
