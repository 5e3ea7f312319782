"""Dask data as a ``RowSource``. Workers read the rows and return only summaries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from dask.delayed import Delayed
from dask.sizeof import sizeof
from distributed import Future, futures_of

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.observations import RowArguments, RowSelection
from pplglm.data.response import Response, ResponseType
from pplglm.design import dask_passes
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.design import Design, Encoder
from pplglm.design.sources import MemorySource, RowSource
from pplglm.design.threads import add_summaries
from pplglm.inputs.arrays import ArrayReader
from pplglm.inputs.summary import (
    MAX_SAMPLE_ROWS,
    DataSummary,
    DesignRequest,
    Reader,
    ReaderInput,
    encode_rows,
)

Partition = tuple[ReaderInput, RowArguments]
"""The arguments of a reader for the rows of one partition."""

type _Chunk = Array | pd.DataFrame | pd.Series | scipy.sparse.csr_array
"""The rows of one argument within a partition."""


class _SummaryPassResult(NamedTuple):
    summary: DataSummary
    sample: Partition | None
    """A sample of the usable rows, or ``None`` if there are none."""
    nonempty_mask: list[bool]
    """Whether each partition has usable rows."""


def build_partitioned_design[Predictors](
    reader: Reader[Predictors], data: ReaderInput, request: DesignRequest
) -> Design:
    """Summarise ``data`` in one pass, which also samples the rows that determine the centre."""
    persisted_futures = futures_of([data, request.row_arguments])
    _check_client_open(persisted_futures)
    partitions = _split_partitions(data, request.row_arguments)
    summarize = partial(_summarize_partition, reader, request.family.response_type)
    result: _SummaryPassResult
    result, cached = dask_passes.run_caching_pass(
        summarize, partitions, _merge_results, _copy_if_small
    )
    summary = result.summary
    partitions = list(compress(partitions, result.nonempty_mask))
    cached = list(compress(cached, result.nonempty_mask))
    try:
        sample = reader.read_observations(*result.sample) if result.sample else None
        summary.check_usable(request, sample)
        assert sample is not None
        encoder, response = summary.create_encoders(reader, sample, request)
    except BaseException:
        dask_passes.release_futures(cached)
        raise
    if isinstance(reader, ArrayReader) and not summary.dropped_row_count:
        reader = replace(reader, scans_missing=False)
    source = PartitionedSource(partitions, cached, persisted_futures, reader, encoder, response)
    sample_rows = encode_rows(sample, encoder, response)
    return summary.create_design(source, encoder, response, sample_rows, request)


@dataclass(frozen=True)
class PartitionedSource[Predictors](RowSource):
    partitions: list[Delayed]
    cached_partitions: list[Delayed | None]
    """Each partition's copy in the workers' memory, or ``None``. Emptied when the fit ends."""
    persisted_futures: list[Future]
    """The futures of the user's persisted data, which must outlive ``partitions``."""
    reader: Reader[Predictors]
    encoder: Encoder
    response: Response

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        centring: Centring,
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        _check_client_open(self.persisted_futures)
        reader, encoder, response = self.reader, self.encoder, self.response

        def summarize_partition(partition: Partition) -> Summary:
            rows = encode_rows(reader.read_observations(*partition), encoder, response)
            return MemorySource(rows).reduce(summarize, centring, combine, dense)

        return dask_passes.run_pass(summarize_partition, self._get_partitions(), combine)

    def sample_partitions(self, fraction: float) -> RowSource | None:
        partitions = self._get_partitions()
        count = max(round(fraction * len(partitions)), 2)
        if count > 2.5 * fraction * len(partitions):
            return None
        indices = ((np.arange(count) + 0.5) * len(partitions) / count).astype(int)
        return replace(self, partitions=[partitions[k] for k in indices], cached_partitions=[])

    def release_cache(self) -> None:
        dask_passes.release_futures(self.cached_partitions)

    def _get_partitions(self) -> list[Delayed]:
        """Return the partitions, substituting the cached copy where there is one."""
        pairs = zip_longest(self.partitions, self.cached_partitions)
        return [partition if cached is None else cached for partition, cached in pairs]


def _check_client_open(persisted_futures: list[Future]) -> None:
    if persisted_futures and dask_passes.get_current_client() is None:
        raise DataError(
            "This operation needs the rows, which were persisted on a cluster whose client has "
            "closed. Read the data again, and refit."
        )


def _split_partitions(data: ReaderInput, row_arguments: RowArguments) -> list[Delayed]:
    """Return a delayed ``Partition`` for each partition of the rows."""
    is_array_form = isinstance(data, tuple)
    reference = data[0] if is_array_form else data
    collections = dict(zip(("X", "y"), data)) if is_array_form else {"data": data}
    collections |= {key: v for key, v in row_arguments.items() if not isinstance(v, str)}
    aligned = [_align_partitions(values, reference, name) for name, values in collections.items()]
    # If their graphs were optimised separately, X and y from one file would each read it.
    delayed = [values.to_delayed(optimize_graph=len(aligned) == 1) for values in aligned]
    partitions = []
    for chunks in zip(*(d.ravel() if isinstance(d, np.ndarray) else d for d in delayed)):
        arguments = row_arguments | dict(zip(collections, chunks))
        rows = (arguments["X"], arguments["y"]) if is_array_form else arguments["data"]
        partitions.append(dask.delayed((rows, {key: arguments[key] for key in row_arguments})))
    return partitions


