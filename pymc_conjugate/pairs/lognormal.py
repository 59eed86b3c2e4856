"""Pairs for log-normal data: the Gaussian pairs, on the logarithms."""

from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape, get_namespace, is_symbolic
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import POSITIVE, replace_nan_logp
from pymc_conjugate.formulas import predictives
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import Moments
from pymc_conjugate.pairs.normal import GammaNormal, NormalGamma, NormalNormal


class _LogTransformMixin:
    """Apply a Gaussian pair to ``log(y)``. This class must precede that pair in the bases."""

    _data_arguments: ClassVar = {"y": Argument(POSITIVE)}
    _block_size: ClassVar[int] = 2**19

    @property
    def _likelihood_name(self) -> str:
        return "log-normal scalars"

    @property
    def _gaussian_pair(self) -> Any:
        return super()

    def _reduce_data(self, reduction: Reduction, **data: Array) -> Moments:
        return Moments.from_observations(get_namespace(data["y"]).log(data["y"]), reduction)

    def _compute_log_marginal(self, statistics: Any) -> Array:
        # The log Jacobian is minus the sum of log(y).
        logp = (
            self._gaussian_pair._compute_log_marginal(statistics) - statistics.n * statistics.mean
        )
        return replace_nan_logp(logp) if is_symbolic(logp) else logp

    def _simulate_data(self, random: Random, size: Shape, *unknowns: Array) -> Array:
        log_y = self._gaussian_pair._simulate_data(random, size, *unknowns)
        return get_namespace(log_y).exp(log_y)

    def _build_predictive(self) -> Marginal:
        return predictives.exponentiate_marginal(self._gaussian_pair._build_predictive())


class NormalLogNormal(_LogTransformMixin, NormalNormal):
    r"""``mu ~ Normal(mu, sigma)`` and ``y ~ LogNormal(mu, noise_sigma)``. Data: ``update(y)``.

    This is `NormalNormal` applied to ``log(y)``.

    Parameters
    ----------
    mu : array of shape (...)
        The prior mean of the mean of ``log(y)``.
    sigma, tau : array of shape (...)
        The prior's standard deviation or its precision.
    noise_sigma, noise_tau : array of shape (...)
        The known standard deviation or precision of ``log(y)``.

    Notes
    -----
    With :math:`\sigma_y` for ``noise_sigma``:

    .. math::

        \sigma' &= (\sigma^{-2} + N \sigma_y^{-2})^{-1/2} \\
        \mu' &= {\sigma'}^2 \Big(\sigma^{-2} \mu + \sigma_y^{-2} \sum_i \log y_i\Big) \\
        Q &= \sigma^{-2} (\mu' - \mu)^2 + \sigma_y^{-2} \sum_i (\log y_i - \mu')^2 \\
        p(y) &= \frac{\sigma'}{\sigma} (2 \pi \sigma_y^2)^{-N/2} \exp(-Q / 2)
            \prod_i \frac{1}{y_i}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.NormalLogNormal(0, 1, noise_sigma=1).update(np.exp([1.0, 2.0, 3.0]))
    NormalLogNormal(mu=1.5, sigma=0.5, noise_sigma=1)
    """

    _flat, _jeffreys = NormalNormal._flat, NormalNormal._jeffreys


class GammaLogNormal(_LogTransformMixin, GammaNormal):
    r"""``tau ~ Gamma(alpha, beta)`` and ``y ~ LogNormal(mu, tau=tau)``. Data: ``update(y)``.

    This is `GammaNormal` applied to ``log(y)``. The predictive has an infinite mean, so use its
    quantiles.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Shape and rate of the precision of ``log(y)``.
    mu : array of shape (...)
        The known mean of ``log(y)``.

    Notes
    -----
    .. math::

        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} \sum_i (\log y_i - \mu)^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            (2 \pi)^{-N/2} \prod_i \frac{1}{y_i}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.GammaLogNormal(2, 1, mu=0).update(np.exp([1.0, -3.0]))
    GammaLogNormal(alpha=3, beta=6, mu=0)
    """

    _flat, _jeffreys = GammaNormal._flat, GammaNormal._jeffreys


class NormalGammaLogNormal(_LogTransformMixin, NormalGamma):
    r"""``mu, tau ~ NormalGamma(mu, kappa, alpha, beta)`` and ``y ~ LogNormal(mu, tau=tau)``.

    Data: ``update(y)``. This is `NormalGamma` applied to ``log(y)``. The predictive has an
    infinite mean, so use its quantiles.

    Parameters
    ----------
    mu, kappa : array of shape (...)
        The prior mean of the mean of ``log(y)``, and its weight as a number of observations.
    alpha, beta : array of shape (...)
        Shape and rate of the precision of ``log(y)``.

    Notes
    -----
    .. math::

        \kappa' &= \kappa + N \\
        \mu' &= \Big(\kappa \mu + \sum_i \log y_i\Big) / \kappa' \\
        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} \kappa (\mu' - \mu)^2
            + \tfrac{1}{2} \sum_i (\log y_i - \mu')^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \sqrt{\frac{\kappa}{\kappa'}} \, (2 \pi)^{-N/2} \prod_i \frac{1}{y_i}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.NormalGammaLogNormal(0, kappa=1, alpha=2, beta=1).update(np.exp([1.0, 2.0, 3.0]))
    NormalGammaLogNormal(mu=1.5, kappa=4, alpha=3.5, beta=3.5)
    """

    _flat, _jeffreys = NormalGamma._flat, NormalGamma._jeffreys
