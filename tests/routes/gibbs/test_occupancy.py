"""Mixtures whose modes differ in their number of occupied components, against quadrature."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_conjugate as pmc

ROW_COUNT, SHAPE = 20, 1e-3


def compute_log_marginal(rows, mean_sd, precision_prior):
    """The density of one component's rows, by quadrature over its log precision."""
    log_tau, step = np.linspace(-25, 10, 2000, retstep=True)
    tau, count = np.exp(log_tau), len(rows)
    logp = precision_prior(tau) + log_tau + (count - 1) * (log_tau - np.log(2 * np.pi)) / 2
    logp += stats.norm(0, np.sqrt(mean_sd**2 + 1 / (count * tau))).logpdf(rows.mean())
    return special.logsumexp(logp - tau * count * rows.var() / 2) + np.log(step / np.sqrt(count))


def compute_half_normal_logp(tau):
    return stats.halfnorm(scale=20).logpdf(tau**-0.5) - np.log(2 * tau**1.5)


@pytest.mark.parametrize("is_conjugate", [True, False])
@pytest.mark.parametrize("log_odds", [-12, 0, 12])
def test_chains_occupy_the_modes_that_have_mass(log_odds, is_conjugate):
    """``log_odds`` compares one occupied component with two, and is set by the concentration."""
    cluster = stats.norm.ppf((np.arange(ROW_COUNT) + 0.5) / ROW_COUNT)
    y, mean_sd = np.append(cluster - 5, cluster + 5), 1000.0
    prior = stats.gamma(SHAPE, scale=1 / SHAPE).logpdf if is_conjugate else compute_half_normal_logp
    merged, first, second = (compute_log_marginal(x, mean_sd, prior) for x in (y, *np.split(y, 2)))
    # For a small concentration, the prior odds of one occupied component are inverse to it.
    log_ratio = merged - first - second - special.betaln(ROW_COUNT, ROW_COUNT)
    concentration = np.exp(log_ratio - log_odds)
    assert concentration < 0.05
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.full(2, concentration)), shape=len(y))
        if is_conjugate:
            sigma = pm.Gamma("tau", SHAPE, SHAPE, shape=2) ** -0.5
        else:
            sigma = pm.HalfNormal("sigma", 20, shape=2)
        pm.Normal("y", pm.Normal("mu", 0, mean_sd, shape=2)[z], sigma[z], observed=y)
    idata = pmc.sample(50, tune=40, model=model, route="gibbs", random_seed=1, quiet=True)
    is_merged = np.ptp(idata.posterior["z"].to_numpy(), axis=-1) == 0
    if log_odds:
        assert is_merged.mean() == pytest.approx(special.expit(log_odds), abs=0.02)
    else:
        assert set(is_merged.mean(axis=1).round()) == {0, 1}
        assert az.rhat(np.abs(idata.posterior["mu"].to_numpy()).max(axis=-1)) > 1.1


@pytest.mark.parametrize(
    ("concentration", "shape", "expected_route"),
    [(1, 2, "independence"), (1e-4, 2, "gibbs"), (1, SHAPE, "gibbs")],
)
def test_vague_priors_select_the_gibbs_route(concentration, shape, expected_route):
    cluster = stats.norm.ppf((np.arange(ROW_COUNT) + 0.5) / ROW_COUNT)
    y = np.append(cluster - 4, cluster + 4)
    with pm.Model():
        z = pm.Categorical("z", pm.Dirichlet("w", np.full(2, concentration)), shape=len(y))
        tau = pm.Gamma("tau", shape, shape, shape=2)
        pm.Normal("y", pm.Normal("mu", [-4, 4], 2)[z], tau=tau[z], observed=y)
        assert pmc.explain().route == expected_route
