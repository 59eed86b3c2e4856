"""Target densities with known moments and normalising constants. None is a PyMC model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from pymc_conjugate.samplers.adaptation import adapt_proposal
from pymc_conjugate.samplers.modes import find_modes
from pymc_conjugate.samplers.search import SearchProblem, draw_starts

LOG_CONSTANT = -7.5
COV = np.array([[4.0, 1.9, 0.0], [1.9, 1.0, 0.001], [0.0, 0.001, 1e-4]])


@dataclass
class Target:
    """A `TargetDensity` that integrates to ``exp(LOG_CONSTANT)``."""

    logpdf: Callable
    mean: np.ndarray
    variance: np.ndarray
    cost: float = 1e5
    amplification: float = 1.0

    def __call__(self, vectors, stage="", out=None):
        logp = np.empty(len(vectors)) if out is None else out
        with np.errstate(all="ignore"):
            logp[:] = np.nan_to_num(self.logpdf(vectors), nan=-np.inf, neginf=-np.inf)
        logp += LOG_CONSTANT
        return logp

    def compute_error_amplification(self, vectors):
        return np.full(len(vectors), self.amplification)

    def precondition_at(self, vector):
        self.amplification = 1.0


def make_correlated_normal():
    mean = np.array([1.0, -2.0, 30.0])
    return Target(stats.multivariate_normal(mean, COV).logpdf, mean, np.diag(COV))


def make_log_gamma():
    """Skewed axes, one with the long left tail of a log scale."""
    distribution = stats.loggamma([0.3, 4.0])
    return Target(lambda x: distribution.logpdf(x).sum(axis=1), *distribution.stats())


def make_banana():
    """A curved ridge: the second coordinate is normal around the square of the first."""

    def logpdf(x):
        return stats.norm.logpdf(x[:, 0]) + stats.norm.logpdf(x[:, 1], x[:, 0] ** 2, 0.5)

    return Target(logpdf, np.array([0.0, 1.0]), np.array([1.0, 2.25]))


def make_normal_mixture():
    centres, scales = np.array([[-6.0, 2.0], [0.0, -5.0], [7.0, 7.0]]), np.array([1.0, 0.1, 0.4])
    weights = np.array([0.5, 0.2, 0.3])

    def logpdf(x):
        terms = stats.norm.logpdf(x[:, None], centres, scales[:, None]).sum(axis=2)
        return special.logsumexp(terms + np.log(weights), axis=1)

    mean = weights @ centres
    return Target(logpdf, mean, weights @ ((centres - mean) ** 2 + scales[:, None] ** 2))


TARGETS = [make_correlated_normal, make_log_gamma, make_banana, make_normal_mixture]


def make_problem(target):
    dimension = len(target.mean)
    return SearchProblem(
        target, np.zeros(dimension), lambda rng, size: rng.normal(0, 5, (size, dimension))
    )


def adapt_to_target(target, rng):
    problem = make_problem(target)
    return adapt_proposal(problem, find_modes(target, draw_starts(problem, rng)), rng)
