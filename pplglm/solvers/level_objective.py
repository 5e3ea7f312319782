"""The loss as a function of the fixed effects, with the slopes and other parameters held fixed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.level_matrix import LevelMatrix
from pplglm.design.rows import Rows
from pplglm.families.family import RowDerivatives
from pplglm.families.likelihood import Likelihood
from pplglm.linalg.schur_cg import IndefiniteError, KrylovFactorization, SchurCG
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner

_MAX_LEVEL_STEP = 2.0
_MAX_TRUSTED_STEP = 1.0
"""Both are in units of eta. A step that moves no row further needs no line search."""

_NEGLIGIBLE_DECREMENT = 0.01

_MAX_OFFSET_RANGE = 10.0
"""Of a wider offset, the start cancels what the factors span."""


class LevelDetails(NamedTuple):
    derivatives: RowDerivatives
    weights: Array
    hessian: SchurCG
    """Under ``weights``: the working weights, up to a scale; or their magnitudes, if indefinite."""
    is_exact: bool


@dataclass(frozen=True)
class LevelObjective(Objective[LevelDetails]):
    likelihood: Likelihood
    rows: Rows
    matrix: LevelMatrix
    base_eta: Array
    """Each row's, at a point of zero."""
    tol: float
    last: LevelDetails | None
    """Of an earlier objective on these rows."""

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[LevelDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[LevelDetails]:
        eta = self.base_eta + self.matrix.multiply_vector(point) if point.any() else self.base_eta
        derivatives = self.likelihood.compute_weighted_derivatives(self.rows, eta)
        loss, weights = float(derivatives.loss.sum()), derivatives.working_weights
        gradient = self.matrix.multiply_transpose(derivatives.gradient)
        if not math.isfinite(loss + gradient.sum() + weights.sum()):
            return self.create_nonfinite(point)
        last = previous.details if previous else self.last
        try:
            details, step, is_trusted = self._solve_step(derivatives, weights, gradient, last)
        except IndefiniteError:
            weights = np.maximum(abs(weights), 1e-3 * abs(weights).mean())
            details, step, is_trusted = self._solve_step(derivatives, weights, gradient, last)
        factorization = KrylovFactorization.from_solution(gradient, step)
        decrement = abs(factorization.multiply_factor_transpose(gradient).item())
        return Evaluation(
            point,
            loss,
            gradient,
            Preconditioner(factorization),
            decrement,
            details,
            is_hessian_current=is_trusted or decrement < _NEGLIGIBLE_DECREMENT,
        )

    def _solve_step(
        self,
        derivatives: RowDerivatives,
        weights: Array,
        gradient: Array,
        last: LevelDetails | None,
    ) -> tuple[LevelDetails, Array, bool]:
        """Return Newton's step, and whether it is short enough to be taken unchecked."""
        matrix, family, previous = self.matrix, self.likelihood.family, last and last.hessian
        if family.traits.is_quadratic:  # one Hessian serves every sigma, and one step suffices
            last = last or LevelDetails(
                derivatives,
                weights,
                matrix.compute_gram(weights),
                True,
            )
            scale = weights[0] / last.weights[0]
            step = last.hessian.solve_system(
                gradient, lambda quadratic_form: scale * self.tol**2 / 1e3 + 1e-24 * quadratic_form
            )
            return last._replace(derivatives=derivatives), step / scale, True
        diagonal = matrix.multiply_transpose(weights)
        if (diagonal < 0).any():
            raise IndefiniteError
        hessian = damped = matrix.compute_gram(weights, previous, diagonal)
        unit = 1.0 if family.has_unitless_eta else abs(weights).mean() ** -0.5
        if ((min_diagonal := abs(gradient) / (_MAX_LEVEL_STEP * unit)) > diagonal).any():
            damped = matrix.compute_gram(weights, previous, np.maximum(diagonal, min_diagonal))
        # The relative error shrinks with the step, so that convergence stays quadratic.
        squared_scale = abs(weights).sum() * unit**2
        step = damped.solve_system(
            gradient,
            lambda quadratic_form: (
                self.tol**2 / 10 + quadratic_form * min(quadratic_form / squared_scale, 1e-4)
            ),
        )
        is_exact = weights is derivatives.working_weights
        is_short = abs(matrix.multiply_vector(step)).max() < _MAX_TRUSTED_STEP * unit
        return (
            LevelDetails(derivatives, weights, hessian, is_exact),
            step,
            is_short and family.is_log_concave,
        )


def create_start_effects(likelihood: Likelihood, design: Design, matrix: LevelMatrix) -> Array:
    """Match each level's mean response, one factor at a time. Under a log link that is exact."""
    family, rows = likelihood.family, design.get_rows_in_memory()
    effects = np.zeros(len(matrix.is_present))
    effects[matrix.spans[0]] = design.totals.typical_eta - design.totals.mean_offset
    if rows.offset is not None and np.ptp(rows.offset) > _MAX_OFFSET_RANGE:
        effects -= matrix.regress_vectors([rows.offset - design.totals.mean_offset])[0]
    if family.traits.is_quadratic or family.link_function is None or family.class_type:
        return effects
    constant, weights = effects.copy(), rows.weights_or_ones
    offset = 0.0 if rows.offset is None else rows.offset
    for k, span in enumerate(matrix.spans):
        means, factor = (
            likelihood.compute_mean(offset + matrix.multiply_vector(effects)),
            matrix.select_factors([k]),
        )
        observed, fitted, totals = (
            factor.multiply_transpose(weights * x) for x in (rows.y, means, 1)
        )
        shifts = family.link_function(observed / totals) - family.link_function(fitted / totals)
        effects[span] += np.nan_to_num(shifts, posinf=0, neginf=0)
    if not family.is_log_concave:  # a level's mean may be a maximum of the loss
        jitter = np.random.default_rng(0).normal(size=len(effects))
        effects += 1e-3 * design.column_statistics.target_sd * jitter * family.has_identity_link
    loss = likelihood.compute_weighted_derivatives(
        rows, offset + matrix.multiply_vector(effects)
    ).loss
    return effects if np.isfinite(loss.sum()) else constant
