"""The contract that every route satisfies, and the selection among routes."""

import html
import math
import pickle
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.errors import (
    ConjugacyError,
    InferenceError,
    MixingError,
    PrecisionError,
    UnsupportedModelError,
)
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.routes import selection
from pymc_conjugate.routes.problem import InferenceProblem
from pymc_conjugate.routes.selection import ROUTES, get_route, rank_routes

pytestmark = pytest.mark.usefixtures("disable_compilation")
for_each_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)

Y = np.array([0.9, 2.4, 1.1, 3.0, 1.8, 0.2])
PRIOR_SD = 2.0
DRAW_COUNT = 120
OPTIONS = {"chains": 2, "cores": 1, "quiet": True, "nuts_sampler": "pymc"}
OPTIONS["nuts"] = {"max_treedepth": 2, "early_max_treedepth": 2}


class Case(NamedTuple):
    """A prior for the noise scale of ``Y``, and the same prior as a quadrature rule.

    ``compute_logp`` gives its log density in the unconstrained space, from the scale.
    """

    declare_scale: Callable
    scales: np.ndarray
    log_weights: np.ndarray
    compute_logp: Callable


LOG_GRID = np.linspace(-4, 4, 801)
FIXED = Case(lambda: pm.math.constant(1.5), np.array([1.5]), np.zeros(1), np.zeros_like)
DISCRETE = Case(
    lambda: pm.DiscreteUniform("level", 1, 4) / 2,
    np.arange(1, 5) / 2,
    np.zeros(4),
    lambda scale: np.full_like(scale, -np.log(4)),
)
CONTINUOUS = Case(
    lambda: pm.LogNormal("sigma", 0, 0.5),
    np.exp(LOG_GRID),
    stats.norm(0, 0.5).logpdf(LOG_GRID),
    lambda scale: stats.norm(0, 0.5).logpdf(np.log(scale)),
)
CASES = {"exact": FIXED, "enumeration": DISCRETE}


def get_case(route):
    return CASES.get(route.name, CONTINUOUS)


def build_model(case):
    with pm.Model(coords={"outcome": ["first", "second"]}) as model:
        scale = pm.Deterministic("scale", case.declare_scale())
        mean = pm.Normal("mean", 0, PRIOR_SD)
        pm.Deterministic("multiples", mean * np.array([1, 2]), dims="outcome")
        pm.Normal("y", mean, scale, observed=Y)
    return model


def build_logistic_model():
    with pm.Model() as model:
        logit = pm.Logistic("slope") * Y - pm.Poisson("shift", 2)
        pm.Bernoulli("y", logit_p=logit, observed=Y > 1)
    return model


def sample_case(route, draws, tune, seed):
    model = build_model(get_case(route))
    return pmc.sample(draws, tune=tune, model=model, route=route.name, random_seed=seed, **OPTIONS)


@cache
def sample_reference_run(route):
    return sample_case(route, DRAW_COUNT, 40, seed=1)


def make_problem(model):
    return InferenceProblem(ModelGraph(model))


def test_route_names_are_unique():
    assert len({route.name for route in ROUTES}) == len(ROUTES)


@for_each_route
def test_applicable_model_gets_a_picklable_plan(route):
    problem = InferenceProblem(ModelGraph(build_model(get_case(route))), is_route_requested=True)
    route.check_applicability(problem)
    plan = pickle.loads(pickle.dumps(route.prepare(problem)))
    assert plan.route == route.name
    names = {rv.name for rv in problem.graph.free}
    assert plan.collapsed | plan.sampled == plan.reasons.keys() == names
    assert plan.why and all(plan.reasons.values())


@for_each_route
def test_cost_is_finite_and_positive(route):
    for model in *map(build_model, (FIXED, DISCRETE, CONTINUOUS)), build_logistic_model():
        assert 0 < route.estimate_cost(make_problem(model)) < math.inf


@for_each_route
def test_result_layout(route):
    idata = sample_reference_run(route)
    assert {"posterior", "sample_stats", "observed_data"} <= idata.children.keys()
    posterior = idata["posterior"]
    assert set(posterior.data_vars) == {x.name for x in build_model(get_case(route)).unobserved_RVs}
    assert dict(posterior["multiples"].sizes) == {"chain": 2, "draw": DRAW_COUNT, "outcome": 2}
    assert list(posterior["outcome"].values) == ["first", "second"]
    np.testing.assert_allclose(posterior["multiples"][..., 1], 2 * posterior["mean"])
    assert idata["sample_stats"]["diverging"].shape == (2, DRAW_COUNT)
    assert posterior.attrs.get("conjugate_route", "pymc") == route.name


@for_each_route
def test_seed_determines_the_draws(route):
    first, repeated, other = (sample_case(route, 4, 10, seed)["posterior"] for seed in (1, 1, 2))
    xr.testing.assert_equal(first.to_dataset(), repeated.to_dataset())
    assert not np.array_equal(first["mean"], other["mean"])
    assert not np.array_equal(*first["mean"].values)


