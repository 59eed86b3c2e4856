"""Tests of whether data make an improper prior into a proper posterior. NumPy only.

Rounding gives constant data a small positive scatter, so each test has a tolerance.
"""

from typing import Any

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, append_axes
from pymc_conjugate.formulas import linalg

_ROUNDING_RTOL = 4 * np.finfo(float).eps
# Accumulated rounding can reach this fraction of a column's norm or of a scatter's diagonal.
_RANK_RTOL = 1e-11


def has_degrees_of_freedom(noise: Any, n: ArrayOrFloat) -> Array:
    """Whether ``n`` residuals are enough for a Gamma or Wishart noise prior."""
    min_count = noise.dimension - 1.0 - noise.nu if noise.core else -2.0 * noise.alpha
    return n > np.maximum(min_count, 0.0) * (1.0 + _RANK_RTOL)


def has_positive_scatter(scatter: Array, n: ArrayOrFloat, centre: ArrayOrFloat, core: int) -> Array:
    """Whether ``n`` scalars, or vectors if ``core`` is 1, vary about a centre in all directions."""
    tolerance = append_axes(n, core) * (_ROUNDING_RTOL * centre) ** 2
    if not core:
        return scatter > tolerance
    tolerance = scatter.shape[-1] * tolerance + _RANK_RTOL * linalg.diagonal(scatter)
    factor = linalg.cholesky(scatter - linalg.make_diagonal_matrix(tolerance))
    return (linalg.diagonal(factor) > 0).all(axis=-1)


def has_independent_columns(rows: Array) -> Array:
    """Whether no column is a combination of the others, whatever their units."""
    if rows.shape[-2] < rows.shape[-1]:
        return np.asarray(False)
    column_scale = np.abs(rows).max(axis=-2, keepdims=True)
    singular_values = np.linalg.svd(
        rows / np.where(column_scale > 0, column_scale, 1.0), compute_uv=False
    )
    return singular_values[..., -1] > _RANK_RTOL * singular_values[..., 0]
