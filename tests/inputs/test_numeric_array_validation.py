"""The dtypes, values and shapes that array arguments may have."""

import numpy as np
import pandas as pd
import pytest
import standardized_data as standardized
from helpers import add_intercept, simulate_arrays

import pplglm as pg

X, Y, LABEL = simulate_arrays()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16, np.float32, object])
@pytest.mark.parametrize("row_count", [50, 100_000])
def test_integer_values_match_least_squares_in_every_dtype(dtype, row_count):
    integers = np.random.default_rng(0).integers(0, 127, (row_count, 4))
    fit = pg.linear(integers[:, 1:].astype(dtype), integers[:, 0].astype(dtype))
    np.testing.assert_allclose(
        fit.coef, np.linalg.lstsq(add_intercept(integers[:, 1:]), integers[:, 0])[0], rtol=1e-9
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.logistic(X, 0 * LABEL), "one class"),
        (lambda: pg.linear(X[:0], Y[:0]), "no rows"),
        (lambda: pg.linear(np.where(X > 150, np.inf, X), Y), "infinite values in 'x3'"),
        (lambda: pg.logistic(np.where(X > 150, -np.inf, X), LABEL), "infinite values in 'x3'"),
        (lambda: pg.linear(X, np.where(Y > 2, np.inf, Y)), "infinite"),
        (lambda: pg.linear(X, Y, weights=Y), "negative"),
        (lambda: pg.linear(X * 1e200, Y), "Rescale"),
        (lambda: pg.logistic(X * 1e200, LABEL), "Rescale"),
        (lambda: pg.linear(X, Y[1:]), "199 values"),
        (lambda: pg.linear(X, X), "one column"),
        (lambda: pg.linear(X[:, :0], Y, intercept=False), "no terms"),
    ],
)
def test_invalid_array_values_or_shapes_raise(call, message):
    with pytest.raises(pg.DataError, match=message):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((pd.DataFrame(standardized.X), standardized.Y), "NumPy arrays"),
        ((np.where(standardized.X > 2, np.nan, standardized.X), standardized.Y), "missing"),
        ((standardized.X, standardized.Y[:-1]), "shape"),
    ],
)
def test_fit_model_raises_for_invalid_arguments(arguments, message):
    with pytest.raises(pg.DataError, match=message):
        pg.fit_model(pg.models.linear, *arguments)
