"""Splines, scaling, hashing and other transforms whose columns depend on the training data."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from formula_assertions import assert_least_squares_fit
from formulaic.transforms import stateful_transform
from helpers import assert_same_fit

import pplglm as pg


@pytest.mark.parametrize(
    ("terms", "patsy_terms"),
    [
        ("cr(b, df=4)", "0 + cr(b, df=4)"),
        ("0 + cr(b, df=4)", "0 + cr(b, df=4)"),
        ("cc(b, df=4)", "0 + cc(b, df=4)"),
        ("h * cr(b, df=4)", "0 + h:cr(b, df=4)"),
        ("ns(b, df=4)", "0 + cr(b, df=5)"),
        ("ns(b, knots=[0, 1])", "0 + cr(b, knots=[0, 1])"),
        ("standardize(b) + C(g, Diff) + C(n, Helmert)", "b + g + C(n)"),
    ],
)
def test_transform_predictions_match_patsy(data, terms, patsy_terms):
    fit, expected = pg.linear(f"y ~ {terms}", data), smf.ols(f"y ~ {patsy_terms}", data).fit()
    new_data = data.assign(b=2 * data.b)
    np.testing.assert_allclose(fit.predict(new_data), expected.predict(new_data), atol=1e-7)


def test_hashed_term_maps_unseen_label_to_md5_bucket(data):
    fit = pg.linear("y ~ hashed(g, levels=8)", data, prior=pg.Ridge(0.1))
    bucket = 0x900150983CD24FB0D6963F7D28E17F72 % 8  # the MD5 of "abc", from RFC 1321
    expected = fit.coef["Intercept"] + fit.coef[f"hashed(g, levels=8)[{bucket}]"]
    assert fit.predict({"g": ["abc"]}).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "term",
    [
        "scale(b) + center(a) + standardize(c)",
        "poly(b, 3)",
        "bs(b, df=6)",
        "bs(b, df=6, lower_bound=-2, extrapolation='clip')",
        "ns(b, df=4)",
        "cr(b, df=4)",
        "cr(b, df=4, constraints='center')",
        "cc(b, df=4, constraints='center')",
    ],
)
def test_transform_with_freq_weights_matches_repeated_rows(data, term):
    data["n"] -= 1
    repeated = data.loc[data.index.repeat(data.n)]
    fit = pg.linear(f"y ~ {term}", data, freq_weights="n")
    assert_same_fit(fit, pg.linear(f"y ~ {term}", repeated))
    np.testing.assert_allclose(fit.predict(data.loc[fit.fitted.index]), fit.fitted)


def test_large_freq_weights_are_not_expanded_into_rows(data):
    fit = pg.linear("y ~ center(b)", data, freq_weights=data.n * 1e12)
    assert fit.coef["Intercept"] == pytest.approx(np.average(data.y, weights=data.n))
    with pytest.raises(pg.DataError, match="freq_weights"):
        pg.linear("y ~ I(b - b.mean())", data, freq_weights="n")


@pytest.mark.parametrize(
    "term", ["I(a - a.mean())", "I(a > a.median())", "I(w / w.max())", "a.rank()"]
)
def test_term_depending_on_other_rows_fits_but_raises_on_predict(data, term):
    fit = pg.linear(f"y ~ {term}", data)
    assert len(fit.fitted) == 200
    with pytest.raises(pg.DataError, match="other rows"):
        fit.predict(data.head())


def test_user_stateful_transform_reuses_state_in_predict(data):
    @stateful_transform
    def subtract_min(x, _state=None):
        return x - _state.setdefault("min", x.min())

    assert_least_squares_fit(pg.linear("y ~ subtract_min(b)", data), data, data.b)
