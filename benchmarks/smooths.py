"""Smooths against the fastest of mgcv's routes, some of which round x.

Give the path of an Rscript that has mgcv as the first argument. Others select jobs by name.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import pplglm as pg
from benchmarks.common import measure_median_seconds, measure_peak_megabytes, print_table

ROW_COUNTS = 5000, 50_000, 500_000
FOUR_SMOOTHS = " + ".join(f"s(x{j}, bs='cr')" for j in range(4))

# For each job: the formula, which R reads too, the family, and R's name for it.
JOBS = {
    "linear": (f"y ~ {FOUR_SMOOTHS}", "linear", "gaussian"),
    "logistic": (f"label ~ {FOUR_SMOOTHS}", "logistic", "binomial"),
    "Poisson, by a factor": ("count ~ g + s(x0, bs='cr', by=g)", "poisson", "poisson"),
    "linear, tensor product": ("y ~ te(x0, x1) + s(x2, bs='cr', k=20)", "linear", "gaussian"),
}


def simulate_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.random((4, row_count)), rng.integers(4, size=row_count)
    eta = np.sin(6 * x[0] + g / 4) + np.exp(x[1] * x[0]) - 4 * (x[2] - 0.5) ** 2 - 1
    return (
        pd.DataFrame(x.T)
        .add_prefix("x")
        .assign(
            g=np.array([*"abcd"])[g],
            y=rng.normal(eta),
            label=1 * (rng.random(row_count) < expit(eta)),
            count=rng.poisson(np.exp(eta)),
        )
    )


def fit_pplglm(formula, data, family):
    fit = pg.glm(formula, data, family=family)
    return fit.smooths, fit.stderr, fit.edf


def time_mgcv(rscript, path, row_count, formula, family):
    """Return the name, the seconds and the edf of the fastest route."""
    routes = ["discrete", "discrete_2_threads"] + ["bam", "gam"] * (row_count <= 5000)
    command = [rscript, Path(__file__).with_suffix(".R"), path, formula, family, *routes]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    results = [(name, float(seconds), float(edf)) for name, seconds, edf in map(str.split, lines)]
    return min(results, key=lambda result: result[1])


def compare_jobs(rscript, filters):
    for row_count in ROW_COUNTS:
        data = simulate_table(row_count)
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            data.to_csv(file.name, index=False)
            for name, (formula, family, r_family) in JOBS.items():
                if filters and name not in filters:
                    continue
                fit = partial(fit_pplglm, formula, data, family)
                fit()
                seconds, (*_, edf) = measure_median_seconds(fit)
                route, peer_seconds, peer_edf = time_mgcv(
                    rscript, file.name, row_count, formula, r_family
                )
                row = {
                    "job": name,
                    "rows": row_count,
                    "s": seconds,
                    "MB": measure_peak_megabytes(fit),
                }
                row |= {"route": route, "mgcv s": peer_seconds, "ratio": peer_seconds / seconds}
                yield row | {"edf": edf, "mgcv edf": peer_edf}


if __name__ == "__main__":
    print_table("Smooths", list(compare_jobs(sys.argv[1], sys.argv[2:])))
