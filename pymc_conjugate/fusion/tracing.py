"""Unroll a graph of small arrays into a `Tape`.

A value is a numeric array if it is constant, and otherwise an object array of `Scalar`. Constants
are folded, and products with a constant zero are omitted, element by element.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_conjugate import internals
from pymc_conjugate.fusion.tape import (
    MAX_INSTRUCTIONS,
    Opcode,
    Program,
    Register,
    Scalar,
    Tape,
    TracingError,
)


def _apply(opcode: Opcode, function: Callable[..., Any], *operands: Scalar) -> Scalar:
    """Record ``opcode``, or evaluate ``function`` if all operands are constant."""
    for x in operands:
        if isinstance(x, Register):
            return x.tape.record(opcode, *operands)
    return float(function(*operands))


_less = partial(_apply, Opcode.LESS, operator.lt)
_less_equal = partial(_apply, Opcode.LESS_EQUAL, operator.le)
_equal = partial(_apply, Opcode.EQUAL, operator.eq)
_abs = partial(_apply, Opcode.ABS, abs)
_sqrt = partial(_apply, Opcode.SQRT, np.sqrt)


def _select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(condition, Register) and a != b:
        return condition.tape.record(Opcode.SELECT, condition, a, b)
    return a if condition else b


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Register) or isinstance(b, Register):
        return a / b
    return float(np.divide(a, b))


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(exponent, Register) or abs(exponent) not in (0.5, *range(64)):
        return _apply(Opcode.POWER, np.float_power, x, exponent)
    if exponent < 0:
        return _divide(1.0, _power(x, -exponent))
    if exponent <= 1:
        return _sqrt(x) if exponent == 0.5 else x if exponent else 1.0
    half = 2 ** ((int(exponent) - 1).bit_length() - 1)
    return _power(x, half) * _power(x, exponent - half)


_SCALAR_RULES: dict[Any, Any] = {
    ps.add: lambda *terms: reduce(operator.add, terms),
    ps.mul: lambda *factors: reduce(operator.mul, factors),
    ps.sub: operator.sub,
    ps.neg: operator.neg,
    ps.true_div: _divide,
    ps.reciprocal: partial(_divide, 1.0),
    ps.pow: _power,
    ps.sqr: lambda x: x * x,
    ps.sqrt: _sqrt,
    ps.abs: _abs,
    ps.sign: lambda x: _less(0.0, x) - _less(x, 0.0),
    ps.switch: _select,
    ps.identity: lambda x: x,
    ps.lt: _less,
    ps.le: _less_equal,
    ps.gt: lambda a, b: _less(b, a),
    ps.ge: lambda a, b: _less_equal(b, a),
    ps.eq: _equal,
    ps.neq: lambda a, b: 1.0 - _equal(a, b),
    ps.isnan: lambda x: 1.0 - _equal(x, x),
    ps.maximum: lambda a, b: _select(_less(a, b), b, _select(_equal(b, b), a, b)),
    ps.minimum: lambda a, b: _select(_less(b, a), b, _select(_equal(b, b), a, b)),
} | {
    op: partial(_apply, opcode, op.impl)
    for op, opcode in {
        ps.floor: Opcode.FLOOR,
        ps.exp: Opcode.EXP,
        ps.log: Opcode.LOG,
        ps.log1p: Opcode.LOG1P,
        ps.gammaln: Opcode.GAMMALN,
        ps.psi: Opcode.DIGAMMA,
        ps.sin: Opcode.SIN,
        ps.cos: Opcode.COS,
        ps.arctan2: Opcode.ARCTAN2,
    }.items()
}
_BOOLEAN_RULES: dict[Any, Callable[..., Scalar]] = {
    ps.and_: operator.mul,
    ps.switch: _select,
    ps.or_: lambda a, b: _select(a, 1.0, b),
    ps.invert: lambda x: 1.0 - x,
}
_MOVEMENT_OPS = (
    basic.Alloc,
    basic.ExtractDiag,
    basic.Join,
    basic.MakeVector,
    basic.Split,
    Reshape,
    subtensor.AdvancedSubtensor,
    subtensor.Subtensor,
)


def _get_scalar_rule(node: Apply) -> Callable[..., Scalar]:
    op, dtypes = node.op.scalar_op, {x.dtype for x in node.inputs}
    if isinstance(op, ps.Cast) and (dtypes == {"bool"} or node.outputs[0].dtype == "float64"):
        return lambda x: x
    is_boolean = dtypes == {node.outputs[0].dtype} == {"bool"}
    if (rule := (_BOOLEAN_RULES if is_boolean else _SCALAR_RULES).get(op)) is None:
        raise TracingError(f"{op} has no rule for {dtypes}")
    return rule


def _trace_product(_: Any, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    # Products with a constant zero take time to trace, but add no instruction.
    if a.size * b.shape[-1] > 10 * MAX_INSTRUCTIONS:
        raise TracingError(f"a product has inputs of shapes {a.shape} and {b.shape}")
    return [a @ b]


def _trace_cholesky(op: Any, matrix: np.ndarray) -> list[np.ndarray]:
    matrix, factor = matrix if op.lower else matrix.T, np.full(matrix.shape, 0.0, dtype=object)
    for j in range(len(matrix)):
        column = matrix[j:, j] - factor[j:, :j] @ factor[j, :j]
        factor[j, j] = _sqrt(_select(_less(0.0, column[0]), column[0], math.nan))
        factor[j + 1 :, j] = [_divide(x, factor[j, j]) for x in column[1:]]
    return [factor if op.lower else factor.T]


def _trace_triangular_solve(op: Any, matrix: np.ndarray, rhs: np.ndarray) -> list[np.ndarray]:
    solution = np.full(rhs.shape, 0.0, dtype=object)
    for i in range(len(matrix)) if op.lower else reversed(range(len(matrix))):
        solved = slice(0, i) if op.lower else slice(i + 1, None)
        residual = rhs[i : i + 1] - matrix[i : i + 1, solved] @ solution[solved]
        pivot = 1.0 if op.unit_diagonal else matrix[i, i]
        solution[i : i + 1] = np.frompyfunc(_divide, 2, 1)(residual, pivot)
    return [solution]


def _trace_qr(op: Any, matrix: np.ndarray) -> list[np.ndarray]:
    """Apply Householder reflections, with the signs of LAPACK's ``dgeqrf``."""
    height, width = matrix.shape
    if op.mode != "economic" or op.pivoting or height < width:
        raise TracingError(f"{op} has no rule for shape {matrix.shape}")
    r, q, reflections = matrix.copy(), np.eye(height, width).astype(object), []
    for j in range(width):
        norm = _sqrt(r[j:, j] @ r[j:, j])
        pivot = _select(_less(r[j, j], 0.0), norm, -norm)
        head = r[j, j] - pivot
        vector = np.array([1.0, *(_divide(x, head) for x in r[j + 1 :, j])], dtype=object)
        scaled = vector * _divide(head, pivot)
        r[j:, j + 1 :] += np.outer(scaled, vector @ r[j:, j + 1 :])
        r[j, j], r[j + 1 :, j] = pivot, 0.0
        reflections.append((j, vector, scaled))
    for j, vector, scaled in reversed(reflections):
        q[j:, j:] += np.outer(scaled, vector @ q[j:, j:])
    return [q, r[:width]]


