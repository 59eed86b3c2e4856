"""Sums over distinct rows, against PyTensor's own evaluation of PyMC's density."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.graph.model_graph import ModelGraph

ROW_COUNT = 400
RNG = np.random.default_rng(0)
X = RNG.integers(-2, 3, (ROW_COUNT, 2)) / 2
GROUP, COUNTS = RNG.integers(2, size=ROW_COUNT), RNG.poisson(2, ROW_COUNT)
TIMES = RNG.integers(1, 6, ROW_COUNT) / 2


def declare_huber_loss(eta, scale):
    distance = pt.abs(TIMES - eta)
    pm.Potential("y", pt.where(distance < scale, -(distance**2) / 2, -scale * distance).sum())


LIKELIHOODS = {
    "logit": lambda eta, scale: pm.Bernoulli("y", logit_p=eta, observed=COUNTS > 1),
    "probit": lambda eta, scale: pm.Binomial("y", 9, pm.math.invprobit(eta), observed=COUNTS),
    "identity link": lambda eta, scale: pm.Poisson("y", 3 + eta, observed=COUNTS),
    "negative binomial": lambda eta, scale: pm.NegativeBinomial(
        "y", mu=pt.exp(eta), alpha=scale, observed=COUNTS
    ),
    "student": lambda eta, scale: pm.StudentT("y", 2 + scale, mu=eta, sigma=scale, observed=TIMES),
    "censored": lambda eta, scale: pm.Censored(
        "y", pm.Weibull.dist(scale, pt.exp(eta)), None, 2.5, observed=TIMES
    ),
    "support": lambda eta, scale: pm.Uniform("y", eta - 2, 4 + scale, observed=TIMES),
    "matrix": lambda eta, scale: pm.Gamma(
        "y", scale, pt.exp(eta)[:, None], observed=np.column_stack([TIMES, TIMES[::-1]])
    ),
    "huber": declare_huber_loss,
}


def build_density(model):
    return CollapsedDensity(ModelPartition(ModelGraph(model), (), (), {}))


@cache
def build_case(name):
    with pm.Model() as model:
        slopes, levels = pm.Normal("slopes", shape=2), pm.Normal("levels", shape=2)
        LIKELIHOODS[name](pm.Data("X", X) @ slopes + levels[GROUP], pm.LogNormal("scale"))
    return build_density(model), model.compile_logp(mode="FAST_COMPILE")


@pytest.mark.parametrize("name", LIKELIHOODS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), spread=st.sampled_from([0.1, 0.5, 1.2]))
def test_density_matches_pytensor(name, seed, spread):
    density, compute_logp = build_case(name)
    vectors = spread * np.random.default_rng(seed).uniform(-1, 1, (3, 5))
    with np.errstate(all="ignore"):
        expected = [
            compute_logp({"slopes": x[:2], "levels": x[2:4], "scale_log__": x[4]}) for x in vectors
        ]
    np.testing.assert_allclose(density(vectors), expected, rtol=1e-9)
    assert density.cost < density.interpreter_cost / 2


@pytest.mark.parametrize("slope", [-900.0, 40.0, 1e6])
def test_saturated_logit_has_a_finite_density(slope):
    vector, signs = np.array([slope, 0, 0, 0, 0]), np.where(COUNTS > 1, 1, -1)
    expected = stats.norm.logpdf(vector).sum() - np.logaddexp(0, -signs * slope * X[:, 0]).sum()
    assert build_case("logit")[0](vector[None]) == pytest.approx(expected, rel=1e-12)


def test_other_side_of_a_branch_is_evaluated():
    # PyMC's negative binomial is a Poisson distribution for alpha above 1e10.
    vectors = np.array([[0, 0, 0, 0, 0.0], [0, 0, 0, 0, 60.0]])
    likelihoods = stats.nbinom(1, 0.5), stats.poisson(1)
    expected = stats.norm.logpdf(vectors).sum(1) + [x.logpmf(COUNTS).sum() for x in likelihoods]
    np.testing.assert_allclose(build_case("negative binomial")[0](vectors), expected, rtol=1e-10)


def test_summands_that_cancel_are_subtracted_within_each_row():
    with pm.Model() as model:
        offset = pt.exp(pm.Flat("x"))
        pm.Potential("y", pt.sqrt(offset + TIMES) - pt.sqrt(offset + COUNTS))
    assert build_density(model)(np.array([[100.0]])) == 0.0


def test_reduction_along_a_short_axis_matches_scipy():
    with pm.Model() as model:
        rate = pt.exp(X @ pm.Flat("slopes", shape=2))
        pm.ZeroInflatedPoisson("y", 0.7, rate, observed=COUNTS)
    vectors = np.random.default_rng(1).normal(size=(8, 2))
    masses = 0.3 * (COUNTS == 0) + 0.7 * stats.poisson(np.exp(vectors @ X.T)).pmf(COUNTS)
    np.testing.assert_allclose(build_density(model)(vectors), np.log(masses).sum(1), rtol=1e-10)


def test_cost_does_not_grow_with_repeated_rows():
    def estimate_cost(copies):
        with pm.Model() as model:
            eta = np.tile(X, (copies, 1)) @ pm.Normal("slopes", shape=2)
            pm.Poisson("y", pt.exp(eta), observed=np.tile(COUNTS, copies))
        return build_density(model).cost

    assert estimate_cost(20) == estimate_cost(1)
