"""Fits with the peer libraries. Each returns the intercept and then the slopes."""

from functools import partial

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

_TOLERANCES = 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10


def fit_coefficients(estimator, *data, **keywords):
    estimator.fit(*data, **keywords)
    return np.append(estimator.intercept_, estimator.coef_)


def create_array_calls(family, X, y, lam=0.0, weights=None):
    """Return fit functions keyed by solver and then by tolerance, loosest first."""
    n, d = X.shape
    weight_sum = n if weights is None else weights.sum()

    def create_calls(tolerances, create_estimator):
        return {
            f"{tol:g}": partial(
                fit_coefficients, create_estimator(tol=tol), X, y, sample_weight=weights
            )
            for tol in tolerances
        }

    calls, is_dense = {}, isinstance(X, np.ndarray)
    if family == "linear":
        ridge = partial(Ridge, weight_sum * lam)
        if is_dense:
            create_estimator = partial(ridge, solver="cholesky")
            calls["Ridge cholesky"] = {"": create_calls([0], create_estimator)["0"]}
        for solver in ("lsqr", "sparse_cg"):
            calls[f"Ridge {solver}"] = create_calls(_TOLERANCES, partial(ridge, solver=solver))
        if not lam:
            calls["LinearRegression"] = {"": create_calls([1e-6], LinearRegression)["1e-06"]}
    else:
        logistic = partial(LogisticRegression, C=1 / (2 * weight_sum * lam) if lam else np.inf)
        for solver in ("newton-cholesky", "lbfgs", "newton-cg")[d > n or not is_dense :]:
            create_estimator = partial(logistic, solver=solver, max_iter=1000)
            calls[solver] = create_calls(_TOLERANCES, create_estimator)
    if d < n and is_dense:
        calls["glum"] = create_calls(_TOLERANCES, partial(_create_glum, family, lam))
    if not lam and weights is None:
        A = sm.add_constant(X)  # not timed, which favours statsmodels
        model = sm.OLS if family == "linear" else sm.Logit
        calls["statsmodels"] = {"": lambda: _get_params_after_stderr(model(y, A).fit(disp=0))}
    return calls


def create_formula_calls(family, formula, data, terms):
    def fit_statsmodels():
        model = smf.ols if family == "linear" else smf.logit
        return _get_params_after_stderr(model(formula, data).fit(disp=0))[list(terms)].to_numpy()

    glum = partial(_create_glum, family, 0, formula=formula, drop_first=True)
    return {
        "glum": {f"{tol:g}": partial(fit_coefficients, glum(tol=tol), data) for tol in _TOLERANCES},
        "statsmodels": {"": fit_statsmodels},
    }


def create_hc1_calls(family, X, y):
    def fit_glum():
        estimator = _create_glum(family, 0, 1e-5)
        coef = fit_coefficients(estimator, X, y)
        estimator.std_errors(X, y, robust=True)
        return coef

    A, model = sm.add_constant(X), sm.OLS if family == "linear" else sm.Logit
    return {
        "glum": {"1e-05": fit_glum},
        "statsmodels": {
            "": lambda: _get_params_after_stderr(model(y, A).fit(cov_type="HC1", disp=0))
        },
    }


def _create_glum(family, lam, tol, **keywords):
    name, factor = ("normal", 1) if family == "linear" else ("binomial", 2)
    return GeneralizedLinearRegressor(
        family=name, alpha=factor * lam, l1_ratio=0, gradient_tol=tol, **keywords
    )


def _get_params_after_stderr(fit):
    _ = fit.bse  # statsmodels computes it lazily, and it belongs in the timing
    return fit.params
