"""The collapsed density in batches, against SciPy."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.partition import partition_model
from pymc_conjugate.graph.model_graph import ModelGraph


@pytest.mark.parametrize("group_count", [1, 5, 200])
def test_shared_beta_layer_matches_the_beta_binomial(group_count):
    """The counts repeat, and each batch has shapes on both sides of Stirling's threshold."""
    rng = np.random.default_rng(0)
    trials = rng.integers(0, 30, group_count)
    successes = rng.binomial(trials, 0.3)
    with pm.Model() as model:
        shapes = pm.LogNormal("shapes", 0, 2, shape=2)
        p = pm.Beta("p", shapes[0], shapes[1], shape=group_count)
        pm.Binomial("successes", trials, p, observed=successes)
    vectors = rng.uniform(-5, 9, (40, 2))
    marginal = stats.betabinom(trials, *np.exp(vectors.T[..., None]))
    expected = marginal.logpmf(successes).sum(axis=1) + stats.norm(0, 2).logpdf(vectors).sum(axis=1)
    actual = CollapsedDensity(partition_model(ModelGraph(model)))(vectors)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
