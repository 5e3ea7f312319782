"""Data, deferred calls and assertions for testing the remedies in errors about inputs."""

import re
from functools import cache, partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit

import pplglm as pg

ROW_COUNT = 120


def simulate_data():
    """Simulate responses in which the slope of x is 1 and the other columns have no effect."""
    rng, index = np.random.default_rng(3), np.arange(ROW_COUNT)
    x, trials = rng.normal(size=ROW_COUNT), rng.integers(2, 6, ROW_COUNT)
    columns = {
        "x": x,
        "z": rng.uniform(1, 2, ROW_COUNT),
        "y": x + rng.normal(size=ROW_COUNT) / 2,
        "label": rng.binomial(1, expit(x)),
        "trials": trials,
        "successes": rng.binomial(trials, expit(x)),
        "g": np.take(list("abcdef"), index % 6),
        "h": np.take(["p", "q"], index // 6 % 2),
        "k": index // 12,
    }
    return pd.DataFrame(columns).eval("proportion = successes / trials")


DATA = simulate_data()
X, Y = DATA[["x", "z"]], DATA.y
IS_FIRST_ROW = DATA.index == 0
INCOMPLETE_DATA = DATA.assign(z=DATA.z.mask(IS_FIRST_ROW))
MISSPELT_DATA = DATA.assign(g=DATA.g.mask(IS_FIRST_ROW, "A"))
TABLE_CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "polars": pl.from_pandas,
    "dask": partial(dd.from_pandas, npartitions=2),
}


def defer_linear(formula_or_X, data=DATA, **keywords):
    return partial(pg.linear, formula_or_X, data, **keywords)


def defer_logistic(formula_or_X, data=DATA, **keywords):
    return partial(pg.logistic, formula_or_X, data, **keywords)


def make_case(phrase, failing_call, *corrected_calls):
    return pytest.param(phrase, failing_call, corrected_calls, id=phrase)


def parametrize_cases(*cases):
    return pytest.mark.parametrize(("phrase", "failing_call", "corrected_calls"), cases)


def expect_error(phrase):
    return pytest.raises(pg.Error, match=re.escape(phrase))


def assert_recovers_slope(result):
    """Check the slope of x in ``result``: a fit, an estimator or a coefficient Series."""
    result = getattr(result, "fit_", result)
    coef = result.coef if isinstance(result, pg.Fit) else result
    assert np.isfinite(coef).all()
    assert coef["x" if "x" in coef else "x0"] == pytest.approx(1, abs=0.35)


def assert_remedies_recover_slope(phrase, failing_call, corrected_calls):
    with expect_error(phrase):
        failing_call()
    for call in corrected_calls:
        assert_recovers_slope(call())


FORMULA_CALL = defer_linear("y ~ x")
ARRAY_CALL = defer_linear(X, Y)
MIXED_MODEL_CALL = defer_linear("y ~ x + (1 | g)")


@cache
def fit_formula(formula):
    return pg.linear(formula, DATA)


def simulate_large_factor(level_count, group_size):
    rng, index = np.random.default_rng(0), np.arange(level_count * group_size)
    x, noise = rng.normal(size=(2, len(index)))
    return pd.DataFrame({"x": x, "y": x + noise, "k": index // group_size, "c": index % 41})
