"""Simultaneous diagonalisation, against dense algebra in the original coordinates."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from pymc_conjugate.gaussian.diagonalization import (
    find_eigenbasis,
    is_improvement,
    select_diagonalizable,
)
from pymc_conjugate.gaussian.system import LinearSystem
from tests.gaussian.problems import PROBLEMS, add_prior, build_regression_rows, draw_factors

SIZE = 40


def test_one_eigenbasis_serves_every_point():
    rng = np.random.default_rng(0)
    problem, factors = add_prior(rng.normal(size=(60, SIZE)), rng), draw_factors(rng, 4)
    original = problem.build_system()
    eigenbasis = find_eigenbasis(original, select_diagonalizable(original), factors[:, :1])
    rows = eigenbasis.transform_rows(build_regression_rows(csr_array(problem.design), *problem[1:]))
    system = LinearSystem([rows.matrix], *rows[1:], original.partition, None, eigenbasis.indices)
    assert is_improvement(system, original, factors[:, :1])
    assert not len(system.ordering.dense_indices)

    solution = system.factorize(factors)
    means = eigenbasis.build_mixing(SIZE) @ solution.compute_mean()[:, 0]
    assert_allclose(means.T, [problem.compute_mean(x) for x in factors.T], atol=1e-10)
    expected = [problem.compute_log_marginal(x) for x in factors.T]
    assert_allclose(solution.compute_log_marginal(), expected, rtol=1e-10)


def test_dropping_nonzero_entries_is_not_an_improvement():
    rng = np.random.default_rng(0)
    problem = add_prior(rng.normal(size=(60, SIZE)), rng)
    original, rows = (
        problem.build_system(),
        build_regression_rows(csr_array(problem.design), *problem[1:]),
    )
    system = LinearSystem([rows.matrix], *rows[1:], original.partition, None, np.arange(SIZE))
    assert not is_improvement(system, original, draw_factors(rng, 1))


def test_three_matrices_have_no_common_eigenbasis():
    rng = np.random.default_rng(0)
    system = add_prior(rng.normal(size=(60, SIZE)), rng, np.repeat([1, 3], 30)).build_system()
    assert select_diagonalizable(system) is None
    assert find_eigenbasis(system, np.arange(SIZE), draw_factors(rng, 1)) is None


def test_a_small_dense_block_is_not_selected():
    assert select_diagonalizable(PROBLEMS["dense"].build_system()) is None
