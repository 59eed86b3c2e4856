"""``pm.sample`` on the collapsed model, by default with NUTS (Hoffman and Gelman 2014, JMLR 15)."""

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.collapsed.collapse import build_collapsed_model
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.pilot import ChainInitvals
from pymc_conjugate.errors import ConjugacyError, CostLimitError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.routes.arguments import (
    SamplingRequest,
    select_collapsed_arguments,
    should_keep_warmup,
)
from pymc_conjugate.routes.base import COMPILE_SECONDS, compute_total_seconds
from pymc_conjugate.routes.chains import CollapsedRoute, SamplerOutput
from pymc_conjugate.routes.initvals import sample_with_pymc
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem, drop_prior_only_blocks
from pymc_conjugate.threads import limit_blas_threads

_EVALUATIONS_PER_DRAW = 12
# The collapsed model takes about three times as long to compile as the original one.
_EXTRA_COMPILE_NANOSECONDS = 2e9 * COMPILE_SECONDS
# The gradients that each of two cores computes for 4 chains of a hierarchical model.
_GRADIENT_COUNT = 50_000
# The time of a compiled gradient and a leapfrog step.
_ROW_NANOSECONDS, _DATUM_NANOSECONDS, _DIMENSION_NANOSECONDS = 4.0, 0.5, 15.0
# With more rows per effect, the data usually keep a centred scale away from zero.
_MAX_FUNNEL_ROWS_PER_EFFECT = 4


class NutsRoute(CollapsedRoute[ChainInitvals]):
    """Sample the collapsed model with PyMC's step methods, then draw the other variables."""

    name = "nuts"
    description = "pm.sample on the collapsed model, then exact draws"
    sets_blas_threads = True

    def estimate_cost(self, problem: InferenceProblem) -> float:
        return compute_total_seconds(
            _EVALUATIONS_PER_DRAW * problem.density_nanoseconds, COMPILE_SECONDS
        )

    def check_applicability(self, problem: InferenceProblem) -> None:
        problem.require_sampled_variables()
        partition = drop_prior_only_blocks(problem.provisional_partition)
        if problem.is_route_requested:
            return
        if partition.blocks or partition.barren_variables:
            if problem.crossed_blocks or _is_collapse_faster(partition):
                return
            raise CostLimitError(
                "the collapsed model would take longer to compile than it saves in sampling"
            )
        if problem.provisional_partition.blocks:
            raise ConjugacyError("no conjugate block involves the observed data")
        raise ConjugacyError("no conjugate part was found")

    def prepare(self, problem: InferenceProblem) -> Plan[ChainInitvals]:
        partition = problem.partition
        if not problem.is_route_requested:
            partition = drop_prior_only_blocks(partition)
        reason = "part of the model has a closed form, and no cheaper route samples the rest"
        return self.make_plan(partition, reason, problem.initvals)

    def draw_chains(
        self, plan: Plan[ChainInitvals], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        request.progress.close()
        arguments = request.arguments
        collapsed = build_collapsed_model(plan.partition)
        idata = sample_with_pymc(
            request.draws, collapsed, select_collapsed_arguments(collapsed, arguments), plan.state
        )
        if "posterior" not in idata.children:
            raise KeyboardInterrupt
        posterior, statistics = idata["posterior"].to_dataset(), idata["sample_stats"].to_dataset()
        attrs, warmup_count = posterior.attrs, 0
        if should_keep_warmup(arguments) and "warmup_posterior" in idata.children:
            warmup_count = idata["warmup_posterior"].sizes["draw"]
            posterior, statistics = (
                xr.concat([idata[f"warmup_{name}"].to_dataset(), x], "draw", data_vars="minimal")
                for name, x in (("posterior", posterior), ("sample_stats", statistics))
            )
        values = {rv: posterior[rv.name].to_numpy() for rv in plan.partition.sampled}
        # After an interrupt, nutpie pads its shorter chains with NaN. Keep the complete part.
        lengths = np.min([_count_complete_draws(x) for x in values.values()], axis=0)
        length = max(lengths, key=lambda n: (n - warmup_count) * np.sum(lengths >= n))
        if length <= warmup_count:
            raise KeyboardInterrupt
        (chains,) = np.nonzero(lengths >= length)
        for rv, x in values.items():
            dtype = float if "float" in rv.dtype else rv.dtype
            values[rv] = np.concatenate(x[chains, :length], dtype=dtype)
        statistics = statistics.isel(chain=chains, draw=slice(length)).assign_attrs(attrs)
        point = EvaluationContext(plan.partition.graph, values)
        with limit_blas_threads(request.blas_cores):
            partition = plan.partition.precondition_at(point.take([-1]))
        return SamplerOutput(point, statistics, warmup_count, partition=partition)

    def get_fallback_initvals(self, plan: Plan[ChainInitvals]) -> ChainInitvals:
        return plan.state


def _is_collapse_faster(partition: ModelPartition) -> bool:
    """Whether ``pm.sample`` is expected to be more efficient on the collapsed model."""
    graph, blocks = partition.graph, [block for block in partition.blocks if block.parents]
    # Without parents, a marginal is a constant. With discrete variables, PyMC alternates step
    # methods, which mixes slowly unless the variables that depend on them are integrated out.
    has_discrete = any("float" not in rv.dtype for rv in graph.free)
    if not blocks or has_discrete or any(map(_has_centred_funnel, blocks)):
        return True
    observed = [x for block in partition.blocks for x in block.terms if x in graph.observed]
    inputs = (x for rv in observed for x in rv.owner.inputs)
    data = [
        x
        for x in ancestors(inputs, graph.random_variables)
        if x.owner is None and nodes.is_array(x)
    ]
    original_nanoseconds = (
        _ROW_NANOSECONDS * graph.get_size(*observed)
        + _DATUM_NANOSECONDS * graph.get_size(*data)
        + _DIMENSION_NANOSECONDS * graph.get_size(*partition.collapsed)
    )
    # The length of a trajectory grows as the fourth root of the dimension (Beskos et al. 2013).
    length_ratio = (graph.get_size(*partition.sampled) / graph.get_size(*graph.free)) ** 0.25
    collapsed_nanoseconds = length_ratio * sum(block.cost for block in blocks)
    saved_nanoseconds = _GRADIENT_COUNT * (original_nanoseconds - collapsed_nanoseconds)
    return saved_nanoseconds > _EXTRA_COMPILE_NANOSECONDS


def _has_centred_funnel(block: Block) -> bool:
    """Whether ``block`` has many effects whose prior has sampled parameters, and few rows each."""
    graph = block.graph
    effects = [rv for rv in block.variables if graph.term_parents[rv] & block.parents]
    effect_count = graph.get_size(*effects)
    row_count = graph.get_size(*(x for x in block.terms if x in graph.observed))
    return effect_count > 1 and row_count <= _MAX_FUNNEL_ROWS_PER_EFFECT * effect_count


def _count_complete_draws(values: np.ndarray) -> np.ndarray:
    """For each chain of (chain, draw, ...) values, the number of draws before the first NaN."""
    return (~np.isnan(values).any(axis=tuple(range(2, values.ndim)))).cumprod(axis=1).sum(axis=1)
