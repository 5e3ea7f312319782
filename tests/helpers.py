"""Data and independent solvers that the tests share."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_diabetes

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT.parent / "shared" / "reference"

needs_reference = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="the public reference data is not in ../shared/reference"
)


def load_dataset(name):
    return _load_cached_dataset(name).copy()


@cache
def _load_cached_dataset(name):
    if name == "diabetes":
        return load_diabetes(as_frame=True, scaled=False).frame
    if name == "cancer":
        return load_breast_cancer(as_frame=True).frame.rename(columns=lambda c: c.replace(" ", "_"))
    data = getattr(sm.datasets, name).load_pandas().data
    if name == "fair":
        return data.assign(cheated=(data.affairs > 0) * 1)
    return data


def simulate_arrays(rows=200, columns=4, seed=0):
    """Unscaled columns, a measurement and a label."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, columns))
    eta = 0.3 + z @ rng.normal(size=columns) / np.sqrt(columns)
    X = z * np.geomspace(0.1, 100, columns) + np.linspace(-5, 5, columns)
    return X, eta + rng.normal(size=rows), (rng.random(rows) < expit(eta)) * 1


def simulate_frame(rows=200, seed=0):
    X, y, label = simulate_arrays(rows, 3, seed)
    rng = np.random.default_rng(seed + 1)
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        y=y,
        label=label,
        g=rng.choice(["north", "south", "west"], rows),
        h=rng.choice(["p", "q"], rows),
        w=rng.uniform(0.5, 3, rows),
        n=rng.integers(1, 5, rows),
        o=rng.normal(size=rows) / 2,
        firm=rng.integers(0, 25, rows),
    )


def add_intercept(X):
    return np.column_stack([np.ones(len(X)), X])


def solve_logistic_newton(A, y, precision=0.0, weights=1.0):
    """The penalised logistic optimum and its covariance, by plain damped Newton steps."""
    precision = np.broadcast_to(precision, A.shape[1])

    def loss(b):
        return (weights * (np.logaddexp(0, A @ b) - y * (A @ b))).sum() + precision @ b**2 / 2

    coef = np.zeros(A.shape[1])
    for _ in range(100):
        p = expit(A @ coef)
        hessian = (A.T * (weights * p * (1 - p))) @ A + np.diag(precision)
        step = np.linalg.solve(hessian, A.T @ (weights * (y - p)) - precision * coef)
        while loss(coef + step) > loss(coef) + 1e-9:
            step /= 2
        coef = coef + step
    return coef, np.linalg.inv(hessian)


def assert_matches(fit, coef, stderr):
    """The project's promise: within 1e-5 standard errors, and those to 1e-6."""
    if isinstance(coef, pd.Series):
        assert set(coef.index) == set(fit.coef.index)
        coef, stderr = coef[fit.coef.index], stderr[fit.coef.index]
    assert (np.abs(fit.coef.to_numpy() - coef) / stderr).max() < 1e-5
    np.testing.assert_allclose(fit.stderr, stderr, rtol=1e-6)


def assert_same_fit(fit, other):
    assert_matches(fit, other.coef.to_numpy(), other.stderr.to_numpy())
