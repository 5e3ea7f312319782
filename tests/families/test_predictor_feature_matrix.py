"""Each of ``predictor_cases`` through every feature, against its SciPy density.

Each function named ``check_<feature>`` is a feature, and takes a ``PredictorCase``.
"""

import pickle
import tempfile
import warnings
from pathlib import Path

import dask.dataframe as dd
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from family_references import compute_scores, compute_scores_and_hessian
from helpers import assert_same_fit
from matplotlib import pyplot
from numpyro.infer.util import log_density as compute_model_log_density
from predictor_cases import CASES, FIRM_COUNT, FORMULA, ROW_COUNT, get_point, meta_analysis
from scipy import special, stats

import pplglm as pg


def get_steps(fit):
    """Return a scale for finite differences in each entry of the point."""
    return np.full(len(get_point(fit)), 0.03)


def differentiate_density(case, fit, weights=1.0, precisions=1.0, shifts=None):
    """Return each row's score at the fit, and the information."""

    def compute_log_density(point):
        values = case.compute_values(fit, point, case.data, shifts)
        for name, power in case.precision.items():
            values[name] = values[name] * precisions ** float(power)
        return weights * case.compute_log_density(case.data, values)

    scores, hessian = compute_scores_and_hessian(
        compute_log_density, get_point(fit), get_steps(fit)
    )
    return scores, -hessian


def assert_solves_equations(fit, gradient, information, meat=None):
    bread = np.linalg.inv(information)
    assert abs(bread @ gradient / bread.diagonal() ** 0.5).max() < 1e-5
    cov = bread if meat is None else bread @ meat @ bread
    np.testing.assert_allclose(fit.stderr, cov.diagonal()[: len(fit.coef)] ** 0.5, rtol=1e-4)


def get_slope_mask(fit):
    is_slope = ~fit.coef.index.str.endswith("Intercept")
    return np.pad(is_slope, (0, len(get_point(fit)) - len(is_slope)))


def compute_log_densities(case, point, data):
    return case.compute_log_density(data, case.compute_values(case.fit, point, data))


def compute_predictions(case, point, data):
    """Return a column of means, or one for each class."""
    if case.compute_mean:
        return case.compute_mean(case.compute_values(case.fit, point, data))[:, None]
    labels = np.unique(case.data.y)
    return np.exp([compute_log_densities(case, point, data.assign(y=y)) for y in labels]).T


def apply_delta_method(case, function):
    """Return the values of a function of the point, and their standard errors."""
    point = get_point(case.fit)
    jacobian = compute_scores(function, point, get_steps(case.fit))
    cov = np.linalg.inv(differentiate_density(case, case.fit)[1])
    return function(point), (jacobian @ cov * jacobian).sum(axis=1) ** 0.5


def check_estimates(case):
    scores, information = differentiate_density(case, case.fit)
    assert_solves_equations(case.fit, scores.sum(0), information)
    loglik = compute_log_densities(case, get_point(case.fit), case.data).sum()
    assert case.fit.loglik == pytest.approx(loglik, abs=1e-6)
    assert case.fit.aic == pytest.approx(2 * len(information) - 2 * loglik)


def check_weights_and_offset(case):
    if case.keywords.get("family") == "multinomial":
        with pytest.raises(pg.DataError, match="multinomial family takes no offset"):
            case.fit_glm(offset="o")
        fit, shifts = case.fit_glm(weights="n", cov="model"), None
    else:
        fit = case.fit_glm(weights="n", offset="o", cov="model")
        shifts = {"eta": case.data.o.to_numpy()}
    weights = {"precisions" if case.precision else "weights": case.data.n.to_numpy()}
    scores, information = differentiate_density(case, fit, shifts=shifts, **weights)
    assert_solves_equations(fit, scores.sum(0), information)


def check_smooths(case):
    """The penalty puts the likelihood between a straight line's and the whole basis's."""
    formulas = "y ~ b", "y ~ s(b, k=4)", "y ~ cr(b, df=3, constraints='center')"
    line, smooth, basis = (case.fit_glm(formula) for formula in formulas)
    assert line.loglik - 1e-4 < smooth.loglik < basis.loglik
    assert smooth.smooths.edf.between(1, 3).all() and smooth.smooths.p.notna().all()


def check_freq_weights(case):
    repeated = case.data.loc[case.data.index.repeat(case.data.n)].reset_index(drop=True)
    assert_same_fit(case.fit_glm(freq_weights="n"), case.fit_glm(FORMULA, repeated))


def check_robust_and_clustered_errors(case):
    scores, information = differentiate_density(case, case.fit)
    assert_solves_equations(case.fit_glm(cov="HC0"), scores.sum(0), information, scores.T @ scores)
    sums = pd.DataFrame(scores).groupby(case.data.firm).sum().to_numpy()
    meat = sums.T @ sums * FIRM_COUNT / (FIRM_COUNT - 1)
    assert_solves_equations(
        case.fit_glm(cov="HC0", cluster="firm"), scores.sum(0), information, meat
    )


