"""Small mixed models, and their marginal likelihoods by quadrature of SciPy's densities."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import special, stats


class Likelihood(NamedTuple):
    declare: Callable
    compute_logp: Callable
    simulate: Callable


POISSON = Likelihood(
    lambda eta, y: pm.Poisson("y", pm.math.exp(eta), observed=y),
    lambda eta, y: y * eta - np.exp(eta) - special.gammaln(y + 1),
    lambda eta, rng: rng.poisson(np.exp(eta)),
)
BERNOULLI = Likelihood(
    lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y),
    lambda eta, y: special.log_expit(np.where(y, eta, -eta)),
    lambda eta, rng: rng.binomial(1, special.expit(eta)),
)


class RandomIntercepts:
    """``effect ~ Normal(mean, scale)``, with a normal prior on ``mean`` and on ``log(scale)``."""

    def __init__(self, likelihood, group_sizes, mean, scale, seed=0):
        rng, self.likelihood = np.random.default_rng(seed), likelihood
        self.mean, self.scale, self.group_count = mean, scale, len(group_sizes)
        self.group = rng.permutation(np.repeat(np.arange(self.group_count), group_sizes))
        self.y = likelihood.simulate(rng.normal(mean, scale, self.group_count)[self.group], rng)
        self.effects = mean + scale * np.linspace(-9, 9, 901)
        standard = np.linspace(-4.5, 4.5, 61)
        self.means = np.repeat(mean + 0.5 * standard, len(standard))
        self.scales = np.tile(scale * np.exp(0.2 * standard), len(standard))
        log_prior = special.log_softmax(stats.norm.logpdf(standard))
        self._log_prior = np.add.outer(log_prior, log_prior).ravel()
        self._effect_prior = special.softmax(
            -0.5 * ((self.effects[:, None] - self.means) / self.scales) ** 2, axis=0
        )
        self.row_logp = likelihood.compute_logp(self.effects, self.y[:, None])

    def build_model(self, is_centred=False):
        with pm.Model() as model:
            mean = pm.Normal("mean", self.mean, 0.5)
            scale = pm.LogNormal("scale", np.log(self.scale), 0.2)
            if is_centred:
                effect = pm.Normal("effect", mean, scale, shape=self.group_count)
            else:
                effect = mean + scale * pm.Normal("z", shape=self.group_count)
            self.likelihood.declare(effect[self.group], self.y)
        return model

    def _compute_group_likelihoods(self, is_kept=True):
        membership = (self.group == np.arange(self.group_count)[:, None]) & is_kept
        return np.exp(membership @ self.row_logp)

    def _compute_log_joint(self, is_kept=True):
        marginals = self._compute_group_likelihoods(is_kept) @ self._effect_prior
        return self._log_prior + np.log(marginals + 1e-300).sum(axis=0)

    def compute_log_evidence(self, is_kept=True):
        """Return the log marginal likelihood of the rows where ``is_kept`` is true."""
        return special.logsumexp(self._compute_log_joint(is_kept))

    def draw_posterior(self, size, seed=0):
        """Return independent draws of the posterior on the grid, for both parameterisations."""
        rng = np.random.default_rng(seed)
        index = rng.choice(len(self.means), size, p=special.softmax(self._compute_log_joint()))
        effect, spacing = np.empty((size, self.group_count)), self.effects[1] - self.effects[0]
        prior = self._effect_prior[:, index]
        for group, likelihood in enumerate(self._compute_group_likelihoods()):
            cdf = (prior * likelihood[:, None]).cumsum(axis=0)
            effect[:, group] = self.effects[(cdf < cdf[-1] * rng.random(size)).sum(axis=0)]
        effect += spacing * rng.uniform(-0.5, 0.5, effect.shape)
        mean, scale = self.means[index], self.scales[index]
        z = (effect - mean[:, None]) / scale[:, None]
        draws = {"mean": mean, "scale": scale, "effect": effect, "z": z}
        return {name: x.reshape(2, -1, *x.shape[1:]) for name, x in draws.items()}
