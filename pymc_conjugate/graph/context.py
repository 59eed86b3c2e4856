"""A batch of values of a model's unknowns, with a cache of the expressions evaluated there."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import RaggedBatchError
from pymc_conjugate.graph.model_graph import ModelGraph


class EvaluationContext:
    """Values of some unknowns. ``context[expression]`` evaluates any expression of them.

    Every value has a leading axis: the batch of points, or length one if all points share it.
    """

    def __init__(self, graph: ModelGraph, values: Mapping[Variable, Any]) -> None:
        self.graph = graph
        self.values = dict(values)
        self._cache = dict(values)

    def __len__(self) -> int:
        return max(map(len, self.values.values()), default=1)

    def with_values(self, values: Mapping[Variable, Any]) -> EvaluationContext:
        """A copy with ``values`` added or replaced, and an empty cache."""
        return type(self)(self.graph, self.values | dict(values))

    def take(self, rows: Any) -> EvaluationContext:
        """The points that the index ``rows`` selects along the batch axis."""
        return EvaluationContext(
            self.graph, {k: x[rows] if len(x) > 1 else x for k, x in self.values.items()}
        )

    def add(self, variable: Variable, value: np.ndarray) -> None:
        """Set the value of an unknown that has none. Cached results are not invalidated."""
        self.values[variable] = self._cache[variable] = value

    def __getitem__(self, variable: Variable) -> Any:
        try:
            return self.graph.interpreter.evaluate(variable, self._cache)
        except RaggedBatchError:
            values = [self.take(slice(i, i + 1))[variable] for i in range(len(self))]
            if len({x.shape for x in values}) > 1:
                raise
            return np.concatenate(values)

    def evaluate_uncached(self, variable: Variable) -> Any:
        """Evaluate without caching intermediate values, which may be as large as the data."""
        return self.graph.interpreter.evaluate_uncached(variable, self._cache)

    @property
    def elements_per_point(self) -> int:
        """The number of array elements that the cache holds for each point of the batch."""
        return sum(math.prod(getattr(x, "shape", ())[1:]) for x in self._cache.values())
