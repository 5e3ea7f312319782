"""Which of the caller's data a fit copies, references and pickles."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import add_intercept, simulate_arrays, simulate_frame
from table_cases import PREDICTORS

import pplglm as pg


def test_small_inputs_are_copied_and_not_modified(data):
    X = data[PREDICTORS].to_numpy(copy=True)
    y = data.y.to_numpy(copy=True)
    w = data.w.to_numpy(copy=True)
    original = data.copy()
    fit = pg.linear(X, y, weights=w, cov="HC3")
    pg.logistic("label ~ center(a) + g", data, freq_weights="n").marginal_effects()
    pd.testing.assert_frame_equal(data, original)
    np.testing.assert_array_equal(np.column_stack([X, y, w]), data[[*PREDICTORS, "y", "w"]])
    residuals = fit.residuals()
    X[:] = y[:] = w[:] = 0
    pd.testing.assert_series_equal(fit.residuals(), residuals)


def test_residuals_raise_after_large_input_is_modified():
    data = simulate_frame(100_000)
    X = data[PREDICTORS].to_numpy(copy=True)
    fit = pg.linear(X, data.y)
    X[0] *= 2
    with pytest.raises(pg.DataError, match="changed in place"):
        fit.residuals()


def test_matrix_is_copied_if_small_after_dropping_rows():
    X, y, _ = simulate_arrays(30_000, 10)
    y[:5000] = np.nan
    A = add_intercept(X[5000:])
    fit = pg.linear(X, y, missing="drop")
    X *= 2
    expected = y[5000:] - A @ np.linalg.lstsq(A, y[5000:])[0]
    np.testing.assert_allclose(fit.residuals(), expected, atol=1e-8)


@pytest.mark.parametrize(
    "create_fit",
    [
        lambda d, X: pg.linear(d[X].to_numpy(), d.y, weights=d.w),
        lambda d, X: pg.linear(d[[*X, "n"]], d.y, weights=d.w),
        lambda d, X: pg.linear(scipy.sparse.csr_array(d[X].to_numpy()), d.y, weights=d.w),
        lambda d, X: pg.linear("y ~ a + b + c + g", d, weights="w"),
        lambda d, X: pg.linear(d[X].to_numpy()[1:], d.y[1:]),
        lambda d, X: pg.linear("y ~ a + b + c + g", d[1:]),
        lambda d, X: pg.linear("y ~ a + b + c + g", pa.table(d)[1:]),
        lambda d, X: pg.linear("y ~ a + b + c", d.convert_dtypes(dtype_backend="pyarrow")[1:]),
    ],
)
def test_pickle_contains_only_fitted_rows(create_fit):
    data = simulate_frame(100_000)
    data.loc[0, ["a", "g", "w"]] = 123.456, "left out", 0
    fit = create_fit(data, ["a", "b", "c"])
    serialized = pickle.dumps(fit)
    assert np.float64(123.456).tobytes() not in serialized
    assert b"left out" not in serialized
    np.testing.assert_allclose(pickle.loads(serialized).residuals(), fit.residuals(), atol=1e-9)