_MATRIX_RULES: dict[type, Callable[..., list[np.ndarray]]] = {
    OpFromGraph: lambda op, *values: _trace_graph(op.inner_inputs, op.inner_outputs, values),
    Dot: _trace_product,
    internals.Cholesky: _trace_cholesky,
    internals.SolveTriangular: _trace_triangular_solve,
    pt.linalg.QR: _trace_qr,
}


def _trace_matrix_op(node: Apply, values: list[np.ndarray]) -> list[np.ndarray]:
    is_batched = isinstance(node.op, Blockwise)
    op, ndim = (node.op.core_op, node.op.batch_ndim(node)) if is_batched else (node.op, 0)
    rule = next((x for op_type, x in _MATRIX_RULES.items() if isinstance(op, op_type)), None)
    batch = np.broadcast_shapes(*(x.shape[:ndim] for x in values))
    if rule is None or 0 in batch:
        raise TracingError(f"{node.op} has no rule")
    if (
        not isinstance(op, Dot | OpFromGraph)
        and len(values[0][(0,) * ndim]) ** 3 > MAX_INSTRUCTIONS
    ):
        raise TracingError(f"{node.op} has an input of shape {values[0].shape}")
    values = [np.broadcast_to(x, batch + x.shape[ndim:]) for x in values]
    members = [rule(op, *(x[(*index, ...)] for x in values)) for index in np.ndindex(batch)]
    outputs = ([np.asarray(x) for x in output] for output in zip(*members, strict=True))
    return [np.stack(x).reshape(batch + x[0].shape) for x in outputs]


