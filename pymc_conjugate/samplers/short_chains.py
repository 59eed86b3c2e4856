"""Tune the transitions of `split_hmc` in a pilot run, and run many short chains in one batch.

Chains that share a start form a superchain, and nested R-hat compares the superchains: Margossian,
Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman (2024), Bayesian Analysis.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import methodcaller
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.errors import MixingError
from pymc_conjugate.samplers.proposal import invert_transforms
from pymc_conjugate.samplers.split_hmc import (
    Conditional,
    Kernel,
    State,
    Target,
    make_state,
    update_hyperparameters,
    update_scores,
)
from pymc_conjugate.threads import map_in_threads, spawn_generators

_MAX_STEP_COUNT = 24
_MAX_AUTOCORRELATION_TIME = 60.0
_TARGET_ACCEPTANCE, _MIN_ACCEPTANCE = 0.7, 0.25
_MIN_HYPERPARAMETER_ACCEPTANCE = 0.3
# It cancels the autocorrelation from a few rejections, and adds little to that of squares.
_ANTITHETIC_CORRELATION = -0.25
_STAGE_LENGTH, _MAX_STAGE_COUNT = 6, 8
_MIN_CHAIN_COUNT, _MAX_CHAIN_COUNT = 16, 128
# The interpreter's overhead for one density or force, whatever the number of chains.
_CALL_NANOSECONDS = 4e5
# The estimated work of a run from which its chains form two batches, and four, for threads.
_BATCH_THRESHOLD_NANOSECONDS = 4e8, 1e10
# The estimated work of a batch between two reports.
_REPORT_NANOSECONDS = 5e7
_MIN_SUPERCHAIN_COUNT = 4
_START_SD, _MAX_RELAXATION_COUNT = 0.7, 10
_MAX_MONITORED_SCORES = 64
# The fractions of the draws that should be effective, and that must be.
_TARGET_EFFICIENCY, _MIN_EFFICIENCY = 0.4, 0.29
_MIN_DIAGNOSED_LENGTH = 8
_MAX_ATTEMPTS = 4
_FALSE_ALARM_PROBABILITY = 1e-4
# A distance in scales of the proposal, and the largest density there relative to the centre's.
_TAIL_DISTANCE, _MAX_TAIL_DENSITY, _TAIL_CHAIN_COUNT = 6.0, 2e-3, 4

type Reporter = Callable[[str, int, int], None]
"""Receives the name of a stage, the number of completed steps, and their total."""


def _ignore_progress(stage: str, completed: int, total: int) -> None:
    """The default `Reporter`."""


class Tuning(NamedTuple):
    """A kernel, with the longest autocorrelation time that the pilot run measured, in sweeps."""

    kernel: Kernel
    autocorrelation_time: float

    @property
    def thinning(self) -> int:
        return math.ceil(self.autocorrelation_time * _TARGET_EFFICIENCY)

    @property
    def warmup_length(self) -> int:
        """The sweeps after which the initial bias has fallen by about ``exp(-6)``."""
        return 3 + math.ceil(3 * self.autocorrelation_time)

    @property
    def evaluations_per_draw(self) -> int:
        return self.thinning * (self.kernel.step_count + 2)

    @property
    def evaluations_per_effective_draw(self) -> float:
        return self.autocorrelation_time * (self.kernel.step_count + 2)


class Sweep[C: Conditional](NamedTuple):
    """The state after both updates, and the acceptance probability of each.

    ``score_acceptance`` has shape (group, chain), with one group if all scores move together.
    """

    state: State[C]
    hyperparameter_acceptance: np.ndarray
    score_acceptance: np.ndarray


def run_sweep[C: Conditional](
    target: Target[C], state: State[C], kernel: Kernel, rng: np.random.Generator
) -> Sweep[C]:
    state, score_acceptance = update_scores(state, kernel, rng)
    state, hyperparameter_acceptance = update_hyperparameters(target, state, kernel, rng)
    return Sweep(state, hyperparameter_acceptance, score_acceptance)


def _draw_starts(
    target: Target, kernel: Kernel, rng: np.random.Generator, count: int
) -> tuple[np.ndarray, np.ndarray]:
    sd = _START_SD if kernel.step_count else 1.0
    return kernel.draw_vectors(rng, count), rng.normal(0, sd, (target.size, count))


def _start_chains[C: Conditional](
    target: Target[C],
    kernel: Kernel,
    rng: np.random.Generator,
    vectors: np.ndarray,
    scores: np.ndarray,
) -> State[C]:
    state = make_state(target, vectors, scores)
    if not (is_valid := np.isfinite(state.logp)).all():
        vectors = np.where(is_valid[:, None], vectors, kernel.centre)
        state = make_state(target, vectors, scores * is_valid)
    if state.group_logp is not None:
        return state
    # A normal draw can lie where the true tail is far lighter, and only short steps are stable.
    time_scale, elapsed = np.ones(len(vectors)), np.zeros(len(vectors))
    for _ in range(_MAX_RELAXATION_COUNT):
        previous, (state, _) = state, update_scores(state, kernel, rng, time_scale)
        is_accepted = state.logp != previous.logp
        elapsed += is_accepted * time_scale
        time_scale = np.where(is_accepted, np.minimum(2 * time_scale, 1.0), time_scale / 3)
        if elapsed.min() > 0.3:
            break
    return state


def _select_monitored(state: State) -> np.ndarray:
    """Return the quantities whose mixing is diagnosed, with shape (chain, quantity)."""
    stride = math.ceil(len(state.scores) / _MAX_MONITORED_SCORES)
    return np.column_stack([state.vectors, state.logp, state.scores[::stride].T])


def estimate_autocorrelation_times(draws: np.ndarray) -> np.ndarray:
    """Return the time of each quantity, from stationary draws with axes (draw, chain, quantity).

    Autocorrelations are taken about the mean of all chains, so short chains do not bias them. Those
    beyond a third of the length are extrapolated geometrically.
    """
    deviations = draws - draws.mean(axis=(0, 1))
    lags = np.arange(1, max(min(len(draws) // 3, 40), 1) + 1)
    variogram = np.array(
        [((deviations[k:] - deviations[:-k]) ** 2).mean(axis=(0, 1)) for k in lags]
    )
    correlations = 1 - variogram / (2 * (deviations**2).mean(axis=(0, 1)))
    correlations = np.minimum.accumulate(np.nan_to_num(correlations, nan=1.0).clip(0.0, 0.999))
    decay = correlations[-1] ** (1 / lags[-1])
    return 1 + 2 * (correlations.sum(axis=0) + correlations[-1] * decay / (1 - decay))


def compute_nested_rhat(draws: np.ndarray) -> np.ndarray:
    """Return nested R-hat of draws with axes (draw, superchain, chain, quantity)."""
    means = draws.mean(axis=0)
    within = means.var(axis=1, ddof=1) + draws.var(axis=0, ddof=min(len(draws) - 1, 1)).mean(axis=1)
    return np.sqrt(1 + means.mean(axis=1).var(axis=0, ddof=1) / within.mean(axis=0))


def _has_converged(draws: np.ndarray) -> bool:
    """Whether superchains differ by no more than 1.01 in nested R-hat, or than their chains do."""
    _, superchain_count, chain_count, quantity_count = draws.shape
    means = draws.mean(axis=0)
    ratio = chain_count * means.mean(axis=1).var(axis=0, ddof=1) / means.var(axis=1, ddof=1).mean(0)
    degrees = superchain_count - 1, superchain_count * (chain_count - 1)
    limit = scipy.special.fdtri(*degrees, 1 - _FALSE_ALARM_PROBABILITY / quantity_count)
    return bool(np.all((compute_nested_rhat(draws) < 1.01) | (ratio < limit)))


def _choose_chain_count(target: Target, useful_sweeps: float, warmup_length: int) -> int:
    """Balance the overhead of each call against the warm-up of each chain."""
    count = math.sqrt(useful_sweeps * _CALL_NANOSECONDS / (warmup_length * target.cost))
    return int(np.clip(count, _MIN_CHAIN_COUNT, _MAX_CHAIN_COUNT))


def tune_kernel(
    target: Target, kernel: Kernel, rng: np.random.Generator, report: Reporter = _ignore_progress
) -> Tuning:
    """Adapt ``kernel`` in a bounded number of sweeps, or raise `MixingError`."""
    chain_count = min(_choose_chain_count(target, 1000, 4 * _STAGE_LENGTH), 64)
    state = _start_chains(target, kernel, rng, *_draw_starts(target, kernel, rng, chain_count))
    history: list[np.ndarray] = []
    dimension = len(kernel.centre)
    for stage in range(_MAX_STAGE_COUNT):
        report("Pilot run", stage, _MAX_STAGE_COUNT)
        hyperparameter_acceptance, group_acceptance = 0.0, np.zeros(1)
        for _ in range(_STAGE_LENGTH):
            state = (sweep := run_sweep(target, state, kernel, rng)).state
            hyperparameter_acceptance += sweep.hyperparameter_acceptance.mean() / _STAGE_LENGTH
            group_acceptance = group_acceptance + sweep.score_acceptance.mean(1) / _STAGE_LENGTH
            history.append(_select_monitored(state))
        score_acceptance = group_acceptance.min()
        draws = np.array(history[max(len(history) // 3, 2) :])
        times = estimate_autocorrelation_times(draws)
        # The worst of many noisy estimates is biased upwards, so the scores contribute a quantile.
        time = max(times[: dimension + 1].max(), np.quantile(times[dimension + 1 :], 0.9))
        # The group with the most rejections is seldom among the monitored ones.
        time = max(time, 2 / max(score_acceptance, 0.05) - 1)
        previous, kernel = kernel, _refit_proposal(kernel, draws[..., :dimension], time)
        if kernel.step_count and score_acceptance < _TARGET_ACCEPTANCE:
            # The energy error is proportional to the squared step size.
            error_ratio = scipy.special.ndtri(max(score_acceptance, 0.05) / 2) / -0.28
            step_count = max(round(kernel.step_count * error_ratio**0.5), kernel.step_count + 1)
            kernel = kernel._replace(step_count=min(step_count, _MAX_STEP_COUNT))
        if stage and hyperparameter_acceptance < _MIN_HYPERPARAMETER_ACCEPTANCE:
            kernel = kernel._replace(correlation=math.sqrt((1 + kernel.correlation**2) / 2))
        is_unchanged = (previous.correlation, previous.step_count) == (
            kernel.correlation,
            kernel.step_count,
        )
        if stage and is_unchanged and len(draws) * chain_count > 60 * time:
            break
    report("Pilot run", _MAX_STAGE_COUNT, _MAX_STAGE_COUNT)
    if score_acceptance < _MIN_ACCEPTANCE or not np.isfinite(state.logp).all():
        raise MixingError(
            f"the Gaussian approximation is poor: {score_acceptance:.0%} of the pilot run's "
            "proposals for the effects were accepted"
        )
    if not time < _MAX_AUTOCORRELATION_TIME:
        raise MixingError(f"the pilot run mixed slowly, with an autocorrelation time of {time:.0f}")
    if np.any(_estimate_tail_densities(target, state, kernel) > _MAX_TAIL_DENSITY):
        raise MixingError("the posterior has a heavier tail than the proposal")
    if time * _TARGET_EFFICIENCY <= 1 and not kernel.correlation:
        kernel = kernel._replace(correlation=_ANTITHETIC_CORRELATION)
    return Tuning(kernel, float(time))


def _estimate_tail_densities(target: Target, state: State, kernel: Kernel) -> np.ndarray:
    """Return the relative density at `_TAIL_DISTANCE` in both directions of each proposal axis.

    Short chains seldom propose such points, so their diagnostics do not detect a heavy tail. Each
    estimate is a mean of density ratios at the scores of a few chains, so it is seldom too large.
    """
    dimension = len(kernel.centre)
    base_values = invert_transforms(state.vectors, kernel.transforms)
    standard = np.linalg.solve(kernel.scale_factor, (base_values - kernel.centre).T)
    logp = state.logp + kernel.compute_log_jacobian(base_values)
    ratios = np.empty((2, dimension, _TAIL_CHAIN_COUNT))
    indices = np.indices(ratios.shape).reshape(3, -1)
    for chunk in iterate_chunks(ratios.size, len(logp)):
        side, axis, chain = indices[:, chunk]
        start = standard[axis, chain]
        offsets = (_TAIL_DISTANCE * (2 * side - 1) - start) * kernel.scale_factor[:, axis]
        probes = base_values[chain] + offsets.T
        probed = make_state(target, kernel.apply_transforms(probes), state.scores[:, chain])
        log_ratio = probed.logp + kernel.compute_log_jacobian(probes) - logp[chain]
        ratios[side, axis, chain] = np.exp(log_ratio - start**2 / 2)
    return ratios.mean(axis=-1)


def _refit_proposal(kernel: Kernel, vectors: np.ndarray, autocorrelation_time: float) -> Kernel:
    """Move the Student-t towards the moments of ``vectors``, as far as they differ beyond noise."""
    if not (dimension := len(kernel.centre)):
        return kernel
    vectors = invert_transforms(vectors.reshape(-1, dimension), kernel.transforms)
    standard = np.linalg.solve(kernel.scale_factor, (vectors - kernel.centre).T)
    effective_count, identity = max(len(vectors) / autocorrelation_time, 16), np.eye(dimension)

    def shrink(difference: np.ndarray, noise_count: int) -> np.ndarray:
        """James and Stein's estimator, with a margin of one standard deviation of the noise."""
        noise = (noise_count + np.sqrt(2 * noise_count)) / effective_count
        return np.clip(1 - noise / np.sum(difference**2), 0.0, 0.9) * difference

    mean = shrink(standard.mean(axis=1), dimension)
    deviations = standard - mean[:, None]
    covariance = deviations @ deviations.T / len(vectors)
    scale = identity + shrink(covariance - identity, dimension * (dimension + 1))
    return kernel._replace(
        centre=kernel.centre + kernel.scale_factor @ mean,
        scale_factor=kernel.scale_factor @ np.linalg.cholesky(scale),
    )


