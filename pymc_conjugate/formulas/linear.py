"""Gaussian priors on a vector seen through a linear map, with known noise (PRML 2.113-2.117).

Data arrive as `Rows` whitened to unit noise, or as `MixedRows` if the noise may be singular.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_conjugate.arrays import Array, Record, Shape, get_namespace, get_shape, is_symbolic
from pymc_conjugate.formulas import linalg, marginal
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.perturbation import propagate_perturbation, split_tensor, stop_gradient
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.row_compression import compute_r_factor
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.formulas.statistics import MixedRows, Rows


class LeastSquaresSolution(NamedTuple):
    """A solved penalised least-squares problem, with one column per output."""

    coefficients: Array
    precision_factor: Array
    scatter: Array
    prior_precision_factor: Array

    @property
    def log_shrinkage(self) -> Array:
        """Half the log ratio of the posterior's to the prior's precision determinant."""
        return linalg.log_det(self.precision_factor) - linalg.log_det(self.prior_precision_factor)


def solve_least_squares(mu: Array, factor: Array, rows: Rows) -> LeastSquaresSolution:
    """Solve by QR under a prior with mean ``mu`` and precision ``factor.T @ factor``."""
    prior_residuals = rows.target - rows.design @ mu
    if is_symbolic(prior_residuals, factor):
        xp = get_namespace(prior_residuals, factor)
        target = linalg.concatenate_matrices(prior_residuals, xp.zeros(get_shape(mu)[-2:]), axis=-2)
        stacked = linalg.concatenate_matrices(rows.design, factor, axis=-2)
        basis, posterior_factor = get_namespace(stacked).qr(stacked)
        projection = basis.mT @ target
        residuals = target - basis @ projection
    else:
        # Only the gradient needs the orthogonal factor, so NumPy does not form it.
        (height, outputs), width = prior_residuals.shape[-2:], factor.shape[-1]
        batch = prior_residuals.shape[:-2]
        if factor.ndim > 2:
            batch = np.broadcast_shapes(batch, factor.shape[:-2])
        system = np.zeros((*batch, height + width, width + outputs))
        system[..., :height, :width] = rows.design
        system[..., :height, width:] = prior_residuals
        system[..., height:, :width] = factor
        r_factor = compute_r_factor(system)
        posterior_factor, projection = r_factor[..., :width, :width], r_factor[..., :width, width:]
        residuals = r_factor[..., width:, width:]
    coefficients = mu + linalg.solve_upper(posterior_factor, projection)
    return LeastSquaresSolution(
        coefficients, posterior_factor, linalg.compute_gram(residuals), factor
    )


def _compute_whitened_logp(rows: Rows, squares: Array) -> Array:
    return rows.constant - 0.5 * (rows.n * LOG_2PI + squares)


@dataclass(frozen=True, eq=False)
class Gaussian(Record):
    """A normal vector whose precision is the Gram matrix of the upper ``precision_factor``."""

    mu: Array
    precision_factor: Array

    @property
    def tau(self) -> Array:
        return linalg.compute_gram(self.precision_factor)

    @property
    def cov(self) -> Array:
        return linalg.compute_gram(self.compute_loadings(linalg.identity_like(self.mu)))

    def compute_loadings(self, A: Array) -> Array:
        """A matrix whose Gram matrix is the covariance of ``A @ x``."""
        return linalg.solve_lower(self.precision_factor.mT, A.mT)

    def update(self, rows: Rows) -> Gaussian | FactoredGaussian:
        if isinstance(rows, MixedRows):
            return _condition_on_mixed_rows(self, rows)[0]
        solution = solve_least_squares(self.mu[..., None], self.precision_factor, rows)
        return Gaussian(solution.coefficients[..., 0], solution.precision_factor)

    def log_marginal(self, rows: Rows) -> Array:
        if isinstance(rows, MixedRows):
            return _condition_on_mixed_rows(self, rows)[1]
        solution = solve_least_squares(self.mu[..., None], self.precision_factor, rows)
        return _compute_whitened_logp(rows, solution.scatter[..., 0, 0]) - solution.log_shrinkage

    def logp(self, x: Array) -> Array:
        standardized = linalg.matvec(self.precision_factor, x - self.mu)
        return linalg.log_det(self.precision_factor) - 0.5 * (standardized**2 + LOG_2PI).sum(
            axis=-1
        )

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        standardized = random.normal((*size, get_shape(self.mu)[-1], 1))
        return (self.mu + linalg.solve_upper(self.precision_factor, standardized)[..., 0],)

    def marginals(self) -> tuple[Marginal]:
        cov = self.cov
        return (marginal.build_normal(self.mu, np.sqrt(linalg.diagonal(cov)), lambda: cov),)


@dataclass(frozen=True, eq=False)
class DiagonalGaussian(Record):
    """Independent normals. Fewer rows than unknowns cost time linear in the unknowns.

    ``variance`` is the square of ``sigma``, and is given only if some of it may be zero.
    """

    mu: Array
    sigma: Array
    variance: Array | None = None

    @property
    def tau(self) -> Array:
        require_density(self)
        return linalg.make_diagonal_matrix(self.sigma**-2.0)

    @property
    def cov(self) -> Array:
        return linalg.make_diagonal_matrix(
            self.sigma**2 if self.variance is None else self.variance
        )

    def compute_loadings(self, A: Array) -> Array:
        return A.mT * self.sigma[..., None]

    def _is_wide(self, rows: Rows) -> bool:
        height, width = get_shape(rows.design)[-2:]
        return type(rows) is Rows and not is_symbolic(height, width) and height < width

    def _to_dense(self) -> Gaussian | FactoredGaussian:
        if self.variance is None:
            return Gaussian(self.mu, linalg.make_diagonal_matrix(1.0 / self.sigma))
        cov, perturbation = split_tensor(self.cov)
        loadings = linalg.make_diagonal_matrix(linalg.diagonal(cov) ** 0.5)
        return FactoredGaussian(self.mu, loadings, perturbation)

    def _condition_on_wide_rows(self, rows: Rows) -> UnderdeterminedGaussian:
        if self.variance is None or not is_symbolic(self.variance):
            return UnderdeterminedGaussian(self, rows)
        # The square root has no derivative at zero, and this term is lost to rounding elsewhere.
        sigma = (self.variance + linalg.MIN_VARIANCE) ** 0.5
        return UnderdeterminedGaussian(replace(self, sigma=sigma), rows)

    def update(self, rows: Rows) -> Gaussian | FactoredGaussian | UnderdeterminedGaussian:
        if self._is_wide(rows):
            return self._condition_on_wide_rows(rows)
        return self._to_dense().update(rows)

    def log_marginal(self, rows: Rows) -> Array:
        if self._is_wide(rows):
            return self._condition_on_wide_rows(rows).log_evidence
        return self._to_dense().log_marginal(rows)

    def logp(self, x: Array) -> Array:
        require_density(self)
        terms = ((x - self.mu) / self.sigma) ** 2 + LOG_2PI
        return -(0.5 * terms + get_namespace(self).log(self.sigma)).sum(axis=-1)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        return (self.mu + self.sigma * random.normal((*size, get_shape(self.mu)[-1])),)

    def marginals(self) -> tuple[Marginal]:
        return (marginal.build_normal(self.mu, self.sigma, lambda: self.cov),)


@dataclass(frozen=True, eq=False)
class UnderdeterminedGaussian(Record):
    """The posterior of independent normals given fewer rows than unknowns.

    The standardised unknowns and the noise form one standard normal vector. Conditioning projects
    it onto the orthogonal complement of ``basis``, at a cost linear in the number of unknowns.
    """

    prior: DiagonalGaussian
    rows: Rows

    @cached_property
    def _solution(self) -> tuple[Array, Array, Array]:
        design = self.rows.design
        loadings = self.prior.compute_loadings(design)
        # With the pivots in the identity, a tiny row of loadings keeps its relative accuracy.
        stacked = linalg.concatenate_matrices(linalg.identity_like(loadings), loadings, axis=-2)
        basis, factor = get_namespace(stacked).qr(stacked)
        height = get_shape(design)[-2]
        basis = linalg.concatenate_matrices(basis[..., height:, :], basis[..., :height, :], axis=-2)
        prior_residuals = self.rows.target - design @ self.prior.mu[..., None]
        return basis, linalg.solve_lower(factor.mT, prior_residuals), linalg.log_det(factor)

    @property
    def _width(self) -> int:
        return get_shape(self.rows.design)[-1]

    def _project(self, standardized: Array) -> Array:
        basis = self._solution[0]
        return standardized - basis @ (basis.mT @ standardized)

    @property
    def log_evidence(self) -> Array:
        _, whitened_residuals, log_det = self._solution
        return (
            _compute_whitened_logp(self.rows, (whitened_residuals**2).sum(axis=(-2, -1))) - log_det
        )

    @property
    def mu(self) -> Array:
        basis, whitened_residuals, _ = self._solution
        return (
            self.prior.mu + self.prior.sigma * (basis @ whitened_residuals)[..., : self._width, 0]
        )

    @property
    def tau(self) -> Array:
        return self.prior.tau + linalg.compute_gram(self.rows.design)

    @property
    def cov(self) -> Array:
        return linalg.compute_gram(self.compute_loadings(linalg.identity_like(self.prior.mu)))

    def compute_loadings(self, A: Array) -> Array:
        noise = get_namespace(A).zeros((get_shape(self.rows.design)[-2], get_shape(A)[-2]))
        return self._project(
            linalg.concatenate_matrices(self.prior.compute_loadings(A), noise, axis=-2)
        )

    def update(self, rows: Rows) -> Gaussian | FactoredGaussian | UnderdeterminedGaussian:
        return self.prior.update(self.rows + rows)

    def log_marginal(self, rows: Rows) -> Array:
        return self.prior.log_marginal(self.rows + rows) - self.log_evidence

    def logp(self, x: Array) -> Array:
        residuals = self.rows.target[..., 0] - linalg.matvec(self.rows.design, x)
        likelihood = _compute_whitened_logp(self.rows, (residuals**2).sum(axis=-1))
        return self.prior.logp(x) + likelihood - self.log_evidence

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        standardized = random.normal((*size, get_shape(self._solution[0])[-2], 1))
        return (self.mu + self.prior.sigma * self._project(standardized)[..., : self._width, 0],)

    def marginals(self) -> tuple[Marginal]:
        basis = self._solution[0]
        leverage = (basis[..., : self._width, :] ** 2).sum(axis=-1)
        variance_ratio = np.asarray(1.0 - leverage)
        # That difference cancels where a leverage is near 1. Leverages sum to less than the row
        # count, so recomputing that many of the largest by projection covers every such unknown.
        high_leverage = np.argsort(-leverage, axis=-1)[..., : basis.shape[-1]]
        unit_vectors = np.arange(basis.shape[-2])[:, None] == high_leverage[..., None, :]
        np.put_along_axis(
            variance_ratio,
            high_leverage,
            (self._project(unit_vectors * 1.0) ** 2).sum(axis=-2),
            axis=-1,
        )
        return (
            marginal.build_normal(
                self.mu, self.prior.sigma * np.sqrt(variance_ratio), lambda: self.cov
            ),
        )


@dataclass(frozen=True, eq=False)
class FactoredGaussian(Record):
    """A normal vector whose covariance, the Gram matrix of ``loadings``, may be singular.

    An update transforms the loadings, so the covariance stays positive semidefinite, as in
    Kaminski, Bryson and Schmidt (1971), "Discrete square root filtering". Derivatives with
    respect to a tensor's covariance pass through ``perturbation``: see `split_tensor`.
    """

    mu: Array
    loadings: Array
    perturbation: Array | None = None

    @classmethod
    def from_cov(cls, mu: Array, cov: Array) -> Self:
        cov, perturbation = split_tensor(cov)
        return cls(mu, linalg.factor_semidefinite(cov).mT, perturbation)

    @property
    def cov(self) -> Array:
        cov = linalg.compute_gram(self.loadings)
        return cov if self.perturbation is None else cov + self.perturbation

    @property
    def tau(self) -> Array:
        require_density(self)
        return linalg.invert(self.cov)

    def compute_loadings(self, A: Array) -> Array:
        return self.loadings @ A.mT

    def _build_posterior(
        self,
        loadings: Array,
        logp: Array,
        shifts: Array,
        scatter: Array,
        perturbation: Array | None,
    ) -> tuple[FactoredGaussian, Array]:
        """Return the posterior and the log marginal. See `propagate_perturbation`."""
        mu = self.mu + shifts[..., 0]
        if perturbation is None:
            return FactoredGaussian(mu, loadings), logp
        mu_change, cov_change, logp_change = propagate_perturbation(perturbation, shifts, scatter)
        return FactoredGaussian(mu + mu_change, loadings, cov_change), logp + logp_change

    def _build_targets(self, design: Array, target: Array) -> Array:
        """Return the residuals, followed by the columns of ``design`` if the prior is perturbed."""
        residuals = target - design @ self.mu[..., None]
        if self.perturbation is None:
            return residuals
        return linalg.concatenate_matrices(residuals, design, axis=-1)

    def condition_on_raw_rows(
        self, design: Array, target: Array, noise_cov: Array
    ) -> tuple[FactoredGaussian, Array]:
        """Return the posterior and the log marginal, by projection as `UnderdeterminedGaussian`."""
        noise = FactoredGaussian.from_cov(target[..., 0], noise_cov)
        stacked = linalg.concatenate_matrices(
            self.compute_loadings(design), noise.loadings, axis=-2
        )
        basis, factor = get_namespace(stacked).qr(stacked)
        factor = self._require_regular(factor, design, stop_gradient(noise_cov))
        targets, perturbation = self._build_targets(design, target), self.perturbation
        if noise.perturbation is not None:
            # The noise is a further unknown, whose design is the identity.
            if perturbation is None:
                perturbation = 0.0 * linalg.identity_like(design)
                targets = linalg.concatenate_matrices(targets, design, axis=-1)
            targets = linalg.concatenate_matrices(targets, linalg.identity_like(noise_cov), axis=-1)
            perturbation = linalg.make_block_diagonal(perturbation, noise.perturbation)
        scores = linalg.solve_lower(factor.mT, targets)
        logp = -0.5 * (scores[..., 0] ** 2 + LOG_2PI).sum(axis=-1) - linalg.log_det(factor)
        zeros = get_namespace(self, design).zeros(get_shape(design)[-2:])
        loadings = linalg.concatenate_matrices(self.loadings, zeros, axis=-2)
        explained = basis.mT @ loadings
        projected = loadings - basis @ explained
        if not is_symbolic(projected):
            # An unknown that the rows determine has only rounding error left.
            variance, prior_variance = ((x**2).sum(axis=-2) for x in (projected, loadings))
            is_uncertain = variance > linalg.SEMIDEFINITE_RTOL**2 * prior_variance
            projected = projected * is_uncertain[..., None, :]
        shifts, scatter = explained.mT @ scores, linalg.compute_gram(scores)
        return self._build_posterior(projected, logp, shifts, scatter, perturbation)

    def _require_regular(self, factor: Array, design: Array, noise_cov: Array) -> Array:
        """Reject rows that earlier rows and the prior determine. In a tensor they give NaN."""
        rtol = 4 * linalg.SEMIDEFINITE_RTOL * sum(get_shape(design)[-2:])
        xp = get_namespace(factor)
        noise_variance = linalg.diagonal(noise_cov)
        noise_pivots = linalg.diagonal(linalg.compute_inflated_cholesky(noise_cov)[0]) ** 2
        has_noise = (noise_variance > linalg.MIN_VARIANCE) & (noise_pivots > rtol * noise_variance)
        variance_bound = ((xp.abs(self.loadings) @ xp.abs(design).mT) ** 2).sum(
            axis=-2
        ) + noise_variance
        is_zero, identity = xp.abs(linalg.diagonal(factor)) <= 0, linalg.identity_like(factor)
        whitening = linalg.solve_lower(factor.mT + is_zero[..., None] * identity, identity)
        amplification = (whitening**2 * variance_bound[..., None, :]).sum(axis=-1)
        is_regular = (has_noise | (~is_zero & (rtol * amplification < 1))).all(axis=-1)
        if not is_symbolic(is_regular) and not is_regular.all():
            raise ValueError(
                "y has no density, because A @ cov @ A.T + noise_cov is singular: the prior and "
                "the other observations determine an observation that has no noise"
            )
        return xp.where(is_regular[..., None, None], factor, np.nan)

    def _condition(self, rows: Rows) -> tuple[FactoredGaussian, Array]:
        if isinstance(rows, MixedRows):
            return _condition_on_mixed_rows(self, rows)
        # The unknowns are ``mu + loadings.T @ z``, for a standard normal ``z``.
        identity = linalg.identity_like(self.loadings.mT)
        targets = self._build_targets(rows.design, rows.target)
        standardized = Rows(rows.n, self.compute_loadings(rows.design).mT, targets)
        shape = get_shape(self.loadings)[-2], get_shape(targets)[-1]
        solution = solve_least_squares(get_namespace(shape).zeros(shape), identity, standardized)
        return self._build_posterior(
            linalg.solve_lower(solution.precision_factor.mT, self.loadings),
            _compute_whitened_logp(rows, solution.scatter[..., 0, 0]) - solution.log_shrinkage,
            self.loadings.mT @ solution.coefficients,
            solution.scatter,
            self.perturbation,
        )

    def update(self, rows: Rows) -> FactoredGaussian:
        return self._condition(rows)[0]

    def log_marginal(self, rows: Rows) -> Array:
        return self._condition(rows)[1]

    def logp(self, x: Array) -> Array:
        require_density(self)
        return Gaussian(self.mu, linalg.compute_precision_factor(self.cov)).logp(x)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        standardized = random.normal((*size, get_shape(self.loadings)[-2]))
        return (self.mu + linalg.matvec(self.loadings.mT, standardized),)

    def marginals(self) -> tuple[Marginal]:
        sd = np.sqrt((self.loadings**2).sum(axis=-2))
        return (marginal.build_normal(self.mu, sd, lambda: self.cov),)


def _condition_on_mixed_rows(prior: Any, rows: MixedRows) -> tuple[FactoredGaussian, Array]:
    """Return the posterior and the log marginal: of the whitened rows, then of the raw ones."""
    height, logp = get_shape(rows.design)[-2], rows.constant
    if is_symbolic(height) or height:
        prior, logp = prior.update(rows.whitened), prior.log_marginal(rows.whitened)
    if not isinstance(prior, FactoredGaussian):
        prior = FactoredGaussian(prior.mu, prior.compute_loadings(linalg.identity_like(prior.mu)))
    posterior, raw_logp = prior.condition_on_raw_rows(
        rows.raw_design, rows.raw_target, rows.noise_cov
    )
    return posterior, logp + raw_logp


def compute_mapped_cov(distribution: Any, A: Array) -> Array:
    """Return the covariance of ``A @ x``, where ``x`` has a Gaussian ``distribution``."""
    if isinstance(distribution, DiagonalGaussian) and distribution.variance is not None:
        return (A * distribution.variance) @ A.mT
    cov = linalg.compute_gram(distribution.compute_loadings(A))
    if isinstance(distribution, FactoredGaussian) and distribution.perturbation is not None:
        return cov + A @ distribution.perturbation @ A.mT
    return cov


def require_density(distribution: Any) -> None:
    """Raise `ValueError` if ``distribution`` is a numeric Gaussian with a singular covariance."""
    match distribution:
        case FactoredGaussian(_, scale) | DiagonalGaussian(_, scale, np.ndarray()):
            if not is_symbolic(scale):
                raise ValueError(
                    "cov is singular, so x has no density and no precision; use mu, cov or draw"
                )
