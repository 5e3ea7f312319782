"""The options of ``s()`` and ``te()``, and the errors that name their remedies."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import pplglm as pg


def test_few_distinct_values_lower_default_k(data):
    assert len(pg.linear("y ~ s(n)", data).coef) == data.n.nunique()
    assert len(pg.linear("y ~ te(n, a)", data).coef) == data.n.nunique() * 5


def test_options_read_caller_variables_and_quoted_columns(data):
    knot_count = 6  # noqa: F841 (the formula reads it)
    renamed = data.rename(columns={"a": "my, a", "g": "my.g"})
    fit = pg.linear("y ~ s(`my, a`, k=knot_count, by=my.g)", renamed)
    np.testing.assert_allclose(fit.fitted, pg.linear("y ~ s(a, k=6, by=g)", data).fitted)
    assert fit.smooths.index[0].endswith("[north]")


def test_caller_function_named_s_takes_precedence(data):
    def s(x):
        return 2 * x

    assert list(pg.linear("y ~ s(a)", data).coef.index) == ["Intercept", "s(a)"]


def test_cycle_repeats_with_period_of_its_knots():
    hours = np.arange(240) % 24
    y = np.random.default_rng(0).normal(np.cos(hours / 24 * 2 * np.pi), 0.1)
    fit = pg.linear("y ~ s(hour, bs='cc', knots=[0, 24])", {"hour": hours, "y": y})
    new_hours = np.array([-6, 0, 12, 23, 24, 60])
    assert abs(fit.predict({"hour": new_hours}) - np.cos(new_hours / 24 * 2 * np.pi)).max() < 0.06


def test_unseen_by_level_raises_or_gives_nan(data):
    fit, new = pg.linear("y ~ s(a, by=g)", data), data.head(2).assign(g=["north", "east"])
    with pytest.raises(pg.DataError, match="'east'"):
        fit.predict(new)
    assert fit.predict(new, unseen="nan").isna().tolist() == [False, True]


def test_many_by_levels_match_one_term_for_each(data):
    data = data.assign(level=data.firm % 6, y=data.y + np.sin(data.c / 50))
    terms = " + ".join(f"s(c, k=4, by=I(1.0 * (level == {k})))" for k in range(6))
    fit = pg.linear("y ~ C(level) + s(c, k=4, by=C(level))", data)
    np.testing.assert_allclose(fit.fitted, pg.linear(f"y ~ 0 + {terms}", data).fitted, atol=1e-4)


@pytest.mark.parametrize(
    ("terms", "message", "corrected"),
    [
        ("s(n, k=5)", "only 4 distinct values. Lower k", "s(n, k=4)"),
        ("s(label)", "Make it an ordinary term", "label"),
        ("s(a) + s(a, k=5)", "smooths of the same variables", "s(a)"),
        ("s(a):g", "g + s(x, by=g)", "g + s(a, by=g)"),
        ("(s(a) | firm)", "a term by itself", "s(a) + (1 | firm)"),
        ("log(s(w))", "s(log(x))", "s(log(w))"),
        ("s(a, b)", "te(x, z)", "te(a, b)"),
        ("s(g)", "one column of numbers", "g + s(a, by=g)"),
        ("s(firm, bs='re')", "(1 | firm)", "(1 | firm)"),
        ("s(a, bs='tp')", "'cr'", "s(a, bs='cr')"),
        ("s(a, bs=cc)", "text in quotes", "s(a, bs='cc')"),
        ("s(a, df=4)", "'k'", "s(a, k=4)"),
        ("s(a, k=2)", "k must be", "s(a, k=3)"),
        ("te(a, b, k=[3, 3, 3])", "one for each", "te(a, b, k=[3, 3])"),
        ("te(a, b, k=50)", "the limit is 2,000", "te(a, b, k=4)"),
        ("s(w, knots=[3, 0])", "must increase", "s(w, knots=[0, 3])"),
        ("s(w, knots=[1, 2])", "must span", "s(w)"),
        ("s(a, k=5, k=6)", "An option of", "s(a, k=np.array(5))"),
        ("s(a, **{'k': 5})", "An option of", "s(a, k=5)"),
        ("s(exp(20 * b))", "take its log", "s(b)"),
    ],
)
def test_invalid_smooth_names_working_remedy(data, terms, message, corrected):
    with pytest.raises(pg.DataError, match=re.escape(message)):
        pg.linear(f"y ~ {terms}", data)
    assert pg.linear(f"y ~ {corrected}", data).convergence.converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: pg.ridge_path("y ~ s(a)", d), "has smooths"),
        (lambda d: pg.linear("y ~ s(a)", dd.from_pandas(d, 2)), "Smooths require in-memory"),
        (lambda d: pg.linear("y ~ s(a)", d, prior=pg.Lasso(0.1)), "flat or normal"),
        (lambda d: pg.linear("y ~ s(a)", d, prior=pg.Ridge("loo")), "lam must be a number"),
        (lambda d: pg.linear("y ~ s(a)", d, optimizer=pg.GradientDescent()), "default optimizer"),
        (lambda d: pg.linear("y ~ s(a)", d).summary(intervals="profile"), "with smooths"),
        (lambda d: pg.linear("y ~ s(a)", d.assign(a=pd.date_range("2020", periods=200))), "date"),
    ],
)
def test_unsupported_combination_is_refused(data, call, message):
    with pytest.raises(pg.DataError, match=message):
        call(data)
