"""A rewrite that conditions a `CollapsedRV` on its data in posterior predictive sampling."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable, optdb
from pytensor.graph import FunctionGraph, ancestors, clone_replace
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.raise_op import CheckAndRaise

from pymc_conjugate.distributions.collapsed import CollapsedRV, build_posterior_draw
from pymc_conjugate.distributions.predictive_call import (
    PredictiveCall,
    find_forward_model,
    find_predictive_call,
)
from pymc_conjugate.internals import FrozenModel


class ConditionOnData(GraphRewriter):
    """Draw the marginalised parameters from their posterior, and not from their prior."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(isinstance(node.op, CollapsedRV) for node in fgraph.apply_nodes):
            return
        for node in fgraph.toposort():
            if not isinstance(node.op, CollapsedRV):
                continue
            draw = node.outputs[1]
            try:
                fgraph.replace_all(_build_replacements(fgraph, node), reason="condition_on_data")
            except Exception as error:
                # PyTensor logs a rewrite's exception and continues, which would leave prior draws.
                message = f"cannot sample the predictive of `{draw.name}`: {error}"
                failure = CheckAndRaise(ValueError, message)(node.clone().outputs[1], False)
                fgraph.replace(draw, failure, reason="condition_on_data")


optdb.register(
    "pymc_conjugate_condition_on_data",
    ConditionOnData(),
    "fast_run",
    "fast_compile",
    "minimum_compile",
    position=-100,  # Before any rewrite inlines the op.
)


def _build_replacements(fgraph: FunctionGraph, node: Apply) -> list[tuple[Variable, Variable]]:
    model = find_forward_model()
    if isinstance(model, FrozenModel) and {x.name for x in fgraph.variables}.isdisjoint(
        rv.name for rv in model.free_RVs
    ):
        raise ValueError(
            "it depends on no free variable, so a frozen model would reuse one function for the "
            "prior and the posterior predictive; use the model that was passed to freeze_model"
        )
    call = find_predictive_call()
    if call is None:
        return []
    rv = call.model.named_vars.get(node.outputs[1].name)
    # The posterior of a variable that was not part of the fit is its prior.
    if rv not in call.model.observed_RVs or (
        call.observed_data and rv.name not in call.observed_data
    ):
        return []
    value, *parameters = _build_fitted_inputs(call, rv, fgraph)
    return list(zip(node.outputs, build_posterior_draw(node, value, parameters), strict=True))


def _build_fitted_inputs(
    call: PredictiveCall, rv: Variable, fgraph: FunctionGraph
) -> list[Variable]:
    """The observed value and the parameters of ``rv`` at the time of the fit, for each draw."""
    model, expressions = call.model, [rv, *rv.owner.inputs[2:]]
    trace_inputs = {x.name: x for x in fgraph.inputs if not isinstance(x, SharedVariable)}
    replacements = {}
    for x in ancestors(expressions, blockers=model.basic_RVs):
        if x in model.free_RVs:
            if x.name not in trace_inputs:
                raise ValueError(
                    f"it needs the posterior draws of `{x.name}`, which is missing from the trace "
                    "or is listed in sample_vars"
                )
            replacements[x] = trace_inputs[x.name]
        elif x in model.observed_RVs:
            replacements[x] = _read_fitted_observations(call, x, rv.owner.op)
        elif isinstance(x, SharedVariable) or x in model.data_vars:
            replacements[x] = _read_fitted_data(call, x, rv.owner.op)
    return clone_replace(expressions, replacements, rebuild_strict=False)


def _read_fitted_observations(call: PredictiveCall, rv: Variable, op: CollapsedRV) -> Variable:
    value = call.model.rvs_to_values[rv]
    containers = [
        x for x in ancestors([value]) if isinstance(x, SharedVariable) or x in call.model.data_vars
    ]
    if rv.name not in call.observed_data:
        fitted = {x: _read_fitted_data(call, x, op) for x in containers}
        return clone_replace(value, fitted, rebuild_strict=False)
    recorded = _make_constant(call.observed_data[rv.name], value)
    if not np.array_equal(recorded.data, value.eval(mode="FAST_COMPILE")):
        if not containers:
            raise ValueError(
                f"the observed values of `{rv.name}` differ from those in the trace. To predict "
                "for new inputs, hold them in pm.Data and call pm.set_data on the fitted model"
            )
        _require_data_groups_kept(call, rv.name)
    _require_uncached(call, containers)
    return recorded


def _read_fitted_data(call: PredictiveCall, container: Variable, op: CollapsedRV) -> Variable:
    _require_uncached(call, [container])
    is_shared = isinstance(container, SharedVariable)
    current = container.get_value(borrow=True) if is_shared else container.data
    name = container.name
    is_dim_length = container is call.model.dim_lengths.get(name)
    recorded = (call.dim_lengths if is_dim_length else call.constant_data).get(name)
    if recorded is None:
        initial = op.initial_data.get(name or container)
        if initial is None or not np.array_equal(initial, current, equal_nan=True):
            raise ValueError(
                f"`{container}` has changed since `observe`, and the trace does not record the "
                "value that was fitted. Hold it in pm.Data, and pass the whole DataTree from "
                "sampling, with its observed_data and constant_data groups"
            )
        recorded = current
    fitted = _make_constant(recorded, container)
    if not np.array_equal(fitted.data, current, equal_nan=True):
        _require_data_groups_kept(call, name)
    return fitted


def _make_constant(values: Any, like: Variable) -> Constant:
    array = np.asarray(values, dtype=like.dtype)
    # ArviZ stores a scalar as an array of length 1.
    return pt.constant(array if like.ndim else array.reshape(()))


def _require_data_groups_kept(call: PredictiveCall, name: str) -> None:
    if call.overwrites_data:
        raise ValueError(
            f"`{name}` has changed, and extend_inferencedata=True would overwrite the trace's "
            "record of the data that were fitted. Pass predictions=True as well"
        )


def _require_uncached(call: PredictiveCall, containers: list[Variable]) -> None:
    shared = [x for x in containers if isinstance(x, SharedVariable)]
    if shared and isinstance(call.model, FrozenModel):
        raise ValueError(
            f"a frozen model would reuse this function after a fit to another `{shared[0]}`; use "
            "the model that was passed to freeze_model"
        )
