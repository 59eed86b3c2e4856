"""NumPy versions of PyTensor ops that take a whole batch of points at once.

Every value has a leading axis of length one or the batch size. `SCALAR_KERNELS`, `REDUCERS` and
`KERNEL_FACTORIES` list every kernel, for the dtypes in `KERNEL_DTYPES`, and a differential test
iterates over them. Any other node runs its own Python implementation once per point.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import scipy
from pytensor import scalar
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.scalar import math as scalar_math
from pytensor.tensor import extra_ops, subtensor
from pytensor.tensor.basic import Alloc, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Max, Min, Prod, Sum
from pytensor.tensor.math import Any as AnyOp

from pymc_conjugate.arrays import NUMPY
from pymc_conjugate.errors import InferenceError, RaggedBatchError, UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.internals import (
    CheckParameterValue,
    Cholesky,
    IfElse,
    MatrixInverse,
    SolveTriangular,
)
from pymc_conjugate.threads import run_serially

type Kernel = Callable[..., Any]

_MAX_UNROLLED_LENGTH, _MIN_UNROLLED_SIZE = 7, 2000


def _make_variadic(function: Kernel) -> Kernel:
    return lambda *inputs: functools.reduce(function, inputs)


def _load_special(name: str) -> Kernel:
    """A function of ``scipy.special``, which is imported at the first call."""
    return lambda *inputs: getattr(scipy.special, name)(*inputs)


def _clip(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Unlike in ``np.clip``, ``lower`` takes precedence, and a NaN bound is ignored."""
    return np.where(x < lower, lower, np.where(x > upper, upper, x))


def _compute_log1mexp(x: np.ndarray) -> np.ndarray:
    """``log(1 - exp(x))``, with each element evaluated only by the formula that is accurate."""
    result, is_small = np.empty(x.shape), x < -0.7
    result[is_small] = np.log1p(-np.exp(x[is_small]))
    result[~is_small] = np.log(-np.expm1(x[~is_small]))
    return result


KERNEL_DTYPES = frozenset(
    ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float32", "float64"]
)
SCALAR_KERNELS: dict[type, Kernel] = {
    scalar.Add: _make_variadic(np.add),
    scalar.Mul: _make_variadic(np.multiply),
    scalar.Maximum: _make_variadic(np.maximum),
    scalar.Minimum: _make_variadic(np.minimum),
    scalar.Clip: _clip,
    scalar.Switch: np.where,
    scalar.Cast: lambda x: x,
    scalar.Identity: lambda x: x,
    scalar.Reciprocal: lambda x: 1.0 / x,
    scalar_math.Softplus: lambda x: np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x))),
    scalar_math.Log1mexp: _compute_log1mexp,
    # These ops name their own NumPy or SciPy function.
    **{
        op: getattr(np, op.nfunc_spec[0])
        for op in (
            *(scalar.LT, scalar.GT, scalar.LE, scalar.GE, scalar.EQ, scalar.NEQ),
            *(scalar.IsNan, scalar.IsInf, scalar.OR, scalar.XOR, scalar.AND, scalar.Invert),
            *(scalar.Sub, scalar.TrueDiv, scalar.IntDiv, scalar.Mod, scalar.Pow, scalar.Neg),
            *(scalar.Abs, scalar.Sign, scalar.Ceil, scalar.Floor, scalar.Trunc, scalar.Sqr),
            *(scalar.Log, scalar.Log2, scalar.Log10, scalar.Log1p, scalar.Sqrt),
            *(scalar.Exp, scalar.Exp2, scalar.Expm1, scalar.RoundHalfToEven, scalar.ArcTan2),
            *(scalar.Cos, scalar.Sin, scalar.Tan, scalar.ArcCos, scalar.ArcSin, scalar.ArcTan),
            *(scalar.Cosh, scalar.Sinh, scalar.Tanh, scalar.ArcCosh, scalar.ArcSinh),
            scalar.ArcTanh,
        )
    },
    **{
        op: _load_special(op.nfunc_spec[0].removeprefix("scipy.special."))
        for op in (
            *(scalar_math.Erf, scalar_math.Erfc, scalar_math.Erfcx, scalar_math.Erfinv),
            *(scalar_math.Erfcinv, scalar_math.Gamma, scalar_math.GammaLn, scalar_math.Psi),
            *(
                scalar_math.GammaInc,
                scalar_math.GammaIncC,
                scalar_math.BetaInc,
                scalar_math.Sigmoid,
            ),
            *(scalar_math.I0, scalar_math.I1, scalar_math.Ive, scalar_math.Kve),
        )
    },
}
REDUCERS: dict[type, np.ufunc] = {
    Sum: np.add,
    Prod: np.multiply,
    Max: np.maximum,
    Min: np.minimum,
    All: np.logical_and,
    AnyOp: np.logical_or,
}


