"""Absorbed fixed effects, with clustered errors, against fixest and pyfixest.

The arguments are an Rscript that has fixest and a Python that has pyfixest. A peer is stopped after
``TIMEOUT`` seconds. Its error is its first slope's distance from ours, in standard errors.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import pplglm as pg
from benchmarks.common import measure_median_seconds, measure_peak_megabytes, print_table

TIMEOUT = 40
RESPONSES = {"linear": "y", "poisson": "count"}

PYFIXEST_SCRIPT = """
import pathlib, sys, time, warnings
import numpy as np, pandas as pd, pyfixest
warnings.simplefilter("ignore")
directory, formula, family = sys.argv[1:]
data = pd.DataFrame({path.name: np.fromfile(path) for path in pathlib.Path(directory).iterdir()})
data = data.astype(dict.fromkeys(["worker", "firm", "product"], int))
fit, seconds = pyfixest.feols if family == "linear" else pyfixest.fepois, []
while len(seconds) < 3 and sum(seconds) < 8:
    start = time.perf_counter()
    result = fit(formula, data, vcov={"CRV1": "firm"})
    seconds.append(time.perf_counter() - start)
print(min(seconds), result.coef().iloc[0], result.se().iloc[0])
"""


def simulate_panel(row_count, is_well_connected, seed=0):
    """Return about ten rows a worker and a hundred a firm, in random order.

    A well connected panel draws each row's firm anew. In the other, one row in thirty is away from
    the worker's own firm: mostly in one nearby, and otherwise in any.
    """
    rng, firm_count = np.random.default_rng(seed), row_count // 100
    worker, firm = rng.integers([[row_count // 10], [firm_count]], size=(2, row_count))
    if not is_well_connected:
        own = rng.integers(firm_count, size=row_count // 10)[worker]
        nearby, draws = (own + rng.integers(-10, 11, row_count)) % firm_count, rng.random(row_count)
        firm = np.select([draws < 1 / 3000, draws < 1 / 30], [firm, nearby], own)
    ids = {"worker": worker, "firm": firm, "product": rng.integers(500, size=row_count)}
    effects = sum(rng.normal(0, 0.4, codes.max() + 1)[codes] for codes in ids.values())
    x1, x2 = rng.normal(size=(2, row_count)) + effects
    eta = 0.3 * x1 - 0.2 * x2 + effects
    columns = {"x1": x1, "x2": x2, "y": rng.normal(eta), "count": rng.poisson(np.exp(eta))}
    return pd.DataFrame(ids | columns)


def fit_pplglm(formula, data, family):
    fit = pg.glm(formula, data, family=family, cluster="firm")
    return fit.coef.iloc[0], fit.stderr.iloc[0]


def time_peer(command, slope):
    """Return its seconds and its error; NaN if it fails or times out."""
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT).stdout
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
        return np.nan, np.nan
    seconds, peer_slope, stderr = map(float, output.split()[-3:])
    return seconds, abs(peer_slope - slope) / stderr


def compare_jobs(rscript, python, seed):
    commands = {
        "fixest": [rscript, Path(__file__).with_suffix(".R")],
        "pyfixest": [python, "-c", PYFIXEST_SCRIPT],
    }
    for is_well_connected in (True, False):
        data = simulate_panel(1_000_000, is_well_connected, seed)
        with tempfile.TemporaryDirectory() as directory:
            for name, column in data.items():
                column.to_numpy(float).tofile(Path(directory, name))
            for family, factors in product(RESPONSES, ["worker + firm", "worker + firm + product"]):
                formula = f"{RESPONSES[family]} ~ x1 + x2 | {factors}"
                seconds, (slope, _) = measure_median_seconds(
                    partial(fit_pplglm, formula, data, family)
                )
                row = {"well connected": is_well_connected, "formula": formula, "s": seconds}
                for name, command in commands.items():
                    result = time_peer([*command, directory, formula, family], slope)
                    row[name], row[f"{name} error"] = result
                yield row | {"ratio": np.fmin(row["fixest"], row["pyfixest"]) / seconds}


def measure_scaling(seed):
    for is_well_connected, row_count in product((True, False), (1_000_000, 10_000_000)):
        data = simulate_panel(row_count, is_well_connected, seed)
        for family, response in RESPONSES.items():
            fit = partial(fit_pplglm, f"{response} ~ x1 + x2 | worker + firm", data, family)
            row = {"well connected": is_well_connected, "family": family, "rows": row_count}
            start = time.perf_counter()  # tracing so few allocations takes no time
            yield row | {"MB": measure_peak_megabytes(fit), "s": time.perf_counter() - start}


if __name__ == "__main__":
    print_table("Fixed effects, 1,000,000 rows", list(compare_jobs(*sys.argv[1:], seed=1)))
    print_table("Growth with the rows", list(measure_scaling(seed=1)))
