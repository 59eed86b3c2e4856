"""Independent proposals are correct and efficient, or another route is selected."""

import inspect
import io
import logging

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate import progress
from pymc_conjugate.graph.densities import compute_initial_point
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.samplers import independence, screening
from tests.support import models
from tests.support.models import CASES
from tests.support.reference import assert_matches_density, assert_mean, assert_schools_posterior

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def sample_and_check_ess(model, seed=1):
    idata = pmc.sample(model=model, chains=4, random_seed=seed, quiet=True)
    assert idata.posterior.attrs["conjugate_route"] == "independence"
    ess = az.ess(idata, var_names=[rv.name for rv in model.free_RVs])
    assert min(float(x.min()) for x in ess.values()) > 1100
    return idata


@pytest.mark.parametrize("name", sorted(set(CASES) - {"change_point", "inside_a_general_model"}))
def test_every_kind_of_model(name):
    model, marginal = CASES[name]()
    assert pmc.explain(model).sampled == set(inspect.signature(marginal).parameters)
    sample_and_check_ess(model)


def test_eight_schools():
    assert_schools_posterior(sample_and_check_ess(models.build_eight_schools().model))


def test_pumps():
    alpha, beta = np.linspace(-4, 3, 300), np.linspace(-9, 4, 300)
    a, b = np.exp(alpha)[:, None, None], np.exp(beta)[:, None]
    logp = stats.nbinom(a, b / (b + models.HOURS)).logpmf(models.FAILURES).sum(axis=-1)
    logp += (np.log(a) - a + 0.1 * np.log(b) - b)[..., 0]
    posterior = sample_and_check_ess(models.build_pumps().model).posterior
    assert_matches_density(np.log(posterior["alpha"]), alpha, special.logsumexp(logp, axis=1))
    assert_matches_density(np.log(posterior["beta"]), beta, special.logsumexp(logp, axis=0))
    assert_mean(
        posterior["rate"][..., 6], (special.softmax(logp) * ((a + 1) / (b + 1.05))[..., 0]).sum()
    )


# Each prior on a scale, and its density for the log of the scale.
SCALE_PRIORS = {
    "Cauchy": (
        lambda: pm.HalfCauchy("s", 5),
        lambda u: stats.halfcauchy(scale=5).logpdf(np.exp(u)) + u,
    ),
    "vague precision": (
        lambda: pm.Gamma("s", 0.001, 0.001) ** -0.5,
        lambda u: stats.loggamma(0.001, np.log(1000)).logpdf(-2 * u) + np.log(2),
    ),
    "log-uniform": (lambda: pt.exp(pm.Uniform("s", -20, 5)), stats.uniform(-20, 25).logpdf),
    "log-normal": (lambda: pm.LogNormal("s", 0, 10), stats.norm(0, 10).logpdf),
    "spike": (lambda: pm.Gamma("s", 0.1, 0.1), stats.loggamma(0.1, np.log(10)).logpdf),
    "flat": (lambda: pm.HalfFlat("s"), lambda u: u),
}
MEAN_PRIORS = {
    "Normal": lambda shift: pm.Normal("mu", shift, 10),
    "flat": lambda shift: pm.Flat("mu"),
    "sampled": lambda shift: pm.StudentT("mu", 1e7, mu=shift, sigma=10),
}


def build_one_way_model(prior, groups, rows, scale, mean="Normal", shift=0.0):
    """A balanced layout, grids of log tau and log sigma, and their joint density with the data."""
    rng = np.random.default_rng(0)
    y = shift + scale * rng.normal(size=groups) + rng.normal(size=(rows, groups))
    with pm.Model() as model:
        tau = pm.Deterministic("tau", SCALE_PRIORS[prior][0]())
        a = pm.Normal("a", MEAN_PRIORS[mean](shift), tau, shape=groups)
        pm.Normal("y", a, pm.HalfNormal("sigma", 2), observed=y)
    # The analysis of variance splits the data into three independent parts.
    u, v, y = np.arange(-150, 15, 0.04) + 0.02, np.linspace(-12, 3, 1000), y - shift
    within = np.exp(2 * v)
    between = within + rows * np.exp(2 * u)[:, None]
    means, overall = y.mean(axis=0), between + 100 * y.size
    deviance = (y.size - groups) * np.log(2 * np.pi * within) + ((y - means) ** 2).sum() / within
    deviance = (
        deviance + (groups - 1) * np.log(2 * np.pi * between) + y.size * means.var() / between
    )
    if mean != "flat":
        deviance += np.log(2 * np.pi * overall) + y.size * y.mean() ** 2 / overall
    priors = SCALE_PRIORS[prior][1](u)[:, None] + stats.halfnorm(scale=2).logpdf(np.exp(v)) + v
    return model, u, v, priors - deviance / 2


