"""The Gibbs route of `pmc.sample`, against enumeration, quadrature and dense algebra."""

import itertools

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_conjugate as pmc


def sample_posterior(model, draws=600, route="gibbs"):
    idata = pmc.sample(draws, model=model, chains=4, random_seed=3, quiet=True, route=route)
    assert idata.posterior.attrs["conjugate_route"] == (route or "gibbs")
    return idata.posterior.to_dataset()


def assert_mean_close(draws, expected):
    """Within 4.5 Monte Carlo standard errors, element by element."""
    flat = np.asarray(draws, float).reshape(*draws.shape[:2], -1)
    errors = np.array([az.mcse(flat[..., i]) for i in range(flat.shape[-1])])
    assert np.all(np.abs(flat.mean(axis=(0, 1)) - np.ravel(expected)) < 4.5 * errors + 1e-3)


def enumerate_labellings(data, count, concentration, component):
    """Exact label probabilities, weight means and parameter means, over every labelling.

    ``component(k, rows)`` gives the log marginal of some rows and the posterior mean.
    """
    labellings = np.array(list(itertools.product(range(count), repeat=len(data))))
    log_weights, means, weights = [], [], []
    for labels in labellings:
        sizes = np.bincount(labels, minlength=count)
        parts = [component(k, data[labels == k]) for k in range(count)]
        log_weights.append(special.gammaln(concentration + sizes).sum() + sum(x[0] for x in parts))
        means.append([x[1] for x in parts])
        weights.append((concentration + sizes) / (concentration + sizes).sum())
    p = special.softmax(log_weights)
    return p @ (labellings == 0), p @ np.array(weights), np.tensordot(p, np.array(means), 1)


COUNTS, SHAPES = np.array([0, 1, 6, 3, 9]), np.array([1.5, 6.0, 20.0])
VALUES, CENTRES = np.array([-1.2, -0.4, 0.6, 2.5, 1.9]), np.array([-1.0, 2.0])


def solve_poisson_component(k, rows):
    shape, rate = SHAPES[k] + rows.sum(), 1.0 + len(rows)
    return special.gammaln(shape) - special.gammaln(SHAPES[k]) - shape * np.log(rate), shape / rate


def solve_normal_component(k, rows):
    if not len(rows):
        return 0.0, CENTRES[k]
    distribution = stats.multivariate_normal(
        np.full(len(rows), CENTRES[k]), np.eye(len(rows)) + 1.0
    )
    return distribution.logpdf(rows), (CENTRES[k] + rows.sum()) / (1 + len(rows))


def test_explicit_labels_match_enumeration_with_a_component_that_is_often_empty():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        rate = pm.Gamma("rate", SHAPES, 1.0)
        z = pm.Categorical("z", w, shape=5)
        pm.Deterministic("row_rate", rate[z])
        pm.Poisson("y", rate[z], observed=COUNTS)
    posterior = sample_posterior(model)
    first, weights, rates = enumerate_labellings(COUNTS, 3, np.ones(3), solve_poisson_component)
    assert ((posterior["z"] != 2).all("z_dim_0")).mean() > 0.5
    assert_mean_close(posterior["z"] == 0, first)
    assert_mean_close(posterior["w"], weights)
    assert_mean_close(posterior["rate"], rates)
    assert posterior["z"].dtype == "int64"
    row_rates = np.take_along_axis(posterior["rate"].values, posterior["z"].values, axis=-1)
    np.testing.assert_array_equal(posterior["row_rate"], row_rates)


def declare_stacked_mixture(w):
    pm.NormalMixture("y", w, pm.Normal("mu", CENTRES, 1), 1.0, observed=VALUES)


def declare_listed_mixture(w):
    means = [pm.Normal(f"mu{k}", centre, 1) for k, centre in enumerate(CENTRES)]
    pm.Deterministic("mu", pt.stack(means))
    pm.Mixture("y", w, [pm.Normal.dist(mu, 1.0) for mu in means], observed=VALUES)


def declare_vector_mixture(w):
    mu = pm.Normal("mu", CENTRES[:, None], 1)
    pm.Mixture("y", w, pm.MvNormal.dist(mu, np.eye(1)), observed=VALUES[:, None])


