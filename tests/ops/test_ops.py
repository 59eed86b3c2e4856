"""The named ops: values, gradients, vectorisation and backends."""

import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph

import pymc_conjugate as pmc
from pymc_conjugate.ops.catalogue import to_snake_case
from pymc_conjugate.pairs.core import get_spec
from tests.pairs.cases import CASES, M3, P, assert_close, compile_function, every_case

pytestmark = pytest.mark.usefixtures("disable_compilation")


def apply_ops(case, hyperparameters, data=None):
    """The log marginal, then the hyperparameters that data change."""
    stem, arguments = to_snake_case(case.pair_type), hyperparameters | (data or case.get_rows())
    posterior = getattr(pmc.ops, f"{stem}_posterior")(**arguments)
    marginal = getattr(pmc.ops, f"{stem}_log_marginal")(**arguments)
    return [marginal, *(posterior if isinstance(posterior, tuple) else [posterior])]


def compute_with_numpy(case, hyperparameters):
    pair = case.pair_type(**hyperparameters)
    updated = pair.update(**case.get_rows()).hyperparameters
    changed = [
        x
        for name, x in updated.items()
        if not get_spec(type(pair)).hyperparameters[name].is_constant
    ]
    return [pair.log_marginal(**case.get_rows()), *changed]


def assert_all_close(actual, expected, **tolerance):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert_close(actual_value, expected_value, **tolerance)