@pytest.mark.parametrize(
    "layout",
    [
        ("Cauchy", 200, 5, 0.0),
        ("Cauchy", 2, 5, 1.0, "flat"),
        ("Cauchy", 100, 1, 1.0),
        ("Cauchy", 8, 5, 1.0, "Normal", 1e9),
        ("Cauchy", 8, 5, 1.0, "flat", 1e9),
        ("Cauchy", 8, 5, 1.0, "sampled", 1e6),
        ("Cauchy", 8, 5, 1.0, "sampled", 1e9),
        ("vague precision", 8, 5, 0.0),
        ("vague precision", 2, 5, 1.0),
        ("log-uniform", 8, 5, 0.8),
        ("log-normal", 8, 5, 1.2),
        ("spike", 8, 5, 1.0),
        ("flat", 3, 5, 1.0, "flat"),
    ],
    ids=str,
)
def test_extreme_scales_against_quadrature(layout):
    model, u, v, logp = build_one_way_model(*layout)
    posterior = sample_and_check_ess(model).posterior
    assert_matches_density(np.log(posterior["tau"]), u, special.logsumexp(logp, axis=1))
    assert_matches_density(np.log(posterior["sigma"]), v, special.logsumexp(logp, axis=0))


@pytest.mark.parametrize("layout", [("log-normal", 8, 5, 1.2), ("Cauchy", 100, 1, 1.0)], ids=str)
def test_tails_mix_for_every_seed(layout):
    model = build_one_way_model(*layout)[0]
    for seed in range(5):
        sample_and_check_ess(model, seed)


@pytest.mark.parametrize("scale", [lambda: pt.exp(pm.Flat("s")), lambda: pm.Gamma("s", 1e-3, 1e-3)])
def test_mass_beyond_the_range_of_floats_rejects_the_route(scale):
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, scale(), shape=8), models.ERROR, observed=models.EFFECT)
        assert pmc.explain().route != "independence"
        with pytest.raises(ValueError, match="rounding error or overflow"):
            pmc.sample(route="independence")


def test_three_narrow_modes():
    time = np.linspace(0, 10, 25)
    y, grid = np.sin(3 * time), np.linspace(0, 20, 20_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pt.sin(pm.Uniform("w", 0, 20) * time), 0.3, observed=y)
    wave = np.sin(grid[:, None] * time) / 0.3
    precision = 1 + (wave**2).sum(axis=1)
    logp = ((wave @ y / 0.3) ** 2 / precision - np.log(precision)) / 2
    assert_matches_density(sample_and_check_ess(model).posterior["w"], grid, logp)


def test_two_modes_of_unequal_mass():
    grid = np.linspace(-7, 7, 20_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("u", 1, 3) ** 2, 0.1, observed=25.0)
    logp = stats.norm(1, 3).logpdf(grid) + stats.norm(grid**2, np.hypot(1, 0.1)).logpdf(25)
    assert_matches_density(sample_and_check_ess(model).posterior["u"], grid, logp)


def build_signed_scale_model(count):
    """Each scale has two mirrored modes, so the posterior has ``2 ** count``."""
    y = np.random.default_rng(0).normal(0, 3, size=(200, count))
    with pm.Model() as model:
        effect = pm.Normal("s", 0, 3, shape=count) * pm.Normal("z", shape=y.shape)
        pm.Normal("y", effect, 1, observed=y)
    return model


def test_sixteen_modes_are_all_found():
    signs = sample_and_check_ess(build_signed_scale_model(4)).posterior["s"].values > 0
    for mode in range(16):
        assert_mean(signs @ [1, 2, 4, 8] == mode, 1 / 16)


def test_too_many_modes_reject_the_route():
    with pytest.raises(ValueError, match="too many modes"):
        pmc.explain(build_signed_scale_model(7), route="independence")


