"""Grouped sums and maxima (segment reductions) of NumPy arrays and PyTensor tensors."""

import math
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
import scipy

from pymc_conjugate.arrays import Array, ArrayOrFloat, broadcast_to, get_shape, is_symbolic


def build_scatter_matrix(
    index: np.ndarray, group_count: int, weights: np.ndarray | None = None
) -> scipy.sparse.csc_array:
    """Return the sparse matrix that adds row ``i``, times its weight, to group ``index[i]``."""
    entries = np.ones(len(index)) if weights is None else weights
    shape = group_count, len(index)
    return scipy.sparse.csc_array((entries, index, np.arange(len(index) + 1)), shape)


class Scatter:
    """A reduction of rows into groups, for a batch of values.

    Values have shape ``(batch, *shape, *core)`` and results broadcast to
    ``(batch, count, *core)``. Tensors must have a batch of length 1.

    Parameters
    ----------
    index : array of int
        The group of each row. It broadcasts to ``(batch, *shape)``.
    shape : tuple of int
        The shape of the rows.
    count : int
        The number of groups.
    weights : ndarray of shape (prod(shape),), optional
        The multiplicity of each row. It requires NumPy values and one ``index`` for the batch.
    """

    def __init__(
        self, index: Array, shape: tuple[int, ...], count: int, weights: np.ndarray | None = None
    ) -> None:
        self.shape, self.count, self.rows = shape, count, math.prod(shape)
        self.index, self.weights = self._flatten_rows(index, ()), weights

    def _flatten_rows(self, x: ArrayOrFloat, core_shape: tuple[int, ...]) -> Array:
        if isinstance(x, int | float | np.generic):
            x = np.full((1,) * (1 + len(self.shape)), x)
        batch_size = x.shape[0] if isinstance(x, np.ndarray) else get_shape(x)[0]
        shape = (batch_size, *self.shape, *core_shape)
        if not isinstance(x, np.ndarray) or x.shape != shape:
            x = broadcast_to(x, shape)
        return x.reshape((batch_size, self.rows, *core_shape))

    @cached_property
    def _is_identity(self) -> bool:
        if is_symbolic(self.index) or self.rows != self.count:
            return False
        return bool(np.all(self.index == np.arange(self.count)))

    @cached_property
    def _matrix(self) -> scipy.sparse.csc_array:
        return build_scatter_matrix(np.asarray(self.index[0]), self.count, self.weights)

    def _offset_groups(self, batch_size: int) -> np.ndarray:
        """Return each row's index in the flattened result of shape ``(batch_size, count)``."""
        index = np.asarray(self.index)
        if batch_size != 1:
            index = index + self.count * np.arange(batch_size)[:, None]
        return index.ravel()

    def sum(self, values: ArrayOrFloat, core: int = 0) -> Array:
        """Return the sum of each group. The last ``core`` axes belong to a single row."""
        core_shape = get_shape(values)[-core:] if core else ()
        flat = self._flatten_rows(values, core_shape)
        is_weighted = self.weights is not None
        if not is_weighted and self._is_identity:
            return flat
        if not is_weighted and self.count == 1:
            return flat.sum(axis=1, keepdims=True)
        if is_symbolic(flat, self.index):
            return pt.zeros((self.count, *core_shape))[self.index[0]].inc(flat[0])[None]
        batch_size, core_size = max(flat.shape[0], self.index.shape[0]), math.prod(core_shape)
        if self.index.shape[0] == 1 and (batch_size > 1 or core or is_weighted):
            columns = np.swapaxes(flat, 0, 1).reshape(self.rows, batch_size * core_size)
            sums = (self._matrix @ columns).reshape(self.count, batch_size, *core_shape)
            return sums.swapaxes(0, 1)
        groups = self._offset_groups(batch_size)
        rows = np.broadcast_to(flat, (batch_size, *flat.shape[1:])).reshape(len(groups), core_size)
        sums = [np.bincount(groups, column, batch_size * self.count) for column in rows.T]
        return np.stack(sums, axis=-1).reshape(batch_size, self.count, *core_shape)

    __call__ = sum

    def max(self, values: ArrayOrFloat) -> Array:
        """Return the maximum of each group's non-negative values, or 0 for an empty group."""
        flat = self._flatten_rows(values, ())
        if is_symbolic(flat, self.index):
            if not self.rows:
                return self.sum(flat)
            # PyTensor has no scatter-max operation.
            is_member = pt.eq(self.index[0], np.arange(self.count)[:, None])
            return pt.where(is_member, flat[0], 0.0).max(axis=1)[None]
        if self.weights is not None:
            flat = flat * (self.weights > 0)
        if flat.shape[0] == 1 != self.index.shape[0]:
            flat = np.broadcast_to(flat, self.index.shape)
        batch_size = flat.shape[0]
        maxima = np.zeros(batch_size * self.count)
        np.maximum.at(maxima, self._offset_groups(batch_size), flat.ravel())
        return maxima.reshape(batch_size, self.count)

    def broadcast_to_rows(self, group_values: Array) -> Array:
        """Return each row's entry of ``group_values``, which has shape ``(batch, count)``."""
        if is_symbolic(group_values, self.index):
            return pt.as_tensor(group_values)[0][self.index[0]].reshape((1, *self.shape))
        rows = np.take_along_axis(np.asarray(group_values), np.asarray(self.index), axis=1)
        return rows.reshape(len(rows), *self.shape)
