"""The conjugate pair for the linear-Gaussian model with known noise."""

from typing import Any, ClassVar, Self, cast

import numpy as np

from pymc_conjugate.arrays import (
    Array,
    ArrayOrFloat,
    Shape,
    append_axes,
    broadcast_to,
    get_namespace,
    get_shape,
    is_symbolic,
)
from pymc_conjugate.data.arguments import Argument, bind_arguments, require_exactly_one
from pymc_conjugate.data.coerce import to_float
from pymc_conjugate.data.domains import POSITIVE_DEFINITE, POSITIVE_SEMIDEFINITE, REAL
from pymc_conjugate.formulas import linalg, marginal
from pymc_conjugate.formulas.linear import (
    DiagonalGaussian,
    FactoredGaussian,
    Gaussian,
    compute_mapped_cov,
)
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.partition import GaussianParameters
from pymc_conjugate.formulas.proper import has_independent_columns
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction, WeightedReduction
from pymc_conjugate.formulas.row_compression import to_dense
from pymc_conjugate.formulas.statistics import MixedRows, Rows
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter
from pymc_conjugate.pairs.state import PairState

type _AnyGaussian = Gaussian | DiagonalGaussian | FactoredGaussian

_NOISE_NAMES = "noise_cov", "noise_tau"
_MAX_RAW_ROWS = 16


def _may_be_singular(cov: Array | None) -> bool:
    return cov is not None and (is_symbolic(cov) or linalg.is_singular(cov))


def _build_gaussian(mu: Array, cov: Array | None = None, tau: Array | None = None) -> _AnyGaussian:
    """Build a Gaussian. A scalar or diagonal matrix stays a vector, so the cost is linear."""
    matrix, may_be_singular = cast(Array, tau if cov is None else cov), _may_be_singular(cov)
    if matrix.ndim >= 2:
        if may_be_singular:
            return FactoredGaussian.from_cov(mu, matrix)
        return Gaussian(mu, linalg.compute_precision_factor(cov, tau))
    matrix = broadcast_to(matrix, get_shape(mu)[-1:])
    sigma = matrix ** (-0.5 if cov is None else 0.5)
    return DiagonalGaussian(mu, sigma, matrix if may_be_singular else None)


def _build_noise(
    mu: Array, noise_cov: Array | None = None, noise_tau: Array | None = None
) -> _AnyGaussian:
    require_exactly_one(noise_cov=noise_cov, noise_tau=noise_tau)
    return _build_gaussian(mu, noise_cov, noise_tau)


def _keep_raw_rows(reduction: Reduction, A: Array, target: Array, cov: Array) -> MixedRows:
    """Return the statistics of one observation per batch member, without whitening it."""
    (height, width), batch = get_shape(A)[-2:], reduction.shape
    zeros = get_namespace(batch, width).zeros
    if cov.ndim < 2:
        cov = linalg.make_diagonal_matrix(broadcast_to(cov, (height,)))
    return MixedRows(
        zeros(batch),
        zeros((*batch, 0, width)),
        zeros((*batch, 0, 1)),
        zeros(batch),
        broadcast_to(A, (*batch, height, width)),
        broadcast_to(target, (*batch, height, 1)),
        broadcast_to(cov, (*batch, height, height)),
    )


def _split_exact_rows(reduction: Reduction, A: Array, target: Array, cov: np.ndarray) -> MixedRows:
    """Whiten the components that have noise under the singular ``cov``, and keep the others."""
    log_det = 0.0
    if cov.ndim == 2:
        scale = np.sqrt(np.where(cov.diagonal() > linalg.MIN_VARIANCE, cov.diagonal(), 1.0))
        variance, vectors = np.linalg.eigh(cov / linalg.outer(scale))
        variance[variance <= len(cov) * linalg.SEMIDEFINITE_RTOL] = 0.0
        rotation, log_det = vectors.T / scale, -np.log(scale).sum()
        A, target = rotation @ A, rotation @ target
    else:
        variance = np.broadcast_to(cov, get_shape(target)[-2])
    noisy, exact = np.flatnonzero(variance), np.flatnonzero(variance == 0)
    sigma = np.sqrt(variance[noisy])[:, None]
    whitened = reduction.compress_rows(A[..., noisy, :] / sigma, target[..., noisy, :] / sigma, 2)
    raw_design, raw_target = reduction.compress_rows(A[..., exact, :], target[..., exact, :], 2)
    *batch, height, _ = get_shape(raw_design)
    return MixedRows(
        reduction.count * len(noisy),
        *whitened,
        reduction.sum(np.asarray(log_det - np.log(sigma).sum())),
        raw_design,
        raw_target,
        get_namespace(height, *batch).zeros((*batch, height, height)),
    )


