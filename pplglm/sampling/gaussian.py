"""Independent draws for the linear model under Gaussian priors.

Given sigma, the coefficients are exactly normal, so only the marginal posterior of sigma is
needed. Under a conjugate prior sigma**2 is inverse gamma; otherwise the CDF is inverted on a grid.
"""

import math

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.factorization import DiagonalFactorization
from pplglm.objectives.laplace_marginal import LaplaceMarginal
from pplglm.sampling.target import Draws, SamplingOptions
from pplglm.solvers.estimate import Estimate

_GRID_SIZE = 2048
_MAX_GRID_PASSES = 4

_NEGLIGIBLE_LOG_DENSITY = -30
"""Relative to the maximum. The grid is narrowed to the interval above this."""


class _ConditionalPosterior:
    """The coefficients given sigma, in a basis that diagonalizes the data and prior Hessians."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.prior_loss = estimate.create_density().prior_loss
        self.hessian_scale = estimate.prior_hessian_scale
        eigenvalues, eigenvectors = np.linalg.eigh(estimate.whitened_prior_hessian)
        self.prior_hessian = eigenvalues.clip(0)
        self.data_hessian = (1 - self.hessian_scale * self.prior_hessian).clip(0)
        self.basis = estimate.covariance_factor @ eigenvectors
        loss, gradient = self.prior_loss.compute_coef_loss_and_gradient(estimate.coef)
        self.penalty = 2 * loss
        # At the mode, the data's gradient is -hessian_scale times the prior's.
        self.prior_gradient = gradient @ self.basis

    def compute_precision_and_mean(self, sigma: Array) -> tuple[Array, Array]:
        """Return a row of each for each ``sigma``. The mean is relative to the mode."""
        data_weight = sigma[:, None] ** -2.0
        prior_weight = data_weight if self.estimate.prior.is_sigma_scaled else 1.0
        precision = data_weight * self.data_hessian
        precision += prior_weight * self.prior_hessian
        mean = self.prior_gradient * (self.hessian_scale * data_weight - prior_weight)
        mean /= precision
        return precision, mean

    def compute_log_marginal(self, log_sigma: Array) -> Array:
        """Return the log posterior density of ``log_sigma``, up to a constant."""
        estimate, sigma = self.estimate, np.exp(log_sigma)
        prior = estimate.prior
        precision, mean = self.compute_precision_and_mean(sigma)
        sum_of_squares = 2 * estimate.loss + prior.is_sigma_scaled * self.penalty
        scaled_coef_count = prior.is_sigma_scaled * np.count_nonzero(prior.gaussian.precision)
        sigma_exponent = estimate.design.nobs + scaled_coef_count
        joint_loss = sigma_exponent * log_sigma + sum_of_squares / (2 * sigma**2)
        squared_decrement = (precision * mean**2).sum(axis=1)
        marginal = LaplaceMarginal(joint_loss, DiagonalFactorization(precision), squared_decrement)
        if prior.sigma_prior is None:
            return -marginal.loss
        sigma_losses = estimate.family.kernels.compute_prior_losses(
            log_sigma[:, None], self.prior_loss.density.auxiliary_priors, True
        )
        return -marginal.loss - np.asarray(sigma_losses)


def sample_exact(estimate: Estimate, options: SamplingOptions) -> Draws:
    """Return draws whose rows hold the working coefficients, then log sigma."""
    conditional, rng = _ConditionalPosterior(estimate), options.create_rng()
    sigma, method = _sample_sigma(conditional, options.total_draw_count, rng)
    precision, mean = conditional.compute_precision_and_mean(sigma)
    z = rng.standard_normal(mean.shape)
    # Operate in place, since allocation would cost more than the arithmetic.
    z /= np.sqrt(precision, out=precision)
    z += mean
    coef = np.matmul(z, conditional.basis.T, out=mean)
    coef += estimate.coef
    return Draws(np.column_stack([coef, np.log(sigma)]), {"method": method})


def _sample_sigma(
    conditional: _ConditionalPosterior, draw_count: int, rng: np.random.Generator
) -> tuple[Array, str]:
    """Return draws from the marginal posterior of sigma, and the name of the method."""
    estimate, prior = conditional.estimate, conditional.estimate.prior
    if prior.known_sigma:
        return np.full(draw_count, prior.known_sigma), "exact"
    if prior.is_mode_independent_of_sigma and prior.sigma_prior is None:
        df = estimate.design.nobs - prior.flat_mask.sum()
        sum_of_squares = 2 * estimate.loss + conditional.penalty
        return np.sqrt(sum_of_squares / rng.chisquare(df, draw_count)), "exact"
    return np.exp(_compute_log_sigma_quantiles(conditional, rng.random(draw_count))), "quadrature"


def _compute_log_sigma_quantiles(conditional: _ConditionalPosterior, probabilities: Array) -> Array:
    """Invert the CDF, integrated by the trapezoidal rule on an adaptive grid."""
    assert conditional.estimate.sigma
    mode = math.log(conditional.estimate.sigma)
    low, high = mode - 12, mode + 25
    for _ in range(_MAX_GRID_PASSES):
        grid = np.sort(np.append(np.linspace(low, high, _GRID_SIZE - 1), np.clip(mode, low, high)))
        log_density = conditional.compute_log_marginal(grid)
        support = np.flatnonzero(log_density > log_density.max() + _NEGLIGIBLE_LOG_DENSITY).tolist()
        if support[-1] - support[0] > _GRID_SIZE // 2:
            break
        low, high = grid[max(support[0] - 1, 0)], grid[min(support[-1] + 1, _GRID_SIZE - 1)]
    density = np.exp(log_density - log_density.max())
    areas = (density[1:] + density[:-1]) * np.diff(grid) * (density[1:] * density[:-1] > 0)
    cumulative = np.append(0, areas.cumsum())
    return np.interp(probabilities * cumulative[-1], cumulative, grid)
