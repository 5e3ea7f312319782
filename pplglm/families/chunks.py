"""Apply a kernel to any number of rows, padded to a few shapes to limit recompilation."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from pplglm.core.types import Array

MIN_CHUNK_SIZE = 16
"""XLA runs a kernel this small synchronously. It dispatches a larger one to a thread: slower."""

SMALL_CHUNK_SIZE = 1024
_MAX_CHUNK_SIZE = 32_768
"""From ``SMALL_CHUNK_SIZE`` up to this, chunk sizes are powers of two."""

_TILE_SIZE = 2**16
"""An array with this many elements fits in a core's cache."""


def map_in_chunks(
    kernel: Callable[..., Sequence[jax.Array]], auxiliary: Array, *optional_columns: Array | None
) -> list[Array]:
    """Apply ``kernel(auxiliary, *columns)`` to each chunk. A ``None`` is omitted."""
    columns = [column for column in optional_columns if column is not None]
    if isinstance(columns[0], jax.core.Tracer):  # a compiled pass has its own chunks
        return list(kernel.__wrapped__(auxiliary, *columns))  # type: ignore[attr-defined]
    row_count = len(columns[0])
    chunk_size = MIN_CHUNK_SIZE
    if row_count > 2 * MIN_CHUNK_SIZE:
        chunk_size = min(max(1 << (row_count - 1).bit_length(), SMALL_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    if row_count <= chunk_size:
        outputs = kernel(auxiliary, *[pad_array(column, (chunk_size,)) for column in columns])
        return [np.asarray(output)[:row_count] for output in outputs]
    chunk_outputs = [
        kernel(auxiliary, *[pad_array(column[span], (chunk_size,)) for column in columns])
        for span in _split_range(row_count, chunk_size)
    ]
    return [np.concatenate(outputs)[:row_count] for outputs in zip(*chunk_outputs)]


def split_tiles(
    draw_count: int, row_count: int
) -> tuple[tuple[int, int], list[slice], list[slice]]:
    """Return the shape of a tile, the tiles' slices of the draws, and their slices of the rows."""
    width = min(4 ** max((row_count.bit_length() + 1) // 2, 2), SMALL_CHUNK_SIZE)
    height = _TILE_SIZE // width
    return (height, width), _split_range(draw_count, height), _split_range(row_count, width)


def _split_range(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def pad_array(array: Array, shape: tuple[int, ...]) -> Array:
    """Pad the leading axes with zeros, to ``shape``."""
    if array.shape[: len(shape)] == shape:
        return array
    padded = np.zeros(shape + array.shape[len(shape) :])
    padded[tuple(map(slice, array.shape))] = array
    return padded
