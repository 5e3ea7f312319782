"""Data for which a naive subsample is unrepresentative. Cases return X, labels and any weights."""

import numpy as np
from scipy.special import expit

from benchmarks.common import simulate_arrays


def simulate_rare_events(row_count, column_count):
    X, y, _ = simulate_arrays(row_count, column_count, seed=1)
    score = y + np.random.default_rng(2).logistic(size=row_count)
    return X, (score > np.quantile(score, 0.999)) * 1.0


def simulate_sorted_by_label(row_count, column_count):
    X, _, label = simulate_arrays(row_count, column_count, seed=3)
    order = np.argsort(label, kind="stable")
    return X[order], label[order]


def simulate_sorted_by_group(row_count, column_count):
    X, y, _ = simulate_arrays(row_count, column_count - 19, seed=4)
    dummies = np.arange(row_count)[:, None] * 20 // row_count == np.arange(1, 20)
    return np.hstack([X, dummies]), _sample_labels(y + dummies @ np.linspace(-1, 1, 19))


def simulate_rare_levels(row_count, column_count):
    """Simulate data with ten levels of twenty rows each."""
    X, y, _ = simulate_arrays(row_count, column_count - 10, seed=5)
    dummies = np.random.default_rng(6).permutation(row_count)[:, None] // 20 == np.arange(10)
    return np.hstack([X, dummies]), _sample_labels(y)


def simulate_heavy_tails(row_count, column_count):
    rng = np.random.default_rng(7)
    X = rng.standard_t(2, (row_count, column_count))
    return X, _sample_labels(X @ rng.normal(size=column_count) / column_count)


def simulate_weighted(row_count, column_count):
    X, _, label = simulate_arrays(row_count, column_count, seed=8)
    return X, label, np.random.default_rng(9).lognormal(size=row_count)


def _sample_labels(logits):
    return (np.random.default_rng(10).random(len(logits)) < expit(logits)) * 1.0


CASES = {
    "0.1% events": simulate_rare_events,
    "sorted by label": simulate_sorted_by_label,
    "sorted by group": simulate_sorted_by_group,
    "rare levels": simulate_rare_levels,
    "heavy tails": simulate_heavy_tails,
    "weights": simulate_weighted,
}
