"""Default fits of public data sets, against statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from helpers import assert_matches, load_dataset

import pplglm as pg

LINEAR_CASES = [
    ("longley", "TOTEMP ~ GNPDEFL + GNP + UNEMP + ARMED + POP + YEAR"),
    ("grunfeld", "invest ~ value + capital + year + firm"),
    ("diabetes", "target ~ age + C(sex) * bmi + bp + s1 + s2 + s3 + s4 + s5 + s6"),
    ("randhie", "mdvis ~ lncoins + C(idp) + lpi + fmde + physlm + disea + C(hlthp)"),
    ("ccard", "AVGEXP ~ AGE + INCOME + INCOMESQ + C(OWNRENT)"),
    ("stackloss", "STACKLOSS ~ 0 + AIRFLOW + WATERTEMP + ACIDCONC"),
]
LOGISTIC_CASES = [
    ("fair", "cheated ~ rate_marriage + age + yrs_married + C(religious) + C(occupation)"),
    ("anes96", "vote ~ popul + age + income + C(PID) + selfLR"),
    ("spector", "GRADE ~ GPA + TUCE + C(PSI)"),
    ("modechoice", "choice ~ C(mode) + ttme + invc + invt + gc + hinc"),
    ("cancer", "target ~ mean_radius + mean_area + mean_texture + worst_smoothness + worst_area"),
]


@pytest.mark.parametrize(("dataset_name", "formula"), LINEAR_CASES)
def test_linear_fit_matches_statsmodels(dataset_name, formula):
    fit = pg.linear(formula, load_dataset(dataset_name))
    reference = smf.ols(formula, load_dataset(dataset_name)).fit(method="qr")
    assert_matches(fit, reference.params, reference.bse)
    table = fit.summary(0.9).loc[reference.params.index]
    np.testing.assert_allclose(table[["lower", "upper"]], reference.conf_int(0.1), rtol=1e-6)
    np.testing.assert_allclose(table.p, reference.pvalues, rtol=1e-5)
    assert fit.sigma == pytest.approx(np.sqrt(reference.scale), rel=1e-8)
    assert fit.mode["sigma"] == pytest.approx(np.sqrt(reference.ssr / reference.nobs), rel=1e-8)
    assert fit.r_squared == pytest.approx(reference.rsquared)
    # R counts sigma as a parameter; statsmodels does not.
    assert (fit.loglik, fit.aic) == pytest.approx((reference.llf, reference.aic + 2))
    assert fit.bic == pytest.approx(reference.bic + np.log(reference.nobs))


@pytest.mark.parametrize(("dataset_name", "formula"), LOGISTIC_CASES)
def test_logistic_fit_matches_statsmodels(dataset_name, formula):
    fit = pg.logistic(formula, load_dataset(dataset_name))
    reference = smf.logit(formula, load_dataset(dataset_name)).fit(disp=0, tol=1e-12)
    assert_matches(fit, reference.params, reference.bse)
    table = fit.summary().loc[reference.params.index]
    np.testing.assert_allclose(table[["lower", "upper"]], reference.conf_int(), rtol=1e-5)
    assert (fit.loglik, fit.aic, fit.bic, fit.nobs) == pytest.approx(
        (reference.llf, reference.aic, reference.bic, reference.nobs)
    )
    assert fit.sigma is None
