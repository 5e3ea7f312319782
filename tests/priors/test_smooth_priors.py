"""MAP estimates under smooth priors, against independent densities and published fits."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import REFERENCE, add_intercept, assert_same_fit, needs_reference, simulate_arrays
from scipy import optimize, stats
from scipy.special import expit

import pplglm as pg

X, Y, LABEL = simulate_arrays(60, 3)
A = add_intercept(X)
PRIOR_COV = np.array([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]) / 100
COLUMN_SD = X.std(0, ddof=1)
PRIORS = {
    "student_t": (dist.StudentT(3, 0.1, 0.2), lambda b: stats.t.logpdf(b[1:], 3, 0.1, 0.2).sum()),
    "elementwise": (
        dist.Normal(np.array([1.0, 0, 0]), np.array([0.5, 0.1, 0.001])),
        lambda b: stats.norm.logpdf(b[1:], [1, 0, 0], [0.5, 0.1, 0.001]).sum(),
    ),
    "multivariate": (
        dist.MultivariateNormal(np.zeros(3), scale_tril=np.linalg.cholesky(PRIOR_COV)),
        lambda b: stats.multivariate_normal.logpdf(b[1:], cov=PRIOR_COV),
    ),
    "dict": (
        {"Intercept": dist.Normal(2, 0.5), "x1": dist.Logistic(0, 0.05)},
        lambda b: stats.norm.logpdf(b[0], 2, 0.5) + stats.logistic.logpdf(b[2], 0, 0.05),
    ),
    "intercept": ({"Intercept": dist.Cauchy(1, 2)}, lambda b: stats.cauchy.logpdf(b[0], 1, 2)),
}


def assert_is_mode(log_density, point, scale):
    """Assert that the gradient of `log_density` at `point` is zero, in units of `scale`."""
    steps = 1e-4 * np.diag(scale)
    gradient = [(log_density(point + h) - log_density(point - h)) / 2e-4 for h in steps]
    assert np.abs(gradient).max() < 1e-5


def compute_bernoulli_loglik(b):
    return stats.bernoulli.logpmf(LABEL, expit(A @ b)).sum()


def compute_conditional_sd(fit):
    return np.diag(np.linalg.inv(fit.cov)) ** -0.5


@pytest.mark.parametrize("prior_name", PRIORS)
def test_map_is_mode_in_prior_parameterisation(prior_name):
    prior, log_prior = PRIORS[prior_name]
    fit = pg.logistic(X, LABEL, prior=prior)
    assert_is_mode(
        lambda b: compute_bernoulli_loglik(b) + log_prior(b),
        fit.coef.to_numpy(),
        compute_conditional_sd(fit),
    )
    fit = pg.linear(X, Y, prior=prior)
    assert_is_mode(
        lambda point: stats.norm.logpdf(Y, A @ point[:-1], point[-1]).sum() + log_prior(point[:-1]),
        np.append(fit.coef, fit.mode["sigma"]),
        np.append(compute_conditional_sd(fit), 0.1),
    )


@pytest.mark.parametrize(
    ("prior", "scipy_prior"),
    [
        (dist.Exponential(20.0), stats.expon(scale=0.05)),
        (dist.LogNormal(2, 0.01), stats.lognorm(0.01, scale=np.exp(2))),
        (dist.InverseGamma(3, 50), stats.invgamma(3, scale=50)),
        (dist.Uniform(0, 1.3), stats.uniform(0, 1.3)),
        (dist.Normal(0, 0.2), stats.norm(0, 0.2)),
    ],
)
def test_sigma_mode_under_prior_matches_scalar_optimizer(prior, scipy_prior):
    residuals = Y - A @ np.linalg.lstsq(A, Y)[0]
    expected = optimize.minimize_scalar(
        lambda sigma: -stats.norm.logpdf(residuals, 0, sigma).sum() - scipy_prior.logpdf(sigma),
        bounds=(0.1, min(10, scipy_prior.support()[1])),
        options={"xatol": 1e-10},
    )
    assert pg.linear(X, Y, sigma=prior).mode["sigma"] == pytest.approx(expected.x, rel=1e-6)


def test_weakly_informative_prior_uses_rstanarm_scales():
    sd_y = Y.std(ddof=1)
    means = A.mean(0)

    def compute_linear_log_density(point):
        b = point[:-1]
        sigma = point[-1]
        slope_log_prior = stats.norm.logpdf(b[1:], 0, 2.5 * sd_y / COLUMN_SD).sum()
        intercept_log_prior = stats.norm.logpdf(means @ b, Y.mean(), 2.5 * sd_y)
        return (
            stats.norm.logpdf(Y, A @ b, sigma).sum()
            + slope_log_prior
            + intercept_log_prior
            - sigma / sd_y
        )

    def compute_logistic_log_density(b):
        return (
            compute_bernoulli_loglik(b)
            + stats.norm.logpdf([*(b[1:] * COLUMN_SD), means @ b], 0, 2.5).sum()
        )

    fit = pg.linear(X, Y, prior=pg.WeaklyInformative())
    assert_is_mode(
        compute_linear_log_density,
        np.append(fit.coef, fit.mode["sigma"]),
        np.append(compute_conditional_sd(fit), 0.1),
    )
    fit = pg.logistic(X, LABEL, prior=pg.WeaklyInformative())
    assert_is_mode(compute_logistic_log_density, fit.coef.to_numpy(), compute_conditional_sd(fit))


def test_prior_on_factor_applies_to_each_level(data):
    fit = pg.logistic("label ~ a + C(n)", data, prior={"n": dist.Normal(0, 0.2)})
    level_priors = {f"C(n)[T.{k}]": dist.Normal(0, 0.2) for k in (2, 3, 4)}
    assert_same_fit(fit, pg.logistic("label ~ a + C(n)", data, prior=level_priors))


def test_bimodal_posterior_returns_higher_mode():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    # There is a local mode near slope 0, where a large sigma accounts for all the variance of y.
    fit = pg.linear(x, 50 * x + rng.normal(size=300) / 10, prior=dist.Normal(0, 1))
    assert fit.coef["x0"] == pytest.approx(50, abs=0.05)
    fit = pg.linear(x, x + rng.normal(size=300), prior=dist.Cauchy(0, 1e-3), sigma=1)
    assert fit.coef["x0"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prior": dist.AsymmetricLaplace()}, "not smooth"),
        ({"prior": dist.AsymmetricLaplace().expand([3]).to_event(1)}, "not smooth"),
        ({"prior": dist.Dirichlet(np.ones(3))}, "range of real"),
        ({"prior": dist.Poisson(1.0)}, "real numbers"),
        ({"prior": dist.Normal(np.zeros(4))}, "shape"),
        ({"prior": {"x11": dist.Normal()}}, "Did you mean 'x1'"),
        ({"prior": {"x1": 2.0}}, "NumPyro distribution"),
        ({"prior": 0.1}, "pg.Ridge"),
        ({"prior": pg.Jeffreys()}, "binary or Poisson"),
        ({"sigma": 0}, "and positive"),
        ({"sigma": dist.Uniform(0, 0.2)}, "boundary"),
    ],
)
def test_invalid_prior_raises_error(keywords, message):
    with pytest.raises(pg.Error, match=message):
        pg.linear(X, Y, **keywords)


@pytest.mark.parametrize("column_count", [30, 300])
def test_sigma_converging_to_zero_raises_convergence_error(column_count):
    X, y, _ = simulate_arrays(10, column_count)
    with pytest.raises(pg.ConvergenceError, match="sigma="):
        pg.linear(X, y, prior=dist.Normal(0, 10))


@needs_reference
def test_jeffreys_prior_matches_published_firth_fits():
    data = pd.read_csv(REFERENCE / "separation" / "endometrial.csv")
    fit = pg.logistic("HG ~ NV + PI + EH", data, prior=pg.Jeffreys())
    np.testing.assert_allclose(fit.coef, [3.77456, 2.92927, -0.03475, -2.60416], atol=5e-6)
    np.testing.assert_allclose(fit.stderr, [1.48869, 1.55076, 0.03958, 0.77602], atol=5e-6)
    data = pd.read_csv(REFERENCE / "separation" / "sex2.csv")
    fit = pg.logistic("case ~ age + oc + vic + vicl + vis + dia", data, prior=pg.Jeffreys())
    expected = [
        0.12025405,
        -1.10598131,
        -0.06881673,
        2.26887464,
        -2.11140817,
        -0.78831694,
        3.09601166,
    ]
    np.testing.assert_allclose(fit.coef, expected, atol=1e-6)


@pytest.mark.parametrize("repeat_count", [1, 400])
def test_jeffreys_prior_adds_half_to_each_contingency_table_cell(repeat_count):
    x = np.tile([0, 0, 0, 1, 1], repeat_count)
    y = np.tile([0, 1, 0, 1, 1], repeat_count)
    expected = np.log((2 * repeat_count + 0.5) ** 2 / (0.5 * (repeat_count + 0.5)))
    assert pg.logistic(x, y, prior=pg.Jeffreys()).coef["x0"] == pytest.approx(expected, abs=1e-6)
    weighted_fit = pg.logistic(x[:5], y[:5], freq_weights=[repeat_count] * 5, prior=pg.Jeffreys())
    assert weighted_fit.coef["x0"] == pytest.approx(expected, abs=1e-6)
