"""Labels as JSON."""

import datetime
import math
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from pymc_conjugate.data.labels import decode_categories

_TIME_INDEXES = pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex
_PANDAS_SCALARS = datetime.datetime | datetime.timedelta | pd.Period | pd.Interval
_TEXT_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "uuid": (UUID, str, UUID),
}
"""The type, encoder and decoder of each label that is stored as ``{tag: text}``."""

# A dtype shows a dateutil time zone as the path of its file, which ends in the IANA name.
_DATEUTIL_ZONE = re.compile(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)")


def write_index(index: pd.Index) -> dict[str, Any]:
    """The JSON content for `read_index`. A label of an unsupported type raises `TypeError`."""
    index = decode_categories(index)
    if isinstance(index, pd.MultiIndex):
        return {"levels": [write_index(index.get_level_values(i)) for i in range(index.nlevels)]}
    if isinstance(index, pd.IntervalIndex):
        return {"closed": index.closed, "ends": [*map(write_index, (index.left, index.right))]}
    if isinstance(index, _TIME_INDEXES):
        zone = getattr(index, "tz", None)
        if isinstance(zone, datetime.tzinfo) and (offset := zone.utcoffset(None)) is not None:
            index = index.tz_convert(datetime.timezone(offset))
        return {
            "dtype": _normalize_time_zone(str(index.dtype)),
            "values": index.astype(str).tolist(),
        }
    dtype = str(index.dtype) if isinstance(index.dtype, np.dtype) else None
    return {"dtype": dtype, "values": [_write_label(x) for x in index.tolist()]}


def read_index(content: dict[str, Any]) -> pd.Index:
    if "levels" in content:
        return pd.MultiIndex.from_arrays([read_index(level) for level in content["levels"]])
    if "ends" in content:
        left, right = map(read_index, content["ends"])
        return pd.IntervalIndex.from_arrays(left, right, content["closed"])
    if not isinstance(content["values"], list):
        raise ValueError(f"labels must be a list, but are {content['values']!r:.60}")
    dtype = content["dtype"] and _normalize_time_zone(content["dtype"])
    return pd.Index([*map(_read_label, content["values"])], dtype=dtype, tupleize_cols=False)


def _normalize_time_zone(dtype: str) -> str:
    return _DATEUTIL_ZONE.sub(r"\1", dtype)


def _write_label(label: Any) -> Any:
    if isinstance(label, _PANDAS_SCALARS | np.datetime64 | np.timedelta64):
        if (index := pd.Index([label])).dtype != object:
            return {"index": write_index(index)}
    elif isinstance(label, tuple):
        return {"tuple": [_write_label(part) for part in label]}
    else:
        label = label.item() if isinstance(label, np.generic) else label
        if isinstance(label, str | int | None) or (type(label) is float and math.isfinite(label)):
            return label
        for tag, (label_type, encode, _) in _TEXT_CODECS.items():
            if isinstance(label, label_type):
                return {tag: encode(label)}
    raise TypeError(
        "labels must be text, numbers, times, intervals or tuples of those to be saved, but one "
        f"is {label!r}"
    )


def _read_label(content: Any) -> Any:
    match content:
        case str() | int() | float() | None:
            return content
        case {"index": index}:
            return read_index(index)[0]
        case {"tuple": list(parts)}:
            return tuple(map(_read_label, parts))
        case dict() if len(content) == 1 and (tag := next(iter(content))) in _TEXT_CODECS:
            return _TEXT_CODECS[tag][2](content[tag])
    raise ValueError(f"{content!r:.60} is not a label")
