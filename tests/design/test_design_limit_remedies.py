"""Errors about size and scale limits name a remedy, and the corrected calls succeed."""

from functools import partial

import fit_remedy_helpers
import numpy as np
import pandas as pd
from input_remedy_helpers import (
    DATA,
    ROW_COUNT,
    X,
    Y,
    assert_remedies_recover_slope,
    defer_linear,
    defer_logistic,
    expect_error,
    fit_formula,
    make_case,
    parametrize_cases,
    simulate_large_factor,
)

import pplglm as pg
from pplglm import closed_form
from pplglm.core import limits
from pplglm.formulas import coding

WIDE_X = np.column_stack([DATA.x, np.random.default_rng(0).normal(size=(ROW_COUNT, 129))])


@parametrize_cases(
    make_case(
        "Group rare levels",
        defer_linear("y ~ x + C(k):g"),
        defer_linear("y ~ x + C(k):g", DATA.assign(k=DATA.k.clip(upper=1))),
    ),
    make_case(
        "limit is 30 columns. Use fewer columns",
        partial(closed_form.ols, WIDE_X[:, :40], Y),
        partial(closed_form.ols, WIDE_X[:, :5], Y),
    ),
    make_case(
        "GB. Use fewer columns",
        partial(closed_form.ridge, WIDE_X, Y, 0.01),
        partial(closed_form.ridge, WIDE_X[:, :5], Y, 0.01),
    ),
    make_case(
        "Use fewer rows or columns",
        defer_logistic(WIDE_X[:, :20], DATA.label, prior=pg.Jeffreys()),
        defer_logistic(WIDE_X[:, :1], DATA.label, prior=pg.Jeffreys()),
    ),
)
def test_size_limit_remedies_recover_slope(monkeypatch, phrase, failing_call, corrected_calls):
    monkeypatch.setattr(coding, "MAX_FORMULA_COLUMNS", 50)
    monkeypatch.setattr(limits, "MAX_FACTORIZATION_SIZE", 30)
    monkeypatch.setattr(limits, "MAX_ARRAY_SIZE", 2000)
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


def test_design_matrix_above_size_limit_is_available_for_fewer_rows(monkeypatch):
    fit = fit_formula("y ~ x")
    monkeypatch.setattr(limits, "MAX_ARRAY_SIZE", 100)
    with expect_error("Ask for fewer rows at a time"):
        fit.design()
    np.testing.assert_allclose(fit.design(DATA[:10]) @ fit.coef, fit.fitted[:10])


def test_contrasts_above_size_limit_fit_with_default_contrasts():
    data = simulate_large_factor(limits.MAX_FACTORIZATION_SIZE + 1, 2)
    assert_remedies_recover_slope(
        "Use the default contrasts",
        defer_linear("y ~ x + C(k, contr.sum)", data),
        [defer_linear("y ~ x + C(k)", data)],
    )


def test_lasso_table_above_size_limit_fits_as_array(monkeypatch):
    array = np.random.default_rng(0).normal(size=(500, 600))
    table = pd.DataFrame(array).add_prefix("x").astype({"x1": "float32"})
    y = array[:, 0] + np.random.default_rng(1).normal(size=500)
    monkeypatch.setattr(limits, "MAX_ARRAY_SIZE", array.size - 1)
    assert_remedies_recover_slope(
        "pass X as an array",
        defer_linear(table, y, prior=pg.Lasso(0.2)),
        [defer_linear(table.to_numpy(), y, prior=pg.Lasso(0.2))],
    )


@parametrize_cases(
    make_case(
        "Rescale the columns",
        defer_linear(X.assign(z=X.z * 1e200), Y),
        defer_linear(X.assign(z=X.z * 4e99), Y),
        defer_linear(X.assign(z=X.z * 1e-100), Y),
    ),
)
def test_column_scale_remedy_recovers_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


def test_response_scale_remedy_gives_converged_fit():
    data = fit_remedy_helpers.DATA
    with expect_error("Rescale"):
        fit_remedy_helpers.fit_glm(data=data.assign(y=fit_remedy_helpers.Y * 1e200))
    fit_remedy_helpers.assert_valid_result(fit_remedy_helpers.fit_glm(data=data))
