"""Sparse rows that are affine in the coordinates and polynomial in some scalar factors.

A *feature* is one coordinate, or the constant 1, times a product of *scalar factors*. The factors
carry all dependence on hyperparameters, so the matrix that multiplies the features is constant.
They have shape (factor, batch), and factor 0 is always 1.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array
from pymc_conjugate.gaussian.sparse import (
    build_csr,
    multiply_sparse,
)

NO_COORDINATE = -1
"""The coordinate of a feature that is a product of scalar factors alone."""


class FeatureRows(NamedTuple):
    """The rows of ``matrix @ features``.

    Attributes
    ----------
    matrix : csr_array of shape (row, feature)
    coordinate : ndarray of shape (feature,)
        Each feature's coordinate, or `NO_COORDINATE`.
    factor_indices : ndarray of shape (feature, degree)
        Each feature's scalar factors, padded with 0.
    """

    matrix: csr_array
    coordinate: np.ndarray
    factor_indices: np.ndarray

    def drop_unused_features(self) -> FeatureRows:
        """Return the same rows over only the features that have a stored entry."""
        used, column = np.unique(self.matrix.indices, return_inverse=True)
        matrix = build_csr(self.matrix.data.copy(), column, self.matrix.indptr.copy(), len(used))
        return FeatureRows(matrix, self.coordinate[used], self.factor_indices[used])

    def evaluate(self, coordinates: np.ndarray, scalar_factors: np.ndarray) -> np.ndarray:
        """Return values of shape (row, batch) at ``coordinates`` of shape (coordinate, batch)."""
        if len(coordinates):
            features = coordinates[self.coordinate]
            features[self.coordinate == NO_COORDINATE] = 1.0
        else:
            features = np.ones((len(self.coordinate), coordinates.shape[-1]))
        if self.factor_indices.any():
            features *= multiply_scalar_factors(scalar_factors, self.factor_indices)
        return np.asarray(multiply_sparse(self.matrix, features))

    def compute_loadings(
        self, scalar_factors: np.ndarray, output_count: int, size: int
    ) -> csr_array:
        """Return each row's coefficients on the ``size`` coordinates of its output.

        They are evaluated at the first point of ``scalar_factors``.
        """
        products = multiply_scalar_factors(scalar_factors[:, :1], self.factor_indices)[:, 0]
        weights = np.where(self.coordinate == NO_COORDINATE, 0.0, products)
        node = np.maximum(self.coordinate, 0) // output_count
        return self.matrix @ build_csr(weights, node, np.arange(len(weights) + 1), size)


def multiply_scalar_factors(scalar_factors: Array, factor_indices: np.ndarray) -> Array:
    """Return the product of the factors in each row of ``factor_indices``, as (row, batch)."""
    product = scalar_factors[factor_indices[:, 0]]
    for column in factor_indices.T[1:]:
        if column.any():
            product = product * scalar_factors[column]
    return product