@pytest.mark.parametrize("groups", [10, 28])
def test_many_hyperparameters(groups):
    y, grid = np.random.default_rng(0).normal(size=(4, groups)), np.linspace(-5, 4, 2000)
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("a", shape=groups), pm.HalfNormal("s", 2, shape=groups), observed=y
        )
    draws, s = sample_and_check_ess(model).posterior["s"], np.exp(grid)
    for group in range(0, groups, 3):
        column = y[:, group]
        logp = -2 * grid - s**2 / 8 - 2 * column.var() / s**2
        logp += stats.norm(0, np.sqrt(1 + s**2 / 4)).logpdf(column.mean())
        assert_matches_density(np.log(draws[..., group]), grid, logp)


def test_flat_priors_on_badly_scaled_and_collinear_predictors():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 60))
    X, y = np.column_stack([np.ones(60), 1e6 * x, 1e6 * x + z, 2000 + z**2 / 100]), x + noise
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Flat("b", shape=4), pm.HalfFlat("sigma"), observed=y)
    posterior, (q, r) = sample_and_check_ess(model).posterior, np.linalg.qr(X)
    squares = ((y - q @ (q.T @ y)) ** 2).sum()
    grid = np.linspace(-7, 7, 2000)
    for whitened in np.moveaxis(posterior["b"].values @ r.T - q.T @ y, -1, 0):
        assert_matches_density(whitened / np.sqrt(squares / 55), grid, stats.t(55).logpdf(grid))


def test_a_process_with_a_nearly_singular_kernel():
    first, second = (
        sample_and_check_ess(build(60).model).posterior
        for build in (models.build_process_centred, models.build_process_non_centred)
    )
    assert_mean(first["f"][..., 30].values - second["f"][..., 30].values[::-1], 0.0)


def test_polar_coordinates_of_a_cholesky_factor():
    with pm.Model() as model:
        rv = pm.LKJCholeskyCov("c", n=4, eta=2, sd_dist=pm.Exponential.dist(1), compute_corr=False)
    graph, x = ModelGraph(model), np.random.default_rng(0).normal(size=(1, 10))
    space = UnconstrainedSpace(graph, [rv], compute_initial_point(graph, [rv]), for_proposals=True)
    point, log_jacobian = space.constrain(x)
    up, down = (space.constrain(x + step * np.eye(10))[0][rv] for step in (1e-6, -1e-6))
    assert log_jacobian[0] == pytest.approx(np.linalg.slogdet((up - down) / 2e-6)[1], abs=1e-6)
    np.testing.assert_allclose(space.unconstrain(point), x)


def test_routes_can_be_overridden():
    model, _ = models.build_eight_schools()
    assert pmc.explain(model, route="nuts").route == "nuts"
    with pytest.raises(pmc.NotConjugateError, match="`tau`"):
        pmc.sample(model=model, route="exact")
    with pytest.raises(ValueError, match="`when` is discrete"):
        pmc.sample(model=models.build_change_point().model, route="independence")


@pytest.mark.parametrize(
    ("delay", "arguments", "is_shown"),
    [
        (0, {}, True),
        (1000, {}, False),
        (0, {"progressbar": False}, False),
        (0, {"quiet": True}, False),
    ],
)
def test_the_progress_bar(delay, arguments, is_shown, monkeypatch):
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", output := io.StringIO())
    monkeypatch.setattr(progress, "_DELAY", delay)
    pmc.sample(model=models.build_pumps().model, **arguments)
    assert ("100%" in output.getvalue()) == is_shown


@pytest.mark.parametrize(("draws", "is_warned"), [(100, True), (1000, False)])
def test_convergence_warnings(draws, is_warned, caplog, monkeypatch):
    # The chains then get the least thinning and no screening, so 400 draws are not all effective.
    monkeypatch.setattr(independence, "_STEP_NANOSECONDS", 1e12)
    monkeypatch.setattr(screening, "_SETUP_NANOSECONDS", np.inf)
    with caplog.at_level(logging.INFO, "pymc"):
        pmc.sample(draws, model=models.build_pumps().model, chains=4, random_seed=1)
    assert ("effective sample size" in caplog.text) == is_warned


def test_a_pair_observed_under_a_hyperprior_needs_no_nuts():
    counts, grid = np.array([3, 0, 4, 7]), np.linspace(-6, 4, 2000)
    with pm.Model() as model:
        pmc.GammaPoisson(2, pm.LogNormal("beta")).observe("counts", counts)
    posterior = pmc.sample(model=model, chains=4, random_seed=0, quiet=True).posterior
    assert posterior.attrs["conjugate_route"] == "independence"
    logp = stats.norm.logpdf(grid) + 2 * grid - 16 * np.log(np.exp(grid) + 4)
    assert_matches_density(np.log(posterior["beta"]), grid, logp)
