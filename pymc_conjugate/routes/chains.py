"""The common part of the routes that sample some variables and draw the rest from closed forms."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.collapsed.conditional_draws import (
    draw_conditional_chains,
    select_output_variables,
)
from pymc_conjugate.collapsed.joint_density import JointLogDensity, build_transformed_variable
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.results import (
    SAMPLE_DIMS,
    build_coordinates,
    build_data_groups,
    build_dataset,
    build_tree,
    split_by_chain,
)
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import get_random_generator
from pymc_conjugate.progress import Progress
from pymc_conjugate.routes.arguments import (
    DENSITY_GROUPS,
    LABEL_OPTIONS,
    SamplingRequest,
    validate_initvals,
)
from pymc_conjugate.routes.base import Route
from pymc_conjugate.routes.convergence import log_convergence_warnings
from pymc_conjugate.routes.plan import Plan


class SamplerOutput(NamedTuple):
    """Chains of equal length, each of which begins with ``warmup_count`` warm-up draws.

    Attributes
    ----------
    point : EvaluationContext
        The draws, along one axis of (chain, draw) in row-major order.
    statistics : Dataset
        The sampler's statistics, with dims (chain, draw, ...).
    collapsed_logp : ndarray, optional
        The collapsed log density of each draw, without Jacobians. It speeds up ``lp``.
    conditional_blocks : sequence of Block
        Blocks of sampled variables, whose sufficient statistics also speed up ``lp``.
    partition : ModelPartition, optional
        Replaces the plan's partition, for example by one that is preconditioned at the draws.
    """

    point: EvaluationContext
    statistics: xr.Dataset
    warmup_count: int
    collapsed_logp: np.ndarray | None = None
    conditional_blocks: Sequence[Block] = ()
    partition: ModelPartition | None = None


class CollapsedRoute[State](Route[State]):
    """A route that implements `draw_chains` for the sampled variables, and inherits `run`."""

    sets_blas_threads: ClassVar[bool] = False
    """Whether `draw_chains` applies the ``blas_cores`` argument itself."""

    @abstractmethod
    def draw_chains(
        self, plan: Plan[State], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        """Draw the variables ``plan.partition.sampled`` from their marginal posterior."""

    def run(self, plan: Plan[State], request: SamplingRequest) -> xr.DataTree:
        arguments, progress = request.arguments, request.progress
        validate_initvals(request.model.root, arguments.get("initvals"), request.chain_count)
        rng = get_random_generator(arguments.get("random_seed"))
        variables = _select_outputs(plan.partition.graph, arguments)
        with nullcontext() if self.sets_blas_threads else request.limit_blas_threads():
            output = self.draw_chains(plan, request, rng)
        with request.limit_blas_threads():
            partition = output.partition or plan.partition
            idata = _build_result(partition, output, rng, variables, arguments, progress)
            progress.close()
            if request.should_check_convergence and not self.has_independent_draws:
                # Sampled variables are checked even if ``var_names`` omits them.
                sampled = {rv.name: output.point[rv] for rv in partition.sampled}
                chains = split_by_chain(sampled, output.statistics.sizes["chain"])
                log_convergence_warnings(
                    idata, {name: x[:, output.warmup_count :] for name, x in chains.items()}
                )
        idata["posterior"].attrs.update(
            conjugate_route=self.name, sampling_time=time.perf_counter() - request.start_time
        )
        _add_density_groups(idata, request)
        return idata


def build_statistics(chain_count: int, draw_count: int, **statistics: np.ndarray) -> xr.Dataset:
    """Reshape flat ``statistics`` to (chain, draw), and add an all-false ``diverging``."""
    statistics["diverging"] = np.zeros(chain_count * draw_count, dtype=bool)
    arrays = split_by_chain(statistics, chain_count)
    return xr.Dataset({name: (SAMPLE_DIMS, x) for name, x in arrays.items()})


def _add_density_groups(idata: xr.DataTree, request: SamplingRequest) -> None:
    for name, compute_group in DENSITY_GROUPS.items():
        if requested := (request.arguments.get("idata_kwargs") or {}).get(name):
            var_names = None if requested is True else requested
            compute_group(idata, var_names=var_names, model=request.model, progressbar=False)


def _select_outputs(graph: ModelGraph, arguments: Mapping[str, Any]) -> list[Variable]:
    variables = select_output_variables(graph, arguments.get("var_names"))
    if not (arguments.get("idata_kwargs") or {}).get("include_transformed"):
        return variables
    transformed = [rv for rv in variables if graph.model.rvs_to_transforms.get(rv)]
    return [*(build_transformed_variable(graph, rv) for rv in transformed), *variables]


def _build_result(
    partition: ModelPartition,
    output: SamplerOutput,
    rng: np.random.Generator,
    variables: list[Variable],
    arguments: Mapping[str, Any],
    progress: Progress,
) -> xr.DataTree:
    """Draw the integrated variables, and arrange all groups as ``pm.sample`` does."""
    point, warmup_count = output.point, output.warmup_count
    model, statistics = partition.graph.model, output.statistics
    log_density = JointLogDensity(
        partition,
        (statistics.sizes["chain"], statistics.sizes["draw"]),
        output.collapsed_logp,
        output.conditional_blocks,
    )
    arrays, logp = draw_conditional_chains(
        partition, point, rng, variables, log_density, warmup_count, progress
    )
    if logp.shape[1] <= warmup_count:
        raise KeyboardInterrupt
    labels = {name: (arguments.get("idata_kwargs") or {}).get(name) for name in LABEL_OPTIONS}
    sections = {"": slice(warmup_count, logp.shape[1])}
    if warmup_count:
        sections["warmup_"] = slice(0, warmup_count)
    groups = {}
    for prefix, section in sections.items():
        section_arrays = {name: x[:, section] for name, x in arrays.items()}
        posterior = build_dataset(model, section_arrays, SAMPLE_DIMS, **labels)
        posterior.attrs.update(statistics.attrs)
        groups[f"{prefix}posterior"] = posterior
        section_statistics = {
            name: x.isel(draw=section, missing_dims="ignore")
            for name, x in statistics.data_vars.variables.items()
        }
        section_statistics["lp"] = xr.Variable(SAMPLE_DIMS, logp[:, section])
        coords: dict[Any, Any] = {dim: statistics[dim].to_numpy() for dim in statistics.xindexes}
        coords |= {"chain": range(len(logp)), "draw": range(section.stop - section.start)}
        groups[f"{prefix}sample_stats"] = xr.Dataset(
            section_statistics, build_coordinates(coords), posterior.attrs
        )
    return build_tree(groups | build_data_groups(model, **labels))
