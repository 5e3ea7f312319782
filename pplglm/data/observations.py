"""The rows of a fit before encoding: validate the row arguments and drop incomplete rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from pplglm.core.devices import get_namespace
from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data.columns import (
    Column,
    Labels,
    check_ids_not_rounded,
    check_no_infinite_values,
    convert_to_numbers,
    is_missing,
    read_column,
)
from pplglm.data.table import Table, check_same_rows

WEIGHT_KEYWORDS = "weights", "freq_weights", "sampling_weights"
CENSORING_KEYWORDS = "left_censored", "right_censored"
COLUMN_PREFIX = "column "
"""Followed by a name in ``columns=``, it is the keyword of that row argument."""
_LABEL_KEYWORDS = "cluster", "second cluster", "strata"
_MAX_LISTED_COLUMNS = 20


RowArguments = dict[str, Any]
"""The unvalidated per-row arguments of a call, by keyword: weights, offset, cluster and strata."""


class _RowIndexable(Protocol):
    def __getitem__(self, indices: Array, /) -> Self: ...


class RowSelection(NamedTuple):
    kept_indices: Array | None
    """The indices of the selected rows, or ``None`` if all rows are selected."""
    missing_counts: Counter[str]
    """The number of missing values in each column, excluding blank and zero-weight rows."""
    dropped_row_count: int
    input_row_count: int = 0
    """The number of rows before selection, or 0 if all rows are selected."""

    def take_rows[Values: _RowIndexable](self, values: Values) -> Values:
        return values if self.kept_indices is None else values[self.kept_indices]


@dataclass(frozen=True)
class Observations[Predictors]:
    predictors: Predictors
    """A matrix in the ``(X, y)`` form; the value of each factor in the formula form."""
    y: Column
    y_name: str
    row_arguments: dict[str, Array]
    """The weights, offset, cluster and strata that the call passed, by keyword."""
    index: pd.Index | None
    selection: RowSelection
    variables: dict[str, pd.Series] | None = None
    unused_units: Sequence[pd.DataFrame] = ()


class ComputedColumn(str):
    """An expression that is passed instead of a column name."""

    columns: tuple[str, ...]
    """The names of the columns that the expression reads."""

    def evaluate_column(self, table: Table) -> Array:
        raise NotImplementedError


def get_source_columns(argument: object) -> tuple[str, ...]:
    """Return the columns that an argument such as ``offset=`` reads: none, if it is an array."""
    if isinstance(argument, ComputedColumn):
        return argument.columns
    return (argument,) if isinstance(argument, str) else ()


def select_settable_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """Return the offset and the family's columns, if they are given by name."""
    return {
        keyword: argument
        for keyword, argument in arguments.items()
        if (keyword == "offset" or keyword.startswith(COLUMN_PREFIX)) and isinstance(argument, str)
    }


def is_label_keyword(keyword: str) -> bool:
    return keyword in _LABEL_KEYWORDS or keyword.startswith("by")


def read_row_arguments(
    arguments: Mapping[str, object], table: Table | None, row_count: int, index: pd.Index | None
) -> dict[str, Column]:
    """Read and validate the row ``arguments``, each an array or a column name in ``table``."""
    columns: dict[str, Column] = {}
    for keyword, values in sorted(arguments.items(), key=lambda item: item[0] == "offset"):
        if isinstance(values, str):
            if table is None:
                raise DataError(f"{keyword}={values!r} names a column, but X has no names.")
            values = (
                values.evaluate_column(table)
                if isinstance(values, ComputedColumn)
                else table[values]
            )
        column = read_column(values, keyword)
        check_same_rows(values, keyword, row_count, index)
        if not is_label_keyword(keyword):
            column = convert_to_numbers(column, keyword).astype(float)
            # The offset of a zero-weight row may be log(0).
            nonzero_masks = [np.asarray(columns[k]) != 0 for k in columns if k.endswith("weights")]
            is_weighted_offset = keyword == "offset" and nonzero_masks
            checked_rows = np.all(nonzero_masks, axis=0) if is_weighted_offset else ...
            check_no_infinite_values(column[checked_rows], keyword)
            if keyword in CENSORING_KEYWORDS:
                _check_flags(column, keyword)
            elif keyword in WEIGHT_KEYWORDS and (column < 0).any():
                raise DataError(
                    f"{keyword} has negative values, such as {np.nanmin(column):g}. "
                    "Weights must be nonnegative."
                )
        elif not isinstance(column, Labels):
            check_ids_not_rounded(column)
        columns[keyword] = column
    return columns


