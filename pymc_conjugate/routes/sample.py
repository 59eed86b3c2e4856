"""``pm.sample``, with the conjugate part solved exactly."""

import logging
import time
from dataclasses import replace
from typing import Any

import pymc as pm
import xarray as xr

from pymc_conjugate.bambi_adapter import is_bambi_model, sample_bambi_model
from pymc_conjugate.progress import Progress
from pymc_conjugate.routes.arguments import (
    SamplingRequest,
    needs_pymc,
    validate_arguments,
)
from pymc_conjugate.routes.selection import RouteSelector
from pymc_conjugate.threads import limit_blas_threads, limit_cores

_log = logging.getLogger("pymc.conjugate")


def sample(
    draws: int = 1000, *, model: Any = None, route: str | None = None, **arguments: Any
) -> Any:
    """Draw from a model's posterior, solving its conjugate part in closed form.

    It takes the arguments of ``pm.sample`` and returns the same groups, names, dims and dtypes.
    Arguments that tune NUTS are always validated, and apply if NUTS runs. ``chains`` defaults to
    4 unless PyMC's samplers run. With ``step``, ``trace``, ``callback`` or
    ``return_inferencedata=False``, the call goes to ``pm.sample`` unchanged.

    Parameters
    ----------
    draws : int
        Draws per chain.
    model : pm.Model or bambi.Model, optional
        The default is the model in context. It is left unchanged.
    route : {"exact", "enumeration", "independence", "gibbs", "latent", "nuts", "pymc"}, optional
        Overrides the route that `explain` shows.
    **arguments
        The keyword arguments of ``pm.sample``. A Bambi model also takes ``omit_offsets`` and
        ``include_response_params``, and its result is that of its ``fit``.

    Returns
    -------
    DataTree
        The groups of ``pm.sample``. Posterior variables have dims ``(chain, draw, ...)``.

    Raises
    ------
    ValueError
        If an argument is invalid, or ``route`` does not apply to the model.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     p = pm.Beta("p", 1, 1)
    ...     k = pm.Binomial("k", 10, p, observed=7)
    ...     idata = pmc.sample(chains=4, random_seed=1, quiet=True)
    >>> idata.posterior["p"].shape
    (4, 1000)
    """
    if is_bambi_model(model):
        return sample_bambi_model(sample, model, draws=draws, route=route, **arguments)
    model, start_time = pm.modelcontext(model), time.perf_counter()
    if needs_pymc(model, draws, arguments):
        if route not in (None, "pymc"):
            raise ValueError(
                f"route {route!r} cannot be taken with arguments that need pm.sample itself"
            )
        with limit_blas_threads(None):
            return pm.sample(draws, model=model, **arguments)
    validate_arguments(draws, arguments)
    is_quiet = arguments.get("quiet", False)
    shows_progress = bool(arguments.get("progressbar", True)) and not is_quiet
    with (
        limit_cores(arguments.get("cores")),
        Progress(shows_progress, arguments.get("progressbar_theme")) as progress,
    ):
        request = SamplingRequest(model, draws, arguments, progress, start_time, route is not None)
        selector = RouteSelector(model, route, progress)
        if request.blas_cores == "auto" and selector.is_exact_without_blas():
            # Finding the BLAS libraries would take a quarter of the time.
            unlimited = replace(request, arguments=arguments | {"blas_cores": None})
            if (idata := _run_next_plan(selector, unlimited)) is not None:
                return idata
        # PyMC sets and restores its own limit, which must not outlive that of a concurrent call.
        with limit_blas_threads(None):
            while (idata := _run_next_plan(selector, request)) is None:
                continue
        return idata


def _run_next_plan(selector: RouteSelector, request: SamplingRequest) -> xr.DataTree | None:
    with request.limit_blas_threads():
        plan = selector.select_plan()
    if not request.arguments.get("quiet"):
        _log.info(plan.format_log_line())
    return selector.run_plan(plan, request)
