"""One error lists all the data issues of a table, and its remedies lead to a fit."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from error_helpers import capture_error_message
from helpers import assert_matches

import pplglm as pg


def extract_formula_suffix(message):
    return " ".join(re.findall('End the formula with "(.*?)"', message))


@pytest.fixture
def passengers(data):
    row_index = data.index
    return pd.DataFrame(
        {
            "PassengerId": row_index + 1,
            "Survived": data.label,
            "Name": [f"Smith, Mr. No. {j}" for j in row_index],
            "Sex": data.h,
            "Age": data.a.mask(row_index % 5 == 0),
            "Ticket": [f"{'PC ' * (j % 4 == 0)}{17_000 + 7 * (j % 156)}" for j in row_index],
            "Cabin": [None if j % 4 else f"C{j % 148}" for j in row_index],
            "Embarked": data.g.mask(row_index == 7),
        }
    )


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.from_pandas])
def test_identifier_columns_are_reported_with_formula_suffix(passengers, make_table, missing):
    message = capture_error_message(
        pg.logistic, "Survived ~ .", make_table(passengers), missing=missing
    )
    assert extract_formula_suffix(message) == "- PassengerId - Name - Ticket - Cabin"
    assert "identifier" in message
    assert not re.search("Ridge|Numbers", message)
    assert ("'Age' (40), 'Embarked' (1)" in message) == (missing == "raise")
    fit = pg.logistic(
        f"Survived ~ . {extract_formula_suffix(message)}", make_table(passengers), missing="drop"
    )
    expected = smf.logit("Survived ~ Sex + Age + Embarked", passengers).fit(disp=0)
    assert_matches(fit, expected.params, expected.bse)


def test_dask_data_issues_are_reported_in_one_error(passengers):
    dask_frame = dd.from_pandas(passengers[["Survived", "Name", "Age"]], 3)
    message = capture_error_message(pg.logistic, "Survived ~ .", dask_frame)
    assert extract_formula_suffix(message) == "- Name"
    assert "'Age' (40)" in message


def test_data_issues_in_x_are_reported_in_one_error(passengers):
    message = capture_error_message(
        pg.logistic, passengers[["Name", "Sex", "Age"]], passengers.Survived
    )
    for phrase in ("X.drop(columns=['Name'])", "has labels: 'Sex'", "'Age' (40)"):
        assert phrase in message


def test_numeric_date_and_misspelt_text_is_reported_in_one_error(data):
    customers = pd.DataFrame(
        {
            "customerID": [
                f"{7000 + j}-V{chr(65 + j % 26)}{chr(65 + j // 26)}" for j in data.index
            ],
            "Total Charges": data.c.round(2).astype(str).mask(data.index < 3, " "),
            "joined": pd.date_range("2020", periods=200).strftime("%d/%m/%Y"),
            "region": data.g.mask(data.index == 9, "West"),
            "country": "NZ",
            "Churn": data.label.map({0: "No", 1: "Yes"}).mask(data.index == 9, "yes"),
        }
    )
    message = capture_error_message(pg.logistic, "Churn ~ .", customers)
    assert extract_formula_suffix(message) == "- customerID - country"
    for phrase in (
        "'Churn' must have two labels",
        "'Total Charges' (contains ' ')",
        'errors="coerce"',
        "dates or times: 'joined'",
        "encoding: 'region'",
    ):
        assert phrase in message
    customers["Total Charges"] = pd.to_numeric(customers["Total Charges"], errors="coerce")
    customers["joined"] = pd.to_datetime(customers.joined, dayfirst=True).dt.day_of_year
    customers[["region", "Churn"]] = customers[["region", "Churn"]].map(str.lower)
    fit = pg.logistic(f"Churn ~ . {extract_formula_suffix(message)}", customers, missing="drop")
    assert fit.nobs == 197


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize("pool_count", [0, 6])
def test_mostly_missing_columns_are_reported_with_formula_suffix(data, missing, pool_count):
    row_index, rng = data.index, np.random.default_rng(0)
    houses = pd.DataFrame(
        {f"m{j}": np.where(row_index == 100 + j, np.nan, rng.random(200)) for j in range(25)}
    )
    houses["price"], houses["Alley"] = data.y, data.h.where(row_index < 30)
    houses["Pool QC"] = data.g.where((row_index < pool_count) | (row_index > 197))
    houses["Utilities"] = np.where(row_index == 100, "none", "all")
    message = capture_error_message(pg.linear, "price ~ .", houses, missing=missing)
    assert f"'Pool QC' ({198 - pool_count}), 'Alley' (170), 'm0' (1)" in message
    assert "and 7 more" in message
    assert "keeps 175" in message
    assert extract_formula_suffix(message) == "- Utilities - `Pool QC` - Alley"
    fit = pg.linear(f"price ~ . {extract_formula_suffix(message)}", houses, missing="drop")
    assert fit.nobs == 175


def test_dropped_rows_are_reported_only_if_they_cause_the_failure(data):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 30))).add_prefix("v")
    incomplete_y = data.y.where(data.index < 20)
    assert pg.linear(X, incomplete_y, missing="drop", prior=pg.Ridge(1)).nobs == 20
    assert "X.drop(columns=['z'])" in capture_error_message(
        pg.linear, X.assign(z=incomplete_y), data.y, missing="drop"
    )
