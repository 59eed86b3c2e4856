"""Prove that each element of a parameter is a factor times a power of one unknown element."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from pymc_conjugate.dependence.linearity import is_first_power
from pymc_conjugate.dependence.zeros import find_structural_zeros
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import Cholesky, MatrixInverse, SolveTriangular

NO_INDEX = -1
"""The index of an element that does not depend on the unknowns."""


class Power(NamedTuple):
    """``factor * z[index] ** exponent`` for positive ``z``, elementwise.

    The factor is the expression's value at ``z = 1``. Both arrays broadcast against the expression.
    ``index`` is a tensor if other unknowns, such as labels, select the element. With ``is_log``,
    the expression is the logarithm of this power. ``is_negated`` marks the negative of a
    probability, which has no factor that could hold the sign.
    """

    index: Any
    exponent: np.ndarray
    is_log: bool = False
    is_negated: bool = False


_CONSTANT = Power(np.array(NO_INDEX), np.array(0.0))

type Rule = Callable[[ModelGraph, Variable, Sequence[Power | None]], Power]


def enumerate_elements(graph: ModelGraph, variables: Sequence[Variable]) -> dict[Variable, Power]:
    """Assign consecutive indices in one vector ``z`` to the elements of ``variables``."""
    leaves, start = {}, 0
    for rv in variables:
        index = start + np.arange(graph.get_size(rv)).reshape(graph.get_shape(rv))
        leaves[rv], start = Power(index, np.array(1.0)), start + index.size
    return leaves


def trace_power(
    graph: ModelGraph, expression: Variable, leaves: Mapping[Variable, Power], rule: Rule
) -> Power | None:
    """``expression`` as a power of the unknowns in ``leaves``, or None if independent of them.

    Raises a `ConjugacyError` that names the first op to which ``rule`` does not apply.
    """
    results: dict[Variable, Power | None] = dict(leaves)

    def is_done(x: Variable) -> bool:
        return x in results or graph.get_parents(x).isdisjoint(leaves)

    root = graph.resolve(expression)
    for x in nodes.iterate_post_order(root, is_done, graph.get_value_inputs):
        inputs = [results.get(i) for i in graph.get_inputs(x)]
        try:
            results[x] = (
                _apply_copying_rule(graph, x, inputs)
                if nodes.get_copied_inputs(x.owner)
                else rule(graph, x, inputs)
            )
        except _NoRuleError:
            variables = graph.get_parents(x) & leaves.keys()
            raise ConjugacyError(
                f"through {nodes.describe_op(x.owner)}",
                _exclude_largest_factor(graph, x, variables),
            ) from None
    power = results.get(root)
    if power is not None and power.is_log:
        raise ConjugacyError("through `log`", graph.get_parents(root) & leaves.keys())
    if power is not None and power.is_negated:
        raise ConjugacyError("with a negative sign", graph.get_parents(root) & leaves.keys())
    return power


def _exclude_largest_factor(
    graph: ModelGraph, variable: Variable, variables: frozenset[Variable]
) -> Any:
    """In a product of different unknowns, the largest can still be marginalised."""
    if len(variables) < 2 or not isinstance(
        nodes.get_core_op(variable.owner), scalar.Mul | scalar.TrueDiv
    ):
        return variables
    return variables - {max(graph.sort_topologically(variables), key=graph.get_size)}


class _NoRuleError(Exception):
    """The output of an op is not known to be a power. `trace_power` adds the op's name."""


def _apply_copying_rule(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]
) -> Power:
    node, copied = variable.owner, nodes.get_copied_inputs(variable.owner) or ()
    arguments = graph.get_inputs(variable)
    if isinstance(nodes.get_core_op(node), scalar.Second) and inputs[1]:
        return inputs[1]
    if any(power for input_index, power in enumerate(inputs) if input_index not in copied):
        raise _NoRuleError
    powers = {i: inputs[i] or _CONSTANT for i in copied}
    dependent = [power for power in inputs if power]
    if len({power[2:] for power in dependent}) > 1:
        raise _NoRuleError
    # A shared exponent stays a scalar, which saves a pass over the data.
    exponent = dependent[0].exponent
    is_shared = len(dependent) == len(copied) and all(
        np.all(power.exponent == exponent.flat[0]) for power in dependent if exponent.size
    )
    selectors = [x for input_index, x in enumerate(arguments) if input_index not in copied]
    if graph.get_parents(*selectors) or any(isinstance(p.index, Variable) for p in dependent):
        if not (is_shared and exponent.size) or not _is_selection(node):
            raise _NoRuleError
        for i in copied:
            arguments[i] = pt.broadcast_to(powers[i].index, graph.get_shape(arguments[i]))
        index = (
            arguments[0].dimshuffle(node.op.new_order)
            if isinstance(node.op, DimShuffle)
            else node.op(*arguments)
        )
        return Power(index, np.array(exponent.flat[0]), *dependent[0][2:])

    def copy_field(field: int) -> np.ndarray:
        values = [
            np.broadcast_to(powers[i][field], graph.get_shape(x))
            if i in copied
            else graph.evaluate_constant(x)
            for i, x in enumerate(arguments)
        ]
        return nodes.apply_copying_op(variable, values)

    shared = is_shared and exponent.size
    return Power(
        copy_field(0), np.array(exponent.flat[0]) if shared else copy_field(1), *dependent[0][2:]
    )


