"""Joint leave-out densities of groups of Gaussian observations.

The formulas of `GaussianRows` apply to a block of any rows, and are invariant under a rotation of
the block. So each group is first reduced by QR decomposition to at most one row per feature, and
the cost at each draw does not grow with the number of its observations.
"""

from collections.abc import Iterable
from typing import override

import numpy as np
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.blocks.base import PointwiseDensities, PointwiseFunction
from pymc_conjugate.blocks.families.loo import pair_groups_with_elements
from pymc_conjugate.blocks.gaussian.loo import GaussianRows
from pymc_conjugate.blocks.gaussian.system import Solution, System
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.errors import CostLimitError
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.gaussian.covariance import RowCovariances
from pymc_conjugate.gaussian.rows import NO_COORDINATE, FeatureRows, multiply_scalar_factors
from pymc_conjugate.gaussian.sparse import compute_row_indices
from pymc_conjugate.graph.context import EvaluationContext

# The limit on the entries of all groups' hat matrices at one point.
_MAX_ENTRY_COUNT = 2_000_000


class GaussianGroups(GaussianRows):
    """One observed term of a system, with a segment for each pair of a group and a precision.

    ``groups`` is as in `Block.build_leave_group_out`, and ``precisions`` is the ``groups`` argument
    of `GaussianRows`.
    """

    unit = "group"

    def __init__(
        self, system: System, rv: Variable, groups: np.ndarray, precisions: np.ndarray | None = None
    ) -> None:
        self._observations = rows = GaussianRows(system, rv, precisions)
        self._term, self._output_count = rows._term, rows._output_count
        is_observed = ~rows._is_missing.reshape(rows._observation_count, -1).all(axis=-1)
        # An observation with no entries contributes nothing to the group that it is put in.
        all_groups = np.zeros(rows._observation_count, dtype=int)
        all_groups[is_observed] = groups
        precision = np.zeros((1, 1), dtype=int) if precisions is None else rows._groups
        pair, self._groups, self._sum_by_group = pair_groups_with_elements(
            all_groups.repeat(rows._segments_per_observation), precision, precision.max() + 1
        )
        self._segment_count = count = self._groups.size
        self._sum_by_pair = Scatter(pair, pair.shape[1:], count)
        self._rank = rows._rank * np.bincount(pair[0])
        missing_counts = np.bincount(pair[0], rows._is_missing.sum(axis=-1))
        self._rows, node = self._compress_rows(rows._rows, pair[0].repeat(rows._height))
        self._height, self._width = (
            self._rows.matrix.shape[0] // count // self._output_count,
            node.shape[1],
        )
        self._is_missing = np.arange(self._height) < missing_counts[:, None]
        self._loading_map = self._build_loading_map(node)
        (index,) = np.nonzero(node.ravel() >= 0)
        nodes, column = np.unique(node.ravel()[index], return_inverse=True)
        outputs = self._output_count
        selection = csr_array(
            (np.ones(len(index)), (index * outputs, column)), (node.size * outputs, len(nodes))
        )
        unit_rows = FeatureRows(selection, nodes * outputs, np.zeros((len(nodes), 1), dtype=int))
        self._covariances = RowCovariances(system, unit_rows, self._width)

    def evaluate_in_chunks(self, function: PointwiseFunction) -> PointwiseFunction:
        """Wrap ``function``, so that the hat matrices of each call fit in memory."""
        entry_count = self._segment_count * max(self._height, self._width) ** 2

        def compute_densities(point: EvaluationContext) -> PointwiseDensities:
            chunks = iterate_chunks(len(point), _MAX_ENTRY_COUNT // entry_count)
            parts = [function(point.take(rows)) for rows in chunks]
            return PointwiseDensities(*map(np.concatenate, zip(*parts, strict=True)))

        return compute_densities

    def _compress_rows(
        self, rows: FeatureRows, segment: np.ndarray
    ) -> tuple[FeatureRows, np.ndarray]:
        """Return each segment's rotated rows padded with zeros, and its nodes padded with -1."""
        outputs, feature_count = self._output_count, rows.matrix.shape[1]
        # All outputs must be rotated alike, so they are laid side by side.
        stacked = csr_array(rows.matrix.reshape(-1, outputs * feature_count))
        order = np.argsort(segment, kind="stable")
        entries, nodes = [], []
        for i, members in enumerate(np.split(order, np.bincount(segment).cumsum()[:-1])):
            block = stacked[members]
            columns = np.unique(block.indices)
            output, feature = np.divmod(columns, feature_count)
            coordinate = rows.coordinate[feature]
            nodes.append(np.unique(coordinate[coordinate != NO_COORDINATE] // outputs))
            size = max(len(nodes[-1]), min(len(members), len(columns)))
            if self._segment_count * size**2 > _MAX_ENTRY_COUNT:
                raise CostLimitError(
                    f"one of {self._segment_count:,} groups needs a dense matrix of order {size:,}"
                )
            triangle = np.linalg.qr(block[:, columns].toarray(), mode="r")
            row, column = np.nonzero(triangle)
            entries.append(
                (triangle[row, column], 0 * row + i, row, output[column], feature[column])
            )
        value, index, row, output, feature = map(np.concatenate, zip(*entries, strict=True))
        height = int(row.max(initial=0)) + 1
        matrix = csr_array(
            (value, ((index * height + row) * outputs + output, feature)),
            (self._segment_count * height * outputs, feature_count),
        )
        width = max(1, *map(len, nodes))
        padded = [np.pad(x, (0, width - len(x)), constant_values=-1) for x in nodes]
        return rows._replace(matrix=matrix), np.array(padded)

    def _build_loading_map(self, node: np.ndarray) -> csr_array:
        """Return the map from each feature's factor to the loadings (segment, height, node)."""
        matrix = self._rows.matrix[:: self._output_count]
        coordinate = self._rows.coordinate[matrix.indices]
        (used,) = np.nonzero(coordinate != NO_COORDINATE)
        row, stride = compute_row_indices(matrix)[used], node.max() + 2
        keys = np.arange(len(node))[:, None] * stride + np.where(node < 0, stride - 1, node)
        entry_keys = row // self._height * stride + coordinate[used] // self._output_count
        column = np.searchsorted(keys.ravel(), entry_keys) % self._width
        return csr_array(
            (matrix.data[used], (row * self._width + column, matrix.indices[used])),
            (matrix.shape[0] * self._width, matrix.shape[1]),
        )

    @override
    def _compute_leverages(self, solution: Solution) -> np.ndarray:
        factors = multiply_scalar_factors(solution.scalar_factors, self._rows.factor_indices)
        shape = -1, self._segment_count, self._height, self._width
        loadings = (self._loading_map @ factors).T.reshape(shape)
        return loadings @ self._covariances(solution) @ loadings.mT

    @override
    def _compute_log_jacobian(self, solution: Solution) -> np.ndarray:
        return np.asarray(self._sum_by_pair(self._observations._compute_log_jacobian(solution)))

    @override
    def _sum_segments(self, densities: Iterable[np.ndarray]) -> PointwiseDensities:
        return PointwiseDensities(*densities).reduce(self._sum_by_group)
