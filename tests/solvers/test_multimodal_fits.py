"""Non-convex objectives: outliers of high leverage, and heavy-tailed priors."""

import itertools

import dask.dataframe as dd
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from family_references import compute_scores_and_hessian, get_parameter_vector
from helpers import add_intercept
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import pplglm as pg

LINE_WITH_OUTLIERS = pd.DataFrame({"x": np.append(np.linspace(0, 5, 40), [30, 30])})
LINE_WITH_OUTLIERS["y"] = np.append(
    2 * LINE_WITH_OUTLIERS.x[:40] + np.tile([0.3, -0.3], 20), [0, 0]
)
FACTORIAL_DESIGN = np.tile([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], (4, 1))


def student_t(eta):
    return dist.StudentT(4, eta, numpyro.sample("scale", dist.HalfNormal(1e6)))


@pytest.mark.parametrize(
    "get_slope",
    [
        lambda: pg.glm("y ~ x", LINE_WITH_OUTLIERS, family="student_t").coef.x,
        lambda: pg.glm("y ~ x", LINE_WITH_OUTLIERS, family=student_t).coef.x,
        lambda: pg.glm("y ~ x", dd.from_pandas(LINE_WITH_OUTLIERS, 3), family="student_t").coef.x,
        lambda: (
            pg.glm(
                scipy.sparse.csr_array(LINE_WITH_OUTLIERS[["x"]]),
                LINE_WITH_OUTLIERS.y,
                family="student_t",
            ).coef.x0
        ),
        lambda: (
            pg.glm("y ~ x", LINE_WITH_OUTLIERS, family="student_t", prior=pg.Lasso(1e-6)).coef.x
        ),
        lambda: (
            pg.glm(
                "y ~ x + I(2 * x)", LINE_WITH_OUTLIERS, family="student_t", collinear="drop"
            ).coef.x
        ),
        lambda: pg.ridge_path(
            "y ~ x", LINE_WITH_OUTLIERS, family="student_t", lams=[9, 1e-6]
        ).coef.x.iloc[1],
        lambda: pg.lasso_path(
            "y ~ x", LINE_WITH_OUTLIERS, family="student_t", lams=[9, 1e-6]
        ).coef.x.iloc[1],
    ],
)
def test_student_t_is_robust_to_high_leverage_outliers(get_slope):
    assert get_slope() == pytest.approx(1.9785, abs=1e-4)


def test_student_t_with_large_factor_is_robust_to_outlier():
    rng, firm = np.random.default_rng(0), np.arange(6000) // 20
    x = rng.normal(size=6000)
    y = 0.5 * x + rng.normal(size=300)[firm] + rng.normal(size=6000)
    x[7] = 1e5
    fit = pg.glm("y ~ x + C(firm)", {"y": y, "x": x, "firm": firm}, family="student_t")
    assert fit.coef.x == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("seed", range(40))
