"""Confirm that a pilot run covers all modes, by searches that are independent of it."""

from itertools import permutations

import numpy as np

from pymc_conjugate.errors import MixingError
from pymc_conjugate.samplers.adaptation import ProposalAdaptation, adapt_proposal
from pymc_conjugate.samplers.modes import compare_modes
from pymc_conjugate.samplers.search import (
    MAX_UNCONFIRMED_MASS,
    compute_log_mass,
    drop_negligible_modes,
    replicate_search,
)
from pymc_conjugate.samplers.target import TargetDensity

_MAX_COVERED_LOG_RATIO = np.log(100.0)


def confirm_pilot[Density: TargetDensity](
    pilot: ProposalAdaptation[Density],
    rng: np.random.Generator,
    starts: np.ndarray | None = None,
    chain_count: int = 1,
) -> list[ProposalAdaptation[Density]]:
    """Repeat the search for modes with ``rng``, and from the rows of ``starts``.

    If the searches agree, the result is one pilot that covers all modes. Otherwise it is one for
    each of ``chain_count`` chains, fitted to different searches, so that R-hat detects the failure.
    A single chain cannot detect it, so ``chain_count=1`` raises `MixingError`.
    """
    problem = pilot.problem
    starts = np.zeros((0, problem.dimension)) if starts is None else starts
    consensus = replicate_search(problem, pilot.local_maxima, rng, starts)
    if consensus.unconfirmed_mass > MAX_UNCONFIRMED_MASS:
        searches = sorted(consensus.searches, key=compute_log_mass, reverse=True)
        pilots = [adapt_proposal(problem, modes, rng) for modes in searches]
        # Newton's method stops at arbitrary points of a ridge, so compare the proposals instead.
        if all(_is_covered_by(first, second) for first, second in permutations(pilots, 2)):
            return [max(pilots, key=lambda x: x.efficiency)]
        if chain_count == 1:
            raise MixingError("independent searches found different modes")
        return [pilots[i] for i in np.linspace(0, len(pilots) - 1, chain_count).round().astype(int)]
    modes = drop_negligible_modes(consensus.modes)
    if compare_modes(pilot.modes, modes).any(axis=0).all():
        return [pilot]
    return [adapt_proposal(problem, consensus.modes, rng)]


def _is_covered_by(pilot: ProposalAdaptation, other: ProposalAdaptation) -> bool:
    """Whether the proposal of ``other`` reaches nearly all the mass that ``pilot`` found."""
    sample = pilot.pooled_sample
    is_missed = sample.logp - other.proposal.logq(sample.x) > _MAX_COVERED_LOG_RATIO
    return sample.compute_weights() @ is_missed <= MAX_UNCONFIRMED_MASS