def check_survey_errors(case):
    data = case.data
    fit = case.fit_glm(sampling_weights="w", strata="h", cluster="firm")
    scores, information = differentiate_density(case, fit, data.w.to_numpy())
    if case.keywords.get("link"):  # svyglm uses the expected information
        eta = case.compute_values(fit, get_point(fit), data)["eta"]
        A = np.column_stack([np.ones(ROW_COUNT), data.a, data.b])
        information = A.T * (data.w.to_numpy() * np.exp(2 * eta) / np.expm1(np.exp(eta))) @ A
    totals = pd.DataFrame(scores).groupby([data.h, data.firm]).sum()
    meat = sum(len(units) * np.cov(units.T) for _, units in totals.groupby(level="h"))
    assert_solves_equations(fit, scores.sum(0), information, meat)


def check_ridge(case):
    fit = case.fit_glm(prior=pg.Ridge(0.01))
    scores, information = differentiate_density(case, fit)
    precisions = 2 * 0.01 * ROW_COUNT * get_slope_mask(fit)
    gradient = scores.sum(0) - precisions * get_point(fit)
    assert_solves_equations(fit, gradient, information + np.diag(precisions))


def check_lasso(case):
    """Check the KKT conditions."""
    fit = case.fit_glm(FORMULA + " + o", prior=pg.Lasso(0.03))
    subgradient = differentiate_density(case, fit)[0].sum(0) / (0.03 * ROW_COUNT)
    is_zero = get_point(fit) == 0
    expected = np.sign(get_point(fit)) * get_slope_mask(fit)
    assert is_zero.any() and expected.any()
    np.testing.assert_allclose(subgradient[~is_zero], expected[~is_zero], atol=1e-4)
    assert (abs(subgradient[is_zero]) <= 1 + 1e-4).all()


def check_random_effects(case):
    """Check that the fit maximises the marginal likelihood, integrated on a grid."""
    data, options = case.data.sort_values("firm"), {"quadrature": 9}
    fit = case.fit_glm(FORMULA + " + (1 | firm)", **options)
    names = [name.rpartition("~")[0] or "eta" for name, _ in fit.group_sd.index]
    axis = np.linspace(-4.8, 4.8, 33)
    nodes = np.reshape(np.meshgrid(*[axis] * len(names)), (len(names), -1, 1))
    log_weights = np.log((axis[1] - axis[0]) * stats.norm.pdf(nodes)).sum(axis=0)
    sites = np.hstack([fit.mode[name] for name in case.fit.mode])

    def compute_loglik(point):
        shifts = {name: sd * z for name, sd, z in zip(names, point[len(sites) :], nodes)}
        rows = case.compute_log_density(data, case.compute_values(case.fit, point, data, shifts))
        joint = rows.reshape(len(rows), FIRM_COUNT, -1).sum(axis=2) + log_weights
        return special.logsumexp(joint, axis=0).sum()

    point = np.append(sites, fit.group_sd)
    assert fit.loglik == pytest.approx(compute_loglik(point), abs=1e-3)
    assert abs(compute_scores(compute_loglik, point, np.full(len(point), 0.03))).max() < 0.03


def check_anova(case):
    reduced = case.fit_glm("y ~ a")
    result = pg.anova(reduced, case.fit)
    assert result.df == len(case.fit.coef) - len(reduced.coef)
    assert result.statistic == pytest.approx(2 * (case.fit.loglik - reduced.loglik))
    terms = [term for term in case.fit.coef.index if term.endswith("a")]
    coef, cov = case.fit.coef[terms], case.fit.cov.loc[terms, terms]
    assert pg.anova(case.fit).statistic["a"] == pytest.approx(coef @ np.linalg.solve(cov, coef))


def check_contrasts(case):
    weights = pd.Series([1, -2], case.fit.coef.index[-2:])
    actual = case.fit.contrast(weights.to_dict()).iloc[0]
    variance = weights @ case.fit.cov.iloc[-2:, -2:] @ weights
    assert list(actual[:2]) == pytest.approx([weights @ case.fit.coef[-2:], variance**0.5])


def check_averages(case):
    actual, data = case.fit.average_predictions(at={"b": [1]}), case.data.assign(b=1)
    expected = apply_delta_method(case, lambda x: compute_predictions(case, x, data).mean(axis=0))
    np.testing.assert_allclose(actual[["mean", "stderr"]].T, expected, rtol=1e-4)


