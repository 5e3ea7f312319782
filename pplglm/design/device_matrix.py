"""Predictors that JAX holds on one device, or on several with a range of the rows on each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pplglm.core.devices import Compilable, get_namespace, translate_device_errors, use_devices
from pplglm.core.types import Array, Operand
from pplglm.data.columns import convert_narrow_floats
from pplglm.design.device_passes import BY_ROWS, ROW_AXIS, map_chunks


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """Indexing it reads a copy on the host, so no other code computes in JAX's default float32."""

    array: jax.Array
    """Its rows after the first ``row_count`` are padding, which repeats the last of those."""
    row_count: int
    sharding: NamedSharding

    @classmethod
    def from_array(cls, array: jax.Array) -> Self:
        """Shard ``array`` by rows over its devices. If it already is, nothing is copied."""
        with use_devices():
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            devices = [shard.device for shard in shards][: math.gcd(len(array), len(shards))]
            # This mesh has automatic axes. Explicit ones raise ShardingTypeError in many products.
            sharding = NamedSharding(Mesh(np.array(devices), (ROW_AXIS,)), BY_ROWS)
            return cls(jax.device_put(array, sharding), len(array), sharding)

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, self.array.shape[1]

    def __getitem__(self, rows: slice | Array) -> Array:
        if isinstance(rows, slice) and rows.step:  # a sample is not worth a copy of all the rows
            return self.select_rows(np.arange(*rows.indices(self.row_count)))[:]
        return self._host_copy[rows]

    def select_rows(self, indices: Operand) -> Self:
        """Copy those rows on the devices, padded to one of a few lengths to limit compilation."""
        step = 2 ** min(max(len(indices).bit_length() - 2, 6), 14) * self.sharding.mesh.size
        array = self._take_rows(self.array, _pad_rows(indices, len(indices) + -len(indices) % step))
        return type(self)(array, len(indices), self.sharding)

    def align_vector(self, vector: Operand, indices: Operand | None = None) -> Operand:
        """Pad and shard ``vector``, or ``vector[indices]``, like the rows of this matrix."""
        if indices is not None:
            return self._take_rows(vector, _pad_rows(indices, len(self.array)))
        with use_devices():
            return jax.device_put(_pad_rows(vector, len(self.array)), self.sharding)

    def copy_columns(self, indices: Array) -> Array:
        """Return those columns on the host."""
        padded = np.resize(indices, 1 << max(len(indices) - 1, 0).bit_length())
        columns = Compilable(_take_columns, padded).call_on_device(self.array)
        return np.asarray(columns)[: self.row_count, : len(indices)].astype(float)

    def map_rows(self, compute_rows: Compilable[jax.Array]) -> Array:
        """Return, on the host, the values that ``compute_rows(X)`` gives for each row."""
        function = Compilable(map_chunks, compute_rows, mesh=self.sharding.mesh)
        return np.asarray(function.call_on_device(self.array))[: self.row_count]

    def _take_rows(self, array: Operand, indices: Operand) -> jax.Array:
        return Compilable(_take_rows, indices, sharding=self.sharding).call_on_device(array)

    @cached_property
    def _host_copy(self) -> Array:
        with translate_device_errors():
            return np.asarray(convert_narrow_floats(np.asarray(self.array)[: self.row_count]))

    def __reduce__(self) -> tuple[Callable[[Array], Array], tuple[Array]]:
        """The process that loads a pickle may not have these devices."""
        return np.asarray, (self[:],)


def _pad_rows(values: Operand, row_count: int) -> Operand:
    if len(values) == row_count:
        return values
    widths = [(0, row_count - len(values))] + [(0, 0)] * (values.ndim - 1)
    with use_devices():
        return get_namespace(values).pad(values, widths, "edge")


def _take_rows(indices: jax.Array, array: jax.Array, *, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array[indices], sharding)


def _take_columns(indices: jax.Array, array: jax.Array) -> jax.Array:
    return array[:, indices]
