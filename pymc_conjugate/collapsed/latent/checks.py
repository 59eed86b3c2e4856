"""Refuse a model whose posterior the fitted approximation does not cover.

Chains that start from one approximation agree with each other even if they all miss a mode or a
tail, so these checks replace the diagnostics of dispersed chains.
"""

import numpy as np

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.collapsed.latent.approximation import Approximation, Sites
from pymc_conjugate.collapsed.latent.fitting import (
    MAX_HALVINGS,
    MAX_MATCHING_ROUNDS,
    Fit,
    compute_log_marginal,
    expand_rows,
    fit_approximation,
    match_moments,
    update_mode,
)
from pymc_conjugate.collapsed.latent.model import Hyperparameters, LatentModel
from pymc_conjugate.errors import MixingError, UnsupportedModelError
from pymc_conjugate.samplers.modes import find_modes
from pymc_conjugate.samplers.split_hmc import Kernel

_MIN_ROWS_PER_EFFECT = 2
_MAX_NEWTON_STEPS = 8
_PRIOR_DRAW_COUNT, _START_COUNT, _RESTART_COUNT = 64, 4, 6
# A mode whose log mass is lower by more than this is negligible.
_MAX_LOG_MASS_DEFICIT = 9.0
_CONCAVITY_GRID = np.sinh(np.linspace(-5, 5, 21))
_ROW_MODE_GRID, _REFINEMENT_COUNT = np.sinh(np.linspace(-15, 15, 21)), 4
# Both are differences of a row's log density.
_ROW_MODE_TOLERANCE, _MIN_OUTLIER_GAIN = 0.1, 2.0
_MIN_STEEP_DEFICIT = 200.0
_TAIL_DISTANCE, _MAX_TAIL_SD_RATIO = 2.5, 1.9
_SEVERAL_MODES = "the posterior may have several modes"


def require_replicated_effects(model: LatentModel) -> None:
    """Reject a dispersion parameter beside an effect for nearly every row.

    Either can then explain the same variation. The sites are fitted at one value of the dispersion,
    so the chains undersample its tail, and no diagnostic shows that.
    """
    structure, graph = model.structure, model.structure.graph
    for term in structure.predictors:
        parameters = graph.term_parents[term] & model.row_parameter_variables
        effect_count = graph.get_size(*graph.term_parents[term].intersection(structure.latents))
        if parameters and graph.get_size(term) < _MIN_ROWS_PER_EFFECT * effect_count:
            names = format_names(graph.sort_topologically(parameters))
            raise UnsupportedModelError(
                f"`{term.name}` has {graph.get_size(term):,} rows for {effect_count:,} effects, "
                f"which are then confounded with {names}"
            )


def require_proper_posterior(fit: Fit) -> None:
    """Raise `UnsupportedModelError` unless the latent variables' density is concave with a maximum.

    Under a flat prior, separated data leave a direction in which the density never falls. Newton's
    method then keeps moving some predictor, whose variance keeps growing.
    """
    model, (predictor, sd) = fit.approximation.model, fit.marginals
    hyperparameters = model.evaluate_hyperparameters(fit.mode.centre[None])
    for _ in range(_MAX_NEWTON_STEPS if _is_log_concave(fit) else 0):
        step = np.minimum(1e-3 * (1 + np.abs(predictor)), 0.03 * sd)
        sites = expand_rows(model, predictor, step, hyperparameters)
        mean, next_sd = Approximation(model, sites).compute_marginals(hyperparameters)
        change = np.abs(
            [(mean - predictor) / np.minimum(sd, 1 + np.abs(mean)), np.log(next_sd / sd)]
        )
        if change.max() < 0.01 and next_sd.max() < 1e3 * (1 + np.abs(mean).max()):
            return
        predictor, sd = mean, next_sd
    raise UnsupportedModelError("under a flat prior, the posterior may be improper")


def require_log_concave_rows(fit: Fit) -> None:
    """Raise `MixingError` unless the latent variables have one mode given the hyperparameters."""
    if not _is_log_concave(fit):
        raise MixingError(_SEVERAL_MODES)


def require_reachable_tails(fit: Fit, kernel: Kernel) -> None:
    """Raise `MixingError` if a tail of the hyperparameters needs far weaker sites.

    A group whose binary rows are all equal has an effect as wide as its prior scale. The sites keep
    it narrow, so the chains would undersample large scales, and no diagnostic would show that.
    A dispersion with few rows has the same effect, unless the groups' maps follow it.
    """
    model = fit.approximation.model
    axes = kernel.scale_factor[:, : model.space.dimension].T
    base_values = kernel.centre + _TAIL_DISTANCE * np.vstack([axes, -axes])
    vectors = kernel.apply_transforms(base_values)[:, : model.space.dimension]
    vectors = np.vstack([fit.mode.centre, vectors])
    _, _, factors, parameters = model.evaluate_hyperparameters(vectors)
    # A predictor's standard deviation changes by no more than the prior's scales do.
    for vector in vectors[_is_rescaled(factors)]:
        if not _measure_widening(fit, vector) < _MAX_TAIL_SD_RATIO:
            raise MixingError("the Gaussian approximation is too narrow at large prior scales")
    for vector in vectors[_is_rescaled(parameters)] if kernel.step_count else ():
        if not _measure_widening(fit, vector, is_dispersed=True) < _MAX_TAIL_SD_RATIO:
            raise MixingError("the Gaussian approximation is too narrow at large dispersions")


