"""Factors stored as integer codes match dummy-coded fits, in O(rows + levels) memory."""

import pickle
import tracemalloc

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pytest
from formulaic import model_matrix
from helpers import assert_matches, assert_same_fit
from hypothesis import given
from hypothesis import strategies as st
from simulated_designs import simulate_panel

import pplglm as pg


def fit_dummy_coded(terms, data, family, **keywords):
    """Fit `terms` from a dense dummy-coded matrix; return the fit and the matrix."""
    X = model_matrix(terms, data)
    keywords = {
        name: data[value] if name != "cov" and isinstance(value, str) else value
        for name, value in keywords.items()
    }
    has_intercept = "Intercept" in X
    X = X.iloc[:, int(has_intercept) :]
    return pg.glm(X, data[family], family=family, intercept=has_intercept, **keywords), X


@pytest.mark.parametrize("family", ["linear", "logistic", "gamma", "student_t"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"weights": "w", "offset": "o", "cov": "model"},
        {"prior": pg.Ridge(0.01, standardize=True)},
        {"prior": dist.Normal(0, 1)},
        {"cov": "HC3", "freq_weights": "w"},
        {"cluster": "site"},
        {"cluster": "firm"},
    ],
)
def test_eliminated_factor_matches_dummy_coding(family, keywords, monkeypatch):
    monkeypatch.setattr(pg.solvers.plan, "_MAX_R_FACTOR_COLUMNS", 0)
    data = simulate_panel()
    terms = "x + C(firm) + z + C(year)"
    fit = pg.glm(f"{family} ~ {terms}", data, family=family, **keywords)
    dummy_fit, X = fit_dummy_coded(terms, data, family, **keywords)
    has_stderr = dummy_fit.stderr.notna()
    assert (fit.stderr[dummy_fit.coef.index].notna() == has_stderr).all() and has_stderr["x"]
    np.testing.assert_allclose(fit.coef[dummy_fit.coef.index], dummy_fit.coef, atol=1e-7)
    np.testing.assert_allclose(
        fit.cov.loc[has_stderr.index, has_stderr.index], dummy_fit.cov, 1e-5, 1e-8
    )
    assert (fit.edf, fit.loglik) == pytest.approx((dummy_fit.edf, dummy_fit.loglik))
    expected = dummy_fit.predict(X[:9], "mean", offset=data.o[:9] if "offset" in keywords else None)
    np.testing.assert_allclose(fit.predict(data[:9], "mean"), expected, atol=1e-6)


@given(
    st.lists(
        st.sampled_from(
            ["x", "C(year)", "C(site)", "C(year):z", "C(w):C(year)", "poly(x, 2):C(site)"]
        ),
        min_size=1,
        max_size=3,
        unique=True,
    ),
    st.sampled_from(["1", "0", "C(firm)"]),
    st.sampled_from(["linear", "poisson"]),
)
def test_coded_interactions_match_dummy_coding(other_terms, first_term, family):
    data = simulate_panel(3000, 60)
    terms = " + ".join([first_term, *other_terms])
    prior = pg.Ridge(1e-3)
    fit = pg.glm(f"{family} ~ {terms}", data, family=family, prior=prior)
    dummy_fit = fit_dummy_coded(terms, data, family, prior=prior)[0]
    assert_matches(fit, dummy_fit.coef, dummy_fit.stderr)


@pytest.mark.parametrize("family", ["linear", "poisson"])
@pytest.mark.parametrize("firm_count", [60, 600])
def test_unpickled_dask_fit_matches_in_memory_fit(family, firm_count):
    data = simulate_panel(12_000, firm_count).sort_values("firm")
    formula = f"{family} ~ x + C(firm) + C(year)"
    fit = pg.glm(formula, data, family=family, cluster="site")
    dask_data = dd.from_pandas(data, 3, sort=False)
    restored = pickle.loads(pickle.dumps(pg.glm(formula, dask_data, family=family, cluster="site")))
    assert_same_fit(restored, fit)
    np.testing.assert_allclose(
        restored.predict(dask_data, "mean").compute(), fit.predict(data, "mean"), 1e-5
    )


