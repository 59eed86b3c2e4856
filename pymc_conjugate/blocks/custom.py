"""User-defined pairs: their distribution, their registry, and their block."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import (
    Array,
    Record,
    Shape,
    broadcast_to,
    get_namespace,
    get_shape,
    pad_after_batch,
)
from pymc_conjugate.blocks.base import Block, Conditional, Values
from pymc_conjugate.dependence.template_matcher import TemplateMatcher
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.formulas.beta import Beta
from pymc_conjugate.formulas.dependence_structure import DependenceStructure, build_batch_dependence
from pymc_conjugate.formulas.gamma import Gamma, InverseGamma
from pymc_conjugate.formulas.marginal import Marginal, build_normal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import sum_per_point
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.template import DistributionTemplate

_BUILTIN_DISTRIBUTIONS: dict[str, Callable[..., Any]] = {
    "Beta": Beta,
    "Gamma": lambda alpha, scale: Gamma(alpha, 1.0 / scale),
    "InverseGamma": InverseGamma,
}


class Definition(NamedTuple):
    """A user's functions. Each takes an array namespace first."""

    name: str
    hyperparameters: tuple[str, ...]
    statistic: Callable[..., Mapping[str, Array]]
    log_base: Callable[..., Array]
    log_normalizer: Callable[..., Array]
    prior: DistributionTemplate | None
    likelihood: DistributionTemplate | None

    def compute_row_statistics(
        self, value: Array, known: Mapping[str, Array]
    ) -> tuple[list[Array], Array]:
        """Return each observation's increment to each hyperparameter, and log base measure."""
        xp = get_namespace(value, *known.values())
        with np.errstate(all="ignore"):
            increments, base = self.statistic(xp, value, **known), self.log_base(xp, value, **known)
        if not isinstance(increments, Mapping) or set(increments) != set(self.hyperparameters):
            raise TypeError(
                f"{self.name}.statistic must return a dict with the keys {self.hyperparameters}"
            )
        # Adding zero broadcasts constants to the shape of the data.
        zero = 0.0 * value
        return [increments[name] + zero for name in self.hyperparameters], base + zero


@dataclass(frozen=True, eq=False)
class CustomDistribution(Record):
    """A batch of a user's priors."""

    definition: Definition
    values: tuple[Array, ...]

    @property
    def named_values(self) -> SimpleNamespace:
        names = self.definition.hyperparameters
        return SimpleNamespace(**dict(zip(names, self.values, strict=True)))

    @cached_property
    def log_normalizer(self) -> Array:
        with np.errstate(all="ignore"):
            return self.definition.log_normalizer(
                get_namespace(self.values), **vars(self.named_values)
            )

    def add_statistics(self, increments: Iterable[Array]) -> Self:
        sums = (x + increment for x, increment in zip(self.values, increments, strict=True))
        return type(self)(self.definition, tuple(sums))

    @property
    def template(self) -> DistributionTemplate:
        if self.definition.prior is None:
            raise TypeError(f"this needs a distribution, and {self.definition.name} has no prior()")
        return self.definition.prior

    def _evaluate_parameters(self) -> dict[str, Array]:
        """Return the parameters of the template's PyMC node."""
        template, shape = self.template, np.broadcast(*self.values).shape
        point = template.make_context(vars(self.named_values), shape)
        parameters = get_family(template.graph, template.rv).parameters or {}
        return {
            name: np.broadcast_to(point[x] * 1.0, len(point)).reshape(shape)
            for name, x in parameters.items()
        }

    def logp(self, value: Array) -> Array:
        return self.template.logp(cast(np.ndarray, value), vars(self.named_values))

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        if (distribution := _BUILTIN_DISTRIBUTIONS.get(self.template.family)) is None:
            return (self.template.draw(random.rng, vars(self.named_values), size),)
        with np.errstate(divide="ignore", over="ignore"):
            (draws,) = distribution(**self._evaluate_parameters()).draw(random, size)
        # Small shapes round draws to the boundary of the support, where PyMC's density is infinite.
        return (draws.clip(1e-300, 1 - 2**-53 if distribution is Beta else 1e300),)

    def marginals(self) -> tuple[Marginal, ...]:
        """Return one marginal, or none if the prior is not a built-in distribution."""
        if self.template.family == "Normal":
            mu, sigma = self._evaluate_parameters().values()
            return (build_normal(mu, sigma),)
        distribution = _BUILTIN_DISTRIBUTIONS.get(self.template.family)
        return distribution(**self._evaluate_parameters()).marginals() if distribution else ()


class RegisteredPair(NamedTuple):
    """A definition, and how to find its two distributions in a model."""

    definition: Definition
    prior: TemplateMatcher
    likelihood: TemplateMatcher


