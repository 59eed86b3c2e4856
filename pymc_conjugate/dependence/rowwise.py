"""Prove that each element of a log density depends on one element of a predictor.

The proof is constructive. Each element is traced back through the stabilised graph, which gives a
scalar program of that row's predictor, data and parameters. Rows that take different branches on
their data get separate programs, so no unused branch is evaluated.
"""

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All

from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.kernels import REDUCERS, Kernel, find_kernel, get_working_dtype
from pymc_conjugate.internals import CheckParameterValue

_MAX_REDUCED_LENGTH = 32
_MAX_PROGRAM_COUNT = 64
_MIN_FAST_SOFTPLUS_SIZE = 1000
# Comparisons that hold for every input: (comparison, op of its left operand, right operand).
_TAUTOLOGIES = {(scalar.GE, scalar.Exp, 0), (scalar.GE, Sigmoid, 0), (scalar.LE, Sigmoid, 1)}


class _Predictor(NamedTuple):
    """The row's element of the predictor."""


class _Data(NamedTuple):
    """Constants of shape (row, 1), or (1, 1) if all rows share one."""

    values: np.ndarray


class _Parameter(NamedTuple):
    """Each row's index into the parameters, or a single index if all rows share one."""

    indices: np.ndarray
    dtype: np.dtype


class _Operation(NamedTuple):
    op_type: type
    kernel: Kernel
    operands: tuple[int, ...]


type _Step = _Predictor | _Data | _Parameter | _Operation
type _Schedule = list[tuple[int, _Step, set[int]]]
# Each condition's step, and its truth if that is the same in all rows.
type _Branches = tuple[tuple[int, bool | None], ...]


@dataclass(frozen=True, eq=False)
class RowProgram:
    """The log density of some rows. The last of ``steps`` is the result.

    ``elements`` holds each row's index into the flattened predictor, and ``density_indices`` its
    index into the flattened density.
    """

    steps: tuple[_Step, ...]
    elements: np.ndarray
    density_indices: np.ndarray
    _schedules: dict[Hashable, _Schedule] = field(default_factory=dict)

    @property
    def row_arrays(self) -> list[np.ndarray]:
        """The data and parameter indices that differ between rows."""
        leaves = (x[0] for x in self.steps if isinstance(x, _Data | _Parameter))
        return [x.ravel() for x in leaves if len(x) > 1]

    def take(self, rows: np.ndarray) -> RowProgram:
        """Return the program of the rows with these indices."""

        def take_step(step: Any) -> _Step:
            is_per_row = isinstance(step, _Data | _Parameter) and len(step[0]) > 1
            return type(step)(step[0][rows], *step[1:]) if is_per_row else step

        steps = tuple(map(take_step, self.steps))
        return RowProgram(steps, self.elements[rows], self.density_indices[rows])

    def evaluate(self, predictor: np.ndarray, parameters: np.ndarray, rows: slice) -> np.ndarray:
        """Return the log densities of ``rows``, at their ``predictor`` of shape (row, batch).

        ``parameters`` has shape (parameter, batch). Either batch may have length 1.
        """
        values = {0: predictor}
        conditions = self._parameter_conditions
        self._run_steps(conditions, (), values, parameters, rows)
        branches = tuple((i, _get_uniform_truth(values[i])) for i in conditions)
        self._run_steps((len(self.steps) - 1,), branches, values, parameters, rows)
        return values[len(self.steps) - 1]

    def _run_steps(
        self,
        outputs: tuple[int, ...],
        branches: _Branches,
        values: dict[int, np.ndarray],
        parameters: np.ndarray,
        rows: slice,
    ) -> None:
        """Add the steps ``outputs`` to ``values``. Each temporary is freed after its last use."""
        if (key := (outputs, branches)) not in self._schedules:
            self._schedules[key] = self._build_schedule(outputs, branches)
        for index, step, expired in self._schedules[key]:
            if type(step) is _Operation:
                values[index] = step.kernel(*[values[i] for i in step.operands])
                for i in expired:
                    del values[i]
            elif type(step) is _Data:
                values[index] = step.values[rows] if len(step.values) > 1 else step.values
            elif type(step) is _Parameter:
                indices = step.indices[rows] if len(step.indices) > 1 else step.indices
                values[index] = parameters.take(indices, axis=0).astype(step.dtype, copy=False)

    def _build_schedule(self, outputs: tuple[int, ...], branches: _Branches) -> _Schedule:
        """Return the steps that ``outputs`` need, each with the operands that it reads last."""
        needed, schedule, truths = set(outputs), [], dict(branches)
        for index, step in reversed(list(enumerate(self.steps))):
            if index not in needed:
                continue
            operands: tuple[int, ...] = ()
            if isinstance(step, _Operation):
                if step.op_type is scalar.Switch and truths.get(step.operands[0]) is not None:
                    # The branch that is taken replaces the other, which is then not evaluated.
                    condition, *sides = step.operands
                    taken = sides[0 if truths[condition] else 1]
                    step = step._replace(operands=(condition, taken, taken))
                operands = step.operands
            schedule.append((index, step, set(operands) - needed))
            needed.update(operands)
        return schedule[::-1]

    @cached_property
    def _parameter_conditions(self) -> tuple[int, ...]:
        """The conditions of switches that do not depend on the predictor."""
        dependent, conditions = {0}, set()
        for index, step in enumerate(self.steps):
            if isinstance(step, _Operation):
                if not dependent.isdisjoint(step.operands):
                    dependent.add(index)
                if step.op_type is scalar.Switch:
                    conditions.add(step.operands[0])
        return tuple(conditions - dependent)


