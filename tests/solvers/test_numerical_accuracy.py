"""Fits keep their precision under extreme scales and shifts, and in minimal designs."""

import numpy as np
import pytest
import scipy.sparse
import standardized_data as standardized
import statsmodels.api as sm
from helpers import (
    add_intercept,
    assert_matches,
    assert_same_fit,
    simulate_arrays,
    solve_logistic_newton,
)

import pplglm as pg

X, Y, LABEL = simulate_arrays()


@pytest.mark.parametrize("unit", [1e-60, 1e-6, 1e6, 1e60])
def test_fit_is_equivariant_to_response_scale(unit):
    base = pg.linear(X, Y)
    assert_matches(pg.linear(X, Y * unit), base.coef * unit, base.stderr * unit)


@pytest.mark.parametrize(("fit_function", "y"), [(pg.linear, Y), (pg.logistic, LABEL)])
@pytest.mark.parametrize("shift", [1e4, 2.0**40])
def test_slopes_are_equivariant_to_column_scale_and_shift(fit_function, y, shift):
    integers = np.round(X * 64)
    base = fit_function(integers, y)
    fit = fit_function(integers * [1e4, 1, 1, 1e-30] + [0, shift, 0, 0], y)
    np.testing.assert_allclose(fit.coef[1:] * [1e4, 1, 1, 1e-30], base.coef[1:], rtol=1e-8)
    np.testing.assert_allclose(fit.stderr[1:] * [1e4, 1, 1, 1e-30], base.stderr[1:], rtol=1e-6)


def test_exact_line_is_recovered_with_large_predictor():
    x = np.linspace(1.3e14, 1.9e14, 10)
    fit = pg.linear(x, 2e-13 * x + 5)
    np.testing.assert_allclose(fit.coef, [5, 2e-13], rtol=1e-12)


def test_sigma_is_accurate_with_small_noise_on_large_response():
    rng = np.random.default_rng(0)
    x, noise = 1.7e9 + np.arange(5000.0), rng.integers(-9, 9, 5000) / 2**14
    reference = sm.OLS(noise, add_intercept(x - 1.7e9)).fit()
    fit = pg.linear(x, x + noise)
    assert fit.sigma == pytest.approx(np.sqrt(reference.scale), rel=1e-9)
    assert abs(fit.coef["x0"] - 1 - reference.params[1]) < 1e-5 * reference.bse[1]


def test_intercept_only_fit_matches_analytic_estimate():
    fit = pg.linear("y ~ 1", {"y": [1, 2, 3, 4, 5]})
    assert (fit.coef.item(), fit.mode["sigma"], fit.sigma) == pytest.approx((3, 2**0.5, 2.5**0.5))
    fit = pg.logistic("y ~ 1", {"y": [0, 1, 1, 0]})
    assert fit.coef.item() == pytest.approx(0, abs=1e-12)
    assert fit.convergence.converged


def test_ridge_slopes_are_invariant_to_response_shift_and_row_duplication():
    base = pg.linear(X, Y, prior=pg.Ridge(0.5)).coef
    shifted = pg.linear(X, Y + 1000, prior=pg.Ridge(0.5)).coef
    np.testing.assert_allclose(shifted - base, [1000, 0, 0, 0, 0], atol=1e-9)
    np.testing.assert_allclose(
        pg.linear(np.tile(X, (2, 1)), np.tile(Y, 2), prior=pg.Ridge(0.5)).coef, base
    )


@pytest.mark.parametrize(("fit_function", "y"), [(pg.linear, Y), (pg.logistic, LABEL)])
def test_zero_weight_rows_match_dropped_rows(fit_function, y):
    fit, expected = fit_function(X, y, weights=np.arange(200) >= 20), fit_function(X[20:], y[20:])
    assert_same_fit(fit, expected)
    assert (fit.nobs, fit.aic) == pytest.approx((180, expected.aic))


def test_large_offset_in_column_span_shifts_coefficients():
    A, expected = add_intercept(standardized.X), pg.logistic(standardized.X, standardized.LABEL)
    for shift in ([-20, 0, 0], [0, 40, 0]):
        fit = pg.logistic(A, standardized.LABEL, intercept=False, offset=A @ shift)
        assert_matches(fit, expected.coef.to_numpy() - shift, expected.stderr.to_numpy())


def test_subsample_initialization_with_rare_levels_matches_newton():
    X, _, label = simulate_arrays(60_000, 3)
    X = np.hstack([X, np.arange(60_000)[:, None] // 20 == np.arange(5)])
    fit = pg.logistic(X, label)
    coef, cov = solve_logistic_newton(add_intercept(X), label)
    assert_matches(fit, coef, np.sqrt(cov.diagonal()))
    assert_same_fit(pg.logistic(scipy.sparse.csr_array(X), label), fit)
    assert fit.convergence.steps < 10
