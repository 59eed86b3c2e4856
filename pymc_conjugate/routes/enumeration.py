"""Independent draws, by enumerating the joint states of a few discrete variables."""

from dataclasses import replace

import numpy as np

from pymc_conjugate.blocks.normal_gamma_mixture import merge_precision
from pymc_conjugate.collapsed.enumeration import (
    MAX_STATE_COUNT,
    Enumeration,
    enumerate_posterior,
)
from pymc_conjugate.errors import CostLimitError, UnsupportedModelError
from pymc_conjugate.routes.arguments import SamplingRequest
from pymc_conjugate.routes.chains import CollapsedRoute, SamplerOutput, build_statistics
from pymc_conjugate.routes.exact import ExactRoute
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem


class EnumerationRoute(CollapsedRoute[Enumeration]):
    """Compute the posterior probability of every state, and draw states independently."""

    name = "enumeration"
    description = "enumeration of the discrete states, then exact draws"
    has_independent_draws = True

    def estimate_cost(self, problem: InferenceProblem) -> float:
        # The number of states is known only after `prepare`, so this is an upper bound.
        enumeration_seconds = MAX_STATE_COUNT * float(problem.density_nanoseconds) / 1e9
        return enumeration_seconds + ExactRoute().estimate_cost(problem)

    def check_applicability(self, problem: InferenceProblem) -> None:
        problem.require_sampled_variables()
        continuous = [rv for rv in problem.provisional_partition.sampled if "float" in rv.dtype]
        if len(continuous) == len(problem.provisional_partition.sampled):
            raise UnsupportedModelError(
                f"`{continuous[0].name}` is continuous, so it has no finite set of values",
                continuous,
            )
        if problem.crossed_blocks and continuous:
            raise CostLimitError("the crossed factors are too large to factorise at every state")

    def prepare(self, problem: InferenceProblem) -> Plan[Enumeration]:
        partition = problem.partition
        # A precision whose prior is a term of another block cannot also be integrated out.
        candidates = set(partition.sampled).intersection(partition.remaining_terms)
        blocks = [
            merge_precision(x, candidates, partition.barren_variables) for x in partition.blocks
        ]
        partition = replace(partition, blocks=tuple(blocks))
        enumeration = enumerate_posterior(partition, problem.progress)
        reason = (
            f"the remaining variables are discrete, with {len(enumeration.logp):,} joint states"
        )
        return self.make_plan(partition, reason, enumeration)

    def draw_chains(
        self, plan: Plan[Enumeration], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        chain_count, warmup_count = request.chain_count, request.stored_warmup_count
        length = warmup_count + request.draws
        point = plan.state.draw(rng, chain_count * length)
        return SamplerOutput(point, build_statistics(chain_count, length), warmup_count)
