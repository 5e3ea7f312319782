"""A factored covariance of the coefficients, and the model-based covariance from the Hessian."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import diags_array, issparse

from pplglm.core.limits import check_array_size, check_factorization_size
from pplglm.core.types import Array, Operand
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.linalg.cholesky import compute_inverse_factor, sum_row_squares
from pplglm.linalg.factorization import DenseFactorization
from pplglm.priors.prior import Prior
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.fixed_effects import Absorption

_MAX_UNESTIMATED_FRACTION = 0.1
"""A robust variance is NaN if it omits more than this fraction of the model-based variance."""


@dataclass(frozen=True)
class NullSpaceCovariance:
    """A wide ridge's prior covariance in the null space of the design matrix."""

    sd: Array
    """The prior sd of each slope."""
    basis: Array
    """An orthonormal basis of the row space, in units of ``sd``."""

    def compute_variances(self, combinations: Array) -> Array:
        scaled = combinations * self.sd
        return sum_row_squares(scaled - scaled @ self.basis @ self.basis.T)

    def compute_slope_variances(self) -> Array:
        fractions = 1 - sum_row_squares(self.basis)
        for j in np.flatnonzero(fractions < 1e-6):  # recompute without catastrophic cancellation
            residual = self.basis @ self.basis[j]
            residual[j] -= 1
            fractions[j] = residual @ residual
        return self.sd**2 * fractions


class LevelCovariance(NamedTuple):
    """The term that an eliminated categorical factor adds to a covariance.

    It is ``sparse_factor.T @ sparse_factor - subtracted_factor @ subtracted_factor.T``.
    """

    sparse_factor: Operand
    subtracted_factor: Array | None = None

    def compute_variances(self, combinations: Operand | None = None) -> Array:
        """Return the variances of ``combinations``, or by default of the coefficients."""
        added, subtracted = self._multiply_factors(combinations)
        return (added * added).sum(axis=1) - sum_row_squares(subtracted)

    def to_dense(self, combinations: Operand | None = None) -> Array:
        added, subtracted = self._multiply_factors(combinations)
        return added @ added.T - subtracted @ subtracted.T

    def _multiply_factors(self, combinations: Operand | None) -> tuple[Operand, Array]:
        subtracted = self.subtracted_factor
        if subtracted is None:
            subtracted = np.empty((self.sparse_factor.shape[1], 0))
        if combinations is None:
            return self.sparse_factor.T, subtracted
        return combinations @ self.sparse_factor.T, combinations @ subtracted


class ExactFitCovariance(NamedTuple):
    """Identifies variances that a sandwich cannot estimate, because rows are fitted exactly."""

    model: "Covariance"
    """The model-based covariance."""
    unestimated: "Covariance"
    """The part of ``model`` in the directions in which all scores are zero."""


