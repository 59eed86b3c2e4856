"""The operations of a family of conjugate priors.

The defaults serve a scalar variable with additive sufficient statistics, where a parameter of each
row is a constant times a power of one element. See Diaconis and Ylvisaker (1979), "Conjugate priors
for exponential families", Annals of Statistics 7(2).
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import starmap
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import (
    Array,
    ArrayOrFloat,
    append_axes,
    broadcast_to,
    get_namespace,
    get_shape,
    pad_after_batch,
)
from pymc_conjugate.blocks.base import PointwiseDensities
from pymc_conjugate.blocks.families.loo import (
    gather,
    gather_fields,
    pair_groups_with_elements,
    sum_other_rows,
    update_with_other_rows,
)
from pymc_conjugate.blocks.likelihood import (
    ConjugacyRule,
    Likelihood,
    Location,
    describe_term,
    suggest_prior,
)
from pymc_conjugate.blocks.normal_scores import WhitenedScores, whiten_independent_elements
from pymc_conjugate.dependence import powers
from pymc_conjugate.dependence.weights import get_likelihood_family, read_density
from pymc_conjugate.errors import (
    ConjugacyError,
    InferenceError,
    PrecisionError,
    UnsupportedModelError,
)
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density, sum_per_point
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph

type HyperparameterFunction = Callable[..., tuple[Array, ...]]


class ConjugateFamily:
    """A family of conjugate priors, as it appears in PyMC models.

    Distributions have axes (batch, element, ...). Every ``point`` has the variables at 1, or at
    the identity matrix, so that a parameter evaluates to its constant factor.
    """

    distribution: ClassVar[Any]
    """The `ConjugateDistribution` class."""
    parameterizations: ClassVar[dict[str, HyperparameterFunction]]
    """By name of PyMC distribution: the map from its parameters to fields of ``distribution``."""
    rules: ClassVar[dict[str, ConjugacyRule]]
    """By name of likelihood."""
    requirement: ClassVar[str]
    """How the variable may enter a parameter, for the reason that `explain` prints."""
    core_ndims: ClassVar[tuple[int, ...]] = (0, 0)
    """The number of core axes of each field. The variable has as many as the last field."""
    statistic_ndim: ClassVar[int] = 0
    """The number of core axes of a row's second statistic."""
    sign: ClassVar[int] = 1
    """It is -1 if the variable is the inverse of the rate or precision."""
    trace_rule: Any = staticmethod(powers.apply_power_rule)
    """The operations that may lie between the variable and the parameter."""
    has_constant_factor: ClassVar[bool] = True
    """Whether the parameter may be a multiple of the variable, and so has to be evaluated."""
    allows_outside_rows: ClassVar[bool] = False
    """Whether some rows of the parameter may be independent of the variable."""
    draw_bounds: ClassVar[tuple[float, float] | None] = None
    """The range to which draws are clipped."""
    shape_parameters: ClassVar[tuple[str, ...]] = ()
    """The PyMC parameters at whose small values draws underflow."""
    kernel_transform: ClassVar[Any] = None
    """The PyMC transform whose Jacobian `evaluate_joint_kernel` includes."""
    interior_value: ClassVar[float | None] = None
    """A value in the support of every member of a scalar family, if there is one."""
    has_fixed_support: ClassVar[bool] = False
    """As `Block.has_fixed_support`."""
    has_independent_elements: ClassVar[bool] = True
    has_power_marginals: ClassVar[bool] = False
    """Whether the family supports `build_power_marginal`."""
    is_simplex: ClassVar[bool] = False
    is_precision: ClassVar[bool] = False
    """Whether the variable can be the precision of Gaussian terms, or its inverse."""

    @property
    def is_scalar_precision(self) -> bool:
        return self.is_precision and not self.core_ndims[-1]

    # Recognition

    def accepts_prior(self, graph: ModelGraph, rv: Variable, name: str) -> bool:
        """Whether ``rv`` is in this family. Its distribution ``name`` has a parameterization."""
        return True

    def build_likelihood(
        self, graph: ModelGraph, variables: Sequence[Variable], term: Variable
    ) -> Likelihood:
        """Return ``term`` as a likelihood of ``variables``, or raise `ConjugacyError`."""
        name, parameters = get_likelihood_family(graph, term)
        density = read_density(graph, term)
        description = describe_term(graph, term)
        involved = graph.term_parents[term] & set(variables)
        if parameters is None or name not in self.rules:
            reason = f"{description} depends on it, and is not conjugate to it"
            raise ConjugacyError(reason + suggest_prior(name), involved)
        rule = self.rules[name]
        for key, parameter in parameters.items():
            if key != rule.parameter and (misplaced := graph.get_parents(parameter) & involved):
                reason = (
                    f"the `{key}` of {description} depends on it, and its prior is conjugate "
                    f"only through `{rule.parameter}`"
                )
                raise ConjugacyError(reason, misplaced)
        shape = density.get_shape(graph)
        subject = f"the `{rule.parameter}` of {description}"
        try:
            location = self._locate(graph, variables, term, parameters[rule.parameter], shape)
        except InferenceError as error:
            reason = f"it enters {subject} {error.reason}; {self.requirement}"
            raise ConjugacyError(reason, error.variables or involved) from None
        if (exponent := self._find_wrong_exponent(location, rule)) is not None:
            reason = (
                f"{subject} is proportional to it to the power {exponent:.15g}, "
                f"not {rule.exponent * self.sign:g}{suggest_prior(name)}"
            )
            raise ConjugacyError(reason, involved)
        if np.any(location.is_outside) and not self.allows_outside_rows:
            raise ConjugacyError(f"only some elements of {subject} depend on it", involved)
        if location.has_outside_rows and density.weights is not None:
            raise ConjugacyError(f"an unknown label selects it in {description}", involved)
        is_constant = graph.term_parents[term] <= set(variables) and density.is_observed(graph)
        return Likelihood(graph, term, name, parameters, rule, location, is_constant)

    def _locate(
        self,
        graph: ModelGraph,
        variables: Sequence[Variable],
        term: Variable,
        parameter: Variable,
        shape: tuple[int, ...],
    ) -> Location:
        """Find the element of ``variables`` that each row of ``term`` informs."""
        power = self._trace(graph, variables, parameter)
        index, exponent = power.index, power.exponent * self.sign
        is_outside = not isinstance(index, Variable) and index == powers.NO_INDEX
        return Location(index, shape, graph.get_size(*variables), exponent, is_outside)

    def _trace(self, graph: ModelGraph, variables: Sequence[Variable], parameter: Variable) -> Any:
        leaves = powers.enumerate_elements(graph, variables)
        if (power := powers.trace_power(graph, parameter, leaves, self.trace_rule)) is None:
            raise ConjugacyError("only by its shape")
        return power

    def _find_wrong_exponent(self, location: Location, rule: ConjugacyRule) -> float | None:
        """Return the variable's power in the first row at which it violates ``rule``."""
        if location.exponent is None:
            return None
        is_close = np.isclose(location.exponent, rule.exponent, rtol=1e-14, atol=0.0)
        if is_close.all() or not np.any(is_wrong := ~is_close & ~np.array(location.is_outside)):
            return None
        return np.broadcast_to(location.exponent, is_wrong.shape)[is_wrong][0] * self.sign

    def check_conditions(
        self,
        likelihoods: Sequence[Likelihood],
        prior_parameters: Sequence[Mapping[str, Variable]],
        evaluate_prior: Callable[[], Any],
    ) -> None:
        """Raise `ConjugacyError` if a condition on the terms as a whole fails."""

    # Sufficient statistics

    def compute_statistics(self, likelihood: Likelihood, point: EvaluationContext) -> Tally:
        """Return a term's statistics, reduced to one value per element.

        Additive statistics have one constant per point; the others have one per element.
        """
        if likelihood.cached_statistics is not None:
            return likelihood.cached_statistics
        inputs = [likelihood.density.value, *self._select_parameters(likelihood).values()]
        chunks = likelihood.split_rows(point, inputs)
        statistics = reduce(operator.add, starmap(self._compute_chunk_statistics, chunks))
        if likelihood.is_constant:
            likelihood.cached_statistics = statistics
        return statistics

    def _compute_chunk_statistics(self, likelihood: Likelihood, point: EvaluationContext) -> Tally:
        arguments = self._evaluate_arguments(likelihood, point)
        rows = self._compute_row_statistics(likelihood, point, arguments)
        if (weights := likelihood.density.weights) is not None:
            rows = self._weight_rows(rows, weights[None])
        if type(rows) is Tally:
            return self._sum_rows(likelihood, rows, point, arguments)
        return rows.reduce(likelihood.get_scatter(point))

    def _select_parameters(self, likelihood: Likelihood) -> Mapping[str, Variable]:
        """Return the parameters, without the conjugate one if its value is not needed."""
        if self.has_constant_factor or np.any(likelihood.location.is_outside):
            return likelihood.parameters
        return {k: x for k, x in likelihood.parameters.items() if k != likelihood.rule.parameter}

    def _evaluate_arguments(
        self, likelihood: Likelihood, point: EvaluationContext
    ) -> dict[str, Any]:
        """Return the parameters' values, with None for one that is not needed."""
        values = {k: _to_float64(point[x]) for k, x in self._select_parameters(likelihood).items()}
        return dict.fromkeys(likelihood.parameters) | values

    def _compute_row_statistics(
        self, likelihood: Likelihood, point: EvaluationContext, arguments: dict[str, Array]
    ) -> Tally:
        value = _to_float64(point[likelihood.density.value])
        return likelihood.rule.compute_statistics(value, **arguments)

    def _weight_rows(self, rows: Tally, weights: np.ndarray) -> Tally:
        """Return the statistics of rows whose log densities are multiplied by ``weights``."""
        first, second, constant = rows
        if type(rows) is Tally:  # Otherwise it is a maximum or an angle.
            second = second * append_axes(weights, self.statistic_ndim)
        return type(rows)(first * weights, second, constant * weights)

    def _sum_rows(
        self,
        likelihood: Likelihood,
        rows: Tally,
        point: EvaluationContext,
        arguments: dict[str, Array],
    ) -> Tally:
        (first, second, constant), location = rows, likelihood.location
        if np.any(is_outside := location.is_outside):
            xp = get_namespace(first, second, *arguments.values())
            kernel = self._evaluate_outside_kernel(rows, is_outside, arguments)
            constant = constant + xp.where(is_outside, kernel, 0.0)
            first, second = first * ~is_outside[None], second * ~is_outside[None]
        if location.has_outside_rows:
            is_inside = point[location.index] >= 0
            logp = point[get_log_density(likelihood.graph, likelihood.term)]
            constant = get_namespace(is_inside, constant, logp).where(is_inside, constant, logp)
            first, second = first * is_inside, second * append_axes(is_inside, self.statistic_ndim)
        scatter = likelihood.get_scatter(point)
        return Tally(
            scatter(first),
            scatter(second, self.statistic_ndim),
            sum_constant(constant, self._get_density_shape(likelihood)),
        )

    def _evaluate_outside_kernel(
        self, rows: Tally, is_outside: np.ndarray, arguments: dict[str, Array]
    ) -> Array:
        """Return the log likelihood less ``rows.constant``, where the variable is absent."""
        raise NotImplementedError

    def _get_density_shape(self, likelihood: Likelihood) -> tuple[int, ...]:
        """Return the shape of the term's log density."""
        return likelihood.location.shape

    def reshape_statistic(self, first: Array, element_shape: tuple[int, ...]) -> Array:
        """Give the first statistic the layout of ``distribution``, from that of the index."""
        return first

    def make_empty_statistics(self, element_count: int, core_shape: tuple[int, ...]) -> Tally:
        second = np.zeros((1, element_count, *core_shape))
        return Tally(np.zeros((1, element_count)), second, np.zeros(1))

    # Posterior

    def sum_log_marginals(self, prior: Any, statistics: Tally) -> Array:
        """Return the sum of the elements' log marginals at each point."""
        return prior.log_marginal(statistics).sum(axis=-1)

    def clip_draws(self, draws: np.ndarray) -> np.ndarray:
        """Move draws off the boundary of the support, where PyMC's density is infinite, in place.

        Small shape parameters round draws to the boundary.
        """
        return np.clip(draws, *self.draw_bounds, out=draws) if self.draw_bounds else draws

    def evaluate_joint_kernel(self, prior: Any, posterior: Any, elements: np.ndarray) -> np.ndarray:
        """Return the joint log density less the likelihood's constant, at (batch, element) draws.

        It includes the Jacobian of ``kernel_transform``, which cancels the -1 in each exponent.
        The posterior's normaliser cancels too, which saves a log-gamma function per element.
        """
        normalizer, first, second = self._compute_kernel_terms(prior, posterior, elements)
        alpha, beta = (np.broadcast_to(x, elements.shape) for x in posterior)
        kernel = np.vecdot(alpha, first) + np.vecdot(beta, second)
        return kernel + normalizer.mean(axis=-1) * elements.shape[-1]

    def _compute_kernel_terms(
        self, prior: Any, posterior: Any, elements: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the prior's log normalising constant, and the coefficient of each field."""
        raise NotImplementedError

    def whiten(
        self, distribution: Any, rng: np.random.Generator, draws: np.ndarray
    ) -> WhitenedScores:
        """Return the Rosenblatt transform of ``draws``, as normal scores."""
        return whiten_independent_elements(distribution, rng, draws)

    def build_power_marginal(
        self, distribution: Any, exponent: np.ndarray, factor: np.ndarray
    ) -> Marginal:
        """Return the marginal of ``factor * variable ** exponent``."""
        raise NotImplementedError

    def build_predictive(
        self, likelihood: Likelihood, posterior: Any, point: EvaluationContext
    ) -> Marginal | None:
        """Return the posterior predictive marginal of an unobserved term, at a single point."""
        build, location = likelihood.rule.build_predictive, likelihood.location
        if build is None or np.any(location.is_outside) or not likelihood.has_constant_index:
            return None
        values = self._evaluate_arguments(likelihood, point)
        arguments = {name: x if x is None else x[0] for name, x in values.items()}
        return build(self._select_rows(posterior, location), **arguments).broadcast(location.shape)

    def _select_rows(self, posterior: Any, location: Location) -> Any:
        """Return the posterior of each row's parameter, up to its constant factor."""
        shape = (1, location.element_count)
        return self.distribution(*(np.broadcast_to(x, shape)[0, location.index] for x in posterior))

    # Leave-one-out

    def leave_one_out(
        self,
        likelihood: Likelihood,
        other_likelihoods: Sequence[Likelihood],
        prior: Any,
        statistics: Tally,
        point: EvaluationContext,
    ) -> PointwiseDensities:
        """Return each row's predictive density, with its statistics removed from ``statistics``."""
        rows, index = self._flatten_rows(likelihood, point)
        if type(rows) is not Tally:
            others = [self.compute_statistics(x, point) for x in other_likelihoods]
            without = update_with_other_rows(likelihood, prior, others, rows, index)
            return self._compute_densities(without, rows)
        scatter, total = self._check_rows(likelihood, rows, index, point)
        is_outside = np.broadcast_to(likelihood.location.is_outside, likelihood.location.shape)
        if not is_outside.any() and not np.allclose(
            sum_per_point(np.asarray(rows.constant)), total.constant
        ):
            raise PrecisionError(f"the rows of `{likelihood.term.name}` do not sum to its density")
        without = _update_without_rows(prior, statistics, total, rows, scatter, index)
        densities = self._compute_densities(without, rows)
        if not is_outside.any():
            return densities
        logp = point[get_log_density(likelihood.graph, likelihood.term)]
        logp = logp.reshape(len(logp), -1)
        return PointwiseDensities(*(np.where(is_outside.ravel(), logp, x) for x in densities))

    def leave_group_out(
        self,
        likelihood: Likelihood,
        other_likelihoods: Sequence[Likelihood],
        prior: Any,
        statistics: Tally,
        groups: np.ndarray,
        point: EvaluationContext,
    ) -> PointwiseDensities:
        """Return each group's predictive density. Its rows are merged by element and left out."""
        location = likelihood.location
        rows, index = self._flatten_rows(likelihood, point)
        pair, element, sum_by_group = pair_groups_with_elements(
            groups, index, location.element_count
        )
        sum_by_pair: Any = Scatter(pair, groups.shape, element.size)
        if type(rows) is not Tally:
            if len(index) > 1:
                raise UnsupportedModelError(f"{likelihood.description} has an unknown index")
            others = [self.compute_statistics(x, point) for x in other_likelihoods]
            pairs = rows.reduce(sum_by_pair)
            without = update_with_other_rows(likelihood, prior, others, pairs, element)
        else:
            _, total = self._check_rows(likelihood, rows, index, point)
            first, second, constant = rows
            if np.any(location.is_outside):
                is_outside = _flatten(location.is_outside, location.shape)
                logp = point[get_log_density(likelihood.graph, likelihood.term)]
                constant = np.where(is_outside, _flatten(logp, location.shape), constant)
            second = sum_by_pair(second, self.statistic_ndim)
            pairs = Tally(sum_by_pair(first), second, sum_by_pair(constant))
            scatter = Scatter(element, (element.size,), location.element_count)
            without = _update_without_rows(prior, statistics, total, pairs, scatter, element)
        return self._compute_densities(without, pairs).reduce(sum_by_group)

    def _compute_densities(self, without: Any, rows: Tally) -> PointwiseDensities:
        """``without`` is each row's posterior given all other rows."""
        fitted = without.update(rows).log_marginal(rows)
        return PointwiseDensities(without.log_marginal(rows), fitted)

    def _flatten_rows(
        self, likelihood: Likelihood, point: EvaluationContext
    ) -> tuple[Tally, np.ndarray]:
        """Return each row's statistics and element index, with axes (batch, row, ...)."""
        location, ndim = likelihood.location, self.statistic_ndim
        arguments = self._evaluate_arguments(likelihood, point)
        first, second, constant = rows = self._compute_row_statistics(likelihood, point, arguments)
        index = location.index[None] if likelihood.has_constant_index else point[location.index]
        index = pad_after_batch(index, len(location.shape))
        is_inside = ~_flatten(location.is_outside, location.shape)
        flat_rows = type(rows)(
            _flatten(first, location.shape) * is_inside,
            _flatten(second, location.shape, ndim) * append_axes(is_inside, ndim),
            _flatten(constant, self._get_density_shape(likelihood)),
        )
        return flat_rows, _flatten(index, location.shape).clip(0)

    def _check_rows(
        self, likelihood: Likelihood, rows: Tally, index: np.ndarray, point: EvaluationContext
    ) -> tuple[Scatter, Tally]:
        """Return the reduction of flat ``rows`` and the term's statistics, if they agree."""
        location = likelihood.location
        scatter = Scatter(index, (math.prod(location.shape),), location.element_count)
        total = self.compute_statistics(likelihood, point)
        if not np.allclose(scatter(rows.first), total.first):
            raise PrecisionError(
                f"the rows of `{likelihood.term.name}` do not sum to its sufficient statistics"
            )
        return scatter, total


def _update_without_rows(
    prior: Any, all_terms: Tally, term: Tally, rows: Tally, scatter: Scatter, index: np.ndarray
) -> Any:
    """Return each row's posterior given all other rows. ``term`` is the total of ``rows``."""
    first, second = (
        gather(total - term_total, index) + sum_other_rows(row, scatter, index)
        for row, term_total, total in zip(rows, term, [*all_terms][:2], strict=False)
    )
    return gather_fields(prior, index).update(Tally(first, second))


def has_bounds(graph: ModelGraph, rv: Variable, lower: float, upper: float) -> bool:
    """Whether the Uniform variable ``rv`` has these constant bounds."""
    parameters = get_family(graph, rv).parameters or {}
    return not graph.get_parents(*parameters.values()) and all(
        np.all(graph.evaluate_constant(parameters[name]) == bound)
        for name, bound in (("lower", lower), ("upper", upper))
    )


def has_child(graph: ModelGraph, rv: Variable, likelihood_name: str) -> bool:
    return any(get_likelihood_family(graph, x).name == likelihood_name for x in graph.children[rv])


def require_known_parameters(likelihood: Likelihood, *names: str) -> None:
    """Raise unless the term is observed and the parameters ``names`` are constant.

    Otherwise the support of a sampled variable would depend on one that is integrated out.
    """
    graph, description = likelihood.graph, likelihood.description
    if not likelihood.density.is_observed(graph):
        raise ConjugacyError(f"it bounds {description}, which is not observed")
    for name in names:
        if graph.get_parents(likelihood.parameters[name]):
            raise ConjugacyError(f"the `{name}` of {description} has to be known")


def sum_constant(constant: ArrayOrFloat, shape: tuple[int, ...]) -> Array:
    """Return one total per point of a constant that broadcasts to (batch, *shape)."""
    if isinstance(constant, float):
        return np.full(1, constant * math.prod(shape))
    rows = broadcast_to(constant, (get_shape(constant)[0], *shape))
    return rows.sum(axis=tuple(range(1, len(shape) + 1)))


def _to_float64(x: Array) -> Array:
    return x if x.dtype == "float64" else x.astype("float64")


def _flatten(x: Any, shape: tuple[int, ...], core_ndim: int = 0) -> np.ndarray:
    """Broadcast ``x`` to (batch, *shape, ...), and merge the axes of ``shape``."""
    x = np.asarray(x)
    core_shape = x.shape[x.ndim - core_ndim :]
    batch_size = len(x) if x.ndim > len(shape) + core_ndim else 1
    rows = np.broadcast_to(x, (batch_size, *shape, *core_shape))
    return rows.reshape(batch_size, math.prod(shape), *core_shape)
