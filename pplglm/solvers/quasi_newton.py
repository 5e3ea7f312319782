"""Learn a Hessian from the gradient's changes: as a dense update, or with limited memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import lapack

from pplglm.core.types import Array
from pplglm.linalg.factorization import Factorization
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner

_HISTORY_LENGTH = 20

_DAMPED_CURVATURE_FRACTION = 0.2
"""Powell's: along a concave step, assume this fraction of the modelled curvature."""


def compute_secant_update(step: Array, residual: Array, direction: Array) -> Array:
    """Return the symmetric rank-2 matrix U with ``U @ step == residual``.

    ``residual`` is the gradient's change less the modelled one. ``direction`` selects the member
    of the family: the gradient's change gives DFP, and ``compute_bfgs_update``'s gives BFGS.
    """
    direction = direction / (direction @ step)
    half = np.outer(residual - (residual @ step) / 2 * direction, direction)
    return half + half.T


def compute_bfgs_update(step: Array, change: Array, modelled_change: Array) -> Array:
    direction = change + math.sqrt((step @ change) / (step @ modelled_change)) * modelled_change
    return compute_secant_update(step, change - modelled_change, direction)


@dataclass(frozen=True)
class LBFGSHistory(Factorization):
    """BFGS on the last few steps. Nocedal's (1980) two loops are L's transpose and L itself."""

    scale: Array
    """Each parameter's unit."""
    steps: Array
    changes: Array
    """Of the gradient. Both have a row for each step, in those units."""

    @classmethod
    def create_empty(cls, scale: Array) -> Self:
        return cls(scale, np.empty((0, len(scale))), np.empty((0, len(scale))))

    def add_step(self, step: Array, change: Array, modelled_change: Array) -> Self:
        step, change = step / self.scale, change * self.scale
        if not _has_positive_curvature(step, change):  # so that steps lengthen on a concave slope
            change = _DAMPED_CURVATURE_FRACTION * modelled_change * self.scale
            if not _has_positive_curvature(step, change):
                return self
        recent = slice(1 - _HISTORY_LENGTH, None)
        steps = np.vstack([self.steps[recent], step])
        return type(self)(self.scale, steps, np.vstack([self.changes[recent], change]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scale), len(self.scale) + len(self.steps)

    def multiply_factor(self, z: Array) -> Array:
        if not len(self.steps):
            return z * self.scale
        initial, along_steps = self._initial_sd * z[: len(self.scale)], z[len(self.scale) :]
        rhs = along_steps * np.sqrt(self._products.diagonal()) - self.changes @ initial
        return (initial + lapack.dtrtrs(self._products, rhs, trans=1)[0] @ self.steps) * self.scale

    def to_dense(self) -> Array:
        return np.transpose([self.multiply_factor(z) for z in np.eye(self.shape[1])])

    def multiply_factor_transpose(self, values: Array) -> Array:
        values = values * self.scale
        if not len(self.steps):
            return values
        weights = lapack.dtrtrs(self._products, self.steps @ values)[0]
        initial = self._initial_sd * (values - weights @ self.changes)
        return np.append(initial, weights * np.sqrt(self._products.diagonal()))

    @cached_property
    def _products(self) -> Array:
        return self.steps @ self.changes.T

    @cached_property
    def _initial_sd(self) -> float:
        return float(self._products[-1, -1] / (self.changes[-1] @ self.changes[-1])) ** 0.5


@dataclass(frozen=True)
class QuasiNewtonObjective(Objective[LBFGSHistory]):
    compute_loss_and_gradient: Callable[[Array], tuple[float | Array, Array]]
    scale: Array
    """About each parameter's standard error, for the first step."""

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[LBFGSHistory] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[LBFGSHistory]:
        loss, gradient = self.compute_loss_and_gradient(point)
        if not math.isfinite(loss + gradient.sum()):
            return self.create_nonfinite(point)
        history = LBFGSHistory.create_empty(self.scale)
        if previous is not None:
            # The step was a multiple of Newton's, so the model maps it to that of the gradient.
            step = point - previous.point
            multiple = step @ previous.gradient / previous.newton_decrement**2
            change = gradient - previous.gradient
            history = previous.details.add_step(step, change, multiple * previous.gradient)
        decrement = float(np.linalg.norm(history.multiply_factor_transpose(gradient)))
        return Evaluation(point, float(loss), gradient, Preconditioner(history), decrement, history)


def _has_positive_curvature(step: Array, change: Array) -> bool:
    return bool(step @ change > 1e-12 * np.linalg.norm(step) * np.linalg.norm(change))
