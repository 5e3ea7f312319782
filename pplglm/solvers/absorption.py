"""Fit a regression with fixed effects, alternating a Newton step in them and a fit of the rest.

That fit is on the projected columns, so each slope moves the effects with it. The iterations then
converge as Newton's method does on all the coefficients, under any prior on the slopes.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from pplglm.core.errors import CollinearityError, ConvergenceError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.level_matrix import LevelMatrix, create_design_levels
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.inputs.uninformative_rows import (
    compute_boundary_signs,
    drop_uninformative_rows,
    keep_rows,
)
from pplglm.linalg.cholesky import EPS, sum_row_squares
from pplglm.linalg.schur_cg import SchurCG
from pplglm.objectives.data_loss import create_data_loss
from pplglm.priors.prior import Prior
from pplglm.solvers.absorbed_separation import find_jointly_separated_rows
from pplglm.solvers.absorption_checks import check_can_absorb, pin_absorbed_columns
from pplglm.solvers.auxiliary import AuxiliaryParameters
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.fixed_effects import EXACT_TOLERANCE, Absorption, FixedEffects
from pplglm.solvers.level_objective import LevelDetails, LevelObjective, create_start_effects
from pplglm.solvers.regression import estimate_regression
from pplglm.solvers.solver import Convergence, StoppingRule, create_failure
from pplglm.solvers.start import check_finite_data

_MAX_ITERATIONS, _SEPARATION_CHECK_ITERATIONS = 300, (10, 13, 16, 20, 30)
_LEVEL_STOPPING = StoppingRule(tol=math.inf)
"""The descent ends at the first step that is short enough to trust."""

_MAX_WEIGHT_CHANGE = 2e-6
"""Since the columns were projected, as a root mean square. It bounds the errors' relative error."""

_MIN_WITHIN_FRACTION = 1e-14
"""Of a column's variance. If the projection leaves less, the factors absorb that column."""

_MAX_SEPARATED_SCORE = 1e-5
"""Of the mean working weight. A row at a bound with a smaller score may be separated."""

_FAILURE_CANDIDATE_COUNT = 1000
"""A fit may diverge before the scores vanish, so a failure checks the rows with the smallest."""


@np.errstate(all="ignore")  # a trial step may overflow, and is then shortened
def estimate_with_fixed_effects(
    design: Design, family: Family, prior: Prior, stopping: StoppingRule, drops_collinear: bool
) -> Estimate:
    matrix, rows = create_design_levels(design), design.get_rows_in_memory("Fixed effects")
    check_can_absorb(design, family, prior, matrix)
    sd = float(np.std(rows.y)) * (not family.has_unitless_sigma)
    likelihood = Likelihood(
        family, AuxiliaryParameters.from_prior(design, family, prior).create_start(sd)
    )
    effects = create_start_effects(likelihood, design, matrix)
    offset = matrix.multiply_vector(effects) + (0 if rows.offset is None else rows.offset)
    solver = _AlternatingSolver(
        design, family, prior, stopping, drops_collinear, matrix, likelihood, effects, offset
    )
    try:
        is_separated = solver.run_to_convergence()
    except (CollinearityError, ConvergenceError):
        if not (is_separated := solver.find_separated_rows(_FAILURE_CANDIDATE_COUNT)).any():
            raise
    if is_separated.any():
        design = drop_uninformative_rows(keep_rows(design, family, ~is_separated), family)
        return estimate_with_fixed_effects(design, family, prior, stopping, drops_collinear)
    return solver.create_estimate()


