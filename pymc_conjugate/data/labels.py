"""Extract column names, categories and group labels, and align data by them."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.extensions import ExtensionArray

from pymc_conjugate.arrays import Array, Shape, is_broadcastable, is_symbolic
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.coerce import (
    Table,
    as_frame,
    get_arrow_dictionary,
    to_lossless_array,
    unwrap_container,
)
from pymc_conjugate.data.dims import (
    BATCH,
    Dims,
    get_dim_labels,
    has_dims,
    is_permutation,
    list_batch_axes,
    match_dims,
)

type Labels = Mapping[str, pd.Index]
"""The labels along each core or batch axis that has any. See `is_default_index`."""

_UNLABELLED_TYPES = np.ndarray, float, int, list


class AlignedArguments(NamedTuple):
    """Unwrapped arguments in the order of ``labels``, the column names of each, and their dims."""

    values: dict[str, Array]
    labels: dict[str, pd.Index]
    columns: dict[str, Any]
    dims: Dims


def as_index(labels: Any) -> pd.Index:
    """Convert labels from any container to a pandas index."""
    index = pd.Index(np.asarray(labels, dtype=_get_lossless_dtype(labels))).infer_objects()
    return pd.to_datetime(index) if index.inferred_type == "date" else index


def _get_lossless_dtype(labels: Any) -> type | None:
    """The NumPy dtype to convert to: ``object``, unless ``labels`` has a NumPy dtype already."""
    return None if isinstance(getattr(labels, "dtype", None), np.dtype) else object


def decode_categories(index: pd.Index) -> pd.Index:
    """A categorical index as a plain index of its values, and any other index unchanged."""
    return pd.Index(np.asarray(index)) if isinstance(index, pd.CategoricalIndex) else index


def find_permutation(
    name: str, actual: pd.Index, expected: pd.Index, noun: str = "columns"
) -> np.ndarray | None:
    """Return the index in ``actual`` of each ``expected`` label, or None if they are equal."""
    if actual.equals(expected):
        return None
    actual, expected = decode_categories(actual), decode_categories(expected)
    missing, extra = (
        expected.difference(actual, sort=False),
        actual.difference(expected, sort=False),
    )
    repeated = pd.Index([*actual[actual.duplicated()], *expected[expected.duplicated()]])
    problems = {"missing": missing, "extra": extra, "repeated": repeated}
    if descriptions := [f"{word} {_format_labels(x)}" for word, x in problems.items() if len(x)]:
        raise ValueError(
            f"{name} must have the {noun} {_format_labels(expected)}: {'; '.join(descriptions)}"
        )
    return actual.get_indexer(expected)


def is_default_index(index: pd.Index) -> bool:
    """Whether labels are 0, 1, 2 and so on, which may be names or only pandas' default."""
    return index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))


def drop_default_indexes(labels: Labels) -> dict[str, pd.Index]:
    """Return the labels without those that are only 0, 1, 2 and so on."""
    return {axis: index for axis, index in labels.items() if not is_default_index(index)}


def reconcile_labels(
    name: str, actual: pd.Index, known: pd.Index | None, noun: str = "columns"
) -> tuple[np.ndarray | None, pd.Index]:
    """Return the permutation that aligns an axis with ``known``, and the axis's labels."""
    if known is None:
        return None, actual
    if (is_default_index(actual) or is_default_index(known)) and not actual.isin(known).any():
        return None, actual if is_default_index(known) else known
    return find_permutation(name, actual, known, noun), known


def _format_labels(labels: pd.Index) -> str:
    return str(labels[:10].tolist()) + (f" and {len(labels) - 10:,} more" * (len(labels) > 10))


