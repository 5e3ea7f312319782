"""Errors in the selection of lam name a remedy, and the corrected calls converge."""

import pytest
from fit_remedy_helpers import (
    CV_LASSO,
    DASK_DATA,
    DATA,
    LASSO,
    MIXED_FORMULA,
    RIDGE,
    assert_remedies_succeed,
    fit_glm,
    fit_logistic,
    make_override_case,
)

import pplglm as pg

# fmt: off
CASES = {
    "random effects with cross-validation": make_override_case(
        fit_glm, "Remove them, or use pg.Ridge(lam)", {"formula": "y ~ a"}, {"prior": RIDGE},
        formula=MIXED_FORMULA, prior=CV_LASSO),
    "random effects with leave-one-out lam": make_override_case(
        fit_glm, "lam must be a number", {"prior": RIDGE},
        formula=MIXED_FORMULA, prior=pg.Ridge("loo")),
    "lasso without slopes": make_override_case(
        fit_glm, "Add a predictor or exclude fewer",
        {"formula": "y ~ a + b"}, {"prior": CV_LASSO}, {"prior": pg.Ridge("loo")},
        formula="y ~ a", prior=pg.Lasso("cv", exclude=["a"])),
    "folds of two clusters": make_override_case(
        fit_glm, "Give lam as a number", {"prior": LASSO, "cluster": None},
        prior=CV_LASSO, cluster="h"),
    "two-way folds": make_override_case(
        fit_glm, "Give cluster= only one", {"cluster": "g"}, prior=CV_LASSO, cluster=["g", "h"]),
    "fold with one class": make_override_case(
        fit_logistic, "Give lam as a number, or add rows", {"prior": LASSO},
        formula="first ~ a", prior=CV_LASSO),
    "cross-validation on Dask": make_override_case(
        fit_glm, "or .compute() it", {"prior": LASSO}, {"data": DATA},
        data=DASK_DATA, prior=CV_LASSO),
    "ridge excludes every term": make_override_case(
        fit_glm, "Exclude fewer terms", {"prior": pg.Ridge("loo", exclude=["a"])},
        prior=pg.Ridge("loo", exclude=["a", "b"])),
    "lasso with a constant predictor": make_override_case(
        fit_glm, "Add a predictor that varies", {"formula": "y ~ one + a"},
        formula="y ~ one", prior=CV_LASSO),
    "ridge with a constant predictor": make_override_case(
        fit_glm, "Add one that does", {"formula": "y ~ one + a"},
        formula="y ~ one", prior=pg.Ridge("loo")),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_lam_selection_error_remedies_give_converged_fits(name):
    assert_remedies_succeed(*CASES[name])
