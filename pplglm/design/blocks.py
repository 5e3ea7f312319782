"""A block of rows, and the few products that every pass is made of.

Products are taken in working coordinates, where the design matrix is ``[1, X - centre]``.
That keeps columns with large means from costing digits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType

import numpy as np
import scipy.sparse

from pplglm.core.types import Array, Operand
from pplglm.design.centring import Centring
from pplglm.design.rows import Rows
from pplglm.design.threads import scratch
from pplglm.linalg.factorization import Factorization

CACHE_SIZE = 2**18
"""This many numbers stay in a core's cache."""

_MIN_BLAS_ROW_COUNT = 4096
"""BLAS needs so many rows to reach its speed."""


class MatrixBlock(ABC):
    """A matrix A, known only by the products that a linear predictor ``A @ coef`` needs."""

    @abstractmethod
    def multiply_vector(self, coef: Array) -> Array:
        """Return ``A @ coef``, as a new array."""

    @abstractmethod
    def multiply_transpose(self, values: Array) -> Array:
        """Return ``A.T @ values``."""

    @abstractmethod
    def compute_gram(self, weights: Array) -> Array:
        """Return the stored entries of ``A.T @ diag(weights) @ A``."""

    def multiply_batch(self, coefs: Array) -> Array:
        """Return ``coefs @ A.T``, for a few vectors, one in each row."""
        return np.array([self.multiply_vector(coef) for coef in coefs])

    def multiply_transpose_batch(self, vectors: Array) -> Array:
        """Return ``vectors @ A``, for a few vectors, one in each row."""
        return np.array([self.multiply_transpose(vector) for vector in vectors])


class RowBlock(MatrixBlock):
    """Adjacent rows of the design matrix ``A = [1, X - centre]``, with their response."""

    xp: ModuleType = np
    """The library of its vectors: ``jax.numpy`` in a compiled pass."""

    def __init__(self, rows: Rows, centring: Centring) -> None:
        self.rows, self.centring = rows, centring
        self.y, self.effective_weights = rows.y, rows.effective_weights
        self.centre = centring.centre
        self.first_slope = int(centring.has_intercept)

    @property
    def is_traced(self) -> bool:
        """If so, no branch may depend on the values in the rows."""
        return self.xp is not np

    @abstractmethod
    def compute_gram_diagonal(self, weights: Array) -> Array:
        """Return the diagonal of ``A.T @ diag(weights) @ A``."""

    @abstractmethod
    def compute_row_variances(self, factorization: Factorization) -> Array:
        """Return the diagonal of ``A @ inv(H) @ A.T``, where ``factorization`` is that of H."""

    @abstractmethod
    def count_nonfinite(self) -> Array:
        """Count each column's missing values (in the first row) and infinite ones (the second)."""

    @abstractmethod
    def _densify_rows(self, span: slice) -> Array:
        """Return those rows of X as a dense array."""

    def compute_row_gradients(self, values: Array) -> Operand:
        """Convert each row's derivative in eta to its gradient in the coefficients."""
        return scale_rows(self.to_operand(), values)

    def select_rows(self, indices: Array) -> "RowBlock":
        return type(self)(self.rows[indices], self.centring)

    def select_nonzero(self, values: Array) -> tuple["RowBlock", Array]:
        """Return a block with at least the rows where ``values`` is nonzero, and its values."""
        indices = np.flatnonzero(values)
        return self.select_rows(indices), values[indices]

    def apply_weights(self, values: Array) -> Array:
        return values if self.effective_weights is None else values * self.effective_weights

    def compute_target(self) -> Array:
        """Return the response less the offset and ``response_level``: what ``A @ coef`` fits."""
        y = self.y if self.rows.offset is None else self.y - self.rows.offset
        return y - self.centring.response_level

    def compute_eta(self, coef: Array) -> Array:
        """Return each row's linear predictor, offset included."""
        eta = self.multiply_vector(coef)
        if self.is_traced or self.centring.response_level:
            eta += self.centring.response_level
        return eta if self.rows.offset is None else eta + self.rows.offset

    def compute_gram(self, weights: Array | None, last_column: Array | None = None) -> Array:
        """Return ``A.T @ diag(weights) @ A``, with any ``last_column`` appended to A."""
        gram = 0
        for span in self._split_for_cache():
            parts = (None if vector is None else vector[span] for vector in (weights, last_column))
            X = self._densify_rows(span)
            A = self._assemble_matrix(X, *parts, allocate=scratch.allocate_array)
            gram = gram + A.T @ A
        return np.asarray(gram)

    def to_dense(self, weights: Array | None = None, last_column: Array | None = None) -> Array:
        """Return A, with any ``last_column`` appended, times the square roots of ``weights``."""
        return self._assemble_matrix(self._densify_rows(slice(None)), weights, last_column)

    def to_operand(self) -> Operand:
        """Return A in the form that is cheapest to multiply by."""
        return self.to_dense()

    def _assemble_matrix(
        self,
        X: Array,
        weights: Array | None = None,
        last_column: Array | None = None,
        *,
        allocate: Callable[..., Array] = np.empty,
    ) -> Array:
        stop = self.first_slope + X.shape[1]
        order = "F" if X.strides[0] < X.strides[1] else "C"
        A = allocate((len(X), stop + (last_column is not None)), order=order)
        A[:, : self.first_slope] = 1
        np.subtract(X, self.centre, out=A[:, self.first_slope : stop])
        if last_column is not None:
            A[:, -1] = last_column
        if weights is not None:
            A *= np.sqrt(weights)[:, None]
        return A

    def _split_for_cache(self) -> list[slice]:
        row_count = max(CACHE_SIZE // (len(self.centre) + 8), _MIN_BLAS_ROW_COUNT)
        return [slice(start, start + row_count) for start in range(0, len(self.y), row_count)]


def scale_rows(matrix: Operand, scales: Array) -> Operand:
    if not scipy.sparse.issparse(matrix):
        return matrix * scales[:, None]
    data = matrix.data * scales.repeat(np.diff(matrix.indptr))
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
