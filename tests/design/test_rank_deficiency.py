"""Collinear columns are named in the error, and are estimable under a ridge prior."""

import numpy as np
import pandas as pd
import pytest
import standardized_data as standardized
from helpers import simulate_arrays

import pplglm as pg

X, Y, LABEL = simulate_arrays()


def test_too_few_rows_raise_unless_saturated_with_known_sigma():
    with pytest.raises(pg.CollinearityError, match="prior"):
        pg.linear(X[:3], Y[:3])
    with pytest.raises(pg.DataError, match="sigma"):
        pg.linear(X[:5], Y[:5])
    np.testing.assert_allclose(pg.linear(X[:5], Y[:5], sigma=1).fitted, Y[:5])


@pytest.mark.parametrize("fit_function", [pg.linear, pg.logistic])
@pytest.mark.parametrize("row_count", [200, 50_000])
@pytest.mark.parametrize(
    ("create_columns", "names"),
    [
        (lambda d: {"d": d.b > 0, "e": d.b <= 0}, ["Intercept", "d", "e"]),
        (lambda d: {"k": 0.1}, ["Intercept", "k"]),
        (lambda d: {"k": np.where(d.b > 0, 0.1 + 0.2, 0.3)}, ["Intercept", "k"]),
        (lambda d: {"z": 0.0}, ["z"]),
        (lambda d: {"duplicate": d.a}, ["a", "duplicate"]),
        (lambda d: {"combination": 0.1 * d.a + 0.7 * d.c}, ["a", "c", "combination"]),
        (lambda d: {"shifted": d.a + 1e7}, ["Intercept", "a", "shifted"]),
    ],
)
def test_collinearity_error_names_dependent_columns(fit_function, row_count, create_columns, names):
    X, _, label = simulate_arrays(row_count, 3)
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    table = table.assign(**create_columns(table))
    with pytest.raises(pg.CollinearityError) as error_info:
        fit_function(table, label)
    assert [name for name in ["Intercept", *table] if repr(name) in str(error_info.value)] == names
    assert np.isfinite(fit_function(table, label, prior=pg.Ridge(0.01)).stderr).all()


@pytest.mark.parametrize("lam", [1e-8, 1e-3])
def test_ridge_gives_duplicate_columns_equal_coefficients(lam):
    fit = pg.linear(X[:, [3, 3, 0]], Y, prior=pg.Ridge(lam))
    assert fit.coef["x0"] == pytest.approx(fit.coef["x1"], rel=1e-8)
    merged = pg.closed_form.ridge(X[:, [3, 0]] * [2**0.5, 1], Y, lam)
    assert fit.coef["x0"] == pytest.approx(merged["x0"] / 2**0.5, rel=1e-8)


@pytest.mark.parametrize("shift", [1e4, 1e6])
def test_closed_form_raises_for_shifted_duplicate_column(shift):
    with pytest.raises(pg.CollinearityError):
        pg.closed_form.ols(standardized.X[:, [0, 0]] + [0, shift], standardized.Y)
