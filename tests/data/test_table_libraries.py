"""Tables from pandas, Polars and Arrow give the same fit, for every dtype."""

import datetime as dt
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same_fit
from hypothesis import given, settings
from hypothesis import strategies as st

import pplglm as pg

ROW_COUNT = 48
START_TIME = dt.datetime(2021, 3, 13)  # one day before a daylight saving transition in New York
NUMERIC_TERMS = ["x", "I(x * x)", "C(x)", "I(x > 2)", "np.log(x + 1)"]
TEXT_TERMS = ["x", "C(x)", "I(x == 'c')", "x.str.upper()", "x.isin(['a', 'b'])"]
TIME_TERMS = ["I(x.dt.hour)", "C(x.dt.day)", "I((x - x.min()).dt.total_seconds())", "C(x)"]


def create_timestamp_case(zone, unit):
    def create_value(k):
        return (START_TIME + dt.timedelta(hours=7 * k)).replace(tzinfo=zone and dt.UTC)

    return pa.timestamp(unit, zone), create_value, TIME_TERMS


COLUMN_CASES = {
    **{name: (pa.type_for_alias(name), int, NUMERIC_TERMS) for name in ("int8", "uint8", "int64")},
    **{name: (pa.type_for_alias(name), float, NUMERIC_TERMS) for name in ("float32", "float64")},
    "decimal": (pa.decimal128(9, 2), lambda k: Decimal(3 * k) / 4, NUMERIC_TERMS),
    "bool": (pa.bool_(), lambda k: k > 2, ["x", "I(~x)", "C(x)", "I(x + x)", "x:z"]),
    "string": (pa.string(), "abcdef".__getitem__, TEXT_TERMS),
    "large_string": (pa.large_string(), "abcdef".__getitem__, TEXT_TERMS),
    "naive": create_timestamp_case(None, "us"),
    "new_york": create_timestamp_case("America/New_York", "us"),
    "kolkata": create_timestamp_case("Asia/Kolkata", "ms"),
    "utc": create_timestamp_case("UTC", "ns"),
    "date": (pa.date32(), lambda k: START_TIME.date() + dt.timedelta(k), ["C(x)", "I(x.dt.day)"]),
    "time": (pa.time64("us"), dt.time, ["C(x)"]),
    "duration": (pa.duration("us"), dt.timedelta, ["I(x.dt.days)", "C(x)"]),
}
TABLE_CONVERTERS = {
    "arrow": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "polars": pl.from_arrow,
    "polars columns": lambda table: pl.from_arrow(table).to_dict(),
    "arrow columns": lambda table: dict(zip(table.column_names, table.columns)),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("column_type", COLUMN_CASES)
@settings(max_examples=6)
@given(seed=st.integers(0, 1000), has_nulls=st.booleans())
def test_fit_matches_pandas_for_each_library_and_dtype(column_type, seed, has_nulls):
    rng, (arrow_type, create_value, terms) = np.random.default_rng(seed), COLUMN_CASES[column_type]
    codes = rng.permutation(ROW_COUNT) % 6
    values = [None if has_nulls and j < 3 else create_value(int(k)) for j, k in enumerate(codes)]
    y, z = rng.normal(size=(2, ROW_COUNT))
    table = pa.table({"x": pa.array(values, arrow_type), "y": y + codes, "z": z})
    frame = table.to_pandas(date_as_object=False)
    for term in terms:
        expected = pg.linear(f"y ~ {term}", frame, missing="drop")
        for name, convert in TABLE_CONVERTERS.items():
            fit = pg.linear(f"y ~ {term}", convert(table), missing="drop")
            np.testing.assert_allclose(fit.coef, expected.coef, 1e-9, 1e-9, err_msg=name + term)
            if "min()" not in term:
                actual = expected.predict(convert(table))
                np.testing.assert_allclose(actual, expected.predict(frame), err_msg=name + term)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype(object),
        lambda d: d.astype({"g": "category", "n": "int8"}),
        lambda d: d.assign(a=d.a.map(Decimal)),
        lambda d: d.set_axis([7] * len(d)),
        lambda d: d.to_dict("list"),
        pl.from_pandas,
        lambda d: pl.from_pandas(d).with_columns(pl.col("g").cast(pl.Categorical)),
        pa.Table.from_pandas,
        lambda d: pa.Table.from_pandas(d.astype({"g": "category"})),
    ],
)
def test_converted_table_gives_same_fit_and_predictions(data, convert):
    data["flag"] = data.b > 0
    formula = "y ~ a + g + flag + C(n) + I(n**2 * a)"
    expected = pg.linear(formula, data, weights="w")
    fit = pg.linear(formula, convert(data), weights="w")
    assert list(fit.coef.index) == list(expected.coef.index)
    assert_same_fit(fit, expected)
    np.testing.assert_allclose(fit.predict(convert(data)), expected.fitted)
    columns = ["a", "n", "flag"]
    table = convert(data.assign(g="x"))
    if isinstance(table, pa.Table):
        table = table.select(columns)
    elif isinstance(table, dict):
        table = {c: table[c] for c in columns}
    else:
        table = table[columns]
    assert_same_fit(pg.linear(table, data.y.to_numpy()), pg.linear(data[columns], data.y))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_hour_accessor_uses_column_time_zone(convert):
    t = pd.date_range("2021-01-01", periods=48, freq="h", tz="America/New_York")
    fit = pg.linear("y ~ I(t.dt.hour)", convert(pd.DataFrame({"t": t, "y": 2.0 * t.hour})))
    np.testing.assert_allclose(fit.coef, [0, 2], atol=1e-9)


def test_list_of_dicts_is_accepted_as_table(data):
    fit, records = pg.linear("y ~ a + g", data), data.to_dict("records")
    np.testing.assert_allclose(fit.predict(records), fit.fitted)
    assert_same_fit(pg.linear("y ~ a + g", records), fit)
    assert fit.predict([{"a": 1, "g": "west"}, {"g": "west"}]).isna().tolist() == [False, True]


def test_record_batch_is_accepted_as_table(data):
    batch, expected = pa.record_batch(data), smf.ols("y ~ a + g", data).fit()
    np.testing.assert_allclose(pg.linear("y ~ a + g", batch).predict(batch), expected.fittedvalues)
    assert_same_fit(pg.linear(batch.select(["a"]), batch["y"]), pg.linear("y ~ a", data))


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_low_precision_floats_match_float64_fit(data, convert, dtype):
    X, y, w = (convert(data[c].to_numpy().astype(dtype)) for c in (["a", "b"], "y", "w"))
    expected = pg.linear(*(np.asarray(x, float) for x in (X, y)), weights=np.asarray(w, float))
    fit = pg.linear(X, y, weights=w)
    assert_same_fit(fit, expected)
    np.testing.assert_allclose(fit.predict(X), expected.fitted)
    table = {"a": X[:, 0], "b": X[:, 1], "y": y}
    assert_same_fit(pg.linear("y ~ a + b", table, weights=w), expected)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_two_way_cluster_table_matches_column_names(data, convert):
    expected = pg.linear("y ~ a", data, cluster=["firm", "n"])
    assert_same_fit(pg.linear("y ~ a", data, cluster=convert(data[["firm", "n"]])), expected)
