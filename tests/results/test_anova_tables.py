"""``pg.anova`` for one fit and for nested fits, against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import pplglm as pg


@pytest.mark.parametrize("cov", [None, "HC3"])
def test_type_two_anova_matches_statsmodels(data, cov):
    fit = pg.linear("y ~ a * g + h * g + b", data, cov=cov)
    reference = smf.ols("y ~ a * g + h * g + b", data).fit()
    expected = sm.stats.anova_lm(reference, typ=2, robust=cov and cov.lower()).drop("Residual")
    table = pg.anova(fit).loc[expected.index]
    np.testing.assert_allclose(table, expected[["F", "df", "PR(>F)"]], rtol=1e-7)


def test_anova_of_two_nested_fits_matches_f_and_likelihood_ratio_tests(data):
    reduced_formula = "y ~ a"
    full_formula = "y ~ poly(a, 2) + g"
    result = pg.anova(pg.linear(full_formula, data), pg.linear(reduced_formula, data))
    expected = (
        smf.ols("y ~ a + I(a**2) + g", data)
        .fit()
        .compare_f_test(smf.ols(reduced_formula, data).fit())
    )
    assert (result.statistic, result.p, result.df) == pytest.approx(expected)
    result = pg.anova(pg.logistic("label ~ a", data), pg.logistic("label ~ a * g", data))
    likelihood_ratio = 2 * (
        smf.logit("label ~ a * g", data).fit(disp=0).llf
        - smf.logit("label ~ a", data).fit(disp=0).llf
    )
    assert (result.statistic, result.p) == pytest.approx(
        (likelihood_ratio, stats.chi2.sf(likelihood_ratio, 4))
    )
    for incompatible_fit, message in [
        (pg.linear("y ~ b + c", data), "Neither"),
        (pg.linear("y ~ a + b", data, offset="o"), "Neither"),
        (pg.linear(full_formula, data[1:]), "same rows"),
        (pg.linear(full_formula, data, prior=pg.Ridge(1)), "no prior"),
    ]:
        with pytest.raises(pg.DataError, match=message):
            pg.anova(pg.linear(reduced_formula, data), incompatible_fit)


def test_sequential_and_robust_anova_match_statsmodels(data):
    formulas = ["y ~ a", "y ~ a + g", "y ~ a * g + b"]
    table = pg.anova(*(pg.linear(formula, data) for formula in formulas))
    expected = sm.stats.anova_lm(*(smf.ols(formula, data).fit() for formula in formulas))[1:]
    np.testing.assert_allclose(table[["statistic", "df"]], expected[["F", "df_diff"]])
    reduced_fit, full_fit = (
        pg.linear(f"y ~ {terms}", data, cov="HC1") for terms in ("I(b + 9)", "poly(b, 3)")
    )
    reference = smf.ols("y ~ b + I(b**2) + I(b**3)", data).fit(cov_type="HC1")
    assert pg.anova(reduced_fit, full_fit).statistic == pytest.approx(
        reference.f_test(np.eye(4)[2:]).fvalue
    )
    with pytest.raises(pg.DataError, match="too few clusters"):
        pg.linear("y ~ a + b + c", data, cluster="g").test(["a", "b", "c"])


def test_anova_treats_implicit_and_explicit_factors_identically(data):
    tables = (pg.anova(pg.linear(f"y ~ g + a + {factor}:a", data)) for factor in ("g", "C(g)"))
    np.testing.assert_allclose(*tables)
