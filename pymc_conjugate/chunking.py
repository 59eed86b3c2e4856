"""Split a long axis into chunks, to bound memory or to stay in the processor's cache."""

import math
from collections.abc import Iterator


def iterate_chunks(length: int, chunk_size: float) -> Iterator[slice]:
    """Yield consecutive slices that cover ``range(length)``, with exact ``start`` and ``stop``.

    ``chunk_size`` is rounded down, to at least 1.
    """
    step = max(int(chunk_size), 1)
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def split_evenly(length: int, max_size: float) -> list[slice]:
    """Slices for threads: they cover ``range(length)``, and their sizes differ by at most 1.

    Their number is even, unless ``length`` is at most half of ``max_size`` or each has one index.
    """
    count = 2 * math.ceil(length / max(int(max_size), 1) / 2) if length > max_size / 2 else 1
    count = min(count, length)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]
