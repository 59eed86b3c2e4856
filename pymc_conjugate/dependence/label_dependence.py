"""Prove that each observation depends on at most one element of an array of labels."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot

from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.families import get_parameters
from pymc_conjugate.graph.model_graph import ModelGraph


class TermLabels(NamedTuple):
    """The dependence of a term's rows on labels: each row depends on exactly one.

    Attributes
    ----------
    label_index : ndarray
        The flat index of each row's label. It broadcasts against the term's log density.
    component_distribution : Variable
        The term's distribution if every label equals `LabelDependence.label_value`. Its parameters
        are those of one component, and are not repeated for each row.
    """

    label_index: np.ndarray
    component_distribution: Variable


class LabelDependence:
    """Traces the variable ``labels`` through the graph to the terms that depend on it."""

    def __init__(self, graph: ModelGraph, labels: Variable) -> None:
        self.graph, self.labels = graph, labels
        self.label_value = pt.scalar("label_value", dtype=labels.dtype)
        self._indices = {labels: np.arange(graph.get_size(labels)).reshape(graph.get_shape(labels))}
        self._views = {labels}
        self._components: dict[Variable, Variable] = {labels: self._broadcast_label_value(labels)}

    def _broadcast_label_value(self, view: Variable) -> Variable:
        return self.label_value.dimshuffle(["x"] * view.ndim)

    def _has_label_parent(self, variable: Variable) -> bool:
        return self.labels in self.graph.get_parents(variable)

    def trace_term(self, term: Variable) -> TermLabels:
        """Raises `ConjugacyError` if a row of ``term`` may depend on more than one label."""
        graph, node = self.graph, term.owner
        core_ndims = getattr(node.op, "ndims_params", None)
        if term in graph.potentials or core_ndims is None:
            raise ConjugacyError(f"`{term.name}` depends on it, and does not factorise over rows")
        indices = []
        for parameter, core_ndim in zip(get_parameters(term), core_ndims, strict=True):
            root = graph.resolve(parameter)
            for x in nodes.iterate_post_order(
                root,
                lambda x: x in self._indices or not self._has_label_parent(x),
                graph.get_value_inputs,
            ):
                self._propagate(x, term)
            if root in self._indices:
                indices.append(_drop_core_axes(self._indices[root], core_ndim, term))
        inputs = [self._components.get(graph.resolve(x), x) for x in node.inputs]
        component = node.clone_with_new_inputs(inputs, strict=False).outputs[term.index]
        return TermLabels(_merge_indices(indices, term), component)

    def _propagate(self, variable: Variable, term: Variable) -> None:
        graph = self.graph
        if graph.is_leaf(variable):
            raise _make_multiple_labels_error(term)
        inputs = graph.get_inputs(variable)
        if isinstance(nodes.get_core_op(variable.owner), scalar.Second):
            self._indices[variable], self._components[variable] = (
                self._indices[inputs[1]],
                self._components[inputs[1]],
            )
            return
        is_selection = nodes.get_copied_inputs(variable.owner) == range(
            1
        ) and not graph.get_parents(*inputs[1:])
        if inputs[0] in self._views and is_selection:
            selectors = map(graph.evaluate_constant, inputs[1:])
            self._indices[variable] = nodes.apply_copying_op(
                variable, [self._indices[inputs[0]], *selectors]
            )
            self._components[variable] = self._broadcast_label_value(variable)
            self._views.add(variable)
            return
        self._indices[variable] = _propagate_index(
            variable, [self._indices.get(x) for x in inputs], term
        )
        copied = [
            self._components.get(x, old)
            for x, old in zip(inputs, variable.owner.inputs, strict=True)
        ]
        self._components[variable] = variable.owner.op.make_node(*copied).outputs[variable.index]


def _make_multiple_labels_error(term: Variable) -> ConjugacyError:
    return ConjugacyError(f"a row of `{term.name}` may depend on several of its elements")


def _merge_indices(indices: list[np.ndarray], term: Variable) -> np.ndarray:
    def merge_pair(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if np.any(first != second):
            raise _make_multiple_labels_error(term)
        return np.maximum(first, second)

    return reduce(merge_pair, indices)


def _drop_axes(index: np.ndarray, axes: tuple[int, ...], term: Variable) -> np.ndarray:
    if any(index.shape[axis] != 1 for axis in axes):
        raise _make_multiple_labels_error(term)
    return index.squeeze(axes)


def _drop_core_axes(index: np.ndarray, core_ndim: int, term: Variable) -> np.ndarray:
    return _drop_axes(index, tuple(range(index.ndim - core_ndim, index.ndim)), term)


def _propagate_index(
    variable: Variable, indices: list[np.ndarray | None], term: Variable
) -> np.ndarray:
    """The label index of ``variable``. It has the same ndim, with length 1 where it is constant."""
    op, present = variable.owner.op, [x for x in indices if x is not None]
    if isinstance(op, Elemwise):
        return _merge_indices(present, term)
    if isinstance(op, DimShuffle):
        return nodes.apply_copying_op(variable, present)
    if isinstance(op, CAReduce):
        return _drop_axes(present[0], nodes.get_reduced_axes(variable.owner), term)
    if isinstance(nodes.get_core_op(variable.owner), Dot):
        left, right = indices
        operands = [(x, axis) for x, axis in [(left, -1), (right, -2)] if x is not None]
        return _merge_indices(
            [np.expand_dims(_drop_axes(x, (axis,), term), axis) for x, axis in operands], term
        )
    if isinstance(op, Blockwise):
        cores = zip(indices, op.inputs_sig, strict=True)
        batch = _merge_indices(
            [_drop_core_axes(x, len(core), term) for x, core in cores if x is not None], term
        )
        return batch.reshape(batch.shape + (1,) * len(op.outputs_sig[variable.index]))
    if isinstance(op, nodes.INDEXING_OPS):
        return _propagate_through_indexing(variable, indices, term)
    if not any(x.ndim for x in present):
        return _merge_indices(present, term).reshape([1] * variable.type.ndim)
    raise _make_multiple_labels_error(term)


def _propagate_through_indexing(
    variable: Variable, indices: list[np.ndarray | None], term: Variable
) -> np.ndarray:
    table, *selectors = indices
    entries, inputs = variable.owner.op.idx_list, variable.owner.inputs
    indexed_axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    restricted_axes = [axis for axis, entry in enumerate(entries) if entry != slice(None)]
    present = [x for x in selectors if x is not None]
    if table is not None:
        # Taking a part of each row, as in `table[labels][:, 0]`.
        if (
            present
            or any(x.type.ndim for x in inputs[1:])
            or any(table.shape[axis] != 1 for axis in restricted_axes)
        ):
            raise _make_multiple_labels_error(term)
        return table.squeeze(tuple(indexed_axes))
    is_contiguous = (
        restricted_axes == indexed_axes == list(range(indexed_axes[0], indexed_axes[-1] + 1))
        if indexed_axes
        else False
    )
    if not is_contiguous or any(x.type.dtype == "bool" for x in inputs[1:]):
        raise _make_multiple_labels_error(term)
    index, trailing_ndim = _merge_indices(present, term), inputs[0].ndim - indexed_axes[-1] - 1
    return index.reshape(
        (1,) * (variable.ndim - index.ndim - trailing_ndim) + index.shape + (1,) * trailing_ndim
    )
