"""Penalties, their equivalent priors, and ``pg.convert_penalty``."""

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import simulate_arrays
from simulated_designs import simulate_correlated_arrays

import pplglm as pg


def test_ridge_penalty_matches_equivalent_normal_prior():
    X, y, label = simulate_arrays()
    ridge_fit = pg.linear(X, y, prior=pg.Ridge(0.2), sigma=1.5)
    assert ridge_fit.prior_sd == pytest.approx(1.5 / np.sqrt(200 * 0.2))
    normal_fit = pg.linear(X, y, prior=dist.Normal(0, ridge_fit.prior_sd), sigma=1.5)
    assert normal_fit.lam == pytest.approx(0.2)
    np.testing.assert_allclose(normal_fit.coef, ridge_fit.coef, rtol=1e-9)

    free_sigma_fit = pg.linear(X, y, prior=dist.Normal(0, 0.1))
    assert free_sigma_fit.lam == pytest.approx(free_sigma_fit.mode["sigma"] ** 2 / (200 * 0.01))
    np.testing.assert_allclose(
        free_sigma_fit.coef, pg.closed_form.ridge(X, y, free_sigma_fit.lam), rtol=1e-7
    )
    assert pg.logistic(X, label, prior=dist.Normal(0, 0.1)).lam == pytest.approx(0.25)
    for fit in (ridge_fit, normal_fit):
        assert "lam = 0.2" in str(fit)
        assert "Normal(0, 0.2372)" in str(fit)
        assert "approximate posterior intervals" in str(fit)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_lasso_penalty_matches_equivalent_laplace_prior(family):
    X, y = simulate_correlated_arrays(200, 8, family, rescale=False)
    laplace_fit = pg.glm(X, y, family=family, prior=dist.Laplace(0, 0.1))
    loss_scale = 2 * laplace_fit.mode["sigma"] ** 2 if family == "linear" else 1
    assert laplace_fit.lam == pytest.approx(loss_scale / (200 * 0.1))
    assert laplace_fit.prior_sd == pytest.approx(0.1 * 2**0.5)
    lasso_fit = pg.glm(X, y, family=family, prior=pg.Lasso(laplace_fit.lam))
    np.testing.assert_allclose(lasso_fit.coef, laplace_fit.coef, rtol=1e-6)
    scale = lasso_fit.prior_sd / 2**0.5
    round_trip_fit = pg.glm(
        X, y, family=family, prior=dist.Laplace(0, scale), sigma=lasso_fit.sigma
    )
    np.testing.assert_allclose(round_trip_fit.coef, lasso_fit.coef, rtol=1e-6)
    assert f"Laplace(0, {scale:.4g})" in str(lasso_fit) and round_trip_fit.lam == pytest.approx(
        lasso_fit.lam
    )
    converted = pg.convert_penalty(
        family, 200, l1_ratio=1, sigma=lasso_fit.sigma, prior_sd=lasso_fit.prior_sd
    )
    assert converted.lam == pytest.approx(lasso_fit.lam)


def test_convert_penalty_round_trips_between_conventions():
    linear = pg.convert_penalty("linear", 100, lam=0.04, sigma=3, sd_y=5)
    assert linear == pytest.approx((0.04, 1.5, 4, 0.04, 0.2))
    logistic = pg.convert_penalty("logistic", 100, lam=0.02)
    assert logistic == pytest.approx((0.02, 0.5, 0.25, 0.04, 0.04))
    for name, value in logistic._asdict().items():
        assert pg.convert_penalty("logistic", 100, **{name: value}) == pytest.approx(logistic)
    assert pg.convert_penalty("linear", 100, sklearn=4).prior_sd is None
    with pytest.raises(pg.DataError, match="sigma"):
        pg.convert_penalty("linear", 100, prior_sd=1)
