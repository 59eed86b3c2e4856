"""The batched functions of the NumPy namespace, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special

from pymc_conjugate.arrays import NUMPY


@pytest.mark.parametrize("size", [1, 2, 7, 33])
@pytest.mark.parametrize("batch_shape", [(4,), (70,), (3, 20)])
def test_cholesky_is_nan_only_for_matrices_that_are_not_positive_definite(size, batch_shape):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(np.prod(batch_shape), size, size + 3))
    matrices = rows @ rows.mT
    expected = np.array([linalg.cholesky(x, lower=True) for x in matrices])
    matrices[0, 0, 0], matrices[1, -1, -1], matrices[2], expected[:3] = -1.0, -1.0, 0.0, np.nan
    actual = NUMPY.cholesky(matrices.reshape(*batch_shape, size, size))
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-11)


@given(st.floats(-1e300, 1e300), st.floats())
def test_xlogy_matches_scipy_at_any_element(x, element):
    y = np.append(np.linspace(0.5, 2, 1000), element)
    np.testing.assert_allclose(NUMPY.xlogy(x, y), special.xlogy(x, y), rtol=1e-14, atol=1e-300)
