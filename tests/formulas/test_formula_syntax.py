"""Formulas have the semantics of R, patsy and formulaic, in the fit and in prediction."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from formula_assertions import assert_least_squares_fit
from formulaic import model_matrix
from helpers import assert_same_fit, simulate_frame
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from table_cases import PREDICTORS

import pplglm as pg

FACTORS = ["a", "b", "center(w)", "f", "I(o > 0)", "g", "h", "C(h, Sum)"]
TERMS = st.recursive(
    st.sampled_from(FACTORS),
    lambda operand: st.builds("({} {} {})".format, operand, st.sampled_from("+:*/"), operand),
    max_leaves=4,
)


@pytest.mark.parametrize("row_count", [200, 70_000])
@pytest.mark.parametrize(
    "terms",
    [
        "a + g + h",
        "0 + g + h",
        "g * h * a",
        "g:h",
        "0 + a:g + g:h",
        "(a + b + g)**2",
        "g / a - 1",
        "C(g, Treatment('west')) + C(n, levels=[4, 3, 2, 1])",
        "C(g, contr.sum) * C(n, contr.poly) + C(h, contr.helmert)",
        "poly(a, 3):g + center(b) + scale(c)",
        "scale(poly(a, 2)) + center(bs(b, df=4)) + standardize(c) + scale(w, center=False)",
        "bs(a, df=5) + cr(b, df=4, constraints='center')",
        "bs(a, df=5, include_intercept=True) + log(w) + I(a > -5) + {b * c}",
    ],
)
def test_columns_and_names_match_formulaic(terms, row_count):
    data = simulate_frame(row_count)
    expected = model_matrix(terms, data)
    fit = pg.linear(f"y ~ {terms}", data)
    assert list(fit.coef.index) == list(expected.columns)
    np.testing.assert_allclose(
        fit.coef, np.linalg.lstsq(expected.to_numpy(float), data.y)[0], rtol=1e-6
    )
    assert fit.predict(data.iloc[[7]]).item() == pytest.approx(fit.fitted[7])


@settings(max_examples=100)
@given(st.sampled_from(["", "0 + "]), st.lists(TERMS, min_size=1, max_size=3))
def test_random_formula_fit_matches_patsy(intercept_prefix, terms):
    data = simulate_frame(600).assign(f=lambda d: d.n > 2, b=lambda d: d.b / 3)
    formula = "y ~ " + intercept_prefix + " + ".join(terms)
    model = smf.ols(formula, data)
    if np.linalg.matrix_rank(model.exog) < model.exog.shape[1]:
        with pytest.raises(pg.CollinearityError):
            pg.linear(formula, data)
        return
    fit, expected = pg.linear(formula, data), model.fit()
    np.testing.assert_allclose(fit.fitted, expected.fittedvalues, atol=1e-5)
    np.testing.assert_allclose(fit.predict(data[:3]), expected.fittedvalues[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("response", "compute_response"),
    [
        ("y - b", lambda d: d.y - d.b),
        ("y + b", lambda d: d.y + d.b),
        ("y * b", lambda d: d.y * d.b),
        ("y / w", lambda d: d.y / d.w),
        ("y - 1", lambda d: d.y - 1),
        ("-y", lambda d: -d.y),
        ("1 - y^2", lambda d: 1 - d.y**2),
        ("(y + b)**2", lambda d: (d.y + d.b) ** 2),
        ("{y * 2}", lambda d: d.y * 2),
        ("log(w) - log(n)", lambda d: np.log(d.w / d.n)),
        ("`x ~ ^` - `y`", lambda d: d.c - d.y),
        ("y - a", lambda d: d.y - d.a),
        ("h == 'p'", lambda d: d.h == "p"),
        ("I(~label)", lambda d: 1 - d.label),
    ],
)
def test_response_is_evaluated_as_arithmetic(data, response, compute_response):
    data["x ~ ^"] = data.c
    assert_least_squares_fit(
        pg.linear(f"{response} ~ a", data), data, data.a, y=compute_response(data)
    )


def test_dot_excludes_response_and_weights(data):
    fit = pg.linear("np.exp(y) ~ . - b", data=data[["y", "a", "b", "g", "w"]], weights="w")
    assert list(fit.coef.index) == ["Intercept", "a", "g[T.south]", "g[T.west]"]


def test_dot_excludes_every_response_column(data):
    assert list(pg.linear("y - b ~ .", data[["y", "a", "b"]]).coef.index) == ["Intercept", "a"]


def test_int8_and_boolean_arithmetic_does_not_overflow():
    data = pd.DataFrame({"x": np.array([10, 20, 30, 40], "int8"), "y": [100, 400, 900, 1600]})
    assert pg.linear("y ~ 0 + I(x**2)", data).coef.item() == pytest.approx(1)
    data = pd.DataFrame({"p": [True, True, False], "q": [True, False, False], "y": [2, 1, 0]})
    assert pg.linear("y ~ 0 + I(p + q)", data).coef.item() == pytest.approx(1)
    assert pg.linear("y ~ 0 + I(p & ~q)", data).coef["I(p & ~q)[True]"] == pytest.approx(1)


@pytest.mark.parametrize("term", ["f", "I(f)", "I(f == 1)", "f.fillna(False)"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.dropna().astype({"f": bool}),
        lambda d: d,
        lambda d: d.astype({"f": "boolean"}),
        lambda d: d.astype({"f": "bool[pyarrow]"}),
        lambda d: dd.from_pandas(d.astype({"f": "boolean"}), 2),
        pl.from_pandas,
        pa.table,
    ],
)
def test_boolean_is_coded_as_factor(convert, term):
    x = np.array([1, 2, 3, 4, 1, 2, 3, 4, 5])
    flags = [False] * 4 + [True] * 4 + [None]
    table = convert(pd.DataFrame({"x": x, "f": flags, "y": x * [2, 2, 2, 2, 5, 5, 5, 5, 2]}))
    fit = pg.linear(f"y ~ {term}/x", table, missing="drop")
    expected = {"Intercept": 0, term: 0, f"{term}[False]:x": 2, f"{term}[True]:x": 5}
    assert dict(fit.coef) == pytest.approx(expected, abs=1e-8)
    for new_flags in ([0, 1], [0.0, 1.0], [False, True]):
        np.testing.assert_allclose(fit.predict({"x": [1, 1], "f": new_flags}), [2, 5])


def test_boolean_with_reference_level_keeps_column_name(data):
    fit = pg.linear("y ~ a * f", data.assign(f=data.n > 2))
    assert list(fit.coef.index) == ["Intercept", "a", "f", "a:f"]


@pytest.mark.parametrize(
    ("term", "compute_columns"),
    [
        ("exp10(o)", lambda d: [10**d.o]),
        ("exp2(o) + log10(w) + log2(n)", lambda d: [2**d.o, np.log(d.w), np.log(d.n)]),
        ("sqrt(w) + ceiling(b) + abs(b)", lambda d: [d.w**0.5, -(-d.b // 1), d.b.abs()]),
        ("ifelse(b > 0, b, o) + pnorm(o)", lambda d: [d.b.where(d.b > 0, d.o), norm.cdf(d.o)]),
        ("pmin(b, o, 0) + log(w, n + 1)", lambda d: [
            d[["b", "o"]].min(axis=1).clip(upper=0), np.log(d.w) / np.log(d.n + 1)
        ]),
        ("I(`rooms` / `total rooms`)", lambda d: [d.b / d.w]),
        ("I(`total rooms` / `total rooms 2` / `total-rooms`)", lambda d: [d.w / d.n**2]),
        ("scale(`a`) + I(`class` + (g == '`x`'))", lambda d: [d.a, d.o]),
        ("I(center(b) * center(b))", lambda d: [(d.b - d.b.mean()) ** 2]),
        ("I(sum(b**k for k in (1, 2)))", lambda d: [d.b + d.b**2]),
        ("a + b %in% a", lambda d: [d.a, d.a * d.b]),
    ],
)  # fmt: skip
def test_functions_and_quoted_names_give_expected_columns(data, term, compute_columns):
    aliases = {"rooms": "b", "total rooms": "w", "total rooms 2": "n", "total-rooms": "n"}
    data = data.assign(
        **{alias: data[source] for alias, source in (aliases | {"class": "o"}).items()}
    )
    assert_least_squares_fit(pg.linear(f"y ~ {term}", data), data, *compute_columns(data))


def test_non_identifier_and_shadowing_column_names_are_resolved(data):
    expected = pg.linear("y ~ a + b + np.abs(c)", data)
    renamed = data.rename(columns={"a": "größe", "b": "Sepal.Length", "c": "my col", "y": 0})
    assert_same_fit(pg.linear("`0` ~ größe + Sepal.Length + np.abs(`my col`)", renamed), expected)
    assert_same_fit(
        pg.linear("`0` ~ größe + I(Sepal.Length) + np.abs(Q('my col'))", renamed), expected
    )
    numbered = data[PREDICTORS].set_axis([5, 6, 7], axis=1)
    fit = pg.linear(numbered, data.y)
    np.testing.assert_allclose(fit.predict(numbered[[7, 5, 6]]), fit.fitted)
    shadowing = data.assign(C=data.g, I=data.a, log=data.w)
    assert len(pg.linear("y ~ C(C) + I + log(log)", shadowing).coef) == 5


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ I(n^2)", r"\*\*"),
        ("y ~ a + a^2", r"I\(a\*\*2\)"),
        ("y ~ a + a**2", r"I\(a\*\*2\)"),
        ("y ~ a + (a - 1)**2", r"I\(\(a-1\)\*\*2\)"),
        ("y ~ (a + b)**2 + (a / b)^2", r"I\(\(a/b\)\*\*2\)"),
        ("y ~ log(b)", r"'log\(b\)' is infinite or undefined in \d+ row"),
        ("log(y) ~ a", r"'log\(y\)'"),
        ("y ~ a +", "could not be parsed"),
        ("y ~ log(a", "could not be parsed"),
        ("a + b", "one response"),
        ("y ~ a ~ b", "one response"),
        ("y - ~ a", "could not be parsed"),
        ("y ~ a b", "`a` and `b`"),
        ("y ~ 2:a", r"inside I\(\)"),
        ("y ~ poly(n, 4)", "distinct values"),
        ("y ~ ns(a, knots=[100])", "inside the range"),
        ("y ~ a | g | b", "formula"),
        ("y ~ y + a", "both sides"),
        ("y ~ a - offset(o)", r"\+ offset\(-"),
        ("y ~ lgo(w)", "Did you mean 'log'"),
        ("y ~ log(g)", "could not be evaluated"),
        ("y ~ C(g, Treatment('east'))", "contrasts"),
        ("y ~ I(a.mean())", "one column"),
        ("y ~ 0", "no terms"),
        ("", "one response"),
    ],
)
def test_invalid_formula_raises_data_error(data, formula, message):
    with pytest.raises(pg.DataError, match=message):
        pg.linear(formula, data)


def test_too_many_dummy_columns_raise_data_error():
    data = pd.DataFrame({"id": [f"k{j}" for j in range(200_001)], "y": np.arange(200_001.0)})
    with pytest.raises(pg.DataError, match="200,000 columns"):
        pg.linear("y ~ id", data)
    data = data.assign(id=data.y // 10, other=data.y % 12_000)
    with pytest.raises(pg.DataError, match=r"12,000 x 12,000 matrix \(1.2 GB"):
        pg.linear("y ~ C(id) + C(other)", data)
    with pytest.raises(pg.DataError, match="the limit is 5,000,000"):
        pg.linear("y ~ C(id):C(other)", data)
    with pytest.raises(pg.DataError, match=r"20,001 x 20,001 matrix \(3.2 GB"):
        _ = pg.linear("y ~ C(id)", data).cov
