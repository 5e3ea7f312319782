"""Laplace's approximation to the marginal loss, corrected by quadrature over each chain.

With one chain of nested factors, the result equals that quadrature. With crossed factors, each
chain is integrated out given the other factors' effects. These then move to the mode of the
partly integrated loss, since their joint mode is shrunk too far. The corrections are added.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.marginal.mixed_marginal import MixedMarginal
from pplglm.marginal.quadrature import Chain, Integral
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.solver import StoppingRule

_CHAIN_STOPPING = StoppingRule(tol=1e-6)
"""The stopping rule for a chain's effects, given the other factors' effects."""


class ChainCorrection(NamedTuple):
    loss: float
    gradient: Array
    mode_shift: Array
    """The displacement of the spherical effects from their joint mode."""


@dataclass(frozen=True)
class QuadratureMarginal(MixedMarginal):
    point_count: int
    tol: float
    """The tolerance for the mode of the other factors' effects."""
    start_shifts: Sequence[Array] = ()
    """Initial values of ``mode_shifts``."""

    @cached_property
    def data_loss(self) -> float:
        return self.laplace_loss + sum(correction.loss for correction in self.corrections)

    @property
    def gradient(self) -> Array:
        return super().gradient + sum(correction.gradient for correction in self.corrections)

    @cached_property
    def corrections(self) -> list[ChainCorrection]:
        shifts = self.start_shifts or [0 * self.mode.point] * len(self.model.chains)
        return [*map(self._compute_correction, self.model.chains, shifts)]

    @property
    def mode_shifts(self) -> list[Array]:
        return [correction.mode_shift for correction in self.corrections]

    def _compute_correction(self, chain: Chain, start_shift: Array) -> ChainCorrection:
        joint_mode = self.mode.point
        quadrature = _OtherEffectsObjective(self, chain, self.point_count)
        if not self.model.has_crossed_factors:  # a one-point rule would repeat Laplace's method
            corrected = quadrature.evaluate_at_mode(joint_mode)
            gradient = quadrature.compute_parameter_gradient(corrected) + self.prior_gradient
            gradient -= super().gradient
            return ChainCorrection(corrected.loss - self.laplace_loss, gradient, start_shift)
        laplace = _OtherEffectsObjective(self, chain, 1)
        baseline = laplace.evaluate_at_mode(joint_mode)
        start = quadrature.evaluate_point(joint_mode + start_shift)
        result = minimize_objective(quadrature, start, StoppingRule(tol=self.tol))
        corrected = result.check_status().evaluation
        adjoint = self.details.factorization.solve_system(baseline.gradient)
        gradient = quadrature.compute_parameter_gradient(corrected)
        gradient -= laplace.compute_parameter_gradient(baseline, adjoint)
        mode_shift = corrected.details.effects - joint_mode
        return ChainCorrection(corrected.loss - baseline.loss, gradient, mode_shift)


class _OtherEffectsDetails(NamedTuple):
    integral: Integral
    effects: Array
    """All spherical effects, with the chain's at their mode given the others."""


