"""Find the mode under a nonsmooth prior, on as few of the columns as possible.

Coefficients at zero are left out until a pass over all columns shows a KKT violation.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.errors import DataError
from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.columns import ColumnSelector
from pplglm.design.design import Design
from pplglm.design.threads import blas, limit_blas_threads
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.objectives.block_sums import sum_first_weights
from pplglm.objectives.data_loss import DataLoss, create_data_loss
from pplglm.objectives.joint_density import JointDensity
from pplglm.priors.prior import Prior
from pplglm.solvers.costs import estimate_hessian_cost
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.matrix_free import MatrixFreeObjective
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.proximal import ProximalDetails, ProximalObjective
from pplglm.solvers.solver import SolverResult, StoppingRule
from pplglm.solvers.start import check_finite_data

type NonsmoothResult = SolverResult[ProximalDetails | None]
"""It has no details if the Hessian was not formed."""

MIN_WORKING_SET_GROWTH = 128
"""A round may always add this many violating columns."""

_MIN_LOOKAHEAD_COUNT, _LOOKAHEAD_FRACTION = 30, 1 / 8
"""Columns that satisfy the KKT conditions, but are the nearest to violating them."""

_MAX_ROUNDS, _MAX_ROUGH_ROUNDS = 200, 8

_ROUGH_TOL = 3.0
"""For a round with so many violating columns that another round will follow."""

_MAX_HESSIAN_COST = 10
"""In passes. A round takes several Hessians, or else about a hundred cheaper products."""


class FullGradient(NamedTuple):
    gradient: Array
    """Of the data's loss, in all the coefficients."""
    working_weight_sum: float


@dataclass(frozen=True)
class WorkingSetResult(SolverResult[ProximalDetails | None]):
    """Its ``evaluation`` covers the working set alone."""

    full_gradient: FullGradient | None = None


