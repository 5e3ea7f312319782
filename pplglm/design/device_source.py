"""Rows on devices. A ``Compilable`` pass runs there, and returns only its summary."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pplglm.core.devices import Compilable, copy_to_host, translate_device_errors, use_devices
from pplglm.core.types import Operand
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.device_passes import reduce_chunks
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource, ResidentSource, RowTransform, create_block
from pplglm.design.threads import add_summaries

_VECTOR_NAMES = "y", "weights", "counts", "offset", "columns"
_LABEL_NAMES = "cluster", "second_cluster", "strata"
"""Labels may be any objects, so they stay on the host."""


def create_source(rows: Rows) -> ResidentSource:
    """Return a source that keeps ``rows`` where their predictors are."""
    if not isinstance(X := rows.X, DeviceMatrix):
        return MemorySource(rows)
    vectors = {name: X.align_vector(v) for name, v in _get_fields(rows, _VECTOR_NAMES).items()}
    return DeviceSource(X, vectors, _get_fields(rows, _LABEL_NAMES))


class DeviceSource(ResidentSource):
    X: DeviceMatrix

    def __init__(
        self, X: DeviceMatrix, vectors: dict[str, Operand], labels: dict[str, Operand]
    ) -> None:
        """``vectors`` and ``labels`` are fields of ``Rows``. The vectors are aligned with X."""
        self.X, self.vectors, self.labels = X, vectors, labels
        self.has_offset = "offset" in vectors

    @cached_property
    def rows(self) -> Rows:
        """The vectors are copied to the host now, and X when it is indexed."""
        with translate_device_errors():
            vectors = jax.tree.map(lambda v: np.asarray(v)[: self.X.row_count], self.vectors)
        return Rows(self.X, **vectors, **self.labels)

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        centring: Centring,
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        if not isinstance(summarize, Compilable):
            return MemorySource(self.rows).reduce(summarize, centring, combine, dense)
        return copy_to_host(self.create_pass(centring, combine).call_on_device(summarize))

    def create_pass[Summary](
        self, centring: Centring, combine: Callable[[Summary, Summary], Summary] = add_summaries
    ) -> Compilable[Summary]:
        """Return ``reduce`` as a function of ``summarize``, for use inside other compiled code."""
        mesh = self.X.sharding.mesh
        return Compilable(_run_pass, self._masked_rows, centring, combine=combine, mesh=mesh)

    def sum_rows[Summary](self, summarize: Callable[[Rows], Summary]) -> Summary:
        if not isinstance(summarize, Compilable):
            return summarize(self.rows)
        return copy_to_host(summarize.call_on_device(self._masked_rows))

    def evaluate_rows[Result](self, function: Compilable[Result]) -> Result:
        trimmed = Compilable(_call_without_padding, function, row_count=self.X.row_count)
        return trimmed.call_on_device(self._create_rows())

    def transform_rows(self, transform: RowTransform, centring: Centring) -> Self:
        with use_devices():
            rows = transform(self._create_rows())
            X, vectors = jax.device_put((rows.X, _get_fields(rows, _VECTOR_NAMES)), self.X.sharding)
        return type(self)(
            self.X if X is self.X.array else replace(self.X, array=X), vectors, self.labels
        )

    def select_rows(self, indices: Operand) -> Self:
        X = self.X.select_rows(indices)
        vectors = {name: X.align_vector(vector, indices) for name, vector in self.vectors.items()}
        return type(self)(X, vectors, {k: v[np.asarray(indices)] for k, v in self.labels.items()})

    def replace_vectors(self, **vectors: Operand) -> Self:
        aligned = {name: self.X.align_vector(vector) for name, vector in vectors.items()}
        return type(self)(self.X, self.vectors | aligned, self.labels)

    @cached_property
    def _masked_rows(self) -> Rows:
        """The padding has a count of zero."""
        X, rows = self.X, self._create_rows()
        if X.row_count == len(X.array):
            return rows
        counts = Compilable(_mask_padding, X.row_count, rows.counts).call_on_device(rows.y)
        return replace(rows, counts=X.align_vector(counts))

    def _create_rows(self) -> Rows:
        X: Operand = self.X.array
        return Rows(X, **self.vectors)

    def __reduce__(self) -> tuple[type[MemorySource], tuple[Rows]]:
        return MemorySource, (self.rows,)


def _get_fields(rows: Rows, names: tuple[str, ...]) -> dict[str, Operand]:
    return {name: value for name in names if (value := getattr(rows, name)) is not None}


def _run_pass[Summary](
    rows: Rows,
    centring: Centring,
    summarize: Callable[[RowBlock], Summary],
    *,
    combine: Callable[[Summary, Summary], Summary],
    mesh: Mesh,
) -> Summary:
    row_size = rows.X.shape[1] + centring.predictor_count**2
    return reduce_chunks(
        lambda chunk: summarize(create_block(chunk, centring)), combine, rows, mesh, row_size
    )


def _call_without_padding[Result](
    function: Callable[[Rows], Result], rows: Rows, *, row_count: int
) -> Result:
    return function(rows[:row_count])


def _mask_padding(row_count: int, counts: jax.Array | None, y: jax.Array) -> jax.Array:
    indices = jnp.arange(len(y))
    return jnp.where(indices < row_count, 1.0 if counts is None else counts, 0 * y)
