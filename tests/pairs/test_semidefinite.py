"""`LinearGaussian` with singular covariances, against dense conditioning."""

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytensor.graph import rewrite_graph
from scipy import linalg, stats

import pymc_conjugate as pmc
from tests.fusion.test_tape import TAPE_MODE, count_tapes, estimate_derivative
from tests.pairs.cases import assert_close, assert_mean, compile_function, to_dense_matrix

pytestmark = pytest.mark.usefixtures("disable_compilation")


def make_covariance(rng, size, nullity, is_diagonal):
    if is_diagonal:
        return rng.permutation(rng.uniform(0.5, 2, size) * (np.arange(size) >= nullity))
    factor = rng.normal(size=(size, max(size - nullity, 0)))
    return factor @ factor.T


def condition_densely(mu, cov, y, A, noise_cov):
    cov = to_dense_matrix(cov, len(mu))
    total = A @ cov @ A.T + to_dense_matrix(noise_cov, len(y))
    gain = np.linalg.solve(total, A @ cov).T
    logp = stats.multivariate_normal(A @ mu, total).logpdf(y)
    return logp, mu + gain @ (y - A @ mu), cov - gain @ A @ cov


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 4)),
    nullities=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    diagonals=st.tuples(st.booleans(), st.booleans()),
    seed=st.integers(0, 100),
)
def test_singular_prior_and_noise(sizes, nullities, diagonals, seed):
    (n, p), rng = sizes, np.random.default_rng(seed)
    assume(min(nullities[0], n) <= max(p - nullities[1], 0))
    noise, cov = (make_covariance(rng, *x) for x in zip(sizes, nullities, diagonals, strict=True))
    mu, A, y = rng.normal(size=p), rng.normal(size=(n, p)), rng.normal(size=n)
    total = A @ to_dense_matrix(cov, p) @ A.T + to_dense_matrix(noise, n)
    assume(np.linalg.cond(total) < 1e5)
    prior, known = pmc.LinearGaussian(mu, cov), {"A": A, "noise_cov": noise}
    posterior = prior.update(y, **known)
    actual = prior.log_marginal(y, **known), posterior.mu, posterior.cov
    for x, expected in zip(actual, condition_densely(mu, cov, y, A, noise), strict=True):
        assert_close(x, expected, rtol=1e-7, atol=1e-7)
    assert_close(prior.marginal(**known).cov, total)
    assert_close(prior.predictive(**known).cov, total)


def test_exact_observations_merge_save_and_constrain_draws(tmp_path):
    rng = np.random.default_rng(0)
    mu, A, y = rng.normal(size=3), rng.normal(size=(6, 3)), rng.normal(size=6)
    noise = np.array([1, 1, 0, 2, 0, 1.0])
    posterior, logp = pmc.LinearGaussian(mu, 2.0), 0.0
    for rows in slice(0, 2), slice(2, 4), slice(4, 5), slice(5, 6):
        logp += posterior.log_marginal(y[rows], A[rows], noise_cov=noise[rows])
        posterior.update(y[rows], A[rows], noise_cov=noise[rows]).save(tmp_path / "pair.json")
        posterior = pmc.load(tmp_path / "pair.json")
    expected = condition_densely(mu, 2.0, y, A, noise)
    for x, expected_value in zip((logp, posterior.mu, posterior.cov), expected, strict=True):
        assert_close(x, expected_value)
    draws = posterior.draw(2000, random_seed=0)["x"].values[0]
    assert_close(draws @ A[2], np.full(2000, y[2]))
    assert_mean((draws - expected[1]) ** 2, np.diag(expected[2]))
    assert_close(posterior.sd["x"].values ** 2, np.diag(expected[2]))


