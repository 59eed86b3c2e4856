"""The arguments of ``pm.sample``, validated before any route runs."""

import inspect
import multiprocessing
import operator
import warnings
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile import Mode, get_mode
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.rewriting.basic import EquilibriumGraphRewriter, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from pymc_conjugate.internals import (
    STEP_METHODS,
    assign_step_methods,
    convert_str_to_rv_dict,
    make_initial_point_expression,
)
from pymc_conjugate.progress import Progress
from pymc_conjugate.threads import limit_blas_threads

DEFAULT_CHAINS = 4
DEFAULT_TUNE = 1000
LABEL_OPTIONS = "coords", "dims"
DENSITY_GROUPS = {
    "log_likelihood": pm.compute_log_likelihood,
    "log_prior": pm.stats.compute_log_prior,
}

_PARAMETERS = set(inspect.signature(pm.sample).parameters) - {"kwargs"}
_IDATA_OPTIONS = {*LABEL_OPTIONS, *DENSITY_GROUPS, "include_transformed", "save_warmup"}
_STEP_NAMES = {method.name for method in STEP_METHODS}
_NUTS_OPTIONS = {
    name
    for base in pm.NUTS.__mro__[:2]
    for name in inspect.signature(base.__init__).parameters
    if name not in ("self", "vars", "model", "compile_kwargs") and not name.endswith("kwargs")
}
_NUTS_SAMPLERS = "pymc", "nutpie", "numpyro", "blackjax"
_INIT_METHODS = (
    *("auto", "adapt_diag", "jitter+adapt_diag", "jitter+adapt_diag_grad", "adapt_full"),
    *("jitter+adapt_full", "advi", "advi+adapt_diag", "advi_map", "map", "jitter+map"),
)
_PROGRESS_BARS = (
    *("combined", "combined+stats", "stats+combined"),
    *("split", "split+stats", "stats+split"),
)


