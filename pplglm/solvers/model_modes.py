"""Find the highest mode of a user's model, from several starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.objectives.user_model.model import UserModel
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.model_objectives import ModelObjective
from pplglm.solvers.model_solver import ModelSolver
from pplglm.solvers.multistart import MultiStart
from pplglm.solvers.plan import choose_model_plan, create_model_objective
from pplglm.solvers.quasi_newton import QuasiNewtonObjective
from pplglm.solvers.solver import (
    DEFAULT_STOPPING,
    Convergence,
    SolverResult,
    StoppingRule,
    create_convergence_error,
)

_MAX_SCREENED_POINTS, _MAX_STARTS = 1000, 8
_SEARCH_BUDGET = 2e8
"""In multiplications, for the screening and for the starts. A costly density gets fewer of each."""

_COARSE_STOPPING = {"dense": StoppingRule(80, 1e-2), "lbfgs": StoppingRule(150, 1)}

_MAX_VERIFIED_DECREMENT = 1e-3
"""In standard errors. A mode found without the Hessian must prove to be this near."""


@dataclass(frozen=True)
class ModelEstimate:
    model: UserModel
    point: Array
    loss: float
    values: dict[str, Array]
    convergence: Convergence
    other_modes: list[tuple[float, Array]]
    """The loss and the point of each, by increasing loss."""
    has_diverged_start: bool
    """Whether the first start found no mode."""

    @cached_property
    def covariance_factor(self) -> Array:
        """Of the unconstrained ``point``."""
        check_factorization_size(len(self.point), "Read the mode alone, or use pg.sample_model.")
        evaluation = ModelObjective(self.model).evaluate_point(self.point)
        if not (
            evaluation.is_hessian_current and evaluation.newton_decrement < _MAX_VERIFIED_DECREMENT
        ):
            message = ModelSolver(self.model).describe_failure(self.point)
            raise create_convergence_error("no_mode", message)
        return evaluation.preconditioner.factorization.to_dense()


@np.errstate(all="ignore")  # distant starts overflow
def estimate_model(model: UserModel) -> ModelEstimate:
    model.check_fixed_supports()
    start, rng, plan = model.create_start(), np.random.default_rng(0), choose_model_plan(model)
    objective = create_model_objective(plan, start)

    def find_new_mode(start: Array) -> SolverResult | None:
        first = objective.evaluate_point(start)
        coarse = minimize_objective(objective, first, _COARSE_STOPPING[plan.hessian])
        if coarse.status != "success" or not search.is_new(coarse):
            return None
        return plan.solver.find_mode(objective, coarse.point, DEFAULT_STOPPING)

    search: MultiStart = MultiStart(find_new_mode, partial(_are_distinct, model))
    # A small perturbation, so that a symmetric model does not start on a saddle.
    noise = objective.evaluate_point(start).preconditioner.multiply_factor(
        rng.normal(size=model.size)
    )
    first = plan.solver.find_mode(objective, start + 1e-3 * np.clip(noise, -1, 1), DEFAULT_STOPPING)
    search.add_mode(first)
    if plan.hessian == "dense":
        search.try_starts(_propose_starts(model, search.modes, rng))
    else:
        search.try_starts([rng.uniform(-1, 1, model.size) * mode.point for mode in search.modes])
    best, *others = search.modes or [first.check_status()]
    values, other_modes = model.compute_site_values(best.point), [(m.loss, m.point) for m in others]
    has_diverged = first.status != "success"
    return ModelEstimate(
        model, best.point, best.loss, values, best.convergence, other_modes, has_diverged
    )


def _propose_starts(
    model: UserModel, modes: list[SolverResult], rng: np.random.Generator
) -> Iterator[Array]:
    """Yield points around zero, the prior's best, then distant points of unexpectedly low loss.

    ``modes`` grows as the starts are tried.
    """
    count = int(np.clip(_SEARCH_BUDGET / (10 * model.cost * model.size), 1, _MAX_STARTS))
    screened_count = int(np.clip(_SEARCH_BUDGET / model.cost, 20, _MAX_SCREENED_POINTS))
    draws = model.sample_prior_points(_MAX_SCREENED_POINTS)[:screened_count]
    yield from rng.normal(size=(count // 2, model.size)) * np.geomspace(1, 10, count // 2)[:, None]
    yield from draws[np.argsort(_compute_losses(model, draws[: screened_count // 2]))[:count]]
    if model.has_heavy_tails and modes:
        yield from _propose_likelihood_starts(model, modes)
    best = None
    while modes and best is not modes[0]:
        best, radii = modes[0], np.geomspace(0.5, 30, screened_count)[:, None]
        points = best.point + rng.normal(size=draws.shape) * radii
        points[::2] = draws[::2]
        is_moved = np.arange(model.size) == rng.integers(model.size, size=(screened_count, 1))
        is_moved |= rng.random(points.shape) < rng.random((screened_count, 1)) ** 3
        points = np.where(is_moved, points, best.point)
        increases = _compute_losses(model, points) - best.loss
        expected = _compute_distances(best, points) ** 2 / 2
        is_anomalous = (expected > 10) & (increases < expected / 4)
        yield from points[is_anomalous][np.argsort(increases[is_anomalous])[:count]]


def _propose_likelihood_starts(model: UserModel, modes: list[SolverResult]) -> Iterator[Array]:
    """Yield the likelihood's mode, then the best mode with one coordinate moved to it or to 0."""
    objective = QuasiNewtonObjective(
        model.compute_likelihood_loss_and_gradient, np.ones(model.size)
    )
    first = objective.evaluate_point(modes[0].point)
    likelihood_mode = minimize_objective(objective, first, StoppingRule(200, 1e-3)).point
    yield likelihood_mode
    for _ in range(model.size):
        best, is_moved = modes[0], np.eye(model.size, dtype=bool)
        points = np.vstack(
            [np.where(is_moved, target, best.point) for target in (likelihood_mode, 0)]
        )
        losses = _compute_losses(model, points)
        losses[_compute_distances(best, points) < 2] = np.inf
        yield from points[np.argsort(losses)[: min(3, np.isfinite(losses).sum())]]
        if modes[0] is best:
            break


def _are_distinct(model: UserModel, new: SolverResult, known: SolverResult) -> bool:
    """Whether ``new`` has the lower loss, or a barrier lies between the two."""
    if new.loss < known.loss - 1e-3:
        return True
    points = (new.point + fraction * (known.point - new.point) for fraction in (0.5, 0.2, 0.8))
    losses = (model.compute_loss_and_gradient(point)[0] for point in points)
    return any(not loss < max(new.loss, known.loss) + 1e-3 for loss in losses)


def _compute_losses(model: UserModel, points: Array) -> Array:
    return np.array([model.compute_loss_and_gradient(point)[0] for point in points])


def _compute_distances(mode: SolverResult, points: Array) -> Array:
    """In the mode's standard errors."""
    whitened = np.linalg.solve(mode.evaluation.preconditioner.to_dense(), (points - mode.point).T)
    return np.linalg.norm(whitened, axis=0)
