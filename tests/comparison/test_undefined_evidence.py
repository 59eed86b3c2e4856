"""Evidence that is undefined is refused, and so is a ratio of different base measures."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_conjugate as pmc

pytestmark = pytest.mark.usefixtures("disable_compilation")

Y = np.array([0.0, 2.0, 0.0, 1.0])
ADJACENCY = 1 - np.eye(4, dtype=int)


def build_model(declare):
    with pm.Model() as model:
        declare()
    return model


def declare_lkj(sd_dist):
    pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=sd_dist, compute_corr=False)


def make_flat_mixture():
    return pm.Mixture.dist([0.5, 0.5], [pm.Normal.dist(), pm.Flat.dist()])


UNNORMALIZED = {
    "walk init": lambda: pm.GaussianRandomWalk("y", init_dist=pm.Flat.dist(), observed=Y),
    "walk innovation": lambda: pm.RandomWalk(
        "y", init_dist=pm.Normal.dist(), innovation_dist=pm.Flat.dist(), observed=Y
    ),
    "AR init": lambda: pm.AR("y", [0.5], init_dist=pm.HalfFlat.dist(), observed=Y),
    "component": lambda: pm.Mixture("y", [0.5, 0.5], pm.Flat.dist(shape=2), observed=Y),
    "two levels": lambda: pm.GaussianRandomWalk("y", init_dist=make_flat_mixture(), observed=Y),
    "censored base": lambda: pm.Censored("y", pm.Flat.dist(), lower=0, upper=None, observed=Y),
    "truncated base": lambda: pm.Truncated("y", pm.HalfFlat.dist(), upper=5, observed=Y),
    "custom dist": lambda: pm.CustomDist(
        "y", dist=lambda size: pm.Flat.dist(size=size) + 1, observed=Y
    ),
    "observed flat": lambda: pm.Flat("y", observed=Y),
    "observed ICAR": lambda: pm.ICAR("y", ADJACENCY, observed=Y - Y.mean()),
    "CAR component": lambda: pm.Mixture(
        "y", [0.5, 0.5], [pm.CAR.dist(np.zeros(4), ADJACENCY, 0.5, t) for t in (1, 2)], observed=Y
    ),
    "flat sd": lambda: declare_lkj(pm.HalfFlat.dist()),
    "signed sd": lambda: declare_lkj(pm.StudentT.dist(3)),
    "signed interval sd": lambda: declare_lkj(pm.Uniform.dist(-1, 3)),
    "ordered": lambda: pm.Normal(
        "x", [0, 1], transform=pm.distributions.transforms.ordered, shape=2
    ),
    "logp only": lambda: pm.CustomDist("y", logp=lambda value: -(value**2), observed=Y),
    "total size": lambda: pm.Normal("y", observed=Y, total_size=40),
    "mass plus density": lambda: pm.Mixture(
        "y", [0.5, 0.5], [pm.DiracDelta.dist(0.0), pm.Exponential.dist(1)], observed=Y
    ),
}


@pytest.mark.parametrize("name", UNNORMALIZED)
def test_unnormalized_density_is_refused(name):
    with build_model(UNNORMALIZED[name]):
        pm.Poisson("k", pm.Gamma("rate", 1, 1), observed=0)
        with pytest.raises(pmc.ImproperError, match=r"`[xy]`"):
            pmc.log_evidence(random_seed=1)


def test_nested_latent_point_mass_is_refused():
    with pm.Model():
        spike = pm.Mixture("x", [0.5, 0.5], [pm.DiracDelta.dist(0.0), pm.Normal.dist()])
        pm.Normal("y", spike, observed=Y)
        with pytest.raises(pmc.NotConjugateError, match="`x` has a point mass"):
            pmc.log_evidence(random_seed=1)


@pytest.mark.parametrize(
    "make_sd_dist",
    [lambda: pm.Uniform.dist(0, 3), lambda: pm.Truncated.dist(pm.Gamma.dist(2, 1), upper=3)],
    ids=["uniform", "truncated"],
)
def test_positive_sd_dist_is_accepted(make_sd_dist):
    with pm.Model():
        declare_lkj(make_sd_dist())
        pm.Poisson("k", pm.Gamma("rate", 1, 1), observed=0)
        evidence = pmc.log_evidence(draws=2000, random_seed=1)
    assert abs(evidence - np.log(0.5)) <= 4 * evidence.se + 1e-12


def test_custom_logp_with_a_generator_is_accepted():
    with pm.Model():
        pm.CustomDist(
            "y",
            logp=lambda value: -np.log(2) - abs(value),
            random=lambda rng, size: rng.laplace(size=size),
            observed=Y,
        )
        assert pmc.log_evidence() == pytest.approx(stats.laplace.logpdf(Y).sum())


def censor(lower=None, upper=None, mu=0.0):
    return pm.Censored.dist(pm.Normal.dist(mu), lower=lower, upper=upper)


LIKELIHOODS = {
    "normal": lambda: pm.Normal("y", observed=Y),
    "poisson": lambda: pm.Poisson("y", 1, observed=Y),
    "censored": lambda: pm.Censored("y", pm.Normal.dist(), lower=0, upper=None, observed=Y),
    "censored above": lambda: pm.Censored("y", pm.Normal.dist(), lower=None, upper=2, observed=Y),
    "censored far": lambda: pm.Censored("y", pm.Normal.dist(), lower=-9, upper=9, observed=Y),
    "first censored": lambda: pm.Censored("y", pm.Normal.dist(), [0, -1, -1, -1], 9, observed=Y),
    "third censored": lambda: pm.Censored("y", pm.Normal.dist(), [-1, -1, 0, -1], 9, observed=Y),
    "censored mixture": lambda: pm.Mixture("y", [0.5, 0.5], [censor(0), censor(0, 9)], observed=Y),
    "hurdle": lambda: pm.HurdleGamma("y", 0.3, alpha=2, beta=1, observed=Y),
    "zero-inflated": lambda: pm.Mixture(
        "y", [0.7, 0.3], [pm.DiracDelta.dist(0.0), pm.LogNormal.dist()], observed=Y
    ),
    "pair": lambda: pmc.GammaExponential(2, 1).observe("y", Y),
    "censored pair": lambda: pmc.GammaExponential(2, 1).observe("y", Y, censored=Y == 2),
    "clipped": lambda: pm.CustomDist(
        "y", dist=lambda size: pt.clip(pm.Normal.dist(size=size), 0, 9), observed=Y
    ),
}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("normal", "censored"),
        ("normal", "hurdle"),
        ("normal", "zero-inflated"),
        ("normal", "censored mixture"),
        ("normal", "clipped"),
        ("poisson", "hurdle"),
        ("censored", "censored above"),
        ("first censored", "third censored"),
        ("pair", "censored pair"),
    ],
)
def test_different_base_measures_are_refused(first, second):
    with pytest.raises(ValueError, match=r"a probability.*a density|a density.*a probability"):
        pmc.compare_evidence({name: build_model(LIKELIHOODS[name]) for name in (first, second)})


@pytest.mark.parametrize(
    ("first", "second"),
    [("normal", "censored far"), ("censored above", "censored pair"), ("normal", "pair")],
)
def test_equal_base_measures_are_compared(first, second):
    table = pmc.compare_evidence({name: build_model(LIKELIHOODS[name]) for name in (first, second)})
    assert set(table.index) == {first, second}


def test_point_masses_at_the_same_rows_match_scipy():
    expected = {
        "censored": np.log(0.5**2 * stats.norm.pdf([2, 1]).prod()),
        "hurdle": np.log(0.21**2 * stats.gamma(2).pdf([2, 1]).prod()),
        "zero-inflated": np.log(0.21**2 * stats.lognorm(1).pdf([2, 1]).prod()),
    }
    table = pmc.compare_evidence({name: build_model(LIKELIHOODS[name]) for name in expected})
    assert table["log_evidence"].to_dict() == pytest.approx(expected)


def test_simplex_and_product_densities_are_refused():
    models = {
        "dirichlet": build_model(lambda: pm.Dirichlet("y", [1, 2], observed=[0.25, 0.75])),
        "beta": build_model(lambda: pm.Beta("y", 1, 2, observed=[0.25, 0.75])),
    }
    with pytest.raises(ValueError, match="simplex"):
        pmc.compare_evidence(models)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_entries_have_no_measure():
    y = np.array([0.5, np.nan, 1.0])
    models = {
        "joint": build_model(lambda: pm.MvNormal("y", np.zeros(3), np.eye(3), observed=y)),
        "independent": build_model(lambda: pm.Normal("y", observed=y[[0, 2]])),
    }
    assert list(pmc.compare_evidence(models)["probability"]) == pytest.approx([0.5, 0.5])


def test_renamed_variables_in_another_order_are_refused():
    def declare(name, outcomes):
        pm.Bernoulli(name, [0.1, 0.5, 0.9], observed=outcomes)
        pm.Normal("y", observed=Y)

    models = {
        "a": build_model(lambda: declare("sick", [1, 0, 0])),
        "b": build_model(lambda: declare("male", [0, 0, 1])),
    }
    with pytest.raises(ValueError, match="another order"):
        pmc.compare_evidence(models)


def test_standard_errors_match_simulated_propagation():
    def declare(scale):
        pm.Normal("y", 0, pm.HalfNormal("sigma", scale), observed=Y)

    models = {scale: build_model(lambda scale=scale: declare(scale)) for scale in (1, 3)}
    models["exact"] = build_model(LIKELIHOODS["normal"])
    table = pmc.compare_evidence(models, draws=1000, random_seed=1)
    logs = np.random.default_rng(0).normal(table["log_evidence"], table["se"], (20_000, 3))
    simulated = {
        "log_bayes_factor_se": logs - logs[:, :1],
        "bayes_factor_se": np.exp(logs - logs[:, :1]),
        "probability_se": special.softmax(logs, axis=1),
    }
    assert np.all(table["probability_se"] > 0)
    for column, draws in simulated.items():
        np.testing.assert_allclose(table[column], draws.std(axis=0), rtol=0.03)
