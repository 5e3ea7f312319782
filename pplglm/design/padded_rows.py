"""All the rows as dense arrays, for compiled code that evaluates the loss at many points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.rows import Rows

type WeightSplitter = Callable[[Rows], tuple[Array | None, Array | None]]


class PaddedRows(NamedTuple):
    """Rows padded to one of a few lengths, so that new data rarely causes a recompilation."""

    X: Array
    y: Array
    multipliers: Array
    """Each row's multiplier in the loss, which is zero for the padding."""
    offset: Array
    inputs: Array | None = None

    @classmethod
    def from_arrays(
        cls, X: Array, y: Array, multipliers: Array, offset: Array, inputs: Array | None = None
    ) -> "PaddedRows":
        granularity = 2 ** max(len(y).bit_length() - 3, 4)
        padding = -len(y) % granularity

        def pad_rows(values: Array) -> Array:
            return np.concatenate([values, values[:1].repeat(padding, 0)])

        X, y, offset = map(pad_rows, (X, y, offset))
        inputs = None if inputs is None else pad_rows(inputs)
        return cls(X, y, np.pad(multipliers, (0, padding)), offset, inputs)

    @classmethod
    def from_design(
        cls, design: Design, operation: str, split_weights: WeightSplitter
    ) -> "PaddedRows":
        """Copy the rows of ``design``. ``operation`` names the caller in error messages."""
        rows = design.get_rows_in_memory(operation)
        remedy = "Use fewer rows or columns."
        check_array_size(
            f"{operation}'s copy of X",
            len(rows) * design.centring.predictor_count,
            design.coef_count,
            remedy,
        )
        # The first pass reports nonfinite values.
        with np.errstate(all="ignore"):
            block = design.create_block(rows[:])
            offset = block.compute_eta(np.zeros(design.coef_count))
            X = block.to_dense().reshape(*offset.shape, -1)
        multipliers, inputs = split_weights(rows)
        if multipliers is None:
            multipliers = np.ones(len(rows))
        return cls.from_arrays(X, rows.y, multipliers, offset, inputs)
