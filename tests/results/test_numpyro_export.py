"""The NumPyro model that `fit.model` returns."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from mixed_model_cases import simulate_school_frame
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density
from scipy import stats

import pplglm as pg


def beta_family(eta):
    phi, mean = numpyro.sample("phi", dist.HalfNormal(100)), jax.nn.sigmoid(eta)
    return dist.Beta(mean * phi, (1 - mean) * phi)


FAMILY_RESPONSES = {
    "linear": "y",
    "logistic": "label",
    "probit": "label",
    "poisson": "visits",
    "negative_binomial": "visits",
    "gamma": "cost",
    "student_t": "y",
    beta_family: "cost / (1 + cost)",
}
PRIORS = {
    "flat": None,
    "ridge": pg.Ridge(0.3, standardize=True, exclude="z"),
    "weak": pg.WeaklyInformative(),
    "t": dist.StudentT(3, 0, 0.1),
    "dict": {"Intercept": dist.Cauchy(1, 0.5), "z": dist.Normal(0.2, 0.1)},
    "joint": dist.MultivariateNormal(np.zeros(2), np.array([[0.02, 0.01], [0.01, 0.02]])),
}


def compute_scaled_gradient_norm(fit):
    """Return the max norm of `fit.model`'s gradient at the mode, in approximate standard errors."""
    mode = {name: np.array(value, float) for name, value in fit.mode.items()}
    with jax.enable_x64(True):
        gradients = jax.grad(lambda values: log_density(fit.model, (), {}, values)[0])(mode)
    scaled_coef_gradient = np.array(gradients.pop("coef")) * fit.stderr.fillna(0)
    return max(
        [
            abs(scaled_coef_gradient).max(),
            *(abs(float(x) * mode[name]) for name, x in gradients.items()),
        ]
    )


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("family", FAMILY_RESPONSES)
def test_model_gradient_is_zero_at_mode(family, prior):
    data = simulate_school_frame().eval("x = 3 * x + 10")
    keywords = {"weights": "n", "freq_weights": "w", "offset": "o", "prior": PRIORS[prior]}
    keywords["cov"] = "model"
    fit = pg.glm(f"{FAMILY_RESPONSES[family]} ~ x + z", data, family=family, **keywords)
    assert compute_scaled_gradient_norm(fit) < 1e-5


@pytest.mark.parametrize(
    "create_fit",
    [
        lambda d: pg.logistic("label ~ x + C(rater)", d, prior=pg.Jeffreys()),
        lambda d: pg.glm("visits ~ x", d, family="poisson", prior=pg.Jeffreys()),
        lambda d: pg.linear("y ~ x", d, sigma=dist.LogNormal(0, 0.1), prior=dist.Normal(0, 0.1)),
        lambda d: pg.linear("y ~ 0 + x", d, sigma=3, prior=pg.Ridge(1)),
        lambda d: pg.linear("y ~ x + I(2 * x) + z", d, collinear="drop"),
        lambda d: pg.linear(scipy.sparse.csr_array(d[["x", "z"]]), d.y),
        lambda d: pg.linear(
            np.random.default_rng(0).normal(size=(40, 200)), d.y[:40], prior=pg.Ridge(1)
        ),
    ],
)
def test_model_gradient_is_zero_for_special_priors_and_designs(create_fit):
    assert compute_scaled_gradient_norm(create_fit(simulate_school_frame())) < 1e-5


def test_model_log_density_matches_specified_priors_and_likelihood(data):
    prior = {"Intercept": dist.Normal(0, 9), "a": dist.Laplace(0, 2), "b": dist.HalfNormal(3)}
    fit = pg.linear("y ~ a + b", data, prior=prior, sigma=dist.Exponential(1.0), weights="w")
    mean, sd = 1 - 2 * data.a + 0.5 * data.b, 1.5 / np.sqrt(data.w)
    expected = stats.norm.logpdf(data.y, mean, sd).sum() + stats.norm.logpdf(1, 0, 9) - 1.5
    expected += stats.laplace.logpdf(-2, 0, 2) + stats.halfnorm.logpdf(0.5, 0, 3)
    with jax.enable_x64(True):
        actual = log_density(fit.model, (), {}, {"coef": np.array([1, -2, 0.5]), "sigma": 1.5})[0]
    assert float(actual) == pytest.approx(expected)


