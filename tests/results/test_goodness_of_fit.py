"""Fit statistics, influence measures and held-out scores, against statsmodels and scikit-learn."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import simulate_frame
from scipy import stats
from sklearn import metrics
from statsmodels.stats.outliers_influence import variance_inflation_factor
from statsmodels_reference import fit_with_reference, parametrize_family

import pplglm as pg


@parametrize_family
def test_influence_and_statistics_match_statsmodels(data, family):
    fit, reference = fit_with_reference(family, "a + b + g", data)
    table = fit.influence()
    influence = reference.get_influence()
    statistics = fit.statistics
    studentized = (
        influence.resid_studentized_external if family == "linear" else influence.resid_studentized
    )
    np.testing.assert_allclose(
        table, np.c_[influence.hat_matrix_diag, studentized, influence.cooks_distance[0]], 1e-5
    )
    if family == "linear":
        expected = {
            "adjusted_r_squared": reference.rsquared_adj,
            "f_statistic": reference.fvalue,
            "f_p": reference.f_pvalue,
        }
        expected |= {"deviance": reference.ssr, "null_deviance": reference.centered_tss}
        fit, reference = fit_with_reference(family, "a + b + g", data, clustered=True)
        assert fit.statistics.f_statistic == pytest.approx(reference.fvalue)
    else:
        expected = {"deviance": reference.deviance, "null_deviance": reference.null_deviance}
        expected["pseudo_r_squared"] = reference.pseudo_rsquared("mcf")
        expected |= {"events": data.label.sum()} if family == "logistic" else {}
    expected["df_residual"] = reference.df_resid
    assert statistics[list(expected)].to_dict() == pytest.approx(expected)


def test_deviances_with_weights_offset_and_auxiliary_parameters_match_statsmodels(data):
    data["count"] = data.n**3
    count_fit = pg.glm("count ~ a", data, family="negative_binomial", offset="o", weights="w")
    gamma_fit = pg.glm(
        "count ~ a", dd.from_pandas(data, 2), family="gamma", offset="o", weights="w"
    )
    families = (
        sm.families.NegativeBinomial(alpha=1 / count_fit.mode["concentration"]),
        sm.families.Gamma(sm.families.links.Log()),
    )
    for fit, family in zip((count_fit, gamma_fit), families):
        full_reference, null_reference = (
            smf.glm(formula, data, family=family, offset=data.o, var_weights=data.w).fit(tol=1e-13)
            for formula in ("count ~ a", "count ~ 1")
        )
        np.testing.assert_allclose(
            fit.statistics[["deviance", "null_deviance"]],
            [full_reference.deviance, null_reference.deviance],
        )


def test_vif_matches_statsmodels_and_generalised_formula(data):
    data["correlated"] = data.b + data.o + (data.g == "west")
    fit = pg.linear("y ~ correlated + b + g", data)
    A = fit.design().to_numpy()
    R = fit.design().iloc[:, 1:].corr().to_numpy()
    generalised_vif = np.linalg.det(R[2:, 2:]) * np.linalg.det(R[:2, :2]) / np.linalg.det(R)
    np.testing.assert_allclose(
        fit.vif(),
        [variance_inflation_factor(A, 1), variance_inflation_factor(A, 2), generalised_vif],
    )


def test_held_out_scores_match_sklearn_metrics(data):
    new_rows = simulate_frame(300, 0).assign(a=lambda d: d.a.mask(d.index == 3))
    fit = pg.logistic("h ~ a + b", data, freq_weights="n")
    complete_rows = new_rows.dropna()
    p = fit.predict(complete_rows)
    y = complete_rows.h == "q"
    keywords = {"sample_weight": complete_rows.n}
    expected = [
        metric(y, p, **keywords)
        for metric in (metrics.log_loss, metrics.roc_auc_score, metrics.brier_score_loss)
    ]
    np.testing.assert_allclose(fit.score(new_rows), expected)
    event_rates = pg.plots.calibration(fit, bins=1, new=new_rows).lines[-1].get_ydata()
    assert event_rates == pytest.approx(np.average(y, weights=complete_rows.n))
    with pytest.raises(pg.DataError, match="'r'"):
        fit.score(new_rows.assign(h="r"))
    for fit, y in (
        (pg.linear("2 * y ~ a", data), None),
        (pg.linear(data[["a"]], 2 * data.y), 2 * new_rows.y),
    ):
        p = fit.predict(complete_rows)
        expected = (
            -stats.norm.logpdf(2 * complete_rows.y, p, fit.sigma).mean(),
            metrics.root_mean_squared_error(2 * complete_rows.y, p),
            metrics.r2_score(2 * complete_rows.y, p),
        )
        np.testing.assert_allclose(fit.score(new_rows, y), expected)
    plt.close("all")


def test_ill_defined_score_raises_data_error(data):
    subset = data[(data.g != "west") | (data.h != "q")]
    for message, call in {
        "depends on the other rows": lambda: pg.logistic("I(y > y.median()) ~ a", data).score(data),
        "Pass the rows": lambda: pg.linear("y ~ a", data).score(y=data.b),
        "new rows require weights": lambda: pg.linear("y ~ a", data, weights=data.n).score(data),
        "cannot predict": lambda: pg.linear("y ~ g * h", subset, collinear="drop").score(data),
    }.items():
        with pytest.raises(pg.DataError, match=message):
            call()
