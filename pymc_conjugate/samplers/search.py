"""Search for all modes that carry mass, and test whether independent searches agree.

A multistart search runs on every density. The global search is far more expensive, and runs only
if the multistart search finds evidence of multimodality.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.samplers.budget import WorkBudget
from pymc_conjugate.samplers.grid import scan_axis, select_peaks
from pymc_conjugate.samplers.modes import (
    Mode,
    find_modes,
    match_modes,
    merge_modes,
)
from pymc_conjugate.samplers.smc import QuantileMap, run_tempered_smc
from pymc_conjugate.samplers.target import TargetDensity

MAX_UNCONFIRMED_MASS = 0.03
"""Searches agree if at most this fraction of the mass was found by only one of them."""
# A mode whose log mass is this far below the largest is left to the tails of a proposal.
_NEGLIGIBLE_LOG_MASS = 15.0
_MAX_SEARCHES, _MAX_RECOMBINATIONS, _SLOPE_BATCHES = 5, 8, 6
_JITTER_COUNT = 16
# Newton's method can enlarge its scale, but misses a mode that is narrower than its differences.
_INITIAL_SCALE = 1e-3
_VALLEY_FRACTIONS = np.array([0.02, 0.1, 0.3, 0.6])


@dataclass(frozen=True)
class SearchProblem[Density: TargetDensity = TargetDensity]:
    """A batched log density, a default starting point and a sampler of the prior.

    ``may_hide_modes`` marks a density that may be a sum, in which the wide terms give no evidence
    of a narrow one. Inflated prior draws are clipped to ``inflation_limits`` in absolute value.
    The adaptation of a proposal spends its estimated time from ``budget``.
    """

    density: Density
    start: np.ndarray
    draw_prior: Callable[[np.random.Generator, int], np.ndarray]
    may_hide_modes: bool = False
    inflation_limits: np.ndarray | float = np.inf
    budget: WorkBudget = field(default_factory=WorkBudget)

    @property
    def dimension(self) -> int:
        return len(self.start)

    @property
    def max_modes(self) -> int:
        """The largest number of modes for which a proposal is fitted."""
        return 400 if self.dimension <= 3 else 64

    def draw_jittered(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Starting points with the distribution of those of ``pm.sample``."""
        return self.start + rng.uniform(-1, 1, (count, self.dimension))

    def draw_overdispersed(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Prior draws, a quarter of them scaled by up to 10,000 in case of prior-data conflict."""
        x = self.draw_prior(rng, count)
        is_improper = x.min(axis=0) == x.max(axis=0)
        x = (x + is_improper * rng.normal(0, 3, x.shape)).clip(-1e100, 1e100)
        median, scaled = np.median(x, axis=0), x[: count // 4]
        factor = 10 ** rng.uniform(0, 4, (len(scaled), 1))
        # Half of them move along a single axis.
        axis = rng.integers(self.dimension, size=factor.shape)
        is_scaled = (axis == np.arange(self.dimension)) | (rng.random(factor.shape) < 0.5)
        inflated = median + (scaled - median) * np.where(is_scaled, factor, 1.0)
        scaled[:] = inflated.clip(-self.inflation_limits, self.inflation_limits)
        return x


class Consensus(NamedTuple):
    """The modes of all searches, those of each, and the fraction of mass that only one found."""

    modes: list[Mode]
    searches: list[list[Mode]]
    unconfirmed_mass: float


def drop_negligible_modes(modes: list[Mode]) -> list[Mode]:
    threshold = modes[0].log_mass - _NEGLIGIBLE_LOG_MASS
    return [mode for mode in modes if mode.log_mass > threshold]


def is_multimodal(modes: list[Mode]) -> bool:
    """Whether there are two modes with mass, or three local maxima of any density."""
    return len(drop_negligible_modes(modes)) > 1 or sum(x.has_converged for x in modes) > 2


def draw_starts(problem: SearchProblem, rng: np.random.Generator) -> np.ndarray:
    """The default start, points around it, and prior draws that are above their neighbours."""
    start, dimension = problem.start, problem.dimension
    count = 4 if problem.density.cost * dimension**2 < 3e6 else 1
    x = problem.draw_prior(rng, int(np.clip(2e7 / problem.density.cost, 16, 300)))
    peaks = select_peaks(x, problem.density(x))[: 2 * count * (4 if dimension < 4 else 1)]
    jitter = rng.uniform(-2, 2, (count // 2 + 1, dimension))
    return np.concatenate([[start], start + jitter, start - jitter, x[peaks]])


def _probe_for_modes(
    problem: SearchProblem, modes: list[Mode], rng: np.random.Generator
) -> list[Mode]:
    """Add the modes above prior and jittered draws that are outside the basins of known modes."""
    max_count = {1: 800, 2: 400}.get(problem.dimension, 100)
    x = problem.draw_overdispersed(rng, int(np.clip(4e6 / problem.density.cost, 40, max_count)))
    logp = problem.density(x)
    peaks = select_peaks(x, logp)[:16]
    jittered = problem.draw_jittered(rng, _JITTER_COUNT if problem.density.cost < 1e5 else 4)
    x, logp = np.vstack([x[peaks], jittered]), np.append(logp[peaks], problem.density(jittered))
    is_new = np.isfinite(logp) & ~_is_in_known_basin(problem, modes, x, logp)
    from_prior, from_jitter = np.split(is_new, [len(peaks)])
    starts = np.vstack([x[: len(peaks)][from_prior][:4], jittered[from_jitter]])
    return _add_modes(problem, modes, starts, scale=0.1)


def _probe_slopes(
    problem: SearchProblem, modes: list[Mode], rng: np.random.Generator
) -> list[Mode]:
    """Add the modes above draws at which the density falls toward the known modes.

    It takes two evaluations per draw, so it can use enough draws to hit a small basin.
    """
    for batch in range(_SLOPE_BATCHES):
        x = problem.draw_prior(rng, int(np.clip(1e7 / problem.density.cost, 100, 50_000)))
        widest = max(drop_negligible_modes(modes), key=lambda m: m.log_mass - m.logp)
        # The second and third batches cover where NUTS would start, and where it would sample.
        if batch == 1:
            x = problem.draw_jittered(rng, len(x))
        elif batch == 2:
            x = widest.centre + 1.5 * rng.normal(size=x.shape) @ widest.cov_factor.T
        elif batch:
            # The radius of a narrow mode's basin is proportional to its distance from a wide one.
            x = widest.centre + 10 ** rng.uniform(-1, 0.2, (len(x), 1)) * (x - np.median(x, axis=0))
        logp = problem.density(x)
        for mode in modes[:8]:
            is_falling = problem.density(x + 1e-4 * (mode.centre - x)) < logp
            x, logp = x[is_falling], logp[is_falling]
        modes = _add_modes(problem, modes, x[select_peaks(x, logp)[:8]])
    return modes


def _is_in_known_basin(
    problem: SearchProblem, modes: list[Mode], x: np.ndarray, logp: np.ndarray
) -> np.ndarray:
    """Whether a line without a valley joins each point to a nearby mode that is at least as high.

    This is the hill-valley test (Ursem 1999).
    """
    if not len(x):
        return np.zeros(0, dtype=bool)
    centre, mode_logp, cov_factor, _ = map(np.array, zip(*modes, strict=True))
    distance = np.abs(np.linalg.solve(cov_factor, (x - centre[:, None]).mT)).max(axis=1)
    nearest = np.argsort(distance, axis=0)[:3]
    probes = x + _VALLEY_FRACTIONS[:, None, None, None] * (centre[nearest] - x)
    probe_logp = problem.density(probes.reshape(-1, problem.dimension)).reshape(probes.shape[:-1])
    has_valley = (probe_logp < np.minimum(logp, mode_logp[nearest]) - 0.1).any(axis=0)
    return (~has_valley & (logp < mode_logp[nearest] + 1.0)).any(axis=0)


def _add_modes(
    problem: SearchProblem, modes: list[Mode], starts: np.ndarray, scale: float = _INITIAL_SCALE
) -> list[Mode]:
    """Merge ``modes`` with the local maxima reached from ``starts``."""
    if not len(starts):
        return modes
    new_modes = find_modes(problem.density, starts, scale, modes, problem.inflation_limits)
    # The Laplace mass of an unconverged point is meaningless, so test its log density instead.
    max_logp = max((mode.logp for mode in modes), default=-np.inf)
    return merge_modes(modes, [x for x in new_modes if x.has_converged or x.logp > max_logp + 1.0])


def search_globally(
    problem: SearchProblem, modes: list[Mode], rng: np.random.Generator, effort: int = 1
) -> list[Mode]:
    """Extend ``modes`` by tempered SMC, adaptive grids along each axis, and recombination."""
    scale = effort * np.clip(2e4 / problem.density.cost, 0.2, 1.0)
    reference = QuantileMap.fit(problem.draw_overdispersed(rng, 2000))
    if problem.dimension > 1:
        initial_count = int(scale * (6000 if problem.dimension <= 3 else 1000))
        stages = list(
            run_tempered_smc(problem.density, reference, rng, initial_count, int(300 * scale))
        )
        starts = []
        for x, logp in stages[0], stages[len(stages) // 2], stages[-1]:
            starts.append(x[select_peaks(x, logp)[: 12 * effort]])
        modes = _add_modes(problem, modes, np.concatenate(starts))

    point_count = int(scale * max(8000 / problem.dimension**2, 200))
    origin = modes[0].centre if modes else problem.start
    log_mass, unchanged_count = modes[0].log_mass if modes else -np.inf, 0
    for axis in np.tile(rng.permutation(problem.dimension), 4):
        levels = (np.arange(point_count) + rng.random()) / point_count
        grid = np.unique(QuantileMap(reference.knots[:, [axis]]).transform(levels[:, None])[0])
        x, logp = scan_axis(problem.density, origin, axis, grid, int(60_000 * scale))
        modes = _add_candidates(problem, modes, x, logp)
        unchanged_count += 1
        if modes and modes[0].log_mass > log_mass + 1.0:
            origin, log_mass, unchanged_count = modes[0].centre, modes[0].log_mass, 1
        if unchanged_count == problem.dimension:
            break
    if modes and problem.may_hide_modes:
        modes = _probe_slopes(problem, modes, rng)
    return _recombine_modes(problem, modes, rng) if modes and problem.dimension > 1 else modes


def _add_candidates(
    problem: SearchProblem, modes: list[Mode], x: np.ndarray, logp: np.ndarray
) -> list[Mode]:
    """Optimise the few highest new points, and all that are about as high as the main mode."""
    order = np.argsort(-logp)[: min(np.isfinite(logp).sum(), 2 * problem.max_modes)]
    if not len(order):
        return modes
    threshold = max([logp[order[0]], *(mode.logp for mode in modes[:1])]) - _NEGLIGIBLE_LOG_MASS
    order = order[~match_modes(modes, x[order], logp[order]).any(axis=0)]
    return _add_modes(problem, modes, x[order[: max(8, (logp[order] > threshold).sum())]])


def _recombine_modes(
    problem: SearchProblem, modes: list[Mode], rng: np.random.Generator
) -> list[Mode]:
    """Add the images of modes under sign changes, transpositions and crossover of coordinates."""
    size = problem.dimension
    first, second = np.triu_indices(size, 1)
    transpositions = np.tile(np.arange(size), (len(first), 1))
    transpositions[np.arange(len(first)), first] = second
    transpositions[np.arange(len(first)), second] = first
    signs = np.vstack([1 - 2 * np.eye(size), -np.ones(size)])
    for _ in range(_MAX_RECOMBINATIONS):
        centres = np.array([mode.centre for mode in drop_negligible_modes(modes)])
        if len(centres) > problem.max_modes:
            break
        parents = rng.integers(len(centres), size=(4 * len(centres), size))
        images = centres[:, transpositions], centres[:, None] * signs, centres[parents, range(size)]
        x = np.unique(np.concatenate([image.reshape(-1, size) for image in images]), axis=0)
        previous_log_mass = compute_log_mass(modes)
        modes = _add_candidates(problem, modes, x, problem.density(x))
        if compute_log_mass(modes) < previous_log_mass + 1e-3:
            break
    return modes


def compute_log_mass(modes: Sequence[Mode]) -> float:
    return np.logaddexp.reduce([mode.log_mass for mode in modes])


def _is_found_by(problem: SearchProblem, search: list[Mode], modes: list[Mode]) -> np.ndarray:
    """Whether ``search`` has each mode. On a plateau, optimisers stop at various points."""
    x, logp, _, _ = map(np.array, zip(*modes, strict=True))
    is_found = match_modes(search, x, logp).any(axis=0)
    is_found[~is_found] = _is_in_known_basin(problem, search, x[~is_found], logp[~is_found])
    return is_found


def replicate_search(
    problem: SearchProblem, modes: list[Mode], rng: np.random.Generator, starts: np.ndarray
) -> Consensus:
    """Check ``modes`` with independent searches, of increasing effort until they agree.

    Every search is given the modes that ``starts`` lead to. Mass that only one search found is
    evidence of mass that none did (Good 1953).
    """
    shared = _add_modes(problem, [], starts)
    modes = merge_modes(modes, shared)
    if not is_multimodal(modes):
        modes = _probe_for_modes(problem, modes, rng)
    if problem.may_hide_modes and not is_multimodal(modes):
        modes = _probe_slopes(problem, modes, rng)
    if not is_multimodal(modes):
        return Consensus(modes, [modes], 0.0)
    searches = [modes]
    for effort in range(1, _MAX_SEARCHES):
        initial = _add_modes(problem, shared, draw_starts(problem, rng), scale=0.1)
        if not (result := search_globally(problem, initial, rng, effort)):
            continue
        searches.append(result)
        modes = merge_modes(modes, result)
        main_modes = drop_negligible_modes(modes)
        counts = sum(_is_found_by(problem, search, main_modes) for search in searches)
        masses = scipy.special.softmax([mode.log_mass for mode in main_modes])
        if (unconfirmed_mass := masses @ (counts < 2)) <= MAX_UNCONFIRMED_MASS:
            return Consensus(modes, searches, float(unconfirmed_mass))
    return Consensus(modes, searches, 1.0)
