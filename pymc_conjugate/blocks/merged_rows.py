"""Reduce a large Normal likelihood to sufficient statistics before it becomes a sparse system.

Rows that agree in every *key*, such as a group index, form a *cell*. Any other data in the mean are
*covariates*, with coefficients that all rows share. The sum of squares is then that of the cells'
averages plus that within the cells, so the system does not grow with the number of observations.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum

from pymc_conjugate.blocks.gaussian.terms import GaussianTerm, NormalTerm, WhitenedRows
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.dependence.affine import AffineMapBuilder, SparseAffineMap
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph

MIN_ROW_COUNT = 20_000
_MIN_ROWS_PER_CELL = 4
# Integer data with a wider range are a key only if they are an index.
_MAX_KEY_RANGE = 16
# The factor of the covariates is dense, even if they are not.
_MAX_COVARIATE_COUNT = 64
_CHUNK_ELEMENTS = 2**16
# Beyond these, rounding the averages or the cross-products would be noticeable. The rows are then
# kept, because preconditioning needs them.
_MAX_SIGNAL_TO_NOISE, _MAX_CONDITION_NUMBER = 1e6, 1e5
_ROUNDING_ERROR = 1e-15

type RowInputs = Mapping[Variable, Sequence[Variable]]
"""In topological order, each variable with the inputs whose row ``i`` determines its row ``i``."""


@dataclass(frozen=True, eq=False)
class MergedNormalTerm(GaussianTerm):
    """A Normal term whose ``value``, ``mean`` and ``sigma`` are those of a few artificial rows.

    Attributes
    ----------
    counts : ndarray
        The number of observations in each cell. The first rows are the cells' averages.
    scatter : ndarray
        For each cell, the sum of squares that no parameter can explain.
    factor_height : int
        The number of further rows, which factor the cross-products within the cells. The last is
        all zeros, and is subtracted from the others to cancel the mean's intercept.
    """

    counts: np.ndarray = field(kw_only=True)
    scatter: np.ndarray = field(kw_only=True)
    factor_height: int = field(kw_only=True)

    family = "Normal"

    def get_shape(self, graph: ModelGraph) -> tuple[int, ...]:
        return (len(self.counts) + self.factor_height,)

    def whiten(self, builder: AffineMapBuilder, deviation: SparseAffineMap) -> WhitenedRows:
        assert self.sigma is not None
        cells, factor = np.split(deviation.rows, [len(self.counts)])
        parts = [
            deviation.sum_rows(cells[:, None], self.counts[:, None] ** 0.5),
            builder.build_selection(0, self.scatter**0.5, self.counts.shape),
        ]
        if self.factor_height:  # Then sigma is the same in every row.
            pairs = np.column_stack(np.broadcast_arrays(factor[:-1], factor[-1]))
            parts.append(deviation.sum_rows(pairs, np.array([1.0, -1.0])))
        matrix = scipy.sparse.vstack([*map(builder.pad_columns, parts)], format="csr")
        shape = matrix.shape[:1] if self.factor_height else (2, len(cells))
        diagonal = builder.indexer.index_reciprocal(self.sigma)
        rows = builder.multiply(SparseAffineMap(shape, matrix), diagonal)
        return WhitenedRows(rows, self.counts.sum(), [(diagonal, self.counts)])


class _CellStatistics(NamedTuple):
    """The occupied cells. ``rows`` has a column for each covariate, and then the observation."""

    keys: list[np.ndarray]
    counts: np.ndarray
    scatter: np.ndarray
    rows: np.ndarray


def merge_rows(graph: ModelGraph, term: GaussianTerm) -> GaussianTerm:
    """Return a far smaller `MergedNormalTerm` with the density of ``term``, or else ``term``."""
    if type(term) is not NormalTerm or term.value not in graph.observed or term.value.ndim != 1:
        return term
    (row_count,) = term.get_shape(graph)
    if row_count < MIN_ROW_COUNT or term.weighted or graph.get_parents(term.value):
        return term
    mean, sigma = (graph.resolve(x) for x in (term.mean, term.sigma) if x is not None)
    row_inputs = _trace_rows(graph, [mean, sigma])
    leaves = [x for x, inputs in row_inputs.items() if not inputs and not x.broadcastable[0]]
    if graph.get_parents(*leaves) or any(
        graph.get_shape(x)[0] != row_count for x in (term.value, *leaves)
    ):
        return term
    indices = {inputs[0] for x, inputs in row_inputs.items() if inputs and nodes.is_gather(x)}
    data = {x: graph.evaluate_constant(x) for x in (*leaves, term.value)}
    keys = [x for x in leaves if x.ndim == 1 and (x in indices or _has_few_integers(data[x]))]
    covariates = [x for x in leaves if x not in keys]
    if covariates and not (
        sigma.broadcastable[0]
        and graph.get_size(*covariates) <= _MAX_COVARIATE_COUNT * row_count
        and _has_shared_coefficients(row_inputs, covariates)
    ):
        return term
    tables = [data[x].reshape(row_count, -1) for x in (*covariates, term.value)]
    if not (cells := _compute_cell_statistics([data[x] for x in keys], tables)):
        return term
    *columns, values = np.split(cells.rows, np.cumsum([x.shape[1] for x in tables[:-1]]), axis=1)
    height, factor_height = len(values), len(values) - len(cells.counts)
    copies = {
        x: pt.constant(np.pad(y, (0, factor_height), "edge").astype(x.dtype))
        for x, y in zip(keys, cells.keys, strict=True)
    }
    for x, y in zip(covariates, columns, strict=True):
        copies[x] = pt.constant(y.reshape(height, *data[x].shape[1:]))
    for x, inputs in row_inputs.items():
        if inputs:
            arguments, start = graph.get_inputs(x), int(nodes.is_gather(x))
            arguments[start : start + len(inputs)] = [copies.get(y, y) for y in inputs]
            copies[x] = x.owner.op(*arguments)
    return MergedNormalTerm(
        term.rv,
        pt.constant(values[:, 0]),
        copies.get(mean, mean),
        copies.get(sigma, sigma),
        counts=cells.counts,
        scatter=cells.scatter,
        factor_height=factor_height,
    )


def _trace_rows(graph: ModelGraph, roots: Sequence[Variable]) -> RowInputs:
    """Stop at data, at values that all rows share, and at ops that mix rows."""

    def get_row_inputs(x: Variable) -> list[Variable]:
        if graph.is_leaf(x) or x.broadcastable[0] or not graph.get_parents(x):
            return []
        op, inputs = x.owner.op, graph.get_inputs(x)
        if nodes.is_gather(x):
            return inputs[1:]
        keeps_rows = (
            (type(op) is DimShuffle and op.new_order[0] == 0)
            or (type(op) is Sum and 0 not in nodes.get_reduced_axes(x.owner))
            or (type(nodes.get_core_op(x.owner)) is Dot and x.ndim == 2)
        )
        if keeps_rows:
            return inputs[:1]
        return inputs if type(op) is Elemwise and x.owner.nout == 1 else []

    row_inputs: dict[Variable, list[Variable]] = {}
    for root in roots:
        for x in nodes.iterate_post_order(root, row_inputs.__contains__, get_row_inputs):
            row_inputs[x] = get_row_inputs(x)
    return row_inputs


def _has_shared_coefficients(row_inputs: RowInputs, covariates: Collection[Variable]) -> bool:
    """Whether each expression is a function of the keys plus a linear one of ``covariates``."""
    dependent = set(covariates)
    for x, inputs in row_inputs.items():
        if dependent.isdisjoint(inputs):
            continue
        dependent.add(x)
        op, varying = type(nodes.get_core_op(x.owner)), [not y.broadcastable[0] for y in inputs]
        if not (
            op in (scalar.Add, scalar.Sub, scalar.Neg, DimShuffle, Sum, Dot)
            or (op is scalar.Mul and sum(varying) == 1)
            or (op is scalar.TrueDiv and not varying[1])
            or nodes.is_float_cast(x)
        ):
            return False
    return True


def _has_few_integers(column: np.ndarray) -> bool:
    """Whether the values are small integers in a narrow range, whatever their dtype."""
    if column.dtype.kind not in "biuf":
        return False
    minimum, maximum = float(column.min()), float(column.max())
    chunks = (column[rows] for rows in iterate_chunks(len(column), _CHUNK_ELEMENTS))
    return (
        maximum - minimum < _MAX_KEY_RANGE
        and abs(minimum) < 2**31
        and (column.dtype.kind != "f" or all(np.array_equal(x, np.rint(x)) for x in chunks))
    )


@np.errstate(all="ignore")
def _compute_cell_statistics(
    keys: Sequence[np.ndarray], tables: Sequence[np.ndarray]
) -> _CellStatistics | None:
    """Return None if there may be too many cells, or if the statistics would be inaccurate.

    It is the corrected two-pass algorithm of Chan, Golub and LeVeque (1983), "Algorithms for
    computing the sample variance", The American Statistician 37(3).
    """
    row_count, width = len(tables[0]), sum(x.shape[1] for x in tables)
    origins = [int(x.min()) for x in keys]
    lengths = [int(x.max()) - origin + 1 for x, origin in zip(keys, origins, strict=True)]
    if (code_count := math.prod(lengths)) > row_count / _MIN_ROWS_PER_CELL:
        return None

    def iterate_blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the cell of each row, and the data with axes (column, row)."""
        for rows in iterate_chunks(row_count, max(_CHUNK_ELEMENTS / width, code_count)):
            codes = np.zeros(rows.stop - rows.start, np.intp)
            for x, origin, length in zip(keys, origins, lengths, strict=True):
                codes = codes * length + (x[rows].astype(np.intp, copy=False) - origin)
            yield codes, np.concatenate([x[rows].T for x in tables], dtype=float)

    def sum_by_cell(codes: np.ndarray, block: np.ndarray) -> np.ndarray:
        if not keys:
            return block.sum(axis=1, keepdims=True)
        return np.array([np.bincount(codes, x, code_count) for x in block])

    counts, (sums, errors) = np.zeros(code_count), np.zeros((2, width, code_count))
    for codes, block in iterate_blocks():
        counts += np.bincount(codes, minlength=code_count)
        sums += sum_by_cell(codes, block)
    means, scatter, products = sums / counts, np.zeros(code_count), np.zeros((width, width))
    for codes, block in iterate_blocks():
        block -= means[:, codes] if keys else means
        errors += sum_by_cell(codes, block)
        scatter += sum_by_cell(codes, block[-1:] ** 2)[0]
        products += block @ block.T
    (cells,) = counts.nonzero()
    counts, errors = counts[cells], errors[:, cells]
    rows = (means[:, cells] + errors / counts).T
    if width == 1:
        scatter = np.maximum(scatter[cells] - errors[0] ** 2 / counts, 0.0)
        if not _is_accurate(counts * rows[:, 0] ** 2, scatter):
            return None
    else:
        factor = _factor_products(products - (errors / counts) @ errors.T, counts @ rows**2)
        if factor is None:
            return None
        scatter = np.pad(factor[-1:, -1] ** 2, (0, len(cells) - 1))
        rows = np.vstack([rows, factor[:-1], np.zeros(width)])
    offsets = np.unravel_index(cells, lengths) if keys else ()
    return _CellStatistics([*map(np.add, offsets, origins, strict=True)], counts, scatter, rows)


def _is_accurate(between: np.ndarray, within: np.ndarray) -> bool:
    """Whether each sum of squares ``within`` cells is 0, or large beside that of the averages."""
    is_negligible = (within > 0) & (within * _MAX_SIGNAL_TO_NOISE**2 < between)
    return bool(np.isfinite(between + within).all() and not is_negligible.any())


def _factor_products(products: np.ndarray, between: np.ndarray) -> np.ndarray | None:
    """Return the upper Cholesky factor of ``products``, or None if it would be inaccurate.

    It has no row for a column that is constant within each cell, such as an intercept.
    """
    is_varying = products.diagonal() > _ROUNDING_ERROR**2 * between
    if not (is_varying[-1] and _is_accurate(between, products.diagonal() * is_varying)):
        return None
    scale = np.sqrt(products.diagonal()[is_varying])
    correlation = products[np.ix_(is_varying, is_varying)] / np.outer(scale, scale)
    eigenvalues = np.linalg.eigvalsh(correlation)
    if not eigenvalues[0] * _MAX_CONDITION_NUMBER > eigenvalues[-1]:
        return None
    factor = np.zeros((len(scale), len(products)))
    factor[:, is_varying] = np.linalg.cholesky(correlation, upper=True) * scale
    return factor
