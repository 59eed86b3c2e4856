"""Construction, indexing and multiplication of sparse matrices."""

import math

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array, is_symbolic

# A graph uses a dense product for a matrix with fewer elements than this.
_MIN_SPARSE_ELEMENTS = 400


def build_csr(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int) -> csr_array:
    """Wrap CSR arrays as a float matrix with ``width`` columns, copying only to convert dtypes."""
    # 32-bit indices halve the memory of the largest arrays.
    dtype = np.int32 if max(len(data), width) < 2**31 else np.int64
    arrays = (
        data.astype(float, copy=False),
        indices.astype(dtype, copy=False),
        indptr.astype(dtype, copy=False),
    )
    return csr_array(arrays, shape=(len(indptr) - 1, width))


def compute_row_indices(matrix: csr_array) -> np.ndarray:
    """Return the row index of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def factorize_rows(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encode the rows of a table as integers, in order of first appearance.

    Returns
    -------
    unique_indices : ndarray
        The index of one row with each code.
    codes : ndarray
        The code of each row.
    """
    codes, count = np.zeros(len(columns[0]), dtype=np.int64), min(len(columns[0]), 1)
    for column in columns:
        if len(column) and (column != column[0]).any():
            labels, levels = pd.factorize(column, use_na_sentinel=False)
            if count > 1:
                labels, levels = pd.factorize(codes * len(levels) + labels)
            codes, count = labels, len(levels)
    unique_indices = np.empty(count, dtype=np.int64)
    unique_indices[codes] = np.arange(len(codes))
    return unique_indices, codes


def multiply_sparse(matrix: csr_array, columns: Array) -> Array:
    """Return ``matrix @ columns``. If ``columns`` is a PyTensor variable, it has one column."""
    if not is_symbolic(columns):
        is_dense = columns.shape[1] > 50 and matrix.nnz > max(math.prod(matrix.shape) / 4, 1000)
        return (matrix.toarray() if is_dense else matrix) @ columns
    if math.prod(matrix.shape) < _MIN_SPARSE_ELEMENTS:
        return pt.dot(matrix.toarray(), columns)
    # Gather and scatter-add have gradients on every backend, which sparse products lack.
    entries, column = matrix.tocoo(), columns[:, 0]
    total = pt.zeros(matrix.shape[0])[entries.row].inc(entries.data * column[entries.col])
    return total[:, None]
