"""How a posterior departs from the normal at its mode: by other modes, and by a shifted mean."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np

from pplglm.core.runtime import enable_double_precision
from pplglm.core.types import Array
from pplglm.linalg.factorization import DiagonalFactorization
from pplglm.objectives.laplace_marginal import LaplaceMarginal
from pplglm.sampling.target import Target
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.multistart import MultiStart
from pplglm.solvers.quasi_newton import QuasiNewtonObjective
from pplglm.solvers.solver import SolverResult, StoppingRule

_WHITENED_RADII = np.geomspace(3, 3000, 7)
"""The distances of starts from the mode, in standard deviations."""

_PARAMETER_RADII = np.geomspace(1, 100, 5)
"""The distances of further starts from zero, in the parameters' units."""

_STOPPING = StoppingRule(200, 1e-3)
"""In whitened coordinates, a descent that makes progress needs far fewer steps."""

_MIN_RELATIVE_MASS = 0.01
"""A mode with a smaller fraction of the first one's mass moves no 95% interval much."""

_MAX_SEARCHED_SIZE, _RANDOM_DIRECTION_COUNT = 200, 64
"""With more parameters there is no search, and random directions replace the axes."""

_DIFFERENCE_STEP = 0.05
"""In standard deviations: well above rounding error, and well below any change of curvature."""


class PosteriorDiagnostics:
    """Points are in the target's whitened coordinates. Nothing here depends on a seed."""

    def __init__(self, target: Target, known_modes: Sequence[Array] = ()) -> None:
        """``known_modes`` are unconstrained points."""
        self.target, self.known_modes = target, np.reshape(known_modes, (-1, len(target.centre)))
        with enable_double_precision():
            potential = target.create_potential()
        self._differentiate: Callable[..., tuple[Array, Array]] = partial(
            jax.jit(jax.value_and_grad(potential.func, argnums=-1)), *potential.args
        )

    @cached_property
    def mean_shift(self) -> Array:
        """The mean less the centre, to first order: Newton's step on the expected gradient."""
        zero, directions = np.zeros(self.target.size), np.eye(self.target.size)
        if len(zero) > _MAX_SEARCHED_SIZE:  # on average they have the same curvature as the axes
            signs = np.random.default_rng(0).choice([-1, 1], (_RANDOM_DIRECTION_COUNT, len(zero)))
            directions = signs / np.sqrt(_RANDOM_DIRECTION_COUNT)
        gradient = self._compute_loss_and_gradient(zero)[1]
        above, below = self._compute_nearby_gradients(zero, directions)
        return -gradient - (above + below - 2 * gradient).sum(axis=0) / (2 * _DIFFERENCE_STEP**2)

    @cached_property
    @np.errstate(all="ignore")  # distant starts overflow
    def modes(self) -> Array | None:
        """Those that descent finds from dispersed starts, or ``None`` if it finds only one."""
        if not len(starts := self._create_starts()):
            return None
        first = self._find_stationary_point(np.zeros(self.target.size))
        min_log_mass = self._compute_log_mass(first.point) + math.log(_MIN_RELATIVE_MASS)

        def find_mode(start: Array) -> SolverResult | None:
            result = self._find_stationary_point(start)
            is_relevant = (
                search.is_new(result) and self._compute_log_mass(result.point) > min_log_mass
            )
            return result if is_relevant else None

        search: MultiStart = MultiStart(find_mode, self._are_distinct)
        search.add_mode(first)
        search.try_starts(starts)
        return np.array([mode.point for mode in search.modes]) if len(search.modes) > 1 else None

    def _create_starts(self) -> Array:
        target, rng = self.target, np.random.default_rng(0)
        distant = rng.normal(size=(len(_WHITENED_RADII), target.size))
        distant *= (_WHITENED_RADII / np.linalg.norm(distant, axis=1))[:, None]
        points = rng.normal(size=(len(_PARAMETER_RADII), target.size)) * _PARAMETER_RADII[:, None]
        if target.size > _MAX_SEARCHED_SIZE:
            distant, points = distant[:0], points[:0]
            if not len(self.known_modes):
                return points
        is_free = target.covariance_factor.any(axis=1)
        # A sign symmetry puts a second mode at the first one's reflection.
        points = np.vstack([points, -points, -target.centre[is_free], self.known_modes[:, is_free]])
        offsets = points - target.centre[is_free]
        whitened = np.linalg.solve(target.covariance_factor[is_free], offsets.T).T
        return np.vstack([distant, -distant, whitened])

    def _find_stationary_point(self, start: Array) -> SolverResult:
        """It need not converge, since ``_compute_log_mass`` checks the last point."""
        gradient_norm = np.linalg.norm(self._compute_loss_and_gradient(start)[1])
        # The first step is at most as long as the way back to the centre.
        scale = np.fmin(np.sqrt((np.linalg.norm(start) + 1) / gradient_norm), 1.0)
        objective = QuasiNewtonObjective(
            self._compute_loss_and_gradient, np.full(len(start), scale)
        )
        result = minimize_objective(objective, objective.evaluate_point(start), _STOPPING)
        return replace(result, status="success")

    def _are_distinct(self, new: SolverResult, known: SolverResult) -> bool:
        """Whether a barrier lies between them."""
        if not np.linalg.norm(new.point - known.point) > 1:
            return False
        densities = self.target.compute_log_density(np.linspace(new.point, known.point, 20))
        return densities.min() < min(densities[0], densities[-1]) - 0.1

    def _compute_log_mass(self, z: Array) -> float:
        """Return Laplace's estimate; minus infinity if ``z`` is not near a mode."""
        loss, gradient = self._compute_loss_and_gradient(z)
        above, below = self._compute_nearby_gradients(z, np.eye(len(z)))
        hessian = np.nan_to_num((above - below) / (2 * _DIFFERENCE_STEP), posinf=0, neginf=0)
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        if not (values.min() > 0 and ((gradient @ vectors) ** 2 / values).sum() < 1):
            return -math.inf
        return -LaplaceMarginal(loss, DiagonalFactorization(values)).loss

    def _compute_loss_and_gradient(self, z: Array) -> tuple[float, Array]:
        with enable_double_precision():
            loss, gradient = map(np.array, self._differentiate(z))
        return (float(loss), gradient) if np.isfinite(loss) else (np.inf, np.full(len(z), np.nan))

    def _compute_nearby_gradients(self, z: Array, directions: Array) -> Array:
        """Return the gradients a step along each direction, and then a step against each."""
        points = z + _DIFFERENCE_STEP * np.array([directions, -directions])
        return np.array([[self._compute_loss_and_gradient(p)[1] for p in side] for side in points])
