"""The covariance, intervals and dimension names of a `fit_model` result."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro_model_cases import sample_flat_site
from scipy import special, stats

import pplglm as pg


def test_model_fit_reports_covariance_log_density_and_plate_dimensions():
    y = np.array([[1.0, 2.0, 4.0], [0.0, 3.0, 3.0]])

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 2))
        with numpyro.plate("item", 3):
            level = numpyro.deterministic(
                "level", mean + numpyro.sample("deviation", dist.Normal())
            )
            with numpyro.plate("visit", 2):
                numpyro.sample("y", dist.Normal(level, 1), obs=y)

    fit, X = pg.fit_model(model), np.tile(np.column_stack([np.ones(3), np.eye(3)]), (2, 1))
    cov = np.linalg.inv(X.T @ X + np.diag([0.25, 1, 1, 1]))
    mode = cov @ X.T @ y.ravel()
    np.testing.assert_allclose(fit.cov, cov, atol=1e-10)
    assert list(fit.cov) == list(fit.summary().index)
    np.testing.assert_allclose(fit.deterministic["level"], X[:3] @ mode)
    expected = (
        stats.norm.logpdf(y.ravel(), X @ mode).sum()
        + stats.norm.logpdf(mode, 0, [2, 1, 1, 1]).sum()
    )
    assert fit.log_density == pytest.approx(expected)
    draws = fit.sample(prior=True, log_likelihood=True)
    assert draws.posterior["level"].dims == ("chain", "draw", "item")
    assert (
        draws.log_likelihood.y.dims
        == draws.prior_predictive.y.dims
        == ("chain", "draw", "visit", "item")
    )
    assert float(draws.prior_predictive.y.var()) == pytest.approx(6, rel=0.1)


def test_non_centred_model_omits_intervals_and_samples_correctly():
    rng, group = np.random.default_rng(0), np.arange(400) % 40
    y = 0.33 * rng.normal(size=40)[group] + 0.75 * rng.normal(size=400)

    def model():
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        z = numpyro.sample("z", dist.Normal().expand([40]).to_event())
        numpyro.sample("y", dist.Normal(tau * z[group], 0.75), obs=y)

    fit = pg.fit_model(model)
    assert fit.summary()[["lower", "upper"]].isna().all(axis=None)
    assert "not typical" in str(fit)
    tau, means = np.linspace(0, 3, 3000), y.reshape(10, 40).mean(axis=0)
    marginal_sd = np.hypot(tau, 0.75 / np.sqrt(10))
    weights = stats.norm.pdf(means[:, None], 0, marginal_sd).prod(axis=0) * stats.norm.pdf(tau)
    actual = float(fit.sample().posterior["tau"].mean())
    assert actual == pytest.approx(np.average(tau, weights=weights), abs=0.01)


def test_heavy_tailed_posterior_omits_interval():
    fit = pg.fit_model(lambda: numpyro.sample("y", dist.Cauchy(sample_flat_site("m"), 1), obs=0.0))
    assert fit.summary()["lower"].isna().all()
    assert "tails" in str(fit)


def test_intervals_lie_within_support():
    def model():
        numpyro.sample("k", dist.Binomial(9, numpyro.sample("p", dist.Uniform())), obs=8)
        numpyro.sample("rate", dist.Gamma(np.array([3.0, 4.0]), 1).to_event())
        simplex = numpyro.sample("simplex", dist.Dirichlet(np.ones(2)))
        numpyro.sample("counts", dist.Multinomial(9, simplex), obs=np.array([8, 1]))

    intervals = pg.fit_model(model).summary(0.9)[["lower", "upper"]]
    normal_quantiles = stats.norm.interval(0.9)
    logits = np.log(8) + np.sqrt(9 / 8) * np.array(normal_quantiles)
    np.testing.assert_allclose(intervals.loc["p"], special.expit(logits), rtol=1e-5)
    np.testing.assert_allclose(
        intervals.loc["rate[0]"], 2 * np.exp(normal_quantiles / np.sqrt(2)), rtol=1e-5
    )
    np.testing.assert_allclose(special.logit(intervals.loc["simplex[0]"]), logits, atol=0.1)
