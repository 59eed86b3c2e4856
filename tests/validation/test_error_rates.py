"""False alarms and power, on chains whose distribution is known by construction."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal, stats

import pymc_conjugate as pmc
from pymc_conjugate.validation.checks import CHECKS


def draw_ar1_chains(rng, rho, shape):
    """Stationary standard normal chains, of shape (chain, draw, ...)."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=1)


def build_standard_normal(size):
    return pmc.NormalNormal(np.zeros(size), 1, noise_sigma=1)


@pytest.mark.parametrize("rho", [0.0, 0.9, -0.5, -0.9])
def test_false_alarms(rho):
    # The components are independent, so each is a run of its own once the correction is undone.
    run_count = 600
    draws = draw_ar1_chains(np.random.default_rng(1), rho, (4, 500, run_count))
    report = pmc.validate({"mu": draws}, build_standard_normal(run_count))
    assert report.verdict != "fail"
    alarm_count = (
        report._p_values[:run_count] / report._rows["multiplier"].iloc[0] * len(CHECKS) < 0.01
    ).sum()
    assert alarm_count <= stats.binom.ppf(0.99, run_count, 0.01)


@pytest.mark.parametrize("rho", [0.0, 0.6, -0.6])
@pytest.mark.parametrize(
    ("reference", "name", "distribution"),
    [
        (pmc.GammaPoisson(0.2, 5), "rate", stats.gamma(0.2, scale=0.2)),
        (pmc.InverseGammaNormal(0.7, 3, mu=0), "variance", stats.invgamma(0.7, scale=3)),
        (pmc.NormalGamma(2, 1, 0.5, 0.5), "mu", stats.cauchy(2)),
    ],
    ids=["skewed", "no mean", "cauchy"],
)
def test_skewed_and_heavy_tailed(reference, name, distribution, rho):
    z = draw_ar1_chains(np.random.default_rng(2), rho, (4, 1000))
    correct, shifted = ({name: distribution.ppf(stats.norm.cdf(x))} for x in (z, z + 0.3))
    assert pmc.validate(correct, reference, var_names=name).passed
    assert pmc.validate(shifted, reference, var_names=name).verdict == "fail"


@pytest.mark.parametrize(
    ("shift", "scale", "phrase"),
    [(0.1, 1, "too high"), (-0.1, 1, "too low"), (0, 1.07, "too large"), (0, 0.93, "too small")],
)
def test_power(shift, scale, phrase):
    rng, detected_count, described_count = np.random.default_rng(3), 0, 0
    for _ in range(40):
        draws = rng.normal([0, shift, 0], [1, scale, 1], (4, 1000, 3))
        report = pmc.validate({"mu": draws}, build_standard_normal(3))
        detected_count += report.verdict == "fail" and report.worst == "mu[1]"
        described_count += phrase in repr(report)
    assert detected_count >= 38
    assert described_count >= 32


@pytest.mark.parametrize(
    ("shape", "signs", "expected_ess"),
    [((1000, 4), [1], 4000), ((1, 1000), [1, 1, 1, 1], 1000), ((2, 1000), [1, -1], 2000)],
    ids=["many short chains", "one seed for all chains", "mirrored chains"],
)
def test_chains_whose_ess_arviz_overestimates(shape, signs, expected_ess):
    draws = np.random.default_rng(10).normal(size=(*shape, 200))
    report = pmc.validate(
        {"mu": np.concatenate([s * draws for s in signs])}, build_standard_normal(200)
    )
    assert report.passed, report
    table = report.table.iloc[:200]
    assert 0.7 * expected_ess < table["ess"].median() <= expected_ess
    assert table["z_sd"].std() == pytest.approx(1, abs=3 / np.sqrt(2 * 200))


def test_errors_are_in_monte_carlo_standard_errors():
    rho, shift = 0.5, 0.3
    draws = draw_ar1_chains(np.random.default_rng(4), rho, (4, 5000)) + shift
    table = pmc.validate({"mu": draws}, build_standard_normal(())).table
    mcse = np.sqrt((1 + rho) / (1 - rho) / draws.size)
    assert table.loc["mu", "z_mean"] == pytest.approx(draws.mean() / mcse, rel=0.05)
    assert table.loc["mu", "exact_q95"] == pytest.approx(stats.norm.ppf(0.95))
    assert table.loc["mu", "sampled_q5"] == np.quantile(draws, 0.05)


def test_wrong_tails_with_the_right_mean_and_sd():
    draws = np.random.default_rng(5).uniform(-(3**0.5), 3**0.5, (4, 5000))
    assert "quantile" in repr(report := pmc.validate({"mu": draws}, build_standard_normal(())))
    assert report.verdict == "fail"


