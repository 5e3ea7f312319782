"""Fits of SciPy sparse matrices match dense fits, without a dense copy."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import statsmodels.formula.api as smf
from helpers import assert_same_fit
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

import pplglm as pg


def simulate_sparse(row_count, column_count, density):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((row_count, column_count), density=density, rng=rng, format="csr")
    eta = X @ rng.normal(size=column_count)
    return X, eta + rng.normal(size=row_count), (rng.random(row_count) < expit(eta)) * 1


@pytest.mark.parametrize(
    "sparse_class", [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array]
)
@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((500, 8), {}),
        ((500, 8), {"cov": "HC3"}),
        ((500, 8), {"prior": pg.WeaklyInformative()}),
        ((40, 300), {"prior": pg.Ridge(0.1, True)}),
    ],
)
def test_sparse_fit_matches_dense_fit(sparse_class, shape, keywords):
    X, y, label = simulate_sparse(*shape, 0.2)
    for fit_function, response in ((pg.linear, y), (pg.logistic, label)):
        fit = fit_function(sparse_class(X), response, **keywords)
        dense = fit_function(X.toarray(), response, **keywords)
        assert_same_fit(fit, dense)
        np.testing.assert_allclose(
            fit.predict(sparse_class(X), "mean"), dense.predict(X.toarray(), "mean"), atol=1e-6
        )


@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.parametrize("sparse_format", ["dok", "lil", "coo", "csc", "bsr"])
def test_each_sparse_format_matches_statsmodels(data, sparse_format, container):
    X = getattr(scipy.sparse, f"{sparse_format}_{container}")(data[["a", "b"]].to_numpy())
    fit = pg.linear(X, data.y)
    np.testing.assert_allclose(fit.predict(X), smf.ols("y ~ a + b", data).fit().fittedvalues)


def test_large_sparse_matrix_is_not_copied_or_modified():
    X, y, _ = simulate_sparse(60_000, 2100, 0.05)
    X.data.flags.writeable = X.indices.flags.writeable = False
    tracemalloc.start()
    with threadpool_limits(1):
        fit = pg.linear(X, y, prior=pg.Ridge(1e-3))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.data.nbytes / 2
    reference = Ridge(60, solver="lsqr", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(fit.coef[1:], reference.coef_, atol=1e-7)


def test_sparse_nan_raises_by_default_and_is_dropped_on_request():
    X, y, _ = simulate_sparse(500, 8, 0.2)
    X.data[0] = np.nan
    with pytest.raises(pg.DataError, match="missing"):
        pg.linear(X, y)
    assert pg.linear(X, y, missing="drop").nobs == 499


@pytest.mark.parametrize("lam", [1e-5, 1e-2])
def test_matrix_free_ridge_matches_sklearn(lam):
    X, y, label = simulate_sparse(20_000, 30_000, 5e-4)
    fit = pg.linear(X, y, prior=pg.Ridge(lam))
    reference = Ridge(20_000 * lam, solver="sparse_cg", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(fit.coef, [reference.intercept_, *reference.coef_], atol=1e-6)
    assert "No standard errors" in str(fit)
    fit = pg.logistic(X, label, prior=pg.Ridge(lam))
    reference = LogisticRegression(C=1 / (40_000 * lam), solver="newton-cg", tol=1e-13).fit(
        X, label
    )
    np.testing.assert_allclose(fit.coef, [*reference.intercept_, *reference.coef_[0]], atol=1e-6)
    with pytest.raises(pg.DataError, match="10,000 columns"):
        _ = fit.stderr


@pytest.mark.parametrize(
    "keywords", [{}, {"sigma": 0.3}, {"intercept": False}, {"weights": np.linspace(0.1, 2, 2200)}]
)
def test_weak_ridge_converges_on_nearly_square_sparse_matrix(keywords):
    X, y, _ = simulate_sparse(2200, 2100, 5e-3)
    fit = pg.linear(X, y, prior=pg.Ridge(1e-6), **keywords)
    weights = keywords.get("weights", np.ones(2200))
    reference = Ridge(weights.sum() * 1e-6, fit_intercept="intercept" not in keywords)
    reference.fit(X.toarray(), y, weights)
    np.testing.assert_allclose(fit.coef[-2100:], reference.coef_, atol=1e-6)
    assert fit.convergence.steps < 800


def test_matrix_free_fit_computes_stderr_on_request():
    X, y, label = simulate_sparse(2500, 2100, 5e-3)
    for fit_function, response in ((pg.linear, y), (pg.logistic, label)):
        fit = fit_function(X, response, prior=pg.Ridge(1e-3))
        assert_same_fit(fit, fit_function(X.toarray(), response, prior=pg.Ridge(1e-3)))


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("intercept", [True, False])
def test_wide_ridge_defers_its_row_space_and_matches_dense_fit(family, intercept):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((500, 1500), density=0.01, rng=rng, format="csr")
    y = 1.0 * (X @ rng.normal(size=1500) + rng.normal(size=500) > 0)
    options = {"family": family, "prior": pg.Ridge(0.01), "intercept": intercept}
    options["freq_weights"] = rng.integers(1, 4, 500)
    actual, expected = (pg.glm(A, y, **options) for A in (X, X.toarray()))
    assert actual._estimate.known_reduced is None and expected._estimate.known_reduced
    np.testing.assert_allclose((actual.coef - expected.coef) / expected.stderr, 0, atol=1e-6)
    np.testing.assert_allclose(actual.stderr, expected.stderr, rtol=1e-6)
    assert actual.edf == pytest.approx(expected.edf, rel=1e-6)
    if family == "linear":
        draws = (fit.sample(draws=10).posterior["coef"] for fit in (actual, expected))
        np.testing.assert_allclose(*draws, atol=1e-5)
