"""Sample the posterior of a fitted regression."""

import math
from dataclasses import replace

import numpy as np
from numpyro.distributions import ImproperUniform
from scipy.linalg import block_diag

from pplglm.core.errors import DataError
from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.inference.covariance import compute_prior_sds
from pplglm.sampling.diagnostics import PosteriorDiagnostics
from pplglm.sampling.dispatch import sample_target
from pplglm.sampling.gaussian import sample_exact
from pplglm.sampling.groups import sample_mixed_model
from pplglm.sampling.joint import create_joint_target
from pplglm.sampling.nonsmooth import sample_nonsmooth
from pplglm.sampling.target import Draws, ParameterDraws, SamplingOptions, Target
from pplglm.solvers.estimate import Estimate, convert_coordinates
from pplglm.solvers.plan import create_exact_objective


def sample_regression(
    estimate: Estimate, options: SamplingOptions, method: str
) -> tuple[Draws, ParameterDraws]:
    _check_can_sample(estimate)
    if estimate.groups:
        return sample_mixed_model(estimate, options, method)
    draws = _sample_points(estimate, options, method)
    return draws, ParameterDraws(*estimate.layout.split_point(draws.values))


def _sample_points(estimate: Estimate, options: SamplingOptions, method: str) -> Draws:
    check_array_size(
        "The draws", options.total_draw_count, estimate.design.coef_count, "Take fewer draws."
    )
    if estimate.reduced is not None:
        return _sample_wide_ridge(estimate, options, method)
    if method == "auto" and estimate.is_profiled and estimate.prior.is_gaussian:
        return sample_exact(estimate, options)
    if method == "auto" and estimate.mode.has_second_mode:
        raise DataError(
            "The posterior has at least two modes, as the prior or outliers conflict with the "
            'other data; method="auto" might sample only one. Use a wider prior, remove the '
            'outliers, or pass method="nuts" with many chains and check R-hat.'
        )
    if estimate.prior.nonsmooth is not None:
        return sample_nonsmooth(estimate, options, method)
    target, correction = _create_target(estimate)
    modes = None
    if method == "nuts" and estimate.mode.has_second_mode:
        modes = PosteriorDiagnostics(target).modes
    draws = sample_target(target, options, method, modes)
    return replace(draws, values=draws.values + correction)


def _create_target(estimate: Estimate) -> tuple[Target, Array]:
    """Return the target, and the vector to add to its points for the estimate's coordinates."""
    design = estimate.get_verified_design()
    # Directions in the null space of X integrate out.
    gaussian = estimate.prior.gaussian._replace(null_space_dimension=0)
    prior = replace(estimate.prior, gaussian=gaussian)
    objective = create_exact_objective(design, estimate.family, prior)
    centre = convert_coordinates(estimate.point, design, objective.design)
    factor = estimate.joint_covariance_factor
    correction = estimate.point - centre
    if estimate.is_profiled:
        sigma = estimate.residual_sd or 1
        if prior.sigma is None:  # with few rows, the mode of sigma is far below its typical values
            centre[estimate.layout.auxiliary] = math.log(sigma)
        auxiliary_factor = objective.evaluate_point(centre).preconditioner.auxiliary_factor
        log_sigma_sd = np.linalg.norm(auxiliary_factor, axis=0)[None]
        factor = block_diag(estimate.covariance_factor * sigma, log_sigma_sd)
    return create_joint_target(objective.density, centre, factor), correction


def _sample_wide_ridge(estimate: Estimate, options: SamplingOptions, method: str) -> Draws:
    """Sample in the row space of X. In the null space, the posterior equals the prior."""
    assert estimate.reduced is not None
    space, reduced = estimate.reduced
    design = estimate.get_verified_design()
    draws = _sample_points(reduced, options, method)
    coef, auxiliary = reduced.layout.split_point(draws.values)
    coef = space.expand_coefficients(coef.T).T
    coef[:, 0] += estimate.coef[0] - reduced.coef[0] if design.centring.has_intercept else 0
    null_draws = options.create_rng(2).normal(size=(options.total_draw_count, len(space.basis)))
    null_draws -= null_draws @ space.basis @ space.basis.T
    prior_sds = compute_prior_sds(estimate.prior, design.slopes, np.exp(auxiliary))
    coef[:, design.slopes] += null_draws * prior_sds
    return replace(draws, values=np.hstack([coef, auxiliary]))


def _check_can_sample(estimate: Estimate) -> None:
    if estimate.is_zero_probability_on_boundary:
        is_constant = estimate.family.zero_index is not None
        prior = '{"zero_probability": dist.Beta(2, 2)}' if is_constant else "pg.WeaklyInformative()"
        raise DataError(
            "The estimate of zero_probability is 0, on the boundary, where sampling cannot start. "
            f"Fit with prior={prior}, and sample that."
        )
    if estimate.prior.aliasing is not None:
        raise DataError(
            "With redundant columns, a flat prior gives an improper posterior. Remove those that "
            "are NaN, or fit with a prior such as pg.WeaklyInformative()."
        )
    if not estimate.convergence.converged:
        raise DataError("This fit has not converged. Fit again without steps=, and sample that.")
    if estimate.is_profiled and not estimate.prior.known_sigma:
        _check_proper_sigma_posterior(estimate)


def _check_proper_sigma_posterior(estimate: Estimate) -> None:
    prior, design = estimate.prior, estimate.design
    if not estimate.loss and not (prior.is_sigma_scaled and estimate.sigma):
        raise DataError(
            "The posterior of sigma is improper: all residuals are zero. Give sigma= a number."
        )
    residual_df = design.nobs - prior.flat_mask.sum()
    has_too_few_df = isinstance(prior.sigma, ImproperUniform) and residual_df <= 1
    is_conjugate = prior.is_sigma_scaled and prior.is_gaussian
    can_interpolate = design.nobs <= design.coef_count and not is_conjugate
    if has_too_few_df or (can_interpolate and prior.sigma is None):
        raise DataError(
            f"The posterior of sigma is improper: there are too few rows ({design.nobs:g} for "
            f"{design.coef_count} coefficients). Give sigma= a number, or a prior that keeps it "
            "from zero: dist.LogNormal(0, 1)."
        )
