"""Distribution families that ``scipy.stats`` lacks, or supports for too few parameter values.

Importing this module loads ``scipy.stats``, which is slow, so `Marginal` imports it lazily.
"""

from typing import Any

import numpy as np
from scipy import stats
from scipy.optimize.elementwise import find_root

from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.special import versine

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)


class _DoubleLomax(stats.rv_continuous):
    """A Lomax variable with a random sign."""

    def _logpdf(self, x: np.ndarray, c: np.ndarray) -> np.ndarray:
        return stats.lomax.logpdf(np.abs(x), c) - np.log(2.0)

    def _pdf(self, x: np.ndarray, c: np.ndarray) -> np.ndarray:
        return np.exp(self._logpdf(x, c))

    def _cdf(self, x: np.ndarray, c: np.ndarray) -> np.ndarray:
        tail = stats.lomax.sf(np.abs(x), c) / 2.0
        return np.where(x < 0, tail, 1.0 - tail)

    def _ppf(self, q: np.ndarray, c: np.ndarray) -> np.ndarray:
        return np.sign(q - 0.5) * stats.lomax.isf(2.0 * np.minimum(q, 1.0 - q), c)


class _Exponentiated(stats.rv_continuous):
    """``exp(s * x)``, where ``x`` follows ``log_family``, which has one shape parameter."""

    log_family: Any

    def _logpdf(self, x: np.ndarray, shape: np.ndarray, s: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(
                x > 0, self.log_family.logpdf(np.log(x), shape, scale=s) - np.log(x), -np.inf
            )

    def _pdf(self, x: np.ndarray, shape: np.ndarray, s: np.ndarray) -> np.ndarray:
        return np.exp(self._logpdf(x, shape, s))

    def _cdf(self, x: np.ndarray, shape: np.ndarray, s: np.ndarray) -> np.ndarray:
        return self.log_family.cdf(np.log(x), shape, scale=s)

    def _ppf(self, q: np.ndarray, shape: np.ndarray, s: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(self.log_family.ppf(q, shape, scale=s))

    def _stats(self, shape: np.ndarray, s: np.ndarray) -> tuple[float, ...]:
        return np.inf, np.inf, np.nan, np.nan


class _LogLomax(_Exponentiated):
    log_family = stats.lomax


class _LogT(_Exponentiated):
    log_family = stats.t


class _UniformPareto(stats.rv_continuous):
    """A uniform variable times a Pareto one: flat up to one, and a power law beyond."""

    def _pdf(self, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        return b / (b + 1.0) * np.maximum(x, 1.0) ** -(b + 1.0)

    def _cdf(self, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(x < 1, x * b / (b + 1.0), 1.0 - np.maximum(x, 1.0) ** -b / (b + 1.0))

    def _ppf(self, q: np.ndarray, b: np.ndarray) -> np.ndarray:
        uniform_quantile = q * (b + 1.0) / b
        return np.where(
            uniform_quantile < 1, uniform_quantile, ((1.0 - q) * (b + 1.0)) ** (-1.0 / b)
        )


class _VonMises(stats.rv_continuous):
    """Angles within pi of ``loc``. SciPy's own cdf is a normal approximation from 50 on."""

    def _argcheck(self, *kappas: np.ndarray) -> np.ndarray:
        return np.min(np.broadcast_arrays(*kappas), axis=0) >= 0

    def _logpdf(self, x: np.ndarray, *kappas: np.ndarray) -> np.ndarray:
        compute_statistics = likelihoods.compute_von_mises_statistics
        prior = compute_statistics(0.0, kappas[0])
        if len(kappas) == 1:
            return prior.constant - kappas[0] * versine(x)
        kappa, mu, peak = prior + compute_statistics(x, kappas[1])
        return peak - compute_statistics(mu, kappa).constant

    def _pdf(self, x: np.ndarray, *kappas: np.ndarray) -> np.ndarray:
        return np.exp(self._logpdf(x, *kappas))

    def _compute_support_radius(self, *kappas: np.ndarray) -> np.ndarray:
        """The angle beyond which the density is below ``exp(-40)`` of its peak."""
        variance = sum(1.0 / np.maximum(kappa, 1.0) for kappa in kappas)
        return 2.0 * np.arcsin(np.sqrt(np.minimum(20.0 * variance, 1.0)))

    def _cdf(self, x: np.ndarray, *kappas: np.ndarray) -> np.ndarray:
        radius = self._compute_support_radius(*kappas)
        half = np.clip(x, -radius, radius) / 2.0
        rule = zip(_NODES + 1.0, _WEIGHTS, strict=True)
        mass = half * sum(weight * self._pdf(half * node, *kappas) for node, weight in rule)
        return np.where(np.abs(x) < radius, np.clip(0.5 + mass, 0.0, 1.0), x > 0)

    def _ppf(self, q: np.ndarray, *kappas: np.ndarray) -> np.ndarray:
        def cdf_error(fraction: np.ndarray, q: np.ndarray, *kappas: np.ndarray) -> np.ndarray:
            return self._cdf(fraction * self._compute_support_radius(*kappas), *kappas) - q

        result = find_root(cdf_error, (-1.0, 1.0), args=(q, *kappas), tolerances={"xatol": 1e-14})
        return result.x * self._compute_support_radius(*kappas)


class _BetaNegativeBinomial(type(stats.betanbinom)):  # type: ignore[misc]
    """SciPy's ``betanbinom`` with a real number of successes, as in PyMC."""

    def _argcheck(self, n: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (n > 0) & (a > 0) & (b > 0)


FAMILIES = {
    family.name: family
    for family in (
        _BetaNegativeBinomial(name="betanbinom"),
        _DoubleLomax(name="double_lomax"),
        _LogLomax(a=1.0, name="log_lomax", shapes="c, s"),
        _LogT(a=0.0, name="log_t", shapes="df, s"),
        _UniformPareto(a=0.0, name="uniform_pareto"),
        _VonMises(a=-np.pi, b=np.pi, name="vonmises", shapes="kappa"),
        _VonMises(a=-np.pi, b=np.pi, name="vonmises_sum", shapes="kappa, noise_kappa"),
    )
}
