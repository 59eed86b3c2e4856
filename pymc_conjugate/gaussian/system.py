"""Sparse weighted least squares, as the integral of a Gaussian density over its coordinates.

Bates, D., Mächler, M., Bolker, B. and Walker, S. (2015). Fitting linear mixed-effects models using
lme4. Journal of Statistical Software 67(1).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array, ArrayOrFloat
from pymc_conjugate.errors import OUTSIDE_DOMAIN, DomainError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.gaussian.elimination import (
    EliminationPlan,
    SystemPartition,
    plan_elimination,
    select_diagonal,
)
from pymc_conjugate.gaussian.factor import CholeskyFactor
from pymc_conjugate.gaussian.gram import assemble_gram
from pymc_conjugate.gaussian.ordering import choose_ordering
from pymc_conjugate.gaussian.rows import NO_COORDINATE, multiply_scalar_factors
from pymc_conjugate.gaussian.sparse import build_csr, compute_row_indices, factorize_rows


class LinearSystem:
    """The density ``exp(-|rows| ** 2 / 2)`` of some coordinates, prepared for many points.

    Parameters
    ----------
    matrices : sequence of csr_array
        Blocks of standardised residuals, of priors and observations alike, over shared features.
        Each block gets the cheaper of a precomputed and a dense Gram matrix.
    coordinate, factor_indices : ndarray
        The features, as in `FeatureRows`.
    partition : SystemPartition
        With several outputs, rows and coordinates are interleaved by output, and all outputs must
        have the same design.
    row_groups : sequence of ndarray, optional
        For each block, the group of each row of one output. Required if there are several groups
        or outputs.
    uncoupled : ndarray, optional
        Coordinates whose mutual entries are only rounding error, and are dropped.

    Raises
    ------
    DomainError
        If the Gram matrix is not finite.
    """

    def __init__(
        self,
        matrices: Sequence[csr_array],
        coordinate: np.ndarray,
        factor_indices: np.ndarray,
        partition: SystemPartition,
        row_groups: Sequence[np.ndarray] | None = None,
        uncoupled: np.ndarray | None = None,
    ) -> None:
        self.partition, self._uncoupled = partition, uncoupled
        self.row_entry_count = sum(matrix.nnz for matrix in matrices)
        if partition.group_count * partition.output_count == 1:
            columns = _assign_columns(matrices, coordinate, partition)
        else:
            assert row_groups is not None
            columns = _assign_grouped_columns(matrices, coordinate, partition, row_groups)
        matrices, node, column_factors = _merge_columns(columns, factor_indices)
        del columns
        unique_indices, coefficient = factorize_rows(*column_factors.T)
        self.coefficient_factors = column_factors[unique_indices]
        size, node_count = partition.size, partition.node_count
        self.assembly = assemble_gram(matrices, node, coefficient, size, node_count)
        if uncoupled is not None:
            self._drop_entries(uncoupled)
        if not np.isfinite(self.assembly.entry_map.data).all():
            raise DomainError(OUTSIDE_DOMAIN)
        is_repeated = bool(self.coefficient_factors.any())
        self.ordering = choose_ordering(
            self.assembly.keys, size, node_count, allows_band=True, is_repeated=is_repeated
        )

    def _drop_entries(self, uncoupled: np.ndarray) -> None:
        keys, entry_map, _ = self.assembly
        u, v = np.divmod(keys, self.partition.node_count)
        is_dropped = np.isin(u, uncoupled) & np.isin(v, uncoupled) & (u != v)
        self._max_dropped = abs(entry_map[is_dropped]).max(axis=0).toarray().ravel()
        self.assembly = self.assembly._replace(
            keys=keys[~is_dropped], entry_map=entry_map[~is_dropped]
        )

    @cached_property
    def plan(self) -> EliminationPlan:
        keys, entry_map, _ = self.assembly
        return plan_elimination(keys, entry_map, self.ordering, self.partition)

    @property
    def cost(self) -> float:
        """The estimated time of `factorize`, in nanoseconds per point."""
        # Planning a very wide system is slow, so use the ordering's estimate for one.
        if self.ordering.cost > 3e6 and len(self.ordering.dense_indices) > 500:
            return self.assembly.cost + self.ordering.cost
        return self.assembly.cost + self.plan.cost

    @cached_property
    def diagonal_map(self) -> csr_array:
        """Maps the products to the diagonal of the Gram matrix."""
        (keys, entry_map, _), node_count = self.assembly, self.partition.node_count
        return select_diagonal(keys, entry_map, np.arange(node_count), node_count)

    @cached_property
    def magnitude_map(self) -> csr_array:
        """The absolute `diagonal_map` in the order of elimination, without the first level."""
        constants = np.arange(self.partition.size, self.partition.node_count)
        nodes = [*self.ordering.levels[1:], self.ordering.dense_indices, constants]
        return abs(self.diagonal_map)[np.concatenate(nodes)]

    @cached_property
    def band_magnitude_map(self) -> csr_array:
        """The absolute `diagonal_map` of the band's coordinates, which `magnitude_map` omits."""
        assert self.ordering.band
        return abs(self.diagonal_map)[self.ordering.band.order]

    def compute_products(self, scalar_factors: Array) -> Array:
        """Return the products of coefficients, which ``assembly.entry_map`` maps to entries."""
        with np.errstate(all="ignore"):
            coefficients = multiply_scalar_factors(scalar_factors, self.coefficient_factors)
            return self.assembly.compute_products(coefficients)

    def estimate_truncation_error(self, products: np.ndarray) -> np.ndarray | float:
        """Bound the dropped entries, in units of the rounding error of the diagonal."""
        if self._uncoupled is None:
            return 0.0
        min_diagonal = (self.diagonal_map[self._uncoupled] @ products).min(axis=0)
        return self._max_dropped @ np.abs(products) / min_diagonal / np.finfo(float).eps

    def factorize(self, scalar_factors: Array) -> LinearSolution:
        """Factor the precision at each point of ``scalar_factors``, of shape (factor, batch).

        A PyTensor variable, whose batch must have length 1, gives a graph of the log marginal.
        """
        products = self.compute_products(scalar_factors)
        with np.errstate(all="ignore"):
            factor = CholeskyFactor(self.plan, products)
        return LinearSolution(self, scalar_factors, products, factor)


