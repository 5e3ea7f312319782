"""A linear lasso at every lam at once, for one design or for several folds.

The loss is quadratic, so its derivatives at one point define it. Proximal gradient descent comes
near each mode with no factorization; an SVI step then moves the nonzero coefficients, and the R
factor bounds the distance that remains.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pplglm.core.types import Array
from pplglm.linalg.proximal_gradient import Quadratics, minimize_penalised
from pplglm.objectives.joint_density import JointDensity
from pplglm.objectives.r_factor import RFactorLoss
from pplglm.priors.nonsmooth import KKT_TOLERANCE, apply_soft_threshold
from pplglm.solvers.svi import take_gradient_step

_MIN_PIVOT = 1e-8
"""Of a column's sum of squares. With less left by the earlier columns, the mode is not unique."""

_TOLERANCE_RATIO = 30
"""The descent's criterion ignores the columns' correlations, so it is this much stricter."""

_MAX_ITERATIONS = 500
"""Enough for a condition number of about 500. Beyond that, factorizations cost less."""


class PathProblem(NamedTuple):
    density: JointDensity
    """At a lam of 1, and with sigma fixed."""
    start: Array


class PathEstimates(NamedTuple):
    """The first axis of each array indexes lam."""

    points: Array
    distances: Array
    """An upper bound on each point's distance from its mode, in standard errors."""
    kkt_violations: Array
    """Each point's largest, as a fraction of that coefficient's L1 weight."""


def can_batch_path(density: JointDensity) -> bool:
    data = density.data
    if not (isinstance(data, RFactorLoss) and data.is_profiled):
        return False
    pivots = data.row_multiplicity * data.X.diagonal() ** 2
    return bool((pivots > _MIN_PIVOT * data.gram.diagonal() + 1e-280).all())


@np.errstate(all="ignore")  # the caller solves again where a distance is not finite
def solve_quadratic_paths(
    problems: Sequence[PathProblem], lams: Array, tol: float
) -> list[PathEstimates]:
    """Each density must pass ``can_batch_path``, and have the same number of coefficients."""
    models = [_QuadraticModel(*problem) for problem in problems]
    hessians = [model.data.gram for model in models]
    quadratics = Quadratics.from_hessians(
        np.array(hessians) if len(hessians) > 1 else hessians[0][None],
        np.array([[model.start] for model in models]),
        np.array([[model.gradient] for model in models]),
    )
    l1_weights = lams[:, None] * np.array([[model.l1_weight] for model in models])
    precisions = lams[:, None] * np.array([[model.precision] for model in models])
    l1_weights *= 1 + KKT_TOLERANCE  # so that the largest lam of a grid frees no slope
    has_ridge = precisions.any()

    def apply_proximal_map(points: Array, step_sizes: Array, indices: Array) -> Array:
        points = apply_soft_threshold(points, step_sizes * l1_weights.take(indices, 1))
        return points / (1 + step_sizes * precisions.take(indices, 1)) if has_ridge else points

    has_intercept = models[0].data.design.centring.has_intercept
    unit = min(model.sigma for model in models)
    coefs = minimize_penalised(
        quadratics,
        apply_proximal_map,
        len(lams),
        has_intercept,
        unit * tol / _TOLERANCE_RATIO,
        _MAX_ITERATIONS,
    )
    return [model.finish_path(coef, lams) for model, coef in zip(models, coefs)]


class _QuadraticModel:
    """A density's loss times sigma squared, so that its Hessian is the Gram matrix."""

    def __init__(self, density: JointDensity, start: Array) -> None:
        assert isinstance(density.data, RFactorLoss) and density.prior.nonsmooth is not None
        self.data, self.layout = density.data, density.layout
        self.nonsmooth = density.prior.nonsmooth
        self.start, self.auxiliary = self.layout.split_point(start)
        derivatives = self.data.compute_derivatives(start)
        scale = derivatives.hessian_scale
        self.sigma = scale**-0.5
        self.gradient = derivatives.gradient[self.layout.all_coef] / scale
        self.l1_weight = self.nonsmooth.l1_weight / scale
        self.precision = density.prior.gaussian.precision / scale

    def finish_path(self, coefs: Array, lams: Array) -> PathEstimates:
        """Take an SVI step from each of ``coefs``, and bound the distances from the modes."""
        curvatures = self.data.gram.diagonal() + lams[:, None] * self.precision
        # The trace bounds the eigenvalues, so this step cannot increase the loss.
        factors = (coefs != 0) * (curvatures * len(self.start)) ** -0.5
        z = factors * self._compute_subgradients(coefs, lams)
        steps = factors * take_gradient_step(0.0, z.ravel(), 1.0).reshape(z.shape)
        coefs = np.where((coefs + steps) * coefs > 0, coefs + steps, coefs)

        # The loss is strongly convex, so any subgradient's Newton decrement bounds the distance.
        subgradients = self._compute_subgradients(coefs, lams)
        padded = np.pad(subgradients, ((0, 0), (0, 1)))  # R has a last column for y
        whitened = lapack.dtrtrs(self.data.r_factor, padded.T, trans=1)[0][:-1]
        distances = np.linalg.norm(whitened, axis=0) / self.data.row_multiplicity**0.5
        violations = (abs(subgradients) / self.l1_weight)[:, self.l1_weight > 0].max(axis=1) / lams
        points = np.hstack([coefs, np.tile(self.auxiliary, (len(lams), 1))])
        return PathEstimates(points, distances / self.sigma, violations)

    def _compute_subgradients(self, coefs: Array, lams: Array) -> Array:
        """Return the smallest one at each point. It is zero where the KKT conditions hold."""
        gradients = (coefs - self.start) @ self.data.gram + self.gradient
        gradients += lams[:, None] * self.precision * coefs
        prior = self.nonsmooth._replace(l1_weight=lams[:, None] * self.l1_weight)
        return prior.compute_min_subgradient(coefs, gradients)
