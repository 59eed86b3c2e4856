"""Construct proposals from modes or from weighted draws.

A mixture is fitted by weighted expectation-maximisation (Cappé, Douc, Guillin, Marin and Robert
2008). Each component has a wide, heavy-tailed companion that bounds the importance weights: a
defensive mixture (Hesterberg 1995). Draws of zero variance raise ``np.linalg.LinAlgError``.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.samplers.modes import Mode
from pymc_conjugate.samplers.proposal import (
    PiecewiseLinearTransform,
    Proposal,
    StudentComponent,
    invert_transforms,
    solve_lower,
)
from pymc_conjugate.samplers.weights import compute_capped_ratio, compute_effective_size

_BASE_KNOTS = np.array([-2.3, -1.2, 0.0, 1.2, 2.3])
_DEFENSIVE_WEIGHT, _DEFENSIVE_SCALE, _DEFENSIVE_DF = 0.05, 2.0, 2.0
# A tail gets a component if its mass times the excess of the density ratio is above the minimum.
_MAX_COVERED_RATIO, _MIN_TAIL_EXCESS, _MAX_TAIL_COMPONENTS = 3.0, 0.01, 8
_EM_ITERATIONS = 12


class GaussianComponent(NamedTuple):
    """An unnormalised mixture weight, a mean and a covariance matrix."""

    weight: float
    centre: np.ndarray
    cov: np.ndarray


def build_defensive_mixture(
    components: Iterable[GaussianComponent],
    axis_transforms: Sequence[PiecewiseLinearTransform] = (),
) -> Proposal:
    """Replace each component by a nearly normal Student-t and a defensive one, in that order."""
    students = []
    for weight, centre, cov in components:
        factor = factor_covariance(cov)
        students += [
            StudentComponent(
                weight * (1 - _DEFENSIVE_WEIGHT), centre, factor, 8.0 + 2 * len(centre)
            ),
            StudentComponent(
                weight * _DEFENSIVE_WEIGHT, centre, _DEFENSIVE_SCALE * factor, _DEFENSIVE_DF
            ),
        ]
    return Proposal(tuple(students), tuple(axis_transforms))


def compute_component_logp(mixture: Proposal, x: np.ndarray) -> np.ndarray:
    """Weighted log densities of a defensive mixture's main components, as (component, row)."""
    return np.array([student.compute_weighted_logp(x) for student in mixture.components[::2]])


def build_laplace_proposal(modes: list[Mode], weights: np.ndarray, inflation: float) -> Proposal:
    """A defensive mixture at ``modes``, with their covariances multiplied by ``inflation``."""
    return build_defensive_mixture(
        GaussianComponent(weight, mode.centre, inflation * mode.cov_factor @ mode.cov_factor.T)
        for weight, mode in zip(weights, modes, strict=True)
    )


def build_overdispersed_proposal(proposal: Proposal) -> Proposal:
    """Widen the largest component along one axis at a time.

    This reaches long tails of low density, such as that of a log scale that may be near zero.
    """
    _, centre, factor, _ = max(proposal.components, key=lambda component: component.weight)
    axis_scales = np.diag(np.linalg.norm(factor, axis=1))
    components = (
        StudentComponent(
            1.0, centre, factor_gram(np.vstack([factor.T, multiplier * row])), 4.0 + len(centre)
        )
        for multiplier in ((5.0, 40.0) if len(centre) < 8 else (5.0,))
        for row in axis_scales
    )
    return Proposal(tuple(components), proposal.axis_transforms)


def fit_proposal(
    x: np.ndarray, weights: np.ndarray, basins: np.ndarray, max_components: int
) -> Proposal:
    """Fit up to ``max_components`` to the draws of each basin of attraction.

    ``x`` has shape (draw, dimension), and ``basins`` holds an integer label for each draw.
    """
    labels = np.unique(basins[weights > 0])
    is_unimodal = np.bincount(basins, weights).max() > 0.99 * weights.sum()
    transforms = _fit_axis_transforms(x, weights) if is_unimodal else ()
    x, components = invert_transforms(x, transforms), list[GaussianComponent]()
    for label in labels:
        mask = (basins == label) & (weights > 0)
        basin_weights = weights[mask] / weights[mask].max()
        if compute_effective_size(basin_weights) > x.shape[1] + 2:
            mass = max(weights[mask].sum() / weights.sum(), min(0.02, 0.2 / len(labels)))
            mixture = _fit_gaussian_mixture(x[mask], basin_weights, max_components)
            components += [part._replace(weight=mass * part.weight) for part in mixture]
    return build_defensive_mixture(
        components or [GaussianComponent(1.0, *compute_moments(x, weights))], transforms
    )


