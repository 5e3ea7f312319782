"""Each script in models/ runs once, and each of its fits matches an independent reference.

A reference function takes a script's variables, and returns the expected value and the standard
error of each row of the script's ``comparison`` table.
"""

import runpy
from functools import partial

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import ROOT, add_intercept, solve_logistic_newton
from scipy import optimize, special, stats
from sklearn.linear_model import Lasso, Ridge
from statsmodels.tools.numdiff import approx_fprime, approx_hess

MAX_ERROR = 1e-5
"""In standard errors."""

MAX_SUBGRADIENT_ERROR = 1e-3
"""For gradient descent on the lasso's kink, in standard errors of least squares."""


def minimize_loss(compute_loss, start):
    """Return the minimum of a negative log density, and the standard errors from its Hessian."""
    point = optimize.minimize(compute_loss, start, method="Nelder-Mead").x
    for _ in range(5):  # Newton steps
        covariance = np.linalg.inv(approx_hess(point, compute_loss))
        point = point - covariance @ approx_fprime(point, compute_loss, centered=True)
    return point, np.sqrt(np.diag(covariance))


def solve_linear(X, y, **variables):
    result = sm.OLS(y, X).fit()
    sigma = np.sqrt(result.ssr / len(y))
    return np.append(result.params, sigma), np.append(result.bse, sigma / np.sqrt(2 * len(y)))


def solve_ridge(X, y, SIGMA, TAU, **variables):
    result = Ridge(alpha=(SIGMA / TAU) ** 2).fit(X, y)
    design = add_intercept(X)
    hessian = design.T @ design / SIGMA**2 + np.diag([0] + [TAU**-2] * X.shape[1])
    return np.append(result.intercept_, result.coef_), np.sqrt(np.diag(np.linalg.inv(hessian)))


def solve_lasso(X, y, SIGMA, SCALE, **variables):
    result = Lasso(alpha=SIGMA**2 / (len(y) * SCALE), tol=1e-12).fit(X, y)
    return np.append(result.intercept_, result.coef_), sm.OLS(y, add_intercept(X)).fit().bse


def solve_discrete(model_class, X, y, **variables):
    result = model_class(y, X).fit(method="newton", tol=1e-12, disp=0)
    return result.params, result.bse


def solve_negative_binomial(X, y, **variables):
    params, stderr = solve_discrete(sm.NegativeBinomialP, X, y)
    alpha = params[-1]  # the inverse of the concentration
    return np.append(params[:-1], 1 / alpha), np.append(stderr[:-1], stderr[-1] / alpha**2)


def solve_logistic_ridge(X, y, TAU, **variables):
    coef, covariance = solve_logistic_newton(add_intercept(X), y, [0] + [TAU**-2] * X.shape[1])
    return coef, np.sqrt(np.diag(covariance))


def solve_beta(X, y, **variables):
    def compute_loss(point):
        mean, phi = special.expit(X @ point[:-1]), point[-1]
        log_likelihood = stats.beta.logpdf(y, mean * phi, (1 - mean) * phi).sum()
        return -log_likelihood - stats.halfnorm.logpdf(phi, scale=100)

    return minimize_loss(compute_loss, [*sm.OLS(special.logit(y), X).fit().params, 20])


def solve_student_t(X, y, **variables):
    def compute_loss(point):
        log_prior = stats.norm.logpdf(point, 0, [100, 10, 10, 10, 10]).sum()
        return -log_prior - stats.t.logpdf(y, 4, add_intercept(X) @ point[:-1], point[-1]).sum()

    return minimize_loss(compute_loss, [*sm.OLS(y, add_intercept(X)).fit().params, 3])


def solve_groups(X, y, **variables):
    """In a balanced panel, the firms' means are independent of the deviations from them."""
    firm_count, year_count = y.shape

    def compute_loss(point):
        residuals, (sigma, firm_sd) = y - X @ point[:-2], point[-2:]
        means = residuals.mean(axis=1, keepdims=True)
        within = np.sum((residuals - means) ** 2) / (2 * sigma**2)
        between = -stats.norm.logpdf(means, 0, np.hypot(firm_sd, sigma / year_count**0.5)).sum()
        return within + firm_count * (year_count - 1) * np.log(sigma) + between

    return minimize_loss(compute_loss, [*sm.OLS(y.ravel(), np.vstack(X)).fit().params, 0.5, 0.5])


def solve_ordinal(X, y, **variables):
    def compute_loss(point):
        cutpoints = np.r_[-np.inf, point[3:], np.inf]
        lower, upper = (special.expit(cutpoints[k] - X @ point[:3]) for k in (y, y + 1))
        return -np.log((upper - lower).clip(1e-300)).sum()

    return minimize_loss(
        compute_loss, [0, 0, 0, *special.logit(np.bincount(y).cumsum()[:-1] / len(y))]
    )


def solve_unequal_variances(X, y, **variables):
    def compute_loss(point):
        return -stats.norm.logpdf(y, X @ point[:2], np.exp(X @ point[2:])).sum()

    return minimize_loss(compute_loss, [0, 1, -1, 0.5])


REFERENCES = {
    "beta": solve_beta,
    "groups": solve_groups,
    "lasso_map": solve_lasso,
    "linear_mle": solve_linear,
    "logistic_map": solve_logistic_ridge,
    "logistic_mle": partial(solve_discrete, sm.Logit),
    "negative_binomial": solve_negative_binomial,
    "ordinal": solve_ordinal,
    "poisson": partial(solve_discrete, sm.Poisson),
    "ridge_map": solve_ridge,
    "student_t": solve_student_t,
    "unequal_variances": solve_unequal_variances,
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_script_fits_match_reference(path, capsys):
    jax_settings = jax.config.values
    variables = runpy.run_path(str(path))
    assert jax.config.values == jax_settings
    output = capsys.readouterr().out
    assert "Converged in" in output
    assert "NumPyro SVI" in output

    expected, stderr = REFERENCES[path.stem](**variables)
    comparison = variables["comparison"]
    assert comparison[["NumPyro SVI", "pplglm"]].notna().all(axis=None)
    errors = comparison.sub(expected, axis=0).div(stderr, axis=0).abs().max()
    if path.stem == "lasso_map":
        assert errors.pop("NumPyro SVI") < MAX_SUBGRADIENT_ERROR
        is_zero = expected == 0
        assert is_zero.any()
        np.testing.assert_array_equal(comparison["pplglm"] == 0, is_zero)
    assert (errors < MAX_ERROR).all(), errors