@dataclass(frozen=True)
class _OtherEffectsObjective(Objective[_OtherEffectsDetails]):
    """The loss of the effects outside ``chain``, with the chain's effects integrated out.

    The chain's entries of a point serve only as initial values.
    """

    marginal: MixedMarginal
    chain: Chain
    point_count: int

    @property
    def max_steps(self) -> int:
        return 100

    @cached_property
    def other_mask(self) -> Array:
        pattern = self.marginal.model.Z.pattern
        mask = np.ones(pattern.size, bool)
        for k in self.chain.factors:
            pattern.split_by_factor(mask)[k][...] = False
        return mask

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[_OtherEffectsDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[_OtherEffectsDetails]:
        joint, chain_mask = self.marginal.effects_objective, ~self.other_mask
        chain_matrix = self.marginal.model.chain_matrices[self.chain]
        chain_objective = replace(
            joint,
            Z=chain_matrix.scale_columns([joint.Z.axes[k] for k in sorted(self.chain.factors)]),
            fixed_eta=joint.fixed_eta + joint.Z.multiply_vector(point * self.other_mask),
        )
        start = chain_objective.evaluate_point(point[chain_mask])
        if not np.isfinite(start.newton_decrement):
            return self.create_nonfinite(point)
        chain_mode = minimize_objective(chain_objective, start, _CHAIN_STOPPING).check_status()
        effects = point.copy()
        effects[chain_mask] = chain_mode.point
        return self.evaluate_at_mode(effects)._replace(point=point)

    def evaluate_at_mode(self, effects: Array) -> Evaluation[_OtherEffectsDetails]:
        """Evaluate ``effects`` in which the chain's entries are already at their mode."""
        joint, integral = self.marginal.effects_objective, self._integrate_chain(effects)
        other_effects = effects * self.other_mask
        data_gradient = joint.Z.multiply_transpose(integral.eta_gradient)
        gradient = data_gradient * self.other_mask + other_effects
        preconditioner = Preconditioner(self.marginal.details.factorization)
        return Evaluation(
            effects,
            integral.loss + joint.prior.compute_loss(other_effects, joint.hyperparameters),
            gradient,
            preconditioner,
            float(np.linalg.norm(preconditioner.multiply_factor_transpose(gradient))),
            _OtherEffectsDetails(integral, effects),
            is_newton=False,
            rounding_error=10 * self.marginal.mode.evaluation.rounding_error,
        )

    def compute_parameter_gradient(
        self, evaluation: Evaluation[_OtherEffectsDetails], adjoint: Array | None = None
    ) -> Array:
        """Return the gradient of ``evaluation.loss`` with respect to the mixed model's point.

        If the other effects are at their joint mode, pass ``adjoint``: the inverse joint Hessian
        times ``evaluation.gradient``. At this objective's mode, their change has no first-order
        effect on the loss.
        """
        model, derivatives = self.marginal.model, self.marginal.details.derivatives
        _, eta_gradient, path_gradient, auxiliary_gradient = evaluation.details.integral
        row_effects = self._gather_row_effects(evaluation.details.effects)

        def select_predictor(values: Array, k: int) -> Array:
            return values.reshape(len(model.rows), -1)[:, model.groupings[k].predictor, None]

        column_gradients = [
            select_predictor(eta_gradient, k) * u for k, u in enumerate(row_effects)
        ]
        chain_gradients = np.hsplit(path_gradient, np.cumsum(self.chain.term_counts)[:-1])
        for k, gradient in zip(self.chain.factors, chain_gradients):
            column_gradients[k] = gradient
        if adjoint is not None:
            eta_adjoint = -self.marginal.effects_objective.Z.multiply_vector(adjoint)
            weighted_adjoint = self.marginal.apply_weights(eta_adjoint)
            for k, row_adjoint in enumerate(self._gather_row_effects(adjoint)):
                column_gradients[k] += select_predictor(weighted_adjoint, k) * row_effects[k]
                column_gradients[k] -= select_predictor(derivatives.gradient, k) * row_adjoint
            eta_gradient = eta_gradient + weighted_adjoint
            auxiliary_gradient = auxiliary_gradient + eta_adjoint @ derivatives.cross_hessian
        factor_gradients = [
            np.tensordot(grouping.entry_basis, columns.T @ gradient)
            for grouping, columns, gradient in zip(
                model.groupings, model.membership.columns, column_gradients
            )
        ]
        return model.layout.join_point(
            model.X @ eta_gradient, auxiliary_gradient, np.concatenate(factor_gradients)
        )

    def _integrate_chain(self, effects: Array) -> Integral:
        joint, columns = self.marginal.effects_objective, self.marginal.model.membership.columns
        symmetric_factors = [axes.factor @ axes.directions.T for axes in joint.Z.axes]
        row_effects = self._gather_row_effects(effects)
        return self.chain.integrate_effects(
            joint.likelihood,
            joint.rows,
            joint.fixed_eta + joint.Z.multiply_vector(effects),
            np.hstack([np.dot(columns[k], symmetric_factors[k]) for k in self.chain.factors]),
            np.hstack([row_effects[k] for k in self.chain.factors]),
            np.repeat(
                [self.marginal.model.groupings[k].predictor for k in self.chain.factors],
                self.chain.term_counts,
            ),
            self.point_count,
        )

    def _gather_row_effects(self, spherical_effects: Array) -> list[Array]:
        """Return each row's effects by grouping, in the symmetric covariance factor's basis."""
        Z, membership = self.marginal.effects_objective.Z, self.marginal.model.membership
        parts = zip(Z.pattern.split_by_factor(spherical_effects), Z.axes, membership.codes)
        return [np.dot(u, axes.directions.T)[codes] for u, axes, codes in parts]
