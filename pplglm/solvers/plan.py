"""The one place that chooses a solver, a storage for the Hessian, and a reduction of the rows."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.limits import MAX_FACTORIZATION_SIZE, check_factorization_size
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.matrices import ColumnStack
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.objectives.data_loss import DataLoss, create_data_loss
from pplglm.objectives.joint_density import JointDensity
from pplglm.objectives.r_factor import RFactorLoss, reduce_to_r_factor
from pplglm.objectives.user_model.model import UserModel
from pplglm.priors.density import PriorLoss
from pplglm.priors.prior import Prior
from pplglm.solvers.auxiliary import AuxiliaryParameters
from pplglm.solvers.costs import estimate_hessian_cost
from pplglm.solvers.hessians import (
    ConstantHessian,
    DenseHessian,
    DiagonalHessian,
    HessianModel,
    SchurHessian,
)
from pplglm.solvers.model_objectives import ModelObjective, estimate_scales
from pplglm.solvers.model_solver import ModelSolver
from pplglm.solvers.newton import NewtonSolver
from pplglm.solvers.newton_objective import NewtonObjective
from pplglm.solvers.objective import Objective
from pplglm.solvers.optimizers import GradientDescent
from pplglm.solvers.quasi_newton import QuasiNewtonObjective
from pplglm.solvers.solver import Solver
from pplglm.solvers.user_optimizers import OptimizerSolver
from pplglm.solvers.working_set import MIN_WORKING_SET_GROWTH, WorkingSetSolver

type HessianStorage = Literal["dense", "schur", "diagonal", "lbfgs"]
type Reduction = Literal["none", "r_factor", "row_space"]

MAX_DENSE_MODEL_SIZE = 200
"""For a user's model with more parameters, the Hessian is formed only on request."""

_MAX_SPARSE_FACTORIZATION_SIZE = 2000
"""Beyond this, sparse products alone reach the mode sooner than a factorization does."""

_STEPS_PER_ROOT_CONDITION, _MIN_DIAGONAL_STEPS = 8, 20
_NEWTON_HESSIAN_COUNT = 3

_MIN_SCHUR_LEVEL_COUNT = 50
"""With fewer levels, a dense Hessian costs no more."""

_MAX_R_FACTOR_COLUMNS = 500
"""Up to this many, one pass and a dense R factor beat several passes and a Schur complement."""

_MIN_ROW_SPACE_COLUMNS = 128

_MAX_MEAN_RATIO = 100
"""Of a column's mean to its sd. With more, the damping of proximal steps would slow them."""

_MAX_UNSCREENED_COLUMNS = 2000
"""Up to this many dense columns, if fewer than the rows, a working set saves nothing."""

_MAX_UNSCREENED_PATH_COLUMNS = 5000
"""A long linear path frees most columns in the end, and all its lams share one Gram matrix."""


@dataclass(frozen=True)
class SolverPlan[SomeSolver: Solver]:
    solver: SomeSolver
    hessian: HessianStorage = "dense"
    """An R factor has a dense Hessian; ``"schur"`` then applies if the reduction loses digits."""
    reduction: Reduction = "none"

    @property
    def is_nonsmooth(self) -> bool:
        return isinstance(self.solver, WorkingSetSolver)

    @property
    def user_optimizer(self) -> object | None:
        """The ``optimizer=`` argument. A fit reports its descent, so it has no other starts."""
        return self.solver.optimizer if isinstance(self.solver, OptimizerSolver) else None

    @property
    def has_fixed_step_count(self) -> bool:
        """Whether the result is a given iterate, which need not be a mode."""
        return isinstance(self.solver, OptimizerSolver) and self.solver.fixed_step_count is not None


def choose_plan(design: Design, family: Family, prior: Prior, optimizer: Any = None) -> SolverPlan:
    if prior.nonsmooth is not None:
        if optimizer is not None:
            raise DataError("This prior needs the default's proximal steps. Omit optimizer=.")
        return choose_nonsmooth_plan(design, family, prior)
    solver = NewtonSolver() if optimizer is None else OptimizerSolver(optimizer)
    has_schur = can_eliminate(design, prior)
    if should_use_row_space(design, prior) and not (
        has_schur or isinstance(optimizer, GradientDescent)
    ):
        is_deferred = optimizer is None and _should_use_diagonal(
            design, family, prior, design.row_count
        )
        return SolverPlan(solver, "diagonal" if is_deferred else "dense", "row_space")
    if optimizer is None and _should_use_diagonal(design, family, prior, design.coef_count):
        return SolverPlan(solver, "diagonal")
    return _choose_exact_plan(solver, design, family, prior, has_schur and optimizer is None)


