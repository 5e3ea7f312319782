"""Offsets and exposures in the scikit-learn estimators, directly and through metadata routing."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import statsmodels.api as sm
from helpers import add_intercept, assert_matches, simulate_frame
from sklearn.metrics import accuracy_score, mean_poisson_deviance, r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pplglm as pg
from pplglm.sklearn import GLMRegressor, LinearRegressor, LogisticClassifier

DATA = simulate_frame()
X, OFFSET, EXPOSURE = DATA[["a", "b", "c"]], DATA.o, DATA.w
COUNTS = pd.Series(np.random.default_rng(0).poisson(EXPOSURE * np.exp(OFFSET + DATA.b / 5)))
FOLDS = KFold(3)

parametrize_estimators = pytest.mark.parametrize(
    ("estimator", "y", "family"),
    [
        (LinearRegressor(), DATA.y, sm.families.Gaussian()),
        (GLMRegressor("poisson"), COUNTS, sm.families.Poisson()),
        (LogisticClassifier(), DATA.label, sm.families.Binomial()),
    ],
    ids=["linear", "poisson", "logistic"],
)


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def fit_statsmodels(y, family, rows=slice(None), **vectors):
    keywords = {name: np.asarray(values)[rows] for name, values in vectors.items()}
    return sm.GLM(y.to_numpy()[rows], add_intercept(X)[rows], family, **keywords).fit(tol=1e-12)


def compute_fold_scores(y, family, metric, **vectors):
    scores = []
    for train, test in FOLDS.split(X):
        keywords = {name: values.to_numpy()[test] for name, values in vectors.items()}
        reference = fit_statsmodels(y, family, train, **vectors)
        scores.append(metric(y[test], reference.predict(add_intercept(X)[test], **keywords)))
    return np.array(scores)


def score_means(y, means, sample_weight=None):
    if y.isin([0, 1]).all():
        return accuracy_score(y, means > 0.5, sample_weight=sample_weight)
    return r2_score(y, means, sample_weight=sample_weight)


def predict_means(estimator, X, **keywords):
    if hasattr(estimator, "predict_proba"):
        return estimator.predict_proba(X, **keywords)[:, 1]
    return estimator.predict(X, **keywords)


@parametrize_estimators
def test_weighted_offset_fit_matches_statsmodels(estimator, y, family):
    reference = fit_statsmodels(y, family, offset=OFFSET, var_weights=DATA.n)
    estimator = sklearn.clone(estimator).fit(X, y, DATA.n, offset=OFFSET)
    assert_matches(estimator.fit_, reference.params, reference.bse)
    expected = reference.predict(add_intercept(X), offset=-OFFSET.to_numpy())
    np.testing.assert_allclose(predict_means(estimator, X, offset=-OFFSET), expected, atol=1e-5)
    score = estimator.score(X, y, DATA.w, offset=-OFFSET)
    assert score == pytest.approx(score_means(y, expected, DATA.w), abs=1e-6)


def test_every_classifier_method_adds_offset():
    reference = fit_statsmodels(DATA.label, sm.families.Binomial(), offset=OFFSET)
    estimator = LogisticClassifier().fit(X, DATA.label, offset=OFFSET)
    eta = add_intercept(X) @ reference.params + OFFSET
    np.testing.assert_allclose(estimator.decision_function(X, offset=OFFSET), eta, atol=1e-6)
    np.testing.assert_array_equal(estimator.predict(X, offset=OFFSET), eta > 0)
    log_probabilities = estimator.predict_log_proba(X, offset=OFFSET)
    np.testing.assert_allclose(log_probabilities[:, 1], np.log(reference.mu), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "y", "reference_family"),
    [
        ("poisson", COUNTS, sm.families.Poisson()),
        (lambda eta: dist.Poisson(jnp.exp(eta)), COUNTS, sm.families.Poisson()),
        ("gamma", COUNTS + 0.5, sm.families.Gamma(sm.families.links.Log())),
    ],
    ids=["poisson", "user", "gamma"],
)
def test_exposure_with_offset_matches_statsmodels(family, y, reference_family):
    vectors = {"offset": OFFSET, "exposure": EXPOSURE}
    reference = fit_statsmodels(y, reference_family, **vectors)
    estimator = GLMRegressor(family).fit(X, y, **vectors)
    assert_matches(estimator.fit_, reference.params, reference.bse)
    np.testing.assert_allclose(estimator.predict(X, **vectors), reference.mu, rtol=1e-6)


def test_sparse_matrix_and_list_exposure_match_statsmodels():
    matrix, exposure = scipy.sparse.csr_array(X.to_numpy()), EXPOSURE.tolist()
    estimator = GLMRegressor("poisson").fit(matrix, COUNTS, exposure=exposure)
    expected = fit_statsmodels(COUNTS, sm.families.Poisson(), exposure=EXPOSURE).mu
    np.testing.assert_allclose(estimator.predict(matrix, exposure=exposure), expected, rtol=1e-6)
    np.testing.assert_allclose(estimator.predict(matrix, exposure=1), expected / EXPOSURE, 1e-6)


@pytest.mark.parametrize("family", ["linear", "logistic", "student_t"])
def test_exposure_without_log_link_raises(family):
    with pytest.raises(pg.DataError, match=f"log link, which the {family} family"):
        GLMRegressor(family).fit(X, DATA.label, exposure=EXPOSURE)


@parametrize_estimators
def test_every_prediction_method_requires_fitted_offset(estimator, y, family):
    estimator = sklearn.clone(estimator).fit(X, y, offset=OFFSET)
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function", "score"):
        if method := getattr(estimator, name, None):
            arguments = (X, y) if name == "score" else (X,)
            with pytest.raises(pg.DataError, match=r"fitted with offset=.*offset=0"):
                method(*arguments)
            np.testing.assert_allclose(
                method(*arguments, offset=0), method(*arguments, offset=0 * y)
            )


def test_offset_does_not_replace_fitted_exposure():
    estimator = GLMRegressor("poisson").fit(X, COUNTS, exposure=EXPOSURE)
    with pytest.raises(pg.DataError, match="fitted without offset="):
        estimator.predict(X, offset=np.log(EXPOSURE))
    with pytest.raises(pg.DataError, match=r"fitted with exposure=.*exposure=1"):
        estimator.predict(X)


def test_refit_without_exposure_rejects_exposure():
    estimator = GLMRegressor("poisson").fit(X, COUNTS, exposure=EXPOSURE)
    rates = estimator.fit(X, COUNTS).predict(X)
    with pytest.raises(pg.DataError, match=r"fitted without exposure=.*exposure=1"):
        estimator.predict(X, exposure=EXPOSURE)
    counts = estimator.fit(X, COUNTS, exposure=1).predict(X, exposure=EXPOSURE)
    np.testing.assert_allclose(counts, rates * EXPOSURE, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("offset", OFFSET.to_numpy()[:1], "has 1 values, but the data has 200 rows"),
        ("offset", X, "one column"),
        ("offset", OFFSET.mask(DATA.index == 3), "must be finite.*nan, at position 3"),
        ("offset", np.ma.masked_greater(OFFSET, 0), "must be finite"),
        ("offset", OFFSET[::-1], "index of 'offset' differs"),
        ("offset", "o", "not a column name"),
        ("offset", DATA.g, "must be numeric"),
        ("exposure", np.inf, "must be finite"),
        ("exposure", DATA.n.astype("Int64").mask(DATA.index == 3), "must be finite"),
        ("exposure", EXPOSURE.mask(DATA.index == 5, 0), "must be positive.*0, at position 5"),
        ("exposure", -1, "must be positive"),
        ("exposure", pd.to_timedelta(DATA.n, "D"), "must be numeric"),
        ("exposure", EXPOSURE[::-1], "index of 'exposure' differs"),
    ],
)
def test_invalid_values_raise_in_fit_and_predict(name, values, message):
    estimator = GLMRegressor("poisson").fit(X, COUNTS, **{name: 1})
    with pytest.raises(pg.DataError, match=message):
        estimator.predict(X, **{name: values})
    with pytest.raises(pg.DataError, match=message):
        estimator.fit(X, COUNTS, **{name: values})


def test_offset_index_is_compared_with_response_if_matrix_has_none():
    estimator = LinearRegressor().fit(X.to_numpy(), DATA.y, offset=OFFSET)
    for method in (estimator.fit, estimator.score):
        with pytest.raises(pg.DataError, match="index of 'offset' differs"):
            method(X.to_numpy(), DATA.y, offset=OFFSET[::-1])


@parametrize_estimators
def test_routed_offset_in_cross_validated_pipeline_matches_statsmodels(
    estimator, y, family, metadata_routing
):
    estimator = sklearn.clone(estimator).set_fit_request(offset=True)
    pipeline = make_pipeline(StandardScaler(), estimator.set_score_request(offset=True))
    scores = cross_val_score(pipeline, X, y, cv=FOLDS, params={"offset": OFFSET})
    expected = compute_fold_scores(y, family, score_means, offset=OFFSET)
    np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_pipeline_routes_offset_to_every_classifier_method(metadata_routing):
    names = "predict", "predict_proba", "predict_log_proba", "decision_function"
    estimator = LogisticClassifier().set_fit_request(offset=True)
    for name in names:
        getattr(estimator, f"set_{name}_request")(offset=True)
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, DATA.label, offset=OFFSET)
    direct = LogisticClassifier().fit(X, DATA.label, offset=OFFSET)
    for name in names:
        actual, expected = (getattr(model, name)(X, offset=OFFSET) for model in (pipeline, direct))
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_routed_exposure_in_grid_search_matches_statsmodels(metadata_routing):
    estimator = GLMRegressor("poisson").set_fit_request(exposure=True)
    grid = {"prior": [pg.Ridge(100), None]}
    search = GridSearchCV(estimator.set_score_request(exposure=True), grid, cv=FOLDS)
    search.fit(X, COUNTS, exposure=EXPOSURE)
    family = sm.families.Poisson()
    expected = compute_fold_scores(COUNTS, family, r2_score, exposure=EXPOSURE)
    assert search.best_score_ == pytest.approx(expected.mean(), abs=1e-6)
    with pytest.raises(pg.DataError, match="best_estimator_"):
        search.predict(X)
    means = search.best_estimator_.predict(X, exposure=EXPOSURE)
    np.testing.assert_allclose(means, fit_statsmodels(COUNTS, family, exposure=EXPOSURE).mu, 1e-6)


@pytest.mark.parametrize(("is_routed", "scoring"), [(False, None), (True, "r2")])
def test_scorer_that_omits_offset_raises(is_routed, scoring):
    estimator = LinearRegressor()
    with sklearn.config_context(enable_metadata_routing=is_routed):
        if is_routed:
            estimator.set_fit_request(offset=True).set_score_request(offset=True)
        keywords = {"scoring": scoring, "params": {"offset": OFFSET}, "error_score": "raise"}
        with pytest.raises(pg.DataError, match=r"set_score_request\(offset=True\).*scoring=None"):
            cross_val_score(estimator, X, DATA.y, **keywords)


def test_overridden_score_receives_routed_exposure(metadata_routing):
    class DevianceRegressor(GLMRegressor):
        def score(self, X, y, exposure=None):
            return -mean_poisson_deviance(y, self.predict(X, exposure=exposure))

    estimator = DevianceRegressor("poisson").set_fit_request(exposure=True)
    estimator.set_score_request(exposure=True)
    scores = cross_val_score(estimator, X, COUNTS, cv=FOLDS, params={"exposure": EXPOSURE})
    family = sm.families.Poisson()
    expected = compute_fold_scores(COUNTS, family, mean_poisson_deviance, exposure=EXPOSURE)
    np.testing.assert_allclose(-scores, expected, rtol=1e-6)


def test_pickle_omits_exposures_and_still_requires_them():
    tall_X, y, exposure = (pd.concat([values] * 100) for values in (X, COUNTS, EXPOSURE))
    estimator = GLMRegressor("poisson").fit(tall_X, y, exposure=exposure)
    pickled = pickle.dumps(estimator)
    assert len(pickled) < 20_000
    unpickled, expected = pickle.loads(pickled), estimator.predict(X, exposure=EXPOSURE)
    np.testing.assert_allclose(unpickled.predict(X, exposure=EXPOSURE), expected)
    with pytest.raises(pg.DataError, match="fitted with exposure="):
        unpickled.predict(X)
