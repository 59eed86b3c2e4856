"""Assemble pointwise estimates into ArviZ's ``ELPDData``."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.results import build_dataset
from pymc_conjugate.comparison.loo_psis import Estimate
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import make_loo_result


def build_elpd_data(
    graph: ModelGraph, estimates: dict[Variable, Estimate], labels: pd.Index | None = None
) -> Any:
    """``labels`` are those of the groups, if the estimates are for groups of observations."""

    def concatenate_terms(parts: list[np.ndarray]) -> xr.DataArray:
        """Use the variable's dims if there is one variable, with none of its rows missing."""
        if labels is not None:
            return xr.DataArray(parts[0], {"group": labels.to_flat_index()}, "group")
        term, *others = estimates
        shape = graph.get_shape(term)[: term.ndim - term.owner.op.ndim_supp]
        if others or np.prod(shape) != len(parts[0]):
            names = np.repeat([x.name for x in estimates], [len(x) for x in parts])
            coords = {"observed": ("observation", names)}
            return xr.DataArray(np.concatenate(parts), coords, "observation")
        dims = {term.name: list(graph.model.named_vars_to_dims.get(term.name, ())[: len(shape)])}
        dataset = build_dataset(graph.model, {term.name: parts[0].reshape(shape)}, (), dims=dims)
        return dataset[term.name]

    parts = list(estimates.values())
    elpd, fitted = (
        concatenate_terms([x.elpd for x in parts]),
        concatenate_terms([x.fitted for x in parts]),
    )
    for term, part in estimates.items():
        if len(part.elpd) == 1 < graph.get_size(term):
            message = f"`{term.name}` has one joint density, so it is left out as a whole"
            warnings.warn(message, stacklevel=4)
    draws, pareto_k, good_k = max(x.draw_count for x in parts), None, 0.7
    if any(x.pareto_k is not None for x in parts):
        pareto_k = concatenate_terms(
            [0 * x.elpd if x.pareto_k is None else x.pareto_k for x in parts]
        )
    if draws:
        good_k = min(1 - 1 / np.log10(draws), good_k)
    if unreliable_count := 0 if pareto_k is None else int((pareto_k > good_k).sum()):
        unit = "observations" if labels is None else "groups"
        warnings.warn(
            f"{unreliable_count} of {elpd.size} {unit} have a Pareto k above {good_k:.2f}, "
            "so their leave-one-out densities are unreliable",
            stacklevel=4,
        )
    return make_loo_result(
        elpd=float(elpd.sum()),
        se=float(np.sqrt(elpd.size * elpd.var(ddof=1))) if elpd.size > 1 else np.nan,
        p=float((fitted - elpd).sum()),
        n_samples=draws,
        n_data_points=elpd.size,
        scale="log",
        warning=bool(unreliable_count),
        good_k=good_k,
        elpd_i=elpd,
        pareto_k=pareto_k,
        p_loo_i=fitted - elpd,
    )
