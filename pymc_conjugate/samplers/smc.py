"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra 2006), for exploration."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from pymc_conjugate.samplers.target import LogDensity

_INTERVAL_COUNT = 128
_MAX_STAGES, _MOVES_PER_STAGE = 30, 4
_REDRAW_PROBABILITY = 0.3


class QuantileMap(NamedTuple):
    """Piecewise linear marginal quantile functions. ``knots`` has axes (level, dimension)."""

    knots: np.ndarray

    @classmethod
    def fit(cls, draws: np.ndarray) -> Self:
        return cls(np.quantile(draws, np.linspace(0, 1, _INTERVAL_COUNT + 1), axis=0))

    def transform(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points at ``levels`` in the unit cube, and the log Jacobian."""
        interval = np.minimum((levels * _INTERVAL_COUNT).astype(int), _INTERVAL_COUNT - 1)
        lower = np.take_along_axis(self.knots, interval, axis=0)
        width = np.take_along_axis(self.knots, interval + 1, axis=0) - lower
        log_jacobian = np.log(np.maximum(width * _INTERVAL_COUNT, 1e-300)).sum(axis=1)
        return lower + (levels * _INTERVAL_COUNT - interval) * width, log_jacobian


def _propose_differential_moves(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Symmetric steps along differences of particles (ter Braak 2006), on a range of scales."""
    count, dimension = x.shape
    first, second = rng.integers(count, size=(2, count))
    step_size = 2.4 / np.sqrt(2 * dimension) * 10 ** (-3 * rng.random((count, 1)) ** 2)
    return x + step_size * (x[first] - x[second])


def run_tempered_smc(
    density: LogDensity,
    reference: QuantileMap,
    rng: np.random.Generator,
    initial_count: int,
    particle_count: int,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the particles and their log densities at each stage from ``reference`` to ``density``.

    The first stage has ``initial_count`` particles, and the others ``particle_count``.
    """
    dimension, power = reference.knots.shape[1], 0.0
    levels = rng.random((initial_count, dimension))
    x, log_jacobian = reference.transform(levels)
    log_ratio = density(x) + log_jacobian
    yield x, log_ratio - log_jacobian
    for _ in range(_MAX_STAGES):
        if power >= 1.0 or not np.isfinite(log_ratio).any():
            return
        increment, weights = _select_increment(log_ratio, 1.0 - power, particle_count / 2)
        power += increment
        ancestors = rng.choice(len(levels), particle_count, p=weights)
        levels, log_ratio = levels[ancestors], log_ratio[ancestors]
        for _ in range(_MOVES_PER_STAGE):
            # The reference is uniform on the unit torus, where both moves are symmetric.
            proposed = _propose_differential_moves(levels, rng) % 1.0
            rows = np.flatnonzero(rng.random(particle_count) < _REDRAW_PROBABILITY)
            proposed[rows] = levels[rows]
            proposed[rows, rng.integers(dimension, size=len(rows))] = rng.random(len(rows))
            x, log_jacobian = reference.transform(proposed)
            proposed_ratio = density(x) + log_jacobian
            accepted = power * (log_ratio - proposed_ratio) < rng.exponential(size=particle_count)
            levels[accepted], log_ratio[accepted] = proposed[accepted], proposed_ratio[accepted]
        x, log_jacobian = reference.transform(levels)
        yield x, log_ratio - log_jacobian


def _select_increment(
    log_ratio: np.ndarray, increment: float, min_effective_size: float
) -> tuple[float, np.ndarray]:
    """Halve ``increment`` until the normalised weights have ``min_effective_size``."""
    min_effective_size = min(min_effective_size, np.isfinite(log_ratio).sum() / 2)
    while True:
        weights = np.exp(increment * (log_ratio - log_ratio.max()))
        weights /= weights.sum()
        if 1 / (weights @ weights) >= min_effective_size or increment < 1e-30:
            return increment, weights
        increment /= 2
