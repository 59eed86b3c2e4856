"""Find the updates of *local scales*: arrays that set the scales of Normal terms elementwise.

The local scales of a horseshoe prior (Carvalho, Polson and Scott 2010, Biometrika 97(2)) and a
noise scale per group are examples.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.dependence.elementwise import (
    AffineExpression,
    find_ancestors,
    iterate_affine_expressions,
)
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point, get_log_density
from pymc_conjugate.graph.families import get_family, get_parameters, is_support_preserved
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import get_value_inputs
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace, is_angle
from pymc_conjugate.routes.gibbs.collapsed_scales import CollapsedScaleUpdate
from pymc_conjugate.routes.gibbs.elementwise import Companion, ElementwiseUpdate
from pymc_conjugate.routes.gibbs.updates import BlockUpdate

_COMPANION_RATIOS = -1.0, 1.0, -2.0, 2.0, -0.5, 0.5


class LocalScaleSearch:
    """Builds the updates of local scales, and of the scalars that are correlated with them."""

    def __init__(self, graph: ModelGraph, barren_variables: Collection[Variable]) -> None:
        self.graph, self._barren = graph, set(barren_variables)

    def _get_children(self, *variables: Variable) -> list[Variable]:
        children = {x for rv in variables for x in self.graph.children[rv]} - self._barren
        return list(self.graph.sort_topologically(children))

    def _get_inputs(self, term: Variable) -> list[Variable]:
        return [term] if term in self.graph.potentials else list(get_value_inputs(term.owner))

    def _iterate_invariants(self, variables: set[Variable]) -> Iterator[AffineExpression]:
        """Yield expressions of ``variables`` that are the only use of a Normal variable."""
        graph, children = self.graph, self._get_children(*variables)
        candidates = set().union(*(graph.term_parents[x] for x in children)) - variables
        for rv in graph.sort_topologically(candidates):
            if get_family(graph, rv).name != "Normal" or graph.model.rvs_to_transforms.get(rv):
                continue
            roots = [x for term in self._get_children(rv) for x in self._get_inputs(term)]
            for affine in iterate_affine_expressions(graph, rv, roots):
                if variables <= graph.get_parents(affine.expression) and rv not in find_ancestors(
                    graph, roots, [affine.expression]
                ):
                    yield affine

    def _find_changed_terms(
        self, variables: set[Variable], invariant: AffineExpression | None
    ) -> set[Variable]:
        """The terms whose densities depend on ``variables``, other than through ``invariant``."""
        blockers = [invariant.expression] if invariant else []
        terms = {*variables, *([invariant.variable] if invariant else [])}
        for term in self._get_children(*variables):
            if variables.intersection(find_ancestors(self.graph, self._get_inputs(term), blockers)):
                # A term that also uses the invariant would depend on the rescaled elements.
                if invariant and invariant.variable in self.graph.term_parents[term]:
                    raise ConjugacyError(f"`{term.name}` uses it in several expressions")
                terms.add(term)
        return terms

    def _build_update(
        self, rv: Variable, invariant: AffineExpression | None, companion: Companion | None = None
    ) -> ElementwiseUpdate:
        graph, variables = self.graph, {rv, *([companion.variable] if companion else [])}
        terms = self._find_changed_terms(variables, invariant)
        for term in graph.sort_topologically(terms):
            if term in graph.potentials:
                raise ConjugacyError(f"`{term.name}` is a Potential")
            if term in graph.observed and (
                get_family(graph, term).name != "Normal"
                or variables & graph.get_parents(term, get_parameters(term)[0])
            ):
                raise ConjugacyError(f"it is not only a scale of `{term.name}`")
            if graph.is_free(term) and (
                is_angle(graph, term) or not is_support_preserved(graph, term)
            ):
                raise ConjugacyError(f"`{term.name}` has a transform that is not supported")
        return ElementwiseUpdate(graph, rv, terms, invariant, companion)

    def _build_centred_update(
        self, rv: Variable, companion: Companion | None = None
    ) -> ElementwiseUpdate | None:
        """An update that holds a non-centred expression fixed, if there is one."""
        variables = {rv, *([companion.variable] if companion else [])}
        for invariant in self._iterate_invariants(variables):
            if self.graph.get_size(invariant.variable) > 1:
                with suppress(InferenceError):
                    return self._build_update(rv, invariant, companion)
        return None

    def build_local_update(self, rv: Variable, blocks: Iterable[BlockUpdate]) -> ElementwiseUpdate:
        """Raises an `InferenceError` if ``rv`` is not an array of local scales."""
        update = self._build_centred_update(rv) or self._build_update(rv, None)
        # Exponential variances give a lasso, whose posterior has no separate mode at zero.
        for block_update in blocks if get_family(self.graph, rv).name != "Exponential" else ():
            with suppress(InferenceError):
                return CollapsedScaleUpdate(update, block_update)
        return update

    def build_interweaving_updates(
        self, scalar: Variable, local_scales: Collection[Variable]
    ) -> list[ElementwiseUpdate]:
        """Updates of ``scalar`` in another parameterisation of ``local_scales``.

        A scalar mixes slowly given an array with which it is correlated. These updates move both.
        """
        graph = self.graph
        updates: list[ElementwiseUpdate] = []
        for invariant in self._iterate_invariants({scalar}):
            if invariant.variable in local_scales and not updates:
                with suppress(InferenceError):
                    updates.append(self._build_update(scalar, invariant))
        for rv in graph.sort_topologically(local_scales if not updates else ()):
            with suppress(InferenceError):
                if companion := self._find_companion(scalar, rv):
                    updates.append(
                        self._build_centred_update(scalar, companion)
                        or self._build_update(scalar, None, companion)
                    )
        return updates

    def _find_companion(self, scalar: Variable, rv: Variable) -> Companion | None:
        """The translation of ``rv`` that best compensates for a step of ``scalar``.

        Every ratio gives a valid update, so it is enough to compare them at one point.
        """
        graph = self.graph
        shared = [x for x in self._get_children(scalar) if x is rv or rv in graph.term_parents[x]]
        if not shared or any(x in graph.potentials for x in shared):
            return None
        scope = {scalar, rv, *filter(graph.is_free, shared)}
        scope = scope.union(*(graph.term_parents[x] for x in shared))
        start = compute_initial_point(graph, graph.sort_topologically(scope))
        space = UnconstrainedSpace(graph, start.values, start)
        vectors = np.tile(space.start, (len(_COMPANION_RATIOS) + 1, 1))
        vectors += np.random.default_rng(0).uniform(-1, 1, space.dimension)
        vectors[1:, space.get_slice(scalar)] += 0.1
        vectors[1:, space.get_slice(rv)] += 0.1 * np.array(_COMPANION_RATIOS)[:, None]
        with np.errstate(all="ignore"):
            point, _ = space.constrain(vectors)
            changes = sum(_measure_change(point, term) for term in shared)
        return Companion(rv, _COMPANION_RATIOS[np.argmin(np.nan_to_num(changes, nan=np.inf))])


def _measure_change(point: EvaluationContext, term: Variable) -> np.ndarray:
    """The variance over rows of the change in log density, from the first point to each other."""
    logp = point[get_log_density(point.graph, term)].reshape(len(point), -1)
    return (logp[1:] - logp[0]).var(axis=1)
