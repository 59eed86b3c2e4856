"""Pareto smoothed importance sampling for many observations at once.

It gives the results of ArviZ's ``psislw``, which smooths one observation per call. See Vehtari,
Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling", Journal of Machine
Learning Research 25(72).
"""

import math

import numpy as np

# Tied weights have no Pareto fit. They are accepted if the effective sample size exceeds this.
_MIN_EFFECTIVE_DRAWS = 100
# The prior of the shape counts as this many observations of 1/2.
_PRIOR_COUNT = 10
_MIN_TAIL_LENGTH = 5


@np.errstate(all="ignore")
def smooth_densities(logp: np.ndarray, efficiency: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each observation's leave-one-out log density, and the Pareto shape of its weights.

    ``logp`` has shape (observation, draw), and ``efficiency`` is the effective size per draw.
    """
    size = logp.shape[1]
    length = 3 * math.sqrt(size / efficiency) if size * efficiency > 225 else size / 5
    length = max(int(length), _MIN_TAIL_LENGTH)
    partitioned = np.partition(logp, length, axis=1)
    tail_logp = np.sort(partitioned[:, :length], axis=1)[:, ::-1]
    # The weights are the reciprocal densities, scaled so that the largest is 1.
    minimum = tail_logp[:, -1:]
    log_tail, bulk = minimum - tail_logp, np.exp(minimum - partitioned[:, length:])
    tail, cutoff = np.exp(log_tail), bulk[:, :1]
    exceedances = -tail * np.expm1(tail_logp - partitioned[:, length, None])
    shape, scale = _fit_generalized_pareto(exceedances)
    log_survival = np.log1p(-(np.arange(length) + 0.5) / length)
    smoothed = np.minimum(cutoff + scale * np.expm1(-shape * log_survival) / shape, 1.0)
    is_smoothed = (smoothed > 0).all(axis=1, keepdims=True)
    smoothed = np.where(is_smoothed, smoothed, tail)
    # Each weight times its density is ``exp(minimum)``, times the factor that smoothing applied.
    log_factors = np.where(is_smoothed, np.log(smoothed) - log_tail, 0.0)
    peak = log_factors.max(axis=1, keepdims=True, initial=0.0)
    products = np.exp(log_factors - peak).sum(axis=1) + (size - length) * np.exp(-peak[:, 0])
    total = bulk.sum(axis=1) + smoothed.sum(axis=1)
    elpd = (minimum + peak)[:, 0] + np.log(products / total)
    shape = shape[:, 0]
    (tied,) = np.nonzero(np.isnan(shape))
    effective_sizes = total[tied] ** 2 / ((bulk[tied] ** 2).sum(1) + (tail[tied] ** 2).sum(1))
    shape[tied] = np.where(effective_sizes > _MIN_EFFECTIVE_DRAWS, 0.0, np.inf)
    return elpd, np.where(logp.max(axis=1) - minimum[:, 0] < 1e-10, 0.0, shape)


def _fit_generalized_pareto(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape and scale of each sorted row as columns, or NaN if a quarter is tied.

    The estimator is the posterior mean of Zhang and Stephens (2009), Technometrics 51(3).
    """
    length = x.shape[1]
    quartile = x[:, int(length / 4 + 0.5) - 1, None]
    node_count = 30 + math.isqrt(length)
    offsets = 1 - np.sqrt(node_count / (np.arange(node_count) + 0.5))
    rates = 1 / x[:, -1:] + offsets / (3 * quartile)
    shapes = np.column_stack([np.log1p(-rate[:, None] * x).mean(axis=1) for rate in rates.T])
    profile = length * (np.log(-rates / shapes) - shapes - 1)
    weights = np.exp(profile - profile.max(axis=1, keepdims=True))
    rate = (weights * rates).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    shape = np.log1p(-rate * x).mean(axis=1, keepdims=True)
    regularized = (length * shape + _PRIOR_COUNT / 2) / (length + _PRIOR_COUNT)
    regularized = np.where(np.isnan(regularized), np.inf, regularized)
    return np.where(quartile > x[:, :1], regularized, np.nan), -shape / rate
