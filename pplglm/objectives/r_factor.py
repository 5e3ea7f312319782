"""The one shortcut: a quadratic loss depends on the rows only through a sufficient statistic.

That is the R factor of ``[X y]``: d + 1 rows with the same sums of squares and products as all N.
One pass computes it, and the family's function is then evaluated on those rows.
"""

import math
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.padded_rows import PaddedRows
from pplglm.design.rows import Rows
from pplglm.families.batches import compute_row_losses
from pplglm.families.family import Family
from pplglm.linalg.cholesky import EPS, InverseFactor, compute_cholesky, compute_inverse_factor
from pplglm.linalg.compensated import DoubleDouble
from pplglm.objectives.block_sums import ABSENT, DataDerivatives, GramFunction, WeightFunction
from pplglm.objectives.data_loss import QuadraticLoss

_PRECISE_RESOLUTION = 1e-28
"""Of the precise Gram matrix. A relatively smaller sum of squares is an exact fit."""

_MIN_SD, _MAX_SD = 1e-100, 1e95
"""Second derivatives take the cube of sigma, which must not overflow."""

_EXACT_CENTRING_RATIO = 1e4
"""Subtracting a centre is exact where its square is this many times the variance."""

_MAX_CATEGORICAL_VIF = 1e6
"""A rare baseline level alone can give this much, and counts of rows have no rounding error."""

_SMALL_DESIGN_SIZE = 2**14
"""Up to this many entries the precise sums cost little, so they are used sooner."""


def reduce_to_r_factor(
    design: Design, family: Family, prior_hessian: Array | float
) -> tuple[QuadraticLoss, InverseFactor | None]:
    """Return the cheapest form of the loss that keeps enough digits; it may be unreduced.

    If double precision suffices, also return the factor of the Hessian that showed it.
    """
    gram = design.augmented_gram
    is_small = design.row_count * design.coef_count <= _SMALL_DESIGN_SIZE
    max_vif, min_unexplained = (2e2, 1e-4) if is_small else (RFactorLoss.max_vif, 1e-7)
    if is_categorical := design.largest_factor_indices is not None and not is_small:
        max_vif = _MAX_CATEGORICAL_VIF
    inverse = compute_inverse_factor(gram[:-1, :-1] + prior_hessian)
    if design.row_count <= design.coef_count and np.any(prior_hessian):  # R would be no smaller
        varies = gram[-1, -1] > EPS * design.weight_sum * design.centring.response_level**2
        if varies and inverse.max_vif <= 100 * max_vif:
            return QuadraticLoss(design, family), inverse
    elif inverse.max_vif <= max_vif:
        reduced = RFactorLoss(design, family, gram)
        if reduced.unexplained_fraction >= min_unexplained:
            return reduced, inverse
    # Precise sums would make the factors dense, so passes refine such a fit instead.
    return (QuadraticLoss if is_categorical else PreciseRFactorLoss)(design, family), None


