"""A matrix that stores factors as codes, so that its memory is linear in rows plus levels."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from pplglm.core.types import Array
from pplglm.design.matrices import (
    ColumnGroup,
    DummyColumns,
    InteractionColumns,
    Matrix,
    RowIndex,
    is_small,
    stack_columns,
)

_MIN_CODED_COLUMN_COUNT = 6
"""A sum by level costs about as much as a product with this many dense columns."""


@dataclass(frozen=True)
class CodedFactor:
    """A set of columns with at most one nonzero entry in each row."""

    codes: Array
    """Each row's level."""
    columns: Array
    """Each level's column index, or -1 if it has no column."""
    values: Array | None = None
    """Each row's entry, or ``None`` if all the entries are one."""

    def __getitem__(self, rows: RowIndex) -> "CodedFactor":
        values = None if self.values is None else self.values[rows].astype(float)
        return CodedFactor(self.codes[rows], self.columns, values)

    def multiply_values(self, vector: Array | None) -> Array | None:
        """Return ``vector * values``, where ``None`` means all ones."""
        if vector is None or self.values is None:
            return self.values if vector is None else vector
        return vector * self.values


@dataclass(frozen=True)
class CategoricalMatrix:
    numeric: Matrix
    numeric_indices: Array
    """The index in this matrix of each column of ``numeric``."""
    factors: tuple[CodedFactor, ...]
    """Sorted by decreasing number of columns."""
    shape: tuple[int, int]

    def __getitem__(self, rows: RowIndex) -> "CategoricalMatrix":
        numeric = self.numeric[rows]
        factors = tuple(factor[rows] for factor in self.factors)
        shape = len(numeric), self.shape[1]
        return CategoricalMatrix(numeric, self.numeric_indices, factors, shape)

    # These two have SciPy's names, so that callers accept either kind of matrix.
    def tocsr(self) -> scipy.sparse.csr_array:
        return assemble_csr(self.numeric[:], self.numeric_indices, self.factors, 0, self.shape[1])

    def toarray(self) -> Array:
        return self.tocsr().toarray()


def assemble_csr(
    numeric: Array,
    numeric_indices: Array,
    factors: tuple[CodedFactor, ...],
    factor_offset: int,
    column_count: int,
) -> scipy.sparse.csr_array:
    """Combine ``numeric`` and ``factors``, adding ``factor_offset`` to the factors' columns.

    A level with no column is stored as an explicit zero.
    """
    row_count, numeric_count = numeric.shape
    data = np.empty((row_count, numeric_count + len(factors)))
    indices = np.empty(data.shape, np.int32)
    data[:, :numeric_count] = numeric
    indices[:, :numeric_count] = numeric_indices
    for k, factor in enumerate(factors, numeric_count):
        columns = factor.columns[factor.codes]
        data[:, k] = factor.multiply_values(columns >= 0)
        indices[:, k] = np.maximum(columns + factor_offset, 0)
    indptr = np.arange(row_count + 1) * data.shape[1]
    shape = row_count, column_count
    return scipy.sparse.csr_array((data.ravel(), indices.ravel(), indptr), shape)


def stack_categorical(column_groups: list[ColumnGroup], row_count: int) -> Matrix:
    """Concatenate ``column_groups``, storing a group as codes if that makes products faster."""
    dense_groups: list[ColumnGroup] = []
    dense_indices: list[int] = []
    factors: list[CodedFactor] = []
    start = 0
    for group in column_groups:
        is_coded = group.width >= _MIN_CODED_COLUMN_COUNT * _count_row_entries(group)
        group_factors = _convert_to_factors(group, row_count) if is_coded else []
        for factor in group_factors:
            columns = np.where(factor.columns < 0, -1, factor.columns + start)
            factors.append(replace(factor, columns=columns))
        if not group_factors:
            dense_groups.append(group)
            dense_indices += range(start, start + group.width)
        start += group.width
    if not factors:
        return stack_columns(column_groups, row_count)
    factors.sort(key=lambda factor: -np.count_nonzero(factor.columns >= 0))
    numeric, shape = stack_columns(dense_groups, row_count), (row_count, start)
    matrix = CategoricalMatrix(numeric, np.array(dense_indices, int), tuple(factors), shape)
    return matrix[:] if is_small(matrix) else matrix


def _count_row_entries(group: ColumnGroup) -> int:
    """Return the maximum number of nonzero entries in one row of ``group``."""
    if isinstance(group, InteractionColumns):
        return _count_row_entries(group.left) * _count_row_entries(group.right)
    return 1 if isinstance(group, DummyColumns) else group.width


def _convert_to_factors(group: ColumnGroup, row_count: int) -> list[CodedFactor]:
    if isinstance(group, DummyColumns):
        columns = np.arange(group.width)
        if group.baseline is not None:
            columns = np.insert(columns, group.baseline, -1)
        return [CodedFactor(group.codes, columns)]
    if isinstance(group, InteractionColumns):
        return [
            _multiply_factors(left, right, group.left.width)
            for right in _convert_to_factors(group.right, row_count)
            for left in _convert_to_factors(group.left, row_count)
        ]
    values = stack_columns([group], row_count)[:]
    codes = np.zeros(row_count, np.int8)  # each column is a factor with a single level
    return [CodedFactor(codes, np.array([j]), values[:, j]) for j in range(group.width)]


def _multiply_factors(left: CodedFactor, right: CodedFactor, stride: int) -> CodedFactor:
    """Return the interaction of two factors. ``stride`` is the width of the left column group."""
    has_column = np.outer(right.columns >= 0, left.columns >= 0)
    columns = np.where(has_column, left.columns + stride * right.columns[:, None], -1).ravel()
    codes = left.codes + len(left.columns) * right.codes.astype(np.int32)
    return CodedFactor(codes, columns, left.multiply_values(right.values))
