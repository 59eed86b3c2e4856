"""Prove that a parameter is a scalar times an unknown matrix, its inverse, or a factor of one."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from pymc_conjugate.dependence.powers import NO_INDEX
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import Cholesky, MatrixInverse, Solve, SolveTriangular

WRONG_EXPONENT_REASON = (
    "with precision and covariance interchanged; a Wishart prior is conjugate on `tau`, and "
    "an InverseWishart one on `cov`"
)


class MatrixPower(NamedTuple):
    """``c * W[index] ** exponent``, or a factor of that matrix.

    ``part`` is "whole" for the matrix, and "L" or "L.T" for a factor such that ``L @ L.T`` is the
    matrix. ``index`` broadcasts against the expression, so its last two axes have length one.
    """

    index: Any
    exponent: int
    part: str = "whole"
    has_other_matrices: bool = False

    def transpose(self) -> MatrixPower:
        return self._replace(part={"whole": "whole", "L": "L.T", "L.T": "L"}[self.part])


def trace_matrix_power(
    graph: ModelGraph, expression: Variable, unknown: Variable
) -> MatrixPower | None:
    """``expression`` as a power of the stack of matrices ``unknown``, or None if independent of it.

    Raises `ConjugacyError` if it is neither.
    """
    batch = graph.get_shape(unknown)[:-2]
    results = {unknown: MatrixPower(np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1, 1), 1)}
    root = graph.resolve(expression)
    for x in nodes.iterate_post_order(
        root, lambda x: x in results or unknown not in graph.get_parents(x), graph.get_value_inputs
    ):
        power = _apply_rule(graph, x, [results.get(i) for i in graph.get_inputs(x)])
        if power is None:
            raise ConjugacyError(f"through {nodes.describe_op(x.owner)}")
        results[x] = power
    power = results.get(root)
    # A stack may contain other matrices only if an unknown label selects from it.
    if (
        power
        and power.has_other_matrices
        and not isinstance(power.index, Variable)
        and np.any(power.index == NO_INDEX)
    ):
        raise ConjugacyError("in a stack with other matrices")
    return power


def _apply_rule(graph: ModelGraph, variable: Variable, inputs: list[Any]) -> MatrixPower | None:
    op, arguments = nodes.get_core_op(variable.owner), graph.get_inputs(variable)
    first = inputs[0]
    if isinstance(op, scalar.Second):
        return inputs[1]
    if isinstance(op, Dot):
        left, right = arguments
        is_square = _is_transpose(graph, right, left) or _is_transpose(graph, left, right)
        return first._replace(part="whole") if is_square and first.part == "L" else None
    if isinstance(op, scalar.Mul | scalar.TrueDiv):
        powers = [power for power in inputs if power]
        factors = [x for x, power in zip(arguments, inputs, strict=True) if not power]
        is_scalar = all(graph.get_shape(x)[-2:] == (1, 1) for x in factors)
        is_numerator = first or isinstance(op, scalar.Mul)
        return powers[0] if len(powers) == 1 and is_scalar and is_numerator else None
    if isinstance(op, Join) and op.axis < variable.ndim - 2:
        return _join_stacks(graph, arguments, inputs, op.axis)
    if not first or any(inputs[1:]):
        return None
    is_solve = isinstance(op, Solve | SolveTriangular) and _is_full_solve(graph, op, arguments[0])
    if isinstance(op, MatrixInverse) or (is_solve and _is_identity(graph, arguments[1])):
        return first.transpose()._replace(exponent=-first.exponent)
    if isinstance(op, Cholesky) and first.part == "whole":
        return first._replace(part="L" if op.lower else "L.T")
    if (
        isinstance(op, Alloc)
        and graph.get_shape(variable)[-2:] == graph.get_shape(arguments[0])[-2:]
    ):
        return first
    if isinstance(op, DimShuffle):
        return _apply_dimshuffle(graph, first, op.new_order, arguments[0].ndim)
    if isinstance(op, nodes.INDEXING_OPS) and count_indexed_axes(variable) <= arguments[0].ndim - 2:
        index = pt.broadcast_to(first.index, (*graph.get_shape(arguments[0])[:-2], 1, 1))
        return first._replace(index=_fold_constant(graph, op(index, *arguments[1:])))
    return None


def _join_stacks(
    graph: ModelGraph, arguments: list[Variable], inputs: list[Any], axis: int
) -> MatrixPower | None:
    """Concatenate stacks. A matrix that is not one of the unknown ones has index `NO_INDEX`."""
    powers = [power for power in inputs if power]
    if any(isinstance(x.index, Variable) or x[1:] != powers[0][1:] for x in powers):
        return None
    parts = [
        np.broadcast_to(power.index if power else NO_INDEX, (*graph.get_shape(x)[:-2], 1, 1))
        for x, power in zip(arguments, inputs, strict=True)
    ]
    return powers[0]._replace(
        index=np.concatenate(parts, axis),
        has_other_matrices=powers[0].has_other_matrices or not all(inputs),
    )


def _is_full_solve(graph: ModelGraph, solve: Any, matrix: Variable) -> bool:
    """Whether a solve inverts the whole matrix, and not one triangle of it."""
    if solve.b_ndim != 2 or getattr(solve, "unit_diagonal", False):
        return False
    if isinstance(solve, Solve):
        return solve.assume_a in ("gen", "sym", "pos")
    op = None if graph.is_leaf(matrix) else nodes.get_core_op(matrix.owner)
    return isinstance(op, Cholesky) and op.lower == solve.lower


def count_indexed_axes(variable: Variable) -> int:
    """The number of leading axes that an indexing op consumes. A boolean mask may take several."""
    masks = [x for x in variable.owner.inputs[1:] if x.type.dtype == "bool"]
    entries = list(variable.owner.op.idx_list)
    while entries and entries[-1] == slice(None):
        entries.pop()
    return len(entries) + sum(mask.ndim - 1 for mask in masks)


def _fold_constant(graph: ModelGraph, index: Variable) -> Any:
    return index if graph.get_parents(index) else graph.evaluate_constant(index)


def _apply_dimshuffle(
    graph: ModelGraph, power: MatrixPower, order: Any, ndim: int
) -> MatrixPower | None:
    last = tuple(order[-2:])
    if last not in [(ndim - 2, ndim - 1), (ndim - 1, ndim - 2)]:
        return None
    index = pt.atleast_Nd(pt.as_tensor(power.index), n=ndim).dimshuffle(order)
    return (power if last[0] < last[1] else power.transpose())._replace(
        index=_fold_constant(graph, index)
    )


def _is_transpose(graph: ModelGraph, variable: Variable, original: Variable) -> bool:
    if graph.is_leaf(variable) or not isinstance(variable.owner.op, DimShuffle):
        return False
    swapped = (*range(original.ndim - 2), original.ndim - 1, original.ndim - 2)
    return (
        graph.get_inputs(variable)[0] is original and tuple(variable.owner.op.new_order) == swapped
    )


def _is_identity(graph: ModelGraph, variable: Variable) -> bool:
    if graph.get_parents(variable) or variable.ndim < 2:
        return False
    value = graph.evaluate_constant(variable)
    return value.shape[-1] == value.shape[-2] and bool(np.all(value == np.eye(value.shape[-1])))