def add_tail_components(
    proposal: Proposal, x: np.ndarray, weights: np.ndarray, logp: np.ndarray
) -> Proposal:
    """Add components where ``proposal`` is far below the normalised target density ``logp``.

    Maximum likelihood neglects a tail of little mass, in which a chain then rejects many proposals.
    """
    base_values, dimension = invert_transforms(x, proposal.axis_transforms), x.shape[1]
    ratio = compute_capped_ratio(logp - proposal.logq(x))
    excess = weights * np.maximum(ratio - _MAX_COVERED_RATIO, 0.0)
    centre, cov = compute_moments(base_values, weights)
    if not np.all(np.diag(cov) > 0):
        raise np.linalg.LinAlgError("the weighted draws have zero variance")
    scores = (base_values - centre) / np.sqrt(np.diag(cov))
    # Each axis has two tails, and a draw belongs to the one in which it is most extreme.
    tails = np.argmax(np.hstack([scores, -scores]), axis=1)
    tail_excess, components = np.bincount(tails, excess), list(proposal.components)
    for tail in np.argsort(-tail_excess)[:_MAX_TAIL_COMPONENTS]:
        if tail_excess[tail] > _MIN_TAIL_EXCESS:
            mask = (tails == tail) & (excess > 0)
            tail_weights = weights[mask] * np.log(ratio[mask] / _MAX_COVERED_RATIO)
            tail_centre, tail_cov = compute_moments(base_values[mask], tail_weights)
            effective_size = compute_effective_size(tail_weights)
            shrinkage = 1 - effective_size / (effective_size + dimension)
            factor = factor_covariance(tail_cov + shrinkage * cov)
            weight = max(2 * weights[mask].sum(), 0.03)
            components.append(StudentComponent(weight, tail_centre, factor, 3.0 + dimension))
    return Proposal(tuple(components), proposal.axis_transforms)


def factor_gram(rows: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of ``rows.T @ rows``, without forming that product."""
    factor = np.linalg.qr(rows, mode="r").T
    return factor * np.sign(np.diag(factor))


def factor_covariance(cov: np.ndarray) -> np.ndarray:
    """The relative jitter changes only the proposal, which importance weights correct."""
    return np.linalg.cholesky(cov + np.diag(1e-12 * np.diag(cov)))


def compute_moments(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = weights @ x / weights.sum()
    rows = (x - centre) * np.sqrt(weights / weights.sum())[:, None]
    return centre, rows.T @ rows


def _fit_axis_transforms(
    x: np.ndarray, weights: np.ndarray
) -> tuple[PiecewiseLinearTransform, ...]:
    """Map normal quantiles to those of each axis whose marginal is clearly not normal."""
    levels = scipy.special.ndtr(_BASE_KNOTS)
    quantiles = np.quantile(x, levels, axis=0, weights=weights, method="inverted_cdf")
    transforms, sampling_error = [], 4.0 / np.sqrt(compute_effective_size(weights))
    for axis, knots in enumerate(quantiles.T):
        slopes = np.diff(knots) / np.diff(_BASE_KNOTS)
        if slopes.min() > 0 and np.log(slopes.max() / slopes.min()) > 0.3 + sampling_error:
            transforms.append(PiecewiseLinearTransform(axis, _BASE_KNOTS, knots))
    return tuple(transforms)


def _fit_gaussian_mixture(
    x: np.ndarray, weights: np.ndarray, max_components: int
) -> list[GaussianComponent]:
    """Expectation-maximisation, with each covariance shrunk toward the overall one."""
    dimension, effective_size = x.shape[1], compute_effective_size(weights)
    weights, (centre, cov) = weights / weights.sum(), compute_moments(x, weights)
    count = min(max_components, int(effective_size / (8 * dimension + dimension**2)))
    if count < 2:
        return [GaussianComponent(1.0, centre, cov)]
    # Initialise by quantiles of the axis that is most correlated with the Mahalanobis distance.
    scores = (x - centre) / np.sqrt(np.diag(cov))
    squared_distance = (solve_lower(factor_covariance(cov), (x - centre).T) ** 2).sum(axis=0)
    column = scores[:, np.argmax(np.abs((weights * squared_distance) @ scores))]
    edges = np.quantile(column, np.arange(1, count) / count, weights=weights, method="inverted_cdf")
    responsibilities = (np.searchsorted(edges, column) == np.arange(count)[:, None]) + 1e-3
    for _ in range(_EM_ITERATIONS):
        components = []
        for component_weights in responsibilities * weights:
            mean, local_cov = compute_moments(x, component_weights + 1e-300)
            mass = component_weights.sum()
            local_fraction = mass * effective_size / (mass * effective_size + dimension + 2)
            shrunk_cov = local_fraction * local_cov + (1 - local_fraction) * cov
            components.append(GaussianComponent(mass + 1e-3, mean, shrunk_cov))
        logp = compute_component_logp(build_defensive_mixture(components), x)
        responsibilities = scipy.special.softmax(logp, axis=0)
    return components
