"""Posteriors by quadrature, and a comparison that allows for Monte Carlo error."""

import arviz as az
import numpy as np
from scipy import special, stats

from tests.support.models import EFFECT, ERROR

LEVELS = np.array([0.02, 0.25, 0.5, 0.75, 0.98])


def assert_mean(draws, expected):
    assert abs(np.mean(draws) - expected) < 4.5 * az.mcse(np.asarray(draws, float), method="mean")


def assert_matches_density(draws, grid, log_density):
    """Compare (chain, draw) values with a density on an even grid, at five quantiles."""
    mass = special.softmax(log_density)
    for level, quantile in zip(
        LEVELS, np.interp(LEVELS, mass.cumsum() - mass / 2, grid), strict=True
    ):
        assert_mean(np.asarray(draws) < quantile, level)


def compute_schools_posterior():
    """A grid of log tau, its joint density with the data, and theta's conditional moments."""
    grid = np.linspace(-14, 8, 2000)
    tau = np.exp(grid)
    prior = 25 + tau[:, None, None] ** 2 * np.eye(8)
    total = prior + np.diag(ERROR**2)
    gain, precision = prior @ np.linalg.inv(total), np.linalg.inv(total)
    logp = -(np.linalg.slogdet(2 * np.pi * total)[1] + precision @ EFFECT @ EFFECT) / 2
    return (
        grid,
        logp + stats.halfcauchy(scale=5).logpdf(tau) + grid,
        gain @ EFFECT,
        prior - gain @ prior,
    )


def assert_schools_posterior(idata):
    """Check the joint distribution: theta is standard normal once whitened given tau."""
    grid, logp, mean, cov = compute_schools_posterior()
    posterior, mass = idata.posterior, special.softmax(logp)
    assert_matches_density(np.log(posterior["tau"]), grid, logp)
    for school in range(8):
        assert_mean(posterior["theta"][..., school], mass @ mean[:, school])
    contrast, nearest = np.eye(8)[0] - np.eye(8)[2], np.searchsorted(grid, np.log(posterior["tau"]))
    whitened = (posterior["gap"] - (mean @ contrast)[nearest]) / np.sqrt(cov @ contrast @ contrast)[
        nearest
    ]
    assert stats.kstest(np.ravel(whitened), "norm").pvalue > 1e-4
