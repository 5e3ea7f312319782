"""Logistic, Poisson and Gamma, against the fastest accurate peer and a user-defined family.

pplglm's times include standard errors.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor

import pplglm as pg
from benchmarks.common import measure_interleaved, print_table, simulate_arrays
from benchmarks.peers import fit_coefficients


def logistic_family(eta):
    return dist.Bernoulli(logits=eta)


def poisson_family(eta):
    return dist.Poisson(jnp.exp(eta))


def gamma_family(eta):
    shape = numpyro.sample("shape", dist.ImproperUniform(dist.constraints.positive, (), ()))
    return dist.Gamma(shape, shape * jnp.exp(-eta))


def find_accurate_call(create_estimator, X, y, reference):
    """Return the fit with the loosest tolerance that is within 1e-3 standard errors."""
    for tol in 10.0 ** -np.arange(3, 11):
        call = partial(fit_coefficients, create_estimator(tol), X, y)
        if (np.abs(call() - reference.coef) / reference.stderr).max() < 1e-3:
            return call
    raise RuntimeError("No tol down to 1e-10 is within 1e-3 standard errors of the reference.")


def compare_family(family, user_family, regressor, X, y):
    def fit_pplglm(family):
        return pg.glm(X, y, family=family).stderr

    reference = pg.glm(X, y, family=family, tol=1e-10)
    peers = {
        "newton-cholesky": lambda tol: regressor(alpha=0, solver="newton-cholesky", tol=tol),
        "glum": lambda tol: GeneralizedLinearRegressor(
            family=family.replace("logistic", "binomial"), alpha=0, gradient_tol=tol
        ),
    }
    calls = {
        "pplglm": partial(fit_pplglm, family),
        "a user's function": partial(fit_pplglm, user_family),
    }
    calls["a user's function"]()
    calls |= {
        name: find_accurate_call(create_estimator, X, y, reference)
        for name, create_estimator in peers.items()
    }
    ms = dict(zip(calls, 1e3 * measure_interleaved(calls.values())))
    return (
        {"family": family, "shape": X.shape}
        | ms
        | {"speed-up": min(ms[name] for name in peers) / ms["pplglm"]}
    )


if __name__ == "__main__":
    X, _, label = simulate_arrays(130_000, 43)
    rows = [compare_family("logistic", logistic_family, LogisticRegression, X, label)]
    X, y, _ = simulate_arrays(420_000, 57)
    rng, mean = np.random.default_rng(1), np.exp(pg.linear(X, y).fitted.to_numpy() / 2)
    rows += [
        compare_family("poisson", poisson_family, PoissonRegressor, X, 1.0 * rng.poisson(mean)),
        compare_family("gamma", gamma_family, GammaRegressor, X, rng.gamma(3, mean / 3)),
    ]
    print_table("Milliseconds", rows)
