"""Find the modes of a density that is cheap in batches and has no gradient.

SciPy's optimisers ask for one point at a time. This is Newton's method from several starts at
once, with each step's finite differences in one batch. Negative curvature is replaced by its
absolute value (Nocedal and Wright 2006, section 3.4).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_conjugate.rounding import PRECONDITIONING_AMPLIFICATION
from pymc_conjugate.samplers.target import LogDensity, TargetDensity

_DIFFERENCE_STEP, _MAX_DIFFERENCE = 0.05, 1e300
_STEP_SIZES = 2.5 ** np.arange(3.0, -7.0, -1.0)
_MAX_SCALE_GROWTH = 30.0
_MAX_ITERATIONS = 50
_MAX_PRECONDITIONING_ROUNDS = 5


class Mode(NamedTuple):
    """A local maximum. ``cov_factor @ cov_factor.T`` is the inverse of the negative Hessian."""

    centre: np.ndarray
    logp: float
    cov_factor: np.ndarray
    has_converged: bool = False

    @property
    def log_mass(self) -> float:
        """The Laplace approximation, up to a constant that depends on the dimension."""
        return self.logp + np.linalg.slogdet(self.cov_factor)[1]


def match_modes(modes: Sequence[Mode], x: np.ndarray, logp: np.ndarray) -> np.ndarray:
    """Whether each point is at each mode, with axes (mode, point).

    The log densities must match too, because a narrow mode can lie inside a wide one.
    """
    if not modes:
        return np.zeros((0, len(x)), dtype=bool)
    centre, mode_logp, cov_factor, _ = map(np.array, zip(*modes, strict=True))
    with np.errstate(over="ignore", invalid="ignore"):
        distance = np.linalg.norm(np.linalg.solve(cov_factor, (x - centre[:, None]).mT), axis=1)
    return (distance < 1.0) & (np.abs(mode_logp[:, None] - logp) < 2.0)


def compare_modes(modes: Sequence[Mode], others: Sequence[Mode]) -> np.ndarray:
    """Whether each of ``others`` duplicates each of ``modes``, with axes (mode, other)."""
    if not others:
        return np.zeros((len(modes), 0), dtype=bool)
    return match_modes(
        modes, np.array([x.centre for x in others]), np.array([x.logp for x in others])
    )


def _drop_duplicates(modes: Sequence[Mode], known: Sequence[Mode] = ()) -> list[Mode]:
    """The modes that duplicate neither a known mode nor a higher one, highest first."""
    modes = sorted(modes, key=lambda mode: -mode.logp)
    is_duplicate = compare_modes([*known, *modes], modes)
    is_kept = np.arange(len(is_duplicate)) < len(known)
    for index in range(len(modes)):
        is_kept[len(known) + index] = not is_duplicate[is_kept, index].any()
    return [mode for mode, keep in zip(modes, is_kept[len(known) :], strict=True) if keep]


def merge_modes(*groups: Sequence[Mode]) -> list[Mode]:
    """The distinct modes of all groups, in decreasing order of Laplace mass."""
    modes = _drop_duplicates([mode for group in groups for mode in group])
    return sorted(modes, key=lambda mode: -mode.log_mass)


def find_preconditioned_modes(
    density: TargetDensity, starts: np.ndarray, limits: np.ndarray | float = np.inf
) -> list[Mode]:
    """Find the modes, and precondition ``density`` at the one of largest mass.

    Rounding error can stop the optimiser early, so it resumes after each preconditioning.
    """
    modes = find_modes(density, starts, limits=limits)
    for _ in range(_MAX_PRECONDITIONING_ROUNDS):
        if (
            not modes
            or density.compute_error_amplification(modes[0].centre[None])[0]
            < PRECONDITIONING_AMPLIFICATION
        ):
            break
        density.precondition_at(modes[0].centre)
        previous, modes = modes[0], find_modes(density, np.array([x.centre for x in modes[:8]]))
        if modes and abs(modes[0].logp - previous.logp) < 1.0:
            break
    return modes


def find_modes(
    density: LogDensity,
    starts: np.ndarray,
    scale: float = 0.1,
    known: Sequence[Mode] = (),
    limits: np.ndarray | float = np.inf,
) -> list[Mode]:
    """The distinct local maxima reached from ``starts``, in decreasing order of Laplace mass.

    ``scale`` is the initial estimate of their standard deviations. Those in ``known`` are omitted.
    The density is slower beyond the absolute values ``limits``, so a step stops there first.
    """
    cov_factor = scale * np.eye(starts.shape[1])
    active = [
        Mode(x, f, cov_factor) for x, f in zip(starts, density(starts), strict=True) if f > -np.inf
    ]
    converged: list[Mode] = []
    for _ in range(_MAX_ITERATIONS):
        if not active:
            break
        updated = _drop_duplicates(_take_newton_step(density, active, limits), [*known, *converged])
        converged += [mode for mode in updated if mode.has_converged]
        active = [mode for mode in updated if not mode.has_converged]
    return sorted(converged + active, key=lambda mode: -mode.log_mass)


def _take_newton_step(
    density: LogDensity, modes: list[Mode], limits: np.ndarray | float
) -> list[Mode]:
    centre, logp, cov_factor, _ = map(np.array, zip(*modes, strict=True))
    count, dimension = centre.shape
    identity, (i, j) = np.eye(dimension), np.triu_indices(dimension, 1)
    # Differences are taken along the current estimate of the principal axes.
    # The step grows with abs(logp), so that the differences exceed its rounding error.
    step = np.maximum(_DIFFERENCE_STEP, 1e-5 * np.sqrt(np.abs(logp)))[:, None, None]
    stencil = np.concatenate([identity, -identity, identity[i] + identity[j]])
    probes = centre[:, None] + step * stencil @ cov_factor.mT
    probe_logp = density(probes.reshape(-1, dimension)).reshape(count, -1)
    differences = probe_logp - logp[:, None]
    is_at_boundary = ~(np.abs(differences) < _MAX_DIFFERENCE).all(axis=1)
    differences[is_at_boundary] = 0.0
    forward, backward, mixed = np.split(differences, [dimension, 2 * dimension], axis=1)
    curvature = -(forward + backward)[..., None] * identity
    curvature[:, j, i] = forward[:, i] + forward[:, j] - mixed
    eigenvalues, eigenvectors = np.linalg.eigh(curvature / step**2)
    scales = np.where(
        is_at_boundary[:, None], 0.1, np.maximum(np.abs(eigenvalues), _MAX_SCALE_GROWTH**-2) ** -0.5
    )
    basis_change = eigenvectors * scales[:, None]
    gradient = (forward - backward)[:, None] / (2 * step) @ basis_change
    new_factor = cov_factor @ basis_change
    trials = centre[:, None] + _STEP_SIZES[:, None] * (gradient @ new_factor.mT)
    bounds = np.where(np.abs(centre) < limits, limits, np.inf)[:, None]
    trials = trials.clip(-bounds, bounds)
    trial_logp = density(trials.reshape(-1, dimension)).reshape(count, -1)
    # On a nearly linear slope every trial can overshoot, and only the probes then show the ascent.
    trials, trial_logp = np.hstack([trials, probes]), np.hstack([trial_logp, probe_logp])
    # Where the density is rounding noise, the axes can shrink until they are linearly dependent.
    is_singular = ~np.isfinite(np.linalg.slogdet(new_factor).logabsdet)
    cov_factor = np.where(is_singular[:, None, None], cov_factor, new_factor)
    updated = []
    for k, best in enumerate(trial_logp.argmax(axis=1)):
        improvement = trial_logp[k, best] - logp[k]
        is_scaled = not is_at_boundary[k] and scales[k].min() > 0.2 and scales[k].max() < 5
        position = (
            (trials[k, best], trial_logp[k, best]) if improvement > 0 else (centre[k], logp[k])
        )
        updated.append(Mode(*position, cov_factor[k], bool(improvement < 0.02 and is_scaled)))
    return updated
