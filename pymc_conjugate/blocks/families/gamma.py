"""Gamma priors on a rate or precision, and inverse gamma priors on a scale or variance."""

from typing import Any, ClassVar, cast

import numpy as np
import scipy
from pymc.distributions import transforms

from pymc_conjugate.arrays import Array, ArrayOrFloat
from pymc_conjugate.blocks.families.base import ConjugateFamily
from pymc_conjugate.blocks.likelihood import ConjugacyRule
from pymc_conjugate.formulas import counts, likelihoods, predictives
from pymc_conjugate.formulas.gamma import Gamma, InverseGamma
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.statistics import Tally


def _compute_exponential_statistics(
    time: Array, scale: Array, censored: ArrayOrFloat = 0.0
) -> Tally:
    return likelihoods.compute_exponential_statistics(time, 1.0 / scale, censored)


def _compute_weibull_statistics(
    time: Array, alpha: Array, beta_to_alpha: Array, censored: ArrayOrFloat = 0.0
) -> Tally:
    return likelihoods.compute_weibull_statistics(time, alpha, 1.0 / beta_to_alpha, censored)


class GammaFamily(ConjugateFamily):
    distribution = Gamma
    parameterizations: ClassVar = {
        "Gamma": lambda alpha, scale: (alpha, 1.0 / scale),
        "Exponential": lambda scale: (np.ones([1] * scale.ndim), 1.0 / scale),
    }
    rules: ClassVar = {
        "Poisson": ConjugacyRule(
            "mu",
            1,
            lambda k, mu: likelihoods.compute_poisson_statistics(k, mu),
            lambda rate, mu: counts.build_gamma_poisson(rate, mu),
        ),
        "Exponential": ConjugacyRule(
            "scale",
            -1,
            _compute_exponential_statistics,
            lambda rate, scale: predictives.build_exponential_predictive(rate, 1.0 / scale),
        ),
        "right-censored Exponential": ConjugacyRule("scale", -1, _compute_exponential_statistics),
        "Weibull": ConjugacyRule(
            "beta_to_alpha",
            -1,
            _compute_weibull_statistics,
            lambda rate, alpha, beta_to_alpha: predictives.build_weibull_predictive(
                rate, alpha, 1.0 / beta_to_alpha
            ),
        ),
        "right-censored Weibull": ConjugacyRule("beta_to_alpha", -1, _compute_weibull_statistics),
        "Gamma": ConjugacyRule(
            "scale",
            -1,
            lambda y, alpha, scale: likelihoods.compute_gamma_statistics(y, alpha, 1.0 / scale),
            lambda rate, alpha, scale: predictives.build_gamma_predictive(rate, alpha, 1.0 / scale),
        ),
        "InverseGamma": ConjugacyRule(
            "beta",
            1,
            lambda y, alpha, beta: likelihoods.compute_inverse_gamma_statistics(y, alpha, beta),
            lambda rate, alpha, beta: predictives.build_inverse_gamma_predictive(rate, alpha, beta),
        ),
        "Pareto": ConjugacyRule(
            "alpha",
            1,
            lambda y, alpha, m: likelihoods.compute_pareto_statistics(y, m, alpha),
            lambda rate, alpha, m: predictives.build_pareto_predictive(rate, m, alpha),
        ),
        "Laplace": ConjugacyRule(
            "b",
            -1,
            lambda y, mu, b: likelihoods.compute_laplace_statistics(y, mu, 1.0 / b),
            lambda rate, mu, b: predictives.build_laplace_predictive(rate, mu, 1.0 / b),
        ),
        "Normal": ConjugacyRule("sigma", -0.5, likelihoods.compute_normal_statistics),
        "LogNormal": ConjugacyRule("sigma", -0.5, likelihoods.compute_lognormal_statistics),
    }
    requirement = "it may be indexed and multiplied, but not shifted"
    allows_outside_rows = True
    draw_bounds = (1e-300, 1e300)
    shape_parameters = ("alpha",)
    kernel_transform = transforms.log
    interior_value = 0.5
    has_fixed_support = True
    has_power_marginals = True
    is_precision = True

    def _evaluate_outside_kernel(
        self, rows: Tally, is_outside: np.ndarray, arguments: dict[str, Array]
    ) -> Array:
        return cast(Array, -rows.second)

    def _compute_kernel_terms(
        self, prior: Any, posterior: Any, elements: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        normalizer = prior.alpha * np.log(prior.beta) - scipy.special.gammaln(prior.alpha)
        precision = posterior.to_precision(elements)
        return normalizer, np.log(precision), -precision

    def build_power_marginal(
        self, distribution: Any, exponent: np.ndarray, factor: np.ndarray
    ) -> Marginal:
        """A power of a gamma variable has a generalised gamma distribution."""
        exponent = exponent * self.sign
        with np.errstate(all="ignore"):
            mean = distribution.compute_power_moment(exponent)
            sd = np.sqrt(distribution.compute_power_moment(2 * exponent) - mean**2)
        scale = factor * distribution.beta**-exponent
        parameters = {"a": distribution.alpha, "c": 1.0 / exponent, "scale": scale}
        return Marginal("gengamma", parameters, (factor * mean, factor * sd))


class InverseGammaFamily(GammaFamily):
    distribution = InverseGamma
    parameterizations: ClassVar = {"InverseGamma": lambda alpha, beta: (alpha, beta)}
    sign = -1
