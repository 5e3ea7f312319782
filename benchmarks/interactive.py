"""Costs of an interactive session: start-up, fits of many shapes, many fits, and predictions."""

import resource
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression

import pplglm as pg
from benchmarks.common import (
    measure_median_seconds,
    print_table,
    simulate_arrays,
    simulate_factor_table,
)

SCRIPT_PREAMBLE = """
import numpy as np, pandas as pd
data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["y", "a", "b"])
"""
FIRST_FIT_SCRIPTS = {
    "pplglm": "import pplglm as pg; print(pg.linear('y ~ a + b', data))",
    "statsmodels": (
        "import statsmodels.formula.api as smf; print(smf.ols('y ~ a + b', data).fit().summary())"
    ),
}


def measure_startup():
    def run_script(code):
        command = [sys.executable, "-c", SCRIPT_PREAMBLE + code]
        subprocess.run(command, check=True, capture_output=True)

    seconds = {
        tool: measure_median_seconds(partial(run_script, code), 8)[0]
        for tool, code in FIRST_FIT_SCRIPTS.items()
    }
    print_table("A new process: import, fit and print (s)", [seconds])


def time_random_fit(rng):
    """Return the seconds of a fit with 50 to 20,000 rows, 2 to 40 columns and a random lam."""
    X, y, label = simulate_arrays(int(50 * 400 ** rng.random()), rng.integers(2, 41), seed=rng)
    fit_function, y = (pg.linear, y) if rng.random() < 0.5 else (pg.logistic, label)
    start = time.perf_counter()
    _ = fit_function(X, y, prior=pg.Ridge(10 ** rng.uniform(-4, 0))).stderr
    return time.perf_counter() - start


def measure_repeated_fits():
    events, rng, rows, seconds = [], np.random.default_rng(0), [], []
    jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.append(name))
    for fit_count in (30, 100, 1100):
        seconds += [time_random_fit(rng) for _ in range(fit_count - len(seconds))]
        compile_count = sum("backend_compile" in name for name in events)
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        rows.append(
            {
                "fits": fit_count,
                "s": sum(seconds),
                "compiles": compile_count,
                "peak MB": peak_memory,
            }
        )
    print_table("Fits of many shapes, in a process that has made none", rows)


def measure_predictions():
    X, _, label = simulate_arrays(10**6, 50)
    data, terms = simulate_factor_table(10**6)
    training_rows, A = slice(5000), sm.add_constant(X)
    X_train, label_train = X[training_rows], label[training_rows]
    fit = pg.logistic(X_train, label_train)
    formula_fit = pg.logistic(f"label ~ {terms}", data[training_rows])
    sklearn = LogisticRegression(solver="newton-cholesky").fit(X_train, label_train)
    logit = sm.Logit(label_train, A[training_rows]).fit(disp=0)
    formula_logit = smf.logit(f"label ~ {terms}", data[training_rows]).fit(disp=0)
    calls = {
        "arrays: pplglm": (fit.predict, X),
        "arrays: scikit-learn": (sklearn.predict_proba, X),
        "arrays: statsmodels": (logit.predict, A),
        "formula: pplglm": (formula_fit.predict, data),
        "formula: statsmodels": (formula_logit.predict, data),
    }
    rows = [
        {"tool": tool}
        | {
            f"{n:,} row(s)": 1e3 * measure_median_seconds(partial(call, new_data[:n]))[0]
            for n in (1, 10**6)
        }
        for tool, (call, new_data) in calls.items()
    ]
    print_table("Logistic predictions (ms)", rows)


if __name__ == "__main__":
    measure_startup()
    measure_repeated_fits()
    measure_predictions()
