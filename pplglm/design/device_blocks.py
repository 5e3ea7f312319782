"""Blocks of rows whose X is on a device: inside a compiled pass, or seen from the host."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.types import Array, Operand
from pplglm.design.array_blocks import DenseBlock
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.rows import Rows
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.linalg.factorization import DenseFactorization, Factorization

_MAX_STORED_PRODUCTS = 8


class DeviceBlock(RowBlock):
    """Its arrays are tracers. XLA fuses the conversion and centring of X into each product."""

    xp: ModuleType = jnp

    def multiply_vector(self, coef: Array) -> Array:
        product = (self._centre_rows() * coef[self.first_slope :]).sum(axis=1)
        return product + coef[0] if self.first_slope else product

    def multiply_transpose(self, values: Array) -> Array:
        product = (self._centre_rows() * values[:, None]).sum(axis=0)
        return self.xp.append(values.sum(), product) if self.first_slope else product

    def multiply_batch(self, coefs: Array) -> Array:
        return coefs @ self.to_dense().T

    def multiply_transpose_batch(self, vectors: Array) -> Array:
        return vectors @ self.to_dense()

    def compute_gram(self, weights: Array | None, last_column: Array | None = None) -> Array:
        A = self.to_dense(weights, last_column)
        return A.T @ A

    def compute_gram_diagonal(self, weights: Array) -> Array:
        return (self.to_dense() ** 2 * weights[:, None]).sum(axis=0)

    def compute_row_variances(self, factorization: Factorization) -> Array:
        return sum_row_squares(self.to_dense() @ factorization.to_dense())

    def count_nonfinite(self) -> Array:
        X, counts = self.rows.X[:], self.rows.counts
        is_present = True if counts is None else counts[:, None] > 0
        return self.xp.array([(test(X) & is_present).sum(0) for test in (jnp.isnan, jnp.isinf)])

    def select_nonzero(self, values: Array) -> tuple[Self, Array]:
        return self, values  # compiled code has fixed shapes

    def to_dense(self, weights: Array | None = None, last_column: Array | None = None) -> Array:
        parts = [self.xp.ones((len(self.y), self.first_slope)), self._centre_rows()]
        A = self.xp.hstack(parts if last_column is None else [*parts, last_column[:, None]])
        return A if weights is None else A * self.xp.sqrt(weights)[:, None]

    def _centre_rows(self) -> Array:
        return self._densify_rows(slice(None)) - self.centre

    def _densify_rows(self, span: slice) -> Array:
        return self.rows.X[span].astype(float)


@dataclass(frozen=True)
class DeviceSpan:
    """Adjacent rows of a ``DeviceMatrix``. The spans of one pass share its products."""

    matrix: DeviceMatrix
    span: slice = field(default_factory=lambda: slice(None))
    products: dict[Hashable, Array] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def shape(self) -> tuple[int, int]:
        return len(range(self.matrix.row_count)[self.span]), self.matrix.shape[1]

    def __getitem__(self, rows: slice | Array) -> Array:
        return self.matrix[self.span][rows]

    def compute_product(
        self, multiply: Callable[[RowBlock, Array], Array], operand: Array, centring: Centring
    ) -> Array | None:
        """Return these rows of a product with all the rows; ``None`` if too many are stored."""
        key = multiply, operand.tobytes(), centring.centre.tobytes(), centring.has_intercept
        with self.lock:
            if key not in self.products:
                if len(self.products) == _MAX_STORED_PRODUCTS:
                    return None
                function = Compilable(_multiply_chunk, operand, centring, multiply=multiply)
                self.products[key] = self.matrix.map_rows(function)
        return self.products[key][self.span].copy()


class RemoteBlock(RowBlock):
    """For a pass on the host. Only products that give values by row are taken on the device."""

    def multiply_vector(self, coef: Array) -> Array:
        return self._multiply(_multiply_vector, coef)

    def multiply_batch(self, coefs: Array) -> Array:
        return self._multiply(_multiply_batch, coefs).T

    def compute_row_variances(self, factorization: Factorization) -> Array:
        if not isinstance(factorization, DenseFactorization):
            return self._host_block.compute_row_variances(factorization)
        return self._multiply(_compute_row_variances, factorization.factor)

    def multiply_transpose(self, values: Array) -> Array:
        return self._host_block.multiply_transpose(values)

    def multiply_transpose_batch(self, vectors: Array) -> Array:
        return self._host_block.multiply_transpose_batch(vectors)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        return self._host_block.compute_gram_diagonal(weights)

    def count_nonfinite(self) -> Array:
        return self._host_block.count_nonfinite()

    def select_rows(self, indices: Array) -> RowBlock:
        return self._host_block.select_rows(indices)

    def _densify_rows(self, span: slice) -> Array:
        return self.rows.X[span]

    def _multiply(self, multiply: Callable[[RowBlock, Array], Array], operand: Array) -> Array:
        assert isinstance(self.rows.X, DeviceSpan)
        product = self.rows.X.compute_product(multiply, operand, self.centring)
        return multiply(self._host_block, operand) if product is None else product

    @cached_property
    def _host_block(self) -> DenseBlock:
        return DenseBlock(self.rows[:], self.centring)


def _multiply_chunk(
    operand: Array,
    centring: Centring,
    X: Operand,
    *,
    multiply: Callable[[RowBlock, Array], Operand],
) -> jax.Array:
    return multiply(DeviceBlock(Rows(X, np.empty(len(X))), centring), operand)


def _multiply_vector(block: RowBlock, coef: Array) -> Array:
    return block.multiply_vector(coef)


def _multiply_batch(block: RowBlock, coefs: Array) -> Array:
    return block.multiply_batch(coefs).T


def _compute_row_variances(block: RowBlock, factor: Array) -> Array:
    return block.compute_row_variances(DenseFactorization(factor))
