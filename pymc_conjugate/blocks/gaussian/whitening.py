"""Graphs of the matrices that whiten a multivariate normal distribution."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from pymc_conjugate.dependence.matrix_powers import count_indexed_axes
from pymc_conjugate.dependence.zeros import find_structural_zeros
from pymc_conjugate.formulas import linalg
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import MatrixInverse


def strip_inverses(graph: ModelGraph, cov: Variable) -> tuple[Variable, int]:
    """Return a matrix, and the power of it, 1 or -1, that broadcasts to ``cov``."""
    matrix, power = graph.resolve(cov), 1
    while not graph.is_leaf(matrix):
        op = nodes.get_core_op(matrix.owner)
        if isinstance(op, MatrixInverse):
            power = -power
        elif not (isinstance(op, DimShuffle) and op.is_left_expand_dims and op.input_ndim > 1):
            break
        matrix = graph.resolve(matrix.owner.inputs[0])
    return matrix, power


def extract_diagonal_sigma(graph: ModelGraph, cov: Variable) -> Variable | None:
    """Return the standard deviations if ``cov`` is structurally diagonal and larger than 1 by 1."""
    matrix, power = strip_inverses(graph, cov)
    size = graph.get_shape(matrix)[-1]
    if size == 1 or not np.all(find_structural_zeros(graph, matrix) | np.eye(size, dtype=bool)):
        return None
    return pt.diagonal(matrix, axis1=-2, axis2=-1).astype("float64") ** (power / 2)


def invert_triangular(lower: Variable) -> Variable:
    """Return the inverse of a lower triangular matrix."""
    return linalg.solve_lower(lower, linalg.identity_like(lower))


def build_whitening_matrix(
    graph: ModelGraph, stack: Variable, *, is_precision: bool = False
) -> Variable:
    """Return triangular matrices ``W`` such that ``W' W`` is the precision.

    ``stack`` holds covariances, or precisions if ``is_precision``. Each distinct matrix is factored
    once, before indexing copies it to many rows.
    """
    stack = graph.resolve(stack)
    if not graph.is_leaf(stack):
        op, (inner, *indices) = nodes.get_core_op(stack.owner), stack.owner.inputs
        if isinstance(op, MatrixInverse):
            return build_whitening_matrix(graph, inner, is_precision=not is_precision)
        if isinstance(op, DimShuffle):
            if tuple(op.new_order[-2:]) == (inner.ndim - 2, inner.ndim - 1):
                factors = build_whitening_matrix(graph, inner, is_precision=is_precision)
                return factors.dimshuffle(op.new_order)
        elif isinstance(op, nodes.INDEXING_OPS) and count_indexed_axes(stack) <= inner.ndim - 2:
            return op(build_whitening_matrix(graph, inner, is_precision=is_precision), *indices)
    if is_precision:
        return linalg.compute_precision_factor(tau=stack)
    return invert_triangular(linalg.cholesky(stack))
