"""Robust and clustered standard errors, against statsmodels and R's definitions."""

import dask.dataframe as dd
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import assert_matches
from simulated_designs import simulate_panel
from statsmodels_reference import REFERENCE_MODELS

import pplglm as pg


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_stderr_matches_reference(data, cov_type):
    fit = pg.linear("y ~ a + g", data, weights="w", cov=cov_type)
    reference = smf.wls("y ~ a + g", data, weights=data.w).fit(cov_type=cov_type)
    assert_matches(fit, reference.params, reference.bse)
    assert cov_type in str(fit)

    # For a GLM, statsmodels returns HC0 for every cov_type, so compute R's definitions directly.
    reference = smf.glm("label ~ a + g", data, family=sm.families.Binomial()).fit(tol=1e-13)
    leverage_complement = 1 - reference.get_hat_matrix_diag()
    correction = {
        "HC0": 1,
        "HC1": 200 / 196,
        "HC2": 1 / leverage_complement,
        "HC3": 1 / leverage_complement**2,
    }[cov_type]
    bread = reference.cov_params()
    A = reference.model.exog
    cov = (
        bread.to_numpy()
        @ (A.T * (correction * reference.resid_response.to_numpy() ** 2))
        @ A
        @ bread.to_numpy()
    )
    assert_matches(
        pg.logistic("label ~ a + g", data, cov=cov_type),
        reference.params,
        reference.bse * 0 + np.sqrt(cov.diagonal()),
    )


def test_clustered_stderr_matches_statsmodels(data):
    cluster_options = {"cov_type": "cluster", "cov_kwds": {"groups": data.firm}}
    fit = pg.linear("y ~ a + g", data, cluster="firm")
    reference = smf.ols("y ~ a + g", data).fit(**cluster_options, use_t=True)
    assert_matches(fit, reference.params, reference.bse)
    np.testing.assert_allclose(fit.summary().p[reference.params.index], reference.pvalues)
    assert "clustered, 25 clusters" in str(fit)
    reference = smf.logit("label ~ a + g", data).fit(disp=0, **cluster_options)
    assert_matches(
        pg.logistic("label ~ a + g", data, cluster="f" + data.firm.astype(str)),
        reference.params,
        reference.bse,
    )


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_two_way_clustered_stderr_matches_statsmodels(family):
    data = simulate_panel(2400, 60).assign(name=lambda d: d.site.astype(str) + "x")
    formula = f"{family} ~ x + z"
    groups = data[["firm", "site"]].to_numpy()
    reference = REFERENCE_MODELS[family][1](formula, data).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    for table in (data, dd.from_pandas(data, 3)):
        fit = pg.glm(formula, table, family=family, cluster=["firm", "name"])
        assert_matches(fit, reference.params, reference.bse)
    assert "60 by 30 clusters" in str(fit)
    reference = REFERENCE_MODELS[family][1](f"{formula} + C(firm)", data).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    fit = pg.glm(f"{formula} + C(firm)", data, family=family, cluster=["firm", "name"])
    assert fit.stderr["x"] == pytest.approx(reference.bse["x"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cov": "HC1", "prior": pg.Ridge(1)}, "for the MLE"),
        ({"cov": "HC3", "cluster": "firm"}, "no clustered form"),
        ({"cov": "robust"}, "'HC0'"),
        ({"cluster": np.ones(200)}, "at least two"),
        ({"missing": "omit"}, "'drop'"),
    ],
)
def test_invalid_options_raise_data_error(data, keywords, message):
    with pytest.raises(pg.DataError, match=message):
        pg.linear("y ~ a", data, **keywords)


def test_hc3_with_unit_leverage_raises_data_error(data):
    with pytest.raises(pg.DataError, match="leverage 1"):
        pg.linear("y ~ a + singleton", data.assign(singleton=data.index == 0), cov="HC3")
