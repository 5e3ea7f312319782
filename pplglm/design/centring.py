"""Working coordinates, in which columns with large means cause no loss of precision."""

from dataclasses import dataclass, field, replace

import jax
import numpy as np

from pplglm.core.types import Array
from pplglm.design.predictors import PredictorLayout


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Centring:
    """In working coordinates, the intercept is eta at ``centre``, minus ``response_level``."""

    has_intercept: bool = field(metadata={"static": True})
    centre: Array
    response_level: float = 0.0
    has_large_means: bool = False
    """Whether a column's mean so exceeds its sd that it must be subtracted before a product."""
    predictors: PredictorLayout | None = field(default=None, metadata={"static": True})
    """Unless the coefficients are those of one formula. With several, ``centre`` is zero."""

    @property
    def predictor_count(self) -> int:
        return len(self.predictors.columns) if self.predictors else 1

    def to_user_coefficients(self, coef: Array) -> Array:
        """Convert coefficients from working to user coordinates, along the last axis."""
        user_coef = self.to_user_direction(coef)
        user_coef[..., :1] += self.response_level
        return user_coef

    def to_user_direction(self, direction: Array) -> Array:
        """Convert a difference of coefficients from working to user coordinates."""
        user_direction = direction.copy()
        if self.has_intercept:
            user_direction[..., 0] -= direction[..., 1:] @ self.centre
        return user_direction

    def to_working_gradient(self, weights: Array) -> Array:
        """Return the gradient of ``weights @ user_coef`` in working coordinates."""
        if not self.has_intercept:
            return weights
        return weights - weights[:, :1] * np.append(0, self.centre)

    def to_working_direction(self, direction: Array) -> Array:
        """Convert a difference of coefficients from user to working coordinates."""
        return replace(self, centre=-self.centre).to_user_direction(direction)
