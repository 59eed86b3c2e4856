"""Whole models on which the evaluator has to agree with PyMC, or leave them to ``pm.sample``."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.abstract import _logprob
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.raise_op import Assert
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.graph import kernels
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.stabilize import COMMON_REWRITES, Stabilizer
from tests.pairs.cases import PYTHON_MODE

pytestmark = pytest.mark.usefixtures("disable_compilation")

REWRITTEN = pytensor.compile.Mode("py", "fast_run").excluding("fusion", "inplace", "cxx_only")
X = np.array([-1.0, 0.3, 1.0])


def declare_predictor():
    return pm.Normal("b", 0, 500) * X


def observe_binary(p):
    pm.Bernoulli("y", p, observed=[1, 0, 0])


def observe_real(mu):
    pm.Normal("y", mu, 30, observed=[1, 0, 2])


def declare_written_logistic():
    b = pm.Normal("b", 0, 500)
    observe_binary(pt.exp(b * X) / (1 + pt.exp(b * X)))


def declare_softmax():
    p = pt.special.softmax(declare_predictor()[:, None] * [0, 1, 2], axis=-1)
    pm.Categorical("y", p, observed=[2, 1, 0])


EXTREME_MODELS = {
    "logit": lambda: observe_binary(pm.math.invlogit(declare_predictor())),
    "reciprocal": lambda: observe_binary(1 / (1 + pt.exp(-declare_predictor()))),
    "ratio": declare_written_logistic,
    "probit": lambda: observe_binary(pm.math.invprobit(declare_predictor() / 100)),
    "cloglog": lambda: observe_binary(1 - pt.exp(-pt.exp(declare_predictor() / 10))),
    "binomial": lambda: pm.Binomial(
        "y", 5, pm.math.invlogit(declare_predictor()), observed=[1, 2, 4]
    ),
    "poisson": lambda: pm.Poisson("y", pt.exp(-pt.abs(declare_predictor())), observed=[1, 0, 2]),
    "softmax": declare_softmax,
    "softplus": lambda: observe_real(pt.log(1 + pt.exp(declare_predictor()))),
    "log1p": lambda: observe_real(pt.log1p(pt.exp(declare_predictor()))),
    "expm1": lambda: observe_real(pt.log(pt.exp(pt.abs(declare_predictor())) - 1)),
    "logsumexp": lambda: observe_real(pt.log(pt.exp(declare_predictor()).sum())),
    "logaddexp": lambda: observe_real(pt.log(pt.exp(declare_predictor()) + pt.exp(X))),
    "log odds": lambda: observe_real(pm.Beta("b", 0.02, 0.03)),
    "uniform": lambda: observe_binary(pm.Uniform("b", 0, 1)),
    "log scale": lambda: observe_real(pt.tanh(pm.Gamma("b", 0.001, 0.001))),
}


def build_density(model):
    return CollapsedDensity(ModelPartition(ModelGraph(model), (), (), {}))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("declare", EXTREME_MODELS.values(), ids=EXTREME_MODELS)
def test_density_matches_pymc_at_extreme_values(declare):
    with pm.Model() as model:
        declare()
    logp, (value,) = model.compile_logp(mode=REWRITTEN), model.value_vars
    grid = np.array([-900.0, -60, -2, 0.5, 45, 800])
    expected = np.array([logp({value.name: x}) for x in grid])
    is_finite = np.isfinite(expected)
    assert is_finite.sum() >= 3
    actual = build_density(model)(grid[:, None])
    assert_allclose(actual[is_finite], expected[is_finite], rtol=1e-8)


def test_logit_with_outlier_is_sampled_and_validated():
    rng = np.random.default_rng(3)
    x = np.append(rng.normal(size=1500), -45)
    y = np.append(rng.random(1500) < special.expit(-2.5 * x[:-1]), False)
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 4) * x, observed=y)
        pm.Binomial("k", 5, pm.Beta("p", 1, 1), observed=2)
        idata = pmc.sample(400, chains=4, random_seed=0, quiet=True)
        grid = np.linspace(-4, 0, 2000)
        logp = special.log_expit(np.outer(grid, np.where(y, x, -x))).sum(axis=1) - grid**2 / 32
        weights = special.softmax(logp)
        assert float(idata.posterior["b"].mean()) == pytest.approx(weights @ grid, abs=0.015)
        exact = {"b": rng.choice(grid, (4, 400), p=weights), "p": rng.beta(3, 4, (4, 400))}
        assert pmc.validate(exact).verdict == "pass"
        assert pmc.validate(exact | {"b": exact["b"] + 0.5}).verdict == "fail"


def build_pattern(pattern, x):
    if not isinstance(pattern, tuple):
        return x if pattern == "x" else pattern
    op, *operands = pattern
    return getattr(pt, op.__name__.lower())(*(build_pattern(y, x) for y in operands))


@pytest.mark.parametrize("pattern", COMMON_REWRITES)
def test_common_rewrite_is_that_of_pytensor(pattern):
    x, grid = pt.dvector(), np.array([-900.0, -60, -2, 1e-12, 0.5, 45, 800])
    original, rewritten = build_pattern(pattern, x), COMMON_REWRITES[pattern](x)
    actual = (original if rewritten is None else rewritten).eval({x: grid}, mode=PYTHON_MODE)
    assert_allclose(actual, pytensor.function([x], original, mode=REWRITTEN)(grid), rtol=1e-14)


def test_deterministic_is_stabilized():
    with pm.Model():
        pm.Deterministic("softplus", pt.log(1 + pt.exp(pm.Normal("x", 2000, 1))))
        posterior = pmc.sample(5, chains=1, quiet=True).posterior
    assert_allclose(posterior["softplus"], posterior["x"])


def test_error_amplification_is_infinite_for_overflow_but_not_zero_density(monkeypatch):
    monkeypatch.setattr(Stabilizer, "rewrite", lambda *_: None)
    with pm.Model() as model:
        b = pm.Normal("b", 0, 500)
        observe_binary(pm.math.invlogit(b * X))
        pm.Potential("bound", pt.switch(b > -5, 0, -np.inf))
    assert build_density(model).compute_error_amplification(
        np.array([[1.0], [200], [-6]])
    ).tolist() == [1, np.inf, 1]


def test_block_check_detects_wrong_kernel(monkeypatch):
    monkeypatch.setitem(kernels.SCALAR_KERNELS, pytensor.scalar.Cosh, np.exp)
    with pm.Model():
        pm.Poisson("k", pm.Gamma("rate", 2, 1) * pt.cosh(X), observed=[1, 2, 3])
        assert "did not match" in pmc.explain().reasons["rate"]


EXPOSURES = {
    "crossed clip": lambda t: pt.clip(t, 2.5, t[::-1]),
    "complex": lambda t: pt.abs(2 + 1j * t),
    "disjoint indicators": lambda t: (t < 2) + (t > 2) + 0.5,
    "integer division": lambda t: -(-t.astype("int8") // 2),
    "integer reciprocal": lambda t: pt.reciprocal(t.astype("int64")),
    "float32 threshold": lambda t: 1.0 + ((t / 10).astype("float32") > np.float64(0.1)),
    "float32": lambda t: pt.sqrt(t.astype("float32")),
}


@pytest.mark.parametrize("build", EXPOSURES.values(), ids=EXPOSURES)
def test_exposure_has_value_of_pytensor(build):
    with pm.Model():
        exposure = build(pm.Data("t", [1.0, 2, 3]))
        pm.Poisson("k", pm.Gamma("rate", 3, 2) * exposure, observed=[4, 0, 7])
        actual = float(pmc.exact_posterior().mean["rate"])
    assert_allclose(actual, 14 / (2 + exposure.eval(mode=REWRITTEN).sum(dtype=float)), rtol=1e-7)


def test_float32_model_is_solved():
    y = np.random.default_rng(0).normal(1000, 0.1, 200).astype("float32")
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pm.Normal("y", pm.Normal("mu", 1000, 10), 0.125, observed=y)
        actual = float(pmc.exact_posterior().mean["mu"])
    assert_allclose(actual, (10 + 64 * y.sum(dtype=float)) / (0.01 + 64 * 200), rtol=1e-7)


@pytest.mark.parametrize(
    "build",
    [
        lambda t: (t > 0) + (t > 1) + 1.0,
        lambda t: (50 + t).astype("int8") * t.astype("int8") * 1.0,
        lambda t: t.astype("uint8") - np.uint8(2) + 2.0,
        lambda t: 1 + 6 // (t.astype("int64") - 1),
    ],
    ids=["bool", "int8", "uint8", "division by zero"],
)
def test_backend_dependent_integer_result_falls_back_to_pymc(build):
    with pm.Model():
        exposure = build(pm.Data("t", [1.0, 2, 3]))
        pm.Poisson("k", pm.Gamma("rate", 3, 2) * exposure, observed=[4, 0, 7])
        plan = pmc.explain()
    assert plan.route == "pymc"
    assert "overflows" in plan.reasons["rate"] or "by zero" in plan.reasons["rate"]


INVALID_DATA = {
    "elemwise": lambda x: pm.Data("short", [1.0]) * x,
    "observed": lambda x: pm.Data("short", [1.0]),
    "alloc": lambda x: pt.alloc(pm.Data("short", [1.0]), 3),
    "increment": lambda x: x[[0, 1]].inc(pm.Data("short", [1.0])),
    "mismatch": lambda x: pm.Data("short", [1.0, 2.0]) * x,
    "assert": lambda x: Assert("negative")(x, (x < 0).all()),
    "specify_shape": lambda x: pt.specify_shape(pm.Data("short", [1.0, 2.0]), 2).sum() * x,
    "index": lambda x: x[pm.Data("index", [0, 1, 5])],
}


@pytest.mark.parametrize("is_conjugate", [True, False])
@pytest.mark.parametrize("name", INVALID_DATA)
def test_invalid_model_is_left_to_pytensor(name, is_conjugate):
    with pm.Model() as model:
        slope = pm.Normal("slope") if is_conjugate else pm.Laplace("slope", 0, 1)
        mu = slope * INVALID_DATA[name](pm.Data("x", [1.0, 2, 3]))
        if is_conjugate:
            pm.Normal("y", mu, observed=X)
        else:
            pm.StudentT("y", 3, mu=mu, observed=X)
        pm.Binomial("k", 5, pm.Beta("p", 1, 1), observed=2)
        if name == "specify_shape":
            pm.set_data({"short": [1.0]})
        with pytest.raises((ValueError, AssertionError, IndexError)):
            model.compile_logp()(model.initial_point())
        plan = pmc.explain()
    assert plan.route in ("nuts", "pymc")
    assert "slope" in plan.sampled


def test_sample_raises_error_of_pymc():
    with pm.Model():
        x = pm.Data("x", X)
        pm.Normal("y", pm.Normal("b") * Assert("x is negative")(x, (x > 0).all()), observed=X)
        with pytest.raises(AssertionError, match="x is negative"):
            pmc.sample(5, tune=5, chains=1, nuts_sampler="pymc", quiet=True)


EMPTY_PARTS = {
    "design": lambda: np.ones((3, 0)) @ pm.Normal("empty", shape=0),
    "scaled": lambda: pm.Normal("empty", 0, pm.HalfNormal("scale"), shape=(0, 2)).sum(),
    "transformed": lambda: pm.HalfNormal("empty", shape=0).sum(),
    "unused": lambda: (pm.Gamma("empty", 1, 1, shape=0), 0)[1],
    "counts": lambda: (pm.Poisson("k", pm.Gamma("empty", 1, 1, shape=0), observed=[]), 0)[1],
    "rows": lambda: (pm.Normal("z", pm.Normal("empty", shape=0), observed=[]), 0)[1],
}


@pytest.mark.parametrize("declare", EMPTY_PARTS.values(), ids=EMPTY_PARTS)
def test_variable_of_size_zero(declare):
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 2, 1) + declare(), 1, observed=X)
        posterior = pmc.sample(500, chains=2, random_seed=0, quiet=True).posterior
    assert posterior.attrs["conjugate_route"] in ("exact", "independence")
    assert posterior["empty"].shape[:3] == (2, 500, 0)
    assert stats.kstest(posterior["mu"].values.ravel(), stats.norm(2.3 / 4, 0.5).cdf).pvalue > 1e-3


class TupleDensityRV(SymbolicRandomVariable):
    """Its logp is a tuple, like that of a variable that pymc-extras has marginalised."""

    extended_signature = "[rng],()->[rng],()"


@_logprob.register(TupleDensityRV)
def compute_tuple_logp(op, values, rng, mu, **_):
    return (pm.logp(pm.Normal.dist(mu), values[0]),)


def declare_tuple_density(mu):
    rng, inner_mu = pt.random.shared_rng(seed=0), mu.type()
    inner_rng = rng.type()
    outputs = pm.Normal.dist(inner_mu, rng=inner_rng).owner.outputs
    rv = TupleDensityRV([inner_rng, inner_mu], outputs)(rng, mu)
    pm.modelcontext(None).register_rv(rv, "y", observed=np.array(0.5))


class OpaqueOp(Op):
    """It has no Python implementation."""

    def make_node(self, x):
        return Apply(self, [x], [pt.vector()])

    def perform(self, node, inputs, outputs):
        raise NotImplementedError


def raise_key_error(value, mu):
    raise KeyError("logp")


UNSUPPORTED_MODELS = {
    "tuple": declare_tuple_density,
    "op": lambda mu: pm.Normal("y", OpaqueOp()(mu), observed=X),
    "logp raises": lambda mu: pm.CustomDist("y", mu, logp=raise_key_error, observed=X),
    "no logp": lambda mu: pm.CustomDist("y", mu, random=lambda mu, rng, size: mu, observed=X),
    "simulator": lambda mu: pm.Simulator(
        "y", lambda rng, mu, size: rng.normal(mu, size=size), mu, observed=X
    ),
    "scan": lambda mu: pm.Normal(
        "y",
        pytensor.scan(pt.sin, outputs_info=mu, n_steps=3, return_updates=False),
        observed=X,
    ),
}


@pytest.mark.parametrize("declare", UNSUPPORTED_MODELS.values(), ids=UNSUPPORTED_MODELS)
def test_unsupported_graph_falls_back_to_pymc(declare):
    with pm.Model():
        declare(pm.Normal("mu"))
        pm.Binomial("k", 5, pm.Beta("p", 1, 1), observed=2)
        plan = pmc.explain()
    assert plan.route in ("nuts", "pymc")
    assert "mu" in plan.sampled
    assert "mu" in repr(plan)


def test_threads_do_not_change_config():
    def build_model(size):
        with pm.Model(coords={"group": range(size)}) as model:
            scale = pm.HalfNormal("scale")
            walk = pm.GaussianRandomWalk(
                "walk", sigma=scale, init_dist=pm.Normal.dist(), dims="group"
            )
            pm.Normal("y", walk, observed=np.arange(size))
        return model

    def read_config():
        names = "traceback__limit", "optdb__max_use_ratio", "mode", "cxx"
        return [getattr(pytensor.config, name) for name in names]

    models, expected = [build_model(size) for size in range(3, 9)], read_config()
    with ThreadPoolExecutor(3) as executor:
        plans = list(executor.map(pmc.explain, models))
    assert read_config() == expected
    assert {plan.route for plan in plans} == {"independence"}
