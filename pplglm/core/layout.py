"""The position of each kind of parameter in a point, the vector that solvers and samplers move."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import jax
import numpy as np

from pplglm.core.types import Array


@dataclass(frozen=True)
class ParameterLayout:
    """A point holds the coefficients, then the hyperparameters, then the auxiliary parameters."""

    all_coef: slice
    """Of every linear predictor."""
    hyperparameters: slice
    """Parameters of the prior that are estimated, such as the sds of random effects."""
    auxiliary: slice
    """The family's parameters beside eta, such as ``sigma``, unconstrained."""

    @classmethod
    def from_counts(
        cls, coef_count: int, auxiliary_count: int, hyperparameter_count: int = 0
    ) -> Self:
        ends = accumulate([0, coef_count, hyperparameter_count, auxiliary_count])
        return cls(*(slice(*pair) for pair in pairwise(ends)))

    @property
    def size(self) -> int:
        return self.auxiliary.stop

    @property
    def coef_count(self) -> int:
        return self.hyperparameters.start

    @property
    def auxiliary_count(self) -> int:
        return self.auxiliary.stop - self.auxiliary.start

    def split_point[Vector: (Array, jax.Array)](self, point: Vector) -> tuple[Vector, Vector]:
        """Return views of the coefficients and the auxiliary parameters, along the last axis."""
        return point[..., self.all_coef], point[..., self.auxiliary]

    def join_point(
        self, coef: Array, auxiliary: Array, hyperparameters: Array | Sequence[float] = ()
    ) -> Array:
        return np.concatenate([coef, hyperparameters, auxiliary])
