"""Sufficient statistics of single observations, for each likelihood.

Pairs reduce them over their data, and blocks over a model's terms. Under a Gamma prior, the rate
of the likelihood is ``factor`` times the variable.
"""

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, get_namespace
from pymc_conjugate.formulas.special import LOG_2PI, log_choose, log_factorial, log_i0e, log_rising
from pymc_conjugate.formulas.statistics import Largest, Resultant, Tally


def compute_bernoulli_statistics(k: ArrayOrFloat) -> Tally:
    return Tally(k, 1.0 - k)


def compute_binomial_statistics(k: ArrayOrFloat, n: ArrayOrFloat) -> Tally:
    return Tally(k, n - k, log_choose(k, n - k))


def compute_geometric_statistics(trials: ArrayOrFloat) -> Tally:
    """Trials up to and including the first success."""
    return Tally(1.0, trials - 1.0)


def compute_negative_binomial_statistics(failures: ArrayOrFloat, n: ArrayOrFloat) -> Tally:
    """Failures before the ``n``-th success."""
    return Tally(n, failures, log_rising(n, failures) - log_factorial(failures))


def compute_multinomial_statistics(counts: Array) -> Tally:
    log_coefficient = log_factorial(counts.sum(axis=-1)) - log_factorial(counts).sum(axis=-1)
    return Tally(counts, 0.0, log_coefficient)


def compute_poisson_statistics(counts: ArrayOrFloat, exposure: ArrayOrFloat) -> Tally:
    xp = get_namespace(counts, exposure)
    return Tally(counts, exposure, xp.xlogy(counts, exposure) - log_factorial(counts))


def compute_exponential_statistics(
    times: ArrayOrFloat, factor: ArrayOrFloat = 1.0, censored: ArrayOrFloat = 0.0
) -> Tally:
    """Waiting times. A censored one is known only to be longer than its value."""
    is_event = 1.0 - censored
    return Tally(is_event, factor * times, is_event * get_namespace(factor).log(factor))


def compute_weibull_statistics(
    times: ArrayOrFloat,
    shape: ArrayOrFloat,
    factor: ArrayOrFloat = 1.0,
    censored: ArrayOrFloat = 0.0,
) -> Tally:
    """Lifetimes whose power ``shape`` is exponential."""
    xp, is_event = get_namespace(times, shape, censored), 1.0 - censored
    jacobian = is_event * (
        xp.log(shape) + (shape - 1.0) * xp.log(xp.where(xp.equal(is_event, 0.0), 1.0, times))
    )
    return _add_log_jacobian(
        compute_exponential_statistics(times**shape, factor, censored), jacobian
    )


def compute_laplace_statistics(
    value: ArrayOrFloat, mu: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Tally:
    """The rate is the reciprocal of the scale."""
    distance = get_namespace(value, mu).abs(value - mu)
    return _add_log_jacobian(compute_exponential_statistics(distance, factor), -np.log(2.0))


def compute_pareto_statistics(
    value: ArrayOrFloat, m: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Tally:
    """The rate is the shape, because ``log(value / m)`` is exponential."""
    xp = get_namespace(value, m)
    excess = xp.log1p(xp.maximum(value - m, 0.0) / m)
    return _add_log_jacobian(
        compute_exponential_statistics(excess, factor),
        xp.where(value >= m, -xp.log(value), -np.inf),
    )


def compute_gamma_statistics(
    value: ArrayOrFloat, shape: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Tally:
    xp = get_namespace(value, shape, factor)
    # Not ``xlogy`` of the value, whose gradient is wrong at ``shape == 1``.
    log_value = xp.log(xp.where(xp.equal(shape, 1.0) & xp.equal(value, 0.0), 1.0, value))
    constant = (shape - 1.0) * log_value + shape * xp.log(factor) - xp.gammaln(shape)
    return Tally(shape, factor * value, constant)


def compute_inverse_gamma_statistics(
    value: ArrayOrFloat, shape: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Tally:
    """The rate is that of the reciprocal, which PyMC calls ``beta``."""
    return _add_log_jacobian(
        compute_gamma_statistics(1.0 / value, shape, factor), -2.0 * get_namespace(value).log(value)
    )


def compute_residual_statistics(n: ArrayOrFloat, scatter: ArrayOrFloat) -> Tally:
    """``n`` Gaussian residuals with this sum of squares. The rate is their precision."""
    return Tally(n / 2.0, scatter / 2.0, -n / 2.0 * LOG_2PI)


def compute_normal_statistics(value: ArrayOrFloat, mu: ArrayOrFloat, sigma: ArrayOrFloat) -> Tally:
    """``sigma`` is the standard deviation when the variable equals 1."""
    return _add_log_jacobian(
        compute_residual_statistics(1.0, ((value - mu) / sigma) ** 2),
        -get_namespace(sigma).log(sigma),
    )


def compute_lognormal_statistics(
    value: ArrayOrFloat, mu: ArrayOrFloat, sigma: ArrayOrFloat
) -> Tally:
    log_value = get_namespace(value).log(value)
    return _add_log_jacobian(compute_normal_statistics(log_value, mu, sigma), -log_value)


def compute_uniform_statistics(value: ArrayOrFloat, factor: ArrayOrFloat = 1.0) -> Largest:
    """Values from zero to ``factor`` times the variable."""
    xp = get_namespace(value, factor)
    return Largest(1.0, value / factor, xp.where(value >= 0, -xp.log(factor), -np.inf))


def compute_von_mises_statistics(angle: ArrayOrFloat, kappa: ArrayOrFloat) -> Resultant:
    return Resultant(kappa, angle, -LOG_2PI - log_i0e(kappa))


def _add_log_jacobian(statistics: Tally, log_jacobian: ArrayOrFloat) -> Tally:
    """Convert the statistics of a transform of the data to those of the data."""
    return Tally(statistics.first, statistics.second, statistics.constant + log_jacobian)
