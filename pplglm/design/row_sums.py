"""The totals that a subset of a design's rows needs to become a design itself."""

from typing import NamedTuple

import numpy as np

from pplglm.core.devices import Compilable, get_namespace
from pplglm.core.types import Array
from pplglm.design.rows import Rows
from pplglm.design.sources import ResidentSource


class RowSums(NamedTuple):
    nobs: float
    weight_sum: float
    y_sum: float
    offset_sum: float
    """These two are weighted."""
    y_values: Array
    """Of the rows that have a count: the smallest y, the largest, and any one between them."""
    class_weights: Array

    @classmethod
    def from_source(cls, source: ResidentSource, class_count: int = 0) -> "RowSums":
        return source.sum_rows(Compilable(_sum_rows, class_count=class_count))


def _sum_rows(rows: Rows, *, class_count: int) -> RowSums:
    xp, y = get_namespace(rows.y), rows.y
    counts = xp.ones(len(rows)) if rows.counts is None else rows.counts
    weights = counts if rows.weights is None else counts * rows.weights
    low, high = xp.where(counts > 0, y, np.inf).min(), xp.where(counts > 0, y, -np.inf).max()
    interior = xp.where((counts > 0) & (y < high), y, low).max()
    return RowSums(
        counts.sum(),
        weights.sum(),
        (weights * y).sum(),
        0.0 if rows.offset is None else (weights * rows.offset).sum(),
        xp.array([low, high, interior]),
        xp.array([(weights * (y == code)).sum() for code in range(class_count)]),
    )
