"""Beta and Dirichlet variables whose products are the probabilities of categorical data.

Each category is a leaf of a decision tree, and an observation adds one count to every branch on the
path to its leaf. Stick-breaking weights are the best known case: see Connor and Mosimann (1969),
"Concepts of independence for proportions with a generalization of the Dirichlet distribution",
JASA 64(325), and Dennis (1991), "On the hyper-Dirichlet type 1 and hyper-Liouville distributions",
Communications in Statistics 20(12).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array, append_axes, get_shape, pad_after_batch
from pymc_conjugate.blocks.base import (
    UNKNOWN_DEPENDENCE,
    Block,
    Conditional,
    PointwiseDensities,
    PointwiseFunction,
    Values,
)
from pymc_conjugate.blocks.families.base import sum_constant
from pymc_conjugate.blocks.family import FamilyBlock, FamilyConditional
from pymc_conjugate.blocks.likelihood import describe_term
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.dependence.monomials import MonomialTracer
from pymc_conjugate.dependence.weights import get_likelihood_family, read_density
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.likelihoods import compute_multinomial_statistics
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.scatter import Scatter, build_scatter_matrix
from pymc_conjugate.formulas.special import log_rising
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph


def is_categorical(graph: ModelGraph, term: Variable) -> bool:
    return get_likelihood_family(graph, term).name in ("Categorical", "Multinomial")


class _TreeLikelihood:
    """A Categorical or Multinomial term. A *row* is one label, or one count of a vector."""

    def __init__(self, graph: ModelGraph, term: Variable, tracer: MonomialTracer) -> None:
        self.density = density = read_density(graph, term)
        self.name, parameters = get_likelihood_family(graph, term)
        assert parameters is not None
        description = describe_term(graph, term)
        if "n" in parameters and graph.get_parents(parameters["n"]):
            raise ConjugacyError(f"the `n` of {description} has to be known")
        try:
            leaf, self.exponents = tracer.trace_probabilities(parameters["p"])
        except InferenceError as error:
            raise ConjugacyError(
                f"it enters the `p` of {description} {error.reason}; the probabilities have to be "
                "products of fractions that sum to exactly 1, as in stick-breaking whose last "
                "weight is the remainder"
            ) from None
        self._shape, width = density.get_shape(graph), leaf.shape[-1]
        self._leaf = leaf
        if self.name == "Categorical":
            vector = np.arange(leaf.size // width).reshape(leaf.shape[:-1])
            label = pt.clip(density.value, 0, width - 1)
            self._leaf = pt.as_tensor(leaf.reshape(-1, width))[vector, label]
        self._paths = self.exponents.tocoo()
        self._sum_by_branch = Scatter(
            self._paths.col[None], (self._paths.nnz,), self.exponents.shape[1]
        )
        self._cached: tuple[Array, Array] | None = None
        self._is_observed = density.is_observed(graph)
        self.cost = 0.0 if self._is_observed else 20.0 * (math.prod(self._shape) + self._paths.nnz)

    def _evaluate_rows(self, point: EvaluationContext) -> tuple[Scatter, Tally]:
        """Return the reduction from rows to leaves, and the rows' counts and constants."""
        if self.name == "Categorical":
            leaf, rows = point[self._leaf], Tally(1.0, 0.0, 0.0)
        else:
            counts = point[self.density.value].astype("float64")
            leaf, rows = self._leaf[None], compute_multinomial_statistics(counts)
        if (weights := self.density.weights) is not None:
            row_weights = append_axes(weights[None], len(self._shape) - weights.ndim)
            rows = Tally(rows.first * row_weights, 0.0, rows.constant * weights[None])
        leaf = pad_after_batch(leaf, len(self._shape))
        return Scatter(leaf, self._shape, self.exponents.shape[0]), rows

    @property
    def density_shape(self) -> tuple[int, ...]:
        return self._shape if self.name == "Categorical" else self._shape[:-1]

    def count_branches(self, point: EvaluationContext) -> tuple[Array, Array]:
        """Return the counts, of shape (batch, branch), and the log likelihood's constant."""
        if self._cached is not None:
            return self._cached
        sum_by_leaf, rows = self._evaluate_rows(point)
        counts = self._sum_by_branch(sum_by_leaf(rows.first)[:, self._paths.row])
        result = counts, sum_constant(rows.constant, self.density_shape)
        self._cached = result if self._is_observed else None
        return result

    def count_by_group(
        self, point: EvaluationContext, groups: np.ndarray
    ) -> tuple[csr_array, np.ndarray]:
        """As `count_branches`, with one row for each group of observations."""
        sum_by_leaf, rows = self._evaluate_rows(point)
        counts = np.broadcast_to(rows.first, (1, *self._shape)).ravel()
        indices = np.repeat(groups, len(counts) // len(groups)), sum_by_leaf.index[0]
        leaf_counts = csr_array((counts, indices), (groups.max() + 1, self.exponents.shape[0]))
        constants = np.broadcast_to(rows.constant, (1, *self.density_shape)).ravel()
        return leaf_counts @ self.exponents, np.bincount(groups, constants)


class ProbabilityTreeBlock(Block):
    """One `FamilyBlock` per variable for its other terms, and the categorical terms of all.

    A *branch* is one category of a Dirichlet vector, or ``p`` or ``1 - p`` of a Beta element. The
    constructor raises `ConjugacyError` if a term is not conjugate.
    """

    def __init__(
        self, graph: ModelGraph, variables: Iterable[Variable], children: Iterable[Variable]
    ) -> None:
        variables, children = [*variables], graph.sort_topologically(children)
        super().__init__(graph, variables, [*variables, *children])
        categorical = [x for x in children if is_categorical(graph, x)]
        others = set(children).difference(categorical)
        self.parts = {
            rv: FamilyBlock(graph, [rv], others.intersection(graph.children[rv]))
            for rv in self.variables
        }
        if any(part.parents.intersection(variables) for part in self.parts.values()):
            raise ConjugacyError("it shares a term that is not categorical with another variable")
        widths = {
            rv: math.prod(x.core_shape) if x.core_shape else None for rv, x in self.parts.items()
        }
        tracer = MonomialTracer(graph, widths)
        self._likelihoods = {x: _TreeLikelihood(graph, x, tracer) for x in categorical}
        self._choice = np.repeat(np.arange(len(tracer.widths)), tracer.widths)
        priors = dict.fromkeys(x.family.distribution.__name__ for x in self.parts.values())
        names = dict.fromkeys(x.name for x in self._likelihoods.values())
        self.method = f"{' and '.join(priors)} products with {' and '.join(names)}"

    @property
    def cost(self) -> float:
        likelihood_cost = sum(x.cost for x in self._likelihoods.values())
        return likelihood_cost + sum(x.cost for x in self.parts.values())

    def condition_on(self, point: EvaluationContext) -> ProbabilityTreeConditional:
        terms = [x.count_branches(point) for x in self._likelihoods.values()]
        counts, constant = (sum(x[1:], x[0]) for x in zip(*terms, strict=True))
        parts, start = {}, 0
        for rv, part in self.parts.items():
            stop = start + self.graph.get_size(rv) * (1 if part.core_shape else 2)
            if part.core_shape:
                statistics = Tally(counts[:, start:stop], 0.0, np.zeros(1))
            else:
                first, second = (counts[:, start + i : stop : 2] for i in (0, 1))
                statistics = Tally(first, second, np.zeros(1))
            parts[rv], start = part.condition_on(point, statistics), stop
        return ProbabilityTreeConditional(parts, constant)

    @property
    def has_fixed_support(self) -> bool:
        return True

    def build_leave_one_out(self, term: Variable) -> PointwiseFunction:
        if term in self._likelihoods:
            size = math.prod(self._likelihoods[term].density_shape)
            return self.build_leave_group_out(term, np.arange(size))
        rv = self._get_owner(term)
        return lambda point: self.condition_on(point).parts[rv].leave_one_out(term, point)

    def _get_owner(self, term: Variable) -> Variable:
        return next(rv for rv, part in self.parts.items() if term in part.terms)

    def build_leave_group_out(self, term: Variable, groups: np.ndarray) -> PointwiseFunction:
        if term not in self._likelihoods:
            rv = self._get_owner(term)
            return lambda x: self.condition_on(x).parts[rv].leave_group_out(term, groups, x)
        point = EvaluationContext(self.graph, {})
        counts, constant = self._likelihoods[term].count_by_group(point, groups)
        sum_by_choice = build_scatter_matrix(self._choice, self._choice[-1] + 1)
        branches, choices = counts.tocoo(), (counts @ sum_by_choice.T).tocoo()

        def compute_densities(point: EvaluationContext) -> PointwiseDensities:
            prior, total = self.condition_on(point).branch_concentrations
            choice_prior, choice_total = ((sum_by_choice @ x.T).T for x in (prior, total))
            numerator = _sum_log_rising(prior, total, branches)
            return PointwiseDensities(
                *(numerator - _sum_log_rising(choice_prior, choice_total, choices) + constant)
            )

        return compute_densities

    def compute_dependence(self, expression: Variable, marginal: Marginal) -> DependenceStructure:
        part = self.parts.get(expression)
        return part.compute_dependence(expression, marginal) if part else UNKNOWN_DEPENDENCE


def _sum_log_rising(prior: np.ndarray, total: np.ndarray, counts: csr_array) -> np.ndarray:
    """Sum the log rising factorials of each row of ``counts``, without and with it in ``total``.

    ``counts`` is in coordinate format, and the result has shape (2, batch, row).
    """
    sum_by_row = Scatter(counts.row[None], (counts.nnz,), counts.shape[0])
    prior, total = prior[:, counts.col], total[:, counts.col]
    concentrations = prior + (total - counts.data), prior + total
    return np.stack([sum_by_row(log_rising(x, counts.data)) for x in concentrations])


@dataclass(frozen=True, eq=False)
class ProbabilityTreeConditional(Conditional):
    """The variables are independent, each with the posterior in ``parts``."""

    parts: dict[Variable, FamilyConditional]
    constant: Array

    @property
    def log_marginal(self) -> Array:
        return sum((x.log_marginal for x in self.parts.values()), self.constant)

    @property
    def has_independent_elements(self) -> bool:
        return all(x.has_independent_elements for x in self.parts.values())

    @cached_property
    def branch_concentrations(self) -> tuple[np.ndarray, np.ndarray]:
        """The prior concentration and the total count of each branch, as (batch, branch)."""
        size = max(get_shape(x.log_marginal)[0] for x in self.parts.values())
        priors: list[np.ndarray] = []
        counts: list[np.ndarray] = []
        for part in self.parts.values():
            shape = size, part.block.element_count, *part.block.core_shape
            field_count = 1 if part.block.core_shape else 2
            for arrays, fields in (priors, part.prior), (counts, part.statistics):
                columns = [np.broadcast_to(x, shape) for x in [*fields][:field_count]]
                arrays.append(np.stack(columns, axis=-1).reshape(size, -1))
        return np.hstack(priors), np.hstack(counts)

    def draw(self, random: Random, size: int) -> Values:
        return {rv: x.draw(random, size)[rv] for rv, x in self.parts.items()}

    def logp(self, point: EvaluationContext) -> np.ndarray:
        return sum((x.logp(point) for x in self.parts.values()), np.zeros(1))

    def marginals(self) -> dict[Variable, Marginal]:
        return {rv: x.marginals()[rv] for rv, x in self.parts.items()}

    def whiten(
        self, point: EvaluationContext, rng: np.random.Generator
    ) -> dict[Variable, WhitenedScores]:
        return {rv: x.whiten(point, rng)[rv] for rv, x in self.parts.items()}