def align_arguments(
    declared: Mapping[str, Argument],
    arguments: Mapping[str, Any],
    known: Labels,
    sizes: Mapping[str, Any] | None = None,
    batch: Shape | None = None,
    unread: Collection[str] = (),
    dims: Dims | None = None,
    observed: str | None = None,
) -> AlignedArguments:
    """Unwrap arguments, and put labelled axes in the order of the labels first seen.

    ``sizes``, ``batch`` and ``dims`` are those of the pair that gets the data, and None for a new
    prior. Arguments named in ``unread`` are aligned, but stay in their containers. For
    ``observed``, see `match_dims`.
    """
    arguments = {name: _stack_series(name, x) for name, x in arguments.items()}
    if any(isinstance(x, xr.Dataset) or has_dims(x) for x in arguments.values()):
        arguments, dims = match_dims(
            declared, arguments, dims or {}, drop_default_indexes(known), batch, observed
        )
        arguments = _match_inner_rows(declared, arguments)
    arguments = _match_frame(declared, arguments)
    values, labels, columns, rows = {}, dict(known), {}, {}
    for name, raw in arguments.items():
        argument = declared[name]
        if isinstance(raw, _UNLABELLED_TYPES) and not argument.category_axis and name not in unread:
            values[name] = unwrap_container(name, raw)
            continue
        if (index := get_row_labels(raw)) is not None:
            rows[name] = index
        if name in unread:
            values[name] = raw
            continue
        frame, encoded = as_frame(raw), raw
        if (
            argument.category_axis
            and sizes is not None
            and not is_symbolic(raw, sizes[argument.category_axis])
        ):
            encoded = _encode_categories(
                name, raw, labels, argument.category_axis, sizes[argument.category_axis]
            )
        value = unwrap_container(name, encoded)
        names: list[Any]
        if isinstance(value, Table) and value.shape[1] == 1 and not argument.core and not batch:
            value, names, columns[name] = value.columns[0], [None], frame.columns[0]
        else:
            names = get_axis_labels(raw, value.ndim)
        if isinstance(frame, nw.Series) and frame.name != "":
            columns[name] = frame.name
        if index is not None and isinstance(value, Table):
            _check_frame_orientation(name, argument, raw, labels)
        axes = _find_labelled_axes(argument, value, names, labels, sizes, batch)
        core_start = value.ndim - len(argument.get_core_axes(value))
        for axis in range(max(core_start, 1), value.ndim):
            if axis not in axes and names[axis] is not None:
                # A core axis that the pair lacks, as in LinearGaussian's data, holds rows too.
                rows[f"axis {axis} of {name}"] = names[axis]
        for axis, key in reversed(axes.items()):
            axis_labels = names[axis]
            default_index = pd.RangeIndex(len(axis_labels))
            if (
                key not in labels
                and isinstance(value, Table)
                and default_index.isin(axis_labels).all()
            ):
                labels[key] = default_index
            if is_default_index(axis_labels) and len(axis_labels) != len(
                labels.get(key, axis_labels)
            ):
                # Either it broadcasts, or `validate_shapes` gives the better message.
                continue
            order, labels[key] = reconcile_labels(name, axis_labels, labels.get(key))
            if order is not None:
                value = value.to_numpy() if isinstance(value, Table) and not axis else value
                skipped: tuple[Any, ...] = (slice(None),) * axis
                value = value[(*skipped, order)]
            if axis == 0 and not key.startswith(BATCH):
                rows.pop(name, None)
            elif axis == 0 and order is not None:
                rows[name] = labels[key]
            if axis == value.ndim - 1 and not is_default_index(labels[key]):
                columns[name] = labels[key]
        values[name] = value
    if sizes is not None:
        _check_row_order(rows)
    if labels and batch is not None:
        labels = drop_unmatched_batch_labels(labels, batch)
    return AlignedArguments(values, labels, columns, dims or {})


def drop_unmatched_batch_labels(labels: Labels, batch: Shape) -> dict[str, pd.Index]:
    """The labels without those of axes that the batch lacks, or has with another length."""
    lengths = dict(zip(list_batch_axes(len(batch)), batch, strict=True))
    return {
        key: index
        for key, index in labels.items()
        if not key.startswith(BATCH)
        or is_symbolic(lengths.get(key))
        or lengths.get(key) == len(index)
    }


def is_labelled(value: Any) -> bool:
    """Whether a value is in a container that can have labels or dimension names."""
    return has_dims(value) or isinstance(as_frame(value), nw.Series | nw.DataFrame | xr.Dataset)


def get_axis_labels(raw: Any, ndim: int) -> list[Any]:
    """The labels of each axis of a container, with None for an axis that has none."""
    if has_dims(raw):
        return [get_dim_labels(raw, dim) for dim in raw.dims]
    if isinstance(raw, pd.Series | pd.DataFrame):
        return list(raw.axes)
    if isinstance(frame := as_frame(raw), nw.DataFrame):
        return [None, pd.Index(frame.columns)]
    return [None] * ndim


