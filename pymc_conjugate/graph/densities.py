"""PyMC's log densities and initial values, as expressions of the model's variables."""

from collections.abc import Iterable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_partially_observed
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import iterate_post_order
from pymc_conjugate.graph.symbolic import replace_in_model
from pymc_conjugate.internals import build_logprob, support_point


def get_log_density(graph: ModelGraph, term: Variable) -> Variable:
    """A term's elementwise log density, without any Jacobian."""
    if term in graph.potentials:
        return term
    if term not in graph.densities:
        with guard_graph_construction():
            graph.densities[term] = _build_density(graph, term)
    return graph.densities[term]


def _build_density(graph: ModelGraph, term: Variable) -> Variable:
    parts = get_partially_observed(graph, term)
    if parts and graph.is_free(term):
        return pt.zeros(())
    distribution, value = parts or (term, term)
    if isinstance(distribution.owner.op, RandomVariable):
        # Dispatching on the op skips rewrites that take longer than the whole analysis.
        try:
            return build_logprob(distribution, value)
        except NotImplementedError:
            raise UnsupportedGraphError(f"`{term.name}` has no density") from None
    if len(graph.get_siblings(term)) > 1 and not parts:
        raise UnsupportedGraphError(f"the density of `{term.name}` cannot be derived separately")
    # Other densities may be derived by rewrites, which must not reach the parent variables.
    upstream = ancestors(distribution.owner.inputs, blockers=[*graph.free, *graph.observed])
    placeholders = {rv: rv.type() for rv in upstream if graph.is_free(rv) or rv in graph.observed}
    copies = dict(placeholders)
    inputs = [replace_in_model(graph, x, copies) for x in distribution.owner.inputs]
    value_placeholder = value.type()
    try:
        logp = pm.logp(
            distribution.owner.clone_with_new_inputs(inputs).outputs[distribution.index],
            value_placeholder,
            warn_rvs=False,
        )
    except NotImplementedError, ValueError:
        logp = None
    if not isinstance(logp, Variable):
        raise UnsupportedGraphError(f"the density of `{term.name}` cannot be derived separately")
    originals = {placeholder: rv for rv, placeholder in placeholders.items()}
    return replace_in_model(graph, logp, originals | {value_placeholder: value})


def sum_per_point(values: np.ndarray) -> np.ndarray:
    """Sum ``values`` over all axes but the batch axis."""
    return values.sum(axis=tuple(range(1, values.ndim)))


def compute_total_log_density(point: EvaluationContext, terms: Iterable[Variable]) -> np.ndarray:
    """The summed log density of ``terms`` at each point, without Jacobians."""
    return sum((sum_per_point(point[get_log_density(point.graph, x)]) for x in terms), np.zeros(1))


def compute_initial_point(graph: ModelGraph, variables: Iterable[Variable]) -> EvaluationContext:
    """PyMC's initial values of ``variables`` and their ancestors, before jitter."""
    point = EvaluationContext(graph, {})
    for root in variables:
        for rv in iterate_post_order(
            root, point.values.__contains__, graph.term_parents.__getitem__
        ):
            value = _compute_initial_value(point, rv).astype(
                float if "float" in rv.dtype else rv.dtype
            )
            point.add(rv, np.broadcast_to(value, (1, *graph.get_shape(rv))))
    return point


def _compute_initial_value(point: EvaluationContext, rv: Variable) -> np.ndarray:
    initial = point.graph.model.rvs_to_initial_values.get(rv)
    try:
        with guard_graph_construction():
            if initial is None or isinstance(initial, str):
                return point[support_point(rv)]
            return point[pt.as_tensor(initial)][0]
    except UnsupportedGraphError:
        return point.graph.make_placeholders([rv])[rv]
