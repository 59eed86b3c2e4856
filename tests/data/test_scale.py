"""Long streams, large arrays and requests that are too large."""

import tracemalloc

import mpmath as mp
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import sparse, stats

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close

pytestmark = pytest.mark.usefixtures("disable_compilation")

scalars = pmc.NormalGamma(0, 1, 2, 3)


def make_regression_prior(p, precision=1.0):
    return pmc.LinearRegression(np.zeros(p), precision, 2, 3)


def measure_peak_bytes(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_million_single_updates():
    y, pair = np.random.default_rng(0).normal(5, 2, 1_000_000), scalars
    for value in y.tolist():
        pair = pair.update(value)
    n = len(y)
    beta = 3 + (n * y.var() + n / (n + 1) * y.mean() ** 2) / 2
    for actual in (pair, scalars.update(y), scalars.path(y).last):
        assert_close([actual.mu, actual.beta], [y.sum() / (n + 1), beta], rtol=1e-11)


def test_matrix_posteriors_stay_positive_definite():
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(10_000, 1)) + 1e-5 * rng.normal(size=(10_000, 3))
    vectors, regression = (
        pmc.NormalInverseWishart(np.zeros(3), 1, 3, 1e-9 * np.eye(3)),
        make_regression_prior(2),
    )
    whole = vectors.update(Y)
    for row in Y:
        vectors, regression = vectors.update(row), regression.update(row[0], row[1:])
    assert np.array_equal(vectors.Psi, vectors.Psi.T)
    assert_close(np.linalg.eigvalsh(vectors.Psi), np.linalg.eigvalsh(whole.Psi), rtol=1e-3, atol=0)
    assert_close(regression.precision, np.eye(2) + Y[:, 1:].T @ Y[:, 1:])


def test_a_discounted_stream_forgets_a_distant_start():
    y = 1e12 + np.random.default_rng(0).normal(0, 0.1, 50)
    far = scalars.statistics([0.0]).scaled(1e-60) + scalars.statistics(y[:25])
    assert_close((far + scalars.statistics(y[25:])).cov, (y - 1e12).var(), atol=0)


def test_gaussian_estimates():
    Y = np.random.default_rng(0).normal(1e6, 2, size=(300_000, 3))
    actual = pmc.NormalWishart(np.zeros(3), 1, 3, np.eye(3)).statistics(Y)
    assert_close(actual.mean, Y.mean(axis=0))
    far = Y[:, 0] / 20 + 1e12
    assert_close(scalars.statistics(far).cov, (far - far[0]).var(), rtol=1e-11, atol=0)
    assert_close(actual.cov, np.cov(Y.T, ddof=0))
    assert_close(actual.unbiased_cov, np.cov(Y.T))
    assert np.isnan([scalars.statistics([]).mean, scalars.statistics([1.0]).unbiased_cov]).all()
    with pytest.raises(TypeError, match="no Gaussian moments"):
        _ = pmc.BetaBernoulli(1, 1).statistics([1]).mean


def test_many_uneven_groups_over_several_blocks(monkeypatch):
    monkeypatch.setattr(pmc.NormalGamma, "_block_size", 2**17)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(1e9, 1, 700_000), "g": rng.zipf(1.5, 700_000)})
    actual = scalars.statistics(frame["y"], groups=frame["g"])
    expected = (frame["y"] - 1e9).groupby(frame["g"]).var(ddof=0)
    assert list(actual.groups) == list(expected.index)
    assert_close(actual.cov, expected.values)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_tall_ill_conditioned_design_keeps_its_precision(form):
    X = np.vander(np.arange(21.0), 8, increasing=True)
    X = np.c_[X, np.zeros(21), X[:, 1]]
    y = X[:, :8].sum(axis=1) + np.cos(np.arange(21))
    with mp.workdps(80):
        design, target = mp.matrix(X.tolist()), mp.matrix(y.tolist())
        exact = mp.lu_solve(100 * design.T * design + mp.eye(10), 100 * design.T * target)
        squares = 100 * mp.norm(target - design * exact) ** 2 + mp.norm(exact) ** 2
    actual = make_regression_prior(10).update(np.tile(y, 100), X=form(np.tile(X, (100, 1))))
    assert_close(actual.mu, np.array(list(exact), dtype=float), rtol=1e-6, atol=1e-12)
    assert_close(actual.beta, 3 + float(squares) / 2, rtol=1e-7)


def test_sparse_designs_stay_sparse():
    rng, n, p = np.random.default_rng(0), 200_000, 300
    dummies = sparse.coo_array(
        (np.ones(n), (np.arange(n), rng.integers(p - 2, size=n))), (n, p - 1)
    )
    X, y, w = sparse.hstack([dummies, np.ones((n, 1))]), rng.normal(size=n), rng.integers(3, size=n)
    precision = np.eye(p) + (X.T @ (X * w[:, None])).toarray()
    actual, peak = measure_peak_bytes(
        lambda: make_regression_prior(p).update(y, X=sparse.csc_matrix(X), weights=w)
    )
    assert_close(actual.mu, np.linalg.solve(precision, X.T @ (w * y)), atol=1e-9)
    assert peak < 8 * n * p / 10
    prior = pmc.LinearGaussian(np.zeros(p), 1)
    actual, peak = measure_peak_bytes(lambda: prior.update(y, X, noise_tau=w + 1.0))
    assert_close(actual.tau, precision + (X.T @ X).toarray(), atol=1e-7)
    assert peak < 8 * n * p / 10


