"""The samplers reproduce the moments and normalising constants of known targets."""

import arviz as az
import numpy as np
import pytest

from pymc_conjugate.errors import CostLimitError, MixingError, PrecisionError
from pymc_conjugate.samplers import independence
from pymc_conjugate.samplers.adaptation import adapt_proposal
from pymc_conjugate.samplers.importance import compute_standard_error, draw_importance_sample
from pymc_conjugate.samplers.independence import run_chains
from pymc_conjugate.samplers.modes import Mode, find_modes
from pymc_conjugate.samplers.pilot import confirm_pilot
from tests.support import targets
from tests.support.reference import assert_mean


@pytest.mark.parametrize("make_target", targets.TARGETS)
def test_chains_have_the_moments_of_the_target(make_target):
    target, rng = make_target(), np.random.default_rng(0)
    run = run_chains(targets.adapt_to_target(target, rng), rng, 4, 1000)
    np.testing.assert_allclose(run.logp, target(run.x))
    for draws, mean, variance in zip(
        run.x.T.reshape(-1, 4, 1000), target.mean, target.variance, strict=True
    ):
        assert_mean(draws, mean)
        assert_mean((draws - mean) ** 2, variance)
        assert az.ess(draws) > 1500


@pytest.mark.parametrize("make_target", targets.TARGETS)
def test_importance_sampling_estimates_the_normalizing_constant(make_target):
    rng = np.random.default_rng(1)
    (pilot,) = confirm_pilot(targets.adapt_to_target(make_target(), rng), rng)
    sample = draw_importance_sample(pilot, rng, 5000)
    standard_error = compute_standard_error(sample)
    assert standard_error < 0.02
    assert abs(sample.log_mean_weight - targets.LOG_CONSTANT) < 4 * standard_error


def test_confirmation_finds_the_modes_that_a_pilot_missed():
    target, rng = targets.make_normal_mixture(), np.random.default_rng(0)
    modes = find_modes(target, np.array([[-6.0, 2.0]]))
    pilot = adapt_proposal(targets.make_problem(target), modes, rng)
    assert len(pilot.modes) == 1
    (confirmed,) = confirm_pilot(pilot, rng)
    expected = [[-6, 2], [7, 7], [0, -5]]
    np.testing.assert_allclose([mode.centre for mode in confirmed.modes], expected, atol=0.02)


def test_adaptation_rejects_a_target_with_rounding_error():
    target = targets.make_log_gamma()
    target.amplification = 1e11
    with pytest.raises(PrecisionError, match="rounding error"):
        targets.adapt_to_target(target, np.random.default_rng(0))


def test_adaptation_rejects_a_proposal_outside_the_support():
    target = targets.Target(lambda x: np.full(len(x), -np.inf), np.zeros(1), np.ones(1))
    modes = [Mode(np.zeros(1), 0.0, np.eye(1))]
    with pytest.raises(MixingError, match="no point of positive density"):
        adapt_proposal(targets.make_problem(target), modes, np.random.default_rng(0))


def test_cost_limit_applies_only_if_requested(monkeypatch):
    target, rng = targets.make_log_gamma(), np.random.default_rng(0)
    pilot = targets.adapt_to_target(target, rng)
    monkeypatch.setattr(independence, "_PROPOSALS_PER_DRAW", 0.5)
    assert len(run_chains(pilot, rng, 2, 50, has_cost_limit=True).x) == 100
    target.cost = 1e9
    with pytest.raises(CostLimitError, match="longer than NUTS"):
        run_chains(pilot, rng, 2, 50, has_cost_limit=True)
    assert len(run_chains(pilot, rng, 2, 5).x) == 10
