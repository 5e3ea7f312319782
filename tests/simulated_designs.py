"""Simulated panels and correlated arrays that several test files share."""

import numpy as np
import pandas as pd
from scipy.special import expit


def simulate_panel(row_count=6000, firm_count=120, seed=0):
    """Simulate a firm-year panel with one response column per family, named after it."""
    rng = np.random.default_rng(seed)
    firm = np.arange(row_count) % firm_count
    year = rng.integers(0, 9, row_count)
    x, z = rng.normal(size=(2, row_count))
    eta = 0.4 * x + rng.normal(size=firm_count)[firm] / 3 + year / 20
    responses = {
        "linear": eta + rng.normal(size=row_count) * (1 + abs(x)),
        "logistic": 1 * (rng.random(row_count) < expit(eta)),
        "poisson": rng.poisson(3 * np.exp(eta)),
        "gamma": rng.gamma(3, np.exp(eta)),
        "student_t": eta + rng.standard_t(3, row_count),
    }
    row_arguments = {
        "w": rng.integers(1, 4, row_count),
        "o": z / 9,
        "site": rng.integers(0, 30, row_count),
    }
    predictors = {"x": x, "z": 50 + z, "firm": firm, "year": year}
    return pd.DataFrame(responses | row_arguments | predictors)


def simulate_correlated_arrays(row_count, column_count, family="linear", seed=0, rescale=True):
    """Simulate AR(1) columns with at most four nonzero slopes; `rescale` scales and shifts them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    for j in range(1, column_count):
        X[:, j] = 0.8 * X[:, j - 1] + 0.6 * X[:, j]
    slopes = np.array([1, -0.7, 0.5, 0.3])[: min(column_count, 4)]
    eta = X[:, :: max(column_count // 4, 1)][:, :4] @ slopes
    y = {
        "linear": eta + rng.normal(size=row_count),
        "logistic": 1.0 * (rng.random(row_count) < expit(eta)),
        "poisson": 1.0 * rng.poisson(np.exp(eta / 2)),
    }[family]
    if rescale:
        scales = rng.permutation(np.geomspace(0.01, 100, column_count))
        X = X * scales + rng.uniform(-50, 50, column_count)
    return X, y
