"""The scikit-learn estimators: API conformance, model selection and class labels."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pplglm as pg
from pplglm.sklearn import GLMRegressor, LinearRegressor, LogisticClassifier

WIDE_DATA_CHECKS = [
    f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")
]
SEPARATED_DATA_CHECKS = [
    "check_classifiers_classes",
    "check_dict_unchanged",
    "check_dont_overwrite_parameters",
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_estimators_pickle",
    "check_f_contiguous_array_estimator",
    "check_fit2d_1feature",
    "check_fit2d_predict1d",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_pipeline_consistency",
    "check_positive_only_tag_during_fit",
    "check_readonly_memmap_input",
    "check_sample_weights_not_overwritten",
    "check_sample_weights_shape",
]


def get_expected_failures(estimator):
    """Return the checks whose data has no MLE. With a prior, every check passes."""
    if estimator.prior is not None:
        return {}
    failures = dict.fromkeys(WIDE_DATA_CHECKS, "more columns than rows: CollinearityError")
    if isinstance(estimator, LogisticClassifier):
        failures |= dict.fromkeys(SEPARATED_DATA_CHECKS, "separated classes: SeparationError")
    return failures


@parametrize_with_checks(
    [
        estimator_class(prior)
        for estimator_class in (LinearRegressor, LogisticClassifier)
        for prior in (pg.Ridge(1e-3), None)
    ]
    + [GLMRegressor(prior=pg.Ridge(1e-3))],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_parallel_cross_validation_matches_sklearn():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    scores = cross_val_score(LinearRegressor(), X, y, n_jobs=2)
    np.testing.assert_allclose(scores, cross_val_score(LinearRegression(), X, y))
    assert list(LinearRegressor().fit(X, y).fit_.coef.index) == ["Intercept", *X]


def test_grid_search_in_pipeline_matches_sklearn():
    X, y = load_breast_cancer(return_X_y=True)
    grid = {"logisticclassifier__prior": [pg.Ridge(1e-3), pg.Ridge(10)]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticClassifier()), grid, n_jobs=2
    ).fit(X, y)
    reference = LogisticRegression(alpha=2e-3 * len(y), solver="newton-cholesky", tol=1e-12)
    expected = make_pipeline(StandardScaler(), reference).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(search.predict_proba(X), expected, atol=1e-8)


def test_glm_regressor_fits_poisson_and_gamma_families():
    X, y = load_diabetes(return_X_y=True)
    alpha = pg.convert_penalty("poisson", len(y), lam=0.05).sklearn
    reference = PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-12).fit(X, y)
    estimator = GLMRegressor("poisson", pg.Ridge(0.05)).fit(X, y)
    np.testing.assert_allclose(estimator.predict(X), reference.predict(X), rtol=1e-8)
    assert cross_val_score(GLMRegressor("gamma"), X, y).mean() > 0.4


def test_multiclass_target_works_directly_and_in_one_vs_rest():
    X, y = load_wine(return_X_y=True)
    assert LogisticClassifier(pg.Ridge(0.01)).fit(X, y).score(X, y) > 0.95
    assert OneVsRestClassifier(LogisticClassifier(pg.Ridge(0.01))).fit(X, y).score(X, y) > 0.95


def test_positive_class_is_second_entry_of_classes():
    X, y = load_breast_cancer(return_X_y=True)
    labels = np.array(["Yes", "no"])[y]
    assert LogisticClassifier().fit(X[:, :2], labels).score(X[:, :2], labels) > 0.85


@pytest.mark.parametrize(
    ("family", "expected"),
    [("poisson", True), ("gamma", True), ("linear", False), ("logistic", False)],
)
def test_positive_only_tag_follows_the_support(family, expected):
    tags = GLMRegressor(family=family).__sklearn_tags__()
    assert tags.target_tags.positive_only is expected
