"""Array types and functions for formulas that run on both NumPy and PyTensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeIs, overload

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise


class Tensor(Protocol):
    """The operations of a PyTensor variable that shared formulas may use.

    PyTensor's own annotations reject correct graph code, so mypy checks against this instead. A
    tensor has no item assignment, ``len`` or iteration: code that needs them takes ``np.ndarray``.
    """

    owner: Any
    type: Any
    dtype: Any
    shape: Any
    size: Any
    ndim: int
    T: Tensor
    mT: Tensor

    def __array__(self) -> np.ndarray:
        """Raise `TypeError`. Branches that call NumPy must first exclude `is_symbolic` values."""

    def __getitem__(self, index: Any, /) -> Tensor: ...
    def __neg__(self) -> Tensor: ...
    def __abs__(self) -> Tensor: ...
    def __invert__(self) -> Tensor: ...
    def __add__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __radd__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __sub__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __rsub__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __mul__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __rmul__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __truediv__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __rtruediv__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __floordiv__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __mod__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __pow__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __rpow__(self, other: ArrayOrFloat, /) -> Tensor: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...
    def __ge__(self, other: Any, /) -> Any: ...
    def __matmul__(self, other: Array, /) -> Tensor: ...
    def __rmatmul__(self, other: Array, /) -> Tensor: ...
    def __and__(self, other: Array, /) -> Tensor: ...
    def __rand__(self, other: Array, /) -> Tensor: ...
    def __or__(self, other: Array, /) -> Tensor: ...
    def __ror__(self, other: Array, /) -> Tensor: ...
    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...
    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...
    def max(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...
    def min(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...
    def all(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...
    def any(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...
    def cumsum(self, axis: int | None = None) -> Tensor: ...
    def astype(self, dtype: Any, /) -> Tensor: ...
    def reshape(self, shape: Any, /) -> Tensor: ...
    def ravel(self) -> Tensor: ...
    def squeeze(self, axis: Any = None) -> Tensor: ...
    def take(self, indices: Any, axis: int | None = None) -> Tensor: ...
    def transpose(self, *axes: Any) -> Tensor: ...


type Array = np.ndarray | Tensor
"""A NumPy array or a PyTensor variable. mypy checks each operation against both."""

type ArrayOrFloat = Array | float
"""An `Array` or a scalar, for elementwise arithmetic."""

type Shape = tuple[Any, ...]
"""Axis lengths, each an integer or a PyTensor scalar."""


@dataclass(frozen=True, eq=False)
class Record:
    """An immutable tuple of arrays with named fields. It is symbolic if any field is."""

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getattribute__, self.__match_args__)


class NumPyNamespace:
    """NumPy, plus the functions that it lacks or names differently from PyTensor."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(np, name)
        setattr(self, name, function)
        return function

    def gammaln(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.gammaln(x)

    def xlogy(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if np.size(y) > 500 and np.min(y) > 0 and np.max(y) < np.inf:
            return x * np.log(y)  # Several times as fast.
        return scipy.special.xlogy(x, y)

    def cholesky(self, matrix: np.ndarray) -> np.ndarray:
        """Return lower factors, or NaN (as PyTensor does) if not positive definite."""
        if matrix.shape[-2:] == (1, 1):  # NumPy calls LAPACK once per matrix.
            return np.sqrt(np.where(matrix > 0, matrix, np.nan))
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            if matrix.ndim == 2:
                return np.full(matrix.shape, np.nan)
            size = matrix.shape[-1]
            if size <= 32 and matrix.size > 2 * size**3:
                return _factor_by_columns(matrix)
            return np.stack([self.cholesky(member) for member in matrix])

    def qr(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.qr(matrix)

    def solve_triangular(self, matrix: np.ndarray, rhs: np.ndarray, *, lower: bool) -> np.ndarray:
        size = matrix.shape[-1]
        if matrix.ndim == rhs.ndim == 2 and rhs.size and matrix.dtype == rhs.dtype == float:
            solution, singular = scipy.linalg.lapack.dtrtrs(matrix, rhs, lower)
            if not singular:
                return solution
        batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
        if matrix.size == size**2 and rhs.size:
            # The batch shares one matrix, so one LAPACK call solves every system.
            columns = np.moveaxis(np.broadcast_to(rhs, batch + rhs.shape[-2:]), -2, 0)
            solution = scipy.linalg.solve_triangular(
                matrix.reshape(size, size), columns.reshape(size, -1), lower=lower,
                check_finite=False,
            )  # fmt: skip
            return np.moveaxis(solution.reshape(columns.shape), 0, -2)
        is_paired = matrix.ndim == rhs.ndim == 3 and len(matrix) == len(rhs)
        if is_paired and size > min(len(matrix) / 2, 30) and rhs.size:
            # SciPy's wrapper takes ten times as long as each solve. Transposing avoids a copy.
            solve, is_transposed = scipy.linalg.lapack.dtrtrs, matrix.flags.c_contiguous
            pairs = zip(matrix.mT if is_transposed else matrix, rhs, strict=True)
            results = [solve(a, b, lower != is_transposed, is_transposed) for a, b in pairs]
            if not any(singular for _, singular in results):
                return np.array([solution for solution, _ in results], dtype=float)
        if size > np.prod(batch) and rhs.size:
            return scipy.linalg.solve_triangular(matrix, rhs, lower=lower, check_finite=False)
        # SciPy loops over the batch in Python; for many small systems, loop over rows instead.
        solution = np.array(np.broadcast_to(rhs, batch + rhs.shape[-2:]), dtype=float)
        for row in range(size) if lower else reversed(range(size)):
            solved_rows = slice(0, row) if lower else slice(row + 1, size)
            solution[..., row, :] -= np.einsum(
                "...k,...kj->...j", matrix[..., row, solved_rows], solution[..., solved_rows, :]
            )
            solution[..., row, :] /= matrix[..., row, row, None]
        return solution


def _factor_by_columns(matrices: np.ndarray) -> np.ndarray:
    """Cholesky factors of many small matrices, with NaN for each that is not positive definite."""
    factors = np.array(np.moveaxis(matrices, (-2, -1), (0, 1)), dtype=float, order="C")
    with np.errstate(all="ignore"):
        for j in range(len(factors)):
            factors[j:, j] -= np.einsum("ik...,k...->i...", factors[j:, :j], factors[j, :j])
            factors[j:, j] /= np.sqrt(factors[j, j])
            factors[:j, j] = 0.0
    # A pivot that is not positive makes every later one NaN.
    factors[:, :, np.isnan(factors[-1, -1])] = np.nan
    return np.ascontiguousarray(np.moveaxis(factors, (0, 1), (-2, -1)))


class _TallQR(pt.linalg.QR):
    """QR of a tall or square matrix. PyTensor's gradient fails unless the shape is static."""

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Array]:
        q, r = outputs
        dq, dr = (
            x.zeros_like() if isinstance(dx.type, DisconnectedType) else dx
            for x, dx in zip(outputs, cotangents, strict=True)
        )
        inner = r @ dr.mT - dq.mT @ q
        # Not ``pt.tril``, whose ``arange`` JAX refuses for a length that is not static.
        row = pt.ones_like(inner).cumsum(axis=0)
        numerator = dq + q @ pt.where(row >= row.mT, inner, inner.mT)
        return [pt.linalg.solve_triangular(r, numerator.mT, lower=False).mT]


class PyTensorNamespace:
    """The functions of `NumPyNamespace`, for tensors."""

    def __getattr__(self, name: str) -> Any:
        return getattr(pt, name)

    def xlogy(self, x: Array, y: Array) -> Array:
        return x * pt.log(pt.where(pt.eq(x, 0), 1.0, y))

    def equal(self, x: Array, y: Array) -> Array:
        return pt.eq(x, y)

    def isfinite(self, x: Array) -> Array:
        return pt.abs(x) < np.inf

    def cholesky(self, matrix: Array) -> Array:
        return pt.linalg.cholesky(matrix)

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        q, r = Blockwise(_TallQR(mode="economic"))(matrix)
        width = pt.as_tensor(matrix).type.shape[-1]
        return specify_core_shape(q, (width,)), specify_core_shape(r, (width, width))

    def solve_triangular(self, matrix: Array, rhs: Array, *, lower: bool) -> Array:
        return pt.linalg.solve_triangular(matrix, rhs, lower=lower, b_ndim=2)


NUMPY = NumPyNamespace()
PYTENSOR = PyTensorNamespace()
_NUMERIC_TYPES = frozenset({np.ndarray, np.float64, float, int})


@overload
def is_symbolic(value: ArrayOrFloat, /) -> TypeIs[Tensor]: ...
@overload
def is_symbolic(*values: object) -> bool: ...
def is_symbolic(*values: Any) -> bool:
    """Whether any value is a PyTensor variable, or a tuple or record that holds one."""
    for value in values:
        if type(value) in _NUMERIC_TYPES:
            continue
        if isinstance(value, Variable):
            return True
        if isinstance(value, (tuple, Record)) and is_symbolic(*value):
            return True
    return False


def is_sparse(value: object) -> bool:
    """Whether a value is one of SciPy's sparse arrays or matrices."""
    return type(value) not in _NUMERIC_TYPES and scipy.sparse.issparse(value)


def get_namespace(*values: Any) -> Any:
    """Return the PyTensor namespace if any value is symbolic, and otherwise NumPy's."""
    return PYTENSOR if is_symbolic(*values) else NUMPY


def get_shape(x: ArrayOrFloat) -> Shape:
    """Return the shape, with a Python integer for each static length."""
    if not isinstance(x, Variable):
        return np.shape(x)
    return tuple(x.shape[axis] if n is None else n for axis, n in enumerate(x.type.shape))


def specify_core_shape(x: Array, core: Shape) -> Array:
    """Assert the static lengths in ``core`` on a tensor's last axes. JAX needs them."""
    if not isinstance(x, Variable):
        return x
    static_lengths = [None if isinstance(n, Variable) else n for n in core]
    return pt.specify_shape(x, [*[None] * (x.ndim - len(core)), *static_lengths])


def is_broadcastable(length: Any) -> bool:
    """Whether ``length`` is statically 1, which is PyTensor's condition for broadcasting."""
    return not isinstance(length, Variable) and length == 1


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Apply NumPy's broadcasting rule to shapes that may hold symbolic lengths."""
    if not is_symbolic(*shapes):
        return np.broadcast_shapes(*shapes)
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        lengths = [s[axis] for s in shapes if len(s) >= -axis and not is_broadcastable(s[axis])]
        static_lengths = [(n,) for n in lengths if not isinstance(n, Variable)]
        result.append(
            np.broadcast_shapes(*static_lengths)[0] if static_lengths else next(iter(lengths), 1)
        )
    return tuple(result)


@overload
def broadcast_to(x: np.ndarray | float, shape: tuple[int, ...]) -> np.ndarray: ...
@overload
def broadcast_to(x: ArrayOrFloat, shape: Shape) -> Array: ...
def broadcast_to(x: Any, shape: Shape) -> Array:
    return get_namespace(x, shape).broadcast_to(x, shape)


@overload
def append_axes(x: np.ndarray | float, axes: int) -> np.ndarray: ...
@overload
def append_axes(x: ArrayOrFloat, axes: int) -> Array: ...
def append_axes(x: Any, axes: int) -> Array:
    """Append axes of length one, so that a batch of scalars scales vectors or matrices."""
    if not axes:
        return x
    return (x if isinstance(x, Variable) else np.asarray(x))[(..., *[None] * axes)]


@overload
def pad_after_batch(x: np.ndarray, axes: int) -> np.ndarray: ...
@overload
def pad_after_batch(x: Array, axes: int) -> Array: ...
def pad_after_batch(x: Array, axes: int) -> Array:
    """Insert axes of length 1 after the batch axis, until ``axes`` axes follow it."""
    return x[(slice(None), *[None] * (axes + 1 - x.ndim))]
