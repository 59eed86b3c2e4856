"""Leave-one-out for series and lattices, against dense algebra on their covariances."""

import numpy as np
import pymc as pm
import pytest
from scipy import linalg, stats

import pymc_conjugate as pmc
from tests.blocks.test_structured_priors import (
    COV,
    DATA,
    PRIORS,
    SIZE,
    STEPS,
    SUM,
    W,
    compute_ar_moments,
    compute_car_covariance,
)

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning"),
]

IS_MISSING = np.isin(np.arange(SIZE), [0, 7, 8, SIZE - 2, SIZE - 1])
ICAR_PRECISION = np.diag(W.sum(axis=0)) - W + (0.01 * SIZE) ** -2
LATENT_PRIORS = PRIORS | {
    "ICAR": (
        lambda: pm.ICAR("x", W, zero_sum_stdev=0.01),
        (np.zeros(SIZE), np.linalg.inv(ICAR_PRECISION)),
    )
}


def compute_refits(mean, cov, data, labels, df=np.inf):
    """Return each label's density given the others. NaN in ``data`` marks a missing value."""

    def compute_logp(kept):
        return stats.multivariate_t(mean[kept], cov[kept][:, kept], df).logpdf(data[kept])

    is_observed = ~np.isnan(data)
    refits = [compute_logp(is_observed & (labels != x)) for x in np.unique(labels[is_observed])]
    return compute_logp(is_observed) - np.array(refits)


@pytest.mark.parametrize("name", LATENT_PRIORS)
def test_latent_prior_with_gaps_and_forecast_steps(name):
    declare, (mean, cov) = LATENT_PRIORS[name]
    data = np.where(IS_MISSING, np.nan, DATA)
    with pm.Model():
        pm.Normal("y", declare(), 0.5, observed=data)
        by_row, by_period = pmc.loo(), pmc.loo(groups=np.arange(SIZE) // 5)
    for result, labels in (by_row, np.arange(SIZE)), (by_period, np.arange(SIZE) // 5):
        expected = compute_refits(mean, cov + np.eye(SIZE) / 4, data, labels)
        np.testing.assert_allclose(result.elpd_i, expected, atol=1e-6)


# A declaration from a level and a scale, and one vector's response to the level and covariance.
OBSERVED_FAMILIES = {
    "AR": (
        lambda level, sd, y: pm.AR(
            "y", [0.6, -0.2], sd, init_dist=pm.Normal.dist(level, 2 * sd, shape=(4, 2)), observed=y
        ),
        compute_ar_moments([0.6, -0.2], 1.0, [1, 1], 4 * np.eye(2)),
    ),
    "walk": (
        lambda level, sd, y: pm.GaussianRandomWalk(
            "y", level, sd, init_dist=pm.Normal.dist(0, sd), observed=y
        ),
        (np.arange(SIZE), SUM @ SUM.T),
    ),
    "vector walk": (
        lambda level, sd, y: pm.MvGaussianRandomWalk(
            "y",
            level * np.ones(2),
            cov=sd**2 * COV,
            init_dist=pm.MvNormal.dist(0, 2 * sd**2 * COV),
            observed=y.reshape(4, -1, 2),
        ),
        (STEPS.repeat(2), np.kron(2 + np.minimum.outer(STEPS, STEPS), COV)),
    ),
    "CAR": (
        lambda level, sd, y: pm.CAR("y", level * np.ones(SIZE), W, 0.7, sd**-2, observed=y),
        (np.ones(SIZE), compute_car_covariance(W, 0.7, 1.0)),
    ),
}


@pytest.mark.parametrize("has_gaps", [False, True], ids=["complete", "gaps"])
@pytest.mark.parametrize("scale", ["sampled", "conjugate"])
@pytest.mark.parametrize("name", OBSERVED_FAMILIES)
def test_observed_vectors_are_left_out_whole(name, scale, has_gaps):
    declare, (response, cov) = OBSERVED_FAMILIES[name]
    data = np.random.default_rng(0).normal(size=(4, SIZE))
    if has_gaps:
        data[0, IS_MISSING] = data[1, 3] = data[2] = np.nan
    with pm.Model() as model:
        sd = pm.HalfNormal("sd") if scale == "sampled" else pm.InverseGamma("v", 3, 3) ** 0.5
        declare(pm.Normal("level", 0, sd), sd, data)
    response = np.tile(response, 4)
    cov = linalg.block_diag(*[cov] * 4) + np.outer(response, response)
    cov, df = (0.64 * cov, np.inf) if scale == "sampled" else (cov, 6)
    for groups in None, np.array([0, 1, 1, 0]):
        labels = (np.arange(4) if groups is None else groups).repeat(SIZE)
        result = pmc.loo({"sd": np.full((2, 20), 0.8)}, model, groups=groups)
        expected = compute_refits(0 * response, cov, data.ravel(), labels, df)
        np.testing.assert_allclose(result.elpd_i, expected, atol=1e-7)


def test_observed_car_outside_a_block_has_its_constant():
    data = np.array([DATA, DATA**2])
    with pm.Model() as model:
        mean = pm.math.exp(pm.Logistic("level") * np.linspace(0, 1, SIZE))
        pm.CAR("y", mean, W, 0.7, 2.0, observed=data)
    expected = stats.multivariate_normal(np.ones(SIZE), compute_car_covariance(W, 0.7, 2.0))
    result = pmc.loo({"level": np.zeros((2, 20))}, model)
    np.testing.assert_allclose(result.elpd_i, expected.logpdf(data))


def test_long_observed_walks_with_gaps_match_their_increments():
    data = np.random.default_rng(0).normal(size=(2, 5000)).cumsum(axis=1)
    data[:, 100:130] = data[0, -10:] = np.nan
    with pm.Model():
        pm.GaussianRandomWalk("y", 0.1, 1.2, init_dist=pm.Normal.dist(), observed=data)
        result = pmc.loo()
    for series, actual in zip(data, result.elpd_i, strict=True):
        (time,) = np.nonzero(~np.isnan(series))
        increments = stats.norm(0.1 * np.diff(time), 1.2 * np.diff(time) ** 0.5)
        expected = increments.logpdf(np.diff(series[time])).sum() + stats.norm.logpdf(series[0])
        assert actual == pytest.approx(expected)
