"""A closed form as one named node of a PyTensor graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import FunctionGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import (
    MergeOptimizer,
    WalkingGraphRewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.tensor.exceptions import NotScalarConstantError

from pymc_conjugate.arrays import Array
from pymc_conjugate.fusion.tape import TracingError
from pymc_conjugate.fusion.tracing import trace_program
from pymc_conjugate.internals import dispatch_vectorize_node


class FormulaOp(OpFromGraph):
    """An `OpFromGraph` that prints as the name of its formula.

    It is inlined when compiled, so it has gradients and runs wherever PyTensor's built-in ops do.
    For numba, a formula of small arrays with static shapes becomes one `TapeOp` instead.
    """

    @property
    def derivative_op_type(self) -> type[OpFromGraph]:
        return FormulaOp

    def __str__(self) -> str:
        return str(self.name)


def build_formula_op(
    name: str, formula: Callable[..., Sequence[Array]], inputs: Sequence[Array]
) -> FormulaOp:
    """Return the op that computes ``formula`` of tensors with the types of ``inputs``."""
    placeholders = [x.type() for x in map(pt.as_tensor, inputs)]
    outputs = [pt.as_tensor(x) for x in formula(*placeholders)]
    return FormulaOp(placeholders, outputs, inline=True, name=name, on_unused_input="ignore")


def apply_formula(
    name: str, formula: Callable[..., Sequence[Array]], inputs: Sequence[Array]
) -> list[Array]:
    """Return the outputs of one `FormulaOp` node that computes ``formula(*inputs)``."""
    return build_formula_op(name, formula, inputs)(*map(pt.as_tensor, inputs), return_list=True)


@dispatch_vectorize_node.register(FormulaOp)
def _vectorize_formula(op: FormulaOp, node: Any, *batched: Array) -> list[Array]:
    placeholders = [x.type() for x in node.inputs]
    outputs = op.fgraph.bind(placeholders)

    def formula(*inputs: Array) -> Sequence[Array]:
        return vectorize_graph(outputs, dict(zip(placeholders, inputs, strict=True)))

    return apply_formula(op.name, formula, batched)


def _get_shape(inner: Variable, outer: Variable) -> tuple[int, ...]:
    """Return the static shape of an input, from its type inside or outside the op."""
    lengths = zip(inner.type.shape, outer.type.shape, strict=True)
    shape = tuple(a if b is None else b for a, b in lengths)
    if None in shape or outer.type.dtype not in ("float64", "bool"):
        raise TracingError(f"an input has type {outer.type}")
    return shape


def _find_gradient_outputs(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable]:
    """Map the outputs of each pullback of ``node`` with constant cotangents to equal variables.

    Those depend only on the inputs of ``node``, whose tape can therefore compute them too.
    """
    known = [*node.inputs, *node.outputs]
    outputs: dict[Variable, Variable] = {}
    for client, _ in fgraph.clients[node.outputs[0]]:
        if not isinstance(client.op, FormulaOp) or client.inputs[: len(known)] != known:
            continue
        cotangents = client.inputs[len(known) :]
        if any(x.ndim for x in cotangents):
            continue
        with suppress(NotScalarConstantError):
            values = [pt.get_scalar_constant_value(x) for x in cotangents]
            copies = client.op(*known, *values, return_list=True)
            outputs |= dict(zip(client.outputs, copies, strict=True))
    return outputs


@node_rewriter([FormulaOp])
def _replace_with_tape(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """Numba compiles each distinct node, so one node for the whole formula compiles far faster."""
    outputs = {x: x for x in node.outputs}
    gradients = _find_gradient_outputs(fgraph, node)
    return _build_tape(fgraph, node, outputs | gradients) or (
        _build_tape(fgraph, node, outputs) if gradients else None
    )


def _build_tape(
    fgraph: FunctionGraph, node: Apply, outputs: dict[Variable, Variable]
) -> dict[Variable, Variable] | None:
    """Replace each used key of ``outputs`` by its value, traced from the inputs of ``node``."""
    used = {x: value for x, value in outputs.items() if fgraph.clients[x]}
    if any(x.type.dtype != "float64" for x in used):
        return None
    try:
        pairs = zip(node.op.inner_inputs, node.inputs, strict=True)
        shapes = {x: _get_shape(inner, x) for inner, x in pairs if not isinstance(x, Constant)}
        if not shapes:
            return None
        program, output_shapes = trace_program(shapes, list(used.values()))
    except TracingError:
        return None
    from pymc_conjugate.fusion.tape_op import TapeOp

    inputs = [
        pt.specify_shape(x, shape) if shape else pt.scalar_from_tensor(x)
        for x, shape in shapes.items()
    ]
    results = TapeOp(list(shapes.values()), output_shapes)(
        *map(pt.constant, program), *inputs, return_list=True
    )
    return dict(zip(used, map(pt.as_tensor, results), strict=True))


@graph_rewriter
def _replace_formulas(fgraph: FunctionGraph) -> None:
    if any(isinstance(node.op, FormulaOp) for node in fgraph.apply_nodes):
        # PyMC clones a density and its gradient separately.
        MergeOptimizer().rewrite(fgraph)
        WalkingGraphRewriter(_replace_with_tape, order="in_to_out").rewrite(fgraph)


optdb.register(
    "pymc_conjugate_tape",
    _replace_formulas,
    "numba",
    position=-1,  # Before any rewrite inlines the op.
)
