"""Random-effects covariances that are singular or only partly identified."""

import numpy as np
import pandas as pd
import pytest
from mixed_model_cases import load_r_dataset
from scipy import stats

import pplglm as pg


def simulate_two_arm_trial():
    rng, g = np.random.default_rng(0), np.arange(200) // 5
    y = rng.normal(size=40)[g] * (1 + g % 2) + rng.normal(size=200)
    return pd.DataFrame({"g": g, "arm": np.where(g % 2, "a", "b"), "y": y})


def test_singular_group_covariance_is_reported():
    zero_variance_fit = pg.linear("y ~ (1 | g)", {"y": [1.0, 2, 3] * 4, "g": np.arange(12) // 3})
    assert zero_variance_fit.group_sd.item() == 0 and "is zero" in str(zero_variance_fit)
    assert zero_variance_fit.stderr.item() == pytest.approx(stats.sem([1.0, 2, 3] * 4))
    x, g = np.tile([-1.0, -1, 1, 1], 8), np.arange(32) // 4
    data = {"x": x, "g": g, "y": g * (1 + x / 2) + np.tile([0.3, -0.3], 16)}
    correlated_fit = pg.linear("y ~ x + (x | g)", data)
    assert correlated_fit.group_corr["g"].iloc[0, 1] == 1 and "perfectly correlated" in str(
        correlated_fit
    )


def test_disjoint_arms_have_separate_sds_and_nan_correlation(tmp_path):
    data = simulate_two_arm_trial()
    fit = pg.linear("y ~ arm + (0 + arm | g)", data)
    within_variance = data.groupby("g").y.var().mean()
    between_variance = data.groupby(["arm", "g"]).y.mean().groupby("arm").var()
    np.testing.assert_allclose(fit.group_sd**2, between_variance - within_variance / 5, rtol=1e-5)
    assert fit.aic == pytest.approx(pg.linear("y ~ arm + (0 + arm || g)", data).aic)
    fit.save(tmp_path / "fit.json")
    for checked_fit in (fit, pg.load(tmp_path / "fit.json")):
        assert np.isnan(checked_fit.group_corr["g"].iloc[0, 1])
    assert "correlation has no estimate" in str(fit)
    posterior_medians = fit.sample(500).posterior["g_sd"].median(("chain", "draw"))
    np.testing.assert_allclose(posterior_medians, fit.group_sd, rtol=0.15)


def test_unidentified_covariance_raises_and_uncorrelated_terms_fit():
    data = simulate_two_arm_trial()
    with pytest.raises(pg.CollinearityError, match=r"\(0 \+ f \|\| g\)"):
        pg.linear("y ~ arm + (arm | g)", data)
    data["visit"] = np.array([*"abbc"])[2 * (data.g % 2) + data.index % 2]
    with pytest.raises(pg.CollinearityError, match="together in no group"):
        pg.linear("y ~ visit + (0 + visit | g)", data)
    assert len(pg.linear("y ~ visit + (0 + visit || g)", data).group_sd) == 3


def test_unstructured_repeated_measures_covariance_absorbs_sigma(tmp_path):
    data = load_r_dataset("Orthodont", "nlme")
    wide = data.pivot(index="Subject", columns="age", values="distance")
    fit = pg.linear("distance ~ C(age) + (0 + C(age) | Subject)", data)
    changes = wide - np.outer(wide[8], [0, 1, 1, 1])
    np.testing.assert_allclose(fit.coef, changes.mean())
    np.testing.assert_allclose(fit.stderr, changes.sem(), rtol=1e-6)
    np.testing.assert_allclose(fit.summary().df, 26, rtol=1e-3)
    np.testing.assert_allclose(fit.group_sd, wide.std(), rtol=1e-6)
    np.testing.assert_allclose(fit.group_corr["Subject"], wide.corr(), rtol=1e-6)
    fit.save(tmp_path / "fit.json")
    assert fit.sigma == pg.load(tmp_path / "fit.json").sigma == 0
    compound_symmetry_fit = pg.linear("distance ~ C(age) + (1 | Subject)", data, reml=False)
    loglik = stats.multivariate_normal(wide.mean(), wide.cov(ddof=0)).logpdf(wide).sum()
    expected_statistic = 2 * (loglik - compound_symmetry_fit.loglik)
    result = pg.anova(compound_symmetry_fit, fit)
    assert (result.statistic, result.df, result.p) == pytest.approx(
        (expected_statistic, 8, stats.chi2.sf(expected_statistic, 8))
    )