def get_working_dtype(variable: Variable) -> np.dtype:
    """The dtype in which ``variable`` is evaluated: float64 for every floating-point dtype."""
    dtype = np.dtype(variable.type.dtype)
    return np.dtype(float) if dtype.kind == "f" else dtype


def _make_elemwise(variable: Variable) -> Kernel | None:
    op, dtype = variable.owner.op.scalar_op, get_working_dtype(variable)
    if (function := SCALAR_KERNELS.get(type(op))) is None:
        return None
    if isinstance(op, scalar.Switch):
        return lambda *inputs: np.where(*inputs).astype(dtype, copy=False)
    if isinstance(op, scalar_math.Softplus) and "float" not in variable.owner.inputs[0].dtype:
        return None
    if dtype.kind == "f":
        return lambda *inputs: function(*(x.astype(dtype, copy=False) for x in inputs))
    if isinstance(op, scalar.Add | scalar.Sub | scalar.Mul | scalar.Neg):
        return functools.partial(_compute_without_overflow, function, dtype)
    if isinstance(op, scalar.IntDiv | scalar.Mod):
        return functools.partial(_divide_integers, function, dtype)
    if isinstance(op, scalar.Pow | scalar.Sqr | scalar.Sign | scalar.RoundHalfToEven):
        return None
    return lambda *inputs: function(*inputs).astype(dtype, copy=False)


def _compute_without_overflow(function: Kernel, dtype: np.dtype, *inputs: np.ndarray) -> np.ndarray:
    """PyTensor's result after an overflow depends on which sums and products its rewrites merge.

    For booleans ``a`` and ``b``, ``a + b`` is at most 1, but ``a + b + 1.0`` may be 3.
    """
    exact = function(*(x.astype(float) for x in inputs))
    lower, upper = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if exact.size and (exact.min() < lower or exact.max() > upper):
        raise UnsupportedGraphError(
            f"a sum or product overflows its dtype, {dtype}; cast its operands"
        )
    if dtype.itemsize < 8:
        return exact.astype(dtype)
    return function(*(x.astype(dtype, copy=False) for x in inputs))


