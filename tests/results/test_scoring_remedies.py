"""Errors from scoring and classification name a remedy, and the corrected calls succeed."""

import pytest
from fit_remedy_helpers import (
    COLLINEAR_FORMULA,
    DASK_DATA,
    DATA,
    INCOMPLETE_DATA,
    LABEL,
    ROW_INDEX,
    X,
    Y,
    assert_remedies_succeed,
    fit_glm,
    fit_logistic,
    make_override_case,
)

# fmt: off
CASES = {
    "classify with a continuous response": (
        lambda: fit_glm().classify(), "Use predict()", lambda: fit_glm().predict()),
    "score without weights": make_override_case(
        lambda new_data, **keywords: fit_glm(weights="count").score(new_data, **keywords),
        "Add that column",
        {"new_data": DATA}, {"weights": ROW_INDEX + 1}, {"weights": "one"}, {"weights": 1},
        new_data=DATA.drop(columns="count")),
    "score without a response": (
        lambda: fit_glm(X, Y).score(X), "Pass it as y=", lambda: fit_glm(X, Y).score(X, y=Y)),
    "score of Dask rows": (
        lambda: fit_glm().score(DASK_DATA), "Call .compute()",
        lambda: fit_glm().score(DASK_DATA.compute())),
    "score of incomplete rows": (
        lambda: fit_glm().score(INCOMPLETE_DATA), "Fill in",
        lambda: fit_glm().score(INCOMPLETE_DATA.fillna(0))),
    "score of non-estimable rows": make_override_case(
        lambda new_data: fit_glm(COLLINEAR_FORMULA, collinear="drop").score(new_data),
        "for which predict() gives NaN", {"new_data": DATA[1:]},
        new_data=DATA.assign(copy=DATA.a + DATA["first"])),
    "score of unknown labels": make_override_case(
        lambda new_data: fit_logistic().score(new_data), "Recode it", {"new_data": DATA},
        new_data=DATA.assign(label=LABEL + 1)),
    "score of a Dask fit": (
        lambda: fit_glm(data=DASK_DATA).score(), "Pass some rows in memory",
        lambda: fit_glm(data=DASK_DATA).score(DATA)),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_scoring_error_remedies_give_finite_results(name):
    assert_remedies_succeed(*CASES[name])
