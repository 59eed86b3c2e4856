"""Credible intervals of marginals. Results have the lower and upper bound along the first axis."""

import math

import numpy as np
import scipy

from pymc_conjugate.arrays import append_axes
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.memory import require_memory

_SYMMETRIC_FAMILIES = ("norm", "t", "double_lomax", "vonmises", "vonmises_sum")
_BISECTION_STEPS = 44
# Sums of probabilities that should reach a level exactly may round to just below it.
_PROBABILITY_RTOL = 1e-12


def validate_interval_options(prob: float, kind: str) -> None:
    """Raise `ValueError` for an invalid ``ci_prob`` or ``ci_kind``."""
    if not 0 < prob < 1:
        raise ValueError(f"ci_prob must be between 0 and 1, but is {prob}")
    if kind not in ("eti", "hdi", "hdr"):
        raise ValueError(f'ci_kind must be "eti", "hdi" or "hdr", but is {kind!r}')


def compute_credible_interval(marginal: Marginal, prob: float, kind: str) -> np.ndarray:
    """Return the equal-tailed interval, the shortest interval or the highest-density region.

    The intervals of a region lie along the second axis, padded with NaN.
    """
    validate_interval_options(prob, kind)
    if kind == "eti":
        return _compute_equal_tailed_interval(marginal, prob)
    with np.errstate(all="ignore"):
        if _is_discrete(marginal):
            return (
                _find_shortest_discrete_interval if kind == "hdi" else _find_highest_mass_region
            )(marginal, prob)
        return (_find_shortest_interval if kind == "hdi" else _find_highest_density_region)(
            marginal, prob
        )


def _is_discrete(marginal: Marginal) -> bool:
    family = getattr(scipy.stats, marginal.family, None)
    return marginal.family == "rv_discrete" or isinstance(family, scipy.stats.rv_discrete)


def _compute_equal_tailed_interval(marginal: Marginal, prob: float) -> np.ndarray:
    return marginal.quantile([(1 - prob) / 2, (1 + prob) / 2])