class RFactorLoss(QuadraticLoss):
    max_vif = 1e4
    """Beyond this, a Gram matrix in double precision would leave under eleven digits."""

    def __init__(self, design: Design, family: Family, augmented_gram: Array) -> None:
        super().__init__(design, family)
        self.gram, self.column_norms = augmented_gram[:-1, :-1], np.sqrt(augmented_gram.diagonal())
        scale = self.column_norms[-1] / math.sqrt(self.observation_count)
        if scale and not _MIN_SD / EPS < scale < _MAX_SD:
            raise DataError(
                f"The scale of response {design.response.name!r} is {scale:g}; it must be between "
                f"{_MIN_SD / EPS:.0e} and {_MAX_SD:g}. Rescale the response."
            )
        self.row_multiplicity = self.observation_count / len(augmented_gram)
        """Each row of R counts as this many observations, and is scaled down to match."""
        # Dependent columns under a prior, or an exact fit, need as much jitter as rounding gave.
        while (r_factor := compute_cholesky(augmented_gram)) is None:
            augmented_gram = _add_jitter(augmented_gram, 1e-290)
        self.unexplained_fraction = (r_factor[-1, -1] / (self.column_norms[-1] or math.inf)) ** 2
        self.r_factor = r_factor / math.sqrt(self.row_multiplicity)
        self.X, self._zeros = self.r_factor[:, :-1], np.zeros(len(r_factor))

    def compute_residuals(self, coef: Array) -> Array:
        return self.r_factor[:, -1] - self.X @ coef

    def compute_derivatives(
        self, point: Array, compute_gram: GramFunction | None = None
    ) -> DataDerivatives:
        (coef, auxiliary), count = self.layout.split_point(point), self.row_multiplicity
        rows = self.family.compute_derivatives(self._zeros, auxiliary, self.compute_residuals(coef))
        gradient = np.concatenate([rows.gradient @ self.X, rows.auxiliary_gradient.sum(axis=0)])
        return DataDerivatives(
            count * rows.loss.sum(),
            count * gradient,
            count * rows.auxiliary_hessian.sum(axis=0),
            rows.working_weights[0] * self.design.weight_sum,
            self.gram,
            cross_hessian=count * (self.X.T @ rows.cross_hessian) if compute_gram else ABSENT,
            hessian_scale=rows.working_weights[0],
        )

    def compute_losses(self, points: Array) -> Array:
        coef, auxiliary = self.layout.split_point(points)
        rows, eta = Rows(self.X, self.compute_residuals(coef[0])), (coef - coef[0]) @ self.X.T
        losses = compute_row_losses(self.family, auxiliary, eta, rows)
        return self.row_multiplicity * losses.sum(axis=1)

    def create_padded_rows(self, point: Array, purpose: str) -> PaddedRows:
        coef, counts = point[self.layout.all_coef], np.full(len(self.X), self.row_multiplicity)
        return PaddedRows.from_arrays(self.X, self.compute_residuals(coef), counts, -self.X @ coef)

    def sum_squared_residuals(self, coef: Array) -> float:
        residuals = self.compute_residuals(coef)
        return float(self.row_multiplicity * residuals @ residuals)

    def estimate_rounding_error(
        self, coef: Array, derivatives: DataDerivatives, column_norms: Array, amplification: float
    ) -> float:
        error = 40 * EPS * self._bound_residual_terms(coef)  # the factorization has rounded too
        return error * math.sqrt(derivatives.hessian_scale)

    def compute_precise_gram(
        self, compute_weights: WeightFunction, basis: Array | None = None
    ) -> DoubleDouble:
        return DoubleDouble(*(part[:-1, :-1] for part in self.precise_gram))

    @cached_property
    def precise_gram(self) -> DoubleDouble:
        return self.design.compute_precise_gram(has_target=True)

    def _bound_residual_terms(self, coef: Array) -> float:
        """Return a bound on the norms of the vectors that are summed to give the residuals."""
        return np.abs(coef) @ self.column_norms[:-1] + self.column_norms[-1]


class PreciseRFactorLoss(RFactorLoss):
    """For ill-conditioned data. The residuals come from sums in double-double precision."""

    def __init__(self, design: Design, family: Family) -> None:
        centres = np.append(design.centring.centre, design.centring.response_level)
        variances = design.augmented_gram.diagonal()[design.slopes] / design.weight_sum
        centres = np.where(centres**2 > _EXACT_CENTRING_RATIO * variances, centres, 0.0)
        design = design.recentre(centres[:-1], centres[-1])
        self.precise_gram = design.compute_precise_gram(has_target=True)
        self._scales, self._scaled_gram = self.precise_gram.equilibrate()
        # R's columns need only span the true ones, which the jitter ensures despite rounding.
        super().__init__(design, family, _add_jitter(self.precise_gram.high))
        self.gram = self.precise_gram.high[:-1, :-1]

    def compute_residuals(self, coef: Array) -> Array:
        """Return residuals with the exact products with the columns, and the exact norm."""
        column = (np.append(-coef, 1.0) * self._scales)[:, None]
        products = self._scaled_gram.multiply_transpose(column)
        squares = DoubleDouble(products.high.T, products.low.T).multiply_transpose(column)
        score = (products.high[0] * self._scales)[:-1] / self.row_multiplicity
        in_span = lapack.dtrtrs(self.X[:-1], score, trans=1)[0]
        total = max(squares.high.item(), self._compute_min_squares(coef)) / self.row_multiplicity
        return np.append(in_span, math.sqrt(max(total - in_span @ in_span, 0)))

    def sum_squared_residuals(self, coef: Array) -> float:
        squares = super().sum_squared_residuals(coef)
        return squares if squares > 2 * self._compute_min_squares(coef) else 0.0

    def estimate_rounding_error(
        self, coef: Array, derivatives: DataDerivatives, column_norms: Array, amplification: float
    ) -> float:
        scale = derivatives.hessian_scale
        sigma_error = self._compute_min_squares(coef) * scale / math.sqrt(self.observation_count)
        return 4 * EPS * self._bound_residual_terms(coef) * math.sqrt(scale) + sigma_error

    def _compute_min_squares(self, coef: Array) -> float:
        resolution = _PRECISE_RESOLUTION * self._bound_residual_terms(coef) ** 2
        return max(resolution, self.observation_count * _MIN_SD**2)


def _add_jitter(gram: Array, minimum: float = 0.0) -> Array:
    return gram + np.diag(4 * len(gram) * EPS * gram.diagonal() + minimum)
