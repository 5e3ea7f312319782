"""Fits on a GPU, beside a plain Newton loop in PyTorch. It needs CUDA builds of JAX and PyTorch."""

import os
import time
from functools import partial

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the two libraries share the memory

import jax
import jax.numpy as jnp
import torch

import pplglm as pg
from benchmarks.common import measure_median_seconds, print_table, simulate_arrays

SHAPES = [
    (10_000_000, 100, "float64"),
    (10_000_000, 100, "float32"),
    (1_000_000, 1000, "float64"),
    (3_000_000, 20, "float64"),
    (1000, 10, "float64"),
]


@partial(jax.jit, static_argnums=(0, 1, 2))
def simulate_on_device(row_count, column_count, dtype):
    """Return correlated, unscaled and uncentred columns, a measurement and a label."""
    keys = jax.random.split(jax.random.key(0), 5)
    shared = jax.random.normal(keys[0], (row_count, 1), "float32")
    z = jax.random.normal(keys[1], (row_count, column_count), "float32") + shared / 2
    eta = z @ jax.random.normal(keys[2], (column_count,), "float32") / column_count**0.5
    X = z * jnp.geomspace(0.1, 100, column_count) + jnp.linspace(-5, 5, column_count)
    y = eta + jax.random.normal(keys[3], (row_count,), "float64")
    label = jax.random.bernoulli(keys[4], jax.nn.sigmoid(eta))
    return X.astype(dtype), y, label.astype("float64")


def fit_with_pplglm(X, y, family):
    fit = pg.glm(X, y, family=family)
    return fit.coef.to_numpy(), fit.stderr.to_numpy()


def fit_with_torch(A, y, family):
    """``A`` is float64, and already has the intercept's column. One step solves a linear fit."""
    if family == "linear":
        inverse = torch.linalg.inv(A.T @ A)
        coef = inverse @ (A.T @ y)
        variance = (y - A @ coef).square().sum() / (A.shape[0] - A.shape[1])
        return coef.cpu().numpy(), (variance * inverse.diag()).sqrt().cpu().numpy()
    coef = torch.zeros_like(A[0])
    while True:
        probability = torch.sigmoid(A @ coef)
        gradient = A.T @ (y - probability)
        inverse = torch.linalg.inv((A * (probability * (1 - probability))[:, None]).T @ A)
        coef = coef + (step := inverse @ gradient)
        if gradient @ step < 1e-12:
            return coef.cpu().numpy(), inverse.diag().sqrt().cpu().numpy()


def measure_shape(row_count, column_count, dtype):
    with jax.enable_x64(True):
        X, *responses = jax.block_until_ready(simulate_on_device(row_count, column_count, dtype))
    A = torch.nn.functional.pad(torch.from_dlpack(X).double(), (1, 0), value=1.0)
    for family, y in zip(("linear", "logistic"), responses):
        start = time.perf_counter()
        fit_with_pplglm(X, y, family)
        first_seconds = time.perf_counter() - start
        seconds, (coef, stderr) = measure_median_seconds(
            partial(fit_with_pplglm, X, y, family), 0.5
        )
        peer = partial(fit_with_torch, A, torch.from_dlpack(y), family)
        peer_seconds, (peer_coef, peer_stderr) = measure_median_seconds(peer, 0.5)
        torch.cuda.empty_cache()
        yield {
            "data": f"{row_count:,} x {column_count:,} {dtype}",
            "family": family,
            "first call s": first_seconds,
            "pplglm ms": 1e3 * seconds,
            "PyTorch ms": 1e3 * peer_seconds,
            "ratio": peer_seconds / seconds,
            "coef gap in SE": abs((coef - peer_coef) / stderr).max(),
            "SE gap": abs(stderr / peer_stderr - 1).max(),
        }


def measure_host_fits():
    """Run this with JAX_PLATFORMS=cpu too: the times should be equal."""
    for row_count in (1000, 1_000_000):
        X, y, label = simulate_arrays(row_count, 10)
        for family, response in (("linear", y), ("logistic", label)):
            seconds = measure_median_seconds(partial(fit_with_pplglm, X, response, family), 0.5)[0]
            yield {"rows": row_count, "family": family, "ms": 1e3 * seconds}


if __name__ == "__main__":
    device = jax.devices()[0]
    print_table(f"NumPy arrays, beside {device.device_kind}", measure_host_fits())
    if device.platform == "gpu":
        print(f"Allocations on the GPU so far: {device.memory_stats()['num_allocs']}")
        for shape in SHAPES:
            print_table("JAX arrays on the GPU", measure_shape(*shape))
            torch.cuda.empty_cache()
