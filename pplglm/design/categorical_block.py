"""Products for factors stored as codes: ``A @ coef`` gathers, and ``A.T @ v`` sums by level."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse

from pplglm.core.types import Array
from pplglm.design.array_blocks import DenseBlock
from pplglm.design.blocks import CACHE_SIZE, RowBlock
from pplglm.design.categorical_matrix import CategoricalMatrix, CodedFactor, assemble_csr
from pplglm.design.centring import Centring
from pplglm.design.rows import Rows
from pplglm.linalg.arrowhead import ArrowheadMatrix
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.linalg.factorization import Factorization

_MIN_CHUNK_ROW_COUNT = 512


class CategoricalBlock(RowBlock):
    """A block whose X is a ``CategoricalMatrix``. Only its numeric columns are centred.

    A level with no column has the index -1, which selects a padding element that is discarded.
    """

    def __init__(self, rows: Rows, centring: Centring) -> None:
        assert isinstance(rows.X, CategoricalMatrix)
        X = rows.X if isinstance(rows.X.numeric, np.ndarray) else rows.X[:]
        super().__init__(rows, centring)
        self.X, self.factors = X, X.factors
        self.coef_count = self.first_slope + X.shape[1]
        numeric_centring = replace(centring, centre=centring.centre[X.numeric_indices])
        self.numeric_block = DenseBlock(Rows(X.numeric, rows.y), numeric_centring)
        self.numeric_coef_indices = np.append(
            np.arange(self.first_slope), X.numeric_indices + self.first_slope
        )

    def multiply_vector(self, coef: Array) -> Array:
        product = self.numeric_block.multiply_vector(coef[self.numeric_coef_indices])
        padded_coef = np.append(coef, 0)
        for factor, codes in zip(self.factors, self._codes):
            level_coef = padded_coef[self._compute_coef_indices(factor)]
            product += factor.multiply_values(level_coef.take(codes))
        return product

    def multiply_transpose(self, values: Array) -> Array:
        product = np.zeros(self.coef_count + 1)
        product[self.numeric_coef_indices] = self.numeric_block.multiply_transpose(values)
        for k, factor in enumerate(self.factors):
            level_sums = self._sum_by_level(k, factor.multiply_values(values))
            product[self._compute_coef_indices(factor)] = level_sums
        return product[:-1]

    def compute_gram_diagonal(self, weights: Array) -> Array:
        diagonal = np.zeros(self.coef_count + 1)
        diagonal[self.numeric_coef_indices] = self.numeric_block.compute_gram_diagonal(weights)
        for k, factor in enumerate(self.factors):
            diagonal[self._compute_coef_indices(factor)] = self._sum_level_squares(k, weights)
        return diagonal[:-1]

    def to_operand(self) -> scipy.sparse.csr_array:
        numeric, indices = self.numeric_block.to_dense(), self.numeric_coef_indices
        return assemble_csr(numeric, indices, self.factors, self.first_slope, self.coef_count)

    def compute_gram(self, weights: Array | None, last_column: Array | None = None) -> Array:
        output_indices = np.append(np.arange(self.coef_count + (last_column is not None)), -1)
        numeric = self._assemble_numeric(last_column)
        return self._assemble_gram(numeric, weights, output_indices, range(len(self.factors)))

    def compute_arrowhead_gram(self, weights: Array | None) -> ArrowheadMatrix:
        """Return ``compute_gram(weights)``, storing the largest factor's block as a diagonal."""
        coef_indices = self._compute_coef_indices(self.factors[0])
        levels = np.flatnonzero(coef_indices >= 0)
        is_dense = np.ones(self.coef_count, bool)
        is_dense[coef_indices[levels]] = False
        output_indices = np.append(np.where(is_dense, is_dense.cumsum() - 1, -1), -1)
        numeric, other_factors = self._assemble_numeric(None), range(1, len(self.factors))
        border = np.empty((len(coef_indices), is_dense.sum() + 1))
        for columns, product in self._iterate_cross_products(0, numeric, weights, other_factors):
            border[:, output_indices[columns]] = product
        diagonal = self._sum_level_squares(0, weights)
        dense_block = self._assemble_gram(numeric, weights, output_indices, other_factors)
        return ArrowheadMatrix(
            coef_indices[levels], diagonal[levels], border[levels, :-1], dense_block
        )

    def compute_row_variances(self, factorization: Factorization) -> Array:
        dense_factor, diagonal = factorization.split_factor()
        A = self.to_operand()
        chunk_size = max(CACHE_SIZE // (dense_factor.shape[1] + 1), _MIN_CHUNK_ROW_COUNT)
        chunks = [
            sum_row_squares(A[start : start + chunk_size] @ dense_factor)
            for start in range(0, A.shape[0], chunk_size)
        ]
        variances = np.concatenate([np.empty(0), *chunks])
        return variances + A * A @ diagonal if np.ndim(diagonal) else variances

    def count_nonfinite(self) -> Array:
        counts = np.zeros((2, self.X.shape[1]), int)
        counts[:, self.X.numeric_indices] = self.numeric_block.count_nonfinite()
        return counts

    def _densify_rows(self, span: slice) -> Array:
        return self.X[span].toarray()

    @cached_property
    def _codes(self) -> list[Array]:
        return [factor.codes.astype(np.intp) for factor in self.factors]

    def _compute_coef_indices(self, factor: CodedFactor) -> Array:
        """Return the index of each level's coefficient, or -1 if it has none."""
        return factor.columns + self.first_slope * (factor.columns >= 0)

    def _sum_by_level(self, k: int, values: Array | None) -> Array:
        """Sum ``values`` over the rows of each level of factor ``k``. ``None`` means all ones."""
        return np.bincount(self._codes[k], values, len(self.factors[k].columns))

    def _sum_level_squares(self, k: int, weights: Array | None) -> Array:
        """Return the diagonal of factor ``k``'s block of the Gram matrix, by level."""
        factor = self.factors[k]
        squares = factor.multiply_values(factor.multiply_values(weights))
        return self._sum_by_level(k, squares).astype(float, copy=False)

    def _assemble_numeric(self, last_column: Array | None) -> Array:
        """Return the intercept, the numeric columns and any ``last_column``, in C order."""
        return np.ascontiguousarray(self.numeric_block.to_dense(None, last_column))

    def _compute_numeric_indices(self, numeric: Array) -> Array:
        """Return the index in A of each column of ``numeric``, including any last column."""
        appended_count = numeric.shape[1] - len(self.numeric_coef_indices)
        return np.append(self.numeric_coef_indices, np.arange(appended_count) + self.coef_count)

    def _assemble_gram(
        self, numeric: Array, weights: Array | None, output_indices: Array, factor_indices: range
    ) -> Array:
        """Return the Gram matrix of ``numeric`` and the factors in ``factor_indices``.

        ``output_indices`` maps each column of A to its row in the result.
        """
        gram = np.empty((output_indices.max() + 2,) * 2)
        numeric_rows = output_indices[self._compute_numeric_indices(numeric)]
        weighted = numeric if weights is None else numeric * weights[:, None]
        gram[np.ix_(numeric_rows, numeric_rows)] = numeric.T @ weighted
        for k in factor_indices:
            factor_rows = output_indices[self._compute_coef_indices(self.factors[k])]
            gram[np.ix_(factor_rows, factor_rows)] = np.diag(self._sum_level_squares(k, weights))
            preceding = range(factor_indices.start, k)
            for columns, product in self._iterate_cross_products(k, numeric, weights, preceding):
                gram[np.ix_(factor_rows, output_indices[columns])] = product
                gram[np.ix_(output_indices[columns], factor_rows)] = product.T
        return gram[:-1, :-1]

    def _iterate_cross_products(
        self, k: int, numeric: Array, weights: Array | None, other_factors: range
    ) -> Iterator[tuple[Array, Array]]:
        """Yield factor ``k``'s weighted products with ``numeric`` and each of ``other_factors``.

        Each item is the indices of the product's columns in A, and the product, by level.
        """
        codes, level_count = self._codes[k], len(self.factors[k].columns)
        entries = self.factors[k].multiply_values(weights)
        data = np.ones(len(codes)) if entries is None else entries
        level_matrix = scipy.sparse.csc_array(
            (data, codes, np.arange(len(codes) + 1)), (level_count, len(codes))
        )
        yield self._compute_numeric_indices(numeric), level_matrix @ numeric
        for j in other_factors:
            other = self.factors[j]
            other_count = len(other.columns)
            pair_codes = codes * other_count + self._codes[j]
            sums = np.bincount(
                pair_codes, other.multiply_values(entries), level_count * other_count
            )
            yield self._compute_coef_indices(other), sums.reshape(level_count, other_count)
