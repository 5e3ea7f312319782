"""Differentiate an elementwise function once for each argument, however many directions follow."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

type Elementwise = Callable[..., jax.Array]
type PartialDerivative = Callable[..., jax.Array]
"""Takes a function, the index of an argument, and the arguments."""


def _differentiate_exactly(function: Elementwise, index: int, *arguments: jax.Array) -> jax.Array:
    def vary_argument(value: jax.Array) -> jax.Array:
        return function(*arguments[:index], value, *arguments[index + 1 :])

    derivative = jax.jvp(vary_argument, (arguments[index],), (jnp.ones_like(arguments[index]),))[1]
    return jax.lax.optimization_barrier(derivative)  # XLA would recompute it for each direction


def preaccumulate_derivatives(
    function: Elementwise, differentiate: PartialDerivative = _differentiate_exactly
) -> Elementwise:
    """Return ``function``, with the chain rule applied to its partial derivatives, of any order.

    Forward mode would run all its operations again for each pair of auxiliary parameters.
    """
    function = jax.jit(function)  # traced once for all its uses
    wrapped = jax.custom_jvp(function)

    @cache
    def create_derivative(index: int) -> Elementwise:
        return preaccumulate_derivatives(partial(differentiate, function, index), differentiate)

    def apply_chain_rule(
        primals: tuple[jax.Array, ...], tangents: tuple[jax.Array | SymbolicZero, ...]
    ) -> tuple[jax.Array, jax.Array]:
        value = wrapped(*primals)
        total = jnp.zeros_like(value)
        for index, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero):
                total += create_derivative(index)(*primals) * tangent
        return value, total

    wrapped.defjvp(apply_chain_rule, symbolic_zeros=True)
    return wrapped
