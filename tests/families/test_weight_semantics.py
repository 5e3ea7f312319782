"""Each family interprets weights as R does, in every result."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import assert_matches, assert_same_fit, load_dataset
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import pplglm as pg

CLAIMS = pd.DataFrame(
    {
        "x": np.arange(8),
        "y": [210.0, 260, 215, 300, 240, 330, 255, 290],
        "w": [40, 25, 60, 30, 55, 20, 45, 35],
    }
)
RATES = pd.DataFrame({"x": np.arange(6), "n": [1, 3, 2, 7, 9, 8], "w": [2, 4, 2, 5, 4, 2]}).eval(
    "y = n / w"
)


def create_distribution(fit, table):
    """Return the response's SciPy distribution; for Poisson, the distribution of the counts."""
    mean = fit.predict(table).to_numpy()
    if "shape" in fit.mode:
        shapes = fit.mode["shape"] * table.w
        return stats.gamma(shapes, scale=mean / shapes)
    if "sigma" in fit.mode:
        return stats.t(4, mean, fit.mode["sigma"] / np.sqrt(table.w))
    return stats.poisson(mean * table.w)


def test_precision_weights_and_offset_match_statsmodels(data):
    fit = pg.linear("y ~ a + g", data, weights="w", offset="o")
    reference = smf.wls("I(y - o) ~ a + g", data, weights=data.w).fit()
    assert_matches(fit, reference.params, reference.bse)
    assert (fit.loglik, fit.r_squared) == pytest.approx((reference.llf, reference.rsquared))
    np.testing.assert_allclose(fit.fitted, reference.fittedvalues + data.o)
    np.testing.assert_allclose(fit.residuals(), reference.resid)
    np.testing.assert_allclose(fit.residuals("deviance"), reference.wresid)


def test_binomial_proportions_match_statsmodels():
    data = load_dataset("star98")
    data = data.assign(trials=data.NABOVE + data.NBELOW, o=data.PERBLACK / 100)
    fit = pg.logistic(
        "I(NABOVE / trials) ~ LOWINC + PERASIAN + AVSALK", data, weights="trials", offset="o"
    )
    reference = smf.glm(
        "NABOVE + NBELOW ~ LOWINC + PERASIAN + AVSALK",
        data,
        family=sm.families.Binomial(),
        offset=data.o,
    ).fit(tol=1e-13)
    assert_matches(fit, reference.params, reference.bse)
    assert (fit.loglik, fit.aic) == pytest.approx((reference.llf, reference.aic))
    np.testing.assert_allclose(fit.residuals("pearson"), reference.resid_pearson, atol=1e-7)
    np.testing.assert_allclose(fit.residuals("deviance"), reference.resid_deviance, atol=1e-7)


@pytest.mark.parametrize(
    ("fit_regression", "formula"), [(pg.linear, "y ~ a + g"), (pg.logistic, "label ~ a + g")]
)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"cov": "HC1"},
        {"cov": "HC3", "weights": "w"},
        {"cluster": "firm"},
        {"prior": pg.Ridge(0.1, standardize=True)},
        {"prior": pg.Ridge("loo")},
        {"prior": pg.WeaklyInformative(), "offset": "o"},
    ],
)
def test_frequency_weights_match_repeated_rows(data, fit_regression, formula, keywords):
    fit = fit_regression(formula, data, freq_weights="n", **keywords)
    expected = fit_regression(formula, data.loc[data.index.repeat(data.n)], **keywords)
    assert_same_fit(fit, expected)
    assert (fit.nobs, fit.bic) == pytest.approx((expected.nobs, expected.bic))
    np.testing.assert_allclose(fit.marginal_effects(), expected.marginal_effects(), rtol=1e-4)


