"""The probability of being best and the expected loss, against closed forms and mpmath."""

import mpmath as mp
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.formulas import arms
from pymc_conjugate.formulas.best_arm import compare_independent_arms

pytestmark = pytest.mark.usefixtures("disable_compilation")


def compute_probability_and_loss(posterior, name=None, higher=True, **options):
    methods = posterior.prob_best, posterior.expected_loss
    return [method(name, higher_is_better=higher, **options).values for method in methods]


def log_uniform_arrays(low, high, size):
    exponents = st.lists(st.floats(low, high), min_size=size, max_size=size)
    return exponents.map(lambda x: 10.0 ** np.array(x))


quick_settings = settings(max_examples=25, deadline=None, derandomize=True)


@quick_settings
@given(log_uniform_arrays(-8, 9, 5))
def test_powers_of_uniforms_have_a_closed_form(a):
    """The largest of Beta(a, 1) variables is Beta(sum(a), 1)."""
    other_shapes = np.array([np.delete(a, i).sum() for i in range(5)])
    loss = other_shapes / ((a.sum() + 1) * (a + 1))
    for pair, higher in [(pmc.BetaBinomial(a, 1), True), (pmc.BetaBinomial(1, a), False)]:
        assert_allclose(
            compute_probability_and_loss(pair, higher=higher), [a / a.sum(), loss], rtol=1e-8
        )


@quick_settings
@given(log_uniform_arrays(-8, 3, 2), log_uniform_arrays(-3, 3, 2))
def test_two_gammas_reduce_to_a_beta(a, rate):
    weight = rate / rate.sum()
    lowest = special.betainc(a, a[::-1], weight)
    loss = (a / rate)[::-1] * special.betainc(a, a[::-1] + 1, weight)
    loss -= a / rate * special.betainc(a + 1, a[::-1], weight)
    actual = compute_probability_and_loss(pmc.GammaPoisson(a, rate))
    assert_allclose(actual[0], lowest[::-1], rtol=1e-8, atol=1e-20)
    assert_allclose(actual[1], loss, rtol=1e-6, atol=1e-20 * (a / rate).max())
    inverse = pmc.InverseGammaNormal(a, rate, 0).prob_best(higher_is_better=True)
    assert_allclose(inverse, lowest, rtol=1e-8, atol=1e-20)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([30_000_000, 30_020_000], [470_000_000, 470_000_000]),
        ([3e8, 30], [7e8, 60]),
        ([4, 9], [9e8, 8e8]),
    ],
)
def test_huge_counts_against_mpmath(a, b):
    """Both densities are integrated at 30 digits, by a product of Gauss rules."""

    def rule(low, high):
        nodes, weights = np.polynomial.legendre.leggauss(70)
        return zip(low + (high - low) * (nodes + 1) / 2, weights * (high - low) / 2, strict=True)

    def density(i, x):
        x = mp.mpf(x)
        return float(mp.exp((a[i] - 1) * mp.log(x) + (b[i] - 1) * mp.log(1 - x) - constant[i]))

    with mp.workdps(30):
        constant = [mp.log(mp.beta(*x)) for x in zip(a, b, strict=True)]
        ends = [stats.beta(*x).ppf([1e-15, 1 - 1e-15]) for x in zip(a, b, strict=True)]
        expected = np.zeros(2)
        for x, dx in rule(*ends[0]):
            inner = sum(dy * density(1, y) * np.array([1, y - x]) for y, dy in rule(x, ends[1][1]))
            expected += dx * density(0, x) * inner
    probability, loss = compute_probability_and_loss(pmc.BetaBinomial(a, b))
    assert_allclose([probability[1], loss[0]], expected, rtol=1e-9)


def test_u_shaped_arms_against_mpmath():
    a, b = [0.5, 0.2, 3.0], [0.5, 0.7, 0.4]

    def integral(f):
        # Each half is measured from its own end, where the density is infinite.
        return sum(
            mp.quad(lambda u, flip=flip: f(u**10, flip) * 10 * u**9, [0, 0.5**0.1], maxdegree=4)
            for flip in (False, True)
        )

    def cdf(i, x, flip):
        part = mp.betainc(*((b[i], a[i]) if flip else (a[i], b[i])), 0, x, regularized=True)
        return 1 - part if flip else part

    def density(x, flip):
        return (x * (1 - x)) ** -0.5 / mp.pi

    best = integral(lambda *x: density(*x) * cdf(1, *x) * cdf(2, *x))
    loss = integral(lambda *x: cdf(0, *x) * (1 - cdf(1, *x) * cdf(2, *x)))
    assert_allclose(
        np.array(compute_probability_and_loss(pmc.BetaBinomial(a, b)))[:, 0],
        np.float64([best, loss]),
        1e-9,
    )


