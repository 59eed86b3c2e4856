"""``pm.sample`` on the original model, which applies to every model."""

import xarray as xr

from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.pilot import ChainInitvals
from pymc_conjugate.routes.arguments import SamplingRequest
from pymc_conjugate.routes.base import COMPILE_SECONDS, Route, compute_total_seconds
from pymc_conjugate.routes.convergence import log_convergence_warnings
from pymc_conjugate.routes.initvals import sample_with_pymc
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem, drop_prior_only_blocks

# Trajectories are longer than in the collapsed model, which has fewer dimensions and no funnel.
_EVALUATIONS_PER_DRAW = 48
_NANOSECONDS_PER_ELEMENT = 10.0
# Large crossed factors need no factorisation here, but trajectories reach the maximum tree depth.
_CROSSED_TRAJECTORY_NANOSECONDS = 3e8


class PyMCRoute(Route[ChainInitvals]):
    """Sample every variable with PyMC's own step methods."""

    name = "pymc"
    description = "pm.sample on the original model"
    uses_closed_forms = False

    def estimate_cost(self, problem: InferenceProblem) -> float:
        evaluation = problem.base_nanoseconds + _NANOSECONDS_PER_ELEMENT * problem.mixture_size
        crossed = _CROSSED_TRAJECTORY_NANOSECONDS if problem.crossed_blocks else 0.0
        return compute_total_seconds(_EVALUATIONS_PER_DRAW * evaluation + crossed, COMPILE_SECONDS)

    def check_applicability(self, problem: InferenceProblem) -> None:
        """Accept every model."""

    def prepare(self, problem: InferenceProblem) -> Plan[ChainInitvals]:
        partition = drop_prior_only_blocks(problem.provisional_partition)
        if partition.blocks or partition.barren_variables:
            reason = "no other route is expected to be faster"
        elif problem.provisional_partition.blocks:
            reason = "integrating out would gain nothing"
        else:
            reason = "no conjugate part was found"
        reasons = partition.reasons | dict.fromkeys(
            partition.collapsed, "it has a closed form, which this route does not use"
        )
        partition = ModelPartition(problem.graph, (), (), reasons)
        return self.make_plan(partition, reason, problem.initvals)

    def run(self, plan: Plan[ChainInitvals], request: SamplingRequest) -> xr.DataTree:
        request.progress.close()
        # PyMC's own checks omit Deterministics, and do not run after nutpie.
        arguments = {**request.arguments, "compute_convergence_checks": False}
        idata = sample_with_pymc(
            request.draws, plan.partition.graph.original, arguments, plan.state
        )
        if request.should_check_convergence and "posterior" in idata.children:
            log_convergence_warnings(idata, {})
        return idata
