"""Mixed-model estimates, compared with lme4, glmmTMB and dense reference computations."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import REFERENCE, needs_reference
from hypothesis import given
from hypothesis import strategies as st
from mixed_model_cases import load_r_dataset, simulate_school_frame
from scipy import stats
from scipy.linalg import block_diag
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import pplglm as pg
from pplglm.linalg import block_arrowhead


def create_effects_design(data, fit):
    """Return the dense random-effects matrix Z and the covariance of all effects."""
    Z, blocks = [], []
    for group, effects in fit.group_effects.items():
        z = np.column_stack([np.ones(len(data)) if t == "Intercept" else data[t] for t in effects])
        Z += [z * (data[group] == level).to_numpy()[:, None] for level in effects.index]
        sd = fit.group_sd[group].to_numpy()
        blocks += [np.outer(sd, sd) * fit.group_corr[group].fillna(0).to_numpy()] * len(effects)
    return np.hstack(Z), block_diag(*blocks)


def flatten_frames(frames):
    return np.concatenate([values.to_numpy().ravel() for values in frames.values()])


@needs_reference
@pytest.mark.parametrize("reference_index", range(11))
def test_estimates_match_published_reference_fits(reference_index):
    expected = json.loads((REFERENCE / "groups" / "answers.json").read_text())[reference_index]
    keywords = {key: expected[key] for key in ("family", "reml", "weights") if key in expected}
    fit = pg.glm(
        expected["formula"],
        load_r_dataset(expected["data"], expected["package"]),
        quadrature=1,
        **keywords,
    )
    assert (abs(fit.coef - expected["coef"]) / expected["stderr"]).max() < 1e-3
    np.testing.assert_allclose(fit.stderr, expected["stderr"], rtol=2e-3)
    sds = [sd for group in expected["groups"] for sd in group["sd"]]
    np.testing.assert_allclose(fit.group_sd, sds, rtol=2e-3)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-3)
    assert fit.sigma == (expected.get("sigma") and pytest.approx(expected["sigma"], rel=2e-3))
    for correlation in expected["groups"][0]["correlations"]:
        assert fit.group_corr["Subject"].iloc[0, 1] == pytest.approx(correlation, abs=1e-3)


def test_linear_random_intercept_matches_ridge_at_reported_lam():
    data = simulate_school_frame()
    fit = pg.linear("y ~ x + (1 | room)", data)
    lam = float(
        next(line for line in str(fit).splitlines() if line.startswith(" room")).split()[-1]
    )
    assert lam == pytest.approx(fit.group_lam.item(), rel=1e-3)
    X = pd.get_dummies(data[["x", "room"]], columns=["room"])
    prior = pg.Ridge(fit.group_lam.item(), exclude="x")
    ridge = pg.linear(X, data.y, prior=prior, sigma=fit.sigma)
    np.testing.assert_allclose(
        ridge.coef, [*fit.coef, *flatten_frames(fit.group_effects)], atol=1e-6
    )
    np.testing.assert_allclose(
        ridge.stderr, [*fit.stderr, *flatten_frames(fit.group_effects_sd)], rtol=1e-6
    )


def test_logistic_random_intercept_matches_ridge_given_coefficients():
    data = simulate_school_frame()
    fit, X = pg.logistic("label ~ x + (1 | room)", data), pd.get_dummies(data.room)
    prior, offset = pg.Ridge(fit.group_lam.item()), fit.design() @ fit.coef
    ridge = pg.logistic(X, data.label, intercept=False, offset=offset, prior=prior)
    np.testing.assert_allclose(ridge.coef, flatten_frames(fit.group_effects), atol=1e-6)


@pytest.mark.parametrize(
    "group_terms",
    [
        "(x | room) + (1 | rater)",
        "(1 | room) + (1 | school)",
        "(x || room) + (x | rater) + (1 | school)",
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_predictions_match_mixed_model_equations(group_terms, is_large, monkeypatch):
    if is_large:  # lower the thresholds to select the large-factor code paths
        for name, value in (
            ("_MIN_LAPACK_SIZE", 2),
            ("_MAX_SPARSE_DENSITY", 2),
            ("_CHUNK_SIZE", 16),
        ):
            monkeypatch.setattr(block_arrowhead, name, value)
    data = simulate_school_frame()
    fit = pg.linear(f"y ~ x + {group_terms}", data, weights="w", offset="o")
    new_data = data.head(30).assign(x=np.linspace(-2, 2, 30), rater=np.arange(30) % 8)
    new_data = new_data.assign(
        school=np.arange(30) % 6, room=np.where(np.arange(30) % 5, new_data.room, 99)
    )
    (Z, effects_cov), X = create_effects_design(data, fit), fit.design().to_numpy()
    V = Z @ effects_cov @ Z.T + np.diag(fit.sigma**2 / data.w)
    cov = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    coef = cov @ X.T @ np.linalg.solve(V, data.y - data.o)
    gain = np.linalg.solve(V, Z @ effects_cov).T
    effects = gain @ (data.y - data.o - X @ coef)
    np.testing.assert_allclose(fit.coef, coef, atol=1e-6)
    np.testing.assert_allclose(fit.cov, cov, rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(flatten_frames(fit.group_effects), effects, atol=1e-6)
    np.testing.assert_allclose(fit.fitted, X @ coef + Z @ effects + data.o, atol=1e-6)

    Z_new, X_new = create_effects_design(new_data, fit)[0], fit.design(new_data).to_numpy()
    adjusted_X = X_new - Z_new @ gain @ X
    variance = np.diag(
        adjusted_X @ cov @ adjusted_X.T + Z_new @ (effects_cov - gain @ Z @ effects_cov) @ Z_new.T
    ).copy()
    for group, fitted_effects in fit.group_effects.items():
        z = fit.design(new_data)[fitted_effects.columns] * fit.group_sd[group]
        is_new_level = ~new_data[group].isin(fitted_effects.index)
        variance += is_new_level * (z @ fit.group_corr[group].fillna(0) * z).sum(axis=1)
    narrow_interval = fit.predict(new_data, "mean", level=1e-4)
    np.testing.assert_allclose(
        narrow_interval["mean"], X_new @ coef + Z_new @ effects + new_data.o, atol=1e-6
    )
    # At level=1e-4, a t interval with df >= 3 is 0 to 9% wider than a normal interval.
    ratios = (
        (narrow_interval.upper - narrow_interval["mean"])
        / stats.norm.ppf(0.50005)
        / np.sqrt(variance)
    )
    assert 1 - 1e-5 < ratios.min() < ratios.max() < 1.09
    sds = np.sqrt(np.diag(effects_cov - gain @ Z @ effects_cov + gain @ X @ cov @ X.T @ gain.T))
    np.testing.assert_allclose(flatten_frames(fit.group_effects_sd), sds, atol=1e-6)


def weibull_family(eta):
    shape = numpyro.sample("shape", dist.ImproperUniform(dist.constraints.positive, (), ()))
    return dist.Weibull(jnp.exp(eta), shape)


FAMILY_LOG_DENSITIES = {
    "probit": ("label", lambda eta, y, _: jax.scipy.stats.norm.logcdf((2 * y - 1) * eta)),
    "negative_binomial": (
        "visits",
        lambda e, y, c: jax.scipy.stats.nbinom.logpmf(y, c, c / (c + jnp.exp(e))),
    ),
    "gamma": ("cost", lambda eta, y, k: dist.Gamma(k, k * jnp.exp(-eta)).log_prob(y)),
    "student_t": ("y", lambda eta, y, sigma: dist.StudentT(4, eta, sigma).log_prob(y)),
    weibull_family: ("cost", lambda eta, y, shape: dist.Weibull(jnp.exp(eta), shape).log_prob(y)),
}


@pytest.mark.parametrize("family", FAMILY_LOG_DENSITIES)
def test_fit_maximizes_dense_laplace_approximation(family):
    data, (response, log_likelihood) = simulate_school_frame(), FAMILY_LOG_DENSITIES[family]
    formula = f"{response} ~ x + (1 | room) + (1 | rater)"
    fit = pg.glm(formula, data, family=family, offset="o", freq_weights="n", quadrature=1)
    X = fit.design().to_numpy()
    Z, _ = create_effects_design(data, fit)
    auxiliary = list(fit.mode.values())[1:]
    start = flatten_frames(fit.group_effects)

    @jax.jit
    def compute_marginal_loss(point):
        sds = jnp.repeat(point[2:4], np.array([24, 7]))

        def compute_joint_loss(b):
            eta = X @ point[:2] + Z @ b + data.o.to_numpy()
            data_loglik = data.n.to_numpy() @ log_likelihood(
                eta, data[response].to_numpy(float), point[-1]
            )
            return -data_loglik + ((b / sds) ** 2).sum() / 2 + jnp.log(sds).sum()

        def take_newton_step(b, _):
            hessian = jax.hessian(compute_joint_loss)(b)
            step = jnp.linalg.solve(hessian, jax.grad(compute_joint_loss)(b))
            return b - step, compute_joint_loss(b) + jnp.linalg.slogdet(hessian)[1] / 2

        return jax.lax.scan(take_newton_step, start, length=5)[1][-1]

    point = np.array([*fit.coef, *fit.group_sd, *auxiliary])
    with jax.enable_x64(True):
        assert -compute_marginal_loss(point) == pytest.approx(fit.loglik, abs=1e-6)
        gradient = approx_fprime(point, lambda x: float(compute_marginal_loss(x)), centered=True)
        cov = np.linalg.inv(approx_hess3(point, lambda x: float(compute_marginal_loss(x)), 1e-3))
    assert np.sqrt(gradient @ cov @ gradient) < 1e-4
    np.testing.assert_allclose(fit.stderr, np.sqrt(cov.diagonal()[:2]), rtol=1e-3)


@pytest.mark.parametrize("prior", [dist.Normal(0.1, 0.05), pg.Ridge(0.3)], ids=["normal", "ridge"])
def test_reml_integrates_coefficients_over_their_prior(prior):
    data = simulate_school_frame()
    fit = pg.linear("y ~ 0 + x + z + (1 | room)", data, prior=prior)
    X, Z = fit.design().to_numpy(), create_effects_design(data, fit)[0]

    def compute_loglik(point):
        sd, sigma = point
        if isinstance(prior, pg.Ridge):
            prior_mean, prior_sd = 0, sigma / (240 * 0.3) ** 0.5
        else:
            prior_mean, prior_sd = 0.1, 0.05
        V = sd**2 * Z @ Z.T + prior_sd**2 * X @ X.T + sigma**2 * np.eye(240)
        return stats.multivariate_normal.logpdf(data.y, prior_mean * X.sum(axis=1), V)

    point = np.array([fit.group_sd.item(), fit.sigma])
    assert abs(approx_fprime(point, compute_loglik, 1e-5, centered=True)).max() < 1e-4
    assert "p" not in fit.summary()


@given(st.integers(-6, 6), st.integers(-6, 6), st.sampled_from([0, 2e3, 1e6]), st.integers(0, 99))
def test_fit_is_equivariant_to_scaling_and_shifting(x_exponent, y_exponent, origin, seed):
    data = simulate_school_frame(seed=seed)
    transformed = data.assign(
        x=(data.x + origin) * 10.0**x_exponent, y=(data.y + origin) * 10.0**y_exponent
    )
    fit, transformed_fit = (
        pg.linear("y ~ x + (x | room) + (1 | rater)", d) for d in (data, transformed)
    )
    np.testing.assert_allclose(
        transformed_fit.fitted / 10.0**y_exponent - origin, fit.fitted, atol=1e-5
    )
    assert transformed_fit.stderr.x * 10.0 ** (x_exponent - y_exponent) == pytest.approx(
        fit.stderr.x, rel=1e-5
    )


def test_equivalent_formulas_give_same_fit():
    data = simulate_school_frame().assign(within=lambda d: d.room % 4, double_x=lambda d: 2 * d.x)
    fit = pg.linear("y ~ x + (1 | school) + (1 | room)", data, freq_weights="n")
    repeated = data.loc[data.index.repeat(data.n)]
    for equivalent_fit in (
        pg.linear("y ~ (1 | school/within) + x", repeated),
        pg.linear(
            "y ~ . + (1|C(school):within) + (1|`school`)", repeated[["y", "x", "school", "within"]]
        ),
        pg.linear("y ~ x + double_x + (1 | school/within)", repeated, collinear="drop"),
    ):
        np.testing.assert_allclose(equivalent_fit.summary().dropna(), fit.summary(), rtol=2e-3)
        np.testing.assert_allclose(equivalent_fit.group_sd, fit.group_sd, rtol=1e-5)
        assert equivalent_fit.loglik == pytest.approx(fit.loglik)
    assert equivalent_fit.group_effects["school:within"].index[5] == "1:1"


@pytest.mark.parametrize(
    ("sd_ratio", "seed"), [(1e-2, 3), (1e2, 3), (1e4, 3), (1e6, 3), (1e6, 4), (1e7, 5), (1e7, 6)]
)
def test_balanced_design_matches_moment_estimates_at_any_sd_ratio(sd_ratio, seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(10, 5))
    y = sd_ratio * rng.normal(size=(10, 1)) + noise + noise.mean(axis=1, keepdims=True)
    fit = pg.linear("y ~ (1 | g)", {"y": y.ravel(), "g": np.arange(50) // 5})
    within_variance = y.var(axis=1, ddof=1).mean()
    assert fit.sigma**2 == pytest.approx(within_variance, rel=1e-5)
    assert fit.group_sd.item() ** 2 == pytest.approx(
        y.mean(axis=1).var(ddof=1) - within_variance / 5, rel=1e-5
    )


@pytest.mark.parametrize("noise_sd", [1e-4, 1e-6])
@pytest.mark.parametrize("is_nested", [False, True])
def test_two_factor_fit_matches_moment_estimates_with_tiny_noise(noise_sd, is_nested):
    rng = np.random.default_rng(0)
    a, b = np.divmod(np.arange(120), 10)
    b = np.arange(120) // 2 if is_nested else b
    y = rng.normal(size=12)[a] + rng.normal(size=60)[b] + noise_sd * rng.normal(size=120)
    fit = pg.linear("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b})
    a_means, b_means = (pd.Series(y).groupby(codes).transform("mean") for codes in (a, b))
    if is_nested:
        within_variance = ((y - b_means) ** 2).sum() / 60
        cell_mean_square = ((b_means - a_means) ** 2).sum() / 48
        expected_variances = (
            a_means[::10].var() - cell_mean_square / 10,
            (cell_mean_square - within_variance) / 2,
        )
    else:
        within_variance = ((y - a_means - b_means + y.mean()) ** 2).sum() / 99
        expected_variances = (
            a_means[::10].var() - within_variance / 10,
            b_means[:10].var() - within_variance / 12,
        )
    assert fit.sigma**2 == pytest.approx(within_variance, rel=1e-5)
    np.testing.assert_allclose(fit.group_sd.sort_index() ** 2, expected_variances, rtol=1e-5)


@pytest.mark.parametrize(("intercept", "sd"), [(3, 2), (9, 0.5), (0, 3)])
def test_poisson_fit_recovers_group_sd_at_extreme_rates(intercept, sd):
    for seed in range(10):
        rng, g = np.random.default_rng(seed), np.arange(120) // 6
        x, effects = rng.normal(size=120), sd * rng.normal(size=20)
        data = {"y": rng.poisson(np.exp(intercept + effects[g] + x / 2)), "x": x, "g": g}
        fit = pg.glm("y ~ x + (1 | g)", data, family="poisson")
        assert fit.group_sd.item() == pytest.approx(effects.std(), rel=0.4)


def test_auxiliary_parameter_is_recovered_with_large_random_effects():
    def student_t_family(eta):
        positive_prior = dist.ImproperUniform(dist.constraints.positive, (), ())
        return dist.StudentT(
            numpyro.sample("nu", positive_prior), eta, numpyro.sample("sigma", positive_prior)
        )

    rng, g = np.random.default_rng(0), np.arange(600) // 20
    y = np.linspace(-12, 12, 30)[g] + rng.standard_t(3, 600)
    assert 2 < pg.glm("y ~ (1 | g)", {"y": y, "g": g}, family=student_t_family).mode["nu"] < 5
