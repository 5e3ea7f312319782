"""A regression's joint density with a model of its Hessian, as the SVI loop needs it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.linalg.factorization import DenseFactorization, Factorization
from pplglm.objectives.block_sums import DataDerivatives
from pplglm.objectives.joint_density import JointDensity
from pplglm.priors.density import PriorDerivatives
from pplglm.solvers.auxiliary import AuxiliaryDerivatives, AuxiliaryParameters
from pplglm.solvers.descent import NEGLIGIBLE_HESSIAN_CHANGE
from pplglm.solvers.hessians import FactorizedHessian, HessianModel
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.separation import SeparationCheck

_MIN_RELATIVE_WEIGHT = 1e-10
"""Rows whose working weight is a smaller fraction of the mean weight do not tighten ``tol``."""

_CANCELLATION_TOLERANCE = 1e-12
"""A difference below this fraction of its terms may be rounding error."""

_MAX_ROW_SHIFT = 8
"""A step of one standard error moves a row's eta by up to about this over sqrt(N)."""


class NewtonDetails(NamedTuple):
    data: DataDerivatives
    prior: PriorDerivatives
    hessian: FactorizedHessian


@dataclass(frozen=True)
class NewtonObjective(Objective[NewtonDetails]):
    density: JointDensity
    hessian: HessianModel
    auxiliary: AuxiliaryParameters
    separation: SeparationCheck
    fixed_direction: Array | None = None
    """Its product with the coefficients stays constant. If it is empty, they all do."""

    @classmethod
    def from_density(cls, density: JointDensity, hessian: HessianModel) -> Self:
        parts = density.design, density.family, density.prior
        return cls(
            density, hessian, AuxiliaryParameters.from_prior(*parts), SeparationCheck(*parts)
        )

    @property
    def design(self) -> Design:
        return self.density.design

    @cached_property
    def hessian_cost(self) -> float:
        return self.hessian.cost

    @property
    def max_steps(self) -> int:
        return 1000 if self.hessian.is_exact else 20_000

    @cached_property
    def is_quadratic(self) -> bool:
        prior = self.density.prior
        is_scale_free = prior.is_sigma_scaled and prior.sigma is None
        has_fixed_shape = not self.auxiliary.free_indices or is_scale_free
        return not self.hessian.is_exact and self.density.data.is_quadratic and has_fixed_shape

    @cached_property
    def final_step_threshold(self) -> float:
        saves_a_pass = self.hessian.is_exact and not self.density.data.is_quadratic
        if not (saves_a_pass and self.density.prior.is_gaussian and self.fixed_direction is None):
            return 0.0
        shift = _MAX_ROW_SHIFT * self.density.family.predictor_count
        return NEGLIGIBLE_HESSIAN_CHANGE * math.sqrt(self.design.row_count) / shift

    def weaken_prior(self, strength: float) -> Self:
        return replace(self, density=replace(self.density, prior_strength=strength))

    def fix_auxiliary(self) -> Self:
        return replace(self, auxiliary=self.auxiliary._replace(free_indices=[]))

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[NewtonDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[NewtonDetails]:
        density, model, is_constant = self.density, self.hessian, self.hessian.is_constant
        update_hessian = previous is None or (update_hessian and not is_constant)
        joint = density.compute_derivatives(point, model.compute_gram if update_hessian else None)
        (data, prior), loss, gradient = joint, joint.loss, joint.gradient
        if not (math.isfinite(loss + gradient.sum()) and data.hessian_scale > 0):
            return self.create_nonfinite(point)

        coef, auxiliary = density.layout.split_point(point)
        prior_weight, updated = prior.hessian_scale / data.hessian_scale, None
        if update_hessian:
            updated = model.factorize_hessian(point, data, density.prior_loss, prior_weight)
            # A singular Hessian comes from dependent columns, or else from this point.
            if updated is None and (previous is None or not density.data.is_quadratic):
                model.factorize_design(density.prior_loss, coef, prior_weight)
            if updated is None and previous is not None:
                self.check_mode_exists()
        if (hessian := updated or (previous.details.hessian if previous else None)) is None:
            return self.create_nonfinite(point)
        is_constrained = self.fixed_direction is not None
        is_current = is_constant or bool(updated and (updated.is_unmodified or is_constrained))

        factorization = self._apply_constraint(hessian.factorization)
        preconditioner = Preconditioner(factorization, data.hessian_scale**-0.5)
        rounding_error = density.data.estimate_rounding_error(
            coef, data, hessian.column_norms, hessian.amplification
        )
        if len(auxiliary):
            if (
                previous
                and model.is_exact
                and not (data.cross_hessian.ndim or density.data.is_quadratic)
            ):
                data = data._replace(cross_hessian=previous.details.data.cross_hessian)
            auxiliary_hessian = joint.auxiliary_hessian
            if self._is_sigma_profiled:
                # Step sigma for the loss that the coefficients' step will leave, which is known.
                decrease = (z := preconditioner.multiply_factor_transpose(gradient)) @ z
                gradient[density.layout.auxiliary] += decrease
                floor = _CANCELLATION_TOLERANCE * auxiliary_hessian
                auxiliary_hessian = np.maximum(auxiliary_hessian - 2 * decrease, floor)
            derivatives = AuxiliaryDerivatives(
                auxiliary, gradient[density.layout.auxiliary], auxiliary_hessian, data.cross_hessian
            )
            # Far from the mode of a quadratic loss, decouple the steps in coef and sigma.
            limit = max(1, rounding_error) if density.data.is_quadratic else math.inf
            preconditioner, is_joint = self.auxiliary.extend_preconditioner(
                preconditioner, gradient, derivatives, limit
            )
            is_current = is_current and (is_joint or is_constant)

        z = preconditioner.multiply_factor_transpose(gradient)
        if not model.is_exact:
            z[density.layout.all_coef] *= hessian.gradient_scales
            rounding_error *= hessian.amplification
        return Evaluation(
            point,
            loss,
            gradient,
            preconditioner,
            math.sqrt(z @ z),
            NewtonDetails(data, prior, hessian),
            is_hessian_current=is_current,
            is_newton=is_current and model.is_exact and not density.prior.is_bias_reducing,
            rounding_error=rounding_error,
            tolerance_factor=1.0 if is_constrained else self._compute_tolerance_factor(data),
        )

    def bound_hessian_change(self, point: Array, step: Array) -> float:
        return self.density.data.bound_hessian_change(point, step)

    def check_mode_exists(self) -> None:
        self.separation.check_not_separated()

    @cached_property
    def _is_sigma_profiled(self) -> bool:
        is_free = self.auxiliary.is_sigma_free and self.density.prior.sigma is None
        is_solved_in_one_step = self.hessian.is_constant and self.hessian.is_exact
        return self.density.data.is_profiled and is_free and is_solved_in_one_step

    def _compute_tolerance_factor(self, data: DataDerivatives) -> float:
        """A row's eta, and so its working weight, moves by at most the decrement / sqrt(weight)."""
        floor = _MIN_RELATIVE_WEIGHT * self.density.data.mean_weight
        return 1.0 if data.min_weight is None else math.sqrt(min(1.0, max(data.min_weight, floor)))

    def _apply_constraint(self, factorization: Factorization) -> Factorization:
        if self.fixed_direction is None:
            return factorization
        if not self.fixed_direction.size:
            return DenseFactorization(np.empty((factorization.shape[0], 0)))
        factor = factorization.to_dense()
        normal = self.fixed_direction @ factor
        return DenseFactorization(factor - np.outer(factor @ normal, normal) / (normal @ normal))
