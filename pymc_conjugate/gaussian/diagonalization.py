"""Simultaneous diagonalisation, which spares a wide regression a dense factorisation per point.

The precision of its coefficients is ``a * prior + b * gram``, and only ``a`` and ``b`` depend on
the point. One generalised eigendecomposition makes both matrices diagonal.

Golub, G. H. and Van Loan, C. F. (2013). Matrix Computations, 4th edition, section 8.7.
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.sparse import csr_array, diags_array

from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.rows import FeatureRows
from pymc_conjugate.gaussian.sparse import build_csr, factorize_rows
from pymc_conjugate.gaussian.system import LinearSystem
from pymc_conjugate.rounding import MAX_TRUNCATION_AMPLIFICATION

_MIN_SIZE = 30
# The number of points in a typical run, and the nanoseconds per entry to rebuild a system.
_EXPECTED_POINT_COUNT, _ENTRY_COST = 10_000, 200


class Eigenbasis(NamedTuple):
    """The old coordinates at ``indices`` are ``vectors`` times the new ones, preserving volume."""

    indices: np.ndarray
    vectors: np.ndarray

    def build_mixing(self, size: int) -> csr_array:
        """Return the matrix that maps all ``size`` new coordinates to the old ones."""
        embedding = build_scatter_matrix(self.indices, size)
        is_unchanged = ~np.isin(np.arange(size), self.indices)
        return embedding @ csr_array(self.vectors) @ embedding.T + diags_array(is_unchanged * 1.0)

    def transform_rows(self, rows: FeatureRows) -> FeatureRows:
        """Return ``rows`` over the new coordinates. New features follow the existing ones."""
        matrix, coordinate, factor_indices = rows
        size, width = len(self.indices), len(coordinate)
        is_used = np.bincount(matrix.indices, minlength=width) > 0
        is_replaced = is_used & np.isin(coordinate, self.indices)
        (replaced,) = np.nonzero(is_replaced)
        unique_indices, codes = factorize_rows(*factor_indices[replaced].T)
        new_width = width + size * len(unique_indices)
        kept = matrix @ diags_array(~is_replaced * 1.0)
        total = build_csr(kept.data, kept.indices, kept.indptr, new_width)
        # Each distinct product of scalar factors needs one new feature per coordinate.
        for code in range(len(unique_indices)):
            features = replaced[codes == code]
            position = np.searchsorted(self.indices, coordinate[features])
            columns = matrix[:, features] @ build_scatter_matrix(position, size).T
            (nonempty_rows,) = np.nonzero(np.diff(columns.indptr))
            data = (columns[nonempty_rows].toarray() @ self.vectors).ravel()
            indices = np.tile(width + code * size + np.arange(size), len(nonempty_rows))
            indptr = size * np.searchsorted(nonempty_rows, np.arange(matrix.shape[0] + 1))
            total = total + build_csr(data, indices, indptr, new_width)
        new_factors = np.repeat(factor_indices[replaced[unique_indices]], size, axis=0)
        return FeatureRows(
            total,
            np.concatenate([coordinate, np.tile(self.indices, len(unique_indices))]),
            np.concatenate([factor_indices, new_factors]),
        )


def select_diagonalizable(system: LinearSystem) -> np.ndarray | None:
    """Return the coordinates to diagonalise, or None if that would not repay its cost.

    They are the largest set in the dense block whose diagonal entries are combinations of the same
    one or two products.
    """
    partition, dense = system.partition, system.ordering.dense_indices
    if len(dense) < _MIN_SIZE or partition.group_count * partition.output_count > 1:
        return None
    if _EXPECTED_POINT_COUNT * system.ordering.cost < 2 * _ENTRY_COST * system.row_entry_count:
        return None
    rows = system.diagonal_map[dense].sorted_indices()
    (candidates,) = np.nonzero(np.isin(np.diff(rows.indptr), (1, 2)))
    first, last = rows.indptr[candidates], rows.indptr[candidates + 1] - 1
    _, codes = factorize_rows(rows.indices[first], rows.indices[last])
    indices = dense[candidates[codes == np.bincount(codes, minlength=1).argmax()]]
    return indices if len(indices) >= max(len(dense) / 2, _MIN_SIZE) else None


def find_eigenbasis(
    system: LinearSystem, indices: np.ndarray, scalar_factors: np.ndarray
) -> Eigenbasis | None:
    """Diagonalise the precision of the coordinates ``indices``, scaled as at one point.

    Returns None unless that block is dense, positive definite, and a sum of at most two matrices.
    """
    keys, entry_map, _ = system.assembly
    u, v = np.divmod(keys, system.partition.node_count)
    is_in_block = np.isin(u, indices) & np.isin(v, indices)
    block_map, size = entry_map[is_in_block], len(indices)
    used = np.unique(block_map.indices)
    if len(used) > 2 or is_in_block.sum() < size**2 / 4:
        return None
    entries = block_map[:, used].toarray().T * system.compute_products(scalar_factors)[used]
    row, column = (np.searchsorted(indices, nodes[is_in_block]) for nodes in (u, v))
    matrices = np.zeros((len(used), size, size))
    matrices[:, row, column] = matrices[:, column, row] = entries
    try:
        _, vectors = scipy.linalg.eigh(matrices[-1], matrices.sum(axis=0))
    except np.linalg.LinAlgError, ValueError:
        return None
    vectors *= np.exp(-np.linalg.slogdet(vectors)[1] / size)
    return Eigenbasis(indices, vectors)


def is_improvement(
    diagonalized: LinearSystem, original: LinearSystem, scalar_factors: np.ndarray
) -> bool:
    """Whether ``diagonalized`` is accurate at one point, and at least twice as fast."""
    products = np.asarray(diagonalized.compute_products(scalar_factors))
    error = diagonalized.estimate_truncation_error(products)
    is_accurate = bool(np.all(error < MAX_TRUNCATION_AMPLIFICATION))
    return is_accurate and diagonalized.ordering.cost < original.ordering.cost / 2
