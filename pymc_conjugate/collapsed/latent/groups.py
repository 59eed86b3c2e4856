"""The exact posterior, in coordinates in which small independent groups are nearly standard normal.

The *global* coordinates are those of the factor's dense block, such as the coefficients of a
regression. Given them and the hyperparameters, the *local* coordinates may form independent groups.
Each local score then passes through a monotone map that gives it the location, scale and skewness
of its conditional posterior. The density is exact for any such map.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.latent.approximation import build_quadrature
from pymc_conjugate.collapsed.latent.model import BATCH_ELEMENTS, Hyperparameters
from pymc_conjugate.collapsed.latent.target import LatentConditional, LatentTarget
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.rows import NO_COORDINATE
from pymc_conjugate.gaussian.sparse import build_csr
from pymc_conjugate.samplers.split_hmc import calibrate_kernel

_MAX_GROUP_SIZE, _MAX_GLOBAL_COUNT = 3, 40
_QUADRATURE = build_quadrature(9)
# For a standard normal x: the mean and variance of hypot(2, x), and the skewness of
# x + c * hypot(2, x) divided by c, as c tends to 0.
_HYPOT_MEAN, _HYPOT_VARIANCE, _SKEWNESS_SLOPE = 2.218, 0.08, 1.18
_MIN_SCALE, _MAX_SCALE, _MAX_ASYMMETRY = 0.2, 3.0, 0.8
# Each global score is nearly normal, and lightens the tails of the joint Student-t proposal.
_DEGREES_PER_GLOBAL_SCORE = 3.0


class Groups(NamedTuple):
    """A partition of the local coordinates, such that no row involves two groups.

    Attributes
    ----------
    local_indices, global_indices : ndarray
        The coordinates of each kind.
    labels : ndarray
        The group of each local coordinate.
    predictor_labels, residual_labels : ndarray
        The group of each row. A row with no local coordinate has the label ``group_count``.
    """

    group_count: int
    local_indices: np.ndarray
    global_indices: np.ndarray
    labels: np.ndarray
    predictor_labels: np.ndarray
    residual_labels: np.ndarray


def find_groups(target: LatentTarget) -> Groups | None:
    """Return the connected components of the local coordinates, or None unless all are small."""
    model = target.model
    global_indices = target.fit.approximation.system.plan.dense_indices
    local_indices = np.setdiff1d(np.arange(model.size), global_indices)
    if len(global_indices) > min(len(local_indices), _MAX_GLOBAL_COUNT) or not model.size:
        return None
    matrix, coordinate, _ = model.predictor
    rows = scipy.sparse.vstack([matrix, *model.gaussian_rows], format="csr")
    node = np.where(coordinate == NO_COORDINATE, model.size, coordinate)
    nodes = build_csr(np.ones(len(node)), node, np.arange(len(node) + 1), model.size + 1)
    incidence = csr_array(abs(rows) @ nodes[:, local_indices])
    if np.diff(incidence.indptr).max() > _MAX_GROUP_SIZE:
        return None
    count, labels = scipy.sparse.csgraph.connected_components(
        incidence.T @ incidence, directed=False
    )
    if np.bincount(labels).max() > _MAX_GROUP_SIZE:
        return None
    row_labels, is_local = np.full(rows.shape[0], count), np.diff(incidence.indptr) > 0
    row_labels[is_local] = labels[incidence.indices[incidence.indptr[:-1][is_local]]]
    predictor_labels, residual_labels = np.split(row_labels, [model.row_count])
    return Groups(count, local_indices, global_indices, labels, predictor_labels, residual_labels)


class GroupedTarget:
    """A `samplers.split_hmc.Target` whose vectors are the hyperparameters, then the global scores.

    Its scores are the local ones. ``kernel`` is calibrated by quadrature over them.
    """

    def __init__(self, base: LatentTarget, groups: Groups) -> None:
        self.base, self.groups, self.fit, self.model = base, groups, base.fit, base.model
        self.size, global_count = len(groups.local_indices), len(groups.global_indices)
        self.cost = base.cost + 20.0 * self.size
        kernel, dimension = base.kernel, self.model.space.dimension
        scale_factor = np.eye(dimension + global_count)
        scale_factor[:dimension, :dimension] = kernel.scale_factor
        kernel = kernel._replace(
            centre=np.append(kernel.centre, np.zeros(global_count)),
            scale_factor=scale_factor,
            step_count=0,
            degrees_of_freedom=kernel.degrees_of_freedom + _DEGREES_PER_GLOBAL_SCORE * global_count,
        )
        self._predictor_sum, self._residual_sum, self.score_sum = (
            build_scatter_matrix(labels, groups.group_count + 1, weights)
            for labels, weights in [
                (groups.predictor_labels, self.model.counts),
                (groups.residual_labels, np.full(len(groups.residual_labels), -0.5)),
                (groups.labels, np.ones(self.size)),
            ]
        )
        self.kernel, maps = calibrate_kernel(kernel, self._integrate_groups)
        # Axes: parameter of the map, local coordinate, probe.
        self._probe_maps = np.moveaxis(maps, 0, -1).copy()

    def _integrate_groups(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the marginal log density of each vector, and its maps, by quadrature."""
        chunk_size = BATCH_ELEMENTS / (self.model.row_count * len(_QUADRATURE.nodes))
        parts = [
            self._integrate_chunk(vectors[x]) for x in iterate_chunks(len(vectors), chunk_size)
        ]
        logp, maps = map(np.concatenate, zip(*parts, strict=True))
        return logp, maps

    def _integrate_chunk(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Integrate over each local score, with the other scores of its group at 0."""
        (nodes, log_weights), labels = _QUADRATURE, self.groups.labels
        repeated = vectors.repeat(len(nodes), axis=0)
        conditional, global_scores = self._condition_base(repeated)
        order = np.argsort(labels, kind="stable")
        ranks = np.empty(self.size, int)
        ranks[order] = np.arange(self.size) - np.searchsorted(labels[order], labels[order])
        logp: np.ndarray = np.empty((self.size, len(repeated)))
        for rank in range(ranks.max() + 1):
            is_varied = ranks == rank
            scores = is_varied[:, None] * np.tile(nodes, len(vectors))
            group_logp = self.sum_by_group(conditional, self.join_scores(scores, global_scores))
            logp[is_varied] = group_logp[labels[is_varied]]
        logp = logp.reshape(self.size, len(vectors), -1)
        middle = len(nodes) // 2  # That node is 0.
        at_zero = group_logp.sum(axis=0) + conditional.log_normalizer
        logp += log_weights + nodes**2 / 2 - logp[..., middle, None]
        weights = np.exp(np.clip(np.fmax(logp, -np.inf), -600.0, 600.0))
        total = weights.sum(axis=-1)
        weights /= total[..., None]
        mean, second, third = np.moveaxis(weights @ nodes[:, None] ** np.arange(1, 4), -1, 0)
        sd = np.sqrt(np.clip(second - mean**2, _MIN_SCALE**2, _MAX_SCALE**2))
        skewness = (third - 3 * mean * second + 2 * mean**3) / sd**3
        asymmetry = np.clip(skewness / _SKEWNESS_SLOPE, -_MAX_ASYMMETRY, _MAX_ASYMMETRY)
        scale = sd / np.sqrt(1 + _HYPOT_VARIANCE * asymmetry**2)
        maps = np.array([mean - _HYPOT_MEAN * scale * asymmetry, scale, asymmetry])
        return at_zero[middle :: len(nodes)] + np.log(total).sum(axis=0), np.moveaxis(maps, -1, 0)

    def _condition_base(self, vectors: np.ndarray) -> tuple[LatentConditional, np.ndarray]:
        hyperparameters, global_scores = np.hsplit(vectors, [self.model.space.dimension])
        return self.base.condition_on(hyperparameters, is_shifted=False), global_scores.T

    def join_scores(self, local_scores: np.ndarray, global_scores: np.ndarray) -> np.ndarray:
        """Return the scores of ``base``."""
        scores = np.empty((self.base.size, local_scores.shape[1]))
        scores[self.groups.local_indices] = local_scores
        scores[self.groups.global_indices] = global_scores
        return scores

    def sum_by_group(self, conditional: LatentConditional, scores: np.ndarray) -> np.ndarray:
        """Return the log density of each group's rows, and then that of the other rows."""
        predictor, residuals = conditional.compute_rows(scores)
        self.model.overwrite_with_densities(predictor, conditional.hyperparameters.row_parameters)
        residuals *= residuals
        return self._predictor_sum @ predictor + self._residual_sum @ residuals

    def condition_on(self, vectors: np.ndarray) -> GroupedConditional:
        _, scale, asymmetry = maps = self._probe_maps @ self.kernel.compute_probe_weights(vectors)
        np.clip(scale, _MIN_SCALE, _MAX_SCALE, out=scale)
        np.clip(asymmetry, -_MAX_ASYMMETRY, _MAX_ASYMMETRY, out=asymmetry)
        return GroupedConditional(self, *self._condition_base(vectors), maps)


@dataclass(frozen=True, eq=False)
class GroupedConditional:
    """The target at one vector per chain.

    A score ``x`` maps to ``location + scale * (x + asymmetry * hypot(2, x))``, and ``maps`` stacks
    those three parameters.
    """

    target: GroupedTarget
    base: LatentConditional
    global_scores: np.ndarray
    maps: np.ndarray

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self.base.hyperparameters

    @property
    def labels(self) -> np.ndarray:
        return self.target.groups.labels

    def _apply_maps(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of ``base``, and the derivative of each map."""
        location, scale, asymmetry = self.maps
        hypot = np.sqrt(scores * scores + 4.0)
        mapped = location + scale * (scores + asymmetry * hypot)
        slopes = scale * (1.0 + asymmetry * scores / hypot)
        return self.target.join_scores(mapped, self.global_scores), slopes

    def compute_group_logp(self, scores: np.ndarray) -> np.ndarray:
        base_scores, slopes = self._apply_maps(scores)
        logp = self.target.sum_by_group(self.base, base_scores)
        logp += self.target.score_sum @ np.log(slopes, out=slopes)
        logp[-1] += self.base.log_normalizer
        logp[~np.isfinite(logp)] = -np.inf
        return logp

    def compute_logp(self, scores: np.ndarray) -> np.ndarray:
        return self.compute_group_logp(scores).sum(axis=0)

    def merge(self, mask: np.ndarray, other: Any) -> GroupedConditional:
        return GroupedConditional(
            self.target,
            self.base.merge(mask, other.base),
            np.where(mask, other.global_scores, self.global_scores),
            np.where(mask, other.maps, self.maps),
        )

    def compute_draws(
        self, scores: np.ndarray, logp: np.ndarray
    ) -> tuple[dict[Variable, np.ndarray], np.ndarray]:
        """As `LatentConditional.compute_draws`."""
        base_scores, slopes = self._apply_maps(scores)
        return self.base.compute_draws(base_scores, logp - np.log(slopes).sum(axis=0))
