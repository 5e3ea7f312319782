"""``group_prior=``: the prior on the sds of random effects."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import optimize, stats

import pplglm as pg
from pplglm.priors.hyperprior import Hyperprior

RNG = np.random.default_rng(0)
GROUP_COUNT, GROUP_SIZE = 6, 5
GROUPS = np.arange(GROUP_COUNT).repeat(GROUP_SIZE)
DATA = pd.DataFrame({"g": GROUPS, "h": np.arange(30) % 5, "x": RNG.normal(10, 2, 30)})
DATA["y"] = 3 * RNG.normal(size=GROUP_COUNT)[GROUPS] + RNG.normal(size=30)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (dist.HalfNormal(0.3), stats.halfnorm(scale=0.3)),
        (dist.LogNormal(3.0, 0.2), stats.lognorm(0.2, scale=np.exp(3))),
        (dist.Uniform(4.0, 9.0), stats.uniform(4, 5)),
    ],
    ids=["below the estimate", "above the estimate", "excludes the estimate"],
)
def test_sd_draws_match_numerical_integration(prior, reference):
    """Given sigma = 1, the group means are normal with variance sd^2 + 1 / GROUP_SIZE."""
    sds, means = np.geomspace(0.01, 100, 5000), DATA.groupby("g").y.mean()
    variances = sds**2 + 1 / GROUP_SIZE
    likelihood = variances ** ((1 - GROUP_COUNT) / 2)
    likelihood *= np.exp(-((means - means.mean()) ** 2).sum() / (2 * variances))
    expected = np.average(sds, weights=sds * likelihood * reference.pdf(sds))
    draws = pg.linear("y ~ (1 | g)", DATA, sigma=1, group_prior=prior).sample().posterior["g_sd"]
    assert abs(draws.mean() - expected) < 0.15 * draws.std()


def test_log_ratio_matches_a_numerical_change_of_variables():
    """The sampler's sds and correlation are for standardized columns, and the user's are not."""
    basis = np.array([[1.0, -4.0, 0], [0, 0.8, 0], [0, 0, 1.2]])
    hyperprior = Hyperprior(basis, 2.0, dist.Gamma(np.array([3.0, 4, 5]), 4.0))

    def create_factor(point):
        *sds, correlation = point
        rows = [[1, 0, 0], [correlation, np.sqrt(1 - correlation**2), 0], [0, 0, 1]]
        return np.diag(sds) @ rows

    def convert_point(point):
        factor = basis @ create_factor(point)
        sds = np.linalg.norm(factor, axis=1)
        return np.append(sds, factor[0] @ factor[1] / sds[0] / sds[1])

    def compute_log_density(point, sd_prior):
        return sd_prior.logpdf(point[:3]).sum() + np.log(1 - point[3] ** 2)  # LKJ(2)

    differences = []
    for point in np.random.default_rng(0).uniform([0.1] * 3 + [-0.9], [2] * 3 + [0.9], (4, 4)):
        jacobian = optimize.approx_fprime(point, convert_point, 1e-7)
        expected = compute_log_density(convert_point(point), stats.gamma([3, 4, 5], scale=0.25))
        expected += np.linalg.slogdet(jacobian)[1]
        expected -= compute_log_density(point, stats.halfnorm(scale=2))
        with jax.enable_x64(True):
            actual = hyperprior.compute_log_ratio(create_factor(point), (2, 1))
        differences.append(float(actual) - expected)
    assert np.ptp(differences) < 1e-3


@pytest.mark.slow
def test_model_and_prior_groups_use_the_prior_on_the_users_columns():
    scales = np.array([5.0, 0.5])
    fit = pg.linear(
        "y ~ x + (x | g)", DATA, prior=pg.WeaklyInformative(), group_prior=dist.HalfNormal(scales)
    )
    assert "Intercept ~ HalfNormal(5), of x ~ HalfNormal(0.5)" in str(fit)
    draws = fit.sample(500, prior=True)
    sds, correlations = draws.posterior["g_sd"], draws.posterior["g_corr"][..., 0]
    expected = stats.halfnorm.logpdf(sds, scale=scales).sum(axis=-1)
    np.testing.assert_allclose(draws.log_prior["g_sd"], expected)
    expected = np.log(0.75 * (1 - correlations**2))
    np.testing.assert_allclose(draws.log_prior["g_corr_root_0"], expected, atol=1e-8)
    prior_means = draws.prior["g_sd"].mean(("chain", "draw"))
    np.testing.assert_allclose(prior_means, scales * np.sqrt(2 / np.pi), rtol=0.06)
    site = handlers.trace(handlers.seed(fit.model, 0)).get_trace()["g_sd"]
    expected = stats.halfnorm.logpdf(site["value"], scale=scales).sum()
    assert site["fn"].log_prob(site["value"]) == pytest.approx(expected, rel=1e-5)


def test_dict_sets_one_factor_and_leaves_the_estimates(tmp_path):
    formula = "y ~ (1 | g) + (1 | h)"
    fit = pg.linear(formula, DATA, group_prior={"h": dist.Exponential(2.0)})
    pd.testing.assert_series_equal(fit.group_sd, pg.linear(formula, DATA).group_sd)
    assert "sd by g of Intercept ~ HalfNormal" in str(fit)
    assert "sd by h of Intercept ~ Exponential(2)" in str(fit)
    fit.save(tmp_path / "fit.json")
    assert str(pg.load(tmp_path / "fit.json")) == str(fit)


@pytest.mark.parametrize(
    ("formula", "prior", "message"),
    [
        ("y ~ x", dist.HalfNormal(1), "requires random effects"),
        ("y ~ (1 | g)", {"G": dist.HalfNormal(1)}, "no grouping factor 'G'"),
        ("y ~ (1 | g)", dist.Normal(0, 1), "over positive numbers"),
        ("y ~ (1 | g)", dist.ImproperUniform(dist.constraints.positive, (), ()), "proper"),
        ("y ~ (1 | g)", dist.HalfNormal(np.ones(2)), "for 1 parameter"),
        ("y ~ (1 | g)", 30, "must be a NumPyro distribution"),
    ],
)
def test_invalid_group_prior_raises(formula, prior, message):
    with pytest.raises(pg.DataError, match=message):
        pg.linear(formula, DATA, group_prior=prior)
