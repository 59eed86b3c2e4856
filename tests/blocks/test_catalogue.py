"""Lifetimes, bounds, directions and populations in ordinary models, beside their near misses."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.graph.replace import vectorize_graph
from scipy import special

import pymc_conjugate as pmc
from tests.blocks.test_families import declare_gamma, declare_variance, group, hit, times
from tests.pairs.cases import assert_close, assert_mean, compile_function, y
from tests.support.oracle import build_model

pytestmark = pytest.mark.usefixtures("disable_compilation")

angles = np.array([2.9, -2.8, 3.1, -2.2, 2.3, -3.0])
limits = np.array([1.0, 9.0, 1.5, 0.2, np.inf, 2.0])
censored_times, shapes = np.minimum(times, limits), np.array([1.7, 0.6, 1.0, 2.5, 2.0, 1.2])


def declare_censored(lifetime, lower=None, upper=limits, observed=censored_times):
    return pm.Censored("t", lifetime, lower, upper, observed=observed)


def declare_bound(**shape):
    return pm.Pareto("u", 3, 2, **shape)


def declare_direction(**shape):
    return pm.VonMises("d", 1.4, 0.8, **shape)


def declare_successes(**shape):
    return pm.BetaBinomial("K", n=40, alpha=2, beta=7, **shape)


def declare_sample(k, observed=3, name="x", N=40):
    return pm.HyperGeometric(name, N, k, 10, observed=observed)


def build_gauss_rule(low, high):
    """Points, and the logs of their weights."""
    x, w = special.roots_legendre(400)
    return low + (high - low) * (x + 1) / 2, np.log(w * (high - low) / 2)


def build_log_scale_rule(low, high):
    x, w = build_gauss_rule(np.log(low), np.log(high))
    return np.exp(x), w + x


RATES, CIRCLE, COUNTS = (
    build_log_scale_rule(0.01, 200),
    build_gauss_rule(-np.pi, np.pi),
    (np.arange(41), 0.0),
)

# A model of one scalar unknown, and a rule that integrates over it.
SOLVED = {
    "inverse gamma": (
        lambda: pm.InverseGamma("t", shapes, 2 * declare_gamma(), observed=times),
        RATES,
    ),
    "pareto": (lambda: pm.Pareto("t", declare_gamma() * shapes, 0.5, observed=0.5 + times), RATES),
    "laplace": (lambda: pm.Laplace("t", 0.4, 3 * declare_variance(), observed=y), RATES),
    "laplace, by its rate": (
        lambda: pm.Laplace("t", shapes, 1 / declare_gamma(), observed=y),
        RATES,
    ),
    "weibull": (
        lambda: pm.Weibull("t", 1.7, declare_variance() ** (1 / 1.7), observed=times),
        RATES,
    ),
    "weibull, by its rate": (
        lambda: pm.Weibull("t", shapes, 2 * declare_gamma() ** (-1 / shapes), observed=times),
        RATES,
    ),
    "censored": (lambda: declare_censored(pm.Exponential.dist(declare_gamma() * shapes)), RATES),
    "censored at one time, from zero": (
        lambda: declare_censored(
            pm.Exponential.dist(scale=declare_variance()), 0, 2, np.minimum(times, 2)
        ),
        RATES,
    ),
    "censored weibull": (
        lambda: declare_censored(pm.Weibull.dist(2, pt.sqrt(declare_variance()))),
        RATES,
    ),
    "censored, with known rows": (
        lambda: declare_censored(pm.Exponential.dist(pt.where(hit, declare_gamma(), 0.3))),
        RATES,
    ),
    "uniform": (
        lambda: pm.Uniform("t", 0, declare_bound() * shapes, observed=times),
        build_log_scale_rule(max(times / shapes), 1e4),
    ),
    "von mises": (lambda: pm.VonMises("t", declare_direction(), shapes, observed=angles), CIRCLE),
    "von mises, uniform prior": (
        lambda: pm.VonMises("t", pm.Uniform("d", -np.pi, np.pi), 2, observed=angles),
        CIRCLE,
    ),
    "hypergeometric": (lambda: declare_sample(declare_successes()), COUNTS),
    "hypergeometric, uniform prior": (
        lambda: declare_sample(pm.DiscreteUniform("K", 0, 40)),
        COUNTS,
    ),
}


def evaluate_densities(model, points, **others):
    """PyMC's log density of each variable, at each value of the one that is not given."""
    untransformed = remove_value_transforms(model)
    (value,) = (x for x in untransformed.value_vars if x.name not in others)
    constants = {
        x: pt.as_tensor(float(others[x.name])) for x in untransformed.value_vars if x is not value
    }
    batch = pt.vector(dtype=value.dtype)
    logps = vectorize_graph(untransformed.logp(sum=False), constants | {value: batch})
    names = [rv.name for rv in untransformed.basic_RVs]
    with np.errstate(all="ignore"):
        actual = compile_function([batch], [pt.atleast_1d(x) for x in logps])(points)
    return {name: x.reshape(len(x), -1) for name, x in zip(names, actual, strict=True)}


