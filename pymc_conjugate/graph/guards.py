"""Context managers for code that reads or builds a user's graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytensor

from pymc_conjugate.errors import (
    ImproperError,
    InferenceError,
    NotConjugateError,
    UnsupportedGraphError,
)
from pymc_conjugate.threads import run_serially


@contextmanager
def convert_graph_errors() -> Iterator[None]:
    """Raise any failure of the analysis as `UnsupportedGraphError`.

    A model may contain any op and any user code, so no list of exception types is complete. If the
    model itself is in error, ``pm.sample`` raises that error afterwards.
    """
    try:
        yield
    except InferenceError, ImproperError, NotConjugateError, MemoryError:
        raise
    except Exception as error:
        raise UnsupportedGraphError(describe_error(error)) from error


@contextmanager
def guard_graph_construction() -> Iterator[None]:
    """As `convert_graph_errors`, for code that builds graphs, which one thread runs at a time.

    PyTensor changes and restores its global config to infer a shape or to compile a function.
    Variables record no creation traceback here, which would be a third of their cost.
    """
    with run_serially(), pytensor.config.change_flags(traceback__limit=0), convert_graph_errors():
        yield


def describe_error(error: Exception) -> str:
    """The type of ``error`` and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
