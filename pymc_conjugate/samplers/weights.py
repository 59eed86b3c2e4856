"""Importance samples, from one proposal or from several."""

from typing import NamedTuple, Protocol, Self

import numpy as np

_MIN_LOG_RATIO, _MAX_RATIO = -50.0, 1000.0


def compute_effective_size(weights: np.ndarray) -> float:
    """The effective sample size of unnormalised weights (Kong 1992)."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def compute_capped_ratio(log_ratio: np.ndarray) -> np.ndarray:
    """The ratio of target to proposal, truncated so that negligible mass has little influence."""
    return np.exp(log_ratio.clip(_MIN_LOG_RATIO, np.log(_MAX_RATIO)))


class ImportanceSample(NamedTuple):
    """Draws ``x``, their target log densities, and the log ratios of target to proposal."""

    x: np.ndarray
    logp: np.ndarray
    log_weight: np.ndarray

    def concatenate(self, other: Self) -> ImportanceSample:
        return ImportanceSample(*map(np.concatenate, zip(self, other, strict=True)))

    def take(self, rows: np.ndarray | slice) -> ImportanceSample:
        return ImportanceSample(*(field[rows] for field in self))

    def compute_weights(self, power: float = 1.0) -> np.ndarray:
        """Weights that sum to 1. A ``power`` below 1 tempers them."""
        weights = np.exp(power * (self.log_weight - self.log_weight.max()))
        return weights / weights.sum()

    @property
    def efficiency(self) -> float:
        """The effective sample size per draw."""
        return compute_effective_size(self.compute_weights()) / len(self.x)

    @property
    def log_mean_weight(self) -> float:
        """The estimate of the target's log normalising constant."""
        maximum = self.log_weight.max()
        return maximum + np.log(np.exp(self.log_weight - maximum).mean())


class Source(Protocol):
    """A proposal with a normalised density."""

    def logq(self, x: np.ndarray) -> np.ndarray: ...


class MultipleImportanceSample(NamedTuple):
    """Draws from several proposals, weighted as one sample from their mixture.

    This is the balance heuristic (Veach and Guibas 1995), so a region that one proposal reached
    keeps its mass when the others miss it. ``log_intensity`` is the log of the sum, over
    ``sources``, of a proposal's density times its number of draws.
    """

    x: np.ndarray
    logp: np.ndarray
    log_intensity: np.ndarray
    sources: tuple[tuple[Source, float], ...]

    @classmethod
    def make_empty(cls, dimension: int) -> Self:
        return cls(np.zeros((0, dimension)), np.zeros(0), np.zeros(0), ())

    @property
    def log_weight(self) -> np.ndarray:
        """The weights sum to an estimate of the target's normalising constant."""
        return self.logp - self.log_intensity

    def add_sample(self, proposal: Source, sample: ImportanceSample) -> Self:
        return self.add_source(proposal, len(sample.x)).add_draws(sample.x, sample.logp)

    def add_source(self, proposal: Source, draw_count: float) -> Self:
        """Account for ``draw_count`` draws from ``proposal``, which `add_draws` then adds."""
        log_intensity = np.logaddexp(self.log_intensity, np.log(draw_count) + proposal.logq(self.x))
        sources = (*self.sources, (proposal, draw_count))
        return self._replace(log_intensity=log_intensity, sources=sources)

    def add_draws(self, x: np.ndarray, logp: np.ndarray) -> Self:
        x, logp = x[np.isfinite(logp)], logp[np.isfinite(logp)]
        terms = [np.log(draw_count) + source.logq(x) for source, draw_count in self.sources]
        return self._replace(
            x=np.concatenate([self.x, x]),
            logp=np.concatenate([self.logp, logp]),
            log_intensity=np.concatenate([self.log_intensity, np.logaddexp.reduce(terms)]),
        )

    def normalize(self, max_size: int) -> ImportanceSample:
        """The ``max_size`` draws of largest weight, with a ``logp`` that integrates to 1."""
        sample = ImportanceSample(self.x, self.logp, self.log_weight)
        log_total = sample.log_mean_weight + np.log(len(self.x))
        sample = ImportanceSample(self.x, self.logp - log_total, sample.log_weight - log_total)
        return sample.take(np.argsort(-sample.log_weight)[:max_size])
