"""Detect Gaussian blocks whose crossed factors make the factorisation expensive."""

from pymc_conjugate.blocks.base import Block

MAX_SMALL_FACTOR_SIZE = 60
"""A Gaussian variable with more elements than this may get a separate block."""
_MAX_DENSE_SIZE = 200


def has_large_crossed_factors(block: Block) -> bool:
    """Whether crossed factors leave a dense system that is too expensive to factorise often."""
    if not block.parents or block.dense_size <= _MAX_DENSE_SIZE:
        return False
    sizes = map(block.graph.get_size, block.find_crossed_factors())
    return sum(size > MAX_SMALL_FACTOR_SIZE for size in sizes) > 1
