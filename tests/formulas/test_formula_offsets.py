"""An offset may be an expression, in ``offset=`` or in the formula."""

import pickle

import dask.dataframe as dd
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import assert_matches, assert_same_fit

import pplglm as pg

EQUIVALENT_OFFSETS = [
    ("n ~ a + g", "np.log(w)"),
    ("n ~ a + offset(log(w)) + g", None),
    ("n ~ offset(log(w) / 2) + a + g + offset(log(w) / 4)", "log(w) / 4"),
]


@pytest.mark.parametrize(("formula", "offset"), EQUIVALENT_OFFSETS)
def test_computed_offset_matches_statsmodels(data, formula, offset, tmp_path):
    reference = smf.glm("n ~ a + g", data, family=sm.families.Poisson(), exposure=data.w).fit(
        tol=1e-13
    )
    fit = pg.glm(formula, data, family="poisson", offset=offset)
    assert_matches(fit, reference.params, reference.bse)
    new_data = data.assign(w=2 * data.w)
    fit.save(tmp_path / "fit.json")
    for variant in (fit, pickle.loads(pickle.dumps(fit)), pg.load(tmp_path / "fit.json")):
        np.testing.assert_allclose(variant.predict(new_data), 2 * reference.fittedvalues)
    rates = reference.fittedvalues / data.w
    np.testing.assert_allclose(fit.predict(data.drop(columns="w"), offset=0), rates)
    np.testing.assert_allclose(fit.predict(data, offset="log(n)"), rates * data.n)
    assert fit.average_predictions(at={"w": 1})["mean"].item() == pytest.approx(rates.mean())
    effect = fit.marginal_effects(variables="a", at={"w": 1}).effect.item()
    assert effect == pytest.approx(rates.mean() * fit.coef.a)
    assert fit.score(data).log_loss == pytest.approx(-fit.loglik / 200)
    dask_frame = dd.from_pandas(data, 3)
    assert_same_fit(pg.glm(formula, dask_frame, family="poisson", offset=offset), fit)
    np.testing.assert_allclose(fit.predict(dask_frame).compute(), reference.fittedvalues)


def test_offset_columns_are_excluded_from_predictors(data):
    expected = pg.glm("n ~ a", data, family="poisson", offset=np.log(data.w))
    for arguments in (("n ~ .", data[["n", "a", "w"]]), (data[["a", "w"]], data.n)):
        assert_same_fit(pg.glm(*arguments, family="poisson", offset="np.log(w)"), expected)


def test_average_predictions_accepts_offset_column_in_at(data):
    fit = pg.linear("y ~ a + offset(o)", data)
    assert fit.average_predictions(at={"o": 0})["mean"].item() == pytest.approx(
        (data.y - data.o).mean()
    )


def test_row_with_missing_exposure_is_dropped(data):
    data.loc[3, "w"] = np.nan
    fit = pg.glm("n ~ a + offset(log(w))", data, family="poisson", missing="drop")
    assert fit.nobs == 199
    assert fit.predict(data).isna().sum() == 1
    assert fit.average_predictions()["mean"].item() == pytest.approx(data.n.drop(3).mean())


@pytest.mark.parametrize(
    ("formula", "offset", "message"),
    [
        ("n ~ a", "log(w - 1)", "undefined in"),
        ("n ~ a", "w - w.mean()", "other rows"),
        ("n ~ a", "center(w)", "other rows"),
        ("n ~ a", "log(exposure)", "no column 'exposure'"),
        ("n ~ a:offset(w)", None, "term by itself"),
        ("n ~ a + offset(w)", np.ones(200), "give its name"),
    ],
)
def test_invalid_offset_raises_data_error(data, formula, offset, message):
    with pytest.raises(pg.DataError, match=message):
        pg.glm(formula, data, family="poisson", offset=offset, missing="drop")
