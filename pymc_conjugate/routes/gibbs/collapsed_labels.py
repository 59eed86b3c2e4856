"""Update labels one element at a time, with the conjugate blocks below them integrated out.

This is the collapsed Gibbs sampler of Liu (1994), JASA 89(427), as George and McCulloch (1997),
Statistica Sinica 7(2), apply it to variable selection.
"""

from collections.abc import Collection

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.blocks.labels import count_categories
from pymc_conjugate.collapsed.factors import CollapsedFactors
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.routes.gibbs.updates import BlockUpdate

# Costs are estimated nanoseconds for one chain.
_MAX_SWEEP_COST = 1.5e7
_BATCH_COST = 2e5
_MAX_BATCH_SIZE = 32


class CollapsedLabelUpdate:
    """A Barker step for each element, which is a Gibbs step for a binary label; then the blocks.

    Most proposals are rejected, so the next several are evaluated in one batch, and each chain
    advances to its first acceptance. If a full scan is too expensive, a random subset is scanned.
    """

    def __init__(
        self,
        graph: ModelGraph,
        labels: Variable,
        block_updates: list[BlockUpdate],
        barren_variables: Collection[Variable],
    ) -> None:
        self.graph, self.labels, self._block_updates = graph, labels, block_updates
        self.variables: tuple[Variable, ...] = (labels,)
        self._category_count, size = count_categories(graph, labels), graph.get_size(labels)
        blocks = [update.block for update in block_updates]
        block_terms = {term for block in blocks for term in block.terms}
        self._terms = graph.sort_topologically(
            {labels, *graph.children[labels]} - block_terms - set(barren_variables)
        )
        self.parents = frozenset(filter(graph.is_free, self._terms)).union(
            *(block.parents for block in blocks), *(graph.term_parents[x] for x in self._terms)
        ) - {labels}
        self._factors = CollapsedFactors(blocks, self._terms)
        integrated = graph.sort_topologically(rv for block in blocks for rv in block.variables)
        self.method = f"one label at a time, with {format_names(integrated)} integrated out"
        point_cost = sum(block.cost for block in blocks) + 30.0 * graph.get_size(*self._terms)
        self.scan_size = int(np.clip(_MAX_SWEEP_COST / point_cost, 1, size))
        self._batch_size = int(
            np.clip(_BATCH_COST / point_cost, 1, min(self.scan_size, _MAX_BATCH_SIZE))
        )
        self.cost = self.scan_size * (point_cost + _BATCH_COST / self._batch_size)

    def _compute_log_density(self, state: EvaluationContext, candidates: np.ndarray) -> np.ndarray:
        """``candidates`` has axes (chain, candidate, element), and the result the first two."""
        chain_count, count = candidates.shape[:2]
        values = {rv: state[rv] for rv in self.parents}
        values = {rv: x.repeat(count, axis=0) if len(x) > 1 else x for rv, x in values.items()}
        values[self.labels] = candidates.reshape(-1, *self.graph.get_shape(self.labels))
        point = EvaluationContext(self.graph, values)
        blocks = [update.block for update in self._block_updates]
        logp = self._factors.evaluate(point, preconditioned=blocks).logp
        return np.where(np.isfinite(logp), logp, -np.inf).reshape(chain_count, count)

    def __call__(self, state: EvaluationContext, random: Random) -> EvaluationContext:
        rng, chains = random.rng, np.arange(len(state))
        labels = state[self.labels].reshape(len(chains), -1).copy()
        sites = rng.permutation(labels.shape[1])[: self.scan_size]
        shifts = rng.integers(1, max(self._category_count, 2), (len(chains), len(sites)))
        proposals = (labels[:, sites] + shifts) % self._category_count
        thresholds = rng.logistic(size=proposals.shape)
        current = self._compute_log_density(state, labels[:, None])[:, 0]
        cursor, offsets = np.zeros(len(chains), dtype=int), np.arange(self._batch_size)
        while len(active := chains[cursor < len(sites)]):
            # Steps past the end repeat the last one, whose outcome is already decided.
            steps = np.minimum(cursor[active, None] + offsets, len(sites) - 1)
            rows = np.arange(len(active))
            candidates = labels[active, None].repeat(len(offsets), axis=1)
            candidates[rows[:, None], offsets, sites[steps]] = proposals[active[:, None], steps]
            logp = self._compute_log_density(state.take(active), candidates)
            is_accepted = logp > current[active, None] + thresholds[active[:, None], steps]
            first, has_moved = is_accepted.argmax(axis=1), is_accepted.any(axis=1)
            labels[active[has_moved]] = candidates[rows, first][has_moved]
            current[active[has_moved]] = logp[rows, first][has_moved]
            cursor[active] += np.where(has_moved, first + 1, len(offsets))
        state = state.with_values({self.labels: labels.reshape(state[self.labels].shape)})
        for update in self._block_updates:
            state = update(state, random)
        return state


def build_collapsed_updates(
    graph: ModelGraph,
    variables: Collection[Variable],
    updates: list[BlockUpdate],
    barren_variables: Collection[Variable],
) -> tuple[list[CollapsedLabelUpdate], dict[Variable, str]]:
    """Build updates for labels that have no exact one, or set a conjugate variable's prior.

    Given such a variable a label is nearly determined, as under a spike-and-slab prior.
    The second result gives the reason for each label variable whose update is infeasible.
    """
    collapsed_updates, reasons = [], {}
    for labels in graph.sort_topologically(rv for rv in variables if "float" not in rv.dtype):
        exact_update = next((update for update in updates if labels in update.variables), None)
        selected: list[BlockUpdate] = []
        for update in sorted(updates, key=lambda x: -graph.get_size(*x.variables)):
            terms = set(update.block.terms)
            if (
                labels in update.parents
                and update.block.labels is None
                and all(terms.isdisjoint(other.block.terms) for other in selected)
            ):
                selected.append(update)
        integrated = {rv for update in selected for rv in update.variables}
        coupled = integrated.intersection(graph.children[labels])
        if not selected or (exact_update and coupled <= set(exact_update.variables)):
            continue
        try:
            collapsed = CollapsedLabelUpdate(graph, labels, selected, barren_variables)
        except InferenceError as error:
            reasons[labels] = error.reason
            continue
        if exact_update or collapsed.scan_size == graph.get_size(labels):
            collapsed_updates.append(collapsed)
        else:
            reasons[labels] = (
                f"a sweep could update only {collapsed.scan_size:,} of the "
                f"{graph.get_size(labels):,} labels within its time limit"
            )
    return collapsed_updates, reasons
