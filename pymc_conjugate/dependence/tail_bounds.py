"""Interval arithmetic extended with tail weights, to decide which moments exist.

Every rule holds under any dependence between its arguments, by Hölder's inequality, so the result
may overstate how heavy a tail is. Callers suppress NumPy's floating-point warnings.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class TailBounds(NamedTuple):
    """The upper tails of ``X`` and of ``-X``, along a last axis of length 2 in each field.

    Attributes
    ----------
    limit
        The supremum of the support.
    order
        The ``a`` in ``P(X > x) = O(x ** -a)`` for an infinite limit, and in
        ``P(X > limit - e) = O(e ** a)`` for a finite one.
    rate
        ``E[exp(t * X)]`` is finite for ``0 < t < rate``.
    """

    limit: np.ndarray
    order: np.ndarray
    rate: np.ndarray

    @property
    def moment_order(self) -> np.ndarray:
        """``E[abs(X) ** p]`` is finite for ``0 < p < moment_order``."""
        return np.where(np.isfinite(self.limit), np.inf, self.order).min(axis=-1)


def make_bounds(
    low: ArrayLike = -np.inf,
    high: ArrayLike = np.inf,
    low_order: ArrayLike = np.inf,
    high_order: ArrayLike = np.inf,
    rate: ArrayLike = 0.0,
) -> TailBounds:
    """Build bounds from the support and its tail orders. ``rate`` applies to infinite ends."""
    low, high, low_order, high_order, rate = np.broadcast_arrays(
        *(np.asarray(x, float) for x in (low, high, low_order, high_order, rate))
    )
    limit = np.stack([high, -low], axis=-1)
    order = np.stack([high_order, low_order], axis=-1)
    return TailBounds(limit, order, np.where(limit < np.inf, np.inf, rate[..., None]))


def make_interval(low: ArrayLike, high: ArrayLike) -> TailBounds:
    """A bounded variable that may have mass at either end."""
    return make_bounds(low, high, 0.0, 0.0)


def make_constant(value: ArrayLike) -> TailBounds:
    return make_interval(value, value)


def select(condition: ArrayLike, first: TailBounds, second: TailBounds) -> TailBounds:
    condition = np.asarray(condition)[..., None]
    return TailBounds(*(np.where(condition, x, y) for x, y in zip(first, second, strict=True)))


def negate(x: TailBounds) -> TailBounds:
    return TailBounds(*(field[..., ::-1] for field in x))


def add(x: TailBounds, y: TailBounds) -> TailBounds:
    limit = x.limit + y.limit
    unbounded_order = np.minimum(*(np.where(z.limit < np.inf, np.inf, z.order) for z in (x, y)))
    order = np.where(limit < np.inf, np.maximum(x.order, y.order), unbounded_order)
    return TailBounds(limit, order, 1 / (1 / x.rate + 1 / y.rate))


def unite(x: TailBounds, y: TailBounds) -> TailBounds:
    """A variable that equals either ``x`` or ``y``."""
    limit = np.maximum(x.limit, y.limit)
    order = np.minimum(*(np.where(z.limit < limit, np.inf, z.order) for z in (x, y)))
    return TailBounds(limit, order, np.minimum(x.rate, y.rate))


def unite_elements(x: TailBounds) -> TailBounds:
    """A scalar that equals some element of ``x``."""
    limit, order, rate = (field.reshape(-1, 2) for field in np.broadcast_arrays(*x))
    largest = limit.max(axis=0, initial=-np.inf)
    order = order.min(axis=0, initial=np.inf, where=limit == largest)
    return TailBounds(largest, order, rate.min(axis=0, initial=np.inf))


def take_maximum(x: TailBounds, y: TailBounds) -> TailBounds:
    tighter = select(x.limit[..., 1] < y.limit[..., 1], x, y)
    fields = zip(unite(x, y), tighter, strict=True)
    return TailBounds(*(np.where([True, False], upper, lower) for upper, lower in fields))


def take_absolute(x: TailBounds) -> TailBounds:
    """A variable that takes both signs is assumed to have a bounded density at 0."""
    both = unite(x, negate(x))
    folded = make_bounds(0.0, both.limit[..., 0], 1.0, both.order[..., 0], both.rate[..., 0])
    return select(x.limit[..., 1] <= 0, x, select(x.limit[..., 0] <= 0, negate(x), folded))


def exponentiate(x: TailBounds) -> TailBounds:
    order = np.where(x.limit < np.inf, x.order, x.rate)
    high, low = np.exp(x.limit[..., 0]), np.exp(-x.limit[..., 1])
    return make_bounds(low, high, order[..., 1], order[..., 0])


def take_logarithm(x: TailBounds) -> TailBounds:
    """Return the bounds of ``log(abs(x))``."""
    x = take_absolute(x)
    limit = np.log(np.abs(x.limit)) * [1, -1]
    order = np.where(limit < np.inf, x.order, np.where(x.order > 0, np.inf, 0.0))
    return TailBounds(limit, order, np.where(limit < np.inf, np.inf, x.order))


def scale(x: TailBounds, factor: np.ndarray | float) -> TailBounds:
    magnitude = np.abs(np.asarray(factor, float))[..., None]
    scaled = TailBounds(x.limit * magnitude, x.order, x.rate / magnitude)
    signed = select(factor < 0, negate(scaled), scaled)
    return select(factor == 0, make_constant(0.0), signed)


def _get_sign(x: TailBounds) -> np.ndarray:
    """1 or -1 if it is the same throughout the support, and otherwise 0."""
    return np.where(x.limit[..., 1] <= 0, 1, np.where(x.limit[..., 0] <= 0, -1, 0))


def _apply_sign(magnitude: TailBounds, sign: np.ndarray) -> TailBounds:
    return select(sign == 0, unite(magnitude, negate(magnitude)), scale(magnitude, sign))


def multiply(x: TailBounds, y: TailBounds) -> TailBounds:
    magnitude = exponentiate(add(take_logarithm(x), take_logarithm(y)))
    product = _apply_sign(magnitude, _get_sign(x) * _get_sign(y))
    for variable, factor in ((x, y), (y, x)):
        is_constant = factor.limit.sum(axis=-1) == 0
        product = select(is_constant, scale(variable, factor.limit[..., 0]), product)
    return product


def raise_to_power(x: TailBounds, exponent: TailBounds) -> TailBounds:
    magnitude = exponentiate(multiply(take_logarithm(x), exponent))
    is_odd = (exponent.limit.sum(axis=-1) != 0) | (exponent.limit[..., 0] % 2 == 1)
    return _apply_sign(magnitude, np.where(is_odd, _get_sign(x), 1))


def invert(x: TailBounds) -> TailBounds:
    return raise_to_power(x, make_constant(-1.0))