class _DivergentRowsError(Exception):
    """The rows need different programs, according to their ``labels``."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels


class RowTracer:
    """Traces the log densities of one model.

    Attributes
    ----------
    sources : dict
        The expressions of hyperparameters that the programs read, each with the index of its first
        element among the parameters.
    """

    def __init__(self, indexer: ExpressionIndexer, latents: Collection[Variable]) -> None:
        self._indexer, self._graph, self._latents = indexer, indexer.graph, frozenset(latents)
        self.sources: dict[Variable, int] = {}
        self._copy_maps: dict[Variable, np.ndarray] = {}

    def trace_density(self, density: Variable, predictor: Variable) -> list[RowProgram]:
        """Return programs whose rows partition the elements of ``density``.

        Raises `UnsupportedModelError` unless each element depends on the latent variables through
        at most one element of ``predictor``.
        """
        pending = [np.arange(self._graph.get_size(density))]
        programs: list[RowProgram] = []
        self._predictor, previous_sources = predictor, dict(self.sources)
        try:
            while pending:
                if len(pending) + len(programs) > _MAX_PROGRAM_COUNT:
                    raise UnsupportedModelError("its rows take too many different branches")
                rows = pending.pop()
                try:
                    programs.append(self._trace_rows(density, rows))
                except _DivergentRowsError as error:
                    pending += [rows[error.labels == x] for x in np.unique(error.labels)]
        except UnsupportedModelError:
            self.sources = previous_sources
            raise
        return programs

    def _trace_rows(self, density: Variable, rows: np.ndarray) -> RowProgram:
        self._steps: list[_Step] = [_Predictor()]
        self._step_indices: dict[Hashable, int] = {}
        self._index_arrays = [rows]
        self._elements: np.ndarray | None = None
        result = self._trace(density, rows)
        elements = np.zeros_like(rows) if self._elements is None else self._elements
        return RowProgram(tuple(self._steps[: result + 1]), elements, rows)

    def _intern(self, index: np.ndarray) -> np.ndarray:
        """Return one object for all equal arrays, so that its identity can be a key."""
        for known in self._index_arrays:
            if known is index or (known[-1] == index[-1] and np.array_equal(known, index)):
                return known
        self._index_arrays.append(index)
        return index

    def _add_step(self, step: _Step, key: Hashable = None) -> int:
        if key is not None and self._step_indices.setdefault(key, len(self._steps)) < len(
            self._steps
        ):
            return self._step_indices[key]
        self._steps.append(step)
        return len(self._steps) - 1

    def _add_data(self, values: Any) -> int:
        values = _compress(np.ravel(values))[:, None]
        key = (values.dtype, values.item()) if len(values) == 1 else None
        return self._add_step(_Data(values), key)

    def _add_operation(self, op_type: type, kernel: Kernel, *operands: int) -> int:
        steps = [self._steps[i] for i in operands]
        constants = [x[0] for x in steps if isinstance(x, _Data)]
        if len(constants) == len(steps):
            with np.errstate(all="ignore"):
                return self._add_data(kernel(*constants))
        key = None if op_type is scalar.Cast else (op_type, operands)
        return self._add_step(_Operation(op_type, kernel, operands), key)

    def _get_truth_value(self, index: int) -> bool | None:
        """Return the value of a constant condition, or None if it is not constant."""
        if not isinstance(step := self._steps[index], _Data):
            return None
        return bool(_require_uniform(step.values.ravel() != 0))

    def _trace(self, variable: Variable, index: np.ndarray) -> int:
        """Return the step that gives the flattened elements ``index`` of ``variable``."""
        variable, index = self._graph.resolve(variable), self._intern(index)
        if (key := (variable, id(index))) not in self._step_indices:
            self._step_indices[key] = self._trace_node(variable, index)
        return self._step_indices[key]

    def _trace_broadcast(self, x: Variable, shape: tuple[int, ...], index: np.ndarray) -> int:
        return self._trace(x, _unbroadcast_index(self._graph.get_shape(x), shape, index))

    def _trace_node(self, variable: Variable, index: np.ndarray) -> int:
        graph = self._graph
        if variable is self._predictor:
            if self._elements is not None and self._elements is not index:
                raise UnsupportedModelError("a row depends on several elements of the predictor")
            self._elements = index
            return 0
        if graph.get_parents(variable).isdisjoint(self._latents):
            return self._trace_leaf(variable, index)
        if graph.is_leaf(variable):
            raise UnsupportedModelError("a row depends on several predictors")
        node, shape = variable.owner, graph.get_shape(variable)
        if isinstance(nodes.get_core_op(node), scalar.Second):
            return self._trace_broadcast(node.inputs[1], shape, index)
        _, arguments = graph.interpreter.get_instruction(variable)
        if list(arguments) != graph.get_inputs(variable):  # It has a stable equivalent.
            return self._trace_broadcast(arguments[0], shape, index)
        if isinstance(node.op, CheckParameterValue):
            return self._trace_check(variable, index)
        if isinstance(node.op, Elemwise) and (kernel := find_kernel(variable)):
            return self._trace_elemwise(variable, kernel, index)
        if type(node.op) in REDUCERS:
            return self._trace_reduction(variable, index)
        copied = nodes.get_copied_inputs(node)
        if copied and not graph.get_parents(
            *(x for i, x in enumerate(arguments) if i not in copied)
        ):
            return self._trace_copy(variable, copied, index)
        raise UnsupportedModelError(
            f"{nodes.describe_op(node)} does not act on each row separately"
        )

    def _trace_leaf(self, variable: Variable, index: np.ndarray) -> int:
        graph = self._graph
        if not graph.get_parents(variable):
            return self._add_data(np.ravel(graph.evaluate_constant(variable))[index])
        source, *arrays = self._indexer(variable)
        shape = graph.get_shape(variable)
        indices, scale = (np.broadcast_to(x, shape).flat[index] for x in arrays)
        if source is None:
            return self._add_data(scale)
        offset = self.sources.setdefault(source, graph.get_size(*self.sources))
        step = self._add_step(_Parameter(_compress(indices) + offset, get_working_dtype(variable)))
        if np.all(scale == 1):
            return step
        return self._add_operation(scalar.Mul, np.multiply, step, self._add_data(scale))

    def _trace_elemwise(self, variable: Variable, kernel: Kernel, index: np.ndarray) -> int:
        inputs, op_type = variable.owner.inputs, type(variable.owner.op.scalar_op)
        shape = self._graph.get_shape(variable)
        if op_type is scalar.Switch:
            condition = self._get_truth_value(self._trace_broadcast(inputs[0], shape, index))
            if condition is not None:
                return self._trace_broadcast(inputs[1 if condition else 2], shape, index)
            kernel = partial(_select_branch, kernel)
        if op_type is Softplus:
            kernel = partial(_compute_softplus, kernel)
        operands = [self._trace_broadcast(x, shape, index) for x in inputs]
        if variable.dtype == "bool" and op_type in (scalar.AND, scalar.Mul):
            return self._add_conjunction(operands)
        match [self._steps[i] for i in operands]:
            case [_Operation(left_type), _Data(bound)] if len(bound) == 1:
                if (op_type, left_type, bound.item()) in _TAUTOLOGIES:
                    return self._add_data(True)
        return self._add_operation(op_type, kernel, *operands)

    def _add_conjunction(self, operands: list[int]) -> int:
        values = [self._get_truth_value(i) for i in operands]
        unknown = [i for i, value in zip(operands, values, strict=True) if value is None]
        if False in values or not unknown:
            return self._add_data(False not in values)
        return reduce(lambda a, b: self._add_operation(scalar.AND, np.logical_and, a, b), unknown)

    def _trace_check(self, variable: Variable, index: np.ndarray) -> int:
        value, *conditions = variable.owner.inputs
        shape = self._graph.get_shape(variable)
        is_valid = self._add_conjunction(
            [step for x in conditions for step in self._trace_conditions(x, shape, index)]
        )
        result = self._trace(value, index)
        if self._get_truth_value(is_valid):
            return result
        return self._add_operation(
            scalar.Switch,
            partial(_select_branch, np.where),
            is_valid,
            result,
            self._add_data(-np.inf),
        )

    def _trace_conditions(
        self, condition: Variable, shape: tuple[int, ...], index: np.ndarray
    ) -> Iterator[int]:
        """Yield each row's part of a condition that PyMC reduces over all rows."""
        graph, condition = self._graph, self._graph.resolve(condition)
        if graph.get_parents(condition).isdisjoint(self._latents):
            for element in range(graph.get_size(condition)):
                yield self._trace(condition, np.full_like(index, element))
        elif isinstance(condition.owner.op, All | MakeVector | ScalarFromTensor):
            for x in condition.owner.inputs:
                yield from self._trace_conditions(x, shape, index)
        else:
            own_shape = graph.get_shape(condition)
            if any(a not in (1, b) for a, b in zip(own_shape, shape, strict=False)):
                own_shape = (1,) * len(shape) + own_shape  # All rows share it, as mixture weights.
            length = math.prod(own_shape[len(shape) :])
            if length > _MAX_REDUCED_LENGTH:
                raise UnsupportedModelError("a parameter has too many elements in each row")
            rows = _unbroadcast_index(own_shape[: len(shape)], shape, index)
            for element in range(length):
                yield self._trace(condition, rows * length + element)

    def _trace_reduction(self, variable: Variable, index: np.ndarray) -> int:
        (operand,), op_type = variable.owner.inputs, type(variable.owner.op)
        shape, axes = self._graph.get_shape(operand), nodes.get_reduced_axes(variable.owner)
        length = math.prod(shape[axis] for axis in axes)
        if not 0 < length <= _MAX_REDUCED_LENGTH:
            raise UnsupportedModelError(f"{nodes.describe_op(variable.owner)} combines its rows")
        elements = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(len(axes)))
        steps = [self._trace(operand, x) for x in elements.reshape(length, -1)[:, index]]
        dtype, reducer = get_working_dtype(variable), REDUCERS[op_type]

        def combine(*values: np.ndarray) -> np.ndarray:
            return reduce(reducer, (x.astype(dtype, copy=False) for x in values))

        return self._add_operation(op_type, combine, *steps)

    def _trace_copy(self, variable: Variable, copied: range, index: np.ndarray) -> int:
        graph, inputs = self._graph, variable.owner.inputs
        starts = np.cumsum([0, *(graph.get_size(inputs[i]) for i in copied)])
        if variable not in self._copy_maps:
            arguments = [
                np.arange(*starts[copied.index(i) :][:2]).reshape(graph.get_shape(x))
                if i in copied
                else graph.evaluate_constant(x)
                for i, x in enumerate(inputs)
            ]
            self._copy_maps[variable] = nodes.apply_copying_op(variable, arguments).ravel()
        elements = self._copy_maps[variable][index]
        source = _require_uniform(np.searchsorted(starts, elements, side="right") - 1)
        return self._trace(inputs[copied[source]], elements - starts[source])


