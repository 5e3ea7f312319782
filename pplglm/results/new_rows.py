"""Read new rows for a fit, with the offset and the weights that they require."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from pplglm.core.errors import DataError
from pplglm.data.observations import (
    CENSORING_KEYWORDS,
    COLUMN_PREFIX,
    WEIGHT_KEYWORDS,
    RowArguments,
)
from pplglm.data.table import Table, is_table
from pplglm.inputs.build import is_dask
from pplglm.results.prediction import NewData, Predictor
from pplglm.results.scores import NO_COMPLETE_ROWS_MESSAGE, Outcomes, predict_outcomes
from pplglm.solvers.estimate import Estimate

type Purpose = Literal["link", "mean", "distribution", "likelihood"]
"""What is computed for new rows. Each needs more of their columns than the one before."""


def resolve_row_arguments(
    estimate: Estimate, new: Any, offset: object, weights: object, purpose: Purpose
) -> RowArguments:
    """Return the offset and other columns of ``new``. They default to the fit's column names."""
    family, fit_keywords = estimate.family, estimate.design.metadata.keywords
    needs_weights = purpose == "distribution" and family.weight_type != "likelihood"
    needs_weights |= purpose == "mean" and family.mean_reads_weights and "weights" in fit_keywords
    arguments = {"offset": offset, "weights": weights} if needs_weights else {"offset": offset}
    row_arguments: RowArguments = {}
    for keyword, argument in arguments.items():
        value = fit_keywords.get(keyword) if argument is None else argument
        if keyword == "offset" and isinstance(offset, str) and (is_dask(new) or is_table(new)):
            from pplglm.formulas.offsets import parse_offset  # imports formulaic

            value = parse_offset(offset, Table(dict.fromkeys(new, ()) if is_dask(new) else new), {})
        if value is not None:
            row_arguments[keyword] = value
        elif keyword in fit_keywords:
            raise DataError(
                f"The fit received {keyword}= as an array, so the new rows also require it: "
                f"pass {keyword}= as an array, a column name or a number."
            )
    return row_arguments | _resolve_family_columns(estimate, purpose)


def _resolve_family_columns(estimate: Estimate, purpose: Purpose) -> RowArguments:
    """A column that ``purpose`` does not depend on is a constant, so new rows may lack it."""
    row_arguments: RowArguments = {}
    for keyword, name in estimate.design.metadata.keywords.items():
        if keyword in CENSORING_KEYWORDS:
            is_read, constant = purpose == "likelihood", 0.0
        elif keyword.startswith(COLUMN_PREFIX):
            is_mean_unchanged = purpose == "mean" and not estimate.family.mean_reads_columns
            is_read, constant = not (purpose == "link" or is_mean_unchanged), 1.0
        else:
            continue
        if is_read and name is None:
            raise DataError(
                f"The fit received {keyword}= as an array, so it cannot read that of new rows. "
                "Fit with the name of a column."
            )
        row_arguments[keyword] = name if is_read else constant
    return row_arguments


def read_complete_rows(estimate: Estimate, new: object, offset: object, weights: object) -> NewData:
    """Return the rows of ``new`` for which a response can be simulated."""
    check_in_memory(new)
    if np.isscalar(new):
        raise DataError(f"Expected new rows, as for predict(), or True or False; got {new!r}.")
    predictor = _create_link_predictor(estimate)
    row_arguments = resolve_row_arguments(estimate, new, offset, weights, "distribution")
    rows, complete_indices, index = predictor.read_new_data(new, row_arguments)
    is_usable = np.isfinite(predictor.predict_rows(rows)).all(axis=1)
    is_usable &= rows.columns is None or np.isfinite(rows.columns).all(axis=1)
    is_usable &= rows.weights is None or rows.weights > 0
    if not is_usable.any():
        raise DataError(NO_COMPLETE_ROWS_MESSAGE)
    if is_usable.all():
        return NewData(rows, complete_indices, index)
    usable_indices = np.flatnonzero(is_usable)
    input_indices = usable_indices if complete_indices is None else complete_indices[usable_indices]
    return NewData(rows[usable_indices], input_indices, index)


def read_outcomes(
    estimate: Estimate, new: object, y: object, offset: object = None, weights: object = None
) -> Outcomes:
    """Return the predictions and the responses of ``new``, or of the training rows if ``None``."""
    predictor = _create_link_predictor(estimate)
    if new is None:
        if any(argument is not None for argument in (y, offset, weights)):
            raise DataError("y=, offset= and weights= require new rows. Pass the rows as new=.")
        rows = estimate.get_verified_rows("This", "Pass some rows in memory.")
        return Outcomes(
            predictor.predict_rows(rows).reshape(-1, *estimate.family.signature.eta_shape), rows
        )
    check_in_memory(new)
    row_arguments = resolve_row_arguments(estimate, new, offset, None, "likelihood")
    row_arguments |= _resolve_scoring_weights(estimate, new, weights)
    return predict_outcomes(estimate.design, predictor, new, y, row_arguments)


def check_in_memory(new: object) -> None:
    if is_dask(new):
        raise DataError("The new rows must be in memory; got Dask data. Call .compute() on them.")


def _resolve_scoring_weights(estimate: Estimate, new: object, weights: object) -> RowArguments:
    """Return the column of ``new`` for each of the fit's weight keywords, and any ``weights``."""
    fit_keywords = estimate.design.metadata.keywords
    row_arguments: RowArguments = {}
    for keyword in fit_keywords.keys() & set(WEIGHT_KEYWORDS):
        if (name := fit_keywords[keyword]) and is_table(new) and name in Table(new):
            row_arguments[keyword] = name
        elif weights is None:
            raise DataError(
                f"The fit received {keyword}=, so the new rows require weights. Add that column, "
                "or pass weights= as an array, a column name or 1."
            )
    return row_arguments if weights is None else row_arguments | {"weights": weights}


def _create_link_predictor(estimate: Estimate) -> Predictor:
    return replace(
        Predictor.from_estimate(estimate),
        is_link=True,
        pivots=tuple(range(estimate.family.predictor_count)),
    )
