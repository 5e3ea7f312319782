"""The default start of a descent, and the checks of its first evaluation."""

import math
from dataclasses import replace

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.rows import Rows
from pplglm.design.sources import ResidentSource
from pplglm.families.weights import compute_mean_shift
from pplglm.objectives.data_loss import DataLoss
from pplglm.solvers.auxiliary import compute_marginal_cutpoints
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.newton_objective import NewtonDetails, NewtonObjective
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.solver import StoppingRule

_MAX_ETA_GAP = 8
"""Further than this from the response's, a logit or a log is too flat or steep to start from."""


def create_default_start(objective: NewtonObjective) -> Array:
    """Put every row at about the response's mean, as far as the offset and the columns allow."""
    data, design = objective.density.data, objective.design
    coef, eta = np.zeros(design.coef_count), design.totals.typical_eta
    if data.family.predictor_count > 1:
        coef = _create_predictors_start(objective)
    elif not data.is_quadratic and objective.hessian.is_exact and not data.family.class_type:
        gap = eta - design.centring.response_level
        if isinstance(design.source, ResidentSource) and design.source.has_offset:
            gap = design.source.sum_rows(Compilable(_find_max_gap, gap))
        max_gap = 0 if data.family.can_diverge else _MAX_ETA_GAP  # such a link may have a domain
        if abs(gap) > max_gap:
            coef = _fit_constant_eta(objective, np.array(eta))
    has_sigma = data.family.traits.sigma_index is not None and not data.family.has_unitless_sigma
    squares = data.sum_squared_residuals(coef) if has_sigma else 0.0
    auxiliary = objective.auxiliary.create_start(math.sqrt(squares / data.observation_count))
    return data.layout.join_point(coef, auxiliary)


def _find_max_gap(eta: float, rows: Rows) -> float:
    assert rows.offset is not None
    return abs(eta - rows.offset).max()


def _create_predictors_start(objective: NewtonObjective) -> Array:
    """Start each parameter that has a formula where it would start with none."""
    design, family = objective.design, objective.density.family
    eta = family.signature.expand_eta(np.array(design.totals.typical_eta))
    site_slices = family.signature.site_slices
    if family.class_type == "nominal" or not objective.hessian.is_exact:
        return np.zeros(design.coef_count)
    if "sigma" in site_slices and not family.has_unitless_sigma:
        eta[site_slices["sigma"]] = math.log(design.column_statistics.target_sd or 1)
    if "cutpoints" in site_slices and family.class_type:
        eta[site_slices["cutpoints"]] = compute_marginal_cutpoints(design, family)
    if family.signature.weighted_site in site_slices:
        eta[site_slices[str(family.signature.weighted_site)]] -= compute_mean_shift(family, design)
    return _fit_constant_eta(objective, eta)


def _fit_constant_eta(objective: NewtonObjective, eta: Array) -> Array:
    """Regress ``eta``, the same in every row, on the columns."""
    design, coef = objective.design, np.zeros(objective.design.coef_count)
    rhs = design.reduce(Compilable(_project_eta_gaps, eta, coef))
    return objective.hessian.factorize_design(objective.density.prior_loss, coef).solve_system(rhs)


def _project_eta_gaps(eta: Array, coef: Array, block: RowBlock) -> Array:
    return block.multiply_transpose(block.apply_weights((eta - block.compute_eta(coef)).T).T)


@np.errstate(all="ignore")
def evaluate_start(
    objective: NewtonObjective, point: Array, previous: Evaluation[NewtonDetails] | None = None
) -> Evaluation[NewtonDetails]:
    """Large data is not scanned beforehand, so this function reports invalid values.

    The preconditioner of ``previous``, an evaluation of a similar objective, is reused.
    """
    data, first = objective.density.data, objective.evaluate_point(point, previous, False)
    if not first.is_finite:
        check_finite_data(data)
    elif previous is None and not data.is_quadratic:
        data.design.check_finite(first.details.hessian.column_norms**2, is_sum_of_squares=True)
    return first


def optimize_auxiliary(objective: NewtonObjective, point: Array) -> Array:
    """Return ``point`` with the auxiliary parameters at their best for its coefficients."""
    if not objective.auxiliary.free_indices:
        return point
    objective = replace(objective, fixed_direction=np.empty(0))
    first = evaluate_start(objective, point)
    return minimize_objective(objective, first, StoppingRule(tol=1e-9)).check_status().point


def check_finite_data(data: DataLoss) -> None:
    """Raise if non-finite predictors, or a response outside the support, make the loss infinite."""
    design, family, eta = data.design, data.family, data.design.totals.typical_eta
    design.check_finite(design.column_statistics.sd)
    auxiliary = np.zeros(data.layout.auxiliary_count)

    def find_unsupported(block: RowBlock) -> list[float]:
        etas = family.signature.expand_eta(np.full(len(block.y), eta))
        losses = family.compute_derivatives(etas, auxiliary, block.y, block.rows.columns).loss
        return np.unique(block.y[~np.isfinite(losses)])[:3].tolist()

    if values := sorted(set(design.reduce(find_unsupported)))[:3]:
        raise DataError(
            f"{design.response.name!r} has values that the {family.name} family cannot give, such "
            f"as {format_values(values)}; its support is {family.traits.support}. "
            f"{family.support_remedy}"
        )
