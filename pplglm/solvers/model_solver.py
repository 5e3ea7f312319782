"""Find one mode of a user's model. The gradient also vanishes towards a boundary, so verify it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import svdvals

from pplglm.core.errors import format_values
from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.types import Array
from pplglm.families.clamping import CLAMPING_REMEDY
from pplglm.objectives.user_model.model import UserModel
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.model_objectives import ModelObjective
from pplglm.solvers.objective import Objective
from pplglm.solvers.quasi_newton import QuasiNewtonObjective
from pplglm.solvers.solver import SolverResult, StoppingRule

_BOUNDARY_THRESHOLD = 8
"""On a log or logit scale, further out than any plausible estimate."""


@dataclass(frozen=True)
class ModelSolver:
    model: UserModel

    def find_mode(
        self, objective: Objective, start: Array | None, stopping: StoppingRule
    ) -> SolverResult:
        first = objective.evaluate_point(self.model.create_start() if start is None else start)
        if not isinstance(objective, QuasiNewtonObjective):
            result = minimize_objective(objective, first, stopping)
            is_mode = result.status == "success" and _has_stable_hessian(objective, result)
        else:  # its decrement is approximate, so it needs a margin
            result = minimize_objective(objective, first, stopping._replace(tol=stopping.tol / 10))
            is_mode = result.status == "success" and self._is_bracketed(result, objective.scale)
            can_use_hessian = self.model.size <= MAX_FACTORIZATION_SIZE
            if (
                result.status != "success"
                and can_use_hessian
                and not self._find_boundary_sites(result.point)
            ):
                return self.find_mode(ModelObjective(self.model), result.point, stopping)
        if is_mode:
            return result
        return replace(result, status="no_mode", message=self.describe_failure(result.point))

    def describe_failure(self, point: Array) -> str:
        cause = "some parameters grow without bound or are not identified, or there is a kink"
        if names := self._find_boundary_sites(point):
            cause = (
                f"{format_values(names)} tends to the boundary of its support, as a funnel's "
                "scale does"
            )
        return (
            f"The model has no mode that descent can reach: {cause}. Draw from its posterior with "
            "pg.sample_model(model, ...), which needs no mode; or use smooth, proper priors, and "
            "fix the scale of any varying effects at a number."
        ) + f" {CLAMPING_REMEDY}" * self.model.has_clamp

    def _is_bracketed(self, result: SolverResult, scales: Array) -> bool:
        """Whether the loss rises further out, in the directions in which it may have diverged."""
        point = result.point
        largest = np.eye(1, len(point), np.abs(point / scales).argmax())[0]
        near_boundary = self._bounded_mask * (abs(point) > _BOUNDARY_THRESHOLD / 2)
        steps = (point * mask for mask in (1, largest, near_boundary))
        losses = (
            self.model.compute_loss_and_gradient(point + s)[0] for s in steps if abs(s).max() > 1
        )
        return not any(loss - result.loss < 1e-6 for loss in losses)

    def _find_boundary_sites(self, point: Array) -> list[str]:
        sites = self.model.split_point(np.abs(point) * self._bounded_mask)
        return [name for name, part in sites.items() if part.max(initial=0) > _BOUNDARY_THRESHOLD]

    @property
    def _bounded_mask(self) -> Array:
        model = self.model
        return np.repeat(
            [site.is_bounded for site in model.latent_sites.values()],
            np.diff([0, *model.site_end_indices]),
        )


def _has_stable_hessian(objective: Objective, result: SolverResult) -> bool:
    final = objective.evaluate_point(result.point)
    if not final.is_hessian_current:
        return False
    before = result.evaluation.preconditioner.to_dense()
    change = np.linalg.solve(final.preconditioner.to_dense(), before)
    return bool(np.abs(svdvals(change) - 1).max() < 0.01)
