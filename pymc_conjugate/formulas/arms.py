"""Log densities of independent arms of one family, after a transform to an unbounded axis ``z``.

At tiny shapes most of the mass is closer to 0 or 1 than float64 resolves, and at large shapes the
terms of the usual log density cancel. Evaluating in ``z``, relative to the mode, avoids both.
Parameters have shape (arms, 1), and ``z`` is a vector.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

_MAX_EXPONENT = 200.0


class ArmDensities(NamedTuple):
    """The arms' densities in ``z``, of which the unknown ``x`` is an increasing function.

    Attributes
    ----------
    log_density : callable
        Of shape (arms, z), up to a constant for each arm.
    log_jacobian : callable
        The log of ``dx / dz``.
    knots, widths : array of shape (arms, any)
        The locations and scales of each density's modes and bends. Elsewhere it is monotone.
    decay : array of shape (arms, 1)
        The approximate exponential decay rate in ``z`` of the heavier tail.
    powers : tuple of two arrays
        The lower and upper tails hold mass ``abs(x) ** -power``; infinite for a lighter tail.
    to_value, from_value : callable
        The map from ``z`` to ``log(x)`` if ``x`` is positive, and otherwise to ``x``; its inverse.
    support : tuple of two floats
        The bounds of ``x`` over all arms.
    """

    log_density: Callable[[np.ndarray], np.ndarray]
    log_jacobian: Callable[[np.ndarray], np.ndarray]
    knots: np.ndarray
    widths: np.ndarray
    decay: np.ndarray
    powers: tuple[np.ndarray | float, np.ndarray | float]
    to_value: Callable[[np.ndarray], np.ndarray]
    from_value: Callable[[np.ndarray], np.ndarray]
    support: tuple[float, float]

    @property
    def is_log(self) -> bool:
        """Whether `to_value` gives ``log(x)``."""
        return self.support[0] >= 0

    @property
    def is_logit(self) -> bool:
        """Whether ``z`` is the logit of ``x``."""
        return self.support == (0.0, 1.0)


def _convert_log_to_logit(log_x: np.ndarray) -> np.ndarray:
    return log_x - np.log(np.maximum(-np.expm1(log_x), 0.0))


def build_beta_arms(a: np.ndarray, b: np.ndarray) -> ArmDensities:
    mode, p, q = np.log(a) - np.log(b), a / (a + b), b / (a + b)

    def log_mix(weight: np.ndarray, complement: np.ndarray, t: np.ndarray) -> np.ndarray:
        """``log(complement + weight * exp(t))``."""
        by_logaddexp = np.logaddexp(np.log(complement), np.log(weight) + t)
        change = weight * np.expm1(t)
        return np.where((change > -0.5) & (t < _MAX_EXPONENT), np.log1p(change), by_logaddexp)

    def log_density(z: np.ndarray) -> np.ndarray:
        return -a * log_mix(q, p, mode - z) - b * log_mix(p, q, z - mode)

    def log_jacobian(z: np.ndarray) -> np.ndarray:
        return scipy.special.log_expit(z) + scipy.special.log_expit(-z)

    width = np.sqrt(1.0 / (a + 1.0) + 1.0 / (b + 1.0))
    knots = np.hstack([np.log1p(a) - np.log1p(b), 0.0 * a])
    return ArmDensities(
        log_density,
        log_jacobian,
        knots,
        np.hstack([width, a**0]),
        np.minimum(a, b),
        (np.inf, np.inf),
        scipy.special.log_expit,
        _convert_log_to_logit,
        (0.0, 1.0),
    )


def build_generalized_gamma_arms(
    a: np.ndarray, scale: np.ndarray, c: np.ndarray | float
) -> ArmDensities:
    """Return the arms of ``x = scale * Gamma(a) ** (1 / c)``."""
    centre = scale * (a + 1.0) ** (1.0 / c)
    unit = centre.max()
    knot = np.log(centre / unit)

    def log_density(z: np.ndarray) -> np.ndarray:
        t = c * (z - knot)
        return a * (t - np.expm1(t)) - np.exp(t)

    powers = np.inf, np.where(c < 0, -a * c, np.inf)
    width = 1.0 / (abs(c) * np.sqrt(a + 1.0))
    to_log, from_log = partial(np.add, np.log(unit)), partial(np.add, -np.log(unit))
    return ArmDensities(
        log_density, to_log, knot, width, a * abs(c), powers, to_log, from_log, (0.0, np.inf)
    )


def build_pareto_arms(b: np.ndarray, scale: np.ndarray) -> ArmDensities:
    unit = scale.max()
    start = np.log(scale / unit)

    def log_density(z: np.ndarray) -> np.ndarray:
        return np.where(z >= start, -b * (z - start), -np.inf)

    width = np.minimum(1.0 / b, 1.0)
    to_log, from_log = partial(np.add, np.log(unit)), partial(np.add, -np.log(unit))
    support = scale.min(), np.inf
    return ArmDensities(
        log_density, to_log, start, width, b, (np.inf, b), to_log, from_log, support
    )


def build_student_t_arms(
    loc: np.ndarray, scale: np.ndarray, df: np.ndarray | float = np.inf
) -> ArmDensities:
    """Return arms with ``x`` linear in ``sinh(z)``, so power tails become exponential."""
    unit, is_normal = scale.min(), np.all(np.isinf(df))
    origin = loc.flat[scale.argmin()]
    offset, df = loc - origin, df + 0.0 * loc

    def log_jacobian(z: np.ndarray) -> np.ndarray:
        return np.logaddexp(z, -z) + np.log(unit / 2.0)

    def log_density(z: np.ndarray) -> np.ndarray:
        clipped = np.clip(z, -_MAX_EXPONENT, _MAX_EXPONENT)
        squares = ((unit * np.sinh(clipped) - offset) / scale) ** 2
        if is_normal:
            return log_jacobian(clipped) - squares / 2.0
        return (
            log_jacobian(clipped)
            - (df + 1.0) / 2.0 * np.log1p(squares / df)
            - df * abs(z - clipped)
        )

    core_width = scale * np.sqrt(np.minimum(df, 1.0))
    knots = np.hstack([offset, offset - core_width, offset + core_width, 0.0 * loc])
    widths = np.minimum(np.maximum(core_width, abs(knots - offset)) / np.hypot(unit, knots), 1.0)
    return ArmDensities(
        log_density,
        log_jacobian,
        np.arcsinh(knots / unit),
        widths,
        df,
        (df, df),
        lambda z: origin + unit * np.sinh(np.clip(z, -_MAX_EXPONENT, _MAX_EXPONENT)),
        lambda x: np.arcsinh((x - origin) / unit),
        (-np.inf, np.inf),
    )


ARM_BUILDERS: dict[str, Callable[..., ArmDensities]] = {
    "beta": build_beta_arms,
    "gamma": lambda a, scale: build_generalized_gamma_arms(a, scale, 1.0),
    "invgamma": lambda a, scale: build_generalized_gamma_arms(a, scale, -1.0),
    "gengamma": build_generalized_gamma_arms,
    "pareto": build_pareto_arms,
    "norm": build_student_t_arms,
    "t": build_student_t_arms,
}
"""Keyed by the family names, and taking the parameters, of ``scipy.stats``."""