def _perform(node: Apply, values: list[np.ndarray]) -> list[np.ndarray]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, values, storage)
    return [x for (x,) in storage]


def _trace_movement(node: Apply, values: list[np.ndarray]) -> list[np.ndarray]:
    """Run an op that only copies elements on the indices of those elements."""
    elements: list[Scalar] = []
    indices = []
    for variable, x in zip(node.inputs, values, strict=True):
        if variable.type.dtype == "float64":
            indices.append(len(elements) + np.arange(x.size, dtype=float).reshape(x.shape))
            elements += x.ravel().tolist()
        elif x.dtype == object or isinstance(node.op, basic.Join | basic.MakeVector):
            raise TracingError(f"{node.op} has an input of type {variable.type}")
        else:
            indices.append(x)
    table = np.array(elements, dtype=object)
    return [table[np.asarray(x, dtype=int)] for x in _perform(node, indices)]


def _trace_node(node: Apply, values: list[np.ndarray]) -> Sequence[Any]:
    op = node.op
    if isinstance(getattr(op, "core_op", op), OpFromGraph):
        return _trace_matrix_op(node, values)
    is_traced = [x.dtype == object for x in values]
    if isinstance(op, Elemwise) and op.scalar_op == ps.second:
        return [np.broadcast_arrays(*values)[1]]
    if not any(is_traced) or isinstance(op, DimShuffle | Shape | Shape_i | SpecifyShape | ViewOp):
        return _perform(node, values)
    if isinstance(op, CheckAndRaise) and not any(is_traced[1:]) and all(values[1:]):
        return values[:1]
    if isinstance(op, _MOVEMENT_OPS):
        return _trace_movement(node, values)
    if isinstance(op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor):
        if any(is_traced[2:]) or getattr(op, "ignore_duplicates", False):
            raise TracingError(f"{op} has no rule")
        result, update = map(_to_objects, values[:2])
        index = internals.unflatten_index_variables(values[2:], op.idx_list)
        positions = np.arange(result.size).reshape(result.shape)[index]
        if op.set_instead_of_inc:
            result.reshape(-1)[positions] = update
        else:
            np.add.at(result.reshape(-1), positions, update)
        return [result]
    if max(x.size for x in values) > MAX_INSTRUCTIONS:
        raise TracingError(f"{op} has an input of over {MAX_INSTRUCTIONS:,} elements")
    values = [_to_objects(x) for x in values]
    if isinstance(op, Elemwise):
        return [np.frompyfunc(_get_scalar_rule(node), len(values), 1)(*values)]
    if isinstance(op, CAReduce):
        combine = np.frompyfunc(_get_scalar_rule(node), 2, 1, identity=None)
        identity = {ps.add: 0.0, ps.mul: 1.0, ps.and_: 1.0, ps.or_: 0.0}.get(op.scalar_op)
        return [combine.reduce(values[0], axis=op.axis, initial=identity)]
    return _trace_matrix_op(node, values)


def _to_objects(x: np.ndarray) -> np.ndarray:
    return (x if x.dtype == object else x.astype(float)).astype(object, order="C")


def _trace_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable], arguments: Sequence[np.ndarray]
) -> list[np.ndarray]:
    values = dict(zip(inputs, arguments, strict=True))

    def get_value(x: Variable) -> np.ndarray:
        return np.asarray(x.data) if isinstance(x, Constant) else values[x]

    for node in toposort(outputs, blockers=inputs):
        results = _trace_node(node, [get_value(x) for x in node.inputs])
        for variable, result in zip(node.outputs, results, strict=True):
            x = np.asarray(result)
            is_traced = x.dtype == object and any(isinstance(item, Register) for item in x.flat)
            values[variable] = x if is_traced else x.astype(variable.type.dtype, copy=False)
    return [get_value(x) for x in outputs]


def trace_program(
    input_shapes: Mapping[Variable, tuple[int, ...]], outputs: Sequence[Variable]
) -> tuple[Program, list[tuple[int, ...]]]:
    """Return the program that computes ``outputs`` from the given inputs, and their shapes."""
    tape = Tape()
    values = [tape.add_input(shape) for shape in input_shapes.values()]
    with np.errstate(all="ignore"):
        results = _trace_graph(list(input_shapes), outputs, values)
    scalars = [x for result in results for x in _to_objects(result).flat]
    return tape.build_program(scalars), [x.shape for x in results]
