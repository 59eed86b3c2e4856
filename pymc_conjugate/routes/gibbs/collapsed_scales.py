"""Update the local scales of a regression one at a time, with all coefficients integrated out.

Given its coefficient, a local scale cannot leave zero while a correlated predictor explains the
data. With the coefficients integrated out, a new scale only reweights one row of the Gaussian
system, so the marginal likelihood changes by a function of that row's posterior mean and variance.
The moments of the other rows then follow from a rank-one update (Sherman and Morrison 1950).
"""

from typing import override

import numpy as np

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.blocks.gaussian.block import GaussianBlock
from pymc_conjugate.blocks.gaussian.system import Solution
from pymc_conjugate.dependence.elementwise import trace_elements
from pymc_conjugate.errors import ConjugacyError, CostLimitError, PrecisionError
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.rows import NO_COORDINATE, FeatureRows, multiply_scalar_factors
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family, get_parameters
from pymc_conjugate.routes.gibbs.elementwise import (
    ElementwiseUpdate,
    flatten_batch,
    select_antithetic,
)
from pymc_conjugate.routes.gibbs.updates import BlockUpdate

# A sweep takes time cubic in the number of coefficients, even if their precision is sparse.
_MAX_SPARSE_SIZE, _MAX_DENSE_SIZE = 50, 150
# The factor by which a proposed scale may magnify the rounding error of a posterior variance.
_MAX_AMPLIFICATION = 1e12
_NANOSECONDS_PER_ELEMENT, _NANOSECONDS_PER_PRODUCT = 3000.0, 0.3


class CollapsedScaleUpdate(ElementwiseUpdate):
    """The collapsed form of ``update``. The next update of a sweep must redraw the block.

    The constructor raises an `InferenceError` unless each element sets the prior scale of exactly
    one coefficient, and has no other effect on the block.
    """

    # The marginal distribution of a scale is wide, and often has a mode for a zero coefficient.
    lattice_size, max_spacing, target_weight = 12, 1.0, 0.25

    def __init__(self, update: ElementwiseUpdate, block_update: BlockUpdate) -> None:
        graph, block, (rv,) = update.graph, block_update.block, update.variables
        priors = [term for term in update.terms if term in block.terms]
        if not (
            isinstance(block, GaussianBlock)
            and len(priors) == 1
            and priors[0] in block.variables
            and get_family(graph, priors[0]).name == "Normal"
        ):
            raise ConjugacyError("it does not scale the prior of one Normal variable")
        (self._coefficients,), self.block_update = priors, block_update
        mean, self._scale = get_parameters(self._coefficients)
        if update.invariant:
            variable, _, offset, slope = update.invariant
            if (
                variable is not self._coefficients
                or graph.get_parents(mean)
                or graph.evaluate_constant(mean).any()
            ):
                raise ConjugacyError("it scales a variable whose prior mean is not zero")
            mean, self._scale = offset, self._scale * slope
        index = np.broadcast_to(
            trace_elements(graph, rv, self._scale), graph.get_shape(self._coefficients)
        ).ravel()
        size = graph.get_size(rv)
        if rv in graph.get_parents(mean) or not np.array_equal(np.sort(index), np.arange(size)):
            raise ConjugacyError("its elements are not the scales of one coefficient each")
        block_size = graph.get_size(*block.variables)
        if block_size > min(max(_MAX_SPARSE_SIZE, 2 * block.dense_size), _MAX_DENSE_SIZE):
            raise CostLimitError(f"the covariance of {block_size:,} coefficients is too large")
        super().__init__(graph, rv, set(update.terms) - {self._coefficients})
        self._row_index = np.argsort(index)
        self.parents |= block.parents - {rv}
        self.method = f"one element at a time, with {format_names(block.variables)} integrated out"
        self.cost += block.cost + size * (
            _NANOSECONDS_PER_ELEMENT + _NANOSECONDS_PER_PRODUCT * block_size**2
        )

    def _compute_row_moments(self, state: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and covariance of each element's standardised coefficient."""
        block = self.block_update.block
        assert isinstance(block, GaussianBlock)
        design = block.system.design
        rows = design.attach_features(design.rows[self._coefficients])
        rows = rows._replace(matrix=rows.matrix[self._row_index]).drop_unused_features()
        return _compute_moments(block.system.solve(state), rows)

    @override
    def _select_points(
        self,
        state: EvaluationContext,
        lattice: EvaluationContext,
        logp: np.ndarray,
        current: np.ndarray,
        uniform: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        shape, chains = self.graph.get_shape(self._coefficients), np.arange(len(state))
        scales = flatten_batch(lattice[self._scale], shape).reshape(logp.shape)
        ratios = (scales / flatten_batch(state[self._scale], shape))[..., self._row_index]
        self._require_finite(logp + np.log(ratios))
        mean, covariance = self._compute_row_moments(state)
        variance_ratios, logp = (np.moveaxis(x, 2, 0).copy() for x in (ratios**2, logp))
        determinants = np.empty_like(logp)
        # The current covariance is `covariance - columns.mT @ (gains * columns)`.
        columns, gains = np.empty_like(covariance), np.empty_like(mean)
        selected, weights = np.empty(mean.shape, int), np.empty_like(mean)
        for index, ratio in enumerate(variance_ratios):
            loadings = gains[:, None, :index] * columns[:, None, :index, index]
            column = covariance[:, index, index:] - (loadings @ columns[:, :index, index:])[:, 0]
            variance, row_mean = column[:, 0], mean[:, index]
            # The variance of a standardised row is at most 1, apart from rounding error.
            determinants[index] = determinant = ratio * np.maximum(1 - variance, 0.0) + variance
            gain = (1 - ratio) / determinant
            logp[index] -= (np.log(determinant) + gain * row_mean**2) / 2
            selected[:, index], weights[:, index] = select_antithetic(
                logp[index], current[:, index], uniform[:, index]
            )
            gains[:, index], columns[:, index, index:] = gain[selected[:, index], chains], column
            mean[:, index:] -= (gains[:, index] * row_mean)[:, None] * column
        self._require_finite(logp)
        if np.any(variance_ratios > _MAX_AMPLIFICATION * determinants):
            raise PrecisionError(f"a scale in `{self._rv.name}` is too small to update accurately")
        return selected, weights


def _compute_moments(solution: Solution, rows: FeatureRows) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean, (batch, row), and covariance, (batch, row, row), of ``rows``."""
    factor, scalar_factors = solution.factor, np.asarray(solution.scalar_factors)
    row_count, size = rows.matrix.shape[0], solution.system.partition.size
    entries = rows.matrix.tocoo()
    coordinate = rows.coordinate[entries.col]
    data = np.where(coordinate == NO_COORDINATE, 0.0, entries.data)
    products = multiply_scalar_factors(scalar_factors, rows.factor_indices)[entries.col]
    scatter = build_scatter_matrix(
        np.maximum(coordinate, 0) * row_count + entries.row, size * row_count
    )
    loadings = (scatter @ (data[:, None] * products)).reshape(size, row_count, -1)
    solved = np.ascontiguousarray(factor.solve(loadings).transpose(2, 0, 1))
    covariance = np.ascontiguousarray(loadings.transpose(2, 1, 0)) @ solved
    return rows.evaluate(factor.compute_mean()[:, 0], scalar_factors).T.copy(), covariance
