"""Fit a regression that has smooths: ridge on their bases, at the strengths that REML chooses."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import numpy as np
import scipy.linalg

from pplglm.core.errors import (
    CollinearityError,
    ConvergenceError,
    SeparationError,
    format_values,
)
from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.sources import MemorySource
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import count_observations
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.penalty import compute_normal_sd
from pplglm.priors.prior import Prior
from pplglm.priors.smoothing import FittedSmooth, Smoothing, SmoothingPrior
from pplglm.selection.lam_uncertainty import compute_lam_factor
from pplglm.selection.smoothness_fits import ConditionalFit, EstimateFunction, SmoothnessObjective
from pplglm.selection.smoothness_objective import QuadraticSmoothnessObjective, StrengthCoordinates
from pplglm.solvers.aliasing import find_redundant_smooth_columns
from pplglm.solvers.auxiliary import AuxiliaryParameters
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.solver import StoppingRule

_TOL_FACTOR = 100
"""Multiplies ``tol`` for the strengths, whose errors move the coefficients much less."""

_MAX_MODEL_COUNT, _MAX_MODEL_DECREMENT = 8, 1.0
"""Quadratic models are minimized in turn, until a fit is this near to its own model's mode."""

_SAMPLE_SIZE = 2000

_MIN_INFORMATION_RATIO = 1e-7
"""With a smaller fraction of its starting information, the data says nothing of a smooth."""

_REDUNDANT_PRECISION_RATIO = 1e10
"""Of a redundant column's prior to its data. The mode does not depend on it, only the variances."""


@np.errstate(all="ignore")  # a trial step may overflow, and is then shortened
def estimate_with_smooths(
    design: Design,
    family: Family,
    prior: Prior,
    estimate_under: EstimateFunction,
    tol: float,
    dispersion: float | None,
) -> Estimate:
    """``prior`` is the caller's. ``dispersion`` is as for ``ConditionalFit``."""
    size = sum(smooth.basis.width for smooth in design.smooths)
    check_factorization_size(size, "Lower the smooths' k, or merge levels of by=.")
    term = SmoothingPrior.from_smooths(design.smooths)
    fit, strengths = _fit_start(design, family, prior, term, estimate_under, dispersion)
    units = _compute_units(fit)
    if names := _name_smooths(design, units < _MIN_INFORMATION_RATIO * strengths):
        raise CollinearityError(
            f"The bend of {names} is not identifiable: another term absorbs it, or it has rows at "
            "under three distinct values. Remove one of the terms, or merge rare levels of by=."
        )
    coordinates = StrengthCoordinates(term, np.maximum(units, strengths))
    point = coordinates.to_point(strengths)
    for _ in range(_MAX_MODEL_COUNT):
        point = QuadraticSmoothnessObjective(fit.model, coordinates).find_best_point(point, tol)
        fit = fit.refit(estimate_under, coordinates.to_precision(point))
        check = QuadraticSmoothnessObjective(fit.model, coordinates).evaluate_point(point)
        if check.newton_decrement < _MAX_MODEL_DECREMENT:
            break
    objective = SmoothnessObjective(estimate_under, coordinates)
    stopping = StoppingRule(tol=min(_TOL_FACTOR * tol, max(tol, 0.01)))
    result = minimize_objective(objective, objective.evaluate_fit(point, fit), stopping)
    fit, point = result.evaluation.details.fit, result.evaluation.point
    names = _name_smooths(design, _compute_units(fit) < _MIN_INFORMATION_RATIO * units)
    if names and family.traits.discrete_bounds:
        raise SeparationError(
            f"{names} can predict {design.response.name!r} perfectly, so REML has no optimum. Use "
            "a regression spline such as ns(x, df=3), with prior=pg.WeaklyInformative()."
        )
    if result.status != "success":
        raise ConvergenceError(
            f"REML did not converge in {result.convergence.steps} steps: the smooths may predict "
            "some rows perfectly. Lower k, or use regression splines such as ns(x, df=3)."
        )
    strengths = np.where(point > 0, coordinates.to_strengths(point), math.inf)
    assert fit.estimate.prior.smoothing
    smoothing = fit.estimate.prior.smoothing._replace(
        fits=tuple(_summarize_smooths(fit, strengths)),
        dispersion=1.0 if fit.estimate.is_profiled else fit.marginal.dispersion,
    )
    return replace(fit.estimate, prior=replace(fit.estimate.prior, smoothing=smoothing))


def _compute_units(fit: ConditionalFit) -> Array:
    """Return ``StrengthCoordinates.units`` at this fit."""
    penalties = fit.term.penalties
    return np.where(penalties > 0, fit.model.data_hessian.diagonal() / penalties, 0).max(axis=1)


