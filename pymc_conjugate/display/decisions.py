"""Best-arm comparisons of a variable's elements, as labelled arrays."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_conjugate.display.variables import VariableView
from pymc_conjugate.formulas import quasi_monte_carlo
from pymc_conjugate.formulas.dependence_structure import NoQuadratureError, compare_elements

type ArmDims = str | Sequence[str] | None


def compare_arms(
    variable: VariableView, higher_is_better: bool, dim: ArmDims, *, is_loss: bool
) -> xr.DataArray:
    """Return each arm's expected loss if ``is_loss``, or else its probability of being best."""
    if not isinstance(higher_is_better, bool | np.bool_):
        raise TypeError(f"higher_is_better must be True or False, but is {higher_is_better!r}")
    template, marginal, highest = variable.template, variable.marginal, bool(higher_is_better)
    axes = template.get_axis_num(_resolve_arm_dims(template, dim))
    indices = np.moveaxis(
        np.arange(template.size).reshape(template.shape), axes, range(-len(axes), 0)
    )
    # Each row holds the arms of one comparison.
    indices = indices.reshape(-1, max(math.prod(indices.shape[-len(axes) :]), 1))
    values, attrs = np.empty(template.size), {"method": "quadrature", "error": 0.0}
    try:
        if marginal is None or variable.get_dependence is None:
            raise NoQuadratureError
        dependence = variable.get_dependence()
        for arms in indices:
            result = compare_elements(marginal, dependence, arms, highest)
            values[arms] = result.loss if is_loss else result.probability
    except NoQuadratureError:
        if template.size:
            estimate = _estimate_comparison(variable, indices, highest, is_loss)
            values[indices], attrs = estimate.value, describe_estimate(estimate)
    return template.copy(data=values.reshape(template.shape)).assign_attrs(attrs)


def describe_estimate(estimate: quasi_monte_carlo.Estimate) -> dict[str, Any]:
    """Return the attributes with which a result declares its Monte Carlo error."""
    error = float(np.nanmax(estimate.error, initial=0.0))
    return {"method": quasi_monte_carlo.METHOD, "error": error, "draws": estimate.draw_count}


def _estimate_comparison(
    variable: VariableView, indices: np.ndarray, highest: bool, is_loss: bool
) -> quasi_monte_carlo.Estimate:
    @np.errstate(invalid="ignore")
    def compute_regret(draws: np.ndarray) -> np.ndarray:
        arms = draws[:, indices] * (1.0 if highest else -1.0)
        best = arms.max(axis=-1, keepdims=True)
        return np.where(arms == best, 0.0, best - arms)

    def compute_probability(draws: np.ndarray) -> np.ndarray:
        is_best = compute_regret(draws) == 0
        return (is_best / is_best.sum(axis=-1, keepdims=True)).mean(axis=0)

    if not is_loss:
        return quasi_monte_carlo.estimate_expectation(
            variable.draw, compute_probability, variable.elements_per_draw
        )
    has_mean = variable.has_moment(1)[indices].all(axis=-1, keepdims=True)

    def compute_loss(draws: np.ndarray) -> np.ndarray:
        return np.where(has_mean, compute_regret(draws).mean(axis=0), np.nan)

    with np.errstate(all="ignore"):
        pilot = variable.pilot_sample[:, indices]
        scale = pilot.std(axis=0).max(axis=-1, keepdims=True)
        # The second term is the rounding error of constant arms.
        tolerance = quasi_monte_carlo.TOLERANCE * scale + 1e-12 * abs(pilot[0])
    return quasi_monte_carlo.estimate_expectation(
        variable.draw, compute_loss, variable.elements_per_draw, tolerance=tolerance
    )


def _resolve_arm_dims(template: xr.DataArray, dim: ArmDims) -> list[Hashable]:
    name, dims = template.name, list(template.dims)
    if not dims:
        raise ValueError(f"{name!r} is a scalar; arms are the elements of a batch or a vector")
    if dim is None and len(dims) > 1:
        raise ValueError(
            f"{name!r} has the dims {dims}; pass dim= to select those that index the arms"
        )
    requested_dims: list[Any] = list(dim) if isinstance(dim, list | tuple) else [dim]
    arm_dims = dims if dim is None else requested_dims
    if not arm_dims or len(set(arm_dims) & set(dims)) < len(arm_dims):
        raise ValueError(f"dim must be among {dims}, each at most once, but is {dim!r}")
    return arm_dims
