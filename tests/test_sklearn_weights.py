"""Class weights and sample weights in the scikit-learn estimators."""

import pickle

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import add_intercept, assert_matches, simulate_frame
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight

import pplglm as pg
from pplglm.sklearn import LinearRegressor, LogisticClassifier

DATA = simulate_frame()
X, LABELS = DATA[["a", "b", "c"]], np.array(["no", "yes"])[DATA.label]
FREQUENCIES = DATA.n.to_numpy() - 1

parametrize_class_weights = pytest.mark.parametrize(
    "class_weight", ["balanced", {"no": 5}, {"no": 0.3, "yes": 2}], ids=str
)
parametrize_sample_weights = pytest.mark.parametrize(
    "sample_weight", [None, FREQUENCIES, DATA.w.to_numpy()], ids=["none", "integer", "fractional"]
)


@parametrize_class_weights
@parametrize_sample_weights
def test_class_weight_with_prior_matches_logistic_regression(class_weight, sample_weight):
    reference = LogisticRegression(class_weight=class_weight, solver="newton-cholesky", tol=1e-12)
    expected = reference.fit(X, LABELS, sample_weight).predict_proba(X)
    class_weights = compute_sample_weight(class_weight, LABELS)
    weights = np.ones(len(X)) if sample_weight is None else sample_weight
    weight_sum = weights.sum() if class_weight == "balanced" else class_weights @ weights
    for prior in (dist.Normal(0, 1), pg.Ridge(1 / (2 * weight_sum))):
        estimator = LogisticClassifier(prior, class_weight=class_weight)
        estimator.fit(X, LABELS, sample_weight)
        np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-6)


@parametrize_class_weights
@pytest.mark.parametrize("frequencies", [None, FREQUENCIES], ids=["none", "integer"])
def test_class_weighted_stderr_matches_sandwich_of_repeated_rows(class_weight, frequencies):
    rows = np.arange(len(X)).repeat(1 if frequencies is None else frequencies)
    matrix, y, offset = add_intercept(X)[rows], DATA.label.to_numpy()[rows], DATA.o.to_numpy()
    weights = compute_sample_weight(class_weight, LABELS[rows])
    model = sm.GLM(y, matrix, sm.families.Binomial(), offset=offset[rows], var_weights=weights)
    reference = model.fit(cov_type="HC0", tol=1e-12)
    expected_stderr = reference.bse * np.sqrt(len(rows) / (len(rows) - matrix.shape[1]))
    estimator = LogisticClassifier(class_weight=class_weight)
    estimator.fit(X, LABELS, frequencies, offset=offset)
    assert_matches(estimator.fit_, reference.params, expected_stderr)


@parametrize_sample_weights
def test_scale_of_class_weights_does_not_change_stderr(sample_weight):
    small, large = (
        LogisticClassifier(class_weight={"no": scale, "yes": 3 * scale})
        .fit(X, LABELS, sample_weight)
        .fit_
        for scale in (1, 100)
    )
    assert_matches(large, small.coef, small.stderr)


@pytest.mark.parametrize(
    "class_weight",
    ["auto", [1, 2], {0: 1, 1: 2}, {"no": 0}, {"no": -1}, {"no": np.nan}, {"no": "high"}],
    ids=str,
)
def test_invalid_class_weight_raises(class_weight):
    with pytest.raises(pg.DataError, match=r"class_weight must be .*\['no', 'yes'\]"):
        LogisticClassifier(class_weight=class_weight).fit(X, LABELS)


def test_balanced_class_with_zero_sample_weight_raises():
    with pytest.raises(pg.DataError, match="positive only where y is 'yes'"):
        LogisticClassifier(class_weight="balanced").fit(X, LABELS, DATA.label)


def test_separation_remedy_applies_under_class_weights():
    estimator, y = LogisticClassifier(class_weight="balanced"), X.b > 1
    with pytest.raises(pg.SeparationError, match="prior=") as error:
        estimator.fit(X, y)
    assert "cov=" not in str(error.value)
    assert estimator.set_params(prior=pg.Ridge(0.01)).fit(X, y).score(X, y) > 0.95


def test_pickle_keeps_robust_stderr():
    estimator = LogisticClassifier(class_weight="balanced").fit(X, LABELS, FREQUENCIES)
    unpickled = pickle.loads(pickle.dumps(estimator))
    pd.testing.assert_frame_equal(unpickled.fit_.summary(), estimator.fit_.summary())


@pytest.mark.parametrize(
    "sample_weight", [2, DATA.w.tolist(), DATA.n > 1, DATA.w.astype("float32")]
)
def test_sample_weight_types_match_linear_regression(sample_weight):
    actual, expected = (
        estimator.fit(X, DATA.y, sample_weight).predict(X)
        for estimator in (LinearRegressor(), LinearRegression(tol=1e-12))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("sample_weight", "message"),
    [(-DATA.w, "nonnegative"), (np.nan, "finite"), (0, "zero in every row"), ([1, 2], "2 values")],
)
def test_invalid_sample_weight_raises(sample_weight, message):
    with pytest.raises(pg.DataError, match=f"sample_weight.*{message}"):
        LogisticClassifier(class_weight="balanced").fit(X, LABELS, sample_weight)
