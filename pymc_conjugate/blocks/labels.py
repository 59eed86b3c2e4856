"""The labels of a mixture, which are conditionally independent given all other variables."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, Conditional, Values
from pymc_conjugate.dependence.label_dependence import LabelDependence
from pymc_conjugate.dependence.linearity import MAX_LOOKUP_ROWS
from pymc_conjugate.errors import ConjugacyError, CostLimitError, DomainError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph


def count_categories(graph: ModelGraph, labels: Variable) -> int:
    """Return the number of values of each label, or raise if ``labels`` cannot be summed out."""
    name, parameters = get_family(graph, labels)
    if name not in ("Categorical", "Bernoulli") or parameters is None:
        raise ConjugacyError(f"its prior, {name}, is neither Categorical nor Bernoulli")
    count = graph.get_shape(parameters["p"])[-1] if name == "Categorical" else 2
    if count > MAX_LOOKUP_ROWS:
        raise CostLimitError(f"it has {count} categories, above the limit of {MAX_LOOKUP_ROWS}")
    return count


class LabelBlock(Block):
    """Categorical or Bernoulli labels, such that each row of each child depends on at most one.

    The constructor raises an `InferenceError` otherwise. Symbolic contexts are not supported.
    """

    method = "labels, summed over their values and drawn all at once"
    labels: Variable

    def __init__(self, graph: ModelGraph, labels: Variable, children: set[Variable]) -> None:
        self.category_count = count_categories(graph, labels)
        name, parameters = get_family(graph, labels)
        assert parameters is not None
        super().__init__(graph, [labels], [labels, *children])
        self.labels = labels
        dependence = LabelDependence(graph, labels)
        self._p, self._is_binary = parameters["p"], name == "Bernoulli"
        self._label_value, self._densities = dependence.label_value, []
        for term in graph.sort_topologically(children):
            label_index, component = dependence.trace_term(term)
            rows = graph.get_shape(term)[: term.ndim - term.owner.op.ndim_supp]
            rows = np.broadcast_shapes(rows, label_index.shape)
            sum_by_label = Scatter(
                np.broadcast_to(label_index, rows)[None], rows, graph.get_size(labels)
            )
            self._densities.append((pm.logp(component, term, warn_rvs=False), sum_by_label))

    @property
    def cost(self) -> float:
        return 15.0 * self.category_count * self.graph.get_size(*self.terms)

    @property
    def unchecked_terms(self) -> tuple[Variable, ...]:
        return ()  # It evaluates PyMC's densities.

    def _compute_log_prior(self, point: EvaluationContext) -> np.ndarray:
        """Return the log prior probabilities, with axes (batch, label, category)."""
        p = point[self._p]
        if self._is_binary:
            p = np.stack([1.0 - p, p], -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            log_weights = np.broadcast_to(
                np.log(p), (len(p), *self.graph.get_shape(self.labels), self.category_count)
            )
        return log_weights.reshape(len(p), -1, self.category_count)

    def condition_on(self, point: EvaluationContext) -> LabelConditional:
        prior, log_weights = self._compute_log_prior(point), []
        for category in range(self.category_count):
            context = point.with_values({self._label_value: np.array([category])})
            rows = (sum_by_label(context[logp]) for logp, sum_by_label in self._densities)
            log_weights.append(sum(rows, prior[..., category]))
        return LabelConditional(self, np.stack(np.broadcast_arrays(*log_weights)))


@dataclass(frozen=True, eq=False)
class LabelConditional(Conditional):
    block: LabelBlock
    log_weights: np.ndarray
    """Unnormalised log probabilities, with axes (category, batch, label)."""

    @cached_property
    def _shifted_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Each label's maximum log weight, and its weights divided by their maximum."""
        maximum = self.log_weights.max(axis=0)
        with np.errstate(invalid="ignore"):
            return maximum, np.exp(self.log_weights - maximum)

    def compute_label_marginals(self) -> np.ndarray:
        """Each label's term of `log_marginal`, with axes (batch, label)."""
        maximum, weights = self._shifted_weights
        return maximum + np.log(weights.sum(axis=0))

    @cached_property
    def log_marginal(self) -> np.ndarray:
        return self.compute_label_marginals().sum(axis=1)

    def take(self, indices: np.ndarray) -> LabelConditional:
        return LabelConditional(self.block, self.log_weights[:, indices])

    def draw(self, random: Random, size: int) -> Values:
        labels, (maximum, weights) = self.block.labels, self._shifted_weights
        if not np.isfinite(maximum).all():
            raise DomainError(f"an element of `{labels.name}` has no possible value")
        # NumPy's cumsum is several times slower along an axis this short.
        cumulative = list(accumulate(weights))
        threshold = random.uniform((size, maximum.shape[1])) * cumulative[-1]
        categories = np.sum([x < threshold for x in cumulative], axis=0)
        return {labels: categories.reshape(size, *self.block.graph.get_shape(labels))}

    def logp(self, point: EvaluationContext) -> np.ndarray:
        categories = point[self.block.labels].reshape(1, len(point), -1)
        return (
            np.take_along_axis(self.log_weights, categories, axis=0)[0].sum(axis=1)
            - self.log_marginal
        )
