"""For each pair, one model written with `observe` and the same model written in plain PyMC.

Each model has one sampled hyperparameter ``h``. Vectors and designs have five columns. PyMC has
no inverse Wishart distribution, so those plain models sample the precision.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_conjugate as pmc

ZEROS, ONES, IDENTITY = np.zeros(5), np.ones(5), np.eye(5)


class Data:
    """Seeded arrays of ``row_count`` rows."""

    def __init__(self, row_count):
        rng = np.random.default_rng(0)
        self.row_count = row_count
        self.real, self.X = rng.normal(size=row_count), rng.normal(size=(row_count, 5))
        self.Y = rng.normal(size=(row_count, 5))
        self.positive, self.angles = rng.gamma(2, size=row_count), rng.vonmises(1, 2, row_count)
        self.above_one, self.counts = 1 + self.positive, rng.poisson(3, row_count)
        self.trials, self.labels = 1 + self.counts, rng.integers(5, size=row_count)
        self.bits, self.table = self.counts % 2, rng.multinomial(10, ONES / 5, row_count)


class PairModels(NamedTuple):
    """Two functions of ``h`` and `Data`, which declare the rest of the model."""

    declare_observed: Callable
    declare_plain: Callable


def _declare_hypergeometric(h, d):
    # Each sample is drawn from what the earlier samples left.
    size = 10 * d.row_count
    k = pm.BetaBinomial("k", alpha=h, beta=2, n=size, initval=size // 2)
    remaining = size - 2 * np.arange(d.row_count), k - (d.bits.cumsum() - d.bits)
    pm.HyperGeometric("y", *remaining, 2, observed=d.bits)


def _declare_normal_gamma(likelihood, h, y):
    tau = pm.Gamma("tau", 2, 1)
    likelihood("y", pm.Normal("mu", 0, tau=h * tau), tau=tau, observed=y)


def _declare_normal_inverse_gamma(h, d):
    sigma = pm.InverseGamma("variance", 2, 1) ** 0.5
    pm.Normal("y", pm.Normal("mu", 0, sigma / h**0.5), sigma, observed=d.real)


def _declare_normal_wishart(h, d):
    tau = pm.Wishart("tau", 7, IDENTITY)
    pm.MvNormal("y", pm.MvNormal("mu", ZEROS, tau=h * tau), tau=tau, observed=d.Y)


def _declare_regression(h, d):
    tau = pm.Gamma("tau", 2, 1)
    pm.Normal("y", d.X @ pm.Normal("b", 0, tau=h * tau, shape=5), tau=tau, observed=d.real)


def _declare_multivariate_regression(h, d):
    tau = pm.Wishart("tau", 7, IDENTITY)
    coefficients = pm.MvNormal("b", ZEROS, tau=h * tau, shape=(5, 5))
    pm.MvNormal("y", pt.dot(d.X, coefficients), tau=tau, observed=d.Y)


_MODELS = {
    "BetaBernoulli": (
        lambda h, d: pmc.BetaBernoulli(h, 2).observe("y", d.bits),
        lambda h, d: pm.Bernoulli("y", pm.Beta("p", h, 2), observed=d.bits),
    ),
    "BetaBinomial": (
        lambda h, d: pmc.BetaBinomial(h, 2).observe("y", d.counts, n=30),
        lambda h, d: pm.Binomial("y", 30, pm.Beta("p", h, 2), observed=d.counts),
    ),
    "BetaGeometric": (
        lambda h, d: pmc.BetaGeometric(h, 2).observe("y", d.trials),
        lambda h, d: pm.Geometric("y", pm.Beta("p", h, 2), observed=d.trials),
    ),
    "BetaNegativeBinomial": (
        lambda h, d: pmc.BetaNegativeBinomial(h, 2).observe("y", d.counts, n=4),
        lambda h, d: pm.NegativeBinomial("y", n=4, p=pm.Beta("p", h, 2), observed=d.counts),
    ),
    "BetaBinomialHyperGeometric": (
        lambda h, d: pmc.BetaBinomialHyperGeometric(h, 2, 10 * d.row_count).observe(
            "y", d.bits, n=2
        ),
        _declare_hypergeometric,
    ),
    "DirichletCategorical": (
        lambda h, d: pmc.DirichletCategorical(h * ONES).observe("y", d.labels),
        lambda h, d: pm.Categorical("y", pm.Dirichlet("p", h * ONES), observed=d.labels),
    ),
    "DirichletMultinomial": (
        lambda h, d: pmc.DirichletMultinomial(h * ONES).observe("y", d.table, n=10),
        lambda h, d: pm.Multinomial("y", 10, pm.Dirichlet("p", h * ONES), observed=d.table),
    ),
    "GammaPoisson": (
        lambda h, d: pmc.GammaPoisson(2, h).observe("y", d.counts),
        lambda h, d: pm.Poisson("y", pm.Gamma("rate", 2, h), observed=d.counts),
    ),
    "GammaExponential": (
        lambda h, d: pmc.GammaExponential(2, h).observe("y", d.positive),
        lambda h, d: pm.Exponential("y", pm.Gamma("rate", 2, h), observed=d.positive),
    ),
    "GammaGamma": (
        lambda h, d: pmc.GammaGamma(2, h).observe("y", d.positive, shape=2),
        lambda h, d: pm.Gamma("y", 2, pm.Gamma("rate", 2, h), observed=d.positive),
    ),
    "GammaInverseGamma": (
        lambda h, d: pmc.GammaInverseGamma(2, h).observe("y", d.positive, shape=2),
        lambda h, d: pm.InverseGamma("y", 2, pm.Gamma("scale", 2, h), observed=d.positive),
    ),
    "GammaPareto": (
        lambda h, d: pmc.GammaPareto(2, h).observe("y", d.above_one, m=1),
        lambda h, d: pm.Pareto("y", pm.Gamma("shape", 2, h), 1, observed=d.above_one),
    ),
    "InverseGammaLaplace": (
        lambda h, d: pmc.InverseGammaLaplace(2, h).observe("y", d.real, mu=0),
        lambda h, d: pm.Laplace("y", 0, pm.InverseGamma("b", 2, h), observed=d.real),
    ),
    "InverseGammaWeibull": (
        lambda h, d: pmc.InverseGammaWeibull(2, h).observe("y", d.positive, shape=2),
        lambda h, d: pm.Weibull("y", 2, pm.InverseGamma("theta", 2, h) ** 0.5, observed=d.positive),
    ),
    "ParetoUniform": (
        lambda h, d: pmc.ParetoUniform(h, 20).observe("y", d.positive),
        lambda h, d: pm.Uniform("y", 0, pm.Pareto("upper", h, 20), observed=d.positive),
    ),
    "VonMisesVonMises": (
        lambda h, d: pmc.VonMisesVonMises(0, h, 2).observe("y", d.angles),
        lambda h, d: pm.VonMises("y", pm.VonMises("mu", 0, h), 2, observed=d.angles),
    ),
    "NormalLogNormal": (
        lambda h, d: pmc.NormalLogNormal(0, h, 1).observe("y", d.positive),
        lambda h, d: pm.LogNormal("y", pm.Normal("mu", 0, h), 1, observed=d.positive),
    ),
    "GammaLogNormal": (
        lambda h, d: pmc.GammaLogNormal(2, h, 0).observe("y", d.positive),
        lambda h, d: pm.LogNormal("y", 0, tau=pm.Gamma("tau", 2, h), observed=d.positive),
    ),
    "NormalGammaLogNormal": (
        lambda h, d: pmc.NormalGammaLogNormal(0, h, 2, 1).observe("y", d.positive),
        lambda h, d: _declare_normal_gamma(pm.LogNormal, h, d.positive),
    ),
    "NormalNormal": (
        lambda h, d: pmc.NormalNormal(0, h, 1).observe("y", d.real),
        lambda h, d: pm.Normal("y", pm.Normal("mu", 0, h), 1, observed=d.real),
    ),
    "GammaNormal": (
        lambda h, d: pmc.GammaNormal(2, h, 0).observe("y", d.real),
        lambda h, d: pm.Normal("y", 0, tau=pm.Gamma("tau", 2, h), observed=d.real),
    ),
    "InverseGammaNormal": (
        lambda h, d: pmc.InverseGammaNormal(2, h, 0).observe("y", d.real),
        lambda h, d: pm.Normal("y", 0, pm.InverseGamma("variance", 2, h) ** 0.5, observed=d.real),
    ),
    "NormalGamma": (
        lambda h, d: pmc.NormalGamma(0, h, 2, 1).observe("y", d.real),
        lambda h, d: _declare_normal_gamma(pm.Normal, h, d.real),
    ),
    "NormalInverseGamma": (
        lambda h, d: pmc.NormalInverseGamma(0, h, 2, 1).observe("y", d.real),
        _declare_normal_inverse_gamma,
    ),
    "MvNormalMvNormal": (
        lambda h, d: pmc.MvNormalMvNormal(ZEROS, h * IDENTITY, IDENTITY).observe("y", d.Y),
        lambda h, d: pm.MvNormal(
            "y", pm.MvNormal("mu", ZEROS, h * IDENTITY), IDENTITY, observed=d.Y
        ),
    ),
    "WishartMvNormal": (
        lambda h, d: pmc.WishartMvNormal(6 + h, IDENTITY, ZEROS).observe("y", d.Y),
        lambda h, d: pm.MvNormal("y", ZEROS, tau=pm.Wishart("tau", 6 + h, IDENTITY), observed=d.Y),
    ),
    "InverseWishartMvNormal": (
        lambda h, d: pmc.InverseWishartMvNormal(6 + h, IDENTITY, ZEROS).observe("y", d.Y),
        lambda h, d: pm.MvNormal("y", ZEROS, tau=pm.Wishart("tau", 6 + h, IDENTITY), observed=d.Y),
    ),
    "NormalWishart": (
        lambda h, d: pmc.NormalWishart(ZEROS, h, 7, IDENTITY).observe("y", d.Y),
        _declare_normal_wishart,
    ),
    "NormalInverseWishart": (
        lambda h, d: pmc.NormalInverseWishart(ZEROS, h, 7, IDENTITY).observe("y", d.Y),
        _declare_normal_wishart,
    ),
    "LinearGaussian": (
        lambda h, d: pmc.LinearGaussian(ZEROS, tau=h).observe("y", d.real, A=d.X, noise_cov=1),
        lambda h, d: pm.Normal("y", d.X @ pm.Normal("x", 0, tau=h, shape=5), 1, observed=d.real),
    ),
    "LinearRegression": (
        lambda h, d: pmc.LinearRegression(ZEROS, h, 2, 1).observe("y", d.real, X=d.X),
        _declare_regression,
    ),
    "MultivariateRegression": (
        lambda h, d: pmc.MultivariateRegression(0 * IDENTITY, h, 7, IDENTITY).observe(
            "y", d.Y, X=d.X
        ),
        _declare_multivariate_regression,
    ),
}
PAIR_MODELS = {name: PairModels(*functions) for name, functions in _MODELS.items()}


def build_pair_model(name, data, is_plain):
    with pm.Model() as model:
        PAIR_MODELS[name][is_plain](pm.HalfNormal("h"), data)
    return model
