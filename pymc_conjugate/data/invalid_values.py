"""Reports of invalid values, which can be merged across chunks of data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy

from pymc_conjugate.arrays import is_sparse, is_symbolic


@dataclass(frozen=True)
class InvalidValue:
    """The first invalid value of an argument. ``missing`` counts each argument's NaNs."""

    name: str
    requirement: str
    position: tuple[int, ...]
    formatted_value: str
    core: int = 0
    missing: Mapping[str, int] = field(default_factory=dict)
    column: Any = None
    advice: str = ""
    axis: int | None = None
    """The entry of ``position`` along which the data were split, if any."""

    def shift_rows(self, row_count: int) -> InvalidValue:
        """Return the same report with ``row_count`` rows before its chunk."""
        shifted = (n + row_count * (axis == self.axis) for axis, n in enumerate(self.position))
        return replace(self, position=tuple(shifted))

    def __add__(self, later: InvalidValue) -> InvalidValue:
        if not self.missing or later.axis is None:
            return self
        counts = {name: n + later.missing.get(name, 0) for name, n in self.missing.items()}
        return replace(self, missing={**later.missing, **counts})

    def __str__(self) -> str:
        index = f"[{', '.join(map(str, self.position))}]" if self.position else ""
        column = "" if self.column is None else f", in column {self.column!r},"
        text = f"{self.name} must be {self.requirement}, but {self.name}{index}{column} is "
        if not (count := self.missing.get(self.name)):
            return text + self.formatted_value
        total = f"the first of {count:,} missing values" if count > 1 else "1 missing value"
        return f"{text}{self.formatted_value} ({total}){self.advice}"


class InvalidValueError(ValueError):
    """An argument holds a value outside its domain."""

    @property
    def invalid_value(self) -> InvalidValue:
        return self.args[0]


def find_first_stored_entry(
    matrix: scipy.sparse.csr_array, mask: np.ndarray
) -> tuple[tuple[int, int], float]:
    """The position and value of the first marked entry that a CSR matrix stores."""
    entry = np.argmax(mask)
    row = np.searchsorted(matrix.indptr, entry, side="right") - 1
    return (int(row), int(matrix.indices[entry])), matrix.data[entry]


def find_missing(values: Mapping[str, Any], requirements: Mapping[str, str]) -> InvalidValue | None:
    """The first missing value, if there is one."""
    arrays = {name: x for name, x in values.items() if not is_symbolic(x)}
    masks = {name: np.isnan(x.data if is_sparse(x) else x) for name, x in arrays.items()}
    counts = {name: int(mask.sum()) for name, mask in masks.items() if mask.any()}
    if not counts:
        return None
    name = next(iter(counts))
    position: tuple[int, ...]
    if is_sparse(values[name]):
        position = find_first_stored_entry(values[name], masks[name])[0]
    else:
        position = tuple(map(int, np.unravel_index(np.argmax(masks[name]), masks[name].shape)))
    return InvalidValue(name, requirements[name], position, "nan", missing=counts)
