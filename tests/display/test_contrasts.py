"""Contrasts and quasi-Monte Carlo decisions, against closed forms and SciPy's quadrature."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pymc_conjugate as pmc
from pymc_conjugate.formulas.quasi_monte_carlo import SobolGenerator

pytestmark = pytest.mark.usefixtures("disable_compilation")

LEVELS = np.array([1e-6, 0.055, 0.5, 0.945])
log_shapes = st.floats(-1, 8.5)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(log_shapes, log_shapes)
def test_ratio_of_gammas_is_beta_prime(log_a, log_b):
    a, b = 10.0**log_a, 10.0**log_b
    ratio = pmc.GammaPoisson([a, b], [2, 6]).compute_contrast(0, 1, kind="ratio")
    x = ratio.quantile(LEVELS) / 3
    lower, upper = special.betainc(a, b, x / (1 + x)), special.betaincc(b, a, 1 / (1 + x))
    assert_allclose(np.where(x < 1, lower, upper), LEVELS, rtol=1e-7)
    assert_allclose(ratio.sf(3 * x), 1 - LEVELS, rtol=1e-7)
    expected = stats.betaprime(a, b, scale=3)
    assert_allclose(ratio.mean, expected.mean())
    assert_allclose(ratio.sd, expected.std(), rtol=1e-6)


@pytest.mark.parametrize("kind", ["difference", "lift"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([142, 121], [860, 881]),
        ([0.5, 3], [0.7, 1]),
        ([30_020_000, 30_000_000], [470_000_000, 470_000_000]),
        ([3e8, 30], [7e8, 60]),
        ([30, 3e8], [60, 7e8]),
    ],
)
def test_beta_arms(a, b, kind):
    contrast = pmc.BetaBinomial(a, b).compute_contrast(0, 1, kind=kind)
    a, b = np.array([a, b], dtype=float)
    x, y = stats.beta(a[0], b[0]), stats.beta(a[1], b[1])

    def compute_probability(u, value):
        """Condition on the narrower arm, at its quantile ``u``."""
        if y.std() < x.std():
            return x.cdf(y.ppf(u) + value if kind == "difference" else y.ppf(u) * (1 + value))
        return y.sf(x.ppf(u) - value if kind == "difference" else x.ppf(u) / (1 + value))

    # Beta(0.5, 0.7) gives the integrand kinks, so the panels are narrow.
    edges = special.ndtr(np.linspace(-7, 7, 4001 if a[0] < 1 else 41))
    nodes, weights = special.roots_sh_legendre(8)
    u = edges[:-1, None] + np.diff(edges)[:, None] * nodes
    for value, level in zip(contrast.interval(), [0.055, 0.945], strict=True):
        expected = np.diff(edges) @ compute_probability(u, value) @ weights
        assert_allclose(expected, level, atol=1e-6 if a[0] < 1 else 1e-8)
    assert contrast.method == "quadrature"
    if kind == "lift":
        inverse = stats.betaprime(b[1], a[1], loc=1)
        assert_allclose(contrast.mean + 1, x.mean() * inverse.mean())
        variance = x.var() * inverse.mean() ** 2 + (x.var() + x.mean() ** 2) * inverse.var()
    else:
        assert_allclose(contrast.mean, x.mean() - y.mean())
        variance = x.var() + y.var()
    assert_allclose(contrast.sd**2, variance, rtol=1e-6)


def test_known_distributions():
    x = np.array([-30, -0.4, 0.0, 0.7, 3.0])
    cov = np.array([[1.0, 0.9], [0.9, 2.0]])
    for pair, name, kind, expected in [
        (pmc.GammaPoisson([1, 1], 2), "rate", "difference", stats.laplace(0, 0.5)),
        (pmc.BetaBinomial([1, 1], 1), "p", "difference", stats.triang(0.5, -1, 2)),
        (pmc.NormalNormal([1e9 + 1, 1e9], [3, 4], 1), "mu", "difference", stats.norm(1, 5)),
        (pmc.NormalNormal(0, [2, 1], 1), "mu", "ratio", stats.cauchy(0, 2)),
        (pmc.NormalGamma([3, 0], 1, 0.5, [0.5, 8]), "mu", "difference", stats.cauchy(3, 5)),
        (pmc.MvNormalMvNormal([1, 0], cov, cov), "mu", "difference", stats.norm(1, 1.2**0.5)),
        (pmc.LinearRegression([1, 0], 2, 3, 3), "coefficients", "difference", stats.t(6, 1)),
        (pmc.DirichletCategorical([2, 5, 3]), "p", "ratio", stats.betaprime(2, 5)),
        (pmc.InverseGammaNormal([5, 3], 1, 0), "variance", "lift", stats.betaprime(3, 5, loc=-1)),
        (pmc.ParetoUniform([4, 4], 1), None, "ratio", stats.loglaplace(4)),
    ]:
        contrast = pair.compute_contrast(0, 1, kind=kind, var_name=name)
        assert_allclose(contrast.cdf(x), expected.cdf(x), atol=1e-9, err_msg=repr(pair))
        assert_allclose(contrast.quantile([0, 0.1, 1]), expected.ppf([0, 0.1, 1]), rtol=1e-7)
        assert_allclose([contrast.mean, contrast.sd], [expected.mean(), expected.std()], atol=1e-9)


def test_shortest_interval_has_equal_densities():
    ratio = pmc.GammaPoisson([4, 5], 1).compute_contrast(0, 1, kind="ratio")
    bounds, expected = ratio.interval(ci_prob=0.8, ci_kind="hdi"), stats.betaprime(4, 5)
    assert_allclose(np.diff(expected.cdf(bounds)), 0.8)
    assert_allclose(*expected.pdf(bounds), rtol=1e-3)


def test_shapes_whose_mass_is_beyond_float64():
    for pair, expected in [
        (pmc.BetaBinomial([1e-3, 3e-3], 1), 0.25),
        (pmc.BetaBinomial(1, [1e-3, 3e-3]), 0.75),
    ]:
        assert_allclose(pair.compute_contrast(0, 1).sf(0), expected)


def test_dependent_arms_declare_their_error():
    difference = pmc.DirichletCategorical([2, 3]).compute_contrast(0, 1)
    x = np.linspace(-1, 1, 21)
    assert difference.method == "quasi-Monte Carlo" and difference.error <= 1e-3
    assert_allclose(difference.cdf(x), stats.beta(2, 3, -1, 2).cdf(x), atol=1e-3)
    assert_allclose([difference.mean, difference.sd], [-0.2, 0.4], atol=1e-3)


def test_three_correlated_arms():
    """Orthant probabilities of two differences have a closed form, as has the expected maximum."""
    cov = np.array([[1.0, 0.8, -0.3], [0.8, 2.0, 0.1], [-0.3, 0.1, 0.5]])
    pair = pmc.MvNormalMvNormal(np.zeros(3), cov, np.eye(3))
    expected = []
    for arm in range(3):
        weights = np.eye(3)[arm] - np.delete(np.eye(3), arm, axis=0)
        (a, b), (_, c) = weights @ cov @ weights.T
        expected.append(0.25 + np.arcsin(b / np.sqrt(a * c)) / (2 * np.pi))
    best = pair.prob_best(higher_is_better=True)
    assert best.attrs["method"] == "quasi-Monte Carlo"
    assert abs(best - expected).max() <= best.attrs["error"] <= 1e-3
    sds = np.sqrt(np.diag(cov) + np.diag(cov)[:, None] - 2 * cov)
    loss = pair.expected_loss(higher_is_better=False)
    assert_allclose(loss, sds.sum() / (4 * np.sqrt(2 * np.pi)), atol=1e-3)


@pytest.fixture(scope="module")
def exact():
    """Beta(a, b) times Gamma(a + b) is Gamma(a), so ``revenue`` is Gamma([4, 6])."""
    with pm.Model(coords={"arm": ["A", "B"]}):
        p = pm.Beta("p", 1, 1, dims="arm")
        pm.Binomial("k", 10, p, observed=[3, 5])
        spend = pm.Gamma("spend", 2, 0.5, dims="arm")
        pm.Poisson("items", 0.5 * spend, observed=[10, 10])
        pm.Deterministic("revenue", p * spend, dims="arm")
        pm.Bernoulli("next", p, dims="arm")
        mu = pm.Normal("mu", dims="arm")
        pm.Normal("y", mu, observed=[0.0, 1.0])
        pm.Deterministic("inverse", 1 / mu, dims="arm")
        return pmc.exact_posterior()


def test_decisions_on_a_deterministic(exact):
    a, b = stats.gamma(4), stats.gamma(6)
    best = exact.prob_best("revenue", higher_is_better=True)
    assert abs(best.sel(arm="B") - stats.betaprime(6, 4).sf(1)) <= best.attrs["error"] <= 1e-3
    loss = exact.expected_loss("revenue", higher_is_better=True).sel(arm="B")
    assert_allclose(loss, integrate.quad(lambda x: b.cdf(x) * a.sf(x), 0, 60)[0], atol=2e-3)
    bounds = exact.interval("revenue")["revenue"]
    assert bounds.attrs["method"] == "quasi-Monte Carlo"
    assert_allclose(b.cdf(bounds.sel(arm="B")), [0.055, 0.945], atol=1e-3)
    lift = exact.compute_contrast("B", "A", kind="lift", var_name="revenue")
    expected = stats.betaprime(6, 4, loc=-1)
    assert_allclose(expected.cdf(lift.quantile(LEVELS)), LEVELS, atol=1e-3)
    assert_allclose([lift.mean, lift.sd], [expected.mean(), expected.std()], rtol=0.05)


def test_ties_and_missing_moments(exact):
    assert_allclose(exact.prob_best("next", higher_is_better=True), [5 / 12, 7 / 12], atol=1e-3)
    assert np.isnan(exact.expected_loss("inverse", higher_is_better=True)).all()
    assert np.isnan(exact.compute_contrast("B", "A", var_name="inverse").mean)


def test_arms_are_selected_by_label(exact):
    assert_allclose(exact.compute_contrast("B", "A", var_name="p").mean, 2 / 12)
    shares = pmc.DirichletCategorical([1, 1]).update([0, 0, 1], groups=["x", "x", "y"])
    assert_allclose(shares.compute_contrast(("x", 0), ("y", 0)).mean, 3 / 4 - 1 / 3)
    with pytest.raises(KeyError, match="'C'"):
        exact.compute_contrast("C", "A", var_name="p")
    for arguments, options, message in [
        (("x", "y"), {}, "one label for each"),
        ((("x", 0), ("x", 0)), {}, "must differ"),
        ((("x", 0), ("y", 0)), {"kind": "odds"}, "kind must"),
    ]:
        with pytest.raises(ValueError, match=message):
            shares.compute_contrast(*arguments, **options)
    with pytest.raises(ValueError, match="angles"):
        pmc.VonMisesVonMises([0, 1], 1, 1).compute_contrast(0, 1)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(log_shapes, log_shapes)
def test_sobol_draws_invert_the_distribution_function(log_a, log_b):
    a, b, size = 10.0**log_a, 10.0 ** max(log_b, 0), 512
    u = SobolGenerator(0, size).uniform(size=size)
    assert sorted((u * size).astype(int)) == list(range(size))
    assert_allclose(special.gammainc(a, SobolGenerator(0, size).gamma(a, size=size)), u, atol=1e-6)
    assert_allclose(special.betainc(a, b, SobolGenerator(0, size).beta(a, b, size)), u, atol=1e-6)
