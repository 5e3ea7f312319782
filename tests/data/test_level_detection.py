"""The levels of a factor, and their order, do not depend on the column's dtype."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from helpers import assert_matches
from table_cases import TEXT_CONVERTERS, to_arrow_dictionary

import pplglm as pg


def test_unused_level_has_no_column(data):
    data["g"] = pd.Categorical(data.g, ["east", "west", "south", "north"])
    assert list(pg.linear("y ~ g", data).coef.index) == ["Intercept", "g[T.south]", "g[T.north]"]


@pytest.mark.parametrize("convert", TEXT_CONVERTERS)
def test_numeric_string_levels_are_sorted_by_value(data, convert):
    data["k"] = 8 + data.firm % 5
    expected = smf.ols("y ~ C(k, Poly)", data).fit()
    fit = pg.linear("y ~ C(s, contr.poly)", convert(data.assign(s=data.k.astype(str))))
    assert_matches(fit, expected.params.to_numpy(), expected.bse.to_numpy())


def test_numeric_arrow_dictionary_is_coded_as_factor(data):
    fit = pg.linear("y ~ s", to_arrow_dictionary(data.assign(s=data.n)))
    assert list(fit.coef.index) == ["Intercept", "s[T.2]", "s[T.3]", "s[T.4]"]


def test_polars_enum_with_nulls_keeps_declared_level_order(data):
    data.loc[3, "g"] = data.loc[5, "a"] = None
    table = pl.from_pandas(data).with_columns(pl.col("g").cast(pl.Enum(["west", "north", "south"])))
    fit = pg.linear("y ~ a + g", table, missing="drop")
    assert list(fit.coef.index) == ["Intercept", "a", "g[T.north]", "g[T.south]"]
    np.testing.assert_allclose(fit.fitted, pg.linear("y ~ a + g", data.dropna()).fitted)


def test_dict_of_columns_keeps_declared_level_order(data):
    order = ["west", "north", "south"]
    ordered = pa.array(pd.Categorical(data.g, order, ordered=True))
    for g in (
        pl.Series(data.g.tolist(), dtype=pl.Enum(order)),
        ordered,
        pa.chunked_array([ordered]),
    ):
        for y in (pl.Series(data.y), data.y.set_axis(data.index[::-1])):
            fit = pg.linear("y ~ g", {"y": y, "g": g})
            assert list(fit.coef.index) == ["Intercept", "g[T.north]", "g[T.south]"]
            assert fit.coef["Intercept"] == pytest.approx(data.y[data.g == "west"].mean())


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda ids: pd.Series(ids, dtype="Int64"),
        lambda ids: pd.Series(ids, dtype="uint64[pyarrow]"),
        lambda ids: pd.Series(ids, dtype=object),
        lambda ids: [k and Decimal(k) for k in ids],
        lambda ids: [k and k + 2**70 for k in ids],
        pl.Series,
        lambda ids: pl.Series(ids, dtype=pl.Int128),
        pa.array,
    ],
)
def test_large_integer_ids_with_null_remain_distinct(data, convert):
    data["k"] = data.firm % 12
    ids, complete_rows = convert([None, *(10**16 + k for k in data.k.tolist()[1:])]), data[1:]
    table = {"y": data.y, "a": data.a, "id": ids}
    expected = smf.ols("y ~ a", complete_rows).fit(
        cov_type="cluster", cov_kwds={"groups": complete_rows.k}
    )
    for fit in (
        pg.linear("y ~ a", table, cluster="id", missing="drop"),
        pg.linear(data[["a"]], data.y, cluster=ids, missing="drop"),
    ):
        assert_matches(fit, expected.params, expected.bse)
    fit = pg.linear("y ~ C(id)", table, missing="drop")
    np.testing.assert_allclose(
        fit.predict(table)[1:], complete_rows.groupby("k").y.transform("mean")
    )


def test_large_integer_predictor_with_null_remains_numeric(data):
    X = pd.DataFrame({"t": pd.array([None, *(data.firm[1:] * 10**16)], "Int64")})
    slope = np.polyfit(data.firm[1:], data.y[1:], 1)[0]
    assert pg.linear(X, data.y, missing="drop").coef["t"] * 1e16 == pytest.approx(slope)


def test_ids_rounded_by_float_conversion_raise_data_error(data):
    data["id"] = 1e16 + data.firm
    for call in (
        lambda: pg.linear("y ~ C(id)", data),
        lambda: pg.linear("y ~ a", data, cluster="id"),
    ):
        with pytest.raises(pg.DataError, match="Int64"):
            call()
    assert len(pg.linear("y ~ C(dose)", data.assign(dose=1e16 * data.n)).coef) == 4
