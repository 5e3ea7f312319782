"""Evaluate a posterior along rays from its mode, to detect tails that random proposals miss."""

import math

import numpy as np

from pplglm.core.types import Array
from pplglm.sampling.target import Target

_RADIUS_RATIO = 1.5
_RADII = 3 * _RADIUS_RATIO ** np.arange(32)
"""In standard deviations: from where proposals become rare, to about a million."""

_INNER_RADIUS_COUNT = 4
"""These radii reach ten standard deviations, where a normal log density has decreased by 50."""

_NEGLIGIBLE_LOG_DENSITY = -30.0
"""Relative to the mode. A ray that is below this at the last inner radius is not extended."""

_MAX_IMPORTANCE_WEIGHT = 10.0
"""Above this ratio of posterior to proposal density, a chain rejects most proposals."""

_BATCH_SIZE = 1000
"""Rays per batch, so that their points need no more memory than a run's proposals."""


def get_heavy_tail_df(target: Target) -> int:
    """Return the Student t proposal's degrees of freedom.

    With fewer, its radius would vary too much in high dimensions.
    """
    return 2 * target.size + 4


def estimate_uncovered_mass(target: Target, df: int) -> float:
    """Estimate the posterior probability where proposals are too rare, along the worst ray."""
    directions = _create_directions(target)
    batches = (directions[k : k + _BATCH_SIZE] for k in range(0, len(directions), _BATCH_SIZE))
    return max(_estimate_max_ray_mass(target, batch, df) for batch in batches)


def _estimate_max_ray_mass(target: Target, directions: Array, df: int) -> float:
    centre_log_density = target.compute_log_density(np.zeros((1, target.size)))

    def evaluate_rays(directions: Array, radii: Array) -> Array:
        z = (directions[:, None] * radii[:, None]).reshape(-1, target.size)
        return target.compute_log_density(z).reshape(len(directions), -1) - centre_log_density

    inner, outer = slice(_INNER_RADIUS_COUNT), slice(_INNER_RADIUS_COUNT, None)
    log_densities = np.full((len(directions), len(_RADII)), -np.inf)
    log_densities[:, inner] = evaluate_rays(directions, _RADII[inner])
    is_extended = log_densities[:, _INNER_RADIUS_COUNT - 1] > _NEGLIGIBLE_LOG_DENSITY
    if is_extended.any():
        log_densities[is_extended, outer] = evaluate_rays(directions[is_extended], _RADII[outer])
    log_weights = log_densities + (df + 1) / 2 * np.log1p(_RADII**2 / df)
    is_uncovered = log_weights > math.log(_MAX_IMPORTANCE_WEIGHT)
    densities = np.exp(log_densities.clip(max=0))
    probabilities = densities * _RADII * math.log(_RADIUS_RATIO) / math.sqrt(2 * math.pi)
    return float((probabilities * is_uncovered).sum(axis=1).max())


def _create_directions(target: Target) -> Array:
    """Return three sets of whitened unit vectors, each with both signs.

    The first varies each parameter with the others at their conditional means, the second varies
    it with the others fixed, and the third has the principal axes of the correlation matrix.
    """
    factor = target.covariance_factor
    marginal = _normalize_rows(factor[factor.any(axis=1)])
    conditional, principal = np.linalg.pinv(marginal).T, np.linalg.svd(marginal)[2]
    directions = _normalize_rows(np.vstack([marginal, conditional, principal]))
    return np.vstack([directions, -directions])


def _normalize_rows(matrix: Array) -> Array:
    matrix = matrix / np.abs(matrix).max(axis=1, keepdims=True)  # so that no square overflows
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
