"""The accepted containers of a response, and the choice of the event among binary labels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from helpers import assert_matches, assert_same_fit
from table_cases import PREDICTORS, TEXT_CONVERTERS

import pplglm as pg
from pplglm.sklearn import LogisticClassifier


def test_response_containers_give_same_fit(data):
    expected = pg.linear(data[PREDICTORS], data.y)
    for y in (
        data[["y"]],
        data[["y"]].to_numpy(),
        data.y.tolist(),
        pl.Series(data.y),
        pa.array(data.y),
    ):
        assert_same_fit(pg.linear(data[PREDICTORS], y), expected)
    assert list(expected.coef.index) == ["Intercept", *PREDICTORS]


@pytest.mark.parametrize(
    "labels",
    [
        (-1, 1),
        (1, 2),
        (False, True),
        ("no", "yes"),
        (2.5, 7.0),
        pd.Categorical(["well", "ill"], ["x", "well", "ill"]),
    ],
)
def test_binary_labels_match_zero_one_fit(data, labels):
    expected = pg.logistic("label ~ a + b", data)
    data["y"] = pd.Series(labels).take(data.label).set_axis(data.index)
    fit = pg.logistic("y ~ a + b", data)
    assert_same_fit(fit, expected)
    assert f"event: y = {labels[1]!r}" in str(fit)
    assert fit.classify(data).tolist() == [labels[k] for k in expected.classify(data)]
    np.testing.assert_allclose(pg.logistic("y ~ a + b", data, event=labels[0]).coef, -expected.coef)


@pytest.mark.parametrize("convert", TEXT_CONVERTERS)
@pytest.mark.parametrize(
    "labels", [("-1", "+1"), ("9", "10"), ("-2", "-1.5"), ("5%", "10%"), ("no", "Yes")]
)
def test_default_event_is_larger_label(data, labels, convert):
    expected = smf.logit("label ~ a", data).fit(disp=0)
    fit = pg.logistic("s ~ a", convert(data.assign(s=np.take(labels, data.label))))
    assert fit.event == labels[1]
    assert_matches(fit, expected.params, expected.bse)


def test_sklearn_classifier_sorts_classes_lexicographically(data):
    y = np.take(["9", "10"], data.label)
    model = LogisticClassifier().fit(data[["a"]], y)
    assert model.classes_.tolist() == ["10", "9"]
    expected = smf.logit("label ~ a", data).fit(disp=0).predict()
    np.testing.assert_allclose(model.predict_proba(data[["a"]])[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2], "0, 1, 2"),
        (["Yes", "yes", "no "], "'no ', 'Yes', 'yes'"),
        (["Yes", "yes", "yes"], "case, spaces"),
        ([0, 0.5, 1], "weights="),
    ],
)
def test_ambiguous_labels_raise_data_error(labels, message):
    with pytest.raises(pg.DataError, match=message):
        pg.logistic(np.arange(30), labels * 10)


def test_unknown_event_error_lists_labels(data):
    with pytest.raises(pg.DataError, match="'p', 'q'"):
        pg.logistic("h ~ a", data, event="r")
