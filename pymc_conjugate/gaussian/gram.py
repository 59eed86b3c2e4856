"""The Gram matrix of sparse rows, as a constant linear map of products of coefficients.

A *node* is a coordinate, or one of the constants that the right-hand sides multiply. Each column
of the rows is one node times one *coefficient*, which depends on the point. The entry for nodes
``u <= v`` of the symmetric Gram matrix has the *key* ``u * node_count + v``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from scipy.sparse import coo_array, csr_array, diags_array

from pymc_conjugate.arrays import Array, get_namespace, get_shape, is_symbolic
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.sparse import (
    build_csr,
    compute_row_indices,
    factorize_rows,
    multiply_sparse,
)

_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 1 << 17, 2048
_MAX_TARGET_COLUMNS = 20


def encode_entry_keys(u: np.ndarray, v: np.ndarray, node_count: int) -> np.ndarray:
    """Return the keys of the entries between nodes ``u`` and ``v``, in either order."""
    return np.minimum(u, v).astype(np.int64) * node_count + np.maximum(u, v)


class ScaledColumns(NamedTuple):
    """A sparse matrix whose column ``j`` multiplies ``node[j]`` and ``coefficient[j]``."""

    matrix: csr_array
    node: np.ndarray
    coefficient: np.ndarray


class GramEntries(NamedTuple):
    """Entry ``keys[i]`` gains ``values[i]`` times product ``product_index[i]`` of ``gram``."""

    gram: Gram
    keys: np.ndarray
    product_index: np.ndarray
    values: np.ndarray


class SparseGram(NamedTuple):
    """The products of a precomputed Gram matrix, which add to ``addend_count`` entries in all.

    Product ``p`` is that of the coefficients ``first[p]`` and ``second[p]``.
    """

    first: np.ndarray
    second: np.ndarray
    addend_count: int

    def compute_products(self, coefficients: Array) -> Array:
        """Map shape (coefficient, batch) to (product, batch)."""
        return coefficients.take(self.first, axis=0) * coefficients.take(self.second, axis=0)

    def compute_vjp(self, coefficients: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Return the vector-Jacobian product of `compute_products`."""
        first, second = (
            build_scatter_matrix(index, len(coefficients)) for index in (self.first, self.second)
        )
        first_gradient = first @ (cotangent * coefficients[self.second])
        return first_gradient + second @ (cotangent * coefficients[self.first])

    @property
    def product_count(self) -> int:
        return len(self.first)

    @property
    def cost(self) -> float:
        return 2.0 * self.product_count + self.addend_count