REGISTRY: dict[str, RegisteredPair] = {}
"""By name, in the order of registration."""


class CustomBlock(Block):
    """One variable with a registered prior, all of whose children have that pair's likelihood."""

    def __init__(
        self, graph: ModelGraph, rv: Variable, children: Iterable[Variable], pair: RegisteredPair
    ) -> None:
        children = graph.sort_topologically(children)
        super().__init__(graph, [rv], [rv, *children])
        self.pair, self.rv, self.method = pair, rv, f"the registered {pair.definition.name}"
        self._scatters: dict[Variable, Scatter] = {}
        self._cached_statistics: dict[Variable, tuple[list[Array], Array]] = {}
        try:
            pair.prior.locate_unknown(graph, rv, rv)
            for term in children:
                if not pair.likelihood.is_same_family(graph, term):
                    raise ConjugacyError(
                        f"`{term.name}` ({get_family(graph, term).name}) uses it too"
                    )
                shape = np.broadcast_shapes(graph.get_shape(term), graph.get_declared_shape(term))
                index = np.broadcast_to(
                    pair.likelihood.locate_unknown(graph, term, rv), (1, *shape)
                )
                self._scatters[term] = Scatter(index, shape, graph.get_size(rv))
        except InferenceError as error:
            raise ConjugacyError(f"it does not fit {self.method}: {error.reason}") from None

    def _is_constant(self, term: Variable) -> bool:
        return term in self.graph.observed and self.graph.term_parents[term] == {self.rv}

    @property
    def cost(self) -> float:
        varying = [term for term in self._scatters if not self._is_constant(term)]
        return 40.0 * self.graph.get_size(self.rv, *varying)

    def _compute_statistics(
        self, point: EvaluationContext, term: Variable
    ) -> tuple[list[Array], Array]:
        if term in self._cached_statistics:
            return self._cached_statistics[term]
        scatter, known = self._scatters[term], self.pair.likelihood.recover_arguments(point, term)
        value = pad_after_batch(point[term].astype("float64"), len(scatter.shape))
        increments, base = self.pair.definition.compute_row_statistics(value, known)
        statistics = [*map(scatter, increments)], scatter(base).sum(axis=1)
        if self._is_constant(term):
            self._cached_statistics[term] = statistics
        return statistics

    def compute_dependence(self, expression: Variable, marginal: Marginal) -> DependenceStructure:
        return build_batch_dependence(marginal, 0, is_simplex=False)

    def condition_on(self, point: EvaluationContext) -> CustomConditional:
        point = point.with_values(self.graph.make_placeholders([self.rv]))
        definition, shape = self.pair.definition, self.graph.get_shape(self.rv)
        arguments = self.pair.prior.recover_arguments(point, self.rv)

        def flatten_elements(x: Array) -> Array:
            size = get_shape(x)[0]
            return broadcast_to(x, (size, *shape)).reshape((size, math.prod(shape)))

        prior = CustomDistribution(
            definition, tuple(flatten_elements(arguments[x]) for x in definition.hyperparameters)
        )
        posterior, constant = prior, cast(Array, 0.0)
        for term in self._scatters:
            increments, base = self._compute_statistics(point, term)
            posterior, constant = posterior.add_statistics(increments), constant + base
        return CustomConditional(self, prior, posterior, constant)


@dataclass(frozen=True, eq=False)
class CustomConditional(Conditional):
    block: CustomBlock
    prior: CustomDistribution
    posterior: CustomDistribution
    constant: Array

    @property
    def log_marginal(self) -> Array:
        log_ratio = self.posterior.log_normalizer - self.prior.log_normalizer
        return log_ratio.sum(axis=1) + self.constant

    @property
    def error_amplification(self) -> np.ndarray:
        # At extreme hyperparameters, two large normalisers cancel.
        size = sum_per_point(np.abs(self.prior.log_normalizer))
        return np.fmax(size / (1.0 + np.abs(self.log_marginal)), 1.0)

    def draw(self, random: Random, size: int) -> Values:
        graph, rv = self.block.graph, self.block.rv
        (elements,) = self.posterior.draw(random, (size, graph.get_size(rv)))
        return {rv: np.reshape(elements, (size, *graph.get_shape(rv)))}

    def logp(self, point: EvaluationContext) -> np.ndarray:
        value = point[self.block.rv]
        return sum_per_point(np.asarray(self.posterior.logp(value.reshape(len(value), -1))))

    def marginals(self) -> dict[Variable, Marginal]:
        rv, shape = self.block.rv, self.block.graph.get_shape(self.block.rv)
        distribution = CustomDistribution(
            self.posterior.definition, tuple(x.reshape(shape) for x in self.posterior.values)
        )
        marginals = distribution.marginals()
        return {rv: marginals[0].broadcast(shape)} if marginals else {}
