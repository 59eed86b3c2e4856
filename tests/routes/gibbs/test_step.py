"""`ConjugateStep` inside ``pm.sample``."""

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
from pytensor.compile.mode import Mode
from scipy import special, stats

import pymc_conjugate as pmc

Y = np.array([3.1, 4.5, 2.2, 5.0])
QUIET_OPTIONS = {"quiet": True, "compute_convergence_checks": False}
PYTHON_MODE_OPTIONS = {"compile_kwargs": {"mode": Mode("py", None)}}


def build_semi_conjugate_model():
    with pm.Model() as model:
        y = pm.Data("data", Y)
        pm.Normal("y", pm.StudentT("mu", 4, mu=1, sigma=2), tau=pm.Gamma("tau", 2, 3), observed=y)
    return model


def assert_mean_close(draws, expected):
    assert abs(draws.mean() - expected) < 4.5 * az.mcse(np.asarray(draws, float))


def test_step_combines_with_nuts_in_parallel_chains():
    with build_semi_conjugate_model() as model:
        step = pmc.ConjugateStep([model["tau"]])
        idata = pm.sample(
            800, tune=200, step=step, chains=2, cores=2, random_seed=1, **QUIET_OPTIONS
        )
    mu, tau = np.meshgrid(np.linspace(-15, 20, 900), np.linspace(0.002, 6, 900))
    log_weights = stats.norm(mu[..., None], tau[..., None] ** -0.5).logpdf(Y).sum(-1)
    p = special.softmax(
        log_weights + stats.t(4, 1, 2).logpdf(mu) + stats.gamma(2, scale=1 / 3).logpdf(tau)
    )
    assert "tree_depth" in idata.sample_stats
    assert_mean_close(idata.posterior["mu"], (p * mu).sum())
    assert_mean_close(idata.posterior["tau"], (p * tau).sum())


def test_every_transform_gives_the_exact_posterior_reproducibly():
    rows = np.array([[1.0, 0.5], [-0.3, 2.0], [0.4, -1.0]])
    with pm.Model() as model:
        pm.Binomial("k", 10, pm.Uniform("p"), observed=7)
        pm.Multinomial("counts", 6, pm.Dirichlet("share", [1.0, 2.0, 3.0]), observed=[4, 0, 2])
        pm.MvNormal("rows", np.zeros(2), tau=pm.Wishart("W", nu=3, V=np.eye(2)), observed=rows)
        pm.Normal("y", pm.ZeroSumNormal("effect", shape=4), 1, observed=Y)
        runs = [
            pm.sample(
                300,
                tune=0,
                step=pmc.ConjugateStep(),
                chains=2,
                cores=1,
                random_seed=seed,
                **QUIET_OPTIONS,
                **PYTHON_MODE_OPTIONS,
            )
            for seed in (1, 1, 2)
        ]
    first, repeated, other = (idata.posterior.to_dataset() for idata in runs)
    assert first.equals(repeated)
    assert not first.equals(other)
    assert not np.array_equal(first["p"][0], first["p"][1])
    assert_mean_close(first["p"], 8 / 12)
    assert_mean_close(first["share"][..., 0], 5 / 12)
    assert_mean_close(first["W"][..., 0, 1], 6 * np.linalg.inv(np.eye(2) + rows.T @ rows)[0, 1])
    assert_mean_close(first["effect"][..., 2], (Y[2] - Y.mean()) / 2)
    assert pmc.validate(runs[0], pmc.exact_posterior(model)).verdict != "fail"


def test_pickled_step_reads_updated_data():
    with build_semi_conjugate_model() as model:
        step = pmc.ConjugateStep()
        pm.set_data({"data": 10 * Y})
    step = cloudpickle.loads(cloudpickle.dumps(step))
    step.setup_chain(np.random.default_rng(0), 0, 500)
    point = {"mu": np.array(2.0), "tau_log__": np.array(0.0)}
    draws = np.exp([step.step(point)[0]["tau_log__"] for _ in range(500)])
    exact = stats.gamma(4, scale=1 / (3 + ((10 * Y - 2) ** 2).sum() / 2))
    assert stats.kstest(draws, exact.cdf).pvalue > 0.001
    assert step.var_names == [model.rvs_to_values[model["tau"]].name]


def test_step_draws_labels():
    with pm.Model():
        z = pm.Categorical("z", [0.2, 0.8], shape=4)
        pm.Normal("y", 3.0 + z, 1, observed=Y)
        step = pmc.ConjugateStep(z, rng=0)
    draws = np.array([step.step({"z": np.zeros(4, int)})[0]["z"] for _ in range(1000)])
    exact = special.expit(np.log(4) + stats.norm(4).logpdf(Y) - stats.norm(3).logpdf(Y))
    assert np.all(np.abs(draws.mean(0) - exact) < 4.5 * np.sqrt(exact * (1 - exact) / 1000))


def test_error_gives_the_reason_for_non_conjugacy():
    with build_semi_conjugate_model() as model:
        with pytest.raises(pmc.NotConjugateError, match="`mu`: its prior, StudentT, is not"):
            pmc.ConjugateStep([model["mu"], model["tau"]])
        with pytest.raises(ValueError, match="not free variables"):
            pmc.ConjugateStep([model["y"]])


def test_value_is_preserved_when_a_label_changes_its_bounds():
    with pm.Model():
        z = pm.Bernoulli("z", 0.5)
        pm.Normal("y", pm.Uniform("u", 0, 1 + 2 * z), observed=0.3)
        step = pmc.ConjugateStep(z, rng=0)
    start = {"z": np.array(0), "u_interval__": special.logit(np.array(0.6))}
    z, unconstrained = np.transpose([list(step.step(start)[0].values()) for _ in range(200)])
    np.testing.assert_allclose((1 + 2 * z) * special.expit(unconstrained), 0.6)
    assert stats.binomtest(int(z.sum()), 200, 1 / 4).pvalue > 1e-3


def test_a_mean_that_also_bounds_its_child_through_a_transform_is_not_conjugate():
    lower_bounded = pm.distributions.transforms.Interval(
        bounds_fn=lambda *inputs: (inputs[2] - 1, None)
    )
    with pm.Model():
        pm.Normal("y", pm.Normal("x", pm.Normal("mu"), 2, transform=lower_bounded), observed=-2)
        for attempt in pmc.ConjugateStep, lambda: pmc.collapse(var_names="mu"):
            with pytest.raises(pmc.NotConjugateError, match="`x` has bounds that depend"):
                attempt()
