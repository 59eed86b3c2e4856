"""The symbolic phase of a sparse Cholesky factorisation that is repeated at many points.

All index arrays and sparse maps are built here, once. `factor.CholeskyFactor` is the numeric phase.

George, A. and Liu, J. W. H. (1981). Computer Solution of Large Sparse Positive Definite Systems.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack

from pymc_conjugate.errors import CostLimitError
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.banded import Band
from pymc_conjugate.gaussian.gram import (
    Gram,
    ScaledColumns,
    build_dense_gram,
    build_sparse_gram,
    encode_entry_keys,
    is_dense_gram_cheaper,
    merge_entries,
)
from pymc_conjugate.gaussian.ordering import (
    MAX_DENSE_SIZE,
    Ordering,
    choose_ordering,
    estimate_band_cost,
    estimate_dense_cost,
)
from pymc_conjugate.gaussian.sparse import compute_row_indices, factorize_rows

_MAX_COMPARED_ROW_LENGTH = 8
_MAX_FUSED_SOURCES = 2


class SystemPartition(NamedTuple):
    """The partition of the coordinates into independent groups.

    Each group has ``output_count`` right-hand sides, and one constant node for each of them. The
    constant nodes are numbered after the coordinates. ``group`` holds each coordinate's group.
    """

    group: np.ndarray
    group_count: int = 1
    output_count: int = 1

    @property
    def size(self) -> int:
        """The number of coordinates per output."""
        return len(self.group)

    @property
    def node_count(self) -> int:
        return self.size + self.group_count * self.output_count

    def get_constant_nodes(self, group: np.ndarray) -> np.ndarray:
        """Return the constant nodes of each group, along a new last axis."""
        return self.size + group[..., None] * self.output_count + np.arange(self.output_count)


class EliminationLevel(NamedTuple):
    """One step, from a vector that determines the matrix to the entries of its Schur complement.

    Equal pivots are computed once. Groups of equal size have equal pivots, so a grouping factor
    with a million groups may cost only as much as its few hundred distinct group sizes.

    Attributes
    ----------
    nodes, pivot_index : ndarray
        The eliminated coordinates, and the index of each one's pivot.
    pivot_map : csr_array
        Maps the vector to the distinct pivots.
    coefficient_source, coefficient_pivot : ndarray
        Coefficient ``i`` is element ``coefficient_source[i]`` of the vector, divided by the square
        root of pivot ``coefficient_pivot[i]``.
    off_diagonal : ScaledColumns
        The rows of the upper Cholesky factor for ``nodes``, without their diagonal.
    gram : SparseGram or DenseGram
        The Gram matrix of those rows.
    carry_map, schur_update : csr_array
        The next vector is ``carry_map @ vector - schur_update @ products``, with the products of
        ``gram``.
    """

    nodes: np.ndarray
    pivot_index: np.ndarray
    pivot_map: csr_array
    coefficient_source: np.ndarray
    coefficient_pivot: np.ndarray
    off_diagonal: ScaledColumns
    gram: Gram
    carry_map: csr_array
    schur_update: csr_array

    @property
    def cost(self) -> float:
        return (
            self.carry_map.nnz
            + self.gram.cost
            + 3 * len(self.coefficient_source)
            + 10 * self.pivot_map.shape[0]
        )


class BandElimination(NamedTuple):
    """The step that eliminates ``band``, and leaves a dense matrix among the ``border`` nodes.

    Attributes
    ----------
    band_indices, border_indices, corner_indices : ndarray
        Indices into the last level's result: of the band's entries, of those between the border
        and the band, and of those within the border.
    signs : ndarray
        A fixed random sign for each of the band's coordinates.
    without_band : callable
        Returns a plan of the same matrix that has only levels and a dense block.
    """

    band: Band
    border: np.ndarray
    band_indices: np.ndarray
    border_indices: np.ndarray
    corner_indices: np.ndarray
    signs: np.ndarray
    without_band: Callable[[], EliminationPlan]


@dataclass(frozen=True, eq=False)
class EliminationPlan:
    """The steps of a factorisation.

    Attributes
    ----------
    entry_map : csr_array or None
        Maps the input to the first level's vector, or to the entries if there is no level. None is
        the identity.
    dense_indices : ndarray
        The coordinates that remain after ``levels`` and ``band_step``.
    dense_block_indices, rhs_indices, constant_block_indices : ndarray
        Indices into the last step's result: of the entries among the remaining coordinates,
        between them and their constant nodes, and among each group's constant nodes. The index one
        past the end denotes a structural zero.
    """

    partition: SystemPartition
    entry_map: csr_array | None
    levels: tuple[EliminationLevel, ...]
    dense_indices: np.ndarray
    dense_block_indices: np.ndarray
    rhs_indices: np.ndarray
    constant_block_indices: np.ndarray
    band_step: BandElimination | None = None

    @cached_property
    def without_band(self) -> EliminationPlan:
        """An equivalent plan for what LAPACK's band routines lack: graphs and selected inverses."""
        return self.band_step.without_band() if self.band_step else self

    @property
    def cost(self) -> float:
        level_cost = sum(level.cost for level in self.levels)
        if step := self.band_step:
            level_cost += estimate_band_cost(step.band, len(step.border))
        return level_cost + estimate_dense_cost(len(self.dense_indices))

    @cached_property
    def transposed_levels(self) -> list[tuple[csr_array, np.ndarray, csr_array]]:
        """Each level's transposed off-diagonal rows, their distinct nodes, and the sum by node."""
        result = []
        for matrix, node, _ in (level.off_diagonal for level in self.levels):
            neighbours, index = np.unique(node, return_inverse=True)
            scatter = csr_array(build_scatter_matrix(index, len(neighbours)))
            result.append((csr_array(matrix.T), neighbours, scatter))
        return result


