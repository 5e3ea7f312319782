"""Measures of predictive accuracy, on held-out rows or on the training rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data.columns import Column, Labels, convert_to_labels, is_missing, read_column
from pplglm.data.observations import RowArguments, stack_family_columns
from pplglm.data.response import Response
from pplglm.data.table import Table, check_same_rows, is_table
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.families.likelihood import Likelihood
from pplglm.results.prediction import Predictor, read_numeric_arguments
from pplglm.solvers.estimate import Estimate

NO_COMPLETE_ROWS_MESSAGE = "None of the new rows is complete. Fill in their missing values."


class Outcomes(NamedTuple):
    """Complete rows, with the linear predictor of each."""

    eta: Array
    rows: Rows

    @property
    def effective_weights(self) -> Array:
        """Each row's weight times its count."""
        weights = self.rows.effective_weights
        return np.ones(len(self.eta)) if weights is None else weights


def predict_outcomes(
    design: Design, link_predictor: Predictor, new: object, y: object, row_arguments: RowArguments
) -> Outcomes:
    """Predict eta for the rows of ``new`` that are complete and have a positive weight."""
    eta = _predict_estimable_eta(link_predictor, new, row_arguments)
    table = Table(new) if is_table(new) else None
    response = _read_response(design, table, y, len(eta))
    columns = read_numeric_arguments(row_arguments, table, len(eta))
    weights = columns.get("weights")
    counts = columns.get("freq_weights", columns.get("sampling_weights"))
    positive_masks = [vector > 0 for vector in (weights, counts) if vector is not None]
    family_columns = stack_family_columns(columns)
    is_usable = np.logical_and.reduce(
        [_find_complete_rows(eta), ~is_missing(response), *positive_masks]
    )
    is_usable &= family_columns is None or _find_complete_rows(family_columns)
    if not is_usable.any():
        raise DataError(NO_COMPLETE_ROWS_MESSAGE)
    rows = Rows(
        np.empty((0, 0)),
        _encode_response(design.response, response[is_usable]),
        weights=None if weights is None else weights[is_usable],
        counts=None if counts is None else counts[is_usable],
        columns=None if family_columns is None else family_columns[is_usable],
    )
    return Outcomes(eta[is_usable], rows)


def _predict_estimable_eta(
    link_predictor: Predictor, new: object, row_arguments: RowArguments
) -> Array:
    offset = {"offset": row_arguments["offset"]} if "offset" in row_arguments else {}
    eta = link_predictor(new, offset).to_numpy()
    if link_predictor.aliasing:
        is_complete = _find_complete_rows(
            replace(link_predictor, aliasing=None)(new, offset).to_numpy()
        )
        if inestimable_count := is_complete.sum() - _find_complete_rows(eta).sum():
            raise DataError(
                f"The fit dropped collinear columns, and cannot predict {inestimable_count:,} of "
                "the new rows. Remove the rows for which predict() gives NaN."
            )
    return eta


def _find_complete_rows(values: Array) -> Array:
    return ~np.isnan(values).any(axis=tuple(range(1, values.ndim)))


def _read_response(design: Design, table: Table | None, y: object, row_count: int) -> Column:
    """Read ``y`` or, if it is ``None``, evaluate the formula's response in ``table``."""
    if y is None:
        if table is None or not hasattr(design.encoder, "read_response"):
            raise DataError("The response of the new rows is required. Pass it as y=.")
        y = design.encoder.read_response(table)
    name = design.response.name
    check_same_rows(y, name, row_count, None if table is None else table.labelled_index)
    return y if isinstance(y, Labels) else read_column(y, name)


def _encode_response(response: Response, y: Column) -> Array:
    labels = response.labels or response.classes
    if labels and (unknown_labels := set(convert_to_labels(y).to_array()) - set(labels)):
        raise DataError(
            f"{response.name!r} has {format_values(unknown_labels)}, but the fit's labels are "
            f"{format_values(labels)}. Recode it."
        )
    return response.encode_values(y)


def compute_scores(estimate: Estimate, outcomes: Outcomes) -> pd.Series:
    sigma = estimate.residual_sd
    with np.errstate(all="ignore"):  # an exact fit has a sigma of zero
        auxiliary = estimate.auxiliary if sigma is None else np.log([sigma])
    likelihood = Likelihood(estimate.family, auxiliary)
    log_loss = _compute_log_loss(likelihood, outcomes)
    if np.isnan(log_loss) and sigma != 0:
        raise DataError(
            "The new response has values outside the support of the "
            f"{estimate.family.name} family. Correct them."
        )
    if estimate.groups and estimate.groups.absorbs_sigma:  # a row has no density given its effects
        log_loss = np.nan
    metrics: dict[str, float] = {}
    y, weights, family = outcomes.rows.y, outcomes.effective_weights, estimate.family
    if classes := estimate.design.response.classes:
        probabilities = [
            likelihood._replace(class_code=k).compute_mean(outcomes.eta)
            for k in range(len(classes))
        ]
        metrics = _compute_class_metrics(y, np.transpose(probabilities), weights)
    elif not family.signature.censored_sides:  # a censored value has no error to measure
        compute_metrics = (
            _compute_binary_metrics if family.is_binary else _compute_regression_metrics
        )
        metrics = compute_metrics(y, likelihood.compute_mean(outcomes.eta, outcomes.rows), weights)
    return pd.Series({"log_loss": log_loss} | metrics, name="score")


def _compute_log_loss(likelihood: Likelihood, outcomes: Outcomes) -> float:
    multipliers, inputs = likelihood.family.split_weights(outcomes.rows)
    losses = likelihood.compute_derivatives(outcomes.eta, outcomes.rows.y, inputs).loss
    return np.average(losses, weights=multipliers)


def _compute_class_metrics(y: Array, probabilities: Array, weights: Array) -> dict[str, float]:
    errors = probabilities - (y[:, None] == np.arange(probabilities.shape[1]))
    accuracy = np.average(probabilities.argmax(axis=1) == y, weights=weights)
    return {"accuracy": accuracy, "brier": np.average((errors**2).sum(axis=1), weights=weights)}


def _compute_binary_metrics(y: Array, probability: Array, weights: Array) -> dict[str, float]:
    brier = np.average(y * (1 - probability) ** 2 + (1 - y) * probability**2, weights=weights)
    return {"auc": _compute_auc(probability, weights * y, weights * (1 - y)), "brier": brier}


def _compute_regression_metrics(y: Array, mean: Array, weights: Array) -> dict[str, float]:
    mse = np.average((y - mean) ** 2, weights=weights)
    variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    return {"rmse": mse**0.5, "r_squared": 1 - mse / variance if variance else np.nan}


def _compute_auc(probability: Array, event_weights: Array, non_event_weights: Array) -> float:
    """Return the probability that an event ranks above a non-event. A tie counts as one half."""
    ranks = np.unique(probability, return_inverse=True)[1]
    events, non_events = np.bincount(ranks, event_weights), np.bincount(ranks, non_event_weights)
    pair_count = events.sum() * non_events.sum()
    if not pair_count:
        return np.nan
    return float(events @ (non_events.cumsum() - non_events / 2) / pair_count)
