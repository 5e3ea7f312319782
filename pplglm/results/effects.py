"""Average marginal effects, with their gradients for the delta method.

Each effect is a row in the format that ``Averages`` documents: the value, then its gradient.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import DataError, format_values
from pplglm.core.limits import check_array_size, check_factorization_size
from pplglm.core.types import Array
from pplglm.data.columns import (
    Labels,
    convert_to_labels,
    convert_to_numbers,
    is_missing,
    read_column,
)
from pplglm.data.levels import Levels
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Encoder
from pplglm.design.sources import MemorySource
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import count_observations
from pplglm.inference.inference import Inference
from pplglm.inputs.arrays import ArrayReader
from pplglm.results.averages import (
    Averages,
    Scenario,
    check_variable,
    create_index,
    get_argument_columns,
    get_averaging_weights,
    tabulate_by_class,
)
from pplglm.results.intervals import create_wald_table
from pplglm.results.population import GROUP_MODES
from pplglm.solvers.estimate import Estimate

if TYPE_CHECKING:  # formulaic is slow to import
    from pplglm.formulas.encoder import FormulaEncoder

_RELATIVE_STEP = 1e-5
"""The step of central differences, in sds. Their error is then about 1e-10."""

_ROUNDING_TOLERANCE = 1e-14
"""An effect whose gradient cancels too is zero, and not a significant rounding error."""

_MAX_BATCH_SIZE = 2**18
"""The number of rows times the number of levels in one evaluation."""


class _NotDifferentiableError(DataError):
    """The mean has no derivative in a variable."""


def compute_marginal_effects(
    inference: Inference, variables: object, at: object, by: object, level: float, group_mode: str
) -> pd.DataFrame:
    checks.check_choice("groups", group_mode, GROUP_MODES)
    design = inference.estimate.design
    names = list(design.encoder.variables) if variables is None else checks.list_names(variables)
    for name in set(names) - set(design.encoder.variables):
        check_variable(design, name)
    return tabulate_by_class(
        design, partial(_tabulate_effects, inference, names, at, by, level, group_mode)
    )


def _tabulate_effects(
    inference: Inference,
    names: list[str],
    at: object,
    by: object,
    level: float,
    group_mode: str,
    class_code: int | None,
) -> pd.DataFrame:
    estimate, design = inference.estimate, inference.estimate.design
    notes: dict[str, str] = {}
    if (
        isinstance(design.encoder, ArrayReader)
        and at is None
        and by is None
        and estimate.family.is_mean_function_of_eta
    ):
        check_factorization_size(design.coef_count, "Use fewer columns.")
        column_indices = pd.Index(design.encoder.columns).get_indexer(names)
        index, results = pd.Index(names), _compute_column_effects(estimate, column_indices)
    else:
        purpose = "marginal_effects() with a formula, at= or by="
        averages = Averages(estimate, by, purpose, group_mode, class_code)
        index, results, notes = _compute_scenario_effects(
            averages, names, averages.create_scenarios(at)
        )
    effects, gradients = results[:, 0], results[:, 1:]
    stderr = np.where(
        np.isnan(effects), np.nan, inference.add_lam_uncertainty().compute_delta_stderr(gradients)
    )
    is_population_mean = group_mode == "average" and not estimate.family.has_linear_mean
    df = inference.compute_delta_df(gradients, is_population_mean)
    table = create_wald_table(index, effects, stderr, level, df, estimate.prior.is_mle, "effect")
    table.attrs["notes"] = notes
    return table


def _compute_column_effects(estimate: Estimate, column_indices: Array) -> Array:
    """Return the effects of columns of an array, all from one pass over the rows.

    The effect of a binary column is the change from 0 to 1; that of any other is a derivative.
    """
    design, likelihood = estimate.get_verified_design(), estimate.likelihood
    all_coef = estimate.coef  # sum_block is sent to Dask workers, so it must not capture estimate
    observation_count = count_observations(estimate.family, design)
    coef_indices = column_indices + design.slopes.start
    coef, centre = all_coef[coef_indices], design.centring.centre[column_indices]
    is_binary = design.reduce(_count_nonbinary_values)[column_indices] == 0
    eta_scale = np.abs(coef) @ design.column_statistics.sd[column_indices]
    eta_step = _RELATIVE_STEP * min(1, eta_scale or 1)

    def sum_block(block: RowBlock) -> Array:
        eta = block.compute_eta(all_coef)
        weights = get_averaging_weights(likelihood.family, block) / observation_count
        slope_sums = _sum_slopes(likelihood, block, weights, eta, eta_step)
        results = np.outer(coef, slope_sums)
        results[:, 1 + coef_indices] += np.eye(len(coef), dtype=bool) * slope_sums[0]
        for k in np.flatnonzero(is_binary):
            x = block.multiply_vector(np.eye(1, len(all_coef), coef_indices[k])[0]) + centre[k]
            at_zero, at_one = (
                likelihood.compute_mean_derivatives(eta + (value - x) * coef[k]) for value in (0, 1)
            )
            mean_change, slope_change, auxiliary_change = map(np.subtract, at_one, at_zero)
            gradient = block.multiply_transpose(weights * slope_change)
            gradient[coef_indices[k]] += weights @ (at_one[1] * (1 - x) + at_zero[1] * x)
            results[k] = np.hstack([weights @ mean_change, gradient, weights @ auxiliary_change])
        return results

    results = design.reduce(sum_block)
    if (aliasing := estimate.prior.aliasing) is not None:
        results[aliasing.is_inestimable(np.eye(design.coef_count)[coef_indices]), 0] = np.nan
    return results


def _count_nonbinary_values(block: RowBlock) -> Array:
    X = block.rows.X[:]
    return np.asarray((X != 0).sum(axis=0) - (X == 1).sum(axis=0))


def _sum_slopes(
    likelihood: Likelihood, block: RowBlock, weights: Array, eta: Array, eta_step: float
) -> Array:
    """Return the weighted sum of the mean's derivative in eta, followed by its gradient."""
    _, lower_slope, lower_auxiliary = likelihood.compute_mean_derivatives(eta - eta_step)
    _, upper_slope, upper_auxiliary = likelihood.compute_mean_derivatives(eta + eta_step)
    differences = np.append(
        block.multiply_transpose(weights * (upper_slope - lower_slope)),
        weights @ (upper_auxiliary - lower_auxiliary),
    )
    slope_sum = weights @ likelihood.compute_mean_derivatives(eta)[1]
    return np.append(slope_sum, differences / (2 * eta_step))


