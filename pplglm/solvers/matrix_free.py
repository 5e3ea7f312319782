"""Proximal Newton's method from products with a sparse X alone.

With thousands of nonzero coefficients, one factorization costs as much as hundreds of passes.
Proximal gradient descent minimises each quadratic model instead. That decides which coefficients
reach a kink or a bound, and gives the direction in which the SVI step moves the others.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.predictors import apply_row_matrices
from pplglm.design.threads import map_reduce
from pplglm.linalg.factorization import DenseFactorization
from pplglm.linalg.proximal_gradient import Quadratics
from pplglm.priors.term import NO_HYPERPARAMETERS
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.proximal import NonsmoothObjective

_RESIDUAL_RATIO, _MAX_RESIDUAL_RATIO = 0.02, 0.1
"""Of a model's KKT residuals after and before its descent: the goal, and the most that can prove
convergence."""

_RESIDUAL_MARGIN = 30
"""The descent can miss a weak direction, so the KKT residuals must be this far below ``tol``."""

_MAX_ITERATIONS = 300


@dataclass(frozen=True)
class MatrixFreeObjective(NonsmoothObjective[None]):
    """The prior's smooth part must be Gaussian. Its evaluations have no details."""

    @property
    def max_steps(self) -> int:
        return 20

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[None] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[None]:
        smooth, nonsmooth, layout = self.smooth, self.nonsmooth, self.smooth.layout
        joint = smooth.compute_derivatives(point)
        coef, data, gradient = point[layout.all_coef], joint.data, joint.gradient
        loss = joint.loss + nonsmooth.compute_loss(coef, NO_HYPERPARAMETERS)
        if not (math.isfinite(loss + gradient.sum()) and data.hessian_scale > 0):
            return self.create_nonfinite(point)
        coef_gradient = gradient[layout.all_coef]
        model = self._create_quadratic(point, coef_gradient, data.hessian_scale)
        column_norms = np.sqrt(model.diagonal.ravel())
        error = smooth.data.estimate_rounding_error(
            coef, data, column_norms / data.hessian_scale**0.5, 1.0
        )

        def compute_residual_norm(coef: Array, gradient: Array) -> float:
            residuals = nonsmooth.compute_min_subgradient(coef, gradient) / column_norms
            return max(math.sqrt(residuals @ residuals), error)

        residual_norm = compute_residual_norm(coef, coef_gradient)
        tol = max(_RESIDUAL_RATIO * residual_norm, error)
        minimum = nonsmooth.approximate_minimum(model, tol, _MAX_ITERATIONS)
        is_active, step = nonsmooth.is_at_constraint(minimum), minimum - coef
        direction = step * ~is_active
        gradient_change, free_change = map(model.multiply_hessian, (step, direction))
        face = nonsmooth.create_face(minimum, coef_gradient, is_active)
        final_norm = compute_residual_norm(minimum, coef_gradient + gradient_change)

        excess_norm = residual_norm - error
        # Only a model that was minimised can prove convergence.
        is_solved = final_norm <= max(_MAX_RESIDUAL_RATIO * residual_norm, 10 * error)

        free_gradient = coef_gradient + face.l1_gradient + gradient_change - free_change
        coef_gradient[:] = np.where(is_active, -gradient_change, free_gradient)
        factor = direction / math.sqrt(direction @ free_change or math.inf)
        preconditioner, decrement = self.add_auxiliary_block(
            Preconditioner(DenseFactorization(factor[:, None])),
            max(math.sqrt(abs(step @ gradient_change)), min(_RESIDUAL_MARGIN * excess_norm, 1)),
            joint,
            point,
            gradient,
            error,
        )
        return Evaluation(
            point,
            loss,
            gradient,
            preconditioner,
            decrement,
            None,
            is_hessian_current=is_solved,
            rounding_error=error,
            step_bounds=(face.low, face.high),
        )

    def _create_quadratic(self, point: Array, gradient: Array, hessian_scale: float) -> Quadratics:
        smooth = self.smooth
        design, precision = smooth.design, smooth.prior.gaussian.precision
        compute_weights = smooth.data.create_weight_function(
            point, is_convex=not smooth.family.class_type
        )
        weighted_blocks = design.reduce(lambda b: [(b, hessian_scale * compute_weights(b))])

        def multiply_block(vector: Array, weighted_block: tuple[RowBlock, Array]) -> Array:
            block, weights = weighted_block
            eta = block.multiply_vector(vector)
            return block.multiply_transpose(
                apply_row_matrices(weights, eta.ravel()).reshape(eta.shape)
            )

        def multiply_hessian(vectors: Array) -> Array:
            product = map_reduce(partial(multiply_block, vectors.ravel()), weighted_blocks)
            return product + precision * vectors

        diagonal = map_reduce(lambda pair: pair[0].compute_gram_diagonal(pair[1]), weighted_blocks)
        first_row = multiply_hessian(np.eye(1, design.coef_count)[None])
        vectors = diagonal + precision + 1e-290, point[smooth.layout.all_coef], gradient
        return Quadratics(multiply_hessian, first_row, *(vector[None, None] for vector in vectors))
