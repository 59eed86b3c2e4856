"""Convergence diagnostics of arrays with axes (chain, draw, ...), vectorised over the elements.

R-hat and the effective sample size (ESS) follow Vehtari, Gelman, Simpson, Carpenter and Bürkner
(2021), "Rank-normalization, folding, and localization", Bayesian Analysis 16(2). They need at
least 4 draws per chain, and are NaN for a constant element.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.chunking import iterate_chunks

MAX_RHAT = 1.01
MIN_ESS_PER_CHAIN = 100
_CHUNK_SIZE = 2**16
_CLIP_SAMPLE_SIZE = 32
_BATCHES_PER_HALF_CHAIN = 10
_CANDIDATE_COUNT = 3
_MAX_DEVIATION = 1e70  # Its fourth power is finite.


class Diagnostics(NamedTuple):
    """The largest rank-normalised R-hat and smallest bulk ESS among a variable's elements."""

    rhat: float
    ess: float


def compute_split_rhat(draws: np.ndarray) -> np.ndarray:
    """Split R-hat of each element. Apply `normalize_ranks` first for the bulk statistic."""
    halves = _split_chains(draws)
    return _compute_rhat(halves.mean(axis=1), halves.var(axis=1, ddof=1), halves.shape[1])


def compute_ess(draws: np.ndarray) -> np.ndarray:
    """Split-chain ESS of each element's mean, by Geyer's (1992) initial monotone sequence."""
    halves = _split_chains(draws)
    half_count, length = halves.shape[:2]
    means = halves.mean(axis=1, keepdims=True)
    fft_length = scipy.fft.next_fast_len(2 * length, real=True)
    power = (np.abs(scipy.fft.rfft(halves - means, fft_length, axis=1)) ** 2).mean(axis=0)
    autocovariance = scipy.fft.irfft(power, fft_length, axis=0)[: length - length % 2] / length
    within = autocovariance[0] * length / (length - 1)
    total = autocovariance[0] + means[:, 0].var(axis=0, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        autocorrelation = 1 - (within - autocovariance) / total
    autocorrelation[0] = 1.0
    pair_sums = np.minimum.accumulate(autocorrelation[::2] + autocorrelation[1::2], axis=0)
    autocorrelation_time = 2 * np.maximum(pair_sums, 0.0).sum(axis=0) - 1
    size = half_count * length
    return size / np.maximum(autocorrelation_time, 1 / math.log10(size))


def normalize_ranks(draws: np.ndarray) -> np.ndarray:
    """Replace each element's draws by the normal quantiles of their pooled ranks."""
    size = draws.shape[0] * draws.shape[1]
    columns = draws.reshape(size, math.prod(draws.shape[2:]))
    scores = np.full(columns.shape, np.nan)
    # Unlike `scipy.stats.rankdata`, this needs neither a stable sort nor a slow import.
    for index in np.flatnonzero(~np.isnan(columns).any(axis=0)):
        _, inverse, counts = np.unique(columns[:, index], return_inverse=True, return_counts=True)
        ranks = counts.cumsum() - (counts - 1) / 2
        scores[:, index] = scipy.special.ndtri((ranks - 0.375) / (size + 0.25))[inverse]
    return scores.reshape(draws.shape)


def diagnose_variable(draws: np.ndarray, offsets: np.ndarray | None = None) -> Diagnostics:
    """Screen every element in bounded memory, then rank-normalise only the worst few.

    ``offsets``, with axes (chain, draw), are subtracted from every element. Chains of fewer than
    four draws cannot be split, and give NaN.
    """
    if draws.shape[1] < 4:
        return Diagnostics(math.nan, math.nan)
    draws = draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:]))
    with np.errstate(all="ignore"):
        if draws.shape[2] > _CANDIDATE_COUNT:
            worst = np.argsort(-_screen_elements(draws, offsets), axis=1)[:, :_CANDIDATE_COUNT]
            draws = draws[:, :, np.unique(worst)]
        draws = draws.astype(float) if offsets is None else draws - offsets[..., None]
        draws = draws[:, :, _is_varying(draws.min(axis=(0, 1)), draws.max(axis=(0, 1)))]
        if not draws.size:
            return Diagnostics(math.nan, math.nan)
        bulk = normalize_ranks(draws)
        folded = normalize_ranks(np.abs(draws - np.median(draws, axis=(0, 1))))
        rhat = np.fmax(compute_split_rhat(bulk), compute_split_rhat(folded))
        return Diagnostics(float(np.fmax.reduce(rhat)), float(np.fmin.reduce(compute_ess(bulk))))


