"""The exact posterior, in coordinates in which the latent variables are nearly standard normal.

Given the hyperparameters, the coordinates are the approximation's mean plus its factor's solve of
the *scores*. The density is exact for any such map. The approximation, the shifts and the
tabulated slopes affect only the acceptance rate.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.latent.approximation import Approximation, Marginals
from pymc_conjugate.collapsed.latent.fitting import Fit, fit_proposal
from pymc_conjugate.collapsed.latent.model import BATCH_ELEMENTS, CHUNK_ELEMENTS, Hyperparameters
from pymc_conjugate.errors import MixingError, PrecisionError
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.gaussian.factor import CholeskyFactor
from pymc_conjugate.gaussian.rows import NO_COORDINATE, FeatureRows, multiply_scalar_factors
from pymc_conjugate.samplers.split_hmc import PROBE_DISTANCE, calibrate_kernel

# The table's half-width in standard deviations, and its initial and largest numbers of intervals.
_TABLE_RADIUS, _MIN_INTERVAL_COUNT, _MAX_INTERVAL_COUNT = 5.5, 22, 6000
_MAX_TABLE_ELEMENTS = 1 << 23
# The table must resolve a row's log density to this depth below the maximum of its marginal.
_MAX_THIRD_DIFFERENCE, _RESOLVED_DEPTH = 1.5, 6.0
_MIN_DENSE_FRACTION = 0.2
# A row's density may be cut off by rounding only where it is this far below its maximum.
_MIN_CUTOFF_DEPTH = 12.0


class _SlopeTable:
    """The slope of each row's residual, interpolated and extrapolated linearly.

    Leapfrog steps preserve volume under any force, so single precision suffices.

    Attributes
    ----------
    is_resolved : bool
        Whether each residual is nearly quadratic over adjacent intervals near the posterior mass.
    """

    def __init__(
        self,
        approximation: Approximation,
        marginals: Marginals,
        parameters: np.ndarray,
        interval_count: int,
    ) -> None:
        mean, sd = marginals
        grid = np.linspace(-_TABLE_RADIUS, _TABLE_RADIUS, interval_count + 1)
        predictor, spacing = mean + sd * grid, sd * (grid[1] - grid[0])
        residuals = approximation.compute_residuals(predictor, parameters)
        _require_no_cutoff(residuals + approximation.sites.compute_logp(predictor))
        self.is_resolved = _is_resolved(residuals, grid)
        slopes = np.clip(np.nan_to_num(np.diff(residuals) / spacing), -1e3 / sd, 1e3 / sd)
        # Differences average the slope over an interval, which adds curvature / 24 to it.
        slopes[:, 1:-1] -= np.diff(slopes, 2) / 24
        increments = np.diff(slopes)
        self._length = increments.shape[1]
        self._origin, self._scale = predictor[:, :1] + spacing / 2, (1 / spacing).astype("float32")
        intercepts = slopes[:, :-1] - increments * np.arange(self._length)
        # One gather of a complex number reads both coefficients.
        self._lines = np.empty(increments.shape, "complex64")
        self._lines.real, self._lines.imag = intercepts, increments

    def overwrite_with_slopes(self, predictor: np.ndarray) -> None:
        for rows in iterate_chunks(len(predictor), CHUNK_ELEMENTS / predictor.shape[1]):
            position = (predictor[rows] - self._origin[rows]).astype("float32")
            position *= self._scale[rows]
            index = np.clip(position, 0, self._length - 1).astype(np.intp)
            index += self._length * np.arange(len(index))[:, None]
            lines = self._lines[rows].take(index, mode="clip")
            position *= lines.imag
            position += lines.real
            predictor[rows] = position


def _is_resolved(residuals: np.ndarray, grid: np.ndarray) -> bool:
    """Whether ``residuals``, of shape (row, point), have small third differences near the mass."""
    for rows in iterate_chunks(len(residuals), CHUNK_ELEMENTS / len(grid)):
        if (is_rough := np.abs(np.diff(residuals[rows], 3)) > _MAX_THIRD_DIFFERENCE).any():
            logp = residuals[rows] - grid**2 / 2
            has_mass = logp > logp.max(axis=1, keepdims=True) - _RESOLVED_DEPTH
            if np.any(is_rough & (has_mass[:, 1:-2] | has_mass[:, 2:-1])):
                return False
    return True


def _require_no_cutoff(logp: np.ndarray) -> None:
    """Raise if a row's log density on a grid drops from a large value to -inf."""
    is_finite = np.isfinite(logp)
    is_large = logp > logp.max(axis=1, keepdims=True) - _MIN_CUTOFF_DEPTH
    if np.any(is_large[:, 1:] & ~is_finite[:, :-1] | is_large[:, :-1] & ~is_finite[:, 1:]):
        raise PrecisionError("the likelihood is zero or undefined close to the posterior mass")


