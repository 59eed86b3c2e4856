"""The marginal posterior of up to 30 dimensions, by quasi-Monte Carlo importance sampling.

The nodes are Sobol points transformed by a proposal fitted to the collapsed density. Unlike a
grid, they follow ridges, long tails and separate modes. Independent scrambles estimate the error.
See Owen (2013), "Monte Carlo theory, methods and examples", chapters 9 and 17.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.blocks.normal_scores import convert_levels_to_scores
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.pilot import MAX_PROPOSAL_DIMENSIONS, PilotError, run_pilot
from pymc_conjugate.errors import CostLimitError, MixingError, UnsupportedModelError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.samplers.pilot import confirm_pilot
from pymc_conjugate.samplers.proposal import Proposal
from pymc_conjugate.samplers.weights import compute_effective_size
from pymc_conjugate.validation.plots import DensityCurve
from pymc_conjugate.validation.results import (
    QUANTILE_LEVELS,
    CheckResults,
    LabelledValues,
    label_elements,
)
from pymc_conjugate.validation.scores import (
    FROZEN_CHAIN,
    Scores,
    has_frozen_chain,
)

# Above this, Sobol points are little better than random ones, so more of them are needed.
_MAX_LOW_DIMENSIONS = 3
_SCRAMBLE_COUNT = 8
_MIN_NODES, _MAX_NODES, _NODES_PER_DRAW, _HIGH_DIMENSION_NODES_PER_DRAW = 4096, 262_144, 8, 32
# Estimated cost of the density in nanoseconds: the target for all nodes, and the limit for one.
_TARGET_TOTAL_COST, _MAX_NODE_COST = 1e9, 1e7
# In high dimensions the Stein identities are preferred to a slow or an imprecise reference.
_MAX_HIGH_DIMENSION_NODE_COST, _MIN_HIGH_DIMENSION_EFFECTIVE_NODES = 5e4, 8000
_MAX_TESTED_PAIRS = 3
_ERROR_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# A draw whose importance weight exceeds the mean by this ratio is in a region that the nodes
# missed.
_MISSED_WEIGHT_RATIO, _MAX_MISSED_FRACTION = 100.0, 0.01


class MissedModeError(MixingError):
    """There is evidence of several modes, and the quadrature could not find their weights."""


@dataclass(frozen=True, eq=False)
class QuadratureRule:
    """The values of one statistic at the nodes, in increasing order."""

    values: np.ndarray
    weights: np.ndarray
    scramble: np.ndarray

    @classmethod
    def from_nodes(
        cls, values: np.ndarray, weights: np.ndarray, scramble: np.ndarray
    ) -> QuadratureRule:
        order = np.argsort(values)
        return cls(values[order], weights[order], scramble[order])

    @cached_property
    def levels(self) -> np.ndarray:
        return self.weights.cumsum() - self.weights / 2

    def compute_scores(self, x: np.ndarray, weight: np.ndarray | float = 0.0) -> np.ndarray:
        """Score ``x``, counting each value as an additional node with the given ``weight``.

        This keeps the score of a draw moderate in a heavy tail, where the nodes are sparse.
        """
        return convert_levels_to_scores(
            (np.interp(x, self.values, self.levels) + weight / 2) / (1 + weight)
        )

    def quantile(self, levels: np.ndarray | list[float]) -> np.ndarray:
        return np.interp(levels, self.levels, self.values)

    @cached_property
    def reference_size(self) -> float:
        """The number of independent exact draws that would give as precise a cdf."""
        totals = np.bincount(self.scramble, self.weights)
        variances = [
            np.var(np.bincount(self.scramble, self.weights * is_below) - level * totals, ddof=1)
            for level in _ERROR_LEVELS
            for is_below in [self.levels < level]
        ]
        return 1 / (_SCRAMBLE_COUNT * np.max(variances / (_ERROR_LEVELS * (1 - _ERROR_LEVELS))))

    @cached_property
    def summary(self) -> list[float]:
        mean = self.weights @ self.values
        return [
            mean,
            np.sqrt(self.weights @ (self.values - mean) ** 2),
            *self.quantile(QUANTILE_LEVELS),
        ]

    def compute_curve(self) -> DensityCurve:
        low, high = self.quantile([0.001, 0.999])
        edges = np.linspace(low, high, 50)
        mass = np.diff(np.interp(edges, self.values, self.levels))
        return DensityCurve((edges[:-1] + edges[1:]) / 2, mass / np.diff(edges), "exact")


def _generate_nodes(proposal: Proposal, size: int, rng: np.random.Generator) -> np.ndarray:
    """``size`` nodes for each scramble in turn."""
    engines = [
        scipy.stats.qmc.Sobol(proposal.dimension + 2, rng=rng) for _ in range(_SCRAMBLE_COUNT)
    ]
    uniform = np.concatenate([engine.random(size) for engine in engines]) + 2.0**-31
    return proposal.transform_uniform(uniform)


def _build_density(partition: ModelPartition) -> CollapsedDensity:
    if discrete := [rv for rv in partition.sampled if "float" not in rv.dtype]:
        raise UnsupportedModelError(
            f"quadrature does not support the discrete variables {format_names(discrete)}"
        )
    dimension_error = CostLimitError(
        f"more than {MAX_PROPOSAL_DIMENSIONS} dimensions have no closed form"
    )
    # Constraints leave a variable with fewer dimensions than elements.
    if partition.graph.get_size(*partition.sampled) > 3 * MAX_PROPOSAL_DIMENSIONS:
        raise dimension_error
    density = CollapsedDensity(partition)
    if density.space.dimension > MAX_PROPOSAL_DIMENSIONS:
        raise dimension_error
    is_low = density.space.dimension <= _MAX_LOW_DIMENSIONS
    if density.cost > (max_cost := _MAX_NODE_COST if is_low else _MAX_HIGH_DIMENSION_NODE_COST):
        raise CostLimitError(
            f"one evaluation of the density would take an estimated {density.cost / 1e6:.2g} ms, "
            f"above the limit of {max_cost / 1e6:g} ms"
        )
    return density


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The nodes of positive weight. ``log_total`` is the log of the sum of the raw weights."""

    density: CollapsedDensity
    proposal: Proposal
    nodes: np.ndarray
    logp: np.ndarray
    weights: np.ndarray
    scramble: np.ndarray
    node_count: int
    log_total: float

    @property
    def method(self) -> str:
        is_low = self.proposal.dimension <= _MAX_LOW_DIMENSIONS
        return "quadrature" if is_low else "importance sampling"

    def build_rule(self, values: np.ndarray) -> QuadratureRule:
        return QuadratureRule.from_nodes(values, self.weights, self.scramble)

    @cached_property
    def elements(self) -> dict[Variable, dict[int, tuple[QuadratureRule, np.ndarray]]]:
        """The rule and the nodes' scores of each element, by variable and flat index."""
        at_nodes, _ = self.density.space.constrain(self.nodes)
        elements: dict[Variable, dict[int, tuple[QuadratureRule, np.ndarray]]] = {}
        for rv in self.density.partition.sampled:
            elements[rv] = {}
            for index, column in enumerate(at_nodes[rv].reshape(len(self.nodes), -1).T):
                # Some elements are constants, such as the diagonal of a correlation matrix.
                if np.ptp(column) > 1e-12 * np.abs(column).max():
                    order, scores = np.argsort(column), np.empty(len(column))
                    rule = QuadratureRule(column[order], self.weights[order], self.scramble[order])
                    scores[order] = rule.compute_scores(rule.values)
                    elements[rv][index] = rule, scores
        return elements

    @cached_property
    def logp_rule(self) -> QuadratureRule:
        return self.build_rule(self.logp)


