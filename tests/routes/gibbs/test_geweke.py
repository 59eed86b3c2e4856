"""Geweke's joint-distribution test of each Gibbs kernel.

Alternating a sweep with fresh data must preserve the joint distribution of parameters and data
(Geweke 2004, JASA 99(467)). Many short chains start from that distribution, so their final states
are independent, and are compared with direct simulation by SciPy and NumPy.
"""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed import factors
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.schedule import make_schedule

CHAINS, SWEEPS = 3000, 6


def select_components(table, labels):
    return table[np.arange(len(table))[:, None], labels]


def draw_labels(rng, weights, rows):
    return (rng.random((len(weights), rows, 1)) > weights.cumsum(1)[:, None, :-1]).sum(-1)


def draw_normal_vectors(rng, mean, precision):
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(precision))
    return mean + (cholesky_factor @ rng.standard_normal((*mean.shape, 1)))[..., 0]


def build_normal_mixture(rng, n):
    with pm.Model() as model:
        w = pm.Dirichlet("w", [1.0, 2.0, 0.5])
        mu = pm.Normal("mu", [-1, 0, 2], 1.5)
        tau = pm.Gamma("tau", 3, 2, shape=3)
        z = pm.Categorical("z", w, shape=4)
        pm.Normal("y", mu[z], tau=tau[z])
    prior = {
        "w": rng.dirichlet([1.0, 2.0, 0.5], n),
        "mu": rng.normal([-1, 0, 2], 1.5, (n, 3)),
        "tau": rng.gamma(3, 0.5, (n, 3)),
    }
    prior["z"] = draw_labels(rng, prior["w"], 4)
    return (
        model,
        prior,
        lambda s: rng.normal(
            select_components(s["mu"], s["z"]), select_components(s["tau"], s["z"]) ** -0.5
        ),
    )


def build_half_normal_scale_mixture(rng, n):
    with pm.Model() as model:
        mu = pm.Normal("mu", [-1, 2], 1.0)
        sigma = pm.HalfNormal("sigma", 1.5, shape=2)
        z = pm.Bernoulli("z", 0.3, shape=4)
        pm.Normal("y", mu[z], sigma[z])
    prior = {
        "mu": rng.normal([-1, 2], 1.0, (n, 2)),
        "sigma": np.abs(rng.normal(0, 1.5, (n, 2))),
        "z": rng.binomial(1, 0.3, (n, 4)),
    }
    return (
        model,
        prior,
        lambda s: rng.normal(
            select_components(s["mu"], s["z"]), select_components(s["sigma"], s["z"])
        ),
    )


def build_poisson_mixture(rng, n):
    exposure = np.array([0.5, 1.0, 2.0])
    with pm.Model() as model:
        rate = pm.Gamma("rate", [2, 9], [1.5, 2])
        share = pm.Beta("share", 2, 3)
        z = pm.Bernoulli("z", share, shape=3)
        pm.Poisson("y", pm.math.switch(z, rate[1], rate[0]) * exposure)
    prior = {"rate": rng.gamma([2, 9], [1 / 1.5, 0.5], (n, 2)), "share": rng.beta(2, 3, n)}
    prior["z"] = rng.binomial(1, prior["share"][:, None], (n, 3))
    return model, prior, lambda s: rng.poisson(select_components(s["rate"], s["z"]) * exposure)


def build_bernoulli_mixture(rng, n):
    with pm.Model() as model:
        p = pm.Beta("p", [[1], [4]], 2, shape=(2, 3))
        z = pm.Categorical("z", [0.4, 0.6], shape=3)
        pm.Bernoulli("y", p[z])
    prior = {"p": rng.beta([[1], [4]], 2, (n, 2, 3)), "z": rng.binomial(1, 0.6, (n, 3))}
    return model, prior, lambda s: rng.binomial(1, select_components(s["p"], s["z"]))


SCALE = np.array([[0.5, 0.2], [0.2, 0.3]])


def build_vector_mixture(rng, n):
    centres = np.array([[0.0, 0.0], [2.0, -1.0]])
    with pm.Model() as model:
        mu = pm.Normal("mu", centres, 1.0)
        precision = pm.Wishart("precision", nu=5, V=SCALE, shape=(2, 2, 2))
        z = pm.Categorical("z", [0.5, 0.5], shape=3)
        pm.MvNormal("y", mu[z], tau=precision[z])
    prior = {
        "mu": rng.normal(centres, 1.0, (n, 2, 2)),
        "precision": stats.wishart(5, SCALE).rvs((n, 2), rng),
        "z": rng.binomial(1, 0.5, (n, 3)),
    }
    return (
        model,
        prior,
        lambda s: draw_normal_vectors(
            rng, select_components(s["mu"], s["z"]), select_components(s["precision"], s["z"])
        ),
    )


