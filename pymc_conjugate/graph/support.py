"""Detect draws that lie outside the support of a variable's prior or transform."""

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace

CONSTRAINT_TOLERANCE = 1e-4
"""The relative tolerance of an equality constraint. Some samplers work in single precision."""


def is_outside_support(point: EvaluationContext, rv: Variable) -> bool:
    """Whether a draw of ``rv`` has zero prior density or violates its transform's constraint."""
    graph = point.graph
    if not graph.term_parents[rv] <= point.values.keys():
        return False
    try:
        # PyMC's test of a zero sum is too strict for draws in single precision.
        if get_family(graph, rv).name != "ZeroSumNormal" and not np.all(
            point.evaluate_uncached(get_log_density(graph, rv)) > -np.inf
        ):
            return True
        return bool(graph.model.rvs_to_transforms.get(rv)) and _is_constraint_violated(point, rv)
    except UnsupportedGraphError:
        return False


def _is_constraint_violated(point: EvaluationContext, rv: Variable) -> bool:
    """Whether applying the transform and its inverse changes a value, as for an unsorted one."""
    space = UnconstrainedSpace(point.graph, [rv], point.take([0]))
    vectors = space.unconstrain(point.with_values({}))
    # A simplex of one element is a constant, so its batch axis has length one.
    before, after = (
        x.reshape(len(x), -1) for x in (point[rv], space.constrain(vectors, point)[0][rv])
    )
    magnitude = np.abs(before).max(axis=1) + np.abs(before).mean()
    is_unchanged = np.abs(after - before).max(axis=1) <= CONSTRAINT_TOLERANCE * magnitude
    # A draw that has rounded to the boundary of the support has no unconstrained value.
    is_on_boundary = np.isinf(vectors).any(axis=1) | (
        np.isnan(vectors).any(axis=1) & ~before.all(axis=1)
    )
    return not np.all(is_unchanged | is_on_boundary)
