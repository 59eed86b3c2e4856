"""NUTS on plain, explicitly written PyMC models agrees with every closed form.

Compiling dominates the cost, so all families are independent parts of one model.
"""

from typing import NamedTuple

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_conjugate as pmc
from pymc_conjugate.pairs.base import Pair
from tests.support.nuts import sample_combined_model

rng = np.random.default_rng(2)
MU = np.array([0.5, -1.0])
COV = np.array([[2.0, 0.6], [0.6, 0.8]])
NOISE = np.array([[1.5, -0.7], [-0.7, 2.5]])
V = np.array([[0.3, 0.08], [0.08, 0.15]])
PSI = np.linalg.inv(V)
ROW_PRECISION = np.array([[0.7, 0.2], [0.2, 1.6]])
B = np.array([[0.5, -1.0], [0.0, 0.3]])
N = 8
y = rng.normal(2.0, 1.7, N)
Y = rng.multivariate_normal([1.5, -2.0], NOISE, N)
X = np.column_stack([np.ones(N), rng.normal(0.5, 1.0, N)])
offset = rng.normal(size=N)
variances = rng.uniform(0.5, 3.0, N)
correlated = 1.7 * 0.6 ** np.abs(np.subtract.outer(np.arange(N), np.arange(N)))
flips = np.array([1, 0, 0, 1, 1, 1, 0, 1])
trials, successes = np.array([10, 4, 7]), np.array([6, 1, 5])
labels = np.array([0, 2, 2, 1, 2, 2, 0, 2])
category_counts = np.array([[3, 0, 4], [1, 1, 5]])
counts, exposure = np.array([3, 0, 7, 2]), np.array([1.0, 0.3, 2.5, 0.8])
times = rng.exponential(0.6, N)


class Case(NamedTuple):
    prior: Pair
    data: np.ndarray
    known: dict
    build: object


CASES = {}


def register_case(prior, data, **known):
    def register(build):
        CASES[build.__name__] = Case(prior, data, known, build)

    return register


def declare_wishart(name):
    # pm.Wishart truncates a fractional nu unless it is a tensor.
    return pm.Wishart(name, nu=pt.as_tensor(4.5), V=V)


def declare_inverse_wishart():
    """Built from PyMC's own Wishart, so that it is independent of the code under test."""
    tau = declare_wishart("precision")
    pm.Deterministic("cov", pt.linalg.inv(tau))
    return tau


@register_case(pmc.BetaBernoulli(2, 7), flips)
def beta_bernoulli():
    pm.Bernoulli("k", pm.Beta("p", 2, 7), observed=flips)


@register_case(pmc.BetaBinomial(2, 7), successes, n=trials)
def beta_binomial():
    pm.Binomial("k", trials, pm.Beta("p", 2, 7), observed=successes)


@register_case(pmc.DirichletCategorical([1.5, 3, 0.8]), labels)
def dirichlet_categorical():
    pm.Categorical("labels", pm.Dirichlet("p", [1.5, 3, 0.8]), observed=labels)


@register_case(pmc.DirichletMultinomial([1.5, 3, 0.8]), category_counts)
def dirichlet_multinomial():
    pm.Multinomial("counts", 7, pm.Dirichlet("p", [1.5, 3, 0.8]), observed=category_counts)


@register_case(pmc.GammaPoisson(3, 5), counts, exposure=exposure)
def gamma_poisson():
    pm.Poisson("counts", pm.Gamma("rate", 3, 5) * exposure, observed=counts)


@register_case(pmc.GammaExponential(3, 5), times)
def gamma_exponential():
    pm.Exponential("times", pm.Gamma("rate", 3, 5), observed=times)


@register_case(pmc.NormalNormal(-1, 0.8, noise_sigma=1.7), y)
def normal_mean():
    pm.Normal("y", pm.Normal("mu", -1, 0.8), 1.7, observed=y)


@register_case(pmc.MvNormalMvNormal(MU, COV, NOISE), Y)
def vector_mean():
    pm.MvNormal("Y", pm.MvNormal("mu", MU, COV), NOISE, observed=Y)


@register_case(pmc.GammaNormal(3, 5, mu=0.5), y)
def gamma_precision():
    pm.Normal("y", 0.5, tau=pm.Gamma("tau", 3, 5), observed=y)


@register_case(pmc.InverseGammaNormal(3, 5, mu=0.5), y)
def inverse_gamma_variance():
    pm.Normal("y", 0.5, pt.sqrt(pm.InverseGamma("variance", 3, 5)), observed=y)


@register_case(pmc.WishartMvNormal(4.5, V, mu=MU), Y)
def wishart_precision():
    pm.MvNormal("Y", MU, tau=declare_wishart("tau"), observed=Y)


