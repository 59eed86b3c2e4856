"""Tests that autocorrelated scores are standard normal."""

import numpy as np
import pandas as pd
import scipy

from pymc_conjugate.validation.ess import estimate_ess
from pymc_conjugate.validation.scores import Scores, split_components

TAIL_PROBABILITY = 0.05
QUANTILES = {"q5": TAIL_PROBABILITY, "q95": 1 - TAIL_PROBABILITY}
STATISTICS = ("mean", "sd", *QUANTILES)
CHECKS = (*STATISTICS, "extreme", "shape")

# The mean of an autocorrelated chain is more skewed than the mean of ESS independent draws. This is
# the ratio both for a squared AR(1) process and for an indicator with geometric run lengths.
_AUTOCORRELATION_SKEW_FACTOR = 1.5
# The ESS is itself an estimate, from a window of about five autocorrelation times. This sets the
# degrees of freedom of the t distribution for the p-values.
DRAWS_PER_DEGREE_OF_FREEDOM = 5.0
_MAX_ECDF_POINTS = 500


def run_checks(scores: Scores) -> pd.DataFrame:
    """Test each component's scores against the standard normal distribution.

    The result has one row per component, with the standardised error ``z_*``, the p-value ``p_*``
    and the standard error ``mcse_*`` of each check. Standard errors use the exact variance and
    only the autocorrelation of the draws, so an overdispersed sampler does not widen its tolerance.
    """
    batch_columns = [
        _check_batch(scores.values[rows], scores.reference_size[rows])
        for rows in split_components(scores.values)
    ]
    columns = {
        name: np.concatenate([batch[name] for batch in batch_columns]) for name in batch_columns[0]
    }
    return pd.DataFrame(columns | {"defect": scores.defects})


def check_products(products: np.ndarray) -> pd.DataFrame:
    """Test that products of independent scores, of shape (pair, chain, draw), have mean zero."""
    ess, mean = estimate_ess(products), products.mean(axis=(1, 2))
    degrees_of_freedom, error = ess / DRAWS_PER_DEGREE_OF_FREEDOM, mean * np.sqrt(ess)
    return pd.DataFrame(
        {
            "ess": ess,
            "exact_mean": 0.0,
            "sampled_mean": mean,
            "z_mean": error,
            "p_mean": 2 * scipy.special.stdtr(degrees_of_freedom, -np.abs(error)),
            "defect": "",
        }
    )


def _check_batch(z: np.ndarray, reference_size: np.ndarray) -> dict[str, np.ndarray]:
    tail_quantile = scipy.special.ndtri(1 - TAIL_PROBABILITY)
    tail_sd = np.sqrt(TAIL_PROBABILITY * (1 - TAIL_PROBABILITY))
    tail_skew = (1 - 2 * TAIL_PROBABILITY) / tail_sd
    # Each series, with its exact mean, sd and skewness, and the sign of its error.
    series = {
        "mean": (z, 0.0, 1.0, 0.0, 1),
        "sd": (z**2, 1.0, np.sqrt(2), np.sqrt(8), 1),
        "q5": (z < -tail_quantile, TAIL_PROBABILITY, tail_sd, tail_skew, -1),
        "q95": (z > tail_quantile, TAIL_PROBABILITY, tail_sd, tail_skew, 1),
    }
    ess = {name: estimate_ess(values) for name, (values, *_) in series.items()}
    # The ESS of a tail indicator is unreliable if the chain has rarely entered that tail.
    for name in QUANTILES:
        ess[name] = np.minimum(ess[name], 2 * np.minimum(ess["mean"], ess["sd"]))
    min_ess = np.min(list(ess.values()), axis=0)
    degrees_of_freedom = min_ess / DRAWS_PER_DEGREE_OF_FREEDOM

    columns = {
        "ess": min_ess,
        "degrees_of_freedom": degrees_of_freedom,
        "score_mean": z.mean(axis=(1, 2)),
    }
    columns["score_sd"] = z.std(axis=(1, 2))
    for name, (values, mean, sd, skew, sign) in series.items():
        sqrt_size = (1 / ess[name] + 1 / reference_size) ** -0.5
        error = (values.mean(axis=(1, 2)) - mean) / sd * sqrt_size
        corrected_error = (
            _remove_skew(error, _AUTOCORRELATION_SKEW_FACTOR * skew / sqrt_size) if skew else error
        )
        columns[f"z_{name}"] = sign * error
        columns[f"p_{name}"] = 2 * scipy.special.stdtr(degrees_of_freedom, -np.abs(corrected_error))
        columns[f"mcse_{name}"] = sd / sqrt_size

    # A few outliers bias the mean of the draws, but hardly change the moments of the scores. The
    # maximum is tested by a union bound, which holds under any autocorrelation.
    columns["z_extreme"] = np.abs(z).max(axis=(1, 2))
    columns["p_extreme"] = np.minimum(2 * z[0].size * scipy.special.ndtr(-columns["z_extreme"]), 1)

    # The Kolmogorov-Smirnov tail bound 2 exp(-2 n D^2), averaged over the error of the ESS n.
    distance, location = _find_largest_ecdf_error(z)
    shape_ess = np.minimum(estimate_ess(z <= location[:, None, None]), ess["mean"])
    shape_ess = np.minimum(shape_ess, z[0].size)  # An antithetic ECDF is no smoother locally.
    exponent = 2 * distance**2 / (1 / shape_ess + 1 / reference_size)
    columns["ecdf_distance"] = distance
    columns["p_shape"] = 2 * (1 + 2 * exponent / degrees_of_freedom) ** (-degrees_of_freedom / 2)
    return columns


def _find_largest_ecdf_error(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest distance of each component's ECDF from the normal cdf, and the score there."""
    size = z[0].size
    ranks = np.linspace(0, size - 1, min(size, _MAX_ECDF_POINTS)).astype(int)
    quantiles = np.sort(z.reshape(len(z), -1))[:, ranks]
    errors = np.abs(scipy.special.ndtr(quantiles) - (ranks + 0.5) / size)
    return errors.max(axis=1), quantiles[np.arange(len(z)), errors.argmax(axis=1)]


def _remove_skew(error: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """Apply the cube root transform of Wilson and Hilferty (1931) to errors in the long tail."""
    positive_error = np.maximum(error, 0)
    return np.minimum(error, 6 / skew * (np.cbrt(1 + skew * positive_error / 2) - 1) + skew / 6)
