"""Omit the observations that have a missing value."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_conjugate.arrays import append_axes, is_sparse, is_symbolic
from pymc_conjugate.data.arguments import Argument


def omit_missing(
    declared: Mapping[str, Argument], values: dict[str, Any], shape: tuple[int, ...]
) -> tuple[dict[str, Any], np.ndarray | None]:
    """Overwrite incomplete observations with a complete one, and mark them to get no weight.

    That keeps the shape, so one member of a batch can miss a value that the others have. If none
    is complete, the values get a first axis of length zero.
    """
    if is_symbolic(*values.values()):
        raise TypeError('nan_policy="omit" needs numeric arrays, but the data hold tensors')
    observed = next(iter(values))
    # A missing value that all observations share is an error, which validation reports.
    per_observation = {
        k: x for k, x in values.items() if k == observed or declared[k].get_leading_shape(x)
    }
    cores = {name: len(declared[name].get_core_axes(x)) for name, x in per_observation.items()}
    is_incomplete = np.zeros(shape, dtype=bool)
    for name, x in per_observation.items():
        if is_sparse(x):
            is_incomplete |= np.isnan(x.min(axis=1).toarray())
        else:
            is_incomplete |= np.isnan(x).any(axis=tuple(range(-cores[name], 0)))
    if not is_incomplete.any():
        return values, None
    source_index, filled = np.unravel_index(np.argmin(is_incomplete), shape), dict(values)
    for name, x in per_observation.items():
        full_shape = shape + x.shape[x.ndim - cores[name] :]
        if is_incomplete.all():
            filled[name] = np.empty((0, *full_shape))
        elif is_sparse(x):
            filled[name] = x[
                np.where(is_incomplete, source_index[0], np.arange(len(is_incomplete)))
            ]
        else:
            filled[name] = np.where(
                append_axes(is_incomplete, cores[name]),
                np.broadcast_to(x, full_shape)[source_index],
                x,
            )
    return filled, is_incomplete
