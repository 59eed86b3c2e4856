"""Randomised quasi-Monte Carlo for any code that draws from a NumPy generator.

Each replicate is an independently scrambled Sobol' sequence, so it is unbiased, and the variation
between replicates gives the error. See Owen (1997), "Scrambled net variance for integrals of smooth
functions", and L'Ecuyer (2018), "Randomized quasi-Monte Carlo: an introduction for practitioners".
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

METHOD = "quasi-Monte Carlo"
TOLERANCE = 1e-3

type Sampler = Callable[[np.random.Generator, int], np.ndarray]
"""From a generator and a count, that many draws along the first axis, made in one chunk."""

_REPLICATE_COUNT = 16
# A Student-t variable with 15 degrees of freedom is within this bound with probability 0.999.
_STANDARD_ERRORS = 4.1
_MIN_LOG2_SIZE, _MAX_LOG2_SIZE = 10, 17
_MAX_REPLICATE_ELEMENTS, _MAX_TOTAL_ELEMENTS, _MAX_STORED_ELEMENTS = 2**23, 2**29, 2**25
_MAX_SOBOL_DIMENSION, _SOBOL_BITS = 32, 30
_TABLE_SCORES, _MIN_TABLE_SHAPE = np.linspace(-6.4, 6.4, 129), 0.3


class SobolGenerator(np.random.Generator):
    """A generator whose inverse-CDF draws follow a scrambled Sobol' sequence along the draw axis.

    The draw axis of a request is its only axis of length ``point_count``. Other requests, other
    distributions and dimensions beyond the sequence's are pseudorandom, and so remain exact.
    """

    def __init__(self, seed: Any, point_count: int) -> None:
        super().__init__(np.random.PCG64(seed))
        engine = scipy.stats.qmc.Sobol(
            _MAX_SOBOL_DIMENSION, bits=_SOBOL_BITS, rng=np.random.default_rng(self.integers(2**63))
        )
        # The centres of the cells exclude 0, whose quantile may be infinite.
        self._points = engine.random(point_count) + 0.5 ** (_SOBOL_BITS + 1)

    def _take_uniforms(self, size: Any) -> np.ndarray | None:
        shape = () if size is None else tuple(np.atleast_1d(size).tolist())
        point_count, available = self._points.shape
        if shape.count(point_count) != 1 or not available:
            return None
        axis = shape.index(point_count)
        dimension = math.prod(shape) // point_count
        uniforms, self._points = self._points[:, :dimension], self._points[:, dimension:]
        padding = super().random((point_count, max(dimension - available, 0)))
        uniforms = np.hstack([uniforms, padding]).reshape(
            point_count, *shape[:axis], *shape[axis + 1 :]
        )
        return np.ascontiguousarray(np.moveaxis(uniforms, 0, axis))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        if (u := self._take_uniforms(size)) is None:
            return super().uniform(low, high, size)
        return low + np.subtract(high, low) * u

    def standard_normal(self, size: Any = None, *args: Any, **options: Any) -> Any:
        if args or options or (u := self._take_uniforms(size)) is None:
            return super().standard_normal(size, *args, **options)
        return scipy.special.ndtri(u)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        if size is None:
            return super().normal(loc, scale)
        return loc + scale * self.standard_normal(size)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        if (u := self._take_uniforms(size)) is None:
            return super().gamma(shape, scale, size)
        if not _is_interpolable(u, shape):
            return scale * scipy.special.gammaincinv(shape, u)
        return scale * np.exp(_interpolate_quantiles(_compute_log_gamma_quantile, u, shape))

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        if (u := self._take_uniforms(size)) is None:
            return super().beta(a, b, size)
        if not _is_interpolable(u, a, b):
            return scipy.special.betaincinv(a, b, u)
        return scipy.special.expit(_interpolate_quantiles(_compute_logit_beta_quantile, u, a, b))

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        if np.any(np.not_equal(n, 1)) or (u := self._take_uniforms(size)) is None:
            return super().binomial(n, p, size)
        return (u < p).astype(np.int64)


def _compute_log_gamma_quantile(level: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.log(scipy.special.gammaincinv(shape, level))


def _compute_logit_beta_quantile(level: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.log(scipy.special.betaincinv(a, b, level) / scipy.special.betainccinv(b, a, level))


def _is_interpolable(u: np.ndarray, *shapes: Any) -> bool:
    """Whether a table is much smaller than ``u``, and its quantiles are far from underflow."""
    is_small = 2 * len(_TABLE_SCORES) * np.broadcast(*shapes).size < u.size
    return is_small and all(np.all(x >= _MIN_TABLE_SHAPE) for x in shapes)


def _interpolate_quantiles(
    compute_quantile: Callable[..., np.ndarray], u: np.ndarray, *shapes: Any
) -> np.ndarray:
    """Evaluate a cubic spline of the quantiles against the normal score of ``u``.

    Its error in probability is below 1e-6, and it is far faster than inverting each value.
    """
    parameters = np.broadcast_arrays(*shapes)
    table = compute_quantile(scipy.special.ndtr(_TABLE_SCORES)[:, None], *map(np.ravel, parameters))
    coefficients = scipy.interpolate.CubicSpline(_TABLE_SCORES, table).c.reshape(4, -1)
    scores = scipy.special.ndtri(u).clip(_TABLE_SCORES[0], _TABLE_SCORES[-2])
    interval = ((scores - _TABLE_SCORES[0]) / (_TABLE_SCORES[1] - _TABLE_SCORES[0])).astype(int)
    index = interval * table.shape[1] + np.arange(table.shape[1]).reshape(parameters[0].shape)
    offset, result = scores - _TABLE_SCORES[interval], np.zeros(u.shape)
    for row in coefficients:
        result = result * offset + row[index]
    return result


class Estimate(NamedTuple):
    """An estimate, a bound on its error, the number of draws, and the draws if they were kept."""

    value: np.ndarray
    error: np.ndarray
    draw_count: int
    draws: np.ndarray


def estimate_expectation(
    draw: Sampler,
    compute_mean: Callable[[np.ndarray], np.ndarray],
    elements_per_draw: int,
    *,
    tolerance: Any = TOLERANCE,
    keeps_draws: bool = False,
) -> Estimate:
    """Average ``compute_mean`` over replicates, which grow until the error meets ``tolerance``.

    The seeds are fixed. If the limits on time and memory are reached first, there is a warning.
    """
    element_count = max(elements_per_draw, 1)
    max_log2 = int(np.clip(np.log2(_MAX_REPLICATE_ELEMENTS / element_count), 4, _MAX_LOG2_SIZE))
    log2_size, replicate_count = min(_MIN_LOG2_SIZE, max_log2), _REPLICATE_COUNT
    means: list[np.ndarray] = []
    kept: list[np.ndarray] = []
    while True:
        size = 2**log2_size
        for index in range(len(means), replicate_count):
            draws = draw(SobolGenerator([log2_size, index], size), size)
            means.append(compute_mean(draws))
            kept += [draws] * keeps_draws
        error = _STANDARD_ERRORS * np.std(means, axis=0, ddof=1) / np.sqrt(replicate_count)
        excess = np.max((error / tolerance)[error > tolerance], initial=0.0)
        if not excess:
            break
        draw_count = size * replicate_count
        max_growth = _MAX_TOTAL_ELEMENTS / (draw_count * element_count)
        if keeps_draws:
            max_growth = min(max_growth, _MAX_STORED_ELEMENTS / (replicate_count * draws.size))
        if max_growth < 2:
            warnings.warn(
                f"after the limit of {draw_count:,} draws, the {METHOD} error is {excess:.2g} "
                "times its tolerance; the result's `error` gives it",
                stacklevel=2,
            )
            break
        if log2_size < max_log2:
            # The error of a discontinuous integrand falls about as size ** -(2 / 3).
            step = min(math.ceil(1.5 * math.log2(excess)), int(math.log2(max_growth)))
            log2_size, means, kept = min(log2_size + step, max_log2), [], []
        else:
            replicate_count *= 2
    pooled = np.concatenate(kept) if kept else np.empty(0)
    return Estimate(np.mean(means, axis=0), error, size * replicate_count, pooled)


def draw_pilot_sample(draw: Sampler, elements_per_draw: int) -> np.ndarray:
    """Return one replicate of moderate size, for scales, tails and plots."""
    log2_size = np.log2(_MAX_REPLICATE_ELEMENTS / max(elements_per_draw, 1))
    size = 2 ** int(np.clip(log2_size, 8, 14))
    return draw(SobolGenerator(0, size), size)


def draw_for_quantiles(draw: Sampler, levels: Any, elements_per_draw: int) -> Estimate:
    """Keep enough draws for each element's ECDF to meet the tolerance near ``levels``."""
    pilot = draw_pilot_sample(draw, elements_per_draw)
    points = np.quantile(pilot, levels, axis=0, method="inverted_cdf")
    return estimate_expectation(
        draw,
        lambda draws: np.array([(draws <= x).mean(axis=0) for x in points]),
        elements_per_draw,
        keeps_draws=True,
    )
