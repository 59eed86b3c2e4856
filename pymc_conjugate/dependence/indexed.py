"""Write a large expression of hyperparameters as an index into its few unique values.

A noise scale per group, broadcast to a million rows, has one unique value per group. The Gram
matrix of each group's rows can then be computed once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_conjugate.gaussian.sparse import factorize_rows
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph

# Below this size, building a smaller graph costs more than it saves.
_MAX_UNINDEXED_SIZE = 16


class IndexedExpression(NamedTuple):
    """``scale * source.ravel()[index]``, or just ``scale`` if there is no source.

    Both arrays broadcast against the expression.
    """

    source: Variable | None
    index: Any
    scale: np.ndarray


class ExpressionIndexer:
    """Converts expressions of one model to `IndexedExpression`, and caches the results."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        self._results: dict[Variable, IndexedExpression] = {}
        self._reciprocals: dict[Variable | None, Variable] = {}

    def __call__(self, expression: Variable) -> IndexedExpression:
        root = self.graph.resolve(expression)
        for x in nodes.iterate_post_order(root, self._results.__contains__, self._get_operands):
            self._results[x] = self._index_variable(x)
        return self._results[root]

    def index_reciprocal(self, expression: Variable) -> IndexedExpression:
        source, index, scale = self(expression)
        if source is not None and source not in self._reciprocals:
            self._reciprocals[source] = pt.reciprocal(source)
        with np.errstate(divide="ignore"):
            return IndexedExpression(self._reciprocals.get(source), index, np.asarray(1.0 / scale))

    def _get_operands(self, variable: Variable) -> list[Variable]:
        """The inputs to index recursively. There are none if ``variable`` is itself a source."""
        graph = self.graph
        if graph.is_leaf(variable) or not graph.get_parents(variable):
            return []
        # Each use of a scalar has a separate DimShuffle, and all should share one source.
        if graph.get_size(variable) <= _MAX_UNINDEXED_SIZE and not isinstance(
            variable.owner.op, DimShuffle
        ):
            return []
        inputs, copied = graph.get_inputs(variable), nodes.get_copied_inputs(variable.owner)
        if isinstance(nodes.get_core_op(variable.owner), scalar.Second):
            return inputs[1:]
        if copied and not graph.get_parents(*(x for i, x in enumerate(inputs) if i not in copied)):
            return [inputs[i] for i in copied]
        is_elemwise = isinstance(variable.owner.op, Elemwise) and len(variable.owner.outputs) == 1
        has_float_inputs = all("float" in x.dtype or not graph.get_parents(x) for x in inputs)
        return inputs if is_elemwise and has_float_inputs and "float" in variable.dtype else []

    def _index_variable(self, variable: Variable) -> IndexedExpression:
        graph = self.graph
        if not graph.get_parents(variable):
            return IndexedExpression(
                None, np.array(0), graph.evaluate_constant(variable).astype(float, copy=False)
            )
        inputs = [self._results[x] for x in self._get_operands(variable)]
        if not inputs:
            return self._index_trivially(variable)
        op = nodes.get_core_op(variable.owner)
        if isinstance(op, scalar.Second):
            return inputs[0]
        if len(inputs) < len(variable.owner.inputs) or not isinstance(variable.owner.op, Elemwise):
            return self._index_copy(variable, inputs)
        return self._index_elemwise(variable, inputs)

    def _index_trivially(self, variable: Variable) -> IndexedExpression:
        index = np.arange(self.graph.get_size(variable)).reshape(self.graph.get_shape(variable))
        return IndexedExpression(variable, index, np.array(1.0))

    def _index_copy(
        self, variable: Variable, inputs: Sequence[IndexedExpression]
    ) -> IndexedExpression:
        graph, copied = self.graph, nodes.get_copied_inputs(variable.owner) or ()
        sources = [pt.ones(1) if x.source is None else x.source for x in inputs]
        starts = np.cumsum([0, *map(graph.get_size, sources)])

        def copy_field(fields: Sequence[np.ndarray]) -> np.ndarray:
            arrays = iter(fields)
            values = [
                np.broadcast_to(next(arrays), graph.get_shape(x))
                if i in copied
                else graph.evaluate_constant(x)
                for i, x in enumerate(variable.owner.inputs)
            ]
            return nodes.apply_copying_op(variable, values)

        source = sources[0] if len(sources) == 1 else pt.concatenate([x.ravel() for x in sources])
        index = copy_field([x.index + start for x, start in zip(inputs, starts, strict=False)])
        is_unscaled = all(np.all(x.scale == 1) for x in inputs)
        return IndexedExpression(
            source, index, np.array(1.0) if is_unscaled else copy_field([x.scale for x in inputs])
        )

    def _index_elemwise(
        self, variable: Variable, inputs: Sequence[IndexedExpression]
    ) -> IndexedExpression:
        op, scale = variable.owner.op, _factor_out_scale(variable, inputs)
        if scale is not None:
            # The scales are factored out of the op, so rows differ only by their index.
            is_power = isinstance(op.scalar_op, scalar.Pow)
            inputs = [
                x if is_power and i else x._replace(scale=np.array(1.0))
                for i, x in enumerate(inputs)
            ]
            if isinstance(op.scalar_op, scalar.Mul) or not any(
                x.source is not None for x in inputs[1:]
            ):
                varying = [x for x in inputs if x.source is not None]
                if len(varying) == 1 and isinstance(op.scalar_op, scalar.Mul | scalar.TrueDiv):
                    return varying[0]._replace(scale=scale)
        columns = np.broadcast_arrays(*(array for x in inputs for array in x[1:]))
        rows, index = factorize_rows(*(column.ravel() for column in columns))
        if scale is None and 2 * len(rows) > self.graph.get_size(variable):
            return self._index_trivially(variable)
        reduced = []
        for x, source_index, factor in zip(inputs, columns[::2], columns[1::2], strict=True):
            factors = factor.ravel()[rows]
            selected = None if x.source is None else x.source.ravel()[source_index.ravel()[rows]]
            reduced.append(
                factors
                if selected is None
                else selected
                if np.all(factors == 1)
                else selected * factors
            )
        return IndexedExpression(
            op(*reduced), index.reshape(columns[0].shape), np.array(1.0) if scale is None else scale
        )


def _factor_out_scale(variable: Variable, inputs: Sequence[IndexedExpression]) -> np.ndarray | None:
    """The result's scale, for an op with ``f(c * x) = f(c) * f(x)``."""
    op, scales = variable.owner.op.scalar_op, [x.scale for x in inputs]
    with np.errstate(all="ignore"):
        if isinstance(op, scalar.Mul):
            return np.asarray(np.prod(np.broadcast_arrays(*scales), axis=0))
        if isinstance(op, scalar.TrueDiv):
            return np.asarray(scales[0] / scales[1])
        if isinstance(op, scalar.Pow) and inputs[1].source is None and np.all(scales[0] > 0):
            return np.asarray(scales[0] ** scales[1])
        if type(op) in nodes.HOMOGENEITY_DEGREES and np.all(scales[0] > 0):
            return np.asarray(scales[0] ** nodes.HOMOGENEITY_DEGREES[type(op)])
    return None
