"""Grouped sums and maxima, against a dense membership matrix."""

import numpy as np
import pytest

from pymc_conjugate.formulas.scatter import Scatter


def assert_broadcast_close(actual, expected):
    np.testing.assert_allclose(np.broadcast_to(actual, expected.shape), expected)


@pytest.mark.parametrize("group_count", [1, 4, 9])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("kind", ["shared", "batched", "weighted"])
def test_sum_and_max_match_dense_reductions(group_count, batch_size, kind):
    rng = np.random.default_rng(0)
    index = rng.integers(group_count, size=(3 if kind == "batched" else 1, 6))
    weights = np.array([0, 0.5, 2, 1, 0, 3]) if kind == "weighted" else None
    values = rng.random((batch_size, 6, 2))
    membership = (index[:, None] == np.arange(group_count)[:, None]) * (
        1.0 if weights is None else weights
    )
    scatter, scalars = Scatter(index, (6,), group_count, weights), values[..., 0]
    assert_broadcast_close(scatter.sum(values, 1), membership @ values)
    assert_broadcast_close(scatter.sum(scalars), (membership @ values)[..., 0])
    assert_broadcast_close(scatter.sum(2.0), 2.0 * membership.sum(axis=-1))
    assert_broadcast_close(scatter.max(scalars), ((membership > 0) * scalars[:, None]).max(axis=-1))
