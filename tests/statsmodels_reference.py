"""Pairs of equivalent fits from pplglm and statsmodels."""

import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import pplglm as pg

REFERENCE_MODELS = {
    "linear": ("y", smf.ols),
    "logistic": ("label", lambda *arguments: smf.glm(*arguments, family=sm.families.Binomial())),
    "poisson": ("n", lambda *arguments: smf.glm(*arguments, family=sm.families.Poisson())),
}
parametrize_family = pytest.mark.parametrize("family", REFERENCE_MODELS)


def fit_with_reference(family, terms, data, clustered=False):
    """Return the pplglm and statsmodels fits of `terms`, clustered by firm if `clustered`."""
    response, create_model = REFERENCE_MODELS[family]
    formula = f"{response} ~ {terms}"
    keywords = {"cov_type": "cluster", "cov_kwds": {"groups": data.firm}} if clustered else {}
    keywords["use_t"] = family == "linear" or clustered
    if family != "linear":
        keywords["tol"] = 1e-13
    fit = pg.glm(formula, data, family=family, cluster="firm" if clustered else None)
    return fit, create_model(formula, data).fit(**keywords)
