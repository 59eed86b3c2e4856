"""Advance Gibbs chains after warm-up, as batches of branches that threads can run concurrently.

The branches of a chain share only its warm-up, so R-hat still compares independent runs
(Margossian et al. 2025, "Nested R-hat", Bayesian Analysis 20(4)).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.progress import Progress
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.schedule import Schedule
from pymc_conjugate.threads import map_in_threads, spawn_generators

# Branches are added until the interpreter's overhead is a small part of a sweep.
_MAX_BATCH_SIZE, _MAX_BATCH_NANOSECONDS = 64, 3e7
_MIN_BRANCH_DRAWS, _BRANCH_WARMUP_DRAWS = 50, 5
# A chain gets its own batch if its branches take this long. Sparse products need a few columns.
_MIN_THREAD_NANOSECONDS, _MIN_THREAD_BRANCHES = 3e6, 4
_DRAWS_PER_TASK, _PRECISION_CHECK_INTERVAL = 10, 50


class ChainBatch:
    """``branch_count`` copies of each of the ``chains`` of ``state``, with their own updates."""

    def __init__(
        self,
        schedule: Schedule,
        state: EvaluationContext,
        random: Random,
        chains: slice,
        branch_count: int = 1,
    ) -> None:
        indices = np.arange(len(state))[chains].repeat(branch_count)
        updates = (
            x.copy_for_chains(indices) if isinstance(x, MetropolisUpdate) else x
            for x in schedule.updates
        )
        self.schedule = replace(schedule, updates=tuple(updates))
        self.state = state.with_values({rv: x[indices] for rv, x in state.values.items()})
        self.random, self.chains, self.branch_count = random, chains, branch_count

    def advance(self, sweep_count: int) -> None:
        for update in self.schedule.updates * sweep_count:
            self.state = update(self.state, self.random)

    def store_draws(
        self, output: Mapping[Variable, np.ndarray], starts: np.ndarray, steps: slice, thinning: int
    ) -> None:
        """Make these ``steps`` of each branch ``b``, whose draws begin at ``starts[b]``."""
        for step in range(steps.start, steps.stop):
            self.advance(thinning)
            for block in self.schedule.blocks if step % _PRECISION_CHECK_INTERVAL == 0 else ():
                block.check_precision(self.state)
            (active,) = np.nonzero(step < np.diff(starts))
            for rv, values in output.items():
                shape = len(self.state) // self.branch_count, self.branch_count, *values.shape[2:]
                branches = self.state.values[rv].reshape(shape)
                values[self.chains, starts[active] + step] = branches[:, active]

    def check_rejections(self) -> None:
        for update in self.schedule.updates:
            if isinstance(update, MetropolisUpdate):
                update.check_rejections()


def branch_chains(
    schedule: Schedule,
    state: EvaluationContext,
    random: Random,
    chain_count: int,
    draws: int,
    thinning: int,
) -> list[ChainBatch]:
    """Repeat the first ``chain_count`` chains, and advance the copies until they decorrelate.

    The batches depend only on the schedule's estimated cost, and not on the number of threads.
    """
    batch_size = min(_MAX_BATCH_SIZE, int(_MAX_BATCH_NANOSECONDS / max(schedule.cost, 1.0)))
    branch_count = batch_size // chain_count
    # Elementwise updates have mutable state that copies cannot share.
    is_threaded = (
        not schedule.has_local_scales
        and max(branch_count, 1) * schedule.cost > _MIN_THREAD_NANOSECONDS
    )
    if is_threaded:
        branch_count = max(branch_count, _MIN_THREAD_BRANCHES)
    branch_count = max(min(branch_count, draws // _MIN_BRANCH_DRAWS), 1)
    if is_threaded:
        chunks = zip(iterate_chunks(chain_count, 1), spawn_generators(random.rng), strict=False)
        batches = [ChainBatch(schedule, state, Random(rng), x, branch_count) for x, rng in chunks]
    else:
        batches = [ChainBatch(schedule, state, random, slice(chain_count), branch_count)]
    if branch_count > 1:
        list(map_in_threads(lambda x: x.advance(_BRANCH_WARMUP_DRAWS * thinning), batches))
    return batches


def fill_draws(
    batches: Sequence[ChainBatch],
    output: Mapping[Variable, np.ndarray],
    draws: int,
    thinning: int,
    progress: Progress,
) -> int:
    """Store every ``thinning``-th sweep, and return the number of completed draws per chain.

    The draws of a chain are those of its branches in sequence.
    """
    branch_count, step_count = batches[0].branch_count, 0
    starts = np.arange(branch_count + 1) * draws // branch_count
    task_size = _DRAWS_PER_TASK if len(batches) > 1 else 1
    try:
        for steps in iterate_chunks(np.diff(starts).max(), task_size):
            store_draws = partial(
                ChainBatch.store_draws, output=output, starts=starts, steps=steps, thinning=thinning
            )
            list(map_in_threads(store_draws, batches))
            step_count = steps.stop
            progress.show("Sampling", min(step_count * branch_count, draws), draws)
    except KeyboardInterrupt:
        if not step_count:
            raise
        completed = np.concatenate([np.arange(*x)[:step_count] for x in pairwise(starts)])
        for values in output.values() if branch_count > 1 else ():
            values[:, : len(completed)] = values[:, completed]
        return len(completed)
    return draws