def _check_flags(column: Array, keyword: str) -> None:
    if len(others := np.setdiff1d(column[~np.isnan(column)], (0, 1))):
        raise DataError(
            f"{keyword} must be True or False in each row; it has {format_values(others.tolist())}"
            ". Compute it by a comparison, such as data['status'] == 0."
        )


def stack_family_columns(row_arguments: Mapping[str, Array]) -> Array | None:
    """Return ``Rows.columns``. A row's code of censoring is -1 on the left, and 1 on the right."""
    columns = [values for key, values in row_arguments.items() if key.startswith(COLUMN_PREFIX)]
    if row_arguments.keys() & set(CENSORING_KEYWORDS):
        left, right = (row_arguments.get(keyword, np.zeros(())) for keyword in CENSORING_KEYWORDS)
        if both_count := int((left * right > 0).sum()):
            raise DataError(
                f"{both_count:,} row(s) are both left_censored and right_censored. Correct them."
            )
        columns.insert(0, right - left)
    return get_namespace(*columns).column_stack(columns) if columns else None


def select_rows(
    missing_masks: dict[str, Array],
    row_arguments: dict[str, Column],
    compute_blank_mask: Callable[[Array], Array],
) -> RowSelection:
    """Select the rows that are complete and have nonzero weight.

    ``compute_blank_mask(indices)`` marks the blank rows, which are not counted as dropped.
    """
    masks = missing_masks | {key: is_missing(column) for key, column in row_arguments.items()}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    zero_masks = [np.asarray(row_arguments[k]) == 0 for k in WEIGHT_KEYWORDS if k in row_arguments]
    zero_masks = [mask for mask in zero_masks if mask.any()]
    if not masks and not zero_masks:
        return RowSelection(None, Counter(), 0)
    is_unusable = np.logical_or.reduce([*masks.values(), *zero_masks])
    dropped_indices = np.flatnonzero(is_unusable & ~np.logical_or.reduce(zero_masks))
    if len(dropped_indices):
        dropped_indices = dropped_indices[~compute_blank_mask(dropped_indices)]
    missing_counts = Counter({name: int(masks[name][dropped_indices].sum()) for name in masks})
    kept_indices = np.flatnonzero(~is_unusable)
    return RowSelection(kept_indices, +missing_counts, len(dropped_indices), len(is_unusable))


def select_row_arguments(
    row_arguments: dict[str, Column], selection: RowSelection
) -> dict[str, Array]:
    """Copy the selected rows of each row argument."""
    selected = {keyword: selection.take_rows(column) for keyword, column in row_arguments.items()}
    return {
        keyword: _decode_labels(column) if isinstance(column, Labels) else column.copy()
        for keyword, column in selected.items()
    }


def collect_unused_units(
    row_arguments: dict[str, Column], selection: RowSelection
) -> list[pd.DataFrame]:
    """Return the strata and clusters of unselected rows, which remain in the survey design."""
    if selection.kept_indices is None or not row_arguments.keys() & {"sampling_weights", "strata"}:
        return []
    labels: dict[str, Column] = {
        key: row_arguments[key] for key in ("strata", "cluster") if key in row_arguments
    }
    is_unused = np.ones(selection.input_row_count, bool)
    is_unused[selection.kept_indices] = False
    for keyword in row_arguments.keys() & {"sampling_weights", *labels}:
        is_unused &= ~is_missing(row_arguments[keyword])
    unused_rows = RowSelection(np.flatnonzero(is_unused), Counter(), 0)
    return [pd.DataFrame(select_row_arguments(labels, unused_rows), range(is_unused.sum()))]


def _decode_labels(labels: Labels) -> Array:
    """Return each row's label. Numbers keep a numeric dtype, which is much faster to group."""
    return pd.Index(labels.levels, tupleize_cols=False).to_numpy()[labels.codes]


def describe_missing(missing_counts: Mapping[str, int], include_remedy: bool = False) -> str:
    """List the columns in descending order of their number of missing values."""
    listed = Counter(missing_counts).most_common(_MAX_LISTED_COLUMNS)
    details = ", ".join(f"{name!r} ({count:,})" for name, count in listed)
    if omitted_count := len(missing_counts) - len(listed):
        details += f" and {omitted_count:,} more column(s)"
    remedy = ' Impute them, or pass missing="drop" to drop those rows.' if include_remedy else ""
    return f"There are missing values in {details}.{remedy}"


def check_no_missing_values(missing_counts: Mapping[str, int]) -> None:
    if missing_counts:
        raise DataError(describe_missing(missing_counts, include_remedy=True))


def check_no_infinite_columns(names: Array) -> None:
    if len(names):
        raise DataError(
            f"There are infinite values in {format_values(names)}. "
            "Correct them or remove those rows."
        )
