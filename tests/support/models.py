"""Hierarchical models, each with its marginal likelihood computed by dense algebra or SciPy.

A case's ``marginal`` takes the sampled variables by name, and excludes their priors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg, special, stats

CASES = {}


class Case(NamedTuple):
    model: pm.Model
    marginal: Callable


def register_case(build):
    CASES[build.__name__.removeprefix("build_")] = build
    return build


def simulate_grouped_data(rows=40, groups=5, seed=0):
    rng = np.random.default_rng(seed)
    group, x = np.arange(rows) % groups, rng.normal(size=rows)
    y = 1 + rng.normal(size=groups)[group] + (0.5 + 0.5 * rng.normal(size=groups)[group]) * x
    return group, x, y + 0.7 * rng.normal(size=rows)


def build_same_group_matrix(group):
    return (group[:, None] == group) * 1.0


def compute_dense_logp(y, cov, noise=0.0, mean=0.0):
    total = cov + np.diag(np.broadcast_to(noise, len(y)) ** 2)
    return stats.multivariate_normal(np.broadcast_to(mean, len(y)), total).logpdf(y)


def unpack_cholesky(packed):
    return np.array([[packed[0], 0], packed[1:]])


EFFECT = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERROR = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


@register_case
def build_eight_schools():
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Deterministic("gap", theta[0] - theta[2])
        pm.Deterministic("variance", tau**2)
        pm.Normal("y", theta, pm.Data("error", ERROR), observed=EFFECT, dims="school")
    return Case(model, lambda tau: compute_dense_logp(EFFECT, 25 + tau**2 * np.eye(8), ERROR))


@register_case
def build_varying_slopes(rows=40):
    g, x, y = simulate_grouped_data(rows)
    with pm.Model(coords={"group": range(5)}) as model:
        index, observed = pm.Data("index", g), pm.Data("seen", y)
        sd = pm.Exponential("sd", 1, shape=2)
        a = pm.Normal("a", pm.Normal("mu", 1, 3), sd[0], dims="group")
        b = pm.Deterministic("b", 0.5 + sd[1] * pm.Normal("z", dims="group"), dims="group")
        sigma = pm.Uniform("sigma", 0, 10)
        pm.Normal("y", a[index] + b[index] * x, sigma, observed=observed, shape=index.shape)

    def marginal(sd, sigma):
        return compute_dense_logp(
            y,
            9 + build_same_group_matrix(g) * (sd[0] ** 2 + sd[1] ** 2 * np.outer(x, x)),
            sigma,
            1 + x / 2,
        )

    return Case(model, marginal)


def _build_correlated_case(is_centred):
    g, x, y = simulate_grouped_data()
    X = np.column_stack([np.ones_like(x), x])
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        chol, _, _ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        if is_centred:
            effect = pm.MvNormal("effect", beta, chol=chol, shape=(5, 2))
        else:
            effect = beta + pt.dot(chol, pm.Normal("z", shape=(2, 5))).T
        pm.Normal("y", (effect[g] * X).sum(axis=1), pm.HalfNormal("sigma"), observed=y)

    def marginal(cov, sigma):
        cov_factor = X @ unpack_cholesky(cov)
        return compute_dense_logp(
            y, 4 * X @ X.T + build_same_group_matrix(g) * (cov_factor @ cov_factor.T), sigma
        )

    return Case(model, marginal)


@register_case
def build_lkj_centred():
    return _build_correlated_case(is_centred=True)


@register_case
def build_lkj_non_centred():
    return _build_correlated_case(is_centred=False)


@register_case
def build_nested_and_crossed():
    school, _, y = simulate_grouped_data(120, 30)
    area, rater = school // 6, np.random.default_rng(1).integers(7, size=120)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=4)
        by_area = pm.Normal("by_area", 0, sd[0], shape=5)
        by_school = pm.Normal("by_school", by_area[np.arange(30) // 6], sd[1])
        by_rater = pm.ZeroSumNormal("by_rater", sd[2], shape=7)
        pm.Normal("y", by_school[school] + by_rater[rater], sd[3], observed=y)

    def marginal(sd):
        parts = np.stack(
            [
                build_same_group_matrix(area),
                build_same_group_matrix(school),
                build_same_group_matrix(rater) - 1 / 7,
            ],
            axis=-1,
        )
        return compute_dense_logp(y, parts @ sd[:3] ** 2, sd[3])

    return Case(model, marginal)


@register_case
def build_noise_by_group():
    g, _, y = simulate_grouped_data()
    with pm.Model() as model:
        tau, sigma = pm.HalfNormal("tau"), pm.LogNormal("sigma", shape=5)
        pm.Normal("y", pm.Normal("a", 1, tau, shape=5)[g], sigma[g], observed=y)
    return Case(
        model,
        lambda tau, sigma: compute_dense_logp(y, tau**2 * build_same_group_matrix(g), sigma[g], 1),
    )


@register_case
def build_flat_intercept():
    g, _, y = simulate_grouped_data()
    with pm.Model() as model:
        tau, sigma = pm.HalfNormal("tau"), pm.HalfFlat("sigma")
        pm.Normal("y", pm.Flat("mu") + pm.Normal("a", 0, tau, shape=5)[g], sigma, observed=y)

    def marginal(tau, sigma):
        weights = np.linalg.solve(
            tau**2 * build_same_group_matrix(g) + sigma**2 * np.eye(40), np.ones(40)
        )
        max_logp = compute_dense_logp(
            y, tau**2 * build_same_group_matrix(g), sigma, weights @ y / weights.sum()
        )
        return max_logp + np.log(2 * np.pi / weights.sum()) / 2

    return Case(model, marginal)


def _build_random_walk_case(is_summed):
    rng, time = np.random.default_rng(2), np.arange(30)
    y = rng.normal(size=30).cumsum() + rng.normal(size=30)
    with pm.Model() as model:
        drift = pm.HalfNormal("drift")
        if is_summed:
            steps = drift * pm.Normal("steps", shape=29)
            level = pt.concatenate([pm.Normal("first", 0, 3)[None], steps]).cumsum()
        else:
            start = pm.Normal.dist(0, 3)
            level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=start, shape=30)
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=y)
    brownian_cov = np.minimum.outer(time, time)
    return Case(
        model, lambda drift, sigma: compute_dense_logp(y, 9 + drift**2 * brownian_cov, sigma)
    )


@register_case
def build_random_walk():
    return _build_random_walk_case(is_summed=False)


@register_case
def build_summed_steps():
    return _build_random_walk_case(is_summed=True)


def _build_gaussian_process_case(reparameterize, size=12):
    t = np.linspace(0, 10, size)
    y = np.sin(t) + 0.3 * np.random.default_rng(3).normal(size=size)
    with pm.Model() as model:
        length, height = pm.Gamma("length", 4, 3), pm.HalfNormal("height")
        process = pm.gp.Latent(cov_func=height**2 * pm.gp.cov.ExpQuad(1, length))
        f = process.prior("f", t[:, None], reparameterize=reparameterize)
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=y)

    def marginal(length, height, sigma):
        kernel = height**2 * np.exp(-(((t[:, None] - t) / length) ** 2) / 2)
        return compute_dense_logp(y, kernel + 1e-6 * np.eye(size), sigma)

    return Case(model, marginal)


@register_case
def build_process_centred(size=12):
    return _build_gaussian_process_case(False, size)


@register_case
def build_process_non_centred(size=12):
    return _build_gaussian_process_case(True, size)


@register_case
def build_student_intercept():
    g, x, y = simulate_grouped_data()
    with pm.Model() as model:
        mu, tau = pm.StudentT("mu", 3, sigma=2.5), pm.HalfStudentT("tau", 3, 2.5)
        mean = mu + pm.Normal("b") * x + pm.Normal("a", 0, tau, shape=5)[g]
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return Case(
        model,
        lambda mu, tau, sigma: compute_dense_logp(
            y, np.outer(x, x) + tau**2 * build_same_group_matrix(g), sigma, mu
        ),
    )


@register_case
def build_no_conjugate_prior(rows=60):
    _, x, y = simulate_grouped_data(rows)
    with pm.Model() as model:
        b = pm.Laplace("b", 0, 1, shape=2)
        pm.Normal("y", b[0] + b[1] * x, pm.HalfCauchy("sigma", 1), observed=y)
    return Case(model, lambda b, sigma: stats.norm(b[0] + b[1] * x, sigma).logpdf(y).sum())


@register_case
def build_missing_rows():
    g, _, y = simulate_grouped_data()
    observed = np.arange(40) % 7 > 0
    with pm.Model() as model:
        tau, sigma = pm.HalfNormal("tau"), pm.HalfNormal("sigma")
        pm.Normal(
            "y", pm.Normal("a", 1, tau, shape=5)[g], sigma, observed=np.where(observed, y, np.nan)
        )
    return Case(
        model,
        lambda tau, sigma: compute_dense_logp(
            y[observed], tau**2 * build_same_group_matrix(g[observed]), sigma, 1
        ),
    )


TRIALS = np.array([20, 20, 19, 18, 25, 49, 48, 20, 10, 46])
TUMOURS = np.array([0, 1, 0, 2, 2, 5, 10, 6, 1, 15])


@register_case
def build_beta_layer():
    with pm.Model() as model:
        mean, kappa = pm.Uniform("mean"), pm.Pareto("kappa", 1.5, 1)
        p = pm.Beta("p", mean * kappa, (1 - mean) * kappa, shape=10)
        pm.Binomial("y", TRIALS, p, observed=TUMOURS)

    def marginal(mean, kappa):
        return stats.betabinom(TRIALS, mean * kappa, (1 - mean) * kappa).logpmf(TUMOURS).sum()

    return Case(model, marginal)


# Gaver and O'Muircheartaigh (1987): failures of ten pumps, and thousands of hours in service.
HOURS = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])
FAILURES = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])


@register_case
def build_pumps():
    with pm.Model() as model:
        alpha, beta = pm.Exponential("alpha", 1), pm.Gamma("beta", 0.1, 1)
        pm.Poisson("y", pm.Gamma("rate", alpha, beta, shape=10) * HOURS, observed=FAILURES)
    return Case(
        model, lambda alpha, beta: stats.nbinom(alpha, beta / (beta + HOURS)).logpmf(FAILURES).sum()
    )


@register_case
def build_sampled_exposure():
    x = np.linspace(-1, 1, 10)
    with pm.Model() as model:
        shape, slope = pm.Exponential("shape", 0.5), pm.Normal("slope")
        frailty = pm.Gamma("frailty", shape, shape, shape=10)
        pm.Poisson("y", frailty * HOURS * pt.exp(slope * x), observed=FAILURES)

    def marginal(shape, slope):
        return (
            stats.nbinom(shape, shape / (shape + HOURS * np.exp(slope * x))).logpmf(FAILURES).sum()
        )

    return Case(model, marginal)


@register_case
def build_dirichlet_layer():
    counts = np.array([[5, 3, 0], [2, 8, 1], [7, 7, 4], [1, 0, 6]])
    with pm.Model() as model:
        share, kappa = pm.Dirichlet("share", np.ones(3)), pm.LogNormal("kappa", 1, 1)
        p = pm.Dirichlet("p", share * kappa, shape=(4, 3))
        pm.Multinomial("y", counts.sum(axis=1), p, observed=counts)

    def marginal(share, kappa):
        return stats.dirichlet_multinomial(share * kappa, counts.sum(axis=1)).logpmf(counts).sum()

    return Case(model, marginal)


@register_case
def build_normal_gamma_layer():
    g, _, y = simulate_grouped_data()
    with pm.Model() as model:
        centre, rate = pm.StudentT("centre", 4), pm.HalfNormal("rate", 3)
        tau = pm.Gamma("tau", 3, rate, shape=5)
        pm.Normal("y", pm.Normal("mu", centre, tau=0.5 * tau)[g], tau=tau[g], observed=y)

    def marginal(centre, rate):
        distribution = stats.multivariate_t(np.full(8, centre), rate / 3 * (np.eye(8) + 2), df=6)
        return distribution.logpdf(y.reshape(8, 5).T).sum()

    return Case(model, marginal)


@register_case
def build_normal_wishart_layer():
    Y = np.random.default_rng(4).normal(size=(9, 2)) @ [[1, 0.5], [0, 1]]
    with pm.Model() as model:
        scale, kappa = pm.HalfNormal("scale"), pm.LogNormal("kappa")
        precision = pm.Wishart("precision", nu=5, V=scale * np.eye(2))
        mu = pm.MvNormal("mu", np.zeros(2), tau=kappa * precision)
        pm.MvNormal("y", mu, tau=precision, observed=Y)

    def marginal(scale, kappa):
        # The matrix-t density.
        rows, prior = np.eye(9) + 1 / kappa, np.eye(2) / scale
        posterior = prior + Y.T @ linalg.solve(rows, Y)
        log_determinants = np.log([linalg.det(x) for x in (prior, posterior, rows)])
        gammas = special.multigammaln(7, 2) - special.multigammaln(2.5, 2)
        return gammas - 9 * np.log(np.pi) + log_determinants @ [2.5, -7, -1]

    return Case(model, marginal)


@register_case
def build_potential():
    with pm.Model() as model:
        tau = pm.HalfFlat("tau", initval=3.0)
        pm.Potential("shrink", -tau / 4)
        pm.Normal("y", pm.Normal("theta", 0, tau, shape=8), ERROR, observed=EFFECT)
    return Case(model, lambda tau: compute_dense_logp(EFFECT, tau**2 * np.eye(8), ERROR) - tau / 4)


COAL = np.array([4, 5, 4, 1, 0, 4, 3, 4, 0, 6, 1, 1, 0, 2, 0, 1, 0, 0, 1, 0])


@register_case
def build_change_point():
    with pm.Model() as model:
        when = pm.DiscreteUniform("when", 0, 19)
        early, late = pm.Exponential("early", 1), pm.Exponential("late", 1)
        pm.Poisson("y", pt.switch(np.arange(20) < when, early, late), observed=COAL)

    def marginal(when):
        parts = np.split(COAL, [when])
        log_marginals = (
            special.gammaln(1 + x.sum()) - (1 + x.sum()) * np.log(1 + len(x)) for x in parts
        )
        return sum(log_marginals) - special.gammaln(COAL + 1).sum()

    return Case(model, marginal)


@register_case
def build_inside_a_general_model():
    g, x, y = simulate_grouped_data()
    with pm.Model() as model:
        is_used, tau = pm.Bernoulli("is_used", 0.5), pm.HalfNormal("tau")
        mean = pm.Normal("a", 0, tau, shape=5)[g] + is_used * pm.Normal("b") * x
        pm.Normal("y", mean, 1, observed=y)
        pm.Weibull("wear", 2, tau, observed=[0.5, 1.5])

    def marginal(is_used, tau):
        wear = stats.weibull_min(2, scale=tau).logpdf([0.5, 1.5]).sum()
        return (
            compute_dense_logp(y, tau**2 * build_same_group_matrix(g) + is_used * np.outer(x, x), 1)
            + wear
        )

    return Case(model, marginal)


def build_bambi_model(formula, **arguments):
    import bambi

    g, x, y = simulate_grouped_data()
    frame = pd.DataFrame({"g": g, "x": x, "y": y, "h": pd.Categorical(np.arange(40) % 3)})
    model = bambi.Model(formula, frame, **arguments)
    model.build()
    return model.backend.model
