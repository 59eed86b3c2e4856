"""A design as a linear system, evaluated at points of a model and read out as its variables."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array
from pymc_conjugate.blocks.base import Values, format_names
from pymc_conjugate.blocks.gaussian.design import Design, Preconditioner, build_design
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.errors import DomainError, ImproperError
from pymc_conjugate.gaussian.elimination import SystemPartition
from pymc_conjugate.gaussian.preconditioning import (
    AffineTransform,
    RankDeficiencyError,
    precondition,
)
from pymc_conjugate.gaussian.rows import FeatureRows
from pymc_conjugate.gaussian.system import LinearSolution, LinearSystem
from pymc_conjugate.graph.context import EvaluationContext

# Nanoseconds per point to evaluate one scalar factor.
_SCALAR_FACTOR_COST = 5.0


class Grouping(NamedTuple):
    """A partition of the coordinates, and for each term the group of each of its rows."""

    partition: SystemPartition
    rows: dict[Variable, np.ndarray]


class System(LinearSystem):
    """The linear system of a design. ``indexer`` is kept to rebuild the design."""

    def __init__(
        self,
        indexer: ExpressionIndexer,
        design: Design,
        grouping: Grouping | None = None,
        uncoupled: np.ndarray | None = None,
    ) -> None:
        self.indexer, self.design, self.grouping = indexer, design, grouping
        if grouping:
            partition, row_groups = grouping.partition, [grouping.rows[rv] for rv in design.rows]
        else:
            partition, row_groups = SystemPartition(np.zeros(design.coordinate_count, int)), None
        matrices, features = [rows.matrix for rows in design.rows.values()], design.features
        try:
            super().__init__(
                matrices,
                features.coordinate,
                features.scalar_factors,
                partition,
                row_groups,
                uncoupled,
            )
        except DomainError as error:
            names = format_names(term.rv for term in design.terms)
            raise DomainError(f"among {names}, {error.reason}") from None

    @property
    def cost(self) -> float:
        return _SCALAR_FACTOR_COST * self.design.features.scalar_factor_count + super().cost

    @cached_property
    def value_rows(self) -> dict[Variable, FeatureRows]:
        """The flattened value of each latent variable."""
        return {
            rv: self.design.attach_features(value).drop_unused_features()
            for rv, value in self.design.values.items()
        }

    def solve(self, point: EvaluationContext) -> Solution:
        """Factor the precision at a batch of values of the hyperparameters."""
        solution = self.factorize(self.design.evaluate_scalar_factors(point))
        return Solution(self, solution.scalar_factors, solution.products, solution.factor, point)

    def precondition_at(
        self, point: EvaluationContext, centre: EvaluationContext, floor: float
    ) -> System:
        """Return an equivalent system whose error amplification at ``point`` is small.

        Hyperparameters in a mean are measured from ``centre``. Raises `ImproperError` if the data
        do not determine a variable whose prior is flat.
        """

        def transform_system(system: System, transform: AffineTransform) -> System:
            if system.design.preconditioner:
                transform = system.design.preconditioner.transform.compose(transform)
            preconditioner = Preconditioner(transform, centre)
            design = build_design(
                self.indexer, self.design.terms, self.design.bases, preconditioner
            )
            return System(self.indexer, design, self.grouping)

        try:
            return precondition(self, lambda system: system.solve(point), transform_system, floor)
        except RankDeficiencyError:
            flat_variables = [term.rv for term in self.design.terms if term.is_flat]
            if not flat_variables:
                raise
            raise ImproperError(
                "the posterior is improper: the data do not determine all of "
                f"{format_names(flat_variables)}, whose prior is flat. Use a Normal prior, or drop "
                "the redundant part."
            ) from None


@dataclass(frozen=True, eq=False)
class Solution(LinearSolution):
    """A system at a batch of points of a model."""

    system: System
    point: EvaluationContext

    @property
    def log_scale(self) -> Array:
        """What the log marginal would be if the residual sum of squares were zero."""
        design = self.system.design
        with np.errstate(all="ignore"):
            log_normalizer = design.compute_log_normalizer(self.point, self.scalar_factors)
        return self.compute_log_scale(log_normalizer)

    def compute_values(self, coordinates: np.ndarray) -> Values:
        """Return the latent variables at ``coordinates``, of shape (coordinate, output, batch)."""
        batch_size, values = coordinates.shape[-1], {}
        coordinates = coordinates.reshape(-1, batch_size)
        for rv, rows in self.system.value_rows.items():
            shape = batch_size, *self.system.design.values[rv].shape
            values[rv] = rows.evaluate(coordinates, np.asarray(self.scalar_factors)).T.reshape(
                shape
            )
        return values

    def compute_loadings(self, rv: Variable) -> csr_array:
        """Return each element of ``rv`` as a row over the coordinates, at a single point."""
        return self.system.value_rows[rv].compute_loadings(
            np.asarray(self.scalar_factors),
            self.system.partition.output_count,
            self.system.partition.size,
        )

    def compute_moments(self) -> dict[Variable, tuple[np.ndarray, np.ndarray]]:
        """Return each latent variable's mean and variance, at a single point."""
        means, moments = self.compute_values(self.compute_mean()), {}
        if not means:
            return {}
        loadings = scipy.sparse.vstack([self.compute_loadings(rv) for rv in means], format="csr")
        remaining = self.factor.compute_variances(loadings)
        for rv, mean in means.items():
            variance, remaining = np.split(remaining, [mean.size])
            moments[rv] = mean[0], variance.reshape(mean.shape[1:])
        return moments
