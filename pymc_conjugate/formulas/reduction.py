"""Reductions of observations over axes or groups, with optional weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import scipy

from pymc_conjugate.arrays import (
    PYTENSOR,
    Array,
    ArrayOrFloat,
    Shape,
    append_axes,
    broadcast_to,
    get_namespace,
    get_shape,
    is_broadcastable,
    is_sparse,
    is_symbolic,
)
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.formulas.linalg import compute_gram, concatenate_matrices
from pymc_conjugate.formulas.row_compression import compress_rows, compute_r_factor
from pymc_conjugate.formulas.scatter import Scatter

# From this row count, BLAS sums faster than NumPy does.
_MIN_CHUNKED_ROWS = 2048
_CHUNK_ELEMENTS = 2**16


class Reducer(Protocol):
    """The operations that reduce per-observation statistics: a `Reduction` or a `Scatter`."""

    def sum(self, x: ArrayOrFloat, core: int = 0, /) -> Array: ...
    def max(self, x: ArrayOrFloat, /) -> Array: ...
    def broadcast_to_rows(self, reduced: Array, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class Reduction:
    """A reduction over the axes along which observations share a parameter, forming a group.

    Attributes
    ----------
    shape : tuple
        The shape of the observations, without the axes of a single one.
    axes : tuple of int
        The axes along which observations share their parameters.
    dropped_axes : tuple of int
        Those of ``axes`` that leave the result. The others stay, with length one.
    """

    shape: Shape
    axes: tuple[int, ...] = ()
    dropped_axes: tuple[int, ...] = ()

    @classmethod
    def from_broadcast(cls, shape: Shape, batch: Shape) -> Reduction:
        """Reduce over the axes along which ``batch`` broadcasts to ``shape``, as PyMC does."""
        extra_ndim = len(shape) - len(batch)
        axes = [
            i
            for i in range(len(shape))
            if i < extra_ndim or is_broadcastable(batch[i - extra_ndim])
        ]
        return cls(shape, tuple(axes), tuple(range(max(extra_ndim, 0))))

    @property
    def output_shape(self) -> Shape:
        """The batch shape of the results."""
        kept = (1 if i in self.axes else n for i, n in enumerate(self.shape))
        return tuple(n for i, n in enumerate(kept) if i not in self.dropped_axes)

    @property
    def _length(self) -> Any:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def count(self) -> ArrayOrFloat:
        """The number of observations, or their total weight, in each group."""
        return self._length * np.float64(1.0)

    def _broadcast(self, x: ArrayOrFloat, core: int) -> Array:
        shape = get_shape(x)
        full = self.shape + shape[len(shape) - core :]
        is_full = not is_symbolic(x, full) and shape == full
        return cast(Array, x) if is_full else broadcast_to(x, full)

    def sum(self, x: ArrayOrFloat, core: int = 0) -> Array:
        """Return each group's sum. The last ``core`` axes of ``x`` belong to one observation."""
        x = self._broadcast(x, core)
        if not self.axes:
            return x
        total = x.sum(axis=self.axes, keepdims=True)
        return total.squeeze(axis=self.dropped_axes) if self.dropped_axes else total

    def max(self, x: ArrayOrFloat) -> Array:
        """Return the maximum of each group's non-negative values, or 0 for an empty group."""
        x = self._broadcast(x, 0)
        if not self.axes:
            return x
        if not is_symbolic(x):
            return x.max(axis=self.axes, initial=0.0).reshape(self.output_shape)
        rows = Reduction._stack_rows(self, x[..., None])[..., 0]
        return PYTENSOR.concatenate([rows, PYTENSOR.zeros((*self.output_shape, 1))], -1).max(-1)

    def compute_moments(self, x: Array, core: int = 0) -> tuple[Array, Array, Array]:
        """A point near each group's mean, and the sum and the sum of squares about it.

        The square of a vector is its outer product.
        """
        is_single_group = (
            type(self) is Reduction and self.dropped_axes == (0,) and len(self.shape) == 1
        )
        if is_single_group and type(x) is np.ndarray and len(x) >= _MIN_CHUNKED_ROWS and x.size:
            return _compute_chunked_moments(x)
        origin = self.sum(x, core) / append_axes(replace_zero_with_one(self.count), core)
        centred = x - self.broadcast_to_rows(origin)
        squares = compute_gram(self._stack_rows(centred)) if core else self.sum(centred**2)
        return origin, self.sum(centred, core), squares

    def broadcast_to_rows(self, reduced: Array) -> Array:
        """Return each observation's entry of ``reduced``."""
        return get_namespace(reduced).expand_dims(reduced, self.dropped_axes)

    def compress_rows(self, design: Array, target: Array, core: int = 1) -> tuple[Array, Array]:
        """Return, for each group, a few rows with the same cross-products as all its rows.

        An observation is one row of ``design`` and ``target``, or several if ``core`` is 2.
        """
        return compress_rows(self._stack_rows(design, core), self._stack_rows(target, core))

    def tabulate(self, labels: Array, categories: Any) -> Array:
        """Count each of the labels ``0 .. categories - 1`` in each group."""
        if is_symbolic(labels, categories, self.shape, self.count):
            # A NaN label marks invalid data, and has to reach the counts.
            column = PYTENSOR.as_tensor(labels)[..., None]
            matches = PYTENSOR.equal(column, PYTENSOR.arange(categories))
            return self.sum(PYTENSOR.where(PYTENSOR.isnan(column), np.nan, matches), core=1)
        groups = np.arange(math.prod(self.output_shape)).reshape(self.output_shape)
        flat_indices = self._broadcast(
            np.asarray(labels, np.intp) + categories * self.broadcast_to_rows(groups), 0
        )
        weights: Any = self._flatten_weights()
        counts = np.bincount(np.ravel(flat_indices), weights, groups.size * categories)
        return counts.reshape(*groups.shape, categories).astype(float)

    def _flatten_weights(self) -> np.ndarray | None:
        return None

    def _stack_rows(self, x: Array, core: int = 1) -> Array:
        """Stack each group's rows along the last axis but one."""
        if is_sparse(x):
            return cast(scipy.sparse.sparray, x).tocsr()
        x = self._broadcast(x, core)
        kept_axes = [i for i in range(len(self.shape)) if i not in self.axes]
        x = x.transpose([*kept_axes, *self.axes, *range(len(self.shape), x.ndim)])
        *row_shape, width = get_shape(x)[len(self.shape) :]
        return x.reshape((*self.output_shape, math.prod([self._length, *row_shape]), width))