def _is_rescaled(values: np.ndarray) -> np.ndarray:
    """Whether each column differs from the first by `_MAX_TAIL_SD_RATIO` in some element."""
    return np.any(np.abs(np.log(np.abs(values / values[:, :1]))) > np.log(_MAX_TAIL_SD_RATIO), 0)


def _measure_widening(fit: Fit, vector: np.ndarray, *, is_dispersed: bool = False) -> float:
    """Return the factor by which matching moments at ``vector`` widens a tenth of the rows.

    Only rows that the prior at ``vector`` widens are counted, since a scale may affect few rows.
    With ``is_dispersed``, the row parameters differ from the fit's, and any one row counts.
    """
    approximation = fit.approximation
    hyperparameters = approximation.model.evaluate_hyperparameters(vector[None])
    initial = marginals = approximation.compute_marginals(hyperparameters)
    is_wider = is_dispersed | (initial.sd > 1.1 * fit.marginals.sd)
    sd_ratio, quantile = 1.0, 1.0 if is_dispersed else 0.9
    for _ in range(MAX_MATCHING_ROUNDS if is_wider.any() else 0):
        sites = match_moments(approximation, marginals, hyperparameters)
        approximation = Approximation(approximation.model, sites)
        marginals = approximation.compute_marginals(hyperparameters)
        sd_ratios = (marginals.sd / initial.sd)[is_wider]
        previous, sd_ratio = sd_ratio, float(np.quantile(sd_ratios, quantile))
        if not 1.03 * previous < sd_ratio < _MAX_TAIL_SD_RATIO:
            break
    return sd_ratio


