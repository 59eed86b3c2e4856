"""Independent draws from a posterior in which every variable has a closed form."""

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.blocks.gaussian.terms import is_gaussian
from pymc_conjugate.collapsed.partition import ModelPartition, require_exact
from pymc_conjugate.dependence.weights import get_likelihood_family
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import inherits_from
from pymc_conjugate.routes.arguments import SamplingRequest
from pymc_conjugate.routes.base import compute_total_seconds
from pymc_conjugate.routes.chains import CollapsedRoute, SamplerOutput, build_statistics
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem

_NANOSECONDS_PER_ELEMENT = 30.0
# BLAS computes the inner product of vectors this short on one thread.
_MAX_UNTHREADED_SIZE = 100


@guard_graph_construction()
def may_use_blas(graph: ModelGraph) -> bool:
    """Whether a model is large, or has a Gaussian term, a random matrix or a matrix operation."""
    return (
        graph.get_size(*graph.free) > _MAX_UNTHREADED_SIZE
        or any(is_gaussian(get_likelihood_family(graph, term)) for term in graph.terms)
        or any(rv.owner.op.ndim_supp > 1 for rv in graph.free)
        or any(
            x.owner and inherits_from(x.owner.op, Blockwise, Dot)
            for x in ancestors([*graph.terms, *graph.model.deterministics])
        )
    )


class ExactRoute(CollapsedRoute[None]):
    """Sample nothing, and draw every variable from its closed form."""

    name = "exact"
    description = "independent exact draws"
    has_independent_draws = True

    def estimate_cost(self, problem: InferenceProblem) -> float:
        size = problem.graph.get_size(*problem.partition_without_crossed.collapsed)
        return compute_total_seconds(_NANOSECONDS_PER_ELEMENT * size)

    def check_applicability(self, problem: InferenceProblem) -> None:
        if problem.is_route_requested:
            require_exact(problem.partition)
        elif sampled := problem.provisional_partition.sampled:
            raise ConjugacyError(f"no closed form was found for {format_names(sampled)}", sampled)

    def prepare(self, problem: InferenceProblem) -> Plan[None]:
        return self.make_exact_plan(problem.partition)

    def make_exact_plan(self, partition: ModelPartition) -> Plan[None]:
        """Return the plan for a ``partition`` that has no sampled variables."""
        return self.make_plan(partition, "every variable has a closed form", None)

    def draw_chains(
        self, plan: Plan[None], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        warmup_count = request.stored_warmup_count
        statistics = build_statistics(request.chain_count, warmup_count + request.draws)
        return SamplerOutput(EvaluationContext(plan.partition.graph, {}), statistics, warmup_count)
