"""The variables of the fitted rows, as the user gave them."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.limits import check_array_size
from pplglm.data.observations import (
    COLUMN_PREFIX,
    get_source_columns,
    read_row_arguments,
    select_settable_arguments,
)
from pplglm.data.table import Table
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource
from pplglm.solvers.estimate import Estimate


def get_argument_columns(design: Design) -> tuple[str, ...]:
    """Return the columns that the offset and the family read, which ``at=`` can therefore set."""
    return tuple(
        name for x in _get_named_arguments(design).values() for name in get_source_columns(x)
    )


def _get_named_arguments(design: Design) -> dict[str, object]:
    return select_settable_arguments(design.metadata.keywords) if design.metadata.variables else {}


def read_training_variables(estimate: Estimate, rows: Rows) -> pd.DataFrame:
    """Return the variables of the verified ``rows``. Raise if they have changed since the fit."""
    design = estimate.design
    if design.metadata.variables is None:
        check_array_size("A copy of X", design.row_count, design.coef_count, "Omit at= and by=.")
        centring = Centring(False, np.zeros(rows.X.shape[1]))
        return replace(design, terms=tuple(design.encoder.columns), centring=centring).to_frame(
            rows.X
        )
    names = *design.encoder.columns, *get_argument_columns(design)
    variables = {name: design.metadata.variables[name].array for name in names}
    data = pd.DataFrame(variables, pd.RangeIndex(design.row_count), copy=False)
    rows = encode_training_rows(estimate, data)
    effects = estimate.groups or estimate.fixed_effects
    source = MemorySource(effects.add_to_offset(rows) if effects else rows)
    replace(estimate, design=replace(design, source=source)).check_loss_unchanged()
    return data


def encode_training_rows(estimate: Estimate, data: pd.DataFrame) -> Rows:
    """Return the training rows, with their predictors, offset and columns read from ``data``."""
    design = estimate.design
    new_rows = design.encoder.read_new_rows(data)
    if incomplete_count := len(data) - new_rows.X.shape[0]:
        raise DataError(
            f"The assigned values make {incomplete_count:,} row(s) incomplete. Choose other values."
        )
    rows = estimate.input_design.get_rows_in_memory()
    rows = replace(rows, X=new_rows.X, membership=new_rows.membership)
    values = read_row_arguments(_get_named_arguments(design), Table(data), len(data), None)
    if "offset" in values:
        rows = replace(rows, offset=np.asarray(values.pop("offset")))
    if values:
        columns, signature = np.array(rows.columns), estimate.family.signature
        for index, name in enumerate(signature.column_names, bool(signature.censored_sides)):
            columns[:, index] = values.get(COLUMN_PREFIX + name, columns[:, index])
        rows = replace(rows, columns=columns)
    return rows
