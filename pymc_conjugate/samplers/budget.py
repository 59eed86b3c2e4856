"""A limit on estimated work. Unlike a timeout, it gives the same result on every machine."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pymc_conjugate.errors import CostLimitError


@dataclass
class WorkBudget:
    """The estimated nanoseconds that a pilot run has ``spent``, and their ``limit``.

    `extend` raises the limit to ``extended_limit``.
    """

    limit: float = math.inf
    extended_limit: float = math.inf
    spent: float = 0.0

    @property
    def remaining(self) -> float:
        return self.limit - self.spent

    def require(self, nanoseconds: float) -> None:
        """Raise `CostLimitError` unless ``nanoseconds`` remain."""
        if nanoseconds > self.remaining:
            raise CostLimitError("the pilot run would take too long in comparison with pm.sample")

    def spend(self, nanoseconds: float) -> None:
        """Record work that is about to be done, or raise `CostLimitError` instead."""
        self.require(nanoseconds)
        self.spent += nanoseconds

    def extend(self) -> None:
        self.limit = self.extended_limit

    @contextmanager
    def extend_temporarily(self) -> Iterator[None]:
        """Apply ``extended_limit`` within the context, and then restore the remaining budget."""
        remaining = self.remaining
        self.extend()
        try:
            yield
        finally:
            self.limit = min(self.spent + remaining, self.extended_limit)
