"""Misaligned, mistyped and misnamed columns raise errors that name the cause."""

import numpy as np
import pandas as pd
import pytest
from table_cases import PREDICTORS

import pplglm as pg


def test_mismatched_index_raises_data_error(data):
    shuffled = data.sample(frac=1, random_state=0)
    external = shuffled.a  # noqa: F841
    for call in (
        lambda: pg.linear(data[PREDICTORS], shuffled.y),
        lambda: pg.linear("y ~ a", data, weights=shuffled.w),
        lambda: pg.linear(data[PREDICTORS].to_numpy(), data.y, offset=shuffled.o),
    ):
        with pytest.raises(pg.DataError, match="index"):
            call()
    with pytest.raises(pg.DataError, match="index"):
        pg.linear("y ~ external", data)


@pytest.mark.parametrize("malformed", ["1,5", "3 ", "n.a.", "$1,200", "12%"])
@pytest.mark.parametrize("dtype", [object, "string"])
def test_numeric_text_error_names_column_and_malformed_value(data, malformed, dtype):
    data["x"] = pd.Series([malformed] * 5 + data.n.astype(str).tolist()[5:], dtype=dtype)
    for call in (
        lambda: pg.linear("y ~ x", data),
        lambda: pg.linear(data[["x"]], data.y),
        lambda: pg.linear("x ~ y", data),
    ):
        with pytest.raises(pg.DataError) as exc_info:
            call()
        assert "'x'" in str(exc_info.value)
        assert repr(malformed) in str(exc_info.value)
    assert len(pg.linear("y ~ C(x)", data).coef) == 5


def test_dates_and_near_duplicate_levels_raise_data_error(data):
    with pytest.raises(pg.DataError, match="dates"):
        pg.linear("y ~ day", data.assign(day=pd.date_range("2020", periods=200)))
    with pytest.raises(pg.DataError, match="case, spaces"):
        pg.linear("y ~ g", data.assign(g=data.g.mask(data.index == 0, "west ")))


def test_misspelt_or_duplicate_name_raises(data):
    data = data.rename(columns={"a": "height"})
    for call in (
        lambda: pg.linear("y ~ hieght", data),
        lambda: pg.linear("y ~ log(Height)", data),
        lambda: pg.linear("y ~ b", data, weights="heigth"),
    ):
        with pytest.raises(pg.DataError, match="Did you mean 'height'"):
            call()
    with pytest.raises(TypeError, match="wieghts"):
        pg.linear("y ~ b", data, wieghts="w")
    with pytest.raises(pg.DataError, match="More than one"):
        pg.linear("y ~ b", data[["y", "b", "b"]])


def test_predict_rejects_permuted_default_column_names(data):
    X = data[["a", "b", "c"]].set_axis(["x1", "x2", "x0"], axis=1)
    fit = pg.linear(X.to_numpy(), data.y)
    for new_data in (X, X.sort_index(axis=1).assign(x3=0)):
        with pytest.raises(pg.DataError, match="to_numpy"):
            fit.predict(new_data)
    for names in (["x0", "x1", "x2"], ["x1", "x2", "x3"]):
        np.testing.assert_allclose(fit.predict(X.set_axis(names, axis=1)), fit.fitted)