@dataclass(frozen=True)
class Covariance:
    """``factor @ factor.T`` in working coordinates, plus any of the optional terms."""

    factor: Array
    centring: Centring
    auxiliary_factor: Array
    """The rows of the joint covariance factor for the auxiliary parameters."""
    label: str = ""
    df: float | None = None
    """The degrees of freedom of t statistics, if they differ from the residual ones."""
    null_space: NullSpaceCovariance | None = None
    level_covariance: LevelCovariance | None = None
    exact_fit: ExactFitCovariance | None = None
    signed_terms: "tuple[tuple[int, Covariance], ...]" = ()
    """Pairs of a sign and a covariance. Two-way clustering has +1 and -1; strata have -1."""
    dispersion: float | None = None
    """The dispersion of a Gamma or quasi-likelihood fit. Tests divide the deviance by it."""
    adjusted_auxiliary: Array | None = None
    """The auxiliary parameters, if they were adjusted for the number of coefficients."""
    absorption: Absorption | None = None
    """Its Hessian is the precision of the fixed effects, given the other parameters."""

    def add_factors(self, factor: Array, auxiliary_factor: Array) -> "Covariance":
        """Add an independent error, of which these are the coefficient and auxiliary rows."""
        return replace(
            self,
            factor=np.hstack([self.factor, factor]),
            auxiliary_factor=np.hstack([self.auxiliary_factor, auxiliary_factor]),
        )

    def compute_user_factor(self) -> Array:
        """Return ``factor`` in the user's coordinates."""
        return self.centring.to_user_direction(self.factor.T).T

    def compute_variances(self) -> Array:
        """Return the variances of the user's coefficients."""
        variances = sum_row_squares(self.compute_user_factor())
        if (null_space := self.null_space) is not None:
            first_slope = int(self.centring.has_intercept)
            intercept_variance = null_space.compute_variances(self.centring.centre[None])
            variances[first_slope:] += null_space.compute_slope_variances()
            variances[:first_slope] += intercept_variance[:first_slope]
        if self.level_covariance is not None:
            variances = (variances + self.level_covariance.compute_variances()).clip(0)
        return self._finalize_variances(variances, Covariance.compute_variances)

    def to_dense(self) -> Array:
        """Return the covariance matrix of the user's coefficients."""
        factor = self.compute_user_factor()
        if self.null_space is not None:
            return self._to_dense_with_null_space(factor, self.null_space)
        matrix = factor @ factor.T
        if self.level_covariance is not None:
            matrix = matrix + self.level_covariance.to_dense()
        matrix += sum(sign * term.to_dense() for sign, term in self.signed_terms)
        is_undefined = np.isnan(self.compute_variances())
        matrix[is_undefined] = matrix[:, is_undefined] = np.nan
        return matrix

    def _to_dense_with_null_space(self, factor: Array, null_space: NullSpaceCovariance) -> Array:
        """Add the prior covariance, less its projection on the row space."""
        sd, first_slope = null_space.sd, int(self.centring.has_intercept)
        row_space_factor = np.pad(sd[:, None] * null_space.basis, ((first_slope, 0), (0, 0)))
        row_space_factor = self.centring.to_user_direction(row_space_factor.T).T
        matrix = np.hstack([factor, row_space_factor]) @ np.hstack([factor, -row_space_factor]).T
        if self.centring.has_intercept:
            intercept_covariances = -(sd**2) * self.centring.centre
            matrix[0, 1:] += intercept_covariances
            matrix[1:, 0] += intercept_covariances
        np.fill_diagonal(matrix, self.compute_variances())
        return matrix

    def compute_combination_variances(
        self, combinations: Operand, auxiliary_combinations: Array | None = None
    ) -> Array:
        """Return the variances of ``combinations @ coef + auxiliary_combinations @ auxiliary``.

        ``coef`` is in working coordinates.
        """
        whitened = np.asarray(combinations @ self.factor)
        if auxiliary_combinations is not None:
            whitened = whitened + auxiliary_combinations @ self.auxiliary_factor
        variances = sum_row_squares(whitened)
        if self.level_covariance is not None:
            variances = (variances + self.level_covariance.compute_variances(combinations)).clip(0)
        if self.null_space is not None:
            combinations = combinations.toarray() if issparse(combinations) else combinations
            first_slope = int(self.centring.has_intercept)
            variances += self.null_space.compute_variances(combinations[:, first_slope:])
        return self._finalize_variances(
            variances,
            lambda term: term.compute_combination_variances(combinations, auxiliary_combinations),
        )

    def compute_combination_covariance(self, combinations: Operand) -> Array:
        """Return the covariance of ``combinations @ coef`` for an MLE, which has no null space."""
        whitened = np.asarray(combinations @ self.factor)
        matrix = whitened @ whitened.T + sum(
            sign * term.compute_combination_covariance(combinations)
            for sign, term in self.signed_terms
        )
        if self.level_covariance is None:
            return matrix
        return matrix + self.level_covariance.to_dense(combinations)

    def compute_row_variances(self, block: RowBlock) -> Array:
        if not (self.null_space or self.level_covariance or self.exact_fit or self.signed_terms):
            return block.compute_row_variances(DenseFactorization(self.factor))
        return self.compute_combination_variances(block.to_operand())

    def _finalize_variances(
        self, variances: Array, compute_variances: "Callable[[Covariance], Array]"
    ) -> Array:
        """Add the variances of ``signed_terms``, and set those that have no estimate to NaN."""
        if self.exact_fit is not None:
            model_variances = compute_variances(self.exact_fit.model)
            unestimated_variances = compute_variances(self.exact_fit.unestimated)
            variances[unestimated_variances > _MAX_UNESTIMATED_FRACTION * model_variances] = np.nan
        if not self.signed_terms:
            return variances
        variances = variances + sum(
            sign * compute_variances(term) for sign, term in self.signed_terms
        )
        return np.where(variances > 0, variances, np.nan)


def check_covariance_size(estimate: Estimate) -> None:
    size = estimate.design.coef_count
    check_array_size("The covariance", size, size, "Read fit.stderr, or use fewer columns.")
    if not estimate.is_in_row_space:
        check_factorization_size(size, "Read fit.stderr, or use contrast() for a few coefficients.")


def compute_model_covariance(estimate: Estimate) -> Covariance:
    """Return the inverse Hessian at the mode, scaled by the variance if sigma is profiled."""
    design, prior, sigma = estimate.design, estimate.prior, estimate.residual_sd
    scale = 1.0 if sigma is None else sigma
    if estimate.reduced is not None:
        row_space, reduced_estimate = estimate.reduced
        estimate.get_verified_design()
        reduced_covariance = compute_model_covariance(reduced_estimate)
        # The reduced rows are already centred, so their user coordinates are the working ones.
        factor = row_space.expand_coefficients(reduced_covariance.compute_user_factor())
        prior_sds = compute_prior_sds(prior, design.slopes, scale)
        return Covariance(
            factor,
            design.centring,
            reduced_covariance.auxiliary_factor,
            null_space=NullSpaceCovariance(prior_sds, row_space.basis),
        )
    factor, diagonal = estimate.split_covariance_factor
    if sigma is not None and not (prior.is_mode_independent_of_sigma or prior.known_sigma):
        # The Hessian weights the prior by sigma at the mode. Use the reported sigma instead.
        weight_change = sigma**2 - estimate.prior_hessian_scale
        correction = compute_inverse_factor(
            np.eye(design.coef_count) + weight_change * estimate.whitened_prior_hessian
        )
        factor = factor @ correction.factor if correction.max_vif < math.inf else factor
    level_covariance = None
    if np.ndim(diagonal):
        level_covariance = LevelCovariance(diags_array(scale * np.sqrt(diagonal)))
    layout = estimate.layout
    return Covariance(
        scale * factor[layout.all_coef],
        design.centring,
        factor[layout.auxiliary],
        level_covariance=level_covariance,
        absorption=estimate.absorption and estimate.absorption.scale_variances(scale**2),
    )


def compute_prior_sds(prior: Prior, slopes: slice, sigma: Array | float) -> Array:
    return (sigma if prior.is_sigma_scaled else 1.0) / np.sqrt(prior.gaussian.precision[slopes])
