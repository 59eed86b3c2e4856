"""Detect data that changed after sampling, as by ``pm.set_data``."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_conjugate.collapsed.draw_reader import align_array, build_templates
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import is_array

DATA_GROUPS = "constant_data", "observed_data"


def require_same_data(
    graph: ModelGraph,
    idata: Any,
    variables: Iterable[Variable] = (),
    coords: Mapping[str, Any] | None = None,
) -> None:
    """Raise a ValueError if ``idata`` records other data than the model has.

    The comparison covers the inputs of the likelihood and of ``variables``, so data that only
    predictions read may change. ``coords`` overrides the model's coordinates.
    """
    if not isinstance(idata, xr.DataTree):
        return
    tree = idata if idata.parent is None or idata.children else idata.parent
    inputs = set(
        ancestors([*graph.observed, *graph.observed.values(), *graph.potentials, *variables])
    )
    containers = [x for x in graph.model.data_vars if x in inputs and is_array(x)]
    stored: dict[Variable, xr.DataArray] = {}
    current: dict[Variable, np.ndarray] = {}
    for group, members in zip(DATA_GROUPS, (containers, graph.observed), strict=True):
        for x in members:
            if group in tree.children and x.name in tree[group].data_vars:
                with suppress(UnsupportedGraphError):  # A minibatch has no fixed value.
                    current[x], stored[x] = graph.evaluate_constant(x), tree[group].dataset[x.name]
    changed = [x for x in stored if stored[x].size != current[x].size]
    if not changed:
        templates = build_templates(graph, stored, coords)
        for x, array in stored.items():
            aligned = align_array(array, templates[x.name], f"the data of `{x.name}` in idata")
            if not _are_equal(aligned.to_numpy(), current[x], x.dtype):
                changed.append(x)
    if changed:
        names = ", ".join(f"`{x.name}`" for x in changed)
        raise ValueError(
            f"the model's data for {names} differ from those in idata, so the draws are from "
            "another posterior; restore the data with pm.set_data, or sample again"
        )


def _are_equal(stored: np.ndarray, current: np.ndarray, model_dtype: str) -> bool:
    """Compare in the lower of the two precisions. ArviZ stores a scalar with shape ``(1,)``."""
    float_dtypes = [x for x in (stored.dtype, np.dtype(model_dtype)) if x.kind == "f"]
    dtype = min(float_dtypes, key=lambda x: x.itemsize, default=None)
    with np.errstate(over="ignore"):
        first, second = (np.atleast_1d(np.asarray(x, dtype)) for x in (stored, current))
    return np.array_equal(first, second, equal_nan=True)
