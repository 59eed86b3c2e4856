"""Every mode gets its mass, or R-hat and `log_evidence` report that the search failed."""

import itertools

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.routes.initvals import sample_with_pymc
from pymc_conjugate.samplers import search
from pymc_conjugate.samplers.independence import run_chains
from pymc_conjugate.samplers.modes import find_modes
from tests.support import multimodal
from tests.support.reference import assert_matches_density, assert_mean


def sample_variable(model, name, **arguments):
    idata = pmc.sample(
        model=model, route="independence", chains=4, random_seed=2, quiet=True, **arguments
    )
    return idata.posterior[name].to_numpy()


def assert_evidence(model, expected, seed=0):
    actual = pmc.log_evidence(model, random_seed=seed)
    assert actual.se < 0.02
    assert abs(actual - expected) < 4 * actual.se


def assert_mode_weights(draws, centres, weights):
    labels = np.linalg.norm(draws[..., None, :] - centres, axis=-1).argmin(axis=-1)
    for label, weight in enumerate(weights):
        assert_mean(labels == label, weight)


@pytest.mark.parametrize("is_aliased", [False, True])
def test_one_sinusoid(is_aliased):
    time, y = multimodal.simulate_sinusoids([1.9], 18, 700, 0.2)
    if is_aliased:
        time = 5.0 * np.arange(30)
        y = np.sin(2 * np.pi * time / 17)
    grid, spacing = np.linspace(0, 4, 100_001, retstep=True)
    logp = multimodal.compute_sinusoid_logp(time, y, 0.2, grid)
    model = multimodal.build_sinusoid_model(time, y, 1, 0.2)
    assert_matches_density(sample_variable(model, "log_period")[..., 0], grid, logp)
    assert_evidence(model, special.logsumexp(logp) + np.log(spacing))


@pytest.mark.parametrize(("periods", "noise"), [([2.3, 7.1], None), ([1.3, 3.1, 7.1], 0.3)])
def test_several_sinusoids_appear_in_every_order(periods, noise):
    time, y = multimodal.simulate_sinusoids(periods, 50, 200, 0.3)
    draws = sample_variable(
        multimodal.build_sinusoid_model(time, y, len(periods), noise), "log_period"
    )
    assert np.abs(np.sort(draws) - np.log(periods)).max() < 0.02
    orders = np.array([*itertools.permutations(np.log(periods))])
    assert_mode_weights(draws, orders, np.full(len(orders), 1 / len(orders)))


@pytest.mark.parametrize(
    ("dimension", "widths"),
    [(1, [1, 0.03, 0.001]), (3, [1, 0.1, 0.5]), (10, [0.05, 0.05, 0.05])],
)
def test_narrow_distant_modes(dimension, widths):
    centres = np.array([[0], [9], [-9]]) * (-1) ** np.arange(dimension) / dimension**0.25
    weights = np.exp((centres**2).sum(axis=1) / 200) * [3, 2, 1]
    model, expected, log_evidence = multimodal.build_mixture_model(centres, widths, weights, 10)
    assert_mode_weights(sample_variable(model, "x"), centres, expected)
    assert_evidence(model, log_evidence)


def test_initvals_reveal_a_mode_that_no_search_finds():
    centres = np.array([[0.0] * 5, [4.0] * 5])
    model, expected, _ = multimodal.build_mixture_model(centres, [1, 1e-3], [1, 1], 10)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        draws = sample_variable(model, "x", initvals={"x": centres[1]})
    assert_mode_weights(draws, centres, expected)


@pytest.mark.parametrize(
    ("prior", "prior_logpdf", "y", "df"),
    [
        (pm.Flat, np.zeros_like, [0, 0.1, 0.3, 700, 700.1, 700.2], 1),
        (lambda name: pm.Cauchy(name, 0, 0.2), stats.cauchy(0, 0.2).logpdf, [300.0], 1),
        (lambda name: pm.StudentT(name, 3), stats.t(3).logpdf, [60.0], 2),
    ],
    ids=["clusters", "conflict-cauchy", "conflict-student"],
)
def test_location_with_heavy_tails(prior, prior_logpdf, y, df):
    grid = np.linspace(-200, 900, 200_001)
    logp = prior_logpdf(grid) + stats.t(df, grid[:, None], 0.2).logpdf(y).sum(axis=1)
    draws = sample_variable(multimodal.build_location_model(prior, y, df, 0.2), "location")
    assert_matches_density(draws, grid, logp)


@pytest.fixture
def model_with_inconsistent_searches(monkeypatch):
    """Six equal modes, of which each global search finds a different one."""
    centres = 100.0 * np.arange(6)[:, None] - 250
    model = multimodal.build_mixture_model(centres, [0.01] * 6, [1] * 6, 1000)[0]
    starts = itertools.cycle(centres)

    def find_one_mode(problem, *_):
        return find_modes(problem.density, next(starts)[None])

    monkeypatch.setattr(search, "search_globally", find_one_mode)
    return model


def test_r_hat_detects_searches_that_disagree(model_with_inconsistent_searches):
    assert az.rhat(sample_variable(model_with_inconsistent_searches, "x")[..., 0]) > 1.5


def test_evidence_rejects_searches_that_disagree(model_with_inconsistent_searches):
    with pytest.raises(pmc.NotConjugateError, match="searches found different modes"):
        pmc.log_evidence(model_with_inconsistent_searches, random_seed=0)


