"""Fit a mixed model: first without its random effects, then by their marginal likelihood."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pplglm.core import checks
from pplglm.core.errors import ConvergenceError, DataError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.sources import MemorySource
from pplglm.design.threads import limit_blas_threads
from pplglm.families.family import Family
from pplglm.families.weights import sum_log_constants
from pplglm.linalg.cholesky import compute_r_factor, triangularize_factor
from pplglm.linalg.factorization import DenseFactorization
from pplglm.marginal.identifiability import create_identified_model
from pplglm.marginal.mixed_model import MixedModel
from pplglm.marginal.objective import MarginalDetails, compute_covariance_factors
from pplglm.marginal.rule_selection import find_marginal_mode
from pplglm.objectives.data_loss import create_data_loss
from pplglm.priors.distributions import get_positive_bounds
from pplglm.priors.hyperprior import SDPriors, resolve_sd_priors
from pplglm.priors.prior import Prior
from pplglm.solvers.estimate import Estimate, Mode
from pplglm.solvers.group_effects import (
    GroupEffects,
    Integration,
    MarginalLikelihood,
    VarianceUncertainty,
)
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.regression import estimate_regression
from pplglm.solvers.solver import StoppingRule


class MarginalOptions(NamedTuple):
    is_reml: bool
    point_count: int | None
    """The number of quadrature points per dimension; ``None`` selects it automatically."""
    sd_priors: SDPriors = {}  # noqa: RUF012 (never modified)

    @classmethod
    def from_arguments(
        cls, reml: Any, quadrature: Any, group_prior: Any, design: Design, family: Family
    ) -> "MarginalOptions":
        is_profiled = family.dispersion_model == "profiled"
        if reml is not None and checks.check_boolean("reml", reml) and not is_profiled:
            raise DataError(
                f"reml=True is not supported for this {family.name} fit; it requires a linear "
                "fit with no link=, parameters= or censoring. Omit it."
            )
        if quadrature is not None:
            quadrature = checks.check_integer("quadrature", quadrature)
            if not design.encoder.groupings:
                raise DataError(
                    f"quadrature={quadrature} requires random effects such as (1 | g). Omit it."
                )
        sd_priors = resolve_sd_priors(group_prior, design.encoder.groupings)
        return cls(is_profiled if reml is None else reml, quadrature, sd_priors)


def estimate_mixed_model(
    design: Design,
    family: Family,
    prior: Prior,
    stopping: StoppingRule,
    optimizer: object,
    drops_collinear: bool,
    options: MarginalOptions,
) -> Estimate:
    if not prior.is_gaussian:
        raise DataError(
            "With random effects, the coefficients' prior must be flat or normal. Use "
            "pg.Ridge(lam), pg.WeaklyInformative() or dist.Normal."
        )
    if optimizer is not None:
        raise DataError("Random effects require the default optimizer. Omit optimizer=.")
    # Without the effects, auxiliary parameters that are bounded or a user's may have no estimate.
    is_bounded = any(get_positive_bounds(p) != (0, math.inf) for p in prior.site_priors.values())
    pooled = estimate_regression(
        design,
        family,
        prior,
        drops_collinear=drops_collinear,
        fixes_auxiliary=is_bounded or (family.can_diverge and not family.is_builtin),
    )
    if pooled.sigma == 0:
        raise DataError("The fixed effects fit every row exactly. Remove the random effects.")
    return add_random_effects(pooled, stopping, options)


@np.errstate(all="ignore")  # a trial step may overflow, and is then shortened
def add_random_effects(
    pooled: Estimate, stopping: StoppingRule, options: MarginalOptions
) -> Estimate:
    model = create_identified_model(pooled, options.is_reml)
    try:
        with limit_blas_threads(len(model.rows), model.Z.pattern.bin_size):
            result, integration = find_marginal_mode(model, stopping, options.point_count)
    except ConvergenceError as error:
        if error.status != "step_limit" or stopping.max_steps:
            raise
        raise ConvergenceError(
            "The marginal likelihood did not converge within the default max_steps: the groups "
            "may predict the response perfectly, or have too few rows for this family. Use fewer "
            "random terms or a simpler family, or increase max_steps."
        ) from None
    effects = _create_effects(model, result.evaluation, integration)
    effects = replace(effects, prior=replace(effects.prior, sd_priors=options.sd_priors))
    rows = effects.add_to_offset(pooled.design.get_rows_in_memory("A fit"))
    design = replace(pooled.design, source=MemorySource(rows))
    coef, auxiliary = model.layout.split_point(result.point)
    coef, data = model.to_working_coefficients(coef), create_data_loss(design, pooled.family)
    loss = data.compute_reported_loss(data.layout.join_point(coef, auxiliary))
    return Estimate(
        design,
        pooled.family,
        replace(pooled.prior, sigma=model.prior_loss.prior.sigma),
        Mode(coef, auxiliary, loss, result.convergence),
        _create_preconditioner(model, result.evaluation),
        groups=effects,
        pooled=pooled,
    )


def _create_effects(
    model: MixedModel, evaluation: Evaluation[MarginalDetails], integration: Integration
) -> GroupEffects:
    marginal, retained = evaluation.details.marginal, model.basis.any(axis=1)
    loss = marginal.data_loss + integration.loss_change
    loss += marginal.reml_correction * model.prior_loss.prior.is_flat
    log_likelihood = sum_log_constants(model.family, model.pooled.design) - loss
    sensitivities = np.zeros((len(model.basis), model.Z.pattern.size))
    sensitivities[retained] = np.linalg.solve(
        model.basis[retained].T, marginal.absorbed_columns.effects
    )
    return GroupEffects(
        model.effects_prior,
        compute_covariance_factors(evaluation),
        marginal.mode.point,
        marginal.details.factorization,
        sensitivities.T.copy(),
        MarginalLikelihood(log_likelihood, model.is_reml, integration),
        _compute_variance_uncertainty(model, evaluation),
        model.absorbs_sigma,
        model.family.predictor_count,
        model.basis @ marginal.coef_factor * math.sqrt(marginal.prior.hessian_scale),
    )


def _compute_variance_uncertainty(
    model: MixedModel, evaluation: Evaluation[MarginalDetails]
) -> VarianceUncertainty:
    error_factor, basis = evaluation.preconditioner.to_dense(), model.basis
    variance_errors = None
    if not model.is_profiled:
        variance_errors = _regress_covariances(model, evaluation.point, error_factor)
    if (derivatives := evaluation.details.cov_derivatives) is None:
        return VarianceUncertainty(None, None, variance_errors)
    r_factor, bias = compute_r_factor(error_factor[model.layout.coef_count :].T), None
    derivatives = np.tensordot(r_factor, derivatives, 1)
    if not model.is_profiled:  # one Newton step towards REML, in standard errors of the variances
        step = np.tensordot(derivatives, evaluation.details.marginal.coef_hessian) / 2
        bias = basis @ np.tensordot(step, derivatives, 1) @ basis.T
    return VarianceUncertainty(basis @ derivatives @ basis.T, bias, variance_errors)


def _regress_covariances(model: MixedModel, point: Array, error_factor: Array) -> Array:
    """Return ``variance_errors``, given a factor of the covariance of ``point``."""
    parts, layout = [], model.layout
    for grouping, factor, part in zip(
        model.groupings, model.create_factors(point), model.split_hyperparameters(error_factor)
    ):
        jacobian = factor @ grouping.entry_basis + grouping.entry_basis @ factor
        parts.append(jacobian.reshape(len(jacobian), -1).T @ part)
    variances = np.vstack(parts)
    regressors = np.vstack([error_factor[layout.all_coef], error_factor[layout.auxiliary]])
    slopes = np.linalg.lstsq(regressors.T, variances.T)[0].T
    whitened_slopes, auxiliary_slopes = np.hsplit(slopes, [layout.coef_count])
    coef_slopes, retained = np.zeros((len(variances), len(model.basis))), model.basis.any(axis=1)
    coef_slopes[:, retained] = np.linalg.solve(model.basis[retained].T, whitened_slopes.T).T
    residual_factor = compute_r_factor((variances - slopes @ regressors).T).T
    return np.hstack([coef_slopes, auxiliary_slopes, residual_factor])


def _create_preconditioner(
    model: MixedModel, evaluation: Evaluation[MarginalDetails]
) -> Preconditioner:
    """Condition a linear fit on the sds, at sigma = 1. Marginalize other fits over the sds."""
    size, auxiliary = model.layout.coef_count, evaluation.point[model.layout.auxiliary]
    padding = np.eye(size, len(model.basis))  # for dropped columns
    if model.is_profiled:
        factor = evaluation.details.marginal.coef_factor / math.exp(auxiliary[0])
        return Preconditioner(DenseFactorization(model.basis @ factor @ padding))
    error_factor = evaluation.preconditioner.to_dense()
    auxiliary_rows = error_factor[model.layout.auxiliary]
    is_free = auxiliary_rows.any(axis=1)
    upper = triangularize_factor(np.vstack([error_factor[:size], auxiliary_rows[is_free]]))
    factor, auxiliary_factor = upper[:size, :size], upper[size:, size:]
    coupling = -np.linalg.solve(factor, upper[:size, size:]) @ np.linalg.inv(auxiliary_factor)
    selector = np.eye(len(auxiliary))[:, is_free]
    return Preconditioner(
        DenseFactorization(model.basis @ factor @ padding),
        auxiliary_factor=selector @ auxiliary_factor,
        coupling=padding.T @ coupling @ selector.T,
    )
