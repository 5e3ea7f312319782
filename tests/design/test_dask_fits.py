"""Fits of Dask collections match in-memory fits, on the local scheduler and on a cluster."""

import gc
import os
import pickle
import signal
import time

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, futures_of
from helpers import assert_same_fit, simulate_arrays, simulate_frame

import pplglm as pg
from pplglm.design import dask_passes

FORMULAS = [
    (pg.linear, "y ~ a + log(w) + g * b + C(n)"),
    (pg.logistic, "label ~ a + log(w) + g * b + C(n)"),
]


@pytest.fixture(scope="module")
def uneven_frames():
    """Return a pandas frame and its Dask equivalent.

    One partition is empty, one has a level that the others lack, and one has a single class.
    """
    data = simulate_frame(3000)
    data.loc[:99, "g"] = "east"
    data.loc[2500:, "label"] = 1
    partitions = [data[:1000], data[:0], data[1000:2500], data[2500:]]
    return data, dd.from_map(lambda k: partitions[k], range(4), meta=data[:0])


@pytest.fixture(autouse=True)
def pass_sizes(monkeypatch):
    """Record each pass's partition count, and assert that no task serializes the task graph."""
    sizes, original_run = [], dask_passes._execute_pass

    def record_pass(summarize, partitions, *args):
        assert b"Delayed" not in cloudpickle.dumps(summarize)
        sizes.append(len(partitions))
        return original_run(summarize, partitions, *args)

    monkeypatch.setattr(dask_passes, "_execute_pass", record_pass)
    return sizes


def partition_with_read_log(data, partition_count):
    """Return ``data`` as a Dask frame, and a list that logs the index of each partition read."""
    reads, row_indices = [], np.array_split(np.arange(len(data)), partition_count)
    dask_data = dd.from_map(
        lambda k: reads.append(k) or data.iloc[row_indices[k]],
        range(partition_count),
        meta=data[:0],
    )
    return dask_data, reads


@pytest.mark.parametrize(("fit_function", "formula"), FORMULAS)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"weights": "w", "freq_weights": "n", "offset": "o", "cov": "HC3"},
        {"cluster": "firm"},
        {"prior": pg.Ridge(0.1, standardize=True)},
        {"prior": pg.WeaklyInformative()},
    ],
)
def test_dask_fit_matches_in_memory_fit(uneven_frames, fit_function, formula, keywords):
    data, dask_data = uneven_frames
    fit = fit_function(formula, dask_data, **keywords)
    expected = fit_function(formula, data, **keywords)
    assert list(fit.coef.index) == list(expected.coef.index)
    assert_same_fit(fit, expected)
    assert fit.aic == pytest.approx(expected.aic)
    intervals = fit.predict(dask_data, "mean")
    assert isinstance(intervals, dd.DataFrame)
    pd.testing.assert_frame_equal(intervals.compute(), expected.predict(data, "mean"), atol=1e-6)


def test_pass_count_is_bounded(uneven_frames, pass_sizes):
    str(pg.linear(FORMULAS[0][1], uneven_frames[1]))
    assert len(pass_sizes) == 2
    pass_sizes.clear()
    str(pg.logistic(FORMULAS[1][1], uneven_frames[1]))
    assert len(pass_sizes) <= 10


@pytest.mark.parametrize("sort_column", [None, "label", "a", "g"])
def test_partition_subsample_start_gives_same_fit_in_few_passes(pass_sizes, sort_column):
    data, formula = simulate_frame(40_000), "label ~ a + b + g"
    data = data if sort_column is None else data.sort_values(sort_column)
    fit = pg.logistic(formula, partition_with_read_log(data, 10)[0], weights="w", cov="model")
    assert_same_fit(fit, pg.logistic(formula, data, weights="w", cov="model"))
    assert 2 in pass_sizes
    assert pass_sizes.count(10) <= (6 if sort_column is None else 9)


