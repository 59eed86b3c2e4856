"""Models on which plain Gibbs updates do not mix, against enumeration and dense algebra."""

import itertools

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import signal, special, stats

import pymc_conjugate as pmc
from pymc_conjugate.routes.gibbs.mixing import compute_ess_shortfall


def sample_posterior(model, expected_route, draws=300, route=None):
    idata = pmc.sample(draws, model=model, chains=4, random_seed=5, quiet=True, route=route)
    assert idata.posterior.attrs["conjugate_route"] == expected_route
    return {name: x.to_numpy() for name, x in idata.posterior.items()}


def assert_mean_close(draws, expected, variance, efficiency=0.25):
    """Within 4.5 standard errors at a stated efficiency, so that slow chains cannot pass."""
    error = np.sqrt(variance / (efficiency * draws.shape[0] * draws.shape[1]))
    np.testing.assert_array_less(np.abs(draws.mean(axis=(0, 1)) - expected), 4.5 * error + 2e-3)


def assert_frequency_close(indicators, expected, efficiency=0.25):
    assert_mean_close(indicators, expected, expected * (1 - expected), efficiency)


@pytest.fixture
def low_factor_size_limits(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.routes.crossed_factors.MAX_SMALL_FACTOR_SIZE", 10)
    monkeypatch.setattr("pymc_conjugate.routes.crossed_factors._MAX_DENSE_SIZE", 2)


@pytest.mark.usefixtures("low_factor_size_limits")
@pytest.mark.parametrize(
    ("component_count", "bridge_count", "factor_count", "has_intercept", "expected_route"),
    [
        (1, 0, 2, True, "gibbs"),
        (1, 0, 2, False, "independence"),
        (4, 0, 2, True, "independence"),
        (2, 2, 2, True, "independence"),
        (3, 0, 3, False, "independence"),
    ],
)
def test_crossed_design_matches_dense_solution(
    component_count, bridge_count, factor_count, has_intercept, expected_route
):
    rng, level_count, row_count = np.random.default_rng(0), 24, 1500
    width = level_count // component_count
    indices = rng.integers(0, width, (factor_count, row_count))
    indices += width * rng.integers(0, component_count, row_count)
    indices[0, :bridge_count] = (indices[0, :bridge_count] + width) % level_count
    columns = [np.eye(level_count)[index] for index in indices]
    X = np.hstack(columns + [np.ones((row_count, 1))] * has_intercept)
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(0, 0.3, row_count)
    with pm.Model() as model:
        effects = [pm.Normal(f"u{k}", shape=level_count)[x] for k, x in enumerate(indices)]
        mean = sum(effects, pm.Normal("intercept") if has_intercept else 0.0)
        pm.Normal("y", mean, pm.Uniform("noise", 0.299, 0.301), observed=y)
    assert pmc.explain(model).route == "gibbs"
    draws = sample_posterior(model, expected_route)["u0"]
    covariance = np.linalg.inv(X.T @ X / 0.09 + np.eye(X.shape[1]))[:level_count]
    assert_mean_close(draws, covariance @ X.T @ y / 0.09, np.diag(covariance))
    np.testing.assert_allclose(draws.var(axis=1).mean(axis=0), np.diag(covariance), rtol=0.3)


@pytest.mark.usefixtures("low_factor_size_limits")
@pytest.mark.parametrize("uses_cumsum", [False, True])
def test_random_walks_are_not_crossed_factors(uses_cumsum):
    def build_walk(name):
        if uses_cumsum:
            return pm.Normal(name, 0, 0.1, shape=20).cumsum()
        return pm.GaussianRandomWalk(name, sigma=0.1, init_dist=pm.Normal.dist(), shape=20)

    with pm.Model() as model:
        mean = build_walk("level") + build_walk("slope").cumsum()
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=np.sin(np.arange(20)))
    plan = pmc.explain(model)
    assert (plan.route, plan.sampled) == ("independence", {"noise"})


SPIKE_AND_SLAB = {
    "switch": (1e-3, lambda z: pm.Normal("beta", 0, pt.switch(z, 3.0, 1e-3))),
    "index": (1e-3, lambda z: pm.Normal("beta", 0, pt.as_tensor([1e-3, 3.0])[z])),
    "non-centred": (1e-3, lambda z: pm.Normal("beta", shape=z.shape) * (1e-3 + 2.999 * z)),
    "product": (0.0, lambda z: z * pm.Normal("beta", 0, 3, shape=z.shape)),
}


