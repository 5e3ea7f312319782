"""The change of coordinates in which a gradient step of size 1 is Newton's step."""

from dataclasses import dataclass, field

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.factorization import DenseFactorization, Factorization

_EMPTY = np.empty((0, 0))


@dataclass(frozen=True)
class Preconditioner(Factorization):
    """Factorizes the Hessian of a whole point, in two blocks, since only the first is costly.

    The second block is for the auxiliary parameters, and the first for all that precede them.
    """

    factorization: Factorization
    """Of the first block; its factor is multiplied by ``scale``."""
    scale: float = 1.0
    auxiliary_factor: Array = field(default_factory=lambda: _EMPTY)
    """A factor of the inverse of the second block's Schur complement."""
    coupling: Array | None = None
    """The Hessian between the whitened first block and the auxiliary parameters."""

    @property
    def shape(self) -> tuple[int, int]:
        (rows, columns), (count, free_count) = self.factorization.shape, self.auxiliary_factor.shape
        return rows + count, columns + free_count

    def multiply_factor(self, z: Array) -> Array:
        width = self.factorization.shape[1]
        first, auxiliary = z[:width], self.auxiliary_factor @ z[width:]
        if self.coupling is not None:
            first = first - self.coupling @ auxiliary
        return np.concatenate([self.scale * self.factorization.multiply_factor(first), auxiliary])

    def multiply_factor_transpose(self, values: Array) -> Array:
        size = self.factorization.shape[0]
        z = self.factorization.multiply_factor_transpose(self.scale * values[..., :size])
        if not self.auxiliary_factor.size:
            return z
        auxiliary = values[..., size:]
        if self.coupling is not None:
            auxiliary = auxiliary - z @ self.coupling
        return np.concatenate([z, auxiliary @ self.auxiliary_factor], axis=-1)

    def compute_logdet(self) -> float | Array:
        logdet = self.factorization.compute_logdet()
        logdet -= 2 * self.factorization.rank * np.log(self.scale)
        return logdet + DenseFactorization(self.auxiliary_factor).compute_logdet()

    def to_dense(self) -> Array:
        return self._append_auxiliary_block(self.factorization.to_dense())

    def split_factor(self) -> tuple[Array, Array | float]:
        """The diagonal covers the first block alone."""
        dense, diagonal = self.factorization.split_factor()
        return self._append_auxiliary_block(dense), self.scale**2 * diagonal

    def _append_auxiliary_block(self, first: Array) -> Array:
        (size, width), (count, free_count) = first.shape, self.auxiliary_factor.shape
        factor = np.zeros((size + count, width + free_count))
        factor[:size, :width], factor[size:, width:] = self.scale * first, self.auxiliary_factor
        if self.coupling is not None:
            response = self.factorization.multiply_factor(self.coupling @ self.auxiliary_factor)
            factor[:size, width:] = -self.scale * response
        return factor
