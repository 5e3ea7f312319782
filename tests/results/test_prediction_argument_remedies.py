"""Errors from the arguments of ``predict()`` name a remedy, and the corrected calls succeed."""

import pytest
from fit_remedy_helpers import (
    DASK_DATA,
    DATA,
    Y,
    assert_remedies_succeed,
    fit_glm,
    fit_logistic,
    make_override_case,
)

# fmt: off
CASES = {
    "observation interval": (
        lambda: fit_logistic().predict(interval="observation"), 'use "mean"',
        lambda: fit_logistic().predict(interval="mean")),
    "offset without rows": (
        lambda: fit_glm().predict(offset=1), "Pass the rows",
        lambda: fit_glm().predict(DATA, offset=1)),
    "offset as an array": make_override_case(
        lambda offset: fit_glm(offset=Y).predict(DATA, offset=offset), "pass offset=",
        {"offset": Y}, {"offset": "c"}, {"offset": 0}, offset=None),
    "offset array for Dask": make_override_case(
        lambda offset: fit_glm(offset=Y).predict(DASK_DATA, offset=offset).compute(),
        "name or a number", {"offset": "c"}, {"offset": 0}, offset=Y),
    "training-row predictions of a Dask fit": (
        lambda: fit_glm(data=DASK_DATA).predict(), "Use predict(data)",
        lambda: fit_glm(data=DASK_DATA).predict(DASK_DATA).compute()),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_predict_error_remedies_give_finite_predictions(name):
    assert_remedies_succeed(*CASES[name])
