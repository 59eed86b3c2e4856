"""Prove that a Potential is a weighted log likelihood, as in ``w * pm.logp(distribution, data)``.

The graph of ``pm.logp`` has no reference to its distribution. Candidate arguments are read from
it, and accepted only if ``pm.logp`` builds the same graph from them again.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable, equal_computations
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.families import Family, get_family
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import CheckParameterValue

# Each distribution, with the number of axes of the value and of each parameter in its template.
_SIGNATURES: tuple[tuple[Any, tuple[int, ...]], ...] = (
    *((x, (1, 1, 1)) for x in (pm.Normal, pm.LogNormal, pm.Binomial, pm.NegativeBinomial)),
    *((x, (1, 1)) for x in (pm.Bernoulli, pm.Poisson, pm.Exponential, pm.Geometric)),
    *((x, (1, 1, 1)) for x in (pm.Gamma, pm.InverseGamma, pm.Laplace, pm.Weibull, pm.Pareto)),
    *((x, (1, 1, 1)) for x in (pm.Uniform, pm.VonMises)),
    (pm.Categorical, (1, 1)),
    (pm.Multinomial, (1, 0, 1)),
    (pm.MvNormal, (2, 1, 2)),
    (pm.MvNormal, (1, 1, 2)),
)
# Those whose log density does not end in a check of the parameters.
_UNCHECKED_SIGNATURES = ((pm.MatrixNormal, (2, 2, 2, 2)),)


class TermDensity(NamedTuple):
    """A term as ``weights * logp(distribution, value)``.

    For a random variable, both ``distribution`` and ``value`` are the variable, and ``weights`` is
    None. Otherwise ``weights`` is non-negative, and has the shape of the log density.
    """

    distribution: Variable
    value: Variable
    weights: np.ndarray | None = None

    def get_shape(self, graph: ModelGraph) -> tuple[int, ...]:
        """Return the shape of the value, broadcast against the distribution."""
        declared = graph.get_declared_shape(self.distribution)
        return np.broadcast_shapes(graph.get_shape(self.value), declared)

    def is_observed(self, graph: ModelGraph) -> bool:
        return self.weights is not None or self.value in graph.observed


_DENSITIES: WeakKeyDictionary[ModelGraph, dict[Variable, TermDensity]] = WeakKeyDictionary()


def read_density(graph: ModelGraph, term: Variable) -> TermDensity:
    """Return the parts of ``term``. Any other Potential is its own distribution and value."""
    if term not in graph.potentials:
        return TermDensity(term, term)
    densities = _DENSITIES.setdefault(graph, {})
    if term not in densities:
        densities[term] = TermDensity(term, term)
        with suppress(UnsupportedGraphError), guard_graph_construction():
            densities[term] = _read_potential(graph, term) or densities[term]
    return densities[term]


def get_likelihood_family(graph: ModelGraph, term: Variable) -> Family:
    """As `get_family`, but a weighted likelihood has the family of its distribution."""
    return get_family(graph, read_density(graph, term).distribution)


def _read_potential(graph: ModelGraph, term: Variable) -> TermDensity | None:
    logp, weights = graph.resolve(term), np.ones(graph.get_shape(term))
    while not graph.is_leaf(logp) and not isinstance(logp.owner.op, CheckParameterValue):
        if (operand := _propagate_weights(graph, logp, weights)) is None:
            break
        logp, weights = operand
    if graph.is_leaf(logp) or not np.all(np.isfinite(weights) & (weights >= 0)):
        return None
    for distribution, value, parameters in _propose_arguments(logp):
        # A candidate with too few axes is invalid.
        with suppress(UnsupportedGraphError), guard_graph_construction():
            rebuilt = _build_logp(_build_variable(distribution, parameters), value)
            inputs = [value, *parameters]
            if equal_computations([rebuilt], [logp], inputs, inputs):
                rv = _build_variable(distribution, parameters, size=weights.shape)
                density = TermDensity(rv, pt.atleast_Nd(value, n=rv.ndim), weights)
                return None if graph.get_parents(value) else density
    return None


def _propagate_weights(
    graph: ModelGraph, variable: Variable, weights: np.ndarray
) -> tuple[Variable, np.ndarray] | None:
    """Return the only unknown operand of a linear op, and its weights in the total."""
    node, inputs = variable.owner, graph.get_inputs(variable)
    unknown = [i for i, x in enumerate(inputs) if graph.get_parents(x)]
    if len(unknown) != 1 or not weights.size:
        return None
    op, operand = nodes.get_core_op(node), inputs[unknown[0]]
    constants = [graph.evaluate_constant(x) for x in inputs if x is not operand]
    shape = graph.get_shape(operand)
    index = np.arange(math.prod(shape)).reshape(shape)
    if isinstance(op, Sum):
        weights = np.expand_dims(weights, nodes.get_reduced_axes(node))
    elif isinstance(op, scalar.Mul):
        weights = math.prod(constants, start=weights)
    elif isinstance(op, scalar.TrueDiv) and unknown == [0]:
        with np.errstate(all="ignore"):
            weights = weights / constants[0]
    elif isinstance(op, Dot) and nodes.is_array(inputs[1 - unknown[0]]):
        weights = constants[0].mT @ weights if unknown == [1] else weights @ constants[0].mT
    elif nodes.get_copied_inputs(node) == range(1) and unknown == [0]:
        index = nodes.apply_copying_op(variable, [index, *constants])
    elif not nodes.is_float_cast(variable):
        return None
    index, weights = np.broadcast_arrays(index, weights)
    return operand, np.bincount(index.ravel(), weights.ravel(), math.prod(shape)).reshape(shape)


def _build_variable(distribution: Any, parameters: Sequence[Variable], **options: Any) -> Variable:
    """Build a variable from the parameters of its op, which the subclass's `dist` would convert."""
    return super(distribution, distribution).dist(list(parameters), **options)


