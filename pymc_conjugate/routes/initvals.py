"""Run ``pm.sample`` on a model whose posterior modes a pilot run has found."""

import logging
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_conjugate.collapsed.pilot import ChainInitvals
from pymc_conjugate.routes.arguments import count_chains
from pymc_conjugate.samplers.diagnostics import diagnose_variable

_log = logging.getLogger("pymc.conjugate")

# Any other option may be meant for nutpie, which ``pm.sample`` selects by default.
_PORTABLE_NUTS_OPTIONS = {"target_accept", "max_treedepth"}
_MAX_AGREEMENT_RHAT = 1.1


def warn_about_modes(mode_count: int) -> None:
    """Report multimodality, which R-hat misses if all chains are in the same mode."""
    _log.warning(
        f"The posterior has at least {mode_count} modes, and the chains may not move between "
        "them. The fraction of draws in a mode then does not estimate its probability."
    )


def sample_with_pymc(
    draws: int, model: pm.Model, arguments: Mapping[str, Any], initvals: ChainInitvals
) -> xr.DataTree:
    """``pm.sample``, with chains that start at ``initvals`` if they would miss one of those modes.

    Only PyMC's own NUTS takes a start for each chain. It is slower than nutpie, so it runs only if
    it is requested, or if the default chains agree with each other and miss a mode.
    """
    if (mode_count := sum(map(bool, initvals))) > 1 and not arguments.get("quiet"):
        warn_about_modes(mode_count)
    if not (initvals and _accepts_initvals(arguments)):
        return pm.sample(draws, model=model, **arguments)
    chain_count = count_chains(arguments)
    per_chain = [
        {name: x for name, x in values.items() if name in model.named_vars}
        for values in islice(cycle(initvals), chain_count)
    ]
    if arguments.get("nuts_sampler") is None and not model.discrete_value_vars:
        idata = pm.sample(draws, model=model, **arguments)
        if not _has_missed_mode(idata, draws, per_chain[: len(initvals)]):
            return idata
    options = {"chains": chain_count, "initvals": per_chain, "init": "adapt_diag"}
    return pm.sample(draws, model=model, **{**arguments, **options})


def _accepts_initvals(arguments: Mapping[str, Any]) -> bool:
    """Whether ``arguments`` allow PyMC's own NUTS with a start for each chain."""
    step_options = arguments.get("nuts") or arguments.get("nuts_sampler_kwargs") or {}
    return (
        not arguments.get("initvals")
        and arguments.get("init", "auto") == "auto"
        and arguments.get("nuts_sampler") in (None, "pymc")
        and step_options.keys() <= _PORTABLE_NUTS_OPTIONS
        and "backend" not in (arguments.get("compile_kwargs") or {})
    )


def _has_missed_mode(idata: xr.DataTree, draws: int, modes: list[dict[str, np.ndarray]]) -> bool:
    """Whether R-hat shows no failure, although a mode is outside the range of the draws."""
    if "posterior" not in idata.children:
        return False
    posterior = idata["posterior"].dataset
    arrays = {name: posterior[name].to_numpy() for name in modes[0] if name in posterior}
    # An interrupted run has fewer draws, or is padded with NaN.
    if posterior.sizes["draw"] < draws or any(np.isnan(x).any() for x in arrays.values()):
        return False
    if any(diagnose_variable(x).rhat > _MAX_AGREEMENT_RHAT for x in arrays.values() if x.size):
        return False
    return not arrays or any(
        np.any((mode[name] < x.min(axis=(0, 1))) | (mode[name] > x.max(axis=(0, 1))))
        for mode in filter(None, modes)
        for name, x in arrays.items()
    )
