"""The ArviZ groups of a regression's posterior."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource
from pplglm.families.batches import compute_batch_means, compute_row_losses, simulate_responses
from pplglm.families.weights import compute_log_constants, get_totals
from pplglm.results.arviz import Coordinates, Variables, create_data_tree
from pplglm.results.constant_data import create_regression_constants
from pplglm.results.groups import compute_correlation_matrix, list_correlated_pairs
from pplglm.results.prediction import NewData
from pplglm.results.prior_draws import compute_log_prior, find_unsampleable_parameters, sample_prior
from pplglm.sampling.regression import sample_regression
from pplglm.sampling.target import ParameterDraws, SamplingOptions
from pplglm.solvers.estimate import Estimate

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree

_MAX_EXPANDED_ROWS = 100_000_000
"""The maximum sum of ``freq_weights`` for which rows are repeated to one per observation."""


class OutputGroups(NamedTuple):
    """The optional ArviZ groups that the caller requested."""

    log_likelihood: bool
    predictive: bool
    prior: bool

    @classmethod
    def from_arguments(cls, *flags: object) -> Self:
        for name, value in zip(cls._fields, flags):
            if not is_flag(value):
                description = repr(value) if np.isscalar(value) else type(value).__name__
                raise DataError(f"{name}= must be True or False; got {description}.")
        return cls(*map(bool, flags))


def is_flag(value: object) -> bool:
    return value is None or (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1))


def create_unsampleable_prior_error(names: list[str], remedy: str) -> DataError:
    return DataError(
        f"The prior of {format_values(names)} is flat or has no sampler, so prior=True is not "
        f"supported. {remedy}"
    )


def sample_regression_posterior(
    estimate: Estimate,
    options: SamplingOptions,
    method: str,
    outputs: OutputGroups,
    new: NewData | None,
) -> "DataTree":
    """Sample the posterior, and add the groups in ``outputs`` and the predictions for ``new``."""
    _check_outputs(estimate, options, outputs, new)
    rows = estimate.input_design.rows
    observations = _Observations(estimate, rows, must_expand=any(outputs)) if rows else None

    draws, parameters = sample_regression(estimate, options, method)
    groups = {"posterior": _create_parameter_variables(estimate, parameters)}
    coordinates, rng = _create_coordinates(estimate), options.create_rng(3)
    data_groups: dict[str, Variables] = {}
    if observations:
        constants, column_labels = create_regression_constants(estimate, observations.row_indices)
        observed = _create_response_variables(observations.copy_response())
        data_groups = {"observed_data": observed, "constant_data": constants}
        coordinates |= column_labels
        groups |= _create_observation_groups(observations, parameters, outputs, rng)
        if outputs.prior:
            groups |= _create_prior_groups(observations, parameters, options, rng)
    if new:
        groups["predictions"] = _create_prediction_variables(estimate, parameters, new, rng)
        coordinates["new"] = _convert_labels(new.row_index)
    return create_data_tree(draws, options, groups, data_groups, coordinates)


def _check_outputs(
    estimate: Estimate, options: SamplingOptions, outputs: OutputGroups, new: NewData | None
) -> None:
    if outputs.prior and (names := find_unsampleable_parameters(estimate)):
        remedy = (
            "Fit with prior=pg.WeaklyInformative(); or give a dict of priors that includes "
            "'Intercept' and the family's parameters, such as 'sigma' or 'shape'. A user-defined "
            "family must sample its parameters from proper priors."
        )
        if estimate.family.class_type == "ordinal":
            remedy = 'Fit with parameters={"cutpoints": "~ 1"} and prior=pg.WeaklyInformative().'
        raise create_unsampleable_prior_error(names, remedy)
    if any(outputs):
        estimate.get_verified_rows("log_likelihood=, predictive=True or prior=")
    value_count = sum(outputs) * int(estimate.design.nobs) + (2 * len(new.row_index) if new else 0)
    check_array_size(
        "The draws for each row",
        options.total_draw_count,
        value_count,
        "Take fewer draws, or fewer rows.",
    )


class _Observations:
    """Rows expanded to one per observation: a row with frequency weight k is repeated k times.

    Weights that do not allow that raise if ``must_expand``; otherwise the rows stay as they are.
    """

    def __init__(self, estimate: Estimate, rows: Rows, must_expand: bool) -> None:
        self.estimate = estimate
        self._source_rows = rows
        self.row_indices = _expand_row_indices(rows, must_expand)
        self.rows = rows.select_with_matrix(np.empty((0, 0)), self.row_indices)
        family = estimate.family
        self._totals = get_totals(family, self.rows)
        self._is_count = (
            bool(family.traits.discrete_bounds)
            and _is_integral(self._totals * self.rows.y)
            and (not family.is_binary or _is_integral(self._totals))
        )

    def copy_response(self) -> Array:
        return self._convert_to_counts(self.rows.y).copy()

    def sample_eta(self, parameters: ParameterDraws, rng: np.random.Generator) -> Array:
        """Return eta with a row for each draw. Each draw samples the effects of new levels."""
        rows, coef = self._source_rows, parameters.coef

        def compute_block_eta(block: RowBlock) -> list[Array]:
            offset = block.compute_eta(0 * coef[0])
            products = np.asarray(block.to_operand() @ coef.T).reshape(*offset.shape, -1)
            return [products + offset[..., None]]

        centring = self.estimate.design.centring
        parts = MemorySource(rows).reduce(compute_block_eta, centring, dense=True)
        eta = np.moveaxis(np.concatenate(parts), -1, 0)
        groupings = zip(parameters.covariance_factors, parameters.effects)
        for k, (factor, fitted_effects) in enumerate(groupings):
            assert rows.membership is not None
            codes, z = rows.membership.codes[k], rows.membership.columns[k]
            new_level_count = -min(codes.min(), 0)  # negative codes index from the end
            new_effects = rng.normal(size=(len(coef), new_level_count, z.shape[1])) @ factor.mT
            effects = np.hstack([fitted_effects, new_effects])
            for column, term_effects in zip(z.T, np.moveaxis(effects, 2, 0)):
                target = (
                    eta
                    if eta.ndim == 2
                    else eta[..., self.estimate.design.encoder.groupings[k].predictor]
                )
                target += column * term_effects[:, codes]
        return eta[:, self.row_indices]

    def sample_responses(
        self, parameters: ParameterDraws, eta: Array, rng: np.random.Generator
    ) -> Array:
        family = self.estimate.family
        if family.is_binary and not self._is_count:
            raise DataError(
                "Predictive draws require integer trials (weights=) and events (weights times the "
                "response). Omit predictive= and prior=."
            )
        responses = simulate_responses(family, parameters.auxiliary, eta, self.rows, rng)
        return self._convert_to_counts(responses)

    def _convert_to_counts(self, values: Array) -> Array:
        """Convert proportions or rates to counts, if the observed counts are integers."""
        return np.round(values * self._totals).astype(int) if self._is_count else values


def _expand_row_indices(rows: Rows, must_expand: bool) -> Array | slice:
    counts = rows.counts
    if counts is None:
        return slice(None)
    if not ((counts % 1).any() or counts.sum() > _MAX_EXPANDED_ROWS):
        return np.repeat(np.arange(len(rows)), counts.astype(int))
    if must_expand:
        raise DataError(
            "Per-observation values require freq_weights that are integers and sum to at most "
            f"{_MAX_EXPANDED_ROWS:,}. Omit log_likelihood=, predictive= and prior=."
        )
    return slice(None)


def _is_integral(values: Array) -> bool:
    return np.allclose(values, values.round())


def _create_response_variables(values: Array) -> Variables:
    return {"y": (("obs",), values)}


def _create_observation_groups(
    observations: _Observations,
    parameters: ParameterDraws,
    outputs: OutputGroups,
    rng: np.random.Generator,
) -> dict[str, Variables]:
    """Return ``log_likelihood`` and ``posterior_predictive``, as far as ``outputs`` has them."""
    groups: dict[str, Variables] = {}
    if not (outputs.log_likelihood or outputs.predictive):
        return groups
    family, rows = observations.estimate.family, observations.rows
    eta = observations.sample_eta(parameters, rng)
    if outputs.log_likelihood:
        losses = compute_row_losses(family, parameters.auxiliary, eta, rows)
        log_likelihood = compute_log_constants(family, rows) - losses
        groups["log_likelihood"] = _create_response_variables(log_likelihood)
    if outputs.predictive:
        responses = observations.sample_responses(parameters, eta, rng)
        groups["posterior_predictive"] = _create_response_variables(responses)
    return groups


def _create_prior_groups(
    observations: _Observations,
    posterior_draws: ParameterDraws,
    options: SamplingOptions,
    rng: np.random.Generator,
) -> dict[str, Variables]:
    estimate = observations.estimate
    prior_draws = sample_prior(estimate, options)
    eta = observations.sample_eta(prior_draws, rng)
    responses = observations.sample_responses(prior_draws, eta, rng)
    log_prior = compute_log_prior(estimate, posterior_draws)
    return {
        "prior": _create_parameter_variables(estimate, prior_draws),
        "prior_predictive": _create_response_variables(responses),
        "log_prior": {name: ((), values) for name, values in log_prior.items()},
    }


def _create_prediction_variables(
    estimate: Estimate, parameters: ParameterDraws, new: NewData, rng: np.random.Generator
) -> Variables:
    observations = _Observations(estimate, new.rows, must_expand=True)
    eta = observations.sample_eta(parameters, rng)
    family, auxiliary, rows = estimate.family, parameters.auxiliary, observations.rows

    def restore_rows(values: Array) -> Array:
        return new.restore_dropped_rows(values.T).T

    variables: Variables = {
        "y": (("new",), restore_rows(observations.sample_responses(parameters, eta, rng)))
    }
    if classes := estimate.design.response.classes:
        class_rows = (Rows(rows.X, np.full(len(rows), float(k))) for k in range(len(classes)))
        losses = [restore_rows(compute_row_losses(family, auxiliary, eta, r)) for r in class_rows]
        variables["probability"] = ("new", "class"), np.exp(-np.stack(losses, axis=-1))
    else:
        variables["mean"] = (
            ("new",),
            restore_rows(compute_batch_means(family, auxiliary, eta, rows)),
        )
    if estimate.is_profiled:  # ArviZ's R-squared reads sigma from the group that has the mean
        variables["sigma"] = (), np.exp(parameters.auxiliary[:, 0])
    return variables


def _create_parameter_variables(estimate: Estimate, parameters: ParameterDraws) -> Variables:
    """Convert ``parameters`` from working coordinates to the sites that the user sees."""
    design, auxiliary = estimate.design, parameters.auxiliary
    variables: Variables = {
        "coef": (("term",), design.centring.to_user_coefficients(parameters.coef))
    }
    sites = estimate.family.kernels.constrain_sites(auxiliary) if auxiliary.size else {}
    for name, values in sites.items():
        if not (name == "sigma" and estimate.prior.known_sigma):
            dimensions = tuple(f"{name}_dim_{k}" for k in range(values.ndim - 1))
            variables[name] = dimensions, np.array(values)
    for grouping, working_factor, effects in zip(
        design.encoder.groupings, parameters.covariance_factors, parameters.effects
    ):
        name, factor = grouping.site_name, grouping.basis @ working_factor
        variables[f"{name}_sd"] = (f"{name}_term",), np.linalg.norm(factor, axis=2)
        if pair_indices := list_correlated_pairs(grouping):
            pair_values = compute_correlation_matrix(factor)[:, *np.transpose(pair_indices)]
            variables[f"{name}_corr"] = (f"{name}_pair",), pair_values
        variables[f"{name}_effect"] = (f"{name}_level", f"{name}_term"), effects @ grouping.basis.T
    return variables


def _create_coordinates(estimate: Estimate) -> Coordinates:
    coordinates: Coordinates = {"term": list(estimate.design.terms)}
    if classes := estimate.design.response.classes:
        coordinates["class"] = _convert_labels(pd.Index(classes, tupleize_cols=False))
    for grouping in estimate.design.encoder.groupings:
        terms, name = list(grouping.terms), grouping.site_name
        levels = pd.Index(grouping.levels, tupleize_cols=False)
        pair_labels = [f"{terms[i]}, {terms[j]}" for i, j in list_correlated_pairs(grouping)]
        coordinates[f"{name}_level"] = _convert_labels(levels)
        coordinates[f"{name}_term"] = terms
        coordinates[f"{name}_pair"] = pair_labels
    return coordinates


def _convert_labels(index: pd.Index) -> Array:
    """Convert ``index`` to a dtype that netCDF can store."""
    is_storable = isinstance(index.dtype, np.dtype) and index.dtype.kind in "fiuM"
    return index.to_numpy() if is_storable else np.array([*map(str, index)])
