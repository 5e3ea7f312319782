"""Bounded and L1 priors: modes against SciPy, draws against quadrature, and unsupported options."""

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from helpers import add_intercept
from numpyro.distributions import constraints
from scipy import optimize, stats
from simulated_designs import simulate_correlated_arrays

import pplglm as pg

POSITIVE_PRIOR = dist.ImproperUniform(constraints.positive, (), ())


@pytest.mark.parametrize("shape", [(100, 15), (200, 150), (160, 140)])
def test_flat_positive_prior_matches_nonnegative_least_squares(shape):
    X, y = simulate_correlated_arrays(*shape)
    X = scipy.sparse.csr_array(X) if shape[0] == 160 else X
    expected = optimize.nnls(X.toarray() if shape[0] == 160 else X, y)[0]
    np.testing.assert_allclose(
        pg.linear(X, y, prior=POSITIVE_PRIOR, intercept=False).coef, expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("prior", "scipy_prior", "bounds"),
    [
        (dist.HalfNormal(0.3), stats.halfnorm(0, 0.3), (0, None)),
        (dist.Exponential(4.0), stats.expon(0, 0.25), (0, None)),
        (dist.HalfCauchy(0.5), stats.halfcauchy(0, 0.5), (0, None)),
        (dist.LogNormal(-1, 0.5), stats.lognorm(0.5, scale=np.exp(-1)), (1e-9, None)),
        (dist.TruncatedNormal(0.5, 1, low=-0.25, high=0.5), stats.norm(0.5, 1), (-0.25, 0.5)),
        (dist.Uniform(-0.25, 0.5), stats.norm(0, 1e9), (-0.25, 0.5)),
    ],
)
def test_bounded_prior_mode_matches_scipy_optimizer(prior, scipy_prior, bounds):
    X, y = simulate_correlated_arrays(150, 5, "logistic", rescale=False)

    def compute_loss(coef):
        eta = add_intercept(X) @ coef
        return (np.logaddexp(0, eta) - y * eta).sum() - scipy_prior.logpdf(coef[1:]).sum()

    options = {"ftol": 1e-15, "gtol": 1e-9}
    expected = optimize.minimize(
        compute_loss, np.full(6, 0.2), bounds=[(None, None)] + [bounds] * 5, options=options
    )
    table = pg.logistic(X, y, prior=prior).summary()
    np.testing.assert_allclose(table.coef, expected.x, atol=1e-5)
    assert table.iloc[:, 1].tolist() == np.isin(expected.x, bounds).tolist()


def test_bounded_heavy_tailed_prior_returns_higher_mode():
    x = np.tile([-1.0, 1], 16)
    y = 1.2 * x + np.tile([1.0, 1, -1, -1], 8)
    slope_grid = np.linspace(0, 2, 20_001)
    log_density = stats.halfcauchy.logpdf(slope_grid, 0, 0.01) - 16 * (slope_grid - 1.2) ** 2
    expected = slope_grid[np.argmax(log_density)]
    assert pg.linear(x, y, prior=dist.HalfCauchy(0.01), sigma=1).coef.x0 == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    "prior", [dist.Exponential(1.0), dist.LogNormal(0, 9), dist.Laplace(0.2, 0.5)]
)
def test_diffuse_prior_on_large_scale_column_matches_mle(prior):
    X, y = simulate_correlated_arrays(3000, 1, "poisson", rescale=False)
    X = 1e4 * (X + 5)
    mle_fit, fit = (pg.glm(X, y, family="poisson", prior=p) for p in (None, prior))
    assert abs(fit.coef.x0 - mle_fit.coef.x0) < 0.1 * mle_fit.stderr.x0


def test_affine_transformed_prior_enforces_transformed_bound(data):
    transform = dist.transforms.AffineTransform(-1.0, -1.0)
    fit = pg.linear(
        "y ~ a + b", data, prior=dist.TransformedDistribution(dist.HalfNormal(), transform)
    )
    assert fit.coef[1:].max() == -1