def _align_partitions(values: Any, reference: Any, name: str) -> Any:
    """Partition the user's argument ``values`` by rows only, to match ``reference``."""
    if isinstance(reference, da.Array):
        values = da.asarray(values)
        if not np.isnan(reference.shape[0] + values.shape[0]):
            if values.shape[0] != reference.shape[0]:
                raise DataError(
                    f"{name} has {values.shape[0]:,} rows and X has {reference.shape[0]:,}. "
                    "Give one value for each row."
                )
            values = values.rechunk({0: reference.chunks[0]})
    if isinstance(values, da.Array) and values.ndim == 2:
        values = values.rechunk({1: -1})
    is_array = isinstance(reference, da.Array)
    partition_count = reference.numblocks[0] if is_array else reference.npartitions
    if getattr(values, "npartitions", None) != partition_count:
        raise DataError(
            f"{name} must be partitioned as the data is, in {partition_count:,} partition(s). "
            "Give it as a Dask column of the same table or, for weights, offset and cluster, by a "
            "column's name. If X is a Dask array, convert a column with "
            ".to_dask_array(lengths=True)."
        )
    return values


def _copy_if_small(max_bytes: float, partition: Partition) -> Partition | None:
    sizes: list[int] = []

    def record_size(chunk: _Chunk) -> _Chunk:
        sizes.append(_count_bytes(chunk))
        return chunk

    _map_chunks(record_size, partition)
    return _map_chunks(_detach_chunk, partition) if sum(sizes) <= max_bytes else None


def _count_bytes(chunk: _Chunk) -> int:
    if not isinstance(chunk, np.ndarray) and hasattr(chunk, "iloc"):
        # Dask's estimate for pandas would advance the user's global random state.
        return int(np.sum(chunk.memory_usage(deep=True)))
    return sizeof(chunk)


def _detach_chunk(chunk: _Chunk) -> _Chunk:
    """Copy ``chunk`` if it may be a view that keeps a much larger base array alive."""
    if not isinstance(chunk, np.ndarray):
        return chunk.copy()
    return chunk.copy() if getattr(chunk.base, "nbytes", 0) > 2 * chunk.nbytes else chunk


def _summarize_partition[Predictors](
    reader: Reader[Predictors], response_type: ResponseType, partition: Partition
) -> _SummaryPassResult:
    observations = reader.read_observations(*partition)
    sample = _sample_rows(partition, observations.selection) if len(observations.y) else None
    summary = DataSummary.from_observations(observations, reader, response_type)
    return _SummaryPassResult(summary, sample, [sample is not None])


def _sample_rows(partition: Partition, selection: RowSelection) -> Partition:
    indices = selection.take_rows(np.arange(_count_rows(partition)))
    sample_indices = indices[:: len(indices) // MAX_SAMPLE_ROWS + 1]
    return _map_chunks(lambda chunk: _take_rows(chunk, sample_indices), partition)


def _merge_results(left: _SummaryPassResult, right: _SummaryPassResult) -> _SummaryPassResult:
    if left.sample and right.sample:
        sample: Partition | None = _map_chunks(_merge_samples, left.sample, right.sample)
    else:
        sample = left.sample or right.sample
    nonempty_mask = left.nonempty_mask + right.nonempty_mask
    return _SummaryPassResult(left.summary + right.summary, sample, nonempty_mask)


def _merge_samples(*chunks: _Chunk) -> _Chunk:
    """Concatenate ``chunks``, keeping every second row if they exceed ``MAX_SAMPLE_ROWS``."""
    if isinstance(chunks[0], pd.DataFrame | pd.Series):
        merged = pd.concat(chunks, ignore_index=True)
    elif scipy.sparse.issparse(chunks[0]):
        merged = scipy.sparse.vstack(chunks)
    else:
        merged = np.concatenate(chunks)
    step = 2 if merged.shape[0] > MAX_SAMPLE_ROWS else 1
    return _take_rows(merged, slice(None, None, step))


def _map_chunks(function: Callable[..., _Chunk], *partitions: Partition) -> Partition:
    """Apply ``function`` to the corresponding chunks of ``partitions``. Keep column names."""

    def map_argument(*values: ReaderInput) -> ReaderInput:
        if isinstance(values[0], tuple):  # (X, y)
            return tuple(map(map_argument, *values))
        return values[0] if isinstance(values[0], str) else function(*values)

    data, row_arguments = zip(*partitions)
    return map_argument(*data), {
        keyword: map_argument(*(arguments[keyword] for arguments in row_arguments))
        for keyword in row_arguments[0]
    }


def _take_rows(chunk: _Chunk, rows: Array | slice) -> _Chunk:
    return getattr(chunk, "iloc", chunk)[rows]


def _count_rows(partition: Partition) -> int:
    data = partition[0]
    return (data[0] if isinstance(data, tuple) else data).shape[0]
