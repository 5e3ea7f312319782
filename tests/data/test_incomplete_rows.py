"""Missing values raise an error by default, and ``missing="drop"`` drops their rows."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from helpers import assert_matches, assert_same_fit, simulate_frame
from table_cases import PREDICTORS

import pplglm as pg


@pytest.mark.parametrize("row_count", [200, 100_000])
def test_missing_values_raise_by_default_and_are_dropped_on_request(row_count):
    data = simulate_frame(row_count)
    data.loc[[1, 2], "a"] = data.loc[3, "c"] = np.nan
    message = r"'a' \(2\), 'c' \(1\).*missing=\"drop\""
    for call in (
        lambda: pg.linear("y ~ a + c", data),
        lambda: pg.linear(data[PREDICTORS], data.y),
        lambda: pg.logistic(data[PREDICTORS], data.label),
    ):
        with pytest.raises(pg.DataError, match=message):
            call()
    data.loc[4, "w"] = data.loc[5, "y"] = data.loc[6, "g"] = np.nan
    keywords = {
        "weights": data.w.to_numpy(),
        "offset": data.o,
        "cluster": data.g,
        "missing": "drop",
    }
    expected = pg.linear("y ~ a + b + c", data.dropna(), weights="w", offset="o", cluster="g")
    for fit in (
        pg.linear("y ~ a + b + c", data, **keywords),
        pg.linear(data[PREDICTORS], data.y, **keywords),
    ):
        assert_same_fit(fit, expected)
        assert fit.residuals().index.equals(data.dropna().index)
        assert "6 dropped" in str(fit)


def test_empty_rows_and_missing_values_in_unused_columns_are_ignored(data):
    expected = pg.linear("y ~ a + g", data)
    padded = data.reindex(range(-2, 203))
    padded.loc[5, "b"] = np.nan
    assert_same_fit(pg.linear("y ~ a + g", padded), expected)
    assert_same_fit(pg.linear("y ~ a + g", pl.from_pandas(padded)), expected)
    assert_same_fit(pg.linear(padded[["a"]], padded.y), pg.linear("y ~ a", data))
    with pytest.raises(pg.DataError, match=r"'g' \(1\)"):
        pg.linear("y ~ g", data.assign(g=data.g.mask(data.index == 0, " ")))


def test_rows_are_dropped_from_string_view_int128_and_binary_tables(data):
    data.loc[3, "a"] = np.nan
    expected = smf.ols("y ~ a + g", data).fit()
    arrow = pa.table(
        {"note": pa.array(data.h.tolist(), pa.string_view()), "y": data.y, "a": data.a}
    )
    arrow = arrow.append_column("g", pa.array(data.g.tolist(), pa.string_view()))
    polars = pl.from_pandas(data).select(pl.col("n").cast(pl.Int128), "y", "a", "g")
    polars = polars.select(pl.lit(b"\xff").alias("raw"), pl.all())
    for table in (arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype), polars, polars.to_dict()):
        assert_matches(pg.linear("y ~ a + g", table, missing="drop"), expected.params, expected.bse)
