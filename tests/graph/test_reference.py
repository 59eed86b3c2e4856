"""The reference log density against SciPy and PyMC's own evaluation."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.reference import compute_reference_logp
from pymc_conjugate.graph.reference_rows import CHUNK_ELEMENTS
from tests.pairs.cases import PYTHON_MODE

pytestmark = pytest.mark.usefixtures("disable_compilation")

ROW_COUNT = 2 * CHUNK_ELEMENTS + 1
# Each maps a parameter in (0, 1) to the arguments of the distribution.
SCALAR_DISTRIBUTIONS = {
    "Normal": lambda x: {"mu": [[1.0], [2.0]], "sigma": x},
    "HalfNormal": lambda x: {"sigma": x},
    "LogNormal": lambda x: {"mu": 0.5, "sigma": x},
    "Gamma": lambda x: {"alpha": x, "beta": 2},
    "InverseGamma": lambda x: {"alpha": 3, "beta": x},
    "Exponential": lambda x: {"lam": x},
    "Beta": lambda x: {"alpha": x, "beta": 2},
    "Uniform": lambda x: {"lower": 0, "upper": 5 * x},
    "StudentT": lambda x: {"nu": 4, "sigma": x},
    "Cauchy": lambda x: {"alpha": 0, "beta": x},
    "Laplace": lambda x: {"mu": 0, "b": x},
    "Pareto": lambda x: {"alpha": x, "m": 0.5},
    "VonMises": lambda x: {"mu": 0, "kappa": x},
    "TruncatedNormal": lambda x: {"mu": 0, "sigma": 2, "lower": 0, "upper": 5 * x},
    "Triangular": lambda x: {"lower": 0, "c": x, "upper": 2},
    "Bernoulli": lambda x: {"p": x},
    "Binomial": lambda x: {"n": 7, "p": x},
    "BetaBinomial": lambda x: {"n": 7, "alpha": x, "beta": 2},
    "Poisson": lambda x: {"mu": x},
    "Geometric": lambda x: {"p": x},
    "NegativeBinomial": lambda x: {"n": 3, "p": x},
}


def compute_logp(model, values):
    (term,) = model.observed_RVs
    return compute_reference_logp(ModelGraph(model), [term], {model["x"]: values}).logp


@pytest.mark.parametrize("name", SCALAR_DISTRIBUTIONS)
def test_scalar_distribution_matches_pymc(name):
    """The last point has one invalid parameter."""
    distribution, get_arguments = getattr(pm, name), SCALAR_DISTRIBUTIONS[name]
    values = np.array([[0.3, 0.6, 0.9], [0.8, 0.25, 0.4], [0.5, -0.5, 0.5]])
    data = np.full((2, 3), 1 if issubclass(distribution, pm.Discrete) else 0.7)
    with pm.Model() as model:
        y = distribution("y", **get_arguments(pm.Flat("x", shape=3)), observed=data)
    compute_expected = model.compile_fn(model.logp([y]), mode=PYTHON_MODE)
    expected = [compute_expected({"x": x}) for x in values[:2]]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(compute_logp(model, values), [*expected, -np.inf], rtol=1e-12)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.sampled_from(["int8", "int64", "uint8", "uint64"]),
    st.sampled_from([1, 5, 100]),
    st.sampled_from([0.0, 3.0, 1e5]),
    st.sampled_from([None, "int64", "float64"]),
)
def test_grouped_rows_match_scipy(index_dtype, group_count, mean_count, exposure_dtype):
    rng = np.random.default_rng(0)
    lowest_index = -group_count if index_dtype.startswith("int") else 0
    index = rng.integers(lowest_index, group_count, ROW_COUNT, dtype=index_dtype)
    counts, rates = rng.poisson(mean_count, ROW_COUNT), rng.gamma(2, size=(3, group_count))
    exposure = rng.uniform(1, 4, ROW_COUNT).astype(exposure_dtype) if exposure_dtype else 2
    with pm.Model() as model:
        rate = pm.Deterministic("rate", pm.Flat("x", shape=group_count)[index])
        pm.Poisson("y", rate * exposure, observed=pm.Data("counts", counts))
    expected = stats.poisson.logpmf(counts, rates[:, index] * exposure).sum(axis=1)
    np.testing.assert_allclose(compute_logp(model, rates), expected, rtol=1e-11)


def test_variable_that_is_both_indexed_and_elementwise_is_not_sliced():
    rng = np.random.default_rng(0)
    order, data = rng.permutation(ROW_COUNT), rng.normal(size=ROW_COUNT)
    values = rng.normal(size=(2, ROW_COUNT))
    with pm.Model() as model:
        x = pm.Flat("x", shape=ROW_COUNT)
        pm.Normal("y", x[order] + x, observed=data)
    expected = stats.norm.logpdf(data, values[:, order] + values).sum(axis=1)
    np.testing.assert_allclose(compute_logp(model, values), expected, rtol=1e-12)


def test_grouped_vector_parameters_match_numpy():
    rng = np.random.default_rng(0)
    index, labels = rng.integers(4, size=ROW_COUNT), rng.integers(3, size=ROW_COUNT)
    values = rng.dirichlet(np.ones(3), (2, 4))
    with pm.Model() as model:
        pm.Categorical("y", pm.Flat("x", shape=(4, 3))[index], observed=labels)
    expected = np.log(values[:, index, labels]).sum(axis=1)
    np.testing.assert_allclose(compute_logp(model, values), expected, rtol=1e-12)


def test_matrix_of_observations_matches_scipy():
    rng = np.random.default_rng(0)
    data, values = rng.normal(size=(ROW_COUNT, 2)), rng.normal(size=(3, 2))
    with pm.Model() as model:
        pm.MvNormal("y", pm.Flat("x", shape=2), [[2, 1], [1, 3]], observed=data)
    expected = [stats.multivariate_normal(x, [[2, 1], [1, 3]]).logpdf(data).sum() for x in values]
    np.testing.assert_allclose(compute_logp(model, values), expected, rtol=1e-12)


def test_custom_density_that_combines_rows_is_not_split():
    data = np.random.default_rng(0).normal(size=ROW_COUNT)
    with pm.Model() as model:
        pm.CustomDist("y", pm.Flat("x"), logp=lambda y, x: x * y / y.max(), observed=data)
    np.testing.assert_allclose(compute_logp(model, np.array([2.0])), 2 * data.sum() / data.max())


@pytest.mark.parametrize("row_count", [3, ROW_COUNT])
def test_one_observation_outside_the_support_is_detected(row_count):
    counts = np.append(np.ones(row_count - 1, int), -1)
    with pm.Model() as model:
        pm.Poisson("y", pm.Flat("x"), observed=counts)
    assert compute_logp(model, np.array([2.0])) == -np.inf


@pytest.mark.parametrize("row_count", [3, ROW_COUNT])
@pytest.mark.parametrize("wrong_length", [1, 2])
def test_data_of_the_wrong_length_are_rejected(row_count, wrong_length):
    with pm.Model() as model:
        sigma = pm.Data("sigma", np.ones(row_count))
        pm.Normal("y", pm.Flat("x"), sigma, observed=np.zeros(row_count))
        pm.set_data({"sigma": np.ones(wrong_length)})
    with pytest.raises(UnsupportedGraphError, match="broadcast"):
        compute_logp(model, np.array([2.0]))
