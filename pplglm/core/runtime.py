"""JAX and NumPyro settings that pplglm requires, applied per thread and never globally."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from pplglm.core.errors import Error
from pplglm.core.types import Array

TRACING_LOCK = threading.RLock()
"""NumPyro's stack of effect handlers is global, so one thread at a time may run a model."""

_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
"""Single-threaded, 512-bit kernels take about half the time; passes parallelize over blocks."""

_HOST_PLATFORM = "cpu" if "cpu" in (jax.config.values["jax_platforms"] or "cpu") else None
"""Where NumPy arguments are computed, unless JAX_PLATFORMS excludes it. JAX would choose a GPU."""

_compiling_process_ids: list[int] = []


def _record_compilation(event: str, duration_secs: float, **kwargs: str | int) -> None:
    if "compile" in event and not _compiling_process_ids:
        _compiling_process_ids.append(os.getpid())


jax.monitoring.register_event_duration_secs_listener(_record_compilation)


def _check_not_forked() -> None:
    if _compiling_process_ids and _compiling_process_ids[0] != os.getpid():
        raise Error(
            "This process was forked from one that had used JAX, whose threads do not survive a "
            'fork. Under the start method "forkserver", the cause is a fit or other JAX code at '
            'the top level of the script: move it under `if __name__ == "__main__":`. Or start '
            'workers with multiprocessing.get_context("spawn"), or use joblib.'
        )


@contextmanager
def enable_double_precision() -> Iterator[None]:
    """Enable float64 on the CPU, and reset the options of JAX that would break or slow a fit."""
    _check_not_forked()
    with (
        jax.enable_x64(True),
        jax.default_device(_HOST_PLATFORM),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.default_prng_impl("threefry2x32"),
        jax.legacy_prng_key("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@contextmanager
def isolate_trace() -> Iterator[None]:
    """Isolate a model's trace from other threads and from the caller's effect handlers."""
    with TRACING_LOCK, enable_double_precision(), numpyro.handlers.block():
        yield


def disable_validation(distribution: dist.Distribution) -> dist.Distribution:
    """Return a copy whose ``log_prob`` does not check the support, whatever the user's setting."""
    copied = copy.copy(distribution)
    for name, attribute in vars(distribution).items():
        if isinstance(attribute, dist.Distribution):
            setattr(copied, name, disable_validation(attribute))
    dist.Distribution.__init__(copied, copied.batch_shape, copied.event_shape, validate_args=False)
    return copied


def compile_function[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Apply ``jax.jit`` in double precision to a ``function`` that may run a NumPyro model.

    It runs on the CPU, unless an argument is committed to a device. Other traced code calls its
    attribute ``__wrapped__``.
    """
    jitted = jax.jit(isolate_trace()(function), compiler_options=_COMPILER_OPTIONS)

    @wraps(function)
    def call_compiled(*arguments: object) -> Result:
        _check_not_forked()
        with (
            jax.set_mesh(None),
            jax.enable_x64(True),
            jax.default_device(_HOST_PLATFORM),
            jax.disable_jit(False),
            jax.debug_nans(False),
        ):
            return jitted(*arguments)

    return call_compiled


def map_in_batches[Result](
    function: Callable[[Array], Result], batch_size: int, points: Array
) -> Result:
    """Apply a ``function`` compiled for ``batch_size`` points to any number of ``points``."""
    batch_count = -(-len(points) // batch_size)
    batches = np.resize(points, (batch_count, batch_size, *points.shape[1:]))
    return jax.tree.map(
        lambda *outputs: np.concatenate(outputs)[: len(points)], *map(function, batches)
    )


def is_interactive() -> bool:
    """Whether a progress bar would reach a terminal or a notebook."""
    try:
        return sys.stderr.isatty() or "ipykernel" in sys.modules
    except (AttributeError, ValueError):  # sys.stderr is None or closed
        return False
