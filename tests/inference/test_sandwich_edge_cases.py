"""Sandwich covariances with inestimable terms, and as the default for fractional weights."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import pplglm as pg


@pytest.mark.parametrize(("fit_function", "y"), [(pg.linear, "y"), (pg.logistic, "label")])
@pytest.mark.parametrize("terms", ["h", "h + b", "h + b + c + w"])
def test_cluster_indicator_with_two_clusters_has_nan_stderr(data, fit_function, y, terms):
    fit = fit_function(f"{y} ~ {terms}", data, cluster="h")
    table = fit.summary()
    assert table.loc["h[T.q]", ["stderr", "p", "lower"]].isna().all()
    assert fit.cov["h[T.q]"].isna().all()
    assert table.stderr.iloc[2:].notna().all()
    assert "no residuals" in str(fit)


def test_sandwich_stderr_is_nan_only_for_inestimable_terms(data):
    data.loc[0, "g"] = "zone"
    fit = pg.linear("y ~ a + g", data, cov="HC1")
    reference = smf.ols("y ~ a + g", data).fit(cov_type="HC1")
    assert fit.stderr.isna().to_dict() == {term: "zone" in term for term in fit.coef.index}
    np.testing.assert_allclose(fit.stderr.dropna(), reference.bse[fit.stderr.dropna().index])
    assert fit.predict(data.head(2), "mean").lower.isna().tolist() == [True, False]

    for formula, groups in (("y ~ b + C(firm)", data.firm), ("y ~ a + b + c + w + o", data.n)):
        fit = pg.linear(formula, data, cluster=groups)
        reference = smf.ols(formula, data).fit(cov_type="cluster", cov_kwds={"groups": groups})
        slopes = [term for term in fit.coef.index[1:] if "firm" not in term]
        np.testing.assert_allclose(fit.stderr[slopes], reference.bse[slopes])
        assert fit.stderr.filter(like="firm").isna().all()


def test_fractional_logistic_weights_default_to_robust_errors(data):
    fit, model_fit = (
        pg.logistic("label ~ a", data, weights="w", cov=cov) for cov in (None, "model")
    )
    reference = smf.glm("label ~ a", data, family=sm.families.Binomial(), var_weights=data.w)
    np.testing.assert_allclose(
        fit.stderr, reference.fit(cov_type="HC0").bse * (200 / 198) ** 0.5, 1e-5
    )
    np.testing.assert_allclose(model_fit.stderr, reference.fit().bse, rtol=1e-5)
    assert "robust (HC1)" in str(fit)
    assert "robust" not in str(model_fit) + str(pg.logistic("label ~ a", data, freq_weights="n"))
    assert fit.sample(50).posterior["coef"].shape == (4, 50, 2)
    assert pg.anova(fit, pg.logistic("label ~ a + b", data, weights="w")).df == 1