def _is_selection(node: Any) -> bool:
    return isinstance(node.op, (*nodes.INDEXING_OPS, DimShuffle)) or isinstance(
        nodes.get_core_op(node), scalar.Switch
    )


def _require_constant(graph: ModelGraph, variable: Variable) -> np.ndarray:
    if graph.get_parents(variable):
        raise _NoRuleError
    return graph.evaluate_constant(variable)


def apply_selection_rule(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]
) -> Power:
    """Allow only copying, casts to a floating-point dtype, and the power 1."""
    if (nodes.is_float_cast(variable) or is_first_power(graph, variable)) and inputs[0]:
        return inputs[0]
    raise _NoRuleError


def apply_probability_rule(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]
) -> Power:
    """Allow copying, selection by indicators, and ``1 - p``, which is encoded as exponent -1."""
    op, arguments = nodes.get_core_op(variable.owner), variable.owner.inputs
    if complement := _match_complement(graph, variable, inputs):
        return complement
    if isinstance(op, scalar.Neg) and inputs[0]:
        return inputs[0]._replace(is_negated=not inputs[0].is_negated)
    if any(power and power.is_negated for power in inputs):
        raise _NoRuleError
    if isinstance(op, scalar.Add):
        return _add_powers(graph, variable, inputs, may_overlap=False)
    if isinstance(op, scalar.Mul | Dot):
        power, *others = filter(None, inputs)
        weights = [
            _require_constant(graph, x) for x, p in zip(arguments, inputs, strict=True) if not p
        ]
        if isinstance(op, scalar.Mul) and not others and np.all(math.prod(weights) == -1):
            return power._replace(is_negated=True)
        if others or not all(np.isin(x, (0, 1)).all() for x in weights):
            raise _NoRuleError
        if isinstance(op, Dot):
            return _apply_selection_matrix(graph, variable, inputs)
        return _mask_zeros(power, find_structural_zeros(graph, variable))
    return apply_selection_rule(graph, variable, inputs)


def _match_complement(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]
) -> Power | None:
    """Match ``1 - p``, ``-p + 1`` and ``p - 1``, which is the negated complement."""
    op = nodes.get_core_op(variable.owner)
    if not isinstance(op, scalar.Add | scalar.Sub) or len(inputs) != 2 or all(inputs):
        return None
    side = 0 if inputs[0] else 1
    power, constant = inputs[side], variable.owner.inputs[1 - side]
    if power is None or graph.get_parents(constant):
        return None
    signs = 1, -1 if isinstance(op, scalar.Sub) else 1
    sign = signs[side] * (-1 if power.is_negated else 1)
    if not np.all(signs[1 - side] * graph.evaluate_constant(constant).astype(float) == -sign):
        return None
    return Power(power.index, -power.exponent, is_negated=sign > 0)


def _mask_zeros(power: Power, is_zero: np.ndarray) -> Power:
    if not is_zero.any():
        return power
    if isinstance(power.index, Variable):
        raise _NoRuleError
    return Power(np.where(is_zero, NO_INDEX, power.index), np.where(is_zero, 0.0, power.exponent))


def _add_powers(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None], may_overlap: bool
) -> Power:
    """A sum. Where neither of two summands is a structural zero, their powers must be equal."""
    total, is_empty = _CONSTANT, np.array(True)
    for argument, power in zip(variable.owner.inputs, inputs, strict=True):
        is_zero, power = find_structural_zeros(graph, argument), power or _CONSTANT
        if is_zero.all():
            continue
        power = _mask_zeros(power, is_zero)
        if is_empty.all():
            total, is_empty = power, is_zero
            continue
        is_compatible = (power.exponent == total.exponent) & (may_overlap | (power.exponent == 0))
        if not np.all(is_empty | is_zero | is_compatible):
            raise _NoRuleError
        exponent = np.where(is_empty, power.exponent, total.exponent)
        total, is_empty = (
            _multiply_powers(total, power)._replace(exponent=exponent),
            is_empty & is_zero,
        )
    return total


def _apply_selection_matrix(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]
) -> Power:
    """A product with a constant matrix that has at most one nonzero in each inner sum."""
    side = 0 if inputs[0] else 1
    power, arguments = inputs[side], variable.owner.inputs
    if power is None or isinstance(power.index, Variable) or variable.ndim != 2:
        raise _NoRuleError
    is_used, shape = (
        _require_constant(graph, arguments[1 - side]) != 0,
        graph.get_shape(arguments[side]),
    )
    counts = is_used.sum(axis=side, keepdims=True)
    if np.any(counts > 1):
        raise _NoRuleError
    selected = is_used.argmax(axis=side)
    index, exponent = (np.broadcast_to(x, shape).take(selected, axis=1 - side) for x in power[:2])
    return _mask_zeros(Power(index, exponent), counts == 0)


