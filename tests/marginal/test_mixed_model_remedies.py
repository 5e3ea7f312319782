"""Errors from random effects name a remedy, and the corrected calls converge."""

import pytest
from fit_remedy_helpers import (
    DATA,
    GRADIENT_DESCENT,
    LAPLACE,
    MIXED_FORMULA,
    NORMAL,
    RIDGE,
    WEAK_PRIOR,
    assert_remedies_succeed,
    fit_glm,
    make_override_case,
)

# fmt: off
CASES = {
    "random effects with a Laplace prior": make_override_case(
        fit_glm, "must be flat or normal",
        {"prior": RIDGE}, {"prior": WEAK_PRIOR}, {"prior": NORMAL},
        formula=MIXED_FORMULA, prior=LAPLACE),
    "random effects with an optimizer": make_override_case(
        fit_glm, "Omit optimizer=", {"optimizer": None},
        formula=MIXED_FORMULA, optimizer=GRADIENT_DESCENT),
    "random effects in an exact fit": make_override_case(
        fit_glm, "Remove the random effects", {"formula": "copy ~ a"},
        formula="copy ~ a + (1 | g)"),
    "one level for each row": make_override_case(
        fit_glm, "Remove its term, or group by", {"formula": "y ~ a"}, {"formula": MIXED_FORMULA},
        formula="y ~ a + (1 | row)"),
    "factor both fixed and random": make_override_case(
        fit_glm, "Remove it from the fixed effects or from the random effects",
        {"formula": "y ~ C(g)"}, {"formula": "y ~ (1 | g)"}, formula="y ~ C(g) + (1 | g)"),
    "response constant within groups": make_override_case(
        fit_glm, "fit one row for each group", {"formula": "h ~ 1", "data": DATA[:6]},
        formula="h ~ (1 | g)"),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_mixed_model_error_remedies_give_converged_fits(name):
    assert_remedies_succeed(*CASES[name])