@dataclass(frozen=True)
class SamplingRequest:
    """One call of `sample`, with validated arguments.

    Attributes
    ----------
    start_time : float
        The value of `time.perf_counter` at the start of the call.
    is_route_requested : bool
        Whether the caller named the route, which then continues even if it is slow.
    """

    model: pm.Model
    draws: int
    arguments: Mapping[str, Any]
    progress: Progress
    start_time: float
    is_route_requested: bool

    @property
    def chain_count(self) -> int:
        return count_chains(self.arguments)

    @property
    def blas_cores(self) -> Any:
        return self.arguments.get("blas_cores", "auto")

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Apply `blas_cores`. ``None`` changes nothing, and so needs no scan for libraries."""
        return nullcontext() if self.blas_cores is None else limit_blas_threads(self.blas_cores)

    @property
    def stored_warmup_count(self) -> int:
        """The length of the warm-up groups, on a route that needs no tuning."""
        if not should_keep_warmup(self.arguments):
            return 0
        tune = self.arguments.get("tune")
        return DEFAULT_TUNE if tune is None else tune

    @property
    def should_check_convergence(self) -> bool:
        is_enabled = self.arguments.get("compute_convergence_checks", True)
        return is_enabled and not self.arguments.get("quiet")


def needs_pymc(model: Any, draws: int, arguments: Mapping[str, Any]) -> bool:
    """Whether only ``pm.sample`` can run the call, or reject it with its own error."""
    if unknown := set(arguments) - _PARAMETERS - _STEP_NAMES - _NUTS_OPTIONS:
        raise TypeError(f"sample got arguments that pm.sample does not take: {sorted(unknown)}")
    idata_options = {
        name
        for name, value in (arguments.get("idata_kwargs") or {}).items()
        if value is not None or name not in inspect.signature(pm.to_inference_data).parameters
    }
    return (
        any(arguments.get(name) is not None for name in ("step", "trace", "callback"))
        or not arguments.get("return_inferencedata", True)
        or not idata_options <= _IDATA_OPTIONS
        or not model.free_RVs
        or draws < 1
    )


def validate_arguments(draws: int, arguments: Mapping[str, Any]) -> None:
    """Raise for an invalid value, including one that only configures a sampler that may not run."""
    _require_integer("draws", draws, 1)
    minimums = {"tune": 0, "chains": 1, "cores": 1, "n_init": 0, "jitter_max_retries": 0}
    for name, minimum in minimums.items():
        if arguments.get(name) is not None:
            _require_integer(name, arguments[name], minimum)
    blas_cores = arguments.get("blas_cores")
    if blas_cores not in (None, "auto") and not (isinstance(blas_cores, int) and blas_cores > 0):
        raise ValueError(f"blas_cores must be a positive int, 'auto' or None, not {blas_cores!r}")
    if np.array_equal(arguments.get("random_seed", 0), -1):
        raise ValueError("random_seed must not be -1; pass None for an unseeded run")
    if not isinstance(init := arguments.get("init", "auto"), str):
        raise TypeError(f"init must be a string, but is {init!r}")
    _require_choice("init", init.lower(), _INIT_METHODS)
    if arguments.get("nuts_sampler") is not None:
        _require_choice("nuts_sampler", arguments["nuts_sampler"], _NUTS_SAMPLERS)
    if isinstance(arguments.get("progressbar"), str):
        _require_choice("progressbar", arguments["progressbar"], _PROGRESS_BARS)
    if isinstance(arguments.get("mp_ctx"), str):
        _require_choice("mp_ctx", arguments["mp_ctx"], multiprocessing.get_all_start_methods())
    _validate_backend(arguments.get("backend"), arguments.get("compile_kwargs") or {})
    _validate_step_options(arguments)


def _require_integer(name: str, value: Any, minimum: int) -> None:
    try:
        operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")


def _require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but is {value!r}")


def _validate_backend(backend: str | None, compile_kwargs: Mapping[str, Any]) -> None:
    if backend is not None and "mode" in compile_kwargs:
        raise ValueError("pass only one of backend and compile_kwargs['mode']")
    if mode := backend or compile_kwargs.get("mode"):
        get_mode(mode)


def _validate_step_options(arguments: Mapping[str, Any]) -> None:
    for name in _STEP_NAMES & arguments.keys():
        if not isinstance(arguments[name], Mapping):
            raise TypeError(f"{name} must be a dict of step options, but is {arguments[name]!r}")
    options = arguments.get("nuts", {})
    if arguments.get("nuts_sampler_kwargs") is not None:
        if "nuts" in arguments:
            raise ValueError("pass only one of nuts and nuts_sampler_kwargs")
        warnings.warn("nuts_sampler_kwargs is deprecated; pass nuts", FutureWarning, stacklevel=5)
        options = arguments["nuts_sampler_kwargs"]
    if "target_accept" in arguments and "target_accept" in options:
        raise ValueError("target_accept was passed twice: directly, and in nuts")
    target_accept = arguments.get("target_accept", options.get("target_accept"))
    if target_accept is not None and not 0 < target_accept < 1:
        raise ValueError(f"target_accept must be in (0, 1), but is {target_accept}")


def count_chains(arguments: Mapping[str, Any]) -> int:
    """The number of chains on a route that runs them all in one process."""
    initvals = arguments.get("initvals")
    if arguments.get("chains") is None and isinstance(initvals, list | tuple) and initvals:
        return len(initvals)
    return arguments.get("chains") or max(DEFAULT_CHAINS, arguments.get("cores") or 0)


def should_keep_warmup(arguments: Mapping[str, Any]) -> bool:
    """Whether the result has warm-up groups."""
    is_saved = (arguments.get("idata_kwargs") or {}).get("save_warmup", True)
    return bool(is_saved) and not arguments.get("discard_tuned_samples", True)


@node_rewriter([OpFromGraph])
def _inline_graph(_: Any, node: Any) -> Any:
    return node.op.fgraph.bind(node.inputs)


def _build_python_mode() -> Mode:
    """A mode that inlines each OpFromGraph, whose inner graph even FAST_COMPILE compiles to C."""
    stages = "ShapeOpt", "canonicalize", "stabilize"
    query = RewriteDatabaseQuery(stages, exclude=["cxx_only"])
    inliner = EquilibriumGraphRewriter([_inline_graph], max_use_ratio=100)
    return Mode("py", query).register((inliner, 49))


def compute_initial_points(
    model: Any, initvals: Any, *, is_transformed: bool
) -> list[dict[str, np.ndarray]]:
    """PyMC's initial point, without jitter, for each non-empty dict in ``initvals``."""
    names = {x.name for x in (*model.named_vars.values(), *model.value_vars)}
    per_chain, points = [initvals] if isinstance(initvals, Mapping) else initvals or (), []
    for seed, overrides in enumerate(filter(None, per_chain)):
        if unknown := {str(getattr(key, "name", key)) for key in overrides} - names:
            raise KeyError(f"initvals has {sorted(unknown)}, which are not variables of the model")
        points.append(_compute_initial_point(model, overrides, seed, is_transformed=is_transformed))
    return points


