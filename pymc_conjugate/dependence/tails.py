"""Decide which moments of a variable exist, where only draws of it are available.

Draws alone cannot: ``1 / x`` has no mean for any normal ``x``, however rarely ``x`` is near 0. So
`TailBounds` are propagated from the exact marginals through the graph. Past an op or a
distribution without a rule, the estimator of Hill (1975), "A simple general approach to inference
about the tail of a distribution", is applied to the draws as well.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import scipy
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.scalar import math as scalar_math
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot, Max, Min, Prod, Sum
from pytensor.tensor.special import Softmax

from pymc_conjugate.dependence.tail_bounds import (
    TailBounds,
    add,
    exponentiate,
    invert,
    make_bounds,
    make_constant,
    make_interval,
    multiply,
    negate,
    raise_to_power,
    scale,
    select,
    take_absolute,
    take_logarithm,
    take_maximum,
    unite,
    unite_elements,
)
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.families import get_family, get_parameters
from pymc_conjugate.graph.model_graph import ModelGraph

type Rule = Callable[..., TailBounds]

# Hill's estimate is lowered by this many standard errors, so that a boundary case is refused.
_HILL_MARGIN = 3.0
_ONE, _NORMAL = make_constant(1.0), make_bounds(rate=np.inf)


def _take_minimum(x: TailBounds, y: TailBounds) -> TailBounds:
    return negate(take_maximum(negate(x), negate(y)))


def _get_lower_limit(x: TailBounds) -> np.ndarray:
    return np.maximum(-x.limit[..., 1], 0.0)


def _bound_student(df: np.ndarray | float) -> TailBounds:
    return make_bounds(low_order=df, high_order=df)


def _shift_and_scale(standard: TailBounds, loc: TailBounds, sigma: TailBounds) -> TailBounds:
    return add(loc, multiply(sigma, standard))


# By SciPy family, from the marginal's parameters.
_MARGINALS: dict[str, Rule] = {
    "norm": lambda **_: _NORMAL,
    "t": lambda df, **_: _bound_student(df),
    "gamma": lambda a, scale: make_bounds(0, low_order=a, rate=1 / scale),
    "invgamma": lambda a, **_: make_bounds(0, high_order=a),
    "beta": lambda a, b: make_bounds(0, 1, a, b),
    "lognorm": lambda **_: make_bounds(0),
    "lomax": lambda c, **_: make_bounds(0, low_order=1, high_order=c),
    "betaprime": lambda a, b, **_: make_bounds(0, low_order=a, high_order=b),
    "pareto": lambda b, scale: make_bounds(scale, low_order=1, high_order=b),
}

# By PyMC family, from the bounds of the node's parameters.
_DISTRIBUTIONS: dict[str, Rule] = {
    "Normal": lambda mu, sigma: _shift_and_scale(_NORMAL, mu, sigma),
    "HalfNormal": lambda mu, sigma: _shift_and_scale(take_absolute(_NORMAL), mu, sigma),
    "LogNormal": lambda mu, sigma: exponentiate(_shift_and_scale(_NORMAL, mu, sigma)),
    "Laplace": lambda mu, b: _shift_and_scale(make_bounds(rate=1), mu, b),
    "Logistic": lambda mu, s: _shift_and_scale(make_bounds(rate=1), mu, s),
    "StudentT": lambda nu, *rest: _shift_and_scale(_bound_student(_get_lower_limit(nu)), *rest),
    "HalfStudentT": lambda nu, sigma: multiply(
        take_absolute(_bound_student(_get_lower_limit(nu))), sigma
    ),
    "Cauchy": lambda alpha, beta: _shift_and_scale(_bound_student(1.0), alpha, beta),
    "HalfCauchy": lambda beta: multiply(take_absolute(_bound_student(1.0)), beta),
    "Exponential": lambda sigma: multiply(make_bounds(0, low_order=1, rate=1), sigma),
    "Gamma": lambda alpha, sigma: multiply(
        make_bounds(0, np.inf, _get_lower_limit(alpha), alpha.moment_order, alpha.rate[..., 0] > 0),
        sigma,
    ),
    "InverseGamma": lambda alpha, beta: multiply(
        make_bounds(0, high_order=_get_lower_limit(alpha)), beta
    ),
    "Pareto": lambda alpha, m: multiply(make_bounds(1, np.inf, 1, _get_lower_limit(alpha)), m),
    "Beta": lambda a, b: make_bounds(0, 1, _get_lower_limit(a), _get_lower_limit(b)),
    "Bernoulli": lambda p: make_interval(0, 1),
    "Binomial": lambda n, p: unite(make_constant(0.0), n),
    "Poisson": lambda mu: make_bounds(0, np.inf, 0, mu.moment_order),
}

# A `Rule` by the type of a scalar op. mypy cannot infer these lambdas from that type.
_ELEMENTWISE: dict[type, Any] = {
    scalar.Add: lambda *terms: reduce(add, terms),
    scalar.Sub: lambda x, y: add(x, negate(y)),
    scalar.Neg: negate,
    scalar.Mul: lambda *factors: reduce(multiply, factors),
    scalar.TrueDiv: lambda x, y: multiply(x, invert(y)),
    scalar.Reciprocal: invert,
    scalar.Pow: raise_to_power,
    scalar.Sqr: lambda x: raise_to_power(x, make_constant(2.0)),
    scalar.Sqrt: lambda x: raise_to_power(x, make_constant(0.5)),
    scalar.Abs: take_absolute,
    scalar.Exp: exponentiate,
    scalar.Exp2: lambda x: exponentiate(scale(x, np.log(2))),
    scalar.Expm1: lambda x: add(exponentiate(x), negate(_ONE)),
    scalar.Cosh: lambda x: exponentiate(take_absolute(x)),
    scalar.Sinh: lambda x: add(exponentiate(x), negate(exponentiate(negate(x)))),
    scalar.Log: take_logarithm,
    scalar.Log2: lambda x: scale(take_logarithm(x), 1 / np.log(2)),
    scalar.Log10: lambda x: scale(take_logarithm(x), 1 / np.log(10)),
    scalar.Log1p: lambda x: take_logarithm(add(x, _ONE)),
    scalar_math.Sigmoid: lambda x: invert(add(exponentiate(negate(x)), _ONE)),
    scalar_math.Softplus: lambda x: add(
        take_maximum(x, make_constant(0.0)), make_interval(0, np.log(2))
    ),
    scalar.Maximum: take_maximum,
    scalar.Minimum: _take_minimum,
    scalar.Clip: lambda x, low, high: _take_minimum(take_maximum(x, low), high),
    scalar.Switch: lambda _, x, y: unite(x, y),
    scalar.Cast: lambda x: x,
    scalar.Tan: lambda _: _bound_student(1.0),
    scalar_math.Erfc: lambda _: make_interval(0, 2),
    **dict.fromkeys(
        (scalar.Sin, scalar.Cos, scalar.Tanh, scalar_math.Erf, scalar.Sign),
        lambda _: make_interval(-1, 1),
    ),
    **dict.fromkeys((scalar.ArcTan, scalar.ArcTan2), lambda *_: make_interval(-np.pi, np.pi)),
}


class TailAnalysis:
    """The tails of expressions of a model's variables, given the exact marginals of some."""

    def __init__(self, graph: ModelGraph, marginals: Mapping[Variable, Marginal]) -> None:
        self._graph = graph
        self._marginals = {
            graph.resolve(x): marginal
            for x, marginal in marginals.items()
            if graph.is_free(x) or marginal.family in ("norm", "t")
        }
        self._bounds: dict[Variable, TailBounds] = {}
        self._unproved: set[Variable] = set()

    def compute_index(self, variable: Variable, draws: np.ndarray) -> np.ndarray:
        """For each element, an order below which its moments exist. ``draws`` is (draw, ...)."""
        root = self._graph.resolve(variable)
        with np.errstate(all="ignore"):
            for x in nodes.iterate_post_order(root, self._bounds.__contains__, self._get_inputs):
                if not self._unproved.isdisjoint(self._get_inputs(x)):
                    self._unproved.add(x)
                self._bounds[x] = self._derive_bounds(x)
            # The factor keeps rounding from lifting a boundary case above its integer order.
            index = np.broadcast_to(self._bounds[root].moment_order * (1 - 1e-9), draws.shape[1:])
            if root in self._unproved:
                index = np.minimum(index, _estimate_index(draws.astype(float)))
        return np.where(np.isnan(index), 0.0, index)

    def _get_inputs(self, x: Variable) -> list[Variable]:
        graph = self._graph
        if x in self._marginals or x.owner is None or not graph.get_parents(x):
            return []
        return [graph.resolve(y) for y in nodes.get_value_inputs(x.owner) if nodes.is_array(y)]

    def _derive_bounds(self, x: Variable) -> TailBounds:
        graph = self._graph
        if not graph.get_parents(x):
            return make_constant(np.real(graph.evaluate_constant(x)))
        if x.dtype == "bool":
            return make_interval(0, 1)
        if x in self._marginals:
            return self._read_marginal(x)
        inputs = [self._bounds[y] for y in self._get_inputs(x)]
        if (bounds := self._apply_rule(x, inputs)) is not None:
            return bounds
        self._unproved.add(x)
        order = min((y.moment_order.min(initial=np.inf) for y in inputs), default=np.inf)
        return make_bounds(low_order=order, high_order=order)

    def _read_marginal(self, x: Variable) -> TailBounds:
        marginal = self._marginals[x]
        order = np.select([np.isfinite(marginal.sd), np.isfinite(marginal.mean)], [np.inf, 2.0])
        unknown = make_bounds(low_order=order, high_order=order)
        if rule := _MARGINALS.get(marginal.family):
            # Parameters are NaN where there is no closed form, as off a Wishart's diagonal.
            is_unknown = reduce(np.logical_or, map(np.isnan, marginal.parameters.values()))
            if np.any(is_unknown):
                self._unproved.add(x)
            return select(is_unknown, unknown, rule(**marginal.parameters))
        if marginal.family == "rv_discrete":
            return make_interval(0, marginal.quantile(1.0))
        self._unproved.add(x)
        low, high = marginal.support
        boundary_order = 0.0 if hasattr(getattr(scipy.stats, marginal.family, None), "pmf") else 1.0
        return make_bounds(
            low, high, *(np.where(np.isinf(y), order, boundary_order) for y in (low, high))
        )

    def _apply_rule(self, x: Variable, inputs: list[TailBounds]) -> TailBounds | None:
        graph, node = self._graph, x.owner
        if graph.is_free(x):
            if (rule := _DISTRIBUTIONS.get(get_family(graph, x).name)) is None:
                return None
            return rule(*(self._bounds[graph.resolve(y)] for y in get_parameters(x)))
        op = nodes.get_core_op(node)
        copied = nodes.get_copied_inputs(node)
        if copied is not None and not isinstance(op, scalar.Second):
            selectors = [y for index, y in enumerate(node.inputs) if index not in copied]
            if not graph.get_parents(*selectors):
                return self._copy_bounds(x, copied)
        if isinstance(node.op, Elemwise) and type(op) in _ELEMENTWISE:
            return _ELEMENTWISE[type(op)](*inputs)
        if copied is not None:
            sources = (self._bounds[graph.resolve(node.inputs[index])] for index in copied)
            return reduce(unite, map(unite_elements, sources))
        scalars = [unite_elements(y) for y in inputs]
        match op:
            case Softmax():
                return make_interval(0, 1)
            case Max() | Min():
                return scalars[0]
            case Sum():
                return scale(scalars[0], graph.get_size(node.inputs[0]) / max(graph.get_size(x), 1))
            case Prod():
                factor_count = graph.get_size(node.inputs[0]) / max(graph.get_size(x), 1)
                return raise_to_power(scalars[0], make_constant(factor_count))
            case Dot():
                return scale(multiply(*scalars), graph.get_shape(node.inputs[0])[-1])
        return None

    def _copy_bounds(self, x: Variable, copied: range) -> TailBounds:
        """Apply an op that only copies elements to each field, with constant indices."""
        graph = self._graph

        def copy_field(field: int, side: int) -> np.ndarray:
            arguments = [
                np.broadcast_to(
                    self._bounds[graph.resolve(y)][field][..., side], graph.get_shape(y)
                )
                if index in copied
                else graph.evaluate_constant(y)
                for index, y in enumerate(x.owner.inputs)
            ]
            return nodes.apply_copying_op(x, [np.array(y) if np.ndim(y) else y for y in arguments])

        return TailBounds(
            *(np.stack([copy_field(field, 0), copy_field(field, 1)], axis=-1) for field in range(3))
        )


def _estimate_index(draws: np.ndarray) -> np.ndarray:
    """A lower confidence bound on the tail index of each element's distance from its median."""
    tail_count = int(np.sqrt(len(draws)))
    largest = np.sort(np.abs(draws - np.median(draws, axis=0)), axis=0)[-tail_count - 1 :]
    estimate = 1 / np.log(largest[1:] / largest[0]).mean(axis=0)
    return np.where(largest[0] == 0, np.inf, estimate / (1 + _HILL_MARGIN / np.sqrt(tail_count)))
