"""Every family with one predictor and one mean, through every feature.

A family in ``FAMILIES`` is included automatically, unless ``predictor_cases`` has it. It must have
at most one auxiliary parameter, which is positive, and on which the mean does not depend. For a new
one, add a SciPy density to ``LOG_DENSITIES`` (the default is the family's NumPyro density), and
list it in ``UNSUPPORTED`` where that applies.
Each function named ``check_<feature>`` is a feature, and takes a ``FamilyCase``.
"""

import tempfile
from contextlib import nullcontext
from functools import cache, cached_property
from pathlib import Path

import dask.dataframe as dd
import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
import scipy.sparse
from family_references import (
    beta,
    compute_scores,
    compute_scores_and_hessian,
    compute_true_eta,
    get_parameter_vector,
)
from helpers import add_intercept, assert_matches, assert_same_fit, simulate_frame
from numpyro import handlers
from numpyro.infer.util import log_density as compute_model_log_density
from predictor_cases import CASES
from scipy import special, stats
from sklearn.metrics import brier_score_loss, roc_auc_score

import pplglm as pg
from pplglm.families import FAMILIES, resolve_family

FAMILY_ARGUMENTS = {name: name for name in FAMILIES if name not in CASES} | {"beta": beta}

LOG_DENSITIES = {
    "linear": lambda y, eta, sigma: stats.norm.logpdf(y, eta, sigma),
    "logistic": lambda y, eta: special.log_expit((2 * y - 1) * eta),
    "probit": lambda y, eta: special.log_ndtr((2 * y - 1) * eta),
    "poisson": lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)),
    "negative_binomial": lambda y, eta, c: stats.nbinom.logpmf(y, c, c / (c + np.exp(eta))),
    "gamma": lambda y, eta, shape: stats.gamma.logpdf(y, shape, scale=np.exp(eta) / shape),
    "student_t": lambda y, eta, sigma: stats.t.logpdf(y, 4, eta, sigma),
    "beta": lambda y, eta, phi: stats.beta.logpdf(y, *special.expit([eta, -eta]) * phi),
}

# For each feature, a pattern in the error message, and the families that must raise the error.
UNSUPPORTED = {
    "jeffreys": ("Jeffreys", {"linear", "negative_binomial", "gamma", "student_t", "beta"}),
    "quasi_errors": ("quasi", {"negative_binomial", "student_t", "beta"}),
    "observation_intervals": ("observation", {"logistic", "probit"}),
    "classify": (
        "classify",
        {"linear", "poisson", "negative_binomial", "gamma", "student_t", "beta"},
    ),
    "closed_form": (
        "closed.form",
        {"logistic", "probit", "poisson", "negative_binomial", "gamma", "student_t", "beta"},
    ),
}

# A response that is far from unit scale exposes tolerances that should be relative.
ETA_SCALES = {"linear": 1e3, "student_t": 1e3}
ETA_SHIFTS = {"linear": 7e3, "student_t": 7e3, "gamma": np.log(1e3)}
TRUE_AUXILIARY = {"linear": 1e3, "student_t": 1e3, "gamma": 5.0, "beta": 20.0}
PRECISION_POWERS = {"linear": -0.5, "student_t": -0.5, "gamma": 1.0}

LARGE_ROW_COUNT = 40_000
"""Large enough for a fit to start from a subsample and to evaluate its rows in chunks."""
LARGE_FRAME = simulate_frame(LARGE_ROW_COUNT)


