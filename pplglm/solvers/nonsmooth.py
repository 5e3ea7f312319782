"""The estimate under a nonsmooth prior, such as the lasso's or one with bounds."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pplglm.core.errors import ConvergenceError, DataError, Error
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.objectives.joint_density import JointDensity
from pplglm.priors.distribution_prior import get_distribution_terms
from pplglm.priors.distributions import has_zero_density
from pplglm.priors.prior import Prior
from pplglm.solvers.auxiliary import AuxiliaryParameters
from pplglm.solvers.degeneracy import check_no_collapse, find_collapsed_predictors
from pplglm.solvers.estimate import Estimate, Mode, convert_coordinates
from pplglm.solvers.multistart import WEAK_PRIOR_STRENGTH, MultiStart
from pplglm.solvers.plan import SolverPlan, choose_plan, create_nonsmooth_data_loss
from pplglm.solvers.prior_starts import propose_prior_starts
from pplglm.solvers.proximal import fix_sigma
from pplglm.solvers.robust_starts import RobustStarts
from pplglm.solvers.separation import SeparationCheck
from pplglm.solvers.smooth import check_sigma_identified, estimate_smooth
from pplglm.solvers.solver import StoppingRule
from pplglm.solvers.working_set import NonsmoothResult, WorkingSetSolver

_MAX_LOSS_GAP = 20
"""A mode on a kink has no Laplace mass, so any within this loss may affect the posterior."""


def estimate_nonsmooth(
    plan: SolverPlan[WorkingSetSolver], family: Family, prior: Prior, stopping: StoppingRule
) -> Estimate:
    if prior.is_sigma_scaled and prior.sigma_prior is not None:
        raise DataError(
            "Lasso(lam) sets its prior's scale from one value of sigma. Give sigma= a number or "
            "omit it; or give prior=dist.Laplace(0, scale), which goes with any sigma."
        )
    solver, design = plan.solver, plan.solver.design
    data = create_nonsmooth_data_loss(plan, family)
    start = create_nonsmooth_start(solver, JointDensity(data, prior))
    coef, auxiliary = data.layout.split_point(start)
    density = JointDensity(data, fix_sigma(_pin_constant_columns(prior, design, coef), auxiliary))
    try:
        first = solver.find_mode(density, start, stopping).check_status()
    except ConvergenceError:
        check_sigma_identified(design, family, density.prior)
        raise
    best, *others = search_nonsmooth_modes(solver, density, first, stopping)
    coef, auxiliary = data.layout.split_point(best.point)
    _check_not_separated(solver, family, prior, coef)
    check_no_collapse(family, find_collapsed_predictors(JointDensity(data, prior), coef, True))
    loss, details = data.compute_reported_loss(best.point), best.evaluation.details
    if prior.is_sigma_scaled and not prior.known_sigma and loss:
        auxiliary = np.log([2 * loss / design.nobs]) / 2
    has_second_mode = any(other.loss < best.loss + _MAX_LOSS_GAP for other in others)
    mode = Mode(coef, auxiliary, loss, best.convergence, has_second_mode)
    edf = details and details.compute_edf()
    if details and not (data.is_quadratic or prior.is_only_nonsmooth):  # its Hessian may be stale
        edf = solver.compute_edf(family, density.prior, best.point)
    return Estimate(design, family, prior, mode, known_edf=edf)


def create_nonsmooth_start(solver: WorkingSetSolver, density: JointDensity) -> Array:
    """Start on the kinks. The other coefficients are fitted, which checks that they can be."""
    design, family, prior = density.design, density.family, density.prior
    assert prior.nonsmooth is not None
    coef = _project_to_support(design, prior, np.zeros(design.coef_count))
    is_smooth = ~prior.nonsmooth.has_prior
    is_smooth[: design.slopes.start] = True
    if is_smooth[design.slopes].any():
        indices = np.flatnonzero(is_smooth)
        subset = solver.selector.select_columns(indices)
        problem = subset, family, replace(prior.select_coefficients(indices), nonsmooth=None)
        smooth = estimate_smooth(choose_plan(*problem), *problem, StoppingRule(tol=1e-3))
        bounds = prior.nonsmooth.low[indices], prior.nonsmooth.high[indices]
        coef[indices] = convert_coordinates(smooth.coef, smooth.design, subset).clip(*bounds)
    else:
        SeparationCheck(design, family, prior).check_not_separated()
    squares = 0.0 if family.traits.sigma_index is None else density.data.sum_squared_residuals(coef)
    if not math.isfinite(squares):
        design.check_finite(design.column_statistics.sd)
    residual_sd = math.sqrt(squares / density.data.observation_count) * (squares > 1e-200)
    auxiliary = AuxiliaryParameters.from_prior(design, family, prior).create_start(residual_sd)
    return density.layout.join_point(coef, auxiliary)


def search_nonsmooth_modes(
    solver: WorkingSetSolver, density: JointDensity, first: NonsmoothResult, stopping: StoppingRule
) -> list[NonsmoothResult]:
    """Return ``first`` and the modes that the other standard starts reach, by increasing loss."""
    design, family, prior = density.design, density.family, density.prior

    def find_mode(start: Array) -> NonsmoothResult:
        coef, auxiliary = density.layout.split_point(start)
        start = density.layout.join_point(_project_to_support(design, prior, coef), auxiliary)
        return solver.find_mode(density, start, stopping)

    search = MultiStart.from_mode(first, find_mode, stopping.tol)
    has_free_sigma = family.traits.sigma_index is not None and prior.known_sigma is None
    if (prior.may_be_nonconvex or has_free_sigma) and design.coef_count < design.nobs:
        with suppress(Error):  # the prior may conflict with the data
            weak = replace(prior.scale_loss(WEAK_PRIOR_STRENGTH), non_gaussian_terms=())
            result = solver.find_mode(
                replace(density, prior=weak), first.point, StoppingRule(200, 1e-2)
            )
            search.try_starts([result.check_status().point])
    robust = RobustStarts(design, family, prior)
    search.try_starts(robust.propose_starts(first.point))
    search.search_neighbours(
        lambda mode: (
            robust.propose_neighbours(mode.point) + propose_prior_starts(density, mode.point)
        )
    )
    return search.modes


def _project_to_support(design: Design, prior: Prior, coef: Array) -> Array:
    """Clip to the bounds; where the density vanishes on one, move slightly further in."""
    assert prior.nonsmooth is not None
    low, high = prior.nonsmooth.low, prior.nonsmooth.high
    coef = coef.clip(low, high)
    for term in get_distribution_terms(prior.non_gaussian_terms):
        if not prior.nonsmooth.is_bounded[indices := term.indices].any():
            continue
        statistics, name = design.column_statistics, design.terms[indices[0]]
        scales = np.hypot(statistics.sd, statistics.mean + design.centring.centre)
        scales = np.append([1.0] * design.slopes.start, np.where(scales > 0, scales, 1))[indices]
        margin = np.minimum(0.1 / design.coef_count / scales, (high - low)[indices] / 10)
        lowest = low[indices] + margin * has_zero_density(term.distribution, low[indices], name)
        highest = high[indices] - margin * has_zero_density(term.distribution, high[indices], name)
        coef[indices] = coef[indices].clip(lowest, highest)
    return coef


def _pin_constant_columns(prior: Prior, design: Design, coef: Array) -> Prior:
    """With an intercept, a constant column under flat bounds would drift, so fix it at coef."""
    nonsmooth = prior.nonsmooth
    assert nonsmooth is not None
    if not (design.centring.has_intercept and nonsmooth.is_bounded.any()):
        return prior
    is_constant = np.append(False, design.column_statistics.sd == 0)
    is_pinned = is_constant & nonsmooth.is_bounded & prior.improper_mask
    low, high = (np.where(is_pinned, coef, bound) for bound in (nonsmooth.low, nonsmooth.high))
    return replace(prior, nonsmooth=nonsmooth._replace(low=low, high=high))


def _check_not_separated(
    solver: WorkingSetSolver, family: Family, prior: Prior, coef: Array
) -> None:
    """A flat prior with one bound lets a coefficient diverge in the other direction."""
    nonsmooth = prior.nonsmooth
    assert nonsmooth is not None
    can_diverge = prior.improper_mask & ~nonsmooth.is_at_constraint(coef)
    can_diverge &= np.isinf(nonsmooth.high - nonsmooth.low)
    if (can_diverge & nonsmooth.is_bounded).any() and family.traits.discrete_bounds:
        can_diverge[: solver.design.slopes.start] = True
        subset = solver.selector.select_columns(np.flatnonzero(can_diverge))
        SeparationCheck(subset, family, Prior.create_flat(subset.coef_count)).check_not_separated()
