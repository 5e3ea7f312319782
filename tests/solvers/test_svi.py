"""The estimate is the location of the SVI guide, and minimises the documented loss."""

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import add_intercept, simulate_arrays
from numpyro.infer import SVI
from sklearn.metrics import log_loss

import pplglm as pg
from pplglm.core.runtime import compile_function
from pplglm.solvers import svi

X, Y, LABEL = simulate_arrays()
LINEAR_AND_LOGISTIC = pytest.mark.parametrize(
    ("fit_function", "y"), [(pg.linear, Y), (pg.logistic, LABEL)]
)


@LINEAR_AND_LOGISTIC
@pytest.mark.parametrize("optimizer", [optax.set_to_zero(), pg.GradientDescent(0.0)])
def test_optimizer_with_zero_updates_raises_convergence_error(fit_function, y, optimizer):
    with pytest.raises(pg.ConvergenceError):
        fit_function(X, y, optimizer=optimizer)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("row_count", [200, 40_000])
def test_default_optimizer_raises_if_svi_update_is_disabled(family, row_count, monkeypatch):
    monkeypatch.setattr(SVI, "update", lambda self, state: (state, 0.0))
    monkeypatch.setattr(
        svi, "_compiled_step", compile_function(lambda arguments: svi._update_guide(arguments))
    )
    X, _, label = simulate_arrays(row_count)
    with pytest.raises(pg.ConvergenceError):
        getattr(pg, family)(X, label, max_steps=30)


@LINEAR_AND_LOGISTIC
def test_exceeding_max_steps_raises_convergence_error(fit_function, y):
    with pytest.raises(pg.ConvergenceError, match="max_steps"):
        fit_function(X, y, max_steps=1)


def test_linear_mle_is_independent_of_sigma():
    expected = np.linalg.lstsq(add_intercept(X), Y)[0]
    for sigma in (None, 1e-3, 1, 1e3, dist.HalfNormal(0.1)):
        np.testing.assert_allclose(pg.linear(X, Y, sigma=sigma).coef, expected, rtol=1e-9)


def test_logistic_mle_minimises_log_loss():
    fit = pg.logistic(X, LABEL)
    assert fit.log_loss == pytest.approx(log_loss(LABEL, fit.predict(X)))
    for perturbation in np.random.default_rng(0).normal(size=(20, 5)) * fit.stderr.to_numpy() / 100:
        eta = add_intercept(X) @ (fit.coef.to_numpy() + perturbation)
        assert log_loss(LABEL, jax.nn.sigmoid(eta)) > fit.log_loss - 1e-7


def test_default_logistic_fit_is_unpenalised():
    fit = pg.logistic([0, 0, 0, 0, 1, 1, 1, 1], [1, 0, 0, 0, 1, 1, 1, 0])
    assert fit.coef["x0"] == pytest.approx(np.log(9), rel=1e-10)