@pytest.mark.parametrize("route", [None, "gibbs"])
@pytest.mark.parametrize("parameterization", SPIKE_AND_SLAB)
def test_spike_and_slab_per_row(parameterization, route):
    (spike, build_effects), y = SPIKE_AND_SLAB[parameterization], np.linspace(-1, 3, 40)
    with pm.Model() as model:
        effects = pm.Deterministic("effects", build_effects(pm.Bernoulli("z", 0.3, shape=40)))
        pm.Normal("y", effects, 1, observed=y)
    posterior = sample_posterior(model, route or "exact", route=route)
    odds = 3 / 7 * stats.norm(0, 10**0.5).pdf(y) / stats.norm(0, np.hypot(1, spike)).pdf(y)
    inclusion = odds / (1 + odds)
    assert_frequency_close(posterior["z"], inclusion, efficiency=1)
    assert_mean_close(posterior["effects"], 0.9 * y * inclusion, 2.0, efficiency=1)


@pytest.mark.parametrize("parameterization", ["switch", "product"])
def test_spike_and_slab_regression(parameterization):
    (spike, build_effects), rng = SPIKE_AND_SLAB[parameterization], np.random.default_rng(1)
    X = rng.normal(size=(15, 5)) + rng.normal(size=(15, 1))
    y = X @ [0.8, 0.5, 0, 0, -0.6] + rng.normal(size=15)
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=5)
        pm.Normal("y", X @ build_effects(z), 1, observed=y)
    states = np.array(list(itertools.product([0, 1], repeat=5)))
    log_weights = [
        stats.multivariate_normal(cov=X * np.where(x, 9, spike**2) @ X.T + np.eye(15)).logpdf(y)
        + special.betaln(1 + x.sum(), 6 - x.sum())
        for x in states
    ]
    posterior = sample_posterior(model, "gibbs", route="gibbs")
    assert_frequency_close(posterior["z"], special.softmax(log_weights) @ states)


def test_spike_and_slab_on_poisson_rates():
    counts, shapes = np.arange(30) % 6, np.array([1e4, 1.0])
    with pm.Model() as model:
        shape = pt.as_tensor(shapes)[pm.Bernoulli("z", 0.5, shape=30)]
        pm.Poisson("y", pm.Gamma("rate", shape, shape), observed=counts)
    marginals = stats.nbinom(shapes, shapes / (shapes + 1)).pmf(counts[:, None])
    posterior = sample_posterior(model, "exact")
    assert_frequency_close(posterior["z"], marginals[:, 1] / marginals.sum(axis=1), efficiency=1)


def test_normal_gamma_mixture_with_vague_precisions():
    y, shape, kappa = np.array([-2.2, -1.9, -2.6, 1.8, 2.4, 2.0, 0.3]), 0.002, 0.2
    with pm.Model() as model:
        tau, z = pm.Gamma("tau", shape, shape, shape=2), pm.Bernoulli("z", 0.5, shape=7)
        pm.Normal("y", pm.Normal("mu", 0, tau=kappa * tau)[z], tau=tau[z], observed=y)

    def compute_log_marginal(rows):
        scale = np.eye(len(rows)) + 1 / kappa
        return stats.multivariate_t(shape=scale, df=2 * shape).logpdf(rows) if len(rows) else 0.0

    states = np.array(list(itertools.product([0, 1], repeat=7)))
    weights = special.softmax(
        [sum(compute_log_marginal(y[x == k]) for k in (0, 1)) for x in states]
    )
    z = sample_posterior(model, "enumeration", draws=2000)["z"]
    assert_frequency_close(z[..., 1:] == z[..., :1], weights @ (states[:, 1:] == states[:, :1]), 1)


def test_mismatched_precisions_are_not_merged():
    with pm.Model() as model:
        tau, z = pm.Gamma("tau", 2, 2, shape=2), pm.Bernoulli("z", 0.5, shape=4)
        mu = pm.Normal("mu", [-1, 1], tau=tau)
        pm.Normal("y", mu[z], tau=tau[1 - z], observed=[0.1, 2.0, -1.0, 0.4])
    assert "linear-Gaussian" in pmc.explain(model, route="gibbs").reasons["mu"]


