"""The fitted random effects of an estimate. They hold no rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array, Operand
from pplglm.design.groups import Grouping, GroupMembership
from pplglm.design.rows import Rows
from pplglm.families.family import get_first_predictor
from pplglm.linalg.block_arrowhead import BlockArrowheadFactorization
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.priors.random_effects import RandomEffectsPrior


class Integration(NamedTuple):
    """How the effects were integrated out."""

    point_count: int = 1
    """Of adaptive quadrature, in each dimension. One is Laplace's method."""
    error: float | None = None
    """In the estimates, in standard errors, if it determined ``point_count``."""
    loss_change: float = 0.0
    """What the finer rule that measured the error adds to the loss."""
    is_fixed: bool = False
    """Whether the log-likelihood is that of this very rule, and not the most accurate available."""


class MarginalLikelihood(NamedTuple):
    log_likelihood: float
    is_reml: bool
    integration: Integration = Integration()


class VarianceUncertainty(NamedTuple):
    """How the error of the estimated variances affects other estimates."""

    cov_derivatives: Array | None
    """The change in the coefficients' covariance, per standard error of each variance."""
    cov_bias: Array | None = None
    """What the coefficients' covariance lacks, since maximum likelihood shrinks the variances."""
    variance_errors: Array | None = None
    """A row for each entry of each covariance of effects: its error, regressed on those of the
    coefficients and the auxiliary parameters; then a factor of the residual covariance."""


@dataclass(frozen=True)
class GroupEffects:
    prior: RandomEffectsPrior
    covariance_factors: tuple[Array, ...]
    """For each grouping, of a level's effects on the standardized columns."""
    spherical_effects: Array
    """At their mode."""
    factorization: BlockArrowheadFactorization
    """Of the Hessian in ``spherical_effects``, with the coefficients held fixed."""
    coef_sensitivities: Array
    """How far each of ``spherical_effects`` falls per unit of each working coefficient."""
    marginal: MarginalLikelihood
    uncertainty: VarianceUncertainty
    absorbs_sigma: bool = False
    """Whether the effects' covariance includes the noise, which the data cannot tell from it."""
    predictor_count: int = 1
    coef_factor: Array | None = None
    """Of the coefficients' covariance given the sds, in their prior's units. It is not saved."""

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return self.prior.groupings

    def compute_row_effects(self, membership: GroupMembership) -> Array:
        """Return the effects' part of each row's linear predictor."""
        parts = [
            self.create_matrix(part) @ self.spherical_effects
            for part in self.split_by_predictor(membership)
        ]
        return parts[0] if len(parts) == 1 else np.column_stack(parts)

    def split_by_predictor(self, membership: GroupMembership) -> list[GroupMembership]:
        """Return, for each predictor, the membership with the other predictors' columns zeroed."""
        if self.predictor_count == 1:
            return [membership]
        return [
            membership.scale_rows(self.groupings, row[None]) for row in np.eye(self.predictor_count)
        ]

    def add_to_offset(self, rows: Rows) -> Rows:
        if rows.membership is None:
            return rows
        effects = self.compute_row_effects(rows.membership)
        if rows.offset is not None:
            get_first_predictor(effects)[...] += rows.offset
        return replace(rows, offset=effects)

    def compute_uncertainty(self, membership: GroupMembership) -> tuple[Array, Array, Array]:
        """Return each row effect's sensitivity to the coefficients, and its variance given them:
        the part from known levels, and the part from new ones.
        """
        Z = self.create_matrix(membership)
        scaled = membership.multiply_columns(self.covariance_factors)
        new = [(codes < 0) * sum_row_squares(z) for codes, z in zip(scaled.codes, scaled.columns)]
        known = self.factorization.compute_combination_variances(Z)
        return Z @ self.coef_sensitivities, known, np.sum(new, axis=0)

    def compute_variances(self, membership: GroupMembership) -> Array:
        """Return the variance of each row's effect, as if all its levels were new."""
        scaled = membership.multiply_columns(self.covariance_factors)
        return np.sum([sum_row_squares(z) for z in scaled.columns], axis=0)

    def create_matrix(self, membership: GroupMembership) -> Operand:
        return membership.multiply_columns(self.covariance_factors).to_sparse(self.groupings)
