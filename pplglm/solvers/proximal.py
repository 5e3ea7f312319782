"""The objective of a regression with a nonsmooth prior: proximal Newton's method.

The prior's proximal step decides which coefficients reach a kink or a bound. The SVI step moves
the others.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.submatrices import SubmatrixFactorization, SubmatrixFactorizer
from pplglm.objectives.block_sums import DataDerivatives, compute_dense_gram
from pplglm.objectives.joint_density import JointDensity, JointDerivatives
from pplglm.priors.nonsmooth import NonsmoothPrior
from pplglm.priors.prior import Prior
from pplglm.priors.term import NO_HYPERPARAMETERS
from pplglm.solvers.auxiliary import AuxiliaryDerivatives, AuxiliaryParameters
from pplglm.solvers.hessians import DenseHessian
from pplglm.solvers.objective import Evaluation, Objective
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.quasi_newton import compute_bfgs_update

_DAMPING = 1e-11
"""A fraction of the Hessian's diagonal. It makes duplicate columns factorizable; no mode moves."""

_NEGLIGIBLE_PIVOT_FRACTION = 1e-8

_STALE_DECREMENT_RATIO = 0.1
"""A Hessian that shrinks the decrement by less than this is recomputed."""


class ProximalDetails(NamedTuple):
    data: DataDerivatives
    gram: Array
    """The data's Hessian over its ``hessian_scale``: from a pass, and any BFGS updates since."""
    hessian: SubmatrixFactorizer
    factorization: SubmatrixFactorization
    """Of the free coefficients' Hessian."""
    decrement_ratio: float
    """Over the last step."""

    def compute_edf(self) -> float:
        """Count the free coefficients, less what a prior or duplicate columns determine."""
        diagonal = self.hessian.matrix.diagonal() - self.data.hessian_scale * self.gram.diagonal()
        pivots = self.factorization.lower.diagonal() ** 2
        if (abs(diagonal[self.factorization.mask]) < _NEGLIGIBLE_PIVOT_FRACTION * pivots).all():
            return len(pivots)
        return len(pivots) - diagonal @ self.factorization.compute_variances()


@dataclass(frozen=True)
class NonsmoothObjective[Details](Objective[Details]):
    smooth: JointDensity
    nonsmooth: NonsmoothPrior
    auxiliary: AuxiliaryParameters

    @classmethod
    def from_density(cls, density: JointDensity) -> Self:
        prior = density.prior
        assert prior.nonsmooth is not None
        auxiliary = AuxiliaryParameters.from_prior(density.design, density.family, prior)
        return cls(
            JointDensity(density.data, replace(prior, nonsmooth=None)), prior.nonsmooth, auxiliary
        )

    def add_auxiliary_block(
        self,
        preconditioner: Preconditioner,
        decrement: float,
        joint: JointDerivatives,
        point: Array,
        gradient: Array,
        rounding_error: float,
    ) -> tuple[Preconditioner, float]:
        """Extend the coefficients' ``preconditioner`` and ``decrement`` to the whole point."""
        auxiliary, free_count = self.smooth.layout.auxiliary, preconditioner.shape[1]
        if not self.smooth.layout.auxiliary_count:
            return preconditioner, decrement
        derivatives = AuxiliaryDerivatives(
            point[auxiliary], gradient[auxiliary], joint.auxiliary_hessian, joint.data.cross_hessian
        )
        limit = max(1, rounding_error) if self.smooth.data.is_quadratic else math.inf
        preconditioner, _ = self.auxiliary.extend_preconditioner(
            preconditioner, gradient, derivatives, limit
        )
        z = preconditioner.multiply_factor_transpose(gradient)
        return preconditioner, math.hypot(decrement, *z[free_count:])


