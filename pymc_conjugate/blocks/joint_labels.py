"""Labels together with a conjugate variable, each of whose elements depends on one label.

Under a spike-and-slab prior a label is nearly determined by its element, so alternating between
the two does not mix. Here the element is integrated out, by the identity of Chib (1995), JASA
90(432): the marginal density is the joint density over the conditional, at any value.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, Values
from pymc_conjugate.blocks.families.catalogue import read_prior
from pymc_conjugate.blocks.family import FamilyBlock
from pymc_conjugate.blocks.labels import LabelBlock, LabelConditional
from pymc_conjugate.blocks.search import BlockSearch
from pymc_conjugate.dependence.label_dependence import LabelDependence
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family, is_support_preserved
from pymc_conjugate.graph.model_graph import ModelGraph


class JointLabelBlock(LabelBlock):
    """Labels and a ``latent`` variable, in independent groups of one label and its elements.

    The constructor raises an `InferenceError` if the groups are not independent.
    """

    def __init__(
        self, graph: ModelGraph, labels: Variable, latent: Variable, dropped: Collection[Variable]
    ) -> None:
        label_children, latent_children = (
            set(graph.children[rv]) - set(dropped) for rv in (labels, latent)
        )
        super().__init__(graph, labels, label_children)
        Block.__init__(self, graph, [labels, latent], {*self.terms, latent, *latent_children})
        self.latent = latent
        self.method = f"labels, drawn jointly with `{latent.name}`"
        label_index = _index_rows(graph, labels, label_children)
        element_index = _index_rows(graph, latent, latent_children)
        element_index[latent] = np.arange(graph.get_size(latent)).reshape(graph.get_shape(latent))
        # An element that shares no row with a label adds a constant to the log weights of label 0.
        label_of_element = np.zeros(graph.get_size(latent), dtype=int)
        shared = [
            np.broadcast_arrays(element_index[term], label_index[term])
            for term in graph.sort_topologically(element_index.keys() & label_index.keys())
        ]
        for elements, row_labels in shared:
            label_of_element[elements] = row_labels
        if any(np.any(label_of_element[rows] != expected) for rows, expected in shared):
            raise ConjugacyError(f"an element of `{latent.name}` depends on several labels")
        indices = {term: label_of_element[x] for term, x in element_index.items()} | label_index
        label_count = graph.get_size(labels)
        self._densities = [
            (get_log_density(graph, term), Scatter(index[None], index.shape, label_count))
            for term, index in indices.items()
        ]
        self._sum_by_label = Scatter(label_of_element[None], label_of_element.shape, label_count)
        self.latent_block = _build_latent_block(graph, latent, latent_children, dropped)

    @property
    def cost(self) -> float:
        return super().cost + self.category_count * self.latent_block.cost

    def condition_on(self, point: EvaluationContext) -> JointLabelConditional:
        prior, log_weights = self._compute_log_prior(point), []
        for category in range(self.category_count):
            labels = np.full((1, *self.graph.get_shape(self.labels)), category, self.labels.dtype)
            with np.errstate(all="ignore"):
                context = point.with_values({self.labels: labels})
                value, conditional = self.latent_block.evaluate_element_densities(context)
                joint = point.with_values({self.labels: labels, self.latent: value})
                rows = (sum_by_label(joint[logp]) for logp, sum_by_label in self._densities)
                log_weights.append(
                    sum(rows, prior[..., category]) - self._sum_by_label(conditional)
                )
        return JointLabelConditional(self, np.stack(np.broadcast_arrays(*log_weights)), point)


@dataclass(frozen=True, eq=False)
class JointLabelConditional(LabelConditional):
    block: JointLabelBlock
    point: EvaluationContext

    def take(self, indices: np.ndarray) -> JointLabelConditional:
        return JointLabelConditional(
            self.block, self.log_weights[:, indices], self.point.take(indices)
        )

    def draw(self, random: Random, size: int) -> Values:
        labels = super().draw(random, size)
        latent = self.block.latent_block.condition_on(self.point.with_values(labels))
        return labels | latent.draw(random, size)

    def logp(self, point: EvaluationContext) -> np.ndarray:
        return super().logp(point) + self.block.latent_block.condition_on(point).logp(point)


def _index_rows(
    graph: ModelGraph, variable: Variable, terms: set[Variable]
) -> dict[Variable, np.ndarray]:
    """Return, for each row of each term, the one element of ``variable`` on which it depends."""
    dependence, indices = LabelDependence(graph, variable), {}
    for term in graph.sort_topologically(terms):
        index = dependence.trace_term(term).label_index
        rows = graph.get_shape(term)[: term.ndim - term.owner.op.ndim_supp]
        indices[term] = np.broadcast_to(index, np.broadcast_shapes(rows, index.shape))
    return indices


def _build_latent_block(
    graph: ModelGraph, latent: Variable, children: set[Variable], dropped: Collection[Variable]
) -> Block:
    prior = read_prior(graph, latent)
    if prior and prior.family.interior_value is not None and is_support_preserved(graph, latent):
        return FamilyBlock(graph, [latent], children)
    if get_family(graph, latent).name == "Normal":
        for block in BlockSearch(graph, [latent], dropped).blocks:
            if block.has_element_densities:
                return block
    raise ConjugacyError(f"`{latent.name}` has no elementwise conjugate update")


def build_label_block(
    graph: ModelGraph,
    labels: Variable,
    candidates: Collection[Variable],
    dropped: Collection[Variable],
) -> LabelBlock:
    """Return a joint block with one of ``candidates`` if possible, or else the labels alone."""
    children = set(graph.children[labels]) - set(dropped)
    block = LabelBlock(graph, labels, children)
    latents = [
        rv
        for rv in graph.sort_topologically(block.parents.intersection(candidates))
        if "float" in rv.dtype
        and graph.get_size(rv) >= graph.get_size(labels) > 0
        and (rv in children or children.intersection(graph.children[rv]))
        and labels not in graph.children[rv]
    ]
    for latent in sorted(latents, key=lambda rv: rv not in children):
        with suppress(InferenceError):
            return JointLabelBlock(graph, labels, latent, dropped)
    return block