class Layout(NamedTuple):
    """Each output chain is ``segment_count`` short chains, joined end to end.

    The short chains advance in ``batch_count`` batches, each of which may have its own thread.
    """

    chain_count: int
    segment_count: int
    segment_length: int
    batch_count: int = 1

    @property
    def superchain_count(self) -> int:
        return self.chain_count * math.ceil(_MIN_SUPERCHAIN_COUNT / self.chain_count)


def choose_layout(target: Target, tuning: Tuning, chain_count: int, draw_count: int) -> Layout:
    """Return a layout with at least ``draw_count`` draws in each of ``chain_count`` chains."""
    work = chain_count * draw_count * tuning.evaluations_per_draw * target.cost
    batch_count = 2 ** sum(work > x for x in _BATCH_THRESHOLD_NANOSECONDS)
    total = _choose_chain_count(
        target, batch_count * chain_count * draw_count * tuning.thinning, tuning.warmup_length
    )
    superchain_count = Layout(chain_count, 0, 0).superchain_count
    segment_count = max(total // superchain_count, 2) * superchain_count // chain_count
    length = max(math.ceil(draw_count / segment_count), _MIN_DIAGNOSED_LENGTH)
    return Layout(chain_count, segment_count, length, batch_count)


type Recorder[C: Conditional] = Callable[[slice, int, Sweep[C]], None]
"""Receives, on any thread, the indices of some short chains, the index of a draw, and that draw."""


@dataclass(eq=False)
class _Batch[C: Conditional]:
    """Short chains that advance together, and the monitored quantities of their draws."""

    target: Target[C]
    kernel: Kernel
    chains: slice
    rng: np.random.Generator
    state: State[C]
    history: list[np.ndarray] = field(default_factory=list)

    def advance(self, indices: range, thinning: int, recorder: Recorder[C] | None) -> None:
        """Make the draws with these ``indices``. Without ``recorder``, they are warm-up."""
        for index in indices:
            for _ in range(thinning):
                sweep = run_sweep(self.target, self.state, self.kernel, self.rng)
                self.state = sweep.state
            if recorder:
                recorder(self.chains, index, sweep)
                self.history.append(_select_monitored(self.state))


def _start_batches[C: Conditional](
    target: Target[C], kernel: Kernel, layout: Layout, rng: np.random.Generator
) -> list[_Batch[C]]:
    total = layout.chain_count * layout.segment_count
    vectors, scores = _draw_starts(target, kernel, rng, layout.superchain_count)
    superchain = np.arange(total) * layout.superchain_count // total
    batches, batch_size = [], math.ceil(total / layout.batch_count)
    for chains, generator in zip(
        iterate_chunks(total, batch_size), spawn_generators(rng), strict=False
    ):
        starts = vectors[superchain[chains]], scores.take(superchain[chains], axis=1)
        state = _start_chains(target, kernel, generator, *starts)
        batches.append(_Batch(target, kernel, chains, generator, state))
    return batches


def run_short_chains[C: Conditional](
    target: Target[C],
    tuning: Tuning,
    layout: Layout,
    rng: np.random.Generator,
    recorder: Recorder[C],
    report: Reporter = _ignore_progress,
    thin_draws: Callable[[], None] | None = None,
) -> int:
    """Pass each draw to ``recorder``, and return the number of draws in each short chain.

    If the chains fail their diagnostics, they continue with more thinning, and the indices start
    again from 0. If they only narrowly fail, ``thin_draws`` moves the draws with odd indices to the
    front instead. A KeyboardInterrupt returns the count so far, and propagates if that is 0.
    """
    thinning, length = tuning.thinning, layout.segment_length
    total, superchain_count = layout.chain_count * layout.segment_count, layout.superchain_count
    batches = _start_batches(target, tuning.kernel, layout, rng)
    call_nanoseconds = _CALL_NANOSECONDS + target.cost * total / len(batches)
    sweeps_per_report = _REPORT_NANOSECONDS / call_nanoseconds / (tuning.kernel.step_count + 2)

    def run_stage(stage: str, count: int, thinning: int, recorder: Recorder[C] | None) -> None:
        start = len(batches[0].history)
        for chunk in iterate_chunks(count - start, sweeps_per_report / thinning):
            indices = range(start + chunk.start, start + chunk.stop)
            list(map_in_threads(methodcaller("advance", indices, thinning, recorder), batches))
            report(stage, indices.stop, count)

    run_stage("Warm-up", tuning.warmup_length, 1, None)
    for _ in range(_MAX_ATTEMPTS):
        try:
            run_stage("Sampling", length, thinning, recorder)
        except KeyboardInterrupt:
            if not (count := min(len(batch.history) for batch in batches)):
                raise
            return count
        draws = np.concatenate([batch.history for batch in batches], axis=1)
        time = estimate_autocorrelation_times(draws).max()
        # Few draws estimate the time too noisily to reject a run on it.
        max_time = (1 + 5 / math.sqrt(length * total)) / _MIN_EFFICIENCY
        has_converged = _has_converged(draws.reshape(length, superchain_count, -1, draws.shape[-1]))
        if has_converged and time < max_time:
            return length
        if not time * thinning < 2 * _MAX_AUTOCORRELATION_TIME:
            break
        if thin_draws and has_converged and time < 2 * max_time:
            thin_draws()
            kept, thinning = slice(1, None, 2), 2 * thinning
        else:
            kept = slice(0)
            thinning = max(math.ceil(thinning * time * _TARGET_EFFICIENCY), thinning + 1)
        for batch in batches:
            batch.history = batch.history[kept]
    raise MixingError("the chains mixed far more slowly than in the pilot run")