@dataclass(frozen=True)
class WorkingSetSolver:
    """For one design and any number of priors, which must not scale with sigma."""

    design: Design
    uses_all_columns: bool

    def find_mode(
        self,
        objective: JointDensity,
        start: Array | NonsmoothResult | None,
        stopping: StoppingRule,
    ) -> NonsmoothResult:
        """``start`` is a feasible point, or the mode under a similar prior."""
        assert start is not None
        if self.uses_all_columns and isinstance(start, SolverResult):
            last = cast(Evaluation[ProximalDetails], start.evaluation)
            return _minimize_proximal(objective, last.point, last, stopping)
        point = start.point if isinstance(start, SolverResult) else start
        if self.uses_all_columns:
            return _minimize_proximal(objective, point, None, stopping)

        prior, layout, losses = objective.prior, objective.layout, np.empty(0)
        full = start.full_gradient if isinstance(start, WorkingSetResult) else None
        full = full or self._compute_full_gradient(objective.data, point)
        coef, auxiliary = layout.split_point(point)
        violations = self._compute_kkt_violations(prior, coef, full)
        tol = 0.0
        for round_index in range(_MAX_ROUNDS):
            indices, may_be_last = self._choose_columns(prior, coef, violations - tol)
            density = self._select_density(objective.family, prior, indices)
            data = density.data
            point = data.layout.join_point(coef[indices], auxiliary)
            may_be_last |= round_index >= _MAX_ROUGH_ROUNDS
            rule = stopping if may_be_last else stopping._replace(tol=max(stopping.tol, _ROUGH_TOL))
            result = _minimize_on_columns(density, point, rule).prepend_losses(losses)
            if result.status != "success":
                return result
            coef, losses = np.zeros(len(coef)), result.convergence.losses
            coef[indices], auxiliary = data.layout.split_point(result.point)
            full = self._compute_full_gradient(data, result.point)
            violations = self._compute_kkt_violations(prior, coef, full)
            tol = max(stopping.tol / 1e3, result.evaluation.rounding_error)
            if may_be_last and np.delete(violations, indices).max(initial=0) <= tol:
                point = layout.join_point(coef, auxiliary)
                return WorkingSetResult(
                    point, result.evaluation, result.convergence, full_gradient=full
                )
        message = f"The working set did not converge in {_MAX_ROUNDS} iterations. Increase lam."
        return replace(result, status="step_limit", message=message)

    def compute_edf(self, family: Family, prior: Prior, point: Array) -> float:
        """Factorize the Hessian at a mode that was found without it."""
        assert prior.nonsmooth is not None
        coef, auxiliary = family.create_layout(self.design.coef_count).split_point(point)
        indices = np.flatnonzero(self._find_required_columns(prior, coef))
        density = self._select_density(family, prior, indices)
        objective = ProximalObjective.from_density(density)
        with np.errstate(all="ignore"), limit_blas_threads(self.design.row_count, len(indices)):
            evaluation = objective.evaluate_point(
                density.layout.join_point(coef[indices], auxiliary)
            )
            return evaluation.details.compute_edf()

    @cached_property
    def selector(self) -> ColumnSelector:
        return ColumnSelector(self.design)

    @cached_property
    def _column_scales(self) -> Array:
        statistics, has_intercept = (
            self.design.column_statistics,
            self.design.centring.has_intercept,
        )
        is_mean_absorbed = has_intercept or self.design.response.classes
        scales = statistics.sd if is_mean_absorbed else np.hypot(statistics.sd, statistics.mean)
        return np.append([1.0] * has_intercept, np.where(scales > 0, scales, np.inf))

    @cached_property
    def _min_growth(self) -> int:
        """So many columns cost about as much as the passes of the rounds that they save."""
        count = self.design.row_count // 8
        if not self.design.is_sparse:  # the cost of a dense Gram matrix is quadratic
            count = min(count, int(10 * self.design.coef_count**0.5))
        return max(count, MIN_WORKING_SET_GROWTH)

    def _compute_full_gradient(self, data: DataLoss, point: Array) -> FullGradient:
        """``data`` and ``point`` need only cover the nonzero coefficients."""
        coef, auxiliary = data.layout.split_point(point)
        likelihood = Likelihood(data.family, auxiliary)

        def differentiate_block(block: RowBlock) -> tuple[list[Array], float]:
            rows = likelihood.compute_block_derivatives(block, coef)
            return [rows.gradient], sum_first_weights(rows.working_weights)

        scores, weight_sum = data.design.reduce(differentiate_block)
        source = self.design.get_resident_source().replace_vectors(y=np.concatenate(scores))
        gradient = source.reduce(Compilable(_project_response), self.design.centring)
        return FullGradient(gradient, weight_sum)

    def _compute_kkt_violations(self, prior: Prior, coef: Array, full: FullGradient) -> Array:
        """Return each column's KKT violation, divided by its approximate weighted norm."""
        assert prior.nonsmooth is not None
        norms = self._column_scales * abs(full.working_weight_sum) ** 0.5
        gradient = full.gradient + prior.gaussian.precision * (coef - prior.gaussian.loc)
        with np.errstate(invalid="ignore"):
            violations = prior.nonsmooth.compute_kkt_violations(coef, gradient) / norms
        return np.nan_to_num(violations, nan=-np.inf)

    def _select_density(self, family: Family, prior: Prior, indices: Array) -> JointDensity:
        data = create_data_loss(self.selector.select_columns(indices), family)
        return JointDensity(data, prior.select_coefficients(indices))

    def _find_required_columns(self, prior: Prior, coef: Array) -> Array:
        assert prior.nonsmooth is not None
        is_required = (coef != 0) | ~prior.nonsmooth.is_at_constraint(coef)
        is_required |= ~self.design.slope_mask
        for term in prior.non_gaussian_terms:
            is_required[term.indices] = True
        return is_required

    def _choose_columns(self, prior: Prior, coef: Array, violations: Array) -> tuple[Array, bool]:
        """Return the next working set, and whether it is likely to be the last."""
        is_chosen = self._find_required_columns(prior, coef)
        candidates, active_count = np.flatnonzero(~is_chosen), int(is_chosen.sum())
        if active_count >= MAX_FACTORIZATION_SIZE:
            raise DataError(
                f"More than {MAX_FACTORIZATION_SIZE:,} coefficients would not be zero, which is "
                "the limit. Use a larger lam, or pg.Ridge."
            )
        max_growth = min(max(active_count, self._min_growth), MAX_FACTORIZATION_SIZE - active_count)
        violation_count = int((violations[candidates] > 0).sum())
        lookahead_count = int(_LOOKAHEAD_FRACTION * active_count)
        count = min(violation_count, max_growth) + max(lookahead_count, _MIN_LOOKAHEAD_COUNT)
        count = min(count, MAX_FACTORIZATION_SIZE - active_count)
        if count < len(candidates):
            candidates = candidates[np.argpartition(-violations[candidates], count)[:count]]
        is_chosen[candidates] = True
        return np.flatnonzero(is_chosen), violation_count <= max(
            lookahead_count, min(max_growth, MIN_WORKING_SET_GROWTH)
        )


def _project_response(block: RowBlock) -> Array:
    """``y`` holds scores that are already weighted. A count of zero marks padding."""
    counts = block.rows.counts
    return block.multiply_transpose(block.y if counts is None else block.y * (counts > 0))


def _minimize_on_columns(
    density: JointDensity, point: Array, stopping: StoppingRule
) -> NonsmoothResult:
    """Factorize the Hessian only if that is cheap, or if products with it have not converged."""
    design, losses = density.design, np.empty(0)
    if _is_factorization_slow(design) and not density.prior.non_gaussian_terms:
        objective = MatrixFreeObjective.from_density(density)
        with blas.limit_threads(), np.errstate(all="ignore"):
            result = minimize_objective(objective, objective.evaluate_point(point), stopping)
        if result.status == "success":
            return cast(NonsmoothResult, result)
        point, losses = result.point, result.convergence.losses
    with limit_blas_threads(design.row_count, design.coef_count):
        return _minimize_proximal(density, point, None, stopping).prepend_losses(losses)


def _is_factorization_slow(design: Design) -> bool:
    return design.is_sparse and estimate_hessian_cost(design, design.coef_count) > _MAX_HESSIAN_COST


@np.errstate(all="ignore")
def _minimize_proximal(
    density: JointDensity,
    point: Array,
    previous: Evaluation[ProximalDetails] | None,
    stopping: StoppingRule,
) -> NonsmoothResult:
    objective = ProximalObjective.from_density(density)
    first = objective.evaluate_point(point, previous)
    if previous is None and not first.is_finite:
        check_finite_data(density.data)
    return cast(NonsmoothResult, minimize_objective(objective, first, stopping))
