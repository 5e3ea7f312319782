"""Matrices of predictors. The lazy ones read the user's data without copying all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.sparse

from pplglm.core.types import Array, Operand
from pplglm.design.device_matrix import DeviceMatrix

MAX_COPIED_SIZE = 2**18
"""Data with up to this many elements is copied, so that later mutation cannot affect the fit."""

_MAX_SPARSE_PRODUCT_DENSITY = 0.06

type RowIndex = slice | Array


class Matrix(Protocol):
    """A NumPy or SciPy array, or a lazy matrix that computes the rows it is indexed by."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: RowIndex, /) -> Operand: ...


class ColumnGroup(Protocol):
    """Adjacent columns of a ``ColumnStack``."""

    @property
    def width(self) -> int: ...

    def write_rows(self, rows: RowIndex, out: Array) -> None: ...


@dataclass(frozen=True)
class NumericColumns:
    values: Array
    """Has shape ``(row_count, width)``."""

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def write_rows(self, rows: RowIndex, out: Array) -> None:
        out[...] = self.values[rows]


@dataclass(frozen=True)
class DummyColumns:
    """An indicator column for each level except ``baseline``."""

    codes: Array
    width: int
    baseline: int | None

    def write_rows(self, rows: RowIndex, out: Array) -> None:
        levels = np.arange(self.width + (self.baseline is not None), dtype=self.codes.dtype)
        levels = levels[levels != self.baseline]
        out.T[...] = levels[:, None] == self.codes[rows]


@dataclass(frozen=True)
class ContrastColumns:
    codes: Array
    coding: Array
    """The contrast matrix, with one row for each level."""

    @property
    def width(self) -> int:
        return self.coding.shape[1]

    def write_rows(self, rows: RowIndex, out: Array) -> None:
        out[...] = self.coding[self.codes[rows]]


@dataclass(frozen=True)
class InteractionColumns:
    """Every product of a column of ``left`` and one of ``right``; ``left`` varies fastest."""

    left: ColumnGroup
    right: ColumnGroup

    @property
    def width(self) -> int:
        return self.left.width * self.right.width

    def write_rows(self, rows: RowIndex, out: Array) -> None:
        left = _materialize_rows([self.left], rows, len(out))
        right = _materialize_rows([self.right], rows, len(out))
        step = self.left.width
        for k in range(self.right.width):
            np.multiply(left, right[:, k, None], out=out[:, k * step : (k + 1) * step])


@dataclass(frozen=True)
class ColumnStack:
    """A lazy horizontal concatenation of column groups, materialized when it is indexed."""

    column_groups: tuple[ColumnGroup, ...]
    shape: tuple[int, int]

    def __getitem__(self, rows: RowIndex) -> Array:
        row_count = len(range(self.shape[0])[rows] if isinstance(rows, slice) else rows)
        return _materialize_rows(self.column_groups, rows, row_count)


@dataclass(frozen=True)
class RowSubset:
    """A lazy ``matrix[row_indices]``."""

    matrix: Matrix
    row_indices: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_indices), self.matrix.shape[1]

    def __getitem__(self, rows: RowIndex) -> Operand:
        return self.matrix[self.row_indices[rows]]

    def __reduce__(self) -> tuple[Callable[[Array], Array], tuple[Array]]:
        """Pickle only the selected rows, so that the excluded ones are not disclosed."""
        return np.asarray, (self[:],)


def stack_columns(column_groups: list[ColumnGroup], row_count: int) -> Matrix:
    """Concatenate ``column_groups`` horizontally: lazily, unless the result is small."""
    shape = row_count, sum(group.width for group in column_groups)
    stack = ColumnStack(tuple(column_groups), shape)
    return stack[:] if is_small(stack) else stack


def create_row_subset(matrix: Matrix, row_indices: Array) -> Matrix:
    """Return ``matrix[row_indices]``: lazily, if it is large, dense and in host memory."""
    if isinstance(matrix, DeviceMatrix) and len(row_indices):
        return matrix.select_rows(row_indices)
    subset = RowSubset(matrix, row_indices)
    is_lazy = isinstance(matrix, np.ndarray | ColumnStack) and not is_small(subset)
    return subset if is_lazy else subset[:]


def is_small(matrix: Matrix) -> bool:
    return matrix.shape[0] * matrix.shape[1] <= MAX_COPIED_SIZE


def is_very_sparse(X: scipy.sparse.sparray) -> bool:
    """Whether SciPy multiplies X by its transpose faster than BLAS multiplies dense copies."""
    return X.nnz <= _MAX_SPARSE_PRODUCT_DENSITY * X.shape[0] * X.shape[1]


def _materialize_rows(
    column_groups: Sequence[ColumnGroup], rows: RowIndex, row_count: int
) -> Array:
    out = np.empty((row_count, sum(group.width for group in column_groups)), order="F")
    start = 0
    for group in column_groups:
        group.write_rows(rows, out[:, start : start + group.width])
        start += group.width
    return out


def create_sparse_view(X: scipy.sparse.csr_array, span: slice) -> scipy.sparse.csr_array:
    """Return ``X[span]`` without copying its entries."""
    start, stop, _ = span.indices(X.shape[0])
    indptr = X.indptr[start : stop + 1]
    # SciPy copies a slice of a much longer array, unless a memoryview is the slice's base.
    data, indices = (np.asarray(a[indptr[0] : indptr[-1]].data) for a in (X.data, X.indices))
    shape = len(indptr) - 1, X.shape[1]
    return scipy.sparse.csr_array((data, indices, indptr - indptr[0]), shape)
