"""R-hat detects chains that have not mixed."""

import arviz as az
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import pplglm as pg
from pplglm.sampling.mixing import diagnose_chains, measure_mixing


def test_chains_of_different_scales_fail_r_hat_check():
    draws = np.random.default_rng(0).normal(size=(4, 1000, 1))
    assert measure_mixing(draws).is_sufficient
    draws[0] *= 1.5
    assert not measure_mixing(draws).is_sufficient
    with pytest.warns(UserWarning, match="R-hat"):
        attributes = diagnose_chains(draws, measure_mixing(draws), 0, None, "")
    assert attributes["max_r_hat"] == pytest.approx(az.rhat(draws[..., 0]))


def test_nuts_draws_do_not_depend_on_the_thread_count():
    rng = np.random.default_rng(0)
    fit = pg.logistic(rng.normal(size=(60, 2)), rng.integers(2, size=60))
    expected = fit.sample(method="nuts").posterior["coef"]
    with threadpool_limits(1):
        np.testing.assert_array_equal(fit.sample(method="nuts").posterior["coef"], expected)
