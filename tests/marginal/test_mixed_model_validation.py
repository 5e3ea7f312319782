"""Errors for mixed models that are invalid or unsupported."""

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from mixed_model_cases import simulate_school_frame

import pplglm as pg


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ x + (1 | one)", {}, "only one level"),
        ("y ~ x + (1 | row)", {}, "every row"),
        ("y ~ x + (1 | room) + (1 | school:room)", {}, "not identifiable"),
        ("y ~ x + (1 | room) + (x | room)", {}, "different terms"),
        ("y ~ x + (I(school > 2) | room)", {}, "not identifiable"),
        ("y ~ C(rater) + (1 | rater)", {}, "already include"),
        ("y ~ x + (one | room)", {}, "does not vary"),
        ("I(room ** 2) ~ 1 + (1 | room)", {}, "almost exactly"),
        ("y ~ x * (1 | room)", {}, "brackets"),
        ("y ~ x + (1 | inconsistent)", {}, "Spell them"),
        ("y ~ x + (1 | room)", {"cov": "HC1"}, "robust"),
        ("y ~ x + (1 | room)", {"cluster": "school"}, "clustered"),
        ("y ~ x + (1 | room)", {"prior": pg.Ridge("loo")}, "must be a number"),
        ("y ~ x + (1 | room)", {"prior": dist.Cauchy()}, "flat or normal"),
        ("label ~ x + (1 | room)", {"family": "logistic", "reml": True}, "requires a linear fit"),
        ("label ~ x + (1 | room)", {"family": "logistic", "weights": "w"}, "robust"),
    ],
)
def test_invalid_mixed_model_raises(formula, keywords, message):
    data = simulate_school_frame().assign(one=1, row=range(240), inconsistent=["a", "A ", "b"] * 80)
    with pytest.raises(pg.Error, match=message):
        pg.glm(formula, data, **keywords)


def test_dask_ridge_path_wrong_level_type_and_too_many_levels_raise():
    data, formula = simulate_school_frame(), "y ~ x + (1 | room)"
    with pytest.raises(pg.DataError, match="Dask"):
        pg.linear(formula, dd.from_pandas(data, npartitions=2))
    with pytest.raises(pg.DataError, match="no random effects"):
        pg.ridge_path(formula, data)
    with pytest.raises(pg.DataError, match="same type"):
        pg.linear(formula, data).predict({"x": [0], "room": ["3"]})
    a, b = np.random.default_rng(0).integers(12_000, size=(2, 100_000))
    with pytest.raises(pg.DataError, match="limit is 10,000"):
        pg.linear("y ~ (1 | a) + (1 | b)", {"y": np.sin(a + b), "a": a, "b": b})


def test_date_matches_timestamp_level_and_string_raises():
    data = simulate_school_frame().assign(
        day=lambda d: pd.Timestamp("2020-01-01") + pd.to_timedelta(d.room, "D")
    )
    fit = pg.linear("y ~ (1 | day)", data)
    assert fit.predict({"day": [data.day[0].date()]}).item() == pytest.approx(fit.fitted[0])
    with pytest.raises(pg.DataError, match="same type"):
        fit.predict({"day": [data.day[0].isoformat()]})


def test_separation_error_recommends_prior_that_fits():
    data = simulate_school_frame().assign(label=lambda d: d.x > 0)
    with pytest.raises(pg.SeparationError, match=r"as in prior=pg.WeaklyInformative\(\)"):
        pg.logistic("label ~ x + (1 | room)", data)
    assert pg.logistic("label ~ x + (1 | room)", data, prior=pg.WeaklyInformative()).coef.x > 3
