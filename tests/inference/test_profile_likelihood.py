"""Profile-likelihood intervals, for the MLE and for Firth's estimate."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import REFERENCE, add_intercept, load_dataset, needs_reference
from scipy import stats

import pplglm as pg

PROFILE_COLUMNS = ["lower", "upper", "p"]


def test_firth_intervals_default_to_penalised_profile():
    fit = pg.logistic([0] * 20 + [1] * 20, [0] * 34 + [1] * 6, prior=pg.Jeffreys())
    np.testing.assert_allclose(
        fit.summary().loc["x0", PROFILE_COLUMNS], [0.65089, 7.81123, 0.00756], atol=5e-6
    )
    assert fit.odds_ratios().lower["x0"] == pytest.approx(np.exp(0.65089), rel=1e-5)
    assert fit.summary(intervals="wald").lower["x0"] == pytest.approx(-0.12, abs=0.005)
    assert "profile penalised-likelihood" in str(fit)


@needs_reference
def test_firth_profile_matches_logistf():
    data = pd.read_csv(REFERENCE / "separation" / "endometrial.csv")
    expected = [
        [1.0825371, 7.2092805, 0.004193628],
        [0.6097244, 7.8546317, 0.009123668],
        [-0.1244587, 0.0404555, 0.3874822],
        [-4.3651832, -1.2327211, 0.00002506867],
    ]
    fit = pg.logistic("HG ~ NV + PI + EH", data, prior=pg.Jeffreys())
    np.testing.assert_allclose(fit.summary()[PROFILE_COLUMNS], expected, rtol=2e-6)


@pytest.mark.parametrize("copy_count", [1, 50])
def test_deviance_at_profile_bounds_equals_chi_squared_quantile(copy_count):
    data = pd.concat([load_dataset("spector")] * copy_count, ignore_index=True)
    A, y = add_intercept(data[["GPA", "TUCE", "PSI"]]), data.GRADE
    fit = pg.logistic(A[:, 1:], y)
    table = fit.summary(0.9, intervals="profile")

    def compute_deviance(j, value):
        model = sm.GLM(y, np.delete(A, j, 1), sm.families.Binomial(), offset=value * A[:, j])
        return 2 * (fit.loglik - model.fit(tol=1e-13).llf)

    for j, row in enumerate(table.itertuples()):
        bound_deviances = [compute_deviance(j, row.lower), compute_deviance(j, row.upper)]
        np.testing.assert_allclose(bound_deviances, stats.chi2.ppf(0.9, 1), rtol=1e-6)
        assert row.lower < row.coef < row.upper
        assert row.p == pytest.approx(stats.chi2.sf(compute_deviance(j, 0), 1), rel=1e-5)


def test_profile_equals_wald_for_linear_and_raises_for_robust_or_ridge(data):
    fit = pg.linear("y ~ a", data)
    pd.testing.assert_frame_equal(fit.summary(intervals="profile"), fit.summary())
    for keywords in ({"cov": "HC1"}, {"prior": pg.Ridge(1)}):
        with pytest.raises(pg.DataError, match="Profile intervals"):
            pg.logistic("label ~ a", data, **keywords).summary(intervals="profile")
