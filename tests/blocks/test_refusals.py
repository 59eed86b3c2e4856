"""Near misses are refused, in messages that name the variable and the cause."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms

import pymc_conjugate as pmc
from tests.blocks.test_families import (
    declare_beta,
    declare_gamma,
    declare_normal,
    declare_simplex,
    declare_variance,
    declare_vectors,
    declare_wishart,
    group,
    hit,
    k,
    times,
)
from tests.pairs.cases import COUNTS, M2, S, X, y
from tests.support.oracle import build_model

pytestmark = pytest.mark.usefixtures("disable_compilation")


def declare_mean(name="mu", **arguments):
    return pm.Normal(name, 0, 2, **arguments)


def declare_bernoulli(p):
    return pm.Bernoulli("k", p, observed=hit)


def declare_poisson(rate):
    return pm.Poisson("k", rate, observed=k)


# Each model, and a pattern that its message must match.
MISSES = {
    "half a probability": (
        lambda: declare_bernoulli(declare_beta() / 2),
        "`p`.*`k`.*division.*variable itself",
    ),
    "squared probability": (lambda: declare_bernoulli(declare_beta() ** 2), "`p`.*`k`.*pow"),
    "not quite the complement": (
        lambda: declare_bernoulli(0.999999999 - declare_beta()),
        "`p`.*`k`",
    ),
    "two probabilities": (
        lambda: declare_bernoulli(declare_beta() * declare_beta("q")),
        "`p`.*product",
    ),
    "blended probabilities": (
        lambda: declare_bernoulli(0.5 * declare_beta() + 0.5 * declare_beta("q")),
        "`p`.*`k`",
    ),
    "one row blended": (
        lambda: declare_bernoulli(
            (w := np.array([1, 0, 1, 0, 1, 0.5])) * declare_beta() + (1 - w) * declare_beta("q")
        ),
        "`p`.*`k`",
    ),
    "probability as log odds": (
        lambda: pm.Bernoulli("k", logit_p=declare_beta(), observed=hit),
        "`p`.*sigmoid",
    ),
    "narrow uniform": (
        lambda: declare_bernoulli(pm.Uniform("p", 0, 0.999)),
        "`p`.*Uniform.*Beta prior",
    ),
    "probability as a rate": (lambda: declare_poisson(declare_beta()), "`p`.*Poisson.*Gamma prior"),
    "part of a simplex": (lambda: declare_bernoulli(declare_simplex()[0]), "`p`.*Bernoulli"),
    "repeated category": (
        lambda: pm.Categorical("k", declare_simplex()[[0, 0, 1]], observed=group),
        "`p`.*in part",
    ),
    "columns of simplices": (
        lambda: pm.Multinomial("k", 4, declare_simplex(shape=(3, 3)).T, observed=COUNTS[:2]),
        "`p`.*in part",
    ),
    "shifted rate": (lambda: declare_poisson(declare_gamma() + 1), "`g`.*`k`.*sum.*not shifted"),
    "barely shifted rate": (lambda: declare_poisson(declare_gamma() + 1e-12 * hit), "`g`.*sum"),
    "sum of rates": (lambda: declare_poisson(declare_gamma(shape=2).sum()), "`g`.*sum"),
    "overlapping rates": (lambda: declare_poisson(np.abs(X) @ declare_gamma(shape=3)), "`g`.*`k`"),
    "two rates": (lambda: declare_poisson(declare_gamma() + declare_gamma("h")), "`g`.*sum"),
    "nearly the rate": (
        lambda: declare_poisson(declare_gamma() ** (1 + 1e-9)),
        "`g`.*power 1.000000001, not 1",
    ),
    "inverse rate": (
        lambda: declare_poisson(declare_variance()),
        "`v`.*power 1, not -1.*Gamma prior",
    ),
    "gamma on a scale": (
        lambda: pm.Exponential("t", scale=declare_gamma(), observed=times),
        "`g`.*power 1, not -1.*InverseGamma prior",
    ),
    "gamma on a shape": (lambda: pm.Gamma("t", declare_gamma(), 1, observed=times), "`g`.*`alpha`"),
    "gamma on sigma": (lambda: declare_normal(sigma=declare_gamma()), "`g`.*`sigma` of `y`.*`tau`"),
    "gamma on a variance": (
        lambda: declare_normal(sigma=pt.sqrt(declare_gamma())),
        "`g`.*InverseGamma",
    ),
    "half-normal noise": (
        lambda: declare_normal(sigma=pm.HalfNormal("s")),
        "`s`.*HalfNormal.*precision",
    ),
    "added variance": (lambda: declare_normal(sigma=pt.sqrt(declare_variance() + 1)), "`v`.*sum"),
    "mean and noise": (lambda: declare_normal(g := declare_gamma(), tau=g), "`g`.*`mu` of `y`"),
    "normal in the noise": (
        lambda: declare_normal(m := declare_mean(), sigma=pt.exp(m)),
        "`mu`.*`sigma` of `y`",
    ),
    "unscaled prior": (
        lambda: declare_normal(declare_mean(), tau=declare_gamma()),
        "`(g|mu)`.*multiple of the same",
    ),
    "one unscaled element": (
        lambda: declare_normal(
            pm.Normal("b", tau=pt.stack([g := declare_gamma(), g, 1.0]))[group], tau=g
        ),
        "`g`.*`b` does not scale",
    ),
    "two precisions, one mean": (
        lambda: declare_normal(pm.Normal("mu", tau=(g := declare_gamma(shape=2))[0]), tau=g[hit]),
        "`(g|mu)`",
    ),
    "product": (lambda: declare_normal(declare_mean() * declare_mean("b")), "`mu`.*multiplies `b`"),
    "square": (lambda: declare_normal((m := declare_mean()) * m), "`mu`.*multiplies `mu`"),
    "inner product": (lambda: declare_normal((m := declare_mean(shape=2)) @ m), "`mu`.*multiplies"),
    "ratio": (lambda: declare_normal(1 / declare_mean()), "`mu`.*division"),
    "clipped": (
        lambda: declare_normal(pt.clip(declare_mean(), -50, 50)),
        "`mu`.*mean of `y`.*clip",
    ),
    "minimum": (lambda: declare_normal(pt.minimum(declare_mean(), 1e6)), "`mu`.*minimum"),
    "switch on itself": (
        lambda: declare_normal(pt.where((m := declare_mean()) > 99, 0, m)),
        "`mu`.*switch",
    ),
    "rounded": (lambda: declare_normal(declare_mean().astype("int64") * 1.0), "`mu`.*cast"),
    "count of positives": (
        lambda: declare_normal((m := declare_mean(shape=3))[0] + m[m > 0].size),
        "`mu`.*mean of `y`",
    ),
    "sorted": (lambda: declare_normal(pt.sort(declare_mean(shape=3))[group]), "`mu`.*`sort`"),
    "largest": (lambda: declare_normal(declare_mean(shape=3).max()), "`mu`.*`max`"),
    "solving for a matrix": (
        lambda: declare_normal(pt.linalg.solve(declare_mean(shape=(2, 2)), M2)[hit]),
        "`mu`.*solve",
    ),
    "heavy tails": (
        lambda: pm.StudentT("y", 400, mu=declare_mean(), observed=y),
        "`mu`.*`y`.*StudentT",
    ),
    "laplace prior": (lambda: declare_normal(pm.Laplace("b", 0, 1)), "`b`.*Laplace.*Normal prior"),
    "potential": (
        lambda: (
            declare_normal(m := declare_mean()),
            pm.Potential("wall", pt.where(m > 99, -np.inf, 0)),
        ),
        "`mu`.*`wall`.*Potential",
    ),
    "potential, no data": (lambda: pm.Potential("tilt", declare_beta()), "`tilt`.*Potential"),
    "truncated": (
        lambda: pm.TruncatedNormal("y", declare_mean(), lower=-99, observed=y),
        "`mu`.*TruncatedNormal",
    ),
    "truncated counts": (
        lambda: pm.Truncated("k", pm.Poisson.dist(declare_gamma()), upper=99, observed=k),
        "`g`.*Truncated",
    ),
    "left-censored": (
        lambda: pm.Censored("t", pm.Exponential.dist(declare_gamma()), 1e-3, 99, observed=times),
        "`g`.*Censored",
    ),
    "zero-inflated": (
        lambda: pm.ZeroInflatedPoisson("k", 0.9, declare_gamma(), observed=k),
        "`g`.*Mixture",
    ),
    "custom density": (
        lambda: pm.CustomDist("y", declare_mean(), logp=lambda y, m: -((y - m) ** 4), observed=y),
        "`mu`.*`y`",
    ),
    "ordered": (
        lambda: declare_normal(
            declare_mean(shape=2, transform=transforms.ordered, initval=[0, 1])[hit]
        ),
        "`mu`.*transform",
    ),
    "ordered, no data": (
        lambda: declare_mean(shape=2, transform=transforms.ordered, initval=[0, 1]),
        "`mu`.*transform",
    ),
    "interval": (
        lambda: declare_normal(declare_mean(transform=transforms.Interval(-99, 99))),
        "`mu`.*transform",
    ),
    "interval on a uniform": (
        lambda: declare_bernoulli(pm.Uniform("p", default_transform=transforms.Interval(0, 0.9))),
        "`p`.*transform",
    ),
    "log twice": (
        lambda: declare_poisson(declare_gamma(transform=transforms.log)),
        "`g`.*transform",
    ),
    "total size": (
        lambda: pm.Normal("y", declare_mean(), observed=y, total_size=60),
        "`mu`.*total_size",
    ),
    "minibatch": (
        lambda: pm.Normal(
            "y", declare_mean(), observed=pm.Minibatch(y, batch_size=2), total_size=6
        ),
        "`mu`.*minibatch",
    ),
    "minibatch, unscaled": (
        lambda: pm.Normal("y", declare_mean(), observed=pm.Minibatch(y, batch_size=2)),
        "`mu`.*random",
    ),
    "stray randomness": (lambda: declare_normal(declare_mean() + pm.Normal.dist()), "`mu`.*random"),
    "wishart as covariance": (lambda: declare_vectors(cov=declare_wishart()), "`W`.*`Y`.*`tau`"),
    "shifted wishart": (lambda: declare_vectors(tau=declare_wishart() + S), "`W`.*sum"),
    "wishart, entrywise": (
        lambda: declare_vectors(tau=declare_wishart() * [[1, 0.5], [0.5, 1]]),
        "`W`.*product",
    ),
    "wishart, unscaled mean": (
        lambda: declare_vectors(pm.MvNormal("mu", M2, S), tau=declare_wishart()),
        "`W`.*`mu` does not scale",
    ),
    "wishart, swapped outputs": (
        lambda: declare_vectors(pm.MvNormal("mu", M2, tau=(W := declare_wishart()))[::-1], tau=W),
        "`W`.*different designs",
    ),
    "negative count": (
        lambda: pm.Poisson("k", declare_gamma(), observed=[3, -1]),
        "`g`.*`k`.*domain",
    ),
    "too many successes": (
        lambda: pm.Binomial("k", 5, declare_beta(), observed=k),
        "`p`.*`k`.*domain",
    ),
    "not a coin": (lambda: pm.Bernoulli("k", declare_beta(), observed=group), "`p`.*`k`.*domain"),
    "negative sigma": (
        lambda: declare_normal(declare_mean(), sigma=pm.Data("s", -1.0)),
        "`mu`.*`y`.*domain",
    ),
    "infinite datum": (
        lambda: pm.Normal("y", declare_mean(), observed=[1, np.inf]),
        "`mu`.*`y`.*domain",
    ),
    "missing predictor": (
        lambda: declare_normal(declare_mean() * np.where(hit, y, np.nan)),
        "`mu`.*`y`.*domain",
    ),
    "a child limits its parent": (
        lambda: (declare_normal(m := declare_mean()), pm.Normal("new", 0, sigma=m - 1)),
        "`mu`.*`new`",
    ),
    "missing counts in vectors": (
        lambda: pm.Multinomial("k", 8, [0.2, 0.3, 0.5], observed=[1, np.nan, np.nan]),
        "`k_unobserved`",
    ),
    "bad prior, no data": (lambda: pm.Poisson("new", pm.Data("r", -1.0)), "`new`"),
}


@pytest.mark.parametrize(("declare", "pattern"), MISSES.values(), ids=MISSES)
def test_near_miss(declare, pattern):
    model = build_model(declare)
    with pytest.raises(pmc.NotConjugateError, match=pattern):
        pmc.exact_posterior(model)


IMPROPER = {
    "no data": lambda: pm.Flat("b"),
    "only a prediction": lambda: pm.Normal("new", pm.Flat("b")),
    "unseen group": lambda: declare_normal(pm.Flat("b", shape=3)[group]),
    "intercept and all levels": lambda: declare_normal(pm.Flat("a") + pm.Flat("b", shape=2)[hit]),
    "collinear": lambda: declare_normal(np.c_[X, X @ [0.1, 0.7, 0.3]] @ pm.Flat("b", shape=4)),
    "wide": lambda: declare_normal(np.c_[X, X**2, X**3] @ pm.Flat("b", shape=9)),
    "with unknown noise": lambda: declare_normal(
        np.c_[X, X] @ pm.Flat("b", shape=6), tau=declare_gamma()
    ),
    "no rows": lambda: pm.Normal("y", pm.Flat("b"), observed=y[:0]),
}


@pytest.mark.parametrize("declare", IMPROPER.values(), ids=IMPROPER)
def test_improper_posterior(declare):
    with pytest.raises(pmc.ImproperError, match=r"improper.*`b`"):
        pmc.sample(model=build_model(declare), quiet=True)


def test_no_evidence_under_a_flat_prior():
    with pytest.raises(pmc.ImproperError, match="`b` has an improper prior"):
        pmc.log_evidence(build_model(lambda: declare_normal(pm.Flat("b"))))


def test_no_prior_is_suggested_for_a_variable_that_has_another_role():
    with pm.Model() as model:
        offsets = pm.HalfNormal("scale") * pm.Normal("z", shape=3)[group]
        declare_normal(offsets + pm.Laplace("shift", 0, 1))
        exposure = pm.math.exp(-pm.HalfNormal("decay") * np.arange(3))
        pm.Poisson("counts", pm.Gamma("rate", 2, 1) * exposure, observed=[4, 2, 1])
    with pytest.raises(pmc.NotConjugateError) as error:
        pmc.exact_posterior(model)
    lines = [line.strip() for line in str(error.value).splitlines()]
    assert "`scale`: its prior, HalfNormal, is not conjugate" in lines
    assert "`decay`: its prior, HalfNormal, is not conjugate" in lines
    assert any("`shift`" in line and "Normal prior" in line for line in lines)


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("has_conjugate_prior", [True, False])
def test_each_scale_of_a_hierarchy_has_a_true_reason(is_centred, has_conjugate_prior):
    with pm.Model():
        between, within = (
            declare_variance(name) ** 0.5 if has_conjugate_prior else pm.Exponential(name, 1)
            for name in ("between", "within")
        )
        z = pm.Normal("z", 0, between if is_centred else 1, shape=3)
        declare_normal((z if is_centred else between * z)[group], sigma=within)
        reasons = pmc.explain().reasons
    if has_conjugate_prior:
        assert "the variance of `z` does not scale with it" in reasons["within"]
    else:
        assert "the `sigma` of `y` (Normal) is proportional to it" in reasons["within"]
    if not is_centred:
        assert "non-centred effects" in reasons["between"]
    elif has_conjugate_prior:
        assert "the variance of `y` does not scale with it" in reasons["between"]
    else:
        assert "the `sigma` of `z` (Normal) is proportional to it" in reasons["between"]


def test_no_prior_is_suggested_for_one_unknown_of_a_poisson_regression():
    with pm.Model():
        effects = pm.HalfNormal("scale") * pm.Normal("z", shape=3)
        declare_poisson(pt.exp(effects[group]))
        reasons = pmc.explain().reasons
    assert reasons["scale"] == "its prior, HalfNormal, is not conjugate"
    assert reasons["z"] == "`k` (Poisson) depends on it, and is not Gaussian"


def test_a_mixture_precision_is_refused_because_of_its_labels():
    with pm.Model() as model:
        labels = pm.Bernoulli("labels", 0.5, shape=len(y))
        declare_normal(declare_mean(shape=2)[labels], tau=declare_gamma(shape=2)[labels])
    with pytest.raises(pmc.NotConjugateError, match="a latent index selects its element"):
        pmc.exact_posterior(model)
