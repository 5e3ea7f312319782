"""Read a response and row arguments that are on a device, without copying them to the host.

That is possible if no row needs dropping or reporting. Otherwise the host reads them as usual.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from pplglm.core.devices import Compilable, is_on_device
from pplglm.core.types import Array
from pplglm.data.observations import (
    CENSORING_KEYWORDS,
    WEIGHT_KEYWORDS,
    Observations,
    RowArguments,
    is_label_keyword,
    read_row_arguments,
    select_row_arguments,
    select_rows,
)
from pplglm.data.totals import equals_sum_of_others
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.matrices import Matrix


def read_device_observations(
    X: DeviceMatrix, y: object, row_arguments: RowArguments, scans_missing: bool
) -> Observations[Matrix] | None:
    """Return ``None`` unless ``y`` is on a device, and every row is complete and valid."""
    if not _is_device_vector(y, X.row_count):
        return None
    vectors = {
        keyword: X.align_vector(values)
        for keyword, values in row_arguments.items()
        if _is_device_vector(values, X.row_count) and not is_label_keyword(keyword)
    }
    others = {
        keyword: values for keyword, values in row_arguments.items() if keyword not in vectors
    }
    if any(isinstance(values, pd.Series | pd.DataFrame) for values in others.values()):
        return None  # its index labels the rows
    check_rows = Compilable(_check_rows, X.align_vector(y), vectors)
    is_valid, y_vector, vectors = check_rows.call_on_device(X.array if scans_missing else None)
    if not is_valid:
        return None
    columns = read_row_arguments(others, None, X.row_count, None)
    selection = select_rows({}, columns, lambda indices: np.zeros(len(indices), bool))
    if selection.kept_indices is not None:
        return None
    arguments = vectors | select_row_arguments(columns, selection)
    return Observations(X, y_vector, "y", {k: arguments[k] for k in row_arguments}, None, selection)


def _is_device_vector(values: Any, row_count: int) -> bool:
    shapes = (row_count,), (row_count, 1)
    return is_on_device(values) and values.shape in shapes and values.dtype.kind in "fiub"


def _check_rows(
    y: Array, vectors: dict[str, Array], X: jax.Array | None
) -> tuple[jax.Array, Array, dict[str, Array]]:
    """Return whether all are valid, ``y`` in one axis, and ``vectors`` in float64."""
    y, vectors = y.ravel(), {key: values.ravel().astype(float) for key, values in vectors.items()}
    total = y.sum(dtype=float)
    conditions = [jnp.isfinite(values) for values in (y, *vectors.values())]
    conditions += [
        jnp.asarray(~equals_sum_of_others(y[row].astype(float), total)) for row in (0, -1)
    ]
    conditions += [jnp.greater(vectors[key], 0) for key in WEIGHT_KEYWORDS if key in vectors]
    conditions += [
        jnp.isin(vectors[key], jnp.arange(2)) for key in CENSORING_KEYWORDS if key in vectors
    ]
    conditions += [] if X is None else [~jnp.isnan(X)]
    return jnp.array([condition.all() for condition in conditions]).all(), y, vectors
