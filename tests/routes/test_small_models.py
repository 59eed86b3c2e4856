"""Models with nothing conjugate, against grids on PyMC's own density, and the limits on cost."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.graph.replace import vectorize_graph
from scipy import special

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.errors import CostLimitError
from pymc_conjugate.graph import kernels
from tests.support.reference import assert_matches_density

RNG = np.random.default_rng(0)
X, NOISE = np.sort(RNG.uniform(-3, 3, 24)), RNG.normal(size=24)


def declare_sinusoid():
    mean = pm.LogNormal("amplitude", 0, 0.5) * pt.sin(pm.Uniform("frequency", 0, 12) * X)
    pm.Normal("y", mean, 1, observed=0.8 * np.sin(7 * X) + NOISE)


def declare_separation():
    logit = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * np.tile(X, 10)
    pm.Bernoulli("y", logit_p=logit, observed=np.tile(X, 10) > 0.5)


def declare_outlier():
    x, y = np.append(X / 6, 30), np.append(X / 3 + NOISE, -60)
    mean = pm.Normal("slope", 0, 5) * x
    pm.StudentT("y", nu=3, mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=y)


def declare_funnel():
    effect = pm.Normal("effect", 0, pt.exp(pm.Normal("log_scale", 0, 1.5)))
    pm.Poisson("y", pt.exp(effect), observed=[3, 2])


def declare_survival():
    times = np.tile(np.exp(NOISE / 2), 10)
    lifetime = pm.Weibull.dist(pm.LogNormal("shape"), pm.LogNormal("scale"))
    pm.Censored("y", lifetime, None, 1.5, observed=times.clip(max=1.5))


def declare_skewed_noise():
    pm.SkewNormal("y", mu=pm.Normal("mean"), sigma=1, alpha=pm.Normal("skew", 2), observed=NOISE)


def declare_gaussian_process():
    kernel = pm.gp.cov.Matern32(1, pm.Gamma("length", 3, 2))
    process = pm.gp.Marginal(cov_func=kernel)
    y = np.sin(X[::4]) + NOISE[::4] / 2
    process.marginal_likelihood("y", X[::4, None], y, sigma=pm.LogNormal("sigma", -1, 0.5))


# The range of each value variable, and the grid's number of points along it.
GRIDS = {
    declare_sinusoid: [(-3, 2, 60), (-8, 8, 1600)],
    declare_separation: [(-35, 5, 80), (0, 55, 80)],
    declare_outlier: [(-6, 9, 1200), (-2, 2, 50)],
    declare_funnel: [(-5, 5, 80), (-3, 3, 2400)],
    declare_survival: [(0.7, 1.4, 30), (0.15, 0.4, 30)],
    declare_skewed_noise: [(-2, 1.5, 120), (-3, 7, 120)],
    declare_gaussian_process: [(-3, 2.5, 40), (-3.5, 1.5, 40)],
}


def compute_grid_logp(model, axes):
    inputs = [pt.vector() for _ in axes]
    logp = model.logp()
    logp = vectorize_graph(logp, dict(zip(model.value_vars, inputs, strict=True)))
    values = [x.ravel() for x in np.meshgrid(*axes, indexing="ij")]
    return logp.eval(dict(zip(inputs, values, strict=True)), mode="FAST_COMPILE")


@pytest.mark.parametrize("declare", GRIDS, ids=lambda x: x.__name__)
def test_posterior_matches_a_grid(declare):
    with pm.Model(check_bounds=False) as model:
        declare()
    options = {"random_seed": 1, "quiet": True, "idata_kwargs": {"include_transformed": True}}
    posterior = pmc.sample(model=model, **options).posterior
    assert posterior.attrs["conjugate_route"] == "independence"
    axes = [np.linspace(*limits) for limits in GRIDS[declare]]
    logp = compute_grid_logp(model, axes).reshape([len(axis) for axis in axes])
    for index, value in enumerate(model.value_vars):
        marginal = special.logsumexp(logp, axis=1 - index)
        assert_matches_density(posterior[value.name], axes[index], marginal)


@pytest.mark.parametrize("is_complete", [True, False])
def test_separation_under_a_flat_prior_goes_to_pymc(is_complete):
    design = X[:, None] if is_complete else np.column_stack([np.ones(24), X > 0])
    with pm.Model():
        logit = design @ pm.Flat("slopes", shape=design.shape[1])
        pm.Bernoulli("y", logit_p=logit, observed=(X > 0) & (is_complete | (NOISE > 0)))
        assert pmc.explain().route == "pymc"


def test_large_centred_funnel_goes_to_pymc():
    with pm.Model():
        effects = pm.Logistic("effects", 0, pm.HalfCauchy("scale", 1), shape=8)
        pm.StudentT("y", nu=4, mu=effects, observed=NOISE[:8])
        assert pmc.explain().route == "pymc"


def test_failed_pilot_run_stays_within_its_budget(monkeypatch):
    sizes, evaluate = [], CollapsedDensity._evaluate
    monkeypatch.setattr(
        CollapsedDensity, "_evaluate", lambda self, x: sizes.append(len(x)) or evaluate(self, x)
    )
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    with pm.Model():
        # The data determine only two products, so the posterior lies on curved ridges.
        factors = pm.Logistic("factors", 0, 3, shape=(2, 4))
        mean = factors[0].prod() + factors[1].prod() * x
        pm.Logistic("y", mean, 1, observed=1 + x + noise)
        plan = pmc.explain()
    assert plan.route == "pymc"
    assert "too long" in {x.route: x.reason for x in plan.rejections}["independence"]
    # NUTS computes at least 50,000 gradients, each of which costs several evaluations.
    assert 0 < sum(sizes) < 10_000


def test_pilot_run_with_a_conjugate_block_has_a_budget():
    X = np.random.default_rng(0).normal(size=(200, 3))
    with pm.Model():
        hidden = pt.tanh(X @ pm.Normal("weights", shape=(3, 5)) + pm.Normal("biases", shape=5))
        mean = hidden @ pm.Normal("output_weights", shape=5)
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=np.sin(2 * X[:, 0]))
        plan = pmc.explain()
    assert plan.route == "pymc"
    assert "too long" in {x.route: x.reason for x in plan.rejections}["independence"]


def test_nearly_gaussian_mode_extends_the_budget_of_the_search():
    rng = np.random.default_rng(0)
    X, times = rng.normal(size=(500, 4)), rng.weibull(1.5, 500)
    is_censored = times > 1.2
    with pm.Model():
        shape = pm.Gamma("shape", 2, 1)
        scale = pt.exp(pm.Normal("intercept", 0, 5) + X @ pm.Normal("slopes", 0, 2, shape=4))
        pm.Weibull("y", shape, scale[~is_censored], observed=times[~is_censored])
        pm.Potential("censored", -((1.2 / scale[is_censored]) ** shape))
        assert pmc.explain().route == "independence"


def test_custom_op_is_not_called_in_a_pilot_run():
    arguments = []

    @wrap_py([pt.dscalar], [pt.dscalar])
    def solve_equation(x):
        arguments.append(x)
        return np.asarray(x)

    with pm.Model():
        pm.Logistic("y", solve_equation(pm.Logistic("rate")), observed=X)
        assert pmc.explain().route == "pymc"
    assert len(arguments) < 10


@pytest.mark.parametrize(
    ("rows_per_group", "is_centred", "is_collapsed"),
    [(10, False, False), (10, True, False), (1, True, True), (2000, False, True)],
)
def test_nuts_collapses_only_a_funnel_or_many_rows(rows_per_group, is_centred, is_collapsed):
    group = np.repeat(np.arange(40), rows_per_group)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        effects = pm.Normal("effects", 0, scale if is_centred else 1, shape=40)
        mean = (effects if is_centred else scale * effects)[group]
        pm.Normal("y", mean, 1, observed=np.sin(np.arange(len(group))))
        pm.Logistic("other", pm.Logistic("locations", shape=40), scale, observed=np.zeros(40))
    plan = pmc.explain(model)
    assert plan.route == ("nuts" if is_collapsed else "pymc")
    assert (("nuts", CostLimitError) in [x[:2] for x in plan.rejections]) != is_collapsed


def test_stable_logarithm_of_erfc_is_evaluated_in_batches(monkeypatch):
    monkeypatch.setattr(kernels, "_make_perform_kernel", None)
    with pm.Model():
        pm.SkewNormal("y", sigma=pm.HalfNormal("sigma"), alpha=pm.Normal("skew"), observed=NOISE)
        assert pmc.explain().route == "independence"


def test_latent_route_accepts_mixture_weights_that_all_rows_share():
    counts = np.array([0, 0, 0, 2, 3, 0, 1])
    with pm.Model():
        pm.ZeroInflatedPoisson("y", pt.sigmoid(pm.Normal("logit")), 2, observed=counts)
        draws = pmc.sample(route="latent", random_seed=1, quiet=True).posterior["logit"].values
    grid = np.linspace(-6, 6, 400)
    psi = special.expit(grid)
    weights = np.exp(-(grid**2) / 2) * psi**3 * (1 - psi + psi * np.exp(-2)) ** 4
    assert abs(draws.mean() - np.average(grid, weights=weights)) < 4 * draws.std() / np.sqrt(1000)
