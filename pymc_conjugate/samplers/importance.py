"""Importance sampling with a reliable standard error.

The sample variance of the weights omits any region that the proposal never reaches, such as the
end of a curved ridge. So components are first added at the largest weights until none is large:
incremental mixture importance sampling (Raftery and Bao 2010). The estimate uses fresh draws.
"""

import numpy as np
import scipy

from pymc_conjugate.errors import MixingError
from pymc_conjugate.samplers.adaptation import ProposalAdaptation
from pymc_conjugate.samplers.fitting import factor_gram
from pymc_conjugate.samplers.proposal import Proposal, StudentComponent
from pymc_conjugate.samplers.weights import ImportanceSample, MultipleImportanceSample

_MAX_ATTEMPTS, _MAX_ROUNDS, _COMPONENTS_PER_ROUND = 3, 20, 4
_DEFENSIVE_FRACTION = 0.2


def compute_standard_error(sample: ImportanceSample) -> float:
    """The standard error of the log of the mean weight."""
    return float(np.sqrt(max(1.0 / sample.efficiency - 1.0, 0.0) / len(sample.x)))


def draw_importance_sample(
    pilot: ProposalAdaptation, rng: np.random.Generator, draws: int
) -> ImportanceSample:
    """``draws`` fresh draws in which no weight dominates the variance, or `MixingError`."""
    history, components = pilot.history, list[StudentComponent]()
    round_size = 500 + 70 * history.x.shape[1]
    for _ in range(_MAX_ATTEMPTS):
        previous_max_weight = np.inf
        for _ in range(_MAX_ROUNDS):
            weights = scipy.special.softmax(history.log_weight)
            # The mass beyond the region explored so far is of the order of the largest weight.
            tolerance = max(0.1 / np.sqrt(draws), 8 / len(history.x))
            if max(weights.max(), previous_max_weight) < tolerance:
                break
            previous_max_weight = weights.max()
            proposal = Proposal(_fit_local_components(history, weights))
            x, logq = proposal.draw(rng, round_size)
            logp = pilot.density(x, "Evidence")
            history = history.add_sample(proposal, ImportanceSample(x, logp, logp - logq))
            components += proposal.components
        mixture = _fit_mixture_weights(pilot.proposal, components, history)
        x, logq = _draw_mixture(mixture, rng, draws)
        logp = pilot.density(x, "Evidence")
        if not np.isfinite(logp).any():
            break
        sample = ImportanceSample(x, logp, logp - logq)
        if sample.compute_weights().max() < max(0.6 * compute_standard_error(sample), 10 / draws):
            return sample
        for probability, proposal in mixture:
            history = history.add_source(proposal, probability * draws)
        history = history.add_draws(x, logp)
    raise MixingError("a few importance weights dominate the estimate")


def _fit_local_components(
    history: MultipleImportanceSample, weights: np.ndarray
) -> tuple[StudentComponent, ...]:
    """Student-t's at the largest weights, with the covariances of their nearest neighbours."""
    dimension, components = history.x.shape[1], []
    scale = np.sqrt(weights @ (history.x - weights @ history.x) ** 2) + 1e-300
    weights = weights.copy()
    for _ in range(_COMPONENTS_PER_ROUND):
        index = weights.argmax()
        offsets = history.x - history.x[index]
        with np.errstate(over="ignore"):
            distance = np.linalg.norm(offsets / scale, axis=1)
        # Neighbours of much lower density lie across a ridge, not along it.
        is_low = history.logp < history.logp[index] - 2 - dimension
        neighbours = np.lexsort((distance, is_low))[: 10 + 5 * dimension]
        factor = factor_gram(offsets[neighbours] / np.sqrt(len(neighbours)))
        components.append(StudentComponent(1.0, history.x[index], factor, 3.0))
        weights[neighbours] = 0.0
    return tuple(components)


def _fit_mixture_weights(
    proposal: Proposal, components: list[StudentComponent], history: MultipleImportanceSample
) -> list[tuple[float, Proposal]]:
    """Probabilities of ``proposal`` and ``components`` by expectation-maximisation."""
    weights = scipy.special.softmax(history.log_weight)
    x, weights = history.x[weights > 1e-9], weights[weights > 1e-9]
    logq = np.array(
        [proposal.logq(x), *(component.compute_weighted_logp(x) for component in components)]
    )
    densities, probabilities = scipy.special.softmax(logq, axis=0), np.ones(len(logq)) / len(logq)
    for _ in range(20):
        probabilities *= densities @ (weights / (probabilities @ densities))
    probabilities = (1 - _DEFENSIVE_FRACTION) * probabilities / probabilities.sum()
    probabilities += _DEFENSIVE_FRACTION / len(probabilities)
    local = (x._replace(weight=p) for x, p in zip(components, probabilities[1:], strict=True))
    return [(probabilities[0], proposal), (1 - probabilities[0], Proposal(tuple(local)))]


def _draw_mixture(
    mixture: list[tuple[float, Proposal]], rng: np.random.Generator, size: int
) -> tuple[np.ndarray, np.ndarray]:
    counts = rng.multinomial(size, [probability for probability, _ in mixture])
    x = np.concatenate([q.draw(rng, n)[0] for (_, q), n in zip(mixture, counts, strict=True) if n])
    return x, np.logaddexp.reduce([np.log(probability) + q.logq(x) for probability, q in mixture])
