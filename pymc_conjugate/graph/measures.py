"""The base measure of each observed value's likelihood.

A probability has no unit, and a density has the inverse unit of its data. A ratio of likelihoods
is defined only if each value has the same base measure in both.
"""

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import DirichletRV

from pymc_conjugate import internals
from pymc_conjugate.distributions import wishart
from pymc_conjugate.distributions.collapsed import CollapsedRV
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.families import get_family, get_mixture_parameters
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nested import (
    get_truncated_base,
    iterate_distributions,
    iterate_inner_variables,
)
from pymc_conjugate.internals import CustomSymbolicDistRV, PartialObservedRV

COUNTING, LEBESGUE, MIXED, UNKNOWN = range(4)
SIMPLEX, ZERO_SUM, SYMMETRIC, CORRELATION = range(4, 8)
MEASURE_DESCRIPTIONS = {
    COUNTING: "a probability (of counts, or of a point mass)",
    LEBESGUE: "a density",
    SIMPLEX: "a density on the simplex",
    ZERO_SUM: "a density on arrays that sum to zero",
    SYMMETRIC: "a density on symmetric matrices",
    CORRELATION: "a density on correlation factors",
}
_SINGULAR_MEASURES: dict[type, int] = {
    DirichletRV: SIMPLEX,
    internals.StickBreakingWeightsRV: SIMPLEX,
    internals.ZeroSumNormalRV: ZERO_SUM,
    internals.PyMCWishartRV: SYMMETRIC,
    wishart.WishartRV: SYMMETRIC,
    wishart.InverseWishartRV: SYMMETRIC,
    internals.LKJCorrRV: CORRELATION,
}
_ATOMIC_FAMILIES = internals.CensoredRV, internals.HurdleRV, internals.DiracDeltaRV
_ATOMIC_OPS = (
    scalar.Clip, scalar.Maximum, scalar.Minimum, scalar.Switch, scalar.Floor, scalar.Ceil,
    scalar.Trunc, scalar.RoundHalfToEven, scalar.RoundHalfAwayFromZero,
)  # fmt: skip


def has_point_mass(graph: ModelGraph, rv: Variable) -> bool:
    """Whether a floating-point variable may take some value with positive probability."""
    return "float" in rv.dtype and any(map(_is_atomic, iterate_distributions(graph, rv)))


def _is_atomic(rv: Variable) -> bool:
    op = rv.owner.op
    if isinstance(op, CustomSymbolicDistRV):
        return any(
            isinstance(nodes.get_core_op(x.owner), _ATOMIC_OPS) and _depends_on_draws(x)
            for x in iterate_inner_variables(rv)
        )
    return "float" not in rv.dtype or type(op) in _ATOMIC_FAMILIES


def _depends_on_draws(variable: Variable) -> bool:
    return any(map(nodes.is_random, ancestors([variable])))


def classify_values(graph: ModelGraph, rv: Variable, values: np.ndarray) -> np.ndarray:
    """The base measure of each of ``values`` under the distribution ``rv``.

    It is `MIXED` where PyMC adds a probability to a density, and `UNKNOWN` where point masses
    cannot be located.
    """
    return np.broadcast_to(_classify_values(graph, rv, values), values.shape)


def _classify_values(graph: ModelGraph, rv: Variable, values: np.ndarray) -> np.ndarray | int:
    op, inputs = rv.owner.op, rv.owner.inputs
    if "float" not in rv.dtype:
        return COUNTING
    if mixture := get_mixture_parameters(rv):
        return _classify_mixture(graph, mixture[1], values)
    match type(op):
        case internals.DiracDeltaRV:
            return COUNTING
        case internals.TruncatedRV:
            return classify_values(graph, get_truncated_base(rv), values)
        case internals.HurdleRV:
            return np.where(values == 0, COUNTING, classify_values(graph, inputs[-1], values))
        case internals.CensoredRV:
            base, lower, upper = inputs
            measures = classify_values(graph, base, values)
            if graph.get_parents(lower, upper):
                return np.where(measures == COUNTING, COUNTING, UNKNOWN)
            is_censored = (values == graph.evaluate_constant(lower)) | (
                values == graph.evaluate_constant(upper)
            )
            return np.where(is_censored, COUNTING, measures)
    if isinstance(op, PartialObservedRV):
        joint, is_observed = inputs[0], ~graph.evaluate_constant(inputs[1])
        filled = np.full(graph.get_declared_shape(joint), np.nan)
        filled[is_observed] = values
        return classify_values(graph, joint, filled)[is_observed]
    if isinstance(op, CollapsedRV):
        flag = dict(zip(op.likelihood.parameter_names, inputs[2:], strict=True)).get("censored")
        if flag is None:
            return LEBESGUE
        return (
            UNKNOWN
            if graph.get_parents(flag)
            else np.where(graph.evaluate_constant(flag), COUNTING, LEBESGUE)
        )
    if has_point_mass(graph, rv):
        return UNKNOWN
    outer, *nested = map(_get_continuous_measure, iterate_distributions(graph, rv))
    return outer if set(nested) <= {LEBESGUE} else UNKNOWN


def _get_continuous_measure(rv: Variable) -> int:
    measures = (x for op_type, x in _SINGULAR_MEASURES.items() if isinstance(rv.owner.op, op_type))
    return next(measures, LEBESGUE)


def _classify_mixture(
    graph: ModelGraph, components: list[Variable], values: np.ndarray
) -> np.ndarray:
    if len(components) == 1:
        # One distribution holds every component, along its last batch axis.
        (component,) = components
        axis = -component.owner.op.ndim_supp - 1
        stacked = np.expand_dims(values, axis)
        shape = np.broadcast_shapes(stacked.shape, graph.get_declared_shape(component))
        measures = classify_values(graph, component, np.broadcast_to(stacked, shape))
        measures = np.moveaxis(measures, axis, 0)
    else:
        measures = np.stack([classify_values(graph, x, values) for x in components])
    # A component with zero likelihood at a value does not determine the measure there.
    is_absent = np.zeros(measures.shape, dtype=bool)
    for index, component in enumerate(components if len(components) > 1 else []):
        is_absent[index] = _find_excluded_values(graph, component, values)
    lowest = np.where(is_absent, measures.max(axis=0), measures).min(axis=0)
    highest = np.where(is_absent, lowest, measures).max(axis=0)
    is_unknown = (measures == UNKNOWN).any(axis=0)
    return np.where(is_unknown, UNKNOWN, np.where(lowest == highest, lowest, MIXED))


def _find_excluded_values(graph: ModelGraph, rv: Variable, values: np.ndarray) -> np.ndarray | bool:
    """Where the likelihood of ``rv`` is known to be zero for all values of the free variables."""
    if type(rv.owner.op) is internals.DiracDeltaRV:
        location = rv.owner.inputs[-1]
        return not graph.get_parents(location) and values != graph.evaluate_constant(location)
    return get_family(graph, rv).name in ("LogNormal", "InverseGamma", "Wald") and values == 0
