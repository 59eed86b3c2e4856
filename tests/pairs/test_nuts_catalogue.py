"""NUTS agrees with the pairs for waiting times, tails, bounds, directions and populations.

Compiling dominates the cost, so all of them are independent parts of one model.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions.transforms import Interval

import pymc_conjugate as pmc
from tests.support.nuts import sample_combined_model

rng = np.random.default_rng(5)
times, y = rng.exponential(1.2, 10), rng.normal(1.0, 2.0, 10)
counts, angles = np.array([3, 1, 7, 2, 1, 5, 4]), rng.vonmises(np.pi, 3.0, 10)
censored_times, is_censored = np.minimum(times, 1.5), times > 1.5
CASES = {}


def register_case(prior, data, **known):
    def register(build):
        CASES[build.__name__] = prior, data, known, build

    return register


@register_case(pmc.BetaGeometric(7, 2), counts)
def geometric():
    pm.Geometric("y", pm.Beta("p", 7, 2), observed=counts)


@register_case(pmc.BetaNegativeBinomial(7, 2), counts, n=2.5)
def negative_binomial():
    pm.NegativeBinomial("y", n=2.5, p=pm.Beta("p", 7, 2), observed=counts)


@register_case(pmc.BetaBinomialHyperGeometric(2, 7, N=40), 6, n=10)
def hypergeometric():
    """NUTS takes no count, so ``k`` is summed out under a shared probability, and drawn later."""
    k = np.arange(41)
    sample = pm.logp(pm.HyperGeometric.dist(40, k, 10), 6).eval(mode="FAST_COMPILE")
    logp = pm.logp(pm.Binomial.dist(40, pm.Beta("p", 2, 7)), k[6:37]) + sample[6:37]
    pm.Potential("y", pt.logsumexp(pm.Deterministic("from_six", logp)))


@register_case(pmc.GammaExponential(3, 5), censored_times, censored=is_censored)
def censored_exponential():
    pm.Censored(
        "y", pm.Exponential.dist(pm.Gamma("rate", 3, 5)), None, 1.5, observed=censored_times
    )


@register_case(pmc.InverseGammaWeibull(3, 5), censored_times, shape=1.7, censored=is_censored)
def censored_weibull():
    lifetime = pm.Weibull.dist(1.7, pm.InverseGamma("theta", 3, 5) ** (1 / 1.7))
    pm.Censored("y", lifetime, None, 1.5, observed=censored_times)


@register_case(pmc.GammaGamma(3, 5), times, shape=2.5)
def gamma():
    pm.Gamma("y", 2.5, pm.Gamma("rate", 3, 5), observed=times)


@register_case(pmc.GammaInverseGamma(3, 5), times, shape=2.5)
def inverse_gamma():
    pm.InverseGamma("y", 2.5, pm.Gamma("scale", 3, 5), observed=times)


@register_case(pmc.GammaPareto(3, 5), 2 + times, m=2)
def pareto():
    pm.Pareto("y", pm.Gamma("shape", 3, 5), 2, observed=2 + times)


@register_case(pmc.InverseGammaLaplace(3, 5), y, mu=0.5)
def laplace():
    pm.Laplace("y", 0.5, pm.InverseGamma("b", 3, 5), observed=y)


@register_case(pmc.ParetoUniform(3, 0.5), times)
def uniform():
    # The transform spares NUTS the wall below which the data are impossible.
    upper = pm.Pareto("upper", 3, 0.5, default_transform=Interval(times.max(), None), initval=20.0)
    pm.Uniform("y", 0, upper, observed=times)


@register_case(pmc.VonMisesVonMises(2, 1.5, noise_kappa=3), angles)
def von_mises():
    pm.VonMises("y", pm.VonMises("mu", 2, 1.5), 3, observed=angles)


@register_case(pmc.NormalLogNormal(1, 0.8, noise_sigma=1.7), times)
def lognormal_mean():
    pm.LogNormal("y", pm.Normal("mu", 1, 0.8), 1.7, observed=times)


@register_case(pmc.GammaLogNormal(3, 5, mu=0.5), times)
def lognormal_precision():
    pm.LogNormal("y", 0.5, tau=pm.Gamma("tau", 3, 5), observed=times)


@register_case(pmc.NormalGammaLogNormal(1, 2.5, 3, 5), times)
def lognormal_both():
    tau = pm.Gamma("tau", 3, 5)
    pm.LogNormal("y", pm.Normal("mu", 1, tau=2.5 * tau), tau=tau, observed=times)


@pytest.fixture(scope="module")
def draws():
    idata = sample_combined_model(CASES, 2000)
    arrays = {name: x.values for name, x in idata.posterior.items()}
    logp = arrays["hypergeometric::from_six"]
    noise = np.random.default_rng(0).gumbel(size=logp.shape)
    return arrays | {"hypergeometric::k": 6 + (logp + noise).argmax(axis=-1)}


@pytest.mark.parametrize("family", CASES)
def test_nuts_agrees_with_the_posterior_and_no_other(draws, family):
    prior, data, known, _ = CASES[family]
    posterior = prior.update(data, **known)
    family_draws = {name: draws[f"{family}::{name}"] for name in posterior.marginals}
    report = pmc.validate(family_draws, posterior, false_alarm_rate=0.01 / len(CASES))
    assert report.passed, report
    for wrong in (prior, posterior.update(data, **known)):
        assert pmc.validate(family_draws, wrong).verdict == "fail"


def test_the_angles_straddle_pi(draws):
    assert 0.05 < (draws["von_mises::mu"] > 0).mean() < 0.95
