"""Convert arrays, data frames and sparse matrices to float64, whole or in chunks of rows."""

import sys
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pytensor.tensor as pt
import scipy
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, is_sparse, is_symbolic
from pymc_conjugate.formulas.row_compression import to_dense
from pymc_conjugate.memory import require_memory


@dataclass(frozen=True, eq=False)
class Table:
    """A data frame's columns, stored separately until a chunk of rows is needed as one array."""

    columns: list[np.ndarray]
    height: int
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, len(self.columns)

    def __getitem__(self, index: tuple[Any, ...]) -> Table:
        rows, column_index = (*index, slice(None))[:2]
        columns = [self.columns[i][rows] for i in np.arange(len(self.columns))[column_index]]
        return Table(columns, len(range(self.height)[rows]))

    def to_numpy(self) -> np.ndarray:
        return np.array(self.columns, dtype=float).reshape(self.shape[::-1]).T


def as_frame(value: Any) -> Any:
    """A narwhals frame or series if the value is any library's, else the value itself."""
    if isinstance(value, np.ndarray | float | int | list | Variable):
        return value
    if (arrow := sys.modules.get("pyarrow")) is not None:
        if isinstance(value, arrow.Array):
            value = arrow.chunked_array([value])
        elif isinstance(value, arrow.RecordBatch):
            value = arrow.table(value)
    return nw.from_native(value, allow_series=True, pass_through=True)


def get_arrow_dictionary(column: nw.Series) -> Any:
    """The Arrow chunked array of a dictionary-encoded column; None for any other column."""
    native = column.to_native()
    is_arrow = column.implementation.is_pyarrow()
    if not (is_arrow or isinstance(native.dtype, pd.ArrowDtype)):
        return None
    import pyarrow as pa

    if not pa.types.is_dictionary(native.type if is_arrow else native.dtype.pyarrow_dtype):
        return None
    return native if is_arrow else pa.chunked_array(pa.array(native))


def decode_dictionary(column: nw.Series) -> nw.Series:
    """A column without Arrow's dictionary encoding, whose conversion to NumPy loses nulls."""
    if (encoded := get_arrow_dictionary(column)) is None:
        return column
    return as_frame(encoded.cast(encoded.type.value_type))


def to_lossless_array(column: nw.Series) -> Any:
    """A NumPy or pandas array with the column's nulls, time zone and every integer digit."""
    column = decode_dictionary(column)
    dtype, native = column.dtype, column.to_native()
    if isinstance(native, pd.Series):
        return native.array
    if dtype.is_integer() and (column.null_count() or dtype in (nw.Int128, nw.UInt128)):
        return np.array(column.to_list(), dtype=object)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    return column.to_numpy()


def unwrap_container(name: str, value: Any) -> Any:
    """Real numbers that can be sliced: an array of any real dtype, a CSR matrix or a `Table`.

    Arrays are not copied, so a memory map stays on disk. A tensor becomes a float64 tensor.
    """
    if isinstance(value, Variable) or (isinstance(value, list | tuple) and is_symbolic(*value)):
        return pt.as_tensor(value, allow_xtensor_conversion=True).astype("float64")
    if isinstance(value, Table):
        return value
    if is_sparse(value):
        _require_real_dtype(name, np.empty(0, value.dtype))
        return scipy.sparse.csr_array(value) if value.ndim == 2 else to_dense(value)
    value = as_frame(value)
    if isinstance(value, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect or compute it first")
    if isinstance(value, nw.DataFrame):
        return Table([_unwrap_column(name, column) for column in value.iter_columns()], len(value))
    if isinstance(value, nw.Series):
        return _unwrap_column(name, value)
    if isinstance(value, xr.DataArray):
        value = value.values
    # ``np.asarray`` would drop the masks of a list's rows too.
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else {type(value)}
    is_masked = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
    try:
        array = np.ma.asanyarray(value) if is_masked else np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    return _require_real_dtype(name, array)


def _unwrap_column(name: str, column: nw.Series) -> np.ndarray:
    is_named = column.name not in (None, "")
    subject = f"column {column.name!r}" if is_named else "it"
    if column.implementation.is_polars() and column.dtype in (nw.Int128, nw.UInt128):
        column = column.cast(nw.Float64)
    return _require_real_dtype(name, decode_dictionary(column).to_numpy(), subject)


def _require_real_dtype(name: str, array: np.ndarray, subject: str = "it") -> np.ndarray:
    kind = array.dtype.kind
    if kind in "biuf":
        return array
    description = {"U": "text", "S": "text", "T": "text", "M": "dates", "m": "durations"}.get(kind)
    if kind == "O":
        is_present = ~(pd.isna(array) | np.ma.getmaskarray(array))
        values = np.asarray(array)[is_present]
        # Converting first would read text such as "1.5" as a number.
        invalid_types = [
            t for t in set(map(type, values)) if not issubclass(t, Real | Decimal | np.bool_)
        ]
        if not invalid_types:
            converted = np.full(array.shape, np.nan)
            converted[is_present] = values
            return converted
        example = next(x for x in values if type(x) in invalid_types)
        description = "text" if isinstance(example, str | bytes) else type(example).__name__
        description += f" such as {repr(example)[:60]}"
    raise TypeError(
        f"{name} must be an array of real numbers, but {subject} holds {description or array.dtype}"
    )


def to_float(value: Any, *, keep_sparse: bool = False) -> Array:
    """Convert a result of `unwrap_container` to float64, with NaN for missing values."""
    if isinstance(value, Variable):
        return value
    if is_sparse(value):
        return value.astype(float, copy=False) if keep_sparse else to_dense(value.astype(float))
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    require_memory(f"a float64 copy of data of shape {value.shape}", *value.shape)
    if isinstance(value, Table):
        return value.to_numpy()
    return np.asarray(np.ma.filled(value.astype(float), np.nan))


def as_float(name: str, value: Any) -> Array:
    """A float64 array, or a float64 tensor if the value is symbolic."""
    return to_float(unwrap_container(name, value))
