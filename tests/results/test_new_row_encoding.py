"""New rows are encoded as the training rows were, or raise an error with a remedy."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from input_remedy_helpers import DATA, IS_FIRST_ROW, X, Y, expect_error, fit_formula

import pplglm as pg


def test_new_rows_use_training_category_order(data):
    ordered_data = data.assign(g=pd.Categorical(data.g, ["west", "north", "south"], ordered=True))
    fit = pg.linear("y ~ I(g > 'north')", ordered_data)
    np.testing.assert_allclose(fit.predict(data), fit.fitted)


def test_series_is_read_as_one_row_or_as_the_only_predictor(data):
    fit = pg.linear("y ~ a", data, offset="o")
    assert fit.predict(data.iloc[3]).item() == pytest.approx(fit.fitted[3])
    fit = pg.linear("y ~ a", data)
    np.testing.assert_allclose(fit.predict(data.a), fit.fitted)
    np.testing.assert_allclose(fit.predict(dd.from_pandas(data, 2).a).compute(), fit.fitted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda df: pg.linear("y ~ I(n == 2)", df).predict({"n": ["2"]}), "must be numeric"),
        (
            lambda df: pg.linear("y ~ n + I(np.where(n == 1, n.mean(), n))", df).predict(df),
            "other rows",
        ),
        (lambda df: pg.linear(df[["a", "b"]], df.y).predict([[1, 2], [3]]), "differ in length"),
    ],
)
def test_invalid_new_rows_raise_data_error(data, call, message):
    with pytest.raises(pg.DataError, match=message):
        call(data)


@pytest.mark.parametrize("group_term", ["", " + (1 | k)"])
def test_unseen_level_is_predicted_after_recoding_or_as_nan(group_term):
    fit = fit_formula(f"y ~ x + g{group_term}")
    new_data = DATA.assign(g=DATA.g.mask(IS_FIRST_ROW, "new"))
    with expect_error('Recode or remove those rows; predict() also takes unseen="nan"'):
        fit.predict(new_data)
    np.testing.assert_allclose(fit.predict(new_data.replace({"g": {"new": "a"}})), fit.fitted)
    np.testing.assert_allclose(fit.predict(new_data, unseen="nan"), fit.fitted.mask(IS_FIRST_ROW))


def test_unlisted_level_is_predicted_as_nan():
    fit, new_data = pg.linear("y ~ C(h, levels=['p', 'q'])", DATA), {"h": ["q", "r"]}
    with expect_error('unseen="nan"'):
        fit.predict(new_data)
    assert fit.predict(new_data, unseen="nan").isna().tolist() == [False, True]


def test_missing_or_mistyped_group_column_remedies_give_predictions():
    fit = fit_formula("y ~ x + (1 | k)")
    with expect_error("Give it a label that is new"):
        fit.predict(X)
    np.testing.assert_allclose(fit.predict(X.assign(k=-1)), np.polyval(fit.coef[::-1], X.x))
    with expect_error("Give it the same type and spelling"):
        fit.predict(DATA.astype({"k": str}))
    np.testing.assert_allclose(fit.predict(DATA), fit.fitted)


def test_array_fit_prediction_requires_training_column_count_and_order():
    fit, reordered = pg.linear(X.to_numpy(), Y), pd.DataFrame({"x1": X.z, "x0": X.x})
    with expect_error("Give one value for each"):
        fit.predict(np.ones((3, 3)))
    with expect_error("Pass an array in the order of the fit"):
        fit.predict(reordered)
    np.testing.assert_allclose(fit.predict(reordered[["x0", "x1"]].to_numpy()), fit.fitted)


@pytest.mark.parametrize("term", ["centred", "center(z)", "scale(z)", "poly(z, 2)", "bs(z, df=4)"])
def test_cross_row_term_is_predicted_as_column_or_stateful_transform(term):
    with expect_error("Compute it as a column first, or use center(), scale(), poly() or bs()"):
        fit_formula("y ~ I(z - z.mean())").predict(DATA[:5])
    data = DATA.assign(centred=DATA.z - DATA.z.mean())
    fit = pg.linear(f"y ~ {term}", data)
    np.testing.assert_allclose(fit.predict(data[:5]), fit.fitted[:5])


def test_cross_row_response_is_scored_with_explicit_y():
    fit = fit_formula("I(y - y.mean()) ~ x")
    with expect_error("pass it as y="):
        fit.score(DATA)
    np.testing.assert_allclose(fit.score(DATA, y=Y - Y.mean()), fit.score())


def test_changed_formula_dependency_raises_error_until_restored_or_refitted(tmp_path):
    source = tmp_path / "factor.txt"
    source.write_text("2")

    def apply_factor(values):
        return values * float(source.read_text())

    fit = pg.linear("y ~ apply_factor(x)", DATA)
    source.write_text("3")
    with expect_error("Restore that, or fit again"):
        fit.predict(DATA)
    np.testing.assert_allclose(pg.linear("y ~ apply_factor(x)", DATA).predict(DATA), fit.fitted)
    source.write_text("2")
    np.testing.assert_allclose(fit.predict(DATA), fit.fitted)
