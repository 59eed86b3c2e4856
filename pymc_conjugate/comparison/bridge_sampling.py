"""The normalising constant of a `split_hmc.Target`, by bridge sampling over annealed paths.

The reference is standard normal in the scores and Student-t in the hyperparameters. Draws from it
are annealed towards the posterior, and posterior draws towards it: Neal (2001), Statistics and
Computing 11(2). The optimal bridge of Meng and Wong (1996), Statistica Sinica 6(4), combines both
sets of weights. Its terms are bounded, so the standard error exists even if the posterior has
heavier tails than the reference.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_conjugate.collapsed.evidence import Evidence
from pymc_conjugate.errors import MixingError
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.samplers.short_chains import Sweep, Tuning, choose_layout, run_short_chains
from pymc_conjugate.samplers.split_hmc import Kernel, State, Target, make_state, update_scores

_DEGREES_OF_FREEDOM, _REFERENCE_DRAW_COUNT = 8.0, 2000
_CHAIN_COUNT, _MIN_PATH_COUNT, _PILOT_PATH_COUNT = 4, 500, 48
_STEP_COUNTS = 1, 3, 9, 27, 81, 243
# The interquartile range of the log weights at which more paths gain more than longer ones.
_MAX_WEIGHT_RANGE = 3.0
# The effective number of paths in the overlap of both directions, for a nearly normal error.
_MIN_OVERLAP_COUNT = 30


class _Reference(NamedTuple):
    """The distribution of ``centre + factor @ x``, where ``x`` has independent t elements."""

    centre: np.ndarray
    factor: np.ndarray

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        standard = rng.standard_t(_DEGREES_OF_FREEDOM, (size, len(self.centre)))
        return self.centre + standard @ self.factor.T

    def compute_logp(self, vectors: np.ndarray) -> np.ndarray:
        standard = np.linalg.solve(self.factor, (vectors - self.centre).T)
        logp = scipy.stats.t.logpdf(standard, _DEGREES_OF_FREEDOM).sum(axis=0)
        return logp - np.log(self.factor.diagonal()).sum()


class _TemperedConditional(NamedTuple):
    """The standard normal density, times the target's ratio to it raised to ``power``."""

    conditional: Any
    power: float

    def compute_logp(self, scores: np.ndarray) -> np.ndarray:
        normal_logp = _compute_normal_logp(scores)
        return normal_logp + self.power * (self.conditional.compute_logp(scores) - normal_logp)

    def compute_force(self, scores: np.ndarray) -> np.ndarray:
        return self.power * self.conditional.compute_force(scores)

    @property
    def labels(self) -> np.ndarray:
        return self.conditional.labels

    def compute_group_logp(self, scores: np.ndarray) -> np.ndarray:
        logp = self.power * self.conditional.compute_group_logp(scores)
        normal_logp = -(scores**2 + LOG_2PI) / 2
        return logp + (1 - self.power) * (
            build_scatter_matrix(self.labels, len(logp)) @ normal_logp
        )


def _compute_normal_logp(scores: np.ndarray) -> np.ndarray:
    return -(np.einsum("ij,ij->j", scores, scores) + len(scores) * LOG_2PI) / 2


def estimate_log_normalizer(
    target: Target, tuning: Tuning, rng: np.random.Generator, draws: int
) -> tuple[Evidence, State]:
    """Return the estimate from about ``draws`` annealing steps, and the chains' last state.

    Raises `MixingError` if too few paths of the two directions have similar weights.
    """
    kernel = tuning.kernel
    vectors = kernel.draw_vectors(rng, _REFERENCE_DRAW_COUNT)
    centre = vectors.mean(axis=0)
    covariance = (vectors - centre).T @ (vectors - centre) / len(vectors)
    reference = _Reference(centre, np.linalg.cholesky(0.8 * covariance))
    powers = _choose_powers(target, kernel, np.median(vectors, axis=0), rng)
    path_count = max(draws // (2 * len(powers) + 2), _MIN_PATH_COUNT)
    layout = choose_layout(target, tuning, _CHAIN_COUNT, path_count // _CHAIN_COUNT)
    layout = layout._replace(batch_count=1)  # The paths share one generator.
    log_weights: dict[int, list[np.ndarray]] = {}
    last_state: list[State] = []

    def record_paths(_: slice, index: int, sweep: Sweep) -> None:
        last_state[:] = [sweep.state]
        start = _draw_state(target, reference.draw(rng, len(sweep.state.logp)), rng)
        log_weights[index] = [
            _anneal_scores(state, kernel, schedule, rng) - reference.compute_logp(state.vectors)
            for state, schedule in [(start, powers), (sweep.state, powers[::-1])]
        ]

    if run_short_chains(target, tuning, layout, rng, record_paths) < layout.segment_length:
        raise KeyboardInterrupt
    forward, reverse = np.stack(list(log_weights.values()), axis=1)
    return solve_bridge(forward, reverse), last_state[0]


def _draw_state(target: Target, vectors: np.ndarray, rng: np.random.Generator) -> State:
    return make_state(target, vectors, rng.standard_normal((target.size, len(vectors))))


def _choose_powers(
    target: Target, kernel: Kernel, vector: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the fewest intermediate powers that give similar log weights at ``vector``."""
    state = _draw_state(target, np.tile(vector, (_PILOT_PATH_COUNT, 1)), rng)
    for step_count in _STEP_COUNTS:
        powers = np.arange(1, step_count) / step_count
        if scipy.stats.iqr(_anneal_scores(state, kernel, powers, rng)) < _MAX_WEIGHT_RANGE:
            return powers
    raise MixingError(
        f"the Gaussian approximation is too poor to be annealed in {_STEP_COUNTS[-1]} steps"
    )


def _anneal_scores(
    state: State, kernel: Kernel, powers: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each path's log weight, after one update at each of the equally spaced ``powers``."""
    conditional, scores = state.conditional, state.scores
    total = log_ratio = state.logp - _compute_normal_logp(scores)
    for power in powers:
        tempered: Any = _TemperedConditional(conditional, power)
        logp = _compute_normal_logp(scores) + power * log_ratio
        group_logp = None if state.group_logp is None else tempered.compute_group_logp(scores)
        state, _ = update_scores(
            State(state.vectors, scores, tempered, logp, group_logp), kernel, rng
        )
        scores = state.scores
        log_ratio = (state.logp - _compute_normal_logp(scores)) / power
        total = total + log_ratio
    return total / (len(powers) + 1)


def solve_bridge(forward: np.ndarray, reverse: np.ndarray) -> Evidence:
    """Combine log weights of shape (draw, chain), from the reference and from the posterior.

    The chains are independent, so the variance of their means includes any autocorrelation.
    """

    def compute_terms(log_normalizer: float) -> np.ndarray:
        return scipy.special.expit([forward - log_normalizer, log_normalizer - reverse])

    # At the root, as many forward paths are classified as reverse ones as the converse.
    lower, upper = reverse.min() - 50, max(forward.max(), reverse.max()) + 50
    root = scipy.optimize.brentq(lambda x: np.subtract(*compute_terms(x)).sum(), lower, upper)
    terms = compute_terms(root)
    if not (slope := (terms * (1 - terms)).sum()) > _MIN_OVERLAP_COUNT:
        raise MixingError("the posterior draws hardly overlap the Gaussian approximation")
    variance = terms[0].size * terms[0].var() + terms.shape[2] * terms[1].sum(axis=0).var(ddof=1)
    return Evidence(root, np.sqrt(variance) / slope)
