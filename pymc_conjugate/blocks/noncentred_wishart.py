"""A normal-Wishart model whose mean is written as a factor of the covariance times normal offsets.

With ``u = factor @ offsets``, the model is the centred one. That is solved with ``u`` in place of
the offsets, and its draws and densities are transformed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, override

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from pymc_conjugate.arrays import pad_after_batch
from pymc_conjugate.blocks.base import Values
from pymc_conjugate.blocks.family import FamilyBlock
from pymc_conjugate.blocks.gaussian import scaling
from pymc_conjugate.blocks.gaussian.design import build_design
from pymc_conjugate.blocks.gaussian.scaled import ScaledBlock, ScaledConditional
from pymc_conjugate.blocks.gaussian.system import System
from pymc_conjugate.blocks.gaussian.terms import GaussianTerm, NormalTerm
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.dependence import powers
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.dependence.matrix_powers import trace_matrix_power
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.symbolic import replace_in_model
from pymc_conjugate.internals import Cholesky, SolveTriangular

_REASON = (
    "it enters a Gaussian mean, which is conjugate only as a Cholesky factor of the covariance "
    "times vectors of zero-mean Normal offsets that have no other use"
)


class _Product(NamedTuple):
    """``output`` is ``factor`` times each vector of ``offsets``.

    ``factor`` is scaled to be the identity where the Wishart variable is, and ``centred`` is what
    ``output`` equals there.
    """

    output: Variable
    offsets: Variable
    factor: Variable
    centred: Variable


def _read_product(
    graph: ModelGraph, noise: FamilyBlock, means: Sequence[Variable], latents: frozenset[Variable]
) -> _Product:
    """Find the one op that combines the Wishart variable with a latent variable."""
    (unknown,) = noise.variables
    visited: dict[Variable, None] = {}
    for mean in map(graph.resolve, means):
        for x in nodes.iterate_post_order(mean, visited.__contains__, graph.get_value_inputs):
            visited[x] = None
    output = next(
        (x for x in visited if graph.get_parents(x) & latents and unknown in graph.get_parents(x)),
        None,
    )
    if output is None or unknown.ndim != 2:
        raise ConjugacyError(_REASON)
    op, inputs = nodes.get_core_op(output.owner), graph.get_inputs(output)
    if not isinstance(op, Dot | SolveTriangular):
        raise ConjugacyError(_REASON)
    side = 0 if unknown in graph.get_parents(inputs[0]) else 1
    matrix, vectors, width = inputs[side], inputs[1 - side], noise.core_shape[-1]
    offsets, *others = graph.get_parents(vectors)
    if others or graph.get_parents(matrix) != {unknown} or graph.get_size(matrix) != width**2:
        raise ConjugacyError(_REASON)
    leaves = powers.enumerate_elements(graph, [offsets])
    try:
        power = trace_matrix_power(graph, matrix, unknown)
        selection = powers.trace_power(graph, vectors, leaves, powers.apply_selection_rule)
    except InferenceError:
        raise ConjugacyError(_REASON) from None
    assert power is not None and selection is not None
    factor, axis = matrix.reshape((width, width)), -1 if side else -2
    if isinstance(op, SolveTriangular):
        source = graph.get_inputs(matrix)[0] if isinstance(matrix.owner.op, DimShuffle) else matrix
        is_cholesky = isinstance(nodes.get_core_op(source.owner), Cholesky)
        if side or op.unit_diagonal or not is_cholesky or op.lower != (power.part == "L"):
            raise ConjugacyError(_REASON)
        power = power.transpose()._replace(exponent=-power.exponent)
        factor, axis = pt.linalg.inv(factor), -op.b_ndim
    elif side:
        power, factor = power.transpose(), factor.T
    index = np.moveaxis(np.broadcast_to(selection.index, graph.get_shape(vectors)), axis, -1)
    if (
        (power.exponent * noise.family.sign, power.part) != (-1, "L")
        or graph.get_shape(offsets)[-1:] != (width,)
        or np.any(index != index[..., :1].clip(0) // width * width + np.arange(width))
    ):
        raise ConjugacyError(_REASON)
    scale = EvaluationContext(graph, noise.identity_values)[factor][0, 0, 0]
    centred = pt.specify_shape(vectors * scale, graph.get_shape(output))
    return _Product(output, offsets, factor / scale, centred)


class NoncentredWishartBlock(ScaledBlock):
    """Its system and its scaling are those of the centred model.

    The constructor raises `ConjugacyError` if the means of ``terms`` are not of that form.
    """

    def __init__(
        self,
        indexer: ExpressionIndexer,
        noise: FamilyBlock,
        terms: Sequence[GaussianTerm],
        latents: frozenset[Variable],
    ) -> None:
        graph, (unknown,) = indexer.graph, noise.variables
        means = [term.mean for term in terms if term.mean is not None]
        self.product = _read_product(graph, noise, means, latents)
        output, offsets, _, centred = self.product
        # With the product replaced by a constant, no mean may depend on either of its operands.
        constant = {output: pt.zeros(graph.get_shape(output), output.dtype)}
        remainders = [replace_in_model(graph, x, constant) for x in means]
        if graph.get_parents(*remainders) & {unknown, offsets}:
            raise ConjugacyError(_REASON)
        copies, centred_terms, groups = {output: centred}, [], {}
        for term in terms:
            group: np.ndarray | None
            if term.rv is offsets:
                if (
                    not isinstance(term, NormalTerm)
                    or unknown in graph.term_parents[offsets]
                    or graph.get_parents(term.mean)
                    or np.any(graph.evaluate_constant(term.mean))
                ):
                    raise ConjugacyError(_REASON)
                group = np.zeros(graph.get_size(offsets) // noise.core_shape[-1], dtype=int)
            else:
                if term.mean is not None:
                    term = replace(term, mean=replace_in_model(graph, term.mean, copies))
                term, group = scaling.remove_matrix_precision(
                    graph, term, unknown, noise.family.sign
                )
            centred_terms.append(term)
            if group is not None:
                groups[term.rv] = group
        design = build_design(indexer, centred_terms, latents)
        result = scaling.scale_by_matrix(design, unknown, groups)
        super().__init__(noise, System(indexer, design, result.grouping), result)

    @override
    def condition_on(self, point: EvaluationContext) -> ScaledConditional:
        centred = super().condition_on(point)
        return _NoncentredConditional(self, centred.solution, centred.noise, self.product)


@dataclass(frozen=True, eq=False)
class _NoncentredConditional(ScaledConditional):
    product: _Product

    def _evaluate_factor(self, point: EvaluationContext) -> np.ndarray:
        """Return the factor, with as many batch axes as the offsets have."""
        ndim = self.product.offsets.ndim + 1
        return np.asarray(pad_after_batch(point[self.product.factor], ndim))

    def _centre(self, point: EvaluationContext) -> EvaluationContext:
        offsets = self.product.offsets
        return point.with_values({offsets: np.matvec(self._evaluate_factor(point), point[offsets])})

    @override
    def draw(self, random: Random, size: int) -> Values:
        values, offsets = super().draw(random, size), self.product.offsets
        factor = self._evaluate_factor(EvaluationContext(self.block.graph, values))
        return values | {offsets: np.linalg.solve(factor, values[offsets][..., None])[..., 0]}

    @override
    def logp(self, point: EvaluationContext) -> np.ndarray:
        factor = point[self.product.factor]
        vector_count = self.block.graph.get_size(self.product.offsets) // factor.shape[-1]
        return super().logp(self._centre(point)) + vector_count * np.linalg.slogdet(factor)[1]

    @override
    def whiten(
        self, point: EvaluationContext, rng: np.random.Generator
    ) -> dict[Variable, WhitenedScores]:
        return super().whiten(self._centre(point), rng)

    @override
    def marginals(self) -> dict[Variable, Marginal]:
        """The offsets have no marginal in closed form."""
        return {rv: x for rv, x in super().marginals().items() if rv is not self.product.offsets}
