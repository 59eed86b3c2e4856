"""Leave-one-out where one observation rules out parameter values, against sums over grids."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed import enumeration
from pymc_conjugate.comparison import loo_states

pytestmark = pytest.mark.usefixtures("disable_compilation")

Y = np.array([0.4, -0.6, 0.2, -0.1, 15.0])
SIZE = (4, 250)


def compute_refits(compute_log_joint, count):
    """``compute_log_joint`` maps a mask of included observations to log masses over states."""
    evidence = [
        special.logsumexp(compute_log_joint(np.arange(count) != i)) for i in range(-1, count)
    ]
    return evidence[0] - np.array(evidence[1:])


def compute_gaussian_log_joint(mask):
    covariances = [4 + scale**2 * np.eye(mask.sum()) for scale in (1, 8)]
    return [stats.multivariate_normal(cov=cov).logpdf(Y[mask]) for cov in covariances]


def build_indicator_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2), 1 + 7 * pm.Bernoulli("wide", 0.5), observed=Y)
    return model


@pytest.mark.parametrize("chunk_elements", [1, 500_000])
def test_enumerable_indicator_is_exact(chunk_elements, monkeypatch):
    monkeypatch.setattr(loo_states, "CHUNK_ELEMENTS", chunk_elements)
    result = pmc.loo({"wide": np.ones(SIZE, int)}, build_indicator_model())
    np.testing.assert_allclose(result.elpd_i, compute_refits(compute_gaussian_log_joint, len(Y)))
    assert result.pareto_k is None


def test_state_missed_by_the_draws_has_infinite_pareto_k(monkeypatch):
    monkeypatch.setattr(enumeration, "MAX_STATE_COUNT", 1)
    with pytest.warns(UserWarning, match="1 of 5 observations"):
        result = pmc.loo({"wide": np.ones(SIZE, int)}, build_indicator_model())
    assert np.isinf(result.pareto_k).values.tolist() == [False] * 4 + [True]


def test_indicator_is_summed_out_at_each_continuous_draw():
    with pm.Model() as model:
        scale = 1 + 7 * pm.Bernoulli("wide", 0.5)
        pm.Normal("y", pm.Logistic("mu", 0, 0.1), scale, observed=Y)
    grid = np.linspace(-2, 2, 4001)

    def compute_log_joint(mask):
        fits = [stats.norm(grid[:, None], scale).logpdf(Y[mask]).sum(axis=1) for scale in (1, 8)]
        return fits + stats.logistic(0, 0.1).logpdf(grid)

    weights = special.softmax(compute_log_joint(np.ones(len(Y), bool))).sum(axis=0)
    result = pmc.loo({"mu": np.random.default_rng(0).choice(grid, SIZE, p=weights)}, model)
    # The importance weights have a relative sd below 0.3.
    expected = compute_refits(compute_log_joint, len(Y))
    np.testing.assert_allclose(result.elpd_i, expected, atol=4 * 0.3 / np.sqrt(1000))


def test_states_that_one_observation_rules_out():
    counts, trials = np.array([2, 3, 1, 9]), np.arange(1, 13)
    with pm.Model():
        pm.Binomial("k", pm.DiscreteUniform("n", 1, 12), 0.5, observed=counts)
        result = pmc.loo()
    logp = stats.binom(trials[:, None], 0.5).logpmf(counts)
    expected = compute_refits(lambda mask: logp[:, mask].sum(axis=1), len(counts))
    np.testing.assert_allclose(result.elpd_i, expected)

    with pm.Model(), pytest.warns(UserWarning, match="1 of 4 observations"):
        pm.Binomial("k", pm.DiscreteUniform("n", 1, 12), pm.Beta("p", 1, 1), observed=counts)
        result = pmc.loo()
    assert np.isinf(result.pareto_k).values.tolist() == [False, False, False, True]


def test_observation_that_bounds_a_continuous_parameter_has_infinite_pareto_k():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfNormal("upper", 5), observed=[0.5, 1.0, 4.0, 0.8])
    grid = np.linspace(4.001, 25, 5000)
    weights = special.softmax(stats.halfnorm(0, 5).logpdf(grid) - 4 * np.log(grid))
    with pytest.warns(UserWarning, match="Pareto k"):
        result = pmc.loo({"upper": np.random.default_rng(1).choice(grid, SIZE, p=weights)}, model)
    assert np.isinf(result.pareto_k).values.tolist() == [False, False, True, False]
