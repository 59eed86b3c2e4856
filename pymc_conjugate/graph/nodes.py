"""Properties of single PyTensor nodes, and incremental traversal and copying of graphs."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from pymc.distributions import SymbolicRandomVariable
from pytensor import scalar
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.type import TensorType

from pymc_conjugate.internals import JoinDims, SplitDims

INDEXING_OPS = subtensor.Subtensor, subtensor.AdvancedSubtensor
INCREMENT_OPS = subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor
HOMOGENEITY_DEGREES = {
    scalar.Sqrt: 0.5,
    scalar.Sqr: 2.0,
    scalar.Reciprocal: -1.0,
    scalar.Abs: 1.0,
    scalar.Sign: 0.0,
}
"""The degree of each positively homogeneous op: ``f(c * x) = c ** degree * f(x)`` for ``c > 0``."""
_COPIES_FIRST_INPUT = (
    *INDEXING_OPS,
    DimShuffle,
    Reshape,
    basic.Alloc,
    basic.ExtractDiag,
    basic.Split,
    extra_ops.Repeat,
    JoinDims,
    SplitDims,
)
_OP_DESCRIPTIONS: dict[type, str] = {
    scalar.Mul: "a product",
    scalar.TrueDiv: "a division",
    scalar.Add: "a sum",
    scalar.Sub: "a difference",
}


def iterate_post_order(
    root: Variable,
    is_done: Callable[[Variable], bool],
    get_inputs: Callable[[Variable], Iterable[Any]],
) -> Iterator[Variable]:
    """Yield the variables for which ``is_done`` is false, inputs first.

    The caller must make ``is_done`` true for each one before it takes the next. There is no
    recursion, because a Python loop in a model builds graphs thousands of nodes deep.
    """
    # `toposort` cannot follow custom edges, and `walk_toposort` takes twice as long.
    stack = [(root, False)]
    while stack:
        variable, is_ready = stack.pop()
        if is_done(variable):
            continue
        if is_ready:
            yield variable
        else:
            stack.append((variable, True))
            stack.extend((x, False) for x in get_inputs(variable))


def replace_variables(
    root: Variable, copies: dict[Variable, Variable], blockers: Container[Variable] = ()
) -> Variable:
    """Copy ``root`` up to ``blockers``, using and extending the memo ``copies``."""

    def is_done(x: Variable) -> bool:
        return x in copies or x.owner is None or x in blockers

    # `graph_replace` and `clone_replace` keep no memo across calls, and are at least twice as slow.
    for x in iterate_post_order(root, is_done, lambda x: x.owner.inputs):
        inputs = [copies.get(i, i) for i in x.owner.inputs]
        node = x.owner if inputs == x.owner.inputs else x.owner.clone_with_new_inputs(inputs)
        copies.update(zip(x.owner.outputs, node.outputs, strict=True))
    return copies.get(root, root)


def get_core_op(node: Apply) -> Any:
    """The op of ``node`` without its `Elemwise` or `Blockwise` wrapper."""
    op = node.op
    bases = type(op).__mro__  # See `inherits_from`.
    return op.scalar_op if Elemwise in bases else op.core_op if Blockwise in bases else op


def describe_op(node: Apply) -> str:
    """The op of ``node`` as a phrase for messages."""
    op = get_core_op(node)
    return _OP_DESCRIPTIONS.get(type(op)) or f"`{type(op).__name__.removesuffix('Op').lower()}`"


def inherits_from(op: Any, *classes: type) -> bool:
    """As ``isinstance``, which for an abstract class visits every subclass, once per type of op."""
    op_type: type = type(op)
    return _is_subclass(op_type, classes)


@lru_cache(4096)
def _is_subclass(op_type: type, classes: tuple[type, ...]) -> bool:
    return not {*classes}.isdisjoint(op_type.__mro__)


def is_random(variable: Variable) -> bool:
    return variable.owner is not None and inherits_from(
        variable.owner.op, RandomVariable, SymbolicRandomVariable
    )


def is_sparse(variable: Variable) -> bool:
    # Not by class: `pytensor.sparse` is slow to import, and few models use it.
    return hasattr(variable.type, "format")


def is_array(variable: Variable) -> bool:
    """Whether the value of ``variable`` is a dense NumPy array or scalar."""
    return isinstance(variable.type, TensorType | scalar.ScalarType) and not is_sparse(variable)


def is_gather(variable: Variable) -> bool:
    """Whether ``variable`` is ``table[index]``, for an array of integers."""
    node = variable.owner
    return (
        node is not None
        and type(node.op) is subtensor.AdvancedSubtensor
        and node.op.idx_list == (0,)
        and node.inputs[1].ndim > 0
        and "int" in node.inputs[1].dtype
    )


def is_float_cast(variable: Variable) -> bool:
    return inherits_from(get_core_op(variable.owner), scalar.Cast) and "float" in variable.dtype


def get_value_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs whose values matter, and not only their shapes."""
    if inherits_from(node.op, Shape, Shape_i):
        return ()
    if inherits_from(get_core_op(node), scalar.Second):
        return node.inputs[1:]
    if is_random(node.outputs[0]):
        return [x for x in node.inputs if not isinstance(x.type, RandomType)]
    return node.inputs