def require_single_mode(fit: Fit, rng: np.random.Generator) -> None:
    """Raise `MixingError` if searches from the prior or the data find another mode.

    If every row is log-concave, the latent variables have one mode given the hyperparameters, and
    only the hyperparameters are searched. Otherwise the whole fit is repeated.
    """
    model = fit.approximation.model
    vectors = model.draw_prior(rng, _PRIOR_DRAW_COUNT)
    if model.space.dimension:
        logp = compute_log_marginal(fit, vectors)
        # The best draws may be near a narrow mode, and the others are spread over the prior.
        distance = np.linalg.solve(fit.mode.cov_factor, (vectors - fit.mode.centre).T)
        excess = logp + 2 * np.log1p((distance**2).sum(axis=0))
        starts = np.concatenate(
            [vectors[np.argsort(-excess)[:_START_COUNT]], vectors[:_START_COUNT]]
        )
        modes = find_modes(lambda x: compute_log_marginal(fit, x), starts, known=[fit.mode])
        threshold = fit.mode.log_mass - _MAX_LOG_MASS_DEFICIT
        if any(x.log_mass > threshold for x in modes) or sum(x.has_converged for x in modes) > 1:
            raise MixingError(f"{_SEVERAL_MODES} of the hyperparameters")
    if _is_log_concave(fit):
        return
    hyperparameters = model.evaluate_hyperparameters(fit.mode.centre[None])
    # Weak sites leave nearly the prior, and keep it proper if a variable has a flat one.
    sites = fit.approximation.sites
    precision = np.full_like(sites.precision, sites.precision.mean() * 1e-3 / model.row_count)
    factor = (
        Approximation(model, Sites(precision, fit.marginals.mean)).solve(hyperparameters).factor
    )
    for _ in range(_RESTART_COUNT // 2):
        scores = rng.standard_normal((model.size, 1, 1))
        for sign in 1, -1:
            coordinates = factor.unwhiten(sign * scores)[:, 0]
            predictor = model.predictor.evaluate(coordinates, hyperparameters.scalar_factors)
            require_same_mode(fit, fit.mode.centre, predictor)
    # Prior draws do not reach the mode at which an outlying group's effect fits its rows.
    start = _fit_outlying_rows(fit, hyperparameters)
    require_same_mode(fit, start.mode.centre, start.marginals.mean)


def _fit_outlying_rows(fit: Fit, hyperparameters: Hyperparameters) -> Fit:
    """Return a fit in which rows with a higher likelihood elsewhere are held at its maximum."""
    model, sites = fit.approximation.model, fit.approximation.sites
    targets = _find_row_modes(fit, hyperparameters)
    strong_sites = Sites(np.full_like(targets, sites.precision.max()), targets)
    projection = Approximation(model, strong_sites).compute_marginals(hyperparameters).mean
    logp = model.compute_row_densities(
        np.hstack([fit.marginals.mean, projection]), hyperparameters.row_parameters
    )
    # The other rows keep their sites, so that their Newton steps do not dominate the line search.
    if not (is_outlying := np.diff(logp) > _MIN_OUTLIER_GAIN).any():
        return fit
    approximation = Approximation(model, Sites(*np.where(is_outlying, strong_sites, sites)))
    start = Fit(approximation, fit.mode, approximation.compute_marginals(hyperparameters))
    return start._replace(mode=update_mode(start)) if model.space.dimension else start


def _find_row_modes(fit: Fit, hyperparameters: Hyperparameters) -> np.ndarray:
    """Return each row's predictor nearest to its marginal mean with nearly maximal likelihood."""
    model, (mean, sd) = fit.approximation.model, fit.marginals
    offsets, rows, last = sd * _ROW_MODE_GRID, np.arange(model.row_count), len(_ROW_MODE_GRID) - 1
    for _ in range(_REFINEMENT_COUNT):
        logp = model.compute_row_densities(mean + offsets, hyperparameters.row_parameters)
        is_maximal = logp >= np.fmax.reduce(logp, axis=1, keepdims=True) - _ROW_MODE_TOLERANCE
        index = np.where(is_maximal, np.abs(offsets), np.inf).argmin(axis=1)
        lower, best, upper = (offsets[rows, np.clip(index + i, 0, last)] for i in (-1, 0, 1))
        offsets = np.linspace(lower, upper, last + 1, axis=1)
    return mean + best[:, None]


def require_same_mode(fit: Fit, vector: np.ndarray, predictor: np.ndarray) -> None:
    """Raise `MixingError` if a fit from this start reaches another mode that has mass."""
    predictor = _pull_in_steep_rows(fit, vector, predictor)
    other = fit_approximation(fit.approximation.model, vector, predictor, known=fit)
    (mean, sd), (other_mean, other_sd) = fit.marginals, other.marginals
    is_moved = np.abs(mean - other_mean) > 2 * np.minimum(sd, other_sd)
    distance = np.linalg.solve(fit.mode.cov_factor, other.mode.centre - fit.mode.centre)
    if not is_moved.any() and np.all(np.abs(distance) < 3):
        return
    # Independent groups may each be at another mode, and one of those may have much mass.
    moved_count = np.clip(is_moved.sum(), 1, fit.approximation.model.size)
    if (
        not _estimate_log_mass(fit) - _estimate_log_mass(other)
        > _MAX_LOG_MASS_DEFICIT * moved_count
    ):
        raise MixingError(_SEVERAL_MODES)


def _pull_in_steep_rows(fit: Fit, vector: np.ndarray, predictor: np.ndarray) -> np.ndarray:
    """Halve each row's offset from ``fit`` while its density is low and falls super-quadratically.

    Newton's method moves only one unit per round along an exponential, where there is no mode.
    """
    model, mean = fit.approximation.model, fit.marginals.mean
    parameters, offset = (
        model.evaluate_hyperparameters(vector[None]).row_parameters,
        predictor - mean,
    )
    for _ in range(MAX_HALVINGS):
        logp = model.compute_row_densities(mean + offset * np.array([0.0, 0.5, 1.0]), parameters)
        half, full = ((logp[:, :1] - logp[:, 1:]) / model.counts[:, None]).T
        if not (is_steep := ~(full < np.maximum(_MIN_STEEP_DEFICIT, 8 * half))).any():
            break
        offset[is_steep] /= 2
    return mean + offset


def _estimate_log_mass(fit: Fit) -> float:
    approximation = fit.approximation
    hyperparameters = approximation.model.evaluate_hyperparameters(fit.mode.centre[None])
    logp = approximation.solve(hyperparameters).compute_log_marginal(hyperparameters.logp)
    logp = logp + approximation.compute_log_correction(
        fit.marginals, hyperparameters.row_parameters
    )
    return float(np.asarray(logp)[0] + np.linalg.slogdet(fit.mode.cov_factor)[1])


def _is_log_concave(fit: Fit) -> bool:
    """Whether no row's slope increases, on a grid that extends far beyond its marginal."""
    model, (mean, sd) = fit.approximation.model, fit.marginals
    parameters = model.evaluate_hyperparameters(fit.mode.centre[None]).row_parameters
    step = np.maximum(sd, mean.std() / 8)
    logp = model.compute_row_densities(mean + step * _CONCAVITY_GRID, parameters)
    logp /= model.counts[:, None]
    slopes = np.diff(logp) / np.diff(_CONCAVITY_GRID)
    # Rounding distorts a probability near 0 or 1 by 1e-16, and finally makes the density zero.
    # A density with a positive lower bound, as under a lapse rate, is truly convex there.
    limits = model.compute_row_densities(mean + step * _ROW_MODE_GRID[[0, -1]], parameters)
    may_round = ~np.isfinite(limits).all(axis=1) & (logp.max(axis=1) > -15)
    rounding_error = 1e-14 * np.exp(-np.minimum(logp[:, :-2], logp[:, 2:]))
    tolerance = 1e-6 * (1 + np.abs(slopes[:, 1:])) + np.where(may_round[:, None], rounding_error, 0)
    return not np.any(np.diff(slopes) > tolerance)
