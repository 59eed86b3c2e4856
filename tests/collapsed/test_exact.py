"""`sample` as a drop-in, `explain`, and `exact_posterior`, on models of every provenance."""

import logging

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from scipy import stats

import pymc_conjugate as pmc
from tests.pairs.cases import X, assert_close, assert_moments, y
from tests.support.oracle import assert_solved

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning"),
]


def build_regression():
    with pm.Model(coords={"term": ["a", "b", "c"], "row": np.arange(6) * 10}) as model:
        design = pm.Data("X", X, dims=("row", "term"))
        variance = pm.InverseGamma("variance", 8, 5)
        sigma = pm.Deterministic("sigma", pt.sqrt(variance))
        beta = pm.Normal("beta", 0, 2 * sigma, dims="term")
        fit = pm.Deterministic("fit", design @ beta, dims="row")
        pm.Deterministic("positive", beta > 0)
        pm.Normal("y", fit, sigma, observed=pm.Data("values", y, dims="row"), dims="row")
    return model


@pytest.fixture
def model():
    with build_regression() as model:
        pm.Poisson("k", pm.Gamma("rate", 3, 5), observed=np.array([1, np.nan, 4]))
    return model


def test_layout_is_that_of_pymc(model):
    with model:
        ours = pmc.sample(5, chains=2, quiet=True)
        theirs = pm.sample(5, tune=0, chains=2, cores=1, step=pm.Metropolis(), quiet=True)
    assert set(ours.children) == set(theirs.children)
    for group in ["observed_data", "constant_data"]:
        xr.testing.assert_equal(ours[group].dataset, theirs[group].dataset)
    zeros = [xr.zeros_like(x.posterior.to_dataset()) for x in (ours, theirs)]
    xr.testing.assert_equal(*zeros)
    assert dict(zeros[0].dtypes) == dict(zeros[1].dtypes)


def test_the_rest_of_the_workflow(model, tmp_path):
    idata = pmc.sample(100, chains=2, model=model, random_seed=0, quiet=True)
    posterior = idata.posterior
    assert_close(posterior["fit"], posterior["beta"].values @ X.T)
    assert az.summary(idata, var_names="beta").index.tolist() == ["beta[a]", "beta[b]", "beta[c]"]
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    expected = stats.norm(posterior["fit"], posterior["sigma"].values[..., None]).logpdf(y)
    assert_close(idata.log_likelihood["y"], expected)
    pm.sample_posterior_predictive(idata, model, extend_inferencedata=True, progressbar=False)
    assert idata.posterior_predictive["y"].dims == ("chain", "draw", "row")
    assert "beta" in az.plot_trace_dist(idata, var_names="beta", backend="none").data
    idata.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "fit.nc"), idata)


def test_one_seed_gives_one_result(model):
    first, again, other = (
        pmc.sample(5, model=model, random_seed=seed, quiet=True).posterior for seed in (1, 1, 2)
    )
    assert first.equals(again)
    assert not first.equals(other)
    chains = pmc.sample(5, model=model, chains=2, random_seed=[1, 2], quiet=True).posterior["rate"]
    assert len(np.unique(chains)) == 10


