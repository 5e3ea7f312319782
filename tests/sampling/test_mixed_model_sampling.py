"""Posterior draws of mixed models, compared with NumPyro's NUTS on equivalent models."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from mixed_model_cases import load_r_dataset, simulate_school_frame
from numpyro.infer import MCMC, NUTS
from scipy import stats

import pplglm as pg


def assert_matches_nuts(draws, model, variables_by_site):
    mcmc = MCMC(
        NUTS(model, target_accept_prob=0.9), num_warmup=500, num_samples=6000, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    for site_name, variable_name in variables_by_site.items():
        expected = np.asarray(mcmc.get_samples()[site_name]).reshape(6000, -1)
        actual = draws.posterior[variable_name].to_numpy().reshape(4000, -1)
        assert (
            abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.15 * expected.std(axis=0)
        ).all()
        np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.1)


@pytest.mark.slow
def test_radon_draws_match_nuts():
    data = load_r_dataset("radon", "HLMdiag")
    fit = pg.linear("`log.radon` ~ basement + uranium + (1 | `county.name`)", data)
    county_names = fit.group_effects["county.name"].index
    X = fit.design().to_numpy()
    y = data["log.radon"]
    county = county_names.get_indexer(data["county.name"])
    assert f"HalfNormal({2.5 * y.std():.4g})" in str(fit)

    def model():
        coef = numpyro.sample("coef", dist.Normal(0, 100).expand([3]))
        sigma = numpyro.sample("sigma", dist.LogUniform(0.01, 100))
        sd = numpyro.sample("sd", dist.HalfNormal(2.5 * y.std()))
        effect = numpyro.deterministic(
            "effect", sd * numpyro.sample("u", dist.Normal().expand([85]))
        )
        numpyro.sample("y", dist.Normal(X @ coef + effect[county], sigma), obs=y.to_numpy())

    draws = fit.sample(log_likelihood=True, predictive=True)
    group_variables = {"sd": "county.name_sd", "effect": "county.name_effect"}
    assert_matches_nuts(draws, model, {"coef": "coef", "sigma": "sigma"} | group_variables)
    assert list(draws.posterior["county.name_level"].to_numpy()) == list(county_names)
    first_draw = draws.posterior.isel(chain=0, draw=0)
    mean = X @ first_draw.coef.to_numpy() + first_draw["county.name_effect"].to_numpy()[county, 0]
    np.testing.assert_allclose(
        draws.log_likelihood.y[0, 0], stats.norm.logpdf(y, mean, first_draw.sigma)
    )
    assert len(az.summary(draws)) == 90


@pytest.mark.slow
def test_cbpp_draws_match_nuts():
    data = load_r_dataset("cbpp")
    fit = pg.logistic("I(incidence / size) ~ C(period) + (1 | herd)", data, weights="size")
    X, herd = fit.design().to_numpy(), data.herd.to_numpy() - 1

    def model():
        coef = numpyro.sample("coef", dist.Normal(0, 100).expand([4]))
        sd = numpyro.sample("sd", dist.HalfNormal(2.5))
        effect = numpyro.deterministic(
            "effect", sd * numpyro.sample("u", dist.Normal().expand([15]))
        )
        likelihood = dist.Binomial(data["size"].to_numpy(), logits=X @ coef + effect[herd])
        numpyro.sample("y", likelihood, obs=data.incidence.to_numpy())

    assert_matches_nuts(
        fit.sample(), model, {"coef": "coef", "sd": "herd_sd", "effect": "herd_effect"}
    )


@pytest.mark.slow
def test_crossed_and_correlated_effect_draws_match_nuts():
    data = simulate_school_frame()
    data["x"] = (data.x - data.x.mean()) / data.x.std(ddof=0)
    fit = pg.linear("y ~ x + (x | room) + (1 | rater)", data, sigma=1.5, weights="w")
    x, room, rater = (data[c].to_numpy() for c in ("x", "room", "rater"))
    scale = 2.5 * data.y.std()

    def model():
        coef = numpyro.sample("coef", dist.Normal(0, 100).expand([2]))
        sds = numpyro.sample("sds", dist.HalfNormal(scale).expand([2]))
        corr_factor = numpyro.sample("root", dist.LKJCholesky(2, 2.0))
        numpyro.deterministic("corr", corr_factor[1, 0])
        a, b = (coef + numpyro.sample("u", dist.Normal().expand([24, 2])) @ corr_factor.T * sds)[
            room
        ].T
        sd = numpyro.sample("sd", dist.HalfNormal(scale))
        c = numpyro.deterministic("c", sd * numpyro.sample("v", dist.Normal().expand([7])))
        noise_sd = 1.5 / np.sqrt(data.w.to_numpy())
        numpyro.sample("y", dist.Normal(a + b * x + c[rater], noise_sd), obs=data.y.to_numpy())

    variables_by_site = {"coef": "coef", "sds": "room_sd", "corr": "room_corr", "c": "rater_effect"}
    assert_matches_nuts(fit.sample(), model, variables_by_site)
