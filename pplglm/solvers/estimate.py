"""A regression's mode, with what later stages derive from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpyro.distributions import ImproperUniform

from pplglm.core.errors import ConvergenceError, DataError
from pplglm.core.layout import ParameterLayout
from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.matrices import is_small
from pplglm.design.rows import Rows
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import get_penalty_count
from pplglm.linalg.arrowhead import ArrowheadFactorization
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.linalg.factorization import DenseFactorization, Factorization
from pplglm.objectives.data_loss import create_data_loss
from pplglm.objectives.joint_density import JointDensity
from pplglm.priors.density import PriorLoss
from pplglm.priors.prior import Prior
from pplglm.solvers.auxiliary import get_boundary_logit
from pplglm.solvers.degeneracy import MAX_VARIANCE_SUM, sum_predictor_variances
from pplglm.solvers.fixed_effects import Absorption, FixedEffects
from pplglm.solvers.group_effects import GroupEffects
from pplglm.solvers.plan import create_exact_objective
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.proximal import fix_sigma
from pplglm.solvers.row_space import RowSpace, reduce_to_row_space
from pplglm.solvers.sigma_posterior import SigmaPosterior, approximate_sigma_posterior
from pplglm.solvers.solver import Convergence
from pplglm.solvers.start import evaluate_start
from pplglm.solvers.working_set import WorkingSetSolver


class Mode(NamedTuple):
    coef: Array
    """In the design's working coordinates."""
    auxiliary: Array
    """Unconstrained."""
    loss: float
    """See ``DataLoss.compute_reported_loss``."""
    convergence: Convergence
    has_second_mode: bool = False
    """Whether another mode was found that may hold some of the posterior's mass."""


class ReducedEstimate(NamedTuple):
    """A wide ridge's estimate within the span of its rows."""

    space: RowSpace
    estimate: "Estimate"


