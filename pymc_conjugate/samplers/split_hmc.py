"""Markov transitions for a few hyperparameters and many nearly standard normal scores.

The hyperparameters take autoregressive Student-t proposals at fixed scores, as in Kamatani (2018),
Bernoulli 24(4B). The scores take split Hamiltonian Monte Carlo steps: Shahbaba, Lan, Johnson and
Neal (2014), Statistics and Computing 24(3). Scores that form small independent groups take
autoregressive proposals instead. Metropolis corrects every step. All chains advance in one batch;
hyperparameters have shape (chain, dimension), and scores (coordinate, chain).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, cast, runtime_checkable

import numpy as np

from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.samplers.modes import Mode
from pymc_conjugate.samplers.proposal import PiecewiseLinearTransform, invert_transforms
from pymc_conjugate.samplers.target import LogDensity

_PROFILE_DISTANCES = 2.0 ** np.arange(6)
_MAX_PROFILE_ROOT = 4.5
PROBE_DISTANCE = 1.5
"""The spacing of wide finite differences, in posterior standard deviations."""
_MAX_INTERPOLATION_DISTANCE = 4.5
_MAX_CALIBRATION_ROUNDS, _MAX_CALIBRATED_AXES, _CALIBRATION_TOLERANCE = 4, 8, 0.4
# Some trajectories are shortened, so that a chain can leave a region of high curvature.
_SHORT_TRAJECTORY_PROBABILITY = 0.1
# Some proposals for the groups are wider, so that a score can leave a tail heavier than normal.
_WIDE_PROPOSAL_PROBABILITY, _WIDE_PROPOSAL_SD = 0.12, 2.0


class Conditional(Protocol):
    """A target at one hyperparameter vector per chain."""

    def compute_logp(self, scores: np.ndarray) -> np.ndarray:
        """The exact joint log density of the hyperparameters and ``scores``. It is never NaN."""

    def merge(self, mask: np.ndarray, other: Any) -> Self:
        """The conditional that has the chains of ``other`` where ``mask`` is true."""


class DifferentiableConditional(Conditional, Protocol):
    def compute_force(self, scores: np.ndarray) -> np.ndarray:
        """Any deterministic approximation of ``scores`` plus the gradient of `compute_logp`."""


@runtime_checkable
class GroupedConditional(Conditional, Protocol):
    """A conditional under which groups of scores are independent."""

    @property
    def labels(self) -> np.ndarray:
        """The group of each score."""

    def compute_group_logp(self, scores: np.ndarray) -> np.ndarray:
        """The summands of `compute_logp`: one for each group, and one that has no scores."""


class Target[C: Conditional](Protocol):
    """A joint distribution of hyperparameters and ``size`` scores."""

    size: int

    @property
    def cost(self) -> float:
        """The estimated nanoseconds of one density or force, per chain."""

    def condition_on(self, vectors: np.ndarray) -> C:
        """Fix the hyperparameters of each chain."""


class State[C: Conditional](NamedTuple):
    """The positions of a batch of chains, with their log densities."""

    vectors: np.ndarray
    scores: np.ndarray
    conditional: C
    logp: np.ndarray
    group_logp: np.ndarray | None = None


class Kernel(NamedTuple):
    """The parameters of the transitions.

    Attributes
    ----------
    centre, scale_factor : ndarray
        The location of the Student-t distribution, and a square root of its scale matrix.
    transforms : tuple of PiecewiseLinearTransform
        They map each axis of that distribution to the hyperparameters.
    correlation : float
        The correlation of a proposed vector with the current one. If it is negative, it also
        applies to the scores of a `GroupedConditional`.
    step_count : int
        The number of force evaluations in a trajectory, which is about a quarter of a period.
        It is 0 for a `GroupedConditional`.
    degrees_of_freedom : float
        Those of the Student-t distribution.
    """

    centre: np.ndarray
    scale_factor: np.ndarray
    transforms: tuple[PiecewiseLinearTransform, ...] = ()
    correlation: float = 0.0
    step_count: int = 2
    degrees_of_freedom: float = 7.0

    def draw_vectors(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return independent draws from the Student-t distribution."""
        degrees = self.degrees_of_freedom
        divisor = np.sqrt(rng.chisquare(degrees, (size, 1)) / degrees)
        standard = rng.standard_normal((size, len(self.centre))) / divisor
        return self.apply_transforms(self.centre + standard @ self.scale_factor.T)

    def apply_transforms(self, base_values: np.ndarray) -> np.ndarray:
        vectors = base_values.copy()
        for transform in self.transforms:
            vectors[:, transform.axis] = transform.apply(base_values[:, transform.axis])
        return vectors

    def compute_probes(self) -> np.ndarray:
        """Return the centre, then its offsets by plus and minus `PROBE_DISTANCE` on each axis."""
        axes = self.scale_factor.T
        offsets = np.vstack([np.zeros(len(axes)), axes, -axes])
        return self.apply_transforms(self.centre + PROBE_DISTANCE * offsets)

    def compute_probe_weights(self, vectors: np.ndarray) -> np.ndarray:
        """Return weights, of shape (probe, vector), that interpolate between `compute_probes`.

        The interpolant is additive over the axes, and constant far from the centre.
        """
        deviations = invert_transforms(vectors, self.transforms) - self.centre
        distances = np.linalg.solve(self.scale_factor, deviations.T)
        weights = np.clip(np.vstack([distances, -distances]), 0.0, _MAX_INTERPOLATION_DISTANCE)
        weights /= PROBE_DISTANCE
        return np.vstack([1 - weights.sum(axis=0), weights])

    def compute_log_jacobian(self, base_values: np.ndarray) -> np.ndarray:
        slopes = (x.compute_log_slope(base_values[:, x.axis]) for x in self.transforms)
        return sum(slopes, np.zeros(1))


