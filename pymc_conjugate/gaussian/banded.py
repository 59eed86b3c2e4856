"""Cholesky factors of a batch of sparse matrices that share a pattern, in band storage.

Cuthill, E. and McKee, J. (1969). Reducing the bandwidth of sparse symmetric matrices. Proceedings
of the 24th National Conference of the ACM.
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.sparse import csr_array, eye_array


class Band(NamedTuple):
    """The lower triangle of a symmetric pattern, in an order that gives it a narrow band.

    Attributes
    ----------
    order : ndarray
        The original index of each row of the permuted matrix.
    row, column : ndarray
        The indices of each entry in the permuted matrix.
    width : int
        The number of diagonals in the lower triangle.
    """

    order: np.ndarray
    row: np.ndarray
    column: np.ndarray
    width: int

    @property
    def original_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each entry in the original matrix."""
        return self.order[self.row], self.order[self.column]

    def factorize(self, entries: np.ndarray) -> np.ndarray:
        """Map (batch, entry) to lower factors, with ``L[j + i, j]`` at ``[:, j, i]``.

        The factor of a matrix that is not positive definite is NaN.
        """
        factors = np.zeros((len(entries), len(self.order), self.width))
        flat_indices = self.column * (self.width - 1) + self.row
        for factor, values in zip(factors, entries, strict=True):
            factor.ravel()[flat_indices] = values
            if scipy.linalg.lapack.dpbtrf(factor.T, lower=True, overwrite_ab=True)[1]:
                factor[:] = np.nan
        return factors


def find_band(pattern: csr_array) -> Band:
    """Return the band of the nonzero entries of ``pattern``, their transposes and the diagonal."""
    pattern = csr_array(abs(pattern) + abs(pattern.T) + eye_array(pattern.shape[0]))
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(pattern, symmetric_mode=True)
    entries = scipy.sparse.tril(pattern[order][:, order], format="coo")
    row, column = entries.row.astype(np.intp), entries.col.astype(np.intp)
    return Band(order.astype(np.intp), row, column, int((row - column).max()) + 1)


def solve_banded(factors: np.ndarray, rhs: np.ndarray, *, transpose: bool = False) -> np.ndarray:
    """Solve with each ``L`` or its transpose, for ``rhs`` of shape (batch, column, row).

    A single factor applies to the whole batch. ``rhs`` may be overwritten.
    """
    rhs = np.ascontiguousarray(rhs)
    for factor, x in zip(factors, rhs.reshape(len(factors), -1, rhs.shape[2]), strict=True):
        scipy.linalg.lapack.dtbtrs(factor.T, x.T, "L", "T" if transpose else "N", overwrite_b=True)
    return rhs


def multiply_transposed(factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Multiply by the transpose of each ``L``, with the axes of `solve_banded`."""
    width = factors.shape[2]
    padded = np.pad(x, [(0, 0), (0, 0), (0, width - 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, width, axis=2)
    return np.vecdot(windows, factors[:, None])
