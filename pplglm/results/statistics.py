"""Goodness-of-fit statistics on the fitted rows."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import sum_log_constants
from pplglm.inference.inference import Inference, UntestableError
from pplglm.priors.prior import Prior
from pplglm.priors.resolve import resolve_prior
from pplglm.results.contrasts import create_wald_test
from pplglm.results.groups import compute_group_sds
from pplglm.results.parameters import get_reported_sigma
from pplglm.results.residuals import create_unit_deviance_function, has_deviance
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.estimate import Estimate, Mode
from pplglm.solvers.plan import create_exact_objective
from pplglm.solvers.regression import estimate_regression
from pplglm.solvers.solver import StoppingRule

_R_SQUARED_TOLERANCE = 1e-14
"""A smaller R-squared is rounding error, and is reported as zero."""


def compute_log_likelihood(estimate: Estimate) -> float:
    design, loss = estimate.design, estimate.loss
    if estimate.groups:
        return estimate.groups.marginal.log_likelihood
    if estimate.is_profiled:  # evaluate at the known sigma, or at its MLE for these residuals
        rms_residual = math.sqrt(2 * loss / design.nobs)
        if not (sigma := estimate.prior.known_sigma or rms_residual):
            return math.inf
        likelihood = Likelihood(estimate.family, np.log([sigma]))
        derivatives = likelihood.compute_derivatives(np.zeros(1), np.array([rms_residual]))
        loss = design.nobs * derivatives.loss.item()
    return sum_log_constants(estimate.family, design) - loss


def has_reml_likelihood(estimate: Estimate) -> bool:
    return bool(
        estimate.groups and estimate.groups.marginal.is_reml and estimate.prior.is_unpenalised
    )


def count_effective_coefficients(estimate: Estimate) -> float:
    return estimate.design.nobs - estimate.residual_df


def compute_log_loss(estimate: Estimate) -> float | None:
    return estimate.loss / estimate.design.weight_sum if estimate.family.is_binary else None


def compute_r_squared(estimate: Estimate, is_centred: bool) -> float:
    total_squares = _compute_total_squares(estimate, is_centred)
    r_squared = 1 - 2 * estimate.loss / total_squares if total_squares else 1.0
    return 0.0 if abs(r_squared) < _R_SQUARED_TOLERANCE else r_squared


def compute_within_r_squared(estimate: Estimate) -> float:
    """Return the fraction that the slopes explain, of the variance that fixed effects leave."""
    squares = _compute_within_squares(estimate)
    return max(1 - 2 * estimate.loss / squares, 0.0) if squares else math.nan


def _compute_within_squares(estimate: Estimate) -> float:
    return estimate.create_density().data.sum_squared_residuals(0 * estimate.coef)


def compute_deviance(estimate: Estimate) -> float:
    compute_unit_deviances = create_unit_deviance_function(estimate)

    def sum_block(block: RowBlock) -> float:
        counts = 1 if block.rows.counts is None else block.rows.counts
        return (counts * np.abs(compute_unit_deviances(block))).sum()

    return float(estimate.design.reduce(sum_block))


def compute_variance_components(estimate: Estimate) -> dict[str, float]:
    """Return sigma, if it is nonzero, and the sd of each random effect."""
    sigma = get_reported_sigma(estimate)
    sds = {f"sd({term} | {group})": sd for (group, term), sd in compute_group_sds(estimate).items()}
    return {"sigma": sigma} | sds if sigma else sds


def compute_least_squares_statistics(inference: Inference, is_centred: bool) -> dict[str, float]:
    estimate = inference.estimate
    residual_df, total_df = estimate.residual_df, estimate.design.nobs - is_centred
    r_squared = compute_r_squared(estimate, is_centred)
    total_squares = _compute_total_squares(estimate, is_centred)
    adjusted_r_squared = 1 - (1 - r_squared) * total_df / residual_df if residual_df else math.nan
    values = {
        "sigma": get_reported_sigma(estimate) or 0.0,
        "deviance": 2 * estimate.loss,
        "null_deviance": total_squares,
        "r_squared": r_squared,
        "adjusted_r_squared": adjusted_r_squared,
    }
    model_df = round(count_effective_coefficients(estimate)) - is_centred
    if estimate.fixed_effects:  # the F test is then of the slopes alone
        total_squares = _compute_within_squares(estimate)
        values["within_r_squared"] = compute_within_r_squared(estimate)
        model_df = round(estimate.design.free_nobs - residual_df)
    if (
        estimate.prior.is_unpenalised
        and inference.is_sigma_estimated
        and model_df
        and estimate.loss
    ):
        chi_squared = _compute_overall_chi_squared(inference, total_squares, model_df)
        test = create_wald_test(inference, chi_squared, model_df, inference.df)
        values |= {"f_statistic": test.statistic, "f_p": test.p}
    return values


def compute_deviance_statistics(estimate: Estimate) -> dict[str, float]:
    """Compare the fit with the null model: an intercept only, with the same weights and offset."""
    design, family = estimate.get_verified_design(), estimate.family
    if family.class_type:
        if "offset" in design.metadata.keywords:  # the null model has no closed form
            return {"deviance": 2 * estimate.loss}
        fractions = np.array(design.response.class_fractions)
        null_loss = -design.weight_sum * fractions @ np.log(fractions)
        values = {"deviance": 2 * estimate.loss, "null_deviance": 2 * null_loss}
        return values | {"pseudo_r_squared": 1 - estimate.loss / null_loss}
    if not has_deviance(family):
        return {}
    is_discrete = family.traits.discrete_bounds is not None
    null_design = _create_null_design(estimate.input_design, is_discrete)
    flat_prior = resolve_prior(None, estimate.prior.known_sigma, null_design, family)
    null = constrained_null = estimate_regression(null_design, family, flat_prior)
    if len(estimate.auxiliary) and family.dispersion_model == "none":
        # Deviances are comparable only at the same auxiliary parameters.
        constrained_null = _refit_with_fixed_auxiliary(null, flat_prior, estimate.auxiliary)
    null_deviance = compute_deviance(constrained_null)
    if is_discrete:  # a continuous log density has no natural zero for a pseudo R-squared
        loss_reduction = null.loss - estimate.loss
        values = {
            "deviance": max(null_deviance - 2 * (constrained_null.loss - estimate.loss), 0.0),
            "null_deviance": null_deviance,
            "pseudo_r_squared": loss_reduction
            / (loss_reduction - compute_log_likelihood(estimate)),
        }
    else:
        values = {"deviance": compute_deviance(estimate), "null_deviance": null_deviance}
    if family.is_binary:
        values["events"] = round(design.weight_sum * design.response.mean, 6)
    return values


def _compute_total_squares(estimate: Estimate, is_centred: bool) -> float:
    statistics = estimate.input_design.column_statistics
    mean_square = statistics.target_sd**2 + (not is_centred) * statistics.target_mean**2
    return estimate.design.weight_sum * mean_square


def _compute_overall_chi_squared(
    inference: Inference, total_squares: float, model_df: int
) -> float:
    """Return the Wald statistic for all slopes being zero, or NaN if they cannot be tested."""
    estimate, design = inference.estimate, inference.estimate.design
    if not inference.robust_covariance:
        residual_squares = 2 * estimate.loss
        return (total_squares - residual_squares) / (residual_squares / estimate.residual_df)
    slope_indices = np.setdiff1d(
        np.arange(design.coef_count)[design.slopes], estimate.prior.dropped_indices
    )
    if len(slope_indices) == model_df:
        with suppress(UntestableError):
            return inference.compute_slope_wald_statistic(slope_indices)
    return math.nan


def _refit_with_fixed_auxiliary(null: Estimate, prior: Prior, auxiliary: Array) -> Estimate:
    objective = create_exact_objective(null.design, null.family, prior).fix_auxiliary()
    start = objective.evaluate_point(null.layout.join_point(null.coef, auxiliary))
    result = minimize_objective(objective, start, StoppingRule()).check_status()
    loss = objective.density.data.compute_reported_loss(result.point)
    return replace(
        null, mode=Mode(*null.layout.split_point(result.point), loss, result.convergence)
    )


def _create_null_design(design: Design, is_discrete: bool) -> Design:
    """Keep only an intercept. For a discrete response, merge the rows that become identical."""
    centring = Centring(True, np.empty(0), design.totals.typical_eta - design.totals.mean_offset)
    null_design = replace(
        design, terms=("Intercept",), centring=centring, largest_factor_indices=None
    )
    if (
        is_discrete
        and (rows := design.rows) is not None
        and rows.offset is None
        and rows.columns is None
    ):
        codes, y = pd.factorize(rows.y)
        weights = np.bincount(codes, rows.effective_weights).astype(float)
        merged_rows = Rows(np.empty((len(y), 0)), y, weights)
        return null_design.replace_rows(MemorySource(merged_rows), row_count=len(y))

    def drop_columns(rows: Rows) -> Rows:
        return replace(rows, X=np.empty((len(rows), 0)))

    return replace(null_design, source=design.source.transform_rows(drop_columns, design.centring))
