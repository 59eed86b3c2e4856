"""Conditionals and marginals of a partitioned Gaussian (PRML 2.73-2.98)."""

from dataclasses import dataclass

import numpy as np

from pymc_conjugate.arrays import Array, Record
from pymc_conjugate.formulas import linalg


@dataclass(frozen=True, eq=False)
class GaussianParameters(Record):
    """The parameters of a multivariate normal distribution, or of a batch of them.

    Attributes
    ----------
    mu : array of shape (..., d)
        The mean.
    matrix : array of shape (..., d, d)
        The covariance or the precision, whichever was given. `cov` and `tau` convert on access.
    is_precision : bool
        Whether ``matrix`` is the precision.
    """

    mu: Array
    matrix: Array
    is_precision: bool = False

    @property
    def cov(self) -> Array:
        """The covariance matrix, of shape (..., d, d)."""
        return linalg.invert(self.matrix) if self.is_precision else self.matrix

    @property
    def tau(self) -> Array:
        """The precision matrix, of shape (..., d, d)."""
        return self.matrix if self.is_precision else linalg.invert(self.matrix)

    def _get_block(self, rows: np.ndarray, columns: np.ndarray) -> Array:
        return self.matrix[..., rows, :][..., :, columns]

    def _compute_schur_complement(
        self, kept: np.ndarray, eliminated: np.ndarray
    ) -> tuple[Array, Array, Array]:
        """The Schur complement, and the factors that formed it."""
        factor = linalg.cholesky(self._get_block(eliminated, eliminated))
        cross_factor = linalg.solve_lower(factor, self._get_block(eliminated, kept))
        return self._get_block(kept, kept) - linalg.compute_gram(cross_factor), factor, cross_factor

    def marginal(self, kept: np.ndarray, eliminated: np.ndarray) -> GaussianParameters:
        needs_schur_complement = self.is_precision and len(eliminated)
        matrix = (
            self._compute_schur_complement(kept, eliminated)[0]
            if needs_schur_complement
            else self._get_block(kept, kept)
        )
        return GaussianParameters(self.mu[..., kept], matrix, self.is_precision)

    def conditional(self, kept: np.ndarray, given: np.ndarray, values: Array) -> GaussianParameters:
        if not len(given):
            return self.marginal(kept, given)
        deviation = (values - self.mu[..., given])[..., None]
        if self.is_precision:
            matrix = self._get_block(kept, kept)
            factor = linalg.cholesky(matrix)
            whitened = linalg.solve_lower(factor, self._get_block(kept, given) @ deviation)
            shift = -linalg.solve_upper(factor.mT, whitened)
        else:
            matrix, factor, cross_factor = self._compute_schur_complement(kept, given)
            shift = cross_factor.mT @ linalg.solve_lower(factor, deviation)
        return GaussianParameters(self.mu[..., kept] + shift[..., 0], matrix, self.is_precision)