class FamilyCase:
    """A family with its simulated data, its reference density and the fits that features share."""

    def __init__(self, name):
        self.name = name
        self.argument = FAMILY_ARGUMENTS[name]
        self.family = resolve_family(self.argument)
        self.eta_scale = ETA_SCALES.get(name, 1.0)
        self.precision_power = PRECISION_POWERS.get(name, self.family.precision_power)
        self.auxiliary_names = self.family.traits.auxiliary_names
        self.true_auxiliary = [TRUE_AUXILIARY.get(name, 2.0)] * len(self.auxiliary_names)
        self.large_data = LARGE_FRAME.assign(
            y=self.simulate_response(compute_true_eta(LARGE_FRAME)),
            o=self.eta_scale * LARGE_FRAME.o,
        )
        self.data = self.large_data.head(300)

    def fit_glm(self, formula_or_X, data_or_y=None, **keywords):
        data_or_y = self.data if data_or_y is None else data_or_y
        return pg.glm(formula_or_X, data_or_y, family=self.argument, **keywords)

    def fit_weighted(self, **keywords):
        return self.fit_glm("y ~ a + b", weights="n", offset="o", **keywords)

    @cached_property
    def fit(self):
        return self.fit_glm("y ~ b + g")

    @cached_property
    def large_fit(self):
        return self.fit_glm("y ~ a + b", self.large_data)

    @cached_property
    def auxiliary(self):
        return [self.fit.mode[name] for name in self.auxiliary_names]

    @cached_property
    def eta(self):
        return create_design(self.data) @ self.fit.coef.to_numpy()

    @cached_property
    def critical_value(self):
        """The t or normal quantile of the shared fit's 95% intervals."""
        table = self.fit.summary()
        return stats.t.ppf(0.975, 300 - 4) if "t" in table else stats.norm.ppf(0.975)

    def create_distribution(self, eta, auxiliary):
        values = dict(zip(self.auxiliary_names, map(np.asarray, auxiliary)))
        return handlers.substitute(self.family.function, values)(np.asarray(eta))

    def sample_response(self, eta, auxiliary):
        """Draw at one fixed shape, since JAX compiles a sampler again for each new shape."""
        with jax.enable_x64(True):
            distribution = self.create_distribution(np.resize(eta, LARGE_ROW_COUNT), auxiliary)
            return np.array(distribution.sample(jax.random.key(0)), float)[: len(eta)]

    def simulate_response(self, unit_eta):
        eta = ETA_SHIFTS.get(self.name, 0) + self.eta_scale * unit_eta
        return self.sample_response(eta, self.true_auxiliary)

    def compute_log_density(self, y, eta, *auxiliary):
        if self.name in LOG_DENSITIES:
            return np.asarray(LOG_DENSITIES[self.name](y, eta, *auxiliary))
        with jax.enable_x64(True):
            return np.asarray(self.create_distribution(eta, auxiliary).log_prob(np.asarray(y)))

    def compute_eta_scores(self, y, eta, *auxiliary):
        step = 1e-5 * self.eta_scale
        low, high = (self.compute_log_density(y, eta + h, *auxiliary) for h in (-step, step))
        return (high - low) / (2 * step)

    def compute_mean(self, eta):
        with jax.enable_x64(True):
            return np.asarray(self.create_distribution(eta, self.auxiliary).mean)

    def compute_variance(self, eta):
        """Return the variance, divided by the dispersion if the family has one."""
        auxiliary = [1.0] if self.family.has_dispersion else self.auxiliary
        with jax.enable_x64(True):
            return np.asarray(self.create_distribution(eta, auxiliary).variance)

    def compute_fisher_information(self, A, eta, weights=1.0):
        """Return an exponential family's expected information, at a dispersion of 1."""
        step = 1e-5 * self.eta_scale
        slope = (self.compute_mean(eta + step) - self.compute_mean(eta - step)) / (2 * step)
        return (A.T * (weights * slope**2 / self.compute_variance(eta))) @ A

    def compute_penalty_multiplier(self, fit, weight_sum):
        """Return the factor from a penalty on the mean loss to a negative log prior."""
        if self.family.traits.is_quadratic:  # its loss is the squared error
            return weight_sum / (2 * fit.sigma**2)
        return weight_sum

    def get_auxiliary(self, fit):
        """Return the values at which the fit's covariance and penalty are defined."""
        if self.family.traits.is_quadratic:
            return [fit.sigma]
        return [fit.mode[name] for name in self.auxiliary_names]


get_case = cache(FamilyCase)


def create_design(data):
    return add_intercept(np.column_stack([data.b, data.g == "south", data.g == "west"]))