def sum_densities(logps):
    return sum(x.sum(axis=1) for x in logps.values())


@pytest.mark.parametrize(("declare", "rule"), SOLVED.values(), ids=SOLVED)
def test_solved(declare, rule):
    model, (x, log_weights) = build_model(declare), rule
    name, logps = model.free_RVs[0].name, evaluate_densities(model, x)
    log_mass = sum_densities(logps) + log_weights
    weights, exact = special.softmax(log_mass), pmc.exact_posterior(model)
    assert pmc.explain(model).collapsed == {name}
    assert_close(float(exact.log_evidence), special.logsumexp(log_mass), rtol=1e-7)
    draws = pmc.sample(1000, model=model, chains=2, random_seed=0, quiet=True)
    values = draws.posterior[name].values.ravel()
    assert values.dtype == model[name].dtype
    if rule is CIRCLE:
        resultant = weights @ np.exp(1j * x)
        mean, sd = np.angle(resultant), np.sqrt(-2 * np.log(abs(resultant)))
        assert_mean(np.cos(values), resultant.real)
    else:
        mean = weights @ x
        sd = np.sqrt(weights @ (x - mean) ** 2)
        assert_mean(values, mean)
    assert_close([exact.mean[name].item(), exact.sd[name].item()], [mean, sd], rtol=1e-7)
    report = pmc.validate(draws, model, false_alarm_rate=0.01 / len(SOLVED))
    assert report.passed, report
    assert not report.unchecked

    loo, rows = pmc.loo(model=model), logps[model.observed_RVs[0].name]
    fitted = special.logsumexp(rows + np.log(weights + 1e-300)[:, None], axis=0)
    assert_close(np.ravel(loo.elpd_i + loo.p_loo_i), fitted, rtol=1e-7)
    if name == "K":
        assert_close(loo.elpd, float(exact.log_evidence))
    elif name != "u":
        left_out = special.logsumexp(log_mass) - special.logsumexp(log_mass[:, None] - rows, axis=0)
        assert_close(loo.elpd_i.values, left_out, rtol=1e-6)


# Models in which ``s`` is left to a sampler.
PARTLY_CONJUGATE = {
    "weibull of unknown shape": (
        lambda s: declare_censored(pm.Weibull.dist(s, declare_variance() ** (1 / s))),
        lambda s: RATES,
    ),
    "weibull rate, unknown shape": (
        lambda s: pm.Weibull("t", s, (declare_gamma() * shapes) ** (-1 / s), observed=times),
        lambda s: RATES,
    ),
    "pareto of unknown start": (
        lambda s: pm.Pareto("t", declare_gamma(), s, observed=3 + times),
        lambda s: RATES,
    ),
    "laplace of unknown centre": (
        lambda s: pm.Laplace("t", s, declare_variance(), observed=y),
        lambda s: RATES,
    ),
    "unknown factor on a bound": (
        lambda s: pm.Uniform("t", 0, s * pm.Pareto("u", 3 * s, 0.5), observed=times),
        lambda s: build_log_scale_rule(max(times) / s, 1e4),
    ),
    "unknown concentration": (
        lambda s: pm.VonMises("t", pm.VonMises("d", 1.4, s), 40 * s, observed=angles),
        lambda s: CIRCLE,
    ),
    "unknown proportion": (
        lambda s: declare_sample(pm.BetaBinomial("K", n=40, alpha=s, beta=7)),
        lambda s: COUNTS,
    ),
}


@pytest.mark.parametrize(("declare", "rule"), PARTLY_CONJUGATE.values(), ids=PARTLY_CONJUGATE)
def test_collapsed(declare, rule):
    model = build_model(lambda: declare(pm.LogNormal("s", 0, 0.5)))
    collapsed = pmc.collapse(model)
    (value,) = collapsed.value_vars
    logp = collapsed.logp(jacobian=False)
    function = compile_function([value], [logp, pt.grad(logp, value)])
    for s in (0.8, 1.9):
        x, log_weights = rule(s)
        expected = special.logsumexp(sum_densities(evaluate_densities(model, x, s=s)) + log_weights)
        (actual, gradient), up, down = (function(np.log(s) + h) for h in (0.0, 1e-6, -1e-6))
        assert_close(actual, expected, rtol=1e-7)
        assert_close(gradient, (up[0] - down[0]) / 2e-6, rtol=1e-5)


