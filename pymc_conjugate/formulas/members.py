"""Select, scatter and accumulate the members of a batch of statistics of any type.

Every field starts with the batch axes, and statistics that are all zero represent no data.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_conjugate.arrays import Array
from pymc_conjugate.formulas.statistics import SufficientStatistics
from pymc_conjugate.memory import require_memory


def map_fields[S: SufficientStatistics](record: S, function: Callable[[np.ndarray], Array]) -> S:
    return type(record)(*map(function, record))


def select_members[S: SufficientStatistics](record: S, index: Any) -> S:
    return map_fields(record, lambda x: x[index])


def broadcast_batch[S: SufficientStatistics](
    record: S, shape: tuple[int, ...], batch: tuple[int, ...]
) -> S:
    """Broadcast a record of batch shape ``shape`` to ``batch``."""
    return map_fields(record, lambda x: np.broadcast_to(x, batch + np.shape(x)[len(shape) :]))


def scatter_members[S: SufficientStatistics](length: int, *indexed_records: tuple[Any, S]) -> S:
    """Return a batch of ``length`` with each record at its index, and no data elsewhere."""
    fields = []
    for arrays in zip(*(record for _, record in indexed_records), strict=True):
        # R factors may differ in row count, and padding with zero rows does not change them.
        shape = [max(lengths) for lengths in zip(*(x.shape[1:] for x in arrays), strict=True)]
        require_memory(f"the statistics of {length:,} posteriors", length, *shape)
        field = np.zeros((length, *shape))
        for (index, _), x in zip(indexed_records, arrays, strict=True):
            field[(index, *map(slice, x.shape[1:]))] = x
        fields.append(field)
    return type(indexed_records[0][1])(*fields)


def accumulate_members[S: SufficientStatistics](steps: S, discount: float) -> S:
    """Return cumulative statistics along the first axis, discounted before each step.

    It is the prefix scan of Blelloch (1990), "Prefix sums and their applications", with linear work
    and logarithmic depth.
    """
    length = len(next(iter(steps)))
    if length < 2:
        return steps
    odd, even = slice(1, None, 2), slice(2, None, 2)
    pairs = select_members(steps, slice(0, -1, 2)).scale_weights(discount) + select_members(
        steps, odd
    )
    at_odd = accumulate_members(pairs, discount**2)
    at_even = select_members(at_odd, slice((length - 1) // 2)).scale_weights(
        discount
    ) + select_members(steps, even)
    return scatter_members(
        length, (slice(1), select_members(steps, slice(1))), (odd, at_odd), (even, at_even)
    )