def build_semi_conjugate(rng, n):
    with pm.Model() as model:
        mu = pm.MvNormal("mu", [1, -1], cov=SCALE)
        cov = pmc.InverseWishart("cov", nu=7.5, Psi=4 * SCALE)
        pm.MvNormal("y", mu, cov=cov, shape=(3, 2))
    prior = {
        "mu": rng.multivariate_normal([1, -1], SCALE, n),
        "cov": stats.invwishart(7.5, 4 * SCALE).rvs(n, rng),
    }

    def simulate_data(s):
        return draw_normal_vectors(
            rng, s["mu"][:, None].repeat(3, 1), np.linalg.inv(s["cov"])[:, None]
        )

    return model, prior, simulate_data


def build_crossed(rng, n):
    first, second = np.random.default_rng(0).integers(0, 14, (2, 30))
    with pm.Model() as model:
        mean = pm.Normal("mean", 1, 2)
        sd_a, sd_b = pm.HalfNormal("sd_a", 1), pm.Exponential("sd_b", 2)
        a, b = pm.Normal("a", 0, sd_a, shape=14), pm.Normal("b", 0, 1, shape=14)
        pm.Normal("y", mean + a[first] + sd_b * b[second], pm.Uniform("sigma", 0.5, 2))
    prior = {
        "mean": rng.normal(1, 2, n),
        "sd_a": np.abs(rng.normal(size=n)),
        "sd_b": rng.exponential(0.5, n),
        "b": rng.normal(size=(n, 14)),
        "sigma": rng.uniform(0.5, 2, n),
    }
    prior["a"] = rng.normal(0, prior["sd_a"][:, None], (n, 14))

    def simulate_data(s):
        effects = s["a"][:, first] + s["sd_b"][:, None] * s["b"][:, second]
        return rng.normal(s["mean"][:, None] + effects, s["sigma"][:, None])

    return model, prior, simulate_data


def build_spike_and_slab_rows(rng, n):
    with pm.Model() as model:
        slab = pm.Uniform("slab", 1, 3)
        z = pm.Bernoulli("z", pm.Beta("share", 2, 2), shape=3)
        pm.Normal("y", pm.Normal("theta", 0, pm.math.switch(z, slab, 0.001)), 1)
    prior = {"slab": rng.uniform(1, 3, n), "share": rng.beta(2, 2, n)}
    prior["z"] = rng.binomial(1, prior["share"][:, None], (n, 3))
    prior["theta"] = rng.normal(0, np.where(prior["z"], prior["slab"][:, None], 0.001))
    return model, prior, lambda s: rng.normal(s["theta"])


def build_spike_and_slab_regression(rng, n):
    X = np.array([[1.0, 0.8, 0.0], [0.5, 1.0, -1.0], [-1.0, -0.6, 0.4]])
    scales = np.array([0.001, 0.5, 2.0])
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.2, 0.3], shape=3)
        beta = pm.Normal("beta", 0, pm.math.constant(scales)[z])
        pm.Normal("y", X @ beta, pm.Uniform("sigma", 0.5, 2))
    prior = {"z": rng.choice(3, (n, 3), p=[0.5, 0.2, 0.3]), "sigma": rng.uniform(0.5, 2, n)}
    prior["beta"] = rng.normal(0, scales[prior["z"]])
    return model, prior, lambda s: rng.normal(s["beta"] @ X.T, s["sigma"][:, None])


def build_normal_gamma_mixture(rng, n):
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 3, shape=2)
        z = pm.Bernoulli("z", 0.3, shape=3)
        pm.Normal("y", pm.Normal("mu", [-1, 1], tau=0.5 * tau)[z], tau=tau[z])
    prior = {"tau": rng.gamma(2, 1 / 3, (n, 2)), "z": rng.binomial(1, 0.3, (n, 3))}
    prior["mu"] = rng.normal([-1, 1], (0.5 * prior["tau"]) ** -0.5)
    return (
        model,
        prior,
        lambda s: rng.normal(
            select_components(s["mu"], s["z"]), select_components(s["tau"], s["z"]) ** -0.5
        ),
    )


