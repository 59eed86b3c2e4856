"""Map work over threads, and limit those of BLAS. Both are safe in concurrent and nested calls."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
from threadpoolctl import ThreadpoolController

_MAX_DEFAULT_CORES = 4
_BLAS_FILENAME = re.compile("blas|lapack|blis|mkl")

_cores: ContextVar[int | None] = ContextVar("cores", default=None)
_serial_lock, _lock = threading.RLock(), threading.Lock()
_active_thread_ids: list[int] = []
_original_limits: Any = None


@contextmanager
def limit_cores(cores: int | None) -> Iterator[None]:
    """Let `map_in_threads` use ``cores`` threads. ``None`` is one per processor, up to 4."""
    with _cores.set(cores):
        yield


@contextmanager
def run_serially() -> Iterator[None]:
    """Admit one thread at a time, for PyTensor code that is not thread-safe.

    `map_in_threads` starts no threads meanwhile, because they could deadlock on the same lock.
    """
    with _serial_lock, _cores.set(1):
        yield


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As ``map``, on the threads that `limit_cores` allows. A nested call uses one thread.

    It pays if each call spends a millisecond or more in large NumPy or SciPy operations, which
    release the GIL. Calls inherit ``np.errstate``. For results that do not depend on the number of
    threads, ``items`` must not depend on it, and each needs a generator from `spawn_generators`.

    After an exception, such as ``KeyboardInterrupt``, only the calls in progress are completed.
    """
    thread_count = _cores.get() or min(os.process_cpu_count() or 1, _MAX_DEFAULT_CORES)
    iterator = iter(items)
    first_items = list(islice(iterator, thread_count))
    if len(first_items) < 2:
        yield from map(function, chain(first_items, iterator))
        return
    with limit_cores(1):
        context = copy_context()
    executor = ThreadPoolExecutor(len(first_items))
    try:
        yield from executor.map(
            lambda item: context.copy().run(function, item),
            chain(first_items, iterator),
            buffersize=2 * thread_count,
        )
    finally:
        executor.shutdown(cancel_futures=True)


def spawn_generators(rng: np.random.Generator) -> Iterator[np.random.Generator]:
    """An endless sequence of independent generators, which advances ``rng`` once.

    Unlike ``rng.spawn``, it depends on the state of ``rng``. SFC64 is NumPy's fastest generator.
    """
    seed = np.random.SeedSequence(rng.integers(2**32, size=4))
    return iter(lambda: np.random.Generator(np.random.SFC64(seed.spawn(1)[0])), None)


class _BlasController(ThreadpoolController):
    """Skips other libraries, because resolving their hundreds of paths dominates the scan."""

    def _make_controller_from_path(self, filepath: str) -> None:
        if _BLAS_FILENAME.search(filepath.rpartition(os.sep)[2].lower()):
            super()._make_controller_from_path(filepath)


@cache
def _find_blas_libraries() -> ThreadpoolController:
    # The scan finds only loaded libraries, and importing PyMC does not load SciPy's BLAS.
    import scipy.linalg  # noqa: F401

    return _BlasController().select(user_api="blas")


@contextmanager
def limit_blas_threads(blas_cores: int | Literal["auto"] | None = "auto") -> Iterator[None]:
    """Limit BLAS to ``blas_cores`` threads. ``"auto"`` is one, which suits small matrices.

    The limit can be global to the process. A call that starts during another would then restore
    that call's limit, so each thread finally restores the limits from before the first call.
    """
    global _original_limits
    controller, thread_id = _find_blas_libraries(), threading.get_ident()
    with _lock:
        if not _active_thread_ids:
            _original_limits = controller.limit()
        _active_thread_ids.append(thread_id)
    try:
        with controller.limit(limits=1 if blas_cores == "auto" else blas_cores):
            yield
    finally:
        with _lock:
            _active_thread_ids.remove(thread_id)
            if thread_id not in _active_thread_ids:
                # Its exit restores the limits, and lets other threads set them again.
                with _original_limits:
                    pass
