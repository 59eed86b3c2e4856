"""What `recover`, `validate` and `loo` share: labels, changed data, and picklable results."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.draw_reader import read_draws
from pymc_conjugate.collapsed.results import build_data_groups

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("ignore:.*Pareto k", "ignore:.*missing values"),
]

X, Y = np.array([0.1, 0.7, 1.3]), np.array([[1.0, 2.5, 2.0], [0.3, -1.0, 0.5]])
COORDS = {"site": ["north", "south"], "day": pd.date_range("2020-01-01", periods=3)}
READERS = [pmc.recover, pmc.loo, pmc.validate]


def build_model():
    with pm.Model(coords=COORDS) as model:
        slope = pm.Normal("slope", 0, pm.Data("prior_sd", 2.0))
        noise = pm.LogNormal("noise", 0, 0.3, dims="site")
        response = pm.Data("response", Y, dims=("site", "day"))
        mean = slope * pm.Data("x", X, dims="day")
        pm.Normal("y", mean, noise[:, None], observed=response, dims=("site", "day"))
        pm.Deterministic("prediction", slope * pm.Data("new_x", X))
    return model


@pytest.fixture(scope="module")
def idata():
    return pmc.sample(50, model=build_model(), chains=2, random_seed=0, quiet=True)


def map_groups(idata, function):
    return xr.DataTree.from_dict({name: function(x.to_dataset()) for name, x in idata.items()})


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.permutations(range(4)), st.permutations(range(3)), st.booleans())
def test_reader_undoes_any_permutation(axes, order, is_renamed):
    coords = {"row": list("abc"), "column": [7, 5, 6]}
    expected = xr.DataArray(np.arange(36).reshape(2, 2, 3, 3), coords, ("chain", "draw", *coords))
    permuted = expected.isel(row=order, column=order[::-1]).transpose(*np.take(expected.dims, axes))
    permuted = permuted.rename(row="i", column="j") if is_renamed else permuted
    (actual,) = read_draws({"x": permuted}, [expected[0, 0].rename("x")]).values()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["north"], r"missing labels: \['south'\]"),
        (["north", "south", "west"], r"extra labels: \['west'\]"),
        (["west", "north"], r"missing labels: \['south'\]; extra labels: \['west'\]"),
    ],
)
def test_mismatched_labels_are_named(idata, read, labels, message):
    posterior = idata.posterior.to_dataset().reindex(site=labels, fill_value=1.0)
    with pytest.raises(ValueError, match=f"`noise`.*'site'.*{message}"):
        read(xr.DataTree.from_dict({"posterior": posterior}), build_model())


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("data", "coords", "message"),
    [
        ({"x": X + 1e-9}, None, "`x` differ"),
        ({"prior_sd": 3.0}, None, "`prior_sd` differ"),
        ({"response": Y[::-1]}, None, "`y` differ"),
        ({"x": X[:2], "response": Y[:, :2]}, {"day": [1, 2]}, "`x`, `y` differ"),
        ({"x": X}, {"day": list("abc")}, "labels for 'day'"),
    ],
)
def test_changed_data_are_named(idata, read, data, coords, message):
    model = build_model()
    pm.set_data(data, model=model, coords=coords)
    with pytest.raises(ValueError, match=message):
        read(idata, model)


def test_equivalent_data_are_accepted(idata, tmp_path):
    model = build_model()
    expected = pmc.loo(idata, model).elpd_i
    pm.set_data({"new_x": [5.0]}, model=model)
    idata.to_netcdf(tmp_path / "idata.nc")
    for equivalent in (
        xr.load_datatree(tmp_path / "idata.nc"),
        map_groups(idata, lambda x: x.astype("float32")),
        map_groups(idata, lambda x: x.transpose()),
        map_groups(idata, lambda x: x.isel(site=[1, 0], day=[2, 0, 1], missing_dims="ignore")),
    ):
        np.testing.assert_allclose(pmc.loo(equivalent, model).elpd_i, expected, atol=1e-5)
        posterior = pmc.recover(equivalent, model).posterior
        np.testing.assert_allclose(posterior["prediction"][..., 0], 5 * posterior["slope"])


@pytest.mark.parametrize(("name", "value"), [("x", X + 1), ("response", Y + 1)])
def test_draws_from_a_collapsed_model_record_its_data(name, value):
    model = build_model()
    groups = build_data_groups(pmc.collapse(model))
    posterior = xr.Dataset({"noise": (("chain", "draw", "site"), np.ones((1, 5, 2)))})
    draws = xr.DataTree.from_dict(groups | {"posterior": posterior})
    assert "slope" in pmc.recover(draws, model).posterior
    pm.set_data({name: value}, model=model)
    with pytest.raises(ValueError, match=f"`{name}` differ"):
        pmc.recover(draws, model)


def test_imputed_and_cast_data_are_accepted():
    with pm.Model():
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("k", rate, observed=pm.Data("counts", [1.0, 4.0]))
        pm.Exponential("wait", rate, observed=np.array([0.5, np.nan, 1.0]))
        assert pmc.validate(pmc.sample(chains=2, random_seed=0, quiet=True)).passed


def test_exact_posterior_keeps_its_data():
    with pm.Model(coords={"arm": ["a", "b"]}):
        counts = pm.Data("counts", [1, 4], dims="arm")
        pm.Poisson("k", pm.Gamma("rate", 2, 1, dims="arm"), observed=counts, dims="arm")
        exact, idata = pmc.exact_posterior(), pmc.sample(chains=2, random_seed=0, quiet=True)
        pm.set_data({"counts": [9, 9]}, coords={"arm": ["c", "d"]})
    assert pmc.validate(idata, exact).passed


def test_recover_completes_the_warmup_and_keeps_sampler_statistics(idata):
    posterior = idata.posterior.to_dataset()[["noise"]]
    warmup = posterior.isel(draw=slice(7))
    statistics = xr.Dataset({"energy": posterior["noise"].sum("site")}, attrs={"sampler": "nuts"})
    groups = {"posterior": posterior, "warmup_posterior": warmup, "sample_stats": statistics}
    recovered = pmc.recover(xr.DataTree.from_dict(groups), build_model(), random_seed=0)
    assert list(recovered.warmup_posterior) == ["slope", "noise", "prediction"]
    xr.testing.assert_equal(recovered.warmup_posterior["noise"], warmup["noise"])
    xr.testing.assert_identical(recovered.sample_stats.to_dataset(), statistics)


def test_warmup_draw_without_a_conditional_is_nan():
    with pm.Model() as model:
        noise = pm.HalfNormal("noise")
        pm.Normal("y", 0, noise, observed=[1.0, 2.0])
        pm.Normal("forecast", 0, noise - 0.1)
    posterior = xr.Dataset({"noise": (("chain", "draw"), np.ones((1, 3)))})
    warmup = posterior.assign(noise=(("chain", "draw"), [[0.05, 1, 1]]))
    tree = xr.DataTree.from_dict({"posterior": posterior, "warmup_posterior": warmup})
    actual = pmc.recover(tree, model, random_seed=0).warmup_posterior
    assert np.isfinite(actual["forecast"]).values.tolist() == [[False, True, True]]
    np.testing.assert_array_equal(actual["noise"], warmup["noise"])


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def test_results_of_a_sampled_model_pickle(idata):
    model = build_model()
    for result in (pmc.explain(model), pmc.loo(idata, model), pmc.validate(idata, model)):
        assert repr(round_trip(result)) == repr(result)
    plt.close(round_trip(result).plot(max_panels=1))
    evidence = pmc.log_evidence(model, draws=200, random_seed=0)
    assert (round_trip(evidence), round_trip(evidence).se) == (evidence, evidence.se)
    with pytest.raises(pmc.NotConjugateError) as raised:
        pmc.exact_posterior(model)
    assert repr(round_trip(raised.value)) == repr(raised.value)


@pytest.mark.parametrize("name", ["normal_gamma", "wishart"])
def test_results_of_a_conjugate_model_pickle(name):
    problem = pmc.testing.PROBLEMS[name]
    vector = np.full(problem.dimension, 0.3)
    assert round_trip(problem).logp(vector) == problem.logp(vector)
    exact = pmc.exact_posterior(problem.model)
    draws, unused_copy = exact.draw(200, random_seed=0), round_trip(exact)
    report = pmc.validate(draws, exact)
    assert round_trip(report).table.equals(report.table)
    plt.close(round_trip(report).plot(max_panels=2))
    xr.testing.assert_equal(exact.mean, unused_copy.mean)
    xr.testing.assert_equal(round_trip(exact).draw(200, random_seed=0), draws)
    assert pmc.validate(draws, round_trip(exact)).table.equals(report.table)
