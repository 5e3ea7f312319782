"""The interface of a factorized Hessian, and its dense and diagonal forms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_r_factor, sum_row_squares


class Factorization(ABC):
    """A positive definite matrix H, stored as a factor L of its inverse: ``L @ L.T == inv(H)``.

    L need not be square or triangular. A parameter that is held fixed has a row of zeros.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The shape of L."""

    @abstractmethod
    def multiply_factor(self, z: Array) -> Array:
        """Return ``L @ z``."""

    @abstractmethod
    def multiply_factor_transpose(self, values: Array) -> Array:
        """Return ``values @ L``, which is ``L.T`` times each row."""

    @property
    def rank(self) -> int:
        """The number of parameters that are not held fixed."""
        return min(self.shape)

    def solve_system(self, rhs: Array) -> Array:
        """Return ``inv(H)`` times each row of ``rhs``."""
        return self.multiply_factor(self.multiply_factor_transpose(rhs).T).T

    def compute_logdet(self) -> float | Array:
        """Return ``log(det(H))``, over the parameters that are not held fixed."""
        factor = self.to_dense()
        factor = factor[factor.any(axis=1)]
        square = factor if len(factor) == factor.shape[1] else compute_r_factor(factor.T)
        return -2 * np.linalg.slogdet(square)[1]

    def to_dense(self) -> Array:
        """Return L."""
        return self.multiply_factor(np.eye(self.shape[1]))

    def split_factor(self) -> tuple[Array, Array | float]:
        """Return ``dense, diagonal``, with ``inv(H) == dense @ dense.T + diag(diagonal)``."""
        return self.to_dense(), 0.0

    def compute_variances(self) -> Array:
        """Return the diagonal of ``inv(H)``."""
        dense, diagonal = self.split_factor()
        return sum_row_squares(dense) + diagonal

    def scale_factor(self, multiplier: float) -> "Factorization":
        """Return the factorization whose factor is ``multiplier * L``."""
        return DenseFactorization(multiplier * self.to_dense())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseFactorization(Factorization):
    factor: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factor), self.factor.shape[1]

    def multiply_factor(self, z: Array) -> Array:
        return self.factor @ z

    def multiply_factor_transpose(self, values: Array) -> Array:
        return values @ self.factor

    def to_dense(self) -> Array:
        return self.factor


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiagonalFactorization(Factorization):
    diagonal: Array
    """The diagonal of H. ``compute_logdet`` also takes a batch of them, one in each row."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.diagonal.shape[-1], self.diagonal.shape[-1]

    def multiply_factor(self, z: Array) -> Array:
        return (self.sds * z.T).T

    def multiply_factor_transpose(self, values: Array) -> Array:
        return values * self.sds

    def compute_logdet(self) -> float | Array:
        return np.log(self.diagonal).sum(axis=-1)

    def split_factor(self) -> tuple[Array, Array]:
        return np.empty((len(self.diagonal), 0)), 1 / self.diagonal

    @cached_property
    def sds(self) -> Array:
        return self.diagonal**-0.5
