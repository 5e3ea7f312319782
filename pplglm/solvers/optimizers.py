"""The optimizers that a user can choose: plain gradient descent, NumPyro's and Optax's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.runtime import enable_double_precision


@dataclass(frozen=True)
class GradientDescent:
    """Plain gradient descent on the mean loss plus penalty, from zero, on the unscaled columns.

    ``step_size`` is a number, a function from the step's index (0, 1, ...) to a number, or
    ``None`` for 1/L, where L is the objective's smoothness constant. With ``steps=K`` the fit
    takes exactly K steps and returns that iterate, marked unconverged if it is.
    """

    step_size: float | Callable[[int], float] | Sequence[float] | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            checks.check_integer("steps", self.steps, minimum=0)
        if self.step_size is not None:
            get_step_size(self, 0, default=1.0)


def get_step_size(optimizer: GradientDescent, index: int, default: float) -> float:
    """Return the validated size of step ``index``; ``default`` if ``step_size`` is ``None``."""
    schedule = default if optimizer.step_size is None else optimizer.step_size
    step_size: object = schedule
    if callable(schedule):
        with enable_double_precision():
            step_size = schedule(index)
    elif not isinstance(schedule, int | float) and np.ndim(schedule) and len(schedule):
        step_size = schedule[min(index, len(schedule) - 1)]  # the last size repeats
    return checks.check_positive("step_size", step_size, allow_zero=True)


def check_stateful_optimizer(optimizer: object) -> None:
    """Check for an optimizer of NumPyro or of Optax, which ``SVI`` can run."""
    if is_numpyro_optimizer(optimizer):
        return
    import optax  # slow to import; a caller with an Optax optimizer has it already

    if not isinstance(optimizer, optax.GradientTransformation):
        raise DataError(
            "optimizer must be pg.GradientDescent(...), a NumPyro optimizer such as "
            "numpyro.optim.Adam(0.05), or an Optax optimizer such as optax.adam(0.05); got "
            f"{optimizer!r}."
        )


def is_numpyro_optimizer(optimizer: object) -> bool:
    """NumPyro's base class is private, so look for the method that ``SVI.update`` calls."""
    return hasattr(optimizer, "eval_and_update") and not isinstance(optimizer, type)
