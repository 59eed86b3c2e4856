"""The table of features that are the columns of a `SparseAffineMap`."""

from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.gaussian.rows import NO_COORDINATE
from pymc_conjugate.gaussian.sparse import factorize_rows
from pymc_conjugate.graph.model_graph import ModelGraph


class FeatureTable:
    """A growing table with one row per feature: its coordinate, then its scalar factors' indices.

    Rows are padded with factor 0, which has the value 1, so feature 0 is the constant.
    """

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        self.sources: dict[Variable, int] = {}
        """For each expression, the index of the scalar factor that is its first element."""
        self.scalar_factor_count = 1
        self._offsets: dict[Variable, int] = {}
        self._table = np.zeros((64, 2), dtype=np.int64)
        self._table[0, 0] = NO_COORDINATE
        self._count = 1

    def __len__(self) -> int:
        return self._count

    @property
    def coordinate(self) -> np.ndarray:
        return self._table[: self._count, 0]

    @property
    def scalar_factors(self) -> np.ndarray:
        return self._table[: self._count, 1:]

    def _append(self, rows: np.ndarray) -> int:
        start, (height, width) = self._count, self._table.shape
        self._count += len(rows)
        if self._count > height or rows.shape[1] > width:
            extra_rows = max(2 * self._count - height, 0) if self._count > height else 0
            self._table = np.pad(self._table, [(0, extra_rows), (0, max(rows.shape[1] - width, 0))])
        self._table[start : self._count, : rows.shape[1]] = rows
        return start

    def register_factors(self, source: Variable) -> int:
        """Make each element of ``source`` a scalar factor, and return the index of the first."""
        if source not in self.sources:
            self.sources[source] = self.scalar_factor_count
            self.scalar_factor_count += self.graph.get_size(source)
        return self.sources[source]

    def add_coordinates(self, indices: np.ndarray, factors: Any = ()) -> int:
        """Add each of ``indices`` times ``factors`` as a feature, and return the first's index."""
        return self._append(np.column_stack([indices, np.tile(factors, (len(indices), 1))]))

    def register_offsets(self, source: Variable) -> int:
        """Add each element of ``source`` as a feature, and return the index of the first."""
        if source not in self._offsets:
            factors = self.register_factors(source) + np.arange(self.graph.get_size(source))
            rows = np.column_stack([np.full(len(factors), NO_COORDINATE), factors])
            self._offsets[source] = self._append(rows)
        return self._offsets[source]

    def multiply(self, features: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Add the elementwise products of ``features`` and ``factors``; return their indices."""
        if factors.size == 1 and len(features) >= len(self):  # A lookup is faster than hashing.
            is_used = np.zeros(len(self), dtype=bool)
            is_used[features] = True
            codes = (is_used.cumsum(dtype=features.dtype) - 1)[features]
            operands = self._table[: len(self)][is_used]
            factors = np.broadcast_to(factors, len(operands))
        else:
            factors = np.broadcast_to(factors, features.shape)
            unique_indices, codes = factorize_rows(features, factors)
            operands, factors = self._table[features[unique_indices]], factors[unique_indices]
        merged = -np.sort(-np.column_stack([operands[:, 1:], factors]), axis=1)
        rows = np.column_stack([operands[:, 0], merged[:, merged.any(axis=0)]])
        return self._append(rows) + codes
