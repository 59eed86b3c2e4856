"""The normal-gamma components of a mixture, given its labels.

Under a vague prior, an empty component's log precision ranges over thousands of units. Updating
its mean and precision in turn is a random walk over that range, so they are drawn jointly.
"""

from collections.abc import Collection
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, Conditional, Values
from pymc_conjugate.blocks.check import check_block
from pymc_conjugate.blocks.families.catalogue import read_prior
from pymc_conjugate.blocks.family import FamilyBlock, FamilyConditional
from pymc_conjugate.blocks.gaussian.block import GaussianBlock, GaussianConditional
from pymc_conjugate.blocks.labels import LabelBlock
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point
from pymc_conjugate.graph.families import is_support_preserved


class NormalGammaMixtureBlock(Block):
    """Gaussian variables and the precisions that scale all their terms. It is not symbolic."""

    method = "Normal-Gamma for each component"

    def __init__(self, gaussian: GaussianBlock, precision: FamilyBlock) -> None:
        self.gaussian, self.precision = gaussian, precision
        variables = [*gaussian.variables, *precision.variables]
        super().__init__(gaussian.graph, variables, precision.terms)

    @property
    def cost(self) -> float:
        return self.gaussian.cost + self.precision.cost

    def condition_on(self, point: EvaluationContext) -> NormalGammaMixtureConditional:
        # The conditional mean does not depend on the precisions, so they are set to one.
        unit = self.gaussian.condition_on(point.with_values(self.precision.identity_values))
        solution, size = unit.solution, unit.log_marginal.shape[0]
        zeros = np.zeros((solution.system.partition.size, 1, size))
        at_mean = solution.point.with_values(
            solution.compute_values(solution.factor.unwhiten(zeros))
        )
        # Integrating out a coefficient cancels the power of the precision in its prior.
        family = self.precision.family
        corrections = [
            Tally(
                -family.compute_statistics(likelihood, at_mean).first, np.zeros((1, 1)), np.zeros(1)
            )
            for likelihood in self.precision.likelihoods
            if likelihood.term in self.gaussian.variables
        ]
        precision = self.precision.condition_on(at_mean, *corrections)
        constant = unit.log_marginal + np.sum(precision.statistics.second, axis=-1)
        return NormalGammaMixtureConditional(self, unit, replace(precision, constant=constant))

    def precondition_at(self, point: EvaluationContext) -> Self:
        block = copy(self)
        block.gaussian = self.gaussian.precondition_at(
            point.with_values(self.precision.identity_values)
        )
        return block


@dataclass(frozen=True, eq=False)
class NormalGammaMixtureConditional(Conditional):
    block: NormalGammaMixtureBlock
    at_unit_precision: GaussianConditional
    precision: FamilyConditional

    @property
    def log_marginal(self) -> np.ndarray:
        return np.asarray(self.precision.log_marginal)

    @property
    def error_amplification(self) -> np.ndarray:
        return self.at_unit_precision.error_amplification

    def draw(self, random: Random, size: int) -> Values:
        precision = self.precision.draw(random, size)
        point = self.at_unit_precision.solution.point.with_values(precision)
        return precision | self.block.gaussian.condition_on(point).draw(random, size)

    def logp(self, point: EvaluationContext) -> np.ndarray:
        return self.precision.logp(point) + self.block.gaussian.condition_on(point).logp(point)


def merge_precision(
    block: Block, candidates: Collection[Variable], dropped: Collection[Variable]
) -> Block:
    """Return ``block`` merged with the candidate that is its components' precision, if any."""
    graph = block.graph
    discrete = [rv for rv in block.parents if "float" not in rv.dtype]
    if not block.has_external_scales or not block.variables or len(discrete) != 1:
        return block
    for rv in graph.sort_topologically(block.parents.intersection(candidates)):
        prior, children = read_prior(graph, rv), set(graph.children[rv]) - set(dropped)
        is_precision = prior and prior.family.is_scalar_precision and children == set(block.terms)
        if is_precision and is_support_preserved(graph, rv):
            with suppress(InferenceError):
                precision = FamilyBlock(graph, [rv], children)
                merged = NormalGammaMixtureBlock(cast(GaussianBlock, block), precision)
                _check_every_category(merged, discrete[0])
                return merged
    return block


def _check_every_category(block: NormalGammaMixtureBlock, labels: Variable) -> None:
    """Raise an `InferenceError` unless each row has the same precision as its coefficients.

    `LabelBlock` proves that a row depends on one label, so constant labels cover every case.
    """
    graph, rng = block.graph, np.random.default_rng(0)
    label_block = LabelBlock(graph, labels, set(graph.children[labels]).intersection(block.terms))
    start = compute_initial_point(graph, graph.sort_topologically(block.parents))
    for category in range(label_block.category_count):
        point = start.with_values(
            {labels: np.full((1, *graph.get_shape(labels)), category, labels.dtype)}
        )
        check_block(block.precondition_at(point), point, rng)