def assert_solves_weighted_model(case, fit, lam=0.0, compute_meat=None):
    """Check a ``fit_weighted`` result's mode and standard errors by finite differences."""
    data = case.data
    A = add_intercept(data[["a", "b"]])
    is_least_squares = case.family.traits.is_quadratic

    def compute_log_density(point):
        eta = A @ point[:3] + data.o
        auxiliary = [fit.sigma] if is_least_squares else np.exp(point[3:])
        if case.precision_power:
            row_auxiliary = auxiliary[0] * data.n**case.precision_power
            return case.compute_log_density(data.y, eta, row_auxiliary)
        return data.n * case.compute_log_density(data.y, eta, *auxiliary)

    point = fit.coef.to_numpy() if is_least_squares else get_parameter_vector(fit)
    scale = np.append(np.diag(np.linalg.inv(fit.cov)) ** -0.5, [0.05] * (len(point) - 3))
    scores, hessian = compute_scores_and_hessian(compute_log_density, point, scale)
    weight_sum = len(data) if case.precision_power and not is_least_squares else data.n.sum()
    precision = 2 * lam * case.compute_penalty_multiplier(fit, weight_sum)
    precisions = np.pad([0, precision, precision], (0, len(point) - 3))
    bread = np.linalg.inv(np.diag(precisions) - hessian)
    newton_step = bread @ (scores.sum(0) - precisions * point)
    assert np.abs(newton_step / bread.diagonal() ** 0.5).max() < 1e-5
    cov = bread if compute_meat is None else bread @ compute_meat(scores) @ bread
    np.testing.assert_allclose(fit.stderr, np.sqrt(cov.diagonal())[:3], rtol=1e-4)


def check_declared_traits(case):
    """Check that a weight of 4 keeps the mean and quarters the variance, if so declared."""
    family, eta = case.family, np.array([0.3, 0.7])
    powers = [family.precision_power] if family.precision_power else []
    if family.dispersion_model == "scale":
        powers.append(1.0)
    assert family.precision_power == case.precision_power
    for power in powers:
        unit, weighted = (case.create_distribution(eta, [2.0 * w**power]) for w in (1, 4))
        np.testing.assert_allclose(weighted.mean, unit.mean, rtol=1e-5)
        np.testing.assert_allclose(4 * weighted.variance, unit.variance, rtol=1e-5)


def check_weights(case):
    assert_solves_weighted_model(case, case.fit_weighted(cov="model"))


def check_smooths(case):
    """The penalty puts the likelihood between a straight line's and the whole basis's."""
    formulas = "y ~ b", "y ~ s(b, k=4)", "y ~ cr(b, df=3, constraints='center')"
    line, smooth, basis = (case.fit_glm(formula) for formula in formulas)
    assert line.loglik - 1e-4 < smooth.loglik < basis.loglik
    assert smooth.smooths.edf.between(1, 3).all() and smooth.smooths.p.notna().all()


def check_freq_weights(case):
    repeated = case.data.loc[case.data.index.repeat(case.data.n)]
    actual = case.fit_glm("y ~ b + g", freq_weights="n")
    expected = case.fit_glm("y ~ b + g", repeated.reset_index(drop=True))
    assert_same_fit(actual, expected)
    assert (actual.nobs, actual.loglik) == pytest.approx((expected.nobs, expected.loglik))


def check_offset(case):
    slope = 0.5 * case.eta_scale
    actual = case.fit_glm("y ~ b + g", offset=slope * case.data.b)
    assert_matches(actual, case.fit.coef - [0, slope, 0, 0], case.fit.stderr)
    np.testing.assert_allclose(actual.fitted, case.fit.fitted, rtol=1e-6)


def check_factors(case):
    data = case.large_data.head(2500).assign(level=np.arange(2500) % 70)
    X = np.column_stack([data.b, np.eye(70)[data.level, 1:]])
    assert_same_fit(case.fit_glm("y ~ b + C(level)", data), case.fit_glm(X, data.y))


def check_loglik(case):
    data, point = case.large_data, get_parameter_vector(case.large_fit)
    eta = add_intercept(data[["a", "b"]]) @ point[:3]
    expected = case.compute_log_density(data.y, eta, *np.exp(point[3:])).sum()
    assert case.large_fit.loglik == pytest.approx(expected)