@dataclass(frozen=True)
class Estimate:
    design: Design
    family: Family
    prior: Prior
    mode: Mode
    known_preconditioner: Preconditioner | None = None
    """The solver's last, if that was the exact Hessian's."""
    known_sigma_posterior: SigmaPosterior | None = None
    known_residual_df: float | None = None
    known_edf: float | None = None
    """Under a nonsmooth prior, if the solver factorized the Hessian."""
    known_reduced: ReducedEstimate | None = None
    is_in_row_space: bool = False
    """Whether it is a wide ridge, for which ``reduced`` replaces the Hessian of all the columns."""
    groups: GroupEffects | None = None
    """With random effects, the rows' offset includes them, and ``loss`` is conditional on them."""
    pooled: "Estimate | None" = None
    """The estimate without the random effects."""
    fixed_effects: FixedEffects | None = None
    """With them, the design's columns are projected, and its offset includes them."""

    @property
    def absorption(self) -> Absorption | None:
        return self.fixed_effects.absorption if self.fixed_effects else None

    @property
    def input_design(self) -> Design:
        """With the caller's columns and offset, which any random or fixed effects have changed."""
        return (self.absorption or self.pooled or self).design

    @property
    def coef(self) -> Array:
        return self.mode.coef

    @property
    def auxiliary(self) -> Array:
        return self.mode.auxiliary

    @property
    def loss(self) -> float:
        return self.mode.loss

    @property
    def convergence(self) -> Convergence:
        return self.mode.convergence

    @property
    def layout(self) -> ParameterLayout:
        return self.family.create_layout(self.design.coef_count)

    @property
    def point(self) -> Array:
        return self.layout.join_point(self.coef, self.auxiliary)

    @property
    def is_profiled(self) -> bool:
        """Whether ``loss``, ``likelihood`` and the Hessian are evaluated at a sigma of 1."""
        return self.family.dispersion_model == "profiled"

    @property
    def sigma(self) -> float | None:
        """At the mode, or known; ``None`` if the family has no sigma."""
        index, prior = self.family.traits.sigma_index, self.prior
        if index is None or prior.known_sigma:
            return prior.known_sigma
        is_shrunk = (
            prior.is_sigma_scaled and not prior.is_mle and self.coef[self.design.slopes].any()
        )
        is_exact = self.is_profiled and not self.loss and prior.sigma is None
        return 0.0 if is_exact and not is_shrunk else math.exp(self.auxiliary[index])

    @property
    def residual_sd(self) -> float | None:
        """A profiled sigma, on ``residual_df`` degrees of freedom or known; otherwise ``None``."""
        if not self.is_profiled:
            return None
        if self.prior.known_sigma or self.groups:
            return self.sigma
        if self.sigma_posterior:
            return self.sigma_posterior.scale
        return math.sqrt(2 * self.loss / (self.residual_df or math.nan))

    @cached_property
    def sigma_posterior(self) -> SigmaPosterior | None:
        """For a profiled sigma that has a proper prior. Random effects have their own."""
        prior, sigma = self.prior.sigma_prior, self.sigma
        if (
            prior is None
            or isinstance(prior, ImproperUniform)
            or not self.is_profiled
            or self.groups
        ):
            return self.known_sigma_posterior
        assert sigma
        prior_loss = PriorLoss(self.prior, self.design, self.family)
        return approximate_sigma_posterior(prior_loss, 2 * self.loss, self.residual_df, sigma)

    @property
    def is_zero_probability_on_boundary(self) -> bool:
        """Whether it is 0 in every row; or, under a formula, in some."""
        family = self.family
        if family.zero_index is not None:
            return bool(self.auxiliary[family.zero_index] < get_boundary_logit(self.design))
        span = family.signature.site_slices.get(str(family.zero_site))
        if not span or self.known_preconditioner is None or self.groups:
            return False
        factorization = self.known_preconditioner.factorization
        return bool(sum_predictor_variances(self.design, factorization)[span] > MAX_VARIANCE_SUM)

    @property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.family, self.auxiliary * (not self.is_profiled))

    def create_density(self) -> JointDensity:
        """A lasso's prior keeps the scale that is reported, whatever value sigma takes."""
        prior = self.prior
        if prior.nonsmooth is not None:
            prior = prior.fix_scale(self.residual_sd or 1.0)
        return JointDensity(create_data_loss(self.design, self.family), prior)

    @cached_property
    def reduced(self) -> ReducedEstimate | None:
        if self.known_reduced or not self.is_in_row_space:
            return self.known_reduced
        space = reduce_to_row_space(self.get_verified_design(), self.prior)
        mode = self.mode._replace(coef=space.reduce_coefficients(self.coef))
        prior = space.reduce_prior(self.prior)
        return ReducedEstimate(space, Estimate(space.reduced_design, self.family, prior, mode))

    @cached_property
    def preconditioner(self) -> Preconditioner:
        """The factorized Hessian at the mode. A profiled sigma is held fixed."""
        if self.prior.nonsmooth is not None:
            raise DataError(
                "Under an L1 or bounded prior the mode has no Hessian to give standard errors or "
                "intervals. Draw from the posterior with sample()."
            )
        preconditioner = self.known_preconditioner
        if preconditioner is None:
            remedy = "Only the coefficients and predictions are available."
            check_factorization_size(self.design.coef_count, remedy)
            preconditioner = self.compute_preconditioner(self.get_verified_design(), self.point)
        if self.is_profiled:
            return Preconditioner(preconditioner.factorization, auxiliary_factor=np.zeros((1, 0)))
        return preconditioner

    def compute_preconditioner(self, design: Design, point: Array) -> Preconditioner:
        """Factorize the Hessian at another point, or with another response in ``design``."""
        known = self.known_preconditioner
        uses_schur = known is not None and isinstance(known.factorization, ArrowheadFactorization)
        objective = create_exact_objective(design, self.family, self.prior, uses_schur)
        evaluation = evaluate_start(objective, convert_coordinates(point, design, objective.design))
        if not (evaluation.is_finite and evaluation.details.hessian.is_unmodified):
            raise ConvergenceError("This point is not near a mode, so it has no standard errors.")
        preconditioner, centring = evaluation.preconditioner, objective.design.centring
        if centring is design.centring:
            return preconditioner
        directions = centring.to_user_direction(preconditioner.factorization.to_dense().T)
        factor = design.centring.to_working_direction(directions).T
        return replace(preconditioner, factorization=DenseFactorization(factor))

    @property
    def coef_factorization(self) -> Factorization:
        """Of the coefficients' Hessian, with the auxiliary parameters held fixed."""
        return self.preconditioner.factorization.scale_factor(self.preconditioner.scale)

    @cached_property
    def split_covariance_factor(self) -> tuple[Array, Array | float]:
        return self.preconditioner.split_factor()

    @property
    def joint_covariance_factor(self) -> Array:
        """A dense factor of the inverse Hessian, with a row for each entry of ``point``."""
        check_factorization_size(
            self.design.coef_count, "Group the rare levels of the largest factor."
        )
        return self.preconditioner.to_dense()

    @property
    def covariance_factor(self) -> Array:
        return self.joint_covariance_factor[self.layout.all_coef]

    @cached_property
    def whitened_prior_hessian(self) -> Array:
        """The prior's Hessian in the basis ``covariance_factor``, over ``prior_hessian_scale``."""
        factor = self.covariance_factor
        return factor.T @ self.create_density().prior_loss.compute_hessian(self.coef) @ factor

    @property
    def prior_hessian_scale(self) -> float:
        has_sigma_units = self.is_profiled and not self.prior.is_mode_independent_of_sigma
        return (self.sigma or 0.0) ** 2 if has_sigma_units else 1.0

    @cached_property
    def residual_df(self) -> float:
        """N less the effective number of coefficients."""
        if self.reduced is not None:
            return self.reduced.estimate.residual_df
        if self.known_residual_df is not None:
            return self.known_residual_df
        design, prior, precision = self.design, self.prior, self.prior.gaussian.precision
        if prior.nonsmooth is not None:
            edf = self._compute_nonsmooth_edf() if self.known_edf is None else self.known_edf
            return max(
                design.free_nobs - float(round(edf, 2) if prior.is_only_nonsmooth else edf), 0.0
            )
        df = design.free_nobs - design.coef_count
        if prior.is_unpenalised or prior.is_bias_reducing:
            return df + len(prior.dropped_indices)
        if prior.non_gaussian_terms or precision[: design.slopes.start].any():
            shrinkage = np.trace(self.whitened_prior_hessian)
        else:
            dense, diagonal = self.split_covariance_factor
            shrinkage = precision @ (sum_row_squares(dense[self.layout.all_coef]) + diagonal)
        return max(df + self.prior_hessian_scale * float(shrinkage), 1e-300)

    def _compute_nonsmooth_edf(self) -> float:
        solver = WorkingSetSolver(self.get_verified_design(), uses_all_columns=False)
        return solver.compute_edf(self.family, fix_sigma(self.prior, self.auxiliary), self.point)

    @property
    def penalty_count(self) -> float:
        return get_penalty_count(self.family, self.design)

    @property
    def parameter_count(self) -> float:
        """The effective coefficients, and the estimated auxiliary parameters and variances."""
        auxiliary_count = len(self.auxiliary) - bool(self.prior.known_sigma)
        variance_count = self.groups.prior.hyperparameter_count if self.groups else 0
        return self.design.nobs - self.residual_df + auxiliary_count + variance_count

    @property
    def working_weights(self) -> Array:
        likelihood, coef = self.likelihood, self.coef
        return self.design.collect_rows(
            lambda block: likelihood.compute_block_derivatives(block, coef).working_weights
        )

    def get_verified_design(self) -> Design:
        """Return the design for another pass. Large data is not copied, so it may have changed."""
        X = self.design.X
        if X is None or not (is_small(X) or self.design.is_on_device):  # JAX's are immutable
            self.check_loss_unchanged()
        return self.design

    def get_verified_rows(self, purpose: str, *remedy: str) -> Rows:
        """Return the rows in memory. Dask data is rejected before it is read for the check."""
        rows = self.design.get_rows_in_memory(purpose, *remedy)
        self.get_verified_design()
        return rows

    def check_not_absorbed(self, operation: str) -> None:
        if self.fixed_effects:
            raise DataError(
                f"{operation} needs the fixed effects as coefficients. Write them as C(firm), with "
                "no bar."
            )

    def check_loss_unchanged(self) -> None:
        design = self.design
        design.check_has_rows("This")
        loss = create_data_loss(design, self.family).compute_reported_loss(self.point)
        if self.is_profiled:
            row_scale = design.column_statistics.target_sd**2
        else:
            row_scale = abs(design.response.mean * design.totals.typical_eta)
        tolerance = 1e-9 * abs(self.loss) + 1e-12 * design.weight_sum * row_scale + 1e-9
        if not abs(loss - self.loss) <= tolerance:
            raise create_modified_data_error()


def create_modified_data_error() -> DataError:
    return DataError(
        "The data has been changed in place since the fit, which refers to large data and does "
        "not copy it. Fit again, or fit a copy that you leave alone."
    )


def convert_coordinates(point: Array, source: Design, target: Design) -> Array:
    """Return the same point in the working coordinates of ``target``."""
    result, old, new = point.copy(), source.centring, target.centring
    if old.has_intercept:
        slopes = point[1 : source.coef_count]
        result[0] += old.response_level - new.response_level + (new.centre - old.centre) @ slopes
    return result
