"""The rows of many small regressions, padded to one shape."""

from typing import NamedTuple, Self

import jax
import numpy as np

from pplglm.core.devices import Compilable, copy_to_host
from pplglm.core.types import Array
from pplglm.design.centring import Centring
from pplglm.design.rows import Rows
from pplglm.design.sources import ResidentSource, create_block


class RowBatch(NamedTuple):
    """The first axis indexes the problems. Where it has size 1, they share that array."""

    columns: Array
    """The design matrix, uncentred and transposed: (problem, coefficient, row)."""
    y: Array
    offset: Array
    weights: Array
    """Each row's multiplier in the loss. It is zero for padding."""
    nobs: Array

    @classmethod
    def from_source(
        cls, source: ResidentSource, has_intercept: bool, is_present: Array
    ) -> "RowBatch":
        """Reshape the rows to the shape of ``is_present``, which is false for padding."""
        reshape_rows = Compilable(_reshape_rows, is_present, has_intercept=has_intercept)
        return source.evaluate_rows(reshape_rows)

    @property
    def is_on_device(self) -> bool:
        return isinstance(self.columns, jax.Array)

    def evaluate_rows[Result](self, function: Compilable[Result]) -> Result:
        """Call ``function(self)``, compiled if on a device. Its results stay where the rows are."""
        return function.call_on_device(self) if self.is_on_device else function(self)

    def summarize_rows[Summary](self, summarize: Compilable[Summary]) -> Summary:
        """Call ``summarize(self)``, and bring its results to the host."""
        summary = self.evaluate_rows(summarize)
        return copy_to_host(summary) if self.is_on_device else summary

    def select_problems(self, mask: Array) -> Self:
        return type(self)(*(select_problems(array, mask) for array in self))


def select_problems(array: Array, mask: Array) -> Array:
    """Apply ``mask`` to the first axis, unless the problems share ``array``."""
    return array[mask] if len(array) == len(mask) else array


def _reshape_rows(is_present: Array, rows: Rows, *, has_intercept: bool) -> RowBatch:
    shape, weights = is_present.shape, rows.effective_weights
    block = create_block(rows[:], Centring(has_intercept, np.zeros(rows.X.shape[1])))
    return RowBatch(
        block.to_dense().reshape(*shape, -1).mT.copy(),
        rows.y.reshape(shape),
        np.zeros((1, 1)) if rows.offset is None else rows.offset.reshape(shape),
        is_present * (1.0 if weights is None else weights.reshape(shape)),
        (is_present if rows.counts is None else is_present * rows.counts.reshape(shape)).sum(1),
    )