class _IdentityReduction(Reduction):
    """The reduction of a single numeric observation, which leaves it unchanged."""

    count = 1.0

    def sum(self, x: ArrayOrFloat, core: int = 0) -> Array:
        return cast(Array, x)

    def compress_rows(self, design: Array, target: Array, core: int = 1) -> tuple[Array, Array]:
        return (design[None], target[None]) if core == 1 else compress_rows(design, target)


IDENTITY_REDUCTION = _IdentityReduction(())


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedReduction(Reduction):
    """Each observation counts as many times as its weight."""

    weights: ArrayOrFloat

    @cached_property
    def count(self) -> ArrayOrFloat:
        return self.sum(np.float64(1.0))

    def sum(self, x: ArrayOrFloat, core: int = 0) -> Array:
        return super().sum(append_axes(self.weights, core) * x, core)

    def max(self, x: ArrayOrFloat) -> Array:
        return super().max((self.weights > 0) * x)

    def _flatten_weights(self) -> np.ndarray:
        return np.ravel(self._broadcast(self.weights, 0))

    def _scale_rows(self, x: Array, core: int) -> Array:
        return x * append_axes(self.weights**0.5, core)

    def _stack_rows(self, x: Array, core: int = 1) -> Array:
        return super()._stack_rows(self._scale_rows(x, core), core)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedReduction(WeightedReduction):
    """Reduces observations that have the same code in ``range(group_count)``. NumPy only."""

    codes: Array
    group_count: int

    @property
    def output_shape(self) -> Shape:
        return (self.group_count,)

    @cached_property
    def _scatter(self) -> Scatter:
        index = self._broadcast(self.codes, 0)[None]
        return Scatter(index, self.shape, self.group_count, self._flatten_weights())

    def sum(self, x: ArrayOrFloat, core: int = 0) -> Array:
        return self._scatter.sum(self._broadcast(x, core)[None], core)[0]

    def max(self, x: ArrayOrFloat) -> Array:
        return self._scatter.max(self._broadcast(x, 0)[None])[0]

    def broadcast_to_rows(self, reduced: Array) -> Array:
        return reduced[self.codes]

    def compress_rows(self, design: Array, target: Array, core: int = 1) -> tuple[Array, Array]:
        if core == 1:
            design, target = design[..., None, :], target[..., None, :]
        factor = self._stack_rows(concatenate_matrices(design, target, axis=-1), core=2)
        return factor[..., : design.shape[-1]], factor[..., design.shape[-1] :]

    def _stack_rows(self, x: Array, core: int = 1) -> Array:
        x = self._broadcast(self._scale_rows(x, core), core)
        width = x.shape[-1]
        codes = np.repeat(self._scatter.index[0], x.shape[-2] if core == 2 else 1)
        flat, sizes = np.reshape(x, (-1, width)), np.bincount(codes, minlength=self.group_count)
        order, starts = np.argsort(codes, kind="stable"), sizes.cumsum() - sizes
        stacked = np.zeros((self.group_count, min(sizes.max(initial=0), width), width))
        # Groups of similar size share a padded array, so padding at most doubles the rows.
        size_classes = np.frexp(sizes)[1]
        for size_class in np.unique(size_classes[sizes > 0]):
            members = np.flatnonzero(size_classes == size_class)
            steps = np.arange(sizes[members].max())
            rows = flat[order.take(starts[members, None] + steps, mode="clip")]
            rows[steps >= sizes[members, None]] = 0.0
            rows = compute_r_factor(rows) if len(steps) > width else rows
            stacked[members, : rows.shape[1]] = rows
        return stacked


def replace_zero_with_one(n: ArrayOrFloat) -> ArrayOrFloat:
    """Return a count that is safe to divide by."""
    if isinstance(n, float):
        return n or 1.0
    return get_namespace(n).where(n > 0, n, 1.0)


def _compute_chunked_moments(rows: np.ndarray) -> tuple[Array, Array, Array]:
    """Compute `Reduction.compute_moments` in one pass, centring cache-sized chunks of rows."""
    # The mean of one row in 1,024 is within 32 standard deviations of the mean of all, so at
    # most three significant digits are lost.
    origin = rows[:: min(len(rows) // 64, 1024)].mean(axis=0)
    step = min(max(_CHUNK_ELEMENTS // origin.size, 8 * origin.size), len(rows))
    buffer, ones = np.empty((step, *origin.shape)), np.ones(step)
    # NumPy broadcasts slowly over short rows.
    tiled = np.tile(origin, (step, 1)) if origin.ndim else np.broadcast_to(origin, step)
    total, squares = np.zeros(origin.shape), np.zeros(origin.shape * 2)
    for chunk in iterate_chunks(len(rows), step):
        n = chunk.stop - chunk.start
        centred = np.subtract(rows[chunk], tiled[:n], out=buffer[:n])
        total, squares = total + ones[:n] @ centred, squares + centred.T @ centred
    return origin, total, squares
