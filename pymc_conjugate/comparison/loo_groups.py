"""The groups of observations that leave-one-group-out cross-validation removes together.

See Merkle, Furr and Rabe-Hesketh (2019), "Bayesian comparison of latent variable models:
conditional versus marginal likelihoods", Psychometrika 84(3).
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.comparison.loo_states import CHUNK_ELEMENTS
from pymc_conjugate.data.groups import combine_label_columns
from pymc_conjugate.data.labels import (
    as_index,
    as_labels,
    factorize,
    find_permutation,
    is_default_index,
)
from pymc_conjugate.dependence import powers
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_missing_mask, get_partially_observed
from pymc_conjugate.graph.model_graph import ModelGraph

_MAX_TESTED_ELEMENTS = 200


class Groups(NamedTuple):
    """Each observation's index in ``labels``, which are sorted and each have an observation."""

    codes: np.ndarray
    labels: pd.Index


def read_groups(graph: ModelGraph, term: Variable, groups: Any) -> Groups:
    """Align the user's labels with the observations of ``term``, and drop the missing ones."""
    if isinstance(groups, str):
        raise TypeError(f"groups must have one label per observation, but is the string {groups!r}")
    name, is_observed = find_observed_entries(graph, term)
    shape = is_observed.shape
    dims = tuple(graph.model.named_vars_to_dims.get(name) or ())[: len(shape)]
    aligned = _align_groups(graph, combine_label_columns(groups), dims, shape)
    index, labels = factorize(as_labels(aligned))
    if index.ndim == 1 and index.shape == shape[:1]:
        index = index.reshape(-1, *[1] * (len(shape) - 1))
    if index.shape == (is_observed.sum(),):
        observed = index
    elif index.ndim == len(shape) and all(
        a in (1, b) for a, b in zip(index.shape, shape, strict=True)
    ):
        observed = np.broadcast_to(index, shape)[is_observed]
    else:
        raise ValueError(
            f"groups must have one label per observation of `{name}`, in shape {shape}, but has "
            f"shape {index.shape}"
        )
    if missing_count := int((observed < 0).sum()):
        raise ValueError(f"groups has no label for {missing_count} observations of `{name}`")
    used, observed = np.unique(observed, return_inverse=True)
    if len(used) < 2:
        raise ValueError(f"groups must have at least 2 distinct labels, but has {len(used)}")
    return Groups(observed, labels[used])


def find_observed_entries(graph: ModelGraph, term: Variable) -> tuple[str, np.ndarray]:
    """Return the name that the user gave to ``term``, and which observations are not missing."""
    name, named = term.name.removesuffix("_observed"), graph.model.named_vars
    if parts := get_partially_observed(graph, term):
        mask, ndim = get_missing_mask(graph, term), parts[0].owner.op.ndim_supp
        mask = np.broadcast_to(mask, graph.get_declared_shape(parts[0]))
        return name, ~mask.all(axis=tuple(range(mask.ndim - ndim, mask.ndim)))
    ndim = term.owner.op.ndim_supp
    if name != term.name and (imputed := named.get(f"{name}_unobserved")) is not None:
        # PyMC has split the data into two variables, which a Deterministic joins again.
        leaves = powers.enumerate_elements(graph, [imputed])
        power = powers.trace_power(graph, named[name], leaves, powers.apply_selection_rule)
        assert power is not None
        return name, power.index[..., *[0] * ndim] == powers.NO_INDEX
    shape = np.broadcast_shapes(graph.get_shape(term), graph.get_declared_shape(term))
    return term.name, np.ones(shape[: len(shape) - ndim], dtype=bool)


def _align_groups(
    graph: ModelGraph, groups: Any, dims: tuple[str | None, ...], shape: tuple[int, ...]
) -> Any:
    """Order the axes of a DataArray, and the rows of a labelled Series, as the model does."""
    coords = {dim: as_index(x) for dim in dims if (x := graph.model.coords.get(dim)) is not None}
    if isinstance(groups, pd.Series) and dims and dims[0] in coords:
        # A default index has no labels, unless the other side is a permutation of it.
        indexes = groups.index, coords[dims[0]]
        if set(indexes[0]) == set(indexes[1]) or not any(map(is_default_index, indexes)):
            order = find_permutation("groups", *indexes, "index")
            return groups if order is None else groups.iloc[order]
    if isinstance(groups, xr.DataArray) and set(groups.dims) <= set(dims):
        groups = groups.copy(data=groups.to_numpy())
        for dim in coords.keys() & groups.indexes.keys():
            order = find_permutation("groups", groups.indexes[dim], coords[dim], "labels")
            groups = groups if order is None else groups.isel({dim: order})
        sizes = {dim: n for dim, n in zip(dims, shape, strict=True) if dim not in groups.dims}
        return groups.expand_dims(sizes).transpose(*dims).to_numpy()
    return groups


def require_shared_parents(
    term: Variable,
    block: Block | None,
    groups: np.ndarray,
    draws: EvaluationContext,
    integrated: frozenset[Variable] = frozenset(),
) -> None:
    """Raise if an element of a sampled parent of ``term`` affects a single group.

    Without that group it would revert to its prior, where the draws do not reach. Each element is
    replaced by another of its draws, to find the observations whose density changes. The
    ``integrated`` variables are exempt.
    """
    graph, point = draws.graph, draws.take([len(draws) // 2])
    mask = np.ones(len(groups), dtype=bool)
    if get_partially_observed(graph, term):
        mask = find_observed_entries(graph, term)[1].ravel()
    sampled = (graph.term_parents[term] & point.values.keys()) - integrated
    parents = [rv for rv in sampled if "float" in rv.dtype]
    if parents and block is not None:
        random = Random(np.random.default_rng(0))
        point = point.with_values(block.condition_on(point).draw(random, 1))
    for rv in graph.sort_topologically(parents):
        density, size = get_log_density(graph, term), graph.get_size(rv)
        reference = point[density].reshape(1, -1)
        base, values = point[rv].ravel(), draws[rv].reshape(len(draws), size)
        other = np.where(values.max(axis=0) > base, values.max(axis=0), values.min(axis=0))
        elements = np.arange(size)[:: math.ceil(size / _MAX_TESTED_ELEMENTS)]
        for rows in iterate_chunks(len(elements), CHUNK_ELEMENTS // graph.get_size(term, rv)):
            changed = np.where(elements[rows, None] == np.arange(size), other, base)
            probe = point.with_values({rv: changed.reshape(-1, *graph.get_shape(rv))})
            with np.errstate(all="ignore"):
                logp = probe.evaluate_uncached(density).reshape(len(changed), -1)
            is_affected = ~np.isclose(logp, reference, rtol=1e-12, atol=0.0)[:, mask]
            first = np.where(is_affected, groups, len(groups)).min(axis=1)
            if np.any(first == np.where(is_affected, groups, -1).max(axis=1)):
                raise NotConjugateError(
                    f"an element of `{rv.name}` affects only one group of `{term.name}` and cannot "
                    "be integrated out, so reweighted draws would overstate that group's density. "
                    "Refit the model without each group instead"
                )
