"""Compile a function of a model so that new data of the same shape reuses the code."""

from collections.abc import Callable
from hashlib import sha256

import jax

from pplglm.core.devices import is_on_device
from pplglm.core.runtime import enable_double_precision, isolate_trace
from pplglm.core.types import Array

_MAX_CACHE_SIZE = 64
_executable_cache: dict[bytes, jax.stages.Compiled] = {}


class Program[Result]:
    """A compiled function that returns NumPy arrays.

    The arrays that it captures become arguments, so the executable can be cached by its code alone.
    """

    def __init__(self, function: Callable[..., object], *example_arguments: Array) -> None:
        with isolate_trace():
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example_arguments)

            def evaluate_jaxpr(
                constants: list[jax.Array], *arguments: jax.Array
            ) -> list[jax.Array]:
                return jax.core.eval_jaxpr(traced.jaxpr, constants, *arguments)

            devices = {
                device for x in traced.consts if is_on_device(x) for device in x.sharding.device_set
            }
            self.device = devices.pop() if len(devices) == 1 else None
            """The one that holds the model's data, if that is not on the host."""
            self._constants = jax.device_put(traced.consts, self.device)
            self._result_structure = jax.tree.structure(shapes)
            jitted = jax.jit(evaluate_jaxpr, keep_unused=True)
            lowered = jitted.lower(self._constants, *example_arguments)
            self._executable = _compile_cached(lowered, self.device)

    def __call__(self, *arguments: Array) -> Result:
        with enable_double_precision():
            results = self._executable(self._constants, *arguments)
        return jax.tree.unflatten(self._result_structure, jax.device_get(results))


def _compile_cached(lowered: jax.stages.Lowered, device: object) -> jax.stages.Compiled:
    text = lowered.as_text()
    key = sha256(f"{device!r} {text}".encode()).digest()
    if key not in _executable_cache or "callback" in text:  # the text does not identify a callback
        if len(_executable_cache) == _MAX_CACHE_SIZE:
            _executable_cache.clear()
        _executable_cache[key] = lowered.compile()
    return _executable_cache[key]
