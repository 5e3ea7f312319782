"""The posterior under a nonsmooth prior: the Bayesian lasso, and bounded coefficients."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import jax
import numpy as np
from scipy.linalg import block_diag

from pplglm.core.errors import DataError
from pplglm.core.limits import check_factorization_size
from pplglm.core.runtime import compile_function, map_in_batches
from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.objectives.block_sums import compute_dense_gram
from pplglm.objectives.joint_density import JointDensity
from pplglm.priors.nonsmooth import NonsmoothPrior
from pplglm.sampling.joint import create_joint_target
from pplglm.sampling.nuts import sample_nuts
from pplglm.sampling.target import (
    Draws,
    LossData,
    LossFunction,
    SamplingOptions,
    Target,
    TracedLoss,
)
from pplglm.solvers.auxiliary import AuxiliaryParameters
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.plan import choose_nonsmooth_plan, create_nonsmooth_data_loss

_BATCH_SIZE = 500

_transform_batch: Callable[[NonsmoothPrior, Array, Array], tuple[jax.Array, jax.Array]] = (
    compile_function(jax.vmap(NonsmoothPrior.transform_to_bounds, (None, 0, None)))
)


def sample_nonsmooth(estimate: Estimate, options: SamplingOptions, method: str) -> Draws:
    """Run NUTS. A linear lasso's prior keeps its reported scale, for every draw of sigma."""
    design, family = estimate.get_verified_design(), estimate.family
    if method == "laplace":
        raise DataError(
            'method="laplace" is not supported with an L1 or bounded prior. Use method="auto" or '
            '"nuts".'
        )
    check_factorization_size(design.coef_count, "Use fewer columns.")
    centre, sigma = estimate.point, estimate.residual_sd
    if sigma is not None:
        centre[estimate.layout.auxiliary] = math.log(sigma)
    prior = estimate.create_density().prior
    assert prior.nonsmooth is not None
    data = create_nonsmooth_data_loss(choose_nonsmooth_plan(design, family, prior), family)
    density = JointDensity(data, prior)
    target = create_joint_target(density, centre, _approximate_covariance_factor(density, centre))
    if not prior.nonsmooth.is_bounded.any():
        return sample_nuts(target, options)
    auxiliary_prior = NonsmoothPrior.create_flat(estimate.layout.auxiliary_count)
    point_prior = NonsmoothPrior(*map(np.append, prior.nonsmooth, auxiliary_prior))
    return _sample_within_bounds(target, point_prior, options)


def _approximate_covariance_factor(density: JointDensity, centre: Array) -> Array:
    """Treat each L1 term or bound as a normal prior of similar scale, which suffices to whiten."""
    prior, nonsmooth, layout = density.prior, density.prior.nonsmooth, density.layout
    assert nonsmooth is not None
    smooth = JointDensity(density.data, replace(prior, nonsmooth=None))
    derivatives = smooth.compute_derivatives(centre, compute_dense_gram)
    coef, gradient = centre[layout.all_coef], derivatives.gradient[layout.all_coef]
    l1_weight = nonsmooth.l1_weight
    precision = l1_weight**2 / (2 + l1_weight * abs(coef - nonsmooth.loc))
    precision += nonsmooth.is_bounded * gradient**2 + 4 / (nonsmooth.high - nonsmooth.low) ** 2
    coef_factor, max_vif = compute_inverse_factor(
        derivatives.data.hessian_scale * derivatives.data.dense_gram
        + smooth.prior_loss.compute_hessian(coef, True)
        + np.diag(precision)
    )
    if max_vif > density.data.max_vif**3:
        raise DataError(
            "With collinear columns, a flat prior within bounds may give an improper posterior. "
            "Use dist.HalfNormal."
        )
    if not layout.auxiliary_count:
        return coef_factor
    auxiliary_precision = np.abs(np.diagonal(derivatives.auxiliary_hessian)).clip(1)
    auxiliary = AuxiliaryParameters.from_prior(density.design, density.family, prior)
    return block_diag(coef_factor, np.diag(auxiliary_precision**-0.5)[:, auxiliary.free_indices])


def _sample_within_bounds(target: Target, prior: NonsmoothPrior, options: SamplingOptions) -> Draws:
    """Sample unconstrained points, and transform them. ``prior`` covers every entry of a point."""
    width = np.where(prior.is_bounded, np.linalg.norm(target.covariance_factor, axis=1), 1)

    def transform_points(points: Array) -> tuple[Array, Array]:
        bounded, log_jacobian = map_in_batches(
            lambda batch: _transform_batch(prior, batch, width), _BATCH_SIZE, points
        )
        return np.asarray(bounded), np.asarray(log_jacobian)

    def compute_losses(points: Array) -> Array:
        bounded, log_jacobian = transform_points(points)
        return target.compute_losses(bounded) - log_jacobian

    def create_traced_loss() -> TracedLoss:
        loss = target.create_traced_loss()
        return partial(_create_unconstrained_loss(loss.func), loss.args, prior, width)

    unconstrained = replace(
        target, compute_losses=compute_losses, create_traced_loss=create_traced_loss
    )
    draws = sample_nuts(unconstrained, options)
    return replace(draws, values=transform_points(draws.values)[0])


@lru_cache(8)
def _create_unconstrained_loss(compute_bounded_loss: LossFunction) -> LossFunction:
    def compute_loss(
        data: LossData, prior: NonsmoothPrior, width: Array, point: jax.Array
    ) -> jax.Array:
        bounded, log_jacobian = prior.transform_to_bounds(point, width)
        return compute_bounded_loss(*data, bounded) - log_jacobian

    return compute_loss
