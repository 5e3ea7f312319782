"""Posterior draws of regressions, compared with exact and reference posteriors."""

import json

import arviz as az
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from helpers import REFERENCE, add_intercept, needs_reference, simulate_arrays
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import expit

import pplglm as pg
from pplglm.sampling.regression import _create_target

FLAT_POSITIVE_PRIOR = dist.ImproperUniform(constraints.positive, (), ())
REFERENCE_POSTERIOR_PATHS = sorted((REFERENCE / "posteriordb").glob("*.json"))


def compute_moments(draws):
    """Return the means, sds and Monte Carlo errors of the coefficients, then of sigma."""
    names = [name for name in ("coef", "sigma") if name in draws.posterior]
    moments_by_site = [
        (
            draws.posterior[n].mean(("chain", "draw")),
            draws.posterior[n].std(("chain", "draw")),
            az.mcse(draws)[n],
        )
        for n in names
    ]
    return [
        np.hstack([np.asarray(site_moments[k]) for site_moments in moments_by_site])
        for k in range(3)
    ]


def assert_moments_match(draws, expected_mean, expected_sd, expected_mcse=0.0):
    actual_mean, actual_sd, mcse = (
        values[: len(expected_mean)] for values in compute_moments(draws)
    )
    assert (np.abs(actual_mean - expected_mean) / np.hypot(mcse, expected_mcse)).max() < 4.5
    np.testing.assert_allclose(actual_sd, expected_sd, rtol=0.05)


def create_prior(spec):
    match spec["dist"]:
        case "flat":
            return FLAT_POSITIVE_PRIOR if "lower" in spec else None
        case "normal":
            return dist.Normal(spec["mean"], spec["sd"])
        case "student_t":
            return dist.StudentT(spec["df"], spec["location"], spec["scale"])
        case "half_student_t":
            return dist.FoldedDistribution(dist.StudentT(spec["df"], 0, spec["scale"]))
    half_distributions = {"half_cauchy": dist.HalfCauchy, "half_normal": dist.HalfNormal}
    return half_distributions[spec["dist"]](spec["scale"])


@needs_reference
@pytest.mark.parametrize("path", REFERENCE_POSTERIOR_PATHS, ids=lambda path: path.stem)
def test_draws_match_posteriordb_reference(path):
    spec = json.loads(path.read_text())
    data = pd.read_csv(path.with_name(spec["data"]))
    if not spec["derived_columns_in_csv"]:
        data = data.join((data - data.mean()).add_prefix("c_"))
    priors = {
        term.replace("(Intercept)", "Intercept"): create_prior(p)
        for term, p in spec["priors"]["coefficients"].items()
    }
    fit = pg.linear(
        spec["formula"], data, prior=priors, sigma=create_prior(spec["priors"]["sigma"])
    )
    expected = (
        pd.DataFrame(spec["parameters"]).replace("(Intercept)", "Intercept").set_index("term")
    )
    expected = expected.loc[[*fit.coef.index, "sigma"]]
    assert_moments_match(fit.sample(2500), *expected[["mean", "sd", "mcse_mean"]].to_numpy().T)


@pytest.mark.parametrize(
    ("prior", "sigma"),
    [(None, None), (pg.Ridge(0.5), None), (pg.Ridge(0.5), 2.0), (dist.Normal(0.3, 0.2), 1.5)],
)
@pytest.mark.parametrize(
    ("method", "shape"), [("auto", (25, 3)), ("nuts", (25, 3)), ("auto", (25, 150))]
)
def test_conjugate_draws_match_closed_form_posterior(prior, sigma, method, shape):
    X, y, _ = simulate_arrays(*shape)
    if prior is None and shape[1] > shape[0]:
        X = X[:, :12]
    expected = pg.closed_form.posterior(X, y, prior, sigma)
    draws = pg.linear(X, y, prior=prior, sigma=sigma).sample(4000, method=method)
    assert draws.posterior.attrs["method"] == {"auto": "exact", "nuts": "nuts"}[method]
    assert_moments_match(draws, expected.mean.to_numpy(), np.sqrt(np.diag(expected.cov)))


def test_closed_form_posterior_matches_dense_algebra():
    X, y, _ = simulate_arrays(25, 3)
    A, prior_precision = add_intercept(X), np.diag([0, 25, 25, 25])
    cov = np.linalg.inv(A.T @ A / 4 + prior_precision)
    posterior = pg.closed_form.posterior(X, y, dist.Normal(0.3, 0.2), 2)
    np.testing.assert_allclose(posterior.cov, cov)
    np.testing.assert_allclose(
        posterior.mean, cov @ (A.T @ y / 4 + 0.3 * prior_precision.diagonal())
    )
    with pytest.raises(pg.DataError, match="not conjugate"):
        pg.closed_form.posterior(X, y, dist.Normal(0, 1))


