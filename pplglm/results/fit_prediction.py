"""Validate the arguments of ``Fit.predict``, ``classify`` and ``score``, and run a predictor."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import DataError, format_values
from pplglm.inference.inference import Inference
from pplglm.inputs.build import is_dask
from pplglm.results import new_rows, scores
from pplglm.results.new_rows import Purpose
from pplglm.results.parameters import get_reported_sigma
from pplglm.results.population import GROUP_MODES
from pplglm.results.prediction import Classifier, Interval, Predictor, map_dask_partitions
from pplglm.solvers.estimate import Estimate

if TYPE_CHECKING:  # an optional dependency
    import dask.array as da
    import dask.dataframe as dd

type Predictions = pd.Series | pd.DataFrame | dd.Series | dd.DataFrame | da.Array
"""A pandas object for rows in memory, or a lazy collection for Dask rows."""


def predict_rows(
    inference: Inference,
    new: Any,
    interval: str | None,
    level: float,
    offset: Any,
    weights: Any,
    scale: str,
    unseen: str,
    group_mode: str,
    parameter: str | None,
) -> Predictions:
    checks.check_choice("scale", scale, ("response", "link"))
    checks.check_choice("unseen", unseen, ("raise", "nan"))
    checks.check_choice("groups", group_mode, GROUP_MODES)
    estimate, family = inference.estimate, inference.estimate.family
    if interval == "observation" and scale == "link" and not family.has_identity_link:
        raise DataError(
            'interval="observation" with scale="link" requires an identity link; got family '
            f"{family.name!r}. Omit scale=."
        )
    predictor = replace(
        Predictor.from_estimate(estimate, _create_interval(inference, interval, level)),
        is_link=scale == "link",
        unseen=unseen,
        group_mode=group_mode,
    )
    predictor = _select_quantity(predictor, parameter)
    if interval == "observation" and (parameter or family.class_type):
        raise DataError(
            'interval="observation" is not defined for a class or a parameter. Use "mean".'
        )
    purpose: Purpose = (
        "distribution"
        if interval == "observation"
        else "link"
        if predictor.is_link or parameter
        else "mean"
    )
    if not is_dask(new):
        return _predict_in_memory(estimate, predictor, new, offset, weights, purpose)
    row_arguments = new_rows.resolve_row_arguments(estimate, new, offset, weights, purpose)
    return map_dask_partitions(predictor, predictor.create_empty_result(), new, row_arguments)


def _select_quantity(predictor: Predictor, parameter: str | None) -> Predictor:
    family = predictor.likelihood.family
    if parameter is None:
        return replace(predictor, pivots=tuple(range(family.signature.eta_size)))
    names = [name for name, shape in family.signature.modelled_sites if not shape]
    if parameter not in names:
        raise DataError(
            f"parameter={parameter!r} must be a scalar that has a formula in parameters=. Such "
            f"scalars here: {format_values(names) or 'none'}. A constant one is in fit.mode."
        )
    if predictor.groups and predictor.group_mode == "average":
        raise DataError('parameter= is not averaged over random effects. Pass groups="zero".')
    return replace(
        predictor, parameter=parameter, pivots=(family.signature.site_slices[parameter].start,)
    )


def compute_fitted_values(estimate: Estimate) -> pd.Series | pd.DataFrame:
    values = _predict_fitted_rows(estimate, Predictor.from_estimate(estimate))
    return values.rename("fitted") if isinstance(values, pd.Series) else values


def classify_rows(
    estimate: Estimate,
    new: Any,
    false_positive_cost: float,
    false_negative_cost: float,
    offset: Any,
) -> Predictions:
    response = estimate.design.response
    if estimate.family.response_type == "number":
        raise DataError(
            "classify() requires labels or classes, as in a logistic fit; got family "
            f"{estimate.family.name!r}. Use predict()."
        )
    false_positive_cost = checks.check_positive("false_positive_cost", false_positive_cost)
    false_negative_cost = checks.check_positive("false_negative_cost", false_negative_cost)
    if response.classes and false_positive_cost != false_negative_cost:
        raise DataError(
            "The costs are for two labels. For classes, multiply predict() by a table of costs."
        )
    threshold = false_positive_cost / (false_positive_cost + false_negative_cost)
    predictor = Predictor.from_estimate(estimate)
    classifier = Classifier(predictor, response.classes or response.labels or (0, 1), threshold)
    if not is_dask(new):
        return classifier.choose_labels(_predict_in_memory(estimate, predictor, new, offset))
    row_arguments = new_rows.resolve_row_arguments(estimate, new, offset, None, "mean")
    return map_dask_partitions(
        classifier, classifier.choose_labels(predictor.create_empty_result()), new, row_arguments
    )


def score_predictions(estimate: Estimate, new: Any, y: Any, offset: Any, weights: Any) -> pd.Series:
    return scores.compute_scores(
        estimate, new_rows.read_outcomes(estimate, new, y, offset, weights)
    )


def _create_interval(inference: Inference, interval: str | None, level: float) -> Interval | None:
    checks.check_choice("interval", interval, (None, "mean", "observation"))
    if interval is None:
        return None
    estimate, is_for_observation = inference.estimate, interval == "observation"
    if estimate.fixed_effects:
        raise DataError(
            "Absorbed fixed effects have no standard errors, so predictions have no intervals. "
            "Write the factors as C(firm) with no bar, or use average_predictions()."
        )
    if is_for_observation and (estimate.design.response.labels or _is_quasi_likelihood(inference)):
        raise DataError(
            f'interval="observation" is not defined for this {estimate.family.name} fit, nor for '
            "any binary response, or counts with robust or quasi standard errors, which assume no "
            'distribution: use "mean".'
        )
    sigma = get_reported_sigma(estimate) or 0.0
    noise_variance = sigma**2 * (is_for_observation and estimate.is_profiled)
    return Interval(
        inference.add_lam_uncertainty().covariance,
        checks.check_level(level),
        inference.df,
        is_for_observation,
        noise_variance,
    )


def _is_quasi_likelihood(inference: Inference) -> bool:
    estimate = inference.estimate
    return (
        not len(estimate.auxiliary)
        and estimate.family.predictor_count == 1
        and bool(inference.robust_covariance or inference.dispersion)
    )


def _predict_in_memory(
    estimate: Estimate,
    predictor: Predictor,
    new: Any,
    offset: Any,
    weights: Any = None,
    purpose: Purpose = "mean",
) -> pd.Series | pd.DataFrame:
    if new is not None:
        return predictor(
            new, new_rows.resolve_row_arguments(estimate, new, offset, weights, purpose)
        )
    if offset is not None or weights is not None:
        raise DataError("offset= and weights= require new rows; got new=None. Pass the rows too.")
    return _predict_fitted_rows(estimate, predictor)


def _predict_fitted_rows(estimate: Estimate, predictor: Predictor) -> pd.Series | pd.DataFrame:
    rows = estimate.get_verified_rows("This", "Use predict(data), which stays lazy.")
    if estimate.pooled and predictor.group_mode != "fitted":
        rows = estimate.pooled.design.get_rows_in_memory()
    return predictor.label_predictions(predictor.predict_rows(rows), estimate.design.metadata.index)
