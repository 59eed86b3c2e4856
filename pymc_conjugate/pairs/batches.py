"""Select and concatenate the batch members of pairs, with their labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from pymc_conjugate.arrays import Shape, is_symbolic
from pymc_conjugate.data.arguments import Argument, Checked
from pymc_conjugate.data.coerce import as_frame
from pymc_conjugate.data.dims import BATCH, Dims, list_batch_axes
from pymc_conjugate.data.groups import find_positions
from pymc_conjugate.data.labels import Labels, drop_default_indexes, reconcile_labels
from pymc_conjugate.data.statistics import Statistics
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.statistics import SufficientStatistics
from pymc_conjugate.pairs.core import PairCore, PairInterface, copy_values
from pymc_conjugate.pairs.state import GROUP_DIM, PairState


def has_batched_constants(pair: PairInterface) -> bool:
    """Whether a known constant of the likelihood may differ between batch members."""
    declared = pair.spec.hyperparameters
    return any(
        declared[name].is_constant and x.ndim > len(declared[name].argument.core)
        for name, x in pair.state.prior_arguments.values.items()
    )


def _get_labels_and_dims(state: PairState) -> tuple[dict[str, pd.Index], dict[Any, str]]:
    """Return the labels and dims, with the groups as those of the batch axis."""
    labels, dims = dict(state.metadata.labels), dict(state.metadata.dims)
    if state.groups is not None:
        labels[BATCH], dims[GROUP_DIM] = state.groups, BATCH
    return labels, dims


def _broadcast_statistics(state: PairState, shape: Shape) -> Any:
    if state.statistics is None:
        return None
    sums: Any = state.sum_statistics()
    return members.broadcast_batch(sums, state.statistics.layout.shape, shape)


def _build_batch[P: PairCore](
    template: PairInterface[P],
    arguments: Checked,
    sums: SufficientStatistics | None,
    shape: Shape,
    labels: Labels,
    dims: Dims,
) -> PairInterface[P]:
    metadata = replace(template.state.prior_metadata, labels=labels, dims=dims)
    statistics = None if sums is None else Statistics(replace(metadata, shape=shape), sums)
    return template.with_state(
        PairState(arguments, metadata, shape, statistics, None, template.state.improper_name)
    )


def _expand_index(index: Any, shape: Shape) -> tuple[Any, ...]:
    """Return one slice or integer array for each batch axis. A scalar is a 0-d array."""
    items = list(index) if isinstance(index, tuple) else [index]
    if (position := next((i for i, x in enumerate(items) if x is ...), None)) is not None:
        items[position : position + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if len(items) > len(shape):
        raise IndexError(f"got {len(items)} indices, but batch_shape is {shape}")
    items += [slice(None)] * (len(shape) - len(items))
    for axis, item in enumerate(items):
        if not isinstance(item, slice):
            array = np.asarray(item)
            if array.size and array.dtype.kind not in ("iub" if array.ndim else "iu"):
                raise TypeError(
                    "an index must hold integers, slices or a boolean mask, but is "
                    f"{item!r:.60}; use sel to select by label"
                )
            items[axis] = np.arange(shape[axis])[array if array.size else array.astype(int)]
    if sum(np.ndim(x) > 0 for x in items) > 1:
        raise IndexError("at most one batch axis can be indexed by an array; index in two steps")
    return tuple(items)


def index_batch[P: PairCore](
    pair: PairInterface[P], index: Any, *, keeps_labels: bool = True
) -> PairInterface[P]:
    """Select batch members by position. See `Pair.__getitem__`."""
    state, batch_shape = pair.state, pair.state.batch_shape
    arguments = state.prior_arguments
    batched = {
        name: x
        for name, x in arguments.values.items()
        if x.ndim > len(pair.spec.hyperparameters[name].argument.core)
    }
    if is_symbolic(batch_shape, state.sum_statistics(), *batched.values()):
        raise TypeError("selecting batch members needs numeric arrays, but the batch holds tensors")
    items = _expand_index(index, batch_shape)

    def select(x: Any) -> np.ndarray:
        for axis, item in reversed(list(enumerate(items))):
            x = x[(*[slice(None)] * axis, item)]
        return x

    shape = select(np.broadcast_to(False, batch_shape)).shape
    if batched:
        for name, x in batched.items():
            core = state.get_shape(pair.spec.hyperparameters[name].argument.core)
            batched[name] = select(np.broadcast_to(x, core))
        arguments = Checked(arguments.values | copy_values(batched), shape, arguments.sizes)
    sums = _broadcast_statistics(state, batch_shape)
    sums = None if sums is None else members.map_fields(sums, select)

    old_labels, old_dims = _get_labels_and_dims(state)
    labels = {axis: x for axis, x in old_labels.items() if not axis.startswith(BATCH)}
    dims = {dim: axis for dim, axis in old_dims.items() if not axis.startswith(BATCH)}
    new_axes = iter(list_batch_axes(len(shape)))
    for axis, item in zip(list_batch_axes(len(batch_shape)), items, strict=True):
        is_slice = isinstance(item, slice)
        targets = [next(new_axes) for _ in range(1 if is_slice else np.ndim(item))]
        if len(targets) != 1 or not (is_slice or keeps_labels):
            continue
        if axis in old_labels:
            if not (selected := old_labels[axis][item]).is_unique:
                continue
            labels[targets[0]] = selected
        dims |= {dim: targets[0] for dim, x in old_dims.items() if x == axis}
    return _build_batch(pair, arguments, sums, shape, labels, dims)


def locate_labels(state: PairState, labels: Any, axis: int | None) -> tuple[Any, ...]:
    """Return the index that selects ``labels`` along a batch axis. See `Pair.sel`."""
    if not state.batch_shape:
        raise ValueError("this pair has no groups and no batch; update it with groups=")
    known, axes = _get_labels_and_dims(state)[0], list_batch_axes(len(state.batch_shape))
    if axis is None:
        named = drop_default_indexes(known)
        axis = next((i for i, key in enumerate(axes) if key in named), 0)
    axis = np.lib.array_utils.normalize_axis_index(axis, len(axes))
    available = known.get(axes[axis], pd.RangeIndex(state.batch_shape[axis]))
    if isinstance(labels, slice):
        item: Any = available.slice_indexer(labels.start, labels.stop, labels.step)
    else:
        item = find_positions(available, labels)
    return (*[slice(None)] * axis, item)


def select_labels[P: PairCore](pair: PairInterface[P], labels: Any, axis: int | None) -> P:
    """Select batch members by label. See `Pair.sel`."""
    # A column gives one member per row, which later arguments match by position.
    is_column = isinstance(as_frame(labels), nw.Series | nw.DataFrame)
    index = locate_labels(pair.state, labels, axis)
    return index_batch(pair, index, keeps_labels=not is_column).instance


def concat_pairs[P: PairCore](pairs: Iterable[P] | Mapping[Any, P]) -> P:
    """Concatenate pairs of one class along the first batch axis.

    Parameters
    ----------
    pairs : iterable of Pair, or dict from label to Pair
        A pair without a batch is one member. The values of a dict must be such pairs, and its keys
        become the labels.

    Returns
    -------
    Pair
        A batch in which each member keeps its initial prior, its statistics and its label.

    Raises
    ------
    TypeError
        If the pairs differ in class or parametrisation, or hold tensors.
    ValueError
        If their other axes differ, a label is repeated, or only some of them have labels.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> prior = pmc.BetaBinomial(1, 1)
    >>> pmc.concat_pairs({"old": prior.update(3, n=8), "new": prior}).sel("old")
    BetaBinomial(alpha=4, beta=6)
    """
    instances = list(pairs.values() if isinstance(pairs, Mapping) else pairs)
    if not instances:
        raise ValueError("pairs must hold at least one pair")
    if len(types := set(map(type, instances))) > 1 or not isinstance(instances[0], PairCore):
        names = sorted(x.__name__ for x in types)
        raise TypeError(f"pairs must be pairs of one class, but their types are {names}")
    parts = [PairInterface(x) for x in instances]
    states = [x.state for x in parts]
    shapes = [x.batch_shape or (1,) for x in states]
    _require_compatible(states, shapes)
    offsets = np.cumsum([0, *(x[0] for x in shapes)]).tolist()
    shape = (offsets[-1], *shapes[0][1:])
    segments = [
        (slice(offsets[i], offsets[i + 1]), _broadcast_statistics(state, shapes[i]))
        for i, state in enumerate(states)
        if state.statistics is not None
    ]
    sums = members.scatter_members(shape[0], *segments) if segments else None

    values, sizes = {}, states[0].sizes
    prior_shape: Shape = ()
    for name, first in states[0].prior_arguments.values.items():
        argument = parts[0].spec.hyperparameters[name].argument
        arrays = [x.prior_arguments.values[name] for x in states]
        is_shared = first.ndim <= len(argument.core) and all(
            np.array_equal(x, first) for x in arrays
        )
        if is_shared and segments:
            values[name] = first
            continue
        prior_shape = shape
        values[name] = np.concatenate(
            [_expand_argument(argument, x, s, sizes) for x, s in zip(arrays, shapes, strict=True)]
        )
    keys = pd.Index(list(pairs), tupleize_cols=False) if isinstance(pairs, Mapping) else None
    labels, dims = _concatenate_labels(states, list_batch_axes(len(shape))[0], keys)
    arguments = Checked(copy_values(values), prior_shape, sizes)
    return _build_batch(parts[0], arguments, sums, shape, labels, dims).instance


def _require_compatible(states: Sequence[PairState], shapes: Sequence[Shape]) -> None:
    first = states[0]
    for state, shape in zip(states, shapes, strict=True):
        values = state.prior_arguments.values
        if is_symbolic(*values.values(), state.statistics and state.statistics.sums):
            raise TypeError("concat_pairs needs numeric arrays, but a pair holds tensors")
        if values.keys() != first.prior_arguments.values.keys():
            raise TypeError(
                "pairs must have the same parametrisation, but have the arguments "
                f"{list(first.prior_arguments.values)} and {list(values)}"
            )
        if state.improper_name != first.improper_name:
            raise ValueError(
                "pairs must all start from proper priors or from the same improper one; replace a "
                "proper posterior by type(pair)(**pair.hyperparameters)"
            )
        if shape[1:] != shapes[0][1:] or state.sizes != first.sizes:
            raise ValueError(
                "pairs may differ only in the first batch axis, but have the batch shapes "
                f"{shapes[0]} and {shape}, and the core lengths {first.sizes} and {state.sizes}"
            )


def _expand_argument(
    argument: Argument, x: Any, batch_shape: Shape, sizes: Mapping[str, int]
) -> np.ndarray:
    """Broadcast a hyperparameter to the batch, with a shorthand as the matrix that it denotes."""
    core = [sizes[axis] for axis in argument.core]
    if x.ndim < len(core) == 2:
        x = np.diag(np.broadcast_to(x, core[:1]))
    return np.broadcast_to(x, (*batch_shape, *core))


def _concatenate_labels(
    states: Sequence[PairState], first_axis: str, keys: pd.Index | None
) -> tuple[Labels, Dims]:
    labels: dict[str, pd.Index] = {}
    dims: dict[Any, str] = {}
    indexes = []
    for state in states:
        state_labels, state_dims = _get_labels_and_dims(state)
        indexes.append(state_labels.pop(first_axis, None))
        for dim, axis in state_dims.items():
            if dims.setdefault(dim, axis) != axis:
                raise ValueError(f"pairs have the dimension {dim!r} at different axes")
        for axis, index in state_labels.items():
            order, labels[axis] = reconcile_labels("each pair", index, labels.get(axis))
            if order is not None:
                raise ValueError(
                    f"pairs must have their labels in one order, but have {labels[axis].tolist()} "
                    f"and {index.tolist()}"
                )
    if keys is not None:
        if any(x.batch_shape for x in states):
            raise ValueError("a dict of pairs labels single members, but one pair is a batch")
        return labels | {first_axis: keys}, dims
    labelled = [x for x in indexes if x is not None]
    if len(labelled) == len(indexes) and (joined := labelled[0].append(labelled[1:])).is_unique:
        return labels | {first_axis: joined}, dims
    if any(drop_default_indexes({first_axis: x}) for x in labelled):
        raise ValueError(
            "if any pair has labels, every member needs a distinct one; "
            "concat_pairs({label: pair}) labels a single pair"
        )
    return labels, dims
