"""The traced loops of a pass on devices: over each device's shard of the rows, a chunk at a time.

Chunks bound the temporary arrays, such as the float64 copy of a float32 X.
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

ROW_AXIS = "rows"
BY_ROWS = PartitionSpec(ROW_AXIS)

_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 2**22, 2**27
"""In elements. Smaller chunks would leave a GPU idle between kernels."""

_MIN_CHUNK_COUNT = 8

_ROW_OVERHEAD = 16
"""The elements that a pass holds for each row, besides its predictors."""


def reduce_chunks[Arrays, Summary](
    summarize: Callable[[Arrays], Summary],
    combine: Callable[[Summary, Summary], Summary],
    arrays: Arrays,
    mesh: Mesh,
    row_size: int,
) -> Summary:
    """Combine the summaries of chunks of ``arrays``, a pytree whose leaves have the same rows."""

    def reduce_shard(shard: Arrays) -> Summary:
        row_count = len(jax.tree.leaves(shard)[0])
        size = _choose_chunk_row_count(row_count, row_size)
        loop_count = (row_count - 1) // size
        first_size = row_count - loop_count * size

        def add_chunk(index: jax.Array, total: Summary) -> Summary:
            return combine(total, summarize(_slice_rows(shard, first_size + index * size, size)))

        total = summarize(_slice_rows(shard, 0, first_size))
        if loop_count:
            total = jax.lax.fori_loop(0, loop_count, add_chunk, total)
        if mesh.size == 1:
            return total
        totals = jax.lax.all_gather(jax.tree.map(jnp.asarray, total), ROW_AXIS)
        return reduce(combine, (_select_item(totals, k) for k in range(mesh.size)))

    return jax.shard_map(
        reduce_shard, mesh=mesh, in_specs=(BY_ROWS,), out_specs=PartitionSpec(), check_vma=False
    )(arrays)


def map_chunks(
    compute_rows: Callable[[jax.Array], jax.Array], X: jax.Array, mesh: Mesh
) -> jax.Array:
    """Concatenate the values that ``compute_rows`` gives for each chunk's rows."""

    def map_shard(shard: jax.Array) -> jax.Array:
        size = _choose_chunk_row_count(*shard.shape)
        row_shape = jax.eval_shape(compute_rows, shard[:size]).shape[1:]

        def write_chunk(index: jax.Array, output: jax.Array) -> jax.Array:
            # JAX moves the start of the last chunk back, so that the chunk fits.
            values = compute_rows(_slice_rows(shard, index * size, size))
            return jax.lax.dynamic_update_slice_in_dim(output, values, index * size, 0)

        output = jnp.zeros((len(shard), *row_shape))
        return jax.lax.fori_loop(0, -(-len(shard) // size), write_chunk, output)

    return jax.shard_map(
        map_shard, mesh=mesh, in_specs=BY_ROWS, out_specs=BY_ROWS, check_vma=False
    )(X)


def _choose_chunk_row_count(row_count: int, row_size: int) -> int:
    row_size += _ROW_OVERHEAD
    size = min(max(row_count * row_size // _MIN_CHUNK_COUNT, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    chunk_count = -(-row_count * row_size // size)
    return -(-row_count // chunk_count)


def _slice_rows[Arrays](arrays: Arrays, start: int | jax.Array, size: int) -> Arrays:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), arrays)


def _select_item[Arrays](arrays: Arrays, index: int) -> Arrays:
    return jax.tree.map(lambda array: array[index], arrays)
