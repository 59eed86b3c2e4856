"""Draws are tested against the support of their variable."""

import numpy as np
import pymc as pm
import pytest

from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.support import is_outside_support


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("total", "expected"), [(1.0, False), (0.5, True)])
def test_simplex_of_any_size(size, total, expected):
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(size))
    point = EvaluationContext(ModelGraph(model), {weights: np.full((5, size), total / size)})
    assert is_outside_support(point, weights) == expected
