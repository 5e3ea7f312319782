"""Evaluate several expressions on the same rows, for both fitting and prediction."""

from collections.abc import Iterable

import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.columns import Column, is_missing, read_column
from pplglm.data.observations import RowSelection
from pplglm.data.table import check_same_rows
from pplglm.formulas.expressions import (
    Categorical,
    Expression,
    Value,
    count_invalid_rows,
    parse_columns,
)

PRECOMPUTE_REMEDY = "Compute it as a column first"
PRECOMPUTE_OR_TRANSFORM_REMEDY = f"{PRECOMPUTE_REMEDY}, or use center(), scale(), poly() or bs()"


def list_source_columns(expressions: Iterable[Expression]) -> list[str]:
    """List the data columns that ``expressions`` read, in order of first use."""
    return list(dict.fromkeys(name for expression in expressions for name in expression.columns))


def compute_missing_masks(
    expressions: Iterable[Expression], parsed: dict[str, Column]
) -> dict[str, Array]:
    """Return a missing-value mask for each column that an expression reads without imputation."""
    required = {
        name
        for expression in expressions
        for name in expression.columns
        if name not in expression.imputed_columns
    }
    return {name: is_missing(column) for name, column in parsed.items() if name in required}


def apply_selection(
    series: dict[str, pd.Series], parsed: dict[str, Column], selection: RowSelection
) -> tuple[dict[str, pd.Series], dict[str, Column]]:
    """Restrict ``series`` and ``parsed`` to the rows in ``selection``."""
    if selection.kept_indices is None:
        return series, parsed
    series = {name: values.iloc[selection.kept_indices] for name, values in series.items()}
    # Parse again: without its missing values, a column may have an integer dtype.
    return series, parse_columns(series)


def evaluate_expressions(
    expressions: Iterable[Expression],
    series: dict[str, pd.Series],
    parsed: dict[str, Column],
    index: pd.Index,
    freq_weights: Array | None = None,
) -> dict[str, Value]:
    """Return each expression's value by name. Raise if any row's is missing or infinite."""
    values = {}
    for expression in expressions:
        value = expression.evaluate_rows(series, parsed, index, freq_weights)
        check_same_rows(value[0], expression.name, len(index), None)
        if invalid_count := count_invalid_rows(value):
            raise DataError(
                f"The term {expression.name!r} is infinite or undefined in {invalid_count:,} "
                f"row(s) of {len(index):,}. Correct or remove those rows; or make the term a "
                'column with NaN in them, which a fit skips with missing="drop".'
            )
        values[expression.name] = value
    return values


def convert_to_column(value: Value, name: str) -> Column:
    return value.labels if isinstance(value, Categorical) else read_column(value.values, name)
