"""Read draws from any sampler, matching dims by name and coordinates by label."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.results import SAMPLE_DIMS, build_dataset
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph

_MAX_LABELS_SHOWN = 5


def get_posterior_group(idata: Any) -> Mapping[Any, Any]:
    """The draws by name, from a DataTree, a Dataset or a dict of arrays."""
    if isinstance(idata, xr.DataTree):
        if "posterior" in idata.children:
            return idata["posterior"].dataset
        if not idata.data_vars:
            raise ValueError(f"idata has no posterior group; its groups are {list(idata.children)}")
        return idata.dataset
    if not isinstance(idata, Mapping):
        raise TypeError(
            "idata must be a DataTree, a Dataset or a dict of (chain, draw, ...) arrays, "
            f"but is a {type(idata).__name__}"
        )
    return idata


def build_templates(
    graph: ModelGraph, variables: Iterable[Variable], coords: Mapping[str, Any] | None = None
) -> xr.Dataset:
    """Arrays with the variables' shapes and dims, and the labels that the model declares."""
    arrays = {x.name: np.broadcast_to(0.0, graph.get_shape(x)) for x in variables}
    templates = build_dataset(graph.model, arrays, (), coords)
    unlabelled = [dim for dim in templates.indexes if graph.model.coords.get(dim) is None]
    return templates.drop_vars(unlabelled)


def read_draws(
    group: Mapping[Any, Any],
    templates: Iterable[xr.DataArray],
    names: Mapping[str, str] | None = None,
) -> dict[str, xr.DataArray]:
    """Draws with axes ``(chain, draw, ...)`` in the order of each template, by template name.

    ``names`` maps a template's name to its name in ``group``, which the returned array keeps.
    """
    draws = {
        str(x.name): _read_variable(group, (names or {}).get(str(x.name), str(x.name)), x)
        for x in templates
    }
    lengths = {x.name: x.shape[:2] for x in draws.values()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the variables need the same chains and draws, but have {lengths}")
    return draws


def read_point(
    graph: ModelGraph, group: Mapping[Any, Any], variables: Iterable[Variable]
) -> tuple[EvaluationContext, int]:
    """Finite draws of ``variables`` with the chains concatenated, and the number of chains."""
    variables = list(variables)
    draws = read_draws(group, build_templates(graph, variables).values())
    values, chain_count = {}, 1
    for rv in variables:
        array = draws[rv.name].to_numpy()
        chain_count, draw_count, *shape = array.shape
        if not np.isfinite(array).all():
            raise ValueError(f"the draws of `{rv.name}` are not all finite")
        converted = np.asarray(array, float if "float" in rv.dtype else rv.dtype)
        if "float" not in rv.dtype and np.any(converted != array):
            raise ValueError(f"`{rv.name}` has dtype {rv.dtype}, but some draws are not integers")
        values[rv] = converted.reshape(chain_count * draw_count, *shape)
    return EvaluationContext(graph, values), chain_count


def _read_variable(group: Mapping[Any, Any], name: str, template: xr.DataArray) -> xr.DataArray:
    if name not in group:
        raise KeyError(
            f"the draws have no variable {name!r}, only {list(group)}; give its name with "
            f"names={{{template.name!r}: ...}}, or leave it and its dependents out of var_names"
        )
    draws, subject = group[name], f"the draws of `{name}`"
    if isinstance(draws, xr.DataArray):
        if not set(SAMPLE_DIMS) <= set(draws.dims):
            raise ValueError(f"{subject} need dims chain and draw, but have {draws.dims}")
        draws = align_array(draws, template, subject, SAMPLE_DIMS)
    shape = np.shape(draws)
    if len(shape) < 2 or shape[2:] != template.shape:
        expected = ", ".join(map(str, SAMPLE_DIMS + template.shape))
        raise ValueError(f"{subject} have shape {shape}, but must have shape ({expected})")
    if not isinstance(draws, xr.DataArray):
        draws = xr.DataArray(draws, dims=SAMPLE_DIMS + template.dims, coords=template.coords)
    if draws.dtype.kind not in "biuf":
        raise TypeError(f"{subject} must be real numbers, but are {draws.dtype}")
    return draws.rename(name)


def align_array(
    array: xr.DataArray, template: xr.DataArray, subject: str, leading_dims: tuple[str, ...] = ()
) -> xr.DataArray:
    """Order the axes and elements of ``array`` as in ``template``. The caller checks the shape.

    Axes are matched by name, then by shared labels, then by position. ``subject`` names the array
    in the error for labels that do not match.
    """
    array = array.transpose(*leading_dims, ...)
    dims = array.dims[len(leading_dims) :]
    if len(dims) != template.ndim:
        return array
    matches: dict[Hashable, Hashable] = {dim: dim for dim in template.dims if dim in dims}
    for dim in template.dims:
        for candidate in dims:
            is_unmatched = dim not in matches and candidate not in matches.values()
            if is_unmatched and _get_labels(array, candidate) & _get_labels(template, dim):
                matches[dim] = candidate
    remaining = iter([dim for dim in dims if dim not in matches.values()])
    order = []
    for dim in template.dims:
        if dim not in matches:
            order.append(next(remaining))
            continue
        order.append(source := matches[dim])
        if source in array.indexes:
            actual = array.indexes[source]
            indexer = _match_labels(actual, template, dim, subject)
            array = array if indexer is None else array.isel({source: indexer})
    return array.transpose(*leading_dims, *order)


def _get_labels(array: xr.DataArray, dim: Hashable) -> set[Any]:
    """The labels of ``dim``; empty for the default index ``0 .. n - 1``."""
    index = array.get_index(dim)
    return set() if index.equals(pd.RangeIndex(len(index))) else set(index)


def _match_labels(
    actual: pd.Index, template: xr.DataArray, dim: Hashable, subject: str
) -> np.ndarray | None:
    """The index in ``actual`` of each label of the template, or None to keep the order."""
    expected = template.get_index(dim)
    if actual.equals(expected):
        return None
    # File formats and external samplers store labels such as dates as strings.
    if actual.dtype != expected.dtype and not expected.isin(actual).any():
        if actual.equals(pd.RangeIndex(len(actual))):
            return None
        actual, expected = actual.astype(str), expected.astype(str)
        if actual.equals(expected):
            return None
    missing, extra = expected[~expected.isin(actual)], actual[~actual.isin(expected)]
    if missing.empty and extra.empty and actual.is_unique and expected.is_unique:
        return actual.get_indexer(expected)
    if dim not in template.indexes:
        return None
    duplicates = actual[actual.duplicated()].append(expected[expected.duplicated()]).unique()
    details = "; ".join(
        f"{kind} labels: {labels[:_MAX_LABELS_SHOWN].tolist()}"
        + f" and {len(labels) - _MAX_LABELS_SHOWN} more" * (len(labels) > _MAX_LABELS_SHOWN)
        for kind, labels in (("missing", missing), ("extra", extra), ("duplicate", duplicates))
        if len(labels)
    )
    raise ValueError(
        f"{subject} have labels for {dim!r} that do not match the reference's ({details})"
    )
