"""Decide, by structure alone, in which unknowns an expression is affine."""

from collections.abc import Iterable, Mapping
from typing import Any

from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum

from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import Solve, SolveTriangular

MAX_LOOKUP_ROWS = 200
"""The limit on the rows of a table that an unknown label indexes. Each adds a term to the sum."""

PRODUCT_OPS = scalar.Mul, Dot
SOLVE_OPS = Solve, SolveTriangular


def is_label_lookup(graph: ModelGraph, variable: Variable) -> bool:
    """Whether this is ``table[label]``, with unknown integer labels and a short first axis."""
    node = variable.owner
    if not isinstance(node.op, nodes.INDEXING_OPS) or len(node.inputs) != 2:
        return False
    first, *rest = node.op.idx_list
    return (
        not isinstance(first, slice)
        and all(entry == slice(None) for entry in rest)
        and "int" in node.inputs[1].type.dtype
        and bool(graph.get_parents(node.inputs[1]))
        and graph.get_shape(node.inputs[0])[0] <= MAX_LOOKUP_ROWS
    )


def _is_sparse_product(op: Any) -> bool:
    from pytensor.sparse import math  # Already loaded, since the graph has a sparse variable.

    return isinstance(op, math.StructuredDot | math.Dot)


def is_first_power(graph: ModelGraph, variable: Variable) -> bool:
    """Whether this is ``x ** 1``."""
    if not isinstance(nodes.get_core_op(variable.owner), scalar.Pow):
        return False
    exponent = variable.owner.inputs[1]
    return not graph.get_parents(exponent) and bool((graph.evaluate_constant(exponent) == 1).all())


def get_linear_inputs(graph: ModelGraph, variable: Variable) -> Iterable[int]:
    """The indices of the inputs in which an op is linear, separately so for a product."""
    node, op = variable.owner, nodes.get_core_op(variable.owner)
    if graph.is_leaf(variable) or "float" not in getattr(variable.type, "dtype", ""):
        return ()
    if isinstance(op, scalar.Second | scalar.Switch):
        return nodes.get_copied_inputs(node) or ()
    if is_label_lookup(graph, variable) or isinstance(op, scalar.TrueDiv | scalar.Cast | Sum):
        return (0,)
    if isinstance(op, (scalar.Add, scalar.Sub, scalar.Neg, *PRODUCT_OPS)):
        return range(len(node.inputs))
    if is_first_power(graph, variable):
        return (0,)
    if isinstance(op, CumOp):
        return (0,) if op.mode == "add" else ()
    if any(map(nodes.is_sparse, node.inputs)) and _is_sparse_product(op):
        dense = [i for i, x in enumerate(node.inputs) if not nodes.is_sparse(x)]
        return dense if len(dense) == 1 and not graph.get_parents(node.inputs[1 - dense[0]]) else ()
    if isinstance(op, SOLVE_OPS):
        return (1,)
    copied = nodes.get_copied_inputs(node)
    if copied is None and isinstance(node.op, nodes.INCREMENT_OPS):
        copied = None if getattr(node.op, "ignore_duplicates", False) else range(2)
    if copied is None or graph.get_parents(
        *(x for i, x in enumerate(node.inputs) if i not in copied)
    ):
        return ()
    return copied


def find_non_affine_variables(
    graph: ModelGraph, expressions: Mapping[Variable, str], candidates: Iterable[Variable]
) -> dict[Variable, str]:
    """The ``candidates`` to exclude, with reasons, so that ``expressions`` are affine in the rest.

    ``expressions`` maps each expression to its description in messages.
    """
    remaining, reasons = set(candidates), {}
    products: list[tuple[Variable, str]] = []
    visited: set[Variable] = set()

    def exclude(variables: Iterable[Variable], reason: str) -> None:
        reasons.update(dict.fromkeys(remaining.intersection(variables), reason))
        remaining.difference_update(variables)

    def is_done(x: Variable) -> bool:
        return x in visited or graph.is_free(x) or graph.get_parents(x).isdisjoint(remaining)

    def get_linear_operands(x: Variable) -> list[Variable]:
        return [graph.get_inputs(x)[i] for i in get_linear_inputs(graph, x)]

    for expression, description in expressions.items():
        for x in nodes.iterate_post_order(graph.resolve(expression), is_done, get_linear_operands):
            visited.add(x)
            linear_indices, value_inputs = (
                set(get_linear_inputs(graph, x)),
                graph.get_value_inputs(x),
            )
            nonlinear_inputs = [
                a
                for i, a in enumerate(graph.get_inputs(x))
                if i not in linear_indices and a in value_inputs
            ]
            exclude(
                graph.get_parents(*nonlinear_inputs),
                f"it enters {description} through {nodes.describe_op(x.owner)}",
            )
            if isinstance(nodes.get_core_op(x.owner), PRODUCT_OPS):
                products.append((x, description))
    for x, description in products:
        factor_parents = sorted(
            (graph.get_parents(a) & remaining for a in x.owner.inputs),
            key=lambda s: graph.get_size(*s),
        )
        *smaller, largest = factor_parents
        names = ", ".join(f"`{rv.name}`" for rv in graph.sort_topologically(largest))
        exclude(frozenset().union(*smaller), f"it multiplies {names} in {description}")
    return reasons
