"""Mixtures whose modes assign the data differently, between which Gibbs chains do not move."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_conjugate as pmc


def sample_posterior(model, **arguments):
    return pmc.sample(model=model, random_seed=1, quiet=True, **arguments).posterior


@pytest.mark.parametrize("far_count", [12, 13])
def test_outlier_model_weighs_both_clusters(far_count):
    """Either cluster can be the outliers, and the default initial point is at the first."""
    offsets = np.linspace(-0.15, 0.15, 13)
    y = np.r_[offsets[:12], 10 + offsets[:far_count]]
    with pm.Model() as model:
        is_outlier = pm.Bernoulli("is_outlier", 0.3, shape=len(y))
        pm.Normal("y", pm.Normal("mu", 0, 20), pt.switch(is_outlier, 10, 0.1), observed=y)
    grid = np.linspace(-2, 12, 3000)
    densities = stats.norm.pdf(y[:, None, None], grid[:, None], [10, 0.1]) @ [0.3, 0.7]
    expected = special.softmax(np.log(densities).sum(0) + stats.norm.logpdf(grid, 0, 20))
    actual = (sample_posterior(model)["mu"] > 5).mean().item()
    assert actual == pytest.approx(expected @ (grid > 5), abs=0.04)


def test_two_components_weigh_both_partitions_of_three_clusters():
    y = np.array([-5.0, -5.5, 0.0, 0.3, 5.0, 5.2])
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 10, shape=2), 1, observed=y)
    grid = np.linspace(-9, 9, 300)
    densities, log_prior = stats.norm.pdf(y, grid[:, None]), stats.norm.logpdf(grid, 0, 10)
    logp = np.log(densities + densities[:, None]).sum(-1) + log_prior + log_prior[:, None]
    expected = special.softmax(logp)[grid + grid[:, None] > 0].sum()
    actual = (sample_posterior(model)["mu"].values.sum(-1) > 0).mean()
    assert actual == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("has_labels", [False, True])
def test_gibbs_chains_start_at_the_dominant_partition(has_labels):
    """From the default initial point, all chains would merge the clusters at 4 and 25."""
    y = np.repeat([-4.0, 4.0, 25.0], [40, 40, 8]) + np.random.default_rng(0).normal(size=88)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 20, shape=2)
        if has_labels:
            pm.Normal("y", mu[pm.Categorical("z", [0.5, 0.5], shape=len(y))], 1, observed=y)
        else:
            pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=y)
    expected = [x.sum() / (len(x) + 20**-2) for x in np.split(y, [80])]
    actual = np.sort(sample_posterior(model)["mu"].values).mean(axis=1)
    np.testing.assert_allclose(actual, [expected] * 4, atol=0.06)


def test_chains_start_at_both_labellings_of_a_symmetric_mixture():
    y = np.repeat([-4.0, 4.0], 30) + np.random.default_rng(0).normal(size=60)
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 10, shape=2), 1, observed=y)
    mu = sample_posterior(model)["mu"].values
    assert np.mean(mu[..., 0] < mu[..., 1]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("has_labels", "chains"), [(False, 4), (True, 1)])
def test_large_mixture_reaches_the_dominant_partition(has_labels, chains):
    """From the default initial point, all chains would merge the clusters at 4 and 25."""
    y = np.repeat([-4.0, 4.0, 25.0], [5000, 5000, 1000])
    y += np.random.default_rng(0).normal(size=len(y))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 20, shape=2)
        if has_labels:
            pm.Normal("y", mu[pm.Categorical("z", [0.5, 0.5], shape=len(y))], 1, observed=y)
        else:
            pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=y)
    posterior = sample_posterior(model, draws=20, tune=10, chains=chains)
    assert posterior.attrs["conjugate_route"] == "gibbs"
    actual = np.sort(posterior["mu"].values).mean(axis=1)
    expected = [x.mean() for x in np.split(y, [10_000])]
    np.testing.assert_allclose(actual, [expected] * chains, atol=0.03)


def test_mixture_with_too_many_parameters_for_a_pilot_run_separates_every_cluster():
    rng, count = np.random.default_rng(0), 16
    centres = 12.0 * np.arange(count) ** 1.3
    clusters = [rng.normal(x, 1, size) for x, size in zip(centres, [10, 60] * 8, strict=True)]
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.full(count, 3))
        mu = pm.Normal("mu", 200, 200, shape=count)
        pm.NormalMixture("y", weights, mu, 1, observed=np.concatenate(clusters))
    actual = np.sort(sample_posterior(model, draws=50, tune=10)["mu"].values).mean(axis=1)
    np.testing.assert_allclose(actual, [[x.mean() for x in clusters]] * 4, atol=0.25)


@pytest.mark.parametrize("chains", [1, 4])
def test_partitions_of_equal_mass_are_reported(chains, caplog):
    cluster = stats.norm.ppf((np.arange(500) + 0.5) / 500)
    y = np.concatenate([cluster - 20, cluster, cluster + 20])
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 20, shape=2), 1, observed=y)
    idata = pmc.sample(20, tune=10, model=model, chains=chains, route="gibbs", random_seed=1)
    mu = idata.posterior["mu"].values
    # The means are (-20, 10) or (-10, 20).
    assert len(np.unique(np.sign(mu.sum(axis=-1)))) == min(chains, 2)
    assert ("at least 2 modes" in caplog.text) == (chains == 1)
