"""Pairs for linear regression with unknown noise."""

from math import inf
from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape, append_axes, broadcast_to, get_shape
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import POSITIVE, POSITIVE_DEFINITE, REAL
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.gamma import Gamma
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.proper import has_degrees_of_freedom, has_independent_columns
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.regression import Regression
from pymc_conjugate.formulas.statistics import Rows
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter
from pymc_conjugate.pairs.multivariate import WishartNoise

_DESIGN = Argument(REAL, "p", sparse=True, propagates_non_finite=True)


class _RegressionPair(Pair):
    precision = Hyperparameter(
        POSITIVE_DEFINITE, "pp", attribute="precision", allows_shorthand=True
    )
    # Each block costs a factorisation, and its rows are not copied, so blocks are large.
    _block_size = 2**22
    _properness_requirement = (
        "enough rows, linearly independent columns of X, and outputs that those do not fit exactly"
    )

    def _is_posterior_proper(self, statistics: Rows) -> Array:
        has_full_rank = has_independent_columns(
            linalg.concatenate_matrices(statistics.design, statistics.target, axis=-1)
        )
        return has_full_rank & has_degrees_of_freedom(self._prior_distribution.noise, statistics.n)

    def _factor_precision(self, precision: Array) -> Array:
        if precision.ndim < 2:
            return linalg.make_diagonal_matrix(
                broadcast_to(precision**0.5, (self._state.sizes["p"],))
            )
        return linalg.compute_precision_factor(tau=precision)

    def _reduce_data(self, reduction: Reduction, X: Array, **outputs: Array) -> Rows:
        (target,) = outputs.values()
        target = append_axes(target, 1 - self._prior_distribution.noise.core)
        return Rows(reduction.count, *reduction.compress_rows(X, target))

    def _simulate_data(
        self, random: Random, size: Shape, coefficients: Array, tau: Array, *, X: Array
    ) -> Array:
        noise = self._distribution.noise
        standard_normal = random.normal((*size, *get_shape(tau)[tau.ndim - noise.core :]))
        return self._distribution.predict_mean(coefficients, X) + noise.scale_noise(
            tau, standard_normal
        )

    def _build_predictive(self, X: Array) -> Marginal:
        return self._distribution.predictive(X)


class LinearRegression(_RegressionPair):
    r"""Regression of one output, with unknown noise. Data: ``update(y, X=X)``.

    ``tau ~ Gamma(alpha, beta)``, ``coefficients ~ MvNormal(mu, tau=tau * precision)`` and
    ``y ~ Normal(X @ coefficients, tau=tau)``. ``y`` has shape (...) and ``X`` (..., p).

    Parameters
    ----------
    mu : array of shape (..., p)
        The coefficients' prior mean.
    precision : scalar, array of shape (p,), or array of shape (..., p, p)
        Their precision relative to the noise; a scalar or vector is the diagonal.
    alpha, beta : array of shape (...)
        Shape and rate of the noise precision.

    Notes
    -----
    With :math:`\Lambda` for ``precision`` and :math:`x` for ``X``:

    .. math::

        \Lambda' &= \Lambda + \sum_i x_i x_i^\top \\
        \mu' &= {\Lambda'}^{-1} \Big(\Lambda \mu + \sum_i x_i y_i\Big) \\
        \alpha' &= \alpha + N / 2 \\
        \beta' &= \beta + \tfrac{1}{2} (\mu' - \mu)^\top \Lambda (\mu' - \mu)
            + \tfrac{1}{2} \sum_i (y_i - x_i^\top \mu')^2 \\
        p(y) &= \frac{\beta^\alpha \, \Gamma(\alpha')}{{\beta'}^{\alpha'} \, \Gamma(\alpha)}
            \sqrt{\frac{\det(\Lambda)}{\det(\Lambda')}} \, (2 \pi)^{-N/2}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> prior = pmc.LinearRegression(mu=[0, 0], precision=1e-8, alpha=2, beta=1)
    >>> prior.update([1.0, 3.0, 5.0], X=[[1, 0], [1, 1], [1, 2]]).mu.round(6)
    array([1., 2.])
    """

    mu = Hyperparameter(REAL, "p", attribute="mu")
    alpha = Hyperparameter(POSITIVE, attribute="noise.alpha")
    beta = Hyperparameter(POSITIVE, attribute="noise.beta")
    _variables: ClassVar = {"coefficients": "p", "tau": ""}
    _flat: ClassVar = {"mu": 0, "precision": 0, "alpha": lambda sizes: 1 - sizes.p / 2, "beta": 0}
    _jeffreys: ClassVar = {"mu": 0, "precision": 0, "alpha": lambda sizes: -sizes.p / 2, "beta": 0}
    _data_arguments: ClassVar = {"y": Argument(REAL, propagates_non_finite=True), "X": _DESIGN}

    def __init__(self, mu: Any, precision: Any, alpha: Any, beta: Any) -> None:
        super().__init__(mu=mu, precision=precision, alpha=alpha, beta=beta)

    def _build_prior(self, mu: Array, precision: Array, alpha: Array, beta: Array) -> Regression:
        return Regression(
            mu, self._factor_precision(precision), Gamma(alpha, beta), not precision.ndim
        )


