"""The negative log-likelihood of all the rows and its derivatives, by a pass over them."""

import math
from typing import ClassVar

import numpy as np

from pplglm.core.devices import Compilable, take_maximum
from pplglm.core.runtime import map_in_batches
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.padded_rows import PaddedRows
from pplglm.families.batches import sum_block_losses
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import count_observations, get_penalty_count
from pplglm.linalg.cholesky import EPS, MAX_PLAIN_VIF
from pplglm.linalg.compensated import DoubleDouble
from pplglm.objectives import block_sums
from pplglm.objectives.block_sums import (
    ABSENT,
    DataDerivatives,
    GramFunction,
    WeightFunction,
    combine_derivatives,
    get_row_weights,
    sum_derivatives,
)
from pplglm.objectives.indefinite_hessian import split_indefinite_hessian

DEVICE_POINT_COUNT = 50
"""A compiled pass takes this many points at once, and holds each one's eta for a chunk."""

_EXACT_FIT_TOLERANCE = (20 * EPS) ** 2

_MAX_ROUNDING_ERROR = 1e-3
"""In standard errors. A larger estimate means a diverged point, not ill-conditioned data."""


def create_data_loss(design: Design, family: Family) -> "DataLoss":
    if family.predictor_count > 1:
        return PredictorsLoss(design, family)
    return (QuadraticLoss if family.traits.is_quadratic else DataLoss)(design, family)


class DataLoss:
    is_quadratic: ClassVar[bool] = False
    """Whether the coefficients' Hessian is constant, up to ``hessian_scale``."""
    max_vif: ClassVar[float] = MAX_PLAIN_VIF
    """Beyond this, the Hessian is summed again by ``compute_precise_gram``."""

    def __init__(self, design: Design, family: Family) -> None:
        self.design, self.family = design, family
        self.layout = family.create_layout(design.coef_count)
        self.observation_count = count_observations(family, design)
        self.mean_weight = get_penalty_count(family, design) / design.row_count
        self.is_profiled = family.dispersion_model == "profiled"
        self._sums_concave_rows = not design.is_on_device
        """A compiled pass cannot skip that sum, so it omits it until a weight is negative."""

    def compute_derivatives(
        self, point: Array, compute_gram: GramFunction | None = None
    ) -> DataDerivatives:
        """Without ``compute_gram``, the coefficients' Hessian is left out."""
        coef, likelihood = self._split_point(point)
        summarize = Compilable(
            sum_derivatives,
            likelihood,
            coef,
            compute_gram=compute_gram,
            sums_concave_rows=self._sums_concave_rows,
        )
        sums = self.design.reduce(summarize, combine_derivatives)
        if not sums.concave_row_count:
            return sums._replace(concave_gram=ABSENT)
        if self._sums_concave_rows:
            return sums
        self._sums_concave_rows = True
        return DataLoss.compute_derivatives(self, point, compute_gram)

    def compute_reported_loss(self, point: Array) -> float:
        """Return the loss; where sigma is profiled, half the residual sum of squares."""
        if self.is_profiled:
            return float(self.sum_squared_residuals(point[self.layout.all_coef])) / 2
        return float(self.compute_derivatives(point).loss)

    def compute_losses(self, points: Array) -> Array:
        """Return the loss at each of many points."""

        def sum_losses(batch: Array) -> Array:
            summarize = Compilable(sum_block_losses, self.family, *self.layout.split_point(batch))
            return self.design.reduce(summarize, dense=True)

        if self.design.is_on_device:
            return map_in_batches(
                sum_losses, DEVICE_POINT_COUNT // self.family.predictor_count or 1, points
            )
        return sum_losses(points)

    def create_padded_rows(self, point: Array, purpose: str) -> PaddedRows:
        """Return rows for compiled code, which give this loss accurately near ``point``."""
        return PaddedRows.from_design(self.design, purpose, self.family.split_weights)

    def sum_squared_residuals(self, coef: Array) -> float:
        """Return the weighted sum of ``(y - eta)**2``, or 0 if that is only rounding error."""
        summarize = Compilable(block_sums.sum_squares, coef if coef.any() else None)
        squares, fitted_squares = self.design.reduce(summarize)
        fitted_squares += self.design.centring.response_level**2 * self.design.weight_sum
        return squares if squares > _EXACT_FIT_TOLERANCE * fitted_squares else 0.0

    def estimate_rounding_error(
        self, coef: Array, derivatives: DataDerivatives, column_norms: Array, amplification: float
    ) -> float:
        """Return the Newton decrement that rounding in eta and in the factorization can give."""
        level = abs(self.design.centring.response_level)
        eta_norm = np.abs(coef) @ column_norms + level * column_norms[:1].sum()
        error = eta_norm * math.sqrt(derivatives.hessian_scale)
        error = 4 * EPS * (error + amplification * math.sqrt(self.mean_weight))
        return error if self.is_quadratic else min(error, _MAX_ROUNDING_ERROR)

    def create_weight_function(self, point: Array, is_convex: bool) -> WeightFunction:
        """Return what gives a block's working weights, over ``hessian_scale``."""
        coef, likelihood = self._split_point(point)
        return Compilable(block_sums.compute_working_weights, likelihood, coef, is_convex=is_convex)

    def compute_precise_gram(
        self, compute_weights: WeightFunction, basis: Array | None = None
    ) -> DoubleDouble:
        """Return the Gram matrix of the design matrix, or of that times ``basis``."""
        summarize = Compilable(block_sums.sum_precise_gram, compute_weights, basis)
        return self.design.reduce(summarize, DoubleDouble.add, dense=basis is None)

    def bound_hessian_change(self, point: Array, step: Array) -> float:
        """Return the largest relative change of working weight, in the rows that move most."""
        coef, before = self._split_point(point)
        coef_step, auxiliary_step = self.layout.split_point(step)
        after = self._split_point(point + step)[1]
        summarize = Compilable(block_sums.compute_weight_change, before, after, coef, coef_step)
        changes = np.append(self.design.reduce(summarize, take_maximum), np.abs(auxiliary_step))
        return float(np.nan_to_num(changes.max(), nan=math.inf))

    def _split_point(self, point: Array) -> tuple[Array, Likelihood]:
        coef, auxiliary = self.layout.split_point(point)
        return coef, Likelihood(self.family, auxiliary)


