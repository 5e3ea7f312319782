"""Errors about X, y and per-row arguments name a remedy, and the corrected calls succeed."""

from functools import partial

import numpy as np
from input_remedy_helpers import (
    ARRAY_CALL,
    DATA,
    FORMULA_CALL,
    INCOMPLETE_DATA,
    IS_FIRST_ROW,
    X,
    Y,
    assert_remedies_recover_slope,
    defer_linear,
    make_case,
    parametrize_cases,
)


@parametrize_cases(
    make_case("Give one value for each row", defer_linear(X, Y[1:]), ARRAY_CALL),
    make_case(
        "Align them with .loc[data.index], or pass .to_numpy()",
        partial(FORMULA_CALL, weights=DATA.trials[::-1]),
        partial(FORMULA_CALL, weights=DATA.trials[::-1].loc[DATA.index]),
        partial(FORMULA_CALL, weights=DATA.trials[::-1].to_numpy()),
    ),
    make_case(
        "Use their real or imaginary part",
        defer_linear(X, Y * (1 + 1j)),
        defer_linear(X, np.real(Y * (1 + 1j))),
        defer_linear(X, np.imag(Y * (1 + 1j))),
    ),
    make_case(
        "Give a rectangular array",
        defer_linear([[0.0], *X.to_numpy().tolist()[1:]], Y),
        defer_linear(X.to_numpy().tolist(), Y),
    ),
    make_case(
        "Drop it, or pass intercept=False",
        defer_linear(X.assign(Intercept=1), Y),
        ARRAY_CALL,
        defer_linear(X.assign(Intercept=1), Y, intercept=False),
    ),
    make_case(
        "as the intercept is. Rename it",
        defer_linear("y ~ x + Intercept", DATA.rename(columns={"z": "Intercept"})),
        defer_linear("y ~ x + z"),
    ),
    make_case(
        "Use a formula, which creates dummy variables",
        defer_linear(DATA[["x", "g"]], Y),
        defer_linear("y ~ x + g"),
    ),
    make_case(
        "For categories, use a formula",
        defer_linear(DATA[["x", "g"]].to_numpy(), Y),
        defer_linear("y ~ x + g"),
    ),
    make_case(
        "Use X.drop(columns=['name'])",
        defer_linear(X.assign(name=[f"row {k}" for k in X.index]), Y),
        ARRAY_CALL,
    ),
    make_case(
        "Add a predictor or an intercept",
        defer_linear("y ~ 0"),
        defer_linear("y ~ 0 + x"),
        FORMULA_CALL,
    ),
    make_case(
        'Impute them, or pass missing="drop"',
        defer_linear(INCOMPLETE_DATA[["x", "z"]].to_numpy(), Y),
        defer_linear(INCOMPLETE_DATA[["x", "z"]].fillna(1).to_numpy(), Y),
        defer_linear(INCOMPLETE_DATA[["x", "z"]].to_numpy(), Y, missing="drop"),
    ),
    make_case(
        "Correct them or remove those rows",
        defer_linear(X, Y.mask(IS_FIRST_ROW, np.inf)),
        ARRAY_CALL,
        defer_linear(X[1:], Y[1:]),
    ),
)
def test_array_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)
