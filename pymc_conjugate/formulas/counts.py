"""Predictive distributions of counts. SciPy's lose all precision under a concentrated prior."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import scipy
from numpy.typing import ArrayLike

from pymc_conjugate.arrays import ArrayOrFloat, append_axes
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.beta import Beta
from pymc_conjugate.formulas.gamma import Gamma
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.memory import require_memory


@dataclass(frozen=True, eq=False, kw_only=True)
class _CountMarginal(Marginal):
    """Counts from ``lower`` to ``lower + max_offset``. ``offset_cdf`` is that of the offset."""

    offset_cdf: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    max_offset: np.ndarray | float
    lower: np.ndarray | float = 0.0

    def shift(self, lower: ArrayOrFloat) -> _CountMarginal:
        """Return the distribution of the counts plus ``lower``."""
        parameters, moments = self.parameters | {"loc": lower}, (self.mean + lower, self.sd)
        return replace(self, parameters=parameters, moments=moments, lower=np.asarray(lower))

    def cdf(self, x: ArrayLike) -> np.ndarray:
        x = np.floor(x) - self.lower + np.zeros(self.shape)
        is_inside = (x >= 0) & (x < self.max_offset)
        return np.where(
            is_inside, self.offset_cdf(np.where(is_inside, x, 0.0)), np.heaviside(x, 1)
        )[()]

    def quantile(self, q: ArrayLike) -> np.ndarray:
        q = append_axes(np.asarray(q, dtype=float), len(self.shape))
        level = np.where(q < 1, q, 0.0)

        def is_at_level(offset: np.ndarray) -> np.ndarray:
            return self.cdf(self.lower + offset) >= level * (1.0 - 1e-12)

        # Cantelli's inequality bounds the bisection. Without a variance, doubling does.
        has_bound = np.isfinite(self.sd)
        with np.errstate(invalid="ignore"):
            bound = np.ceil(self.mean - self.lower + self.sd * np.sqrt(level / (1.0 - level)))
        high = np.where(has_bound, bound, 1.0)
        while (
            not has_bound.all()
            and (is_below := ~(has_bound | is_at_level(high) | (high > 1e300))).any()
        ):
            high = np.where(is_below, 2.0 * high, high)
        low = np.full_like(high, -1.0)
        for _ in range(int(np.max(high, initial=0) + 1).bit_length()):
            middle = np.ceil((low + high) / 2.0)
            is_above = is_at_level(middle)
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        return (self.lower + np.where(q < 1, np.abs(high), self.max_offset))[()]


def build_beta_binomial(distribution: Beta, n: ArrayOrFloat) -> _CountMarginal:
    probability, total = distribution.marginals()[0], distribution.alpha + distribution.beta
    moments = n * probability.mean, probability.sd * np.sqrt(n * (total + n))

    @cache
    def tabulate_cdf() -> np.ndarray:
        max_count, member_count = np.max(n, initial=0), np.broadcast(n, *distribution).size
        require_memory(
            f"the distribution of up to {max_count:,.0f} successes", 8, member_count, max_count
        )
        k, trials = np.arange(max_count + 1), append_axes(n, 1)
        statistics = likelihoods.compute_binomial_statistics(np.minimum(k, trials), trials)
        return np.exp(
            Beta(
                append_axes(distribution.alpha, 1), append_axes(distribution.beta, 1)
            ).log_marginal(statistics)
        ).cumsum(-1)

    def offset_cdf(x: np.ndarray) -> np.ndarray:
        return _look_up_cdf(tabulate_cdf(), x)

    parameters = {"n": n, "a": distribution.alpha, "b": distribution.beta}
    return _CountMarginal(
        "betabinom", parameters, moments, offset_cdf=offset_cdf, max_offset=np.asarray(n)
    )


def _look_up_cdf(cdf_table: np.ndarray, x: np.ndarray) -> np.ndarray:
    rows = np.broadcast_to(cdf_table, (*x.shape, cdf_table.shape[-1]))
    return np.take_along_axis(rows, x.astype(int)[..., None], axis=-1)[..., 0]


def build_beta_negative_binomial(distribution: Beta, n: ArrayOrFloat) -> _CountMarginal:
    """Return the marginal of the number of failures before the ``n``-th success."""
    a, b = distribution
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = n * b / np.maximum(a - 1.0, 0.0)
        dispersion = (n + a - 1.0) / (a - 2.0) * (b + a - 1.0) / (a - 1.0)
        sd = np.where(a > 2, np.sqrt(mean * dispersion), np.inf)
    expanded, successes = Beta(append_axes(a, 1), append_axes(b, 1)), append_axes(n, 1)

    def offset_cdf(x: np.ndarray) -> np.ndarray:
        max_count, member_count = np.max(x, initial=0), np.broadcast(n, a, b).size
        if np.all(n % 1 == 0) and np.max(n, initial=0) * x.size <= member_count * max_count + 1e5:
            # More than x failures means fewer than n successes in the first n + x trials.
            k = np.arange(np.max(n, initial=0))
            logp = expanded.log_marginal(
                likelihoods.compute_binomial_statistics(
                    np.minimum(k, successes), successes + append_axes(x, 1)
                )
            )
            return 1.0 - (np.exp(logp) * (k < successes)).sum(axis=-1)
        require_memory(
            f"the distribution of up to {max_count:,.0f} failures", 8, member_count, max_count
        )
        statistics = likelihoods.compute_negative_binomial_statistics(
            np.arange(max_count + 1), successes
        )
        return _look_up_cdf(np.exp(expanded.log_marginal(statistics)).cumsum(axis=-1), x)

    parameters = {"n": n, "a": a, "b": b}
    return _CountMarginal(
        "betanbinom", parameters, (mean, sd), offset_cdf=offset_cdf, max_offset=np.inf
    )


def build_beta_geometric(distribution: Beta) -> Marginal:
    """Return the marginal of the number of trials up to and including the first success."""
    return build_beta_negative_binomial(distribution, np.float64(1.0)).shift(np.float64(1.0))


def build_gamma_poisson(distribution: Gamma, exposure: ArrayOrFloat) -> Marginal:
    mean, total = distribution.alpha * exposure / distribution.beta, distribution.beta + exposure
    moments = mean, np.sqrt(mean * total / distribution.beta)
    p, complement = distribution.beta / total, exposure / total

    def offset_cdf(x: np.ndarray) -> np.ndarray:
        # Use the smaller of p and 1 - p, which has the higher relative accuracy.
        direct = scipy.special.betainc(distribution.alpha, x + 1.0, p)
        return np.where(
            p < complement, direct, scipy.special.betaincc(x + 1.0, distribution.alpha, complement)
        )

    return _CountMarginal(
        "nbinom",
        {"n": distribution.alpha, "p": p},
        moments,
        offset_cdf=offset_cdf,
        max_offset=np.inf,
    )
