"""Invalid arrays raise an error that names the value; invalid tensors give a density of zero."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close, compile_function, every_case

pytestmark = pytest.mark.usefixtures("disable_compilation")

I2 = np.eye(2)
SKEW, INDEFINITE = [[1.0, 0.5], [0.0, 1.0]], [[1.0, 2.0], [2.0, 1.0]]
binomial, poisson = pmc.BetaBinomial(1, 1), pmc.GammaPoisson(1, 1)
normal_wishart, regression = (
    pmc.NormalWishart([0, 0], 1, 3, I2),
    pmc.LinearRegression([0, 0], 1, 1, 1),
)
linear = pmc.LinearGaussian([0, 0], 1)


@every_case
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf])
def test_every_argument_must_be_finite(case, invalid_value):
    arguments = case.hyperparameters | case.get_rows()
    for name in arguments:
        invalid = arguments | {name: np.array(arguments[name], dtype=float)}
        invalid[name].flat[-1] = invalid_value
        with pytest.raises(ValueError, match=rf"(?s)^{name} must be .* {name}\b.*{invalid_value}"):
            pair = case.pair_type(**{key: invalid[key] for key in case.hyperparameters})
            pair.update(**{key: invalid[key] for key in case.get_rows()})


# Each row calls with one invalid value, which can be passed as an array or as a tensor.
INVALID_VALUES = [
    (lambda x: binomial.log_marginal(x, n=5), [1, 2.5], r"k\[1\] is 2.5"),
    (lambda x: binomial.log_marginal(x, n=5), [1, -2], r"k\[1\] is -2"),
    (lambda x: binomial.log_marginal(x, n=[9, 3]), [1, 4], r"at most n, but k\[1\] is 4"),
    (lambda x: binomial.log_marginal(4, n=x), [9, 3], r"at most n, but k\[1\] is 4"),
    (lambda x: binomial.log_marginal(1, n=x), 2.5, "n is 2.5"),
    (lambda x: pmc.BetaBernoulli(1, 1).log_marginal(x), [0, 2], r"k\[1\] is 2"),
    (lambda x: pmc.BetaBinomial(x, 1).log_marginal(1), 0, "alpha is 0"),
    (lambda x: poisson.log_marginal(x), [1.5, 2.7], r"counts\[0\] is 1.5"),
    (lambda x: poisson.log_marginal(0, exposure=x), -0.5, "exposure is -0.5"),
    (lambda x: poisson.log_marginal(2, exposure=x), 0, "no exposure, but counts is 2"),
    (lambda x: pmc.GammaExponential(1, 9).log_marginal(x), [1, -1], r"times\[1\] is -1"),
    (lambda x: pmc.DirichletCategorical([1, 1]).log_marginal(x), [0, 2], r"labels\[1\] is 2"),
    (lambda x: pmc.DirichletMultinomial([1, 1]).log_marginal(x, n=3), [1, 1], "add up to n"),
    (lambda x: pmc.NormalWishart([0, 0], 1, x, I2).log_marginal(I2), 0.9, "nu is 0.9"),
    (lambda x: pmc.WishartMvNormal(x, I2, [0, 0]).log_marginal(I2), 0.9, "nu is 0.9"),
    (lambda x: pmc.MultivariateRegression(I2, 1, x, I2).log_marginal(I2, I2), 0.9, "nu is 0.9"),
    (lambda x: pmc.WishartMvNormal(3, x, [0, 0]).log_marginal(I2), SKEW, "V must be symmetric"),
    (lambda x: linear.log_marginal([0, 0], I2, noise_cov=x), INDEFINITE, "noise_cov must be sym"),
    (lambda x: linear.log_marginal([0, 0], I2, noise_tau=x), [1, -3], r"noise_tau\[1\] is -3"),
]


@pytest.mark.parametrize(("call", "value", "message"), INVALID_VALUES)
def test_invalid_values(call, value, message):
    with pytest.raises(ValueError, match=message):
        call(value)
    x = pt.tensor(shape=np.shape(value))
    assert compile_function([x], call(x))(value) == -np.inf


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normal_wishart.update(np.zeros((2, 3))), ValueError, r"Y .*\(2, 3\)"),
        (lambda: normal_wishart.update(np.zeros((2, 1))), ValueError, r"Y .*\(2, 1\)"),
        (lambda: normal_wishart.update(1.0), ValueError, "Y must be a vector"),
        (lambda: normal_wishart.logp([0.0], I2), ValueError, r"mu .*\(1,\)"),
        (lambda: pmc.NormalWishart([0, 0], 1, 3, np.eye(3)), ValueError, r"V .*\(3, 3\)"),
        (lambda: pmc.NormalGamma([0, 0], [1, 1, 1], 1, 1), ValueError, r"kappa \(3,\)"),
        (lambda: pmc.BetaBinomial([1, 2], 1).update([0, 1, 1]), ValueError, r"data \(3,\)"),
        (
            lambda: regression.update(np.zeros(3), X=np.zeros((4, 2))),
            ValueError,
            r"y \(3,\), X \(4,\)",
        ),
        (lambda: regression.update(np.zeros((3, 1)), X=np.ones((3, 2))), ValueError, r"y \(3, 1\)"),
        (lambda: binomial.update([[1], [2]], n=[3, 4]), ValueError, r"k \(2, 1\), n \(2,\)"),
        (lambda: regression.update([1.0]), TypeError, "missing argument 'X'"),
        (lambda: binomial.update(1, trials=3), TypeError, "'trials'"),
        (lambda: binomial.update(["1"]), TypeError, "k must be an array of real numbers"),
        (
            lambda: binomial.update(pd.Series(["a"])),
            TypeError,
            "k must be an array of real numbers",
        ),
        (lambda: binomial.update([1j]), TypeError, "k must be an array of real numbers"),
        (lambda: binomial.update(np.ma.array([0, 1], mask=[0, 1])), ValueError, r"k\[1\] is nan"),
        (lambda: linear.update([0, 0], I2), TypeError, "one of noise_cov and noise_tau"),
        (lambda: pmc.NormalNormal(0, 1, 1, tau=1), TypeError, "one of sigma and tau"),
        (lambda: binomial.summary(ci_prob=89), ValueError, "ci_prob"),
        (lambda: binomial.predictive().quantile(95), ValueError, "q is 95"),
        (lambda: pmc.BetaBinomial(pt.scalar(), 1).draw(), TypeError, "holds tensors"),
    ],
)
def test_invalid_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("pair", "point"),
    [
        (binomial, [1.5]),
        (poisson, [-1.0]),
        (pmc.DirichletCategorical([1, 2]), [[0.5, 0.7]]),
        (pmc.NormalInverseGamma(0, 1, 2, 1), [0.0, -1.0]),
        (normal_wishart, [[0, 0], SKEW]),
        (normal_wishart, [[0, 0], INDEFINITE]),
        (regression, [[0, 0], -1.0]),
    ],
)
def test_no_density_outside_the_support(pair, point):
    assert pair.logp(*point) == -np.inf


@pytest.mark.parametrize(
    "convert", [tuple, pd.Series, xr.DataArray, np.int8, np.uint8, np.float16, np.float32]
)
def test_containers_and_dtypes_agree(convert):
    k, n = [100, 3, 120], [127, 9, 125]
    assert binomial.log_marginal(convert(k), n=convert(n)) == binomial.log_marginal(k, n=n)
    prior = pmc.NormalGamma(0, 1, 2, 3)
    assert_close(prior.update(convert(k)).beta, prior.update(k).beta, rtol=0, atol=0)
