"""The mode search of `fit_model`: ill-conditioned, multimodal and unbounded densities."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from helpers import add_intercept, load_dataset
from numpyro.distributions import constraints
from numpyro_model_cases import EFFECTS, STANDARD_ERRORS, sample_flat_site
from scipy import special

import pplglm as pg


def test_unscaled_longley_fit_matches_ols():
    def model(X, y):
        mean = sample_flat_site("b0") + X @ sample_flat_site("b", (6,))
        numpyro.sample(
            "y", dist.Normal(mean, sample_flat_site("sigma", support=constraints.positive)), obs=y
        )

    data = load_dataset("longley")
    X = data.drop(columns="TOTEMP").to_numpy()
    fit = pg.fit_model(model, X, y=data.TOTEMP)
    expected = sm.OLS(data.TOTEMP.to_numpy(), add_intercept(X)).fit(method="qr")
    summary = fit.summary()
    assert list(summary.index) == ["b0", *(f"b[{k}]" for k in range(6)), "sigma"]
    assert (np.abs(summary["mode"][:7] - expected.params) / expected.bse).max() < 1e-4
    np.testing.assert_allclose(summary.stderr[:7], expected.bse * np.sqrt(9 / 16), rtol=1e-5)
    assert fit.mode["sigma"] == pytest.approx(np.sqrt(expected.ssr / 16))
    assert "Converged" in str(fit)


@pytest.mark.parametrize(("frequency", "span"), [(2, 10), (2, 6), (3.3, 20)])
@pytest.mark.parametrize("has_phase", [False, True])
def test_multimodal_fit_returns_highest_mode(frequency, span, has_phase):
    x = np.linspace(0, span, 120)

    def sinusoid_model():
        rate = numpyro.sample("rate", dist.LogNormal(0, 1))
        amplitude = numpyro.sample("size", dist.Normal(0, 3))
        phase = numpyro.sample("phase", dist.Normal(0, 2)) if has_phase else 0
        y = np.sin(frequency * x) + 0.3 * np.random.default_rng(0).normal(size=120)
        noise_sd = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(amplitude * jnp.sin(rate * x + phase), noise_sd), obs=y)

    fit = pg.fit_model(sinusoid_model)
    assert fit.mode["rate"] == pytest.approx(frequency, abs=0.05)
    assert has_phase or span > 6 or "other mode" in str(fit)


@pytest.mark.slow
def test_starts_drawn_from_prior_find_global_mode():
    x, rng = np.linspace(300, 800, 300), np.random.default_rng(0)

    def peak_model(y):
        height = numpyro.sample("h", dist.HalfNormal(10))
        width = numpyro.sample("w", dist.LogNormal(2))
        position = numpyro.sample("position", dist.Normal(500, 200))
        mean = height * jnp.exp(-(((x - position) / width) ** 2))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(2))), obs=y)

    def mixture_model(y):
        mixing_distribution = dist.Categorical(
            numpyro.sample("weights", dist.Dirichlet(np.ones(2)))
        )
        means = numpyro.sample("means", dist.Normal(0, 100).expand([2]))
        sds = numpyro.sample("sds", dist.HalfNormal(20).expand([2]))
        numpyro.sample(
            "y", dist.MixtureSameFamily(mixing_distribution, dist.Normal(means, sds)), obs=y
        )

    for true_position in (350, 656, 750):
        y = 5 * np.exp(-(((x - true_position) / 11) ** 2)) + 0.3 * rng.normal(size=300)
        assert pg.fit_model(peak_model, y).mode["position"] == pytest.approx(true_position, abs=1)
        y = np.append(rng.normal(55, 6, 100), rng.normal(80, 6, 170))
        assert sorted(pg.fit_model(mixture_model, y).mode["means"]) == pytest.approx(
            [55, 80], abs=2
        )


def funnel_model(is_centred):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("groups", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau) if is_centred else dist.Normal())
        numpyro.sample(
            "y",
            dist.Normal(theta if is_centred else mu + tau * theta / 3, STANDARD_ERRORS),
            obs=EFFECTS,
        )


@pytest.mark.parametrize("is_centred", [True, False])
def test_funnel_raises_convergence_error_naming_scale(is_centred):
    with pytest.raises(pg.ConvergenceError, match="'tau'") as caught:
        pg.fit_model(funnel_model, is_centred)
    assert "non-centred" not in str(caught.value)


@pytest.mark.parametrize("is_centred", [True, False])
def test_large_funnel_error_recommends_sample_model(is_centred):
    y = special.ndtri(np.linspace(0.01, 0.99, 300))

    def model():
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        z = numpyro.sample("z", dist.Normal(0, tau if is_centred else 1).expand([300]))
        numpyro.sample("y", dist.Normal(z if is_centred else tau * z, 30), obs=y)

    with pytest.raises(pg.ConvergenceError, match="sample_model"):
        pg.fit_model(model)
