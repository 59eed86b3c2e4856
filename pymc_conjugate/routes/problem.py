"""A model's partition, and the measurements from which every route estimates its cost."""

import math
from dataclasses import replace
from functools import cached_property

from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block
from pymc_conjugate.collapsed.partition import ModelPartition, partition_model
from pymc_conjugate.collapsed.pilot import ChainInitvals
from pymc_conjugate.distributions.collapsed import CollapsedRV
from pymc_conjugate.errors import ConjugacyError, UnsupportedModelError
from pymc_conjugate.graph.families import find_observed_mixtures
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.routes.crossed_factors import has_large_crossed_factors

_NANOSECONDS_PER_ELEMENT = 10.0
# The interpreter's overhead for a block that is too large to evaluate in batches.
_UNBATCHED_CALL_NANOSECONDS = 1e5


class InferenceProblem:
    """What the routes know about a model while one of them is being selected.

    Attributes
    ----------
    is_route_requested : bool
        Whether the caller named a route, which then waives its limits on cost.
    crossed_blocks : tuple of Block
        Gaussian blocks with large crossed factors. Verifying one is expensive, so that is deferred
        until a route reads `partition`.
    partition_without_crossed : ModelPartition
        The verified partition in which the variables of ``crossed_blocks`` are sampled.
    provisional_partition : ModelPartition
        It includes ``crossed_blocks`` unverified, and serves only for applicability and cost.
    initvals : tuple of dict
        Initial values at the posterior modes that a rejected route found.
    has_failed_run : bool
        Whether a route has failed while it was sampling.
    """

    def __init__(
        self, graph: ModelGraph, progress: Progress = SILENT, *, is_route_requested: bool = False
    ) -> None:
        self.graph, self.progress, self.is_route_requested = graph, progress, is_route_requested
        self.initvals: ChainInitvals = ()
        self.has_failed_run = False
        deferred: dict[tuple[Variable, ...], Block] = {}

        def defer_if_crossed(block: Block) -> bool:
            if is_crossed := has_large_crossed_factors(block):
                deferred[block.variables] = block
            return is_crossed

        verified = self.partition_without_crossed = partition_model(
            graph, is_too_expensive=defer_if_crossed, merges_rows=True
        )
        self.crossed_blocks = tuple(deferred.values())
        self.provisional_partition = replace(
            verified, blocks=(*verified.blocks, *self.crossed_blocks)
        )

    @cached_property
    def partition(self) -> ModelPartition:
        """The verified partition that integrates out as many variables as possible."""
        if self.crossed_blocks:
            return partition_model(self.graph, merges_rows=True)
        return self.partition_without_crossed

    @cached_property
    def mixture_size(self) -> int:
        """Approximately rows times components; 0 without explicit or implicit discrete labels."""
        graph = self.graph
        implicit_size = sum(
            graph.get_size(rv) * graph.get_shape(weights)[-1]
            for rv, (weights, _) in find_observed_mixtures(graph).items()
        )
        labels = [rv for rv in self.provisional_partition.sampled if "float" not in rv.dtype]
        children = {child for rv in labels for child in graph.children[rv]}
        return implicit_size + 3 * graph.get_size(*labels, *children) // 2

    @cached_property
    def base_nanoseconds(self) -> float:
        """The time of one collapsed log density, without ``crossed_blocks`` and labels."""
        # Only static lengths count, since the evaluator may not support a term's graph.
        element_count = sum(
            math.prod(length or 1 for length in term.type.shape)
            for term in self.provisional_partition.remaining_terms
        )
        blocks = self.partition_without_crossed.blocks
        return _NANOSECONDS_PER_ELEMENT * element_count + sum(x.cost for x in blocks if x.parents)

    @cached_property
    def density_nanoseconds(self) -> float:
        """The time of one collapsed log density, with every block and label integrated out."""
        crossed = sum(block.cost + _UNBATCHED_CALL_NANOSECONDS for block in self.crossed_blocks)
        return self.base_nanoseconds + crossed + _NANOSECONDS_PER_ELEMENT * self.mixture_size

    @cached_property
    def has_reduced_data(self) -> bool:
        """Whether closed forms or sums over labels make the density simpler than PyMC's."""
        blocks = self.partition.blocks
        return self.mixture_size > 0 or any(x.parents and has_observed_terms(x) for x in blocks)

    def require_sampled_variables(self) -> None:
        """Raise `UnsupportedModelError` if every variable has a closed form."""
        if not self.provisional_partition.sampled:
            raise UnsupportedModelError("no variable remains to be sampled")

    def require_conjugate_part(self) -> None:
        """Raise `ConjugacyError` if there is no block, mixture or collapsed likelihood."""
        has_collapsed_likelihood = any(
            isinstance(rv.owner.op, CollapsedRV) for rv in self.graph.observed
        )
        if not (self.provisional_partition.blocks or self.mixture_size or has_collapsed_likelihood):
            raise ConjugacyError("no conjugate part was found")


def has_observed_terms(block: Block) -> bool:
    """Whether ``block`` includes the likelihood of an observed variable."""
    return any(term in block.graph.observed for term in block.terms)


def drop_prior_only_blocks(partition: ModelPartition) -> ModelPartition:
    """Sample the blocks that depend on sampled variables and contain no observed data.

    Integrating them out would only make a gradient more expensive.
    """
    return partition.drop_blocks(
        [block for block in partition.blocks if block.parents and not has_observed_terms(block)],
        "it is conjugate, but only to sampled variables, so nothing is gained",
    )
