"""Merge the results of consecutive chunks of rows, in one process or with Dask."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_conjugate.data.invalid_values import InvalidValue, InvalidValueError
from pymc_conjugate.data.labels import describe_shuffled_rows, get_row_labels
from pymc_conjugate.data.statistics import Statistics

_FAN_IN = 8


@dataclass(frozen=True)
class ChunkResult:
    """The statistics of some consecutive rows, or their first invalid value.

    ``label_checksums`` has an entry for each two arguments whose row labels differ in some
    partition: the difference of the sums of their hashes. If that is zero over all partitions,
    the two have the same labels in different orders.
    """

    rows: int
    result: Statistics | InvalidValue
    label_checksums: Mapping[tuple[str, str], int] = field(default_factory=dict)

    def __add__(self, later: ChunkResult) -> ChunkResult:
        left, right = self.result, later.result
        result: Statistics | InvalidValue
        if isinstance(left, InvalidValue):
            result = left + right if isinstance(right, InvalidValue) else left
        else:
            result = (
                right.shift_rows(self.rows) if isinstance(right, InvalidValue) else left + right
            )
        checksums = dict(self.label_checksums)
        for names, checksum in later.label_checksums.items():
            checksums[names] = checksums.get(names, 0) + checksum
        return ChunkResult(self.rows + later.rows, result, checksums)

    def get_statistics(self) -> Statistics:
        for names, checksum in self.label_checksums.items():
            if checksum % 2**64 == 0:
                raise ValueError(describe_shuffled_rows(*names))
        if isinstance(self.result, InvalidValue):
            raise InvalidValueError(self.result)
        return self.result


def merge_chunks(results: Iterable[ChunkResult]) -> ChunkResult:
    """Merge chunks pairwise as they arrive, so that memory is logarithmic in their number."""
    pending: list[ChunkResult] = []
    for count, chunk in enumerate(results, start=1):
        for _ in range((count & -count).bit_length() - 1):
            chunk = pending.pop() + chunk
        pending.append(chunk)
    return sum(pending[1:], pending[0])


def is_dask(value: Any) -> bool:
    dask = sys.modules.get("dask")
    return dask is not None and dask.is_dask_collection(value)


def merge_with_dask(
    reduce: Callable[[dict[str, Any]], ChunkResult],
    data: Mapping[str, Any],
    by_row: Collection[str],
    progressbar: bool,
) -> ChunkResult:
    """Reduce each partition where it lives, and merge the results in a tree."""
    import dask
    from dask.diagnostics import ProgressBar

    (shared,) = dask.compute({name: None if name in by_row else x for name, x in data.items()})
    task = dask.delayed(partial(_reduce_partition, reduce, shared), traverse=False)
    results = [task(x) for x in _split_partitions({name: data[name] for name in by_row})]
    while len(results) > 1:
        starts = range(0, len(results), _FAN_IN)
        results = [dask.delayed(merge_chunks)(results[start : start + _FAN_IN]) for start in starts]
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if client is None or not hasattr(client, "submit"):
        with ProgressBar(minimum=0, out=sys.stderr) if progressbar else nullcontext():
            return results[0].compute()
    from distributed import progress

    future = client.compute(results[0])
    if progressbar:
        progress(future, notebook=False)
    return future.result()


def _reduce_partition(
    reduce: Callable[[dict[str, Any]], ChunkResult], shared: dict[str, Any], split: dict[str, Any]
) -> ChunkResult:
    lengths = {name: x.shape[0] for name, x in split.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"partitions must hold the same rows, but one has the lengths {lengths}")
    result = reduce({name: split.get(name, x) for name, x in shared.items()}).result
    if isinstance(result, InvalidValue):
        result = replace(result, axis=0 if result.name in split else None)
    rows = {name: index for name, x in split.items() if (index := get_row_labels(x)) is not None}
    checksums = {
        (first, second): _hash_labels(rows[first]) - _hash_labels(rows[second])
        for first, second in itertools.combinations(rows, 2)
        if not rows[first].equals(rows[second])
    }
    return ChunkResult(max(lengths.values()), result, checksums)


def _hash_labels(labels: pd.Index) -> int:
    """A 64-bit hash that does not depend on the order of ``labels``."""
    return int(pd.util.hash_pandas_object(labels).to_numpy().sum())


def _split_partitions(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Split arguments that have one entry per row into the same blocks of rows."""
    import dask

    lazy = {name: x for name, x in data.items() if is_dask(x)}
    # Only whole rows can be reduced. The first axis of a frame has no known lengths.
    arrays = {
        name: _rechunk(x, dict.fromkeys(range(1, x.ndim), -1))
        for name, x in lazy.items()
        if hasattr(x, "chunks")
    }
    splits = [x.chunks[0] for x in arrays.values() if np.isfinite(x.shape[0])]
    if len(splits) == len(lazy):
        if len({x.shape[0] for x in data.values()}) > 1:
            lengths = {name: x.shape[0] for name, x in data.items()}
            raise ValueError(f"the arguments must have the same rows, but have {lengths}")
        split = max(splits, key=len)
        arrays = {name: _rechunk(x, {0: split}) for name, x in arrays.items()}
        blocks = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *split]))]
    elif eager := sorted(data.keys() - lazy.keys()):
        raise ValueError(f"{eager} must be partitioned like {sorted(lazy)}; put them in one frame")
    partitions = {}
    for name, x in {**data, **arrays}.items():
        if isinstance(x, xr.DataArray) and name in lazy:
            partitions[name] = [dask.delayed(x[rows]) for rows in blocks]
        elif name in lazy:
            # Optimised apart, columns of one frame would each read it again.
            delayed = x.to_delayed(optimize_graph=False)
            partitions[name] = delayed if isinstance(delayed, list) else list(delayed.ravel())
        else:
            sliced = getattr(x, "iloc", x)
            partitions[name] = [dask.delayed(sliced[rows], traverse=False) for rows in blocks]
    if len({len(x) for x in partitions.values()}) > 1:
        counts = {name: len(x) for name, x in partitions.items()}
        raise ValueError(f"the arguments must have the same partitions, but have {counts}")
    return [
        dict(zip(partitions, row, strict=True)) for row in zip(*partitions.values(), strict=True)
    ]


def _rechunk(x: Any, chunks: dict[int, Any]) -> Any:
    if isinstance(x, xr.DataArray):
        return x.chunk({x.dims[axis]: size for axis, size in chunks.items()})
    return x.rechunk(chunks)
