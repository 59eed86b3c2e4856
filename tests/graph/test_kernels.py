"""Every hand-written kernel against compiled PyTensor, over dtypes, shapes and extreme values."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import scalar
from pytensor.tensor.elemwise import Elemwise

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import kernels
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from tests.pairs.cases import PYTHON_MODE

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

DTYPES = sorted(kernels.KERNEL_DTYPES)
BATCH_SIZE = 3
EXTREME_FLOATS = [
    0,
    -0.0,
    1,
    -1,
    0.5,
    2.5,
    1e-30,
    40,
    -40,
    800,
    -800,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]
SHAPES = [[(24,)] * 3, [(6, 1), (1, 4), (6, 4)], [(4, 6), (), (6,)], [(0,), (1,), ()]]
SCALAR_OPS = {
    type(op): op
    for module in (scalar.basic, scalar.math)
    for op in vars(module).values()
    if isinstance(op, scalar.ScalarOp)
} | {scalar.Cast: scalar.basic.convert_to_float64}


def draw_values(rng, dtype, shape, *, is_extreme):
    size = (BATCH_SIZE, *shape)
    if dtype == "bool":
        return rng.random(size) < 0.5
    if "int" in dtype:
        limits = np.iinfo(dtype)
        choices = [0, 1, 2, limits.min, limits.max, limits.max // 2] if is_extreme else [1, 2, 3]
        return rng.choice(np.array(choices, dtype), size)
    normal_values = rng.normal(0, 2, size)
    is_replaced = rng.random(size) < 0.6 * is_extreme
    return np.where(is_replaced, rng.choice(EXTREME_FLOATS, size), normal_values).astype(dtype)


def compare_with_pytensor(rng, build, dtypes, shapes):
    """Return whether the output of ``build`` has a kernel, and if so compare it with PyTensor."""
    inputs = [pt.tensor(dtype=d, shape=s) for d, s in zip(dtypes, shapes, strict=False)]
    try:
        output = build(*inputs)
    except TypeError, NotImplementedError:
        return False  # PyTensor does not define the op for these dtypes.
    if kernels.find_kernel(output) is None:
        return False
    function = pytensor.function(inputs, output, mode=PYTHON_MODE)
    graph = ModelGraph(pm.Model())
    for is_extreme in False, True:
        values = [draw_values(rng, x.dtype, x.type.shape, is_extreme=is_extreme) for x in inputs]
        widened = [x.astype(float) if x.dtype.kind == "f" else x for x in values]
        try:
            actual = EvaluationContext(graph, dict(zip(inputs, widened, strict=True)))[output]
        except UnsupportedGraphError:
            assert "float" not in output.dtype or 0 in shapes[0]
            assert is_extreme or "int64" not in output.dtype or 0 in shapes[0] or "bool" in dtypes
            continue
        expected = np.array([function(*point) for point in zip(*values, strict=True)])
        message = f"{output.owner.op} of {dtypes}"
        assert actual.shape == expected.shape, message
        assert actual.dtype == kernels.get_working_dtype(output), message
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, err_msg=message)
        elif expected.dtype == "float64" and "float32" not in dtypes:
            np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-300, err_msg=message)
        elif not is_extreme:  # The evaluator works in float64, which overflows later.
            np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4, err_msg=message)
    return True


@pytest.mark.parametrize("op_type", kernels.SCALAR_KERNELS, ids=lambda x: x.__name__)
def test_scalar_kernel(op_type):
    rng, op = np.random.default_rng(0), SCALAR_OPS[op_type]
    arity = op.nin if op.nin > 0 else 3
    mixed = [tuple(map(str, rng.choice(DTYPES, arity))) for _ in range(6 * (arity > 1))]
    # PyTensor's Python backend alone adds two booleans before it promotes them to a third dtype.
    mixed = [dtypes for dtypes in mixed if dtypes.count("bool") < 2]
    cases = zip([(x,) * arity for x in DTYPES] + mixed, itertools.cycle(SHAPES[:3]))
    cases = [*cases, *((("float64",) * arity, shapes) for shapes in SHAPES[1::2])]
    has_kernel = [compare_with_pytensor(rng, Elemwise(op), *case) for case in cases]
    assert any(has_kernel)


@pytest.mark.parametrize("target", ["bool", "int8", "int64", "float32", "float64"])
def test_cast_kernel(target):
    rng = np.random.default_rng(0)
    for dtype in sorted(set(DTYPES) - {target}):
        assert compare_with_pytensor(rng, lambda x: x.astype(target), [dtype], [(8,)])


@pytest.mark.parametrize("op_type", kernels.REDUCERS, ids=lambda x: x.__name__)
def test_reduction_kernel(op_type):
    rng = np.random.default_rng(0)
    for dtype, axis in zip(DTYPES, itertools.cycle([None, (0,), (1,)])):
        has_kernel = compare_with_pytensor(rng, op_type(axis=axis), [dtype], [(3, 4)])
        assert has_kernel or dtype.startswith("uint")


STRUCTURAL = {
    "cumsum": lambda x: pt.cumsum(x, axis=1),
    "cumprod": lambda x: pt.cumprod(x, axis=0),
    "transpose": lambda x: x.dimshuffle(1, "x", 0),
    "gather": lambda x: x[[2, 0, 0], 1:],
    "join": lambda x: pt.concatenate([x, np.ones((1, 4), "int16")]),
    "dot": lambda x: pt.dot(x, np.arange(8.0).reshape(4, 2)),
}


@pytest.mark.parametrize("build", STRUCTURAL.values(), ids=STRUCTURAL)
def test_structural_kernel(build):
    rng = np.random.default_rng(0)
    for dtype in DTYPES:
        assert compare_with_pytensor(rng, build, [dtype], [(3, 4)])


@pytest.mark.parametrize(
    ("key", "shape"),
    [(np.s_[1], ()), (np.s_[-1, 2], ()), (np.s_[1:], (4,)), (np.s_[::-2, :3], (2, 1))],
)
@pytest.mark.parametrize("update", [pt.inc_subtensor, pt.set_subtensor])
def test_increment_kernel(update, key, shape):
    rng = np.random.default_rng(0)
    for dtypes in ["float64"] * 2, ["float64", "int8"], ["float32"] * 2:
        assert compare_with_pytensor(rng, lambda x, y: update(x[key], y), dtypes, [(3, 4), shape])


def test_increment_with_batched_index():
    x, index = pt.vector(shape=(2,)), pt.lscalar()
    point = EvaluationContext(
        ModelGraph(pm.Model()), {x: np.array([[1.0, 2.0]]), index: np.array([1, 0])}
    )
    np.testing.assert_array_equal(point[x[index].inc(5.0)], [[1, 7], [6, 2]])


@pytest.mark.parametrize("dtype", ["complex128", "uint64", "float16"])
def test_other_dtypes_have_no_kernel(dtype):
    assert kernels.find_kernel(pt.abs(pt.vector(dtype=dtype))) is None
