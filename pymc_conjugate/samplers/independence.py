"""The independence Metropolis-Hastings sampler (Tierney 1994).

All proposals are known before any is accepted, so the density is evaluated in large batches.
The proposal is fixed while the chains run, which makes them exact Markov chains.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_conjugate.errors import CostLimitError, MixingError
from pymc_conjugate.samplers.adaptation import ProposalAdaptation, check_proposal
from pymc_conjugate.samplers.pilot import confirm_pilot
from pymc_conjugate.samplers.proposal import Proposal
from pymc_conjugate.samplers.screening import (
    ScreenedProposal,
    estimate_screening_cost,
    screen_proposal,
)
from pymc_conjugate.samplers.thinning import MAX_THINNING, Thinning, estimate_thinning
from pymc_conjugate.samplers.weights import ImportanceSample, Source, compute_capped_ratio

_WARMUP_DRAWS = 20
_MAX_ATTEMPTS = 4
# NUTS takes seconds to compile, and then the work of this many proposals for each draw.
_COMPILE_NANOSECONDS, _PROPOSALS_PER_DRAW = 2e9, 12
# The time to analyse a model and build its result, and to make a proposal and accept or reject it.
_SETUP_NANOSECONDS, _STEP_NANOSECONDS = 3e7, 1500.0
# About the least that screening achieves, because it does not apply to the tails.
_SCREENED_AUTOCORRELATION_TIME = 1.1


class Chains(NamedTuple):
    """Draws with the chains concatenated, and the fraction of accepted proposals for each draw.

    After a KeyboardInterrupt, the counts of chains and draws can be below those requested.
    """

    x: np.ndarray
    logp: np.ndarray
    acceptance_rate: np.ndarray
    chain_count: int


def run_chains(
    pilot: ProposalAdaptation,
    rng: np.random.Generator,
    chain_count: int,
    draw_count: int,
    *,
    starts: np.ndarray | None = None,
    has_cost_limit: bool = False,
    draw_cost: float = 0.0,
) -> Chains:
    """Run chains that are thinned so that at least half of their draws are effective.

    They are thinned further while that raises the effective draws per second. ``draw_cost`` is the
    estimated nanoseconds that the caller then spends on each draw.

    The search for modes is first repeated with ``rng`` and from the unconstrained vectors
    ``starts``. With ``has_cost_limit``, a run slower than NUTS raises `CostLimitError`.
    A KeyboardInterrupt returns the draws so far, and propagates if there are none.
    """
    pilots = confirm_pilot(pilot, rng, starts, chain_count)
    size = chain_count * (_WARMUP_DRAWS + draw_count)
    budget = _PROPOSALS_PER_DRAW + _COMPILE_NANOSECONDS / (size * pilot.density.cost)
    # NUTS is no better than this sampler at moving between modes.
    if not has_cost_limit or len(pilots) > 1 or len(pilots[0].modes) > 1:
        budget = math.inf
    setup_cost = _SETUP_NANOSECONDS + len(pilot.history.x) * pilot.density.cost
    overhead = setup_cost / size + draw_cost
    if len(pilots) == 1:
        return _run_with_shared_proposal(pilots[0], rng, chain_count, draw_count, budget, overhead)
    runs: list[Chains] = []
    with suppress(KeyboardInterrupt):
        for chain_pilot in pilots:
            run = _run_with_shared_proposal(chain_pilot, rng, 1, draw_count, budget, overhead)
            if len(run.x) == draw_count or not runs:
                runs.append(run)
            if len(run.x) < draw_count:
                break
    if not runs:
        raise KeyboardInterrupt
    x, logp, acceptance_rate = (np.concatenate([run[field] for run in runs]) for field in range(3))
    return Chains(x, logp, acceptance_rate, len(runs))


def _run_with_shared_proposal(
    pilot: ProposalAdaptation,
    rng: np.random.Generator,
    chain_count: int,
    draw_count: int,
    budget: float,
    overhead: float,
) -> Chains:
    size = chain_count * (_WARMUP_DRAWS + draw_count)
    run, thinning = _draw_proposals(pilot, rng, size, budget, overhead)
    length = len(run.x) // (chain_count * thinning) * thinning
    if length <= _WARMUP_DRAWS * thinning:
        raise KeyboardInterrupt
    states = np.array(
        [
            _run_metropolis(run.log_weight, rng, chain * length, length)
            for chain in range(chain_count)
        ]
    )
    indices = states[:, _WARMUP_DRAWS * thinning + thinning - 1 :: thinning].ravel()
    if not np.isfinite(run.logp[indices]).all():
        raise MixingError("independent proposals rarely had positive density")
    is_accepted = states == np.arange(states.size).reshape(states.shape)
    acceptance_rate = is_accepted[:, _WARMUP_DRAWS * thinning :].reshape(-1, thinning).mean(axis=1)
    return Chains(run.x[indices], run.logp[indices], acceptance_rate, chain_count)


def _select_proposal(
    pilot: ProposalAdaptation, draw_count: int, overhead: float
) -> tuple[Proposal | ScreenedProposal, Thinning]:
    """The pilot's proposal or its screened form, whichever gives effective draws in less time."""
    sample, step_cost = pilot.pooled_sample, pilot.density.cost + _STEP_NANOSECONDS

    def assess_proposal(proposal: Source, extra_cost: float) -> Thinning:
        ratio = compute_capped_ratio(sample.logp - proposal.logq(sample.x))
        return estimate_thinning(sample, ratio, step_cost + extra_cost, overhead)

    thinning = assess_proposal(pilot.proposal, 0.0)
    fit_cost, screening_cost = estimate_screening_cost(sample)
    cost_per_draw = overhead + fit_cost / draw_count + step_cost + screening_cost
    if len(pilot.modes) == 1 and _SCREENED_AUTOCORRELATION_TIME * cost_per_draw < thinning.cost:
        with suppress(np.linalg.LinAlgError):
            screened = screen_proposal(pilot.proposal, sample, pilot.last_sample.x)
            if (
                screened_thinning := assess_proposal(screened, screening_cost)
            ).cost < thinning.cost:
                return screened, screened_thinning
    return pilot.proposal, thinning


