"""Leverages, against the dense hat matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from pymc_conjugate.gaussian import covariance
from tests.gaussian.problems import PROBLEMS, build_regression_rows, draw_factors


@pytest.mark.parametrize("pair_count", [0, np.inf], ids=["selected inverse", "solves"])
@pytest.mark.parametrize("height", [1, 2])
@pytest.mark.parametrize("name", ["dense", "crossed", "random slopes", "weight per row"])
def test_blocks_of_the_hat_matrix(monkeypatch, name, height, pair_count):
    monkeypatch.setattr(covariance, "count_entry_pairs", lambda *_: pair_count)
    problem, factors = PROBLEMS[name], draw_factors(np.random.default_rng(0), 2, 40)
    system = problem.build_system()
    rows = build_regression_rows(csr_array(problem.design), *problem[1:])
    actual = covariance.RowCovariances(system, rows, height)(system.factorize(factors))
    for point, blocks in zip(factors.T, actual, strict=True):
        design, _ = problem.compute_rows(point)
        orthonormal = np.linalg.qr(design).Q.reshape(-1, height, design.shape[1])
        assert_allclose(blocks, orthonormal @ orthonormal.mT, atol=1e-10)
