"""Convert the arguments of ``update`` to statistics: in memory, with Dask, or for one row."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from pymc_conjugate.arrays import is_symbolic
from pymc_conjugate.data.arguments import Argument, Checked, bind_arguments, broadcast_named_shapes
from pymc_conjugate.data.chunks import ChunkResult, is_dask, merge_chunks, merge_with_dask
from pymc_conjugate.data.domains import REAL
from pymc_conjugate.data.statistics import Layout, Statistics
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.reduction import IDENTITY_REDUCTION
from pymc_conjugate.pairs.batches import has_batched_constants
from pymc_conjugate.pairs.core import PairInterface
from pymc_conjugate.pairs.observations import (
    Observations,
    get_declared_arguments,
    match_observed_dims,
)

OPTION_NAMES = frozenset({"groups", "weights", "nan_policy", "progressbar"})
"""The keywords that every pair accepts in addition to its data arguments."""

_SCALAR_TYPES = float, int, np.integer, np.floating, np.bool_


def compute_statistics(
    pair: PairInterface, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Statistics:
    """Compute the statistics of a call's arguments, with their columns in the pair's order."""
    if args and isinstance(args[0], Statistics):
        if len(args) > 1 or kwargs:
            raise TypeError("a Statistics object replaces all data, so give no other argument")
        return _align_statistics(pair, args[0])
    data, omits_missing = bind_options(pair, args, kwargs)
    _check_grouping(pair, "groups" in data)
    if any(map(is_dask, data.values())):
        return _reduce_with_dask(
            pair, data, omits_missing, kwargs.get("progressbar", True)
        ).get_statistics()
    return _reduce_in_blocks(pair, omits_missing, data).get_statistics()


def bind_options(
    pair: PairInterface, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], bool]:
    """Return a call's arrays, with weights and groups, and whether to omit missing values."""
    if (policy := kwargs.get("nan_policy", "raise")) not in ("raise", "omit"):
        raise ValueError(f'nan_policy must be "raise" or "omit", but is {policy!r}')
    data = bind_arguments(
        pair.spec.data_arguments,
        args,
        {key: x for key, x in kwargs.items() if key not in OPTION_NAMES},
    )
    data |= {key: kwargs[key] for key in ("weights", "groups") if kwargs.get(key) is not None}
    return data, policy == "omit"