def test_weighted_gamma_matches_r():
    fit = pg.glm("y ~ x", CLAIMS, family="gamma", weights="w")
    assert fit.stderr.x == pytest.approx(0.02101, abs=5e-6)
    assert fit.residuals("deviance")[:2].tolist() == pytest.approx([-0.291046051, 0.656554385])
    assert fit.residuals("pearson")[:2].tolist() == pytest.approx([-0.286598784, 0.685600967])
    result = pg.anova(pg.glm("y ~ 1", CLAIMS, family="gamma", weights="w"), fit)
    assert (result.test, result.df, result.df_residual) == ("F", 1, 6)
    assert (result.statistic, result.p) == pytest.approx((3.34596, 0.11712), abs=1e-5)
    bounds = fit.summary(intervals="profile").loc["x", ["lower", "upper"]]
    np.testing.assert_allclose(bounds, [-0.0027664, 0.0802429], atol=1e-5)


@pytest.mark.parametrize("family", ["gamma", "student_t"])
@pytest.mark.parametrize("prior", [None, pg.Ridge(0.1), pg.Lasso(0.01)], ids=str)
@pytest.mark.parametrize("factor", [1e-9, 100, 1e9])
def test_fit_is_invariant_to_scale_of_precision_weights(family, prior, factor):
    fit = pg.glm("y ~ x", CLAIMS, family=family, prior=prior, weights="w")
    scaled_fit = pg.glm("y ~ x", CLAIMS, family=family, prior=prior, weights=factor * CLAIMS.w)
    np.testing.assert_allclose(
        scaled_fit.summary().astype(float), fit.summary().astype(float), 1e-5
    )
    assert scaled_fit.loglik == pytest.approx(fit.loglik)


@pytest.mark.parametrize("family", ["gamma", "student_t", "poisson"])
def test_loglik_model_and_draws_apply_weights(family):
    table = RATES if family == "poisson" else CLAIMS
    fit = pg.glm("y ~ x", table, family=family, weights="w")
    expected = create_distribution(fit, table)
    log_densities = expected.logpmf(table.n) if family == "poisson" else expected.logpdf(table.y)
    assert fit.loglik == pytest.approx(log_densities.sum())
    assert log_density(fit.model, (), {}, fit.mode)[0] == pytest.approx(
        log_densities.sum(), rel=1e-4
    )

    repeated_rows = table.iloc[[0, 5] * 2000]
    y = handlers.trace(handlers.substitute(handlers.seed(fit.model, 0), fit.mode)).get_trace(
        repeated_rows
    )
    y = np.asarray(y["y"]["value"]) * (repeated_rows.w if family == "poisson" else 1)
    quantile_ranges = np.subtract(*np.quantile(np.reshape(y, (-1, 2)), [0.9, 0.1], axis=0))
    np.testing.assert_allclose(
        quantile_ranges, (expected.ppf(0.9) - expected.ppf(0.1))[[0, 5]], 0.08, 1
    )

    draws = fit.sample(draws=200, chains=2, log_likelihood=True, predictive=True)
    first_draw = draws.posterior.isel(chain=0, draw=0)
    eta = fit.design() @ first_draw["coef"].values
    if family == "poisson":
        log_densities = stats.poisson.logpmf(table.n, np.exp(eta) * table.w)
        np.testing.assert_array_equal(draws.observed_data["y"], table.n)
    elif family == "gamma":
        shapes = first_draw["shape"].item() * table.w
        log_densities = stats.gamma.logpdf(table.y, shapes, scale=np.exp(eta) / shapes)
    else:
        log_densities = stats.t.logpdf(
            table.y, 4, eta, first_draw["sigma"].item() / np.sqrt(table.w)
        )
    np.testing.assert_allclose(draws.log_likelihood["y"][0, 0], log_densities)
    sd_ratios = draws.posterior_predictive["y"].std(("chain", "draw")) / expected.std()
    assert sd_ratios.min() > 0.8 and sd_ratios.max() < 3


