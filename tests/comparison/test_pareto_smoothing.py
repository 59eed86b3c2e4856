"""Batched Pareto smoothing against ArviZ's, which handles one observation at a time."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from pymc_conjugate.comparison.pareto_smoothing import smooth_densities


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 1000), st.integers(30, 3000), st.floats(0.05, 2), st.floats(-12, 4))
def test_results_equal_arviz(seed, draw_count, efficiency, log_scale):
    rng = np.random.default_rng(seed)
    shapes = rng.normal(size=draw_count), -rng.chisquare(1, draw_count), rng.random(draw_count)
    logp = np.exp(log_scale) * np.array(shapes) - 3
    log_weights, expected_shape = array_stats.psislw(logp, r_eff=efficiency)
    elpd, shape = smooth_densities(logp, efficiency)
    np.testing.assert_allclose(elpd, special.logsumexp(log_weights + logp, axis=1), atol=1e-8)
    np.testing.assert_allclose(shape, expected_shape, atol=1e-6)


@pytest.mark.parametrize(
    ("logp", "expected_shape"),
    [
        (np.full(1000, -2.0), 0.0),
        (np.repeat([-1.0, -2.0], 500), 0.0),
        (np.repeat([-1.0, -9.0], [999, 1]), np.inf),
        (np.repeat([-1.0, -5000.0], [999, 1]), np.inf),
    ],
)
def test_tied_weights_are_not_smoothed(logp, expected_shape):
    elpd, shape = smooth_densities(logp[None], 1.0)
    assert elpd[0] == pytest.approx(np.log(1000) - special.logsumexp(-logp))
    assert shape[0] == expected_shape
