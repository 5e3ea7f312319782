"""Collinearity errors name the dependent terms, and their remedies lead to a fit."""

from functools import partial

import numpy as np
import pytest
from error_helpers import capture_error_message
from input_remedy_helpers import (
    DATA,
    assert_remedies_recover_slope,
    defer_linear,
    defer_logistic,
    make_case,
    parametrize_cases,
)

import pplglm as pg

EMPTY_CELL_DATA = DATA.query("g != 'a' or h != 'p'")
COLLINEAR_DATA = DATA.assign(copy=DATA.z)


@parametrize_cases(
    make_case(
        "Remove the redundant terms, or merge levels",
        defer_linear("y ~ x + z + copy", COLLINEAR_DATA),
        defer_linear("y ~ x + z", COLLINEAR_DATA),
        defer_linear("y ~ x + z + copy", COLLINEAR_DATA, prior=pg.Ridge(0.01)),
    ),
    make_case(
        "merge levels that select the same rows",
        defer_linear("y ~ x + g + flag", DATA.assign(flag=DATA.g == "f")),
        defer_linear(
            "y ~ x + g + flag", DATA.assign(flag=DATA.g == "f", g=DATA.g.replace("f", "e"))
        ),
    ),
    make_case(
        "as with prior=pg.Ridge(0.01)",
        defer_logistic("label ~ x + z + copy + (1 | g)", COLLINEAR_DATA),
        defer_logistic("label ~ x + z + copy + (1 | g)", COLLINEAR_DATA, prior=pg.Ridge(0.01)),
    ),
    make_case(
        "Merge levels to fill each empty cell, or remove the interaction g:h",
        defer_linear("y ~ x + g * h", EMPTY_CELL_DATA),
        defer_linear("y ~ x + g * h", EMPTY_CELL_DATA.replace({"g": {"a": "b"}})),
        defer_linear("y ~ x + g * h - g:h", EMPTY_CELL_DATA),
        defer_linear("y ~ x + g * h", EMPTY_CELL_DATA, prior=pg.Ridge(0.01)),
    ),
)
def test_collinearity_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


def test_prior_remedy_includes_removing_robust_errors():
    failing_call = defer_linear("y ~ x + z + copy", COLLINEAR_DATA, cluster="g")
    corrected_call = partial(failing_call, prior=pg.Ridge(0.01), cluster=None)
    assert_remedies_recover_slope("omit cov= and cluster=", failing_call, [corrected_call])


@pytest.mark.parametrize("cell", [("north", "p"), ("north", "q"), ("west", "q")])
@pytest.mark.parametrize("terms", ["g*h", "C(g, contr.sum)*C(h)", "0 + g:h"])
def test_collinearity_error_names_empty_cell(data, cell, terms):
    remaining_rows = data[(data.g != cell[0]) | (data.h != cell[1])]
    message = capture_error_message(pg.linear, f"y ~ {terms}", remaining_rows)
    assert f"No row has g = {cell[0]!r} and h = {cell[1]!r}." in message


def test_collinearity_error_names_empty_cell_of_boolean_factor(data):
    table = data.assign(flag=(data.b > 0) & (data.g != "west"))
    assert "g = 'west' and flag = True" in capture_error_message(pg.linear, "y ~ g * flag", table)


def test_collinearity_error_names_terms_instead_of_columns():
    person, year = np.divmod(np.arange(300), 6)
    y = np.random.default_rng(0).normal(size=300)
    panel = {"y": y, "id": person, "year": year, "experience": year + person % 7}
    message = capture_error_message(pg.linear, "y ~ C(id) + C(year) + experience", panel)
    assert "'C(id)', 'C(year)', 'experience' are linearly dependent" in message
