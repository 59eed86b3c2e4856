"""Write an affine expression as a constant sparse matrix times a vector of features.

A *feature* is at most one Gaussian coordinate times a product of *scalar factors*. A scalar factor
is one element of an expression of hyperparameters. The matrix, which holds the data, therefore does
not depend on the hyperparameters.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import scipy
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum

from pymc_conjugate.dependence.features import FeatureTable
from pymc_conjugate.dependence.indexed import ExpressionIndexer, IndexedExpression
from pymc_conjugate.dependence.linearity import SOLVE_OPS, get_linear_inputs, is_label_lookup
from pymc_conjugate.errors import CostLimitError
from pymc_conjugate.gaussian.rows import NO_COORDINATE
from pymc_conjugate.gaussian.sparse import build_csr, compute_row_indices, factorize_rows
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import unflatten_index_variables

MAX_ENTRY_COUNT = 400_000_000
"""The limit on the stored entries of one affine map: about 5 GB."""
_CANCELLATION_TOLERANCE = 1e-13


class SparseAffineMap(NamedTuple):
    """An array of ``shape`` whose flattened elements are ``matrix @ features``."""

    shape: tuple[int, ...]
    matrix: scipy.sparse.csr_array

    @property
    def rows(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    def take(self, rows: np.ndarray) -> SparseAffineMap:
        flat = rows.ravel()
        if len(flat) == self.matrix.shape[0] and np.array_equal(flat, np.arange(len(flat))):
            return SparseAffineMap(rows.shape, self.matrix)
        _check_entry_count(len(flat) * self.matrix.nnz // max(self.matrix.shape[0], 1))
        return SparseAffineMap(rows.shape, self.matrix[flat])

    def broadcast(self, shape: tuple[int, ...]) -> SparseAffineMap:
        return self if shape == self.shape else self.take(np.broadcast_to(self.rows, shape))

    def sum_rows(self, rows: np.ndarray, weights: Any = 1.0) -> SparseAffineMap:
        """Weighted sums over the last axis of ``rows``."""
        *shape, count = np.broadcast_shapes(rows.shape, np.shape(weights))
        size = math.prod(shape)
        _check_entry_count(size * count)
        rows = rows.astype(scipy.sparse.get_index_dtype(maxval=self.matrix.shape[0]), copy=False)
        data, columns = (np.broadcast_to(x, (*shape, count)).flatten() for x in (weights, rows))
        operator = build_csr(data, columns, np.arange(size + 1) * count, self.matrix.shape[0])
        operator.eliminate_zeros()
        return SparseAffineMap(tuple(shape), operator @ self.matrix)


def _check_entry_count(entry_count: int) -> None:
    if entry_count > MAX_ENTRY_COUNT:
        raise CostLimitError(
            f"its linear map has {entry_count:,} entries, above the limit of {MAX_ENTRY_COUNT:,}"
        )


class AffineMapBuilder:
    """Builds the maps of expressions that `linearity.find_non_affine_variables` has accepted.

    Hyperparameters that shift a mean are centred at ``centre``, if it is given, so that their
    cross-products do not cancel against those of the data.
    """

    def __init__(
        self, graph: ModelGraph, indexer: ExpressionIndexer, centre: EvaluationContext | None = None
    ) -> None:
        self.graph, self.indexer, self.centre = graph, indexer, centre
        self.features = FeatureTable(graph)
        self._latents: set[Variable] = set()
        self._maps: dict[Variable, SparseAffineMap] = {}

    def define(self, latent: Variable, affine_map: SparseAffineMap) -> None:
        """Set the map of the Gaussian variable ``latent``."""
        self._latents.add(latent)
        self._maps[latent] = affine_map

    def __call__(self, expression: Variable) -> SparseAffineMap:
        root = self.graph.resolve(expression)
        for x in nodes.iterate_post_order(
            root, self._maps.__contains__, lambda x: self._get_operands(x).values()
        ):
            self._maps[x] = self._build(x)
        return self._maps[root]

    def pad_columns(self, affine_map: SparseAffineMap) -> scipy.sparse.csr_array:
        """The matrix of ``affine_map``, with a column for every feature in the table."""
        matrix = affine_map.matrix
        if matrix.shape[1] == len(self.features):
            return matrix
        return build_csr(matrix.data, matrix.indices, matrix.indptr, len(self.features))

    def build_selection(
        self, features: Any, values: Any, shape: tuple[int, ...]
    ) -> SparseAffineMap:
        """The map whose elements are ``values`` times the features with indices ``features``."""
        columns, data = (np.broadcast_to(x, shape).flatten() for x in (features, values))
        matrix = build_csr(data, columns, np.arange(len(data) + 1), len(self.features))
        matrix.eliminate_zeros()
        return SparseAffineMap(shape, matrix)

    def add(self, *maps: SparseAffineMap) -> SparseAffineMap:
        shape = np.broadcast_shapes(*(affine_map.shape for affine_map in maps))
        return SparseAffineMap(
            shape, reduce(lambda a, b: a + b, (self.pad_columns(f.broadcast(shape)) for f in maps))
        )

    def multiply(self, affine_map: SparseAffineMap, factor: IndexedExpression) -> SparseAffineMap:
        shape = np.broadcast_shapes(affine_map.shape, factor.index.shape, factor.scale.shape)
        matrix = affine_map.broadcast(shape).matrix
        counts = np.diff(matrix.indptr)

        def repeat_per_entry(x: np.ndarray) -> np.ndarray:
            return (
                x.ravel() if x.size == 1 else np.repeat(np.broadcast_to(x, shape).ravel(), counts)
            )

        # SciPy sorts in place, so matrices with different values must not share their indices.
        columns = matrix.indices.copy()
        if factor.source is not None:
            factor_indices = repeat_per_entry(
                self.features.register_factors(factor.source) + factor.index
            )
            columns = self.features.multiply(columns, factor_indices)
        product = build_csr(
            matrix.data * repeat_per_entry(factor.scale),
            columns,
            matrix.indptr.copy(),
            len(self.features),
        )
        if not np.all(factor.scale):
            product.eliminate_zeros()
        return SparseAffineMap(shape, product)

    def find_cancelled(
        self, features: np.ndarray, sums: np.ndarray, magnitudes: np.ndarray
    ) -> np.ndarray:
        """Which ``sums`` of coefficients of coordinates are zero but for rounding error.

        ``magnitudes`` are the sums of their absolute values. Keeping them would make rows dense.
        """
        has_coordinate = self.features.coordinate[features] != NO_COORDINATE
        return has_coordinate & (np.abs(sums) < _CANCELLATION_TOLERANCE * magnitudes)

    def _has_latent(self, variable: Variable) -> bool:
        return not self.graph.get_parents(variable).isdisjoint(self._latents)

    def _get_operands(self, variable: Variable) -> dict[int, Variable]:
        """The inputs that become maps, by input index. There are none for a leaf of the map."""
        graph = self.graph
        if graph.is_leaf(variable) or not graph.get_parents(variable):
            return {}
        inputs, input_indices = graph.get_inputs(variable), list(get_linear_inputs(graph, variable))
        op, has_latent = nodes.get_core_op(variable.owner), self._has_latent(variable)
        if not has_latent and input_indices:
            # Expanding hyperparameters helps only if data broadcast them to many rows.
            is_cheap = graph.get_size(variable) <= 1 or is_label_lookup(graph, variable)
            is_joint = isinstance(op, Dot) and all(map(graph.get_parents, inputs))
            if is_cheap or is_joint or isinstance(op, SOLVE_OPS):
                return {}
        if isinstance(op, scalar.Mul | Dot):
            input_indices = (
                [max(input_indices, key=lambda i: self._get_priority(inputs[i]))]
                if input_indices
                else []
            )
        return {i: inputs[i] for i in input_indices}

    def _get_priority(self, factor: Variable) -> tuple[bool, int]:
        """In a product, the factor of highest priority becomes the map, and the rest scale it."""
        return self._has_latent(factor), self.graph.get_size(
            *filter(self.graph.is_free, self.graph.get_parents(factor))
        )

    def _build_leaf(self, variable: Variable) -> SparseAffineMap:
        source, index, scale = self.indexer(variable)
        shape = self.graph.get_shape(variable)
        if source is None:
            return self.build_selection(0, scale, shape)
        if self.centre is None or not self.graph.get_parents(source) <= self.centre.values.keys():
            return self.build_selection(
                self.features.register_offsets(source) + index, scale, shape
            )
        centre_value = self.centre[source][0].astype(float)
        varying = self.build_selection(
            self.features.register_offsets(source - centre_value) + index, scale, shape
        )
        return self.add(
            varying, self.build_selection(0, scale * centre_value.ravel()[index], shape)
        )

    def _build(self, variable: Variable) -> SparseAffineMap:
        maps = {i: self._maps[x] for i, x in self._get_operands(variable).items()}
        if not maps:
            return self._build_leaf(variable)
        graph, op, inputs = self.graph, nodes.get_core_op(variable.owner), variable.owner.inputs
        input_index, first = next(iter(maps.items()))
        if isinstance(op, scalar.Cast | scalar.Second | scalar.Pow):
            return first.broadcast(graph.get_shape(variable))
        if isinstance(op, scalar.Sub | scalar.Neg):
            last = maps[len(inputs) - 1]
            maps[len(inputs) - 1] = SparseAffineMap(last.shape, -last.matrix)
        if isinstance(op, scalar.Add | scalar.Sub | scalar.Neg):
            return self.add(*maps.values())
        if isinstance(op, scalar.Mul | scalar.TrueDiv):
            factors = [x for i, x in enumerate(inputs) if i != input_index]
            indexed_factors = (
                map(self.indexer, factors)
                if isinstance(op, scalar.Mul)
                else [self.indexer.index_reciprocal(factors[0])]
            )
            return reduce(self.multiply, indexed_factors, first).broadcast(
                graph.get_shape(variable)
            )
        if isinstance(op, Dot):
            return self._build_dot(first, inputs[1 - input_index], is_map_left=input_index == 0)
        if isinstance(op, Sum):
            axes = nodes.get_reduced_axes(variable.owner)
            rows = np.moveaxis(first.rows, axes, range(-len(axes), 0))
            kept = rows.shape[: rows.ndim - len(axes)]
            return first.sum_rows(rows.reshape(*kept, math.prod(rows.shape[len(kept) :])))
        if isinstance(op, CumOp):
            return _build_cumulative_sum(self, first, op.axis)
        if isinstance(op, SOLVE_OPS):
            return self._build_solve(variable, first)
        if any(map(nodes.is_sparse, inputs)):
            return _build_sparse_dot(
                first, graph.evaluate_constant(inputs[1 - input_index]), input_index == 0
            )
        if isinstance(op, scalar.Switch) and graph.get_parents(inputs[0]):
            choices = pt.neq(inputs[0], 0), pt.eq(inputs[0], 0)
            indicators = map(self.indexer, choices)
            return self.add(*map(self.multiply, maps.values(), indicators, strict=True))
        if is_label_lookup(graph, variable):
            return self._build_lookup(first, pt.as_tensor(inputs[1]))
        if nodes.get_copied_inputs(variable.owner):
            return self._build_copy(variable, maps)
        return self._build_increment(variable, *maps.values())

    def _build_copy(self, variable: Variable, maps: dict[int, SparseAffineMap]) -> SparseAffineMap:
        starts = dict(
            zip(maps, np.cumsum([0, *(f.matrix.shape[0] for f in maps.values())]), strict=False)
        )
        row_indices = [
            maps[i].rows + starts[i] if i in maps else self.graph.evaluate_constant(x)
            for i, x in enumerate(variable.owner.inputs)
        ]
        matrices = [self.pad_columns(affine_map) for affine_map in maps.values()]
        stacked = matrices[0] if len(matrices) == 1 else scipy.sparse.vstack(matrices, format="csr")
        return SparseAffineMap((stacked.shape[0],), stacked).take(
            nodes.apply_copying_op(variable, row_indices)
        )

    def _build_increment(
        self, variable: Variable, base: SparseAffineMap, increment: SparseAffineMap
    ) -> SparseAffineMap:
        node = variable.owner
        indices = unflatten_index_variables(
            [self.graph.evaluate_constant(x) for x in node.inputs[2:]], node.op.idx_list
        )
        targets, sources = (
            x.ravel() for x in np.broadcast_arrays(base.rows[tuple(indices)], increment.rows)
        )
        shape = base.matrix.shape[0], increment.matrix.shape[0]
        scatter = scipy.sparse.csr_array((np.ones(len(targets)), (targets, sources)), shape=shape)
        return self.add(base, SparseAffineMap(base.shape, scatter @ increment.matrix))

    def build_weighted_sum(
        self, affine_map: SparseAffineMap, rows: np.ndarray, weights: IndexedExpression
    ) -> SparseAffineMap:
        """Sum ``weights`` times the ``rows`` of ``affine_map`` over the last axis."""
        if weights.source is None:
            return affine_map.sum_rows(rows, weights.scale)
        shape = np.broadcast_shapes(rows.shape, weights.index.shape)
        terms = self.multiply(affine_map.take(np.broadcast_to(rows, shape)), weights)
        return terms.sum_rows(terms.rows)

    def _build_dot(
        self, affine_map: SparseAffineMap, other: Variable, is_map_left: bool
    ) -> SparseAffineMap:
        source, *arrays = self.indexer(other)
        arrays = [np.broadcast_to(x, self.graph.get_shape(other)) for x in arrays]
        if is_map_left:
            rows, arrays = affine_map.rows[..., :, None, :], [x.mT[..., None, :, :] for x in arrays]
        else:
            rows, arrays = affine_map.rows.mT[..., None, :, :], [x[..., :, None, :] for x in arrays]
        return self.build_weighted_sum(affine_map, rows, IndexedExpression(source, *arrays))

    def _build_solve(self, variable: Variable, rhs: SparseAffineMap) -> SparseAffineMap:
        """A linear solve, as a product with the solution for the identity matrix."""
        solve, matrix = variable.owner.op, variable.owner.inputs[0]
        identity = np.eye(self.graph.get_shape(matrix)[-1])
        if nodes.get_core_op(variable.owner).b_ndim == 2:
            return self._build_dot(rhs, solve(matrix, identity), is_map_left=False)
        inverse = solve(matrix[..., None, :, :], identity).mT
        column = self._build_dot(rhs.take(rhs.rows[..., None]), inverse, is_map_left=False)
        return column.take(column.rows[..., 0])

    def _build_lookup(self, table: SparseAffineMap, labels: Variable) -> SparseAffineMap:
        """``table[labels]`` is a sum over the table's rows, weighted by indicators."""
        count, trailing = table.shape[0], len(table.shape) - 1
        indicators = pt.eq((labels % count)[..., None], np.arange(count))
        source, index, scale = self.indexer(indicators)
        index = np.expand_dims(index, tuple(range(-1 - trailing, -1)))
        return self.build_weighted_sum(
            table, np.moveaxis(table.rows, 0, -1), IndexedExpression(source, index, scale)
        )