def run_nuts(model, draw_count=1500):
    mcmc = MCMC(
        NUTS(model, dense_mass=[("coef",)]),
        num_warmup=400,
        num_samples=draw_count,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    return mcmc.get_samples()


@pytest.mark.slow
def test_numpyro_inference_runs_model_in_single_precision():
    data = simulate_school_frame()
    fit = pg.logistic(
        "label ~ x + z", data, prior={"z": dist.HalfNormal(1)}, weights="n", cov="model"
    )
    nuts_samples = run_nuts(fit.model)
    coef_draws = fit.sample().posterior.coef.to_numpy().reshape(-1, 3)
    assert nuts_samples["coef"].dtype == np.float32 and nuts_samples["coef"][:, 2].min() > 0
    assert (
        abs(nuts_samples["coef"].mean(axis=0) - coef_draws.mean(axis=0))
        < 0.15 * coef_draws.std(axis=0)
    ).all()
    predicted_proportions = Predictive(fit.model, nuts_samples)(jax.random.key(1), data.head(5))[
        "y"
    ]
    np.testing.assert_allclose(
        predicted_proportions.mean(axis=0), fit.predict(data.head(5)), atol=0.05
    )

    fit = pg.linear("y ~ x", data, prior=pg.Ridge(0.1))
    guide = AutoDelta(fit.model)
    svi = SVI(fit.model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    actual = guide.median(svi.run(jax.random.key(0), 800, progress_bar=False).params)
    np.testing.assert_allclose(actual["coef"], fit.coef, atol=1e-3)
    assert get_model_relations(fit.model)["sample_sample"] == {
        "sigma": [],
        "coef": ["sigma"],
        "y": ["sigma", "coef"],
    }
    assert "coef -> y" in numpyro.render_model(fit.model).source


def test_model_can_be_embedded_in_larger_model():
    data = simulate_school_frame()
    fits = {"a": pg.linear("y ~ x", data), "b": pg.glm("visits ~ z", data, family="poisson")}

    def combined_model():
        for name, fit in fits.items():
            handlers.scope(fit.model, prefix=name)()

    mode = pg.fit_model(combined_model).mode
    assert mode["a/sigma"] == pytest.approx(fits["a"].mode["sigma"])
    np.testing.assert_allclose(mode["b/coef"], fits["b"].coef, atol=1e-7)


@pytest.mark.slow
def test_mixed_model_exports_joint_density():
    data = simulate_school_frame().eval("x = x + 1")
    fit = pg.linear("y ~ x + (x | room) + (1 | rater)", data)
    new_data = pd.DataFrame({"x": [2.0] * 4, "room": [3, 77, 77, 88], "rater": 0})
    nuts_samples, draws = run_nuts(fit.model), fit.sample(predictive=new_data)
    for name in ("coef", "sigma", "room_sd", "rater_sd", "room_effect"):
        expected = draws.posterior[name].to_numpy().reshape(4000, -1)
        mean_errors = nuts_samples[name].reshape(1500, -1).mean(axis=0) - expected.mean(axis=0)
        assert (abs(mean_errors) < 0.25 * expected.std(axis=0)).all()
    for y in (
        draws.predictions.y.to_numpy().reshape(-1, 4),
        Predictive(fit.model, nuts_samples)(jax.random.key(0), new_data)["y"],
    ):
        bounds = fit.predict(new_data, "observation", level=0.8)[["lower", "upper"]].T
        np.testing.assert_allclose(np.quantile(y, [0.1, 0.9], axis=0), bounds, atol=0.35)
        assert np.corrcoef(y.T)[1, 2] > 0.8 and np.corrcoef(y.T)[1, 3] < 0.2
