"""The full model's log density at each draw, with Jacobians: ``lp`` in ``sample_stats``.

A block contributes its marginal times its conditional, so reduced data are never read again.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pytensor.graph.basic import Variable

from pymc_conjugate import internals
from pymc_conjugate.blocks.base import Block, Conditional, Values
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density, sum_per_point
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.threads import run_serially

_NANOSECONDS_PER_ELEMENT = 20.0


class JointLogDensity:
    """Accumulates ``values``, with axes (chain, draw), while the conditionals are drawn.

    Parameters
    ----------
    collapsed_logp : array, optional
        The collapsed log density without Jacobians, if the sampler has computed it.
    gibbs_blocks : iterable of Block
        Blocks of sampled variables, which may evaluate their terms from sufficient statistics.
    """

    def __init__(
        self,
        partition: ModelPartition,
        shape: tuple[int, int],
        collapsed_logp: np.ndarray | None = None,
        gibbs_blocks: Iterable[Block] = (),
    ) -> None:
        self._graph = graph = partition.graph
        self._kernel_blocks = {block for block in partition.blocks if block.has_joint_kernel}
        self._blocks = [block for block in partition.blocks if not block.variables]
        terms = set(partition.remaining_terms)
        self._label_blocks: list[Block] = []
        for block in sorted(gibbs_blocks, key=lambda x: x.cost / max(graph.get_size(*x.terms), 1)):
            is_cheaper = block.cost < _NANOSECONDS_PER_ELEMENT * graph.get_size(*block.terms)
            if block.graph is graph and is_cheaper and terms.issuperset(block.terms):
                self._blocks.append(block)
                terms -= set(block.terms)
            elif block.labels is not None and not graph.is_free(block.variables[0]):
                # The sum over a mixture's implicit labels is cheaper than PyMC's density of it.
                mixtures = {x for x in terms if x.name == block.terms[-1].name}
                self._label_blocks += [block] * len(mixtures)
                terms -= mixtures
        # Starting from the collapsed density saves these terms, and costs the kernels' marginals.
        saved_cost = _NANOSECONDS_PER_ELEMENT * graph.get_size(*terms)
        saved_cost += sum(block.cost for block in self._blocks)
        self._has_marginals = collapsed_logp is not None and saved_cost > sum(
            block.cost for block in self._kernel_blocks if block.parents
        )
        self.values = np.zeros(shape)
        if collapsed_logp is not None and self._has_marginals:
            self.values += collapsed_logp.reshape(shape)
            self._blocks, terms = [], set()
        self._terms = graph.sort_topologically([*terms, *partition.barren_variables])
        included = {rv for block in self._kernel_blocks for rv in block.variables}
        self._jacobians = [
            _build_log_jacobian(graph, rv)
            for rv in graph.free
            if graph.model.rvs_to_transforms.get(rv) and rv not in included
        ]
        self.cost = _NANOSECONDS_PER_ELEMENT * graph.get_size(*self._terms)
        """The estimated nanoseconds that `evaluate_remainder` takes per draw."""
        self.cost += sum(block.cost for block in (*self._blocks, *self._label_blocks))

    def draw_block(
        self,
        block: Block,
        conditional: Conditional,
        point: EvaluationContext,
        random: Random,
        size: int,
    ) -> tuple[Values, np.ndarray]:
        """Draws of a block's variables, and the block's contribution to the log density."""
        if block in self._kernel_blocks:
            values, logp = conditional.draw_with_joint_logp(random, size)
            offset = conditional.log_marginal if self._has_marginals else 0.0
            return values, logp - offset
        values, logp = conditional.draw_with_logp(point, random, size)
        return values, logp if self._has_marginals else logp + conditional.log_marginal

    def evaluate_remainder(self, point: EvaluationContext) -> np.ndarray:
        """The terms and Jacobians that `draw_block` omits, at values of every free variable."""
        total = sum((sum_per_point(compute(point)) for compute in self._jacobians), np.zeros(1))
        for block in self._blocks:
            conditional = block.condition_on(point)
            total = total + conditional.log_marginal
            if block.variables:
                total = total + conditional.logp(point)
        for block in self._label_blocks:
            total = (
                total
                + block.condition_on(EvaluationContext(block.graph, point.values)).log_marginal
            )
        try:
            return sum(
                (sum_per_point(point[get_log_density(self._graph, x)]) for x in self._terms), total
            )
        except UnsupportedGraphError:
            rows = (point.take([index]) for index in range(len(point)))
            values = (
                {rv.name: row[rv][0].astype(rv.dtype) for rv in self._graph.free} for row in rows
            )
            with run_serially():
                return total + np.array([*map(self._compiled_terms, values)])

    @cached_property
    def _compiled_terms(self) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        """PyMC's compiled function, for terms that the evaluator does not support."""
        model = pm.model.transform.conditioning.remove_value_transforms(self._graph.model)
        logp = model.logp([model[term.name] for term in self._terms])
        return model.compile_fn(logp, inputs=model.value_vars, on_unused_input="ignore")


def build_transformed_variable(graph: ModelGraph, rv: Variable) -> Variable:
    """PyMC's value variable for ``rv``, such as ``sigma_log__``, as an expression of ``rv``."""
    value = graph.model.rvs_to_values[rv]
    forward = graph.model.rvs_to_transforms[rv].forward(rv, *rv.owner.inputs)
    return forward.astype(value.dtype).copy(value.name)


def _build_log_jacobian(
    graph: ModelGraph, rv: Variable
) -> Callable[[EvaluationContext], np.ndarray]:
    """Closed forms for the transforms of conjugate priors avoid building and inverting a graph."""
    transform = graph.model.rvs_to_transforms[rv]
    if transform is transforms.log:
        return lambda point: np.log(point[rv])
    if transform is transforms.logodds:
        return lambda point: np.log(point[rv]) + np.log1p(-point[rv])
    if transform is transforms.simplex:
        return lambda point: np.log(point[rv]).sum(axis=-1) + np.log(graph.get_shape(rv)[-1])
    if type(transform) is internals.CholeskyCovTransform:
        return lambda point: _compute_cholesky_log_jacobian(point[rv])
    value = transform.forward(rv, *rv.owner.inputs)
    log_jacobian = pt.as_tensor(transform.log_jac_det(value, *rv.owner.inputs))
    return lambda point: point[log_jacobian]


def _compute_cholesky_log_jacobian(matrices: np.ndarray) -> np.ndarray:
    """For the map to ``L @ L.T`` from the entries of ``L``, with its diagonal on the log scale."""
    size, log_diagonal = matrices.shape[-1], np.log(linalg.diagonal(linalg.cholesky(matrices)))
    return size * np.log(2) + log_diagonal @ np.arange(size + 1, 1, -1)