def _select_branch(switch: Kernel, condition: np.ndarray, *branches: np.ndarray) -> np.ndarray:
    """As ``switch``, but with no pass over the rows if all take one floating-point branch."""
    truth = _get_uniform_truth(condition)
    branch = branches[0 if truth else 1]
    return branch if truth is not None and branch.dtype == float else switch(condition, *branches)


def _get_uniform_truth(condition: np.ndarray) -> bool | None:
    """Return the truth value of every element, or None if they differ."""
    true_count = np.count_nonzero(condition)
    return bool(true_count) if true_count in (0, condition.size) else None


def _compute_softplus(softplus: Kernel, x: np.ndarray) -> np.ndarray:
    """As ``softplus``, with ``log`` and a rounding correction in place of the slower ``log1p``."""
    if x.size < _MIN_FAST_SOFTPLUS_SIZE or not x.max() < 700:
        return softplus(x)
    correction = np.exp(x, dtype=float)
    total = correction + 1.0
    result = np.log(total)
    correction -= total - 1.0
    correction /= total
    result += correction
    return result


def _compress(values: np.ndarray) -> np.ndarray:
    """Return only the first of ``values`` if all are equal."""
    return values[:1].copy() if np.all(values == values[0]) else values


def _require_uniform(labels: np.ndarray) -> Any:
    if np.any(labels != labels[0]):
        raise _DivergentRowsError(labels)
    return labels[0]


def _unbroadcast_index(
    shape: tuple[int, ...], broadcast_shape: tuple[int, ...], index: np.ndarray
) -> np.ndarray:
    """Convert flat indices into an array of ``broadcast_shape`` to those into one of ``shape``."""
    if shape == broadcast_shape:
        return index
    if (size := math.prod(shape)) == 1:
        return np.zeros_like(index)
    return np.broadcast_to(np.arange(size).reshape(shape), broadcast_shape).flat[index]
