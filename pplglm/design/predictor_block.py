"""A block of rows that have several linear predictors."""

from collections.abc import Iterable
from typing import Self

import jax
import numpy as np
import scipy.sparse

from pplglm.core.devices import assign_items
from pplglm.core.types import Array, Operand
from pplglm.design.array_blocks import DenseBlock
from pplglm.design.blocks import CACHE_SIZE, RowBlock, scale_rows
from pplglm.design.centring import Centring
from pplglm.design.threads import scratch
from pplglm.linalg.factorization import Factorization

_MAX_NARROW_SIZE, _MIN_TILE_ROW_COUNT = 64, 32


class PredictorBlock(RowBlock):
    """Its A has a row for each row and predictor, and is never formed in a pass.

    Eta has the shape (row, predictor), and each row's working weights are a matrix. A vector with
    one value for each row applies to all its predictors. The products are those of ``shared``.
    """

    def __init__(self, shared: RowBlock, centring: Centring) -> None:
        """``shared`` is the block of ``[1, X]``, with no centre."""
        assert centring.predictors
        super().__init__(shared.rows, centring)
        self.shared, self.layout, self.xp = shared, centring.predictors, shared.xp
        self._coef_entries = self.layout.coef_predictors, self.layout.coef_columns
        self._shape = len(self.layout.columns), 1 + shared.rows.X.shape[1]

    def multiply_vector(self, coef: Array) -> Array:
        coefs = assign_items(self.xp.zeros(self._shape), self._coef_entries, coef)
        return self.shared.multiply_batch(coefs).T

    def multiply_batch(self, coefs: Array) -> Array:
        if self.is_traced:
            return jax.vmap(self.multiply_vector)(coefs)
        return super().multiply_batch(coefs)

    def multiply_transpose_batch(self, vectors: Array) -> Array:
        if self.is_traced:
            return jax.vmap(self.multiply_transpose)(vectors)
        return super().multiply_transpose_batch(vectors)

    def multiply_transpose(self, values: Array) -> Array:
        if values.ndim == 1:
            return self.shared.multiply_transpose(values)[self.layout.coef_columns]
        return self.shared.multiply_transpose_batch(values.T)[self._coef_entries]

    def compute_target(self) -> Array:
        return self.y - self.compute_eta(np.zeros(len(self.layout.coef_columns)))[:, 0]

    def compute_eta(self, coef: Array) -> Array:
        """The response's level, and an offset with one value for each row, are the first's."""
        eta, offset = self.multiply_vector(coef), self.rows.offset
        first = eta[:, 0] + self.centring.response_level
        if offset is not None and offset.ndim > 1:
            return assign_items(eta, np.s_[:, 0], first) + offset
        return assign_items(eta, np.s_[:, 0], first if offset is None else first + offset)

    def compute_gram(self, weights: Array | None, last_column: Array | None = None) -> Array:
        """Any ``last_column`` belongs to the first predictor."""
        predictors, indices = self._list_entries(last_column)
        if weights is None or weights.ndim == 1:
            gram = self.shared.compute_gram(weights, last_column)[np.ix_(indices, indices)]
            return gram * (predictors[:, None] == predictors)
        if self.is_traced:
            return self._gather_traced_gram(weights)
        columns, slices = self.layout.columns, self.layout.coef_slices
        pairs, gram = np.triu_indices(len(columns)), np.empty((len(indices),) * 2)
        for k, m, part in zip(*pairs, self._compute_shared_grams(weights[:, *pairs].T)):
            part = part[np.ix_(columns[k], columns[m])]
            gram[slices[k], slices[m]], gram[slices[m], slices[k]] = part, part.T
        return gram

    def compute_gram_diagonal(self, weights: Array) -> Array:
        if weights.ndim == 1:
            return self.shared.compute_gram_diagonal(weights)[self.layout.coef_columns]
        diagonals = [self.shared.compute_gram_diagonal(w) for w in weights.diagonal(0, 1, 2).T]
        return self.xp.array(diagonals)[self._coef_entries]

    def compute_row_gradients(self, values: Array) -> Operand:
        A = self.shared.to_operand()
        parts = [scale_rows(A[:, columns], v) for columns, v in zip(self.layout.columns, values.T)]
        return (
            scipy.sparse.hstack(parts, "csr") if scipy.sparse.issparse(A) else self.xp.hstack(parts)
        )

    def compute_row_variances(self, factorization: Factorization) -> Array:
        """Return each row's covariance matrix of its predictors."""
        A, factor = self.shared.to_operand(), factorization.to_dense()
        pairs = zip(self.layout.columns, self.layout.coef_slices)
        whitened = self.xp.stack([A[:, columns] @ factor[span] for columns, span in pairs], axis=1)
        return whitened @ whitened.mT

    def count_nonfinite(self) -> Array:
        counts = self.xp.pad(self.shared.count_nonfinite(), ((0, 0), (1, 0)))
        return counts[:, self.layout.coef_columns[self.first_slope :]]

    def select_rows(self, indices: Array) -> Self:
        return type(self)(self.shared.select_rows(indices), self.centring)

    def to_dense(self, weights: Array | None = None, last_column: Array | None = None) -> Array:
        predictors, indices = self._list_entries(last_column)
        columns = self.shared.to_dense(weights, last_column)[:, None, indices]
        is_used = np.arange(self._shape[0])[:, None] == predictors
        return self.xp.where(is_used, columns, 0).reshape(-1, len(indices))

    def _list_entries(self, last_column: Array | None) -> tuple[Array, Array]:
        """Return the predictor of each column of A, and its index in the columns of ``shared``."""
        predictors, indices = self._coef_entries
        if last_column is None:
            return predictors, indices
        return np.append(predictors, 0), np.append(indices, -1)

    def _gather_traced_gram(self, weights: Array) -> Array:
        """A Python loop over the pairs of predictors would be compiled once for each pair."""
        (predictors, indices), A = self._coef_entries, self.shared.to_dense()
        pairs, pair_indices = np.triu_indices(self._shape[0]), np.empty(weights.shape[1:], int)
        pair_indices[pairs] = pair_indices[pairs[::-1]] = np.arange(len(pairs[0]))
        grams = jax.lax.map(lambda pair_weights: (A.T * pair_weights) @ A, weights[:, *pairs].T)
        entry_pairs = self.xp.asarray(pair_indices)[predictors[:, None], predictors]
        return grams[entry_pairs, indices[:, None], indices]

    def _compute_shared_grams(self, weights: Array) -> Iterable[Array]:
        """Return a Gram matrix of ``[1, X]`` for each row of ``weights``.

        BLAS is slow on a few columns, so there one product gives them all.
        """
        size, X = self._shape[1], self.rows.X
        if not isinstance(self.shared, DenseBlock) or size > _MAX_NARROW_SIZE:
            return map(self._compute_signed_gram, weights)
        grams = np.zeros((len(weights) * size, size))
        step = max(CACHE_SIZE // len(grams), _MIN_TILE_ROW_COUNT)
        for start in range(0, len(self.y), step):
            tile = X[start : start + step]
            A = np.ones((size, len(tile)))
            A[1:] = tile.T
            weighted = scratch.allocate_array((len(grams), len(tile)), "C")
            stack = weighted.reshape(len(weights), size, -1)
            np.multiply(weights[:, None, start : start + step], A, out=stack)
            grams += np.dot(weighted, A.T)
        return grams.reshape(-1, size, size)

    def _compute_signed_gram(self, weights: Array) -> Array:
        """A block's own Gram matrix takes the square roots of its weights."""
        gram = np.zeros((self._shape[1],) * 2)
        for sign in (1, -1):
            if (part := np.maximum(sign * weights, 0)).any():
                gram += sign * self.shared.compute_gram(part)
        return gram

    def _densify_rows(self, span: slice) -> Array:
        raise NotImplementedError
