"""`collapse` gives an ordinary model with the right density and gradient."""

import warnings

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from pytensor.compile import Mode
from pytensor.graph.basic import Constant
from scipy import optimize, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.density import CollapsedDensity
from tests.support import models
from tests.support.graphs import iterate_variables
from tests.support.models import CASES, EFFECT, ERROR, compute_dense_logp

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning"),
]


def compile_evaluator(model, *outputs):
    return pytensor.function(
        model.value_vars, outputs, mode=Mode("py", None), on_unused_input="ignore"
    )


def compute_logp(model, **point):
    return compile_evaluator(model, model.logp(jacobian=False))(**point)[0]


def assert_collapses(model, marginal, var_names=None, check_gradient=True):
    collapsed, rng = pmc.collapse(model, var_names), np.random.default_rng(0)
    point = {
        name: x + rng.uniform(-0.7, 0.7, x.shape) if x.dtype.kind == "f" else x
        for name, x in collapsed.initial_point().items()
    }
    free = collapsed.free_RVs
    priors = collapsed.logp(vars=free)
    evaluate = compile_evaluator(
        collapsed, collapsed.logp(), priors, *collapsed.replace_rvs_by_values(free)
    )
    total, prior, *values = evaluate(**point)
    expected = marginal(**{rv.name: x[()] for rv, x in zip(free, values, strict=True)})
    assert total - prior == pytest.approx(expected, abs=1e-7)
    if not (check_gradient and collapsed.continuous_value_vars):
        return
    slopes = []
    for name in (x.name for x in collapsed.continuous_value_vars):
        for step in 1e-5 * np.eye(point[name].size).reshape(-1, *point[name].shape):
            up, down = (evaluate(**point | {name: point[name] + x})[0] for x in (step, -step))
            slopes.append((up - down) / 2e-5)
    (gradient,) = compile_evaluator(collapsed, collapsed.dlogp())(**point)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_density_and_gradient(name):
    assert_collapses(*CASES[name]())


def test_only_the_named_variables_are_integrated_out():
    model, _ = models.build_eight_schools()
    assert_collapses(
        model, lambda mu, tau: compute_dense_logp(EFFECT, tau**2 * np.eye(8), ERROR, mu), "theta"
    )
    with pytest.raises(pmc.NotConjugateError, match="`tau`"):
        pmc.collapse(model, ["tau"])
    with pytest.raises(ValueError, match="'thetta'"):
        pmc.collapse(model, "thetta")


def test_sampled_children_of_integrated_parents():
    with pm.Model() as model:
        logit = pm.Normal("logit", pm.Normal("mu", 1, 2), 0.5, shape=3)
        pm.Binomial("k", 5, logit_p=logit, observed=[1, 2, 5])
        total = pm.Poisson("total", pm.Gamma("rate", 6, 2))
        pm.Binomial("seen", total, 0.3, observed=2)
    collapsed, logit = pmc.collapse(model), np.array([-0.4, 0.3, 2.0])
    expected = (
        compute_dense_logp(logit, np.full((3, 3), 4.0), 0.5, 1)
        + stats.binom(5, stats.logistic.cdf(logit)).logpmf([1, 2, 5]).sum()
        + stats.nbinom(6, 2 / 3).logpmf(7)
        + stats.binom(7, 0.3).logpmf(2)
    )
    assert compute_logp(collapsed, logit=logit, total=7) == pytest.approx(expected)
    assert collapsed.compile_logp()({"logit": logit, "total": -1}) == -np.inf


def test_bambi():
    g, x, y = models.simulate_grouped_data()
    model = models.build_bambi_model("y ~ x + (x|g)")
    sd = [float(model[name].owner.inputs[-1].eval().item()) for name in ("Intercept", "x")]

    def marginal(sigma, **scales):
        group_cov = scales["1|g_sigma"] ** 2 + scales["x|g_sigma"] ** 2 * np.outer(x, x)
        common = sd[0] ** 2 + sd[1] ** 2 * np.outer(x - x.mean(), x - x.mean())
        return compute_dense_logp(
            y, common + models.build_same_group_matrix(g) * group_cov, sigma, y.mean()
        )

    assert_collapses(model, marginal)
    posterior = pmc.sample(20, model=model, quiet=True).posterior
    assert posterior.attrs["conjugate_route"] == "independence"
    assert set(posterior) == {x.name for x in model.unobserved_RVs}


def test_named_dimensions():
    with pm.Model(coords={"school": range(8)}) as model:
        theta = pmd.Normal("theta", 0, pmd.HalfNormal("tau", 5), dims="school")
        pmd.Normal("y", theta, 10, observed=pmd.as_xtensor(EFFECT, dims=("school",)))
    assert_collapses(model, lambda tau: compute_dense_logp(EFFECT, tau**2 * np.eye(8), 10))


