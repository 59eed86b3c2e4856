"""The ops of each pair, and of a partitioned Gaussian."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pymc_conjugate import pairs
from pymc_conjugate.arrays import Array, get_shape, is_symbolic, specify_core_shape
from pymc_conjugate.data.arguments import REQUIRED, Argument, bind_arguments, require_exactly_one
from pymc_conjugate.data.coerce import as_float
from pymc_conjugate.data.labels import is_labelled
from pymc_conjugate.fusion.formula import apply_formula
from pymc_conjugate.pairs.core import PairInterface, get_spec
from pymc_conjugate.pairs.partition import align_partition
from pymc_conjugate.pairs.reading import validate_data


def to_snake_case(pair_type: type) -> str:
    """Convert a class name such as ``BetaBinomial`` to ``beta_binomial``."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", pair_type.__name__).lower()


def _compute_posterior(pair: pairs.Pair, data: dict[str, Any]) -> list[Array]:
    updated = pair.update(**data).hyperparameters
    declared = get_spec(type(pair)).hyperparameters
    return [x for name, x in updated.items() if not declared[name].is_constant]


def _compute_log_marginal(pair: pairs.Pair, data: dict[str, Array]) -> list[Array]:
    return [pair.log_marginal(**data)]


def _format_parameter(name: str, argument: Argument, description: str) -> str:
    shape = ", ".join(["...", *argument.core])
    type_name = f"array_like or tensor of shape ({shape})"
    if argument.default is not REQUIRED:
        type_name += ", optional" if argument.default is None else f", default {argument.default}"
    if argument.allows_shorthand:
        description += " It may be a scalar" + (" or a diagonal." if argument.core[1:] else ".")
    return f"{name} : {type_name}\n    {description}"


def _build_docstring(pair_type: type[pairs.Pair], name: str, is_posterior: bool) -> str:
    """Generate the numpydoc docstring of an op from the declarations of its pair."""
    spec, link = get_spec(pair_type), f"`{pair_type.__name__}`"
    parameters = inspect.signature(pair_type).parameters
    positional = [key for key, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
    signature = [*positional, *spec.data_arguments]
    if keyword_only := [key for key in parameters if key not in positional]:
        signature += ["*", *keyword_only]
    entries = {}
    for key, parameter in parameters.items():
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        argument = replace(spec.hyperparameters[key].argument, default=default)
        entries[key] = _format_parameter(key, argument, f"As in the constructor of {link}.")
    for key, argument in spec.data_arguments.items():
        role = "The observations" if key == spec.observed_name else "A known argument"
        entries[key] = _format_parameter(key, argument, f"{role} of ``update``.")
    if is_posterior:
        updated = [f"``{key}``" for key in parameters if not spec.hyperparameters[key].is_constant]
        summary = f"Compute the posterior hyperparameters of {link}."
        result = (
            "TensorVariable or tuple of TensorVariable\n"
            f"    The updated value of each of {', '.join(updated)} that the prior uses. Each has "
            "the batch shape of the hyperparameters, followed by its core axes."
        )
    else:
        summary = f"Compute the log marginal likelihood of {link}."
        result = "TensorVariable\n    One value for each member of the batch of hyperparameters."
    return "\n\n".join(
        [
            f"{name}({', '.join(signature)})",
            summary,
            "Parameters\n----------\n" + "\n".join(entries[x] for x in signature if x != "*"),
            f"Returns\n-------\n{result}",
        ]
    )


def _build_pair_op(
    pair_type: type[pairs.Pair], suffix: str, formula: Callable[..., list[Array]]
) -> Callable[..., Any]:
    name = f"{to_snake_case(pair_type)}_{suffix}"
    signature, spec = inspect.signature(pair_type), get_spec(pair_type)
    positional_count = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())

    def op(*args: Any, **kwargs: Any) -> Any:
        prior_kwargs = {key: kwargs.pop(key) for key in signature.parameters if key in kwargs}
        hyperparameters = signature.bind(*args[:positional_count], **prior_kwargs).arguments
        data = bind_arguments(spec.data_arguments, args[positional_count:], kwargs)
        # Numeric arguments become constants of the graph, so validate their values now.
        pair = PairInterface(pair_type(**hyperparameters))
        validated = validate_data(pair, (), data)
        # Validation has aligned the columns of numeric arguments by name.
        aligned = pair.state.prior_arguments.values | validated.values
        arguments = {
            key: as_float(
                key, x if is_symbolic(aligned[key]) and not is_labelled(x) else aligned[key]
            )
            for key, x in (hyperparameters | data).items()
            if x is not None
        }

        # The node takes only the tensors, so that constant data are reduced once, in NumPy.
        tensors = {
            key: specify_core_shape(x, get_shape(aligned[key]))
            for key, x in arguments.items()
            if is_symbolic(x)
        }

        def build_outputs(*inputs: Array) -> list[Array]:
            values = arguments | dict(zip(tensors, inputs, strict=True))
            observed = {key: values.pop(key) for key in data}
            return formula(pair_type(**values), observed)

        outputs = apply_formula(name, build_outputs, list(tensors.values()))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    op.__name__ = op.__qualname__ = name
    op.__module__ = "pymc_conjugate.ops"
    op.__doc__ = _build_docstring(pair_type, name, is_posterior=formula is _compute_posterior)
    return op


