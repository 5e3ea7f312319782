"""What the SVI loop minimizes: a loss, with a quadratic model of it at each point."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.factorization import DiagonalFactorization
from pplglm.solvers.preconditioner import Preconditioner


class Evaluation[Details](NamedTuple):
    point: Array
    loss: float
    gradient: Array
    preconditioner: Preconditioner
    newton_decrement: float
    """The preconditioned gradient's norm: about the distance to the mode, in standard errors."""
    details: Details
    """Whatever the objective can reuse in its next evaluation."""
    is_hessian_current: bool = True
    """Whether the decrement used this point's Hessian, so that it can prove convergence."""
    is_newton: bool = True
    """Whether the preconditioner is the loss's own Hessian, so that a step of size 1 is best."""
    rounding_error: float = 0.0
    """The decrement that rounding alone can give."""
    tolerance_factor: float = 1.0
    """Multiplies ``tol``, where the standard errors change quickly with the point."""
    step_bounds: tuple[Array, Array] | None = None
    """The lowest and highest coefficients that a proximal step may reach."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.newton_decrement)


class Objective[Details](ABC):
    """A negative log density. It is immutable: state passes through its evaluations."""

    @property
    def max_steps(self) -> int:
        return 5000

    @property
    def hessian_cost(self) -> float:
        """The cost of updating the preconditioner, in gradients; infinite if it is constant."""
        return 0.0

    @property
    def is_quadratic(self) -> bool:
        """Whether every step is accepted, since the next line search corrects an overshoot."""
        return False

    @property
    def final_step_threshold(self) -> float:
        """Below this decrement, ``bound_hessian_change`` may prove convergence a step early."""
        return 0.0

    @abstractmethod
    def evaluate_point(
        self, point: Array, previous: Evaluation[Details] | None = None, update_hessian: bool = True
    ) -> Evaluation[Details]:
        """Unless ``update_hessian``, the preconditioner of ``previous`` may be reused."""

    def bound_hessian_change(self, point: Array, step: Array) -> float:
        """Return a bound on the Hessian's relative change over ``step``."""
        return math.inf

    def check_mode_exists(self) -> None:  # noqa: B027 (optional)
        """Raise an error if the loss provably has no minimum."""

    def create_nonfinite(self, point: Array) -> Evaluation[Details]:
        """Return the evaluation that makes the line search reject ``point``. It has no details."""
        preconditioner = Preconditioner(DiagonalFactorization(np.ones_like(point)))
        return Evaluation(point, math.inf, point, preconditioner, math.inf, None, False, False)  # type: ignore[arg-type]
