"""Tables and report lines for a fit's random effects."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.types import Array
from pplglm.design.groups import Grouping
from pplglm.inference.inference import Inference
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.priors.penalty import compute_prior_sd
from pplglm.solvers.estimate import Estimate

_PERFECT_CORRELATION_THRESHOLD = 1 - 1e-12


def compute_group_sds(estimate: Estimate) -> pd.Series:
    sds = {
        (grouping.name, term): sd
        for grouping, factor in _compute_covariance_factors(estimate)
        for term, sd in zip(grouping.terms, np.linalg.norm(factor, axis=1))
    }
    index = pd.MultiIndex.from_tuples(sds, names=["group", "term"])
    return pd.Series(list(sds.values()), index, float, name="sd")


def compute_group_lams(estimate: Estimate) -> pd.Series:
    sigma = estimate.sigma if estimate.is_profiled else None
    sd_at_unit_lam = compute_prior_sd(1.0, 0, estimate.penalty_count, sigma)
    sd_at_unit_lam *= not (estimate.groups and estimate.groups.absorbs_sigma)
    return ((sd_at_unit_lam / compute_group_sds(estimate)) ** 2).rename("lam")


def create_correlation_tables(estimate: Estimate) -> dict[str, pd.DataFrame]:
    tables = {}
    for grouping, factor in _compute_covariance_factors(estimate):
        table = pd.DataFrame(
            compute_correlation_matrix(factor), list(grouping.terms), list(grouping.terms)
        )
        tables[grouping.name] = table.mask(grouping.disjoint_mask)
    return tables


def compute_correlation_matrix(covariance_factor: Array) -> Array:
    """Return the correlation matrix of a covariance factor, or of each in a batch.

    Off-diagonal entries are NaN for a variable whose sd is zero.
    """
    with np.errstate(invalid="ignore"):
        normalized = covariance_factor / np.linalg.norm(covariance_factor, axis=-1, keepdims=True)
    matrix = normalized @ normalized.mT
    matrix = np.where(np.abs(matrix) > _PERFECT_CORRELATION_THRESHOLD, np.sign(matrix), matrix)
    return np.where(np.eye(covariance_factor.shape[-1], dtype=bool), 1.0, matrix)


def list_correlated_pairs(grouping: Grouping) -> list[tuple[int, int]]:
    """Return the index pairs of the terms whose correlation is estimated."""
    pairs = combinations(range(len(grouping.terms)), 2)
    return [pair for pair in pairs if grouping.correlated_mask[pair]]


def create_effect_tables(estimate: Estimate) -> dict[str, pd.DataFrame]:
    if (groups := estimate.groups) is None:
        return {}
    spherical_effects = groups.factorization.pattern.split_by_factor(groups.spherical_effects)
    return {
        grouping.name: _create_level_table(grouping, u @ factor.T)
        for (grouping, factor), u in zip(_compute_covariance_factors(estimate), spherical_effects)
    }


def create_effect_sd_tables(inference: Inference) -> dict[str, pd.DataFrame]:
    if (groups := inference.estimate.groups) is None:
        return {}
    blocks = [
        scipy.sparse.kron(scipy.sparse.eye_array(len(grouping.levels)), factor)
        for grouping, factor in _compute_covariance_factors(inference.estimate)
    ]
    spherical_to_user = scipy.sparse.csr_array(scipy.sparse.block_diag(blocks))
    variances = groups.factorization.compute_combination_variances(spherical_to_user)
    variances += inference.covariance.compute_combination_variances(
        spherical_to_user @ groups.coef_sensitivities
    )
    sds_by_grouping = groups.factorization.pattern.split_by_factor(np.sqrt(variances))
    return {
        grouping.name: _create_level_table(grouping, sds)
        for grouping, sds in zip(groups.groupings, sds_by_grouping)
    }


def create_group_table(estimate: Estimate) -> pd.DataFrame:
    """Return the report's table: each random effect's level count, sd and equivalent lam."""
    groupings = estimate.groups.groupings if estimate.groups else ()
    level_counts = {grouping.name: len(grouping.levels) for grouping in groupings}
    table = pd.concat([compute_group_sds(estimate), compute_group_lams(estimate)], axis=1)
    table.insert(0, "levels", [level_counts[name] for name, _ in table.index])
    return table.reset_index()


def describe_group_covariances(estimate: Estimate) -> Iterator[str]:
    """Yield report lines for the correlations, and for estimates on the boundary."""
    if estimate.groups and estimate.groups.absorbs_sigma:
        yield "The effects account for every row, so their sds and correlations include the noise."
    for grouping, factor in _compute_covariance_factors(estimate):
        terms, matrix, has_sd = (
            grouping.terms,
            compute_correlation_matrix(factor),
            sum_row_squares(factor) > 0,
        )
        pairs = [
            f"{terms[i]} with {terms[j]} {matrix[i, j]:.3g}"
            for i, j in list_correlated_pairs(grouping)
            if has_sd[i] and has_sd[j]
        ]
        if pairs:
            yield f"Correlation by {grouping.name}: {'; '.join(pairs)}"
        for i, j in np.argwhere(np.triu(grouping.disjoint_mask)):
            yield (
                f"No level of {grouping.name} has both {terms[i]} and {terms[j]}, so their "
                "correlation has no estimate; predictions take it as zero."
            )
        for term in np.array(terms)[~has_sd]:
            yield (
                f"The sd of {term} by {grouping.name} is zero, on the boundary: the groups "
                "differ no more than chance would make them."
            )
        if factor.any(axis=0).sum() < has_sd.sum():
            yield (
                f"The effects by {grouping.name} are perfectly correlated, on the boundary: "
                "each follows from the others."
            )


def _compute_covariance_factors(estimate: Estimate) -> list[tuple[Grouping, Array]]:
    """Return each grouping with its covariance factor, in the user's coordinates."""
    if (groups := estimate.groups) is None:
        return []
    return [
        (grouping, grouping.basis @ factor)
        for grouping, factor in zip(groups.groupings, groups.covariance_factors)
    ]


def _create_level_table(grouping: Grouping, values: Array) -> pd.DataFrame:
    levels = pd.Index(grouping.levels, name=grouping.name, tupleize_cols=False)
    return pd.DataFrame(values, levels, list(grouping.terms))
