"""Posterior and predictive draws of a user's NumPyro model."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro_model_cases import EFFECTS, STANDARD_ERRORS, sample_flat_site
from scipy import stats

import pplglm as pg


def test_predictive_draws_have_observation_shape_without_plate():
    y = np.arange(7.0)
    fit = pg.fit_model(lambda: numpyro.sample("y", dist.Normal(sample_flat_site("mu"), 1), obs=y))
    draws = fit.sample(500, log_likelihood=True, predictive=True)
    assert draws.posterior_predictive["y"].shape == draws.log_likelihood["y"].shape == (4, 500, 7)
    assert float(draws.posterior_predictive["y"].var()) == pytest.approx(1 + 1 / 7, rel=0.05)


def test_scan_model_samples_posterior_and_raises_for_prior_draws():
    def random_walk_model(y):
        def sample_step(previous_level, observation):
            level = numpyro.sample("level", dist.Normal(previous_level, 0.5))
            return level, numpyro.sample("y", dist.Normal(level, 1), obs=observation)

        scan(sample_step, numpyro.sample("start", dist.Normal().expand([1])).at[0].get(), y)

    fit = pg.fit_model(random_walk_model, np.arange(5.0))
    assert "Converged" in str(fit)
    np.testing.assert_allclose(
        fit.sample().posterior["level"].mean(("chain", "draw")), fit.mode["level"], atol=0.05
    )
    with pytest.raises(pg.DataError, match="Inside scan"):
        fit.sample(prior=True)


@pytest.mark.slow
def test_sample_model_matches_eight_schools_posterior():
    y, errors = EFFECTS, STANDARD_ERRORS

    # The parameter is named seed to check that sample_model forwards it to the model.
    def schools_model(y, seed=None):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("school", 8), handlers.reparam(config={"theta": seed}):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), errors), obs=y
            )

    with pytest.raises(pg.ConvergenceError, match=r"pg\.sample_model\(model"):
        pg.fit_model(schools_model, y)
    draws = pg.sample_model(
        schools_model, y, seed=numpyro.infer.reparam.LocScaleReparam(0), draws=1500
    )
    tau = np.linspace(0, 60, 3000)
    weights = [stats.multivariate_normal.pdf(y, cov=25 + np.diag(errors**2 + t**2)) for t in tau]
    expected = np.average(tau, weights=weights * stats.halfcauchy.pdf(tau, 0, 5))
    assert float(draws.posterior.tau.mean()) == pytest.approx(expected, abs=0.2)
    assert draws.posterior.theta.dims == ("chain", "draw", "school")


@pytest.mark.parametrize("mode_location", [5.0, 40.0])  # at 40, the prior adds a minor mode at 0
def test_bimodal_draws_cover_both_modes_and_are_marked_approximate(mode_location):
    y = np.array(
        [
            -mode_location,
            -mode_location - 0.1,
            -mode_location + 0.1,
            mode_location,
            mode_location + 0.1,
            mode_location - 0.05,
        ]
    )
    fit = pg.fit_model(
        lambda: numpyro.sample(
            "y", dist.Cauchy(numpyro.sample("m", dist.Normal(0, 10)), 0.3), obs=y
        )
    )
    assert "2 modes" in str(fit) and abs(fit.mode["m"]) == pytest.approx(mode_location, abs=0.1)
    for seed in range(3):
        with pytest.warns(UserWarning, match="dispersed starts disagree") as caught:
            draws = fit.sample(seed=seed)
        assert caught.pop(UserWarning).filename == __file__
        assert draws.attrs["approximate"]
        assert 0.2 < (draws.posterior["m"] > 0).mean() < 0.8
