"""A test for over- or underdispersion of counts, or of proportions of trials."""

import math

import numpy as np

from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.results.residuals import has_deviance
from pplglm.solvers.estimate import Estimate

_CRITICAL_Z_SCORE = 4
"""The distance from 1, in standard errors, above which the dispersion is significant."""

_MAX_NEGLIGIBLE_RATIO = 1.2
"""Within this factor of a dispersion of 1, the standard errors are wrong by less than 10%."""


def has_fixed_dispersion(estimate: Estimate) -> bool:
    """Return whether the dispersion is fixed at 1 and testable. Binary labels cannot test it."""
    is_discrete = estimate.family.traits.discrete_bounds is not None and not len(estimate.auxiliary)
    has_counts = is_discrete and estimate.design.response.labels is None
    return has_counts and has_deviance(estimate.family) and estimate.residual_df >= 1


def compute_pearson_dispersion(estimate: Estimate) -> tuple[float, bool]:
    """Return the mean squared Pearson residual, and whether a dispersion of 1 is rejected."""
    likelihood, coef = estimate.likelihood, estimate.coef

    def sum_block(block: RowBlock) -> Array:
        eta = block.compute_eta(coef)
        sds = likelihood.compute_row_sds(block.rows, eta)
        squares = likelihood.compute_pearson_residuals(block.rows, eta) ** 2
        counts = np.ones(len(eta)) if block.rows.counts is None else block.rows.counts
        weights = block.rows.weights_or_ones
        return np.array([squares, (squares - 1) ** 2, 2 + (weights * sds) ** -2]) @ counts

    chi_squared, empirical_variance, null_variance = estimate.get_verified_design().reduce(
        sum_block
    )
    # Small means inflate null_variance, and overdispersion inflates empirical_variance.
    stderr = math.sqrt(max(2 * estimate.design.nobs, min(empirical_variance, null_variance)))
    dispersion = chi_squared / estimate.residual_df
    if estimate.groups and dispersion < 1:  # the fitted random effects shrink the residuals
        return dispersion, False
    is_negligible = 1 / _MAX_NEGLIGIBLE_RATIO < dispersion < _MAX_NEGLIGIBLE_RATIO
    is_significant = abs(chi_squared - estimate.residual_df) > _CRITICAL_Z_SCORE * stderr
    return dispersion, is_significant and not is_negligible
