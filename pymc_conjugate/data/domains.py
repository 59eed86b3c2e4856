"""The sets of values that arguments may take."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from pymc_conjugate.arrays import Array, append_axes, get_namespace, is_sparse, is_symbolic
from pymc_conjugate.data.invalid_values import (
    InvalidValue,
    InvalidValueError,
    find_first_stored_entry,
)
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.perturbation import stop_gradient


@dataclass(frozen=True)
class Domain:
    """A condition on each element, or on each vector or matrix if ``core`` is 1 or 2."""

    requirement: str
    contains: Callable[[Array], Array | bool]
    core: int = 0

    def validate(self, name: str, value: Array | scipy.sparse.csr_array) -> Array:
        if is_sparse(value):
            matrix: scipy.sparse.csr_array = value
            if (is_invalid := ~np.asarray(self.contains(matrix.data))).any():
                index, entry = find_first_stored_entry(matrix, is_invalid)
                raise InvalidValueError(
                    InvalidValue(name, self.requirement, index, f"{entry:.15g}")
                )
            return value
        return require_condition(name, value, self.contains(value), self.requirement, self.core)


def require_condition(
    name: str, value: Array, is_valid: Array | bool, requirement: str, core: int = 0
) -> Array:
    """Raise for the first invalid element. In a tensor it becomes NaN, and so a -inf density."""
    if is_valid is np.True_:
        return value
    if is_symbolic(is_valid):
        return get_namespace(is_valid).where(append_axes(is_valid, core), value, np.nan)
    if not np.all(is_valid):
        index = np.unravel_index(np.argmin(is_valid), np.shape(is_valid))
        broadcast = np.broadcast_to(
            value, np.shape(is_valid) + np.shape(value)[np.ndim(value) - core :]
        )
        formatted_value = (
            np.array2string(broadcast[index], threshold=25) if core else f"{broadcast[index]:.15g}"
        )
        raise InvalidValueError(
            InvalidValue(name, requirement, tuple(map(int, index)), formatted_value, core)
        )
    return value


def replace_nan_logp(logp: Array) -> Array:
    """Set ``logp`` to -inf where `require_condition` marked a value as invalid."""
    xp = get_namespace(logp)
    return xp.where(xp.isnan(logp), -np.inf, logp)


def _is_count(x: Array) -> Array:
    xp = get_namespace(x)
    return (x >= 0) & (x < np.inf) & xp.equal(x, xp.floor(x))


def _is_simplex(x: Array) -> Array:
    return (x >= 0).all(axis=-1) & (abs(x.sum(axis=-1) - 1.0) <= 1e-6)


def _is_positive_definite(x: Array) -> Array:
    xp = get_namespace(x)
    with np.errstate(invalid="ignore"):
        scale = linalg.outer(xp.sqrt(xp.abs(linalg.diagonal(x))))
        # Loose enough for a matrix that was inverted or stored in single precision.
        is_symmetric = (xp.abs(x - x.mT) <= 1e-6 * scale).all(axis=(-2, -1))
        return is_symmetric & (linalg.diagonal(xp.cholesky(x)) > 0).all(axis=-1)


def _is_positive_semidefinite(x: Array) -> Array:
    # A zero gradient through a failed Cholesky factorisation would be NaN.
    x = stop_gradient(x)
    xp, variance = get_namespace(x), linalg.diagonal(x)
    with np.errstate(invalid="ignore"):
        tolerance = linalg.SEMIDEFINITE_RTOL * xp.abs(variance).sum(axis=-1) + linalg.MIN_VARIANCE
        tolerance, scale = append_axes(tolerance, 2), linalg.outer(xp.sqrt(xp.abs(variance)))
        is_valid = (
            (xp.abs(x - x.mT) <= 1e-6 * scale + tolerance)
            & ((variance > linalg.MIN_VARIANCE)[..., None] | (xp.abs(x) <= tolerance))
            & xp.isfinite(linalg.compute_inflated_cholesky(x)[0])
        )
        return is_valid.all(axis=(-2, -1))


REAL = Domain("finite", lambda x: get_namespace(x).isfinite(x))
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Domain("finite and non-negative", lambda x: (x >= 0) & (x < np.inf))
ANY = Domain("a number", lambda x: True)
COUNT = Domain("a non-negative integer", _is_count)
PROBABILITY = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
SIMPLEX = Domain("probabilities that sum to 1", _is_simplex, core=1)
POSITIVE_DEFINITE = Domain("symmetric positive definite", _is_positive_definite, core=2)
POSITIVE_SEMIDEFINITE = Domain("symmetric positive semidefinite", _is_positive_semidefinite, core=2)