def test_one_line_is_logged(model, caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        pmc.sample(5, model=model, quiet=True)
        assert not caplog.messages
        pmc.sample(5, model=model, progressbar=False)
    (line,) = caplog.messages
    assert "`beta`" in line and "closed form" in line


def test_nothing_is_compiled_or_changed(model, monkeypatch):
    def state():
        seeds = [rv.owner.inputs[0].get_value().bit_generator.state for rv in model.free_RVs]
        return list(model.named_vars), pytensor.dprint(model.basic_RVs, file="str"), seeds

    before = state()
    monkeypatch.setattr(pytensor.compile.maker.FunctionMaker, "__init__", None)
    assert "k" in pmc.sample(5, model=model, quiet=True).posterior
    assert state() == before


def test_current_data_are_used():
    with build_regression() as model:
        earlier = pmc.exact_posterior()
        pm.set_data({"X": X[:4] ** 2, "values": y[2:]}, coords={"row": list("wxyz")})
    assert list(assert_solved(model).draw(2)["row"]) == list("wxyz")
    untouched = pmc.exact_posterior(build_regression())
    xr.testing.assert_equal(earlier.draw(2, random_seed=0), untouched.draw(2, random_seed=0))
    xr.testing.assert_equal(earlier.mean, untouched.mean)


@pytest.mark.parametrize("change", [freeze_model, freeze_dims_and_data, pm.Model.copy])
def test_transformed_models(change):
    expected = assert_solved(build_regression())
    xr.testing.assert_allclose(pmc.exact_posterior(change(build_regression())).sd, expected.sd)
    assert "beta" in pmc.sample(2, model=change(build_regression()), quiet=True).posterior


def test_observe_and_do():
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")
        pm.Normal("y", X @ pm.Normal("b", pm.Normal("a"), shape=3), sigma)
    observed = pm.observe(model, {"y": y})
    assert_solved(pm.do(observed, {"sigma": 0.5}))
    assert_solved(pm.observe(observed, {"sigma": 0.5, "a": 2.0}))


def test_named_dimensions():
    coords = {"term": ["a", "b", "c"], "row": np.arange(6) * 10}
    with pm.Model(coords=coords) as model:
        sigma = pmd.Deterministic("sigma", pmd.math.sqrt(pmd.InverseGamma("variance", 8, 5)))
        beta = pmd.Normal("beta", 0, 2 * sigma, dims="term")
        fit = pmd.Deterministic("fit", pmd.Data("X", X.T, dims=("term", "row")).dot(beta))
        pmd.Normal("y", fit, sigma, observed=pmd.as_xtensor(y, dims=("row",)))
    expected, exact = assert_solved(build_regression()), pmc.exact_posterior(model)
    xr.testing.assert_allclose(exact.sd, expected.sd)
    assert exact.log_evidence == pytest.approx(expected.log_evidence)
    idata = pmc.sample(2, model=model, quiet=True)
    assert idata.posterior["fit"].dims == ("chain", "draw", "row")
    assert_close(idata.observed_data["y"], y)
    assert_close(idata.constant_data["X"], X.T)


def test_named_dimensions_in_another_order():
    counts = np.arange(6).reshape(2, 3)
    with pm.Model(coords={"a": range(2), "b": range(3)}):
        rate = pmd.Gamma("rate", pmd.as_xtensor([1.0, 2.0], dims=("a",)), 5, dims=("a", "b"))
        pmd.Poisson("k", rate, observed=pmd.Data("counts", counts.T, dims=("b", "a")))
        mean = pmc.exact_posterior().mean["rate"]
    assert mean.dims == ("a", "b")
    assert_close(mean, (counts + np.array([[1], [2]])) / 6)


def test_named_dimensions_with_a_transform_go_to_pymc():
    with pm.Model(coords={"row": range(6)}):
        transform = pmd.transforms.ZeroSumTransform(("row",))
        mu = pmd.Normal("mu", transform=transform, dims="row")
        pmd.Normal("y", mu, observed=pmd.Data("values", y, dims="row"))
        plan = pmc.explain()
    assert plan.route == "pymc"
    assert "`pymc.dims`" in str(plan)


def test_summary_has_exact_quantiles():
    with pm.Model(coords={"arm": ["a", "b"]}):
        pm.Binomial("k", 10, pm.Beta("p", 2, 7, dims="arm"), observed=[1, 6])
        table = pmc.exact_posterior().summary()
        columns = az.summary(pmc.sample(20, quiet=True), kind="stats").columns
    expected = stats.beta([3, 8], [16, 11])
    assert table.index.tolist() == ["p[a]", "p[b]"]
    assert table.columns.tolist() == columns.tolist()
    assert_close(
        table.T, [expected.mean(), expected.std(), expected.ppf(0.055), expected.ppf(0.945)]
    )


def test_deterministics_have_exact_marginals():
    exact = assert_solved(build_regression())
    assert list(exact.mean) == ["variance", "beta", "sigma", "fit"]
    table = exact.summary(["variance", "sigma", "positive"])
    assert_close(table.loc["sigma"].iloc[2:] ** 2, table.loc["variance"].iloc[2:])
    positive = 1 - exact.marginals["beta"].cdf(0.0)
    assert_close(table["mean"].iloc[2:], positive, atol=5 * 0.5 / np.sqrt(40_000))


def test_predictions_have_exact_marginals():
    with pm.Model():
        rate, p = pm.Gamma("rate", 10, 2), pm.Beta("p", 2, 7)
        pm.Exponential("wait", rate)
        pm.Poisson("k", 3 * rate, shape=2)
        pm.Binomial("hits", 9, 1 - p)
        pm.Geometric("tries", pm.Beta("q", 12, 3))
        pm.Gamma("total", 4, rate)
        pm.Categorical("label", pm.Dirichlet("w", [1, 2, 3]))
        pm.HalfNormal("alone", 2)
        exact = pmc.exact_posterior()
    assert exact.mean["wait"] == pytest.approx(2 / 9)
    assert {"k", "hits", "tries"} <= set(exact.mean)
    draws = exact.draw(20_000, random_seed=0)
    for name, mean in exact.mean.items():
        assert_moments(draws[name].values[0], mean.values, exact.sd[name].values)
    assert_moments(draws["alone"].values[0], *np.array(stats.halfnorm(scale=2).stats()) ** [1, 0.5])
    assert "total" in exact.summary().index


def test_predictions_share_their_unknown_variance():
    with pm.Model():
        tau = pm.Gamma("tau", 8, 5)
        pm.Normal("y", 0, tau=tau, observed=y)
        pm.Normal("new", 0, tau=tau, shape=2)
        new = pmc.exact_posterior().draw(40_000, random_seed=0)["new"].values[0]
    joint = stats.f(2, 22, scale=2 * (5 + y @ y / 2) / 11)
    assert stats.kstest((new**2).sum(axis=1), joint.cdf).pvalue > 0.01


def test_explain_prints_names_as_text():
    with pm.Model():
        pm.Poisson("k", pm.Gamma("<b>rate", 2, 1), observed=[4, 7])
        plan = pmc.explain()
    assert (plan.collapsed, plan.sampled) == ({"<b>rate"}, set())
    assert str(plan).splitlines()[-1].split(None, 3) == [
        "<b>rate",
        "1",
        "exact",
        "Gamma with Poisson",
    ]
    assert "&lt;b&gt;rate" in plan._repr_html_()
    assert "<b>" not in plan._repr_html_()
