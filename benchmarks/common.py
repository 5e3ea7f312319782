"""Simulated data, timing and table output."""

import signal
import time
import tracemalloc
import warnings
from functools import partial
from timeit import timeit

import numpy as np
import pandas as pd
from scipy.special import expit

warnings.simplefilter("ignore")  # the peers warn of deprecations and of non-convergence

IDLE_SECONDS = 0.2
"""A pause before timing, in which the previous library's threads stop spinning."""


def simulate_arrays(row_count, column_count, is_ill_conditioned=True, seed=0):
    """Return X, a continuous response and a binary label.

    With ``is_ill_conditioned``, the columns are AR(1), unscaled and uncentred.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(column_count, row_count))
    if is_ill_conditioned:
        for j in range(1, column_count):
            X[j] = 0.8 * X[j - 1] + 0.6 * X[j]
    eta = rng.normal(size=column_count) / np.sqrt(column_count) @ X
    X = np.ascontiguousarray(X.T)
    if is_ill_conditioned:
        X *= rng.permutation(np.geomspace(0.1, 100, column_count))
        X += rng.uniform(-5, 5, column_count)
    return X, eta + rng.normal(size=row_count), (rng.random(row_count) < expit(eta)) * 1.0


def simulate_factor_table(row_count, seed=0):
    """Return a frame of ten numeric columns and a 20-level factor, and its formula terms."""
    X, y, label = simulate_arrays(row_count, 10, seed=seed)
    levels = np.array([f"level{k:02}" for k in range(20)])
    data = pd.DataFrame(X).add_prefix("x")
    terms = " + ".join([*data, "g"])
    factor = pd.Categorical(np.random.default_rng(seed).choice(levels, row_count))
    return data.assign(g=factor, y=y, label=label), terms


def measure_median_seconds(function, min_total_seconds=1.0, timeout=0):
    """Return the median seconds of repeated calls, and the result of the warm-up call.

    A warm-up call that exceeds ``timeout`` seconds raises ``TimeoutError``.
    """
    time.sleep(IDLE_SECONDS)
    result = call_with_timeout(timeout, function)
    seconds = []
    while len(seconds) < 3 or (sum(seconds) < min_total_seconds and len(seconds) < 500):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), result


def measure_interleaved(functions, round_count=5):
    """Return each function's median seconds. Interleaving spreads background load evenly."""
    pause = partial(time.sleep, IDLE_SECONDS)
    seconds = [[timeit(call, pause, number=1) for call in functions] for _ in range(round_count)]
    return np.median(seconds, axis=0)


def call_with_timeout(timeout, function):
    """Return the function's result, or raise ``TimeoutError``. ``timeout=0`` sets no limit."""

    def raise_timeout(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        return function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def measure_peak_megabytes(function):
    """Return the peak MB that Python and NumPy allocate during a call, excluding its inputs."""
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def print_table(title, rows):
    table = pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format)
    print(f"\n{title}\n{table}", flush=True)
