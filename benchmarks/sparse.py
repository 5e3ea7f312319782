"""Ridge on a sparse 200,000 x 50,000 matrix with 30 entries a row."""

from functools import partial

import numpy as np
import scipy.sparse
from scipy.special import expit

import pplglm as pg
from benchmarks import peers
from benchmarks.common import (
    call_with_timeout,
    measure_interleaved,
    measure_peak_megabytes,
    print_table,
)

ROW_COUNT, COLUMN_COUNT, ENTRIES_PER_ROW, LAM = 200_000, 50_000, 30, 1e-5
ACCURACIES = 1e-5, 1e-8


def simulate_sparse(is_skewed):
    """Return X, y and labels. With ``is_skewed``, column densities resemble word frequencies."""
    rng = np.random.default_rng(0)
    fractions = rng.random(ROW_COUNT * ENTRIES_PER_ROW) ** (4 if is_skewed else 1)
    columns = (COLUMN_COUNT * fractions).astype(np.int32)
    rows = np.repeat(np.arange(ROW_COUNT, dtype=np.int32), ENTRIES_PER_ROW)
    X = scipy.sparse.csr_array((rng.random(len(rows)), (rows, columns)), (ROW_COUNT, COLUMN_COUNT))
    eta = X @ rng.normal(size=COLUMN_COUNT) / 3
    return X, eta + rng.normal(size=ROW_COUNT), (rng.random(ROW_COUNT) < expit(eta)) * 1.0


def find_accurate_calls(calls_by_tolerance, reference):
    """Yield, for each relative error in ``ACCURACIES``, the loosest call that reaches it."""
    remaining_accuracies = list(ACCURACIES)
    for tolerance, call in calls_by_tolerance.items():
        try:
            coef = call_with_timeout(10, call)
        except TimeoutError:
            return
        error = np.linalg.norm(coef - reference) / np.linalg.norm(reference)
        while remaining_accuracies and error < remaining_accuracies[0]:
            yield {"accuracy": remaining_accuracies.pop(0), "tol": tolerance, "error": error}, call
        if not remaining_accuracies:
            return


def compare_family(family, X, y):
    """Yield the timings of every tool at two accuracies, and of pplglm's default."""

    def fit_pplglm(tol):
        return getattr(pg, family)(X, y, prior=pg.Ridge(LAM), tol=tol).coef.to_numpy()

    reference = fit_pplglm(1e-9)
    pplglm_calls = {f"{10.0**-k:g}": partial(fit_pplglm, 10.0**-k) for k in range(7)}
    default = {"tool": "pplglm", "tol": "default"}
    default["error"] = np.linalg.norm(fit_pplglm(None) - reference) / np.linalg.norm(reference)
    entries = [(default, partial(fit_pplglm, None))]
    calls_by_tool = {"pplglm": pplglm_calls} | peers.create_array_calls(family, X, y, LAM)
    for tool, calls in calls_by_tool.items():
        entries += [
            ({"tool": tool} | row, call) for row, call in find_accurate_calls(calls, reference)
        ]
    for (row, call), seconds in zip(entries, measure_interleaved([call for _, call in entries])):
        yield row | {"ms": round(1e3 * seconds), "peak MB": round(measure_peak_megabytes(call))}


if __name__ == "__main__":
    for is_skewed in (False, True):
        X, y, label = simulate_sparse(is_skewed)
        for family, response in (("linear", y), ("logistic", label)):
            print_table(
                f"{family}, {'skewed' if is_skewed else 'even'} columns",
                list(compare_family(family, X, response)),
            )
