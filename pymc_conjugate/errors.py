"""The exception types.

`NotConjugateError` and `ImproperError` are public. An `InferenceError` is the reason why one method
does not apply; callers report it or try another method.
"""

from collections.abc import Iterable
from typing import Any

OUTSIDE_DOMAIN = "a parameter or a datum is NaN, infinite or outside its domain"


class NotConjugateError(ValueError):
    """A closed form was requested, and the model has none that can be found."""


class ImproperError(ValueError):
    """The posterior, or the evidence, does not exist because a prior is improper."""


class InferenceError(Exception):
    """The base class of the reasons why a method does not apply. Only subclasses are raised.

    ``variables`` are those responsible. It is empty if the reason concerns all that were tried.
    """

    def __init__(self, reason: str, variables: Iterable[Any] = ()) -> None:
        super().__init__(reason)
        self.reason = reason
        self.variables = frozenset(variables)


class ConjugacyError(InferenceError):
    """A prior and a likelihood are not conjugate in the way that the model combines them."""


class CostLimitError(InferenceError):
    """The method would exceed a limit on time or memory."""


class PrecisionError(InferenceError):
    """Rounding or overflow would make the result inaccurate."""


class MixingError(InferenceError):
    """A sampler, a search or a quadrature did not converge to the whole posterior."""


class DomainError(InferenceError):
    """A parameter or a value is outside its domain, so the density is zero or undefined."""


class UnsupportedModelError(InferenceError):
    """The method is not defined for this kind of model, such as one with a discrete variable."""


class UnsupportedGraphError(UnsupportedModelError):
    """The evaluator cannot give a graph a value from the model's variables, as for a minibatch."""


class RaggedBatchError(UnsupportedGraphError):
    """The points of a batch give arrays of different shapes, as ``x[x > 0]`` does."""
