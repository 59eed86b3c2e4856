"""Derivatives with respect to a covariance that may be singular.

A square root of a covariance has no derivative where it is singular, although Gaussian conditioning
does. So the square root is held constant, and derivatives pass through an added perturbation of
value zero. Its effect is exact for any value, so derivatives of every order are too.
"""

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad

from pymc_conjugate.arrays import Array, get_namespace, get_shape, is_symbolic
from pymc_conjugate.formulas import linalg


def stop_gradient(x: Array) -> Array:
    """Return ``x`` without its derivatives."""
    if not is_symbolic(x):
        return x
    # PyMC rewrites a density before differentiating it, which removes a bare `disconnected_grad`.
    placeholder = x.type()
    return OpFromGraph([placeholder], [disconnected_grad(placeholder)], inline=True)(x)


def split_tensor(x: Array) -> tuple[Array, Array | None]:
    """Return ``x`` without its derivatives, and zeros that have them, or None for an array."""
    constant = stop_gradient(x)
    return constant, x - constant if is_symbolic(x) else None


def propagate_perturbation(
    perturbation: Array, shifts: Array, scatter: Array
) -> tuple[Array, Array, Array]:
    """Return the changes in the posterior mean, the posterior covariance and the log marginal.

    They follow from Woodbury's identity and the matrix determinant lemma. Let ``S`` be the
    unperturbed covariance of the data, and ``T`` their residuals followed by the ``q`` columns of
    the design of the perturbed variables, of which the first ``p`` are the unknowns.

    Parameters
    ----------
    perturbation : array of shape (..., q, q)
        The change in the prior covariance.
    shifts : array of shape (..., p, 1 + q)
        The unperturbed Kalman gain times ``T``.
    scatter : array of shape (..., 1 + q, 1 + q)
        ``T.T @ inv(S) @ T``.
    """
    score, gain = scatter[..., 1:, :1], shifts[..., 1:]
    shape = get_shape(gain)[-2:]
    transfer = get_namespace(shape).eye(*shape) - gain
    relative = perturbation @ scatter[..., 1:, 1:]
    # Invalid arguments give NaN, for which numba's `inv` and `det` raise.
    matrix = linalg.identity_like(relative) + pt.where(pt.abs(relative) < 1, relative, 0.0)
    effective = pt.linalg.inv(matrix) @ perturbation
    shift = effective @ score
    return (
        (transfer @ shift)[..., 0],
        transfer @ effective @ transfer.mT,
        0.5 * ((score * shift).sum(axis=(-2, -1)) - pt.log(pt.linalg.det(matrix))),
    )