def compare_two_normals(mean_difference, sd):
    z = np.array([mean_difference, -mean_difference]) / sd
    return [stats.norm.cdf(z), sd * (stats.norm.pdf(z) - z * stats.norm.sf(z))]


@quick_settings
@given(st.floats(-7, 7), log_uniform_arrays(-6, 6, 2), st.sampled_from([0.0, 1e6]))
def test_two_independent_normals(z, sigma, shift):
    mu = shift + np.array([z * np.hypot(*sigma), 0.0])
    expected = compare_two_normals(mu[0] - mu[1], np.hypot(*sigma))
    assert_allclose(
        compute_probability_and_loss(pmc.NormalNormal(mu, sigma, 1), "mu"), expected, rtol=1e-7
    )


def test_heavy_tails():
    cauchy = compute_probability_and_loss(pmc.NormalGamma([3, 0], 1, 0.5, [0.5, 8]), "mu")
    assert_allclose(cauchy, [stats.cauchy(scale=5).cdf([3, -3]), [np.inf] * 2])
    vague = compute_probability_and_loss(pmc.NormalGamma([0, 0, 0], 1, 1e-3, 1e-3), "mu")[0]
    assert_allclose(vague, 1 / 3)
    # Against a constant, the loss is half of E|t|. Nearly all of it lies beyond 1e100.
    df = 1.001
    half = np.sqrt(df / np.pi) * special.gamma((df + 1) / 2) / special.gamma(df / 2) / (df - 1)
    pair = pmc.NormalGamma(0, [1, 1e16], [df / 2, 50], [df / 2, 50])
    assert_allclose(compute_probability_and_loss(pair, "mu")[1], half, rtol=1e-9)
    # The larger of two reciprocal exponentials has no mean, but the smaller has one.
    assert np.isinf(compute_probability_and_loss(pmc.InverseGammaNormal([1, 1], 1, 0))[1]).all()
    assert np.isfinite(
        compute_probability_and_loss(pmc.InverseGammaNormal([0.5, 3], 1, 0))[1]
    ).tolist() == [True, False]


@pytest.mark.parametrize("b", [[3.0, 2.0], [3e8, 1.01], [2e8, 5e8]])
def test_pareto_arms(b):
    b, start = np.array(b), np.array([1.0, 1.0 + 1.0 / b[0]]) * 7
    outcome = compare_independent_arms(
        arms.build_pareto_arms(b[:, None], start[:, None]), highest=True
    )
    beyond = np.exp(-b[0] * np.log1p((start[1] - start[0]) / 7))
    assert_allclose(outcome.probability[0], beyond * b[1] / b.sum(), rtol=1e-6)
    loss = beyond * start[1] * b[1] / ((b[0] - 1) * (b.sum() - 1))
    assert_allclose(outcome.loss[1], loss, rtol=1e-6)


def test_many_equal_arms():
    probability, loss = compute_probability_and_loss(pmc.GammaPoisson(np.ones(300), 2))
    assert_allclose(probability, 1 / 300)
    assert_allclose(loss, ((1 / np.arange(1, 301)).sum() - 1) / 2)


def test_dirichlet_components_are_not_independent_betas():
    probability, loss = compute_probability_and_loss(pmc.DirichletCategorical([3.0, 1.5]))
    assert_allclose(probability[0], stats.beta(3, 1.5).sf(0.5))
    assert_allclose(loss[0], stats.beta(3, 1.5).expect(lambda p: 1 - 2 * p, ub=0.5))
    # The longest of four uniform spacings has mean (1 + 1/2 + 1/3 + 1/4) / 4.
    assert_allclose(
        compute_probability_and_loss(pmc.DirichletCategorical(np.ones(4)))[1], 25 / 48 - 1 / 4
    )


def assert_matches_draws(posterior, name, higher=True, dim=None, tolerance=1e-4):
    draws = posterior.draw(40_000, random_seed=1)[name].isel(chain=0) * (1 if higher else -1)
    loss = draws.max(dim or draws.dims[1]) - draws
    for actual, sample in zip(
        compute_probability_and_loss(posterior, name, higher, dim=dim),
        [loss == 0, loss],
        strict=True,
    ):
        sample = sample.transpose(*draws.dims)
        error = 4.5 * sample.std("draw").values / 200 + tolerance
        assert np.all(abs(actual - sample.mean("draw").values) < error), name


def test_pairs_with_vectors():
    cov = np.array([[1.0, 0.9], [0.9, 2.0]])
    pair = pmc.MvNormalMvNormal([0.5, 0.0], cov, np.eye(2))
    assert_allclose(compute_probability_and_loss(pair), compare_two_normals(0.5, 1.2**0.5))
    assert_matches_draws(pmc.MvNormalMvNormal([0, 1, 0], np.diag([1, 2, 3]), np.eye(3)), "mu")
    assert_matches_draws(pmc.LinearRegression([0.5, 0], cov, 3, 2), "coefficients", False)
    batch = pmc.NormalWishart([[0.5, 0], [0, 1], [0, 0]], [1, 2, 3], 7, [cov, 2 * cov, cov / 3])
    shares = pmc.DirichletCategorical([[1, 2, 3], [5, 0.1, 2]])
    for axis in range(2):
        assert_matches_draws(batch, "mu", dim=f"mu_dim_{axis}")
        assert_matches_draws(shares, "p", dim=f"p_dim_{axis}")


