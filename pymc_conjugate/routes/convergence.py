"""Warn about Markov chains that have not converged, at the levels that ``pm.sample`` uses."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import xarray as xr

from pymc_conjugate.samplers.diagnostics import compute_thresholds, diagnose_variable

_log = logging.getLogger("pymc.conjugate")

_MIN_DRAWS = 100
_RECOMMENDED_CHAINS = 4
_MAX_NAMES = 6
_REFERENCE = "See https://arxiv.org/abs/1903.08008 for details"


def log_convergence_warnings(idata: xr.DataTree, extra_draws: Mapping[str, np.ndarray]) -> None:
    """Check the sampler's statistics, and every element of the posterior and ``extra_draws``."""
    posterior = idata["posterior"].dataset
    statistics = {name: x.to_numpy() for name, x in idata["sample_stats"].data_vars.items()}
    if divergence_count := int(np.sum(statistics.get("diverging", 0))):
        _log.error(
            f"Divergences after tuning: {divergence_count}. "
            "Increase `target_accept` or reparameterize."
        )
    for name in statistics.keys() & {"reached_max_treedepth", "maxdepth_reached"}:
        for chain in np.flatnonzero([x.mean() > 0.05 for x in statistics[name]]):
            _log.warning(
                f"Chain {chain} reached the maximum tree depth. "
                "Increase `max_treedepth` or `target_accept`, or reparameterize."
            )
    chain_count = posterior.sizes.get("chain", 0)
    if posterior.sizes.get("draw", 0) < _MIN_DRAWS:
        _log.info("The number of samples is too small to check convergence reliably.")
        return
    if chain_count < _RECOMMENDED_CHAINS:
        _log.info(f"Convergence diagnostics are more reliable with {_RECOMMENDED_CHAINS} chains.")
    arrays = {**extra_draws, **{str(name): x.to_numpy() for name, x in posterior.items()}}
    arrays = {name: x for name, x in arrays.items() if x.size}
    sizes = np.array([math.prod(x.shape[2:]) for x in arrays.values()])
    high_rhat, low_ess = [], []
    for (name, draws), size in zip(arrays.items(), sizes, strict=True):
        # Larger variables do not count, so they never loosen the test of a hyperparameter.
        thresholds = compute_thresholds(chain_count, int(sizes[sizes <= size].sum()))
        rhat, ess = diagnose_variable(draws.real)
        if rhat > thresholds.rhat:
            high_rhat.append((-rhat, f"`{name}` ({rhat:.3f})"))
        if ess < thresholds.ess:
            low_ess.append((ess, f"`{name}` ({ess / chain_count:.0f})"))
    if high_rhat:
        _log.info(
            f"The rhat statistic is larger than 1.01 for {_format_worst(high_rhat)}. "
            f"The chains may not have converged. {_REFERENCE}"
        )
    if low_ess:
        _log.error(
            f"The effective sample size per chain is smaller than 100 for "
            f"{_format_worst(low_ess)}. Estimates and rhat are unreliable. {_REFERENCE}"
        )


def _format_worst(entries: list[tuple[float, str]]) -> str:
    text = ", ".join(label for _, label in sorted(entries)[:_MAX_NAMES])
    return f"{text} and {len(entries) - _MAX_NAMES} more" if len(entries) > _MAX_NAMES else text
