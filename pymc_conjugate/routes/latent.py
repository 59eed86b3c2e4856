"""Exact sampling of a latent Gaussian model, with proposals from a Gaussian approximation."""

from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.collapsed.latent.checks import (
    require_log_concave_rows,
    require_proper_posterior,
    require_reachable_tails,
    require_replicated_effects,
    require_same_mode,
    require_single_mode,
)
from pymc_conjugate.collapsed.latent.fitting import fit_approximation
from pymc_conjugate.collapsed.latent.groups import GroupedTarget, find_groups
from pymc_conjugate.collapsed.latent.model import LatentModel
from pymc_conjugate.collapsed.latent.structure import LatentStructure, find_latent_structure
from pymc_conjugate.collapsed.latent.target import LatentTarget
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import ConjugacyError, CostLimitError, MixingError, UnsupportedModelError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family, require_supported_model
from pymc_conjugate.graph.guards import convert_graph_errors, guard_graph_construction
from pymc_conjugate.memory import allocate_draws, raise_mmap_threshold
from pymc_conjugate.progress import Progress
from pymc_conjugate.routes.arguments import SamplingRequest, compute_initial_points
from pymc_conjugate.routes.base import compute_total_seconds
from pymc_conjugate.routes.chains import CollapsedRoute, SamplerOutput, build_statistics
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem
from pymc_conjugate.samplers.short_chains import (
    Layout,
    Sweep,
    Tuning,
    choose_layout,
    run_short_chains,
    tune_kernel,
)

MAX_HYPERPARAMETER_COUNT = 20
"""The default limit on the number of scalar parameters that are not latent Gaussian."""
_EVALUATIONS_PER_DRAW = 4
_SETUP_SECONDS = 0.1
# A Hamiltonian sweep costs at least twice as much as one by groups, so it cannot improve on this.
_MAX_UNCONTESTED_TIME = 4.0
_MAX_PROPOSAL_SD_RATIO, _MAX_GLOBAL_SCORE_SD = 1.3, 1.5
# NUTS takes about this long for each entry of the design in one effective draw, after compiling.
_NUTS_NANOSECONDS_PER_ENTRY, _COMPILE_NANOSECONDS_PER_DRAW = 3000.0, 1e6


class LatentState(NamedTuple):
    target: LatentTarget | GroupedTarget
    tuning: Tuning