def fit_kernel(density: LogDensity, mode: Mode) -> Kernel:
    """Return a kernel in which each axis is the signed root of the profile deviance of ``density``.

    The logarithm of a scale that may be near zero has a tail far longer than its curvature implies.
    """
    covariance, transforms = mode.cov_factor @ mode.cov_factor.T, []
    distances = np.concatenate([-_PROFILE_DISTANCES[::-1], [0.0], _PROFILE_DISTANCES])
    middle = len(_PROFILE_DISTANCES)
    for axis, sd in enumerate(np.sqrt(covariance.diagonal())):
        # The other axes follow their regression on this one, or stop following it in the tail.
        paths = np.array([distances.clip(-limit, limit) for limit in (1.0, 3.0, np.inf)])
        vectors = mode.centre + paths[..., None] * covariance[axis] / sd
        vectors[..., axis] = knots = mode.centre[axis] + sd * distances
        logp = density(vectors.reshape(paths.size, -1)).reshape(paths.shape).max(axis=0)
        roots = np.sqrt(2 * np.clip(logp[middle] - logp, 0.0, 1e4))
        sides = [np.diff(x, prepend=0.0) for x in (roots[:middle][::-1], roots[middle + 1 :])]
        # Bounded slopes keep the map increasing, and never much narrower than the curvature.
        widths = np.diff(_PROFILE_DISTANCES, prepend=0.0)
        left, right = (np.clip(x, widths / 20, 1.5 * widths).cumsum() for x in sides)
        roots = np.concatenate([-left[::-1], [0.0], right])
        is_kept = np.abs(roots) < _MAX_PROFILE_ROOT
        base_knots = mode.centre[axis] + sd * roots[is_kept]
        transforms.append(PiecewiseLinearTransform(axis, base_knots, knots[is_kept]))
    return Kernel(mode.centre, mode.cov_factor, tuple(transforms))


