"""Tapes against PyTensor's evaluation of the same graphs, and against SciPy."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph import rewrite_graph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.formulas.special import log_i0e
from pymc_conjugate.fusion.formula import apply_formula
from pymc_conjugate.fusion.tape_op import MAX_UNROLLED_SIZE, TapeOp
from tests.pairs.cases import assert_close, compile_function, every_case

pytestmark = pytest.mark.usefixtures("disable_compilation")

TAPE_MODE = Mode(
    "py", RewriteDatabaseQuery(include=["pymc_conjugate_tape", "inline_ofg_expansion"])
)


def count_tapes(function):
    return sum(isinstance(node.op, TapeOp) for node in function.maker.fgraph.apply_nodes)


def estimate_derivative(function, x, step=1e-5):
    return (function(x + step) - function(x - step)) / (2 * step)


@every_case
def test_observe_and_its_gradient_are_one_tape(case):
    with pm.Model() as model:
        hyperparameters = case.scale_hyperparameters(pm.Flat("s"))
        case.pair_type(**hyperparameters).observe("y", **case.get_rows())
    # PyMC and nutpie apply these rewrites before they differentiate a density.
    logp = rewrite_graph(model.logp(), include=["canonicalize", "stabilize"])
    (s,) = model.value_vars
    function = compile_function([s], [logp, pt.grad(logp, s)], TAPE_MODE)

    def compute_expected(s):
        return case.pair_type(**case.scale_hyperparameters(s)).log_marginal(**case.get_rows())

    assert count_tapes(function) == 1
    assert_close(function(1.31)[0], compute_expected(1.31))
    assert_close(function(1.31)[1], estimate_derivative(compute_expected, 1.31), 1e-6, 1e-8)
    assert function(-1.0)[0] == -np.inf


def test_pullbacks_with_constant_and_variable_cotangents():
    x = pt.scalar()
    (y,) = apply_formula("f", lambda x: [pt.sin(x)], [x])
    gradients = [pt.grad(None, x, known_grads={y: g}) for g in (pt.constant(np.float64(3)), y * x)]
    function = compile_function([x], gradients, TAPE_MODE)
    assert count_tapes(function) == 2
    assert_close(function(0.7), [3 * np.cos(0.7), 0.7 * np.sin(0.7) * np.cos(0.7)])


def test_collapsed_model_is_one_tape_and_its_gradient_another():
    rng = np.random.default_rng(0)
    group, x, y = rng.integers(6, size=30), rng.normal(size=30), rng.normal(size=30)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale", shape=3)
        effects = pm.Normal("effects", pm.Normal("mean", shape=2), scale[:2], shape=(6, 2))
        pm.Normal("y", effects[group, 0] + effects[group, 1] * x, scale[2], observed=y)
    collapsed = pmc.collapse(model)
    outputs = [logp := collapsed.logp(), *pt.grad(logp, collapsed.value_vars)]
    function = compile_function(collapsed.value_vars, outputs, TAPE_MODE)
    reference = compile_function(collapsed.value_vars, outputs)
    assert count_tapes(function) == 2
    for point in rng.normal(size=(3, 3)):
        for actual, expected in zip(function(point), reference(point), strict=True):
            assert_close(actual, expected)


def test_regression_with_a_scalar_precision_is_a_student_t():
    rng, precision = np.random.default_rng(0), pt.scalar()
    mu, X, y = rng.normal(size=3), rng.normal(size=(12, 3)), rng.normal(size=12)
    logp = pmc.ops.linear_regression_log_marginal(mu, precision, 2.0, 3.0, y, X=X)

    def compute_expected(precision):
        return stats.multivariate_t(X @ mu, 1.5 * (np.eye(12) + X @ X.T / precision), 4).logpdf(y)

    value, gradient = compile_function([precision], [logp, pt.grad(logp, precision)], TAPE_MODE)(
        0.7
    )
    assert_close(value, compute_expected(0.7))
    assert_close(gradient, estimate_derivative(compute_expected, 0.7), rtol=1e-6)


def test_log_bessel_function_and_its_gradient_are_precise():
    x, values = pt.tensor(shape=(40,)), np.r_[0, 24.999, 25, np.geomspace(1e-6, 1e6, 37)]
    (y,) = apply_formula("f", lambda x: [log_i0e(x)], [x])
    for mode in "FAST_COMPILE", TAPE_MODE:
        actual, gradient = compile_function([x], [y, pt.grad(y.sum(), x)], mode)(values)
        assert_close(actual, np.log(special.i0e(values)), rtol=1e-14, atol=1e-14)
        assert_close(gradient, special.i1e(values) / special.i0e(values) - 1, 1e-14, 1e-14)


@pytest.mark.parametrize("length", [3, MAX_UNROLLED_SIZE], ids=["unrolled", "interpreted"])
def test_numba_runs_a_tape_of_scalars_and_arrays(length):
    s, x, values = pt.scalar(), pt.tensor(shape=(length,)), np.linspace(-1, 2, length)
    outputs = apply_formula("f", lambda s, x: [pt.gammaln(s), pt.maximum(x, 0) / s, s], [s, x])
    function = compile_function([s, x], outputs, "NUMBA")
    assert count_tapes(function) == 1
    expected = special.gammaln(2.5), np.maximum(values, 0) / 2.5, 2.5
    for actual, expected_value in zip(function(2.5, values), expected, strict=True):
        assert_close(actual, expected_value)


def test_digamma_is_precise():
    x, values = pt.tensor(shape=(40,)), np.geomspace(1e-12, 1e12, 40)
    function = compile_function([x], apply_formula("f", lambda x: [pt.psi(x)], [x]), TAPE_MODE)
    assert count_tapes(function) == 1
    assert_close(function(values)[0], special.psi(values), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize(
    ("shape", "formula", "expected"),
    [((None,), pt.exp, np.exp), ((3,), pt.erf, special.erf), ((60_000,), pt.exp, np.exp)],
    ids=["dynamic shape", "unsupported op", "large input"],
)
def test_formula_without_a_tape_is_inlined(shape, formula, expected):
    x, values = pt.tensor(shape=shape), np.linspace(0, 1, shape[0] or 2)
    with pytensor.config.change_flags(on_opt_error="raise"):
        function = compile_function([x], apply_formula("f", lambda x: [formula(x)], [x]), TAPE_MODE)
    assert count_tapes(function) == 0
    assert_close(function(values)[0], expected(values))