@pytest.mark.parametrize("family", ["gamma", "student_t", "poisson"])
def test_observation_intervals_converge_to_response_quantiles(family):
    table = RATES if family == "poisson" else CLAIMS
    fit = pg.glm(
        "y ~ x", table, family=family, weights="w", freq_weights=[1e7] * len(table), cov="model"
    )
    actual = fit.predict(table, "observation", 0.9)[["lower", "upper"]].to_numpy().T
    expected = create_distribution(fit, table).ppf([[0.05], [0.95]])
    np.testing.assert_allclose(
        actual * (table.w.values if family == "poisson" else 1), expected, 1e-5
    )


def test_poisson_rates_match_r_and_log_exposure_offset():
    fit = pg.glm("y ~ x", RATES, family="poisson", weights="w")
    np.testing.assert_allclose(
        [*fit.coef, *fit.stderr], [-0.83439, 0.42404, 0.51281, 0.13823], 5e-5
    )
    count_fit = pg.glm("n ~ x + offset(log(w))", RATES, family="poisson")
    assert_same_fit(fit, count_fit)
    np.testing.assert_allclose(fit.statistics, count_fit.statistics)
    assert_same_fit(pg.glm("y ~ x", dd.from_pandas(RATES, 2), family="poisson", weights="w"), fit)


def test_noninteger_poisson_response_uses_robust_stderr_and_rejects_sampling():
    fit = pg.glm("y ~ x", RATES, family="poisson")
    expected = smf.glm("y ~ x", RATES, family=sm.families.Poisson()).fit(cov_type="HC0", tol=1e-13)
    assert_matches(fit, expected.params, expected.bse * np.sqrt(6 / 4))
    assert "not a count" in str(fit)
    ridge_fit = pg.glm("y ~ x", RATES, family="poisson", prior=pg.Ridge(0.1))
    for call in (fit.sample, ridge_fit.sample, ridge_fit.summary):
        with pytest.raises(pg.DataError, match=r'exposures as weights=.*cov="model"'):
            call()
    assert pg.glm("y ~ x", RATES, family="poisson", cov="model").sample(50).posterior["coef"].size
    with pytest.raises(pg.DataError, match="cannot give"):
        pg.glm("y - 1 ~ x", RATES, family="poisson")


def test_binary_response_with_integer_weights_requires_explicit_weight_type():
    table = CLAIMS.assign(y=[0, 1, 0, 0, 1, 1, 0, 1])
    with pytest.raises(pg.DataError, match=r'freq_weights=.*sampling_weights=.*cov="model"'):
        pg.logistic("y ~ x", table, weights="w")
    repeated_fit = pg.logistic("y ~ x", table.loc[table.index.repeat(table.w)])
    assert_same_fit(pg.logistic("y ~ x", table, freq_weights="w"), repeated_fit)
    assert_same_fit(pg.logistic("y ~ x", table, weights="w", cov="model"), repeated_fit)
    assert pg.logistic("y ~ x", table, sampling_weights="w").stderr.x > 5 * repeated_fit.stderr.x
    assert pg.logistic("y ~ x", table, weights=[1] * 7 + [0]).nobs == 7


def test_stderr_is_invariant_to_scale_of_likelihood_weights():
    table = CLAIMS.assign(y=[1, 30, 2, 7, 19, 3, 45, 21])
    fit = pg.glm("y ~ x", table, family="negative_binomial", weights="w")
    assert_same_fit(pg.glm("y ~ x", table, family="negative_binomial", weights=9 * table.w), fit)


def test_observation_interval_for_proportions_matches_binomial_quantiles():
    table = RATES.assign(w=10 * RATES.w, y=RATES.n / 10)
    fit = pg.logistic("y ~ x", table, weights="w", freq_weights=[1e7] * 6)
    actual = fit.predict(table, "observation")[["lower", "upper"]].to_numpy().T
    expected = stats.binom.ppf([[0.025], [0.975]], table.w, fit.fitted)
    np.testing.assert_allclose(actual * table.w.values, expected)
