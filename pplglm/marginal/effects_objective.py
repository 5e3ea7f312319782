"""The mode of the spherical effects given the parameters: a ridge regression with a unit prior."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.design.predictors import apply_row_matrices, make_diagonal_positive
from pplglm.design.rows import Rows
from pplglm.families.family import RowDerivatives
from pplglm.families.likelihood import Likelihood
from pplglm.linalg.block_arrowhead import BlockArrowheadFactorization
from pplglm.linalg.cholesky import EPS
from pplglm.marginal.group_matrix import SphericalEffectsMatrix
from pplglm.marginal.schur_refinement import refine_factorization
from pplglm.priors.random_effects import RandomEffectsPrior
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner


class EffectsDetails(NamedTuple):
    eta: Array
    derivatives: RowDerivatives
    factorization: BlockArrowheadFactorization


@dataclass(frozen=True)
class EffectsObjective(Objective[EffectsDetails]):
    likelihood: Likelihood
    rows: Rows
    prior: RandomEffectsPrior
    hyperparameters: Array
    Z: SphericalEffectsMatrix
    fixed_eta: Array
    """Each row's linear predictor without these effects."""
    has_constant_hessian: bool

    @property
    def max_steps(self) -> int:
        return 200

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[EffectsDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[EffectsDetails]:
        eta = self.fixed_eta + self.Z.multiply_vector(point)
        derivatives = self.likelihood.compute_flat_derivatives(self.rows, eta)
        prior_loss, prior_gradient = self.prior.compute_loss_and_gradient(
            point, self.hyperparameters
        )
        loss, weights = derivatives.loss.sum() + prior_loss, derivatives.working_weights
        gradient = self.Z.multiply_transpose(derivatives.gradient) + prior_gradient
        if not math.isfinite(loss + gradient.sum() + weights.sum()):
            return self.create_nonfinite(point)
        if previous and self.has_constant_hessian:
            factorization, is_current = previous.details.factorization, True
        elif exact := self._factorize_hessian(weights):
            factorization, is_current = exact, True
        elif convex := self._factorize_hessian(make_diagonal_positive(weights)):
            factorization, is_current = convex, False
        else:
            return self.create_nonfinite(point)
        eta_norm = math.sqrt(abs(apply_row_matrices(weights, eta) @ eta)) + math.sqrt(len(eta))
        return Evaluation(
            point,
            loss,
            gradient,
            Preconditioner(factorization),
            float(np.linalg.norm(factorization.multiply_factor_transpose(gradient))),
            EffectsDetails(eta, derivatives, factorization),
            is_hessian_current=is_current,
            rounding_error=8 * EPS * eta_norm,
        )

    def _factorize_hessian(self, weights: Array) -> BlockArrowheadFactorization | None:
        """Return ``None`` if the Hessian is not positive definite. The prior adds the identity."""
        with suppress(np.linalg.LinAlgError):
            factorization = BlockArrowheadFactorization(
                self.Z.pattern, self.Z.compute_gram(weights)
            )
            refine_factorization(factorization, self.Z, weights)
            return factorization
        return None
