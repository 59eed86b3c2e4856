"""Prove that one unknown precision scales a whole Gaussian system, or each of its groups.

The system is then solved at unit precision, and the precision has a conjugate posterior.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.blocks.gaussian.design import Design
from pymc_conjugate.blocks.gaussian.system import Grouping
from pymc_conjugate.blocks.gaussian.terms import GaussianTerm
from pymc_conjugate.dependence import powers
from pymc_conjugate.dependence.matrix_powers import WRONG_EXPONENT_REASON, trace_matrix_power
from pymc_conjugate.dependence.powers import NO_INDEX
from pymc_conjugate.dependence.weights import get_likelihood_family
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.gaussian.elimination import SystemPartition
from pymc_conjugate.gaussian.rows import NO_COORDINATE
from pymc_conjugate.gaussian.sparse import compute_row_indices, factorize_rows
from pymc_conjugate.graph.model_graph import ModelGraph

_EXPONENT_TOLERANCE = 1e-14


class Scaling(NamedTuple):
    """How the precision enters a system that is solved with the precision set to 1.

    Attributes
    ----------
    counts : array of shape (group,)
        The degrees of freedom that the system adds to each group's precision.
    elements : dict
        For each latent variable, each element's group, and the exponent of the precision that
        multiplies it. The exponent is nonzero for a non-centred variable.
    """

    grouping: Grouping
    counts: np.ndarray
    elements: dict[Variable, tuple[np.ndarray, np.ndarray]]


def _build_scaling_error(term: Variable) -> ConjugacyError:
    return ConjugacyError(
        f"the variance of `{term.name}` does not scale with it as the others do; it would be "
        "conjugate if every Gaussian variance were a multiple of the same one"
    )


def _trace_factor_powers(
    design: Design, scales: Sequence[Variable], sign: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each scalar factor, the group of the precision in it and its exponent."""
    graph, features = design.graph, design.features
    group = np.full(features.scalar_factor_count, NO_INDEX)
    exponent = np.zeros(features.scalar_factor_count)
    leaves = powers.enumerate_elements(graph, scales)
    for source, start in features.sources.items():
        try:
            power = powers.trace_power(graph, source, leaves, powers.apply_power_rule)
        except InferenceError as error:
            raise ConjugacyError(
                f"it enters a Gaussian term {error.reason}", error.variables
            ) from None
        if power is not None:
            if isinstance(power.index, Variable):
                raise ConjugacyError("its elements are indexed by a latent label")
            factors, shape = slice(start, start + graph.get_size(source)), graph.get_shape(source)
            group[factors] = np.broadcast_to(power.index, shape).ravel()
            exponent[factors] = sign * np.broadcast_to(power.exponent, shape).ravel()
    return np.where(exponent == 0, NO_INDEX, group), exponent


def _compute_row_maximum(matrix: csr_array, values: np.ndarray, default: float) -> np.ndarray:
    """Return the maximum of ``values``, one per stored entry, in each row; ``default`` if empty."""
    (nonempty,) = np.nonzero(np.diff(matrix.indptr))
    maxima = np.full(matrix.shape[0], default, dtype=values.dtype)
    maxima[nonempty] = np.maximum.reduceat(values, matrix.indptr[nonempty])
    return maxima


def _propagate_groups(
    design: Design, feature_group: np.ndarray
) -> tuple[np.ndarray, dict[Variable, np.ndarray]]:
    """Return the group of each coordinate and row, from those of the features that they share."""
    coordinate = design.features.coordinate
    # `NO_COORDINATE` indexes the extra last element.
    group, row_groups = np.full(design.coordinate_count + 1, NO_INDEX), {}
    for _ in range(len(design.rows) + 1):
        previous_group = group.copy()
        for rv, (_, matrix) in design.rows.items():
            entry_group = np.maximum(feature_group, group[coordinate])[matrix.indices]
            row_groups[rv] = _compute_row_maximum(matrix, entry_group, NO_INDEX)
            entry_group = row_groups[rv][compute_row_indices(matrix)]
            np.maximum.at(group, coordinate[matrix.indices], entry_group)
            group[-1] = NO_INDEX
        if np.array_equal(previous_group, group):
            break
    return np.maximum(group[:-1], 0), {rv: np.maximum(x, 0) for rv, x in row_groups.items()}