def test_student_t_loglik_is_at_least_that_of_multistart_em(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.choice([50, 200]), rng.choice([1, 2, 5])
    X = rng.normal(size=(row_count, column_count))
    y = X @ rng.normal(size=column_count) + rng.choice([0.1, 1]) * rng.normal(size=row_count)
    for _ in range(2):
        row_indices = rng.choice(row_count, rng.integers(1, row_count // 10), replace=False)
        X[row_indices] += rng.normal(size=column_count) * rng.choice([5, 30, 1000])
        y[row_indices] = 10 * rng.normal() + 0.3 * rng.normal(size=len(row_indices))
    A, logliks = add_intercept(X), []
    for _ in range(20):
        row_indices = rng.choice(row_count, column_count + 2, replace=False)
        residuals = y - A @ np.linalg.lstsq(A[row_indices], y[row_indices])[0]
        variance = np.median(residuals**2)
        for _ in range(40):
            weights = 5 / (4 + residuals**2 / variance)
            residuals = y - A @ np.linalg.solve(A.T * weights @ A, A.T @ (weights * y))
            variance = (weights * residuals**2).mean()
        logliks.append(stats.t.logpdf(residuals, 4, 0, variance**0.5).sum())
    assert pg.glm(X, y, family="student_t").loglik > max(logliks) - 1e-6


def test_student_t_recovers_slope_from_many_small_dask_partitions():
    rng = np.random.default_rng(0)
    x = rng.normal(size=150_000)
    table = pd.DataFrame({"x": x, "y": x + rng.standard_t(4, len(x))})
    fit = pg.glm("y ~ x", dd.from_pandas(table, 30), family="student_t")
    assert fit.coef.x == pytest.approx(1, abs=0.02)


@given(st.integers(0, 10_000))
def test_student_t_with_gross_outliers_converges_to_local_maximum(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=40)
    y = 1e6 + x + rng.normal(size=40) * np.where(rng.random(40) < 0.2, 1e4, 0.1)
    fit = pg.glm(x, y, family="student_t")

    def compute_log_density(point):
        return stats.t.logpdf(y - 1e6, 4, point[0] + point[1] * x, np.exp(point[2]))

    point = get_parameter_vector(fit) - [1e6, 0, 0]
    scores, hessian = compute_scores_and_hessian(
        compute_log_density, point, np.append(fit.stderr, 0.1)
    )
    assert np.linalg.eigvalsh(hessian).max() < 0
    assert scores.sum(0) @ np.linalg.solve(-hessian, scores.sum(0)) < 1e-9


@pytest.mark.parametrize("prior", [dist.Cauchy(0, 0.01), dist.HalfCauchy(0.01)])
def test_heavy_tailed_prior_shrinks_only_small_coefficient(prior):
    fit = pg.linear(FACTORIAL_DESIGN, FACTORIAL_DESIGN @ [0.8, 3], prior=prior, sigma=1)
    np.testing.assert_allclose(fit.coef[1:], [0.0006, 2.9577], atol=5e-5)


@pytest.mark.parametrize("seed", range(20))
def test_heavy_tailed_prior_loss_is_near_minimum_over_all_subsets(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, 4)) + rng.choice([0, 1, 3]) * rng.normal(size=(20, 1))
    y = X @ rng.normal(size=4) + rng.normal(size=20)

    def compute_loss(coef):
        residuals = y - X @ coef
        loss = residuals @ residuals / 2 + np.log1p((coef / 0.02) ** 2).sum()
        return loss, 2 * coef / (0.02**2 + coef**2) - residuals @ X

    starts = (np.linalg.lstsq(X * mask, y)[0] for mask in itertools.product([0, 1], repeat=4))
    min_loss = min(optimize.minimize(compute_loss, start, jac=True).fun for start in starts)
    fit = pg.linear(X, y, intercept=False, prior=dist.Cauchy(0, 0.02), sigma=1)
    assert compute_loss(fit.coef.to_numpy())[0] < min_loss + 1


def test_user_model_with_heavy_tailed_prior_finds_global_mode():
    X = np.tile([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], (4, 1))

    def model(X, y):
        coef = numpyro.sample("coef", dist.Cauchy(0, 0.01).expand([2]))
        numpyro.sample("y", dist.Normal(X @ coef, 1), obs=y)

    mode = pg.fit_model(model, X, X @ [0.8, 3]).mode["coef"]
    np.testing.assert_allclose(mode, [0.0006, 2.9577], atol=1e-4)


def test_bimodal_posterior_requires_nuts_or_wider_prior():
    y = FACTORIAL_DESIGN @ [0.8, 3]
    fit = pg.linear(FACTORIAL_DESIGN, y, prior=dist.Cauchy(0, 0.01), sigma=1)
    with pytest.raises(pg.DataError, match="two modes"):
        fit.sample()
    with pytest.warns(UserWarning, match="modes|R-hat"):
        assert fit.sample(100, method="nuts").posterior["coef"].shape == (4, 100, 3)
    wide_prior_fit = pg.linear(FACTORIAL_DESIGN, y, prior=dist.Cauchy(0, 1), sigma=1)
    assert not wide_prior_fit.sample().posterior.attrs["approximate"]


def test_sampling_bimodal_mixture_posterior_raises():
    weights, sds = np.array([1 - 1e-9, 1e-9]), np.array([0.001, 10.0])
    prior = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(np.zeros(2), sds))
    with pytest.raises(pg.DataError, match="two modes"):
        pg.linear([1.0], [7.0], intercept=False, sigma=1, prior=prior).sample()
