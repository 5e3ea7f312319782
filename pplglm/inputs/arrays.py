"""Read the ``(X, y)`` form: NumPy, JAX and SciPy arrays, and numeric tables."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.devices import Compilable, is_on_device, use_devices
from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array, Operand
from pplglm.data.columns import (
    Labels,
    convert_narrow_floats,
    convert_to_numbers,
    is_missing,
    read_column,
)
from pplglm.data.levels import Levels
from pplglm.data.observations import (
    Observations,
    RowArguments,
    collect_unused_units,
    get_source_columns,
    read_row_arguments,
    select_row_arguments,
    select_rows,
)
from pplglm.data.table import Table, check_same_rows, is_table
from pplglm.data.totals import check_no_total_row
from pplglm.design.design import NewRows
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.matrices import (
    MAX_COPIED_SIZE,
    ColumnGroup,
    ColumnStack,
    Matrix,
    NumericColumns,
    create_row_subset,
    is_small,
    stack_columns,
)
from pplglm.inputs.device_arrays import read_device_observations

_TOTAL_CHECK_COLUMNS = 5


@dataclass(frozen=True)
class ArrayReader:
    """Reads ``(X, y)``. It is also the ``Encoder``, since the columns need no encoding."""

    intercept: bool
    terms: tuple[str, ...]
    has_column_names: bool
    """Whether ``X`` has column names. If not, they are generated: x0, x1 and so on."""
    scans_missing: bool
    """Whether to scan ``X`` for missing values even if no other argument has any."""
    formula_columns: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def from_predictors(
        cls, X: Table | Matrix, row_arguments: RowArguments, intercept: bool, scans_missing: bool
    ) -> "ArrayReader":
        if isinstance(X, Table):
            excluded = {name for arg in row_arguments.values() for name in get_source_columns(arg)}
            names = tuple(name for name in X.names if name not in excluded)
        else:
            names = _generate_column_names(X.shape[1])
        if intercept and isinstance(X, Table) and "Intercept" in names:
            raise DataError("X has a column named 'Intercept'. Drop it, or pass intercept=False.")
        terms = ("Intercept",) * intercept + names
        return cls(intercept, terms, isinstance(X, Table), scans_missing)

    def add_formulas(self, formulas: Mapping[str, str]) -> "ArrayReader":
        """Read the right sides of ``parameters=``, which may only add columns of X."""
        if not formulas:
            return self
        from pplglm.formulas.syntax import parse_formula  # formulaic is slow to import

        indices: dict[tuple[str, ...], int] = {(name,): j for j, name in enumerate(self.columns, 1)}
        indices[()], formula_columns = 0, {}
        for name, rhs in formulas.items():
            syntax = parse_formula(f"`{name} parameter` ~ {rhs}", self.columns)
            if syntax.groups or not indices.keys() >= set(syntax.terms):
                raise DataError(
                    f"With (X, y), parameters[{name!r}] may only add columns of X, which are "
                    f"{format_values(self.columns)}; got {rhs!r}. For more, fit by formula."
                )
            formula_columns[name] = np.array(sorted(map(indices.__getitem__, syntax.terms)), int)
        return replace(self, formula_columns=formula_columns)

    def bind_predictors(self, predictors: Sequence[tuple[str, str]]) -> Self:
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return self.terms[self.intercept :]

    variables = columns
    groupings = smooths = fixed_factors = ()

    @cached_property
    def term_slices(self) -> dict[str, slice]:
        return {name: slice(j, j + 1) for j, name in enumerate(self.columns, self.intercept)}

    def read_observations(
        self, data: tuple[Any, Any], row_arguments: RowArguments
    ) -> Observations[Matrix]:
        predictors, response = convert_predictors(data[0]), data[1]
        table = predictors if isinstance(predictors, Table) else None
        X = self._convert_to_matrix(predictors)
        if isinstance(X, DeviceMatrix) and (
            observations := read_device_observations(X, response, row_arguments, self.scans_missing)
        ):
            return observations
        y_name = get_response_name(response)
        y = read_column(response, y_name)
        table_index = table and table.labelled_index
        index = _find_first_index([table_index, response, *row_arguments.values()])
        check_same_rows(response, y_name, X.shape[0], index)
        argument_columns = read_row_arguments(row_arguments, table, X.shape[0], index)

        is_y_missing = is_missing(y)
        missing_masks = {y_name: is_y_missing}
        if self.scans_missing or any(is_missing(c).any() for c in (y, *argument_columns.values())):
            for j, mask in _compute_missing_masks(X).items():
                missing_masks[self.columns[j]] = mask | missing_masks.get(self.columns[j], False)

        def compute_blank_mask(row_indices: Array) -> Array:
            rows = create_row_subset(X, row_indices)[:]
            is_x_blank = _count_missing(rows, axis=1) == X.shape[1]
            return is_y_missing[row_indices] & is_x_blank

        selection = select_rows(missing_masks, argument_columns, compute_blank_mask)
        if not isinstance(y, Labels) and y.dtype != bool:
            get_columns = partial(_get_first_columns, X, y)
            check_no_total_row(y, get_columns, None, index, selection.kept_indices)
        if selection.kept_indices is not None:
            X = create_row_subset(X, selection.kept_indices)
            index = selection.take_rows(pd.RangeIndex(len(y)) if index is None else index)
        elif isinstance(X, np.ndarray) and is_small(X):
            X = np.array(X, float, order="F")
        elif scipy.sparse.issparse(X) and is_small(X):
            X = X.copy()  # type: ignore[attr-defined]
        return Observations(
            X,
            selection.take_rows(y),
            y_name,
            select_row_arguments(argument_columns, selection),
            index,
            selection,
            unused_units=collect_unused_units(argument_columns, selection),
        )

    def collect_levels(self, predictors: Matrix) -> dict[str, Levels]:
        return {}

    def create_encoder(
        self, levels: dict[str, Levels], sample: Observations[Matrix]
    ) -> "ArrayReader":
        return self

    def encode_matrix(self, predictors: Matrix, row_count: int) -> Matrix:
        return predictors

    def encode_membership(self, predictors: Matrix, row_count: int) -> None:
        return None

    def find_containing_terms(self, term: str) -> list[str]:
        return []

    def is_numeric_term(self, term: str) -> bool:
        return True

    def find_terms_of_column(self, column: str) -> list[str]:
        return []

    def read_new_rows(self, data: Any, unseen: str = "raise") -> NewRows:
        predictors = convert_predictors(data, is_vector_a_row=len(self.columns) != 1)
        if isinstance(predictors, Table):
            index = predictors.index
            names = (
                self.columns if self.has_column_names else self._match_generated_names(predictors)
            )
            X = _convert_table_to_matrix(predictors, names)
        else:
            X, index = predictors, pd.RangeIndex(predictors.shape[0])
        if X.shape[1] != len(self.columns):
            raise DataError(
                f"The new data has {X.shape[1]:,} column(s), but the fit has "
                f"{len(self.columns):,}: {format_values(self.columns)}. Give one value for each."
            )
        return NewRows(X, None, index)

    def _match_generated_names(self, table: Table) -> tuple[str, ...]:
        """Return the columns of ``table`` that correspond to the generated names x0, x1, etc."""
        if not all(name in table for name in self.columns):
            return table.names
        if tuple(name for name in table.names if re.fullmatch(r"x\d+", name)) != self.columns:
            raise DataError(
                f"The fit was on an array, so {format_values(self.columns)} are only positions, "
                f"but the new data has {format_values(table.names)}. Pass an array in the order "
                "of the fit, as with .to_numpy()."
            )
        return self.columns

    def _convert_to_matrix(self, X: Table | Matrix) -> Matrix:
        return _convert_table_to_matrix(X, self.columns) if isinstance(X, Table) else X


def get_response_name(y: object) -> str:
    name = y.name if isinstance(y, pd.Series) else None
    return "y" if name is None else str(name)


def convert_predictors(X: Any, is_vector_a_row: bool = False) -> Table | Matrix:
    """Return a ``Table`` or a two-dimensional numeric array, as a view of ``X`` if possible."""
    if isinstance(X, Table | ColumnStack | DeviceMatrix):
        return X
    if isinstance(X, pd.Series):
        X = X.to_frame("x0" if X.name is None else X.name)
    if is_table(X) or nw.dependencies.is_polars_lazyframe(X):
        return Table(X)
    if scipy.sparse.issparse(X):
        X = X.reshape((1, -1) if is_vector_a_row else (-1, 1)) if X.ndim == 1 else X
        _check_real_matrix(X)
        X = scipy.sparse.csr_array(X).astype(float, copy=False)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X
    if is_on_device(X) and X.size:
        if X.ndim == 1:
            with use_devices():  # an array that is not committed to its device would leave it
                X = jax.device_put(X, X.sharding)
                X = X[None] if is_vector_a_row else X[:, None]
        _check_real_matrix(X)
        return DeviceMatrix.from_array(X)
    try:
        X = np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else np.asarray(X)
    except ValueError:
        raise DataError("The rows of X differ in length. Give a rectangular array.") from None
    X = convert_narrow_floats(X)
    if X.dtype.names:
        return Table(pd.DataFrame(X))
    if X.ndim == 1:
        X = X[None] if is_vector_a_row else X[:, None]
    _check_real_matrix(X)
    if X.dtype.kind in "fiub":
        return X
    columns = pd.DataFrame(X, columns=_generate_column_names(X.shape[1]))
    return _convert_table_to_matrix(Table(columns), columns.columns)


def _check_real_matrix(X: Array | jax.Array | scipy.sparse.sparray) -> None:
    if X.ndim != 2 or X.dtype.kind == "c":
        raise DataError(
            "X must be a formula, a table, or a two-dimensional array of real numbers; "
            f"got shape {X.shape} of dtype {X.dtype}."
        )


def _convert_table_to_matrix(table: Table, names: Sequence[str]) -> Matrix:
    frame = table.select_columns(names)
    if frame.size and all(isinstance(dtype, np.dtype) for dtype in set(frame.dtypes)):
        # pandas returns a view, rather than a copy, only if all the columns share one array.
        first_row, first_column = frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy()
        is_numeric = first_row.dtype.kind in "fiub"
        if is_numeric and (is_small(frame) or np.shares_memory(first_row, first_column[:1])):
            return frame.to_numpy()
    remedy = ". For categories, use a formula, which creates dummy variables"
    column_groups: list[ColumnGroup] = [
        NumericColumns(convert_to_numbers(read_column(column, name), name, remedy)[:, None])
        for name, (_, column) in zip(names, frame.items())
    ]
    return stack_columns(column_groups, len(frame))


def _get_first_columns(X: Matrix, y: Array) -> list[Array]:
    """Return ``y`` and enough columns of ``X`` to detect a row of totals."""
    if isinstance(X, ColumnStack):
        return [y, *stack_columns(list(X.column_groups[:_TOTAL_CHECK_COLUMNS]), len(y))[:].T]
    if isinstance(X, DeviceMatrix):
        return [y, *X.copy_columns(np.arange(X.shape[1])[:_TOTAL_CHECK_COLUMNS]).T]
    array: Operand = X
    columns = array[:, :_TOTAL_CHECK_COLUMNS]
    return [y, *np.asarray(columns.toarray() if scipy.sparse.issparse(X) else columns, float).T]


def _find_first_index(candidates: Iterable[object]) -> pd.Index | None:
    for candidate in candidates:
        if isinstance(candidate, pd.Index | pd.Series | pd.DataFrame):
            return candidate if isinstance(candidate, pd.Index) else candidate.index
    return None


def _compute_missing_masks(X: Matrix) -> dict[int, Array]:
    """Return the row mask of each column that has missing values, by column index."""
    if isinstance(X, DeviceMatrix):
        indices = np.flatnonzero(Compilable(_find_incomplete_columns).call_on_device(X.array))
        return {int(j): np.isnan(X.copy_columns(j[None])[:, 0]) for j in indices}
    missing_masks: dict[int, Array] = {}
    row_count, column_count = X.shape
    block_size = row_count if scipy.sparse.issparse(X) else MAX_COPIED_SIZE // (column_count + 1)
    block_size = max(block_size, 1)
    for start in range(0, row_count, block_size):
        block = X[start : start + block_size]
        with np.errstate(all="ignore"):
            if not np.isnan(block.sum()):  # much faster than counting
                continue
        for j in np.flatnonzero(_count_missing(block, axis=0)):
            mask = missing_masks.setdefault(int(j), np.zeros(row_count, bool))
            mask[start : start + block.shape[0]] = _count_missing(block[:, [j]], axis=1)
    return missing_masks


def _find_incomplete_columns(X: jax.Array) -> jax.Array:
    return (X != X).any(axis=0)


def _count_missing(block: Operand, axis: int) -> Array:
    return np.asarray((block != block).sum(axis=axis))


@lru_cache(16)
def _generate_column_names(count: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(count))
