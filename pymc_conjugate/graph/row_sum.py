"""The sum of a log density over many rows, with few passes over them.

The sum is distributed over additions and constant factors, so that each nonlinear summand is one
weighted sum over its distinct rows. Parameter checks and branches for special values become guards
on a minimum or maximum. Where a guard fails, the result is NaN and the caller must use the
interpreter.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.scalar import math as scalar_math
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Sum

from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.kernels import find_kernel
from pymc_conjugate.graph.row_program import (
    RowNode,
    RowProgram,
    Values,
    evaluate_nodes,
    list_nodes,
)
from pymc_conjugate.internals import CheckParameterValue

_MIN_ROW_COUNT = 200
# It bounds the recursion, which can visit a shared subexpression exponentially often.
_MAX_EXPANSIONS = 200
# Summands up to this size, plus this multiple of their total, leave negligible rounding error.
_MAX_MAGNITUDE, _MAX_CANCELLATION = 1e8, 1e3


class RowSum:
    """The sum of all ``summands``, at the points at which all ``guards`` are true."""

    def __init__(self, summands: Sequence[RowNode], guards: Sequence[RowNode]) -> None:
        self._summands, self._guards = summands, guards
        self._nodes = list_nodes([*summands, *guards])
        self.cost = sum(node.nanoseconds for node in self._nodes)
        """The estimated nanoseconds per point, without those of the interpreter."""

    def evaluate(self, point: EvaluationContext) -> np.ndarray:
        """The sum at each point. Only finite results are valid."""
        values: Values = {}
        evaluate_nodes(self._nodes, point, values)
        with np.errstate(all="ignore"):
            summands = np.hstack(np.broadcast_arrays(*(values[x] for x in self._summands)))
            total, magnitude = summands.sum(axis=1), np.abs(summands).sum(axis=1)
            is_valid = magnitude <= _MAX_MAGNITUDE + _MAX_CANCELLATION * np.abs(total)
        for guard in self._guards:
            is_valid = is_valid & values[guard][:, 0]
        return np.where(is_valid, total, np.nan)


def build_row_sum(density: Variable, point: EvaluationContext) -> RowSum | None:
    """The sum of the elements of ``density``, or None if it has few or a variable number of them.

    ``point`` is one typical point, at which the likely side of each branch is determined.
    """
    graph = point.graph
    root = graph.resolve(density)
    while not graph.is_leaf(root) and isinstance(root.owner.op, Sum) and "float" in root.dtype:
        (root,) = graph.get_inputs(root)
    if point[root][0].size < _MIN_ROW_COUNT or any(
        graph.get_parents(*nodes.get_shape_determining_inputs(x.owner))
        for x in graph.interpreter.list_variables(root)
        if not graph.is_leaf(x)
    ):
        return None
    return _RowSumBuilder(point, point[root].shape[1:]).build(root)


def _compute_softplus_remainder(x: np.ndarray) -> np.ndarray:
    """``softplus(x) - max(x, 0)``, which is an even function."""
    result = np.copysign(x, -1.0)
    return np.log1p(np.exp(result, out=result), out=result)


class _RowSumBuilder:
    def __init__(self, point: EvaluationContext, shape: tuple[int, ...]) -> None:
        self._point, self._graph, self._program = point, point.graph, RowProgram(shape)
        self._nodes: dict[Variable, RowNode] = {}
        self._float_nodes: set[RowNode] = set()
        self._reference_values: Values = {}
        self._guards: list[RowNode] = []
        # For each node and its scalar factors: the weight of each row, and whether it is used.
        self._terms: dict[tuple[RowNode, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._expansion_count = 0

    def build(self, root: Variable) -> RowSum:
        weights = self._program.flatten(np.ones(()))
        with np.errstate(all="ignore"):
            self._add_term(self._translate(root), weights, weights > 0, ())
            summands = [self._make_summand(*key) for key in self._terms]
        return RowSum(summands, self._guards)

    def _translate(self, root: Variable) -> RowNode:
        for x in nodes.iterate_post_order(root, self._nodes.__contains__, self._get_operands):
            self._nodes[x] = self._make_node(x)
        return self._nodes[root]

    def _get_operands(self, x: Variable) -> Sequence[Variable]:
        """The variables of which ``x`` is an elementwise function, or none if it is not one."""
        graph = self._graph
        if graph.is_leaf(x) or not graph.get_parents(x) or self._point[x].size == 1:
            return ()
        if isinstance(x.owner.op, Alloc | CheckParameterValue):
            return graph.get_inputs(x)[:1]
        if isinstance(x.owner.op, Elemwise) and (self._is_replaced(x) or find_kernel(x)):
            return graph.interpreter.get_arguments(x)
        return ()

    def _is_replaced(self, x: Variable) -> bool:
        """Whether the interpreter only broadcasts another variable, such as a stabilised form."""
        return list(self._graph.interpreter.get_arguments(x)) != self._graph.get_inputs(x)

    def _make_node(self, x: Variable) -> RowNode:
        if not self._graph.get_parents(x):
            return self._program.make_constant(np.asarray(self._point[x][0]))
        operands = [self._nodes[operand] for operand in self._get_operands(x)]
        if not operands:
            return self._make_source(x)
        if isinstance(x.owner.op, CheckParameterValue):
            guards = [*self._translate_checks(self._graph.get_inputs(x)[1:])]
            return operands[0] if self._add_guards(guards) else self._make_source(x)
        if isinstance(x.owner.op, Alloc) or self._is_replaced(x):
            return operands[0]
        op, kernel = type(x.owner.op.scalar_op), find_kernel(x)
        assert kernel is not None
        if op in (scalar.AND, scalar.OR) and x.dtype != "bool":
            return self._make_source(x)
        node = self._program.apply_op(op, kernel, operands, x.dtype)
        if "float" in x.dtype:
            self._float_nodes.add(node)
        return node

    def _make_source(self, x: Variable) -> RowNode:
        graph, point, shape = self._graph, self._point, self._point[x].shape[1:]
        if not graph.is_leaf(x) and point[x].size > 1:
            inputs = graph.get_inputs(x)
            if isinstance(x.owner.op, DimShuffle) and self._is_matrix_vector_product(inputs[0]):
                matrix, vector = graph.get_inputs(inputs[0])
                return self._program.make_product(point[matrix][0], vector, shape)
            if isinstance(x.owner.op, nodes.INDEXING_OPS) and not graph.get_parents(*inputs[1:]):
                source, *selectors = (point[operand][0] for operand in inputs)
                indices = np.arange(source.size).reshape(source.shape)
                indices = nodes.apply_copying_op(x, [indices, *selectors])
                return self._program.make_source(inputs[0], indices)
        return self._program.make_source(x, np.arange(point[x].size).reshape(shape))

    def _is_matrix_vector_product(self, x: Variable) -> bool:
        return (
            not self._graph.is_leaf(x)
            and isinstance(nodes.get_core_op(x.owner), Dot)
            and find_kernel(x) is not None
            and self._point[x].shape[2:] == (1,)
            and not self._graph.get_parents(x.owner.inputs[0])
            and self._point[x.owner.inputs[0]].size > 0
        )

    def _translate_checks(self, conditions: Sequence[Variable]) -> Iterator[RowNode]:
        """Guards that imply that every element of ``conditions`` is true."""
        graph, program = self._graph, self._program
        for x in conditions:
            if not graph.is_leaf(x) and isinstance(x.owner.op, All | MakeVector | ScalarFromTensor):
                yield from self._translate_checks(graph.get_inputs(x))
            elif self._point[x].shape[1:] == program.shape:
                yield program.make_guard(self._translate(x), True)
            else:
                yield self._make_interpreted_guard(x)

    def _make_interpreted_guard(self, condition: Variable) -> RowNode:
        def check_elements(point: EvaluationContext) -> np.ndarray:
            value = point[condition]
            return value.all(axis=tuple(range(1, value.ndim)))[:, None]

        return self._program.make_scalar(check_elements)

    def _add_guards(self, guards: Sequence[RowNode]) -> bool:
        """Add ``guards`` if all are true at the reference point, and return whether they are."""
        evaluate_nodes(list_nodes(guards), self._point, self._reference_values)
        if is_satisfied := all(self._reference_values[guard].all() for guard in guards):
            self._guards += guards
        return is_satisfied

    def _add_term(
        self, node: RowNode, weights: np.ndarray, is_used: np.ndarray, factors: tuple[RowNode, ...]
    ) -> None:
        """Add the weighted sum of ``node`` over the used rows, times the scalar ``factors``."""
        if not is_used.any():
            return
        self._expansion_count += 1
        is_expandable = node in self._float_nodes and self._expansion_count < _MAX_EXPANSIONS
        if is_expandable and self._expand_term(node, weights, is_used, factors):
            return
        old_weights, was_used = self._terms.get((node, *factors), (0.0, False))
        weights = old_weights + np.where(is_used, weights, 0.0)
        self._terms[node, *factors] = weights, was_used | is_used

    def _expand_term(
        self, node: RowNode, weights: np.ndarray, is_used: np.ndarray, factors: tuple[RowNode, ...]
    ) -> bool:
        """As `_add_term`, in terms of the operands. Return False if ``node`` is not linear."""
        op, operands, program = node.op, node.operands, self._program
        if op in (scalar.Add, scalar.Sub, scalar.Neg):
            signs = {scalar.Sub: [1, -1], scalar.Neg: [-1]}.get(op, [1] * len(operands))
            for sign, operand in zip(signs, operands, strict=True):
                self._add_term(operand, sign * weights, is_used, factors)
        elif op is scalar.Mul:
            varying = [x for x in operands if x.constant is None and not x.is_scalar]
            if len(varying) > 1:
                return False
            for x in operands:
                if x.constant is not None:
                    weights = weights * x.constant[x.classes.labels]
                elif x.is_scalar:
                    factors = (*factors, x)
            (operand,) = varying or [program.make_constant(np.ones(()))]
            self._add_term(operand, weights, is_used, factors)
        elif op is scalar_math.Softplus:
            (x,) = operands
            zero = program.make_constant(np.zeros(()))
            positive_part = program.apply_op(scalar.Maximum, np.maximum, [x, zero])
            unsigned = x.operands if x.op is scalar.Neg else operands
            remainder = program.apply_op("remainder", _compute_softplus_remainder, unsigned)
            for part in positive_part, remainder:
                self._add_term(part, weights, is_used, factors)
        elif op is scalar.Switch and (is_true := self._resolve_branch(*operands)) is not None:
            self._add_term(operands[1], weights, is_used & is_true, factors)
            self._add_term(operands[2], weights, is_used & ~is_true, factors)
        else:
            return False
        return True

    def _resolve_branch(self, condition: RowNode, *branches: RowNode) -> np.ndarray | None:
        """The truth of ``condition`` in each row, if it is constant or a new guard implies it."""
        if condition.constant is not None:
            return condition.constant.astype(bool)[condition.classes.labels]
        for expected, skipped in zip((False, True), branches, strict=True):
            # Other conditions, such as that of a Huber loss, change within the posterior.
            is_special_case = (
                condition.is_scalar or skipped.is_scalar or skipped.constant is not None
            )
            if is_special_case and self._add_guards(
                [self._program.make_guard(condition, expected)]
            ):
                return np.array(expected)
        return None

    def _make_summand(self, node: RowNode, *factors: RowNode) -> RowNode:
        row_weights, is_used = self._terms[node, *factors]
        # A used row of weight 0 is kept, so that an infinite value there invalidates the sum.
        columns = np.flatnonzero(np.bincount(node.classes.labels, is_used))
        weights = np.bincount(node.classes.labels, row_weights)[columns, None]
        if node.constant is not None:
            total = self._program.make_constant(np.asarray(node.constant[columns] @ weights[:, 0]))
        else:
            total = self._program.make_scalar(lambda x: _sum_columns(x, columns, weights), node)
        if not factors:
            return total
        return self._program.make_scalar(lambda *x: reduce(np.multiply, x), total, *factors)


def _sum_columns(values: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (values if len(columns) == values.shape[1] else values.take(columns, axis=1)) @ weights