def _build_sparse_dot(
    affine_map: SparseAffineMap, design: Any, is_map_left: bool
) -> SparseAffineMap:
    if is_map_left:
        product = _build_sparse_dot(affine_map.take(affine_map.rows.T), design.T, False)
        return product.take(product.rows.T)
    operator = scipy.sparse.kron(design, scipy.sparse.eye_array(math.prod(affine_map.shape[1:])))
    return SparseAffineMap(
        (design.shape[0], *affine_map.shape[1:]),
        scipy.sparse.csr_array(operator @ affine_map.matrix),
    )


def _build_cumulative_sum(
    builder: AffineMapBuilder, affine_map: SparseAffineMap, axis: int
) -> SparseAffineMap:
    """A cumulative sum that stays sparse where its terms telescope."""
    lines = np.moveaxis(affine_map.rows, axis, -1)
    length, matrix = lines.shape[-1], affine_map.take(lines).matrix
    line, step = np.divmod(compute_row_indices(matrix), length)
    _, group = factorize_rows(line, matrix.indices)
    order = np.lexsort((step, group))
    group, line, step, feature = group[order], line[order], step[order], matrix.indices[order]
    partial_sum = pd.Series(matrix.data[order]).groupby(group).cumsum().to_numpy()
    is_last = np.append(group[1:] != group[:-1], True)[: len(group)]
    magnitudes = np.bincount(group, np.abs(matrix.data[order]))[group]
    is_cancelled = is_last & builder.find_cancelled(feature, partial_sum, magnitudes)
    repeat_counts = np.where(
        (partial_sum != 0) & ~is_cancelled, np.where(is_last, length, np.roll(step, -1)) - step, 0
    )
    _check_entry_count(int(repeat_counts.sum()))
    entry = np.repeat(np.arange(len(repeat_counts)), repeat_counts)
    steps = step[entry] + np.arange(len(entry)) - (np.cumsum(repeat_counts) - repeat_counts)[entry]
    rows = lines.reshape(-1, length)[line[entry], steps]
    return SparseAffineMap(
        affine_map.shape,
        scipy.sparse.csr_array((partial_sum[entry], (rows, feature[entry])), shape=matrix.shape),
    )
