"""Plots show the values of SciPy's distributions, on the axes that the caller supplies."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_conjugate as pmc

pytestmark = pytest.mark.usefixtures("disable_compilation")


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_posterior_with_its_prior(ax):
    posterior = pmc.BetaBinomial(2, 3).update([3, 6], n=10, groups=["a", "b"])
    assert posterior.plot(ax=ax, prior=True) is ax.figure
    assert [x.get_label() for x in ax.lines] == ["p[a]", "p[b]", "prior"]
    for line, shapes in zip(ax.lines, [(5, 10), (8, 7), (2, 3)], strict=True):
        assert_allclose(line.get_ydata(), stats.beta(*shapes).pdf(line.get_xdata()))


def test_prior_of_a_model(ax):
    with pm.Model():
        rate = pm.Gamma("rate", 3, 1)
        pm.Poisson("y", rate, observed=[5, 7])
        pmc.exact_posterior().plot(ax=ax, prior=True)
    density, edges, _ = ax.patches[0].get_data()
    assert_allclose(density * np.diff(edges), np.diff(stats.gamma(3).cdf(edges)), atol=1e-3)


def test_many_elements_give_a_forest_plot(ax):
    shapes = np.arange(1, 31)
    pmc.GammaPoisson(shapes, 2).plot(ax=ax, prior=True)
    bounds = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(bounds, stats.gamma(shapes[:, None], scale=0.5).ppf([0.055, 0.945]))
    assert ax.get_yticklabels()[-1].get_text() == "rate[29]"


def test_predictive_contrast_and_path(ax):
    pmc.BetaBinomial(2, 3).predictive(n=8).plot(ax=ax)
    pmc.DirichletCategorical([1, 2, 7]).predictive().plot(ax=ax)
    pmc.GammaPoisson([4, 9], 1).compute_contrast(0, 1, kind="ratio").plot(ax=ax)
    counts, labels, ratio = (x.get_data() for x in ax.lines[:3])
    assert_allclose(counts[1], stats.betabinom(8, 2, 3).pmf(counts[0]))
    assert_allclose(labels[1], [0.1, 0.2, 0.7])
    assert_allclose(ratio[1], stats.betaprime(4, 9).pdf(ratio[0]), atol=2e-3)
    pmc.GammaPoisson(1, 1).path(pd.Series([3, 0], index=[1990, 1991])).plot(ax=ax)
    assert_allclose(ax.lines[-1].get_data(), [[1990, 1991], stats.gamma(4).median() / [2, 3]])
    pmc.LinearRegression([2.0], 1, 2, 2).predictive([[3.0], [1.0]]).plot(x=[3, 1], ax=ax)
    assert_allclose(ax.lines[-1].get_data(), [[1, 3], [2, 6]])


def test_validation_report_takes_axes(ax):
    draws = np.random.default_rng(0).gamma(3, size=(4, 200))
    report = pmc.validate({"rate": draws}, pmc.GammaPoisson(3, 1))
    figure, axes = plt.subplots(1, 2)
    assert report.plot(ax=axes) is figure
    x, density = axes[0].lines[0].get_data()
    assert_allclose(density, stats.gamma(3).pdf(x))
    with pytest.raises(ValueError, match="2 axes"):
        report.plot(ax=ax)


def test_invalid_arguments_raise(ax):
    with pytest.raises(ValueError, match="2 axes"):
        pmc.NormalGamma(0, 1, 2, 1).plot(ax=ax)
    with pytest.raises(pmc.ImproperError, match="proper prior"):
        pmc.NormalNormal.flat(noise_sigma=1).update(1.0).plot(prior=True)
    with pytest.raises(ValueError, match="kind must"):
        pmc.BetaBinomial(1, 1).plot(kind="violin")
