"""Classes, censoring and parameters with formulas, against the fastest accurate peer.

Give the path of an Rscript that has ordinal, survival, mgcv and pscl as the argument. Each time
includes standard errors, except scikit-learn's, which has none.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import pplglm as pg
from benchmarks.common import measure_median_seconds, measure_peak_megabytes, print_table

ROW_COUNTS = 10_000, 200_000
TERMS = " + ".join(f"x{j}" for j in range(10))

# For each job: the formula, the keywords of pg.glm, and the peer's package and call.
JOBS = {
    "ordinal": (
        f"rating ~ {TERMS}",
        {"family": "ordinal"},
        ("ordinal", f"clm(factor(rating) ~ {TERMS}, data = rows)"),
    ),
    "censored Weibull": (
        f"time ~ {TERMS}",
        {"family": "weibull", "right_censored": "censored"},
        ("survival", f"survreg(Surv(time, 1 - censored) ~ {TERMS}, rows)"),
    ),
    "formula for sigma": (
        f"y ~ {TERMS}",
        {"parameters": {"sigma": f"~ {TERMS}"}},
        ("mgcv", f"gam(list(y ~ {TERMS}, ~ {TERMS}), gaulss(b = 0), rows)"),
    ),
    "zero-inflated negative binomial": (
        f"count ~ {TERMS}",
        {
            "family": "zero_inflated_negative_binomial",
            "parameters": {"zero_probability": f"~ {TERMS}"},
        },
        ("pscl", f"zeroinfl(count ~ {TERMS}, rows, dist = 'negbin')"),
    ),
}


def simulate_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 10))
    eta, other_eta = rng.normal(size=(2, 10)) @ X.T / 5
    times, limits = np.exp(eta) * rng.weibull(1.5, row_count), rng.exponential(2, row_count)
    counts = rng.poisson(np.exp(1 + eta) * rng.gamma(2, 0.5, row_count))
    return (
        pd.DataFrame(X)
        .add_prefix("x")
        .assign(
            rating=np.digitize(eta + rng.logistic(size=row_count), [-1.5, -0.5, 0.5, 1.5]),
            time=np.minimum(times, limits),
            censored=1 * (times > limits),
            y=eta + np.exp(other_eta / 2) * rng.normal(size=row_count),
            count=counts * (rng.random(row_count) > expit(other_eta - 1)),
        )
    )


def simulate_classes(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 30))
    utilities = X @ rng.normal(size=(30, 6)) / 5 + rng.gumbel(size=(row_count, 6))
    return X, utilities.argmax(axis=1)


def fit_pplglm(*arguments, **keywords):
    fit = pg.glm(*arguments, **keywords)
    fit.summary()
    return fit.loglik


def time_sklearn(X, y):
    """Return the faster solver's time, at a tolerance that reaches 1e-3 standard errors."""

    def fit_model(solver):
        return LogisticRegression(C=np.inf, solver=solver, tol=1e-6, max_iter=1000).fit(X, y)

    results = [measure_median_seconds(partial(fit_model, s)) for s in ("lbfgs", "newton-cholesky")]
    seconds, model = min(results, key=lambda result: result[0])
    return seconds, model.predict_log_proba(X)[np.arange(len(y)), y].sum()


def time_in_r(rscript, data, package, call):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.to_csv(file.name, index=False)
        command = [rscript, Path(__file__).with_suffix(".R"), package, file.name, call]
        result = subprocess.run(command, capture_output=True, check=True)
    return tuple(map(float, result.stdout.split()[-2:]))


def compare_job(name, row_count, fit, peer_name, time_peer):
    start = time.perf_counter()
    fit()
    row = {"job": name, "rows": row_count, "first s": time.perf_counter() - start}
    (seconds, loglik), (peer_seconds, peer_loglik) = measure_median_seconds(fit), time_peer()
    row |= {"s": seconds, "MB": measure_peak_megabytes(fit), "peer": peer_name}
    row |= {"peer s": peer_seconds, "ratio": peer_seconds / seconds}
    return row | {"peer's loglik less ours": peer_loglik - loglik}


def compare_jobs(rscript):
    for row_count in ROW_COUNTS:
        X, y = simulate_classes(row_count)
        fit = partial(fit_pplglm, X, y, family="multinomial")
        yield compare_job("multinomial", row_count, fit, "sklearn", partial(time_sklearn, X, y))
        data = simulate_table(row_count)
        for name, (formula, keywords, peer) in JOBS.items():
            fit = partial(fit_pplglm, formula, data, **keywords)
            yield compare_job(
                name, row_count, fit, peer[0], partial(time_in_r, rscript, data, *peer)
            )


if __name__ == "__main__":
    print_table("Several predictors", list(compare_jobs(sys.argv[1])))
