"""``warmup``, ``target_accept`` and ``max_tree_depth``."""

import re

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pplglm as pg


def normal_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 10))), obs=y)


def funnel_model():
    numpyro.sample("x", dist.Normal(0, numpyro.sample("scale", dist.LogNormal(0, 0.7))))


SAMPLERS = {
    "regression": lambda data: pg.logistic("label ~ b", data).sample,
    "user model": lambda data: pg.fit_model(normal_model, data.b).sample,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_settings_reach_nuts_and_its_warning(name, data):
    with pytest.warns(UserWarning, match="warmup=30, target_accept=0.999 and max_tree_depth=1"):
        draws = SAMPLERS[name](data)(
            30, 2, method="nuts", warmup=30, target_accept=0.999, max_tree_depth=1
        )
    assert (draws.sample_stats["n_steps"] == 1).all()
    assert draws.posterior.sizes["draw"] == draws.attrs["warmup"] == 30


@pytest.mark.filterwarnings("ignore:NUTS had")
def test_divergence_warning_names_a_target_accept_that_helps():
    with pytest.warns(UserWarning, match="warmup=500.*max_tree_depth=10") as caught:
        draws = pg.sample_model(funnel_model, target_accept=0.7)
    suggested = float(re.search(r"Pass target_accept=([\d.]+)", str(caught[0].message))[1])
    improved = pg.sample_model(funnel_model, target_accept=suggested)
    assert improved.attrs["divergences"] < draws.attrs["divergences"] / 3
    assert np.log(improved.posterior["scale"]).std() == pytest.approx(0.7, rel=0.15)


@pytest.mark.parametrize(
    "keywords",
    [
        {"warmup": 0},
        {"warmup": 2.5},
        {"target_accept": 1},
        {"target_accept": "high"},
        {"max_tree_depth": 0},
        {"max_tree_depth": 64},
    ],
    ids=str,
)
def test_invalid_setting_raises(keywords, data):
    with pytest.raises(pg.DataError, match=next(iter(keywords))):
        pg.linear("y ~ b", data).sample(**keywords)
