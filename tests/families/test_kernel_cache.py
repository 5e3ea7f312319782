"""Compiled kernels are shared only between equivalent functions."""

import os
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize

import pplglm as pg

X, COUNTS = np.arange(8.0), np.array([1, 3, 2, 7, 9, 8, 15, 21])
POISSON_COEF = np.array([0.53318721, 0.35960954])  # R's glm
STATE = {"scale": 1.0}


def create_jitted_scaler(factor):
    return jax.jit(lambda eta: eta * factor)


def create_branching_scaler(factor):
    return lambda eta: jax.lax.cond(True, create_jitted_scaler(factor), lambda x: x, eta)


def create_unpicklable_scaler(factor):
    lock, scale = threading.Lock(), create_jitted_scaler(factor)
    return lambda eta: lock and scale(eta)


@pytest.mark.parametrize(
    "create_scaler", [create_jitted_scaler, create_branching_scaler, create_unpicklable_scaler]
)
def test_cache_key_includes_nested_function_constants(create_scaler):
    for factor in (1.0, 2.0):
        scale = create_scaler(np.array([factor]))
        fit = pg.glm(X, COUNTS, family=lambda eta, scale=scale: dist.Poisson(jnp.exp(scale(eta))))
        np.testing.assert_allclose(fit.coef, POISSON_COEF / factor, rtol=1e-6)


def test_cache_key_includes_custom_derivative_rules():
    def create_family(slope):
        identity = jax.custom_jvp(lambda eta: eta)
        identity.defjvp(lambda primals, tangents: (identity(*primals), slope * tangents[0]))
        return lambda eta: dist.Poisson(jnp.exp(identity(eta)))

    stderrs = [pg.glm(X, COUNTS, family=create_family(slope)).stderr for slope in (1.0, 1.25)]
    np.testing.assert_allclose(stderrs[1], stderrs[0] / 1.25, rtol=1e-5)


def test_equal_functions_share_kernels():
    def family(eta):
        return dist.Poisson(jnp.exp(eta))

    first, second = (pg.glm(X, COUNTS, family=family)._estimate.family.kernels for _ in range(2))
    assert first is second


def test_module_state_change_applies_to_new_fit_and_invalidates_earlier_fit(monkeypatch):
    config = types.ModuleType("config")
    monkeypatch.setitem(sys.modules, "config", config)

    def family(eta):
        return dist.Poisson(jnp.exp(config.scale * eta))

    fits = []
    for config.scale in (1.0, 2.0):
        fits.append(pg.glm(X, COUNTS, family=family))
        np.testing.assert_allclose(fits[-1].coef, POISSON_COEF / config.scale, rtol=1e-6)
    with pytest.raises(pg.DataError, match="Restore that"):
        fits[0].predict(X)
    config.scale = 1.0
    assert fits[0].predict(X).sum() == pytest.approx(COUNTS.sum())


class ScaledCauchy(dist.Cauchy):
    def log_prob(self, value):
        return -jnp.log1p((value / STATE["scale"]) ** 2)


def test_prior_class_is_recompiled_when_its_globals_change(monkeypatch):
    for scale in (1.0, 5.0):
        monkeypatch.setitem(STATE, "scale", scale)
        fit = pg.linear(X, COUNTS, intercept=False, prior=ScaledCauchy(), sigma=10)
        expected = optimize.brentq(
            lambda b, s=scale: X @ (COUNTS - b * X) / 100 - 2 * b / (s**2 + b**2), 0, 5
        )
        assert fit.coef.item() == pytest.approx(expected)


def test_models_differing_in_nested_constant_have_distinct_modes():
    for factor in (1.0, 2.0):
        scale = create_jitted_scaler(np.array([factor]))

        def model(scale=scale):
            rate = jnp.exp(scale(numpyro.sample("b", dist.Normal(0, 1e6))))
            numpyro.sample("y", dist.Poisson(rate), obs=COUNTS)

        assert pg.fit_model(model).mode["b"] == pytest.approx(np.log(COUNTS.mean()) / factor)


def test_cached_kernel_is_not_retraced_after_environment_change(monkeypatch):
    def family(eta):
        return dist.Poisson(jnp.exp(eta * float(os.environ["PPLGLM_TEST_FACTOR"])))

    table = {"x": np.arange(8.0), "y": [1, 3, 2, 7, 9, 8, 15, 21]}
    monkeypatch.setenv("PPLGLM_TEST_FACTOR", "1")
    first = pg.glm("y ~ x", table, family=family)
    monkeypatch.setenv("PPLGLM_TEST_FACTOR", "2")
    with pytest.raises(pg.DataError, match="no longer gives"):
        first.predict({"x": [3.0]})
    monkeypatch.setenv("PPLGLM_TEST_FACTOR", "1")
    second = pg.glm("y ~ x", table, family=family)
    assert second.predict({"x": [3.0]})[0] == pytest.approx(np.exp(second.coef @ [1, 3]))
