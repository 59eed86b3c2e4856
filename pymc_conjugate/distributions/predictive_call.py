"""Read the arguments of the ``pm.sample_posterior_predictive`` call that is being compiled.

PyMC compiles one graph for prior and posterior predictive sampling, and has no hook that tells
them apart. The function's inputs do not suffice: a variable with constant hyperparameters has
none in either case, and the data that were fitted before ``pm.set_data`` are only in the trace.
So this module, alone, reads the call stack.
"""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr


@dataclass(frozen=True)
class PredictiveCall:
    """A call of ``pm.sample_posterior_predictive``.

    Attributes
    ----------
    model : pm.Model
    observed_data, constant_data : dict
        The trace's groups of those names. They are empty if the trace has no such group.
    dim_lengths : dict
        The length of each dimension in the trace.
    overwrites_data : bool
        Whether the call will replace those groups with the model's current data.
    """

    model: Any
    observed_data: dict[str, np.ndarray]
    constant_data: dict[str, np.ndarray]
    dim_lengths: dict[str, int]
    overwrites_data: bool


def find_forward_model() -> Any:
    """The model whose prior or posterior predictive is being compiled on this thread, or None."""
    variables = _find_frame_locals(pm.compile_forward_sampling_function)
    return None if variables is None else variables["model"]


def find_predictive_call() -> PredictiveCall | None:
    """The call in progress on this thread, or None if there is none or it has prior draws."""
    variables = _find_frame_locals(pm.sample_posterior_predictive)
    if variables is None or find_forward_model() is None:
        return None
    tree = xr.DataTree() if variables["idata"] is None else variables["idata"]
    if tree.name == "prior":
        return None
    if "posterior" not in tree.children and tree.parent is not None:
        tree = tree.parent
    groups = {name: node.dataset for name, node in tree.children.items()}
    observed, constant, posterior = (
        groups.get(name, xr.Dataset()) for name in ("observed_data", "constant_data", "posterior")
    )
    return PredictiveCall(
        model=variables["model"],
        observed_data={str(name): x.to_numpy() for name, x in observed.items()},
        constant_data={str(name): x.to_numpy() for name, x in constant.items()},
        dim_lengths={
            str(dim): length
            for group in (posterior, observed, constant)
            for dim, length in group.sizes.items()
        },
        overwrites_data=variables["extend_inferencedata"] and not variables["predictions"],
    )


def _find_frame_locals(function: Callable[..., Any]) -> Any:
    code = inspect.unwrap(function).__code__
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals for frame in frames if frame.f_code is code), None)
