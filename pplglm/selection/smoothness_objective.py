"""The marginal likelihood of smooths' strengths, as the SVI loop minimizes it.

A point has ``log(1 + variance)`` for each strength, with the prior's variance in units of the
data's. So a straight line is at 0: an ordinary mode on a bound, where a log would never converge.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.factorization import DenseFactorization
from pplglm.priors.smoothing import SmoothingPrior
from pplglm.selection.smoothness_marginal import QuadraticModel, SmoothnessMarginal
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.multistart import MultiStart
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.solver import SolverResult, StoppingRule

_MIN_VARIANCE = 1e-7
"""It stands for zero, and keeps the precision finite. It adds about so much to an edf."""

_MAX_STEP = 4.0
_MIN_EIGENVALUE = 1e-6
_PROBES = np.array([0, 1.5, 3, 4.5, 6, 8.5, 11, 14])
"""From a straight line to about a hundred degrees of freedom."""

_MAX_PROBE_EXCESS = 0.5
"""A probe whose loss exceeds the best by less may lie beside a better mode."""


class StrengthCoordinates(NamedTuple):
    term: SmoothingPrior
    units: Array
    """The strengths at which the best determined coefficient of each is shrunk by half."""

    def to_strengths(self, point: Array) -> Array:
        return self.units / (np.expm1(point) + _MIN_VARIANCE)

    def to_point(self, strengths: Array) -> Array:
        return np.log1p(self.units / strengths)

    def to_precision(self, point: Array) -> Array:
        return self.term.compute_precision(self.to_strengths(point))

    def transform_derivatives(
        self, point: Array, gradient: Array, hessian: Array
    ) -> tuple[Array, Array]:
        """Apply the chain rule to derivatives in the log precisions."""
        fractions = self.to_strengths(point)[:, None] * self.term.penalties
        fractions /= fractions.sum(axis=0)
        slopes = -np.exp(point) / (np.expm1(point) + _MIN_VARIANCE)  # of the log strengths
        jacobian, total = slopes[:, None] * fractions, fractions @ gradient
        hessian = jacobian @ (hessian - np.diag(gradient)) @ jacobian.T
        return slopes * total, hessian + np.diag(total * (slopes + 2 * slopes**2))


@dataclass(frozen=True)
class QuadraticSmoothnessObjective(Objective[None]):
    """Under one fit's quadratic model, so that an evaluation reads no rows."""

    model: QuadraticModel
    coordinates: StrengthCoordinates

    @property
    def max_steps(self) -> int:
        return 100

    def evaluate_point(
        self, point: Array, previous: Evaluation[None] | None = None, update_hessian: bool = True
    ) -> Evaluation[None]:
        marginal = self._integrate_coefficients(point)
        if not math.isfinite(marginal.loss):
            return self.create_nonfinite(point)
        derivatives = self.coordinates.transform_derivatives(
            point, marginal.gradient, marginal.hessian
        )
        return create_bounded_evaluation(point, marginal.loss, *derivatives, None)

    def find_best_point(self, start: Array, tol: float) -> Array:
        """Descend from ``start``, and again from any other minimum along one strength."""

        def find_mode(point: Array) -> SolverResult[None]:
            return minimize_objective(self, self.evaluate_point(point), StoppingRule(tol=tol))

        if (first := find_mode(start)).status != "success":  # the caller refits, and goes on
            return first.point
        search = MultiStart.from_mode(first, find_mode, tol)
        search.search_neighbours(self._propose_starts)
        return search.modes[0].point

    def _propose_starts(self, mode: SolverResult[None]) -> Iterator[Array]:
        marginal = self._integrate_coefficients(mode.point)
        for index, penalties in enumerate(self.coordinates.term.penalties):
            model = marginal.create_submodel(indices := np.flatnonzero(penalties))
            is_far = abs(_PROBES - mode.point[index]) > 0.5
            values = np.sort(np.append(_PROBES[is_far], mode.point[index]))
            points, is_current = np.tile(mode.point, (len(values), 1)), values == mode.point[index]
            points[:, index] = values
            precisions = self.coordinates.to_precision(points)[:, indices]
            losses = np.array(
                [SmoothnessMarginal(model, precision).loss for precision in precisions]
            )
            neighbours = np.minimum(np.append(losses[1:], np.inf), np.append(np.inf, losses[:-1]))
            max_losses = np.minimum(neighbours - 1e-4, losses[is_current] + _MAX_PROBE_EXCESS)
            yield from points[(losses < max_losses) & ~is_current]

    def _integrate_coefficients(self, point: Array) -> SmoothnessMarginal:
        return SmoothnessMarginal(self.model, self.coordinates.to_precision(point))


def create_bounded_evaluation[Details](
    point: Array, loss: float, gradient: Array, hessian: Array, details: Details
) -> Evaluation[Details]:
    """Precondition for Newton's step within the bound. An entry that would cross it stops there."""
    is_stopped = (point <= 0) & (gradient > 0)
    while True:
        free = np.flatnonzero(~is_stopped)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian[np.ix_(free, free)])
        min_eigenvalues = np.maximum(
            abs(gradient[free] @ eigenvectors) / _MAX_STEP, _MIN_EIGENVALUE
        )
        factor = np.zeros_like(hessian)
        factor[np.ix_(free, free)] = (
            eigenvectors / np.maximum(abs(eigenvalues), min_eigenvalues) ** 0.5
        )
        is_crossing = (factor @ (gradient @ factor) > point) & (gradient > 0)
        if not is_crossing.any():
            break
        is_stopped |= is_crossing
    stopped = np.flatnonzero(is_stopped)
    factor[stopped, stopped] = 1.001 * np.sqrt(point[stopped] / gradient[stopped])
    return Evaluation(
        point,
        loss,
        gradient,
        Preconditioner(DenseFactorization(factor)),
        float(np.linalg.norm(gradient @ factor)),
        details,
        step_bounds=(np.zeros_like(point), np.full_like(point, math.inf)),
    )
