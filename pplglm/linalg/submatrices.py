"""Factorize principal submatrices of a symmetric matrix."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from pplglm.core.types import Array
from pplglm.linalg.factorization import Factorization


@dataclass(frozen=True)
class SubmatrixFactorization(Factorization):
    """The parameters outside ``mask`` are held fixed."""

    mask: Array
    lower: Array
    """The submatrix's Cholesky factor. Solving with it costs far less than inverting it."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.mask), len(self.lower)

    def multiply_factor(self, z: Array) -> Array:
        product = np.zeros((len(self.mask), *z.shape[1:]))
        if z.size:
            product[self.mask] = lapack.dtrtrs(self.lower, z, lower=True, trans=1)[0]
        return product

    def multiply_factor_transpose(self, values: Array) -> Array:
        values = values.compress(self.mask, -1)
        return lapack.dtrtrs(self.lower, values.T, lower=True)[0].T if values.size else values

    def to_dense(self) -> Array:
        factor = np.zeros(self.shape)
        if factor.size:
            factor[self.mask] = lapack.dtrtri(self.lower, lower=True)[0].T
        return factor


class SubmatrixFactorizer:
    """Caches the most recent factorization."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self._last = SubmatrixFactorization(np.zeros(len(matrix), bool), np.empty((0, 0)))

    def factorize_submatrix(self, mask: Array) -> SubmatrixFactorization:
        """Raise ``LinAlgError`` unless the submatrix is positive definite."""
        if (mask != self._last.mask).any():
            submatrix = self.matrix.compress(mask, 0).compress(mask, 1)
            lower, info = lapack.dpotrf(submatrix.T, lower=True, overwrite_a=True)
            if info:
                raise np.linalg.LinAlgError
            self._last = SubmatrixFactorization(mask, lower)
        return self._last
