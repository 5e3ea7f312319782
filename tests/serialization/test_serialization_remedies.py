"""Errors from saving and loading name a remedy, and the corrected calls succeed."""

import json
from fractions import Fraction
from functools import partial

import fit_remedy_helpers
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from input_remedy_helpers import DATA, expect_error, fit_formula, simulate_large_factor

import pplglm as pg
from pplglm.core import limits


@pytest.fixture
def fit_path(tmp_path):
    return tmp_path / "fit.json"


def assert_loaded_fit_matches(fit_path, fit, data=DATA, functions=None):
    np.testing.assert_allclose(pg.load(fit_path, functions).predict(data), fit.fitted)


@pytest.mark.parametrize(
    ("phrase", "corrupt"),
    [
        ("Restore it from a copy, or save the fit again", lambda text: text[:100]),
        ("Restore it from a copy, or save again", lambda text: text.replace("Intercept", "b0")),
        ("Give a file that fit.save() wrote", lambda text: json.dumps({"x": 1})),
    ],
)
def test_corrupt_file_loads_after_restoring_or_saving_again(fit_path, phrase, corrupt):
    fit = fit_formula("y ~ x")
    fit.save(fit_path)
    backup = fit_path.read_text()
    for restore in (partial(fit_path.write_text, backup), partial(fit.save, fit_path)):
        fit_path.write_text(corrupt(backup))
        with expect_error(phrase):
            pg.load(fit_path)
        restore()
        assert_loaded_fit_matches(fit_path, fit)


def test_loaded_fit_requires_rows_and_matches_original_fit(fit_path):
    fit = fit_formula("y ~ x")
    fit.save(fit_path)
    loaded = pg.load(fit_path)
    for method in ("predict", "score"):
        with expect_error("to predict or score, pass the rows"):
            getattr(loaded, method)()
        np.testing.assert_allclose(getattr(loaded, method)(DATA), getattr(fit, method)())


def test_loaded_fit_raises_data_error_without_rows(tmp_path):
    fit_remedy_helpers.fit_glm().save(tmp_path / "fit.json")
    loaded = pg.load(tmp_path / "fit.json")
    for method in (loaded.predict, loaded.score):
        with pytest.raises(pg.DataError, match="pass the rows"):
            method()
        fit_remedy_helpers.assert_valid_result(method(fit_remedy_helpers.DATA))


def test_formula_code_round_trips_as_column_or_named_function(fit_path):
    def square_values(values):
        return values.apply(lambda value: value**2)

    with expect_error("Move that into a user-defined function, or make it a column"):
        fit_formula("y ~ x.apply(lambda value: value**2)").save(fit_path)
    data = DATA.assign(square=square_values(DATA.x))
    pg.linear("y ~ square", data).save(fit_path)
    fit = pg.linear("y ~ square_values(x)", DATA)
    assert_loaded_fit_matches(fit_path, fit, data)
    with pytest.warns(UserWarning, match="pass pg.load the user-defined 'square_values'"):
        fit.save(fit_path)
    for phrase, functions in [
        ("Pass functions={'square_values': square_values}", None),
        ("Pass the functions that the fit used", {"square_values": np.abs}),
    ]:
        with expect_error(phrase):
            pg.load(fit_path, functions)
    assert_loaded_fit_matches(fit_path, fit, functions={"square_values": square_values})


def test_user_defined_family_loads_only_with_fitted_likelihood(fit_path):
    def make_normal(eta):
        return dist.Normal(eta, 0.5)

    fit = pg.glm("y ~ x", DATA, family=make_normal)
    with pytest.warns(UserWarning, match="'make_normal'"):
        fit.save(fit_path)
    with expect_error("not the likelihood that was fitted. Pass that"):
        pg.load(fit_path, {"make_normal": lambda eta: dist.Normal(eta, 2.0)})
    assert_loaded_fit_matches(fit_path, fit, functions={"make_normal": make_normal})


def test_unsupported_label_type_is_saved_after_conversion_to_text(fit_path):
    data = DATA.assign(k=pd.Categorical([Fraction(k, 3) for k in DATA.k]))
    fit = pg.linear("y ~ x + k", data)
    with expect_error("Convert such labels to strings"):
        fit.save(fit_path)
    data["k"] = data.k.cat.rename_categories(str)
    pg.linear("y ~ x + k", data).save(fit_path)
    assert_loaded_fit_matches(fit_path, fit, data)


def test_covariance_above_size_limit_is_saved_with_nested_clusters(monkeypatch, fit_path):
    data = simulate_large_factor(300, 4)
    crossed, nested = (pg.linear("y ~ x + C(k)", data, cluster=name) for name in ("c", "k"))
    monkeypatch.setattr(limits, "MAX_ARRAY_SIZE", 5000)
    with expect_error("Cluster by the large factor"):
        crossed.save(fit_path)
    nested.save(fit_path)
    assert pg.load(fit_path).stderr["x"] == pytest.approx(nested.stderr["x"])
