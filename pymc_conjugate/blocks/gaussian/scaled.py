"""A linear-Gaussian block together with the unknown precision that scales all of its terms.

This covers the normal-gamma and normal-Wishart models and conjugate regression, in any
parameterisation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, append_axes, get_namespace
from pymc_conjugate.blocks.base import (
    UNKNOWN_DEPENDENCE,
    Conditional,
    PointwiseDensities,
    PointwiseFunction,
    Values,
)
from pymc_conjugate.blocks.family import FamilyBlock, FamilyConditional
from pymc_conjugate.blocks.gaussian import readout
from pymc_conjugate.blocks.gaussian.block import SystemBlock
from pymc_conjugate.blocks.gaussian.group_loo import GaussianGroups
from pymc_conjugate.blocks.gaussian.loo import GaussianRows
from pymc_conjugate.blocks.gaussian.scaling import Scaling, scale_by_precision
from pymc_conjugate.blocks.gaussian.system import Solution, System
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import sum_per_point


class ScaledBlock(SystemBlock):
    """``noise`` holds the precision's prior, and those of its terms that are not Gaussian."""

    def __init__(self, noise: FamilyBlock, system: System, scaling: Scaling) -> None:
        super().__init__(system, noise.variables, noise.terms)
        self.noise, self.scaling = noise, scaling
        name = noise.family.distribution.__name__
        self.method = f"Normal-{name}" if system.design.bases else f"{name} with Gaussian data"

    @property
    def cost(self) -> float:
        return self.system.cost + self.noise.cost

    def condition_on(self, point: EvaluationContext) -> ScaledConditional:
        solution = self.system.solve(point.with_values(self.noise.identity_values))
        residual, counts = solution.factor.residual, self.scaling.counts[None]
        if self.noise.core_shape:
            statistics = Tally(counts, residual, solution.log_scale)
        else:
            squares = get_namespace(residual).maximum(residual[..., 0, 0], 0.0)
            statistics = Tally(counts / 2, squares / 2, solution.log_scale)
        return ScaledConditional(self, solution, self.noise.condition_on(point, statistics))

    def precondition_at(self, point: EvaluationContext) -> Self:
        floor = _get_prior_scatter(self.noise.condition_on(point))
        return self._precondition_system(point.with_values(self.noise.identity_values), floor)

    def build_leave_one_out(self, term: Variable) -> PointwiseFunction:
        if term not in self.system.design.rows:
            return lambda point: self.condition_on(point).noise.leave_one_out(term, point)
        precisions = self.scaling.grouping.rows[term]
        return self._build_pointwise(GaussianRows(self.system, term, precisions))

    def build_leave_group_out(self, term: Variable, groups: np.ndarray) -> PointwiseFunction:
        if term not in self.system.design.rows:
            return lambda point: self.condition_on(point).noise.leave_group_out(term, groups, point)
        rows = GaussianGroups(self.system, term, groups, self.scaling.grouping.rows[term])
        return rows.evaluate_in_chunks(self._build_pointwise(rows))

    def _build_pointwise(self, rows: GaussianRows) -> PointwiseFunction:
        def compute_densities(point: EvaluationContext) -> PointwiseDensities:
            conditional = self.condition_on(point)
            return rows.evaluate_student_t(
                conditional.solution, conditional.error_amplification, conditional.noise.posterior
            )

        return compute_densities

    def compute_derived_marginals(
        self, expressions: Sequence[Variable]
    ) -> dict[Variable, Marginal]:
        if not (expressions := self._select_expressions(expressions)):
            return {}
        point = EvaluationContext(self.graph, {})
        marginals = self.condition_on(point).noise.compute_power_marginals(expressions)
        try:
            block = self._build_readout(expressions)
            return marginals | (block.condition_on(point).marginals() if block else {})
        except InferenceError:
            return marginals  # Callers summarise the other expressions by draws.

    def compute_dependence(self, expression: Variable, marginal: Marginal) -> DependenceStructure:
        if expression in self.noise.variables or marginal.family == "gengamma":
            return self.noise.compute_dependence(expression, marginal)
        block = self if expression in self.variables else self._build_readout([expression])
        if block is None:
            return UNKNOWN_DEPENDENCE
        group, _ = block.scaling.elements[expression]
        if self.noise.core_shape:
            return DependenceStructure(group, "share an unknown covariance matrix")
        solution = block.condition_on(EvaluationContext(self.graph, {})).solution
        return readout.build_gaussian_dependence(solution, expression, marginal, group)

    def _build_readout(self, expressions: list[Variable]) -> ScaledBlock | None:
        """Return the same block, with the affine ``expressions`` as its Gaussian outputs."""
        noise = self.noise
        if noise.core_shape or not (affine := readout.select_affine(self.system, expressions)):
            return None
        design = readout.build_readout_design(self.system, affine, None)
        elements: dict[Variable, tuple[np.ndarray, np.ndarray]] = {}
        for expression, affine_map in design.values.items():
            single = replace(design, values={expression: affine_map})
            try:
                elements |= scale_by_precision(single, noise.variables, noise.family.sign).elements
            except InferenceError:
                continue  # It mixes several precisions, so it is not a Student-t variable.
        system = readout.build_readout_system(self.system, [*elements])
        return ScaledBlock(noise, system, self.scaling._replace(elements=elements))


def _get_prior_scatter(noise: FamilyConditional) -> float:
    """Return what the prior adds to a sum of squares, which bounds the effect of its rounding."""
    prior = noise.prior
    return float(np.min(linalg.diagonal(prior.Psi) if prior.core else prior.beta))