def _compute_log_density_ratio(marginal: Marginal, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return ``logpdf(high) - logpdf(low)``, without cancellation at large shapes."""
    parameters, log_ratio = marginal.parameters, np.log1p((high - low) / low)
    if marginal.family == "beta":
        return (parameters["a"] - 1) * log_ratio - (parameters["b"] - 1) * np.log1p(
            (high - low) / (1 - high)
        )
    if marginal.family in ("gamma", "invgamma", "gengamma"):
        c = parameters.get("c", 1.0 if marginal.family == "gamma" else -1.0)
        start, end = ((x / parameters["scale"]) ** c for x in (low, high))
        step = np.where(abs(c * log_ratio) < 1, start * np.expm1(c * log_ratio), end - start)
        return (parameters["a"] * c - 1) * log_ratio - step
    distribution = marginal.to_elementwise_scipy()
    return distribution.logpdf(high) - distribution.logpdf(low)


def _find_equal_density_bounds(marginal: Marginal, mass: float, sign: float) -> np.ndarray:
    """Bisect for bounds of equal density around a mode, or an antimode if ``sign`` is -1."""
    distribution, lower_mass, step = (
        marginal.to_elementwise_scipy(),
        np.zeros(marginal.shape),
        1.0 - mass,
    )
    for _ in range(_BISECTION_STEPS):
        step /= 2.0
        bounds = distribution.ppf(np.stack([lower_mass + step, lower_mass + step + mass]))
        lower_mass = lower_mass + step * (sign * _compute_log_density_ratio(marginal, *bounds) > 0)
    return bounds


def _find_shortest_interval(marginal: Marginal, prob: float) -> np.ndarray:
    if marginal.family in _SYMMETRIC_FAMILIES:
        return _compute_equal_tailed_interval(marginal, prob)
    # A monotone or U-shaped density has its shortest interval at an end of the support.
    boundary_intervals = marginal.quantile([[0.0, prob], [1.0 - prob, 1.0]])
    candidates = np.concatenate(
        [boundary_intervals, _find_equal_density_bounds(marginal, prob, 1.0)[None]]
    )
    widths = np.nan_to_num(candidates[:, 1] - candidates[:, 0], nan=np.inf, posinf=np.inf)
    widths[-1] *= 1.0 + 1e-12
    return np.take_along_axis(candidates, widths.argmin(axis=0)[None, None], axis=0)[0]


def _find_highest_density_region(marginal: Marginal, prob: float) -> np.ndarray:
    if marginal.family == "log_t":
        raise ValueError('a log Student-t density has a second mode at zero; use ci_kind="hdi"')
    shortest = _find_shortest_interval(marginal, prob)[:, None]
    parameters = marginal.parameters
    if marginal.family != "beta" or not np.any(
        is_u_shaped := (parameters["a"] < 1) & (parameters["b"] < 1)
    ):
        return shortest
    low, high = _find_equal_density_bounds(marginal, 1.0 - prob, -1.0)
    # Where the bounds round to 0 or 1, the intervals are those points.
    low, high = np.where(low == 1, 0.0, low), np.where(high == 0, 1.0, high)
    intervals = np.array([[np.zeros_like(low), high], [low, np.ones_like(low)]])
    return np.where(is_u_shaped, intervals, np.concatenate([shortest, shortest * np.nan], axis=1))


def _tabulate_cdf(marginal: Marginal, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return one row per element: its cdf from ``first - 1`` to at least ``last``."""
    length = np.max(last - first, initial=0) + 2
    require_memory(f"a table of {length:,.0f} probabilities", 8, length, math.prod(marginal.shape))
    counts = first + append_axes(np.arange(-1, length - 1), len(marginal.shape))
    return marginal.cdf(counts).reshape(len(counts), -1).T


def _find_shortest_discrete_interval(marginal: Marginal, prob: float) -> np.ndarray:
    """Return the shortest integer interval of mass ``prob``, breaking ties by mass."""
    low, high = _compute_equal_tailed_interval(marginal, prob)
    # The shortest interval is no wider than the equal-tailed one, and covers these quantiles.
    first = marginal.quantile(prob) - (high - low)
    last = marginal.quantile(1.0 - prob) + (high - low) + 1
    intervals = []
    for table in _tabulate_cdf(marginal, first, last):
        stops = np.searchsorted(table, table + prob * (1.0 - _PROBABILITY_RTOL))
        (starts,) = np.nonzero(stops < len(table))
        stops = stops[starts]
        best = np.lexsort([table[starts] - table[stops], stops - starts])[0]
        intervals.append((starts[best], stops[best] - 1))
    return first + np.reshape(np.transpose(intervals), (2, *marginal.shape))


def _find_highest_mass_region(marginal: Marginal, prob: float) -> np.ndarray:
    """Return the smallest set of mass ``prob``, as intervals of consecutive values."""
    if marginal.family not in ("betabinom", "rv_discrete"):
        # The other families are unimodal.
        return _find_shortest_discrete_interval(marginal, prob)[:, None]
    regions, (first, last) = [], marginal.quantile([0.0, 1.0])
    for table in _tabulate_cdf(marginal, first, last):
        mass = np.diff(table)
        order = np.argsort(-mass.round(15), kind="stable")
        count = np.searchsorted(mass[order].cumsum(), prob * (1.0 - _PROBABILITY_RTOL)) + 1
        is_included = np.isin(np.arange(len(mass)), order[:count])
        (changes,) = np.nonzero(np.diff(is_included, prepend=False, append=False))
        regions.append([changes[::2], changes[1::2] - 1])
    bounds = np.full((2, max(len(starts) for starts, _ in regions), len(regions)), np.nan)
    for element, region in enumerate(regions):
        bounds[:, : len(region[0]), element] = region
    return first + bounds.reshape(2, -1, *marginal.shape)
