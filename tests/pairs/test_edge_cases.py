"""Inputs that have broken other conjugacy code."""

import numpy as np
import pytest
from scipy import stats

import pymc_conjugate as pmc
from tests.pairs.cases import P, X, assert_close, assert_mean, y


def test_an_all_zero_column_keeps_its_prior():
    design = X * [1, 0, 1]
    posterior = pmc.LinearRegression([1, 2, 3], [4, 5, 6], 2, 3).update(y, X=design)
    assert_close(posterior.mu[1], 2)
    assert_close(posterior.precision[1], [0, 5, 0])


def test_a_group_with_no_trials_keeps_its_prior():
    posterior = pmc.BetaBinomial([2, 3], 7).update([4, 0], n=[5, 0])
    assert_close([posterior.alpha, posterior.beta], [[6, 3], [8, 7]])


def test_three_latents_under_data_with_three_axes():
    data = np.random.default_rng(0).normal(size=(5, 3, 4))
    posterior = pmc.NormalNormal(np.zeros((3, 1)), 1, 1).update(data)
    assert_close(posterior.mu[:, 0], data.sum(axis=(0, 2)) / 21)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_observations_of_one_mean_are_dependent(shape):
    actual = pmc.NormalNormal(np.full(shape, 0.5), 2, 3).log_marginal(y[:3])
    expected = stats.multivariate_normal([0.5] * 3, 4 + 9 * np.eye(3)).logpdf(y[:3])
    assert_close(actual, np.full(shape, expected))


def test_wishart_scale_is_not_its_inverse():
    data = np.random.default_rng(0).normal(0, 10, size=(4000, 2))
    tau = pmc.NormalWishart([0, 0], 1, 3, np.eye(2)).update(data).mean["tau"].values
    assert_close(tau, 0.01 * np.eye(2), atol=1e-3)


def test_predictions_share_their_unknown_variance():
    new = pmc.LinearRegression([1, 2, 3], P, 6, 5).predictive(X=X[:2])
    shape = 5 / 6 * (np.eye(2) + X[:2] @ np.linalg.solve(P, X[:2].T))
    reference = stats.multivariate_t(X[:2] @ [1, 2, 3], shape, df=12)
    assert_close(new.logp(y[:2]), reference.logpdf(y[:2]))
    assert_close(new.to_scipy().logpdf(y[:2]), reference.logpdf(y[:2]))
    assert_close(new.cov, shape * 12 / 10)
    centred = new.draw(40_000, random_seed=0) - reference.loc
    distance = (centred * np.linalg.solve(shape, centred.T).T).sum(axis=-1)
    assert_mean(distance / 2 > stats.f(2, 12).isf(0.05), 0.05)


def test_the_marginal_of_a_normal_wishart_mean_is_multivariate_t():
    reference = pmc.NormalWishart([1, 2, 3], 2, 6.5, P).marginals["mu"].to_scipy()
    expected = stats.multivariate_t([1, 2, 3], np.linalg.inv(P) / (2 * 4.5), df=4.5)
    assert_close(reference.logpdf(X), expected.logpdf(X))


def test_beta_is_a_rate():
    assert_close(pmc.GammaPoisson(3, 5).mean["rate"].values, 0.6)
    assert_close(pmc.GammaExponential(10, 2).predictive().mean, 2 / 9)


def test_huge_beta_shapes():
    actual = pmc.BetaBinomial(5e18, 5e18).log_marginal(500, n=1000)
    assert_close(actual, stats.binom(1000, 0.5).logpmf(500))


@pytest.mark.parametrize(
    ("new", "reference"),
    [
        (pmc.BetaBinomial(5e18, 5e18).predictive(n=10), stats.binom(10, 0.5)),
        (pmc.GammaPoisson(3e17, 1e17).predictive(), stats.poisson(3)),
        (pmc.GammaExponential(1e16, 2e16).predictive(), stats.expon(scale=2)),
        (pmc.BetaBinomial(0.5, 3).predictive(n=40), stats.betabinom(40, 0.5, 3)),
        (pmc.GammaPoisson(0.7, 2).predictive(exposure=98), stats.nbinom(0.7, 0.02)),
    ],
)
def test_predictives_under_concentrated_and_diffuse_priors(new, reference):
    levels, points = [1e-6, 0.1, 0.5, 0.9, 0.9999, 1], [-1, 0, 2.5, 10, np.inf]
    assert_close([new.mean, new.sd], [reference.mean(), reference.std()])
    assert_close(new.quantile(levels), reference.ppf(levels))
    assert_close(new.cdf(points), reference.cdf(points))


def test_tiny_dirichlet_concentrations_draw_vertices():
    draws = pmc.DirichletCategorical([1e-5, 3e-5]).draw(4000, random_seed=0)["p"].values[0]
    assert_close(draws.sum(axis=-1), np.ones(4000))
    assert_mean(draws, [0.25, 0.75])


def test_a_dominant_category_has_a_precise_sd():
    assert_close(pmc.DirichletCategorical([1e18, 4]).sd["p"].values, [2e-18, 2e-18], atol=0)


def test_binomial_and_bernoulli_evidence_differ_by_the_orderings():
    assert_close(pmc.BetaBinomial(1, 1).log_marginal(2, n=10), np.log(1 / 11))
    assert_close(pmc.BetaBernoulli(1, 1).log_marginal([1, 1] + [0] * 8), np.log(1 / 495))


@pytest.mark.parametrize(
    "prior",
    [
        lambda mu: pmc.NormalNormal(mu[0], 2, 3),
        lambda mu: pmc.GammaNormal(2, 3, mu[0]),
        lambda mu: pmc.NormalGamma(mu[0], 1, 2, 3),
        lambda mu: pmc.WishartMvNormal(4, P, mu),
        lambda mu: pmc.NormalWishart(mu, 1, 4, P),
        lambda mu: pmc.MvNormalMvNormal(mu, P, P),
    ],
)
def test_shifting_data_and_prior_by_1e9_changes_nothing(prior):
    shifted = X + 1e9
    expected = prior(np.zeros(3)).log_marginal(shifted - 1e9)
    assert_close(prior(np.full(3, 1e9)).log_marginal(shifted), expected, rtol=1e-7)
