"""Fits that use many blocks, a subsample or device arrays match the reference fits."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import (
    add_intercept,
    assert_matches,
    assert_same_fit,
    simulate_arrays,
    solve_logistic_newton,
)
from scipy.special import expit
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

import pplglm as pg


@pytest.mark.parametrize(
    "scenario", ["plain", "rare events", "sorted", "rare level", "heavy tails", "weights"]
)
def test_subsample_start_matches_newton_on_irregular_data(scenario):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(60_000, 5)), np.ones(60_000)
    if scenario == "rare level":
        X[:, 0] = np.arange(60_000) < 8
    if scenario == "heavy tails":
        X = rng.standard_t(1.5, X.shape)
    if scenario == "weights":
        w = rng.lognormal(0, 2, 60_000)
    y = (rng.random(60_000) < expit(X @ [0.3, 1, -1, 0.5, 0] - 8 * (scenario == "rare events"))) * 1
    if scenario == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    coef, cov = solve_logistic_newton(add_intercept(X), y, weights=w)
    assert_matches(pg.logistic(X, y, weights=w, cov="model"), coef, np.sqrt(cov.diagonal()))


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        np.float32,
        pd.DataFrame,
        lambda X: pd.DataFrame(dict(enumerate(X.T.copy())), copy=False),
    ],
)
def test_large_fit_does_not_copy_matrix(convert):
    X, y, label = simulate_arrays(300_000, 60)
    X = X.astype(np.float32).astype(float)
    expected = pg.linear(X, y), pg.logistic(X, label)
    converted = convert(X)
    with threadpool_limits(2):
        tracemalloc.start()
        fits = pg.linear(converted, y), pg.logistic(converted, label)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < X.nbytes / 4
    for fit, expected_fit in zip(fits, expected):
        assert_same_fit(fit, expected_fit)


def test_log_loss_matches_coefficients_at_loose_tol():
    X, _, label = simulate_arrays(100_000, 10)
    fit = pg.logistic(X, label, tol=10)
    assert fit.log_loss == pytest.approx(log_loss(label, fit.fitted), rel=1e-10)
