"""Estimated evidence is right, and so is its standard error."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_conjugate as pmc
from tests.routes.test_independence import build_one_way_model
from tests.support import models
from tests.support.reference import compute_schools_posterior


def assert_calibrated(model, expected, repeats):
    estimates = [pmc.log_evidence(model, draws=4000, random_seed=x) for x in range(repeats)]
    scores = np.array([(x - expected) / x.se for x in estimates])
    assert max(x.se for x in estimates) < 0.05
    assert abs(scores.mean()) < 4 / np.sqrt(repeats)
    assert abs(np.log(scores.std(ddof=1))) < 4 / np.sqrt(2 * repeats)


def test_eight_schools():
    grid, logp, *_ = compute_schools_posterior()
    expected = special.logsumexp(logp) + np.log(grid[1] - grid[0])
    assert_calibrated(models.build_eight_schools().model, expected, 40)


@pytest.mark.parametrize("prior", ["log-normal", "vague precision", "spike"])
def test_long_tails(prior):
    model, u, v, logp = build_one_way_model(prior, 8, 5, 1.2)
    assert_calibrated(model, special.logsumexp(logp) + np.log((u[1] - u[0]) * (v[1] - v[0])), 20)


@pytest.mark.parametrize("size", [2, 3])
def test_an_lkj_prior_integrates_to_one(size):
    with pm.Model():
        chol, _, _ = pm.LKJCholeskyCov("c", n=size, eta=2, sd_dist=pm.LogNormal.dist(0, 0.5))
        effect = pm.MvNormal("effect", np.zeros(size), chol=chol)
        pm.Normal("y", effect, 1e4, observed=np.zeros(size))
        evidence = pmc.log_evidence(random_seed=0)
    assert abs(evidence + size * np.log(1e4 * np.sqrt(2 * np.pi))) < 4 * evidence.se


def test_refusals_name_the_cause():
    with pytest.raises(pmc.ImproperError, match="improper prior"):
        pmc.log_evidence(models.build_flat_intercept().model)
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="`n` is discrete"):
        pm.Binomial("k", 3 + pm.Poisson("n", 4), pm.Beta("p", 1, 1), observed=2)
        pmc.log_evidence()
    with pytest.raises(ValueError, match="at least 100 draws"):
        pmc.log_evidence(models.build_pumps().model, draws=1)


def test_a_sampled_angle_is_not_counted_once_for_each_turn():
    with pm.Model():
        turned = pm.VonMises("centre", 0, 1) + pm.Normal("bias", 0, 0.1)
        pm.VonMises("y", turned, 2, observed=np.linspace(2.5, 3.1, 30))
        with pytest.raises(pmc.NotConjugateError, match="`centre` is an angle"):
            pmc.log_evidence()


def test_densities_that_do_not_integrate_to_one_are_refused():
    with pm.Model(), pytest.raises(pmc.ImproperError, match="`x` lacks its constant"):
        weights = pm.HalfNormal("weight") * (1 - np.eye(3))
        pm.Normal("y", pm.CAR("x", np.zeros(3), weights, 0.5, 2), observed=[0, 1, 2])
        pmc.log_evidence()
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="`x` has a point mass"):
        pm.Normal("y", pm.HurdleGamma("x", 0.5, alpha=2, beta=1), observed=0)
        pmc.log_evidence()


@pytest.mark.parametrize(
    "declare",
    [
        lambda: 1,
        lambda: pm.DiscreteUniform("prior_scale", 1, 2),
        lambda: pm.HalfNormal("prior_scale"),
    ],
    ids=["exact", "enumerated", "estimated"],
)
def test_a_prediction_rules_out_parents_outside_its_domain(declare):
    """A Weibull's generator takes a negative scale, at which the model has no density."""
    with pm.Model():
        scale = pm.Normal("scale", 0, declare())
        pm.Normal("y", scale, 1, observed=[0.0, 1.0])
        pm.Weibull("new", 2, scale)
        with pytest.raises(pmc.NotConjugateError, match="`new` cannot be drawn"):
            pmc.log_evidence()
        with pytest.raises(ValueError, match="`new` cannot be drawn"):
            pmc.sample(route=pmc.explain().route, random_seed=0, quiet=True)
