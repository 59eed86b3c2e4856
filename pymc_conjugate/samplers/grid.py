"""Locate the local maxima of a density among given points, and along one axis."""

import numpy as np
import scipy

from pymc_conjugate.samplers.target import LogDensity

# An oscillation is resolved once this many grid points separate consecutive extrema.
_MIN_EXTREMUM_GAP = 4
_LOGP_TOLERANCE = 1e-3


def select_peaks(x: np.ndarray, logp: np.ndarray) -> np.ndarray:
    """Indices of the points that are higher than their nearest neighbours, highest first.

    Distances are between ranks, so that the result does not depend on the scales of the axes.
    This is topographical global optimisation (Törn and Viitanen 1992).
    """
    order = np.argsort(-logp)[: np.isfinite(logp).sum()]
    if len(order) <= 5:
        return order
    ranks = x[order].argsort(axis=0).argsort(axis=0)
    neighbours = scipy.spatial.KDTree(ranks).query(ranks, 5)[1]
    return order[neighbours.min(axis=1) >= np.arange(len(order))]


def scan_axis(
    density: LogDensity, origin: np.ndarray, axis: int, grid: np.ndarray, max_points: int
) -> tuple[np.ndarray, np.ndarray]:
    """The local maxima on a line through ``origin``, and their log densities, highest first.

    ``grid`` holds increasing values of coordinate ``axis``. It is bisected wherever the density
    oscillates faster than it resolves, until it has ``max_points``.
    """

    def make_points(values: np.ndarray) -> np.ndarray:
        return np.where(np.arange(len(origin)) == axis, values[:, None], origin)

    logp = density(make_points(grid))
    while len(grid) < max_points:
        intervals = _find_unresolved_intervals(grid, logp)[: max_points - len(grid)]
        if not len(intervals):
            break
        midpoints = (grid[intervals] + grid[intervals + 1]) / 2
        grid = np.insert(grid, intervals + 1, midpoints)
        logp = np.insert(logp, intervals + 1, density(make_points(midpoints)))
    peaks = 1 + np.flatnonzero((logp[1:-1] > logp[:-2]) & (logp[1:-1] >= logp[2:]))
    peaks = peaks[np.argsort(-logp[peaks])]
    return make_points(grid[peaks]), logp[peaks]


def _find_unresolved_intervals(grid: np.ndarray, logp: np.ndarray) -> np.ndarray:
    """Indices of the grid intervals near two extrema that are almost adjacent."""
    with np.errstate(invalid="ignore"):
        change = np.diff(logp)
        is_significant = np.abs(change) > _LOGP_TOLERANCE + 1e-6 * np.abs(logp[1:])
    direction = np.where(is_significant & np.isfinite(change), np.sign(change), 0.0)
    extrema = 1 + np.flatnonzero(direction[1:] * direction[:-1] < 0)
    is_unresolved = np.zeros(len(change), dtype=bool)
    is_unresolved[extrema[:-1][np.diff(extrema) < _MIN_EXTREMUM_GAP]] = True
    is_unresolved = scipy.ndimage.maximum_filter1d(is_unresolved, 4 * _MIN_EXTREMUM_GAP + 1)
    return np.flatnonzero(is_unresolved & (np.diff(grid) > 1e-9 * np.abs(grid[1:])))
