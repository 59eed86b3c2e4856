"""Add the marginalised variables to draws from a collapsed model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate import bambi_adapter
from pymc_conjugate.collapsed.collapse import POTENTIAL_NAME, partition_by_names
from pymc_conjugate.collapsed.conditional_draws import draw_conditionals, select_output_variables
from pymc_conjugate.collapsed.data_check import DATA_GROUPS, require_same_data
from pymc_conjugate.collapsed.draw_reader import read_point
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.results import (
    SAMPLE_DIMS,
    build_data_groups,
    build_dataset,
    split_by_chain,
)
from pymc_conjugate.errors import InferenceError, NotConjugateError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import get_random_generator
from pymc_conjugate.threads import limit_blas_threads


def recover_groups(
    partition: ModelPartition,
    idata: xr.DataTree,
    rng: np.random.Generator,
    outputs: list[Variable],
) -> xr.DataTree:
    """A copy of ``idata`` with draws of ``outputs`` in its posterior and warm-up posterior."""
    graph = partition.graph

    def complete_group(group: xr.Dataset, *, is_warmup: bool) -> xr.Dataset:
        point, _ = read_point(graph, group, partition.sampled)
        chain_count, size = group.sizes["chain"], group.sizes["chain"] * group.sizes["draw"]
        preconditioned = partition.precondition_at(point.take([size // 2])) if size else partition
        try:
            draws = draw_conditionals(preconditioned, point, size, rng, outputs)
        except InferenceError:
            if not is_warmup:
                raise
            draws = _draw_conditionals_separately(partition, point, size, rng, outputs)
        dataset = build_dataset(graph.model, split_by_chain(draws, chain_count), SAMPLE_DIMS)
        sample_coords = {dim: group[dim] for dim in SAMPLE_DIMS}
        return dataset.assign_coords(sample_coords).assign_attrs(group.attrs)

    groups = {name: x.to_dataset() for name, x in idata.children.items() if name not in DATA_GROUPS}
    # The posterior is first, so that its draws do not depend on whether the warm-up was kept.
    for name in ("posterior", "warmup_posterior"):
        if name in groups and groups[name].sizes:
            groups[name] = complete_group(groups[name], is_warmup=name != "posterior")
    tree = xr.DataTree.from_dict(groups | build_data_groups(graph.model))
    tree.attrs = dict(idata.attrs)
    return tree


def _draw_conditionals_separately(
    partition: ModelPartition,
    point: EvaluationContext,
    size: int,
    rng: np.random.Generator,
    outputs: list[Variable],
) -> dict[str, np.ndarray]:
    """As `draw_conditionals`, with NaN where a conditional is singular, as early in warm-up."""
    graph = partition.graph
    draws = {x.name: np.full((size, *graph.get_shape(x)), np.nan) for x in outputs}
    for index in range(size):
        row = point.take([index])
        try:
            values = draw_conditionals(partition.precondition_at(row), row, 1, rng, outputs)
        except InferenceError:
            values = {rv.name: x for rv, x in row.values.items() if rv.name in draws}
        for name, value in values.items():
            draws[name][index] = value[0]
    return draws


@limit_blas_threads()
def recover(
    idata: xr.DataTree,
    model: Any = None,
    *,
    var_names: str | Sequence[str] | None = None,
    random_seed: Any = None,
) -> xr.DataTree:
    """Add the integrated variables to draws from a collapsed model, by joint exact draws.

    Parameters
    ----------
    idata : DataTree
        Draws from `collapse` of the model. Each free variable that they lack is drawn.
    model : pm.Model or bambi.Model, optional
        The original model. The default is the model in context.
    var_names : str or list of str, optional
        The variables to keep. The default is every free variable and Deterministic.
    random_seed : int or Generator, optional
        The seed of the conditional draws.

    Returns
    -------
    DataTree
        A new tree; ``idata`` is left unchanged. A ``warmup_posterior`` group is completed too.

    Raises
    ------
    ValueError
        If the data or the coordinate labels in ``idata`` differ from the model's.

    Examples
    --------
    >>> import numpy as np, pymc as pm, xarray as xr, pymc_conjugate as pmc
    >>> with pm.Model() as model:
    ...     scale = pm.HalfNormal("scale")
    ...     effect = pm.Normal("effect", 0, scale, shape=3)
    ...     y = pm.Normal("y", effect, 1, observed=[0.5, -1.0, 2.0])
    >>> draws = xr.Dataset({"scale": (("chain", "draw"), np.full((2, 50), 0.8))})
    >>> pmc.recover(xr.DataTree.from_dict({"posterior": draws}), model).posterior["effect"].shape
    (2, 50, 3)
    """
    if bambi_adapter.is_bambi_model(model):
        if bambi_adapter.has_bambi_draws(idata):
            idata = bambi_adapter.convert_to_pymc_draws(model, idata)
        stored_names = bambi_adapter.list_stored_names(model)
        idata = recover(idata, model.backend.model, var_names=stored_names, random_seed=random_seed)
        return bambi_adapter.convert_to_bambi_draws(model, idata, var_names)
    graph = ModelGraph(model)
    if "posterior" not in idata.children:
        raise ValueError("idata has no posterior group")
    missing = [rv.name for rv in graph.free if rv.name not in idata["posterior"]]
    if POTENTIAL_NAME in graph.model.named_vars and not missing:
        raise ValueError("recover needs the original model, not the collapsed one")
    require_same_data(graph, idata, [rv for rv in graph.free if rv.name not in missing])
    partition, rng = partition_by_names(graph, missing), get_random_generator(random_seed)
    outputs = select_output_variables(
        graph, [var_names] if isinstance(var_names, str) else var_names
    )
    try:
        return recover_groups(partition, idata, rng, outputs)
    except InferenceError as error:
        raise NotConjugateError(f"cannot recover {missing}: {error.reason}") from None
