"""The default solver: damped Newton steps, which for large data start from a pilot fit.

The pilot affects only the speed. Convergence is always checked on all the rows.
"""

import math

import numpy as np
import scipy.sparse

from pplglm.core.devices import Compilable, get_namespace
from pplglm.core.errors import Error
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.categorical_matrix import CategoricalMatrix
from pplglm.design.subsample import create_subsample
from pplglm.families.likelihood import Likelihood
from pplglm.objectives.data_loss import create_data_loss
from pplglm.objectives.joint_density import JointDensity
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.newton_objective import NewtonDetails, NewtonObjective
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.solver import SolverResult, StoppingRule
from pplglm.solvers.start import create_default_start, evaluate_start

_PILOT_FRACTION = 0.1

_MIN_PILOT_ROWS, _MIN_PILOT_ROWS_PER_COLUMN = 3000, 50
"""With fewer, a pilot's Hessian is too rough, or its overhead too large, to save time."""

_MIN_DEVICE_PILOT_SIZE = 2**24
"""In elements. On a GPU, a smaller pilot saves less than its launches and compilation cost."""

_MIN_LEVEL_COUNT = 20
"""A subsample with fewer rows of a level says almost nothing about it."""

_RANGE_SAMPLE_SIZE = 500
"""Enough rows to show a column's scale."""

_MAX_PILOT_ERROR_RATIO = 5
"""A pilot that is off by this many times its sampling error may be worse than none."""

_RIDGE_ROW_COUNT, _RARE_LEVEL_RIDGE_ROW_COUNT = 0.02, 16
"""The pilot's ridge, as a number of rows at each column's extreme."""


class NewtonSolver:
    def find_mode(
        self, objective: NewtonObjective, start: Array | None, stopping: StoppingRule
    ) -> SolverResult[NewtonDetails]:
        first = _evaluate_pilot(objective) if start is None else evaluate_start(objective, start)
        return minimize_objective(objective, first, stopping)


@np.errstate(all="ignore")
def _evaluate_pilot(objective: NewtonObjective) -> Evaluation[NewtonDetails]:
    design, pilot = objective.design, _fit_pilot(objective)
    if pilot is None:
        return evaluate_start(objective, create_default_start(objective))
    first = evaluate_start(objective, *pilot)
    mean_count = objective.density.data.observation_count / design.row_count
    sampling_error = math.sqrt(design.coef_count / _PILOT_FRACTION * mean_count)
    # Whole Dask partitions of sorted data can be unrepresentative.
    max_error = _MAX_PILOT_ERROR_RATIO * sampling_error if not design.is_in_memory else math.inf
    if first.newton_decrement < max_error:
        return first
    default = evaluate_start(objective, create_default_start(objective))
    return first if first.loss < default.loss else default


def _fit_pilot(objective: NewtonObjective) -> tuple[Array, Evaluation[NewtonDetails] | None] | None:
    """Return a subsample's mode and, if its Hessian is representative, its last evaluation."""
    design, data, prior = objective.design, objective.density.data, objective.density.prior
    min_row_count = max(_MIN_PILOT_ROWS_PER_COLUMN * design.coef_count, _MIN_PILOT_ROWS)
    is_useful = objective.hessian.is_exact and not (data.is_quadratic or prior.is_bias_reducing)
    if design.is_on_device:
        min_row_count = max(min_row_count, _MIN_DEVICE_PILOT_SIZE // design.coef_count)
    if not is_useful or _PILOT_FRACTION * design.row_count < min_row_count:
        return None
    if (subsample := create_subsample(design, _PILOT_FRACTION)) is None:
        return None

    # The subsample may be separated where the data is not, so it gets a ridge.
    low, high, nonzero_counts = subsample.reduce(Compilable(_summarize_columns), _merge_summaries)
    is_rare = (nonzero_counts < _MIN_LEVEL_COUNT) | (low == high) & (low != 0)
    mean_count = data.observation_count / subsample.row_count
    pilot_data = create_data_loss(subsample, data.family)
    hessian = type(objective.hessian)(pilot_data)
    try:
        pilot = NewtonObjective.from_density(JointDensity(pilot_data, prior), hessian)
        auxiliary = create_default_start(pilot)[data.layout.auxiliary]
        ridge = np.where(is_rare, _RARE_LEVEL_RIDGE_ROW_COUNT, _RIDGE_ROW_COUNT) * mean_count
        ridge *= np.where(high > low, high - low, 1.0) ** 2
        weight = Likelihood(data.family, auxiliary).compute_typical_weight(design)
        if data.family.predictor_count > 1:  # that weight may be in the first predictor's units
            weight = min(weight, subsample.column_statistics.target_sd**-2, 0.1)
        ridge *= weight * design.slope_mask[design.slopes]
        precision = prior.gaussian.precision + np.append([0.0] * design.slopes.start, ridge)
        density = JointDensity(pilot_data, prior.replace_precision(precision))
        pilot = NewtonObjective.from_density(density, hessian)
        stopping = StoppingRule(30, 1.5 * math.sqrt(design.coef_count * mean_count))
        result = NewtonSolver().find_mode(pilot, None, stopping).check_status()
    except Error:  # the full fit will meet the cause, and report it for all the rows
        return None
    return result.point, None if is_rare.any() else result.evaluation


def _summarize_columns(block: RowBlock) -> Array:
    """Return each column's approximate range and, if it may be a dummy, its count of nonzeros."""
    X, xp = block.rows.X[:], block.xp
    X = X.tocsr() if isinstance(X, CategoricalMatrix) else X
    sample = X if block.is_traced else X[:: X.shape[0] // _RANGE_SAMPLE_SIZE + 1]
    low, high = (
        ends.toarray().ravel() if scipy.sparse.issparse(ends) else ends.astype(float)
        for ends in (sample.min(axis=0), sample.max(axis=0))
    )
    if block.is_traced:
        counts = (X != 0).sum(axis=0)
    else:
        counts, dummies = np.zeros(len(low)), np.flatnonzero(low * high == 0)
        counts[dummies] = (X[:, dummies] != 0).sum(axis=0)
    summary = xp.array([low, high, xp.where(low * high == 0, counts, np.inf)])
    if block.centring.predictors and block.centring.predictor_count > 1:
        columns = block.centring.predictors.coef_columns[block.first_slope :]
        return xp.column_stack([np.array([0, 1, np.inf]), summary])[:, columns]
    return summary


def _merge_summaries(left: Array, right: Array) -> Array:
    xp = get_namespace(left)
    low, high = xp.minimum(left[0], right[0]), xp.maximum(left[1], right[1])
    return xp.array([low, high, left[2] + right[2]])
