"""Normal scores: the probability integral transform, followed by the normal quantile function."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_conjugate.formulas.marginal import Marginal

MAX_SCORE = 8.2
"""The score of the largest float64 below 1."""
_RESOLUTION = np.finfo(float).epsneg
# Samplers round or clip a value within these distances of zero, and (relative) of an upper bound.
_FLOAT64_BOUNDARY_GAPS, _FLOAT32_BOUNDARY_GAPS = (1e-300, 1e-14), (1e-37, 1e-6)


class WhitenedScores(NamedTuple):
    """One variable's scores, with the axis of draws first.

    The other fields broadcast against ``scores``. ``is_free`` is false for elements that the others
    determine, and ``outside`` is true for draws outside the support.
    """

    scores: np.ndarray
    is_free: Any = True
    outside: Any = False


def convert_levels_to_scores(levels: np.ndarray) -> np.ndarray:
    """Return the normal scores of values of a distribution function."""
    return scipy.special.ndtri(np.clip(levels, _RESOLUTION, 1 - _RESOLUTION))


def clip_scores(scores: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Limit ``scores`` to the range of `convert_levels_to_scores`."""
    return np.clip(scores, -MAX_SCORE, MAX_SCORE, out=out)


def get_boundary_gaps(x: np.ndarray) -> tuple[float, float]:
    """Return the distances from 0 and 1 that are lost to rounding, at the precision of ``x``."""
    with np.errstate(over="ignore"):
        is_float32 = all((part == part.astype("float32")).all() for part in (x.flat[:8], x))
    return _FLOAT32_BOUNDARY_GAPS if is_float32 else _FLOAT64_BOUNDARY_GAPS


def compute_continuous_scores(
    x: np.ndarray, marginal: Marginal, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's score, and whether it is outside the support of ``marginal``."""
    parameters = marginal.parameters
    with np.errstate(all="ignore"):
        if marginal.family == "norm":
            scores = clip_scores((x - parameters["loc"]) / parameters["scale"])
            return scores, np.zeros(x.shape, bool)
        x, (lower, upper) = marginal.unwrap_angles(x), marginal.support
        levels = marginal.cdf(x)
        # With shape parameters near zero, much of the mass rounds to the boundary of the support.
        tiny, gap = get_boundary_gaps(x)
        floor, ceiling = lower + tiny, upper * (1 - gap)
        for bound, is_at_bound, level in ((floor, x <= floor, 0.0), (ceiling, x >= ceiling, 1.0)):
            if is_at_bound.any():
                mass = marginal.cdf(bound) - level
                levels = np.where(is_at_bound, level + mass * rng.random(x.shape), levels)
        return convert_levels_to_scores(levels), (x < lower) | (x > upper)


def whiten_independent_elements(
    distribution: Any, rng: np.random.Generator, draws: np.ndarray
) -> WhitenedScores:
    """Whiten draws of a continuous ``distribution`` that is the product of its marginals."""
    (marginal,) = distribution.marginals()
    scores, is_outside = compute_continuous_scores(draws, marginal, rng)
    return WhitenedScores(scores, outside=is_outside)
