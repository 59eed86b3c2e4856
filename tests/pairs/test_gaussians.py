"""The linear-Gaussian pair and partitioned Gaussians, against dense algebra."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_conjugate as pmc
from tests.pairs.cases import M3, P, assert_close, assert_mean, inv, to_dense_matrix

FORMS = [(form, rank) for form in ("cov", "tau") for rank in range(3)]


def make_covariance(rng, size, form, rank):
    """A scalar, diagonal or matrix argument, and the covariance that it represents."""
    factor = rng.normal(size=(size, size))
    value = [1.7, rng.uniform(0.5, 2, size), factor @ factor.T + np.eye(size)][rank]
    matrix = to_dense_matrix(value, size)
    return value, matrix if form == "cov" else inv(matrix)


@pytest.mark.parametrize(("n", "p"), [(7, 3), (3, 3), (2, 6), (1, 1)])
@pytest.mark.parametrize("prior_form", FORMS, ids=str)
def test_linear_gaussian(n, p, prior_form):
    rng = np.random.default_rng(0)
    mu, A, b, y = (rng.normal(size=shape) for shape in (p, (n, p), n, n))
    value, cov = make_covariance(rng, p, *prior_form)
    prior = pmc.LinearGaussian(mu, **{prior_form[0]: value})
    for form, rank in FORMS:
        value, noise = make_covariance(rng, n, form, rank)
        known = {"A": A, "b": b, f"noise_{form}": value}
        mean_y, cov_y = A @ mu + b, A @ cov @ A.T + noise
        gain = cov @ A.T @ inv(cov_y)
        posterior, posterior_cov = prior.update(y, **known), cov - gain @ A @ cov
        assert_close(posterior.mu, mu + gain @ (y - mean_y))
        assert_close(posterior.cov, posterior_cov)
        assert_close(posterior.tau, inv(posterior_cov))
        assert_close(posterior.sd["x"].values, np.sqrt(np.diag(posterior_cov)))
        evidence = stats.multivariate_normal(mean_y, cov_y).logpdf(y)
        assert_close(prior.log_marginal(y, **known), evidence)
        assert_close(prior.marginal(**known).mu, mean_y)
        assert_close(prior.marginal(**known).cov, cov_y)
        assert_close(posterior.predictive(**known).cov, A @ posterior_cov @ A.T + noise)
        joint = prior.joint(**known)
        assert_close(joint.mu, np.r_[mu, mean_y])
        assert_close(joint.cov, np.block([[cov, cov @ A.T], [A @ cov, cov_y]]))
    centred = posterior.draw(4000, random_seed=1)["x"].values[0] - posterior.mu
    assert_mean(centred[:, :, None] * centred[:, None, :], posterior_cov)


@pytest.mark.parametrize(("n", "p"), [(4000, 3), (3, 4000), (0, 4000)])
@pytest.mark.parametrize("diagonal", [False, True])
def test_memory_is_linear_in_the_longer_side(n, p, diagonal):
    rng = np.random.default_rng(0)
    y = rng.normal(size=n)
    known = {"A": rng.normal(size=(n, p)), "noise_cov": np.ones(n) if diagonal else 1.0}

    def run_workload():
        prior = pmc.LinearGaussian(np.zeros(p), np.ones(p) if diagonal else 1.0)
        posterior = prior.update(y, **known).update(y, **known)
        new = posterior.predictive(**known)
        return posterior.sd, posterior.draw(2), new.sd, new.logp(y), new.draw(2)

    run_workload()  # Imports allocate too.
    tracemalloc.start()
    try:
        run_workload()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 4000**2 / 20


def test_a_precisely_observed_unknown_keeps_its_small_sd():
    posterior = pmc.LinearGaussian(np.zeros(3), 1e10).update([1.0], [[1, 0, 0]], noise_cov=1e-10)
    assert_close(posterior.sd["x"].values, [1e-5, 1e5, 1e5], rtol=1e-6, atol=0)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(order=st.permutations(range(5)), size=st.integers(0, 5), form=st.sampled_from(FORMS[2::3]))
def test_partition_on_any_index_set(order, size, form):
    rng = np.random.default_rng(0)
    mu, values = rng.normal(size=5), rng.normal(size=size)
    matrix, cov = make_covariance(rng, 5, *form)
    selected, rest = order[:size], sorted(order[size:])
    gain = cov[rest][:, selected] @ inv(cov[selected][:, selected])
    actual = pmc.condition_gaussian(mu, **{form[0]: matrix}, given=selected, values=values)
    assert_close(actual.mu, mu[rest] + gain @ (values - mu[selected]))
    assert_close(actual.cov, cov[rest][:, rest] - gain @ cov[selected][:, rest])
    assert_close(actual.tau, inv(cov)[rest][:, rest])
    actual = pmc.marginalize_gaussian(mu, **{form[0]: matrix}, keep=selected)
    assert_close(actual.mu, mu[selected])
    assert_close(actual.cov, cov[selected][:, selected])
    assert_close(actual.tau, inv(cov[selected][:, selected]))


@pytest.mark.parametrize("index", [slice(1, 3), (1, 2), [-2, -1], [False, True, True]])
def test_index_types_and_batches(index):
    values = np.array([[1.0, 2.0], [3.0, -1.0]])
    actual = pmc.condition_gaussian(M3, np.stack([P, 2 * P]), given=index, values=values)
    assert_close(actual.mu[:, 0], M3[0] + (values - M3[1:]) @ np.linalg.solve(P[1:, 1:], P[0, 1:]))


@pytest.mark.parametrize(
    ("index", "values", "message"),
    [([3], [0], "given must index"), ([0, -3], [0, 0], "distinct"), ([0, 1], [0], "values must")],
)
def test_invalid_index_sets(index, values, message):
    with pytest.raises(ValueError, match=message):
        pmc.condition_gaussian(M3, P, given=index, values=values)


@pytest.mark.parametrize("argument", [4.0, [4.0, 9.0], [[4.0, 0.0], [0.0, 9.0]]])
def test_a_scalar_or_diagonal_hyperparameter_reads_as_a_matrix(argument):
    matrix = np.eye(2) * argument
    actual = [
        pmc.LinearGaussian([0, 0], cov=argument).cov,
        pmc.LinearGaussian([0, 0], tau=argument).tau,
        pmc.LinearRegression([0, 0], argument, alpha=2, beta=1).precision,
    ]
    for value in actual:
        np.testing.assert_allclose(value, matrix, strict=True)
