"""Lasso and elastic net estimates, against their KKT conditions and scikit-learn."""

import dask.dataframe as dd
import numpy as np
import pytest
import scipy.sparse
from helpers import add_intercept, simulate_frame
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from simulated_designs import simulate_correlated_arrays
from sklearn.linear_model import ElasticNet, LogisticRegression
from statsmodels.tools.numdiff import approx_fprime

import pplglm as pg
from pplglm.sklearn import LinearRegressor, LogisticClassifier


def compute_max_kkt_violation(X, y, coef, lam, family="linear"):
    """Return the largest violation of the KKT conditions, as a fraction of `lam`."""
    coef = np.asarray(coef)
    eta = add_intercept(X) @ coef
    score = {
        "linear": lambda: 2 * (eta - y),
        "logistic": lambda: expit(eta) - y,
        "poisson": lambda: np.exp(eta) - y,
    }[family]()
    assert abs(score.mean()) < 1e-8 * score.std()
    scaled_gradient = score @ (X - X.mean(axis=0)) / len(y) / lam
    return np.where(
        coef[1:] == 0, abs(scaled_gradient) - 1, abs(scaled_gradient + np.sign(coef[1:]))
    ).max()


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize("shape", [(300, 20), (40, 90), (60, 700), (12_000, 60)])
@pytest.mark.parametrize("duplicate_count", [0, 5])
def test_kkt_conditions_hold_along_path(family, shape, duplicate_count):
    X, y = simulate_correlated_arrays(*shape, family)
    X = np.hstack([X, X[:, X.std(axis=0).argsort()[::-1][:duplicate_count]]])
    path = pg.lasso_path(X, y, family=family).coef
    assert not path.iloc[0, 1:].any() and path.iloc[1, 1:].any()
    assert (
        max(compute_max_kkt_violation(X, y, coef, lam, family) for lam, coef in path.iterrows())
        < 1e-6
    )
    lam = path.index[-1] / 30
    assert (
        compute_max_kkt_violation(
            X, y, pg.glm(X, y, family=family, prior=pg.Lasso(lam)).coef, lam, family
        )
        < 1e-6
    )


@given(
    st.integers(3, 40), st.integers(1, 200), st.floats(-4, 1), st.integers(0, 999), st.booleans()
)
def test_kkt_conditions_hold_for_any_shape(row_count, column_count, log_lam, seed, is_binary):
    X, y = simulate_correlated_arrays(row_count, column_count, seed=seed)
    X = 1.0 * (np.median(X, axis=0) < X) if is_binary else X
    assert (
        compute_max_kkt_violation(
            X, y, pg.linear(X, y, prior=pg.Lasso(10**log_lam)).coef, 10**log_lam
        )
        < 1e-6
    )


@given(st.floats(0.01, 3), st.integers(1, 6), st.floats(0.1, 1))
def test_orthogonal_columns_are_soft_thresholded(lam, column_count, l1_ratio):
    rng = np.random.default_rng(column_count)
    X = np.linalg.qr(add_intercept(rng.normal(size=(50, column_count))))[0][:, 1:] * np.arange(
        5, 5 + column_count
    )
    y = X @ rng.normal(size=column_count) + rng.normal(size=50)
    cross_moments = y @ X / 50
    second_moments = (X**2).mean(axis=0)
    expected = (
        np.sign(cross_moments)
        * (abs(cross_moments) - lam * l1_ratio / 2).clip(0)
        / (second_moments + lam * (1 - l1_ratio))
    )
    np.testing.assert_allclose(
        pg.linear(X, y, prior=pg.Lasso(lam, l1_ratio)).coef[1:], expected, rtol=1e-8
    )


@pytest.mark.parametrize("l1_ratio", [1, 0.4])
@pytest.mark.parametrize("shape", [(200, 12), (50, 300)])
def test_linear_lasso_matches_sklearn(l1_ratio, shape):
    X, y = simulate_correlated_arrays(*shape, rescale=False)
    weights = np.linspace(0.5, 2, shape[0])
    alpha = pg.convert_penalty("linear", weights.sum(), l1_ratio=l1_ratio, lam=0.1).sklearn
    reference = ElasticNet(alpha, l1_ratio=l1_ratio / (2 - l1_ratio), tol=1e-15, max_iter=10**6)
    estimator = LinearRegressor(pg.Lasso(0.1, l1_ratio)).fit(X, y, weights)
    np.testing.assert_allclose(estimator.coef_, reference.fit(X, y, weights).coef_, rtol=1e-7)
    assert estimator.intercept_ == pytest.approx(reference.intercept_)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("l1_ratio", [1, 0.4])
