"""Reshape a proposal by rejection sampling from a cheap surrogate of the target.

The surrogate is a least-squares fit to the log importance weights of a pilot run. As in the
rejection sampling chains of Tierney (1994, section 2.3.4), it need not be accurate or dominated:
the density of the surviving draws is known up to a constant, and the Metropolis step corrects it.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.samplers.fitting import compute_moments, factor_covariance
from pymc_conjugate.samplers.proposal import Proposal, solve_lower
from pymc_conjugate.samplers.weights import ImportanceSample

# The screened density is between these multiples of the original, before it is normalised.
_MIN_RATIO, _MAX_RATIO = 0.25, 2.0
_SCREENED_MASS = 0.998
_MAX_CUBIC_DIMENSION = 10
_KNOTS = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
_CHUNK_ELEMENTS = 2**17
_CANDIDATE_NANOSECONDS, _FEATURE_NANOSECONDS, _SETUP_NANOSECONDS = 300.0, 4.0, 3e6


@cache
def _list_monomials(dimension: int) -> np.ndarray:
    """Indices with axes (factor, monomial). Index ``dimension`` is the constant 1."""
    degree = 3 if dimension <= _MAX_CUBIC_DIMENSION else 2
    return np.array(list(combinations_with_replacement(range(dimension + 1), degree))).T


def _count_features(dimension: int) -> int:
    return _list_monomials(dimension).shape[1] + len(_KNOTS) * dimension + 1


@dataclass(frozen=True, eq=False)
class ScreenedProposal:
    """The draws of ``base`` that survive a random rejection step.

    The surrogate applies within ``max_distance`` of ``centre``, in the metric of ``cov_factor``.
    Beyond it the density is that of ``base``, so the tails are explored as often as before.
    ``mean_ratio`` estimates the normalising constant.
    """

    base: Proposal
    centre: np.ndarray
    cov_factor: np.ndarray
    max_distance: float
    coefficients: np.ndarray
    mean_ratio: float = 1.0

    def draw(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Independent draws with shape (size, dimension), and their log densities."""
        x, logq = np.zeros((0, self.base.dimension)), np.zeros(0)
        while len(x) < size:
            count = math.ceil(1.05 * (size - len(x)) * _MAX_RATIO / self.mean_ratio) + 50
            candidates, base_logq = self.base.draw(rng, count)
            ratio = self.compute_ratio(candidates, base_logq)
            is_kept = _MAX_RATIO * rng.random(count) < ratio
            x = np.concatenate([x, candidates[is_kept]])
            logq = np.append(logq, (base_logq + np.log(ratio / self.mean_ratio))[is_kept])
        return x[:size], logq[:size]

    def logq(self, x: np.ndarray) -> np.ndarray:
        """The log density at each row of ``x``, with the error of ``mean_ratio``."""
        base_logq = self.base.logq(x)
        return base_logq + np.log(self.compute_ratio(x, base_logq) / self.mean_ratio)

    def compute_ratio(self, x: np.ndarray, base_logq: np.ndarray) -> np.ndarray:
        """The unnormalised density over that of ``base``."""
        log_ratio = np.zeros(len(x))
        inside = np.flatnonzero(self.compute_distance(x) <= self.max_distance)
        for chunk in iterate_chunks(len(inside), _CHUNK_ELEMENTS / len(self.coefficients)):
            rows = inside[chunk]
            log_ratio[rows] = self.coefficients @ self.compute_features(x[rows], base_logq[rows])
        return np.exp(log_ratio.clip(math.log(_MIN_RATIO), math.log(_MAX_RATIO)))

    def compute_distance(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.linalg.norm(solve_lower(self.cov_factor, (x - self.centre).T), axis=0)

    def compute_features(self, x: np.ndarray, base_logq: np.ndarray) -> np.ndarray:
        """Monomials, a cubic spline along each axis and ``base_logq``, as (feature, row)."""
        offsets = (x - self.centre).T
        variables = np.vstack([solve_lower(self.cov_factor, offsets), np.ones(len(x))])
        first, *others = _list_monomials(len(offsets))
        monomials = variables.take(first, axis=0)
        for indices in others:
            monomials *= variables.take(indices, axis=0)
        scores = offsets / np.linalg.norm(self.cov_factor, axis=1, keepdims=True)
        # Each basis function points away from the centre, which keeps the regression well scaled.
        knots = _KNOTS[:, None, None]
        hinges = np.maximum((scores - knots) * np.copysign(1.0, knots), 0.0).reshape(-1, len(x))
        standardized_logq = base_logq + np.log(self.cov_factor.diagonal()).sum()
        return np.vstack([monomials, hinges * hinges * hinges, standardized_logq])


def estimate_screening_cost(sample: ImportanceSample) -> tuple[float, float]:
    """The nanoseconds of `screen_proposal`, and those that its result adds to each draw."""
    size, dimension = sample.x.shape
    feature_count = _count_features(dimension)
    evaluation_cost = _CANDIDATE_NANOSECONDS + _FEATURE_NANOSECONDS * feature_count
    fit_cost = size * (3 * evaluation_cost + feature_count**2 / 20)
    return _SETUP_NANOSECONDS + fit_cost, _MAX_RATIO * evaluation_cost


def screen_proposal(
    proposal: Proposal, sample: ImportanceSample, proposal_draws: np.ndarray
) -> ScreenedProposal:
    """Fit the surrogate to ``sample``, whose ``logp`` is normalised.

    ``proposal_draws``, from ``proposal``, give the normalising constant. A ``sample`` of zero
    variance raises ``np.linalg.LinAlgError``.
    """
    weights = sample.compute_weights()
    centre, cov = compute_moments(sample.x, weights)
    screened = ScreenedProposal(proposal, centre, factor_covariance(cov), math.inf, np.zeros(0))
    distance = screened.compute_distance(sample.x)
    max_distance = np.quantile(distance, _SCREENED_MASS, weights=weights, method="inverted_cdf")
    is_fitted = (distance <= max_distance) & (weights > 1e-12)
    (x, logp, _), root_weights = sample.take(is_fitted), np.sqrt(weights[is_fitted])
    logq = proposal.logq(x)
    features = screened.compute_features(x, logq) * root_weights
    # The ridge term resolves collinear features, and those that no draw reaches.
    gram = features @ features.T + 1e-6 * np.eye(len(features))
    coefficients = np.linalg.solve(gram, features @ (root_weights * (logp - logq)))
    screened = replace(screened, max_distance=max_distance, coefficients=coefficients)
    ratio = screened.compute_ratio(proposal_draws, proposal.logq(proposal_draws))
    return replace(screened, mean_ratio=ratio.mean())