class MultivariateRegression(_RegressionPair, WishartNoise):
    r"""Regression of several outputs, with unknown correlated noise. Data: ``update(Y, X=X)``.

    ``tau ~ Wishart(nu, V)`` and ``Y ~ MvNormal(X @ coefficients, tau=tau)``. The coefficients are
    matrix normal about ``mu``, with row precision ``precision`` and column precision ``tau``.
    ``Y`` has shape (..., d) and ``X`` (..., p).

    Parameters
    ----------
    mu : array of shape (..., p, d)
        The coefficients' prior mean, one column per output.
    precision : scalar, array of shape (p,), or array of shape (..., p, p)
        Their precision relative to the noise; a scalar or vector is the diagonal.
    nu : array of shape (...)
        Degrees of freedom, above ``d - 1``.
    V : array of shape (..., d, d)
        The scale: the prior mean of ``tau`` is ``nu * V``.

    Notes
    -----
    With :math:`\Lambda` for ``precision`` and :math:`x` for ``X``:

    .. math::

        \Lambda' &= \Lambda + \sum_i x_i x_i^\top \\
        \mu' &= {\Lambda'}^{-1} \Big(\Lambda \mu + \sum_i x_i y_i^\top\Big) \\
        \nu' &= \nu + N \\
        S &= (\mu' - \mu)^\top \Lambda (\mu' - \mu)
            + \sum_i (y_i - {\mu'}^\top x_i) (y_i - {\mu'}^\top x_i)^\top \\
        V' &= (V^{-1} + S)^{-1} \\
        p(y) &= \frac{\Gamma_d(\nu' / 2)}{\Gamma_d(\nu / 2)}
            \frac{\det(V')^{\nu' / 2}}{\det(V)^{\nu / 2}}
            \Big(\frac{\det(\Lambda)}{\det(\Lambda')}\Big)^{d/2} \, \pi^{-N d / 2}

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> prior = pmc.MultivariateRegression(np.zeros((1, 2)), precision=1, nu=3, V=np.eye(2))
    >>> prior.update([[2.0, 4.0]], X=[[1.0]]).mu
    array([[1., 2.]])
    """

    mu = Hyperparameter(REAL, "pd", attribute="mu")
    nu = Hyperparameter(POSITIVE, attribute="noise.nu")
    V = Hyperparameter(POSITIVE_DEFINITE, "dd", attribute="noise.V")
    _variables: ClassVar = {"coefficients": "pd", "tau": "dd"}
    _flat: ClassVar = {"mu": 0, "precision": 0, "nu": lambda sizes: sizes.d + 1 - sizes.p, "V": inf}
    _jeffreys: ClassVar = {"mu": 0, "precision": 0, "nu": lambda sizes: -sizes.p, "V": inf}
    _data_arguments: ClassVar = {"Y": Argument(REAL, "d", propagates_non_finite=True), "X": _DESIGN}

    def __init__(self, mu: Any, precision: Any, nu: Any, V: Any) -> None:
        super().__init__(mu=mu, precision=precision, nu=nu, V=V)

    def _build_prior(self, mu: Array, precision: Array, nu: Array, V: Array) -> Regression:
        return Regression(
            mu, self._factor_precision(precision), self._build_wishart(nu, V), not precision.ndim
        )