@dataclass(frozen=True, eq=False)
class LinearSolution:
    """A factored system at a batch of points.

    Vectors over the coordinates have axes (coordinate, output, batch). ``factor.solve`` applies
    the posterior covariance, and ``factor.unwhiten`` maps standard normal values to draws.
    """

    system: LinearSystem
    scalar_factors: Array
    products: Array
    factor: CholeskyFactor

    def compute_log_scale(self, log_normalizer: ArrayOrFloat = 0.0) -> Array:
        """Return what the log marginal would be if the residual sum of squares were zero."""
        size, output_count = self.system.partition.size, self.system.partition.output_count
        log_volume = size * output_count * LOG_2PI / 2
        return log_normalizer + log_volume - output_count * self.factor.half_log_det

    def compute_log_marginal(self, log_normalizer: ArrayOrFloat = 0.0) -> Array:
        """Return the log of the integral of ``exp(log_normalizer - |rows| ** 2 / 2)``."""
        sum_of_squares = linalg.diagonal(self.factor.residual).sum(axis=(1, 2))
        return self.compute_log_scale(log_normalizer) - sum_of_squares / 2

    def compute_mean(self) -> np.ndarray:
        """Return the posterior mean of the coordinates."""
        return self.factor.compute_mean()

    def compute_error_amplification(self, floor: float) -> np.ndarray:
        """Return the factor by which cancellation amplifies rounding error, at each point.

        It is the largest ratio of a diagonal entry to its pivot. The residual sums of squares
        count as pivots, with ``floor`` added because errors far below it have no effect.
        """
        with np.errstate(all="ignore"):
            ratios = self.compute_pivot_ratios(floor)
            if ratios.shape[1] < 16:  # NumPy is slow to reduce many short rows.
                ratios = np.asfortranarray(ratios)
            ratios = np.maximum(ratios.max(axis=0), self.estimate_band_amplification())
            ratios += self.system.estimate_truncation_error(np.asarray(self.products))
        return np.nan_to_num(ratios, nan=np.inf, posinf=np.inf)

    def compute_pivot_ratios(self, floor: float) -> np.ndarray:
        """Return the amplification of each row of ``magnitude_map``. The constants are last."""
        residual = linalg.diagonal(self.factor.residual)
        residual = np.maximum(residual.reshape(len(residual), -1).T, 0.0) + floor
        steps = self.factor.iterate_pivots(skip=1, omits_band=True)
        pivots = np.concatenate([*(x for _, x in steps), residual])
        with np.errstate(all="ignore"):
            return (self.system.magnitude_map @ np.abs(self.products)) / pivots

    def estimate_band_amplification(self) -> np.ndarray | float:
        """Return the error amplification among the band's coordinates, or 0 if there is no band."""
        if not self.system.ordering.band:
            return 0.0
        magnitudes = self.system.band_magnitude_map @ np.abs(self.products)
        return self.factor.estimate_band_amplification(magnitudes)