def test_logistic_lasso_matches_sklearn(l1_ratio):
    X, y = simulate_correlated_arrays(200, 12, "logistic", rescale=False)
    C = pg.convert_penalty("logistic", 200, l1_ratio=l1_ratio, lam=0.02).sklearn
    reference = LogisticRegression(
        C=C, l1_ratio=l1_ratio / (2 - l1_ratio), solver="saga", tol=1e-13, max_iter=10**5
    )
    if reference.get_params().get("penalty") == "l2":  # before scikit-learn 1.8
        reference.set_params(penalty="elasticnet")
    estimator = LogisticClassifier(pg.Lasso(0.02, l1_ratio)).fit(X, y)
    np.testing.assert_allclose(estimator.coef_, reference.fit(X, y).coef_, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "log_density"),
    [
        ("probit", lambda eta, y: stats.norm.logcdf((2 * y - 1) * eta)),
        ("student_t", lambda eta, y, sigma: stats.t.logpdf(y, 4, eta, sigma)),
        ("gamma", lambda eta, y, k: stats.gamma.logpdf(y, k, scale=np.exp(eta) / k)),
        ("negative_binomial", lambda eta, y, c: stats.nbinom.logpmf(y, c, c / (c + np.exp(eta)))),
    ],
)
def test_kkt_conditions_hold_for_other_families(family, log_density):
    X, y = simulate_correlated_arrays(200, 10, rescale=False)
    y = {
        "probit": 1 * (y > 0),
        "student_t": y,
        "gamma": np.exp(y),
        "negative_binomial": np.exp(y) // 1,
    }[family]
    coef, *auxiliary = pg.glm(X, y, family=family, prior=pg.Lasso(0.05)).mode.values()
    point = np.append(coef, auxiliary)
    gradient = approx_fprime(
        point, lambda x: -log_density(add_intercept(X) @ x[:11], y, *x[11:]).mean(), centered=True
    )
    is_zero = point == 0
    signs = np.sign(point) * np.isin(np.arange(len(point)), range(1, 11))
    assert 0 < is_zero.sum() < 10 and abs(gradient[is_zero]).max() < 0.05
    np.testing.assert_allclose(gradient[~is_zero], -0.05 * signs[~is_zero], atol=1e-7)


def test_lasso_fit_is_invariant_to_input_format():
    data = simulate_frame(600).assign(firm=np.arange(600) % 200)
    prior = pg.Lasso(0.05, standardize=True, exclude="a")
    fit = pg.linear("y ~ a + b + g + C(firm)", data, prior=prior, freq_weights="n", offset="o")
    repeated_rows = data.loc[data.index.repeat(data.n)]
    X = fit.design(repeated_rows).to_numpy()[:, 1:]
    y = (repeated_rows.y - repeated_rows.o).to_numpy()
    standardized_coef = pg.linear(X / X.std(axis=0), y, prior=pg.Lasso(0.05, exclude="x0")).coef
    np.testing.assert_allclose(fit.coef[1:], standardized_coef[1:] / X.std(axis=0), rtol=1e-7)
    for actual in (
        pg.linear(
            scipy.sparse.csr_array(X), y, prior=pg.Lasso(0.05, standardize=True, exclude="x0")
        ),
        pg.linear(
            "y ~ a + b + g + C(firm)",
            dd.from_pandas(repeated_rows.reset_index(), 3),
            prior=prior,
            offset="o",
        ),
    ):
        np.testing.assert_allclose(actual.coef, fit.coef, rtol=1e-7)
    assert fit.edf == np.count_nonzero(fit.coef)
    assert "omitted" in str(pg.linear(X, y, prior=pg.Lasso(0.05)))