def _split_entries(keys: np.ndarray, nodes: np.ndarray, node_count: int) -> tuple[np.ndarray, ...]:
    """Classify the entries by whether they involve the independent set ``nodes``.

    Returns the indices of the off-diagonal entries that do; for each of those, the position of its
    node in ``nodes`` and its other node; and the indices of the entries that do not.
    """
    position = np.full(node_count, -1)
    position[nodes] = np.arange(len(nodes))
    u, v = np.divmod(keys, node_count)
    (edges,) = np.nonzero((position[u] >= 0) != (position[v] >= 0))
    (carried,) = np.nonzero((position[u] < 0) & (position[v] < 0))
    u, v = u[edges], v[edges]
    return edges, np.maximum(position[u], position[v]), np.where(position[u] < 0, u, v), carried


def _factorize_sparse_rows(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Apply `factorize_rows` to a sparse matrix. If any row is long, all count as distinct."""
    lengths = np.diff(matrix.indptr)
    if lengths.max() > _MAX_COMPARED_ROW_LENGTH:
        return np.arange(len(lengths)), np.arange(len(lengths))
    matrix.sort_indices()
    row = compute_row_indices(matrix)
    table = np.zeros((2, lengths.max() + 1, len(lengths)))
    table[:, np.arange(matrix.nnz) - matrix.indptr[row], row] = matrix.indices, matrix.data
    return factorize_rows(*table.reshape(-1, len(lengths)))


def select_diagonal(
    keys: np.ndarray, entry_map: csr_array, nodes: np.ndarray, node_count: int
) -> csr_array:
    """Return the rows of ``entry_map`` that give the diagonal entries of ``nodes``."""
    return entry_map[np.searchsorted(keys, encode_entry_keys(nodes, nodes, node_count))]


def _plan_level(
    keys: np.ndarray, entry_map: csr_array, nodes: np.ndarray, node_count: int
) -> tuple[EliminationLevel, np.ndarray]:
    """Return the level that eliminates ``nodes``, and the keys of the Schur complement."""
    edges, row, neighbour, carried = _split_entries(keys, nodes, node_count)
    diagonal_map = select_diagonal(keys, entry_map, nodes, node_count)
    unique_pivots, pivot_index = _factorize_sparse_rows(diagonal_map)
    edge_map = entry_map[edges]
    edge = compute_row_indices(edge_map)
    row, neighbour, source = row[edge], neighbour[edge], edge_map.indices
    unique_coefficients, coefficient = factorize_rows(source, pivot_index[row])
    unique_columns, column = factorize_rows(coefficient, neighbour)
    off_diagonal = ScaledColumns(
        csr_array((edge_map.data, (row, column)), shape=(len(nodes), len(unique_columns))),
        neighbour[unique_columns],
        coefficient[unique_columns],
    )
    build_gram = build_dense_gram if is_dense_gram_cheaper(off_diagonal) else build_sparse_gram
    entries = build_gram(off_diagonal, node_count)
    next_keys, schur_update, carried_to = merge_entries([entries], keys[carried])
    selection = csr_array(
        (np.ones(len(carried)), (carried_to, carried)), shape=(len(next_keys), len(keys))
    )
    level = EliminationLevel(
        nodes=nodes,
        pivot_index=pivot_index,
        pivot_map=diagonal_map[unique_pivots],
        coefficient_source=source[unique_coefficients],
        coefficient_pivot=pivot_index[row[unique_coefficients]],
        off_diagonal=off_diagonal,
        gram=entries.gram,
        carry_map=selection @ entry_map,
        schur_update=schur_update,
    )
    return level, next_keys


def _split_entry_map(
    keys: np.ndarray, entry_map: csr_array, nodes: np.ndarray, node_count: int
) -> tuple[csr_array | None, csr_array]:
    """Factor ``entry_map`` into a map to the first level's vector, and one from it to the entries.

    If many pivots of ``nodes`` are equal, the level reads the input directly, so that they share
    their coefficients. Only the entries that sum many inputs are computed beforehand, such as a
    right-hand side that depends on the effects of another factor. None is the identity.
    """
    unique_pivots, _ = _factorize_sparse_rows(select_diagonal(keys, entry_map, nodes, node_count))
    if 2 * len(unique_pivots) > len(nodes):
        return entry_map, eye_array(len(keys), format="csr")
    edges, *_ = _split_entries(keys, nodes, node_count)
    source_counts = np.diff(entry_map.indptr)[edges]
    if source_counts.sum() <= _MAX_FUSED_SOURCES * len(edges):
        return None, entry_map
    summed = edges[source_counts > _MAX_FUSED_SOURCES]
    selection = csr_array(build_scatter_matrix(summed, len(keys)))
    fused = entry_map - selection @ entry_map[summed]
    inputs = np.unique(fused.indices)
    identity = eye_array(entry_map.shape[1], format="csr")
    return (
        vstack([identity[inputs], entry_map[summed]], format="csr"),
        hstack([fused[:, inputs], selection], format="csr"),
    )


def plan_elimination(
    keys: np.ndarray, entry_map: csr_array, ordering: Ordering, partition: SystemPartition
) -> EliminationPlan:
    """Plan the factorisation of the matrix whose entries at ``keys`` are ``entry_map @ vector``.

    Raises `CostLimitError` if the dense block is larger than `MAX_DENSE_SIZE`.
    """
    if (dense_size := len(ordering.dense_indices)) > MAX_DENSE_SIZE:
        raise CostLimitError(
            f"it leaves a dense system of {dense_size:,} unknowns, above the limit of "
            f"{MAX_DENSE_SIZE:,}"
        )
    levels: list[EliminationLevel] = []
    node_count = partition.node_count
    without_band = partial(_plan_without_band, keys, entry_map, partition)
    input_map: csr_array | None = entry_map
    for nodes in ordering.levels:
        if levels:
            level_map = eye_array(len(keys), format="csr")
        else:
            input_map, level_map = _split_entry_map(keys, entry_map, nodes, node_count)
        level, keys = _plan_level(keys, level_map, nodes, node_count)
        levels.append(level)

    def find_entries(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        requested_keys = encode_entry_keys(u, v, node_count)
        indices = np.searchsorted(keys, requested_keys)
        return np.where(np.append(keys, -1)[indices] == requested_keys, indices, len(keys))

    dense, band_step = ordering.dense_indices, None
    if band := ordering.band:
        border = np.concatenate([dense, np.arange(partition.size, node_count)])
        band_step = BandElimination(
            band,
            border,
            find_entries(*band.original_indices),
            find_entries(border[:, None], band.order),
            find_entries(border[:, None], border),
            np.random.default_rng(0).choice([-1.0, 1.0], len(band.order)),
            without_band,
        )
        # The step's result is the flattened border matrix, whose keys are sorted as `border` is.
        keys = (border[:, None] * node_count + border).ravel()
    constants = partition.get_constant_nodes(np.arange(partition.group_count))
    return EliminationPlan(
        partition,
        input_map,
        tuple(levels),
        dense,
        find_entries(dense[:, None], dense),
        find_entries(dense[:, None], constants[partition.group[dense]]),
        find_entries(constants[:, :, None], constants[:, None, :]),
        band_step,
    )


def _plan_without_band(
    keys: np.ndarray, entry_map: csr_array, partition: SystemPartition
) -> EliminationPlan:
    """As `plan_elimination`, with an ordering that has no band."""
    ordering = choose_ordering(keys, partition.size, partition.node_count)
    return plan_elimination(keys, entry_map, ordering, partition)
