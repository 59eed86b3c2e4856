"""Sufficient statistics, which merge with ``+``.

Pickles and saved files refer to this module, its concrete classes and their fields by name.
Moments merge by the pairwise formulas of Chan, Golub and LeVeque (1983), "Algorithms for computing
the sample variance".
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np

from pymc_conjugate.arrays import (
    Array,
    ArrayOrFloat,
    Record,
    append_axes,
    get_namespace,
    is_symbolic,
)
from pymc_conjugate.formulas.linalg import (
    cholesky,
    concatenate_matrices,
    diagonal,
    log_det,
    make_block_diagonal,
    outer,
    solve_lower,
)
from pymc_conjugate.formulas.reduction import (
    IDENTITY_REDUCTION,
    Reducer,
    Reduction,
    replace_zero_with_one,
)
from pymc_conjugate.formulas.row_compression import compress_rows
from pymc_conjugate.formulas.special import versine


class SufficientStatistics(Record):
    """The operations from which grouping, sequential paths and discounting are built.

    Statistics that are all zero represent no data.
    """

    def __add__(self, other: Self) -> Self:
        """The statistics of both sets of data."""
        raise NotImplementedError

    def scale_weights(self, factor: float) -> Self:
        """The statistics if every observation counted ``factor`` times."""
        raise NotImplementedError

    def permute_columns(self, axis: str, order: np.ndarray) -> Self:
        """Return the statistics with the core axis named ``axis`` permuted by ``order``."""
        raise NotImplementedError

    def check_domain(self) -> None:
        """Raise `ValueError` if no data have these statistics, as when a count is negative."""


def _require_non_negative(**fields: ArrayOrFloat) -> None:
    for name, x in fields.items():
        if np.any(x < 0):
            raise ValueError(f"the statistic {name!r} must not be negative, but is {np.min(x):g}")


@dataclass(frozen=True, eq=False)
class Tally(SufficientStatistics):
    """Additive statistics: the increments to two hyperparameters, and the log base measure.

    Attributes
    ----------
    first, second : array
        The increments, such as successes and failures for a Beta prior, or events and exposure for
        a Gamma prior. Each prior's docstring gives the likelihood in terms of them.
    constant : array
        The part of the log likelihood that does not depend on the parameter.
    """

    first: ArrayOrFloat
    second: ArrayOrFloat
    constant: ArrayOrFloat = 0.0

    def reduce(self, reduction: Reducer, core: int = 0) -> Self:
        """Reduce per-observation statistics. ``core`` is the number of event axes of ``first``."""
        return type(self)(
            reduction.sum(self.first, core),
            reduction.sum(self.second),
            reduction.sum(self.constant),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(*(left + right for left, right in zip(self, other, strict=True)))

    def scale_weights(self, factor: float) -> Self:
        return type(self)(*(factor * x for x in self))

    def permute_columns(self, axis: str, order: np.ndarray) -> Self:
        return type(self)(cast(Array, self.first)[..., order], self.second, self.constant)

    def check_domain(self) -> None:
        _require_non_negative(first=self.first, second=self.second)


class Resultant(Tally):
    """Statistics of angles: the resultant vector's length ``first`` and direction ``second``.

    ``constant`` is the log likelihood at that direction. Merging reduces it by the total length
    minus the resultant's length, which is computed from the angles to avoid cancellation.
    """

    def reduce(self, reduction: Reducer, core: int = 0) -> Self:
        length, direction = _to_polar(*map(reduction.sum, _to_cartesian(self)))
        length_deficit = self.first * versine(self.second - reduction.broadcast_to_rows(direction))
        return type(self)(length, direction, reduction.sum(self.constant - length_deficit))

    def __add__(self, other: Tally) -> Self:
        (x, y), (u, v) = _to_cartesian(self), _to_cartesian(other)
        length, direction = _to_polar(x + u, y + v)
        weight = other.first / replace_zero_with_one(self.first + other.first + length)
        length_deficit = 2.0 * self.first * weight * versine(self.second - other.second)
        return type(self)(length, direction, self.constant + other.constant - length_deficit)

    def scale_weights(self, factor: ArrayOrFloat) -> Self:
        return type(self)(factor * self.first, self.second, factor * self.constant)

    def check_domain(self) -> None:
        _require_non_negative(first=self.first)


def _to_cartesian(vector: Tally) -> tuple[Array, Array]:
    xp = get_namespace(vector)
    return vector.first * xp.cos(vector.second), vector.first * xp.sin(vector.second)


def _to_polar(x: Array, y: Array) -> tuple[Array, Array]:
    xp = get_namespace(x, y)
    if not is_symbolic(x, y):
        return np.hypot(x, y), np.arctan2(y, x)
    # Replace the origin by (1, 0), because the gradient is evaluated for both branches.
    is_zero = xp.equal(x, 0.0) & xp.equal(y, 0.0)
    x = xp.where(is_zero, 1.0, x)
    return xp.where(is_zero, 0.0, xp.sqrt(x**2 + y**2)), xp.arctan2(y, x)


class Largest(Tally):
    """Maximum statistics: the count ``first`` and the maximum ``second`` of non-negative values."""

    def reduce(self, reduction: Reducer, core: int = 0) -> Self:
        return type(self)(
            reduction.sum(self.first), reduction.max(self.second), reduction.sum(self.constant)
        )

    def __add__(self, other: Self) -> Self:
        maximum = get_namespace(self, other).maximum(self.second, other.second)
        return type(self)(self.first + other.first, maximum, self.constant + other.constant)

    def scale_weights(self, factor: float) -> Self:
        if 0 < factor < 1:
            raise ValueError(
                f"a maximum cannot be discounted: discount must be 0 or 1, but is {factor:g}"
            )
        return type(self)(factor * self.first, (factor > 0) * self.second, factor * self.constant)


class Removed(Tally):
    """Hypergeometric statistics: ``first`` successes and ``second`` failures, not replaced."""

    def scale_weights(self, factor: float) -> Self:
        if factor % 1:
            raise ValueError(
                "draws without replacement cannot be discounted: "
                f"discount must be 0 or 1, but is {factor:g}"
            )
        return super().scale_weights(factor)


@dataclass(frozen=True, eq=False)
class Moments(SufficientStatistics):
    """Gaussian statistics: the count, mean and centred sum of squares of scalars.

    Attributes
    ----------
    n : array
        The number of observations, or their total weight.
    origin, offset : array
        The mean is ``origin + offset``. A single float64 would round a mean of 1e12 to four
        decimals, and that error would enter the posterior rate.
    scatter : array
        The sum of squared deviations from the mean.
    """

    n: ArrayOrFloat
    origin: Array
    offset: Array
    scatter: Array

    core: ClassVar[int] = 0

    @classmethod
    def from_observations(cls, y: Array, reduction: Reduction) -> Self:
        if reduction is IDENTITY_REDUCTION:
            zero = y - y
            return cls(1.0, y, zero, outer(zero) if cls.core else zero)
        origin, total, squares = reduction.compute_moments(y, cls.core)
        offset = total / append_axes(replace_zero_with_one(reduction.count), cls.core)
        return cls(
            reduction.count,
            origin,
            offset,
            squares - cls.compute_weighted_square(offset, reduction.count),
        )

    @classmethod
    def compute_weighted_square(cls, x: Array, weight: ArrayOrFloat) -> Array:
        """A weighted square of a scalar, or outer product of a vector."""
        return append_axes(weight, 2) * outer(x) if cls.core else weight * x * x

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    def compute_mean_deviation(self, point: Array) -> Array:
        """Return ``mean - point``, without rounding the mean."""
        return (self.origin - point) + self.offset

    def compute_scatter_about(self, point: Array) -> Array:
        """The sum of squares about a point."""
        return self.scatter + self.compute_weighted_square(
            self.compute_mean_deviation(point), self.n
        )

    def __add__(self, other: Self) -> Self:
        n, core = self.n + other.n, self.core
        left_fraction, right_fraction = (
            self.n / replace_zero_with_one(n),
            other.n / replace_zero_with_one(n),
        )
        left, right = (
            (append_axes(left_fraction, 1), append_axes(right_fraction, 1))
            if core
            else (left_fraction, right_fraction)
        )
        # The origin follows the mean, so that the offset stays small however far data drift.
        origin = left * (self.origin + self.offset) + right * (other.origin + other.offset)
        left_deviation, right_deviation = (
            self.compute_mean_deviation(origin),
            other.compute_mean_deviation(origin),
        )
        between = self.compute_weighted_square(
            right_deviation - left_deviation, self.n * right_fraction
        )
        offset = left * left_deviation + right * right_deviation
        return type(self)(n, origin, offset, self.scatter + other.scatter + between)

    def scale_weights(self, factor: float) -> Self:
        return type(self)(factor * self.n, self.origin, self.offset, factor * self.scatter)

    def permute_columns(self, axis: str, order: np.ndarray) -> Self:
        scatter = self.scatter[..., order[:, None], order]
        return type(self)(self.n, self.origin[..., order], self.offset[..., order], scatter)

    def check_domain(self) -> None:
        _require_non_negative(n=self.n)
        # Rounding in the mean can leave the scatter of constant data slightly below zero.
        tolerance = append_axes(self.n, self.core) * (1e-14 * self.origin) ** 2
        if not self.core:
            return _require_non_negative(scatter=self.scatter + tolerance)
        scale = np.sqrt(np.abs(diagonal(self.scatter)) + 1e6 * tolerance)
        scale = np.where(scale > 0, scale, 1.0)
        correlation = self.scatter / scale[..., None] / scale[..., None, :]
        is_symmetric = np.allclose(correlation, correlation.mT, rtol=0, atol=1e-6)
        if not is_symmetric or np.any(np.linalg.eigvalsh(correlation) < -1e-6):
            raise ValueError("the statistic 'scatter' must be symmetric positive semidefinite")


class VectorMoments(Moments):
    """The count, mean and centred scatter matrix of vectors."""

    core = 1


@dataclass(frozen=True, eq=False)
class Rows(SufficientStatistics):
    """Regression statistics: a square root of the Gram matrix of ``[design, target]``.

    The square root has the condition number of the data, and the Gram matrix has its square.

    Attributes
    ----------
    n : array
        The number of observed rows, or their total weight.
    design, target : array of shape (..., rows, p) and (..., rows, outputs)
        The observed rows, or fewer rows with the same cross-products.
    constant : array
        The log determinant of the transform that whitened the rows.
    """

    n: ArrayOrFloat
    design: Array
    target: Array
    constant: ArrayOrFloat = 0.0

    def __add__(self, other: Self) -> Self:
        design = concatenate_matrices(self.design, other.design, axis=-2)
        target = concatenate_matrices(self.target, other.target, axis=-2)
        return type(self)(
            self.n + other.n, *compress_rows(design, target), self.constant + other.constant
        )

    def scale_weights(self, factor: float) -> Self:
        design, target = factor**0.5 * self.design, factor**0.5 * self.target
        return type(self)(factor * self.n, design, target, factor * self.constant)

    def permute_columns(self, axis: str, order: np.ndarray) -> Self:
        if axis == "p":
            return type(self)(self.n, self.design[..., order], self.target, self.constant)
        return type(self)(self.n, self.design, self.target[..., order], self.constant)

    def check_domain(self) -> None:
        _require_non_negative(n=self.n)


@dataclass(frozen=True, eq=False)
class MixedRows(Rows):
    """`Rows`, with further rows that are not whitened because their noise may be singular.

    Attributes
    ----------
    raw_design, raw_target : array of shape (..., m, p) and (..., m, 1)
        The further rows, which ``n`` does not count.
    noise_cov : array of shape (..., m, m)
        Their noise covariance.
    """

    raw_design: Array = field(default_factory=partial(np.zeros, (0, 0)))
    raw_target: Array = field(default_factory=partial(np.zeros, (0, 1)))
    noise_cov: Array = field(default_factory=partial(np.zeros, (0, 0)))

    @classmethod
    def from_rows(cls, rows: Rows) -> MixedRows:
        if isinstance(rows, MixedRows):
            return rows
        empty = rows.design[..., :0, :], rows.target[..., :0, :], rows.design[..., :0, :0]
        return cls(rows.n, rows.design, rows.target, rows.constant, *empty)

    @property
    def whitened(self) -> Rows:
        return Rows(self.n, self.design, self.target, self.constant)

    def __add__(self, other: Rows) -> MixedRows:
        other = MixedRows.from_rows(other)
        total = self.whitened + other.whitened
        return MixedRows(
            total.n,
            total.design,
            total.target,
            total.constant,
            concatenate_matrices(self.raw_design, other.raw_design, axis=-2),
            concatenate_matrices(self.raw_target, other.raw_target, axis=-2),
            make_block_diagonal(self.noise_cov, other.noise_cov),
        )

    __radd__ = __add__

    def scale_weights(self, factor: float) -> Any:
        if factor == 1:
            return self
        if not is_symbolic(self.noise_cov):
            raise ValueError(
                "observations with a singular noise_cov cannot be discounted: "
                f"discount must be 1, but is {factor:g}"
            )
        noise = cholesky(self.noise_cov)
        design, target = (solve_lower(noise, x) for x in (self.raw_design, self.raw_target))
        raw = Rows(noise.shape[-1], design, target, -log_det(noise))
        return (self.whitened + raw).scale_weights(factor)

    def permute_columns(self, axis: str, order: np.ndarray) -> Self:
        if axis != "p":
            return self
        return replace(self, design=self.design[..., order], raw_design=self.raw_design[..., order])
