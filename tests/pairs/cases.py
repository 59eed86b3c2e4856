"""One small case per pair, described with SciPy's densities alone. A new pair adds one entry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy import stats

import pymc_conjugate as pmc

PYTHON_MODE = Mode("py", None)


@dataclass(frozen=True)
class Case:
    """A prior, data along the first axis, and the model's two densities.

    ``prior(h, *unknowns)`` and ``likelihood(h, *unknowns)`` read hyperparameters and data as
    attributes of ``h``. ``shared`` holds known arguments that all observations share.
    ``integer_names`` lists the hyperparameters that are counts, and ``may_be_zero`` those that need
    not be positive. ``is_heavy_tailed`` means that new data have an infinite mean, and
    ``is_circular`` that all values are angles.
    """

    pair_type: type
    hyperparameters: dict
    data: dict
    prior: Callable
    likelihood: Callable
    shared: dict = field(default_factory=dict)
    variant: str = ""
    integer_names: tuple = ()
    may_be_zero: tuple = ()
    is_heavy_tailed: bool = False
    is_circular: bool = False
    supports_discount: bool = True

    @property
    def name(self):
        return self.pair_type.__name__ + self.variant

    @property
    def pair(self):
        return self.pair_type(**self.hyperparameters)

    @property
    def observed(self):
        return np.asarray(next(iter(self.data.values())))

    def get_rows(self, index=slice(None)):
        return {name: np.asarray(x)[index] for name, x in self.data.items()} | self.shared

    def get_known_arguments(self, index=slice(None)):
        return dict(list(self.get_rows(index).items())[1:])

    def make_tensors(self):
        """A tensor of known shape for each hyperparameter, and their values."""
        values = [np.asarray(x, dtype=float) for x in self.hyperparameters.values()]
        inputs = [
            pt.tensor(n, shape=x.shape) for n, x in zip(self.hyperparameters, values, strict=True)
        ]
        return dict(zip(self.hyperparameters, inputs, strict=True)), values

    def scale_hyperparameters(self, factor):
        """Other valid hyperparameters. The factor may be a tensor."""
        values = {
            name: factor * np.asarray(x, dtype=float) for name, x in self.hyperparameters.items()
        }
        return values | {name: values[name].round() for name in self.integer_names}

    def assert_moments(self, draws, mean, sd):
        """For angles, the mean and standard deviation are the circular ones."""
        if not self.is_circular:
            return assert_moments(draws, mean, sd)
        assert np.all(np.abs(draws) <= np.pi)
        assert_mean(np.sin(draws - mean), 0 * mean)
        assert_mean(np.cos(draws - mean), np.exp(-(sd**2) / 2))

    def assert_predicted(self, draws, new):
        """Draws of new data have the predictive's moments, or its median if it has none."""
        mean, sd = (np.broadcast_to(x, draws.shape[1:]) for x in (new.mean, new.sd))
        if not self.is_heavy_tailed:
            return self.assert_moments(draws, mean, sd)
        assert np.all((mean == np.inf) & (sd == np.inf))
        assert_mean(draws < new.quantile(0.5), np.full(mean.shape, 0.5))

    def unwrap_angles(self, draws, mean):
        """Angles within pi of the mean."""
        return mean + np.angle(np.exp(1j * (draws - mean))) if self.is_circular else draws

    def log_prior(self, hypers, unknowns):
        return np.sum(self.prior(SimpleNamespace(**hypers), *unknowns))

    def log_likelihood(self, unknowns):
        return np.sum(
            self.likelihood(SimpleNamespace(**self.hyperparameters, **self.get_rows()), *unknowns)
        )


def compile_function(inputs, outputs, mode=PYTHON_MODE):
    return pytensor.function(list(inputs), outputs, mode=mode, on_unused_input="ignore")


def assert_close(actual, expected, rtol=1e-9, atol=1e-11):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def assert_mean(draws, expected):
    """The mean along the first axis is within five Monte Carlo standard errors."""
    assert draws.shape[1:] == np.shape(expected)
    error = draws.std(axis=0) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - expected), 5 * error + 1e-12)


def assert_moments(draws, mean, sd):
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, sd**2)


def draw_unknowns(pair, seed=0):
    """One point in the support, in the order of `logp`."""
    return [x.values[0, 0] for x in pair.draw(1, random_seed=seed).values()]