class QuadraticLoss(DataLoss):
    """Reports its Hessian per unit of working weight, so that one Gram matrix serves any sigma."""

    is_quadratic = True

    def compute_derivatives(
        self, point: Array, compute_gram: GramFunction | None = None
    ) -> DataDerivatives:
        sums = super().compute_derivatives(point, compute_gram)
        scale = sums.working_weight_sum / self.design.weight_sum
        return sums._replace(hessian_scale=scale, gram=sums.gram * (1 / scale))

    def create_weight_function(self, point: Array, is_convex: bool) -> WeightFunction:
        return Compilable(get_row_weights)


class PredictorsLoss(DataLoss):
    """Of several predictors. A row's Hessian is often indefinite even at the mode."""

    def compute_derivatives(
        self, point: Array, compute_gram: GramFunction | None = None
    ) -> DataDerivatives:
        uses_gradient_kernel = self.family.predictor_count > 2 and not self.layout.auxiliary_count
        if compute_gram is None and uses_gradient_kernel:
            return self._compute_gradient(point)
        sums = super().compute_derivatives(point, compute_gram)
        predictors = self.design.centring.predictors
        if compute_gram is None:
            return sums
        assert predictors
        gram, concave_gram = split_indefinite_hessian(sums.dense_gram, predictors.coef_slices)
        return sums._replace(
            gram=gram, concave_gram=ABSENT if concave_gram is None else concave_gram
        )

    def _compute_gradient(self, point: Array) -> DataDerivatives:
        coef, likelihood = self._split_point(point)
        loss, gradient, weight_sum = self.design.reduce(
            Compilable(block_sums.sum_gradients, likelihood, coef)
        )
        return DataDerivatives(loss, gradient, ABSENT, weight_sum)

    def compute_precise_gram(
        self, compute_weights: WeightFunction, basis: Array | None = None
    ) -> DoubleDouble:
        summarize = Compilable(block_sums.sum_precise_predictor_gram, compute_weights)
        return self.design.reduce(summarize, DoubleDouble.add, dense=True)

    def bound_hessian_change(self, point: Array, step: Array) -> float:
        """The weights have no scale of their own, so take the largest change of a predictor."""
        if self.family.has_identity_link:
            return math.inf
        coef_step, auxiliary_step = self.layout.split_point(step)
        shift = self.design.reduce(
            Compilable(block_sums.compute_max_shift, coef_step), take_maximum
        )
        return float(max(2 * shift, abs(auxiliary_step).max(initial=0)))
