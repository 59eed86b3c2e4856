"""Weighted least-squares problems, and their solutions by dense algebra."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from pymc_conjugate.gaussian.elimination import SystemPartition
from pymc_conjugate.gaussian.rows import NO_COORDINATE, FeatureRows
from pymc_conjugate.gaussian.system import LinearSystem

FACTOR_COUNT = 5


def build_regression_rows(design, targets, weight_index=0, scale_index=0):
    """Return ``weights * (design @ (scales * coordinates) - targets)``, by indices of factors."""
    row_count, size = design.shape
    entries = sparse.hstack([csr_array(design), csr_array(-targets[:, None])], format="coo")
    weight = np.broadcast_to(weight_index, row_count)[entries.row]
    (column, weight), feature = np.unique([entries.col, weight], axis=1, return_inverse=True)
    scale = np.append(np.broadcast_to(scale_index, size), 0)[column]
    return FeatureRows(
        csr_array((entries.data, (entries.row, feature)), shape=(row_count, len(column))),
        np.where(column == size, NO_COORDINATE, column),
        np.column_stack([weight, scale]),
    )


def build_regression_system(design, *arguments):
    matrix, *features = build_regression_rows(design, *arguments)
    return LinearSystem([matrix], *features, SystemPartition(np.zeros(design.shape[1], dtype=int)))


class Problem(NamedTuple):
    design: np.ndarray
    targets: np.ndarray
    weight_index: np.ndarray
    scale_index: np.ndarray

    def build_system(self):
        return build_regression_system(csr_array(self.design), *self[1:])

    def compute_rows(self, factors):
        """Return the weighted design and targets at one point."""
        weights = factors[self.weight_index]
        return weights[:, None] * self.design * factors[self.scale_index], weights * self.targets

    def compute_precision(self, factors):
        design, _ = self.compute_rows(factors)
        return design.T @ design

    def compute_mean(self, factors):
        return np.linalg.lstsq(*self.compute_rows(factors))[0]

    def compute_log_marginal(self, factors):
        """Analytic in ``factors``, so that a complex step gives its derivative."""
        design, targets = self.compute_rows(factors)
        precision = design.T @ design
        residual = targets - design @ np.linalg.solve(precision, design.T @ targets)
        sign, log_det = np.linalg.slogdet(precision / (2 * np.pi))
        return -(log_det + np.log(sign) + residual @ residual) / 2

    def compute_gradient(self, factors):
        steps = 1e-30j * np.eye(len(factors))
        return np.array([self.compute_log_marginal(factors + x).imag for x in steps]) / 1e-30


def add_prior(design, rng, weight_index=1, scale_index=0):
    """Return the problem with random targets, and prior rows weighted by factor 2."""
    row_count, size = design.shape
    return Problem(
        np.vstack([design, np.eye(size)]),
        rng.normal(size=row_count + size),
        np.r_[np.broadcast_to(weight_index, row_count), np.full(size, 2)],
        np.broadcast_to(scale_index, size),
    )


def draw_factors(rng, batch_size, count=FACTOR_COUNT):
    return np.vstack([np.ones(batch_size), rng.lognormal(0, 0.5, (count - 1, batch_size))])


def build_problems():
    rng = np.random.default_rng(0)

    def draw_indicators(row_count, level_count):
        return np.eye(level_count)[rng.integers(level_count, size=row_count)]

    balanced = np.eye(40)[np.arange(120) % 40]
    crossed = np.c_[draw_indicators(200, 60), draw_indicators(200, 20)]
    groups = draw_indicators(150, 30)
    slopes = np.c_[groups, groups * rng.normal(size=(150, 1)), rng.normal(size=(150, 2))]
    lags = sum(np.diag(rng.normal(size=120 - lag), lag) for lag in range(7))
    border = np.c_[np.ones(120), rng.normal(size=120)]
    bordered = np.block(
        [
            [np.eye(120), np.zeros((120, 2)), np.eye(120), border],
            [np.zeros((120, 120)), rng.normal(size=(120, 2)), lags, np.zeros((120, 2))],
        ]
    )
    return {
        "dense": add_prior(rng.normal(size=(20, 4)), rng),
        "balanced groups": add_prior(np.c_[balanced, np.ones(120)], rng),
        "crossed": add_prior(crossed, rng, scale_index=np.repeat([3, 4], [60, 20])),
        "random slopes": add_prior(slopes, rng, weight_index=rng.choice([1, 3], size=150)),
        "random walk": add_prior(np.diff(np.eye(70), axis=0), rng),
        "weight per row": add_prior(rng.normal(size=(30, 8)), rng, 3 + np.arange(30)),
        "band": add_prior(lags[:, rng.permutation(120)], rng, rng.choice([1, 3], size=120)),
        "level, band and border": add_prior(bordered, rng, scale_index=np.repeat([3, 4], 122)),
    }


PROBLEMS = build_problems()