def compute_thresholds(chain_count: int, element_count: int) -> Diagnostics:
    """PyMC's thresholds, widened by the sampling error of the worst of ``element_count`` elements.

    The error is that of elements whose true ESS is `MIN_ESS_PER_CHAIN` per chain. The variance of
    their half-chain means is then chi-squared, and the relative variance of the ESS estimate is
    about 12 / ESS (Madras and Sokal, 1988, with a window of three autocorrelation times).
    """
    min_ess, degrees = MIN_ESS_PER_CHAIN * chain_count, 2 * chain_count - 1
    variance_ratio = scipy.special.chdtri(degrees, 0.5 / element_count) / degrees
    return Diagnostics(
        max(MAX_RHAT, math.sqrt(1 + 2 * variance_ratio / MIN_ESS_PER_CHAIN)),
        min_ess * math.exp(-math.sqrt(12 / min_ess * 2 * math.log(element_count))),
    )


def _split_chains(draws: np.ndarray) -> np.ndarray:
    length = draws.shape[1] // 2
    return np.concatenate([draws[:, :length], draws[:, -length:]], dtype=float)


def _compute_rhat(means: np.ndarray, variances: np.ndarray, length: int) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(1 - 1 / length + means.var(axis=0, ddof=1) / variances.mean(axis=0))


def _is_varying(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """False for NaN, and for a constant with rounding error, such as a correlation's diagonal."""
    return upper - lower > 8 * np.finfo(float).eps * np.minimum(np.abs(lower), np.abs(upper))


def _screen_elements(draws: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
    """Scores with axes (criterion, element), from one pass over (chain, draw, element) draws.

    The criteria are the variance of half-chain means, the variance of batch means, and the
    dispersion of half-chain variances, each relative to the element's variance. Draws are clipped
    to the range of a subsample, so that outliers of a heavy tail do not dominate that variance.
    """
    chain_count, draw_count, element_count = draws.shape
    batch_count = min(_BATCHES_PER_HALF_CHAIN, draw_count // 2)
    batch_length = draw_count // (2 * batch_count)
    length = batch_count * batch_length
    indices = np.linspace(0, chain_count * draw_count - 1, _CLIP_SAMPLE_SIZE).astype(int)
    scores = np.empty((3, element_count))
    for elements in iterate_chunks(element_count, _CHUNK_SIZE // batch_length):
        chunk = draws[:, :, elements]
        subsample = chunk[np.divmod(indices, draw_count)].astype(float)
        if offsets is not None:
            subsample -= offsets.reshape(-1, 1)[indices]
        lower, upper = subsample.min(axis=0), subsample.max(axis=0)
        is_varying = _is_varying(lower, upper)
        centre = np.nan_to_num(subsample[len(subsample) // 2], posinf=0.0, neginf=0.0)
        lower = np.where(is_varying, np.maximum(lower - centre, -_MAX_DEVIATION), -_MAX_DEVIATION)
        upper = np.where(is_varying, np.minimum(upper - centre, _MAX_DEVIATION), _MAX_DEVIATION)
        sums, squares = np.empty((2, chain_count, 2 * batch_count, chunk.shape[2]))
        buffer, ones = np.empty((batch_length, chunk.shape[2])), np.ones(batch_length)
        for chain, batch in np.ndindex(sums.shape[:2]):
            first = batch * batch_length + (batch >= batch_count) * (draw_count - 2 * length)
            np.subtract(chunk[chain, first : first + batch_length], centre, out=buffer)
            if offsets is not None:
                buffer -= offsets[chain, first : first + batch_length, None]
            np.minimum(np.maximum(buffer, lower, out=buffer), upper, out=buffer)
            sums[chain, batch] = ones @ buffer
            squares[chain, batch] = np.einsum("ij,ij->j", buffer, buffer)
        batch_means = sums.reshape(2 * chain_count, batch_count, -1) / batch_length
        means = batch_means.mean(axis=1)
        variances = squares.reshape(batch_means.shape).sum(axis=1) / length - means**2
        total = variances.mean(axis=0) + means.var(axis=0)
        # A rare value has an erratic variance, so the last criterion skips such elements.
        chunk_scores = [
            means.var(axis=0) / total,
            batch_means.var(axis=(0, 1)) / total,
            is_varying * variances.std(axis=0) / total,
        ]
        is_scored = _is_varying(centre, centre + 4 * np.sqrt(total))
        scores[:, elements] = np.where(is_scored, chunk_scores, 0.0)
    return scores
