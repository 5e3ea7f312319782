"""Minimise a quadratic plus a separable penalty, with no factorization.

This is accelerated proximal gradient descent (Beck and Teboulle, 2009) with adaptive restarts
(O'Donoghue and Candès, 2015). Many penalties share each product with the matrix, so a path of them
runs at the speed of a matrix product.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.types import Array

type ProximalMap = Callable[[Array, Array, Array], Array]
"""Takes points, their step sizes, and the indices of their penalties. It may overwrite points."""

_POWER_ITERATION_COUNT = 8
_EIGENVALUE_MARGIN = 1.15
"""Power iteration underestimates, and the descent is stable down to 3/4 of the true value."""

_ITERATIONS_PER_CHECK = 5


class Quadratics(NamedTuple):
    """Each array has the shape (quadratic, 1, coefficient)."""

    multiply_hessian: Callable[[Array], Array]
    first_row: Array
    diagonal: Array
    centre: Array
    gradient: Array
    """At ``centre``."""

    @classmethod
    def from_hessians(cls, hessians: Array, centre: Array, gradient: Array) -> Self:
        diagonal = hessians.diagonal(0, 1, 2)[:, None]
        return cls(lambda points: points @ hessians, hessians[:, :1], diagonal, centre, gradient)

    def compute_gradient(self, points: Array) -> Array:
        return self.multiply_hessian(points - self.centre) + self.gradient


def minimize_penalised(
    quadratics: Quadratics,
    apply_proximal_map: ProximalMap,
    penalty_count: int,
    is_first_free: bool,
    tol: float,
    max_iterations: int,
) -> Array:
    """Return approximate minima, with the shape (quadratic, penalty, coefficient).

    If the first coefficient has no penalty it is eliminated, which centres the columns for an
    intercept. ``tol`` bounds the last step's gradient, over the square roots of the curvatures.
    """
    multiply_hessian, first_row, diagonal, *_ = quadratics
    coupling = is_first_free * first_row / first_row[..., :1]
    curvatures = np.maximum(diagonal - coupling * first_row, 1e-12 * diagonal)

    def eliminate_first(gradient: Array) -> Array:
        return gradient - gradient[..., :1] * coupling if is_first_free else gradient

    scale = _estimate_max_eigenvalue(lambda v: eliminate_first(multiply_hessian(v)), curvatures)
    step_sizes, thresholds = 1 / (scale * curvatures), (tol / scale[..., 0]) ** 2
    minima = quadratics.centre.repeat(penalty_count, axis=1)
    indices, points, lookahead = np.arange(penalty_count), minima.copy(), minima.copy()
    run_lengths = np.zeros((*minima.shape[:2], 1))
    for iteration in range(1, max_iterations + 1):
        trial = eliminate_first(quadratics.compute_gradient(lookahead))
        trial *= -step_sizes
        trial += lookahead
        trial = apply_proximal_map(trial, step_sizes, indices)
        descent, change = trial - lookahead, trial - points
        weighted_descent = descent * curvatures
        is_aligned = np.vecdot(weighted_descent, change)[..., None] > 0
        run_lengths = is_aligned * (run_lengths + 1)
        points, lookahead = trial, trial + run_lengths / (run_lengths + 3) * change
        if iteration % _ITERATIONS_PER_CHECK == 0:
            is_pending = (np.vecdot(weighted_descent, descent) > thresholds).any(axis=0)
            if not is_pending.all():
                minima[:, indices], indices = points, indices[is_pending]
                points, lookahead, run_lengths = (
                    values.compress(is_pending, 1) for values in (points, lookahead, run_lengths)
                )
            if not len(indices):
                break
    minima[:, indices] = points
    if is_first_free:
        first_gradient = (
            np.vecdot(minima - quadratics.centre, first_row) + quadratics.gradient[..., 0]
        )
        minima[..., 0] -= first_gradient / first_row[..., 0]
    return minima


def _estimate_max_eigenvalue(multiply: Callable[[Array], Array], diagonal: Array) -> Array:
    """Return about the largest eigenvalue of each matrix, scaled to a unit diagonal."""
    scales = diagonal**-0.5
    vector = np.random.default_rng(0).normal(size=diagonal.shape)
    for _ in range(_POWER_ITERATION_COUNT):
        vector = multiply(vector * scales) * scales
        eigenvalue = np.linalg.norm(vector, axis=-1, keepdims=True)
        vector /= eigenvalue
    return _EIGENVALUE_MARGIN * eigenvalue
