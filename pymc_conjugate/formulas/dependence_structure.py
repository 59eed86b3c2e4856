"""Dependence among a variable's elements, which decides the method for comparing them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_conjugate.formulas import arms
from pymc_conjugate.formulas.best_arm import (
    BestArmResult,
    compare_independent_arms,
    compare_two_arms,
)
from pymc_conjugate.formulas.marginal import Marginal


class DependenceStructure(NamedTuple):
    """The dependence among a variable's elements.

    Attributes
    ----------
    group : array of int
        It broadcasts against the variable. Elements of different groups are independent.
    reason : str
        Why the elements of one group are dependent, as a predicate of "its elements".
    is_simplex : bool
        Whether a group is a Dirichlet vector.
    compute_squared_scales : callable, optional
        If a group is jointly normal or Student-t: from flat indices in one group and rows of
        weights, the squared scale of each weighted sum.
    """

    group: np.ndarray
    reason: str
    is_simplex: bool = False
    compute_squared_scales: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


class NoQuadratureError(ValueError):
    """Arms that one-dimensional quadrature cannot compare."""


def build_batch_dependence(marginal: Marginal, core: int, is_simplex: bool) -> DependenceStructure:
    """Return the structure of a batch of independent members with ``core`` event axes."""
    shape = marginal.shape
    member_shape = shape[: len(shape) - core] + (1,) * core
    group = np.arange(np.prod(member_shape, dtype=int)).reshape(member_shape)
    if core != 1 or marginal.scale_matrix is None:
        return DependenceStructure(group, "are entries of one random vector or matrix", is_simplex)
    build_matrix = marginal.scale_matrix

    def compute_squared_scales(indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        *member, components = map(np.atleast_1d, np.unravel_index(indices, shape))
        matrix = np.broadcast_to(build_matrix(), (*shape, shape[-1]))[tuple(x[0] for x in member)]
        return (weights @ matrix[np.ix_(components, components)] * weights).sum(axis=-1)

    return DependenceStructure(
        group, describe_gaussian_dependence(marginal), compute_squared_scales=compute_squared_scales
    )


def describe_gaussian_dependence(marginal: Marginal) -> str:
    return "are correlated" if marginal.family == "norm" else "share an unknown variance"


def _select_elements(marginal: Marginal, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, marginal.shape).flat[indices]


def select_parameters(marginal: Marginal, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the parameters of the elements at the flat ``indices``, if they have a quadrature."""
    if marginal.is_circular:
        raise ValueError("angles have no order, so they cannot be compared as arms")
    if marginal.family not in arms.ARM_BUILDERS:
        raise NoQuadratureError(f"there is no quadrature for its distribution, {marginal.family}")
    parameters = {
        name: _select_elements(marginal, x, indices).astype(float)
        for name, x in marginal.parameters.items()
    }
    if any(np.isnan(x).any() for x in parameters.values()):
        raise NoQuadratureError("some of its elements have no density in closed form")
    return parameters


def select_independent_arms(
    marginal: Marginal, dependence: DependenceStructure, indices: np.ndarray
) -> tuple[str, dict[str, np.ndarray]]:
    """Return the family and parameters of independent arms with the elements' order and ratios."""
    family, parameters = marginal.family, select_parameters(marginal, indices)
    group_count = len(np.unique(_select_elements(marginal, dependence.group, indices)))
    if group_count == 1 and dependence.is_simplex:
        # The components are Gamma variables divided by their sum, and are independent of that sum.
        total = (parameters["a"] + parameters["b"])[0]
        return "gamma", {"a": parameters["a"], "scale": np.full(len(indices), 1.0 / total)}
    if not np.all(parameters.get("scale", 1.0) > 0):
        raise NoQuadratureError("some of its elements are constants")
    if group_count < len(indices) and not (
        group_count == 1
        and family == "norm"
        and _is_uncorrelated(dependence, indices, parameters["scale"])
    ):
        raise NoQuadratureError(f"its elements {dependence.reason}")
    return family, parameters


def compare_elements(
    marginal: Marginal, dependence: DependenceStructure, indices: np.ndarray, highest: bool
) -> BestArmResult:
    """Return the best-arm result for the elements at the flat ``indices``."""
    if len(indices) == 1:
        return BestArmResult(np.ones(1), np.zeros(1))
    if len(indices) == 2 and (difference := find_joint_difference(marginal, dependence, indices)):
        return compare_two_arms(*difference, highest)
    family, parameters = select_independent_arms(marginal, dependence, indices)
    columns = {name: x[:, None] for name, x in parameters.items()}
    return compare_independent_arms(arms.ARM_BUILDERS[family](**columns), highest)


def find_joint_difference(
    marginal: Marginal, dependence: DependenceStructure, indices: np.ndarray
) -> tuple[float, float, float] | None:
    """Return the location, scale and df of a difference within a normal or Student-t vector."""
    parameters = select_parameters(marginal, indices)
    first_group, second_group = _select_elements(marginal, dependence.group, indices)
    if first_group != second_group or dependence.compute_squared_scales is None:
        return None
    (squared_scale,) = dependence.compute_squared_scales(indices, np.array([[1.0, -1.0]]))
    if not squared_scale > 0:
        raise NoQuadratureError("its two elements differ by a constant")
    first, second = parameters["loc"]
    return first - second, np.sqrt(squared_scale), parameters.get("df", [np.inf])[0]


def _is_uncorrelated(
    dependence: DependenceStructure, indices: np.ndarray, scale: np.ndarray
) -> bool:
    """Test the off-diagonal quadratic form at random points, without forming the matrix."""
    if dependence.compute_squared_scales is None:
        return False
    weights = np.random.default_rng(0).standard_normal((4, len(indices)))
    excess = dependence.compute_squared_scales(indices, weights / scale) - (weights**2).sum(axis=-1)
    return bool(np.all(abs(excess) < 1e-10 + 1e-14 * len(indices)))