def choose_nonsmooth_plan(
    design: Design, family: Family, prior: Prior, is_long_path: bool = False
) -> SolverPlan[WorkingSetSolver]:
    assert prior.nonsmooth is not None
    if design.centring.has_intercept and prior.nonsmooth.has_prior[0]:
        design = design.recentre(0 * design.centring.centre, 0.0)  # kinks are in the user's terms
    elif (
        design.centring.has_intercept and design.is_sparse and family.predictor_count == 1
    ):  # it is not centred otherwise
        mean, sd, *_ = design.column_statistics
        if (is_large := abs(mean) > _MAX_MEAN_RATIO * sd).any():
            design = design.recentre(mean * is_large, design.centring.response_level)
    coef_count, row_count = design.coef_count, design.row_count
    is_linear_path = is_long_path and family.traits.is_quadratic
    max_count = _MAX_UNSCREENED_PATH_COLUMNS if is_linear_path else _MAX_UNSCREENED_COLUMNS
    if design.is_on_device:  # each working set would be copied to the host
        max_count = MAX_FACTORIZATION_SIZE
    is_tall = coef_count <= min(row_count, max_count) and not design.is_sparse
    uses_all_columns = not design.is_in_memory or coef_count <= MIN_WORKING_SET_GROWTH or is_tall
    is_reduced = uses_all_columns and family.traits.is_quadratic and coef_count < row_count
    solver = WorkingSetSolver(design, uses_all_columns)
    return SolverPlan(solver, reduction="r_factor" if is_reduced else "none")


def choose_model_plan(model: UserModel) -> SolverPlan[ModelSolver]:
    return SolverPlan(
        ModelSolver(model), "dense" if model.size <= MAX_DENSE_MODEL_SIZE else "lbfgs"
    )


def _choose_exact_plan(
    solver: Solver, design: Design, family: Family, prior: Prior, allows_schur: bool
) -> SolverPlan:
    if not family.traits.is_quadratic:
        return SolverPlan(solver, "schur" if allows_schur else "dense")
    if not (allows_schur and _has_constant_hessian(design, family, prior)):
        return SolverPlan(solver, "dense", "r_factor")
    is_narrow = design.uses_gram and design.coef_count <= _MAX_R_FACTOR_COLUMNS
    return SolverPlan(solver, "schur", "r_factor" if is_narrow else "none")


def create_objective(
    plan: SolverPlan, design: Design, family: Family, prior: Prior
) -> NewtonObjective:
    """Carry out the plan's reduction, and attach its model of the Hessian."""
    hessian = _create_hessian_model(plan, design, family, prior)
    return NewtonObjective.from_density(JointDensity(hessian.data, prior), hessian)


def create_exact_objective(
    design: Design, family: Family, prior: Prior, allows_schur: bool = False
) -> NewtonObjective:
    """For later stages, which need the exact Hessian in the design's own columns."""
    allows_schur = allows_schur and can_eliminate(design, prior)
    plan = _choose_exact_plan(NewtonSolver(), design, family, prior, allows_schur)
    return create_objective(plan, design, family, prior)


def create_nonsmooth_data_loss(plan: SolverPlan[WorkingSetSolver], family: Family) -> DataLoss:
    design = plan.solver.design
    if plan.solver.uses_all_columns:
        remedy = "Use fewer columns, or bring the rows into memory."
        check_factorization_size(design.coef_count, remedy)
    if plan.reduction == "r_factor":
        return RFactorLoss(design, family, design.augmented_gram)
    return create_data_loss(design, family)


def create_model_objective(plan: SolverPlan[ModelSolver], start: Array) -> Objective:
    model = plan.solver.model
    if plan.hessian == "dense":
        return ModelObjective(model)
    return QuasiNewtonObjective(model.compute_loss_and_gradient, estimate_scales(model, start))