def check_sparse(case):
    X = scipy.sparse.csr_array(case.large_data[["a", "b"]].to_numpy())
    assert_same_fit(case.fit_glm(X, case.large_data.y), case.large_fit)


def check_dask(case):
    frame = dd.from_pandas(case.large_data, 10)
    actual = case.fit_glm("y ~ a + b", frame)
    assert_same_fit(actual, case.large_fit)
    np.testing.assert_allclose(actual.predict(frame).compute(), case.large_fit.fitted, rtol=1e-6)


def check_dask_with_priors(case):
    """Sums over several blocks reach the ridge path and the search for a second mode."""
    data = case.data.head(120)
    for prior in (pg.Ridge("evidence"), pg.WeaklyInformative()):
        actual = case.fit_glm("y ~ a + b", dd.from_pandas(data, 2), prior=prior)
        assert_same_fit(actual, case.fit_glm("y ~ a + b", data, prior=prior))


def check_ridge(case):
    lam = 0.01 if case.family.traits.is_quadratic else 0.01 / case.eta_scale**2
    assert_solves_weighted_model(case, case.fit_weighted(prior=pg.Ridge(lam), cov="model"), lam)


def check_wide_ridge(case):
    """Check the matrix-free solver (2,500 rows) and the one for wide data (150 rows)."""
    rng = np.random.default_rng(0)
    large_X = scipy.sparse.random_array((2500, 2100), density=2e-3, rng=rng).tocsr()
    is_student_t = case.name == "student_t"
    prior = pg.Ridge(1e-8 if is_student_t else 0.05)
    for row_count, sigma in ((2500, None), (150, 1e3 if is_student_t else None)):
        X, y = large_X[:row_count], case.large_data.y.to_numpy()[:row_count]
        fit = case.fit_glm(X, y, prior=prior, sigma=sigma)
        eta = fit.coef.iloc[0] + X @ fit.coef[1:]
        actual = case.compute_eta_scores(y, eta, *case.get_auxiliary(fit)) @ X
        expected = 2 * prior.lam * case.compute_penalty_multiplier(fit, row_count) * fit.coef[1:]
        np.testing.assert_allclose(actual, expected, atol=1e-5 * expected.abs().max())


def check_lasso(case):
    """Check the KKT conditions at half of the smallest lam that makes every slope zero."""
    X, y = standardize_columns(case.data[["a", "b", "c", "w"]]), case.data.y
    null_fit = case.fit_glm("y ~ 1")
    null_scores = case.compute_eta_scores(y, null_fit.coef.item(), *case.get_auxiliary(null_fit))
    lam = 0.5 * abs(null_scores @ X).max() / case.compute_penalty_multiplier(null_fit, 300)
    fit = case.fit_glm(X, y, prior=pg.Lasso(lam))
    slopes = fit.coef.to_numpy()[1:]
    scores = case.compute_eta_scores(y, add_intercept(X) @ fit.coef, *case.get_auxiliary(fit))
    subgradient = scores @ add_intercept(X) / (lam * case.compute_penalty_multiplier(fit, 300))
    is_zero = slopes == 0
    assert 0 < is_zero.sum() < 4
    assert abs(subgradient[0]) < 1e-4
    np.testing.assert_allclose(subgradient[1:][~is_zero], np.sign(slopes[~is_zero]), rtol=1e-4)
    assert (abs(subgradient[1:][is_zero]) <= 1).all()


def check_numpyro_prior(case):
    """Check that the gradients of the log-likelihood and the log prior cancel."""
    scale = 0.2 * case.eta_scale
    fit = case.fit_glm("y ~ b + g", prior=dist.Logistic(0.0, scale))
    A, point = create_design(case.data), get_parameter_vector(fit)
    scores = case.compute_eta_scores(case.data.y, A @ point[:4], *np.exp(point[4:]))
    prior_gradient = np.append(0, -np.tanh(point[1:4] / (2 * scale)) / scale)
    assert abs((scores @ A + prior_gradient) * fit.stderr).max() < 1e-4


