"""Parquet data larger than a cluster's memory, and logistic regression against dask-glm."""

import logging
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from dask_glm import algorithms
from distributed import Client, LocalCluster

import pplglm as pg
from benchmarks.common import measure_interleaved, print_table, simulate_arrays

WORKER_BYTES, ROWS_PER_FILE, COLUMN_COUNT = 1.2e9, 100_000, 40
FILE_COUNT = 300  # 10 GB of data, for 2.4 GB of worker memory


def write_files(output_directory):
    """Write ``FILE_COUNT`` samples of one simulated table, and return their paths."""
    X, y, label = simulate_arrays(10 * ROWS_PER_FILE, COLUMN_COUNT)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, label=label)
    for k in range(FILE_COUNT):
        partition = table.sample(ROWS_PER_FILE, random_state=k)
        path = output_directory / f"{k:03}.parquet"
        partition.to_parquet(path, index=False, use_dictionary=False, compression=None)
    return sorted(output_directory.iterdir())


def measure_time_and_worker_memory(function, workers):
    """Return the call's seconds, and the peak resident MB of any worker during it."""
    rss_samples, done = [], threading.Event()

    def poll_memory():
        while not done.wait(0.02):
            rss_samples.append(max(worker.memory_info().rss for worker in workers))

    threading.Thread(target=poll_memory, daemon=True).start()
    start = time.perf_counter()
    function()
    done.set()
    return {"s": time.perf_counter() - start, "worker peak MB": round(max(rss_samples) / 1e6)}


def measure_out_of_core(files, workers):
    terms = " + ".join(f"x{j}" for j in range(COLUMN_COUNT))
    pg.linear(f"y ~ {terms}", dd.read_parquet(files[:4]))  # the workers import pplglm
    for fit_function, response in ((pg.linear, "y"), (pg.logistic, "label")):
        for selected_files in (files[: FILE_COUNT // 10], files):
            fit = partial(fit_function, f"{response} ~ {terms}", dd.read_parquet(selected_files))
            gigabytes = sum(file.stat().st_size for file in selected_files) / 1e9
            row_count = len(selected_files) * ROWS_PER_FILE
            job = {"fit": fit_function.__name__, "rows": f"{row_count:,}", "GB": gigabytes}
            yield job | measure_time_and_worker_memory(fit, workers)


def compare_dask_glm(files, persist):
    """Compare with dask-glm's newton: its admm is far slower, and its lbfgs fails on SciPy 1.18."""
    table = dd.read_parquet(files).to_dask_array(lengths=True)
    X, y = table[:, :COLUMN_COUNT], table[:, -1]
    X_with_intercept = da.hstack([da.ones_like(X[:, :1]), X]).rechunk({1: -1})
    if persist:
        X, y, X_with_intercept = (
            a.map_blocks(np.copy, order="C").persist() for a in (X, y, X_with_intercept)
        )
    in_memory = pd.concat(map(pd.read_parquet, files)).to_numpy()
    reference = pg.logistic(in_memory[:, :COLUMN_COUNT], in_memory[:, -1], tol=1e-10)
    calls = {
        "pplglm": lambda: pg.logistic(X, y).coef,
        "dask-glm newton": partial(algorithms.newton, X_with_intercept, y, tol=1e-4),
    }
    results = [call() for call in calls.values()]
    for tool, coef, seconds in zip(calls, results, measure_interleaved(calls.values())):
        error = (np.abs(np.asarray(coef) - reference.coef) / reference.stderr).max()
        yield {"tool": tool, "persisted": persist, "s": seconds, "error/SE": error}


def create_cluster(memory_limit):
    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.ERROR}
    return LocalCluster(n_workers=2, memory_limit=memory_limit, **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data_directory:
        files = write_files(Path(data_directory))
        with create_cluster(WORKER_BYTES) as cluster, Client(cluster):
            workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
            print_table("Two workers of 1.2 GB each", list(measure_out_of_core(files, workers)))
        with create_cluster(4e9) as cluster, Client(cluster):
            rows = [
                row for persist in (False, True) for row in compare_dask_glm(files[:20], persist)
            ]
            print_table(f"Logistic, 2,000,000 x {COLUMN_COUNT}", rows)
