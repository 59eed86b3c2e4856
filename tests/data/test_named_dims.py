"""Dimensions are matched by name and their elements by label. All lengths are equal on purpose."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_conjugate as pmc
from tests.pairs.cases import P, assert_close

pytestmark = pytest.mark.usefixtures("disable_compilation")

SHOPS, NAMES = ["north", "south", "east"], ["a", "b", "c"]
rng = np.random.default_rng(0)
COUNTS = xr.DataArray(
    rng.poisson(9, (3, 3, 3)).astype(float),
    coords={"day": [0, 1, 2], "shop": SHOPS, "item": NAMES},
)
ALPHA = COUNTS.isel(day=0, drop=True) + 0.5
SALES, SHOP_ALPHA = COUNTS.isel(item=0, drop=True), ALPHA.isel(item=1, drop=True)
MU, COV = pd.Series([0.5, -1.0, 2.0], NAMES), pd.DataFrame(P, NAMES, NAMES)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.permutations(COUNTS.dims), st.permutations(range(3)), st.booleans())
def test_update_is_invariant_to_dimension_and_label_order(dims, order, has_coords):
    data, alpha = COUNTS.transpose(*dims), ALPHA
    if has_coords:
        data = data.isel(shop=order, item=order[::-1])
    else:
        data, alpha = (x.drop_vars(list(x.coords)) for x in (data, alpha))
    exposure = xr.DataArray([1.0, 2.0, 4.0], dims="day")
    posterior = pmc.GammaPoisson(alpha, 1).update(data, exposure)
    assert_close(posterior.alpha, ALPHA + COUNTS.sum("day"))
    assert_close(posterior.beta, np.full((3, 3), 8.0))
    assert_close(pmc.DirichletMultinomial(alpha).update(data).a, posterior.alpha)


def test_dimension_names_survive_files_and_dask(tmp_path):
    pmc.GammaPoisson(ALPHA.drop_vars("item"), 1).save(tmp_path / "pair.json")
    data = COUNTS.transpose("item", "shop", "day")[:, ::-1].chunk(day=2)
    posterior = pmc.load(tmp_path / "pair.json").update(data, progressbar=False)
    assert_close(posterior.alpha, ALPHA + COUNTS.sum("day"))


def test_hyperparameters_are_matched_to_each_other():
    beta = xr.DataArray([1.0, 2.0, 3.0], coords={"item": NAMES})
    mean = pmc.GammaPoisson(SHOP_ALPHA, beta).mean["rate"]
    assert_close(mean.values, (SHOP_ALPHA / beta).T)
    assert_close(pmc.GammaPoisson(ALPHA, ALPHA.T[::-1, ::-1]).beta, ALPHA)
    kappa = SHOP_ALPHA[::-1]
    vectors = pmc.NormalWishart(ALPHA.T, kappa, 4, np.eye(3))
    assert_close(vectors.mu, ALPHA)
    assert_close(vectors.kappa, SHOP_ALPHA)
    actual = pmc.distributions.NormalGamma.logp((0.0, 1.0), MU, MU[::-1] ** 2, 2, 1).eval()
    assert_close(actual, stats.gamma(2).logpdf(1) + stats.norm(MU, 1 / abs(MU)).logpdf(0))


def test_series_prior_finds_its_dimension_by_labels():
    prior = pmc.GammaPoisson(SHOP_ALPHA.to_series(), 1)
    assert_close(prior.update(SALES.T).alpha, SHOP_ALPHA + SALES.sum("day"))
    with pytest.raises(ValueError, match="as its index"):
        prior.update(SALES.T.to_pandas())


def test_rows_of_a_frame_are_matched_to_a_batch_of_vectors():
    frame = ALPHA.to_pandas()
    prior = pmc.DirichletMultinomial(frame)
    counts = (frame + 0.5).iloc[::-1, [1, 2, 0]]
    assert_close(prior.update(counts).a, 2 * ALPHA + 0.5)
    statistics = pmc.DirichletMultinomial(counts).statistics(counts)
    assert_close(prior.update(statistics).a, 2 * ALPHA + 0.5)


def test_ambiguous_dimensions_are_rejected():
    prior = pmc.GammaPoisson(SHOP_ALPHA, 1)
    with pytest.raises(ValueError, match="prior has the dimension 'shop'"):
        prior.update(xr.DataArray(SALES.values, dims=["store", "day"]))
    with pytest.raises(ValueError, match="exposure needs dimension names"):
        prior.update(SALES.T, exposure=np.ones((3, 3)))
    transposed = pmc.GammaPoisson(ALPHA.T, 1).statistics(COUNTS)
    with pytest.raises(ValueError, match="at another axis"):
        pmc.GammaPoisson(ALPHA, 1).update(transposed)


def test_predictive_and_logp_align_their_arguments():
    prior = pmc.GammaPoisson(SHOP_ALPHA, 2)
    exposure = xr.DataArray([1.0, 2.0, 4.0], dims="day")
    predictive, value = prior.predictive(exposure), SALES.T[::-1]
    expected = stats.nbinom(SHOP_ALPHA.values, 2 / (2 + exposure.values[:, None]))
    assert_close(predictive.mean, expected.mean())
    assert_close(predictive.cdf(value), expected.cdf(SALES))
    assert_close(predictive.logp(value, pointwise=True), expected.logpmf(SALES))
    assert_close(prior.logp(value), stats.gamma(SHOP_ALPHA.values, scale=0.5).logpdf(SALES))
    line = pmc.LinearRegression(MU, 1, 2, 1).predictive(COV)
    with pytest.raises(ValueError, match="different orders"):
        line.logp(MU[::-1])


def test_pymc_dims_prior():
    with pm.Model(coords={"shop": SHOPS, "day": range(3)}):
        alpha = pmd.Data("alpha", SHOP_ALPHA.values, dims="shop")
        posterior = pmc.GammaPoisson(alpha, 1).update(SALES.T[::-1])
        from_op, _ = pmc.ops.gamma_poisson_posterior(alpha, 1, SALES.T[::-1])
        counts = pmd.Data("counts", SALES.T.values, dims=("shop", "day"))
        from_data = pmc.GammaPoisson(SHOP_ALPHA[::-1], 1).update(counts).alpha[::-1]
    for actual in (posterior.alpha, from_op, from_data):
        assert_close(actual.eval(), SHOP_ALPHA + SALES.sum("day"))


@pytest.mark.parametrize("labels", [SHOPS, [7, 3, 5], pd.date_range("2026", periods=3, tz="CET")])
def test_to_pymc_follows_the_coords(labels):
    prior, counts = pmc.GammaPoisson(1, 1), pd.Series([30.0, 0.0, 4.0], labels)
    grouped = prior.update([2]).update(counts.values, groups=labels)
    batch = pmc.GammaPoisson(np.full(3, 3), 2).update(counts)
    for posterior in (grouped, batch):
        with pm.Model(coords={"shop": labels[::-1], "other": [*labels[1:], labels[1]]}):
            rate = posterior.to_pymc("rate", dims="shop")
            with pytest.raises(ValueError, match=r"dimension 'other'.*extra"):
                posterior.to_pymc("other_rate", dims="other")
        expected = stats.gamma(3 + counts.values[::-1], scale=1 / 3).logpdf(2)
        assert_close(pm.logp(rate, np.full(3, 2.0)).eval(), expected)


def test_to_pymc_reorders_both_axes_of_a_matrix():
    prior = pmc.MvNormalMvNormal(MU, COV, np.eye(3))
    cov = np.linalg.inv(np.linalg.inv(P) + np.eye(3))
    mean, order = cov @ (np.linalg.solve(P, MU) + np.arange(3)), [2, 0, 1]
    with pm.Model(coords={"name": MU.index[order], "name_2": NAMES}):
        mu = prior.update(np.arange(3.0)).to_pymc("mu", dims="name")
        with pytest.raises(ValueError, match="same order"):
            pmc.WishartMvNormal(4, COV, MU).to_pymc("tau", dims=("name", "name_2"))
    expected = stats.multivariate_normal(mean, cov).logpdf(MU)
    assert_close(pm.logp(mu, MU.values[order]).eval(), expected)


@pytest.mark.parametrize("alpha", [SHOP_ALPHA, SHOP_ALPHA.to_series(), SHOP_ALPHA.values[::-1]])
@pytest.mark.parametrize("data", [SALES, SALES.T, SALES.to_pandas(), SALES.values[:, ::-1]])
def test_observe_follows_the_coords(alpha, data):
    with pm.Model(coords={"shop": SHOPS[::-1], "day": range(3)}) as model:
        counts = pmc.GammaPoisson(alpha, 1).observe("counts", data, dims=("day", "shop"))
    assert_close(model.rvs_to_values[counts].eval(), SALES.values[:, ::-1])
    totals, shapes = SALES.values.sum(axis=0), SHOP_ALPHA.values
    expected = stats.nbinom(shapes, 1 / 4).logpmf(totals).sum()
    expected += stats.multinomial.logpmf(SALES.values.T, totals, [1 / 3] * 3).sum()
    assert_close(model.logp().eval(), expected)


def test_observe_rejects_rows_in_another_order_than_the_coords():
    with pm.Model(coords={"name": NAMES}), pytest.raises(ValueError, match="different orders"):
        pmc.NormalGamma(0, 1, 2, 1).observe("y", MU[::-1], dims="name")


@pytest.mark.parametrize(
    "selection", [[0, 2], ["a", "c"], slice(0, 3, 2), pd.Series([False, True, True], list("bac"))]
)
def test_partitions_align_by_label(selection):
    cov, values = COV.iloc[[1, 2, 0], ::-1], pd.Series({"c": 3.0, "a": -2.0})
    block = P[np.ix_([0, 2], [0, 2])]
    expected = MU["b"] + P[1, [0, 2]] @ np.linalg.solve(block, [-2 - MU["a"], 3 - MU["c"]])
    assert_close(pmc.condition_gaussian(MU, cov, given=selection, values=values).mu, [expected])
    mean, _ = pmc.ops.condition_gaussian(MU, cov, given=selection, values=values)
    assert_close(mean.eval(), [expected])
    assert_close(pmc.marginalize_gaussian(MU, cov, keep=selection).cov, block)
    with pytest.raises(ValueError, match=r"missing \['c'\]; extra \['b'\]"):
        pmc.condition_gaussian(MU, cov, given=selection, values=MU[:2])


def test_default_labels_of_values_match_by_position():
    actual = pmc.condition_gaussian(
        pd.Series(np.zeros(3)), P, given=[2, 1], values=pd.Series([1, 4])
    )
    assert_close(actual.mu, [P[0, 1:] @ np.linalg.solve(P[1:, 1:], [4, 1])])


def test_observe_with_data_containers():
    prior = pmc.GammaPoisson(SHOP_ALPHA[::-1], 1)
    with pm.Model(coords={"shop": SHOPS, "day": range(3)}) as model:
        prior.observe("y", pmd.Data("counts", SALES.values, dims=("day", "shop")))
        with pytest.raises(ValueError, match=r"must have the dims \('day', 'shop'\)"):
            prior.observe("z", pmd.Data("transposed", SALES.T.values, dims=("shop", "day")))
        with pytest.raises(ValueError, match="dimension 'shop' after"):
            prior.observe("z", pm.Data("plain", SALES.T.values), dims=("shop", "day"))
    expected = pmc.GammaPoisson(SHOP_ALPHA.values, 1).log_marginal(SALES.values).sum()
    assert_close(model.logp().eval(), expected)


def test_joint_prior_follows_the_coords():
    with pm.Model(coords={"name": NAMES[::-1]}):
        mu, _ = pmc.distributions.NormalGamma(
            ("mu", "tau"), MU, 1e14, 50, 50, dims=("name", "name")
        )
    assert_close(pm.draw(mu, random_seed=0), MU[::-1], rtol=1e-5)


def test_linear_gaussian_rejects_outputs_in_another_order():
    with pytest.raises(ValueError, match="different orders"):
        pmc.LinearGaussian(np.zeros(3), 1).update(
            COV.reset_index(drop=True), np.eye(3), b=MU[::-1], noise_cov=1
        )


SQUARE = np.array([[0.3, 1.2, 2.5], [0.9, 0.4, 1.7], [3.1, 0.6, 0.2]])


def declare_correlation():
    factor = pmd.LKJCorr("factor", eta=2, core_dims=("column", "other"))
    mean, data = pmd.Normal("mean", dims="column"), pmd.as_xtensor(SQUARE, dims=("row", "column"))
    pmd.MvNormal("y", mean, chol=factor, core_dims=("column", "other"), observed=data)


def declare_custom_logp():
    def compute_logp(value, mean, weight):
        return -weight * abs(value - mean)

    weight = pmd.as_xtensor(SQUARE**2, dims=("column", "row"))
    data = pmd.as_xtensor(SQUARE, dims=("row", "column"))
    mean = pmd.Normal("mean", dims="row")
    pmd.CustomDist("y", mean, weight, logp=compute_logp, observed=data, dims=("row", "column"))


def declare_custom_dist():
    def build_log_normal(mean, extra_dims):
        return pmd.math.exp(pmd.Normal.dist(mean, 1, dim_lengths=extra_dims))

    data = pmd.as_xtensor(SQUARE, dims=("row", "column"))
    pmd.CustomDist("y", pmd.Normal("mean", dims="row"), dist=build_log_normal, observed=data)


def declare_leading_core_dim():
    effect = pmd.ZeroSumNormal("effect", core_dims="column", dims=("column", "row"))
    pmd.Normal("y", effect, observed=pmd.as_xtensor(SQUARE, dims=("row", "column")))


def declare_custom_prior():
    def compute_logp(value, mean):
        return -abs(value - mean)

    data = pmd.as_xtensor(SQUARE[0], dims=("row",))
    mean = pmd.CustomDist("mean", pmd.Normal("centre"), logp=compute_logp, dims="row")
    pmd.Normal("y", mean, observed=data)


@pytest.mark.parametrize(
    ("declare", "expected_route"),
    [
        (declare_correlation, "independence"),
        (declare_custom_logp, "independence"),
        (declare_custom_dist, "independence"),
        (declare_leading_core_dim, "pymc"),
        (declare_custom_prior, "pymc"),
    ],
)
def test_route_has_the_density_of_the_dims_model(declare, expected_route):
    with pm.Model(coords=dict.fromkeys(["row", "column", "other"], NAMES)) as model:
        declare()
    plan = pmc.explain(model)
    assert plan.route == expected_route
    if expected_route != "pymc":
        generator, lowered = np.random.default_rng(0), plan.partition.graph.model
        point = {name: generator.normal(size=x.shape) for name, x in model.initial_point().items()}
        assert_close(lowered.compile_logp()(point), model.compile_logp()(point))
