"""A lasso path of 50 values, against glmnet, adelie, skglm and scikit-learn.

Each tool gets the loosest tolerance at which every slope is within 1e-4 of the largest. A run is
stopped after ``TIMEOUT`` seconds. The arguments are an Rscript that has glmnet, and a Python
that has adelie, which needs an older NumPy.
"""

import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.special import expit
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, LassoCV, LogisticRegression, lasso_path

import pplglm as pg
from benchmarks.common import measure_median_seconds, print_table

TIMEOUT, ACCURACY = 20, 1e-4

ADELIE_SCRIPT = """
import os, sys, time
import adelie, numpy as np
data_directory, row_count, family, tol = sys.argv[1:]
os.chdir(data_directory)
X, y = np.fromfile("X").reshape((int(row_count), -1), order="F"), np.fromfile("y")
seconds = []
while len(seconds) < 2 and sum(seconds) < 3:
    start = time.perf_counter()
    state = adelie.grpnet(X, getattr(adelie.glm, family)(y), lmda_path=np.fromfile("alphas"),
        tol=float(tol), irls_tol=float(tol), early_exit=False, progress_bar=False, max_iters=10**8)
    seconds.append(time.perf_counter() - start)
np.append(min(seconds), state.betas.toarray()).tofile("result")
"""


def simulate_sparse_signal(row_count, column_count, family, active_count, correlation, seed=0):
    rng = np.random.default_rng(seed)
    X, slopes = rng.normal(size=(column_count, row_count)), np.zeros(column_count)
    for j in range(1, column_count):
        X[j] = correlation * X[j - 1] + np.sqrt(1 - correlation**2) * X[j]
    indices = rng.choice(column_count, active_count, replace=False)
    slopes[indices] = rng.normal(size=active_count) * np.sqrt(5 / active_count)
    eta = slopes @ X
    if family == "linear":
        return X.T, eta + rng.normal(size=row_count)
    return X.T, 1.0 * (rng.random(row_count) < expit(eta))


def fit_pplglm(X, y, family, lams, tol):
    return pg.lasso_path(X, y, family=family, lams=lams, tol=tol).coef.to_numpy()[:, 1:]


def fit_sklearn(X, y, family, alphas, tol):
    if family == "linear":
        centred = X - X.mean(axis=0), y - y.mean()
        return lasso_path(*centred, alphas=alphas, tol=tol, max_iter=10**6)[1].T
    model = LogisticRegression(l1_ratio=1, solver="saga", tol=tol, warm_start=True, max_iter=10**5)
    return np.array(
        [model.set_params(C=1 / (len(y) * a)).fit(X, y).coef_[0].copy() for a in alphas]
    )


def fit_skglm(X, y, family, alphas, tol):
    import skglm

    estimator_class = skglm.Lasso if family == "linear" else skglm.SparseLogisticRegression
    model, y = estimator_class(tol=tol, warm_start=True), y if family == "linear" else 2 * y - 1
    return np.array([model.set_params(alpha=a).fit(X, y).coef_.ravel().copy() for a in alphas])


def time_in_process(function, *arguments):
    return measure_median_seconds(partial(function, *arguments), timeout=TIMEOUT)


def time_in_subprocess(command, data_directory, row_count, family, tol):
    name = "gaussian" if family == "linear" else "binomial"
    arguments = [*command, data_directory, str(row_count), name, str(tol)]
    subprocess.run(arguments, check=True, capture_output=True, timeout=TIMEOUT)
    seconds, *slopes = np.fromfile(Path(data_directory) / "result")
    return seconds, np.reshape(slopes, (50, -1))


def time_first_accurate_fit(time_fit, tolerances, reference):
    """Return the seconds at the loosest tolerance that reaches ``ACCURACY``, or infinity."""
    # Numba wraps a timeout in a SystemError.
    with suppress(TimeoutError, SystemError, subprocess.TimeoutExpired):
        for tol in tolerances:
            seconds, slopes = time_fit(tol)
            if abs(slopes - reference).max() < ACCURACY * abs(reference).max():
                return seconds
    return np.inf


