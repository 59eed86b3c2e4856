"""A screened proposal has the density that it reports, and leaves the chains exact."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

from pymc_conjugate.samplers.independence import run_chains
from pymc_conjugate.samplers.proposal import Proposal, StudentComponent
from pymc_conjugate.samplers.screening import screen_proposal
from pymc_conjugate.samplers.weights import ImportanceSample
from tests.support import targets
from tests.support.reference import assert_mean


def screen_student(dimension, rng):
    """A Student-t proposal for independent logs of Gamma(30) variables, and the target."""
    target = stats.loggamma(30)
    factor = 1.1 * target.std() * np.eye(dimension)
    base = Proposal((StudentComponent(1.0, np.full(dimension, target.mean()), factor, 30.0),))
    x, logq = base.draw(rng, 1000 + 100 * dimension)
    logp = target.logpdf(x).sum(axis=1)
    return screen_proposal(base, ImportanceSample(x, logp, logp - logq), x), target


@pytest.mark.parametrize("error_sd", [0.0, 1.0])
def test_draws_follow_the_reported_density_for_any_surrogate(error_sd):
    rng = np.random.default_rng(0)
    screened, _ = screen_student(1, rng)
    errors = rng.normal(0, error_sd, len(screened.coefficients))
    screened = replace(screened, coefficients=screened.coefficients + errors)
    x, logq = screened.draw(rng, 50_000)
    np.testing.assert_allclose(logq, screened.logq(x))
    grid = np.linspace(1, 6, 100_001)
    cdf = integrate.cumulative_trapezoid(np.exp(screened.logq(grid[:, None])), grid, initial=0)
    assert stats.kstest(x[:, 0], lambda x: np.interp(x, grid, cdf / cdf[-1])).pvalue > 1e-3


@pytest.mark.parametrize("dimension", [1, 4, 12])
def test_screening_evens_the_weights_and_keeps_the_tails(dimension):
    rng = np.random.default_rng(0)
    screened, target = screen_student(dimension, rng)
    inefficiencies = []
    for proposal in screened.base, screened:
        x, logq = proposal.draw(rng, 10_000)
        weights = np.exp(target.logpdf(x).sum(axis=1) - logq)
        assert weights.mean() == pytest.approx(1, abs=0.06)
        inefficiencies.append(weights.var() / weights.mean() ** 2)
    assert inefficiencies[1] < inefficiencies[0] / 3
    tail = target.mean() + np.array([[-8.0], [8.0]]) * target.std() * np.ones(dimension)
    np.testing.assert_allclose(screened.logq(tail), screened.base.logq(tail), atol=0.06)


def test_chains_on_an_expensive_target_have_its_quantiles_with_one_step_per_draw():
    marginal, rng = stats.loggamma(8), np.random.default_rng(0)
    moments = np.full(3, marginal.mean()), np.full(3, marginal.var())
    target = targets.Target(lambda x: marginal.logpdf(x).sum(axis=1), *moments)
    run = run_chains(targets.adapt_to_target(target, rng), rng, 4, 10_000)
    assert set(run.acceptance_rate) == {0.0, 1.0}
    assert run.acceptance_rate.mean() > 0.9
    for level in 0.002, 0.05, 0.5, 0.95, 0.998:
        assert_mean((run.x < marginal.ppf(level)).mean(axis=1).reshape(4, -1), level)