@register_case(pmc.InverseWishartMvNormal(4.5, PSI, mu=MU), Y)
def inverse_wishart_covariance():
    pm.MvNormal("Y", MU, tau=declare_inverse_wishart(), observed=Y)


@register_case(pmc.NormalGamma(-1, 2.5, 3, 5), y)
def normal_gamma():
    tau = pm.Gamma("tau", 3, 5)
    pm.Normal("y", pm.Normal("mu", -1, tau=2.5 * tau), tau=tau, observed=y)


@register_case(pmc.NormalInverseGamma(-1, 2.5, 3, 5), y)
def normal_inverse_gamma():
    variance = pm.InverseGamma("variance", 3, 5)
    pm.Normal("y", pm.Normal("mu", -1, pt.sqrt(variance / 2.5)), pt.sqrt(variance), observed=y)


@register_case(pmc.NormalWishart(MU, 2.5, 4.5, V), Y)
def normal_wishart():
    tau = declare_wishart("tau")
    pm.MvNormal("Y", pm.MvNormal("mu", MU, tau=2.5 * tau), tau=tau, observed=Y)


@register_case(pmc.NormalInverseWishart(MU, 2.5, 4.5, PSI), Y)
def normal_inverse_wishart():
    tau = declare_inverse_wishart()
    pm.MvNormal("Y", pm.MvNormal("mu", MU, tau=2.5 * tau), tau=tau, observed=Y)


@register_case(pmc.LinearGaussian(MU, 0.6), y, A=X, b=offset, noise_cov=2.5)
def linear_scalar_noise():
    pm.Normal("y", X @ pm.Normal("x", MU, 0.6**0.5) + offset, 2.5**0.5, observed=y)


@register_case(pmc.LinearGaussian(MU, tau=[0.4, 3.0]), y, A=X, b=offset, noise_tau=1 / variances)
def linear_diagonal_noise():
    x = pm.Normal("x", MU, tau=np.array([0.4, 3.0]))
    pm.Normal("y", X @ x + offset, variances**0.5, observed=y)


@register_case(pmc.LinearGaussian(MU, COV), y, A=X, b=offset, noise_cov=correlated)
def linear_full_noise():
    pm.MvNormal("y", X @ pm.MvNormal("x", MU, COV) + offset, correlated, observed=y)


@register_case(pmc.LinearRegression(MU, ROW_PRECISION, 3, 5), y, X=X)
def regression():
    tau = pm.Gamma("tau", 3, 5)
    coefficients = pm.MvNormal("coefficients", MU, tau=tau * ROW_PRECISION)
    pm.Normal("y", X @ coefficients, tau=tau, observed=y)


@register_case(pmc.MultivariateRegression(B, ROW_PRECISION, 4.5, V), Y, X=X)
def multivariate_regression():
    tau = declare_wishart("tau")
    # Independent rows, mixed into a matrix normal with the given row precision.
    rows = pm.MvNormal("rows", np.zeros(2), tau=tau, shape=(2, 2))
    mixing = np.linalg.cholesky(np.linalg.inv(ROW_PRECISION))
    coefficients = pm.Deterministic("coefficients", B + mixing @ rows)
    pm.MvNormal("Y", X @ coefficients, tau=tau, observed=Y)


@pytest.fixture(scope="module")
def idata():
    return sample_combined_model(CASES, 3000)


def compute_posterior(family):
    prior, data, known, _ = CASES[family]
    return prior.update(data, **known)


def validate_family(idata, family, reference):
    names = {name: f"{family}::{name}" for name in reference.marginals}
    return pmc.validate(idata, reference, names=names, false_alarm_rate=0.01 / len(CASES))


@pytest.mark.parametrize("family", CASES)
def test_nuts_agrees_with_the_closed_form(idata, family):
    report = validate_family(idata, family, compute_posterior(family))
    assert report.passed, report


@pytest.mark.parametrize("family", CASES)
def test_exact_moments_match_arviz_summary(idata, family):
    """`validate` tests the cdf; this also compares the exact means and sds with the draws."""
    exact = compute_posterior(family)
    for name, marginal in exact.marginals.items():
        table = az.summary(idata, var_names=[f"{family}::{name}"], round_to="none")
        assert (abs(table["mean"] - np.ravel(marginal.mean)) < 4.5 * table["mcse_mean"]).all()
        assert (abs(table["sd"] - np.ravel(marginal.sd)) < 4.5 * table["mcse_sd"]).all()


@pytest.mark.parametrize("family", CASES)
def test_wrong_posteriors_are_rejected(idata, family):
    prior, data, known, _ = CASES[family]
    assert validate_family(idata, family, prior).verdict == "fail"
    counted_twice = compute_posterior(family).update(data, **known)
    assert validate_family(idata, family, counted_twice).verdict == "fail"
