"""The objective of a mixed model: its loss with the random effects integrated out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplglm.core.errors import ConvergenceError
from pplglm.core.types import Array
from pplglm.linalg.cholesky import triangularize_factor
from pplglm.linalg.factorization import DenseFactorization
from pplglm.marginal.mixed_marginal import MixedMarginal
from pplglm.marginal.mixed_model import MixedModel
from pplglm.marginal.quadrature_marginal import QuadratureMarginal
from pplglm.solvers.auxiliary import AuxiliaryDerivatives
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.quasi_newton import compute_secant_update
from pplglm.solvers.solver import StoppingRule

_DIFFERENCE_STEP = 1e-4
"""The finite-difference step in standard errors, and about the Hessian's relative error."""

_MIN_EFFECTS_TOL, _MAX_EFFECTS_TOL = 1e-7, 1e-2
"""The range of tolerances for the effects' mode, which follow the point's Newton decrement."""

_MAX_INFORMATION_CHANGE = 0.3
"""A step that changes the information by a larger fraction gives no reliable secant update."""

_SLOW_CONVERGENCE_RATIO = 0.7
"""A larger ratio of successive Newton decrements triggers a finite-difference Hessian."""

_SMALL_STEP = 10
"""The step length, in standard errors, below which the effects' mode moves about linearly."""

_BOUNDARY_TOLERANCE = 1e-5
"""An sd below this number of standard errors is set to zero."""

_MAX_ROUNDING_ERROR = 1e-4

_MIN_EIGENVALUE = 1e-10
"""A lower bound for the equilibrated Hessian, which keeps steps finite in flat directions."""


class MarginalDetails(NamedTuple):
    marginal: MixedMarginal
    hessian_correction: Array
    """An estimate of the Hessian minus ``marginal.information``."""
    cov_derivatives: Array | None = None
    """The derivative of the coefficients' covariance in each of the point's other entries."""


