"""How `fit_model` handles constrained, batched and unsupported sites."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro_model_cases import EFFECTS, sample_flat_site
from scipy import stats

import pplglm as pg


def test_jacobian_is_excluded_from_mode_and_included_in_draws():
    def model(counts):
        proportions = numpyro.sample("proportions", dist.Dirichlet(jnp.ones(3)))
        numpyro.deterministic("odds", proportions[0] / proportions[1])
        numpyro.sample("counts", dist.Multinomial(60, proportions), obs=counts)

    fit = pg.fit_model(model, np.array([10, 20, 30]))
    p = np.array([10, 20, 30]) / 60
    np.testing.assert_allclose(fit.mode["proportions"], p)
    np.testing.assert_allclose(fit.stderr["proportions"], np.sqrt(p * (1 - p) / 60), rtol=1e-6)
    draws = fit.sample(log_likelihood=True, predictive=True)
    thinned = draws.posterior["proportions"].to_numpy()[:, ::2, 0].ravel()
    assert stats.kstest(thinned, stats.beta(11, 52).cdf).pvalue > 0.001
    assert "odds" in az.summary(draws).index
    assert (draws.posterior_predictive["counts"].sum("counts_dim_0") == 60).all()


def test_plates_and_sample_shape_give_elementwise_modes():
    counts, y = np.array([[3, 1, 6], [2, 5, 3]]), np.array([[1.0, -2.0], [4.0, 0.5], [3.0, 2.0]])

    def model():
        with numpyro.plate("groups", 2):
            proportions = numpyro.sample("proportions", dist.Dirichlet(np.ones(3)))
            numpyro.sample("counts", dist.Multinomial(10, proportions), obs=counts)
        with numpyro.plate("columns", 2), numpyro.plate("rows", 3):
            numpyro.sample("y", dist.Normal(numpyro.sample("means", dist.Normal())), obs=y)
        numpyro.sample("free", dist.Normal(2.0), sample_shape=(4,))

    mode = pg.fit_model(model).mode
    np.testing.assert_allclose(mode["proportions"], counts / 10, atol=1e-7)
    np.testing.assert_allclose(mode["means"], y / 2, atol=1e-7)
    np.testing.assert_allclose(mode["free"], np.full(4, 2.0), atol=1e-7)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("k", dist.Bernoulli(0.3)), "'k' is discrete"),
        (
            lambda: numpyro.sample(
                "y", dist.Normal(sample_flat_site("a") + sample_flat_site("b"), 1), obs=EFFECTS
            ),
            "not identified",
        ),
        (
            lambda: numpyro.sample(
                "y", dist.BernoulliLogits(sample_flat_site("b") * EFFECTS), obs=EFFECTS > 0
            ),
            "without bound",
        ),
        (
            lambda: numpyro.sample(
                "y", dist.Normal(sample_flat_site("a"), 1), obs=np.array([1, np.nan])
            ),
            "'y' has values",
        ),
        (
            lambda: numpyro.sample("y", dist.Poisson(jnp.exp(sample_flat_site("a"))), obs=EFFECTS),
            "'y' has values",
        ),
        (
            lambda: numpyro.sample("b", dist.Uniform(0, numpyro.sample("a", dist.Gamma(3, 1)))),
            "depends on",
        ),
        (lambda: numpyro.param("p", 0.0), "param site"),
        (lambda: None, "no latent"),
    ],
)
def test_invalid_model_raises(model, message):
    with pytest.raises(pg.Error, match=message):
        pg.fit_model(model)
