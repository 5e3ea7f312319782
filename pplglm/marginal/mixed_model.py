"""A regression with random effects, in coordinates that start from its fit without them."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from pplglm.core.limits import check_array_size, check_factorization_size
from pplglm.core.types import Array
from pplglm.design.groups import GroupMembership
from pplglm.families.likelihood import Likelihood
from pplglm.linalg.cholesky import compute_r_factor
from pplglm.marginal.effects_objective import EffectsObjective
from pplglm.marginal.group_matrix import GroupMatrix
from pplglm.marginal.quadrature import Chain, find_chains
from pplglm.priors.density import PriorLoss
from pplglm.priors.random_effects import RandomEffectsPrior
from pplglm.priors.weakly_informative import compute_weak_scale
from pplglm.solvers.auxiliary import AuxiliaryParameters
from pplglm.solvers.estimate import Estimate

_LARGE_GROUP_COUNT = 100
"""With this many groups, a t quantile is within about 1% of the normal's."""

_MIN_RELATIVE_SD = 1e-12
"""A fraction of ``observation_sd`` that replaces an sd of zero."""

_ABSORBED_SIGMA = 1e-5
"""A fraction of the pooled sigma that replaces zero, where the effects include the noise."""


class MixedModel:
    """In a point, the coefficients are whitened: see ``to_working_coefficients``.

    With several predictors, eta is flat: it has those of each row in turn.
    """

    def __init__(self, pooled: Estimate, is_reml: bool, absorbs_sigma: bool = False) -> None:
        design, family, prior = pooled.design, pooled.family, pooled.prior
        self.pooled, self.family = pooled, family
        self.is_reml, self.absorbs_sigma = is_reml, absorbs_sigma
        data = pooled.create_density().data
        self.is_profiled, self.is_quadratic = data.is_profiled, data.is_quadratic
        if absorbs_sigma:
            prior = replace(prior, sigma=_ABSORBED_SIGMA * math.exp(pooled.auxiliary[0]))
        remedy = "Make a large factor a random effect, as in (1 | g), or use fewer columns."
        check_factorization_size(design.coef_count, remedy)
        check_array_size(
            "Random effects' copies of X",
            3 * design.row_count * family.predictor_count,
            design.coef_count,
            remedy,
        )
        self.groupings, rows = design.encoder.groupings, design.get_rows_in_memory("Random effects")
        assert rows.membership is not None
        self.membership = rows.membership
        self.Z = GroupMatrix(self.groupings, rows.membership, family.predictor_count)
        check_array_size(
            "The effects' sensitivities", self.Z.pattern.size, design.coef_count, remedy
        )

        self.origin, self.basis = pooled.coef, pooled.coef_factorization.to_dense()
        retained = np.delete(np.arange(design.coef_count), prior.dropped_indices)
        if prior.aliasing is not None:
            factor, self.basis = self.basis[retained], np.zeros((design.coef_count, len(retained)))
            self.basis[retained] = compute_r_factor(factor.T).T
            prior = prior.remove_aliasing()
        self.log_volume = float(np.linalg.slogdet(self.basis[retained])[1])
        block = design.create_block(rows[:])
        self.X = np.ascontiguousarray(self.basis.T @ block.to_operand().T)
        """Transposed: it has a row for each coefficient."""
        self.rows, self.base_eta = rows, block.compute_eta(pooled.coef).ravel()
        if self.is_quadratic:  # fit the residuals, since a large response level would cost digits
            self.rows = replace(rows, y=block.compute_target() - block.multiply_vector(pooled.coef))
            self.base_eta = np.zeros(len(rows))

        self.prior_loss = PriorLoss(prior, design, family)
        self.prior_hessian = self.basis.T @ self.prior_loss.gaussian_hessian @ self.basis
        self.effects_prior = RandomEffectsPrior(self.groupings, compute_weak_scale(design, family))
        self.layout = family.create_layout(len(retained), self.effects_prior.hyperparameter_count)
        self.auxiliary = AuxiliaryParameters.from_prior(design, family, prior)
        likelihood = Likelihood(family, pooled.auxiliary)
        weights = likelihood.compute_flat_derivatives(self.rows, self.base_eta).working_weights
        self.working_weights = np.abs(
            weights if weights.ndim == 1 else weights.diagonal(0, 1, 2)
        ).ravel()
        self.observation_sd = math.sqrt(
            design.nobs / self.working_weights[:: family.predictor_count].sum()
        )
        """The standard error of eta, given one observation."""

    @cached_property
    def chains(self) -> list[Chain]:
        return find_chains(self.membership)

    @property
    def has_crossed_factors(self) -> bool:
        return len(self.chains) > 1

    @property
    def max_chain_dimension(self) -> int:
        return max(chain.dimension for chain in self.chains)

    @cached_property
    def chain_matrices(self) -> dict[Chain, GroupMatrix]:
        """The columns of ``Z`` that belong to each chain."""
        matrices, membership = {}, self.membership
        for chain in self.chains:
            indices = sorted(chain.factors)
            codes = tuple(membership.codes[k] for k in indices)
            columns = tuple(membership.columns[k] for k in indices)
            groupings = [self.groupings[k] for k in indices]
            matrices[chain] = GroupMatrix(
                groupings, GroupMembership(codes, columns), self.family.predictor_count
            )
        return matrices

    @property
    def has_few_groups(self) -> bool:
        return min(len(grouping.levels) for grouping in self.groupings) < _LARGE_GROUP_COUNT

    def create_factors(self, point: Array) -> list[Array]:
        return self.effects_prior.create_factors(point[self.layout.hyperparameters])

    def split_hyperparameters(self, rows: Array) -> list[Array]:
        """Return each grouping's part of an array that has a row for each entry of a point."""
        rows = rows[self.layout.hyperparameters]
        return [rows[span] for span in self.effects_prior.hyperparameter_slices]

    def join_point(self, coef: Array, factors: list[Array], auxiliary: Array) -> Array:
        return self.layout.join_point(coef, auxiliary, self.effects_prior.flatten_factors(factors))

    def to_working_coefficients(self, whitened: Array) -> Array:
        return self.origin + self.basis @ whitened

    def create_effects_objective(self, point: Array) -> EffectsObjective:
        coef, auxiliary = self.layout.split_point(point)
        hyperparameters = point[self.layout.hyperparameters]
        min_sd = _MIN_RELATIVE_SD * self.observation_sd
        return EffectsObjective(
            Likelihood(self.family, auxiliary),
            self.rows,
            self.effects_prior,
            hyperparameters,
            self.Z.scale_columns(self.effects_prior.compute_axes(hyperparameters, min_sd)),
            self.base_eta + coef @ self.X,
            has_constant_hessian=self.is_quadratic,
        )
