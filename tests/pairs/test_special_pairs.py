"""Behaviour specific to circular, finite-population, bounded and heavy-tailed pairs."""

import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import pymc_conjugate as pmc
from pymc_conjugate.formulas.special import log_i0e
from tests.pairs.cases import assert_close, assert_mean, compile_function

few_examples = settings(derandomize=True, max_examples=20, deadline=None, database=None)


@pytest.mark.parametrize("kappa", [1e-6, 0.7, 60.0, 3e4, 1e9, 1e15])
def test_von_mises_precision(kappa):
    angles = np.pi + np.array([0.3, -1.2, 0.8, 2.0, -0.1]) * min(kappa**-0.5, 1)
    prior = pmc.VonMisesVonMises(np.pi, kappa / 2, kappa)
    with mpmath.workdps(60):
        total = kappa * (mpmath.expj(np.pi) / 2 + sum(map(mpmath.expj, angles)))
        norms = [mpmath.log(mpmath.besseli(0, x)) for x in (abs(total), kappa / 2, kappa)]
        evidence = float(norms[0] - norms[1] - 5 * (norms[2] + mpmath.log(2 * mpmath.pi)))
        length = mpmath.besseli(1, abs(total)) / mpmath.besseli(0, abs(total))
        sd = float(mpmath.sqrt(-2 * mpmath.log(length)))
    assert_close(prior.log_marginal(angles), evidence)
    assert_close(prior.path(angles).logp.sum(), evidence, rtol=1e-8)
    posterior = prior.update(angles[:2]).update(angles[2:])
    assert_close(posterior.mu, float(mpmath.arg(total)), rtol=1e-14)
    assert_close(posterior.sd["mu"].item(), sd, atol=0)
    draws = posterior.draw(4000, random_seed=0)["mu"].values[0]
    assert_mean(posterior.marginals["mu"].cdf(draws) < 0.2, 0.2)


@pytest.mark.parametrize("kappa", [0.0, 0.5, 19.0, 55.0, 1e7])
@pytest.mark.parametrize("noise", [0.3, 30.0, 1e7])
def test_circular_distribution_functions(kappa, noise):
    pair = pmc.VonMisesVonMises(3.0, kappa, noise)
    new = pair.predictive()
    for distribution, logp in [(pair.marginals["mu"], pair.logp), (new, new.logp)]:
        point = distribution.quantile(0.97)
        mass, _ = integrate.quad(lambda x, logp=logp: np.exp(logp(x)), 3.0, point)
        assert_close(mass, 0.47, rtol=1e-8)
        assert_close(distribution.cdf(point - 4 * np.pi), 0.97, rtol=1e-8)


def test_bessel_graph_and_its_gradient():
    x, points = pt.vector(), np.array([0.0, 1e-3, 2.0, 49.999, 50.0, 700.0, 1e5, 1e18])
    value, gradient = compile_function([x], [log_i0e(x), pt.grad(log_i0e(x).sum(), x)])(points)
    assert_close(value, np.log(special.i0e(points)), rtol=1e-14, atol=1e-15)
    assert_close(gradient, special.i1e(points) / special.i0e(points) - 1, atol=1e-15)


@few_examples
@given(
    rotation=st.floats(-20, 20), period_counts=st.lists(st.integers(-3, 3), min_size=4, max_size=4)
)
def test_summary_is_rotation_equivariant(rotation, period_counts):
    angles = np.array([0.2, -0.5, 0.1, 0.6])
    original = pmc.VonMisesVonMises(0.3, 1.0, 4.0)
    rotated, rotated_angles = pmc.VonMisesVonMises(0.3 + rotation, 1.0, 4.0), angles + rotation
    rotated_angles += 2 * np.pi * np.array(period_counts)
    assert_close(rotated.log_marginal(rotated_angles), original.log_marginal(angles))
    mean, sd, low, high = rotated.update(rotated_angles).summary().values[0]
    expected = original.update(angles).summary().values[0]
    assert abs(mean) <= np.pi
    assert_close(np.exp(1j * mean), np.exp(1j * (expected[0] + rotation)))
    assert_close(
        [sd, low - mean, high - mean],
        [expected[1], expected[2] - expected[0], expected[3] - expected[0]],
    )


