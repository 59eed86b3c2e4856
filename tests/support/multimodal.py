"""Multimodal models, and their log densities in SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats


def add_conjugate_term():
    """A conjugate part with evidence 1/2, so that the independence route applies."""
    pm.Poisson("count", pm.Gamma("rate", 1, 1), observed=0)


def simulate_sinusoids(periods, row_count, span, noise, seed=0):
    rng = np.random.default_rng(seed)
    time = np.sort(rng.uniform(0, span, row_count))
    waves = np.sin(2 * np.pi * time / np.array(periods)[:, None] + np.arange(len(periods))[:, None])
    return time, waves.sum(axis=0) + rng.normal(0, noise, row_count)


def build_sinusoid_model(time, y, count, noise=None):
    with pm.Model() as model:
        log_period = pm.Uniform("log_period", 0, 4, shape=count)
        amplitude = pm.Normal("amplitude", 0, 2, shape=(count, 2))
        mean = 0
        for index in range(count):
            phase = 2 * np.pi * time * pt.exp(-log_period[index])
            mean += amplitude[index, 0] * pt.sin(phase) + amplitude[index, 1] * pt.cos(phase)
        pm.Normal("y", mean, noise or pm.HalfNormal("noise", 1), observed=y)
    return model


def compute_sinusoid_logp(time, y, noise, log_period):
    """The joint density of ``y`` and each element of ``log_period``, for one sinusoid."""
    phase = 2 * np.pi * time * np.exp(-log_period)[:, None]
    design = np.stack([np.sin(phase), np.cos(phase)], axis=-1) / noise
    precision, projection = design.mT @ design + np.eye(2) / 4, design.mT @ (y / noise)
    explained = np.vecdot(projection, np.linalg.solve(precision, projection[..., None])[..., 0])
    constant = stats.norm(0, noise).logpdf(y).sum() - np.log(4)
    return constant + (explained - np.linalg.slogdet(4 * precision)[1]) / 2


def build_mixture_model(centres, widths, weights, prior_sd):
    """A normal prior under a likelihood that is a mixture of spherical normals.

    Returns the model, the posterior weight of each mode and the log evidence.
    """
    centres, widths = np.asarray(centres, dtype=float), np.asarray(widths, dtype=float)[:, None]
    with pm.Model() as model:
        x = pm.Normal("x", 0, prior_sd, shape=centres.shape[1])
        terms = -(((x - centres) / widths) ** 2) / 2 - np.log(widths * np.sqrt(2 * np.pi))
        pm.Potential("likelihood", pt.logsumexp(terms.sum(axis=1) + np.log(weights)))
        add_conjugate_term()
    log_mass = np.log(weights) + stats.norm(0, np.hypot(prior_sd, widths)).logpdf(centres).sum(1)
    return model, special.softmax(log_mass), special.logsumexp(log_mass) - np.log(2)


def build_location_model(prior, y, df, scale):
    """Student-t data around a location with the given prior."""
    with pm.Model() as model:
        pm.StudentT("y", df, mu=prior("location"), sigma=scale, observed=y)
        add_conjugate_term()
    return model


def build_ridge_model(row_count, t_statistic):
    """A t-test whose posterior is a curved ridge, and its log evidence."""
    residuals = np.linspace(-1, 1, row_count)
    y = residuals / residuals.std(ddof=1) + t_statistic / np.sqrt(row_count)
    with pm.Model() as model:
        noise = pt.sqrt(pm.InverseGamma("variance", 1e-3, 1e-3))
        pm.Normal("y", noise * pm.Cauchy("effect", 0, 0.7), noise, observed=y)
    # Given the variance, the sample mean is normal plus Cauchy, which is a Voigt profile.
    log_variance, step = np.linspace(-20, 40, 6001, retstep=True)
    sd = np.exp(log_variance / 2)
    logp = (
        stats.invgamma(1e-3, scale=1e-3).logpdf(sd**2)
        + log_variance
        + np.log(special.voigt_profile(y.mean(), sd / np.sqrt(row_count), 0.7 * sd))
        - (row_count - 1) * (np.log(2 * np.pi * sd**2) + 1 / sd**2) / 2
        - np.log(row_count) / 2
    )
    return model, special.logsumexp(logp) + np.log(step)
