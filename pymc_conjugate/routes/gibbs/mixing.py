"""Decide whether Gibbs chains mix well enough, from every element of every stored variable."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.samplers.diagnostics import (
    Diagnostics,
    compute_thresholds,
    diagnose_variable,
)

MIN_ESS_DRAWS = 100
"""The effective sample size of shorter chains is not checked."""
_MAX_WARMUP_RHAT = 1.5
# The number of draws per chain at which the ESS threshold applies in full.
_REFERENCE_DRAWS = 1000


def _diagnose_with_mean(draws: np.ndarray) -> Diagnostics:
    """Include the mean over elements and the deviations from it, which can mask each other."""
    draws = draws.reshape(*draws.shape[:2], -1)
    elements = diagnose_variable(draws)
    if draws.shape[2] < 2:
        return elements
    means = draws.mean(axis=2)
    # A simplex or a zero-sum variable has a constant mean, apart from rounding error.
    if not np.ptp(means) > 1e-10 * np.abs(draws[:, -1]).max():
        return elements
    results = [elements, diagnose_variable(means)]
    if draws.dtype.kind == "f":
        results.append(diagnose_variable(draws, means))
    rhats, sizes = np.array(results).T
    return Diagnostics(np.fmax.reduce(rhats), np.fmin.reduce(sizes))


def find_unconverged_variable(
    states: Collection[Mapping[Variable, np.ndarray]], variables: Iterable[Variable]
) -> Variable | None:
    """The first variable whose R-hat over the warm-up ``states`` is far above sampling error."""
    for rv in variables:
        draws = np.stack([state[rv] for state in states], axis=1)
        if draws.size and _diagnose_with_mean(draws).rhat > _MAX_WARMUP_RHAT:
            return rv
    return None


def find_separated_chains(states: Sequence[Mapping[Variable, np.ndarray]]) -> tuple[int, ...]:
    """Two chains in different modes: a scalar has a gap between them wider than either range."""
    for rv, values in states[0].items():
        if values[0].size == 1:
            draws = np.array([state[rv].ravel() for state in states])
            low, high = draws.max(axis=0).argmin(), draws.min(axis=0).argmax()
            if draws[:, high].min() - draws[:, low].max() > np.ptp(draws[:, [low, high]], 0).max():
                return int(low), int(high)
    return ()


def estimate_efficiency(
    states: Collection[Mapping[Variable, np.ndarray]], variables: Iterable[Variable]
) -> float:
    """The least ESS per draw over the warm-up ``states``, or 1 if they are too few."""
    if len(states) < MIN_ESS_DRAWS // 5:
        return 1.0
    arrays = [np.stack([state[rv] for state in states], axis=1) for rv in variables]
    efficiencies = [diagnose_variable(x).ess / (len(x) * len(states)) for x in arrays if x.size]
    return float(np.nanmin([1.0, *efficiencies]))


def compute_ess_shortfall(draws: Mapping[Variable, np.ndarray], *, has_labels: bool) -> float:
    """The largest ratio of required to estimated ESS. Arrays have axes (chain, draw, ...).

    With ``has_labels``, label switching is not counted as poor mixing. Chains are centred, since
    each may have its own order of components. A switch within a chain leaves the sorted
    continuous values unchanged, so it is enough for those to mix.
    """
    arrays = [x.reshape(*x.shape[:2], -1) for x in draws.values() if x.size]
    if not arrays or arrays[0].shape[1] < MIN_ESS_DRAWS:
        return 0.0
    shortfall = max(_compute_shortfall(x, centre=has_labels) for x in arrays)
    continuous = [x for x in arrays if x.dtype.kind == "f"]
    if has_labels and continuous and shortfall > 1:
        order_statistics = np.sort(np.concatenate(continuous, axis=2), axis=2)
        return min(shortfall, _compute_shortfall(order_statistics, centre=True))
    return shortfall


def _compute_shortfall(draws: np.ndarray, *, centre: bool) -> float:
    chain_count, draw_count, element_count = draws.shape
    if centre and draws.dtype.kind == "f":
        ess = _diagnose_with_mean(draws - np.median(draws, axis=1, keepdims=True)).ess
    elif centre:
        # Centring would separate the ranks of tied values, so each chain is diagnosed alone.
        per_chain = np.array([_diagnose_with_mean(chain[None]).ess for chain in draws])
        ess = np.nan_to_num(per_chain, nan=draw_count).sum()
    else:
        ess = _diagnose_with_mean(draws).ess
    required = compute_thresholds(chain_count, element_count).ess
    return float(np.nan_to_num(required * min(draw_count / _REFERENCE_DRAWS, 1.0) / ess))
