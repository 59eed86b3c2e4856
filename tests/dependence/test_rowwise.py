"""Row programs, against SciPy's densities."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pymc_conjugate.collapsed.latent.model import LatentModel
from pymc_conjugate.collapsed.latent.structure import find_latent_structure
from pymc_conjugate.graph.model_graph import ModelGraph


def build_latent_model(declare_likelihood):
    with pm.Model() as model:
        declare_likelihood(pm.Normal("predictor", shape=1))
    return LatentModel(find_latent_structure(ModelGraph(model), ()))


@pytest.fixture(scope="module")
def logistic_model():
    return build_latent_model(lambda x: pm.Bernoulli("y", logit_p=x, observed=[0]))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(-720, 0), st.floats(0, 720))
def test_logistic_rows_keep_their_relative_accuracy(logistic_model, lower, upper):
    predictor = np.linspace(lower, upper, 2000)[None]
    actual = logistic_model.compute_row_densities(predictor, np.zeros((0, 1)))
    np.testing.assert_allclose(actual, special.log_expit(-predictor), rtol=1e-14, atol=1e-300)


def test_branches_on_parameters_are_resolved_for_each_batch():
    def declare_likelihood(x):
        degrees = pm.HalfNormal("degrees")
        student = pm.logp(pm.StudentT.dist(degrees, x), 0.3)
        pm.Potential("y", pm.math.switch(degrees > 5, pm.logp(pm.Normal.dist(x), 0.3), student))

    model = build_latent_model(declare_likelihood)
    for degrees in np.array([[2.0, 3.0], [6.0, 9.0], [2.0, 9.0], [4.0, 1.0]]):
        hyperparameters = model.evaluate_hyperparameters(np.log(degrees)[:, None])
        x = np.array([[-1.0, 2.0]])
        predictor = model.predictor.evaluate(x, hyperparameters.scalar_factors)
        actual = model.compute_row_densities(predictor, hyperparameters.row_parameters)
        expected = np.where(degrees > 5, stats.norm.logpdf(0.3, x), stats.t.logpdf(0.3, degrees, x))
        np.testing.assert_allclose(actual, expected)
