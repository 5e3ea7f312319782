"""Arrays that a user's model references: precision, compilation caching and pickling."""

import pickle
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from numpyro_model_cases import sample_flat_site

import pplglm as pg

VALUES, ORDER = 1e4 + np.array([1 / 3, 1 / 7, 1 / 9]), np.array([2, 0, 1])


def mean_model(values, order):
    numpyro.sample("y", dist.Normal((sample_flat_site("m") * jnp.ones(3))[order], 1), obs=values)


def global_array_model():
    mean_model(VALUES, ORDER)


@dataclass(frozen=True)
class ModelWithData:
    values: np.ndarray
    order: np.ndarray

    def model(self):
        mean_model(self.values, self.order)


def create_model_and_args(access_method):
    values, order = VALUES.copy(), ORDER.copy()
    return {
        "dict": (lambda d: mean_model(*d["pair"]), {"pair": [values, order]}),
        "closure": (lambda: mean_model(values, order),),
        "default": (lambda v=values, *, o=order: mean_model(v, o),),
        "helper's globals": (lambda: global_array_model(),),
        "handler": (numpyro.handlers.condition(partial(mean_model, None, order), {"y": values}),),
        "jitted": (partial(lambda f: mean_model(f(), order.copy()), jax.jit(lambda: values)),),
        "method": (ModelWithData(values, order).model,),
    }[access_method]


@pytest.mark.parametrize(
    "access_method",
    ["dict", "closure", "default", "helper's globals", "handler", "jitted", "method"],
)
def test_fit_uses_float64_without_affecting_float32_user_code(access_method):
    model, *args = create_model_and_args(access_method)

    def compile_log_density():
        return jax.jit(lambda m: numpyro.infer.util.log_density(model, args, {}, {"m": m})[0])

    log_density_before_fit = compile_log_density()
    expected = log_density_before_fit(1e4)
    fit = pg.fit_model(model, *args)
    assert fit.mode["m"] == pytest.approx(VALUES.mean(), abs=1e-6)
    assert compile_log_density()(1e4) == expected


def test_numpyro_nuts_runs_on_model_after_fit():
    (model,) = create_model_and_args("closure")
    fit = pg.fit_model(model)
    init_strategy = numpyro.infer.init_to_value(values={"m": float(fit.mode["m"])})
    mcmc = MCMC(
        NUTS(model, init_strategy=init_strategy), num_warmup=99, num_samples=200, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    assert mcmc.get_samples()["m"].mean() == pytest.approx(VALUES.mean(), abs=0.3)


def test_fit_of_global_arrays_pickles_after_printing():
    fit = pg.fit_model(global_array_model)
    text = str(fit)
    assert str(pickle.loads(pickle.dumps(fit))) == text


def test_jitted_closure_data_is_not_reused_from_previous_fit():
    for value in (1.0, 2.0):
        compute_residuals = jax.jit(lambda m, data=jnp.full(3, value): m - data)  # noqa: B008
        fit = pg.fit_model(
            lambda f=compute_residuals: numpyro.factor(
                "y", -(f(numpyro.sample("m", dist.Normal())) ** 2).sum()
            )
        )
        assert fit.mode["m"] == pytest.approx(value * 6 / 7)


def logistic_model(X, y):
    coef = numpyro.sample("coef", dist.Normal(0, 100).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ coef), obs=y)


def test_refit_of_large_unscaled_model_is_accurate_without_recompiling():
    rng, compile_events = np.random.default_rng(0), []

    def record_compilation(event, duration, **_):
        compile_events.extend([event] * ("backend_compile" in event))

    for is_refit in (False, True):
        X, y = rng.normal(size=(2000, 250)), rng.integers(2, size=2000)
        X *= np.geomspace(1e-2, 1e4, 250)
        if is_refit:
            jax.monitoring.register_event_duration_secs_listener(record_compilation)
        fit = pg.fit_model(logistic_model, X, y)
    assert not compile_events
    expected = pg.logistic(X, y, intercept=False, prior=dist.Normal(0, 100))
    assert (abs(fit.mode["coef"] - expected.coef) / expected.stderr).max() < 1e-5
    np.testing.assert_allclose(fit.stderr["coef"], expected.stderr, rtol=1e-5)
