"""Beta, Dirichlet, Gamma and Wishart priors, alone or scaling Gaussian variables."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_conjugate as pmc
from tests.pairs.cases import (
    COUNTS,
    M2,
    M3,
    P,
    S,
    X,
    Y,
    assert_close,
    every_case,
    y,
)
from tests.support.oracle import assert_solved, build_model

k, hit = np.array([3, 0, 1, 7, 2, 2]), np.array([1, 0, 0, 1, 1, 1])
group, times = np.array([0, 2, 2, 0, 2, 0]), np.abs(y)
gaps = np.where(k == 2, np.nan, k)
inv, cholesky = pt.linalg.inv, pt.linalg.cholesky


def declare_beta(name="p", **shape):
    return pm.Beta(name, 2, 7, **shape)


def declare_gamma(name="g", **shape):
    return pm.Gamma(name, 8, 5, **shape)


def declare_variance(name="v", **shape):
    return pm.InverseGamma(name, 8, 5, **shape)


def declare_simplex(**shape):
    return pm.Dirichlet("p", [0.7, 2.0, 3.5], **shape)


def declare_wishart(**shape):
    return pm.Wishart("W", nu=12, V=S, **shape)


def declare_inverse_wishart():
    return pmc.InverseWishart("W", nu=14.5, Psi=S)


def declare_normal(mean=0.4, **dispersion):
    return pm.Normal("y", mean, **dispersion, observed=y)


def declare_vectors(mean=M2, **dispersion):
    return pm.MvNormal("Y", mean, **dispersion, observed=Y)


ALONE = {
    "bernoulli": lambda: pm.Bernoulli("k", declare_beta(), observed=hit),
    "booleans": lambda: pm.Bernoulli("k", declare_beta(), observed=hit > 0),
    "uniform": lambda: pm.Binomial("k", k + 2, pm.Uniform("p", 0, 1), observed=k),
    "beta by moments": lambda: pm.Geometric("k", pm.Beta("p", mu=0.3, sigma=0.1), observed=k + 1),
    "beta by size": lambda: pm.Bernoulli("k", pm.Beta("p", mu=0.3, nu=9), observed=hit),
    "complement": lambda: pm.Geometric(
        "k", pm.Deterministic("q", 1 - declare_beta()), observed=k + 1
    ),
    "arms by indicators": lambda: pm.Binomial(
        "k", 9, declare_beta(shape=3) @ np.eye(3)[:, group], observed=k
    ),
    "either side": lambda: pm.Binomial(
        "k", 9, pt.where(hit, p := declare_beta(), 1 - p), observed=k
    ),
    "either side, by weights": lambda: pm.Binomial(
        "k", 9, hit * (p := declare_beta()) + (1 - hit) * (1 - p), observed=k
    ),
    "some rows known": lambda: pm.Binomial("k", 9, pt.where(hit, declare_beta(), 0.2), observed=k),
    "two children": lambda: (
        pm.Binomial("k", 9, p := declare_beta(), observed=k),
        pm.NegativeBinomial("f", n=2.5, p=p, observed=k),
    ),
    "two betas": lambda: pm.Binomial(
        "k", 9, pt.stack([declare_beta(), declare_beta("q")])[hit], observed=k
    ),
    "beta or uniform": lambda: pm.Binomial(
        "k", 9, pt.where(hit, declare_beta(), pm.Uniform("q")), observed=k
    ),
    "two indices": lambda: pm.Binomial("k", 9, declare_beta(shape=(3, 2))[group, hit], observed=k),
    "reversed": lambda: pm.Binomial("k", 9, pm.Beta("p", [1, 5, 9], 3)[::-1], observed=COUNTS),
    "column": lambda: pm.Binomial("k", 9, declare_beta(shape=(6, 1)), observed=COUNTS),
    "no trials": lambda: pm.Bernoulli("k", declare_beta(), observed=hit[:0]),
    "categorical": lambda: pm.Categorical("k", declare_simplex(), observed=group),
    "transitions": lambda: pm.Categorical("k", declare_simplex(shape=(2, 3))[hit], observed=group),
    "permuted": lambda: pm.Categorical("k", declare_simplex()[::-1], observed=group),
    "multinomial": lambda: pm.Multinomial("k", COUNTS.sum(1), declare_simplex(), observed=COUNTS),
    "one multinomial": lambda: pm.Multinomial("k", 8, declare_simplex(), observed=COUNTS[3]),
    "multinomial groups": lambda: pm.Multinomial(
        "k", COUNTS.sum(1), declare_simplex(shape=(2, 3))[hit], observed=COUNTS
    ),
    "labels and counts": lambda: (
        pm.Categorical("c", p := declare_simplex(), observed=group),
        pm.Multinomial("k", COUNTS.sum(1), p, observed=COUNTS),
    ),
    "poisson": lambda: pm.Poisson("k", pm.Gamma("g", 3, 5), observed=k),
    "gamma by moments": lambda: pm.Poisson("k", pm.Gamma("g", mu=3, sigma=2), observed=k),
    "exponential prior": lambda: pm.Poisson("k", pm.Exponential("g", scale=3) / 2, observed=k),
    "chi-squared": lambda: pm.Poisson("k", pm.ChiSquared("g", 5) * times, observed=k),
    "zero exposure": lambda: pm.Poisson("k", declare_gamma() * (k > 0), observed=k),
    "log offset": lambda: pm.Poisson("k", pt.exp(pt.log(declare_gamma()) + y / 3), observed=k),
    "rate twice": lambda: pm.Poisson("k", (g := declare_gamma()) + times * g, observed=k),
    "rates": lambda: pm.Poisson(
        "k", declare_gamma(shape=3)[pm.Data("i", group)] * times, observed=k
    ),
    "rates by indicators": lambda: pm.Poisson(
        "k", np.eye(3)[group] @ declare_gamma(shape=3), observed=k
    ),
    "two rates": lambda: pm.Poisson(
        "k", pt.switch(hit, declare_gamma(), pm.Exponential("h", 2)), observed=k
    ),
    "two rates by weights": lambda: pm.Poisson(
        "k", hit * declare_gamma() + (1 - hit) * declare_gamma("h"), observed=k
    ),
    "counts in a container": lambda: pm.Poisson("k", declare_gamma(), observed=pm.Data("d", k)),
    "waiting": lambda: pm.Exponential("t", 3 * declare_gamma(), observed=times),
    "mean waiting": lambda: pm.Exponential("t", scale=declare_variance(), observed=times),
    "gamma data": lambda: pm.Gamma("t", 2.5, declare_gamma(), observed=times),
    "precision": lambda: declare_normal(tau=declare_gamma() * times),
    "inverse root": lambda: declare_normal(sigma=declare_gamma() ** -0.5),
    "one over root": lambda: declare_normal(sigma=1 / pt.sqrt(declare_gamma())),
    "root": lambda: declare_normal(sigma=pt.sqrt(3 * declare_variance())),
    "inverse variance": lambda: declare_normal(tau=1 / declare_variance()),
    "half a log": lambda: declare_normal(sigma=pt.exp(pt.log(declare_variance()) / 2)),
    "lognormal": lambda: pm.LogNormal("t", 0.3, tau=declare_gamma(), observed=times),
    "precisions": lambda: declare_normal(tau=declare_gamma(shape=3)[group]),
    "rate and precision": lambda: (
        declare_normal(tau=(g := declare_gamma())),
        pm.Poisson("k", g, observed=k),
    ),
    "scaled covariance": lambda: declare_vectors(cov=declare_variance() * S),
    "scaled factor": lambda: declare_vectors(
        chol=pt.sqrt(declare_variance()) * np.linalg.cholesky(S)
    ),
    "diagonal covariance": lambda: declare_vectors(cov=pt.diag(declare_variance(shape=2))),
    "wishart": lambda: declare_vectors(tau=declare_wishart()),
    "inverted wishart": lambda: declare_vectors(cov=inv(declare_wishart()) * 3),
    "factored wishart": lambda: declare_vectors(chol=cholesky(inv(declare_wishart()))),
    "inverse wishart": lambda: declare_vectors(cov=declare_inverse_wishart()),
}


def declare_normal_gamma(shape=(), index=...):
    g = declare_gamma(shape=shape)
    mu = pm.Normal("mu", 0.4, tau=0.3 * g)
    pm.Deterministic("effect", mu * pt.sqrt(g))
    pm.Deterministic("total", mu.sum())
    pm.Deterministic("mixed", mu + g)
    declare_normal(mu[index], tau=g[index])


def declare_scaled(coefficients):
    sigma = pm.Deterministic("sigma", pt.sqrt(declare_variance()))
    declare_normal(X @ coefficients(sigma), sigma=sigma)


def declare_normal_wishart(index=..., **shape):
    W = declare_wishart(**shape)
    declare_vectors(pm.MvNormal("mu", M2, tau=0.3 * W)[index], tau=W[index])


JOINT = {
    "normal-gamma": declare_normal_gamma,
    "per group": lambda: declare_normal_gamma(3, group),
    "factors": lambda: declare_normal(
        pm.Normal("mu", 1, pt.sqrt((v := declare_variance()) / 2)), sigma=pt.sqrt(3 * v)
    ),
    "regression": lambda: declare_scaled(lambda s: pm.Normal("b", M3, 2 * s)),
    "correlated": lambda: declare_scaled(lambda s: pm.MvNormal("b", M3, s**2 * P)),
    "by precision": lambda: declare_scaled(lambda s: pm.MvNormal("b", M3, tau=P / s**2)),
    "by factor": lambda: declare_scaled(
        lambda s: pm.MvNormal("b", M3, chol=s * np.linalg.cholesky(P))
    ),
    "non-centred": lambda: declare_scaled(
        lambda s: pm.Deterministic("b", M3 + 2 * s * pm.Normal("z", shape=3))
    ),
    "half centred": lambda: declare_scaled(
        lambda s: pm.Normal("a", 1, s) + s * pm.Normal("z", shape=3)
    ),
    "hierarchy": lambda: declare_scaled(
        lambda s: pm.Normal("b", pm.Normal("a", 1, 3 * s), s, shape=3)
    ),
    "flat": lambda: declare_scaled(lambda s: pm.Flat("b", shape=3)),
    "zero sum": lambda: declare_scaled(lambda s: pm.ZeroSumNormal("b", s, shape=3)),
    "walk": lambda: declare_scaled(
        lambda s: pm.GaussianRandomWalk("b", 0.2, s, init_dist=pm.Normal.dist(1, 2 * s), steps=2)
    ),
    "with counts": lambda: (
        declare_normal_gamma(),
        pm.Poisson("k", pm.modelcontext(None)["g"], observed=k),
    ),
    "separate regressions": lambda: pm.Normal(
        "Y",
        X @ pm.Normal("b", 0, tau=(g := declare_gamma(shape=2)), shape=(3, 2)),
        tau=g,
        observed=Y,
    ),
    "lognormal": lambda: pm.LogNormal(
        "t", pm.Normal("mu", tau=(g := declare_gamma())), tau=g, observed=times
    ),
    "no rows": lambda: pm.Normal(
        "y", pm.Normal("mu", tau=(g := declare_gamma())), tau=g, observed=y[:0]
    ),
    "missing": lambda: pm.Normal(
        "y", pm.Normal("mu", tau=(g := declare_gamma())), tau=g, observed=gaps
    ),
    "normal-wishart": declare_normal_wishart,
    "diagonal": lambda: declare_scaled(lambda s: pm.MvNormal("b", M3, pt.diag(s**2 * np.diag(P)))),
    "missing in vectors": lambda: pm.MvNormal(
        "Y", M2, declare_variance() * S, observed=np.where(Y[0, 0] == Y, np.nan, Y)
    ),
    "normal-inverse-wishart": lambda: declare_vectors(
        pm.MvNormal("mu", M2, (W := declare_inverse_wishart()) / 0.3), cov=W
    ),
    "flat-wishart": lambda: declare_vectors(pm.Flat("mu", shape=2), tau=declare_wishart()),
    "outputs": lambda: declare_vectors(
        X @ pm.MvNormal("B", M2, tau=(W := declare_wishart()), shape=(3, 2)), tau=W
    ),
    "outputs, matrix prior": lambda: declare_vectors(
        X
        @ pm.MatrixNormal("B", np.ones((3, 2)), rowcov=P, colcov=(W := declare_inverse_wishart())),
        cov=W,
    ),
}


@every_case
def test_pair_declared_by_to_pymc(case):
    """With its data in, a pair is a prior that must be recognised unchanged."""
    posterior = case.pair.update(**case.get_rows())
    exact = pmc.exact_posterior(build_model(posterior.to_pymc))
    for name, mean in posterior.mean.items():
        assert_close(exact.mean[name].values, mean.values)
        assert_close(exact.sd[name].values, posterior.sd[name].values)


def test_normal_wishart_per_group():
    exact = pmc.exact_posterior(build_model(lambda: declare_normal_wishart(hit, shape=(2, 2, 2))))
    for label in (0, 1):
        rows = Y[hit == label] - M2
        total, kappa = rows.sum(axis=0), len(rows) + 0.3
        scatter = np.linalg.inv(S) + rows.T @ rows - np.outer(total, total) / kappa
        assert_close(exact.mean["mu"].values[label], M2 + total / kappa)
        assert_close(exact.mean["W"].values[label], (12 + len(rows)) * np.linalg.inv(scatter))


@pytest.mark.parametrize("declare", ALONE.values(), ids=ALONE)
def test_single_family_block(declare):
    assert_solved(build_model(declare))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("declare", JOINT.values(), ids=JOINT)
def test_scaling_gaussian_variables(declare):
    assert_solved(build_model(declare))
