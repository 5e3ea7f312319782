"""pplglm's default call against the fastest peer that gets within 1e-3 standard errors.

Arguments select the jobs whose names contain all of them.
"""

import sys
from functools import partial

import numpy as np

import pplglm as pg
from benchmarks import peers, unrepresentative
from benchmarks.common import (
    measure_median_seconds,
    measure_peak_megabytes,
    print_table,
    simulate_arrays,
    simulate_factor_table,
)


def create_simulated_job(family, row_count, column_count, lam=0.0, is_ill_conditioned=True):
    X, y, label = simulate_arrays(row_count, column_count, is_ill_conditioned)
    return create_array_job(family, X, y if family == "linear" else label, lam)


def create_array_job(family, X, y, lam=0.0, weights=None):
    prior = pg.Ridge(lam) if lam else None
    fit = partial(getattr(pg, family), X, y, prior=prior, weights=weights)
    return fit, peers.create_array_calls(family, X, y, lam, weights), X.shape[1] < len(X)


def create_formula_job(family, row_count):
    data, terms = simulate_factor_table(row_count)
    formula = f"{'y' if family == 'linear' else 'label'} ~ {terms}"
    fit = partial(getattr(pg, family), formula, data)
    return fit, peers.create_formula_calls(family, formula, data, fit().coef.index), True


def create_irregular_job(simulate_case):
    X, label, *weights = simulate_case(500_000, 40)
    return create_array_job("logistic", X, label, 0.0, *weights)


def create_hc1_job(family, row_count, column_count):
    X, y, label = simulate_arrays(row_count, column_count)
    y = y if family == "linear" else label
    return partial(getattr(pg, family), X, y, cov="HC1"), peers.create_hc1_calls(family, X, y), True


JOBS = {
    "linear 100,000 x 50": partial(create_simulated_job, "linear", 100_000, 50),
    "ridge 100,000 x 50": partial(create_simulated_job, "linear", 100_000, 50, 0.01),
    "linear 1,000,000 x 100": partial(create_simulated_job, "linear", 10**6, 100),
    "ridge 1,000,000 x 100": partial(create_simulated_job, "linear", 10**6, 100, 0.01),
    "logistic 100,000 x 50": partial(create_simulated_job, "logistic", 100_000, 50),
    "logistic 1,000,000 x 100": partial(create_simulated_job, "logistic", 10**6, 100),
    "logistic 1,000,000 x 100, unit": partial(
        create_simulated_job, "logistic", 10**6, 100, is_ill_conditioned=False
    ),
    "ridge 500 x 20,000": partial(create_simulated_job, "linear", 500, 20_000, 0.1),
    "ridge 500 x 20,000, unit": partial(
        create_simulated_job, "linear", 500, 20_000, 0.1, is_ill_conditioned=False
    ),
    "logistic ridge 500 x 20,000": partial(create_simulated_job, "logistic", 500, 20_000, 0.1),
    "logistic ridge 500 x 20,000, unit": partial(
        create_simulated_job, "logistic", 500, 20_000, 0.1, False
    ),
    "formula, linear, 1,000 rows": partial(create_formula_job, "linear", 1000),
    "formula, logistic, 1,000 rows": partial(create_formula_job, "logistic", 1000),
    "formula, logistic, 1,000,000 rows": partial(create_formula_job, "logistic", 10**6),
    "ridge 20,000 x 1,000": partial(create_simulated_job, "linear", 20_000, 1000, 0.01),
    "linear 8,000 x 25": partial(create_simulated_job, "linear", 8000, 25),
    "logistic 8,000 x 25": partial(create_simulated_job, "logistic", 8000, 25),
    "linear 700 x 8": partial(create_simulated_job, "linear", 700, 8),
    "logistic 1,000 x 10": partial(create_simulated_job, "logistic", 1000, 10),
    **{
        f"logistic 500,000 x 40, {name}": partial(create_irregular_job, simulate_case)
        for name, simulate_case in unrepresentative.CASES.items()
    },
    "linear 500,000 x 40, HC1": partial(create_hc1_job, "linear", 500_000, 40),
    "logistic 500,000 x 40, HC1": partial(create_hc1_job, "logistic", 500_000, 40),
}


def run_job(name, create_job):
    fit, peer_calls, includes_stderr = create_job()
    reference = fit(tol=1e-10)  # the accurate peers' small errors validate it

    def fit_pplglm():
        result = fit()
        return (result.coef, result.stderr)[0] if includes_stderr else result.coef

    def measure_call(tool, call, timeout=0):
        try:
            seconds, coef = measure_median_seconds(call, timeout=timeout)
        except TimeoutError:
            return {"tool": tool, "ms": np.inf, "peak MB": np.nan, "error/SE": np.nan}
        error = (np.abs(np.asarray(coef) - reference.coef) / reference.stderr).max()
        peak_memory = measure_peak_megabytes(call)
        return {"tool": tool, "ms": 1e3 * seconds, "peak MB": peak_memory, "error/SE": error}

    rows, fastest_peer = [measure_call("pplglm", fit_pplglm)], {"ms": np.inf}
    for solver, calls_by_tolerance in peer_calls.items():
        for tolerance, call in calls_by_tolerance.items():
            # A peer that takes three times as long as an accurate one is stopped: "inf".
            timeout = min(max(3e-3 * fastest_peer["ms"], 1), 60)
            rows.append(row := measure_call(f"{solver} {tolerance}".strip(), call, timeout))
            if row["error/SE"] < 1e-3 and row["ms"] < fastest_peer["ms"]:
                fastest_peer = row
            if row["ms"] >= fastest_peer["ms"]:  # a tighter tolerance would only be slower
                break
    print_table(name, [row | {"ms": f"{row['ms']:,.2f}"} for row in rows])
    return {
        "job": name,
        "ms": f"{rows[0]['ms']:,.2f}",
        "peak MB": rows[0]["peak MB"],
        "error/SE": rows[0]["error/SE"],
        "fastest peer": fastest_peer["tool"],
        "its ms": f"{fastest_peer['ms']:,.2f}",
        "ratio": fastest_peer["ms"] / rows[0]["ms"],
    }


if __name__ == "__main__":
    selected_names = [name for name in JOBS if all(word in name for word in sys.argv[1:])]
    print_table("Summary", [run_job(name, JOBS[name]) for name in selected_names])