def test_large_factor_memory_is_linear_in_row_count():
    data = simulate_panel(300_000, 30_000)
    pg.linear("linear ~ x + C(firm)", data[:60_000], cluster="firm")
    tracemalloc.start()
    fit = pg.linear("linear ~ x + C(firm)", data, cluster="firm")
    report = str(fit)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 400 * len(data)
    assert "C(firm): 29,999 coefficients" in report and len(report.splitlines()) < 15
    assert len(fit.summary()) == 30_001

    x, y = (
        data[column] - data.groupby("firm")[column].transform("mean") for column in ("x", "linear")
    )
    slope = x @ y / (x @ x)
    scores = (x * (y - slope * x)).groupby(data.firm).sum()
    correction = 30_000 / 29_999 * 299_999 / (300_000 - 30_001)
    assert fit.coef["x"] == pytest.approx(slope, rel=1e-10)
    assert fit.stderr["x"] == pytest.approx(
        (correction * scores @ scores) ** 0.5 / (x @ x), rel=1e-8
    )
    assert (
        pg.anova(pg.linear("linear ~ x", data), pg.linear("linear ~ x + C(firm)", data)).df
        == 29_999
    )
    assert pg.linear("linear ~ 0 + C(firm) + x", data).r_squared == pytest.approx(fit.r_squared)


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_column_spanned_by_large_factor_raises_collinearity_error(family):
    data = (
        simulate_panel(12_000, 600)
        .eval("size = 0.1 * firm + 7")
        .eval("near_collinear = size + 1e-3 * z")
    )
    with pytest.raises(pg.CollinearityError, match=r"'size'.*'C\(firm\)'"):
        pg.glm(f"{family} ~ x + size + C(firm)", data, family=family)
    fit, expected = (
        pg.glm(f"{family} ~ {x} + C(firm)", data, family=family) for x in ("near_collinear", "z")
    )
    assert fit.summary().iloc[1, 2] == pytest.approx(expected.summary().iloc[1, 2], rel=1e-6)


def test_exact_fit_with_large_factor_has_zero_sigma():
    fit = pg.linear("I(2 * x + 0.1 * firm) ~ x + C(firm)", simulate_panel(12_000, 600))
    assert fit.sigma == 0
    np.testing.assert_allclose(fit.coef, [0, 2, *np.arange(1, 600) / 10], atol=1e-10)


@pytest.mark.parametrize(
    ("create_response", "message"),
    [
        (lambda d: d.logistic.mask(d.firm == 7, 1), r"by 'C\(firm\)\[T.7\]':"),
        (lambda d: d.logistic.mask(d.firm == 0, 0), r"by 'the baseline of C\(firm\)':"),
        (lambda d: 1 * (d.x > 0), "by 'x':"),
    ],
)
def test_separation_error_names_separating_level_or_column(create_response, message):
    data = simulate_panel(12_000, 200)
    with pytest.raises(pg.SeparationError, match=message):
        pg.logistic("y ~ x + C(firm)", data.assign(y=create_response(data)))


def test_large_factor_supports_sampling_ridge_path_and_jeffreys_prior():
    data = simulate_panel(3000, 60)
    terms = "x + C(firm)"
    fit = pg.logistic(f"logistic ~ {terms}", data)
    _, X = fit_dummy_coded(terms, data, "logistic")
    draws = fit.sample(500).posterior["coef"].sel(term="x")
    assert float(draws.std()) == pytest.approx(fit.stderr["x"], rel=0.1)
    paths = (
        pg.ridge_path(*arguments, family="logistic", lams=[0.01])
        for arguments in ((f"logistic ~ {terms}", data), (X, data.logistic))
    )
    np.testing.assert_allclose(*(path.table for path in paths), rtol=1e-6)
    firth_fits = (
        pg.logistic(*arguments, prior=pg.Jeffreys())
        for arguments in ((f"logistic ~ {terms}", data), (X, data.logistic))
    )
    assert_same_fit(*firth_fits)


def test_wide_coded_design_matches_dummy_coding():
    data = simulate_panel(150, 40)
    terms = "x + C(firm) + C(site) * C(w) + C(year)"
    fit = pg.linear(f"linear ~ {terms}", data, prior=pg.WeaklyInformative(), sigma=1)
    dummy_fit, X = fit_dummy_coded(terms, data, "linear", prior=pg.WeaklyInformative(), sigma=1)
    assert_matches(fit, dummy_fit.coef, dummy_fit.stderr)
    np.testing.assert_allclose(fit.predict(data, "mean"), dummy_fit.predict(X, "mean"), atol=1e-6)
