"""The evidence of latent Gaussian models, against quadrature and dense algebra."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.comparison import bridge_sampling
from pymc_conjugate.errors import MixingError
from tests.blocks.test_structured_priors import PRIORS, SIZE
from tests.routes.test_latent import build_outlying_group_model
from tests.support.mixed_models import BERNOULLI, POISSON, RandomIntercepts

pytestmark = pytest.mark.usefixtures("disable_compilation")


@pytest.mark.parametrize(
    ("likelihood", "group_sizes", "scale", "step_counts"),
    [
        (POISSON, [1, 2, 5] * 12, 1.0, (1,)),
        (BERNOULLI, [3] * 40, 3.0, (1,)),
        (BERNOULLI, [3] * 40, 3.0, (4,)),
    ],
    ids=["counts", "binary", "annealed"],
)
def test_random_intercepts_match_quadrature(
    likelihood, group_sizes, scale, step_counts, monkeypatch
):
    monkeypatch.setattr(bridge_sampling, "_STEP_COUNTS", step_counts)
    monkeypatch.setattr(bridge_sampling, "_MAX_WEIGHT_RANGE", np.inf)
    problem = RandomIntercepts(likelihood, group_sizes, 0.5, scale)
    model = problem.build_model(is_centred=likelihood is POISSON)
    evidence = pmc.log_evidence(model, draws=8000, random_seed=1)
    assert abs(evidence - problem.compute_log_evidence()) < 4 * evidence.se < 0.25


STRUCTURED_PRIORS = {name: PRIORS[name] for name in ("AR", "summed walk", "CAR")} | {
    "zero sum": (
        lambda: pm.ZeroSumNormal("x", shape=SIZE),
        (np.zeros(SIZE), np.eye(SIZE) - 1 / SIZE),
    )
}


@pytest.mark.parametrize("name", STRUCTURED_PRIORS)
def test_structured_prior_keeps_its_constant(name):
    """A censored normal with no censored value has a closed form that the library does not see."""
    declare, (mean, cov) = STRUCTURED_PRIORS[name]
    y = np.random.default_rng(0).normal(mean)
    with pm.Model():
        pm.Censored("y", pm.Normal.dist(declare(), 0.7), -50, None, observed=y)
        evidence = pmc.log_evidence(draws=1000, random_seed=1)
    expected = stats.multivariate_normal(mean, cov + 0.49 * np.eye(SIZE)).logpdf(y)
    assert abs(evidence - expected) < 4 * evidence.se + 1e-6 < 0.1


def test_standard_error_includes_autocorrelation():
    """Normal log weights of variance ``v`` have means ``v / 2`` below and above the true value."""
    rng, scores = np.random.default_rng(0), []
    for _ in range(200):
        reverse = rng.normal(size=(1, 32)) * 0.8 + rng.normal(size=(20, 32)) * 0.6
        estimate = bridge_sampling.solve_bridge(rng.normal(5, 2, (20, 32)), 9 + 2 * reverse)
        scores.append((estimate - 7) / estimate.se)
    assert abs(np.mean(scores)) < 4 / np.sqrt(200)
    assert abs(np.log(np.std(scores))) < 4 / np.sqrt(400)


def test_disjoint_weights_are_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(MixingError, match="hardly overlap"):
        bridge_sampling.solve_bridge(rng.normal(-50, 10, (20, 32)), rng.normal(50, 10, (20, 32)))


def test_several_modes_are_refused():
    with pytest.raises(pmc.NotConjugateError, match="several modes"):
        pmc.log_evidence(build_outlying_group_model())


def test_prediction_that_truncates_an_effect_is_refused():
    with RandomIntercepts(POISSON, [2] * 40, 0.0, 1.0).build_model() as model:
        pm.Weibull("new", 2, model["mean"])
        with pytest.raises(pmc.NotConjugateError, match="`new` cannot be drawn"):
            pmc.log_evidence(draws=1000)
