"""Credible intervals, against their definitions."""

import itertools

import mpmath as mp
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_conjugate as pmc

pytestmark = pytest.mark.usefixtures("disable_compilation")


def compute_bounds(pair, kind, prob=0.9):
    (actual,) = pair.interval(ci_prob=prob, ci_kind=kind).values()
    return actual.values


@pytest.mark.parametrize(
    ("pair", "log_density"),
    [
        (pmc.BetaBinomial(3, 9), lambda x: 2 * mp.log(x) + 8 * mp.log(1 - x) + mp.log(495)),
        (
            pmc.BetaBinomial(2e8, 7e8),
            lambda x: (2e8 - 1) * mp.log(x) + (7e8 - 1) * mp.log(1 - x) - mp.log(mp.beta(2e8, 7e8)),
        ),
        (
            pmc.BetaBinomial(4, 7e8),
            lambda x: 3 * mp.log(x) + (7e8 - 1) * mp.log(1 - x) - mp.log(mp.beta(4, 7e8)),
        ),
        (pmc.GammaPoisson(5e8, 1), lambda x: (5e8 - 1) * mp.log(x) - x - mp.loggamma(5e8)),
        (pmc.GammaPoisson(2, 5), lambda x: mp.log(25 * x) - 5 * x),
        (pmc.InverseGammaNormal(2, 3, 0), lambda x: mp.log(9 / x**3) - 3 / x),
    ],
)
def test_unimodal_intervals_against_mpmath(pair, log_density):
    def mass(low, high):
        return float(mp.quad(lambda x: mp.exp(log_density(x)), [low, high], maxdegree=5))

    with mp.workdps(30):
        low, high = map(mp.mpf, compute_bounds(pair, "hdi"))
        assert abs(log_density(low) - log_density(high)) < 1e-7
        assert mass(low, high) == pytest.approx(0.9, abs=1e-8)
        low, high = map(mp.mpf, compute_bounds(pair, "eti"))
        assert mass(low, high) == pytest.approx(0.9, abs=1e-8)
        assert mass(max(low - 4 * (high - low), 0), low) == pytest.approx(0.05, abs=1e-8)


def test_monotone_densities_start_at_the_end_of_the_support():
    actual = compute_bounds(pmc.BetaBinomial([1, 4, 0.01, 1e-5, 1], [4, 1, 1, 1, 9e8]), "hdi")
    tail = -np.expm1(np.log(0.1) / 9e8)
    assert_allclose(actual, [[0, 1 - 0.1**0.25], [0.1**0.25, 1], [0, 0.9**100], [0, 0], [0, tail]])
    assert_allclose(compute_bounds(pmc.GammaPoisson(1, 2), "hdi"), [0, np.log(10) / 2])
    waiting = pmc.GammaExponential(2, 3).predictive().interval(ci_prob=0.75, ci_kind="hdi")
    assert_allclose(waiting, [0, 3])
    assert np.diff(compute_bounds(pmc.BetaBinomial(1, 1), "hdi")) == pytest.approx(0.9)


def test_a_u_shaped_density_has_two_intervals():
    pair, reference = pmc.BetaBinomial([0.3, 0.5, 3], [0.6, 0.5, 3]), stats.beta(0.3, 0.6)
    skewed, arcsine, peaked = compute_bounds(pair, "hdr")
    edge = np.sin(0.45 * np.pi / 2) ** 2
    assert_allclose(arcsine, [[0, edge], [1 - edge, 1]])
    assert reference.pdf(skewed[0, 1]) == pytest.approx(reference.pdf(skewed[1, 0]))
    assert np.diff(reference.cdf(skewed)).sum() == pytest.approx(0.9)
    assert_allclose(peaked, [stats.beta(3, 3).interval(0.9), [np.nan] * 2])
    assert_allclose(compute_bounds(pair, "hdi")[0], [0, reference.ppf(0.9)])
    assert_allclose(
        compute_bounds(pmc.BetaBinomial(1e-5, 1e-5), "hdr", 0.5), [[0, 0], [1, 1]], atol=1e-300
    )


