"""A fit modifies no state outside itself, and is thread-safe."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from helpers import assert_same_fit, simulate_arrays

import pplglm as pg

COUNTS = np.array([1, 3, 2, 7, 9, 8, 15, 21])


def test_fit_keeps_jax_precision_and_imports_no_optional_dependency():
    script = """
import sys, jax, numpy as np, pplglm as pg
assert pg.linear(np.arange(5.0), [1, 3, 2, 5, 4]).coef.dtype == "float64"
assert jax.numpy.zeros(1).dtype == "float32"
assert not {"arviz", "matplotlib", "optax", "dask", "sklearn", "xarray"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)


def test_concurrent_fits_match_sequential_fits():
    def fit_simulated_data(seed):
        X, y, label = simulate_arrays(300 if seed % 3 else 60_000, 3 + 9 * (seed % 4), seed)
        if seed % 2:
            return pg.logistic(X, label, prior=dist.StudentT(seed + 2.0))
        return pg.linear(X, y, sigma=dist.HalfCauchy(1.0) if seed % 4 else None)

    with ThreadPoolExecutor(6) as pool:
        concurrent_fits = list(pool.map(fit_simulated_data, range(12)))
    for seed, result in enumerate(concurrent_fits):
        assert_same_fit(result, fit_simulated_data(seed))


def test_fit_does_not_modify_user_distribution_class():
    class Counts(dist.Poisson):
        def log_prob(self, value):
            return super().log_prob(value)

    method = Counts.log_prob
    pg.glm(np.arange(8.0), COUNTS, family=lambda eta: Counts(jnp.exp(eta)))
    assert Counts.log_prob is method
