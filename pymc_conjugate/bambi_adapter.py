"""Accept a ``bambi.Model`` wherever a PyMC model is accepted.

Bambi's PyMC model has centred predictors, so its intercept is the value at their means. ``fit``
reports the intercept at zero, and omits the standardised offsets of group terms. Bambi has no
public function for that conversion, so this module, alone, calls its private ones.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr


def is_bambi_model(model: Any) -> bool:
    """Whether ``model`` is a ``bambi.Model``. Bambi is optional, and is not imported."""
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def get_pymc_model(model: Any) -> Any:
    """Return the PyMC model of a Bambi model, ``model`` itself, or the model in context."""
    if not is_bambi_model(model):
        return pm.modelcontext(model)
    if not model.built:
        model.build()
    return model.backend.model


def sample_bambi_model(
    sample: Callable[..., xr.DataTree],
    model: Any,
    *,
    omit_offsets: bool = True,
    include_response_params: bool = False,
    var_names: Any = None,
    **arguments: Any,
) -> xr.DataTree:
    """Run ``sample`` on the PyMC model, and return the draws as ``model.fit`` does."""
    if not arguments.get("return_inferencedata", True):
        raise ValueError("return_inferencedata=False is not supported for a Bambi model")
    idata = sample(model=get_pymc_model(model), var_names=list_stored_names(model), **arguments)
    return convert_to_bambi_draws(model, idata, var_names, omit_offsets, include_response_params)


def list_stored_names(model: Any) -> list[str]:
    """The variables that Bambi samples: all but the likelihood's parameters for each row."""
    backend, row_parameters = get_pymc_model(model), model.family.likelihood.params
    deterministics = [x for x in backend.deterministics if x.name not in row_parameters]
    return [x.name for x in (*backend.free_RVs, *deterministics)]


def convert_to_bambi_draws(
    model: Any,
    idata: xr.DataTree,
    var_names: Any = None,
    omit_offsets: bool = True,
    include_response_params: bool = False,
) -> xr.DataTree:
    """Convert draws of the PyMC model, in place, and keep ``var_names`` if it is given."""
    idata = model.backend._clean_results(idata, omit_offsets, include_response_params)
    if var_names is not None:
        names = [var_names] if isinstance(var_names, str) else list(var_names)
        posterior = idata["posterior"].to_dataset()
        if unknown := [name for name in names if name not in posterior]:
            raise ValueError(f"var_names has {unknown}, but the variables are {list(posterior)}")
        idata["posterior"] = posterior[names]
    return idata


def has_bambi_draws(idata: Any) -> bool:
    """Whether the posterior of ``idata`` is marked as having Bambi's conventions."""
    has_groups = isinstance(idata, xr.DataTree) and "posterior" in idata.children
    posterior = idata["posterior"] if has_groups else idata
    return getattr(posterior, "attrs", {}).get("modeling_interface") == "bambi"


def convert_to_pymc_draws(model: Any, idata: Any) -> Any:
    """Return draws of the PyMC model's variables. Other models' draws are returned as they are."""
    if not is_bambi_model(model) or idata is None:
        return idata
    get_pymc_model(model)
    if has_bambi_draws(idata):
        if not (isinstance(idata, xr.DataTree) and "posterior" in idata.children):
            idata = xr.DataTree.from_dict({"posterior": xr.Dataset(dict(idata))})
        return model._re_center_intercept(idata)
    if _find_centred_intercepts(model):
        raise ValueError(
            "idata is not the result of pmc.sample or fit on a Bambi model, so it is unknown "
            "whether its intercept is centred; for draws of the PyMC model, pass "
            "model.backend.model"
        )
    return idata


def build_uncentred_model(model: Any) -> Any:
    """Return a PyMC model in which each intercept has the meaning that it has in ``fit``.

    The free variable is renamed to ``<name>_centered``, and ``<name>`` is a Deterministic.
    """
    backend = get_pymc_model(model)
    if not (intercepts := _find_centred_intercepts(model) if is_bambi_model(model) else []):
        return backend
    clone = backend.copy()
    for name, term_names, predictor_means in intercepts:
        centred, dims = clone.named_vars.pop(name), clone.named_vars_to_dims.pop(name, None)
        centred.name = clone.rvs_to_values[centred].name = f"{name}_centered"
        clone.add_named_variable(centred, dims)
        slopes = pt.concatenate([pt.atleast_Nd(clone[x], n=centred.ndim + 1) for x in term_names])
        pm.Deterministic(name, centred - predictor_means @ slopes, model=clone, dims=dims)
    return clone


def _find_centred_intercepts(model: Any) -> list[tuple[str, list[str], np.ndarray]]:
    """For each centred intercept: its name, its common terms, and the means of their columns."""
    return [
        (
            _get_term_name(part.component.intercept_term),
            [*map(_get_term_name, part.component.common_terms.values())],
            part.design_matrix_without_intercept.mean(axis=0),
        )
        for part in model.backend.distributional_components.values()
        if model.center_predictors and part.component.intercept_term and part.component.common_terms
    ]


def _get_term_name(term: Any) -> str:
    return term.alias or term.name
