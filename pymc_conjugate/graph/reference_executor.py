"""Execute a graph with PyTensor's own Python implementation of each op, for `graph.reference`."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.scalar.math import GammaLn
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.type import TensorType

from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import get_core_op, inherits_from, is_random, iterate_post_order
from pymc_conjugate.internals import CheckParameterValue, SolveTriangular

type Batch = Sequence[Any] | np.ndarray
"""One value for each point, or one value that all points share."""

# The ratio of the machine epsilons of float32 and float64.
_SINGLE_PRECISION_AMPLIFICATION = 2.0**29


class ReferenceExecutor:
    """Evaluates expressions at a batch of ``values``, one point at a time.

    Attributes
    ----------
    cancellation : ndarray
        For each point, the total magnitude of the intermediate values so far that may cancel.
    row_counts : ndarray, optional
        While distinct rows are evaluated, the number of rows that each represents.
    """

    def __init__(self, graph: ModelGraph, values: Mapping[Variable, np.ndarray]) -> None:
        self.graph, self.cancellation = graph, np.zeros(1)
        self.values: dict[Variable, Batch] = {x: list(batch) for x, batch in values.items()}
        self.row_counts: np.ndarray | None = None
        self._prepared: set[Apply] = set()

    def run(self, root: Variable, arguments: Mapping[Variable, Batch] | None = None) -> Batch:
        """Return the value of ``root``. ``arguments`` gives the values of further variables."""
        values = dict(arguments or {})

        def get_inputs(x: Variable) -> Sequence[Variable]:
            if x in self.values:
                return ()
            if x in self.graph.observed:
                return [self.graph.observed[x]]
            return () if x.owner is None or is_random(x) else x.owner.inputs

        order: dict[Variable, Sequence[Variable]] = {}
        for x in iterate_post_order(root, lambda x: x in values or x in order, get_inputs):
            order[x] = get_inputs(x)
        last_use = {y: x for x, inputs in order.items() for y in inputs}
        for x, inputs in order.items():
            values[x] = self._compute_value(x, [values[y] for y in inputs])
            for y in inputs:  # Intermediate values may be as large as the data.
                if last_use[y] is x:
                    values.pop(y, None)
        return values[root]

    def sum_rows(self, batch: Batch, *, absolute: bool = False) -> np.ndarray:
        """Return the sum of each array in ``batch``, with each row weighted by its count."""
        if (counts := self.row_counts) is not None:
            batch = [x.T * counts if x.shape[:1] == counts.shape else x for x in batch]
        if absolute:
            batch = abs(batch) if isinstance(batch, np.ndarray) else [*map(abs, batch)]
        if isinstance(batch, np.ndarray):
            return batch.sum(axis=tuple(range(1, batch.ndim)), dtype=float)
        return np.array([np.sum(x, dtype=float) for x in batch])

    def record_cancellation(self, node: Apply, results: Batch) -> None:
        """Add the magnitude of ``results`` to `cancellation` if ``node`` loses precision."""
        if getattr(results[0], "dtype", None) == np.float32:
            amplification = _SINGLE_PRECISION_AMPLIFICATION
        elif inherits_from(get_core_op(node), GammaLn, scalar.Sub):
            amplification = 1.0
        else:
            return
        magnitudes = self.sum_rows(results, absolute=True)
        magnitudes[~np.isfinite(magnitudes)] = 0.0
        self.cancellation = self.cancellation + amplification * magnitudes

    def _compute_value(self, x: Variable, inputs: list[Batch]) -> Batch:
        if x in self.values:
            return self.values[x]
        if x in self.graph.observed:
            return inputs[0]
        if isinstance(x, Constant):
            return [x.data]
        if isinstance(x, SharedVariable):
            return [x.get_value(borrow=True)]
        if x.owner is None or is_random(x):  # It has no value, so only its shape is used.
            return [np.zeros(self.graph.get_shape(x), x.type.dtype)]
        node = x.owner
        if inherits_from(node.op, OpFromGraph):
            arguments = dict(zip(node.op.inner_inputs, inputs, strict=True))
            return self.run(node.op.inner_outputs[x.index], arguments)
        count = max(map(len, inputs), default=1)
        points = [[batch[i % len(batch)] for batch in inputs] for i in range(count)]
        results = [self._perform_node(node, point)[x.index] for point in points]
        self.record_cancellation(node, results)
        return results

    def _perform_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        is_widened = False
        for index, x in enumerate(node.inputs):
            if type(x.type) is TensorType:
                inputs[index] = np.asarray(inputs[index])
                is_widened |= x.type.dtype == "float32" and inputs[index].dtype == "float64"
        if type(node.op) is not Elemwise and (outputs := self._perform_special_node(node, inputs)):
            return outputs
        if is_widened:  # Free variables have float64 values, whatever their declared dtype.
            pairs = zip(node.inputs, inputs, strict=True)
            node = node.op.make_node(
                *(
                    x.type.clone(dtype=y.dtype.name)() if x.type.dtype == "float32" else x
                    for x, y in pairs
                )
            )
        if node not in self._prepared:
            prepare_node(node)
            self._prepared.add(node)
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, inputs, storage)
        return [cell[0] for cell in storage]

    def _perform_special_node(self, node: Apply, inputs: list[Any]) -> list[Any] | None:
        """Return the outputs of a node whose ``perform`` does not serve, and None for others."""
        op = get_core_op(node)
        if inherits_from(node.op, CheckParameterValue):
            return [inputs[0] if all(inputs[1:]) else np.full(np.shape(inputs[0]), -np.inf)]
        if inherits_from(node.op, CAReduce) and not node.inputs[0].ndim:
            return inputs  # PyMC's CAR density sums a scalar along axis 0, which only compiles.
        if inherits_from(op, HasInnerGraph):
            placeholders = [x.type() for x in node.inputs]
            outputs = node.clone_with_new_inputs(placeholders).outputs
            options = {"on_unused_input": "ignore", "allow_input_downcast": True}
            return pytensor.function(placeholders, outputs, mode="FAST_COMPILE", **options)(*inputs)
        if inherits_from(op, SolveTriangular) and op.b_ndim == 1:
            matrix, vectors = inputs
            if math.prod(matrix.shape[:-2]) == 1 and vectors.size:
                # One solve for all rows, as PyTensor's rewrites arrange; Blockwise loops in Python.
                columns = vectors.reshape(-1, vectors.shape[-1]).T
                solve = _build_matrix_solve(op.lower, op.unit_diagonal)
                (solved,) = self._perform_node(solve, [matrix.reshape(matrix.shape[-2:]), columns])
                return [solved.T.reshape(vectors.shape)]
        return None


def prepare_node(node: Apply) -> None:
    """Prepare ``node`` for ``perform``.

    An `Elemwise` prepares itself on demand, except for the cast of integer inputs to floats.
    """
    if type(node.op) is not Elemwise or (
        "float" in node.outputs[0].type.dtype and "float" not in node.inputs[0].type.dtype
    ):
        node.op.prepare_node(node, None, None, "py")


@lru_cache(4)
def _build_matrix_solve(lower: bool, unit_diagonal: bool) -> Apply:
    op = SolveTriangular(lower=lower, unit_diagonal=unit_diagonal, b_ndim=2)
    return op.make_node(pt.dmatrix(), pt.dmatrix())
