"""Prove that each element of an expression depends on at most one element of an array."""

from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import CheckParameterValue

NO_ELEMENT = -1
"""The index of an element that does not depend on the traced array."""


def merge_indices(indices: Iterable[np.ndarray]) -> np.ndarray:
    """Broadcast the indices of several operands. Raises `ConjugacyError` if they conflict."""

    def merge_pair(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if np.any((first != second) & (first != NO_ELEMENT) & (second != NO_ELEMENT)):
            raise ConjugacyError("one row depends on several of its elements")
        return np.maximum(first, second)

    return reduce(merge_pair, indices, np.array(NO_ELEMENT))


def trace_elements(graph: ModelGraph, source: Variable, expression: Variable) -> np.ndarray:
    """For each element of ``expression``, the flat index of the ``source`` element that it uses.

    Raises `ConjugacyError` if an element may use several. PyMC's parameter checks count as the
    identity, so the caller must detect that one has failed.
    """
    indices = {source: np.arange(graph.get_size(source)).reshape(graph.get_shape(source))}

    def is_done(x: Variable) -> bool:
        return x in indices or source not in graph.get_parents(x)

    def get_index(x: Variable) -> np.ndarray:
        return np.broadcast_to(indices.get(x, NO_ELEMENT), graph.get_shape(x))

    def get_operands(x: Variable) -> list[Variable]:
        return graph.get_value_inputs(x)[
            : 1 if isinstance(x.owner.op, CheckParameterValue) else None
        ]

    root = graph.resolve(expression)
    for x in nodes.iterate_post_order(root, is_done, get_operands):
        inputs, copied = graph.get_inputs(x), nodes.get_copied_inputs(x.owner)
        if isinstance(x.owner.op, Elemwise | CheckParameterValue):
            indices[x] = merge_indices(map(get_index, get_operands(x)))
        elif copied and not graph.get_parents(*inputs[len(copied) :]):
            selectors = map(graph.evaluate_constant, inputs[len(copied) :])
            operands = [np.array(get_index(operand)) for operand in inputs[: len(copied)]]
            indices[x] = nodes.apply_copying_op(x, [*operands, *selectors])
        else:
            raise ConjugacyError(f"its elements pass through {nodes.describe_op(x.owner)}")
    return get_index(root)


def find_ancestors(
    graph: ModelGraph, roots: Iterable[Variable], blockers: Collection[Variable] = ()
) -> list[Variable]:
    """The expressions whose values ``roots`` use other than through ``blockers``, inputs first."""
    visited: dict[Variable, None] = {}
    for root in map(graph.resolve, roots):
        for x in nodes.iterate_post_order(
            root, lambda x: x in visited or x in blockers, graph.get_value_inputs
        ):
            visited[x] = None
    return list(visited)


class AffineExpression(NamedTuple):
    """``expression = offset + slope * variable`` in every element, with the shape of ``variable``.

    Neither ``offset`` nor ``slope`` depends on ``variable``.
    """

    variable: Variable
    expression: Variable
    offset: Variable
    slope: Variable


def iterate_affine_expressions(
    graph: ModelGraph, variable: Variable, roots: Iterable[Variable]
) -> Iterator[AffineExpression]:
    """Yield the ancestors of ``roots`` that scale and shift ``variable``, inputs first."""
    zero, one = (pt.constant(np.full([1] * variable.ndim, x)) for x in (0.0, 1.0))
    coefficients: dict[Variable, tuple[Variable, Variable]] = {variable: (zero, one)}
    for x in find_ancestors(graph, roots):
        if graph.is_leaf(x) or not isinstance(x.owner.op, Elemwise):
            continue
        inputs, op = graph.get_inputs(x), x.owner.op
        dependent = [
            i for i, operand in enumerate(inputs) if variable in graph.get_parents(operand)
        ]
        if len(dependent) != 1 or inputs[index := dependent[0]] not in coefficients:
            continue
        offset, slope = coefficients[inputs[index]]
        before, after = inputs[:index], inputs[index + 1 :]
        if isinstance(op.scalar_op, scalar.Mul) or (
            isinstance(op.scalar_op, scalar.TrueDiv) and index == 0
        ):
            slope = op(*before, slope, *after)
        elif not isinstance(op.scalar_op, scalar.Add):
            continue
        if graph.get_shape(x) == graph.get_shape(variable):
            is_zero = offset is zero and not isinstance(op.scalar_op, scalar.Add)
            coefficients[x] = zero if is_zero else op(*before, offset, *after), slope
            yield AffineExpression(variable, x, *coefficients[x])
