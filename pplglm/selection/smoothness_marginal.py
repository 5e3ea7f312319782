"""The marginal likelihood of smooths' strengths, with the coefficients integrated out: REML.

One fit gives a quadratic model of the data's loss, and so the marginal likelihood at any strengths.
That is exact for a linear model. For any other it holds near that fit.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.cholesky import InverseFactor, compute_inverse_factor
from pplglm.linalg.factorization import DiagonalFactorization
from pplglm.objectives.laplace_marginal import LaplaceMarginal

_MIN_LOSS_FRACTION = 1e-8
"""A loss that falls to a smaller fraction of the fitted one has lost its digits."""


class FreeDispersion(NamedTuple):
    """A dispersion that is estimated with the strengths, as a linear model's sigma squared is."""

    excess_loss: float
    """The fit's penalised loss above the saturated model's: half its penalised deviance."""
    residual_df: float
    """N less the number of coefficients that have no prior."""


@dataclass(frozen=True)
class QuadraticModel:
    """The data's loss in the penalised coefficients, with all the others integrated out."""

    coef: Array
    """The mode, under ``precision``."""
    precision: Array
    joint_hessian: Array
    dispersion: float | FreeDispersion
    """It divides both the data's loss and the prior's."""

    @classmethod
    def from_covariance(
        cls, coef: Array, precision: Array, covariance: Array, dispersion: float | FreeDispersion
    ) -> Self:
        factor = compute_inverse_factor(covariance).factor
        return cls(coef, precision, factor @ factor.T, dispersion)

    @cached_property
    def data_hessian(self) -> Array:
        return self.joint_hessian - np.diag(self.precision)

    @cached_property
    def score(self) -> Array:
        """Minus the gradient of the data's loss, at coefficients of zero."""
        return self.joint_hessian @ self.coef


@dataclass(frozen=True)
class SmoothnessMarginal:
    """The model under another ``precision``. Derivatives are in the logs of that."""

    model: QuadraticModel
    precision: Array

    @cached_property
    def coef(self) -> Array:
        return self._inverse.factor @ (self.model.score @ self._inverse.factor)

    @cached_property
    def loss(self) -> float:
        """Up to a constant."""
        dispersion, joint_loss = self.model.dispersion, self._loss_change
        if isinstance(dispersion, FreeDispersion):
            ratio = 1 + joint_loss / dispersion.excess_loss
            is_resolved = ratio > _MIN_LOSS_FRACTION
            joint_loss = dispersion.residual_df / 2 * math.log(ratio) if is_resolved else math.inf
        else:
            joint_loss /= dispersion
        if self._inverse.max_vif == math.inf:
            return math.inf
        # In units of the prior sds. The factor is triangular, so its diagonal has its determinant.
        pivots = 1 / (self._inverse.factor.diagonal() ** 2 * self.precision)
        joint_loss += len(pivots) * math.log(2 * math.pi) / 2
        return LaplaceMarginal(joint_loss, DiagonalFactorization(pivots)).loss

    def create_submodel(self, indices: Array) -> QuadraticModel:
        """Integrate out all the coefficients but those at ``indices``."""
        dispersion, factor = self.model.dispersion, self._inverse.factor[indices]
        if isinstance(dispersion, FreeDispersion):
            dispersion = dispersion._replace(excess_loss=dispersion.excess_loss + self._loss_change)
        return QuadraticModel.from_covariance(
            self.coef[indices], self.precision[indices], factor @ factor.T, dispersion
        )

    @cached_property
    def dispersion(self) -> float:
        if not isinstance(dispersion := self.model.dispersion, FreeDispersion):
            return dispersion
        return 2 * (dispersion.excess_loss + self._loss_change) / dispersion.residual_df

    @property
    def gradient(self) -> Array:
        """It is zero where each squared coefficient, in prior sds, equals its edf."""
        return (self._standardized_coef**2 - self._influence.diagonal()) / 2

    @property
    def hessian(self) -> Array:
        z, influence = self._standardized_coef, self._influence
        hessian = np.outer(z, z) * (influence - np.eye(len(z))) - influence * influence.T / 2
        hessian += np.diag(z**2 + influence.diagonal()) / 2
        if isinstance(dispersion := self.model.dispersion, FreeDispersion):
            hessian -= np.outer(z**2, z**2) / (2 * dispersion.residual_df)
        return hessian

    @cached_property
    def _inverse(self) -> InverseFactor:
        return compute_inverse_factor(self.model.data_hessian + np.diag(self.precision))

    @cached_property
    def _loss_change(self) -> float:
        """Of the penalised loss at its minimum, from that of the model's fit."""
        return float(self.model.coef * (self.precision - self.model.precision) @ self.coef) / 2

    @cached_property
    def _standardized_coef(self) -> Array:
        return self.coef * np.sqrt(self.precision / self.dispersion)

    @cached_property
    def _influence(self) -> Array:
        """The shrinkage matrix, in units of the prior sds. Its diagonal has the edf."""
        factor, scales = self._inverse.factor, np.sqrt(self.precision)
        return scales[:, None] * (factor @ (factor.T @ self.model.data_hessian)) / scales
