"""Flat and Jeffreys priors, as limits of a pair's conjugate family."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from pymc_conjugate.arrays import is_symbolic
from pymc_conjugate.data.arguments import validate_arguments
from pymc_conjugate.data.domains import NON_NEGATIVE, POSITIVE, POSITIVE_DEFINITE
from pymc_conjugate.data.labels import as_index
from pymc_conjugate.pairs.core import (
    NoninformativeName,
    PairCore,
    PairInterface,
    copy_values,
    get_limit_hyperparameters,
    get_spec,
)


def construct_prior[P: PairCore](
    pair_type: type[P], name: NoninformativeName, batch_shape: Any, arguments: dict[str, Any]
) -> P:
    """Construct the noninformative prior ``name`` of a pair class. See `Pair.flat`."""
    if (limit := get_limit_hyperparameters(pair_type, name)) is None:
        raise NotImplementedError(
            f"{pair_type.__name__} has no {name} prior in its conjugate family"
        )
    constructor, hyperparameters = (
        f"{pair_type.__name__}.{name}()",
        get_spec(pair_type).hyperparameters,
    )
    declared = {k: x.argument for k, x in hyperparameters.items()}
    constants = [k for k, x in hyperparameters.items() if x.is_constant]
    known = {k: arguments.pop(k) for k in declared if k in arguments and k not in limit}
    validated = validate_arguments(declared, {k: x for k, x in known.items() if x is not None})
    if is_symbolic(*validated.values.values()):
        raise TypeError(f"{constructor} needs numeric arrays, but got tensors")
    determined_axes = {axis for k in constants for axis in declared[k].core}
    axes = sorted({axis for k in limit for axis in declared[k].core} - determined_axes)
    if arguments.keys() != set(axes) or determined_axes - validated.sizes.keys():
        expected = [*(f"{axis} (a length or labels)" for axis in axes), *constants, "batch_shape"]
        raise TypeError(
            f"{constructor} takes {', '.join(expected)}; got {[*arguments, *known] or 'none'}"
        )
    labels = {axis: as_index(x) for axis, x in arguments.items() if np.ndim(x)}
    sizes = validated.sizes | {axis: _get_axis_length(axis, x) for axis, x in arguments.items()}
    batch = np.broadcast_shapes(batch_shape)
    context = SimpleNamespace(**sizes, **validated.values)
    values, placeholders, is_proper = {}, {}, True
    for key, x in limit.items():
        argument = declared[key]
        shape = (
            () if argument.allows_shorthand else (*batch, *(sizes[axis] for axis in argument.core))
        )
        values[key] = value = np.add(x(context) if callable(x) else x, np.zeros(shape))
        domain = argument.get_domain(value)
        is_proper &= bool(np.all(domain.contains(value)))
        if domain is POSITIVE_DEFINITE:
            placeholders[key] = np.broadcast_to(np.eye(shape[-1]), value.shape)
        elif domain in (POSITIVE, NON_NEGATIVE):
            # Large enough for degrees of freedom too.
            placeholders[key] = np.full(value.shape, 1.0 + sum(sizes.values()))
    # The constructor validates and aligns the known constants. It rejects improper
    # hyperparameters, so it receives valid placeholders, which are replaced afterwards.
    pair = PairInterface(pair_type(**(values if is_proper else values | placeholders), **known))
    state = pair.state.with_prior_metadata(labels={**pair.state.metadata.labels, **labels})
    if not is_proper:
        limit_values = state.prior_arguments.values | copy_values(values)
        state = state._replace(
            prior_arguments=state.prior_arguments._replace(values=limit_values), improper_name=name
        )
    return pair.with_state(state).instance


def _get_axis_length(axis: str, arguments: Any) -> int:
    length = len(arguments) if np.ndim(arguments) == 1 else arguments
    if not isinstance(length, int | np.integer) or length < 1:
        raise ValueError(f"{axis} must be a positive integer or labels, but is {arguments!r}")
    return int(length)


def get_prior_arguments(pair: PairInterface) -> dict[str, Any]:
    """Return the axis lengths and constants from which `construct_prior` builds the prior."""
    known = {
        k: x
        for k, x in pair.state.prior_arguments.values.items()
        if pair.spec.hyperparameters[k].is_constant
    }
    determined_axes = {axis for k in known for axis in pair.spec.hyperparameters[k].argument.core}
    return {axis: n for axis, n in pair.state.sizes.items() if axis not in determined_axes} | known
