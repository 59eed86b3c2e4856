"""Batched matrix helpers, built on triangular factors."""

from typing import cast

import numpy as np

from pymc_conjugate.arrays import (
    Array,
    broadcast_shapes,
    broadcast_to,
    get_namespace,
    get_shape,
)
from pymc_conjugate.memory import require_memory

SEMIDEFINITE_RTOL = float(32 * np.finfo(float).eps)
"""The relative rounding error, per dimension, that a semidefinite matrix may have."""

MIN_VARIANCE = 1e-200
"""A smaller variance in a matrix counts as zero, so that gradients do not overflow."""


def outer(x: Array) -> Array:
    return x[..., :, None] * x[..., None, :]


def matvec[A: Array](matrix: A, vector: A) -> A:
    return cast(A, (matrix @ vector[..., None])[..., 0])


def compute_gram[A: Array](rows: A) -> A:
    if type(rows) is np.ndarray and (width := rows.shape[-1]) > rows.shape[-2]:
        require_memory(f"a {width:,} by {width:,} matrix", *rows.shape[:-2], width, width)
    return cast(A, rows.mT @ rows)


def diagonal[A: Array](matrix: A) -> A:
    return get_namespace(matrix).diagonal(matrix, axis1=-2, axis2=-1)


def identity_like(matrix: Array) -> Array:
    """The identity as large as the last axis."""
    size = get_shape(matrix)[-1]
    if isinstance(size, int):
        require_memory(f"a {size:,} by {size:,} matrix", size, size)
    return get_namespace(size).eye(size)


def make_diagonal_matrix(vector: Array) -> Array:
    return vector[..., None] * identity_like(vector)


def log_det[A: Array](factor: A) -> A:
    """The log absolute determinant of a triangular matrix."""
    xp = get_namespace(factor)
    return xp.log(xp.abs(diagonal(factor))).sum(axis=-1)


def solve_lower[A: Array](factor: A, rhs: A) -> A:
    return get_namespace(factor, rhs).solve_triangular(factor, rhs, lower=True)


def solve_upper[A: Array](factor: A, rhs: A) -> A:
    return get_namespace(factor, rhs).solve_triangular(factor, rhs, lower=False)


def cholesky[A: Array](matrix: A) -> A:
    return get_namespace(matrix).cholesky(matrix)


def invert(matrix: Array) -> Array:
    """Invert a positive definite matrix. Use it only where the inverse itself is the result."""
    return compute_gram(solve_lower(cholesky(matrix), identity_like(matrix)))


def compute_precision_factor(cov: Array | None = None, tau: Array | None = None) -> Array:
    """Return the upper triangular ``U`` with precision ``U.T @ U``, from ``cov`` or ``tau``."""
    if tau is not None:
        return cholesky(tau).mT
    if cov is None:
        raise TypeError("one of cov and tau is required")
    upper = cholesky(cov[..., ::-1, ::-1])[..., ::-1, ::-1]
    return solve_upper(upper, identity_like(cov))


def log_det_identity_plus(matrix: Array) -> Array:
    """Return ``log det(I + matrix)``, with full relative accuracy for a tiny ``matrix``."""
    xp = get_namespace(matrix)
    identity = identity_like(matrix)
    strict_lower = xp.cholesky(identity + matrix) * (1.0 - identity)
    return xp.log1p(diagonal(matrix) - (strict_lower**2).sum(axis=-1)).sum(axis=-1)


def concatenate_matrices(*matrices: Array, axis: int) -> Array:
    """Concatenate along rows (-2) or columns (-1), broadcasting the batch axes."""
    for matrix in matrices:
        if type(matrix) is not np.ndarray or matrix.ndim != 2:
            break
    else:
        return np.concatenate(matrices, axis=axis)
    batch = broadcast_shapes(*(get_shape(m)[:-2] for m in matrices))
    broadcast = [broadcast_to(m, batch + get_shape(m)[-2:]) for m in matrices]
    return get_namespace(*broadcast).concatenate(broadcast, axis=axis)


def is_singular(cov: np.ndarray) -> bool:
    """Whether a covariance (a scalar, a diagonal or matrices) is singular to within rounding."""
    if cov.ndim < 2:
        return not cov.all()
    tolerance = 4 * cov.shape[-1] * np.finfo(float).eps
    cov = cov[..., ::-1, ::-1]  # The order in which `compute_precision_factor` factors it.
    return not (diagonal(cholesky(cov)) ** 2 > tolerance * diagonal(cov)).all()


def compute_inflated_cholesky(cov: Array) -> tuple[Array, Array]:
    """Return the Cholesky factor of ``cov + diag(inflation)`` and ``inflation``. NaN if indefinite.

    A component with no variance is replaced by an independent one of variance 1. ``inflation`` is
    zero unless the other components are linearly dependent. It then exceeds the backward error of
    the factorisation (Higham 2002, "Accuracy and stability of numerical algorithms", section 10.1).
    """
    xp, identity = get_namespace(cov), identity_like(cov)
    is_zero = diagonal(cov) <= MIN_VARIANCE
    cov = xp.where(is_zero[..., :, None] | is_zero[..., None, :], identity, cov)
    is_definite = (diagonal(cholesky(cov)) > 0).all(axis=-1, keepdims=True)
    inflation = xp.where(is_definite, 0.0, get_shape(cov)[-1] * SEMIDEFINITE_RTOL) * diagonal(cov)
    return cholesky(cov + make_diagonal_matrix(inflation)), inflation


def factor_semidefinite(cov: Array) -> Array:
    """Return a square ``L`` with ``L @ L.T`` equal to ``cov`` to rounding, or NaN if indefinite."""
    factor, inflation = compute_inflated_cholesky(cov)
    # With ``G = inverse @ diag(inflation) @ inverse.T``, ``factor @ sqrt(I - G)`` is exact. The
    # eigenvalues of G are near 0, or 1 in the null space, so that root is ``I - G (I + G) / 2``.
    inverse = solve_lower(factor, identity_like(cov))
    excess = inflation[..., None] * inverse.mT
    factor = factor - (excess + excess @ (inverse @ excess)) / 2.0
    return get_namespace(cov).where(diagonal(cov)[..., None] <= MIN_VARIANCE, 0.0, factor)


def make_block_diagonal(first: Array, second: Array) -> Array:
    """Return the block-diagonal matrix of two square matrices."""
    m, n = get_shape(first)[-1], get_shape(second)[-1]
    zeros = get_namespace(m, n).zeros((m, n))
    return concatenate_matrices(
        concatenate_matrices(first, zeros, axis=-1),
        concatenate_matrices(zeros.mT, second, axis=-1),
        axis=-2,
    )
