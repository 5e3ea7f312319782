"""Zero-inflated fits on the boundary and with several modes, and the rootogram."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from predictor_cases import CASES, FORMULA, ROW_COUNT, get_point
from scipy import optimize, stats

import pplglm as pg

CASE = CASES["zero_inflated_poisson"]
FEW_ZEROS = CASE.data.assign(y=np.random.default_rng(0).binomial(4, 0.4, ROW_COUNT))


@pytest.mark.parametrize("terms", ["a", "a + (1 | firm)"])
def test_zero_probability_on_the_boundary_gives_the_poisson_fit(terms):
    fit = pg.glm(f"y ~ {terms}", FEW_ZEROS, family="zero_inflated_poisson")
    expected = pg.glm(f"y ~ {terms}", FEW_ZEROS, family="poisson")
    assert fit.mode["zero_probability"] == 0
    assert "zero_probability is 0, on the boundary" in str(fit)
    np.testing.assert_allclose([fit.coef, fit.stderr], [expected.coef, expected.stderr], 1e-4)


def test_zero_probability_on_the_boundary_in_one_level_is_reported():
    data = FEW_ZEROS.assign(y=FEW_ZEROS.y * ((FEW_ZEROS.h == 0) | (FEW_ZEROS.b > 0)))
    fit = CASE.fit_glm("y ~ a", data, parameters={"zero_probability": "~ h"})
    probabilities = fit.predict({"a": [0, 0], "h": [0, 1]}, parameter="zero_probability")
    assert "on the boundary, in some rows" in str(fit)
    assert probabilities.tolist() == pytest.approx([0, 0.45], abs=0.08)


def test_lasso_path_leaves_the_boundary():
    """A large slope explains no zeros at first. Once it is fitted, extra zeros are needed."""
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(2 * CASE.data.b.clip(upper=0))) * (rng.random(ROW_COUNT) > 0.05)
    keywords = {"data": CASE.data.assign(y=y), "family": "zero_inflated_poisson"}
    path = pg.lasso_path(FORMULA, lams=[1, 0.1, 0.01, 0.001], **keywords)
    for lam, coef in path.coef.iterrows():
        expected = pg.glm(FORMULA, prior=pg.Lasso(lam), **keywords).coef
        np.testing.assert_allclose(coef, expected, atol=1e-5)


def test_rootogram_shows_observed_and_expected_frequencies():
    ax = pg.plots.rootogram(CASE.fit)
    counts, heights = ax.lines[0].get_data()
    values = CASE.compute_values(CASE.fit, get_point(CASE.fit), CASE.data)
    expected = [
        np.exp(CASE.compute_log_density(CASE.data.assign(y=k), values)).sum() for k in counts
    ]
    np.testing.assert_allclose(heights**2, expected, rtol=1e-6)
    observed = [bar.get_height() ** 2 for bar in ax.patches]
    np.testing.assert_allclose(observed, np.bincount(CASE.data.y)[counts])
    pyplot.close(ax.figure)


def test_hurdle_mean_interval_keeps_the_zeros_error_where_counts_are_all_one():
    fit = CASES["hurdle_poisson"].fit
    mean, lower, upper = fit.predict({"a": [-50], "b": [0]}, "mean").iloc[0]
    margin = 1.959964 * np.sqrt((1 - mean) / mean / ROW_COUNT)  # of the log of a proportion
    assert [lower, upper] == pytest.approx(mean * np.exp([-margin, margin]), rel=1e-4)


def test_anova_tests_overdispersion_on_the_boundary():
    larger = CASES["zero_inflated_negative_binomial"].fit
    smaller = CASES["zero_inflated_negative_binomial"].fit_glm(family="zero_inflated_poisson")
    expected = stats.chi2.sf(2 * (larger.loglik - smaller.loglik), 1) / 2
    assert pg.anova(smaller, larger).p == pytest.approx(expected, rel=1e-6, abs=0)


def test_fit_finds_the_higher_of_two_modes():
    rng = np.random.default_rng(39)
    x = rng.normal(size=60)
    data = pd.DataFrame({"b": x, "y": rng.poisson(np.exp(0.3 + 0.5 * x)) * (rng.random(60) > 0.2)})
    fit = CASE.fit_glm("y ~ b", data)

    def compute_loss(point):
        return -CASE.compute_log_density(data, CASE.compute_values(fit, point, data)).sum()

    starts = [0, 0, 0, 0], [0, 0, -2, 2], [0, 0, -4, -4], [0, 0, -4, 4]
    losses = [optimize.minimize(compute_loss, start).fun for start in starts]
    assert max(losses) > min(losses) + 0.5
    assert fit.loglik == pytest.approx(-min(losses))
