"""The numeric phase of a sparse Cholesky factorisation, at a batch of points.

The precision is ``Q = U' U``, where ``U`` is upper triangular in the order of elimination. Vectors
over the coordinates have axes (coordinate, output, batch).

The gradient is the factorisation in reverse mode: Smith, S. P. (1995). Differentiation of the
Cholesky algorithm. Journal of Computational and Graphical Statistics 4(2).
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from scipy.sparse import csr_array, dia_array, diags_array

from pymc_conjugate.arrays import Array, get_namespace, get_shape, is_symbolic
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.scatter import Scatter, build_scatter_matrix
from pymc_conjugate.gaussian.banded import multiply_transposed, solve_banded
from pymc_conjugate.gaussian.elimination import BandElimination, EliminationLevel, EliminationPlan
from pymc_conjugate.gaussian.sparse import build_csr, multiply_sparse

_BLOCK_ELEMENTS = 1 << 22


class _FactoredLevel(NamedTuple):
    """A level's rows of ``U``. ``scale`` is the reciprocal square root of each distinct pivot."""

    level: EliminationLevel
    scale: Array
    coefficients: Array


class _FactoredBand(NamedTuple):
    """A band's rows of ``U``: ``factors`` transposed, then ``border`` transposed.

    ``border`` has axes (batch, border node, band coordinate).
    """

    step: BandElimination
    factors: np.ndarray
    border: np.ndarray

    def multiply_border(self, x: np.ndarray) -> np.ndarray:
        """Map a vector over all nodes to shape (batch, column, band coordinate)."""
        return x[self.step.border].T @ self.border


