"""Independence Metropolis-Hastings (Tierney 1994, Annals of Statistics 22(4)), after collapsing."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_conjugate.blocks.gaussian.terms import is_gaussian
from pymc_conjugate.collapsed.conditional_draws import estimate_draw_cost
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.pilot import (
    MAX_PROPOSAL_DIMENSIONS,
    ChainInitvals,
    Pilot,
    build_pilot_density,
    run_pilot,
    select_initvals,
)
from pymc_conjugate.errors import MixingError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family, require_supported_model
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.routes.arguments import SamplingRequest, compute_initial_points
from pymc_conjugate.routes.base import compute_total_seconds
from pymc_conjugate.routes.budget import (
    MAX_FUNNEL_DIMENSIONS,
    limit_pilot_work,
    require_efficient_pilot,
)
from pymc_conjugate.routes.chains import CollapsedRoute, SamplerOutput, build_statistics
from pymc_conjugate.routes.exact import ExactRoute
from pymc_conjugate.routes.gibbs.schedule import find_label_blocks, may_underflow
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem
from pymc_conjugate.samplers.independence import run_chains

_EVALUATIONS_PER_DRAW = 3
# In posterior standard deviations given one row. A wider prior can favour an empty component.
_MAX_PRIOR_WIDTH = 20


class IndependenceRoute(CollapsedRoute[Pilot]):
    """Fit a proposal in a pilot run, and hold it fixed while the chains run."""

    name = "independence"
    description = "Metropolis-corrected independent proposals, then exact draws"

    def estimate_cost(self, problem: InferenceProblem) -> float:
        return compute_total_seconds(_EVALUATIONS_PER_DRAW * problem.density_nanoseconds)

    def check_applicability(self, problem: InferenceProblem) -> None:
        problem.require_sampled_variables()

    def prepare(self, problem: InferenceProblem) -> Plan[Any]:
        partition = _marginalize_labels(problem.partition)
        if not partition.sampled:
            return ExactRoute().make_exact_plan(partition)
        # Independent proposals switch labels at every draw, whereas a Gibbs chain keeps one order.
        rejects_switching = problem.mixture_size > 0 and not problem.is_route_requested
        density = build_pilot_density(partition, problem.progress, _get_max_dimensions(problem))
        if not problem.is_route_requested:
            limit_pilot_work(density, problem)
        pilot = run_pilot(density, rejects_switching)
        # Several modes imply that the global search has run, and a Gibbs chain would stay in one.
        is_unimodal = len(pilot.modes) == 1
        if is_unimodal and not (problem.is_route_requested or problem.has_reduced_data):
            require_efficient_pilot(pilot)
        if rejects_switching and is_unimodal and _has_vague_prior(pilot, problem.mixture_size):
            raise MixingError(
                "the mixture's vague priors may give mass to an empty component, "
                "which the search for modes can miss"
            )
        dimension = pilot.density.space.dimension
        remaining = "1 dimension remains" if dimension == 1 else f"{dimension} dimensions remain"
        reason = f"{remaining} and the pilot run was {pilot.efficiency:.0%} efficient"
        return self.make_plan(pilot.density.partition, reason, pilot)

    def draw_chains(
        self, plan: Plan[Pilot], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        pilot, warmup_count = plan.state, request.stored_warmup_count
        space = pilot.density.space
        chains = run_chains(
            pilot,
            rng,
            request.chain_count,
            warmup_count + request.draws,
            starts=_compute_start_vectors(space, request.arguments.get("initvals")),
            has_cost_limit=not request.is_route_requested,
            draw_cost=estimate_draw_cost(plan.partition),
        )
        point, log_jacobian = space.constrain(chains.x)
        statistics = build_statistics(
            chains.chain_count,
            len(chains.x) // chains.chain_count,
            acceptance_rate=chains.acceptance_rate,
        )
        return SamplerOutput(point, statistics, warmup_count, chains.logp - log_jacobian)

    def get_fallback_initvals(self, plan: Plan[Pilot]) -> ChainInitvals:
        return select_initvals(plan.state.density, plan.state.local_maxima)


def _get_max_dimensions(problem: InferenceProblem) -> float:
    if problem.is_route_requested:
        return math.inf
    sampled = problem.partition.sampled
    has_hierarchy = any(x.parents for x in problem.partition.blocks) or any(
        problem.graph.term_parents[rv] for rv in sampled
    )
    if has_hierarchy and not problem.has_reduced_data:
        return MAX_FUNNEL_DIMENSIONS
    return MAX_PROPOSAL_DIMENSIONS


def _marginalize_labels(partition: ModelPartition) -> ModelPartition:
    """Integrate out the discrete labels, instead of any blocks that share a term with them."""
    graph, barren_variables = partition.graph, partition.barren_variables
    require_supported_model(graph)
    label_blocks, _ = find_label_blocks(
        graph, set(graph.free) - set(barren_variables), barren_variables
    )
    for block in label_blocks:
        for rv in block.parents.intersection(block.terms):
            if is_gaussian(get_family(graph, rv)):
                raise MixingError(f"with its labels summed out, `{rv.name}` has a multimodal prior")
    terms = [term for block in label_blocks for term in block.terms]
    if len(set(terms)) < len(terms):
        return partition
    partition = partition.drop_blocks(
        [block for block in partition.blocks if set(block.terms) & set(terms)],
        "it is conjugate given the labels, which are summed out instead",
    )
    return replace(partition, blocks=(*partition.blocks, *label_blocks))


def _has_vague_prior(pilot: Pilot, mixture_size: int) -> bool:
    """Whether a prior underflows, or is far wider than the likelihood of a single row."""
    density = pilot.density
    if any(may_underflow(density.partition.graph, rv) for rv in density.space.variables):
        return True
    lower, upper = np.quantile(density.draw_prior(np.random.default_rng(0), 50), [0.16, 0.84], 0)
    row_sd = np.linalg.norm(pilot.modes[0].cov_factor, axis=1) * np.sqrt(mixture_size)
    return bool(np.any(upper - lower > _MAX_PRIOR_WIDTH * row_sd))


def _compute_start_vectors(space: UnconstrainedSpace, initvals: Any) -> np.ndarray | None:
    """Return one unconstrained vector for each dict in ``initvals``."""
    points = compute_initial_points(space.graph.original, initvals, is_transformed=False)
    if not points:
        return None
    values = {rv: np.array([x[rv.name] for x in points], float) for rv in space.variables}
    return space.unconstrain(EvaluationContext(space.graph, values))
