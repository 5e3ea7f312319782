"""Invalid families, and responses for which a family has no estimate."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from family_references import FLAT_POSITIVE, beta, simulate_family_frame

import pplglm as pg


@pytest.mark.parametrize("row_count", [300, 40_000])
@pytest.mark.parametrize(
    ("family", "value"), [("poisson", -1), ("negative_binomial", 2.5), ("gamma", 0), (beta, 1)]
)
def test_response_outside_support_raises(family, value, row_count):
    data = simulate_family_frame(family, row_count).astype({"y": float})
    data.loc[7, "y"] = value
    with pytest.raises(pg.DataError, match=f"cannot give, such as {float(value)}"):
        pg.glm("y ~ a", data, family=family)


@pytest.mark.parametrize(
    "family", ["poisson", "negative_binomial", lambda eta: dist.Poisson(jnp.exp(eta))]
)
def test_level_with_all_zero_counts_raises_separation_error(family):
    data = simulate_family_frame("negative_binomial")
    data.loc[data.g == "west", "y"] = 0
    with pytest.raises(pg.SeparationError, match=r"'g\[T.west\]'"):
        pg.glm("y ~ a + g", data, family=family)
    with pytest.raises(pg.SeparationError, match="'Intercept'"):
        pg.glm("y ~ a", data.assign(y=0), family=family, prior=pg.Ridge(1))
    fit = pg.glm("y ~ a + g", data, family=family, prior=pg.WeaklyInformative())
    assert fit.convergence.converged


@pytest.mark.parametrize("row_count", [50, 40_000])
def test_underdispersed_negative_binomial_error_suggests_poisson(row_count):
    y = np.random.default_rng(0).binomial(10, 0.3, row_count)
    with pytest.raises(pg.ConvergenceError, match='family="poisson"'):
        pg.glm(np.arange(row_count), y, family="negative_binomial")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"family": "binomal"}, "'poisson'"),
        ({"family": dist.Poisson(1.0)}, "lambda eta"),
        ({"family": lambda eta: {}["key"]}, "KeyError"),
        ({"family": lambda eta: eta}, "must return a NumPyro distribution"),
        ({"family": lambda eta, other: eta}, "each name in columns="),
        ({"family": lambda eta: dist.Poisson(np.exp(eta))}, "jax.numpy"),
        ({"family": lambda eta: dist.Normal(eta, np.ones(200))}, "columns="),
        ({"family": lambda eta: dist.Normal(eta, numpyro.param("p", 1.0))}, "'p' is not"),
        ({"family": lambda eta: dist.Poisson(jnp.exp(eta - eta.mean()))}, "other rows"),
        ({"family": "poisson", "sigma": 1}, "no positive site named sigma"),
        ({"family": "poisson", "event": 1}, "requires a binary family"),
        ({"family": "gamma", "prior": pg.Jeffreys()}, "binary or Poisson"),
        ({"family": "poisson", "optimizer": pg.GradientDescent()}, "step_size"),
    ],
)
def test_invalid_family_or_keyword_raises(data, keywords, message):
    with pytest.raises(pg.DataError, match=message):
        pg.glm("n ~ a", data, **keywords)


def test_zero_residual_fit_with_scale_parameter_raises():
    for family in ("student_t", "gamma"):
        with pytest.raises(pg.ConvergenceError):
            pg.glm([0, 0, 0, 1, 1, 1], [2, 2, 2, 5, 5, 5], family=family)


def test_likelihood_with_asymptote_raises_separation_error(data):
    data["label"] = np.where(data.h == "q", data.firm < 3, data.firm > 5)
    with pytest.raises(pg.SeparationError, match=r"'h\[T.q\]'"):
        pg.glm("label ~ h", data, family=lambda eta: dist.Bernoulli(0.5 + jax.nn.sigmoid(eta) / 2))


def test_auxiliary_parameter_aliased_with_intercept_raises(data):
    def family(eta):
        return dist.Poisson(numpyro.sample("base", FLAT_POSITIVE) * jnp.exp(eta))

    with pytest.raises(pg.CollinearityError, match="'base'"):
        pg.glm("n ~ a", data, family=family)


def test_wide_gamma_ridge_names_the_shape_and_its_remedy_works():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 40)), rng.gamma(3, size=20)
    with pytest.raises(pg.ConvergenceError, match=r"'shape'.*stronger prior"):
        pg.glm(X, y, family="gamma", prior=pg.Ridge(0.01), max_steps=30)
    assert pg.glm(X, y, family="gamma", prior=pg.Ridge(100)).convergence.converged
