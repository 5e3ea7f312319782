"""The interface of a solver, its stopping rule and its result."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from pplglm.core import checks
from pplglm.core.errors import ConvergenceError
from pplglm.core.types import Array
from pplglm.solvers.objective import Evaluation

DEFAULT_TOL = 1e-6

type Status = Literal["success", "nonfinite_start", "step_limit", "no_mode"]


class StoppingRule(NamedTuple):
    max_steps: int | None = None
    tol: float = DEFAULT_TOL

    @classmethod
    def from_arguments(cls, max_steps: Any, tol: Any) -> Self:
        return cls(
            None if max_steps is None else checks.check_integer("max_steps", max_steps),
            DEFAULT_TOL if tol is None else checks.check_positive("tol", tol),
        )


DEFAULT_STOPPING = StoppingRule()


@dataclass(frozen=True)
class Convergence:
    """The history of the descent.

    ``gradient_norm`` is the last gradient's norm in the metric of the covariance, or a bound
    on it: about the distance to the optimum, in standard errors. ``losses`` has the negative log
    joint density before each step; for ``GradientDescent``, the mean loss plus penalty at steps
    0 to ``steps``.
    """

    converged: bool
    steps: int
    gradient_norm: float
    losses: Array

    def __post_init__(self) -> None:
        self.losses.flags.writeable = False


@dataclass(frozen=True)
class SolverResult[Details]:
    point: Array
    evaluation: Evaluation[Details]
    """The last one. After a success it is one step before ``point``."""
    convergence: Convergence
    status: Status = "success"
    message: str = ""
    """The cause of a failure, and its remedy."""

    @property
    def loss(self) -> float:
        return self.evaluation.loss

    def check_status(self) -> Self:
        """Raise ``ConvergenceError`` for a failure; else return the result."""
        if self.status != "success":
            raise create_convergence_error(self.status, self.message)
        return self

    def prepend_losses(self, earlier: Array | list[float]) -> Self:
        """Count the steps of an earlier stage of the same descent."""
        losses = np.append(earlier, self.convergence.losses)
        return replace(
            self, convergence=replace(self.convergence, steps=len(losses), losses=losses)
        )


class Solver[Problem, Details](Protocol):
    def find_mode(
        self, objective: Problem, start: Array | None, stopping: StoppingRule
    ) -> SolverResult[Details]:
        """Descend from ``start``, or from a default. The caller checks the result's status.

        Invalid data, such as collinear columns, still raises.
        """


def create_convergence_error(status: Status, message: str) -> ConvergenceError:
    error = ConvergenceError(message)
    error.status = status
    return error


def create_failure[Details](
    evaluation: Evaluation[Details], losses: list[float], tol: float, remedy: str = ""
) -> SolverResult[Details]:
    """Return the result of a descent that could not start, or that stopped at ``evaluation``."""
    decrement = evaluation.newton_decrement
    convergence = Convergence(False, len(losses), decrement, np.array(losses))
    if not (losses or evaluation.is_finite):
        message = (
            "The log density or its Hessian is not finite where the descent starts. Check that "
            "the likelihood is smooth, and that any priors and offset suit the scale of the data."
        )
        return SolverResult(evaluation.point, evaluation, convergence, "nonfinite_start", message)
    message = (
        f"No convergence after {len(losses):,} step(s): the gradient's norm is {decrement:.2g} "
        f"standard errors, and tol is {tol:.2g}. "
        + (remedy or "Raise max_steps, or use a stronger prior if the data says little.")
    )
    return SolverResult(evaluation.point, evaluation, convergence, "step_limit", message)
