"""``Fit.predict`` and ``Fit.classify``: intervals, column matching and invalid rows."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import pplglm as pg


def test_prediction_intervals_match_statsmodels(data):
    new_rows = data.head(9)
    fit = pg.linear("y ~ a + g", data, weights="w")
    expected = (
        smf.wls("y ~ a + g", data, weights=data.w)
        .fit()
        .get_prediction(new_rows, weights=new_rows.w)
        .summary_frame(0.2)
    )
    np.testing.assert_allclose(
        fit.predict(new_rows, "mean", 0.8), expected[["mean", "mean_ci_lower", "mean_ci_upper"]]
    )
    np.testing.assert_allclose(
        fit.predict(new_rows, "observation", 0.8),
        expected[["mean", "obs_ci_lower", "obs_ci_upper"]],
    )
    expected = (
        smf.glm("label ~ a + g", data, family=sm.families.Binomial())
        .fit(tol=1e-13)
        .get_prediction(new_rows)
        .summary_frame()
    )
    intervals = pg.logistic("label ~ a + g", data).predict(new_rows, "mean")
    assert list(intervals) == ["mean", "lower", "upper"]
    np.testing.assert_allclose(
        intervals, expected[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=1e-6
    )


def test_predict_matches_columns_by_name(data):
    fit = pg.linear(data[["a", "b"]], data.y)
    np.testing.assert_allclose(fit.predict(data[["g", "b", "a"]]), fit.fitted)
    for row in (data.loc[3], {"b": data.b[3], "a": data.a[3]}, [data.a[3], data.b[3]]):
        assert fit.predict(row).item() == pytest.approx(fit.fitted[3])
    with pytest.raises(pg.DataError, match="no column 'b'"):
        fit.predict(data[["a"]])
    with pytest.raises(pg.DataError, match="3 column"):
        fit.predict(np.ones((2, 3)))
    with pytest.raises(pg.DataError, match="infinite"):
        fit.predict([[1, np.inf]])


def test_unseen_level_raises_data_error(data):
    with pytest.raises(pg.DataError, match="'east', not present in the fitted data"):
        pg.linear("y ~ g", data).predict(data.assign(g="east"))
    with pytest.raises(pg.DataError, match="9"):
        pg.linear("y ~ C(n)", data).predict({"n": 9})


def test_unseen_values_predict_nan_and_link_scale_matches_mean(data):
    fit = pg.logistic("label ~ bs(b, df=4) + g + C(n)", data)
    new_rows = data.head(5).assign(
        g=["east", None, "west", "west", "west"], b=[0, 0, 99, 0, 0], n=[1, 1, 1, 9, 1]
    )
    intervals = fit.predict(new_rows, "mean", unseen="nan")
    assert intervals.isna().all(axis=1).tolist() == [True] * 4 + [False]
    link_intervals = fit.predict(new_rows[4:], "mean", scale="link")
    np.testing.assert_allclose(1 / (1 + np.exp(-link_intervals)), intervals[4:])


def test_rows_with_missing_values_predict_nan(data):
    new_rows = data.head(4).set_axis(list("wxyz"))
    new_rows.loc["x", "a"] = new_rows.loc["z", "g"] = np.nan
    fit = pg.logistic("h ~ bs(a, df=4) + g", data)
    for result in (
        fit.predict(new_rows),
        fit.predict(new_rows, "mean").upper,
        fit.classify(new_rows),
    ):
        assert result.isna().to_dict() == {"w": False, "x": True, "y": False, "z": True}
    assert fit.predict(new_rows)["y"] == pytest.approx(fit.fitted[2])
    assert fit.predict(new_rows.loc[["x"]]).isna().all()
    assert fit.predict(new_rows.head(0)).empty
    array_fit = pg.linear(data[["a"]], data.y)
    assert array_fit.predict(new_rows).isna().tolist() == [False, True, False, False]


def test_predict_requires_and_applies_offset(data):
    column_fit, array_fit = (pg.linear("y ~ a", data, offset=offset) for offset in ("o", data.o))
    np.testing.assert_allclose(column_fit.predict(data), column_fit.fitted)
    np.testing.assert_allclose(array_fit.predict(data, offset=0) + data.o, column_fit.fitted)
    with pytest.raises(pg.DataError, match="no column 'o'"):
        column_fit.predict(data[["a"]])
    with pytest.raises(pg.DataError, match="offset="):
        array_fit.predict(data)


def test_classify_minimises_expected_cost(data):
    fit = pg.logistic("label ~ a + b + c", data)
    p = fit.predict(data)
    assert (fit.classify(data) == (p > 0.5)).all()
    assert (fit.classify(data, false_negative_cost=3) == (3 * p > 1 - p)).all()


def test_mean_is_predicted_when_clustered_interval_is_undefined(data):
    fit = pg.linear("y ~ a + C(firm)", data, cluster="firm")
    np.testing.assert_allclose(fit.predict(data, "mean")["mean"], fit.fitted)
