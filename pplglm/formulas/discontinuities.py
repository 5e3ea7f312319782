"""Detect a jump discontinuity, as in ``np.round(x)``, which derivatives at the rows miss."""

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.formulas.expressions import Expression, parse_columns

_PROBE_COUNT = 200
_SUBDIVISION_COUNT = 27
"""Each step divides an interval by 4, and ``4**-27`` is below the machine epsilon."""


def has_discontinuity(expression: Expression, column: str, data: pd.DataFrame) -> bool:
    """Test whether ``expression`` is discontinuous in ``column``, by interval subdivision.

    Each step splits every interval in four, and keeps the subinterval whose increment deviates
    most from the median increment. The deviation converges to zero except at a discontinuity.
    """
    x = data[column].to_numpy(float)
    data = data[list(expression.columns)]
    observed = _evaluate_numeric(expression, data)
    unique_x = np.unique(x)
    grid = unique_x[np.linspace(0, len(unique_x) - 1, _PROBE_COUNT + 1).astype(int)]
    row_indices = np.linspace(0, len(x) - 1, _PROBE_COUNT).astype(int)
    # A narrow step contains the row of the minimum or of the maximum.
    row_indices[:2] = observed[:, 0].argmin(), observed[:, 0].argmax()
    # The intervals join adjacent grid points, and each row's x to both ends of the range. The
    # latter detect a discontinuity whose location depends on another column.
    low = np.concatenate([grid[:-1], np.full(_PROBE_COUNT, grid[0]), x[row_indices]])
    high = np.concatenate([grid[1:], x[row_indices], np.full(_PROBE_COUNT, grid[-1])])
    probe_rows = data.iloc[np.tile(row_indices, 3).repeat(5)].reset_index(drop=True)
    interval_indices = np.arange(len(low))
    try:
        with np.errstate(all="ignore"):
            for _ in range(_SUBDIVISION_COUNT):
                points = np.linspace(low, high, 5, axis=1)
                probe_rows[column] = points.ravel()
                values = _evaluate_numeric(expression, probe_rows).reshape(*points.shape, -1)
                increments = np.diff(values, axis=1)
                median_increments = np.median(increments, axis=1, keepdims=True)
                deviations = np.abs(increments - median_increments).max(axis=2)
                subinterval_indices = deviations.argmax(axis=1)
                low = points[interval_indices, subinterval_indices]
                high = points[interval_indices, subinterval_indices + 1]
    except DataError:  # a probe is outside the expression's domain
        return False
    relative_tolerance = max(1e-5, 100 * np.spacing(np.abs(grid).max()) / np.ptp(grid))
    # Values far outside the observed range indicate a pole away from the rows, as in 1 / (x - z).
    is_bounded = np.abs(values - observed.mean()).max(axis=(1, 2)) < 100 * np.ptp(observed)
    return bool((deviations[is_bounded] > relative_tolerance * np.ptp(observed)).any())


def _evaluate_numeric(expression: Expression, data: pd.DataFrame) -> Array:
    series = {name: data[name] for name in expression.columns}
    return np.asarray(expression.evaluate_rows(series, parse_columns(series), data.index)[0], float)