@pytest.mark.parametrize(("row_count", "t_statistic"), [(3, 50), (8, 60)])
def test_evidence_on_a_curved_ridge(row_count, t_statistic):
    assert_evidence(*multimodal.build_ridge_model(row_count, t_statistic))


def test_evidence_rejects_residuals_of_rounding_error():
    def build_model(noise):
        x = np.arange(30.0)
        with pm.Model() as model:
            mean = pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * x
            pm.Normal("y", mean, pm.HalfNormal("sd"), observed=0.1 + 0.37 * x + noise * np.sin(x))
        return model

    with pytest.raises(pmc.NotConjugateError, match=r"rounding error|digits"):
        pmc.log_evidence(build_model(0.0), random_seed=0)
    # The density of the 28 residuals scales as noise ** -28, and the width of the prior as noise.
    small, large = (pmc.log_evidence(build_model(x), random_seed=0) for x in (1e-9, 1e-6))
    assert abs(small - large - 27 * np.log(1e3)) < 4 * np.hypot(small.se, large.se)


def test_keyboard_interrupt_returns_the_draws_so_far(monkeypatch):
    model = multimodal.build_location_model(pm.Normal, [1.0], 1e7, 1.0)
    pilot, evaluate, remaining = pmc.explain(model).state, CollapsedDensity._evaluate, [0]

    def interrupt_evaluation(density, vectors):
        remaining[0] -= len(vectors)
        if remaining[0] < 0:
            raise KeyboardInterrupt
        return evaluate(density, vectors)

    monkeypatch.setattr(CollapsedDensity, "_evaluate", interrupt_evaluation)
    with pytest.raises(KeyboardInterrupt):
        run_chains(pilot, np.random.default_rng(0), 4, 50_000)
    remaining[0] = 30_000
    run = run_chains(pilot, np.random.default_rng(0), 4, 50_000)
    assert run.chain_count == 4
    assert 4000 < len(run.x) == len(run.acceptance_rate) < 30_000
    assert_mean(run.x.reshape(4, -1), 0.5)


@pytest.mark.parametrize("dimension", [3, 5])
def test_narrow_mode_near_the_default_start(dimension):
    centres = np.array([[6.0] * dimension, [0.7] * dimension])
    model, expected, _ = multimodal.build_mixture_model(centres, [1, 0.03], [2, 1], 30)
    assert_mode_weights(sample_variable(model, "x"), centres, expected)


@pytest.mark.parametrize(
    ("chain_means", "expected_call_count"), [([9, 9], 2), ([9, 30], 1), ([0, 50], 1)]
)
def test_pymc_nuts_runs_only_if_the_default_chains_miss_a_mode(
    monkeypatch, caplog, chain_means, expected_call_count
):
    calls = []

    def sample_chains(draws, **arguments):
        calls.append(arguments)
        x = np.random.default_rng(0).normal(np.array(chain_means)[:, None], 0.3, (2, draws))
        return az.from_dict({"posterior": {"x": x}})

    monkeypatch.setattr(pm, "sample", sample_chains)
    with pm.Model() as model:
        pm.Normal("x")
    sample_with_pymc(100, model, {"chains": 2}, ({"x": 9.0}, {"x": 30.0}))
    assert len(calls) == expected_call_count
    assert "initvals" not in calls[0]
    assert all(call["initvals"] == [{"x": 9.0}, {"x": 30.0}] for call in calls[1:])
    assert "at least 2 modes" in caplog.text


def test_initial_values_of_a_failed_pilot_include_the_integrated_variables(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.samplers.adaptation.MIN_EFFICIENCY", 2.0)
    x = np.linspace(-2, 2, 40)
    with pm.Model():
        mean = pm.Normal("amplitude", 0, 5) * pm.math.tanh(pm.Normal("slope", 0, 2) * x)
        pm.Normal("y", mean, 0.02, observed=3 * np.tanh(x))
        initvals = pmc.explain().state
    actual = sorted((values["slope"], values["amplitude"]) for values in initvals)
    np.testing.assert_allclose(actual, [(-1, -3), (1, 3)], atol=0.05)


@pytest.mark.parametrize("initvals", [None, {"x": np.array([9.0])}])
def test_nuts_chains_start_in_the_modes_of_a_failed_pilot(monkeypatch, initvals):
    monkeypatch.setattr("pymc_conjugate.samplers.adaptation.MIN_EFFICIENCY", 2.0)
    model = multimodal.build_mixture_model([[9], [30]], [0.3, 0.3], [1, 1], 30)[0]
    options = {"tune": 15, "chains": 2, "cores": 1, "random_seed": 0, "quiet": True}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        idata = pmc.sample(10, model=model, initvals=initvals, nuts_sampler="pymc", **options)
    assert idata.posterior.attrs["conjugate_route"] == "nuts"
    means = np.sort(idata.posterior["x"].mean("draw").to_numpy().ravel())
    np.testing.assert_allclose(means, [9, 9] if initvals else [9, 30], atol=1)


def test_kinks_of_a_log_concave_posterior_are_not_reported_as_modes():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(30, 20))
    y = X[:, 0] + rng.normal(size=30)
    with pm.Model() as model:
        pm.Normal("y", X[3:] @ pm.Laplace("beta", 0, 1, shape=20), 1, observed=y[3:])
    assert pmc.explain(model).route == "gibbs"