def get_copied_inputs(node: Apply) -> range | None:
    """The indices of the inputs that a copying op takes elements from, or None for any other op.

    The remaining inputs, such as indices or a shape, select the elements.
    """
    op = node.op
    if inherits_from(op, *_COPIES_FIRST_INPUT):
        return range(1)
    if inherits_from(op, *INCREMENT_OPS) and op.set_instead_of_inc:
        return range(2)
    if inherits_from(op, basic.MakeVector, basic.Join):
        return range(len(node.inputs))
    if inherits_from(op, Elemwise) and inherits_from(op.scalar_op, scalar.Switch):
        return range(1, 3)
    if inherits_from(op, Elemwise) and inherits_from(op.scalar_op, scalar.Second):
        return range(1, 2)
    return None


def get_shape_determining_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs whose values, and not only whose shapes, decide the shape of the result."""
    op, inputs = get_core_op(node), node.inputs
    if inherits_from(op, *INDEXING_OPS):
        indices = subtensor.unflatten_index_variables(inputs[1:], op.idx_list)
        slice_bounds = [
            x for s in indices if isinstance(s, slice) for x in (s.start, s.stop, s.step)
        ]
        return [x for x in inputs[1:] if x in slice_bounds or x.type.dtype == "bool"]
    if inherits_from(op, *_COPIES_FIRST_INPUT):
        return inputs[1:]
    shape_ops = basic.ARange, basic.Nonzero, basic.Eye, basic.AllocEmpty, extra_ops.Unique
    return inputs if inherits_from(op, *shape_ops) else ()


def get_reduced_axes(node: Apply) -> tuple[int, ...]:
    """The axes of a reduction. As in NumPy, a scalar may be summed along an axis that it lacks."""
    axes = range(node.inputs[0].ndim)
    return tuple(x for x in axes if node.op.axis is None or x in node.op.axis)


def perform_node(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Run the Python implementation of ``node``, and return all its outputs."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    arguments = [
        np.asarray(x) if is_array(variable) else x
        for variable, x in zip(node.inputs, inputs, strict=True)
    ]
    # Without this, an Elemwise of integers computes in their dtype: reciprocal(2) is 0.
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, arguments, storage)
    return [cell[0] for cell in storage]


def apply_copying_op(variable: Variable, inputs: Sequence[Any]) -> np.ndarray:
    """Apply the copying op of ``variable`` to ``inputs`` of any dtype, such as element indices."""
    node = variable.owner
    if inherits_from(node.op, basic.MakeVector):
        return np.array(inputs)
    if inherits_from(node.op, basic.Join):
        return np.concatenate(inputs, axis=node.op.axis)
    if inherits_from(node.op, basic.Alloc):
        return np.broadcast_to(inputs[0], [int(n) for n in inputs[1:]])
    if inherits_from(get_core_op(node), scalar.Switch):
        return np.where(*inputs)
    if inherits_from(get_core_op(node), scalar.Second):
        return np.broadcast_arrays(*inputs)[1]
    return np.asarray(perform_node(node, inputs)[variable.index])
