"""Take SVI steps until convergence.

The preconditioner is updated when that costs less than the steps it saves.
"""

import math
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.solver import Convergence, SolverResult, StoppingRule, create_failure
from pplglm.solvers.svi import take_gradient_step

NEGLIGIBLE_HESSIAN_CHANGE = 1.8e-6
"""A relative change that moves no standard error by one part in a million."""

_MAX_STALLED_STEPS = 12
"""Once the gradient has vanished, a current Hessian confirms the mode soon or never."""

_SEPARATION_CHECK_UPDATE_COUNT = 12
"""Newton's steps towards infinity gain about one unit of eta each, so this many suggest that."""

_BACKTRACKING_FACTOR = 4
_MIN_STEP_SIZE = 1e-30
_MIN_LINE_PROGRESS = 1e-6

_HESSIAN_UPDATE_OVERHEAD = 3
"""In steps: an early update is itself a step, and is followed by one more and another update."""

_STALE_DECREMENT_RATIO = 0.7
"""A preconditioner that shrinks the decrement by no more than this is updated."""


@np.errstate(all="ignore")  # a trial step may overflow, and is then shortened
def minimize_objective[Details](
    objective: Objective[Details], current: Evaluation[Details], stopping: StoppingRule
) -> SolverResult[Details]:
    """Descend from the evaluation ``current``. The caller checks the result's status."""
    losses: list[float] = []
    line: _SearchLine | None = None
    step_size, previous_decrement, update_count = 1.0, math.nan, 0
    max_steps = (stopping.max_steps or objective.max_steps) if current.is_finite else 0
    while len(losses) < max_steps and step_size > _MIN_STEP_SIZE:
        if current.step_bounds is None:
            step, next_line = _take_step(current, line, step_size)
            target = current.point + step
        else:
            step, next_line = _take_step(current, line, 1.0)
            target = _project_step(current.point, step, current.step_bounds, step_size)
        losses.append(current.loss)

        tol = max(stopping.tol * current.tolerance_factor, current.rounding_error)
        decrement, threshold = current.newton_decrement, objective.final_step_threshold
        if current.is_newton and step_size == 1 and tol < decrement <= threshold:
            change = objective.bound_hessian_change(current.point, step)
            decrement *= change if change <= NEGLIGIBLE_HESSIAN_CHANGE else 1
        if decrement <= tol:
            if current.is_hessian_current:
                convergence = Convergence(True, len(losses), decrement, np.array(losses))
                return SolverResult(target, current, convergence)
            max_steps = min(max_steps, len(losses) + _MAX_STALLED_STEPS)

        goal, cost = max(tol, threshold / 2), objective.hessian_cost
        update_hessian = _should_update_hessian(current, previous_decrement, goal, cost)
        update_count += update_hessian
        if update_hessian and update_count == _SEPARATION_CHECK_UPDATE_COUNT:
            objective.check_mode_exists()
        trial = objective.evaluate_point(target, current, update_hessian)
        if _is_acceptable(current, trial, objective.is_quadratic):
            line = None if trial.is_newton else next_line
            current, step_size, previous_decrement = trial, 1.0, current.newton_decrement
        elif line is None:
            step_size /= _BACKTRACKING_FACTOR
        else:
            step_size, line = min(line.step_size, 1), None
    return create_failure(current, losses, stopping.tol)


class _SearchLine(NamedTuple):
    """The last step in the preconditioner's first block."""

    step: Array
    gradient: Array
    """At its start, times the preconditioner's squared scale."""
    step_size: float


def _take_step[Details](
    current: Evaluation[Details], line: _SearchLine | None, step_size: float
) -> tuple[Array, _SearchLine | None]:
    """Take a preconditioned gradient step; given the last ``line``, a conjugate one.

    The gradients at a line's two ends give its minimum, and the gradient there, with no further
    pass. That is exact for a quadratic loss, and the next step starts from it.
    """
    preconditioner, gradient, curvature = current.preconditioner, current.gradient, 0.0
    (size, width), squared_scale = preconditioner.factorization.shape, preconditioner.scale**2
    if line is not None:
        change = gradient[:size] - line.gradient / squared_scale
        curvature = float(line.step @ change)
        fraction = (
            -(line.step @ line.gradient) / squared_scale / curvature if curvature > 0 else 2.0
        )
        # Trials err on the long side, since extrapolating would amplify rounding errors.
        step_size = line.step_size * max(fraction, 0.8)
    if curvature > 0:
        gradient = gradient.copy()
        gradient[:size] += (fraction - 1) * change
    z = preconditioner.multiply_factor_transpose(gradient)
    if line is not None:  # the auxiliary parameters' Hessian is always current
        z[width:] /= step_size
    step = preconditioner.multiply_factor(take_gradient_step(current.loss, z, step_size))
    direction = step[:size].copy()
    if line is not None and curvature > 0:
        direction -= (direction @ change) / curvature * line.step
        step[:size] = direction + (fraction - 1) * line.step
        if abs(direction @ gradient[:size]) < _MIN_LINE_PROGRESS * (fraction - 1) ** 2 * curvature:
            return step, None  # so short a line would measure only the error of this one
    return step, _SearchLine(direction, gradient[:size] * squared_scale, step_size)


def _project_step(
    point: Array, step: Array, bounds: tuple[Array, Array], step_size: float
) -> Array:
    target, size = point + step, len(bounds[0])
    target[:size] = target[:size].clip(*bounds)
    return target if step_size == 1 else point + step_size * (target - point)


def _is_acceptable[Details](
    current: Evaluation[Details], trial: Evaluation[Details], is_quadratic: bool
) -> bool:
    if not trial.is_finite:
        return False
    increase = trial.loss - current.loss
    rounding = 1e-12 * abs(current.loss) + (current.rounding_error + trial.rounding_error) ** 2
    if is_quadratic or increase <= rounding:
        return True
    # Near the mode, rounding can hide a decrease in the loss but not in its directional derivative.
    step = trial.point - current.point
    return increase < 1 and abs(step @ trial.gradient) <= abs(step @ current.gradient) / 2


def _should_update_hessian[Details](
    current: Evaluation[Details], previous_decrement: float, goal: float, cost: float
) -> bool:
    """Compare the cost of an update with the steps that the old preconditioner still needs."""
    decrement = current.newton_decrement
    if cost in (0, math.inf) or decrement <= goal:
        return cost < math.inf
    if math.isnan(previous_decrement):
        return current.is_hessian_current
    ratio = decrement / previous_decrement
    if ratio >= _STALE_DECREMENT_RATIO:
        return True
    remaining_steps = math.log(goal / decrement) / math.log(max(ratio, 1e-10))
    remaining_steps /= 1 + current.is_hessian_current
    return not 1 < remaining_steps < cost + _HESSIAN_UPDATE_OVERHEAD
