"""The Cholesky factor of a precision matrix that is written densely but is structurally sparse."""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.arrays import Array, is_symbolic
from pymc_conjugate.dependence.indexed import ExpressionIndexer, IndexedExpression
from pymc_conjugate.dependence.zeros import find_structural_zeros
from pymc_conjugate.formulas import linalg
from pymc_conjugate.gaussian.banded import Band, find_band
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph

_MIN_SIZE, _MAX_BAND_FRACTION = 20, 0.25


class SparseFactor(NamedTuple):
    """The factor ``L`` of a precision, for the elements in the order of ``band``.

    Attributes
    ----------
    columns : IndexedExpression
        ``L[j + i, j]`` at ``[j, i]``. Its source is a graph of a dense factorisation, for
        `collapse`, which `evaluate` replaces by a banded one.
    entries : Variable or None
        The entries of the precision in ``band``, unless ``L`` is constant.
    sigma : Variable or None
        An unknown scalar that divides the residuals, if the rest of the precision is constant.
    """

    band: Band
    columns: IndexedExpression
    entries: Variable | None = None
    sigma: Variable | None = None

    @property
    def element_indices(self) -> np.ndarray:
        """The element of the vector that each of ``columns`` multiplies."""
        return self.band.order[_get_band_rows(self.band)]

    def evaluate(self, point: EvaluationContext) -> Array:
        """Return the value of the source of ``columns``, if it has one."""
        assert self.entries is not None
        assert self.columns.source is not None
        if is_symbolic(entries := point[self.entries]):
            return point[self.columns.source]
        return self.band.factorize(entries)


def _get_band_rows(band: Band) -> np.ndarray:
    size = len(band.order)
    return np.minimum(np.arange(size)[:, None] + np.arange(band.width), size - 1)


def find_sparse_factor(graph: ModelGraph, tau: Variable) -> SparseFactor | None:
    """Return the factor of ``tau``, or None unless it is one matrix with a narrow band."""
    shape = graph.get_shape(tau)
    if len(shape) != 2 or (size := shape[0]) < _MIN_SIZE:
        return None
    is_nonzero = ~np.broadcast_to(find_structural_zeros(graph, tau), shape)
    if is_nonzero.mean() > 2 * _MAX_BAND_FRACTION:
        return None
    band = find_band(csr_array(is_nonzero))
    if band.width > _MAX_BAND_FRACTION * size:
        return None
    source, *arrays = ExpressionIndexer(graph)(tau)
    index, scale = (np.broadcast_to(x, shape)[band.original_indices] for x in arrays)
    rows, column = _get_band_rows(band), np.arange(size)[:, None]
    is_inside = column + np.arange(band.width) < size
    if source is None or np.all(index == index[0]):
        factor = np.where(is_inside, band.factorize(scale[None])[0], 0.0)
        sigma = None if source is None else source.ravel()[index[0]].astype("float64") ** -0.5
        return SparseFactor(band, IndexedExpression(None, np.array(0), factor), sigma=sigma)
    dense = linalg.cholesky(tau[band.order][:, band.order])[rows, column]
    indices = np.arange(rows.size).reshape(rows.shape)
    columns = IndexedExpression(pt.specify_shape(dense, rows.shape), indices, is_inside * 1.0)
    return SparseFactor(band, columns, source.ravel()[index] * scale)
