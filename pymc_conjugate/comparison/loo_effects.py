"""Choose the Gaussian effects to integrate out when rows of a non-Gaussian likelihood are left out.

Draws of an effect with few rows cannot be reweighted to its posterior without one of them. See
Vehtari, Mononen, Tolvanen, Sivula and Winther (2016), "Bayesian leave-one-out cross-validation
approximations for Gaussian latent variable models", Journal of Machine Learning Research 17(103).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.latent.structure import find_latent_structure
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.comparison.effect_integrals import EffectIntegrals
from pymc_conjugate.comparison.effect_rows import build_effect_rows
from pymc_conjugate.comparison.loo_psis import Estimate, average_over_draws, read_draws
from pymc_conjugate.errors import CostLimitError, UnsupportedModelError
from pymc_conjugate.graph.guards import guard_graph_construction

_SAMPLE_SIZE = 32
# An observation's weights have a large or infinite variance above either limit.
_MAX_PARETO_K, _MAX_EFFECTIVE_PARAMETERS = 0.5, 0.1
# The most rows of an effect that is integrated out, for a large k and for a large variance.
_MAX_ROWS_FOR_LARGE_K, _MAX_ROWS_FOR_LARGE_VARIANCE = 64, 8
_MAX_EFFECTS_PER_OBSERVATION, _MAX_EFFECTS_PER_GROUP = 3, 12
# Relative to the effect that adds the most variance to the observation's predictor.
_MIN_VARIANCE_RATIO = 0.2


def has_variable_weights(estimate: Estimate) -> bool:
    """Whether integrating out an effect may improve ``estimate`` for some observation."""
    return estimate.pareto_k is not None and bool(_compute_row_limits(estimate).any())


def _compute_row_limits(estimate: Estimate) -> np.ndarray:
    """Return the most rows that an effect may have to be integrated out, for each observation."""
    assert estimate.pareto_k is not None
    return np.select(
        [
            estimate.pareto_k > _MAX_PARETO_K,
            estimate.fitted - estimate.elpd > _MAX_EFFECTIVE_PARAMETERS,
        ],
        [_MAX_ROWS_FOR_LARGE_K, _MAX_ROWS_FOR_LARGE_VARIANCE],
    )


class LatentEffects:
    """The Gaussian effects in the predictor of ``term``. With ``groups``, each group's own.

    Raises an `InferenceError` if ``term`` has no such predictor, or ``posterior`` lacks draws.

    Attributes
    ----------
    integrated_variables : frozenset of Variable
        The variables in which every element that affects only one group is integrated out.
    """

    def __init__(
        self,
        partition: ModelPartition,
        term: Variable,
        posterior: Mapping[Any, Any],
        groups: np.ndarray | None,
    ) -> None:
        graph = partition.graph
        with guard_graph_construction():
            structure = find_latent_structure(graph, partition.barren_variables)
        if term not in structure.predictors:
            raise UnsupportedModelError(f"`{term.name}` has no predictor of Gaussian variables")
        terms = *structure.gaussian_terms, *structure.predictors
        variables = frozenset(structure.latents).union(*(graph.term_parents[x] for x in terms))
        if not all(rv.name in posterior for rv in variables):
            raise UnsupportedModelError("idata lacks draws of the effects or of their parameters")
        self._term, self._groups = term, groups
        self._rows = rows = build_effect_rows(structure, term)
        self._draws = read_draws(graph, posterior, variables, term)
        point = self._draws.point
        self._sample = point.take(np.linspace(0, len(point) - 1, _SAMPLE_SIZE).astype(int))
        bases, flat = rows.design.bases, {x.rv for x in rows.design.terms if x.is_flat}
        self._is_proper = np.repeat(
            [x not in flat for x in bases], [x.size for x in bases.values()]
        )
        self.integrated_variables = frozenset(x for x in bases if bases[x].matrix is None) - flat
        if groups is not None:
            self._own_effects = self._select_own_effects(groups)

    def _select_own_effects(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates that affect a single group, with that group first."""
        row, coordinate = self._rows.compute_incidence()[: len(groups)].nonzero()
        pairs = np.unique(
            coordinate.astype(int) * len(groups) + groups[self._rows.observations[row]]
        )
        coordinate, group = np.divmod(pairs, len(groups))
        is_own = (np.bincount(coordinate)[coordinate] == 1) & self._is_proper[coordinate]
        if (count := np.bincount(group[is_own]).max(initial=0)) > _MAX_EFFECTS_PER_GROUP:
            raise CostLimitError(f"a group has {count} effects, above {_MAX_EFFECTS_PER_GROUP}")
        return group[is_own], coordinate[is_own]

    def _select_influential_effects(self, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
        """Return pairs of an observation and a coordinate that the other rows hardly determine."""
        rows, count = self._rows, len(estimate.elpd)
        expressions, scalar_factors, parameters = rows.evaluate(self._sample)
        centre, sd = expressions.mean(axis=1, keepdims=True), expressions.std(axis=1, keepdims=True)
        precision = rows.fit_sites(centre, sd, parameters).precision[:, 0]
        factors = np.median(scalar_factors, axis=1, keepdims=True)
        squares = rows.features.compute_loadings(factors, 1, rows.design.coordinate_count) ** 2
        entries = squares[:count].tocoo()
        observation, coordinate = rows.observations[entries.row], entries.col
        cavity = (precision @ squares)[coordinate] - precision[entries.row] * entries.data
        row_counts = rows.compute_incidence()[: rows.likelihood_count].sum(axis=0)
        is_allowed = row_counts[coordinate] <= _compute_row_limits(estimate)[observation]
        variance = np.where(is_allowed & self._is_proper[coordinate], entries.data / abs(cavity), 0)
        order = np.lexsort((-variance, observation))
        observation, coordinate, variance = observation[order], coordinate[order], variance[order]
        first = np.searchsorted(observation, observation)
        is_selected = np.arange(len(first)) - first < _MAX_EFFECTS_PER_OBSERVATION
        # An intercept and a slope can each be determined given the other, but not jointly.
        is_local = row_counts[coordinate] <= 2 * row_counts[coordinate[first]]
        is_selected &= is_local | (variance >= _MIN_VARIANCE_RATIO * variance[first])
        is_selected &= variance > 0
        return observation[is_selected], coordinate[is_selected]

    @np.errstate(all="ignore")
    def refine_estimate(self, estimate: Estimate) -> Estimate:
        """Replace values of ``estimate``, which reweights every variable, by integrated ones."""
        assert estimate.pareto_k is not None
        groups, observations = self._groups, self._rows.observations
        unit, coordinate = (
            self._select_influential_effects(estimate) if groups is None else self._own_effects
        )
        order = np.argsort(unit, kind="stable")
        unit, coordinate = unit[order], coordinate[order]
        dimensions = np.bincount(unit, minlength=len(estimate.elpd))
        row_units = observations if groups is None else np.append(groups, -1)[observations]
        elpd, pareto_k = estimate.elpd.copy(), estimate.pareto_k.copy()
        for dimension in np.unique(dimensions[unit]):
            (units,) = np.nonzero(dimensions == dimension)
            coordinates = coordinate[dimensions[unit] == dimension].reshape(-1, dimension)
            indices = np.full(len(elpd) + 1, -1)
            indices[units] = np.arange(len(units))
            integrals = EffectIntegrals(self._rows, coordinates, indices[row_units], self._sample)
            refined = average_over_draws(integrals, self._draws, self._term)
            has_failed = integrals.has_failed
            assert refined.pareto_k is not None
            elpd[units] = np.where(has_failed, elpd[units], refined.elpd)
            # Reweighting alone overstates a group's density, whatever its Pareto k.
            fallback_k = pareto_k[units] if groups is None else np.inf
            pareto_k[units] = np.where(has_failed, fallback_k, refined.pareto_k)
        return estimate._replace(elpd=elpd, pareto_k=pareto_k)
