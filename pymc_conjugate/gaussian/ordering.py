"""A fill-reducing elimination ordering, by multiple minimum degree (Liu 1985).

Each *level* is an independent set of the matrix's graph, so its coordinates are eliminated in one
vectorised step. The largest grouping factor forms the first level, a block-diagonal matrix needs
as many levels as its blocks are wide, and a random walk is eliminated as in cyclic reduction. The
remaining coordinates are factored as a dense matrix. On a lattice, or for a series with many lags,
most of them instead form a band, which LAPACK factors far faster than dozens of levels.

Liu, J. W. H. (1985). Modification of the minimum-degree algorithm by multiple elimination.
ACM Transactions on Mathematical Software 11(2).
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.sparse import coo_array, csr_array

from pymc_conjugate.gaussian.banded import Band, find_band
from pymc_conjugate.gaussian.sparse import compute_row_indices

MAX_DENSE_SIZE = 10_000
"""The maximum size of the dense block: 800 MB for each copy of the matrix."""

# All costs are rough nanoseconds per point.
_PAIR_COST = 3.0
_MAX_ALWAYS_DENSE_SIZE = 12
_MAX_COST_RATIO = 8.0
# Each level reads every entry. So above this many entries, elimination by levels stops at the
# first level that holds less than this fraction of the remaining coordinates.
_LARGE_ENTRY_COUNT, _MIN_LEVEL_FRACTION = 500_000, 0.02
# The levels of a long series are a small fraction too, but its degree stays bounded, and a dense
# block would take cubic time. So elimination continues above this size, up to this mean degree.
_LARGE_DENSE_SIZE, _MAX_BANDED_DEGREE = 2_000, 150
_FILL_SAMPLE_SIZE = 100
# A band may follow this many levels. Levels are faster for small independent blocks.
_MAX_LEVELS_BEFORE_BAND, _MIN_COMPONENT_SIZE = 3, 100
# A coordinate with this many times the median degree, such as an intercept, is not in the band.
_MAX_DEGREE_RATIO = 8
# Levels with distinct pivots take this many times their estimate, since they are memory-bound.
_LEVEL_COST_RATIO = 1.6


class Ordering(NamedTuple):
    """The coordinates of each level, those of the dense block, and the estimated cost.

    ``band`` is eliminated between the two, and its ``order`` holds its coordinates.
    """

    levels: tuple[np.ndarray, ...]
    dense_indices: np.ndarray
    cost: float
    band: Band | None = None


def estimate_dense_cost(size: float) -> float:
    """Return the cost of the Cholesky factorisation of a dense matrix with ``size`` rows."""
    return size**3 / 60 + 6 * size**2


def estimate_band_cost(band: Band, border_size: int) -> float:
    """Return the cost of eliminating ``band``, which is coupled to ``border_size`` later nodes."""
    factor_cost = 30 + 8 * band.width + band.width**2 / 60
    border_cost = (border_size + 1) * (12 + band.width / 2) + border_size**2 / 20
    return 1e4 + len(band.order) * (factor_cost + border_cost)


def _order_as_band(
    adjacency: csr_array, remaining: np.ndarray, constant_count: int
) -> Ordering | None:
    """Return an ordering of ``remaining`` without levels, or None if it has no narrow band."""
    degree = np.diff(adjacency.indptr)
    is_dense = degree > min(_MAX_DEGREE_RATIO * np.median(degree), len(degree) / 2)
    size = len(degree) - is_dense.sum()
    if size < _MIN_COMPONENT_SIZE or degree[~is_dense].mean() > _MAX_BANDED_DEGREE:
        return None
    pattern = adjacency[~is_dense][:, ~is_dense]
    component_count, _ = scipy.sparse.csgraph.connected_components(pattern, directed=False)
    if size < _MIN_COMPONENT_SIZE * component_count:
        return None
    band, dense = find_band(pattern), remaining[is_dense]
    border_size = len(dense) + constant_count
    if band.width + border_size > min(size / 4, MAX_DENSE_SIZE**2 / size):
        return None
    cost = estimate_band_cost(band, border_size) + estimate_dense_cost(len(dense))
    return Ordering((), dense, cost, band._replace(order=remaining[~is_dense][band.order]))


def _find_independent_set(adjacency: csr_array, is_eligible: np.ndarray) -> np.ndarray:
    """Return the mask of a greedy independent set: lowest degree first, with fixed tie-breaks."""
    degree = np.diff(adjacency.indptr)
    priority = np.where(is_eligible, degree + np.random.default_rng(0).random(len(degree)), np.inf)
    is_selected, (connected,) = np.zeros(len(degree), dtype=bool), np.nonzero(degree)
    while np.isfinite(priority).any():
        neighbour_minimum = np.full(len(degree), np.inf)
        neighbour_minimum[connected] = np.minimum.reduceat(
            priority[adjacency.indices], adjacency.indptr[connected]
        )
        is_local_minimum = priority < neighbour_minimum
        if not is_local_minimum.any():
            break
        is_selected |= is_local_minimum
        priority[is_local_minimum | (adjacency @ is_local_minimum)] = np.inf
    return is_selected


def _select_checkerboard(adjacency: csr_array, nodes: np.ndarray) -> np.ndarray:
    """Mask out the smaller colour class of ``nodes``, if their graph is bipartite.

    Eliminating the other class halves a lattice, and unlike a greedy set does not widen its band.
    """
    pattern, mask = adjacency[nodes][:, nodes], np.ones(adjacency.shape[0], dtype=bool)
    distances = scipy.sparse.csgraph.dijkstra(pattern, unweighted=True, indices=0)
    is_odd = np.nan_to_num(distances, posinf=0.0) % 2 == 1
    if np.all(is_odd[compute_row_indices(pattern)] != is_odd[pattern.indices]):
        mask[nodes[is_odd if is_odd.mean() <= 0.5 else ~is_odd]] = False
    return mask


def _build_adjacency(matrix: csr_array) -> csr_array:
    """Return the boolean pattern of the off-diagonal entries."""
    entries = matrix.tocoo()
    is_off_diagonal = entries.row != entries.col
    indices = entries.row[is_off_diagonal], entries.col[is_off_diagonal]
    return csr_array((np.ones(is_off_diagonal.sum(), dtype=bool), indices), shape=matrix.shape)


def _has_dense_fill(edges: csr_array) -> bool:
    """Whether a level with these ``edges`` connects most of a sample of nodes to many others."""
    if (size := edges.shape[1]) <= _LARGE_DENSE_SIZE:
        return False
    sample = edges[:, np.random.default_rng(0).integers(size, size=_FILL_SAMPLE_SIZE)]
    return bool(np.median(np.diff(csr_array(sample.T @ edges).indptr)) > _MAX_BANDED_DEGREE)


def choose_ordering(
    keys: np.ndarray,
    count: int,
    node_count: int,
    *,
    allows_band: bool = False,
    is_repeated: bool = False,
) -> Ordering:
    """Order the first ``count`` nodes of the matrix whose entries have these ``keys``.

    ``is_repeated`` means that the matrix has hyperparameters. The search then stops at a large
    Schur complement that is nearly dense, since no sampler could factor it at every point.
    """
    levels: list[np.ndarray] = []
    remaining, cost = np.arange(count), 0.0
    if count <= _MAX_ALWAYS_DENSE_SIZE:
        return Ordering((), remaining, estimate_dense_cost(count))
    u, v = np.divmod(keys[keys % node_count < count], node_count)
    upper = coo_array((np.ones(len(u), dtype=bool), (u, v)), shape=(count, count))
    adjacency = _build_adjacency(upper + upper.T)
    banded, band_cost = None, np.inf
    while (size := len(remaining)) > _MAX_ALWAYS_DENSE_SIZE:
        if banded and _LEVEL_COST_RATIO * cost > band_cost:
            return banded
        if (
            allows_band
            and len(levels) <= _MAX_LEVELS_BEFORE_BAND
            and (candidate := _order_as_band(adjacency, remaining, node_count - count))
            and (total := _LEVEL_COST_RATIO * cost + candidate.cost) < band_cost
        ):
            banded = candidate._replace(levels=tuple(levels), cost=cost + candidate.cost)
            band_cost = total
        vertex_costs = _PAIR_COST * (np.diff(adjacency.indptr) + 2.0) ** 2 / 2
        dense_cost = estimate_dense_cost(size)
        # Eliminating a high-degree vertex early causes fill-in among its neighbours, so defer
        # vertices whose elimination cost exceeds _MAX_COST_RATIO times the median cost.
        max_cost = min(
            dense_cost - estimate_dense_cost(size - 1), _MAX_COST_RATIO * np.median(vertex_costs)
        )
        is_eligible = vertex_costs < max_cost
        if banded and banded.band and not levels:
            is_eligible &= _select_checkerboard(adjacency, banded.band.order)
        is_selected = _find_independent_set(adjacency, is_eligible)
        level_size, level_cost = is_selected.sum(), vertex_costs[is_selected].sum() + adjacency.nnz
        is_too_small = (
            adjacency.nnz > _LARGE_ENTRY_COUNT and level_size < _MIN_LEVEL_FRACTION * size
        )
        is_banded = size > _LARGE_DENSE_SIZE and adjacency.nnz < _MAX_BANDED_DEGREE * size
        if (is_too_small and not is_banded) or level_cost >= dense_cost - estimate_dense_cost(
            size - level_size
        ):
            break
        levels.append(remaining[is_selected])
        cost += level_cost
        edges = adjacency[is_selected][:, ~is_selected]
        remaining = remaining[~is_selected]
        if is_repeated and _has_dense_fill(edges):
            break
        adjacency = _build_adjacency(adjacency[~is_selected][:, ~is_selected] + edges.T @ edges)
    dense_cost = estimate_dense_cost(len(remaining))
    if banded and _LEVEL_COST_RATIO * cost + dense_cost > band_cost:
        return banded
    return Ordering(tuple(levels), remaining, cost + dense_cost)