def test_laplace_prior_on_intercept_applies_to_uncentred_intercept():
    X, y = simulate_correlated_arrays(80, 2)
    fit = pg.linear(X, y, prior={"Intercept": dist.Laplace(3, 1e-3)})
    np.testing.assert_allclose(fit.coef, [3, *np.linalg.lstsq(X, y - 3)[0]], rtol=1e-7)


def test_lasso_fit_reports_no_intervals(data):
    fit = pg.logistic("label ~ a + b + g", data, prior=pg.Lasso(0.05))
    assert list(fit.summary()) == ["coef", "zero"] and "sample()" in str(fit)
    assert fit.stderr.isna().all() and fit.marginal_effects().lower.isna().all()
    assert fit.contrast("b").estimate.item() == fit.coef.b
    assert list(fit.odds_ratios()) == ["odds_ratio"]
    assert pg.table([fit]).loc["g[T.west]"].item() == "0" and pg.plots.coefficients(fit)
    for call in (lambda: fit.cov, lambda: fit.predict(data, "mean"), fit.influence):
        with pytest.raises(pg.DataError, match=r"sample\(\)"):
            call()


@pytest.mark.parametrize("prior_name", ["lasso", "half_normal", "uniform"])
def test_posterior_draws_match_quadrature(prior_name):
    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(2, 25))
    y = 0.1 * x + noise
    prior = {
        "lasso": pg.Lasso(0.5),
        "half_normal": dist.HalfNormal(0.3),
        "uniform": dist.Uniform(-0.1, 0.2),
    }[prior_name]
    fit = pg.linear("y ~ x", {"x": x, "y": y}, prior=prior)
    slope_grid = np.linspace(-2, 2, 8001)
    prior_density = {
        "lasso": lambda: np.exp(-abs(slope_grid) * 2**0.5 / fit.prior_sd),
        "half_normal": lambda: stats.halfnorm.pdf(slope_grid, 0, 0.3),
        "uniform": lambda: stats.uniform.pdf(slope_grid, -0.1, 0.3),
    }[prior_name]()
    # The second factor is the likelihood with the intercept and sigma integrated out.
    density = prior_density * (y - np.outer(slope_grid, x)).var(axis=1) ** -12
    draws = fit.sample().posterior.coef.sel(term="x").to_numpy().ravel()
    cdf = density.cumsum() / density.sum()
    assert stats.kstest(draws, lambda v: np.interp(v, slope_grid, cdf)).statistic < 0.04


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: pg.Lasso(1, l1_ratio=2), "between 0 and 1"),
        (lambda d: pg.Lasso("loo"), "'cv'"),
        (lambda d: pg.lasso_path("y ~ a", d, exclude="a"), "no slope"),
        (lambda d: pg.linear("y ~ a", d, prior=dist.Gamma(0.5)), "infinite at its bound"),
        (lambda d: pg.linear("y ~ a", d.assign(y=1), prior=pg.Lasso("cv")), "zero at any lam"),
        (lambda d: pg.linear("y ~ a + (1 | firm)", d, prior=pg.Lasso(1)), "flat or normal"),
        (lambda d: pg.linear("y ~ a", dd.from_pandas(d, 2), prior=pg.Lasso("cv")), "Dask"),
        (lambda d: pg.linear("y ~ a", d, prior=pg.Lasso(1), cluster="firm"), "clustered"),
        (
            lambda d: pg.linear("y ~ a", d, prior=pg.Lasso(1), optimizer=pg.GradientDescent()),
            "proximal",
        ),
        (
            lambda d: pg.linear(
                "y ~ a + I(2 * a) + b", d, prior=pg.Lasso(1, exclude=["a", "I(2 * a)"])
            ),
            "depend",
        ),
        (lambda d: pg.logistic("I(a > a.median()) ~ a + b", d, prior=POSITIVE_PRIOR), "separated"),
        (lambda d: pg.glm("y ~ a", d, family="poisson", prior=pg.Lasso(1)), "cannot give"),
        (
            lambda d: pg.linear(pd.DataFrame({"a": d.a.mask(d.y > 2)}), d.y, prior=pg.Lasso(1)),
            "missing",
        ),
    ],
)
def test_invalid_nonsmooth_prior_usage_raises_error(call, message, data):
    with pytest.raises(pg.Error, match=message):
        call(data)
