"""Priors on a built-in family's auxiliary parameters, as entries of ``prior=``."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import assert_same_fit
from numpyro.infer.util import initialize_model, log_density
from scipy import integrate, optimize, stats

import pplglm as pg

RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
MEAN = np.exp(1 + 0.5 * X)
DATA = pd.DataFrame(
    {
        "x": X,
        "g": np.arange(60) % 6,
        "count": RNG.poisson(RNG.gamma(2, MEAN / 2)),
        "cost": RNG.gamma(3, MEAN / 3),
    }
)


def compute_count_log_density(mean, concentration):
    return stats.nbinom.logpmf(DATA["count"], concentration, concentration / (concentration + mean))


def compute_cost_log_density(mean, shape):
    return stats.gamma.logpdf(DATA.cost, shape, scale=mean / shape)


CASES = {
    "concentration": ("count", "negative_binomial", compute_count_log_density),
    "shape": ("cost", "gamma", compute_cost_log_density),
}
PRIOR, REFERENCE_PRIOR = dist.Gamma(20.0, 2.0), stats.gamma(20, scale=0.5)


def fit_with_prior(name, terms="x", prior=PRIOR, **keywords):
    response, family, _ = CASES[name]
    return pg.glm(f"{response} ~ {terms}", DATA, family=family, prior={name: prior}, **keywords)


@pytest.mark.parametrize("name", CASES)
def test_mode_and_model_density_match_scipy(name):
    def compute_loss(point):
        log_likelihood = CASES[name][2](np.exp(point[0] + point[1] * X), np.exp(point[2])).sum()
        return -log_likelihood - REFERENCE_PRIOR.logpdf(np.exp(point[2]))

    expected = optimize.minimize(compute_loss, [1, 0, 1], jac="3-point", tol=1e-8)
    fit = fit_with_prior(name)
    np.testing.assert_allclose([*fit.coef, np.log(fit.mode[name])], expected.x, atol=1e-6)
    assert f"{name} ~ Gamma(20, 2) (MAP)" in str(fit)
    with jax.enable_x64(True):
        assert -log_density(fit.model, (), {}, fit.mode)[0] == pytest.approx(expected.fun)


def test_gamma_errors_use_the_shape_that_the_prior_informs():
    fit = fit_with_prior("shape", "1")
    assert fit.stderr.item() == pytest.approx((60 * fit.mode["shape"]) ** -0.5)


def test_draws_match_numerical_integration():
    intercepts, values = np.linspace(0.4, 1.8, 81), np.linspace(1, 14, 131)
    log_likelihood = [
        [compute_count_log_density(np.exp(b), c).sum() for b in intercepts] for c in values
    ]
    density = np.exp(log_likelihood).sum(axis=1) * REFERENCE_PRIOR.pdf(values)
    expected = integrate.trapezoid(values * density) / integrate.trapezoid(density)
    draws = fit_with_prior("concentration", "1").sample().posterior["concentration"]
    assert abs(draws.mean() - expected) < 0.1 * draws.std()


def test_prior_draws_follow_a_bounded_prior():
    normal = dist.Normal(0, 1)
    prior = {"Intercept": normal, "x": normal, "shape": dist.Uniform(2, 10)}
    draws = pg.glm("cost ~ x", DATA, family="gamma", prior=prior).sample(prior=True)
    assert stats.kstest(draws.prior["shape"].to_numpy().ravel(), "uniform", (2, 8)).pvalue > 1e-3
    assert draws.posterior["shape"].min() > 2
    np.testing.assert_allclose(draws.log_prior["shape"], -np.log(8))


def test_prior_gives_a_mode_to_counts_that_are_not_overdispersed():
    data = {"y": np.tile([2, 3, 4], 10)}
    with pytest.raises(pg.ConvergenceError, match="not overdispersed"):
        pg.glm("y ~ 1", data, family="negative_binomial")
    fit = pg.glm("y ~ 1", data, family="negative_binomial", prior={"concentration": PRIOR})
    assert 9.5 < fit.mode["concentration"] < 20


def test_prior_applies_with_random_effects_and_dropped_columns():
    def family(eta):
        concentration = numpyro.sample("concentration", PRIOR)
        return dist.NegativeBinomialLogits(concentration, eta - jax.numpy.log(concentration))

    expected = pg.glm("count ~ x + (1 | g)", DATA, family=family, quadrature=1)
    actual = fit_with_prior(
        "concentration", "x + I(2 * x) + (1 | g)", collinear="drop", quadrature=1
    )
    assert actual.mode["concentration"] == pytest.approx(expected.mode["concentration"], rel=1e-4)
    np.testing.assert_allclose(actual.coef.dropna(), expected.coef, atol=1e-5)


def test_saved_fit_keeps_its_prior_in_the_printout(tmp_path):
    (fit := fit_with_prior("shape")).save(tmp_path / "fit.json")
    loaded = pg.load(tmp_path / "fit.json")
    assert str(loaded) == str(fit)
    pd.testing.assert_frame_equal(loaded.predict(DATA, "mean"), fit.predict(DATA, "mean"))


def test_sigma_entry_equals_the_sigma_keyword():
    prior = dist.HalfNormal(0.5)
    actual = pg.linear("cost ~ x", DATA, prior={"sigma": prior})
    assert_same_fit(actual, expected := pg.linear("cost ~ x", DATA, sigma=prior))
    assert actual.mode["sigma"] == pytest.approx(expected.mode["sigma"])
    with pytest.raises(pg.DataError, match="both prior= and sigma="):
        pg.linear("cost ~ x", DATA, prior={"sigma": prior}, sigma=1)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (dist.Normal(3, 1), "over positive numbers"),
        (dist.Poisson(3), "over positive numbers"),
        (dist.HalfNormal(np.ones(2)), "for 1 parameter"),
        (2.0, "must be a NumPyro distribution"),
        (dist.Uniform(20, 30), "shape allows only 20 to 30"),
    ],
)
def test_invalid_prior_raises(prior, message):
    with pytest.raises(pg.Error, match=message):
        fit_with_prior("shape", prior=prior)


def test_ambiguous_or_unknown_name_raises():
    with pytest.raises(pg.DataError, match="Rename the column"):
        pg.glm("cost ~ shape", DATA.assign(shape=X), family="gamma", prior={"shape": PRIOR})
    with pytest.raises(pg.DataError, match="'shape'"):
        pg.glm("cost ~ x", DATA, family="gamma", prior={"shap": PRIOR})
    with pytest.raises(pg.DataError, match="no prior"):
        pg.anova(fit_with_prior("shape", "1"), fit_with_prior("shape"))


def test_prior_copies_its_arrays():
    fit = fit_with_prior("shape", prior=dist.Gamma(concentration := np.array(20.0), 2.0))
    concentration[...] = 1
    assert "Gamma(20, 2)" in str(fit)


def test_weights_need_robust_errors_as_without_the_prior():
    weights = np.linspace(1, 2, 60)
    default, robust = (
        fit_with_prior("concentration", weights=weights, cov=c) for c in (None, "HC1")
    )
    assert_same_fit(default, robust)
    with pytest.raises(pg.DataError, match="robust errors"):
        fit_with_prior("concentration", "x + (1 | g)", weights=weights)


@pytest.mark.parametrize(("family", "name"), [("gamma", "shape"), ("linear", "sigma")])
def test_bounds_that_exclude_the_pooled_estimate_keep_the_mixed_mode(family, name):
    data = DATA.assign(
        cost=DATA.cost * np.exp(DATA.g) if family == "gamma" else DATA.cost + 9 * DATA.g
    )
    expected = pg.glm("cost ~ x + (1 | g)", data, family=family)
    prior = dist.Uniform(expected.mode[name] / 2, expected.mode[name] * 2)
    actual = pg.glm("cost ~ x + (1 | g)", data, family=family, prior={name: prior})
    assert actual.mode[name] == pytest.approx(expected.mode[name], rel=1e-4)
    assert_same_fit(actual, expected)


def test_conjugate_sigma_prior_gives_the_exact_t_posterior(tmp_path):
    """With sigma^2 ~ InverseGamma(a, b), the coefficients are t on 2a + N - d df."""
    root = dist.transforms.PowerTransform(0.5)
    fit = pg.linear(
        "cost ~ x", DATA, sigma=dist.TransformedDistribution(dist.InverseGamma(20, 900), root)
    )
    reference = sm.OLS(DATA.cost, sm.add_constant(X)).fit()
    scale = np.sqrt((reference.ssr + 2 * 900) / (58 + 40))
    half_widths = (
        stats.t.ppf(0.975, 98) * scale * np.sqrt(reference.normalized_cov_params.iloc[1, 1])
    )
    assert fit.sigma == pytest.approx(scale)
    assert fit.summary().upper["x"] - fit.coef["x"] == pytest.approx(half_widths)
    fit.save(tmp_path / "fit.json")
    loaded = pg.load(tmp_path / "fit.json")
    expected = fit.predict(DATA, "observation")
    pd.testing.assert_frame_equal(loaded.predict(DATA, "observation"), expected)


@pytest.mark.parametrize(
    "prior", [None, pg.Ridge(0.1), dist.Normal(0, 1)], ids=["flat", "ridge", "normal"]
)
def test_errors_under_a_narrow_sigma_prior_match_the_draws(prior):
    fit = pg.linear("cost ~ x", DATA, prior=prior, sigma=dist.LogNormal(np.log(10), 0.01))
    assert "LogNormal(2.303, 0.01)" in str(fit)
    expected = fit.sample().posterior["coef"].std(("chain", "draw"))
    np.testing.assert_allclose(fit.stderr, expected, rtol=0.05)


def test_weighted_model_initializes_under_nuts():
    fit = pg.glm("cost ~ x", DATA, family="gamma", weights=np.linspace(1, 2, 60))
    assert np.isfinite(initialize_model(jax.random.key(0), fit.model).param_info.potential_energy)


def test_exact_fit_has_a_sigma_of_zero_under_a_prior_that_allows_it():
    assert pg.linear(X[:, None], 2 * X, sigma=dist.HalfNormal(1)).sigma == 0
