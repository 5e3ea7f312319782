"""Map-reduce with one thread per core, during which BLAS is limited to one thread."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, lru_cache, reduce
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from threadpoolctl import ThreadpoolController

from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.types import Array

MIN_THREADED_SIZE = 2**18
"""With fewer matrix elements than this, the overhead of threads exceeds their speedup."""

_MAX_SERIAL_BLAS_SIZE = 32
"""Up to this dimension, BLAS factorizes in one thread anyway."""

_MIN_THREADED_FACTORIZATION_SIZE = 1500
"""The dimension from which a factorization is worth multithreaded BLAS."""

type Addable = Any
"""A value that supports ``+``, or a nested tuple of such values, which no static type expresses."""


def add_summaries(left: Addable, right: Addable) -> Addable:
    """Add tuples element by element, and other summaries with ``+``, which concatenates lists."""
    return tuple(map(add_summaries, left, right)) if isinstance(left, tuple) else left + right


def map_reduce[Item, Summary](
    summarize: Callable[[Item], Summary],
    items: Sequence[Item],
    combine: Callable[[Summary, Summary], Summary] = add_summaries,
) -> Summary:
    """Combine the summaries of ``items``, in order."""

    def reduce_batch(batch: Sequence[Item]) -> Summary:
        with np.errstate(all="ignore"):  # callers check that the result is finite
            return reduce(combine, map(summarize, batch))

    if len(items) == 1:
        return reduce_batch(items)
    with blas.limit_threads() as thread_count:
        pool = _get_thread_pool(thread_count, os.getpid())
        batch_count = min(thread_count, len(items))
        bounds = [len(items) * k // batch_count for k in range(batch_count + 1)]
        first, *others = (items[start:stop] for start, stop in pairwise(bounds))
        futures = [pool.submit(call_single_threaded, reduce_batch, batch) for batch in others]
        return reduce(combine, [reduce_batch(first), *(future.result() for future in futures)])


@lru_cache(1)
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Reuse a pool, as starting threads costs as much as a short pass. A fork gets a new one."""
    return ThreadPoolExecutor(thread_count)


class _BlasLimiter:
    """BLAS's thread limit is process-wide in some builds, and per thread in MKL and OpenMP ones.

    So every thread that runs a pass lowers the limit if it reads one above 1, and restores it only
    in that case. A thread that read a 1 set by another thread must not write it back later.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_caller_count, self._thread_count = 0, 1

    @contextmanager
    def limit_threads(self) -> Iterator[int]:
        """Limit BLAS to one thread, and yield the limit that the user had set."""
        exit_stack = ExitStack()
        with self._lock:
            limits = [library.num_threads for library in _get_blas_controller().lib_controllers]
            if not self._active_caller_count:
                self._thread_count = min(limits, default=1)
            if max(limits, default=1) > 1:
                exit_stack.enter_context(_get_blas_controller().limit(limits=1))
            self._active_caller_count += 1
        try:
            yield self._thread_count
        finally:
            with self._lock, exit_stack:
                self._active_caller_count -= 1


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


blas = _BlasLimiter()


def call_single_threaded[Item, Summary](function: Callable[[Item], Summary], item: Item) -> Summary:
    """Call ``function`` with one BLAS thread. A worker may not inherit its parent's limit."""
    with blas.limit_threads():
        return function(item)


def limit_blas_threads(row_count: int, column_count: int) -> AbstractContextManager[int | None]:
    """Limit BLAS for the duration of a fit, unless the fit factorizes a large matrix.

    Idle BLAS threads busy-wait, which would slow the passes between BLAS calls. NumPy and SciPy
    each have a BLAS, and so slow each other too.
    """
    dimension = min(row_count, column_count)
    is_threaded = row_count * column_count > MIN_THREADED_SIZE or dimension > _MAX_SERIAL_BLAS_SIZE
    is_large = _MIN_THREADED_FACTORIZATION_SIZE <= dimension <= MAX_FACTORIZATION_SIZE
    return blas.limit_threads() if is_threaded and not is_large else nullcontext()


class _ScratchBuffer(threading.local):
    """A reusable buffer per thread. In a Dask worker, page faults cost more than the arithmetic."""

    def __init__(self) -> None:
        self._buffer = np.empty(2**19)

    def allocate_array(self, shape: tuple[int, int], order: Literal["C", "F"]) -> Array:
        """Return an uninitialized array that is valid until this thread's next call."""
        size = shape[0] * shape[1]
        buffer = self._buffer[:size] if size <= len(self._buffer) else np.empty(size)
        return buffer.reshape(shape, order=order)


scratch = _ScratchBuffer()
