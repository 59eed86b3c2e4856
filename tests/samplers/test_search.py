"""Local optimisation, grids and tempering locate known modes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pymc_conjugate.samplers.grid import scan_axis
from pymc_conjugate.samplers.modes import find_modes, find_preconditioned_modes
from pymc_conjugate.samplers.search import search_globally
from pymc_conjugate.samplers.smc import QuantileMap, run_tempered_smc
from tests.support import targets


def test_newton_recovers_the_mean_and_covariance_of_a_normal():
    target = targets.make_correlated_normal()
    (mode,) = find_modes(target, np.random.default_rng(0).normal(0, 10, (5, 3)))
    assert mode.has_converged
    np.testing.assert_allclose(mode.centre, target.mean, atol=1e-6)
    np.testing.assert_allclose(mode.cov_factor @ mode.cov_factor.T, targets.COV, atol=1e-6)


def test_newton_reports_no_maximum_on_a_linear_slope():
    """The log of a gamma variable has a linear left tail, and a single maximum."""
    shapes = np.array([54.0, 13.0, 13.0])

    def compute_logp(x):
        with np.errstate(over="ignore"):
            return x @ shapes - np.exp(x).sum(axis=1)

    modes = find_modes(compute_logp, np.random.default_rng(0).uniform(-200, 0, (40, 3)))
    (mode,) = (mode for mode in modes if mode.has_converged)
    np.testing.assert_allclose(mode.centre, np.log(shapes), atol=0.05)


def test_newton_keeps_its_axes_independent_on_rounding_noise():
    def compute_logp(x):
        return 1e3 * np.sin(1e17 * (x[:, 0] + x[:, 1])) - (x**2).sum(axis=1)

    modes = find_modes(compute_logp, np.random.default_rng(0).normal(0, 1e-3, (200, 3)))
    assert np.isfinite([mode.log_mass for mode in modes]).all()


def test_newton_passes_its_limits_only_to_reach_a_mode_beyond_them():
    extremes = []

    def compute_logp(x):
        extremes.append(np.abs(x).max())
        return -((x[:, 0] - mean) ** 2) / 2

    for mean in 10.0, 40.0:
        (mode,) = find_modes(compute_logp, np.zeros((1, 1)), limits=15.0)
        np.testing.assert_allclose(mode.centre, mean)
        assert (max(extremes) > 15) == (mean > 15)


def test_an_ill_conditioned_target_is_preconditioned():
    target = targets.make_log_gamma()
    target.amplification = 1e8
    (mode,) = find_preconditioned_modes(target, np.zeros((1, 2)))
    assert target.amplification == 1
    np.testing.assert_allclose(mode.centre, np.log([0.3, 4]), atol=0.05)


def test_global_search_finds_the_mass_of_each_mode():
    problem = targets.make_problem(targets.make_normal_mixture())
    modes = search_globally(problem, [], np.random.default_rng(0))
    masses = special.softmax([mode.log_mass for mode in modes])
    np.testing.assert_allclose(masses, [0.5, 0.3, 0.2], atol=1e-3)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(50, 3000), st.floats(0.05, 0.95))
def test_scan_axis_resolves_an_oscillation(frequency, peak):
    def compute_logp(x):
        return np.cos(frequency * (x[:, 1] - peak)) - (x[:, 1] - peak) ** 2

    grid = np.sort(np.random.default_rng(0).random(400))
    x, _ = scan_axis(compute_logp, np.array([7.0, 0.0]), 1, grid, 50_000)
    assert np.all(x[:, 0] == 7.0)
    assert np.abs(x[:, 1] - peak).min() < 1 / frequency


def test_tempered_smc_reaches_the_target():
    rng, target = np.random.default_rng(0), stats.norm([1.0, -2.0, 0.5], [0.01, 0.3, 0.1])
    reference = QuantileMap.fit(rng.normal(0, 3, (2000, 3)))
    *_, (x, logp) = run_tempered_smc(
        lambda x: target.logpdf(x).sum(axis=1), reference, rng, 4000, 2000
    )
    np.testing.assert_allclose(logp, target.logpdf(x).sum(axis=1))
    # The particles are dependent: the tolerance is four standard errors of 200 independent ones.
    np.testing.assert_allclose((x.mean(axis=0) - target.mean()) / target.std(), 0, atol=0.28)
    np.testing.assert_allclose(x.std(axis=0), target.std(), rtol=0.2)
