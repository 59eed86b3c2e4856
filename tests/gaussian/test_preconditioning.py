"""Preconditioning, against least squares in high precision."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array, eye_array

from pymc_conjugate.gaussian.preconditioning import (
    AffineTransform,
    RankDeficiencyError,
    precondition,
)
from pymc_conjugate.rounding import MAX_AMPLIFICATION, TARGET_AMPLIFICATION
from tests.gaussian.problems import build_regression_system

POINT = np.ones((1, 1))


def solve_preconditioned(design, targets):
    """Return the solution in the new coordinates, and the transform to the original ones."""
    size = design.shape[1]
    total = AffineTransform(np.zeros(size), eye_array(size, format="csr"))

    def transform_system(_, transform):
        nonlocal total
        total = total.compose(transform)
        shift, mixing = total
        return build_regression_system(csr_array(design @ mixing), targets - design @ shift)

    system = build_regression_system(csr_array(design), targets)
    system = precondition(system, lambda x: x.factorize(POINT), transform_system, floor=1.0)
    return system.factorize(POINT), total


def test_collinear_columns_and_a_large_mean():
    design = np.c_[np.ones(8), 1e7 + np.arange(8.0)]
    targets = 1e6 + np.random.default_rng(0).normal(size=8)
    original = build_regression_system(csr_array(design), targets).factorize(POINT)
    assert original.compute_error_amplification(1.0) > MAX_AMPLIFICATION

    solution, transform = solve_preconditioned(design, targets)
    with mpmath.workdps(50):
        matrix = mpmath.matrix(design)
        mean, norm = mpmath.qr_solve(matrix, mpmath.matrix(targets))
        expected = (
            mpmath.log(2 * mpmath.pi) - (mpmath.log(mpmath.det(matrix.T * matrix)) + norm**2) / 2
        )
    coordinates = solution.compute_mean()[:, 0]
    actual_mean = transform.shift[:, None] + transform.mixing @ coordinates
    assert solution.compute_error_amplification(1.0) <= TARGET_AMPLIFICATION
    assert_allclose(solution.compute_log_marginal(), float(expected), rtol=1e-8)
    assert_allclose(actual_mean[:, 0], np.array(list(mean), float), rtol=1e-7)
    assert_allclose(transform.apply_inverse(actual_mean), coordinates, atol=1e-7)


@pytest.mark.parametrize(("smoothness", "keeps_band"), [(10.0, True), (1e4, False)])
def test_band_with_a_collinear_border(smoothness, keeps_band):
    size, rng = 300, np.random.default_rng(0)
    border = np.c_[np.ones(size), 1e4 + np.arange(size)]
    design = np.block(
        [
            [np.eye(size), border],
            [smoothness * np.diff(np.eye(size), 5, axis=0), np.zeros((size - 5, 2))],
            [np.zeros((2, size)), np.eye(2)],
        ]
    )
    targets = np.r_[1e4 + rng.normal(size=size), np.zeros(size - 3)]
    assert build_regression_system(design, targets).ordering.band
    solution, _ = solve_preconditioned(design, targets)
    diagonal = np.abs(np.diag(np.linalg.qr(np.c_[design, targets], mode="r")))
    expected = -np.log(diagonal[:-1] / np.sqrt(2 * np.pi)).sum() - diagonal[-1] ** 2 / 2
    assert solution.compute_error_amplification(1.0) <= TARGET_AMPLIFICATION
    assert_allclose(solution.compute_log_marginal(), expected, rtol=1e-8)
    assert solution.system.ordering.band or not keeps_band


@pytest.mark.parametrize("multiple", [0.0, 3.0])
def test_linearly_dependent_columns_are_rejected(multiple):
    column = np.random.default_rng(0).normal(size=8)
    with pytest.raises(RankDeficiencyError):
        solve_preconditioned(np.c_[column, multiple * column], np.ones(8))
