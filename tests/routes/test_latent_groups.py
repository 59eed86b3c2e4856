"""Separate updates of independent groups, against quadrature of SciPy's densities."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.latent.groups import GroupedTarget
from pymc_conjugate.samplers import short_chains
from pymc_conjugate.samplers.diagnostics import compute_ess

pytestmark = pytest.mark.usefixtures("disable_compilation")

GROUP_COUNT = 30
MEAN, SCALE = np.linspace(-5, 5, 51)[:, None], (np.arange(60) + 0.5) / 60 * 4.5
Z = np.linspace(-6, 6, 121)
# A link and a likelihood, their log density in SciPy, and a generator of data.
BERNOULLI = (
    lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y),
    lambda eta, y: special.log_expit(np.where(y, eta, -eta)),
    lambda eta, rng: rng.binomial(1, special.expit(eta)),
)
POISSON = (
    lambda eta, y: pm.Poisson("y", pm.math.exp(eta), observed=y),
    lambda eta, y: y * eta - np.exp(eta),
    lambda eta, rng: rng.poisson(np.exp(eta)),
)


def simulate_data(likelihood, row_count, mean, scale):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(GROUP_COUNT * row_count) % GROUP_COUNT)
    return group, likelihood[2](rng.normal(mean, scale, GROUP_COUNT)[group], rng)


def build_model(likelihood, group, y, prior_scale=1.0, is_centred=False):
    with pm.Model() as model:
        mean, scale = pm.Normal("mean"), pm.HalfNormal("scale", prior_scale)
        if is_centred:
            effect = pm.Normal("effect", mean, scale, shape=GROUP_COUNT)
        else:
            effect = pm.Deterministic("effect", mean + scale * pm.Normal("z", shape=GROUP_COUNT))
        likelihood[0](effect[group], y)
    return model


def sample_by_groups(model, draws, **arguments):
    assert isinstance(pmc.explain(model, route="latent").state.target, GroupedTarget)
    return pmc.sample(draws, model=model, route="latent", random_seed=1, quiet=True, **arguments)


def assert_means(draws, expected):
    draws = np.asarray(draws).reshape(*draws.shape[:2], -1)
    standard_error = draws.std(axis=(0, 1)) / np.sqrt(compute_ess(draws))
    assert np.all(np.abs(draws.mean(axis=(0, 1)) - expected) < 4.5 * standard_error)


@pytest.mark.parametrize(
    ("likelihood", "row_count", "mean", "scale", "is_centred"),
    [
        (BERNOULLI, 3, -1.0, 6.0, False),
        (BERNOULLI, 1, 0.0, 1.0, True),
        (POISSON, 2, -1.0, 1.0, True),
        (POISSON, 2, 0.0, 1e-3, False),
        (POISSON, 2, -30.0, 1.0, False),
    ],
    ids=["large_variance", "one_row", "counts", "variance_near_zero", "all_zero_counts"],
)
def test_moments_match_quadrature(likelihood, row_count, mean, scale, is_centred):
    group, y = simulate_data(likelihood, row_count, mean, scale)
    prior_scale = max(scale / 3, 0.5)
    effect = (MEAN[..., None] + prior_scale * SCALE[:, None] * Z)[..., None]
    patterns, pattern_index, counts = np.unique(
        np.sort([y[group == g] for g in range(GROUP_COUNT)]),
        axis=0,
        return_inverse=True,
        return_counts=True,
    )
    densities = np.stack([likelihood[1](effect, x).sum(axis=-1) for x in patterns], axis=-1)
    densities += stats.norm.logpdf(Z)[:, None]
    log_marginal = special.logsumexp(densities, axis=2) @ counts
    weights = special.softmax(log_marginal + stats.norm.logpdf(MEAN) + stats.norm.logpdf(SCALE))
    effect_weights = weights[..., None, None] * special.softmax(densities, axis=2)
    model = build_model(likelihood, group, y, prior_scale, is_centred)
    posterior = sample_by_groups(model, 1500)["posterior"]
    for power in 1, 2:
        assert_means(posterior["mean"] ** power, np.sum(weights * MEAN**power))
        assert_means(posterior["scale"] ** power, np.sum(weights * (prior_scale * SCALE) ** power))
        expected = np.sum(effect_weights * effect**power, axis=(0, 1, 2))
        assert_means(posterior["effect"] ** power, expected[pattern_index])


def test_groups_of_two_correlated_effects_match_quadrature():
    rng, x = np.random.default_rng(0), np.array([-1.0, 0.5, 1.5])
    y = rng.poisson(np.exp(rng.normal(size=(GROUP_COUNT, 1)) + 0.3 * x))
    cov = np.array([[1.0, 0.4], [0.4, 0.5]])
    with pm.Model() as model:
        effect = pm.MvNormal("effect", np.zeros(2), cov, shape=(GROUP_COUNT, 2))
        pm.Poisson("y", pm.math.exp(effect[:, :1] + effect[:, 1:] * x), observed=y)
    grid = np.stack(np.meshgrid(Z, Z), axis=-1).reshape(-1, 2)
    eta = grid[:, :1] + grid[:, 1:] * x
    logp = y @ eta.T - np.exp(eta).sum(axis=1) + stats.multivariate_normal(cov=cov).logpdf(grid)
    weights, idata = special.softmax(logp, axis=1), sample_by_groups(model, 500)
    draws = idata["posterior"]["effect"].values
    for power in 1, 2:
        assert_means(draws**power, (weights @ grid**power).ravel())
    assert_means(draws.prod(axis=-1), weights @ grid.prod(axis=-1))
    rows = stats.poisson.logpmf(y, np.exp(draws[..., :1] + draws[..., 1:] * x))
    expected = (rows.sum(axis=-1) + stats.multivariate_normal(cov=cov).logpdf(draws)).sum(axis=-1)
    np.testing.assert_allclose(idata["sample_stats"]["lp"], expected)


def test_draws_do_not_depend_on_cores(monkeypatch):
    monkeypatch.setattr(short_chains, "_BATCH_THRESHOLD_NANOSECONDS", (0, 0))
    model = build_model(POISSON, *simulate_data(POISSON, 2, 0.0, 1.0))
    first, second = (sample_by_groups(model, 50, chains=3, cores=x) for x in (1, 3))
    assert first["posterior"].equals(second["posterior"])
    assert len(np.unique(first["posterior"]["effect"][..., 0])) > 100