inv = np.linalg.inv
rng = np.random.default_rng(1)
y = rng.normal(1.0, 2.0, size=6)
Y = rng.normal(1.0, 2.0, size=(6, 2))
X = rng.normal(size=(6, 3))
S = np.array([[2.0, 0.6], [0.6, 0.7]])
T = np.array([[0.5, -0.2], [-0.2, 1.3]])
P = np.array([[2.0, 0.3, -0.4], [0.3, 1.0, 0.2], [-0.4, 0.2, 3.0]])
M2, M3 = np.array([0.4, -1.2]), np.array([0.5, -1.0, 2.0])
SHAPES = {"alpha": 7.5, "beta": 5.0}
COUNTS = np.array([[3, 0, 1], [2, 2, 0], [0, 0, 0], [1, 5, 2], [0, 1, 0], [4, 1, 1]])


def to_dense_matrix(matrix, size):
    return matrix if np.ndim(matrix) == 2 else matrix * np.eye(size)


def mvn_logp(x, mean, cov):
    return stats.multivariate_normal(cov=cov).logpdf(x - mean)


def beta_logp(h, p):
    return stats.beta(h.alpha, h.beta).logpdf(p)


def gamma_logp(h, rate):
    return stats.gamma(h.alpha, scale=1 / h.beta).logpdf(rate)


def inverse_gamma_logp(h, variance):
    return stats.invgamma(h.alpha, scale=h.beta).logpdf(variance)


def dirichlet_logp(h, p):
    return stats.dirichlet(h.a).logpdf(p)


def wishart_logp(h, tau):
    return stats.wishart(float(h.nu), h.V).logpdf(tau)


def inverse_wishart_logp(h, cov):
    return stats.invwishart(float(h.nu), h.Psi).logpdf(cov)


def normal_logp(x, mean, variance):
    return stats.norm(mean, np.sqrt(variance)).logpdf(x)


def lognormal_logp(x, mean, variance):
    return stats.lognorm(np.sqrt(variance), scale=np.exp(mean)).logpdf(x)


def censored_logp(distribution, h):
    return np.where(h.censored, distribution.logsf(h.times), distribution.logpdf(h.times))


def successive_samples_logp(h, k):
    before, successes = (np.cumsum(x) - x for x in (h.n, h.x))
    return stats.hypergeom(h.N - before, k - h.found - successes, h.n).logpmf(h.x)


CONCENTRATED_SHAPES = {"alpha": 14.5, "beta": 5.0}
KNOWN_SHAPES = np.array([12.5, 0.7, 1.0, 11.0, 3.0, 2.0])
CENSORED = [0, 1, 0, 0, 1, 0]