def _multiply_off_diagonal(
    level: EliminationLevel, coefficients: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Multiply a level's rows of ``U``, without their diagonal, by a vector over all nodes."""
    matrix, node, coefficient = level.off_diagonal
    columns = x.take(node, axis=0)
    columns *= coefficients.take(coefficient, axis=0)[:, None]
    return (matrix @ columns.reshape(len(node), x[0].size)).reshape(-1, *x.shape[1:])


class CholeskyFactor:
    """The factor of the precision, with the right-hand sides forward-substituted.

    The constructor accepts a PyTensor ``vector`` and then builds a graph. The methods need NumPy
    arrays.

    Parameters
    ----------
    plan : EliminationPlan
    vector : array of shape (element, batch)
        The input of ``plan``, of which the matrix's entries are linear combinations.

    Attributes
    ----------
    half_log_det : array of shape (batch,)
    residual : array of shape (batch, group, output, output)
        The sums of squares and products of the rows at the posterior mean.
    """

    def __init__(self, plan: EliminationPlan, vector: Array) -> None:
        plan = plan.without_band if is_symbolic(vector) else plan
        self.plan, xp = plan, get_namespace(vector)
        # Only a factor with a band needs its input again.
        self._input = vector if plan.band_step else None
        self._band: _FactoredBand | None = None
        batch_size = get_shape(vector)[1]
        self.half_log_det: Array = np.zeros(batch_size)
        self._levels: list[_FactoredLevel] = []
        if plan.entry_map is not None:
            vector = multiply_sparse(plan.entry_map, vector)
        for level in plan.levels:
            scale = 1.0 / xp.sqrt(multiply_sparse(level.pivot_map, vector))
            coefficients = vector.take(level.coefficient_source, axis=0)
            coefficients *= scale.take(level.coefficient_pivot, axis=0)
            pivot_counts = np.bincount(level.pivot_index) * 1.0
            self.half_log_det = self.half_log_det - xp.dot(pivot_counts, xp.log(scale))
            self._levels.append(_FactoredLevel(level, scale, coefficients))
            vector = multiply_sparse(level.carry_map, vector) - multiply_sparse(
                level.schur_update, level.gram.compute_products(coefficients)
            )
        entries = xp.concatenate([vector, np.zeros((1, batch_size))], axis=0).T
        if not is_symbolic(entries):  # LAPACK is twice as fast on contiguous matrices.
            entries = np.ascontiguousarray(entries)
        if plan.band_step:
            entries = self._eliminate_band(plan.band_step, entries)
        self.residual = entries[:, plan.constant_block_indices]
        if len(dense := plan.dense_indices):
            self._dense_factor = linalg.cholesky(entries.take(plan.dense_block_indices, axis=1))
            self._dense_rhs = linalg.solve_lower(self._dense_factor, entries[:, plan.rhs_indices])
            self.half_log_det = self.half_log_det + linalg.log_det(self._dense_factor)
            group, group_count, _ = plan.partition
            by_group = Scatter(group[dense][None], (len(dense),), group_count)
            self.residual = self.residual - by_group(linalg.outer(self._dense_rhs), core=2)

    def _eliminate_band(self, step: BandElimination, entries: np.ndarray) -> np.ndarray:
        """Factor the band, and return the flattened Schur complement among the border nodes."""
        factors = step.band.factorize(entries.take(step.band_indices, axis=1))
        border = solve_banded(factors, entries.take(step.border_indices, axis=1))
        self._band = _FactoredBand(step, factors, border)
        self.half_log_det = self.half_log_det + np.log(factors[..., 0]).sum(axis=1)
        corner = entries.take(step.corner_indices, axis=1) - border @ border.mT
        return corner.reshape(len(corner), -1)

    @cached_property
    def _without_band(self) -> CholeskyFactor:
        """The factor of the same matrix under ``plan.without_band``."""
        with np.errstate(all="ignore"):
            return CholeskyFactor(self.plan.without_band, cast(np.ndarray, self._input))

    def _copy_uncached(self) -> CholeskyFactor:
        factor = copy(self)
        for name in "_sparse_levels", "_without_band":
            vars(factor).pop(name, None)
        return factor

    def take(self, points: np.ndarray) -> CholeskyFactor:
        """Return the factor at these indices of the batch."""
        factor = self._copy_uncached()
        factor.half_log_det, factor.residual = self.half_log_det[points], self.residual[points]
        factor._levels = [
            _FactoredLevel(level, scale.take(points, axis=1), coefficients.take(points, axis=1))
            for level, scale, coefficients in self._levels
        ]
        if len(self.plan.dense_indices):
            factor._dense_factor = self._dense_factor[points]
            factor._dense_rhs = self._dense_rhs[points]
        if band := self._band:
            factor._band = _FactoredBand(band.step, band.factors[points], band.border[points])
            factor._input = np.asarray(self._input).take(points, axis=1)
        return factor

    def merge(self, mask: np.ndarray, other: CholeskyFactor) -> CholeskyFactor:
        """Return the factor that has the points of ``other`` where ``mask`` is true."""
        factor, matrix_mask = self._copy_uncached(), mask[:, None, None]
        factor.half_log_det = np.where(mask, other.half_log_det, self.half_log_det)
        factor.residual = np.where(matrix_mask[..., None], other.residual, self.residual)
        factor._levels = [
            _FactoredLevel(
                old.level,
                np.where(mask, new.scale, old.scale),
                np.where(mask, new.coefficients, old.coefficients),
            )
            for old, new in zip(self._levels, other._levels, strict=True)
        ]
        if len(self.plan.dense_indices):
            factor._dense_factor = np.where(matrix_mask, other._dense_factor, self._dense_factor)
            factor._dense_rhs = np.where(matrix_mask, other._dense_rhs, self._dense_rhs)
        if self._band and other._band:
            factor._band = _FactoredBand(
                self._band.step,
                np.where(matrix_mask, other._band.factors, self._band.factors),
                np.where(matrix_mask, other._band.border, self._band.border),
            )
            factor._input = np.where(mask, np.asarray(other._input), np.asarray(self._input))
        return factor

    def iterate_pivots(
        self, skip: int = 0, *, omits_band: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the coordinates and pivots of each level after ``skip``, and of the later steps."""
        for level, scale, _ in self._levels[skip:]:
            yield level.nodes, (1.0 / np.square(scale)).take(level.pivot_index, axis=0)
        if (band := self._band) and not omits_band:
            yield band.step.band.order, band.factors[..., 0].T ** 2
        if len(self.plan.dense_indices):
            yield self.plan.dense_indices, linalg.diagonal(self._dense_factor).T ** 2

    def estimate_band_amplification(self, diagonal: np.ndarray) -> np.ndarray:
        """Return the error amplification in the band, whose ``diagonal`` is (coordinate, batch).

        Its pivots are conditional on all later coordinates, so they miss a stretch that the data
        determine poorly. The mean of the diagonal times the variances does not. One draw whose
        scores are fixed random signs estimates that mean (Hutchinson 1990).
        """
        assert self._band is not None
        step, factors, _ = self._band
        draws = solve_banded(factors, np.tile(step.signs, (len(factors), 1, 1)), transpose=True)
        mean_ratio = np.vecdot(diagonal.T, draws[:, 0] ** 2) / len(diagonal)
        return np.maximum(mean_ratio, (diagonal.T / factors[..., 0] ** 2).max(axis=1))

    def _allocate_nodes(self, batch_size: int) -> np.ndarray:
        """Return a vector over all nodes in which only the constant nodes are initialised."""
        partition = self.plan.partition
        x = np.empty((partition.node_count, partition.output_count, batch_size))
        identity = np.eye(partition.output_count)
        x[partition.size :] = np.tile(identity, (partition.group_count, 1))[..., None]
        return x

    def append_constants(self, coordinates: np.ndarray) -> np.ndarray:
        """Extend a vector over the coordinates to one over all nodes."""
        x = self._allocate_nodes(coordinates.shape[-1])
        x[: len(coordinates)] = coordinates
        return x

    def _back_substitute(self, scores: np.ndarray, x: np.ndarray, *, has_rhs: bool) -> np.ndarray:
        """Solve with ``U``, writing to ``x``, whose constant nodes must be initialised."""
        if len(dense := self.plan.dense_indices):
            rhs = scores[dense].transpose(2, 0, 1)
            rhs = rhs - self._dense_rhs if has_rhs else rhs
            x[dense] = linalg.solve_upper(self._dense_factor.mT, rhs).transpose(1, 2, 0)
        if band := self._band:
            order = band.step.band.order
            rhs = scores.take(order, axis=0).T - band.multiply_border(x)
            x[order] = solve_banded(band.factors, rhs, transpose=True).T
        for level, scale, coefficients in reversed(self._levels):
            solved = scores.take(level.nodes, axis=0)
            solved = solved - _multiply_off_diagonal(level, coefficients, x)
            solved *= scale.take(level.pivot_index, axis=0)[:, None]
            x[level.nodes] = solved
        return x[: self.plan.partition.size]

    def unwhiten(self, scores: np.ndarray) -> np.ndarray:
        """Return ``mean + inverse(U) @ scores``: a draw, if the scores are standard normal."""
        return self._back_substitute(scores, self._allocate_nodes(scores.shape[-1]), has_rhs=True)

    def compute_mean(self) -> np.ndarray:
        """Return the coordinates that minimise the sum of squares."""
        partition = self.plan.partition
        shape = partition.size, partition.output_count, self.half_log_det.shape[0]
        return self.unwhiten(np.zeros(shape))

    def whiten(self, coordinates: np.ndarray) -> np.ndarray:
        """Return ``U @ (coordinates - mean)``, the inverse of `unwhiten`."""
        x = self.append_constants(coordinates)
        scores = np.empty(coordinates.shape)
        if len(dense := self.plan.dense_indices):
            product = self._dense_factor.mT @ x[dense].transpose(2, 0, 1)
            scores[dense] = (product + self._dense_rhs).transpose(1, 2, 0)
        if band := self._band:
            order = band.step.band.order
            product = multiply_transposed(band.factors, x[order].T)
            scores[order] = (product + band.multiply_border(x)).T
        for level, scale, coefficients in self._levels:
            diagonal_part = x[level.nodes] / scale[level.pivot_index][:, None]
            scores[level.nodes] = diagonal_part + _multiply_off_diagonal(
                level, np.asarray(coefficients), x
            )
        return scores

    def solve_transposed(self, rhs: np.ndarray) -> np.ndarray:
        """Return ``inverse(U).T @ rhs``, for ``rhs`` of shape (coordinate, column, batch)."""
        x = np.zeros((self.plan.partition.node_count, *rhs.shape[1:]))
        x[: len(rhs)] = rhs
        for (level, scale, coefficients), (transposed, neighbours, scatter) in zip(
            self._levels, self.plan.transposed_levels, strict=True
        ):
            solved = x.take(level.nodes, axis=0) * scale.take(level.pivot_index, axis=0)[:, None]
            x[level.nodes] = solved
            columns = (transposed @ solved.reshape(len(solved), -1)).reshape(-1, *x.shape[1:])
            columns *= coefficients.take(level.off_diagonal.coefficient, axis=0)[:, None]
            x[neighbours] -= (scatter @ columns.reshape(-1, x[0].size)).reshape(-1, *x.shape[1:])
        if band := self._band:
            order = band.step.band.order
            solved = solve_banded(band.factors, x[order].T)
            x[order] = solved.T
            x[band.step.border] -= (solved @ band.border.mT).T
        if len(dense := self.plan.dense_indices):
            solved = linalg.solve_lower(self._dense_factor, x[dense].transpose(2, 0, 1))
            x[dense] = solved.transpose(1, 2, 0)
        return x[: len(rhs)]

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """Return ``inverse(Q) @ rhs``, for ``rhs`` of shape (coordinate, column, batch)."""
        x = np.zeros((self.plan.partition.node_count, *rhs.shape[1:]))
        return self._back_substitute(self.solve_transposed(rhs), x, has_rhs=False)

    def compute_half_log_det_gradient(self) -> np.ndarray:
        """Return the gradient of ``half_log_det`` with respect to ``vector``, without a band."""
        assert self._band is None
        plan, batch_size = self.plan, self.half_log_det.shape[0]
        last_map = plan.levels[-1].carry_map if plan.levels else plan.entry_map
        assert last_map is not None
        gradient = np.zeros((last_map.shape[0], batch_size))
        if len(plan.dense_indices):
            identity = linalg.identity_like(self._dense_factor)
            inverse = linalg.compute_gram(linalg.solve_lower(self._dense_factor, identity))
            scatter = build_scatter_matrix(plan.dense_block_indices.ravel(), len(gradient) + 1)
            gradient = (scatter @ inverse.reshape((batch_size, -1)).T)[:-1] / 2
        for level, scale, coefficients in reversed(self._levels):
            cotangent = level.gram.compute_vjp(coefficients, -(level.schur_update.T @ gradient))
            to_pivots = build_scatter_matrix(level.coefficient_pivot, len(scale))
            to_sources = build_scatter_matrix(level.coefficient_source, level.carry_map.shape[1])
            log_scale_gradient = to_pivots @ (cotangent * coefficients)
            pivot_counts = np.bincount(level.pivot_index)[:, None]
            pivot_gradient = (pivot_counts - log_scale_gradient) * scale**2 / 2
            gradient = (
                level.carry_map.T @ gradient
                + level.pivot_map.T @ pivot_gradient
                + to_sources @ (cotangent * scale[level.coefficient_pivot])
            )
        return gradient if plan.entry_map is None else plan.entry_map.T @ gradient

    # The remaining methods use the first point of the batch.

    @cached_property
    def _sparse_levels(self) -> list[tuple[np.ndarray, dia_array, csr_array]]:
        """Each level's coordinates, and the inverse diagonal and off-diagonal rows of ``U``."""
        levels, partition = [], self.plan.partition
        for level, scale, coefficients in self._levels:
            matrix, node, coefficient = level.off_diagonal
            data = matrix.data * coefficients[coefficient[matrix.indices], 0]
            rows = build_csr(data, node[matrix.indices], matrix.indptr.copy(), partition.node_count)
            inverse_diagonal = diags_array(scale[level.pivot_index, 0])
            levels.append((level.nodes, inverse_diagonal, rows[:, : partition.size]))
        return levels

    def compute_variances(self, combinations: csr_array) -> np.ndarray:
        """Return the diagonal of ``combinations @ inverse(Q) @ combinations.T``."""
        if self._band:
            return self._without_band.compute_variances(combinations)
        columns, variances = csr_array(combinations.T), np.zeros(combinations.shape[0])
        for nodes, inverse_diagonal, rows in self._sparse_levels:
            solved = inverse_diagonal @ columns[nodes]
            variances += (solved * solved).sum(axis=0)
            columns = columns - rows.T @ solved
        if len(dense := self.plan.dense_indices):
            columns = columns[dense].tocsc()
            for chunk in iterate_chunks(len(variances), _BLOCK_ELEMENTS // len(dense)):
                block = columns[:, chunk].toarray()
                solved = linalg.solve_lower(self._dense_factor[0], block)
                variances[chunk] += (solved**2).sum(axis=0)
        return variances

    def build_decorrelation(self, mask: np.ndarray) -> csr_array:
        """Return a unit triangular ``M`` that orthogonalises the coordinates in ``mask``.

        In ``M' Q M``, each of them is uncoupled from all coordinates eliminated before it. None
        may be in the band, whose factor has a dense inverse.
        """
        size = len(mask)
        selection, mixing = diags_array(mask * 1.0, format="csr"), csr_array((size, size))
        if len(dense := self.plan.dense_indices):
            upper = self._dense_factor[0].T
            block = linalg.solve_upper(upper, np.diag(np.diag(upper) * mask[dense]))
            embedding = build_scatter_matrix(dense, size)
            mixing = embedding @ csr_array(block) @ embedding.T
            if band := self._band:
                rhs = -(block.T @ band.border[0, : len(dense)])[None]
                columns = csr_array(solve_banded(band.factors[:1], rhs, transpose=True)[0].T)
                mixing += build_scatter_matrix(band.step.band.order, size) @ columns @ embedding.T
        for nodes, inverse_diagonal, rows in reversed(self._sparse_levels):
            level_rows = selection[nodes] - inverse_diagonal @ (rows @ mixing)
            mixing = mixing + build_scatter_matrix(nodes, size) @ level_rows
        return csr_array(mixing + diags_array(~mask * 1.0))
