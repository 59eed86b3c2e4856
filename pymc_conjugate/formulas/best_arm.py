"""Probability of being best and expected loss, by composite Gauss-Legendre quadrature.

For independent arms with densities ``f`` and distribution functions ``F``::

    P(i is largest)  = integral of f[i] * prod(F[j], j != i)
    E[largest - x[i]] = integral of F[i] * (1 - prod(F[j], j != i))

All arms share one set of Gauss-Legendre panels. ``F`` and ``1 - F`` are cumulative integrals from
either end, so both keep their relative accuracy without incomplete beta or gamma functions.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy
from numpy.polynomial import legendre

from pymc_conjugate.formulas.arms import ArmDensities
from pymc_conjugate.memory import require_memory

_NODE_COUNT = 16
# The largest change of a log density within a panel, and the depth below its peak that is ignored.
_MAX_LOG_DENSITY_CHANGE, _NEGLIGIBLE_LOG_RATIO = 3.0, 70.0
# Beyond this ``z`` only power tails remain, and the Jacobian would soon overflow.
_POWER_TAIL_THRESHOLD = 256.0


class BestArmResult(NamedTuple):
    """For each arm, the probability that it is best and its expected loss."""

    probability: np.ndarray
    loss: np.ndarray


@cache
def build_quadrature_rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1), and the matrix that integrates from 0 up to each node."""
    nodes, weights = legendre.leggauss(_NODE_COUNT)
    integrals = legendre.legval(nodes, legendre.legint(np.eye(_NODE_COUNT), lbnd=-1))
    integration_matrix = np.linalg.solve(legendre.legvander(nodes, _NODE_COUNT - 1).T, integrals)
    return (nodes + 1.0) / 2.0, weights / 2.0, integration_matrix / 2.0


def _build_initial_edges(arms: ArmDensities) -> np.ndarray:
    """Return dyadic edges, which similar arms share, doubling in spacing from each knot."""
    extent = max(2.0 * _NEGLIGIBLE_LOG_RATIO / np.min(arms.decay), 2.0 * _POWER_TAIL_THRESHOLD)
    min_steps = 2.0 ** np.floor(np.log2(arms.widths))
    steps = 2.0 ** np.arange(np.log2(min_steps.min()), np.log2(extent) + 1.0)
    indices = np.floor(arms.knots[..., None] / steps)
    edges = ((indices[..., None] + np.arange(-1, 3)) * steps[:, None])[
        steps >= min_steps[..., None]
    ]
    # A density can be discontinuous only at its first knot.
    is_discontinuous = np.isinf(
        arms.log_density(np.nextafter(arms.knots[:, 0], -np.inf)).diagonal()
    )
    ends = [-_POWER_TAIL_THRESHOLD, _POWER_TAIL_THRESHOLD]
    return np.unique(np.concatenate([edges.ravel(), arms.knots[is_discontinuous, 0], ends]))


def refine_edges(arms: ArmDensities) -> np.ndarray:
    """Split panels until every non-negligible density is nearly polynomial in each."""
    edges = _build_initial_edges(arms)
    for _ in range(64):
        widths = np.diff(edges)
        require_memory("comparing these arms", 8 * _NODE_COUNT, len(arms.knots), len(widths))
        left, right = (arms.log_density(edges[:-1] + x * widths) for x in (1e-3, 1.0 - 1e-3))
        mass = np.maximum(left, right) + np.log(widths)
        peak_mass = (np.minimum(left, right) + np.log(widths)).max(axis=1, keepdims=True)
        # In the tails, a small mass can contribute much of the expected loss.
        log_jacobian = arms.log_jacobian(
            np.clip(edges, -_POWER_TAIL_THRESHOLD, _POWER_TAIL_THRESHOLD)
        )
        reference_log_jacobian = arms.log_jacobian(arms.knots[:, :1])
        loss_weight = np.maximum(
            np.maximum(log_jacobian[:-1], log_jacobian[1:]) - reference_log_jacobian, 0.0
        )
        is_significant = mass + loss_weight > peak_mass - _NEGLIGIBLE_LOG_RATIO
        change = np.where(is_significant, abs(left - right), 0.0).max(axis=0)
        change = np.maximum(
            change, np.where(is_significant.any(axis=0), abs(np.diff(log_jacobian)), 0.0)
        )
        split_counts = np.ceil(np.clip(change / _MAX_LOG_DENSITY_CHANGE, 1, 8)).astype(int)
        if (split_counts == 1).all():
            break
        edge_indices = np.append(0, split_counts.cumsum())
        edges = np.unique(np.interp(np.arange(edge_indices[-1] + 1), edge_indices, edges))
    return edges


