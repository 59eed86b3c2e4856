"""A Gaussian block with more coefficients than observations, solved through the rows' Gram matrix.

Bhattacharya, Chakraborty and Mallick (2016), "Fast sampling with Gaussian scale mixture priors in
high-dimensional regression", Biometrika 103(4). The time is linear in the number of coefficients.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, Conditional, Values
from pymc_conjugate.blocks.gaussian.block import GaussianBlock
from pymc_conjugate.blocks.gaussian.design import build_design
from pymc_conjugate.errors import ConjugacyError, CostLimitError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.gaussian.rows import NO_COORDINATE, FeatureRows, multiply_scalar_factors
from pymc_conjugate.graph.context import EvaluationContext

_NANOSECONDS_PER_PRODUCT, _NANOSECONDS_PER_ENTRY = 0.05, 5.0


def _extract_columns(rows: FeatureRows, size: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The column of each coordinate, and the indices of the scalar factors that multiply it."""
    (features,) = np.nonzero(rows.coordinate != NO_COORDINATE)
    features = features[np.argsort(rows.coordinate[features])]
    if not np.array_equal(rows.coordinate[features], np.arange(size)):
        raise ConjugacyError("a coefficient is unused, or its rows have different scales")
    return rows.matrix[:, features], rows.factor_indices[features]


class RowGramBlock(Block):
    """The same distribution as ``block``, for the updates of a Gibbs sampler.

    The constructor raises an `InferenceError` unless the coefficients are independent under the
    prior, the observations share one unknown scale, and they are fewer than the coefficients.
    """

    has_external_scales = True

    def __init__(self, block: GaussianBlock) -> None:
        super().__init__(block.graph, block.variables, block.terms)
        self.method, self._scale_parents = block.method, block.scale_parents
        terms, bases = block.system.design.terms, block.system.design.bases
        row_count = self.graph.get_size(*(term.rv for term in terms if term.rv not in bases))
        if not 0 < row_count < block.dense_size or any(term.is_flat for term in terms):
            raise CostLimitError("the rows' Gram matrix is not the smaller one")
        self.design = design = build_design(block.system.indexer, terms, bases)
        size = design.coordinate_count

        def stack_rows(*, is_prior: bool) -> FeatureRows:
            maps = [x for rv, x in design.rows.items() if (rv in bases) == is_prior]
            parts = [design.attach_features(x) for x in maps]
            matrix = scipy.sparse.vstack([x.matrix for x in parts], format="csr")
            return parts[0]._replace(matrix=matrix).drop_unused_features()

        self.prior_rows, self.data_rows = stack_rows(is_prior=True), stack_rows(is_prior=False)
        prior, self._prior_factors = _extract_columns(self.prior_rows, size)
        self._prior_diagonal = prior.diagonal()
        if (
            prior.shape != (size, size)
            or not prior.nnz == self._prior_diagonal.astype(bool).sum() == size
        ):
            raise ConjugacyError("the coefficients are not independent under the prior")
        data, self._data_factors = _extract_columns(self.data_rows, size)
        self._data_matrix = data.toarray()
        self.value_rows = {
            rv: design.attach_features(x).drop_unused_features() for rv, x in design.values.items()
        }

    @property
    def cost(self) -> float:
        entry_cost = _NANOSECONDS_PER_ENTRY + _NANOSECONDS_PER_PRODUCT * len(self._data_matrix)
        return entry_cost * self._data_matrix.size

    @property
    def scale_parents(self) -> frozenset[Variable]:
        return self._scale_parents

    def condition_on(self, point: EvaluationContext) -> RowGramConditional:
        with np.errstate(all="ignore"):
            factors = np.asarray(self.design.evaluate_scalar_factors(point))
            prior_weights = multiply_scalar_factors(factors, self._prior_factors)
            prior_sd = 1 / (self._prior_diagonal[:, None] * prior_weights)
            prior_mean = -prior_sd * self.prior_rows.evaluate(np.zeros(prior_sd.shape), factors)
            scales = prior_sd * multiply_scalar_factors(factors, self._data_factors)
            loadings = self._data_matrix * np.ascontiguousarray(scales.T)[:, None]
            gram = loadings @ loadings.mT + np.eye(len(self._data_matrix))
            residuals = self.data_rows.evaluate(prior_mean, factors).T[..., None]
            log_normalizer = self.design.compute_log_normalizer(point, factors)
            return RowGramConditional(
                self,
                factors.T,
                np.broadcast_to(log_normalizer, len(gram)),
                prior_mean.T,
                prior_sd.T,
                loadings,
                linalg.cholesky(gram),
                residuals,
            )


@dataclass(frozen=True, eq=False)
class RowGramConditional(Conditional):
    """The data's rows are ``residuals + loadings @ (coordinates - prior_mean) / prior_sd``.

    The batch is the first axis of every array.
    """

    block: RowGramBlock
    scalar_factors: np.ndarray
    log_normalizer: np.ndarray
    prior_mean: np.ndarray
    prior_sd: np.ndarray
    loadings: np.ndarray
    cholesky_factor: np.ndarray
    residuals: np.ndarray

    @property
    def log_marginal(self) -> np.ndarray:
        squares = (linalg.solve_lower(self.cholesky_factor, self.residuals) ** 2).sum(axis=(1, 2))
        log_volume = (np.log(np.abs(self.prior_sd)) + LOG_2PI / 2).sum(axis=1)
        return self.log_normalizer + log_volume - linalg.log_det(self.cholesky_factor) - squares / 2

    @property
    def error_amplification(self) -> np.ndarray:
        # Every pivot is at least 1, so the largest diagonal entry is a bound.
        diagonal = (self.cholesky_factor**2).sum(axis=2).max(axis=1)
        return np.nan_to_num(diagonal, nan=np.inf, posinf=np.inf)

    def take(self, indices: np.ndarray) -> RowGramConditional:
        return replace(self, **{k: x[indices] for k, x in vars(self).items() if k != "block"})

    def draw(self, random: Random, size: int) -> Values:
        factor, (row_count, column_count) = self.cholesky_factor, self.loadings.shape[1:]
        prior_draw = random.rng.standard_normal((size, column_count, 1))
        rows = self.residuals + self.loadings @ prior_draw
        rows += random.rng.standard_normal((size, row_count, 1))
        solved = linalg.solve_upper(factor.mT, linalg.solve_lower(factor, rows))
        standard = (prior_draw - self.loadings.mT @ solved)[..., 0]
        coordinates, values = (self.prior_mean + self.prior_sd * standard).T, {}
        for rv, value_rows in self.block.value_rows.items():
            flat = value_rows.evaluate(coordinates, self.scalar_factors.T)
            values[rv] = flat.T.reshape(size, *self.block.graph.get_shape(rv))
        return values

    def logp(self, point: EvaluationContext) -> np.ndarray:
        block, coordinates = self.block, self.block.design.compute_coordinates(point)
        squares = sum(
            (rows.evaluate(coordinates, self.scalar_factors.T) ** 2).sum(axis=0)
            for rows in (block.prior_rows, block.data_rows)
        )
        return self.log_normalizer - squares / 2 - self.log_marginal
