"""Pairs for rates and scales: Gamma and InverseGamma priors."""

from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape, get_namespace
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    REAL,
    Domain,
    require_condition,
)
from pymc_conjugate.formulas import likelihoods, predictives
from pymc_conjugate.formulas.counts import build_gamma_poisson
from pymc_conjugate.formulas.gamma import Gamma, InverseGamma
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.pareto import Pareto
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter

_BOOLEAN = Domain(
    "true or false", lambda x: get_namespace(x).equal(x, 0) | get_namespace(x).equal(x, 1)
)
_CENSORED = Argument(_BOOLEAN, default=0)


class GammaPair(Pair):
    """A Gamma prior on ``rate``."""

    alpha = Hyperparameter(POSITIVE, attribute="alpha")
    beta = Hyperparameter(POSITIVE, attribute="beta")
    _variables: ClassVar = {"rate": ""}

    def __init__(self, alpha: Any, beta: Any) -> None:
        super().__init__(alpha=alpha, beta=beta)

    def _build_prior(self, alpha: Array, beta: Array) -> Gamma:
        return Gamma(alpha, beta)


class InverseGammaPair(GammaPair):
    """An InverseGamma prior on a scale."""

    def _build_prior(self, alpha: Array, beta: Array) -> Gamma:
        return InverseGamma(alpha, beta)


class GammaPoisson(GammaPair):
    r"""``rate ~ Gamma(alpha, beta)`` and ``counts ~ Poisson(rate * exposure)``.

    Data: ``update(counts, exposure=1)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate: prior events and prior exposure.

    Notes
    -----
    With :math:`y` for ``counts`` and :math:`t` for ``exposure``:

    .. math::

        \alpha' &= \alpha + \sum_i y_i \\
        \beta' &= \beta + \sum_i t_i \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \prod_i \frac{t_i^{y_i}}{y_i!}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.GammaPoisson(2, 1).update([3, 0, 4], exposure=[1, 0.5, 2])
    GammaPoisson(alpha=9, beta=4.5)
    """

    _data_arguments: ClassVar = {
        "counts": Argument(COUNT),
        "exposure": Argument(NON_NEGATIVE, default=1),
    }
    _flat: ClassVar = {"alpha": 1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0.5, "beta": 0}
    _properness_requirement = "some exposure"

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        is_possible = (data["exposure"] > 0) | (data["counts"] <= 0)
        return data | {
            "counts": require_condition("counts", data["counts"], is_possible, "0 at no exposure")
        }

    def _reduce_data(self, reduction: Reduction, counts: Array, exposure: Array) -> Tally:
        return likelihoods.compute_poisson_statistics(counts, exposure).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, rate: Array, *, exposure: Array) -> Array:
        return random.poisson(rate * exposure, size)

    def _build_predictive(self, exposure: Array) -> Marginal:
        return build_gamma_poisson(self._distribution, exposure)


