"""With collinear="drop", a term in the column space of a factor has NaN coefficients."""

import numpy as np
import pandas as pd
import pytest

import pplglm as pg

PANEL = pd.DataFrame(
    {"y": [1, 3, 2, 7, 9, 8, 15, 21], "id": np.repeat([1, 2, 3, 4], 2), "t": [0, 1] * 4}
).assign(x=np.repeat([3, 1, 4, 9], 2), arm=[*"aabbaabb"], flag=lambda frame: frame.id > 2)


@pytest.mark.parametrize("absorbed", ["x", "arm", "flag", "poly(x, 3)", "x + arm"])
@pytest.mark.parametrize("template", ["y ~ {} + t + C(id)", "y ~ C(id) + t + {}"])
def test_absorbed_term_is_nan_in_either_term_order(absorbed, template):
    fit = pg.linear(template.format(absorbed), PANEL, collinear="drop")
    expected = pg.linear("y ~ t + C(id)", PANEL).coef
    pd.testing.assert_series_equal(fit.coef.dropna().sort_index(), expected.sort_index())


def test_numeric_term_absorbed_by_two_level_factor_is_nan():
    fit = pg.linear("y ~ x + C(id)", PANEL[:4], collinear="drop")
    assert fit.coef.isna().tolist() == [False, True, False]