class _ColumnAssignment(NamedTuple):
    """Blocks of rows, the column of each stored entry, and each column's feature and node."""

    matrices: Sequence[csr_array]
    entry_columns: list[np.ndarray]
    feature: np.ndarray
    node: np.ndarray


def _assign_columns(
    matrices: Sequence[csr_array], coordinate: np.ndarray, partition: SystemPartition
) -> _ColumnAssignment:
    """Give each used feature a column, for a system with one constant node."""
    is_used = np.zeros(len(coordinate), dtype=bool)
    for matrix in matrices:
        is_used[matrix.indices] = True
    (feature,), column = np.nonzero(is_used), (np.cumsum(is_used) - 1).astype(np.int32)
    node = np.where(coordinate[feature] == NO_COORDINATE, partition.size, coordinate[feature])
    return _ColumnAssignment(matrices, [column[x.indices] for x in matrices], feature, node)


def _assign_grouped_columns(
    matrices: Sequence[csr_array],
    coordinate: np.ndarray,
    partition: SystemPartition,
    row_groups: Sequence[np.ndarray],
) -> _ColumnAssignment:
    """Merge the outputs into one row, with each target at its group's and output's constant."""
    output_count = partition.output_count
    merged, features, nodes = [], [], []
    for matrix, row_group in zip(matrices, row_groups, strict=True):
        row, output = np.divmod(compute_row_indices(matrix), output_count)
        entry_coordinate = coordinate[matrix.indices]
        is_target = entry_coordinate == NO_COORDINATE
        is_kept = is_target | (output == 0)
        constant_node = partition.size + row_group[row] * output_count + output
        nodes.append(np.where(is_target, constant_node, entry_coordinate // output_count)[is_kept])
        features.append(matrix.indices[is_kept])
        indptr = np.searchsorted(row[is_kept], np.arange(matrix.shape[0] // output_count + 1))
        merged.append(build_csr(matrix.data[is_kept], features[-1], indptr, matrix.shape[1]))
    feature, node = np.concatenate(features), np.concatenate(nodes)
    unique_indices, column = factorize_rows(feature, node)
    entry_columns = np.split(column, np.cumsum([len(x) for x in features])[:-1])
    return _ColumnAssignment(merged, entry_columns, feature[unique_indices], node[unique_indices])


def _merge_columns(
    columns: _ColumnAssignment, factor_indices: np.ndarray
) -> tuple[list[csr_array], np.ndarray, np.ndarray]:
    """Return the blocks over distinct columns, and each column's node and scalar factors."""
    column_factors = factor_indices[columns.feature]
    unique_indices, codes = factorize_rows(columns.node, *column_factors.T)
    codes = codes.astype(np.int32)
    matrices = [
        build_csr(matrix.data.copy(), codes[column], matrix.indptr.copy(), len(unique_indices))
        for matrix, column in zip(columns.matrices, columns.entry_columns, strict=True)
    ]
    return matrices, columns.node[unique_indices], column_factors[unique_indices]