@pytest.mark.parametrize("copy", [clone_model, freeze_dims_and_data, freeze_model, pmc.collapse])
def test_model_transforms_work_before_and_after(copy):
    model, marginal = models.build_eight_schools()
    expected = marginal(np.e) + stats.halfcauchy(scale=5).logpdf(np.e)
    for collapsed in copy(pmc.collapse(model)), pmc.collapse(copy(model)):
        assert compute_logp(collapsed, tau_log__=1.0) == pytest.approx(expected)
        assert [x.name for x in collapsed.deterministics] == ["variance"]


def test_it_is_a_snapshot_and_the_original_is_untouched():
    model, marginal = models.build_eight_schools()
    names = list(model.named_vars)
    with model:
        collapsed = pmc.collapse()
        pm.set_data({"error": 2 * ERROR})
    assert list(model.named_vars) == names
    prior = stats.halfcauchy(scale=5).logpdf(1)
    assert compute_logp(collapsed, tau_log__=0.0) == pytest.approx(marginal(1.0) + prior)


def test_initial_values_are_kept():
    with pm.Model() as model:
        mu = pm.Normal("mu", initval=2.0)
        tau, other = pm.HalfNormal("tau", initval=3.0), pm.HalfNormal("other", initval="prior")
        pm.Normal("y", mu, tau + other, observed=[1.0, 2.0])
    starts = [pmc.collapse(model).initial_point(random_seed=seed) for seed in (1, 2)]
    assert starts[0]["tau_log__"] == pytest.approx(np.log(3))
    assert starts[0]["other_log__"] != starts[1]["other_log__"]


@pytest.mark.parametrize("shift", [1e5, 1e7, 1e9])
def test_precision_is_kept_far_from_the_starting_point(shift):
    _, x, y = models.simulate_grouped_data(200)
    y = y + shift
    with pm.Model() as model:
        mean = pm.Cauchy("a", 0, 1e10) + pm.Normal("b") * x
        pm.Normal("y", mean, pm.HalfCauchy("sigma", 1), observed=y)
    prior = stats.cauchy(0, 1e10).logpdf(shift + 1) + stats.halfcauchy.logpdf(1)
    expected = compute_dense_logp(y - shift, np.outer(x, x), 1, 1) + prior
    actual = compute_logp(pmc.collapse(model), a=shift + 1, sigma_log__=0.0)
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("build", [models.build_varying_slopes, models.build_no_conjugate_prior])
def test_the_graph_does_not_grow_with_the_rows(build):
    def size(rows):
        graph = list(iterate_variables([pmc.collapse(build(rows).model).logp()]))
        return len(graph), sum(np.size(x.data) for x in graph if isinstance(x, Constant))

    assert size(100) == size(10_000)


def test_empirical_bayes():
    model, marginal = models.build_pumps()

    def loss(x):
        alpha, beta = np.exp(x)
        return alpha - stats.gamma(0.1).logpdf(beta) - marginal(alpha, beta)

    actual = pm.find_MAP(
        model=pmc.collapse(model), progressbar=False, jitter=False, return_inferencedata=False
    )
    expected = np.exp(optimize.minimize(loss, [0, 0]).x)
    np.testing.assert_allclose([actual["alpha"], actual["beta"]], expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["lkj_centred", "random_walk", "dirichlet_layer"])
