"""Pairs for Gaussian vectors, with the mean, the covariance or both unknown."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np

from pymc_conjugate.arrays import Array, Shape, append_axes
from pymc_conjugate.data.arguments import Argument, require_exactly_one
from pymc_conjugate.data.domains import POSITIVE, POSITIVE_DEFINITE, REAL
from pymc_conjugate.distributions.wishart import require_degrees_of_freedom
from pymc_conjugate.formulas import linalg, marginal
from pymc_conjugate.formulas.linear import Gaussian
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.normal import ScaledNormal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.statistics import Rows, VectorMoments
from pymc_conjugate.formulas.wishart import InverseWishart, Wishart
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter
from pymc_conjugate.pairs.normal import GaussianData, UnknownMeanAndNoise, UnknownNoise

_VECTOR_ARGUMENTS = {"Y": Argument(REAL, "d", propagates_non_finite=True)}


class MvNormalMvNormal(GaussianData):
    r"""``mu ~ MvNormal(mu, cov)`` and ``Y ~ MvNormal(mu, noise_cov)``.

    Data: ``update(Y)``, of shape (..., d).

    Parameters
    ----------
    mu : array of shape (..., d)
        The prior mean.
    cov, tau : array of shape (..., d, d)
        The prior's covariance or its precision.
    noise_cov, noise_tau : array of shape (..., d, d)
        The known covariance or precision of one observation.

    Notes
    -----
    With :math:`\Sigma` for ``cov`` and :math:`\Sigma_y` for ``noise_cov``:

    .. math::

        \Sigma' &= (\Sigma^{-1} + N \Sigma_y^{-1})^{-1} \\
        \mu' &= \Sigma' \Big(\Sigma^{-1} \mu + \Sigma_y^{-1} \sum_i y_i\Big) \\
        Q &= (\mu' - \mu)^\top \Sigma^{-1} (\mu' - \mu)
            + \sum_i (y_i - \mu')^\top \Sigma_y^{-1} (y_i - \mu') \\
        p(y) &= \sqrt{\frac{\det(\Sigma')}{\det(\Sigma)}} \,
            \det(2 \pi \Sigma_y)^{-N/2} \exp(-Q / 2)

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.MvNormalMvNormal([0, 0], np.eye(2), np.eye(2)).update([2.0, 4.0]).mu
    array([1., 2.])
    """

    mu = Hyperparameter(REAL, "d", attribute="mu")
    cov = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="cov")
    tau = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="tau")
    noise_cov = Hyperparameter(POSITIVE_DEFINITE, "dd")
    noise_tau = Hyperparameter(POSITIVE_DEFINITE, "dd")
    _variables: ClassVar = {"mu": "d"}
    _flat: ClassVar = {"mu": 0, "cov": np.inf}
    _jeffreys = _flat
    _properness_requirement = "an observation"
    _data_arguments = _VECTOR_ARGUMENTS
    _moments_type = VectorMoments

    def __init__(
        self,
        mu: Any,
        cov: Any = None,
        noise_cov: Any = None,
        *,
        tau: Any = None,
        noise_tau: Any = None,
    ) -> None:
        prior = require_exactly_one(cov=cov, tau=tau)
        super().__init__(
            mu=mu, **prior, **require_exactly_one(noise_cov=noise_cov, noise_tau=noise_tau)
        )

    def _build_prior(
        self, mu: Array, cov: Array | None = None, tau: Array | None = None, **_: Array
    ) -> Gaussian:
        factor = (
            np.zeros_like(cov)
            if self._state.improper_name
            else linalg.compute_precision_factor(cov, tau)
        )
        return Gaussian(mu, factor)

    def _is_posterior_proper(self, statistics: VectorMoments) -> Array:
        return cast(Array, statistics.n > 0)

    @cached_property
    def _noise_precision_factor(self) -> Array:
        return linalg.compute_precision_factor(self.noise_cov, self.noise_tau)

    def _convert_statistics(self, statistics: VectorMoments) -> Rows:
        factor, n = self._noise_precision_factor, statistics.n
        design = append_axes(n, 2) ** 0.5 * factor
        scatter_term = ((factor @ statistics.scatter) * factor).sum(axis=(-2, -1))
        constant = n * linalg.log_det(factor) - scatter_term / 2.0
        target = design @ statistics.mean[..., None]
        return Rows(n * self._state.sizes["d"], design, target, constant)

    def _simulate_data(self, random: Random, size: Shape, mu: Array) -> Array:
        return Gaussian(mu, self._noise_precision_factor).draw(random, size)[0]

    def _build_predictive(self) -> Marginal:
        cov = (
            self._distribution.cov
            + Gaussian(self._distribution.mu, self._noise_precision_factor).cov
        )
        return marginal.build_normal(
            self._distribution.mu, np.sqrt(linalg.diagonal(cov)), lambda: cov
        )


class WishartNoise(Pair):
    """A pair whose last unknown is a Wishart or inverse-Wishart matrix."""

    _support = POSITIVE_DEFINITE

    def _constrain_prior(
        self, values: dict[str, Array], sizes: Mapping[str, Any]
    ) -> dict[str, Array]:
        return values | {"nu": require_degrees_of_freedom(values["nu"], sizes["d"])}

    def _build_wishart(self, nu: Array, V: Array) -> Wishart:
        return Wishart(nu, np.zeros_like(V) if self._state.improper_name else linalg.invert(V))


class _UnknownCovariance(UnknownNoise, WishartNoise):
    nu = Hyperparameter(POSITIVE, attribute="nu")
    mu = Hyperparameter(REAL, "d")
    _data_arguments = _VECTOR_ARGUMENTS
    _moments_type = VectorMoments


class WishartMvNormal(_UnknownCovariance):
    r"""``tau ~ Wishart(nu, V)`` and ``Y ~ MvNormal(mu, tau=tau)`` (PRML 2.155).

    Data: ``update(Y)``, of shape (..., d).

    Parameters
    ----------
    nu : array of shape (...)
        Degrees of freedom, above ``d - 1``.
    V : array of shape (..., d, d)
        The scale: the prior mean of ``tau`` is ``nu * V``.
    mu : array of shape (..., d)
        The known mean.

    Notes
    -----
    .. math::

        \nu' &= \nu + N \\
        V' &= \Big(V^{-1} + \sum_i (y_i - \mu) (y_i - \mu)^\top\Big)^{-1} \\
        p(y) &= \frac{\Gamma_d(\nu' / 2)}{\Gamma_d(\nu / 2)}
            \frac{\det(V')^{\nu' / 2}}{\det(V)^{\nu / 2}} \, \pi^{-N d / 2}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.WishartMvNormal(2.5, np.eye(2), mu=[0, 0]).update([[1.0, 0.0], [0.0, 2.0]]).V
    array([[0.5, 0. ],
           [0. , 0.2]])
    """

    V = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="V")
    _variables: ClassVar = {"tau": "dd"}
    _flat: ClassVar = {"nu": lambda sizes: sizes.d + 1, "V": np.inf}
    _jeffreys: ClassVar = {"nu": 0, "V": np.inf}

    def __init__(self, nu: Any, V: Any, mu: Any) -> None:
        super().__init__(nu=nu, V=V, mu=mu)

    def _build_prior(self, nu: Array, V: Array, mu: Array) -> Wishart:
        return self._build_wishart(nu, V)


class InverseWishartMvNormal(_UnknownCovariance):
    r"""`WishartMvNormal` parametrised by ``cov ~ InverseWishart(nu, Psi)``.

    Data: ``update(Y)``, of shape (..., d).

    Parameters
    ----------
    nu : array of shape (...)
        Degrees of freedom, above ``d - 1``.
    Psi : array of shape (..., d, d)
        The scale matrix, which is the inverse of ``V``.
    mu : array of shape (..., d)
        The known mean.

    Notes
    -----
    .. math::

        \nu' &= \nu + N \\
        \Psi' &= \Psi + \sum_i (y_i - \mu) (y_i - \mu)^\top \\
        p(y) &= \frac{\Gamma_d(\nu' / 2)}{\Gamma_d(\nu / 2)}
            \frac{\det(\Psi)^{\nu / 2}}{\det(\Psi')^{\nu' / 2}} \, \pi^{-N d / 2}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.InverseWishartMvNormal(2.5, np.eye(2), mu=[0, 0]).update([1.0, 2.0]).Psi
    array([[2., 2.],
           [2., 5.]])
    """

    Psi = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="Psi")
    _variables: ClassVar = {"cov": "dd"}
    _flat: ClassVar = {"nu": lambda sizes: -sizes.d - 1, "Psi": 0}
    _jeffreys: ClassVar = {"nu": 0, "Psi": 0}

    def __init__(self, nu: Any, Psi: Any, mu: Any) -> None:
        super().__init__(nu=nu, Psi=Psi, mu=mu)

    def _build_prior(self, nu: Array, Psi: Array, mu: Array) -> InverseWishart:
        return InverseWishart(nu, Psi)


class _UnknownMeanAndCovariance(UnknownMeanAndNoise, WishartNoise):
    mu = Hyperparameter(REAL, "d", attribute="mu")
    nu = Hyperparameter(POSITIVE, attribute="noise.nu")
    _data_arguments = _VECTOR_ARGUMENTS
    _moments_type = VectorMoments


class NormalWishart(_UnknownMeanAndCovariance):
    r"""Gaussian vectors with unknown mean and precision (PRML 2.157).

    ``tau ~ Wishart(nu, V)``, ``mu ~ MvNormal(mu, tau=kappa * tau)`` and
    ``Y ~ MvNormal(mu, tau=tau)``. The mean's marginal and the predictive are multivariate t.
    Data: ``update(Y)``, of shape (..., d).

    Parameters
    ----------
    mu : array of shape (..., d)
        The prior mean.
    kappa : array of shape (...)
        The weight of the prior mean, as a number of observations.
    nu : array of shape (...)
        Degrees of freedom, above ``d - 1``.
    V : array of shape (..., d, d)
        The scale: the prior mean of ``tau`` is ``nu * V``.

    Notes
    -----
    .. math::

        \kappa' &= \kappa + N \\
        \mu' &= \Big(\kappa \mu + \sum_i y_i\Big) / \kappa' \\
        \nu' &= \nu + N \\
        S &= \kappa (\mu' - \mu) (\mu' - \mu)^\top + \sum_i (y_i - \mu') (y_i - \mu')^\top \\
        V' &= (V^{-1} + S)^{-1} \\
        p(y) &= \frac{\Gamma_d(\nu' / 2)}{\Gamma_d(\nu / 2)}
            \frac{\det(V')^{\nu' / 2}}{\det(V)^{\nu / 2}}
            \Big(\frac{\kappa}{\kappa'}\Big)^{d/2} \, \pi^{-N d / 2}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> prior = pmc.NormalWishart(mu=[0, 0], kappa=1, nu=3, V=np.eye(2))
    >>> prior.update([[1.0, 2.0], [2.0, 4.0]]).mu
    array([1., 2.])
    """

    V = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="noise.V")
    _variables: ClassVar = {"mu": "d", "tau": "dd"}
    _flat: ClassVar = {"mu": 0, "kappa": 0, "nu": lambda sizes: sizes.d, "V": np.inf}
    _jeffreys: ClassVar = {"mu": 0, "kappa": 0, "nu": -1, "V": np.inf}

    def __init__(self, mu: Any, kappa: Any, nu: Any, V: Any) -> None:
        super().__init__(mu=mu, kappa=kappa, nu=nu, V=V)

    def _build_prior(self, mu: Array, kappa: Array, nu: Array, V: Array) -> ScaledNormal:
        return ScaledNormal(mu, kappa, self._build_wishart(nu, V))


class NormalInverseWishart(_UnknownMeanAndCovariance):
    r"""`NormalWishart` parametrised by ``cov ~ InverseWishart(nu, Psi)``.

    Data: ``update(Y)``, of shape (..., d).

    Parameters
    ----------
    mu : array of shape (..., d)
        The prior mean.
    kappa : array of shape (...)
        The weight of the prior mean, as a number of observations.
    nu : array of shape (...)
        Degrees of freedom, above ``d - 1``.
    Psi : array of shape (..., d, d)
        The scale matrix, which is the inverse of ``V``.

    Notes
    -----
    .. math::

        \kappa' &= \kappa + N \\
        \mu' &= \Big(\kappa \mu + \sum_i y_i\Big) / \kappa' \\
        \nu' &= \nu + N \\
        S &= \kappa (\mu' - \mu) (\mu' - \mu)^\top + \sum_i (y_i - \mu') (y_i - \mu')^\top \\
        \Psi' &= \Psi + S \\
        p(y) &= \frac{\Gamma_d(\nu' / 2)}{\Gamma_d(\nu / 2)}
            \frac{\det(\Psi)^{\nu / 2}}{\det(\Psi')^{\nu' / 2}}
            \Big(\frac{\kappa}{\kappa'}\Big)^{d/2} \, \pi^{-N d / 2}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.NormalInverseWishart(mu=[0, 0], kappa=1, nu=3, Psi=np.eye(2)).update([2.0, 0.0]).Psi
    array([[3., 0.],
           [0., 1.]])
    """

    Psi = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="noise.Psi")
    _variables: ClassVar = {"mu": "d", "cov": "dd"}
    _flat: ClassVar = {"mu": 0, "kappa": 0, "nu": lambda sizes: -sizes.d - 2, "Psi": 0}
    _jeffreys: ClassVar = {"mu": 0, "kappa": 0, "nu": -1, "Psi": 0}

    def __init__(self, mu: Any, kappa: Any, nu: Any, Psi: Any) -> None:
        super().__init__(mu=mu, kappa=kappa, nu=nu, Psi=Psi)

    def _build_prior(self, mu: Array, kappa: Array, nu: Array, Psi: Array) -> ScaledNormal:
        return ScaledNormal(mu, kappa, InverseWishart(nu, Psi))
