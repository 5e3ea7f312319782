"""Matrix products accurate to about 28 digits, using only float64 BLAS.

Each operand is split into slices with so few significant bits that their products sum exactly
(the Ozaki scheme). Results are stored as unevaluated sums of two doubles.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.devices import get_namespace
from pplglm.core.types import Array

_CHUNK_ROW_COUNT = 2048


class DoubleDouble(NamedTuple):
    """The number ``high + low``, where ``low`` is the rounding error of ``high``."""

    high: Array
    low: Array

    def add(self, other: "DoubleDouble | Array") -> "DoubleDouble":
        high, low = other if isinstance(other, DoubleDouble) else (other, 0.0)
        total = _add_exactly(self.high, high)
        return _add_exactly(total.high, total.low + (self.low + low))

    def multiply_transpose(self, left: Array) -> "DoubleDouble":
        """Return ``left.T @ self``."""
        return compute_product(left, self.high).add(left.T @ self.low)

    def equilibrate(self) -> tuple[Array, "DoubleDouble"]:
        """Return power-of-two scales, and this Gram matrix scaled to a diagonal near one."""
        scale = _round_up_to_power_of_two(np.sqrt(np.abs(self.high.diagonal())))
        scales = np.outer(scale, scale)
        return scale, DoubleDouble(self.high / scales, self.low / scales)

    def change_basis(self, basis: Array) -> Array:
        """Return ``basis.T @ self @ basis``, rounded, for a symmetric ``self``."""
        left_product = self.multiply_transpose(basis)
        return DoubleDouble(left_product.high.T, left_product.low.T).multiply_transpose(basis).high


def compute_product(left: Array, right: Array) -> DoubleDouble:
    """Return ``left.T @ right``. Errors are relative to the largest entry of each column."""
    if isinstance(left, jax.Array):
        return _sum_traced_chunks(_compute_chunk_product, left, right)
    return _compute_chunk_product(left, right)


def compute_gram(matrix: Array) -> DoubleDouble:
    """Return ``matrix.T @ matrix``, at half the cost of ``compute_product``."""
    if isinstance(matrix, jax.Array):
        return _sum_traced_chunks(_compute_chunk_gram, matrix)
    zero = np.zeros((matrix.shape[1],) * 2)
    chunks = (matrix[k : k + _CHUNK_ROW_COUNT] for k in range(0, len(matrix), _CHUNK_ROW_COUNT))
    return reduce(DoubleDouble.add, map(_compute_chunk_gram, chunks), DoubleDouble(zero, zero))


def _compute_chunk_product(left: Array, right: Array) -> DoubleDouble:
    a1, a2, a3 = _split_significands(left)
    b1, b2, b3 = _split_significands(right)
    remainder = a1.T @ b3 + a3.T @ b1 + (a2 + a3).T @ (b2 + b3)
    return _add_exactly(a1.T @ b1, a1.T @ b2).add(a2.T @ b1).add(remainder)


def _compute_chunk_gram(matrix: Array) -> DoubleDouble:
    a1, a2, a3 = _split_significands(matrix)
    exact_cross, small_cross, tail = a1.T @ a2, a1.T @ a3, a2 + a3
    total = _add_exactly(a1.T @ a1, exact_cross).add(exact_cross.T)
    return total.add(small_cross + small_cross.T + tail.T @ tail)


def _sum_traced_chunks(multiply: Callable[..., DoubleDouble], *matrices: Array) -> DoubleDouble:
    """Multiply all the chunks in one batch, which keeps a GPU busy."""

    def split_rows(matrix: Array) -> jax.Array:
        padded = jnp.pad(matrix, ((0, -len(matrix) % _CHUNK_ROW_COUNT), (0, 0)))
        return padded.reshape(-1, _CHUNK_ROW_COUNT, matrix.shape[1])

    # Without the barrier, each slice might see the entries rounded by another fused operation.
    parts = jax.vmap(multiply)(*jax.lax.optimization_barrier([*map(split_rows, matrices)]))
    zero = jax.tree.map(lambda part: jnp.zeros(part.shape[1:]), parts)
    return jax.lax.scan(lambda total, part: (total.add(part), None), zero, parts)[0]


def _round_up_to_power_of_two(values: Array) -> Array:
    """Return the next larger powers of two, by which scaling is exact."""
    xp = get_namespace(values)
    return xp.ldexp(1.0, xp.frexp(values)[1])


def _add_exactly(a: Array, b: Array) -> DoubleDouble:
    """Return ``a + b`` and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_virtual = total - a
    return DoubleDouble(total, (a - (total - b_virtual)) + (b - b_virtual))


def _split_significands(matrix: Array) -> tuple[Array, Array, Array]:
    """Return three slices that sum to ``matrix``, from the most significant bits down."""
    bit_count = (53 - len(matrix).bit_length()) // 2
    column_scales = _round_up_to_power_of_two(abs(matrix).max(axis=0))
    # Adding and subtracting this constant rounds each column to its leading `bit_count` bits.
    rounding_constant = column_scales * 1.5 * 2.0 ** (52 - bit_count)
    first = (matrix + rounding_constant) - rounding_constant
    remainder = matrix - first
    rounding_constant = rounding_constant * 2.0**-bit_count
    second = (remainder + rounding_constant) - rounding_constant
    return first, second, remainder - second
