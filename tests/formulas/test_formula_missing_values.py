"""Formula terms that impute, compare or propagate missing values."""

import numpy as np  # noqa: F401  (the formulas use it)
import pandas as pd  # noqa: F401  (the formulas use it)
import pytest
from formula_assertions import assert_least_squares_fit

import pplglm as pg


@pytest.fixture
def incomplete_data(data):
    return data.assign(b=data.b.mask(data.index % 4 == 1), h=data.h.mask(data.index % 5 == 2, " "))


def fill_with_zero(x):
    return x.fillna(0)


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize(
    ("term", "compute_columns"),
    [
        ("b.fillna(0) + b.isna()", lambda d: [d.b.fillna(0), d.b.isna()]),
        ("np.where(np.isnan(b), 0, b)", lambda d: [d.b.fillna(0)]),
        ("np.nan_to_num(b) + pd.notnull(b)", lambda d: [d.b.fillna(0), d.b.isna()]),
        ("b.replace(np.nan, 0)", lambda d: [d.b.fillna(0)]),
        ("np.nansum([a, b], axis=0)", lambda d: [d.a + d.b.fillna(0)]),
        ("fill_with_zero(b)", lambda d: [d.b.fillna(0)]),
        ("I(b.fillna(o) > 0)", lambda d: [d.b.fillna(d.o) > 0]),
        ("h.fillna('none')", lambda d: [d.h == "p", d.h == "q"]),
    ],
)
def test_imputing_term_keeps_incomplete_rows(incomplete_data, term, compute_columns, missing):
    assert_least_squares_fit(
        pg.linear(f"y ~ {term}", incomplete_data, missing=missing),
        incomplete_data,
        *compute_columns(incomplete_data),
    )


@pytest.mark.parametrize("term", ["I(b > 0)", "I(a.fillna(0) + (b > 0))", "b.fillna(0) + I(b > 0)"])
def test_non_imputing_term_propagates_missing_values(incomplete_data, term):
    fit = pg.linear(f"y ~ {term}", incomplete_data, missing="drop")
    assert fit.nobs == incomplete_data.b.count()
    assert fit.predict(incomplete_data).isna().equals(incomplete_data.b.isna())


def test_comparing_missing_values_or_imputing_from_new_rows_raises(incomplete_data):
    with pytest.raises(pg.DataError, match="a missing value is compared"):
        pg.linear("y ~ I((b > 0).fillna(True))", incomplete_data, missing="drop")
    for table in (incomplete_data, incomplete_data.dropna()):
        with pytest.raises(pg.DataError, match="other rows"):
            pg.linear("y ~ b.fillna(b.mean())", table).predict(incomplete_data)
