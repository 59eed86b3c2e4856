"""The vectorised diagnostics agree with ArviZ, and find one unconverged element among many."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from pymc_conjugate.samplers.diagnostics import compute_thresholds, diagnose_variable


def draw_autoregression(seed, correlation, shape):
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def is_flagged(draws):
    actual, thresholds = diagnose_variable(draws), compute_thresholds(len(draws), draws[0, 0].size)
    return actual.rhat > thresholds.rhat or actual.ess < thresholds.ess


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0, 0.9), st.integers(2, 4), st.integers(400, 501))
def test_statistics_match_arviz(seed, correlation, chain_count, draw_count):
    draws = np.exp(draw_autoregression(seed, correlation, (chain_count, draw_count)))
    actual = diagnose_variable(draws)
    assert actual.rhat == pytest.approx(az.rhat(draws), abs=1e-3)
    assert actual.ess == pytest.approx(az.ess(draws), rel=0.05)


@pytest.fixture(scope="module")
def mixed_draws():
    draws = draw_autoregression(0, 0.6, (4, 1000, 2000))
    draws[..., 0], draws[..., 1], draws[..., 2] = 3.0, np.nan, np.inf
    draws[..., 3] = 1 + np.finfo(float).eps * np.arange(4)[:, None]
    return draws


def test_mixed_and_constant_elements_are_not_flagged(mixed_draws):
    assert not is_flagged(mixed_draws)
    assert not is_flagged(mixed_draws > 2)
    assert not is_flagged(mixed_draws[..., :4])


FIRST_CHAIN = np.arange(4)[:, None] == 0
DEFECTS = {
    "location": lambda x: x + FIRST_CHAIN,
    "large offset": lambda x: 1e9 + 1e-3 * (x + FIRST_CHAIN),
    "scale": lambda x: x * (1 + 3 * FIRST_CHAIN),
    "trend": lambda x: x + np.linspace(0, 2, 1000),
    "heavy tail": lambda x: np.random.default_rng(0).standard_cauchy(x.shape) + 4 * FIRST_CHAIN,
    "autocorrelation": lambda x: draw_autoregression(1, 0.96, x.shape),
    "stuck label": lambda x: FIRST_CHAIN + 0 * x,
}


@pytest.mark.parametrize("name", DEFECTS)
def test_one_unconverged_element_is_flagged(mixed_draws, name):
    draws = mixed_draws.copy()
    draws[..., 1237] = DEFECTS[name](draws[..., 1237])
    assert is_flagged(draws)


@pytest.mark.parametrize("draw_count", [1, 2, 3])
def test_chains_too_short_to_split_give_nan(draw_count):
    assert np.isnan(diagnose_variable(draw_autoregression(0, 0.0, (4, draw_count, 3)))).all()
