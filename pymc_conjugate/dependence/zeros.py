"""Find the structural zeros of an expression: elements that are zero for all unknowns."""

from functools import reduce

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable

from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph


def find_structural_zeros(graph: ModelGraph, expression: Variable) -> np.ndarray:
    """A mask that broadcasts against ``expression``. It may omit zeros, but has no false ones."""
    zero_masks: dict[Variable, np.ndarray] = {}
    root = graph.resolve(expression)
    for x in nodes.iterate_post_order(
        root, zero_masks.__contains__, lambda x: _get_zero_preserving_inputs(graph, x).values()
    ):
        masks = {
            i: zero_masks[operand] for i, operand in _get_zero_preserving_inputs(graph, x).items()
        }
        if not masks:
            zero_masks[x] = (
                np.array(False) if graph.get_parents(x) else graph.evaluate_constant(x) == 0
            )
        elif isinstance(nodes.get_core_op(x.owner), scalar.Mul):
            zero_masks[x] = reduce(np.logical_or, masks.values())
        elif isinstance(nodes.get_core_op(x.owner), scalar.Add | scalar.Sub | scalar.TrueDiv):
            zero_masks[x] = reduce(np.logical_and, masks.values())
        else:
            inputs = [
                np.broadcast_to(masks[i], graph.get_shape(a))
                if i in masks
                else graph.evaluate_constant(a)
                for i, a in enumerate(x.owner.inputs)
            ]
            zero_masks[x] = nodes.apply_copying_op(x, inputs)
    return zero_masks[root]


def _get_zero_preserving_inputs(graph: ModelGraph, variable: Variable) -> dict[int, Variable]:
    """The inputs, by index, whose zeros can propagate to ``variable``."""
    if graph.is_leaf(variable) or not graph.get_parents(variable):
        return {}
    op, inputs = nodes.get_core_op(variable.owner), dict(enumerate(graph.get_inputs(variable)))
    if isinstance(op, scalar.Mul | scalar.Add | scalar.Sub):
        return inputs
    if isinstance(op, scalar.TrueDiv):
        return {0: inputs[0]}
    copied = {i: inputs.pop(i) for i in nodes.get_copied_inputs(variable.owner) or ()}
    return {} if graph.get_parents(*inputs.values()) else copied
