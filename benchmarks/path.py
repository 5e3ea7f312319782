"""Selection among 50 values of lam, and the selected fit's loss on held-out rows."""

from functools import partial

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, mean_squared_error

import pplglm as pg
from benchmarks.common import measure_median_seconds, print_table, simulate_arrays
from benchmarks.peers import fit_coefficients

TRAINING_ROW_COUNT = 20_000


def fit_best_lam(X, y, family, lams):
    path = pg.ridge_path(X, y, family=family, lams=lams)
    return path.coef.iloc[path.table.loo.argmin()].to_numpy()


def compare_family(family, X, y, seed):
    (X, X_test), (y, y_test) = np.split(X, [TRAINING_ROW_COUNT]), np.split(y, [TRAINING_ROW_COUNT])
    lams = pg.ridge_path(X, y, family=family).table.lam.to_numpy()
    if family == "linear":
        peer, compute_loss = RidgeCV(TRAINING_ROW_COUNT * lams), partial(mean_squared_error, y_test)
    else:
        peer = LogisticRegressionCV(
            Cs=1 / (2 * TRAINING_ROW_COUNT * lams[::-1]),
            cv=5,
            solver="newton-cholesky",
            scoring="neg_log_loss",
        )

        def compute_loss(logits):
            return log_loss(y_test, expit(logits))

    row = {"family": family, "seed": seed}
    calls = {
        "pplglm": partial(fit_best_lam, X, y, family, lams),
        "peer": partial(fit_coefficients, peer, X, y),
    }
    for tool, call in calls.items():
        seconds, coef = measure_median_seconds(call)
        row |= {
            f"{tool} ms": round(1e3 * seconds, 1),
            f"{tool} loss": f"{compute_loss(coef[0] + X_test @ coef[1:]):.6f}",
        }
    return row | {"ratio": row["peer ms"] / row["pplglm ms"]}


if __name__ == "__main__":
    rows = []
    for seed in (0, 1, 2):
        X, y, label = simulate_arrays(TRAINING_ROW_COUNT + 200_000, 50, seed=seed)
        rows += [compare_family("linear", X, y, seed), compare_family("logistic", X, label, seed)]
    print_table("20,000 x 50, beside RidgeCV and five-fold LogisticRegressionCV", rows)
    X, y, _ = simulate_arrays(400, 8000)
    alphas = len(y) * pg.ridge_path(X, y).table.lam.to_numpy()
    pplglm_ms = 1e3 * measure_median_seconds(lambda: pg.linear(X, y, prior=pg.Ridge("loo")))[0]
    peer_ms = 1e3 * measure_median_seconds(lambda: RidgeCV(alphas).fit(X, y))[0]
    row = {"ms": pplglm_ms, "RidgeCV ms": peer_ms, "ratio": peer_ms / pplglm_ms}
    print_table('Ridge("loo") at 400 x 8,000', [row])
