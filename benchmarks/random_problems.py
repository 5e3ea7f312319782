"""Race random problems against their fastest peer: ``python -m benchmarks.random_problems SEED``.

A second argument sets the number of problems. Each peer gets the loosest tolerance at which its
linear predictor is within 1e-4 sds of ours. Peers get the design matrix ready-made, and compute no
standard errors; so ours are not timed either.
"""

import sys
import time
import warnings
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from glum import GeneralizedLinearRegressor
from scipy.special import expit
from sklearn import linear_model

import pplglm as pg
from benchmarks.common import call_with_timeout, measure_median_seconds, print_table

ACCURACY, TOLERANCES = 1e-4, (1e-4, 1e-6, 1e-8, 1e-10)
MAX_ENTRY_COUNT = 1e7
MIN_REPORTED_SECONDS = 0.02
GLUM_FAMILIES = {"linear": "normal", "logistic": "binomial", "poisson": "poisson", "gamma": "gamma"}


class Problem(NamedTuple):
    family: str
    prior: str
    interface: str
    row_count: int
    column_count: int
    level_count: int
    correlation: float
    active_fraction: float


def draw_problem(rng):
    def draw_count(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(max(high, low)))))

    family = rng.choice(["linear", "logistic", "poisson", "gamma"], p=[0.35, 0.35, 0.2, 0.1])
    prior = rng.choice(["flat", "ridge", "lasso"])
    interface = rng.choice(["array", "frame", "formula", "sparse"])
    row_count = draw_count(500, 500_000)
    max_count = {"formula": 50, "sparse": 50_000}.get(interface, MAX_ENTRY_COUNT / row_count)
    if family == "gamma":  # with more columns, its shape has no estimate
        max_count = min(max_count, row_count / 10)
    if prior == "flat":
        max_count = min(max_count, row_count / 100, 1000)
    column_count = draw_count(50 if interface == "sparse" else 3, max_count)
    level_count = draw_count(2, min(row_count / 200, 1000)) if interface == "formula" else 0
    correlation = 0.0 if interface == "sparse" else rng.choice([0, 0.5, 0.9])
    shape = row_count, column_count, level_count
    return Problem(str(family), str(prior), str(interface), *shape, correlation, rng.random() ** 2)


def simulate_problem(problem, rng):
    """Return pplglm's first two arguments, the peers' design matrix, and y."""
    row_count, column_count = problem.row_count, problem.column_count
    if problem.interface == "sparse":
        density = min(20 / column_count, 0.2)
        X = scipy.sparse.random_array((row_count, column_count), density=density, rng=rng).tocsr()
    else:
        X = rng.normal(size=(column_count, row_count))
        for j in range(1, column_count):
            X[j] = problem.correlation * X[j - 1] + np.sqrt(1 - problem.correlation**2) * X[j]
        X = np.ascontiguousarray(X.T)
    is_active = np.append(True, rng.random(column_count - 1) < problem.active_fraction)
    eta = X @ (is_active * rng.normal(size=column_count))
    eta = (eta - eta.mean()) / eta.std()
    if problem.level_count:
        codes = rng.integers(problem.level_count, size=row_count)
        eta += 0.3 * rng.normal(size=problem.level_count)[codes]
    y = {
        "linear": lambda: eta + rng.normal(size=row_count),
        "logistic": lambda: 1.0 * (rng.random(row_count) < expit(eta)),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(eta.clip(-5, 5) / 2)),
        "gamma": lambda: rng.gamma(3, np.exp(eta.clip(-5, 5) / 2)),
    }[problem.family]()
    if problem.interface in ("array", "sparse"):
        return (X, y), X, y
    frame = pd.DataFrame(X).add_prefix("x")
    if problem.interface == "frame":
        return (frame, y), X, y
    dummies = scipy.sparse.eye_array(problem.level_count, format="csr")[codes][:, 1:]
    matrix = scipy.sparse.hstack([X, dummies], format="csr")
    arguments = "y ~ .", frame.assign(g=pd.Categorical(codes), y=y)
    return arguments, matrix.toarray() if problem.level_count < 30 else matrix, y


def choose_prior(problem, X, y, rng):
    """Draw lam between a third and a hundredth of the value that zeroes every slope."""
    if problem.prior == "flat":
        return None
    scores = y / y.mean() - 1 if problem.family == "gamma" else y - y.mean()
    lam = abs(scores @ X).max() / len(y) * 10 ** rng.uniform(-2, -0.5)
    return (pg.Ridge if problem.prior == "ridge" else pg.Lasso)(lam)