def check_jeffreys(case):
    fit = case.fit_glm("y ~ b + g", prior=pg.Jeffreys())
    A = create_design(case.data)

    def compute_log_posterior(coef):
        log_prior = np.linalg.slogdet(case.compute_fisher_information(A, A @ coef))[1] / 2
        return case.compute_log_density(case.data.y, A @ coef).sum() + log_prior

    stderr = fit.stderr.to_numpy()
    gradient = compute_scores(compute_log_posterior, fit.coef.to_numpy(), stderr)
    assert abs(gradient * stderr).max() < 1e-4


def check_ridge_path(case):
    """Check the default grid, the selected lam, and the leave-one-out loss against refits."""
    data = case.data.head(120)
    X, y = (data[["a", "b", "c"]] + [5, 0, 0]).to_numpy() * [10, 0.3, 0.01], data.y.to_numpy()
    selected = case.fit_glm(X, y, prior=pg.Ridge("loo"))
    path = pg.ridge_path(X, y, family=case.argument)
    assert path.table.edf.iloc[0] > 3.9 and path.table.edf.iloc[-1] < 1.1
    assert "edge" not in str(selected)
    selected_path = pg.ridge_path(X, y, family=case.argument, lams=[selected.lam])
    assert selected_path.table.loo[0] <= path.table.loo.min() + 1e-6
    assert (abs(selected_path.coef.iloc[0] - selected.coef) / selected.stderr).max() < 1e-5
    losses, prior = [], pg.Ridge(selected.lam * 120 / 119)
    for i, is_training in enumerate(~np.eye(120, dtype=bool)):
        point = get_parameter_vector(case.fit_glm(X[is_training], y[is_training], prior=prior))
        eta = point[0] + X[i] @ point[1:4]
        if case.family.traits.is_quadratic:
            losses.append((y[i] - eta) ** 2)
        else:
            losses.append(-case.compute_log_density(y[i], eta, *np.exp(point[4:])))
    assert selected_path.table.loo[0] == pytest.approx(np.mean(losses), abs=0.02)


def check_lasso_path(case):
    X, y = standardize_columns(case.data[["a", "b", "c"]]), case.data.y
    path = pg.lasso_path(X, y, family=case.argument)
    assert not path.coef.iloc[0, 1:].any() and path.coef.iloc[1, 1:].any()
    expected = case.fit_glm(X, y, prior=pg.Lasso(path.coef.index[10]))
    np.testing.assert_allclose(path.coef.iloc[10], expected.coef, atol=1e-5 * case.eta_scale)


def standardize_columns(frame):
    return stats.zscore(frame.to_numpy())


def check_robust_errors(case):
    fit = case.fit_weighted(cov="HC0")
    assert_solves_weighted_model(case, fit, compute_meat=lambda scores: scores.T @ scores)


def check_clustered_errors(case):
    def compute_meat(scores):
        sums = pd.DataFrame(scores).groupby(case.data.firm).sum().to_numpy()
        return sums.T @ sums * 25 / 24

    fit = case.fit_weighted(cov="HC0", cluster="firm")
    assert_solves_weighted_model(case, fit, compute_meat=compute_meat)


def check_quasi_errors(case):
    fit = case.fit_glm("y ~ b + g", cov="quasi")
    squares = (case.data.y - case.compute_mean(case.eta)) ** 2 / case.compute_variance(case.eta)
    information = case.compute_fisher_information(create_design(case.data), case.eta)
    variances = np.linalg.inv(information).diagonal() * squares.sum() / (300 - 4)
    assert_matches(fit, case.fit.coef.to_numpy(), np.sqrt(variances))


