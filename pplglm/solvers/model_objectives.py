"""A user's model as an objective with its exact Hessian, and the scales that L-BFGS starts from."""

import math
from dataclasses import dataclass

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.linalg.factorization import DenseFactorization
from pplglm.objectives.user_model.model import UserModel
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner

_PROBE_COUNT, _MAX_ROUNDS = 3, 8

_MAX_CURVATURE_RATIO = 10
"""A parameter whose curvature is further from the median is given a scale of its own."""


@dataclass(frozen=True)
class ModelObjective(Objective[None]):
    model: UserModel

    def evaluate_point(
        self, point: Array, previous: Evaluation[None] | None = None, update_hessian: bool = True
    ) -> Evaluation[None]:
        loss, gradient = self.model.compute_loss_and_gradient(point)
        if not math.isfinite(loss + gradient.sum()):
            return self.create_nonfinite(point)
        hessian = self.model.multiply_hessian(point, np.eye(len(point)))
        if not math.isfinite(hessian.sum()):
            return self.create_nonfinite(point)
        (factor, max_vif), is_definite = compute_inverse_factor(hessian), True
        if max_vif > 1e7:
            factor, is_definite = self._factorize_spectrum(point, hessian)
        preconditioner = Preconditioner(DenseFactorization(factor))
        decrement = float(np.linalg.norm(gradient @ factor))
        return Evaluation(
            point, float(loss), gradient, preconditioner, decrement, None, is_definite
        )

    def _factorize_spectrum(self, point: Array, hessian: Array) -> tuple[Array, bool]:
        """Take the absolute eigenvalues, and return whether they were all positive."""
        diagonal = np.abs(hessian.diagonal())
        scale = np.where(diagonal > 1e-200, diagonal, 1.0) ** -0.5
        values, vectors = np.linalg.eigh(hessian * np.outer(scale, scale))
        factor = scale[:, None] * vectors / np.sqrt(np.abs(values).clip(1e-14))
        if np.abs(values).min() < 1e-8:  # differentiate again in that basis, for more digits
            whitened = np.nan_to_num(self.model.multiply_hessian(point, factor.T) @ factor)
            values, vectors = np.linalg.eigh(whitened)
            factor = (
                factor @ vectors / np.sqrt(np.where(np.abs(values) > 1e-9, np.abs(values), 1e8))
            )
        return factor, bool(values.min() > 1e-9)


def estimate_scales(model: UserModel, point: Array) -> Array:
    """Return about each standard error, from the gradient's changes in random directions."""
    rng, scales = np.random.default_rng(0), np.ones(len(point))
    point = point + 1e-30 * rng.normal(size=len(point))  # NumPyro has some wrong gradients at zero
    gradient = model.compute_loss_and_gradient(point)[1]
    for _ in range(_MAX_ROUNDS):
        steps = 1e-6 * scales * rng.normal(size=(_PROBE_COUNT, len(point)))
        changes = [model.compute_loss_and_gradient(point + step)[1] - gradient for step in steps]
        curvatures = np.sqrt(((np.array(changes) * scales / 1e-6) ** 2).mean(axis=0))
        curvatures = np.nan_to_num(curvatures, posinf=0)
        median = float(np.median(curvatures[curvatures > 0])) if curvatures.any() else 1.0
        ratios = np.where(curvatures > 0, curvatures / median, 1)
        distances = np.abs(np.log(ratios)) / math.log(_MAX_CURVATURE_RATIO)
        scales = scales / np.sqrt(median * np.where(distances > 1, ratios, 1))
        if distances.max() < 2:
            break
    return scales
