"""Leave-one-out densities of Gaussian observations, from their residuals and leverages.

With whitened residuals ``e`` at the posterior mean and leverages ``H``, deleting an observation
lowers the sum of squares by ``e' inv(I - H) e`` and scales the determinant by ``|I - H|`` (Cook and
Weisberg, 1982, "Residuals and Influence in Regression"). Each missing entry of a vector accounts
for one eigenvalue of ``H`` that equals 1.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.arrays import append_axes, pad_after_batch
from pymc_conjugate.blocks.base import PointwiseDensities
from pymc_conjugate.blocks.families.loo import gather_fields
from pymc_conjugate.blocks.gaussian.design import Design, build_design
from pymc_conjugate.blocks.gaussian.system import Solution, System
from pymc_conjugate.errors import ImproperError, PrecisionError, UnsupportedModelError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.gaussian.covariance import RowCovariances
from pymc_conjugate.gaussian.elimination import SystemPartition
from pymc_conjugate.gaussian.sparse import compute_row_indices
from pymc_conjugate.gaussian.system import LinearSystem
from pymc_conjugate.graph.families import get_family

# A difference that is this fraction of its operands has about four significant digits.
_MIN_REMAINING_FRACTION = 1e-12


class GaussianRows:
    """The rows of one observed term of a system, as independent segments of equal height.

    A segment is an observation, unless each row of the observation has a different precision; then
    a segment is a row. ``groups`` gives the index of each row's precision, if that is unknown.
    """

    unit = "observation"
    """What is left out, for error messages."""

    def __init__(self, system: System, rv: Variable, groups: np.ndarray | None = None) -> None:
        design, self._output_count = system.design, system.partition.output_count
        term = self._term = next(term for term in design.terms if term.rv is rv)
        if not term.has_leave_one_out:
            raise UnsupportedModelError(f"`{rv.name}` ({term.family}) has no leave-one-out formula")
        shape = term.get_shape(design.graph)
        batch_shape = shape[: len(shape) - term.support_ndim]
        self._shape, self._observation_count = shape, math.prod(batch_shape)
        self._segment_count, self._segments_per_observation = self._observation_count, 1
        self._height = math.prod(design.rows[rv].shape[len(batch_shape) :]) // self._output_count
        if groups is not None:
            groups = groups.reshape(self._segment_count, -1)
            if np.any(groups != groups[:, :1]):
                if term.whitening_matrices or not np.diff(np.sort(groups)).all():
                    raise UnsupportedModelError(
                        f"one observation of `{rv.name}` has several precisions"
                    )
                self._segment_count, self._segments_per_observation = groups.size, self._height
                self._height = 1
            self._groups = groups.reshape(self._segment_count, -1)[None, :, 0]
        self._is_missing = self._split_segments(term.get_missing_mask(design.graph)[None])[0]
        self._elements_per_output = self._is_missing.shape[1] / self._output_count
        rank = term.get_rank(shape[len(batch_shape) :])
        self._rank: Any = rank / (self._output_count * self._segments_per_observation)
        self._rows = design.attach_features(design.rows[rv]).drop_unused_features()
        self._system = system

    @cached_property
    def _covariances(self) -> RowCovariances:
        return RowCovariances(self._system, self._rows, self._height)

    def evaluate_normal(
        self, solution: Solution, error_amplification: np.ndarray
    ) -> PointwiseDensities:
        """Return the pointwise densities for a known precision."""
        rank, statistics = self._compute_statistics(solution, error_amplification)
        return self._sum_segments(
            constant - (scatter[..., 0, 0] + rank * LOG_2PI) / 2 for scatter, constant in statistics
        )

    def evaluate_student_t(
        self, solution: Solution, error_amplification: np.ndarray, noise: Any
    ) -> PointwiseDensities:
        """Return the pointwise densities, with the precision integrated over ``noise``."""
        rank, statistics = self._compute_statistics(solution, error_amplification)
        noise = gather_fields(noise, self._groups)
        left_out, fitted = (
            noise.compute_residual_statistics(rank, scatter if noise.core else scatter[..., 0, 0])
            + Tally(0.0, 0.0, constant)
            for scatter, constant in statistics
        )
        without = noise.update(Tally(-left_out.first, -left_out.second))
        (shape, remaining), (_, total) = without, noise
        if noise.core:
            shape = shape - noise.dimension + 1
            remaining, total = linalg.diagonal(remaining), linalg.diagonal(total)
        if not (np.all(shape > 0) and np.all(remaining > _MIN_REMAINING_FRACTION * total)):
            raise self._make_undetermined_error(solution)
        return self._sum_segments([without.log_marginal(left_out), noise.log_marginal(fitted)])

    def _compute_statistics(
        self, solution: Solution, error_amplification: np.ndarray
    ) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """Return each segment's rank, and the effects of deleting it and of duplicating it.

        Each effect is a scatter matrix and a log normalising constant.
        """
        residuals, hat_blocks = self._compute_residuals_and_leverages(solution)
        if self._height > 1:
            leverages, eigenvectors = np.linalg.eigh(hat_blocks)
            residuals = eigenvectors.mT @ residuals
        else:
            leverages = hat_blocks[..., 0]
        missing_count = self._is_missing.sum(axis=-1)
        is_imputed = np.arange(self._height) >= self._height - missing_count[:, None]
        if np.any(is_imputed & (leverages < 1 - 1e-6)):
            raise UnsupportedModelError(
                f"other data depend on the missing entries of `{self._term.rv.name}`"
            )
        leverages = np.where(is_imputed, 0.0, leverages)
        threshold = _MIN_REMAINING_FRACTION * append_axes(error_amplification, 2)
        if np.any(is_singular := ~(1 - leverages > threshold)):
            # A flat prior leaves a direction undetermined at every draw.
            may_be_improper = is_singular.all(axis=0).any()
            raise self._make_undetermined_error(solution, may_be_improper=may_be_improper)
        log_jacobian = self._compute_log_jacobian(solution)
        return self._rank - missing_count, [
            (
                residuals.mT @ (residuals / append_axes(1 + sign * leverages, 1)),
                log_jacobian - sign * self._output_count / 2 * np.log1p(sign * leverages).sum(-1),
            )
            for sign in (-1, 1)
        ]

    def _sum_segments(self, densities: Iterable[np.ndarray]) -> PointwiseDensities:
        """Sum over the segments of each observation, and drop those that are entirely missing."""
        is_observed = ~self._is_missing.reshape(self._observation_count, -1).all(axis=-1)
        size = self._segments_per_observation
        return PointwiseDensities(
            *(x.reshape(len(x), -1, size).sum(-1)[:, is_observed] for x in densities)
        )

    def _make_undetermined_error(
        self, solution: Solution, *, may_be_improper: bool = True
    ) -> Exception:
        name, design = self._term.rv.name, solution.system.design
        is_flat = any(get_family(design.graph, term.rv).name == "Flat" for term in design.terms)
        unit = self.unit
        if is_flat and may_be_improper:
            return ImproperError(
                f"without one of the {unit}s of `{name}`, a flat prior leaves the posterior "
                f"improper, so that {unit} has no leave-one-out density"
            )
        return PrecisionError(
            f"one {unit} of `{name}` outweighs the prior and the other data by so much that "
            "removing it leaves only rounding error"
        )

    def _compute_log_jacobian(self, solution: Solution) -> np.ndarray:
        """Return the log normaliser of each segment's density, without the powers of 2 pi."""
        point = solution.point
        addends = self._term.compute_elementwise_log_jacobians(point)
        total = sum(map(self._split_segments, addends), np.zeros((1, *self._is_missing.shape)))
        total = total.sum(axis=-1) * (self._rank / self._elements_per_output)
        if not self._is_missing.any():
            return total
        # Integrating out the missing entries divides by the root determinant of their precision.
        design, system, sum_by_segment = self._imputed_system
        factor = system.factorize(design.evaluate_scalar_factors(point)).factor
        for nodes, pivots in factor.iterate_pivots():
            total = total - (sum_by_segment[:, nodes] @ np.log(pivots)).T / 2
        return total

    @cached_property
    def _imputed_system(self) -> tuple[Design, LinearSystem, csr_array]:
        """The rows as functions of the imputed entries alone, and the sum of those by segment."""
        design = self._system.design
        # A preconditioner would mix the imputed coordinates with the others.
        design = build_design(self._system.indexer, design.terms, design.bases)
        imputed = design.graph.get_parents(self._term.value)
        sizes = [basis.size for basis in design.bases.values()]
        (nodes,) = np.nonzero(np.repeat([rv in imputed for rv in design.bases], sizes))
        matrix, coordinate, factor_indices = design.attach_features(design.rows[self._term.rv])
        (features,) = np.nonzero(np.isin(coordinate, nodes))
        matrix, node = matrix[:, features], np.searchsorted(nodes, coordinate[features])
        segment = np.zeros(len(nodes), dtype=int)
        segment[node[matrix.indices]] = compute_row_indices(matrix) // self._height
        partition = SystemPartition(np.zeros(len(nodes), dtype=int))
        system = LinearSystem([matrix], node, factor_indices[features], partition)
        return design, system, csr_array(build_scatter_matrix(segment, self._segment_count))

    def _split_segments(self, x: np.ndarray) -> np.ndarray:
        """Broadcast ``x`` against the term, and reshape it to (batch, segment, element)."""
        x = np.broadcast_to(pad_after_batch(x, len(self._shape)), (len(x), *self._shape))
        return x.reshape(len(x), self._segment_count, -1)

    def _compute_residuals_and_leverages(self, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
        """The shapes are (batch, segment, height, output) and (batch, segment, height, height)."""
        size = solution.scalar_factors.shape[1]
        mean = solution.compute_mean().reshape(-1, size)
        residuals = self._rows.evaluate(mean, np.asarray(solution.scalar_factors)).T
        shape = size, self._segment_count, self._height, self._output_count
        return residuals.reshape(shape), self._compute_leverages(solution)

    def _compute_leverages(self, solution: Solution) -> np.ndarray:
        return self._covariances(solution)
