"""PyMC's log density, with every op executed by PyTensor's own Python implementation.

It is the reference for closed forms and for the batched evaluator, so it uses none of the
evaluator's kernels, shortcuts or rewrites.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import get_core_op, inherits_from, is_sparse, replace_variables
from pymc_conjugate.graph.reference_executor import Batch, ReferenceExecutor
from pymc_conjugate.graph.reference_rows import CHUNK_ELEMENTS, iterate_row_chunks
from pymc_conjugate.graph.reference_templates import find_template, has_independent_rows
from pymc_conjugate.internals import CARRV, MatrixInverse

# PyMC's CAR density takes cubic time, which is minutes for 10,000 nodes.
_MAX_DENSE_CAR_SIZE = 1_000
# So does its MvNormal density, even if only this fraction of the entries of `tau` is nonzero.
_MAX_DENSE_PRECISION_SIZE, _MAX_SPARSE_FRACTION = 300, 0.1


class ReferenceLogp(NamedTuple):
    """The reference log density at each point, with the magnitudes that bound its rounding error.

    ``size`` is the sum of the absolute values of its summands. ``cancellation`` is that of the
    intermediate values that may cancel.
    """

    logp: np.ndarray
    size: np.ndarray
    cancellation: np.ndarray


def compute_reference_logp(
    graph: ModelGraph,
    terms: Iterable[Variable],
    values: Mapping[Variable, np.ndarray],
    *,
    rewrite: bool = False,
    replacements: Mapping[Variable, Variable] | None = None,
) -> ReferenceLogp:
    """The summed log density of ``terms``, without Jacobians, at a batch of ``values``.

    With ``rewrite``, the whole density first goes through PyMC's rewrites, which take tens of
    milliseconds per term. ``replacements`` then gives expressions to use for free variables, such
    as the inverses of their transforms. Raises `UnsupportedGraphError` if PyTensor raises an error.
    """
    executor = ReferenceExecutor(graph, values)
    logp, size = np.zeros(1), np.zeros(1)
    with guard_graph_construction(), np.errstate(all="ignore"):
        for term in terms:
            parts = (
                [executor.run(_rewrite_density(graph, term, replacements or {}))]
                if rewrite
                else _iterate_densities(executor, term)
            )
            for batch in parts:
                logp = logp + executor.sum_rows(batch)
                size = size + executor.sum_rows(batch, absolute=True)
    return ReferenceLogp(logp, size, executor.cancellation)


def _rewrite_density(
    graph: ModelGraph, term: Variable, replacements: Mapping[Variable, Variable]
) -> Variable:
    density = get_log_density(graph, term)
    blockers = graph.random_variables
    for _ in range(2):  # Replacements and observed values may contain model variables themselves.
        used = [x for x in ancestors([density], blockers) if x in replacements]
        density = replace_variables(density, {x: replacements[x] for x in used}, blockers)
    placeholders = {x: x.type() for x in ancestors([density], blockers) if x in blockers}
    density = clone_replace(density, placeholders)
    stages = "canonicalize", "stabilize", "specialize"
    density = rewrite_graph(density, include=stages, exclude=["cxx_only"])
    return replace_variables(density, {new: old for old, new in placeholders.items()})


def _iterate_densities(executor: ReferenceExecutor, term: Variable) -> Iterator[Batch]:
    """Yield the elementwise density of each chunk of rows, with ``executor.row_counts`` set."""
    graph = executor.graph
    op: Any = None if term in graph.potentials else term.owner.op
    if not inherits_from(op, RandomVariable):
        yield executor.run(get_log_density(graph, term))
        return
    arguments = [term, *op.dist_params(term.owner)]
    declared = [graph.observed.get(term, term), *arguments[1:]]
    shape, batch_ndim = graph.get_declared_shape(term), term.ndim - op.ndim_supp
    is_chunked = (
        math.prod(shape) > CHUNK_ELEMENTS
        and has_independent_rows(op)
        and batch_ndim > 0
        and all(
            x.ndim == batch_ndim + core_ndim
            for x, core_ndim in zip(declared, [op.ndim_supp, *op.ndims_params], strict=True)
        )
    )
    if type(op) is CARRV and shape[-1] > _MAX_DENSE_CAR_SIZE:
        yield _run_sparse_car_density(executor, *arguments)
        return
    if type(op) is MvNormalRV and (densities := _run_sparse_normal_density(executor, *arguments)):
        yield densities
        return
    if (
        (term in graph.densities and not is_chunked)
        or any(map(is_sparse, arguments))
        or not (template := find_template(op, declared))
    ):
        yield executor.run(get_log_density(graph, term))
        return

    def run_template(inputs: Mapping[Variable, Batch], batch_shape: tuple[int, ...]) -> Batch:
        batches = [executor.run(x, inputs) for x in arguments]
        if len(shape) == batch_ndim and not any(op.ndims_params):
            _require_static_broadcast(term, declared, batches)
        densities = template.run(executor, batches)
        if np.shape(densities[0]) == batch_shape:
            return densities
        return [
            np.broadcast_to(x, np.broadcast_shapes(np.shape(x), batch_shape)) for x in densities
        ]

    if not is_chunked:
        yield run_template({}, shape[:batch_ndim])
        return
    for inputs, length, counts in iterate_row_chunks(executor, arguments, shape):
        executor.row_counts = counts
        yield run_template(inputs, (length, *shape[1:batch_ndim]))
    executor.row_counts = None


def _require_static_broadcast(
    term: Variable, arguments: Sequence[Variable], batches: Sequence[Batch]
) -> None:
    """Raise as PyTensor does if an axis is broadcast whose static length is not 1."""
    axes = (
        zip(np.shape(batch[0])[::-1], x.broadcastable[::-1], strict=True)
        for x, batch in zip(arguments, batches, strict=True)
    )
    for lengths in zip(*axes, strict=False):
        if (1, False) in lengths and any(length != 1 for length, _ in lengths):
            raise UnsupportedGraphError(
                f"`{term.name}` broadcasts an axis that has length 1 only at run time"
            )


def _run_sparse_car_density(
    executor: ReferenceExecutor, term: Variable, *parameters: Variable
) -> Batch:
    """PyMC's formula, with SuperLU's determinant in place of the dense eigenvalues."""
    graph, (mu, matrix, alpha, tau, _) = executor.graph, parameters
    if graph.get_parents(matrix):
        return executor.run(get_log_density(graph, term))
    (adjacency,) = executor.run(matrix)
    weights = scipy.sparse.csr_array(adjacency.reshape(adjacency.shape[-2:])).astype(float)
    batches = [*map(executor.run, (term, mu, alpha, tau))]
    shape = np.broadcast_shapes(graph.get_shape(term), graph.get_declared_shape(term))
    degrees, size, densities = weights.sum(axis=0), weights.shape[0], []
    is_valid = np.all(degrees > 0) and np.allclose((weights - weights.T).data, 0)
    for index in range(max(map(len, batches))):
        value, mean, correlation, scale = (np.float64(x[index % len(x)]) for x in batches)
        if not (is_valid and abs(correlation) < 1 and scale > 0):
            densities.append(np.array(-np.inf))
            continue
        precision = scipy.sparse.diags_array(degrees) - correlation.item() * weights
        pivots = scipy.sparse.linalg.splu(precision.tocsc()).U.diagonal()
        log_det = np.log(np.abs(pivots)).sum() + np.log(scale.item() / degrees).sum()
        deviations = np.broadcast_to(value - mean, shape).reshape(-1, size)
        squares = scale.item() * (deviations * (deviations @ precision)).sum(axis=1)
        densities.append(((log_det - squares) / 2).reshape(shape[:-1]))
    return densities


def _run_sparse_normal_density(
    executor: ReferenceExecutor, term: Variable, mu: Variable, cov: Variable
) -> Batch:
    """The density by SuperLU. It is empty unless ``tau`` is large, sparse and positive definite."""
    graph, densities = executor.graph, []
    shape = np.broadcast_shapes(graph.get_shape(term), graph.get_declared_shape(term))
    while cov.owner and isinstance(op := cov.owner.op, DimShuffle) and op.is_left_expand_dims:
        (cov,) = cov.owner.inputs
    is_inverse = cov.owner and isinstance(get_core_op(cov.owner), MatrixInverse)
    if not is_inverse or cov.ndim > 2 or (size := shape[-1]) <= _MAX_DENSE_PRECISION_SIZE:
        return []
    while mu.owner and isinstance(op := mu.owner.op, DimShuffle) and op.is_left_expand_dims:
        (mu,) = mu.owner.inputs
    if mu.owner and isinstance(get_core_op(mu.owner), scalar.Second):
        mu = mu.owner.inputs[1]  # PyMC broadcasts it against a column of the covariance.
    batches = [*map(executor.run, (term, mu, cov.owner.inputs[0]))]
    for index in range(max(map(len, batches))):
        value, mean, matrix = (np.asarray(x[index % len(x)], float) for x in batches)
        tau = scipy.sparse.csc_array(matrix)
        is_symmetric = abs(tau - tau.T).max() <= 1e-14 * abs(tau).max()
        if tau.nnz > _MAX_SPARSE_FRACTION * size**2 or not is_symmetric:
            return []
        try:
            factor = scipy.sparse.linalg.splu(tau, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
        except RuntimeError:  # It is singular.
            return []
        # With symmetric pivoting, all pivots are positive only if it is positive definite.
        pivots = factor.U.diagonal()
        if not (np.array_equal(factor.perm_r, factor.perm_c) and np.all(pivots > 0)):
            return []
        deviations = np.broadcast_to(value - mean, shape).reshape(-1, size)
        squares = (deviations * (deviations @ tau)).sum(axis=1)
        log_det = np.log(pivots / (2 * np.pi)).sum()
        densities.append(((log_det - squares) / 2).reshape(shape[:-1]))
    return densities
