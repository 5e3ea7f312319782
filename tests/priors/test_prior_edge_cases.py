"""Priors combined with extreme scales, separated levels and rare levels."""

import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.sparse
import standardized_data as standardized
from helpers import add_intercept, assert_matches, simulate_arrays, solve_logistic_newton

import pplglm as pg


@pytest.mark.parametrize("convert_matrix", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
def test_standardized_ridge_is_accurate_with_large_column_mean(convert_matrix, intercept):
    X = standardized.X * [1, 60] + [0, 1.7e9]
    prior = pg.Ridge(0.1, standardize=True)
    fit = pg.linear(convert_matrix(X), standardized.Y, prior=prior, intercept=intercept)
    scaled = pg.linear(X / [1, 60], standardized.Y, prior=pg.Ridge(0.1), intercept=intercept)
    np.testing.assert_allclose(fit.coef.iloc[-2:] * [1, 60], scaled.coef.iloc[-2:], rtol=1e-6)


@pytest.mark.parametrize("row_count", [500, 3000])
@pytest.mark.parametrize("sd", [1e3, 1e5])
def test_vague_prior_on_separated_level_matches_newton(row_count, sd):
    X, _, label = simulate_arrays(row_count, 2)
    X[:, 1], label[:6] = np.arange(row_count) < 6, 1
    coef, cov = solve_logistic_newton(add_intercept(X), label, np.array([0, 1, 1]) / sd**2)
    assert_matches(pg.logistic(X, label, prior=dist.Normal(0, sd)), coef, np.sqrt(cov.diagonal()))


def test_vague_prior_meets_convergence_tolerance_on_every_seed():
    for seed in range(40):
        X, _, label = simulate_arrays(500, 2, seed)
        X[:, 1], label[:6] = np.arange(500) < 6, 1
        coef, cov = solve_logistic_newton(add_intercept(X), label, np.array([0, 1e-10, 1e-10]))
        fit = pg.logistic(X, label, prior=dist.Normal(0, 1e5))
        assert (abs(fit.coef - coef) / np.sqrt(cov.diagonal())).max() < 1e-5


def test_wide_ridge_stderr_is_accurate_for_large_scale_column():
    rng = np.random.default_rng(0)
    X, y, scale = rng.normal(size=(40, 200)), rng.normal(size=40), np.append(1e9, np.ones(199))
    fit = pg.linear(X * scale, y, prior=pg.Ridge(0.1), sigma=1, intercept=False)
    expected = np.sqrt(np.linalg.inv(X.T @ X + np.diag(4 / scale**2)).diagonal()) / scale
    np.testing.assert_allclose(fit.stderr, expected, rtol=1e-6)
    np.testing.assert_allclose(np.diag(fit.cov), expected**2, rtol=2e-6)


def test_firth_fits_singleton_level_at_three_quarters():
    """Firth's penalty adds half an event and half a non-event to the row: 1.5 of 2."""
    X, _, label = simulate_arrays(3000, 2)
    X[:, 1], label[0] = np.arange(3000) < 1, 1
    assert pg.logistic(X, label, prior=pg.Jeffreys()).fitted[0] == pytest.approx(0.75)


@pytest.mark.parametrize("slope", [3, 103])
def test_sigma_bound_below_response_sd_does_not_change_mode(slope):
    y = slope * standardized.X[:, 0] + standardized.Y
    fit = pg.linear(standardized.X, y, sigma=dist.Uniform(0, 2))
    assert fit.mode["sigma"] == pytest.approx(pg.linear(standardized.X, y).mode["sigma"])
