"""The distributions that PyMC lacks, against SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from pymc.logprob.utils import ParameterValueError
from scipy import stats

from pymc_conjugate import distributions
from tests.pairs.cases import (
    M2,
    PYTHON_MODE,
    S,
    T,
    assert_close,
    assert_moments,
    compile_function,
    inv,
)

pytestmark = pytest.mark.usefixtures("disable_compilation")

parametrize_wisharts = pytest.mark.parametrize(
    ("family", "reference"),
    [(distributions.Wishart, stats.wishart), (distributions.InverseWishart, stats.invwishart)],
)


def evaluate_graph(graph):
    return compile_function([], graph)()


@parametrize_wisharts
def test_logp_with_fractional_and_batched_nu(family, reference):
    actual = evaluate_graph(pm.logp(family.dist([1.5, 4.5], S), T))
    assert_close(actual, [reference(nu, S).logpdf(T) for nu in (1.5, 4.5)])
    outside = np.array([[[1, 2], [2, 1.0]], [[1, 0.5], [0, 1]]])
    assert np.all(evaluate_graph(pm.logp(family.dist(4.5, S), outside)) == -np.inf)


@parametrize_wisharts
def test_draws(family, reference):
    draws = pm.draw(family.dist([12.5, 20.5], S, size=(8000, 2)), random_seed=0, mode=PYTHON_MODE)
    for member, nu in enumerate([12.5, 20.5]):
        expected_distribution = reference(nu, S)
        assert_moments(
            draws[:, member], expected_distribution.mean(), np.sqrt(expected_distribution.var())
        )


@parametrize_wisharts
def test_shapes_and_support_point(family, reference):
    nus = [4.5, 9.0]
    centre = "mean" if reference is stats.wishart else "mode"
    expected = np.array([getattr(reference(nu, S), centre)() for nu in nus])
    assert_close(evaluate_graph(support_point(family.dist(nus, S))), expected)
    resized = pm.distributions.shape_utils.change_dist_size(family.dist(nus, S), 3, expand=True)
    assert_close(evaluate_graph(support_point(resized)), np.stack([expected] * 3))
    with pm.Model(coords={"group": range(3), "a": range(2), "b": range(2)}):
        labelled = family("x", 4.5, pm.Data("scale", S), dims=("group", "a", "b"))
    assert pm.draw(labelled, mode=PYTHON_MODE).shape == (3, 2, 2)


@parametrize_wisharts
def test_transformed_density_has_the_right_jacobian(family, reference):
    with pm.Model() as model:
        x = family("x", 4.5, S)
    (free,) = model.value_vars
    matrix = model.rvs_to_transforms[x].backward(free, *x.owner.inputs)
    function = compile_function([free], [matrix, model.logp(), model.dlogp()], "FAST_COMPILE")
    point = np.array([0.3, -0.7, 0.1])
    matrix, logp, gradient = function(point)
    steps = [(function(point + h), function(point - h)) for h in 1e-6 * np.eye(3)]
    jacobian = [(up[0] - down[0])[np.tril_indices(2)] / 2e-6 for up, down in steps]
    assert_close(logp, reference(4.5, S).logpdf(matrix) + np.linalg.slogdet(jacobian)[1], 1e-7)
    assert_close(gradient, [(up[1] - down[1]) / 2e-6 for up, down in steps], 1e-6)


@parametrize_wisharts
def test_invalid_parameters(family, reference):
    with pytest.raises(ValueError, match=r"nu is 0\.5"):
        family.dist(0.5, S)
    with pytest.raises(ValueError, match="symmetric positive definite"):
        family.dist(3, -S)
    with pytest.raises(ParameterValueError):
        evaluate_graph(pm.logp(family.dist(pt.constant(0.5), S), T))
    with pm.Model() as model:
        family("x", pm.Normal("nu"), pm.Normal("s") * S, observed=T)
    logp = model.compile_logp()
    assert np.isfinite(logp({"nu": 3.0, "s": 1.0}))
    assert logp({"nu": 0.5, "s": 1.0}) == logp({"nu": 3.0, "s": -1.0}) == -np.inf


def test_normal_gamma():
    mu, tau = np.array([0.2, 1.0]), np.array([0.7, 2.0])
    actual = distributions.NormalGamma.logp((mu, tau), 0.5, 2, [3, 4], 5)
    expected = stats.gamma([3, 4], scale=0.2).logpdf(tau)
    assert_close(evaluate_graph(actual), expected + stats.norm(0.5, (2 * tau) ** -0.5).logpdf(mu))
    joint = distributions.NormalGamma.dist(0.5, 2, 3, 5, size=8000)
    mu, tau = pm.draw(list(joint), random_seed=0, mode=PYTHON_MODE)
    assert_moments(tau, 0.6, np.sqrt(3) / 5)
    assert_moments((mu - 0.5) * np.sqrt(2 * tau), 0.0, 1.0)


def test_normal_wishart():
    actual = distributions.NormalWishart.logp(([1.0, 2.0], T), M2, 2, [2.5, 4.5], S)
    mean = stats.multivariate_normal(M2, inv(2 * T)).logpdf([1, 2])
    assert_close(
        evaluate_graph(actual), [stats.wishart(nu, S).logpdf(T) + mean for nu in (2.5, 4.5)]
    )
    joint = distributions.NormalWishart.dist(M2, 2, 2.5, S, size=4000)
    mu, tau = pm.draw(list(joint), random_seed=0, mode=PYTHON_MODE)
    assert_moments(tau, 2.5 * S, np.sqrt(stats.wishart(2.5, S).var()))
    assert_moments(np.einsum("ni,nij,nj->n", mu - M2, 2 * tau, mu - M2), 2.0, 2.0)


def test_joint_priors_in_a_model():
    with pm.Model(coords={"group": range(3), "a": range(2), "b": range(2)}) as model:
        distributions.NormalGamma(("m", "t"), 0.5, 2, 3, 5, dims=("group", "group"))
        dims = (("group", "a"), ("group", "a", "b"))
        distributions.NormalWishart(("M", "T"), M2, 2, 2.5, S, dims=dims)
    point = model.initial_point()
    assert_close(point["m"], np.full(3, 0.5))
    assert_close(point["t_log__"], np.full(3, np.log(0.6)))
    assert_close(point["M"], np.stack([M2] * 3))
    assert point[model.rvs_to_values[model["T"]].name].shape == (3, 3)
    assert np.isfinite(compile_function(model.value_vars, model.logp())(**point))
