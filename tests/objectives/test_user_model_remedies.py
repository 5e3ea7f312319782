"""Errors from ``pg.fit_model`` name a remedy, and the corrected models converge."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from fit_remedy_helpers import NORMAL, ROW_INDEX, Y, assert_remedies_succeed, make_override_case

import pplglm as pg


def sample_normal_mean(y, is_param=False, subsample_size=None):
    mean = numpyro.param("mean", 0.0) if is_param else numpyro.sample("mean", NORMAL)
    with numpyro.plate("rows", len(y), subsample_size) as index:
        numpyro.sample("y", dist.Normal(mean, 1.0), obs=jnp.asarray(y)[index])


def sample_masked_mean(use_handler):
    mean, is_observed = numpyro.sample("mean", NORMAL), ROW_INDEX > 0
    with numpyro.plate("rows", 60), numpyro.handlers.mask(mask=is_observed | (not use_handler)):
        mask = None if use_handler else is_observed
        numpyro.sample("y", dist.Normal(mean, 1.0), obs=Y, obs_mask=mask)


def fit_mean_model(y=Y, **keywords):
    return pg.fit_model(sample_normal_mean, y, **keywords)


# fmt: off
CASES = {
    "param site": make_override_case(
        fit_mean_model, "Make it a sample site", {"is_param": False}, is_param=True),
    "subsampling plate": make_override_case(
        fit_mean_model, "Remove subsample_size=", {"subsample_size": None},
        subsample_size=10),
    "missing observation": make_override_case(
        fit_mean_model, "Correct or remove them", {"y": Y}, y=np.append(Y, np.nan)),
    "obs_mask": (
        lambda: pg.fit_model(sample_masked_mean, False), "numpyro.handlers.mask",
        lambda: pg.fit_model(sample_masked_mean, True)),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_user_model_error_remedies_give_converged_fits(name):
    assert_remedies_succeed(*CASES[name])
