"""Skewed, heavy-tailed and bimodal posteriors, and the choice of sampler for them."""

import warnings

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import simulate_arrays
from scipy import stats
from scipy.special import log_expit

import pplglm as pg
from pplglm.sampling.laplace import estimate_pareto_k

SEPARATED_DATA = {"x": [0] * 10 + [1] * 4, "y": [0] * 6 + [1] * 8}


def compute_tail_probability(threshold, prior):
    """Compute P(slope > threshold) on a grid of the prior's quantiles."""
    a, b = np.linspace(-8, 8, 201)[:, None], prior.ppf((np.arange(20_000) + 0.5) / 20_000)
    weights = np.exp(4 * log_expit(a) + 6 * log_expit(-a) + 4 * log_expit(a + b)).sum(axis=0)
    return weights[b > threshold].sum() / weights.sum()


@pytest.mark.parametrize(
    ("prior", "scipy_prior", "threshold", "seeds"),
    [
        (dist.StudentT(3, 0, 2.5), stats.t(3, 0, 2.5), 10, (0, 3, 11)),
        (dist.Cauchy(0, 2.5), stats.cauchy(0, 2.5), 10, (11,)),
        (dist.Normal(0, 20), stats.norm(0, 20), 30, (0, 11)),
    ],
)
@pytest.mark.slow
def test_tail_probability_is_accurate_or_flagged_for_every_seed(
    prior, scipy_prior, threshold, seeds
):
    fit = pg.logistic("y ~ x", SEPARATED_DATA, prior=prior)
    expected = compute_tail_probability(threshold, scipy_prior)
    tail_fractions = []
    for seed in seeds:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            draws = fit.sample(seed=seed)
        assert draws.attrs["method"] == "nuts"
        assert draws.attrs["approximate"] == any("NUTS" in str(w.message) for w in caught)
        tail_fractions.append(float((draws.posterior["coef"][..., 1] > threshold).mean()))
        # A run that is not flagged has a tail effective sample size of at least 400.
        max_mcse = np.sqrt(expected * (1 - expected) / 400)
        assert draws.attrs["approximate"] or abs(tail_fractions[-1] - expected) < 3 * max_mcse
    assert np.mean(tail_fractions) == pytest.approx(expected, rel=0.25)


def test_nuts_samples_both_modes_under_prior_data_conflict():
    fit = pg.linear([1.0], [5.0], intercept=False, sigma=1, prior=dist.Cauchy(0, 1e-4))
    with pytest.warns(UserWarning, match="dispersed starts disagree"):
        draws = fit.sample(method="nuts")
    assert draws.attrs["approximate"]
    assert (draws.posterior["coef"] > 3).any() and (abs(draws.posterior["coef"]) < 0.01).any()


def test_mildly_skewed_posterior_uses_metropolis_for_every_seed():
    fit = pg.logistic("y ~ x", SEPARATED_DATA, prior=dist.Normal(0, 2.5))
    for seed in range(10):
        draws = fit.sample(seed=seed)
        assert draws.attrs["method"] == "metropolis"
        actual = float((draws.posterior["coef"][..., 1] > 5).mean())
        assert actual == pytest.approx(compute_tail_probability(5, stats.norm(0, 2.5)), abs=0.025)


@pytest.mark.parametrize("prior", [None, dist.Normal(0, 5), dist.StudentT(3, 0, 2.5)])
def test_large_row_count_uses_metropolis(prior):
    X, _, label = simulate_arrays(3000, 12)
    attributes = pg.logistic(X, label, prior=prior).sample(100).attrs
    assert (attributes["method"], attributes["approximate"]) == ("metropolis", 0)


def test_pareto_k_estimate_matches_true_shape():
    for k in (-0.3, 0.3, 0.9):
        weights = stats.genpareto(k).rvs(200_000, random_state=0)
        assert estimate_pareto_k(np.log(weights)) == pytest.approx(k, abs=0.1)
