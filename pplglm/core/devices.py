"""What lets one function of rows run on NumPy arrays, or compiled on the device that holds them."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.errors import DataError, Error
from pplglm.core.runtime import compile_function, enable_double_precision
from pplglm.core.types import Array, Operand

_DISPATCH_LOCK = threading.RLock()
"""Programs on several devices deadlock if two threads launch them in different orders."""

type _Constants = tuple[Callable[..., object], tuple[tuple[str, Hashable], ...]]


@jax.tree_util.register_pytree_node_class
class Compilable[Result](partial[Result]):
    """A ``partial`` of a function that accepts both NumPy arrays and JAX's tracers.

    Positional arguments are pytrees of arrays. Keywords are constants of the compiled code, as is
    the function, which must therefore not be a closure.
    """

    def call_on_device(self, *arguments: object) -> Result:
        """Run compiled, on the devices of the JAX arguments. The results stay there."""
        with use_devices():
            return jax.block_until_ready(_call_compiled(self, *arguments))

    def tree_flatten(self) -> tuple[tuple[object, ...], _Constants]:
        return self.args, (self.func, tuple(self.keywords.items()))

    @classmethod
    def tree_unflatten(cls, constants: tuple[Callable[..., Result], Any], args: Any) -> Self:
        return cls(constants[0], *args, **dict(constants[1]))


_call_compiled = compile_function(lambda function, *arguments: function(*arguments))


def bind_arguments[Result](function: Callable[..., Result], *arguments: object) -> partial[Result]:
    """Return a ``Compilable`` if every callable in ``arguments`` is one, and else a ``partial``."""
    is_compilable = all(isinstance(each, Compilable) for each in arguments if callable(each))
    return (Compilable if is_compilable else partial)(function, *arguments)


@contextmanager
def use_devices() -> Iterator[None]:
    """Enclose any work on device arrays, which JAX would otherwise do in single precision."""
    with translate_device_errors(), _DISPATCH_LOCK, jax.set_mesh(None), enable_double_precision():
        yield


@contextmanager
def translate_device_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise DataError(
                f"The device is out of memory ({str(error).splitlines()[0]}). Delete other arrays "
                "on it, store X as float32, shard its rows over more devices, or pass "
                "np.asarray(X) to use the CPU."
            ) from None
        if "has been deleted" in str(error) or "deleted or donated" in str(error):
            raise DataError(
                "A JAX array of the data has been deleted or donated, and a fit does not copy it. "
                "Fit again, on an array that is not."
            ) from None
        raise


def is_on_device(array: object) -> bool:
    """Whether it is a JAX array anywhere but on the first CPU, where NumPy reads it in place."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return False
    devices: set[Any] = array.sharding.device_set
    return any(device.platform != "cpu" or device.id for device in devices)


def get_namespace(*arrays: object) -> ModuleType:
    """Return ``jax.numpy`` if any is a JAX array or a tracer, and otherwise ``numpy``."""
    for array in arrays:
        if isinstance(array, jax.Array):
            return jnp
    return np


def copy_to_host[Tree](tree: Tree) -> Tree:
    """Return writable NumPy arrays, with scalars in place of those that have no axes."""
    return jax.tree.map(lambda array: np.array(array)[()], jax.device_get(tree))


def assign_items(array: Operand, index: object, values: Operand) -> Array:
    """Return ``array`` after ``array[index] = values``. A NumPy array is changed in place."""
    if isinstance(array, np.ndarray):
        array[index] = values  # type: ignore[call-overload]
        return array
    return array.at[index].set(values)


def take_maximum(left: Operand, right: Operand) -> Operand:
    return get_namespace(left).maximum(left, right)


def take_minimum(left: Operand, right: Operand) -> Operand:
    return get_namespace(left).minimum(left, right)