def test_a_memory_map_is_read_in_blocks(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.int8, (4_000_000, 8))
    X[:] = np.random.default_rng(0).integers(-128, 128, size=(1000, 8)).repeat(4000, axis=0)
    actual, peak = measure_peak_bytes(lambda: make_regression_prior(7).update(X[:, 0], X=X[:, 1:]))
    distinct = X[::4000, 1:].astype(float)
    assert_close(actual.precision, np.eye(7) + 4000 * distinct.T @ distinct)
    assert peak < 8 * X.size / 5


def test_invalid_values_are_counted_and_located_across_blocks(monkeypatch):
    monkeypatch.setattr(pmc.NormalGamma, "_block_size", 2**17)
    y = np.zeros(500_000)
    y[[200_000, 200_001, 499_999]] = np.nan
    with pytest.raises(ValueError, match=r"y\[200000\] is nan \(the first of 3 missing"):
        scalars.update(y)
    assert scalars.statistics(y, nan_policy="omit").n == 499_997
    y[300_000] = np.inf
    with pytest.raises(ValueError, match=r"y\[300000\] is inf"):
        scalars.update(y, nan_policy="omit")
    with pytest.raises(ValueError, match="too large"):
        scalars.update([1e200, -1e200])


@pytest.mark.parametrize(
    "call",
    [
        lambda: scalars.draw(10**13),
        lambda: scalars.predictive().draw(10**13),
        lambda: scalars.path(np.broadcast_to(0.0, 10**12)),
        lambda: make_regression_prior(3_000_000).update(1.0, np.ones(3_000_000)),
        lambda: make_regression_prior(9).predictive(sparse.csr_array((10**6, 10**8))),
        lambda: pmc.DirichletCategorical(np.ones(10**7)).update(
            np.zeros(10**5), groups=np.arange(10**5)
        ),
        lambda: pmc.BetaBinomial(1, 1).predictive(n=10**13).quantile(0.5),
    ],
)
def test_allocations_beyond_memory_are_rejected(call):
    with pytest.raises(MemoryError, match=r"would need [\d,.]+ GB"):
        call()


def test_options_apply_to_the_elements_of_a_linear_system():
    y, A = np.array([1.0, np.nan, 2.0, 4.0]), np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]])
    prior, tau, weights = pmc.LinearGaussian([0, 0], 1), np.arange(1.0, 5), np.array([2, 0, 1, 3])
    known = {"A": A, "b": np.ones(4), "noise_tau": tau, "weights": weights, "nan_policy": "omit"}
    scaled = A.T * tau * weights
    exact = np.linalg.solve(np.eye(2) + scaled @ A, scaled @ np.nan_to_num(y - 1))
    assert_close(prior.update(y, **known).mu, exact)
    assert_close(prior.update(y, **known, groups=list("abaa")).mu, [exact, [0, 0]])
    assert_close(prior.path(y, **known).posteriors.mu[3], exact)
    with pytest.raises(ValueError, match="scalar or diagonal noise"):
        prior.update(y, A, noise_cov=np.eye(4), nan_policy="omit")


def test_observe_takes_statistics_and_groups():
    y, groups = np.array([0.5, 1.5, -1.0]), np.array(["a", "b", "a"])
    for data, options, shared in [
        (scalars.statistics(y), {}, np.ones((3, 3))),
        (y, {"groups": groups}, groups == groups[:, None]),
    ]:
        with pm.Model() as model:
            pmc.NormalNormal(pm.Flat("centre"), 2, 1).observe("y", data, **options)
        exact = stats.multivariate_normal(np.full(3, 0.3), np.eye(3) + 4 * shared).logpdf(y)
        assert_close(model.compile_logp()({"centre": 0.3}), exact)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scalars.update([1], discount=1.5), ValueError, "discount"),
        (lambda: scalars.update([1], weights=[-1]), ValueError, r"weights\[0\] is -1"),
        (lambda: scalars.update([1, 2], weights=[[1], [1]]), ValueError, "repeatedly"),
        (lambda: scalars.update(1, weights=[1, 1]), ValueError, "repeatedly"),
        (lambda: scalars.update([1, 2], groups=[1, 2, 3]), ValueError, r"groups \(3,\)"),
        (lambda: scalars.update([1, 2], groups=["a", None]), ValueError, r"groups\[1\].*1 missing"),
        (lambda: scalars.update([1, 2], groups=["1", 1]), TypeError, "one type"),
        (lambda: scalars.update(1, groups="1").update(1, groups=1), TypeError, "one type"),
        (lambda: scalars.update(1, groups="a").update(1.0), ValueError, "need groups="),
        (lambda: scalars.update(1, groups="a").sel("b"), KeyError, "'b'"),
        (lambda: scalars.update([1], nan_policy="drop"), ValueError, "nan_policy"),
        (lambda: scalars.update(scalars.statistics(1), weights=2), TypeError, "no other"),
        (lambda: scalars.update(1.0, weight=2), TypeError, "'weight'"),
        (lambda: scalars.path(1.0), ValueError, "first axis"),
        (lambda: scalars.path([1.0], groups=["a"]), ValueError, "no groups"),
        (lambda: scalars.statistics(1) + scalars.statistics(1, groups=1), ValueError, "grouped"),
        (lambda: pmc.BetaBinomial([1, 1], 1).update([0, 1], groups=[0, 2]), ValueError, "batch"),
        (
            lambda: scalars.update(pmc.NormalGamma([0, 0], 1, 1, 1).statistics([1, 2])),
            ValueError,
            "batch",
        ),
    ],
)
def test_invalid_calls_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
