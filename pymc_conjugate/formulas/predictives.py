"""Predictive distributions of continuous data under a Gamma or InverseGamma distribution.

The arguments after the distribution are those of the corresponding function in `likelihoods`.
"""

import numpy as np
import scipy

from pymc_conjugate.arrays import Array, ArrayOrFloat
from pymc_conjugate.formulas.gamma import Gamma
from pymc_conjugate.formulas.marginal import Marginal


def build_exponential_predictive(distribution: Gamma, factor: ArrayOrFloat = 1.0) -> Marginal:
    parameters = {"c": distribution.alpha, "scale": distribution.beta / factor}
    return Marginal(
        "lomax",
        parameters,
        _compute_beta_prime_moments(1.0, distribution.alpha, distribution.beta / factor),
    )


def build_gamma_predictive(
    distribution: Gamma, shape: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Marginal:
    return _build_beta_prime(shape, distribution.alpha, distribution.beta / factor)


def build_inverse_gamma_predictive(
    distribution: Gamma, shape: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Marginal:
    return _build_beta_prime(distribution.alpha, shape, factor / distribution.beta)


def _build_beta_prime(a: ArrayOrFloat, b: ArrayOrFloat, scale: ArrayOrFloat) -> Marginal:
    return Marginal(
        "betaprime", {"a": a, "b": b, "scale": scale}, _compute_beta_prime_moments(a, b, scale)
    )


def _compute_beta_prime_moments(
    a: ArrayOrFloat, b: ArrayOrFloat, scale: ArrayOrFloat
) -> tuple[Array, Array]:
    """The mean and sd of ``scale * Gamma(a) / Gamma(b)``. SciPy's cancel at large shapes."""
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = scale * a / np.maximum(b - 1.0, 0.0)
        return mean, np.where(b > 2, mean * np.sqrt((a + b - 1.0) / (a * (b - 2.0))), np.inf)


def build_weibull_predictive(
    distribution: Gamma, shape: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Marginal:
    scaled = Gamma(distribution.alpha, distribution.beta / factor)
    mean, second_moment = (
        scipy.special.gamma(1.0 + k / shape) * scaled.compute_power_moment(-k / shape)
        for k in (1.0, 2.0)
    )
    with np.errstate(invalid="ignore"):
        sd = np.where(second_moment < np.inf, np.sqrt(second_moment - mean**2), np.inf)
    parameters = {"c": shape, "d": distribution.alpha, "scale": scaled.beta ** (1.0 / shape)}
    return Marginal("burr12", parameters, (mean, sd))


def build_laplace_predictive(
    distribution: Gamma, mu: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Marginal:
    distance = build_exponential_predictive(distribution, factor)
    sd = np.where(distribution.alpha > 1, np.hypot(distance.mean, distance.sd), np.nan)
    moments = np.where(distribution.alpha > 1, mu, np.nan), sd
    return Marginal("double_lomax", distance.parameters | {"loc": mu}, moments)


def build_pareto_predictive(
    distribution: Gamma, m: ArrayOrFloat, factor: ArrayOrFloat = 1.0
) -> Marginal:
    """Return the log-Lomax marginal, which has no finite moments."""
    parameters = {"c": distribution.alpha, "s": distribution.beta / factor, "scale": m}
    return Marginal("log_lomax", parameters, (np.inf, np.inf))


def exponentiate_marginal(log_scale_marginal: Marginal) -> Marginal:
    """Return the marginal of ``exp(x)``, for normal or Student-t ``x``."""
    parameters = {
        "s": log_scale_marginal.parameters["scale"],
        "scale": np.exp(log_scale_marginal.parameters["loc"]),
    }
    if log_scale_marginal.family == "t":
        return Marginal(
            "log_t", parameters | {"df": log_scale_marginal.parameters["df"]}, (np.inf, np.inf)
        )
    mean = np.exp(log_scale_marginal.mean + log_scale_marginal.sd**2 / 2.0)
    return Marginal(
        "lognorm", parameters, (mean, mean * np.sqrt(np.expm1(log_scale_marginal.sd**2)))
    )
