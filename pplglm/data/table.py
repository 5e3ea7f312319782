"""Access the columns of a pandas, Polars, Arrow or dict table by name."""

import difflib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data.columns import MAX_EXACT_INTEGER, convert_narrow_floats, convert_to_series
from pplglm.data.text import suggest_csv_options


def is_table(data: object) -> bool:
    if data is None or isinstance(data, np.ndarray) or scipy.sparse.issparse(data):  # DOK is a dict
        return False
    is_frame = (
        isinstance(data, pd.DataFrame | Mapping) or _is_record_batch(data) or _is_records(data)
    )
    return is_frame or nw.dependencies.is_into_dataframe(data)


def _is_records(data: object) -> bool:
    if not isinstance(data, list | tuple):
        return False
    return len(data) > 0 and all(isinstance(row, Mapping) for row in data)


def _is_record_batch(data: object) -> bool:
    arrow = nw.dependencies.get_pyarrow()
    return arrow is not None and isinstance(data, arrow.RecordBatch)


class Table:
    """Converts each column on access. Column names are always strings."""

    def __init__(self, data: Any) -> None:
        if not is_table(data):
            remedy = " Call .collect() on it first." if hasattr(data, "collect") else ""
            raise DataError(
                "Expected a table with named columns (a pandas, Polars, Arrow or Dask table, or "
                f"a dict); got {type(data).__name__}.{remedy}"
            )
        if _is_records(data):
            names = dict.fromkeys(name for row in data for name in row)
            data = {name: [row.get(name) for row in data] for name in names}
        if isinstance(data, Mapping):
            data = _convert_dict_to_frame(data)
        elif _is_record_batch(data):
            data = nw.dependencies.get_pyarrow().table(data)
        if isinstance(data, pd.DataFrame):
            self.frame, self.index = data, data.index
            self._keys = data.columns.tolist()
        else:
            self.frame = nw.from_native(data, eager_only=True)
            self.index = pd.RangeIndex(len(self.frame))
            self._keys = self.frame.columns
        self.names = tuple(map(str, self._keys))
        self._column_indices = {name: j for j, name in enumerate(self.names)}

    @property
    def labelled_index(self) -> pd.Index | None:
        """The index that other pandas arguments must match, or ``None`` for a non-pandas table."""
        return self.index if isinstance(self.frame, pd.DataFrame) else None

    def __contains__(self, name: str) -> bool:
        return name in self._column_indices

    def __getitem__(self, name: str) -> pd.Series:
        self.check_columns([name])
        return convert_to_series(self.frame[self._keys[self._column_indices[name]]])

    def check_columns(self, names: Iterable[str]) -> None:
        has_duplicates = len(self._column_indices) < len(self.names)
        for name in names:
            if name not in self:
                raise create_unknown_name_error("column", name, self.names)
            if has_duplicates and self.names.count(name) > 1:
                raise DataError(f"More than one column is named {name!r}. Rename or drop one.")

    def select_columns(self, names: Iterable[str]) -> pd.DataFrame:
        names = tuple(names)
        self.check_columns(names)
        if not isinstance(self.frame, pd.DataFrame):
            return pd.DataFrame({name: self[name] for name in names}, self.index, copy=False)
        if names == self.names:
            return self.frame
        return self.frame.iloc[:, [self._column_indices[name] for name in names]]

    def compute_blank_mask(self, row_indices: Array) -> Array:
        """Return a mask of the ``row_indices`` whose values are missing in every column."""
        frame = self.frame.iloc if isinstance(self.frame, pd.DataFrame) else self.frame
        is_blank = np.ones(len(row_indices), bool)
        for j in range(len(self.names)):
            if is_blank.any():
                column = convert_to_series(frame[:, j]).iloc[row_indices[is_blank]]
                missing_mask = column.isna().to_numpy(copy=True)
                if column.dtype.kind in "OU":
                    missing_mask |= [isinstance(x, str) and not x.strip() for x in column.tolist()]
                is_blank[is_blank] = missing_mask
        return is_blank


def create_unknown_name_error(
    kind: str, name: str, valid_names: Iterable[str], min_similarity: float = 0.5
) -> DataError:
    """Create the error for an unknown ``name``, suggesting the closest of ``valid_names``."""
    casefolded_names = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.casefold(), casefolded_names, 1, min_similarity)
    hint = f" Did you mean {casefolded_names[matches[0]]!r}?" if matches else ""
    hint = suggest_csv_options(casefolded_names.values()) or hint
    return DataError(f"There is no {kind} {name!r}.{hint} There are: {format_values(valid_names)}.")


def check_same_rows(values: Any, name: str, row_count: int, index: pd.Index | None) -> None:
    """Check the length of ``values`` and, since rows are paired by position, its pandas index."""
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise DataError(f"{name!r} must have one value for each row; got {values!r}.")
    if len(values) != row_count:
        raise DataError(
            f"{name!r} has {len(values):,} values, but the data has {row_count:,} rows. "
            "Give one value for each row."
        )
    has_index = index is not None and isinstance(values, pd.Series | pd.DataFrame)
    if has_index and not values.index.equals(index):
        raise DataError(
            f"The index of {name!r} differs from the data's, in its labels or their order. "
            "Align them with .loc[data.index], or pass .to_numpy() to pair them by position."
        )


def _convert_dict_to_frame(columns: Mapping[Hashable, Any]) -> pd.DataFrame:
    columns = {name: _convert_dict_column(values) for name, values in columns.items()}
    is_single_row = all(np.ndim(values) == 0 for values in columns.values())
    try:
        frame = pd.DataFrame([columns] if is_single_row else columns)
    except ValueError as error:
        raise DataError(f"The dict must have columns of equal length: {error}.") from None
    for name, values in columns.items():
        is_float_list = isinstance(values, list | tuple) and frame[name].dtype == float
        # A missing value makes pandas convert integer ids to floats, which may round them.
        if is_float_list and frame[name].abs().max() >= MAX_EXACT_INTEGER:
            frame[name] = np.array(values, object)
    return frame


def _convert_dict_column(values: Any) -> Any:
    """Convert a Polars or Arrow column to an array without an index, so pandas cannot align it."""
    if isinstance(values, pd.Series):
        return values
    return getattr(convert_to_series(values), "array", convert_narrow_floats(values))
