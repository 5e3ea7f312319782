"""Tables of estimates with Wald or profile-likelihood intervals and tests."""

from collections.abc import Sequence
from typing import overload

import numpy as np
import pandas as pd
from scipy import special

from pplglm.core import checks
from pplglm.core.types import Array
from pplglm.inference.inference import Inference
from pplglm.inference.profile import create_profiles

_PROFILE_COLUMNS = ["coef", "stderr", "z", "p", "lower", "upper"]


@overload
def compute_critical_value(level: float, df: float | None) -> float: ...
@overload
def compute_critical_value(level: float, df: Array) -> Array: ...
def compute_critical_value(level: float, df: Array | float | None) -> Array | float:
    """Return the two-sided critical value of t, or of the normal if ``df`` is ``None``."""
    tail_probability = (1 - checks.check_level(level)) / 2
    if df is None:
        return -special.ndtri(tail_probability)
    return -special.stdtrit(df, tail_probability)


def create_wald_table(
    names: Sequence[str] | pd.Index,
    estimates: Array,
    stderr: Array,
    level: float,
    df: Array | float | None,
    has_tests: bool,
    column_name: str = "coef",
) -> pd.DataFrame:
    columns = {column_name: estimates, "stderr": stderr}
    if isinstance(df, np.ndarray):
        columns["df"] = np.where(np.isnan(stderr), np.nan, df)
    if has_tests:
        with np.errstate(divide="ignore", invalid="ignore"):  # stderr is zero for an exact fit
            statistic = np.where(estimates == 0, 0.0, estimates / stderr)
        tail = special.ndtr(-abs(statistic)) if df is None else special.stdtr(df, -abs(statistic))
        columns |= {"z" if df is None else "t": statistic, "p": 2 * tail}
    margin = compute_critical_value(level, df) * stderr
    columns |= {"lower": estimates - margin, "upper": estimates + margin}
    return pd.DataFrame(columns, names if isinstance(names, pd.Index) else list(names))


def create_profile_table(inference: Inference, level: float) -> pd.DataFrame:
    """Profile each coefficient. ``z`` is the signed root of the likelihood-ratio test of zero."""
    critical_value, rows = compute_critical_value(level, None), []
    estimate = inference.estimate
    for coef, profile in zip(inference.coef, create_profiles(estimate, inference.dispersion)):
        if profile is None:
            rows.append([np.nan] * len(_PROFILE_COLUMNS))
            continue
        lower = coef + profile.find_shift(-critical_value)
        upper = coef + profile.find_shift(critical_value)
        z = -profile.compute_signed_root(-coef)
        rows.append([coef, profile.stderr, z, 2 * special.ndtr(-abs(z)), lower, upper])
    return pd.DataFrame(rows, list(estimate.design.terms), _PROFILE_COLUMNS)


def exponentiate_table(table: pd.DataFrame, column_name: str) -> pd.DataFrame:
    """Exponentiate a table of log ratios. Its p-values then test a ratio of 1."""
    with np.errstate(over="ignore"):
        if "lower" not in table:
            return np.exp(table.iloc[:, :1]).set_axis([column_name], axis=1)
        ratios = np.exp(table.iloc[:, [0, -2, -1]])
    ratios = ratios.set_axis([column_name, "lower", "upper"], axis=1)
    return ratios.assign(p=table["p"]) if "p" in table else ratios
