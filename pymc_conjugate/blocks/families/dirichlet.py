"""Dirichlet priors on a probability vector. A row's index selects one category of one vector."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from pymc_conjugate.arrays import Array, append_axes, get_shape
from pymc_conjugate.blocks.base import PointwiseDensities
from pymc_conjugate.blocks.families.base import ConjugateFamily, sum_constant
from pymc_conjugate.blocks.families.loo import gather, pair_groups_with_elements
from pymc_conjugate.blocks.likelihood import ConjugacyRule, Likelihood, Location
from pymc_conjugate.blocks.normal_scores import (
    WhitenedScores,
    convert_levels_to_scores,
    get_boundary_gaps,
)
from pymc_conjugate.dependence import powers
from pymc_conjugate.dependence.matrix_powers import count_indexed_axes
from pymc_conjugate.dependence.weights import get_likelihood_family, read_density
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.beta import Dirichlet
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.support import CONSTRAINT_TOLERANCE


class DirichletFamily(ConjugateFamily):
    distribution = Dirichlet
    parameterizations: ClassVar = {"Dirichlet": lambda a: (a,)}
    rules: ClassVar = {
        "Categorical": ConjugacyRule("p", 1, lambda label, p: Tally(1.0, 0.0)),
        "Multinomial": ConjugacyRule(
            "p", 1, lambda k, n, p: likelihoods.compute_multinomial_statistics(k)
        ),
    }
    requirement = "each probability vector has to be a whole vector of the variable"
    core_ndims = (1,)
    trace_rule = staticmethod(powers.apply_selection_rule)
    has_constant_factor = False
    shape_parameters = ("a",)
    has_fixed_support = True
    has_independent_elements = False
    is_simplex = True

    def _locate(
        self,
        graph: ModelGraph,
        variables: Sequence[Variable],
        term: Variable,
        parameter: Variable,
        shape: tuple[int, ...],
    ) -> Location:
        is_categorical = get_likelihood_family(graph, term).name == "Categorical"
        gathered = graph.resolve(parameter)
        if is_categorical and term in graph.observed and nodes.is_gather(gathered):
            source, rows = graph.get_inputs(gathered)
            if source in variables and source.ndim == 2 and not graph.get_parents(rows):
                # This avoids an index with an entry for each category of each row.
                table = self._trace(graph, variables, source).index
                labels = _read_labels(graph, term, table.shape[-1])
                index = table[graph.evaluate_constant(rows), labels]
                return Location(index, shape, graph.get_size(*variables))
        table = index = self._trace(graph, variables, parameter).index
        if isinstance(index, Variable):
            # Unknown labels may select among rows, each of which is checked.
            source = _strip_row_selection(graph, parameter)
            leaves = powers.enumerate_elements(graph, variables)
            if power := powers.trace_power(graph, source, leaves, self.trace_rule):
                table = power.index
        _require_whole_vectors(table, graph.get_shape(variables[0])[-1])
        if is_categorical:
            index = _select_categories(graph, term, index, table.shape[-1])
        return Location(index, shape, graph.get_size(*variables))

    def _weight_rows(self, rows: Tally, weights: np.ndarray) -> Tally:
        is_vector = not isinstance(rows.first, float)
        first = rows.first * append_axes(weights, int(is_vector))
        return Tally(first, 0.0, rows.constant * weights)

    def _sum_rows(
        self,
        likelihood: Likelihood,
        rows: Tally,
        point: EvaluationContext,
        arguments: dict[str, Array],
    ) -> Tally:
        constant = sum_constant(rows.constant, self._get_density_shape(likelihood))
        return Tally(likelihood.get_scatter(point)(rows.first), 0.0, constant)

    def _get_density_shape(self, likelihood: Likelihood) -> tuple[int, ...]:
        shape = likelihood.location.shape
        return shape[: len(shape) - likelihood.density.distribution.owner.op.ndim_supp]

    def reshape_statistic(self, first: Array, element_shape: tuple[int, ...]) -> Array:
        return first.reshape((get_shape(first)[0], *element_shape))

    def make_empty_statistics(self, element_count: int, core_shape: tuple[int, ...]) -> Tally:
        zeros = np.zeros((1, element_count, *core_shape))
        return Tally(zeros, zeros, np.zeros(1))

    def whiten(
        self, distribution: Any, rng: np.random.Generator, draws: np.ndarray
    ) -> WhitenedScores:
        """Each stick-breaking fraction is an independent Beta variable."""
        tail, tail_shape = _sum_later_categories(draws), _sum_later_categories(distribution.a)
        # The smaller side of each split has the smaller absolute rounding error.
        is_smaller, total = draws <= tail, draws + tail
        smaller = np.where(is_smaller, draws, tail)
        a = np.where(is_smaller, distribution.a, tail_shape)
        b = np.where(is_smaller, tail_shape, distribution.a)
        tiny, _ = get_boundary_gaps(draws)
        levels = scipy.special.betainc(a, b, np.maximum(smaller, tiny) / np.maximum(total, tiny))
        if (has_underflowed := smaller < tiny).any():
            levels = np.where(has_underflowed, levels * rng.random(draws.shape), levels)
        scores = np.where(is_smaller, 1, -1) * convert_levels_to_scores(levels)
        is_outside = (draws < 0) | (np.abs(total[..., :1] - 1) > CONSTRAINT_TOLERANCE)
        return WhitenedScores(scores, np.arange(draws.shape[-1]) < draws.shape[-1] - 1, is_outside)

    def leave_one_out(
        self,
        likelihood: Likelihood,
        other_likelihoods: Sequence[Likelihood],
        prior: Any,
        statistics: Tally,
        point: EvaluationContext,
    ) -> PointwiseDensities:
        rows, index = self._flatten_rows(likelihood, point)
        self._check_rows(likelihood, rows, index, point)
        width = np.shape(statistics.first)[-1]
        shape = (1, likelihood.location.element_count // width, width)
        a, counts = (
            np.broadcast_to(x, np.broadcast_shapes(np.shape(x), shape))
            for x in (prior.a, statistics.first)
        )
        row_a, row_count = (gather(x.reshape(len(x), -1), index) for x in (a, counts))
        if likelihood.name == "Categorical":
            total_a, total_count = (gather(x.sum(axis=-1), index // width) for x in (a, counts))
            return PointwiseDensities(
                np.log((row_a + (row_count - 1)) / (total_a + (total_count - 1))),
                np.log((row_a + row_count) / (total_a + total_count)),
            )
        observed = np.asarray(rows.first)
        without, k = (
            x.reshape(len(x), -1, width) for x in (row_a + (row_count - observed), observed)
        )
        return self._compute_densities(Dirichlet(without), Tally(k, 0.0, rows.constant))

    def leave_group_out(
        self,
        likelihood: Likelihood,
        other_likelihoods: Sequence[Likelihood],
        prior: Any,
        statistics: Tally,
        groups: np.ndarray,
        point: EvaluationContext,
    ) -> PointwiseDensities:
        rows, index = self._flatten_rows(likelihood, point)
        self._check_rows(likelihood, rows, index, point)
        width = np.shape(statistics.first)[-1]
        vector_count = likelihood.location.element_count // width
        row_groups = np.repeat(groups, index.shape[1] // len(groups))
        pair, vector, sum_by_group = pair_groups_with_elements(
            row_groups, index // width, vector_count
        )
        sum_by_category = Scatter(
            pair * width + index % width, index.shape[1:], vector.size * width
        )
        counts = sum_by_category(rows.first).reshape((-1, vector.size, width))
        total = np.reshape(statistics.first, (-1, vector_count, width))
        without = Dirichlet(gather(prior.a, vector) + (gather(total, vector) - counts))
        constant = Scatter(groups[None], groups.shape, sum_by_group.count)(rows.constant)
        densities = self._compute_densities(without, Tally(counts, 0.0))
        return densities.reduce(lambda x: sum_by_group(x) + constant)


def _require_whole_vectors(index: Array, width: int) -> None:
    """Raise unless the last axis of ``index`` is a permutation of one vector's categories."""
    if isinstance(index, Variable):
        raise ConjugacyError("by an index that is itself unknown")
    sorted_index = np.sort(index, axis=-1)
    first = sorted_index[..., :1]
    expected = first - first % width + np.arange(width)
    if index.shape[-1:] != (width,) or np.any(sorted_index != expected):
        raise ConjugacyError("in part, or together with other values")
    if np.any(first < 0):
        raise ConjugacyError("together with other values")