def check_survey_errors(case):
    """Check the linearization variance of a stratified cluster sample."""
    data, A = case.data, create_design(case.data)
    fit = case.fit_glm("y ~ b + g", sampling_weights="w", strata="h", cluster="firm")

    def compute_log_density(point):
        return data.w * case.compute_log_density(data.y, A @ point[:4], *np.exp(point[4:]))

    point = get_parameter_vector(fit)
    scale = np.append(np.diag(np.linalg.inv(fit.cov)) ** -0.5, [0.05] * (len(point) - 4))
    scores, hessian = compute_scores_and_hessian(compute_log_density, point, scale)
    if case.name not in UNSUPPORTED["quasi_errors"][1]:  # svyglm uses the expected information
        dispersion = np.exp(-point[4:].sum() / (case.precision_power or 1))
        information = case.compute_fisher_information(A, A @ point[:4], data.w.to_numpy())
        scores, hessian = scores[:, :4], -information / dispersion
    totals = pd.DataFrame(scores).groupby([data.h, data.firm]).sum()
    meat = sum(len(units) * np.cov(units.T) for _, units in totals.groupby(level="h"))
    bread = np.linalg.inv(-hessian)
    assert abs((bread @ scores.sum(0))[:4] / fit.stderr).max() < 1e-5
    expected = np.sqrt((bread @ meat @ bread).diagonal())[:4]
    np.testing.assert_allclose(fit.stderr, expected, rtol=1e-4)


def check_profile_intervals(case):
    fit = case.fit
    profile = fit.summary(intervals="profile")
    assert (abs(profile.lower - fit.summary().lower) < 0.15 * fit.stderr).all()
    statistic = profile["t" if case.family.traits.is_quadratic else "z"]["b"]
    assert statistic**2 == pytest.approx(pg.anova(case.fit_glm("y ~ g"), fit).statistic)
    constrained = case.fit_glm("y ~ g", offset=profile.lower["b"] * case.data.b)
    quantile = case.critical_value if case.family.traits.is_quadratic else stats.norm.ppf(0.975)
    assert compute_likelihood_ratio(case, constrained) == pytest.approx(quantile**2, rel=1e-4)


def compute_likelihood_ratio(case, reduced):
    """Return the chi-squared statistic of a reduced fit against the shared fit."""
    if case.family.has_dispersion:
        statistics = case.fit.statistics
        dispersion = case.fit.sigma**2 if case.family.traits.is_quadratic else statistics.dispersion
        return (reduced.statistics.deviance - statistics.deviance) / dispersion
    return 2 * (case.fit.loglik - reduced.loglik)


def check_anova(case):
    reduced = case.fit_glm("y ~ b")
    result = pg.anova(reduced, case.fit)
    actual = result.statistic * (result.df if case.family.has_dispersion else 1)
    assert result.df == 2
    assert actual == pytest.approx(compute_likelihood_ratio(case, reduced))


def check_random_effects(case):
    """Check that the fit maximises the marginal likelihood, integrated on a fine grid."""
    group = np.arange(300) // 10
    effects = 0.8 * np.random.default_rng(0).normal(size=30)
    y = case.simulate_response(compute_true_eta(case.data) + effects[group])
    options = {"reml": False} if case.family.traits.is_quadratic else {"quadrature": 15}
    fit = case.fit_glm("y ~ b + (1 | group)", case.data.assign(y=y, group=group), **options)
    A, nodes = add_intercept(case.data.b), np.linspace(-7, 7, 281)

    def compute_loglik(point):
        eta = (A @ point[:2])[:, None] + np.exp(point[-1]) * nodes
        row_densities = case.compute_log_density(y[:, None], eta, *np.exp(point[2:-1]))
        joint = row_densities.reshape(30, 10, -1).sum(1) + stats.norm.logpdf(nodes)
        return special.logsumexp(joint, axis=1, b=nodes[1] - nodes[0]).sum()

    auxiliary = [fit.mode[name] for name in case.auxiliary_names]
    point = np.append(fit.coef, np.log([*auxiliary, fit.group_sd.item()]))
    scale = np.append(fit.stderr, [0.1] * (len(point) - 2))
    assert fit.loglik == pytest.approx(compute_loglik(point), abs=1e-3)
    assert abs(compute_scores(compute_loglik, point, scale) * scale).max() < 1e-2


def check_contrasts(case):
    actual = case.fit.contrast({"g[T.west]": 1, "g[T.south]": -1})
    expected = case.fit_glm("y ~ b + C(g, contr.treatment('south'))").summary()
    np.testing.assert_allclose(actual.iloc[0], expected.iloc[-1], rtol=1e-5)


