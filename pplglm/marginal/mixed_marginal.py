"""The loss with the random effects integrated out, at one point, and its derivatives.

Laplace's method approximates the effects' density by a normal at their conditional mode, and is
exact for a linear model. The loss is then the joint loss at that mode, plus half the log
determinant of the Hessian there. REML also integrates out the coefficients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from pplglm.core.types import Array
from pplglm.design.groups import Grouping
from pplglm.design.predictors import apply_row_matrices
from pplglm.linalg.block_arrowhead import BlockArrowheadFactorization
from pplglm.linalg.cholesky import EPS, compute_inverse_factor
from pplglm.linalg.factorization import DenseFactorization
from pplglm.marginal.effects_objective import EffectsDetails, EffectsObjective
from pplglm.marginal.mixed_model import MixedModel
from pplglm.marginal.schur_refinement import compute_row_variances
from pplglm.objectives.laplace_marginal import LaplaceMarginal
from pplglm.priors.density import PriorDerivatives
from pplglm.priors.random_effects import PrincipalAxes
from pplglm.solvers.solver import SolverResult


class AbsorbedColumns(NamedTuple):
    """The ridge regressions of columns on the spherical effects, with one row per column."""

    effects: Array
    residuals: Array


class _Gradients(NamedTuple):
    total: Array
    """The gradient with respect to the point."""
    relative: list[Array]
    """For each covariance factor L, ``L.T`` times the gradient with respect to L."""


@dataclass(frozen=True)
class MixedMarginal:
    model: MixedModel
    point: Array
    effects_objective: EffectsObjective
    mode: SolverResult[EffectsDetails]

    @property
    def details(self) -> EffectsDetails:
        return self.mode.evaluation.details

    @cached_property
    def prior(self) -> PriorDerivatives:
        coef, auxiliary = self.model.layout.split_point(self.point)
        return self.model.prior_loss.compute_derivatives(
            self.model.to_working_coefficients(coef), auxiliary
        )

    @cached_property
    def data_loss(self) -> float:
        """The negative log marginal likelihood."""
        return self.laplace_loss

    @property
    def laplace_loss(self) -> float:
        joint_loss = self.mode.loss + self.model.effects_prior.compute_normalizer()
        squared_decrement = self.mode.evaluation.newton_decrement**2
        return LaplaceMarginal(joint_loss, self.details.factorization, squared_decrement).loss

    @cached_property
    def reml_correction(self) -> float:
        """The term that REML adds to the loss."""
        if not self.model.is_reml:
            return 0.0
        return LaplaceMarginal(-self.model.log_volume, DenseFactorization(self.coef_factor)).loss

    @property
    def loss(self) -> float:
        return self.data_loss + self.reml_correction + self.prior.loss

    @property
    def rounding_error(self) -> float:
        """With several factors Z is rank deficient, which loses precision when sigma is small."""
        factorization = self.details.factorization
        error = EPS * factorization.entries.max() * bool(factorization.pattern.bin_count)
        if factorization.is_refined:
            error = error**2 / 1e3
        return self.mode.evaluation.rounding_error + error

    @cached_property
    def absorbed_columns(self) -> AbsorbedColumns:
        return self.absorb_columns(self.model.X)

    @cached_property
    def coef_hessian(self) -> Array:
        gram = self.compute_marginal_gram(self.absorbed_columns, self.absorbed_columns)
        return gram + self.prior.hessian_scale * self.model.prior_hessian

    @cached_property
    def coef_factor(self) -> Array:
        """A factor of the inverse of ``coef_hessian``."""
        return compute_inverse_factor(self.coef_hessian).factor

    @property
    def coef_covariance(self) -> Array:
        return self.coef_factor @ self.coef_factor.T

    def apply_weights(self, values: Array) -> Array:
        return apply_row_matrices(self.details.derivatives.working_weights, values)

    def predict_mode(self, point: Array) -> Array:
        """Extrapolate the effects' mode linearly in the coefficients and covariance factors."""
        Z, derivatives = self.effects_objective.Z, self.details.derivatives
        step = point - self.point
        axes_changes = [
            PrincipalAxes(factor_step @ axes.directions, np.ones(1))
            for factor_step, axes in zip(self.model.create_factors(step), Z.axes)
        ]
        Z_change = Z.matrix.scale_columns(axes_changes)
        coef_step = step[self.model.layout.all_coef]
        eta_change = coef_step @ self.model.X + Z_change.multiply_vector(self.mode.point)
        gradient = Z.multiply_transpose(self.apply_weights(eta_change))
        gradient += Z_change.multiply_transpose(derivatives.gradient)
        return self.mode.point - self.details.factorization.solve_system(gradient)

    def absorb_columns(self, columns: Array) -> AbsorbedColumns:
        Z = self.effects_objective.Z
        effects, residuals = np.zeros((len(columns), Z.pattern.size)), columns.copy()
        for _ in range(1 + 2 * self.details.factorization.is_refined):  # iterative refinement
            products = [Z.multiply_transpose(self.apply_weights(column)) for column in residuals]
            gradients = np.reshape(products, effects.shape)
            effects += self.details.factorization.solve_system(gradients - effects)
            for column, effect, residual in zip(columns, effects, residuals):
                np.subtract(column, Z.multiply_vector(effect), out=residual)
        return AbsorbedColumns(effects, residuals)

    def compute_marginal_gram(self, left: AbsorbedColumns, right: AbsorbedColumns) -> Array:
        """Return the columns' inner products under the rows' inverse marginal covariance."""
        weighted = self.apply_weights(left.residuals)
        return weighted @ right.residuals.T + left.effects @ right.effects.T

    @property
    def prior_gradient(self) -> Array:
        model = self.model
        coef_gradient, auxiliary_gradient = model.pooled.layout.split_point(self.prior.gradient)
        zeros = np.zeros(model.effects_prior.hyperparameter_count)
        return model.layout.join_point(coef_gradient @ model.basis, auxiliary_gradient, zeros)

    @property
    def gradient(self) -> Array:
        return self._gradients.total

    @cached_property
    def _gradients(self) -> _Gradients:
        model, Z = self.model, self.effects_objective.Z
        eta, derivatives, factorization = self.details
        # The log determinant's derivative in a row's working weight is the variance of its eta.
        variances = compute_row_variances(factorization, Z)
        if model.is_reml:
            variances += ((self.coef_factor.T @ self.absorbed_columns.residuals) ** 2).sum(axis=0)
        likelihood = self.effects_objective.likelihood
        log_det_gradient, log_det_auxiliary_gradient = likelihood.differentiate_weight_sum(
            model.rows, eta, variances / 2
        )
        adjoint = factorization.solve_system(Z.multiply_transpose(log_det_gradient))
        # Solve for the last Newton step again: a difference of points would lose precision.
        last_step = factorization.solve_system(self.mode.evaluation.gradient)
        eta_shift = -Z.multiply_vector(last_step + adjoint)

        coef_gradient = model.X @ (
            derivatives.gradient + log_det_gradient + self.apply_weights(eta_shift)
        )
        auxiliary_gradient = derivatives.auxiliary_gradient.sum(axis=0)
        auxiliary_gradient = auxiliary_gradient + eta_shift @ derivatives.cross_hessian
        auxiliary_gradient += log_det_auxiliary_gradient
        if model.is_reml and model.prior_loss.prior.is_sigma_scaled:
            prior_trace = (self.coef_factor * (model.prior_hessian @ self.coef_factor)).sum()
            auxiliary_gradient -= self.prior.hessian_scale * prior_trace
        relative_gradients = self._compute_relative_gradients(adjoint)
        factor_gradient = self._to_factor_gradient(relative_gradients)
        gradient = model.layout.join_point(coef_gradient, auxiliary_gradient, factor_gradient)
        return _Gradients(gradient + self.prior_gradient, relative_gradients)

    def _compute_relative_gradients(self, adjoint: Array) -> list[Array]:
        """Return ``_Gradients.relative``. ``adjoint`` accounts for the change in the mode."""
        split_by_factor = self.effects_objective.Z.pattern.split_by_factor
        effects = split_by_factor(self.mode.point)
        gradients = [-u.T @ u for u in effects]
        if self.model.is_reml:
            sensitivities = split_by_factor(self.coef_factor.T @ self.absorbed_columns.effects)
            for gradient, sensitivity in zip(gradients, sensitivities):
                gradient -= np.tensordot(sensitivity, sensitivity, ((0, 1), (0, 1)))
        traces = _compute_block_traces(self.details.factorization)
        for gradient, u, v, trace in zip(gradients, effects, split_by_factor(adjoint), traces):
            gradient += v.T @ u + u.T @ v
            gradient += trace
        return gradients

    def _to_factor_gradient(self, relative_gradients: list[Array]) -> Array:
        """Return the gradient with respect to the free entries of the symmetric factors."""
        parts = zip(self.effects_objective.Z.axes, relative_gradients, self.model.groupings)
        gradients = [
            np.tensordot(grouping.entry_basis, rotation @ (relative / sds[:, None]) @ rotation.T)
            for (rotation, sds), relative, grouping in parts
        ]
        return np.concatenate(gradients)

    @cached_property
    def information(self) -> Array:
        """The average of the observed and expected information: a cheap approximate Hessian.

        See Gilmour, Thompson and Cullis (1995).
        """
        Z, columns = self.effects_objective.Z, self.absorbed_columns
        variate_effects, second_order_term, damping = self._compute_factor_terms()
        variates = self.absorb_columns(np.array([*map(Z.multiply_vector, variate_effects)]))
        auxiliary_cross = columns.residuals @ self.details.derivatives.cross_hessian
        cross_block = np.hstack([self.compute_marginal_gram(columns, variates), auxiliary_cross])
        coupling_term = cross_block.T @ np.linalg.solve(self.coef_hessian, cross_block)
        schur_complement = self._compute_doubled_information(variates) - coupling_term
        if auxiliary_count := self.model.layout.auxiliary_count:
            damping = block_diag(damping, np.eye(auxiliary_count))
        variance_block = damping @ schur_complement @ damping.T / 2 + coupling_term
        variance_block[: len(second_order_term), : len(second_order_term)] += second_order_term
        return np.block([[self.coef_hessian, cross_block], [cross_block.T, variance_block]])

    def _compute_doubled_information(self, variates: AbsorbedColumns) -> Array:
        """Return twice the information of the covariance factors and auxiliary parameters."""
        Z, (_, derivatives, factorization) = self.effects_objective.Z, self.details
        effects_cross = Z.multiply_transpose_batch(derivatives.cross_hessian.T)
        whitened = effects_cross.reshape(-1, Z.pattern.size)
        if len(whitened):
            whitened = factorization.multiply_factor_transpose(whitened)
        cross_block = variates.residuals @ derivatives.cross_hessian
        auxiliary_hessian = derivatives.auxiliary_hessian.sum(axis=0) + self.prior.auxiliary_hessian
        return np.block(
            [
                [self.compute_marginal_gram(variates, variates), cross_block],
                [cross_block.T, 2 * auxiliary_hessian - whitened @ whitened.T],
            ]
        )

    def _compute_factor_terms(self) -> tuple[Array, Array, Array]:
        """Return the factors' working variates (as effects), second-order term and damping."""
        Z = self.effects_objective.Z
        variate_effects, second_order_terms, dampings = [], [], []
        for k, grouping in enumerate(self.model.groupings):
            (directions, sds), relative_gradient = Z.axes[k], self._gradients.relative[k]
            u = Z.pattern.split_by_factor(self.mode.point)[k]
            basis = directions.T @ grouping.entry_basis @ directions
            effects = np.zeros((len(basis), Z.pattern.size))
            Z.pattern.split_by_factor(effects)[k][...] = u @ (basis / sds + basis / sds[:, None])
            variate_effects.append(effects)
            second_order_terms.append(
                _compute_second_order_term(grouping, basis, sds, relative_gradient)
            )
            scales = _compute_damping_scales(u, relative_gradient)
            damped_basis = directions @ (basis * np.outer(scales, scales)) @ directions.T
            dampings.append(damped_basis[:, grouping.free_mask])
        return np.vstack(variate_effects), block_diag(*second_order_terms), block_diag(*dampings)


