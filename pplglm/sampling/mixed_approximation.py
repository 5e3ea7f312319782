"""The normal approximation to a mixed model's likelihood, which defines the sampler's variables.

It is computed once, at a reference point near the estimate. See ``reparameterization`` for its use.
"""

import math
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.design.padded_rows import PaddedRows
from pplglm.linalg.block_arrowhead import BlockArrowheadFactorization
from pplglm.marginal.mixed_marginal import MixedMarginal
from pplglm.marginal.mixed_model import MixedModel
from pplglm.marginal.objective import MarginalObjective
from pplglm.priors.density import PriorDensity
from pplglm.priors.hyperprior import Hyperprior
from pplglm.priors.user_defined import add_fingerprint
from pplglm.solvers.estimate import Estimate


class GroupingData(NamedTuple):
    """One grouping's rows, and the distribution of its spherical effects at the reference point."""

    codes: Array
    columns: Array
    inverse_factor: Array
    """The inverse of the effects' covariance factor."""
    mode: Array
    coef_sensitivities: Array
    """The negative derivative of ``mode`` in each whitened coefficient."""
    information: Array
    """The data's contribution to each level's precision."""
    r_factor: Array
    """The upper Cholesky factor of each level's precision."""
    coef_variance_terms: Array
    """For each coefficient, the derivative of its variance in the spherical effects' covariance."""


class GroupingCoupling(NamedTuple):
    """The Hessian between the first grouping's effects and the others', in COO format."""

    row_indices: Array
    column_indices: Array
    values: Array
    bin_indices: Array
    """The index of each of the other effects in the padded bins of ``schur_factor``."""
    schur_factor: Array
    """The other effects' covariance factor, with the first grouping integrated out."""


class MixedDensityData(NamedTuple):
    """All that the density needs from a fit. It is an argument of compiled code, not a constant."""

    rows: PaddedRows
    """Without padding, and with X whitened and transposed."""
    coef: Array
    coef_factor: Array
    """Maps whitened coefficients to their difference from ``coef``."""
    auxiliary: Array
    is_auxiliary_fixed: Array
    prior: PriorDensity
    hyperpriors: list[Hyperprior]
    groupings: list[GroupingData]
    coupling: GroupingCoupling | None
    """``None`` if there is only one grouping."""


class MixedApproximation(NamedTuple):
    data: MixedDensityData
    centre: Array
    """The reference point. See ``reparameterization`` for the order of its entries."""
    sds: Array
    """The approximate posterior sd of each entry of a point."""


def approximate_posterior(model: MixedModel, estimate: Estimate) -> MixedApproximation:
    """Expand around the estimate, with no correlations and with sds increased to be nonzero."""
    assert estimate.groups
    factors, hyperparameters, hyperparameter_sds = [], [], []
    for grouping, factor in zip(model.groupings, estimate.groups.covariance_factors):
        level_count = len(grouping.levels)
        correlation_count = sum(math.comb(size, 2) for size in grouping.block_sizes)
        observation_sd = 1 if grouping.predictor else model.observation_sd
        min_variance = observation_sd**2 * math.sqrt(level_count) / estimate.design.nobs
        effect_sds = np.sqrt((factor**2).sum(axis=1) + min_variance)
        factors.append(np.diag(effect_sds))
        hyperparameters += [*np.log(effect_sds), *np.zeros(correlation_count)]
        hyperparameter_sds += [level_count**-0.5] * (len(factor) + correlation_count)
    coef = np.linalg.solve(model.basis, estimate.coef - model.origin)
    point = model.join_point(coef, factors, estimate.auxiliary)
    marginal = MarginalObjective(model, 1).integrate_effects(point, None, 1e-3)
    auxiliary_hessian = marginal.details.derivatives.auxiliary_hessian.sum(axis=0)
    auxiliary_sds = np.abs(auxiliary_hessian.diagonal()).clip(1) ** -0.5
    deviate_count = len(coef) + marginal.details.factorization.shape[1]
    return MixedApproximation(
        _create_density_data(marginal, estimate),
        np.concatenate([estimate.auxiliary, hyperparameters, np.zeros(deviate_count)]),
        np.concatenate([auxiliary_sds, hyperparameter_sds, np.ones(deviate_count)]),
    )


def _create_density_data(marginal: MixedMarginal, estimate: Estimate) -> MixedDensityData:
    assert estimate.groups
    model, rows = marginal.model, marginal.model.rows
    sensitivities = marginal.coef_factor.T @ marginal.absorbed_columns.effects
    # This rotation keeps the coefficients nearly uncorrelated when the effects' sds change.
    rotation = np.linalg.eigh(sensitivities @ sensitivities.T)[1]
    coef_factor = marginal.coef_factor @ rotation
    multipliers, inputs = estimate.family.split_weights(rows)
    whitened_rows = PaddedRows(
        coef_factor.T @ model.X,
        rows.y,
        np.ones(len(rows)) if multipliers is None else multipliers,
        marginal.effects_objective.fixed_eta,
        inputs,
    )
    return MixedDensityData(
        whitened_rows,
        estimate.coef,
        model.basis @ coef_factor,
        estimate.auxiliary,
        ~np.isin(np.arange(len(estimate.auxiliary)), model.auxiliary.free_indices),
        model.prior_loss.sampling_density,
        [*map(_add_fingerprint, estimate.groups.prior.hyperpriors)],
        _create_grouping_data(marginal, rotation.T @ sensitivities),
        _create_coupling(marginal.details.factorization),
    )


def _add_fingerprint(hyperprior: Hyperprior) -> Hyperprior:
    if hyperprior.sd_prior is None:
        return hyperprior
    shape = (len(hyperprior.basis),)
    return hyperprior._replace(sd_prior=add_fingerprint(hyperprior.sd_prior, shape))


def _create_grouping_data(marginal: MixedMarginal, sensitivities: Array) -> list[GroupingData]:
    """Use the first grouping's conditional precision, and the others' marginal precisions."""
    factorization, membership = marginal.details.factorization, marginal.model.rows.membership
    assert membership
    pattern = factorization.pattern
    information = [
        np.linalg.inv(blocks) - np.eye(blocks.shape[1])
        for pairs, blocks in zip(
            pattern.level_pairs, pattern.split_blocks(factorization.inverse_entries)
        )
        if pairs.first == pairs.second
    ]
    information[0] = pattern.split_blocks(factorization.entries)[0]
    grouping_sensitivities = pattern.split_by_factor(sensitivities)
    fields = zip(
        membership.codes,
        membership.columns,
        map(np.linalg.inv, marginal.effects_objective.Z.factors),
        pattern.split_by_factor(marginal.mode.point),
        grouping_sensitivities,
        information,
        (np.linalg.cholesky(blocks + np.eye(blocks.shape[1])).mT for blocks in information),
        (np.einsum("mja,mjb->mab", values, values) for values in grouping_sensitivities),
    )
    return [GroupingData(*values) for values in fields]


def _create_coupling(factorization: BlockArrowheadFactorization) -> GroupingCoupling | None:
    pattern = factorization.pattern
    if not pattern.bin_count:
        return None
    padded_border = pattern.create_border_matrix(factorization.entries[pattern.border])
    border = padded_border[:, pattern.bin_indices].tocoo()
    return GroupingCoupling(
        border.row, border.col, border.data, pattern.bin_indices, factorization.schur_factor
    )
