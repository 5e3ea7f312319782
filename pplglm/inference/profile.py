"""Profile likelihood: fix one coefficient, and minimize the loss over the other parameters."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplglm.core.errors import ConvergenceError
from pplglm.core.types import Array
from pplglm.solvers.degeneracy import check_link_domain
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.estimate import Estimate, convert_coordinates
from pplglm.solvers.newton_objective import NewtonObjective
from pplglm.solvers.plan import create_exact_objective
from pplglm.solvers.solver import StoppingRule

_BOUND_TOLERANCE = 1e-7
"""The tolerance of a confidence bound, in standard errors."""

_BRACKET_GROWTH = 1.5
_MAX_BRACKET_EXPANSIONS = 60
"""This many expansions reach 1e10 standard errors."""


class _ProfilePoint(NamedTuple):
    shift: float
    """The fixed coefficient less its estimate."""
    point: Array
    signed_root: float


class Profile:
    """The profile likelihood of one coefficient, in the user's coordinates."""

    def __init__(
        self,
        estimate: Estimate,
        objective: NewtonObjective,
        coef_index: int,
        dispersion_ratio: float,
    ) -> None:
        """Divide the loss by ``dispersion_ratio``: the reported dispersion over the model's."""
        centring = objective.design.centring
        fixed_direction = np.eye(1, objective.design.coef_count, coef_index)[0]
        if centring.has_intercept and coef_index == 0:
            fixed_direction[1:] -= centring.centre
        mode = convert_coordinates(estimate.point, estimate.design, objective.design)
        evaluation = objective.evaluate_point(mode)
        whitened = evaluation.preconditioner.multiply_factor_transpose(
            estimate.layout.join_point(fixed_direction, 0 * estimate.auxiliary)
        )
        model_stderr = float(np.linalg.norm(whitened))
        self.stderr = model_stderr * math.sqrt(dispersion_ratio)
        self._objective = replace(objective, fixed_direction=fixed_direction)
        self._dispersion_ratio = dispersion_ratio
        self._min_loss = evaluation.loss
        self._tangent = evaluation.preconditioner.multiply_factor(whitened) / model_stderr**2
        self._points = [_ProfilePoint(0.0, mode, 0.0)]

    def compute_signed_root(self, shift: float) -> float:
        """Return the signed root of the deviance, with the coefficient changed by ``shift``."""
        nearest = min(self._points, key=lambda point: abs(point.shift - shift))
        if nearest.shift == shift:
            return nearest.signed_root
        direction, step_size = self._tangent, shift - nearest.shift
        if nearest.shift:
            direction = (nearest.point - self._points[0].point) / nearest.shift
        start = self._objective.evaluate_point(nearest.point + step_size * direction)
        if not math.isfinite(start.newton_decrement) and abs(step_size) > self.stderr:
            self.compute_signed_root((shift + nearest.shift) / 2)  # store a closer starting point
            return self.compute_signed_root(shift)
        result = minimize_objective(self._objective, start, StoppingRule())
        if not result.convergence.converged:
            check_link_domain(self._objective.density.family)
        result.check_status()
        deviance = 2 * max(result.evaluation.loss - self._min_loss, 0) / self._dispersion_ratio
        signed_root = math.copysign(math.sqrt(deviance), shift)
        self._points.append(_ProfilePoint(shift, result.point, signed_root))
        return signed_root

    def find_shift(self, target: float) -> float:
        """Return the shift at which the signed root of the deviance equals ``target``."""
        from scipy.optimize import brentq  # slow to import

        def compute_residual(shift: float) -> float:
            return self.compute_signed_root(shift) - target

        inner, outer = 0.0, target * self.stderr
        for _ in range(_MAX_BRACKET_EXPANSIONS):
            if abs(self.compute_signed_root(outer)) >= abs(target):
                return brentq(compute_residual, inner, outer, xtol=_BOUND_TOLERANCE * self.stderr)
            inner, outer = outer, _BRACKET_GROWTH * outer
        raise ConvergenceError(
            f"The profile likelihood is flat: its signed root does not reach {target:.3g}. "
            "Add a prior, or remove the term."
        )


def create_profiles(estimate: Estimate, dispersion: float | None) -> list[Profile | None]:
    """Return a profile for each coefficient, or ``None`` for one that was dropped."""
    objective = create_exact_objective(
        estimate.get_verified_design(), estimate.family, estimate.prior
    )
    dispersion_ratio = 1.0
    if dispersion is not None:
        objective = objective.fix_auxiliary()
        dispersion_ratio = dispersion * math.exp(estimate.auxiliary.sum())
    return [
        None
        if index in estimate.prior.dropped_indices
        else Profile(estimate, objective, index, dispersion_ratio)
        for index in range(estimate.design.coef_count)
    ]