def declare_regression_mixture(w):
    mean = np.ones((5, 1)) * pm.Normal("mu", CENTRES, 1)
    pm.Mixture("y", w, pm.Normal.dist(mean, 1.0), observed=VALUES)


@pytest.mark.parametrize(
    "declare_mixture",
    [
        declare_stacked_mixture,
        declare_listed_mixture,
        declare_vector_mixture,
        declare_regression_mixture,
    ],
)
def test_a_mixture_without_labels_matches_enumeration(declare_mixture):
    with pm.Model() as model:
        declare_mixture(pm.Dirichlet("w", [2.0, 1.0]))
    posterior = sample_posterior(model)
    _, weights, means = enumerate_labellings(
        VALUES, 2, np.array([2.0, 1.0]), solve_normal_component
    )
    assert_mean_close(posterior["w"], weights)
    assert_mean_close(posterior["mu"], means)
    assert set(posterior) == {x.name for x in model.free_RVs + model.deterministics}


def test_poisson_and_bernoulli_mixtures_are_found():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        pm.Mixture("y", w, pm.Poisson.dist(pm.Gamma("rate", SHAPES, 1.0)), observed=COUNTS)
        p = pm.Beta("p", [1, 5], [4, 1])
        pm.Mixture("coin", [0.3, 0.7], pm.Bernoulli.dist(p), observed=[1, 1, 0, 1])
    posterior = sample_posterior(model)
    assert_mean_close(
        posterior["rate"], enumerate_labellings(COUNTS, 3, np.ones(3), solve_poisson_component)[2]
    )
    grid = np.stack(np.meshgrid(*[np.linspace(0.00125, 0.99875, 400)] * 2, indexing="ij"), -1)
    success_probability = grid @ [0.3, 0.7]
    density = (
        stats.beta([1, 5], [4, 1]).pdf(grid).prod(-1)
        * success_probability**3
        * (1 - success_probability)
    )
    assert_mean_close(posterior["p"], np.tensordot(density / density.sum(), grid, 2))


def test_separate_wishart_components_recover_well_separated_clusters():
    rng = np.random.default_rng(0)
    centres, covs = np.array([[-20.0, 0.0], [20.0, 5.0]]), [np.eye(2), [[4, 1.5], [1.5, 1]]]
    clusters = [rng.multivariate_normal(c, cov, 15) for c, cov in zip(centres, covs, strict=True)]
    with pm.Model() as model:
        parts = [
            pm.MvNormal.dist(centres[k], tau=pm.Wishart(f"precision{k}", nu=3, V=np.eye(2)))
            for k in range(2)
        ]
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), parts, observed=np.vstack(clusters))
    assert "Wishart" in pmc.explain(model, route="gibbs").reasons["precision0"]
    posterior = sample_posterior(model, 300)
    for k, rows in enumerate(clusters):
        scatter = (rows - centres[k]).T @ (rows - centres[k])
        assert_mean_close(posterior[f"precision{k}"], 18 * np.linalg.inv(np.eye(2) + scatter))


def test_semi_conjugate_matches_quadrature():
    y = np.array([3.1, 4.5, 2.2, 5.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 1, 2), tau=pm.Gamma("tau", 2, 3), observed=y)
    posterior = sample_posterior(model)
    mu, tau = np.meshgrid(np.linspace(-8, 12, 600), np.linspace(0.002, 6, 900))
    log_weights = stats.norm(mu[..., None], tau[..., None] ** -0.5).logpdf(y).sum(-1)
    p = special.softmax(
        log_weights + stats.norm(1, 2).logpdf(mu) + stats.gamma(2, scale=1 / 3).logpdf(tau)
    )
    assert_mean_close(posterior["mu"], (p * mu).sum())
    assert_mean_close(posterior["tau"], (p * tau).sum())


