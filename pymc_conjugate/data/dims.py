"""Transpose xarray and ``pymc.dims`` arguments, so that axis positions follow dimension names."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Shape
from pymc_conjugate.data.arguments import Argument

type Dims = Mapping[Hashable, str]
"""The axis that each dimension name stands for: a core letter, or one of `list_batch_axes`."""

BATCH = "batch"
"""The key of a batch's last axis."""

# xarray and ArviZ generate these names from axis positions.
_DEFAULT_DIM = re.compile(r"(.*_)?dim_\d+")


def list_batch_axes(rank: int) -> list[str]:
    """The key of each batch axis. They count from the last axis, as broadcasting does."""
    return [BATCH if axis == -1 else f"{BATCH}{axis}" for axis in range(-rank, 0)]


def has_dims(value: Any) -> bool:
    """Whether a value is a `DataArray` or a ``pymc.dims`` variable."""
    if isinstance(value, Variable):
        return hasattr(value.type, "dims")
    return isinstance(value, xr.DataArray)


def get_model_coords(dim: Hashable) -> pd.Index | None:
    """The labels of ``dim`` in the model in context, if it has any."""
    model = pm.Model.get_context(error_if_none=False)
    coords = None if model is None else model.coords.get(dim)
    return None if coords is None else pd.Index(list(coords))


def get_dim_labels(value: Any, dim: Hashable) -> pd.Index | None:
    return value.indexes.get(dim) if isinstance(value, xr.DataArray) else get_model_coords(dim)


def is_permutation(first: pd.Index, second: pd.Index) -> bool:
    """Whether two indexes have the same labels, in any order."""
    return len(first) == len(second) and bool(first.isin(second).all() and second.isin(first).all())


def match_dims(
    declared: Mapping[str, Argument],
    arguments: Mapping[str, Any],
    dims: Dims,
    labels: Mapping[str, pd.Index],
    batch: Shape | None,
    observed: str | None = None,
) -> tuple[dict[str, Any], Dims]:
    """Give arguments the same leading dims: repeated observations first, then the batch.

    A dimension belongs to an axis of the pair if ``dims`` says so, or if it has that axis's
    ``labels``. Other dimensions go by position. The argument named ``observed`` must have every
    named batch dimension. ``batch`` is None for a new prior, whose `Dims` are returned too.
    """
    matched = {
        name: x.to_dataarray().transpose(..., "variable") if isinstance(x, xr.Dataset) else x
        for name, x in arguments.items()
    }
    named = {name: x for name, x in matched.items() if has_dims(x)}
    if not named:
        return matched, {}
    batch_axes = list_batch_axes(len(batch or ()))
    known = {dim: axis for dim, axis in dims.items() if axis in batch_axes or len(axis) == 1}
    axis_of = _identify_axes(declared, named, labels, batch_axes) | known
    cores = _find_core_dims(declared, named, axis_of)
    leading = {name: [d for d in named[name].dims if d not in cores[name]] for name in cores}

    order: list[Hashable] = []
    has_named_batch = batch is None or any(axis in batch_axes for axis in known.values())
    for name, argument_dims in list(leading.items()):
        is_by_name = has_named_batch and not all(map(_is_default_dim, argument_dims))
        if order and argument_dims and not set(argument_dims) & set(order) and not is_by_name:
            # With no dimension in common, the leading axes pair up by position.
            matched[name] = named[name].transpose(*leading.pop(name), *cores[name])
        else:
            order = [dim for dim in argument_dims if dim not in order] + order
    order = _move_batch_last(order, batch_axes, axis_of, known)

    for name, argument_dims in leading.items():
        start = min(map(order.index, argument_dims), default=len(order))
        if name == observed and argument_dims:
            _require_batch_dims(name, named[name], order, argument_dims, known, batch_axes)
            _require_named_axes(declared, matched, name, argument_dims, order[start:])
        x = named[name].expand_dims([dim for dim in order[start:] if dim not in argument_dims])
        matched[name] = x.transpose(*order[start:], *cores[name])
    if batch is None:
        axis_of |= dict(zip(order, list_batch_axes(len(order)), strict=True))
    return matched, {dim: axis for dim, axis in axis_of.items() if not _is_default_dim(dim)}


def _is_default_dim(dim: Hashable) -> bool:
    return _DEFAULT_DIM.fullmatch(str(dim)) is not None