def _compute_scenario_effects(
    averages: Averages, names: list[str], scenarios: list[Scenario]
) -> tuple[pd.Index, Array, dict[str, str]]:
    """Return the index and the rows of all effects, and a note on each variable that has none."""
    subgroups, column_count = averages.subgroups, averages.column_count
    labels: list[Scenario] = []
    results: list[Array] = []
    notes = {}
    for name, scenario in product(names, scenarios):
        try:
            effects = _compute_variable_effects(averages, name, scenario)
        except _NotDifferentiableError as error:
            effects = {name: np.full((len(subgroups), column_count), np.nan)}
            notes[name] = (
                f"{name!r} has no marginal effect. {error} Compute that term as a column and fit "
                "with that column, or compare average_predictions() at two values."
            )
            warnings.warn(notes[name], stacklevel=6)
        labels += [{"": label, **scenario, **group} for label in effects for group in subgroups]
        results += effects.values()
    index = create_index(labels) if labels else pd.Index([])
    index.names = [None, *index.names[1:]]
    return index, np.reshape(results, (len(labels), column_count)), notes


def _compute_variable_effects(
    averages: Averages, name: str, scenario: Scenario
) -> dict[str, Array]:
    """Return the effects of the variable ``name``, through every term that uses it, by label."""
    formula, observed = _get_formula_encoder(averages.design.encoder), averages.data[name]
    data = averages.assign_values(averages.data, scenario)

    def compute_averages(value: object, divisors: Array | float = 1.0) -> Array:
        return averages.compute_averages(averages.assign_values(data, {name: value}), divisors)

    if is_missing(read_column(observed, name)).any():
        raise _NotDifferentiableError("It has missing values, which a term imputes.")
    is_factor = formula is not None and formula.is_cast_to_categorical(name)
    if levels := _find_levels(name, observed, is_factor):
        gradient_count = len(levels) * len(averages.subgroups)
        remedy = "Omit the largest factor, by listing the other variables in variables=."
        check_array_size("The gradients", gradient_count, averages.design.coef_count, remedy)
        dummy_indices = _find_dummy_indices(averages, name, list(levels.values()))
        if dummy_indices is None:
            reference, *others = map(compute_averages, levels.values())
        else:
            reference, *others = _compute_level_averages(averages, data, dummy_indices)[:, None]
        differences = np.reshape(others, (-1, *reference.shape)) - reference
        differences[
            abs(differences).max(axis=-1) < _ROUNDING_TOLERANCE * abs(reference).max(axis=-1)
        ] = 0
        return dict(zip(list(levels)[1:], differences))
    if observed.nunique() == 1:
        return {}
    if formula is not None and (terms := formula.find_discontinuous_factors(name, averages.data)):
        raise _NotDifferentiableError(f"There is a discontinuity in {format_values(terms)}.")
    x = convert_to_numbers(read_column(data[name], name), name).astype(float)
    try:
        derivatives = _differentiate_averages(compute_averages, x, observed.to_numpy(float))
        if averages.estimate.fixed_effects and averages.estimate.prior.aliasing:
            # A derivative's step is too short to show that the factors absorb this variable.
            moved = compute_averages(0.9 * x + 0.1 * observed.to_numpy(float).mean())
            derivatives[np.isnan(moved[:, 0])] = np.nan
        return {name: derivatives}
    except DataError:
        compute_averages(data[name])  # raises a more specific error if x itself is invalid
        raise _NotDifferentiableError("A term is undefined between the observed values.") from None