@pytest.mark.parametrize(
    ("concentration", "route"), [(0.01, "enumeration"), (0.01, "nuts"), (0.5, "gibbs")]
)
def test_categorical_mixture_matches_enumeration(concentration, route):
    y = np.array([0, 0, 1, 2, 2])
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=5)
        pm.Categorical("y", pm.Dirichlet("p", np.full((2, 3), concentration))[z], observed=y)
    states = np.array(list(itertools.product([0, 1], repeat=5)))
    counts = np.eye(2)[states].mT @ np.eye(3)[y] + concentration
    log_weights = (special.gammaln(counts).sum(2) - special.gammaln(counts.sum(2))).sum(1)
    log_weights += stats.bernoulli(0.4).logpmf(states).sum(1)
    if route == "nuts":
        logp = pmc.collapse(model).compile_logp(mode="FAST_COMPILE")
        actual = special.softmax([logp({"z": x}) for x in states])
        np.testing.assert_allclose(actual, special.softmax(log_weights))
        return
    z = sample_posterior(model, route, route=route)["z"]
    expected = special.softmax(log_weights) @ (states[:, 1:] == states[:, :1])
    assert_frequency_close(z[..., 1:] == z[..., :1], expected)


def test_weights_that_underflow_are_not_updated_by_metropolis():
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.full(3, 0.002)), shape=6)
        pm.Normal("y", 5.0 * z, pm.HalfNormal("noise"), observed=np.linspace(4.8, 5.2, 6))
    weights = sample_posterior(model, "gibbs", draws=90, route="gibbs")["w"]
    assert (weights == 0).any()
    np.testing.assert_allclose(weights[..., 1].mean(), 6.002 / 6.006, atol=0.005)


def simulate_autoregression(rng, correlation):
    noise = rng.normal(0, np.sqrt(1 - correlation**2), (4, 1000))
    return signal.lfilter([1], [1, -correlation], noise)


def test_ess_shortfall_finds_one_slow_element_or_a_slow_mean():
    rng = np.random.default_rng(0)
    draws, slow = rng.normal(size=(4, 1000, 300)), simulate_autoregression(rng, 0.98)
    assert compute_ess_shortfall({"x": draws}, has_labels=False) < 1
    assert compute_ess_shortfall({"x": draws + 0.1 * slow[..., None]}, has_labels=False) > 1
    draws[..., 137] = slow
    assert compute_ess_shortfall({"x": draws}, has_labels=False) > 1


def test_ess_shortfall_ignores_label_switching_only():
    rng = np.random.default_rng(0)
    means = rng.normal([-9, 9], 1, (4, 1000, 2))
    means[0], means[1, 400:] = means[0, :, ::-1].copy(), means[1, 400:, ::-1].copy()
    assert compute_ess_shortfall({"mu": means}, has_labels=True) < 1
    means += 3 * simulate_autoregression(rng, 0.99)[..., None]
    assert compute_ess_shortfall({"mu": means}, has_labels=True) > 1
    labels = (simulate_autoregression(rng, 0.99) > 0).astype(int)
    assert compute_ess_shortfall({"z": labels}, has_labels=True) > 1


def test_slow_mixture_is_thinned():
    y = np.random.default_rng(0).normal(size=60)
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=60)
        pm.Normal("y", 0.3 * z - 0.15, 1, observed=y)
    share = sample_posterior(model, "gibbs", draws=200, route="gibbs")["share"]
    # One sweep has an autocorrelation time near 40, for an ESS near 20.
    assert az.ess(share) > 80


def test_crossed_effects_that_conflict_with_their_scale_prior_reach_the_main_mode():
    """The mode at which the noise explains the data has a log density about 2,700 lower."""
    rng, first = np.random.default_rng(1), np.arange(1500) % 300
    second = rng.integers(260, size=1500)
    y = 100 * rng.normal(size=300)[first] + 0.01 * rng.normal(size=1500)
    with pm.Model():
        mean = pm.Normal("u", 0, pm.HalfNormal("u_scale", 0.2), shape=300)[first]
        mean += pm.Normal("v", 0, pm.HalfNormal("v_scale"), shape=260)[second]
        pm.Normal("y", mean, pm.HalfCauchy("sigma", 1), observed=y)
        sigma = pmc.sample(50, random_seed=1, quiet=True).posterior["sigma"].mean("draw")
    within_sd = np.sqrt(y.reshape(5, 300).var(axis=0, ddof=1).mean())
    np.testing.assert_allclose(sigma, within_sd, rtol=4 / np.sqrt(2 * 1200))


def test_hierarchical_noise_scales_keep_the_gibbs_route():
    rng, group = np.random.default_rng(0), np.arange(400) % 40
    y = rng.normal(rng.normal(size=40)[group], rng.lognormal(0, 0.3, 40)[group])
    with pm.Model() as model:
        level = pm.Exponential("level_scale", 1) * pm.Normal("z", shape=40)
        log_sigma = pm.HalfNormal("noise_scale", 0.5) * pm.Normal("u", shape=40)
        pm.Normal("y", level[group], pt.exp(log_sigma)[group], observed=y)
    sample_posterior(model, "gibbs", draws=50)
