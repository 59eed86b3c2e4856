"""Elementwise updates of local scales: their proofs, their posteriors and their fallbacks."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.errors import MixingError, PrecisionError
from pymc_conjugate.progress import SILENT
from pymc_conjugate.routes.gibbs.elementwise import ElementwiseUpdate, select_antithetic
from pymc_conjugate.routes.gibbs.run import run_gibbs
from pymc_conjugate.samplers.diagnostics import compute_ess

COUNT = 32  # Above the limit of independent proposals.
GROUPS = np.repeat(np.arange(COUNT), 3)
DATA = np.random.default_rng(0).normal(1, np.linspace(0.3, 3, COUNT)[GROUPS])
LOG_GRID = np.linspace(-12, 9, 500)


def sample(model, draws=500, **arguments):
    idata = pmc.sample(draws, model=model, chains=4, random_seed=1, quiet=True, **arguments)
    assert idata.posterior.attrs["conjugate_route"] == "gibbs"
    return idata


def assert_means_match(draws, expected):
    error = draws.std(axis=(0, 1)) / np.sqrt(compute_ess(draws))
    assert np.abs((draws.mean(axis=(0, 1)) - expected) / error).max() < 4


def build_noise_model(build_scales=lambda: pm.HalfNormal("scale", 2, shape=COUNT)):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, 3), build_scales()[GROUPS], observed=DATA)
    return model


def run_schedule(model, draws, progress=SILENT, chains=2, **arguments):
    schedule = pmc.explain(model).state
    rng = np.random.default_rng(0)
    return run_gibbs(schedule, rng, chains, draws, schedule.variables, progress, **arguments)


def test_noise_scales_match_quadrature():
    posterior = sample(build_noise_model()).posterior
    mean, scale = np.linspace(0, 2, 100)[:, None, None], np.exp(LOG_GRID)
    squares = ((DATA.reshape(COUNT, 3, 1) - mean[..., None]) ** 2).sum(axis=2)
    # The axes are (mean, group, scale). Given the mean, the groups are independent.
    density = stats.halfnorm.pdf(scale, 0, 2) * scale**-2 * np.exp(-squares / (2 * scale**2))
    weights = stats.norm.pdf(mean.ravel(), 0, 3) * density.sum(axis=2).prod(axis=1)
    weights /= weights.sum()
    assert_means_match(posterior["mean"].values[..., None], weights @ mean.ravel())
    expected = weights @ (density @ LOG_GRID / density.sum(axis=2))
    assert_means_match(np.log(posterior["scale"].values), expected)


@pytest.mark.parametrize("is_centred", [True, False])
def test_horseshoe_with_correlated_predictors_matches_quadrature(is_centred):
    # The design is block diagonal, so the posterior is a product over pairs of coefficients.
    pair, y = np.array([[1.0, 0.9], [0.2, 0.6]]), np.linspace(-1, 6, COUNT)
    with pm.Model() as model:
        local = pm.HalfCauchy("local", 1, shape=COUNT)
        if is_centred:
            beta = pm.Normal("beta", 0, 0.5 * local)
        else:
            beta = pm.Deterministic("beta", 0.5 * local * pm.Normal("z", shape=COUNT))
        pm.Normal("y", np.kron(np.eye(COUNT // 2), pair) @ beta, 1, observed=y)
    assert "integrated out" in pmc.explain(model).reasons["local"]
    posterior = sample(model, 200, tune=30).posterior
    logs = np.stack(np.meshgrid(LOG_GRID[::5], LOG_GRID[::5]), axis=-1).reshape(-1, 2)
    variances = (0.5 * np.exp(logs)) ** 2
    covariance = np.eye(2) + (pair * variances[:, None]) @ pair.T
    solved = np.linalg.solve(covariance, y.reshape(-1, 2).T)
    weights = np.exp(-(solved * y.reshape(-1, 2).T).sum(axis=1) / 2)
    weights /= (np.sqrt(np.linalg.det(covariance)) * np.cosh(logs).prod(axis=1))[:, None]
    weights /= weights.sum(axis=0)
    assert_means_match(np.log(posterior["local"].values), (weights.T @ logs).ravel())
    means = variances[..., None] * (pair.T @ solved)
    assert_means_match(posterior["beta"].values, np.einsum("gp,gjp->pj", weights, means).ravel())


@pytest.mark.parametrize("is_centred", [True, False])
def test_laplace_coefficients_match_quadrature(is_centred):
    # The design is block diagonal, so the pairs of coefficients are independent given the scale.
    pair, y = np.array([[1.0, 0.9], [0.2, 0.6]]), np.linspace(-1, 3, COUNT)
    design = np.kron(np.eye(COUNT // 2), pair)
    with pm.Model() as model:
        scale = pm.LogNormal("scale", 0, 0.5)
        if is_centred:
            beta = pm.Laplace("beta", 0.2, scale, shape=COUNT)
        else:
            beta = pm.Deterministic("beta", 0.2 + scale * pm.Laplace("z", 0, 1, shape=COUNT))
        pm.Normal("y", design @ beta, 1, observed=y)
    idata = sample(model, 200, tune=30)
    posterior = idata.posterior
    assert set(posterior) == {"scale", "beta"} | (set() if is_centred else {"z"})
    axis, log_scales = 0.2 + np.linspace(-10, 10, 201), np.linspace(-1.2, 1.4, 40)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    likelihood = stats.norm.pdf(y.reshape(-1, 1, 2), grid @ pair.T).prod(axis=2)
    prior = stats.laplace.pdf(grid, 0.2, np.exp(log_scales)[:, None, None]).prod(axis=2)
    marginals = prior @ likelihood.T
    weights = stats.norm.pdf(log_scales, 0, 0.5) * marginals.prod(axis=1)
    weights /= weights.sum()
    assert_means_match(np.log(posterior["scale"].values)[..., None], weights @ log_scales)
    expected = [weights @ ((prior * x) @ likelihood.T / marginals) for x in grid.T]
    assert_means_match(posterior["beta"].values, np.transpose(expected).ravel())
    scale, beta = posterior["scale"].values[0, 0], posterior["beta"].values[0, 0]
    logp = stats.norm.logpdf(np.log(scale), 0, 0.5) + stats.norm.logpdf(y, design @ beta).sum()
    logp += stats.laplace.logpdf(beta, 0.2, scale).sum() + (not is_centred) * COUNT * np.log(scale)
    np.testing.assert_allclose(idata.sample_stats["lp"][0, 0], logp)


@pytest.mark.parametrize(("row_count", "expected"), [(40, "gibbs"), (200, "pymc"), (5000, "gibbs")])
def test_lasso_with_a_small_tall_design_is_left_to_pymc(row_count, expected):
    X = np.random.default_rng(0).normal(size=(row_count, COUNT))
    with pm.Model():
        beta = pm.Laplace("beta", 0, pm.HalfNormal("scale"), shape=COUNT)
        pm.Normal("y", X @ beta, pm.HalfNormal("noise"), observed=np.sin(X[:, 0]))
        assert pmc.explain().route == expected


@settings(max_examples=20, deadline=None)
@given(st.lists(st.floats(-4, 4), min_size=2, max_size=6))
def test_antithetic_selection_is_reversible(logp):
    size, count = len(logp), 2000
    current, uniform = np.meshgrid(np.arange(size), (np.arange(count) + 0.5) / count)
    logp = np.array(logp)
    selected, _ = select_antithetic(
        np.tile(logp[:, None, None], (1, count, size)), current, uniform
    )
    transitions = (selected[..., None] == np.arange(size)).mean(axis=0)
    flow = np.exp(logp - logp.max())[:, None] * transitions
    np.testing.assert_allclose(flow, flow.T, atol=4 / count)


def build_scales_with_potential():
    scale = pm.HalfNormal("scale", shape=COUNT)
    pm.Potential("penalty", -(scale.sum() ** 2))
    return scale


def build_scales_with_coupled_logp():
    def compute_logp(value):
        return -(value**2) - (value - value.mean()) ** 2

    return pt.exp(pm.CustomDist("scale", logp=compute_logp, shape=COUNT))


DEPENDENT_SCALES = {
    "sum": lambda: (x := pm.HalfNormal("scale", shape=COUNT)) / x.sum(),
    "neighbours": lambda: (x := pm.HalfNormal("scale", shape=COUNT + 1))[1:] + x[:-1],
    "reversed": lambda: (x := pm.HalfNormal("scale", shape=COUNT)) + x[::-1],
    "product": lambda: pt.exp(np.tri(COUNT) @ pm.Normal("scale", shape=COUNT)),
    "simplex": lambda: pm.Dirichlet("scale", np.ones(COUNT)),
    "zero_sum": lambda: pt.exp(pm.ZeroSumNormal("scale", shape=COUNT)),
    "correlated": lambda: pt.exp(pm.MvNormal("scale", np.zeros(COUNT), np.eye(COUNT) + 1)),
    "ordered": lambda: pt.exp(
        pm.Normal(
            "scale",
            np.linspace(-1, 1, COUNT),
            transform=pm.distributions.transforms.ordered,
        )
    ),
    "potential": build_scales_with_potential,
    "coupled_logp": build_scales_with_coupled_logp,
}


@pytest.mark.parametrize("name", DEPENDENT_SCALES)
def test_dependent_elements_are_rejected(name):
    with pytest.raises(ValueError, match="above the limit of 12"):
        pmc.explain(build_noise_model(DEPENDENT_SCALES[name]), route="gibbs")


def test_scale_that_also_enters_the_mean_is_rejected():
    with pm.Model() as model:
        scale = pm.HalfNormal("scale", shape=COUNT)[GROUPS]
        pm.Normal("y", pm.Normal("mean") + scale, scale, observed=DATA)
    assert pmc.explain(model).route != "gibbs"


def test_many_rows_per_scale_are_left_to_nuts():
    groups = np.arange(200_000) % COUNT
    with pm.Model() as model:
        scale = pm.HalfNormal("scale", shape=COUNT)
        pm.Normal("y", pm.Normal("mean"), scale[groups], observed=np.resize(DATA, len(groups)))
    reasons = {x.route: x.reason for x in pmc.explain(model).rejections}
    assert "updating the local scales" in reasons["gibbs"]


def test_proposal_outside_the_domain_is_an_error():
    model = build_noise_model(lambda: 2 + pm.Normal("scale", 0, 3, shape=COUNT))
    with pytest.raises(PrecisionError, match="`scale` is not finite"):
        run_schedule(model, 10)


def test_chains_in_different_modes_are_an_error():
    # The sign of each element is not identified, and the data keep it away from zero.
    with pm.Model() as model:
        scale = 0.01 + pm.Normal("scale", 0, 5, shape=COUNT) ** 2
        y = 30 * np.random.default_rng(0).normal(size=(40, COUNT))
        pm.Normal("y", pm.Normal("mean"), scale, observed=y)
    with pytest.raises(MixingError):
        run_schedule(model, 100, must_mix=True)


@pytest.mark.parametrize(
    ("chains", "draws", "tune", "must_mix"),
    [(2, 100, None, True), (1, 100, None, True), (1, 100, 20, False), (4, 20, 20, True)],
)
def test_outlying_group_with_two_modes_is_an_error(chains, draws, tune, must_mix):
    # By quadrature, the first noise scale is below 2 with probability 1e-5. Chains from the
    # default initial values all reach that minor mode.
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(40), 8)
    y = rng.normal(size=40)[groups] + 0.3 * rng.normal(size=320) + 20 * (groups == 0)
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("effect_scale", 3), shape=40)
        pm.Normal("y", effect[groups], pm.HalfCauchy("scale", 1, shape=40)[groups], observed=y)
    with pytest.raises(MixingError):
        run_schedule(model, draws, chains=chains, tune=tune, must_mix=must_mix)


@pytest.mark.parametrize("initvals", [None, [{"mean": 1.0}]])
def test_auxiliary_chains_are_not_returned(initvals):
    options = {"tune": 20, "discard_tuned_samples": False, "random_seed": 1, "quiet": True}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        idata = pmc.sample(30, model=build_noise_model(), chains=1, initvals=initvals, **options)
    assert idata.posterior.attrs["conjugate_route"] == "gibbs"
    assert idata.warmup_posterior["scale"].shape == (1, 20, COUNT)
    assert np.unique(idata.posterior["mean"]).size == 30


def test_interrupt_keeps_the_completed_draws_of_every_branch():
    class InterruptingProgress:
        def show(self, stage, done, total):
            if stage == "Sampling" and done >= 12:
                raise KeyboardInterrupt

    model = build_noise_model()
    complete = run_schedule(model, 200, tune=10)[model["scale"]].reshape(2, 4, 50, COUNT)
    partial = run_schedule(model, 200, InterruptingProgress(), tune=10)[model["scale"]]
    np.testing.assert_array_equal(partial.reshape(2, 4, 3, COUNT), complete[:, :, :3])


def test_branches_fill_any_number_of_draws_after_the_warmup():
    model = build_noise_model()
    assert any(isinstance(x, ElementwiseUpdate) for x in pmc.explain(model).state.updates)
    idata = sample(model, 157, tune=20, discard_tuned_samples=False)
    assert idata.warmup_posterior["mean"].shape == (4, 20)
    assert np.unique(idata.posterior["mean"]).size == 4 * 157
    point = idata.posterior.isel(chain=3, draw=156)
    mean, scale = point["mean"].values, point["scale"].values
    expected = stats.norm.logpdf(mean, 0, 3) + stats.norm.logpdf(DATA, mean, scale[GROUPS]).sum()
    expected += (stats.halfnorm.logpdf(scale, 0, 2) + np.log(scale)).sum()
    np.testing.assert_allclose(idata.sample_stats["lp"][3, 156], expected)


@pytest.mark.parametrize(("prior", "chains"), [("lasso", 1), ("lasso", 4), ("horseshoe", 4)])
def test_modes_of_a_shrinkage_prior_reach_the_fallback(prior, chains, monkeypatch):
    """Either the coefficients or the noise explain the data, with sigma near 0.1 or 100."""
    rng = np.random.default_rng(1)
    y = 100 * rng.choice([-1, 1], COUNT) + rng.normal(0, 0.1, (2, COUNT))
    with pm.Model() as model:
        if prior == "lasso":
            beta = pm.Laplace("beta", 0, 10, shape=COUNT)
        else:
            beta = pm.HalfCauchy("scale", 1, shape=COUNT) * pm.Normal("z", shape=COUNT)
        pm.Normal("y", beta, pm.HalfCauchy("sigma", 1), observed=y)

    def raise_with_initvals(*_, initvals, **__):
        raise RuntimeError(initvals)

    monkeypatch.setattr(pm, "sample", raise_with_initvals)
    with pytest.raises(RuntimeError) as error:
        pmc.sample(model=model, chains=chains, nuts_sampler="pymc", random_seed=1, quiet=True)
    sigma = [values["sigma"] for values in error.value.args[0]]
    np.testing.assert_allclose(sigma, np.resize([0.1, 100], chains), rtol=0.5)
