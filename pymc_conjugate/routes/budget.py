"""Limit the work that is lost if a pilot run fails and ``pm.sample`` runs after all."""

from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.pilot import Pilot, PilotError, select_initvals
from pymc_conjugate.errors import CostLimitError, MixingError, UnsupportedModelError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.routes.base import REFERENCE_DRAWS
from pymc_conjugate.routes.problem import InferenceProblem
from pymc_conjugate.samplers.budget import WorkBudget

# The time that pm.sample takes to start, and to compile each term.
_SETUP_NANOSECONDS, _TERM_NANOSECONDS = 2.6e9, 1.5e8
# The gradients that each of two cores computes for 4 chains, with about 7 per draw.
_GRADIENT_COUNT = 20_000
# Conjugate blocks imply more dimensions, and many scales imply funnels, so trajectories are longer.
_REDUCED_GRADIENT_COUNT, _HIERARCHICAL_GRADIENT_COUNT = 50_000, 200_000
MAX_FUNNEL_DIMENSIONS = 6
"""In more dimensions, importance weights may not reveal the narrow end of a funnel."""
_MAX_NON_SCALE_DIMENSIONS = 3
_PILOT_FRACTION = 0.1
# A less efficient proposal often fails in the main run, after the budget has been removed.
_MIN_EFFICIENCY = 0.25
# Under a flat prior, a proposal can be moderately efficient for a posterior that is improper.
_MIN_FLAT_PRIOR_EFFICIENCY = 0.55
_BUILTIN_OP_MODULES = (
    *("pytensor.tensor", "pytensor.scalar", "pytensor.sparse"),
    *("pytensor.raise_op", "pytensor.ifelse", "pymc.logprob", "pymc.distributions", "pymc.math"),
)


def _estimate_pymc_nanoseconds(density: CollapsedDensity, gradient_count: int) -> float:
    """The time of ``pm.sample``, whose compiled gradient costs about one interpreted density."""
    setup = _SETUP_NANOSECONDS + _TERM_NANOSECONDS * len(density.partition.graph.terms)
    return setup + gradient_count * density.interpreter_cost


def limit_pilot_work(density: CollapsedDensity, problem: InferenceProblem) -> None:
    """Set ``density.budget``, and raise an `InferenceError` if no pilot run can stay within it."""
    if problem.has_reduced_data and _is_pilot_reliable(density, problem):
        limit = _estimate_pymc_nanoseconds(density, _HIERARCHICAL_GRADIENT_COUNT)
        density.budget = WorkBudget(limit)
        return
    if not problem.has_reduced_data:
        _require_builtin_ops(density)
    gradient_count = _REDUCED_GRADIENT_COUNT if problem.has_reduced_data else _GRADIENT_COUNT
    pymc_nanoseconds = _estimate_pymc_nanoseconds(density, gradient_count)
    density.budget = WorkBudget(_PILOT_FRACTION * pymc_nanoseconds, pymc_nanoseconds)
    # About 10 Newton steps with finite differences, and the first round of importance sampling.
    dimension = density.space.dimension
    density.budget.require((5 * dimension**2 + 150 * dimension + 800) * density.cost)


def _is_pilot_reliable(density: CollapsedDensity, problem: InferenceProblem) -> bool:
    """Whether the sampled variables are few, or nearly all are scales with independent priors.

    Such a pilot run rarely fails, and NUTS is slow on the posteriors on which it does. Labels,
    unconstrained weights and hierarchical priors cause symmetric modes or funnels.
    """
    partition, graph = density.partition, density.partition.graph
    if density.space.dimension <= MAX_FUNNEL_DIMENSIONS:
        return True
    transforms = graph.model.rvs_to_transforms
    others = [rv for rv in partition.sampled if graph.term_parents[rv] or not transforms.get(rv)]
    return not problem.mixture_size and graph.get_size(*others) <= _MAX_NON_SCALE_DIMENSIONS


def require_efficient_pilot(pilot: Pilot) -> None:
    """Raise an `InferenceError` unless the main run should succeed and be faster than NUTS."""
    density = pilot.density
    families = {get_family(density.partition.graph, rv).name for rv in density.space.variables}
    is_proper = families.isdisjoint(("Flat", "HalfFlat"))
    minimum = _MIN_EFFICIENCY if is_proper else _MIN_FLAT_PRIOR_EFFICIENCY
    if pilot.efficiency < minimum:
        raise PilotError(
            f"independent proposals were only {pilot.efficiency:.0%} efficient in the pilot run, "
            f"below the minimum of {minimum:.0%}",
            select_initvals(density, pilot.local_maxima),
        )
    if not (is_proper or pilot.modes[0].has_converged):
        raise MixingError("under a flat prior, the pilot run found no maximum of the density")
    if REFERENCE_DRAWS * pilot.thinning * density.cost > _estimate_pymc_nanoseconds(
        density, _GRADIENT_COUNT
    ):
        raise CostLimitError("independent proposals would take longer than NUTS")


def _require_builtin_ops(density: CollapsedDensity) -> None:
    """Refuse an op such as an ODE solver, whose time at extreme arguments has no bound."""
    graph = density.partition.graph
    for term in density.partition.remaining_terms:
        for x in graph.interpreter.list_variables(get_log_density(graph, term)):
            if graph.is_leaf(x):
                continue
            if not type(nodes.get_core_op(x.owner)).__module__.startswith(_BUILTIN_OP_MODULES):
                raise UnsupportedModelError(
                    f"the time that {nodes.describe_op(x.owner)} takes cannot be estimated"
                )
