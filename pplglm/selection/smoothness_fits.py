"""Fit a regression at given strengths of its smooths, and derive their marginal likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pplglm.core.errors import Error
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.rows import Rows
from pplglm.families.likelihood import Likelihood
from pplglm.linalg.factorization import DenseFactorization, Factorization
from pplglm.priors.density import PriorLoss
from pplglm.priors.prior import Prior
from pplglm.priors.smoothing import SmoothingPrior
from pplglm.selection.smoothness_marginal import FreeDispersion, QuadraticModel, SmoothnessMarginal
from pplglm.selection.smoothness_objective import StrengthCoordinates, create_bounded_evaluation
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.quasi_newton import compute_secant_update

type EstimateFunction = Callable[[Prior, Estimate | None], Estimate]
"""Fits under a prior, and may start from an estimate."""

_EXACT_FIT_TOLERANCE = 1e-20
"""Residuals with a smaller fraction of the response's sum of squares are rounding error."""

_MAX_SECANT_STEP = 1.0


@dataclass(frozen=True)
class ConditionalFit:
    """The regression at one value of the strengths."""

    estimate: Estimate
    term: SmoothingPrior
    dispersion: float | None
    """What divides the log-likelihood, if the family has no such parameter; ``None`` is unknown."""

    @cached_property
    def factorization(self) -> Factorization:
        """Of the coefficients' Hessian, in the units of the prior's precision.

        The data's part is found by subtraction, so the prior's must be exactly that precision. The
        estimate's sigma and sds are one step later than its Hessian, and cannot rescale it.
        """
        if (groups := self.estimate.groups) and groups.coef_factor is not None:
            return DenseFactorization(groups.coef_factor)
        preconditioner = self.estimate.known_preconditioner
        assert preconditioner is not None
        scale = 1.0 if self.estimate.prior.is_sigma_scaled else preconditioner.scale
        return preconditioner.factorization.scale_factor(scale)

    def compute_covariance(self, indices: Array) -> Array:
        dense, diagonal = self.factorization.split_factor()
        variances = np.broadcast_to(diagonal, len(dense))[indices]
        return dense[indices] @ dense[indices].T + np.diag(variances)

    @cached_property
    def model(self) -> QuadraticModel:
        estimate, indices = self.estimate, self.term.indices
        return QuadraticModel.from_covariance(
            estimate.coef[indices],
            estimate.prior.gaussian.precision[indices],
            self.compute_covariance(indices),
            self._create_dispersion(),
        )

    @cached_property
    def marginal(self) -> SmoothnessMarginal:
        return SmoothnessMarginal(self.model, self.model.precision)

    def compute_gradient(self) -> Array:
        """Add to the model's gradient the effect of the mode's movement on the working weights."""
        estimate, indices = self.estimate, self.term.indices
        if estimate.groups or estimate.prior.is_sigma_scaled:
            return self.marginal.gradient
        assert estimate.known_preconditioner is not None
        logdet_gradient = _differentiate_logdet(estimate, self.factorization)
        adjoint = estimate.known_preconditioner.solve_system(logdet_gradient)
        return self.marginal.gradient - adjoint[indices] * self.model.precision * self.model.coef

    def refit(self, estimate_under: EstimateFunction, precision: Array) -> "ConditionalFit":
        """Fit under another ``precision``, from the mode that the quadratic model predicts."""
        estimate, model, indices = self.estimate, self.model, self.term.indices
        all_precisions, gradient = estimate.prior.gaussian.precision.copy(), 0 * estimate.coef
        all_precisions[indices] = precision
        coef = SmoothnessMarginal(model, precision).coef
        gradient[indices] = model.joint_hessian @ (coef - model.coef)
        step = self.factorization.solve_system(gradient)
        start = replace(estimate, mode=estimate.mode._replace(coef=estimate.coef + step))
        prior = estimate.prior.replace_precision(all_precisions)
        if estimate.pooled:  # the random effects may have fixed sigma
            prior = replace(prior, sigma=estimate.pooled.prior.sigma)
        return replace(self, estimate=estimate_under(prior, start))

    def _create_dispersion(self) -> float | FreeDispersion:
        estimate, design, prior = self.estimate, self.estimate.design, self.estimate.prior
        if prior.is_sigma_scaled:
            if estimate.groups or prior.known_sigma:
                return float(estimate.sigma or 0) ** 2
            mean_square = design.column_statistics.target_sd**2 + 1e-8 * design.response.mean**2
            min_loss = -_EXACT_FIT_TOLERANCE * design.weight_sum * (mean_square or 1)
        elif self.dispersion is None:
            min_loss = _compute_saturated_loss(estimate)
            min_loss -= math.sqrt(_EXACT_FIT_TOLERANCE) * abs(min_loss)
        else:
            return self.dispersion
        penalty = PriorLoss(prior, design, estimate.family).compute_coef_loss_and_gradient(
            estimate.coef
        )[0]
        return FreeDispersion(
            estimate.loss + penalty - min_loss, design.free_nobs - prior.flat_mask.sum()
        )