def test_an_unknown_start_stays_below_the_data():
    model = build_model(
        lambda: pm.Pareto("t", declare_gamma(), pm.LogNormal("s"), observed=[3.0, 4.0])
    )
    collapsed = pmc.collapse(model)
    logp = compile_function(collapsed.value_vars, collapsed.logp())
    assert logp(np.log(3.1)) == -np.inf < logp(np.log(2.9))


@pytest.mark.parametrize(
    ("pair", "data", "prior", "observe"),
    [
        (
            pmc.ParetoUniform(3, 2),
            times,
            declare_bound,
            lambda n, u, x: pm.Uniform(n, 0, u, observed=x),
        ),
        (
            pmc.VonMisesVonMises(1.4, 0.8, 2.5),
            angles,
            declare_direction,
            lambda n, d, x: pm.VonMises(n, d, 2.5, observed=x),
        ),
    ],
    ids=["bounds", "directions"],
)
def test_groups_over_two_terms_and_leaving_out(pair, data, prior, observe):
    with pm.Model() as model:
        unknown = prior(shape=4)
        observe("a", unknown[group], data)
        observe("b", unknown[hit], 0.9 * data)
    labels, both = np.r_[group, hit], np.r_[data, 0.9 * data]
    exact, (name,) = pmc.exact_posterior(model), pair.marginals
    means = [pair.update(both[labels == i]).mean[name].item() for i in range(4)]
    assert_close(exact.mean[unknown.name].values, np.array(means))
    assert_close(float(exact.log_evidence), pair.log_marginal(both, groups=labels).sum())
    expected = [
        pair.update(both[(labels == label) & (np.arange(12) != i)]).log_marginal(both[i])
        for i, label in enumerate(labels)
    ]
    assert_close(pmc.loo(model=model).elpd_i.values, np.array(expected))


def test_one_sample_of_each_population():
    sizes, successes = np.array([40, 25, 60]), np.array([3, 9])
    with pm.Model() as model:
        k = pm.BetaBinomial("K", n=sizes, alpha=2, beta=7)
        declare_sample(k[[2, 0]], successes, N=sizes[[2, 0]])
    assert_close(
        pmc.exact_posterior(model).mean["K"].values,
        np.array([9 + 30 * 11 / 19, 25 * 2 / 9, 3 + 50 * 5 / 19]),
    )


def test_unobserved_values_have_exact_marginals():
    with pm.Model() as model:
        g, v, d = declare_gamma(), declare_variance(), declare_direction()
        pm.Exponential("t", g, observed=times)
        pm.Laplace("y", 0, v, observed=y)
        pm.VonMises("a", d, 2, observed=angles)
        pm.Gamma("gamma", 2.5, 3 * g)
        pm.InverseGamma("inverse", 2.5, 3 * g)
        pm.Pareto("pareto", 3 * g, 2)
        pm.Laplace("laplace", 1, 3 * v)
        pm.Weibull("weibull", 2, 3 * pt.sqrt(v))
        pm.VonMises("angle", d, 3)
        pm.NegativeBinomial("failures", n=2.5, p=pm.Beta("p", 9, 7))
    exact = pmc.exact_posterior(model)
    assert set(exact.marginals) == {rv.name for rv in model.free_RVs}
    # These draws come from PyMC's own generators.
    for name, draws in exact.draw(10_000, random_seed=0).items():
        marginal = exact.marginals[name]
        for point in marginal.quantile([0.2, 0.7]):
            assert_mean(marginal.unwrap_angles(draws.values[0]) <= point, marginal.cdf(point))


