"""Run a pass with Dask: on its local scheduler, or on a cluster if a client exists."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import batched

import dask
import distributed
from dask.delayed import Delayed
from distributed.system import MEMORY_LIMIT
from tqdm.auto import tqdm
from tqdm.dask import TqdmCallback

from pplglm.design.threads import blas, call_single_threaded

_CACHE_MEMORY_FRACTION = 1 / 8
"""The fraction of the workers' memory that may cache partitions between the passes of a fit."""

_REDUCTION_FAN_IN = 8
"""The number of summaries that one task of the reduction tree combines."""

_create_progress_bar = partial(
    tqdm, desc="Pass over partitions", delay=1, leave=False, disable=None
)


def run_pass[Partition, Summary](
    summarize: Callable[[Partition], Summary],
    partitions: Sequence[Delayed],
    combine: Callable[[Summary, Summary], Summary],
) -> Summary:
    """Combine the summaries of ``partitions``, in order."""
    return _execute_pass(summarize, partitions, combine)[0]


def run_caching_pass[Partition, Summary](
    summarize: Callable[[Partition], Summary],
    partitions: Sequence[Delayed],
    combine: Callable[[Summary, Summary], Summary],
    copy_if_small: Callable[[float, Partition], Partition | None],
) -> tuple[Summary, list[Delayed | None]]:
    """Run a pass, and cache the small partitions in the workers' memory.

    Return the summary, and each partition's cached copy or ``None``.
    ``copy_if_small(max_bytes, partition)`` must return ``None`` if the partition is larger.
    """
    max_bytes = _CACHE_MEMORY_FRACTION * _estimate_worker_memory() / len(partitions)
    copy_task = dask.delayed(copy_if_small, pure=False)
    copies = [copy_task(max_bytes, partition) for partition in partitions]

    def summarize_pair(pair: tuple[Partition, Partition | None]) -> tuple[Summary, list[bool]]:
        partition, copy = pair
        return summarize(partition), [copy is not None]

    def combine_results(
        left: tuple[Summary, list[bool]], right: tuple[Summary, list[bool]]
    ) -> tuple[Summary, list[bool]]:
        return combine(left[0], right[0]), left[1] + right[1]

    pairs = list(zip(partitions, copies))
    (total, cached_mask), persisted = _execute_pass(summarize_pair, pairs, combine_results, copies)
    return total, [copy if is_cached else None for copy, is_cached in zip(persisted, cached_mask)]


def _execute_pass[Partition, Summary](
    summarize: Callable[[Partition], Summary],
    partitions: Sequence[Delayed | tuple[Delayed, Delayed]],
    combine: Callable[[Summary, Summary], Summary],
    to_persist: Sequence[Delayed] = (),
) -> tuple[Summary, list[Delayed]]:
    """Return the combined summary, and ``to_persist`` persisted by the same computation."""
    summary_task = dask.delayed(partial(call_single_threaded, summarize), pure=False)
    nodes = leaves = [summary_task(partition) for partition in partitions]
    while len(nodes) > 1:
        batches = batched(nodes, _REDUCTION_FAN_IN)
        nodes = [dask.delayed(reduce, pure=False)(combine, list(batch)) for batch in batches]
    client = get_current_client()
    if client is None:
        with blas.limit_threads(), TqdmCallback(tqdm_class=_create_progress_bar):
            total, *persisted = dask.persist(nodes[0], *to_persist)
        return total.compute(), persisted
    total, *persisted = client.persist([nodes[0], *to_persist, *leaves])
    summaries = distributed.as_completed(distributed.futures_of([persisted.pop() for _ in leaves]))
    try:
        for summary in _create_progress_bar(summaries, total=len(leaves)):
            summary.release()  # so that it is freed once it has been combined
        return distributed.futures_of(total)[0].result(), persisted
    except BaseException:
        release_futures([total, *persisted])
        raise


def release_futures(persisted: list[Delayed | None]) -> None:
    """Release the futures and clear ``persisted``, which a traceback may keep referenced."""
    for future in distributed.futures_of(persisted):
        future.release()
    persisted.clear()


def get_current_client() -> distributed.Client | None:
    try:
        return distributed.get_client()
    except ValueError:
        return None


def _estimate_worker_memory() -> int:
    """Return the memory of all the workers in bytes, or the local limit if there is no client."""
    client = get_current_client()
    if client is None:
        return MEMORY_LIMIT
    sampled_workers = client.scheduler_info()["workers"].values()  # it lists only the first few
    min_limit = min((worker["memory_limit"] or 0 for worker in sampled_workers), default=0)
    return len(client.nthreads()) * min_limit
