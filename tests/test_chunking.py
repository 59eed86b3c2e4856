"""Chunks cover an axis exactly once."""

from hypothesis import given
from hypothesis import strategies as st

from pymc_conjugate.chunking import iterate_chunks, split_evenly


@given(st.integers(0, 50), st.floats(0, 60))
def test_chunks_partition_the_axis(length, chunk_size):
    chunks = [range(rows.start, rows.stop) for rows in iterate_chunks(length, chunk_size)]
    assert [index for chunk in chunks for index in chunk] == list(range(length))
    assert all(0 < len(chunk) <= max(chunk_size, 1) for chunk in chunks)
    assert all(len(chunk) > chunk_size - 1 for chunk in chunks[:-1])


@given(st.integers(0, 50), st.floats(0, 120))
def test_even_chunks_partition_the_axis(length, max_size):
    chunks = [range(length)[rows] for rows in split_evenly(length, max_size)]
    sizes = [len(chunk) for chunk in chunks]
    assert [index for chunk in chunks for index in chunk] == list(range(length))
    assert all(max(max(sizes) - 1, 1) <= size <= max(max_size, 1) for size in sizes)
    assert len(chunks) in (1, length) or len(chunks) % 2 == 0