MISSES = {
    "left-censored": (
        lambda: declare_censored(
            pm.Exponential.dist(declare_gamma()), 1.0, None, np.maximum(times, 1)
        ),
        "`g`.*Censored.*right-censored",
    ),
    "censored on both sides": (
        lambda: declare_censored(
            pm.Exponential.dist(declare_gamma()), 0.1, observed=np.maximum(censored_times, 0.1)
        ),
        "`g`.*Censored",
    ),
    "censored gamma": (
        lambda: declare_censored(pm.Gamma.dist(2, declare_gamma())),
        "`g`.*Censored",
    ),
    "censored normal": (
        lambda: declare_censored(pm.Normal.dist(tau=declare_gamma())),
        "`g`.*Censored",
    ),
    "censored at an unknown time": (
        lambda: declare_censored(pm.Exponential.dist(g := declare_gamma()), upper=99 + g),
        "`g`.*Censored",
    ),
    "beyond the censoring time": (
        lambda: declare_censored(
            pm.Exponential.dist(declare_gamma()), observed=censored_times + 0.01
        ),
        "`g`.*domain",
    ),
    "censored, shifted rate": (
        lambda: declare_censored(pm.Exponential.dist(declare_gamma() + 1)),
        "`g`.*sum",
    ),
    "truncated lifetimes": (
        lambda: pm.Truncated("t", pm.Exponential.dist(declare_gamma()), upper=99, observed=times),
        "`g`.*Truncated",
    ),
    "censored and truncated": (
        lambda: declare_censored(pm.Truncated.dist(pm.Exponential.dist(declare_gamma()), upper=99)),
        "`g`.*Censored",
    ),
    "the weibull scale itself": (
        lambda: pm.Weibull("t", 2, declare_variance(), observed=times),
        r"`v`.*power 2, not 1.*beta\*\*alpha",
    ),
    "weibull, another unknown root": (
        lambda: pm.Weibull(
            "t", declare_gamma(), declare_variance() ** (1 / declare_gamma("h")), observed=times
        ),
        "`v`.*pow",
    ),
    "weibull shape": (lambda: pm.Weibull("t", declare_gamma(), 1, observed=times), "`g`.*`alpha`"),
    "gamma on a laplace scale": (
        lambda: pm.Laplace("t", 0, declare_gamma(), observed=y),
        "`g`.*power 1, not -1.*InverseGamma",
    ),
    "inverse gamma shape": (
        lambda: pm.InverseGamma("t", declare_gamma(), 1, observed=times),
        "`alpha`",
    ),
    "pareto start": (lambda: pm.Pareto("t", 2, declare_gamma(), observed=9 + times), "`g`.*`m`"),
    "below the pareto start": (
        lambda: pm.Pareto("t", declare_gamma(), 1, observed=[2, 0.9]),
        "domain",
    ),
    "uniform from elsewhere": (
        lambda: pm.Uniform("t", -1, declare_bound(), observed=times),
        "`lower`",
    ),
    "symmetric uniform": (
        lambda: pm.Uniform("t", -(u := declare_bound()), u, observed=y),
        "`lower`",
    ),
    "shifted bound": (lambda: pm.Uniform("t", 0, declare_bound() + 1, observed=times), "`u`.*sum"),
    "negative uniform datum": (
        lambda: pm.Uniform("t", 0, declare_bound(), observed=[1, -1]),
        "domain",
    ),
    "bound on an unknown": (
        lambda: pm.Normal("y", pm.Uniform("m", 0, declare_bound()), observed=y),
        "`u`.*not observed",
    ),
    "gamma on a bound": (
        lambda: pm.Uniform("t", 0, declare_gamma(), observed=times),
        "`g`.*Pareto prior",
    ),
    "doubled angle": (
        lambda: pm.VonMises("t", 2 * declare_direction(), 1, observed=angles),
        "`d`.*product",
    ),
    "some known directions": (
        lambda: pm.VonMises("t", pt.where(hit, declare_direction(), 1.0), 1, observed=angles),
        "only some elements of the `mu`",
    ),
    "half a circle": (
        lambda: pm.VonMises("t", pm.Uniform("d", 0, np.pi), 1, observed=angles),
        "`d`.*VonMises prior",
    ),
    "normal direction": (lambda: pm.VonMises("t", pm.Normal("d"), 1, observed=angles), "`d`"),
    "concentration": (
        lambda: pm.VonMises("t", 0, declare_gamma(), observed=angles),
        "`g`.*VonMises",
    ),
    "angle beyond pi": (
        lambda: pm.VonMises("t", declare_direction(), 1, observed=[4.0]),
        "`d`.*domain",
    ),
    "two samples": (lambda: declare_sample(declare_successes(), [3, 4]), "`K`.*put back"),
    "two terms": (
        lambda: (declare_sample(k := declare_successes()), declare_sample(k, name="z")),
        "`K`.*put back",
    ),
    "another population": (lambda: declare_sample(declare_successes(), N=41), "`K`.*0 to the `N`"),
    "at least one success": (
        lambda: declare_sample(pm.DiscreteUniform("K", 1, 41)),
        "`K`.*0 to the `N`",
    ),
    "known failures": (lambda: declare_sample(k := declare_successes(), N=k + 20), "`K`"),
    "shifted successes": (lambda: declare_sample(declare_successes() + 1), "`K`.*sum"),
    "more found than drawn": (lambda: declare_sample(declare_successes(), 11), "`K`.*domain"),
}


@pytest.mark.parametrize(("declare", "words"), MISSES.values(), ids=MISSES)
def test_near_miss(declare, words):
    with pytest.raises(pmc.NotConjugateError, match=words):
        pmc.exact_posterior(build_model(declare))
