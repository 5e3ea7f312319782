"""Errors from contrasts, anova and average predictions name a remedy that succeeds."""

import dask.array as da
import dask.dataframe as dd
import pytest
from fit_remedy_helpers import (
    COLLINEAR_FORMULA,
    DASK_DATA,
    DATA,
    HALF_NORMAL,
    X,
    Y,
    assert_remedies_succeed,
    fit_glm,
    fit_mixed_model,
    make_override_case,
)

import pplglm as pg

# fmt: off
CASES = {
    "contradictory constraints": (
        lambda: fit_glm().test("a = 0, a = 1"), "Remove one", lambda: fit_glm().test("a = 1")),
    "nonlinear contrast": (
        lambda: fit_glm().contrast("a * b"), "'a - 2*b = 0'",
        lambda: fit_glm().contrast("a - 2*b = 0")),
    "collinear term": (
        lambda: fit_glm(COLLINEAR_FORMULA, collinear="drop").test("copy"), "Test them together",
        lambda: fit_glm(COLLINEAR_FORMULA, collinear="drop").test("a, copy")),
    "anova with a prior of sigma": make_override_case(
        lambda sigma: pg.anova(fit_glm("y ~ a", sigma=sigma), fit_glm(sigma=sigma)),
        "Omit sigma=, or pass a number", {"sigma": None}, {"sigma": 1}, sigma=HALF_NORMAL),
    "anova of different rows": (
        lambda: pg.anova(fit_glm("y ~ a"), fit_glm(data=DATA[1:])), "to the same rows",
        lambda: pg.anova(fit_glm("y ~ a", DATA[1:]), fit_glm(data=DATA[1:]))),
    "anova without nesting": (
        lambda: pg.anova(fit_glm("y ~ c"), fit_glm()), "Compare their aic",
        lambda: fit_glm("y ~ c").aic - fit_glm().aic),
    "anova of Dask arrays": (
        lambda: pg.anova(*(fit_glm(da.from_array(X[:, :k]), da.from_array(Y)) for k in (1, 2))),
        "Use formulas", lambda: pg.anova(fit_glm("y ~ a", DASK_DATA), fit_glm(data=DASK_DATA))),
    "average over a grouping factor": (
        lambda: fit_mixed_model().average_predictions({"g": [0]}), "pass by='g' and groups=",
        lambda: fit_mixed_model().average_predictions(by="g", groups="fitted"),
        lambda: fit_mixed_model().predict(interval="mean")),
    "ratio of negative means": make_override_case(
        lambda compare: fit_glm("a ~ b").average_predictions({"b": [-9, 9]}, compare=compare),
        'Use compare="difference"', {"compare": "difference"}, compare="ratio"),
    "by outside the model": (
        lambda: fit_glm().average_predictions(by="h"), "pass by=data['h']",
        lambda: fit_glm().average_predictions(by=DATA["h"])),
    "variable in at and by": make_override_case(
        lambda **keywords: fit_glm("y ~ a + h").average_predictions(**keywords),
        "Remove it from one", {"at": None}, {"by": None}, at={"h": [0, 1]}, by="h"),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_comparison_error_remedies_give_finite_results(name):
    assert_remedies_succeed(*CASES[name])


def test_anova_of_unnamed_dask_arrays_raises_data_error(data):
    dask_frame = dd.from_pandas(data, 2)
    fits = [
        pg.linear(dask_frame[names].values, dask_frame.y.values) for names in (["c"], ["a", "b"])
    ]
    with pytest.raises(pg.DataError, match="no names"):
        pg.anova(*fits)
