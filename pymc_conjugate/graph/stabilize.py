"""Apply PyTensor's stabilising rewrites, such as ``log(1 + exp(x))`` to ``softplus(x)``.

Rewriting a whole density takes longer than solving a small model. These rewrites all combine a
saturating op with the arithmetic just above it, so only that subgraph is rewritten. It contains no
data, which lets all models share the result.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Constant, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import math as scalar_math
from pytensor.tensor import special
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Prod, Sum
from pytensor.tensor.type import TensorType

from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.internals import Det

STABLE_OPS = special.Softmax, special.LogSoftmax, special.LogSumExp, special.LogAddExp
"""Ops whose inner graphs are stable as they are written."""

# Their outputs overflow, underflow or round to a limit at moderate inputs.
_SATURATING_OPS = (
    *(scalar.Exp, scalar.Expm1, scalar_math.Sigmoid, scalar_math.Erf, scalar_math.Erfc),
    *(scalar_math.Ive, scalar_math.Kve, special.Softmax, Prod, Det),
)
_LOGARITHMS = scalar.Log, scalar.Log1p
_SUMS = scalar.Add, scalar.Sub
_QUOTIENTS = scalar.TrueDiv, scalar.Reciprocal
_ARITHMETIC_OPS = (
    *(*_SUMS, *_QUOTIENTS, scalar.Mul, scalar.Neg, scalar.Abs, scalar.Sqr, scalar.Sqrt, scalar.Pow),
    *(DimShuffle, Sum, *nodes.INDEXING_OPS),
)
_MAX_DEPTH = 8

type Subgraph = tuple[tuple[Hashable, ...], ...]
"""Entries in topological order: an input, a constant, or an op with its operands' indices."""

_X = "x"
_EXP, _SIGMOID = (scalar.Exp, _X), (scalar_math.Sigmoid, _X)
COMMON_REWRITES: dict[Hashable, Callable[[Variable], Variable | None]] = {
    (scalar.Log, _EXP): lambda x: x,
    (scalar.Reciprocal, _EXP): lambda x: pt.exp(-x),
    (scalar.Add, _EXP, -1): pt.expm1,
    (scalar.Add, _EXP, 1): lambda _: None,
    (scalar.Sub, 1, _EXP): lambda _: None,
    (scalar.Log1p, _EXP): pt.softplus,
    (scalar.Log, (scalar.Add, _EXP, 1)): pt.softplus,
    (scalar.Sub, 1, _SIGMOID): lambda x: pt.sigmoid(-x),
    (scalar.Log, _SIGMOID): lambda x: -pt.softplus(-x),
    (scalar.Log, (scalar.Sub, 1, _SIGMOID)): lambda x: -pt.softplus(x),
    (scalar.Log1p, (scalar.Neg, _SIGMOID)): lambda x: -pt.softplus(x),
}
"""PyTensor's results, which take 5 ms each, for the expressions in transforms and logit links."""


class Stabilizer:
    """Finds numerically stable equivalents of the expressions of one model.

    ``resolve`` skips views. ``get_scalar`` returns the value of a constant expression with one
    element, and None for any other.
    """

    def __init__(
        self,
        resolve: Callable[[Variable], Variable],
        get_scalar: Callable[[Variable], np.ndarray | None],
    ) -> None:
        self._resolve, self._get_scalar = resolve, get_scalar
        self._stable: set[Variable] = set()
        self._inlined_from: dict[Variable, Variable] = {}
        self._saturating: dict[tuple[Variable, int], frozenset[Variable]] = {}

    def register_inlined(self, outer: Variable, inner: Variable) -> None:
        """Record that ``inner`` is the inlined graph of ``outer``, the output of an OpFromGraph."""
        if nodes.inherits_from(outer.owner.op, *STABLE_OPS) or outer in self._stable:
            self._stable.update(set(ancestors([inner], outer.owner.inputs)) - {*outer.owner.inputs})
            self._inlined_from[inner] = outer

    def rewrite(self, variable: Variable) -> Variable | None:
        """An equivalent of a resolved ``variable``, or None if no rewrite applies at its node."""
        if variable in self._stable or not self._may_be_unstable(variable):
            return None
        subgraph, inputs = self._extract_subgraph(variable)
        placeholders, output = _rewrite_subgraph(subgraph)
        if output is None:
            return None
        with guard_graph_construction():
            replacements = dict(zip(placeholders, inputs, strict=True))
            result = nodes.replace_variables(output, replacements)
        self._stable.update(set(ancestors([result], inputs)) - set(inputs))
        return result

    def _get_operand(self, variable: Variable) -> Variable:
        variable = self._resolve(variable)
        return self._inlined_from.get(variable, variable)

    def _find_saturating(self, variable: Variable, depth: int) -> frozenset[Variable]:
        """The saturating ops that at most ``depth`` arithmetic ops separate from ``variable``."""
        if variable.owner is None or "float" not in getattr(variable.type, "dtype", ""):
            return frozenset()
        op = nodes.get_core_op(variable.owner)
        if nodes.inherits_from(op, *_SATURATING_OPS):
            return frozenset([variable])
        if not depth or not nodes.inherits_from(op, *_ARITHMETIC_OPS):
            return frozenset()
        if (variable, depth) not in self._saturating:
            operands = map(self._get_operand, variable.owner.inputs)
            results = (self._find_saturating(x, depth - 1) for x in operands)
            self._saturating[variable, depth] = frozenset().union(*results)
        return self._saturating[variable, depth]

    def _may_be_unstable(self, variable: Variable) -> bool:
        op = nodes.get_core_op(variable.owner)
        if not nodes.inherits_from(op, *_LOGARITHMS, *_SUMS, *_QUOTIENTS, scalar.Mul):
            return False
        if not isinstance(variable.type, TensorType):
            return False
        operands = [self._get_operand(x) for x in variable.owner.inputs]
        if nodes.inherits_from(op, *_LOGARITHMS):
            return bool(self._find_saturating(operands[0], _MAX_DEPTH))
        if nodes.inherits_from(op, *_SUMS):  # 1 - sigmoid(x), exp(x) - 1
            return any(self._find_saturating(x, 1) for x in operands) and any(
                value is not None and abs(value) == 1 for value in map(self._get_scalar, operands)
            )
        # exp(x) / (1 + exp(x)), exp(x) * sigmoid(-x)
        return all(self._find_saturating(x, 4) for x in operands)

    def _extract_subgraph(self, root: Variable) -> tuple[Subgraph, list[Variable]]:
        entries: dict[tuple[Hashable, ...], int] = {}
        inputs: list[Variable] = []

        def add_input(x: Variable) -> tuple[Hashable, ...]:
            if (value := self._get_scalar(x)) is not None:
                return "constant", x.type, value.item()
            # A predictor that is written twice must be one input, or no pattern matches.
            equal = (i for i, y in enumerate(inputs) if x is y or _are_equal(x, y))
            if (index := next(equal, len(inputs))) == len(inputs):
                inputs.append(x)
            if not isinstance(x.type, TensorType):
                return "input", x.type, index
            shape = tuple(1 if length == 1 else None for length in x.type.shape)
            return "input", x.type.clone(shape=shape), index

        def visit(x: Variable, depth: int) -> int:
            op = x.owner and nodes.get_core_op(x.owner)
            if depth >= 0 and (x is root or self._find_saturating(x, depth)):
                depth = -1 if nodes.inherits_from(op, *_SATURATING_OPS) else depth - (x is not root)
            elif (
                not nodes.inherits_from(op, scalar.Neg, DimShuffle)
                or self._get_scalar(x) is not None
            ):
                return entries.setdefault(add_input(x), len(entries))
            operands = [visit(self._get_operand(y), depth) for y in x.owner.inputs]
            return entries.setdefault(("op", x.owner.op, *operands), len(entries))

        visit(root, _MAX_DEPTH)
        return tuple(entries), inputs


