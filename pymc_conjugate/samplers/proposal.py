"""The proposal distribution: a Student-t mixture, with piecewise linear transforms of some axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy


def solve_lower(factor: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Solve a lower triangular system. SciPy's wrapper takes longer than a small solve."""
    solution, info = scipy.linalg.lapack.dtrtrs(factor, rhs, lower=True)
    if info:
        raise np.linalg.LinAlgError(f"the triangular solve failed with LAPACK status {info}")
    return solution


class StudentComponent(NamedTuple):
    """A multivariate Student-t with an unnormalised mixture ``weight``.

    ``scale_factor`` is the lower Cholesky factor of its scale matrix.
    """

    weight: float
    centre: np.ndarray
    scale_factor: np.ndarray
    df: float

    def compute_weighted_logp(self, x: np.ndarray) -> np.ndarray:
        """The log of ``weight`` times the density, at each row of ``x``."""
        dimension, gammaln = len(self.centre), scipy.special.gammaln
        squared_distance = (solve_lower(self.scale_factor, (x - self.centre).T) ** 2).sum(axis=0)
        log_normalizer = (
            gammaln((self.df + dimension) / 2)
            - gammaln(self.df / 2)
            - dimension / 2 * np.log(np.pi * self.df)
        )
        log_determinant = np.log(self.scale_factor.diagonal()).sum()
        log_decay = (self.df + dimension) / 2 * np.log1p(squared_distance / self.df)
        return np.log(self.weight) + log_normalizer - log_determinant - log_decay


class PiecewiseLinearTransform(NamedTuple):
    """An increasing map of coordinate ``axis``, from ``base_knots`` to ``knots``.

    The first and last pieces extend to infinity.
    """

    axis: int
    base_knots: np.ndarray
    knots: np.ndarray

    def compute_log_slope(self, base_values: np.ndarray) -> np.ndarray:
        log_slopes = np.log(np.diff(self.knots) / np.diff(self.base_knots))
        return log_slopes[np.searchsorted(self.base_knots[1:-1], base_values)]

    def apply(self, base_values: np.ndarray) -> np.ndarray:
        return _interpolate_linearly(base_values, self.base_knots, self.knots)

    def invert(self, values: np.ndarray) -> np.ndarray:
        return _interpolate_linearly(values, self.knots, self.base_knots)


def _interpolate_linearly(x: np.ndarray, knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Unlike ``np.interp``, this extrapolates."""
    piece = np.searchsorted(knots[1:-1], x)
    return values[piece] + (x - knots[piece]) * (np.diff(values) / np.diff(knots))[piece]


def invert_transforms(x: np.ndarray, transforms: Sequence[PiecewiseLinearTransform]) -> np.ndarray:
    """The base values that ``transforms`` map to the rows of ``x``."""
    base_values = x.copy()
    for transform in transforms:
        base_values[:, transform.axis] = transform.invert(x[:, transform.axis])
    return base_values


@dataclass(frozen=True)
class Proposal:
    """The distribution of a draw from the mixture of ``components``, after ``axis_transforms``."""

    components: tuple[StudentComponent, ...]
    axis_transforms: tuple[PiecewiseLinearTransform, ...] = ()

    @property
    def dimension(self) -> int:
        return len(self.components[0].centre)

    def draw(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Independent draws with shape (size, dimension), and their log densities."""
        weights = np.array([component.weight for component in self.components])
        base_values = self._scale_normals(
            rng.choice(len(weights), size, p=weights / weights.sum()),
            rng.standard_normal((size, self.dimension)),
            lambda rows, df, _: rows / np.sqrt(rng.chisquare(df, (len(rows), 1)) / df),
        )
        return self._apply_transforms(base_values), self._compute_logq_from_base(base_values)

    def transform_uniform(self, uniform: np.ndarray) -> np.ndarray:
        """Map points of the unit cube, with shape (size, dimension + 2), to draws.

        The first column selects the component, and the last gives its chi-squared divisor.
        """
        cumulative_weights = np.cumsum([component.weight for component in self.components])
        base_values = self._scale_normals(
            np.searchsorted(cumulative_weights / cumulative_weights[-1], uniform[:, 0]),
            scipy.special.ndtri(uniform[:, 1:-1]),
            lambda rows, df, mask: (
                rows * np.sqrt(df / 2 / scipy.special.gammaincinv(df / 2, uniform[mask, -1:]))
            ),
        )
        return self._apply_transforms(base_values)

    def logq(self, x: np.ndarray) -> np.ndarray:
        """The log density at each row of ``x``."""
        return self._compute_logq_from_base(invert_transforms(x, self.axis_transforms))

    def _scale_normals(
        self,
        labels: np.ndarray,
        x: np.ndarray,
        to_student: Callable[[np.ndarray, float, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Overwrite standard normal rows ``x`` with draws from the components in ``labels``.

        ``to_student(rows, df, mask)`` scales the normal rows that ``mask`` selects to Student-t.
        """
        for label, (_, centre, scale_factor, df) in enumerate(self.components):
            mask = labels == label
            x[mask] = centre + to_student(x[mask] @ scale_factor.T, df, mask)
        return x

    def _apply_transforms(self, base_values: np.ndarray) -> np.ndarray:
        x = base_values.copy()
        for transform in self.axis_transforms:
            x[:, transform.axis] = transform.apply(base_values[:, transform.axis])
        return x

    def _compute_logq_from_base(self, base_values: np.ndarray) -> np.ndarray:
        terms = [component.compute_weighted_logp(base_values) for component in self.components]
        logq = np.logaddexp.reduce(terms) - np.log(sum(x.weight for x in self.components))
        for transform in self.axis_transforms:
            logq -= transform.compute_log_slope(base_values[:, transform.axis])
        return logq