def _draw_proposals(
    pilot: ProposalAdaptation,
    rng: np.random.Generator,
    draw_count: int,
    budget: float,
    overhead: float,
) -> tuple[ImportanceSample, int]:
    """Proposals, and their number per draw. There are fewer only after a KeyboardInterrupt.

    A long run can meet a large weight that the pilot missed. To discard it would favour runs that
    miss that region, so the run is lengthened, or the proposal is fitted again to cover it.
    """

    def draw_sample(thinning: int) -> ImportanceSample:
        nonlocal budget
        if (budget := budget - thinning) < 0:
            raise CostLimitError("independent proposals would take longer than NUTS")
        x, logq = proposal.draw(rng, thinning * draw_count)
        logp = np.full(len(x), np.nan)
        with suppress(KeyboardInterrupt):
            pilot.density(x, "Sampling", out=logp)
        return ImportanceSample(x, logp, logp - logq).take(~np.isnan(logp))

    for _ in range(_MAX_ATTEMPTS):
        proposal, (minimum, thinning, _) = _select_proposal(pilot, draw_count, overhead)
        max_thinning = min(3 * max(pilot.thinning, minimum) + 2, MAX_THINNING)
        budget += thinning - minimum  # The optional steps repay their time.
        run = draw_sample(thinning)
        while True:
            if len(run.x) < thinning * draw_count:
                return run, thinning
            if not np.isfinite(run.logp).any():
                raise MixingError("independent proposals rarely had positive density")
            ratio = compute_capped_ratio(run.log_weight - run.log_mean_weight)
            required = estimate_thinning(run, ratio).minimum
            if required <= thinning:
                return run, thinning
            # More proposals also dilute a large weight, so use the geometric mean.
            increased = math.ceil(math.sqrt(required * thinning))
            if increased > max_thinning:
                break
            run, thinning = run.concatenate(draw_sample(increased - thinning)), increased
        pilot = replace(pilot, history=pilot.history.add_sample(proposal, run)).refit_proposal(rng)
        check_proposal(pilot)
    raise MixingError(
        f"independent proposals missed part of the posterior in {_MAX_ATTEMPTS} attempts"
    )


def _run_metropolis(
    log_weight: np.ndarray, rng: np.random.Generator, first: int, length: int
) -> list[int]:
    """The index of the chain's state after each of ``length`` proposals, from index ``first``."""
    log_weights = log_weight[first : first + length]
    state, current, states = first, -math.inf, []
    thresholds = (log_weights + rng.standard_exponential(length)).tolist()
    proposals = zip(log_weights.tolist(), thresholds, strict=True)
    for index, (proposed, threshold) in enumerate(proposals, first):
        if threshold > current:
            state, current = index, proposed
        states.append(state)
    return states