def _get_formula_encoder(encoder: Encoder) -> "FormulaEncoder | None":
    return None if isinstance(encoder, ArrayReader) else cast("FormulaEncoder", encoder)


def _find_levels(name: str, values: pd.Series, is_factor: bool) -> dict[str, Hashable]:
    """Return the levels of a categorical or binary variable; none for any other.

    Each key labels the change from the first level.
    """
    column = read_column(values, name)
    is_numeric = not (isinstance(column, Labels) or is_factor)
    if is_numeric and not np.isin(np.asarray(column), (0, 1)).all():
        return {}
    reference, *others = Levels.from_labels(convert_to_labels(column)).get_ordered_levels()
    return {"": reference} | {
        name if is_numeric else f"{name}[{level} - {reference}]": level for level in others
    }


def _find_dummy_indices(averages: Averages, name: str, levels: list[Hashable]) -> Array | None:
    """Return each level's coefficient index, if ``_compute_level_averages`` is applicable."""
    formula = _get_formula_encoder(averages.design.encoder)
    if (
        formula is None
        or not averages.estimate.family.is_mean_function_of_eta
        or len(averages.subgroups) != 1
        or averages.estimate.prior.aliasing is not None
        or averages.group_mode != "zero"
        or get_argument_columns(averages.design)
    ):
        return None
    return formula.find_dummy_indices(name, levels)