def standardize_noise(distribution: Any, value: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Invert ``distribution.scale_noise`` at ``value`` of the precision or variance."""
    if distribution.core:
        return linalg.matvec(distribution._compute_precision_factor(value), deviation)
    return deviation / distribution.scale_noise(value, 1.0)


@dataclass(frozen=True, eq=False)
class ScaledConditional(Conditional):
    """``solution`` is at unit precision, and ``noise`` is marginal over the Gaussians."""

    block: ScaledBlock
    solution: Solution
    noise: FamilyConditional

    @property
    def log_marginal(self) -> Array:
        return self.noise.log_marginal

    @property
    def error_amplification(self) -> np.ndarray:
        return self.solution.compute_error_amplification(_get_prior_scatter(self.noise))

    def _compute_multipliers(self, elements: np.ndarray) -> Values:
        """Return the power of the precision that multiplies each non-centred variable."""
        return {
            rv: self.noise.posterior.to_precision(elements)[:, group] ** exponent
            for rv, (group, exponent) in self.block.scaling.elements.items()
            if exponent.any()
        }

    def _broadcast_to_coordinates(self, elements: np.ndarray) -> np.ndarray:
        """Return each coordinate's element of the noise variable."""
        partition = self.block.system.partition
        values = elements if partition.group_count == 1 else elements[:, partition.group]
        return values if self.block.noise.core_shape else append_axes(values, 1)

    def draw(self, random: Random, size: int) -> Values:
        partition, solution = self.block.system.partition, self.solution
        elements = self.noise.draw_elements(random, size)
        standard = random.normal((size, partition.size, partition.output_count))
        noise = self.noise.posterior.scale_noise(self._broadcast_to_coordinates(elements), standard)
        values = solution.compute_values(solution.factor.unwhiten(noise.transpose(1, 2, 0)))
        scaled = {rv: values[rv] * x for rv, x in self._compute_multipliers(elements).items()}
        return self.block.noise.split(elements) | values | scaled

    def _compute_deviations(self, point: EvaluationContext) -> np.ndarray:
        """Return the coordinates whitened at unit precision: (batch, coordinate, output)."""
        partition = self.block.system.partition
        multipliers = self._compute_multipliers(self.noise.get_elements(point))
        unscaled = {rv: point[rv] / x for rv, x in multipliers.items()}
        point = point.with_values(self.block.noise.identity_values | unscaled)
        coordinates = self.block.system.design.compute_coordinates(point)
        coordinates = coordinates.reshape(partition.size, partition.output_count, len(point))
        return self.solution.factor.whiten(coordinates).transpose(2, 0, 1)

    def whiten(
        self, point: EvaluationContext, rng: np.random.Generator
    ) -> dict[Variable, WhitenedScores]:
        noise_scores = self.noise.whiten(point, rng)
        values = self._broadcast_to_coordinates(self.noise.get_elements(point))
        scores = standardize_noise(self.noise.posterior, values, self._compute_deviations(point))
        design = self.block.system.design
        return noise_scores | readout.split_scores(design, scores.reshape(len(scores), -1))

    def logp(self, point: EvaluationContext) -> np.ndarray:
        partition, bases = self.block.system.partition, self.block.system.design.bases
        elements, posterior = self.noise.get_elements(point), self.noise.posterior
        sum_by_group = Scatter(partition.group[None], (partition.size,), partition.group_count)
        scatter = sum_by_group(linalg.outer(self._compute_deviations(point)), 2)
        scatter = scatter if posterior.core else scatter[..., 0, 0]
        gaussian_logp = sum_per_point(posterior.residual_logp(elements, sum_by_group(1.0), scatter))
        log_jacobian = sum(
            sum_per_point(np.log(x)) * bases[rv].size / x[0].size
            for rv, x in self._compute_multipliers(elements).items()
        )
        log_det = partition.output_count * self.solution.factor.half_log_det
        return self.noise.logp(point) + gaussian_logp + log_det - log_jacobian

    def marginals(self) -> dict[Variable, Marginal]:
        marginals, noise = self.noise.marginals(), self.block.noise
        shape = (1, noise.element_count)
        fields = [np.broadcast_to(x, (*shape, *x.shape[2:]))[0] for x in self.noise.posterior]
        for rv, (mean, variance) in self.solution.compute_moments().items():
            group, exponent = self.block.scaling.elements[rv]
            if noise.core_shape:
                wishart = noise.family.distribution(*(x[group[..., 0]] for x in fields))
                student_t = wishart.build_student_t(mean, variance[..., 0])
                marginals[rv] = student_t.broadcast(mean.shape)
            else:
                gamma = noise.family.distribution(*(x[group] for x in fields))
                marginals[rv] = _build_scaled_student_t(gamma, mean, variance, exponent)
        return marginals


def _build_scaled_student_t(
    gamma: Any, mean: np.ndarray, variance: np.ndarray, exponent: np.ndarray
) -> Marginal:
    """Return the marginal of ``precision ** exponent`` times a Student-t variable.

    Where ``exponent`` is not zero it has exact moments, and NaN quantiles.
    """
    student_t, compute_moment = gamma.build_student_t(mean, variance), gamma.compute_power_moment
    if not exponent.any():
        return student_t
    with np.errstate(invalid="ignore"):
        multiplier = compute_moment(exponent)
        between = mean**2 * (compute_moment(2 * exponent) - multiplier**2)
        total_variance = between + variance * compute_moment(2 * exponent - 1)
    parameters = student_t.parameters | {"loc": np.where(exponent == 0, mean, np.nan)}
    return Marginal("t", parameters, (mean * multiplier, np.sqrt(total_variance)))
