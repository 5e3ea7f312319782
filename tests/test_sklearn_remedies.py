"""Errors from the scikit-learn estimators name remedies that apply to estimators."""

from functools import partial

import pytest
from input_remedy_helpers import DATA, X, Y, assert_remedies_recover_slope

import pplglm as pg
from pplglm.sklearn import GLMRegressor, LinearRegressor, LogisticClassifier


@pytest.mark.parametrize(
    ("estimator", "response"),
    [(LinearRegressor, Y), (GLMRegressor, Y), (LogisticClassifier, DATA.label)],
    ids=["linear", "glm", "logistic"],
)
def test_estimator_error_remedies_recover_slope(estimator, response):
    fit = estimator().fit
    reordered = response[::-1]
    collinear_X = X.assign(copy=X.z)
    assert_remedies_recover_slope(
        "Align them with .loc[data.index]",
        partial(fit, X, reordered),
        [partial(fit, X, reordered.loc[X.index]), partial(fit, X[::-1], reordered.to_numpy())],
    )
    assert_remedies_recover_slope(
        "prior=pg.Ridge(0.01)",
        partial(fit, collinear_X, response),
        [partial(estimator(prior=pg.Ridge(0.01)).fit, collinear_X, response)],
    )


def test_estimator_error_names_fit_intercept_keyword():
    table = X.assign(Intercept=1.0)
    corrected_call = partial(LinearRegressor(fit_intercept=False).fit, table, Y)
    assert_remedies_recover_slope(
        "fit_intercept=False", partial(LinearRegressor().fit, table, Y), [corrected_call]
    )


def test_misaligned_response_index_raises_data_error(data):
    shuffled = data.sample(frac=1, random_state=0)
    with pytest.raises(pg.DataError, match="index"):
        LinearRegressor().fit(data[["a"]], shuffled.y)