def test_flat_prior_credible_intervals_match_confidence_intervals():
    X, y, _ = simulate_arrays(10, 2)
    fit = pg.linear(X, y)
    bounds = np.quantile(fit.sample(50_000).posterior["coef"], [0.025, 0.975], axis=(0, 1)).T
    errors = np.abs(bounds - fit.summary()[["lower", "upper"]].to_numpy())
    assert (errors.T / fit.stderr.to_numpy()).max() < 0.04
    draws = pg.linear(X, y, sigma=FLAT_POSITIVE_PRIOR).sample(5000)
    sigma = draws.posterior["sigma"].to_numpy().ravel()
    assert stats.kstest(7 * fit.sigma**2 / sigma**2, stats.chi2(6).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    "keywords",
    [
        {"prior": pg.WeaklyInformative()},
        {"prior": dist.Normal(0, 0.05)},
        {"prior": pg.Ridge(1.0), "sigma": dist.Uniform(0.2, 1.5)},
        {"prior": dist.StudentT(4, 0, 0.5)},
    ],
)
@pytest.mark.slow
def test_auto_matches_nuts_for_linear_models(keywords):
    X, y, _ = simulate_arrays(30, 3)
    fit = pg.linear(X, y, **keywords)
    assert_moments_match(fit.sample(5000), *compute_moments(fit.sample(5000, method="nuts")))


def test_metropolis_matches_beta_posterior_of_proportion():
    draws = pg.logistic("y ~ 1", {"y": [1] * 4 + [0] * 30}).sample(5000)
    assert draws.posterior.attrs["method"] == "metropolis"
    thinned = expit(draws.posterior["coef"].to_numpy()[:, ::3].ravel())
    assert stats.kstest(thinned, stats.beta(4, 30).cdf).pvalue > 0.001
    draws = pg.logistic("y ~ 1", {"y": [1] * 4 + [0] * 30}, prior=pg.Jeffreys()).sample(2000)
    thinned = expit(draws.posterior["coef"].to_numpy()[:, ::3].ravel())
    assert stats.kstest(thinned, stats.beta(4.5, 30.5).cdf).pvalue > 0.001


def test_reported_mcse_matches_sd_across_seeds():
    X, _, label = simulate_arrays(3000, 6)
    fit = pg.logistic(X, label, prior=pg.WeaklyInformative())
    runs = [compute_moments(fit.sample(500, seed=seed)) for seed in range(30)]
    means, _, reported_mcse = np.array(runs).transpose(1, 0, 2)
    assert 0.8 < (means.std(0, ddof=1) / reported_mcse.mean(0)).mean() < 1.2


@needs_reference
def test_auto_matches_nuts_where_laplace_is_biased():
    data = pd.read_csv(REFERENCE / "separation" / "endometrial.csv")
    fit = pg.logistic("HG ~ NV + PI + EH", data, prior=dist.Normal(0, 10))
    mean, sd, mcse = compute_moments(fit.sample(10_000, method="nuts", seed=1))
    assert_moments_match(fit.sample(4000), mean, sd, mcse)
    laplace_draws = fit.sample(method="laplace")
    assert laplace_draws.posterior.attrs["approximate"]
    assert abs(compute_moments(laplace_draws)[0][1] - mean[1]) > 0.5 * sd[1]


@pytest.mark.parametrize("prior", [None, pg.WeaklyInformative(), dist.StudentT(3.0, 0.1, 2.0)])
@pytest.mark.parametrize("convert_matrix", [np.asarray, scipy.sparse.csr_array])
def test_blockwise_log_density_matches_traced_potential(prior, convert_matrix):
    X, y, label = simulate_arrays(3000)
    X = convert_matrix(X)
    keywords = {"weights": 1 + label, "freq_weights": 1 + (y > 0), "offset": np.sin(y)}
    target = _create_target(pg.logistic(X, label, prior=prior, cov="model", **keywords)._estimate)[
        0
    ]
    z = np.random.default_rng(0).normal(size=(7, target.size)) * np.geomspace(0.1, 1e5, 7)[:, None]
    with jax.enable_x64(True):
        expected = -np.asarray(jax.vmap(target.create_potential())(z))
    np.testing.assert_allclose(target.compute_log_density(z), expected, rtol=1e-11)


def test_acceptance_rate_is_stable_at_very_large_trial_counts():
    x = np.linspace(-1, 1, 50)
    events = np.random.default_rng(0).poisson(5 * np.exp(x))
    baseline_attrs, large_count_attrs = (
        pg.logistic(x, events / trial_count, weights=np.full(50, trial_count)).sample(500).attrs
        for trial_count in (1e8, 1e15)
    )
    assert large_count_attrs["acceptance_rate"] == pytest.approx(
        baseline_attrs["acceptance_rate"], abs=0.01
    )