def estimate_derivative(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


def sum_outputs(outputs):
    return sum(x.sum() for x in outputs)


@every_case
def test_ops_are_named_and_equal_numpy(case):
    inputs, values = case.make_tensors()
    data = {name: pt.tensor(shape=(None, *case.get_rows()[name].shape[1:])) for name in case.data}
    outputs = apply_ops(case, inputs, data | case.shared)
    stem = to_snake_case(case.pair_type)
    assert str(outputs[0].owner.op) == f"{stem}_log_marginal"
    assert {str(x.owner.op) for x in outputs[1:]} == {f"{stem}_posterior"}
    function = compile_function([*inputs.values(), *data.values()], outputs, "FAST_COMPILE")
    actual = function(*values, *(case.get_rows()[name] for name in data))
    assert_all_close(actual, compute_with_numpy(case, case.hyperparameters))


@every_case
def test_gradients_are_finite_differences(case):
    inputs, values = case.make_tensors()
    gradients = pytensor.grad(sum_outputs(apply_ops(case, inputs)), list(inputs.values()))
    actual = compile_function(inputs.values(), gradients, "FAST_COMPILE")(*values)
    rng = np.random.default_rng(0)
    for name, value, gradient in zip(inputs, values, actual, strict=True):
        if name in case.integer_names:
            continue
        direction = rng.normal(size=value.shape)
        if value.ndim == 2 and value.shape[0] == value.shape[1]:
            direction = direction + direction.T

        def evaluate_shifted(step, name=name, value=value, direction=direction):
            return sum_outputs(
                compute_with_numpy(case, case.hyperparameters | {name: value + step * direction})
            )

        assert_close(
            (gradient * direction).sum(),
            estimate_derivative(evaluate_shifted),
            rtol=1e-5,
            atol=1e-7,
        )


@every_case
def test_ops_vectorise(case):
    inputs, values = case.make_tensors()
    stacks = {x: pt.tensor(shape=(None, *x.type.shape)) for x in inputs.values()}
    outputs = vectorize_graph(apply_ops(case, inputs), stacks)
    assert str(outputs[0].owner.op) == f"{to_snake_case(case.pair_type)}_log_marginal"
    function = compile_function(stacks.values(), outputs, "FAST_COMPILE")
    actual = function(*(np.stack([x, 2 * x]) for x in values))
    for member in range(2):
        assert_all_close(
            [x[member] for x in actual],
            compute_with_numpy(case, case.scale_hyperparameters(member + 1)),
        )


@every_case
def test_tensors_of_unknown_shape_and_invalid_tensors(case):
    arguments = {
        k: np.asarray(x, dtype=float) for k, x in (case.hyperparameters | case.get_rows()).items()
    }
    inputs = {name: pt.tensor(name, shape=(None,) * x.ndim) for name, x in arguments.items()}
    pair = case.pair_type(**{name: inputs[name] for name in case.hyperparameters})
    function = compile_function(
        inputs.values(), pair.log_marginal(**{k: inputs[k] for k in case.get_rows()})
    )
    assert_close(function(**arguments), case.pair.log_marginal(**case.get_rows()))
    with np.errstate(all="ignore"):
        for name, value in arguments.items():
            assert function(**arguments | {name: value * np.nan}) == -np.inf, name
            if name in case.hyperparameters and name != "mu":
                assert function(**arguments | {name: -value}) == -np.inf, name
                is_rejected = function(**arguments | {name: 0 * value}) == -np.inf
                assert is_rejected != (name in case.may_be_zero), name


def compute_partitions(namespace, mu, matrix):
    results = []
    for form in ("cov", "tau"):
        results += [
            namespace.condition_gaussian(mu, **{form: matrix}, given=[2, 0], values=[1.0, 3.0]),
            namespace.marginalize_gaussian(mu, **{form: matrix}, keep=[2, 0]),
        ]
    return [x for result in results for x in tuple(result)[:2]]


def test_docstring_lists_the_arguments_and_results():
    lines = pmc.ops.normal_normal_posterior.__doc__.splitlines()
    assert lines[0] == "normal_normal_posterior(mu, sigma, noise_sigma, y, *, tau, noise_tau)"
    assert "sigma : array_like or tensor of shape (...), optional" in lines
    assert "``mu``, ``sigma``, ``tau`` that" in lines[-1]
    assert "X : array_like or tensor of shape (..., p)\n" in (
        pmc.ops.linear_regression_log_marginal.__doc__
    )


def test_partition_ops():
    s, many = pt.scalar(), pt.vector()
    outputs = compute_partitions(pmc.ops, s * M3, s * P)
    assert {str(x.owner.op) for x in outputs} == {"condition_gaussian", "marginalize_gaussian"}
    graph = [pytensor.grad(sum_outputs(outputs), s), *vectorize_graph(outputs, {s: many})]
    gradient, *actual = compile_function([s, many], graph, "FAST_COMPILE")(1.0, [2.0, 1.0])
    assert_all_close([x[1] for x in actual], compute_partitions(pmc, M3, P))
    expected = estimate_derivative(
        lambda h: sum_outputs(compute_partitions(pmc, (1 + h) * M3, (1 + h) * P))
    )
    assert_close(gradient, expected, rtol=1e-6)


def test_ops_take_positional_arguments_and_reject_invalid_values():
    logp = pmc.ops.beta_binomial_log_marginal(1, 1, 2, 10)
    assert_close(compile_function([], logp, "FAST_COMPILE")(), np.log(1 / 11))
    with pytest.raises(ValueError, match="k is 11"):
        pmc.ops.beta_binomial_log_marginal(pt.scalar(), 1, 11, n=10)


def test_gradient_is_precise_at_a_large_shape():
    alpha = pt.scalar()
    gradient = pytensor.grad(pmc.ops.gamma_exponential_log_marginal(alpha, 1.0, [0, 0, 0]), alpha)
    function = compile_function([alpha], gradient, "FAST_COMPILE")
    for value in (1e-8, 3.0, 1e8, 1e16):
        assert_close(function(value), (1 / (value + np.arange(3))).sum(), rtol=1e-7, atol=0)


# Compiling is slow, so omit the pairs whose graphs differ from another's only in elementwise
# arithmetic or in parametrisation.
REDUNDANT_NAME_PARTS = (
    "Inverse",
    "-precision",
    "Geometric",
    "Negative",
    "GammaGamma",
    "GammaPareto",
    "LogNormal",
)
DISTINCT_CASES = [
    case for case in CASES if not any(word in case.name for word in REDUNDANT_NAME_PARTS)
]


@pytest.mark.parametrize("backend", ["NUMBA", "JAX"])
def test_backends(backend):
    s = pt.scalar()
    outputs = compute_partitions(pmc.ops, s * M3, s * P)
    expected, marginals = compute_partitions(pmc, 1.3 * M3, 1.3 * P), []
    for case in DISTINCT_CASES:
        actual = apply_ops(case, case.scale_hyperparameters(s))
        marginals.append(actual[0])
        outputs += actual
        expected += compute_with_numpy(case, case.scale_hyperparameters(1.3))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*object mode.*")
        function = compile_function([s], [*marginals, *outputs], backend)
        assert_all_close(function(1.3)[len(marginals) :], expected)
    assert all(x == -np.inf for x in function(-1.0)[: len(marginals)])


@pytest.mark.parametrize("backend", ["NUMBA", "JAX"])
def test_gradients_on_backends(backend):
    """These two pairs use every special function and factorisation that the others do."""
    cases = [case for case in CASES if case.name in ("BetaBinomial", "MultivariateRegression")]
    s = pt.scalar()
    logp = 0.0
    for case in cases:
        # Shared data have no static length, which PyTensor's gradient of a join needs on JAX.
        container = pytensor.shared if backend == "NUMBA" else np.asarray
        data = {name: container(x) for name, x in case.get_rows().items()}
        logp += apply_ops(case, case.scale_hyperparameters(s), data)[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*object mode.*")
        actual = compile_function([s], pytensor.grad(logp, s), backend)(1.3)
    expected = estimate_derivative(
        lambda h: sum(
            compute_with_numpy(case, case.scale_hyperparameters(1.3 + h))[0] for case in cases
        )
    )
    assert_close(actual, expected, rtol=1e-6)
