"""Multinomial and ordinal responses."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from predictor_cases import CASES, FORMULA, ROW_COUNT
from scipy import stats
from sklearn.linear_model import LogisticRegression

import pplglm as pg
from pplglm.sklearn import LogisticClassifier

NOMINAL, ORDINAL = CASES["multinomial"], CASES["ordinal"]


@settings(max_examples=6)
@given(st.permutations(["bus", "car", "rail"]), st.sampled_from([pg.Ridge(0.05), pg.Lasso(0.02)]))
def test_penalised_probabilities_do_not_depend_on_class_order(classes, prior):
    reordered = NOMINAL.data.assign(y=pd.Categorical(NOMINAL.data.y, classes))
    actual = NOMINAL.fit_glm(FORMULA, reordered, prior=prior).fitted
    assert list(actual) == classes
    np.testing.assert_allclose(actual[sorted(classes)], NOMINAL.fit_glm(prior=prior).fitted, 1e-5)


def test_classifier_with_three_classes_matches_sklearn():
    X, y = NOMINAL.data[["a", "b"]], NOMINAL.data.y
    actual = LogisticClassifier(prior=pg.Ridge(0.05)).fit(X, y)
    expected = LogisticRegression(C=1 / (0.1 * ROW_COUNT), solver="newton-cg", tol=1e-10).fit(X, y)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))
    np.testing.assert_array_equal(actual.fit_.classify(X), expected.predict(X))


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_two_classes_match_logistic_fit(family):
    data = ORDINAL.data.assign(y=1 * (ORDINAL.data.y > 1))
    actual, expected = pg.glm(FORMULA, data, family=family), pg.logistic(FORMULA, data)
    np.testing.assert_allclose(actual.stderr[-2:], expected.stderr[-2:], rtol=1e-6)
    np.testing.assert_allclose(actual.fitted[1], expected.fitted, rtol=1e-6)


def test_ordinal_fit_with_no_slopes_gives_the_class_frequencies(tmp_path):
    fit = ORDINAL.fit_glm("y ~ 1")
    fit.save(tmp_path / "fit.json")
    frequencies = ORDINAL.data.y.value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(pg.load(tmp_path / "fit.json").predict({"a": [0]}), [frequencies])
    assert "No coefficients" in str(fit)
    assert pg.anova(fit, ORDINAL.fit).df == 2


def test_ordinal_slopes_do_not_depend_on_a_large_mean():
    shifted = ORDINAL.fit_glm(FORMULA, ORDINAL.data.assign(a=ORDINAL.data.a + 5000))
    np.testing.assert_allclose(shifted.summary(), ORDINAL.fit.summary(), rtol=1e-4)


def test_ordered_labels_give_the_fit_of_their_codes():
    labels = pd.Categorical.from_codes(ORDINAL.data.y, ["z", "b", "x", "a"], ordered=True)
    fit = ORDINAL.fit_glm(FORMULA, ORDINAL.data.assign(y=labels))
    assert list(fit.fitted) == ["z", "b", "x", "a"]
    np.testing.assert_allclose(fit.fitted, ORDINAL.fit.fitted, rtol=1e-8)


def test_proportional_odds_test_holds_its_level_and_names_the_violating_term():
    data, rng = ORDINAL.data, np.random.default_rng(0)

    def run_test(gap_slope):
        cutpoints = np.outer(np.exp(gap_slope * data.b), [0, 1, 2]) - 1
        codes = (rng.logistic(data.a - 2)[:, None] > cutpoints).sum(axis=1)
        return ORDINAL.fit_glm(FORMULA, data.assign(y=codes)).test_proportional_odds()

    null_p = [run_test(0).p["all terms"] for _ in range(60)]
    assert stats.kstest(null_p, "uniform").pvalue > 0.01
    table = run_test(0.4)
    assert table.df.to_dict() == {"a": 2, "b": 2, "all terms": 4}
    assert table.p["b"] < 1e-6 and table.p["a"] > 0.01


def test_class_weights_of_three_classes_match_sample_weights():
    X, y = NOMINAL.data[["a", "b"]], NOMINAL.data.y
    actual = LogisticClassifier(class_weight={"rail": 5}).fit(X, y)
    expected = LogisticClassifier().fit(X, y, sample_weight=np.where(y == "rail", 5, 1))
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-6)


def test_ordinal_lasso_and_vif_do_not_depend_on_a_large_mean():
    shifted = ORDINAL.data.assign(a=ORDINAL.data.a + 2000, o=ORDINAL.data.o + 50)
    actual, expected = (
        pg.lasso_path("y ~ a + b + o", data, family="ordinal", lams=[0.3, 0.1, 0.01, 1e-4]).coef
        for data in (shifted, ORDINAL.data)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(ORDINAL.fit_glm(FORMULA, shifted).vif(), 1, atol=0.05)


def test_excluded_term_under_a_weak_ridge_has_the_mles_errors():
    fit = NOMINAL.fit_glm(prior=pg.Ridge(1e-7, exclude=["a"]))
    terms = ["car~a", "rail~a"]
    np.testing.assert_allclose(fit.stderr[terms], NOMINAL.fit.stderr[terms], rtol=1e-4)


@pytest.mark.parametrize("name", ["multinomial", "ordinal", "sigma_formula"])
def test_dropping_gives_nan_for_the_term_that_a_factor_absorbs(name):
    data = CASES[name].data.assign(g=lambda data: data.firm % 3, x=lambda data: data.g**2)
    coef = CASES[name].fit_glm("y ~ x + C(g)", data, collinear="drop").coef
    assert coef.isna().tolist() == coef.index.str.fullmatch("(.*~)?x").tolist()


def test_term_in_the_cutpoints_nests_the_proportional_fit():
    with pytest.raises(pg.CollinearityError, match="Remove them from the main formula"):
        ORDINAL.fit_glm(parameters={"cutpoints": "~ b"})
    result = pg.anova(ORDINAL.fit, ORDINAL.fit_glm("y ~ a", parameters={"cutpoints": "~ b"}))
    score_test = ORDINAL.fit.test_proportional_odds().loc["b"]
    assert (result.df, result.p) == pytest.approx((score_test.df, score_test.p), abs=0.03)
