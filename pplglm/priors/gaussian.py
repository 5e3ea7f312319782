"""Independent normal priors on the coefficients, as ridge is."""

import math
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.types import Array


class GaussianPrior(NamedTuple):
    """Its one optional hyperparameter is the log of a scale that multiplies every sd."""

    precision: Array
    """One for each coefficient: zero where the coefficient has no normal prior."""
    loc: Array
    null_space_dimension: int = 0
    """The number of further slopes, left out of a wide design, that the data cannot move from 0."""

    @classmethod
    def create_flat(cls, coef_count: int) -> Self:
        return cls(np.zeros(coef_count), np.zeros(coef_count))

    @property
    def indices(self) -> Array:
        return np.flatnonzero(self.precision)

    def compute_loss(self, coef: Array, hyperparameters: Array) -> float:
        return self.compute_loss_and_gradient(coef, hyperparameters)[0]

    def compute_loss_and_gradient(self, coef: Array, hyperparameters: Array) -> tuple[float, Array]:
        deviations = coef - self.loc
        gradient = self._scale_precision(hyperparameters) * deviations
        return gradient @ deviations / 2, gradient

    def compute_hessian(self, coef: Array, hyperparameters: Array) -> Array:
        return np.diag(self._scale_precision(hyperparameters))

    def compute_normalizer(self) -> float | Array:
        """Return the constant that ``compute_loss`` omits, at a scale of 1.

        ``precision`` may be a batch with one prior in each row, all on the same coefficients.
        """
        precision = self.precision[..., np.atleast_2d(self.precision)[0] > 0]
        return np.log(2 * math.pi / precision).sum(axis=-1) / 2

    def _scale_precision(self, hyperparameters: Array) -> Array:
        if not len(hyperparameters):
            return self.precision
        return self.precision * math.e ** (-2 * hyperparameters[0])  # ** suits NumPy and JAX alike
