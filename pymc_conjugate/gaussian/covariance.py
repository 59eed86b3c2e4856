"""Posterior covariances within small blocks of rows, which are their leverages.

An entry of the inverse precision is a derivative of its log determinant. So the selected entries
cost about as much as one factorisation in reverse mode.

Erisman, A. M. and Tinney, W. F. (1975). On computing certain elements of the inverse of a sparse
matrix. Communications of the ACM 18(3).
"""

import numpy as np
from scipy.sparse import csr_array, eye_array

from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.elimination import plan_elimination
from pymc_conjugate.gaussian.factor import CholeskyFactor
from pymc_conjugate.gaussian.gram import encode_entry_keys
from pymc_conjugate.gaussian.ordering import choose_ordering
from pymc_conjugate.gaussian.rows import NO_COORDINATE, FeatureRows, multiply_scalar_factors
from pymc_conjugate.gaussian.sparse import build_csr, compute_row_indices, factorize_rows
from pymc_conjugate.gaussian.system import LinearSolution, LinearSystem

# With more pairs of entries than both limits allow, each point is solved separately.
_MAX_PAIRS_PER_ENTRY, _MAX_PAIRS = 12, 20_000_000


def count_entry_pairs(rows: csr_array, height: int) -> int:
    """Return the number of pairs of stored entries that share a block of ``height`` rows."""
    return int((np.diff(rows.indptr[::height]).astype(np.int64) ** 2).sum())


class RowCovariances:
    """The matrices ``B @ inverse(Q) @ B.T``, for consecutive blocks ``B`` of ``height`` rows.

    For rows of the system itself, these are the diagonal blocks of the hat matrix. With several
    outputs, ``height`` counts the rows of one output.
    """

    def __init__(self, system: LinearSystem, rows: FeatureRows, height: int = 1) -> None:
        output_count = system.partition.output_count
        (features,) = np.nonzero(rows.coordinate != NO_COORDINATE)
        self._matrix = matrix = rows.matrix[::output_count][:, features]
        self._node = rows.coordinate[features] // output_count
        self._factor_indices, self._height = rows.factor_indices[features], height
        self._selected_inverse = None
        if count_entry_pairs(matrix, height) <= max(_MAX_PAIRS_PER_ENTRY * matrix.nnz, _MAX_PAIRS):
            self._selected_inverse = _SelectedInverse(system, matrix, self._node, height)

    def __call__(self, solution: LinearSolution) -> np.ndarray:
        """Return shape (batch, block, height, height)."""
        weights = np.asarray(multiply_scalar_factors(solution.scalar_factors, self._factor_indices))
        if self._selected_inverse:
            return self._selected_inverse(solution, weights)
        return np.array([self._solve_at(solution, x, i) for i, x in enumerate(weights.T)])

    def _solve_at(self, solution: LinearSolution, weights: np.ndarray, index: int) -> np.ndarray:
        """Use triangular solves at one point. Covariances follow from variances by polarisation."""
        indptr, width = np.arange(len(weights) + 1), solution.system.partition.size
        rows = self._matrix @ build_csr(weights.copy(), self._node, indptr, width)
        factor, height = solution.factor.take(np.array([index])), self._height
        if height == 1:
            return factor.compute_variances(rows)[:, None, None]
        sums = np.empty((rows.shape[0] // height, height, height))
        for i, j in zip(*np.triu_indices(height), strict=True):
            sums[:, i, j] = factor.compute_variances(rows[i::height] + rows[j::height])
            sums[:, j, i] = sums[:, i, j]
        variances = np.diagonal(sums, axis1=1, axis2=2) / 4
        return (sums - variances[:, :, None] - variances[:, None]) / 2


class _SelectedInverse:
    """The entries of the inverse for blocks of ``height`` rows, whose columns multiply ``node``."""

    def __init__(
        self, system: LinearSystem, rows: csr_array, node: np.ndarray, height: int
    ) -> None:
        self._height, partition = height, system.partition
        # Enumerate the ordered pairs (left, right) of stored entries within each block.
        row, block_starts = compute_row_indices(rows), rows.indptr[::height]
        pair_counts = np.diff(block_starts)[row // height]
        left = np.repeat(np.arange(rows.nnz), pair_counts)
        offsets = pair_counts.cumsum() - pair_counts - block_starts[row // height]
        right = np.arange(len(left)) - offsets[left]
        a, b = rows.indices[left], rows.indices[right]
        unique_indices, pair = factorize_rows(np.minimum(a, b), np.maximum(a, b))
        self._first, self._second = a[unique_indices], b[unique_indices]
        self._pair_map = csr_array(
            (rows.data[left] * rows.data[right], (row[left] * height + row[right] % height, pair)),
            shape=(rows.shape[0] * height, len(unique_indices)),
        )
        u, v = node[self._first], node[self._second]
        requested_keys = encode_entry_keys(u, v, partition.node_count)
        system_keys, entry_map, _ = system.assembly
        keys = np.union1d(system_keys, requested_keys)
        embedding = build_scatter_matrix(np.searchsorted(keys, system_keys), len(keys))
        self._entry_map = embedding @ entry_map
        ordering = choose_ordering(keys, partition.size, partition.node_count)
        self._plan = plan_elimination(keys, eye_array(len(keys), format="csr"), ordering, partition)
        self._requested_indices = np.searchsorted(keys, requested_keys)
        # The gradient is of half the log determinant, and an off-diagonal key is two entries.
        self._scale = np.where(u == v, 2.0, 1.0)

    def __call__(self, solution: LinearSolution, weights: np.ndarray) -> np.ndarray:
        """Return shape (batch, block, height, height), for ``weights`` of shape (column, batch)."""
        factor = CholeskyFactor(self._plan, self._entry_map @ solution.products)
        gradient = factor.compute_half_log_det_gradient()
        covariances = gradient[self._requested_indices] * self._scale[:, None]
        covariances *= weights[self._first] * weights[self._second]
        shape = weights.shape[1], -1, self._height, self._height
        return (self._pair_map @ covariances).T.reshape(shape)
