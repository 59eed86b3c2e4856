"""Fit the Gaussian sites and the hyperparameters' mode.

Newton's method finds the conditional mode, as in Rue, Martino and Chopin (2009), JRSS B 71(2).
Parallel expectation propagation then matches moments (Minka 2001, UAI 17). The fit affects only
the sampler's efficiency, so its tolerances are loose.
"""

from typing import NamedTuple

import numpy as np

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.collapsed.latent.approximation import (
    Approximation,
    Marginals,
    Sites,
)
from pymc_conjugate.collapsed.latent.model import BATCH_ELEMENTS, Hyperparameters, LatentModel
from pymc_conjugate.errors import MixingError, PrecisionError
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.rounding import CUTOFF_AMPLIFICATION
from pymc_conjugate.samplers.modes import Mode, find_modes
from pymc_conjugate.samplers.split_hmc import Kernel, fit_kernel

_MAX_ROUNDS = 40
_MIN_MATCHING_ROUNDS, MAX_MATCHING_ROUNDS = 2, 16
_DAMPING = 0.9
# Above this root mean square step, in marginal standard deviations, a line search is needed.
_MAX_MATCHING_CHANGE = 1.5
# A site's squared slope over its precision adds to the sum of squares, which must not cancel.
_MAX_SQUARED_RESIDUAL = 1e4
MAX_HALVINGS = 40
_BATCH_NANOSECONDS = 1e7


class Fit(NamedTuple):
    """An approximation, the hyperparameters' mode under it, and the marginals at that mode."""

    approximation: Approximation
    mode: Mode
    marginals: Marginals


def fit_approximation(
    model: LatentModel,
    vector: np.ndarray | None = None,
    predictor: np.ndarray | None = None,
    progress: Progress = SILENT,
    known: Fit | None = None,
) -> Fit:
    """Fit from the hyperparameters ``vector`` and a ``predictor``; by default, the prior means.

    If every row comes within one standard deviation of the fit ``known``, that is returned.
    """
    vector = model.space.start if vector is None else vector
    mode = Mode(vector, -np.inf, 0.3 * np.eye(len(vector)))
    hyperparameters = model.evaluate_hyperparameters(vector[None])
    if predictor is None:
        zeros = np.zeros((model.size, 1))
        predictor = model.predictor.evaluate(zeros, hyperparameters.scalar_factors)
    sites = expand_rows(model, predictor, 1e-3 * (1 + np.abs(predictor)), hyperparameters)
    matching_count = 0
    for round_index in range(_MAX_ROUNDS):
        progress.show("Gaussian approximation", round_index, _MAX_ROUNDS)
        if known and _is_near(known, mode.centre, predictor):
            return known
        approximation = Approximation(model, sites)
        marginals = approximation.compute_marginals(hyperparameters)
        if not np.isfinite(marginals).all():
            raise PrecisionError("the Gaussian approximation is singular to working precision")
        step = marginals.mean - predictor
        change = np.sqrt(np.mean((step / marginals.sd) ** 2))
        if not matching_count or change > _MAX_MATCHING_CHANGE:
            step_size = _choose_step_size(approximation, predictor, marginals.mean, hyperparameters)
            if step_size < 1 or (change > _MAX_MATCHING_CHANGE and not matching_count):
                predictor = predictor + step_size * step
                sites = expand_rows(model, predictor, 0.03 * marginals.sd, hyperparameters)
                continue
        if len(vector) and (matching_count or not known):
            previous, mode = mode, update_mode(Fit(approximation, mode, marginals))
            distance = np.linalg.solve(mode.cov_factor, mode.centre - previous.centre)
            change = max(change, np.linalg.norm(distance) / 2)
            hyperparameters = model.evaluate_hyperparameters(mode.centre[None])
            marginals = approximation.compute_marginals(hyperparameters)
        if matching_count >= (_MIN_MATCHING_ROUNDS if change < 0.1 else MAX_MATCHING_ROUNDS):
            progress.show("Gaussian approximation", _MAX_ROUNDS, _MAX_ROUNDS)
            return Fit(approximation, mode, marginals)
        matching_count, predictor = matching_count + 1, marginals.mean
        sites = match_moments(approximation, marginals, hyperparameters)
    raise MixingError(f"the Gaussian approximation did not converge in {_MAX_ROUNDS} rounds")


def _is_near(fit: Fit, vector: np.ndarray, predictor: np.ndarray) -> bool:
    distance = np.linalg.solve(fit.mode.cov_factor, vector - fit.mode.centre)
    is_near = np.abs(predictor - fit.marginals.mean) < fit.marginals.sd
    return bool(is_near.all() and np.all(np.abs(distance) < 1))


