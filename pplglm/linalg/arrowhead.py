"""A symmetric matrix with one large diagonal block, and its factorization.

Eliminating that block leaves a small matrix to factorize: its Schur complement.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.factorization import DenseFactorization, Factorization


@dataclass(frozen=True)
class ArrowheadMatrix:
    block_indices: Array
    """The rows and columns of the diagonal block."""
    diagonal_block: Array
    """That block's diagonal."""
    border: Array
    """The entries between the diagonal block and the dense block."""
    dense_block: Array

    ndim = 2
    __array_ufunc__ = None  # so that NumPy defers sums and products to this class

    def __len__(self) -> int:
        return len(self.block_indices) + len(self.dense_block)

    @cached_property
    def dense_indices(self) -> Array:
        return np.delete(np.arange(len(self)), self.block_indices)

    def __add__(self, other: "ArrowheadMatrix | Array") -> Self:
        """Add another arrowhead matrix, or a diagonal given as a vector."""
        if isinstance(other, ArrowheadMatrix):
            diagonal, border, dense = other.diagonal_block, other.border, other.dense_block
            border = self.border + border
        else:
            other = np.broadcast_to(other, len(self))
            diagonal, dense = other[self.block_indices], np.diag(other[self.dense_indices])
            border = self.border
        return type(self)(
            self.block_indices, self.diagonal_block + diagonal, border, self.dense_block + dense
        )

    def __mul__(self, multiplier: float) -> Self:
        blocks = self.diagonal_block, self.border, self.dense_block
        return type(self)(self.block_indices, *(multiplier * block for block in blocks))

    __radd__, __rmul__ = __add__, __mul__

    def diagonal(self) -> Array:
        """Named as NumPy's method is, so that callers accept either kind of matrix."""
        diagonal = np.empty(len(self))
        diagonal[self.block_indices] = self.diagonal_block
        diagonal[self.dense_indices] = self.dense_block.diagonal()
        return diagonal

    @cached_property
    def level_means(self) -> Array:
        """For each level of a factor, the weighted means of the other columns."""
        return self.border / np.where(self.diagonal_block > 0, self.diagonal_block, 1.0)[:, None]

    def compute_schur_complement(self) -> Array:
        return self.dense_block - self.border.T @ self.level_means

    def create_factorization(self, schur_factor: Array) -> "ArrowheadFactorization":
        """Complete ``schur_factor``, a factor of the inverse of the Schur complement."""
        dense = np.empty((len(self), len(self.dense_block)))
        dense[self.block_indices] = self.level_means @ -schur_factor
        dense[self.dense_indices] = schur_factor
        sds = self.diagonal_block.clip(1e-290) ** -0.5
        return ArrowheadFactorization(self.block_indices, sds, dense)


@dataclass(frozen=True)
class ArrowheadFactorization(Factorization):
    """L has a column for each of ``block_indices``, with one entry, and then ``dense_columns``."""

    block_indices: Array
    block_sds: Array
    dense_columns: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense_columns), len(self.dense_columns)

    def multiply_factor(self, z: Array) -> Array:
        block_size = len(self.block_sds)
        product = self.dense_columns @ z[block_size:]
        product[self.block_indices] += (self.block_sds * z[:block_size].T).T
        return product

    def multiply_factor_transpose(self, values: Array) -> Array:
        block_part = values[..., self.block_indices] * self.block_sds
        return np.concatenate([block_part, values @ self.dense_columns], axis=-1)

    def compute_logdet(self) -> float | Array:
        schur = DenseFactorization(np.delete(self.dense_columns, self.block_indices, axis=0))
        return schur.compute_logdet() - 2 * np.log(self.block_sds).sum()

    def to_dense(self) -> Array:
        factor, block_size = np.zeros(self.shape), len(self.block_sds)
        factor[self.block_indices, np.arange(block_size)] = self.block_sds
        factor[:, block_size:] = self.dense_columns
        return factor

    def split_factor(self) -> tuple[Array, Array]:
        variances = np.zeros(len(self.dense_columns))
        variances[self.block_indices] = self.block_sds**2
        return self.dense_columns, variances

    def scale_factor(self, multiplier: float) -> Self:
        sds, dense = multiplier * self.block_sds, multiplier * self.dense_columns
        return replace(self, block_sds=sds, dense_columns=dense)
