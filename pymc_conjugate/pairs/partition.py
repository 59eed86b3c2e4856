"""Condition or marginalise a multivariate normal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_conjugate.arrays import Array, is_symbolic
from pymc_conjugate.data.arguments import (
    Argument,
    require_exactly_one,
    validate_arguments,
    validate_shapes,
)
from pymc_conjugate.data.coerce import unwrap_container
from pymc_conjugate.data.domains import POSITIVE_DEFINITE, REAL
from pymc_conjugate.data.labels import (
    align_arguments,
    get_axis_labels,
    is_default_index,
    reconcile_labels,
)
from pymc_conjugate.formulas.partition import GaussianParameters

_MATRIX = Argument(POSITIVE_DEFINITE, "dd")
_ARGUMENTS = {
    "mu": Argument(REAL, "d"),
    "cov": _MATRIX,
    "tau": _MATRIX,
    "values": Argument(REAL, "g"),
}


def align_partition(
    arrays: Mapping[str, Any], name: str, selection: Any
) -> tuple[dict[str, Array], np.ndarray]:
    """Return ``arrays`` aligned by label, and the indices of the components in ``selection``."""
    parameters = {key: x for key, x in arrays.items() if key != "values"}
    aligned, labels, _, dims = align_arguments(_ARGUMENTS, parameters, {})
    _, batch_shape, sizes = validate_shapes(_ARGUMENTS, aligned, None)
    if is_symbolic(sizes["d"]):
        raise ValueError("mu needs a static length; use pt.specify_shape")
    selected = _find_components(name, selection, sizes["d"], labels.get("d"))
    if "values" in arrays:
        values = arrays["values"]
        if not is_symbolic(values) and (scalar := unwrap_container("values", values)).ndim == 0:
            values = scalar[None]
        if "d" in labels and not _has_default_labels(values, labels["d"], selected):
            labels["g"] = labels["d"][selected]
        dims = {dim: "g" if axis == "d" else axis for dim, axis in dims.items()}
        sizes = {"g": len(selected)}
        aligned |= align_arguments(
            _ARGUMENTS, {"values": values}, labels, sizes, batch_shape, dims=dims
        ).values
    return aligned, selected


def _has_default_labels(values: Any, labels: pd.Index, selected: np.ndarray) -> bool:
    """Return whether both indexes are default ranges, and that of ``values`` is no selection."""
    value_labels = get_axis_labels(values, 1)[-1]
    if value_labels is None or not (is_default_index(value_labels) and is_default_index(labels)):
        return False
    return not value_labels.isin(selected).all()


def _find_components(name: str, selection: Any, size: int, labels: pd.Index | None) -> np.ndarray:
    if not isinstance(selection, slice):
        keys = np.atleast_1d(selection)
        if keys.dtype == bool and isinstance(selection, pd.Series):
            order = reconcile_labels(name, selection.index, labels)[0]
            selection = keys if order is None else keys[order]
        elif keys.dtype.kind not in "biuf" and labels is not None:
            selection = labels.get_indexer(keys)
            if (selection < 0).any():
                unknown = keys[selection < 0].tolist()
                raise ValueError(f"{name} must be among {labels.tolist()}, but holds {unknown}")
        else:
            selection = keys if keys.size else []
    try:
        selected = np.arange(size)[selection]
    except IndexError as error:
        raise ValueError(f"{name} must index the {size} components: {error}") from None
    if selected.ndim > 1 or len(set(selected)) < len(selected):
        raise ValueError(f"{name} must list distinct components, but is {selected.tolist()}")
    return selected


def _partition_gaussian(
    arrays: Mapping[str, Any], name: str, selection: Any
) -> tuple[GaussianParameters, np.ndarray, np.ndarray, Any]:
    """Return the Gaussian, the selected indices, the other indices and any known values."""
    aligned, selected = align_partition(arrays, name, selection)
    validated = validate_arguments(_ARGUMENTS, aligned, {"g": len(selected)})
    values = validated.values.pop("values", None)
    mu, matrix = validated.values.values()
    rest = np.setdiff1d(np.arange(validated.sizes["d"]), selected)
    return GaussianParameters(mu, matrix, "tau" in arrays), selected, rest, values


def condition_gaussian(
    mu: Any, cov: Any = None, *, tau: Any = None, given: Any, values: Any
) -> GaussianParameters:
    """Condition a multivariate normal on some of its components (PRML 2.73-2.82).

    Parameters
    ----------
    mu : array of shape (..., d)
        The mean.
    cov, tau : array of shape (..., d, d)
        The covariance or the precision. Give exactly one.
    given : integers, labels, slice or boolean mask
        The known components. Integers are always positions.
    values : array of shape (..., len(given))
        The values of the known components. They are matched by label if they and the Gaussian
        have labels, and otherwise are in the order of ``given``.

    Returns
    -------
    GaussianParameters
        ``mu``, ``cov`` and ``tau`` of the other components, in their original order.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> rest = pmc.condition_gaussian([0, 0], [[2, 1], [1, 1]], given=[1], values=[3.0])
    >>> rest.mu, rest.cov
    (array([3.]), array([[1.]]))
    """
    arrays = {"mu": mu, **require_exactly_one(cov=cov, tau=tau), "values": values}
    gaussian, known, rest, values = _partition_gaussian(arrays, "given", given)
    return gaussian.conditional(rest, known, values)


def marginalize_gaussian(
    mu: Any, cov: Any = None, *, tau: Any = None, keep: Any
) -> GaussianParameters:
    """Compute the marginal of some components of a multivariate normal (PRML 2.88-2.98).

    Parameters
    ----------
    mu : array of shape (..., d)
        The mean.
    cov, tau : array of shape (..., d, d)
        The covariance or the precision. Give exactly one.
    keep : integers, labels, slice or boolean mask
        The components of the result, in its order. Integers are always positions.

    Returns
    -------
    GaussianParameters
        ``mu``, of shape (..., len(keep)), and ``cov`` and ``tau`` of those components.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.marginalize_gaussian([0, 5], tau=[[2, 1], [1, 1]], keep=[1]).tau
    array([[0.5]])
    """
    gaussian, kept, rest, _ = _partition_gaussian(
        {"mu": mu, **require_exactly_one(cov=cov, tau=tau)}, "keep", keep
    )
    return gaussian.marginal(kept, rest)
