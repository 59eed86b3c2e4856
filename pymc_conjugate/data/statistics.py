"""Sufficient statistics with their likelihood and labels, as returned to users.

Pickles refer to `Statistics`, `Layout` and their fields by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
import pandas as pd

from pymc_conjugate.arrays import (
    Array,
    ArrayOrFloat,
    Shape,
    append_axes,
    get_namespace,
    is_broadcastable,
    is_symbolic,
)
from pymc_conjugate.data.arguments import broadcast_named_shapes
from pymc_conjugate.data.dims import BATCH, Dims, list_batch_axes
from pymc_conjugate.data.labels import (
    Labels,
    as_index,
    drop_default_indexes,
    reconcile_labels,
    sort_labels,
)
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.statistics import Moments, SufficientStatistics


@dataclass(frozen=True, eq=False)
class Layout:
    """The metadata of `Statistics`: the likelihood, axes and labels.

    Attributes
    ----------
    kind : str
        The name of the likelihood. Only pairs of the same kind accept the statistics.
    sizes : dict
        The length of each core axis, by its letter.
    labels : dict
        The labels of each core or batch axis that has any.
    shape : tuple
        The batch shape, with which every field of the statistics starts.
    groups : pandas.Index, optional
        The label of each batch member, if the data were grouped.
    dims : dict
        The axis of each dimension that the prior named.
    """

    kind: str
    sizes: Mapping[str, Any]
    labels: Labels
    shape: Shape = ()
    groups: pd.Index | None = None
    dims: Dims = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 1 have no ``dims``."""
        vars(self).update({"dims": {}} | state)


@dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """The sufficient statistics of a data set. They merge with ``+``, in any order.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> prior = pmc.NormalGamma(mu=0, kappa=1, alpha=2, beta=1)
    >>> both = prior.statistics([1.0, 3.0]) + prior.statistics([5.0, 7.0])
    >>> print(both.n, both.mean, both.cov)
    4.0 4.0 5.0
    >>> prior.update(both)
    NormalGamma(mu=3.2, kappa=5, alpha=4, beta=17.4)
    """

    layout: Layout
    sums: Any

    @property
    def groups(self) -> pd.Index | None:
        """The group label of each batch member.

        Returns
        -------
        pandas.Index or None
            The sorted labels, or None if the data were not grouped.
        """
        return self.layout.groups

    @property
    def columns(self) -> pd.Index | None:
        """The column labels of Gaussian data.

        Returns
        -------
        pandas.Index or None
            The labels along the last axis of `mean` and `cov`, or None if the data had none.
        """
        names = drop_default_indexes(self.layout.labels)
        return names.get("d", names.get(BATCH))

    @property
    def _moments(self) -> Moments:
        if not isinstance(self.sums, Moments):
            raise TypeError(f"statistics of {self.layout.kind} hold no Gaussian moments")
        return self.sums

    @property
    def n(self) -> Array:
        """The number of Gaussian observations, or their total weight.

        Returns
        -------
        float or ndarray
            One value for each batch member or group.
        """
        return copy_read_only(self._moments.n)

    @property
    def mean(self) -> Array:
        """The maximum-likelihood mean of Gaussian data (PRML 2.121).

        Returns
        -------
        float or ndarray
            Of shape (...) for scalars and (..., d) for vectors. It is NaN where `n` is 0.
        """
        moments = self._moments
        return moments.mean * append_axes(
            _mask_non_positive(moments.n) / _mask_non_positive(moments.n), moments.core
        )

    @property
    def cov(self) -> Array:
        """The maximum-likelihood covariance of Gaussian data (PRML 2.122).

        Returns
        -------
        float or ndarray
            The variance, of shape (...), for scalars, and of shape (..., d, d) for vectors. It is
            NaN where `n` is 0.
        """
        return self._moments.scatter / append_axes(
            _mask_non_positive(self.n), 2 * self._moments.core
        )

    @property
    def unbiased_cov(self) -> Array:
        """The covariance with the divisor ``n - 1`` in place of ``n`` (PRML 2.125).

        Returns
        -------
        float or ndarray
            Of the shape of `cov`. It is NaN where `n` is at most 1.
        """
        return self._moments.scatter / append_axes(
            _mask_non_positive(self.n - 1.0), 2 * self._moments.core
        )

    def scaled(self, factor: float) -> Statistics:
        """Multiply the weight of every observation by ``factor``.

        Parameters
        ----------
        factor : float
            The non-negative multiplier.

        Returns
        -------
        Statistics
            The reweighted statistics, with the same shape and labels.
        """
        return Statistics(self.layout, self.sums.scale_weights(factor))

    def align_to(self, layout: Layout) -> Statistics:
        """Return the statistics with the column order and labels of ``layout``."""
        current, sums = self.layout, self.sums
        if current.kind != layout.kind:
            raise TypeError(f"statistics of {current.kind} are incompatible with {layout.kind}")
        for dim in current.dims.keys() & layout.dims.keys():
            if current.dims[dim] != layout.dims[dim]:
                raise ValueError(
                    f"the statistics have the dimension {dim!r} at another axis; compute them "
                    "with a prior that has its dimensions in the same order"
                )
        labels, batch_axes = dict(layout.labels), list_batch_axes(len(current.shape))
        for axis, axis_labels in current.labels.items():
            order, labels[axis] = reconcile_labels("the statistics", axis_labels, labels.get(axis))
            if order is not None and axis.startswith(BATCH):
                if axis in batch_axes and not is_broadcastable(
                    current.shape[position := batch_axes.index(axis)]
                ):
                    sums = members.select_members(sums, (*[slice(None)] * position, order))
            elif order is not None:
                sums = sums.permute_columns(axis, order)
        for axis, size in layout.sizes.items():
            if not is_symbolic(size, current.sizes[axis]) and size != current.sizes[axis]:
                raise ValueError(
                    f"statistics of {current.sizes[axis]} columns or categories are "
                    f"incompatible with {size}"
                )
        return Statistics(replace(current, labels=labels, dims=layout.dims or current.dims), sums)

    def reindex_groups(self, groups: pd.Index) -> Statistics:
        """Return grouped statistics for a superset of the labels, with no data for new ones."""
        if groups.equals(self.groups):
            return self
        sums = members.scatter_members(len(groups), (groups.get_indexer(self.groups), self.sums))
        return Statistics(replace(self.layout, shape=(len(groups),), groups=groups), sums)

    def __add__(self, other: Statistics) -> Statistics:
        if not isinstance(other, Statistics):
            return NotImplemented
        if other.layout is self.layout:
            return Statistics(self.layout, self.sums + other.sums)
        left, other = self, other.align_to(self.layout)
        if (left.groups is None) != (other.groups is None):
            raise ValueError(
                "grouped statistics merge only with grouped ones; give groups= to both"
            )
        if left.groups is not None:
            groups = unite_labels(left.groups, other.groups)
            left, other = left.reindex_groups(groups), other.reindex_groups(groups)
        shape = broadcast_named_shapes(
            {"statistics": left.layout.shape, "others": other.layout.shape}
        )
        return Statistics(replace(other.layout, shape=shape), left.sums + other.sums)

    def __radd__(self, other: int) -> Statistics:
        """Let the built-in ``sum`` start from zero."""
        return self if isinstance(other, int) and not other else NotImplemented

    def __repr__(self) -> str:
        batch = f", batch shape {self.layout.shape}" if self.layout.shape else ""
        detail = batch if self.groups is None else f", {len(self.groups):,} groups"
        return f"<Statistics of {self.layout.kind}{detail}>"