def validate_data(pair: PairInterface, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Checked:
    """Return the data arguments of a call as aligned and validated dense arrays."""
    data = bind_arguments(pair.spec.data_arguments, args, kwargs)
    return Observations.from_data(pair, data, omits_missing=False).validate_values()


def _reduce_in_blocks(
    pair: PairInterface, omits_missing: bool, data: Mapping[str, Any]
) -> ChunkResult:
    observations = Observations.from_data(pair, data, omits_missing)
    observations.check_no_repeats()
    return merge_chunks(block.reduce_block() for block in observations.iterate_blocks())


def _reduce_with_dask(
    pair: PairInterface, data: dict[str, Any], omits_missing: bool, progressbar: bool
) -> ChunkResult:
    declared = get_declared_arguments(pair)
    data = {name: np.asarray(x) if isinstance(x, list | tuple) else x for name, x in data.items()}
    data = match_observed_dims(pair, data)
    ranks = {
        name: len(getattr(x, "shape", ())) - len(declared[name].core) for name, x in data.items()
    }
    if hasattr(data.get("groups"), "columns"):
        ranks["groups"] = 1
    rank = max(ranks.values())
    if rank <= (0 if "groups" in data else len(pair.state.batch_shape)):
        raise ValueError(
            "Dask data need a first axis of repeated observations; call compute() on these data"
        )
    row_argument_names = [name for name in data if ranks[name] == rank]
    return merge_with_dask(
        partial(_reduce_in_blocks, pair, omits_missing), data, row_argument_names, progressbar
    )


def _check_grouping(pair: PairInterface, is_grouped: bool) -> None:
    if pair.state.groups is not None and not is_grouped:
        raise ValueError("this pair has groups, so data need groups= too; or select one with sel")
    batch_shape = pair.state.batch_shape
    if is_grouped and (len(batch_shape) > 1 or is_symbolic(batch_shape)):
        raise ValueError(
            "groups= needs one prior, or one batch axis of priors with a static length, but this "
            f"is a batch of {batch_shape}"
        )


def _align_statistics(pair: PairInterface, statistics: Statistics) -> Statistics:
    state = pair.state
    aligned = statistics.align_to(state.metadata)
    _check_grouping(pair, statistics.groups is not None)
    if statistics.groups is not None and state.groups is None and state.batch_shape:
        positions = state.find_members(statistics.groups)
        sums = members.scatter_members(state.batch_shape[0], (positions, aligned.sums))
        return Statistics(replace(aligned.layout, shape=state.batch_shape, groups=None), sums)
    if statistics.groups is None:
        shapes = {"hyperparameters": pair.state.batch_shape, "statistics": statistics.layout.shape}
        shape = broadcast_named_shapes(shapes)
        if len(shape) > len(pair.state.batch_shape) or not (
            is_symbolic(shape) or shape == pair.state.batch_shape
        ):
            raise ValueError(
                f"these statistics are of a batch of shape {statistics.layout.shape}, but the "
                f"pair's is {pair.state.batch_shape}"
            )
    return aligned


def reduce_single_grouped_observation(
    pair: PairInterface, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Statistics | None:
    """Reduce one observation of an existing member, as a fast path. Other arguments give None."""
    state, known = pair.state, dict(kwargs)
    label, shape, metadata = known.pop("groups"), state.batch_shape, state.metadata
    if len(shape) != 1 or is_symbolic(shape) or not isinstance(label, (str, int, np.integer)):
        return None
    labels = state.member_labels
    # Other indexes match a label to a range of dates or to the interval that contains it.
    if type(labels) not in (pd.Index, pd.RangeIndex) or isinstance(label, bool):
        return None
    try:
        position = labels.get_loc(label)
    except KeyError:
        return None
    row = read_single_observation(pair.spec.data_arguments, metadata, args, known)
    if row is None or not isinstance(position, int) or has_batched_constants(pair):
        return None
    sums = pair.reduce_data(IDENTITY_REDUCTION, pair.constrain_data(row))
    if is_symbolic(sums):
        return None

    def scatter(x: Any) -> np.ndarray:
        field = np.zeros(shape + getattr(x, "shape", ()))
        field[position] = x
        return field

    layout = metadata if metadata.shape == shape else replace(metadata, shape=shape)
    return Statistics(layout, members.map_fields(sums, scatter))


def read_single_observation(
    declared: Mapping[str, Argument],
    metadata: Layout,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> dict[str, Any] | None:
    """Bind and validate one numeric observation, as a fast path. Other arguments give None.

    An argument may have a leading axis of length one.
    """
    positional_count = len(args)
    argument_count = positional_count + len(kwargs)
    if argument_count > len(declared):
        return None
    values, used_count = {}, 0
    for name, argument in declared.items():
        if used_count < positional_count:
            x = args[used_count]
        elif name in kwargs:
            x = kwargs[name]
        else:
            x, used_count = argument.default, used_count - 1
        used_count += 1
        if type(x) is np.ndarray and x.ndim == len(argument.core) + 1 and len(x) == 1:
            x = x[0]
        elif type(x) is list and not argument.core and len(x) == 1:
            (x,) = x
        if not argument.core and isinstance(x, _SCALAR_TYPES) and type(x) is not np.timedelta64:
            x, magnitude = np.float64(x), float(x)
        elif (
            type(x) is np.ndarray
            and x.dtype == float
            and x.shape == (metadata.sizes.get(argument.core),)
        ):
            x, magnitude = x.copy(), x.dot(x)
        else:
            return None
        if argument.category_axis in metadata.labels or not math.isfinite(magnitude * magnitude):
            return None
        if argument.domain is not REAL:
            is_valid = argument.domain.contains(x)
            if not (cast(np.ndarray, is_valid).all() if argument.core else is_valid):
                return None
        values[name] = x
    return values if used_count == argument_count else None
