"""The marginal likelihood: a joint density integrated over some of its parameters.

It chooses ridge's lam and the sds of random effects, gives sigma's posterior, and weighs modes.
"""

import math
from typing import NamedTuple

from pplglm.core.types import Array
from pplglm.linalg.factorization import Factorization


class LaplaceMarginal[Value: (float, Array)](NamedTuple):
    """Laplace's method, which is exact where the joint loss is quadratic.

    With a batched ``DiagonalFactorization`` it gives a closed form over a whole grid.
    """

    joint_loss: Value
    """The negative log joint density, normalizers included, at a point near the mode."""
    factorization: Factorization
    """Of the joint loss's Hessian in the parameters that are integrated out."""
    squared_decrement: Value | float = 0.0
    """The squared Newton decrement at that point: twice the loss's excess over the mode's."""

    @property
    def loss(self) -> Value:
        """The negative log of the integral."""
        logdet = self.factorization.compute_logdet()
        logdet -= self.factorization.rank * math.log(2 * math.pi)
        return self.joint_loss + (logdet - self.squared_decrement) / 2  # type: ignore[return-value]
