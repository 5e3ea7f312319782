"""ArviZ's group ``constant_data``."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import scipy.sparse
import xarray as xr

import pplglm as pg
from pplglm.results import constant_data


def test_formula_variables_align_with_the_observations(data, tmp_path):
    data = data.assign(
        b=data.b.mask(data.index < 3),
        obs=data.n.astype("Int64"),
        h=pd.Categorical(data.h),
        **{"a/c": data.a / data.c},
    )
    fit = pg.linear(
        "y ~ log(w) + b + g + h + obs + `a/c`", data, missing="drop", freq_weights="n", offset="o"
    )
    fit.sample(10).to_netcdf(tmp_path / "draws.nc")
    draws, expected = xr.load_datatree(tmp_path / "draws.nc"), data[3:]
    expected = expected.loc[expected.index.repeat(expected.n)]
    np.testing.assert_array_equal(draws.observed_data["y"], expected.y)
    columns = {"w": "w", "b": "b", "g": "g", "h": "h", "obs_": "n", "a.c": "a/c", "offset": "o"}
    for name, column in columns.items():
        assert draws.constant_data[name].to_numpy().tolist() == expected[column].tolist()


def test_arviz_plots_predictions_against_a_predictor(data):
    draws = pg.linear("y ~ b", data).sample(50, predictive=True)
    axes = az.plot_lm(draws, x="b").viz["figure"].item().axes[0]
    np.testing.assert_allclose(np.sort(axes.collections[-1].get_offsets()[:, 0]), np.sort(data.b))
    plt.close("all")


def test_arrays_give_a_copy_of_x_with_labelled_columns(data):
    X = data[["a", "b"]]
    constants = pg.linear(X, data.y, weights=data.w).sample(10).constant_data
    np.testing.assert_allclose(constants["X"].sel(column="b"), data.b)
    np.testing.assert_array_equal(constants["weights"], data.w)
    assert not np.shares_memory(constants["weights"].to_numpy(), data.w.to_numpy())
    sparse = pg.linear(scipy.sparse.csr_array(X.to_numpy()), data.y).sample(10).constant_data
    np.testing.assert_allclose(sparse["X"], X)


def test_large_or_modified_predictors_are_omitted(data, monkeypatch):
    monkeypatch.setattr(constant_data, "MAX_CONSTANT_SIZE", 10**7)
    X = np.random.default_rng(0).normal(size=(200_000, 10))
    fit = pg.linear(X, X[:, 0] + X[::-1, 1])
    assert "constant_data" in fit.sample(10).children
    X[:, 0] = 0
    assert "constant_data" not in fit.sample(10).children
    monkeypatch.setattr(constant_data, "MAX_CONSTANT_SIZE", 399)
    assert "constant_data" not in pg.linear("y ~ a + b", data).sample(10).children


def test_model_arguments_exclude_the_observed_data(data):
    def model(X, columns, y, scale=1.0, **unused):
        coef = numpyro.sample("coef", dist.Normal(0, scale).expand([2]).to_event())
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(X @ coef + columns["o"].to_numpy()), obs=y)

    X = data[["a", "b"]].to_numpy()
    columns = data[["o", "g"]].assign(lists=[[1]] * len(data))
    unused = {"title": "text", "key": jax.random.key(0), "huge": 2**100}
    fit = pg.fit_model(model, X, columns, data.y, scale=2.0, **unused)
    constants = fit.sample(10, method="laplace").constant_data
    assert set(constants.data_vars) == {"X", "columns.o", "columns.g", "columns.lists", "scale"}
    assert constants["X"].dims == ("row", "X_dim_1")
    np.testing.assert_array_equal(constants["X"], X)
    assert constants["scale"] == 2
