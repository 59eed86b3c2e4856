"""An improper pair raises `ImproperError` for every result that is undefined."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.pairs.core import PairInterface
from tests.pairs.cases import assert_close

pytestmark = pytest.mark.usefixtures("disable_compilation")

prior, y = pmc.NormalGamma.jeffreys(), np.array([1.0, 2.0, 6.0])
USES = {
    "summary": lambda pair: pair.summary(),
    "mean": lambda pair: pair.mean,
    "attribute": lambda pair: pair.alpha,
    "draw": lambda pair: pair.draw(),
    "logp": lambda pair: pair.logp(0.0, 1.0),
    "predictive": lambda pair: pair.predictive(),
    "to_pymc": lambda pair: pair.to_pymc(),
    "log_marginal": lambda pair: pair.log_marginal(y),
    "observe": lambda pair: pair.observe("y", y),
    "observe statistics": lambda pair: pair.observe("y", prior.statistics(y)),
    "path": lambda pair: pair.path(y),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("pair", [prior, prior.update(1.0)])
def test_every_use(pair, use):
    with pm.Model() as model, pytest.raises(pmc.ImproperError, match=r"improper.*needs enough"):
        USES[use](pair)
    assert not model.named_vars
    assert repr(pair) == "<NormalGamma.jeffreys(), still improper>"


def test_the_member_is_named():
    grouped = prior.update(y, groups=["a", "b", "a"])
    with pytest.raises(pmc.ImproperError, match=r"group 'b' \(1 of 2"):
        grouped.summary()
    kept = grouped.sel(grouped.groups[grouped.is_proper])
    assert_close(kept.mu, [3.5])
    with pytest.raises(pmc.ImproperError, match="group 'new'"):
        prior.update(y, groups="a").log_marginal([1.0], groups=["new"])
    frame = pd.DataFrame({"a": y, "b": 4.0})
    with pytest.raises(pmc.ImproperError, match=r"batch member \['b'\]"):
        pmc.NormalGamma.jeffreys(batch_shape=2).update(frame).draw()
    with pytest.raises(pmc.ImproperError, match=r"batch member \[0\]"):
        prior.update(y).path(y, discount=0.2)


@pytest.mark.parametrize(
    ("pair", "min_count"),
    [
        (pmc.NormalGamma.flat(), 2),
        (pmc.InverseGammaLaplace.flat(), 2),
        (pmc.NormalInverseGamma.flat(), 4),
        (pmc.InverseGammaNormal.flat(mu=0), 3),
        (pmc.GammaNormal.jeffreys(mu=0), 1),
        (pmc.NormalNormal.flat(noise_sigma=1), 1),
        (pmc.WishartMvNormal.jeffreys(mu=np.zeros(3)), 3),
        (pmc.NormalWishart.jeffreys(d=3), 4),
        (pmc.NormalInverseWishart.flat(d=3), 8),
    ],
)
def test_the_minimum_number_of_observations(pair, min_count):
    rows = np.random.default_rng(0).normal(
        size=(min_count, *PairInterface(pair).state.sizes.values())
    )
    assert pair.update(rows).is_proper
    assert not pair.update(rows[1:]).is_proper


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([3, 9, 700, 5000]), st.integers(-8, 8), st.integers(0, 2**16))
def test_rounding_error_does_not_make_a_posterior_proper(n, exponent, seed):
    rng = np.random.default_rng(seed)
    centre, weights = rng.normal() * 10.0**exponent, rng.uniform(1, 2, size=n)
    a, b, noise = rng.normal([centre, 0, 0], size=(n, 3)).T
    constant, one = np.full(n, centre), np.ones(n)
    regression = pmc.LinearRegression.jeffreys(p=3)
    for pair, data in [
        (prior, [constant]),
        (pmc.GammaNormal.jeffreys(mu=centre), [constant]),
        (pmc.NormalWishart.jeffreys(d=2), [np.c_[b, constant]]),
        (pmc.NormalWishart.jeffreys(d=3), [np.c_[a, b, 0.3 * a + 0.7 * b]]),
        (regression, [noise, np.c_[a, b, 0.3 * a + 0.7 * b]]),
        (regression, [noise, np.c_[one, b > 0, b <= 0]]),
        (regression, [0.1 + 0.3 * a - b, np.c_[one, a, b]]),
    ]:
        assert not pair.update(*data).update(*data, weights=weights).is_proper
        assert not pair.update(*data, groups=np.arange(n) % 2).is_proper.any()


def test_rates_need_events_or_exposure():
    lifetimes = pmc.GammaExponential.jeffreys(batch_shape=2)
    assert list(lifetimes.update([1.0, 2.0], censored=[True, False]).is_proper) == [False, True]
    events = pmc.GammaPoisson.jeffreys(batch_shape=2)
    assert list(events.update([0, 0], exposure=[0, 1]).is_proper) == [False, True]


def test_a_small_variance_is_enough():
    values = 1e12 + np.array([0.0, 0.125, 0.25])
    assert_close(prior.update(values).beta, 0.125**2)
    assert pmc.NormalWishart.jeffreys(d=2).update(np.c_[values, y * 1e-20]).is_proper


def test_a_proper_posterior_in_a_model():
    with pm.Model() as model:
        prior.update(y).observe("y", [4.0])
    exact = stats.t.logpdf(4.0, 2, 3.0, np.sqrt(7 * (1 + 1 / 3)))
    assert_close(model.compile_logp()({}), exact)


def test_names_for_an_axis(tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1.0, 2.0], "one": 1.0})
    pmc.LinearRegression.jeffreys(p=["one", "x"]).save(tmp_path / "pair.json")
    assert_close(pmc.load(tmp_path / "pair.json").update(y, frame).mu, [0.5, 2.5])


class Skewed(pmc.NormalGamma):
    """A subclass may change the likelihood, so it inherits neither prior."""


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pmc.LinearRegression.flat(), TypeError, r"takes p \(a length or labels\)"),
        (lambda: pmc.LinearRegression.flat(p=0), ValueError, "p must be a positive integer"),
        (lambda: pmc.LinearRegression.flat(p=2.5), ValueError, "p must be a positive integer"),
        (lambda: pmc.NormalGamma.flat(alpha=1), TypeError, r"got \['alpha'\]"),
        (lambda: pmc.GammaNormal.flat(), TypeError, "'mu'"),
        (lambda: pmc.WishartMvNormal.flat(), TypeError, "takes mu"),
        (lambda: pmc.NormalNormal.flat(), TypeError, "exactly one of noise_sigma"),
        (lambda: pmc.NormalNormal.flat(noise_sigma=-1), ValueError, "noise_sigma must be"),
        (lambda: pmc.GammaNormal.flat(mu=pt.scalar()), TypeError, "needs numeric arrays"),
        (lambda: prior.update(pt.vector()), TypeError, "needs numeric data"),
        (lambda: pmc.NormalGamma(0, 0, 1, 1), ValueError, "kappa must be positive"),
        (lambda: Skewed.jeffreys(), NotImplementedError, "Skewed has no jeffreys prior"),
    ],
)
def test_invalid_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
