"""The reference problems, from easy to hard. All data are synthetic but those of eight schools."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Literal

import numpy as np
import pymc as pm

from pymc_conjugate.testing.problem import Problem

_problems: dict[str, Problem] = {}
PROBLEMS: Mapping[str, Problem] = MappingProxyType(_problems)
"""The reference problems by name, easiest first."""

# Rubin (1981), "Estimation in parallel randomized experiments".
_EFFECTS, _STANDARD_ERRORS = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]


def _register_problem(
    difficulty: Literal["easy", "medium", "hard"], description: str
) -> Callable[[Callable[[], None]], Callable[[], None]]:
    def register(declare: Callable[[], None]) -> Callable[[], None]:
        _problems[declare.__name__] = Problem(declare.__name__, difficulty, description, declare)
        return declare

    return register


def _generate_noise(*shape: int) -> np.ndarray:
    """Return a deterministic sequence of unit variance, independent of NumPy's generators."""
    return np.sqrt(2) * np.sin(np.arange(1, np.prod(shape) + 1) ** 2.0).reshape(shape)


@_register_problem("easy", "One normal mean.")
def normal_mean() -> None:
    pm.Normal("y", pm.Normal("mu", 0, 2), 1.5, observed=1 + 1.5 * _generate_noise(10))


@_register_problem("easy", "One probability from few trials; shows a missing Jacobian.")
def beta_binomial() -> None:
    pm.Binomial("k", 10, pm.Beta("p", 1, 1), observed=2)


@_register_problem("easy", "A mean and a precision that scales it.")
def normal_gamma() -> None:
    tau = pm.Gamma("tau", 2, 2)
    pm.Normal("y", pm.Normal("mu", 0, tau=0.5 * tau), tau=tau, observed=1 + _generate_noise(12))


@_register_problem("medium", "Five Poisson rates, some with no events and a pole at zero.")
def skewed_rates() -> None:
    pm.Poisson("counts", 2 * pm.Gamma("rate", 0.7, 1, shape=5), observed=[0, 0, 1, 4, 30])


@_register_problem("medium", "A simplex of five probabilities.")
def dirichlet() -> None:
    pm.Multinomial("counts", 20, pm.Dirichlet("p", np.ones(5)), observed=[0, 1, 2, 5, 12])


@_register_problem("medium", "Three regression coefficients, two of them nearly collinear.")
def correlated_regression() -> None:
    x, other, noise = _generate_noise(3, 40)
    X = np.column_stack([np.ones(40), x, x + 0.2 * other])
    pm.Normal("y", X @ pm.Normal("beta", 0, 3, shape=3), 1, observed=1 + x + noise)


@_register_problem("medium", "Two hundred independent normal means.")
def wide_normal() -> None:
    pm.Normal("y", pm.Normal("mu", 0, 1, shape=200), 1, observed=_generate_noise(200))


@_register_problem("medium", "A three by three precision matrix.")
def wishart() -> None:
    tau = pm.Wishart("tau", nu=5, V=np.eye(3) / 5)
    pm.MvNormal("y", np.zeros(3), tau=tau, observed=_generate_noise(15, 3).cumsum(axis=1))


@_register_problem("medium", "Eight schools, with standardised effects.")
def eight_schools_noncentred() -> None:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    pm.Normal("y", mu + tau * pm.Normal("z", shape=8), _STANDARD_ERRORS, observed=_EFFECTS)


@_register_problem("medium", "A logistic regression with four coefficients.")
def logistic_regression() -> None:
    *columns, noise = _generate_noise(4, 60)
    X = np.column_stack([np.ones(60), *columns])
    outcomes = X @ [0.3, 1, -0.6, 0] + 2 * noise > 0
    pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 2.5, shape=4), observed=outcomes)


@_register_problem("medium", "Poisson counts with a slope and eight standardised group effects.")
def poisson_mixed() -> None:
    (x, noise), group = _generate_noise(2, 40), np.arange(40) % 8
    rate = np.exp(0.5 + 0.4 * x + np.linspace(-0.6, 0.6, 8)[group])
    counts = np.maximum(rate + rate**0.5 * noise, 0).round()
    effects = pm.HalfNormal("sigma", 0.5) * pm.Normal("z", shape=8)
    log_rate = pm.Normal("intercept") + pm.Normal("slope") * x + effects[group]
    pm.Poisson("counts", pm.math.exp(log_rate), observed=counts)


@_register_problem("hard", "Seven means whose scales span six orders of magnitude.")
def ill_scaled() -> None:
    scales = np.logspace(-3, 3, 7)
    pm.Normal("y", pm.Normal("mu", 0, scales), scales, observed=scales * _generate_noise(7))


@_register_problem("hard", "A mean with no posterior variance, and a variance with no mean.")
def heavy_tails() -> None:
    variance = pm.InverseGamma("variance", 0.5, 0.5)
    pm.Normal("y", pm.Normal("mu", 0, variance**0.5), variance**0.5, observed=0.5)


@_register_problem("hard", "Eight schools, with a funnel between the effects and their scale.")
def eight_schools_centred() -> None:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    pm.Normal("y", pm.Normal("theta", mu, tau, shape=8), _STANDARD_ERRORS, observed=_EFFECTS)