def _compute_second_order_term(
    grouping: Grouping, basis: Array, sds: Array, relative_gradient: Array
) -> Array:
    """Return the positive part of the Hessian term that arises from squaring the factor.

    At an sd of zero this is the only term. ``basis`` is the entry basis, on the principal axes.
    """
    gradient = relative_gradient / np.outer(sds, sds) * grouping.correlated_mask
    eigenvalues, eigenvectors = np.linalg.eigh((gradient + gradient.T) / 2)
    factor = (basis @ (eigenvectors * np.sqrt(eigenvalues.clip(0)))).reshape(len(basis), -1)
    return factor @ factor.T


def _compute_damping_scales(spherical_effects: Array, relative_gradient: Array) -> Array:
    """Return a scale for the information along each principal axis.

    Far from the mode, one step then multiplies an sd by the ratio of the effects' norm to its
    expected value. Newton's method would need many steps.
    """
    sums_of_squares = (spherical_effects * spherical_effects).sum(axis=0)
    expected_sums = np.abs(sums_of_squares + relative_gradient.diagonal()).clip(1e-300)
    ratios = np.sqrt(sums_of_squares / expected_sums).clip(1e-2, 1e4)
    return ((1 + ratios) / (2 * np.maximum(ratios, ratios**2))) ** 0.25


def _compute_block_traces(factorization: BlockArrowheadFactorization) -> list[Array]:
    """Sum, for each grouping, the diagonal blocks of the data Hessian times the joint inverse."""
    pattern = factorization.pattern
    traces = [np.zeros((term_count, term_count)) for _, term_count in pattern.shapes]
    blocks = [*map(pattern.split_blocks, (factorization.entries, factorization.inverse_entries))]
    for pairs, hessian, inverse in zip(pattern.level_pairs, *blocks):
        traces[pairs.first] += np.tensordot(hessian, inverse, ((0, 2), (0, 2)))
        if pairs.first != pairs.second:
            traces[pairs.second] += np.tensordot(hessian, inverse, ((0, 1), (0, 1)))
    if not factorization.is_refined:
        return traces
    # The product also equals the identity minus the inverse, without cancellation at large sds.
    for pairs, hessian, inverse in zip(pattern.level_pairs, *blocks):
        if pairs.first == pairs.second:
            is_large = hessian.mean(axis=0).diagonal()[:, None] > 1
            complement = (np.eye(hessian.shape[1]) - inverse).sum(axis=0)
            traces[pairs.first] = np.where(is_large, complement, traces[pairs.first])
    return traces