def _compute_gram_matrix(matrix: csr_array) -> coo_array:
    height, width = matrix.shape
    if matrix.nnz < 0.1 * height * width:
        return (matrix.T @ matrix).tocoo()
    # Above that density, dense BLAS is many times faster.
    total, step = np.zeros((width, width)), max(_BLOCK_ELEMENTS // max(width, 1), _MIN_BLOCK_ROWS)
    for rows in iterate_chunks(height, step):
        block = (matrix if height <= step else matrix[rows]).toarray()
        total += block.T @ block
    return coo_array(total)


def build_sparse_gram(columns: ScaledColumns, node_count: int) -> GramEntries:
    """Multiply the columns once, leaving only their coefficients to be applied at each point."""
    gram = _compute_gram_matrix(columns.matrix)
    is_upper = gram.row <= gram.col
    left, right, values = gram.row[is_upper], gram.col[is_upper], gram.data[is_upper]
    u, v = columns.node[left], columns.node[right]
    # Two columns of one node add to its diagonal entry in both orders.
    values = np.where((u == v) & (left != right), 2.0 * values, values)
    a, b = columns.coefficient[left], columns.coefficient[right]
    first, second = np.minimum(a, b), np.maximum(a, b)
    unique_indices, product_index = factorize_rows(first, second)
    keys = encode_entry_keys(u, v, node_count)
    products = SparseGram(first[unique_indices], second[unique_indices], len(values))
    return GramEntries(products, keys, product_index, values)


class DenseGram(NamedTuple):
    """A Gram matrix that BLAS recomputes at each point, for rows that share few coefficients.

    It has the interface of `SparseGram`, and each entry is one product.

    Attributes
    ----------
    row_map : csr_array
        Maps the coefficients to the flattened rows, which are dense over ``width`` nodes.
    upper_indices : ndarray
        The flat index of each product's entry in the ``width`` by ``width`` Gram matrix.
    """

    row_map: csr_array
    width: int
    upper_indices: np.ndarray

    def _compute_rows(self, coefficients: Array) -> Array:
        flat = multiply_sparse(self.row_map, coefficients).T
        shape = get_shape(coefficients)[1], self.row_map.shape[0] // self.width, self.width
        return (flat if is_symbolic(flat) else np.ascontiguousarray(flat)).reshape(shape)

    def compute_products(self, coefficients: Array) -> Array:
        """Map shape (coefficient, batch) to (product, batch)."""
        batch_size, rows = get_shape(coefficients)[1], self._compute_rows(coefficients)
        gram = (rows.mT @ rows).reshape((batch_size, self.width**2))
        return gram.take(self.upper_indices, axis=1).T

    def compute_vjp(self, coefficients: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Return the vector-Jacobian product of `compute_products`."""
        upper = (build_scatter_matrix(self.upper_indices, self.width**2) @ cotangent).T
        upper = upper.reshape(-1, self.width, self.width)
        row_gradient = self._compute_rows(coefficients) @ (upper + upper.mT)
        return self.row_map.T @ row_gradient.reshape(len(row_gradient), -1).T

    @property
    def product_count(self) -> int:
        return len(self.upper_indices)

    @property
    def cost(self) -> float:
        height = self.row_map.shape[0] // self.width
        return _estimate_dense_gram_cost(self.row_map.nnz, height, self.width)


type Gram = SparseGram | DenseGram


def build_dense_gram(columns: ScaledColumns, node_count: int) -> GramEntries:
    """Prepare to evaluate the rows densely, over the nodes that they use."""
    matrix = columns.matrix
    nodes, dense_column = np.unique(columns.node[matrix.indices], return_inverse=True)
    width = len(nodes)
    flat_index = compute_row_indices(matrix) * width + dense_column
    row_map = csr_array(
        (matrix.data, (flat_index, columns.coefficient[matrix.indices])),
        shape=(matrix.shape[0] * width, columns.coefficient.max() + 1),
    )
    u, v = np.triu_indices(width)
    keys = encode_entry_keys(nodes[u], nodes[v], node_count)
    gram = DenseGram(row_map, width, u * width + v)
    return GramEntries(gram, keys, np.arange(len(keys)), np.ones(len(keys)))


def _estimate_dense_gram_cost(entry_count: int, height: int, width: int) -> float:
    return entry_count + height * width * (2.0 + width / 30) + 3.0 * width**2


def is_dense_gram_cheaper(columns: ScaledColumns) -> bool:
    """Whether a `DenseGram` takes fewer operations per point than a `SparseGram`."""
    matrix = columns.matrix
    is_used = np.bincount(matrix.indices, minlength=matrix.shape[1]) > 0
    used_count, width = is_used.sum(), len(np.unique(columns.node[is_used]))
    # Columns that many rows share have far fewer distinct products than pairs of entries.
    if matrix.nnz > 3 * used_count or used_count <= 4 * width:
        return False
    pair_count = min((np.diff(matrix.indptr).astype(float) ** 2).sum(), float(used_count) ** 2) / 2
    return bool(_estimate_dense_gram_cost(matrix.nnz, matrix.shape[0], width) < 3 * pair_count)


def merge_entries(
    parts: Sequence[GramEntries], extra_keys: np.ndarray
) -> tuple[np.ndarray, csr_array, np.ndarray]:
    """Form the union of the keys of ``parts`` and ``extra_keys``.

    Returns
    -------
    keys : ndarray
        The sorted union.
    entry_map : csr_array
        Maps the concatenated products of ``parts`` to the entries of their sum.
    extra_indices : ndarray
        The index of each of ``extra_keys`` in ``keys``.
    """
    all_keys = np.concatenate([*(part.keys for part in parts), extra_keys])
    keys, key_index = np.unique(all_keys, return_inverse=True)
    offsets = np.cumsum([0, *(part.gram.product_count for part in parts)])
    columns = np.concatenate(
        [part.product_index + offset for part, offset in zip(parts, offsets[:-1], strict=True)]
    )
    values = np.concatenate([part.values for part in parts])
    entries = values, (key_index[: len(columns)], columns)
    matrix = csr_array(entries, shape=(len(keys), offsets[-1]))
    entry_map = build_csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
    return keys, entry_map, key_index[len(columns) :]


class GramAssembly(NamedTuple):
    """A sum of Gram matrices, with entries ``entry_map @ compute_products(coefficients)``."""

    keys: np.ndarray
    entry_map: csr_array
    grams: tuple[Gram, ...]

    def compute_products(self, coefficients: Array) -> Array:
        """Map shape (coefficient, batch) to (product, batch)."""
        parts = [gram.compute_products(coefficients) for gram in self.grams]
        return get_namespace(*parts).concatenate(parts, axis=0) if len(parts) > 1 else parts[0]

    @property
    def cost(self) -> float:
        return sum(gram.cost for gram in self.grams)


def _merge_repeated_rows(matrix: csr_array, is_coordinate: np.ndarray) -> list[csr_array]:
    """Return matrices with the same total Gram matrix, merging rows that differ only in targets.

    Repeated measurements of a Gaussian process then add no cost per point.
    """
    design, targets = (matrix @ diags_array(mask * 1.0) for mask in (is_coordinate, ~is_coordinate))
    row_hashes = design @ np.random.default_rng(0).random(len(is_coordinate))
    unique_indices, codes = factorize_rows(row_hashes)
    is_beneficial = (
        len(unique_indices) < 0.8 * len(codes)
        and len(np.unique(targets.indices)) <= _MAX_TARGET_COLUMNS
    )
    if not is_beneficial or (design != design[unique_indices[codes]]).nnz:
        return [matrix]
    counts = np.bincount(codes)
    means = diags_array(1 / counts) @ build_scatter_matrix(codes, len(counts)).tocsr() @ targets
    return [diags_array(counts**0.5) @ (design[unique_indices] + means), targets - means[codes]]


def assemble_gram(
    matrices: Sequence[csr_array],
    node: np.ndarray,
    coefficient: np.ndarray,
    size: int,
    node_count: int,
) -> GramAssembly:
    """Prepare the sum of the Gram matrices of ``matrices``.

    They share their columns, which ``node`` and ``coefficient`` describe. The first ``size`` nodes
    are coordinates. Every diagonal entry has a key, even if it is zero.
    """
    sparse_matrices, dense_grams = [csr_array((0, len(node)))], []
    is_coordinate = node < size
    # Rows cost time per point only if coordinates have many coefficients each, as they do when a
    # Cholesky factor multiplies them.
    if is_coordinate.sum() > 4 * size > 0:
        matrices = [
            merged.tocsr()
            for matrix in matrices
            for merged in _merge_repeated_rows(matrix, is_coordinate)
        ]
    for matrix in matrices:
        if is_dense_gram_cheaper(columns := ScaledColumns(matrix, node, coefficient)):
            dense_grams.append(build_dense_gram(columns, node_count))
        else:
            sparse_matrices.append(matrix)
    stacked = ScaledColumns(scipy.sparse.vstack(sparse_matrices, format="csr"), node, coefficient)
    parts = [build_sparse_gram(stacked, node_count), *dense_grams]
    keys, entry_map, _ = merge_entries(parts, np.arange(node_count) * (node_count + 1))
    return GramAssembly(keys, entry_map, tuple(part.gram for part in parts))