def _name_smooths(design: Design, mask: Array) -> str:
    """``mask`` has an entry for each hyperparameter."""
    names = [smooth.name for smooth in design.smooths for _ in smooth.margins]
    return format_values(dict.fromkeys(compress(names, mask)))


def _fit_start(
    design: Design,
    family: Family,
    prior: Prior,
    term: SmoothingPrior,
    estimate_under: EstimateFunction,
    dispersion: float | None,
) -> tuple[ConditionalFit, Array]:
    """Fit at strengths that leave each smooth about half of its degrees of freedom."""
    if prior.is_flat and family.dispersion_model == "profiled" and not design.encoder.groupings:
        prior = replace(prior, is_sigma_scaled=True)  # as ridge's is, so that sigma is profiled
    information = _estimate_information(design, family, prior)
    strengths = np.array(
        [np.median(information[term.indices][row > 0] / row[row > 0]) for row in term.penalties]
    )
    precision = np.zeros(design.coef_count)
    precision[term.indices] = term.compute_precision(strengths)
    smooths_alone = Prior(GaussianPrior(precision, 0 * precision))
    prior = replace(
        prior.replace_precision(prior.gaussian.precision + precision),
        smoothing=Smoothing(prior.is_mle),
    )
    with suppress(CollinearityError):  # without a prior, any redundant column raises or is dropped
        if prior.is_mle and not (estimate := estimate_under(prior, None)).prior.aliasing:
            return ConditionalFit(estimate, term, dispersion), strengths
    redundant = find_redundant_smooth_columns(design, smooths_alone)
    precision = prior.gaussian.precision.copy()
    precision[redundant] = _REDUNDANT_PRECISION_RATIO * information[redundant]
    smoothing = Smoothing(prior.is_mle, tuple(redundant.tolist()))
    prior = replace(prior.replace_precision(precision), smoothing=smoothing)
    return ConditionalFit(estimate_under(prior, None), term, dispersion), strengths


def _estimate_information(design: Design, family: Family, prior: Prior) -> Array:
    """Return roughly the diagonal of the data's Hessian, in the units of the prior's precision."""
    rows = design.get_rows_in_memory("A smooth")
    for step in (len(rows) // _SAMPLE_SIZE + 1, 1):  # a sample may miss a level of by=
        source = MemorySource(rows[::step]) if step > 1 else design.source
        squares = source.reduce(
            lambda b: b.compute_gram_diagonal(np.ones(len(b.y))), design.centring
        )
        if all(squares[smooth.indices].all() for smooth in design.smooths):
            break
    information = np.where(squares > 0, squares, 1) * step / len(rows)
    information *= count_observations(family, design)
    has_units = family.has_identity_link and not prior.is_sigma_scaled
    sd = (has_units and design.column_statistics.target_sd) or 1.0
    if predictors := design.centring.predictors:
        return information / np.where(predictors.coef_predictors == 0, sd**2, 1)
    auxiliary = AuxiliaryParameters.from_prior(design, family, prior).create_start(sd)
    likelihood = Likelihood(family, auxiliary * (not prior.is_sigma_scaled))
    weight = likelihood.compute_typical_weight(design)
    return information * (weight if 0 < weight < math.inf else sd**-2)


def _summarize_smooths(fit: ConditionalFit, strengths: Array) -> Iterator[FittedSmooth]:
    estimate, smooths = fit.estimate, fit.estimate.design.smooths
    indices = np.concatenate([smooth.indices for smooth in smooths])
    covariance, precision = (
        fit.compute_covariance(indices),
        estimate.prior.gaussian.precision[indices],
    )
    shrinkage = covariance * np.sqrt(np.outer(precision, precision))
    edfs, test_dfs = 1 - shrinkage.diagonal(), 1 - sum_row_squares(shrinkage)
    unit_sd = compute_normal_sd(1.0, estimate.penalty_count, estimate.is_profiled)
    lams = strengths * estimate.prior_hessian_scale * unit_sd**2
    spans = np.split(np.arange(len(indices)), np.cumsum([len(s.indices) for s in smooths])[:-1])
    for smooth, span in zip(smooths, spans):
        # Find the combinations that are uncorrelated under both the posterior and the prior.
        lower = np.linalg.cholesky(covariance[np.ix_(span, span)])
        directions = np.linalg.eigh(lower.T * precision[span] @ lower)[1]
        combinations = scipy.linalg.solve_triangular(lower.T, directions).T
        test_df = min(max(round(float(test_dfs[span].sum()), 4), 1.0), len(span))
        smooth_lams, lams = np.split(lams, [len(smooth.margins)])
        lam_factor = compute_lam_factor(fit.marginal, fit.term.indices, smooth.indices)
        edf, combinations = float(edfs[span].sum()), combinations[: math.ceil(test_df)]
        yield FittedSmooth(smooth_lams, edf, test_df, combinations, lam_factor)
