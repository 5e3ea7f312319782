"""The estimate under a smooth prior: find the best mode, and verify that it is finite."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pplglm.core.errors import CollinearityError, ConvergenceError, DataError, Error
from pplglm.core.types import Array
from pplglm.design.columns import ColumnSelector
from pplglm.design.design import Design
from pplglm.families.clamping import CLAMPING_REMEDY
from pplglm.families.family import Family
from pplglm.families.variants import create_constant_family
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.objectives.joint_density import JointDensity
from pplglm.objectives.laplace_marginal import LaplaceMarginal
from pplglm.priors.prior import Prior
from pplglm.solvers.degeneracy import (
    check_link_domain,
    check_no_collapse,
    find_collapsed_predictors,
)
from pplglm.solvers.estimate import Estimate, Mode, ReducedEstimate, convert_coordinates
from pplglm.solvers.mixture_starts import propose_mixture_starts
from pplglm.solvers.multistart import WEAK_PRIOR_STRENGTH, MultiStart
from pplglm.solvers.newton import NewtonSolver
from pplglm.solvers.newton_objective import NewtonDetails, NewtonObjective
from pplglm.solvers.plan import SolverPlan, choose_plan, create_objective
from pplglm.solvers.prior_starts import propose_prior_starts
from pplglm.solvers.robust_starts import RobustStarts
from pplglm.solvers.row_space import centre_design, reduce_to_row_space
from pplglm.solvers.solver import SolverResult, StoppingRule
from pplglm.solvers.start import create_default_start

type NewtonResult = SolverResult[NewtonDetails]

_MAX_SAME_BASIN_DISTANCE = 1
"""In standard errors. So near the data's own mode, a normal prior leaves room for no second one."""

_MAX_LOG_MASS_GAP = 10
"""A mode whose approximate log mass is lower by less than this may matter to the posterior."""


def estimate_smooth(
    plan: SolverPlan,
    design: Design,
    family: Family,
    prior: Prior,
    stopping: StoppingRule,
    fixes_auxiliary: bool = False,
    start: Estimate | None = None,
) -> Estimate:
    _check_row_count(design, family, prior)
    if plan.reduction == "row_space":
        return _estimate_in_row_space(plan, design, family, prior, stopping)
    objective = create_objective(plan, design, family, prior)
    objective = objective.fix_auxiliary() if fixes_auxiliary else objective
    point = (
        None if start is None else convert_coordinates(start.point, start.design, objective.design)
    )
    try:
        best, others = plan.solver.find_mode(objective, point, stopping), []
        if best.status == "step_limit" and not stopping.max_steps and plan.user_optimizer is None:
            _check_degeneracy(objective, best)
        best.check_status()
        if plan.user_optimizer is None:
            best, *others = search_other_modes(objective, best, stopping)
    except ConvergenceError as error:
        objective.check_mode_exists()
        check_sigma_identified(design, family, prior)
        if family.traits.has_clamp:
            raise ConvergenceError(f"{CLAMPING_REMEDY} If none is: {error}") from None
        raise
    last = best.evaluation
    check_no_collapse(family, find_collapsed_predictors(objective.density, best.point, True))
    if not plan.has_fixed_step_count:
        factorization, data = last.details.hessian.factorization, last.details.data
        objective.separation.verify_mode(last.point, last.newton_decrement, factorization, data)
    if not (loss := _compute_final_loss(objective, best)):
        check_sigma_identified(design, family, prior)
    coef, auxiliary = objective.density.layout.split_point(best.point)
    coef[prior.dropped_indices] = 0
    has_second_mode = any(_compute_log_mass_gap(best, mode) < _MAX_LOG_MASS_GAP for mode in others)
    mode = Mode(coef, auxiliary, loss, best.convergence, has_second_mode)
    is_exact = last.is_hessian_current and objective.hessian.is_exact
    return Estimate(
        objective.design, family, prior, mode, last.preconditioner if is_exact else None
    )