@pytest.fixture(scope="module")
def exact():
    X = np.array([[1, 0.9, 0], [1, 1.1, 1], [2, 1.8, 0], [0, 0.1, 1]])
    y, arm = np.array([0.3, 1.0, 0.8, -0.2]), [0, 1, 2, 2]
    with pm.Model(coords={"arm": ["a", "b", "c"]}):
        p = pm.Beta("p", 1, 1, dims="arm")
        pm.Binomial("k", 20, p, observed=[5, 8, 7])
        pm.Binomial("next", 20, p)
        pm.Multinomial("votes", 9, pm.Dirichlet("share", np.ones(3)), observed=[2, 3, 4])
        rate = pm.Gamma("rate", 3, 1, shape=3)
        pm.Poisson("events", rate, observed=[2, 4, 3])
        pm.Deterministic("wait", 2 / rate)
        pm.Deterministic("twice", rate[[0, 0, 1]] * [1, 2, 1])
        alone = pm.Normal("alone", 0, 1, shape=3)
        pm.Normal("y1", alone[arm], 1, observed=y)
        pm.Normal("later", alone[0], 1, shape=2)
        slopes = pm.Normal("slopes", 0, 2, shape=3)
        pm.Normal("y2", X @ slopes, 1, observed=y)
        pm.Deterministic("fitted", X[:2] @ slopes)
        tau = pm.Gamma("tau", 3, 1)
        pooled = pm.Normal("pooled", 0, tau=tau, shape=3)
        pm.Normal("y3", pooled[arm], tau=tau, observed=y)
        pm.Deterministic("pair", X[:2] @ pooled)
        taus = pm.Gamma("taus", 3, 1, shape=3)
        apart = pm.Normal("apart", 0, tau=taus, shape=3)
        pm.Normal("y4", apart[arm], tau=taus[arm], observed=y)
        return pmc.exact_posterior()


@pytest.mark.parametrize(
    "name", ["p", "share", "rate", "wait", "alone", "later", "fitted", "pair", "taus", "apart"]
)
def test_variables_of_a_model(exact, name):
    assert_matches_draws(exact, name, higher=len(name) % 2 == 0)


@pytest.mark.parametrize("name", ["slopes", "pooled"])
def test_dependent_variables_of_a_model(exact, name):
    assert_matches_draws(exact, name, tolerance=1e-3)


def test_repeated_unknowns_are_not_independent(exact):
    """``twice`` is a Gamma(5) variable, its double, and a Gamma(7) variable."""
    second = stats.betaprime(5, 7).sf(0.5)
    best = exact.prob_best("twice", higher_is_better=True)
    assert_allclose(best, [0, second, 1 - second], atol=1e-3)


def test_dependent_unknowns_of_a_pair():
    for pair, name, dim in [
        (pmc.WishartMvNormal(4, np.eye(2), [0, 0]), "tau", "tau_dim_0"),
        (pmc.DirichletCategorical([[1, 2], [3, 1]]), "p", ["p_dim_0", "p_dim_1"]),
    ]:
        assert_matches_draws(pair, name, dim=dim, tolerance=1e-3)


def test_results_are_labelled(exact):
    assert exact.prob_best("p", higher_is_better=True).idxmax() == "b"
    grouped = pmc.BetaBinomial(1, 1).update([1, 9, 2], n=10, groups=["x", "y", "x"])
    assert grouped.expected_loss(higher_is_better=False).idxmin("group") == "x"
    named = pmc.GammaPoisson(pd.Series({"old": 2.0, "new": 9.0}), 1)
    assert named.prob_best(higher_is_better=True).to_series().idxmax() == "new"
    assert_allclose(compute_probability_and_loss(pmc.GammaPoisson([2], 1)), [[1], [0]])


def test_invalid_arguments_raise():
    pair = pmc.NormalGamma(np.zeros((2, 3)), 1, 1, 1)
    with pytest.raises(TypeError, match="higher_is_better"):
        pair.prob_best("mu")
    with pytest.raises(TypeError, match="True or False"):
        pair.prob_best("mu", higher_is_better="lower")
    for name, dim, message in [(None, None, "name the"), ("mu", None, "dim="), ("mu", 0, "among")]:
        with pytest.raises(ValueError, match=message):
            pair.prob_best(name, higher_is_better=True, dim=dim)
    with pytest.raises(ValueError, match="is a scalar"):
        pmc.BetaBinomial(1, 1).prob_best(higher_is_better=True)
