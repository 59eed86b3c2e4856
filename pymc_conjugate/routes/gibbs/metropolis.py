"""A Metropolis update of a few non-conjugate variables, with one block integrated out.

A scale mixes slowly given its effects, especially near zero. So the effects are integrated out and
then drawn given the new scale: a partially collapsed Gibbs sampler (van Dyk and Park 2008,
JASA 103(482)).
"""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Self

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Conditional, format_names
from pymc_conjugate.collapsed.factors import CollapsedFactors
from pymc_conjugate.errors import DomainError, PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.reference import compute_reference_logp
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.routes.gibbs.updates import BlockUpdate
from pymc_conjugate.samplers.fitting import build_laplace_proposal, fit_proposal
from pymc_conjugate.samplers.modes import find_modes
from pymc_conjugate.samplers.proposal import Proposal

_PROPOSAL_BUFFER_SIZE = 1024
# Above this acceptance rate of independent proposals, only every fifth sweep has a random walk.
_HIGH_ACCEPTANCE_RATE = 0.4
_MAX_REFERENCE_POINTS, _NEGLIGIBLE_LOG_RATIO = 8, -15.0


class MetropolisUpdate:
    """A random-walk step, then an independent proposal; one batch evaluates both.

    The random walk follows a conditional distribution that changes between sweeps. The independent
    proposal is far more efficient for one that is stable.
    """

    def __init__(
        self,
        graph: ModelGraph,
        variables: Iterable[Variable],
        barren_variables: Iterable[Variable],
        collapsed_update: BlockUpdate | None = None,
    ) -> None:
        self.graph, self.variables = graph, graph.sort_topologically(variables)
        self.collapsed_update = collapsed_update
        terms = {*self.variables, *(x for rv in self.variables for x in graph.children[rv])}
        self._terms = graph.sort_topologically(
            terms - {*barren_variables, *(collapsed_update.block.terms if collapsed_update else ())}
        )
        parent_sets = [
            collapsed_update.parents if collapsed_update else (),
            *(graph.term_parents[x] for x in self._terms),
        ]
        self.parents = frozenset(filter(graph.is_free, self._terms)).union(*parent_sets) - set(
            self.variables
        )
        self.space = UnconstrainedSpace(
            graph, self.variables, compute_initial_point(graph, self.variables), for_proposals=True
        )
        self.method = "Metropolis" + (
            f" with {format_names(collapsed_update.variables)} integrated out"
            if collapsed_update
            else ""
        )
        self.cost = 3 * (
            collapsed_update.cost if collapsed_update else 0.0
        ) + 100.0 * graph.get_size(*self._terms)
        self._factors = CollapsedFactors(
            [collapsed_update.block] if collapsed_update else [], self._terms
        )
        self._cholesky_factors = np.zeros((0, 0, 0))
        self._proposal: Proposal | None = None
        self._proposal_buffer = np.zeros((0, 0)), np.zeros(0)
        self._sweep, self._random_walk_interval = 0, 1
        self._acceptance_rates: list[float] = []
        self._history: list[np.ndarray] | None = None
        self._non_finite: deque[tuple[EvaluationContext, np.ndarray]] = deque(
            maxlen=_MAX_REFERENCE_POINTS
        )

    def _evaluate_density(
        self, state: EvaluationContext, vectors: np.ndarray
    ) -> tuple[np.ndarray, EvaluationContext, Conditional | None]:
        """Evaluate ``vectors``, whose rows cycle through the chains of ``state``."""
        copy_count = len(vectors) // len(state)
        parent_values = {rv: state[rv] for rv in self.parents}
        if len(state) > 1:
            parent_values = {
                rv: np.concatenate([x] * copy_count) for rv, x in parent_values.items()
            }
        with np.errstate(all="ignore"):
            point, logp = self.space.constrain(
                vectors, EvaluationContext(self.graph, parent_values)
            )
        blocks = [self.collapsed_update.block] if self.collapsed_update else []
        logp, conditionals = self._factors.evaluate(point, logp, blocks)
        conditional = conditionals[0] if conditionals else None
        return np.where(np.isfinite(logp), logp, -np.inf), point, conditional

    def compute_logp(self, chain: EvaluationContext, vectors: np.ndarray) -> np.ndarray:
        """The conditional log density of unconstrained ``vectors``, given one chain's state."""
        return self._evaluate_density(chain, vectors)[0]

    def move_to_conditional_mode(self, state: EvaluationContext) -> EvaluationContext:
        """In warm-up, move each chain to its conditional mode, and scale the proposals there."""
        modes = []
        for chain, start in enumerate(self.space.unconstrain(state)):
            chain_modes = find_modes(
                partial(self.compute_logp, state.take(slice(chain, chain + 1))), start[None]
            )
            if not chain_modes:
                raise DomainError(
                    f"the initial values of {format_names(self.variables)} have zero density"
                )
            modes.append(chain_modes[0])
        self._cholesky_factors = np.array([mode.cov_factor for mode in modes])
        self._set_proposal(build_laplace_proposal(modes, np.ones(len(modes)), inflation=1.5))
        self._history = []
        return self.space.constrain(np.array([mode.centre for mode in modes]), state)[0]

    def adapt_proposal(self, *, is_last: bool) -> None:
        """In warm-up, fit the independent proposal to the last three quarters of the draws."""
        history = np.array(self._history or [])
        history = history[len(history) // 4 :]
        if len(history) >= 20 and np.all((within_sd := history.std(axis=0).mean(axis=0)) > 0):
            # Chains of a mixture may have converged to different orders of its components.
            have_same_mode = np.all(history.mean(axis=0).std(axis=0) < within_sd)
            component_index = np.broadcast_to(
                0 if have_same_mode else np.arange(history.shape[1]), history.shape[:2]
            )
            centres = history.mean(axis=(0, 1) if have_same_mode else 0)
            # A short history underestimates the variance.
            x = (centres + 1.1 * (history - centres)).reshape(-1, history.shape[-1])
            # If the sample covariance is singular, the Laplace proposal is kept.
            with suppress(np.linalg.LinAlgError):
                self._set_proposal(fit_proposal(x, np.ones(len(x)), component_index.ravel(), 1))
        if (
            is_last
            and self._acceptance_rates
            and np.mean(self._acceptance_rates) > _HIGH_ACCEPTANCE_RATE
        ):
            self._random_walk_interval = 5
        self._acceptance_rates = []
        if is_last:
            self._history = None

    def copy_for_chains(self, indices: np.ndarray) -> Self:
        """An independent copy after warm-up, for a state of the chains at ``indices``."""
        update = copy(self)
        update._cholesky_factors = self._cholesky_factors[indices]
        update._proposal_buffer = np.zeros((0, 0)), np.zeros(0)
        update._non_finite = self._non_finite.copy()
        return update

    def check_rejections(self) -> None:
        """Raise `PrecisionError` if PyMC gives mass to a recent proposal of non-finite density."""
        if not self._non_finite:
            return
        states, vectors = zip(*self._non_finite, strict=True)
        self._non_finite.clear()
        # The batch alternates between a chain's current vector and its proposal.
        values = {
            rv: np.concatenate([x[rv] for x in states]).repeat(2, axis=0) for rv in states[0].values
        }
        terms = [
            *self._terms,
            *(self.collapsed_update.block.terms if self.collapsed_update else ()),
        ]
        with np.errstate(all="ignore"):
            point, logp = self.space.expand_vectors(
                np.vstack(vectors), EvaluationContext(self.graph, values)
            )
            logp += compute_reference_logp(
                self.graph, terms, point.values, rewrite=True, replacements=self.space.inverses
            ).logp
            logp = self._factors.restrict_to_domain(point, logp)
            log_ratio = logp[1::2] - logp[::2]
        if np.any(np.isfinite(log_ratio) & (log_ratio > _NEGLIGIBLE_LOG_RATIO)):
            raise PrecisionError(
                f"the log density of {format_names(self.variables)} is not finite where PyMC's is"
            )

    def _set_proposal(self, proposal: Proposal) -> None:
        self._proposal, self._proposal_buffer = proposal, (np.zeros((0, 0)), np.zeros(0))

    def __call__(self, state: EvaluationContext, random: Random) -> EvaluationContext:
        assert self._proposal is not None
        chain_count, current = len(state), self.space.unconstrain(state)
        if len(self._proposal_buffer[1]) < chain_count:
            self._proposal_buffer = self._proposal.draw(
                random.rng, max(_PROPOSAL_BUFFER_SIZE, chain_count)
            )
        independent, independent_logq = (x[:chain_count] for x in self._proposal_buffer)
        self._proposal_buffer = (
            self._proposal_buffer[0][chain_count:],
            self._proposal_buffer[1][chain_count:],
        )
        self._sweep += 1
        candidates = [current, independent]
        if has_random_walk := self._sweep % self._random_walk_interval == 0:
            step = (self._cholesky_factors @ random.normal((*current.shape, 1)))[..., 0]
            candidates.append(current + 2.4 / np.sqrt(current.shape[1]) * step)
        vectors = np.concatenate(candidates)
        logp, point, conditional = self._evaluate_density(state, vectors)
        for index in np.flatnonzero(logp == -np.inf):
            self._non_finite.append(
                (state.take([index % chain_count]), vectors[[index % chain_count, index]])
            )
        selected, negative_log_uniform = (
            np.arange(chain_count),
            -np.log(random.uniform((2, chain_count))),
        )
        if has_random_walk:
            selected += (
                2
                * chain_count
                * (logp[2 * chain_count :] + negative_log_uniform[0] > logp[:chain_count])
            )
        log_weight = logp[selected] - self._proposal.logq(vectors[selected])
        is_accepted = (
            logp[chain_count : 2 * chain_count] - independent_logq + negative_log_uniform[1]
            > log_weight
        )
        selected = np.where(is_accepted, chain_count + np.arange(chain_count), selected)
        if self._history is not None:
            self._history.append(vectors[selected])
            self._acceptance_rates.append(is_accepted.mean())
        state = state.with_values({rv: point[rv][selected] for rv in self.variables})
        if conditional and (selected_conditional := conditional.take(selected)):
            return state.with_values(selected_conditional.draw(random, chain_count))
        return self.collapsed_update(state, random) if self.collapsed_update else state