def unite_labels(first: pd.Index, second: pd.Index) -> pd.Index:
    """The sorted labels of both."""
    if not len(second) or first.equals(second):
        return first
    if not len(first):
        return second
    if all(getattr(index, "tz", None) is not None for index in (first, second)):
        second = second.tz_convert(first.tz)
    if first.dtype != second.dtype or isinstance(first, pd.IntervalIndex):
        # pandas appends signed to unsigned integers as floats, and fails on intervals with a zone.
        first, second = first.astype(object), second.astype(object)
    return sort_labels(as_index(first.append(second).unique()))


@overload
def copy_read_only(x: np.ndarray | float) -> np.ndarray: ...
@overload
def copy_read_only(x: ArrayOrFloat) -> Array: ...
def copy_read_only(x: ArrayOrFloat) -> Array:
    """Return a read-only copy. A 0-d array becomes a NumPy scalar, whose arithmetic is faster."""
    if is_symbolic(x):
        return x
    copy = np.array(x, order="C")
    copy.flags.writeable = False
    return copy if copy.ndim else copy[()]


def freeze_statistics(sums: SufficientStatistics, shape: Shape) -> SufficientStatistics:
    """Return a read-only copy of ``sums``, with each scalar field broadcast to ``shape``."""
    if shape and not is_symbolic(sums, shape):
        sums = members.map_fields(sums, lambda x: x if np.ndim(x) else np.full(shape, x))
    return members.map_fields(sums, copy_read_only)


def _mask_non_positive(n: ArrayOrFloat) -> Array:
    return get_namespace(n).where(n > 0, n, np.nan)