def search_other_modes(
    objective: NewtonObjective, first: NewtonResult, stopping: StoppingRule
) -> list[NewtonResult]:
    """Return ``first`` and the modes that the other standard starts reach, by increasing loss."""
    density, solver = objective.density, NewtonSolver()
    search = MultiStart.from_mode(
        first, lambda start: solver.find_mode(objective, start, stopping), stopping.tol
    )
    if _may_conflict_with_data(objective, first):
        with suppress(Error):
            weak = objective.weaken_prior(WEAK_PRIOR_STRENGTH)
            result = solver.find_mode(weak, create_default_start(weak), StoppingRule(200, 1e-2))
            search.try_starts([result.check_status().point])
    robust = RobustStarts(density.design, density.family, density.prior)
    search.try_starts(robust.propose_starts(first.point))
    search.try_starts(propose_mixture_starts(density, first.point))
    search.try_starts(_propose_constant_start(density))

    def propose_neighbours(mode: NewtonResult) -> list[Array]:
        return propose_prior_starts(density, mode.point) + robust.propose_neighbours(mode.point)

    search.search_neighbours(propose_neighbours)
    return search.modes


def _propose_constant_start(density: JointDensity) -> Iterator[Array]:
    """A fit with constant parameters has the robust starts, which several predictors lack."""
    design, family, predictors = density.design, density.family, density.design.centring.predictors
    if not (predictors and family.signature.modelled_sites):
        return
    constant_family = create_constant_family(family)
    if (
        constant_family.is_log_concave
        or design.slope_mask[[s.start for s in predictors.coef_slices[1:]]].any()
    ):
        return
    indices = np.arange(len(predictors.columns[0]))
    subset = ColumnSelector(design).select_columns(indices)
    subset = replace(subset, centring=replace(subset.centring, predictors=None))
    problem = subset, constant_family, Prior.create_flat(len(indices))
    with suppress(Error):
        simple = estimate_smooth(choose_plan(*problem), *problem, StoppingRule(tol=1e-2))
        values = dict.fromkeys(constant_family.traits.auxiliary_names, np.empty(0))
        for name, value in zip(constant_family.traits.auxiliary_names, simple.auxiliary):
            values[name] = np.append(values[name], value)
        coef = np.zeros(design.coef_count)
        coef[indices] = convert_coordinates(simple.coef, simple.design, subset)
        intercepts = [values.pop(name) for name in family.signature.site_slices]
        coef[[span.start for span in predictors.coef_slices[1:]]] = np.concatenate(intercepts)
        yield np.concatenate([coef, *values.values()])


def _check_degeneracy(objective: NewtonObjective, result: NewtonResult) -> None:
    family, last = objective.density.family, result.evaluation
    check_no_collapse(family, find_collapsed_predictors(objective.density, result.point, False))
    if family.predictor_count > 1:
        factorization = last.details.hessian.factorization
        objective.separation.check_predictors_finite(result.point, factorization, last.details.data)
    check_link_domain(family)


def check_sigma_identified(design: Design, family: Family, prior: Prior) -> None:
    """With as many columns as rows, the dispersion can go to zero, which is no mode."""
    is_free = family.traits.sigma_index is not None and not prior.known_sigma
    can_interpolate = design.nobs <= design.coef_count + prior.gaussian.null_space_dimension
    is_shape_free = family.dispersion_model == "scale" and not prior.auxiliary_priors
    if is_shape_free and can_interpolate:
        name = family.traits.auxiliary_names[0]
        raise ConvergenceError(
            "The posterior has no mode: the columns can fit every row exactly, and the density "
            f"grows without bound with {name!r}. Use a much stronger prior on the slopes, or fewer "
            "columns."
        ) from None
    if is_free and can_interpolate and not prior.is_mode_independent_of_sigma:
        ridge = ", or use prior=pg.Ridge(...) or pg.Lasso(...), whose priors scale with sigma"
        raise ConvergenceError(
            "The posterior has no mode: the columns can fit every row exactly, and the density "
            "grows without bound as sigma goes to zero. Give sigma= a number"
            f"{ridge * (family.dispersion_model == 'profiled')}."
        ) from None