def check_marginal_effects(case):
    def compute_effects(point):
        tables = (case.data.assign(b=case.data.b + step) for step in (-1e-3, 1e-3))
        low, high = (compute_predictions(case, point, table) for table in tables)
        return (high - low).mean(axis=0) / 2e-3

    actual = case.fit.marginal_effects(variables="b")[["effect", "stderr"]]
    np.testing.assert_allclose(actual.T, apply_delta_method(case, compute_effects), rtol=1e-4)


def check_mean_intervals(case):
    """At a low level, an interval's width is that of the delta method."""
    row = case.data.head(1)
    actual = case.fit.predict(row, "mean", level=0.01).to_numpy().reshape(3, -1)
    mean, stderr = apply_delta_method(case, lambda x: compute_predictions(case, x, row)[0])
    np.testing.assert_allclose(actual[0], mean, rtol=1e-8)
    np.testing.assert_allclose(actual[2] - actual[1], 2 * stats.norm.ppf(0.505) * stderr, rtol=1e-3)


def check_score(case):
    expected = -compute_log_densities(case, get_point(case.fit), case.data.tail(50)).mean()
    assert case.fit.score(case.data.tail(50)).log_loss == pytest.approx(expected)


def check_quantile_residuals(case):
    if case.keywords.get("family") == "multinomial":
        with pytest.raises(pg.DataError, match="no order have no residuals"):
            case.fit.residuals("quantile")
    else:
        assert stats.kstest(case.fit.residuals("quantile"), "norm").pvalue > 0.01


def check_plots(case):
    is_labelled = case.compute_mean is None or "link" in case.keywords
    plots = [pg.plots.calibration] if is_labelled else [pg.plots.residuals, pg.plots.qq]
    for ax in (pg.plots.coefficients(case.fit), *(plot(case.fit) for plot in plots)):
        assert ax.has_data()
        pyplot.close(ax.figure)


def check_numpyro_model(case):
    with jax.enable_x64(True):
        site = compute_model_log_density(case.fit.model, (), {}, dict(case.fit.mode))[1]["y"]
        actual = site["fn"].log_prob(site["value"])
    expected = compute_log_densities(case, get_point(case.fit), case.data)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def check_sample(case):
    """With this many rows, the posterior is nearly the normal approximation."""
    draws = case.fit.sample(400, 2, log_likelihood=True)
    coef = draws.posterior["coef"].to_numpy().reshape(800, -1)
    assert (abs(coef.mean(axis=0) - case.fit.coef) < 0.4 * case.fit.stderr).all()
    np.testing.assert_allclose(coef.std(axis=0), case.fit.stderr, rtol=0.2)
    point = np.hstack([draws.posterior[name][0, 0] for name in case.fit.mode])
    expected = compute_log_densities(case, point, case.data)
    np.testing.assert_allclose(draws.log_likelihood["y"][0, 0], expected, rtol=1e-6)


def check_fit_many(case):
    fits = pg.fit_many(FORMULA, case.data, by="h", **case.keywords)
    expected = case.fit_glm(FORMULA, case.data[case.data.h == 1])
    np.testing.assert_allclose(fits.stderr.loc[1], expected.stderr, rtol=1e-6)
    assert_same_fit(fits[1], expected)


def check_sparse(case):
    keywords = {key: case.data.censored for key in case.keywords if key.endswith("censored")}
    keywords["parameters"] = dict.fromkeys(case.keywords.get("parameters", ()), "~ x1")
    keywords["columns"] = {name: case.data[name] for name in case.keywords.get("columns", ())}
    X = scipy.sparse.csr_array(case.data[["a", "b"]].to_numpy())
    assert_same_fit(case.fit_glm(X, case.data.y, **keywords), case.fit)


def check_dask(case):
    frame = dd.from_pandas(case.data, 2)
    actual = case.fit_glm(FORMULA, frame)
    assert_same_fit(actual, case.fit)
    np.testing.assert_allclose(actual.predict(frame).compute(), case.fit.fitted, rtol=1e-6)


def check_save_and_pickle(case):
    with tempfile.TemporaryDirectory() as output_directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta_analysis")
        case.fit.save(path := Path(output_directory) / "fit.json")
        loaded = pg.load(path, {"meta_analysis": meta_analysis})
    for copy in (loaded, pickle.loads(pickle.dumps(case.fit))):
        assert str(copy) == str(case.fit)
        expected = case.fit.predict(case.data, "mean")
        pd.testing.assert_frame_equal(copy.predict(case.data, "mean"), expected, rtol=1e-10)


FEATURES = {
    name.removeprefix("check_"): function
    for name, function in globals().copy().items()
    if name.startswith("check_")
}


@pytest.mark.parametrize(("case", "feature"), [(case, name) for case in CASES for name in FEATURES])
def test_feature_matches_scipy_density(case, feature):
    FEATURES[feature](CASES[case])
