"""Compress a least-squares system to a few rows with the same cross-products.

Tall systems use a pivoted Cholesky factor of the Gram matrix. Nearly dependent columns are refined
from the rows, as in Björck (1987), "Stability analysis of the method of seminormal equations for
linear least squares problems".
"""

from functools import lru_cache
from typing import cast

import numpy as np
import scipy

from pymc_conjugate.arrays import Array, is_sparse, is_symbolic
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.formulas.linalg import concatenate_matrices
from pymc_conjugate.memory import require_memory

type DesignMatrix = np.ndarray | scipy.sparse.sparray

# The Gram matrix resolves a column whose residual on the others has this relative squared norm.
_PIVOT_TOLERANCE = 1e-4
_CHUNK_ELEMENTS, _RESIDUAL_CHUNK_ELEMENTS = 2**16, 2**20


def compress_rows(design: Array, target: Array) -> tuple[Array, Array]:
    """Return at most as many rows as columns. Tensors are unchanged: this has no gradient."""
    if is_symbolic(design, target):
        return design, target
    height, width = design.shape[-2:]
    columns = width + target.shape[-1]
    if height <= columns:
        return to_dense(design), target
    if is_sparse(design) or (design.ndim == target.ndim == 2 and height >= max(4 * columns, 512)):
        r_factor = _factor_gram_matrix(design, np.asarray(target))
    else:
        r_factor = compute_r_factor(concatenate_matrices(design, target, axis=-1))
    return r_factor[..., :width], r_factor[..., width:]


def to_dense(matrix: DesignMatrix) -> np.ndarray:
    if not is_sparse(matrix):
        return matrix
    require_memory(f"a dense copy of a sparse matrix of shape {matrix.shape}", *matrix.shape)
    return cast(scipy.sparse.sparray, matrix).toarray()


def compute_r_factor(rows: Array) -> np.ndarray:
    """The triangular factor of a QR decomposition."""
    if rows.ndim > 2 or not 0 < rows.size <= 2**13:
        return np.linalg.qr(rows, mode="r")
    # On a small matrix NumPy's wrapper takes longer than the factorisation.
    packed = scipy.linalg.lapack.dgeqrf(rows)[0][: rows.shape[1]]
    return packed * _make_upper_mask(packed.shape)


@lru_cache(maxsize=16)
def _make_upper_mask(shape: tuple[int, int]) -> np.ndarray:
    return np.asfortranarray(np.triu(np.ones(shape)))


def _compute_cross_products(design: DesignMatrix, target: np.ndarray) -> np.ndarray:
    width, columns = design.shape[1], design.shape[1] + target.shape[1]
    require_memory(f"the cross-products of {columns:,} columns", 4, columns, columns)
    gram = np.zeros((columns, columns))
    # Rows that fit in the cache are fetched once for both products.
    step = len(target) if is_sparse(design) else max(_CHUNK_ELEMENTS // columns, 8 * columns)
    for chunk in iterate_chunks(len(target), step):
        rows = design[chunk]
        gram[:width, :width] += to_dense(rows.T @ rows)
        gram[width:, :width] += target[chunk].T @ rows
    gram[:width, width:] = gram[width:, :width].T
    gram[width:, width:] = target.T @ target
    return gram


def _factor_gram_matrix(design: DesignMatrix, target: np.ndarray) -> np.ndarray:
    """Factor the Gram matrix, and reread the rows only for nearly dependent columns."""
    gram = _compute_cross_products(design, target)
    if not np.isfinite(gram).all():
        return np.full_like(gram, np.nan)
    r_factor = np.zeros_like(gram)
    nonzero_columns = np.flatnonzero(gram.diagonal())
    if not len(nonzero_columns):
        return r_factor
    norms = np.sqrt(gram.diagonal()[nonzero_columns])
    normalized = gram[nonzero_columns][:, nonzero_columns] / norms / norms[:, None]
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(normalized, tol=_PIVOT_TOLERANCE)
    order = nonzero_columns[pivots - 1]
    r_factor[:rank, order] = np.triu(factor[:rank]) * norms[pivots - 1]
    if rank < len(nonzero_columns):
        _refine_dependent_columns(design, target, r_factor, order[:rank], order[rank:])
    return r_factor


def _refine_dependent_columns(
    design: DesignMatrix,
    target: np.ndarray,
    r_factor: np.ndarray,
    independent: np.ndarray,
    dependent: np.ndarray,
) -> None:
    """Complete ``r_factor`` from the residuals of ``dependent`` on ``independent`` columns."""
    rank, width = len(independent), design.shape[1]
    leading_block, solve = r_factor[:rank, independent], scipy.linalg.solve_triangular
    step = max(_RESIDUAL_CHUNK_ELEMENTS // len(dependent), len(dependent))
    chunks = list(iterate_chunks(len(target), step))
    combination = np.zeros((len(r_factor), len(dependent)))
    combination[dependent, np.arange(len(dependent))] = 1.0
    combination[independent] = -solve(leading_block, r_factor[:rank, dependent])

    def compute_residuals(rows: slice) -> np.ndarray:
        return design[rows] @ combination[:width] + target[rows] @ combination[width:]

    cross_products = np.zeros_like(combination)
    for rows in chunks:
        chunk_residuals = compute_residuals(rows)
        cross_products += np.concatenate(
            [design[rows].T @ chunk_residuals, target[rows].T @ chunk_residuals]
        )
    correction = solve(leading_block, cross_products[independent], trans="T")
    r_factor[:rank, dependent] += correction
    combination[independent] -= solve(leading_block, correction)
    trailing_block = np.empty((0, len(dependent)))
    for rows in chunks:
        trailing_block = compute_r_factor(np.concatenate([trailing_block, compute_residuals(rows)]))
    r_factor[rank : rank + len(trailing_block), dependent] = trailing_block
