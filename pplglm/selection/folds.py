"""Divide the rows among the folds of cross-validation."""

import numpy as np
import pandas as pd

from pplglm.core.devices import Compilable, assign_items, get_namespace
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.rows import Rows

_MIN_FOLD_COUNT, _MAX_FOLD_COUNT = 3, 10


def create_folds(design: Design, seed: int) -> list[Array]:
    """Return each fold's count of each row, as an array where the rows are.

    Shuffled units are assigned in round-robin order. A unit is a cluster, or else a row. Only a
    row with an integer count is divided among folds.
    """
    source = design.get_resident_source(
        "Cross-validation", "Give lam as a number, or .compute() it."
    )
    if "second cluster" in design.metadata.keywords:
        raise DataError(
            "Cross-validation defines folds by one cluster= column; got two. "
            "Give cluster= only one."
        )
    codes = pd.factorize(source.rows.cluster)[0] if "cluster" in design.metadata.keywords else None
    order = np.random.default_rng(seed).permutation(
        design.row_count if codes is None else codes.max() + 1
    )
    is_stratified = bool(design.response.labels or design.response.classes)
    divide = Compilable(_divide_counts, codes, order, is_stratified=is_stratified)
    folds, fold_count = source.evaluate_rows(divide) if codes is None else divide(source.rows)
    if (fold_count := int(fold_count)) < _MIN_FOLD_COUNT:
        raise DataError(
            f"Cross-validation needs at least {_MIN_FOLD_COUNT} rows or clusters; got "
            f"{fold_count}. Use finer clusters or omit cluster=. Give lam as a number, with no "
            "cluster=, to fit without cross-validation."
        )
    return folds[:fold_count]


def subtract_counts(fold: Array, rows: Rows) -> Array:
    """Return each row's count outside ``fold``."""
    return (1 if rows.counts is None else rows.counts) - fold


def _divide_counts(
    codes: Array | None, order: Array, rows: Rows, *, is_stratified: bool
) -> tuple[list[Array], int]:
    """Return ``_MAX_FOLD_COUNT`` folds, and how many of the first ones are used."""
    xp = get_namespace(rows.y)
    counts = xp.ones(len(rows)) if rows.counts is None else rows.counts
    if codes is None:
        unit_sizes, unit_means = xp.where((counts % 1).any(), 1.0, counts), rows.y
    else:
        unit_sizes = np.ones(len(order))
        unit_means = np.bincount(codes, counts * rows.y) / np.bincount(codes, counts)
    if is_stratified:
        order = order[xp.argsort(unit_means[order], stable=True)]
    ends = assign_items(xp.empty(len(order)), order, unit_sizes[order].cumsum())
    starts, fold_count = ends - unit_sizes, xp.minimum(_MAX_FOLD_COUNT, unit_sizes.sum())
    folds = [(ends + k) // fold_count - (starts + k) // fold_count for k in range(_MAX_FOLD_COUNT)]
    if codes is None:
        return [fold * (counts / unit_sizes) for fold in folds], fold_count
    return [fold[codes] * counts for fold in folds], fold_count
