"""Ridge paths and leave-one-out selection with frequency weights and extreme scales."""

import dask.dataframe as dd
import numpy as np
import pytest
import standardized_data as standardized
from helpers import simulate_arrays, simulate_frame

import pplglm as pg


def test_wide_loo_with_freq_weights_matches_repeated_rows():
    X, y, _ = simulate_arrays(10, 20)
    counts = np.arange(10) % 3 + 1
    weighted = pg.ridge_path(X, y, freq_weights=counts, lams=[0.01, 1])
    repeated = pg.ridge_path(X.repeat(counts, axis=0), y.repeat(counts), lams=[0.01, 1])
    np.testing.assert_allclose(weighted.table, repeated.table, rtol=1e-7)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_ridge_path_matches_fit_with_timestamp_scale_column(family):
    X = standardized.X[:, ::-1] * [1, 1e15] + [0, 1.7e18]
    y = standardized.Y if family == "linear" else standardized.LABEL
    fit = getattr(pg, family)(X, y, prior=pg.Ridge(0.01))
    path = pg.ridge_path(X, y, family=family, lams=[0.01])
    assert (abs(path.coef.iloc[0] - fit.coef) / fit.stderr).max() < 1e-5
    assert getattr(pg, family)(X, y, prior=pg.Ridge("loo")).lam < 1


def test_loo_with_freq_weights_below_one_raises_in_memory_and_on_dask():
    data = simulate_frame().assign(half=0.5)
    for table in (data, dd.from_pandas(data, 2)):
        with pytest.raises(pg.DataError, match="freq_weights of 1 or more"):
            pg.linear("y ~ a", table, freq_weights="half", prior=pg.Ridge("loo"))
