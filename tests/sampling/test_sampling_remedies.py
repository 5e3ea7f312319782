"""Errors from ``sample()`` name a remedy, and the corrected calls return finite draws."""

import pytest
from fit_remedy_helpers import (
    COLLINEAR_FORMULA,
    GRADIENT_DESCENT,
    HALF_NORMAL,
    LASSO,
    NORMAL,
    WEAK_PRIOR,
    assert_remedies_succeed,
    fit_glm,
    fit_mixed_model,
    make_override_case,
    sample_coef,
    sample_mixed_model,
)

import pplglm as pg

# fmt: off
CASES = {
    "sample with robust errors": (
        lambda: sample_coef(fit_glm(cov="HC1")), "Fit again without cov=",
        lambda: sample_coef(fit_glm())),
    "sample redundant columns": (
        lambda: sample_coef(fit_glm(COLLINEAR_FORMULA, collinear="drop")),
        "Remove those that are NaN",
        lambda: sample_coef(fit_glm("y ~ a")),
        lambda: sample_coef(fit_glm(COLLINEAR_FORMULA, prior=WEAK_PRIOR))),
    "sample before convergence": (
        lambda: sample_coef(fit_glm(optimizer=pg.GradientDescent(steps=1))), "without steps=",
        lambda: sample_coef(fit_glm(optimizer=GRADIENT_DESCENT))),
    "sample an exact fit": make_override_case(
        lambda sigma: sample_coef(fit_glm("copy ~ a", sigma=sigma)), "Give sigma= a number",
        {"sigma": 1}, sigma=None),
    "prior draws under a flat prior": make_override_case(
        lambda **keywords: fit_glm(**keywords).sample(50, prior=True).prior["coef"],
        "Fit with prior=pg.WeaklyInformative()",
        {"prior": WEAK_PRIOR},
        {"prior": dict.fromkeys(["Intercept", "a", "b"], NORMAL), "sigma": HALF_NORMAL}),
    "Laplace approximation of a lasso": (
        lambda: sample_coef(fit_glm(prior=LASSO), method="laplace"), 'Use method="auto"',
        lambda: sample_coef(fit_glm(prior=LASSO), 200)),
    "Laplace approximation with random effects": (
        lambda: sample_coef(fit_mixed_model(), method="laplace"), 'Use method="auto"',
        sample_mixed_model),
    "too many draws": (
        lambda: sample_coef(fit_glm(), 10**9), "Take fewer draws", lambda: sample_coef(fit_glm())),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_sampling_error_remedies_give_finite_draws(name):
    assert_remedies_succeed(*CASES[name])
