"""Data augmentation: make the labels of a mixture and the scales of a lasso explicit."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_conjugate.graph.families import find_observed_mixtures, get_family, get_parameters
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.routes.gibbs.schedule import MAX_METROPOLIS_DIMENSIONS


def add_mixture_labels(graph: ModelGraph) -> ModelGraph:
    """Return an augmented model that shares the original's free variables and posterior."""
    # A mixture that is an input of another term cannot be replaced.
    term_inputs = set(ancestors(x for term in graph.terms if term.owner for x in term.owner.inputs))
    mixtures = {
        rv: parts for rv, parts in find_observed_mixtures(graph).items() if rv not in term_inputs
    }
    if not mixtures:
        return graph
    model = _copy_unobserved_terms(graph)
    for rv, data in graph.observed.items():
        if rv in mixtures:
            labels, rv = _build_labelled_variable(graph, rv, *mixtures[rv])
            model.free_RVs.append(labels)
        model.observed_RVs.append(rv)
        model.rvs_to_values[rv] = data
    return ModelGraph(model)


def find_laplace_coefficients(graph: ModelGraph) -> list[Variable]:
    """The large arrays with a Laplace prior on which only Normal observations depend."""
    return [
        rv
        for rv in graph.free
        if get_family(graph, rv).name == "Laplace"
        and not graph.model.rvs_to_transforms.get(rv)
        and graph.get_size(rv) > MAX_METROPOLIS_DIMENSIONS
        and graph.children[rv]
        and all(
            x in graph.observed and get_family(graph, x).name == "Normal"
            for x in graph.children[rv]
        )
    ]


def add_laplace_scales(graph: ModelGraph) -> ModelGraph:
    """Write Laplace coefficients as Normal ones with Exponential variances.

    This is the Bayesian lasso of Park and Casella (2008), JASA 103(482). Each array is replaced by
    a new variable of the same name, and all other free variables are shared with ``graph``.
    """
    if not (replaced := find_laplace_coefficients(graph)):
        return graph
    model, replacements = _copy_unobserved_terms(graph), {}
    for rv in replaced:
        (mean, scale), shape = get_parameters(rv), graph.get_shape(rv)
        variances = pm.Exponential.dist(scale=2.0, shape=shape)
        replacements[rv] = normal = pm.Normal.dist(mean, scale * pt.sqrt(variances), shape=shape)
        variances.name, normal.name = f"variances of {rv.name}", rv.name
        model.free_RVs.remove(rv)
        model.free_RVs.extend([variances, normal])
        model.rvs_to_transforms[variances] = pm.distributions.transforms.log
        model.rvs_to_initial_values[normal] = graph.model.rvs_to_initial_values.get(rv)
    model.observed_RVs.extend(graph_replace(list(graph.observed), replacements))
    model.rvs_to_values.update(zip(model.observed_RVs, graph.observed.values(), strict=True))
    return ModelGraph(model)


def _copy_unobserved_terms(graph: ModelGraph) -> pm.Model:
    model = pm.Model(model=None)
    model.free_RVs.extend(graph.free)
    model.potentials.extend(graph.potentials)
    model.rvs_to_transforms.update(graph.model.rvs_to_transforms)
    model.rvs_to_initial_values.update(graph.model.rvs_to_initial_values)
    return model


def _build_labelled_variable(
    graph: ModelGraph, mixture: Variable, weights: Variable, components: list[Variable]
) -> tuple[Variable, Variable]:
    op = components[0].owner.op
    row_shape = graph.get_shape(mixture)[: mixture.ndim - op.ndim_supp]
    labels = pm.Categorical.dist(weights, size=row_shape)
    component_count, parameters = graph.get_shape(weights)[-1], []
    by_parameter = zip(*map(get_parameters, components), strict=True)
    for component_values, core_ndim in zip(by_parameter, op.ndims_params, strict=True):
        if len(components) == 1:
            table = pt.atleast_Nd(component_values[0], n=len(row_shape) + 1 + core_ndim)
        else:
            shape = np.broadcast_shapes(
                *map(graph.get_shape, component_values), (1,) * (len(row_shape) + core_ndim)
            )
            table = pt.stack(
                [pt.broadcast_to(x, shape) for x in component_values], axis=len(row_shape)
            )
        parameters.append(
            _select_component_parameters(graph, table, labels, component_count, core_ndim)
        )
    rng = pt.random.shared_rng(seed=None)
    _, data = op(*parameters, size=row_shape, rng=rng, return_next_rng=True)
    labels.name, data.name = f"labels of {mixture.name}", mixture.name
    return labels, data


def _select_component_parameters(
    graph: ModelGraph, table: Variable, labels: Variable, component_count: int, core_ndim: int
) -> Variable:
    """Select each row's parameters from a ``table`` with axes (rows, component, core)."""
    shape, axis = graph.get_shape(table), labels.ndim
    if shape[axis] == 1:
        return table[(*[slice(None)] * axis, 0)]
    if all(length == 1 for length in shape[:axis]):
        return table[(0,) * axis][labels]
    indicators = pt.eq(labels[..., None], np.arange(component_count))
    return (table * pt.shape_padright(indicators, core_ndim)).sum(axis=axis)
