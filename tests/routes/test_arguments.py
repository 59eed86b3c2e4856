"""Each argument of ``pm.sample`` has its effect or is rejected, on every route."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pytensor.compile import Mode
from pytensor.link.basic import JITLinker
from pytensor.link.c.basic import CLinker
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_conjugate as pmc
from pymc_conjugate.collapsed import joint_density
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.progress import Progress
from pymc_conjugate.routes import nuts
from pymc_conjugate.routes.arguments import validate_initvals
from pymc_conjugate.threads import limit_blas_threads
from tests.support import models

pytestmark = pytest.mark.usefixtures("disable_compilation")
SHORT_RUN = {"draws": 5, "tune": 12, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
UNCOMPILED = {"compile_kwargs": {"mode": Mode("py", None)}}


def build_conjugate_model():
    with pm.Model() as model:
        pm.Binomial("k", 9, pm.Beta("p", 2, 3, shape=2), observed=[3, 8])
        variance = pm.InverseGamma("variance", 3, 2)
        mean = pm.Normal("mean", 0, variance**0.5)
        pm.Normal("y", mean, variance**0.5, observed=[0.3, 1.2])
        pm.Multinomial("counts", 6, pm.Dirichlet("weights", [1, 2, 3]), observed=[1, 1, 4])
        pm.MvNormal("z", [0, 0], tau=pm.Wishart("precision", 4, np.eye(2)), observed=np.eye(2))
        pm.Uniform("forecast", mean - 1, mean + 2)
    return model


def build_mixture_model():
    with pm.Model() as model:
        weights, means = pm.Dirichlet("weights", [2, 2]), pm.Normal("means", [-3, 3])
        pm.NormalMixture("y", weights, means, 1, observed=[-3.2, -2.5, 2.8, 3.1, 4.0])
    return model


def build_reduced_model():
    return models.build_no_conjugate_prior(200).model


def build_schools_model():
    return models.build_eight_schools().model


ROUTE_CASES = [
    ("exact", build_conjugate_model),
    ("enumeration", lambda: models.build_change_point().model),
    ("independence", build_schools_model),
    ("independence", lambda: models.build_pumps().model),
    ("independence", lambda: models.build_lkj_non_centred().model),
    ("independence", build_reduced_model),
    ("gibbs", build_schools_model),
    ("gibbs", build_mixture_model),
    ("nuts", build_schools_model),
    ("nuts", lambda: models.build_inside_a_general_model().model),
]


@pytest.mark.parametrize(("route", "build_model"), ROUTE_CASES)
def test_lp_transformed_variables_and_warmup(route, build_model):
    model = build_model()
    options = {"discard_tuned_samples": False, "idata_kwargs": {"include_transformed": True}}
    idata = pmc.sample(model=model, route=route, **options, **UNCOMPILED, **SHORT_RUN)
    compute_logp = model.compile_logp(mode=Mode("py", None))
    names = {x.name for x in (*model.value_vars, *model.unobserved_RVs)}
    for prefix, draw_count in ("", 5), ("warmup_", 12):
        posterior, statistics = idata[f"{prefix}posterior"], idata[f"{prefix}sample_stats"]
        assert set(posterior.data_vars) == names
        assert statistics["lp"].shape == (2, draw_count)
        assert route != "nuts" or posterior.attrs["tuning_steps"] == 12
        assert posterior["draw"].equals(statistics["draw"])
        for index in (0, 1), (1, -1):
            point = {x.name: posterior[x.name].values[index] for x in model.value_vars}
            assert statistics["lp"].values[index] == pytest.approx(compute_logp(point), abs=1e-6)


def test_lp_of_terms_that_the_evaluator_does_not_support(monkeypatch):
    def reject_term(graph, term):
        raise UnsupportedGraphError("unsupported op")

    options = SHORT_RUN | {"model": models.build_pumps().model, "route": "gibbs"}
    expected = pmc.sample(**options).sample_stats["lp"]
    monkeypatch.setattr(joint_density, "get_log_density", reject_term)
    xr.testing.assert_allclose(pmc.sample(**options).sample_stats["lp"], expected)


INVALID_ARGUMENTS = [
    ({"initvals": {"q": 0.5}}, KeyError, "'q'"),
    ({"initvals": {"p_log__": [0.0, 0.0]}}, KeyError, "p_log__"),
    ({"initvals": {"p": [0.1, 0.2, 0.3]}}, (ValueError, TypeError), "shape"),
    ({"initvals": {"variance": -1.0}}, pm.exceptions.SamplingError, "starting point"),
    ({"initvals": [None, {"p": [0.5, 2.0]}]}, pm.exceptions.SamplingError, "starting point"),
    ({"initvals": [{}] * 3}, ValueError, "3 entries"),
    ({"initvals": {"p": "median"}}, ValueError, "median"),
    ({"nuts_sampler": "stan"}, ValueError, "nuts_sampler"),
    ({"init": "random"}, ValueError, "init"),
    ({"blas_cores": "all"}, ValueError, "blas_cores"),
    ({"tune": -1}, ValueError, "tune"),
    ({"draws": 1e3}, TypeError, "draws"),
    ({"chains": 0}, ValueError, "chains"),
    ({"cores": 0}, ValueError, "cores"),
    ({"random_seed": -1}, ValueError, "random_seed"),
    ({"random_seed": np.random.RandomState(0)}, TypeError, "Generator"),
    ({"progressbar": "fancy"}, ValueError, "progressbar"),
    ({"mp_ctx": "threads"}, ValueError, "mp_ctx"),
    ({"target_accept": 90}, ValueError, "target_accept"),
    ({"target_accept": 0.9, "nuts": {"target_accept": 0.8}}, ValueError, "twice"),
    ({"backend": "numba", "compile_kwargs": {"mode": "JAX"}}, ValueError, "backend"),
    ({"backend": "fortran"}, ValueError, "(?i)fortran"),
    ({"var_names": ["q"]}, ValueError, "'q'"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), INVALID_ARGUMENTS)
def test_invalid_arguments_raise(arguments, error, message):
    with pm.Model():
        pm.Binomial("k", 9, pm.Beta("p", 2, 3, shape=2), observed=[3, 8])
        pm.InverseGamma("variance", 3, 2)
        with pytest.raises(error, match=message):
            pmc.sample(**SHORT_RUN | arguments)


def test_validate_initvals_compiles_nothing(monkeypatch):
    with pm.Model() as model:
        pm.Dirichlet("weights", np.ones(3))
        pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    linkers = []
    monkeypatch.setattr(CLinker, "make_thunk", lambda self, *_, **__: linkers.append(self))
    monkeypatch.setattr(JITLinker, "make_all", lambda self, *_, **__: linkers.append(self))
    with pytensor.config.change_flags(mode="NUMBA", cxx="g++"):
        validate_initvals(model, {"weights": [0.2, 0.3, 0.5]}, 2)
        with pytest.raises(pm.exceptions.SamplingError):
            validate_initvals(model, {"weights": [-0.2, 0.7, 0.5]}, 2)
    assert linkers == []


def test_valid_arguments_keep_the_route():
    model = build_schools_model()
    initvals = [{"tau_log__": 1.0, "mu": "prior"}, {model["theta"]: np.zeros(8)}]
    options = {"init": "ADVI", "backend": "c", "max_treedepth": 12, "progressbar": "split"}
    idata = pmc.sample(model=model, initvals=initvals, target_accept=0.9, **options, **SHORT_RUN)
    assert idata.posterior.attrs["conjugate_route"] == "independence"
    assert "warmup_posterior" not in idata.children


@pytest.mark.parametrize(("cores", "expected"), [(None, 4), (1, 4), (6, 6)])
def test_default_chain_count(cores, expected):
    idata = pmc.sample(2, model=build_conjugate_model(), cores=cores, quiet=True)
    assert idata.posterior.sizes["chain"] == expected


@pytest.mark.parametrize("options", [{"target_accept": 0.95}, {"nuts": {"max_treedepth": 5}}])
def test_nuts_options_without_a_nuts_variable(options):
    with pm.Model():
        pm.Binomial("seen", pm.Poisson("total", 9), pm.Beta("p", 3, 3), observed=4)
        idata = pmc.sample(**options, **UNCOMPILED, **SHORT_RUN)
    assert idata.posterior.attrs["conjugate_route"] == "nuts"
    assert idata.posterior["total"].min() >= 4


@pytest.mark.parametrize(
    ("route", "stage"),
    [("exact", "Exact draws"), ("independence", "Exact draws"), ("gibbs", "Sampling")],
)
def test_interrupt_returns_completed_draws(route, stage, monkeypatch):
    def interrupt(self, current_stage, done, total):
        if current_stage == stage and done < total:
            raise KeyboardInterrupt

    with build_conjugate_model() if route == "exact" else build_schools_model() as model:
        pm.Deterministic("doubled", 2 * model.free_RVs[0])
    options = SHORT_RUN | {"draws": 50, "model": model, "route": route}
    expected = pmc.sample(**options)
    monkeypatch.setattr(Progress, "show", interrupt)
    actual = pmc.sample(**options)
    draw_count = actual.posterior.sizes["draw"]
    assert 0 < draw_count < 50
    for group in "posterior", "sample_stats":
        xr.testing.assert_allclose(
            actual[group].to_dataset(), expected[group].to_dataset().head(draw=draw_count)
        )


def test_chains_padded_by_an_interrupted_nutpie_run_are_truncated(monkeypatch):
    tau = np.ones((3, 10))
    tau[0, 8:] = tau[1, 7:] = tau[2, 1:] = np.nan
    groups = {"posterior": {"tau": tau}, "sample_stats": {"diverging": np.zeros((3, 10), bool)}}
    datasets = {
        group: xr.Dataset({name: (("chain", "draw"), x) for name, x in arrays.items()})
        for group, arrays in groups.items()
    }
    tree = xr.DataTree.from_dict(datasets)
    monkeypatch.setattr(nuts, "select_collapsed_arguments", lambda *_: {})
    monkeypatch.setattr(pm, "sample", lambda draws, **kwargs: tree)
    theta = pmc.sample(10, model=build_schools_model(), route="nuts").posterior["theta"]
    assert theta.shape == (2, 7, 8)
    assert np.isfinite(theta).all()


def get_blas_thread_counts():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


@pytest.mark.parametrize(
    ("likelihood", "blas_cores", "expected"),
    [
        (pm.Normal, "auto", 1),
        (pm.Normal, None, 3),
        (pm.Poisson, 2, 2),
        (pm.Poisson, "auto", 3),  # It calls no threaded BLAS routine.
    ],
)
def test_blas_cores(likelihood, blas_cores, expected, monkeypatch):
    with pm.Model() as model:
        x = pm.Normal("x") if likelihood is pm.Normal else pm.Gamma("x", 1, 1)
        likelihood("y", x, observed=[1, 2])
    counts = set()
    monkeypatch.setattr(Progress, "show", lambda *_: counts.update(get_blas_thread_counts()))
    with threadpool_limits(3):
        pmc.sample(model=model, blas_cores=blas_cores, **SHORT_RUN)
        assert (counts, get_blas_thread_counts()) == ({expected}, {3})


def test_blas_limit_covers_scipy_in_a_new_process():
    code = """
