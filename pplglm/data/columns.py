"""Convert a column of any supported storage type to numbers or to categorical labels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data import text

MAX_EXACT_INTEGER = 2**53
"""Above this magnitude, float64 cannot represent every integer."""


@dataclass(frozen=True)
class Labels:
    """A categorical column: ``levels[codes[i]]``, with code -1 for a missing value."""

    codes: Array
    levels: tuple[Hashable, ...]
    is_declared: bool
    """Whether the user declared the column categorical, with ``levels`` in this order."""
    is_ordered: bool = False
    """Whether the user declared that order to be a ranking."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Array | slice) -> "Labels":
        return Labels(self.codes[rows], self.levels, self.is_declared, self.is_ordered)

    @property
    def is_numeric(self) -> bool:
        """Whether the levels are numbers, stored as labels only because floats would round them."""
        return not self.is_declared and all(isinstance(level, Real) for level in self.levels)

    def to_array(self) -> Array:
        return np.fromiter((*self.levels, None), object)[self.codes]


Column = Array | Labels


def read_column(values: Any, name: str) -> Column:
    """Convert numbers to an array of their NumPy dtype, with NaN for missing values.

    Other values become ``Labels``, as do integers that float64 would round, which may be ids.
    """
    values = _convert_to_vector(values, name)
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        return np.asarray(values)
    if dtype.kind == "c":
        raise DataError(
            f"{name!r} must be real, but has dtype {dtype}. Use their real or imaginary part."
        )
    series = convert_to_series(pd.Series(values, copy=False))
    if isinstance(series.dtype, pd.CategoricalDtype):
        labels = _create_labels(series.array.codes, series.dtype.categories.tolist(), True)
        return replace(labels, is_ordered=bool(series.dtype.ordered))
    if dtype.kind in "fiub":
        if not series.hasnans:
            return series.to_numpy(getattr(dtype, "numpy_dtype", float))
        numbers = series.to_numpy(float, na_value=np.nan)
        if dtype.kind == "f" or not (abs(numbers) >= MAX_EXACT_INTEGER).any():
            return numbers
    try:
        codes, unique_values = series.array.factorize()
    except TypeError as error:
        raise DataError(f"{name!r} must have one number or label in each row: {error}.") from None
    levels = unique_values.tolist()
    if all(isinstance(level, Real | Decimal | np.bool_) for level in levels):
        levels = [_convert_to_builtin_number(x) for x in levels]
        numbers = np.array(levels + [np.nan] * bool((codes < 0).any()))
        if numbers.dtype.kind in "iu" or not any(
            type(x) is int and abs(x) > MAX_EXACT_INTEGER for x in levels
        ):
            return numbers[codes]
    return _create_labels(codes, levels, is_declared=False)


def _convert_to_builtin_number(number: object) -> object:
    if isinstance(number, Decimal):
        return int(number) if MAX_EXACT_INTEGER < abs(number) < 2**128 else float(number)
    return int(number) if isinstance(number, np.integer) else number


def _create_labels(codes: Array, levels: Sequence[Hashable], is_declared: bool) -> Labels:
    """Create ``Labels``, treating empty and whitespace-only strings as missing values."""
    blank_codes = [code for code, x in enumerate(levels) if isinstance(x, str) and not x.strip()]
    if blank_codes:
        codes = np.where(np.isin(codes, blank_codes), -1, codes)
    return Labels(codes, tuple(levels), is_declared)


def is_missing(column: Column) -> Array:
    return column.codes < 0 if isinstance(column, Labels) else np.isnan(column)


def convert_to_labels(column: Column) -> Labels:
    if isinstance(column, Labels):
        return column
    if isinstance(column, jax.Array):  # with no size, unique() would copy a mask to the host
        size = 1 + int(jnp.count_nonzero(jnp.diff(jnp.sort(column))))
        levels = np.asarray(jnp.unique(column, size=size))
        codes = jnp.searchsorted(levels, column)
    else:
        codes, levels = pd.factorize(column)
    check_ids_not_rounded(levels)
    return Labels(codes, tuple(levels.tolist()), is_declared=False)


def check_ids_not_rounded(ids: Array) -> None:
    """Raise if float ``ids`` are so few ulps apart that rounding has probably merged some."""
    if ids.dtype.kind != "f" or not (is_inexact := np.spacing(abs(ids)) > 1).any():
        return
    large_ids = np.unique(ids[is_inexact])
    if (np.diff(large_ids) < 100 * np.spacing(abs(large_ids[1:]))).any():
        raise DataError(
            f"Ids such as {large_ids[0]:.0f} are stored as floats ({ids.dtype}), which cannot "
            "represent them exactly. Read them again as integers or text, as with read_csv's "
            'dtype="Int64".'
        )


