"""Leave-one-group-out densities against refits, dense algebra and quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_conjugate as pmc
from tests.support.oracle import build_model

RNG = np.random.default_rng(3)
GROUP = np.array([2, 0, 1, 2, 2, 0, 3, 2, 1, 2, 0, 2, 2, 2])
SCHOOL = np.array(["a", "b", "c", "d"])[GROUP]
CROSSED = np.arange(14) % 3
X = RNG.normal(size=14)
Y = 1 + X + np.array([1.0, -1.0, 0.5, 0.0])[GROUP] + RNG.normal(size=14)
COUNTS = RNG.poisson(2, 14)
VECTORS = RNG.normal(size=(14, 2))
SCALE = np.array([[2.0, 0.6], [0.6, 1.0]])


def declare_regression(k, sigma=1.3):
    effect = pm.Normal("effect", pm.Normal("mu", 0, 2 * sigma), sigma, shape=4)
    mean = effect[GROUP[k]] + pm.Normal("slope", 0, sigma) * X[k]
    pm.Normal("y", mean, sigma, observed=Y[k])


def declare_precisions(k):
    tau = pm.Gamma("tau", 3, 2, shape=3)
    pm.Normal("y", pm.Normal("mu", 0, tau=tau)[CROSSED[k]], tau=tau[CROSSED[k]], observed=Y[k])


def declare_wishart(k):
    cov = pmc.InverseWishart("cov", 5, SCALE)
    pm.MvNormal(
        "y", pm.MvNormal("mu", [0, 1], cov, shape=(3, 2))[CROSSED[k]], cov, observed=VECTORS[k]
    )


def declare_tree(k):
    p, q = pm.Beta("p", 2, 3), pm.Beta("q", 1, 2)
    pm.Categorical("y", [p, (1 - p) * q, (1 - p) * (1 - q)], observed=COUNTS[k] % 3)


def declare_change_point(k):
    rate = pm.Gamma("rate", 2, 1, shape=2)
    is_late = pm.DiscreteUniform("start", 0, 13) < np.arange(14)[k]
    pm.Poisson("y", pm.math.switch(is_late, rate[1], rate[0]), observed=COUNTS[k])


MODELS = {
    "regression": declare_regression,
    "normal-gamma": lambda k: declare_regression(k, pm.Gamma("tau", 3, 2) ** -0.5),
    "precisions": declare_precisions,
    "wishart": declare_wishart,
    "vectors": lambda k: pm.MvNormal(
        "y", pm.Normal("mu", shape=(4, 2))[GROUP[k]], SCALE, observed=VECTORS[k]
    ),
    "lognormal": lambda k: pm.LogNormal(
        "y", pm.Normal("mu"), 1 + CROSSED[k], observed=np.exp(Y[k])
    ),
    "poisson": lambda k: pm.Poisson(
        "y", pm.Gamma("rate", 3, 2, shape=3)[CROSSED[k]], observed=COUNTS[k]
    ),
    "outside rows": lambda k: pm.Binomial(
        "y", 9, pm.math.switch(CROSSED[k], pm.Beta("p", 2, 5), 0.3), observed=COUNTS[k]
    ),
    "categorical": lambda k: pm.Categorical(
        "y", pm.Dirichlet("p", [1, 2, 3], shape=(3, 3))[CROSSED[k]], observed=COUNTS[k] % 3
    ),
    "multinomial": lambda k: pm.Multinomial(
        "y", 9, pm.Dirichlet("p", [1, 2]), observed=np.c_[COUNTS, 9 - COUNTS][k]
    ),
    "uniform": lambda k: pm.Uniform("y", 0, pm.Pareto("upper", 2, 1), observed=np.exp(Y[k])),
    "angles": lambda k: pm.VonMises("y", pm.VonMises("mu", 0, 1), 2, observed=X[k] / 2),
    "tree": declare_tree,
    "change point": declare_change_point,
}


@pytest.mark.parametrize("name", MODELS)
def test_groups_equal_refits(name):
    def compute_evidence(rows):
        return float(pmc.log_evidence(build_model(lambda: MODELS[name](rows))))

    result = pmc.loo(model=build_model(lambda: MODELS[name](GROUP >= 0)), groups=SCHOOL)
    total = compute_evidence(GROUP >= 0)
    expected = [total - compute_evidence(group != GROUP) for group in range(4)]
    np.testing.assert_allclose(result.elpd_i, expected)
    assert list(result.elpd_i["group"]) == ["a", "b", "c", "d"]
    assert result.pareto_k is None


def test_sampled_scale_equals_quadrature():
    with pm.Model() as model:
        effect = pm.HalfNormal("tau") * pm.Normal("z", shape=4)
        pm.Normal("y", pm.Normal("mu", 0, 2) + effect[GROUP] + X, 1, observed=Y)
    grid = np.linspace(0.01, 4.99, 250)
    covariances = 4 + np.eye(14) + grid[:, None, None] ** 2 * (GROUP[:, None] == GROUP)

    def compute_log_mass(k):
        logp = [stats.multivariate_normal(X[k], x[k][:, k]).logpdf(Y[k]) for x in covariances]
        return logp + stats.halfnorm.logpdf(grid)

    log_mass = compute_log_mass(GROUP >= 0)
    levels = RNG.permutation((np.arange(2000) + 0.5) / 2000)
    draws = grid[np.searchsorted(special.softmax(log_mass).cumsum(), levels)]
    result = pmc.loo({"tau": draws[None]}, model, groups=SCHOOL)
    others = [special.logsumexp(compute_log_mass(group != GROUP)) for group in range(4)]
    np.testing.assert_allclose(result.elpd_i, special.logsumexp(log_mass) - others, atol=0.02)
    assert result.pareto_k.max() < 0.7


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_data():
    def compute_densities(declare, groups):
        return pmc.loo(model=build_model(declare), groups=groups).elpd_i

    y, keep = np.where(np.isin(np.arange(14), [1, 6]), np.nan, Y), ~np.isin(np.arange(14), [1, 6])
    actual = compute_densities(lambda: pm.Normal("y", pm.Normal("mu"), observed=y), SCHOOL)
    expected = compute_densities(
        lambda: pm.Normal("y", pm.Normal("mu"), observed=Y[keep]), SCHOOL[keep]
    )
    xr.testing.assert_allclose(actual, expected)
    vectors = np.where(np.isin(np.arange(28), [0, 12, 13]).reshape(14, 2), np.nan, VECTORS)
    actual = compute_densities(
        lambda: pm.MvNormal("y", pm.Normal("mu", shape=2), SCALE, observed=vectors), SCHOOL
    )
    cov = np.kron(np.eye(14), SCALE) + np.kron(np.ones((14, 14)), np.eye(2))

    def compute_evidence(rows):
        k = rows.repeat(2) & ~np.isnan(vectors.ravel())
        return stats.multivariate_normal(cov=cov[k][:, k]).logpdf(vectors.ravel()[k])

    expected = [compute_evidence(GROUP >= 0) - compute_evidence(i != GROUP) for i in range(3)]
    np.testing.assert_allclose(actual, expected)


PUPILS = [f"pupil {i}" for i in range(14)]
SHUFFLED = pd.Series(SCHOOL, PUPILS).iloc[::-1]


@pytest.mark.parametrize(
    "groups",
    [
        list(SCHOOL),
        10 * GROUP - 5,
        pd.Series(SCHOOL),
        pd.Categorical(SCHOOL, ["a", "b", "unused", "c", "d"]),
        pd.DataFrame({"region": GROUP // 2, "school": GROUP % 2}),
        SHUFFLED,
        xr.DataArray(SHUFFLED.rename_axis("pupil")),
        xr.DataArray(np.array([SCHOOL, SCHOOL]), dims=("test", "pupil")),
    ],
)
def test_containers_of_labels(groups):
    with pm.Model(coords={"pupil": PUPILS, "test": [1, 2]}) as model:
        mean = pm.Normal("effect", shape=4)[GROUP, None]
        pm.Normal("y", mean, observed=VECTORS, dims=("pupil", "test"))
    values = [VECTORS[group == GROUP].ravel() for group in range(4)]
    expected = [stats.multivariate_normal(cov=1 + np.eye(len(x))).logpdf(x) for x in values]
    np.testing.assert_allclose(pmc.loo(model=model, groups=groups).elpd_i, expected)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (SCHOOL[:5], "one label per"),
        ([None, *SCHOOL[1:]], "no label for 1"),
        ([1] * 14, "2 distinct"),
    ],
)
def test_invalid_labels(groups, message):
    with pytest.raises(ValueError, match=message):
        pmc.loo(model=build_model(lambda: declare_regression(GROUP >= 0)), groups=groups)


def test_only_shared_parameters_are_reweighted():
    def build(index):
        return build_model(
            lambda: pm.Bernoulli(
                "y", logit_p=pm.Logistic("effect", shape=4)[index], observed=COUNTS % 2
            )
        )

    draws = {"effect": RNG.normal(0, 0.1, (1, 400, 4))}
    with pytest.raises(pmc.NotConjugateError, match="`effect` affects only one group"):
        pmc.loo(draws, build(GROUP), groups=SCHOOL)
    logp = stats.bernoulli(special.expit(draws["effect"][0][:, CROSSED])).logpmf(COUNTS % 2)
    expected = -np.log(np.exp(-logp @ (GROUP[:, None] == np.arange(4))).mean(axis=0))
    actual = pmc.loo(draws, build(CROSSED), groups=SCHOOL).elpd_i
    np.testing.assert_allclose(actual, expected, atol=0.005)


def test_a_flat_effect_of_a_group_is_improper():
    model = build_model(lambda: pm.Normal("y", pm.Flat("effect", shape=4)[GROUP], observed=Y))
    with pytest.raises(pmc.ImproperError, match="one of the groups"):
        pmc.loo(model=model, groups=SCHOOL)
