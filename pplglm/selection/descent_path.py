"""The ridge path of a family with no closed form, by descent from warm starts."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import count_observations
from pplglm.linalg.factorization import DenseFactorization
from pplglm.objectives.laplace_marginal import LaplaceMarginal
from pplglm.priors.penalty import compute_normal_sd
from pplglm.priors.prior import Prior
from pplglm.selection.continuation import Continuation
from pplglm.selection.ridge_solver import GRID_MARGIN, GRID_SIZE, RidgePathSolver, RidgePoints
from pplglm.solvers.estimate import convert_coordinates
from pplglm.solvers.plan import create_exact_objective
from pplglm.solvers.start import create_default_start, optimize_auxiliary

_SEARCH_TOL, _MAX_GRID_TOL = 1e-3, 0.03
"""A scalar search compares nearby lams, so it needs a smaller tolerance than a grid does."""


class DescentPathSolver(RidgePathSolver):
    """The leave-one-out loss takes one Newton step per row, and the evidence is Laplace's."""

    @cached_property
    def continuation(self) -> Continuation:
        return Continuation()

    def create_grid(self) -> Array:
        """Scale by the typical working weight, and extend downwards, as better fits reduce it."""
        design, family, auxiliary = self.design, self.family, np.empty(0)
        if family.traits.auxiliary_names:
            objective = create_exact_objective(design, family, self._create_prior(1.0))
            null_point = optimize_auxiliary(objective, create_default_start(objective))
            auxiliary = null_point[objective.density.layout.auxiliary]
        grid = super().create_grid() * Likelihood(family, auxiliary).compute_typical_weight(design)
        return np.geomspace(grid[0] / (GRID_MARGIN if len(auxiliary) else 10), grid[-1], GRID_SIZE)

    def solve_path(self, lams: Array) -> RidgePoints:
        tol = _SEARCH_TOL
        if len(lams) > 1:
            # A fit's final Newton step squares its error, but the Hessian precedes that step.
            observation_count = count_observations(self.family, self.design)
            grid_tol = 0.01 * math.sqrt(observation_count) / self.design.coef_count
            tol = max(min(grid_tol, _MAX_GRID_TOL), tol)
        results = {lam: self._solve_lam(lam, tol) for lam in sorted(set(lams), reverse=True)}
        return RidgePoints(*map(np.array, zip(*(results[lam] for lam in lams))))

    def _create_prior(self, lam: float) -> Prior:
        return replace(self.unit_prior.scale_loss(lam), sigma=self.sigma)

    def _solve_lam(self, lam: float, tol: float) -> tuple[Array, float, float, float, float]:
        """Return the fields of ``RidgePoints`` at one ``lam``."""
        prior = self._create_prior(lam)
        objective = create_exact_objective(self.design, self.family, prior)
        result = self.continuation.find_mode(lam, objective, tol)
        design, density = objective.design, objective.density
        coef, auxiliary = density.layout.split_point(result.point)
        preconditioner = result.evaluation.preconditioner
        covariance_factor = preconditioner.to_dense()[density.layout.all_coef]
        conditional = DenseFactorization(covariance_factor[:, : design.coef_count])
        likelihood = Likelihood(self.family, auxiliary)
        summarize = Compilable(_sum_data_and_loo_losses, likelihood, coef, conditional)
        data_loss, loo_loss = design.reduce(summarize, dense=design.centring.predictor_count > 1)
        joint_loss = data_loss + density.prior_loss.compute_derivatives(coef, auxiliary).loss
        joint_loss += float(prior.gaussian.compute_normalizer()) - self.log_constant
        # By convention, the evidence omits a factor sqrt(2 pi) for each auxiliary parameter.
        joint_loss += len(objective.auxiliary.free_indices) * math.log(2 * math.pi) / 2
        return (
            convert_coordinates(coef, design, self.design),
            compute_normal_sd(lam, density.data.observation_count, False),
            design.coef_count - (prior.gaussian.precision @ covariance_factor**2).sum(),
            loo_loss / density.data.observation_count,
            -LaplaceMarginal(joint_loss, preconditioner).loss,
        )


def _sum_data_and_loo_losses(
    likelihood: Likelihood, coef: Array, factorization: DenseFactorization, block: RowBlock
) -> tuple[float, float]:
    """Sum both losses in one pass. ``factorization`` is of the coefficients' Hessian."""
    eta, rows, xp = block.compute_eta(coef), block.rows, block.xp
    derivatives = likelihood.compute_observation_derivatives(rows, eta)
    variances = block.compute_row_variances(factorization)
    if eta.ndim == 1:
        leverage_complement = (1 - variances * derivatives.working_weights).clip(1e-12)
        loo_eta = eta + variances * derivatives.gradient / leverage_complement
    else:
        complement = np.eye(eta.shape[1]) - variances @ derivatives.working_weights
        step = xp.linalg.solve(complement, variances @ derivatives.gradient[..., None])
        loo_eta = eta + step[..., 0]
    loo_losses = likelihood.compute_weighted_derivatives(rows, loo_eta).loss
    losses = derivatives.loss if rows.counts is None else derivatives.loss * rows.counts
    return losses.sum(), xp.nan_to_num(loo_losses, nan=np.inf).sum()
