"""Pairs for scalar Gaussian data, with the mean, the variance or both unknown."""

from math import inf
from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape
from pymc_conjugate.data.arguments import Argument, require_exactly_one
from pymc_conjugate.data.domains import POSITIVE, REAL
from pymc_conjugate.formulas.gamma import Gamma, InverseGamma
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.normal import Normal, ScaledNormal
from pymc_conjugate.formulas.proper import has_degrees_of_freedom, has_positive_scatter
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import Moments, Tally
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter


class GaussianData(Pair):
    """Independent Gaussian observations, reduced to their moments."""

    _data_arguments: ClassVar = {"y": Argument(REAL, propagates_non_finite=True)}
    _moments_type: ClassVar[type[Moments]] = Moments
    # Reducing a block does not copy its rows, so blocks can be large.
    _block_size = 2**21

    @property
    def _likelihood_name(self) -> str:
        if type(self)._reduce_data is not GaussianData._reduce_data:
            return super()._likelihood_name
        return "Gaussian vectors" if self._moments_type.core else "Gaussian scalars"

    def _reduce_data(self, reduction: Reduction, **data: Array) -> Moments:
        (observed,) = data.values()
        return self._moments_type.from_observations(observed, reduction)

    def _draw_standard_normal(self, random: Random, size: Shape) -> Array:
        return random.normal((*size, *[self._state.sizes.get("d")] * self._moments_type.core))


class UnknownNoise(GaussianData):
    """A known mean ``mu``, and a Gamma or Wishart distribution for the noise."""

    mu = Hyperparameter(REAL)
    _properness_requirement = "enough observations, which differ from mu in every direction"

    def _is_posterior_proper(self, statistics: Moments) -> Array:
        is_positive = has_positive_scatter(
            statistics.compute_scatter_about(self.mu), statistics.n, self.mu, statistics.core
        )
        return is_positive & has_degrees_of_freedom(self._prior_distribution, statistics.n)

    def _convert_statistics(self, statistics: Moments) -> Tally:
        return self._prior_distribution.compute_residual_statistics(
            statistics.n, statistics.compute_scatter_about(self.mu)
        )

    def _simulate_data(self, random: Random, size: Shape, noise: Array) -> Array:
        return self.mu + self._distribution.scale_noise(
            noise, self._draw_standard_normal(random, size)
        )

    def _build_predictive(self) -> Marginal:
        return self._distribution.build_student_t(self.mu, 1.0)


class UnknownMeanAndNoise(GaussianData):
    """An unknown mean and noise, with a `ScaledNormal` distribution."""

    mu = Hyperparameter(REAL, attribute="mu")
    kappa = Hyperparameter(POSITIVE, attribute="kappa")
    _properness_requirement = "enough observations, which differ from each other in every direction"

    def _is_posterior_proper(self, statistics: Moments) -> Array:
        is_positive = has_positive_scatter(
            statistics.scatter, statistics.n, statistics.mean, statistics.core
        )
        return is_positive & has_degrees_of_freedom(self._prior_distribution.noise, statistics.n)

    def _simulate_data(self, random: Random, size: Shape, mu: Array, noise: Array) -> Array:
        return mu + self._distribution.noise.scale_noise(
            noise, self._draw_standard_normal(random, size)
        )

    def _build_predictive(self) -> Marginal:
        return self._distribution.predictive()


class NormalNormal(GaussianData):
    r"""``mu ~ Normal(mu, sigma)`` and ``y ~ Normal(mu, noise_sigma)`` (PRML 2.140-2.142).

    Data: ``update(y)``.

    Parameters
    ----------
    mu : array of shape (...)
        The prior mean.
    sigma, tau : array of shape (...)
        The prior's standard deviation or its precision.
    noise_sigma, noise_tau : array of shape (...)
        The known standard deviation or precision of one observation.

    Notes
    -----
    With :math:`\sigma_y` for ``noise_sigma``:

    .. math::

        \sigma' &= (\sigma^{-2} + N \sigma_y^{-2})^{-1/2} \\
        \mu' &= {\sigma'}^2 \Big(\sigma^{-2} \mu + \sigma_y^{-2} \sum_i y_i\Big) \\
        Q &= \sigma^{-2} (\mu' - \mu)^2 + \sigma_y^{-2} \sum_i (y_i - \mu')^2 \\
        p(y) &= \frac{\sigma'}{\sigma} (2 \pi \sigma_y^2)^{-N/2} \exp(-Q / 2)

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.NormalNormal(0, 1, noise_sigma=1).update([1.0, 2.0, 3.0])
    NormalNormal(mu=1.5, sigma=0.5, noise_sigma=1)
    """

    mu = Hyperparameter(REAL, attribute="mu")
    sigma = Hyperparameter(POSITIVE, attribute="sigma")
    tau = Hyperparameter(POSITIVE, attribute="tau")
    noise_sigma = Hyperparameter(POSITIVE)
    noise_tau = Hyperparameter(POSITIVE)
    _variables: ClassVar = {"mu": ""}
    _flat: ClassVar = {"mu": 0, "sigma": inf}
    _jeffreys = _flat
    _properness_requirement = "an observation"

    def __init__(
        self,
        mu: Any,
        sigma: Any = None,
        noise_sigma: Any = None,
        *,
        tau: Any = None,
        noise_tau: Any = None,
    ) -> None:
        prior = require_exactly_one(sigma=sigma, tau=tau)
        super().__init__(
            mu=mu, **prior, **require_exactly_one(noise_sigma=noise_sigma, noise_tau=noise_tau)
        )

    def _build_prior(self, mu: Array, **scales: Array) -> Normal:
        tau, noise_tau = (x if name.endswith("tau") else x**-2.0 for name, x in scales.items())
        return Normal(mu, tau, noise_tau)

    def _simulate_data(self, random: Random, size: Shape, mu: Array) -> Array:
        return mu + random.normal(size) * self._distribution.noise_tau**-0.5

    def _build_predictive(self) -> Marginal:
        return self._distribution.predictive()