def _multiply_powers(first: Power, second: Power) -> Power:
    """A product, in which both factors use the same unknown element or one uses none."""
    exponent = first.exponent + second.exponent
    if first.index is second.index:
        return Power(first.index, exponent, first.is_log)
    if isinstance(first.index, Variable) or isinstance(second.index, Variable):
        raise _NoRuleError
    if np.any(
        (first.index != second.index) & (first.index != NO_INDEX) & (second.index != NO_INDEX)
    ):
        raise _NoRuleError
    return Power(np.maximum(first.index, second.index), exponent, first.is_log)


def _raise_power(power: Power, exponent: Any) -> Power:
    return power._replace(exponent=np.asarray(power.exponent * exponent))


def apply_power_rule(
    graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]
) -> Power:
    """Allow copying, products, constant powers, and matrix algebra on a multiple of a matrix."""
    op, arguments = nodes.get_core_op(variable.owner), variable.owner.inputs
    dependent = [power for power in inputs if power]
    if not dependent:
        raise _NoRuleError
    first = dependent[0]
    if any(power.is_log for power in dependent):
        return _apply_log_rule(graph, variable, inputs)
    if isinstance(op, scalar.Neg) or nodes.is_float_cast(variable):
        return first
    if type(op) in nodes.HOMOGENEITY_DEGREES:
        return _raise_power(first, nodes.HOMOGENEITY_DEGREES[type(op)])
    if isinstance(op, scalar.Log):
        return first._replace(is_log=True)
    if isinstance(op, scalar.Pow):
        return _raise_power(first, _require_constant(graph, arguments[1]))
    if isinstance(op, scalar.TrueDiv) and inputs[1]:
        dependent[-1] = _raise_power(inputs[1], -1.0)
    if isinstance(op, scalar.Mul | scalar.TrueDiv):
        return reduce(_multiply_powers, dependent)
    if isinstance(op, scalar.Add | scalar.Sub):
        return _add_powers(graph, variable, inputs, may_overlap=True)
    try:
        return _apply_matrix_rule(op, inputs)
    except _NoRuleError:
        if not isinstance(op, Dot):
            raise
        return _apply_selection_matrix(graph, variable, inputs)


def _apply_log_rule(graph: ModelGraph, variable: Variable, inputs: Sequence[Power | None]) -> Power:
    """``exp(log(rate) + offset)`` is a common way to write an exposure."""
    op, dependent = nodes.get_core_op(variable.owner), [power for power in inputs if power]
    if not all(power.is_log for power in dependent):
        raise _NoRuleError
    if isinstance(op, scalar.Exp):
        return dependent[0]._replace(is_log=False)
    if isinstance(op, scalar.Neg | scalar.Sub) and inputs[-1]:
        dependent[-1] = _raise_power(inputs[-1], -1.0)
    if isinstance(op, scalar.Add | scalar.Sub | scalar.Neg):
        return reduce(_multiply_powers, dependent)
    if isinstance(op, scalar.TrueDiv):
        return _raise_power(dependent[0], 1.0 / _require_constant(graph, variable.owner.inputs[1]))
    if isinstance(op, scalar.Mul) and len(dependent) == 1:
        pairs = zip(variable.owner.inputs, inputs, strict=True)
        return reduce(
            _raise_power,
            [_require_constant(graph, x) for x, power in pairs if not power],
            dependent[0],
        )
    raise _NoRuleError


def _reduce_to_matrices(power: Power) -> Power:
    """The index and exponent of each matrix, which all its elements must share."""
    if isinstance(power.index, Variable):
        raise _NoRuleError
    index, exponent = (np.atleast_2d(x) for x in power[:2])
    if np.any(index != index[..., :1, :1]) or np.any(exponent != exponent[..., :1, :1]):
        raise _NoRuleError
    return Power(index[..., :1, :1], exponent[..., :1, :1])


def _apply_matrix_rule(op: Any, inputs: Sequence[Power | None]) -> Power:
    exponents = {
        Cholesky: [0.5],
        MatrixInverse: [-1.0],
        Dot: [1.0, 1.0],
        SolveTriangular: [-1.0, 1.0],
    }
    if (
        type(op) not in exponents
        or getattr(op, "b_ndim", 2) != 2
        or getattr(op, "unit_diagonal", False)
    ):
        raise _NoRuleError
    pairs = zip(inputs, exponents[type(op)], strict=True)
    return reduce(
        _multiply_powers,
        [_raise_power(_reduce_to_matrices(power), e) for power, e in pairs if power],
    )
