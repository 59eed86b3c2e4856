"""The containers that validate takes, its errors, and the forms of its report."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.draw_reader import read_draws
from pymc_conjugate.formulas.marginal import Marginal, build_normal
from pymc_conjugate.validation.checks import run_checks
from pymc_conjugate.validation.ess import estimate_geyer_ess
from pymc_conjugate.validation.plots import compute_simultaneous_band
from pymc_conjugate.validation.scores import compute_marginal_scores, transpose_to_components

CENTRES = np.arange(6.0).reshape(2, 3)
REFERENCE = pmc.NormalNormal(CENTRES, 1, noise_sigma=1)
DRAWS = np.random.default_rng(0).normal(CENTRES, 1, (2, 500, 2, 3))


def test_containers_and_orders_give_one_table():
    expected = pmc.validate({"mu": DRAWS}, REFERENCE)
    assert expected.passed
    dims = ("chain", "draw", "mu_dim_0", "mu_dim_1")
    dataset = xr.Dataset({"mu": (dims, DRAWS)}, {"mu_dim_1": [0, 1, 2]})
    tree = xr.DataTree.from_dict({"posterior": dataset})
    shuffled = dataset.isel(mu_dim_1=[2, 0, 1]).transpose(*dims[::-1])
    for idata in (dataset, tree, tree["posterior"], shuffled, {"mu": DRAWS.tolist()}):
        assert pmc.validate(idata, REFERENCE).table.equals(expected.table)


def test_labels_must_match_the_reference():
    template = xr.DataArray([0, 0], {"site": ["a", "b"]}, name="mu")
    draws = xr.DataArray(DRAWS[..., 0], {"site": ["a", "c"]}, ("chain", "draw", "site"))
    with pytest.raises(ValueError, match=r"'site'.*do not match"):
        read_draws({"mu": draws}, [template])


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.floats(-1e3, 1e3), st.floats(-30, 30))
def test_units_do_not_matter(centre, log_scale):
    z, scale = DRAWS[..., 0, 0], np.exp(log_scale)
    one, other = (
        pmc.validate({"mu": (c + z) * s}, pmc.NormalNormal(c * s, s, noise_sigma=1)).table
        for c, s in ((0, 1), (centre, scale))
    )
    np.testing.assert_allclose(one.filter(like="z_"), other.filter(like="z_"), atol=1e-6)


@pytest.mark.parametrize(
    ("idata", "options", "error", "message"),
    [
        ({"m": DRAWS}, {}, KeyError, "no variable 'mu'.*names="),
        ({"mu": DRAWS}, {"names": {"m": "mu"}}, KeyError, "no free variable 'm'"),
        ({"mu": DRAWS[0]}, {}, ValueError, r"shape \(chain, draw, 2, 3\)"),
        ({"mu": DRAWS[:, :3]}, {}, ValueError, "at least 4"),
        ({"mu": DRAWS.astype(str)}, {}, TypeError, "real numbers"),
        ({"mu": xr.DataArray(DRAWS)}, {}, ValueError, "dims chain and draw"),
        (xr.DataTree.from_dict({"prior": None}), {}, ValueError, "no posterior group"),
        (DRAWS, {}, TypeError, "idata must be"),
        ({"mu": DRAWS}, {"false_alarm_rate": 5}, ValueError, "false_alarm_rate"),
    ],
)
def test_bad_input(idata, options, error, message):
    with pytest.raises(error, match=message):
        pmc.validate(idata, REFERENCE, **options)


def test_the_report_lists_unchecked_variables():
    reference = pmc.NormalGamma(0, 1, 3, 5)
    report = pmc.validate(reference.draw(random_seed=0), reference, var_names="tau")
    assert report.unchecked[0] == "mu"


def test_discrete_and_fixed_components():
    rng = np.random.default_rng(1)

    def check_draws(draws, marginal):
        return run_checks(compute_marginal_scores(draws[None], marginal, None, rng)).iloc[0]

    counts, poisson = rng.poisson(0.4, (4, 1000)).astype(float), Marginal("poisson", {"mu": 0.4})
    assert check_draws(counts, poisson).filter(like="p_").min() > 0.002
    assert check_draws(counts, Marginal("poisson", {"mu": 0.55}))["p_mean"] < 1e-6
    assert "outside" in check_draws(counts - 1, poisson)["defect"]
    assert check_draws(np.full((4, 100), 2.0), build_normal(2.0, 0.0))["defect"] == ""
    assert "outside" in check_draws(np.full((4, 100), 2.1), build_normal(2.0, 0.0))["defect"]


def test_plot_shows_the_worst_component_and_keeps_names_as_text():
    name, draws = "<b>$\\oops$", DRAWS.copy()
    draws[..., 1, 2] += 1
    report = pmc.validate({name: draws}, REFERENCE, names={"mu": name})
    assert report.worst == f"{name}[1, 2]"
    assert "<b>" not in report._repr_html_()
    figure = report.plot(max_panels=1)
    figure.canvas.draw()
    axis, difference = figure.axes
    assert axis.get_title().endswith("[1, 2]: fail")
    x, density = axis.lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm(5).pdf(x))
    heights, edges, _ = axis.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1, abs=0.01)
    level, error = difference.lines[0].get_data()
    np.testing.assert_allclose(error, stats.norm.cdf(stats.norm.ppf(level) - 1) - level, atol=0.05)
    plt.close(figure)


def test_the_band_is_simultaneous():
    rng, (low, high) = np.random.default_rng(2), compute_simultaneous_band(3000, 0.9)
    ecdfs = rng.multinomial(3000, np.full(100, 0.01), 2000).cumsum(axis=1)[:, :-1] / 3000
    assert ((low <= ecdfs) & (ecdfs <= high)).all(axis=1).mean() == pytest.approx(0.9, abs=0.03)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 4), st.integers(8, 300), st.floats(-0.99, 0.99), st.floats(0, 2))
def test_ess_matches_arviz(chains, draws, rho, drift):
    rng = np.random.default_rng(draws)
    series = signal.lfilter([1], [1, -rho], rng.normal(size=(5, chains, draws)))
    series += drift * rng.normal(size=(5, chains, 1))
    expected = [az.ess(x, method="mean") for x in series]
    np.testing.assert_allclose(estimate_geyer_ess(series), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("gamma", {"a": np.logspace(-2.5, 6, 60), "scale": 3.0}),
        ("invgamma", {"a": np.logspace(-1, 6, 60), "scale": 3.0}),
        ("beta", {"a": np.logspace(-0.3, 5, 60), "b": np.logspace(4, -0.3, 60)}),
        ("t", {"df": np.logspace(-0.5, 6, 60), "loc": 5.0, "scale": 0.1}),
    ],
)
def test_interpolated_scores_match_scipy(family, parameters):
    rng, distribution = np.random.default_rng(3), getattr(stats, family)(**parameters)
    draws = distribution.rvs((4, 1000, 60), random_state=rng)
    scores = compute_marginal_scores(
        transpose_to_components(draws), Marginal(family, parameters), None, rng
    )
    expected = np.where(draws > 1e-300, stats.norm.ppf(distribution.cdf(draws)), np.nan)
    assert np.nanmax(np.abs(transpose_to_components(expected) - scores.values)) < 2e-4
    assert not any(scores.defects)


def test_small_tick_labels_do_not_overlap():
    draws = np.random.default_rng(0).gamma(12, 1 / 115_000, (2, 500))
    with plt.rc_context({"xtick.labelsize": 20}):
        figure = pmc.validate({"rate": draws}, pmc.GammaPoisson(12, 115_000)).plot()
        figure.canvas.draw()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
    plt.close(figure)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
