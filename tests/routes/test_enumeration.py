"""A few discrete variables above a conjugate part, against sums over their values."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_conjugate as pmc
from tests.support.reference import assert_mean

COUNTS = np.array([4, 5, 2, 3, 6, 1, 2, 0, 1, 0, 2])


def sample_posterior(model, **arguments):
    return pmc.sample(model=model, chains=4, random_seed=1, quiet=True, **arguments).posterior


def assert_frequency_close(indicators, probability):
    """The draws are independent, so their count is binomial."""
    assert stats.binomtest(int(indicators.sum()), indicators.size, probability).pvalue > 1e-4


def compute_poisson_evidence(counts, shape, rate):
    total = shape + counts.sum()
    log_normalizer = (
        shape * np.log(rate) - special.gammaln(shape) - special.gammaln(counts + 1).sum()
    )
    return log_normalizer + special.gammaln(total) - total * np.log(rate + len(counts))


def test_a_change_point():
    years, split_indices = 1990 + np.arange(len(COUNTS)), np.arange(2, 10)
    with pm.Model() as model:
        year = pm.DiscreteUniform("year", 1992, 1999)
        early, late = pm.Gamma("early", 2, 0.5), pm.Exponential("late", 3)
        pm.Poisson("counts", pm.math.switch(years < year, early, late), observed=COUNTS)
    joint = [
        compute_poisson_evidence(COUNTS[:c], 2, 0.5) + compute_poisson_evidence(COUNTS[c:], 1, 3)
        for c in split_indices
    ]
    mass, posterior = special.softmax(joint), sample_posterior(model)
    assert posterior.attrs["conjugate_route"] == "enumeration"
    assert posterior["year"].dtype == np.int64
    for split_index, probability in zip(split_indices, mass, strict=True):
        assert_frequency_close(posterior["year"] == 1990 + split_index, probability)
    early_means = (2 + COUNTS.cumsum()[split_indices - 1]) / (0.5 + split_indices)
    assert_mean(
        posterior["early"] * (posterior["year"] - 1990), mass @ (early_means * split_indices)
    )
    evidence = pmc.log_evidence(model)
    assert (evidence, evidence.se) == (pytest.approx(special.logsumexp(joint) - np.log(8)), 0)


def test_spike_and_slab_with_a_potential_on_the_indicators():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(15, 4))
    y = X @ [1.0, 0, 0.4, 0] + rng.normal(size=15)
    with pm.Model() as model:
        used = pm.Bernoulli("used", 0.3, shape=4)
        pm.Potential("at most two", pm.math.switch(used.sum() <= 2, 0, -np.inf))
        pm.Normal("y", X @ (used * pm.Normal("b", 0, 2, shape=4)), 1, observed=y)
    states = np.array([x for x in itertools.product([0, 1], repeat=4) if sum(x) <= 2])
    joint = [
        stats.bernoulli(0.3).logpmf(x).sum()
        + stats.multivariate_normal(cov=np.eye(15) + 4 * (X * x) @ X.T).logpdf(y)
        for x in states
    ]
    posterior = sample_posterior(model, route="enumeration")
    assert posterior["used"].sum("used_dim_0").max() == 2
    for column, probability in enumerate(special.softmax(joint) @ states):
        assert_frequency_close(posterior["used"][..., column], probability)
    assert pmc.log_evidence(model) == pytest.approx(special.logsumexp(joint))


def test_an_unknown_number_of_trials():
    with pm.Model() as model:
        n = pm.Binomial("n", 20, 0.4)
        pm.Binomial("k", n, pm.Beta("p", 3, 2), observed=6)
    trials = np.arange(21)
    joint = stats.binom(20, 0.4).pmf(trials)[6:] * stats.betabinom(trials[6:], 3, 2).pmf(6)
    posterior = sample_posterior(model, route="enumeration")
    assert posterior["n"].min() == 6
    logp = pmc.collapse(model).compile_logp()
    assert [logp({"n": n}) == -np.inf for n in (1, 5, 6)] == [True, True, False]
    assert_mean(posterior["n"], joint @ trials[6:] / joint.sum())


def test_elements_with_different_supports():
    short, long = np.array([1.0, 2]), np.array([0.5, 1, 3, 4])
    with pm.Model() as model:
        i, j = pm.DiscreteUniform("k", [0, 1], [1, 3])
        rate = pm.Gamma("rate", 2, pt.as_tensor(short)[i] * pt.as_tensor(long)[j])
        pm.Poisson("y", rate, observed=COUNTS)
    joint = [compute_poisson_evidence(COUNTS, 2, a * b) for a in short for b in long[1:]]
    assert pmc.log_evidence(model) == pytest.approx(special.logsumexp(joint) - np.log(6))


def test_an_index_that_fails_where_the_model_has_no_density():
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", 0, 30)
        pm.Potential("inside", pt.where(k < 30, 0, -np.inf))
        pm.Poisson("y", pm.Gamma("rate", 2, pt.arange(1, 31)[k]), observed=COUNTS)
    assert pmc.explain(model).route == "nuts"
    with pytest.raises(ValueError, match="failed at some values: index 30"):
        pmc.explain(model, route="enumeration")


@pytest.mark.parametrize(
    ("declare", "reason"),
    [
        (lambda: pm.Poisson("n", 3), "no finite set"),
        (lambda: pm.HalfNormal("n"), "no finite set"),
        (lambda: pm.Bernoulli("n", 0.5, shape=40).sum(), "more than 131,072 values"),
    ],
)
def test_rejection_reasons(declare, reason):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1 + declare(), 1), observed=COUNTS)
    with pytest.raises(ValueError, match=reason):
        pmc.explain(model, route="enumeration")


@pytest.mark.parametrize("route", [None, "gibbs"])
def test_a_network_with_no_continuous_variable(route):
    wet = np.array([[0.1, 0.8], [0.9, 0.99]])
    with pm.Model() as model:
        rain = pm.Bernoulli("rain", 0.2)
        sprinkler = pm.Bernoulli("sprinkler", pt.where(rain, 0.1, 0.4))
        pm.Bernoulli("wet", pt.as_tensor(wet)[sprinkler, rain], observed=1)
    joint = wet * [[0.6, 0.9], [0.4, 0.1]] * [0.8, 0.2]
    idata = pmc.sample(500, model=model, route=route, random_seed=1, progressbar=False)
    assert idata.posterior.attrs["conjugate_route"] == (route or "enumeration")
    assert_mean(idata.posterior["rain"], joint[:, 1].sum() / joint.sum())