def test_validation_reports_circular_draws_around_their_mean():
    pair = pmc.VonMisesVonMises(np.pi, 20, 1)
    draws = np.random.default_rng(0).vonmises(np.pi, 20, (4, 1000))
    report = pmc.validate({"mu": draws}, pair)
    assert report.passed
    assert report.table.loc["mu", "sampled_mean"] == pytest.approx(np.pi, abs=0.02)


def test_successive_samples_by_enumeration():
    k, prior = np.arange(13), pmc.BetaBinomialHyperGeometric(0.7, 2.5, N=12)
    mass = stats.betabinom(12, 0.7, 2.5).pmf(k) * stats.hypergeom(12, k, 5).pmf(2)
    mass *= stats.hypergeom(7, np.clip(k - 2, 0, 7), 4).pmf(1)
    posterior = prior.update(2, 5).update(1, 4)
    assert_close(np.exp(posterior.logp(k)), mass / mass.sum())
    assert_close(posterior.marginals["k"].cdf(k), mass.cumsum() / mass.sum())
    assert_close(prior.log_marginal([2, 1], [5, 4]), np.log(mass.sum()))
    census = posterior.update(3, 3)
    assert_close(census.summary().values[0], np.array([6.0, 0.0, 6.0, 6.0]))


urn = pmc.BetaBinomialHyperGeometric(1, 1, N=10)
INVALID_CALLS = [
    (lambda: urn.update(1, 6).update(1, 5), "11 items in all, but N is 10"),
    (lambda: urn.update(1, 6).log_marginal(1, 5), "5 items in all, but N is 4"),
    (lambda: urn.path([1, 1], n=6), "12 items"),
    (lambda: urn.update([1, 1], [6, 11], groups=["a", "b"]), "11 items"),
    (lambda: urn.predictive(11).mean, "11 items"),
    (lambda: urn.predictive([6, 6]).draw(), "12 items"),
    (lambda: urn.update(1, 2, weights=0.5), "weights must be integers"),
    (lambda: urn.update(3, 2), "at most n"),
    (lambda: pmc.BetaGeometric(1, 1).update([2, 0]), r"at least 1.*trials\[1\] is 0"),
    (lambda: pmc.GammaPareto(1, 1).update([3, 1], m=2), r"at least m.*y\[1\] is 1"),
    (lambda: pmc.GammaExponential(1, 1).update([1, 2], [0, 2]), r"true or false.*censored\[1\]"),
    (lambda: pmc.ParetoUniform(1, 1).update([1, -1]), r"y\[1\] is -1"),
    (lambda: pmc.GammaLogNormal(1, 1, 0).update([1, 0]), r"y\[1\] is 0"),
]


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS)
def test_invalid_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("n", [1.0, 3.0, 2.5])
def test_negative_binomial_predictive_with_infinite_mean(n):
    new = pmc.BetaNegativeBinomial(0.6, 2.0).predictive(n)
    assert new.mean == new.sd == np.inf

    def cdf(x):
        def integrand(p):
            return stats.nbinom.cdf(x, n, p) * stats.beta.pdf(p, 0.6, 2.0)

        return integrate.quad(integrand, 0, 1, points=[1 / x])[0]

    point = new.quantile(0.95)
    assert cdf(point - 1) < 0.95 <= cdf(point)
    assert_close(new.cdf(point), cdf(point), rtol=1e-7)


def test_geometric_predictive_with_a_large_median():
    """A concentrated prior gives a geometric distribution whose median is too large to tabulate."""
    median = pmc.BetaGeometric(1e6, 1e16).predictive().quantile(0.5)
    assert_close(median, stats.geom(1e-10).median(), rtol=1e-5)