class LinearGaussian(Pair):
    r"""``x ~ MvNormal(mu, cov)`` and ``y = A @ x + b + noise`` (PRML 2.113-2.117).

    Data: ``update(y, A=A, b=0, noise_cov=...)``, or ``noise_tau=`` for the noise's precision.
    ``y`` and ``b`` have shape (..., n) and ``A`` (..., n, p). The noise is a scalar, a diagonal
    of shape (n,), or a matrix of shape (..., n, n).

    ``weights``, ``groups``, ``nan_policy`` and `path` apply to each element of a single vector
    ``y``, and to each vector of a stack.

    With scalar or diagonal noise the cost is linear in ``n``. With a scalar or diagonal prior it
    is linear in ``p``, until you ask for the ``p`` by ``p`` matrix ``cov`` or ``tau``.

    ``cov`` and ``noise_cov`` may be singular, provided that ``A @ cov @ A.T + noise_cov`` is not.
    If ``noise_cov`` is a tensor, it may be singular for one vector ``y`` of static length at most
    ``max(p, 16)``. A singular posterior has ``mu``, ``cov`` and draws, but no ``tau`` or density.

    Parameters
    ----------
    mu : array of shape (..., p)
        The prior mean.
    cov, tau : scalar, array of shape (p,), or array of shape (..., p, p)
        The prior's covariance or its precision; a scalar or vector is the diagonal.

    Notes
    -----
    With :math:`\Sigma` for ``cov`` and :math:`\Sigma_y` for ``noise_cov``, and :math:`N = 1` for a
    single vector:

    .. math::

        \Sigma' &= \Big(\Sigma^{-1} + \sum_i A_i^\top \Sigma_y^{-1} A_i\Big)^{-1} \\
        \mu' &= \Sigma' \Big(\Sigma^{-1} \mu + \sum_i A_i^\top \Sigma_y^{-1} (y_i - b_i)\Big) \\
        Q &= (\mu' - \mu)^\top \Sigma^{-1} (\mu' - \mu)
            + \sum_i (y_i - b_i - A_i \mu')^\top \Sigma_y^{-1} (y_i - b_i - A_i \mu') \\
        p(y) &= \sqrt{\frac{\det(\Sigma')}{\det(\Sigma)}} \,
            \det(2 \pi \Sigma_y)^{-N/2} \exp(-Q / 2)

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> prior = pmc.LinearGaussian(mu=[0, 0], cov=1)
    >>> prior.update([3.0], A=[[1, 1]], noise_cov=1).mu
    array([1., 1.])
    >>> prior.marginal(A=[[1, 1]], noise_cov=1).cov
    array([[3.]])
    """

    mu = Hyperparameter(REAL, "p", attribute="mu")
    cov = Hyperparameter(POSITIVE_SEMIDEFINITE, "pp", attribute="cov", allows_shorthand=True)
    tau = Hyperparameter(POSITIVE_DEFINITE, "pp", attribute="tau", allows_shorthand=True)
    _variables: ClassVar = {"x": "p"}
    _flat: ClassVar = {"mu": 0, "cov": np.inf}
    _jeffreys = _flat
    _properness_requirement = "linearly independent columns of A"
    _data_arguments: ClassVar = {
        "y": Argument(REAL, "n"),
        "A": Argument(REAL, "np", sparse=True),
        "b": Argument(REAL, "n", default=0, allows_shorthand=True),
        "noise_cov": Argument(POSITIVE_SEMIDEFINITE, "nn", default=None, allows_shorthand=True),
        "noise_tau": Argument(POSITIVE_DEFINITE, "nn", default=None, allows_shorthand=True),
    }

    def __init__(self, mu: Any, cov: Any = None, *, tau: Any = None) -> None:
        super().__init__(mu=mu, **require_exactly_one(cov=cov, tau=tau))

    def _build_prior(self, mu: Array, **cov_or_tau: Array) -> _AnyGaussian:
        return _build_gaussian(mu, **cov_or_tau)

    @property
    def _has_prior_cov(self) -> bool:
        return "cov" in self._state.prior_arguments.values and self._state.improper_name is None

    def _with_state(self, state: PairState) -> Self:
        if isinstance(state.sum_statistics(), MixedRows) and not self._has_prior_cov:
            raise ValueError(
                "with a singular noise_cov the posterior has no precision, so it needs a proper "
                "prior that is given by cov"
            )
        return super()._with_state(state)

    def _is_posterior_proper(self, statistics: Rows) -> Array:
        return has_independent_columns(statistics.design)

    def _split_into_rows(self, data: dict[str, Array]) -> dict[str, Array]:
        if data["y"].ndim > 1 or data["A"].ndim > 2 or data["b"].ndim > 1:
            return data
        noise_names = [name for name in data if name.startswith("noise")]
        if self.batch_shape or any(data[name].ndim > 1 for name in noise_names):
            raise ValueError(
                "weights, groups, nan_policy and path apply to the elements of y only with one "
                "prior and scalar or diagonal noise; to apply them to entire vectors, give y a "
                "first axis"
            )
        rows = {name: to_float(x) for name, x in data.items()}
        for name, x in rows.items():
            if x.ndim:
                rows[name] = append_axes(x, 2) if name in noise_names else x[:, None]
        return rows

    def _reduce_data(
        self, reduction: Reduction, y: Array, A: Array, b: Array, **noise_arguments: Array
    ) -> Rows:
        target = (y - b)[..., None]
        require_exactly_one(**{name: noise_arguments.get(name) for name in _NOISE_NAMES})
        length = get_shape(y)[-1]
        cov, is_weighted = (
            noise_arguments.get("noise_cov"),
            isinstance(reduction, WeightedReduction),
        )
        is_single = not (reduction.axes or is_weighted)
        if cov is not None and is_symbolic(cov):
            # Raw rows cost time cubic in their number, and at most p of them can lack noise.
            width = self._state.sizes["p"]
            is_short = not is_symbolic(length, width) and length <= max(
                width, _MAX_RAW_ROWS if cov.ndim else 0
            )
            if is_single and is_short and self._has_prior_cov:
                return _keep_raw_rows(reduction, to_dense(A), target, cov)
        elif cov is not None and _may_be_singular(cov):
            if cov.ndim > 2 and is_single:
                return _keep_raw_rows(reduction, to_dense(A), target, cov)
            if cov.ndim > 2 or is_weighted:
                raise ValueError(
                    "a singular noise_cov must be the same for all observations, and cannot be "
                    "combined with weights, groups or omitted values"
                )
            return _split_exact_rows(reduction, to_dense(A), target, np.asarray(cov))
        scale: ArrayOrFloat = 1.0
        (noise,) = noise_arguments.values()
        if noise.ndim >= 2:
            factor = linalg.compute_precision_factor(cov, noise_arguments.get("noise_tau"))
            A, target, log_det = factor @ A, factor @ target, linalg.log_det(factor)
        elif noise.ndim:
            sigma = noise ** (-0.5 if cov is None else 0.5)
            A, target = A * (1.0 / sigma[:, None]), target / sigma[:, None]
            log_det = -get_namespace(sigma).log(sigma).sum()
        else:
            # Scaling after the QR step keeps constant data out of the graph of a symbolic noise.
            scale = noise ** (0.5 if cov is None else -0.5)
            log_det = length * get_namespace(scale).log(scale)
        design, target = reduction.compress_rows(A, target, core=2)
        return Rows(
            reduction.count * length, scale * design, scale * target, reduction.sum(log_det)
        )

    def _simulate_data(
        self, random: Random, size: Shape, x: Array, *, A: Array, b: Array, **noise_arguments: Array
    ) -> Array:
        return _build_noise(linalg.matvec(A, x) + b, **noise_arguments).draw(random, size)[0]

    def _build_noise_at_mean(self, A: Array, b: Array, **noise_arguments: Array) -> _AnyGaussian:
        """Return the distribution of ``y`` given ``x`` at its mean."""
        return _build_noise(linalg.matvec(A, self._distribution.mu) + b, **noise_arguments)

    def _build_predictive(self, **known: Array) -> Marginal:
        noise = self._build_noise_at_mean(**known)
        loadings = self._distribution.compute_loadings(known["A"])
        sd = np.sqrt((loadings**2).sum(axis=-2) + noise.marginals()[0].sd ** 2)
        return marginal.build_normal(noise.mu, sd, lambda: self.marginal(**known).cov)

    def _validate_known(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Array]:
        declared = self._get_known_arguments()
        return self._validate_arguments(declared, bind_arguments(declared, args, kwargs)).values

    def marginal(self, *values: Any, **known: Any) -> GaussianParameters:
        """Compute the marginal distribution of ``y`` (PRML 2.115).

        Parameters
        ----------
        *values, **known : array_like or tensor
            The arguments of `update` after ``y``: ``A`` of shape (..., n, p), ``b``, and
            ``noise_cov`` or ``noise_tau``.

        Returns
        -------
        GaussianParameters
            The mean, of shape (..., n), and the covariance, of shape (..., n, n).
        """
        known = self._validate_known(values, known)
        noise = self._build_noise_at_mean(**known)
        cov = compute_mapped_cov(self._distribution, known["A"])
        return GaussianParameters(noise.mu, cov + noise.cov)

    def joint(self, *values: Any, **known: Any) -> GaussianParameters:
        """Compute the joint distribution of ``x`` and ``y`` (PRML 2.105, 2.108).

        Parameters
        ----------
        *values, **known : array_like or tensor
            The arguments of `update` after ``y``: ``A`` of shape (..., n, p), ``b``, and
            ``noise_cov`` or ``noise_tau``.

        Returns
        -------
        GaussianParameters
            The mean, of shape (..., p + n), and the covariance, with ``x`` first.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.LinearGaussian(mu=[0], cov=1).joint(A=[[2]], noise_cov=1).cov
        array([[1., 2.],
               [2., 5.]])
        """
        y, A = self.marginal(*values, **known), self._validate_known(values, known)["A"]
        cov = self._distribution.cov
        cross_cov = A @ cov
        top, bottom = (
            linalg.concatenate_matrices(cov, cross_cov.mT, axis=-1),
            linalg.concatenate_matrices(cross_cov, y.cov, axis=-1),
        )
        mu = linalg.concatenate_matrices(
            self._distribution.mu[..., None], y.mu[..., None], axis=-2
        )[..., 0]
        return GaussianParameters(mu, linalg.concatenate_matrices(top, bottom, axis=-2))