def _select_categories(graph: ModelGraph, term: Variable, index: Array, width: int) -> Array:
    """Reduce the last axis of ``index`` to the category that each row of ``term`` takes."""
    density = read_density(graph, term)
    if isinstance(index, Variable):
        is_category = pt.eq(pt.clip(density.value, 0, width - 1)[..., None], np.arange(width))
        return (index * is_category).sum(axis=-1)
    table = np.reshape(index, (-1, width))
    rows = np.arange(len(table)).reshape(index.shape[:-1])
    if not density.is_observed(graph):
        return pt.as_tensor(table)[rows, pt.clip(term, 0, width - 1)]
    return table[rows, _read_labels(graph, term, width)]


def _read_labels(graph: ModelGraph, term: Variable, width: int) -> np.ndarray:
    labels: np.ndarray = graph.evaluate_constant(read_density(graph, term).value)
    if np.any((labels < 0) | (labels >= width)):
        raise ConjugacyError(f"with labels outside 0 to {width - 1}")
    return labels


def _strip_row_selection(graph: ModelGraph, parameter: Variable) -> Variable:
    """Return the array from which indexing on leading axes takes the rows of ``parameter``."""
    while not graph.is_leaf(parameter := graph.resolve(parameter)):
        op, source = nodes.get_core_op(parameter.owner), parameter.owner.inputs[0]
        if isinstance(op, DimShuffle):
            keeps_rows = op.new_order[-1] == source.ndim - 1
        else:
            is_indexing = isinstance(op, nodes.INDEXING_OPS)
            keeps_rows = is_indexing and count_indexed_axes(parameter) < source.ndim
        if not keeps_rows:
            break
        parameter = source
    return parameter


def _sum_later_categories(x: np.ndarray) -> np.ndarray:
    sums = np.zeros(x.shape)
    sums[..., :-1] = x[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return sums
