"""Covariances whose dispersion is adjusted for the number of coefficients.

The dispersion's MLE is biased downwards, by about the ratio of coefficients to observations.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.errors import DataError, Error
from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.rows import Rows, concatenate_rows
from pplglm.design.sources import create_block
from pplglm.families.likelihood import Likelihood
from pplglm.inference.covariance import Covariance, compute_model_covariance
from pplglm.solvers.absorption import reproject_columns
from pplglm.solvers.estimate import Estimate

_MIN_COEF_RATIO = 0.01
"""Below this ratio of coefficients to observations, standard errors would change by under 0.5%."""

_MAX_PEARSON_COEF_RATIO = 0.2
_MAX_PEARSON_COEF_COUNT = 10
"""Above both limits, R's standard errors for Gamma are too small: a high-leverage response cannot
far exceed its fitted mean, and the expected information overstates that of the other rows."""

_DIFFERENCE_STEP = 1e-5
_ADJUSTMENT_TOLERANCE = 1e-7
_MAX_ADJUSTMENT_STEPS = 50


def adjust_for_dispersion(estimate: Estimate, is_quasi: bool) -> Covariance | None:
    """Return the adjusted covariance, or ``None`` if that at the mode needs no adjustment."""
    is_too_wide = (
        estimate.known_preconditioner is None
        and estimate.design.coef_count > MAX_FACTORIZATION_SIZE
    )
    if estimate.is_profiled or is_too_wide or not estimate.convergence.converged:
        return None
    if estimate.prior.auxiliary_priors:  # the prior informs the dispersion
        return _scale_by_pearson_dispersion(estimate) if is_quasi else None
    if _is_cox_reid_applicable(estimate):
        with suppress(Error):  # a user-defined distribution may have no mean
            return _compute_cox_reid_covariance(estimate)
    if is_quasi or estimate.family.dispersion_model == "scale":
        return _scale_by_pearson_dispersion(estimate)
    return None


def _is_cox_reid_applicable(estimate: Estimate) -> bool:
    family, nobs = estimate.family, estimate.design.nobs
    coef_count = nobs - estimate.residual_df
    has_flat_auxiliary_prior = estimate.prior.sigma is None and not family.traits.prior_names
    is_biased = coef_count > _MIN_COEF_RATIO * nobs and estimate.residual_df > 0
    max_pearson_count = max(_MAX_PEARSON_COEF_RATIO * nobs, _MAX_PEARSON_COEF_COUNT)
    return (
        len(estimate.auxiliary) > 0
        and family.adjusts_auxiliary
        and has_flat_auxiliary_prior
        and is_biased
        and (coef_count > max_pearson_count or family.dispersion_model == "none")
    )


def _compute_cox_reid_covariance(estimate: Estimate) -> Covariance:
    auxiliary = _maximize_adjusted_likelihood(estimate)
    point = estimate.layout.join_point(estimate.coef, auxiliary)
    if estimate.fixed_effects:
        y = estimate.design.get_rows_in_memory().y
        estimate = reproject_columns(estimate, Likelihood(estimate.family, auxiliary), y)
    preconditioner = estimate.compute_preconditioner(estimate.design, point)
    if estimate.absorption:
        preconditioner = estimate.absorption.correct_preconditioner(preconditioner)
    has_scale = estimate.family.dispersion_model == "scale"
    return replace(
        compute_model_covariance(replace(estimate, known_preconditioner=preconditioner)),
        label="adjusted for the number of coefficients",
        df=float(estimate.residual_df),
        dispersion=float(np.exp(-auxiliary[0])) if has_scale else None,
        adjusted_auxiliary=auxiliary,
    )


def substitute_expected_information(estimate: Estimate) -> Estimate:
    """Replace the observed information, as R does. The two are equal under a canonical link."""
    family, design = estimate.family, estimate.design
    has_scale = family.dispersion_model == "scale"
    is_exponential = not len(estimate.auxiliary) and family.has_linear_working_weights
    if not (has_scale or (is_exponential and not family.has_fixed_working_weights)):
        return estimate
    substitute = Compilable(_substitute_means, estimate.likelihood, estimate.coef, design.centring)
    if estimate.fixed_effects:
        means = substitute(design.get_rows_in_memory()).y
        design = (estimate := reproject_columns(estimate, estimate.likelihood, means)).design
    design = replace(design, source=design.source.map_blocks(substitute, design.centring))
    preconditioner = replace(
        estimate.compute_preconditioner(design, estimate.point),
        auxiliary_factor=estimate.preconditioner.auxiliary_factor,
        coupling=None,
    )
    return replace(estimate, known_preconditioner=preconditioner)


def _substitute_means(likelihood: Likelihood, coef: Array, centring: Centring, rows: Rows) -> Rows:
    """Set y to its mean. The Hessian is linear in y, so it becomes the expected information."""
    eta = create_block(rows, centring).compute_eta(coef)
    return replace(rows, y=likelihood.compute_mean(eta, rows))


def _scale_by_pearson_dispersion(estimate: Estimate) -> Covariance:
    if estimate.residual_df <= 0:
        raise DataError(
            "The dispersion needs more rows than coefficients; the residual degrees of freedom "
            f"are {estimate.residual_df:g}. Add rows."
        )
    likelihood, coef = Likelihood(estimate.family, 0 * estimate.auxiliary), estimate.coef
    squares = estimate.design.reduce(Compilable(_sum_pearson_squares, likelihood, coef))
    dispersion = float(squares / estimate.residual_df)
    expected = substitute_expected_information(estimate)
    preconditioner = expected.preconditioner
    # The Hessian is already multiplied by Gamma's shape, the inverse of its dispersion.
    multiplier = np.sqrt(dispersion * np.exp(estimate.auxiliary.sum()))
    preconditioner = replace(preconditioner, scale=preconditioner.scale * multiplier)
    return replace(
        compute_model_covariance(replace(estimate, known_preconditioner=preconditioner)),
        label=f"scaled by the Pearson dispersion, {dispersion:.4g}",
        df=float(estimate.residual_df),
        dispersion=dispersion,
        adjusted_auxiliary=np.full(len(estimate.auxiliary), -np.log(dispersion)),
        absorption=expected.absorption and expected.absorption.scale_variances(multiplier**2),
    )


def _sum_pearson_squares(likelihood: Likelihood, coef: Array, block: RowBlock) -> float:
    squares = likelihood.compute_pearson_residuals(block.rows, block.compute_eta(coef)) ** 2
    return squares.sum() if block.rows.counts is None else squares @ block.rows.counts


def _collect_leverages(estimate: Estimate) -> tuple[Rows, Array, Array]:
    """Return the rows without predictors, their linear predictors and their leverages."""
    likelihood, coef = estimate.likelihood, estimate.coef
    factorization = estimate.coef_factorization

    def collect_block(block: RowBlock) -> list[tuple[Rows, Array, Array]]:
        eta, rows = block.compute_eta(coef), block.rows
        working_weights = likelihood.compute_weighted_derivatives(rows, eta).working_weights
        leverages = working_weights * block.compute_row_variances(factorization)
        return [(rows.drop_predictors(), eta, leverages)]

    parts, eta, leverages = zip(*estimate.design.reduce(collect_block))
    return concatenate_rows(parts), np.concatenate(eta), np.concatenate(leverages)


def _maximize_adjusted_likelihood(estimate: Estimate) -> Array:
    """Return the auxiliary parameters that maximise Cox and Reid's (1987) adjusted likelihood.

    The adjustment adds half the log determinant of the information to the loss. With the leverages
    held fixed, that is ``leverages @ log(working_weights) / 2``.
    """
    family = estimate.family
    rows, eta, leverages = _collect_leverages(estimate)
    if estimate.absorption:
        leverages += estimate.absorption.estimate_leverages()
    mean_rows = replace(rows, y=estimate.likelihood.compute_mean(eta, rows))

    def compute_penalty(auxiliary: Array) -> float:
        derivatives = Likelihood(family, auxiliary).compute_weighted_derivatives(mean_rows, eta)
        return leverages @ np.log(abs(derivatives.working_weights)) / 2

    auxiliary = estimate.auxiliary
    increments = _DIFFERENCE_STEP * np.eye(len(auxiliary))
    for _ in range(_MAX_ADJUSTMENT_STEPS):
        derivatives = Likelihood(family, auxiliary).compute_weighted_derivatives(rows, eta)
        penalty = compute_penalty(auxiliary)
        differences = np.array([compute_penalty(auxiliary + h) - penalty for h in increments])
        gradient = derivatives.auxiliary_gradient.sum(axis=0) + differences / _DIFFERENCE_STEP
        if not np.isfinite(gradient).all():
            break
        eigenvalues, eigenvectors = np.linalg.eigh(derivatives.auxiliary_hessian.sum(axis=0))
        step = eigenvectors @ (gradient @ eigenvectors / abs(eigenvalues).clip(1e-12))
        auxiliary = auxiliary - step / max(abs(step).max(), 1)
        if gradient @ step < _ADJUSTMENT_TOLERANCE:
            return auxiliary
    raise DataError(f"The Cox-Reid adjustment did not converge in {_MAX_ADJUSTMENT_STEPS} steps.")
