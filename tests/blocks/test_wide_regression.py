"""Regressions wide enough to be diagonalised, against dense algebra in data space."""

import mpmath
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.blocks.gaussian.diagonalization import DiagonalizedSystem
from pymc_conjugate.collapsed.density import CollapsedDensity

WIDTH = 60


def build_regression(parameterization, X, y, group):
    with pm.Model() as model:
        prior_sd, noise = pm.HalfNormal("prior_sd"), pm.HalfNormal("noise")
        if parameterization == "non-centred":
            b = pm.Deterministic("b", 0.5 + prior_sd * pm.Normal("z", shape=WIDTH))
        else:
            b = pm.Normal("b", 0.5, prior_sd, shape=WIDTH)
        mean = (X * b).sum(axis=1) if parameterization == "summed" else X @ b
        pm.Normal("y", mean + pm.Normal("a", 0, 3, shape=3)[group], noise, observed=y)
    return model


def simulate_data(row_count, scales=1.0):
    rng = np.random.default_rng(row_count)
    X = (rng.normal(size=(row_count, WIDTH)) + rng.normal(size=(row_count, 1))) * scales
    return X, X @ rng.normal(0.5, 0.5, WIDTH) + rng.normal(size=row_count), np.arange(row_count) % 3


@pytest.mark.parametrize("row_count", [25, 150])
@pytest.mark.parametrize("parameterization", ["centred", "non-centred", "summed"])
def test_density_and_draws(parameterization, row_count):
    X, y, group = simulate_data(row_count)
    model = build_regression(parameterization, X, y, group)
    partition = pmc.explain(model).partition
    assert isinstance(partition.blocks[0].system, DiagonalizedSystem)
    log_scales, group_cov = (
        np.array([[0.0, 0.0], [-4, 1], [1.5, -2]]),
        9.0 * (group[:, None] == group),
    )

    def compute_cov(prior_sd, noise):
        return prior_sd**2 * X @ X.T + group_cov + noise**2 * np.eye(row_count)

    expected = [
        stats.multivariate_normal(X.sum(axis=1) / 2, compute_cov(*np.exp(x))).logpdf(y)
        + (stats.halfnorm.logpdf(np.exp(x)) + x).sum()
        for x in log_scales
    ]
    np.testing.assert_allclose(CollapsedDensity(partition)(log_scales), expected, rtol=1e-8)

    posterior = pmc.sample(100, model=model, chains=2, random_seed=0, quiet=True).posterior
    scores = []
    draws = (posterior[x].values[0] for x in ("prior_sd", "noise", "b"))
    for prior_sd, noise, b in zip(*draws, strict=True):
        gain = prior_sd**2 * np.linalg.solve(compute_cov(prior_sd, noise), X).T
        cholesky_factor = np.linalg.cholesky(prior_sd**2 * (np.eye(WIDTH) - gain @ X))
        scores.append(np.linalg.solve(cholesky_factor, b - 0.5 - gain @ (y - X.sum(axis=1) / 2)))
    assert stats.kstest(np.ravel(scores), "norm").pvalue > 1e-3


def test_badly_scaled_columns_stay_accurate():
    X, y, group = simulate_data(30, np.geomspace(1e-3, 1e7, WIDTH))
    partition = pmc.explain(build_regression("centred", X, y, group)).partition
    with mpmath.workdps(50):
        design = mpmath.matrix(X)
        cov = design * design.T / 4 + mpmath.matrix(9.0 * (group[:, None] == group) + np.eye(30))
        residual = mpmath.matrix(y) - design * mpmath.ones(WIDTH, 1) / 2
        deviance = (residual.T * mpmath.lu_solve(cov, residual))[0] + mpmath.log(mpmath.det(cov))
    prior = stats.halfnorm.logpdf([0.5, 1]).sum() + np.log(0.5)
    expected = prior - (float(deviance) + 30 * np.log(2 * np.pi)) / 2
    assert CollapsedDensity(partition)(np.log([[0.5, 1.0]])) == pytest.approx(expected, abs=1e-4)


def test_a_conjugate_noise_with_an_unknown_penalty():
    X, y, _ = simulate_data(40)
    with pm.Model() as model:
        tau, penalty = pm.Gamma("tau", 3, 2), pm.Exponential("penalty")
        pm.Normal("y", X @ pm.Normal("b", 0, tau=tau * penalty, shape=WIDTH), tau=tau, observed=y)
    partition = pmc.explain(model).partition
    assert isinstance(partition.blocks[0].system, DiagonalizedSystem)
    marginal = stats.multivariate_t(shape=(np.eye(40) + X @ X.T / 4) * 2 / 3, df=6)
    expected = marginal.logpdf(y) - 4 + np.log(4)
    assert CollapsedDensity(partition)(np.log([[4.0]])) == pytest.approx(expected, rel=1e-9)


def test_repeated_measurements_of_a_process_add_no_cost():
    times, costs = np.linspace(0, 5, 20), []
    for repeats in (3, 12):
        index = np.arange(20 * repeats) % 20
        y = np.random.default_rng(0).normal(np.sin(times[index]))
        with pm.Model() as model:
            kernel = pm.gp.cov.Exponential(1, pm.LogNormal("length"))
            curve = pm.gp.Latent(cov_func=kernel).prior("curve", times[:, None], jitter=0)
            pm.Normal("y", curve[index] + 2, pm.LogNormal("noise"), observed=y)
        partition = pmc.explain(model, route="nuts").partition
        cov = np.exp(-np.abs(times[index, None] - times[index]) / 2) + np.eye(len(y))
        expected = stats.multivariate_normal(cov=cov).logpdf(y - 2) + 2 * stats.norm.logpdf(0)
        assert CollapsedDensity(partition)(np.zeros((1, 2))) == pytest.approx(expected, abs=1e-3)
        costs.append(partition.blocks[0].cost)
    assert costs[0] == costs[1]