class _DrawRecorder:
    """Stores draws in ``arrays``, whose leading axes are (short chain, draw)."""

    def __init__(self, model: LatentModel, layout: Layout) -> None:
        self._dimension, graph = model.space.dimension, model.structure.graph
        layouts: dict[Variable | str, tuple[tuple[int, ...], type]] = {
            rv: (graph.get_shape(rv), float) for rv in model.structure.latents
        }
        layouts |= {"vectors": ((self._dimension,), float)}
        layouts |= dict.fromkeys(["logp", "acceptance_rate"], ((), float))
        shape = layout.chain_count * layout.segment_count, layout.segment_length
        self.arrays = allocate_draws(shape, layouts)

    def record(self, chains: slice, index: int, sweep: Sweep[Any]) -> None:
        state, arrays = sweep.state, self.arrays
        values, logp = state.conditional.compute_draws(state.scores, state.logp)
        for rv, value in values.items():
            arrays[rv][chains, index] = value
        arrays["vectors"][chains, index] = state.vectors[:, : self._dimension]
        arrays["logp"][chains, index] = logp
        arrays["acceptance_rate"][chains, index] = sweep.score_acceptance.mean(axis=0)

    def thin_draws(self) -> None:
        for array in self.arrays.values():
            for chain in array:
                chain[: len(chain) // 2] = chain[1::2]


class LatentRoute(CollapsedRoute[LatentState]):
    """Fit an approximation and tune the transitions in a pilot run, then hold both fixed."""

    name = "latent"
    description = "Metropolis-corrected proposals from a Gaussian approximation of the effects"
    uses_closed_forms = False

    def estimate_cost(self, problem: InferenceProblem) -> float:
        nanoseconds = _EVALUATIONS_PER_DRAW * problem.density_nanoseconds
        return compute_total_seconds(nanoseconds, _SETUP_SECONDS)

    def check_applicability(self, problem: InferenceProblem) -> None:
        _find_structure(problem)

    @np.errstate(all="ignore")
    def prepare(self, problem: InferenceProblem) -> Plan[LatentState]:
        structure, rng = _find_structure(problem), np.random.default_rng(0)
        raise_mmap_threshold()
        with convert_graph_errors():
            model = LatentModel(structure)
            if not problem.is_route_requested:
                require_replicated_effects(model)
            fit = fit_approximation(model, progress=problem.progress)
            if any(get_family(problem.graph, rv).name == "Flat" for rv in structure.latents):
                require_proper_posterior(fit)
            target = LatentTarget(fit)
            _check_density(target, rng)
            if not problem.is_route_requested:
                _check_cost(target, Tuning(target.kernel, 1.0))
            if problem.initvals:
                # The maxima that another route found may be points on one funnel's curved ridge.
                require_log_concave_rows(fit)
                _check_initvals(target, problem.initvals)
            require_single_mode(fit, rng)
            state = _choose_sampler(target, rng, problem.progress)
            if not problem.is_route_requested:
                _check_cost(*state)
                require_reachable_tails(fit, state.tuning.kernel)
        names = format_names(structure.predictors)
        reasons = dict.fromkeys(
            structure.latents, f"latent Gaussian, in the linear predictor of {names}"
        ) | dict.fromkeys(structure.hyperparameters, "a hyperparameter, with Student-t proposals")
        barren_variables = problem.provisional_partition.barren_variables
        reason = (
            f"the likelihood depends on Gaussian variables through a linear predictor, and the "
            f"pilot run was {1 / state.tuning.autocorrelation_time:.0%} efficient"
        )
        partition = ModelPartition(problem.graph, (), barren_variables, reasons)
        return self.make_plan(partition, reason, state)

    @np.errstate(all="ignore")
    def draw_chains(
        self, plan: Plan[LatentState], request: SamplingRequest, rng: np.random.Generator
    ) -> SamplerOutput:
        target, tuning = plan.state
        _check_initvals(target, request.arguments.get("initvals"))
        chain_count, warmup_count = request.chain_count, request.stored_warmup_count
        draw_count = warmup_count + request.draws
        layout = choose_layout(target, tuning, chain_count, draw_count)
        recorder = _DrawRecorder(target.model, layout)
        length = run_short_chains(
            target, tuning, layout, rng, recorder.record, request.progress.show, recorder.thin_draws
        )
        arrays = recorder.arrays
        draw_count = min(draw_count, length * layout.segment_count)
        for key, x in arrays.items():
            chains = x[:, :length].reshape(chain_count, layout.segment_count * length, *x.shape[2:])
            arrays[key] = chains[:, :draw_count].reshape(chain_count * draw_count, *x.shape[2:])
        point, _ = target.model.space.constrain(arrays.pop("vectors"))
        logp, acceptance_rate = arrays.pop("logp"), arrays.pop("acceptance_rate")
        statistics = build_statistics(chain_count, draw_count, acceptance_rate=acceptance_rate)
        return SamplerOutput(point.with_values(arrays), statistics, warmup_count, logp)


@guard_graph_construction()
def _find_structure(problem: InferenceProblem) -> LatentStructure:
    graph, partition = problem.graph, problem.provisional_partition
    require_supported_model(graph)
    if discrete := [rv for rv in partition.sampled if "float" not in rv.dtype]:
        raise UnsupportedModelError(f"{format_names(discrete)} is discrete")
    structure = find_latent_structure(graph, partition.barren_variables)
    if problem.is_route_requested and not structure.predictors:
        structure = find_latent_structure(
            graph, partition.barren_variables, traces_gaussian_data=True
        )
    if not structure.predictors:
        raise ConjugacyError(
            "no non-Gaussian likelihood depends on Gaussian variables through a linear predictor"
        )
    if problem.is_route_requested:
        return structure
    if (size := graph.get_size(*structure.hyperparameters)) > MAX_HYPERPARAMETER_COUNT:
        raise CostLimitError(
            f"{size:,} scalar parameters are not latent Gaussian, above the limit of "
            f"{MAX_HYPERPARAMETER_COUNT}"
        )
    families = {get_family(graph, term).name for term in structure.other_terms}
    if problem.mixture_size or not families.isdisjoint(("Potential", "Mixture")):
        raise UnsupportedModelError("a mixture or a Potential may give the posterior several modes")
    return structure


def _choose_sampler(
    target: LatentTarget, rng: np.random.Generator, progress: Progress
) -> LatentState:
    """Update independent groups separately, unless Hamiltonian trajectories are more efficient."""
    if not (groups := find_groups(target)):
        return _run_pilot(target, rng, progress)
    grouped = GroupedTarget(target, groups)
    _check_density(grouped, rng)
    dimension = target.model.space.dimension
    sd, expected_sd = (
        np.linalg.norm(x.kernel.scale_factor[:dimension], axis=1) for x in (target, grouped)
    )
    candidates: list[LatentTarget | GroupedTarget] = []
    # Global scores far from standard normal indicate a funnel, which interpolated maps would miss.
    inverse_factor = np.linalg.inv(grouped.kernel.scale_factor)[:, dimension:]
    if np.all(np.linalg.svdvals(inverse_factor) > 1 / _MAX_GLOBAL_SCORE_SD):
        candidates.append(grouped)
    # Trajectories from a proposal far narrower than the quadrature's would only appear to mix well.
    if np.all(expected_sd < _MAX_PROPOSAL_SD_RATIO * sd):
        candidates.append(target)
    states, errors = [], []
    for candidate in candidates:
        try:
            states.append(_run_pilot(candidate, rng, progress))
        except MixingError as error:
            errors.append(error)
            continue
        if states[-1].tuning.autocorrelation_time < _MAX_UNCONTESTED_TIME:
            break
    if not states:
        raise errors[0] if errors else MixingError("the Gaussian approximation is too narrow")
    return min(states, key=lambda x: x.tuning.evaluations_per_effective_draw)


def _run_pilot(
    target: LatentTarget | GroupedTarget, rng: np.random.Generator, progress: Progress
) -> LatentState:
    if isinstance(target, LatentTarget):
        target.refine_slope_table()
    return LatentState(target, tune_kernel(target, target.kernel, rng, progress.show))


def _check_density(target: LatentTarget | GroupedTarget, rng: np.random.Generator) -> None:
    """Compare the target with PyMC's log density at two points near the mode."""
    model, kernel = target.model, target.kernel
    vectors = (kernel.centre + kernel.draw_vectors(rng, 2)) / 2
    conditional, scores = target.condition_on(vectors), rng.normal(0, 0.5, (target.size, 2))
    values, logp = conditional.compute_draws(scores, conditional.compute_logp(scores))
    point, _ = model.space.constrain(vectors[:, : model.space.dimension])
    model.check_density(point.with_values(values), logp)


def _check_cost(target: LatentTarget | GroupedTarget, tuning: Tuning) -> None:
    model = target.model
    entry_count = model.predictor.matrix.nnz + sum(x.nnz for x in model.gaussian_rows)
    budget = _COMPILE_NANOSECONDS_PER_DRAW + _NUTS_NANOSECONDS_PER_ENTRY * entry_count
    if target.cost * tuning.evaluations_per_draw > budget:
        raise CostLimitError("factoring the Gaussian approximation would take longer than NUTS")


def _check_initvals(target: LatentTarget | GroupedTarget, initvals: Any) -> None:
    """Raise `MixingError` if a fit from any of ``initvals`` reaches another mode."""
    model, graph = target.model, target.model.structure.graph
    for values in compute_initial_points(graph.original, initvals, is_transformed=False):
        point = EvaluationContext(graph, {x: np.array([values[x.name]], float) for x in graph.free})
        (vector,) = model.space.unconstrain(point)
        require_same_mode(target.fit, vector, model.compute_predictor(point))
