"""The batched NumPy evaluator against PyTensor, point by point."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pymc.distributions.dist_math import check_parameters
from pytensor.graph.traversal import ancestors

from pymc_conjugate.graph import kernels, nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from tests.pairs.cases import PYTHON_MODE, P

pytestmark = pytest.mark.usefixtures("disable_compilation")

UNARY = """abs arccos arcsinh arctan ceil cos cosh deg2rad digamma erf erfc erfcinv erfcx erfinv exp
exp2 expm1 floor gamma gammaln i0 i1 isinf isnan log log10 log1p log2 neg reciprocal round
sigmoid sign softplus sqr sqrt tanh tri_gamma trunc""".split()  # noqa: SIM905
BINARY = """add arctan2 eq floor_div gammainc gammaincc ge gt iv kv le logaddexp lt maximum minimum
mod mul neq pow sub true_div""".split()  # noqa: SIM905
REDUCTIONS = """all any argmax argmin cumprod cumsum logsumexp max mean median min prod std sum
var""".split()  # noqa: SIM905
la = pt.linalg

# Of a vector v of length 3, a positive definite matrix m, and a vector i of labels below 3.
EXPRESSIONS = {
    **{f: lambda v, m, i, f=f: getattr(pt, f)(v) for f in UNARY},
    **{f: lambda v, m, i, f=f: getattr(pt, f)(m, v) for f in BINARY},
    **{f"{f} of all": lambda v, m, i, f=f: getattr(pt, f)(m) for f in REDUCTIONS},
    **{f"{f} of labels": lambda v, m, i, f=f: getattr(pt, f)(i, axis=-1) for f in REDUCTIONS},
    "log1mexp": lambda v, m, i: pt.log1mexp(-v),
    "softmax": lambda v, m, i: pt.special.softmax(m, axis=0) + pt.special.log_softmax(v),
    "betainc": lambda v, m, i: pt.betainc(2, m**2, v),
    "rounding ties": lambda v, m, i: (
        pt.round(i + 0.5, mode="half_away_from_zero") + pt.round(i + 0.5)
    ),
    "clip": lambda v, m, i: pt.clip(m, v, 2),
    "integers": lambda v, m, i: (i - 1) // 2 + (i - 2) % 3 + i**2 + i / 2 + (5 * v).astype(int),
    "logic": lambda v, m, i: (~(v > 0.5) | (i > 0)) ^ (i < 2) & v.astype(bool),
    "boolean sums": lambda v, m, i: (v > 0.5).sum() + pt.dot(v > 0.3, i),
    "indexing": lambda v, m, i: m[i, ::-1] + m[i[0]] + m[[0, 1, 1], i] + v[None, i],
    "setting": lambda v, m, i: m[i, 0].inc(v)[1].set(v)[i[0], 1].set(7),
    "masks": lambda v, m, i: m[P > 0].sum() + m[v > 0.5].sum(),
    "mean of a ragged selection": lambda v, m, i: m[m > v].mean() + m[: i[0] + 1].mean(axis=0),
    "ragged lengths": lambda v, m, i: pt.arange(i[0]).size + pt.ones_like(v[v > 0.5]).sum(),
    "joining": lambda v, m, i: pt.concatenate([m, v[None], pt.stack([i, v]), P], axis=-2),
    "shapes": lambda v, m, i: m.reshape((-1,))[: v.shape[0]] * m.size + pt.arange(v.size),
    "filling": lambda v, m, i: pt.full((2, 3), v) + pt.zeros_like(m)[:2] + pt.eye(2, 3),
    "sorting": lambda v, m, i: pt.sort(m, axis=0) + pt.argsort(v),
    "searching": lambda v, m, i: pt.searchsorted(pt.sort(v), 0.5) + pt.bincount(i, minlength=3),
    "products": lambda v, m, i: P @ v + v @ m + m @ P @ v + v @ v + pt.outer(v, i),
    "batched products": lambda v, m, i: pt.stack([m, P]) @ v[:, None],
    "cholesky": lambda v, m, i: la.cholesky(m) + 2 * la.cholesky(m, lower=False),
    "inverses": lambda v, m, i: la.inv(m) + la.pinv(m) + la.solve(m, v) + la.det(m),
    "triangular": lambda v, m, i: (
        la.solve_triangular(m, v, lower=True)
        + la.solve_triangular(m, P, lower=False)
        + la.solve_triangular(P, m, lower=True, b_ndim=1)
        + la.solve_triangular(m, v, trans=1, unit_diagonal=True)
    ),
    "matrix functions": lambda v, m, i: la.eigh(m)[0] + la.slogdet(m)[1] + la.expm(m) + la.norm(v),
    "diagonals": lambda v, m, i: pt.diag(v) + pt.diag(m) + pt.triu(m) + pt.fill_diagonal(m, 2),
    "sparse": lambda v, m, i: pytensor.sparse.structured_dot(scipy.sparse.csr_matrix(P), m),
    "branch": lambda v, m, i: pytensor.ifelse(v[0] > 0.5, v, m[0]),
    "scan": lambda v, m, i: pytensor.scan(
        lambda x, total: total / 2 + x, sequences=m, outputs_info=v, return_updates=False
    ),
    "parameter check": lambda v, m, i: check_parameters(v, v > 0),
    "scalars": lambda v, m, i: pt.tensor_from_scalar(pt.scalar_from_tensor(v[0])),
    "complex": lambda v, m, i: pt.abs(1 / (1 + 1j * v)) + pt.real(pt.exp(1j * v)),
    "crossed bounds": lambda v, m, i: pt.clip(m, 3 * v, 1),
    "integer reciprocal": lambda v, m, i: pt.reciprocal(i.astype("uint64") + np.uint64(2)),
    "minimum": lambda v, m, i: pt.math.Min(axis=None)(m),
    "wrapped function": lambda v, m, i: pytensor.wrap_py([pt.dvector], pt.dvector)(np.sinc)(v),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_expression(expression):
    with pm.Model() as model:
        variables = pm.Flat("v", shape=3), pm.Flat("m", shape=(3, 3)), pm.Poisson("i", 1, shape=3)
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(4, 3, 3))
    values = rng.uniform(size=(4, 3)), factor @ factor.mT + np.eye(3), rng.integers(3, size=(4, 3))
    inputs = [x.type() for x in variables]
    function = pytensor.function(
        inputs, expression(*inputs), mode=PYTHON_MODE, on_unused_input="ignore"
    )
    graph, output = ModelGraph(model), expression(*variables)
    for lengths in [(4, 4, 4), (1, 4, 1), (4, 1, 4), (1, 1, 1)]:
        batch = [x[:n] for x, n in zip(values, lengths, strict=True)]
        expected = np.array([function(*(x[n % len(x)] for x in batch)) for n in range(4)])
        actual = EvaluationContext(graph, dict(zip(variables, batch, strict=True)))[output]
        assert actual.dtype.kind == expected.dtype.kind
        assert actual.shape[1:] == expected.shape[1:] == graph.get_shape(output)
        np.testing.assert_allclose(np.broadcast_to(actual, expected.shape), expected, rtol=1e-10)


def test_every_kernel_is_covered():
    """A new entry of KERNEL_FACTORIES needs an entry of EXPRESSIONS."""
    inputs = pt.vector(shape=(3,)), pt.matrix(shape=(3, 3)), pt.vector(shape=(3,), dtype="int64")
    outputs = [expression(*inputs) for expression in EXPRESSIONS.values()]
    kernel_nodes = [x.owner for x in ancestors(outputs) if x.owner and kernels.find_kernel(x)]
    covered = {type(op) for node in kernel_nodes for op in (node.op, nodes.get_core_op(node))}
    assert kernels.KERNEL_FACTORIES.keys() <= covered
