"""The transitions and the short chains, on targets that can be simulated exactly."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import signal, stats

from pymc_conjugate.errors import MixingError
from pymc_conjugate.samplers.proposal import PiecewiseLinearTransform
from pymc_conjugate.samplers.short_chains import (
    Layout,
    Tuning,
    compute_nested_rhat,
    estimate_autocorrelation_times,
    run_short_chains,
    run_sweep,
    tune_kernel,
)
from pymc_conjugate.samplers.split_hmc import Kernel, calibrate_kernel, make_state


class PoissonTarget(NamedTuple):
    """A standard normal log scale and scores, with Poisson counts at rates exp(scale * score)."""

    counts: np.ndarray
    log_scale: np.ndarray | None = None
    size = 2
    cost = 100.0

    def condition_on(self, vectors):
        return self._replace(log_scale=vectors[:, 0])

    def compute_logp(self, scores):
        predictor = np.exp(self.log_scale / 4) * scores
        rows = self.counts * predictor - np.exp(predictor) - scores**2 / 2
        return rows.sum(axis=0) - self.log_scale**2 / 2

    def compute_force(self, scores):
        # It omits the scale, which only the Metropolis step can correct.
        return self.counts - np.exp(np.minimum(scores, 3))

    def merge(self, mask, other):
        return self._replace(log_scale=np.where(mask, other.log_scale, self.log_scale))


class GroupedPoissonTarget(PoissonTarget):
    labels = np.array([1, 0])

    def compute_group_logp(self, scores):
        predictor = np.exp(self.log_scale / 4) * scores
        rows = self.counts * predictor - np.exp(predictor) - scores**2 / 2
        return np.vstack([rows[::-1], -(self.log_scale**2) / 2])


@pytest.mark.parametrize("target_type", [PoissonTarget, GroupedPoissonTarget])
@pytest.mark.parametrize(("correlation", "degrees_of_freedom"), [(-0.5, 7.0), (0.8, 20.0)])
def test_successive_conditional_simulation_keeps_the_prior(
    target_type, correlation, degrees_of_freedom
):
    """Geweke (2004), JASA 99(467), with one independent replicate per chain."""
    rng = np.random.default_rng(0)
    transform = PiecewiseLinearTransform(0, np.array([-1.0, 0, 1]), np.array([-2.0, 0, 0.7]))
    kernel = Kernel(
        np.array([0.4]), np.array([[1.2]]), (transform,), correlation, 3, degrees_of_freedom
    )
    initial = rng.normal(size=(3, 10_000))
    vectors, scores = initial[:1].T, initial[1:]
    for _ in range(10):
        target = target_type(rng.poisson(np.exp(np.exp(vectors[:, 0] / 4) * scores)))
        state = make_state(target, vectors, scores)
        for _ in range(2):  # The second sweep reads the densities that the first has stored.
            state = run_sweep(target, state, kernel, rng).state
        vectors, scores = state.vectors, state.scores
    for before, after in zip(initial, [vectors[:, 0], *scores], strict=True):
        assert np.mean(before != after) > 0.9
        assert stats.kstest(after, "norm").pvalue > 1e-3


def test_autocorrelation_time_of_short_autoregressive_chains():
    noise = np.random.default_rng(0).normal(size=(80, 2000, 1))
    draws = signal.lfilter([1], [1, -0.7], noise, axis=0)[-12:]
    assert estimate_autocorrelation_times(draws)[0] == pytest.approx(1.7 / 0.3, rel=0.1)


def test_nested_rhat_measures_the_variance_between_superchains():
    offsets = np.array([-1.0, 0, 1])[:, None, None]
    draws = np.random.default_rng(0).normal(size=(50, 3, 200, 1)) + offsets
    assert compute_nested_rhat(draws)[0] == pytest.approx(np.sqrt(1 + 1 / 1.02), rel=0.02)


def test_chains_that_do_not_mix_are_rejected():
    target, rng = PoissonTarget(np.ones((2, 1))), np.random.default_rng(0)
    tuning = Tuning(Kernel(np.zeros(1), np.eye(1), correlation=1 - 1e-6), 1.0)
    with pytest.raises(MixingError, match="more slowly"):
        run_short_chains(target, tuning, Layout(4, 8, 10), rng, lambda *_: None)


def test_slowly_mixing_chains_keep_every_second_draw_and_continue():
    target, rng = PoissonTarget(np.ones((2, 1))), np.random.default_rng(0)
    tuning = Tuning(Kernel(np.zeros(1), np.eye(1), correlation=0.7), 2.0)
    indices = []
    length = run_short_chains(
        target,
        tuning,
        Layout(4, 16, 40),
        rng,
        lambda _, index, __: indices.append(index),
        thin_draws=lambda: indices.append("thin"),
    )
    assert length == 40
    assert indices[:61] == [*range(40), "thin", *range(20, 40)]


def test_calibration_finds_the_moments_of_a_normal_density():
    expected = stats.multivariate_normal([3.0, -1, 0], [[4, 1.5, 0], [1.5, 1, 0], [0, 0, 0.5]])
    kernel, probes = calibrate_kernel(
        Kernel(np.zeros(3), np.eye(3)), lambda x: (expected.logpdf(x), x)
    )
    np.testing.assert_allclose(kernel.centre, expected.mean, atol=1e-9)
    np.testing.assert_allclose(kernel.scale_factor @ kernel.scale_factor.T, expected.cov, atol=1e-9)
    vectors = expected.rvs(20, random_state=0)
    np.testing.assert_allclose(kernel.compute_probe_weights(vectors).T @ probes, vectors)


def test_pilot_run_rejects_a_poor_approximation():
    target = PoissonTarget(np.full((2, 1), 1e6))
    with np.errstate(all="ignore"), pytest.raises(MixingError, match="pilot run"):
        tune_kernel(target, Kernel(np.zeros(1), np.eye(1)), np.random.default_rng(0))