def calibrate_kernel[T](
    kernel: Kernel, evaluate: Callable[[np.ndarray], tuple[np.ndarray, T]]
) -> tuple[Kernel, T]:
    """Match the kernel's centre and scale to a log density, by Newton steps on a wide stencil.

    ``evaluate`` returns the log density of some vectors, and any other result. That is returned for
    the new kernel's `Kernel.compute_probes`.
    """
    identity = np.eye(len(kernel.centre))

    def probe(offsets: np.ndarray) -> tuple[np.ndarray, T]:
        base_values = kernel.centre + PROBE_DISTANCE * offsets @ kernel.scale_factor.T
        logp, result = evaluate(kernel.apply_transforms(base_values))
        return logp + kernel.compute_log_jacobian(base_values), result

    for remaining in reversed(range(_MAX_CALIBRATION_ROUNDS)):
        logp, result = probe(np.vstack([np.zeros(len(identity)), identity, -identity]))
        forward, backward = np.split(logp[1:] - logp[0], 2)
        gradient = (forward - backward) / (2 * PROBE_DISTANCE)
        curvature = -(forward + backward) / PROBE_DISTANCE**2
        error = np.hypot(gradient, curvature - 1)
        axes = np.argsort(-error)[:_MAX_CALIBRATED_AXES]
        if not (
            remaining and error[axes].sum() > _CALIBRATION_TOLERANCE and np.isfinite(error).all()
        ):
            break
        i, j = (axes[x] for x in np.triu_indices(len(axes), 1))
        precision = np.diag(curvature)
        if len(i):
            diagonals = np.sqrt(0.5) * (identity[i] + identity[j])
            sums = np.add(*np.split(probe(np.vstack([diagonals, -diagonals]))[0] - logp[0], 2))
            mixed = -sums / PROBE_DISTANCE**2 - (curvature[i] + curvature[j]) / 2
            precision[i, j] = precision[j, i] = np.where(np.isfinite(mixed), mixed, 0.0)
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        root = eigenvectors * np.clip(eigenvalues, 0.15, 10.0) ** -0.5 @ eigenvectors.T
        kernel = kernel._replace(
            centre=kernel.centre + kernel.scale_factor @ root @ root @ gradient,
            scale_factor=kernel.scale_factor @ root,
        )
    return kernel, result


def make_state[C: Conditional](
    target: Target[C], vectors: np.ndarray, scores: np.ndarray
) -> State[C]:
    conditional = target.condition_on(vectors)
    if isinstance(conditional, GroupedConditional):
        group_logp = conditional.compute_group_logp(scores)
        return State(vectors, scores, conditional, group_logp.sum(axis=0), group_logp)
    return State(vectors, scores, conditional, conditional.compute_logp(scores))


