"""The linear-Gaussian block, for noise scales that are known or sampled."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, get_namespace
from pymc_conjugate.blocks.base import (
    UNKNOWN_DEPENDENCE,
    Block,
    Conditional,
    PointwiseDensities,
    PointwiseFunction,
    Values,
)
from pymc_conjugate.blocks.gaussian import readout
from pymc_conjugate.blocks.gaussian.bases import find_cumulative_sums
from pymc_conjugate.blocks.gaussian.diagonalization import diagonalize_system
from pymc_conjugate.blocks.gaussian.group_loo import GaussianGroups
from pymc_conjugate.blocks.gaussian.loo import GaussianRows
from pymc_conjugate.blocks.gaussian.system import Solution, System
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.marginal import Marginal, build_normal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.gaussian.rows import NO_COORDINATE
from pymc_conjugate.graph.context import EvaluationContext


class SystemBlock(Block):
    """A block that solves a sparse Gaussian `System`, and may have other variables and terms."""

    needs_preconditioning = True

    def __init__(
        self, system: System, variables: Iterable[Variable] = (), terms: Iterable[Variable] = ()
    ) -> None:
        design, self.system = system.design, system
        gaussian_terms = [term.rv for term in design.terms]
        super().__init__(design.graph, [*variables, *design.bases], [*terms, *gaussian_terms])

    def _precondition_system(self, point: EvaluationContext, floor: float) -> Self:
        """``floor`` is the sum of squares below which a residual's precision is irrelevant."""
        block = copy(self)
        centre = EvaluationContext(self.graph, {rv: point[rv] for rv in self.parents})
        system = self.system.precondition_at(point, centre, floor)
        block.system = diagonalize_system(system, point, centre)
        return block

    @property
    def dense_size(self) -> int:
        _, dense, _, band = self.system.ordering
        return len(dense) + (band.width if band else 0)

    def find_crossed_factors(self) -> frozenset[Variable]:
        # Random walks are also dense together, but each is nearly determined by the others.
        terms = self.system.design.terms
        walks = {term.rv for term in terms if term.is_time_series}
        means = [term.mean for term in terms if term.mean is not None]
        return frozenset(self.variables).difference(walks, find_cumulative_sums(self.graph, means))