@dataclass(frozen=True)
class ProximalObjective(NonsmoothObjective[ProximalDetails]):
    @property
    def max_steps(self) -> int:
        return 1000

    def evaluate_point(
        self,
        point: Array,
        previous: Evaluation[ProximalDetails] | None = None,
        update_hessian: bool = True,
    ) -> Evaluation[ProximalDetails]:
        """``previous`` may be of the same point under another prior."""
        smooth, layout = self.smooth, self.smooth.layout
        coef, auxiliary = layout.split_point(point)
        prior = smooth.prior_loss.compute_derivatives(coef, auxiliary)
        data, gram = self._differentiate_data(point, previous)
        loss = data.loss + prior.loss + self.nonsmooth.compute_loss(coef, NO_HYPERPARAMETERS)
        gradient = data.gradient + prior.gradient
        if not (math.isfinite(loss + gradient.sum() + gram.trace()) and data.hessian_scale > 0):
            return self.create_nonfinite(point)
        coef_gradient = gradient[layout.all_coef]
        error = smooth.data.estimate_rounding_error(coef, data, np.sqrt(gram.diagonal()), 1.0)
        max_rank = len(coef) if smooth.prior.gaussian.precision.any() else smooth.design.row_count
        for is_convex in (False, True):  # negative curvature is kept, if that leaves a minimum
            hessian = self._create_hessian(coef, data, gram, is_convex)
            if previous and np.array_equal(hessian.matrix, previous.details.hessian.matrix):
                hessian = previous.details.hessian
            with suppress(np.linalg.LinAlgError):
                model_gradient, model_hessian = self._profile_location(coef_gradient, hessian, data)
                result = self.nonsmooth.take_proximal_step(
                    coef, model_gradient, model_hessian, error, max_rank
                )
                factorization = hessian.factorize_submatrix(result.face.low < result.face.high)
                break
        else:
            return self.create_nonfinite(point)

        # With the constrained coefficients at their kinks and bounds, the rest is smooth.
        (low, high, l1_gradient), step = result.face, result.coef - coef
        free_gradient = coef_gradient + l1_gradient + hessian.matrix @ (step * (low == high))
        gradient_change = model_hessian.matrix @ step
        if model_hessian is not hessian:
            gradient[layout.auxiliary] += (step * (low == high)) @ data.cross_hessian
        coef_gradient[:] = np.where(low < high, free_gradient, -gradient_change)
        preconditioner, decrement = self.add_auxiliary_block(
            Preconditioner(factorization),
            math.sqrt(abs(step @ gradient_change)),
            JointDerivatives(data, prior),
            point,
            gradient,
            error,
        )
        ratio = 0.0
        if previous and previous.point is not point:
            ratio = decrement / previous.newton_decrement
        details = ProximalDetails(data, gram, hessian, factorization, ratio)
        return Evaluation(
            point,
            loss,
            gradient,
            preconditioner,
            decrement,
            details,
            rounding_error=error,
            step_bounds=(low, high),
        )

    def _profile_location(
        self, gradient: Array, hessian: SubmatrixFactorizer, data: DataDerivatives
    ) -> tuple[Array, SubmatrixFactorizer]:
        """Let an ordinal's first cutpoint follow the slopes. It is their intercept, uncentred."""
        if not (self.smooth.family.class_type and self.smooth.layout.auxiliary_count):
            return gradient, hessian
        cross = data.cross_hessian[:, 0]
        means = cross / data.auxiliary_hessian[0, 0]
        profiled = SubmatrixFactorizer(hessian.matrix - np.outer(cross, means))
        return gradient - means * data.gradient[len(gradient)], profiled

    def _differentiate_data(
        self, point: Array, previous: Evaluation[ProximalDetails] | None
    ) -> tuple[DataDerivatives, Array]:
        """Return the derivatives, and a Gram matrix that is reused or updated where that pays."""
        data = self.smooth.data
        if previous and previous.point is point:
            return previous.details.data, previous.details.gram
        if previous and data.is_quadratic:
            return data.compute_derivatives(point), previous.details.gram
        is_stale = previous and previous.details.decrement_ratio > _STALE_DECREMENT_RATIO
        if not previous or is_stale or data.layout.auxiliary_count or DenseHessian(data).cost < 1:
            derivatives = data.compute_derivatives(point, compute_dense_gram)
            return derivatives, derivatives.dense_gram
        derivatives, gram = data.compute_derivatives(point), previous.details.gram
        step, change = point - previous.point, derivatives.gradient - previous.details.data.gradient
        modelled_change = gram @ step
        if min(step @ change, step @ modelled_change) > (1e4 * previous.rounding_error) ** 2:
            gram = gram + compute_bfgs_update(step, change, modelled_change)
        return derivatives, gram

    def _create_hessian(
        self, coef: Array, data: DataDerivatives, gram: Array, is_convex: bool
    ) -> SubmatrixFactorizer:
        matrix = data.hessian_scale * gram
        diagonal = np.einsum("ii->i", matrix)
        diagonal += _DAMPING * diagonal + 1e-290
        if not self.smooth.prior.is_flat:
            matrix += self.smooth.prior_loss.compute_hessian(coef, is_convex)
        if data.concave_gram.ndim:
            matrix += data.dense_concave_gram * (1 if is_convex else -1)
        return SubmatrixFactorizer(matrix)


def fix_sigma(prior: Prior, auxiliary: Array) -> Prior:
    """If the prior scales with sigma, the best coefficients are the same for any value of it."""
    if not prior.is_sigma_scaled:
        return prior
    return replace(prior.fix_scale(sigma := math.exp(auxiliary.item())), sigma=sigma)
