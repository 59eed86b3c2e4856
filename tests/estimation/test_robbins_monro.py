"""Robbins-Monro against running means, hand-written recursions and batch maximum likelihood."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pymc.distributions import transforms
from scipy import stats

from pymc_conjugate import RobbinsMonro

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
Y = np.random.default_rng(0).normal(1000, 3, 60)


def make_mean_estimator(step=9.0):
    return RobbinsMonro(lambda mu: pm.Normal.dist(mu, 3), {"mu": -5}, step=step)


@pytest.mark.parametrize("step", [9, lambda n: 9 / n])
def test_gaussian_mean_equals_running_mean(step):
    first = make_mean_estimator(step)
    assert_allclose(first.path(Y)["mu"], Y.cumsum() / np.arange(1, 61), rtol=1e-13)
    last = first.update(Y[:7]).update(Y[7]).update([]).update(Y[8:])
    assert (first.n, last.n) == (0, 60)
    assert last.estimate["mu"] == pytest.approx(Y.mean(), rel=1e-13)


def test_vector_mean_with_matrix_step_and_named_columns():
    cov = np.array([[2.0, 0.9], [0.9, 1.0]])
    frame = pd.DataFrame(Y.reshape(30, 2) * [1, 2], columns=["u", "v"])
    first = RobbinsMonro(lambda mu: pm.MvNormal.dist(mu, cov), {"mu": [0, 0]}, step=cov)
    last = first.update(frame[:10]).update(frame.values[10]).update(frame[11:][["v", "u"]])
    assert_allclose(last.estimate["mu"], frame.mean(), rtol=1e-12)


def test_transform_changes_space_and_adds_no_jacobian():
    counts, z = [3, 5, 2, 4], np.log(3.0)
    for n, k in enumerate(counts, 1):
        z += 0.2 / n * (k - np.exp(z))
    rate = RobbinsMonro(pm.Poisson.dist, {"mu": 3}, step=0.2, transforms={"mu": transforms.log})
    assert rate.update(counts).estimate["mu"] == pytest.approx(np.exp(z))


def test_two_parameters():
    y = np.random.default_rng(1).normal(30, 0.5, 600)

    def compute_gains(n, sigma):
        return {"mu": sigma**2 / n, "sigma": sigma**2 / n}

    actual = (
        RobbinsMonro(pm.Normal.dist, {"mu": 28, "sigma": 5}, step=compute_gains).update(y).estimate
    )
    assert_allclose([actual["mu"], actual["sigma"]], [y.mean(), y.std()], atol=2 * 0.5 / 600**0.5)
    # From a distant start, the first residual inflates sigma, and 600 steps do not undo that.
    with pytest.warns(RuntimeWarning, match="score of sigma"):
        RobbinsMonro(pm.Normal.dist, {"mu": 0, "sigma": 5}, step=compute_gains).update(y)


def test_probability_stays_in_domain_without_transform():
    k = np.r_[1, 1, 1, np.random.default_rng(2).random(300) < 0.3]
    path = RobbinsMonro(pm.Bernoulli.dist, {"p": 0.5}, step=lambda n, p: p * (1 - p) / n).path(k)
    assert np.all((path["p"] > 0) & (path["p"] < 1))
    assert path["p"][-1] == pytest.approx(k.mean(), abs=0.005)


def test_simplex_parameter():
    labels = np.random.default_rng(3).choice(3, 400, p=[0.2, 0.3, 0.5])
    start, simplex = {"p": np.ones(3) / 3}, {"p": transforms.simplex}
    actual = RobbinsMonro(pm.Categorical.dist, start, step=3, transforms=simplex).update(labels)
    assert_allclose(actual.estimate["p"], np.bincount(labels) / 400, atol=0.04)
    with pytest.warns(RuntimeWarning, match="transforms"):
        RobbinsMonro(pm.Categorical.dist, start, step=0.2).update(labels[:20])


def test_covariates_and_nonsmooth_likelihood():
    rng = np.random.default_rng(4)
    X, group = rng.normal(size=(500, 2)), rng.integers(2, size=500)
    y = X @ [1.0, -2.0] + 3.0 * group + stats.laplace.rvs(size=500, random_state=rng)
    estimator = RobbinsMonro(
        lambda w, level, X, group, b: pm.Laplace.dist(X @ w + level[group], b),
        {"w": [0, 0], "level": [0, 0]},
        step={"w": 2, "level": [4, 4]},
    )
    actual = estimator.update(y, X=X, group=group, b=1).estimate
    assert_allclose([*actual["w"], *actual["level"]], [1, -2, 0, 3], atol=0.25)


def test_censored_likelihood():
    times = np.minimum(np.random.default_rng(5).exponential(0.5, 300), 1.0)

    def build_censored(lam):
        return pm.Censored.dist(pm.Exponential.dist(lam), None, 1.0)

    actual = RobbinsMonro(build_censored, {"lam": 1}, step=5).update(times).estimate
    assert actual["lam"] == pytest.approx((times < 1).sum() / times.sum(), abs=0.05)


def test_badly_scaled_steps_warn_and_do_not_diverge():
    with pytest.warns(RuntimeWarning, match="smaller steps"):
        path = make_mean_estimator(1e6).path(Y)["mu"]
    assert abs(path).max() < 2100
    with pytest.warns(RuntimeWarning, match="score of mu"):
        make_mean_estimator(0.1).update(Y)
    with pytest.warns(RuntimeWarning, match="shuffle"):
        make_mean_estimator().update(np.sort(np.tile(Y, 3)))


def test_containers_and_missing_values():
    estimator, y = make_mean_estimator(), [3, 100, 120]
    frame = pd.DataFrame({"y": y})
    for data in [np.int8(y), np.float32(y), frame, frame.y, pl.Series(y), xr.DataArray(y)]:
        assert estimator.update(data).estimate["mu"] == pytest.approx(223 / 3)
    for data in [[3, np.nan, 5], np.ma.masked_equal([3, 0, 5], 0), pl.Series([3, None, 5])]:
        assert repr(estimator.update(data, nan_policy="omit")) == "RobbinsMonro(mu=4, n=2)"
        with pytest.raises(ValueError, match="finite"):
            estimator.update(data)


def test_bad_input():
    poisson = RobbinsMonro(lambda mu, t=1: pm.Poisson.dist(mu * t), {"mu": 1}, step=1)
    for call, message in [
        (lambda: poisson.update([1.5]), "integers"),
        (lambda: poisson.update([1, -1]), "observation 1 has no finite"),
        (lambda: poisson.update(np.ones((3, 2))), "one observation has shape"),
        (lambda: poisson.update([1, 2], t=[1, 2, 3]), "3 rows"),
        (lambda: make_mean_estimator(-1), "positive"),
        (lambda: make_mean_estimator({"sigma": 1}), "step must be given for"),
        (lambda: RobbinsMonro(lambda a: pm.Normal.dist(), {"a": 1}, step=1).update(1), "in a"),
        (lambda: RobbinsMonro(None, {"s": -1}, step=1, transforms={"s": transforms.log}), "range"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="unnamed"):
        RobbinsMonro(lambda mu: pm.Normal("y", mu), {"mu": 0}, step=1).update(1.0)
