"""``pg.Ridge``, against scikit-learn, the closed form and direct matrix formulas."""

import numpy as np
import pytest
from helpers import (
    add_intercept,
    assert_matches,
    load_dataset,
    simulate_arrays,
    simulate_frame,
    solve_logistic_newton,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

import pplglm as pg

LAMS = [1e-8, 1e-5, 1e-2, 1, 1e2, 1e4]


def load_features_and_target(name):
    data = load_dataset(name)
    return data.drop(columns="target"), data.target


@pytest.mark.parametrize("lam", LAMS)
@pytest.mark.parametrize("sigma", [None, 3.0])
def test_linear_ridge_matches_closed_form_and_sklearn(lam, sigma):
    X, y = load_features_and_target("diabetes")
    fit = pg.linear(X, y, prior=pg.Ridge(lam), sigma=sigma)
    reference = Ridge(len(y) * lam, solver="svd").fit(X, y)
    np.testing.assert_allclose(fit.coef, [reference.intercept_, *reference.coef_], rtol=1e-8)
    np.testing.assert_allclose(fit.coef, pg.closed_form.ridge(X, y, lam), rtol=1e-8)
    table = fit.compare_closed_form()
    assert list(table) == ["svi", "closed_form", "difference"]
    assert (table.difference.abs() < 1e-8 * table.svi.abs()).all()


@pytest.mark.parametrize("lam", LAMS)
def test_logistic_ridge_matches_sklearn(lam):
    X, y = load_features_and_target("cancer")
    X = X.iloc[:, :8]
    fit = pg.logistic(X, y, prior=pg.Ridge(lam))
    reference = LogisticRegression(
        C=1 / (2 * len(y) * lam), solver="newton-cholesky", tol=1e-14
    ).fit(X, y)
    np.testing.assert_allclose(fit.coef, [*reference.intercept_, *reference.coef_[0]], rtol=1e-8)
    assert fit.prior_sd == pytest.approx((2 * len(y) * lam) ** -0.5)


def test_standardized_ridge_matches_sklearn_on_scaled_columns():
    X, y = load_features_and_target("diabetes")
    scaler = StandardScaler().fit(X)
    reference = Ridge(len(y) * 0.3).fit(scaler.transform(X), y)
    fit = pg.linear(X, y, prior=pg.Ridge(0.3, standardize=True))
    np.testing.assert_allclose(fit.coef[1:], reference.coef_ / scaler.scale_, rtol=1e-9)
    np.testing.assert_allclose(
        fit.coef, pg.closed_form.ridge(X, y, 0.3, standardize=True), rtol=1e-9
    )
    reference = LogisticRegression(C=1 / (2 * len(y) * 0.3), solver="newton-cholesky", tol=1e-14)
    reference.fit(scaler.transform(X), y > 140)
    fit = pg.logistic(X, y > 140, prior=pg.Ridge(0.3, standardize=True))
    np.testing.assert_allclose(fit.coef[1:], reference.coef_[0] / scaler.scale_, rtol=1e-8)


@pytest.mark.parametrize("lam", LAMS)
@pytest.mark.parametrize("shape", [(20, 21), (20, 60), (30, 400), (150, 160)])
@pytest.mark.parametrize("intercept", [True, False])
def test_wide_ridge_matches_closed_form_and_sklearn(lam, shape, intercept):
    X, y, _ = simulate_arrays(*shape)
    fit = pg.linear(X, y, prior=pg.Ridge(lam), intercept=intercept)
    sklearn_coef = Ridge(len(y) * lam, solver="svd", fit_intercept=intercept).fit(X, y).coef_
    closed_form_coef = pg.closed_form.ridge(X, y, lam, intercept=intercept)
    assert (
        np.abs(fit.coef.to_numpy()[intercept:] - sklearn_coef).max()
        < 1e-8 * np.abs(sklearn_coef).max()
    )
    assert (fit.coef - closed_form_coef).abs().max() < 1e-8 * closed_form_coef.abs().max()


@pytest.mark.parametrize("shape", [(200, 4), (30, 60), (30, 200)])
@pytest.mark.parametrize("variant", ["default", "standardize", "repeated rows"])
def test_covariance_is_inverse_of_penalised_hessian(shape, variant):
    X, y, label = simulate_arrays(*shape)
    if variant == "repeated rows":
        X[1] = X[0]
    w = np.random.default_rng(1).uniform(0.5, 2, len(y))
    A = add_intercept(X)
    prior = pg.Ridge(2.0, variant == "standardize")
    scale = np.cov(X.T, aweights=w, ddof=0).diagonal() if prior.standardize else np.ones(shape[1])
    penalty = 2.0 * w.sum() * np.append(0, scale)
    inverse = np.linalg.inv((A.T * w) @ A + np.diag(penalty))
    coef = inverse @ A.T @ (w * y)
    edf = np.trace(inverse @ (A.T * w) @ A)
    rss = w @ (y - A @ coef) ** 2
    cov = rss / (len(y) - edf) * inverse

    fit = pg.linear(X, y, prior=prior, weights=w)
    assert_matches(fit, coef, np.sqrt(cov.diagonal()))
    np.testing.assert_allclose(fit.cov, cov, atol=1e-8 * cov.max())
    assert fit.edf == pytest.approx(edf)
    assert fit.mode["sigma"] ** 2 == pytest.approx((rss + penalty @ coef**2) / sum(shape))
    intervals = fit.predict(X[:5] + 1, interval="mean")
    prediction_sd = np.sqrt(((add_intercept(X[:5] + 1) @ cov) * add_intercept(X[:5] + 1)).sum(1))
    ratio = (intervals.upper - intervals["mean"]) / prediction_sd
    np.testing.assert_allclose(
        ratio, (fit.summary().upper - fit.coef).iloc[0] / fit.stderr.iloc[0], rtol=1e-6
    )

    coef, cov = solve_logistic_newton(A, label, 2 * penalty, w)
    assert_matches(pg.logistic(X, label, prior=prior, weights=w), coef, np.sqrt(cov.diagonal()))


@given(st.sets(st.sampled_from(["a", "b", "g"]), max_size=2), st.floats(1e-3, 10))
def test_ridge_does_not_penalise_excluded_terms(exclude, lam):
    data = simulate_frame(60)
    formula = "y ~ a + g + b + c"
    fit = pg.linear(formula, data, prior=pg.Ridge(lam, exclude=sorted(exclude)))
    A = fit.design().to_numpy()
    penalty = np.diag(
        [60 * lam * (term != "Intercept" and term[0] not in exclude) for term in fit.coef.index]
    )
    inverse = np.linalg.inv(A.T @ A + penalty)
    np.testing.assert_allclose(fit.coef, inverse @ A.T @ data.y, rtol=1e-6)
    path = pg.ridge_path(formula, data, lams=[lam], exclude=sorted(exclude))
    np.testing.assert_allclose(path.coef.iloc[0], fit.coef, rtol=1e-7)
    loo_residuals = fit.residuals() / (1 - (A @ inverse * A).sum(axis=1))
    assert (path.table.loo[0], path.table.edf[0]) == pytest.approx(
        ((loo_residuals**2).mean(), fit.edf)
    )


def test_closed_form_ols_matches_lstsq_and_rejects_collinearity():
    X, y = load_features_and_target("diabetes")
    np.testing.assert_allclose(
        pg.closed_form.ols(X, y), np.linalg.lstsq(add_intercept(X), y)[0], rtol=1e-9
    )
    with pytest.raises(pg.CollinearityError):
        pg.closed_form.ols(X.assign(duplicate=X.bmi), y)


@pytest.mark.parametrize("lam", [-1, np.nan, np.inf, "cv", None, True])
def test_invalid_lam_raises_data_error(lam):
    with pytest.raises(pg.DataError, match="lam"):
        pg.Ridge(lam)
