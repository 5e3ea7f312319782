"""The statistics and labels that are reported for degenerate linear fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import simulate_arrays

import pplglm as pg

X, _, _ = simulate_arrays()


def test_r_squared_is_centred_if_columns_span_constant(data):
    data["y"] += 100
    expected = smf.wls("y ~ g + a", data, weights=data.w).fit().rsquared
    dummies = pd.get_dummies(data.g).assign(a=data.a)
    for fit in (
        pg.linear("y ~ 0 + g + a", data, weights="w"),
        pg.linear(dummies.assign(north=7.0), data.y, weights=data.w, intercept=False),
    ):
        assert fit.r_squared == pytest.approx(expected)
        assert "uncentred" not in str(fit)
    assert "uncentred" in str(pg.linear("y ~ 0 + I(a + 1e4)", data))


def test_ridge_interval_is_labelled_conditional_on_sigma():
    X, y, _ = simulate_arrays(30, 28)
    report = str(pg.linear(X, y, prior=pg.Ridge(1e-6)))
    assert "given the estimated sigma" in report
    assert "posterior" not in report


@pytest.mark.parametrize("slopes", [[1, -2, 0, 0.5], [0, 0, 0, 0]])
@pytest.mark.parametrize("intercept", [0, 3])
def test_exact_fit_reports_zero_sigma(slopes, intercept):
    fit = pg.linear(X, intercept + X @ slopes)
    np.testing.assert_allclose(fit.coef, [intercept, *slopes], atol=1e-12)
    assert fit.sigma == fit.mode["sigma"] == 0
    assert not fit.summary().isna().any().any()
    assert "exact fit" in str(fit)
