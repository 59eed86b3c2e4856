"""Leave-one-out densities of a mixture's observations, with their labels summed out.

Draws of the labels cannot replace that sum. An observation nearly determines its label, so no
reweighting of the draws recovers the label's distribution without it.
"""

import math

import numpy as np
import pymc as pm
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import PointwiseDensities
from pymc_conjugate.blocks.labels import LabelBlock
from pymc_conjugate.dependence.label_dependence import LabelDependence
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph


class LabelledRows:
    """One observed term among the ``children`` of some labels.

    The constructor raises an `InferenceError` unless each row of each child has one label.
    """

    def __init__(
        self, graph: ModelGraph, labels: Variable, children: set[Variable], term: Variable
    ) -> None:
        self._other_terms = LabelBlock(graph, labels, children - {term})
        dependence = LabelDependence(graph, labels)
        label_index, component = dependence.trace_term(term)
        self.parents = (self._other_terms.parents | graph.term_parents[term]) - {labels}
        self._label_value, self._density = (
            dependence.label_value,
            pm.logp(component, term, warn_rvs=False),
        )
        rows = graph.get_shape(term)[: term.ndim - term.owner.op.ndim_supp]
        self._shape = np.broadcast_shapes(rows, label_index.shape)
        self._label_index = np.broadcast_to(label_index, self._shape).ravel()
        self._sum_by_label = Scatter(
            self._label_index[None], self._label_index.shape, graph.get_size(labels)
        )

    def compute_densities(self, point: EvaluationContext) -> PointwiseDensities:
        other_terms = self._other_terms.condition_on(point).log_weights[..., self._label_index]
        by_category = [self._evaluate_rows(point, category) for category in range(len(other_terms))]
        without = other_terms + np.stack(
            np.broadcast_arrays(*map(self._sum_other_rows, by_category))
        )
        rows = np.stack(np.broadcast_arrays(*by_category))
        log_without, log_joint, log_repeated = (
            scipy.special.logsumexp(x, axis=0)
            for x in (without, without + rows, without + 2 * rows)
        )
        return PointwiseDensities(log_joint - log_without, log_repeated - log_joint)

    def _evaluate_rows(self, point: EvaluationContext, category: int) -> np.ndarray:
        logp = point.with_values({self._label_value: np.array([category])})[self._density]
        return np.broadcast_to(logp, (len(logp), *self._shape)).reshape(-1, math.prod(self._shape))

    def _sum_other_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each row, the log density of the other rows that share its label."""
        is_impossible = rows == -np.inf
        total, impossible_count = (
            self._sum_by_label(x)[:, self._label_index] - x
            for x in (np.where(is_impossible, 0.0, rows), is_impossible.astype(float))
        )
        return np.where(impossible_count > 0, -np.inf, total)