def scale_by_precision(design: Design, scales: Sequence[Variable], sign: int) -> Scaling:
    """Return the scaling by ``scales``, each of whose elements scales one group.

    ``sign`` is 1 if they are precisions and -1 if they are variances.
    """
    factor_group, factor_exponent = _trace_factor_powers(design, scales, sign)
    features, group_count = design.features, design.graph.get_size(*scales)
    factor_groups, coordinate = factor_group[features.scalar_factors], features.coordinate
    feature_group = factor_groups.max(axis=1)
    exponent = factor_exponent[features.scalar_factors].sum(axis=1)
    is_mixed = ((factor_groups != feature_group[:, None]) & (factor_groups != NO_INDEX)).any(axis=1)
    if group_count > 1:
        group, row_groups = _propagate_groups(design, feature_group)
    else:
        group = np.zeros(design.coordinate_count, dtype=int)
        row_groups = {rv: np.broadcast_to(0, x.matrix.shape[:1]) for rv, x in design.rows.items()}
    coordinate_group = np.append(group, NO_INDEX)[coordinate]

    def has_mixed_groups(matrix: csr_array, row_group: np.ndarray) -> bool:
        if group_count == 1:
            return False
        expected = row_group[compute_row_indices(matrix)]
        actual_groups = (x[matrix.indices] for x in (feature_group, coordinate_group))
        return bool(is_mixed[matrix.indices].any()) or any(
            np.any((actual != NO_INDEX) & (actual != expected)) for actual in actual_groups
        )

    # Every row must be sqrt(precision) * (offsets + coordinates / precision**coordinate_exponent).
    coordinate_exponent = np.append(np.full(design.coordinate_count, np.nan), 0.0)
    for rv, (_, matrix) in reversed(design.rows.items()):
        (used,) = np.nonzero(np.bincount(matrix.indices, minlength=len(features)))
        unassigned = used[np.isnan(coordinate_exponent[coordinate[used]])]
        coordinate_exponent[coordinate[unassigned]] = 0.5 - exponent[unassigned]
        mismatch = np.abs(coordinate_exponent[coordinate[used]] + exponent[used] - 0.5)
        if np.any(mismatch > _EXPONENT_TOLERANCE) or has_mixed_groups(matrix, row_groups[rv]):
            raise _build_scaling_error(rv)
    coordinate_exponent = np.nan_to_num(coordinate_exponent)
    elements = {}
    for rv, (shape, matrix) in design.values.items():
        entry_exponent = (exponent + coordinate_exponent[coordinate])[matrix.indices]
        entry_group = np.maximum(feature_group, coordinate_group)[matrix.indices]
        row_exponent = _compute_row_maximum(matrix, entry_exponent, 0.0)
        row_group = _compute_row_maximum(matrix, entry_group, 0).clip(0)
        mismatch = np.abs(entry_exponent - row_exponent[compute_row_indices(matrix)])
        if np.any(mismatch > _EXPONENT_TOLERANCE) or has_mixed_groups(matrix, row_group):
            raise _build_scaling_error(rv)
        elements[rv] = row_group.reshape(shape), row_exponent.reshape(shape)
    normalizer_exponent = np.bincount(
        factor_group.clip(0), design.normalizer_exponents * factor_exponent, group_count
    )
    volume_exponent = np.bincount(group, coordinate_exponent[:-1] - 0.5, group_count)
    grouping = Grouping(SystemPartition(group, group_count), row_groups)
    return Scaling(grouping, 2.0 * (normalizer_exponent + volume_exponent), elements)


