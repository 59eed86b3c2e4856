"""Distinguish label switching from other multimodality of a mixture's posterior.

Gibbs chains may stay in one labelling, since each describes the same mixture. They must not stay in
one of several modes that assign the data differently (Celeux, Hurn and Robert 2000, JASA 95).
"""

import numpy as np

from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.samplers.modes import Mode

# In posterior standard deviations.
_MAX_DISTANCE = 3.0
_MAX_LOGP_DIFFERENCE = 0.1


def is_label_switching(space: UnconstrainedSpace, modes: list[Mode]) -> bool:
    """Whether there are several ``modes`` of equal height that are permutations of each other."""
    if len(modes) < 2 or np.ptp([mode.logp for mode in modes]) > _MAX_LOGP_DIFFERENCE:
        return False
    centres = _compute_sorted_values(space, np.array([mode.centre for mode in modes]))
    offsets = _compute_sorted_values(space, modes[0].centre + modes[0].cov_factor.T) - centres[0]
    return np.allclose(
        centres, centres[0], atol=_MAX_DISTANCE * np.linalg.norm(offsets, axis=0), rtol=1e-9
    )


def list_mode_values(
    space: UnconstrainedSpace, modes: list[Mode]
) -> tuple[dict[str, np.ndarray], ...]:
    """The values at each of ``modes``. Chains cycle through them, so R-hat shows the symmetry."""
    point, _ = space.constrain(np.array([mode.centre for mode in modes]))
    return tuple({rv.name: point[rv][i] for rv in space.variables} for i in range(len(modes)))


def _compute_sorted_values(space: UnconstrainedSpace, vectors: np.ndarray) -> np.ndarray:
    """The constrained values of all variables, sorted within each row of ``vectors``."""
    point, _ = space.constrain(vectors)
    return np.sort(np.hstack([point[rv].reshape(len(vectors), -1) for rv in space.variables]))