class GammaNormal(UnknownNoise):
    r"""``tau ~ Gamma(alpha, beta)`` and ``y ~ Normal(mu, tau=tau)`` (PRML 2.150, 2.151).

    Data: ``update(y)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate.
    mu : array of shape (...)
        The known mean.

    Notes
    -----
    .. math::

        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} \sum_i (y_i - \mu)^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            (2 \pi)^{-N/2}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.GammaNormal(2, 1, mu=0).update([1.0, -3.0])
    GammaNormal(alpha=3, beta=6, mu=0)
    """

    alpha = Hyperparameter(POSITIVE, attribute="alpha")
    beta = Hyperparameter(POSITIVE, attribute="beta")
    _variables: ClassVar = {"tau": ""}
    _flat: ClassVar = {"alpha": 1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _noise_type: ClassVar[type[Gamma]] = Gamma

    def __init__(self, alpha: Any, beta: Any, mu: Any) -> None:
        super().__init__(alpha=alpha, beta=beta, mu=mu)

    def _build_prior(self, alpha: Array, beta: Array, mu: Array) -> Gamma:
        return self._noise_type(alpha, beta)


class InverseGammaNormal(GammaNormal):
    r"""`GammaNormal` parametrised by ``variance ~ InverseGamma(alpha, beta)``.

    Data: ``update(y)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and scale of the variance.
    mu : array of shape (...)
        The known mean.

    Notes
    -----
    .. math::

        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} \sum_i (y_i - \mu)^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            (2 \pi)^{-N/2}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> float(pmc.InverseGammaNormal(2, 1, mu=0).update([1.0, -3.0]).mean["variance"])
    3.0
    """

    _variables: ClassVar = {"variance": ""}
    _flat: ClassVar = {"alpha": -1, "beta": 0}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0}
    _noise_type = InverseGamma


class NormalGamma(UnknownMeanAndNoise):
    r"""Gaussian data with unknown mean and precision (PRML 2.154). Data: ``update(y)``.

    ``tau ~ Gamma(alpha, beta)``, ``mu ~ Normal(mu, tau=kappa * tau)`` and
    ``y ~ Normal(mu, tau=tau)``. The mean's marginal and the predictive are Student-t.

    Parameters
    ----------
    mu, kappa : array of shape (...)
        The prior mean, and its weight as a number of observations.
    alpha, beta : array of shape (...)
        Shape and rate of the precision.

    Notes
    -----
    .. math::

        \kappa' &= \kappa + N \\
        \mu' &= \Big(\kappa \mu + \sum_i y_i\Big) / \kappa' \\
        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} \kappa (\mu' - \mu)^2 + \tfrac{1}{2} \sum_i (y_i - \mu')^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \sqrt{\frac{\kappa}{\kappa'}} \, (2 \pi)^{-N/2}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.NormalGamma(mu=0, kappa=1, alpha=2, beta=1).update([1.0, 2.0, 3.0])
    NormalGamma(mu=1.5, kappa=4, alpha=3.5, beta=3.5)
    """

    alpha = Hyperparameter(POSITIVE, attribute="noise.alpha")
    beta = Hyperparameter(POSITIVE, attribute="noise.beta")
    _variables: ClassVar = {"mu": "", "tau": ""}
    _flat: ClassVar = {"mu": 0, "kappa": 0, "alpha": 0.5, "beta": 0}
    _jeffreys: ClassVar = {"mu": 0, "kappa": 0, "alpha": -0.5, "beta": 0}
    _noise_type: ClassVar[type[Gamma]] = Gamma

    def __init__(self, mu: Any, kappa: Any, alpha: Any, beta: Any) -> None:
        super().__init__(mu=mu, kappa=kappa, alpha=alpha, beta=beta)

    def _build_prior(self, mu: Array, kappa: Array, alpha: Array, beta: Array) -> ScaledNormal:
        return ScaledNormal(mu, kappa, self._noise_type(alpha, beta))


class NormalInverseGamma(NormalGamma):
    r"""`NormalGamma` parametrised by ``variance ~ InverseGamma(alpha, beta)``.

    Data: ``update(y)``.

    Parameters
    ----------
    mu, kappa : array of shape (...)
        The prior mean, and its weight as a number of observations.
    alpha, beta : array of shape (...)
        Shape and scale of the variance.

    Notes
    -----
    .. math::

        \kappa' &= \kappa + N \\
        \mu' &= \Big(\kappa \mu + \sum_i y_i\Big) / \kappa' \\
        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} \kappa (\mu' - \mu)^2 + \tfrac{1}{2} \sum_i (y_i - \mu')^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \sqrt{\frac{\kappa}{\kappa'}} \, (2 \pi)^{-N/2}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> post = pmc.NormalInverseGamma(mu=0, kappa=1, alpha=2, beta=1).update([1.0, 2.0, 3.0])
    >>> print(f"{post.mean['variance']:.1f}")
    1.4
    """

    _variables: ClassVar = {"mu": "", "variance": ""}
    _flat: ClassVar = {"mu": 0, "kappa": 0, "alpha": -1.5, "beta": 0}
    _jeffreys: ClassVar = {"mu": 0, "kappa": 0, "alpha": -0.5, "beta": 0}
    _noise_type = InverseGamma
