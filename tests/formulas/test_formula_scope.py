"""A formula captures the caller's functions and variables at the time of the fit."""

import pickle
import threading
from types import ModuleType

import numpy as np
import pytest
from formula_assertions import assert_least_squares_fit
from helpers import assert_same_fit

import pplglm as pg

POWER = 2


def apply_power(x):
    return x**POWER


def test_formula_resolves_caller_functions_and_variables(data):
    power, extra = 2, data.b.to_numpy()  # noqa: F841

    def double(x):
        return 2 * x

    data.loc[0, "a"] = np.nan
    fit = pg.linear("y ~ double(a) + I(c**power) + extra", data, missing="drop")
    assert_same_fit(fit, pg.linear("y ~ I(2 * a) + I(c**2) + b", data.dropna()))


@pytest.mark.parametrize(
    "term", ["apply_power(b)", "call_global(b)", "I(b ** powers[0])", "use_closure(b)"]
)
def test_predict_uses_variable_values_captured_at_fit(data, term, monkeypatch):
    powers = [2]
    call_global = lambda x: apply_power(x)  # noqa: E731, F841
    use_closure = lambda x: x ** powers[0]  # noqa: E731, F841
    fit = pg.linear(f"y ~ {term}", data)
    monkeypatch.setitem(globals(), "POWER", 3)
    powers[0] = 3
    assert_least_squares_fit(fit, data, data.b**2)
    assert_least_squares_fit(pickle.loads(pickle.dumps(fit)), data, data.b**2)


def test_predict_raises_after_module_attribute_changes(data):
    config = ModuleType("config")
    config.power, config.lock = 2, threading.Lock()
    transform = lambda x: x**config.power  # noqa: E731, F841
    fit = pg.linear("y ~ transform(b)", data)
    assert_least_squares_fit(fit, data, data.b**2)
    config.power = 3
    with pytest.raises(pg.DataError, match="has changed"):
        fit.predict(data)


@pytest.mark.parametrize("term", ["I(b - df.b.mean())", "I(b / np.std(df['b']))"])
def test_pickle_excludes_unused_columns_of_captured_frame(data, term):
    df = data.assign(secret="confidential")
    serialized = pickle.dumps(pg.linear(f"y ~ {term}", df))
    assert b"confidential" not in serialized
    assert_least_squares_fit(pickle.loads(serialized), data, data.b)