def _accept(log_ratio: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return which proposals are accepted, and their acceptance probabilities."""
    probability = np.exp(np.minimum(np.fmax(log_ratio, -np.inf), 0.0))
    return rng.random(len(probability)) < probability, probability


def update_hyperparameters[C: Conditional](
    target: Target[C], state: State[C], kernel: Kernel, rng: np.random.Generator
) -> tuple[State[C], np.ndarray]:
    """Return the next state and the acceptance probabilities."""
    chain_count, dimension = state.vectors.shape
    if not dimension:
        return state, np.ones(chain_count)
    base_values = invert_transforms(state.vectors, kernel.transforms)
    current = np.linalg.solve(kernel.scale_factor, (base_values - kernel.centre).T)
    degrees = kernel.degrees_of_freedom + dimension
    # Student-t is a scale mixture. Drawing the scale given the position makes the step reversible.
    radius = kernel.degrees_of_freedom + (current**2).sum(axis=0)
    variance = radius / rng.chisquare(degrees, chain_count)
    noise = np.sqrt((1 - kernel.correlation**2) * variance) * rng.standard_normal(current.shape)
    proposed = kernel.correlation * current + noise
    log_correction = (
        degrees / 2 * np.log((kernel.degrees_of_freedom + (proposed**2).sum(axis=0)) / radius)
    )
    proposed_values = kernel.centre + (kernel.scale_factor @ proposed).T
    log_correction += kernel.compute_log_jacobian(proposed_values)
    log_correction -= kernel.compute_log_jacobian(base_values)
    proposal = make_state(target, kernel.apply_transforms(proposed_values), state.scores)
    is_accepted, probability = _accept(proposal.logp - state.logp + log_correction, rng)
    group_logp = None
    if proposal.group_logp is not None and state.group_logp is not None:
        group_logp = np.where(is_accepted, proposal.group_logp, state.group_logp)
    return State(
        np.where(is_accepted[:, None], proposal.vectors, state.vectors),
        state.scores,
        state.conditional.merge(is_accepted, proposal.conditional),
        np.where(is_accepted, proposal.logp, state.logp),
        group_logp,
    ), probability


def _update_groups[C: Conditional](
    state: State[C], correlation: float, rng: np.random.Generator
) -> tuple[State[C], np.ndarray]:
    """Propose autoregressive normal scores, and accept or reject each group on its own."""
    conditional, current = cast(GroupedConditional, state.conditional), state.group_logp
    assert current is not None
    labels, is_wide = conditional.labels, rng.random(len(state.logp)) < _WIDE_PROPOSAL_PROBABILITY
    sd = np.where(is_wide, _WIDE_PROPOSAL_SD, 1.0)
    scores = sd * np.sqrt(1 - correlation**2) * rng.standard_normal(state.scores.shape)
    scores += correlation * state.scores
    proposed = conditional.compute_group_logp(scores)
    correction = build_scatter_matrix(labels, len(current) - 1) @ (scores**2 - state.scores**2)
    log_ratio = proposed[:-1] - current[:-1] + correction / (2 * sd**2)
    is_accepted = log_ratio + rng.standard_exponential(log_ratio.shape) > 0
    np.copyto(scores, state.scores, where=~is_accepted[labels])
    np.copyto(proposed[:-1], current[:-1], where=~is_accepted)
    return State(state.vectors, scores, state.conditional, proposed.sum(0), proposed), is_accepted


def update_scores[C: Conditional](
    state: State[C], kernel: Kernel, rng: np.random.Generator, time_scale: np.ndarray | float = 1.0
) -> tuple[State[C], np.ndarray]:
    """Return the next state and the acceptance rates, with shape (group, chain).

    Unless the conditional is a `GroupedConditional`, all scores form one group, and ``time_scale``
    multiplies each chain's step size. If it depends on the state, it is valid only as warm-up.
    """
    if state.group_logp is not None:
        return _update_groups(state, min(kernel.correlation, 0.0), rng)
    chain_count, conditional = len(state.logp), cast(DifferentiableConditional, state.conditional)
    step_size = np.pi / 2 / kernel.step_count * rng.uniform(0.85, 1.25, chain_count)
    is_short = rng.random(chain_count) < _SHORT_TRAJECTORY_PROBABILITY
    step_size *= time_scale * np.where(is_short, 10 ** rng.uniform(-1, 0, chain_count), 1.0)
    # With the scores as real parts and the momenta as imaginary ones, the exact flow is a product.
    phase = np.empty(state.scores.shape, complex)
    phase.real, phase.imag = state.scores, rng.standard_normal(phase.shape)
    initial_energy = np.einsum("ij,ij->j", phase.imag, phase.imag) / 2 - state.logp
    half_rotation = np.exp(-0.5j * step_size)
    phase *= half_rotation
    for remaining in reversed(range(kernel.step_count)):
        phase.imag += step_size * conditional.compute_force(phase.real)
        phase *= half_rotation**2 if remaining else half_rotation
    logp = state.conditional.compute_logp(phase.real)
    final_energy = np.einsum("ij,ij->j", phase.imag, phase.imag) / 2 - logp
    is_accepted, probability = _accept(initial_energy - final_energy, rng)
    scores = np.where(is_accepted, phase.real, state.scores)
    logp = np.where(is_accepted, logp, state.logp)
    return state._replace(scores=scores, logp=logp), probability[None]