SCALE_COUNT = 4
DESIGN = np.random.default_rng(0).normal(size=(3, SCALE_COUNT)) + np.array([[1.0], [0.0], [-1.0]])
ORDER = np.roll(np.arange(SCALE_COUNT), 1)
GROUPS = np.r_[0, 0, 0, 1, 1, 3:SCALE_COUNT]


def draw_half_cauchy(rng, scale, size):
    return scale * np.abs(rng.standard_cauchy(size))


def build_horseshoe(rng, n):
    with pm.Model() as model:
        scale = pm.HalfCauchy("tau", 0.3) * pm.HalfCauchy("local", 1, shape=SCALE_COUNT)
        beta = scale * pm.Normal("z", 0, 1.5, shape=SCALE_COUNT)
        pm.Normal("y", pm.Normal("a", 1, 1) + DESIGN @ beta, pm.LogNormal("sigma", 0, 0.5))
    prior = {
        "tau": draw_half_cauchy(rng, 0.3, n),
        "local": draw_half_cauchy(rng, 1, (n, SCALE_COUNT)),
        "z": rng.normal(0, 1.5, (n, SCALE_COUNT)),
        "a": rng.normal(1, 1, n),
        "sigma": rng.lognormal(0, 0.5, n),
    }

    def simulate_data(s):
        beta = s["tau"][:, None] * s["local"] * s["z"]
        return rng.normal(s["a"][:, None] + beta @ DESIGN.T, s["sigma"][:, None])

    return model, prior, simulate_data


def build_regularized_horseshoe(rng, n):
    def compute_coefficients(tau, local, slab, z):
        return z * tau * local * (slab / (slab + (tau * local) ** 2)) ** 0.5

    with pm.Model() as model:
        beta = compute_coefficients(
            pm.HalfNormal("tau", 1),
            pm.HalfStudentT("local", 3, shape=SCALE_COUNT),
            pm.InverseGamma("slab", 3, 6),
            pm.Normal("z", shape=SCALE_COUNT),
        )
        pm.Normal("y", DESIGN @ beta, 0.7)
    prior = {
        "tau": np.abs(rng.normal(size=n)),
        "local": np.abs(rng.standard_t(3, (n, SCALE_COUNT))),
        "slab": 6 / rng.gamma(3, size=n),
        "z": rng.normal(size=(n, SCALE_COUNT)),
    }

    def simulate_data(s):
        beta = compute_coefficients(s["tau"][:, None], s["local"], s["slab"][:, None], s["z"])
        return rng.normal(beta @ DESIGN.T, 0.7)

    return model, prior, simulate_data


def build_lasso(rng, n):
    """Centred coefficients with an unknown mean, whose variances are permuted."""
    with pm.Model() as model:
        variance = pm.Exponential("variance", pm.LogNormal("rate", 0, 0.5), shape=SCALE_COUNT)
        beta = pm.Normal("beta", pm.Normal("mean", 0.5, 0.3), variance[ORDER] ** 0.5)
        pm.Normal("y", DESIGN @ beta, 0.7)
    prior = {"rate": rng.lognormal(0, 0.5, n), "mean": rng.normal(0.5, 0.3, n)}
    prior["variance"] = rng.exponential(1 / prior["rate"][:, None], (n, SCALE_COUNT))
    prior["beta"] = rng.normal(prior["mean"][:, None], prior["variance"][:, ORDER] ** 0.5)
    return model, prior, lambda s: rng.normal(s["beta"] @ DESIGN.T, 0.7)


def build_grouped_shrinkage(rng, n):
    """Several coefficients share a local scale, and the prior mean of `z` is not zero."""
    with pm.Model() as model:
        local = pm.Uniform("local", 0.1, 3, shape=SCALE_COUNT)
        pm.Normal("y", 1 + pm.Normal("z", 0.5, 1, shape=len(GROUPS)) / local[GROUPS], 1.5)
    prior = {
        "local": rng.uniform(0.1, 3, (n, SCALE_COUNT)),
        "z": rng.normal(0.5, 1, (n, len(GROUPS))),
    }
    return model, prior, lambda s: rng.normal(1 + s["z"] / s["local"][:, GROUPS], 1.5)


