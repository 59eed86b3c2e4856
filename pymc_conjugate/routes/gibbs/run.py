"""Warm up all chains of a Gibbs sampler as one batch, run them, and check that they mix."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.pilot import PilotError
from pymc_conjugate.errors import MixingError, PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family, get_parameters
from pymc_conjugate.memory import allocate_draws, raise_mmap_threshold
from pymc_conjugate.progress import Progress
from pymc_conjugate.routes.gibbs.batches import ChainBatch, branch_chains, fill_draws
from pymc_conjugate.routes.gibbs.elementwise import ElementwiseUpdate
from pymc_conjugate.routes.gibbs.initialization import (
    disperse_noise_scales,
    disperse_prior_scales,
    initialize_chains,
)
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.mixing import (
    MIN_ESS_DRAWS,
    compute_ess_shortfall,
    estimate_efficiency,
    find_separated_chains,
    find_unconverged_variable,
)
from pymc_conjugate.routes.gibbs.mode_search import redistribute_chains
from pymc_conjugate.routes.gibbs.schedule import Schedule

DEFAULT_WARMUP_SWEEPS = 150
_MIN_WARMUP_SWEEPS = 10
_MIN_COMPARED_CHAINS = 4
_MODE_SEARCH_SWEEPS = 0, 5
_DISPERSAL_SWEEP, _SHRINKAGE_SEARCH_SWEEPS = 3, 24
_WARMUP_WINDOW = 100
_MAX_THINNING = 8
# Chains that almost reach the required ESS are returned with a warning, and not discarded.
_MAX_FINAL_SHORTFALL = 1.5
_MAX_THINNED_NANOSECONDS, _FAST_RUN_NANOSECONDS = 2e10, 3e9
# Chains with local scales are thinned to about this ESS per draw, or to more in a fast run.
_MIN_EFFICIENCY, _TARGET_EFFICIENCY = 0.13, 0.25


def count_warmup_sweeps(tune: int | None) -> int:
    """The number of warm-up sweeps for the ``tune`` argument of ``pm.sample``."""
    return max(DEFAULT_WARMUP_SWEEPS if tune is None else tune, _MIN_WARMUP_SWEEPS)


def _iterate_warmup(
    schedule: Schedule, state: EvaluationContext, random: Random, sweep_count: int
) -> Iterator[EvaluationContext]:
    """Adapt the updates, and yield the state after each sweep."""
    for sweep in range(sweep_count):
        if sweep == _DISPERSAL_SWEEP:
            state = disperse_noise_scales(schedule, state, random)
        for update in schedule.updates:
            if isinstance(update, MetropolisUpdate):
                if sweep in _MODE_SEARCH_SWEEPS:
                    state = update.move_to_conditional_mode(state)
                if sweep in (sweep_count // 3, sweep_count - 1):
                    update.adapt_proposal(is_last=sweep == sweep_count - 1)
            elif isinstance(update, ElementwiseUpdate):
                update.set_warmup_progress(sweep, sweep_count)
            state = update(state, random)
        for block in schedule.blocks if sweep in (0, sweep_count // 2) else ():
            block.precondition(state)
        yield state


def _search_shrinkage_modes(
    schedule: Schedule, state: EvaluationContext, random: Random
) -> EvaluationContext:
    """Chains in different modes of the noise scale, or ``state`` if a short run finds only one.

    Either the coefficients or the noise can explain data that conflict with a shrinkage prior
    (Park and Casella 2008, JASA 103(482)). Otherwise the dispersed chains are discarded, because
    a global scale offsets their local scales and drifts back slowly.
    """
    graph = schedule.graph
    observed = [x for x in graph.observed if get_family(graph, x).name == "Normal"]
    noise_variables = graph.get_parents(*(get_parameters(x)[1] for x in observed))
    if not noise_variables:
        return state
    if (dispersed := disperse_prior_scales(schedule, state, random, noise_variables)) is None:
        return state
    window: deque[dict[Variable, np.ndarray]] = deque(maxlen=_SHRINKAGE_SEARCH_SWEEPS // 2)
    for current in _iterate_warmup(schedule, dispersed, random, _SHRINKAGE_SEARCH_SWEEPS):
        window.append({rv: x for rv, x in current.values.items() if rv in noise_variables})
    return current if find_separated_chains(window) else state


def _make_mixing_error(shortfall: float) -> MixingError:
    return MixingError(
        f"Gibbs sampling mixed slowly: its effective sample size was {1 / shortfall:.0%} "
        "of the required size"
    )


def run_gibbs(
    schedule: Schedule,
    rng: np.random.Generator,
    chains: int,
    draws: int,
    stored_variables: tuple[Variable, ...],
    progress: Progress,
    *,
    tune: int | None = None,
    initvals: Mapping[Any, Any] | list[Any] | None = None,
    must_mix: bool = False,
    keep_warmup: bool = False,
    quiet: bool = False,
) -> dict[Variable, np.ndarray]:
    """Draws along one axis of (chain, draw), in row-major order.

    With ``keep_warmup``, each chain begins with its ``count_warmup_sweeps(tune)`` warm-up sweeps.
    A ``KeyboardInterrupt`` truncates all chains to the completed draws, and propagates if there
    are none. With ``must_mix``, poor mixing raises `MixingError`. So does disagreement with
    auxiliary chains, if ``chains`` is 1 and the caller's R-hat could not reveal it.
    """
    random, graph, warmup_count = Random(rng), schedule.graph, count_warmup_sweeps(tune)
    raise_mmap_threshold()
    offset = warmup_count if keep_warmup else 0
    has_labels = any("float" not in rv.dtype for rv in schedule.variables)
    checks_warmup = not has_labels and (must_mix or chains == 1)
    warmup_chains = max(chains, _MIN_COMPARED_CHAINS) if checks_warmup else chains
    # The modes of local scales can overlap, so only long chains separate them.
    stored_chains = warmup_chains if schedule.has_local_scales else chains
    sweep_count = warmup_count
    if checks_warmup and (
        draws < MIN_ESS_DRAWS or chains < warmup_chains or schedule.has_local_scales
    ):
        sweep_count = max(warmup_count, DEFAULT_WARMUP_SWEEPS)
    checks_warmup &= sweep_count >= DEFAULT_WARMUP_SWEEPS
    state = initialize_chains(schedule, random, warmup_chains, initvals)
    if sweep_count >= DEFAULT_WARMUP_SWEEPS and not initvals:
        state = _search_shrinkage_modes(schedule, state, random)
    stored = allocate_draws(
        (stored_chains, offset + draws),
        {rv: (graph.get_shape(rv), state[rv].dtype) for rv in stored_variables},
    )
    window_size = min(_WARMUP_WINDOW, 2 * sweep_count // 3)
    window: deque[dict[Variable, np.ndarray]] = deque(
        maxlen=window_size if checks_warmup or schedule.has_local_scales else 0
    )

    def run_warmup(initial_state: EvaluationContext) -> EvaluationContext:
        for sweep, state in enumerate(
            _iterate_warmup(schedule, initial_state, random, sweep_count)
        ):
            window.append(state.values)
            index = sweep + offset - sweep_count
            for rv, values in stored.items() if index >= 0 else ():
                values[:, index] = state.values[rv][:stored_chains]
            progress.show("Warming up", sweep + 1, sweep_count)
        return state

    state = run_warmup(state)
    new_state = None if initvals else redistribute_chains(schedule, state, random, quiet=quiet)
    if new_state is not None:
        state = run_warmup(new_state)
    unconverged = find_unconverged_variable(window, stored_variables) if checks_warmup else None
    if unconverged is not None:
        separated = find_separated_chains(window)
        raise PilotError(
            f"Gibbs sampling of `{unconverged.name}` mixed slowly in its warm-up",
            tuple({rv.name: state[rv][chain] for rv in stored_variables} for chain in separated),
        )
    # Other samplers mix no better over labels or local scales, so such chains are thinned instead.
    thinning, max_thinning = 1, 1
    nanoseconds = max(stored_chains * draws * schedule.cost, 1.0)
    if has_labels or schedule.has_local_scales:
        affordable = int(_MAX_THINNED_NANOSECONDS / nanoseconds)
        max_thinning = max(min(_MAX_THINNING, affordable), 1)
    if schedule.has_local_scales:
        efficiency = estimate_efficiency(window, stored_variables)
        optional = min(_TARGET_EFFICIENCY / efficiency, _FAST_RUN_NANOSECONDS / nanoseconds)
        thinning = min(math.ceil(max(_MIN_EFFICIENCY / efficiency, optional)), max_thinning)
    window.clear()
    # Branches are short, so they suit only chains that are known or required to mix well.
    if schedule.has_local_scales or (must_mix and checks_warmup):
        batches = branch_chains(schedule, state, random, stored_chains, draws, thinning)
    else:
        batches = [ChainBatch(schedule, state, random, slice(stored_chains))]
    output = {rv: x[:, offset:] for rv, x in stored.items()}
    draw_count = fill_draws(batches, output, draws, thinning, progress)
    if draw_count == draws and (must_mix or max_thinning > thinning):
        shortfall = compute_ess_shortfall(output, has_labels=has_labels)
        if must_mix and shortfall * thinning > max_thinning:
            raise _make_mixing_error(shortfall)
        if shortfall > 1 and max_thinning > thinning:
            thinning = min(math.ceil(2 * shortfall * thinning), max_thinning)
            # The autocorrelation time is now known, and each branch is several times as long.
            if has_labels and shortfall <= thinning:
                (batch,) = batches
                batch.check_rejections()
                batches = branch_chains(
                    batch.schedule, batch.state, random, chains, draws, thinning
                )
            draw_count = fill_draws(batches, output, draws, thinning, progress)
            # Chains that are in different modes of the scales gain nothing from thinning.
            checks_again = must_mix and schedule.has_local_scales and draw_count == draws
            shortfall = compute_ess_shortfall(output, has_labels=False) if checks_again else 0.0
            if shortfall > _MAX_FINAL_SHORTFALL:
                raise _make_mixing_error(shortfall)
    for batch in batches:
        batch.check_rejections()
    length = offset + draw_count
    if not all(np.isfinite(x[:, length - 1]).all() for x in stored.values()):
        raise PrecisionError("Gibbs sampling reached values that are not finite")
    return {
        rv: x[:chains, :length].reshape(chains * length, *x.shape[2:]) for rv, x in stored.items()
    }