def get_row_labels(raw: Any) -> pd.Index | None:
    """The labels of the first axis of a container, if it has any."""
    if isinstance(raw, pd.Series | pd.DataFrame):
        return raw.index
    return get_dim_labels(raw, raw.dims[0]) if has_dims(raw) and raw.ndim else None


def _find_labelled_axes(
    argument: Argument,
    value: Array,
    names: list[Any],
    labels: Labels,
    sizes: Mapping[str, Any] | None,
    batch: Shape | None,
) -> dict[int, str]:
    """The key of each axis of ``value`` whose ``names`` label a core or batch axis of the pair."""
    core = argument.get_core_axes(value)
    rank, axes = value.ndim - len(core), {}
    if rank < 0 or all(axis_labels is None for axis_labels in names):
        return {}
    for axis, key in enumerate([*list_batch_axes(rank), *core]):
        if (axis_labels := names[axis]) is None:
            continue
        if axis >= rank:
            is_matched = sizes is None or key in sizes
        elif isinstance(value, Table) and axis == 1:
            is_matched = True
        else:
            is_batched = batch is None or (
                rank - axis <= len(batch) and not is_broadcastable(batch[axis - rank])
            )
            is_matched = is_batched and not _is_positional_index(axis_labels, labels.get(key))
        if is_matched:
            axes[axis] = key
    return axes


def _check_frame_orientation(
    name: str, argument: Argument, frame: pd.DataFrame, labels: Labels
) -> None:
    """Default column numbers would go by position, although the index has the columns' labels."""
    known = drop_default_indexes(labels).get(argument.core or BATCH)
    if known is not None and is_default_index(frame.columns) and is_permutation(frame.index, known):
        raise ValueError(
            f"{name} has the labels {_format_labels(known)} as its index, but they must be its "
            "columns; transpose it"
        )


def _is_positional_index(index: pd.Index, known: pd.Index | None) -> bool:
    """Whether integer labels match no known member, as after slicing a longer frame."""
    if index.dtype.kind not in "iu":
        return False
    return len(index) == 1 or (known is not None and not index.isin(known).any())


def _stack_series(name: str, value: Any) -> Any:
    """A list of labelled rows as a frame. NumPy would stack them by position."""
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], pd.Series)):
        return value
    for row in value:
        find_permutation(name, pd.Series(row).index, value[0].index)
    return pd.DataFrame(list(value)).reset_index(drop=True)


