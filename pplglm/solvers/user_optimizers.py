"""Run the user's optimizer, under the same convergence check as the default solver.

It moves the coefficients. The auxiliary parameters are optimized between convergence checks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.svi import SVIState
from numpyro.optim import Minimize

from pplglm.core.errors import ConvergenceError, DataError
from pplglm.core.runtime import compile_function
from pplglm.core.types import Array
from pplglm.families.likelihood import Likelihood
from pplglm.solvers.newton_objective import NewtonDetails, NewtonObjective
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.optimizers import (
    GradientDescent,
    check_stateful_optimizer,
    get_step_size,
    is_numpyro_optimizer,
)
from pplglm.solvers.solver import Convergence, SolverResult, StoppingRule, create_failure
from pplglm.solvers.start import create_default_start, evaluate_start, optimize_auxiliary
from pplglm.solvers.svi import GUIDE_LOCATION, create_delta_svi, take_gradient_step

if TYPE_CHECKING:  # slow to import
    import optax

type Parameters = dict[str, jax.Array]

_STEPS_PER_CHECK = 256
_MAX_STEPS = 100_000
_SEPARATION_CHECK_STEP_COUNT = 1000
_DIVERGENCE_THRESHOLD = 1e100
_MINIMIZE_LOSS_MULTIPLIER = 100.0
"""JAX's BFGS stops at a gradient of 1e-5, which this makes 1e-7 standard errors."""
_REMEDY = "Change the step size, raise max_steps, or omit optimizer=: the default needs no tuning."


@dataclass(frozen=True)
class OptimizerSolver:
    optimizer: Any

    @property
    def fixed_step_count(self) -> int | None:
        """If given, the result is that iterate, converged or not."""
        return self.optimizer.steps if isinstance(self.optimizer, GradientDescent) else None

    @np.errstate(all="ignore")
    def find_mode(
        self, objective: NewtonObjective, start: Array | None, stopping: StoppingRule
    ) -> SolverResult[NewtonDetails]:
        layout, step_count, losses = objective.density.layout, self.fixed_step_count, list[float]()
        max_steps = (stopping.max_steps or _MAX_STEPS) if step_count is None else step_count
        start = create_default_start(objective) if start is None else start
        current = evaluate_start(objective, optimize_auxiliary(objective, start))
        if not current.is_finite:
            return create_failure(current, losses, stopping.tol)
        is_textbook = isinstance(self.optimizer, GradientDescent)
        stepper = (_GradientStepper if is_textbook else _StatefulStepper)(
            objective, self.optimizer, current
        )
        # One step of Minimize is a whole descent.
        steps_per_check = 1 if isinstance(self.optimizer, Minimize) else _STEPS_PER_CHECK
        coef_objective, is_stalled = objective.fix_auxiliary(), False
        point = layout.join_point(stepper.start, current.point[layout.auxiliary])
        while True:
            try:
                point = optimize_auxiliary(objective, point)
            except ConvergenceError as error:
                if error.status != "nonfinite_start":
                    raise
                return _create_divergence(objective, point, losses, stopping)
            checked = current = objective.evaluate_point(point, current)
            tol, decrement = max(stopping.tol, current.rounding_error), current.newton_decrement
            converged = current.is_hessian_current and decrement <= tol
            if converged if step_count is None else len(losses) == step_count:
                history = np.array([*losses, stepper.compute_loss(current)])
                convergence = Convergence(converged, len(losses), decrement, history)
                return SolverResult(current.point, current, convergence)
            if len(losses) >= max_steps or (is_stalled and step_count is None):
                return create_failure(current, losses, stopping.tol, _REMEDY)
            if step_count is None and len(losses) >= _SEPARATION_CHECK_STEP_COUNT:
                objective.check_mode_exists()

            for _ in range(min(steps_per_check, max_steps - len(losses))):
                coef = stepper.take_step(current, len(losses))
                losses.append(stepper.compute_loss(current))
                point = layout.join_point(coef, current.point[layout.auxiliary])
                current = coef_objective.evaluate_point(point, current, update_hessian=False)
                if not (np.abs(coef).max() < _DIVERGENCE_THRESHOLD and math.isfinite(current.loss)):
                    return _create_divergence(objective, point, losses, stopping)
                if step_count is None and current.newton_decrement <= tol / 100:
                    break
            is_stalled = np.array_equal(point, checked.point)


def _create_divergence(
    objective: NewtonObjective, point: Array, losses: list[float], stopping: StoppingRule
) -> SolverResult[NewtonDetails]:
    remedy = "It diverged. Use a smaller step size, or omit optimizer=."
    return create_failure(objective.create_nonfinite(point), losses, stopping.tol, remedy)


