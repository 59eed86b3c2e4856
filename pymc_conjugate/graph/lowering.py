"""Lower a ``pymc.dims`` model to ordinary tensors, so that the analysis has one graph type."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions import transforms
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable, ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.nodes import is_random
from pymc_conjugate.internals import (
    IntervalTransform,
    get_default_transform,
    local_dimshuffle_rv_lift,
)

# The classes of ``pymc.dims`` are matched by name, because that module is slow to import.
_ELEMENTWISE_TRANSFORMS = {
    "LogTransform": transforms.log,
    "LogOddsTransform": transforms.logodds,
    "CircularTransform": transforms.circular,
}
_MULTIVARIATE_TRANSFORMS = "SimplexTransform", "ZeroSumTransform", "CholeskyCorrTransform"


def has_dims(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")


def lower_model(model: Any) -> Any:
    """An equivalent tensor model with the same names, dims and coords.

    If ``model`` has no ``pymc.dims`` variable or cannot be lowered, it is returned unchanged.
    """
    if not any(map(has_dims, model.named_vars.values())):
        return model
    try:
        with guard_graph_construction():
            return _build_tensor_model(model)
    except UnsupportedGraphError:  # `require_supported_model` reports an unlowered model.
        return model


def _build_tensor_model(model: Any) -> Any:
    # `fgraph_from_model` rejects a model with initial values.
    tensor_model = pm.Model(model=None, check_bounds=model.check_bounds)
    lowered: dict[Variable, Variable] = {}
    for dim, length in model.dim_lengths.items():
        tensor_model.add_coord(dim, model.coords[dim], length=int(length.eval(mode="FAST_COMPILE")))
    for name, x in model.named_vars.items():
        dims = model.named_vars_to_dims.get(name)
        if x in lowered:
            raise UnsupportedGraphError(f"`{name}` has two names")
        if x in model.data_vars:
            value = x.get_value() if isinstance(x, SharedVariable) else x.data
            lowered[x] = pytensor.shared(value, name, shape=value.shape)
            tensor_model.register_data_var(lowered[x], dims=dims)
        elif x in model.basic_RVs:
            observed = (
                None if x in model.free_RVs else _lower_expression(model.rvs_to_values[x], lowered)
            )
            if observed is not None and _is_custom_distribution(x):
                rv = _lower_custom_likelihood(x, observed.shape, lowered)
            else:
                rv = _lower_variable(x, lowered)
            transform = _lower_transform(model.rvs_to_transforms.get(x), x, rv)
            initval = model.rvs_to_initial_values.get(x)
            if isinstance(initval, Variable):
                raise UnsupportedGraphError(f"`{name}` has a symbolic `initval`")
            lowered[x] = tensor_model.register_rv(
                rv, name, observed=observed, dims=dims, initval=initval, default_transform=transform
            )
        else:
            declare = pm.Potential if x in model.potentials else pm.Deterministic
            lowered[x] = declare(
                name, _lower_expression(x, lowered).copy(), model=tensor_model, dims=dims
            )
    return tensor_model


def _lower_expression(x: Variable, lowered: dict[Variable, Variable]) -> Variable:
    """``x`` as a tensor expression of the variables in ``lowered``."""
    from pytensor.xtensor.basic import tensor_from_xtensor, xtensor_from_tensor

    if x in lowered:
        return lowered[x]
    # Placeholders keep the rewrites from reaching the model's other variables.
    inputs = {a: lowered[a].type() for a in ancestors([x], blockers=lowered) if a in lowered}
    wrapped = {
        a: xtensor_from_tensor(b, a.type.dims) if has_dims(a) else b for a, b in inputs.items()
    }
    output = tensor_from_xtensor(x) if has_dims(x) else x
    fgraph = FunctionGraph(
        outputs=[graph_replace(output, wrapped)], copy_inputs=False, copy_orphans=False
    )
    in2out(_remove_view).rewrite(fgraph)
    rewrite_graph(
        fgraph, include=["lower_xtensor"], custom_rewrite=in2out(local_dimshuffle_rv_lift)
    )
    return graph_replace(
        fgraph.outputs[0], {b: lowered[a] for a, b in inputs.items()}, strict=False
    )


@node_rewriter([ViewOp])
def _remove_view(fgraph: FunctionGraph, node: Any) -> Any:
    """A Deterministic is a view, which would keep two conversions from cancelling."""
    return node.inputs


def _lower_variable(x: Variable, lowered: dict[Variable, Variable]) -> Variable:
    """The random variable ``x`` as a tensor variable with the same distribution."""
    if type(x.owner.op).__name__ == "DimCensoredRV":
        distribution, *bounds = x.owner.inputs[:3]
        bounds = [b.expand_dims([dim for dim in x.dims if dim not in b.dims]) for b in bounds]
        lower, upper = (_lower_expression(b.transpose(*x.dims), lowered) for b in bounds)
        return pm.Censored.dist(
            _lower_variable(distribution.transpose(*x.dims), lowered), lower, upper
        )
    if not is_random(rv := _lower_expression(x, lowered)):
        raise UnsupportedGraphError(f"`{x}` does not lower to a random variable")
    return rv


def _is_custom_distribution(x: Variable) -> bool:
    op_class = type(x.owner.op)
    is_symbolic = any(base.__name__ == "DimSymbolicRandomVariable" for base in op_class.__mro__)
    return is_symbolic and op_class.__name__ != "DimCensoredRV"


def _lower_custom_likelihood(
    x: Variable, shape: Variable, lowered: dict[Variable, Variable]
) -> Variable:
    """An observed ``CustomDist`` as a tensor variable with the same elementwise log density."""
    op, value = x.owner.op, x.type()
    parameters = x.owner.inputs[: op.n_params]
    if any(dim not in x.dims for parameter in parameters for dim in parameter.dims):
        raise UnsupportedGraphError(f"a parameter of `{x}` has a core dim")
    inputs = [parameter.type() for parameter in parameters]
    clone = op.make_node(*inputs, *x.owner.inputs[op.n_params :]).outputs[x.index]
    logp = pm.logp(clone, value, warn_rvs=False)
    if not has_dims(logp) or set(logp.dims) != set(x.dims):
        raise UnsupportedGraphError(f"the log density of `{x}` is not elementwise")
    placeholders = {variable: variable.values.type() for variable in (value, *inputs)}
    tensor_logp = _lower_expression(logp.transpose(*x.dims), placeholders)
    # `pm.CustomDist` aligns its parameters by position, so they get every dim in the same order.
    patterns = [[p.dims.index(dim) if dim in p.dims else "x" for dim in x.dims] for p in parameters]

    def compute_logp(tensor_value: Variable, *aligned: Any) -> Variable:
        arguments = [
            tensor.dimshuffle([x.dims.index(dim) for dim in parameter.dims])
            for tensor, parameter in zip(aligned, parameters, strict=True)
        ]
        pairs = zip(placeholders.values(), [tensor_value, *arguments], strict=True)
        return graph_replace(tensor_logp, dict(pairs), strict=False)

    aligned = [
        _lower_expression(parameter, lowered).dimshuffle(pattern)
        for parameter, pattern in zip(parameters, patterns, strict=True)
    ]
    return pm.CustomDist.dist(*aligned, logp=compute_logp, size=shape, dtype=x.dtype)


def _lower_transform(transform: Any, original: Variable, rv: Variable) -> Any:
    """The tensor transform with the same range as ``transform``, which is that of ``original``."""
    name, default = type(transform).__name__, get_default_transform(rv.owner.op, rv)
    if transform is None or transform is default:
        return transform
    if not has_dims(original):
        # A transform of the user's may refer to variables of the original model.
        if name in _ELEMENTWISE_TRANSFORMS or name == type(default).__name__ == "SimplexTransform":
            return _ELEMENTWISE_TRANSFORMS.get(name, default)
        raise UnsupportedGraphError(f"`{original}` has an unsupported transform")
    if name in _ELEMENTWISE_TRANSFORMS:
        return _ELEMENTWISE_TRANSFORMS[name]
    if name == "IntervalTransform":
        bounds = transform.lower, transform.upper
        if isinstance(default, IntervalTransform) and all(
            _is_same_bound(bound, original.dims, infinity if other is None else other)
            for bound, other, infinity in zip(
                bounds, default.args_fn(*rv.owner.inputs), (-np.inf, np.inf), strict=True
            )
        ):
            return default
        if not any(bound.ndim for bound in bounds):
            return transforms.Interval(*(x.data if np.isfinite(x.data) else None for x in bounds))
    elif name in _MULTIVARIATE_TRANSFORMS and name == type(default).__name__:
        dims = (transform.core_dim,) if name == "SimplexTransform" else transform.dims
        if dims == original.dims[rv.ndim - rv.owner.op.ndim_supp :]:
            return default
    raise UnsupportedGraphError(f"`{original}` has an unsupported transform")


def _is_same_bound(bound: Any, dims: tuple[str, ...], other: Any) -> bool:
    """Whether a constant with named axes equals a constant tensor whose axes are ``dims``."""
    (value,) = constant_fold([pt.as_tensor(other)], raise_not_constant=False)
    named = xr.DataArray(bound.data, dims=bound.dims)
    named = named.expand_dims([dim for dim in dims if dim not in bound.dims]).transpose(*dims)
    return not isinstance(value, Variable) and bool(np.all(named.to_numpy() == value))
