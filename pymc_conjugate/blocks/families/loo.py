"""Sufficient statistics of all rows but one, for every row at once."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from pymc_conjugate.arrays import Array, append_axes
from pymc_conjugate.blocks.likelihood import Likelihood
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.formulas.members import map_fields
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.formulas.statistics import Tally


def gather(elements: Array, index: np.ndarray) -> np.ndarray:
    """Map (batch, element, ...) to (batch, row, ...). A single element is broadcast."""
    elements = np.asarray(elements)
    if elements.shape[1] == 1:
        return elements
    return np.take_along_axis(elements, append_axes(index, elements.ndim - 2), axis=1)


def gather_fields(distribution: Any, index: np.ndarray) -> Any:
    """Apply `gather` to each field of ``distribution``."""
    return type(distribution)(*(gather(x, index) for x in distribution))


def sum_other_rows(rows: np.ndarray, scatter: Scatter, index: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of the other rows that have the same ``index``."""
    core_ndim = rows.ndim - 2
    magnitude = np.trace(rows, axis1=-2, axis2=-1) if core_ndim else rows
    # Subtracting a row that is nearly the whole sum would leave only rounding error.
    is_dominant = append_axes(magnitude > 0.9 * gather(scatter(magnitude), index), core_ndim)
    remainder = gather(scatter(np.where(is_dominant, 0.0, rows), core_ndim), index)
    return np.where(is_dominant, remainder, gather(scatter(rows, core_ndim), index) - rows)


def pair_groups_with_elements(
    groups: np.ndarray, index: np.ndarray, element_count: int
) -> tuple[np.ndarray, np.ndarray, Scatter]:
    """Enumerate the distinct pairs of a row's group and its element ``index``.

    Return each row's pair, each pair's element with a batch axis, and the sum of pairs by group.
    """
    keys, pair = np.unique(groups * element_count + index, return_inverse=True)
    group, element = np.divmod(keys[None], element_count)
    return pair, element, Scatter(group, keys.shape, int(groups.max()) + 1)


def update_with_other_rows(
    likelihood: Likelihood, prior: Any, other_terms: Iterable[Tally], rows: Tally, index: np.ndarray
) -> Any:
    """Return each row's posterior given all other rows, for statistics with no inverse.

    A maximum is an example. The rows of each element are the leaves of a binary tree, and the
    complement of a leaf is the union of the siblings of its ancestors.
    """
    if len(index) > 1:
        raise UnsupportedModelError(
            f"the rows of `{likelihood.term.name}` select their parameter by an unknown index"
        )
    posterior = gather_fields(prior, index)
    for statistics in other_terms:
        posterior = posterior.update(map_fields(statistics, partial(gather, index=index)))
    element = index[0]
    order, rank = np.argsort(element, kind="stable"), np.empty_like(element)
    rank[order] = np.arange(len(element)) - np.searchsorted(element[order], element[order])
    depth = int(rank.max()).bit_length()
    for level in range(depth):
        key = ((element << depth) + rank) >> level
        keys, (node, sibling) = np.unique(np.stack([key, key ^ 1]), return_inverse=True)
        scatter: Any = Scatter(node[None], node.shape, len(keys))
        totals = rows.reduce(scatter)
        posterior = posterior.update(map_fields(totals, partial(gather, index=sibling[None])))
    return posterior
