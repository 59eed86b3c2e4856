"""Probability trees, weighted likelihoods and equivalent expressions, each beside near misses."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.distributions.shape_utils import change_dist_size
from scipy import special, stats

import pymc_conjugate as pmc
from tests.pairs.cases import PYTHON_MODE
from tests.support.oracle import build_model

LABELS = np.array([0, 3, 1, 1, 2, 0, 3, 3])
ALPHA, BETA = np.array([1.0, 2.0, 3.0]), np.array([4.0, 2.5, 1.5])
WEIGHTS = np.array([0.5, 2.0, 0.0, 1.3, 3.1])
POSITIVE = np.array([0.4, 1.7, 2.2, 0.9, 1.1])
COUNTS = np.array([1, 3, 2, 4, 1])
VECTORS = np.random.default_rng(0).normal(size=(5, 2)) + np.array([1.0, -2.0])
SCALE = np.array([[2.0, 0.6], [0.6, 1.0]])


def build_remainders(v):
    return pt.concatenate([[1], pt.cumprod(1 - v)[:-1]])


STICKS = {
    "padded": lambda v: pt.concatenate([v, [1]]) * pt.concatenate([[1], pt.cumprod(1 - v)]),
    "product": lambda v: pt.concatenate([v * build_remainders(v), pt.prod(-v + 1)[None]]),
    "sum": lambda v: pt.concatenate([w := v * build_remainders(v), [1 - w.sum()]]),
    "list": lambda v: [v[0], (r := 1 - v[0]) * v[1], (r := r * (1 - v[1])) * v[2], r * (1 - v[2])],
    "set": lambda v: pt.ones(4)[:3].set(v) * pt.ones(4)[1:].set((1 - v).cumprod()),
}


def declare_sticks(build, labels=LABELS):
    pm.Categorical("y", build(pm.Beta("v", ALPHA, BETA)), observed=labels)


def compute_stick_posterior(labels):
    counts = np.bincount(labels, minlength=4)
    alpha, beta = ALPHA + counts[:3], BETA + counts[::-1].cumsum()[::-1][1:]
    return stats.beta(alpha, beta), (
        special.betaln(alpha, beta) - special.betaln(ALPHA, BETA)
    ).sum()


def assert_lp_matches_pymc(model):
    idata = pmc.sample(
        3, chains=1, model=model, random_seed=0, progressbar=False, compute_convergence_checks=False
    )
    point = {}
    for rv in model.free_RVs:
        x, transform = idata.posterior[rv.name].values[0, 0], model.rvs_to_transforms[rv]
        if transform is not None:
            x = transform.forward(pt.as_tensor(x), *rv.owner.inputs).eval(mode=PYTHON_MODE)
        point[model.rvs_to_values[rv].name] = x
    expected = model.compile_logp(mode=PYTHON_MODE)(point)
    assert idata.sample_stats["lp"].values[0, 0] == pytest.approx(expected)


def assert_refused(declare, reason):
    with pytest.raises(pmc.NotConjugateError, match=reason):
        pmc.exact_posterior(build_model(declare))


@pytest.mark.parametrize("name", STICKS)
def test_stick_breaking(name):
    exact = pmc.exact_posterior(build_model(lambda: declare_sticks(STICKS[name])))
    posterior, log_evidence = compute_stick_posterior(LABELS)
    np.testing.assert_allclose(exact.mean["v"], posterior.mean())
    np.testing.assert_allclose(exact.sd["v"], posterior.std())
    assert exact.log_evidence == pytest.approx(log_evidence)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=9))
def test_stick_breaking_loo_equals_refits(labels):
    model = build_model(lambda: declare_sticks(STICKS["padded"], np.array(labels)))
    total = compute_stick_posterior(labels)[1]
    expected = [
        total - compute_stick_posterior(np.delete(labels, i))[1] for i in range(len(labels))
    ]
    np.testing.assert_allclose(pmc.loo(model=model).elpd_i, expected)


def test_stick_breaking_with_a_sampled_concentration():
    counts = np.array([[3, 1, 0, 2], [0, 2, 2, 1]])
    with pm.Model() as model:
        v = pm.Beta("v", 1, pm.HalfNormal("concentration", 3), shape=3)
        pm.Multinomial("y", counts.sum(axis=1), STICKS["sum"](v), observed=counts)
    total, later = counts.sum(axis=0)[:3], np.array([8, 5, 3])
    expected = (
        (special.betaln(1 + total, 2 + later) - special.betaln(1, 2)).sum()
        + stats.halfnorm(scale=3).logpdf(2)
        + np.log(60 * 30)
    )
    logp = pmc.collapse(model).compile_logp(jacobian=False, mode=PYTHON_MODE)
    assert logp({"concentration_log__": np.log(2)}) == pytest.approx(expected)
    assert_lp_matches_pymc(model)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda v: v * build_remainders(v), "sum is less than 1"),
        (lambda v: (w := v * build_remainders(v)) / w.sum(), "division"),
        (lambda v: pt.concatenate([v, [1]]) * pt.concatenate([[1], 1 - v]), "mutually exclusive"),
        (lambda v: [v[0] * v[0], 1 - v[0], v[0] * (1 - v[0])], "twice"),
        (lambda v: [v[0] / 2, v[0] / 2, 1 - v[0]], "division"),
        (lambda v: [v[0], 1 - v[1], 0], "0 or a sum"),
        (lambda v: [v[0], -v[0], 1], "neg"),
    ],
)
def test_probabilities_that_are_not_a_tree_are_refused(build, reason):
    assert_refused(lambda: declare_sticks(build, LABELS % 3), reason)


@pytest.mark.parametrize("multiply", [pt.outer, lambda p, q: p[:, None] * q])
def test_outer_product_of_dirichlets(multiply):
    table = np.array([[3, 0, 5], [1, 2, 4]])
    with pm.Model() as model:
        p, q = pm.Dirichlet("p", BETA[:2]), pm.Dirichlet("q", ALPHA)
        pm.Multinomial("y", 15, multiply(p, q).ravel(), observed=table.ravel())
        pm.Categorical("margin", q, observed=[2, 0])
    exact = pmc.exact_posterior(model)
    np.testing.assert_allclose(exact.mean["p"], stats.dirichlet(BETA[:2] + np.array([8, 7])).mean())
    np.testing.assert_allclose(
        exact.mean["q"], stats.dirichlet(ALPHA + np.array([5, 2, 10])).mean()
    )
    margin = pmc.loo(model=model, var_name="margin").elpd_i
    np.testing.assert_allclose(np.exp(margin), [12 / 22, 5 / 22])
    assert_lp_matches_pymc(model)


def test_outer_product_of_one_dirichlet_is_refused():
    def declare():
        p = pm.Dirichlet("p", BETA[:2])
        pm.Categorical("y", pt.outer(p, p).ravel(), observed=LABELS)

    assert_refused(declare, "`p`")


@pytest.mark.parametrize(
    "observe",
    [
        lambda p: pm.Bernoulli("y", -p + 1, observed=[0, 0, 1]),
        lambda p: pm.Bernoulli("y", 1 + -1 * p, observed=[0, 0, 1]),
        lambda p: pm.Bernoulli("y", -(p - 1), observed=[0, 0, 1]),
        lambda p: pm.Bernoulli("y", p**1, observed=[1, 1, 0]),
        lambda p: pm.Categorical("y", [1 - p, p], observed=[1, 1, 0]),
        lambda p: [
            pm.Categorical("y", [p, 1 - p], observed=[0, 1]),
            pm.Bernoulli("z", p, observed=1),
        ],
    ],
)
def test_expressions_of_a_probability(observe):
    exact = pmc.exact_posterior(build_model(lambda: observe(pm.Beta("p", 2, 7))))
    assert exact.mean["p"] == pytest.approx(4 / 12)
    assert exact.log_evidence == pytest.approx(special.betaln(4, 8) - special.betaln(2, 7))


@pytest.mark.parametrize(
    "build", [lambda p: -p + 0.9, lambda p: p - 1, lambda p: p**2, lambda p: -p]
)
def test_other_expressions_of_a_probability_are_refused(build):
    assert_refused(lambda: pm.Bernoulli("y", build(pm.Beta("p", 2, 7)), observed=1), "enters")


def test_first_power_of_a_mean_and_of_a_dirichlet():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu") ** 1, observed=3.0)
        pm.Categorical("z", pm.Dirichlet("p", ALPHA) ** 1.0, observed=0)
    exact = pmc.exact_posterior(model)
    assert exact.mean["mu"] == pytest.approx(1.5)
    np.testing.assert_allclose(exact.mean["p"], np.array([2, 2, 3]) / 7)
    assert_refused(lambda: pm.Normal("y", pm.Normal("mu") ** 2, observed=3.0), "pow")


PRIORS = {
    "beta": (lambda: pm.Beta("x", 2, 7), stats.beta(2, 7), (0, 1)),
    "gamma": (lambda: pm.Gamma("x", 3, 5), stats.gamma(3, scale=0.2), (0, 12)),
    "normal": (lambda: pm.Normal("x", 1, 2), stats.norm(1, 2), (-12, 12)),
    "pareto": (lambda: pm.Pareto("x", 3, 1), stats.pareto(3), (2.2, 14)),
    "angle": (lambda: pm.VonMises("x", 1, 2), stats.vonmises(2, 1), (-np.pi, np.pi)),
}
# The prior, PyMC's likelihood, SciPy's likelihood and the data.
WEIGHTED = [
    ("beta", pm.Bernoulli.dist, stats.bernoulli, COUNTS % 2),
    ("beta", lambda x: pm.Binomial.dist(6, 1 - x), lambda x: stats.binom(6, 1 - x), COUNTS),
    ("beta", pm.Geometric.dist, stats.geom, COUNTS),
    ("beta", lambda x: pm.NegativeBinomial.dist(n=3, p=x), lambda x: stats.nbinom(3, x), COUNTS),
    ("beta", lambda x: pm.Categorical.dist([1 - x, x]), stats.bernoulli, COUNTS % 2),
    (
        "gamma",
        lambda x: pm.Poisson.dist(x * POSITIVE),
        lambda x: stats.poisson(x * POSITIVE),
        COUNTS,
    ),
    ("gamma", pm.Exponential.dist, lambda x: stats.expon(scale=1 / x), POSITIVE),
    ("gamma", lambda x: pm.Gamma.dist(2, x), lambda x: stats.gamma(2, scale=1 / x), POSITIVE),
    ("gamma", lambda x: pm.InverseGamma.dist(2, x), lambda x: stats.invgamma(2, scale=x), POSITIVE),
    ("gamma", lambda x: pm.Pareto.dist(x, 0.25), lambda x: stats.pareto(x, scale=0.25), POSITIVE),
    ("gamma", lambda x: pm.Laplace.dist(1, 1 / x), lambda x: stats.laplace(1, 1 / x), POSITIVE),
    (
        "gamma",
        lambda x: pm.Weibull.dist(2, x**-0.5),
        lambda x: stats.weibull_min(2, scale=x**-0.5),
        POSITIVE,
    ),
    (
        "gamma",
        lambda x: pm.Normal.dist(1, tau=x * COUNTS),
        lambda x: stats.norm(1, (x * COUNTS) ** -0.5),
        POSITIVE,
    ),
    ("normal", lambda x: pm.Normal.dist(x, COUNTS), lambda x: stats.norm(x, COUNTS), POSITIVE),
    (
        "normal",
        lambda x: pm.LogNormal.dist(x, 2),
        lambda x: stats.lognorm(2, scale=np.exp(x)),
        POSITIVE,
    ),
    ("pareto", lambda x: pm.Uniform.dist(0, x), lambda x: stats.uniform(0, x), POSITIVE),
    ("angle", lambda x: pm.VonMises.dist(x, 3), lambda x: stats.vonmises(3, x), POSITIVE),
]


@pytest.mark.parametrize(("prior", "build", "build_reference", "data"), WEIGHTED)
def test_weighted_likelihood_equals_quadrature(prior, build, build_reference, data):
    declare, reference_prior, (lower, upper) = PRIORS[prior]
    with pm.Model() as model:
        pm.Potential("y", WEIGHTS * pm.logp(build(declare()), data))
    nodes, node_weights = np.polynomial.legendre.leggauss(200)
    grid = lower + (upper - lower) * (nodes + 1) / 2
    reference = build_reference(grid[:, None])
    logp = (reference.logpmf if data.dtype.kind == "i" else reference.logpdf)(data) @ WEIGHTS
    mass = np.exp(logp) * reference_prior.pdf(grid) * node_weights * (upper - lower) / 2
    exact = pmc.exact_posterior(model)
    mean = np.angle(mass @ np.exp(1j * grid)) if prior == "angle" else mass @ grid / mass.sum()
    assert exact.mean["x"] == pytest.approx(mean, rel=1e-5)
    assert exact.log_evidence == pytest.approx(np.log(mass.sum()), abs=1e-5)


@pytest.mark.parametrize(
    ("combine", "weights"),
    [
        (lambda logp: (logp * pm.Data("w", WEIGHTS)).sum(), WEIGHTS),
        (lambda logp: pt.dot(WEIGHTS, logp), WEIGHTS),
        (lambda logp: 0.3 * logp.sum(), np.full(5, 0.3)),
        (lambda logp: logp.mean(), np.full(5, 0.2)),
        (lambda logp: logp[np.array([0, 0, 3])], np.array([2, 0, 0, 1, 0])),
        (lambda logp: logp, np.ones(5)),
    ],
)
def test_forms_of_weights(combine, weights):
    with pm.Model() as model:
        rate = pm.Gamma("rate", 3, 5)
        pm.Potential("y", combine(pm.logp(pm.Poisson.dist(rate), pm.Data("k", COUNTS))))
    expected = (3 + weights @ COUNTS) / (5 + weights.sum())
    assert pmc.exact_posterior(model).mean["rate"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: -WEIGHTS * pm.logp(pm.Poisson.dist(x), COUNTS),
        lambda x: x * pm.logp(pm.Poisson.dist(x), COUNTS),
        lambda x: pm.logp(pm.Poisson.dist(x), COUNTS) ** 2,
        lambda x: pm.logp(pm.Poisson.dist(x), COUNTS) - x,
        lambda x: WEIGHTS * pm.logp(pm.Poisson.dist(x + 1), COUNTS),
        lambda x: WEIGHTS * pm.logcdf(pm.Poisson.dist(x), COUNTS),
        lambda x: WEIGHTS * pm.logp(pm.Logistic.dist(0, 1 / x), POSITIVE),
        lambda x: WEIGHTS * pm.logp(pm.Exponential.dist(x), x),
    ],
)
def test_other_potentials_are_refused(build):
    assert_refused(lambda: pm.Potential("y", build(pm.Gamma("x", 3, 5))), "`y`")


def declare_normal_gamma():
    tau = pm.Gamma("tau", 3, 5)
    return pm.Normal.dist(pm.Normal("mu", 1, tau=2 * tau), tau=tau), POSITIVE


def declare_normal_wishart():
    cov = pmc.InverseWishart("cov", 6, SCALE)
    return pm.MvNormal.dist(pm.MvNormal("mu", [1, 0], cov / 2), cov), VECTORS


@pytest.mark.parametrize(
    "declare",
    [
        declare_normal_gamma,
        declare_normal_wishart,
        lambda: (pm.MvNormal.dist(pm.Normal("mu", shape=2), SCALE), VECTORS),
        lambda: (pm.MvNormal.dist([0, 1], pmc.InverseWishart("cov", 6, SCALE)), VECTORS),
        lambda: (
            pm.MatrixNormal.dist(pm.Normal("mu", shape=(1, 2)), np.eye(1), colcov=SCALE),
            VECTORS[:, None],
        ),
        lambda: (pm.Categorical.dist(pm.Dirichlet("p", ALPHA)), COUNTS % 3),
        lambda: (pm.Multinomial.dist(5, pm.Dirichlet("p", BETA[:2])), np.c_[COUNTS, 5 - COUNTS]),
        lambda: (
            pm.Multinomial.dist(5, [p := pm.Beta("p", 2, 7), 1 - p]),
            np.c_[COUNTS, 5 - COUNTS],
        ),
    ],
)
def test_integer_weights_equal_repeated_data(declare):
    repeats = np.array([2, 0, 1, 3, 1])
    with pm.Model() as weighted:
        pm.Potential("y", repeats * pm.logp(*declare()))
    with pm.Model() as repeated:
        distribution, data = declare()
        distribution = change_dist_size(distribution, repeats.sum())
        repeated.register_rv(distribution, "y", observed=data.repeat(repeats, axis=0))
    actual, expected = pmc.exact_posterior(weighted), pmc.exact_posterior(repeated)
    assert actual.log_evidence == pytest.approx(expected.log_evidence)
    for rv in weighted.free_RVs:
        np.testing.assert_allclose(actual.mean[rv.name], expected.mean[rv.name])
        np.testing.assert_allclose(actual.sd[rv.name], expected.sd[rv.name])


def test_weighted_likelihood_with_a_sampled_scale():
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 1, 2), pm.HalfNormal("sigma")
        pm.Potential("y", WEIGHTS * pm.logp(pm.Normal.dist(mu, sigma), POSITIVE))
    grid = np.linspace(-6, 8, 1401)
    logp = stats.norm(grid[:, None], 0.7).logpdf(POSITIVE) @ WEIGHTS + stats.norm(1, 2).logpdf(grid)
    expected = special.logsumexp(logp) + np.log(0.01) + stats.halfnorm.logpdf(0.7)
    actual = pmc.collapse(model).compile_logp(jacobian=False, mode=PYTHON_MODE)
    assert actual({"sigma_log__": np.log(0.7)}) == pytest.approx(expected)
    assert_lp_matches_pymc(model)
    with pytest.raises(ValueError, match="no observations"):
        pmc.loo(model=model)


def declare_noncentred(build_shift, is_precision=False):
    offsets = pm.Normal("z", shape=2)
    if is_precision:
        matrix = {"tau": pm.Wishart("matrix", 6, np.linalg.inv(SCALE))}
    else:
        matrix = {"cov": pmc.InverseWishart("matrix", 6, SCALE)}
    shift = build_shift(pt.linalg.cholesky(*matrix.values()), offsets)
    mu = pm.Deterministic("mu", np.array([1.0, 0.0]) + shift / np.sqrt(2))
    pm.MvNormal("y", mu, observed=VECTORS, **matrix)


@pytest.mark.parametrize(
    ("build_shift", "is_precision"),
    [
        (lambda factor, z: factor @ z, False),
        (lambda factor, z: pt.dot(z, 2 * factor.T) / 2, False),
        (lambda factor, z: pt.linalg.solve_triangular(factor.T, z, lower=False), True),
    ],
)
def test_noncentred_wishart_mean(build_shift, is_precision):
    model = build_model(lambda: declare_noncentred(build_shift, is_precision))
    log_evidence, mean, kappa, nu, psi = 0.0, np.array([1.0, 0.0]), 2, 6, SCALE
    for y in VECTORS:
        shape = psi * (kappa + 1) / (kappa * (nu - 1))
        log_evidence += (last := stats.multivariate_t(mean, shape, nu - 1).logpdf(y))
        psi = psi + np.outer(y - mean, y - mean) * kappa / (kappa + 1)
        mean, kappa, nu = (kappa * mean + y) / (kappa + 1), kappa + 1, nu + 1
    exact = pmc.exact_posterior(model)
    assert exact.log_evidence == pytest.approx(log_evidence)
    expected = nu * np.linalg.inv(psi) if is_precision else psi / (nu - 3)
    np.testing.assert_allclose(exact.mean["matrix"], expected)
    draws, sd = (
        exact.draw(4000, random_seed=0)["mu"].values[0],
        np.sqrt(np.diag(psi) / (nu - 3) / kappa),
    )
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - mean), 4 * sd / np.sqrt(4000))
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.07)
    assert pmc.loo(model=model).elpd_i[-1] == pytest.approx(last)


@pytest.mark.parametrize(
    "build_shift",
    [
        lambda factor, z: factor.T @ z,
        lambda factor, z: factor @ z + z,
        lambda factor, z: factor @ (z + 1),
        lambda factor, z: factor @ z * np.array([1, 2]),
        lambda factor, z: factor @ z[::-1] + factor[0],
        lambda factor, z: pt.diag(factor) * z,
    ],
)
def test_other_wishart_means_are_refused(build_shift):
    assert_refused(lambda: declare_noncentred(build_shift), "`matrix`")


@pytest.mark.parametrize(
    ("declare", "name"),
    [
        (lambda: declare_sticks(STICKS["sum"]), "v"),
        (lambda: declare_noncentred(lambda factor, z: factor @ z), "z"),
        (lambda: pm.Potential("y", WEIGHTS * pm.logp(*declare_normal_gamma())), "mu"),
    ],
)
def test_validate_and_lp(declare, name):
    model = build_model(declare)
    draws = pmc.exact_posterior(model).draw(1000, random_seed=0)
    assert pmc.validate(draws, model).passed
    assert not pmc.validate(draws.assign({name: 0.7 * draws[name]}), model).passed
    assert_lp_matches_pymc(model)


def name_rows(values):
    return pmd.as_xtensor(values, dims=("row",))


def test_dims_distributions():
    with pm.Model(coords={"row": range(5)}) as model:
        pmd.Binomial("k", 6, pmd.Uniform("p", 0, 1), observed=name_rows(COUNTS))
        effect = pmd.ZeroSumNormal("effect", core_dims="row")
        pmd.Normal("y", effect, 1, observed=name_rows(POSITIVE))
        pmd.Weibull("t", 2, pmd.Gamma("rate", 3, 5) ** -0.5, observed=name_rows(POSITIVE))
        pmd.Uniform("u", 0, pmd.Pareto("bound", 3, 1), observed=name_rows(POSITIVE))
        pmd.VonMises("a", pmd.VonMises("angle", 0, 2), 1, observed=name_rows(POSITIVE))
        lifetime = pmd.Exponential.dist(pmd.Gamma("hazard", 3, 5), dim_lengths={})
        pmd.Censored("c", lifetime, upper=2.2, observed=name_rows(POSITIVE))
    mean = pmc.exact_posterior(model).mean
    assert mean["p"] == pytest.approx(12 / 32)
    np.testing.assert_allclose(mean["effect"], (POSITIVE - POSITIVE.mean()) / 2)
    assert mean["rate"] == pytest.approx(8 / (5 + POSITIVE @ POSITIVE))
    assert mean["bound"] == pytest.approx(2.2 * 8 / 7)
    assert mean["angle"] == pytest.approx(np.angle(2 + np.exp(1j * POSITIVE).sum()))
    assert mean["hazard"] == pytest.approx(7 / (5 + POSITIVE.sum()))


def test_dims_transforms_that_truncate_are_refused():
    def declare():
        mu = pmd.Normal("mu", transform=pmd.transforms.log_transform)
        pmd.Normal("y", mu, observed=pmd.as_xtensor(0.3))
        p = pmd.Uniform("p", 0, 1, default_transform=pmd.transforms.IntervalTransform(0, 0.5))
        pmd.Bernoulli("k", p, observed=pmd.as_xtensor(1))

    assert_refused(declare, "`mu`: its transform may change.*\n.*`p`: its transform may change")
