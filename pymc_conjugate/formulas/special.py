"""Special functions that keep their relative accuracy at extreme arguments."""

import math
from functools import lru_cache

import numpy as np
import scipy

from pymc_conjugate.arrays import NUMPY, Array, ArrayOrFloat, append_axes, get_namespace

LOG_2PI = float(np.log(2 * np.pi))

# Above this threshold, five terms of Stirling's series are exact to rounding.
_STIRLING_THRESHOLD = 15.0
_STIRLING_TERMS = ((1, 1 / 12), (3, -1 / 360), (5, 1 / 1260))

# I0 is exact to rounding by its power series below this threshold, and Hankel's series above.
_HANKEL_THRESHOLD = 25.0
_HANKEL_TERMS = [math.comb(2 * k, k) ** 2 * math.factorial(k) / 32**k for k in range(1, 18)]
_POWER_SERIES_TERMS = [1 / math.factorial(k) ** 2 for k in range(1, 39)]


def log_rising(a: ArrayOrFloat, n: ArrayOrFloat) -> Array:
    """``log Gamma(a + n) - log Gamma(a)`` for ``a > 0`` and real ``n >= 0``.

    The difference of two ``gammaln`` calls loses all precision at ``a = 1e16``. This form, and
    the gradient that PyTensor derives from it, cancel the large terms analytically.
    """
    xp = get_namespace(a, n)
    is_outer = xp is NUMPY and np.ndim(n) == 1 and np.shape(a)[1:] == (1,)
    if is_outer and np.size(n) > 64:
        # Evaluate each unique count once, since the whole batch shares the counts.
        unique_counts, inverse, _ = _find_unique_counts(np.asarray(n, float).tobytes())
        if len(unique_counts) < np.size(n):
            return log_rising(a, unique_counts).take(inverse, axis=-1)
    small = a < _STIRLING_THRESHOLD
    if xp is NUMPY and np.all(small):
        return _log_rising_by_gammaln(a, n)
    if xp is NUMPY and not np.any(small):
        return _log_rising_by_stirling(a, n)
    if is_outer:
        result, is_small = np.empty((np.size(a), np.size(n))), np.ravel(small)
        result[is_small] = _log_rising_by_gammaln(np.asarray(a)[is_small], n)
        result[~is_small] = _log_rising_by_stirling(np.asarray(a)[~is_small], n)
        return result
    # Each branch gets a safe argument, because the gradient is evaluated for both.
    return xp.where(
        small,
        _log_rising_by_gammaln(xp.where(small, a, 1.0), n),
        _log_rising_by_stirling(xp.where(small, _STIRLING_THRESHOLD, a), n),
    )


def sum_log_rising(a: np.ndarray, n: np.ndarray) -> np.ndarray:
    """The sum of `log_rising` over a vector ``n``, for each row of ``a``, which has one column."""
    unique_counts, _, multiplicities = _find_unique_counts(np.asarray(n, float).tobytes())
    return np.asarray(log_rising(a, unique_counts)) @ multiplicities


@lru_cache(16)
def _find_unique_counts(buffer: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``np.unique`` of float64 counts. A sampler passes the same counts with every batch."""
    return np.unique(np.frombuffer(buffer), return_inverse=True, return_counts=True)


def _log_rising_by_gammaln(a: ArrayOrFloat, n: ArrayOrFloat) -> Array:
    xp = get_namespace(a, n)
    return xp.gammaln(a + n) - xp.gammaln(a)


def _log_rising_by_stirling(a: ArrayOrFloat, n: ArrayOrFloat) -> Array:
    xp = get_namespace(a, n)
    leading = (a - 0.5) * xp.log1p(n / a) + n * (xp.log(a + n) - 1.0)
    return leading + (_compute_stirling_correction(a + n) - _compute_stirling_correction(a))


def _compute_stirling_correction(x: ArrayOrFloat) -> ArrayOrFloat:
    r = 1.0 / x
    s = r * r
    return r * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s / 1188))))


def log_rising_ratio(a: ArrayOrFloat, b: ArrayOrFloat, n: ArrayOrFloat) -> Array:
    """``log_rising(a, n) - log_rising(a + b, n)``, accurate near zero. NumPy only.

    This is a second difference of ``log Gamma``, so each term is taken as one too.
    """

    def second_difference(x: ArrayOrFloat) -> Array:
        return np.log1p(b / x * (n / (x + b + n)))

    def correction(x: ArrayOrFloat) -> ArrayOrFloat:
        log_ratio = np.log1p(b / x)
        return sum(c * x**-k * np.expm1(-k * log_ratio) for k, c in _STIRLING_TERMS)

    x = a + _STIRLING_THRESHOLD
    leading = (
        (x - 0.5) * second_difference(x) - n * np.log1p(b / (x + n)) - b * np.log1p(n / (x + b))
    )
    return (
        leading
        + (correction(x) - correction(x + n))
        - sum(second_difference(a + i) for i in range(int(_STIRLING_THRESHOLD)))
    )


def log_factorial(n: ArrayOrFloat) -> Array:
    return get_namespace(n).gammaln(n + 1.0)


def log_choose(k: ArrayOrFloat, complement: ArrayOrFloat) -> Array:
    """The log of ``k + rest`` choose ``k``."""
    xp = get_namespace(k, complement)
    smaller, larger = xp.minimum(k, complement), xp.maximum(k, complement)
    return log_rising(larger + 1.0, smaller) - log_factorial(smaller)


def versine(angle: ArrayOrFloat) -> Array:
    """Return ``1 - cos(angle)``, without cancellation at small angles."""
    return 2.0 * get_namespace(angle).sin(angle / 2.0) ** 2


def wrap_angle(angle: ArrayOrFloat) -> Array:
    """Return the equivalent angle from -pi to pi."""
    xp = get_namespace(angle)
    return xp.where(xp.abs(angle) <= np.pi, angle, xp.arctan2(xp.sin(angle), xp.cos(angle)))


def log_i0e(x: ArrayOrFloat) -> Array:
    """``log(I0(x)) - x`` for ``x >= 0``.

    PyTensor's Bessel functions are NaN at large arguments and are missing from some backends.
    """
    xp = get_namespace(x)
    if xp is NUMPY:
        return np.log(scipy.special.i0e(x))
    is_small = x < _HANKEL_THRESHOLD
    small, large = xp.where(is_small, x, 0.0), xp.where(is_small, _HANKEL_THRESHOLD, x)
    power_series = _sum_powers(_POWER_SERIES_TERMS, small**2 / 4.0)
    series = xp.where(is_small, power_series, _sum_powers(_HANKEL_TERMS, 1.0 / large))
    return xp.log1p(series) - xp.where(is_small, small, xp.log(2.0 * np.pi * large) / 2.0)


def _sum_powers(coefficients: list[float], x: Array) -> Array:
    """Return the polynomial whose ``coefficients`` start at the first power of ``x``."""
    powers = append_axes(x, 1) ** np.arange(1.0, len(coefficients) + 1)
    return (np.array(coefficients) * powers).sum(axis=-1)
