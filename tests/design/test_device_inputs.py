"""Where a fit runs, and what happens to device arrays that need more than compiled passes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from device_helpers import ROW_COUNT, assert_agrees, record_transfers, shard_rows
from helpers import simulate_arrays
from numpyro.infer import Predictive
from numpyro.infer.util import log_density

import pplglm as pg
from pplglm.core.devices import Compilable
from pplglm.design import design
from pplglm.design.centring import Centring
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.device_source import create_source
from pplglm.design.rows import Rows

X, Y, LABEL = simulate_arrays(ROW_COUNT, 3)
X = X.astype(np.float32)


def replace_item(array, index, value):
    array = array.astype(np.result_type(array, np.float32))
    array[index] = value
    return array


def test_numpy_fit_ignores_default_device_and_mesh():
    """On a GPU host, JAX's default device is the GPU."""
    expected = pg.logistic(X, LABEL)
    kernel = expected._estimate.family.kernels.compute_mean
    mesh = shard_rows(Y).sharding.mesh
    for context in (lambda: jax.default_device(jax.devices()[-1]), lambda: jax.set_mesh(mesh)):
        with context():
            assert kernel(np.empty(0), np.zeros(16))[0].devices() == {jax.devices("cpu")[0]}
            assert_agrees(pg.logistic(X, LABEL), expected)
            assert_agrees(pg.logistic(shard_rows(X), shard_rows(LABEL)), expected)


@pytest.mark.parametrize(
    "shard_matrix",
    [
        lambda X: jax.device_put(X, jax.devices()[-1]),
        lambda X: shard_rows(X, ()),
        lambda X: shard_rows(X, (None, "rows")),
        lambda X: shard_rows(X).astype(jnp.bfloat16),
    ],
    ids=["one device", "replicated", "by columns", "bfloat16"],
)
def test_any_placement_with_host_response(shard_matrix):
    matrix = shard_matrix(simulate_arrays(ROW_COUNT, 4)[0].astype(np.float32))
    fit = pg.linear(matrix, Y)
    assert fit._estimate.design.is_on_device
    assert_agrees(fit, pg.linear(np.asarray(matrix), Y))


def test_float32_pass_allocates_less_than_its_input():
    matrix = DeviceMatrix.from_array(jax.device_put(np.ones((2**19, 64), "f4"), jax.devices()[-1]))
    run_pass = create_source(Rows(matrix, np.ones(2**19))).create_pass(Centring(True, np.ones(64)))
    with jax.enable_x64(True):
        lowered = jax.jit(lambda run: run(Compilable(design._compute_augmented_gram))).lower(
            run_pass
        )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < matrix.array.nbytes


def test_dropped_rows_stay_sharded():
    arrays = replace_item(X, (5, 1), np.nan), replace_item(Y, 9, np.nan)
    weights = replace_item(np.ones(ROW_COUNT), 11, 0)
    keywords = {"missing": "drop", "cov": "HC2"}
    fit = pg.linear(*map(shard_rows, arrays), weights=shard_rows(weights), **keywords)
    expected = pg.linear(*arrays, weights=weights, **keywords)
    assert_agrees(fit, expected)
    assert len(fit._estimate.design.X.array.devices()) == jax.device_count()
    pd.testing.assert_series_equal(fit.residuals(), expected.residuals())
    assert str(fit.summary()) == str(expected.summary())


@pytest.mark.parametrize(
    ("matrix", "y", "keywords"),
    [
        (replace_item(X, (5, 1), np.nan), LABEL, {}),
        (replace_item(X, (5, 1), np.inf), LABEL, {}),
        (X, replace_item(LABEL, 5, np.nan), {}),
        (X, replace_item(LABEL, 5, 0.5), {}),
        (X, LABEL[:-4], {}),
        (X, LABEL, {"weights": -np.ones(ROW_COUNT)}),
        (X, X[:, 0] > np.median(X[:, 0]), {}),
        (X[:, [0, 1, 1]], LABEL, {}),
    ],
    ids=["NaN", "inf", "NaN y", "proportion", "length", "weights", "separation", "collinear"],
)
def test_bad_input_raises_as_on_host(matrix, y, keywords):
    with pytest.raises(pg.Error) as expected:
        pg.logistic(matrix, y, **keywords)
    with pytest.raises(expected.type) as error:
        pg.logistic(*map(shard_rows, (matrix, y)), **jax.tree.map(shard_rows, keywords))
    assert str(error.value) == str(expected.value)


