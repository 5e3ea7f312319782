"""The predictive, prior and log-likelihood groups that `sample` returns."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import pplglm as pg


def test_predictive_draws_match_prediction_intervals(data):
    fit = pg.linear("y ~ a + g", data, weights="w", offset="o")
    new_data = data.head(6).assign(a=[np.nan, 1, 2, 3, 4, 5]).set_axis([*"uvwxyz"])
    actual = fit.sample(10_000, predictive=new_data).predictions
    assert actual.new.to_numpy().tolist() == [*"uvwxyz"] and actual.y.sel(new="u").isnull().all()
    for name, interval in (("mean", "mean"), ("y", "observation")):
        expected = fit.predict(new_data, interval, level=0.8)[1:]
        quantile_errors = (
            np.quantile(actual[name].to_numpy().reshape(-1, 6)[:, 1:], [0.1, 0.9], axis=0)
            - expected[["lower", "upper"]].T
        )
        assert (abs(quantile_errors) < 0.02 * (expected.upper - expected.lower)).all(axis=None)
    binomial_fit = pg.logistic("label ~ b", data, weights="n", cov="model")
    event_draws = binomial_fit.sample(predictive={"b": [0, 1]}, weights=50).predictions
    np.testing.assert_allclose(
        event_draws.y.mean(("chain", "draw")),
        50 * event_draws["mean"].mean(("chain", "draw")),
        rtol=0.02,
    )


def test_weighted_pointwise_log_likelihoods_sum_to_loglik(data):
    data["proportion"] = np.round(expit(data.y) * data.n) / data.n
    for fit in (
        pg.linear("y ~ a", data, weights="w", freq_weights="n", sigma=1.0),
        pg.logistic("proportion ~ a", data, weights="n"),
    ):
        draws = fit.sample(log_likelihood=True, predictive=True)
        assert float(draws.log_likelihood["y"].sum("obs").mean()) == pytest.approx(
            fit.loglik - 1, abs=0.1
        )


def test_prior_draws_and_log_prior_match_specified_prior(data):
    fit = pg.linear("y ~ a", data, prior=pg.WeaklyInformative())
    draws, scale = fit.sample(prior=True), 2.5 * data.y.std()
    priors = (
        stats.norm(data.y.mean(), scale),
        stats.norm(0, scale / data.a.std()),
        stats.expon(0, data.y.std()),
    )

    def transform_to_prior_coordinates(group):
        intercept, slope = group.coef.to_numpy().reshape(-1, 2).T
        return intercept + slope * data.a.mean(), slope, group.sigma.to_numpy().ravel()

    prior_draws = transform_to_prior_coordinates(draws.prior)
    assert min(stats.kstest(x, prior.cdf).pvalue for x, prior in zip(prior_draws, priors)) > 1e-3
    expected = sum(
        prior.logpdf(x) for x, prior in zip(transform_to_prior_coordinates(draws.posterior), priors)
    )
    np.testing.assert_allclose(
        (draws.log_prior.coef + draws.log_prior.sigma).to_numpy().ravel(), expected
    )
    np.testing.assert_allclose(
        draws.prior_predictive.y.mean("obs").to_numpy().ravel(),
        transform_to_prior_coordinates(draws.prior)[0],
        atol=3,
    )


def test_sampling_flat_prior_raises(data):
    with pytest.raises(pg.DataError, match=r"'Intercept', 'sigma' is flat.*WeaklyInformative"):
        pg.linear("y ~ a", data, prior=pg.Ridge(1)).sample(prior=True)
    with pytest.raises(pg.DataError, match="is flat"):
        pg.sample_model(lambda: pg.models.linear(np.ones((3, 1)), np.arange(3.0)), prior=True)
