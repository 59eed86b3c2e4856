"""Elementwise expressions over the rows of a data set, evaluated once per distinct row.

Each node has its own partition of the rows. In a negative binomial regression, the linear
predictor has one value per distinct row of the design matrix, and ``gammaln(y + alpha)`` has one
per distinct count. Equal subexpressions are one node.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.scalar import math as scalar_math

from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.kernels import Kernel
from pymc_conjugate.graph.nodes import iterate_post_order

type Values = dict[RowNode, np.ndarray]
"""The value of each evaluated node, with axes (point, class of rows)."""

_ARITHMETIC_OPS = (
    *(scalar.Add, scalar.Sub, scalar.Mul, scalar.Neg, scalar.TrueDiv, scalar.Sqr, scalar.Abs),
    *(scalar.Maximum, scalar.Minimum, scalar.Switch, scalar.Cast, scalar.AND, scalar.OR),
    *(scalar.LT, scalar.GT, scalar.LE, scalar.GE, scalar.EQ, scalar.NEQ, scalar.Invert),
)
_ARITHMETIC_NANOSECONDS, _FUNCTION_NANOSECONDS = 0.7, 11.0
_MONOTONE_OPS = scalar.Neg, scalar.Exp, scalar.Log, scalar_math.Sigmoid, scalar_math.Softplus
_INEQUALITIES = scalar.LT, scalar.LE, scalar.GT, scalar.GE


@dataclass(frozen=True, eq=False)
class RowClasses:
    """The class of each row, and the first row of each class, in increasing order."""

    labels: np.ndarray
    first_rows: np.ndarray

    def __len__(self) -> int:
        return len(self.first_rows)


@dataclass(frozen=True, eq=False)
class RowNode:
    """``kernel`` of the values of ``inputs``, or of the evaluation context if there are none.

    Attributes
    ----------
    nanoseconds : float
        The estimated time of ``kernel`` per point.
    op : type, optional
        The type of PyTensor's scalar op, whose arguments are ``operands``. Unlike ``inputs``, they
        keep their own classes.
    constant : ndarray, optional
        The value of each class, if it depends on no unknown.
    """

    classes: RowClasses
    kernel: Kernel
    inputs: tuple[RowNode, ...] = ()
    nanoseconds: float = 0.0
    op: Any = None
    operands: tuple[RowNode, ...] = ()
    constant: np.ndarray | None = None

    @property
    def is_scalar(self) -> bool:
        """Whether all rows have the same value."""
        return len(self.classes) == 1


def list_nodes(roots: Sequence[RowNode]) -> list[RowNode]:
    """``roots`` and their ancestors, in topological order."""
    ordered: dict[RowNode, None] = {}
    for root in roots:
        for node in iterate_post_order(root, ordered.__contains__, lambda x: x.inputs):
            ordered[node] = None
    return list(ordered)


def evaluate_nodes(ordered: Sequence[RowNode], point: EvaluationContext, values: Values) -> None:
    """Add to ``values`` those of the topologically ``ordered`` nodes that it lacks."""
    with np.errstate(all="ignore"):
        for node in ordered:
            if node not in values:
                arguments = [values[x] for x in node.inputs]
                values[node] = node.kernel(*arguments) if arguments else node.kernel(point)


class RowProgram:
    """Creates the nodes for rows that are the elements of an array of ``shape``."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._classes: dict[bytes, RowClasses] = {}
        self._joins: dict[tuple[RowClasses, RowClasses], RowClasses] = {}
        self._nodes: dict[Hashable, RowNode] = {}
        self._single_class = self._classify(self.flatten(np.zeros((), int)))

    def flatten(self, array: np.ndarray) -> np.ndarray:
        """One element of ``array`` per row, after broadcasting."""
        return np.broadcast_to(array, self.shape).ravel()

    def _classify(self, keys: np.ndarray) -> RowClasses:
        # Comparing bit patterns keeps 0.0 and -0.0 distinct.
        keys = keys.view(f"i{keys.itemsize}") if keys.dtype.kind == "f" else keys
        _, first_rows, labels = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(first_rows)
        labels = np.argsort(order)[labels]
        return self._classes.setdefault(labels.tobytes(), RowClasses(labels, first_rows[order]))

    def _join(self, first: RowClasses, second: RowClasses) -> RowClasses:
        """The coarsest partition that refines both."""
        coarse, fine = sorted((first, second), key=len)
        if coarse is fine or len(coarse) == 1 or len(fine) == len(fine.labels):
            return fine
        if (coarse, fine) not in self._joins:
            self._joins[coarse, fine] = self._classify(coarse.labels * len(fine) + fine.labels)
        return self._joins[coarse, fine]

    def make_constant(self, array: np.ndarray) -> RowNode:
        classes = self._single_class if array.size == 1 else self._classify(self.flatten(array))
        return self._intern_constant(classes, self.flatten(array)[classes.first_rows])

    def _intern_constant(self, classes: RowClasses, values: np.ndarray) -> RowNode:
        node = RowNode(classes, lambda _: values[None], constant=values)
        return self._nodes.setdefault((classes, values.dtype, values.tobytes()), node)

    def make_source(self, variable: Variable, indices: np.ndarray) -> RowNode:
        """The elements at the flat ``indices`` of a variable that the interpreter evaluates."""
        is_single = indices.size == 1
        classes = self._single_class if is_single else self._classify(self.flatten(indices))
        columns = self.flatten(indices)[classes.first_rows]
        is_prefix = np.array_equal(columns, np.arange(len(columns)))
        key = slice(len(columns)) if is_prefix else columns

        def read_columns(point: EvaluationContext) -> np.ndarray:
            value = point[variable]
            return value.reshape(len(value), -1)[:, key]

        return RowNode(classes, read_columns, (), 0.0 if is_prefix else len(columns))

    def make_product(self, matrix: np.ndarray, vector: Variable, shape: tuple[int, ...]) -> RowNode:
        """The constant ``matrix`` times ``vector``, as an array of ``shape``."""
        indices, classes = self.flatten(np.arange(len(matrix)).reshape(shape)), self._single_class
        for column in matrix.T:
            if len(classes) < len(matrix):
                classes = self._join(classes, self._classify(column[indices]))
        columns = np.ascontiguousarray(matrix[indices[classes.first_rows]].T, float)
        return RowNode(
            classes,
            lambda point: point[vector].reshape(-1, len(columns)) @ columns,
            nanoseconds=len(classes) * (0.5 + 0.1 * len(columns)),
        )

    def apply_op(
        self, op: Any, kernel: Kernel, operands: Sequence[RowNode], dtype: str = "float64"
    ) -> RowNode:
        """The elementwise ``kernel`` of ``operands``. ``op`` and ``dtype`` identify it."""
        if (key := (op, dtype, *operands)) not in self._nodes:
            classes = reduce(self._join, (x.classes for x in operands))
            inputs = tuple(self._expand(x, classes) for x in operands)
            cost = _ARITHMETIC_NANOSECONDS if op in _ARITHMETIC_OPS else _FUNCTION_NANOSECONDS
            self._nodes[key] = RowNode(
                classes, kernel, inputs, cost * len(classes), op, tuple(operands)
            )
        return self._nodes[key]

    def _expand(self, node: RowNode, classes: RowClasses) -> RowNode:
        """``node`` with one value for each of the finer ``classes``."""
        if node.is_scalar or node.classes is classes:
            return node
        columns = node.classes.labels[classes.first_rows]
        if node.constant is not None:
            return self._intern_constant(classes, node.constant[columns])
        expanded = RowNode(classes, lambda x: x.take(columns, axis=1), (node,), len(classes))
        return self._nodes.setdefault((classes, node), expanded)

    def make_scalar(self, kernel: Callable[..., np.ndarray], *inputs: RowNode) -> RowNode:
        """A node whose ``kernel`` reduces ``inputs`` to shape (point, 1)."""
        return RowNode(self._single_class, kernel, inputs, sum(len(x.classes) for x in inputs) / 4)

    def make_bounds(self, node: RowNode) -> tuple[RowNode, RowNode]:
        """The minimum and maximum over the rows. A monotone op is applied only to those two."""
        if node.is_scalar:
            return node, node
        if ("minimum", node) not in self._nodes:
            if node.op in _MONOTONE_OPS:
                bounds = [
                    self.make_scalar(node.kernel, x) for x in self.make_bounds(*node.operands)
                ]
                lower, upper = bounds[::-1] if node.op is scalar.Neg else bounds
            else:
                lower, upper = (
                    self.make_scalar(partial(reducer.reduce, axis=1, keepdims=True), node)
                    for reducer in (np.minimum, np.maximum)
                )
            self._nodes["minimum", node], self._nodes["maximum", node] = lower, upper
        return self._nodes["minimum", node], self._nodes["maximum", node]

    def make_guard(self, condition: RowNode, expected: bool) -> RowNode:
        """A scalar that is true only if ``condition`` has the ``expected`` truth in every row.

        It is a sufficient test, which may be false although the condition holds.
        """
        op, operands = condition.op, condition.operands
        if op in (scalar.AND, scalar.OR):
            combine = np.logical_and if (op is scalar.AND) == expected else np.logical_or
            guards = (self.make_guard(x, expected) for x in operands)
            return self.make_scalar(lambda *x: reduce(combine, x), *guards)
        if op in _INEQUALITIES and operands[1].is_scalar:

            def compare_bounds(lower: np.ndarray, upper: np.ndarray, x: np.ndarray) -> np.ndarray:
                at_lower, at_upper = (condition.kernel(y, x) == expected for y in (lower, upper))
                # The first comparison fails if any row is NaN.
                return (lower <= upper) & at_lower & at_upper

            return self.make_scalar(compare_bounds, *self.make_bounds(operands[0]), operands[1])
        if op is scalar.EQ and not expected and operands[1].is_scalar:
            bounds = self.make_bounds(operands[0])
            return self.make_scalar(
                lambda lower, upper, x: (lower > x) | (upper < x), *bounds, operands[1]
            )
        return self.make_scalar(
            lambda x: (x.astype(bool) == expected).all(axis=1, keepdims=True), condition
        )
