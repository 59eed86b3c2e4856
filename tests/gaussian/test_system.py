"""The sparse solver against dense algebra."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.sparse import csr_array

from pymc_conjugate.errors import CostLimitError, DomainError
from pymc_conjugate.gaussian.elimination import SystemPartition
from pymc_conjugate.gaussian.factor import CholeskyFactor
from pymc_conjugate.gaussian.gram import DenseGram
from pymc_conjugate.gaussian.ordering import choose_ordering
from pymc_conjugate.gaussian.rows import NO_COORDINATE
from pymc_conjugate.gaussian.system import LinearSystem
from tests.gaussian.problems import (
    FACTOR_COUNT,
    PROBLEMS,
    add_prior,
    build_regression_system,
    draw_factors,
)

each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


def assert_matches_dense(problem, rng, batch_size):
    size = problem.design.shape[1]
    factors = draw_factors(rng, batch_size, max(problem.weight_index.max() + 1, FACTOR_COUNT))
    solution = problem.build_system().factorize(factors)
    rhs = rng.normal(size=(size, 2, batch_size))
    log_marginal = solution.compute_log_marginal()
    mean, solved = solution.compute_mean(), solution.factor.solve(rhs)
    for i, point in enumerate(factors.T):
        assert_allclose(log_marginal[i], problem.compute_log_marginal(point), atol=1e-9)
        assert_allclose(mean[:, 0, i], problem.compute_mean(point), atol=1e-10)
        expected = np.linalg.solve(problem.compute_precision(point), rhs[..., i])
        assert_allclose(solved[..., i], expected, atol=1e-10)


@each_problem
def test_log_marginal_mean_and_solve(problem):
    assert_matches_dense(problem, np.random.default_rng(1), 3)


@each_problem
def test_pivots_cover_every_coordinate_and_give_the_determinant(problem):
    point = draw_factors(np.random.default_rng(1), 1, 40)
    steps = problem.build_system().factorize(point).factor.iterate_pivots()
    nodes, pivots = map(np.concatenate, zip(*steps, strict=True))
    precision = problem.compute_precision(point[:, 0])
    assert sorted(nodes) == [*range(len(precision))]
    assert_allclose(np.log(pivots).sum(), np.linalg.slogdet(precision)[1])


def test_problems_cover_every_kind_of_step():
    systems = {name: problem.build_system() for name, problem in PROBLEMS.items()}
    assert not systems["dense"].plan.levels
    assert systems["balanced groups"].plan.entry_map is None
    assert systems["balanced groups"].plan.levels[0].pivot_map.shape[0] == 1
    assert len(systems["random walk"].plan.levels) > 1
    assert any(isinstance(x, DenseGram) for x in systems["weight per row"].assembly.grams)
    assert systems["band"].ordering.band.width <= 8
    levels, dense, _, band = systems["level, band and border"].ordering
    assert (len(levels), len(dense), band is None) == (1, 4, False)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    row_count=st.integers(0, 60),
    size=st.integers(1, 50),
    entries_per_row=st.floats(0, 4),
    batch_size=st.integers(1, 3),
    seed=st.integers(0, 2**32),
)
def test_random_sparsity_patterns(row_count, size, entries_per_row, batch_size, seed):
    rng, shape = np.random.default_rng(seed), (row_count, size)
    design = rng.normal(size=shape) * (rng.random(shape) < entries_per_row / size)
    indices = (rng.integers(FACTOR_COUNT, size=length) for length in shape)
    assert_matches_dense(add_prior(design, rng, *indices), rng, batch_size)


@each_problem
def test_unwhitened_scores_have_the_posterior_covariance(problem):
    size = problem.design.shape[1]
    point = draw_factors(np.random.default_rng(2), 1, 40)
    factor = problem.build_system().factorize(point).factor.take(np.zeros(size, dtype=int))
    scores = np.eye(size)[:, None]
    coordinates = factor.unwhiten(scores)
    deviations = coordinates[:, 0] - problem.compute_mean(point[:, 0])[:, None]
    covariance = np.linalg.inv(problem.compute_precision(point[:, 0]))
    assert_allclose(deviations @ deviations.T, covariance, atol=1e-10)
    assert_allclose(factor.whiten(coordinates), scores, atol=1e-10)


@pytest.mark.parametrize("name", ["crossed", "band", "level, band and border"])
def test_merged_and_broadcast_factors(name):
    problem, rng = PROBLEMS[name], np.random.default_rng(6)
    system, factors = problem.build_system(), draw_factors(rng, 4)
    first, second = (system.factorize(x).factor for x in np.split(factors, 2, axis=1))
    factor = first.merge(np.array([False, True]), second).take(np.array([1]))
    covariance = np.linalg.inv(problem.compute_precision(factors[:, 3]))
    rhs = rng.normal(size=(len(covariance), 3))
    assert_allclose(factor.solve(rhs[:, None])[:, 0], covariance @ rhs, atol=1e-10)
    assert_allclose(factor.compute_variances(csr_array(rhs.T)), np.diag(rhs.T @ covariance @ rhs))
    assert_allclose(factor.compute_mean()[:, 0, 0], problem.compute_mean(factors[:, 3]), atol=1e-10)


def test_singular_band_affects_only_its_own_point():
    problem, factors = PROBLEMS["band"], draw_factors(np.random.default_rng(7), 3)
    factors[1:, 1] = 0.0
    solution = problem.build_system().factorize(factors)
    expected = [problem.compute_log_marginal(x) if x[1] else np.nan for x in factors.T]
    assert_allclose(solution.compute_log_marginal(), expected)
    assert np.isinf(solution.compute_error_amplification(1.0)).tolist() == [False, True, False]


def test_band_amplification_includes_a_gap_that_its_pivots_miss():
    size = 400
    observed = np.eye(size)[np.r_[:50, 350:400]]
    design = np.vstack([np.diff(np.eye(size), 3, axis=0), observed])
    system = build_regression_system(design, np.zeros(len(design)))
    precision = design.T @ design
    expected = np.mean(np.diag(precision) * np.diag(np.linalg.inv(precision)))
    assert system.ordering.band
    assert (np.diag(precision) / np.diag(np.linalg.cholesky(precision)) ** 2).max() < expected / 1e3
    assert 0.02 < system.factorize(np.ones((1, 1))).compute_error_amplification(1.0) / expected < 50


def test_lattice_keeps_its_bandwidth_after_one_colour_is_eliminated():
    line, size = sparse.eye_array(60, k=1), 3600
    upper = sparse.coo_array(sparse.kronsum(line, line))
    keys = np.sort(upper.row.astype(int) * (size + 1) + upper.col)
    levels, dense, _, band = choose_ordering(keys, size, size + 1, allows_band=True)
    assert (len(levels), len(dense), len(band.order), band.width) == (1, 0, size // 2, 61)


def test_dense_fill_of_crossed_factors_is_not_computed(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.gaussian.ordering._LARGE_DENSE_SIZE", 100)
    rng, size = np.random.default_rng(9), 900
    is_rated = rng.random((600, 300)) < np.where(np.arange(300) < 60, 0.003, 0.08)
    row, column = np.nonzero(is_rated)
    keys = row * (size + 1) + 600 + column
    once, repeated = (choose_ordering(keys, size, size + 1, is_repeated=x) for x in (False, True))
    assert len(once.levels) > len(repeated.levels) == 1
    assert sorted([*repeated.levels[0], *repeated.dense_indices]) == [*range(size)]


def test_equal_pivots_are_shared_when_the_targets_vary():
    rng, group = np.random.default_rng(8), np.arange(200) % 40
    design, offsets = np.c_[np.eye(40)[group], np.ones(200)], rng.normal(size=(200, 6))
    # Each of 6 scalar factors multiplies a column of offsets, as another factor's effects do.
    system = LinearSystem(
        [csr_array(np.block([[design, offsets], [np.eye(41), np.zeros((41, 6))]]))],
        np.r_[np.arange(41), np.full(6, NO_COORDINATE)],
        np.r_[np.zeros(41, int), 1:7][:, None],
        SystemPartition(np.zeros(41, int)),
    )
    factors = draw_factors(rng, 2, 7)
    marginal = stats.multivariate_normal(cov=np.eye(200) + design @ design.T)
    expected = marginal.logpdf((offsets @ factors[1:]).T) + 241 * np.log(2 * np.pi) / 2
    assert system.plan.levels[0].pivot_map.shape[0] == 1
    assert_allclose(system.factorize(factors).compute_log_marginal(), expected)


def test_draws_follow_the_posterior_at_each_point():
    problem, rng = PROBLEMS["crossed"], np.random.default_rng(3)
    factors = draw_factors(rng, 30)
    factor = problem.build_system().factorize(factors).factor
    draws = factor.unwhiten(rng.standard_normal((problem.design.shape[1], 1, 30)))
    scores = [
        np.linalg.cholesky(problem.compute_precision(point)).T @ (x - problem.compute_mean(point))
        for point, x in zip(factors.T, draws[:, 0].T, strict=True)
    ]
    assert stats.kstest(np.ravel(scores), "norm").pvalue > 1e-3


@pytest.mark.usefixtures("disable_compilation")
@pytest.mark.parametrize("name", ["balanced groups", "random slopes", "weight per row"])
def test_graph_of_the_log_marginal(name):
    problem, factors = PROBLEMS[name], pt.tensor(shape=(40, 1))
    log_marginal = problem.build_system().factorize(factors).compute_log_marginal()[0]
    function = pytensor.function([factors], [log_marginal, pt.grad(log_marginal, factors)])
    point = draw_factors(np.random.default_rng(4), 1, 40)
    value, gradient = function(point)
    assert_allclose(value, problem.compute_log_marginal(point[:, 0]))
    assert_allclose(gradient[1:, 0], problem.compute_gradient(point[:, 0])[1:], atol=1e-8)


def test_graph_uses_an_equivalent_plan_without_a_band():
    problem, factors = PROBLEMS["band"], draw_factors(np.random.default_rng(4), 1)
    system = problem.build_system()
    plan = system.factorize(pt.tensor(shape=factors.shape)).factor.plan
    factor = CholeskyFactor(plan, system.compute_products(factors))
    assert plan.band_step is None
    assert_allclose(factor.compute_mean()[:, 0, 0], problem.compute_mean(factors[:, 0]))


def test_groups_and_outputs_are_separate_regressions():
    rng, group = np.random.default_rng(5), np.repeat([0, 1], 3)
    row_group = np.repeat([0, 1], 8)
    design = rng.normal(size=(16, 6)) * (row_group[:, None] == group)
    targets = rng.normal(size=(16, 2))
    # Scalar factor 1 multiplies the design, and scalar factor 2 the targets.
    system = LinearSystem(
        [csr_array(np.c_[np.kron(design, np.eye(2)), -targets.ravel()])],
        np.r_[np.arange(12), NO_COORDINATE],
        np.r_[np.full(12, 1), 2][:, None],
        SystemPartition(group, 2, 2),
        [row_group],
    )
    solution = system.factorize(np.array([[1.0], [2.0], [3.0]]))
    mean = np.linalg.lstsq(2 * design, 3 * targets)[0]
    residuals = (3 * targets - 2 * design @ mean).reshape(2, 8, 2)
    log_det = np.linalg.slogdet(4 * design.T @ design / (2 * np.pi))[1]
    sum_of_squares = (residuals**2).sum()
    assert_allclose(solution.compute_mean()[..., 0], mean)
    assert_allclose(solution.factor.residual[0], residuals.mT @ residuals)
    assert_allclose(solution.compute_log_marginal(), -log_det - sum_of_squares / 2)


def test_non_finite_rows_are_rejected():
    with pytest.raises(DomainError, match="NaN"):
        build_regression_system(csr_array(np.eye(2)), np.array([0.0, np.nan]))


def test_dense_block_above_the_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.gaussian.elimination.MAX_DENSE_SIZE", 19)
    with pytest.raises(CostLimitError, match="20 unknowns, above the limit of 19"):
        build_regression_system(np.ones((1, 20)), np.zeros(1)).factorize(np.ones((1, 1)))
