"""Errors from diagnostics, summaries and plots name a remedy that succeeds."""

import pytest
from fit_remedy_helpers import (
    DASK_DATA,
    RIDGE,
    assert_remedies_succeed,
    fit_glm,
    fit_logistic,
    fit_mixed_model,
    sample_mixed_model,
)

import pplglm as pg

# fmt: off
CASES = {
    "influence with random effects": (
        lambda: fit_mixed_model().influence(), "Use residuals()",
        lambda: fit_mixed_model().residuals()),
    "vif under a prior": (
        lambda: fit_glm(prior=RIDGE).vif(), "with no prior", lambda: fit_glm().vif()),
    "residuals of a Dask fit": (
        lambda: fit_glm(data=DASK_DATA).residuals(), "Subtract predict(data)",
        lambda: (DASK_DATA.y - fit_glm(data=DASK_DATA).predict(DASK_DATA)).compute()),
    "profile with robust errors": (
        lambda: fit_logistic(cov="HC1").summary(intervals="profile"), "Omit intervals=",
        lambda: fit_logistic(cov="HC1").summary(),
        lambda: fit_logistic(cov="model").summary(intervals="profile")),
    "profile with random effects": (
        lambda: fit_mixed_model().summary(intervals="profile"), "Use sample()", sample_mixed_model),
    "closed form with random effects": (
        lambda: fit_mixed_model().compare_closed_form(), "Compare a Ridge at group_lam",
        lambda: fit_glm(prior=pg.Ridge(fit_mixed_model().group_lam.iloc[0])).compare_closed_form()),
    "closed form of a logistic fit": (
        lambda: fit_logistic().compare_closed_form(), "fit.convergence says",
        lambda: fit_logistic().convergence.gradient_norm),
    "residual plot of a binary response": (
        lambda: pg.plots.residuals(fit_logistic()), "Use pg.plots.calibration",
        lambda: pg.plots.calibration(fit_logistic())),
    "calibration of a continuous response": (
        lambda: pg.plots.calibration(fit_glm()), "Use pg.plots.residuals",
        lambda: pg.plots.residuals(fit_glm())),
    "plot without random effects": (
        lambda: pg.plots.group_effects(fit_glm()), "such as (1 | g)",
        lambda: pg.plots.group_effects(fit_mixed_model())),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_diagnostic_error_remedies_give_valid_results(name):
    assert_remedies_succeed(*CASES[name])