def _identify_axes(
    declared: Mapping[str, Argument],
    named: Mapping[str, Any],
    labels: Mapping[str, pd.Index],
    batch_axes: Sequence[str],
) -> dict[Hashable, str]:
    """The axis of each dimension that has the labels of one. Later dimensions come first."""
    axis_of: dict[Hashable, str] = {}
    for name, x in named.items():
        axes = [axis for axis in (*batch_axes, *declared[name].core) if axis in labels]
        for dim in reversed(x.dims):
            if (index := get_dim_labels(x, dim)) is None:
                continue
            if matches := [axis for axis in axes if is_permutation(index, labels[axis])]:
                axis_of.setdefault(dim, matches[-1])
                axes.remove(matches[-1])
    return axis_of


def _find_core_dims(
    declared: Mapping[str, Argument], named: Mapping[str, Any], axis_of: dict[Hashable, str]
) -> dict[str, list[Hashable]]:
    """Each argument's core dimensions, in declared order. Their letters are added to ``axis_of``.

    Arguments whose dimensions are all leading or all core resolve the ambiguity for the others.
    """

    def rank_ambiguity(name: str) -> int:
        core, ndim = declared[name].core, named[name].ndim
        return 0 if len(core) in (0, ndim) else 1 if ndim > len(core) else 2

    cores = {}
    leading = {dim for dim, axis in axis_of.items() if axis.startswith(BATCH)}
    for name in sorted(named, key=rank_ambiguity):
        x = named[name]
        letters = declared[name].get_core_axes(x)
        candidates = [dim for dim in x.dims if dim not in leading]
        if len(candidates) < len(letters):
            if x.ndim < len(letters) or any(map(_is_default_dim, x.dims)):
                continue
            raise ValueError(
                f"{name} has the dimensions {x.dims}, but needs {len(letters)} besides those of "
                f"the batch and the rows, {sorted(map(str, leading))}"
            )
        core_dims: dict[int, Hashable] = {}
        for position, letter in enumerate(letters):
            if matches := [dim for dim in candidates if axis_of.get(dim) == letter]:
                core_dims[position] = matches[0]
                candidates.remove(matches[0])
        for position in sorted(set(range(len(letters))) - set(core_dims), reverse=True):
            core_dims[position] = candidates.pop()
            if not _is_default_dim(core_dims[position]):
                axis_of.setdefault(core_dims[position], letters[position])
        cores[name] = [core_dims[position] for position in sorted(core_dims)]
        leading.update(candidates)
    return {name: cores[name] for name in named if name in cores}


def _move_batch_last(
    order: list[Hashable], batch_axes: Sequence[str], axis_of: Dims, known: Dims
) -> list[Hashable]:
    """The leading dimensions with one for each batch axis at the end."""
    dim_of = {axis_of[dim]: dim for dim in order if axis_of.get(dim) in batch_axes}
    observation_dims = [dim for dim in order if dim not in dim_of.values()]
    prior_dims = {axis: dim for dim, axis in known.items()}
    batch_dims: list[Hashable] = []
    for axis in reversed(batch_axes):
        if axis in dim_of:
            batch_dims.append(dim_of[axis])
        elif observation_dims and (axis not in prior_dims or _is_default_dim(observation_dims[-1])):
            batch_dims.append(observation_dims.pop())
        else:
            batch_dims.append(prior_dims.get(axis, f"_{axis}"))
    return observation_dims + batch_dims[::-1]


def _require_batch_dims(
    name: str,
    value: Any,
    order: Sequence[Hashable],
    argument_dims: Sequence[Hashable],
    known: Dims,
    batch_axes: Sequence[str],
) -> None:
    for dim in order:
        if known.get(dim) in batch_axes and dim not in argument_dims:
            raise ValueError(
                f"the prior has the dimension {dim!r}, but {name} has {value.dims}; rename one "
                "of those, or drop the names to match axes by position"
            )


def _require_named_axes(
    declared: Mapping[str, Argument],
    arguments: Mapping[str, Any],
    observed: str,
    before: Sequence[Hashable],
    after: Sequence[Hashable],
) -> None:
    """Reject an unnamed array if the observations were transposed: its axis order is ambiguous."""
    if list(before) == list(after[len(after) - len(before) :]):
        return
    for name, x in arguments.items():
        if not has_dims(x) and np.ndim(x) > len(declared[name].core):
            raise ValueError(
                f"{observed} is matched to the prior in the order {tuple(after)}, so {name} needs "
                "dimension names too; give it as a DataArray"
            )