class GammaExponential(GammaPair):
    r"""``rate ~ Gamma(alpha, beta)`` and ``times ~ Exponential(rate)``.

    Data: ``update(times, censored=False)``. A censored lifetime had not ended by its time. Draws
    and quantiles are always of uncensored lifetimes.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate: prior events and prior total time.

    Notes
    -----
    With :math:`y` for ``times`` and :math:`c` for ``censored``:

    .. math::

        \alpha' &= \alpha + \sum_i (1 - c_i) \\
        \beta' &= \beta + \sum_i y_i \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.GammaExponential(2, 1).update([0.5, 1.5])
    GammaExponential(alpha=4, beta=3)
    >>> pmc.GammaExponential(2, 1).update([0.5, 1.5], censored=[False, True])
    GammaExponential(alpha=3, beta=3)
    """

    _data_arguments: ClassVar = {"times": Argument(NON_NEGATIVE), "censored": _CENSORED}
    _flat: ClassVar = {"alpha": 1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _properness_requirement = "a time above zero, and for jeffreys() one that is not censored"

    def _reduce_data(self, reduction: Reduction, times: Array, censored: Array) -> Tally:
        return likelihoods.compute_exponential_statistics(times, censored=censored).reduce(
            reduction
        )

    def _simulate_data(self, random: Random, size: Shape, rate: Array, *, censored: Array) -> Array:
        return random.exponential(size) / rate

    def _build_predictive(self, censored: Array) -> Marginal:
        return predictives.build_exponential_predictive(self._distribution)


class GammaGamma(GammaPair):
    r"""``rate ~ Gamma(alpha, beta)`` and ``y ~ Gamma(shape, rate)``. Data: ``update(y, shape)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate: the prior totals of the shapes and of the values.

    Notes
    -----
    With :math:`s` for ``shape``:

    .. math::

        \alpha' &= \alpha + \sum_i s_i \\
        \beta' &= \beta + \sum_i y_i \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \prod_i \frac{y_i^{s_i - 1}}{\Gamma(s_i)}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.GammaGamma(2, 1).update([0.5, 1.5], shape=3)
    GammaGamma(alpha=8, beta=3)
    """

    _data_arguments: ClassVar = {"y": Argument(POSITIVE), "shape": Argument(POSITIVE)}
    _flat: ClassVar = {"alpha": 1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _properness_requirement = "an observation"

    def _reduce_data(self, reduction: Reduction, y: Array, shape: Array) -> Tally:
        return likelihoods.compute_gamma_statistics(y, shape).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, rate: Array, *, shape: Array) -> Array:
        return random.gamma(shape, size) / rate

    def _build_predictive(self, shape: Array) -> Marginal:
        return predictives.build_gamma_predictive(self._distribution, shape)


class GammaInverseGamma(GammaPair):
    r"""``scale ~ Gamma(alpha, beta)`` and ``y ~ InverseGamma(shape, beta=scale)``.

    Data: ``update(y, shape)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate: the prior totals of the shapes and of the values' reciprocals.

    Notes
    -----
    With :math:`s` for ``shape``:

    .. math::

        \alpha' &= \alpha + \sum_i s_i \\
        \beta' &= \beta + \sum_i y_i^{-1} \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \prod_i \frac{y_i^{-s_i - 1}}{\Gamma(s_i)}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.GammaInverseGamma(2, 1).update([0.5, 0.25], shape=3)
    GammaInverseGamma(alpha=8, beta=7)
    """

    _variables: ClassVar = {"scale": ""}
    _data_arguments: ClassVar = {"y": Argument(POSITIVE), "shape": Argument(POSITIVE)}
    _flat: ClassVar = {"alpha": 1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _properness_requirement = "an observation"

    def _reduce_data(self, reduction: Reduction, y: Array, shape: Array) -> Tally:
        return likelihoods.compute_inverse_gamma_statistics(y, shape).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, scale: Array, *, shape: Array) -> Array:
        return scale / random.gamma(shape, size)

    def _build_predictive(self, shape: Array) -> Marginal:
        return predictives.build_inverse_gamma_predictive(self._distribution, shape)


class GammaPareto(GammaPair):
    r"""``shape ~ Gamma(alpha, beta)`` and ``y ~ Pareto(shape, m)``. Data: ``update(y, m)``.

    ``m`` is the known minimum value. The predictive has an infinite mean, so use its quantiles.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate: prior observations, and their total of ``log(y / m)``.

    Notes
    -----
    .. math::

        \alpha' &= \alpha + N \\
        \beta' &= \beta + \sum_i \log(y_i / m_i) \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \prod_i \frac{1}{y_i}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.GammaPareto(2, 1).update(10 * np.exp([0.5, 1.5]), m=10)
    GammaPareto(alpha=4, beta=3)
    """

    _variables: ClassVar = {"shape": ""}
    _data_arguments: ClassVar = {"y": Argument(POSITIVE), "m": Argument(POSITIVE)}
    _flat: ClassVar = {"alpha": 1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _properness_requirement = "a value above m"

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        return data | {"y": require_condition("y", data["y"], data["y"] >= data["m"], "at least m")}

    def _reduce_data(self, reduction: Reduction, y: Array, m: Array) -> Tally:
        return likelihoods.compute_pareto_statistics(y, m).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, shape: Array, *, m: Array) -> Array:
        return Pareto(shape, m).draw(random, size)[0]

    def _build_predictive(self, m: Array) -> Marginal:
        return predictives.build_pareto_predictive(self._distribution, m)


class InverseGammaLaplace(InverseGammaPair):
    r"""``b ~ InverseGamma(alpha, beta)`` and ``y ~ Laplace(mu, b)``. Data: ``update(y, mu=0)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior observations, and their total distance from the known ``mu``.

    Notes
    -----
    .. math::

        \alpha' &= \alpha + N \\
        \beta' &= \beta + \sum_i \lvert y_i - \mu_i \rvert \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \, 2^{-N}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.InverseGammaLaplace(2, 1).update([0.5, 2.5], mu=1)
    InverseGammaLaplace(alpha=4, beta=3)
    """

    _variables: ClassVar = {"b": ""}
    _data_arguments: ClassVar = {"y": Argument(REAL), "mu": Argument(REAL, default=0)}
    _flat: ClassVar = {"alpha": -1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _properness_requirement = "enough values, not all equal to mu"

    def _reduce_data(self, reduction: Reduction, y: Array, mu: Array) -> Tally:
        return likelihoods.compute_laplace_statistics(y, mu).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, b: Array, *, mu: Array) -> Array:
        return mu + b * (random.exponential(size) - random.exponential(size))

    def _build_predictive(self, mu: Array) -> Marginal:
        return predictives.build_laplace_predictive(self._distribution, mu)


class InverseGammaWeibull(InverseGammaPair):
    r"""``theta ~ InverseGamma(alpha, beta)`` and ``times ~ Weibull(shape, theta ** (1 / shape))``.

    Data: ``update(times, shape, censored=False)``. In the names of ``pm.Weibull``, ``theta`` is
    ``beta ** alpha``. A censored lifetime had not ended by its time. Draws and quantiles are always
    of uncensored lifetimes.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior events, and the prior total of ``times ** shape``.

    Notes
    -----
    With :math:`y` for ``times``, :math:`s` for ``shape`` and :math:`c` for ``censored``:

    .. math::

        \alpha' &= \alpha + \sum_i (1 - c_i) \\
        \beta' &= \beta + \sum_i y_i^{s_i} \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \prod_i \big(s_i \, y_i^{s_i - 1}\big)^{1 - c_i}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.InverseGammaWeibull(2, 1).update([1, 2, 3], shape=2, censored=[False, False, True])
    InverseGammaWeibull(alpha=4, beta=15)
    """

    _variables: ClassVar = {"theta": ""}
    _data_arguments: ClassVar = {
        "times": Argument(POSITIVE),
        "shape": Argument(POSITIVE),
        "censored": _CENSORED,
    }
    _flat: ClassVar = {"alpha": -1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _properness_requirement = "enough times that are not censored"

    def _reduce_data(
        self, reduction: Reduction, times: Array, shape: Array, censored: Array
    ) -> Tally:
        return likelihoods.compute_weibull_statistics(times, shape, censored=censored).reduce(
            reduction
        )

    def _simulate_data(
        self, random: Random, size: Shape, theta: Array, *, shape: Array, censored: Array
    ) -> Array:
        return (theta * random.exponential(size)) ** (1.0 / shape)

    def _build_predictive(self, shape: Array, censored: Array) -> Marginal:
        return predictives.build_weibull_predictive(self._distribution, shape)