def check_averages(case):
    """Check an average prediction, and its standard error by the delta method."""
    actual = case.fit.average_predictions(at={"g": ["west"]}).iloc[0]
    A, coef = create_design(case.data.assign(g="west")), case.fit.coef.to_numpy()

    def compute_average(coef):
        return case.compute_mean(A @ coef).mean()

    gradient = compute_scores(compute_average, coef, case.fit.stderr.to_numpy())
    assert actual["mean"] == pytest.approx(compute_average(coef))
    assert actual.stderr == pytest.approx(np.sqrt(gradient @ case.fit.cov @ gradient), rel=1e-5)


def check_marginal_effects(case):
    low, high = (case.fit.predict(case.data.assign(b=case.data.b + h)) for h in (-1e-4, 1e-4))
    assert case.fit.marginal_effects().effect["b"] == pytest.approx((high - low).mean() / 2e-4)


def compute_eta_stderr(case):
    A = create_design(case.data)
    return np.sqrt((A @ case.fit.cov.to_numpy() * A).sum(1))


def check_mean_intervals(case):
    actual = case.fit.predict(case.data, "mean")
    margin = case.critical_value * compute_eta_stderr(case)
    assert ((actual.lower < actual["mean"]) & (actual["mean"] < actual.upper)).all()
    for column, sign in (("lower", -1), ("mean", 0), ("upper", 1)):
        expected = case.compute_mean(case.eta + sign * margin)
        np.testing.assert_allclose(actual[column], expected, rtol=1e-6)


def check_observation_intervals(case):
    """Check that the bounds are quantiles of a simulated predictive distribution."""
    actual = case.fit.predict(case.data.head(1), "observation", level=0.8).iloc[0]
    errors = compute_eta_stderr(case)[0] * np.random.default_rng(0).normal(size=LARGE_ROW_COUNT)
    is_gamma = case.name == "gamma"  # its intervals use the Pearson dispersion, not the MLE
    auxiliary = [1 / case.fit.statistics.dispersion] if is_gamma else case.get_auxiliary(case.fit)
    draws = case.sample_response(case.eta[0] + errors, auxiliary)
    for bound, probability in ((actual.lower, 0.1), (actual.upper, 0.9)):
        assert (draws < bound).mean() - 0.015 < probability < (draws <= bound).mean() + 0.015


def check_residuals(case):
    y = case.data.y.to_numpy()
    residuals = y - case.compute_mean(case.eta)
    np.testing.assert_allclose(case.fit.residuals(), residuals, atol=1e-8 * y.std())
    pearson = residuals / np.sqrt(case.compute_variance(case.eta))
    np.testing.assert_allclose(case.fit.residuals("pearson"), pearson, rtol=1e-6)

    # Bisect for the eta of the saturated model.
    auxiliary = [1.0] if case.family.has_dispersion else case.auxiliary
    saturated_eta = case.eta
    for step in 30 * case.eta_scale / 2.0 ** np.arange(1, 40):
        scores = case.compute_eta_scores(y, saturated_eta, *auxiliary)
        saturated_eta = saturated_eta + step * np.sign(scores)
    fitted, saturated = (
        case.compute_log_density(y, eta, *auxiliary) for eta in (case.eta, saturated_eta)
    )
    deviance = np.sign(saturated_eta - case.eta) * np.sqrt(2 * (saturated - fitted))
    np.testing.assert_allclose(case.fit.residuals("deviance"), deviance, rtol=1e-6, atol=1e-6)


def check_score(case):
    held_out = case.large_data.tail(300)
    y, eta = held_out.y, create_design(held_out) @ case.fit.coef.to_numpy()
    mean = case.compute_mean(eta)
    expected = {"log_loss": -case.compute_log_density(y, eta, *case.get_auxiliary(case.fit)).mean()}
    if case.family.is_binary:
        expected |= {"auc": roc_auc_score(y, mean), "brier": brier_score_loss(y, mean)}
    else:
        squared_error = ((y - mean) ** 2).mean()
        expected |= {"rmse": squared_error**0.5, "r_squared": 1 - squared_error / y.var(ddof=0)}
    assert case.fit.score(held_out).to_dict() == pytest.approx(expected)


