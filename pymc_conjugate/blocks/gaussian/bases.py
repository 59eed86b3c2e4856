"""Bases for Gaussian variables. Any basis gives the same posterior; these keep the rows sparse."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp
from scipy.sparse import csr_array, eye_array, sparray

from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph


class Basis(NamedTuple):
    """``matrix @ coordinates`` is a variable's deviation from its origin; None is the identity.

    ``matrix`` preserves volume. It has orthonormal columns, or is unit triangular in some order.
    """

    size: int
    matrix: csr_array | None = None
    is_orthonormal: bool = False

    def compute_coordinates(self, deviations: np.ndarray) -> np.ndarray:
        """Return the coordinates of ``deviations``, of shape (element, batch)."""
        if self.matrix is None:
            return deviations
        if self.is_orthonormal:
            return self.matrix.T @ deviations
        # Without pivoting, the factorisation is only a substitution.
        factor = scipy.sparse.linalg.splu(self.matrix.tocsc(), "NATURAL", diag_pivot_thresh=0.0)
        return factor.solve(deviations)


class CumulativeSum(NamedTuple):
    """A mean applies ``cumsum`` to a variable ``order`` times along ``axis``."""

    axis: int
    order: int


def build_difference_matrix(shape: tuple[int, ...], axis: int) -> csr_array:
    """Return the inverse of ``cumsum`` along ``axis``, for a flattened array of ``shape``."""
    difference = eye_array(shape[axis]) - eye_array(shape[axis], k=-1)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis:][1:])
    return _compute_kronecker_product([eye_array(before), difference, eye_array(after)])


def build_cumulative_basis(shape: tuple[int, ...], cumsum: CumulativeSum) -> Basis:
    """Return the basis whose coordinates are the partial sums, so that ``cumsum`` telescopes."""
    difference = build_difference_matrix(shape, cumsum.axis)
    matrix = reduce(lambda a, b: a @ b, [difference] * cumsum.order)
    return Basis(math.prod(shape), matrix)


def build_subtree_basis(adjacency: csr_array) -> Basis:
    """Return the basis whose coordinates are the sums over the subtrees of a spanning tree.

    The sum of all elements is then one coordinate, and each element involves only neighbours.
    """
    size, csgraph = adjacency.shape[0], scipy.sparse.csgraph
    _, roots = np.unique(csgraph.connected_components(adjacency)[1], return_index=True)
    links = csr_array((np.ones(len(roots) - 1), (roots[:-1], roots[1:])), shape=(size, size))
    order, parent = csgraph.breadth_first_order(adjacency + links, 0, directed=False)
    children = csr_array((np.ones(size - 1), (parent[order[1:]], order[1:])), shape=(size, size))
    return Basis(size, csr_array(eye_array(size) - children))


def build_zero_sum_basis(shape: tuple[int, ...], axis_count: int) -> Basis:
    """Return an orthonormal basis of arrays that sum to zero along the last ``axis_count`` axes."""
    batch = eye_array(math.prod(shape[:-axis_count]))
    matrix = _compute_kronecker_product([batch, *map(_build_haar_basis, shape[-axis_count:])])
    return Basis(matrix.shape[1], matrix, is_orthonormal=True)


def _compute_kronecker_product(factors: list[sparray]) -> csr_array:
    return csr_array(reduce(lambda a, b: scipy.sparse.kron(a, b, format="coo"), factors))


def _build_haar_basis(length: int) -> csr_array:
    """Return orthonormal columns that sum to zero, with about ``log2(length)`` entries per row."""
    rows, columns, values = [np.zeros(0, int)], [np.zeros(0, int)], [np.zeros(0)]
    spans = [(0, length)]
    while spans:
        start, stop = spans.pop()
        if (size := stop - start) > 1:
            left = size // 2
            contrast = np.where(np.arange(size) < left, size - left, -left)
            columns.append(np.full(size, len(rows) - 1))
            rows.append(np.arange(start, stop))
            values.append(contrast / np.linalg.norm(contrast))
            spans += [(start, start + left), (start + left, stop)]
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    return csr_array(entries, shape=(length, length - 1))


def find_cumulative_sums(graph: ModelGraph, means: list[Variable]) -> dict[Variable, CumulativeSum]:
    """Return the variables that appear to be increments, and the deepest sum over each."""
    sums: dict[Variable, dict[Variable, CumulativeSum]] = {}

    def merge_sums(expressions: list[Variable]) -> dict[Variable, CumulativeSum]:
        items = [item for x in expressions for item in sums.get(x, {}).items()]
        return dict(sorted(items, key=lambda item: item[1].order))

    roots = [*map(graph.resolve, means)]
    for root in roots:
        for x in nodes.iterate_post_order(
            root, lambda x: x in sums or graph.is_leaf(x), graph.get_inputs
        ):
            sums[x] = merge_sums(graph.get_inputs(x))
            if isinstance(x.owner.op, CumOp):
                axis = x.owner.op.axis
                for rv in filter(graph.is_free, graph.get_parents(x)):
                    inner = sums[x].get(rv)
                    order = inner.order + 1 if inner and inner.axis == axis else 1
                    # Initial values may have been concatenated to the increments before each sum.
                    min_length = max(graph.get_shape(x)[axis] - 1 - order, 9)
                    if rv.ndim == x.ndim and graph.get_shape(rv)[axis] >= min_length:
                        sums[x][rv] = CumulativeSum(axis, order)
    return merge_sums(roots)
