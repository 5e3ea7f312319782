"""Lassos with hundreds of nonzero slopes, which proximal gradient descent starts."""

import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.sparse
from scipy import optimize
from scipy.special import expit
from sklearn.linear_model import enet_path

import pplglm as pg
from pplglm.solvers import matrix_free


def simulate_dense_signal(row_count, column_count, correlation, seed=0):
    rng = np.random.default_rng(seed)
    shared, noise = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, column_count))
    X = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise + 3
    return X, X @ rng.normal(size=column_count) / 5 + rng.normal(size=row_count)


@pytest.mark.parametrize("correlation", [0, 0.98])  # the second is beyond the iteration limit
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_path_and_single_fit_match_sklearn(correlation, l1_ratio):
    X, y = simulate_dense_signal(400, 120, correlation)
    lams = np.array([0.002, 0.2, 0.02, 0.2])
    path = pg.lasso_path(X, y, lams=lams, l1_ratio=l1_ratio)
    # scikit-learn halves the squared error and the L2 penalty, but not the L1 penalty.
    scale = l1_ratio / 2 + 1 - l1_ratio
    for lam, coef in path.coef.iterrows():
        options = {"alphas": [lam * scale], "l1_ratio": l1_ratio / 2 / scale, "max_iter": 10**6}
        expected = enet_path(X - X.mean(0), y - y.mean(), tol=1e-11, **options)[1].ravel()
        single = pg.linear(X, y, prior=pg.Lasso(lam, l1_ratio=l1_ratio)).coef
        for actual in (coef, single):
            np.testing.assert_allclose(actual[1:], expected, atol=1e-6)
            np.testing.assert_array_equal(actual[1:] == 0, expected == 0)
            assert actual.iloc[0] == pytest.approx((y - X @ expected).mean(), abs=1e-5)


def test_bounded_fit_matches_nonnegative_least_squares():
    X, y = simulate_dense_signal(600, 300, 0)
    expected = optimize.nnls(X - X.mean(0), y - y.mean())[0]
    prior = dist.ImproperUniform(dist.constraints.positive, (), ())
    np.testing.assert_allclose(pg.linear(X, y, prior=prior).coef[1:], expected, atol=1e-8)


def simulate_sparse_signal(family, row_count=1500, column_count=2000):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((row_count, column_count), density=4e-3, rng=rng, format="csr")
    eta = X @ rng.normal(size=column_count) / 2
    responses = {
        "linear": eta + rng.normal(size=row_count),
        "logistic": 1.0 * (rng.random(row_count) < expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(2, np.exp(eta)),
    }
    return X, responses[family]


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_sparse_fit_meets_the_kkt_conditions_without_a_factorization(family):
    (X, y), lam = simulate_sparse_signal(family), 3e-4
    fit = pg.glm(X, y, family=family, prior=pg.Lasso(lam))
    coef = fit.coef.to_numpy()
    eta, slopes = coef[0] + X @ coef[1:], coef[1:]
    scores = 2 * (y - eta) if family == "linear" else y - expit(eta)
    subgradient = scores @ X / (len(y) * lam)
    assert fit._estimate.known_edf is None and np.count_nonzero(slopes) > 500
    np.testing.assert_allclose(subgradient[slopes != 0], np.sign(slopes[slopes != 0]), atol=1e-6)
    assert abs(subgradient).max() < 1 + 1e-6 and abs(scores.mean()) < 1e-9
    assert fit.edf == np.count_nonzero(coef)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("linear", {"prior": pg.Lasso(1e-3, l1_ratio=0.5), "weights": np.linspace(1, 9, 1500)}),
        ("linear", {"prior": dist.Laplace(0, 3), "sigma": 1.0, "intercept": False}),
        ("poisson", {"prior": pg.Lasso(5e-4, standardize=True, exclude=["x3"])}),
        ("gamma", {"prior": pg.Lasso(5e-4)}),
        ("logistic", {"prior": dist.Laplace(0.2, 5)}),
        ("linear", {"prior": dist.Uniform(-1, 1)}),
    ],
)
def test_sparse_fit_matches_dense_fit(family, options):
    X, y = simulate_sparse_signal(family, column_count=900)
    X = scipy.sparse.hstack([X, X[:, 10:40]])  # edf counts a duplicate once
    actual, expected = (pg.glm(A, y, family=family, **options) for A in (X, X.toarray()))
    assert actual._estimate.known_edf is None
    np.testing.assert_allclose(actual.fitted, expected.fitted, rtol=1e-6, atol=1e-6)
    assert actual.edf == pytest.approx(expected.edf, abs=0.01)
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-4)


def test_sparse_fit_factorizes_if_products_do_not_converge(monkeypatch):
    X, y = simulate_sparse_signal("logistic")
    expected = pg.logistic(X, y, prior=pg.Lasso(3e-4))
    monkeypatch.setattr(matrix_free, "_MAX_ITERATIONS", 1)
    actual = pg.logistic(X, y, prior=pg.Lasso(3e-4))
    assert actual._estimate.known_edf == expected.edf
    np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-5)


def test_sparse_path_matches_dense_path():
    X, y = simulate_sparse_signal("linear", column_count=900)
    actual, expected = (pg.lasso_path(A, y, lams=[1e-3, 5e-4]) for A in (X, X.toarray()))
    np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-6)
    np.testing.assert_allclose(actual.table["prior_sd"], expected.table["prior_sd"], rtol=1e-6)


def test_wide_bounded_fit_interpolates():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 1500)), rng.normal(size=60)
    fit = pg.linear(X, y, prior=dist.Uniform(0, 5), sigma=1.0)
    np.testing.assert_allclose(fit.fitted, y, atol=1e-6)


def test_logistic_elastic_net_edf_uses_the_hessian_at_the_mode():
    X, y = simulate_sparse_signal("logistic", column_count=500)
    X, lam = X.toarray(), 4e-4
    fit = pg.logistic(X, y, prior=pg.Lasso(lam, l1_ratio=0.5))
    A = np.column_stack([np.ones(len(y)), X])[:, fit.coef != 0]
    hessian = A.T * (fit.fitted * (1 - fit.fitted)).to_numpy() @ A
    penalty = np.diag([0] + [len(y) * lam] * (len(hessian) - 1))
    assert fit.edf == pytest.approx(np.linalg.solve(hessian + penalty, hessian).trace(), abs=1e-3)


def test_sparse_column_with_a_large_mean_matches_dense_fit():
    X, y = simulate_sparse_signal("logistic", column_count=300)
    timestamps = 1.7e9 + 1e3 * (y + np.random.default_rng(0).normal(size=len(y)))
    X = scipy.sparse.hstack([X, timestamps[:, None]])
    actual, expected = (pg.logistic(A, y, prior=pg.Lasso(1e-3)) for A in (X, X.toarray()))
    np.testing.assert_allclose(actual.fitted, expected.fitted, atol=1e-6)
    assert actual.edf == expected.edf and actual.convergence.steps < 20