def compare_job(rscript, python, row_count, column_count, family, active_count=20, correlation=0.8):
    X, y = simulate_sparse_signal(row_count, column_count, family, active_count, correlation)
    lams = pg.lasso_path(X, y, family=family).coef.index.to_numpy()
    reference, alphas = fit_pplglm(X, y, family, lams, 1e-9), lams / (1 + (family == "linear"))
    row = {"job": f"{family} {row_count:,} x {column_count:,}"}
    row["default"] = time_in_process(fit_pplglm, X, y, family, lams, None)[0]
    time_fit = partial(time_in_process, fit_pplglm, X, y, family, lams)
    row["pplglm"] = time_first_accurate_fit(time_fit, [1e-1, 1e-2, 1e-3, 1e-4], reference)
    peers = {}
    with tempfile.TemporaryDirectory() as data_directory:
        for name, values in {"X": X.T, "y": y, "alphas": alphas}.items():
            values.tofile(Path(data_directory) / name)
        job = data_directory, row_count, family
        glmnet = partial(time_in_subprocess, [rscript, Path(__file__).with_suffix(".R")], *job)
        adelie = partial(time_in_subprocess, [python, "-c", ADELIE_SCRIPT], *job)
        seconds, slopes = glmnet(1e-7)
        row |= {
            "glmnet's default": seconds,
            "its error": abs(slopes - reference).max() / abs(reference).max(),
        }
        for name, time_fit in (("glmnet", glmnet), ("adelie", adelie)):
            tolerances = [1e-10, 1e-11, 1e-12, 1e-13, 1e-14]
            peers[name] = time_first_accurate_fit(time_fit, tolerances, reference)
    for name, peer in (("skglm", fit_skglm), ("sklearn", fit_sklearn)):
        if (name, family) != ("sklearn", "logistic"):  # SAGA runs for many minutes, uninterrupted
            time_fit = partial(time_in_process, peer, X, y, family, alphas)
            peers[name] = time_first_accurate_fit(time_fit, [1e-4, 1e-5, 1e-6, 1e-7], reference)
    return row | peers | {"ratio": min(peers.values()) / row["pplglm"]}


def compare_cross_validation():
    X, y = load_diabetes(return_X_y=True)
    ours = measure_median_seconds(partial(pg.linear, X, y, prior=pg.Lasso("cv")))[0]
    peer = measure_median_seconds(partial(LassoCV(cv=10, alphas=50).fit, X, y))[0]
    return {"job": "cv, diabetes", "pplglm": ours, "sklearn": peer, "ratio": peer / ours}


def compare_single_fit(lam=0.06):
    X, y = simulate_sparse_signal(5000, 2000, "linear", 600, 0.0)
    seconds, fit = measure_median_seconds(partial(pg.linear, X, y, prior=pg.Lasso(lam)))
    time_fit = partial(time_in_process, lambda tol: Lasso(lam / 2, tol=tol).fit(X, y).coef_)
    peer = time_first_accurate_fit(time_fit, 10.0 ** -np.arange(4, 11), fit.coef.to_numpy()[1:])
    return {
        "job": "one fit, 5,000 x 2,000",
        "pplglm": seconds,
        "sklearn": peer,
        "ratio": peer / seconds,
    }


def compare_sparse_logistic(row_count=50_000, column_count=100_000, lam=5.5e-5):
    import skglm

    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((row_count, column_count), density=5e-4, rng=rng, format="csr")
    slopes = 3 * rng.normal(size=column_count) * (rng.random(column_count) < 0.05)
    y = np.where(rng.random(row_count) < expit(X @ slopes), 1, -1)
    seconds, fit = measure_median_seconds(partial(pg.logistic, X, y, prior=pg.Lasso(lam)))
    reference, C = fit.coef.to_numpy()[1:], 1 / (row_count * lam)
    estimators = {
        "liblinear": partial(
            LogisticRegression, l1_ratio=1, solver="liblinear", C=C, intercept_scaling=100
        ),
        "skglm": partial(skglm.SparseLogisticRegression, lam),
    }
    peers = {}
    for name, create_estimator in estimators.items():

        def fit_peer(tol, create_estimator=create_estimator):
            return create_estimator(tol=tol).fit(X, y).coef_.ravel()

        time_fit = partial(time_in_process, fit_peer)
        peers[name] = time_first_accurate_fit(time_fit, 10.0 ** -np.arange(4, 11), reference)
    row = {"job": f"sparse logistic, {np.count_nonzero(reference):,} nonzero", "pplglm": seconds}
    return row | peers | {"ratio": min(peers.values()) / seconds}


if __name__ == "__main__":
    print_table("Seconds", [compare_cross_validation(), compare_single_fit()])
    print_table("Seconds", [compare_sparse_logistic()])
    print_table("Seconds", [compare_job(*sys.argv[1:], 5000, 2000, "linear", 600, 0.0)])
    for shape in ((100_000, 200), (500, 10_000)):
        for family in ("linear", "logistic"):
            print_table("Seconds", [compare_job(*sys.argv[1:], *shape, family)])