def convert_to_numbers(column: Column, name: str, remedy: str = "") -> Array:
    """Return ``column`` as a numeric array, or raise with ``remedy`` appended to the message."""
    if not isinstance(column, Labels):
        return column
    if column.is_numeric:
        return np.array([*column.levels, np.nan], float)[column.codes]
    if all(map(text.is_nonnumeric_text, column.levels)):
        example = {level: score for score, level in enumerate(column.levels[:3])}
        raise DataError(
            f"{name!r} must be numeric, but has the labels {format_values(column.levels, 6)}. "
            f"Map each label to a number, as in column.map({example}){remedy}."
        )
    issue = text.create_numeric_text_issue(name, column.levels)
    raise DataError(f"{name!r} must be numeric, but {issue.evidence}. {issue.remedy}{remedy}.")


def check_no_infinite_values(values: Array, name: str) -> None:
    if count := np.isinf(values).sum():
        raise DataError(
            f"{name!r} has {count:,} infinite value(s). Correct them or remove those rows."
        )


def _convert_to_vector(
    values: Any, name: str
) -> Array | pd.Series | pd.Index | pd.api.extensions.ExtensionArray:
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        return values.iloc[:, 0]
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return values
    if isinstance(values, list | tuple):
        values = np.array(values, dtype=object)
    elif np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.astype(object))
    elif not isinstance(values, np.ndarray):
        native = nw.from_native(values, pass_through=True)
        if isinstance(native, nw.DataFrame) and native.shape[1] == 1:
            values = native[:, 0]
        if isinstance(values := convert_to_series(values), pd.Series):
            return values
    values = convert_narrow_floats(np.asarray(values))
    if values.ndim == 2 and values.shape[1] == 1:
        return values[:, 0]
    if values.ndim != 1:
        raise DataError(f"{name!r} must be one column of values; its shape is {values.shape}.")
    return values


def convert_narrow_floats[Values](values: Values) -> Values | Array | jax.Array:
    """Convert bfloat16 and other ``ml_dtypes``, which NumPy treats as non-numeric, to float32."""
    if not isinstance(values, np.ndarray | jax.Array):
        return values
    is_narrow = values.dtype.type.__module__.startswith("ml_dtypes")
    return values.astype(np.float32) if is_narrow else values


def convert_to_series(values: Any) -> Any:
    """Convert a Polars or Arrow column to pandas losslessly. Return other values unchanged."""
    if isinstance(values, pd.Series):
        if not isinstance(values.dtype, pd.ArrowDtype) or not _is_unsupported_dtype(values.dtype):
            return values
        return convert_to_series(values.array.__arrow_array__()).set_axis(values.index)
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(values, arrow.Array):
        values = arrow.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return values
    dtype = series.dtype
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128, nw.Unknown):
        return pd.Series(series.to_list(), dtype=object)
    if dtype.is_integer() and series.null_count():
        integers, missing_mask = series.fill_null(0).to_numpy(), series.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(integers, missing_mask))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:  # NumPy would drop the time zone
        utc_times = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(utc_times).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype not in (nw.Enum, nw.Categorical):
        return pd.Series(series.to_numpy(), copy=False)
    if series.implementation.is_pyarrow():
        return _normalize_categories(series.to_native().to_pandas())
    order = dtype.categories if isinstance(dtype, nw.Enum) else None
    labels = series.cast(nw.String).to_numpy()
    return _normalize_categories(
        pd.Series(pd.Categorical(labels, order, ordered=order is not None))
    )


def _is_unsupported_dtype(dtype: pd.ArrowDtype) -> bool:
    """Return whether ``dtype`` is a dictionary or view type, which pandas cannot process."""
    return dtype.name.startswith("dictionary") or "_view" in dtype.name


def _normalize_categories(series: pd.Series) -> pd.Series:
    """Discard the arbitrary storage order of an unordered Polars or Arrow categorical."""
    if series.cat.ordered:
        return series
    levels = series.cat.categories.tolist()
    if all(map(text.is_nonnumeric_text, levels)):
        return series.astype(series.cat.categories.dtype)
    # Numeric levels remain categorical.
    return series.cat.reorder_categories(list(text.sort_levels(levels)))
