"""The nonsmooth part of a prior, which is an L1 penalty or bounds, and its proximal step.

The proximal step minimises that part plus a quadratic model of the smooth loss. It uses an
active-set method, as Lawson and Hanson (1974) do for bounds. A coefficient is active if it is at a
constraint: on a bound, or at the location of its L1 penalty.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.errors import ConvergenceError
from pplglm.core.types import Array
from pplglm.linalg.proximal_gradient import Quadratics, minimize_penalised
from pplglm.linalg.submatrices import SubmatrixFactorizer

KKT_TOLERANCE = 1e-10
"""A gradient that exceeds the L1 weight by a smaller fraction equals it, up to rounding error."""

_MIN_RELEASE_COUNT = 8
_FREE_COUNT_PER_RELEASE = 16
"""An iteration releases ``_MIN_RELEASE_COUNT`` coefficients, plus one per this many free ones.

Further ones would mostly become active again.
"""

_MIN_APPROXIMATED_COUNT = 50
"""With fewer violations, the active-set method needs too few factorizations to save any."""

_APPROXIMATION_TOLERANCE, _MAX_APPROXIMATION_ITERATIONS = 0.03, 100
"""The approximation has only to find most of the active set."""

_MAX_APPROXIMATED_RANK_FRACTION = 0.9
"""An approximation that frees more of ``max_rank`` may leave a singular submatrix."""


class Face(NamedTuple):
    """The interval of each coefficient in which the loss is smooth, and the L1 gradient in it."""

    low: Array
    high: Array
    l1_gradient: Array


class ProximalResult(NamedTuple):
    """The result of a proximal step. In ``face``, an active coefficient has ``low == high``."""

    coef: Array
    face: Face


class NonsmoothPrior(NamedTuple):
    """The loss ``l1_weight * abs(coef - loc)``, on ``low <= coef <= high``.

    No coefficient has both an L1 penalty and bounds.
    """

    l1_weight: Array
    loc: Array
    low: Array
    high: Array

    @classmethod
    def create_flat(cls, size: int) -> Self:
        return cls(np.zeros(size), np.zeros(size), np.full(size, -np.inf), np.full(size, np.inf))

    @property
    def is_bounded(self) -> Array:
        return np.isfinite(self.low) | np.isfinite(self.high)

    @property
    def has_prior(self) -> Array:
        return (self.l1_weight > 0) | self.is_bounded

    @property
    def indices(self) -> Array:
        return np.flatnonzero(self.has_prior)

    def compute_loss(self, coef: Array, hyperparameters: Array) -> float:
        return self.l1_weight @ abs(coef - self.loc)

    def is_at_constraint(self, coef: Array) -> Array:
        """Return the mask of the active coefficients."""
        return (self.l1_weight > 0) & (coef == self.loc) | (coef <= self.low) | (coef >= self.high)

    def compute_kkt_violations(self, coef: Array, gradient: Array) -> Array:
        """Return the steepest feasible descent rate of the smooth loss, minus the L1 weight.

        At the mode, no entry is positive.
        """
        upward_rate = np.where(coef < self.high, -gradient, -np.inf)
        downward_rate = np.where(coef > self.low, gradient, -np.inf)
        return np.maximum(upward_rate, downward_rate) - (1 + KKT_TOLERANCE) * self.l1_weight

    def compute_min_subgradient(self, coef: Array, gradient: Array) -> Array:
        """Add this prior's subgradient that leaves the least. At the mode, the result is zero."""
        sides = np.sign(coef - self.loc)
        total = apply_soft_threshold(
            gradient + sides * self.l1_weight, (sides == 0) * self.l1_weight
        )
        return total * np.where(total > 0, coef > self.low, coef < self.high)

    def take_proximal_step(
        self,
        start: Array,
        start_gradient: Array,
        hessian: SubmatrixFactorizer,
        rounding_error: float,
        max_rank: int,
    ) -> ProximalResult:
        """Minimise this prior's loss plus the quadratic model at ``start``.

        ``rounding_error`` is in standard errors. About ``max_rank`` coefficients can be free.
        """
        column_norms = np.sqrt(np.abs(hessian.matrix.diagonal()))

        def evaluate_model(coef: Array) -> tuple[float, Array]:
            """Return the change in loss from ``start``, and the gradient of the quadratic."""
            step = coef - start
            gradient = start_gradient + hessian.matrix @ step
            l1_change = self.l1_weight @ (abs(coef - self.loc) - abs(start - self.loc))
            return step @ (start_gradient + gradient) / 2 + l1_change, gradient

        coef, loss, gradient = start, 0.0, start_gradient
        result: ProximalResult | None = None
        max_iterations = 10 * len(start) + 10
        for iteration in range(max_iterations):
            is_active = self.is_at_constraint(coef)
            violations = self.compute_kkt_violations(coef, gradient) / column_norms
            violations = np.where(is_active, violations, 0)
            candidates = np.flatnonzero(violations > rounding_error)
            if result is not None and not len(candidates):
                return result
            release_count = _choose_release_count(len(coef) - is_active.sum(), max_rank)
            if not iteration and len(candidates) > max(2 * release_count, _MIN_APPROXIMATED_COUNT):
                vectors = start[None, None], start_gradient[None, None]
                quadratic = Quadratics.from_hessians(hessian.matrix[None], *vectors)
                guess = self.approximate_minimum(
                    quadratic, _APPROXIMATION_TOLERANCE, _MAX_APPROXIMATION_ITERATIONS
                )
                guess_loss, guess_gradient = evaluate_model(guess)
                free_count = len(guess) - self.is_at_constraint(guess).sum()
                if guess_loss < 0 and free_count < _MAX_APPROXIMATED_RANK_FRACTION * max_rank:
                    coef, loss, gradient = guess, guess_loss, guess_gradient
                    continue
            is_active[candidates[np.argsort(-violations[candidates])[:release_count]]] = False
            face = self.create_face(coef, gradient, is_active)
            for is_projected in (True, False):
                trial = _minimize_on_face(face, coef, gradient, hessian, is_projected)
                trial_loss, trial_gradient = evaluate_model(trial.coef)
                if trial_loss <= loss:
                    break
            if result is not None and not trial_loss < loss:  # only rounding error remains
                return result
            result, coef, loss, gradient = trial, trial.coef, trial_loss, trial_gradient
        raise ConvergenceError(
            f"The proximal step did not converge in {max_iterations} iterations. Remove nearly "
            "collinear columns."
        )

    def approximate_minimum(self, quadratic: Quadratics, tol: float, max_iterations: int) -> Array:
        """Minimise this prior's loss plus one quadratic, roughly and with no factorization."""

        def apply_proximal_map(points: Array, step_sizes: Array, _: Array) -> Array:
            shrunk = apply_soft_threshold(points - self.loc, step_sizes * self.l1_weight)
            return (self.loc + shrunk).clip(self.low, self.high)

        return minimize_penalised(
            quadratic,
            apply_proximal_map,
            1,
            not self.has_prior[0],
            tol,
            max_iterations,
        )[0, 0]

    def create_face(self, coef: Array, gradient: Array, is_active: Array) -> Face:
        signs = np.sign(np.where(coef == self.loc, -gradient, coef - self.loc))
        signs *= self.l1_weight > 0
        low = np.where(is_active, coef, np.where(signs > 0, self.loc, self.low))
        high = np.where(is_active, coef, np.where(signs < 0, self.loc, self.high))
        return Face(low, high, signs * self.l1_weight)

    def transform_to_bounds(
        self, unconstrained: jax.Array, width: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Map into the bounds by a softplus of scale ``width``. Also return the log Jacobian."""
        value, log_jacobian = unconstrained, jnp.zeros(())
        for bound, sign in ((self.low, 1), (self.high, -1)):
            distance = sign * (unconstrained - jnp.where(jnp.isfinite(bound), bound, 0)) / width
            value += jnp.isfinite(bound) * sign * width * jax.nn.softplus(-distance)
            log_jacobian += jnp.isfinite(bound) @ jax.nn.log_sigmoid(distance)
        return jnp.clip(value, self.low, self.high), log_jacobian


def apply_soft_threshold(values: Array, thresholds: Array) -> Array:
    """Move each value towards zero by its threshold, in place: the L1 penalty's proximal map."""
    values -= np.minimum(np.maximum(values, -thresholds), thresholds)
    return values


def _choose_release_count(free_count: int, max_rank: int) -> int:
    release_count = _MIN_RELEASE_COUNT + free_count // _FREE_COUNT_PER_RELEASE
    return max(min(release_count, max_rank - free_count), 1)


def _minimize_on_face(
    face: Face, coef: Array, gradient: Array, hessian: SubmatrixFactorizer, is_projected: bool
) -> ProximalResult:
    """Repeat Newton steps, and make active the coefficients that a step would move off ``face``.

    With ``is_projected``, all of them become active at once, which may increase the loss. Otherwise
    the step stops at the best of several breakpoints; the first cannot increase it.
    """
    low, high, gradient = face.low.copy(), face.high.copy(), gradient + face.l1_gradient
    while True:
        step = -hessian.factorize_submatrix(low < high).solve_system(gradient)
        if not np.isfinite(step).all():
            raise np.linalg.LinAlgError
        clipped = (coef + step).clip(low, high)
        if not (is_blocked := clipped != coef + step).any():
            return ProximalResult(clipped, Face(low, high, face.l1_gradient))
        if is_projected:
            step = is_blocked * (clipped - coef)
        else:
            fractions = np.divide(clipped - coef, step, np.ones(len(coef)), where=is_blocked)
            # Doubling ranks cover the breakpoints, so one factorization can activate many.
            ranks = 2 ** np.arange(int(is_blocked.sum()).bit_length()) - 1
            trial_fractions = np.sort(fractions[is_blocked])[ranks, None]
            trials = np.minimum(trial_fractions, fractions) * step
            best = np.vecdot(trials, gradient + trials @ hessian.matrix / 2).argmin()
            is_blocked &= fractions <= trial_fractions[best]
            step = trials[best]
        gradient += hessian.matrix @ step
        coef = np.where(is_blocked, clipped, (coef + step).clip(low, high))
        low[is_blocked] = high[is_blocked] = clipped[is_blocked]
