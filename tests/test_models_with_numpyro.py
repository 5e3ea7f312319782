"""The models in ``pg.models`` work with NumPyro's inference tools."""

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import add_intercept, simulate_arrays, solve_logistic_newton
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density
from scipy.special import expit

import pplglm as pg

X, Y, LABEL = simulate_arrays()


def test_logistic_gradient_is_correct_at_zero_logit():
    def compute_log_density(coef):
        arguments = np.ones((1, 1)), np.ones(1)
        return log_density(pg.models.logistic, arguments, {}, {"coef": coef})[0]

    assert jax.grad(compute_log_density)(np.zeros(1)) == pytest.approx(0.5)


@pytest.mark.parametrize(("family", "y"), [("linear", Y), ("logistic", LABEL)])
@pytest.mark.slow
def test_numpyro_svi_nuts_and_predictive_match_reference(family, y):
    model, A = getattr(pg.models, family), add_intercept((X - X.mean(0)) / X.std(0))
    expected = np.linalg.lstsq(A, y)[0] if family == "linear" else solve_logistic_newton(A, y)[0]
    svi = SVI(model, AutoDelta(model, init_loc_fn=init_to_feasible), optax.adam(0.02), Trace_ELBO())
    result = svi.run(jax.random.key(0), 1500, A, y, dist.Normal(0, 100), progress_bar=False)
    np.testing.assert_allclose(result.params["coef_auto_loc"], expected, atol=5e-3)
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=400, progress_bar=False)
    mcmc.run(jax.random.key(0), A, y)
    np.testing.assert_allclose(mcmc.get_samples()["coef"].mean(0), expected, atol=0.07)
    draws = Predictive(model, mcmc.get_samples())(jax.random.key(1), A)["y"]
    assert draws.shape == (400, 200)
    assert draws.mean() == pytest.approx(y.mean(), abs=0.03)


def test_logistic_predictive_draws_are_binomial_proportions():
    X, coef = np.ones((3, 1)), {"coef": np.full((2000, 1), -1.0)}
    proportions = Predictive(pg.models.logistic, coef)(jax.random.key(0), X, counts=50)["y"]
    p = expit(-1)
    assert (proportions.mean(), proportions.var()) == pytest.approx((p, p * (1 - p) / 50), rel=0.06)