def check_classify(case):
    actual = case.fit.classify(case.data, false_positive_cost=3, false_negative_cost=2)
    expected = case.compute_mean(case.eta) > 0.6
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(actual, expected)


def check_closed_form(case):
    actual = case.fit.compare_closed_form()
    expected = np.linalg.lstsq(create_design(case.data), case.data.y)[0]
    np.testing.assert_allclose(actual.closed_form, expected, rtol=1e-9)
    np.testing.assert_allclose(actual.svi, expected, rtol=1e-9)


def check_numpyro_model(case):
    values = dict(zip(case.auxiliary_names, case.auxiliary), coef=case.fit.coef.to_numpy())
    with jax.enable_x64(True):
        site = compute_model_log_density(case.fit.model, (), {}, values)[1]["y"]
        actual = site["fn"].log_prob(site["value"])
    expected = case.compute_log_density(case.data.y, case.eta, *case.auxiliary)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def check_sample(case):
    """Check the draws' marginal distributions against the posterior on a grid."""
    y = case.data.y.to_numpy()[:60]
    fit = case.fit_glm("y ~ 1", {"y": y})
    draws, point = fit.sample(2500, log_likelihood=True, predictive=True), get_parameter_vector(fit)
    eta_grid = point[0] + np.linspace(-7, 7, 141) * fit.stderr.item()
    log_auxiliary_grid = point[1] + np.linspace(-3, 7, 201) if len(point) > 1 else np.zeros(1)
    eta, auxiliary = np.broadcast_arrays(eta_grid[:, None], np.exp(log_auxiliary_grid))
    parameters = [eta[..., None], auxiliary[..., None]][: len(point)]
    log_posterior = case.compute_log_density(y, *parameters).sum(-1)
    if case.name == "negative_binomial":
        log_posterior += stats.invgamma.logpdf(auxiliary, 0.4, scale=0.3) + np.log(auxiliary)
    probabilities = special.softmax(log_posterior)
    for name, grid in zip(fit.mode, (eta, np.log(auxiliary))):
        actual = draws.posterior[name].to_numpy()
        actual = actual if name == "coef" else np.log(actual)
        for threshold in np.unique(grid)[::4] + np.diff(np.unique(grid))[0] / 2:
            expected = probabilities[grid < threshold].sum()
            assert (actual < threshold).mean() == pytest.approx(expected, abs=0.03)
    first_draw = [draws.posterior[name].to_numpy().ravel()[0] for name in fit.mode]
    expected = case.compute_log_density(y, *first_draw)
    np.testing.assert_allclose(draws.log_likelihood["y"][0, 0], expected)
    predictive_mean = float(draws.posterior_predictive["y"].mean())
    assert predictive_mean == pytest.approx(y.mean(), abs=0.1 * y.std())


def check_save_and_load(case):
    is_builtin = case.family.is_builtin
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory) / "fit.json"
        with nullcontext() if is_builtin else pytest.warns(UserWarning, match=case.name):
            case.fit.save(path)
        loaded = pg.load(path, None if is_builtin else {case.name: case.argument})
    assert str(loaded) == str(case.fit)
    expected = case.fit.predict(case.data, "mean")
    pd.testing.assert_frame_equal(loaded.predict(case.data, "mean"), expected, rtol=1e-10)


def check_user_optimizer(case):
    assert_same_fit(case.fit_glm("y ~ b + g", optimizer=optax.sgd(0.5)), case.fit)


FEATURES = {
    name.removeprefix("check_"): function
    for name, function in globals().copy().items()
    if name.startswith("check_")
}


@pytest.mark.parametrize(
    ("family", "feature"), [(family, name) for family in FAMILY_ARGUMENTS for name in FEATURES]
)
def test_feature_matches_reference_or_raises_if_unsupported(family, feature):
    case = get_case(family)
    message, unsupported_families = UNSUPPORTED.get(feature, ("", ()))
    is_supported = family not in unsupported_families
    with nullcontext() if is_supported else pytest.raises(pg.Error, match=message):
        FEATURES[feature](case)