def remove_matrix_precision(
    graph: ModelGraph, term: GaussianTerm, unknown: Variable, sign: int
) -> tuple[GaussianTerm, np.ndarray | None]:
    """Return ``term`` with the Wishart variable ``unknown`` at I, and each vector's group."""
    shape = term.get_shape(graph)
    if shape[-1:] != graph.get_shape(unknown)[-1:]:
        raise _build_scaling_error(term.rv)
    if term.is_flat:
        return term, None
    if term.column_covariance is None:
        raise _build_scaling_error(term.rv)
    parameter_name, expected_part = term.column_covariance
    parameters = dict(get_likelihood_family(graph, term.rv).parameters or {}, mu=term.mean)
    try:
        power = trace_matrix_power(graph, parameters.pop(parameter_name), unknown)
    except InferenceError as error:
        raise ConjugacyError(
            f"it enters the covariance of `{term.rv.name}` {error.reason}"
        ) from None
    if unknown in graph.get_parents(*parameters.values()):
        raise ConjugacyError(f"it enters a parameter of `{term.rv.name}` besides the covariance")
    if power and power.exponent * sign == 1 and term.rv in graph.observed:
        raise ConjugacyError(f"it enters `{term.rv.name}` {WRONG_EXPONENT_REASON}")
    if (
        not power
        or isinstance(power.index, Variable)
        or (power.exponent * sign, power.part) != (-1, expected_part)
    ):
        raise _build_scaling_error(term.rv)
    # With `unknown` at identity, the last whitening matrix is a multiple of the identity.
    *other_matrices, (_, matrix) = term.whitening_matrices
    sigma = term.align_batch(pt.reciprocal(matrix[..., 0, :1]), 0)
    vector_group = np.broadcast_to(term.align_batch(power.index[..., 0], 0), shape)[..., 0]
    term = replace(term, sigma=sigma, whitening_matrices=tuple(other_matrices))
    return term, vector_group.ravel()


def scale_by_matrix(
    design: Design, unknown: Variable, row_groups: dict[Variable, np.ndarray]
) -> Scaling:
    """Return the scaling by a Wishart variable. All outputs must have the same design."""
    output_count, features = design.graph.get_shape(unknown)[-1], design.features
    group_count = design.graph.get_size(unknown) // output_count**2
    group = np.zeros(design.coordinate_count // output_count, dtype=int)
    _, factor_codes = factorize_rows(*features.scalar_factors.T)
    assignments = {}
    for rv, (_, matrix) in [*design.rows.items(), *((None, x) for x in design.values.values())]:
        has_coordinate = features.coordinate[matrix.indices] != NO_COORDINATE
        feature, value = matrix.indices[has_coordinate], matrix.data[has_coordinate]
        row, row_output = np.divmod(compute_row_indices(matrix)[has_coordinate], output_count)
        node, node_output = np.divmod(features.coordinate[feature], output_count)
        # Each entry must occur exactly once in every output.
        _, entry_codes = factorize_rows(row, node, factor_codes[feature], value)
        if (
            np.any(row_output != node_output)
            or np.any(np.bincount(entry_codes) != output_count)
            or len(factorize_rows(entry_codes, row_output)[0]) != len(row)
        ):
            raise ConjugacyError(
                "the components of the vectors that it scales have different designs"
            )
        if rv is not None:
            assignments[rv] = node, row_groups[rv][row]
            group[node] = row_groups[rv][row]
    for rv, (node, entry_group) in assignments.items():
        if np.any(group[node] != entry_group):
            raise _build_scaling_error(rv)
    row_counts = np.zeros(group_count)
    for term in design.terms:
        if term.rv in row_groups:
            weights = term.get_weights(design.rows[term.rv].shape)[..., 0].ravel()
            row_counts += np.bincount(row_groups[term.rv], weights, group_count)
    elements = {}
    for rv, (shape, matrix) in design.values.items():
        node = features.coordinate[matrix.indices] // output_count
        element_group = _compute_row_maximum(matrix, np.append(group, 0)[node], 0)
        elements[rv] = element_group.reshape(shape), np.zeros(shape)
    grouping = Grouping(SystemPartition(group, group_count, output_count), row_groups)
    return Scaling(grouping, row_counts - np.bincount(group, minlength=group_count), elements)
