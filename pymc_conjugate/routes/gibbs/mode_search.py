"""Find the modes of a mixture, which partition the rows differently or leave components empty.

Gibbs updates rarely move a component to another cluster, and under a vague prior they neither empty
a large component nor fill an empty one. Auxiliary chains therefore start from other partitions, and
importance sampling estimates the mass around each chain, with one sweep as the proposal
(Frühwirth-Schnatter 2004, Econometrics Journal 7(1)).
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.labels import LabelBlock
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_total_log_density
from pymc_conjugate.routes.gibbs.clustering import (
    draw_partitions,
    draw_split_merge_partitions,
    read_label_data,
)
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.schedule import Schedule
from pymc_conjugate.routes.initvals import warn_about_modes
from pymc_conjugate.samplers.modes import find_modes

_AUXILIARY_CHAINS, _AUXILIARY_SWEEPS, _IMPORTANCE_DRAWS = 12, 20, 16
# Nanoseconds per chain. Above this, a mass is estimated from fewer draws, since masses differ more.
_MAX_LABEL_COST, _MIN_IMPORTANCE_DRAWS = 2e5, 4
_CHUNK_NANOSECONDS = 5e7
_MAX_DISTANCE_RATIO = 15.0
# Masses relative to the largest. The gap between the two allows for the error of the estimates.
_MIN_MASS_TO_ADD, _MAX_MASS_TO_DROP = 0.03, 1e-3


def redistribute_chains(
    schedule: Schedule, state: EvaluationContext, random: Random, *, quiet: bool
) -> EvaluationContext | None:
    """A state with a chain at each mode that has mass, or None if ``state`` has that."""
    result = None
    for update in schedule.blocks:
        block = update.block
        if isinstance(block, LabelBlock):
            # An auxiliary chain can reach values at which a block cannot be evaluated.
            with suppress(InferenceError, np.linalg.LinAlgError), np.errstate(all="ignore"):
                if (
                    new_state := _ModeSearch(schedule, block, random).run(state, quiet)
                ) is not None:
                    state = result = new_state
    return result


class _Candidate(NamedTuple):
    """One chain's state. ``occupancy`` counts the components that have observations.

    ``sweep_distance`` is the sum of the squared changes of ``label_marginals`` in one sweep.
    """

    state: EvaluationContext
    log_mass: float
    occupancy: int
    label_marginals: np.ndarray
    sweep_distance: float


class _ModeSearch:
    def __init__(self, schedule: Schedule, block: LabelBlock, random: Random) -> None:
        self._candidates: list[_Candidate] = []
        is_large = block.cost > _MAX_LABEL_COST
        self._draw_count = _MIN_IMPORTANCE_DRAWS if is_large else _IMPORTANCE_DRAWS
        self.graph, self.block, self.random = schedule.graph, block, random
        graph, variables = schedule.graph, set(schedule.variables)
        children = {x for rv in variables for x in graph.children[rv]}
        barren_variables = set(filter(graph.is_free, children)) - variables
        self.terms = graph.sort_topologically((variables | children) - barren_variables)
        self.blocks = [x.block for x in schedule.blocks if x.block is not block]
        others = variables.difference(*(x.variables for x in schedule.blocks))
        others = {rv for rv in others if "float" in rv.dtype}
        self.metropolis = MetropolisUpdate(graph, others, barren_variables) if others else None

    def run(self, state: EvaluationContext, quiet: bool) -> EvaluationContext | None:
        graph, block, rng = self.graph, self.block, self.random.rng
        # A component's parameters must be among the sampled variables.
        if not block.parents - graph.term_parents[block.labels] or block.category_count < 2:
            return None
        data = read_label_data(graph, block.labels)
        if data is None and block.cost > _MAX_LABEL_COST:
            return None
        features = rng.random((graph.get_size(block.labels), 1)) if data is None else data
        labels = draw_partitions(features, block.category_count, _AUXILIARY_CHAINS, rng)
        self._add_candidates(state)
        self._add_candidates(self._run_auxiliary_chains(state, labels))
        if data is not None:
            self._search_split_merge(data)
        if not np.isfinite([x.log_mass for x in self._candidates[: len(state)]]).all():
            return None
        mode_index, mass = self._group_candidates()
        indices = select_chains(mode_index, mass, len(state))
        mode_count = len(np.unique(mode_index[mass > _MIN_MASS_TO_ADD]))
        if mode_count > len(state) == 1 and not quiet:
            warn_about_modes(mode_count)
        if np.all(indices == np.arange(len(state))):
            return None
        states = [self._candidates[index].state for index in indices]
        return EvaluationContext(
            graph, {rv: np.concatenate([x[rv] for x in states]) for rv in state.values}
        )

    def _search_split_merge(self, data: np.ndarray) -> None:
        """Perturb the partition of the best candidate, until that finds no other of more mass."""
        previous = None
        for _ in range(self.block.category_count):
            best = max(self._candidates, key=lambda x: x.log_mass)
            if previous and best.log_mass < previous.log_mass - np.log(_MAX_MASS_TO_DROP):
                return
            log_weights = self.block.condition_on(best.state).log_weights[:, 0]
            labels = draw_split_merge_partitions(
                data, log_weights, _AUXILIARY_CHAINS, self.random.rng
            )
            self._add_candidates(self._run_auxiliary_chains(best.state, labels))
            previous = best

    def _add_candidates(self, states: EvaluationContext) -> None:
        chunk_size = _CHUNK_NANOSECONDS / (self._draw_count * self.block.cost)
        for chunk in iterate_chunks(len(states), chunk_size):
            centres = states.take(chunk)
            marginals = self.block.condition_on(centres).compute_label_marginals()
            log_masses, neighbours = self._estimate_log_mass(centres)
            changes = self.block.condition_on(neighbours).compute_label_marginals() - marginals
            for index, log_mass in enumerate(log_masses):
                state = centres.take([index])
                occupancy = len(np.unique(state[self.block.labels]))
                distance = changes[index] @ changes[index]
                self._candidates.append(
                    _Candidate(state, log_mass, occupancy, marginals[index], distance)
                )

    def _group_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """For each candidate, the index of the best one in its mode, and that mode's mass.

        The rows' marginal log densities do not depend on the order of the components. Between two
        draws from one mode, their squared differences sum to about twice the parameter count,
        or to more if the model is misspecified, which the change in one sweep then shows.
        """
        _, log_mass, occupancy, marginals, sweep_distances = zip(*self._candidates, strict=True)
        parameter_count = self.graph.get_size(*self.block.parents)
        distances = scipy.spatial.distance.cdist(marginals, marginals, "sqeuclidean")
        is_same = distances < _MAX_DISTANCE_RATIO * max(
            parameter_count + 3, np.median(sweep_distances)
        )
        is_same &= np.equal.outer(occupancy, occupancy)
        mode_index = np.full(len(log_mass), -1)
        for index in np.argsort(log_mass)[::-1]:
            if mode_index[index] < 0:
                mode_index[is_same[index] & (mode_index < 0)] = mode_index[index] = index
        # If the priors are exchangeable, a mode has a copy for each assignment of its components.
        log_copies = scipy.special.gammaln(self.block.category_count - np.array(occupancy) + 1)
        estimates = (log_mass - [[0], [1]] * log_copies)[:, mode_index]
        return mode_index, np.exp(estimates - estimates.max(axis=1, keepdims=True)).max(axis=0)

    def _run_auxiliary_chains(
        self, state: EvaluationContext, labels: np.ndarray
    ) -> EvaluationContext:
        state = state.take(np.arange(len(labels)) % len(state))
        shape = self.graph.get_shape(self.block.labels)
        state = state.with_values({self.block.labels: labels.reshape(-1, *shape)})
        for sweep in range(_AUXILIARY_SWEEPS):
            # The parameters adapt to the initial labels before those are updated.
            for block in self.blocks if sweep < 5 else [self.block, *self.blocks]:
                state = _clip_values(state, block.condition_on(state).draw(self.random, len(state)))
            if self.metropolis and sweep in (0, 3):
                state = self.metropolis.move_to_conditional_mode(state)
            if self.metropolis:
                state = self.metropolis(state, self.random)
        return state

    def _estimate_log_mass(
        self, centres: EvaluationContext
    ) -> tuple[np.ndarray, EvaluationContext]:
        """The unnormalised log mass of the mode at each point, and the state one sweep later."""
        state = centres.take(np.arange(len(centres)).repeat(self._draw_count))
        log_weight = np.zeros(len(state))
        for block in self.block, *self.blocks:
            conditional = block.condition_on(state)
            state = _clip_values(state, conditional.draw(self.random, len(state)))
            log_weight -= conditional.logp(state)
        log_weight += compute_total_log_density(state, self.terms)
        log_weight = np.where(np.isfinite(log_weight), log_weight, -np.inf)
        log_mass = scipy.special.logsumexp(log_weight.reshape(len(centres), -1), axis=1)
        if self.metropolis:
            # Non-conjugate variables were held fixed, and get a Laplace approximation.
            vectors = self.metropolis.space.unconstrain(centres)
            log_mass += self.metropolis.space.constrain(vectors, centres)[1]
            for index, vector in enumerate(vectors[:, None]):
                density = partial(self.metropolis.compute_logp, centres.take([index]))
                modes = find_modes(density, vector)
                log_mass[index] += modes[0].log_mass - density(vector)[0] if modes else -np.inf
        return log_mass, state.take(slice(None, None, self._draw_count))


def _clip_values(state: EvaluationContext, values: dict[Variable, np.ndarray]) -> EvaluationContext:
    """Add ``values``, moving any that rounded to 0, 1 or infinity to a finite density."""
    for rv, x in values.items():
        if "float" in rv.dtype:
            values[rv] = np.select([x == 0, x == 1], [1e-300, 1 - 2**-53], x.clip(-1e300, 1e300))
    return state.with_values(values)


def select_chains(mode_index: np.ndarray, mass: np.ndarray, chain_count: int) -> np.ndarray:
    """The index of each chain's new state. The first ``chain_count`` are the current states.

    ``mode_index`` gives for each state the index of the best state in its mode, and ``mass`` gives
    the relative mass of that mode.
    """
    indices, modes = np.arange(chain_count), np.unique(mode_index)
    modes = modes[np.argsort(-mass[modes])]
    indices[mass[indices] < _MAX_MASS_TO_DROP] = modes[0]
    for mode in modes[mass[modes] > _MIN_MASS_TO_ADD]:
        if mode not in mode_index[indices]:
            # Replace a chain that shares its mode, or else the one in the mode of least mass.
            counts = np.bincount(mode_index[indices])[mode_index[indices]]
            chain = np.lexsort((-mass[indices], counts))[-1]
            if counts[chain] > 1 or mass[indices[chain]] < mass[mode]:
                indices[chain] = mode
    return indices