@dataclass(frozen=True)
class MarginalObjective(Objective[MarginalDetails]):
    """Steps use the information with secant updates. The convergence check uses the Hessian."""

    model: MixedModel
    tol: float
    point_count: int = 1
    """The number of quadrature points per dimension. One gives Laplace's method."""
    is_coarse: bool = False
    """Whether the convergence check may use the information instead of the Hessian."""

    @property
    def max_steps(self) -> int:
        return 300

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[MarginalDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[MarginalDetails]:
        previous_decrement = previous.newton_decrement if previous else math.inf
        effects_tol = min(max(1e-3 * previous_decrement, _MIN_EFFECTS_TOL), _MAX_EFFECTS_TOL)
        nearby = previous.details.marginal if previous else None
        try:
            marginal = self.integrate_effects(
                point, nearby, effects_tol, is_small_step=previous_decrement < _SMALL_STEP
            )
            total = marginal.loss + marginal.gradient.sum() + marginal.information.sum()
        except (ConvergenceError, np.linalg.LinAlgError):
            return self.create_nonfinite(point)
        if not math.isfinite(total):
            return self.create_nonfinite(point)
        if marginal.rounding_error > _MAX_ROUNDING_ERROR:
            return self._reject_imprecise_point(marginal, previous)

        details = MarginalDetails(marginal, _update_hessian_correction(marginal, previous))
        approximate = self._create_evaluation(details, is_exact=False)
        decrement = approximate.newton_decrement
        is_slow = _SLOW_CONVERGENCE_RATIO * previous_decrement < decrement < 1
        if self.is_coarse and not is_slow:
            return approximate._replace(is_hessian_current=True)
        if decrement > max(self.tol, approximate.rounding_error) and not is_slow:
            return approximate

        has_other_modes = self.point_count > 1 and self.model.has_crossed_factors
        mode_error = effects_tol if has_other_modes else marginal.mode.evaluation.newton_decrement
        if mode_error > _MIN_EFFECTS_TOL:
            marginal = self.integrate_effects(point, marginal, _MIN_EFFECTS_TOL)
        details = self._differentiate_gradient(marginal, approximate.preconditioner)
        return self._create_evaluation(details, is_exact=True)

    def integrate_effects(
        self, point: Array, nearby: MixedMarginal | None, tol: float, is_small_step: bool = False
    ) -> MixedMarginal:
        """Find the effects' mode to within ``tol``, starting from ``nearby``, and integrate."""
        objective = self.model.create_effects_objective(point)
        effects = np.zeros(self.model.Z.pattern.size)
        if nearby is not None:
            predicted = nearby.predict_mode(point) if is_small_step else nearby.mode.point
            effects = objective.Z.rotate_effects(predicted, nearby.effects_objective.Z)
        start = objective.evaluate_point(effects)
        mode = minimize_objective(objective, start, StoppingRule(tol=tol)).check_status()
        if self.point_count == 1:
            return MixedMarginal(self.model, point, objective, mode)
        shifts = []
        if isinstance(nearby, QuadratureMarginal):
            nearby_Z = nearby.effects_objective.Z
            shifts = [objective.Z.rotate_effects(shift, nearby_Z) for shift in nearby.mode_shifts]
        return QuadratureMarginal(self.model, point, objective, mode, self.point_count, tol, shifts)

    def _reject_imprecise_point(
        self, marginal: MixedMarginal, previous: Evaluation[MarginalDetails] | None
    ) -> Evaluation[MarginalDetails]:
        """Shorten the step, or raise if the loss keeps decreasing as sigma approaches zero."""
        has_sigma = self.model.family.traits.sigma_index is not None
        if not has_sigma or (previous and marginal.loss > previous.loss):
            return self.create_nonfinite(marginal.point)
        raise ConvergenceError(
            "The random effects fit the response almost exactly, so sigma cannot be estimated. If "
            "the response is constant within groups, fit one row for each group. Otherwise make "
            "the groups fixed effects, as in C(g)."
        )

    def _create_evaluation(
        self, details: MarginalDetails, is_exact: bool
    ) -> Evaluation[MarginalDetails]:
        marginal, auxiliary = details.marginal, self.model.layout.auxiliary
        hessian, gradient = marginal.information + details.hessian_correction, marginal.gradient
        leading = slice(auxiliary.start)
        factor, is_definite = _compute_modified_inverse_factor(hessian[leading, leading])
        preconditioner = Preconditioner(DenseFactorization(factor))
        if self.model.layout.auxiliary_count:
            derivatives = AuxiliaryDerivatives(
                marginal.point[auxiliary],
                gradient[auxiliary],
                hessian[auxiliary, auxiliary],
                hessian[leading, auxiliary],
            )
            max_joint_decrement = _SMALL_STEP if self.model.is_quadratic else math.inf
            preconditioner, is_joint = self.model.auxiliary.extend_preconditioner(
                preconditioner, gradient, derivatives, max_joint_decrement
            )
            is_definite = is_definite and is_joint
        return Evaluation(
            marginal.point,
            marginal.loss,
            gradient,
            preconditioner,
            float(np.linalg.norm(preconditioner.multiply_factor_transpose(gradient))),
            details,
            is_hessian_current=is_exact and is_definite,
            rounding_error=marginal.rounding_error,
        )

    def _differentiate_gradient(
        self, marginal: MixedMarginal, preconditioner: Preconditioner
    ) -> MarginalDetails:
        """Compute the Hessian by forward differences, in whitened coordinates."""
        model, coef_count = self.model, self.model.layout.coef_count
        # For a quadratic loss, the information's block of coefficients is exact.
        exact_count = coef_count if model.is_quadratic else 0
        directions, whitening = self._create_difference_directions(preconditioner)
        step = max(_DIFFERENCE_STEP, math.sqrt(marginal.rounding_error))
        whitened = directions.T @ marginal.information @ directions
        cov_derivatives = None
        if model.is_profiled or model.has_few_groups:
            cov_derivatives = np.zeros((len(whitened), *marginal.coef_factor.shape))
        for k in range(exact_count, len(whitened)):
            point = marginal.point + step * directions[:, k]
            shifted = self.integrate_effects(point, marginal, _MIN_EFFECTS_TOL, is_small_step=True)
            whitened[k] = (shifted.gradient - marginal.gradient) @ directions / step
            if cov_derivatives is not None and k >= coef_count:
                cov_derivatives[k] = (shifted.coef_covariance - marginal.coef_covariance) / step
        whitened[:exact_count, exact_count:] = whitened[exact_count:, :exact_count].T
        hessian = whitening.T @ (whitened + whitened.T) @ whitening / 2
        if cov_derivatives is not None:
            cov_derivatives = np.tensordot(whitening[:, coef_count:].T, cov_derivatives, 1)
        return MarginalDetails(marginal, hessian - marginal.information, cov_derivatives)

    def _create_difference_directions(self, preconditioner: Preconditioner) -> tuple[Array, Array]:
        """Return a column of one standard error per free parameter, and the left inverse.

        The matrix is upper triangular, so that the first directions move only the coefficients.
        """
        factor = preconditioner.to_dense()
        free = np.flatnonzero(factor.any(axis=1))
        directions = np.zeros((len(factor), len(free)))
        directions[free] = triangularize_factor(factor[free])
        directions *= np.sign(directions[free].diagonal())  # independent of LAPACK's signs
        inverse = np.zeros(directions.T.shape)
        inverse[:, free] = np.linalg.inv(directions[free])
        return directions, inverse


def compute_covariance_factors(evaluation: Evaluation[MarginalDetails]) -> tuple[Array, ...]:
    """Return each grouping's covariance factor, with exact zeros for sds on the boundary."""
    marginal, factors = evaluation.details.marginal, []
    model, Z = marginal.model, marginal.effects_objective.Z
    error_factors = model.split_hyperparameters(evaluation.preconditioner.to_dense())
    tolerance = max(_BOUNDARY_TOLERANCE, 10 * evaluation.newton_decrement)
    for grouping, axes, error_factor in zip(model.groupings, Z.axes, error_factors):
        directions = axes.directions
        sd_jacobian = np.einsum("ia,eij,ja->ae", directions, grouping.entry_basis, directions)
        min_sds = tolerance * np.linalg.norm(sd_jacobian @ error_factor, axis=1)
        factors.append(axes.factor * (np.abs(axes.sds) > min_sds))
    return tuple(factors)


def _update_hessian_correction(
    marginal: MixedMarginal, previous: Evaluation[MarginalDetails] | None
) -> Array:
    """Apply a secant update as in Dennis, Gay and Welsch (1981), or reset the correction to 0."""
    information = marginal.information
    if previous is None:
        return np.zeros_like(information)
    previous_information = previous.details.marginal.information
    step, gradient_change = marginal.point - previous.point, marginal.gradient - previous.gradient
    curvature, previous_curvature = step @ information @ step, step @ previous_information @ step
    is_stable = abs(curvature - previous_curvature) < _MAX_INFORMATION_CHANGE * curvature
    if not (is_stable and step @ gradient_change > 0):
        return np.zeros_like(information)
    correction = previous.details.hessian_correction
    residual = gradient_change - ((information + previous_information) / 2 + correction) @ step
    return correction + compute_secant_update(step, residual, gradient_change)


def _compute_modified_inverse_factor(hessian: Array) -> tuple[Array, bool]:
    """Factor the inverse, using absolute eigenvalues. Also return whether none was negative."""
    scale = np.abs(hessian.diagonal()).clip(1e-300) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(hessian * np.outer(scale, scale))
    factor = scale[:, None] * eigenvectors / np.sqrt(np.abs(eigenvalues).clip(_MIN_EIGENVALUE))
    return factor, bool(eigenvalues[0] > -_DIFFERENCE_STEP)
