"""Errors about tables and their columns name a remedy, and the corrected calls succeed."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_helpers import capture_error_message
from input_remedy_helpers import (
    DATA,
    FORMULA_CALL,
    INCOMPLETE_DATA,
    IS_FIRST_ROW,
    MISSPELT_DATA,
    TABLE_CONSTRUCTORS,
    assert_remedies_recover_slope,
    defer_linear,
    make_case,
    parametrize_cases,
)

import pplglm as pg

LARGE_ID_CSV = DATA.assign(k=DATA.k + 2**54).to_csv(index=False)
INFINITE_DATA = DATA.assign(z=DATA.z.mask(IS_FIRST_ROW, np.inf))
DECIMAL_COMMA_DATA = DATA.assign(z=DATA.z.map("{:.4f}".format).str.replace(".", ","))
THOUSANDS_SEPARATOR_DATA = DATA.assign(z=(1000 * DATA.z).map("{:,.0f}".format))
DATETIME_DATA = DATA.assign(day=pd.date_range("2020", periods=10).repeat(12))


def read_large_ids(dtype):
    return pd.read_csv(io.StringIO(LARGE_ID_CSV), dtype={"k": dtype})


@parametrize_cases(
    make_case(
        "Call .collect() on it",
        defer_linear("y ~ x", pl.from_pandas(DATA).lazy()),
        defer_linear("y ~ x", pl.from_pandas(DATA).lazy().collect()),
    ),
    make_case(
        "Rename or drop one",
        defer_linear("y ~ x", DATA.rename(columns={"z": "x"})),
        FORMULA_CALL,
        defer_linear("y ~ x", DATA.drop(columns="z")),
    ),
    make_case("Did you mean 'x'?", defer_linear("y ~ X", DATA), FORMULA_CALL),
    make_case(
        'integers or text, as with read_csv\'s dtype="Int64"',
        defer_linear("y ~ x + (1 | k)", read_large_ids(float)),
        defer_linear("y ~ x + (1 | k)", read_large_ids("Int64")),
        defer_linear("y ~ x + (1 | k)", read_large_ids(str)),
    ),
    make_case(
        "Read them again",
        defer_linear("y ~ x", read_large_ids(float), cluster="k"),
        defer_linear("y ~ x", read_large_ids("Int64"), cluster="k"),
        defer_linear("y ~ x", read_large_ids(str), cluster="k"),
    ),
    make_case(
        "give read_csv decimal= or thousands=, or remove symbols",
        defer_linear("y ~ x + z", DECIMAL_COMMA_DATA),
        defer_linear(
            "y ~ x + z",
            pd.read_csv(io.StringIO(DECIMAL_COMMA_DATA.to_csv(decimal=",")), decimal=","),
        ),
        defer_linear(
            "y ~ x + z", DATA.assign(z=pd.to_numeric(DECIMAL_COMMA_DATA.z.str.replace(",", ".")))
        ),
    ),
    make_case(
        "thousands=",
        defer_linear("y ~ x + z", THOUSANDS_SEPARATOR_DATA),
        defer_linear(
            "y ~ x + z", pd.read_csv(io.StringIO(THOUSANDS_SEPARATOR_DATA.to_csv()), thousands=",")
        ),
    ),
    make_case(
        "Convert them to numbers, such as days elapsed",
        defer_linear("y ~ x + day", DATETIME_DATA),
        defer_linear(
            "y ~ x + day",
            DATETIME_DATA.assign(day=(DATETIME_DATA.day - DATETIME_DATA.day[0]).dt.days),
        ),
        defer_linear("y ~ x + C(day)", DATETIME_DATA),
    ),
    make_case(
        "Check the data and any filter", defer_linear("y ~ x", DATA.query("g == 'z'")), FORMULA_CALL
    ),
)
def test_table_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


@pytest.mark.parametrize("make_table", TABLE_CONSTRUCTORS.values(), ids=TABLE_CONSTRUCTORS)
@parametrize_cases(
    make_case(
        'Impute them, or pass missing="drop"',
        ("z", INCOMPLETE_DATA, "raise"),
        ("z", INCOMPLETE_DATA.fillna(1), "raise"),
        ("z", INCOMPLETE_DATA, "drop"),
    ),
    make_case(
        "Impute them, or remove the columns with the most missing values",
        ("z", DATA.assign(z=np.nan), "drop"),
        ("z", DATA, "drop"),
        ("z - z", DATA.assign(z=np.nan), "drop"),
    ),
    make_case("infinite", ("z", INFINITE_DATA, "raise"), ("z", INFINITE_DATA[1:], "raise")),
    make_case(
        "remove those rows; or make the term a column with NaN",
        ("log(z)", INCOMPLETE_DATA.fillna(-1), "raise"),
        ("log(z)", INCOMPLETE_DATA[1:], "raise"),
        ("log_z", INCOMPLETE_DATA.assign(log_z=np.log(INCOMPLETE_DATA.z)), "drop"),
    ),
    make_case(
        'Use one spelling. If the values are categories, write "C(g)"',
        ("g", MISSPELT_DATA, "raise"),
        ("g", DATA, "raise"),
        ("C(g)", MISSPELT_DATA, "raise"),
    ),
)
def test_invalid_value_remedies_recover_slope_for_each_table_library(
    make_table, phrase, failing_call, corrected_calls
):
    def defer_call(term, data, missing):
        return defer_linear(f"y ~ x + {term}", make_table(data), missing=missing)

    assert_remedies_recover_slope(
        phrase, defer_call(*failing_call), [defer_call(*args) for args in corrected_calls]
    )


@pytest.mark.parametrize(
    ("title", "separator", "remedy", "keywords"),
    [
        ("", ";", "sep=';'", {"sep": ";"}),
        ("", "\t", r"sep='\t'", {"sep": "\t"}),
        ("Survey,,\n", ",", "header=", {"header": 1}),
        ("Survey of 2020\n", ",", "header=", {"header": 1}),
    ],
)
def test_misparsed_csv_error_names_read_csv_keyword(data, title, separator, remedy, keywords):
    csv_text = title + data[["y", "a", "b"]].to_csv(index=False, sep=separator)
    assert remedy in capture_error_message(pg.linear, "y ~ a", pd.read_csv(io.StringIO(csv_text)))
    assert pg.linear("y ~ a", pd.read_csv(io.StringIO(csv_text), **keywords)).nobs == 200
