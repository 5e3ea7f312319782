"""Optimizer and identifiability errors name a remedy, and the corrected calls converge."""

import optax
import pytest
from fit_remedy_helpers import (
    DATA,
    GRADIENT_DESCENT,
    HALF_NORMAL,
    LAPLACE,
    LASSO,
    NORMAL,
    RIDGE,
    WEAK_PRIOR,
    assert_remedies_succeed,
    fit_glm,
    fit_logistic,
    make_override_case,
)

import pplglm as pg

# fmt: off
CASES = {
    "no default step size": make_override_case(
        fit_glm, "Give step_size=", {"optimizer": pg.GradientDescent(step_size=0.1)},
        formula="count ~ a", family="poisson", optimizer=GRADIENT_DESCENT),
    "penalty that depends on sigma": make_override_case(
        fit_glm, "Give sigma= a number, or use", {"sigma": 1}, {"prior": RIDGE},
        prior=NORMAL, optimizer=GRADIENT_DESCENT),
    "too few descent steps": make_override_case(
        fit_glm, "Change the step size",
        {"optimizer": pg.GradientDescent(step_size=0.4)}, {"max_steps": 10_000},
        {"optimizer": None}, optimizer=pg.GradientDescent(step_size=0.01), max_steps=100),
    "too few default steps": make_override_case(
        fit_logistic, "Raise max_steps", {"max_steps": 100}, max_steps=1),
    "invalid optimizer": make_override_case(
        fit_glm, "optax.adam(0.05)",
        {"optimizer": optax.adam(0.05)}, {"optimizer": GRADIENT_DESCENT}, optimizer="adam"),
    "lasso with a prior of sigma": make_override_case(
        fit_glm, "give prior=dist.Laplace", {"sigma": 1}, {"sigma": None}, {"prior": LAPLACE},
        prior=LASSO, sigma=HALF_NORMAL),
    "more columns than rows": make_override_case(
        fit_glm, "such as prior=pg.Ridge(0.1)", {"prior": RIDGE}, data=DATA[:2]),
    "no residual degrees of freedom": make_override_case(
        fit_glm, "Add rows, give sigma=", {"data": DATA}, {"sigma": 1}, {"prior": RIDGE},
        data=DATA[:3]),
    "sigma collapses to zero": make_override_case(
        fit_glm, "whose priors scale with sigma", {"sigma": 1}, {"prior": RIDGE}, {"prior": LASSO},
        data=DATA[:3], prior=NORMAL),
    "separation": make_override_case(
        fit_logistic, "or remove the term(s)",
        {"prior": pg.Jeffreys()}, {"prior": WEAK_PRIOR}, {"formula": "sign ~ b"},
        formula="sign ~ a"),
    "separated counts": make_override_case(
        fit_glm, "or remove the term(s)",
        {"prior": pg.Jeffreys()}, {"prior": WEAK_PRIOR}, {"formula": "sign ~ b"},
        formula="sign ~ h", data=DATA.assign(h=1 - DATA.sign), family="poisson"),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_solver_error_remedies_give_converged_fits(name):
    assert_remedies_succeed(*CASES[name])
