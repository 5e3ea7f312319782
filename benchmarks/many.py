"""Many small fits: by ``pg.fit_many`` and in a loop, against a loop of statsmodels."""

import numpy as np
import statsmodels.api as sm

import pplglm as pg
from benchmarks.common import measure_median_seconds, print_table, simulate_arrays

STATSMODELS_CLASSES = {"linear": sm.OLS, "logistic": sm.Logit}


def time_loops(family, problems):
    """Return the seconds of a loop of each library, with standard errors."""
    augmented = [(y, sm.add_constant(X)) for X, y in problems]
    calls = {
        "loop": lambda: [pg.glm(X, y, family=family).stderr for X, y in problems],
        "statsmodels": lambda: [STATSMODELS_CLASSES[family](*p).fit(disp=0).bse for p in augmented],
    }
    return {name: measure_median_seconds(call)[0] for name, call in calls.items()}


def compare_groups(family, group_count=1000, row_count=200, column_count=5):
    X, y, label = simulate_arrays(group_count * row_count, column_count)
    y, groups = y if family == "linear" else label, np.arange(len(y)) // row_count
    seconds = measure_median_seconds(lambda: pg.fit_many(X, y, by=groups, family=family))[0]
    problems = list(zip(np.split(X, group_count), np.split(y, group_count)))
    job = f"{family}, {group_count:,} groups of {row_count} x {column_count}"
    return {"job": job, "fit_many": seconds} | time_loops(family, problems)


def compare_columns(response_count=2000, row_count=500, column_count=10):
    X, y, _ = simulate_arrays(row_count, column_count)
    Y = y[:, None] + np.random.default_rng(1).normal(size=(row_count, response_count))
    seconds = measure_median_seconds(lambda: pg.fit_many(X, Y))[0]
    job = f"linear, {response_count:,} columns of Y on {row_count} x {column_count}"
    return {"job": job, "fit_many": seconds} | time_loops("linear", [(X, y) for y in Y.T])


if __name__ == "__main__":
    print_table("Seconds", [*map(compare_groups, STATSMODELS_CLASSES), compare_columns()])
