"""Predict the autocorrelation of an independence Metropolis chain from importance weights.

The chain stays at each point for a geometric number of steps, which accounts for nearly all of its
autocorrelation (Liu 1996; Pitt, Silva, Giordani and Kohn 2012).
"""

import math
from collections.abc import Iterator
from itertools import accumulate, islice, repeat
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.samplers.weights import ImportanceSample

MAX_THINNING = 60
_MAX_AUTOCORRELATION_TIME = 2.0


class Thinning(NamedTuple):
    """Steps per draw. Both counts are ``MAX_THINNING + 1`` if ``MAX_THINNING`` steps are too few.

    Attributes
    ----------
    minimum : int
        The steps at which half of the draws are effective, along the slowest axis.
    optimum : int
        The steps, at least ``minimum``, at which an effective draw takes the least time.
    cost : float
        That time.
    """

    minimum: int
    optimum: int
    cost: float


def estimate_thinning(
    sample: ImportanceSample, ratio: np.ndarray, step_cost: float = 1.0, overhead: float = 0.0
) -> Thinning:
    """``ratio`` is the normalised target density over the chain's proposal, at ``sample``.

    ``step_cost`` is the time of one step, and ``overhead`` that of all other work for one draw.
    """
    best = Thinning(MAX_THINNING + 1, MAX_THINNING + 1, math.inf)
    times = islice(_iterate_autocorrelation_times(sample, ratio), MAX_THINNING)
    for step_count, time in enumerate(times, 1):
        if time <= _MAX_AUTOCORRELATION_TIME:
            if (cost := time * (overhead + step_count * step_cost)) >= best.cost:
                break
            best = Thinning(min(best.minimum, step_count), step_count, cost)
    return best


def _iterate_autocorrelation_times(sample: ImportanceSample, ratio: np.ndarray) -> Iterator[float]:
    """Yield the largest autocorrelation time of an axis, at 1, 2, 3, ... steps per draw."""
    weights, order = sample.compute_weights(), np.argsort(ratio)
    ratio, mass = ratio[order], weights[order]
    acceptance = (mass.cumsum() - mass) / ratio + (mass / ratio)[::-1].cumsum()[::-1]
    squared_scores = np.empty(sample.x.shape[::-1])
    for row, column in zip(squared_scores, sample.x.T, strict=True):
        indices = np.argsort(column)
        levels = weights[indices].cumsum() - weights[indices] / 2
        row[indices] = scipy.special.ndtri(levels.clip(1e-4, 1 - 1e-4)) ** 2
    # A point with all the mass is the median, with score 0. The offset keeps its contribution.
    variance_fractions = (squared_scores[:, order] + 0.01) * mass
    variance_fractions /= variance_fractions.sum(axis=1, keepdims=True)
    for repeat_probability in accumulate(repeat(1 - acceptance.clip(1e-9, 1.0)), np.multiply):
        yield (variance_fractions @ ((1 + repeat_probability) / (1 - repeat_probability))).max()