def _divide_integers(function: Kernel, dtype: np.dtype, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if not y.all():
        raise UnsupportedGraphError("an integer is divided by zero")
    return function(x, y).astype(dtype, copy=False)


def _make_dimshuffle(variable: Variable) -> Kernel:
    op = variable.owner.op
    order = (0, *(axis + 1 for axis in (*op.shuffle, *op.drop)))
    index = (slice(None), *(None if a == "x" else slice(None) for a in op.new_order))
    return lambda x: x.transpose(order)[(*index, *[0] * len(op.drop))]


def _make_reduction(variable: Variable) -> Kernel:
    reducer, dtype = REDUCERS[type(variable.owner.op)], get_working_dtype(variable)
    axes = tuple(axis + 1 for axis in nodes.get_reduced_axes(variable.owner))

    def reduce_axes(x: np.ndarray) -> np.ndarray:
        # NumPy's overhead per output element dominates a reduction along a short last axis.
        is_short = axes == (x.ndim - 1,) and 2 <= x.shape[-1] <= _MAX_UNROLLED_LENGTH
        if is_short and x.dtype == dtype == np.float64 and x.size > _MIN_UNROLLED_SIZE:
            return functools.reduce(reducer, np.moveaxis(x, -1, 0))
        return reducer.reduce(x, axis=axes, dtype=dtype)

    return reduce_axes


def _make_accumulation(variable: Variable) -> Kernel:
    op, dtype = variable.owner.op, get_working_dtype(variable)
    accumulate = functools.partial(np.cumsum if op.mode == "add" else np.cumprod, axis=op.axis + 1)
    if dtype.kind == "f":
        return accumulate
    return functools.partial(_compute_without_overflow, accumulate, dtype)


def _make_branch(variable: Variable) -> Kernel:
    first, count = variable.index, len(variable.owner.outputs)
    return _make_point_loop(variable, lambda test, *values: values[first + (0 if test else count)])


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if len(left) == 1 and left.ndim == right.ndim == 3 and right.shape[-1] == 1:
        # A shared matrix times a batch of vectors is a single BLAS call.
        return (right[..., 0] @ left[0].T)[..., None]
    return left @ right


def _invert_matrices(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        if matrix.ndim == 2:
            return np.full(matrix.shape, np.nan)
        return np.stack([_invert_matrices(item) for item in matrix])


def _make_linear_algebra(variable: Variable) -> Kernel | None:
    op = nodes.get_core_op(variable.owner)
    if get_working_dtype(variable).kind != "f":
        return None
    if isinstance(op, Dot):
        return _matmul
    if isinstance(op, MatrixInverse):
        return _invert_matrices
    if isinstance(op, Cholesky):
        return NUMPY.cholesky if op.lower else lambda x: NUMPY.cholesky(x.mT).mT
    if isinstance(op, SolveTriangular) and not op.unit_diagonal:
        solve = functools.partial(NUMPY.solve_triangular, lower=op.lower)
        return solve if op.b_ndim == 2 else lambda a, b: solve(a, b[..., None])[..., 0]
    return None


def _apply_parameter_check(value: np.ndarray, *conditions: np.ndarray) -> np.ndarray:
    is_valid = functools.reduce(np.logical_and, conditions)
    if is_valid.all():
        return value
    return np.where(is_valid.reshape(-1, *[1] * (value.ndim - 1)), value, -np.inf)


def _make_gather(variable: Variable, copied: range) -> Kernel:
    """A copying op, as one gather from its flattened inputs."""
    cached: list[np.ndarray] = []
    point_loop = _make_point_loop(
        variable, lambda *inputs: nodes.apply_copying_op(variable, inputs)
    )

    def gather(*inputs: Any) -> Any:
        nonlocal cached
        size, source = max(map(len, inputs), default=1), cached
        if size == 1 or any(len(x) > 1 for i, x in enumerate(inputs) if i not in copied):
            return point_loop(*inputs)
        data = [np.broadcast_to(inputs[i], (size, *inputs[i].shape[1:])) for i in copied]
        selectors = [x[0] for i, x in enumerate(inputs) if i not in copied]
        if not source or not all(map(np.array_equal, selectors, source[1:], strict=True)):
            element_indices, start = [x[0] for x in inputs], 0
            for input_index, x in zip(copied, data, strict=True):
                element_indices[input_index] = start + np.arange(x[0].size).reshape(x.shape[1:])
                start += x[0].size
            cached = source = [nodes.apply_copying_op(variable, element_indices), *selectors]
        flat = [x.reshape(size, -1) for x in data]
        return (flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)).take(source[0], axis=1)

    return gather


def _make_increment(variable: Variable) -> Kernel | None:
    if copied := nodes.get_copied_inputs(variable.owner):
        return _make_gather(variable, copied)
    if get_working_dtype(variable).kind != "f":
        return None
    index_layout, fallback = variable.owner.op.idx_list, _make_perform_kernel(variable)

    def increment(x: np.ndarray, y: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        if any(len(index) > 1 for index in indices):
            return fallback(x, y, *indices)
        result = np.broadcast_to(x, (max(len(x), len(y)), *x.shape[1:])).astype(float)
        key = subtensor.unflatten_index_variables([int(i[0]) for i in indices], index_layout)
        view = result[:, *key]
        view += y.reshape(len(y), *[1] * (view.ndim - y.ndim), *y.shape[1:])
        return result

    return increment


def _make_point_loop(variable: Variable, function: Kernel) -> Kernel:
    """A kernel that calls ``function`` once for each point of the batch."""
    is_array = nodes.is_array(variable)

    def loop(*inputs: Any) -> Any:
        size = max(map(len, inputs), default=1)
        try:
            results = [function(*(x[i % len(x)] for x in inputs)) for i in range(size)]
        except InferenceError:
            raise
        except Exception as error:
            # Proposals lie far outside the posterior mass, where an index or a solve may fail.
            name = nodes.describe_op(variable.owner)
            raise UnsupportedGraphError(f"{name} failed at some values: {error}") from error
        if not is_array:
            return results
        if len(set(map(np.shape, results))) > 1:
            raise RaggedBatchError(
                f"the shape of {nodes.describe_op(variable.owner)} depends on unknown values"
            )
        stacked = np.asarray(results[0])[None] if size == 1 else np.stack(results)
        return stacked.astype(get_working_dtype(variable), copy=False)

    return loop


def _make_perform_kernel(variable: Variable) -> Kernel:
    node = variable.owner

    def cast_inputs(inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(node.inputs, inputs, strict=True)
        return [np.asarray(x, v.type.dtype) if nodes.is_array(v) else x for v, x in pairs]

    if isinstance(nodes.get_core_op(node), HasInnerGraph):
        placeholders = [x.type() for x in node.inputs]
        output = node.clone_with_new_inputs(placeholders).outputs[variable.index]
        with guard_graph_construction():
            compiled = pytensor.function(
                placeholders, output, mode="FAST_COMPILE", on_unused_input="ignore"
            )
        return run_serially()(_make_point_loop(variable, lambda *x: compiled(*cast_inputs(x))))

    def run(*inputs: Any) -> Any:
        try:
            return nodes.perform_node(node, cast_inputs(inputs))[variable.index]
        except NotImplementedError:
            raise UnsupportedGraphError(
                f"{nodes.describe_op(node)} has no Python implementation"
            ) from None

    # An op may reuse its own storage in every call, as Blockwise does.
    return run_serially()(_make_point_loop(variable, run))


KERNEL_FACTORIES: dict[type, Callable[[Variable], Kernel | None]] = {
    Elemwise: _make_elemwise,
    DimShuffle: _make_dimshuffle,
    extra_ops.CumOp: _make_accumulation,
    IfElse: _make_branch,
    subtensor.IncSubtensor: _make_increment,
    CheckParameterValue: lambda _: _apply_parameter_check,
    **dict.fromkeys([ScalarFromTensor, TensorFromScalar], lambda _: lambda x: x),
    **dict.fromkeys(REDUCERS, _make_reduction),
    **dict.fromkeys([Dot, MatrixInverse, Cholesky, SolveTriangular], _make_linear_algebra),
}


def find_kernel(variable: Variable) -> Kernel | None:
    """The batched kernel for the node of ``variable``, if it has one."""
    node = variable.owner
    dtypes = {x.type.dtype for x in (*node.inputs, variable) if nodes.is_array(x)}
    if not dtypes <= KERNEL_DTYPES:
        return None
    if isinstance(node.op, Blockwise):
        is_algebra = KERNEL_FACTORIES.get(type(node.op.core_op)) is _make_linear_algebra
        return _make_linear_algebra(variable) if is_algebra else None
    if factory := KERNEL_FACTORIES.get(type(node.op)):
        return factory(variable)
    copied = nodes.get_copied_inputs(node)
    return None if copied is None else _make_gather(variable, copied)


def _find_unbroadcastable_axes(
    node: Apply, inputs: Sequence[Variable]
) -> list[tuple[int, int, int]]:
    """Input index, input axis and output axis, where a length of 1 must not be broadcast."""
    if isinstance(node.op, Alloc):
        axis_count, offset = inputs[0].ndim, node.outputs[0].ndim - inputs[0].ndim
        inputs = inputs[:1]
    elif isinstance(node.op, Elemwise | Blockwise) and len(inputs) > 1:
        is_elemwise = isinstance(node.op, Elemwise)
        axis_count, offset = node.outputs[0].ndim if is_elemwise else node.op.batch_ndim(node), 0
    else:
        return []
    return [
        (index, axis + 1, axis + offset + 1)
        for index, (declared, x) in enumerate(zip(node.inputs, inputs, strict=False))
        for axis in range(axis_count)
        if declared.type.shape[axis] is None and x.type.shape[axis] is None
    ]


def make_kernel(variable: Variable, inputs: Sequence[Variable]) -> Kernel:
    """A function from the batched values of the resolved ``inputs`` to that of ``variable``."""
    node = variable.owner
    kernel = find_kernel(variable) or _make_perform_kernel(variable)
    axes = _find_unbroadcastable_axes(node, inputs)
    if not axes:
        return kernel

    def run_checked(*values: Any) -> Any:
        result = kernel(*values)
        for index, axis, output_axis in axes:
            if values[index].shape[axis] == 1 != result.shape[output_axis]:
                raise UnsupportedGraphError(
                    f"{nodes.describe_op(node)} broadcasts an axis that has length 1 "
                    "only at run time"
                )
        return result

    return run_checked