from threadpoolctl import threadpool_info
from pymc_conjugate.threads import limit_blas_threads
with limit_blas_threads(3):
    import scipy.linalg
    print(*{x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["3"]


def test_overlapping_blas_limits_restore_the_original():
    has_entered, may_exit = threading.Event(), threading.Event()

    @limit_blas_threads()
    def hold_limit():
        has_entered.set()
        may_exit.wait()

    expected = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        with limit_blas_threads(7):
            future = executor.submit(hold_limit)
            has_entered.wait()
        may_exit.set()
        future.result()
        assert get_blas_thread_counts() == expected
        with limit_blas_threads(5):
            assert get_blas_thread_counts() == {5}


def test_convergence_warning_names_a_deterministic(caplog, monkeypatch):
    """Each chain has its own sign of one element, which only the Deterministic depends on."""
    with pm.Model() as model:
        x = pm.StudentT("x", 5, shape=50)
        pm.Normal("y", pm.Normal("mean", shape=50) + x, observed=np.zeros(50))
        pm.Deterministic("is_concordant", x[7] * x[8] > 0)
    x = np.random.default_rng(0).normal(size=(4, 500, 50))
    x[..., 8] = abs(x[..., 8]) * np.sign(x[..., 7]) * [[1], [1], [-1], [-1]]
    posterior = xr.Dataset({"x": (("chain", "draw", "element"), x)})
    statistics = xr.Dataset({"diverging": (("chain", "draw"), x[..., 0] == x[0, 0, 0])})
    tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": statistics})
    monkeypatch.setattr(nuts, "select_collapsed_arguments", lambda *_: {})
    monkeypatch.setattr(pm, "sample", lambda draws, **kwargs: tree)
    with caplog.at_level(logging.INFO, "pymc"):
        pmc.sample(500, model=model, route="nuts", random_seed=0, progressbar=False)
    _, divergences, rhat, ess = caplog.messages
    assert "Divergences after tuning: 1." in divergences
    for message in rhat, ess:
        assert "`is_concordant`" in message and "`x`" not in message and "`mean`" not in message
