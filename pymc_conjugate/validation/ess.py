"""The effective sample size (ESS) of a mean, vectorised over series.

The estimator is the initial monotone sequence of Geyer (1992), "Practical Markov chain Monte
Carlo", applied to split chains as in Vehtari et al. (2021).
"""

import numpy as np
import scipy

# Shorter chains have too few lags for Geyer's estimate alone.
_MIN_GEYER_DRAWS = 50
# Chains count as coupled if their cross-correlation exceeds this many standard errors.
_COUPLING_THRESHOLD = 4.0


def estimate_ess(series: np.ndarray) -> np.ndarray:
    """Estimate the ESS of each series of shape (series, chain, draw).

    This is ArviZ's estimate, reduced for short chains and for chains that are cross-correlated.
    """
    _, chain_count, draw_count = series.shape
    ess, values = estimate_geyer_ess(series), series.astype("float32")
    if draw_count < _MIN_GEYER_DRAWS:
        ess = np.minimum(ess, chain_count * draw_count)
    if chain_count == 1:
        return ess
    means = values.mean(axis=-1)
    values -= means[..., None]
    within = np.einsum("scd,scd->s", values, values) + 1e-12
    if draw_count < _MIN_GEYER_DRAWS:
        between = means.var(axis=1, ddof=1) + 1e-12
        ess = np.minimum(ess, chain_count + within / (draw_count * between))
    # Chains that share a seed, or mirror each other, are not independent replicates.
    chain_sum = values.sum(axis=1)
    variance_inflation = np.einsum("sd,sd->s", chain_sum, chain_sum) / within
    is_coupled = variance_inflation - 1 > _COUPLING_THRESHOLD * np.sqrt(
        2 * np.maximum(chain_count / ess, 1 / draw_count)
    )
    return ess / np.where(is_coupled, variance_inflation, 1.0)


def estimate_geyer_ess(series: np.ndarray) -> np.ndarray:
    """Compute Geyer's initial monotone sequence estimate on split chains.

    ``az.ess(method="mean")`` gives the same result one series at a time, which would dominate the
    cost of a report on thousands of components. The values must be of order one, because the FFT
    is in single precision.
    """
    length = series.shape[-1] // 2
    halves = np.concatenate([series[..., :length], series[..., -length:]], axis=1, dtype="float32")
    size, means = halves[0].size, halves.mean(axis=-1)
    halves -= means[..., None]
    fft_length = scipy.fft.next_fast_len(2 * length, real=True)
    spectrum = scipy.fft.rfft(halves, fft_length).view("float32")
    squares = np.einsum("scf,scf->sf", spectrum, spectrum)
    covariance = scipy.fft.irfft(squares[:, ::2] + squares[:, 1::2], fft_length)[:, :length] / size

    within = covariance[:, :1].astype(float)
    total = within + means.var(axis=1, ddof=1, keepdims=True)
    is_constant = total[:, 0] < 1e-12
    rho = 1 - (within * length / (length - 1) - covariance) / np.maximum(total, 1e-12)
    rho[:, 0] = 1

    lag_count = 2 * (max(length - 3, 0) // 2 + 1)
    pair_sums = rho[:, :lag_count:2] + rho[:, 1:lag_count:2]
    is_summed = np.logical_and.accumulate(pair_sums > 0, axis=1)
    is_summed[:, -1] = False
    summed = np.minimum.accumulate(pair_sums, axis=1).sum(axis=1, where=is_summed)
    next_rho = rho[np.arange(len(rho)), 2 * is_summed.sum(axis=1)]
    autocorrelation_time = np.maximum(2 * summed - 1 + np.maximum(next_rho, 0), 1 / np.log10(size))
    return np.where(is_constant, size, size / autocorrelation_time)