def _estimate_in_row_space(
    plan: SolverPlan, design: Design, family: Family, prior: Prior, stopping: StoppingRule
) -> Estimate:
    if plan.hessian == "diagonal":  # the reduction waits until the Hessian is needed
        design = centre_design(design)
        estimate = estimate_smooth(replace(plan, reduction="none"), design, family, prior, stopping)
        mode = estimate.mode._replace(
            coef=convert_coordinates(estimate.coef, estimate.design, design)
        )
        return Estimate(design, family, prior, mode, is_in_row_space=True)
    space = reduce_to_row_space(design, prior)
    problem = space.reduced_design, family, space.reduce_prior(prior)
    reduced = estimate_smooth(choose_plan(*problem, plan.user_optimizer), *problem, stopping)
    coef = convert_coordinates(reduced.coef, reduced.design, space.reduced_design)
    mode = reduced.mode._replace(coef=space.expand_coefficients(coef))
    known = ReducedEstimate(space, reduced)
    return Estimate(space.design, family, prior, mode, known_reduced=known, is_in_row_space=True)


def _may_conflict_with_data(objective: NewtonObjective, mode: NewtonResult) -> bool:
    """A heavy-tailed prior or an estimated ``sigma`` can give a second mode, on the data's side."""
    prior, data = objective.density.prior, mode.evaluation.details.data
    has_free_scale = objective.auxiliary.is_sigma_free and not prior.is_mode_independent_of_sigma
    if not (objective.hessian.is_exact and (prior.may_be_nonconvex or has_free_scale)):
        return False
    if not (prior.is_gaussian and isinstance(data.gram, np.ndarray)):
        return True
    factor, max_vif = compute_inverse_factor(data.coef_hessian)
    gradient = data.gradient[objective.density.layout.all_coef]
    return not (max_vif < math.inf and np.linalg.norm(gradient @ factor) < _MAX_SAME_BASIN_DISTANCE)


def _compute_log_mass_gap(best: NewtonResult, other: NewtonResult) -> float:
    losses = [LaplaceMarginal(m.loss, m.evaluation.preconditioner).loss for m in (best, other)]
    return losses[1] - losses[0]


def _compute_final_loss(objective: NewtonObjective, result: NewtonResult) -> float:
    """Extrapolate from the last pass, unless a loose ``tol`` has left that too far behind."""
    data, last = objective.density.data, result.evaluation
    if data.is_profiled or last.newton_decrement**2 > 1e-11 * abs(last.details.data.loss):
        return data.compute_reported_loss(result.point)
    return float(last.details.data.loss + last.details.data.gradient @ (result.point - last.point))


def _check_row_count(design: Design, family: Family, prior: Prior) -> None:
    if design.coef_count < min(design.row_count, design.nobs):
        return
    flat_count = design.coef_count if prior.is_bias_reducing else int(prior.flat_mask.sum())
    if flat_count > design.row_count:
        raise CollinearityError(
            f"There are more columns ({flat_count:,}) than rows ({design.row_count:,}), so many "
            "sets of coefficients fit equally well. Add a prior for every slope, such as "
            "prior=pg.Ridge(0.1), with no exclude=."
        )
    has_free_sigma = family.traits.sigma_index is not None and prior.known_sigma is None
    if has_free_sigma and design.nobs <= flat_count:
        raise DataError(
            f"With {design.nobs:g} observation(s) for {flat_count:,} coefficient(s), nothing is "
            "left to estimate sigma from. Add rows, give sigma= a number, or add a prior for every "
            "slope of a linear fit, such as prior=pg.Ridge(0.1)."
        )
