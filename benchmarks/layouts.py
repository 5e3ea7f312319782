"""Time and extra memory for each memory layout of X, and at a tenth of the rows."""

from functools import partial

import numpy as np
import pandas as pd

import pplglm as pg
from benchmarks.common import (
    measure_median_seconds,
    measure_peak_megabytes,
    print_table,
    simulate_arrays,
)

LAYOUTS = {
    "C order": np.ascontiguousarray,
    "Fortran order": np.asfortranarray,
    "float32": partial(np.asarray, dtype=np.float32),
    "DataFrame": pd.DataFrame,
    "DataFrame of separate columns": lambda X: pd.concat(map(pd.Series, X.T), axis=1),
}


def compute_stderr(fit_function, X, y):
    return fit_function(X, y).stderr


if __name__ == "__main__":
    X, y, label = simulate_arrays(10**6, 100)
    rows = []
    for layout, convert in LAYOUTS.items():
        X_full, X_tenth = convert(X), convert(X[: 10**5])
        for fit_function, response in ((pg.linear, y), (pg.logistic, label)):
            fit = partial(compute_stderr, fit_function, X_full, response)
            seconds = measure_median_seconds(fit)[0]
            fit_tenth = partial(compute_stderr, fit_function, X_tenth, response[: 10**5])
            tenth_seconds = measure_median_seconds(fit_tenth)[0]
            X_megabytes = X.size * (4 if layout == "float32" else 8) / 1e6
            rows.append(
                {
                    "layout": layout,
                    "fit": fit_function.__name__,
                    "ms": round(1e3 * seconds),
                    "over a tenth's time": seconds / tenth_seconds,
                    "extra memory over X": measure_peak_megabytes(fit) / X_megabytes,
                }
            )
    print_table("1,000,000 x 100", rows)