def _are_equal(first: Variable, second: Variable) -> bool:
    if nodes.is_random(first) or first.type != second.type:
        return False
    if first.owner is None or second.owner is None:
        return isinstance(first, Constant) and isinstance(second, Constant) and first.equals(second)
    return first.owner.op == second.owner.op and equal_computations([first], [second])


def _format_pattern(subgraph: Any, index: int = -1) -> Hashable:
    """An entry of ``subgraph`` in the notation of the keys of `COMMON_REWRITES`."""
    kind, head, *rest = subgraph[index]
    if kind == "op":
        op = getattr(head, "scalar_op", head)
        return type(op), *(_format_pattern(subgraph, operand) for operand in rest)
    return rest[0] if kind == "constant" else _X


@lru_cache(1024)
def _rewrite_subgraph(subgraph: Any) -> tuple[list[Variable], Variable | None]:
    """The inputs and the rewritten output, which is None if the rewrites change nothing."""
    variables: list[Variable] = []
    inputs: list[Variable] = []
    with guard_graph_construction():
        for kind, head, *rest in subgraph:
            if kind == "op":
                variables.append(head(*(variables[index] for index in rest)))
            elif kind == "constant":
                value = np.full([1] * getattr(head, "ndim", 0), rest[0], head.dtype)
                variables.append(head.make_constant(head.filter(value[()])))
            else:
                inputs.append(head())
                variables.append(inputs[-1])
        is_short = len(subgraph) <= _MAX_DEPTH and [x.type for x in inputs] == [variables[-1].type]
        if is_short and (rewrite := COMMON_REWRITES.get(_format_pattern(subgraph))):
            return inputs, rewrite(inputs[0])
        fgraph = FunctionGraph(inputs, variables[-1:], clone=True)
        # PyMC's compiled density is specialised too, which is what stabilises log1p(-sigmoid(x)).
        stages = "canonicalize", "stabilize", "specialize"
        rewrite_graph(fgraph, include=stages, exclude=["cxx_only"])
    is_unchanged = equal_computations(fgraph.outputs, variables[-1:], fgraph.inputs, inputs)
    if is_unchanged:
        return fgraph.inputs, None
    in2out(_expand_composite).rewrite(fgraph)
    return fgraph.inputs, fgraph.outputs[0]


@node_rewriter([Elemwise])
def _expand_composite(fgraph: FunctionGraph, node: Any) -> list[Variable] | None:
    """Split the fused op that PyTensor makes of an integer power, which has no batched kernel."""
    if not isinstance(op := node.op.scalar_op, scalar.Composite):
        return None
    tensors = dict(zip(op.fgraph.inputs, node.inputs, strict=True))
    for inner in op.fgraph.toposort():
        operands = [tensors[x] if x in tensors else pt.constant(x.data) for x in inner.inputs]
        results = Elemwise(inner.op)(*operands, return_list=True)
        tensors.update(zip(inner.outputs, results, strict=True))
    return [tensors[x] for x in op.fgraph.outputs]
