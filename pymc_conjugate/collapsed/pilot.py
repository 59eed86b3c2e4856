"""The pilot run of a model: fit an independence proposal to its collapsed density."""

import math
from contextlib import nullcontext
from itertools import compress

import numpy as np

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.label_switching import is_label_switching, list_mode_values
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import CostLimitError, InferenceError, MixingError, UnsupportedModelError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.samplers.adaptation import ProposalAdaptation, adapt_proposal, is_mode_promising
from pymc_conjugate.samplers.modes import Mode, find_preconditioned_modes
from pymc_conjugate.samplers.search import (
    MAX_UNCONFIRMED_MASS,
    SearchProblem,
    draw_starts,
    drop_negligible_modes,
    is_multimodal,
    search_globally,
)

MAX_PROPOSAL_DIMENSIONS = 30
"""The default limit on the number of sampled scalar parameters."""
# Up to this dimension, the global search is likely to settle a posterior that NUTS cannot sample.
_MAX_SEARCHABLE_DIMENSIONS = 6
# From a prior draw.
_NEWTON_STEP_COUNT = 30
# Irregular spacing, so that the points do not coincide with periodic modes.
_SEGMENT_FRACTIONS = (np.arange(1, 9) * 0.618034) % 1
# The drop in log density that separates two modes.
_MIN_BARRIER = 0.5

type Pilot = ProposalAdaptation[CollapsedDensity]
type ChainInitvals = tuple[dict[str, np.ndarray], ...]


class PilotError(MixingError):
    """A pilot run or a warm-up failed. ``initvals`` holds starting values for another sampler."""

    def __init__(self, reason: str, initvals: ChainInitvals) -> None:
        super().__init__(reason)
        self.initvals = initvals


def fit_pilot(
    partition: ModelPartition,
    progress: Progress = SILENT,
    max_dimension: float = MAX_PROPOSAL_DIMENSIONS,
    rejects_label_switching: bool = False,
) -> Pilot:
    """`run_pilot` on the sampled variables, which must be continuous."""
    return run_pilot(
        build_pilot_density(partition, progress, max_dimension), rejects_label_switching
    )


def build_pilot_density(
    partition: ModelPartition, progress: Progress, max_dimension: float
) -> CollapsedDensity:
    """The density of the sampled variables, if they are continuous and few enough."""
    if discrete := [rv for rv in partition.sampled if "float" not in rv.dtype]:
        raise UnsupportedModelError(f"{format_names(discrete)} is discrete")
    if (size := partition.graph.get_size(*partition.sampled)) > max_dimension:
        raise CostLimitError(
            f"{size:,} scalar parameters have no closed form, above the limit of {max_dimension:g} "
            "for independent proposals"
        )
    return CollapsedDensity(partition, progress)


def run_pilot(density: CollapsedDensity, rejects_label_switching: bool = False) -> Pilot:
    """Fit a proposal, or raise an `InferenceError`. A fixed seed gives a model one plan.

    With ``rejects_label_switching``, modes that are permutations of each other raise `PilotError`.
    The run spends from ``density.budget``, whose limit is removed if it succeeds.
    """
    rng, problem = np.random.default_rng(0), _make_search_problem(density)
    modes = _run_multistart(density, draw_starts(problem, rng), rng)
    if not modes:
        raise MixingError("the pilot run found no point of positive density")
    for is_global in False, True:
        if is_global and is_multimodal(modes):
            is_searchable = problem.dimension <= _MAX_SEARCHABLE_DIMENSIONS
            try:
                with density.budget.extend_temporarily() if is_searchable else nullcontext():
                    modes = search_globally(problem, modes, rng)
            except CostLimitError as error:
                raise PilotError(error.reason, select_initvals(density, modes)) from error
        main_modes = drop_negligible_modes(modes)
        if rejects_label_switching and is_label_switching(density.space, main_modes):
            initvals = list_mode_values(density.space, main_modes)
            raise PilotError("the mixture's posterior has label switching", initvals)
    try:
        pilot = adapt_proposal(problem, modes, rng)
    except InferenceError as error:
        raise PilotError(error.reason, select_initvals(density, modes)) from error
    density.budget.limit = density.budget.extended_limit = math.inf
    return pilot


def _run_multistart(
    density: CollapsedDensity, starts: np.ndarray, rng: np.random.Generator
) -> list[Mode]:
    """Extend a budget that ``starts`` may exhaust, if the best one leads to a Gaussian mode."""
    evaluation_count = _NEWTON_STEP_COUNT * len(starts) * (starts.shape[1] + 3) ** 2 / 2
    is_promising = False
    if evaluation_count * density.cost > density.budget.remaining:
        best = np.argmax(density(starts))
        for mode in find_preconditioned_modes(density, starts[[best]]):
            starts[best], is_promising = mode.centre, is_mode_promising(density, mode, rng)
    with density.budget.extend_temporarily() if is_promising else nullcontext():
        return find_preconditioned_modes(density, starts, density.space.safe_limits)


def _drop_connected_modes(density: CollapsedDensity, modes: list[Mode]) -> list[Mode]:
    """Drop each mode from which the log density is nearly concave on the segment to the first.

    Newton's method stops at different points near a kink, such as that of a Laplace prior.
    """
    first, *others = modes
    # The pilot run has ended, and may have exhausted its budget.
    density.budget.limit = math.inf
    steps = np.array([mode.centre for mode in others]) - first.centre
    points = first.centre + _SEGMENT_FRACTIONS[:, None] * steps[:, None]
    logp = density(points.reshape(-1, len(first.centre))).reshape(len(others), -1)
    chords = first.logp + np.outer([mode.logp - first.logp for mode in others], _SEGMENT_FRACTIONS)
    return [first, *compress(others, np.any(logp < chords - _MIN_BARRIER, axis=1))]


def select_initvals(density: CollapsedDensity, modes: list[Mode]) -> ChainInitvals:
    """Values at the modes with mass, for another sampler's chains. Empty if there is one mode."""
    modes = [mode for mode in modes if mode.has_converged]
    if modes and is_multimodal(modes):
        modes = _drop_connected_modes(density, modes)
    if not modes or not is_multimodal(modes):
        return ()
    threshold = modes[0].log_mass + np.log(MAX_UNCONFIRMED_MASS)
    centres = np.array([mode.centre for mode in modes if mode.log_mass > threshold])
    point, _ = density.space.constrain(centres)
    values, random = dict(point.values), Random(np.random.default_rng(0))
    # A chain could leave its mode before the integrated variables reached their conditional one.
    for block in density.partition.blocks:
        if block.parents and block.variables:
            values |= block.condition_on(point).draw(random, len(point))
    initvals = tuple({rv.name: x[index] for rv, x in values.items()} for index in range(len(point)))
    # Chains that all started at one mode could not show that the search missed another.
    return initvals if len(initvals) > 1 else (*initvals, {})


def _make_search_problem(density: CollapsedDensity) -> SearchProblem[CollapsedDensity]:
    partition, space = density.partition, density.space
    families = {get_family(partition.graph, term).name for term in partition.remaining_terms}
    may_hide_modes = not families.isdisjoint(("Potential", "Mixture"))
    return SearchProblem(
        density, space.start, density.draw_prior, may_hide_modes, space.safe_limits, density.budget
    )
