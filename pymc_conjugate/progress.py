"""PyMC's progress bar, shown only once a run has lasted a second."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.internals import create_simple_progress

_DELAY = 1.0


class Progress:
    """A context manager that reports the stages of a run, if ``enabled``.

    ``theme`` is the ``progressbar_theme`` of ``pm.sample``.
    """

    def __init__(self, enabled: bool = False, theme: Any = None) -> None:
        self._enabled, self._theme, self._start = enabled, theme, time.monotonic()
        self._bar: Any = None
        self._stack = ExitStack()
        self._stage, self._task, self._percent = "", 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the bar, so that other output can follow. `show` starts a new one."""
        self._stack.close()
        self._bar, self._stage = None, ""

    def show(self, stage: str, completed: int, total: int) -> None:
        """Report that ``completed`` of the ``total`` steps of ``stage`` are done."""
        if not self._enabled or time.monotonic() - self._start < _DELAY:
            return
        if self._bar is None:
            self._bar = self._stack.enter_context(create_simple_progress(True, self._theme))
        if stage != self._stage:
            self._stage, self._percent = stage, 0
            self._task = self._bar.add_task(stage, completed=0, total=100)
        # PyMC's interface fixes a task's total, which varies between the calls of one stage.
        percent = 100 * completed // max(total, 1)
        self._bar.advance(self._task, percent - self._percent)
        self._percent = percent

    def track_chunks(self, stage: str, length: int, chunk_size: float) -> Iterator[slice]:
        """As `iterate_chunks`, with a report after each chunk."""
        for rows in iterate_chunks(length, chunk_size):
            yield rows
            self.show(stage, rows.stop, length)


SILENT = Progress()
