"""Other samplers on the collapsed model, and `recover` after them."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_conjugate as pmc
from tests.support import models
from tests.support.reference import assert_mean, assert_schools_posterior

QUIET = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}


def build_posterior_tree(**draws):
    arrays = {
        name: (("chain", "draw", *["axis"] * (np.ndim(x) - 2)), x) for name, x in draws.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays)})


@pytest.mark.parametrize("sampler", ["nutpie", "numpyro"])
def test_collapse_sample_recover(sampler):
    model, _ = models.build_eight_schools()
    draws = pm.sample(2000, model=pmc.collapse(model), nuts_sampler=sampler, **QUIET)
    idata = pmc.recover(draws, model, random_seed=1)
    assert_schools_posterior(idata)
    assert "theta" not in draws.posterior
    assert idata.posterior["school"].values.tolist() == list("ABCDEFGH")
    assert {"sample_stats", "observed_data", "constant_data"} <= set(idata.children)
    xr.testing.assert_equal(idata.posterior["tau"], draws.posterior["tau"])


def test_nuts_route_with_the_pymc_sampler(disable_compilation):
    model, _ = models.build_eight_schools()
    start = {"tau": 2.0, "theta": np.zeros(8)}
    idata = pmc.sample(
        500, tune=200, model=model, route="nuts", nuts_sampler="pymc", initvals=start, **QUIET
    )
    assert idata.posterior.attrs["conjugate_route"] == "nuts"
    assert "tree_depth" in idata.sample_stats
    assert_schools_posterior(idata)


def test_discrete_variable_with_a_conjugate_part(disable_compilation):
    model, marginal = models.build_change_point()
    idata = pmc.sample(2000, tune=300, model=model, route="nuts", **QUIET)
    mass, when = special.softmax([marginal(k) for k in range(20)]), np.arange(20)
    assert idata.posterior["when"].dtype == model["when"].dtype
    assert_mean(idata.posterior["when"], mass @ when)
    before = np.concatenate([[0], models.COAL.cumsum()[:-1]])
    assert_mean(idata.posterior["early"], mass @ ((1 + before) / (1 + when)))


def test_correlated_effects_against_nuts_on_the_original_model():
    model, _ = models.build_lkj_non_centred()
    nuts = pm.sample(3000, model=model, nuts_sampler="numpyro", target_accept=0.95, **QUIET)
    actual = pmc.sample(4000, model=model, **QUIET)
    assert actual.posterior.attrs["conjugate_route"] == "independence"
    first, second = (az.summary(x, ["~cov_corr"], round_to="none") for x in (actual, nuts))
    for name in "mean", "sd":
        error = np.hypot(first[f"mcse_{name}"], second[f"mcse_{name}"])
        assert ((first[name] - second[name]).abs() / error).max(skipna=False) < 4.5


def test_recovered_gamma_draws_follow_each_draw_of_the_hyperparameters():
    rng = np.random.default_rng(0)
    alpha, beta = rng.lognormal(size=(2, 3, 400))
    rate = pmc.recover(
        build_posterior_tree(alpha=alpha, beta=beta), models.build_pumps().model
    ).posterior["rate"]
    distribution = stats.gamma(
        alpha[..., None] + models.FAILURES, scale=1 / (beta[..., None] + models.HOURS)
    )
    assert stats.kstest(distribution.cdf(rate).ravel(), "uniform").pvalue > 1e-4


def test_recover_conditions_on_sampled_values_reproducibly():
    model, _ = models.build_eight_schools()
    input_draws = build_posterior_tree(tau=np.full((1, 2000), 1e-3), mu=np.full((1, 2000), 7.0))
    first, second = (
        pmc.recover(input_draws, model, var_names="theta", random_seed=3) for _ in range(2)
    )
    xr.testing.assert_equal(first.posterior, second.posterior)
    assert list(first.posterior) == ["theta"]
    assert (
        stats.kstest(first.posterior["theta"].values.ravel(), stats.norm(7, 1e-3).cdf).pvalue > 1e-4
    )


def test_recover_aligns_by_label():
    with pm.Model(coords={"axis": ["a", "b"]}) as model:
        scale = pm.HalfNormal("scale", dims="axis")
        pm.Normal("y", pm.Normal("effect", 0, scale, dims="axis"), 1, observed=[4.0, 4.0])
    input_draws = build_posterior_tree(scale=np.tile([1e-6, 1.0], (1, 500, 1)))
    input_draws["posterior"] = input_draws.posterior.to_dataset().assign_coords(axis=["b", "a"])
    effect = pmc.recover(input_draws, model, random_seed=0).posterior["effect"]
    assert_mean(effect.sel(axis="a"), 2.0)
    assert abs(effect.sel(axis="b")).max() < 1e-5


def test_recover_errors_name_the_cause():
    model, ones = models.build_eight_schools().model, np.ones((1, 3))
    with pytest.raises(pmc.NotConjugateError, match="`tau`"):
        pmc.recover(build_posterior_tree(mu=ones), model)
    with pytest.raises(ValueError, match="original model"):
        pmc.recover(build_posterior_tree(tau=ones), pmc.collapse(model))
    with pytest.raises(ValueError, match="`tau` have shape"):
        pmc.recover(build_posterior_tree(tau=np.ones((1, 3, 2))), model)
    with pytest.raises(ValueError, match="`tau` are not all finite"):
        pmc.recover(build_posterior_tree(tau=ones * np.nan), model)
    with pytest.raises(ValueError, match="no posterior"):
        pmc.recover(xr.DataTree(), model)