@pytest.mark.parametrize("rho", [0.0, 0.5])
def test_a_wrong_shape_with_the_right_moments_and_tails(rho):
    z = draw_ar1_chains(np.random.default_rng(12), rho, (4, 1000))
    # Both halves of the centre collapse to points, which keeps the mean square.
    centre = np.sign(z) * stats.truncnorm(-0.8, 0.8).std()
    draws = np.where(np.abs(z) < 0.8, centre, z)
    report = pmc.validate({"mu": draws}, build_standard_normal(()))
    assert report.verdict == "fail"
    assert "mu has the wrong shape" in repr(report)
    distance = stats.kstest(draws.ravel(), "norm").statistic
    assert report._rows["ecdf_distance"].item() == pytest.approx(distance, abs=0.003)
    assert array_stats.uniformity_test(stats.norm.cdf(draws.ravel()), method="piet_c")[0] > 0.01


@pytest.mark.parametrize("method", ["pot_c", "prit_c"])
def test_arviz_uniformity_tests_reject_correct_autocorrelated_chains(method):
    """This is the manual's reason for not using them."""
    levels = stats.norm.cdf(draw_ar1_chains(np.random.default_rng(13), 0.8, (40, 4000)))
    assert np.mean(array_stats.uniformity_test(levels, method=method)[0] < 0.01) > 0.25


def test_elements_without_a_closed_form_cdf():
    Psi = np.array([[2.0, 0.9], [0.9, 1.0]])
    reference = pmc.InverseWishartMvNormal(2.5, Psi, mu=[0, 0])
    draws = stats.invwishart(2.5, Psi).rvs((4, 1000), random_state=6)
    assert pmc.validate({"cov": draws}, reference).passed
    table = pmc.validate({"cov": draws * [[1, 0.7], [0.7, 1]]}, reference).table
    assert list(table["verdict"])[:4] == ["pass", "fail", "fail", "pass"]


def test_mass_that_rounds_to_the_boundary_of_the_support():
    rng, reference = np.random.default_rng(7), pmc.BetaBernoulli(0.02, 0.01)
    assert pmc.validate({"p": rng.beta(0.02, 0.01, (4, 1000))}, reference).passed
    assert pmc.validate({"p": rng.beta(0.01, 0.02, (4, 1000))}, reference).verdict == "fail"


@pytest.mark.parametrize("size", [(4, 1000), (4, 50_000)], ids=["direct", "interpolated"])
def test_single_precision_rounds_more_mass_to_the_boundary(size):
    rng = np.random.default_rng(11)
    for reference, name, draw in [
        (pmc.BetaBernoulli(2, 0.2), "p", lambda k: rng.beta(2, 0.2 * k, size)),
        (pmc.GammaPoisson(0.02, 1), "rate", lambda k: rng.gamma(0.02 * k, 1, size)),
        (
            pmc.DirichletCategorical([0.03, 1, 2]),
            "p",
            lambda k: rng.dirichlet([0.03 * k, 1, 2], size),
        ),
    ]:
        assert pmc.validate({name: draw(1).astype("float32")}, reference).passed
        assert pmc.validate({name: draw(0.8).astype("float32")}, reference).verdict == "fail"


@pytest.mark.parametrize(
    ("index", "value", "phrase"),
    [
        (np.s_[:], 0.6, "frozen chain"),
        (np.s_[2], 0.6, "frozen chain"),
        (np.s_[2, 3:], 0.6, "frozen chain"),
        (np.s_[1, 7], np.nan, "NaN or infinite"),
        (np.s_[:], np.inf, "NaN or infinite"),
        (np.s_[1, 7], -0.1, "outside its support"),
        (np.s_[1, 7], 1e6, "too far out"),
    ],
)
def test_defects_fail(index, value, phrase):
    draws = np.random.default_rng(8).gamma(3, 0.2, (4, 1000))
    draws[index] = value
    report = pmc.validate({"rate": draws}, pmc.GammaPoisson(3, 5))
    assert report.verdict == "fail"
    assert phrase in repr(report)


def test_few_effective_draws_are_inconclusive_unless_the_error_is_large():
    draws = draw_ar1_chains(np.random.default_rng(9), 0.95, (4, 500))
    report = pmc.validate({"mu": draws}, build_standard_normal(()))
    assert (report.verdict, report.passed, bool(report)) == ("inconclusive", False, False)
    assert pmc.validate({"mu": draws + 4}, build_standard_normal(())).verdict == "fail"