CASES = [
    Case(
        pmc.BetaBernoulli,
        {"alpha": 2.0, "beta": 7.0},
        {"k": [1, 0, 0, 1, 1, 1]},
        beta_logp,
        lambda h, p: stats.bernoulli(p).logpmf(h.k),
    ),
    Case(
        pmc.BetaBinomial,
        {"alpha": 2.0, "beta": 17.0},
        {"k": [3, 0, 0, 9, 1, 4], "n": [10, 4, 0, 9, 2, 30]},
        beta_logp,
        lambda h, p: stats.binom(h.n, p).logpmf(h.k),
    ),
    Case(
        pmc.DirichletCategorical,
        {"a": [0.7, 2.0, 3.5]},
        {"labels": [0, 2, 2, 0, 2, 2]},
        dirichlet_logp,
        lambda h, p: np.log(p[h.labels]),
    ),
    Case(
        pmc.DirichletMultinomial,
        {"a": [0.7, 2.0, 3.5]},
        {"counts": COUNTS, "n": COUNTS.sum(axis=1)},
        dirichlet_logp,
        lambda h, p: stats.multinomial(h.n, p).logpmf(h.counts),
    ),
    Case(
        pmc.GammaPoisson,
        SHAPES,
        {"counts": [3, 0, 0, 7, 1, 2], "exposure": [1.5, 0.5, 0.0, 4.0, 1.0, 2.0]},
        gamma_logp,
        lambda h, rate: stats.poisson(rate * h.exposure).logpmf(h.counts),
    ),
    Case(
        pmc.GammaExponential,
        SHAPES,
        {"times": np.abs(y), "censored": CENSORED},
        gamma_logp,
        lambda h, rate: censored_logp(stats.expon(scale=1 / rate), h),
    ),
    Case(
        pmc.BetaGeometric,
        CONCENTRATED_SHAPES,
        {"trials": [3, 1, 1, 9, 2, 4]},
        beta_logp,
        lambda h, p: stats.geom(p).logpmf(h.trials),
    ),
    Case(
        pmc.BetaNegativeBinomial,
        CONCENTRATED_SHAPES,
        {"failures": [3, 0, 0, 9, 2, 4], "n": [2.5, 1, 4, 7, 0.3, 2]},
        beta_logp,
        lambda h, p: stats.nbinom(h.n, p).logpmf(h.failures),
    ),
    Case(
        pmc.BetaBinomialHyperGeometric,
        {"alpha": 2.0, "beta": 7.0, "N": 8000, "found": 3},
        {"x": [2, 0, 0, 3, 1, 1], "n": [5, 2, 0, 3, 1, 4]},
        lambda h, k: stats.betabinom(h.N, h.alpha, h.beta).logpmf(k - h.found),
        successive_samples_logp,
        integer_names=("N", "found"),
        may_be_zero=("found",),
        supports_discount=False,
    ),
    Case(
        pmc.GammaGamma,
        CONCENTRATED_SHAPES,
        {"y": np.abs(y), "shape": KNOWN_SHAPES},
        gamma_logp,
        lambda h, rate: stats.gamma(h.shape, scale=1 / rate).logpdf(h.y),
    ),
    Case(
        pmc.GammaInverseGamma,
        SHAPES,
        {"y": np.abs(y), "shape": KNOWN_SHAPES},
        gamma_logp,
        lambda h, scale: stats.invgamma(h.shape, scale=scale).logpdf(h.y),
    ),
    Case(
        pmc.GammaPareto,
        SHAPES,
        {"y": [2.5, 0.7, 3.0, 11.0, 1.2, 4.0], "m": [2.0, 0.5, 3.0, 2.0, 1.0, 0.1]},
        gamma_logp,
        lambda h, shape: stats.pareto(shape, scale=h.m).logpdf(h.y),
        is_heavy_tailed=True,
    ),
    Case(
        pmc.InverseGammaLaplace,
        CONCENTRATED_SHAPES,
        {"y": y, "mu": Y[:, 0]},
        inverse_gamma_logp,
        lambda h, b: stats.laplace(h.mu, b).logpdf(h.y),
    ),
    Case(
        pmc.InverseGammaWeibull,
        CONCENTRATED_SHAPES,
        {"times": np.abs(y), "shape": [1.7, 0.6, 1.0, 2.5, 2.0, 1.2], "censored": CENSORED},
        inverse_gamma_logp,
        lambda h, theta: censored_logp(stats.weibull_min(h.shape, scale=theta ** (1 / h.shape)), h),
    ),
    Case(
        pmc.ParetoUniform,
        {"alpha": 14.5, "m": 2.0},
        {"y": [2.3, 0.4, 3.1, 0.0, 2.9, 1.1]},
        lambda h, upper: stats.pareto(h.alpha, scale=h.m).logpdf(upper),
        lambda h, upper: stats.uniform(0, upper).logpdf(h.y),
        supports_discount=False,
    ),
    Case(
        pmc.VonMisesVonMises,
        {"mu": 1.4, "kappa": 0.8, "noise_kappa": 2.5},
        {"angles": [2.9, -2.8, 3.1, -2.2, 8.6, -3.0]},
        lambda h, mu: stats.vonmises(h.kappa, h.mu).logpdf(mu),
        lambda h, mu: stats.vonmises(h.noise_kappa, mu).logpdf(h.angles),
        may_be_zero=("kappa",),
        is_circular=True,
    ),
    Case(
        pmc.NormalLogNormal,
        {"mu": 0.4, "sigma": 0.3, "noise_sigma": 0.2},
        {"y": np.exp(y / 4)},
        lambda h, mu: normal_logp(mu, h.mu, h.sigma**2),
        lambda h, mu: lognormal_logp(h.y, mu, h.noise_sigma**2),
    ),
    Case(
        pmc.GammaLogNormal,
        SHAPES | {"mu": 0.4},
        {"y": np.exp(y / 4)},
        gamma_logp,
        lambda h, tau: lognormal_logp(h.y, h.mu, 1 / tau),
        is_heavy_tailed=True,
    ),
    Case(
        pmc.NormalGammaLogNormal,
        {"mu": 0.4, "kappa": 0.3} | SHAPES,
        {"y": np.exp(y / 4)},
        lambda h, mu, tau: gamma_logp(h, tau) + normal_logp(mu, h.mu, 1 / (h.kappa * tau)),
        lambda h, mu, tau: lognormal_logp(h.y, mu, 1 / tau),
        is_heavy_tailed=True,
    ),
    Case(
        pmc.NormalNormal,
        {"mu": 0.4, "sigma": 3.0, "noise_sigma": 1.7},
        {"y": y},
        lambda h, mu: normal_logp(mu, h.mu, h.sigma**2),
        lambda h, mu: normal_logp(h.y, mu, h.noise_sigma**2),
    ),
    Case(
        pmc.NormalNormal,
        {"mu": 0.4, "tau": 3.0, "noise_tau": 1.7},
        {"y": y},
        lambda h, mu: normal_logp(mu, h.mu, 1 / h.tau),
        lambda h, mu: normal_logp(h.y, mu, 1 / h.noise_tau),
        variant="-precision",
    ),
    Case(
        pmc.GammaNormal,
        SHAPES | {"mu": 0.4},
        {"y": y},
        gamma_logp,
        lambda h, tau: normal_logp(h.y, h.mu, 1 / tau),
    ),
    Case(
        pmc.InverseGammaNormal,
        SHAPES | {"mu": 0.4},
        {"y": y},
        inverse_gamma_logp,
        lambda h, variance: normal_logp(h.y, h.mu, variance),
    ),
    Case(
        pmc.NormalGamma,
        {"mu": 0.4, "kappa": 0.3} | SHAPES,
        {"y": y},
        lambda h, mu, tau: gamma_logp(h, tau) + normal_logp(mu, h.mu, 1 / (h.kappa * tau)),
        lambda h, mu, tau: normal_logp(h.y, mu, 1 / tau),
    ),
    Case(
        pmc.NormalInverseGamma,
        {"mu": 0.4, "kappa": 0.3} | SHAPES,
        {"y": y},
        lambda h, mu, v: inverse_gamma_logp(h, v) + normal_logp(mu, h.mu, v / h.kappa),
        lambda h, mu, v: normal_logp(h.y, mu, v),
    ),
    Case(
        pmc.MvNormalMvNormal,
        {"mu": M2, "cov": S, "noise_tau": T},
        {"Y": Y},
        lambda h, mu: mvn_logp(mu, h.mu, h.cov),
        lambda h, mu: mvn_logp(h.Y, mu, inv(h.noise_tau)),
    ),
    Case(
        pmc.WishartMvNormal,
        {"nu": 12.5, "V": S, "mu": M2},
        {"Y": Y},
        wishart_logp,
        lambda h, tau: mvn_logp(h.Y, h.mu, inv(tau)),
    ),
    Case(
        pmc.InverseWishartMvNormal,
        {"nu": 12.5, "Psi": S, "mu": M2},
        {"Y": Y},
        inverse_wishart_logp,
        lambda h, cov: mvn_logp(h.Y, h.mu, cov),
    ),
    Case(
        pmc.NormalWishart,
        {"mu": M2, "kappa": 0.3, "nu": 12.5, "V": S},
        {"Y": Y},
        lambda h, mu, tau: wishart_logp(h, tau) + mvn_logp(mu, h.mu, inv(h.kappa * tau)),
        lambda h, mu, tau: mvn_logp(h.Y, mu, inv(tau)),
    ),
    Case(
        pmc.NormalInverseWishart,
        {"mu": M2, "kappa": 0.3, "nu": 12.5, "Psi": S},
        {"Y": Y},
        lambda h, mu, cov: inverse_wishart_logp(h, cov) + mvn_logp(mu, h.mu, cov / h.kappa),
        lambda h, mu, cov: mvn_logp(h.Y, mu, cov),
    ),
    Case(
        pmc.LinearGaussian,
        {"mu": M3, "tau": P},
        {"y": Y, "A": rng.normal(size=(6, 2, 3)), "b": rng.normal(size=(6, 2))},
        lambda h, x: mvn_logp(x, h.mu, inv(h.tau)),
        lambda h, x: mvn_logp(h.y, h.A @ x + h.b, h.noise_cov),
        shared={"noise_cov": S},
    ),
    Case(
        pmc.LinearGaussian,
        {"mu": rng.normal(size=7), "cov": rng.uniform(0.5, 2.0, size=7)},
        {"y": y[:, None], "A": rng.normal(size=(6, 1, 7))},
        lambda h, x: mvn_logp(x, h.mu, to_dense_matrix(h.cov, 7)),
        lambda h, x: normal_logp(h.y, h.A @ x, 1 / h.noise_tau),
        shared={"noise_tau": 0.6},
        variant="-wide",
        may_be_zero=("cov",),
    ),
    Case(
        pmc.LinearRegression,
        {"mu": M3, "precision": P} | SHAPES,
        {"y": y, "X": X},
        lambda h, w, tau: gamma_logp(h, tau) + mvn_logp(w, h.mu, inv(tau * h.precision)),
        lambda h, w, tau: normal_logp(h.y, h.X @ w, 1 / tau),
    ),
    Case(
        pmc.MultivariateRegression,
        {"mu": rng.normal(size=(3, 2)), "precision": P, "nu": 12.5, "V": S},
        {"Y": Y, "X": X},
        lambda h, W, tau: (
            wishart_logp(h, tau) + stats.matrix_normal(h.mu, inv(h.precision), inv(tau)).logpdf(W)
        ),
        lambda h, W, tau: mvn_logp(h.Y, h.X @ W, inv(tau)),
    ),
]


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_case = parametrize_cases(CASES)
# A diagonal given as a vector takes no batch axes.
every_batchable_case = parametrize_cases([case for case in CASES if case.variant != "-wide"])