def test_host_operations_match(tmp_path):
    keywords = {"cluster": np.arange(ROW_COUNT) % 30}
    fit = pg.logistic(shard_rows(X), shard_rows(LABEL), **keywords)
    expected = pg.logistic(X, LABEL, **keywords)
    fit.save(tmp_path / "fit")
    for other in (fit, pickle.loads(pickle.dumps(fit)), pg.load(tmp_path / "fit")):
        assert_agrees(other, expected)
    for compute in (pg.Fit.marginal_effects, pg.Fit.influence, pg.Fit.design, pg.Fit.score):
        np.testing.assert_allclose(compute(fit), compute(expected), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("prior", [pg.Ridge(0.1), pg.Lasso(1.2)], ids=["ridge", "lasso"])
def test_wide_data_with_dropped_row_matches_host(prior):
    wide, y, _ = simulate_arrays(40, 300, seed=5)
    keywords = {"prior": prior, "weights": replace_item(np.ones(40), 0, 0)}
    fit = pg.linear(shard_rows(wide), shard_rows(y), **keywords)
    np.testing.assert_allclose(fit.coef, pg.linear(wide, y, **keywords).coef, atol=1e-7)


def test_uncommitted_vector_stays_on_its_device():
    with jax.default_device(device := jax.devices()[-1]):
        fit = pg.linear(jnp.asarray(X[:, 0]), jnp.asarray(Y))
    assert fit._estimate.design.X.array.devices() == {device}


def test_exported_model_can_be_traced():
    fit, expected = pg.logistic(shard_rows(X), shard_rows(LABEL)), pg.logistic(X, LABEL)
    values = {"coef": expected.coef.to_numpy()}
    loglik = jax.jit(lambda values: log_density(fit.model, (), {}, values)[0])(values)
    assert loglik == pytest.approx(expected.loglik, rel=1e-5)
    draws, key = {"coef": np.tile(values["coef"], (2, 1))}, jax.random.key(0)
    np.testing.assert_array_equal(
        Predictive(fit.model, draws)(key, shard_rows(X[:8]))["y"],
        Predictive(expected.model, draws)(key, X[:8])["y"],
    )


def test_user_model_runs_where_its_data_is():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 1))), obs=y)

    y, device = Y.astype(np.float32), jax.devices()[-1]
    for put_array, is_remote in ((np.asarray, False), (jnp.asarray, True)):
        with jax.default_device(device), record_transfers() as copies:
            fit = pg.fit_model(model, put_array(y))
        assert fit.mode["mean"] == pytest.approx(y.sum(dtype=float) / (len(y) + 1))
        assert bool(copies) == is_remote


def test_user_model_takes_sharded_rows():
    def model(X, y):
        coef = numpyro.sample("coef", dist.Normal(0, 5).expand([3]))
        numpyro.sample("y", dist.Normal(X @ coef), obs=y)

    mode = pg.fit_model(model, shard_rows(X), shard_rows(Y)).mode["coef"]
    A = X.astype(float)
    np.testing.assert_allclose(mode, np.linalg.solve(A.T @ A + np.eye(3) / 25, A.T @ Y), rtol=1e-6)


def test_out_of_memory_names_remedies(monkeypatch):
    def allocate_terabytes(block):
        return jnp.cumsum(block.y[0] * jnp.arange(2.0**42))

    monkeypatch.setattr(design, "_compute_augmented_gram", allocate_terabytes)
    with pytest.raises(pg.DataError, match=r"out of memory.*float32.*np\.asarray\(X\)"):
        pg.linear(shard_rows(X), shard_rows(Y))


def test_deleted_array_raises():
    matrix = shard_rows(X)
    fit = pg.linear(matrix, Y)
    matrix.delete()
    with pytest.raises(pg.DataError, match="deleted"):
        fit.residuals()
    with pytest.raises(pg.DataError, match="missing values in 'has been deleted'"):
        pg.linear(shard_rows(X), pd.Series(replace_item(Y, 0, np.nan), name="has been deleted"))