def _create_hessian_model(
    plan: SolverPlan, design: Design, family: Family, prior: Prior
) -> HessianModel:
    if plan.hessian == "diagonal":
        design = design.centre_on_means() if design.centring.has_intercept else design
        return DiagonalHessian(create_data_loss(design, family), is_constant=True)
    if plan.hessian == "schur" and plan.reduction == "none":
        data = create_data_loss(design, family)
        return SchurHessian(data, is_constant=data.is_quadratic)
    check_factorization_size(design.coef_count, "Use fewer columns, or prior=pg.Ridge(...).")
    if plan.reduction == "none":
        return DenseHessian(create_data_loss(design, family))
    if not _has_constant_hessian(design, family, prior):
        return DenseHessian(reduce_to_r_factor(design, family, 0.0)[0])
    weight = 1.0 if prior.is_sigma_scaled else (prior.known_sigma or 1.0) ** 2
    prior_hessian = (
        0.0 if prior.is_flat else weight * PriorLoss(prior, design, family).gaussian_hessian
    )
    data, known_factor = reduce_to_r_factor(design, family, prior_hessian)
    if plan.hessian == "schur" and not isinstance(data, RFactorLoss):
        return SchurHessian(data, is_constant=True)
    return ConstantHessian(data, weight, known_factor)


def can_eliminate(design: Design, prior: Prior) -> bool:
    """The prior's Hessian must be diagonal. A prior on the intercept couples all coefficients."""
    indices = design.largest_factor_indices
    is_large = indices is not None and len(indices) >= _MIN_SCHUR_LEVEL_COUNT
    return (
        is_large and prior.is_gaussian and not prior.gaussian.precision[: design.slopes.start].any()
    )


def should_use_row_space(design: Design, prior: Prior) -> bool:
    """Whether it is a ridge with more columns than rows, and few enough rows to factorize."""
    slopes, (precision, loc, _) = design.slopes, prior.gaussian
    is_wide = design.coef_count > max(design.row_count + 1, _MIN_ROW_SPACE_COLUMNS)
    if not (design.is_in_memory and is_wide) or design.centring.predictor_count > 1:
        return False
    is_intercept_separate = not precision[: slopes.start].any() or prior.anchor is not None
    is_ridge = prior.is_gaussian and precision[slopes].all() and not loc[slopes].any()
    is_ridge = is_ridge and prior.smoothing is None
    return bool(
        is_ridge and is_intercept_separate and 1 < design.row_count <= _get_max_size(design)
    )


def _should_use_diagonal(design: Design, family: Family, prior: Prior, size: int) -> bool:
    """``size`` is the dimension of the matrix that would otherwise be factorized."""
    if not design.is_in_memory or isinstance(design.X, ColumnStack):
        return False
    if design.largest_factor_indices is not None or not prior.is_gaussian:
        return False
    if not prior.gaussian.precision[design.slope_mask].all():
        return False
    is_too_large = size > _get_max_size(design)
    return is_too_large or (design.is_sparse and _are_passes_cheaper(design, family, prior, size))


def _are_passes_cheaper(design: Design, family: Family, prior: Prior, size: int) -> bool:
    """For a sparse ridge: whether the prior bounds the steps below the cost of the Hessians."""
    has_fixed_scale = prior.is_sigma_scaled or not family.traits.auxiliary_names
    hessian_count = 1 if family.traits.is_quadratic else _NEWTON_HESSIAN_COUNT
    max_steps = 2 * hessian_count * estimate_hessian_cost(design, size)  # the bound is pessimistic
    if not (has_fixed_scale and family.is_builtin and max_steps > _MIN_DIAGONAL_STEPS):
        return False
    statistics = design.column_statistics
    auxiliary = np.zeros(len(family.traits.auxiliary_names))
    weight = Likelihood(family, auxiliary).compute_typical_weight(design)
    diagonal = weight * design.weight_sum * (statistics.sd**2 + statistics.mean**2)
    precision = np.where(design.slope_mask, prior.gaussian.precision, np.inf)[design.slopes]
    condition = 1 + np.max(diagonal / precision, initial=0)
    return bool(_STEPS_PER_ROOT_CONDITION * condition**0.5 < max_steps)


def _has_constant_hessian(design: Design, family: Family, prior: Prior) -> bool:
    """For a quadratic loss: whether sigma leaves the prior's weight beside the data unchanged."""
    if not prior.is_gaussian or prior.is_mode_independent_of_sigma:
        return prior.is_gaussian
    return not AuxiliaryParameters.from_prior(design, family, prior).free_indices


def _get_max_size(design: Design) -> int:
    return _MAX_SPARSE_FACTORIZATION_SIZE if design.is_sparse else MAX_FACTORIZATION_SIZE