def build_quadrature(
    partition: ModelPartition, draw_count: int, rng: np.random.Generator
) -> Quadrature:
    """Build a reference that is precise enough for ``draw_count`` draws, or raise."""
    try:
        pilot = run_pilot(_build_density(partition))
    except PilotError as error:
        if error.initvals:
            raise MissedModeError(error.reason) from error
        raise
    try:
        (pilot,) = confirm_pilot(pilot, rng)
    except MixingError as error:
        raise MissedModeError(error.reason) from error
    density, proposal = pilot.density, pilot.proposal
    is_low = proposal.dimension <= _MAX_LOW_DIMENSIONS
    precise_count = (
        _NODES_PER_DRAW * draw_count
        if is_low
        else _HIGH_DIMENSION_NODES_PER_DRAW * max(draw_count, _MIN_NODES)
    )
    node_count = np.clip(
        min(precise_count, _TARGET_TOTAL_COST / density.cost), _MIN_NODES, _MAX_NODES
    )
    size = 2 ** round(np.log2(node_count / _SCRAMBLE_COUNT))
    nodes = _generate_nodes(proposal, size, rng)
    logp = density(nodes)
    log_weight = logp - proposal.logq(nodes)
    log_total = np.logaddexp.reduce(log_weight)
    weights = np.exp(log_weight - log_total)
    min_effective_size = 0 if is_low else _MIN_HIGH_DIMENSION_EFFECTIVE_NODES
    if not (weights.max() < 0.01 and compute_effective_size(weights) > min_effective_size):
        error_type = MissedModeError if len(pilot.modes) > 1 else MixingError
        raise error_type("the importance weights have too few effective draws")
    kept = np.flatnonzero(weights)
    return Quadrature(
        density,
        proposal,
        nodes[kept],
        logp[kept],
        weights[kept],
        kept // size,
        len(nodes),
        log_total,
    )


class _ScoredElement(NamedTuple):
    label: str
    draw_scores: np.ndarray
    node_scores: np.ndarray