@dataclass
class _AlternatingSolver:
    design: Design
    family: Family
    prior: Prior
    stopping: StoppingRule
    drops_collinear: bool
    matrix: LevelMatrix
    likelihood: Likelihood
    effects: Array
    """Beside the projected columns."""
    offset: Array
    """The caller's, plus the effects."""
    details: LevelDetails | None = None
    absorption: Absorption | None = None
    estimate: Estimate | None = None
    losses: list[float] = field(default_factory=list)
    decrement: float = math.inf

    def run_to_convergence(self) -> Array:
        """Return the separated rows. If there are any, it may stop early."""
        rows, tolerance = self.design.get_rows_in_memory(), EXACT_TOLERANCE
        tol, fitted = self.stopping.tol, np.zeros(len(rows))
        for iteration in range(self.stopping.max_steps or _MAX_ITERATIONS):
            is_slow = iteration in _SEPARATION_CHECK_ITERATIONS
            if is_slow and (is_separated := self.find_separated_rows()).any():
                return is_separated
            eta = self.offset + fitted
            objective = LevelObjective(self.likelihood, rows, self.matrix, eta, tol, self.details)
            start = objective.evaluate_point(np.zeros(len(self.effects)))
            if not start.is_finite:
                check_finite_data(create_data_loss(self.design, self.family))
                create_failure(start, [], tol).check_status()
            self.details, self.decrement = start.details, start.newton_decrement
            weights = abs(start.details.derivatives.working_weights)
            if self.absorption is not None:
                fitted_norm, eta_norm = (math.sqrt(weights @ values**2) for values in (fitted, eta))
                rounding_error = 3 * EXACT_TOLERANCE * fitted_norm + 100 * EPS * eta_norm
                change = tolerance + self._measure_weight_change()
                is_current = change < _MAX_WEIGHT_CHANGE and start.details.is_exact
                if is_current and self.decrement <= max(tol, rounding_error):
                    return self.find_separated_rows()
                tolerance = min(max(change**2, EXACT_TOLERANCE), 1e-3)
            elif self.family.has_unitless_eta:
                tol *= math.sqrt(min(weights.mean(), 1))
            result = minimize_objective(objective, start, _LEVEL_STOPPING)
            self.losses += result.convergence.losses.tolist()
            self.details, self.effects = result.evaluation.details, self.effects + result.point
            self.offset = self.offset + self.matrix.multiply_vector(result.point)
            fitted = self._fit_slopes(tolerance, fitted)
        raise ConvergenceError(
            f"The fixed effects did not converge in {len(self.losses):,} step(s): the gradient's "
            f"norm is {self.decrement:.2g} standard errors. Raise max_steps, or remove the levels "
            "that have few rows."
        )

    def _fit_slopes(self, tolerance: float, fitted: Array) -> Array:
        """Project the columns, fit them, and return their part of eta, which was ``fitted``."""
        assert self.details is not None
        _, weights, hessian, _ = self.details
        if self.absorption is None or self.estimate is None:
            absorption = self._absorb_original_columns(hessian, weights)
        else:
            absorption = self.absorption.project_columns(hessian, weights, tolerance)
            coef = self.estimate.coef
            self.effects += coef @ (
                absorption.coef_sensitivities - self.absorption.coef_sensitivities
            )
            self.offset += fitted - coef @ absorption.columns
        self.absorption, design = absorption, absorption.create_design(self.offset)
        if self.estimate is None:
            self.prior = pin_absorbed_columns(design, self.family, self.prior, self.drops_collinear)
        stopping = StoppingRule(tol=self.stopping.tol)
        self.estimate = estimate_regression(
            design, self.family, self.prior, stopping, start=self.estimate
        )
        self.likelihood = Likelihood(self.family, self.estimate.auxiliary)
        return self.estimate.coef @ absorption.columns

    def _absorb_original_columns(self, hessian: SchurCG, weights: Array) -> Absorption:
        design, matrix = self.design, self.matrix
        columns = np.array(
            design.create_block(design.get_rows_in_memory()[:]).to_dense().T, order="C"
        )
        sensitivities = np.zeros((len(columns), len(self.effects)))
        means = columns.mean(axis=1, keepdims=True)
        columns -= means
        sensitivities[:, matrix.spans[0]] = means
        squares = sum_row_squares(columns) + 1e-12 * design.row_count * means[:, 0] ** 2
        no_auxiliary = np.empty((0, len(self.effects))), np.empty((0, 0))
        absorption = Absorption(
            design, matrix, columns, sensitivities, weights, hessian, *no_auxiliary
        )
        absorption = absorption.project_columns(hessian, weights, EXACT_TOLERANCE)
        is_absorbed = sum_row_squares(absorption.columns) <= _MIN_WITHIN_FRACTION * squares
        absorption.columns[is_absorbed] = 0
        return absorption

    def _measure_weight_change(self) -> float:
        assert self.absorption is not None and self.details is not None
        old, new = self.absorption.weights, self.details.weights
        if old is new:
            return 0.0
        return float(np.linalg.norm(new - old * (new.sum() / old.sum())) / np.linalg.norm(new))

    def find_separated_rows(self, min_candidate_count: int = 0) -> Array:
        """Return those that three factors separate jointly. Raise if slopes take part."""
        rows, estimate = self.design.get_rows_in_memory(), self.estimate
        signs = compute_boundary_signs(rows, self.family)
        if self.absorption is None or estimate is None or not signs.any():
            return np.zeros(len(rows), bool)
        derivatives = estimate.likelihood.compute_block_derivatives(
            estimate.design.create_block(estimate.design.get_rows_in_memory()), estimate.coef
        )
        max_score = _MAX_SEPARATED_SCORE * abs(derivatives.working_weights).mean()
        scores = np.where(signs != 0, abs(derivatives.gradient), np.inf)
        is_candidate = scores < max(max_score, 1e-12 * self.stopping.tol)
        if min_candidate_count:
            is_candidate[np.argsort(scores)[:min_candidate_count]] = True
        signs = signs * is_candidate
        if not signs.any():
            return np.zeros(len(rows), bool)
        return find_jointly_separated_rows(
            self.absorption, self.effects, self.prior.flat_mask, signs
        )

    def create_estimate(self) -> Estimate:
        assert (
            self.absorption is not None and self.estimate is not None and self.details is not None
        )
        absorption, estimate, matrix = self.absorption, self.estimate, self.matrix
        # The weights may have changed in scale. A profiled Hessian is at a sigma of 1.
        scale = self.details.derivatives.working_weights.sum() / absorption.weights.sum()
        scale *= (estimate.sigma or 1) ** 2 if estimate.is_profiled else 1
        absorption = absorption.scale_variances(1 / scale)
        has_auxiliary = len(estimate.auxiliary) and not self.family.traits.is_quadratic
        if has_auxiliary and estimate.known_preconditioner:
            absorption = absorption.project_auxiliary(self.details.derivatives.cross_hessian)
            estimate = replace(
                estimate,
                known_preconditioner=absorption.correct_preconditioner(
                    estimate.known_preconditioner
                ),
            )
        effects = matrix.normalize_effects(
            self.effects - estimate.coef @ absorption.coef_sensitivities
        )
        values = np.where(matrix.is_present, effects, np.nan)
        losses = np.array([*self.losses, self.details.derivatives.loss.sum()])
        offset_squares = np.mean(self.offset**2) * self.design.weight_sum
        is_exact_fit = estimate.is_profiled and estimate.loss < (100 * EPS) ** 2 * offset_squares
        loss, decrement = (0.0, 0.0) if is_exact_fit else (estimate.loss, self.decrement)
        convergence = Convergence(True, len(losses), decrement, losses)
        return replace(
            estimate,
            mode=estimate.mode._replace(loss=loss, convergence=convergence),
            fixed_effects=FixedEffects(
                matrix.level_counts, values, absorption, self.prior.aliasing
            ),
        )


def reproject_columns(estimate: Estimate, likelihood: Likelihood, y: Array) -> Estimate:
    """Return the same fit, with its columns projected under another likelihood or response."""
    assert estimate.fixed_effects and estimate.absorption
    old = estimate.absorption
    rows, coef = estimate.design.get_rows_in_memory(), estimate.coef
    eta = estimate.design.create_block(rows).compute_eta(coef)
    derivatives = likelihood.compute_weighted_derivatives(replace(rows, y=y), eta)
    weights = derivatives.working_weights
    hessian = old.matrix.compute_gram(weights, old.hessian)
    new = old.project_columns(hessian, weights, EXACT_TOLERANCE)
    new = new.project_auxiliary(derivatives.cross_hessian)
    design = new.create_design(eta - coef @ new.columns)
    return replace(
        estimate, design=design, fixed_effects=replace(estimate.fixed_effects, absorption=new)
    )