class FitDetails(NamedTuple):
    fit: ConditionalFit
    hessian_correction: Array
    """An estimate of the Hessian minus the quadratic model's."""


@dataclass(frozen=True)
class SmoothnessObjective(Objective[FitDetails]):
    """Each evaluation fits the regression.

    The loss is the integral of the gradient along the steps, since with random effects that
    gradient holds their sds fixed, and is no function's derivative.
    """

    estimate_under: EstimateFunction
    coordinates: StrengthCoordinates

    @property
    def max_steps(self) -> int:
        return 100

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[FitDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[FitDetails]:
        assert previous is not None
        try:
            fit = previous.details.fit.refit(
                self.estimate_under, self.coordinates.to_precision(point)
            )
        except Error:
            return self.create_nonfinite(point)
        return self.evaluate_fit(point, fit, previous)

    def evaluate_fit(
        self, point: Array, fit: ConditionalFit, previous: Evaluation[FitDetails] | None = None
    ) -> Evaluation[FitDetails]:
        # Near a straight line, the chain rule's terms cancel only for the model's own gradient.
        transform = partial(self.coordinates.transform_derivatives, point)
        hessian = transform(fit.marginal.gradient, fit.marginal.hessian)[1]
        gradient = transform(fit.compute_gradient(), fit.marginal.hessian)[0]
        if not np.isfinite(gradient.sum() + hessian.sum()):
            return self.create_nonfinite(point)
        loss, correction = 0.0, np.zeros_like(hessian)
        if previous is not None:
            step, change = point - previous.point, gradient - previous.gradient
            loss = previous.loss + step @ (gradient + previous.gradient) / 2
            if abs(step).max() < _MAX_SECANT_STEP and step @ change > 0:
                correction = previous.details.hessian_correction
                residual = change - (hessian + correction) @ step
                correction = correction + compute_secant_update(step, residual, step)
        details = FitDetails(fit, correction)
        return create_bounded_evaluation(point, loss, gradient, hessian + correction, details)


def _differentiate_logdet(estimate: Estimate, factorization: Factorization) -> Array:
    """Return the gradient of half the log determinant of the coefficients' Hessian."""
    likelihood, coef = Likelihood(estimate.family, estimate.auxiliary), estimate.coef

    def sum_block(block: RowBlock) -> Array:
        eta, variances = block.compute_eta(coef), block.compute_row_variances(factorization)
        eta_part, auxiliary_part = likelihood.differentiate_weight_sum(
            block.rows, eta, variances / 2
        )
        return np.append(block.multiply_transpose(eta_part.reshape(eta.shape)), auxiliary_part)

    return estimate.design.reduce(sum_block, dense=estimate.family.predictor_count > 1)


def _compute_saturated_loss(estimate: Estimate) -> float:
    family, typical_eta = estimate.family, estimate.design.totals.typical_eta

    def sum_rows(rows: Rows) -> float:
        eta = family.find_best_eta(estimate.auxiliary, rows.y, typical_eta, rows.columns)
        return estimate.likelihood.compute_weighted_derivatives(rows, eta).loss.sum()

    return estimate.design.sum_rows(sum_rows)
