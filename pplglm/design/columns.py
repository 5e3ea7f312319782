"""Create designs from subsets of another design's columns."""

from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np
import scipy.sparse

from pplglm.core.limits import MAX_FACTORIZATION_SIZE, check_array_size
from pplglm.core.types import Array, Operand
from pplglm.design.categorical_matrix import CategoricalMatrix
from pplglm.design.design import Design
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.matrices import Matrix, is_small
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource, RowSource


class ColumnSelector:
    """Caches X in a format that is fast to index by column, for repeated selections."""

    def __init__(self, design: Design) -> None:
        self.design = design

    def select_columns(self, coef_indices: Array) -> Design:
        """Return the design of ``coef_indices``, which are sorted and include any intercept."""
        design, first_slope = self.design, self.design.slopes.start
        column_indices = coef_indices[first_slope:] - first_slope
        centring = replace(design.centring, centre=design.centring.centre[column_indices])
        if centring.predictor_count > 1:
            assert centring.predictors
            predictors, column_indices = centring.predictors.select_coefficients(coef_indices)
            centring = replace(centring, predictors=predictors)
        else:
            centring = replace(centring, predictors=None)
        select_columns = partial(_select_columns, column_indices)
        source: RowSource
        is_tall = design.coef_count <= min(design.row_count, MAX_FACTORIZATION_SIZE)
        if not design.is_in_memory or (design.is_on_device and is_tall):
            source = design.source.transform_rows(select_columns, design.centring)
        else:
            source = MemorySource(select_columns(self._column_indexable_rows))
        return replace(
            design,
            source=source,
            terms=tuple(map(design.terms.__getitem__, coef_indices.tolist())),
            centring=centring,
            largest_factor_indices=None,
        )

    @cached_property
    def _column_indexable_rows(self) -> Rows:
        rows = self.design.get_rows_in_memory("Column selection")
        return replace(rows, X=_convert_for_column_indexing(rows.X))


def _convert_for_column_indexing(X: Matrix) -> Operand:
    """Return ``X`` in CSR format if it is sparse or coded, and otherwise dense.

    Selecting from CSR costs about one pass; converting to CSC costs tens.
    """
    if isinstance(X, CategoricalMatrix) or scipy.sparse.issparse(X):
        sparse_X: CategoricalMatrix | scipy.sparse.csr_array = X
        return sparse_X.tocsr()
    if isinstance(X, DeviceMatrix | jax.Array):
        return X
    if not isinstance(X, np.ndarray):
        remedy = "Remove incomplete and zero-weight rows, and pass X as an array."
        check_array_size("The design matrix", X.shape[0], X.shape[1], remedy)
    return X[:]


def _select_columns(column_indices: Array, rows: Rows) -> Rows:
    X = _convert_for_column_indexing(rows.X)
    if isinstance(X, DeviceMatrix):  # on the device, each number of columns would be compiled
        return replace(rows, X=X.copy_columns(column_indices))
    is_row_major = isinstance(X, np.ndarray) and X.flags.c_contiguous
    X = X.take(column_indices, axis=1) if is_row_major else X[:, column_indices]
    return replace(rows, X=X.toarray() if scipy.sparse.issparse(X) and is_small(X) else X)