def _build_logp(rv: Variable, value: Variable) -> Variable:
    """Return the log density, without the final broadcast that PyMC adds to some."""
    logp = pm.logp(rv, value)
    return logp.owner.inputs[0] if isinstance(logp.owner.op, Alloc) else logp


@cache
def _build_template(distribution: Any, ndims: tuple[int, ...]) -> tuple[Variable, list[Variable]]:
    """Return a log density of placeholders, and those placeholders with the value first."""
    parameters = [pt.tensor(shape=[None] * ndim) for ndim in ndims[1:]]
    rv = _build_variable(distribution, parameters)
    value = pt.tensor(dtype=rv.dtype, shape=[None] * ndims[0])
    return _build_logp(rv, value), [value, *parameters]


def _propose_arguments(logp: Variable) -> Iterator[tuple[Any, Variable, list[Variable]]]:
    """Yield each distribution, value and parameters from which ``logp`` may have been built."""
    is_checked = isinstance(logp.owner.op, CheckParameterValue)
    for distribution, ndims in _SIGNATURES if is_checked else _UNCHECKED_SIGNATURES:
        template, placeholders = _build_template(distribution, ndims)
        if not _has_same_op(template.owner, logp.owner) or (
            is_checked and template.owner.op.msg != logp.owner.op.msg
        ):
            continue
        candidates: dict[Variable, list[Variable]] = {}
        stack = [(template, logp)]
        while stack:
            pattern, target = stack.pop()
            pattern, chain = _list_dimshuffled(pattern)[0], _list_dimshuffled(target)
            node = chain[0].owner
            if pattern in placeholders:
                candidates.setdefault(pattern, chain)
            elif pattern.owner and node and _has_same_op(pattern.owner, node):
                stack += reversed(list(zip(pattern.owner.inputs, node.inputs, strict=True)))
        for value, *parameters in product(*(candidates.get(x, ()) for x in placeholders)):
            yield distribution, value, parameters


def _has_same_op(first: Any, second: Any) -> bool:
    is_same_type = type(nodes.get_core_op(first)) is type(nodes.get_core_op(second))
    return is_same_type and len(first.inputs) == len(second.inputs)


def _list_dimshuffled(variable: Variable) -> list[Variable]:
    """Return the chain of `DimShuffle` ops that ends in ``variable``, from its source."""
    chain = [variable]
    while chain[0].owner and isinstance(chain[0].owner.op, DimShuffle):
        chain.insert(0, chain[0].owner.inputs[0])
    return chain
