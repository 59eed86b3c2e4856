"""Draws in the layout of ``pm.sample``."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_conjugate import internals

SAMPLE_DIMS = "chain", "draw"


def build_dataset(
    model: Any,
    arrays: Mapping[str, np.ndarray],
    sample_dims: Sequence[str],
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Give arrays the model's dims and coordinates, or those that override them."""
    from arviz_base import make_attrs, rcParams  # Slow to import.

    model_coords, model_dims = internals.coords_and_dims_for_inferencedata(model)
    coords, dims = model_coords | dict(coords or {}), model_dims | dict(dims or {})
    attrs = {"inference_library": "pymc", "inference_library_version": pm.__version__}
    variables = {
        name: (_name_axes(name, x.ndim, sample_dims, dims.get(name, ())), x)
        for name, x in arrays.items()
    }
    if (sizes := _find_consistent_sizes(variables, coords)) is None:
        # PyMC warns and pads, or raises. It aligns each variable, which takes 1 ms.
        return internals.dict_to_dataset_drop_incompatible_coords(
            dict(arrays), coords=coords, dims=dims, sample_dims=list(sample_dims), attrs=attrs
        )
    origin = rcParams["data.index_origin"]
    labels = {
        dim: coords[dim] if dim in coords else range(origin, origin + size)
        for dim, size in sizes.items()
    }
    return xr.Dataset(variables, build_coordinates(labels), make_attrs(attrs, None, sample_dims))


def _name_axes(name: str, ndim: int, sample_dims: Sequence[str], dims: Iterable[Any]) -> list[Any]:
    """The dims of a variable, with ArviZ's default name for each axis that has none."""
    names = [*(dim for dim in sample_dims if dim not in dims), *dims]
    defaults = (f"{name}_dim_{index}" for index in itertools.count())
    return [next(defaults) if x is None else x for x in names + [None] * (ndim - len(names))]


def _find_consistent_sizes(
    variables: Mapping[str, tuple[list[Any], np.ndarray]], coords: Mapping[str, Any]
) -> dict[Any, int] | None:
    """The length of each dim, or None if the arrays and ``coords`` need aligning."""
    sizes: dict[Any, int] = {}
    for dims, array in variables.values():
        if len(set(dims)) != array.ndim or len(dims) != array.ndim:
            return None
        for dim, size in zip(dims, array.shape, strict=True):
            if sizes.setdefault(dim, size) != size or dim in variables:
                return None
    for dim in sizes.keys() & coords.keys():
        if type(coords[dim]) is not np.ndarray or coords[dim].shape != (sizes[dim],):
            return None
    return sizes


def build_coordinates(labels: Mapping[Any, np.ndarray | range]) -> xr.Coordinates:
    """Indexed coordinates from a vector of ``labels`` for each dim."""
    indexes = {dim: _build_index(dim, x) for dim, x in labels.items()}
    variables = {dim: index.create_variables()[dim] for dim, index in indexes.items()}
    return xr.Coordinates(variables, indexes)


def _build_index(dim: Any, labels: np.ndarray | range) -> Any:
    if isinstance(labels, range) or labels.dtype.kind in "iu":  # A range takes no memory.
        return xr.indexes.PandasIndex(pd.Index(labels, name=dim), dim)
    if labels.dtype.kind == "U":
        # pandas' default storage for strings imports parts of PyArrow, which takes 4 ms.
        index = pd.Index(labels, pd.StringDtype("python", np.nan), name=dim)
        return xr.indexes.PandasIndex(index, dim, labels.dtype)
    return xr.Coordinates({dim: labels}).xindexes[dim]


def build_tree(groups: Mapping[str, xr.Dataset]) -> xr.DataTree:
    """As ``DataTree.from_dict``, which takes twice as long because it copies each group."""
    tree = xr.DataTree()
    tree.children = {name: xr.DataTree(dataset) for name, dataset in groups.items()}
    return tree


def split_by_chain(arrays: Mapping[str, np.ndarray], chain_count: int) -> dict[str, np.ndarray]:
    """Reshape a leading axis of concatenated chains to (chain, draw)."""
    return {
        name: x.reshape(chain_count, len(x) // chain_count, *x.shape[1:])
        for name, x in arrays.items()
    }


def build_data_groups(model: Any, **labels: Any) -> dict[str, xr.Dataset]:
    """The non-empty data groups. ``labels`` are the ``coords`` and ``dims`` of `build_dataset`."""
    groups = {
        "observed_data": internals.find_observations(model),
        "constant_data": internals.find_constants(model),
    }
    return {
        group: build_dataset(model, arrays, (), **labels)
        for group, arrays in groups.items()
        if arrays
    }
