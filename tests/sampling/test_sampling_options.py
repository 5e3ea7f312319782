"""Options of `sample`: seeds, validation, warnings and compilation."""

import sys

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import pplglm as pg

SEPARATED_DATA = {"x": [0] * 10 + [1] * 4, "y": [0] * 6 + [1] * 8}


@pytest.mark.parametrize("method", ["auto", "nuts", "laplace"])
def test_same_seed_reproduces_draws(data, method):
    fit = pg.logistic("label ~ a", data)
    first, same_seed, different_seed = (
        fit.sample(400, 2, seed, method).posterior["coef"] for seed in (1, 1, 2)
    )
    assert first.shape == (2, 400, 2)
    assert first.equals(same_seed)
    assert not first.equals(different_seed)


def test_short_nuts_run_warns_about_r_hat(data):
    with pytest.warns(UserWarning, match="R-hat"):
        pg.linear("y ~ a + b + c + g", data).sample(5, method="nuts")


def test_unsupported_fit_or_oversized_output_raises(data):
    for fit, message in [
        (pg.linear("y ~ a", data, cov="HC1"), "robust"),
        (pg.linear("I(2 * a) ~ a", data), "improper"),
        (pg.linear("y ~ a", data, optimizer=pg.GradientDescent(steps=2)), "not converged"),
    ]:
        with pytest.raises(pg.DataError, match=message):
            fit.sample()
    with pytest.raises(pg.DataError, match="GB"):
        pg.linear("y ~ a", data).sample(10**7, log_likelihood=True)


@pytest.mark.parametrize("flag", ["prior", "log_likelihood"])
@pytest.mark.parametrize("value", [{"x": [1]}, np.ones((2, 1)), "False", 500])
def test_non_boolean_flag_raises(flag, value):
    with pytest.raises(pg.DataError, match=f"{flag}= must be True or False"):
        pg.logistic("y ~ 1", SEPARATED_DATA).sample(**{flag: value})


@pytest.mark.filterwarnings("ignore:NUTS")
def test_nuts_compiles_once_and_runs_without_sys_stderr(monkeypatch):
    def sample_slope(label_flip, draw_count):
        data = SEPARATED_DATA | {"y": np.array(SEPARATED_DATA["y"]) ^ label_flip}
        fit = pg.logistic("y ~ x", data, prior=dist.Normal(0, 20))
        return fit.sample(draw_count, method="nuts").posterior["coef"][..., 1]

    def record_event(event, *_, **__):
        events.append(event)

    events = []
    assert sample_slope(0, 100).mean() > 0
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr("pplglm.sampling.nuts._MIN_PROGRESS_BAR_COST", 0)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    assert sample_slope(1, 130).mean() < 0
    assert not [event for event in events if "compile" in event]