class GaussianBlock(SystemBlock):
    """Gaussian variables and terms. With no variables, it only reduces data to cross-products."""

    has_external_scales = True

    def __init__(self, system: System) -> None:
        super().__init__(system)
        self.method = "linear-Gaussian" if self.variables else "reduced to sufficient statistics"

    @property
    def cost(self) -> float:
        return self.system.cost

    def condition_on(self, point: EvaluationContext) -> GaussianConditional:
        return GaussianConditional(self.system.solve(point))

    def precondition_at(self, point: EvaluationContext) -> Self:
        return self._precondition_system(point, floor=1.0)

    @property
    def scale_parents(self) -> frozenset[Variable]:
        graph, features = self.graph, self.system.design.features
        is_used = np.zeros(features.scalar_factor_count, dtype=bool)
        is_used[features.scalar_factors[features.coordinate != NO_COORDINATE]] = True
        sources = [
            source
            for source, start in features.sources.items()
            if is_used[start : start + graph.get_size(source)].any()
        ]
        return graph.get_parents(*sources)

    def measure_coupling(self, scale: Variable) -> float:
        """Count the entries between the coordinates that ``scale`` multiplies and the others.

        The result is per coordinate of the block.
        """
        features, partition = self.system.design.features, self.system.partition
        is_used = np.zeros(features.scalar_factor_count, dtype=bool)
        for source, start in features.sources.items():
            if scale in self.graph.get_parents(source):
                is_used[start : start + self.graph.get_size(source)] = True
        scaled = features.coordinate[is_used[features.scalar_factors].any(axis=1)]
        u, v = np.divmod(self.system.assembly.keys, partition.node_count)
        is_coupling = (v < partition.size) & (np.isin(u, scaled) != np.isin(v, scaled))
        return is_coupling.sum() / partition.size

    @property
    def has_element_densities(self) -> bool:
        return True

    def evaluate_element_densities(self, point: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
        (rv,), solution = self.variables, self.system.solve(point)
        precision = np.empty((self.graph.get_size(rv), solution.factor.half_log_det.shape[0]))
        for nodes, pivots in solution.factor.iterate_pivots():
            precision[nodes] = pivots
        mean = solution.compute_values(solution.factor.unwhiten(np.zeros_like(precision[:, None])))
        return mean[rv], (np.log(precision.T) - LOG_2PI) / 2

    def build_leave_one_out(self, term: Variable) -> PointwiseFunction:
        return self._build_pointwise(GaussianRows(self.system, term))

    def build_leave_group_out(self, term: Variable, groups: np.ndarray) -> PointwiseFunction:
        rows = GaussianGroups(self.system, term, groups)
        return rows.evaluate_in_chunks(self._build_pointwise(rows))

    def _build_pointwise(self, rows: GaussianRows) -> PointwiseFunction:
        def compute_densities(point: EvaluationContext) -> PointwiseDensities:
            conditional = self.condition_on(point)
            return rows.evaluate_normal(conditional.solution, conditional.error_amplification)

        return compute_densities

    def compute_derived_marginals(
        self, expressions: Sequence[Variable]
    ) -> dict[Variable, Marginal]:
        try:
            conditional = self._condition_readout(self._select_expressions(expressions))
            return conditional.marginals() if conditional else {}
        except InferenceError:
            return {}  # Callers summarise these expressions by draws.

    def compute_dependence(self, expression: Variable, marginal: Marginal) -> DependenceStructure:
        conditional = (
            self.condition_on(EvaluationContext(self.graph, {}))
            if expression in self.variables
            else self._condition_readout([expression])
        )
        if conditional is None:
            return UNKNOWN_DEPENDENCE
        solution, group = conditional.solution, np.array(0)
        return readout.build_gaussian_dependence(solution, expression, marginal, group)

    def _condition_readout(self, expressions: list[Variable]) -> GaussianConditional | None:
        """Return the posterior of the affine ``expressions``, or None if there are none."""
        if not (affine := readout.select_affine(self.system, expressions)):
            return None
        system = readout.build_readout_system(self.system, affine)
        return GaussianConditional(system.solve(EvaluationContext(self.graph, {})))


@dataclass(frozen=True, eq=False)
class GaussianConditional(Conditional):
    solution: Solution

    @property
    def log_marginal(self) -> Array:
        residual = self.solution.factor.residual[:, 0, 0, 0]
        # Only rounding makes a sum of squares negative, and it would create a spurious mode.
        return get_namespace(residual).where(
            residual < -1.0, -np.inf, self.solution.log_scale - residual / 2
        )

    @property
    def error_amplification(self) -> np.ndarray:
        return self.solution.compute_error_amplification(floor=1.0)

    def draw(self, random: Random, size: int) -> Values:
        standard = np.asarray(random.normal((self.solution.system.partition.size, 1, size)))
        return self.solution.compute_values(self.solution.factor.unwhiten(standard))

    def draw_with_logp(
        self, point: EvaluationContext, random: Random, size: int
    ) -> tuple[Values, np.ndarray]:
        factor = self.solution.factor
        standard = np.asarray(random.normal((self.solution.system.partition.size, 1, size)))
        squares = np.einsum("ijk,ijk->k", standard, standard)
        logp = factor.half_log_det - (squares + len(standard) * LOG_2PI) / 2
        return self.solution.compute_values(factor.unwhiten(standard)), logp

    def take(self, indices: np.ndarray) -> GaussianConditional:
        scalar_factors = self.solution.scalar_factors.take(indices, axis=1)
        factor = self.solution.factor.take(indices)
        solution = replace(self.solution, scalar_factors=scalar_factors, factor=factor)
        return GaussianConditional(solution)

    def _standardize(self, point: EvaluationContext) -> np.ndarray:
        """Return the whitened coordinates of ``point``, with shape (coordinate, batch)."""
        coordinates = self.solution.system.design.compute_coordinates(point)
        return self.solution.factor.whiten(coordinates[:, None])[:, 0]

    def whiten(
        self, point: EvaluationContext, rng: np.random.Generator
    ) -> dict[Variable, WhitenedScores]:
        return readout.split_scores(self.solution.system.design, self._standardize(point).T)

    def logp(self, point: EvaluationContext) -> np.ndarray:
        deviance = (self._standardize(point) ** 2 + LOG_2PI).sum(axis=0)
        return self.solution.factor.half_log_det - deviance / 2

    def marginals(self) -> dict[Variable, Marginal]:
        moments = self.solution.compute_moments().items()
        return {rv: build_normal(mean, np.sqrt(variance)) for rv, (mean, variance) in moments}
