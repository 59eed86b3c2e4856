"""Refuse the evidence of a model whose densities are not known to integrate to one."""

from collections.abc import Collection

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_conjugate import internals
from pymc_conjugate.errors import ImproperError, NotConjugateError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.families import (
    get_family,
    get_mixture_parameters,
    get_partially_observed,
    is_support_preserved,
    read_adjacency,
)
from pymc_conjugate.graph.measures import MIXED, classify_values, has_point_mass
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nested import get_truncated_base, iterate_distributions
from pymc_conjugate.internals import (
    CustomDistRV,
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
    SimulatorRV,
    TruncatedRV,
    has_random_function,
)


def require_normalized(graph: ModelGraph, evaluated_terms: Collection[Variable]) -> None:
    """Raise `ImproperError` for undefined evidence, or `NotConjugateError` for a latent point mass.

    ``evaluated_terms`` are those for which PyMC's log density is evaluated, as no block
    marginalises them.
    """
    for term in (*graph.free, *graph.observed):
        lacks_constant = term in evaluated_terms and _get_known_car_weights(graph, term) is None
        for rv in iterate_distributions(graph, term):
            if defect := _find_defect(graph, rv, lacks_constant=lacks_constant):
                subject = f"`{term.name}`" if rv is term else f"a distribution in `{term.name}`"
                raise ImproperError(f"the evidence is not defined: {defect.format(subject)}")
        if graph.is_free(term) and not is_support_preserved(graph, term):
            raise ImproperError(
                f"the evidence is not defined: the transform of `{term.name}` may truncate "
                "its prior, which then does not integrate to one"
            )
        if term not in evaluated_terms or not has_point_mass(graph, term):
            continue
        if graph.is_free(term):
            raise NotConjugateError(
                f"the evidence cannot be estimated, because `{term.name}` has a point mass"
            )
        if np.any(classify_values(graph, term, get_observed_values(graph, term)) == MIXED):
            raise ImproperError(describe_mixed_measure(term))


def compute_omitted_log_constant(graph: ModelGraph) -> float:
    """What PyMC's log density lacks: the sum of `compute_omitted_vector_constant`."""
    total = 0.0
    for term in graph.terms:
        if constant := compute_omitted_vector_constant(graph, term):
            rv = (get_partially_observed(graph, term) or [term])[0]
            shape = np.broadcast_shapes(graph.get_shape(rv), graph.get_declared_shape(rv))
            total += np.prod(shape[:-1]) * constant
    return total


def compute_omitted_vector_constant(graph: ModelGraph, term: Variable) -> float:
    """``log det(D / (2 pi)) / 2``, which PyMC omits for each vector of a CAR; 0 for other terms."""
    if (weights := _get_known_car_weights(graph, term)) is None:
        return 0.0
    return float(np.log(read_adjacency(graph, weights).sum(axis=0) / (2 * np.pi)).sum() / 2)


def _get_known_car_weights(graph: ModelGraph, term: Variable) -> Variable | None:
    name, parameters = get_family(graph, term)
    if name != "CAR" or parameters is None or graph.get_parents(parameters["W"]):
        return None
    return parameters["W"]


def describe_mixed_measure(rv: Variable) -> str:
    return (
        f"the evidence is not defined: at some values of `{rv.name}`, the mixture adds a point "
        "mass to a density. Use a hurdle distribution, such as pm.HurdleGamma"
    )


def get_observed_values(graph: ModelGraph, rv: Variable) -> np.ndarray:
    """The data of ``rv``, repeated as often as its density counts them."""
    shape = np.broadcast_shapes(graph.get_shape(rv), graph.get_declared_shape(rv))
    return np.broadcast_to(graph.evaluate_constant(rv), shape)


def _find_defect(graph: ModelGraph, rv: Variable, *, lacks_constant: bool) -> str | None:
    """Why ``rv`` may not be normalised, as a template that takes its name."""
    op = rv.owner.op
    if isinstance(op, CustomDistRV):
        if not has_random_function(op):
            return (
                "{} is a CustomDist with only a logp, which may lack its normalising constant. "
                "If it has that constant, give `random` or `dist` as well"
            )
        return None
    if isinstance(op, internals.MinibatchRandomVariable):
        return "`total_size` rescales the log density of {}"
    if isinstance(op, SimulatorRV):
        return "{} is a Simulator, whose pseudo-likelihood is not normalised"
    match type(op):
        case internals.FlatRV | internals.HalfFlatRV | internals.ICARRV:
            return "{} has an improper prior"
        case internals.CARRV if lacks_constant:
            return "PyMC's density of {} lacks its constant"
        case internals.LKJCholeskyCovRV if not _is_nonnegative(graph, rv.owner.inputs[-1]):
            return (
                "the `sd_dist` of {} may be negative, and PyMC discards that mass without "
                "renormalising. Use a positive distribution, such as pm.HalfNormal"
            )
    return None


def _is_nonnegative(graph: ModelGraph, rv: Variable) -> bool:
    """Whether PyMC's default transform shows that the support of ``rv`` has no negative value."""
    if not nodes.is_random(rv):
        return False
    if mixture := get_mixture_parameters(rv):
        return all(_is_nonnegative(graph, component) for component in mixture[1])
    if isinstance(rv.owner.op, TruncatedRV) and _is_nonnegative(graph, get_truncated_base(rv)):
        return True
    transform = internals.get_default_transform(rv.owner.op, rv)
    if not isinstance(transform, IntervalTransform):
        return isinstance(transform, LogTransform | LogOddsTransform)
    lower, _ = transform.args_fn(*rv.owner.inputs)
    if lower is None or graph.get_parents(lower := pt.as_tensor(lower)):
        return False
    return bool(np.all(graph.evaluate_constant(lower) >= 0))
