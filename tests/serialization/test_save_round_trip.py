"""A loaded fit reproduces the original's outputs, including files from earlier releases."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved_fit_cases import (
    FIT_CASES,
    SAVED_DIRECTORY,
    USER_FUNCTIONS,
    compute_outputs,
    create_frame,
)

import pplglm as pg
from pplglm.serialization.values import read_value, write_value

pytestmark = pytest.mark.filterwarnings("ignore:The file contains no code")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def assert_outputs_match(actual, expected):
    assert actual.pop("printout") == expected.pop("printout")
    assert actual.keys() == expected.keys()
    for name, expected_values in expected.items():
        np.testing.assert_allclose(
            actual[name], expected_values, rtol=1e-8, atol=1e-12, err_msg=name
        )


@pytest.mark.parametrize("case_name", FIT_CASES)
def test_loaded_fit_reproduces_outputs(case_name, path):
    fit = FIT_CASES[case_name](create_frame())
    fit.save(path)
    pg.load(path, USER_FUNCTIONS).save(path)
    loaded = pg.load(path, USER_FUNCTIONS)
    assert_outputs_match(compute_outputs(case_name, loaded), compute_outputs(case_name, fit))
    assert loaded._repr_html_() == fit._repr_html_() and list(loaded.mode) == list(fit.mode)
    assert any(SAVED_DIRECTORY.glob(f"{case_name}.*.json"))


@pytest.mark.parametrize(
    "saved_path", sorted(SAVED_DIRECTORY.glob("*.json")), ids=lambda saved_path: saved_path.stem
)
def test_files_from_earlier_releases_reproduce_recorded_outputs(saved_path):
    expected = json.loads(saved_path.with_suffix(".answers").read_text())
    actual = compute_outputs(saved_path.name.split(".")[0], pg.load(saved_path, USER_FUNCTIONS))
    # Later releases may add outputs, so compare only the recorded ones.
    assert_outputs_match({name: actual[name] for name in expected}, expected)


def test_format_1_weights_remain_likelihood_multipliers():
    fit, new_data = pg.load(SAVED_DIRECTORY / "two_way.1.json"), create_frame(20)
    assert fit.score(new_data, weights=9).log_loss == pytest.approx(fit.score(new_data).log_loss)


def test_formula_constants_and_time_zones_keep_their_types(path):
    hours = pd.date_range("2020-10-24 23:00", periods=5, freq="h", tz="Europe/London")
    data = create_frame().assign(t=hours[np.arange(240) % 5], v=pd.Series(["a", 1, "b"] * 80))
    base, mixed, span = "west", np.array(["a", 1], object), np.ptp(data.day.to_numpy())  # noqa: F841
    first = data.day.min()  # noqa: F841
    terms = "C(t) + C(g, contr.treatment(base)) + v.isin(mixed):x + I((day - first) / span)"
    (fit := pg.linear(f"y ~ {terms} + w.astype(np.float64):z", data)).save(path)
    assert pg.load(path).predict(data).equals(fit.predict(data))


LABELS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
    *(st.dates(), st.times(), st.decimals(allow_nan=False), st.uuids()),
    st.integers(-(2**62), 2**62).map(pd.Timestamp),
    st.integers(-(2**62), 2**62).map(pd.Timedelta),
)


@given(st.lists(st.one_of(LABELS, st.tuples(LABELS, LABELS), st.dictionaries(LABELS, LABELS))))
def test_labels_round_trip_through_json(values):
    assert read_value(json.loads(json.dumps(write_value(values), allow_nan=False))) == values


def test_methods_that_need_training_rows_raise_after_load(path):
    data = create_frame()
    (fit := pg.logistic("label ~ x + g", data)).save(path)
    loaded = pg.load(path)
    assert loaded.score(data).equals(fit.score(data))
    assert loaded.classify(data).equals(fit.classify(data))
    assert pg.table([loaded]).equals(pg.table([fit]))
    for method in (
        *(loaded.predict, loaded.residuals, loaded.sample, loaded.model, loaded.influence),
        *(loaded.marginal_effects, loaded.average_predictions, loaded.design, loaded.score),
        lambda: loaded.summary(intervals="profile"),
        lambda: pg.anova(loaded, pg.logistic("label ~ x", data)),
    ):
        with pytest.raises(pg.DataError, match="needs the rows, which a saved fit"):
            method()