@pytest.mark.parametrize("centred", [True, False])
def test_large_crossed_factors_with_a_variance_near_zero_match_quadrature(centred):
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 320, 4000), rng.integers(0, 300, 4000)
    y = 2.0 + rng.normal(size=320)[first] + rng.normal(size=4000)
    with pm.Model() as model:
        sd = pm.HalfCauchy("sd", 1)
        b = pm.Normal("b", 0, sd, shape=300) if centred else sd * pm.Normal("z", shape=300)
        mean = pm.Normal("mean", 0, 5) + pm.Normal("a", 0, 1, shape=320)[first] + b[second]
        pm.Normal("y", mean, 1.0, observed=y)
    posterior = sample_posterior(model, 400, route=None)
    X = np.column_stack([np.ones(4000), np.eye(320)[first], np.eye(300)[second]])
    gram, rhs = X.T @ X, X.T @ y
    grid, log_weights, means = np.linspace(0.003, 0.3, 50), [], []
    for value in grid:
        variances = np.concatenate([[25.0], np.ones(320), np.full(300, value**2)])
        precision = gram + np.diag(1 / variances)
        means.append(np.linalg.solve(precision, rhs))
        log_det = np.linalg.slogdet(precision)[1] + np.log(variances).sum()
        log_weights.append((rhs @ means[-1] - log_det) / 2 + stats.halfcauchy.logpdf(value))
    p = special.softmax(log_weights)
    assert_mean_close(posterior["sd"], p @ grid)
    assert_mean_close(posterior["mean"], (p @ means)[0])
    assert_mean_close(posterior["a"][..., :5], (p @ means)[1:6])
    assert az.ess(posterior["sd"].values) > 300


@pytest.mark.parametrize(
    "mean",
    [
        lambda mu, z: mu[z] + mu[z[::-1]],
        lambda mu, z: pt.cumsum(mu[z]),
        lambda mu, z: mu[z] - mu[z].mean(),
        lambda mu, z: np.ones((4, 4)) @ mu[z],
    ],
)
def test_labels_that_share_a_row_are_not_drawn_at_once(mean):
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5], shape=4)
        pm.Normal("y", mean(pm.Normal("mu", shape=2), z), 1, observed=[0.1, 2, -1, 0.4])
    assert "one label at a time" in pmc.explain(model, route="gibbs").reasons["z"]
    with pytest.raises(pmc.NotConjugateError, match="`z`: a row of `y` may depend on"):
        pmc.ConjugateStep([z], model=model)


def test_label_shared_by_several_rows_with_a_reproducible_seed():
    group, y = np.array([0, 0, 1, 2, 2, 2]), np.array([0.2, 0.9, 1.0, 1.4, -0.3, 0.8])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=3)
        pm.Normal("y", 1.0 * z[group], 1, observed=y)
    posterior = sample_posterior(model)
    labellings = np.array(list(itertools.product([0, 1], repeat=3)))
    ones = labellings.sum(1)
    log_weights = stats.norm(labellings[:, group]).logpdf(y).sum(1) + special.betaln(
        1 + ones, 4 - ones
    )
    assert_mean_close(posterior["z"], special.softmax(log_weights) @ labellings)
    assert sample_posterior(model).equals(posterior)


@pytest.mark.parametrize(
    ("route", "collapsed"), [("independence", {"z"}), ("enumeration", {"w", "mu"})]
)
def test_a_small_mixture_with_its_labels_summed_out_or_enumerated(route, collapsed):
    centres, values = np.array([-4.0, 4.0]), np.array([-4.4, -3.1, 0.2, 3.5, 4.9])
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", [2.0, 1.0]), shape=5)
        pm.Normal("y", pm.Normal("mu", centres, 0.3)[z], 1.5, observed=values)

    def component(k, rows):
        distribution = stats.multivariate_normal(
            np.full(len(rows) + 1, centres[k]), np.diag([*[2.25] * len(rows), 1e7]) + 0.09
        )
        mean = (centres[k] / 0.09 + rows.sum() / 2.25) / (1 / 0.09 + len(rows) / 2.25)
        # An extra row of negligible weight avoids a special case for an empty component.
        return distribution.logpdf([*rows, centres[k]]), mean

    assert pmc.explain(model, route=route).collapsed == collapsed
    posterior = sample_posterior(model, route=route)
    first, weights, means = enumerate_labellings(values, 2, np.array([2.0, 1.0]), component)
    assert_mean_close(posterior["z"] == 0, first)
    assert_mean_close(posterior["w"], weights)
    assert_mean_close(posterior["mu"], means)


