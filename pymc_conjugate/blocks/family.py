"""A block of variables whose conjugate prior is not Gaussian."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, broadcast_to, get_namespace, get_shape, pad_after_batch
from pymc_conjugate.blocks.base import (
    UNKNOWN_DEPENDENCE,
    Block,
    Conditional,
    PointwiseDensities,
    PointwiseFunction,
    Values,
)
from pymc_conjugate.blocks.families.catalogue import read_prior
from pymc_conjugate.blocks.likelihood import Likelihood
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.dependence import powers
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.formulas.dependence_structure import DependenceStructure, build_batch_dependence
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import sum_per_point
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph


class FamilyBlock(Block):
    """Variables of one `ConjugateFamily`, and the terms to which they are conjugate.

    The variables are concatenated along one axis of independent *elements*, each of which has
    shape ``core_shape``. The constructor raises `ConjugacyError` if a term is not conjugate.
    """

    def __init__(
        self, graph: ModelGraph, variables: Iterable[Variable], children: Iterable[Variable]
    ) -> None:
        variables = graph.sort_topologically(variables)
        children = graph.sort_topologically(children)
        super().__init__(graph, variables, [*variables, *children])
        self._prior_parameters = [get_family(graph, rv).parameters or {} for rv in variables]
        self._priors = [prior for rv in variables if (prior := read_prior(graph, rv))]
        family = self.family = self._priors[0].family
        self.likelihoods = [family.build_likelihood(graph, variables, term) for term in children]
        shape, core_ndim = graph.get_shape(variables[0]), family.core_ndims[-1]
        self.core_shape = shape[len(shape) - core_ndim :]
        self._batch_shapes = [graph.get_shape(rv)[: rv.ndim - core_ndim] for rv in variables]
        self._offsets = np.cumsum([0, *map(math.prod, self._batch_shapes)])
        self.element_count = int(self._offsets[-1])
        names = dict.fromkeys(likelihood.name for likelihood in self.likelihoods)
        self.method = f"{family.distribution.__name__} with {' and '.join(names) or 'no data'}"
        family.check_conditions(
            self.likelihoods,
            self._prior_parameters,
            lambda: self.evaluate_prior(
                EvaluationContext(graph, graph.make_placeholders(self.parents))
            ),
        )

    @property
    def cost(self) -> float:
        return 40.0 * self.graph.get_size(*self.variables) + sum(x.cost for x in self.likelihoods)

    @cached_property
    def identity_values(self) -> Values:
        """The variables at 1, or at the identity matrix, where a parameter equals its factor."""
        one = np.eye(self.core_shape[0]) if len(self.core_shape) == 2 else np.ones(())
        return {rv: np.broadcast_to(one, (1, *self.graph.get_shape(rv))) for rv in self.variables}

    def evaluate_prior(self, point: EvaluationContext) -> Any:
        """Return the prior, with axes (batch, element, ...)."""
        by_variable = []
        for prior, parameters in zip(self._priors, self._prior_parameters, strict=True):
            values = {name: point[x].astype("float64") for name, x in parameters.items()}
            by_variable.append(prior.compute_hyperparameters(**values))
        fields = zip(zip(*by_variable, strict=True), self.family.core_ndims, strict=True)
        return self.family.distribution(*(self.join(arrays, ndim) for arrays, ndim in fields))

    def join(self, arrays: Sequence[Array], core_ndim: int) -> Array:
        """Concatenate one array per variable along the elements. A shared value is not repeated."""
        core_shape = self.core_shape[len(self.core_shape) - core_ndim :]
        size = max(get_shape(x)[0] for x in arrays)
        if (
            len(arrays) == 1
            and math.prod(get_shape(arrays[0])[1:]) == math.prod(core_shape)
            and (not core_ndim or get_shape(arrays[0])[-core_ndim:] == core_shape)
        ):
            return arrays[0].reshape((size, 1, *core_shape))
        flat = []
        for x, shape in zip(arrays, self._batch_shapes, strict=True):
            x = pad_after_batch(x, len(shape) + core_ndim)
            x = broadcast_to(x, (size, *shape, *core_shape))
            flat.append(x.reshape((size, math.prod(shape), *core_shape)))
        return flat[0] if len(flat) == 1 else get_namespace(*flat).concatenate(flat, axis=1)

    def split(self, elements: np.ndarray) -> Values:
        """Invert `join`."""
        if elements.shape[1:] != (shape := (self.element_count, *self.core_shape)):
            elements = np.broadcast_to(elements, (len(elements), *shape))
        arrays = np.split(elements, self._offsets[1:-1], axis=1)
        return {
            rv: x.reshape(len(x), *self.graph.get_shape(rv))
            for rv, x in zip(self.variables, arrays, strict=True)
        }

    def condition_on(self, point: EvaluationContext, *external: Tally) -> FamilyConditional:
        """``external`` holds the statistics of terms that are not in this block."""
        point, family = point.with_values(self.identity_values), self.family
        terms = [*(family.compute_statistics(x, point) for x in self.likelihoods), *external]
        if terms:
            total = reduce(operator.add, terms)
        else:
            total = family.make_empty_statistics(self.element_count, self.core_shape)
        if type(total) is not Tally:
            return FamilyConditional(self, self.evaluate_prior(point), total, np.zeros(1))
        first, second, constant = total
        first = family.reshape_statistic(first, (self.element_count, *self.core_shape))
        # Without its batch axis, a constant count lets `log_rising` skip repeated values.
        first, second = (x[0] if get_shape(x)[:1] == (1,) else x for x in (first, second))
        return FamilyConditional(self, self.evaluate_prior(point), Tally(first, second), constant)

    @property
    def has_joint_kernel(self) -> bool:
        transform, transforms = self.family.kernel_transform, self.graph.model.rvs_to_transforms
        return bool(transform) and all(transforms.get(rv) is transform for rv in self.variables)

    @property
    def has_element_densities(self) -> bool:
        return self.family.interior_value is not None

    def evaluate_element_densities(self, point: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
        (rv,) = self.variables
        elements = np.full((1, self.element_count), self.family.interior_value)
        logp = self.condition_on(point).posterior.logp(elements)
        return elements.reshape(1, *self.graph.get_shape(rv)), logp

    def build_leave_one_out(self, term: Variable) -> PointwiseFunction:
        return lambda point: self.condition_on(point).leave_one_out(term, point)

    def build_leave_group_out(self, term: Variable, groups: np.ndarray) -> PointwiseFunction:
        return lambda point: self.condition_on(point).leave_group_out(term, groups, point)

    @property
    def has_fixed_support(self) -> bool:
        return self.family.has_fixed_support

    def compute_derived_marginals(
        self, expressions: Sequence[Variable]
    ) -> dict[Variable, Marginal]:
        if not (expressions := self._select_expressions(expressions)):
            return {}
        conditional = self.condition_on(EvaluationContext(self.graph, {}))
        return conditional.compute_power_marginals(expressions)

    def compute_dependence(self, expression: Variable, marginal: Marginal) -> DependenceStructure:
        if expression in self.variables:
            return build_batch_dependence(marginal, len(self.core_shape), self.family.is_simplex)
        power = self.trace_power(expression)
        if power is None:
            return UNKNOWN_DEPENDENCE
        return DependenceStructure(power.index, "repeat the same unknown")

    def trace_power(self, expression: Variable) -> powers.Power | None:
        """Return the element and exponent behind each element of ``expression``."""
        leaves = powers.enumerate_elements(self.graph, self.variables)
        return powers.trace_power(self.graph, expression, leaves, powers.apply_power_rule)

    def build_predictive(self, rv: Variable) -> Marginal | None:
        try:
            likelihood = self.family.build_likelihood(self.graph, self.variables, rv)
        except InferenceError:
            return None
        point = EvaluationContext(self.graph, self.identity_values)
        return self.family.build_predictive(likelihood, self.condition_on(point).posterior, point)


@dataclass(frozen=True, eq=False)
class FamilyConditional(Conditional):
    """``prior`` and ``statistics`` have axes (batch, element, ...), and ``constant`` (batch,)."""

    block: FamilyBlock
    prior: Any
    statistics: Tally
    constant: Array

    @cached_property
    def posterior(self) -> Any:
        return self.prior.update(self.statistics)

    @property
    def log_marginal(self) -> Array:
        return self.block.family.sum_log_marginals(self.prior, self.statistics) + self.constant

    @property
    def has_independent_elements(self) -> bool:
        return self.block.family.has_independent_elements

    def draw_elements(self, random: Random, size: int) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            (elements,) = self.posterior.draw(random, (size, self.block.element_count))
        return self.block.family.clip_draws(elements)

    def draw(self, random: Random, size: int) -> Values:
        return self.block.split(self.draw_elements(random, size))

    def draw_with_joint_logp(self, random: Random, size: int) -> tuple[Values, np.ndarray]:
        elements = self.draw_elements(random, size)
        kernel = self.block.family.evaluate_joint_kernel(self.prior, self.posterior, elements)
        return self.block.split(elements), kernel + self.constant

    def get_elements(self, point: EvaluationContext) -> np.ndarray:
        block = self.block
        return cast(
            np.ndarray, block.join([point[rv] for rv in block.variables], len(block.core_shape))
        )

    def logp(self, point: EvaluationContext) -> np.ndarray:
        return sum_per_point(self.posterior.logp(self.get_elements(point)))

    def whiten(
        self, point: EvaluationContext, rng: np.random.Generator
    ) -> dict[Variable, WhitenedScores]:
        block, elements = self.block, self.get_elements(point)
        with np.errstate(all="ignore"):
            scores, is_free, is_outside = block.family.whiten(self.posterior, rng, elements)
        outside = block.split(np.broadcast_to(is_outside, scores.shape))
        by_variable = block.split(scores)
        return {rv: WhitenedScores(x, is_free, outside[rv]) for rv, x in by_variable.items()}

    def leave_one_out(self, term: Variable, point: EvaluationContext) -> PointwiseDensities:
        """Return the pointwise densities of ``term``. ``point`` holds the parents' values."""
        family, point = self.block.family, point.with_values(self.block.identity_values)
        return family.leave_one_out(*self._split_terms(term), self.prior, self.statistics, point)

    def leave_group_out(
        self, term: Variable, groups: np.ndarray, point: EvaluationContext
    ) -> PointwiseDensities:
        """As `leave_one_out`, for each of the ``groups`` of `Block.build_leave_group_out`."""
        family, point = self.block.family, point.with_values(self.block.identity_values)
        likelihood, others = self._split_terms(term)
        return family.leave_group_out(
            likelihood, others, self.prior, self.statistics, groups, point
        )

    def _split_terms(self, term: Variable) -> tuple[Likelihood, list[Likelihood]]:
        """Return the likelihood of ``term``, and the block's other likelihoods."""
        (likelihood,) = (x for x in self.block.likelihoods if x.term is term)
        return likelihood, [x for x in self.block.likelihoods if x is not likelihood]

    def marginals(self) -> dict[Variable, Marginal]:
        block = self.block
        (joined,) = self.posterior.marginals()
        if type(joined) is not Marginal:
            # A subclass has state beyond its parameters, so it is rebuilt for each variable.
            distribution, fields = block.family.distribution, [*map(block.split, self.posterior)]
            return {
                rv: distribution(*(x[rv][0] for x in fields)).marginals()[0]
                for rv in block.variables
            }
        parameters = {name: block.split(x) for name, x in joined.parameters.items()}
        moments = [block.split(np.asarray(x)) for x in joined.moments or ()]
        return {
            rv: Marginal(
                joined.family,
                {name: x[rv][0] for name, x in parameters.items()},
                (moments[0][rv][0], moments[1][rv][0]) if moments else None,
            )
            for rv in block.variables
        }

    def compute_power_marginals(self, expressions: Iterable[Variable]) -> dict[Variable, Marginal]:
        """Return the marginals of the ``expressions`` that are multiples of powers of elements."""
        if not self.block.family.has_power_marginals:
            return {}
        return {x: marginal for x in expressions if (marginal := self._build_power_marginal(x))}

    def _build_power_marginal(self, expression: Variable) -> Marginal | None:
        block, graph = self.block, self.block.graph
        if not graph.get_parents(expression) <= set(block.variables):
            return None
        try:
            power = block.trace_power(expression)
            factor = EvaluationContext(graph, block.identity_values)[expression][0]
        except InferenceError:
            return None
        if power is None or np.any(power.exponent == 0) or not np.all(factor > 0):
            return None
        shape = (1, block.element_count)
        fields = (np.broadcast_to(x, shape)[0, power.index] for x in self.posterior)
        family = block.family
        return family.build_power_marginal(family.distribution(*fields), power.exponent, factor)
