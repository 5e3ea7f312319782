"""``pg.ridge_path`` and the selection of ``lam`` by leave-one-out loss or evidence."""

import numpy as np
import pytest
from helpers import add_intercept, load_dataset, simulate_arrays, solve_logistic_newton
from scipy import integrate, stats
from scipy.special import expit, logsumexp
from sklearn.linear_model import Ridge, RidgeCV

import pplglm as pg


@pytest.mark.parametrize("shape", [(40, 4), (20, 19), (20, 50), (20, 300)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_linear_loo_matches_refits_and_ridgecv(shape, weighted, intercept):
    X, y, _ = simulate_arrays(*shape)
    w = np.random.default_rng(0).uniform(0.3, 3, len(y)) if weighted else np.ones(len(y))
    lams = np.array([1.0, 1e-6, 1e-2, 1e3])
    path = pg.ridge_path(X, y, lams=lams, weights=w if weighted else None, intercept=intercept)
    for lam, loo, coef in zip(lams, path.table.loo, path.coef.to_numpy()):
        reference = Ridge(w.sum() * lam, fit_intercept=intercept, solver="svd")
        errors = []
        for i, training_mask in enumerate(~np.eye(len(y), dtype=bool)):
            errors.append(
                y[i]
                - reference.fit(X[training_mask], y[training_mask], w[training_mask]).predict(
                    X[[i]]
                )[0]
            )
        assert loo == pytest.approx(np.average(np.square(errors), weights=w), rel=1e-7)
        np.testing.assert_allclose(
            coef[intercept:], reference.fit(X, y, w).coef_, atol=1e-8 * abs(coef).max()
        )
    reference = RidgeCV(w.sum() * lams[[0, 3]], fit_intercept=intercept, store_cv_results=True).fit(
        X, y, w
    )
    np.testing.assert_allclose(
        path.table.loo[[0, 3]], reference.cv_results_.sum(0) / w.sum(), rtol=1e-6
    )


def test_logistic_loo_is_within_one_percent_of_refits():
    data = load_dataset("anes96").iloc[::3]
    X = data[["TVnews", "selfLR", "ClinLR", "age", "educ", "income"]].to_numpy()
    y = data.vote.to_numpy()
    path = pg.ridge_path(X, y, family="logistic", lams=[1e-4, 1e-2, 1])
    A = add_intercept(X)
    for lam, loo in zip(path.table.lam, path.table.loo):
        precision = 2 * len(y) * lam * (np.arange(7) > 0)
        eta = np.array(
            [
                A[i] @ solve_logistic_newton(A[training_mask], y[training_mask], precision)[0]
                for i, training_mask in enumerate(~np.eye(len(y), dtype=bool))
            ]
        )
        assert loo == pytest.approx((np.logaddexp(0, eta) - y * eta).mean(), rel=0.01)


def test_log_evidence_matches_numerical_integration():
    X, y, label = simulate_arrays(300, 1)
    x = (X[:, 0] + 5) * 10
    lam = 0.05
    b, w = np.meshgrid(*[np.linspace(-4, 4, 201)] * 2)
    eta = b[..., None] + w[..., None] * x
    log_cell_area = 2 * np.log(8 / 200)

    def compute_conditional_evidence(log_sigma):
        sigma = np.exp(log_sigma)
        log_density = stats.norm.logpdf(y[:12], eta[..., :12], sigma).sum(-1)
        return np.exp(
            logsumexp(log_density + stats.norm.logpdf(w, 0, sigma / np.sqrt(12 * lam)))
            + log_cell_area
        )

    expected = np.log(integrate.quad(compute_conditional_evidence, -2, 2.5, epsabs=0)[0])
    assert pg.ridge_path(x[:12], y[:12], lams=[lam]).table.log_evidence[0] == pytest.approx(
        expected, abs=1e-4
    )
    log_density = stats.bernoulli.logpmf(label, expit(eta)).sum(-1) + stats.norm.logpdf(
        w, 0, (600 * lam) ** -0.5
    )
    laplace_log_evidence = pg.ridge_path(
        x, label, family="logistic", lams=[lam]
    ).table.log_evidence[0]
    assert laplace_log_evidence == pytest.approx(logsumexp(log_density) + log_cell_area, abs=0.01)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("shape", [(100, 12), (40, 200)])
@pytest.mark.parametrize("standardize", [False, True])
def test_default_path_spans_unpenalised_to_null_model_and_matches_fits(family, shape, standardize):
    X, y, label = simulate_arrays(*shape)
    y = y if family == "linear" else label
    path = pg.ridge_path(X, y, family=family, standardize=standardize)
    assert list(path.table) == ["lam", "prior_sd", "edf", "loo", "log_evidence"]
    assert path.table.edf.iloc[-1] < 1.1
    assert path.table.edf.iloc[0] > (12.9 if shape == (100, 12) else 20)
    for k in (3, 25, 45):
        fit = getattr(pg, family)(X, y, prior=pg.Ridge(path.table.lam[k], standardize))
        assert ((fit.coef - path.coef.iloc[k]).abs() / fit.stderr).max() < 1e-5
        assert (fit.edf, fit.prior_sd) == pytest.approx(
            (path.table.edf[k], path.table.prior_sd[k]), rel=1e-4
        )


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize(
    ("criterion", "column", "sign"), [("loo", "loo", 1), ("evidence", "log_evidence", -1)]
)
def test_selected_lam_is_local_optimum(family, criterion, column, sign):
    X, y, label = simulate_arrays(150, 10)
    y = y if family == "linear" else label
    fit = getattr(pg, family)(X, y, prior=pg.Ridge(criterion, standardize=True))
    local_path = pg.ridge_path(
        X, y, family=family, standardize=True, lams=fit.lam * np.array([0.99, 1, 1.01])
    )
    assert (sign * local_path.table[column]).idxmin() == 1
    assert "chosen by" in str(fit)
    assert "edge" not in str(fit)


def test_optimum_at_grid_boundary_is_reported():
    x = np.tile([-1.0, 1.0], 10)
    assert "upper edge" in str(pg.linear(x, np.repeat([0.0, 1.0], 10), prior=pg.Ridge("loo")))
    assert "lower edge" in str(pg.linear(x, x + 1e-6 * np.arange(20), prior=pg.Ridge("evidence")))


def test_path_accepts_duplicate_columns_and_rejects_invalid_input():
    X, y, _ = simulate_arrays()
    actual = pg.ridge_path(X[:, [0, 0, 1]], y, lams=[0.1]).table
    expected = pg.ridge_path(X[:, :2] * [2**0.5, 1], y, lams=[0.1]).table
    np.testing.assert_allclose(actual, expected)
    with pytest.raises(pg.DataError, match="varies"):
        pg.ridge_path(np.full(200, 0.1), y)
    with pytest.raises(pg.DataError, match="lams"):
        pg.ridge_path(X, y, lams=[0.1, -1])
