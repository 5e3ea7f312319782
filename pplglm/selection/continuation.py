"""Warm starts for a ridge path: extrapolate each mode from those at neighbouring lams.

This affects only the speed, since every fit still checks convergence on all the rows.
"""

import math
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.linalg.factorization import DenseFactorization
from pplglm.objectives.data_loss import DataLoss
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.newton_objective import NewtonDetails, NewtonObjective
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.smooth import search_other_modes
from pplglm.solvers.solver import SolverResult, StoppingRule
from pplglm.solvers.start import create_default_start, evaluate_start


class _Solution(NamedTuple):
    lam: float
    coef: Array
    precision: Array
    data_hessian: Array
    evaluation: Evaluation[NewtonDetails]

    def predict_step(self, precision: Array, data_hessian: Array) -> tuple[Array, Array | None]:
        """Return Newton's step to the mode at another ``precision``, and its Hessian's factor.

        The factor is that of the inverse, or ``None`` if the Hessian is ill-conditioned.
        """
        factor, max_vif = compute_inverse_factor(data_hessian + np.diag(precision))
        if max_vif > DataLoss.max_vif:
            return np.zeros_like(self.coef), None
        return factor @ (((self.precision - precision) * self.coef) @ factor), factor

    def replace_hessian(self, inverse_hessian_factor: Array) -> Evaluation[NewtonDetails]:
        """Return the evaluation with another factorization of the coefficients' Hessian."""
        details, scale = self.evaluation.details, self.evaluation.preconditioner.scale
        factorization = DenseFactorization(inverse_hessian_factor / scale)
        hessian = details.hessian._replace(factorization=factorization)
        return self.evaluation._replace(details=details._replace(hessian=hessian))


class Continuation:
    def __init__(self) -> None:
        self._modes: dict[float, Array] = {}
        self._recent_solutions: list[_Solution] = []
        """The last two, oldest first."""
        self._was_start_within_tol = False

    def find_mode(
        self, lam: float, objective: NewtonObjective, tol: float
    ) -> SolverResult[NewtonDetails]:
        density, stopping = objective.density, StoppingRule(tol=tol)
        precision = density.prior.gaussian.precision
        if self._modes:
            start, factor = self._predict_mode(lam, precision)
        else:
            start, factor = create_default_start(objective), None
        # Steps with a predicted Hessian are cheap, but a start within tol needs only the
        # convergence check, which uses the current Hessian.
        previous = None
        if factor is not None and not self._was_start_within_tol:
            previous = self._recent_solutions[-1].replace_hessian(factor)
        initial = evaluate_start(objective, start, previous)
        result = minimize_objective(objective, initial, stopping).check_status()
        if not density.family.is_log_concave:
            result = search_other_modes(objective, result, stopping)[0]

        coef = result.point[density.layout.all_coef]
        error = coef - start[density.layout.all_coef]
        data_hessian = result.evaluation.details.data.coef_hessian
        self._was_start_within_tol = error @ data_hessian @ error + precision @ error**2 < tol**2
        self._modes[lam] = result.point
        solution = _Solution(lam, coef, precision, data_hessian, result.evaluation)
        self._recent_solutions = [*self._recent_solutions[-1:], solution]
        return result

    def _predict_mode(self, lam: float, precision: Array) -> tuple[Array, Array | None]:
        """Return a start for ``lam``, and a factor of the inverse Hessian there if one is known."""
        nearest_lam = min(self._modes, key=lambda other: abs(math.log(other) - math.log(lam)))
        older, latest = self._recent_solutions[0], self._recent_solutions[-1]
        if nearest_lam != latest.lam:
            return self._modes[nearest_lam], None
        step, factor = latest.predict_step(precision, latest.data_hessian)
        previous_step = latest.coef - older.coef
        gradient_change = latest.data_hessian @ previous_step
        projection, squared_length = step @ gradient_change, previous_step @ gradient_change
        if 0 < projection < 2 * squared_length:
            # Repeat with the Hessian at the step's midpoint, extrapolated from its last change.
            change = (latest.data_hessian - older.data_hessian) * projection / squared_length
            step, factor = latest.predict_step(precision, latest.data_hessian + change / 2)
        return np.append(latest.coef + step, self._modes[nearest_lam][len(step) :]), factor
