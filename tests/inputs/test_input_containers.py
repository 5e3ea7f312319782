"""Record arrays, Dask arrays, nested columns and sparse matrices as inputs."""

import dask.dataframe as dd
import polars as pl
import pytest
import scipy.sparse
from coef_assertions import assert_same_coef

import pplglm as pg


def test_record_dask_and_nested_inputs_are_accepted(data):
    expected, dask_frame = pg.linear("y ~ a + b", data), dd.from_pandas(data, 3)
    assert_same_coef(pg.linear(data[["a", "b"]].to_records(index=False), data.y), expected)
    assert_same_coef(pg.linear(dask_frame[["a", "b"]].values, dask_frame.y.values), expected)
    assert_same_coef(pg.linear("y ~ I(\u00b5) + b", data.rename(columns={"a": "\u00b5"})), expected)
    struct_frame = pl.from_pandas(data.assign(a=data.a.shift())).with_columns(s=pl.struct("b", "c"))
    assert pg.linear("y ~ a", struct_frame, missing="drop").nobs == len(data) - 1


def test_small_sparse_matrix_is_copied(data):
    X = scipy.sparse.csr_array(data[["a", "b"]].to_numpy())
    fit = pg.linear(X, data.y)
    first_prediction = fit.predict(X[0]).item()
    X.data *= 2
    assert fit.fitted[0] == pytest.approx(first_prediction)


def test_categorical_column_in_x_raises_data_error(data):
    with pytest.raises(pg.DataError, match="must be numeric"):
        pg.linear(data[["a", "n"]].astype({"n": "category"}), data.y)