def list_peers(problem, X, lam):
    """Return, by name, what creates an estimator from ``tol``. ``lam`` scales half the deviance."""
    family, is_lasso = problem.family, problem.prior == "lasso"
    alpha, is_narrow = lam if is_lasso else 2 * lam, X.shape[1] <= 2000
    peers = {}
    if family == "linear" and is_lasso:
        for name, precompute in {"Lasso": False, "Lasso, Gram": is_narrow}.items():
            peers[name] = partial(linear_model.Lasso, alpha, precompute=precompute, max_iter=3000)
    elif family == "linear":
        for solver in ("lsqr", "cholesky")[: 1 + isinstance(X, np.ndarray)]:
            peers[solver] = partial(linear_model.Ridge, alpha * X.shape[0], solver=solver)
    elif family == "logistic":
        estimator = partial(linear_model.LogisticRegression, max_iter=500)
        C = 1 / (alpha * X.shape[0]) if alpha else np.inf
        if is_lasso:
            options = {"l1_ratio": 1, "solver": "liblinear", "intercept_scaling": 1e3}
            peers["liblinear"] = partial(estimator, C=C, **options, max_iter=50)
        for solver in () if is_lasso else ("lbfgs", "newton-cholesky")[: 1 + is_narrow]:
            peers[solver] = partial(estimator, C=C, solver=solver)
    elif not is_lasso:
        name = "PoissonRegressor" if family == "poisson" else "GammaRegressor"
        for solver in ("lbfgs", "newton-cholesky")[: 1 + is_narrow]:
            estimator = getattr(linear_model, name)
            peers[solver] = partial(estimator, alpha=alpha, solver=solver, max_iter=500)
    if is_narrow or not peers:
        options = {"family": GLUM_FAMILIES[family], "alpha": alpha, "l1_ratio": 1 * is_lasso}
        peers["glum"] = lambda tol: GeneralizedLinearRegressor(**options, gradient_tol=tol)
    return peers


def time_peer(create_estimator, X, y, expected_eta, timeout):
    """Return the seconds at the loosest accurate tolerance; infinite if there is none in time."""
    with suppress(TimeoutError, ValueError, MemoryError):
        for tol in TOLERANCES:
            estimator, start = create_estimator(tol=tol), time.perf_counter()
            call_with_timeout(timeout, fit := partial(estimator.fit, X, y))
            seconds = time.perf_counter() - start
            eta = X @ np.ravel(estimator.coef_) + estimator.intercept_
            if abs(eta - expected_eta).max() <= ACCURACY * max(expected_eta.std(), 1):
                return seconds if seconds > 1 else measure_median_seconds(fit, 0.1)[0]
    return np.inf


def race_problem(problem, rng):
    arguments, X, y = simulate_problem(problem, rng)
    prior = choose_prior(problem, X, y, rng)
    call = partial(pg.glm, *arguments, family=problem.family, prior=prior)
    seconds, fit = measure_median_seconds(call, 0.1)
    eta = fit.coef.iloc[0] + X @ fit.coef.to_numpy()[1:]
    # A peer's loss is half the deviance: ours over 2 if linear, and over the shape if Gamma.
    lam = (prior.lam if prior else 0) / fit.mode.get("shape", 1 + (problem.family == "linear"))
    best_name, best_seconds = "none", np.inf
    for name, create_estimator in list_peers(problem, X, lam).items():
        timeout = 2 * min(best_seconds, 5 * seconds) + 1
        if (peer_seconds := time_peer(create_estimator, X, y, eta, timeout)) < best_seconds:
            best_name, best_seconds = name, peer_seconds
    result = {"nonzero": (fit.coef != 0).sum(), "ms": 1e3 * seconds, "peer": best_name}
    return problem._asdict() | result | {"speed-up": best_seconds / seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seed, problem_count = map(int, [*sys.argv[1:], 60][:2])
    generators = [np.random.default_rng([seed, index]) for index in range(problem_count)]
    table = pd.DataFrame([race_problem(draw_problem(rng), rng) for rng in generators])
    print_table("All problems", table.sort_values("speed-up").reset_index())
    speed_ups = table["speed-up"][table.ms > 1e3 * MIN_REPORTED_SECONDS]
    print(
        f"Of {len(speed_ups)} above {1e3 * MIN_REPORTED_SECONDS:g} ms: the median speed-up is "
        f"{speed_ups.median():.2g}, the worst {speed_ups.min():.2g}; {sum(speed_ups < 1)} lose."
    )