def _integrate_cumulatively(density: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return the integral up to each node, from values with axes (arm, panel, node)."""
    _, weights, integration_matrix = build_quadrature_rule()
    preceding = _compute_exclusive_cumsum((density @ weights * widths).T).T
    return np.clip(preceding[..., None] + density @ integration_matrix * widths[:, None], 0.0, 1.0)


def _compute_exclusive_cumsum(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(x[:1]), x[:-1].cumsum(axis=0)])


def _sum_other_arms(x: np.ndarray) -> np.ndarray:
    # Subtracting each term from the total would cause cancellation.
    return _compute_exclusive_cumsum(x) + _compute_exclusive_cumsum(x[::-1])[::-1]


@np.errstate(all="ignore")
def compare_independent_arms(arms: ArmDensities, highest: bool) -> BestArmResult:
    """Compare arms by quadrature. The best is the maximum if ``highest``, else the minimum."""
    nodes, weights, _ = build_quadrature_rule()
    edges = refine_edges(arms)[:: 1 if highest else -1]
    z, widths = edges[:-1, None] + np.diff(edges)[:, None] * nodes, abs(np.diff(edges))
    dz = widths[:, None] * weights
    log_density = arms.log_density(z.ravel()).reshape(-1, *z.shape)
    density = np.exp(log_density - log_density.max(axis=(1, 2), keepdims=True))
    density /= (density * dz).sum(axis=(1, 2), keepdims=True)
    cdf = _integrate_cumulatively(density, widths)
    survival = _integrate_cumulatively(density[:, ::-1, ::-1], widths[::-1])[:, ::-1, ::-1]
    log_others_cdf = _sum_other_arms(np.where(cdf < 0.5, np.log(cdf), np.log1p(-survival)))
    probability = (density * np.exp(log_others_cdf) * dz).sum(axis=(1, 2))
    if not abs(probability.sum() - 1.0) < 1e-6:
        raise ValueError(
            "the arms are too concentrated or too far apart to compare in float64: their "
            f"probabilities of being best sum to {probability.sum():.6g}"
        )

    dx = np.where(abs(z) < _POWER_TAIL_THRESHOLD, np.exp(arms.log_jacobian(z)) * dz, 0.0)
    loss = (cdf * -np.expm1(log_others_cdf) * dx).sum(axis=(1, 2))
    tails = []
    for sign, power in zip((-1.0, 1.0), arms.powers, strict=True):
        mass = (density * dz)[:, sign * z > _POWER_TAIL_THRESHOLD].sum(axis=1)
        power, x = (
            np.ravel(power),
            np.exp(arms.log_jacobian(np.array(sign * _POWER_TAIL_THRESHOLD))),
        )
        tails.append(np.where(power > 1.0, mass * x / (power - 1.0), np.inf))
    worse_tail, better_tail = tails if highest else tails[::-1]
    return BestArmResult(
        probability / probability.sum(), loss + worse_tail + _sum_other_arms(better_tail)
    )


def compare_two_arms(
    mean_difference: float, scale: float, df: float, highest: bool
) -> BestArmResult:
    """Compare two arms whose difference is Student-t, or normal if ``df`` is infinite."""
    z = np.array([1.0, -1.0]) * (mean_difference if highest else -mean_difference) / scale
    distribution = scipy.stats.t(df)
    if df <= 1.0:
        return BestArmResult(distribution.cdf(z), np.full(2, np.inf))
    standard_loss = (1.0 + z**2 / df) / (1.0 - 1.0 / df) * distribution.pdf(
        z
    ) - z * distribution.sf(z)
    return BestArmResult(distribution.cdf(z), scale * standard_loss)