def _build_sites(predictor: np.ndarray, slope: np.ndarray, precision: np.ndarray) -> Sites:
    """Return sites with ``slope`` at ``predictor``, and a precision that is made positive."""
    # A steep row, such as a large count, must still be able to move its predictor far.
    max_step = np.maximum(_MAX_SQUARED_RESIDUAL / np.abs(slope), 3 * (1 + np.abs(predictor)))
    precision = np.maximum(precision, np.maximum(np.abs(slope) / max_step, 1e-200))
    if not np.isfinite(precision).all():
        raise MixingError("the likelihood is zero or undefined near the Gaussian approximation")
    return Sites(precision, predictor + slope / precision)


def _differentiate_rows(
    model: LatentModel, predictor: np.ndarray, step: np.ndarray, hyperparameters: Hyperparameters
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's slope and negative curvature, or its squared slope where it is convex."""
    stencil = predictor + step * np.array([-1.0, 0.0, 1.0])
    logp = model.compute_row_densities(stencil, hyperparameters.row_parameters)
    lower, middle, upper = logp.T[..., None]
    slope, precision = (upper - lower) / (2 * step), (2 * middle - lower - upper) / step**2
    return slope, np.where(precision > 0, precision, slope**2)


def expand_rows(
    model: LatentModel, predictor: np.ndarray, step: np.ndarray, hyperparameters: Hyperparameters
) -> Sites:
    return _build_sites(predictor, *_differentiate_rows(model, predictor, step, hyperparameters))


def match_moments(
    approximation: Approximation, marginals: Marginals, hyperparameters: Hyperparameters
) -> Sites:
    """Update every site, by a Taylor expansion where the quadrature does not resolve its row."""
    sites, (centre, sd) = approximation.sites, marginals
    _, mean, variance = approximation.integrate_rows(marginals, hyperparameters.row_parameters)
    slope = sites.compute_slope(centre) + _DAMPING * mean / variance / sd
    precision = sites.precision + _DAMPING * (1 / variance - 1) / sd**2
    if not (is_resolved := (np.abs(mean) < 1.5) & (variance > 0.1)).all():
        expansion = _differentiate_rows(approximation.model, centre, 0.03 * sd, hyperparameters)
        slope, precision = np.where(is_resolved, (slope, precision), expansion)
    return _build_sites(centre, slope, precision)


def _choose_step_size(
    approximation: Approximation,
    start: np.ndarray,
    end: np.ndarray,
    hyperparameters: Hyperparameters,
) -> float:
    """Halve the step until the sites' error is small beside the gain that they predict."""
    parameters, step_size = hyperparameters.row_parameters, 1.0
    initial = approximation.compute_residuals(start, parameters).sum()
    curvature = np.sum(approximation.sites.precision * (end - start) ** 2)
    for _ in range(MAX_HALVINGS):
        final = approximation.compute_residuals(start + step_size * (end - start), parameters).sum()
        if final - initial > -3.0 - 0.75 * curvature * step_size * (1 - step_size / 2):
            return step_size
        step_size /= 2
    raise MixingError("the likelihood is zero or undefined near the Gaussian approximation")


def compute_log_marginal(fit: Fit, vectors: np.ndarray) -> np.ndarray:
    """Return the approximate marginal log density of hyperparameter ``vectors``."""
    approximation, logp = fit.approximation, np.empty(len(vectors))
    model = approximation.model
    chunk_size = _BATCH_NANOSECONDS / (approximation.system.cost + 1)
    if model.has_row_parameters:
        chunk_size = min(chunk_size, BATCH_ELEMENTS / 3 / model.row_count)
    for rows in iterate_chunks(len(vectors), chunk_size):
        hyperparameters = model.evaluate_hyperparameters(vectors[rows])
        solution = approximation.solve(hyperparameters)
        is_accurate = solution.compute_error_amplification(floor=1.0) < CUTOFF_AMPLIFICATION
        logp[rows] = np.where(
            is_accurate, solution.compute_log_marginal(hyperparameters.logp), np.nan
        )
        if model.has_row_parameters:
            logp[rows] += approximation.compute_log_correction(
                fit.marginals, hyperparameters.row_parameters
            )
    return np.where(np.isfinite(logp), logp, -np.inf)


def update_mode(fit: Fit) -> Mode:
    centre, _, cov_factor, _ = fit.mode
    modes = find_modes(
        lambda x: compute_log_marginal(fit, centre + x @ cov_factor.T),
        np.zeros((1, len(centre))),
        scale=1.0,
    )
    if not modes:
        raise MixingError("the pilot run found no point of positive density")
    mode = modes[0]
    return mode._replace(
        centre=centre + cov_factor @ mode.centre, cov_factor=cov_factor @ mode.cov_factor
    )


def fit_proposal(fit: Fit) -> Kernel:
    """Return a kernel whose proposals follow the skewness of the approximate marginal."""
    return fit_kernel(lambda x: compute_log_marginal(fit, x), fit.mode)