def build_pair_ops(pair_type: type[pairs.Pair]) -> dict[str, Callable[..., Any]]:
    """Build a pair's two ops, by name. They take the constructor's arguments, then the data."""
    ops = [
        _build_pair_op(pair_type, "posterior", _compute_posterior),
        _build_pair_op(pair_type, "log_marginal", _compute_log_marginal),
    ]
    return {op.__name__: op for op in ops}


def _apply_partition_op(function: Callable[..., Any], arrays: dict[str, Any], **index: Any) -> Any:
    if not is_symbolic(*arrays.values()):
        function(**arrays, **index)
    ((name, selection),) = index.items()
    arrays, indices = align_partition(arrays, name, selection)

    def build_outputs(*inputs: Array) -> list[Array]:
        result = function(**dict(zip(arrays, inputs, strict=True)), **{name: indices})
        return [result.mu, result.matrix]

    inputs = [as_float(key, x) for key, x in arrays.items()]
    return tuple(apply_formula(function.__name__, build_outputs, inputs))


def condition_gaussian(
    mu: Any, cov: Any = None, *, tau: Any = None, given: Any, values: Any
) -> tuple[Array, Array]:
    """Apply `pymc_conjugate.condition_gaussian` as an op.

    Parameters
    ----------
    mu : array_like or tensor of shape (..., d)
        The mean. Its last axis needs a static length.
    cov, tau : array_like or tensor of shape (..., d, d)
        The covariance or the precision. Give exactly one.
    given : integers, labels, slice or boolean mask
        The known components.
    values : array_like or tensor of shape (..., len(given))
        The values of the known components.

    Returns
    -------
    mu : TensorVariable of shape (..., m)
        The mean of the ``m`` other components.
    matrix : TensorVariable of shape (..., m, m)
        Their covariance if ``cov`` was given, or their precision if ``tau`` was.
    """
    arrays = {"mu": mu, **require_exactly_one(cov=cov, tau=tau), "values": values}
    return _apply_partition_op(pairs.condition_gaussian, arrays, given=given)


def marginalize_gaussian(
    mu: Any, cov: Any = None, *, tau: Any = None, keep: Any
) -> tuple[Array, Array]:
    """Apply `pymc_conjugate.marginalize_gaussian` as an op.

    Parameters
    ----------
    mu : array_like or tensor of shape (..., d)
        The mean. Its last axis needs a static length.
    cov, tau : array_like or tensor of shape (..., d, d)
        The covariance or the precision. Give exactly one.
    keep : integers, labels, slice or boolean mask
        The components of the result, in its order.

    Returns
    -------
    mu : TensorVariable of shape (..., m)
        The mean of the ``m`` kept components.
    matrix : TensorVariable of shape (..., m, m)
        Their covariance if ``cov`` was given, or their precision if ``tau`` was.
    """
    arrays = {"mu": mu, **require_exactly_one(cov=cov, tau=tau)}
    return _apply_partition_op(pairs.marginalize_gaussian, arrays, keep=keep)


def linear_gaussian_marginal(
    mu: Any,
    cov: Any = None,
    A: Any = None,
    b: Any = None,
    noise_cov: Any = None,
    noise_tau: Any = None,
    *,
    tau: Any = None,
) -> tuple[Array, Array]:
    """Apply `LinearGaussian.marginal` as an op: the prediction step of a Kalman filter.

    Parameters
    ----------
    mu, cov, tau : array_like or tensor
        As in the constructor of `LinearGaussian`.
    A, b, noise_cov, noise_tau : array_like or tensor
        The known arguments of ``update``. ``A`` has shape (..., n, p), and is required.

    Returns
    -------
    mu : TensorVariable of shape (..., n)
        The mean of ``A @ x + b + noise``.
    cov : TensorVariable of shape (..., n, n)
        Its covariance.
    """
    prior = {"mu": mu, **require_exactly_one(cov=cov, tau=tau)}
    known = {"A": A, "b": b, **require_exactly_one(noise_cov=noise_cov, noise_tau=noise_tau)}
    tensors = {key: as_float(key, x) for key, x in (prior | known).items() if is_symbolic(x)}

    def build_outputs(*inputs: Array) -> list[Array]:
        values = prior | known | dict(zip(tensors, inputs, strict=True))
        pair = pairs.LinearGaussian(**{key: values[key] for key in prior})
        result = pair.marginal(**{key: values[key] for key in known})
        return [result.mu, result.cov]

    mean, matrix = apply_formula("linear_gaussian_marginal", build_outputs, [*tensors.values()])
    return mean, matrix
