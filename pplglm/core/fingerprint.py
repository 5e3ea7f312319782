"""Inspect a traced computation: its hash, as a compilation cache key, and its dependencies."""

from collections.abc import Iterator
from hashlib import sha256

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal


def compute_fingerprint(jaxpr: Jaxpr) -> bytes:
    """Hash the operations and the constants, whose values the text of a jaxpr omits."""
    digest = sha256(str(jaxpr).encode())
    for constant in _iterate_constants(jaxpr):
        if jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        digest.update(np.asarray(constant).tobytes())
    return digest.digest()


def _iterate_constants(jaxpr: Jaxpr) -> Iterator[jax.Array]:
    """Yield the constants of ``jaxpr``, including those of nested jits, loops and branches."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from _iterate_constants(parameter)


def depends_on_last_argument(jaxpr: Jaxpr) -> bool:
    """Whether an output may. Each operation counts as mixing all its operands."""
    dependent_ids = {id(jaxpr.invars[-1])}
    for equation in jaxpr.eqns:
        if not dependent_ids.isdisjoint(map(id, equation.invars)):
            dependent_ids.update(map(id, equation.outvars))
    return not dependent_ids.isdisjoint(map(id, jaxpr.outvars))