def _compute_initial_point(
    model: Any, overrides: Mapping[Any, Any], seed: int, *, is_transformed: bool
) -> dict[str, np.ndarray]:
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values
        | convert_str_to_rv_dict(model, dict(overrides)),
        return_transformed=is_transformed,
    )
    expressions = pm.pytensorf.replace_rng_nodes(expressions)
    values = pm.compile([], expressions, random_seed=seed, mode=_build_python_mode())()
    variables = model.value_vars if is_transformed else model.free_RVs
    return {x.name: value for x, value in zip(variables, values, strict=True)}


def validate_initvals(model: Any, initvals: Any, chain_count: int) -> None:
    """Raise for an unknown name, a wrong shape, or an initial point with zero density."""
    if initvals is None:
        return
    if not isinstance(initvals, Mapping) and len(initvals) != chain_count:
        raise ValueError(f"initvals has {len(initvals)} entries, but chains is {chain_count}")
    points = compute_initial_points(model, initvals, is_transformed=True)
    if not points:
        return
    for name, default in _compute_initial_point(model, {}, 0, is_transformed=True).items():
        for point in points:
            if point[name].shape != default.shape:
                raise ValueError(
                    f"initvals gives `{name}` shape {point[name].shape}, not {default.shape}"
                )
    with np.errstate(all="ignore"):
        model.check_start_vals(points, mode=_build_python_mode())


def select_collapsed_arguments(collapsed: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``pm.sample`` that still apply to the ``collapsed`` model."""
    names = {x.name for x in (*collapsed.free_RVs, *collapsed.value_vars)}

    def select_initvals(initvals: Any) -> Any:
        if isinstance(initvals, Mapping):
            by_name = {getattr(key, "name", key): value for key, value in initvals.items()}
            return {name: value for name, value in by_name.items() if name in names}
        return initvals and [select_initvals(x) for x in initvals]

    excluded = {"idata_kwargs"}
    if arguments.keys() & {*_STEP_NAMES, *_NUTS_OPTIONS, "nuts_sampler_kwargs", "nuts_sampler"}:
        _, assigned = assign_step_methods(collapsed)
        excluded |= _STEP_NAMES - {method.name for method in assigned}
        if pm.NUTS not in assigned:
            excluded |= {*_NUTS_OPTIONS, "nuts_sampler_kwargs", "nuts_sampler"}
    return {name: value for name, value in arguments.items() if name not in excluded} | {
        "initvals": select_initvals(arguments.get("initvals")),
        "var_names": [rv.name for rv in collapsed.free_RVs],
        "discard_tuned_samples": not should_keep_warmup(arguments),
        "compute_convergence_checks": False,
    }
