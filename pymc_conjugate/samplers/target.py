"""The interface between the samplers and a target distribution."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

type LogDensity = Callable[[np.ndarray], np.ndarray]
"""An unnormalised log density, from shape (batch, dimension) to (batch,). It is never NaN."""


class TargetDensity(Protocol):
    """A `LogDensity` that also reports its cost and its rounding error."""

    @property
    def cost(self) -> float:
        """The estimated nanoseconds per vector."""

    def __call__(
        self, vectors: np.ndarray, stage: str = ..., out: np.ndarray | None = None
    ) -> np.ndarray:
        """Evaluate ``vectors`` in order, into ``out`` if given. ``stage`` labels the progress."""

    def compute_error_amplification(self, vectors: np.ndarray) -> np.ndarray:
        """The factor by which cancellation magnifies rounding error at each vector."""

    def precondition_at(self, vector: np.ndarray) -> None:
        """Reduce the error amplification near ``vector``, without changing the density."""
