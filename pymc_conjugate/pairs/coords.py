"""Match a pair's labels to the coords of the model in context."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from pymc_conjugate.arrays import get_shape, is_broadcastable, is_symbolic
from pymc_conjugate.data.dims import (
    BATCH,
    get_model_coords,
    has_dims,
    is_permutation,
    list_batch_axes,
)
from pymc_conjugate.data.labels import (
    as_index,
    describe_shuffled_rows,
    get_axis_labels,
    reconcile_labels,
)
from pymc_conjugate.pairs.core import PairInterface, copy_values
from pymc_conjugate.pairs.observations import match_observed_dims


def list_dim_axes(pair: PairInterface, variable_dims: Sequence[Any]) -> list[tuple[Hashable, str]]:
    """List each dimension in the ``dims`` of each unknown, with the key of its axis."""
    dim_axes: list[tuple[Hashable, str]] = []
    for dims, core in zip(variable_dims, pair.spec.variables.values(), strict=True):
        names = (dims,) if isinstance(dims, str) else dims or ()
        dim_axes += zip(names, [*list_batch_axes(len(pair.state.batch_shape)), *core], strict=False)
    return dim_axes


def reorder_to_coords(
    pair: PairInterface, dim_axes: Iterable[tuple[Hashable, str]]
) -> PairInterface:
    """Return the pair with each labelled axis in the order of the coords of its dimension."""
    metadata = pair.state.metadata
    first_dims: dict[str, Hashable] = {}
    labels = dict(metadata.labels) | (
        {} if pair.state.groups is None else {BATCH: pair.state.groups}
    )
    orders: dict[str, Any] = {}
    for dim, axis in dim_axes:
        if metadata.dims.get(dim, axis) != axis:
            raise ValueError(
                f"dims has {dim!r} at another axis than the prior has; give dims in the prior's "
                "order, or transpose its hyperparameters"
            )
        if axis not in labels or (coords := get_model_coords(dim)) is None:
            continue
        index = labels[axis]
        if isinstance(index, pd.DatetimeIndex):
            coords = as_index(coords)
        indexer = reconcile_labels("the pair", index, coords, f"labels of the dimension {dim!r},")[
            0
        ]
        order = list(range(len(index)) if indexer is None else indexer)
        if orders.setdefault(axis, order) != order:
            raise ValueError(
                f"the dimensions {first_dims[axis]!r} and {dim!r} name the same axis of the pair, "
                "so their coords must be in the same order"
            )
        first_dims.setdefault(axis, dim)
    orders = {axis: order for axis, order in orders.items() if order != sorted(order)}
    if pair.state.groups is not None and BATCH in orders:
        pair = pair.with_state(pair.state.select_groups(pair.state.groups[orders.pop(BATCH)]))
    return _reorder_axes(pair, orders) if orders else pair


def _reorder_axes(pair: PairInterface, orders: Mapping[str, list[int]]) -> PairInterface:
    values = {}
    for name, x in pair.state.prior_arguments.values.items():
        core = pair.spec.hyperparameters[name].argument.get_core_axes(x)
        for position, axis in enumerate([*list_batch_axes(x.ndim - len(core)), *core]):
            if axis in orders and not is_broadcastable(get_shape(x)[position]):
                index: tuple[Any, ...] = (*[slice(None)] * position, orders[axis])
                x = x[index]
        values[name] = x
    labels = {k: x[orders[k]] if k in orders else x for k, x in pair.state.metadata.labels.items()}
    state = pair.state.with_prior_metadata(labels=labels)
    statistics, ungrouped_statistics = (
        x and x.align_to(state.prior_metadata)
        for x in (state.statistics, state.ungrouped_statistics)
    )
    return pair.with_state(
        state._replace(
            prior_arguments=state.prior_arguments._replace(values=copy_values(values)),
            statistics=statistics,
            ungrouped_statistics=ungrouped_statistics,
        )
    )


def _list_data_axes(pair: PairInterface, data: Mapping[str, Any]) -> list[str]:
    """List the keys of the batch and core axes with which the observed argument ends."""
    rank = 0 if "groups" in data or pair.state.groups is not None else len(pair.state.batch_shape)
    return [*list_batch_axes(rank), *pair.spec.observed_argument.core]


def match_data_to_coords(
    pair: PairInterface, data: Mapping[str, Any], dims: str | Sequence[Hashable] | None
) -> tuple[PairInterface, dict[str, Any], tuple[Hashable, ...] | None]:
    """Return the pair, data and ``dims`` of an observed variable, in the order of the coords."""
    data, name = dict(data), pair.spec.observed_name
    if is_symbolic(data[name]) and has_dims(data[name]):
        # PyMC observes the container itself, so it cannot be transposed.
        if (expected := match_observed_dims(pair, data)[name].dims) != data[name].dims:
            raise ValueError(f"{name} must have the dims {expected}, but has {data[name].dims}")
        pair = reorder_to_coords(
            pair, zip(expected[::-1], _list_data_axes(pair, data)[::-1], strict=False)
        )
    if dims is None:
        return pair, data, None
    dims = (dims,) if isinstance(dims, str) else tuple(dims)
    if isinstance(data[name], xr.DataArray):
        is_named = set(dims) == set(data[name].dims)
        data[name] = data[name].transpose(*dims) if is_named else data[name]
        data = match_observed_dims(pair, data)
        dims = data[name].dims if is_named else dims
    axes = _list_data_axes(pair, data)
    for dim in dims[: max(len(dims) - len(axes), 0)]:
        if dim in pair.state.metadata.dims:
            raise ValueError(
                f"dims must have the prior's dimension {dim!r} after those of the rows"
            )
    pair = reorder_to_coords(pair, zip(dims[::-1], axes[::-1], strict=False))
    sizes = dict(zip(axes, pair.state.batch_shape, strict=False)) | pair.state.sizes
    labels = dict(pair.state.metadata.labels)
    data_labels = get_axis_labels(data[name], len(dims))
    for offset, (dim, index) in enumerate(
        zip(dims[::-1], data_labels[::-1], strict=False), start=1
    ):
        if index is None or (coords := get_model_coords(dim)) is None:
            continue
        axis = axes[-offset] if offset <= len(axes) else None
        if axis in sizes and not is_broadcastable(sizes[axis]):
            if index.isin(coords).any():
                # An axis without labels takes the coords, by which the data are then aligned.
                labels.setdefault(axis, coords)
        elif is_permutation(index, coords) and not index.equals(coords):
            raise ValueError(describe_shuffled_rows(name, f"the coords of {dim!r}"))
    state = pair.state.with_prior_metadata(labels=labels)
    if (statistics := state.statistics) is not None:
        statistics = replace(statistics, layout=replace(statistics.layout, labels=labels))
    return pair.with_state(state._replace(statistics=statistics)), data, dims
