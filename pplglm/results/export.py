"""Export a regression for use with other libraries: as a design matrix, or as a NumPyro model."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from pplglm.core.devices import is_on_device
from pplglm.core.errors import DataError
from pplglm.design.rows import Rows
from pplglm.results import new_rows
from pplglm.results.prediction import Predictor
from pplglm.solvers.estimate import Estimate


def create_design_table(estimate: Estimate, new: Any) -> pd.DataFrame:
    """Return the design matrix of ``new``, or of the fitted rows. An incomplete row is all NaN."""
    design = estimate.design
    if new is None:
        estimate.get_verified_rows("design()")
        table = design.to_frame(estimate.input_design.get_rows_in_memory("design()").X)
        return table if design.metadata.index is None else table.set_axis(design.metadata.index)
    new_rows.check_in_memory(new)
    new_table = Predictor.from_estimate(estimate).convert_to_table(new)
    X, complete_indices, index, _ = design.encoder.read_new_rows(new_table)
    table = design.to_frame(X)
    if complete_indices is not None:
        table = table.set_axis(complete_indices).reindex(range(len(index)))
    return table.set_axis(index)


def run_numpyro_model(estimate: Estimate, new: Any, offset: Any, weights: Any) -> None:
    """Run the sample statements of the model. ``y`` is observed only if ``new`` is ``None``."""
    estimate.check_not_absorbed("model()")
    with jax.ensure_compile_time_eval():  # the caller may be tracing
        rows = _read_model_rows(estimate, new, offset, weights)
    random_effects_prior = estimate.groups.prior if estimate.groups else None
    estimate.create_density().run_model(rows, new is None, random_effects_prior)


def _read_model_rows(estimate: Estimate, new: Any, offset: Any, weights: Any) -> Rows:
    if new is None:
        return (estimate.pooled or estimate).get_verified_rows("model()", "Pass it new rows.")
    new = np.asarray(new) if is_on_device(new) else new  # no pass can run inside the caller's trace
    new_data = new_rows.read_complete_rows(estimate, new, offset, weights)
    if new_data.complete_indices is not None:
        incomplete_count = len(new_data.row_index) - len(new_data.complete_indices)
        raise DataError(
            f"model() requires complete rows; {incomplete_count:,} of the new rows have missing "
            "values. Fill them in, or drop them."
        )
    return new_data.rows