class _GradientStepper:
    """Gradient descent on the mean loss plus penalty, in the user's coordinates."""

    def __init__(
        self,
        objective: NewtonObjective,
        optimizer: GradientDescent,
        first: Evaluation[NewtonDetails],
    ) -> None:
        density, design, prior = objective.density, objective.design, objective.density.prior
        self.data, self.optimizer = density.data, optimizer
        if self.data.is_profiled and not (prior.is_mode_independent_of_sigma or prior.known_sigma):
            raise DataError(
                "GradientDescent needs a fixed penalty, but this prior's weight changes with "
                "sigma. Give sigma= a number, or use prior=pg.Ridge(lam)."
            )
        self.basis = design.centring.to_working_direction(np.eye(design.coef_count)).T
        self.start = -design.centring.response_level * self.basis[:, 0]
        self.default_step_size = math.nan
        if optimizer.step_size is None:
            likelihood = Likelihood(density.family, first.point[density.layout.auxiliary])
            hessian = likelihood.compute_max_weight() * design.augmented_gram[:-1, :-1]
            prior_hessian = density.prior_loss.compute_hessian(self.start, is_convex=True)
            hessian += first.details.prior.hessian_scale * prior_hessian
            smoothness = max(np.linalg.eigvalsh(self.basis.T @ hessian @ self.basis)[-1], 1e-300)
            self.default_step_size = 1 / (self._compute_loss_scale(first) * smoothness)

    def take_step(self, current: Evaluation[NewtonDetails], index: int) -> Array:
        coef_slice = self.data.layout.all_coef
        step_size = get_step_size(self.optimizer, index, self.default_step_size)
        gradient = self._compute_loss_scale(current) * current.gradient[coef_slice] @ self.basis
        step = take_gradient_step(current.loss, gradient, step_size)
        return current.point[coef_slice] + self.basis @ step

    def compute_loss(self, current: Evaluation[NewtonDetails]) -> float:
        data, prior, _ = current.details
        loss = data.loss
        if self.data.is_profiled:
            loss = data.hessian_scale * self.data.compute_reported_loss(current.point)
        return self._compute_loss_scale(current) * (loss + prior.coef_loss)

    def _compute_loss_scale(self, current: Evaluation[NewtonDetails]) -> float:
        """Return what converts the negative log density to the mean loss."""
        scale = 2 / current.details.data.hessian_scale if self.data.is_profiled else 1
        return scale / self.data.design.weight_sum


class _Coordinates(NamedTuple):
    """The optimizer minimizes ``loss_scale`` times the loss, at ``coef = origin + basis @ z``."""

    origin: Array
    basis: Array
    loss_scale: float
    auxiliary: Array


class _StatefulStepper:
    """A NumPyro or Optax optimizer on the mean loss, whitened by the first Hessian."""

    def __init__(
        self, objective: NewtonObjective, optimizer: Any, first: Evaluation[NewtonDetails]
    ) -> None:
        check_stateful_optimizer(optimizer)
        self.layout, nobs = objective.density.layout, objective.design.nobs
        self.loss_scale = 1 / nobs
        if isinstance(optimizer, Minimize):
            self.loss_scale = _MINIMIZE_LOSS_MULTIPLIER / math.sqrt(nobs)
        self.start, self.first_scale = first.point[self.layout.all_coef], first.preconditioner.scale
        factor = first.preconditioner.factorization.to_dense()
        self.basis = self.first_scale * factor * math.sqrt(nobs)
        # Line searches evaluate other points, so the model needs the rows themselves.
        loss = objective.density.create_traced_loss(
            first.point, "A NumPyro or Optax optimizer", False
        )
        step = partial(_take_stateful_step, optimizer, loss.func)
        self.update = partial(compile_function(step), loss.args)
        self.state: SVIState | None = None

    def take_step(self, current: Evaluation[NewtonDetails], index: int) -> Array:
        # As sigma shrinks the loss grows steeper, which should not change the size of a step.
        steepening = (self.first_scale / current.preconditioner.scale) ** 2
        auxiliary = current.point[self.layout.auxiliary]
        coordinates = _Coordinates(self.start, self.basis, self.loss_scale / steepening, auxiliary)
        self.state = self.state or self.update(coordinates, None)[0]
        self.state, z = self.update(coordinates, self.state)
        return self.start + self.basis @ np.asarray(z)

    def compute_loss(self, current: Evaluation[NewtonDetails]) -> float:
        return current.loss


def _take_stateful_step(
    optimizer: Any,
    compute_joint_loss: Callable[..., jax.Array],
    data: tuple[object, ...],
    coordinates: _Coordinates,
    state: SVIState | None,
) -> tuple[SVIState, jax.Array]:
    """With no ``state``, return the initial one."""
    origin, basis, loss_scale, auxiliary = coordinates

    def compute_loss(z: jax.Array) -> jax.Array:
        return loss_scale * compute_joint_loss(*data, jnp.append(origin + basis @ z, auxiliary))

    if not is_numpyro_optimizer(optimizer):
        optimizer = _enable_line_search(optimizer, compute_loss)
    svi = create_delta_svi(compute_loss, jnp.zeros(len(origin)), optimizer)
    initial = svi.init(jax.random.key(0))
    state = initial if state is None else svi.update(state)[0]
    return state, svi.get_params(state)[GUIDE_LOCATION]


def _enable_line_search(
    optimizer: "optax.GradientTransformation", compute_loss: Callable[[jax.Array], jax.Array]
) -> "optax.GradientTransformationExtraArgs":
    """Give the optimizer's ``update`` the loss function, which ``SVI`` does not pass."""
    import optax  # slow to import

    extended = optax.with_extra_args_support(optimizer)

    def compute_parameter_loss(parameters: Parameters) -> jax.Array:
        return compute_loss(parameters[GUIDE_LOCATION])

    def update(
        gradient: Parameters, state: optax.OptState, parameters: Parameters, **_: object
    ) -> tuple:
        loss = compute_parameter_loss(parameters)
        line_search = {"value": loss, "grad": gradient, "value_fn": compute_parameter_loss}
        return extended.update(gradient, state, parameters, **line_search)

    return optax.GradientTransformationExtraArgs(extended.init, update)  # type: ignore[arg-type]
