"""Detect rows that summarize the other rows, as the last row of a spreadsheet often does."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data.table import Table

_TOTAL_PATTERN = r"(sub|grand)?[ -]?tota(l|ls|le|al|ux)"
_EXACT_LABEL = re.compile(
    rf"\W*({_TOTAL_PATTERN}|all|overall|sum|mean|average|avg|summe|gesamt|insgesamt|somme|suma"
    r"|合计|合計|总计|итого)\W*",
    re.IGNORECASE,
)
_SUMMARY_LABEL = re.compile(
    rf"{_EXACT_LABEL.pattern}|(.*\W)?{_TOTAL_PATTERN}(\W.*)?", re.IGNORECASE
)
_SUM_TOLERANCE = 1e-3
"""Relative tolerance of a sum, which allows for the rounded values in a spreadsheet."""

_MIN_TERMS, _MIN_UNLABELLED_TERMS = 3, 5
"""A sum of fewer nonzero values can match by chance."""

_MIN_DISTINCTIVE_INTEGER = 50
"""Smaller integers often equal a sum by chance."""


@np.errstate(all="ignore")  # infinite values are reported later
def check_no_total_row(
    response: Array,
    get_columns: Callable[[], Sequence[Array]],
    table: Table | None,
    index: pd.Index | None,
    kept_indices: Array | None,
) -> None:
    """Raise if a row is a total or a mean of other rows.

    A row is a summary if it has a summary label and matching values, or if it is the first or
    last row and is the sum of the other rows in every column. ``get_columns`` returns the model's
    numeric columns, including ``response``, before rows are dropped.
    """
    row_indices = range(len(response)) if kept_indices is None else kept_indices
    if len(row_indices) <= _MIN_TERMS:
        return
    first_row, last_row = int(row_indices[0]), int(row_indices[-1])
    kept_response = response if kept_indices is None else response[kept_indices]
    largest_row = int(row_indices[kept_response.argmax()])
    for labels in _find_label_columns(table, index, {last_row, largest_row}):
        summary_labels = [x for x in labels.unique() if _is_summary_label(x)]
        is_labelled = labels.isin(summary_labels).to_numpy(bool)
        candidate_rows = np.intersect1d(np.flatnonzero(is_labelled), row_indices)
        columns = [column.astype(float) for column in get_columns()]
        if _has_summary_row(columns, candidate_rows, is_labelled, labels):
            quoted_labels = format_values(labels.iloc[candidate_rows].unique())
            raise DataError(
                f"{len(candidate_rows):,} row(s) labelled {quoted_labels}, the first at position "
                f"{candidate_rows[0]}, contain the total or mean of other rows, so they are not "
                "observations. Filter out every row with such a label. To keep them, change "
                "their labels and move them between other rows."
            )
    values = response if kept_indices is None else np.nan_to_num(response)
    total = values.sum(dtype=float)
    for name, row in {"last": last_row, "first": first_row}.items():
        if equals_sum_of_others(values[row], total):
            columns = list(get_columns())
            if len(columns) > 1 and all(_is_column_sum(column, row) for column in columns):
                raise DataError(
                    f"The {name} row, at position {row}, contains the total of the other rows, so "
                    "it is not an observation. Remove it. To keep it, move it between other rows."
                )


def equals_sum_of_others(value: Array, total: Array) -> Array:
    """``total`` includes ``value``."""
    return abs(total - 2.0 * value) < _SUM_TOLERANCE * abs(value)


def _is_summary_label(cell: object) -> bool:
    return isinstance(cell, str) and bool(_SUMMARY_LABEL.fullmatch(cell))


def _find_label_columns(
    table: Table | None, index: pd.Index | None, rows: set[int]
) -> Iterator[pd.Series]:
    """Yield each column or index level that has a summary label in one of ``rows``."""
    if index is not None:
        for level in range(index.nlevels):
            labels = index.get_level_values(level)
            if any(_is_summary_label(labels[row]) for row in rows):
                yield pd.Series(labels)
    if table is None:
        return
    frame = table.frame
    is_pandas = isinstance(frame, pd.DataFrame)
    row_frames = [frame.iloc[i : i + 1] if is_pandas else frame[i : i + 1] for i in rows]
    records = [(row.to_numpy(object) if is_pandas else row.rows())[0] for row in row_frames]
    for j, cells in enumerate(zip(*records)):
        if any(map(_is_summary_label, cells)):
            yield frame.iloc[:, j] if is_pandas else table[frame.columns[j]]


def _has_summary_row(
    columns: list[Array], candidate_rows: Array, is_labelled: Array, labels: pd.Series
) -> bool:
    if 2 * len(candidate_rows) > np.count_nonzero(~is_labelled):
        return False
    for column in columns if len(candidate_rows) > 1 else ():
        other_values = np.nan_to_num(column[~is_labelled])
        ratio = np.nansum(column[is_labelled]) / other_values.sum()  # 2 with subtotals and a total
        is_multiple = min(abs(ratio - 1), abs(ratio - 2)) < 1e-6
        if (
            is_multiple
            and other_values.min() < other_values.max()
            and abs(other_values.sum()) >= _MIN_DISTINCTIVE_INTEGER
        ):
            return True
    # A repeated label whose values are not sums is a category, such as the rating "average".
    for row in candidate_rows[~labels.iloc[candidate_rows].duplicated(keep=False).to_numpy()][-5:]:
        is_exact_label = bool(_EXACT_LABEL.fullmatch(label := labels.iloc[row]))
        is_total = is_exact_label and "tota" in label.casefold()
        if any(_is_sum_of_rows(column, row, is_labelled, is_total) for column in columns):
            return True
        is_trailing = is_exact_label and is_labelled[row:].all()
        if is_trailing and all(_is_rounded_mean(x[row], x[~is_labelled]) for x in columns):
            return True
    return False


def _is_sum_of_rows(column: Array, row: int, is_labelled: Array, is_total: bool) -> bool:
    """Return whether ``column[row]`` is the sum of all unlabelled rows, or of the last group."""
    value, other_values = column[row], np.nan_to_num(column[~is_labelled])
    if np.count_nonzero(other_values) < _MIN_TERMS:
        return False
    # A filtered table, or a Dask partition, contains only a subset of the summed rows.
    if is_total and other_values.min() >= 0 and value >= other_values.sum():
        return True
    group_sums = np.nan_to_num(column[:row][~is_labelled[:row]])[::-1].cumsum()[1:]
    is_distinctive = value % 1 or abs(value) >= _MIN_DISTINCTIVE_INTEGER
    is_group_sum = is_distinctive and (abs(group_sums - value) < 1e-9).any()
    return bool(is_group_sum or abs(other_values.sum() - value) < _SUM_TOLERANCE * abs(value))


def _is_rounded_mean(value: float, other_values: Array) -> bool:
    max_rounding_error = next((0.5 * 10.0**-k for k in range(9) if round(value, k) == value), 0)
    return bool(abs(np.nanmean(other_values) - value) <= max_rounding_error + 1e-9 * abs(value))


def _is_column_sum(column: Array, row: int) -> bool:
    """Return whether ``column[row]`` is the sum of the other values.

    Exclude a doubling sequence, in which the second largest value is also such a sum.
    """
    other_values = np.nan_to_num(np.delete(column, row).astype(float))
    tolerance = _SUM_TOLERANCE * abs(column[row])
    is_doubling = abs(other_values.sum() - 2 * other_values.max()) < 2 * tolerance
    has_terms = np.count_nonzero(other_values) >= _MIN_UNLABELLED_TERMS
    return bool(abs(other_values.sum() - column[row]) < tolerance and has_terms and not is_doubling)