def build_group_noise(rng, n):
    weights = np.linspace(0.5, 2, len(GROUPS))
    with pm.Model() as model:
        u = pm.Normal("u", shape=SCALE_COUNT)
        scales = pm.math.exp(pm.Normal("centre", 0, 0.5) + pm.HalfNormal("spread", 0.7) * u)
        pm.Normal("y", pm.Normal("a"), weights * scales[GROUPS])
    prior = {
        "u": rng.normal(size=(n, SCALE_COUNT)),
        "centre": rng.normal(0, 0.5, n),
        "spread": np.abs(rng.normal(0, 0.7, n)),
        "a": rng.normal(size=n),
    }

    def simulate_data(s):
        scales = np.exp(s["centre"][:, None] + s["spread"][:, None] * s["u"])
        return rng.normal(s["a"][:, None], weights * scales[:, GROUPS])

    return model, prior, simulate_data


LOCAL_SCALE_CASES = [
    build_horseshoe,
    build_regularized_horseshoe,
    build_lasso,
    build_grouped_shrinkage,
    build_group_noise,
]
CASES = [
    build_spike_and_slab_rows,
    build_spike_and_slab_regression,
    build_normal_gamma_mixture,
    build_normal_mixture,
    build_half_normal_scale_mixture,
    build_poisson_mixture,
    build_bernoulli_mixture,
    build_vector_mixture,
    build_semi_conjugate,
    build_crossed,
]


def compute_test_statistics(values):
    """Bounded functions of the first few elements of each variable, and their products."""
    columns = np.hstack([np.tanh(x.reshape(len(x), -1)[:, :4] / 2) for x in values.values()])
    left, right = np.triu_indices(columns.shape[1])
    return np.hstack([columns, columns[:, left] * columns[:, right]])


def run_geweke_test(case):
    """Return the largest z score, its threshold, and the largest start-to-end correlation."""
    rng = np.random.default_rng(1)
    model, start, simulate_data = case(rng, CHAINS)
    graph = ModelGraph(model)
    schedule = make_schedule(graph, [model[name] for name in start], ())
    values = start | {"y": simulate_data(start)}
    for update in schedule.updates:
        if isinstance(update, MetropolisUpdate):
            update.move_to_conditional_mode(
                EvaluationContext(graph, {model[name]: x[:1] for name, x in values.items()})
            )
    for _ in range(SWEEPS):
        values["y"] = simulate_data(values)
        state = EvaluationContext(graph, {model[name]: x for name, x in values.items()})
        for update in schedule.updates:
            state = update(state, Random(rng))
        values = {name: state[model[name]] for name in values}
    _, direct, simulate_data = case(rng, 10 * CHAINS)
    scores = stats.ttest_ind(
        compute_test_statistics(values),
        compute_test_statistics(direct | {"y": simulate_data(direct)}),
    ).statistic
    correlation = max(
        np.corrcoef(x.reshape(CHAINS, -1)[:, 0], values[name].reshape(CHAINS, -1)[:, 0])[0, 1]
        for name, x in start.items()
    )
    return np.abs(scores).max(), stats.norm.isf(0.001 / (2 * len(scores))), correlation


@pytest.fixture(autouse=True)
def low_factor_size_limits(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.routes.crossed_factors.MAX_SMALL_FACTOR_SIZE", 10)
    monkeypatch.setattr("pymc_conjugate.routes.crossed_factors._MAX_DENSE_SIZE", 2)


@pytest.mark.parametrize("case", CASES)
def test_sweep_preserves_the_joint_distribution(case):
    max_score, threshold, correlation = run_geweke_test(case)
    assert max_score < threshold
    assert correlation < 0.97


@pytest.mark.parametrize("case", LOCAL_SCALE_CASES)
def test_elementwise_sweep_preserves_the_joint_distribution(case, monkeypatch):
    monkeypatch.setattr("pymc_conjugate.routes.gibbs.schedule.MAX_METROPOLIS_DIMENSIONS", 3)
    max_score, threshold, correlation = run_geweke_test(case)
    assert max_score < threshold
    assert correlation < 0.97


def test_crossed_factors_each_get_a_block_with_the_fixed_effects():
    model, start, _ = build_crossed(np.random.default_rng(0), 1)
    schedule = make_schedule(ModelGraph(model), [model[name] for name in start], ())
    blocks = [{rv.name for rv in update.variables} for update in schedule.blocks]
    assert {"mean", "a"} in blocks
    assert {"mean", "b"} in blocks


def test_kernel_with_a_tempered_prior_is_detected(monkeypatch):
    evaluate = factors.compute_total_log_density
    monkeypatch.setattr(
        factors, "compute_total_log_density", lambda *arguments: 0.6 * evaluate(*arguments)
    )
    max_score, threshold, _ = run_geweke_test(build_half_normal_scale_mixture)
    assert max_score > threshold
