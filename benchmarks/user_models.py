"""``pg.fit_model`` against SciPy's L-BFGS on one compiled density; and large logistic draws."""

import time
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from scipy.optimize import minimize

import pplglm as pg
from benchmarks.common import measure_peak_megabytes, print_table, simulate_arrays


def regression(X, y):
    coef = numpyro.sample("coef", dist.Normal().expand([X.shape[1]]))
    numpyro.sample(
        "y", dist.Bernoulli(logits=numpyro.sample("level", dist.Normal()) + X @ coef), obs=y
    )


def intercepts(g, y):
    coef = numpyro.sample("coef", dist.Normal().expand([g.max() + 1]))
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal()) + coef[g]), obs=y)


def fit_lbfgs(model, parameter_count, *data):
    def compute_loss(point):
        return -log_density(model, data, {}, {"level": point[0], "coef": point[1:]})[0]

    with jax.enable_x64(True):
        loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss))
        result = minimize(
            lambda x: jax.device_get(loss_and_gradient(x)),
            np.zeros(parameter_count),
            jac=True,
            method="L-BFGS-B",
        )
    return result.x[1:]


def time_call(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def compare_model(model, parameter_count, *data):
    lbfgs_seconds, point = time_call(partial(fit_lbfgs, model, parameter_count, *data))
    first_seconds, fit = time_call(partial(pg.fit_model, model, *data))
    refit = partial(pg.fit_model, model, data[0], data[1][::-1].copy())
    row = {
        "model": model.__name__,
        "parameters": parameter_count,
        "L-BFGS s": lbfgs_seconds,
        "s": first_seconds,
        "refit s": time_call(refit)[0],
    }
    row["stderr s"], stderr = time_call(lambda: fit.stderr["coef"])
    lbfgs_error = np.max(abs(point - fit.mode["coef"]) / stderr)
    return row | {"MB": measure_peak_megabytes(refit), "L-BFGS's miss, in stderr": lbfgs_error}


if __name__ == "__main__":
    pg.fit_model(lambda: numpyro.sample("warm", dist.Normal()))  # initialises JAX for both tools
    rng, rows = np.random.default_rng(0), []
    for shape in ((5000, 2000), (1000, 10)):
        X, _, label = simulate_arrays(*shape, is_ill_conditioned=False)
        rows.append(compare_model(regression, shape[1] + 1, X, label.astype(int)))
    g = rng.integers(2000, size=20_000)
    y = rng.normal(size=2000)[g] + rng.normal(size=20_000)
    rows.append(compare_model(intercepts, 2001, g, y))
    print_table("Modes, compile included", rows)
    X, _, label = simulate_arrays(200_000, 100)
    fit = pg.logistic(X, label, prior=pg.WeaklyInformative())
    print_table("Logistic draws at 200,000 x 100", [{"s": time_call(fit.sample)[0]}])
