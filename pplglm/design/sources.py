"""Sources of rows. Every pass over the rows is a map-reduce over a source's blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NoReturn, Self

import jax
import numpy as np
import scipy.sparse

from pplglm.core.devices import Compilable, bind_arguments
from pplglm.core.errors import DataError
from pplglm.core.types import Operand
from pplglm.design.array_blocks import DenseBlock, SparseBlock
from pplglm.design.blocks import CACHE_SIZE, RowBlock
from pplglm.design.categorical_block import CategoricalBlock
from pplglm.design.categorical_matrix import CategoricalMatrix
from pplglm.design.centring import Centring
from pplglm.design.device_blocks import DeviceBlock, DeviceSpan, RemoteBlock
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.matrices import ColumnStack, Matrix, create_sparse_view
from pplglm.design.predictor_block import PredictorBlock
from pplglm.design.rows import Rows
from pplglm.design.splines import is_spline
from pplglm.design.threads import MIN_THREADED_SIZE, add_summaries, map_reduce

_VIEW_BLOCK_SIZE = 7 * CACHE_SIZE
"""The number of elements in a block that is a view, which need only fit in the shared cache."""

_MAX_DENSE_BLOCK_SIZE = 2**25
"""The maximum number of elements in a dense block."""

_MIN_THREADED_SPARSE_SIZE, _SPARSE_BLOCK_SIZE = 2**17, 2**20
"""In stored entries plus rows."""

_MIN_PREDICTOR_BLOCK_ROWS = 128

type RowTransform = Callable[[Rows], Rows]


def create_block(rows: Rows, centring: Centring) -> RowBlock:
    if centring.predictor_count > 1:
        return PredictorBlock(
            create_block(rows, Centring(True, np.zeros(rows.X.shape[1]))), centring
        )
    if isinstance(rows.X, np.ndarray):
        return DenseBlock(rows, centring)
    if isinstance(rows.X, CategoricalMatrix):
        return CategoricalBlock(rows, centring)
    if isinstance(rows.X, DeviceSpan):
        return RemoteBlock(rows, centring)
    return (DeviceBlock if isinstance(rows.X, jax.Array) else SparseBlock)(rows, centring)


class RowSource(ABC):
    """The rows of a design, which are read one block at a time."""

    @abstractmethod
    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        centring: Centring,
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        """Combine the blocks' summaries in order. Pass ``dense`` if ``summarize`` densifies them.

        ``summarize`` may be pickled for workers, so it must not refer to the design. If it is
        a ``Compilable``, it and ``combine`` run on any device that holds the rows.
        """

    def transform_rows(self, transform: RowTransform, centring: Centring) -> "RowSource":
        """Return a source of the transformed rows. ``centring`` is that of the original rows."""
        return self.map_blocks(transform, centring)

    def map_blocks(self, transform: RowTransform, centring: Centring) -> "RowSource":
        """Transform the rows lazily, one block at a time, so that the result may be dense."""
        return _MappedSource(self, transform, centring)

    def sample_partitions(self, fraction: float) -> "RowSource | None":
        """Return about ``fraction`` of the partitions, evenly spaced, or ``None`` if too few."""
        return None

    def release_cache(self) -> None:  # noqa: B027 (the default is a no-op)
        """Release any partitions that were cached for the passes of a fit."""


class EmptySource(RowSource):
    """The source of a fit that was loaded from a file, which stores no rows."""

    def reduce(self, *args: object, **kwargs: object) -> NoReturn:
        raise create_no_rows_error("This operation")


def create_no_rows_error(operation: str, accepts_rows: bool = True) -> DataError:
    return DataError(
        f"{operation} needs the rows, which a saved fit does not store. Fit the model again."
        + " Or, to predict or score, pass the rows." * accepts_rows
    )


class _MappedSource(RowSource):
    def __init__(self, source: RowSource, transform: RowTransform, centring: Centring) -> None:
        self.source, self.transform, self.source_centring = source, transform, centring

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        centring: Centring,
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        composed = bind_arguments(_summarize_transformed, summarize, self.transform, centring)
        return self.source.reduce(composed, self.source_centring, combine, dense)

    def release_cache(self) -> None:
        self.source.release_cache()


def _summarize_transformed[Summary](
    summarize: Callable[[RowBlock], Summary],
    transform: RowTransform,
    centring: Centring,
    block: RowBlock,
) -> Summary:
    return summarize(create_block(transform(block.rows), centring))


class ResidentSource(RowSource):
    """All the rows, in the memory of the host or of devices."""

    X: Matrix
    has_offset: bool

    @property
    @abstractmethod
    def rows(self) -> Rows:
        """With their vectors on the host."""

    @abstractmethod
    def sum_rows[Summary](self, summarize: Callable[[Rows], Summary]) -> Summary:
        """Sum a summary that does not read X. It may also be given rows with a count of zero."""

    @abstractmethod
    def evaluate_rows[Result](self, function: Compilable[Result]) -> Result:
        """Apply ``function`` to all the rows. Its results stay where the rows are."""

    @abstractmethod
    def select_rows(self, indices: Operand) -> Self: ...

    @abstractmethod
    def replace_vectors(self, **vectors: Operand) -> Self:
        """The keywords are fields of ``Rows``. X is not copied."""


class MemorySource(ResidentSource):
    def __init__(self, rows: Rows) -> None:
        self._rows, self.X, self.has_offset = rows, rows.X, rows.offset is not None

    @property
    def rows(self) -> Rows:
        return self._rows

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        centring: Centring,
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        rows = self.rows

        def summarize_rows(block_rows: Rows) -> Summary:
            return summarize(create_block(block_rows, centring))

        if not dense and scipy.sparse.issparse(rows.X):
            return map_reduce(summarize_rows, self._sparse_views, combine)
        if not dense and isinstance(rows.X, CategoricalMatrix):
            spans = _split_categorical_rows(rows.X)
        else:
            block_row_count = _choose_block_row_count(rows.X, centring, dense)
            spans = self._split_rows(block_row_count, centring.predictor_count)
        if isinstance(rows.X, DeviceMatrix):
            whole = DeviceSpan(rows.X)
            parts = [rows.select_with_matrix(replace(whole, span=span), span) for span in spans]
            return map_reduce(summarize_rows, parts, combine)
        return map_reduce(lambda span: summarize_rows(rows[span]), spans, combine)

    def sum_rows[Summary](self, summarize: Callable[[Rows], Summary]) -> Summary:
        return summarize(self.rows)

    def evaluate_rows[Result](self, function: Compilable[Result]) -> Result:
        return function(self.rows)

    def select_rows(self, indices: Operand) -> Self:
        return type(self)(self.rows[indices])

    def replace_vectors(self, **vectors: Operand) -> Self:
        return type(self)(replace(self.rows, **vectors))

    def transform_rows(self, transform: RowTransform, centring: Centring) -> RowSource:
        return MemorySource(transform(self.rows))

    @cached_property
    def _sparse_views(self) -> list[Rows]:
        """The blocks of a CSR matrix as views, which are too slow to rebuild in each pass."""
        rows = self.rows
        X: scipy.sparse.csr_array = rows.X
        if (size := X.nnz + len(rows)) <= _MIN_THREADED_SPARSE_SIZE:
            return [rows]
        spans = _split_evenly(len(rows), 2 * -(-size // (2 * _SPARSE_BLOCK_SIZE)))
        return [rows.select_with_matrix(create_sparse_view(X, span), span) for span in spans]

    def _split_rows(self, block_row_count: int, predictor_count: int) -> list[slice]:
        row_count, column_count = self.rows.X.shape
        if row_count * (column_count + 1) * predictor_count <= MIN_THREADED_SIZE:
            return [slice(0, row_count)]
        if not scipy.sparse.issparse(self.rows.X):
            block_row_count = min(block_row_count, _MAX_DENSE_BLOCK_SIZE // (column_count + 1))
        block_count = -(-row_count // max(block_row_count, 1))
        if row_count * column_count * predictor_count > 2 * MIN_THREADED_SIZE:
            block_count += block_count % 2  # an even count balances the threads
        return _split_evenly(row_count, block_count)

    def __reduce__(self) -> tuple[type["MemorySource"], tuple[Rows]]:
        return MemorySource, (self.rows,)


def _split_categorical_rows(X: CategoricalMatrix) -> list[slice]:
    """Choose blocks much larger than their sums by level, whose size is independent of the rows."""
    row_count, column_count = X.shape
    stored_size = row_count * (len(X.numeric_indices) + len(X.factors) + 4)
    summary_size = column_count * (column_count - len(X.factors[0].columns) + 2)
    block_count = max(stored_size // max(2 * CACHE_SIZE, 4 * summary_size), 1)
    if stored_size > MIN_THREADED_SIZE:
        block_count += block_count % 2
    return _split_evenly(row_count, block_count)


def _split_evenly(row_count: int, block_count: int) -> list[slice]:
    step = max(-(-row_count // block_count), 1)
    return [slice(start, start + step) for start in range(0, row_count or 1, step)]


def _choose_block_row_count(X: Matrix, centring: Centring, dense: bool) -> int:
    """Fit a copied block in a core's cache. A view is larger, to amortize Python's overhead."""
    is_view = not dense and getattr(X, "dtype", None) == "float64" and not centring.has_large_means
    block_size = _VIEW_BLOCK_SIZE if is_view else CACHE_SIZE
    width, count = X.shape[1] + 8, centring.predictor_count
    if count > 1:  # each row has a matrix of working weights, and a dense one for each predictor
        return max(
            block_size // (width * count ** (2 * dense) + count**2), _MIN_PREDICTOR_BLOCK_ROWS
        )
    return max(block_size // width, _choose_min_row_count(X))


def _choose_min_row_count(X: Matrix) -> int:
    """Return enough rows to amortize Python's overhead when columns are copied one at a time."""
    if isinstance(X, np.ndarray):
        return 1024 if X.flags.c_contiguous else 4096
    if isinstance(X, ColumnStack) and len(X.column_groups) > 16:
        return min(max(X.shape[0] // 64, 4096), 16_384)
    if isinstance(X, ColumnStack) and any(map(is_spline, X.column_groups)):
        return min(max(4 * CACHE_SIZE // X.shape[1], 4096), 16_384)
    return 4096
