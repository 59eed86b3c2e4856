"""PyMC's density of a distribution, built once for all terms that have it, for `graph.reference`.

Building a density takes milliseconds, which is most of the time to solve a small model.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type_other import NoneConst

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.nodes import inherits_from, iterate_post_order
from pymc_conjugate.graph.reference_executor import Batch, ReferenceExecutor, prepare_node
from pymc_conjugate.internals import (
    CheckParameterValue,
    CustomDistRV,
    SimulatorRV,
    dispatch_logprob,
)


class TensorTemplate(NamedTuple):
    """A density, and its inputs: the value and then the parameters."""

    density: Variable
    inputs: list[Variable]

    def run(self, executor: ReferenceExecutor, arguments: Sequence[Batch]) -> Batch:
        pairs = zip(self.inputs, arguments, strict=True)
        return executor.run(
            self.density, {x: [np.asarray(y, x.dtype) for y in batch] for x, batch in pairs}
        )


class ScalarTemplate(NamedTuple):
    """The density of one element. It serves arguments of any shape, and all points at once.

    The ``perform`` of an `Elemwise` applies a ufunc, which broadcasts whatever arrays it gets.
    ``program`` has the operands of each variable, in topological order, and ends at the density.
    """

    program: dict[Variable, Sequence[Variable]]
    inputs: list[Variable]

    def run(self, executor: ReferenceExecutor, arguments: Sequence[Batch]) -> Batch:
        ndim = max(np.ndim(batch[0]) for batch in arguments)
        values: dict[Variable, Any] = {}
        for x, batch in zip(self.inputs, arguments, strict=True):
            array = np.asarray(batch, x.dtype)
            values[x] = array.reshape(len(array), *[1] * (ndim + 1 - array.ndim), *array.shape[1:])
        storage: list[list[Any]] = [[None]]
        for x, operands in self.program.items():
            node, inputs = x.owner, [values[y] for y in operands]
            if node is None:
                values[x] = x.data.reshape([1] * (ndim + 1))
            elif type(node.op) is Elemwise:
                node.op.perform(node, inputs, storage)
                values[x] = storage[0][0]
                executor.record_cancellation(node, values[x])
            else:  # One invalid parameter makes the whole term impossible at its point.
                axes = tuple(range(1, ndim + 1))
                conditions = (y.all(axis=axes, keepdims=True) for y in inputs[1:])
                values[x] = np.where(reduce(np.logical_and, conditions), inputs[0], -np.inf)
        return values[x]


def has_independent_rows(op: RandomVariable) -> bool:
    """Whether ``op`` has one of PyMC's own densities, which never combine batch elements."""
    is_builtin = type(op).__module__.startswith(("pymc.", "pytensor."))
    return is_builtin and not inherits_from(op, CustomDistRV, SimulatorRV)


def find_template(
    op: RandomVariable, arguments: Sequence[Variable]
) -> ScalarTemplate | TensorTemplate | None:
    """Return the density of ``op``, or None if the types of ``arguments`` do not determine it."""
    dtypes = tuple(x.dtype.replace("float32", "float64") for x in arguments)
    is_scalar = has_independent_rows(op) and not any([op.ndim_supp, *op.ndims_params])
    if is_scalar and (template := _build_scalar_template(op, dtypes)):
        return template
    return _build_tensor_template(op, dtypes, tuple(x.broadcastable for x in arguments))


@lru_cache(256)
def _build_tensor_template(
    op: RandomVariable, dtypes: tuple[str, ...], broadcastables: tuple[tuple[bool, ...], ...]
) -> TensorTemplate | None:
    value, *parameters = inputs = [
        pt.tensor(dtype=dtype, shape=[1 if is_one else None for is_one in broadcastable])
        for dtype, broadcastable in zip(dtypes, broadcastables, strict=True)
    ]
    try:
        with guard_graph_construction():
            density = dispatch_logprob(op, (value,), NoneConst, NoneConst, *parameters)
    except UnsupportedGraphError:
        return None
    return TensorTemplate(density, inputs)


@lru_cache(256)
def _build_scalar_template(op: RandomVariable, dtypes: tuple[str, ...]) -> ScalarTemplate | None:
    """Return None unless the density has only elementwise ops and parameter checks."""
    if not (template := _build_tensor_template(op, dtypes, ((),) * len(dtypes))):
        return None
    program: dict[Variable, Sequence[Variable]] = {}
    for x in iterate_post_order(
        template.density, lambda x: x in program or x in template.inputs, _list_operands
    ):
        program[x], node = _list_operands(x), x.owner
        if isinstance(x, Constant) and not x.ndim:
            continue
        if not node or type(node.op) not in (Elemwise, CheckParameterValue) or node.nout > 1:
            return None
        prepare_node(node)
    return ScalarTemplate(program, template.inputs) if program else None


def _list_operands(x: Variable) -> Sequence[Variable]:
    if x.owner and type(x.owner.op) is CheckParameterValue:
        value, *conditions = x.owner.inputs
        return [value, *_list_conjuncts(conditions)]
    return x.owner.inputs if x.owner else ()


def _list_conjuncts(conditions: Sequence[Variable]) -> list[Variable]:
    """Return the scalars whose conjunction ``check_parameters`` has built."""
    conjuncts = []
    for x in conditions:
        is_conjunction = x.owner and type(x.owner.op) in (ScalarFromTensor, All, MakeVector)
        conjuncts += _list_conjuncts(x.owner.inputs) if is_conjunction else [x]
    return conjuncts
