"""PyMC's conditions on the parameters of terms that a closed form has replaced."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.blocks.gaussian.terms import is_gaussian
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point, get_log_density, sum_per_point
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import get_core_op
from pymc_conjugate.graph.symbolic import substitute_values
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.internals import CheckParameterValue


def build_domain_conditions(block: Block) -> list[Variable]:
    """Scalar expressions of the block's parents, all true wherever the model has any density.

    A ratio of gamma functions is finite at a negative shape. Gaussian terms need no condition:
    the log of a negative scale is NaN.
    """
    graph = block.graph
    densities = [
        get_log_density(graph, term)
        for term in block.unchecked_terms
        if (graph.term_parents[term] | {term}) & block.parents
        and not is_gaussian(get_family(graph, term))
    ]
    conditions = _find_parameter_checks(graph, densities)
    if block_inputs := graph.get_parents(*conditions) & set(block.variables):
        # The conditions are on signs, so any value inside the variables' support suffices.
        start = compute_initial_point(graph, graph.sort_topologically(block_inputs))
        space = UnconstrainedSpace(graph, block_inputs, start)
        interior, _ = space.constrain(np.zeros((1, space.dimension)), start)
        conditions = substitute_values(
            graph, conditions, {rv: interior[rv][0] for rv in block_inputs}
        )
    supports = [x for density in densities for x in _build_support_conditions(graph, density)]
    conditions += [x for x in supports if graph.get_parents(x) <= block.parents]
    return [x for x in conditions if graph.get_parents(x)]


def find_parameter_conditions(graph: ModelGraph, rv: Variable) -> list[Variable]:
    """The conditions on the parameters of a barren variable, whose generator may not check them."""
    try:
        conditions = _find_parameter_checks(
            graph, [get_log_density(graph, rv)] if graph.term_parents[rv] else []
        )
    except UnsupportedGraphError:
        return []
    return [x for x in conditions if frozenset() < graph.get_parents(x) <= graph.term_parents[rv]]


def find_constraining_variables(partition: ModelPartition) -> list[Variable]:
    """Barren variables whose parameter domains truncate a marginalised variable.

    The conditions are tested at random points across the support of the parents. A false positive
    only leaves a variable to be sampled.
    """
    graph, rng, constraining = partition.graph, np.random.default_rng(0), []
    sampled = set(partition.sampled)
    for rv in partition.barren_variables:
        conditions = [
            x for x in find_parameter_conditions(graph, rv) if graph.get_parents(x) - sampled
        ]
        if not conditions:
            continue
        start = compute_initial_point(
            graph, graph.sort_topologically(graph.get_parents(*conditions))
        )
        continuous = [x for x in start.values if "float" in x.dtype]
        space = UnconstrainedSpace(graph, continuous, start)
        size = int(np.clip(1e6 // graph.get_size(rv, *start.values), 4, 200))
        # Reflecting the starting point reaches negative values under a prior far above zero.
        centres = np.resize([1.0, -1.0], (size, 1)) * space.start
        points = [
            space.constrain(centres + rng.normal(size=centres.shape), start)[0],
            start.with_values({}),
        ]
        for parent in graph.sort_topologically(start.values):
            with suppress(UnsupportedGraphError), np.errstate(all="ignore"):
                points[1] = points[1].with_values(
                    {parent: draw_forward(points[1], parent, rng, size)}
                )
        if not all(
            _is_satisfied_where_representable(x, point) for x in conditions for point in points
        ):
            constraining.append(rv)
    return constraining


def _is_satisfied_where_representable(condition: Variable, point: EvaluationContext) -> bool:
    """Whether a condition holds, ignoring points at which a vague prior overflows or underflows."""
    graph, point = point.graph, point.with_values({})
    upstream = ancestors([condition], [*graph.free, *graph.observed])
    exponentials = [x for x in upstream if x.owner and isinstance(get_core_op(x.owner), scalar.Exp)]
    continuous = [rv for rv in graph.get_parents(condition) if "float" in rv.dtype]
    is_ignored = (
        sum_per_point((point[x] == 0) | ~np.isfinite(point[x])) > 0
        for x in (*exponentials, *continuous)
    )
    return bool(np.all(reduce(np.logical_or, is_ignored, point[condition])))


def _find_parameter_checks(graph: ModelGraph, densities: list[Variable]) -> list[Variable]:
    nodes = [x.owner for x in ancestors(densities, [*graph.free, *graph.observed]) if x.owner]
    checks = [node for node in nodes if isinstance(node.op, CheckParameterValue)]
    return [condition for node in checks for condition in node.inputs[1:]]


def _build_support_conditions(graph: ModelGraph, density: Variable) -> Iterator[Variable]:
    """The conditions under which a density's outermost switches avoid -inf, as for ``k > n``."""

    def is_impossible(x: Variable) -> bool:
        return not graph.get_parents(x) and bool(np.all(graph.evaluate_constant(x) == -np.inf))

    while not graph.is_leaf(density := graph.resolve(density)):
        op, (first, *rest) = get_core_op(density.owner), density.owner.inputs
        if isinstance(op, CheckParameterValue | Alloc):
            density = first
        elif isinstance(op, scalar.Switch) and any(map(is_impossible, rest)):
            needs_true = is_impossible(rest[1])
            yield pt.all(pt.neq(first, 0) if needs_true else pt.eq(first, 0))
            density = rest[0] if needs_true else rest[1]
        else:
            return
