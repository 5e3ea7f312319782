"""The interface of a prior term, and the base of those that JAX differentiates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.runtime import compile_function
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family

NO_HYPERPARAMETERS = np.empty(0)


class PriorTerm(Protocol):
    """One additive part of the negative log prior density.

    ``coef`` is always the whole vector, in prior coordinates: the user's coefficients, with the
    intercept taken at ``Prior.anchor``.
    """

    @property
    def indices(self) -> Array:
        """The coefficients that the loss depends on."""

    def compute_loss(self, coef: Array, hyperparameters: Array) -> float | jax.Array:
        """Return the loss, up to a constant in ``coef``. JAX must be able to trace it."""


class DifferentiableTerm(PriorTerm, Protocol):
    """A term that Newton's method can use. The other kind offers a proximal step."""

    def compute_loss_and_gradient(self, coef: Array, hyperparameters: Array) -> tuple[float, Array]:
        """Return the loss, and its gradient in ``coef``."""

    def compute_hessian(self, coef: Array, hyperparameters: Array) -> Array:
        """Return the Hessian in ``coef``."""


@dataclass(frozen=True)
class SmoothPrior(ABC):
    """A term that defines only ``compute_loss``, with ``jax.numpy``.

    Decorate a subclass with ``jax.tree_util.register_dataclass``: its fields are then arguments of
    compiled code, and other values of them need no compilation.
    """

    indices: Array

    is_bias_reducing: ClassVar[bool] = False
    """Whether it is Firth's correction, under which steps and errors use the data's Hessian."""

    @abstractmethod
    def compute_loss(self, coef: Array, hyperparameters: Array) -> jax.Array: ...

    def compute_loss_and_gradient(self, coef: Array, hyperparameters: Array) -> tuple[float, Array]:
        loss, gradient = _compute_loss_and_gradient(self, coef, hyperparameters)
        return float(loss), np.asarray(gradient)

    def compute_hessian(self, coef: Array, hyperparameters: Array) -> Array:
        return np.asarray(_compute_hessian(self, coef, hyperparameters))

    def bind_design(self, design: Design, family: Family) -> "SmoothPrior":
        """Return the term with any data that its loss needs. A fit does not retain the result."""
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TermSum(SmoothPrior):
    """Several terms, differentiated in one call of compiled code."""

    terms: tuple[PriorTerm, ...]

    def compute_loss(self, coef: Array, hyperparameters: Array) -> jax.Array:
        losses = (term.compute_loss(coef, hyperparameters) for term in self.terms)
        return jnp.asarray(sum(losses), float)


def sum_terms(terms: tuple[PriorTerm, ...]) -> TermSum:
    return TermSum(np.concatenate([np.empty(0, int), *(term.indices for term in terms)]), terms)


def _compute_loss(term: SmoothPrior, coef: Array, hyperparameters: Array) -> jax.Array:
    return term.compute_loss(coef, hyperparameters)


_compute_loss_and_gradient = compile_function(jax.value_and_grad(_compute_loss, 1))
_compute_hessian = compile_function(jax.hessian(_compute_loss, 1))