def test_label_switching_selects_the_gibbs_route():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10, shape=2)
        pm.NormalMixture("y", [0.5, 0.5], mu, 1.0, observed=[-5.2, -4.8, -5.0, 5.1, 4.7, 5.2])
    plan = pmc.explain(model)
    assert plan.route == "gibbs"
    assert "label switching" in {x.route: x.reason for x in plan.rejections}["independence"]
    ordered = np.sort(sample_posterior(model, route=None)["mu"].values, axis=-1)
    assert_mean_close(ordered, np.array([-15.0, 15.0]) / 3.01)


def test_scalar_label_with_a_tensor_initval():
    y, centres = np.array([0.2, 1.1, 0.7]), np.array([0.0, 2.0])
    with pm.Model() as model:
        choice = pm.Bernoulli("choice", 0.4)
        pm.Normal("y", pm.Normal("mean", centres, 1)[choice], 1, observed=y)
    joint = [stats.multivariate_normal([x] * 3, np.eye(3) + 1).logpdf(y) for x in centres]
    idata = pmc.sample(
        model=model, route="gibbs", initvals={"mean": pt.ones(2)}, random_seed=0, quiet=True
    )
    assert_mean_close(idata.posterior["choice"], special.softmax(joint + np.log([0.6, 0.4]))[1])


def test_a_mixture_that_other_data_depend_on_keeps_its_density():
    y, grid = np.array([0.2, 1.9, 2.3]), np.linspace(0, 1, 2001)
    with pm.Model() as model:
        w = pm.Beta("w", 2, 2)
        observed_mixture = pm.NormalMixture("y", pt.stack([w, 1 - w]), [0, 2], 0.7, observed=y)
        pm.Normal(
            "z", pm.Normal("b") * observed_mixture, tau=pm.Gamma("tau", 2, 1), observed=[1, 2, 3]
        )
    densities = stats.norm([[0], [2]], 0.7).pdf(y)
    mass = stats.beta(2, 2).pdf(grid) * (np.c_[grid, 1 - grid] @ densities).prod(axis=1)
    assert_mean_close(sample_posterior(model)["w"], mass @ grid / mass.sum())


@pytest.mark.parametrize("has_labels", [True, False])
def test_mixture_in_an_unsupported_model_selects_pymc(has_labels):
    with pm.Model():
        shift = pmd.Normal("shift", initval=pm.math.constant(0.5)).values
        y = [0.1, 2.2]
        if has_labels:
            pm.Normal("y", shift + pm.Bernoulli("z", 0.5, shape=2), observed=y)
        else:
            pm.NormalMixture("y", [0.5, 0.5], shift + pm.Normal("mu", [0, 2]), 1, observed=y)
        assert pmc.explain().route == "pymc"
        with pytest.raises(ValueError, match=r"pymc\.dims"):
            pmc.explain(route="independence")


def test_a_mixture_of_directions_with_an_unknown_concentration():
    angles, grid = np.array([-1.2, 0.9, 1.4]), np.linspace(0.01, 20, 400)[:, None]
    with pm.Model() as model:
        mu, kappa = pm.VonMises("mu", [-1, 1], 2), pm.Gamma("kappa", 3, 1)
        pm.VonMises("y", mu[pm.Bernoulli("z", 0.5, shape=3)], kappa, observed=angles)
    members = np.array(list(itertools.product([0, 1], repeat=3)))
    resultants = [
        abs(2 * np.exp(1j * centre) + grid * ((members == k) @ np.exp(1j * angles)))
        for k, centre in enumerate([-1, 1])
    ]
    mass = stats.gamma(3).pdf(grid) * special.i0(resultants).prod(axis=0) / special.i0(grid) ** 3
    assert_mean_close(sample_posterior(model)["kappa"], (mass * grid).sum() / mass.sum())