@for_each_route
def test_lp_is_the_joint_log_density(route):
    idata = sample_reference_run(route)
    mean, scale = (idata["posterior"][name].values for name in ("mean", "scale"))
    expected = (
        get_case(route).compute_logp(scale)
        + stats.norm(0, PRIOR_SD).logpdf(mean)
        + stats.norm(mean[..., None], scale[..., None]).logpdf(Y).sum(axis=-1)
    )
    np.testing.assert_allclose(idata["sample_stats"]["lp"], expected, atol=1e-6)


@for_each_route
def test_moments_match_quadrature(route):
    case, posterior = get_case(route), sample_reference_run(route)["posterior"]
    covariances = PRIOR_SD**2 + case.scales[:, None, None] ** 2 * np.eye(len(Y))
    log_marginals = [stats.multivariate_normal(cov=cov).logpdf(Y) for cov in covariances]
    weights = special.softmax(case.log_weights + log_marginals)
    variances = 1 / (PRIOR_SD**-2 + len(Y) / case.scales**2)
    means = variances * Y.sum() / case.scales**2
    for draws, expected in [
        (posterior["mean"], means),
        (posterior["mean"] ** 2, means**2 + variances),
        (posterior["mean"] * posterior["scale"], means * case.scales),
    ]:
        standard_error = az.mcse(draws.values, method="mean")
        assert abs(draws.mean() - weights @ expected) < 4.5 * standard_error


@pytest.mark.parametrize("route", [x for x in ROUTES if x.uses_closed_forms], ids=lambda x: x.name)
def test_rejection_has_a_type_and_a_reason(route):
    model = build_logistic_model()
    problem = make_problem(model)
    with pytest.raises(InferenceError) as raised:
        route.check_applicability(problem)
        route.prepare(problem)
    error, plan = raised.value, pmc.explain(model)
    assert type(error) is not InferenceError
    assert plan.route == "pymc"
    assert (route.name, type(error), error.reason) in plan.rejections
    assert error.reason in " ".join(repr(plan).split())
    assert html.escape(error.reason) in plan._repr_html_()


def test_plan_lists_only_the_routes_that_were_tried_first():
    plan = pmc.explain(build_model(CONTINUOUS))
    assert plan.route == "independence"
    assert [x[:2] for x in plan.rejections] == [
        ("exact", ConjugacyError),
        ("enumeration", UnsupportedModelError),
    ]
    assert all("`sigma`" in x.reason for x in plan.rejections)


@pytest.mark.parametrize(("row_count", "expected"), [(9_999, "independence"), (10_001, "gibbs")])
def test_mixture_size_decides_the_cheapest_sampler(row_count, expected):
    with pm.Model() as model:
        means = pm.Normal("means", shape=2)
        pm.NormalMixture("y", [0.5, 0.5], means, 1, observed=np.zeros(row_count))
    ranking = [x for x in rank_routes(make_problem(model)) if not x.has_independent_draws]
    assert ranking[0].name == expected


def test_new_route_is_selected_by_its_cost(monkeypatch):
    class CheapRoute(type(get_route("gibbs"))):
        name = "cheap"

        def estimate_cost(self, problem):
            return 1e-6

    monkeypatch.setattr(selection, "ROUTES", (*ROUTES, CheapRoute()))
    idata = pmc.sample(4, tune=10, model=build_model(CONTINUOUS), **OPTIONS)
    assert idata["posterior"].attrs["conjugate_route"] == "cheap"


def test_failed_run_falls_back_and_keeps_its_reason(monkeypatch):
    plans = []

    def fail_run(self, plan, request):
        plans.append(plan)
        raise PrecisionError(f"{plan.route} overflowed")

    for name in "independence", "nuts":
        monkeypatch.setattr(type(get_route(name)), "run", fail_run)
    monkeypatch.setattr(type(get_route("pymc")), "run", lambda self, plan, request: plan)
    monkeypatch.setattr("pymc_conjugate.routes.nuts._EXTRA_COMPILE_NANOSECONDS", -math.inf)
    final_plan = pmc.sample(model=build_model(CONTINUOUS), quiet=True)
    assert [plan.route for plan in (*plans, final_plan)] == ["independence", "nuts", "pymc"]
    independence, gibbs, nuts = (x for x in final_plan.rejections[2:] if x.route != "latent")
    assert independence == ("independence", PrecisionError, "independence overflowed")
    assert gibbs[:2] == ("gibbs", MixingError)
    assert nuts == ("nuts", PrecisionError, "nuts overflowed")
    with pytest.raises(ValueError, match="route 'nuts' cannot be taken: nuts overflowed"):
        pmc.sample(model=build_model(CONTINUOUS), route="nuts", quiet=True)
