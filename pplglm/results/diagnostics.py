"""Regression diagnostics: influential rows, collinear terms and the error from the closed form."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pplglm import closed_form
from pplglm.core.errors import DataError
from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.inference.inference import Inference
from pplglm.linalg.cholesky import compute_r_factor
from pplglm.linalg.factorization import DenseFactorization, Factorization
from pplglm.results.residuals import has_deviance
from pplglm.solvers.estimate import Estimate

_LEVERAGE_TOLERANCE = 1e-10
"""A row whose leverage is this close to 1 is fitted exactly, and has no studentized residual."""


def compute_influence(inference: Inference) -> pd.DataFrame:
    estimate, design = inference.estimate, inference.estimate.design
    if estimate.groups:
        raise DataError("influence() requires a fit with no random effects. Use residuals().")
    estimate.check_not_absorbed("influence()")
    if not has_deviance(estimate.family):
        raise DataError(
            "influence() is not defined with classes, excess zeros, censoring or parameters=. "
            'Use residuals("quantile").'
        )
    estimate.get_verified_rows("influence()")
    sigma, residual_df = estimate.residual_sd, estimate.residual_df
    factorization = _get_coef_factorization(estimate)
    # An auxiliary parameter, such as Gamma's shape, already accounts for the dispersion.
    dispersion = 1.0 if len(estimate.auxiliary) else inference.dispersion or 1.0

    def compute_block_influence(block: RowBlock) -> Array:
        eta_variances = block.compute_row_variances(factorization)
        pearson, scores, working_weights = _compute_row_scores(estimate, block, sigma)
        leverage = working_weights * eta_variances
        complement = np.where(leverage < 1 - _LEVERAGE_TOLERANCE, 1 - leverage, np.nan)
        studentized = pearson / np.sqrt(complement * dispersion)
        if sigma is not None and not estimate.prior.known_sigma:
            studentized *= _compute_sigma_ratios(studentized, residual_df)
        edf = design.nobs - residual_df
        cooks_distance = (scores / complement) ** 2 * eta_variances / edf / dispersion
        return np.column_stack([leverage, studentized, cooks_distance])

    values = design.collect_rows(compute_block_influence)
    columns = ["leverage", "studentized", "cooks_distance"]
    return pd.DataFrame(values, design.metadata.index, columns, copy=False)


def _compute_row_scores(
    estimate: Estimate, block: RowBlock, sigma: float | None
) -> tuple[Array, Array, Array]:
    """Return the Pearson residual, score and working weight of each unit that can be deleted."""
    # The unit is one replicate of a frequency-weighted row, but the entire row of a survey.
    rows = block.rows if estimate.design.is_survey else replace(block.rows, counts=None)
    if sigma is not None:
        weights = np.ones(1) if rows.effective_weights is None else rows.effective_weights
        residuals = block.compute_target() - block.multiply_vector(estimate.coef)
        pearson = np.sqrt(weights) * residuals / sigma
        return pearson, np.sqrt(weights) * pearson, weights
    likelihood, eta = estimate.likelihood, block.compute_eta(estimate.coef)
    derivatives = likelihood.compute_weighted_derivatives(rows, eta)
    pearson = likelihood.compute_pearson_residuals(block.rows, eta)
    if rows.counts is not None:
        pearson *= np.sqrt(rows.counts)
    return pearson, derivatives.gradient, derivatives.working_weights


def _compute_sigma_ratios(standardized_residuals: Array, residual_df: float) -> Array | float:
    """Return the ratio of the estimate of sigma to each row's leave-one-out estimate."""
    if not residual_df > 1:
        return np.nan
    return np.sqrt((residual_df - 1) / (residual_df - standardized_residuals**2))


def _get_coef_factorization(estimate: Estimate) -> Factorization:
    """Return the coefficients' factorized Hessian; for a wide ridge, within its row space."""
    if estimate.reduced is None:
        return estimate.coef_factorization
    space, reduced = estimate.reduced
    factor = reduced.design.centring.to_user_direction(reduced.coef_factorization.to_dense().T).T
    return DenseFactorization(space.expand_coefficients(factor))


def compute_vif(estimate: Estimate) -> pd.Series:
    """Divide each term's covariance determinant by that conditional on all other slopes."""
    design, prior = estimate.design, estimate.prior
    if not prior.is_mle:
        raise DataError(
            "vif() measures collinearity in the data, so it requires a maximum-likelihood fit. "
            "Fit with no prior."
        )
    if estimate.family.predictor_count > 1:
        raise DataError(
            "vif() is for one linear predictor. Call it on a linear fit of the same terms."
        )
    check_factorization_size(design.coef_count, "Omit the largest factor.")
    slope_indices = np.setdiff1d(np.arange(design.coef_count)[design.slopes], prior.dropped_indices)
    # An ordinal's cutpoints are its intercept. Condition on any other auxiliary parameter.
    width = None if estimate.family.class_type else design.coef_count
    factor = estimate.covariance_factor[slope_indices, :width]
    correlation_factor = compute_r_factor(
        (factor / np.linalg.norm(factor, axis=1, keepdims=True)).T
    )
    precision_factor = np.linalg.inv(correlation_factor).T
    is_inestimable = np.zeros(len(slope_indices), bool)
    if prior.aliasing:
        is_inestimable = prior.aliasing.is_inestimable(np.eye(design.coef_count)[slope_indices])
    vifs = {}
    for term, term_slice in design.term_slices.items():
        is_in_term = (slope_indices >= term_slice.start) & (slope_indices < term_slice.stop)
        log_determinant = sum(
            2 * np.log(abs(compute_r_factor(matrix[:, is_in_term]).diagonal())).sum()
            for matrix in (correlation_factor, precision_factor)
        )
        is_estimable = is_in_term.any() and not is_inestimable[is_in_term].any()
        vifs[term] = np.exp(log_determinant) if is_estimable else np.inf
    return pd.Series(vifs, dtype=float, name="vif")


def compare_closed_form(inference: Inference) -> pd.DataFrame:
    estimate = inference.estimate
    prior, sigma = estimate.prior, estimate.sigma
    if sigma is None or not (estimate.is_profiled and closed_form.is_normal_prior(prior)):
        raise DataError(
            "compare_closed_form() requires a linear model with a flat or normal prior; this "
            f"{estimate.family.name} fit has no closed form. fit.convergence says how close it is "
            "to its optimum."
        )
    if estimate.groups:
        raise DataError(
            "The sds of random effects have no closed form. Compare a Ridge at group_lam."
        )
    exact_coef = closed_form.solve_mode(estimate.get_verified_design(), prior, sigma)
    coef = inference.coef
    columns = {"svi": coef, "closed_form": exact_coef, "difference": coef - exact_coef}
    return pd.DataFrame(columns, list(estimate.design.terms))
