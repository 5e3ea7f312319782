"""Blocks of rows whose X is one array: of NumPy, or of SciPy in CSR form."""

from functools import cached_property

import numpy as np
import scipy.sparse

from pplglm.core.types import Array, Operand
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.matrices import create_sparse_view, is_very_sparse
from pplglm.design.rows import Rows
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.linalg.factorization import Factorization

_MIN_CENTRED_FRACTION = 0.1
"""Of a sum of squares. If centring leaves less, subtracting it from the sums would lose a digit."""


class ArrayBlock(RowBlock):
    """The products that the two libraries write alike."""

    def __init__(self, rows: Rows, centring: Centring) -> None:
        super().__init__(rows, centring)
        self.X, self.centre = self._prepare_matrix(rows.X)

    def _prepare_matrix(self, X: Operand) -> tuple[Operand, Array]:
        """Return X in float64, and the centre that products must still subtract."""
        if self.centring.has_large_means:
            return X - self.centre, np.zeros_like(self.centre)
        return X.astype(float, copy=False), self.centre

    def multiply_vector(self, coef: Array) -> Array:
        slopes = coef[self.first_slope :]
        product = self.X @ slopes
        if self.first_slope:
            product += coef[0] - self.centre @ slopes
        return product

    def multiply_batch(self, coefs: Array) -> Array:
        slopes = coefs[:, self.first_slope :]
        product = np.asarray(self.X @ slopes.T).T
        return (
            product + coefs[:, :1] - (slopes @ self.centre)[:, None]
            if self.first_slope
            else product
        )

    def multiply_transpose(self, values: Array) -> Array:
        product = self._multiply_uncentred_transpose(values)
        if not self.first_slope:
            return product
        total = values.sum()
        return np.concatenate([[total], product - total * self.centre])

    def multiply_transpose_batch(self, vectors: Array) -> Array:
        product = np.asarray(vectors @ self.X)
        if not self.first_slope:
            return product
        totals = vectors @ np.ones((len(self.y), 1))
        return np.hstack([totals, product - totals * self.centre])

    def _multiply_uncentred_transpose(self, values: Array) -> Array:
        return np.asarray(values @ self.X)

    def compute_row_variances(self, factorization: Factorization) -> Array:
        (factor, diagonal), first = factorization.split_factor(), self.first_slope
        shift = factor[0] - self.centre @ factor[first:] if first else 0
        spans = self._split_for_cache()
        parts = [sum_row_squares(self.X[span] @ factor[first:] + shift) for span in spans]
        variances = np.concatenate([np.empty(0), *parts])
        if isinstance(diagonal, np.ndarray):  # expanded, so that a sparse X stays sparse
            shifts = self.centre * diagonal[first:]
            variances += (self.X * self.X) @ diagonal[first:] - 2 * (self.X @ shifts)
            variances += self.centre @ shifts + diagonal[:first].sum()
        return variances


class DenseBlock(ArrayBlock):
    def compute_gram_diagonal(self, weights: Array) -> Array:
        return np.asarray(weights @ self.to_dense() ** 2)

    def count_nonfinite(self) -> Array:
        X = self.rows.X[:]
        return np.array([(X != X).sum(axis=0), (abs(X) == np.inf).sum(axis=0)])

    def _densify_rows(self, span: slice) -> Array:
        return self.X[span]


class SparseBlock(ArrayBlock):
    def _prepare_matrix(self, X: Operand) -> tuple[Operand, Array]:
        return X, self.centre

    @cached_property
    def _transposed(self) -> Operand:
        """SciPy takes as long to create this view as to multiply by 20,000 entries."""
        return self.X.T

    def _multiply_uncentred_transpose(self, values: Array) -> Array:
        return self._transposed @ values

    def compute_gram(self, weights: Array | None, last_column: Array | None = None) -> Array:
        if not is_very_sparse(self.X):
            return super().compute_gram(weights, last_column)
        parts = [np.ones((len(self.y), self.first_slope)), self.X]
        parts += [] if last_column is None else [last_column[:, None]]
        A = scipy.sparse.hstack([scipy.sparse.csr_array(part) for part in parts], format="csr")
        weighted = A if weights is None else scipy.sparse.diags_array(weights) @ A
        gram = (A.T @ weighted).toarray()
        if not self.centre.any():
            return gram
        centre = np.concatenate([[0], self.centre, [] if last_column is None else [0]])
        squares, shift = gram.diagonal().copy(), np.outer(gram[0] - gram[0, 0] * centre / 2, centre)
        gram -= shift + shift.T
        if (gram.diagonal() < _MIN_CENTRED_FRACTION * squares).any():
            return super().compute_gram(weights, last_column)
        return gram

    def compute_gram_diagonal(self, weights: Array) -> Array:
        X, weight_sum = self.X, weights.sum()

        def sum_columns(entries: Array) -> Array:
            return weights @ scipy.sparse.csr_array((entries, X.indices, X.indptr), X.shape)

        if not self.centre.any():
            squares = sum_columns(X.data**2)
        else:
            squares = sum_columns((X.data - self.centre[X.indices]) ** 2)
            zero_weights = weight_sum - sum_columns(np.ones(X.nnz))
            squares += np.where(zero_weights > 1e-10 * weight_sum, zero_weights, 0) * self.centre**2
        return np.concatenate([[weight_sum] * self.first_slope, squares])

    def count_nonfinite(self) -> Array:
        X = self.X
        masks = np.isnan(X.data), np.isinf(X.data)
        return np.array([np.bincount(X.indices[mask], minlength=X.shape[1]) for mask in masks])

    def _densify_rows(self, span: slice) -> Array:
        return create_sparse_view(self.X, span).toarray()