def _match_frame(declared: Mapping[str, Argument], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Align each series with the rows or the columns of a frame of scalars, by its labels."""
    scalars = {name: as_frame(x) for name, x in arguments.items() if not declared[name].core}
    frames = (x for x in scalars.values() if isinstance(x, nw.DataFrame) and x.shape[1] > 1)
    matched, frame = dict(arguments), next(frames, None)
    if frame is None:
        return matched
    rows, columns = nw.maybe_get_index(frame), pd.Index(frame.columns)
    for name, x in scalars.items():
        if not isinstance(x, nw.Series):
            continue
        index = nw.maybe_get_index(x)
        has_rows = len(x) == len(frame) and (index is None or rows is None or index.equals(rows))
        if has_rows and (index is None or not columns.isin(index).all()):
            array = to_lossless_array(x)
            matched[name] = np.asarray(array, _get_lossless_dtype(array))[:, None]
        elif index is not None and not _is_positional_index(index, columns):
            order = find_permutation(name, index, columns)
            matched[name] = arguments[name] if order is None else arguments[name].iloc[order]
    return matched


def _match_inner_rows(
    declared: Mapping[str, Argument], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Align xarray arguments along each dimension of repeated observations but the first."""
    matched = dict(arguments)
    arrays = {name: x for name, x in arguments.items() if isinstance(x, xr.DataArray)}
    leading = {k: x.dims[: x.ndim - len(declared[k].get_core_axes(x))] for k, x in arrays.items()}
    inner_dims = max(leading.values(), key=len, default=())[1:]
    indexes: dict[Any, pd.Index] = {}
    for name, x in arrays.items():
        for dim in x.indexes.keys() & set(inner_dims):
            order = find_permutation(name, x.indexes[dim], indexes.setdefault(dim, x.indexes[dim]))
            if order is not None:
                matched[name] = matched[name].isel({dim: order})
    return matched


def describe_shuffled_rows(first: str, second: str) -> str:
    return (
        f"{first} and {second} have the same row labels in different orders; "
        "put them in one order, or drop the labels to pair rows by position"
    )


def _check_row_order(rows: Mapping[str, pd.Index]) -> None:
    """Reject row labels that are permutations of each other, since rows pair by position."""
    for (first, other), (name, index) in itertools.combinations(rows.items(), 2):
        if len(index) == len(other) and not index.equals(other) and index.isin(other).all():
            raise ValueError(describe_shuffled_rows(first, name))


def _encode_categories(
    name: str, raw: Any, labels: dict[str, pd.Index], letter: str, size: int
) -> Any:
    """Convert category labels to integer codes, and add new categories to ``labels``."""
    series = _as_column(raw)
    categories = drop_default_indexes(labels).get(letter)
    if categories is None:
        # Numbers are positions in any container, unless the prior has named its categories.
        if (categories := get_categories(series)) is None or categories.dtype.kind in "biuf":
            return raw
        if len(categories) != size:
            raise ValueError(
                f"{name} has the categories {_format_labels(categories)}, but the prior has "
                f"{size}; name the prior's by giving it as a pandas Series"
            )
        labels[letter] = categories
    values = as_labels(series)
    codes, unique_labels = factorize(values)
    if unique_labels.dtype.kind in "iuf" and categories.dtype.kind not in "iuf":
        return raw
    indices = categories.get_indexer(unique_labels)
    if (indices < 0).any():
        unknown = _format_labels(unique_labels[indices < 0])
        raise ValueError(f"{name} must be among {_format_labels(categories)}, but holds {unknown}")
    return np.append(indices, np.nan)[codes]


def get_categories(series: Any) -> pd.Index | None:
    """The categories of a categorical narwhals series, and None for anything else."""
    if not isinstance(series, nw.Series):
        return None
    if (encoded := get_arrow_dictionary(series)) is not None:
        chunks = encoded.unify_dictionaries().chunks
        dictionary = chunks[0].dictionary.drop_null().to_pylist() if chunks else []
        # An unordered dictionary lists its values in order of appearance.
        return as_index(dictionary) if encoded.type.ordered else sort_labels(as_index(dictionary))
    if isinstance(series.dtype, nw.Enum):
        return as_index(list(series.dtype.categories))
    if series.dtype != nw.Categorical:
        return None
    if series.implementation.is_pandas_like():
        return as_index(series.to_native().cat.categories)
    # Other libraries share one pool of categories between columns, in no fixed order.
    return factorize(series)[1]


def _as_column(raw: Any) -> Any:
    """`as_frame`, extended to pandas' indexes and arrays, whose dtypes NumPy may lack."""
    if isinstance(raw, xr.DataArray) and not isinstance(raw.dtype, np.dtype):
        raw = raw.to_index()
    if isinstance(raw, pd.MultiIndex):
        raw = raw.to_flat_index()
    return as_frame(pd.Series(raw) if isinstance(raw, pd.Index | ExtensionArray) else raw)


def as_labels(raw: Any) -> Any:
    """Labels that can be sliced: a narwhals series or an array."""
    labels = _as_column(raw)
    if isinstance(labels, nw.DataFrame):
        if len(labels.columns) != 1:
            raise ValueError(f"labels must be one column, but there are {labels.columns}")
        return labels[:, 0]
    if isinstance(labels, nw.Series | np.ndarray):
        return labels
    # Without a dtype, NumPy would turn a list's numbers and NaN into text beside other text.
    return np.asarray(labels, dtype=None if hasattr(labels, "dtype") else object)


def factorize(labels: Any) -> tuple[np.ndarray, pd.Index]:
    """Return each label's index in the sorted unique labels (-1 if missing), and those labels."""
    if isinstance(labels, nw.Series):
        labels = to_lossless_array(labels)
    if isinstance(labels, np.ma.MaskedArray):
        labels = np.where(np.ma.getmaskarray(labels), np.array(None), labels.data)
    codes, uniques = pd.factorize(labels.ravel())
    unique_labels = as_index(uniques)
    ordered = sort_labels(unique_labels)
    return np.append(ordered.get_indexer(unique_labels), -1)[codes].reshape(labels.shape), ordered


def sort_labels(labels: pd.Index) -> pd.Index:
    try:
        return labels.sort_values()
    except TypeError:
        raise TypeError(
            f"labels must be of one type, but there are {_format_labels(labels)}"
        ) from None
