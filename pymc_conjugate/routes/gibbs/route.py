"""Blocked Gibbs sampling (Gelfand and Smith 1990, JASA 85(410)) as a route."""

from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import CostLimitError, MixingError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.routes.arguments import SamplingRequest, should_keep_warmup
from pymc_conjugate.routes.base import compute_total_seconds
from pymc_conjugate.routes.chains import CollapsedRoute, SamplerOutput, build_statistics
from pymc_conjugate.routes.gibbs.mixtures import (
    add_laplace_scales,
    add_mixture_labels,
    find_laplace_coefficients,
)
from pymc_conjugate.routes.gibbs.run import count_warmup_sweeps, run_gibbs
from pymc_conjugate.routes.gibbs.schedule import Schedule, make_schedule
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem, has_observed_terms

# A Metropolis update evaluates the current state and two proposals.
_EVALUATIONS_PER_SWEEP = 3
# Sweeps are sequential, so the interpreter's overhead is not amortised over a large batch.
_SWEEP_OVERHEAD_NANOSECONDS = 2e5
_NANOSECONDS_PER_ELEMENT = 20.0
# Elementwise updates read every row, whereas NUTS on the collapsed model reads their statistics.
_NUTS_SETUP_SECONDS, _NUTS_EVALUATIONS_PER_SWEEP = 5.0, 40
_MIN_NUTS_ROWS_PER_COEFFICIENT, _MAX_NUTS_DESIGN_SIZE = 2, 1e5


def _check_sweep_cost(schedule: Schedule, problem: InferenceProblem) -> None:
    seconds = compute_total_seconds(schedule.cost)
    limit = compute_total_seconds(
        _NUTS_EVALUATIONS_PER_SWEEP * problem.density_nanoseconds, _NUTS_SETUP_SECONDS
    )
    if seconds > limit:
        raise CostLimitError(
            f"updating the local scales would take an estimated {seconds:.0f} s, "
            f"compared with {limit:.0f} s for NUTS"
        )


def _check_lasso_cost(graph: ModelGraph, coefficients: list[Variable]) -> None:
    """NUTS is faster if the rows determine the coefficients well, and the design is small."""
    size = graph.get_size(*coefficients)
    row_count = graph.get_size(*{term for rv in coefficients for term in graph.children[rv]})
    if _MIN_NUTS_ROWS_PER_COEFFICIENT * size < row_count < _MAX_NUTS_DESIGN_SIZE / size:
        raise CostLimitError(
            f"NUTS is faster for {size:,} Laplace coefficients and {row_count:,} rows"
        )


def _match_variables(schedule: Schedule, partition: ModelPartition) -> dict[Variable, Variable]:
    """Map each variable of the augmented model to the sampled variable that it represents."""
    by_name = {rv.name: rv for rv in schedule.variables}
    return {by_name[rv.name]: rv for rv in partition.sampled}


class GibbsRoute(CollapsedRoute[Schedule]):
    """Sweep over all variables that have no closed-form marginal posterior."""

    name = "gibbs"
    description = "blocked Gibbs sampling"

    def estimate_cost(self, problem: InferenceProblem) -> float:
        # Given each other, crossed factors are diagonal, and labels are independent.
        crossed_size = sum(problem.graph.get_size(*x.variables) for x in problem.crossed_blocks)
        return compute_total_seconds(
            _EVALUATIONS_PER_SWEEP * problem.base_nanoseconds
            + _SWEEP_OVERHEAD_NANOSECONDS
            + _NANOSECONDS_PER_ELEMENT * (problem.mixture_size + crossed_size)
        )

    def check_applicability(self, problem: InferenceProblem) -> None:
        problem.require_sampled_variables()
        if problem.is_route_requested:
            return
        if coefficients := find_laplace_coefficients(problem.graph):
            _check_lasso_cost(problem.graph, coefficients)
        else:
            problem.require_conjugate_part()
        if problem.has_failed_run and not problem.mixture_size:
            raise MixingError(
                "its Metropolis updates would target the marginal posterior "
                "on which another sampler has failed"
            )
        if sum(map(bool, problem.initvals)) > 1 and not problem.mixture_size:
            raise MixingError("another route found that the posterior has several modes")

    def prepare(self, problem: InferenceProblem) -> Plan[Schedule]:
        partition = problem.partition_without_crossed
        partition = partition.drop_blocks([x for x in partition.blocks if x.parents], "")
        graph = add_laplace_scales(add_mixture_labels(partition.graph))
        variables = set(graph.free) - set(partition.collapsed)
        crossed = [rv for x in problem.crossed_blocks for rv in x.variables]
        schedule = make_schedule(graph, variables, partition.barren_variables, crossed)
        has_data_update = any(has_observed_terms(update.block) for update in schedule.blocks)
        if not (has_data_update or problem.is_route_requested):
            raise MixingError(
                "no conjugate update involves the observed data, "
                "and Metropolis updates mix more slowly than NUTS"
            )
        if schedule.has_local_scales and not problem.is_route_requested:
            _check_sweep_cost(schedule, problem)
        methods = {
            original: f"Gibbs update: {schedule.methods[rv]}"
            for rv, original in _match_variables(schedule, partition).items()
        }
        reason = (
            "the crossed factors are too large to factorise jointly at every step"
            if problem.crossed_blocks
            else "the model is conjugate one block at a time"
        )
        return self.make_plan(
            replace(partition, reasons=partition.reasons | methods),
            reason,
            replace(schedule, initvals=problem.initvals),
        )

    def draw_chains(
        self, plan: Plan[Schedule], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        graph, schedule, arguments = plan.partition.graph, plan.state, request.arguments
        tune, keep_warmup = arguments.get("tune"), should_keep_warmup(arguments)
        # NUTS is an alternative only if no variable is discrete.
        has_fallback = all("float" in rv.dtype for rv in graph.free)
        originals = _match_variables(schedule, plan.partition)
        values = run_gibbs(
            schedule,
            rng,
            request.chain_count,
            request.draws,
            tuple(originals),
            request.progress,
            tune=tune,
            initvals=arguments.get("initvals"),
            must_mix=has_fallback and not request.is_route_requested,
            keep_warmup=keep_warmup,
            quiet=arguments.get("quiet", False),
        )
        point = EvaluationContext(graph, {originals[rv]: x for rv, x in values.items()})
        return SamplerOutput(
            point,
            build_statistics(request.chain_count, len(point) // request.chain_count),
            count_warmup_sweeps(tune) if keep_warmup else 0,
            conditional_blocks=[update.block for update in schedule.blocks],
        )
