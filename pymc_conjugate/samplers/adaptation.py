"""The pilot run: adapt a proposal to a target, starting from its Laplace approximations.

Each round refits the proposal to the draws of all earlier rounds. This is adaptive multiple
importance sampling (Cornuet, Marin, Mira and Robert 2012).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from pymc_conjugate.errors import MixingError, PrecisionError
from pymc_conjugate.rounding import CUTOFF_AMPLIFICATION, MAX_AMPLIFICATION
from pymc_conjugate.samplers.fitting import (
    add_tail_components,
    build_laplace_proposal,
    build_overdispersed_proposal,
    compute_component_logp,
    fit_proposal,
)
from pymc_conjugate.samplers.modes import Mode
from pymc_conjugate.samplers.proposal import Proposal
from pymc_conjugate.samplers.search import SearchProblem, drop_negligible_modes
from pymc_conjugate.samplers.target import TargetDensity
from pymc_conjugate.samplers.thinning import estimate_thinning
from pymc_conjugate.samplers.weights import (
    ImportanceSample,
    MultipleImportanceSample,
    compute_capped_ratio,
    compute_effective_size,
)

MIN_EFFICIENCY = 0.1
"""Below this, importance weights cannot show how much mass a proposal misses."""
_MAX_ROUNDS, _MAX_COMPONENTS_PER_MODE = 10, 6
# A pilot run that has reached this efficiency rarely fails, so its budget is extended.
_PROMISING_EFFICIENCY = 0.3
# The time to fit and assess a proposal, per draw of the history and per dimension.
_FIT_NANOSECONDS, _COMPONENT_NANOSECONDS = 1000.0, 60.0
# Above this cost of the density, the time to fit a proposal is negligible.
_EXPENSIVE_NANOSECONDS, _MAX_COVERED_RATIO = 5e4, 8.0
_SINGULAR_COVARIANCE = "the pilot run's estimate of the posterior covariance is singular"


@dataclass(frozen=True, eq=False)
class ProposalAdaptation[Density: TargetDensity = TargetDensity]:
    """The state after ``round_count`` rounds of adaptation.

    Attributes
    ----------
    local_maxima : list of Mode
        All that the search found, including those of negligible mass.
    last_sample : ImportanceSample
        Draws from ``proposal``, to which it was not fitted.
    history : MultipleImportanceSample
        The draws of all rounds.
    """

    problem: SearchProblem[Density]
    local_maxima: list[Mode]
    proposal: Proposal
    last_sample: ImportanceSample
    history: MultipleImportanceSample
    round_count: int = 1

    @property
    def density(self) -> Density:
        return self.problem.density

    @cached_property
    def modes(self) -> list[Mode]:
        """The local maxima that have mass, in decreasing order of it."""
        return drop_negligible_modes(self.local_maxima)

    @cached_property
    def pooled_sample(self) -> ImportanceSample:
        """The draws of ``history`` that have weight, with a normalised ``logp``."""
        return self.history.normalize(20 * self._round_size)

    @cached_property
    def efficiency(self) -> float:
        """The lower of two estimates: one free of overfitting, and one from all the draws."""
        mean_ratio = float(self.pooled_sample.compute_weights() @ self._density_ratio)
        return min(self.last_sample.efficiency, 1.0 / mean_ratio)

    @cached_property
    def thinning(self) -> int:
        """The Metropolis steps per draw that ``proposal`` needs."""
        return estimate_thinning(self.pooled_sample, self._density_ratio).minimum

    @property
    def has_uncovered_tail(self) -> bool:
        """Whether the target is far above ``proposal`` at any draw of the history."""
        return bool(self._density_ratio.max() > _MAX_COVERED_RATIO)

    @cached_property
    def _density_ratio(self) -> np.ndarray:
        sample = self.pooled_sample
        return compute_capped_ratio(sample.logp - self.proposal.logq(sample.x))

    @property
    def _round_size(self) -> int:
        return _compute_round_size(self.problem.dimension, len(self.modes))

    def refit_proposal(self, rng: np.random.Generator) -> Self:
        """Run one more round."""
        # Tempering raises the effective size of degenerate weights (Koblents and Míguez 2015).
        sample, power, min_size = self.pooled_sample, 1.0, 4 * self.problem.dimension + 20
        weights = sample.compute_weights()
        while compute_effective_size(weights) < min_size and power > 1e-9:
            power *= 0.7
            weights = sample.compute_weights(power)
        sample, weights = sample.take(weights > 1e-12), weights[weights > 1e-12]
        basins = compute_component_logp(_build_initial_proposal(self.modes), sample.x).argmax(0)
        max_components = min(self.round_count, _MAX_COMPONENTS_PER_MODE)
        try:
            proposal = fit_proposal(sample.x, weights, basins, max_components)
            for _ in range(2):
                proposal = add_tail_components(
                    proposal, sample.x, sample.compute_weights(), sample.logp
                )
        except np.linalg.LinAlgError:
            raise MixingError(_SINGULAR_COVARIANCE) from None
        last_sample = _draw_round(self.density, proposal, rng, self._round_size)
        return replace(
            self,
            proposal=proposal,
            last_sample=last_sample,
            history=self.history.add_sample(proposal, last_sample),
            round_count=self.round_count + 1,
        )


def adapt_proposal[Density: TargetDensity](
    problem: SearchProblem[Density], local_maxima: list[Mode], rng: np.random.Generator
) -> ProposalAdaptation[Density]:
    """Adapt until the efficiency stops improving, and apply `check_proposal` to the result."""
    previous = current = _initialize_adaptation(problem, local_maxima, rng)
    while current.round_count < _MAX_ROUNDS and not _has_converged(current, previous):
        is_improving = current.efficiency > max(MIN_EFFICIENCY, 2 * previous.efficiency)
        if is_improving or current.efficiency > _PROMISING_EFFICIENCY:
            problem.budget.extend()
        nanoseconds = _FIT_NANOSECONDS + _COMPONENT_NANOSECONDS * len(current.proposal.components)
        nanoseconds *= len(current.history.x) * (problem.dimension + 2)
        # A usable proposal is kept, if another round would exhaust the budget.
        if (
            current.efficiency > _PROMISING_EFFICIENCY
            and 2 * nanoseconds > problem.budget.remaining
        ):
            break
        problem.budget.spend(nanoseconds)
        previous, current = current, current.refit_proposal(rng)
    problem.budget.extend()
    if current.efficiency <= 0.5:
        # The previous proposal is compared on the same draws.
        candidates = current, replace(previous, history=current.history)
        current = max(candidates, key=lambda candidate: candidate.efficiency)
    check_proposal(current)
    return current


def is_mode_promising(density: TargetDensity, mode: Mode, rng: np.random.Generator) -> bool:
    """Whether the Laplace approximation at ``mode`` is already an efficient proposal."""
    sample = _draw_round(density, _build_initial_proposal([mode]), rng, 200)
    return mode.has_converged and sample.efficiency > _PROMISING_EFFICIENCY


def check_proposal(adaptation: ProposalAdaptation) -> None:
    """Raise `MixingError` for an inefficient proposal, and `PrecisionError` for rounding error."""
    if adaptation.efficiency < MIN_EFFICIENCY:
        raise MixingError(
            f"independent proposals were only {adaptation.efficiency:.0%} efficient in the pilot "
            f"run, below the minimum of {MIN_EFFICIENCY:.0%}"
        )
    # Mass near the region that rounding or overflow cuts off suggests mass inside that region.
    sample = adaptation.pooled_sample
    draws = np.random.default_rng(0).choice(sample.x, 100, p=sample.compute_weights())
    extrapolated = draws + 0.2 * (draws - draws.mean(axis=0))
    at_draws, at_extrapolated = np.split(
        adaptation.density.compute_error_amplification(np.concatenate([draws, extrapolated])), 2
    )
    if np.any(at_draws > MAX_AMPLIFICATION) or np.any(at_extrapolated > CUTOFF_AMPLIFICATION):
        raise PrecisionError(
            "the posterior has mass where rounding error or overflow makes the collapsed density "
            "inaccurate"
        )


def _initialize_adaptation[Density: TargetDensity](
    problem: SearchProblem[Density], local_maxima: list[Mode], rng: np.random.Generator
) -> ProposalAdaptation[Density]:
    modes, dimension = drop_negligible_modes(local_maxima), problem.dimension
    if len(modes) > problem.max_modes:
        raise MixingError(
            f"the posterior has too many modes: {len(modes)} were found, above the limit of "
            f"{problem.max_modes}"
        )
    proposal = _build_initial_proposal(modes)
    history = MultipleImportanceSample.make_empty(dimension)
    for source, size in (
        (build_overdispersed_proposal(proposal), 200 + 70 * dimension),
        (proposal, _compute_round_size(dimension, len(modes))),
    ):
        sample = _draw_round(problem.density, source, rng, size)
        history = history.add_sample(source, sample)
    return ProposalAdaptation(problem, local_maxima, proposal, sample, history)


def _has_converged(current: ProposalAdaptation, previous: ProposalAdaptation) -> bool:
    # A tail that is still uncovered would lengthen the main run by many rounds' worth of draws.
    is_expensive = current.density.cost > _EXPENSIVE_NANOSECONDS
    if is_expensive and current.round_count < 4 and current.has_uncovered_tail:
        return False
    if current.efficiency > (0.8 if current.round_count == 1 else 0.6) and current.thinning <= 2:
        return True
    return (
        current.round_count >= 4
        and 2 * MIN_EFFICIENCY < current.efficiency < 1.1 * previous.efficiency
        and current.thinning <= 8
    )


def _build_initial_proposal(modes: list[Mode]) -> Proposal:
    if not any(mode.has_converged for mode in modes):
        # At a bound of the support, Newton's method shrinks the covariance towards zero.
        modes = [*modes, modes[0]._replace(cov_factor=np.eye(len(modes[0].centre)))]
    weights = scipy.special.softmax([mode.log_mass for mode in modes]).clip(0.2 / len(modes))
    try:
        return build_laplace_proposal(modes, weights, inflation=1.3)
    except np.linalg.LinAlgError:
        raise MixingError(_SINGULAR_COVARIANCE) from None


def _compute_round_size(dimension: int, mode_count: int) -> int:
    return 500 + 70 * dimension + (20 + 10 * dimension) * (mode_count - 1)


def _draw_round(
    density: TargetDensity, proposal: Proposal, rng: np.random.Generator, size: int
) -> ImportanceSample:
    x, logq = proposal.draw(rng, size)
    logp = density(x, "Pilot run")
    if not np.isfinite(logp).any():
        raise MixingError("the pilot run found no point of positive density")
    return ImportanceSample(x, logp, logp - logq)