prior = pmc.LinearGaussian([0, 0], 1)
exact = {"y": [1.0], "A": [[1.0, 2.0]], "noise_cov": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prior.log_marginal([1, 2], [[1, 2], [2, 4]], noise_cov=0), "y has no density"),
        (lambda: prior.update(**exact).update(**exact).mu, "y has no density"),
        (lambda: prior.update(**exact).tau, "cov is singular"),
        (lambda: prior.update(**exact).to_pymc(), "cov is singular"),
        (lambda: pmc.LinearGaussian([0, 0], [0, 1]).logp([0, 0]), "cov is singular"),
        (lambda: pmc.LinearGaussian([0, 0], [[0, 1], [1, 1]]), "positive semidefinite"),
        (lambda: pmc.LinearGaussian([0, 0], tau=1).update(**exact), "given by cov"),
        (lambda: pmc.LinearGaussian.flat(p=2).update(**exact), "given by cov"),
        (lambda: prior.update(**exact, weights=[2]), "singular noise_cov"),
        (lambda: prior.update(**exact).update(**exact, discount=0.5), "discounted"),
    ],
)
def test_undefined_results_raise(call, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        call()


def build_arma(s):
    """Harvey's state-space form of an ARMA(1, 1) process, which has no observation noise."""
    loading = np.array([1.0, 0.0]) + s * np.array([0.0, 0.5])
    return s * np.diag([0.7, 0.0]) + np.eye(2, k=1), loading[:, None] * loading, 0.0


def build_smooth_trend(s):
    return np.array([[1.0, 1.0], [0.0, 1.0]]), s * np.array([0.0, 1.0]), s**2


@pytest.mark.parametrize("build", [build_arma, build_smooth_trend])
def test_kalman_filter_is_the_joint_density(build):
    y, design, s = np.random.default_rng(0).normal(size=30), np.array([[1.0, 0.0]]), pt.scalar()

    def compute_expected(s):
        transition, state_cov, noise_cov = build(s)
        states = np.linalg.inv(np.eye(60) - np.kron(np.eye(30, k=-1), transition))
        loadings = np.kron(np.eye(30), design) @ states
        shocks = linalg.block_diag(*[to_dense_matrix(state_cov, 2)] * 30)
        shocks[:2, :2] += transition @ np.diag([3.0, 0.0]) @ transition.T
        cov = loadings @ shocks @ loadings.T + noise_cov * np.eye(30)
        return stats.multivariate_normal(cov=cov).logpdf(y)

    def filter_step(y, mu, cov, s):
        transition, state_cov, noise_cov = build(s)
        mu, cov = pmc.ops.linear_gaussian_marginal(mu, cov, transition, noise_cov=state_cov)
        arguments = {"mu": mu, "cov": cov, "y": y, "A": design, "noise_cov": noise_cov}
        logp = pmc.ops.linear_gaussian_log_marginal(**arguments)
        return *pmc.ops.linear_gaussian_posterior(**arguments), logp

    initial = [pt.constant(np.zeros(2)), pt.constant(np.diag([3.0, 0.0])), None]
    *_, logps = pytensor.scan(filter_step, y[:, None], initial, s, return_updates=False)
    function = compile_function([s], [logps.sum(), pt.grad(logps.sum(), s)], TAPE_MODE)
    logp, gradient = function(0.8)
    assert_close(logp, compute_expected(0.8))
    assert_close(gradient, estimate_derivative(compute_expected, 0.8), rtol=1e-6)


def test_tensors_may_be_singular_at_run_time():
    rng = np.random.default_rng(0)
    mu, A, y = rng.normal(size=3), rng.normal(size=(2, 3)), rng.normal(size=2)
    cov, noise = pt.tensor(shape=(3, 3)), pt.tensor(shape=(2, 2))
    arguments = {"mu": mu, "cov": cov, "y": y, "A": A, "noise_cov": noise}
    logp = pmc.ops.linear_gaussian_log_marginal(**arguments)
    outputs = [logp, *pmc.ops.linear_gaussian_posterior(**arguments)]
    for mode in "FAST_COMPILE", TAPE_MODE:
        function = compile_function([cov, noise], outputs, mode)
        for cov_nullity, noise_nullity in (0, 0), (1, 2), (2, 1), (3, 0):
            values = (
                make_covariance(rng, 3, cov_nullity, False),
                make_covariance(rng, 2, noise_nullity, False),
            )
            expected = condition_densely(mu, values[0], y, A, values[1])
            for x, expected_value in zip(function(*values), expected, strict=True):
                assert_close(x, expected_value, rtol=1e-8, atol=1e-8)
        assert function(np.ones((3, 3)), np.zeros((2, 2)))[0] == -np.inf


def test_singular_covariance_gains_no_variance_in_its_null_space():
    cov, A = 1e12 * np.array([[1.0, 2.0], [2.0, 4.0]]), [[2.0, -1.0]]
    tensor = pt.tensor(shape=(2, 2))
    _, variance = pmc.ops.linear_gaussian_marginal([0, 0], tensor, A, noise_cov=0)
    assert compile_function([tensor], variance, TAPE_MODE)(cov) < np.spacing(cov.max())
    pair = pmc.LinearGaussian([0, 0], cov)
    assert pair.marginal(A, noise_cov=0).cov < np.spacing(cov.max())
    assert_close(pair.marginal(np.eye(2), noise_cov=0).cov, cov, rtol=1e-15, atol=0)


def condition_with_mpmath(mu, cov, y, A, noise_cov):
    """Return the log marginal, the posterior's mean and covariance, and the marginal covariance."""
    cov, noise_cov = (
        mpmath.matrix(to_dense_matrix(x, len(vector)).tolist())
        for x, vector in [(cov, mu), (noise_cov, y)]
    )
    mu, y, A = (mpmath.matrix(x.tolist()) for x in (mu, y, A))
    total, residual = A * cov * A.T + noise_cov, y - A * mu
    gain, square = cov * A.T * total**-1, (residual.T * total**-1 * residual)[0]
    logp = -(mpmath.log(mpmath.det(2 * mpmath.pi * total)) + square) / 2
    return np.array([logp, *(mu + gain * residual), *(cov - gain * A * cov), *total])


RANK_ONE, RANK_TWO = np.outer([1.0, 2, -1], [1.0, 2, -1]), np.diag([0, 1.0, 3])
# The number of rows, the prior covariance, and the noise covariance or None for a constant one.
COVARIANCES = {
    "zero and tiny variances": (2, [0, 2.0, 1e-40], [1.0, 0]),
    "dependent components": (2, RANK_ONE, np.ones((2, 2))),
    "no noise": (2, RANK_TWO, 0.0),
    "diffuse prior": (2, 1e12 * (RANK_ONE + np.eye(3)), [1.0, 2.0]),
    "more rows than unknowns": (4, RANK_TWO, [0, 1.0, 1.0, 2.0]),
    "whitened rows": (5, RANK_ONE, None),
    "wide design": (2, [0, 1e-40, 1.0], None),
}


def make_covariance_path(name):
    """Return a function from a step in a full-rank direction to the arguments of the ops."""
    (n, cov, noise_cov), rng = COVARIANCES[name], np.random.default_rng(0)
    constants = {"mu": rng.normal(size=3), "y": rng.normal(size=n), "A": rng.normal(size=(n, 3))}

    def make_path(x):
        if x is None:
            return lambda step: 1.5
        shape = np.shape(x)
        direction = (
            make_covariance(rng, len(x), 0, False) if shape[1:] else rng.uniform(1, 2, shape)
        )
        return lambda step: np.asarray(x) + step * np.maximum(1, np.max(x)) * direction

    paths = {"cov": make_path(cov), "noise_cov": make_path(noise_cov)}
    return lambda step: constants | {key: path(step) for key, path in paths.items()}


def differentiate_with_mpmath(get_arguments, weights, order):
    def compute_total(step):
        return condition_with_mpmath(**get_arguments(step))[: len(weights)] @ weights

    with mpmath.workdps(60):
        return [float(x) for x in mpmath.diffs(compute_total, 0, order)]


@pytest.mark.parametrize("name", COVARIANCES)
def test_derivatives_in_directions_that_change_the_rank(name):
    get_arguments, step = make_covariance_path(name), pt.scalar()
    arguments = get_arguments(step)
    logp = pmc.ops.linear_gaussian_log_marginal(**arguments)
    mu, cov = pmc.ops.linear_gaussian_posterior(**arguments)
    del arguments["y"]
    _, marginal_cov = pmc.ops.linear_gaussian_marginal(**arguments)
    results = pt.concatenate([x.ravel() for x in (logp, mu, cov, marginal_cov)])
    weights = np.random.default_rng(1).normal(size=13 + len(arguments["A"]) ** 2)
    # The covariances of a diffuse prior would hide any error in the other results.
    weights[4:] /= np.max(COVARIANCES[name][1])
    total = (results * weights).sum()
    function = compile_function([step], [total, pt.grad(total, step)], TAPE_MODE)
    assert count_tapes(function) == 6
    assert_close(function(0.0), differentiate_with_mpmath(get_arguments, weights, 1), rtol=1e-8)


@pytest.mark.parametrize(
    ("name", "order"), [("zero and tiny variances", 2), ("dependent components", 1)]
)
def test_derivatives_without_a_tape_survive_rewrites(name, order):
    get_arguments, step = make_covariance_path(name), pt.scalar()
    arguments = get_arguments(step)
    prior = pmc.LinearGaussian(arguments.pop("mu"), arguments.pop("cov"))
    # PyMC applies these rewrites before it differentiates a density.
    logp = rewrite_graph(prior.log_marginal(**arguments), include=["canonicalize", "stabilize"])
    derivatives = [logp]
    for _ in range(order):
        derivatives.append(pt.grad(derivatives[-1], step))
    function = compile_function([step], derivatives)
    assert_close(function(0.0), differentiate_with_mpmath(get_arguments, [1.0], order), rtol=1e-8)
