"""Affine functions of Gaussian variables, in any notation, against dense algebra."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse

import pymc_conjugate as pmc
from tests.pairs.cases import P, S, assert_close
from tests.support.oracle import assert_solved, build_model

pytestmark = pytest.mark.usefixtures("disable_compilation")

rng = np.random.default_rng(0)
X, x = rng.normal(size=(5, 3)), rng.normal(size=5)
group, second_group = np.array([0, 2, 2, 0, 2]), np.array([1, 0, 1, 1, 0])
sparse = scipy.sparse.csr_matrix(X * (X > 0))


def simulate_data(shape):
    return np.random.default_rng(1).normal(1.0, 2.0, size=shape)


def add_likelihood(mean, name="y", **parameters):
    shape = tuple(mean.shape.eval())
    return pm.Normal(name, mean, **(parameters or {"sigma": 0.7}), observed=simulate_data(shape))


# Of a scalar s, a vector v of length 3, and a matrix m of shape (3, 2).
MEANS = {
    "unequal link": lambda s, v, m: s * np.array([1, 2, 3]) + np.array([0, 5, 7]),
    "used twice": lambda s, v, m: pm.Deterministic("a", v) + pm.Deterministic("b", v),
    "cancelled": lambda s, v, m: v - v + s,
    "zero column": lambda s, v, m: (X * [1, 0, 1]) @ v,
    "groups": lambda s, v, m: s + v[group] + m[group, second_group] * x,
    "reversed": lambda s, v, m: v[::-1] - m[-1, 0] / 3,
    "mask": lambda s, v, m: m[np.array([True, False, True])] - v[1:],
    "sums": lambda s, v, m: v.sum() + m.sum(axis=0) + m.mean(axis=1, keepdims=True),
    "dots": lambda s, v, m: pt.dot(v, X.T) + (X @ m) @ S[0] + v @ P[0],
    "tensordot": lambda s, v, m: pt.tensordot(simulate_data((4, 2, 3)), m, axes=[[1, 2], [1, 0]]),
    "einsum": lambda s, v, m: pt.einsum("ij,jk->ki", X, m),
    "batched matmul": lambda s, v, m: simulate_data((2, 4, 3)) @ m,
    "matvec": lambda s, v, m: pt.matvec(simulate_data((2, 4, 3)), v) + pt.vecdot(v, P[0]),
    "outer": lambda s, v, m: pt.outer(v, pt.as_tensor(x)),
    "kron": lambda s, v, m: pt.linalg.kron(S, m),
    "reshape": lambda s, v, m: m.T.reshape((3, 2)) + m.ravel()[::2, None],
    "stack": lambda s, v, m: pt.stack([v, m[:, 1], np.ones(3)], axis=1) + pt.stack([s, 2.0, v[0]]),
    "concatenate": lambda s, v, m: pt.concatenate([[0.0], v, -v.sum(keepdims=True)]),
    "cumsum": lambda s, v, m: m.cumsum(axis=0) + m.cumsum(axis=-1) + m.cumsum()[3] + s,
    "diff": lambda s, v, m: pt.diff(m, axis=0),
    "set": lambda s, v, m: pt.set_subtensor(pt.zeros((4, 2))[1:], m)[[0, 2], 1].set(s),
    "inc": lambda s, v, m: pt.inc_subtensor(v[[0, 0, 2]], m[:, 0])[1:].inc(s),
    "switch": lambda s, v, m: pt.switch(x > 0, s, v[group]) + pt.where(x > 0.3, 1.5, s),
    "repeat": lambda s, v, m: pt.repeat(v, 2) + pt.tile(v, 2) + pt.repeat(v, [1, 3, 2]),
    "roll": lambda s, v, m: pt.roll(v, 1) + pt.flip(m, 0)[:, 0] + pt.take(v, [2, 2, 0]),
    "diagonals": lambda s, v, m: pt.diag(v) + pt.diagonal(m).sum() + pt.trace(m),
    "lower triangle": lambda s, v, m: pt.tril(m) + pt.full_like(m, s) + pt.ones_like(m),
    "pad": lambda s, v, m: pt.pad(v, 1, mode="constant") + pt.broadcast_to(s, (5,)),
    "split": lambda s, v, m: pt.split(v, [1, 2])[1],
    "solve": lambda s, v, m: pt.linalg.solve(P + np.triu(P), v),
    "triangular solve": lambda s, v, m: pt.linalg.solve_triangular(np.tril(P), m, lower=True),
    "float32": lambda s, v, m: X.astype("float32") @ v + x.astype("float32"),
    "integers": lambda s, v, m: (3 * X).astype("int8") @ v + (x > 0) * s,
    "data": lambda s, v, m: pm.Data("X", X) @ v + m[pm.Data("g", group), 0] * pm.Data("c", 2),
    "data in a function": lambda s, v, m: s * pt.exp(pm.Data("x", x)) / pm.Data("w", x).std(),
    "subgraph": lambda s, v, m: pytensor.OpFromGraph([u := v.type()], [2 * u + 1])(v),
}


@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
def test_affine_mean(mean):
    with pm.Model() as model:
        s = pm.Normal("s", 0.5, 2)
        v = pm.Normal("v", [1.0, -2.0, 3.0], tau=[0.5, 1.0, 2.0])
        m = pm.Normal("m", v[:, None] / 2, [1.0, 3.0])
        add_likelihood(pm.Deterministic("fit", mean(s, v, m)))
    assert "fit" in assert_solved(model).mean


@pytest.mark.parametrize(
    "product",
    [
        lambda m: pytensor.sparse.structured_dot(sparse, m)[:, 0],
        lambda m: pytensor.sparse.dot(sparse.tocsc(), m[:, 0]),
        lambda m: pytensor.sparse.dot(m.T, sparse.T)[0],
    ],
)
def test_sparse_design(product):
    with pm.Model():
        pm.Normal("y", product(pm.Normal("m", shape=(3, 2))), observed=x)
        exact = pmc.exact_posterior()
    design = sparse.toarray()
    cov = np.linalg.inv(np.eye(3) + design.T @ design)
    assert_close(exact.mean["m"].values[:, 0], cov @ design.T @ x)


def add_random_walk(**arguments):
    return pm.GaussianRandomWalk("w", init_dist=pm.Normal.dist(1, 3), **arguments)


def add_mvnormal(name="v", **parameters):
    return pm.MvNormal(name, [1.0, -2.0, 3.0], **(parameters or {"cov": P}))


def add_unrolled_autoregression():
    level = 0.0
    for t in range(4):
        level = pm.Normal(f"level{t}", 0.8 * level, 1.0)
        pm.Normal(f"y{t}", level, 0.5, observed=x[t])


def simulate_missing_data(shape):
    data = simulate_data(shape)
    data.flat[[1, 5]] = np.nan
    return data


def add_nested_model():
    with pm.Model("inner"):
        add_likelihood(add_mvnormal())


MODELS = {
    "slice of a vector": lambda: add_likelihood(pm.MvNormal("v", x, np.eye(5) + X @ X.T)[2:5]),
    "tau": lambda: add_likelihood(add_mvnormal(tau=P)),
    "chol": lambda: add_likelihood(add_mvnormal(chol=np.linalg.cholesky(P))),
    "upper chol": lambda: add_likelihood(add_mvnormal(chol=np.linalg.cholesky(P).T, lower=False)),
    "vector data": lambda: pm.MvNormal("y", add_mvnormal(), tau=2 * P, observed=X),
    "scalar in vector data": lambda: pm.MvNormal("y", pm.Normal("s") * np.ones(3), P, observed=X),
    "stacked covariances": lambda: add_likelihood(
        pm.MvNormal("v", np.ones(2), np.stack([S, 3 * S]))
    ),
    "indexed covariances": lambda: pm.MvNormal(
        "y", add_mvnormal(), pt.as_tensor(np.stack([P, 3 * P]))[second_group], observed=X
    ),
    "matrix": lambda: add_likelihood(X @ pm.MatrixNormal("W", np.ones((3, 2)), rowcov=P, colcov=S)),
    "matrix data": lambda: pm.MatrixNormal(
        "y", pm.Normal("m", shape=(3, 2)), rowcov=P, colcov=S, observed=simulate_data((4, 3, 2))
    ),
    "three axes": lambda: pm.Normal(
        "y", add_mvnormal()[:, None], 2, observed=simulate_data((5, 3, 4))
    ),
    "shared scalar": lambda: pm.Normal("y", pm.Normal("s"), 2, observed=x[:3]),
    "shared of length one": lambda: pm.Normal("y", pm.Normal("s", shape=1), 2, observed=x[:3]),
    "one datum": lambda: pm.Normal("y", pm.Normal("s"), 2, observed=3),
    "integer data": lambda: pm.Normal("y", pm.Normal("s"), 2, observed=group),
    "float32 data": lambda: pm.Normal("y", pm.Normal("s"), 2, observed=x.astype("float32")),
    "no rows": lambda: pm.Normal("y", add_mvnormal()[group[:0]], 2, observed=x[:0]),
    "lognormal": lambda: pm.LogNormal("y", X @ add_mvnormal(), 0.5, observed=np.exp(x)),
    "flat": lambda: add_likelihood(pm.Flat("a") + X @ pm.Flat("b", shape=3)),
    "flat above a hierarchy": lambda: add_likelihood(
        pm.Normal("v", pm.Flat("a"), 2, shape=3)[group]
    ),
    "zero sum": lambda: add_likelihood(pm.Flat("a") + pm.ZeroSumNormal("z", 2, shape=3)[group]),
    "zero sum on two axes": lambda: add_likelihood(
        pm.ZeroSumNormal("z", n_zerosum_axes=2, shape=(3, 4))
    ),
    "zero sums": lambda: add_likelihood(
        pm.ZeroSumNormal("z", np.array([[1.0], [3.0]]), shape=(2, 3))
    ),
    "walk": lambda: add_likelihood(add_random_walk(mu=0.3, sigma=0.5, steps=5)[::2]),
    "walks": lambda: add_likelihood(add_random_walk(mu=[0.3, -1], sigma=[0.5, 2], shape=(2, 4))),
    "unknown drift": lambda: add_likelihood(add_random_walk(mu=pm.Normal("drift"), steps=4)),
    "walk as data": lambda: pm.GaussianRandomWalk(
        "y", pm.Normal("drift"), 2, init_dist=pm.Normal.dist(pm.Normal("start")), observed=x
    ),
    "long cumsum": lambda: add_likelihood(
        pm.Normal("a") + pm.Normal("z", 0.1, 2, shape=12).cumsum()
    ),
    "double cumsum": lambda: add_likelihood(pm.Normal("z", shape=12).cumsum().cumsum() / 9),
    "loop": add_unrolled_autoregression,
    "two likelihoods": lambda: (
        add_likelihood(v := add_mvnormal()),
        add_likelihood(X @ v, "z", tau=3.0),
    ),
    "data as a predictor": lambda: add_likelihood(add_likelihood(v := add_mvnormal()) * v, "z"),
    "two blocks": lambda: (
        add_likelihood(add_mvnormal()),
        add_likelihood(add_mvnormal("u", tau=P), "z"),
    ),
    "unobserved child": lambda: (add_likelihood(v := add_mvnormal()), pm.Normal("new", X @ v, 2)),
    "no data": lambda: pm.Normal("new", add_mvnormal().sum(), 2),
    "missing": lambda: pm.Normal(
        "y", add_mvnormal(), [1.0, 2.0, 3.0], observed=simulate_missing_data((4, 3))
    ),
    "missing predictor": lambda: add_likelihood(
        2 * pm.Normal("x", pm.Normal("s"), observed=simulate_missing_data(6))
    ),
    "missing in vectors": lambda: pm.MvNormal(
        "y", add_mvnormal(), P, observed=simulate_missing_data((4, 3))
    ),
    "missing in known vectors": lambda: pm.MvNormal(
        "y", x[:3], P, observed=simulate_missing_data((4, 3))
    ),
    "diagonal precision": lambda: add_likelihood(
        pm.MvNormal("v", 1, tau=np.diag([1, 2, 3]), shape=(2, 3))
    ),
    "one potential twice": lambda: (
        add_likelihood(add_mvnormal()),
        pm.Potential("d", pm.Potential("c", pt.constant(1.0))),
    ),
    "initval": lambda: add_likelihood(pm.Normal("v", shape=3, initval=np.ones(3))),
    "constant potential": lambda: (
        add_likelihood(add_mvnormal()),
        pm.Potential("c", pt.constant(-2.5)),
    ),
    "nested": add_nested_model,
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("declare", MODELS.values(), ids=MODELS)
def test_model(declare):
    assert_solved(build_model(declare))
