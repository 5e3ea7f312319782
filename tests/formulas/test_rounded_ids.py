"""Ids that floats cannot represent must not be matched with a neighbouring id's level."""

import numpy as np
import pandas as pd
import pytest

import pplglm as pg


def simulate_ids(first_id, step=1):
    codes, rng = np.arange(120) % 6, np.random.default_rng(0)
    x = rng.normal(size=120)
    return pd.DataFrame(
        {"id": first_id + step * codes, "x": x, "y": codes + x + rng.normal(size=120)}
    )


@pytest.mark.parametrize("formula", ["y ~ x + C(id)", "y ~ x | id", "y ~ x + (1 | id)"])
def test_new_ids_match_exactly_or_raise(formula):
    for first_id, dtype in ((2**60, "float64"), (2**25, "float32")):
        data = simulate_ids(first_id)
        fit = pg.linear(formula, data)
        with pytest.raises(pg.DataError, match=f"'id' has ids stored as {dtype}.*Int64"):
            fit.predict(data[1:2].astype({"id": dtype}))
    np.testing.assert_allclose(fit.predict(data.astype({"id": float})), fit.fitted)

    data = simulate_ids(2**60 + 1, step=10**9)
    fit = pg.linear(formula, data.astype({"id": float}))
    np.testing.assert_allclose(fit.predict(data), fit.fitted)