def test_empty_partitions_are_skipped_after_first_pass(pass_sizes):
    data = simulate_frame(40_000).assign(year=np.arange(40_000) // 1000)
    dask_data = dd.from_pandas(data, npartitions=10)
    fit = pg.logistic("label ~ a", dask_data[dask_data.year >= 4].query("year < 8 or year >= 12"))
    assert_same_fit(fit, pg.logistic("label ~ a", data.query("4 <= year < 8 or year >= 12")))
    assert pass_sizes[0] == 10 and max(pass_sizes[1:]) == 8


def test_sample_raises_after_data_is_modified():
    data = simulate_frame(3000)
    dask_data = dd.from_map(lambda k: data[k::2], range(2), meta=data[:0])
    fit = pg.logistic("label ~ a + b", dask_data)
    data["b"] *= 1.015
    with pytest.raises(pg.DataError, match="has been changed"):
        fit.sample()


def test_partition_size_estimate_preserves_global_random_state():
    data = simulate_frame(400).astype({"g": object})
    with dask.config.set({"dataframe.convert-string": False}):
        before = pickle.dumps(np.random.get_state())
        pg.linear("y ~ a + g", dd.from_pandas(data, npartitions=2))
    assert pickle.dumps(np.random.get_state()) == before


def test_unrepresentative_subsample_start_is_discarded(pass_sizes):
    data = simulate_frame(40_000)
    flipped = np.isin(np.arange(len(data)) // 4000, [2, 7])
    data["label"] = data.label.where(~flipped, (data.b < data.b.median()) * 1)
    data.loc[flipped, "b"] *= 0.01
    fit = pg.logistic("label ~ a + b", partition_with_read_log(data, 10)[0])
    assert_same_fit(fit, pg.logistic("label ~ a + b", data))
    assert pass_sizes.count(10) <= 9


def test_partitions_are_cached_only_below_memory_limit_and_during_fit(monkeypatch, pass_sizes):
    data = simulate_frame(3000)
    dask_data, reads = partition_with_read_log(data, 3)
    fit = pg.logistic(dask_data[["a", "b"]], dask_data.label)
    fit_read_count = len(reads)
    assert fit_read_count <= 6 < sum(pass_sizes)  # X and y may be read separately
    fit.marginal_effects()
    assert len(reads) > fit_read_count

    monkeypatch.setattr(dask_passes, "MEMORY_LIMIT", 100_000)
    reads.clear()
    pass_sizes.clear()
    assert_same_fit(pg.logistic("label ~ a + b", dask_data), fit)
    assert len(reads) == sum(pass_sizes)


def test_dask_array_or_frame_as_x_matches_in_memory_fit(uneven_frames):
    X, y, label = simulate_arrays(5000)
    dask_data = da.from_array(X, (1200, 3))
    assert_same_fit(
        pg.linear(dask_data, da.from_array(y, 700), weights=label + 1),
        pg.linear(X, y, weights=label + 1),
    )
    fit = pg.logistic(dask_data, label)
    assert_same_fit(fit, pg.logistic(X, label))
    assert isinstance(fit.predict(dask_data), da.Array)
    np.testing.assert_allclose(fit.predict(dask_data, "mean").compute(), fit.predict(X, "mean"))
    np.testing.assert_array_equal(fit.classify(dask_data).compute(), fit.classify(X))
    X[[3, 4000], 1] = np.nan
    for keywords in ({"missing": "drop"}, {"weights": 1.0 * np.isfinite(X[:, 1])}):
        dask_data = da.from_array(X, (1200, 3))
        assert_same_fit(pg.linear(dask_data, y, **keywords), pg.linear(X, y, **keywords))
    data, dask_data = uneven_frames
    assert_same_fit(pg.linear(dask_data[["a", "b"]], dask_data.y), pg.linear("y ~ a + b", data))


def test_parquet_with_text_labels_matches_in_memory_fit(tmp_path):
    data = simulate_frame(900).astype({"g": "category"})
    data.loc[[5, 700], "a"] = np.nan
    dd.from_pandas(data, npartitions=3).to_parquet(tmp_path)
    dask_data = dd.read_parquet(tmp_path)
    with pytest.raises(pg.DataError, match=r"'a' \(2\)"):
        pg.logistic("h ~ a + g", dask_data)
    fit = pickle.loads(pickle.dumps(pg.logistic("h ~ a + g", dask_data, missing="drop")))
    assert_same_fit(fit, pg.logistic("h ~ a + g", data, missing="drop"))
    pd.testing.assert_series_equal(
        fit.classify(dask_data).compute(), fit.classify(data), check_dtype=False
    )


def test_invalid_or_unsupported_dask_call_raises(uneven_frames):
    dask_data = uneven_frames[1]
    for call, error, message in [
        (lambda: pg.linear("y ~ center(a)", dask_data), pg.DataError, "whole data"),
        (lambda: pg.linear("y ~ I(a - a.mean())", dask_data), pg.DataError, "whole data"),
        (lambda: pg.linear("y ~ log(b)", dask_data), pg.DataError, "undefined"),
        (lambda: pg.linear("y ~ aa", dask_data), pg.DataError, "Did you mean"),
        (lambda: pg.linear("y ~ a", dask_data[dask_data.a > 99]), pg.DataError, "no rows"),
        (lambda: pg.linear("y ~ a + I(2 * a)", dask_data), pg.CollinearityError, "'a'"),
        (lambda: pg.logistic("I(b > 0) ~ a + b", dask_data), pg.SeparationError, "'b'"),
        (lambda: pg.logistic("label ~ a", dask_data, prior=pg.Jeffreys()), pg.DataError, "Dask"),
        (lambda: pg.linear("y ~ a", dask_data).residuals(), pg.DataError, "Dask"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_loo_lam_and_linear_posterior_match_in_memory_fit(uneven_frames):
    data, dask_data = uneven_frames
    fit, expected = (
        pg.linear("y ~ a + b + c + g", d, prior=pg.Ridge("loo")) for d in (dask_data, data)
    )
    assert fit.lam == pytest.approx(expected.lam, rel=1e-3)
    mean = fit.sample().posterior["coef"].mean(("chain", "draw")).to_numpy()
    assert ((mean - expected.coef).abs() / expected.stderr).max() < 0.1


def test_logistic_draws_match_in_memory_draws(uneven_frames):
    data, dask_data = uneven_frames
    fit, expected = (pg.logistic("label ~ a + b + g", d) for d in (dask_data, data))
    draws, expected_draws = (f.sample(seed=1).posterior["coef"].to_numpy() for f in (fit, expected))
    np.testing.assert_allclose(draws, expected_draws, atol=1e-4 * expected.stderr.min())
    with pytest.raises(pg.DataError, match="NUTS needs the rows in memory"):
        fit.sample(method="nuts")


@pytest.fixture(scope="module")
def client():
    settings = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client


def wait_until_empty(client):
    """Return whether the workers release all keys within 30 seconds."""
    deadline = time.monotonic() + 30
    while client.who_has() and time.monotonic() < deadline:
        time.sleep(0.05)
    return not client.who_has()


@pytest.mark.parametrize(("fit_function", "formula"), FORMULAS)
def test_cluster_fit_matches_in_memory_fit_and_releases_data(
    uneven_frames, client, fit_function, formula
):
    data, dask_data = uneven_frames
    fit = fit_function(formula, dask_data)
    assert_same_fit(fit, fit_function(formula, data))
    assert wait_until_empty(client)
    assert_same_fit(pickle.loads(cloudpickle.dumps(fit)), fit)


@pytest.mark.parametrize(
    ("formula", "keywords"),
    [("label ~ log(b)", {}), ("n ~ a", {}), ("label ~ a", {"cov": "HC9"}), ("I(b > 0) ~ b", {})],
)
def test_failed_fit_releases_cluster_data(uneven_frames, client, formula, keywords):
    with pytest.raises(pg.Error) as exc_info:
        pg.logistic(formula, uneven_frames[1], **keywords)
    # exc_info keeps the traceback alive, so garbage collection cannot release the data.
    assert wait_until_empty(client), exc_info


def test_client_takes_precedence_over_configured_scheduler(uneven_frames, client):
    with dask.config.set(scheduler="threads"):
        fit = pg.linear("y ~ a", uneven_frames[1])
    assert_same_fit(fit, pg.linear("y ~ a", uneven_frames[0]))


def test_fit_retains_persisted_data(uneven_frames, client, monkeypatch):
    fit = pg.linear("y ~ a", uneven_frames[1].persist())
    gc.collect()
    time.sleep(0.5)  # lets the scheduler delete any released keys
    assert fit.compare_closed_form().difference.abs().max() < 1e-9
    monkeypatch.setattr(dask_passes, "get_current_client", lambda: None)
    with pytest.raises(pg.DataError, match="client has closed"):
        fit.compare_closed_form()


def test_fit_recovers_from_worker_exit_during_read(uneven_frames, client, tmp_path, monkeypatch):
    data, dask_data = uneven_frames
    monkeypatch.setattr(dask_passes, "_CACHE_MEMORY_FRACTION", 0)

    def kill_worker_once(partition):
        if len(partition) == 1500:
            with open(tmp_path / "visits", "a") as log:
                log.write("x")
            if (tmp_path / "visits").read_text() == "xxx":
                os._exit(1)
        return partition

    formula = FORMULAS[1][1]
    fit = pg.logistic(formula, dask_data.map_partitions(kill_worker_once, meta=dask_data._meta))
    assert len((tmp_path / "visits").read_text()) > 3
    assert_same_fit(fit, pg.logistic(formula, data))


def test_fit_recovers_from_loss_of_cached_partitions(
    uneven_frames, client, pass_sizes, monkeypatch
):
    data, dask_data = uneven_frames
    client.wait_for_workers(2)
    original_run = dask_passes.run_pass

    def kill_worker_once(summarize, partitions, combine):
        if len(pass_sizes) == 2:
            worker_address = client.who_has(futures_of(partitions[0]))[partitions[0].key][0]
            os.kill(client.run(os.getpid, workers=[worker_address])[worker_address], signal.SIGKILL)
        return original_run(summarize, partitions, combine)

    monkeypatch.setattr(dask_passes, "run_pass", kill_worker_once)
    assert_same_fit(pg.logistic(FORMULAS[1][1], dask_data), pg.logistic(FORMULAS[1][1], data))
    assert len(pass_sizes) > 3
