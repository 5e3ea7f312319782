"""Starts for a heavy-tailed prior, under which each coefficient may have two modes.

One lies near the prior's centre, and one near the likelihood's maximum. Each coefficient is
examined separately, with the others profiled out under a quadratic approximation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.runtime import compile_function
from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.objectives.block_sums import compute_dense_gram
from pplglm.objectives.joint_density import JointDensity
from pplglm.priors.distribution_prior import DistributionPrior, get_distribution_terms

_GRID_FRACTIONS = np.concatenate([[0], np.geomspace(1e-7, 0.05, 28), np.linspace(0.05, 1, 36)[1:]])
"""Fractions of the distance from the prior's centre to the likelihood's maximum."""

_MAX_LOSS_INCREASE = 20.0
"""A mode whose predicted loss is higher by more than this is not tried."""

_MIN_BARRIER = 1e-3
"""Two modes are distinct if the loss between them is higher by more than this."""

_MAX_STARTS = 12
_CONSTRAINT_PRECISION_RATIO = 1e6
"""The precision that fixes a coefficient at an active constraint, as a multiple of the data's."""


class _QuadraticModel(NamedTuple):
    """The quadratic approximation at a point, in the coordinates in which the prior is defined."""

    coef: Array
    covariance: Array
    precision: Array
    """The marginal precision of each coefficient, without that coefficient's prior."""
    mean: Array
    """The marginal mean of each coefficient, without that coefficient's prior."""
    to_working: sparse.csr_array
    """Converts a step to the working coordinates."""


@np.errstate(all="ignore")
def propose_prior_starts(joint: JointDensity, point: Array) -> list[Array]:
    """Return starts that move coefficients to their other mode, the lowest predicted loss first."""
    coef_count, nonsmooth = joint.design.coef_count, joint.prior.nonsmooth
    terms = get_distribution_terms(joint.prior_loss.bound_terms)
    terms = tuple(term for term in terms if not term.distribution.event_shape)
    if not terms or coef_count > MAX_FACTORIZATION_SIZE:
        return []
    if (model := _create_quadratic_model(joint, point)) is None:
        return []
    low, high = (-np.inf, np.inf) if nonsmooth is None else (nonsmooth.low, nonsmooth.high)
    centre = np.zeros(coef_count)
    for term in get_distribution_terms(joint.prior.non_gaussian_terms):
        centre[term.indices] = getattr(term.distribution, "loc", 0.0)
    grid = np.clip(centre + np.outer(_GRID_FRACTIONS, model.mean - centre), low, high)
    other_modes, loss_increases = _find_other_modes(model, terms, grid)
    candidates = np.flatnonzero((loss_increases < _MAX_LOSS_INCREASE) & (model.precision > 0))
    candidates = candidates[np.argsort(loss_increases[candidates])]
    working_coef, auxiliary = joint.layout.split_point(point)

    def move_coefficients(indices: Array) -> Array:
        block = model.covariance[np.ix_(indices, indices)]
        multipliers = np.linalg.lstsq(block, (other_modes - model.coef)[indices])[0]
        target = np.clip(model.coef + model.covariance[:, indices] @ multipliers, low, high)
        step = model.to_working @ (target - model.coef)
        return joint.layout.join_point(working_coef + step, auxiliary)

    improving = candidates[loss_increases[candidates] < 0]
    subsets = [improving] * (len(improving) > 1) + list(candidates[:_MAX_STARTS, None])
    return [move_coefficients(indices) for indices in subsets]


def _create_quadratic_model(joint: JointDensity, point: Array) -> _QuadraticModel | None:
    """Return the approximation at ``point``, or ``None`` if the Hessian is singular."""
    prior, coef_count, nonsmooth = joint.prior_loss, joint.design.coef_count, joint.prior.nonsmooth
    # The intercept that has the prior is a linear combination of the working coefficients.
    first_row = sparse.coo_array(np.atleast_2d(prior.density.intercept_gradient))
    first_row.resize(coef_count, coef_count)
    to_working = sparse.csr_array(sparse.eye_array(coef_count) - first_row)
    working_coef = point[joint.layout.all_coef]
    coef = prior.density.transform_to_prior_coordinates(working_coef)
    derivatives = joint.data.compute_derivatives(point, compute_dense_gram)
    data_hessian = to_working.T @ (derivatives.hessian_scale * derivatives.dense_gram) @ to_working
    prior_hessian = to_working.T @ prior.compute_hessian(working_coef, is_convex=True) @ to_working
    if nonsmooth is not None:
        is_active = nonsmooth.is_at_constraint(coef)
        prior_hessian += np.diag(_CONSTRAINT_PRECISION_RATIO * data_hessian.diagonal() * is_active)
    factor, max_vif = compute_inverse_factor(data_hessian + prior_hessian)
    if max_vif == np.inf:
        return None
    covariance = factor @ factor.T
    precision = 1 / covariance.diagonal() - prior_hessian.diagonal()
    mean = coef - derivatives.gradient[joint.layout.all_coef] @ to_working / precision
    return _QuadraticModel(coef, covariance, precision, mean, to_working)


def _find_other_modes(
    model: _QuadraticModel, terms: tuple[DistributionPrior, ...], grid: Array
) -> tuple[Array, Array]:
    """Return each coefficient's other mode in ``grid``, and the loss increase: infinite if none."""
    values = np.vstack([grid, model.coef])
    prior_losses = np.asarray(_compute_marginal_losses(terms, values))
    losses = model.precision * (values - model.mean) ** 2 / 2 + prior_losses
    increases = np.nan_to_num(losses[:-1] - losses[-1], nan=np.inf, posinf=np.inf)

    # Another mode is separated from the current value by a barrier of higher loss.
    nearest, indices = abs(grid - model.coef).argmin(axis=0), np.arange(len(grid))[:, None]
    forward = np.maximum.accumulate(np.where(indices >= nearest, increases, -np.inf))
    backward = np.maximum.accumulate(np.where(indices <= nearest, increases, -np.inf)[::-1])[::-1]
    barriers = np.maximum(forward, backward)
    increases = np.where(increases < barriers - _MIN_BARRIER, increases, np.inf)
    return grid[increases.argmin(axis=0), np.arange(grid.shape[1])], increases.min(axis=0)


@compile_function
def _compute_marginal_losses(terms: tuple[DistributionPrior, ...], values: jax.Array) -> jax.Array:
    """Return the loss of each value under its column's term, or NaN if the column has none."""
    losses = jnp.full_like(values, jnp.nan)
    for term in terms:
        log_densities = term.distribution.log_prob(values[:, term.indices])
        losses = losses.at[:, term.indices].set(-log_densities)
    return losses