@pytest.mark.parametrize("prob", [0.05, 0.5, 0.93])
def test_discrete_distributions_against_enumeration(prob):
    a, b = np.array([0.3, 2, 0.5, 9, 40]), np.array([0.5, 5.5, 4, 0.8, 3])
    for predictive, reference in [
        (pmc.BetaBinomial(a, b).predictive(n=25), stats.betabinom(25, a, b)),
        (pmc.GammaPoisson(a, b).predictive(), stats.nbinom(a, b / (b + 1))),
    ]:
        intervals, regions = (
            predictive.interval(ci_prob=prob, ci_kind=kind) for kind in ("hdi", "hdr")
        )
        for i, p in enumerate(reference.pmf(np.arange(50)[:, None]).T):
            spans = itertools.combinations_with_replacement(range(50), 2)
            candidates = [(j - k, -m, k, j) for k, j in spans if (m := p[k : j + 1].sum()) >= prob]
            assert tuple(intervals[:, i]) == min(candidates)[2:]
            inside = [k for k in range(50) if any(x <= k <= y for x, y in regions[..., i].T)]
            count = np.searchsorted(np.sort(p)[::-1].cumsum(), prob) + 1
            assert inside == sorted(np.argsort(-p)[:count])


def test_large_counts_and_labels():
    low, high = pmc.GammaPoisson(3e8, 1).predictive(0.01).interval(ci_prob=0.9, ci_kind="hdi")
    assert_allclose([low, high], stats.norm(3e6, 3.03e6**0.5).interval(0.9), atol=3, rtol=0)
    labels = pmc.DirichletCategorical([5, 1, 4]).predictive()
    assert labels.interval(ci_kind="hdr").T.tolist() == [[0, 0], [2, 2]]
    assert labels.interval(ci_kind="hdi").tolist() == [0, 2]


def test_model_intervals_match_summary():
    with pm.Model(coords={"site": ["n", "s"]}):
        tau = pm.Gamma("tau", 2, 1, dims="site")
        pm.Normal("y", 0, tau=tau, observed=[[1.0, 2.0], [1.0, 0.0]])
        pm.Deterministic("sigma", tau**-0.5, dims="site")
        pm.Deterministic("nonlinear", pm.math.tanh(tau[0]))
        pm.Bernoulli("coin", pm.Beta("p", 0.5, 0.5))
        exact = pmc.exact_posterior()

    def interval(q):
        return stats.gamma(3, scale=1 / 3).isf([q, q + 0.89]) ** -0.5

    best = optimize.minimize_scalar(
        lambda q: np.ptp(interval(q)), bounds=(0, 0.11), method="bounded"
    )
    actual = exact.interval(ci_kind="hdi")
    assert_allclose(actual["sigma"].sel(site="s"), interval(best.x), rtol=1e-3)
    assert actual["coin"].values.tolist() == [0, 1]
    table = exact.summary(ci_kind="hdi")
    assert table.loc["sigma[s]", "hdi89_ub"] == actual["sigma"].sel(site="s", ci_bound="upper")
    assert table.loc["nonlinear", "hdi89_ub"] > 0.999
    assert exact.interval(ci_kind="hdr")["tau"].dims == ("site", "mode", "ci_bound")


def test_bounds_without_a_closed_form_come_from_draws():
    """Off the diagonal, two degrees of freedom and a unit scale give a Laplace variable."""
    for kind in ("eti", "hdi"):
        actual = compute_bounds(pmc.WishartMvNormal(2, np.eye(2), [0, 0]), kind)
        assert_allclose(actual[0, 1], stats.laplace.interval(0.9), atol=0.25)


@pytest.mark.parametrize("options", [{"ci_prob": 95}, {"ci_prob": 0}, {"ci_kind": "hpd"}])
def test_invalid_arguments_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pmc.BetaBinomial(1, 1).interval(**options)
