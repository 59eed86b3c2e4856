"""Split the rows of a large term into chunks, for `graph.reference`.

The arguments of a density are traced back through elementwise ops and indexing to *columns*, which
have one entry per row. Every row is still checked, but memory does not grow with the number of
ops or points, and rows that are equal in every column are evaluated once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.compile import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.graph.nodes import is_gather, iterate_post_order
from pymc_conjugate.graph.reference_executor import Batch, ReferenceExecutor

CHUNK_ELEMENTS = 2**13
"""The number of a term's elements in one chunk, whose temporary arrays stay in the cache."""
_MIN_ROWS_PER_CODE = 2


class RowChunk(NamedTuple):
    """``inputs`` determines the arguments for ``length`` rows, which occur ``counts`` times."""

    inputs: dict[Variable, Batch]
    length: int
    counts: np.ndarray | None = None


def iterate_row_chunks(
    executor: ReferenceExecutor, arguments: Sequence[Variable], shape: tuple[int, ...]
) -> Iterator[RowChunk]:
    """Yield chunks of the first axis of ``arguments``, for a term with ``shape``."""
    row_count = shape[0]
    column_variables, shared_variables = _find_inputs(executor, arguments)
    columns = {x: executor.run(x) for x in column_variables}
    shared = {x: executor.run(x) for x in shared_variables}
    if {len(x) for batch in columns.values() for x in batch} != {row_count}:
        yield RowChunk(shared | columns, row_count)  # PyTensor reports incompatible lengths.
        return
    counts = None
    if distinct := _count_distinct_rows([*columns.values()], row_count):
        *distinct_columns, counts = distinct
        columns = {x: [y] for x, y in zip(columns, distinct_columns, strict=True)}
        row_count = len(counts)
    # A shared matrix is factored again for each chunk, so a large one gets large chunks.
    matrix_size = sum(shared[x][0].size for x in arguments if x in shared)
    chunk_size = max(CHUNK_ELEMENTS / math.prod(shape[1:]), matrix_size)
    for rows in iterate_chunks(row_count, chunk_size):
        inputs = shared | {x: [y[rows] for y in batch] for x, batch in columns.items()}
        yield RowChunk(inputs, rows.stop - rows.start, None if counts is None else counts[rows])


def _find_inputs(
    executor: ReferenceExecutor, arguments: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """Return the columns of ``arguments``, and the inputs that all rows share."""
    row_inputs: dict[Variable, Sequence[Variable]] = {}

    def get_row_inputs(x: Variable) -> Sequence[Variable]:
        if x in executor.values or x.owner is None or x.broadcastable[0]:
            return ()
        if x in executor.graph.observed:
            return [executor.graph.observed[x]]
        if type(x.owner.op) in (Elemwise, ViewOp):
            return x.owner.inputs
        return x.owner.inputs[1:] if is_gather(x) else ()

    for argument in arguments:
        for x in iterate_post_order(argument, row_inputs.__contains__, get_row_inputs):
            row_inputs[x] = get_row_inputs(x)
    tables = [x.owner.inputs[0] for x, inputs in row_inputs.items() if inputs and is_gather(x)]
    leaves = [x for x, inputs in row_inputs.items() if not inputs]
    if any(x in row_inputs for x in tables):  # As in `x[order] + x`, where x cannot be sliced.
        leaves, tables = [*arguments], []
    return (
        [x for x in leaves if not x.broadcastable[0]],
        [*(x for x in leaves if x.broadcastable[0]), *tables],
    )


def _count_distinct_rows(columns: Sequence[Batch], row_count: int) -> list[np.ndarray] | None:
    """Return the columns of the distinct rows and then their counts, or None if that is slow.

    The columns must be integer vectors that all points share, with few combinations of values.
    """
    vectors = [batch[0] for batch in columns]
    if any(len(batch) > 1 for batch in columns) or not all(
        x.ndim == 1 and np.can_cast(x.dtype, np.int64) for x in vectors
    ):
        return None
    minimums = [int(x.min()) for x in vectors]
    radices = [int(x.max()) - minimum + 1 for x, minimum in zip(vectors, minimums, strict=True)]
    if (code_count := math.prod(radices)) > row_count / _MIN_ROWS_PER_CODE:
        return None
    counts = np.zeros(code_count, np.int64)
    for rows in iterate_chunks(row_count, max(4 * CHUNK_ELEMENTS, code_count)):
        codes = np.zeros(rows.stop - rows.start, np.int64)
        for x, minimum, radix in zip(vectors, minimums, radices, strict=True):
            codes *= radix
            codes += np.subtract(x[rows], minimum, dtype=np.int64) if minimum else x[rows]
        counts += np.bincount(codes, minlength=code_count)
    (codes,) = counts.nonzero()
    digits = zip(np.unravel_index(codes, radices), minimums, vectors, strict=True)
    return [*((digit + minimum).astype(x.dtype) for digit, minimum, x in digits), counts[codes]]
