"""The priors that the closed forms support, and the remedies for those they do not."""

from functools import partial

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import add_intercept
from input_remedy_helpers import (
    DATA,
    FORMULA_CALL,
    X,
    Y,
    assert_remedies_recover_slope,
    make_case,
    parametrize_cases,
)

import pplglm as pg
from pplglm import closed_form


@pytest.mark.parametrize("sigma", [None, 2.0])
def test_multivariate_normal_prior_matches_analytic_posterior(data, sigma):
    mean, covariance = np.array([1.0, -1.0]), np.array([[0.5, 0.02], [0.02, 0.001]])
    prior = dist.MultivariateNormal(mean, covariance)
    fit = pg.linear("y ~ a + b", data, prior=prior, sigma=sigma)
    A = add_intercept(data[["a", "b"]])
    precision, variance = np.pad(np.linalg.inv(covariance), (1, 0)), fit.mode["sigma"] ** 2
    cov = np.linalg.inv(A.T @ A / variance + precision)
    expected = cov @ (A.T @ data.y / variance + precision @ [0, *mean])
    for column in ("svi", "closed_form"):
        np.testing.assert_allclose(fit.compare_closed_form()[column], expected, rtol=1e-5)
    posterior = pg.closed_form.posterior("y ~ a + b", data, prior, variance**0.5)
    np.testing.assert_allclose(posterior.cov, cov, rtol=1e-5)


def sample_posterior_mean():
    draws = FORMULA_CALL(prior=dist.Normal(0, 1)).sample(draws=200, chains=1)
    return draws.posterior["coef"].mean(["chain", "draw"]).to_series()


def compute_posterior_mean(data=DATA, **keywords):
    return closed_form.posterior("y ~ x", data, **keywords).mean


@parametrize_cases(
    make_case(
        "Use a flat or Ridge prior, or a normal one with sigma= a number",
        partial(compute_posterior_mean, prior=dist.Normal(0, 1)),
        compute_posterior_mean,
        partial(compute_posterior_mean, prior=pg.Ridge(0.01)),
        partial(compute_posterior_mean, prior=dist.Normal(0, 1), sigma=0.5),
        sample_posterior_mean,
    ),
    make_case(
        "Give sigma= a number",
        partial(compute_posterior_mean, DATA[:4]),
        partial(compute_posterior_mean, DATA[:4], sigma=0.5),
    ),
    make_case(
        "Take it from a fit: fit.lam",
        partial(closed_form.ridge, X, Y, "loo"),
        lambda: closed_form.ridge(X, Y, pg.linear(X, Y, prior=pg.Ridge("loo")).lam),
    ),
    make_case(
        "Remove it, or add a prior: closed_form.ridge(X, y, lam)",
        partial(closed_form.ols, X.assign(copy=X.z), Y),
        partial(closed_form.ols, X, Y),
        partial(closed_form.ridge, X.assign(copy=X.z), Y, 0.01),
    ),
)
def test_closed_form_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)
