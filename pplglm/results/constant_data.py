"""ArviZ's group ``constant_data``: a regression's predictors, or a model's arguments."""

from contextlib import suppress

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.objectives.user_model.model import UserModel
from pplglm.results.arviz import Coordinates, Variables, convert_to_storable, create_arviz_names
from pplglm.results.training_data import read_training_variables
from pplglm.solvers.estimate import Estimate

MAX_CONSTANT_SIZE = 1_000_000
"""Larger data is omitted, since each set of draws would hold a copy of it."""


def create_regression_constants(
    estimate: Estimate, row_indices: Array | slice
) -> tuple[Variables, Coordinates]:
    """Return a formula's variables, or else ``X``; and any offset and weights.

    ``row_indices`` selects the row of each observation.
    """
    design, rows = estimate.design, (estimate.pooled or estimate).design.rows
    assert rows is not None
    is_formula = design.metadata.variables is not None
    column_count = len(design.encoder.columns) if is_formula else rows.X.shape[1]
    data = pd.DataFrame()
    if len(rows.y[row_indices]) * column_count <= MAX_CONSTANT_SIZE:
        with suppress(DataError):  # the data has changed since the fit; the draws are still valid
            data = read_training_variables(estimate, estimate.get_verified_rows("This"))
    if is_formula:
        arrays = {str(name): convert_to_storable(column) for name, column in data.items()}
    else:
        arrays = {} if data.empty else {"X": data.to_numpy()}
    for name, vector in (("offset", rows.offset), ("weights", rows.weights)):
        if vector is not None:
            arrays[f"{name}=" if name in arrays else name] = vector
    names = create_arviz_names(arrays, reserved=("obs",))
    variables: Variables = {
        names[name]: (("obs", "column")[: values.ndim], np.array(values[row_indices]))
        for name, values in arrays.items()
    }
    return variables, {} if is_formula else {"column": [*map(str, data.columns)]}


def create_model_constants(
    model: UserModel, observed: list[Array], plate_sizes: dict[str, int]
) -> Variables:
    """Return the model's arguments that are arrays or numbers, except its ``observed`` values.

    An argument's first axis takes the name of the one plate that has its size.
    """
    arrays, remaining_size = {}, MAX_CONSTANT_SIZE
    for name, values in model.bound_model.iterate_data_arguments():
        is_observed = any(np.array_equal(values, site_values) for site_values in observed)
        if not is_observed and values.size <= remaining_size:
            remaining_size -= values.size
            is_column = isinstance(values, pd.Series)
            arrays[name] = np.array(convert_to_storable(values) if is_column else values)
    variables: Variables = {}
    for original_name, name in create_arviz_names(arrays, reserved=plate_sizes).items():
        values = arrays[original_name]
        dimensions = [f"{name}_dim_{axis}" for axis in range(values.ndim)]
        plates = [plate for plate, size in plate_sizes.items() if (size,) == values.shape[:1]]
        dimensions[:1] = plates if len(plates) == 1 else dimensions[:1]
        variables[name] = tuple(dimensions), values
    return variables
