"""Proposals, their fit to weighted draws, and importance weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pymc_conjugate.samplers.fitting import (
    GaussianComponent,
    build_defensive_mixture,
    build_overdispersed_proposal,
    fit_proposal,
)
from pymc_conjugate.samplers.proposal import PiecewiseLinearTransform, Proposal, StudentComponent
from pymc_conjugate.samplers.thinning import MAX_THINNING, estimate_thinning
from pymc_conjugate.samplers.weights import (
    ImportanceSample,
    MultipleImportanceSample,
    compute_capped_ratio,
)
from tests.support.targets import COV


def test_mixture_density_matches_scipy():
    parameters = [(3.0, np.zeros(3), COV, 2.0), (1.0, np.ones(3), np.eye(3), 9.0)]
    proposal = Proposal(
        tuple(StudentComponent(w, mu, np.linalg.cholesky(s), df) for w, mu, s, df in parameters)
    )
    x, logq = proposal.draw(np.random.default_rng(0), 100)
    expected = sum(w / 4 * stats.multivariate_t(mu, s, df).pdf(x) for w, mu, s, df in parameters)
    np.testing.assert_allclose(logq, np.log(expected))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(0.3, 3), min_size=5, max_size=5), st.booleans())
def test_draws_follow_the_density_of_the_proposal(widths, is_overdispersed):
    transform = PiecewiseLinearTransform(
        1, np.linspace(-2, 2, 5), np.cumsum(widths) - sum(widths[:3])
    )
    components = [
        GaussianComponent(1.0, np.zeros(2), np.eye(2)),
        GaussianComponent(0.4, np.ones(2), 1 + np.eye(2)),
    ]
    proposal, rng = build_defensive_mixture(components, [transform]), np.random.default_rng(0)
    proposal = build_overdispersed_proposal(proposal) if is_overdispersed else proposal
    draws, logq = proposal.draw(rng, 20_000)
    np.testing.assert_allclose(proposal.logq(draws), logq)
    for x in draws, proposal.transform_uniform(rng.random((5000, 4))):
        weights = np.exp(stats.norm.logpdf(x).sum(axis=1) - proposal.logq(x))
        assert abs(weights.mean() - 1) < 5 * stats.sem(weights)


def test_fit_recovers_the_weight_and_mean_of_each_basin():
    x = np.random.default_rng(0).uniform(-10, 10, (20_000, 1))
    weights = stats.norm([-5, 4], [1, 0.5]).pdf(x) @ [0.7, 0.3]
    left, _, right, _ = fit_proposal(x, weights, (x[:, 0] > 0).astype(int), 1).components
    # The tolerances are four standard errors, at effective sizes of 3,500 and 1,800.
    assert left.weight / (left.weight + right.weight) == pytest.approx(0.7, abs=0.025)
    np.testing.assert_allclose([left.centre, right.centre], [[-5], [4]], atol=0.07)


def test_multiple_importance_sampling_combines_disjoint_proposals():
    rng, history = np.random.default_rng(0), MultipleImportanceSample.make_empty(1)
    for centre, size in (-20.0, 3000), (20.0, 1000):
        proposal = Proposal((StudentComponent(1.0, np.array([centre]), np.eye(1), 1e6),))
        x, logq = proposal.draw(rng, size)
        logp = special.logsumexp(stats.norm([-20, 20]).logpdf(x), b=[2, 6], axis=1)
        history = history.add_sample(proposal, ImportanceSample(x, logp, logp - logq))
    # Each proposal equals one component, so the estimates have no Monte Carlo error.
    assert np.exp(history.log_weight).sum() == pytest.approx(8, rel=1e-4)
    sample = history.normalize(4000)
    assert sample.compute_weights() @ (sample.x[:, 0] > 0) == pytest.approx(0.75, rel=1e-4)


@pytest.mark.parametrize("overhead", [0.0, 1.0, 10.0, 100.0])
def test_thinning_maximizes_the_effective_draws_per_step(overhead):
    """The target is uniform on 60% of the proposal's support, so 60% of steps are accepted."""
    x = np.random.default_rng(0).uniform(size=(5000, 1))
    sample = ImportanceSample(x, np.zeros(5000), np.zeros(5000))
    steps = np.arange(2, 20)  # With one step, the autocorrelation time is 1.4 / 0.6, above 2.
    expected = steps[np.argmin((overhead + steps) * (1 + 0.4**steps) / (1 - 0.4**steps))]
    assert estimate_thinning(sample, np.full(5000, 1 / 0.6), 1.0, overhead)[:2] == (2, expected)


def test_thinning_grows_with_the_mismatch_of_the_proposal():
    x = np.random.default_rng(0).normal(size=(5000, 1))

    def estimate_for(log_ratio):
        sample = ImportanceSample(x, x[:, 0], log_ratio)
        return estimate_thinning(sample, compute_capped_ratio(log_ratio)).minimum

    assert estimate_for(np.zeros(5000)) == 1
    assert 5 < estimate_for(stats.norm(0, 0.1).logpdf(x[:, 0]) - stats.norm.logpdf(x[:, 0])) < 12
    assert estimate_for(np.where(np.arange(5000) == 7, 1e3, 0.0)) > MAX_THINNING