def check_hyperparameters(
    results: CheckResults,
    quadrature: Quadrature,
    draws: Mapping[str, xr.DataArray],
    context: EvaluationContext,
) -> None:
    """Check those sampled variables that are in ``draws``, or raise `MissedModeError`."""
    density = quadrature.density
    # The importance weights of the draws can be computed only if every variable has draws.
    sampled_logp, draw_weights = None, np.full(len(context), quadrature.weights.max())
    if all(rv in context.values for rv in density.partition.sampled):
        with np.errstate(all="ignore"):
            vectors = density.space.unconstrain(context)
            sampled_logp = density(vectors)
            logq = quadrature.proposal.logq(np.nan_to_num(vectors))
            log_weights = sampled_logp - logq - quadrature.log_total
        is_missed = log_weights > np.log(_MISSED_WEIGHT_RATIO / quadrature.node_count)
        if is_missed.mean() > _MAX_MISSED_FRACTION:
            raise MissedModeError(
                "the draws found a region of high density that the quadrature missed"
            )
        draw_weights = np.exp(np.minimum(np.nan_to_num(log_weights, nan=-np.inf), 0))
    draw_weights = draw_weights.reshape(next(iter(draws.values())).shape[:2])

    scored = []
    for rv, elements in quadrature.elements.items():
        if rv.name in draws and elements:
            scored += _check_variable(results, draws[rv.name], draw_weights, elements)
    if density.space.dimension == 1 or not scored:
        return
    # Sums and differences of scores detect a wrong correlation, and the log density detects other
    # errors in the dependence.
    rules = []
    for label, x, exact in _select_combinations(scored, quadrature.weights):
        # Skip a statistic that is constant because its elements determine each other.
        if exact.std() > 1e-2:
            rules.append((label, x, quadrature.build_rule(exact)))
    if sampled_logp is not None and quadrature.logp.std() > 1e-2:
        shaped = sampled_logp.reshape(draw_weights.shape)
        rules.append(("hyperparameters' log density", shaped, quadrature.logp_rule))
    values = np.array([rule.compute_scores(x, draw_weights) for _, x, rule in rules])
    sizes = np.array([rule.reference_size for *_, rule in rules])
    untested_count = max(len(scored) * (len(scored) - 1) - 2 * _MAX_TESTED_PAIRS, 0)
    labelled = LabelledValues([label for label, *_ in rules], values)
    results.add_scores("joint", labelled, sizes, untested_count)


def _select_combinations(scored: list[_ScoredElement], weights: np.ndarray) -> list[_ScoredElement]:
    """The sums and differences of two scores whose mean square is furthest from the reference's."""
    draws = np.array([x.draw_scores.ravel() for x in scored])
    nodes = np.array([x.node_scores for x in scored], dtype="float32")
    nodes *= np.sqrt(weights).astype("float32")
    moments = np.stack([draws @ draws.T / draws.shape[1], nodes @ nodes.T])
    candidates = [
        (i, j, sign) for i, j in itertools.combinations(range(len(scored)), 2) for sign in (1, -1)
    ]

    def compute_error(candidate: tuple[int, int, int]) -> float:
        i, j, sign = candidate
        squares = moments[:, i, i] + moments[:, j, j] + 2 * sign * moments[:, i, j]
        return abs(np.subtract(*np.log(np.maximum(squares, 1e-4))))

    largest = sorted(candidates, key=compute_error, reverse=True)[: 2 * _MAX_TESTED_PAIRS]
    return [
        _ScoredElement(
            f"{scored[i].label} {'+' if sign > 0 else '-'} {scored[j].label}",
            scored[i].draw_scores + sign * scored[j].draw_scores,
            scored[i].node_scores + sign * scored[j].node_scores,
        )
        for i, j, sign in candidates
        if (i, j, sign) in largest
    ]


def _check_variable(
    results: CheckResults,
    draws: xr.DataArray,
    weights: np.ndarray,
    elements: Mapping[int, tuple[QuadratureRule, np.ndarray]],
) -> list[_ScoredElement]:
    """Test the marginals of a variable's non-constant ``elements``."""
    labels, values = label_elements(draws)
    labels, values = [labels[i] for i in elements], values[list(elements)]
    rules, node_scores = zip(*elements.values(), strict=True)
    scores = np.array(
        [rule.compute_scores(x, weights) for rule, x in zip(rules, values, strict=True)]
    )
    sizes = np.array([rule.reference_size for rule in rules])
    with np.errstate(over="ignore", invalid="ignore"):
        exact = np.transpose([rule.summary for rule in rules])
    checked = Scores(scores, sizes, np.where(has_frozen_chain(values), FROZEN_CHAIN, ""))
    curves = [rule.compute_curve() for rule in rules]
    results.add(
        "marginal", LabelledValues(labels, values), checked, list(exact), curves.__getitem__
    )
    results.conditioning_scores.append(LabelledValues(labels, scores))
    return list(map(_ScoredElement, labels, scores, node_scores, strict=True))