def _compute_level_averages(averages: Averages, data: pd.DataFrame, dummy_indices: Array) -> Array:
    """Return the average at each level of a factor that is in only one term, in one pass.

    Setting a level then only shifts eta. In ``dummy_indices``, the baseline is -1.
    """
    estimate, design = averages.estimate, averages.design
    coef_indices = dummy_indices[dummy_indices >= 0]
    centre = np.append([0] * design.slopes.start, design.centring.centre)[coef_indices]
    shifts = np.append(estimate.coef, 0)[dummy_indices] - centre @ estimate.coef[coef_indices]
    other_coef = estimate.coef.copy()
    other_coef[coef_indices] = 0

    def sum_block(block: RowBlock) -> Array:
        """Return the sums of the mean, of its derivative in eta, and of its gradient."""
        eta, X, weights = block.compute_eta(other_coef), block.to_operand(), block.y
        batch_sums = []
        for batch in np.array_split(shifts, len(shifts) * len(eta) // _MAX_BATCH_SIZE + 1):
            etas = batch[:, None] + eta
            mean, slope, auxiliary_gradient = estimate.likelihood.compute_mean_derivatives(etas)
            slope = slope * weights
            auxiliary_sums = np.einsum("r,lro->lo", weights, auxiliary_gradient)
            batch_sums.append(
                np.column_stack([mean @ weights, slope.sum(axis=1), slope @ X, auxiliary_sums])
            )
        return np.vstack(batch_sums)

    rows = estimate.input_design.get_rows_in_memory()
    rows = replace(rows, X=design.encoder.read_new_rows(data).X, y=averages.normalized_weights)
    sums = MemorySource(rows).reduce(sum_block, design.centring)
    slope_sums, gradient = sums[:, 1:2], sums[:, 2:]
    gradient[:, coef_indices] = slope_sums * ((dummy_indices[:, None] == coef_indices) - centre)
    return np.delete(sums, 1, axis=1)


def _differentiate_averages(
    compute_averages: Callable[[Array, Array], Array], x: Array, observed: Array
) -> Array:
    """Differentiate at ``x``, reducing the step until convergence or until rounding dominates."""
    sd = observed.std()
    min_value, max_value = min(observed.min(), x.min()), max(observed.max(), x.max())

    def compute_difference_quotient(relative_step: float, signs: Array | float = 1.0) -> Array:
        """Take central differences, clipped to the range outside which a spline is undefined."""
        scale = np.minimum(sd, x) if min_value > 0 else sd
        step = np.maximum(relative_step * scale, 4 * np.spacing(np.abs(x)))
        lower, upper = (x - step).clip(min_value), (x + step).clip(max=max_value)
        divisors = signs * (upper - lower)
        return compute_averages(upper, divisors) - compute_averages(lower, divisors)

    min_relative_step = min(max(4 * np.spacing(np.abs(x).max()) / sd, 1e-14), _RELATIVE_STEP)
    relative_step = _RELATIVE_STEP
    coarse = compute_difference_quotient(4 * relative_step)
    best, relative_error = None, 1e-3
    while relative_error > 1e-6 and relative_step >= min_relative_step:
        fine = compute_difference_quotient(relative_step)
        change, norm = np.linalg.norm((fine - coarse)[:, 1:]), np.linalg.norm(fine[:, 1:])
        if change < relative_error * norm:
            # Richardson extrapolation, for the first-order error of the clipped differences.
            best, relative_error = fine + (fine - coarse) / 3, float(change / norm)
        relative_step, coarse = relative_step / 4, fine
    if best is not None:
        return best
    # Slopes that cancel, as in center(x)**2, leave only rounding error, which never converges.
    derivative = compute_difference_quotient(_RELATIVE_STEP)
    uncancelled = compute_difference_quotient(_RELATIVE_STEP, np.where(x > observed.mean(), 1, -1))
    tolerance = _RELATIVE_STEP * max(np.linalg.norm(uncancelled[:, 1:]), 1 / sd)
    if np.linalg.norm(derivative[:, 1:]) > tolerance:
        raise _NotDifferentiableError("A term has an infinite derivative at an observed value.")
    return derivative
