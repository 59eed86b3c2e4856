"""A prior with a sparse precision needs only a subclass of `GaussianTerm`."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.sparse import eye_array

from pymc_conjugate.blocks.gaussian.design import build_design
from pymc_conjugate.blocks.gaussian.system import System
from pymc_conjugate.blocks.gaussian.terms import GaussianTerm, build_gaussian_term
from pymc_conjugate.dependence.affine import SparseAffineMap
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph

pytestmark = pytest.mark.usefixtures("disable_compilation")


def test_autoregressive_prior():
    data = np.random.default_rng(0).normal(size=30)
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma")
        x = pm.Flat("x", shape=30)
        y = pm.Normal("y", x, 0.5, observed=data)

    class AutoregressiveTerm(GaussianTerm):
        def whiten(self, builder, deviation):
            lagged = SparseAffineMap(
                deviation.shape, -eye_array(30, k=-1, format="csr") @ deviation.matrix
            )
            innovations = builder.add(deviation, builder.multiply(lagged, builder.indexer(rho)))
            return super().whiten(builder, innovations)

    graph = ModelGraph(model)
    indexer = ExpressionIndexer(graph)
    terms = [AutoregressiveTerm(x, x, sigma=sigma), build_gaussian_term(graph, y)]
    system = System(indexer, build_design(indexer, terms, [x]))
    values = {rho: np.array([0.8, -0.3]), sigma: np.array([0.4, 2.0])}
    solution = system.solve(EvaluationContext(graph, values))

    expected = []
    for coefficient, scale in zip(*values.values(), strict=True):
        factor = scale * np.linalg.inv(np.eye(30) - coefficient * np.eye(30, k=-1))
        expected.append(
            stats.multivariate_normal(cov=factor @ factor.T + np.eye(30) / 4).logpdf(data)
        )
    assert_allclose(solution.log_scale - solution.factor.residual[:, 0, 0, 0] / 2, expected)
    assert system.ordering.levels
