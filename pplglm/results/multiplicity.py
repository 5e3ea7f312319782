"""Adjust p-values and intervals for multiple comparisons."""

import numpy as np
import pandas as pd
from scipy import special

from pplglm.core.types import Array
from pplglm.results.intervals import compute_critical_value

_NORMAL_NODES = np.arange(-8, 20, 0.2)
_SCALE_NODE_COUNT = 96
_KNOWN_SCALE_DF = 1e7
"""Replaces infinite degrees of freedom."""


def adjust_table(
    table: pd.DataFrame,
    method: str,
    mean_count: int,
    family_count: int,
    df: Array | float | None,
    level: float,
) -> pd.DataFrame:
    """Adjust ``family_count`` interleaved families of comparisons among ``mean_count`` means.

    Holm's method defines no intervals, so it uses Bonferroni's, as emmeans does.
    """
    estimate, stderr = table.iloc[:, 0].to_numpy(), table["stderr"].to_numpy()
    critical_values: Array | float
    if method == "tukey":
        dfs = np.broadcast_to(_KNOWN_SCALE_DF if df is None else df, len(table))
        dfs = dfs.clip(max=_KNOWN_SCALE_DF)
        critical_values = _find_tukey_critical_values(level, mean_count, dfs)
        if "p" in table:
            statistics = abs(table["z" if df is None else "t"].to_numpy())
            table = table.assign(p=compute_tukey_p(statistics, mean_count, dfs))
    else:
        critical_values = compute_critical_value(1 - (1 - level) * family_count / len(table), df)
        if "p" in table:
            p_values = table["p"].to_numpy().reshape(-1, family_count)
            table = table.assign(p=_compute_holm_p(p_values).ravel())
    margin = critical_values * stderr
    return table.assign(lower=estimate - margin, upper=estimate + margin)


def _find_tukey_critical_values(level: float, mean_count: int, dfs: Array) -> Array:
    from scipy.optimize import elementwise  # slow to import

    unique_dfs, indices = np.unique(dfs, return_inverse=True)
    upper_bounds = compute_critical_value(1 - (1 - level) / mean_count**2, unique_dfs)
    result = elementwise.find_root(
        lambda t, df: compute_tukey_p(t, mean_count, df) - (1 - level),
        (0 * unique_dfs, upper_bounds),
        args=(unique_dfs,),
        tolerances={"xrtol": 1e-10},
    )
    return result.x[indices]


def _compute_holm_p(p_values: Array) -> Array:
    """Adjust each column separately. A NaN does not count as a test."""
    order = np.argsort(p_values, axis=0)
    factors = (~np.isnan(p_values)).sum(axis=0) - np.arange(len(p_values))[:, None]
    adjusted = np.maximum.accumulate(np.take_along_axis(p_values, order, 0) * factors).clip(max=1)
    return np.take_along_axis(adjusted, np.argsort(order, axis=0), 0)


def compute_tukey_p(statistics: Array, mean_count: int, dfs: Array) -> Array:
    """Return the probability that the largest pairwise t exceeds each of ``statistics``.

    SciPy's ``studentized_range`` integrates adaptively, one value at a time, which takes seconds
    for a few dozen pairs.
    """
    log_cdf = special.log_ndtr(_NORMAL_NODES)
    maximum_density = np.exp((mean_count - 1) * log_cdf - _NORMAL_NODES**2 / 2)
    maximum_density /= maximum_density.sum()

    def integrate_tail(statistic: float, df: float) -> float:
        """Integrate over the log of the estimated scale, and over the largest mean."""
        tails = np.array([special.gammaincinv(df / 2, 1e-14), special.gammainccinv(df / 2, 1e-14)])
        lower, upper = np.log(tails * 2 / df) / 2
        lower -= np.log1p(statistic**2 / df) / 2  # small scales dominate for a large statistic
        log_scales = np.linspace(lower, upper, _SCALE_NODE_COUNT * (1 + int(8 / df)))
        weights = np.exp(df * (log_scales - np.expm1(2 * log_scales) / 2))
        ranges = np.sqrt(2) * statistic * np.exp(log_scales)
        # The probability that one other mean, or any, is more than the range below the largest.
        p_single = (special.ndtr(_NORMAL_NODES - ranges[:, None]) / np.exp(log_cdf)).clip(max=1)
        p_any = -np.expm1((mean_count - 1) * np.log1p(-p_single))
        return weights @ p_any @ maximum_density / weights.sum()

    with np.errstate(all="ignore"):
        p_values = np.vectorize(integrate_tail, [float])(statistics, dfs)
    return np.where(np.isinf(statistics), 0.0, p_values)
