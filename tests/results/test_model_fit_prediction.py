"""``ModelFit.predict``: the observed sites' means at the mode."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpyro.contrib.control_flow import scan
from scipy.special import softmax

import pplglm as pg

RNG = np.random.default_rng(0)
X, GROUPS = RNG.normal(size=40), np.arange(40) % 4
COUNTS = RNG.poisson(np.exp(0.5 * X + GROUPS / 3))
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def count_model(x, groups, y=None, group_count=4):
    slope = numpyro.sample("slope", FLAT)
    with numpyro.plate("group", group_count):
        intercepts = numpyro.sample("intercept", FLAT)
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Poisson(jnp.exp(intercepts[groups] + slope * x)), obs=y)


@pytest.fixture(scope="module")
def count_fit():
    return pg.fit_model(count_model, X, GROUPS, COUNTS)


def test_means_match_statsmodels(count_fit):
    def create_design(x, groups):
        return np.column_stack([x, np.eye(4)[groups]])

    reference = sm.Poisson(COUNTS, create_design(X, GROUPS)).fit(disp=0, tol=1e-12)
    x, groups = np.array([-1.0, 2.0]), np.array([3, 0])
    expected = reference.predict(create_design(x, groups))
    np.testing.assert_allclose(count_fit.predict(x, groups)["y"], expected, rtol=1e-6)
    actual = count_fit.predict(pd.Series(x), groups=groups, y=np.zeros(2))
    np.testing.assert_allclose(actual["y"], expected, rtol=1e-6)
    np.testing.assert_allclose(count_fit.predict()["y"], reference.predict(), rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(1), np.array([4])), "new levels"),
        ((np.ones(1), np.array([-1])), "unseen level"),
        ((np.full(1, np.nan), np.array([0])), "NaN throughout"),
        ((np.ones(1), np.array([0]), None, 5), "Keep its plate's size"),
        ((np.ones(1),), "missing 1 required"),
    ],
)
def test_arguments_that_the_mode_does_not_cover_raise(count_fit, arguments, message):
    with pytest.raises(pg.DataError, match=message):
        count_fit.predict(*arguments)


def test_site_that_depends_on_absent_data_raises():
    def model(x, u=None, v=None):
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        u = numpyro.sample("u", dist.Normal(slope * x), obs=u)
        numpyro.sample("v", dist.Normal(jnp.where(u > 0, slope, 0)), obs=v)

    fit = pg.fit_model(model, X, 2 * X, X**2)
    with pytest.raises(pg.DataError, match="Pass that data"):
        fit.predict(np.ones(2))
    means = fit.predict(np.ones(2), np.array([-1.0, 1.0]))
    np.testing.assert_allclose([means["u"], means["v"]], fit.mode["slope"] * np.tri(2)[::-1, ::-1])


def test_scanned_states_keep_their_length():
    def model(x, y=None):
        def take_step(state, inputs):
            state = numpyro.sample("state", dist.Normal(state))
            numpyro.sample("y", dist.Normal(state + inputs[0]), obs=inputs[1])
            return state, None

        scan(take_step, 0.0, (jnp.asarray(x), None if y is None else jnp.asarray(y)))

    fit = pg.fit_model(model, X[:5], X[5:10])
    np.testing.assert_allclose(fit.predict(np.ones(5))["y"], fit.mode["state"] + 1)
    for length in (3, 8):
        with pytest.raises(pg.DataError, match="must keep its shape"):
            fit.predict(np.ones(length))


def test_categorical_site_gives_class_probabilities_for_the_new_rows_alone():
    def model(x, y):
        slopes = numpyro.sample("slopes", dist.Normal().expand([3]).to_event())
        numpyro.sample("y", dist.Categorical(logits=x[:, None] * slopes), obs=y)

    fit = pg.fit_model(model, X, labels := COUNTS.clip(max=2))
    expected = softmax(X[:1, None] * fit.mode["slopes"], axis=1)
    np.testing.assert_allclose(fit.predict(X[:1], labels)["y"], expected, strict=True)