class _LinearMap:
    """`FeatureRows` with its transpose. BLAS multiplies the columns that are mostly nonzero."""

    def __init__(self, rows: FeatureRows, size: int) -> None:
        matrix = rows.matrix
        counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
        is_dense = counts > _MIN_DENSE_FRACTION * matrix.shape[0]
        dense, sparse = np.flatnonzero(is_dense), np.flatnonzero(~is_dense & (counts > 0))
        self._dense, self._sparse = matrix[:, dense].toarray(), matrix[:, sparse]
        self._transposed = self._sparse.T
        used = np.concatenate([dense, sparse])
        self.factor_indices = rows.factor_indices[used]
        self._node = np.where(rows.coordinate[used] == NO_COORDINATE, size, rows.coordinate[used])
        self._scatter = csr_array(build_scatter_matrix(self._node, size + 1))[:size]

    def apply(self, nodes: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Map coordinates followed by a row of ones to the rows."""
        features, count = nodes.take(self._node, axis=0) * coefficients, self._dense.shape[1]
        if not self._sparse.nnz:
            return self._dense @ features
        result = self._sparse @ features[count:]
        if count:  # Adding in place saves a pass over the rows.
            gemm = scipy.linalg.blas.dgemm
            result = gemm(1.0, features[:count].T, self._dense.T, 1.0, result.T, overwrite_c=True).T
        return result

    def apply_transpose(self, cotangent: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        features = np.concatenate([self._dense.T @ cotangent, self._transposed @ cotangent])
        return self._scatter @ (features * coefficients)


class LatentTarget:
    """A `samplers.split_hmc.Target` for the exact posterior of a model.

    ``kernel`` is fitted to an approximation of the hyperparameters' marginal density.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit, self.model = fit, fit.approximation.model
        model = self.model
        self.size, self.kernel = model.size, fit_proposal(fit)
        self.predictor_map = _LinearMap(model.predictor, model.size)
        empty = csr_array((0, model.predictor.matrix.shape[1]))
        gaussian_rows = scipy.sparse.vstack([empty, *model.gaussian_rows], format="csr")
        self.residual_map = _LinearMap(model.predictor._replace(matrix=gaussian_rows), model.size)
        if model.has_row_parameters:
            self.kernel, _ = calibrate_kernel(self.kernel, lambda x: (self._estimate_logp(x), None))
        parameters = model.evaluate_hyperparameters(fit.mode.centre[None]).row_parameters
        probes, table_sd = self.kernel.compute_probes(), fit.marginals.sd
        # Axes: total or tabulated, coordinate, probe.
        self._shifts = np.zeros((2, model.size, len(probes)))
        for index, probe in enumerate(probes):
            self._shifts[..., index], (mean, sd) = self._estimate_shifts(probe, parameters)
            table_sd = np.fmax(table_sd, np.hypot(sd, (mean - fit.marginals.mean) / PROBE_DISTANCE))
        np.nan_to_num(self._shifts, copy=False, posinf=0.0, neginf=0.0)
        table_marginals = Marginals(fit.marginals.mean, table_sd)
        self._build_table = partial(_SlopeTable, fit.approximation, table_marginals, parameters)
        self.slope_table = self._build_table(_MIN_INTERVAL_COUNT)

    def refine_slope_table(self) -> None:
        """Halve the table's spacing until it resolves every row, or raise `MixingError`.

        A coarse table spreads a steep slope, as under separation with a vague prior, over a region
        that has mass. Trajectories then avoid that region, and no diagnostic detects it.
        """
        count = _MIN_INTERVAL_COUNT
        while not self.slope_table.is_resolved:
            count *= 2
            if count > min(_MAX_INTERVAL_COUNT, _MAX_TABLE_ELEMENTS / self.model.row_count):
                raise MixingError("the likelihood is too steep for the width of the posterior")
            self.slope_table = self._build_table(count)

    def _estimate_logp(self, vectors: np.ndarray) -> np.ndarray:
        """Return a marginal log density in which the effects may follow the row parameters.

        The sites hold the effects fixed, which makes that of `fit_proposal` too narrow. This one
        adds the covariances between the rows' residuals, to first order in each.
        """
        approximation, sd, logp = self.fit.approximation, self.fit.marginals.sd, []
        for chunk in iterate_chunks(len(vectors), BATCH_ELEMENTS / 8 / len(sd)):
            conditional = self.condition_on(vectors[chunk], is_shifted=False)
            scores = np.zeros((self.size, chunk.stop - chunk.start))
            predictor, _ = conditional.compute_rows(scores)
            parameters = conditional.hyperparameters.row_parameters
            log_ratio, mean, _ = approximation.integrate_rows(Marginals(predictor, sd), parameters)
            log_ratio -= approximation.compute_residuals(predictor, parameters) + mean**2 / 2
            shift = conditional.pull_back(mean / sd)
            logp.append(conditional.compute_logp(scores) + log_ratio.sum(0) + (shift**2).sum(0) / 2)
        return np.concatenate(logp)

    def _estimate_shifts(
        self, vector: np.ndarray, tabulated_parameters: np.ndarray
    ) -> tuple[np.ndarray, Marginals]:
        """Return the scores' mean at ``vector``, with its own and the tabulated row parameters."""
        approximation = self.fit.approximation
        conditional = self.condition_on(vector[None], is_shifted=False)
        marginals = approximation.compute_marginals(conditional.hyperparameters)
        parameter_sets = [conditional.hyperparameters.row_parameters, tabulated_parameters]
        shifts = []
        for parameters in parameter_sets[: 1 + self.model.has_row_parameters]:
            _, mean, _ = approximation.integrate_rows(marginals, parameters)
            shifts.append(conditional.pull_back(mean / marginals.sd)[:, 0])
        return np.array(shifts), marginals

    @property
    def cost(self) -> float:
        """The estimated nanoseconds of one density or force, per chain."""
        model = self.model
        entry_count = model.predictor.matrix.nnz + sum(x.nnz for x in model.gaussian_rows)
        row_cost = 15.0 * model.row_count + 30.0 * model.size + 0.5 * entry_count
        return row_cost + self.fit.approximation.system.cost / 3

    def condition_on(self, vectors: np.ndarray, *, is_shifted: bool = True) -> LatentConditional:
        hyperparameters = self.model.evaluate_hyperparameters(vectors)
        shifts = np.zeros((2, 1, 1))
        if is_shifted:
            shifts = self._shifts @ self.kernel.compute_probe_weights(vectors)
        return LatentConditional(
            self,
            hyperparameters,
            self.fit.approximation.solve(hyperparameters).factor,
            *(
                np.asarray(
                    multiply_scalar_factors(hyperparameters.scalar_factors, x.factor_indices)
                )
                for x in (self.predictor_map, self.residual_map)
            ),
            *shifts,
        )


@dataclass(frozen=True, eq=False)
class LatentConditional:
    """The target at one hyperparameter vector per chain. Scores have shape (coordinate, chain).

    Attributes
    ----------
    shift : ndarray
        It is added to the scores, so that their mean depends little on the hyperparameters.
    tabulated_shift : ndarray
        The part of ``shift`` that the tabulated slopes reproduce.
    """

    target: LatentTarget
    hyperparameters: Hyperparameters
    factor: CholeskyFactor
    predictor_coefficients: np.ndarray
    residual_coefficients: np.ndarray
    shift: np.ndarray
    tabulated_shift: np.ndarray

    @property
    def log_normalizer(self) -> np.ndarray:
        """The part of the log density that does not depend on the scores."""
        return self.hyperparameters.logp - np.asarray(self.factor.half_log_det)

    def _compute_nodes(self, scores: np.ndarray) -> np.ndarray:
        coordinates = self.factor.unwhiten((scores + self.shift)[:, None])
        return self.factor.append_constants(coordinates)[:, 0]

    def pull_back(self, slopes: np.ndarray) -> np.ndarray:
        """Convert a gradient in the predictor to one in the scores."""
        gradient = self.target.predictor_map.apply_transpose(slopes, self.predictor_coefficients)
        return self.factor.solve_transposed(gradient[:, None])[:, 0]

    def compute_rows(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictor, and the whitened residuals of the Gaussian terms."""
        target, nodes = self.target, self._compute_nodes(scores)
        predictor = target.predictor_map.apply(nodes, self.predictor_coefficients)
        return predictor, target.residual_map.apply(nodes, self.residual_coefficients)

    def compute_logp(self, scores: np.ndarray) -> np.ndarray:
        target, (predictor, residuals) = self.target, self.compute_rows(scores)
        logp = (
            target.model.compute_log_likelihood(predictor, self.hyperparameters.row_parameters)
            + self.log_normalizer
            - np.einsum("ij,ij->j", residuals, residuals) / 2
        )
        return np.where(np.isfinite(logp), logp, -np.inf)

    def compute_force(self, scores: np.ndarray) -> np.ndarray:
        target = self.target
        values = target.predictor_map.apply(
            self._compute_nodes(scores), self.predictor_coefficients
        )
        target.slope_table.overwrite_with_slopes(values)
        return self.pull_back(values) - self.tabulated_shift

    def merge(self, mask: np.ndarray, other: Any) -> LatentConditional:
        pairs = zip(other.hyperparameters, self.hyperparameters, strict=True)
        return LatentConditional(
            self.target,
            Hyperparameters(*(np.where(mask, *pair) for pair in pairs)),
            self.factor.merge(mask, other.factor),
            np.where(mask, other.predictor_coefficients, self.predictor_coefficients),
            np.where(mask, other.residual_coefficients, self.residual_coefficients),
            np.where(mask, other.shift, self.shift),
            np.where(mask, other.tabulated_shift, self.tabulated_shift),
        )

    def compute_values(self, scores: np.ndarray) -> dict[Variable, np.ndarray]:
        """Return the latent variables, with the chain axis first."""
        coordinates = self._compute_nodes(scores)[:-1]
        return self.target.model.compute_values(coordinates, self.hyperparameters.scalar_factors)

    def remove_jacobians(self, logp: np.ndarray) -> np.ndarray:
        """Convert the result of `compute_logp` to the log density of the model's own variables."""
        return logp + np.asarray(self.factor.half_log_det) - self.hyperparameters.log_jacobian

    def compute_draws(
        self, scores: np.ndarray, logp: np.ndarray
    ) -> tuple[dict[Variable, np.ndarray], np.ndarray]:
        """Return the results of `compute_values` and `remove_jacobians`."""
        return self.compute_values(scores), self.remove_jacobians(logp)