def test_numba_needs_no_object_mode(name):
    collapsed = pmc.collapse(CASES[name]().model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pm.compile(collapsed.value_vars, [collapsed.logp(), collapsed.dlogp()], mode="NUMBA")
    assert not [x for x in caught if "object mode" in str(x.message)]


OUTSIDE_A_DOMAIN = {
    "Gamma shape": lambda t: pm.Poisson("y", pm.Gamma("a", t, 1), observed=[0, 1]),
    "Gamma rate": lambda t: pm.Poisson("y", pm.Gamma("a", 2, t), observed=[0, 1]),
    "exposure": lambda t: pm.Poisson("y", t * pm.Gamma("a", 2, 1), observed=[0, 0]),
    "Beta": lambda t: pm.Binomial("y", 5, pm.Beta("a", t, 2), observed=[0, 2]),
    "Dirichlet": lambda t: pm.Categorical(
        "y", pm.Dirichlet("a", t + np.arange(3)), observed=[1, 2]
    ),
    "noise shape": lambda t: pm.Normal("y", 0, tau=pm.Gamma("a", t, 1), observed=[1.0, 2.0]),
    "Gamma data": lambda t: pm.Gamma("y", t, pm.Gamma("a", 2, 1), observed=[1.0, 2.0]),
    "successes": lambda t: pm.NegativeBinomial("y", n=t, p=pm.Beta("a", 2, 2), observed=[0, 2]),
    "scale": lambda t: pm.Normal("y", pm.Normal("a", 0, t, shape=2), observed=[1.0, 2.0]),
    "noise": lambda t: pm.Normal("y", pm.Normal("a"), t, observed=[1.0, 2.0]),
}


@pytest.mark.parametrize("name", OUTSIDE_A_DOMAIN)
def test_a_hyperparameter_outside_its_domain_has_no_density(name):
    with pm.Model() as model:
        OUTSIDE_A_DOMAIN[name](pm.Normal("t", 1, 2))
    assert pmc.explain(model, route="nuts").collapsed == {"a"}
    assert pmc.collapse(model).compile_logp()({"t": -0.3}) == -np.inf
    for route in ("independence", "gibbs"):
        idata = pmc.sample(200, model=model, route=route, random_seed=0, quiet=True)
        assert idata.posterior["t"].min() > 0


def test_missing_entries_stay_sampled_when_their_vectors_are_integrated_over():
    cov, slope = np.array([[1, 0.6], [0.6, 2]]), np.array([0.5, -1.0])
    with pm.Model() as model:
        x = pm.MvNormal("x", pm.Normal("mean", shape=2), cov, observed=[[1, np.nan], [0.5, 2]])
        pm.StudentT("y", 4, mu=x @ slope, observed=[0.0, 1.0])
    collapsed = pmc.collapse(model)
    whole = np.array([[1, 0.7], [0.5, 2]])
    joint = stats.multivariate_normal(cov=np.kron(np.eye(2), cov) + np.tile(np.eye(2), (2, 2)))
    expected = joint.logpdf(whole.ravel()) + stats.t(4, whole @ slope).logpdf([0, 1]).sum()
    assert compute_logp(collapsed, x_unobserved=[0.7]) == pytest.approx(expected)


def test_both_parts_of_vectors_with_missing_entries_keep_one_node():
    with pm.Model() as model:
        pm.MvStudentT("x", 4, mu=np.zeros(2), scale=np.eye(2), observed=[[1, np.nan], [0.5, 2]])
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=3)
    collapsed = pmc.collapse(model)
    assert collapsed["x_observed"].owner is collapsed["x_unobserved"].owner


def test_a_scalar_summed_along_an_axis():
    """PyMC's CAR density does that."""
    with pm.Model() as model:
        scale, mean = (x.sum(axis=-1) for x in (pm.Exponential("scale"), pm.Normal("mean")))
        pm.Normal("y", mean, scale, observed=1.5)
    expected = stats.norm(0, np.sqrt(5)).logpdf(1.5) - 2 + np.log(2)
    density = CollapsedDensity(pmc.explain(model).partition)
    assert density(np.log([[2.0]])) == pytest.approx(expected)


BARREN_VARIABLES = {
    "scale": lambda t: pm.Normal("forecast", 0, t),
    "rate": lambda t: pm.Poisson("forecast", t),
    "bounds": lambda t: pm.Uniform("forecast", 0, t),
}


@pytest.mark.parametrize("name", BARREN_VARIABLES)
@pytest.mark.parametrize("prior", [pm.Logistic, pm.Normal])
def test_a_barren_variable_keeps_its_domain_constraint(name, prior):
    with pm.Model() as model:
        t = prior("t", 1, 2)
        pm.Normal("y", t + pm.Normal("offset"), observed=0.2)
        BARREN_VARIABLES[name](t)
    collapsed = pmc.collapse(model)
    compute_logp, point = collapsed.compile_logp(), collapsed.initial_point()
    assert "offset" not in point
    assert not np.isfinite(compute_logp(point | {"t": -0.3}))
    assert np.isfinite(compute_logp(point | {"t": 0.3}))


def test_a_constrained_parent_is_not_integrated_out_with_its_barren_child():
    with pm.Model() as model:
        t = pm.Normal("t", 1, 2)
        pm.Normal("y", t, observed=0.2)
        pm.Normal("forecast", 0, t)
    with pytest.raises(pmc.NotConjugateError, match=r"`forecast`.*domain"):
        pmc.collapse(model, ["t", "forecast"])


def test_a_barren_variable_that_is_always_valid_is_integrated_out():
    with pm.Model() as model:
        level = pm.Normal("level", 0, 1000)
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=[0.2, 0.5])
        precision = pm.Gamma("precision", 0.001, 0.001)
        pm.Normal("z", 0, tau=precision, observed=[1.0, 2.0])
        pm.Normal("forecast", level, tau=precision)
        pm.Exponential("duration", pm.math.exp(level))
    assert [rv.name for rv in pmc.collapse(model).free_RVs] == ["sigma"]
